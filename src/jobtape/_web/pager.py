"""Pages of a tape's streams, interleaved by time and drawn as a terminal would draw them.

A position is a cursor for each stream, at a line's start. Pages that meet at a position hold each line
once, in whichever direction they were read and whatever the clocks did.

A line may draw over rows that earlier pages gave. So a page numbers each stream's rows from the one that the terminal's
cursor is on at its start, and says how far the cursor moves. A row has the time and place of its last drawing.
"""

import heapq
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jobtape._base.escapes import Screen
from jobtape._base.units import KIB
from jobtape._format import gaps
from jobtape._format.keys import Span
from jobtape._format.pieces import Frame
from jobtape._format.records import Gap
from jobtape._reading.lines import BoundedLineReader, Line, LineBlock, cut_lines, line_in
from jobtape._reading.search.matches import matching_spans
from jobtape._reading.search.pattern import Pattern
from jobtape._store.tape import StoredTape
from jobtape._web import limits

Position = list[int]

_WARM_UP_BYTES = 8 * KIB
_EXCERPT_CHARS_BEFORE = 140
_EXCERPT_CHARS = 400
_ERASING = re.compile(rb"\x1b|\r(?!\n)")
_MOST_GUESSES = 24
_NEAR_ENOUGH_SHARE = 0.002


class LineRange(NamedTuple):
    """The lines between two positions."""

    start: Position
    end: Position
    lines: list[Line]

    def then(self, later: "LineRange") -> "LineRange":
        return LineRange(self.start, later.end, self.lines + later.lines)


class _SearchStep(NamedTuple):
    """One stream has been searched as far as `cursor`."""

    time_us: int
    stream: int
    cursor: int
    match: Line | None = None


