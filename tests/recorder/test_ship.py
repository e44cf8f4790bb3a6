"""`ship`, and trouble in the spool itself."""

import contextlib
import fcntl
import os
import random
import resource
import shutil
import subprocess
import time

import pytest
from stores import Cat, check_exact, kill_all, shipped_size, store_away, wait_until_announced
from support import needs_linux, needs_root, numbered_lines, python, sh, wait_for
from tapes import Taping

import jobtape
from jobtape._base.units import now_us
from jobtape._format.names import new_id
from jobtape._runner.plan import make_plan
from jobtape._spool.folder import Journal, RecordingConfig, TapeFolder, read_journal

OFTEN = ("--ship-every", "0.05s")
SELDOM = ("--ship-every", "1h")
TEXT = numbered_lines(5000)


def killed_job(jt, *options, job="j"):
    """Leaves TEXT in the spool, in six segments, and only the start record in the store."""
    cat = Cat(jt, *SELDOM, "--segment-size", "4K", *options, job=job)
    cat.say(TEXT)
    wait_until_announced(job)
    cat.kill()
    return jt.spool / jobtape.Store().tape(job).id


def check_salvaged(jt, job="j"):
    tape = jobtape.Store().tape(job)
    assert (tape.state, tape.complete) == ("lost", True)
    assert check_exact(tape, TEXT) == ([], len(TEXT))


def gaps_of(job, written):
    gaps, size = check_exact(jobtape.Store().tape(job), written)
    assert size == len(written)
    return [(gap.start, gap.end, gap.reason) for gap in gaps]


def test_bounded_loss_every_byte_in_the_spool_is_shipped_after_a_kill(jt, both_stores):
    killed_job(jt)
    assert (jobtape.Store().tape("j").complete, shipped_size("j")) == (False, 0)
    assert jt("logs", "j").stdout == TEXT
    assert b"shipped j/main@" in jt("ship").stderr
    check_salvaged(jt)
    assert os.listdir(jt.spool) == []
    assert b"nothing to ship" in jt("ship").stderr


def test_racing_ships_send_each_tape_once_and_all_return_with_it_done(jt):
    jobs = ["a", "b", "c"]
    for job in jobs:  # All start before any dies, or a later one would ship the earlier.
        Cat(jt, *SELDOM, job=job).say(TEXT)
        wait_until_announced(job)
    kill_all(jt.processes())
    ships = [jt.start("ship") for _ in range(3)]
    wait_for(lambda: any(ship.poll() is not None for ship in ships))
    for job in jobs:
        check_salvaged(jt, job)
    said = b"".join(ship.communicate(timeout=60)[1] for ship in ships)
    assert (said.count(b"shipped "), [ship.returncode for ship in ships]) == (3, [0, 0, 0])
    assert os.listdir(jt.spool) == []


_SHIP_AND_DIE = """
import os, shutil, signal, sys
from jobtape._recorder.salvage import salvage
from jobtape._spool.folder import Spool

def ship(steps):
    def count(event, _):
        nonlocal steps
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") and (steps := steps - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        sys.addaudithook(count)
        os._exit(any([tape.problem for tape in salvage(Spool(os.path.abspath("spool")))]))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

os.fsync = lambda fd: None  # A kill leaves the page cache, so syncing would only take time.
for name in ("spool", "store"):
    shutil.copytree(name, f"{name}-at-first")
for steps in range(1, 1000):
    if ship(steps) == 0:
        break
    assert ship(-1) == 0
    for name in ("spool", "store"):
        os.renames(name, f"after/{steps}/{name}")
        shutil.copytree(f"{name}-at-first", name)
"""


@pytest.mark.slow
def test_a_kill_strands_no_one_wherever_it_falls_in_ship(jt):
    killed_job(jt)
    subprocess.run(python(_SHIP_AND_DIE), check=True)
    outcomes = list((jt.folder / "after").iterdir())
    assert len(outcomes) > 15
    for after in outcomes:
        tape = jobtape.Store(after / "store").tape("j")
        assert (tape.state, tape.complete, check_exact(tape, TEXT)) == ("lost", True, ([], len(TEXT))), after
        assert {path.suffix for path in (after / "store").glob("jobs/*/**/*") if path.is_file()} == {".zip"}, after
        assert {path.name for path in (after / "spool").glob("*/*")} <= {"lock"}


