"""`usage`, `auto` limits, and the limits that `redo` raises and `why` names."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import python, sh
from tapes import Taping

import jobtape
from jobtape._base.units import GIB, MIB, now_us, parse_duration, parse_size
from jobtape._batch.auto_limits import with_auto_limits
from jobtape._format.keys import key_of
from jobtape._format.records import Gpu, Placement, ResourceUsage, Sample
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.earlier_runs import program_key
from jobtape._jobs.usage import Request, Spread, as_options, job_usage, round_size_up, task_usages


def record(job="j", task="t", mib=100, elapsed_s=100, state="succeeded", start=None, **vitals):
    taping = Taping(job, task, {"time_us": (end_us := now_us()) - elapsed_s * 10**6} | (start or {}))
    taping.tape.set_vitals(ResourceUsage(peak_memory_bytes=mib * MIB, **{"cpu_s": elapsed_s} | vitals))
    taping.finish(state, end_us)


def usage_of(job="j"):
    return job_usage(task_usages(open_catalog(None, None).load_recorded(key_of(job)).newest))


def test_the_spread_over_tasks_and_a_request_that_does_for_all(jt):
    for number in range(1, 21):
        record(task=str(number), mib=100 * number, elapsed_s=60 * number)
    found = jt.json("usage", "j")
    assert found["memory_bytes"] == {"median": 1000 * MIB, "p95": 1900 * MIB, "max": 2000 * MIB}
    assert found["elapsed_s"] == {"median": 600, "p95": 1140, "max": 1200}
    assert found["suggest"] == {"mem_bytes": 2560 * MIB, "time_s": 1800, "cpus": 1, "gpus": None}
    assert jt("usage", "j/1").stdout.decode().endswith("Next time: --mem 192M --time 2m --cpus 1\n")


def test_no_memory_is_suggested_if_none_was_measured():
    record(mib=0)
    assert usage_of().suggest == Request(None, 180, 1)


def test_idle_cores_and_gpus_of_a_schedulers_job():
    environment = {"ENVIRONMENT": "BATCH", "SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_CPU": "512"}
    environment |= {"SLURM_JOB_START_TIME": "100", "SLURM_JOB_END_TIME": "3700", "SLURM_GPUS_ON_NODE": "2"}
    # It has one core for most of its time, and three for the rest.
    samples = tuple(Sample(at * 10**6, cpu_s, 1, 1) for at, cpu_s in [(0, 0), (70, 70), (100, 160)])
    gpus = Gpu(0, "a", "", mean_percent=80), Gpu(1, "b", "", mean_percent=0)
    record(
        start={"placement": Placement("slurm", "1"), "environment": environment}, cpu_s=160, samples=samples, gpus=gpus
    )
    found = usage_of()
    assert (found.asked, found.suggest.cpus, found.suggest.gpus) == (Request(4 * GIB, 3600, 8, 2), 3, 1)
    assert [note.partition(" of")[0] for note in found.notes] == ["idle cores: 5", "idle GPUs: 1"]


def test_a_failure_shows_nothing_unless_it_was_at_a_limit():
    record(state="failed")
    assert usage_of().suggest == Request()
    record(state="failed", oom_kills=1, memory_limit_bytes=GIB)
    assert usage_of().suggest == Request(2 * GIB, None, 1)
    assert job_usage([]).memory_bytes == Spread()


@pytest.mark.parametrize(("size", "seconds"), [(MIB, 0.5), (1536 * MIB, 5400), (64 * GIB, 200_000)])
def test_options_read_back_as_they_were(size, seconds):
    _, mem, _, time = as_options(Request(size, seconds)).split()
    assert (parse_size(mem), parse_duration(time)) == (size, seconds)
    assert size <= round_size_up(size + 1) <= max(1.25 * size, 32 * MIB)


def test_which_commands_are_the_same_program():
    alike = [
        ["python train.py --lr 1", "/bin/python3.12 -u a/train.py {}", "./train.py x", "srun -n 2 torchrun train.py"],
        ["python test.py train.py"],
        ["python -m a.fit 1", "python3 -m a.fit b.py"],
        ["python -m a.plot"],
        ["samtools sort a.bam", "samtools sort -o b {}"],
        ["samtools index a.bam"],
        ["mpirun -np 4 ./solve", "mpirun -np 8 bin/solve"],
        ["mpirun -np 4 ./mesh"],
        ["gzip a.txt", "gzip {}"],
    ]
    keys = [{program_key(words, {}) for one in group for words in (one.split(), [one])} for group in alike]
    assert [len(found) for found in keys] == [1] * len(alike) and len(set.union(*keys)) == len(alike)
    assert program_key(python("a = 1"), {}) != program_key(python("a = 2"), {})


def test_auto_takes_the_most_of_the_last_runs_of_that_program(capfd):
    auto, command = {"mem": "auto", "time": "auto", "cpus": 2}, ["python", "fit.py", "9"]
    assert with_auto_limits(auto, command) == {"mem": None, "time": None, "cpus": 2}
    assert "no earlier run of fit.py" in capfd.readouterr().err
    for number, mib in enumerate([9000, 100, 800, 100, 100, 100]):
        record(f"fit-{number}", mib=mib, start={"command": ["python", "fit.py", str(number)]})
    record("crashed", mib=1, elapsed_s=1, state="failed", start={"command": command})
    record("other", mib=5000, start={"command": ["python", "plot.py"]})
    assert with_auto_limits(auto, command) == {"mem": GIB, "time": 180, "cpus": 2}
    assert "using --mem 1G --time 3m, from 5 earlier runs of fit.py" in capfd.readouterr().err


def test_auto_reaches_a_batch_and_a_plain_run(jt):
    record(mib=800, start={"command": ["true"]})
    jt("map", "--job", "batch", "--mem", "auto", "--time", "auto", "--", "true", ":::", "1")
    assert jt.json("usage", "batch")["asked"] == {"mem_bytes": GIB, "time_s": 180, "cpus": None, "gpus": None}
    jt("run", "--job", "plain", "--time", "auto", "--", "true")
    assert jt.json("usage", "plain")["asked"]["time_s"] == 180


@pytest.mark.slow
def test_redo_doubles_the_memory_that_a_task_died_of_and_why_names_what_worked(jt):
    script = '[ -e fixed ] && exit; [ $0 = big ] && echo "MemoryError" >&2; exit 1'
    jt(
        "map",
        "--job",
        "j",
        "--name",
        "{}",
        "--mem",
        "1G",
        "--retries",
        "1",
        "--",
        *sh(script),
        ":::",
        "big",
        "bug",
        status=1,
    )
    Path("fixed").touch()
    assert b"1 task ran out of memory, and will have --mem 4G" in jt("redo", "j").stderr
    assert jt.json("usage", "j/bug")["asked"]["mem_bytes"] == GIB
    advice = {one["cause"]: one["advice"] for one in jt.json("why", "j")["findings"]}
    assert advice["out-of-memory"].startswith("A later attempt succeeded with --mem 4G")


@pytest.mark.slow
def test_redo_doubles_the_time_unless_it_is_given(jt):
    jt(
        "map",
        "--job",
        "j",
        "--time",
        "0.3s",
        "--",
        *sh("[ -e fixed ] && exec sleep 0.2; sleep 60"),
        ":::",
        "1",
        status=1,
    )
    assert b"will have --time 0.6s" in jt("redo", "j", status=1).stderr
    Path("fixed").touch()
    assert b"will have" not in jt("redo", "j", "--time", "9s").stderr
    assert "succeeded with --time 9s, and took" in jt.json("why", "j")["findings"][0]["advice"]


@pytest.mark.slow
def test_auto_reaches_a_run_and_an_executor_in_python(jt):
    record(mib=800, start={"command": ["true"]})
    jobtape.run(["true"], job="plain", time="auto")
    jobtape.run(["true"], job="placed", on="local", mem="auto")
    assert [jt.json("usage", job)["asked"][name] for job, name in [("plain", "time_s"), ("placed", "mem_bytes")]] == [
        180,
        GIB,
    ]
    Path("fit.py").write_text(
        "import sys, jobtape\n"
        "with jobtape.Executor(job=sys.argv[1], mem='auto', time='auto') as pool:\n"
        "    pool.submit(abs, 1).result()"
    )
    for job in ("first", "second"):
        subprocess.run([sys.executable, "fit.py", job], check=True)
    assert jt.json("usage", "second")["asked"]["time_s"] == jt.json("usage", "first")["suggest"]["time_s"] == 60


@pytest.mark.slow
@pytest.mark.parametrize("on", ["slurm", "lsf", "sge"])
def test_a_scheduler_is_asked_for_the_auto_limits_and_then_for_more(jt, on, cluster_for_on):
    command = sh("[ -e fixed ] || { echo MemoryError >&2; exit 1; }")
    record("before", start={"command": command})
    jt("map", "--job", "j", "--on", on, "--mem", "auto", "--time", "auto", "--", *command, ":::", "1", status=1)
    Path("fixed").touch()
    assert b"will have --mem 384M" in jt("redo", "j").stderr
    asked = jt.json("usage", "j")["asked"]
    assert (asked["mem_bytes"], asked["time_s"]) == (384 * MIB, 180)