class Pager:
    def __init__(self, tape: StoredTape, streams: Sequence[str]) -> None:
        self.tape = tape
        self.readers = [BoundedLineReader(tape, name) for name in streams]
        self.state = tape.state
        self.settled = [reader.settled_size() for reader in self.readers]

    def at_time(self, time_us: int) -> Position:
        return self.clamp(reader.cursor_at(time_us) for reader in self.readers)

    def at_cursor(self, stream: str, cursor: int) -> Position:
        """Returns the position of the line that a cursor lies in, with the other streams at the same time."""
        own = next(reader for reader in self.readers if reader.name == stream)
        start = own.line_start(max(0, min(cursor, own.size - 1)))
        line = next(own.lines(start, own.size), None)
        time_us = line.time_us if line else 0
        # Of lines with the same time, those of the earlier stream come first.
        ties = [index < self.readers.index(own) for index in range(len(self.readers))]
        return self.clamp(
            start if reader is own else reader.cursor_at(time_us + is_earlier)
            for reader, is_earlier in zip(self.readers, ties, strict=True)
        )

    def at_offset(self, offset: int) -> Position:
        """Returns a position that has about so many held bytes before it, in all of the streams together."""
        held = [
            gaps.subtract(Span(0, end), one.known_gaps()) for one, end in zip(self.readers, self.settled, strict=True)
        ]
        low, high = [0] * len(held), [sum(span.size for span in spans) for spans in held]
        position, near_enough = self.settled, _NEAR_ENOUGH_SHARE * sum(high)
        for guess in range(_MOST_GUESSES if offset < sum(high) else 0):
            # Streams mostly grow in step, so the first guess is mostly right. After it, the widest range is halved.
            at = max(range(len(held)), key=lambda at: high[at] - low[at])
            into = (low[at] + high[at]) // 2 if guess else high[at] * offset // sum(high)
            position = self.at_cursor(self.readers[at].name, _cursor_after(held[at], into))
            before = list(map(_held_before, held, position))
            if abs(sum(before) - offset) <= near_enough or (guess and before in (low, high)):
                break
            low, high = (before, high) if sum(before) < offset else (low, before)
        return position

    def clamp(self, cursors: Iterable[int]) -> Position:
        return list(map(min, cursors, self.settled))

    def after(self, position: Position, count: int) -> LineRange:
        tracks = map(BoundedLineReader.lines, self.readers, position, self.settled)
        lines = list(_take_a_page(heapq.merge(*tracks, key=_time_of), count))
        ends = {line.stream: line.end for line in lines}
        return LineRange(position, self._moved(position, ends), lines)

    def before(self, position: Position, count: int) -> LineRange:
        tracks = [reader.lines(cursor, 0) for reader, cursor in zip(self.readers, position, strict=True)]
        lines = list(_take_a_page(heapq.merge(*reversed(tracks), key=_time_of, reverse=True), count))
        starts = {line.stream: line.start for line in lines}
        return LineRange(self._moved(position, starts), position, lines[::-1])

    def page(self, line_range: LineRange, pattern: Pattern | None) -> dict[str, object]:
        is_at_end = line_range.end == self.settled
        sizes = [reader.size for reader in self.readers]
        unended = self._open_lines(sizes) if is_at_end else []
        screens = {
            one.name: _StreamScreen(one, at, pattern) for one, at in zip(self.readers, line_range.start, strict=True)
        }
        for line in line_range.lines:
            screens[line.stream].feed(line)
        moves = [screen.cursor_row for screen in screens.values()]
        for line in unended:
            screens[line.stream].feed(line, is_open=True)
        rows = heapq.merge(*(screen.entries() for screen in screens.values()), key=lambda entry: entry[1]["time_us"])
        entries: dict[str, list[object]] = {"lines": [], "open": [], "redraws": []}
        for kind, entry in rows:
            entries[kind].append(entry)
        return {
            **entries,
            "moves": moves,
            "open_rows": [screen.open_row for screen in screens.values()],
            "start": line_range.start,
            "end": line_range.end,
            "at_end": is_at_end,
            "sizes": sizes,
            "state": self.state,
        }

    def search(self, pattern: Pattern, start: Position | None, is_backward: bool, count: int) -> dict[str, object]:
        """Searches for a short while. It returns the matching lines in the order met, and where to go on from."""
        deadline = time.monotonic() + limits.SECONDS_PER_SCAN
        first, last = [0] * len(self.readers), [reader.size for reader in self.readers]
        position = list(map(min, start or (last if is_backward else first), last))
        ends = first if is_backward else last
        tracks = [_search_steps(one, at, pattern, position[at], ends[at]) for at, one in enumerate(self.readers)]
        matches = []
        for step in heapq.merge(*tracks, reverse=is_backward):
            position[step.stream] = step.cursor
            if step.match:
                matches.append(_match_json(step.match, pattern))
            if len(matches) == count or time.monotonic() > deadline:
                break
        else:
            position = ends
        return {"matches": matches, "next": None if position == ends else position, "settled": self.settled}

    def _open_lines(self, sizes: Position) -> list[Line]:
        tracks = map(BoundedLineReader.lines, self.readers, self.settled, sizes)
        return [line for track in tracks if (line := next(track, None))]

    def _moved(self, position: Position, cursors: dict[str, int]) -> Position:
        return [cursors.get(reader.name, cursor) for reader, cursor in zip(self.readers, position, strict=True)]


class _StreamScreen:
    """One stream's screen. The lines before the page are drawn first, for the colour and the cursor that they leave."""

    def __init__(self, reader: BoundedLineReader, cursor: int, pattern: Pattern | None) -> None:
        self.open_row: int | None = None
        self._pattern, self._screen = pattern, Screen()
        self._unknown_gaps = reader.unknown_gaps()
        for line in reader.lines(reader.line_start(max(0, cursor - _WARM_UP_BYTES)), cursor) if cursor else ():
            self._draw(line)
        self._origin, self._lines_before = self._screen.cursor_row, self._screen.lines_fed
        self._first_new_row = self._first_open_row = self._row_count()
        self._lines: list[Line] = []
        self._gaps: list[tuple[str, dict[str, Any]]] = []

    @property
    def cursor_row(self) -> int:
        return self._screen.cursor_row - self._origin

    def feed(self, line: Line, is_open: bool = False) -> None:
        known = [line.content] if isinstance(line.content, Gap) else []
        self._add_gaps(line, [gap for gap in self._unknown_gaps if gap.start == line.start == 0] + known, is_open)
        if self._draw(line):
            self._lines.append(line)
            self.open_row = self.cursor_row - 1 if is_open else None
        if not is_open:
            self._first_open_row = self._row_count()
        self._add_gaps(line, [gap for gap in self._unknown_gaps if line.start < gap.start <= line.end], is_open)

    def entries(self) -> list[tuple[str, dict[str, Any]]]:
        """Returns the JSON of each gap and of each row that the page drew, in order, with the list that it goes in."""
        entries = list(self._gaps)
        for number, row in enumerate(self._screen.rows, self._screen.first_row - self._origin):
            if row.drawn_by < self._lines_before:
                continue
            line = self._lines[row.drawn_by - self._lines_before]
            spans = row.spans(self._pattern.highlights(row.text) if self._pattern else ())
            entry = _place_json(line) | {"row": number, "spans": spans}
            if not row.text.strip() and isinstance(line.content, bytes) and _ERASING.search(line.content):
                entry["erased"] = True
            if number < self._first_new_row:
                entries.append(("redraws", entry | {"back": self._first_new_row - number}))
            else:
                entries.append(("lines" if number < self._first_open_row else "open", entry))
        return sorted(entries, key=lambda entry: entry[1]["row"])

    def _draw(self, line: Line) -> bool:
        if isinstance(line.content, Gap) or line.is_drawn_over:
            return False
        self._screen.feed(line.content.removesuffix(b"\n").decode(errors="replace"))
        return True

    def _row_count(self) -> int:
        return self._screen.first_row + len(self._screen.rows) - self._origin

    def _add_gaps(self, line: Line, found: Iterable[Gap], is_open: bool) -> None:
        """A gap takes up no row. It stands above the one that the cursor is on."""
        for gap in found:
            entry = _place_json(line._replace(start=gap.start, end=gap.end)) | {"gap": gaps.explain(gap)}
            self._gaps.append(("open" if is_open else "lines", entry | {"row": self.cursor_row}))


