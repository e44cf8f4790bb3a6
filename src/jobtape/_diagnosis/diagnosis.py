"""Diagnoses one attempt, from the hits in its logs and from how it ended.

`timeline` says which hits the logs end in. Those that were outlived count only when the end shows nothing but
consequences. The logs are read further back for as long as they show no cause, or only a consequence. If no rule gives
one, the tone of the last words may.
"""

import enum
import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._base.units import SECOND_US
from jobtape._diagnosis import endings, line_analysis
from jobtape._diagnosis.evidence import EXCEPTION, HANG, UNKNOWN, AttemptEvidence, EndEvidence, Explanation
from jobtape._diagnosis.last_words import words_at_echoes, words_at_end
from jobtape._diagnosis.rules import Role, Rulebook
from jobtape._diagnosis.scanner import BLOCK_BYTES, Hit, LogScanner
from jobtape._diagnosis.success import PARTING_LINES, closing_of, has_succeeded, is_unconfirmed, may_be_outlived
from jobtape._diagnosis.timeline import (
    ENDS_A_HANG,
    IMPOSED,
    Timeline,
    best_weak_hit,
    echoes_in,
    error_before_silence,
    is_a_kill,
    is_contested,
    outlived_cause,
    root_of,
    timeline_of,
    with_role,
)

_FOLLOWS_A_HANG = (*ENDS_A_HANG, "network")
_GAVE_UP_WAITING = re.compile(r"time[d ]*out", re.IGNORECASE)
_WENT_ON = Explanation(UNKNOWN, "it went on after an error, and may or may not have failed")
_READER_LEFT = "what read its output went away, as `| head` does"


class CauseRank(enum.IntEnum):
    """How likely an attempt's trouble is to be what began a job's."""

    ROOT = enum.auto()
    SYMPTOM = enum.auto()
    UNEXPLAINED = enum.auto()
    SILENT = enum.auto()  # Nothing even says that it failed.


class Judgement(NamedTuple):
    """An explanation, with the line that shows it if there is one."""

    explanation: Explanation
    rank: CauseRank
    hit: Hit | None = None


class Diagnosis(NamedTuple):
    """Why one attempt failed. `hit` is the line that shows it, and `other` is worth showing beside or instead of it."""

    attempt: AttemptEvidence
    explanation: Explanation
    rank: CauseRank
    hit: Hit | None
    other: Hit | None
    host: str | None
    unread_bytes: int


