"""Reading a log at its head, and then from its end backwards for as long as is wanted."""

import bisect
from collections.abc import Iterator

from jobtape._base.units import KIB, MIB
from jobtape._diagnosis.evidence import Log
from jobtape._diagnosis.rules import Rulebook
from jobtape._diagnosis.scan import Hit, scan
from jobtape._format.keys import Span

BLOCK_BYTES = MIB + 64 * KIB

_HEAD_BYTES = 128 * KIB
_LEAD_BYTES = 32 * KIB
_MAX_MINOR_HITS = 500


class Reading:
    """The log must hold something. `hits` are in order."""

    def __init__(self, rulebook: Rulebook, log: Log) -> None:
        self.log = log
        self.hits: list[Hit] = []
        self.unread_bytes = sum(held.end - held.start for held in log.held)
        self._rulebook = rulebook
        first = log.held[0]
        self._head_end = first.start
        self._read_back_to = log.held[-1].end
        if self.unread_bytes > BLOCK_BYTES:
            self._head_end = min(first.end, first.start + _HEAD_BYTES)
            self.hits = _outlived(self._scan(first, Span(first.start, self._head_end)))
        self._blocks = self._blocks_backwards()
        self.widen()
        self.end_us = log.time_at(log.held[-1].end - 1)

    def widen(self) -> bool:
        """Reads one more block, if there is one, and says whether it added any hit."""
        if not self.unread_bytes:
            return False
        held, block = next(self._blocks)
        self._read_back_to = block.start
        hits = self._scan(held, block)
        if len(self.hits) > _MAX_MINOR_HITS:  # A log may complain on every page, and memory must not grow with it.
            hits = _outlived([hit for hit in hits if hit.is_grave][:1])
        at = bisect.bisect_left(self.hits, block.start, key=lambda hit: hit.cursor)
        self.hits[at:at] = hits
        return bool(hits)

    def has_lead_up_to(self, hit: Hit) -> bool:
        """Whether all that follows a hit has been read, and enough before it to show that it is no consequence."""
        return not self.unread_bytes or hit.cursor - self._read_back_to >= _LEAD_BYTES

    def _blocks_backwards(self) -> Iterator[tuple[Span, Span]]:
        for held in reversed(self.log.held):
            start = max(held.start, self._head_end)
            for end in range(held.end, start, -BLOCK_BYTES):
                yield held, Span(max(start, end - BLOCK_BYTES), end)

    def _scan(self, held: Span, block: Span) -> list[Hit]:
        self.unread_bytes -= block.end - block.start
        return scan(self._rulebook, self.log, held, block)


def _outlived(hits: list[Hit]) -> list[Hit]:
    """Or the last of them would seem to lead straight into the next hit that is kept."""
    return hits[:-1] + [hit._replace(sequel=hit.sequel._replace(is_progress=True)) for hit in hits[-1:]]
