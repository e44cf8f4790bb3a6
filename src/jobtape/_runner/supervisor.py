"""The process that hosts attempts: it has their event loop, their recorder, their signals and their children.

Each way of recording is a subclass, which adds only what is peculiar to it and leaves the rest to `Attempt`.
"""

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Collection, Sequence

from jobtape._format.records import Outcome
from jobtape._runner.attempt import Attempt
from jobtape._runner.recording import RecorderLink, Recording
from jobtape._runner.signals import SignalRelay
from jobtape._runner.spawning import spawn_cached
from jobtape._system import descriptors
from jobtape._system.own_processes import WARNING_SIGNALS


class Supervisor:
    """A supervisor takes over the signals and the children of its process, so a process has one at most."""

    shows_progress = False
    """Whether staging may draw its progress on the terminal."""

    def __init__(self, link: RecorderLink) -> None:
        self.loop, self.link = link.loop, link
        self.environment: dict[str, str] = {}  # Each command's environment is made from this one.
        self.by_pid: dict[int, Attempt] = {}  # These attempts' commands are running.
        self.has_run_side_by_side = False  # Two have run at once, so the cgroup's counts are no one command's.
        self.on_stuck: Callable[[], None] = lambda: None  # It is called whenever a look finds an attempt stuck.
        self._active: set[Attempt] = set()  # These attempts have no outcome yet.
        self._closing: dict[Attempt, Recording] = {}  # These have one, and their tapes are still open. Oldest first.
        self._relay = SignalRelay(self.loop, self.by_pid, self._after_signal)
        self.loop.on_signal(signal.SIGURG, lambda _: self.hurry())  # The store has a stop or a mark.

    def spawn(self, command: Sequence[str], outputs: dict[int, int], environment: dict[str, str]) -> int:
        """Starts an attempt's command, and returns its pid."""
        return spawn_cached(command, outputs, environment)

    def owns_orphan(self, attempt: Attempt, pid: int) -> bool:
        """Whether an orphan that this process has adopted is part of `attempt`. Any thread may ask."""
        return True

    def after_end(self, attempt: Attempt, outcome: Outcome) -> None:
        """An attempt calls this once, when it has its outcome."""
        self._active.remove(attempt)
        if attempt.recording:
            self._closing[attempt] = attempt.recording
            self.after_tape_change(attempt)

    def after_tape_change(self, attempt: Attempt) -> None:
        """An attempt calls this whenever its recording may have become open, done or closed."""
        if attempt in self._closing and self._closing[attempt].is_closed:
            del self._closing[attempt]

    def hurry(self) -> None:
        """Has the recorder look at the store and at watched files now, for each of its tapes."""
        for recording in self._recordings():
            recording.hurry()

    def mute(self) -> None:
        """Stops passing output through."""
        for recording in self._recordings():
            recording.mute()

    def close(self, is_impatient: Callable[[], bool] = lambda: False) -> None:
        """Ends our helpers, once every command is done. Children that still write are served from the background."""
        self._relay.stop_witnesses()
        recordings, self._closing = list(self._closing.values()), {}
        if recordings:
            self._serve_in_background(recordings, is_impatient)
        else:
            self.link.close()

    def _add(self, attempt: Attempt) -> Attempt:
        self._active.add(attempt)
        return attempt

    def _recordings(self) -> list[Recording]:
        return [attempt.recording for attempt in (*self._active, *self._closing) if attempt.recording]

    def _listen(self, numbers: Collection[int] = WARNING_SIGNALS) -> None:
        self.loop.on_signal(signal.SIGCHLD, self._reap)
        self._relay.listen(numbers)

    def _after_signal(self, number: int) -> None:
        for attempt in list(self._active):
            attempt.note_signal(number)

    def _after_suspend(self, number: int) -> None:
        """This is called when the signal `number` has suspended a command."""

    def _late_signal_wait_s(self, attempt: Attempt) -> float:
        """Returns how long the outcome of a command that has exited waits for a signal that may explain it."""
        return 0

    def _reap(self, _: int) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status, usage = found
                if pid in self.by_pid and os.WIFSTOPPED(status):
                    self._after_suspend(os.WSTOPSIG(status))
                elif attempt := self.by_pid.pop(pid, None):
                    attempt.note_exit(os.waitstatus_to_exitcode(status), usage)
                    self.loop.call_later(self._late_signal_wait_s(attempt), attempt.conclude)

    def _serve_in_background(self, recordings: list[Recording], is_impatient: Callable[[], bool]) -> None:
        """Forks, so that the parent can end as its command did while the child passes the remaining output through.

        The children of a command write to our pipes, so their output would be lost if we simply ended.
        """
        passthroughs = [(recording, one) for recording in recordings for one in recording.taps.passthroughs]
        for recording, passthrough in passthroughs:
            recording.taps.leave_terminal()
            passthrough.pause()

        def have_paused() -> bool:
            return all(one.is_paused or one.is_done or one.has_failed or its.is_muted for its, one in passthroughs)

        self.loop.run_until(lambda: have_paused() or is_impatient())
        # If there can be no fork, the recorder carries on alone, and only the pass-through is lost.
        with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore"):
            if os.fork() == 0:
                try:
                    self._detach_from_caller()
                    for _, passthrough in passthroughs:
                        passthrough.resume_in_child()
                    self.loop.run_until(lambda: all(recording.is_closed for recording in recordings))
                finally:
                    os._exit(0)

    def _detach_from_caller(self) -> None:
        """Lets go of all that our caller could be waiting on."""
        os.setsid()
        os.chdir("/")
        self.loop.forget_timers_and_signals()
        descriptors.point_at_null(0, 1, 2)
        descriptors.close_all(descriptors.inheritable_fds())
