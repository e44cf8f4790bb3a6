"""Diagnosing one attempt: its logs are read further back for as long as they show no cause, or only a consequence."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jobtape._base.units import SECOND_US
from jobtape._diagnosis import endings, lines
from jobtape._diagnosis.causes import EXCEPTION
from jobtape._diagnosis.contrast import kind_of
from jobtape._diagnosis.evidence import Attempt, Ending, Explanation, Log
from jobtape._diagnosis.judge import Judgement, Standing, judge
from jobtape._diagnosis.page import last_lines
from jobtape._diagnosis.reading import BLOCK_BYTES, Reading
from jobtape._diagnosis.rules import Role, Rulebook
from jobtape._diagnosis.scan import Hit
from jobtape._diagnosis.story import Story, outlived_cause, tell_story

_OUTLIVED_AFTER_US = 10 * SECOND_US  # Buffered output comes late, so a short lag proves nothing.
_FAREWELL_LINES = 4
_LINES_COMPARED = 30


class Diagnosis(NamedTuple):
    """`hit` is the telling line. `other` is a line worth showing with it, or in its stead."""

    attempt: Attempt
    explanation: Explanation
    standing: Standing
    hit: Hit | None
    other: Hit | None
    host: str | None
    unread_bytes: int


def diagnose(rulebook: Rulebook, attempt: Attempt, max_bytes: int) -> Diagnosis | None:
    """None if its text shows that it succeeded. About `max_bytes` of each log are read at most."""
    readings = [Reading(rulebook, log) for log in attempt.logs() if log.held]
    story = _story_of(readings)
    if attempt.has_failed is None and _has_succeeded(story, readings):
        return None
    ending = _with_exit_code_from(story, attempt.ending)
    judgement = judge(story, ending)
    for _ in range(max_bytes // BLOCK_BYTES):
        if not (wanting := [one for one in readings if one.unread_bytes and _wants_more(one, judgement, ending)]):
            break
        if sum(reading.widen() for reading in wanting):
            story = _story_of(readings)
            judgement = judge(story, ending)
    for reading in readings:
        reading.log.release()

    explanation, standing, hit = judgement
    named = (one.fields.get("host") for one in (hit, *story.hits) if one)
    host = attempt.host or next(filter(None, named), None)
    unread_bytes = sum(reading.unread_bytes for reading in readings)
    return Diagnosis(
        attempt._replace(ending=ending), explanation, standing, hit, _other(story, hit), host, unread_bytes
    )


def _story_of(readings: Sequence[Reading]) -> Story:
    def others_end_us(reading: Reading) -> int:
        return max((other.end_us for other in readings if other is not reading), default=0)

    return tell_story((reading.hits, others_end_us(reading) - _OUTLIVED_AFTER_US) for reading in readings)


def _wants_more(reading: Reading, judgement: Judgement, ending: Ending) -> bool:
    if judgement.standing is not Standing.ROOT:
        return not endings.by_signals_received(ending)
    hit = judgement.hit
    is_its_own = hit is not None and hit.quote.log is reading.log and hit.rule.role is not Role.REPORT
    return hit is not None and is_its_own and not reading.has_lead_up_to(hit)


def _has_succeeded(story: Story, readings: Sequence[Reading]) -> bool:
    """For a log that comes with no exit code: it says so, or takes its leave with no trouble at its end."""
    if story.reports or story.says_it_succeeded:
        return not story.reports
    farewells = [text for reading in readings for text in _farewells_in(reading.log)]
    troubles = [hit for hit in story.last if hit.is_trouble and not hit.is_mild and not hit.sequel.is_recovery]
    if troubles and not (all(map(_is_slight, troubles)) and any(map(lines.declares_success, farewells))):
        return False
    if (outlived := outlived_cause(story)) and outlived.rule.role is Role.VERDICT:
        return False
    return bool(farewells)


def _farewells_in(log: Log) -> list[str]:
    """A kind of line that recurs, such as "epoch 7 done", tells of progress and not of the end."""
    tail = [quote.text for quote in last_lines(log, _LINES_COMPARED) if any(map(str.isalpha, quote.text))]
    counts = collections.Counter(map(kind_of, tail))
    alone = [text for text in tail[-_FAREWELL_LINES:] if counts[kind_of(text)] == 1 or lines.declares_success(text)]
    return list(filter(lines.is_farewell, alone))


def _is_slight(hit: Hit) -> bool:
    return hit.is_survivable and hit.rule.role in (Role.COMPLAINT, Role.SYMPTOM) and bool(hit.quote.after)


def _with_exit_code_from(story: Story, ending: Ending) -> Ending:
    """A scheduler's report may give the exit code that the user did not."""
    codes = [int(code) for hit in story.last if (code := hit.fields.get("exit", "")).isdecimal() and len(code) < 5]
    return ending._replace(exit_code=codes[-1]) if codes and not endings.status_of(ending) else ending


def _other(story: Story, telling: Hit | None) -> Hit | None:
    """How the failure came out in the end. If there is no telling line, the nearest trouble of any kind."""
    if not telling:
        return next((hit for hit in story.hits if hit.is_trouble and not hit.is_mild), None)
    shown = (*telling.quote.before, telling.quote.text, *telling.quote.after)
    others = [hit for hit in reversed(story.last) if hit.is_grave and hit.rule is not telling.rule]
    if telling.rule.cause == EXCEPTION:  # It may yet be the late effect of an error that the program went on from.
        errors = (hit for hit in story.last if hit.rule.role is Role.ERROR and hit.rule.cause != EXCEPTION)
        others += [hit for hit in errors if not hit.is_mild and not hit.sequel.is_recovery]
    return next((hit for hit in others if not any(hit.quote.text.strip() in line for line in shown)), None)
