import os
import signal
import subprocess

import pytest
from support import JOBTAPE, needs_linux, needs_root, numbered_lines, python, sh, wait_for

import jobtape


class Watching:
    """A `jobtape watch` of the file `log`."""

    def __init__(self, jt, *flags):
        self.jt = jt
        self.process = jt.start("watch", "--job", "j", "log", *flags)
        wait_for(lambda: b"watching" in self.process.stderr.readline())
        self.tape = jobtape.Store().tape("j")

    def held(self):
        return self.tape.tail("file:log", 1 << 30) if "file:log" in self.tape.streams else b""

    def reaches(self, data):
        wait_for(lambda: self.held() == data)

    def while_blind(self, action):
        while_blind(self.jt.recorder(self.process.pid), action)

    def end(self):
        """What the tape holds, and its gaps."""
        self.process.terminate()
        assert self.process.wait() == 0
        return self.held(), gaps_of(self.jt)


def while_blind(recorder, action):
    """Does something between two of the recorder's looks."""
    supervisor = recorder.parent()
    supervisor.suspend()  # Or it would replace a recorder that is silent for long.
    recorder.suspend()
    wait_for(lambda: all(_is_stopped(recorder.pid, thread.id) for thread in recorder.threads()))
    action()
    recorder.resume()
    supervisor.resume()


def gaps_of(jt, store="store"):
    (task,) = jt.json("show", "j", "--store", store)["tasks"]
    return [tuple(gap.values()) for gap in task["attempts"][-1]["streams"]["file:log"]["gaps"]]


def _is_stopped(pid, thread):
    with open(f"/proc/{pid}/task/{thread}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "T"


def append(data, path="log"):
    with open(path, "ab") as file:
        file.write(data)


def shell(script):
    return lambda: subprocess.run(sh(script), check=True)


def test_run_records_files_that_match_including_later_ones_and_their_last_bytes(jt, both_platforms):
    append(b"already\n", "old.log")
    script = (
        "mkdir -p a/b; echo deep >a/b/new.log; mkfifo pipe.log; mkdir dir.log; echo other >x.txt; printf end >>old.log"
    )
    jt("run", "--job", "j", "--watch", "**/*.log", "--", *sh(script))
    assert set(jt.attempt("j")["streams"]) == {"stdout", "stderr", "file:old.log", "file:a/b/new.log"}
    assert jt("logs", "j", "--stream", "file:old.log").stdout == b"already\nend"
    assert jt("logs", "j", "--stream", "file:a/b/new.log").stdout == b"deep\n"


def test_a_pattern_that_covers_the_store_and_the_spool_does_not_feed_on_them(jt):
    jt("run", "--job", "j", "--watch", "**", "--", *sh("echo x; echo y >file"))
    assert set(jt.attempt("j")["streams"]) == {"stdout", "stderr", "file:file"}


def test_watched_files_are_shipped_when_the_job_is_terminated(jt):
    run = jt.start(
        "run", "--job", "j", "--watch", "ckpt-*", "--", *sh("trap 'echo saved >ckpt-1; exit 1' TERM; echo; read x")
    )
    run.stdout.readline()
    run.send_signal(signal.SIGTERM)
    assert run.wait() == 1
    assert jt("logs", "j", "--stream", "file:ckpt-1").stdout == b"saved\n"


@pytest.mark.slow
def test_a_mark_waits_for_a_slow_watcher_so_that_earlier_lines_lie_before_it(jt, both_platforms):
    watching, marks = Watching(jt), []

    def write_and_mark():
        append(b"before\n")
        marks.append(jt.start("mark", "j", "m"))
        assert b"waiting for watched files" in marks[0].stderr.readline()

    watching.while_blind(write_and_mark)
    assert (marks[0].wait(), marks[0].stderr.read()) == (0, b"")
    append(b"after\n")
    watching.end()
    assert [jt("logs", "j", side, "m").stdout for side in ("--until", "--since")] == [b"before\n", b"after\n"]


@pytest.mark.slow
def test_a_mark_cuts_a_polled_file_exactly_even_when_another_task_makes_it(jt, monkeypatch):
    monkeypatch.setenv("JOBTAPE_PORTABLE", "1")
    watching = Watching(jt)
    script = f'for n in 1 2 3 4; do echo $n >>log; {JOBTAPE} mark "$JOBTAPE_REF" m$n; done; echo 5 >>log'
    jt("run", "--job", "j", "--", *sh(script))
    watching.process.terminate()
    watching.process.wait()
    for n in range(1, 5):
        assert jt("logs", "j/log", "--until", f"m{n}").stdout == numbered_lines(n)


@pytest.fixture
def rare_looks(tmp_path, monkeypatch):
    """Watchers that look only when they are asked to, as those of a vast tree all but do."""
    (tmp_path / "sitecustomize.py").write_text("from jobtape._recorder import watcher\nwatcher._POLL_S = 3600")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("JOBTAPE_PORTABLE", "1")


CAPTURE = "import jobtape, sys\nwith jobtape.capture(job='j', watch='*.log'): sys.stdin.read()"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [[JOBTAPE, "run", "--job", "j", "--watch", "*.log", "--", "cat"], python(CAPTURE)],
    ids=["run", "capture"],
)
def test_a_mark_or_a_reader_has_an_idle_watcher_look(jt, rare_looks, command):
    append(b"first\n", "first.log")
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        wait_for(lambda: jt("logs", "j", status=None).stdout == b"first\n")
        append(b"marked\n", "a.log")
        assert b"is behind" not in jt("mark", "j", "m").stderr
        assert jt("logs", "j", "--until", "m", "--stream", "file:a.log").stdout == b"marked\n"
        for name, *flags in (["read"], ["followed", "-f"]):
            append(f"{name}\n".encode(), f"{name}.log")
            assert name.encode() in jt("logs", "j", "--until", "0s", *flags).stdout


