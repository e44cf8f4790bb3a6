"""What a job leaves running goes on, is heard, and is recorded. It is ended only by `stop` or a limit."""

import json
import os
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
from support import JOBTAPE, is_running, needs_linux, numbered_lines, sh, wait_for

import jobtape

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
WAYS = {
    "run": ("run", "--task", "1"),
    "run-on": ("run", "--task", "1", "--on", "local"),
    "map": ("map", "--array", "1"),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def run(jt, way, script, *options, status=0):
    with open("out", "wb") as out, open("err", "wb") as err:
        jt(*way, "--job", "j", *options, "--", *sh(script), stdout=out, stderr=err, status=status, timeout=30)
    return jobtape.Store().tape("j/1")


def pid_in(path):
    return int(wait_for(lambda: Path(path).exists() and Path(path).read_text()))


@pytest.mark.slow
@each_way
def test_all_ends_with_the_command_and_late_output_still_arrives(jt, way, both_platforms):
    tape = run(jt, way, f"({UNTIL_GO}; seq 100000; echo late >&2) & echo early")
    assert (tape.state, tape.exit_code, tape.complete) == ("succeeded", 0, False)
    jt("wait", "j", timeout=30)
    followed = jt("logs", "j", "-f", timeout=30)
    assert followed.stdout == b"early\n" and b"outlived the job" in followed.stderr
    assert [job["state"] for job in jt.json("ls")] == ["succeeded"]
    jt("ship", timeout=20)
    Path("go").touch()
    wait_for(lambda: not jt.processes())
    logs = jt("logs", "j", "--stream", "stdout")
    assert (logs.stdout, logs.stderr) == (b"early\n" + numbered_lines(100_000), b"")
    assert tape.complete and tape.read("stderr").data == b"late\n" and not os.listdir(jt.spool)
    assert Path("out").read_bytes() == (b"" if way[0] == "map" else logs.stdout)


def test_a_child_can_write_to_a_pty_after_the_end(jt):
    tape = run(jt, WAYS["run"], f"({UNTIL_GO}; echo late) & exit 3", "--pty", status=3)
    Path("go").touch()
    wait_for(lambda: tape.complete)
    wait_for(lambda: Path("out").read_bytes() == b"late\n")
    assert (tape.state, tape.read().data) == ("failed", b"late\n")


def test_a_stream_that_no_child_holds_ends_with_the_command(jt):
    result = jt("run", "--", *sh(f"({UNTIL_GO}) >/dev/null & echo done"), stderr=subprocess.DEVNULL, timeout=30)
    assert result.stdout == b"done\n"


def test_one_that_never_stops_printing_does_not_hold_run(jt):
    tape = run(jt, WAYS["run"], "while echo more; do :; done & echo $! >pid", "-q")
    assert is_running(pid_in("pid")) and tape.state == "succeeded"
    jt("logs", "j", "-f", stdout=subprocess.DEVNULL, timeout=30)


@needs_linux
def test_late_output_survives_a_kill_of_the_recorder(jt):
    tape = run(jt, WAYS["run"], f"({UNTIL_GO}; echo late) &")
    (recorder,) = jt.processes(lambda process: process.name() == "jobtape-rec")
    recorder.kill()
    Path("go").touch()
    wait_for(lambda: not jt.processes())
    assert (tape.state, tape.read().data, Path("out").read_bytes()) == ("succeeded", b"late\n", b"late\n")


def test_the_outcome_stands_when_a_scheduler_then_kills_everything(jt):
    tape = run(jt, WAYS["run"], f"({UNTIL_GO}) & echo early; exit 3", status=3)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in jt.processes(lambda process: process.name().startswith("jobtape")):
            process.send_signal(number)
    wait_for(lambda: not jt.processes(lambda process: process.name().startswith("jobtape")))
    assert (tape.state, tape.exit_code) == ("failed", 3)
    jt("export", "j", "-o", "j.zip")
    (end,) = (name for name in zipfile.ZipFile("j.zip").namelist() if name.endswith("end.json"))
    assert json.loads(zipfile.ZipFile("j.zip").read(end))["outcome"]["exit_code"] == 3
    jt("ship")
    assert (tape.complete, tape.exit_code, tape.read().data) == (True, 3, b"early\n")
    assert [(gap.start, gap.reason) for gap in tape.read().gaps] == [(6, "left-behind")]


def test_late_output_does_not_bring_back_a_job_that_was_removed(jt):
    run(jt, WAYS["run"], f"({UNTIL_GO}; echo late) &")
    jt("rm", "j")
    Path("go").touch()
    wait_for(lambda: not jt.processes())
    assert Path("out").read_bytes() == b"late\n" and not list(jt.store.glob("jobs/**/*.*")) and not os.listdir(jt.spool)


@needs_linux
@each_way
@pytest.mark.parametrize("output", ["", ">/dev/null 2>&1"], ids=["holding-the-pipes", "detached"])
def test_a_limit_ends_even_an_orphan_with_no_environment(jt, way, output):
    run(jt, way, f"( env -i setsid sleep 99 {output} & echo $! >pid ); sleep 99", "--time", "0.5s", status=None)
    assert not is_running(pid_in("pid"))


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize("at_once", ["1", "2"])
def test_one_tasks_limit_spares_what_another_left(jt, at_once):
    script = "( env -i setsid sleep 99 >/dev/null 2>&1 & echo $! >pid{} ); [ {} = 1 ] || sleep 99"
    try:
        jt("map", "-j", at_once, "--time", "1s", "--array", "1-2", "--shell", "--", script, status=1)
        assert is_running(pid_in("pid1"))
    finally:
        for pid in filter(is_running, map(pid_in, ("pid1", "pid2"))):
            os.kill(pid, signal.SIGKILL)


@needs_linux
def test_and_what_that_starts_later(jt):
    later = (
        "(until [ -e b ]; do sleep 0.02; done; env -i setsid -f sh -c 'echo $$ >pid; exec sleep 99') >/dev/null 2>&1"
    )
    script = f"if [ {{}} = a ]; then {later} & else touch b; sleep 99; fi"
    jt("map", "-j", "1", "--time", "1s", "--shell", "--", script, ":::", "a", "b", status=1)
    assert is_running(pid_in("pid"))
    os.kill(pid_in("pid"), signal.SIGKILL)


def test_the_commands_last_bytes_do_not_wait_for_its_children(jt, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "4f9a8b7c6d5e")
    assert run(jt, WAYS["run"], f"({UNTIL_GO}) & printf 1234").read().data == b"1234"


def test_daemons_never_use_up_a_workers_descriptors(jt):
    script = f"({UNTIL_GO}; echo late; touch done{{}}) &"
    line = f"ulimit -n 200; exec {JOBTAPE} map --job j -j 2 --array 1-12 --shell -- '{script}'"
    subprocess.run(sh(line), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=60)
    Path("go").touch()
    wait_for(lambda: not jt.processes())
    assert len(list(Path().glob("done*"))) == 12
    for task in jobtape.Store().job("j").tasks():
        chunk = task.attempts()[0].read()
        assert chunk.data == b"late\n" or [gap.reason for gap in chunk.gaps] == ["left-behind"]
