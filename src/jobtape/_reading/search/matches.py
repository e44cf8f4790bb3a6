"""Finding the matching lines of many streams, or of one long one: in parallel, in order, and in flat memory.

A line belongs to the section that it begins in. So a stream can be cut at any cursors, without reading it, and each
line is still seen once and whole.
"""

import contextlib
import enum
import functools
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

from jobtape._base.errors import Error
from jobtape._base.units import KIB, MIB
from jobtape._format import gaps
from jobtape._format.keys import Span
from jobtape._format.pieces import FRAME_BYTES, Frame
from jobtape._format.records import Gap
from jobtape._reading.lines import LineBlock, LineReader
from jobtape._reading.search.pattern import Pattern
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape
from jobtape._system import host, linux
from jobtape._system.own_processes import end_child

# Each cut costs one frame that is decompressed twice. Each worker needs several shares, to end with the others.
_MIN_SHARE_BYTES = 4 * MIB
_MAX_SHARE_BYTES = 32 * MIB
_SHARES_PER_WORKER = 8
_OPENING_COST_BYTES = 64 * KIB

T = TypeVar("T")
R = TypeVar("R")

_MAX_WORKERS = 8  # Login nodes are shared.
_BYTES_AHEAD = 4 * MIB
_YIELDED, _RETURNED, _RAISED = range(3)


class Section(NamedTuple):
    """The lines of a stream that begin at or after cursor `start`, and before `end`."""

    tape: StoredTape
    stream: str
    start: int
    end: int


class Detail(enum.Enum):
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


class UnsureLine(NamedTuple):
    """A line that is too long to hold, in which a very long match could have been missed."""

    span: Span


SearchResult = Matches | UnsureLine | Gap


def search(sections: Sequence[Section], pattern: Pattern, detail: Detail) -> Iterator[tuple[Section, SearchResult]]:
    """Yields the results in the order of the text, each with the one of `sections` that it came from."""

    def search_share(share: list[tuple[int, Section]]) -> Iterator[tuple[int, SearchResult]]:
        for index, part in share:
            for result in _search_section(part, pattern, detail):
                yield index, result
                if detail is Detail.ANY and isinstance(result, Matches):
                    break

    host.keep_freed_memory()
    for index, result in chain_map(search_share, _share_out(sections)):
        yield sections[index], result


def matching_spans(pattern: Pattern, block: LineBlock) -> Iterator[Span]:
    """Yields where each matching line lies. Equal lines match alike, so the next line that equals a match is it."""
    if not (lines := pattern.matching_lines(block.data)):
        return
    fenced, end = b"\n%b\n" % block.data, 0
    for line in lines:
        start = fenced.index(b"\n%b\n" % line, end)
        end = start + len(line) + 1
        yield Span(block.start + start, block.start + min(end, len(block.data)))


def _search_section(section: Section, pattern: Pattern, detail: Detail) -> Iterator[SearchResult]:
    """Gaps of unknown size come last, and end no line."""
    reader = LineReader(section.tape.copy(), section.stream)  # Reading may refresh a tape, and threads would share it.
    for block in reader.whole_lines(section.start, section.end) if section.start < section.end else ():
        if isinstance(block, Gap):
            yield block
        elif isinstance(block, Span):
            if (matches := pattern.matches_long_line(functools.partial(_read_line, reader, block))) is not False:
                yield Matches(1, spans=[block]) if matches else UnsureLine(block)
        elif detail is Detail.SPANS:
            if spans := list(matching_spans(pattern, block)):
                yield Matches(len(spans), spans=spans)
        elif lines := pattern.matching_lines(block.data):
            yield Matches(len(lines), b"\n".join([*lines, b""]) if detail is Detail.TEXT else b"")
    for gap in reader.unknown_gaps():
        if section.start <= gap.start < section.end or gap.start == section.end == reader.size:
            yield gap


def _read_line(reader: LineReader, line: Span) -> Iterator[bytes]:
    return (found.data.removesuffix(b"\n") for found in reader.frames(*line) if isinstance(found, Frame))


def _share_out(sections: Sequence[Section]) -> list[list[tuple[int, Section]]]:
    """Cuts long sections and gathers short ones, into shares of about equal work."""
    total = sum(map(_cost, sections))
    share_bytes = total // (_worker_count() * _SHARES_PER_WORKER)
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
    # No cut falls inside a gap, which would then be reported in parts.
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