@pytest.mark.slow
def test_a_mark_gives_up_on_a_stuck_watcher_and_until_goes_on_waiting_for_it(jt):
    watching, readers = Watching(jt), []

    def write_mark_and_read():
        append(b"before\n")
        assert b"j/log@1 is behind on its watched files" in jt("mark", "j", "m").stderr
        readers.append(jt.start("logs", "j", "--until", "m"))
        assert b"waiting for shipping to pass --until" in readers[0].stderr.readline()

    watching.while_blind(write_mark_and_read)
    assert readers[0].stdout.read() == b"before\n"


def test_once_records_each_file_as_a_task_even_one_larger_than_the_spool(jt):
    append(numbered_lines(200_000), "big [1].out")
    append(b"", "empty.out")
    jt("watch", "--job", "j", "--once", "--spool-size", "256K", "big [1].out", "empty.out")
    assert [(task["task"], task["state"]) for task in jt.json("ls", "last")] == [
        ("big [1].out", "succeeded"),
        ("empty.out", "succeeded"),
    ]
    assert jt("logs", "j/big [1].out").stdout == numbered_lines(200_000)


def test_what_cannot_be_watched_is_refused(jt):
    assert "No such file" in jt.error("watch", "--once", "missing")
    assert "not a regular file" in jt.error("watch", ".")


def test_a_renamed_file_is_read_to_its_end_even_if_its_writer_lingers(jt, both_platforms):
    watching = Watching(jt)
    append(b"one\n")
    watching.reaches(b"one\n")
    watching.while_blind(shell("echo two >>log; mv log log.1; echo one >log"))
    watching.reaches(b"one\ntwo\none\n")
    append(b"late\n", "log.1")
    assert watching.end() == (b"one\ntwo\none\nlate\n", [])


def test_files_that_were_rotated_away_unseen_are_found_beside_it(jt, both_platforms):
    append(b"ancient\n", "log.9")
    os.utime("log.9", (1, 1))
    append(b"1\n")
    watching = Watching(jt)
    watching.reaches(b"1\n")
    rotate = "for n in 3 2 1; do mv log.$n log.$((n + 1)) 2>/dev/null; done; mv log log.1"
    watching.while_blind(shell(f"for line in 2 3 4; do {rotate}; echo $line >log; done"))
    assert watching.end() == (numbered_lines(4), [])


@needs_linux
def test_no_silent_loss_a_file_that_came_and_went_unseen_is_a_gap(jt):
    append(b"1\n")
    watching = Watching(jt)
    watching.reaches(b"1\n")
    watching.while_blind(shell("rm log; echo 2 >log; rm log; echo 3 >log"))
    assert watching.end() == (b"1\n3\n", [(2, 2, "truncated")])