def _held_before(held: Sequence[Span], cursor: int) -> int:
    return sum(max(0, min(cursor, span.end) - span.start) for span in held)


def _cursor_after(held: Sequence[Span], count: int) -> int:
    for span in held:
        if count < span.size:
            return span.start + count
        count -= span.size
    return held[-1].end if held else 0


def _search_steps(
    reader: BoundedLineReader, index: int, pattern: Pattern, cursor: int, limit: int
) -> Iterator[_SearchStep]:
    is_backward = limit < cursor
    for block in reader.blocks(cursor, limit):
        if isinstance(block, Frame):
            lines = _matching_lines(reader.name, block, pattern)
            for line in reversed(list(lines)) if is_backward else lines:
                yield _SearchStep(line.time_us, index, line.start if is_backward else line.end, line)
            edge = block.start if is_backward else block.end
            yield _SearchStep(block.time_at(edge), index, edge)


def _matching_lines(stream: str, block: Frame, pattern: Pattern) -> Iterator[Line]:
    # Of a long line, each part counts alone.
    for line in matching_spans(pattern, LineBlock(block.start, block.data)):
        for span in cut_lines(block, *line):
            part = line_in(block, stream, span)
            if span == line or (isinstance(part.content, bytes) and pattern.matching_lines(part.content)):
                yield part


def _match_json(line: Line, pattern: Pattern) -> dict[str, object]:
    # The excerpt is the text around the first match. Of a progress bar, it is from the last state that matches.
    data = line.content
    assert isinstance(data, bytes)
    if b"\r" in (data := data.rstrip(b"\r\n")):
        states = list(matching_spans(pattern, LineBlock(0, data.replace(b"\r", b"\n"))))
        data = data[slice(*states[-1])] if states else data
    (screen := Screen()).feed(data.removesuffix(b"\n").decode(errors="replace"))
    row = max(screen.rows, key=lambda row: (bool(pattern.highlights(row.text)), len(row.text)))
    highlights = pattern.highlights(row.text)
    first = max(0, highlights[0][0] - _EXCERPT_CHARS_BEFORE) if highlights else 0
    return _place_json(line) | {"spans": row.spans(highlights, slice(first, first + _EXCERPT_CHARS))}


def _place_json(line: Line) -> dict[str, Any]:
    return {"stream": line.stream, "start": line.start, "end": line.end, "time_us": line.time_us}


def _time_of(line: Line) -> int:
    return line.time_us


def _take_a_page(lines: Iterator[Line], count: int) -> Iterator[Line]:
    shown_bytes = passed_bytes = 0
    for line in lines:
        yield line
        if line.is_drawn_over:
            passed_bytes += line.end - line.start
        else:
            count -= 1
            shown_bytes += len(line.content) if isinstance(line.content, bytes) else 0
        if count <= 0 or shown_bytes >= limits.SHOWN_BYTES_PER_PAGE or passed_bytes >= limits.PASSED_BYTES_PER_PAGE:
            return
