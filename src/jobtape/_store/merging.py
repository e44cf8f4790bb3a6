"""Which small pieces to merge, so that a slow log stays at few objects and no byte is uploaded often."""

from collections.abc import Iterator, Mapping

from jobtape._base.units import MIB
from jobtape._format.keys import Span

_MAX_RAW_BYTES = 32 * MIB
_MAX_STORED_BYTES = 4 * MIB
_SMALL = 0.25
_MAX_SMALL_PIECES = 48
_GROWTH_WANTED = (16, 8, 4, 2)


def choose_merge(stored_bytes: Mapping[Span, int], max_raw_bytes: int, shipped: int) -> list[Span]:
    """Neighbouring pieces to make one of, or none. A piece that is a quarter full is never merged."""

    def fullness(span: Span) -> float:
        return max(span.size / min(max_raw_bytes, _MAX_RAW_BYTES), stored_bytes[span] / _MAX_STORED_BYTES)

    for row in _rows(sorted(span for span in stored_bytes if fullness(span) < _SMALL)):
        total = 0.0
        for count, span in enumerate(row):
            if (total := total + fullness(span)) > 1:
                return row[:count]
        if row[-1].end < shipped and len(row) > 1:  # A large piece or a gap follows, so this row is finished.
            return row
        if len(row) > _MAX_SMALL_PIECES:
            return _newest_tier(row)
    return []


def _rows(spans: list[Span]) -> Iterator[list[Span]]:
    row: list[Span] = []
    for span in spans:
        if row and row[-1].end != span.start:
            yield row
            row = []
        row.append(span)
    if row:
        yield row


def _newest_tier(row: list[Span]) -> list[Span]:
    """As many of the newest as leave each of their bytes in a piece many times larger than it was in."""
    for growth in _GROWTH_WANTED:
        for first in range(len(row) - 1):
            if max(span.size for span in row[first:]) * growth <= row[-1].end - row[first].start:
                return row[first:]
    return row[-2:]
