"""Which stream is read when, so that two streams stay as nearly in order as two pipes allow."""

import select
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobtape._recorder.pump import Pump

_NAP_S = 0.001
_NAP_AFTER_READS = 20
_WAIT_FOR_LINE_END_S = 0.005
_READS_FOR_LINE_END = 32


class Streak:
    """Notices one stream that writes a line at a time, without pause. A nap then gathers many lines into
    one read. It would also scramble two streams, so a write to any other ends the nap and the streak.
    """

    def __init__(self) -> None:
        self._pump: Pump | None = None
        self._reads = 0
        self._read_at = 0.0

    def nap_if_worthwhile(self, pump: "Pump", is_small_read: bool) -> None:
        now = time.monotonic()
        goes_on = is_small_read and pump is self._pump and now - self._read_at < _NAP_S / 2
        self._pump, self._reads, self._read_at = pump, self._reads + 1 if goes_on else 0, now
        if self._reads >= _NAP_AFTER_READS:
            _wait_for_input(pump.siblings, _NAP_S)
            self._read_at = time.monotonic()


class Turns:
    """The streams that share a sink. One gives it up only between lines, unless its line is slow to end.

    A program may write a line and its newline separately, and a full sink may take half a line.
    """

    def __init__(self) -> None:
        self._holder: Pump | None = None
        self._waiter: Pump | None = None
        self._patience_s, self._reads_left = 0.0, 0

    def take(self, pump: "Pump") -> bool:
        """Whether `pump` may read now. If not, it should ask again when the sink has room."""
        if self._holder is None:
            self._holder = pump
        if self._holder is not pump and self._waiter is None:
            self._waiter, self._patience_s, self._reads_left = pump, _WAIT_FOR_LINE_END_S, _READS_FOR_LINE_END
        if self._waiter is not None:
            if not self._finish_line(self._holder):
                return False
            self._holder, self._waiter = self._waiter, None
        return self._holder is pump

    def is_wanted_by(self, pump: "Pump") -> bool:
        """A stream with nothing to say leaves the turn where it is."""
        return pump in (self._holder, self._waiter) or _wait_for_input([pump], 0)

    def _finish_line(self, holder: "Pump") -> bool:
        """False if the sink is full. Time spent waiting for the sink is not the line's fault."""
        while not holder.has_ended:
            if not holder.flush_echo():
                return False
            if not self._reads_left or not holder.is_mid_line():
                break
            began_at = time.monotonic()
            _wait_for_input([holder], self._patience_s)
            self._patience_s -= time.monotonic() - began_at
            self._reads_left -= 1
            if not holder.move():
                break
        return True


def _wait_for_input(pumps: "Sequence[Pump]", timeout_s: float) -> bool:
    poll = select.poll()
    for pump in pumps:
        if not pump.has_ended:
            poll.register(pump.fds.source, select.POLLIN)
    return bool(poll.poll(max(timeout_s, 0) * 1000))