@needs_linux
@pytest.mark.parametrize(
    ("portable", "script", "expected"),
    [
        ("", "echo 1 >log; rm log", (b"", [(0, 0, "truncated")])),
        ("", "echo 1 >log; mv log log.1; gzip log.1; echo 2 >log", (b"2\n", [(0, 0, "truncated")])),
        ("1", "echo 1 >log; mv log log.1; echo 2 >log", (b"1\n2\n", [])),
    ],
)
def test_no_silent_loss_of_a_first_file_that_leaves_unseen(jt, monkeypatch, portable, script, expected):
    monkeypatch.setenv("JOBTAPE_PORTABLE", portable)
    append(b"seen\n", "other")
    run = jt.start("run", "--job", "j", "--watch", "log", "--watch", "other", "--", "cat")
    wait_for(lambda: jt("logs", "j", status=None).stdout)
    while_blind(jt.recorder(run.pid), shell(script))
    run.communicate()
    assert (jt("logs", "j", "--stream", "file:log").stdout, gaps_of(jt)) == expected


@needs_linux
def test_the_gap_for_a_missed_file_lies_after_the_last_bytes_of_the_one_before(jt):
    append(b"1\n")
    watching = Watching(jt)
    watching.reaches(b"1\n")
    watching.while_blind(shell("echo 2 >>log; rm log; echo 3 >log; rm log; echo other rank >log_1"))
    assert watching.end() == (b"1\n2\n", [(4, 4, "truncated")])


def test_a_rotated_file_that_also_matches_the_pattern_is_not_recorded_twice(jt):
    run = jt.start("run", "--job", "j", "--watch", "log*", "--", *sh("echo 1 >log; read x; mv log log.1; echo 2 >log"))
    wait_for(lambda: jt("logs", "j", status=None).stdout == b"1\n")
    run.communicate()
    assert jt("logs", "j").stdout == b"1\n2\n"


@pytest.mark.parametrize("rewritten", [b"", b"new\n", b"two\n", b"new, and longer than the old\n"])
def test_truncation_is_judged_by_content_and_is_a_gap_of_unknown_length(jt, both_platforms, rewritten):
    append(b"old\n")
    watching = Watching(jt)
    watching.reaches(b"old\n")
    watching.while_blind(lambda: (jt.folder / "log").write_bytes(rewritten))
    assert watching.end() == (b"old\n" + rewritten, [(4, 4, "truncated")])
    assert b"gap at byte 4" in jt("logs", "j").stderr


@pytest.mark.parametrize("how", ["mv new log", "dd if=new of=log conv=notrunc"])
def test_a_rewrite_of_the_same_size_that_changes_only_the_middle_is_noticed(jt, how):
    append(old := numbered_lines(30_000))
    append(new := old.replace(b"\n15000\n", b"\nWRONG\n"), "new")
    os.utime("log", (1, 1))
    watching = Watching(jt)
    watching.reaches(old)
    watching.while_blind(shell(how))
    assert watching.end()[0] == old + new


def test_what_copytruncate_took_away_unread_is_found_in_its_copy(jt):
    append(b"banner\nof an old run\n", "log.2")
    os.utime("log.2", (1, 1))
    append(b"banner\n")
    watching = Watching(jt)
    watching.reaches(b"banner\n")
    watching.while_blind(shell("echo unread >>log; cp log log.1; echo new >log"))
    assert watching.end() == (b"banner\nunread\nnew\n", [(14, 14, "truncated")])


def test_no_silent_loss_when_copytruncate_comes_before_the_first_byte_is_read(jt):
    append(b"")
    watching = Watching(jt)
    wait_for(lambda: watching.tape.streams)
    watching.while_blind(shell("echo unread >>log; cp log log.1; echo new >log"))
    assert watching.end() == (b"new\n", [(0, 0, "truncated")])


@pytest.mark.slow
def test_what_a_stalled_watch_gives_up_is_counted_once(jt):
    append(written := numbered_lines(100_000))
    jt.store.write_text("not a folder")
    watch = jt.start("watch", "--job", "j", "--spool-size", "256K", "log")
    wait_for(lambda: list(jt.spool.glob("*/*.seg")))
    watch.terminate()
    assert watch.wait() == 0
    jt("ship", "--store", "good")
    ((start, end, reason),) = gaps_of(jt, store="good")
    assert (jt("logs", "j", "--store", "good").stdout, end, reason) == (written[:start], len(written), "spool-full")


@pytest.mark.parametrize("size", [10, 50_000])
def test_the_zeros_that_copytruncate_leaves_under_a_writer_are_not_output(jt, size):
    with open("log", "wb", buffering=0) as writer:
        writer.write(b"x" * size)
        watching = Watching(jt)
        watching.reaches(b"x" * size)
        os.truncate("log", 0)
        wait_for(lambda: jt.attempt("j")["streams"]["file:log"]["gaps"])
        writer.write(b"after\n")
    assert watching.end() == (b"x" * size + b"after\n", [(size, size, "truncated")])


