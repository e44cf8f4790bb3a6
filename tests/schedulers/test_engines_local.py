"""What is special to the local engine. test_engines.py has what it shares with the others."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from support import is_running, needs_linux, python, wait_for

from jobtape._format.launches import Resources
from jobtape._schedulers import engine_named
from jobtape._schedulers.interface import Rejected, Request, Ticket, Unanswered


@pytest.fixture
def engine():
    return engine_named("local")


def submit(engine, folder, script):
    return Ticket(engine.submit(Request("one", script, 1, 1, Resources(), str(folder))), "one", 1, str(folder))


def ending(engine, ticket):
    return wait_for(lambda: (report := engine.poll([ticket])[ticket.id, 0]).phase == "ended" and report)


def printed_pids(engine, ticket):
    return [int(word) for word in wait_for(lambda: engine.output(ticket, 0, 100)).split()]


def edit_roster(folder, host=None, **keeper):
    roster = json.loads((folder / "one.json").read_text())
    roster["host"] = host or roster["host"]
    roster["keepers"][0] |= keeper
    (folder / "one.json").write_text(json.dumps(roster))


def test_a_launch_outlives_its_submitter(engine, tmp_path):
    os.mkfifo("gate")
    submitter = f"""
from jobtape._schedulers import engine_named
from jobtape._schedulers.interface import Request
from jobtape._format.launches import Resources
engine_named("local").submit(Request("one", "read code <gate; exit $code", 1, 1, Resources(), {str(tmp_path)!r}))
"""
    subprocess.run(python(submitter), check=True, capture_output=True)
    ticket = Ticket(engine.find("one", str(tmp_path)), "one", 1, str(tmp_path))
    assert engine.poll([ticket])[ticket.id, 0].phase == "active"
    (tmp_path / "gate").write_text("7\n")
    assert ending(engine, ticket).exit_code == 7


def test_a_request_that_was_not_accepted_runs_nothing(engine, tmp_path, jt):
    (tmp_path / "one.1.out").mkdir()
    with pytest.raises(Rejected, match="Is a directory"):
        engine.submit(Request("one", "touch ran", 2, 2, Resources(), str(tmp_path)))
    wait_for(lambda: not jt.processes())
    assert engine.find("one", str(tmp_path)) is None
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("victim", ["script", "keeper"])
def test_the_group_dies_with_its_top_process_and_other_sessions_are_spared(engine, tmp_path, victim):
    code = """
import os, subprocess
apart = subprocess.Popen(["sleep", "300"], start_new_session=True)
os.write(1, b"%d %d %d %d" % (os.getpid(), os.getppid(), subprocess.Popen(["sleep", "300"]).pid, apart.pid))
apart.wait()
"""
    ticket = submit(engine, tmp_path, f"exec {python('')[0]} -c '{code}'")
    script, keeper, member, apart = printed_pids(engine, ticket)
    os.kill(script if victim == "script" else keeper, signal.SIGKILL)
    report = ending(engine, ticket)
    assert (report.verdict, report.signal) == ("exited", 9)
    wait_for(lambda: not is_running(member) and not is_running(script))
    assert is_running(apart)
    assert not psutil.pid_exists(keeper)


@pytest.mark.parametrize("leader", ["exec sleep 300", "sleep 300 &"])
def test_a_stranger_with_the_same_pid_is_left_alone(engine, tmp_path, leader):
    ticket = submit(engine, tmp_path, "true")
    ending(engine, ticket)
    stranger = subprocess.Popen(["sh", "-c", leader], start_new_session=True)
    if leader.endswith("&"):
        stranger.wait()
    edit_roster(tmp_path, pid=stranger.pid, born=1)
    (tmp_path / "one.0.exit").unlink()
    engine.cancel(ticket, [0])
    assert ending(engine, ticket).verdict == "exited"
    os.killpg(stranger.pid, signal.SIGUSR1)
    assert stranger.wait() == (0 if leader.endswith("&") else -signal.SIGUSR1)


def test_a_cancel_right_after_the_submission_is_not_lost(engine, tmp_path):
    for _ in range(20):
        ticket = submit(engine, tmp_path, "sleep 300")
        engine.cancel(ticket, [0])
        assert ending(engine, ticket).verdict == "cancelled"
        engine.discard(ticket)


def test_a_live_launch_cannot_be_seen_from_another_host(engine, tmp_path):
    ticket = submit(engine, tmp_path, "sleep 300")
    edit_roster(tmp_path, host="elsewhere", space="another-boot/1")
    for call in (lambda: engine.poll([ticket]), lambda: engine.cancel(ticket, [0])):
        with pytest.raises(Unanswered, match="run on elsewhere"):
            call()


@needs_linux
def test_a_reboot_is_a_node_failure(engine, tmp_path):
    ticket = submit(engine, tmp_path, "sleep 300")
    edit_roster(tmp_path, space="another-boot/1")
    assert ending(engine, ticket).verdict == "node-failure"


def test_signals_that_the_submitter_ignores_still_reach_a_launch(engine, tmp_path):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        ticket = submit(engine, tmp_path, "kill -s INT $$; echo survived")
    finally:
        signal.signal(signal.SIGINT, before)
    assert ending(engine, ticket).signal == signal.SIGINT


def test_it_loads_nothing_heavy():
    code = """
import sys, jobtape._schedulers
before = set(sys.modules)
jobtape._schedulers.engine_named("local")
print(*{"subprocess", "psutil", "shutil", "threading"} & set(sys.modules) - before)
"""
    assert subprocess.check_output(python(code)).split() == []
