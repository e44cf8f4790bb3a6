"""Reading a stream as lines. A line ends at a newline or a gap, and belongs to the range of cursors that it begins in.

`LineReader` finds the starts of lines, and reads whole lines in flat memory. `BoundedLineReader` also cuts long lines,
so that the viewer can page through them in either direction.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jobtape._base.units import KIB, MIB
from jobtape._format import gaps, pieces
from jobtape._format.keys import Span
from jobtape._format.pieces import FRAME_BYTES, Frame, count_lines
from jobtape._format.records import RUNNING, Gap
from jobtape._store.stream import StreamReader

MAX_LINE_BYTES = 4 * MIB
CELL_BYTES = 16 * KIB

_REDRAW = re.compile(rb"\r[^\r]+\r")


class LineBlock(NamedTuple):
    """Whole lines, from cursor `start`. The last lacks its newline only at a gap or the stream's end."""

    start: int
    data: bytes


class Line(NamedTuple):
    """A line, a part of a long one, or a gap. It `is_drawn_over` if the next part of a progress bar replaces it.

    Its time is that of the text that it leaves on the screen, which follows its last carriage return.
    """

    time_us: int
    stream: str
    start: int
    end: int
    content: bytes | Gap
    is_drawn_over: bool = False


class LineReader(StreamReader):
    def line_start_from(self, cursor: int, limit: int | None = None) -> int:
        """Returns `cursor` if a line starts there, or else the start of the next line. It looks only up to `limit`."""
        for found in self.frames(cursor - 1, limit) if cursor else ():
            if isinstance(found, Gap):
                return max(cursor, found.start)
            if (newline := found.data.find(b"\n")) >= 0:
                return found.start + newline + 1
            cursor = found.end
        return cursor

    def start_of_last_lines(self, lines: int, start: int, end: int) -> int:
        """Returns where the last `lines` lines between two cursors begin. Lines in gaps do not count."""
        if lines == 0:
            return end
        is_last = True
        for frame in self._frames_backwards(start, end):
            data = frame.data.removesuffix(b"\n") if is_last else frame.data
            is_last = False
            if (found := count_lines(data)) < lines:
                lines -= found
                continue
            position = len(data)
            for _ in range(lines):
                position = data.rindex(b"\n", 0, position)
            return frame.start + position + 1
        return start

    def cursor_at(self, time_us: int) -> int:
        """Returns the start of the first line that began at or after a time."""
        low, high = 0, self.size
        while low < high:
            middle = (low + high) // 2
            frame = next((found for found in self.frames(middle, high) if isinstance(found, Frame)), None)
            if frame is None or frame.stamps[0][1] >= time_us:
                high = middle
            elif later := next((cursor for cursor, stamped in frame.stamps if stamped >= time_us), None):
                low = high = later
            else:
                low = frame.end
        return self.line_start_from(low)

    def whole_lines(self, start: int, end: int) -> Iterator[LineBlock | Span | Gap]:
        """Yields the lines that begin between two cursors. Of a line that is too long to hold, it yields the span."""
        held: list[memoryview] = []
        line = Span(start := self.line_start_from(start, end), start)  # This is the line that has not ended yet.

        def finish_line() -> Iterator[LineBlock | Span]:
            if line.size:
                yield line if line.size > MAX_LINE_BYTES else LineBlock(line.start, b"".join(held))

        for found in self._frames_to_end_of_line(start, end):
            if isinstance(found, Gap):
                yield from finish_line()
                yield found
                held, line = [], Span(found.end, found.end)
                continue
            data, first = memoryview(found.data), 0
            if last := found.data.rfind(b"\n") + 1:
                if line.size > MAX_LINE_BYTES:
                    first = found.data.find(b"\n") + 1
                    yield Span(line.start, found.start + first)
                if first < last:
                    yield LineBlock(found.start + first if first else line.start, b"".join([*held, data[first:last]]))
                held = []
            line = Span(found.start + last if last else line.start, found.end)
            held.append(data[last:])
            if line.size > MAX_LINE_BYTES:
                held = []
        yield from finish_line()

    def _frames_to_end_of_line(self, start: int, end: int) -> Iterator[Frame | Gap]:
        found = None
        for found in self.frames(start, end):
            yield found
        if found and found.end == end:
            yield from self.frames(end, self.line_start_from(end))

    def _frames_backwards(self, start: int, end: int) -> Iterator[Frame]:
        step, known = 16 * KIB, self.known_gaps()
        while end > start:
            if gap := gaps.gap_at(known, end - 1):
                end = gap.start
                continue
            earlier = max(start, end - step)
            yield from reversed([found for found in self.frames(earlier, end) if isinstance(found, Frame)])
            end, step = earlier, min(step * 4, FRAME_BYTES)