def diagnose(rulebook: Rulebook, attempt: AttemptEvidence, max_bytes: int) -> Diagnosis | None:
    """Returns None if the attempt's text shows that it succeeded. About `max_bytes` of each log are read at most."""
    scanners = [LogScanner(rulebook, log) for log in attempt.logs() if log.held]
    timeline = timeline_of(scanners, attempt.normal)
    closing = closing_of(one.log for one in scanners) if attempt.has_failed is None else None
    if closing and has_succeeded(timeline, closing):
        is_sure = timeline.says_it_succeeded or closing.says_success
        words = None if is_sure else words_at_end(rulebook, scanners, attempt.normal)
        if not words or words.following.plain_lines > PARTING_LINES:
            return None
        return Diagnosis(attempt, _WENT_ON, CauseRank.UNEXPLAINED, None, words, attempt.host, 0)
    ending = _with_exit_code_from(timeline, attempt.ending)
    judgement = _judge(timeline, ending)
    for _ in range(max_bytes // BLOCK_BYTES):
        if not (wanting := [one for one in scanners if one.unread_bytes and _wants_more(one, judgement, ending)]):
            break
        if sum(scanner.scan_earlier_block() for scanner in wanting):
            timeline = timeline_of(scanners, attempt.normal)
            judgement = _judge(timeline, ending)
    other = _supporting_hit(timeline, judgement.hit)
    attempt = attempt._replace(ending=ending)
    if closing and judgement.hit and may_be_outlived(judgement.hit, timeline, closing):
        judgement, other = Judgement(_WENT_ON, CauseRank.UNEXPLAINED), judgement.hit
    elif closing and judgement.hit and is_unconfirmed(judgement.hit, timeline):
        judgement = _by_line(judgement.hit, judgement.rank, is_guess=True)
    elif judgement.explanation.cause == UNKNOWN and not (judgement.hit or ending.explanation or ending.vitals.signals):
        guess, beside = _guess(rulebook, timeline, attempt, scanners)
        judgement, other = (_by_line(guess, CauseRank.SYMPTOM), beside) if guess else (judgement, beside or other)
    for scanner in scanners:
        scanner.log.release()

    explanation, rank, hit = judgement
    named = (one.fields.get("host") for one in (hit, *timeline.hits) if one)
    host = attempt.host or next(filter(None, named), None)
    unread_bytes = sum(scanner.unread_bytes for scanner in scanners)
    return Diagnosis(attempt, explanation, rank, hit, other, host, unread_bytes)


def _guess(
    rulebook: Rulebook, timeline: Timeline, attempt: AttemptEvidence, scanners: Sequence[LogScanner]
) -> tuple[Hit | None, Hit | None]:
    """Returns the best line for a failure that no rule explains, if any will do, and another to show."""
    echoes = echoes_in(timeline)
    decisive = [*echoes[:1], *[hit for hit in echoes if "exit" in hit.fields][:1]]
    if endings.was_killed(attempt.ending) or attempt.ending.is_lost or any(map(is_a_kill, decisive)):
        return None, next(filter(is_a_kill, echoes), None)
    told = next((hit for hit in echoes if hit.rule.cause != UNKNOWN), None)
    words = words_at_echoes(rulebook, echoes, attempt.normal)
    if not words and not told and all("exit" in hit.fields for hit in echoes[:1]):
        words = words_at_end(rulebook, scanners, attempt.normal)
    if words and (echoes or attempt.has_failed or words.following.plain_lines < PARTING_LINES):
        return words, next(iter(echoes), None)
    return told, None if told else next(iter(echoes), None if timeline.hits else words)


def _wants_more(scanner: LogScanner, judgement: Judgement, ending: EndEvidence) -> bool:
    if judgement.rank is not CauseRank.ROOT:
        return not endings.by_signals_received(ending)
    hit = judgement.hit
    is_its_own = hit is not None and hit.quote.log is scanner.log and hit.rule.role is not Role.REPORT
    return hit is not None and is_its_own and not scanner.has_lead_up_to(hit)


def _with_exit_code_from(timeline: Timeline, ending: EndEvidence) -> EndEvidence:
    """Takes the exit code from a scheduler's or a wrapper's report in the log, if the user gave none."""
    hit = _exit_report(timeline)
    return ending._replace(exit_code=int(hit.fields["exit"])) if hit and not endings.status_of(ending) else ending


def _exit_report(timeline: Timeline) -> Hit | None:
    """Returns the first line that gives an exit code. Kills come last, since a launcher kills the other ranks."""
    hits = [hit for hit in timeline.last if (code := hit.fields.get("exit", "")).isdecimal() and len(code) < 5]
    return min((hit for hit in hits if not hit.is_mild), key=is_a_kill, default=None)


def _supporting_hit(timeline: Timeline, cause_hit: Hit | None) -> Hit | None:
    """Returns the line that shows how the failure came out, or the nearest trouble if no line shows the cause."""
    if not cause_hit:
        return next((hit for hit in timeline.hits if hit.is_trouble and not hit.is_mild), None)
    shown = (*cause_hit.quote.before, cause_hit.quote.text, *cause_hit.quote.after)
    others = [hit for hit in reversed(timeline.last) if hit.is_serious and hit.rule is not cause_hit.rule]
    if cause_hit.rule.cause == EXCEPTION:  # It may yet be the late effect of an error that the program went on from.
        errors = (hit for hit in timeline.last if hit.rule.role is Role.ERROR and hit.rule.cause != EXCEPTION)
        others += [hit for hit in errors if not hit.is_mild and not hit.following.is_recovery]
    return next((hit for hit in others if not any(hit.quote.text.strip() in line for line in shown)), None)


def _judge(timeline: Timeline, ending: EndEvidence) -> Judgement:
    """Puts a hang before whatever ended it, and an error that came before the silence before the hang."""
    judgement = _judge_end(timeline, ending)
    if not (silence := ending.silence) or not silence.conclusion.is_hung:
        return judgement
    before = [hit for hit in timeline.last if hit.time_us <= silence.look.time_us]
    if error := error_before_silence(before):
        return _by_line(error, CauseRank.ROOT)
    hit, cause = judgement.hit, judgement.explanation.cause
    if hit and hit.is_serious and hit.time_us > silence.look.time_us and not ending.vitals.signals:
        is_unrelated = cause not in _FOLLOWS_A_HANG and not _GAVE_UP_WAITING.search(hit.quote.text)
    else:
        is_unrelated = cause in IMPOSED and cause not in ENDS_A_HANG and not (hit and hit in before)
    if is_unrelated:
        return judgement
    odd = silence.conclusion.groups[0]
    explanation = Explanation(HANG, silence.conclusion.summary, kind=repr((odd.state, odd.place or odd.program)))
    return Judgement(explanation, CauseRank.ROOT if silence.is_suspect else CauseRank.SYMPTOM)


def _judge_end(timeline: Timeline, ending: EndEvidence) -> Judgement:
    """Tries each kind of evidence, from the most to the least trustworthy."""
    if explanation := endings.certain(ending):
        error = _error_before_limit(timeline, ending) if explanation.cause == "time-limit" else None
        return _idle_after(error, explanation.cause) if error else Judgement(explanation, CauseRank.ROOT)
    if ending.was_output_closed and _died_writing(timeline, ending):
        return Judgement(Explanation("cancelled", _READER_LEFT), CauseRank.SYMPTOM)
    hit = timeline.reports[0] if timeline.reports else root_of(timeline.last)
    if hit and hit.rule.role is not Role.ERROR:
        return _by_line(hit, CauseRank.ROOT)
    if hit and (verdicts := [one.rule.cause for one in with_role(timeline.last, Role.VERDICT)]):
        return _idle_after(hit, "time-limit" if "time-limit" in verdicts else verdicts[0])
    if explanation := endings.by_signals_received(ending):
        return Judgement(explanation, CauseRank.UNEXPLAINED if explanation.cause == UNKNOWN else CauseRank.SYMPTOM)

    was_killed, status = endings.was_killed(ending), endings.by_status(ending)
    has_signal = endings.fatal_signal(ending) is not None
    if hit and hit.rule.cause == "missing-input" and status and status.cause == "missing-executable":
        hit = _as_command(hit)
    if hit and not (has_signal and _was_ignored(hit)):
        return _by_line(hit, CauseRank.ROOT, is_guess=is_contested(hit, timeline.last))
    if explanation := endings.out_of_memory(ending):
        return Judgement(explanation, CauseRank.ROOT)

    weak = best_weak_hit(timeline.last, [Role.SYMPTOM] if was_killed else [Role.SYMPTOM, Role.COMPLAINT])
    if weak and (has_signal or status) and _was_ignored(weak):
        weak = None
    outlived = outlived_cause(timeline)
    if outlived and _is_better(outlived, weak, has_own_end=has_signal or status is not None):
        return _by_line(outlived, CauseRank.ROOT, is_guess=outlived.rule.role is not Role.VERDICT)
    is_deliberate = endings.fatal_signal(ending) is signal.SIGABRT  # A program aborts once it has said why.
    if status and not was_killed and not (weak and is_deliberate):
        alike = next((hit for hit in timeline.hits if hit.rule.cause == status.cause), None)
        return _by_line(alike, CauseRank.ROOT) if alike else Judgement(status, CauseRank.ROOT, _exit_report(timeline))
    if weak:
        return _by_line(weak, CauseRank.SYMPTOM)
    if status:
        return Judgement(status, CauseRank.SYMPTOM)
    return _unexplained(timeline, ending)


def _error_before_limit(timeline: Timeline, ending: EndEvidence) -> Hit | None:
    """Returns the error that a job sat idle after until its time was up. One that its ending brought about is not."""
    ended_us = min((sent.time_us for sent in ending.vitals.signals), default=ending.time_us) - SECOND_US
    return error_before_silence([hit for hit in timeline.last if hit.time_us < ended_us])


def _idle_after(error: Hit, ended_by: str) -> Judgement:
    judgement = _by_line(error, CauseRank.ROOT, is_guess=True)
    return judgement._replace(explanation=judgement.explanation._replace(ended_by=ended_by))


def _died_writing(timeline: Timeline, ending: EndEvidence) -> bool:
    troubles = [hit.quote.text for hit in timeline.last if hit.is_trouble and not hit.is_mild]
    return endings.fatal_signal(ending) is signal.SIGPIPE or any(map(line_analysis.FAILED_WRITE.search, troubles[:1]))


def _by_line(hit: Hit, rank: CauseRank, is_guess: bool = False) -> Judgement:
    explanation = Explanation(
        hit.rule.cause, hit.rule.summary, advice=hit.rule.advice, is_guess=is_guess or hit.rule.guess
    )
    return Judgement(explanation, rank, hit)


def _as_command(hit: Hit) -> Hit:
    """Reads a shell's "no such file" as a missing program. Only the exit code tells that from a missing input."""
    if not line_analysis.SHELL_MESSAGE.match(line_analysis.body_of(hit.quote.text)):
        return hit
    return hit._replace(rule=replace(hit.rule, cause="missing-executable", summary="command not found"))


def _was_ignored(hit: Hit) -> bool:
    return hit.is_survivable and (hit.following.plain_lines > 0 or hit.is_mild)


def _is_better(outlived: Hit, weak: Hit | None, has_own_end: bool) -> bool:
    """Says whether trouble that the log went on from is still the best answer."""
    if outlived.rule.role is Role.VERDICT:
        return True
    if not weak:
        return not has_own_end
    if weak.rule.role is Role.COMPLAINT:
        return outlived.rule.cause != EXCEPTION
    return weak.rule.cause != "cancelled"


def _unexplained(timeline: Timeline, ending: EndEvidence) -> Judgement:
    status = endings.status_of(ending)
    if status or any(hit.is_trouble and not hit.is_mild for hit in timeline.last):
        is_sigpipe = endings.fatal_signal(ending) is signal.SIGPIPE
        summary = f"{status}: {_READER_LEFT}" if is_sigpipe else f"{status or 'it failed'}, and nothing says why"
        return Judgement(Explanation(UNKNOWN, ending.remark or summary), CauseRank.UNEXPLAINED)
    if ending.remark:
        return Judgement(Explanation(UNKNOWN, ending.remark), CauseRank.UNEXPLAINED)
    summary = "nothing in the log says that it failed, or that it finished"
    return Judgement(Explanation(UNKNOWN, summary), CauseRank.SILENT)