def test_a_later_run_ships_in_the_background_to_each_tapes_own_store(jt):
    killed_job(jt)
    assert jt("run", "--store", "other", "--", "echo", "later").stdout == b"later\n"
    wait_for(lambda: os.listdir(jt.spool) == [])
    check_salvaged(jt)


def test_the_background_shipper_holds_neither_the_run_nor_its_pipes_and_is_the_only_one(jt, s3):
    killed_job(jt)
    s3.freeze()
    reader, writer = os.pipe()
    for _ in range(2):
        jt("run", "--store", "other", "--", "true", pass_fds=[writer])
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    assert len(jt.processes(lambda process: "salvage" in " ".join(process.cmdline()))) == 1
    s3.restore()
    wait_for(lambda: os.listdir(jt.spool) == [])
    check_salvaged(jt)


def test_a_later_run_that_names_another_server_does_not_divert_a_tape(jt, s3, metadata):
    killed_job(jt)
    jt("run", "--store", "other", "--", "true", env=os.environ | {"AWS_ENDPOINT_URL": metadata.url})
    wait_for(lambda: metadata.requests or os.listdir(jt.spool) == [])
    assert not metadata.requests
    check_salvaged(jt)


def test_ship_remembers_the_endpoint_and_says_what_had_to_stay(jt, s3):
    folder = killed_job(jt)
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_ENDPOINT", "JOBTAPE_STORE"))}
    assert "no S3 credentials" in jt.error("ship", env=bare | {"AWS_ACCESS_KEY_ID": ""})
    assert folder.exists()
    jt("ship", env=bare)
    check_salvaged(jt)


@pytest.mark.slow
def test_only_an_explicit_store_takes_a_tape_whose_own_never_answered(jt):
    (jt.folder / "file").touch()
    cat = Cat(jt, "--store", "file/typo")
    cat.say(TEXT)
    cat.kill()
    assert jt.error("ship").endswith("name another with --store")
    assert "can only be read" in jt.error("ship", "--store", "export.zip")
    assert f"to {jt.store}".encode() in jt("ship", "--store", jt.store).stderr
    check_salvaged(jt)


def test_a_tape_stays_with_a_store_that_answered_only_after_the_job_began(jt):
    jt.store.touch()
    cat = Cat(jt, *OFTEN)
    cat.say(TEXT)
    jt.store.unlink()
    wait_until_announced()
    cat.kill()
    jt("ship", "--store", "other")
    check_salvaged(jt)
    assert not os.path.exists("other")


def test_an_empty_format_record_is_mended(jt):
    killed_job(jt)
    (jt.store / "jobtape.json").write_bytes(b"")
    jt("ship")
    check_salvaged(jt)


def test_a_late_ship_does_not_bring_back_a_removed_job(jt):
    killed_job(jt)
    jt("rm", "j")
    assert b"discarded j/main" in jt("ship").stderr
    assert os.listdir(jt.spool) == [] and not list(jt.store.glob("jobs/*"))
    jt("run", "--job", "j", "--", "echo", "anew")
    assert jt("logs", "j").stdout == b"anew\n"


@pytest.mark.parametrize("is_far", [False, True], ids=["beside it", "from another container"])
def test_a_live_tape_is_left_alone(jt, is_far):
    job = Cat(jt, *SELDOM, is_far=is_far)
    job.say(TEXT)
    assert b"nothing to ship" in jt("ship").stderr
    job.say(b"more\n")
    assert job.end() == 0
    assert (jobtape.Store().tape("j").state, gaps_of("j", job.written)) == ("succeeded", [])


def test_ship_clears_old_empty_folders_and_keeps_clear_of_one_being_made(jt):
    old, new = (jt.spool / new_id(now_us() - age_s * 10**6) for age_s in (3600, 0))
    for folder in (old, new, jt.spool / "not-a-tape"):
        folder.mkdir(parents=True)
    jt("ship")
    assert sorted(jt.spool.rglob("*")) == [new, jt.spool / "not-a-tape"]


