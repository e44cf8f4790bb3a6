"""How soon a follower sees a write, and whether reading slows as a tape or a store grows."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from support import numbered_lines
from tapes import short_run

from bench.harness import MIB, benchmark, own_processes, ratio_row, row


@benchmark()
def follow(bench):
    writes, idle_s = 2000, 60
    script = (
        "import sys, time\n"
        "print(0); sys.stdin.readline()\n"
        f"for _ in range({writes}): time.sleep(0.005); sys.stdout.write(f'{{time.monotonic()}}\\n')\n"
        "sys.stdin.read()\n"
    )
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    command = ["jobtape", "run", "--job", "j", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=null, bufsize=0) as run:
        run.stdout.readline()
        subprocess.Popen(["cat"], stdin=run.stdout, stdout=null)
        follower = subprocess.Popen(["jobtape", "logs", "j", "-f"], stdout=pipe)
        follower.stdout.readline()
        run.stdin.write(b"\n")
        delays = [-float(follower.stdout.readline()) + time.monotonic() for _ in range(writes)]
        groups = {"Follower": [follower.pid], "`run`": [process.pid for process in own_processes(run.pid)]}
        time.sleep(10)
        before = {name: _cpu_s(pids) for name, pids in groups.items()}
        time.sleep(idle_s)
        shares = {name: (_cpu_s(pids) - before[name]) / idle_s for name, pids in groups.items()}
        run.stdin.close()
        follower.communicate()
    p95_ms = statistics.quantiles(delays, n=20)[-1] * 1000
    yield row("Write to follower, same host", f"p95 {p95_ms:.2f} ms", "≤ 2 ms", p95_ms <= 2)
    for name, share in shares.items():
        yield row(f"{name}, when the job is idle", f"{share:.3%} CPU", "< 0.1%", share < 0.001)


@benchmark()
def tail(bench):
    bench.time(f"jobtape run -q --job small -- head -c {MIB} {bench.text}")
    bench.time(["jobtape", "run", "-q", "--job", "large", "--", "cat", *[bench.text] * 10])
    os.sync()
    large, small = bench.medians(50, *(["jobtape", "logs", job, "-n", "100"] for job in ("large", "small")))
    yield ratio_row("`logs -n 100` of 10 GiB", large, "that of 1 MiB", small, 1.2)


@benchmark()
def catalog(bench):
    stores = [_store_of(bench, jobs) for jobs in (50_000, 50)]
    os.sync()
    for command in (["logs", "last"], ["ls"]):
        many, few = bench.medians(30, *(["jobtape", *command, "--store", store] for store in stores))
        yield ratio_row(f"`{' '.join(command)}` among 50,000 jobs", many, "that among 50", few, 2)


def _store_of(bench, jobs):
    """Records the jobs in this process: that many real runs would take an hour."""
    store = bench.work / f"store-{jobs}"
    with mock.patch.object(os, "fsync"), mock.patch.dict(os.environ, JOBTAPE_STORE=str(store)):
        for number in range(jobs):
            short_run(f"job-{number}", output=numbered_lines(100))
    return store


def _cpu_s(pids):
    """From the scheduler's count of nanoseconds, since clock ticks are too coarse for this."""
    threads = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
