"""Signals are neither lost nor doubled, and whatever ends a job ends all of it."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import JOBTAPE, is_running, needs, needs_linux, numbered_lines, python, sh, wait_for

import jobtape

RUN = ("run", "--job", "j")
SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU")]
RARE_SIGNALS = [signal.SIGABRT, signal.SIGPROF, signal.SIGVTALRM, signal.SIGIO, max(signal.valid_signals())]
FENCE = signal.SIGALRM

# Prints each delivery. A Python handler could run once for two of them, but the wake-up pipe cannot.
COUNTER = f"""
import os, signal, sys
if sys.argv[1:]:
    os.setpgid(0, 0)
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for number in {[int(number) for number in (*SIGNALS, *RARE_SIGNALS, FENCE)]}:
    signal.signal(number, lambda *_: None)
print("ready")
while True:
    print(os.read(reader, 1)[0])
"""

# Each process that is hard to find or to end writes its pid to `pids`.
FAMILY = """
import os, signal, sys, time

def member(orphan=False, daemon=False, stubborn=False):
    reader, writer = os.pipe()
    if os.fork() == 0:
        if daemon:
            os.setsid()
            os.closerange(0, 3)
        if orphan and os.fork():
            os._exit(0)
        if stubborn:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(writer, b"%d " % os.getpid())
        time.sleep(1000)
    return os.read(reader, 100).decode()

pids = member() + member(orphan=True) + member(stubborn=True) + member(orphan=True, daemon=True, stubborn=True)
signal.signal(signal.SIGTERM, lambda *_: (os.write(2, b"last words\\n"), os._exit(9)))
with open("pids", "w") as file:
    file.write(f"{pids}{os.getpid()}")
os.write(1, b"ready\\n")
while True:
    os.write(1, bytes(4096)) if sys.argv[1:] else time.sleep(0.05)
"""


def start(jt, *arguments, **options):
    run = jt.start(*RUN, *arguments, **options)
    assert run.stdout.read(6) == b"ready\n"
    return run


def finished_tape():
    tape = jobtape.Store().tape("j")
    wait_for(lambda: tape.complete)
    return tape


def survivors():
    pids = [int(word) for word in Path("pids").read_text().split()]
    assert len(pids) == 5
    return [pid for pid in pids if is_running(pid)]


def wait_until_output_backs_up():
    tape = jobtape.Store().tape("j")
    wait_for(lambda: tape.read(cursor=80_000).data)


def to_jobtape(jt, run, number):
    run.send_signal(number)


def to_group(jt, run, number):
    os.killpg(run.pid, number)


def to_every_process(jt, run, number):
    # jobtape comes last, since a busy machine could pause this loop for longer than it waits for the others.
    for process in psutil.Process(run.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    run.send_signal(number)


def deliveries(run):
    """The job's next signal, and any that follow before a fence, which jobtape passes on in its turn."""
    seen = [int(run.stdout.readline())]
    run.send_signal(FENCE)
    while (number := int(run.stdout.readline())) != FENCE:
        seen.append(number)
    return seen


@pytest.mark.parametrize("send", [to_jobtape, to_group, to_every_process])
@pytest.mark.parametrize("group", [[], ["apart"]], ids=["job-in-group", "job-left-group"])
def test_signals_are_neither_lost_nor_doubled(jt, send, group):
    run = start(jt, *python(COUNTER), *group)
    for number in SIGNALS:
        send(jt, run, number)
        assert deliveries(run) == [number]


@pytest.mark.parametrize("send", [to_jobtape, to_every_process])
def test_so_is_any_other_signal_that_would_be_fatal(jt, send):
    run = start(jt, *python(COUNTER))
    for number in RARE_SIGNALS:
        send(jt, run, number)
        assert deliveries(run) == [number]


@pytest.mark.parametrize(("send", "number"), [(to_jobtape, signal.SIGTERM), (to_group, signal.SIGINT)])
def test_signal_that_comes_before_the_job_exists_reaches_it(jt, send, number):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))  # With stderr full, telling of the new store holds the start-up.
    os.set_blocking(writer, True)
    run = jt.start(*RUN, "sleep", 1000, stderr=writer)
    os.close(writer)
    wait_for((jt.store / "jobtape.json").exists)
    send(jt, run, number)
    with open(reader, "rb") as stderr:
        assert (b"Traceback" in stderr.read(), run.wait(30)) == (False, -number)
    assert (finished_tape().signal, list(jt.spool.iterdir())) == (number, [])