class TestADamagedSpool:
    def test_no_silent_loss_when_segments_are_cut_or_deleted(self, jt):
        segments = sorted(killed_job(jt).glob("stdout.*.seg"))
        segments[0].unlink()
        os.truncate(segments[2], 100)
        segments[4].with_suffix(".times").write_bytes(b"\xff" * 21)
        jt("ship")
        assert gaps_of("j", TEXT) == [(0, 4096, "spool-damaged"), (8292, 12288, "spool-damaged")]

    def test_damaged_records_cost_no_output(self, jt):
        folder = killed_job(jt)
        for name in ("status.json", "end.json"):
            (folder / name).write_bytes(b'{"streams": \0\0')
        (folder / "lock").unlink()
        jt("ship")
        check_salvaged(jt)

    def test_a_tape_whose_order_is_damaged_goes_to_the_store_that_knows_it(self, jt):
        folder = killed_job(jt)
        os.truncate(folder / "order.json", 20)
        (jt.folder / "other").mkdir()
        line = jt.error("ship", "--store", "other")
        assert f"{folder} stays in the spool" in line and "--store" in line
        jt("ship")
        check_salvaged(jt)
        assert os.listdir(jt.spool) == []

    def test_a_newer_format_is_left_for_a_newer_jobtape(self, jt):
        config = killed_job(jt) / "order.json"
        config.write_text(config.read_text().replace('"format":2', '"format":99'))
        assert "upgrade jobtape" in jt.error("ship")
        assert config.exists()

    def test_harmless_when_it_is_deleted_under_a_live_job(self, jt, both_platforms):
        job = Cat(jt, *SELDOM, "--segment-size", "16K", exit_code=3)
        job.say(TEXT)
        (folder,) = jt.spool.iterdir()
        jt.spool.rename("trash")
        shutil.rmtree("trash")
        job.say(TEXT)
        assert (folder / "order.json").exists()
        assert job.end() == 3
        assert gaps_of("j", job.written) == [(0, 16384, "spool-damaged")]  # The open segment was still within reach.
        assert os.listdir(jt.spool) == []

    @pytest.mark.slow
    def test_no_silent_loss_when_it_is_deleted_and_the_store_is_away(self, jt):
        job = Cat(jt, *SELDOM, exit_code=3)
        job.say(TEXT)
        wait_until_announced()
        with store_away(jt):
            jt.spool.rename("trash")
            shutil.rmtree("trash")
            assert job.end() == 3
        jt("ship")
        assert (jobtape.Store().tape("j").exit_code, gaps_of("j", TEXT)) == (3, [(0, len(TEXT), "spool-damaged")])

    def test_exact_when_the_open_segment_is_cut(self, jt):
        job = Cat(jt, *SELDOM)
        job.say(TEXT)
        os.truncate(next(jt.spool.glob("*/stdout.*.seg")), 1000)
        job.say(TEXT)
        assert job.end() == 0
        assert gaps_of("j", job.written) == [(1000, len(TEXT), "spool-damaged")]


