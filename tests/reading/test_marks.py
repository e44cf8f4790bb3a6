"""Marks, `--ready` and `stop --ok`."""

import os
from pathlib import Path

import pytest
from stores import kill_all
from support import JOBTAPE, numbered_lines, sh, wait_for
from tapes import Taping, record

from jobtape._format.records import Heartbeat
from jobtape._spool.folder import Spool


def tell(run, line):
    """Has a `cat` print a line, and waits until it has."""
    run.stdin.write(line)
    run.stdin.flush()
    assert run.stdout.readline() == line


@pytest.mark.slow
def test_marks_cut_every_task_and_watched_file_at_the_same_moment(jt):
    runs = [jt.start("run", "--job", "j", "--task", task, "--", "cat") for task in "ab"]
    jt.start("watch", "--job", "j", "log").stderr.readline()
    for phase in ("one", "two", "three"):
        for run in runs:
            tell(run, f"{phase}\n".encode())
        with open("log", "a") as log:
            print(phase, file=log)
        jt("mark", "j", f"after {phase}")
    cut = ("logs", "j", "--since", "after one", "--until", "after two")
    assert jt(*cut).stdout == b"[a] two\n[b] two\n[log] two\n"
    jt("stop", "j", "--ok")
    assert jt(*cut).stdout == b"[a] two\n[b] two\n[log] two\n"
    assert jt("logs", "j/a", "--since", "after two").stdout == b"three\n"
    assert [mark["name"] for mark in jt.json("show", "j")["marks"]] == ["after one", "after two", "after three"]


def test_until_waits_for_another_host_to_ship_past_the_mark(jt):
    elsewhere = os.environ | {"SLURMD_NODENAME": "n2"}
    run = jt.start("run", "--job", "j", "--ship-every", "1s", "--", "cat", env=elsewhere)
    tell(run, b"before\n")
    jt("mark", "j", "m")
    tell(run, b"after\n")
    assert jt("logs", "j", "--until", "m").stdout == b"before\n"
    assert jt("logs", "j", "-f", "--until", "m").stdout == b"before\n"
    assert run.poll() is None


def test_a_mark_reaches_every_task_of_a_worker_at_once(jt):
    script = "echo started; sleep 100"
    jt.start("map", "--job", "j", "-j", 2, "--ship-every", "1h", "--", *sh(script), ":::", "a", "b")
    wait_for(lambda: jt("logs", "j", status=None).stdout.count(b"started") == 2)
    jt("mark", "j", "m")
    wait_for(lambda: len(list(jt.store.rglob("*.zst"))) == 2)


@pytest.mark.parametrize("name", ["taken", "ready", "10m", "90", "12:30", "2026-01-01", "99:99", "", "a\nb"])
def test_a_repeated_or_time_like_name_is_refused(jt, name):
    record()
    jt("mark", "j", "taken")
    assert "mark" in jt.error("mark", "j", name)


def test_an_unknown_mark_gets_near_matches(jt):
    record()
    jt("mark", "j", "warmup")
    assert "did you mean 'warmup'" in jt.error("logs", "j", "--since", "warmpu")
    assert "no mark 'ready'" in jt.error("logs", "j", "--until", "ready")
    assert "no such job" in jt.error("mark", "k", "warmup")


@pytest.mark.parametrize("zone", ["UTC", "XXX-9", "XXX+3:30"])
def test_a_time_copied_from_logs_selects_from_its_line(jt, monkeypatch, zone):
    monkeypatch.setenv("TZ", zone)
    midnight_us = 1_700_006_400_000_000  # The job is long past, and its day changes in UTC.
    taping = Taping(start={"time_us": midnight_us - 3_000_000})
    for line, after_s in ((b"a\n", -2.5), (b"b\n", -1.5), (b"c\n", 0.5)):
        taping.write(line, time_us=midnight_us + int(after_s * 1e6))
    taping.finish(time_us=midnight_us + 1_000_000)
    stamp = jt("logs", "j", "-t").stdout.splitlines()[1].split()[0].decode()
    for copied in (stamp, stamp[11:], stamp[11:-1], stamp[11:19]):
        assert jt("logs", "j", "--since", copied).stdout == b"b\nc\n"
    assert jt("logs", "j", "--until", "00:00:00").stdout == b"a\nb\n"
    assert jt("grep", ".", "j", "--since", stamp[11:19]).stdout == b"b\nc\n"
    assert b"when the job was not running" in jt("logs", "j", "--since", "01:30:00").stderr
    if zone != "UTC":
        assert "could be UTC" in jt.error("logs", "j", "--since", stamp[:19])
        assert "could be UTC" in jt.error("grep", ".", "--since", stamp[11:19])


