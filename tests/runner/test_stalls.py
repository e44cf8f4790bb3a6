"""--stall, --kill-stalled and `stacks`, from the command line to `why`."""

import gc
import os
import signal
import subprocess
import time
import weakref
from types import SimpleNamespace

import pytest
from hanging import marked_line, python_job, ranks_job
from support import needs_linux, needs_root, python, wait_for

import jobtape
from jobtape._base.settings import StallPolicy
from jobtape._format import keys
from jobtape._format.records import Stop, encode
from jobtape._jobs.catalog import open_catalog
from jobtape._runner import stall_watch
from jobtape._system.loop import Loop

pytestmark = needs_linux
slow = pytest.mark.slow

DEADLOCK = "lock = threading.Lock(); lock.acquire(); lock.acquire()"


def start_ranks(jt, command, *options, size=3, started=(0, 1, 2)):
    """Starts each rank under a jobtape of its own, as `srun jobtape run` does."""
    ranks = []
    for rank in started:
        variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "JOBTAPE_SHIP_EVERY": "0.3s"}
        ranks.append(jt.start("run", "--job", "j", *options, "--", *command, env=os.environ | variables))
    for rank in ranks:
        rank.stdout.readline()
    return ranks


def findings(ref="j"):
    time.sleep(0.3)
    return jobtape.why(ref)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stall", "soon"], "--stall: "),
        (["--stall", "0"], "--stall: must be more than zero"),
        (["--stall", "off", "--kill-stalled"], "--kill-stalled needs a --stall that is not off"),
    ],
)
def test_a_wrong_option_is_refused(jt, options, message):
    assert message in jt.error("run", *options, "--", "true", status=None)


@slow
def test_a_hang_across_tapes_is_found_live_and_outranks_what_ended_it(jt):
    start_ranks(jt, ranks_job(DEADLOCK), "--stall", "0.3s")
    (finding,) = wait_for(findings, 60)
    host = os.uname().nodename
    assert (
        finding.summary
        == f"rank 1 on {host} waits in load_batch ({marked_line()}); the other 2 wait for it in all_reduce"
    )
    assert (finding.cause, finding.tasks) == ("hang", ["main.r1"])
    odd, rest = jt.json("stacks", "j")["groups"]
    assert (odd["tasks"], odd["frames"][0]["function"], rest["ranks"]) == (["main.r1"], "load_batch", [0, 2])
    assert all(task["quiet_s"] > 0.3 for task in jt.json("ls", "j"))
    assert not list(jt.store.glob("jobs/*/marks/*.asked.look"))
    jt("stop", "j")
    assert [(one.summary, one.tasks) for one in findings()] == [(finding.summary, finding.tasks)]
    assert b"> load_batch (" in jt("stacks", "j").stdout


@slow
def test_every_rank_is_ended_for_a_firm_hang(jt):
    ranks = start_ranks(jt, ranks_job(DEADLOCK), "--stall", "0.3s", "--kill-stalled", size=2, started=(0, 1))
    assert [rank.wait(90) for rank in ranks] == [124, 124]
    assert jt.attempt("j/main.r0")["reason"] == "hang" and [one.tasks for one in findings()] == [["main.r1"]]


@slow
def test_no_rank_is_ended_while_one_on_another_tape_may_wake(jt):
    ranks = start_ranks(jt, ranks_job("time.sleep(600)"), "--stall", "0.3s", "--kill-stalled", size=2, started=(0, 1))
    wait_for(lambda: b"rank 1 on" in jt("why", "j").stderr, 60)
    assert b"sleeps in load_batch" in jt("why", "j").stderr
    assert findings() == [] and [rank.poll() for rank in ranks] == [None, None]


