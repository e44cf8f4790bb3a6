"""From the spool to the store while a job runs, and when the node or the store fails."""

import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import threading
import time

import pytest
from msgspec.structs import replace
from stores import OTHER_HOST, Cat, check_exact, shipped_size, wait_until_announced
from support import needs_linux, needs_root, numbered_lines, sh, wait_for

import jobtape
from jobtape._base.errors import StoreUnavailable
from jobtape._base.units import now_us
from jobtape._format import keys, records
from jobtape._format.keys import Span
from jobtape._format.records import CROWD_FROM_RANK, SUCCEEDED, Outcome, Placement, Stop
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.stopping import request_stop
from jobtape._reading.marks import add_mark, marks_of
from jobtape._recorder import shipping_thread
from jobtape._recorder.messages import StopAsked
from jobtape._recorder.shipping_thread import ShippingThread
from jobtape._runner.plan import make_plan
from jobtape._spool.folder import TapeFolder
from jobtape._spool.tape import SpooledTape
from jobtape._store import shipping
from jobtape._store.backends import objects
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.piece import choose_merge
from jobtape._store.shipping import Shipper

OFTEN = ("--ship-every", "0.05s")
SELDOM = ("--ship-every", "1h")


def test_a_host_that_sees_only_the_store_can_follow_wait_and_stop(jt, both_stores):
    job = Cat(jt, *OFTEN, is_far=True)
    job.say_and_await_shipping(b"first\n")
    attempt = jt.attempt("j")
    assert (attempt["state"], attempt["complete"], attempt["host"]) == ("running", False, OTHER_HOST)
    follower, waiter = jt.start("logs", "j", "-f"), jt.start("wait", "j")
    assert follower.stdout.readline() == b"first\n"
    job.say(b"second\n")
    assert follower.stdout.readline() == b"second\n"
    jt("stop", "j", "--ok")
    assert jobtape.Store().tape("j").complete
    assert follower.communicate(timeout=60) == (b"", b"")
    assert (follower.returncode, waiter.wait(60), job.end()) == (0, 0, 0)
    assert os.listdir(jt.spool) == []


def test_exact_through_rotation_and_many_pieces_on_s3(jt, s3):
    written = random.Random(0).randbytes(9 << 20)
    (jt.folder / "data").write_bytes(written)
    jt("run", "-q", "--job", "j", "--segment-size", "1M", "--", "cat", "data")
    assert sum(request.target.endswith(".zst") for request in s3.requests) > 1
    assert jt("logs", "j").stdout == written


def test_a_new_recorder_goes_on_shipping_to_s3(jt, s3):
    job = Cat(jt, *OFTEN)
    job.say_and_await_shipping(b"before\n")
    jt.recorder(job.process.pid).kill()
    job.say_and_await_shipping(b"after\n")
    assert job.end() == 0
    assert jt("logs", "j").stdout == job.written


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_warning_signal_ships_at_once_and_goes_on_doing_so(jt, number):
    job = Cat(jt, *SELDOM, script="trap '' TERM USR1; cat")
    job.say(b"before the warning\n")
    wait_until_announced()
    job.process.send_signal(number)
    wait_for(lambda: shipped_size("j") == len(job.written))
    job.say_and_await_shipping(b"last words\n")
    job.kill()
    shutil.rmtree(jt.spool)
    assert jt("logs", "j").stdout == job.written


def test_bounded_loss_when_everything_is_killed_and_the_spool_erased(jt, both_stores):
    job = Cat(jt, *OFTEN, "--segment-size", "8K")
    job.say_and_await_shipping(shipped := numbered_lines(10_000))
    job.say(numbered_lines(10_000, 10_001))
    job.kill()
    shutil.rmtree(jt.spool)
    result, attempt = jt("logs", "j"), jt.attempt("j")
    assert result.stdout.startswith(shipped) and job.written.startswith(result.stdout)
    assert b"the end of its output may be missing" in result.stderr
    assert (attempt["state"], attempt["complete"]) == ("lost", False)


