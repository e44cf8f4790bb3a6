"""Finding the lines of a log that rules know, and noting what came after each."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._base.units import KIB
from jobtape._diagnosis import lines
from jobtape._diagnosis.evidence import Log
from jobtape._diagnosis.page import Page, Quote
from jobtape._diagnosis.rules import Match, Role, Rule, Rulebook
from jobtape._diagnosis.sieve import shape_of
from jobtape._format.keys import Span

_MARGIN_BYTES = 32 * KIB
_ENDS_KEPT = 12  # Of the lines of one shape, and of the hits of one rule, so many of the first and of the last.
_LEVEL_CHARS = 16  # A match may begin with its log level, or just before it.
_LINES_LOOKED_AHEAD = 400
_ALIKE_LINES_ARE_PROGRESS = 3
_ANY_LINES_ARE_PROGRESS = 60
_EXCEPTION = re.compile(r"(?P<what>(?:[\w.<>]+\.)?[A-Z]\w*[a-z]\w*(?::.*)?)")


class Sequel(NamedTuple):
    """What lies between a hit and the next."""

    plain_lines: int = 0
    is_progress: bool = False
    is_recovery: bool = False
    next_is_wrapper: bool = False
    next_is_reason: bool = False
    opens_traceback: bool = False


class Hit(NamedTuple):
    """`fields` are the named groups of the pattern. A mild hit calls itself a warning, or less."""

    rule: Rule
    cursor: int
    time_us: int
    quote: Quote
    fields: dict[str, str]
    is_survivable: bool
    is_mild: bool
    sequel: Sequel

    @property
    def is_trouble(self) -> bool:
        return self.rule.role not in (Role.SUCCESS, Role.HEADER)

    @property
    def is_grave(self) -> bool:
        return self.rule.role in (Role.REPORT, Role.VERDICT, Role.CAUSE, Role.ERROR) and not self.is_survivable


def scan(rulebook: Rulebook, log: Log, held: Span, block: Span) -> list[Hit]:
    """The hits in one block of a held range, in order."""
    start = max(held.start, block.start - _MARGIN_BYTES)
    data = log.read(start, min(held.end, block.end + _MARGIN_BYTES))
    if not (picked := rulebook.sieve.sift(data.replace(b"\r", b"\n"))):
        return []
    page = Page(log, start, data)
    text = b"\n".join(page.raw)
    shapes = shape_of(text).split(b"\n")
    matches = _match(rulebook, page, shapes, rulebook.sieve.sift(text) if page.has_parts else picked)
    _follow_tracebacks(page, matches)

    by_rule = collections.defaultdict(list)
    for index in sorted(matches):
        by_rule[matches[index][0].rule].append(index)
    troubles = [indexes for rule, indexes in by_rule.items() if rule.role is not Role.HARMLESS]
    known_shapes = {shapes[index] for indexes in troubles for index in indexes}
    hits = []
    for index, next_index in itertools.pairwise([*sorted(itertools.chain(*map(_ends, troubles))), len(shapes)]):
        if block.start <= page.cursors[index] < block.end:
            between = (one for one in range(index + 1, next_index) if page.raw[one] and shapes[one] not in known_shapes)
            next_body = page.body(next_index) if next_index < len(shapes) else ""
            sequel = _sequel(
                page.body(index), map(page.body, itertools.islice(between, _LINES_LOOKED_AHEAD)), next_body
            )
            hits.append(_hit(page, index, matches[index], sequel))
    return hits


def _match(
    rulebook: Rulebook, page: Page, shapes: list[bytes], picked: dict[bytes, set[int]]
) -> dict[int, list[Match]]:
    by_shape = collections.defaultdict(list)
    for index, shape in enumerate(shapes):
        if shape in picked:
            by_shape[shape].append(index)
    matches = {}
    for shape, indexes in by_shape.items():
        for index in _ends(indexes):
            body, before = page.body(index), functools.partial(page.lines_before, index)
            found = rulebook.matches(body, picked[shape], before)
            if found and not lines.is_source_code(body) and not page.is_in_next_part(index, found[0].found.start()):
                matches[index] = found
    return matches


def _follow_tracebacks(page: Page, matches: dict[int, list[Match]]) -> None:
    """Moves a match from the head of a traceback to its exception, which may have any name."""
    for head in sorted(index for index, found in matches.items() if found[0].rule.heads_traceback):
        rule = matches.pop(head)[0].rule
        for index in itertools.islice(page.visible(head, 1), _LINES_LOOKED_AHEAD):
            body = page.body(index)
            if found := _EXCEPTION.fullmatch(body):
                own = matches.get(index, [])
                goes_first = rule.role is Role.HARMLESS or not own or own[0].rule.role is Role.COMPLAINT
                matches[index] = [Match(rule, found), *own] if goes_first else [*own, Match(rule, found)]
            if found or not lines.is_trace(body):
                break


def _hit(page: Page, index: int, matches: list[Match], sequel: Sequel) -> Hit:
    rule, found = matches[0]
    text = page.text(index)
    fields = {name: value for name, value in found.groupdict().items() if value}
    quote = page.quote(index, around=len(text) - len(found.string) + found.start("what" if "what" in fields else 0))
    if "what" in fields and found.end("what") == len(found.string) and quote.text.startswith(text):
        fields["what"] += quote.text.removeprefix(text)
    # A missing file may be shrugged off, but not when it comes as an uncaught exception.
    is_survivable = rule.survivable and all(other.survivable or other.role is not Role.ERROR for other, _ in matches)
    is_mild = lines.is_mild(found.string[: found.start() + _LEVEL_CHARS])
    cursor = page.cursors[index]
    return Hit(rule, cursor, quote.log.time_at(cursor), quote, fields, is_survivable, is_mild, sequel)


def _sequel(own_body: str, bodies: Iterator[str], next_body: str) -> Sequel:
    """Work that goes on prints the same kind of line again and again, with other numbers in it."""
    alike: dict[tuple[bytes, ...], set[str]] = collections.defaultdict(set)
    plain_lines, is_adjacent = 0, True
    is_recovery = lines.tells_of_recovery(own_body)
    is_wrapper, is_reason = False, lines.announces_reason(next_body)
    opens_traceback = False
    for body in filter(None, bodies):
        opens_traceback |= is_adjacent and body.startswith("Traceback")
        is_bar = lines.is_progress_bar(body)  # It is drawn again after each message, so only its moving tells.
        is_adjacent &= is_bar
        if lines.announces_wrapper(body):
            is_wrapper = True
        elif lines.announces_reason(body):
            is_reason = True
        elif not lines.is_trace(body):
            plain_lines += not is_bar
            is_recovery |= plain_lines <= 2 and lines.tells_of_recovery(body)
            kind = alike[tuple(shape_of(body.encode()).split())]
            kind.add(body)
            if len(kind) == _ALIKE_LINES_ARE_PROGRESS or plain_lines == _ANY_LINES_ARE_PROGRESS:
                return Sequel(plain_lines, True, is_recovery)
    is_reason |= is_adjacent and (lines.runs_on(own_body, next_body) or _indent_of(next_body) > _indent_of(own_body))
    return Sequel(plain_lines, False, is_recovery, is_wrapper, is_reason and plain_lines < 3, opens_traceback)


def _indent_of(body: str) -> int:
    return len(body) - len(body.lstrip())


def _ends(indexes: list[int]) -> list[int]:
    return indexes if len(indexes) <= 2 * _ENDS_KEPT else indexes[:_ENDS_KEPT] + indexes[-_ENDS_KEPT:]