class Excerpt(NamedTuple):
    """Lines that follow one another, in parts of any size. It `is_apart` if it does not follow the last one."""

    parts: Iterator[bytes]
    is_match: bool
    is_apart: bool


class ContextReader:
    """Takes the matches of one section in order, and adds the lines around them. No line comes twice.

    Context is read again by cursor, and never held. So any amount of it takes the same memory, and it does not
    matter where the search cut the stream. It stops at a gap.
    """

    def __init__(self, section: Section, lines_before: int, lines_after: int) -> None:
        self._section = section
        self._lines_before = lines_before
        self._lines_after = lines_after
        self._reader = StreamReader(section.tape, section.stream)
        self._page = functools.lru_cache(maxsize=2)(self._read_page)
        self._given_up_to: int | None = None

    def up_to(self, match: Span) -> Iterator[Excerpt]:
        """Yields the context after the last match, the context before this one, and this one."""
        yield from self.rest(match.start)
        start = self._back(match.start, self._given_up_to or self._section.start)
        if start < match.start:
            yield self._give(start, match.start, is_match=False)
        yield self._give(*match, is_match=True)

    def rest(self, limit: int) -> Iterator[Excerpt]:
        """Yields the context after the last match, given that no other begins before `limit`."""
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
        """Reads a fixed range, since a spool is read forwards from any cursor, and context is also read backwards."""
        return list(self._reader.frames(number * FRAME_BYTES, (number + 1) * FRAME_BYTES))


def chain_map(function: Callable[[T], Iterable[R]], items: Sequence[T]) -> Iterator[R]:
    """Yields in order what `function` yields for each item, and raises its first error. Both must pickle.

    `function` may run in another process or on another thread, so it must neither change nor lock what it shares.

    Worker N of W takes items N, N + W, and so on, and pickles what they yield into a pipe of its own. The
    caller reads the pipes in turn. So there is no queue and no lock: a worker that gets too far ahead waits
    on its pipe, and one whose caller has died ends at its next write.
    """
    if (count := min(len(items), _worker_count())) < 2:
        yield from itertools.chain.from_iterable(map(function, items))
        return
    # Processes are better, since `re` and `bytes.find` hold the GIL. But no thread survives a fork.
    can_fork = linux.is_available() and threading.active_count() == 1 and not _uses_object_store()
    with contextlib.ExitStack() as stack:
        pipes: list[BinaryIO] = []
        for number in range(count):
            read_fd, write_fd = os.pipe()
            pipes.append(open(read_fd, "rb"))  # noqa: SIM115
            work = functools.partial(_send, map(function, items[number::count]), write_fd)
            if can_fork:
                stack.callback(end_child, _fork_worker(work, pipes))
                os.close(write_fd)
            else:
                thread = threading.Thread(target=work, daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.enter_context(pipes[-1])
        for index in range(len(items)):
            yield from _receive(pipes[index % count])


def _worker_count() -> int:
    if _uses_object_store():
        return _MAX_WORKERS  # They mostly wait.
    return min(_MAX_WORKERS, host.usable_cores())


def _uses_object_store() -> bool:
    return "obstore" in sys.modules


def _send(results_by_item: Iterable[Iterable[object]], fd: int) -> None:
    with contextlib.suppress(BrokenPipeError), open(fd, "wb", _BYTES_AHEAD) as pipe:
        try:
            for results in results_by_item:
                for result in results:
                    pipe.write(pickle.dumps((_YIELDED, result)))
                pipe.write(pickle.dumps((_RETURNED, None)))
                pipe.flush()
        except Exception as error:
            pipe.write(pickle.dumps((_RAISED, error)))


def _receive(pipe: BinaryIO) -> Iterator[R]:
    while True:
        try:
            event, value = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise Error("a process that was reading tapes died; it may have run out of memory") from None
        if event == _RETURNED:
            return
        if event == _RAISED:
            raise value
        yield value


def _fork_worker(work: Callable[[], None], callers_pipes: list[BinaryIO]) -> int:
    if (pid := os.fork()) == 0:
        try:
            for pipe in callers_pipes:
                pipe.close()
            work()
        finally:
            os._exit(0)
    return pid