class TestAStoreInTrouble:
    """The job is not held and its exit code stands. The spool is kept and named, and `ship` sends it later."""

    def check_kept(self, jt, job, cause):
        assert job.end() == 3
        (kept,) = jt.spool.iterdir()
        (line,) = (line for line in job.messages.splitlines() if f"kept in {kept}" in line)
        assert cause in line and line.endswith(f"jobtape ship --spool {jt.spool}")

    def check_shipped_later(self, jt, job):
        jt("ship")
        tape = jobtape.Store().tape("j")
        assert (tape.exit_code, tape.complete, os.listdir(jt.spool)) == (3, True, [])
        assert check_exact(tape, job.written) == ([], len(job.written))

    @pytest.mark.slow
    def test_harmless_when_down_from_the_start(self, jt, s3):
        s3.refuse()
        job = Cat(jt, *OFTEN, exit_code=3)
        job.say(numbered_lines(200_000))
        self.check_kept(jt, job, "cannot read the store")
        assert "output will wait in the spool" in job.messages
        s3.restore()
        self.check_shipped_later(jt, job)

    @pytest.mark.slow
    def test_harmless_when_frozen(self, jt, s3, server):
        job = Cat(jt, *OFTEN, exit_code=3)
        job.say_and_await_shipping(b"before\n")
        with server.frozen():
            job.say(numbered_lines(200_000))
            ended_at = time.monotonic()
            self.check_kept(jt, job, "does not answer")
            assert time.monotonic() - ended_at < 20  # 10 s is promised, and the client's own timeout is 30.
        self.check_shipped_later(jt, job)

    @pytest.mark.slow
    def test_harmless_when_a_folder_hangs_from_the_start(self, jt):
        jt.store.mkdir()
        os.mkfifo(jt.store / "jobtape.json")  # Opening it blocks, as anything does on a dead mount.
        job = Cat(jt, *OFTEN, exit_code=3)
        job.say(numbered_lines(200_000))
        self.check_kept(jt, job, "does not answer")
        (jt.store / "jobtape.json").unlink()
        self.check_shipped_later(jt, job)

    @pytest.mark.slow
    @needs_root
    @needs_linux
    @pytest.mark.parametrize(("trouble", "cause"), [("rw", "No space left"), ("ro", "Read-only file system")])
    def test_harmless_when_full_or_read_only(self, jt, small_disk, monkeypatch, trouble, cause):
        monkeypatch.setenv("JOBTAPE_STORE", f"{small_disk.path}/store")
        job = Cat(jt, *SELDOM, exit_code=3)
        job.say(b"before\n")
        wait_until_announced()
        small_disk.remount(trouble)
        job.say(random.Random(0).randbytes(2 << 20))
        self.check_kept(jt, job, cause)
        assert not any(name.endswith(".zst") for _, _, names in os.walk(small_disk.path) for name in names)
        small_disk.remount("rw,size=8M")
        self.check_shipped_later(jt, job)

    @pytest.mark.parametrize("is_made_by_another", [False, True])
    def test_a_folder_that_was_deleted_is_made_again(self, jt, is_made_by_another):
        job = Cat(jt, "--ship-every", "1h", exit_code=3)
        job.say(b"before\n")
        wait_until_announced()
        shutil.rmtree(jt.store)
        if is_made_by_another:
            jt("run", "--", "true")
        job.say(b"after\n")
        assert job.end() == 3 and os.listdir(jt.spool) == []
        assert (jt("logs", "j").stdout, jt.attempt("j")["state"]) == (job.written, "failed")

    def test_what_had_been_shipped_to_a_deleted_folder_is_a_gap(self, jt):
        job = Cat(jt, *OFTEN)
        job.say_and_await_shipping(b"before\n")
        jt.store.rename("trash")
        job.say_and_await_shipping(b"after\n")
        assert job.end() == 0
        gaps, size = check_exact(jobtape.Store().tape("j"), job.written)
        assert ([(gap.start, gap.end, gap.reason) for gap in gaps], size) == ([(0, 7, "damaged")], 13)

    def test_a_folder_that_could_not_be_made_at_first_is_made_while_the_job_runs(self, jt, monkeypatch):
        (jt.folder / "mount").touch()
        monkeypatch.setenv("JOBTAPE_STORE", str(jt.folder / "mount/store"))
        job = Cat(jt, *OFTEN)
        job.say(b"before\n")
        assert "output will wait in the spool" in job.messages
        (jt.folder / "mount").unlink()
        job.say_and_await_shipping(b"after\n")
        assert job.end() == 0

    @pytest.mark.slow
    def test_run_from_python_still_gives_a_usable_tape(self, jt, s3):
        s3.refuse()
        tape = jobtape.run(sh("echo kept; exit 3"), job="j", quiet=True)
        assert (tape.exit_code, tape.complete, tape.tail()) == (3, False, b"kept\n")
        s3.restore()
        jt("ship")
        assert (tape.exit_code, tape.complete, tape.tail()) == (3, True, b"kept\n")

    @pytest.mark.slow
    def test_such_a_tape_does_not_wait_out_a_frozen_store_for_each_answer(self, jt, s3, monkeypatch):
        s3.refuse()
        tape = jobtape.run(sh("echo kept; exit 3"), job="j", quiet=True)
        s3.restore()
        s3.freeze()
        monkeypatch.setitem(objects._DEADLINES, "timeout", "200ms")
        walks, walk = [], objects.ObjectBackend.walk
        monkeypatch.setattr(objects.ObjectBackend, "walk", lambda *arguments: walks.append(1) or walk(*arguments))
        assert (tape.state, tape.exit_code, tape.complete, tape.tail()) == ("failed", 3, False, b"kept\n")
        assert len(walks) <= 1

    @pytest.mark.slow
    def test_wait_outlasts_an_outage_that_begins_just_after_it_does(self, jt, s3):
        job = Cat(jt, *SELDOM, is_far=True)
        job.say(b"hello\n")
        wait_until_announced()
        s3.requests.clear()
        waiter = jt.start("wait", "j", "--timeout", "4s")
        wait_for(lambda: waiter.poll() or sum("tasks" in request.target for request in s3.requests) > 10)
        s3.refuse()
        assert waiter.wait(60) == 124

    def test_shipping_and_followers_outlast_an_outage(self, jt, s3):
        job = Cat(jt, *OFTEN, is_far=True)
        job.say_and_await_shipping(b"before\n")
        follower, chunks = jt.start("logs", "j", "-f"), jobtape.Store().tape("j").follow()
        assert follower.stdout.readline() == next(chunks).data == b"before\n"
        s3.refuse()
        job.say(b"during\n")
        assert b"still trying" in follower.stderr.readline()
        s3.restore()
        assert follower.stdout.readline() == next(chunks).data == b"during\n"
        assert (job.end(), follower.wait(60), list(chunks)[-1].done) == (0, 0, True)
        assert "kept" not in job.messages


