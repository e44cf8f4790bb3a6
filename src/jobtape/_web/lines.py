"""A stream as lines of bounded length, forwards or backwards from any of them.

A line ends at a newline or a gap. One that fills a whole cell of a fixed grid is also cut near that
cell's end. So where the cuts fall depends only on the bytes nearby, and not on where reading began.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jobtape._base.units import KIB
from jobtape._format import pieces
from jobtape._format.pieces import FRAME_BYTES, Frame
from jobtape._format.records import RUNNING, Gap
from jobtape._store.stream import StreamReader

CELL_BYTES = 16 * KIB

_REDRAW = re.compile(rb"\r[^\r]+\r")


class Line(NamedTuple):
    """`is_drawn_over` if it was cut from a progress bar, whose next part replaces it."""

    time_us: int
    stream: str
    start: int
    end: int
    content: bytes | Gap
    is_drawn_over: bool = False


class LineReader(StreamReader):
    def line_start(self, cursor: int) -> int:
        """The start of the line or gap that `cursor` lies in."""
        first = max(0, cursor // CELL_BYTES - 2) * CELL_BYTES
        for block in _joined(self.frames(first, cursor + CELL_BYTES)):
            if cursor < block.end:
                return line_around(block, cursor)[0] if isinstance(block, Frame) else self._gap_start(cursor)
        return min(cursor, self.size)

    def line_start_from(self, cursor: int) -> int:
        """As in any reader, but it never has far to read."""
        start = self.line_start(cursor)
        line = next(self.lines(start, self.size), None) if start < cursor else None
        return line.end if line else start

    def settled_size(self) -> int:
        """All but a last line that may yet grow."""
        is_running, size = self.tape.state == RUNNING, self.size
        last = next(self.frames(size - 1, size), None) if is_running and size else None
        return self.line_start(size - 1) if isinstance(last, Frame) and last.data != b"\n" else size

    def lines(self, cursor: int, limit: int) -> Iterator[Line]:
        """Those between two line starts, backwards if `limit` is the earlier."""
        for block in self.blocks(cursor, limit):
            if isinstance(block, Gap):
                yield Line(self._time_before(block.start), self.name, block.start, block.end, block)
                continue
            bounds = list(itertools.pairwise(_line_starts(block)))
            for start, end in reversed(bounds) if limit < cursor else bounds:
                data = block.data[start - block.start : end - block.start]
                is_drawn_over = not data.endswith(b"\n") and self._is_redrawn_at(end)
                yield Line(block.time_at(start), self.name, start, end, data, is_drawn_over)

    def blocks(self, cursor: int, limit: int) -> Iterator[Frame | Gap]:
        """As `lines`, many at a time. Blocks begin small, since a reader seldom goes far."""
        step = 3 * CELL_BYTES
        while cursor != limit:
            if limit < cursor:
                edge = limit if cursor - step <= limit else max(limit, self.line_start(cursor - step))
            else:
                edge = limit if cursor + step >= limit else min(limit, self._start_or_gap_end(cursor + step))
            blocks = list(_joined(self.frames(min(cursor, edge), max(cursor, edge))))
            yield from reversed(blocks) if limit < cursor else blocks
            if not blocks or blocks[-1].end < max(cursor, edge):
                return  # The rest is on its way to the store.
            cursor, step = edge, min(2 * step, FRAME_BYTES)

    def _time_before(self, cursor: int) -> int:
        frame = self.frame_at(cursor - 1) if cursor else None
        return frame.time_at(cursor - 1) if isinstance(frame, Frame) else self.tape.start.time_us

    def _gap_start(self, cursor: int) -> int:
        gap = self.frame_at(cursor)
        return gap.start if isinstance(gap, Gap) else cursor

    def _start_or_gap_end(self, cursor: int) -> int:
        found = self.frame_at(cursor)
        return found.end if isinstance(found, Gap) else self.line_start(cursor)

    def _is_redrawn_at(self, cursor: int) -> bool:
        frame = self.frame_at(cursor)
        return isinstance(frame, Frame) and frame.data.startswith(b"\r", cursor - frame.start)


def line_around(block: Frame, cursor: int) -> tuple[int, int]:
    """The start and end of the line that `cursor` lies in. The block must begin at a line or a cell."""
    start = block.start + block.data.rfind(b"\n", 0, cursor - block.start) + 1
    while (end := _line_end(block, start)) <= cursor:
        start = end
    return start, end


def _line_starts(block: Frame) -> Iterator[int]:
    """And the block's end."""
    yield (cursor := block.start)
    while cursor < block.end:
        yield (cursor := _line_end(block, cursor))


def _line_end(block: Frame, start: int) -> int:
    data, edge = block.data, start + -start % CELL_BYTES + CELL_BYTES - block.start
    if (newline := data.find(b"\n", start - block.start, edge)) >= 0:
        return block.start + newline + 1
    if edge > len(data):
        return block.end
    if redraw := _REDRAW.search(data, edge - CELL_BYTES // 4, edge):
        return block.start + redraw.start()
    # Neither inside a character, nor where the carriage return of a CRLF would pass for a redraw.
    places = (at for at in range(edge - 1, edge - 9, -1) if data[at] & 0xC0 != 0x80 and data[at] != ord("\r"))
    return block.start + next(places, edge - 1)


def _joined(found: Iterable[Frame | Gap]) -> Iterator[Frame | Gap]:
    for _, alike in itertools.groupby(found, type):
        parts = list(alike)
        frames = [part for part in parts if isinstance(part, Frame)]
        yield from [pieces.join(frames)] if frames else parts
