import re
import signal
import subprocess

import psutil
import pytest
from stores import unpack
from support import JOBTAPE, numbered_lines, python, sh
from tapes import Taping, record

import jobtape


def test_streams_are_interleaved_or_picked(jt):
    Taping().write(b"one\n").write(b"two\n", "stderr").write(b"three\n").finish()
    assert jt("logs", "j").stdout == b"one\ntwo\nthree\n"
    assert jt("logs", "j", "--stream", "stderr").stdout == b"two\n"
    assert jt("logs", "j", "-n", 2).stdout == b"two\nthree\n"
    assert jt("logs", "j", "--stream", "stdout", "--cursor", 5).stdout == b"hree\n"
    assert "--stream" in jt.error("logs", "j", "--cursor", 5)
    assert "did you mean 'stdout'" in jt.error("logs", "j", "--stream", "stdot")


def test_lines_get_their_task_as_a_prefix_when_there_are_several(jt):
    for task in ("t10", "t9", "other"):
        record("j", task, f"{task} a\n{task} unfinished".encode())
    assert jt("logs", "j/t*").stdout == b"[t9] t9 a\n[t9] t9 unfinished\n[t10] t10 a\n[t10] t10 unfinished\n"
    assert jt("logs", "j/t9").stdout == b"t9 a\nt9 unfinished"
    assert jt("logs", "j", "-n", 1).stdout.count(b"\n") == 3


def test_each_line_gets_the_time_at_which_it_began(jt):
    Taping().write(b"a\nb", time_us=1_000_000).write(b"c\nd\n", time_us=2_500_000).finish()
    assert jt("logs", "j", "-t").stdout.decode().splitlines() == [
        "1970-01-01T00:00:01.000000Z a",
        "1970-01-01T00:00:01.000000Z bc",
        "1970-01-01T00:00:02.500000Z d",
    ]
    assert jt("logs", "j", "--since", "1970-01-01T00:00:02Z").stdout == b"d\n"
    assert jt("logs", "j", "--until", "1970-01-01T00:00:02Z").stdout == b"a\nbc\n"
    assert b"no output" in jt("logs", "j", "--since", "1h").stderr


def test_plain_shows_the_last_state_of_a_progress_bar_and_raw_shows_all(jt):
    raw = b"".join(b"\r\x1b[32m%d%%\x1b[0m" % n for n in range(101)) + b"\nbad \xff\nend"
    record(output=raw)
    assert jt("logs", "j", "--plain").stdout.decode() == "100%\nbad \ufffd\nend"
    assert jt("logs", "j").stdout == raw


@pytest.mark.slow
def test_no_attempt_hides_another(jt):
    jt("run", "--job", "j", "--", *sh("echo A; exit 3"), status=3)
    jt("run", "--job", "j", "--", "echo", "B")
    newest = jt("logs", "j")
    assert newest.stdout == b"B\n" and b"j/main@1 failed" in newest.stderr
    assert jt("logs", "j/main@1").stdout == jt("logs", f"j/main@{jt.attempt('j@1')['id']}").stdout == b"A\n"


@pytest.mark.slow
def test_keep_holds_the_head_and_the_newest_and_declares_the_rest(jt):
    written, keep = numbered_lines(1_000_000), 200 * 1024
    jt("run", "-q", "--job", "j", "--keep", "200K", "--segment-size", "64K", "--", "seq", 1_000_000)
    result = jt("logs", "j")
    assert result.stdout == written[: keep // 2] + written[-keep // 2 :]
    assert re.search(rb"gap of 6.4 MiB .*--keep", result.stderr)
    gap = {"start": keep // 2, "end": len(written) - keep // 2, "reason": "keep"}
    assert jt.attempt("j")["streams"]["stdout"] == {"size": len(written), "gaps": [gap]}
    spans = [map(int, piece.stem.split("-")) for piece in unpack(jt.store).rglob("*.zst")]
    assert sum(end - start for start, end in spans) <= keep * 1.25


def test_keep_spares_16_mib_of_head_when_it_can(jt):
    jt("run", "-q", "--job", "j", "--keep", "40M", "--", "head", "-c", "50M", "/dev/zero")
    assert jt.attempt("j")["streams"]["stdout"]["gaps"] == [{"start": 16 << 20, "end": 26 << 20, "reason": "keep"}]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-n", "2"], ["-t"], ["--plain"]])
def test_a_huge_line_is_read_in_flat_memory(jt, flags):
    size = 200 << 20
    jt("run", "-q", "--job", "j", "--", *sh(f"echo first >&2; head -c {size} /dev/zero | tr '\\0' x"))
    logs, printed, peak = jt.start("logs", "j", *flags), 0, 0
    while printed < size - (4 << 20):
        printed += len(logs.stdout.read(1 << 20))
        peak = max(peak, psutil.Process(logs.pid).memory_info().rss)
    assert printed + len(logs.stdout.read()) >= size + 6
    assert peak < 80 << 20


def test_a_closed_pipe_ends_logs_quietly(jt):
    record(output=numbered_lines(500_000))
    result = subprocess.run(["bash", "-c", f"{JOBTAPE} logs j | head -1; exit $PIPESTATUS"], capture_output=True)
    assert (result.stdout, result.stderr, result.returncode) == (b"1\n", b"", 128 + signal.SIGPIPE)


def test_a_tape_that_may_lack_its_end_says_so(jt):
    Taping().write(b"so far\n").die()
    result = jt("logs", "j", "-f")
    assert result.stdout == b"so far\n" and b"was lost" in result.stderr
    assert (jt.attempt("j")["state"], jt.attempt("j")["complete"]) == ("lost", False)


def test_a_damaged_start_record_hides_no_output(jt):
    record()
    next(unpack(jt.store).rglob("start.json")).write_text("{")
    assert jt("logs", "j").stdout == b"output\n"


def test_reading_from_python(jt):
    tape = jobtape.run(python("import sys; print('a\\nb\\nc'); sys.exit(4)"), job="j", task="t", quiet=True)
    store = jobtape.Store()
    assert [job.name for job in store.jobs()] == ["j"]
    ((attempt,),) = [task.attempts() for task in store.job("j").tasks()]
    assert attempt.id == tape.id == store.tape("j/t@1").id == store.tape(tape.ref).id
    assert (attempt.state, attempt.exit_code, attempt.complete) == ("failed", 4, True)
    assert attempt.read("stdout", cursor=2, max_bytes=2) == jobtape.Chunk(b"b\n", 4, 0, False)
    assert attempt.read("stderr") == jobtape.Chunk(b"", 0, 0, True)
    assert attempt.tail("stdout", lines=2) == b"b\nc\n"
    for wrong in (lambda: attempt.read(cursor=-1), lambda: attempt.tail("nope"), lambda: store.tape("j/t@2")):
        with pytest.raises(jobtape.Error):
            wrong()
    store.delete("j")
    assert store.jobs() == []


@pytest.mark.parametrize("count", [0, 2, 4, 5, 6, 100])
def test_the_last_lines_of_two_streams_however_many_are_asked_for(jt, count):
    taping, lines = Taping(), [b"a\n", b"b\n", b"c\n", b"d\n", b"e\n"]
    taping.write(b"a\nb\n").write(b"c\nd\n", "stderr").write(b"e\n").finish()
    assert jt("logs", "j", "-n", count).stdout == b"".join(lines[max(0, 5 - count) :])