def test_ctrl_c_while_jobtape_loads_leaves_no_traceback(jt):
    Path("click.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    assert jt(*RUN, "true", env=os.environ | {"PYTHONPATH": "."}, status=-signal.SIGINT).stderr == b""


def test_mark_leaves_a_suspended_job_suspended(jt):
    run = start(jt, *sh("echo ready; echo $$; exec sleep 1000"))
    both = [psutil.Process(run.pid), psutil.Process(int(run.stdout.readline()))]
    os.killpg(run.pid, signal.SIGSTOP)
    wait_for(lambda: {one.status() for one in both} == {psutil.STATUS_STOPPED})
    jt("mark", "j", "here")
    assert {one.status() for one in both} == {psutil.STATUS_STOPPED}


class TestReaderThatIsSlowerThanTheJob:
    def start(self, jt, *options):
        run = jt.start(*RUN, *options, *sh("echo $$ >&2; exec seq 30000"))
        pid = int(next(line for line in run.stderr if line.strip().isdigit()))
        wait_for(lambda: not psutil.pid_exists(pid))
        return run

    @pytest.mark.slow
    def test_gets_everything_despite_the_time_limit_or_a_warning(self, jt):
        run = self.start(jt, "--time", "2s")
        run.send_signal(signal.SIGUSR1)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(3)
        assert (run.stdout.read(), run.wait(30)) == (numbered_lines(30000), 0)

    @pytest.mark.slow
    def test_is_given_up_on_after_term_and_that_is_no_success(self, jt):
        run = self.start(jt)
        run.terminate()
        assert (run.wait(30), b"cut short" in run.stderr.read()) == (125, True)
        assert finished_tape().read().data == numbered_lines(30000)


def test_one_signal_sent_in_different_ways_arrives_once_each_time(jt, both_platforms):
    run = start(jt, *python(COUNTER))
    for send in (to_group, to_jobtape, to_every_process, to_jobtape, to_group):
        send(jt, run, signal.SIGUSR1)
        assert deliveries(run) == [signal.SIGUSR1], send.__name__


@pytest.mark.parametrize("send", [to_jobtape, to_group, to_every_process])
def test_job_that_traps_term_has_its_say_and_its_exit_code(jt, send, both_platforms):
    code = "import os, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [15]); print('ready'); signal.sigwait([15])"
    run = start(jt, *python(f"{code}; print('saved'); os.read(0, 1); exit(3)"))
    send(jt, run, signal.SIGTERM)
    assert run.stdout.readline() == b"saved\n"
    run.communicate(timeout=30)
    tape = finished_tape()
    assert (run.returncode, tape.exit_code, tape.read().data) == (3, 3, b"ready\nsaved\n")


@pytest.mark.parametrize("send", [to_jobtape, to_group, to_every_process])
def test_jobtape_dies_of_the_signal_that_killed_the_job_once_the_tape_is_stored(jt, send):
    run = start(jt, *sh("echo ready; exec sleep 1000"))
    send(jt, run, signal.SIGTERM)
    assert run.wait(30) == -signal.SIGTERM
    attempt = jt.attempt("j")
    assert (attempt["complete"], attempt["signal"]) == (True, signal.SIGTERM)
    if send is not to_every_process:  # There the job may have ended before jobtape's turn came.
        assert [received["signal"] for received in attempt["signals"]] == [signal.SIGTERM]


@needs("timeout")
@pytest.mark.parametrize("send", [to_jobtape, to_group])
def test_signal_reaches_a_job_under_timeout(jt, send):
    job = python("import signal; signal.pthread_sigmask(0, [15]); print('ready'); signal.sigwait([15]); exit(3)")
    run = start(jt, "timeout", 1000, *job)
    send(jt, run, signal.SIGTERM)
    assert run.wait(30) in (3, 128 + signal.SIGTERM)  # The second if timeout had not yet noted its child's pid.
    assert finished_tape().exit_code == run.returncode


def test_signals_are_on_the_tape_while_the_job_still_runs(jt):
    run = start(jt, *python(COUNTER))
    for number in (signal.SIGUSR2, signal.SIGXCPU, signal.SIGUSR2):
        run.send_signal(number)
        assert int(run.stdout.readline()) == number
    wait_for(lambda: len(jt.attempt("j")["signals"]) == 3)
    assert [one["signal"] for one in jt.attempt("j")["signals"]] == [signal.SIGUSR2, signal.SIGXCPU, signal.SIGUSR2]


@pytest.mark.slow
@pytest.mark.parametrize("send", [to_jobtape, to_group])
def test_stuck_reader_does_not_hold_a_run_whose_job_was_signalled(jt, send):
    run = start(jt, *sh("echo ready; exec yes"))
    wait_until_output_backs_up()
    send(jt, run, signal.SIGTERM)
    assert run.wait(30) == -signal.SIGTERM
    assert jobtape.Store().tape("j").complete


class TestStop:
    @pytest.mark.slow
    def test_ends_the_whole_tree_and_keeps_the_last_words(self, jt, both_platforms):
        run = start(jt, *python(FAMILY))
        jt("stop", "j", "--grace", "1s")
        assert survivors() == []
        assert run.wait(30) == 9
        tape = finished_tape()
        assert (tape.state, tape.exit_code, tape.read("stderr").data) == ("cancelled", 9, b"last words\n")

    def test_spares_what_is_not_the_jobs(self, jt):
        other = jt.start("run", "--job", "other", "cat")
        start(jt, *sh("echo ready; sleep 1000"))
        jt("stop", "j")
        assert other.communicate(b"alive\n", timeout=30)[0] == b"alive\n"
        assert other.returncode == 0

    def test_grace_lets_the_job_finish_and_a_second_stop_can_cut_it_short(self, jt):
        run = start(jt, *sh("trap 'echo saving' TERM; echo ready; while :; do sleep 0.02; done"))
        patient = jt.start("stop", "j", "--grace", "1h")
        assert run.stdout.readline() == b"saving\n"
        assert (run.poll(), patient.poll()) == (None, None)
        jt("stop", "j", "--grace", "0s")
        assert (run.wait(30), patient.wait(30)) == (-signal.SIGKILL, 0)

    @needs_linux
    def test_lets_a_nested_run_finish_its_tape(self, jt):
        start(jt, JOBTAPE, "run", "--job", "inner", *sh("trap '' TERM; echo ready; exec sleep 1000"))
        jt("stop", "j", "--grace", "0s")
        inner = jobtape.Store().tape("inner")
        assert (inner.complete, inner.state, inner.read().data) == (True, "failed", b"ready\n")

    def test_ok_counts_as_success(self, jt):
        run = start(jt, *sh("echo ready; exec sleep 1000"))
        jt("stop", "j", "--ok")
        assert run.wait(30) == 0
        assert finished_tape().state == "succeeded"

    @pytest.mark.parametrize("whole_group", [False, True], ids=["job", "group"])
    def test_wakes_a_suspended_job_to_let_it_tidy_up(self, jt, whole_group):
        run = start(jt, *sh("trap 'echo tidied; exit 3' TERM; echo ready; echo $$; while :; do sleep 0.02; done"))
        job = psutil.Process(int(run.stdout.readline()))
        os.kill(-run.pid if whole_group else job.pid, signal.SIGSTOP)
        wait_for(lambda: jt.processes(lambda one: job.pid in (one.pid, one.ppid()) and one.status() == "stopped"))
        jt("stop", "j", "--grace", "1h")
        assert run.communicate(timeout=30)[0] == b"tidied\n"

    @pytest.mark.slow
    def test_keeps_the_last_words_when_the_reader_is_stuck(self, jt):
        run = start(jt, "--merge", *python(FAMILY), "flood")
        wait_until_output_backs_up()
        jt("stop", "j", "--grace", "2s")
        assert run.wait(30) == 9
        assert finished_tape().tail(lines=1).endswith(b"last words\n")


class TestTimeLimit:
    def test_exits_124_and_the_tape_says_why(self, jt, both_platforms):
        result = jt(*RUN, "--time", "0.2s", *sh("sleep 1000 & wait"), status=124)
        assert b"time limit" in result.stderr
        attempt = jt.attempt("j")
        assert (attempt["state"], attempt["reason"], attempt["signal"]) == ("failed", "time-limit", signal.SIGTERM)
        wait_for(lambda: not jt.processes())

    @pytest.mark.slow
    def test_ends_the_whole_tree_and_keeps_the_last_words(self, jt):
        run = start(jt, "--time", "4s", *python(FAMILY))
        assert run.wait(60) == 124
        assert survivors() == []
        assert finished_tape().read("stderr").data == b"last words\n"

    def test_does_not_touch_a_job_that_ends_in_time(self, jt):
        jt(*RUN, "--time", "1h", *sh("exit 3"), status=3)
        assert jt.attempt("j")["reason"] is None

    @pytest.mark.slow
    def test_holds_when_both_outputs_go_to_a_stuck_reader(self, jt):
        run = jt.start(*RUN, "--time", "1s", "yes", stderr=subprocess.STDOUT)
        assert run.wait(30) == 124
        assert jobtape.Store().tape("j").complete


class TestKillOfJobtape:
    def test_ends_the_whole_tree_and_keeps_the_last_words(self, jt, both_platforms):
        start(jt, *python(FAMILY)).kill()
        tape = finished_tape()
        assert survivors() == []
        assert (tape.state, tape.signal, tape.read("stderr").data) == ("failed", signal.SIGKILL, b"last words\n")
        wait_for(lambda: not jt.processes())

    def test_keeps_the_last_words_when_the_reader_is_stuck(self, jt, both_platforms):
        run = start(jt, "--merge", *python(FAMILY), "flood")
        wait_until_output_backs_up()
        run.kill()
        assert finished_tape().tail(lines=1).endswith(b"last words\n")
        assert survivors() == []

    def test_with_its_group_ends_the_daemons_too_and_finishes_the_tape(self, jt, both_platforms):
        os.killpg(start(jt, *python(FAMILY)).pid, signal.SIGKILL)
        tape = finished_tape()
        assert survivors() == []
        assert (tape.state, tape.signal, tape.read().data) == ("failed", signal.SIGKILL, b"ready\n")
        wait_for(lambda: not jt.processes())

    def test_ends_a_job_that_has_cleared_its_environment(self, jt):
        run = start(jt, "env", "-i", "/bin/sh", "-c", "sleep 100 & echo ready; echo $$ $!; wait")
        pids = [int(word) for word in run.stdout.readline().split()]
        wait_for(lambda: 2 in [sample["processes"] for sample in jt.attempt("j")["samples"]])
        run.kill()
        finished_tape()
        assert not any(map(is_running, pids))
