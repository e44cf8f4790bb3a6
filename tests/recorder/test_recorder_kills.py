"""Killing the recorder loses nothing, and the job never notices."""

import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support import needs_linux, numbered_lines, python, sh, wait_for

import jobtape

pytestmark = needs_linux

RUN = ("run", "--job", "j", "--keep", "all")

# Prints numbered lines in writes of all sizes until `go` exists, and leaves their count in `count`.
WRITER = """
import os, random, time
def write_until_go():
    choose, count = random.Random(1), 0
    while not os.path.exists("go"):
        more = choose.choice([1, 1, 1, 10, 100, 2000])
        data = b"".join(b"%d\\n" % n for n in range(count + 1, count + more + 1))
        count += more
        for fd in (1, 2):
            assert os.write(fd, data) == len(data)
        time.sleep(0.001)
    with open("count", "w") as file:
        file.write(str(count))
"""

# As sitecustomize: the first recorder kills itself just before its Nth change to a folder, or message.
KILL_AT_STEP = """
import itertools, os, sys
first_pid, steps = os.getpid(), itertools.count(1)
at = int(os.environ.pop("KILL_AT_STEP", 0))
def hook(event, arguments):
    if event in ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "socket.sendmsg"):
        if os.getpid() != first_pid and next(steps) == at:
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


def recorded(stream="stdout", job="j"):
    chunks = list(jobtape.Store().tape(job).follow(stream))
    assert [gap for chunk in chunks for gap in chunk.gaps] == []
    return b"".join(chunk.data for chunk in chunks)


def kill_recorders(jt, supervisor_pid, count, seed):
    """Each is killed at a random moment, once it has passed something through."""
    choose = random.Random(seed)
    for _ in range(count):
        recorder = jt.recorder(supervisor_pid)
        size = os.path.getsize("out")
        wait_for(lambda size=size: os.path.getsize("out") > size)
        time.sleep(choose.uniform(0, 0.03))
        recorder.kill()
        wait_for(lambda recorder=recorder: not recorder.is_running())


def written():
    return numbered_lines(int(Path("count").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "seed"), [("wb", 1), ("ab", 2)], ids=["file", "append"])
def test_bounded_loss_tape_and_pass_through_are_exact_after_many_kills(jt, mode, seed):
    options = ("--segment-size", "64K", "--ship-every", "0.05s")
    with open("out", mode) as out, open("err", mode) as err:
        run = jt.start(*RUN, *options, *python(WRITER + "write_until_go()"), stdout=out, stderr=err)
    kill_recorders(jt, run.pid, 15, seed)
    Path("go").touch()
    assert run.wait(60) == 0
    expected = written()
    assert Path("out").read_bytes() == expected
    assert Path("err").read_bytes().split(b"\n", 1)[1] == expected  # After the line that tells of the new store.
    assert recorded() == expected
    assert recorded("stderr") == expected
    assert list(jt.spool.iterdir()) == []


@pytest.mark.slow
def test_bounded_loss_when_kills_come_while_the_reader_is_stuck(jt):
    run = jt.start(*RUN, "--segment-size", "64K", "seq", 1_500_000)
    passed = b""
    for _ in range(4):
        passed += run.stdout.read(1_300_000)
        recorder = jt.recorder(run.pid)
        recorder.kill()
        wait_for(lambda recorder=recorder: not recorder.is_running())
    assert passed + run.stdout.read() == numbered_lines(1_500_000)
    assert run.wait(60) == 0
    assert recorded() == numbered_lines(1_500_000)


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [1, 2, 3])
def test_bounded_loss_at_each_step_from_start_up_to_finishing(jt, tmp_path, first_step):
    Path("sitecustomize.py").write_text(KILL_AT_STEP)
    for step in range(first_step, 200, 3):
        job, variables = f"step{step}", {"PYTHONPATH": str(tmp_path), "KILL_AT_STEP": str(step)}
        result = jt("run", "--job", job, *sh("seq 1000; exit 3"), status=3, env=os.environ | variables)
        tape = jobtape.Store().tape(job)
        assert result.stdout == recorded(job=job) == numbered_lines(1000), step
        assert (tape.attempt, tape.complete, tape.exit_code) == (1, True, 3), step
        assert list(jt.spool.iterdir()) == [], step
        if not Path("killed").exists():
            break
        Path("killed").unlink()
    assert 10 < step < 190


def test_harmless_when_replacements_are_killed_as_they_load(jt):
    run = jt.start(*RUN, "cat")
    supervisor, killed = psutil.Process(run.pid), [jt.recorder(run.pid)]

    def replacement():
        with contextlib.suppress(psutil.Error):
            children = [child for child in supervisor.children() if child not in killed]
            return next((child for child in children if "_recorder.process" in " ".join(child.cmdline())), None)

    for _ in range(3):
        killed[-1].kill()
        killed.append(wait_for(replacement))
    assert run.communicate(b"still here\n", timeout=60)[0] == recorded() == b"still here\n"
    assert run.returncode == 0


@pytest.mark.parametrize("pty", ["--no-pty", "--pty"])
def test_harmless_on_the_portable_path(jt, monkeypatch, pty):
    monkeypatch.setenv("JOBTAPE_PORTABLE", "1")
    run = jt.start(*RUN, pty, "cat", bufsize=0)
    for line in (b"one\n", b"two\n"):
        run.stdin.write(line)
        assert run.stdout.readline() == line
        recorder = jt.recorder(run.pid)
        recorder.kill()
        wait_for(lambda recorder=recorder: not recorder.is_running())
    assert run.communicate(b"three\n", timeout=60)[0] == b"three\n"
    assert (run.returncode, recorded()) == (0, b"one\ntwo\nthree\n")


@pytest.mark.slow
def test_harmless_when_the_recorder_is_stopped(jt):
    run = jt.start(*RUN, *sh("echo ready; read x; seq 300000"))
    assert run.stdout.readline() == b"ready\n"
    recorder = jt.recorder(run.pid)
    recorder.suspend()
    assert run.communicate(b"\n", timeout=20)[0] == numbered_lines(300_000)
    assert (run.returncode, recorded()) == (0, b"ready\n" + numbered_lines(300_000))
    assert not recorder.is_running()


def test_replacement_still_ends_the_job_when_jobtape_is_killed(jt):
    run = jt.start(*RUN, *sh("echo ready; read x; echo $$; exec sleep 1000"), bufsize=0)
    assert run.stdout.readline() == b"ready\n"
    recorder = jt.recorder(run.pid)
    recorder.kill()
    wait_for(lambda: not recorder.is_running())
    run.stdin.write(b"\n")
    line = run.stdout.readline()
    run.kill()
    assert recorded() == b"ready\n" + line
    wait_for(lambda: not jt.processes())
    assert jobtape.Store().tape("j").signal == signal.SIGKILL


@pytest.mark.slow
def test_bounded_loss_during_a_capture(jt):
    code = WRITER + "import jobtape\nwith jobtape.capture(job='j', segment_size='64K'): write_until_go()"
    with open("out", "wb") as out:
        caller = subprocess.Popen(python(code), stdout=out, stderr=subprocess.DEVNULL)
    wait_for(lambda: os.path.getsize("out"))
    (supervisor,) = jt.processes(lambda process: process.name() == "jobtape")
    kill_recorders(jt, supervisor.pid, 8, seed=3)
    Path("go").touch()
    assert caller.wait(60) == 0
    expected = written()
    assert Path("out").read_bytes() == expected
    assert recorded() == expected
    assert recorded("stderr") == expected
