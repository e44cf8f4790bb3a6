"""Running a function over the whole lines of many streams, or of one long one: in parallel, in order, in flat memory.

    def count(section: Section, blocks: Iterator[Block]) -> Iterator[int]:
        yield sum(block.data.count(b"error") for block in blocks if isinstance(block, Lines))

    for section, found in scan(sections_of(tape), count): ...

A line belongs to the section that it begins in. So a stream can be cut at any cursors, without reading it,
and each line is still seen once and whole. A gap ends the line before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jobtape._base.units import KIB, MIB
from jobtape._format import gaps
from jobtape._format.pieces import Frame
from jobtape._format.records import Gap
from jobtape._reading.search import parallel
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape
from jobtape._system import host

R = TypeVar("R")

MAX_LINE_BYTES = 4 * MIB

# Each cut costs one frame that is decompressed twice. Each worker needs several shares, to end with the others.
_MIN_SHARE_BYTES = 4 * MIB
_MAX_SHARE_BYTES = 32 * MIB
_SHARES_PER_WORKER = 8
_OPENING_COST_BYTES = 64 * KIB


class Section(NamedTuple):
    """The lines of a stream that begin at or after cursor `start`, and before `end`."""

    tape: StoredTape
    stream: str
    start: int
    end: int


class Lines(NamedTuple):
    """Whole lines, from cursor `start`. The last lacks its newline only at a gap or the stream's end."""

    start: int
    data: bytes


class Fragment(NamedTuple):
    """A part of a line that is too long to hold. All its parts come in a row; the last may be empty."""

    start: int
    data: bytes
    line_start: int
    is_last: bool


Block = Lines | Fragment | Gap


def sections_of(tape: StoredTape) -> list[Section]:
    """All that a tape holds so far, as a section for each stream."""
    return [Section(tape, stream, 0, tape.extent(stream).size) for stream in tape.stream_names()]


def scan(
    sections: Sequence[Section], function: Callable[[Section, Iterator[Block]], Iterable[R]]
) -> Iterator[tuple[Section, R]]:
    """What `function` yields, in the order of the text, each with the one of `sections` that it came from.

    A long section is cut into several, and `function` is called for each. It is bound by the rules of
    `parallel.chain_map`. It may leave blocks unread, and the caller may stop early.
    """

    def scan_share(share: list[tuple[int, Section]]) -> Iterator[tuple[int, R]]:
        for index, part in share:
            own = part._replace(tape=part.tape.copy())  # Reading may refresh a tape, and threads would share it.
            for result in function(own, _blocks_of(own)):
                yield index, result

    host.keep_freed_memory()
    for index, result in parallel.chain_map(scan_share, _share_out(sections)):
        yield sections[index], result


def _blocks_of(section: Section) -> Iterator[Block]:
    """A section's lines and gaps, read here and now. Gaps of unknown size come last, and end no line."""
    reader = StreamReader(section.tape, section.stream)
    if section.start < section.end:
        yield from _in_lines(_frames_between(reader, _first_line_start(reader, section), section.end))
    for gap in reader.unknown_gaps():
        if section.start <= gap.start < section.end or gap.start == section.end == reader.size:
            yield gap


def _share_out(sections: Sequence[Section]) -> list[list[tuple[int, Section]]]:
    """Cuts long sections and gathers short ones, into shares of about equal work."""
    total = sum(map(_cost, sections))
    share_bytes = total // (parallel.worker_count() * _SHARES_PER_WORKER)
    share_bytes = max(_MIN_SHARE_BYTES, min(share_bytes, _MAX_SHARE_BYTES))
    shares: list[list[tuple[int, Section]]] = []
    room = 0
    for index, section in enumerate(sections):
        for part in _cut(section, share_bytes):
            if room <= 0:
                shares.append([])
                room = share_bytes
            shares[-1].append((index, part))
            room -= _cost(part)
    return shares


def _cost(section: Section) -> int:
    return section.end - section.start + _OPENING_COST_BYTES if section.start < section.end else 0


def _cut(section: Section, size: int) -> Iterator[Section]:
    """Never inside a gap, which would then be told in parts."""
    is_long = section.end - section.start > size
    known = StreamReader(section.tape, section.stream).known_gaps() if is_long else []
    while section.end - section.start > size:
        cursor = section.start + size
        if gap := gaps.gap_at(known, cursor):
            cursor = gap.end
        if cursor >= section.end:
            break
        yield section._replace(end=cursor)
        section = section._replace(start=cursor)
    yield section


def _first_line_start(reader: StreamReader, section: Section) -> int:
    """Looks no further than the section's end, or each section of an endless line would read all the rest."""
    if section.start == 0:
        return 0
    for found in reader.frames(section.start - 1, section.end):
        if isinstance(found, Gap):
            return max(section.start, found.start)
        if (newline := found.data.find(b"\n")) >= 0:
            return found.start + newline + 1
    return section.end


def _frames_between(reader: StreamReader, start: int, end: int) -> Iterator[Frame | Gap]:
    """Goes on past `end` to finish a line."""
    found = None
    for found in reader.frames(start, end):
        yield found
    if isinstance(found, Frame) and not found.data.endswith(b"\n"):
        for found in reader.frames(end):
            if isinstance(found, Gap):
                return
            if (newline := found.data.find(b"\n")) >= 0:
                yield found.cut(found.start, found.start + newline + 1)
                return
            yield found


def _in_lines(frames: Iterator[Frame | Gap]) -> Iterator[Block]:
    line = _OpenLine()
    for found in frames:
        if isinstance(found, Gap):
            yield from line.end()
            yield found
            continue
        data = memoryview(found.data)
        if whole := found.data.rfind(b"\n") + 1:
            first = found.data.find(b"\n") + 1 if line.is_long else 0
            if first:
                line.add(found.start, data[:first])
                yield from line.end()
            line.add(found.start + first, data[first:whole])
            yield from line.end()
        line.add(found.start + whole, data[whole:])
        yield from line.overflow()
    yield from line.end()


class _OpenLine:
    """The bytes since the last newline, or since the last fragment."""

    def __init__(self) -> None:
        self._parts: list[memoryview] = []
        self._start = self._end = 0
        self._long_line_start: int | None = None

    @property
    def is_long(self) -> bool:
        return self._long_line_start is not None

    def add(self, cursor: int, data: memoryview) -> None:
        if data:
            self._start = self._start if self._parts else cursor
            self._end = cursor + len(data)
            self._parts.append(data)

    def overflow(self) -> Iterator[Fragment]:
        if self._end - self._start > MAX_LINE_BYTES:
            if self._long_line_start is None:
                self._long_line_start = self._start
            yield Fragment(*self._take(), self._long_line_start, is_last=False)

    def end(self) -> Iterator[Lines | Fragment]:
        line_start, self._long_line_start = self._long_line_start, None
        if line_start is not None:
            yield Fragment(*self._take(), line_start, is_last=True)
        elif self._parts:
            yield Lines(*self._take())

    def _take(self) -> tuple[int, bytes]:
        taken = self._start, b"".join(self._parts)
        self._start, self._parts = self._end, []
        return taken
