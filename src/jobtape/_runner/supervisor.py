"""Running one command under the recorder, and ending as it did."""

import contextlib
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from jobtape._base.errors import Refused
from jobtape._format.records import Outcome, Start, Stop
from jobtape._inputs.spec import with_paths
from jobtape._recorder.messages import HURRY_AFTER_WARNING_S
from jobtape._runner.background import close_or_leave_in_background
from jobtape._runner.capacity import check_room_for_one
from jobtape._runner.environment import line_buffering_variables, own_environment, store_variables
from jobtape._runner.outcomes import (
    EXIT_OWN_FAILURE,
    EXIT_TIME_LIMIT,
    GRACE_S,
    LINGER_S,
    Intervention,
    interrupted,
    out_of_time,
    outcome_of,
    stopped,
)
from jobtape._runner.plan import Plan
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.recording import Recording
from jobtape._runner.signals import RELAYED, SignalRelay
from jobtape._runner.spawning import Inheritance, failure_to_start
from jobtape._runner.time_limit import TimeLimit
from jobtape._system import host, linux
from jobtape._system.loop import Loop
from jobtape._system.own_processes import ENDING_SIGNALS
from jobtape._system.process_tree import ProcessTree

if TYPE_CHECKING:
    from jobtape._runner.staging import Staging

_WAIT_FOR_READER_S = 2.0
_SUSPEND_AFTER_S = 0.1  # The job's last output may reset the screen, and the relay must judge SIGTSTP first.
_LATE_SIGNAL_S = 0.5  # The signal that ended the job may reach us after its end does.


