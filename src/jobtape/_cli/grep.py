"""The `grep` command, which searches recorded output and prints the matches."""

import codecs
import collections
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click

from jobtape._base.errors import NotFound
from jobtape._base.escapes import spell_out_controls
from jobtape._base.text import printable, say
from jobtape._base.units import KIB, format_size
from jobtape._cli.lookup import check_was_ready, complete_ref, select
from jobtape._cli.options import since_option, state_option, store_options, until_option, whole_number
from jobtape._cli.printing import write_all
from jobtape._format import gaps
from jobtape._format.records import LOST, Gap
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.job import StoredJob
from jobtape._reading.lines import LineReader
from jobtape._reading.marks import find_moment, find_time
from jobtape._reading.merged_reader import READY, Moment, cursor_of
from jobtape._reading.printer import loss_notice
from jobtape._reading.search.matches import (
    ContextReader,
    Detail,
    Excerpt,
    Matches,
    SearchResult,
    Section,
    UnsureLine,
    search,
)
from jobtape._reading.search.pattern import WINDOW_OVERLAP_CHARS, Pattern
from jobtape._store.tape import StoredTape

_LINES = whole_number()
_BUFFER_BYTES = 64 * KIB
_MATCHES_AT_ONCE = 1000


class _TimeRange(NamedTuple):
    since: Moment | None
    until: Moment | None

    def sections_of(self, tape: StoredTape) -> Iterator[Section]:
        for reader in (LineReader(tape, name) for name in tape.stream_names()):
            start = 0 if self.since is None else cursor_of(reader, self.since)
            yield Section(
                tape, reader.name, start, reader.size if self.until is None else cursor_of(reader, self.until)
            )


@click.command()
@click.argument("pattern")
@click.argument("refs", metavar="[REF]...", nargs=-1, shell_complete=complete_ref)
@click.option("-i", "--ignore-case", is_flag=True, help="Match capital and small letters alike.")
@click.option("-F", "--fixed-strings", is_flag=True, help="PATTERN is plain text.")
@click.option("-o", "--only-matching", is_flag=True, help="Print each match on a line of its own, and nothing else.")
@click.option("-c", "--count", is_flag=True, help="Print only how many lines match in each attempt.")
@click.option("-l", "--files-with-matches", "names_only", is_flag=True, help="Print only the attempts that match.")
@click.option("-A", "--after-context", "after", metavar="N", type=_LINES, help="Also print N lines after a match.")
@click.option("-B", "--before-context", "before", metavar="N", type=_LINES, help="Also print N lines before it.")
@click.option("-C", "--context", metavar="N", type=_LINES, help="Also print N lines on each side.")
@state_option()
@since_option()
@until_option()
@store_options
def grep(
    pattern: str,
    refs: tuple[str, ...],
    ignore_case: bool,
    fixed_strings: bool,
    only_matching: bool,
    count: bool,
    names_only: bool,
    after: int | None,
    before: int | None,
    context: int | None,
    states: tuple[str, ...],
    since: str | None,
    until: str | None,
    store: str | None,
    credentials: str | None,
) -> int:
    """Search output, as `grep -E` does.

    It covers every attempt, and with no REF every job. When there are several attempts, each line
    begins with the REF of its own. Exits 1 if no line matches.
    """
    compiled = Pattern(pattern, fixed_strings, ignore_case)
    before, after = (context if lines is None else lines for lines in (before, after))
    has_context = (before, after) != (None, None) and not only_matching
    detail = Detail.ANY if names_only else Detail.COUNT if count else Detail.SPANS if has_context else Detail.TEXT
    catalog = open_catalog(store, credentials)
    named = [select(catalog, ref, for_reading=True).job for ref in refs]
    with_labels = names_only or sum(len(job.tapes) for job in named) != 1
    printer = _MatchPrinter(with_separators=has_context)
    report = _GrepReport(
        printer, detail, (before or 0, after or 0) if has_context else (0, 0), compiled if only_matching else None
    )
    try:
        for job, time_range in _time_ranges(catalog, named, since, until):
            labels = {
                tape: _label(tape, len(task.attempts)) if with_labels else ""
                for task in job.tasks
                for tape in task.attempts
                if not states or tape.state in states
            }
            report.search(compiled, labels, time_range)
    finally:
        printer.flush()
    return 0 if report.has_matches else 1


def _time_ranges(
    catalog: Catalog, named: list[StoredJob], since: str | None, until: str | None
) -> Iterator[tuple[StoredJob, _TimeRange]]:
    """A job that was named must have the marks. Of all jobs, those that lack them are passed over."""
    missing_mark, has_any = None, False
    tapes = [tape for job in named for tape in job.tapes] if named else None
    times = [find_time(text, tapes, say) for text in (since, until)]
    since_us = times[0] if isinstance(times[0], int) else 0
    for job in named or catalog.recorded_jobs_since(since_us):
        try:
            time_range = _TimeRange(*(find_moment(catalog, job.name, when) for when in times))
            if READY in time_range:
                check_was_ready(job.name, job.tapes)
        except NotFound as error:
            if named:
                raise
            missing_mark = missing_mark or error
        else:
            has_any = True
            yield job, time_range
    if missing_mark and not has_any:
        raise missing_mark