@slow
def test_a_task_that_hangs_is_ended_and_tried_again(jt):
    command = python_job(f"if not os.path.exists('tried'):\n    os.mkdir('tried'); {DEADLOCK}  # HERE")
    jt("map", "--job", "j", "--stall", "0.3s", "--kill-stalled", "--retries", "1", "--", *command, ":::", "1")
    (finding,) = findings()
    assert (finding.cause, finding.recovered) == ("hang", True) and marked_line() in finding.summary


@slow
def test_a_job_is_looked_at_before_its_limit(jt):
    codes = {
        "hang": DEADLOCK,
        "time-limit": "time.sleep(600)",
        "exception": f"t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join(); {DEADLOCK}",
    }
    jobs = [
        jt.start("run", "--job", cause, "--time", "9s", "--", *python(f"import threading, time; {code}"))
        for cause, code in codes.items()
    ]
    assert [job.wait(60) for job in jobs] == [124] * 3
    for cause in codes:
        (finding,) = findings(cause)
        assert finding.cause == cause and any("with no output" in one.text for one in finding.evidence)


@needs_root
def test_a_look_brings_no_oom_kill(jt, small_cgroup):
    def enter():
        (small_cgroup / "cgroup.procs").write_text("0")

    greedy = python("import time; [(time.sleep(0.005), b'x' * 2**20) for _ in range(200)]")
    code = f"from jobtape._runner.looking import tools; tools.output_of({greedy})\n"
    code += "held = b'x' * (70 << 20); print(flush=True); input()"
    run = jt.start("run", "--job", "j", "--", *python_job(code), preexec_fn=enter)
    assert [run.stdout.readline() for _ in range(2)] == [b"go\n", b"\n"]
    result = jt("stacks", "j", status=None)
    run.communicate(b"\n")
    assert (run.returncode, jt.attempt("j")["oom_kills"]) == (0, 0)
    assert b"too near its memory limit" in result.stdout + result.stderr


def test_the_look_before_a_limit_does_not_keep_an_ended_attempt_in_memory(monkeypatch):
    monkeypatch.setattr(stall_watch, "_LONGEST_TIMER_S", 0.01, raising=False)
    loop, ended = Loop(), []
    plan = SimpleNamespace(stall=StallPolicy(600), time_limit_s=3600)
    recording = SimpleNamespace(start=SimpleNamespace(placement=None))
    watch = weakref.ref(stall_watch.StallWatch(loop, plan, recording, time.monotonic(), lambda: ended, None, None))
    del recording
    loop.call_later(0.02, lambda: ended.append(True))
    loop.call_later(0.1, lambda: ended.append(True))
    loop.run_until(lambda: len(ended) == 2)
    gc.collect()
    assert watch() is None


def test_stacks_refuses_a_job_that_was_never_looked_at(jt):
    jobtape.run(["true"], job="j")
    assert "was never looked at" in jt.error("stacks", "j")


@slow
def test_a_capture_that_hangs_is_ended(jt):
    code = f"import jobtape\nwith jobtape.capture(job='j', stall=0.3, kill_stalled=True):\n    {DEADLOCK}  # HERE"
    assert subprocess.run(python_job(code), timeout=60).returncode == -signal.SIGTERM
    (finding,) = wait_for(findings)
    assert marked_line() in finding.summary and "--kill-stalled ended it" in finding.evidence[-1].text


@slow
def test_a_rank_that_fails_before_it_hears_of_the_kill_has_hung_too(jt):
    command = python_job("sys.stdin.read(); sys.exit(1)")
    options = "--job", "j", "--stall", "0.2s", "--kill-stalled"
    rank = jt.start("run", *options, "--", *command, stdin=subprocess.PIPE)
    wait_for(lambda: b"to read from a pipe" in jt("stacks", "j", status=None).stdout)
    catalog = open_catalog(None, None)
    (tape,) = catalog.job("j").tapes
    catalog.backend.put(keys.stop("j", tape.start.id), [encode(Stop("me", 5, hang="rank 1 waits"))])
    rank.stdin.close()
    assert rank.wait(60) == 124 and jt.attempt("j")["reason"] == "hang"
