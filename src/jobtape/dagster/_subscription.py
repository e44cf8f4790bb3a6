"""Delivering a log to Dagster's observer as it grows."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from dagster._core.storage.compute_log_manager import (
    MAX_BYTES_CHUNK_READ,
    CapturedLogData,
    CapturedLogSubscription,
    ComputeLogManager,
)

from jobtape._base.errors import NotFound, Outage
from jobtape._base.text import say
from jobtape._format.names import STDERR, STDOUT
from jobtape._reading.following import Follower, PollTimer
from jobtape._store.tape import StoredTape
from jobtape.dagster._log import ComputeLog, for_display


class _LogFollower(Follower[tuple[bytes | None, bytes | None]]):
    """Yields what is new in stdout and stderr. The follower's thread and Dagster's share it under `lock`."""

    def __init__(self, log: ComputeLog, offsets: tuple[int, int]) -> None:
        super().__init__(Outage(say))
        self.offsets = offsets
        self.lock = threading.RLock()
        self._log = log

    def live_tapes(self) -> list[StoredTape]:
        return self._log.live_tapes

    def refresh(self) -> None:
        self._log.refresh()

    def poll(self, timer: PollTimer) -> Iterator[tuple[bytes | None, bytes | None]]:
        with self.lock:
            yield from super().poll(timer)

    def read(self, timer: PollTimer | None = None) -> Iterator[tuple[bytes | None, bytes | None]]:
        while not self.is_done:
            stdout, stdout_end = self._log.read(STDOUT, self.offsets[0], MAX_BYTES_CHUNK_READ)
            stderr, stderr_end = self._log.read(STDERR, self.offsets[1], MAX_BYTES_CHUNK_READ)
            if (stdout_end, stderr_end) == self.offsets:
                if self._log.ends_at(STDOUT, stdout_end) and self._log.ends_at(STDERR, stderr_end):
                    self.is_done = True
                return
            self.offsets = stdout_end, stderr_end
            yield for_display(stdout), for_display(stderr)


class Subscription(CapturedLogSubscription):
    """Calling it delivers all there is. A thread then delivers the rest, and waits out a store that is away."""

    def __init__(self, manager: ComputeLogManager[Any], log: ComputeLog, cursor: str | None) -> None:
        super().__init__(manager, log.key, cursor)
        self._follower = _LogFollower(log, manager.parse_cursor(cursor))
        self._loop = _running_loop()
        self._thread: threading.Thread | None = None
        self._is_stopped = self._has_delivered = False

    def __call__(self, observer: Callable[[CapturedLogData], None] | None) -> Self:
        self._observer = observer
        if observer is None:
            return self
        self.fetch()
        if not self._has_delivered:
            self._deliver(None, None)
        if self._follower.is_done:
            self.complete()
        elif self._thread is None:
            self._thread = threading.Thread(target=self._follow, name="jobtape-subscription", daemon=True)
            self._thread.start()
        return self

    def fetch(self) -> None:
        follower = self._follower
        with follower.lock, follower.outage.tolerate():
            with follower.outage.tolerate():
                follower.refresh()
            for chunks in follower.read() if self._observer else ():
                self._deliver(*chunks)

    def complete(self) -> None:
        """Sets the flag through the webserver's loop, since updates that the flag overtook would be lost."""
        if self._loop is None or self._loop is _running_loop() or self._loop.is_closed():
            super().complete()
        else:
            self._loop.call_soon_threadsafe(super().complete)

    def stop(self) -> None:
        """Ends the subscription without waiting, since the webserver calls it on its loop."""
        self._is_stopped = self._follower.is_done = True
        self.complete()

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _follow(self) -> None:
        try:
            with contextlib.suppress(NotFound):  # The log has been deleted.
                for chunks in self._follower:
                    self._deliver(*chunks)
        finally:
            self.complete()
            self._deliver(None, None)  # The webserver looks at the flag only after an update.

    def _deliver(self, stdout: bytes | None, stderr: bytes | None) -> None:
        if (observer := self._observer) and not self._is_stopped:
            self._has_delivered = True
            cursor = self._manager.build_cursor(*self._follower.offsets)
            observer(CapturedLogData(self.log_key, stdout, stderr, cursor))


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
