"""Hosting the captures of one Python process, which talks to us on standard input.

The caller could supervise for itself, but then C code that holds the GIL while it prints would stop
a dead recorder from being replaced, and a segfault would take its own traceback along.
"""

import os
from typing import NoReturn

from jobtape._base.errors import Error
from jobtape._base.units import now_us
from jobtape._format.records import DIED, FAILED, Outcome
from jobtape._recorder.messages import Channel
from jobtape._runner.attempt import Attempt
from jobtape._runner.plan import BeganReply, CaptureRequest, EndedReply, NoticeReply, ReleaseRequest, report_failure
from jobtape._runner.recording import WAIT_FOR_READER_S, RecorderLink
from jobtape._runner.supervisor import Supervisor
from jobtape._system import descriptors, host
from jobtape._system.loop import Loop
from jobtape._system.own_processes import prepare_own_process
from jobtape._system.process_tree import ProcessTree

_OWN_NULLS = [1, 2]  # Our own output leads to /dev/null.
_CHECK_CALLER_EVERY_S = 2.5
_LINGER_S = 0.5  # The last words may still be on their way through a later capture.


class _Conversation:
    """The exchange with the caller about one capture: it began, the caller has left it, and it has ended."""

    def __init__(self, loop: Loop, attempt: Attempt, channel: Channel, caller: host.Process) -> None:
        self._loop, self._attempt, self._channel, self._caller = loop, attempt, channel, caller
        self._recording = attempt.record()
        self._has_begun = False
        loop.on_readable(channel.fd, self._receive)
        loop.call_later(_CHECK_CALLER_EVERY_S, self._check_caller)

    def advance(self) -> bool:
        """Sends the caller any answer that is due, and returns whether another is still to come."""
        attempt = self._attempt
        if self._recording.is_open and not self._has_begun:
            self._has_begun = True
            self._channel.send(BeganReply(attempt.start, tuple(attempt.entrances)), list(attempt.entrances.values()))
            attempt.close_entrances()
        if attempt.outcome and self._recording.is_command_done:
            self._channel.send(EndedReply())
            self._channel.close()
            return False
        return True

    def _receive(self) -> None:
        message, _ = self._channel.receive()
        if isinstance(message, ReleaseRequest):
            self._loop.forget(self._channel.fd)
            self._attempt.release(message.outcome, _LINGER_S if message.is_overlapped else 0, message.is_overlapped)
        else:
            self._after_caller_dies()

    def _check_caller(self) -> None:
        """Looks for the caller's death, since a child that it forked from C may be holding the channel open."""
        if not self._attempt.outcome:
            self._recording.taps.match_size()
            if not host.is_alive(self._caller):
                self._after_caller_dies()
            self._loop.call_later(_CHECK_CALLER_EVERY_S, self._check_caller)

    def _after_caller_dies(self) -> None:
        self._loop.forget(self._channel.fd)
        self._loop.call_later(WAIT_FOR_READER_S, self._give_up_on_reader)
        message = "the process ended without leaving its capture"
        self._attempt.release(Outcome(FAILED, now_us(), reason=DIED, message=message), _LINGER_S)

    def _give_up_on_reader(self) -> None:
        if not self._recording.is_command_done:
            self._recording.mute()


class CaptureSupervisor(Supervisor):
    def __init__(self) -> None:
        super().__init__(RecorderLink(Loop()))
        self._channel = Channel(descriptors.copy_of(0))
        self._has_caller = True
        self._tree = ProcessTree([])
        self._conversations: list[_Conversation] = []
        descriptors.point_at_null(0)
        self.loop.on_readable(self._channel.fd, self._receive)
        self._listen()

    def run(self) -> None:
        self.loop.run_until(self._advance)
        self.close()

    def _advance(self) -> bool:
        """Returns whether the caller has gone and every tape is closed."""
        self._conversations = [one for one in self._conversations if one.advance()]
        return not (self._has_caller or self._active or self._closing)

    def _receive(self) -> None:
        request, fds = self._channel.receive()
        if not isinstance(request, CaptureRequest):
            self.loop.forget(self._channel.fd)
            self._has_caller = False
            return
        channel, targets = Channel(fds[0]), fds[1:]
        try:
            self._begin(request, channel, targets)
        except (Error, OSError, RuntimeError) as error:
            report_failure(channel, error)
            channel.close()
        descriptors.close_all(targets)

    def _begin(self, request: CaptureRequest, channel: Channel, targets: list[int]) -> None:
        """Starts the attempt.

        With no `targets` the tape is not the caller's own output, so the caller is neither sampled nor stopped.
        """

        def notify(text: str) -> None:
            channel.send(NoticeReply(text))

        caller = host.identify(request.pid)
        attempt = self._add(Attempt(self, request.plan, notify, targets=dict(enumerate(targets or _OWN_NULLS, 1))))
        attempt.is_stoppable = bool(targets)
        if targets:
            earlier, self._tree = self._tree, ProcessTree([caller])
            self._tree.skip_strangers_to(earlier)
            attempt.adopt(caller, self._tree)
        self._conversations.append(_Conversation(self.loop, attempt, channel, caller))


def main() -> NoReturn:
    prepare_own_process("jobtape")
    host.allow_open_files()
    CaptureSupervisor().run()
    os._exit(0)
