"""Promises 2, 8 and 9 at every point where the power could fail. SIGKILL alone cannot reveal a missing fsync."""

import contextlib
import os
import shutil

import pytest
from power import Trace
from stores import unpack
from support import needs_linux, numbered_lines
from tapes import Taping, record, short_run

import jobtape
from jobtape._base.settings import Location
from jobtape._format import keys
from jobtape._format.batches import Round
from jobtape._jobs import upkeep
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.gc import Collector
from jobtape._jobs.ledger import Ledger
from jobtape._recorder.salvage import salvage
from jobtape._spool.folder import Spool
from jobtape._store.backends import folder
from jobtape._store.backends.connect import backend_for, create_if_absent
from jobtape._store.packing import ZipAppender
from jobtape._store.stream import StreamReader

pytestmark = needs_linux


@pytest.fixture
def crashes(jt, monkeypatch):
    """Runs a workload, and then puts the store in each state that a power cut could have left."""
    create_if_absent(backend_for(Location(str(jt.store))), str(jt.store))

    def each(workload, facts=tuple):
        trace = Trace(jt.store, facts)
        monkeypatch.setattr(folder, "os", trace)
        workload(trace.mark)
        trace.mark()
        monkeypatch.setattr(folder, "os", os)
        monkeypatch.setattr(os, "fsync", lambda _: None)  # Recovery is not under test here, and is quicker so.
        states = list(trace.crashes())
        assert len(states) > 3
        for files, found in states:
            trace.restore(files)
            yield found

    return each


def held(tape):
    """What can be read, by cursor."""
    chunks, cursor = {}, 0
    while (chunk := tape.read("stdout", cursor)).cursor > cursor:
        chunks[chunk.cursor - len(chunk.data)], cursor = chunk.data, chunk.cursor
    return chunks


def outputs():
    jobs = [jobtape.Store().job(name) for name in ("j", "other") if has_job(name)]
    return {(job.name, task.name): held(task.attempts()[0]) for job in jobs for task in job.tasks()}


def has_job(name):
    with contextlib.suppress(jobtape.NotFound):
        return jobtape.Store().job(name)


def collect(jt):
    list(Collector(Catalog(Location(str(jt.store))), None, False).collect(None, None))


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "rounds", "lines"), [("all", 10, 3), (9000, 4, 1500)], ids=["merging", "trimming"])
def test_recording_loses_nothing_that_was_shipped_and_invents_nothing(jt, crashes, keep, rounds, lines):
    written, promised = numbered_lines(rounds * lines), {"bytes": None, "end": False}

    def workload(mark):
        taping, step = Taping(keep=keep, segment_size=4096), -(-len(written) // rounds)
        for cursor in range(0, len(written), step):
            taping.write(written[cursor : cursor + step]).ship()
            promised["bytes"] = min(cursor + step, len(written))
            mark()
        taping.finish()
        promised["end"] = True

    def facts():
        spooled = tuple((path, path.read_bytes()) for path in jt.spool.glob("*/*") if path.suffix != ".new")
        return promised["bytes"], promised["end"], spooled

    def check(promised_bytes):
        tape = jobtape.Store().tape("j")
        chunks = held(tape)
        assert all(data == written[cursor : cursor + len(data)] for cursor, data in chunks.items())
        assert max((cursor + len(data) for cursor, data in chunks.items()), default=0) >= promised_bytes
        gaps = StreamReader(Catalog(Location(str(jt.store))).job("j").tapes[0], "stdout").known_gaps()
        assert {gap.reason for gap in gaps} <= ({"keep"} if keep != "all" else set())
        assert sum(map(len, chunks.values())) + sum(gap.end - gap.start for gap in gaps) >= promised_bytes
        return tape

    for promised_bytes, has_ended, spooled in crashes(workload, facts):
        shutil.rmtree(jt.spool, ignore_errors=True)
        if promised_bytes is not None or has_job("j"):
            assert check(promised_bytes or 0).complete or not has_ended
        for path, data in spooled:  # It was the store that lost its power, and the node that lost its processes.
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(data.replace(b'"pid":%d' % os.getpid(), b'"pid":0') if path.suffix == ".json" else data)
        for _ in range(2 if spooled else 0):
            assert not any(one.problem for one in salvage(Spool(str(jt.spool))))
            assert check(promised_bytes or 0).complete and not os.listdir(jt.spool)


@pytest.mark.slow
def test_packing_loses_no_tape(jt, crashes):
    record("j", "a", b"first\n")
    collect(jt)
    record("j", "b", b"second\n")
    record("j", "c", b"third\n")
    unpack(jt.store)
    record("j", "d", b"fourth\n")
    before = outputs()
    for _ in crashes(lambda _: collect(jt)):
        assert outputs() == before
        collect(jt)
        assert outputs() == before and len(list(jt.store.glob("jobs/**/*.*"))) == 1


def test_a_short_run_with_its_joining_and_folding_loses_no_tape_and_no_entry(jt, crashes, monkeypatch):
    monkeypatch.setattr(upkeep, "_FEWEST_PACKS", 2)
    monkeypatch.setattr(upkeep, "_FEWEST_ENTRIES", 2)
    record("other", "a")
    collect(jt)
    record("j", "a", b"first\n")
    before, seen = outputs(), set()
    for _ in crashes(lambda _: short_run("j", "b", b"second\n", tidies=True)):
        found = outputs()
        assert before.items() <= found.items()
        state = jobtape.Store().tape("j/b").state if ("j", "b") in found else None
        assert state != "succeeded" or found["j", "b"] == {0: b"second\n"}
        index = Catalog(Location(str(jt.store))).index
        assert len(set(index.of(index.user_keys()[0]).newest_first())) >= len(before) + (state == "succeeded")
        seen.add(state)
    assert "succeeded" in seen and len(list(jt.store.glob("jobs/j-*/*.zip"))) == 1


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_removal_touches_nothing_else_and_can_be_finished(jt, crashes, is_packed):
    for job, task in (("j", "a"), ("j", "b"), ("other", "a")):
        record(job, task, f"{job} {task}\n".encode())
    collect(jt) if is_packed else unpack(jt.store)
    kept = {name: output for name, output in outputs().items() if name[0] == "other"}
    for _ in crashes(lambda _: jobtape.Store().delete("j")):
        if has_job("j"):
            jobtape.Store().delete("j")
        collect(jt)
        assert outputs() == kept and [job.name for job in jobtape.Store().jobs()] == ["other"]
        assert not list(jt.store.glob("jobs/j-*"))


def test_a_ledger_keeps_every_entry_that_was_recorded(jt, crashes):
    backend, recorded = backend_for(Location(str(jt.store))), []

    def workload(mark):
        pages = ZipAppender(backend, lambda _items, _size: keys.ledger_page("j", os.urandom(4).hex()))
        for task in range(4):
            pages.push([Round(1, ((task, task + 1),))])
            recorded.append(task)
            mark()

    for count in crashes(workload, lambda: len(recorded)):
        ledger = Ledger(backend, "j")
        assert all(ledger.schedule.round_of(task) == 1 for task in range(count)) and not ledger.is_damaged
