"""The supervisor of one Python process's captures. That process is on standard input.

The caller could supervise for itself, but then C code that holds the GIL while it prints would stop
a dead recorder from being replaced, and a segfault would take its own traceback along.
"""

import contextlib
import os
import signal
from collections.abc import Callable
from typing import NoReturn

from jobtape._base.errors import Error
from jobtape._base.units import now_us
from jobtape._format.records import DIED, FAILED, Outcome, Stop
from jobtape._recorder.channel import Channel
from jobtape._runner.outcomes import stopped
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.recording import Recording
from jobtape._runner.requests import Began, Capture, Ended, Release, Told, report_failure
from jobtape._system import descriptors, host, own_processes
from jobtape._system.loop import Loop
from jobtape._system.own_processes import prepare_own_process
from jobtape._system.process_tree import ProcessTree

_OWN_NULLS = [1, 2]  # Ours lead to /dev/null.
_CHECK_CALLER_EVERY_S = 2.5
_WAIT_FOR_READER_S = 2.0
_LINGER_S = 0.5  # The last words may still be on their way through a later capture.


class _Capture:
    """With no `targets` the tape is not the caller's output, so the caller is neither sampled nor stopped."""

    def __init__(
        self,
        loop: Loop,
        link: RecorderLink,
        request: Capture,
        channel: Channel,
        targets: list[int],
        on_over: Callable[[], None],
    ) -> None:
        self._loop, self._channel, self._on_over = loop, channel, on_over
        self._caller = host.identify(request.pid)
        self._stop: Stop | None = None
        self._has_begun = self._is_released = self._is_done = False
        self._recording = Recording(
            loop,
            link,
            request.plan,
            dict(enumerate(targets or _OWN_NULLS, 1)),
            tell=self._tell,
            on_stop=self._stop_caller if targets else lambda _: None,
            owns_job=False,
            on_change=lambda: loop.call_later(0, self._advance),
        )
        if targets:
            self._recording.monitor.start(ProcessTree([self._caller]), request.cpu_s)
        loop.on_readable(channel.fd, self._receive)
        loop.call_later(_CHECK_CALLER_EVERY_S, self._check_caller)
        self._advance()

    def _tell(self, text: str) -> None:
        self._channel.send(Told(text))

    def _advance(self) -> None:
        recording = self._recording
        if recording.is_open and not self._has_begun:
            self._has_begun = True
            entrances = recording.taps.entrances()
            self._channel.send(Began(recording.start, tuple(entrances)), list(entrances.values()))
            recording.taps.close_entrances()
        if self._is_released and recording.is_done and not self._is_done:
            self._is_done = True
            self._channel.send(Ended())
            self._channel.close()
        if self._is_done and recording.is_over:
            self._on_over()

    def _receive(self) -> None:
        message, _ = self._channel.receive()
        if isinstance(message, Release):
            self._release(message.outcome, message.is_overlapped)
        else:
            self._release(None)

    def _check_caller(self) -> None:
        """A child that the caller forked from C may be holding the channel open."""
        if not self._is_released:
            self._recording.taps.match_size()
            if not host.is_alive(self._caller):
                self._release(None)
            self._loop.call_later(_CHECK_CALLER_EVERY_S, self._check_caller)

    def _release(self, outcome: Outcome | None, is_overlapped: bool = False) -> None:
        self._is_released = True
        self._loop.forget(self._channel.fd)
        if outcome is None:
            self._loop.call_later(_WAIT_FOR_READER_S, self._give_up_on_reader)
        linger_s = _LINGER_S if outcome is None or is_overlapped else 0
        if self._stop:
            outcome = stopped(self._stop).outcome()
        self._recording.monitor.stop()
        died = Outcome(FAILED, now_us(), reason=DIED, message="the process ended without leaving its capture")
        self._recording.finish(outcome or died, linger_s, lets_go=is_overlapped)
        self._advance()

    def _give_up_on_reader(self) -> None:
        if not self._recording.is_done:
            self._recording.mute()

    def _stop_caller(self, stop: Stop) -> None:
        if self._stop is None:
            self._signal_caller(signal.SIGTERM)
        self._stop = stop
        self._loop.call_later(stop.grace_s, lambda: self._signal_caller(signal.SIGKILL))

    def _signal_caller(self, number: int) -> None:
        if not self._is_released and host.is_alive(self._caller):
            with contextlib.suppress(OSError):
                os.kill(self._caller.pid, number)

    def hurry(self) -> None:
        self._recording.hurry()


class CaptureSupervisor:
    def __init__(self) -> None:
        self._loop = Loop()
        self._link = RecorderLink(self._loop)
        self._channel: Channel | None = Channel(descriptors.copy_of(0))
        self._captures: dict[str, _Capture] = {}
        descriptors.point_at_null(0)
        self._loop.on_readable(self._channel.fd, self._receive)
        self._loop.on_signal(signal.SIGCHLD, _reap)
        for number in (*own_processes.WARNING_SIGNALS, signal.SIGURG):
            self._loop.on_signal(number, self._hurry)

    def run(self) -> None:
        self._loop.run_until(lambda: self._channel is None and not self._captures)
        self._link.close()

    def _receive(self) -> None:
        assert self._channel is not None
        request, fds = self._channel.receive()
        if not isinstance(request, Capture):
            self._loop.forget(self._channel.fd)
            self._channel = None
            return
        channel, targets, attempt_id = Channel(fds[0]), fds[1:], request.plan.config.start.id
        try:
            self._captures[attempt_id] = _Capture(
                self._loop, self._link, request, channel, targets, lambda: self._forget(attempt_id)
            )
        except (Error, OSError, RuntimeError) as error:
            report_failure(channel, error)
            channel.close()
        for fd in targets:
            os.close(fd)

    def _forget(self, attempt_id: str) -> None:
        self._captures.pop(attempt_id, None)

    def _hurry(self, _: int) -> None:
        for capture in self._captures.values():
            capture.hurry()


def _reap(_: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> NoReturn:
    prepare_own_process("jobtape")
    host.allow_open_files()
    CaptureSupervisor().run()
    os._exit(0)