def test_a_time_copied_from_an_old_watched_file_is_placed_on_its_day(jt):
    Path("old.log").write_text("a\n")
    os.utime("old.log", (1e9, 1e9))
    jt("watch", "--once", "--job", "j", "old.log")
    result = jt("logs", "j", "--since", jt("logs", "j", "-t").stdout[11:19])
    assert (result.stdout, result.stderr) == (b"a\n", b"")


def test_a_job_can_mark_itself(jt):
    script = f'echo one; {JOBTAPE} mark "$JOBTAPE_REF" half; echo two'
    jt("run", "--job", "j", "--", *sh(script))
    assert jt("logs", "j", "--since", "half").stdout == b"two\n"


@pytest.mark.slow
def test_ready_is_the_end_of_the_first_matching_line_even_within_one_write(jt, both_platforms):
    script = r"echo loading >&2; read x; printf '%1015s\n\033[32mUp\033[0m on 80\r\nserving\nUp on 81\n'; read x"
    run = jt.start("run", "--job", "j", "--ready", r"^Up on \d+$", "--segment-size", "1K", "--", *sh(script))
    wait_for(lambda: run.stderr.readline() == b"loading\n")
    jt("wait", "j", "--ready", "--timeout", "0.1s", status=124)
    run.stdin.write(b"\n")
    run.stdin.flush()
    jt("wait", "j", "--ready")
    assert jt("logs", "j", "--until", "ready", "--plain").stdout == b"loading\n" + b" " * 1015 + b"\nUp on 80\n"
    assert jt("logs", "j", "--since", "ready").stdout == b"serving\nUp on 81\n"
    jt("stop", "j", "--ok")
    assert run.wait() == 0 and jt.attempt("j")["state"] == "succeeded"


def test_ready_can_come_from_a_watched_file_and_be_seen_from_another_host(jt):
    command = ("run", "--job", "j", "--ready", "up", "--watch", "*.log", "--ship-every", "1h")
    jt.start(*command, "--", *sh("echo up >server.log; read x"), env=os.environ | {"SLURMD_NODENAME": "n2"})
    jt("wait", "j", "--ready", "--timeout", "20s")
    assert jt("logs", "j", "--until", "ready").stdout == b"up\n"


@pytest.mark.parametrize("ready", ["echo READY", "echo READY >a.log"])
def test_ready_comes_after_what_watched_files_held_by_then(jt, both_platforms, ready):
    script = f"read x; echo old >>old.log; seq 500000 >z.log; {ready}; read x; echo late >>old.log"
    open("old.log", "x").close()
    run = jt.start("run", "-q", "--job", "j", "--ready", "READY", "--watch", "*.log", "--", *sh(script))
    wait_for(lambda: jt("logs", "j", "--stream", "file:old.log", status=None).returncode == 0)
    run.stdin.write(b"\n")
    run.stdin.flush()
    jt("wait", "j", "--ready")
    assert run.communicate(b"\n") and run.returncode == 0
    assert jt("logs", "j", "--until", "ready", "--stream", "file:old.log").stdout == b"old\n"
    assert jt("logs", "j", "--until", "ready", "--stream", "file:z.log").stdout == numbered_lines(500_000)
    assert jt("logs", "j", "--since", "ready").stdout == b"late\n"


def test_ready_is_kept_when_the_job_ends_at_once_with_its_line_in_a_watched_file(jt):
    jt("run", "--job", "j", "--ready", "up", "--watch", "*.log", "--", *sh(r"printf 'up\nafter\n' >a.log"))
    assert jt("logs", "j", "--until", "ready").stdout == b"up\n"


