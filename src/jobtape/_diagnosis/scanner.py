"""Finds the messages in a log that rules match. It reads the head first, and then the log from its end backwards."""

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._base.units import KIB, MIB
from jobtape._diagnosis import layout, line_analysis
from jobtape._diagnosis.evidence import EXCEPTION, UNKNOWN, Log
from jobtape._diagnosis.line_analysis import LogPage, Quote
from jobtape._diagnosis.rules import Match, Role, Rule, Rulebook, shape_of
from jobtape._format.keys import Span
from jobtape._format.looks import StackFrame

_MARGIN_BYTES = 32 * KIB
_ENDS_KEPT = 12  # This many first and last lines of one shape are kept, and likewise hits of one rule.
_LINES_LOOKED_AHEAD = 400
_ALIKE_LINES_ARE_PROGRESS = 3
_ANY_LINES_ARE_PROGRESS = 60
_EXCEPTION = re.compile(r"(?P<what>(?:[\w.<>]+\.)?[A-Z]\w*[a-z]\w*(?::.*)?)")
_WHOLE_LINE = re.compile(r"[\s*#|!]*(?P<what>.*)")
_OF_THE_PROGRAM = (Role.CAUSE, Role.ERROR, Role.COMPLAINT, Role.SYMPTOM)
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
    """A message that a rule matches. `fields` are its named groups. A mild hit calls itself a warning, or less."""

    rule: Rule
    cursor: int
    time_us: int
    quote: Quote
    fields: dict[str, str]
    is_survivable: bool
    is_mild: bool
    following: LinesAfterHit
    hint: str = ""
    """What the program itself advises."""
    place: StackFrame | None = None
    """Where in the job's own source it was raised."""

    @property
    def is_trouble(self) -> bool:
        return self.rule.role not in (Role.SUCCESS, Role.HEADER)

    @property
    def is_serious(self) -> bool:
        return self.rule.role in (Role.REPORT, Role.VERDICT, Role.CAUSE, Role.ERROR) and not self.is_survivable


class ProgressMeter:
    """Is shown lines one by one. Work that goes on repeats one kind of line, with other numbers in it."""

    def __init__(self) -> None:
        self._alike: dict[tuple[bytes, ...], set[str]] = collections.defaultdict(set)

    def shows_progress(self, body: str) -> bool:
        kind = self._alike[tuple(shape_of(body.encode()).split())]
        kind.add(body)
        return len(kind) >= _ALIKE_LINES_ARE_PROGRESS


def is_vague(rule: Rule) -> bool:
    return rule.cause in (EXCEPTION, UNKNOWN)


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
    known_shapes = {shapes[index] for index, found in matches.items() if found[0].rule.role is not Role.HARMLESS}
    _follow_banners(page, matches)

    by_rule = collections.defaultdict(list)
    for index in sorted(matches):
        by_rule[matches[index][0].rule, matches[index][-1].rule].append(index)
    troubles = [indexes for (rule, _), indexes in by_rule.items() if rule.role is not Role.HARMLESS]
    known_shapes.update(shapes[index] for indexes in troubles for index in indexes)
    messages = _messages(page, matches, sorted(itertools.chain(*map(_first_and_last, troubles))))
    hits = []
    for (index, *rest), (next_index, *_) in itertools.pairwise([*messages, [len(shapes)]]):
        if block.start <= page.cursors[index] < block.end:
            last = max([index, *rest])
            between = (one for one in range(last + 1, next_index) if page.raw[one] and shapes[one] not in known_shapes)
            next_body = page.skimmed_body(next_index) if next_index < len(shapes) else ""
            bodies = map(page.skimmed_body, itertools.islice(between, _LINES_LOOKED_AHEAD))
            following = _following_lines(page.message(index, rest), page.body(index), bodies, next_body)
            hits.append(_hit(page, index, rest, _matches_in(rulebook, page, index, rest, matches), following))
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
            found = rulebook.matches(page.body(index), picked[shape], functools.partial(page.lines_before, index))
            if found and not page.is_in_next_part(index, found[0].found.start()) and not layout.is_code(page, index):
                matches[index] = found
    return matches


def _follow_tracebacks(page: LogPage, matches: dict[int, list[Match]]) -> None:
    """Moves a match from the head of a traceback to its exception, which may have any name."""
    heads = sorted(index for index, found in matches.items() if found[0].rule.heads_traceback)
    for head, rule in [(head, matches.pop(head)[0].rule) for head in heads]:
        for index in itertools.islice(page.visible(head, 1), _LINES_LOOKED_AHEAD):
            body = page.body(index)
            found = None if layout.is_code(page, index) else _EXCEPTION.fullmatch(body.lstrip())
            if found and layout.indent_of(body) <= layout.indent_of(page.body(head)):
                _add(matches, index, Match(rule, found))
                break
            if not layout.REPORT_LINE.search(body):
                break


