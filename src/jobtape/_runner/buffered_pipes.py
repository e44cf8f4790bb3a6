"""A task's pipes for as long as nobody reads them.

A short task is over before a recorder could have opened its tape. So its output is left in its pipes,
where it is as safe as it ever is, and only the time and size of each write are noted. If it ends
there, its tape is made in one go. If it goes on, or prints much, a recorder takes over the same pipes.
"""

import os
import select
from collections.abc import Callable, Sequence

from jobtape._base.units import KIB, now_us
from jobtape._format.pieces import Frame, Stamp
from jobtape._system.descriptors import waiting_in
from jobtape._system.loop import Loop

_MAX_UNREAD_BYTES = 32 * KIB  # Half of a pipe, so the task never waits.
_MAX_UNREAD_WRITES = 100


class WriteWatch:
    """Tells of each write to a pipe without reading it. Linux only."""

    def __init__(self, loop: Loop) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[int], None]] = {}
        loop.on_readable(self._epoll.fileno(), self.catch_up)

    def add(self, fd: int, callback: Callable[[int], None]) -> None:
        self._callbacks[fd] = callback
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)

    def forget(self, fd: int) -> None:
        del self._callbacks[fd]
        self._epoll.unregister(fd)

    def catch_up(self) -> None:
        for fd, events in self._epoll.poll(0, 64):
            if events & select.EPOLLIN and (callback := self._callbacks.get(fd)):
                callback(fd)


class UnreadPipes:
    """`on_filling` is called once the pipes need a reader."""

    def __init__(self, watch: WriteWatch, streams: Sequence[str], on_filling: Callable[[], object]) -> None:
        self.pipes = {stream: os.pipe2(os.O_CLOEXEC) for stream in streams}
        self._watch, self._on_filling = watch, on_filling
        self._sizes = {source: 0 for source, _ in self.pipes.values()}
        self._stamps: dict[int, list[Stamp]] = {source: [] for source in self._sizes}
        for source in self._sizes:
            watch.add(source, self._note_write)

    def is_whole(self) -> bool:
        """Whether all that will ever be written is there, and is little."""
        poll = select.poll()
        for source in self._sizes:
            poll.register(source, select.POLLIN)
        ended = [(source, events) for source, events in poll.poll(0) if events & select.POLLHUP]
        for source, events in ended:
            if events & select.POLLIN:
                self._measure(source)
        return len(ended) == len(self._sizes) and max(self._sizes.values()) < _MAX_UNREAD_BYTES

    def take(self) -> dict[str, Frame]:
        """Reads and closes pipes that are whole."""
        output = {}
        for stream, source in self.release().items():
            if size := self._sizes[source]:
                output[stream] = Frame(0, os.read(source, size), self._stamps[source])
            os.close(source)
        return output

    def release(self) -> dict[str, int]:
        """The ends to read from, which are now the caller's."""
        for source in self._sizes:
            self._watch.forget(source)
        return {stream: source for stream, (source, _) in self.pipes.items()}

    def _note_write(self, source: int) -> None:
        self._measure(source)
        if self._sizes[source] >= _MAX_UNREAD_BYTES or len(self._stamps[source]) > _MAX_UNREAD_WRITES:
            self._on_filling()

    def _measure(self, source: int) -> None:
        size = waiting_in(source)
        if size > self._sizes[source]:
            self._stamps[source].append((self._sizes[source], now_us()))
            self._sizes[source] = size
