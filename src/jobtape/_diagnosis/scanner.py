"""Finds the lines of a log that rules match. It reads the head first, and then the log from its end backwards."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._base.units import KIB, MIB
from jobtape._diagnosis import line_analysis
from jobtape._diagnosis.evidence import Log
from jobtape._diagnosis.line_analysis import LogPage, Quote
from jobtape._diagnosis.rules import Match, Role, Rule, Rulebook, shape_of
from jobtape._format.keys import Span

_MARGIN_BYTES = 32 * KIB
_ENDS_KEPT = 12  # This many first and last lines of one shape are kept, and likewise hits of one rule.
_LEVEL_CHARS = 16  # A match may begin with its log level, or just before it.
_LINES_LOOKED_AHEAD = 400
_ALIKE_LINES_ARE_PROGRESS = 3
_ANY_LINES_ARE_PROGRESS = 60
_EXCEPTION = re.compile(r"(?P<what>(?:[\w.<>]+\.)?[A-Z]\w*[a-z]\w*(?::.*)?)")
BLOCK_BYTES = MIB + 64 * KIB

_HEAD_BYTES = 128 * KIB
_LEAD_BYTES = 32 * KIB
_MAX_MINOR_HITS = 500


class LinesAfterHit(NamedTuple):
    """What the lines between one hit and the next show."""

    plain_lines: int = 0
    is_progress: bool = False
    is_recovery: bool = False
    next_is_wrapper: bool = False
    next_is_reason: bool = False
    opens_traceback: bool = False


class Hit(NamedTuple):
    """A line that a rule matches. `fields` are its named groups. A mild hit calls itself a warning, or less."""

    rule: Rule
    cursor: int
    time_us: int
    quote: Quote
    fields: dict[str, str]
    is_survivable: bool
    is_mild: bool
    following: LinesAfterHit

    @property
    def is_trouble(self) -> bool:
        return self.rule.role not in (Role.SUCCESS, Role.HEADER)

    @property
    def is_serious(self) -> bool:
        return self.rule.role in (Role.REPORT, Role.VERDICT, Role.CAUSE, Role.ERROR) and not self.is_survivable


def _scan_block(rulebook: Rulebook, log: Log, held: Span, block: Span) -> list[Hit]:
    """Returns the hits in one block of a held range, in order."""
    start = max(held.start, block.start - _MARGIN_BYTES)
    data = log.read(start, min(held.end, block.end + _MARGIN_BYTES))
    if not (picked := rulebook.prefilter.candidates(data.replace(b"\r", b"\n"))):
        return []
    page = LogPage(log, start, data)
    text = b"\n".join(page.raw)
    shapes = shape_of(text).split(b"\n")
    matches = _match(rulebook, page, shapes, rulebook.prefilter.candidates(text) if page.has_parts else picked)
    _follow_tracebacks(page, matches)

    by_rule = collections.defaultdict(list)
    for index in sorted(matches):
        by_rule[matches[index][0].rule].append(index)
    troubles = [indexes for rule, indexes in by_rule.items() if rule.role is not Role.HARMLESS]
    known_shapes = {shapes[index] for indexes in troubles for index in indexes}
    hits, kept = [], sorted(itertools.chain(*map(_first_and_last, troubles)))
    for index, next_index in itertools.pairwise([*kept, len(shapes)]):
        if block.start <= page.cursors[index] < block.end:
            between = (one for one in range(index + 1, next_index) if page.raw[one] and shapes[one] not in known_shapes)
            next_body = page.skimmed_body(next_index) if next_index < len(shapes) else ""
            bodies = map(page.body, itertools.islice(between, _LINES_LOOKED_AHEAD))
            hits.append(_hit(page, index, matches[index], _following_lines(page.body(index), bodies, next_body)))
    return hits


def _match(
    rulebook: Rulebook, page: LogPage, shapes: list[bytes], picked: dict[bytes, set[int]]
) -> dict[int, list[Match]]:
    by_shape = collections.defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape in picked:
            by_shape[shape].append(index)
    matches = {}
    for shape, indexes in by_shape.items():
        for index in _first_and_last(indexes):
            body, before = page.body(index), functools.partial(page.lines_before, index)
            found = rulebook.matches(body, picked[shape], before)
            if (
                found
                and not line_analysis.SOURCE_CODE.match(body)
                and not page.is_in_next_part(index, found[0].found.start())
            ):
                matches[index] = found
    return matches


def _follow_tracebacks(page: LogPage, matches: dict[int, list[Match]]) -> None:
    """Moves a match from the head of a traceback to its exception, which may have any name."""
    for head in sorted(index for index, found in matches.items() if found[0].rule.heads_traceback):
        rule = matches.pop(head)[0].rule
        for index in itertools.islice(page.visible(head, 1), _LINES_LOOKED_AHEAD):
            body = page.body(index)
            if found := _EXCEPTION.fullmatch(body):
                own = matches.get(index, [])
                goes_first = rule.role is Role.HARMLESS or not own or own[0].rule.role is Role.COMPLAINT
                matches[index] = [Match(rule, found), *own] if goes_first else [*own, Match(rule, found)]
            if found or not line_analysis.TRACE.search(body):
                break


def _hit(page: LogPage, index: int, matches: list[Match], following: LinesAfterHit) -> Hit:
    rule, found = matches[0]
    text = page.text(index)
    fields = {name: value for name, value in found.groupdict().items() if value}
    quote = page.quote(index, around=len(text) - len(found.string) + found.start("what" if "what" in fields else 0))
    if "what" in fields and found.end("what") == len(found.string) and quote.text.startswith(text):
        fields["what"] += quote.text.removeprefix(text)
    # A missing file may be survived, but not when it comes as an uncaught exception.
    is_survivable = rule.survivable and all(other.survivable or other.role is not Role.ERROR for other, _ in matches)
    is_mild = bool(line_analysis.MILD_LEVEL.search(found.string[: found.start() + _LEVEL_CHARS]))
    cursor = page.cursors[index]
    return Hit(rule, cursor, quote.log.time_at(cursor), quote, fields, is_survivable, is_mild, following)


def _following_lines(own_body: str, bodies: Iterator[str], next_body: str) -> LinesAfterHit:
    """Sums up the lines after a hit. Work that goes on repeats one kind of line, with other numbers in it."""
    alike: dict[tuple[bytes, ...], set[str]] = collections.defaultdict(set)
    plain_lines, is_adjacent = 0, True
    is_recovery = bool(line_analysis.RECOVERY.search(own_body))
    is_wrapper, is_reason = False, bool(line_analysis.BEFORE_REASON.match(next_body))
    opens_traceback = False
    for body in filter(None, bodies):
        opens_traceback |= is_adjacent and body.startswith("Traceback")
        is_bar = bool(line_analysis.PROGRESS_BAR.search(body))  # A bar is redrawn after each message.
        is_adjacent &= is_bar
        if line_analysis.BEFORE_WRAPPER.match(body):
            is_wrapper = True
        elif line_analysis.BEFORE_REASON.match(body):
            is_reason = True
        elif not line_analysis.TRACE.search(body):
            plain_lines += not is_bar
            is_recovery |= plain_lines <= 2 and bool(line_analysis.RECOVERY.search(body))
            kind = alike[tuple(shape_of(body.encode()).split())]
            kind.add(body)
            if len(kind) == _ALIKE_LINES_ARE_PROGRESS or plain_lines == _ANY_LINES_ARE_PROGRESS:
                return LinesAfterHit(plain_lines, True, is_recovery)
    is_reason |= is_adjacent and (
        line_analysis.continues_on(own_body, next_body) or _indent(next_body) > _indent(own_body)
    )
    return LinesAfterHit(plain_lines, False, is_recovery, is_wrapper, is_reason and plain_lines < 3, opens_traceback)


def _indent(body: str) -> int:
    return len(body) - len(body.lstrip())


def _first_and_last(indexes: list[int]) -> list[int]:
    return indexes if len(indexes) <= 2 * _ENDS_KEPT else indexes[:_ENDS_KEPT] + indexes[-_ENDS_KEPT:]


class LogScanner:
    """Scans one log, which must not be empty, block by block. It keeps the `hits` so far in order."""

    def __init__(self, rulebook: Rulebook, log: Log) -> None:
        self.log = log
        self.hits: list[Hit] = []
        self.unread_bytes = sum(held.end - held.start for held in log.held)
        self._rulebook = rulebook
        first = log.held[0]
        self._head_end = first.start
        self._read_back_to = log.held[-1].end
        if self.unread_bytes > BLOCK_BYTES:
            self._head_end = min(first.end, first.start + _HEAD_BYTES)
            self.hits = _marked_outlived(self._scan(first, Span(first.start, self._head_end)))
        self._blocks = self._blocks_backwards()
        self.scan_earlier_block()
        self.end_us = log.time_at(log.held[-1].end - 1)

    def scan_earlier_block(self) -> bool:
        """Reads one more block, if there is one, and says whether it added any hit."""
        if not self.unread_bytes:
            return False
        held, block = next(self._blocks)
        self._read_back_to = block.start
        hits = self._scan(held, block)
        if len(self.hits) > _MAX_MINOR_HITS:  # A log may complain on every page, and memory must not grow with it.
            hits = _marked_outlived([hit for hit in hits if hit.is_serious][:1])
        at = bisect.bisect_left(self.hits, block.start, key=lambda hit: hit.cursor)
        self.hits[at:at] = hits
        return bool(hits)

    def has_lead_up_to(self, hit: Hit) -> bool:
        """Says whether all after a hit has been read, and enough before it to show that it is no consequence."""
        return not self.unread_bytes or hit.cursor - self._read_back_to >= _LEAD_BYTES

    def _blocks_backwards(self) -> Iterator[tuple[Span, Span]]:
        for held in reversed(self.log.held):
            start = max(held.start, self._head_end)
            for end in range(held.end, start, -BLOCK_BYTES):
                yield held, Span(max(start, end - BLOCK_BYTES), end)

    def _scan(self, held: Span, block: Span) -> list[Hit]:
        self.unread_bytes -= block.end - block.start
        return _scan_block(self._rulebook, self.log, held, block)


def _marked_outlived(hits: list[Hit]) -> list[Hit]:
    """Marks the last hit as followed by progress, so that it does not seem to lead into the next one kept."""
    return hits[:-1] + [hit._replace(following=hit.following._replace(is_progress=True)) for hit in hits[-1:]]