def _follow_banners(page: LogPage, matches: dict[int, list[Match]]) -> None:
    """Moves a match from a banner to the message beside it. A banner with no message stays as it is."""
    banners = {index: found[0].rule for index, found in matches.items() if found[0].rule.message != "here"}
    for banner, rule in sorted(banners.items()):
        index: int | None = banner
        while index in banners and (index == banner or banners[index].message == rule.message == "below"):
            index = (layout.message_below if rule.message == "below" else layout.message_above)(page, index)
        if index is None or index in banners:
            continue
        del matches[banner]
        is_echo = index in matches and matches[index][0].rule.role is Role.ECHO
        if not is_echo and (found := _WHOLE_LINE.match(page.body(index))):
            _add(matches, index, Match(rule, found))


def _add(matches: dict[int, list[Match]], index: int, match: Match) -> None:
    own = matches.get(index, [])
    is_weaker = own and own[0].rule.role is Role.COMPLAINT and is_vague(own[0].rule)
    matches[index] = [match, *own] if is_weaker or match.rule.role is Role.HARMLESS else [*own, match]


def _messages(page: LogPage, matches: dict[int, list[Match]], indexes: list[int]) -> list[list[int]]:
    """Returns the lines of each message. What a launcher or a scheduler says is never part of another's."""

    def is_programs(index: int) -> bool:
        return index not in matches or matches[index][0].rule.role in _OF_THE_PROGRAM

    messages: list[list[int]] = []
    for index in indexes:
        if not messages or index > messages[-1][-1]:
            is_under_heading = any(rule.message == "below" for rule, _ in matches[index])
            rest = layout.rest_of_message(page, index, is_under_heading) if is_programs(index) else []
            messages.append([index, *itertools.takewhile(is_programs, rest)])
    return messages


def _matches_in(
    rulebook: Rulebook, page: LogPage, index: int, rest: list[int], matches: dict[int, list[Match]]
) -> list[Match]:
    """Returns a message's matches. If its first line names no cause, the whole of it may."""
    own = matches[index]
    if not rest:
        return own
    whole = [
        *(one for line in rest for one in matches.get(line, [])[:1]),
        *rulebook.matches_in(page.message(index, rest))[:1],
    ]
    named = [one for one in whole if not is_vague(one.rule) and one.rule.role in _OF_THE_PROGRAM]
    return [*named, *own, *whole] if is_vague(own[0].rule) else [*own, *whole]


def _hit(page: LogPage, index: int, rest: list[int], matches: list[Match], following: LinesAfterHit) -> Hit:
    rule, found = matches[0]
    body, message = page.body(index), page.message(index, rest)
    fields = {name: value for name, value in found.groupdict().items() if value}
    place = max(0, message.find(fields.get("what") or found[0].strip()))
    quote = page.quote(index, len(page.text(index)) - len(body.lstrip()) + place, rest)
    if "what" in fields and body.endswith(fields["what"]):
        fields["what"] = message[place:]
    if rule.message == "below" and (name := layout.exception_named_by(page, index, rest)):
        fields["what"] = name
    # A missing file may be survived, but not when it comes as an uncaught exception.
    is_uncaught = any(other.role is Role.ERROR and not other.survivable for other, _ in matches)
    is_survivable = rule.survivable == "always" or (bool(rule.survivable) and not is_uncaught)
    is_handled = rule.role not in (Role.VERDICT, Role.REPORT) and layout.is_handled(page, index)
    is_mild = is_handled or layout.is_mild(message, message.find(found[0].strip()))
    hint = layout.hint_in(message, page, max([index, *rest])) if rule.role in _OF_THE_PROGRAM else ""
    cursor, frame = page.cursors[index], layout.place_above(page, index)
    is_survivable |= is_handled
    return Hit(rule, cursor, quote.log.time_at(cursor), quote, fields, is_survivable, is_mild, following, hint, frame)


def _following_lines(message: str, own_body: str, bodies: Iterator[str], next_body: str) -> LinesAfterHit:
    """Sums up the lines after a hit."""
    meter, plain_lines, is_adjacent = ProgressMeter(), 0, True
    is_recovery = bool(line_analysis.RECOVERY.search(message))
    is_wrapper, is_reason = False, bool(layout.BEFORE_REASON.match(next_body))
    opens_traceback = False
    for body in filter(None, bodies):
        opens_traceback |= is_adjacent and body.startswith("Traceback")
        is_bar = bool(line_analysis.PROGRESS_BAR.search(body))  # A bar is redrawn after each message.
        is_adjacent &= is_bar
        if layout.BEFORE_WRAPPER.match(body):
            is_wrapper = True
        elif layout.BEFORE_REASON.match(body):
            is_reason = True
        elif not layout.REPORT_LINE.search(body):
            plain_lines += not is_bar
            is_recovery |= plain_lines <= 2 and bool(line_analysis.RECOVERY.search(body))
            if meter.shows_progress(body) or plain_lines == _ANY_LINES_ARE_PROGRESS:
                return LinesAfterHit(plain_lines, True, is_recovery)
    is_reason |= is_adjacent and layout.indent_of(next_body) > layout.indent_of(own_body)
    return LinesAfterHit(plain_lines, False, is_recovery, is_wrapper, is_reason and plain_lines < 3, opens_traceback)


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
