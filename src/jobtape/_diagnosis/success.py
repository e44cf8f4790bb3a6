"""Says whether a log that comes with no exit code shows a success, and whether an error in it proves a failure."""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

from jobtape._base.units import KIB
from jobtape._diagnosis import layout
from jobtape._diagnosis.evidence import EXCEPTION, Log
from jobtape._diagnosis.line_analysis import ALARM, last_lines, template_of
from jobtape._diagnosis.rules import Role
from jobtape._diagnosis.scanner import Hit
from jobtape._diagnosis.timeline import Timeline, echoes_in, outlived_cause

PARTING_LINES = 2  # A script prints about this many lines after its program, however that ended.

_CLOSING_LINE = re.compile(
    r"(?<!not )\b(?:done|finished|completed?|saved|wrote|written|converged|\d+ passed|bye|goodbye"
    r"|total (?:\w+ ){0,2}times?|time taken|general timing and accounting|thank you for using|end of do-file)\b"
    r"|^End$",
    re.IGNORECASE,
)
_SUCCESS = re.compile(
    r"(?<!not )\b(?:success(?:ful(?:ly)?)?|succeeded|normal termination"
    r"|(?:terminated|ended) (?:normally|gracefully)|exit(?:ed with)? (?:code|status):? 0|have a nice day)\b"
    r"|^> proc\.time",
    re.IGNORECASE,
)
_BAD_END = re.compile(r"FAIL|[1-9]\d* failed|[Uu]nsuccess|with (?:an )?error|(?:status|code|rc)\W{1,3}[1-9]")
_TIDYING = re.compile(r"(?:rm|mv|cp|ls|ln|mkdir|chmod|chgrp|touch): ")
_GRAVE = re.compile(r"error|fatal|abort|exiting|stopping|: line \d", re.IGNORECASE)
_CLOSING_LINES = 4
_LINES_COMPARED = 30
_FAR_BYTES = 16 * KIB


class Closing(NamedTuple):
    """What the last lines say. Scripts say "done" whatever happened, but seldom "successfully"."""

    says_done: bool
    says_success: bool


def closing_of(logs: Iterable[Log]) -> Closing:
    says_done = says_success = False
    for log in logs:
        tail = [quote.text for quote in last_lines(log, _LINES_COMPARED) if any(map(str.isalpha, quote.text))]
        counts = collections.Counter(map(template_of, tail))
        lines = [text for text in tail[-_CLOSING_LINES:] if not _BAD_END.search(text)]
        says_success |= any(map(_SUCCESS.search, lines))
        # A line that recurs, such as "epoch 7 done", is progress.
        says_done |= any(_CLOSING_LINE.search(text) for text in lines if counts[template_of(text)] == 1)
    return Closing(says_done or says_success, says_success)


def has_succeeded(timeline: Timeline, closing: Closing) -> bool:
    """Says whether a log states its success, or has a closing line and no trouble that it did not clearly get over."""
    if timeline.reports or timeline.says_it_succeeded:
        return not timeline.reports
    troubles = [hit for hit in _troubles(timeline) if not hit.following.is_recovery]
    outlived = outlived_cause(timeline)
    if not all(map(_is_slight, troubles)) or (outlived and outlived.rule.role is Role.VERDICT):
        return False
    return closing.says_success if troubles or outlived or echoes_in(timeline) else closing.says_done


def may_be_outlived(hit: Hit, timeline: Timeline, closing: Closing) -> bool:
    """Says whether an error is the only sign of a failure, and so much follows it that the job may have ended well."""
    if hit.rule.role in (Role.VERDICT, Role.REPORT) or echoes_in(timeline):
        return False
    troubles = _troubles(timeline)
    if not troubles and not hit.is_survivable:
        is_far = hit.quote.log.held[-1].end - hit.cursor > _FAR_BYTES
        return is_far and (closing.says_done or hit.rule.cause == EXCEPTION)
    lines_after = (troubles or [hit])[-1].following.plain_lines
    if not all(one.is_survivable for one in troubles):
        return lines_after > PARTING_LINES and closing.says_success
    if closing.says_done and all(one.rule.guess or _TIDYING.match(one.quote.text) for one in troubles):
        return True
    if all(map(_is_warning, troubles or [hit])) or (lines_after and all(map(_is_remark, troubles or [hit]))):
        return True
    is_doubtful = hit.rule.guess or (closing.says_success and hit.rule.cause == EXCEPTION)
    return lines_after > (0 if is_doubtful else _CLOSING_LINES)


def is_unconfirmed(hit: Hit, timeline: Timeline) -> bool:
    """Says whether the log goes on from errors that a job can outlive, and nothing says that it failed."""
    troubles = _troubles(timeline) or [hit]
    has_gone_on = troubles[-1].following.plain_lines >= PARTING_LINES
    return has_gone_on and all(one.is_survivable for one in (hit, *troubles)) and not echoes_in(timeline)


def _troubles(timeline: Timeline) -> list[Hit]:
    return [hit for hit in timeline.last if hit.is_trouble and not hit.is_mild]


def _is_warning(hit: Hit) -> bool:
    is_below_warning = layout.is_warned_of(hit.quote.before) and not _GRAVE.search(hit.quote.text)
    return hit.is_survivable and (hit.is_mild or is_below_warning)


def _is_remark(hit: Hit) -> bool:
    """Says whether a line is of a kind that programs print and go on from, so that any output after it leaves doubt."""
    is_calm = not ALARM.search(hit.quote.text) and not _GRAVE.search(hit.quote.text)
    is_a_fact = is_calm and hit.rule.cause in ("missing-input", "missing-library")
    return hit.rule.survivable == "always" or (is_a_fact and hit.following.plain_lines >= PARTING_LINES)


def _is_slight(hit: Hit) -> bool:
    return hit.is_survivable and hit.rule.role in (Role.COMPLAINT, Role.SYMPTOM) and bool(hit.quote.after)