def test_an_unreadable_store_a_missing_job_and_no_output_differ(jt, s3):
    jt("run", "--job", "quiet", "--", "true")
    assert b"no output" in jt("logs", "quiet").stderr
    assert "no such job" in jt.error("logs", "other")
    assert "no such bucket" in jt.error("logs", "quiet", "--store", "s3://no-such-bucket")
    assert "no such folder" in jt.error("logs", "quiet", "--store", "no-such-folder")
    s3.refuse()
    assert "cannot read the store" in jt.error("logs", "quiet")


class Counting:
    """A folder back end that counts calls, and fails one of them, before or after it has taken effect."""

    def __init__(self, root, fail_at=None, after_effect=False):
        self.calls = []
        self.piece_bytes = 0
        self._real, self._fail_at, self._after_effect = FolderBackend(str(root)), fail_at, after_effect

    def __getattr__(self, name):
        def call(*arguments):
            is_failing = len(self.calls) == self._fail_at
            self.calls.append(name)
            if name == "put" and arguments[0].endswith(".zst"):
                self.piece_bytes += sum(map(len, arguments[1]))
            result = getattr(self._real, name)(*arguments) if self._after_effect or not is_failing else None
            if is_failing:
                raise StoreUnavailable(name)
            return result

        return call


class Bench:
    """A far host's tape and shipper in this process, so that a test decides when each round happens."""

    def __init__(self, folder, fail_at=None, after_effect=False, **options):
        self.store, self.written = folder / "store", b""
        self.store.mkdir(parents=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURMD_NODENAME", OTHER_HOST)
            self.config = make_plan(
                "run", ["x"], "x", job="j", store=self.store, spool=folder / "spool", **options
            ).config
        self.folder = TapeFolder(self.config.start.spool)
        os.close(self.folder.create(self.config))
        self.backend = Counting(self.store, fail_at, after_effect)
        self.tape = None
        self.restart()

    def restart(self):
        if self.tape:
            self.tape.close()
        self.tape = SpooledTape(self.config, self.folder)
        self.shipper = Shipper(self.tape, self.backend)

    def write(self, data):
        self.tape.write(self.tape.stream("stdout"), data)
        self.written += data

    def ship(self, *writes):
        for data in writes:
            self.write(data)
            self.shipper.ship()

    def finish(self):
        self.tape.finish(Outcome(SUCCEEDED, now_us(), 0))

    def read(self):
        return jobtape.Store(self.store).tape("j")

    def pieces(self):
        return sorted(self.store.rglob("*.zst"))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # Thousands of them would only test the disk.
    made = []

    def make(**options):
        made.append(Bench(tmp_path / str(len(made)), **options))
        return made[-1]

    yield make
    for one in made:
        one.tape.close()


def slow_log(count, first=0):
    return [b"epoch %d loss=%.6f\n" % (number, 1 / (number + 1)) for number in range(first, first + count)]


def test_an_idle_attempt_writes_only_a_heartbeat_and_no_more_than_one_in_30_s(bench, monkeypatch):
    far, clock = bench(), [time.monotonic()]
    far.ship(b"hello\n")
    far.backend.calls.clear()
    monkeypatch.setattr(shipping, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    for _ in range(120):
        clock[0] += 5
        far.shipper.ship()
    heartbeats = far.backend.calls.count("put")  # Each first looks whether the folder still has the tape.
    assert far.backend.calls == ["get", "put"] * heartbeats and 10 <= heartbeats <= 20
    assert far.read().state == "running"


def test_shipping_has_not_passed_a_mark_until_the_watched_files_have(bench):
    far = bench()
    far.tape.watched_us = now_us() - 10**6
    mark_us = now_us() - 1
    far.shipper.ship(with_heartbeat=True)
    assert not far.read()._stored.is_readable_up_to(mark_us)
    far.tape.watched_us = now_us()
    far.shipper.ship()
    assert far.read()._stored.is_readable_up_to(mark_us)


def test_a_stale_heartbeat_reads_lost_until_a_late_end_record_corrects_it(jt, bench):
    far = bench()
    far.ship(b"hello\n")
    for age_s, state in ((240, "running"), (310, "lost")):
        for path in far.store.rglob("*"):
            os.utime(path, (time.time() - age_s,) * 2)
        assert (tape := far.read()).state == state
    far.finish()
    far.shipper.ship()
    assert (tape.state, tape.complete) == ("succeeded", True)


def test_a_reader_whose_clock_is_fast_judges_by_the_stores(bench, monkeypatch):
    far, real = bench(), time.time_ns
    far.ship(b"hello\n")
    monkeypatch.setattr(time, "time_ns", lambda: real() + 3600 * 10**9)
    assert now_us() > real() // 1000 + 10**9
    assert far.read().state == "running"
    assert not (far.store / "probes").exists()


def test_bounded_a_slow_log_stays_at_few_objects_and_cursors_last_through_merges(bench):
    far = bench()
    far.ship(*slow_log(1))
    followed, cursor, most = far.read(), 0, 0
    for first in range(1, 601, 20):
        far.ship(*slow_log(20, first))
        most = max(most, len(far.pieces()))
        chunk = followed.read(cursor=cursor, max_bytes=200)  # It falls behind, so its pieces are merged away.
        assert (chunk.data, chunk.skipped) == (far.written[cursor : cursor + 200], 0)
        cursor = chunk.cursor
    assert most <= 64
    assert check_exact(followed, far.written) == ([], len(far.written))


@pytest.mark.parametrize("sizes", [(80,), (5000,), (1, 80, 80, 80, 5000), (80,) * 200 + (40 << 20,)])
def test_bounded_merging_uploads_no_byte_often(sizes):
    chance, held, end, uploaded = random.Random(0), {}, 0, 0
    for _ in range(3000):
        span = Span(end, end := end + chance.choice(sizes))
        held[span] = span.size // 4
        if spans := choose_merge(held, 64 << 20, end):
            assert all(before.end == after.start for before, after in itertools.pairwise(spans)) and len(spans) > 1
            held[Span(spans[0].start, spans[-1].end)] = sum(held.pop(span) for span in spans)
            uploaded += spans[-1].end - spans[0].start
        assert len(held) <= 64 + 2 * (end >> 22)
    assert uploaded <= 3 * end


@pytest.mark.parametrize(
    "harm", [lambda path: path.write_bytes(path.read_bytes()[:-3]), os.unlink], ids=["cut", "gone"]
)
def test_a_damaged_piece_costs_only_itself_and_stops_no_merging(bench, harm):
    far = bench()
    far.ship(*slow_log(20))
    harm(far.pieces()[10])
    far.ship(*slow_log(150, 20))
    far.finish()
    far.shipper.ship()
    (gap,), size = check_exact(far.read(), far.written)
    assert (far.written[gap.start : gap.end], gap.reason, size) == (slow_log(1, 10)[0], "damaged", len(far.written))
    assert len(far.pieces()) <= 64


def eventful_rounds(far):
    """Small pieces that merge, a burst that `--keep` trims, and the end."""
    text = iter(numbered_lines(20_000))
    for size in (900, 900, 900, 900, 900, 9000, 500, 500, 30_000, 700):
        far.write(bytes(itertools.islice(text, size)))
        yield
    far.finish()
    yield


@pytest.mark.slow
@pytest.mark.parametrize("after_effect", [False, True], ids=["not done", "done unheard"])
@pytest.mark.parametrize("is_killed", [False, True], ids=["retried", "killed"])
def test_no_silent_loss_whichever_store_call_fails(bench, after_effect, is_killed):
    def run(fail_at):
        far = bench(fail_at=fail_at, after_effect=after_effect, keep="32K", segment_size="2K")
        for _ in eventful_rounds(far):
            try:
                far.shipper.ship()
            except StoreUnavailable:
                with contextlib.suppress(jobtape.NotFound):
                    assert {gap.reason for gap in check_exact(far.read(), far.written)[0]} <= {"keep"}, fail_at
                if is_killed:
                    far.restart()
        assert far.shipper.ship()
        spans = [tuple(map(int, path.stem.split("-"))) for path in far.pieces()]
        assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans)), fail_at
        assert far.read().complete and [job.name for job in jobtape.Store(far.store).jobs()] == ["j"]
        far.tape.close()
        return far.backend.calls, check_exact(far.read(), far.written)

    calls, expected = run(None)
    assert collections.Counter(calls)["delete"] > 1 and expected[0]
    for fail_at in range(len(calls)):
        assert run(fail_at)[1] == expected, fail_at


