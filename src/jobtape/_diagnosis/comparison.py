"""Compares the logs of failures with those of good runs, to tell what is new in them from what is normal.

Lines are compared by their templates, and only at the two ends of each log.
"""

import collections
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._base.escapes import without_sequences
from jobtape._base.units import KIB
from jobtape._diagnosis.diagnosis import CauseRank, Diagnosis, diagnose
from jobtape._diagnosis.evidence import AttemptEvidence, Log
from jobtape._diagnosis.line_analysis import LogPage, Quote, body_of, last_lines, template_of
from jobtape._diagnosis.rules import Role, Rulebook
from jobtape._diagnosis.scanner import Hit

_END_BYTES = 64 * KIB
_MAX_FAILED, _MAX_SUCCEEDED, _MAX_SUCCEEDED_FOR_NORMAL = 20, 100, 5
_TEMPLATES_SHOWN = 3
_LAST_LINES = 3

_Places = dict[str, list[tuple[LogPage, int]]]
"""It has the lines of each template, in order."""


class NormalLines:
    """The lines that a few of some good runs print. They are read when they are first asked about."""

    def __init__(self, good: Sequence[AttemptEvidence]) -> None:
        self.good = good
        self._sampled = _sample(good, _MAX_SUCCEEDED_FOR_NORMAL)

    def reconsider(self, rulebook: Rulebook, first: Diagnosis, max_bytes: int) -> Diagnosis:
        """Diagnoses an attempt again without the normal lines, if its diagnosis rests on one.

        With no other explanation, it keeps an error that its log stops at and that the good runs went on from.
        """
        if not any(hit and self._is_normal(hit) for hit in (first.hit, first.other)):
            return first
        # A template hides paths and names. If the failure has more kinds of it than any good run, one of them is new.
        kinds = _count_kinds(_texts_in(first.attempt))
        normal = {template for template, count in self._kinds.items() if kinds[template] <= count}
        if (second := diagnose(rulebook, first.attempt._replace(normal=normal), max_bytes)) is None:
            return first
        if not (hit := first.hit):
            return second
        if self._only_looks_normal(hit) and not _comes_after(second.hit, hit):
            return first._replace(explanation=first.explanation._replace(is_guess=True))
        if second.hit:
            return second
        has_stopped_at_it = not (hit.following.plain_lines or hit.following.is_progress)
        is_grave = hit.rule.role is Role.CAUSE and not hit.is_survivable  # A run can exit 0 in spite of a full disk.
        if has_stopped_at_it and (is_grave or _template(hit.quote) not in self._last_templates):
            return first
        return second._replace(
            attempt=second.attempt._replace(set_aside=hit.quote.text), rank=min(second.rank, CauseRank.UNEXPLAINED)
        )

    def _is_normal(self, hit: Hit) -> bool:
        if not self.good or hit.rule.role in (Role.REPORT, Role.VERDICT):
            return False
        template = _template(hit.quote)
        # Looking for one word first spares making a template of every line, in the usual case.
        word = max(re.findall("[A-Za-z]+", template), key=len, default="")
        return word.encode() in self._words and template in self._kinds

    def _only_looks_normal(self, hit: Hit) -> bool:
        """Says whether a log ends in an error whose names are new, where the good runs all have the same ones."""
        texts = {frozenset(kinds[template]) for kinds in self._texts if (template := _template(hit.quote)) in kinds}
        is_new = len(texts) == 1 and _without_numbers(body_of(hit.quote.text)) not in next(iter(texts))
        return is_new and not hit.following.is_progress and _template(hit.quote) not in self._last_templates

    @functools.cached_property
    def _words(self) -> set[bytes]:
        ends = (log.read(*span) for attempt in self._sampled for log in attempt.logs() for span in _ends_of(log))
        return {word for data in ends for word in re.findall(b"[A-Za-z]+", without_sequences(data))}

    @functools.cached_property
    def _kinds(self) -> collections.Counter[str]:
        return functools.reduce(operator.or_, map(_count_kinds, self._texts))

    @functools.cached_property
    def _texts(self) -> list[dict[str, set[str]]]:
        return list(map(_texts_in, self._sampled))

    @functools.cached_property
    def _last_templates(self) -> set[str]:
        logs = (log for attempt in self._sampled for log in attempt.logs())
        return {_template(quote) for log in logs for quote in last_lines(log, _LAST_LINES)}