def _label(tape: StoredTape, attempts: int) -> str:
    """Returns a REF that names just this attempt."""
    return printable(tape.ref if attempts > 1 or tape.number > 1 else tape.ref.rpartition("@")[0])


class _MatchPrinter:
    """Prints in grep's layout. Bytes are exact, except on a terminal, where control characters are made safe."""

    def __init__(self, with_separators: bool) -> None:
        self._with_separators = with_separators
        self._is_terminal = os.isatty(1)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._buffer = bytearray()
        self._has_printed = False

    def print_excerpt(self, label: str, excerpt: Excerpt) -> None:
        if excerpt.is_apart and self._with_separators and self._has_printed:
            self._write(b"--\n")
        self.print_lines(label, excerpt.parts, ":" if excerpt.is_match else "-")

    def print_lines(self, label: str, parts: Iterable[bytes], mark: str = ":") -> None:
        """Ends the last line, if it has no newline of its own."""
        prefix = (label + mark).encode() if label else b""
        is_mid_line = False
        for part in parts:
            for offset in range(0, len(part), _BUFFER_BYTES):  # Labels can swell short lines many times.
                data = part[offset : offset + _BUFFER_BYTES]
                self._write((b"" if is_mid_line else prefix) + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:])
                is_mid_line = not data.endswith(b"\n")
        self._write(b"\n" * is_mid_line)
        self._has_printed = True

    def notify(self, message: str) -> None:
        self.flush()
        say(message)

    def flush_to_terminal(self) -> None:
        """The next match may be long in coming, and a person should see this one now."""
        if self._is_terminal:
            self.flush()

    def flush(self) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._is_terminal:
            data = spell_out_controls(self._decoder.decode(data)).encode()
        write_all(data)

    def _write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush()


class _GrepReport:
    """Searches one job after another, and prints what it finds or misses in order.

    `context` counts the lines before and after a match. With `only`, just that pattern's matches are printed of a line.
    """

    def __init__(self, printer: _MatchPrinter, detail: Detail, context: tuple[int, int], only: Pattern | None) -> None:
        self.has_matches = False
        self._printer = printer
        self._detail = detail
        self._context = context
        self._only = only

    def search(self, pattern: Pattern, labels: dict[StoredTape, str], time_range: _TimeRange) -> None:
        sections = [section for tape in labels for section in time_range.sections_of(tape)]
        counts: collections.Counter[StoredTape] = collections.Counter()
        for section, results in itertools.groupby(search(sections, pattern, self._detail), key=lambda pair: pair[0]):
            counts[section.tape] += self._print_section(section, labels[section.tape], (found for _, found in results))
        for tape, label in labels.items():
            self._end_tape(tape, label, counts[tape], time_range)
        self.has_matches |= counts.total() > 0
        self._printer.flush_to_terminal()

    def _print_section(self, section: Section, label: str, results: Iterable[SearchResult]) -> int:
        """Returns how many lines matched."""
        context, lines = ContextReader(section, *self._context), 0
        for found in results:
            if not isinstance(found, Matches):
                self._printer.notify(f"{section.tape.ref} {section.stream}: {_explain(found)}")
                continue
            lines += found.lines
            if found.text:
                self._print_excerpts(label, [Excerpt(iter([found.text]), is_match=True, is_apart=False)])
            elif self._detail in (Detail.TEXT, Detail.SPANS):
                for span in found.spans:
                    self._print_excerpts(label, context.up_to(span))
            self._printer.flush_to_terminal()
        self._print_excerpts(label, context.rest(section.end))
        return lines

    def _print_excerpts(self, label: str, excerpts: Iterable[Excerpt]) -> None:
        for excerpt in excerpts:
            if self._only:
                excerpt = excerpt._replace(parts=_as_lines(self._only.matches_in(b"".join(excerpt.parts))))
            self._printer.print_excerpt(label, excerpt)

    def _end_tape(self, tape: StoredTape, label: str, lines: int, time_range: _TimeRange) -> None:
        if self._detail is Detail.COUNT:
            self._printer.print_lines(label, [b"%d" % lines])
        elif self._detail is Detail.ANY and lines:
            self._printer.print_lines("", [label.encode()])
        if tape.state == LOST:
            self._printer.notify(loss_notice(tape))
        elif isinstance(time_range.until, int) and not tape.is_readable_up_to(time_range.until):
            self._printer.notify(f"{tape.ref} is running, and some of its output before --until may be yet to come")


def _as_lines(matches: Iterator[bytes]) -> Iterator[bytes]:
    while some := list(itertools.islice(matches, _MATCHES_AT_ONCE)):
        yield b"\n".join([*some, b""])


def _explain(found: UnsureLine | Gap) -> str:
    if isinstance(found, Gap):
        return gaps.explain(found)
    return (
        f"the line of {format_size(found.span.size)} at byte {found.span.start} was searched in parts, "
        f"so a match of over {WINDOW_OVERLAP_CHARS} characters may have been missed"
    )
