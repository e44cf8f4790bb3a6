"""Searching tapes for the lines that match a pattern."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from jobtape._format.keys import Span
from jobtape._format.records import Gap
from jobtape._reading.search.pattern import Pattern
from jobtape._reading.search.scanning import Block, Fragment, Lines, Section, scan


class Wanted(enum.Enum):
    """What the caller needs to know of the matching lines. Less is faster."""

    ANY = enum.auto()
    COUNT = enum.auto()
    TEXT = enum.auto()
    SPANS = enum.auto()


class Matches(NamedTuple):
    """Some matching lines, as text or as spans. A line that is too long to hold always comes as a span."""

    lines: int
    text: bytes = b""
    spans: Sequence[Span] = ()


class Doubt(NamedTuple):
    """A line that is too long to hold, in which only a very long match could have been missed."""

    span: Span


Found = Matches | Doubt | Gap


def search(sections: Sequence[Section], pattern: Pattern, wanted: Wanted) -> Iterator[tuple[Section, Found]]:
    """In the order of `sections`, and of the lines in each."""
    return scan(sections, functools.partial(_search_blocks, pattern, wanted))


def _search_blocks(pattern: Pattern, wanted: Wanted, _: Section, blocks: Iterator[Block]) -> Iterator[Found]:
    for block in blocks:
        if isinstance(block, Lines):
            found: Found | None = _search_lines(pattern, wanted, block)
        elif isinstance(block, Fragment):
            found = _search_long_line(pattern, block, blocks)
        else:
            found = block
        if found is not None:
            yield found
        if wanted is Wanted.ANY and isinstance(found, Matches):
            return


def _search_lines(pattern: Pattern, wanted: Wanted, block: Lines) -> Matches | None:
    if not (lines := pattern.matching_lines(block.data)):
        return None
    if wanted is Wanted.TEXT:
        return Matches(len(lines), text=b"\n".join([*lines, b""]))
    if wanted is Wanted.SPANS:
        return Matches(len(lines), spans=list(_spans_of(lines, block)))
    return Matches(len(lines))


def _spans_of(lines: list[bytes], block: Lines) -> Iterator[Span]:
    """Equal lines match alike, so the next line that equals a match is that match."""
    fenced, end = b"\n%b\n" % block.data, 0
    for line in lines:
        start = fenced.index(b"\n%b\n" % line, end)
        end = start + len(line) + 1
        yield Span(block.start + start, block.start + min(end, len(block.data)))


def _search_long_line(pattern: Pattern, fragment: Fragment, rest: Iterator[Block]) -> Matches | Doubt | None:
    line = pattern.long_line()
    line.feed(fragment.data, fragment.is_last)
    while not fragment.is_last:
        fragment = cast(Fragment, next(rest))
        line.feed(fragment.data, fragment.is_last)
    span = Span(fragment.line_start, fragment.start + len(fragment.data))
    if line.has_matched:
        return Matches(1, spans=[span])
    return Doubt(span) if pattern.may_outreach_windows else None
