"""A search through a job's tapes, with all that it finds or misses told in order."""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from jobtape._base.units import format_size
from jobtape._cli.matches import MatchPrinter
from jobtape._format import gaps
from jobtape._format.records import LOST, Gap
from jobtape._reading.merged_reader import Moment, cursor_of
from jobtape._reading.printer import loss_notice
from jobtape._reading.search.excerpts import Excerpt, Excerpter
from jobtape._reading.search.pattern import WINDOW_OVERLAP_CHARS, Pattern
from jobtape._reading.search.scanning import Section, sections_of
from jobtape._reading.search.search import Doubt, Matches, Wanted, search
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape


class Period(NamedTuple):
    since: Moment | None
    until: Moment | None

    def narrow(self, section: Section) -> Section:
        if self.since is not None:
            section = section._replace(start=cursor_of(StreamReader(section.tape, section.stream), self.since))
        if self.until is not None:
            section = section._replace(end=cursor_of(StreamReader(section.tape, section.stream), self.until))
        return section


class Report:
    def __init__(self, printer: MatchPrinter, wanted: Wanted, lines_before: int, lines_after: int) -> None:
        self.has_matches = False
        self._printer = printer
        self._wanted = wanted
        self._context = lines_before, lines_after

    def search(self, pattern: Pattern, labels: dict[StoredTape, str], period: Period) -> None:
        sections = [period.narrow(section) for tape in labels for section in sections_of(tape)]
        counts: collections.Counter[StoredTape] = collections.Counter()
        for section, results in itertools.groupby(search(sections, pattern, self._wanted), key=lambda pair: pair[0]):
            counts[section.tape] += self._print_section(section, labels[section.tape], (found for _, found in results))
        for tape, label in labels.items():
            self._end_tape(tape, label, counts[tape], period)
        self.has_matches |= counts.total() > 0
        self._printer.pause()

    def _print_section(self, section: Section, label: str, results: Iterable[Matches | Doubt | Gap]) -> int:
        """Returns how many lines matched."""
        excerpter, lines = Excerpter(section, *self._context), 0
        for found in results:
            if not isinstance(found, Matches):
                self._printer.tell(f"{section.tape.ref} {section.stream}: {_explain(found)}")
                continue
            lines += found.lines
            if found.text:
                self._printer.print_lines(label, [found.text])
            elif self._wanted in (Wanted.TEXT, Wanted.SPANS):
                for span in found.spans:
                    self._print_excerpts(label, excerpter.up_to(span))
            self._printer.pause()
        self._print_excerpts(label, excerpter.rest(section.end))
        return lines

    def _print_excerpts(self, label: str, excerpts: Iterable[Excerpt]) -> None:
        for excerpt in excerpts:
            self._printer.print_excerpt(label, excerpt)

    def _end_tape(self, tape: StoredTape, label: str, lines: int, period: Period) -> None:
        if self._wanted is Wanted.COUNT:
            self._printer.print_lines(label, [b"%d" % lines])
        elif self._wanted is Wanted.ANY and lines:
            self._printer.print_lines("", [label.encode()])
        if tape.state == LOST:
            self._printer.tell(loss_notice(tape))
        elif isinstance(period.until, int) and not tape.is_readable_up_to(period.until):
            self._printer.tell(f"{tape.ref} is running, and some of its output before --until may be yet to come")


def _explain(found: Doubt | Gap) -> str:
    if isinstance(found, Gap):
        return gaps.explain(found)
    return (
        f"the line of {format_size(found.span.size)} at byte {found.span.start} was searched in parts, "
        f"so a match of over {WINDOW_OVERLAP_CHARS} characters may have been missed"
    )