class TestWhenAWatchedFileHoldsYesterdaysLine:
    OLD = b"starting\nup\n"
    WATCHING = ("--job", "j", "--ready", "up", "--watch", "db.log*")

    @pytest.fixture(autouse=True)
    def yesterday(self, jt):
        Path("db.log").write_bytes(self.OLD)
        os.utime("db.log", (1e9, 1e9))

    def run(self, jt, script, after_first_look):
        run = jt.start("run", *self.WATCHING, "--", *sh("read x; " * after_first_look + script))
        if after_first_look:
            self.wait_for_lines(jt, self.OLD)
        run.communicate(b"\n")
        return jt.attempt("j")["ready_time"]

    def wait_for_lines(self, jt, lines):
        wait_for(lambda: jt("logs", "j", "--stream", "file:db.log", status=None).stdout == lines)

    @pytest.mark.parametrize("after_first_look", [False, True])
    @pytest.mark.parametrize(
        "script", ["true", "touch db.log", "echo no >>db.log", "echo no >db.log", "mv db.log db.log.1; echo no >db.log"]
    )
    def test_it_does_not_count(self, jt, script, after_first_look):
        assert not self.run(jt, script, after_first_look)

    @pytest.mark.parametrize("after_first_look", [False, True])
    @pytest.mark.parametrize(
        "script",
        [
            "echo up >>db.log",
            "echo up >db.log",
            "echo up, and longer than before >db.log",
            r"printf 'starting\nup\n' >db.log",
            r"printf 'starting\nup\n' 1<>db.log",
            r"rm db.log; printf 'starting\nup\n' >db.log",
            r"mv db.log old; printf 'starting\nup\nserving\n' >db.log",
        ],
    )
    def test_todays_counts(self, jt, script, after_first_look):
        assert self.run(jt, script, after_first_look)

    @pytest.mark.parametrize("after_first_look", [False, True])
    @pytest.mark.parametrize(
        ("script", "counts"),
        [
            ("cp db.log db.log.1; : >db.log", False),
            ("cp db.log db.log.bak", False),
            ("echo no >>db.log; cp db.log db.log.1; : >db.log", False),
            ("cp db.log db.log.1; echo up >>db.log.1", True),
            ("cp db.log db.log.1; : >db.log; echo up >db.log", True),
        ],
    )
    def test_a_copy_counts_only_for_what_is_added(self, jt, script, counts, after_first_look):
        assert bool(self.run(jt, script, after_first_look)) == counts

    @pytest.mark.parametrize(
        ("other", "script", "counts"),
        [
            ("db.log.1", "cp db.log.1 db.log.2; cp db.log db.log.1; : >db.log", False),
            ("a.log", "cp a.log previous.log", False),
            ("run1.log", r"printf 'starting\nup\n' >run2.log", True),
            ("a.log", r"printf 'starting\nup\n' >a.log", True),
        ],
    )
    def test_a_copy_is_told_from_the_same_output_by_its_name(self, jt, other, script, counts):
        Path(other).write_bytes(self.OLD)
        os.utime(other, (1e9, 1e9))
        jt("run", *self.WATCHING, "--watch", "*.log", "--", *sh(script))
        assert bool(jt.attempt("j")["ready_time"]) == counts

    def test_a_copy_that_is_under_way_does_not_count(self, jt):
        Path("db.log").write_bytes(self.OLD * 1000)
        run = jt.start("run", *self.WATCHING, "--", *sh("(head -c 8192; read x <&3; cat) 3<&0 <db.log >db.log.1"))
        wait_for(lambda: jt("logs", "j", "--stream", "file:db.log.1", status=None).stdout)
        run.communicate(b"\n")
        assert not jt.attempt("j")["ready_time"]

    def test_it_is_recorded_and_the_next_recorder_does_not_count_it(self, jt, both_platforms):
        script = "read x; echo loading >>db.log; read x; echo up >>db.log; echo serving >>db.log"
        run = jt.start("run", *self.WATCHING, "--ship-every", "1h", "--", *sh(script))
        self.wait_for_lines(jt, self.OLD)
        jt.recorder(run.pid).kill()
        run.stdin.write(b"\n")
        run.stdin.flush()
        self.wait_for_lines(jt, self.OLD + b"loading\n")
        run.communicate(b"\n")
        assert jt("logs", "j", "--until", "ready").stdout == self.OLD + b"loading\nup\n"

    def test_an_earlier_tasks_line_does_not_count_either(self, jt):
        jt("map", *self.WATCHING, "-j", "1", "--", *sh("echo {} >>db.log"), ":::", "up", "no")
        assert [bool(jt.attempt(f"j/{task}")["ready_time"]) for task in "12"] == [True, False]

    def test_watch_counts_it_since_the_writer_may_be_up_already(self, jt):
        jt("watch", "--once", "--job", "j", "--ready", "up", "db.log")
        assert jt.attempt("j")["ready_time"]


