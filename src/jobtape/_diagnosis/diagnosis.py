"""Diagnosing one attempt: its logs are read further back for as long as they show no cause, or only a consequence."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jobtape._base.units import SECOND_US
from jobtape._diagnosis import endings, lines
from jobtape._diagnosis.causes import EXCEPTION
from jobtape._diagnosis.evidence import Attempt, Ending, Explanation, Log
from jobtape._diagnosis.judge import CauseRank, Judgement, Timeline, build_timeline, judge, outlived_cause
from jobtape._diagnosis.lines import last_lines, template_of
from jobtape._diagnosis.rules import Role, Rulebook
from jobtape._diagnosis.scanner import BLOCK_BYTES, Hit, LogScanner

_OUTLIVED_AFTER_US = 10 * SECOND_US  # Buffered output comes late, so a short lag proves nothing.
_CLOSING_LINES = 4
_LINES_COMPARED = 30


class Diagnosis(NamedTuple):
    """Why one attempt failed. `hit` is the line that shows it, and `other` is worth showing beside or instead of it."""

    attempt: Attempt
    explanation: Explanation
    rank: CauseRank
    hit: Hit | None
    other: Hit | None
    host: str | None
    unread_bytes: int


def diagnose(rulebook: Rulebook, attempt: Attempt, max_bytes: int) -> Diagnosis | None:
    """Returns None if the attempt's text shows that it succeeded. About `max_bytes` of each log are read at most."""
    scanners = [LogScanner(rulebook, log) for log in attempt.logs() if log.held]
    timeline = _timeline_of(scanners)
    if attempt.has_failed is None and _has_succeeded(timeline, scanners):
        return None
    ending = _with_exit_code_from(timeline, attempt.ending)
    judgement = judge(timeline, ending)
    for _ in range(max_bytes // BLOCK_BYTES):
        if not (wanting := [one for one in scanners if one.unread_bytes and _wants_more(one, judgement, ending)]):
            break
        if sum(scanner.scan_earlier_block() for scanner in wanting):
            timeline = _timeline_of(scanners)
            judgement = judge(timeline, ending)
    for scanner in scanners:
        scanner.log.release()

    explanation, rank, hit = judgement
    named = (one.fields.get("host") for one in (hit, *timeline.hits) if one)
    host = attempt.host or next(filter(None, named), None)
    unread_bytes = sum(scanner.unread_bytes for scanner in scanners)
    return Diagnosis(
        attempt._replace(ending=ending), explanation, rank, hit, _supporting_hit(timeline, hit), host, unread_bytes
    )


def _timeline_of(scanners: Sequence[LogScanner]) -> Timeline:
    def others_end_us(scanner: LogScanner) -> int:
        return max((other.end_us for other in scanners if other is not scanner), default=0)

    return build_timeline((scanner.hits, others_end_us(scanner) - _OUTLIVED_AFTER_US) for scanner in scanners)


def _wants_more(scanner: LogScanner, judgement: Judgement, ending: Ending) -> bool:
    if judgement.rank is not CauseRank.ROOT:
        return not endings.by_signals_received(ending)
    hit = judgement.hit
    is_its_own = hit is not None and hit.quote.log is scanner.log and hit.rule.role is not Role.REPORT
    return hit is not None and is_its_own and not scanner.has_lead_up_to(hit)


def _has_succeeded(timeline: Timeline, scanners: Sequence[LogScanner]) -> bool:
    """A log with no exit code has succeeded if it says so, or if it has a closing line and no trouble at its end."""
    if timeline.reports or timeline.says_it_succeeded:
        return not timeline.reports
    closing_lines = [text for scanner in scanners for text in _closing_lines_in(scanner.log)]
    troubles = [hit for hit in timeline.last if hit.is_trouble and not hit.is_mild and not hit.following.is_recovery]
    if troubles and not (all(map(_is_slight, troubles)) and any(map(lines.declares_success, closing_lines))):
        return False
    if (outlived := outlived_cause(timeline)) and outlived.rule.role is Role.VERDICT:
        return False
    return bool(closing_lines)


def _closing_lines_in(log: Log) -> list[str]:
    """A kind of line that recurs, such as "epoch 7 done", tells of progress and not of the end."""
    tail = [quote.text for quote in last_lines(log, _LINES_COMPARED) if any(map(str.isalpha, quote.text))]
    counts = collections.Counter(map(template_of, tail))
    alone = [text for text in tail[-_CLOSING_LINES:] if counts[template_of(text)] == 1 or lines.declares_success(text)]
    return list(filter(lines.is_closing_line, alone))


def _is_slight(hit: Hit) -> bool:
    return hit.is_survivable and hit.rule.role in (Role.COMPLAINT, Role.SYMPTOM) and bool(hit.quote.after)


def _with_exit_code_from(timeline: Timeline, ending: Ending) -> Ending:
    """A scheduler's report may give the exit code that the user did not."""
    codes = [int(code) for hit in timeline.last if (code := hit.fields.get("exit", "")).isdecimal() and len(code) < 5]
    return ending._replace(exit_code=codes[-1]) if codes and not endings.status_of(ending) else ending


def _supporting_hit(timeline: Timeline, telling: Hit | None) -> Hit | None:
    """Returns the line that shows how the failure came out, or the nearest trouble if no line shows the cause."""
    if not telling:
        return next((hit for hit in timeline.hits if hit.is_trouble and not hit.is_mild), None)
    shown = (*telling.quote.before, telling.quote.text, *telling.quote.after)
    others = [hit for hit in reversed(timeline.last) if hit.is_serious and hit.rule is not telling.rule]
    if telling.rule.cause == EXCEPTION:  # It may yet be the late effect of an error that the program went on from.
        errors = (hit for hit in timeline.last if hit.rule.role is Role.ERROR and hit.rule.cause != EXCEPTION)
        others += [hit for hit in errors if not hit.is_mild and not hit.following.is_recovery]
    return next((hit for hit in others if not any(hit.quote.text.strip() in line for line in shown)), None)
