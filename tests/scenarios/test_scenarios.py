"""Ways in which other tools have let their users down, played against jobtape on one host.

Each cites the public report that it was made from.
"""

import os
import shutil
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from stores import kill_all, shipped_size, wait_until_announced
from support import JOBTAPE, needs_linux, numbered_lines, python, sh, wait_for
from tapes import Taping, record

import jobtape

RUN = ("run", "--job", "j")
SELDOM = ("--ship-every", "1h")
HOUR_S = 3600


@pytest.mark.parametrize(
    "command",
    [sh("echo began; sleep 600"), python("import time; print('began'); time.sleep(600)")],
    ids=["sh", "python"],
)
def test_a_line_from_a_job_that_then_sleeps_is_read_before_and_after_its_kill(jt, command):
    """https://github.com/CoBrALab/qbatch/issues/91 and https://github.com/ray-project/ray/issues/20553"""
    jt.start(*RUN, "-q", *SELDOM, "--", *command)
    wait_until_announced()
    wait_for(lambda: jobtape.Store().tape("j").read().data == b"began\n")
    kill_all(jt.processes())
    tape = jobtape.Store().tape("j")
    assert (tape.state, tape.read().data) == ("lost", b"began\n")


def test_the_last_line_is_in_the_store_before_anyone_can_clean_up(jt):
    """https://github.com/dagster-io/dagster/issues/20432"""
    run = jt.start(*RUN, "-q", *SELDOM, "--", *sh("seq 50000; echo 'no such table' >&2; exit 1"))
    assert run.wait() == 1
    kill_all(jt.processes())
    shutil.rmtree(jt.spool)
    tape = jobtape.Store().tape("j")
    assert (tape.complete, tape.read().data, tape.tail("stderr")) == (True, numbered_lines(50_000), b"no such table\n")


@pytest.mark.slow
def test_every_rank_is_kept_and_the_one_that_failed_is_quoted(jt):
    """https://github.com/torch-spyre/torch-spyre/pull/3835"""
    script = "echo rank $RANK; read x; echo 'RuntimeError: shapes differ' >&2; exit 1"
    ranks = [jt.start(*RUN, "--", *sh(script), env=os.environ | {"RANK": str(rank)}) for rank in range(4)]
    assert [rank.stdout.readline() for rank in ranks] == [b"rank %d\n" % number for number in range(4)]
    ranks[1].communicate(b"\n")
    for rank in ranks:
        rank.terminate()  # As torchrun ends the others.
        rank.wait()
    assert jt("logs", "j", "--stream", "stdout").stdout == b"".join(b"[main.r%d] rank %d\n" % (n, n) for n in range(4))
    first = jobtape.why("j")[0]
    assert (first.tasks, first.evidence[0].text) == (["main.r1"], "RuntimeError: shapes differ")


@pytest.mark.slow
def test_in_the_grace_period_the_output_is_shipped_first_and_then_the_checkpoint(jt, s3):
    """https://github.com/nextflow-io/nextflow/issues/821"""
    script = "trap '' TERM; read x; echo weights > ckpt-1; seq 9000; seq 9000 >&2; read x"
    run = jt.start(*RUN, "-q", *SELDOM, "--watch", "ckpt-*", "--", *sh(script), bufsize=0)
    wait_until_announced()
    tape, text = jobtape.Store().tape("j"), numbered_lines(9000)
    s3.refuse()  # So that all three are waiting when the signal comes.
    run.stdin.write(b"\n")
    wait_for(lambda: sum(path.stat().st_size for path in jt.spool.glob("*/*.seg")) == 2 * len(text) + 8)
    run.terminate()
    s3.requests.clear()
    s3.restore()
    wait_for(lambda: shipped_size("j", "file:ckpt-1"))
    kill_all(jt.processes())
    shutil.rmtree(jt.spool)
    sent = [one.target.split("/")[-2] for one in s3.requests if one.is_write and one.target.endswith(".zst")]
    assert set(sent[:2]) == {"stdout", "stderr"}
    assert [tape.read(name).data for name in ("stdout", "stderr", "file:ckpt-1")] == [text, text, b"weights\n"]


def test_workers_that_die_at_import_end_the_batch_with_the_error(jt):
    """https://github.com/Parsl/parsl/issues/1035"""
    said = jt("map", "--array", "1-2", "--", *python("import absent_solver"), status=1).stderr
    assert b"missing-library" in said and b"No module named 'absent_solver'" in said


