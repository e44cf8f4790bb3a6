"""Handing a log to an observer as it grows."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, Self

from dagster._core.storage.compute_log_manager import (
    MAX_BYTES_CHUNK_READ,
    CapturedLogData,
    CapturedLogSubscription,
    ComputeLogManager,
)

from jobtape._base.errors import NotFound
from jobtape._base.text import say
from jobtape._format.names import STDERR, STDOUT
from jobtape._reading.poll_timer import Pace
from jobtape._store.outage import Outage
from jobtape.dagster._log import Log, for_display


class Subscription(CapturedLogSubscription):
    """Calling it delivers all there is. A thread then delivers the rest, and outlasts a store that is away."""

    def __init__(self, manager: ComputeLogManager[Any], log: Log, cursor: str | None) -> None:
        super().__init__(manager, log.key, cursor)
        self._log = log
        self._offsets = manager.parse_cursor(cursor)
        self._loop = _running_loop()
        self._outage = Outage(say)
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_stopped = self._has_delivered = False

    def __call__(self, observer: Callable[[CapturedLogData], None] | None) -> Self:
        self._observer = observer
        if observer is None:
            return self
        has_ended = self._catch_up(must_refresh=True)
        if not self._has_delivered:
            self._deliver(None, None)
        if has_ended:
            self.complete()
        elif self._thread is None:
            self._thread = threading.Thread(target=self._follow, name="jobtape-subscription", daemon=True)
            self._thread.start()
        return self

    def fetch(self) -> None:
        self._catch_up(must_refresh=True)

    def complete(self) -> None:
        """The webserver's observer queues through its loop, and it would drop what the flag overtook."""
        if self._loop is None or self._loop is _running_loop() or self._loop.is_closed():
            super().complete()
        else:
            self._loop.call_soon_threadsafe(super().complete)

    def stop(self) -> None:
        """Never waits, since the webserver calls it on its loop."""
        self._is_stopped = True
        self.complete()

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _follow(self) -> None:
        try:
            with contextlib.closing(Pace()) as pace, contextlib.suppress(NotFound):  # It has been deleted.
                while not self._is_stopped:
                    before = self._offsets
                    with self._lock, self._outage.endured():
                        pace.attend(self._log.live_tapes)
                    if self._catch_up(pace.is_refresh_due()):
                        break
                    if self._offsets != before:
                        pace.note_progress()
                    else:
                        pace.wait()
        finally:
            self.complete()
            self._deliver(None, None)  # The webserver looks at the flag only after an update.

    def _catch_up(self, must_refresh: bool) -> bool:
        """Returns whether the observer has had the whole log."""
        with self._lock:
            if must_refresh:
                with self._outage.endured():  # The spool can still be read while the store cannot.
                    self._log.refresh()
            with self._outage.endured():
                while self._observer and not self._is_stopped:
                    stdout, stdout_end = self._log.read(STDOUT, self._offsets[0], MAX_BYTES_CHUNK_READ)
                    stderr, stderr_end = self._log.read(STDERR, self._offsets[1], MAX_BYTES_CHUNK_READ)
                    if (stdout_end, stderr_end) == self._offsets:
                        return self._log.ends_at(STDOUT, stdout_end) and self._log.ends_at(STDERR, stderr_end)
                    self._offsets = stdout_end, stderr_end
                    self._deliver(for_display(stdout), for_display(stderr))
        return False

    def _deliver(self, stdout: bytes | None, stderr: bytes | None) -> None:
        if (observer := self._observer) and not self._is_stopped:
            self._has_delivered = True
            observer(CapturedLogData(self.log_key, stdout, stderr, self._manager.build_cursor(*self._offsets)))


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