def test_a_shipping_thread_that_was_given_up_on_writes_no_more(jt, s3):
    """Its lock has been let go, so `ship` may be at work on the tape."""
    config = make_plan("run", ["x"], "x", job="j").config
    os.close((folder := TapeFolder(config.start.spool)).create(config))
    with contextlib.closing(SpooledTape(config, folder)) as tape:
        reports = []
        shipping = ShippingThread(tape, reports.append)
        threading.Thread(target=shipping.run, daemon=True).start()
        wait_for(lambda: reports)
        s3.freeze()
        s3.requests.clear()
        tape.write(tape.stream("stdout"), b"hello\n")
        tape.finish(Outcome(SUCCEEDED, now_us(), 0))
        shipping.finish()
        assert wait_for(lambda: shipping.abandon_if_silent(0.2)).problem
        s3.restore()
        wait_for(lambda: len(reports) == 2)
    assert folder.is_whole() and sum(request.is_write for request in s3.requests) <= 1  # That one was under way.


@pytest.fixture
def one_of_a_crowd(jt, monkeypatch):
    """Ships a tape of a high rank on another host. Yields its start record, its reports, and what it has asked for."""
    config = make_plan("run", ["x"], "x", job="j", ship_every="0.02s").config
    start = replace(config.start, host=OTHER_HOST, placement=Placement("slurm", "1", rank=CROWD_FROM_RANK))
    config, reports, asked = replace(config, start=start), [], []

    def noting(method):
        return lambda self, key, *rest: asked.append(key) or method(self, key, *rest)

    for name in ("get", "names"):
        monkeypatch.setattr(FolderBackend, name, noting(getattr(FolderBackend, name)))
    with (
        open((folder := TapeFolder(start.spool)).create(config)),
        contextlib.closing(SpooledTape(config, folder)) as tape,
    ):
        shipping = ShippingThread(tape, reports.append)
        (thread := threading.Thread(target=shipping.run, daemon=True)).start()
        yield start, reports, asked
        tape.finish(Outcome(SUCCEEDED, now_us(), 0))
        shipping.finish()
        thread.join()


