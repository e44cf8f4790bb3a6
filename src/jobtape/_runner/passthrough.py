"""Copying output to where it would have gone without jobtape.

The recorder writes only to pipes of ours, which it can do without blocking and without loss if it is
killed. A thread in the supervisor takes it from there to the terminal, file or pipe that the user gave.
"""

import contextlib
import errno
import os
import select
import stat
import threading
import time
from collections.abc import Callable

from jobtape._base.units import MIB
from jobtape._schedulers.placement import mender_for
from jobtape._system import descriptors, linux
from jobtape._system.loop import Loop

_CHUNK_BYTES = MIB // 4
_SPLICE_FROM_BYTES = MIB // 16


class Passthrough:
    """Copies to one target, and runs callbacks in the loop. It reads on after a failure, so no recorder waits."""

    def __init__(
        self,
        loop: Loop,
        target: int,
        on_failure: Callable[["Passthrough", OSError], None],
        on_output: Callable[[], None] | None,
        on_done: Callable[[], None],
    ) -> None:
        self.streams: list[str] = []
        self.is_done = self.has_failed = False
        self.passed_bytes = 0
        self._writing_since = float("inf")
        self.target_stat = os.fstat(target)
        self._loop, self._on_failure, self._on_output, self._on_done = loop, on_failure, on_output, on_done
        self._target = descriptors.copy_of(target)
        self._mend = mender_for(target)
        self._source, self.sink = os.pipe()
        os.set_blocking(self.sink, False)
        self._can_splice = linux.is_available() and stat.S_ISFIFO(self.target_stat.st_mode)
        self._pause_asked, self._ask_pause = os.pipe()
        self.is_paused = False
        threading.Thread(target=self._run, name="passthrough", daemon=True).start()

    def is_stuck(self, for_s: float) -> bool:
        """Whether the reader has kept one write waiting that long."""
        return time.monotonic() > self._writing_since + for_s

    def inject(self, data: bytes) -> bool:
        """Queues a short message of ours behind the job's output. Returns False if there is no room."""
        with contextlib.suppress(BlockingIOError):
            return self.sink >= 0 and os.write(self.sink, data) > 0
        return False

    def close(self) -> None:
        """Closes our end. The thread ends once the recorder has closed its end too, and all is copied."""
        if self.sink >= 0:
            os.close(self.sink)
            self.sink = -1

    def pause(self) -> None:
        """Asks the thread to end with no output in hand, as it must before a fork. `on_done` is then called."""
        if not self.is_done:
            os.write(self._ask_pause, b"\0")

    def resume_in_child(self) -> None:
        """Starts the thread again after a fork. If it had not paused, it took some output along, so we give up."""
        if self.is_paused:
            os.read(self._pause_asked, 1)
            self.is_paused = False
            self._loop.start_thread(self._run, "passthrough")
        elif not self.is_done:
            self._end()

    def _run(self) -> None:
        try:
            self._copy()
        except OSError as error:
            failure, self.has_failed = error, True
            self._loop.call_from_thread(lambda: self._on_failure(self, failure))
            while os.read(self._source, _CHUNK_BYTES):
                pass
        self._loop.call_from_thread(self._on_done if self.is_paused else self._end)

    def _end(self) -> None:
        if not self.is_done:
            for fd in (self._source, self._target, self._pause_asked, self._ask_pause):
                os.close(fd)
            self.is_done = True
            self._on_done()

    def _copy(self) -> None:
        poll = select.poll()
        poll.register(self._source, select.POLLIN)
        poll.register(self._pause_asked, select.POLLIN)
        if stat.S_ISFIFO(self.target_stat.st_mode):
            poll.register(self._target, 0)  # This makes the job's very next write fail, as it would without us.
        while True:
            ready = dict(poll.poll())
            if self._pause_asked in ready:
                self.is_paused = True
                return
            if self._target in ready:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
            self._writing_since = time.monotonic()
            try:
                if not (count := self._copy_some()):
                    return
                self.passed_bytes += count
            finally:
                self._writing_since = float("inf")
            if self._on_output:
                self._loop.call_from_thread(self._on_output)

    def _copy_some(self) -> int:
        with contextlib.suppress(OSError):
            # A splice takes a page of the pipe for each write, so 16 short lines would fill it.
            if self._can_splice and descriptors.waiting_in(self._source) >= _SPLICE_FROM_BYTES:
                return os.splice(self._source, self._target, MIB)
        data = os.read(self._source, _CHUNK_BYTES)
        descriptors.write_all(self._target, self._mend(data))
        return len(data)
