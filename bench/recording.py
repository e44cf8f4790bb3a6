"""How fast, how small and how kill-proof `jobtape run` is."""

import base64
import contextlib
import filecmp
import random
import subprocess
import sys
import time

import psutil

from bench.harness import MIB, benchmark, own_processes, ratio_row, recorder_of, row, seconds, wait_for


def _own_elapsed(bench, command):
    """For a job that notes its own start and end."""
    bench.time(command)
    began, ended = (bench.work / "elapsed").read_text().split()
    return float(ended) - float(began)


@benchmark("rotatelogs", "s6-log", "zstd")
def bulk(bench):
    job = f"bash -c 'began=$EPOCHREALTIME; cat {bench.text}; echo $began $EPOCHREALTIME >elapsed'"

    recorded = f"jobtape run -q -- {job}"
    ours, rotatelogs, whole, unmasked, zstd = bench.medians(
        7,
        lambda: _own_elapsed(bench, recorded),
        lambda: _own_elapsed(bench, f"{job} | rotatelogs -n 99 log 64M"),
        recorded,
        f"jobtape run -q --no-mask -- {job}",
        f"{job} | zstd -1 >log.zst",
        clear=True,
    )
    (s6,) = bench.medians(3, lambda: _own_elapsed(bench, f"{job} | s6-log -b n99 s67108864 ./log"), clear=True)
    work = "1 GiB of log text, the job's own time"
    yield ratio_row(work, ours, "`rotatelogs`", rotatelogs, 1.15)
    yield row(work, f"{s6 / ours:.1f}x faster than `s6-log` ({seconds(s6)})", "≥ 8x", s6 / ours >= 8)
    yield ratio_row("The same until compressed and stored", whole, "`| zstd -1`", zstd, 1.1)
    yield ratio_row("The same with `--no-mask`", unmasked, "`| zstd -1`", zstd, 1.05)


@benchmark()
def masking(bench):
    """A job with eight secrets of the usual kinds, none of which it prints."""
    chance = random.Random(0)
    values = [chance.randbytes(20).hex() for _ in range(4)] + [
        base64.b64encode(chance.randbytes(30)).decode() for _ in range(4)
    ]
    secrets = " ".join(f"SERVICE{number}_TOKEN={value}" for number, value in enumerate(values))
    job = f"bash -c 'began=$EPOCHREALTIME; cat {bench.text}; echo $began $EPOCHREALTIME >elapsed'"
    masked, unmasked = (f"{secrets} jobtape run -q {flag} -- {job}" for flag in ("", "--no-mask"))
    measures = (lambda: _own_elapsed(bench, masked), lambda: _own_elapsed(bench, unmasked), masked, unmasked)
    own, own_unmasked, whole, whole_unmasked = bench.medians(11, *measures, clear=True)
    yield ratio_row(
        "1 GiB of log text with 8 secrets to look for, the job's own time", own, "`--no-mask`", own_unmasked, 1.1
    )
    yield ratio_row("The same until compressed and stored", whole, "`--no-mask`", whole_unmasked, 1.1)


@benchmark()
def lines(bench):
    script = bench.folder / "lines.py"
    script.write_text(
        "from os import write\n"
        "line = b'2026-03-10 09:47:35.120 INFO trainer: step=12345 loss=0.1234 lr=0.0003\\n'\n"
        "for _ in range(2_000_000): write(1, line)\n"
    )
    job = f"{sys.executable} {script}"
    ours, plain = bench.medians(7, f"jobtape run -q -- {job}", f"{job} >log", clear=True)
    yield ratio_row("2 million one-line writes, whole command", ours, "`> file`", plain, 0.8)


@benchmark()
def startup(bench):
    ours, click = bench.medians(100, ["jobtape", "run", "--", "true"], [sys.executable, "-c", "import click"])
    yield ratio_row("`run -- true`", ours, "`import click`", click, 1.3)


@benchmark()
def memory(bench):
    for gibs in (1, 10):
        bench.clear()
        run = subprocess.Popen(["jobtape", "run", "-q", "--", "cat", *[bench.text] * gibs], stderr=subprocess.DEVNULL)
        peak = 0
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(process.memory_info().rss for process in own_processes(run.pid)))
            time.sleep(0.01)
        work = f"Memory of all jobtape's processes, {gibs} GiB of output"
        yield row(work, f"{peak / MIB:.1f} MiB", "≤ 64 MiB", peak <= 64 * MIB)


@benchmark()
def kills(bench):
    chance, count = random.Random(0), 1000
    script = (
        "import os, random, time\n"
        "with open('written', 'wb') as copy:\n"
        "    while not os.path.exists('enough'):\n"
        "        data = random.randbytes(random.choice((1, 80, 80, 5000, 70000)))\n"
        "        copy.write(data)\n"
        "        os.write(1, data)\n"
        "        time.sleep(0.0001)\n"
    )
    with open("passed", "wb") as passed:
        command = ["jobtape", "run", "--job", "j", "--segment-size", "1M", "--", sys.executable, "-c", script]
        run = subprocess.Popen(command, stdout=passed, stderr=subprocess.DEVNULL)
    for _ in range(count):
        recorder = wait_for(lambda: recorder_of(run.pid))
        time.sleep(chance.uniform(0, 0.03))  # So that the kills fall all over its work.
        recorder.kill()
        wait_for(lambda recorder=recorder: not recorder.is_running())
    (bench.work / "enough").touch()
    status = run.wait()
    bench.time("jobtape logs j >taped")
    same = [filecmp.cmp("written", copy, shallow=False) for copy in ("taped", "passed")]
    tape, passthrough = ("exact" if is_same else "WRONG" for is_same in same)
    size = (bench.work / "written").stat().st_size / MIB
    measured = f"Tape {tape} and pass-through {passthrough} over {size:,.0f} MiB; the job exited {status}"
    yield row(f"{count:,} SIGKILLs of the recorder", measured, "Exact; the job lives", all(same) and status == 0)
