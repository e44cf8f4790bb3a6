"""Each kind of work at a usual size and at ten times that. Processor time should grow no faster than the work."""

import io
import os
import sys
import tarfile

from tapes import Taping, record

from bench.harness import MIB, benchmark, ratio_row

_MOST = 12
_SOME_FAIL = "jobtape map --job j --array 1-{} -- sh -c 'echo $0; case $0 in *7) exec $PWD/tool;; esac' {{}} || true"
_EXECUTOR = "import jobtape\nwith jobtape.Executor(job='j') as pool: assert sum(pool.map(abs, range({}))) > 0"


def _tenfold(bench, what, size, steps):
    """`steps` sets up a store of a size, and yields the name and command of each thing to time in it."""
    times = []
    for count in (size, 10 * size):
        bench.clear()
        times.append({name: _processor_s(bench, command) for name, command in steps(count)})
    for name, small_s in times[0].items():
        yield ratio_row(f"{name}, {10 * size:,} {what}", times[1][name], f"{size:,}", small_s, _MOST)


def _processor_s(bench, command):
    before = os.times()
    bench.time(command)
    return sum(os.times()[2:4]) - sum(before[2:4])


def _readers(job):
    for command in (f"ls {job}", f"show {job} --json", f"logs {job}", f"grep 7 {job}", f"why {job}", f"nodes {job}"):
        yield f"`{command.split()[0]}`", f"jobtape {command}"
    yield "`export`", f"jobtape export {job} -o export.zip"


@benchmark()
def tenfold_batch(bench):
    def steps(count):
        yield "`map`", _SOME_FAIL.format(count)
        yield from _readers("j")
        (bench.work / "tool").symlink_to("/bin/true")
        yield "`redo`", "jobtape redo j"
        yield "`rm`", "jobtape rm j"

    yield from _tenfold(bench, "tasks", 3000, steps)
    yield from _tenfold(
        bench, "calls", 50, lambda count: [("`Executor`", [sys.executable, "-c", _EXECUTOR.format(count)])]
    )


@benchmark()
def tenfold_tapes(bench):
    def ranks(count):
        for number in range(count):
            record("j", f"r{number}", b"%d\n" % number, "failed" if number % 10 == 7 else "succeeded")
        yield from _readers("j")
        yield "`gc`", "jobtape gc"

    def attempts(count):
        for number in range(count):
            record("j", "t", b"%d\n" % number, "failed")
        yield from _readers("j")

    def jobs(count):
        for number in range(count):
            record(f"j{number}", "t", b"%d\n" % number, age_s=7200)
        yield "`grep`", "jobtape grep 7"
        yield "`gc --older-than`", "jobtape gc --older-than 1h"

    def dead(count):
        for number in range(count):
            Taping("j", f"r{number}").write(b"last words\n").die()
        yield "`ship`", "jobtape ship"

    for what, size, steps in (
        ("ranks", 1000, ranks),
        ("attempts", 200, attempts),
        ("jobs", 500, jobs),
        ("dead tapes", 200, dead),
    ):
        yield from _tenfold(bench, what, size, steps)


@benchmark()
def tenfold_files(bench):
    def logs(count):
        for number in range(count):
            (bench.work / f"{number}.log").write_text(f"step {number}\nValueError: sample {number} is empty\n")
        yield "`run --watch`", "jobtape run --watch '*.log' -- true"
        yield "`why FILE…`", "jobtape why *.log"

    def members(count):
        with tarfile.open("many.tar", "w") as archive:
            for number in range(count):
                archive.addfile(tarfile.TarInfo(f"{number // 100}/{number}"), io.BytesIO())
        yield "`--archive`", "jobtape run --cache cache --archive x=many.tar -- true"

    def output(mibs):
        text = f"for _ in $(seq {mibs // 500}); do head -c {500 * MIB} {bench.text}; done"
        yield "`run`", ["jobtape", "run", "-q", "--job", "j", "--", "sh", "-c", text]
        yield "`logs`", "jobtape logs j"
        yield "`run --keep 64M`", ["jobtape", "run", "-q", "--keep", "64M", "--", "sh", "-c", text]

    for what, size, steps in (("files", 25, logs), ("members", 5000, members), ("MiB", 1000, output)):
        yield from _tenfold(bench, what, size, steps)
