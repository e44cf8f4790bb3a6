"""Waiting for descriptors, timers, signals, threads and changes to files."""

import collections
import contextlib
import heapq
import itertools
import os
import select
import selectors
import signal
import struct
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from jobtape._system import linux

T = TypeVar("T")
Callback = Callable[[], object]

_RETRY_THREAD_S = 0.1

_IN_MODIFY, _IN_MOVED_TO, _IN_CREATE, _IN_DELETE, _IN_DELETE_SELF = 0x2, 0x80, 0x100, 0x200, 0x400
_EVENTS = _IN_MODIFY | _IN_MOVED_TO | _IN_CREATE | _IN_DELETE | _IN_DELETE_SELF

_EVENT = struct.Struct("iIII")


class Loop:
    """A small event loop. asyncio alone would take longer to import than `run -- true` may take in all.

    Descriptors are served in the order that they became ready, which keeps two streams in order.
    """

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callback]] = []
        self._sequence = itertools.count()
        self._from_threads: collections.deque[Callback] = collections.deque()
        self._signal_handlers: dict[int, Callable[[int], object]] = {}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self.on_readable(self._woken, self._answer_wake)

    def on_readable(self, fd: int, callback: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_READ, callback)

    def on_writable(self, fd: int, callback: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_WRITE, callback)

    def forget(self, fd: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(fd)

    def on_signal(self, number: int, handler: Callable[[int], object]) -> None:
        """Has `handler` run in the loop, once for each delivery of the signal."""
        self._signal_handlers[number] = handler
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(number, lambda *_: None)

    def call_later(self, delay_s: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._sequence), callback))

    def call_from_thread(self, callback: Callback) -> None:
        self._from_threads.append(callback)
        self.wake()

    def wake(self) -> None:
        """Makes `run_until` test its condition again. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def start_thread(self, work: Callback, name: str) -> None:
        """Starts a thread. If the system has none to give, it tries again until it has."""
        try:
            threading.Thread(target=work, name=name, daemon=True).start()
        except RuntimeError:
            self.call_later(_RETRY_THREAD_S, lambda: self.start_thread(work, name))

    def forget_timers_and_signals(self) -> None:
        """Drops every timer. Signals that had handlers are ignored from now on."""
        self._timers.clear()
        self._signal_handlers.clear()

    def run_until(self, is_done: Callable[[], object]) -> None:
        registered = self._selector.get_map()
        while not is_done():
            timeout_s = min(self._timers[0][0] - time.monotonic(), 3600) if self._timers else None
            for key, _ in self._selector.select(timeout_s):
                if registered.get(key.fd) is key:  # An earlier callback may have closed it.
                    key.data()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()

    def _answer_wake(self) -> None:
        for number in os.read(self._woken, 4096):
            if handler := self._signal_handlers.get(number):
                handler(number)
        while self._from_threads:
            self._from_threads.popleft()()


def call_within(limit_s: float, work: Callable[[], T]) -> T | None:
    """Calls `work` on a thread and returns its result, or None if that is late. A stuck thread ends with the process.

    It raises RuntimeError if the system has no thread to give.
    """
    results: list[T] = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(limit_s)
    return results[0] if results else None


class FileChanges:
    """Ends a wait early when a file in a watched folder changes.

    It is only a hint. It misses writes from other NFS clients, and where inotify is missing or used up it
    sees nothing, so callers always wait with a timeout and look for themselves.
    """

    def __init__(self) -> None:
        self.fd: int | None = None
        self._poll = select.poll()
        self._folders: dict[int, bytes] = {}
        if linux.is_available():
            with contextlib.suppress(OSError):
                self.fd = linux.inotify_open()
                self._poll.register(self.fd, select.POLLIN)

    def watch(self, folder: str | bytes) -> bool:
        """Adds a folder, and says whether changes to its files will be noticed. Safe to repeat."""
        if self.fd is not None:
            with contextlib.suppress(OSError):
                self._folders[linux.inotify_watch(self.fd, os.fsencode(folder), _EVENTS)] = os.fsencode(folder)
                return True
        return False

    def wait(self, timeout_s: float) -> list[bytes]:
        """Returns a path for each file that has arrived since the last wait, by creation or by rename."""
        readable = dict(self._poll.poll(max(timeout_s, 0) * 1000))
        if self.fd is None or self.fd not in readable:
            return []
        events, offset, arrived = os.read(self.fd, 1 << 16), 0, []
        while offset < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            if mask & (_IN_CREATE | _IN_MOVED_TO) and watch in self._folders:
                arrived.append(os.path.join(self._folders[watch], events[offset - length : offset].rstrip(b"\0")))
        return arrived

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class WakeableFileChanges(FileChanges):
    """Another thread can end a wait too. If no wait is under way, it ends the next one."""

    def __init__(self) -> None:
        super().__init__()
        self._woken, self._wake = os.pipe()
        self._poll.register(self._woken, select.POLLIN)
        self._lock = threading.Lock()
        self._is_woken = self._is_closed = False

    def wake(self) -> None:
        with self._lock:
            if not self._is_woken and not self._is_closed:
                self._is_woken = True
                os.write(self._wake, b"\0")

    def wait(self, timeout_s: float) -> list[bytes]:
        arrived = super().wait(timeout_s)
        with self._lock:
            if self._is_woken and timeout_s > 0:
                self._is_woken = False
                os.read(self._woken, 1)
        return arrived

    def close(self) -> None:
        super().close()
        with self._lock:
            self._is_closed = True
            os.close(self._woken)
            os.close(self._wake)
