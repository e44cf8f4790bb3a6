"""What ten thousand ranks of one job ask of the store, and what 64 take of a node."""

import collections
import contextlib
import multiprocessing
import os
import queue
import resource
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

import psutil

from bench.harness import MIB, benchmark, log_text, own_processes, row, seconds, wait_for
from jobtape._base.units import now_us
from jobtape._format import keys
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
RANKS_ON_A_NODE = 64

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
    return _load(bench, 1)


@benchmark()
def ranks_sample(bench):
    """Runs every tenth rank of `ranks`, and counts each request ten times. A busy machine can bear that."""
    return _load(bench, 10)


def _load(bench, step):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        multiprocessing.get_context("fork").Pool(_PROCESSES) as pool,
    ):
        shares = [(folder, range(first * step, RANKS, _PROCESSES * step)) for first in range(_PROCESSES)]
        requests, phases, rounds = zip(*pool.starmap(_be_ranks, shares, chunksize=1), strict=True)
        printed = subprocess.check_output(["jobtape", "logs", "--store", f"{folder}/store", "slurm-1"])
        is_whole = printed.count(b"\n") == _LINE.count(b"\n") * sum(rounds) * RANKS // _PROCESSES // step
        ls_s = bench.time(f"jobtape ls --store {folder}/store slurm-1")
    requests = [request for share in requests for request in share] * step
    begun, ending = max(phase[0] for phase in phases), min(phase[1] for phase in phases)
    steady = [(int(at - begun), kind, size) for at, kind, size in requests if begun + 15 <= at < begun + RUN_S - 15]
    assert begun + RUN_S - 15 < ending
    mean = {kind: count / (RUN_S - 30) for kind, count in collections.Counter(one[1] for one in steady).items()}
    writes, others = (
        max(collections.Counter(at for at, kind, _ in steady if (kind == "writes") is is_write).values())
        for is_write in (True, False)
    )
    measured = ", ".join(f"{mean[kind]:,.0f} {kind}" for kind in ("writes", "reads", "listings", "checks"))
    measured += f" and {sum(one[2] for one in steady) / (RUN_S - 30) / MIB:.1f} MiB"
    yield row(f"{RANKS:,} ranks writing 200 B/s each: a mean second", measured, "Every line held", is_whole)
    for store, total in {"folder": sum(mean.values()), "bucket": sum(mean.values()) - mean["checks"]}.items():
        yield row(f"The same: all that a {store} is asked in a mean second", f"{total:,.0f}", "≤ 1,600", total <= 1600)
    target, holds = f"≤ {_S3_WRITES:,}; ≤ {_S3_READS:,}", writes <= _S3_WRITES and others <= _S3_READS
    yield row("The same: the busiest second", f"{writes:,} writes; {others:,} reads and listings", target, holds)
    yield f"The same: all of a rank's requests in {RUN_S} s", f"{len(requests) / RANKS:.0f}", "", ""
    yield f"`ls JOB`, with {RANKS // step:,} ranks", seconds(ls_s), "", ""


@benchmark()
def node_memory(bench):
    """Sums proportional set sizes, so that a page which processes share counts once."""
    command = ["jobtape", "run", "--", "sh", "-c", "echo begun; exec cat"]
    with _on_one_node(command) as pids:
        wait_for(lambda: len(list(bench.store.glob("jobs/*/tasks/*/*/stdout/*.zst"))) == RANKS_ON_A_NODE)
        processes = [process for pid in pids for process in own_processes(pid)]
        mibs = _mibs(processes)
    yield row(
        f"{RANKS_ON_A_NODE} ranks on one node",
        f"{mibs:,.0f} MiB in {len(processes)} processes",
        "≤ 600 MiB",
        mibs <= 600,
    )
    with _on_one_node([sys.executable, "-uc", "import click, msgspec, sys; print(); sys.stdin.read()"]) as pids:
        mibs = _mibs(map(psutil.Process, pids))
    yield "As many Pythons that only import click and msgspec", f"{mibs:,.0f} MiB", "", ""


@contextlib.contextmanager
def _on_one_node(command):
    """Yields the pids of a node's ranks, once each has printed a line. They end with their input."""
    with contextlib.ExitStack() as stack:
        pids = []
        for number in range(RANKS_ON_A_NODE):
            variables = os.environ | _variables_of(number)
            rank = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
            stack.enter_context(rank).stdout.readline()
            pids.append(rank.pid)
        yield pids


def _mibs(processes):
    return sum(process.memory_full_info().pss for process in processes) / MIB


def _variables_of(rank):
    return {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_PROCID": str(rank)}


class _CountingFolder(FolderBackend):
    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in _KINDS:
            return method

        def counted(*arguments):
            size = sum(map(len, arguments[1])) if name == "put" else 0
            is_check = name == "get" and arguments[0].endswith(keys.START)  # Only a folder may have been made anew.
            _requests.append((time.monotonic(), "checks" if is_check else _KINDS[name], size))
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
    os.environ.update(_variables_of(number))
    plan = make_plan(
        "run", ["train"], "train", store=f"{folder}/store", spool=f"{folder}/n{number // 8}", ship_every=15
    )
    config, _ = admit(plan)
    spool = TapeFolder(config.start.spool)
    spool.create(config)
    return SpooledTape(config, spool)
