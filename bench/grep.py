"""Searching one long tape and many short ones, against ripgrep on the same text."""

import os
import subprocess
import sys
import time

import psutil

from bench.harness import MIB, benchmark, log_text, ratio_row, row

_RARE_LINE = "2026-03-10 09:59:59.999 ERROR trainer: CUDA out of memory on device 3\n"
_PATTERNS = {"a rare literal": "CUDA out of memory", "a regex holding one": "ERROR .*out of memory on device [0-9]+$"}


@benchmark("rg", "zstd")
def grep_long(bench):
    (bench.work / "rare").write_text(_RARE_LINE)
    bench.time(f"jobtape run -q --job long -- cat {bench.text} rare")
    bench.time(f"cat {bench.text} rare | zstd -1 -o long.zst")
    os.sync()
    for kind, pattern in _PATTERNS.items():
        ours, peer = bench.medians(7, ["jobtape", "grep", pattern, "long"], ["rg", "-z", pattern, "long.zst"])
        yield ratio_row(f"`grep` of 1 GiB, {kind}", ours, "`rg -z`", peer, 0.6 if kind == "a rare literal" else 0.9)


@benchmark("rg", "zstd")
def grep_many(bench):
    logs, lines_each = 2000, 200
    lines = log_text(48 * MIB).splitlines(keepends=True)
    (bench.work / "logs").mkdir()
    for number in range(logs):
        text = b"".join(lines[number * lines_each : (number + 1) * lines_each])
        (bench.work / "logs" / f"{number}.log").write_bytes(text + _RARE_LINE.encode() * (number % 100 == 0))
    bench.time("ls logs/*.log | xargs -n 50 jobtape watch --once --job many && zstd -1 --rm logs/*.log")
    pattern = _PATTERNS["a rare literal"]
    for kind in ("as recorded", "after `gc`"):
        if kind != "as recorded":
            bench.time("jobtape gc")
        os.sync()
        ours, peer = bench.medians(7, ["jobtape", "grep", pattern, "many"], ["rg", "-z", pattern, "logs"])
        yield ratio_row(f"`grep` of 2,000 small logs, {kind}", ours, "`rg -z`", peer, 0.25)


@benchmark()
def grep_memory(bench):
    script = "print('first'); print('begin', 'x' * 200_000_000, 'end'); print('last')"
    bench.time(["jobtape", "run", "-q", "--job", "wide", "--", sys.executable, "-c", script])
    peak = 0
    with psutil.Popen(["jobtape", "grep", "-C1", "begin.*end", "wide"], stdout=subprocess.DEVNULL) as search:
        while search.poll() is None:
            peak = max(peak, _resident_bytes(search))
            time.sleep(0.005)
    yield row("`grep` with a 200 MB line, all processes", f"{peak / MIB:.0f} MiB", "≤ 200 MiB", peak <= 200 * MIB)


def _resident_bytes(parent):
    try:
        return sum(process.memory_info().rss for process in [parent, *parent.children()])
    except psutil.Error:
        return 0
