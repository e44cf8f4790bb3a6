"""How near a tape's peak memory is to the kernel's own count, and what watching a job costs.

It needs root, to make cgroups. The true peak is the most anonymous plus shared memory that the job's cgroup showed,
read every 2 ms. Each job runs twice: with jobtape in the same cgroup, as under a scheduler, and with jobtape outside
it, so that it has only /proc to go by, as on a shared host. In the first case, jobtape's own memory is taken off.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from bench.harness import GIB, MIB, benchmark, own_processes, row, wait_for

_LINUX_VM = Path(__file__).parent.parent / "tests/helpers/linux-vm"

_PRELUDE = """
import mmap, os, subprocess, sys, time
def take(mib): return bytearray(b"x") * (mib << 20)
def touch(pages): pages[::4096] = b"y" * (len(pages) // 4096)
def in_forks(count, work):
    for _ in range(count):
        if not os.fork():
            work()
            os._exit(0)
    for _ in range(count): os.wait()
def hold(mib, seconds):
    held = take(mib)
    time.sleep(seconds)
if sys.argv[1]:
    with open(sys.argv[1], "w") as procs: procs.write("0")
print(flush=True)
input()
"""
_JOBS = {
    "Four forks of 300 MiB": "held = take(300); in_forks(4, lambda: time.sleep(2))",
    "Four forks that each copy it": "held = take(200); in_forks(4, lambda: (touch(held), time.sleep(2)))",
    "Four forks that each add 100 MiB": "held = take(200); in_forks(4, lambda: hold(100, 2))",
    "Three pools of forks in turn": "held = take(300); [in_forks(4, lambda: hold(50, 1)) for _ in range(3)]",
    "Four forks on 400 MiB of shared memory": (
        "held = mmap.mmap(-1, 400 << 20); in_forks(4, lambda: (touch(held), time.sleep(2)))"
    ),
    "200 MiB, and a mapped file of 400 MiB": (
        "held = take(200); file = open('mapped', 'w+b'); file.truncate(400 << 20); "
        "pages = mmap.mmap(file.fileno(), 0); pages[::4096]; time.sleep(2)"
    ),
    "A spike of 50 ms": "held = take(100); time.sleep(2); hold(500, 0.05); time.sleep(1)",
    "A spike of 50 ms in a child": (
        "held = take(200); time.sleep(2); in_forks(1, lambda: hold(500, 0.05)); time.sleep(1)"
    ),
    "Four spikes of 0.5 s at once": "in_forks(4, lambda: (time.sleep(3), hold(200, 0.5), time.sleep(1)))",
}
_CHURN = "def churn():\n    while True: hold(1, 0.2)\n"
_LOADS = {
    "an idle process": (0, "time.sleep(1000)"),
    "one busy process": (0, "while True: hold(8, 0.01)"),
    "500 processes": (0, f"{_CHURN}in_forks(500, churn)"),
    "a new process every 50 ms": (0, "while True: subprocess.run(['sleep', '0.05'])"),
    "nine forks of 4 GiB, 36 GiB mapped": (6 * GIB, f"{_CHURN}held = take(4096); in_forks(8, churn)"),
}


@benchmark()
def peak_memory(bench, places=(True, False), every_s=0.002):
    """Peak memory, under this machine's kind of cgroup."""
    if os.geteuid():
        yield "peak_memory", "not run: needs root", "", ""
        return
    for name, code in _JOBS.items():
        for is_inside in places:
            with _cgroup() as cgroup:
                true_bytes, our_bytes = _peaks(cgroup, code, is_inside, every_s)
                version = "v2" if (cgroup / "memory.max").exists() else "v1"
            error = our_bytes / true_bytes - 1
            work = f"{name}, cgroup {version}, {'its own' if is_inside else 'from /proc'}"
            yield row(
                work, f"{our_bytes // MIB} of {true_bytes // MIB} MiB, {error:+.1%}", "within 10%", abs(error) <= 0.1
            )


@benchmark("qemu-system-x86_64")
def peak_memory_v2(bench):
    """The same in a virtual machine with cgroup v2, with jobtape inside the cgroup. /proc is the same under both."""
    script = (
        "mount -t cgroup2 none /sys/fs/cgroup && echo +memory > /sys/fs/cgroup/cgroup.subtree_control && "
        f"exec {sys.executable} -m bench.usage"
    )
    command = [_LINUX_VM, "sh", "-c", script]
    with subprocess.Popen(command, cwd=_LINUX_VM.parents[2], stdout=subprocess.PIPE, text=True) as machine:
        yield from (tuple(json.loads(line)) for line in machine.stdout if line.startswith("["))
    assert machine.returncode == 0


@benchmark()
def watching(bench, settle_s=15, watch_s=60):
    """The CPU time of all of jobtape's processes, beside a job that prints nothing."""
    for name, (needed_bytes, code) in _LOADS.items():
        if psutil.virtual_memory().available < needed_bytes:
            yield name, "not run: needs more memory", "", ""
            continue
        with _started(code, "", f"watching-{time.time_ns()}") as (run, job):
            time.sleep(settle_s)
            ours = own_processes(run.pid)
            before_s = _cpu_s(ours)
            time.sleep(watch_s)
            share = (_cpu_s(ours) - before_s) / watch_s
            subprocess.run(["jobtape", "stop", job], check=True, capture_output=True)
        yield row(f"Watching {name}", f"{share:.2%} of a core", "< 0.5%", share < 0.005)


def _cpu_s(processes):
    """Reads each process's CPU clock, which is exact and includes the threads that have ended."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


@contextlib.contextmanager
def _cgroup():
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = f"/sys/fs/cgroup/memory{groups['memory']}" if "memory" in groups else f"/sys/fs/cgroup{groups['']}"
    (folder := Path(own, f"jobtape-bench-{os.getpid()}")).mkdir()
    try:
        yield folder
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@contextlib.contextmanager
def _started(code, procs, job, before_start=lambda: None, **options):
    """Runs a job, which first joins the cgroup of `procs` if that is given."""
    command = ["jobtape", "run", "--job", job, "--", sys.executable, "-c", _PRELUDE + code, procs]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options
    ) as run:
        run.stdout.readline()
        before_start()
        run.stdin.write(b"\n")
        run.stdin.flush()
        yield run, job


def _peaks(cgroup, code, is_inside, every_s):
    """Returns the job's peak by its cgroup, and by its tape."""
    procs, true_bytes, at_first = cgroup / "cgroup.procs", 0, []

    def held_bytes():
        counts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return int(counts.get("anon") or counts["rss"]) + int(counts["shmem"])

    def note_ours():
        time.sleep(0.5)
        job = max(map(int, procs.read_text().split()), key=lambda pid: "JOBTAPE_REF" in psutil.Process(pid).environ())
        sizes = psutil.Process(job).memory_info()
        at_first.append(held_bytes() - (sizes.rss - sizes.shared) if is_inside else 0)

    options = {"preexec_fn": lambda: procs.write_text("0")} if is_inside else {}
    with _started(code, "" if is_inside else str(procs), f"memory-{time.time_ns()}", note_ours, **options) as (
        run,
        job,
    ):
        while run.poll() is None:
            true_bytes = max(true_bytes, held_bytes() - at_first[0])
            time.sleep(every_s)
    assert run.returncode == 0
    shown = json.loads(subprocess.check_output(["jobtape", "show", job, "--json"]))
    return true_bytes, shown["tasks"][0]["attempts"][0]["peak_memory"]


if __name__ == "__main__":  # `peak_memory_v2` runs this in its virtual machine.
    from bench.harness import Bench

    os.chdir(scratch := Path("/var/tmp"))
    for cells in peak_memory(Bench(scratch), [True], 0.02):
        print(json.dumps(cells), flush=True)
