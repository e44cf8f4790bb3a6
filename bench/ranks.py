"""What ten thousand ranks of one job ask of the store."""

import collections
import multiprocessing
import os
import queue
import resource
import subprocess
import tempfile
import threading
import time
from unittest import mock

from bench.harness import MIB, benchmark, log_text, row, seconds
from jobtape._base.units import now_us
from jobtape._format.records import Outcome
from jobtape._recorder.messages import Closed
from jobtape._recorder.shipping_thread import ShippingThread
from jobtape._runner.admission import admit
from jobtape._runner.plan import make_plan
from jobtape._spool.folder import TapeFolder
from jobtape._spool.tape import SpooledTape
from jobtape._store.backends.folder import FolderBackend

RANKS = 10_000
RUN_S = 150

_PROCESSES = 8
_LINE = log_text(1000)
_WRITE_EVERY_S = 5
_KINDS = {"put": "writes", "create": "writes", "delete": "writes", "get": "reads"}
_KINDS |= dict.fromkeys(("walk", "names"), "listings")
# What S3 documents that it serves under one prefix, in a second.
_S3_WRITES, _S3_READS = 3500, 5500

_requests = []


@benchmark()
def ranks(bench):
    """Each rank has the recorder's own spool and shipping thread, on the real clock, but no process of its own.

    The store is a folder in memory that counts requests, and the interval is an object store's.
    """
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        multiprocessing.get_context("fork").Pool(_PROCESSES) as pool,
    ):
        shares = [(folder, range(first, RANKS, _PROCESSES)) for first in range(_PROCESSES)]
        requests, phases, rounds = zip(*pool.starmap(_be_ranks, shares, chunksize=1), strict=True)
        printed = subprocess.check_output(["jobtape", "logs", "--store", f"{folder}/store", "slurm-1"])
        is_whole = printed.count(b"\n") == _LINE.count(b"\n") * sum(rounds) * RANKS // _PROCESSES
        ls_s = bench.time(f"jobtape ls --store {folder}/store slurm-1")
    requests = [request for share in requests for request in share]
    begun, ending = max(phase[0] for phase in phases), min(phase[1] for phase in phases)
    steady = [(int(at - begun), kind, size) for at, kind, size in requests if begun + 15 <= at < begun + RUN_S - 15]
    assert begun + RUN_S - 15 < ending
    mean = {kind: count / (RUN_S - 30) for kind, count in collections.Counter(one[1] for one in steady).items()}
    writes, others = (
        max(collections.Counter(at for at, kind, _ in steady if (kind == "writes") is is_write).values())
        for is_write in (True, False)
    )
    measured = ", ".join(f"{mean[kind]:,.0f} {kind}" for kind in ("writes", "reads", "listings"))
    measured += f" and {sum(one[2] for one in steady) / (RUN_S - 30) / MIB:.1f} MiB"
    yield row(f"{RANKS:,} ranks writing 200 B/s each: a mean second", measured, "Every line held", is_whole)
    total = sum(mean.values())
    yield row("The same: all requests in a mean second", f"{total:,.0f}", "≤ 1,600", total <= 1600)
    target, holds = f"≤ {_S3_WRITES:,}; ≤ {_S3_READS:,}", writes <= _S3_WRITES and others <= _S3_READS
    yield row("The same: the busiest second", f"{writes:,} writes; {others:,} reads and listings", target, holds)
    yield f"The same: all of a rank's requests in {RUN_S} s", f"{len(requests) / RANKS:.0f}", "", ""
    yield "The same: `ls JOB`", seconds(ls_s), "", ""


class _CountingFolder(FolderBackend):
    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in _KINDS:
            return method

        def counted(*arguments):
            size = sum(map(len, arguments[1])) if name == "put" else 0
            _requests.append((time.monotonic(), _KINDS[name], size))
            return method(*arguments)

        return counted


def _be_ranks(folder, numbers):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    reports = queue.SimpleQueue()
    with mock.patch("jobtape._store.backends.connect.FolderBackend", _CountingFolder):
        tapes = [_tape_of_rank(folder, number) for number in numbers]
        threads = [ShippingThread(tape, reports.put) for tape in tapes]
        for shipping in threads:
            threading.Thread(target=shipping.run, daemon=True).start()
        begun, rounds = time.monotonic(), 0
        while time.monotonic() < begun + RUN_S + 15:
            for tape in tapes:
                tape.write(tape.stream("stdout"), _LINE)
            rounds += 1
            time.sleep(max(0, begun + rounds * _WRITE_EVERY_S - time.monotonic()))
        ending = time.monotonic()
        for tape, thread in zip(tapes, threads, strict=True):
            tape.finish(Outcome("succeeded", now_us(), 0))
            thread.finish()
        for _ in tapes:
            while not isinstance(report := reports.get(), Closed):
                pass
            assert report.problem is None, report
    return _requests, (begun, ending), rounds


def _tape_of_rank(folder, number):
    os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0", SLURM_PROCID=str(number))
    plan = make_plan(
        "run", ["train"], "train", store=f"{folder}/store", spool=f"{folder}/n{number // 8}", ship_every=15
    )
    config, _ = admit(plan)
    spool = TapeFolder(config.start.spool)
    spool.create(config)
    return SpooledTape(config, spool)
