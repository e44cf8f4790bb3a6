"""Part of a log as lines, and quoting from it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._base.units import KIB
from jobtape._diagnosis import lines
from jobtape._diagnosis.evidence import Log

_PART_BYTES = 4 * KIB  # A longer line is taken in overlapping parts, which bounds the time of any pattern.
_PART_STEP_BYTES = 3 * KIB
_LINES_BEFORE = 3  # Python names the file and line that far above an exception.
_LINES_AFTER = 2
_TAIL_BYTES = 32 * KIB


class Quote(NamedTuple):
    """`context_cursor` is where the lines `before` begin. `cursor` is the line's start, or a long one's match."""

    log: Log
    context_cursor: int
    cursor: int
    text: str
    before: list[str]
    after: list[str]


class Page:
    """Part of a log, as lines. A carriage return ends a line too, or a progress bar would hide what it overwrote."""

    def __init__(self, log: Log, start: int, data: bytes) -> None:
        self._log, self._start, self._data = log, start, data
        self.raw = data.replace(b"\r", b"\n").split(b"\n")
        self.cursors = list(itertools.accumulate((len(line) + 1 for line in self.raw), initial=start))
        self.has_parts = max(map(len, self.raw)) > _PART_BYTES
        if self.has_parts:
            parts = [part for whole in zip(self.cursors, self.raw, strict=False) for part in _parts(*whole)]
            self.cursors, self.raw = [cursor for cursor, _ in parts], [part for _, part in parts]

    def text(self, index: int) -> str:
        return lines.decode(self.raw[index])

    def body(self, index: int) -> str:
        return lines.body_of(self.text(index))

    def lines_before(self, index: int) -> str:
        return "\n".join(self.text(one) for one in itertools.islice(self.visible(index, -1), _LINES_BEFORE))

    def is_in_next_part(self, index: int, offset: int) -> bool:
        """Whether the next part of a long line has the same place, with room to quote on both sides of it."""
        has_next = index + 1 < len(self.raw) and self.cursors[index + 1] == self.cursors[index] + _PART_STEP_BYTES
        return has_next and len(self.raw[index]) == _PART_BYTES and offset >= _PART_STEP_BYTES + lines.QUOTE_CHARS

    def quote(self, index: int, around: int = 0, may_run_on: bool = True) -> Quote:
        before = list(itertools.islice(self.visible(index, -1), _LINES_BEFORE))[::-1]
        after = [self.text(one) for one in itertools.islice(self.visible(index, 1), _LINES_AFTER)]
        text = self.text(index)
        offset = len(text[:around].encode()) if len(text) > lines.QUOTE_CHARS else 0
        if may_run_on and after and lines.runs_on(lines.body_of(text), lines.body_of(after[0])):
            text += " " + lines.body_of(after.pop(0)).strip()
        return Quote(
            self._log,
            self.cursors[min([index, *before])],
            self.cursors[index] + min(offset, len(self.raw[index])),
            lines.excerpt(text, around),
            [lines.excerpt(self.text(one)) for one in before],
            [lines.excerpt(line) for line in after],
        )

    def visible(self, index: int, step: int) -> Iterator[int]:
        """The lines after or before one, but for those that are blank or were drawn over."""
        for one in range(index + step, len(self.raw) if step > 0 else -1, step):
            end = self.cursors[one] + len(self.raw[one]) - self._start
            ending = self._data[end : end + 3]
            is_drawn_over = ending.startswith(b"\r") and ending.lstrip(b"\r")[:1] not in (b"\n", b"")
            if self.raw[one] and (not is_drawn_over or one == index + step) and self.text(one):
                yield one


def last_lines(log: Log, count: int) -> list[Quote]:
    """As a terminal would have left them."""
    if not log.held:
        return []
    start = max(log.held[-1].start, log.held[-1].end - _TAIL_BYTES)
    page = Page(log, start, log.read(start, log.held[-1].end))
    indices = itertools.islice(page.visible(len(page.raw), -1), count)
    return [page.quote(index, may_run_on=False) for index in indices][::-1]


def _parts(cursor: int, line: bytes) -> Iterator[tuple[int, bytes]]:
    for offset in range(0, max(1, len(line) - _PART_BYTES + _PART_STEP_BYTES), _PART_STEP_BYTES):
        yield cursor + offset, line[offset : offset + _PART_BYTES]
