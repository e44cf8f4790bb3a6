"""`--time`, which stands still while the job is suspended."""

import time
from collections.abc import Callable

from jobtape._system.loop import Callback, Loop

_TICK_S = 0.5
_SUSPENDED_IF_LATE_BY_S = 0.5


class TimeLimit:
    """Counts time in short ticks. A scheduler suspends us along with the job, which shows as a tick that comes late."""

    def __init__(self, loop: Loop, limit_s: float, is_job_stopped: Callable[[], bool], on_reached: Callback) -> None:
        self._loop, self._left_s, self._is_job_stopped, self._on_reached = loop, limit_s, is_job_stopped, on_reached
        self._is_cancelled = False
        self._await_tick()

    def cancel(self) -> None:
        self._is_cancelled = True

    def _await_tick(self) -> None:
        began_at, pause_s = time.monotonic(), min(max(self._left_s, 0), _TICK_S)
        self._loop.call_later(pause_s, lambda: self._tick(time.monotonic() - began_at, pause_s))

    def _tick(self, elapsed_s: float, pause_s: float) -> None:
        if self._is_cancelled:
            return
        if elapsed_s < pause_s + _SUSPENDED_IF_LATE_BY_S and not self._is_job_stopped():
            self._left_s -= elapsed_s
        if self._left_s > 0:
            self._await_tick()
        else:
            self._on_reached()