class TestAFullSpool:
    @pytest.mark.slow
    @needs_root
    @needs_linux
    @pytest.mark.parametrize("is_full_at_first", [False, True])
    def test_harmless_and_exact_when_its_disk_is_full(self, jt, small_disk, is_full_at_first):
        if is_full_at_first:
            small_disk.fill()
        spool, written = f"{small_disk.path}/spool", random.Random(0).randbytes(20 << 20)
        (jt.folder / "data").write_bytes(written)
        result = jt("run", "--job", "j", "--spool", spool, "--keep", "1G", "--", *sh("cat data; exit 3"), status=3)
        assert result.stdout == written
        assert (gaps_of("j", written), os.listdir(spool)) == ([], [])

    def test_harmless_and_exact_under_a_limit_on_file_size(self, jt, s3, both_platforms):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

        result = jt("run", "--job", "j", "--", "seq", 100_000, preexec_fn=limit)
        assert result.stdout == numbered_lines(100_000)
        assert gaps_of("j", result.stdout) == []

    @pytest.mark.slow
    def test_bounded_in_disk_blocks_as_well_as_bytes(self, jt):
        jt.store.touch()
        jt("run", "-q", "--spool-size", "8M", "--", "dd", "if=/dev/zero", "bs=1M", "count=6", "status=none")
        assert 6 << 20 <= sum(path.stat().st_blocks * 512 for path in jt.spool.glob("*/*")) <= 8 << 20

    def test_exact_when_the_store_keeps_up(self, jt):
        jt("run", "-q", "--job", "j", "--spool-size", "256K", *SELDOM, "--", "seq", 500_000)
        assert gaps_of("j", numbered_lines(500_000)) == []

    @pytest.mark.slow
    def test_bounded_with_the_store_down_it_keeps_the_head_and_the_newest(self, jt, s3):
        s3.refuse()
        job, sizes, waits = Cat(jt, *OFTEN, "--spool-size", "1M"), [], []
        for first in range(10**6, 2 * 10**6, 4000):
            began = time.monotonic()
            job.say(numbered_lines(4000, first))
            waits.append(time.monotonic() - began)
            with contextlib.suppress(FileNotFoundError):
                sizes.append(sum(path.stat().st_size for path in jt.spool.glob("*/*")))
        assert max(sizes) < 1.25 * (1 << 20)
        assert 2 < max(waits) < 15 and sorted(waits)[-2] < 7  # It waits once, for 8 s.
        s3.restore()
        job.say_and_await_shipping(b"the store is back\n")
        assert job.end() == 0
        ((start, end, reason),) = gaps_of("j", job.written)
        assert reason == "spool-full" and start >= 100_000 and len(job.written) - end >= 500_000
        assert b"dropped because the spool was full" in jt("logs", "j").stderr


def test_doctor_warns_of_leftovers_and_of_a_public_store_and_changes_neither(jt):
    folder = killed_job(jt)
    jt.store.chmod(0o755)
    (jt.store / "jobtape.json").chmod(0o644)
    warnings = " ".join(line for line in jt("doctor").stdout.decode().splitlines() if line.split()[1] == "warning")
    assert "1 tape that nothing is shipping" in warnings and "every user may read" in warnings
    assert folder.exists()
    with open(folder / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert b"nothing is shipping" not in jt("doctor").stdout


def test_a_journal_goes_on_after_an_entry_that_a_full_disk_cut_short(jt, small_disk):
    config = make_plan("map", [], "p", spool=f"{small_disk.path}/spool").config
    journal = Journal(config, TapeFolder(config.start.spool))
    journal.append([("first", b"1")])
    small_disk.fill()
    journal.append([("cut", bytes(9000))])
    os.unlink(f"{small_disk.path}/filler")
    journal.append([("later", bytes(9000))])
    assert [key for key, _ in read_journal(journal.folder)] == ["first", "later"]


def test_a_journal_that_began_on_a_full_disk_says_where_to_ship_it(jt, small_disk):
    config = make_plan("map", [], "p", spool=f"{small_disk.path}/spool").config
    small_disk.fill()
    journal = Journal(config, TapeFolder(config.start.spool))
    os.unlink(f"{small_disk.path}/filler")
    journal.append([("key", b"data")])
    assert journal.folder.read(RecordingConfig) == config and list(read_journal(journal.folder)) == [("key", b"data")]


@pytest.mark.slow
def test_a_tape_that_cannot_be_shipped_holds_up_no_other(jt):
    for job in ("blocked", "free"):
        Taping(job).write(b"last words\n" * 30_000).die()  # Which is too much to go straight to a pack.
    (start,) = jt.store.glob("jobs/blocked-*/tasks/*/*/start.json")
    (start.parent / "stdout").write_bytes(b"a file, where a folder must go")
    jt("ship", status=2)
    assert [jt.attempt(job)["complete"] for job in ("blocked", "free")] == [False, True]


def test_a_damaged_entry_of_a_journal_costs_no_other(jt):
    config = make_plan("map", ["test"], "test").config
    journal, names = (
        Journal(config, TapeFolder(config.start.spool)),
        [f"jobs/j/tasks/{'t' * 40}/{name}" for name in "abc"],
    )
    for name in names:
        journal.append([(name, b"data")])
    (page,) = jt.spool.rglob("*.seg")
    sound = page.read_bytes()
    for at in range(len(sound) // 3):
        page.write_bytes(sound[:at] + bytes([sound[at] ^ 0xFF]) + sound[at + 1 :])
        assert [key for key, _ in read_journal(journal.folder)] == names[1:]