class Supervisor:
    """Takes over the process: its signals, its children and its descriptors. Make it before any thread.

    Statuses here are as in `subprocess`: an exit code, or a signal's number negated.
    """

    def __init__(self, plan: Plan, tell: Callable[[str], None]) -> None:
        check_room_for_one()
        self._plan = plan
        self._tell_and_wait = tell
        self._inheritance = Inheritance(held={*RELAYED, signal.SIGURG})
        self._loop = Loop()
        self._link = RecorderLink(self._loop)
        try:
            self._recording = Recording(
                self._loop, self._link, plan, {1: 1, 2: 2}, self._tell, self._stop, owns_job=True
            )
        except RuntimeError as error:
            raise Refused(f"cannot record: {error}; the limit on processes or on memory is too low") from None
        self._relay = SignalRelay(self._loop, self._after_signal)  # Last, while the recorder opens the tape.
        self._job_status: int | None = None
        self._job_usage: resource.struct_rusage | None = None
        self._job_ended_at = float("inf")
        self._intervention: Intervention | None = None
        self._staging: Staging | None = None
        self._is_ending_tree = False
        self._signals: set[int] = set()
        self._is_suspending = self._is_impatient = False

    @property
    def start(self) -> Start:
        return self._recording.start

    def run(self, command: Sequence[str], on_started: Callable[[], None] = lambda: None) -> int:
        """Returns the status to end with, once the tape is shipped or given up on."""
        linux.adopt_orphans()
        self._loop.run_until(lambda: self._recording.is_open)
        self._loop.on_signal(signal.SIGURG, lambda _: self._recording.hurry())  # The store has a stop or a mark.
        if (limit_s := self._plan.time_limit_s) is not None:
            TimeLimit(self._loop, limit_s, self._job_is_stopped, lambda: self._end_job(out_of_time(limit_s), GRACE_S))
        outcome = self._run_staged(command, on_started) if self._plan.inputs else self._run_job(command, on_started)
        self._job_ended_at = time.monotonic()
        self._recording.monitor.stop(self._job_usage)
        self._recording.finish(outcome, LINGER_S)
        self._relay.close()
        if self._intervention or outcome.signal in self._signals:
            self._loop.call_later(_WAIT_FOR_READER_S, self._recording.mute)
        self._loop.run_until(lambda: self._recording.is_done or self._is_impatient)
        self._recording.check_passthrough()
        if self._recording.is_done:
            close_or_leave_in_background(self._loop, self._link, [self._recording], lambda: self._is_impatient)
        return self._exit_status()

    def _run_job(self, command: Sequence[str], on_started: Callable[[], None]) -> Outcome:
        try:
            self._spawn(command)
        except OSError as error:
            return self._do_not_start(failure_to_start(command[0], error))
        on_started()
        self._loop.run_until(lambda: self._job_status is not None and not self._is_ending_tree)
        assert self._job_status is not None
        return outcome_of(self._job_status, self._intervention)

    def _run_staged(self, command: Sequence[str], on_started: Callable[[], None]) -> Outcome:
        from jobtape._runner.staging import Staging

        assert self._plan.cache
        staging = self._staging = Staging(
            self._loop, self._recording, self._plan.inputs, self._plan.cache, shows_progress=True
        )
        on_started()
        with self._relay.before_the_job(lambda number: staging.cancel(interrupted(number), number)):
            self._loop.run_until(lambda: staging.is_over)
        try:
            if staging.failure is None:
                return self._run_job(with_paths(command, staging.paths), lambda: None)
            self._recording.taps.close_entrances()
            self._relay.listen()
            return self._do_not_start(staging.failure)
        finally:
            staging.release()

    def _do_not_start(self, outcome: Outcome) -> Outcome:
        self._tell(outcome.message or "")
        self._job_status = -outcome.signal if outcome.signal else outcome.exit_code or EXIT_OWN_FAILURE
        return outcome

    def _tell(self, text: str) -> None:
        """Whoever reads stderr may be stuck, and we have signals and a time limit to see to."""
        thread = threading.Thread(target=self._tell_and_wait, args=(text,), daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._tell_and_wait(text)
        else:
            thread.join(_WAIT_FOR_READER_S)

    def _spawn(self, command: Sequence[str]) -> None:
        recording, staging = self._recording, self._staging
        entrances, environment = recording.taps.entrances(), own_environment()
        environment |= store_variables(self._plan.config.location) | {host.REF_VARIABLE: self.start.ref}
        environment |= staging.variables if staging else {}
        if self._plan.line_buffer:
            environment |= line_buffering_variables(environment, entrances.values())
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._loop.on_signal(signal.SIGCONT, self._after_continue)
        self._loop.on_signal(signal.SIGWINCH, self._after_resize)
        self._relay.wait_until_ready()
        try:
            with staging.lending() if staging else contextlib.nullcontext():
                pid = self._relay.job_pid = self._inheritance.spawn(command, entrances, environment)
        finally:
            self._relay.listen()
            recording.taps.close_entrances()
        recording.monitor.start(ProcessTree([host.identify(pid)], self.start.ref, owns_orphan=lambda _: True))

    def _reap(self, _: int) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status, usage = found
                if pid == self._relay.job_pid and os.WIFSTOPPED(status):
                    self._is_suspending |= os.WSTOPSIG(status) == signal.SIGTSTP and _is_in_foreground()
                    self._loop.call_later(_SUSPEND_AFTER_S, self._suspend_with_job)
                elif pid == self._relay.job_pid:
                    self._relay.job_pid = None
                    self._job_status, self._job_usage = os.waitstatus_to_exitcode(status), usage

    def _after_signal(self, number: int) -> None:
        if number == signal.SIGTSTP:
            self._is_suspending = True
            self._loop.call_later(_SUSPEND_AFTER_S, self._suspend_with_job)
        elif self._job_ended_at == float("inf"):
            self._signals.add(number)
            self._recording.monitor.note_signal(number)
            self._recording.hurry(HURRY_AFTER_WARNING_S)
        elif number in ENDING_SIGNALS - self._relay.ignored:
            self._loop.call_later(_WAIT_FOR_READER_S, self._recording.mute)
            # Only Ctrl-C ends our wait for the store: a scheduler would kill the recorder once we were gone.
            self._is_impatient |= number == signal.SIGINT and time.monotonic() > self._job_ended_at + _LATE_SIGNAL_S

    def _suspend_with_job(self) -> None:
        """The shell watches us and not the job, so on Ctrl-Z we stop if the job does."""
        if self._is_suspending and (self._relay.job_pid is None or self._job_is_stopped()):
            self._is_suspending = False
            self._recording.taps.mirror_modes()
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)

    def _after_continue(self, _: int) -> None:
        self._is_suspending = False
        self._after_resize(0)
        if self._relay.job_pid is not None and self._job_is_stopped():
            os.kill(self._relay.job_pid, signal.SIGCONT)

    def _after_resize(self, _: int) -> None:
        if self._recording.taps.match_size():
            os.killpg(0, signal.SIGWINCH)  # The job may have asked for the size before we had set it.

    def _job_is_stopped(self) -> bool:
        return host.is_stopped(self._relay.job_pid)

    def _stop(self, stop: Stop) -> None:
        if self._job_status is not None and not self._intervention:
            self._recording.mute()  # All that is left to stop is the wait for a reader.
        self._end_job(stopped(stop), stop.grace_s)

    def _end_job(self, intervention: Intervention, grace_s: float) -> None:
        tree = self._recording.monitor.tree
        if self._intervention:
            tree.hasten(grace_s)
        elif self._job_status is not None:
            return
        elif self._staging and not self._staging.is_over:
            self._intervention = intervention
            self._staging.cancel(intervention)
        elif self._relay.job_pid is None:
            self._loop.call_later(0.01, lambda: self._end_job(intervention, grace_s))
        else:
            self._intervention, self._is_ending_tree = intervention, True
            self._recording.hurry(grace_s)
            tree.end_on_a_thread(grace_s, lambda: self._loop.call_from_thread(self._after_tree_ends))
            self._mute_if_stuck(min(_WAIT_FOR_READER_S, grace_s / 2))

    def _mute_if_stuck(self, patience_s: float) -> None:
        """A job that waits on a stuck reader would be killed before it could write its last words."""
        if any(passthrough.is_stuck(patience_s) for passthrough in self._recording.taps.passthroughs):
            self._recording.mute()
        elif self._is_ending_tree:
            self._loop.call_later(0.1, lambda: self._mute_if_stuck(patience_s))

    def _after_tree_ends(self) -> None:
        self._is_ending_tree = False

    def _exit_status(self) -> int:
        assert self._job_status is not None
        has_told = self._staging and self._staging.failure
        if self._intervention and self._intervention.exit_status == EXIT_TIME_LIMIT and not has_told:
            self._tell(f"{self.start.job} {self._intervention.message}")
        status = self._job_status
        if self._intervention and self._intervention.exit_status is not None:
            status = self._intervention.exit_status
        return status or (EXIT_OWN_FAILURE if self._recording.lost_output else 0)


def exit_with(status: int) -> NoReturn:
    """Ends by the same code or signal, and at once: a normal exit would only tidy memory, slowly."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The job's core file must not be overwritten by ours.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status  # The first process of a container cannot kill itself.
    os._exit(status)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
