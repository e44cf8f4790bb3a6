"""Whether a question about a large batch costs what its answer costs. A command's time is the processor's."""

import os
import statistics
import subprocess
import sys
import time

from large_batches import large_batch
from serving import chromium

from bench.harness import MIB, benchmark, ratio_row, row, seconds
from bench.web import running_server

_PEAK_KIB = "import os, sys; print(os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"
# It gives the page's own milliseconds, up to the frame after something came.
_SHOWN = """async (selector) => {
  while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
  await new Promise((done) => setTimeout(done));
  return performance.now();
}"""


def _cost(line):
    """Returns a command's processor seconds, and the seconds until its first output."""
    began = time.perf_counter()
    with subprocess.Popen(["jobtape", *line.split()], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        first_s = time.perf_counter() - began
        while process.stdout.read(MIB):
            pass
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, first_s


def _cpu_medians(bench, *lines):
    return bench.medians(11, *(lambda line=line: _cost(line)[0] for line in lines))


def _peak_mib(line):
    """A child's peak counts its parent's memory too, so a small program starts it."""
    command = [sys.executable, "-S", "-c", _PEAK_KIB, "jobtape", *line.split()]
    return int(subprocess.check_output(command).split()[-1]) / 1024


@benchmark()
def large_ls(bench):
    large_batch("j", 100_000, fails_every=100)
    cpu_s, first_s = map(statistics.median, zip(*(_cost("ls j") for _ in range(5)), strict=True))
    yield row("`ls JOB`, 100,000 tasks", f"{seconds(cpu_s)}; first rows after {seconds(first_s)}", "≤ 2 s", cpu_s <= 2)


@benchmark()
def large_pick(bench):
    large_batch("j", 100_000)
    cpu_s, _ = _cost(r"ls j --pick (?P<n>\d+) --sort -n")
    yield row("`ls JOB --pick --sort`, 100,000 one-line tasks", seconds(cpu_s), "≤ 15 s", cpu_s <= 15)


@benchmark()
def large_why(bench):
    large_batch("large", 30_000)
    large_batch("small", 100)
    for command in ("why", "nodes"):
        large, small = _cpu_medians(bench, f"{command} large", f"{command} small")
        yield ratio_row(f"`{command}`, 30,000 tasks that all succeeded", large, "100 tasks", small, 2)


@benchmark()
def large_store(bench):
    lines = [f"ls --store {bench.work / store}" for store in ("without", "ended", "running")]
    for store in ("without", "ended", "running"):
        large_batch("small", 100, store=bench.work / store)
    large_batch("large", 1_000_000, fails_every=1000, is_retried=True, store=bench.work / "ended")
    large_batch("large", 1_000_000, ended=0.5, fails_every=1000, store=bench.work / "running")
    without_s, *others_s = _cpu_medians(bench, *lines)
    without_mib, *others_mib = map(_peak_mib, lines)
    for how, cpu_s, mib in zip(("has ended after 1,000 retries", "is half done"), others_s, others_mib, strict=True):
        yield ratio_row(f"`ls`, with a million-task job that {how}", cpu_s, "without it", without_s, 1.2)
        yield row("The same: memory", f"{mib:.0f} MiB to {without_mib:.0f} MiB", "≤ 1.2x", mib <= 1.2 * without_mib)


@benchmark("chromium")
def large_viewer(bench):
    """A new server has nothing cached."""
    large_batch("large", 100_000)
    large_batch("small", 100)
    charts_s = {"large": [], "small": []}

    def open_job(job):
        with running_server() as server, browser.new_context() as context:
            page = context.new_page()
            page.goto(f"{server.url}#job={job}", wait_until="commit")
            table_s = page.evaluate(_SHOWN, ".tasks .pill") / 1000
            charts_s[job].append(page.evaluate(_SHOWN, ".grid canvas") / 1000)
        return table_s

    with chromium() as browser:
        large, small = bench.medians(7, lambda: open_job("large"), lambda: open_job("small"))
    yield ratio_row("Viewer: the state and first tasks of 100,000", large, "100 tasks", small, 1.5)
    large, small = map(statistics.median, charts_s.values())
    yield ratio_row("Viewer: their grid and timeline", large, "100 tasks", small, 1.5)