def test_a_longer_copy_moved_over_the_file_is_read_on_from_the_same_place(jt):
    append(b"one\n")
    watching = Watching(jt)
    watching.reaches(b"one\n")
    shell("printf 'one\\ntwo\\n' >new; mv new log")()
    assert watching.end() == (b"one\ntwo\n", [])


def test_a_new_recorder_goes_on_where_the_last_was_killed_even_across_a_rotation(jt):
    watching = Watching(jt)
    for line in range(1, 5):
        append(b"%d\n" % line)
        watching.reaches(numbered_lines(line))
        recorder = jt.recorder(watching.process.pid)
        recorder.suspend()
        if line == 3:
            os.rename("log", "log.1")
        recorder.kill()
        wait_for(lambda recorder=recorder: not recorder.is_running())
    assert watching.end() == (numbered_lines(4), [])


@pytest.mark.slow
@needs_linux
def test_trim_bounds_a_foreign_log_and_loses_nothing(jt):
    watching, written = Watching(jt, "--trim", "--ship-every", "50ms"), numbered_lines(600_000)
    for start in range(0, len(written), 1 << 20):
        append(written[start : start + (1 << 20)])
        wait_for(lambda: os.stat("log").st_blocks * 512 <= 64 << 10)
    assert os.path.getsize("log") == len(written)
    assert watching.end() == (written, [])


@needs_linux
def test_trim_once_frees_the_file_and_a_second_watch_declares_what_is_gone(jt, monkeypatch):
    monkeypatch.setenv("JOBTAPE_KEEP", "64K")  # Only the flag may limit a tape that is the only copy.
    written = numbered_lines(100_000)
    append(written)
    jt("watch", "--job", "j", "--once", "--trim", "log")
    assert os.stat("log").st_blocks * 512 <= 64 << 10
    jt("watch", "--job", "j", "--once", "--keep", "all", "log")
    ((start, end, reason),) = (gap.values() for gap in jt.attempt("j")["streams"]["file:log"]["gaps"])
    assert (start, reason) == (0, "trimmed")
    assert [jt("logs", f"j/log@{attempt}").stdout for attempt in (1, 2)] == [written, written[end:]]


@pytest.mark.slow
@needs_linux
def test_evidence_outlives_cleanup_trim_frees_nothing_that_the_store_lacks(jt):
    append(numbered_lines(100_000))
    jt.store.write_text("not a folder")
    jt("watch", "--once", "--trim", "log")
    assert (jt.folder / "log").read_bytes() == numbered_lines(100_000)


@needs_linux
def test_evidence_outlives_cleanup_trim_spares_what_the_spool_lost(jt):
    append(lost := numbered_lines(20_000))
    watching = Watching(jt, "--trim", "--ship-every", "1h")
    watching.reaches(lost)
    os.truncate(next(jt.spool.glob("*/*.seg")), 0)
    append(later := numbered_lines(100_000))
    assert watching.end() == (later, [(0, len(lost), "spool-damaged")])
    assert (jt.folder / "log").read_bytes().startswith(lost)
    assert os.stat("log").st_blocks * 512 <= len(lost) + (64 << 10)


@needs_linux
def test_a_file_that_another_watch_trims_has_not_been_truncated(jt):
    append(written := numbered_lines(20_000))
    watching = Watching(jt)
    watching.reaches(written)
    jt("watch", "--once", "--trim", "log")
    append(b"more\n")
    assert watching.end() == (written + b"more\n", [])


def test_trim_refuses_where_holes_cannot_be_punched(jt, monkeypatch):
    monkeypatch.setenv("JOBTAPE_PORTABLE", "1")
    append(b"precious\n")
    assert "cannot punch holes" in jt.error("watch", "--trim", "log")
    assert (jt.folder / "log").read_bytes() == b"precious\n"


@needs_root
@needs_linux
def test_trim_refuses_on_a_real_file_system_without_holes(jt):
    script = f"mkdir m; mount -t ramfs none m; echo precious >m/log; {JOBTAPE} watch --trim m/log; cat m/log"
    result = subprocess.run(["unshare", "--mount", *sh(script)], capture_output=True)
    assert result.stdout == b"precious\n" and b"cannot punch holes" in result.stderr
