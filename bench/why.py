"""Whether `why` slows as a tape or a job grows. bench/real_logs says whether it is right."""

import os
import subprocess
import sys

from msgspec.structs import replace
from stores import unpack

import jobtape
from bench.harness import MIB, benchmark, log_text, ratio_row, row
from jobtape._base.units import now_us
from jobtape._format import keys, names, records

_CAUSE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
_CONSEQUENCE = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)"
_SEARCH = ["jobtape", "grep", "CUDA out of memory"]


@benchmark()
def why_tail(bench):
    _record_failure(bench, "small", f"head -c {MIB} {bench.text}; echo; echo {_CAUSE}")
    _record_failure(bench, "large", f"cat {f'{bench.text} ' * 10}; echo {_CAUSE}")
    large, small = bench.medians(20, ["jobtape", "why", "large"], ["jobtape", "why", "small"])
    yield ratio_row("`why` on 10 GiB, the cause in the last MiB", large, "that of 1 MiB", small, 2)


@benchmark()
def why_deep(bench):
    _record_failure(
        bench, "deep", f"cat {f'{bench.text} ' * 9}; echo {_CAUSE}; cat {bench.text}; echo '{_CONSEQUENCE}'"
    )
    ours, peer = bench.medians(3, ["jobtape", "why", "deep"], [*_SEARCH, "deep"])
    yield ratio_row("`why` on 10 GiB, the cause 1 GiB from the end", ours, "`grep`", peer, 3)


@benchmark()
def why_many(bench):
    _record_many(bench, tasks=10_000, one_fails_in=10)
    assert [len(finding.tasks) for finding in jobtape.why("many")] == [1000]
    for kind in ("loose", "packed"):
        if kind == "packed":
            bench.time("jobtape gc")
        os.sync()
        ours, peer = bench.medians(5, ["jobtape", "why", "many"], [*_SEARCH, "many"])
        yield ratio_row(f"`why` on 10,000 tasks, 1,000 failed, {kind}", ours, "`grep`", peer, 3)


@benchmark("time")
def why_memory(bench):
    """The cause comes first, after more than a head's worth of text, so that all of the line is read."""
    (bench.work / "wide.py").write_text(f"print('.' * {MIB}); print({_CAUSE!r}); print('x1 ' * 66_666_667)")
    _record_failure(bench, "wide", f"{sys.executable} wide.py | tee wide.log")
    for kind, target in (("tape", "wide"), ("file", "wide.log")):
        bench.time(["time", "-f", "%M", "-o", "peak", "jobtape", "why", target])
        peak_mib = int((bench.work / "peak").read_text()) / 1024
        yield row(f"`why` with a 200 MB line, in a {kind}", f"{peak_mib:.0f} MiB", "≤ 200 MiB", peak_mib <= 200)


def _record_failure(bench, job, script):
    """A time counts only if the cause is found."""
    _run_failing(job, "main", script)
    assert jobtape.why(job)[0].cause == "gpu-out-of-memory"
    os.sync()


def _run_failing(job, task, script):
    command = ["jobtape", "run", "-q", "--job", job, "--task", task, "--", "sh", "-c", f"{script}; exit 1"]
    subprocess.run(command, stderr=subprocess.DEVNULL)


def _record_many(bench, tasks, one_fails_in):
    """Records a success and a failure of 200 lines, and copies their tapes: that many real runs would take long."""
    (bench.work / "lines").write_bytes(b"".join(log_text(MIB).splitlines(keepends=True)[:200]))
    _run_failing("many", "0", f"cat lines; echo {_CAUSE} >&2")
    bench.time("jobtape run -q --job many --task 1 -- cat lines")
    models = [
        {str(path.relative_to(tape)): path.read_bytes() for path in tape.rglob("*") if path.is_file()}
        for tape in sorted(unpack(bench.store).glob("jobs/*/tasks/*/*"), key=lambda tape: tape.name)
    ]
    for number in range(2, tasks):
        files = models[number % one_fails_in > 0]
        start = replace(records.decode(files[keys.START], records.Start), task=str(number), id=names.new_id(now_us()))
        for name, data in (files | {keys.START: records.encode(start)}).items():
            path = bench.store / (keys.tape(start.job, start.task, start.id) + name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
