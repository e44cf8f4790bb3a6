"""What plain runs leave in a folder store, and how many calls by path each question then makes to it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tapes import short_run

from bench.harness import benchmark, row

JOBS = 3000
RECENT_JOBS = 20
DAY_S = 86400

_LINUX_VM = Path(__file__).parents[1] / "tests/helpers/linux-vm"
_ON_NFS = """
calls() { awk '/^rpc /{print $2}' /proc/net/rpc/nfs; }
batch() {
    export HOME=$(mktemp -dp "/shared/$1") && cd && before=$(calls) &&
        jobtape map --array "1-$2" -- "${@:3}" && echo "calls $(($(calls) - before))"
}
batch 3 200 true && batch 4 200 true && batch 3 20 sleep 0.2
"""


@benchmark()
def files(bench):
    ways = {"alone": lambda number: {}, "in an sbatch script": _in_script, "in an array": _in_array}
    for way, variables in ways.items():
        bench.clear()
        _run_many(1000, variables)
        each = sum(1 for _ in bench.store.rglob("*")) / 1000
        yield row(f"Files and folders left by a short `run`, {way}", f"{each:.2f}", "≤ 3", each <= 3)


@benchmark("strace")
def calls(bench):
    _run_many(JOBS, _in_array)
    yield _calls_row(f"`ls`, with an array of {JOBS:,} `run`s", _count_calls(bench, "ls"), 300)

    bench.clear()
    with mock.patch.object(os, "fsync"):
        for number in range(JOBS):
            state = "failed" if number % 1000 == 0 else "succeeded"
            short_run(f"job-{number}", state=state, age_s=(number < JOBS - RECENT_JOBS) * (DAY_S - number))
    among = f"among {JOBS:,} jobs"
    yield _calls_row(f"`ls --state failed` {among}", _count_calls(bench, "ls", "--state", "failed"), JOBS)
    since, whole = (_count_calls(bench, "grep", "output", *words) for words in (["--since", "20m"], []))
    work = f"`grep --since 20m`, {RECENT_JOBS} of {JOBS:,} jobs"
    yield row(work, f"{since:,} calls, and {whole:,} without `--since`", "≤ 20 a job", since <= 20 * RECENT_JOBS)
    for which in ("first", "second"):
        yield _calls_row(f"The {which} `gc` {among}", _count_calls(bench, "gc", "--older-than", "30d"), JOBS)

    bench.clear()
    _run_many(JOBS, _in_script)
    work = f"`ls --state failed` {among}, each an sbatch script that no scheduler confirms"
    yield _calls_row(work, _count_calls(bench, "ls", "--state", "failed"), JOBS)

    bench.clear()
    short_run()
    with mock.patch.dict(os.environ, _in_script(1)):
        # One run in sixteen does upkeep too, so this is the least of a few.
        early = min(_count_calls(bench, "run", "--", "test", "1") for _ in range(4))
        _run_many(1000, lambda _: _in_script(1))
        late = min(_count_calls(bench, "run", "--", "test", "1") for _ in range(4))
    yield row(
        "The 1,000th `run` in one allocation", f"{late} calls, and {early} for the first few", "No more", late <= early
    )


@benchmark("qemu-system-x86_64", "busybox", "cpio", "depmod", "exportfs")
def nfs(bench):
    """Counts the calls that reach a real NFS server, which holds a new home, and so the store and the working folder.

    The guest keeps time by its instructions. On the real clock it is so slow that no task is short.
    """
    command = [_LINUX_VM, "bash", "-c", _ON_NFS]
    printed = subprocess.check_output(command, env=os.environ | {"VM_STEADY": "1"}, text=True)
    *short, longer = (int(line.split()[1]) for line in printed.splitlines() if line.startswith("calls "))
    for version, count in zip((3, 4), short, strict=True):
        yield _calls_row(f"200 tasks of `true`, with home and store on NFS {version}", count, 1000)
    yield "20 tasks of `sleep 0.2`, on NFS 3", f"{longer:,} calls", "", ""


def _in_script(number):
    return {"SLURM_JOB_ID": str(1000 + number), "SLURM_JOB_START_TIME": "1700000000"}


def _in_array(number):
    return _in_script(number) | {"SLURM_ARRAY_JOB_ID": "1000", "SLURM_ARRAY_TASK_ID": str(number)}


def _run_many(count, variables):
    with mock.patch.object(os, "fsync"):
        for number in range(count):
            with mock.patch.dict(os.environ, variables(number)):
                short_run()


def _calls_row(work, count, at_most):
    return row(work, f"{count:,} calls", f"≤ {at_most:,}", count <= at_most)


def _count_calls(bench, *words):
    """Counts the system calls that name a path in the store. The PATH has no scheduler to ask."""
    trace, programs = bench.work / "trace", bench.work / "bin"
    if not programs.exists():
        programs.mkdir()
        for name in ("sh", "test"):
            (programs / name).symlink_to(shutil.which(name))
    command = [
        shutil.which("strace"),
        "-f",
        "-e",
        "trace=%file",
        "-o",
        trace,
        f"{os.path.dirname(sys.executable)}/jobtape",
    ]
    quietly = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([*command, *words], env=os.environ | {"PATH": str(programs)}, check=True, **quietly)
    return sum(f'"{bench.store}' in line for line in trace.read_text().splitlines())
