"""Searching a tape from a position, in either direction, for a short while at a time."""

import heapq
import time
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._base.escapes import Screen
from jobtape._format.pieces import Frame
from jobtape._web import limits
from jobtape._web.lines import Line, LineReader, line_around
from jobtape._web.pager import Pager, Position, place_of, spans_of
from jobtape._web.pattern import Pattern

_EXCERPT_BYTES_BEFORE = 140
_EXCERPT_BYTES = 400


class _Step(NamedTuple):
    """One stream has been searched as far as `cursor`. A match's content is the part around it."""

    time_us: int
    stream: int
    cursor: int
    match: Line | None = None


def search(pager: Pager, pattern: Pattern, start: Position | None, is_backward: bool, count: int) -> dict[str, object]:
    """Matching lines in the order met, and where to go on from if there is more to search."""
    deadline = time.monotonic() + limits.SECONDS_PER_SCAN
    first, last = [0] * len(pager.readers), [reader.size for reader in pager.readers]
    position = list(map(min, start or (last if is_backward else first), last))
    ends = first if is_backward else last
    tracks = [_steps(reader, at, pattern, position[at], ends[at]) for at, reader in enumerate(pager.readers)]
    matches = []
    for step in heapq.merge(*tracks, reverse=is_backward):
        position[step.stream] = step.cursor
        if step.match:
            matches.append(_described(step.match, pattern))
        if len(matches) == count or time.monotonic() > deadline:
            break
    else:
        position = ends
    return {"matches": matches, "next": None if position == ends else position}


def _steps(reader: LineReader, index: int, pattern: Pattern, cursor: int, limit: int) -> Iterator[_Step]:
    is_backward = limit < cursor
    for block in reader.blocks(cursor, limit):
        if isinstance(block, Frame):
            lines = _matching_lines(reader.name, block, pattern)
            for line in reversed(list(lines)) if is_backward else lines:
                yield _Step(line.time_us, index, line.start if is_backward else line.end, line)
            edge = block.start if is_backward else block.end
            yield _Step(block.time_at(edge), index, edge)


def _matching_lines(stream: str, block: Frame, pattern: Pattern) -> Iterator[Line]:
    finder, end = pattern.finder(block.data), block.start
    while end < block.end and (offset := finder.find(end - block.start)) is not None:
        start, end = line_around(block, block.start + offset)
        if (redraw := block.data.rfind(b"\r", offset, max(0, end - block.start - 2))) >= 0:
            # Of a progress bar, what is left on the screen is the better excerpt.
            last = pattern.finder(block.data[redraw : end - block.start]).find(0)
            offset = offset if last is None else redraw + last
        first = max(start - block.start, offset - _EXCERPT_BYTES_BEFORE)
        first = max(first, block.data.rfind(b"\r", first, offset) + 1)
        excerpt = block.data[first : min(first + _EXCERPT_BYTES, end - block.start)].partition(b"\r")[0]
        yield Line(block.time_at(start), stream, start, end, excerpt)


def _described(line: Line, pattern: Pattern) -> dict[str, object]:
    assert isinstance(line.content, bytes)
    row = Screen().feed(line.content.removesuffix(b"\n").decode(errors="replace"))
    return place_of(line) | {"spans": spans_of(row, pattern) if row else []}
