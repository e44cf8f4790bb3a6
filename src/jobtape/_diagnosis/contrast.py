"""For failures that no rule knows: the kinds of line that failed attempts have, and successful ones do not."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._base.units import KIB
from jobtape._diagnosis import lines
from jobtape._diagnosis.evidence import Attempt, Log
from jobtape._diagnosis.page import Page, Quote

_END_BYTES = 64 * KIB
_MAX_FAILED, _MAX_SUCCEEDED = 20, 100
_KINDS_SHOWN = 3
_VARIABLE = re.compile(r"""\S*[\d/]\S*|(?<!\w)'[^']*'|"[^"]*\"""")


class Contrast(NamedTuple):
    """A line, how many of the failed attempts compared have its kind, and how many others lack it."""

    quote: Quote
    failed_with: int
    failed: int
    succeeded: int


def kind_of(text: str) -> str:
    """Without the numbers, paths and quotations that differ from task to task."""
    return " ".join(_VARIABLE.sub("#", text).split())


def contrast(failed: Sequence[Attempt], succeeded: Sequence[Attempt]) -> list[Contrast]:
    """The commonest kinds first, and of those the latest. Only heads and tails are compared, of a sample."""
    if not succeeded:
        return []
    failed, succeeded = _sample(failed, _MAX_FAILED), _sample(succeeded, _MAX_SUCCEEDED)
    counts: collections.Counter[str] = collections.Counter()
    examples: dict[str, Quote] = {}
    wanted: dict[str, tuple[Page, int]] = {}
    for attempt in failed:
        kinds = _kinds_in(attempt)
        counts.update(reversed(kinds.keys()))
        wanted = kinds | wanted
    for attempt in succeeded:
        if not counts:
            break
        for kind in _kinds_in(attempt):
            counts.pop(kind, None)
    for kind, count in counts.most_common(_KINDS_SHOWN):
        if count * 2 >= max(counts.values()):
            page, index = wanted[kind]
            examples[kind] = page.quote(index)
    return [Contrast(quote, counts[kind], len(failed), len(succeeded)) for kind, quote in examples.items()]


def _kinds_in(attempt: Attempt) -> dict[str, tuple[Page, int]]:
    kinds = {}
    for page, indexes in (found for log in attempt.logs() for found in _ends_of(log)):
        for index in indexes:
            kind = kind_of(lines.body_of(page.text(index)))
            if any(map(str.isalpha, kind)):
                kinds[kind] = page, index
    return kinds


def _ends_of(log: Log) -> Iterator[tuple[Page, range]]:
    """A line that is cut would be a kind of its own, so it is left out."""
    for held in dict.fromkeys([*log.held[:1], *log.held[-1:]]):
        is_short = held.end - held.start <= 2 * _END_BYTES
        cuts = [held] if is_short else [(held.start, held.start + _END_BYTES), (held.end - _END_BYTES, held.end)]
        for start, end in cuts:
            page = Page(log, start, log.read(start, end))
            yield page, range(start > 0, len(page.raw) - (end < log.held[-1].end))


def _sample(attempts: Sequence[Attempt], most: int) -> Sequence[Attempt]:
    return attempts[:: -(-len(attempts) // most)]