class BoundedLineReader(LineReader):
    """A line that fills a whole cell of a fixed grid is cut near that cell's end.

    So where the cuts fall depends only on the bytes nearby, and not on where reading began.
    """

    def line_start(self, cursor: int) -> int:
        """Returns the start of the line or gap that `cursor` lies in."""
        first = max(0, cursor // CELL_BYTES - 2) * CELL_BYTES
        for block in _joined(self.frames(first, cursor + CELL_BYTES)):
            if cursor < block.end:
                return _line_start_in(block, cursor) if isinstance(block, Frame) else self._gap_start(cursor)
        return min(cursor, self.size)

    def line_start_from(self, cursor: int, limit: int | None = None) -> int:
        start = self.line_start(cursor)
        line = next(self.lines(start, self.size), None) if start < cursor else None
        return line.end if line else start

    def cursor_at(self, time_us: int) -> int:
        """Returns the start of the first line whose time is no earlier. It may have begun before."""
        cursor = super().cursor_at(time_us)
        before = next(self.lines(self.line_start(cursor - 1), cursor), None) if cursor else None
        return before.start if before and before.time_us >= time_us else cursor

    def settled_size(self) -> int:
        """Returns the size without a last line that may yet grow."""
        is_running, size = self.tape.state == RUNNING, self.size
        last = next(self.frames(size - 1, size), None) if is_running and size else None
        return self.line_start(size - 1) if isinstance(last, Frame) and last.data != b"\n" else size

    def lines(self, cursor: int, limit: int) -> Iterator[Line]:
        """Yields the lines between two line starts, backwards if `limit` is the earlier."""
        for block in self.blocks(cursor, limit):
            if isinstance(block, Gap):
                yield Line(self._time_before(block.start), self.name, block.start, block.end, block)
                continue
            bounds = list(cut_lines(block, block.start, block.end))
            for start, end in reversed(bounds) if limit < cursor else bounds:
                is_drawn_over = not block.data.startswith(b"\n", end - 1 - block.start) and self._is_redrawn_at(end)
                yield line_in(block, self.name, Span(start, end), is_drawn_over)

    def blocks(self, cursor: int, limit: int) -> Iterator[Frame | Gap]:
        """Yields what `lines` would, many lines at a time. Blocks begin small, since a reader seldom goes far."""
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


def line_in(block: Frame, stream: str, span: Span, is_drawn_over: bool = False) -> Line:
    data = block.data[span.start - block.start : span.end - block.start]
    drawn_from = data.rstrip(b"\r\n").rfind(b"\r") + 1
    return Line(block.time_at(span.start + drawn_from), stream, *span, data, is_drawn_over)


def cut_lines(block: Frame, start: int, end: int) -> Iterator[Span]:
    """Yields the bounded lines between two line starts in a block."""
    while start < end:
        yield Span(start, start := _line_end(block, start))


def _line_start_in(block: Frame, cursor: int) -> int:
    """Returns where a line begins. The block must begin at a line or a cell."""
    start = block.start + block.data.rfind(b"\n", 0, cursor - block.start) + 1
    return list(cut_lines(block, start, cursor + 1))[-1].start


def _line_end(block: Frame, start: int) -> int:
    data, edge = block.data, start + -start % CELL_BYTES + CELL_BYTES - block.start
    if (newline := data.find(b"\n", start - block.start, edge)) >= 0:
        return block.start + newline + 1
    if edge > len(data):
        return block.end
    if redraw := _REDRAW.search(data, edge - CELL_BYTES // 4, edge):
        return block.start + redraw.start()
    # The cut falls neither inside a character, nor where the carriage return of a CRLF would pass for a redraw.
    places = (at for at in range(edge - 1, edge - 9, -1) if data[at] & 0xC0 != 0x80 and data[at] != ord("\r"))
    return block.start + next(places, edge - 1)


def _joined(found: Iterable[Frame | Gap]) -> Iterator[Frame | Gap]:
    for _, alike in itertools.groupby(found, type):
        parts = list(alike)
        frames = [part for part in parts if isinstance(part, Frame)]
        yield from [pieces.join(frames)] if frames else parts