class TestWhileReadyWaitsForAWatcherThatHasNoRoom:
    @pytest.fixture(autouse=True)
    def matched(self, jt):
        """The store is blocked, so the watcher takes a.log, which matches, and then sticks in big.log."""
        os.makedirs("store")
        os.makedirs("new")
        Path("store/jobs").touch()
        Path("new/a.log").write_bytes(b"up\nserving\n")
        Path("new/big.log").write_bytes(numbered_lines(1_000_000))
        command = ("run", "--job", "j", "--ready", "up", "--watch", "logs/*.log", "--spool-size", "1M")
        self.run = jt.start(*command, "--", *sh("mv new logs; cat"))
        (self.folder,) = wait_for(Spool(str(jt.spool)).folders)
        wait_for(lambda: self.folder.segment_starts("file:logs/big.log"))

    def cursors(self):
        return wait_for(lambda: self.folder.read(Heartbeat).ready).cursors

    @pytest.mark.slow
    def test_it_gives_up_and_later_output_is_no_start_up(self):
        tell(self.run, b"a line that may be in the pipe at the match\n")
        tell(self.run, b"request\n")
        cursors = self.cursors()
        assert cursors["file:logs/a.log"] == 3 and cursors["file:logs/big.log"] < 1 << 20
        assert cursors["stdout"] <= len(b"a line that may be in the pipe at the match\n")

    @pytest.mark.slow
    def test_the_next_recorder_has_the_match(self, jt):
        jt.recorder(self.run.pid).kill()
        assert self.cursors()["file:logs/a.log"] == 3

    def test_ship_has_the_match(self, jt):
        kill_all(jt.processes())
        os.remove("store/jobs")
        jt("ship")
        assert jt("logs", "j", "--until", "ready", "--stream", "file:logs/a.log").stdout == b"up\n"


def test_nobody_waits_for_a_task_without_a_pattern_to_be_ready(jt):
    tell(jt.start("run", "--job", "j", "--task", "server", "--ready", "up", "--", "cat"), b"up\n")
    tell(jt.start("run", "--job", "j", "--task", "client", "--", "cat"), b"hello\n")
    for flags in ([], ["-f"]):
        lines = jt("logs", "j", "--until", "ready", *flags).stdout.splitlines()
        assert sorted(lines) == [b"[client] hello", b"[server] up"]
        assert "no mark 'ready'" in jt.error("logs", "j/client", "--until", "ready", *flags)
    assert b"j/client@1 was started without --ready" in jt("wait", "j", "--ready", status=1).stderr


@pytest.mark.parametrize("host", [{}, {"SLURMD_NODENAME": "n2"}], ids=["here", "elsewhere"])
def test_a_follower_prints_start_up_as_it_comes_and_nothing_past_ready(jt, host):
    command = ("run", "--job", "j", "--ready", "up", "--watch", "*.log", "--ship-every", "1s")
    run = jt.start(*command, "--", "cat", env=os.environ | host)
    tell(run, b"loading\n")
    follower = jt.start("logs", "j", "-f", "--until", "ready")
    assert follower.stdout.readline() == b"loading\n"
    run.stdin.write(b"up\nserving\n")
    run.stdin.flush()
    assert (follower.stdout.read(), follower.wait()) == (b"up\n", 0)


def test_wait_ready_fails_as_soon_as_one_task_ends_unready(jt):
    slow = Taping("j", "slow", ready="up")
    jt("run", "--job", "j", "--task", "quits", "--ready", "up", "--", "echo", "down")
    assert b"j/quits@1 ended before it was ready" in jt("wait", "j", "--ready", "--count", 3, status=1).stderr
    slow.finish()


@pytest.mark.slow
def test_start_up_output_survives_keep_even_past_the_usual_head(jt):
    startup = numbered_lines(2_500_000) + b"READY\n"
    script = "seq 2500000; echo READY; head -c 50M /dev/zero"
    jt("run", "-q", "--job", "j", "--keep", "48M", "--ready", "READY", "--", *sh(script))
    assert len(startup) > 16 << 20
    assert jt("logs", "j", "--until", "ready").stdout == startup
    assert jt.attempt("j")["streams"]["stdout"]["gaps"][0]["start"] == len(startup)


def test_a_bad_ready_pattern_is_named(jt):
    assert "--ready: '(' is not a regular expression" in jt.error("run", "--ready", "(", "--", "true")
