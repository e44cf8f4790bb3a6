import asyncio
import contextlib
import signal

import pytest
from support import numbered_lines, python, sh, wait_for
from tapes import Taping

import jobtape

COUNT_ON_CUE = "import sys\nprint(1)\nsys.stdin.readline()\nfor n in range(2, 30001): print(n)"


def start_job(jt, *arguments, task="main"):
    """A job that has printed its first line, and is waiting on its input."""
    run = jt.start("run", "--job", "j", "--task", task, "--echo", 2, *arguments)
    assert len(run.stdout.read(2)) == 2
    return run


def test_following_is_exact_across_rotation_and_to_the_last_byte(jt, both_platforms):
    run = start_job(jt, "--segment-size", "1K", "--ship-every", "10ms", "--", *python(COUNT_ON_CUE))
    follower = jt.start("logs", "j", "-f")
    first = follower.stdout.readline()
    run.stdin.close()
    assert first + follower.stdout.read() == numbered_lines(30000)
    assert (follower.wait(), follower.stderr.read()) == (0, b"")


def test_a_slow_follower_goes_on_from_the_store_when_the_spool_is_gone(jt):
    run = start_job(jt, "--segment-size", "1K", "--", *python(COUNT_ON_CUE))
    chunks = jobtape.Store().tape("j").follow()
    first = next(chunks)
    run.communicate()
    assert not list(jt.spool.iterdir())
    assert first.data + b"".join(chunk.data for chunk in chunks) == numbered_lines(30000)


def test_tailing_is_exact_right_after_a_rotation(jt):
    taping = Taping(segment_size=8).write(b"one\ntwo\n")
    tape = jobtape.Store().tape("j")
    for step in (lambda: None, taping.tape.stream("stdout").rotate, taping.ship):
        step()
        assert tape.tail(lines=1) == jt("logs", "j", "-n", 1).stdout == b"two\n"
    taping.write(b"t").finish()
    assert tape.tail(lines=2) == b"two\nt"


def test_a_follower_sees_a_line_before_it_ends_and_stays_while_the_job_is_quiet(jt, both_platforms):
    run = start_job(jt, "--", *sh("echo 1; read x; printf 50%%; read x; echo done"))
    follower = jt.start("logs", "j", "-f", "-n", 1)
    assert follower.stdout.readline() == b"1\n"
    run.stdin.write(b"\n")
    run.stdin.flush()
    assert follower.stdout.read(3) == b"50%"
    assert follower.poll() is None
    run.stdin.close()
    assert follower.stdout.read() == b"done\n"


def test_a_follower_ends_when_the_attempt_is_lost(jt, both_platforms):
    start_job(jt, "--", *sh("echo 1; read x"))
    doomed = jt.processes()
    follower = jt.start("logs", "j", "-f")
    assert follower.stdout.readline() == b"1\n"
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            with contextlib.suppress(Exception):
                process.send_signal(number)
    assert follower.wait() == 0 and b"was lost" in follower.stderr.read()


def test_following_goes_on_into_new_tasks_and_attempts(jt):
    first = start_job(jt, "--", *sh("echo 1; read x"))
    follower = jt.start("logs", "j", "-f")
    assert follower.stdout.readline() == b"1\n"
    jt("run", "--job", "j", "--task", "other", "--", "echo", "2")
    jt("run", "--job", "j", "--task", "other", "--", "echo", "3")
    first.stdin.close()
    assert follower.stdout.read() == b"[other] 2\n[other] 3\n"
    assert b"j/other@2 is a new attempt" in follower.stderr.read()


def test_afollow_lets_other_coroutines_run_and_ends_with_a_done_chunk(jt, both_platforms):
    run = start_job(jt, "--segment-size", "4K", "--", *python(COUNT_ON_CUE))

    async def follow():
        chunks = []
        async for chunk in jobtape.Store().tape("j").afollow("stdout", cursor=1):
            chunks.append(chunk)
            asyncio.get_running_loop().call_soon(run.stdin.close)  # Only a loop that is free gets to this.
        return chunks

    chunks = asyncio.run(follow())
    assert b"".join(chunk.data for chunk in chunks) == numbered_lines(30000)[1:]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_afollow_can_be_cancelled(jt):
    start_job(jt, "--", *sh("echo 1; read x"))

    async def follow():
        return [chunk async for chunk in jobtape.Store().tape("j").afollow()]

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(follow(), 0.2))


def test_a_tape_object_keeps_up_with_its_attempt(jt):
    run = start_job(jt, "--", *sh("echo 1; read x; exit 3"))
    tape = jobtape.Store().tape("j")
    assert (tape.state, tape.exit_code, tape.complete, tape.read().done) == ("running", None, False, False)
    run.stdin.close()
    wait_for(lambda: tape.state != "running")
    assert (tape.state, tape.exit_code, tape.complete, tape.read().done) == ("failed", 3, True, True)


def test_a_follower_can_begin_while_the_store_is_away(jt):
    taping = Taping().write(b"spooled\n")
    tape = jobtape.Store().tape("j")
    assert tape.state == "running"
    jt.store.rename("away")
    assert next(tape.follow()).data == b"spooled\n"
    taping.die()