@pytest.mark.slow
def test_a_worker_that_dies_before_it_connects_is_listed_with_its_host_and_last_lines(jt):
    """https://github.com/asapdiscovery/asapdiscovery/issues/360"""
    worker = sh("echo starting; echo 'the scheduler file is odd' >&2; exit 3")
    jt(*RUN, "-q", "--ready", "Registered", "--", *worker, status=3, env=os.environ | {"SLURMD_NODENAME": "n2"})
    jt("wait", "j", "--ready", status=1)
    assert [(task["state"], task["host"]) for task in jt.json("ls", "j")] == [("failed", "n2")]
    shown = jt("why", "j").stdout
    assert b"on n2" in shown and b"the scheduler file is odd" in shown


@pytest.mark.parametrize(("age_s", "excluded"), [(0, ["n2"]), (7 * HOUR_S, [])])
def test_only_the_host_that_fails_what_others_pass_is_excluded_and_not_for_ever(jt, age_s, excluded):
    """https://github.com/DataBiosphere/toil/issues/5400"""
    for task, host in zip("abc", ("n1", "n3", "n1"), strict=True):
        record("j", task, b"it went wrong\n", "failed", age_s + 2, host="n2")
        record("j", task, age_s=age_s + 1, host=host)
    for host in ("n1", "n2", "n3"):
        record("j", "d", b"it went wrong\n", "failed", age_s, host=host)
    nodes = [node for node in jt.json("nodes") if node["excluded"]]
    assert [node["host"] for node in nodes] == excluded
    for node in nodes:
        assert node["reason"].startswith("3 tasks failed there")
        assert timedelta(hours=5) < datetime.fromisoformat(node["until"]) - datetime.now(UTC) < timedelta(hours=6)


@pytest.mark.slow
def test_a_flood_on_stderr_is_not_held_by_a_store_that_hangs(jt):
    """https://github.com/Parsl/parsl/issues/738"""
    jt.store.mkdir()
    os.mkfifo(jt.store / "jobtape.json")  # Opening it blocks, as anything does on a dead mount.
    jt.start(*RUN, "-q", "--", *sh("head -c 100000000 /dev/zero >&2; touch done"))
    wait_for(lambda: Path("done").exists() and list(jt.spool.glob("*/end.json")))
    kill_all(jt.processes())
    (jt.store / "jobtape.json").unlink()
    jt("ship")
    attempt = jt.attempt("j")
    # A job is held only by a full spool, and with no store that would have ended in a gap.
    assert (attempt["exit_code"], attempt["streams"]["stderr"]) == (0, {"size": 100_000_000, "gaps": []})


@pytest.mark.slow
def test_one_pass_frees_every_spool_whose_copy_is_safe_and_no_other(jt):
    """https://github.com/apache/hadoop/pull/8705"""
    size = 300_000  # A smaller tape would go straight to a pack, past what blocks it.
    for task in "abc":
        Taping("j", task).write(task.encode() * size).die()
    (blocked,) = jt.store.glob("jobs/*/tasks/c-*/*")
    (blocked / "stdout").touch()
    jt("ship", status=2)
    assert os.listdir(jt.spool) == [blocked.name]
    (blocked / "stdout").unlink()
    jt("ship")
    assert os.listdir(jt.spool) == []
    assert [jobtape.Store().tape(f"j/{task}").read().data for task in "abc"] == [b"a" * size, b"b" * size, b"c" * size]


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("command", ["why j", "export j -o j.zip"])
def test_a_huge_line_is_diagnosed_and_exported_in_flat_memory(jt, command):
    """https://github.com/apache/airflow/issues/31105"""
    script = "seq 100000; echo 'CUDA out of memory.'; head -c 200000000 /dev/zero | tr '\\0' =; seq 100000; exit 1"
    jt(*RUN, "-q", "--", *sh(script), status=1)
    measure = (  # From a small parent, since a child's peak starts at its parent's size.
        "import resource, subprocess\n"
        f"subprocess.run({[JOBTAPE, *command.split()]}, check=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    *shown, peak_kib = subprocess.check_output(python(measure)).splitlines()
    assert int(peak_kib) < 100 * 1024
    assert Path("j.zip").exists() or shown[0].startswith(b"gpu-out-of-memory")


def test_a_progress_bar_is_followed_as_it_moves_and_summed_up_as_it_ended(jt):
    """https://github.com/wandb/wandb/issues/9425"""
    bars = b"".join(b"\r%d/10000" % number for number in range(1, 10_001))
    Path("bars").write_bytes(bars)
    run = jt.start(*RUN, "-q", "--", *sh("cat bars >&2; read x; printf '\\nValueError: nan\\n' >&2; exit 1"))
    wait_until_announced()
    follower = jt.start("logs", "j", "-f")
    assert follower.stdout.read(len(bars)) == bars
    follower.send_signal(signal.SIGINT)
    for summary in (run.communicate(b"\n")[1], jt("why", "j").stdout):
        assert summary.count(b"/10000") == summary.count(b" 10000/10000\n") == 1 and b"ValueError: nan" in summary
