"""Hosting the one attempt of `jobtape run`, and standing in for its command before the shell that started us."""

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from jobtape._base.errors import Error, Refused
from jobtape._format.records import OUT_OF_TIME, Outcome
from jobtape._inputs.spec import with_paths
from jobtape._recorder.messages import Channel
from jobtape._runner.attempt import Attempt, Work
from jobtape._runner.outcomes import EXIT_OWN_FAILURE, interrupted
from jobtape._runner.plan import BeganReply, EndedReply, NoticeReply, Plan, RunRequest, report_failure
from jobtape._runner.recording import WAIT_FOR_READER_S, RecorderLink
from jobtape._runner.signals import RELAYED
from jobtape._runner.spawning import Inheritance, check_room_for_one, own_environment, store_variables
from jobtape._runner.supervisor import Supervisor
from jobtape._system import host, linux
from jobtape._system.loop import Loop, call_within
from jobtape._system.own_processes import prepare_own_process

_SUSPEND_AFTER_S = 0.1  # The job's last output may reset the screen, and the relay must judge SIGTSTP first.
_WAIT_FOR_KILLED_S = 2.0  # A large process takes a while to close its pipes.
_LATE_SIGNAL_S = 0.5  # The signal that ended the job may reach us after its end does.


class CommandSupervisor(Supervisor):
    """This supervisor also takes over the descriptors of its process. Make it before any thread."""

    shows_progress = True

    def __init__(self, plan: Plan, command: Sequence[str], notify: Callable[[str], object]) -> None:
        check_room_for_one()
        self._inheritance = Inheritance(held={*RELAYED, signal.SIGURG})
        super().__init__(RecorderLink(Loop()))
        self.environment = own_environment() | store_variables(plan.config.location)
        self._notify_and_wait = notify
        self._ended_at = float("inf")
        self._is_suspending = self._is_impatient = self._was_terminated = False
        try:
            self._attempt = self._add(Attempt(self, plan, self._notify, Work(lambda paths: with_paths(command, paths))))
        except RuntimeError as error:
            raise Refused(f"cannot record: {error}; the limit on processes or on memory is too low") from None
        self._recording = self._attempt.record()
        self.start = self._attempt.start
        self._relay.start_witnesses()  # They come last, so that they start while the recorder opens the tape.

    def run(self, on_started: Callable[[], object] = lambda: None) -> int:
        """Returns the status to end with, as in `subprocess`, once the tape is shipped or given up on."""
        attempt, recording = self._attempt, self._recording
        linux.adopt_orphans()
        self.loop.run_until(lambda: recording.is_open)
        attempt.begin()
        if not attempt.outcome:
            on_started()
        self._relay.wait_while(
            lambda: attempt.is_staging, lambda number: attempt.note_signal(number, interrupted(number))
        )
        self.loop.run_until(lambda: attempt.outcome)
        assert attempt.outcome
        if not attempt.outcome.started:
            self._listen(RELAYED)
            self._notify(attempt.outcome.message or "")
        self._ended_at = time.monotonic()
        self._relay.stop_witnesses()
        self.loop.run_until(lambda: recording.is_command_done or self._is_impatient)
        if (placement := self.start.placement) and placement.script_pid == os.getpid():
            self._close_tape_of_script()
        recording.check_passthrough()
        if recording.is_command_done:
            self.close(lambda: self._is_impatient)
        return self._exit_status(attempt.outcome)

    def spawn(self, command: Sequence[str], outputs: dict[int, int], environment: dict[str, str]) -> int:
        self.loop.on_signal(signal.SIGCHLD, self._reap)
        self.loop.on_signal(signal.SIGCONT, self._after_continue)
        self.loop.on_signal(signal.SIGWINCH, self._after_resize)
        self._relay.wait_for_witnesses()
        pid = self._inheritance.spawn(command, outputs, environment)
        self.by_pid[pid] = self._attempt
        self._listen(RELAYED)  # This must come at once: a signal that is held now will be passed on unasked.
        return pid

    def _close_tape_of_script(self) -> None:
        """Ends the tape although the command's children hold it open, since we are the script of a scheduler's job.

        The scheduler kills them when we exit, and the recorder too. If it has told the job to end, we kill them for it,
        so that the tape has all that they wrote. They get no SIGTERM, which would make an `srun` kill its step.
        """
        recording = self._recording
        if self._was_terminated and not recording.is_closed:
            recording.monitor.tree.kill_own_session()
        self.loop.call_later(_WAIT_FOR_KILLED_S if self._was_terminated else 0, recording.let_go)
        self.loop.run_until(lambda: recording.is_closed or self._is_impatient)

    def _notify(self, text: str) -> None:
        """Notifies on a thread, since the reader of stderr may be stuck while we have signals to see to."""
        try:
            call_within(WAIT_FOR_READER_S, lambda: self._notify_and_wait(text))
        except RuntimeError:
            self._notify_and_wait(text)

    def _after_signal(self, number: int) -> None:
        self._was_terminated |= number == signal.SIGTERM
        if number == signal.SIGTSTP:
            self._is_suspending = True
            self.loop.call_later(_SUSPEND_AFTER_S, functools.partial(self._suspend_with_job, self._is_job_long_over))
        elif not self._attempt.outcome:
            super()._after_signal(number)
        elif number in self._relay.ending_signals:
            self._recording.mute_soon()
            # Only Ctrl-C ends our wait for the store: a scheduler would kill the recorder once we were gone.
            self._is_impatient |= number == signal.SIGINT and self._is_job_long_over

    @property
    def _is_job_long_over(self) -> bool:
        """Whether a signal that we get now is too late to have reached the job."""
        return time.monotonic() > self._ended_at + _LATE_SIGNAL_S

    def _after_suspend(self, number: int) -> None:
        self._is_suspending |= number == signal.SIGTSTP and _is_in_foreground()
        self.loop.call_later(_SUSPEND_AFTER_S, functools.partial(self._suspend_with_job, self._is_job_long_over))

    def _suspend_with_job(self, was_job_over: bool) -> None:
        # The shell watches us and not the job, so on Ctrl-Z we stop if the job does, or if it had ended already.
        if self._is_suspending and (was_job_over or host.is_stopped(self._attempt.pid)):
            self._is_suspending = False
            self._recording.taps.mirror_modes()
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)

    def _after_continue(self, _: int) -> None:
        self._is_suspending = False
        self._after_resize(0)
        if (pid := self._attempt.pid) and host.is_stopped(pid):
            os.kill(pid, signal.SIGCONT)

    def _after_resize(self, _: int) -> None:
        if self._recording.taps.match_size():
            os.killpg(0, signal.SIGWINCH)  # The job may have asked for the size before we had set it.

    def _exit_status(self, outcome: Outcome) -> int:
        status, intervention = self._attempt.status, self._attempt.intervention
        if status is None:
            status = -outcome.signal if outcome.signal else outcome.exit_code or EXIT_OWN_FAILURE
        if intervention and intervention.exit_status is not None:
            status = intervention.exit_status
            if outcome.reason == OUT_OF_TIME and outcome.started:
                self._notify(f"{self.start.job} {intervention.message}")
        return status or (EXIT_OWN_FAILURE if self._recording.has_lost_output else 0)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def main() -> NoReturn:
    """Supervises in a process of its own, for `jobtape.run` and `run -d`. Its argument is a channel to the caller."""
    channel = Channel(int(sys.argv[1]))
    request, _ = channel.receive()
    if not isinstance(request, RunRequest) or (request.detach and os.fork()):
        os._exit(0)
    prepare_own_process("jobtape")
    command = [os.fsdecode(word) for word in request.command]
    try:
        supervisor = CommandSupervisor(request.plan, command, lambda text: channel.send(NoticeReply(text)))
    except (Error, OSError) as error:
        report_failure(channel, error)
        os._exit(EXIT_OWN_FAILURE)
    status = supervisor.run(lambda: channel.send(BeganReply(supervisor.start)))
    channel.send(EndedReply(status, supervisor.start))
    os._exit(0)
