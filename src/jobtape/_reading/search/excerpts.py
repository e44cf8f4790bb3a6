"""Matching lines with the lines around them.

Context is read again by cursor, and never held. So any amount of it takes the same memory, and it does
not matter where the search cut the stream. It stops at a gap.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._format.keys import Span
from jobtape._format.pieces import FRAME_BYTES, Frame
from jobtape._format.records import Gap
from jobtape._reading.search.scanning import Section
from jobtape._store.stream import StreamReader


class Excerpt(NamedTuple):
    """Lines that follow one another, in parts of any size. `is_apart` if they do not follow the last excerpt."""

    parts: Iterator[bytes]
    is_match: bool
    is_apart: bool


class Excerpter:
    """Takes the matches of one section in order, and gives out no line twice."""

    def __init__(self, section: Section, lines_before: int, lines_after: int) -> None:
        self._section = section
        self._lines_before = lines_before
        self._lines_after = lines_after
        self._reader = StreamReader(section.tape, section.stream)
        self._page = functools.lru_cache(maxsize=2)(self._read_page)
        self._given_up_to: int | None = None

    def up_to(self, match: Span) -> Iterator[Excerpt]:
        """What is due after the last match, what is due before this one, and this one."""
        yield from self.rest(match.start)
        start = self._back(match.start, self._given_up_to or self._section.start)
        if start < match.start:
            yield self._give(start, match.start, is_match=False)
        yield self._give(*match, is_match=True)

    def rest(self, limit: int) -> Iterator[Excerpt]:
        """What is due after the last match, given that no other begins before `limit`."""
        if (start := self._given_up_to) is not None and (end := self._forward(start, limit)) > start:
            yield self._give(start, end, is_match=False)

    def _give(self, start: int, end: int, is_match: bool) -> Excerpt:
        is_apart, self._given_up_to = start != self._given_up_to, end
        return Excerpt(self._read(start, end), is_match, is_apart)

    def _forward(self, cursor: int, limit: int) -> int:
        lines = self._lines_after
        while lines and cursor < limit and (frame := self._frame_at(cursor)):
            after_newline = frame.data.find(b"\n", cursor - frame.start) + 1
            cursor = frame.start + after_newline if after_newline else frame.end
            lines -= bool(after_newline)
        return cursor

    def _back(self, cursor: int, limit: int) -> int:
        newlines = self._lines_before + 1  # The first only ends the line before.
        while self._lines_before and cursor > limit and (frame := self._frame_at(cursor - 1)):
            newline = frame.data.rfind(b"\n", 0, cursor - frame.start)
            cursor = frame.start + max(0, newline)
            newlines -= newline >= 0
            if not newlines:
                return cursor + 1
        return max(cursor, limit)

    def _read(self, start: int, end: int) -> Iterator[bytes]:
        while start < end and (frame := self._frame_at(start)):
            yield frame.data[start - frame.start : end - frame.start]
            start = frame.end

    def _frame_at(self, cursor: int) -> Frame | None:
        for found in self._page(cursor // FRAME_BYTES):
            if cursor < found.end:
                return found if isinstance(found, Frame) else None
        return None

    def _read_page(self, number: int) -> list[Frame | Gap]:
        """Fixed ranges, since a spool is read forwards from the cursor asked for, and we also walk backwards."""
        return list(self._reader.frames(number * FRAME_BYTES, (number + 1) * FRAME_BYTES))
