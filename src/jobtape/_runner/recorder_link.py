"""A supervisor's connection to its recorder. It starts one, and another whenever that one dies or hangs."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Protocol

from jobtape._recorder.messages import Channel, Crashed, Message, Ping, TapeMessage
from jobtape._system import descriptors, own_processes
from jobtape._system.loop import Loop

_PING_EVERY_S = 2.5
_PINGS_MISSED_IF_HUNG = 2  # A hung recorder therefore holds the job for 7.5 s at most.
_PINGS_MISSED_IF_LOADING = 24  # Python may be loading from a slow file system.
_CRASHES_TOLERATED = 3
_FAILING_TO_LOAD_S = 5.0
_KILLED_WHILE_LOADING_S = 60.0


class TapeListener(Protocol):
    def handle(self, message: TapeMessage) -> None: ...

    def resend_state(self) -> None:
        """Sends again all that a recorder must know about the tape."""

    def continue_unrecorded(self, why: str) -> None: ...


class RecorderLink:
    """Make it before any thread or store client exists, since the first recorder is a fork."""

    def __init__(self, loop: Loop) -> None:
        self.listeners: dict[str, TapeListener] = {}
        self.failure: str | None = None
        self.loop = loop
        self._crashes: list[str] = []
        self._first_load_at: float | None = None
        self._channel, theirs = Channel.pair()
        self.pid = os.fork()
        if self.pid == 0:
            _become_recorder(theirs)
        own_processes.pids.add(self.pid)
        self._attach(theirs)
        loop.call_later(_PING_EVERY_S, self._ping)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if self.failure is None and not self._channel.send(message, fds):
            own_processes.kill_child(self.pid)  # Half a message may have gone, so only a new recorder will do.

    def close(self) -> None:
        """Ends the recorder. Call it only when no tape is open."""
        if self.failure is None:
            own_processes.end_child(self.pid)

    def _attach(self, theirs: int) -> None:
        os.close(theirs)
        self._pings_missed = 0
        self._channel.give_up_after(_PING_EVERY_S * _PINGS_MISSED_IF_HUNG)
        self.loop.on_readable(self._channel.fd, self._receive)

    def _receive(self) -> None:
        message, _ = self._channel.receive()
        if message is None:
            self._replace()
            return
        self._pings_missed, self._first_load_at = 0, None
        if isinstance(message, Crashed):
            self._crashes.append(message.text)
        elif isinstance(message, TapeMessage) and (listener := self.listeners.get(message.id)):
            listener.handle(message)

    def _replace(self) -> None:
        self.loop.forget(self._channel.fd)
        self._channel.close()
        self._first_load_at = self._first_load_at or time.monotonic()
        has_failed = False
        with contextlib.suppress(ChildProcessError):
            has_failed = os.WIFEXITED(os.waitpid(self.pid, 0)[1])
        if len(self._crashes) >= _CRASHES_TOLERATED:
            self._give_up(f"the recorder keeps failing: {self._crashes[-1]}")
        else:
            self._spawn(_FAILING_TO_LOAD_S if has_failed else _KILLED_WHILE_LOADING_S)

    def _spawn(self, patience_s: float = _FAILING_TO_LOAD_S) -> None:
        if self._first_load_at and time.monotonic() > self._first_load_at + patience_s:
            self._give_up("the recorder died, and no other could be started")
            return
        self._channel, theirs = Channel.pair()
        try:
            self.pid = own_processes.spawn_helper(
                own_processes.python_command("jobtape._recorder.process"), stdin=theirs
            )
        except OSError:
            os.close(theirs)
            self._channel.close()
            self.pid = -1
            self.loop.call_later(0.1, self._spawn)
            return
        self._attach(theirs)
        self.send(Ping())
        for listener in self.listeners.values():
            listener.resend_state()

    def _give_up(self, why: str) -> None:
        self.failure = why
        for listener in list(self.listeners.values()):
            listener.continue_unrecorded(why)

    def _ping(self) -> None:
        """Kills a recorder that has hung. It counts pings, not seconds, since a scheduler may suspend us both."""
        if self._pings_missed >= (_PINGS_MISSED_IF_LOADING if self._first_load_at else _PINGS_MISSED_IF_HUNG):
            own_processes.kill_child(self.pid)
        self._pings_missed += 1
        self.send(Ping())
        if self.failure is None:
            self.loop.call_later(_PING_EVERY_S, self._ping)


def _become_recorder(channel_fd: int) -> None:
    try:
        os.setsid()  # Otherwise a kill of the job's process group would leave the tape unfinished.
        os.dup2(channel_fd, 0)
        descriptors.point_at_null(1, 2)
        for fd in descriptors.open_fds():
            if fd > 2:
                os.close(fd)
        from jobtape._recorder import process

        process.main()
    finally:
        os._exit(1)