def may_be_normal(diagnosis: Diagnosis) -> bool:
    """Says whether a diagnosis rests on the kind of line that a good run could print: one that a job can go on from."""
    if not (hit := diagnosis.hit) or hit.rule.role in (Role.REPORT, Role.VERDICT):
        return False
    has_gone_on = hit.following.plain_lines or hit.following.is_progress
    return bool(hit.is_survivable or has_gone_on or diagnosis.other or diagnosis.explanation.is_guess)


class NewLine(NamedTuple):
    quote: Quote
    note: str


def new_lines(failed: Sequence[AttemptEvidence], good: Sequence[AttemptEvidence]) -> list[NewLine]:
    """Finds the kinds of line that only the failures print. The commonest come first, and of those the latest."""
    if not good:
        return []
    failed, good = _sample(failed, _MAX_FAILED), _sample(good, _MAX_SUCCEEDED)
    counts: collections.Counter[str] = collections.Counter()
    wanted: _Places = {}
    for attempt in failed:
        places = _places_in(attempt)
        counts.update(reversed(places.keys()))
        wanted = places | wanted
    for attempt in good:
        if not counts:
            break
        for template in _places_in(attempt):
            counts.pop(template, None)
    found, which = [], "that succeeded" if all(one.has_failed is False for one in good) else "others"
    for template, count in counts.most_common(_TEMPLATES_SHOWN):
        if count * 2 >= max(counts.values()):
            page, index = wanted[template][-1]
            note = f"in {count} of {len(failed)} failed, and none of {len(good)} {which}"
            is_one_to_one = len(failed) == len(good) == 1
            found.append(NewLine(page.quote(index), f"not printed by {good[0].source}" if is_one_to_one else note))
    return found


def _template(quote: Quote) -> str:
    return template_of(body_of(quote.text))


def _places_in(attempt: AttemptEvidence) -> _Places:
    places: _Places = {}
    for log in attempt.logs():
        for start, end in _ends_of(log):
            page = LogPage(log, start, log.read(start, end))
            # A line that is cut would be a template of its own.
            for index in range(start > 0, len(page.raw) - (end < log.held[-1].end)):
                template = template_of(page.skimmed_body(index))
                if any(map(str.isalpha, template)):
                    places.setdefault(template, []).append((page, index))
    return places


def _texts_in(attempt: AttemptEvidence) -> dict[str, set[str]]:
    """Returns each template's lines that differ in more than their numbers."""
    return {
        template: {_without_numbers(page.skimmed_body(index)) for page, index in lines}
        for template, lines in _places_in(attempt).items()
    }


def _without_numbers(body: str) -> str:
    return re.sub(r"\d+", "", body.strip())


def _count_kinds(texts: dict[str, set[str]]) -> collections.Counter[str]:
    return collections.Counter({template: len(kinds) for template, kinds in texts.items()})


def _comes_after(hit: Hit | None, other: Hit) -> bool:
    if hit is None or hit.rule.guess:
        return False
    is_same_log = hit.quote.log.source == other.quote.log.source
    return hit.cursor > other.cursor if is_same_log else hit.time_us >= other.time_us


def _ends_of(log: Log) -> Iterator[tuple[int, int]]:
    for held in dict.fromkeys([*log.held[:1], *log.held[-1:]]):
        is_short = held.end - held.start <= 2 * _END_BYTES
        yield from [held] if is_short else [(held.start, held.start + _END_BYTES), (held.end - _END_BYTES, held.end)]


def _sample(attempts: Sequence[AttemptEvidence], most: int) -> Sequence[AttemptEvidence]:
    return attempts[:: -(-len(attempts) // most) or 1]
