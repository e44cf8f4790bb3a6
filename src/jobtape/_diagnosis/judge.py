"""The order in which evidence is believed."""

import enum
import signal
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._diagnosis import endings, lines
from jobtape._diagnosis.causes import EXCEPTION, UNKNOWN
from jobtape._diagnosis.evidence import Ending, Explanation
from jobtape._diagnosis.rules import Role
from jobtape._diagnosis.scan import Hit
from jobtape._diagnosis.story import Story, best_of_the_rest, decisive, outlived_cause

_READER_LEFT = "what read its output went away, as `| head` does"


class Standing(enum.IntEnum):
    """How likely an attempt's trouble is to be what began a job's."""

    ROOT = enum.auto()
    SYMPTOM = enum.auto()
    UNEXPLAINED = enum.auto()
    SILENT = enum.auto()  # Nothing even says that it failed.


class Judgement(NamedTuple):
    """`hit` is the telling line, if it was text that told."""

    explanation: Explanation
    standing: Standing
    hit: Hit | None = None


def judge(story: Story, ending: Ending) -> Judgement:
    if explanation := endings.certain(ending):
        return Judgement(explanation, Standing.ROOT)
    if ending.was_output_closed and _died_writing(story, ending):
        return Judgement(Explanation("cancelled", _READER_LEFT), Standing.SYMPTOM)
    hit = decisive(story)
    if hit and hit.rule.role is not Role.ERROR:
        return _by_line(hit, Standing.ROOT)
    if explanation := endings.by_signals_received(ending):
        return Judgement(explanation, Standing.UNEXPLAINED if explanation.cause == UNKNOWN else Standing.SYMPTOM)

    was_killed, status = endings.was_killed(ending), endings.by_status(ending)
    has_signal = endings.fatal_signal(ending) is not None
    if hit and hit.rule.cause == "missing-input" and status and status.cause == "missing-executable":
        hit = _as_command(hit)
    if hit and not (has_signal and _was_shrugged_off(hit)):
        return _by_line(hit, Standing.ROOT)
    if explanation := endings.out_of_memory(ending):
        return Judgement(explanation, Standing.ROOT)

    weak = best_of_the_rest(story, [Role.SYMPTOM] if was_killed else [Role.SYMPTOM, Role.COMPLAINT])
    if weak and (has_signal or status) and _was_shrugged_off(weak):
        weak = None
    outlived = outlived_cause(story)
    if outlived and _is_better(outlived, weak, has_own_end=has_signal or status is not None):
        return _by_line(outlived, Standing.ROOT)
    is_deliberate = endings.fatal_signal(ending) is signal.SIGABRT  # A program aborts once it has said why.
    if status and not was_killed and not (weak and is_deliberate):
        alike = next((hit for hit in story.hits if hit.rule.cause == status.cause), None)
        return _by_line(alike, Standing.ROOT) if alike else Judgement(status, Standing.ROOT)
    if weak:
        return _by_line(weak, Standing.SYMPTOM)
    if status:
        return Judgement(status, Standing.SYMPTOM)
    return _unexplained(story, ending)


def _died_writing(story: Story, ending: Ending) -> bool:
    troubles = [hit.quote.text for hit in story.last if hit.is_trouble and not hit.is_mild]
    return endings.fatal_signal(ending) is signal.SIGPIPE or any(map(lines.tells_of_failed_write, troubles[:1]))


def _by_line(hit: Hit, standing: Standing) -> Judgement:
    return Judgement(Explanation(hit.rule.cause, hit.rule.summary), standing, hit)


def _as_command(hit: Hit) -> Hit:
    """A shell says the same of a missing program as of a missing input, and only its exit code tells them apart."""
    if not lines.is_from_shell(lines.body_of(hit.quote.text)):
        return hit
    return hit._replace(rule=replace(hit.rule, cause="missing-executable", summary="command not found"))


def _was_shrugged_off(hit: Hit) -> bool:
    return hit.is_survivable and (hit.sequel.plain_lines > 0 or hit.is_mild)


def _is_better(outlived: Hit, weak: Hit | None, has_own_end: bool) -> bool:
    """Whether trouble that the log went on from is still the best answer."""
    if outlived.rule.role is Role.VERDICT:
        return True
    if not weak:
        return not has_own_end
    if weak.rule.role is Role.COMPLAINT:
        return outlived.rule.cause != EXCEPTION
    return weak.rule.cause != "cancelled"


def _unexplained(story: Story, ending: Ending) -> Judgement:
    status = endings.status_of(ending)
    if status or any(hit.is_trouble and not hit.is_mild for hit in story.last):
        is_sigpipe = endings.fatal_signal(ending) is signal.SIGPIPE
        summary = f"{status}: {_READER_LEFT}" if is_sigpipe else f"{status or 'it failed'}, and nothing says why"
        return Judgement(Explanation(UNKNOWN, ending.remark or summary), Standing.UNEXPLAINED)
    if ending.remark:
        return Judgement(Explanation(UNKNOWN, ending.remark), Standing.UNEXPLAINED)
    return Judgement(
        Explanation(UNKNOWN, "nothing in the log says that it failed, or that it finished"), Standing.SILENT
    )