def test_one_of_a_crowd_makes_one_request_a_round_and_still_hears_marks_and_stops(jt, one_of_a_crowd):
    start, reports, asked = one_of_a_crowd
    wait_for(lambda: asked.count(keys.marks(keys.key_of("j"))) > 5)
    assert asked.count(keys.stop("j", start.id)) == 1
    catalog = Catalog(make_plan("run", ["x"], "x").config.location)
    request_stop(catalog, catalog.job("j").tapes, 7, False)
    assert wait_for(lambda: [one.stop.grace_s for one in reports if isinstance(one, StopAsked)]) == [7]
    add_mark(catalog, catalog.job("j"), "m", print)
    (mark,) = marks_of(catalog, "j")
    wait_for(lambda: Catalog(catalog.location).job("j").tapes[0].status.shipped_us > mark.time_us)


def test_one_of_a_crowd_finds_a_stop_that_it_was_not_told_of(jt, monkeypatch, one_of_a_crowd):
    start, reports, asked = one_of_a_crowd
    monkeypatch.setattr(shipping_thread, "_UNANNOUNCED_STOP_S", 0.1)
    wait_for(lambda: keys.stop("j", start.id) in asked)
    FolderBackend(str(jt.store)).put(keys.stop("j", start.id), [records.encode(Stop("me", 7))])
    assert wait_for(lambda: [one.stop.grace_s for one in reports if isinstance(one, StopAsked)]) == [7]
