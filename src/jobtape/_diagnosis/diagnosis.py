"""Diagnoses one attempt, from the hits in its logs and from how it ended.

Hits with no progress between them are one *episode*. The episode that a log ends in is the failure. Within it the
stronger role wins, and then the earlier line. Earlier episodes were outlived, so they count only when the last shows
nothing but consequences, and then only for errors that programs do not usually survive. The logs are read further back
for as long as they show no cause, or only a consequence.
"""

import collections
import enum
import itertools
import re
import signal
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._base.units import SECOND_US
from jobtape._diagnosis import endings, line_analysis
from jobtape._diagnosis.evidence import EXCEPTION, HANG, UNKNOWN, AttemptEvidence, EndEvidence, Explanation, Log
from jobtape._diagnosis.line_analysis import last_lines, template_of
from jobtape._diagnosis.rules import Role, Rulebook
from jobtape._diagnosis.scanner import BLOCK_BYTES, Hit, LinesAfterHit, LogScanner

_OUTLIVED_AFTER_US = 10 * SECOND_US  # Buffered output comes late, so a short lag proves nothing.
_CLOSING_LINES = 4
_LINES_COMPARED = 30

_ENDS_A_HANG = ("time-limit", "cancelled")
_IMPOSED = ("time-limit", "preempted", "node-failure", "out-of-memory")
_FOLLOWS_A_HANG = (*_ENDS_A_HANG, "network")
_GAVE_UP_WAITING = re.compile(r"time[d ]*out", re.IGNORECASE)
_LINES_THAT_SHOW_SURVIVAL = 2
_ERROR_AND_ITS_TEXT = (Role.ERROR, Role.COMPLAINT)
_READER_LEFT = "what read its output went away, as `| head` does"


class Timeline(NamedTuple):
    """An attempt's hits: its scheduler's `reports`, its `last` episode, and its `earlier` ones, newest first."""

    reports: list[Hit]
    last: list[Hit]
    earlier: list[list[Hit]]
    says_it_succeeded: bool

    @property
    def hits(self) -> list[Hit]:
        """The hits of all episodes, from the newest episode back."""
        return list(itertools.chain(self.last, *self.earlier))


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
    timeline = _timeline_of(scanners)
    if attempt.has_failed is None and _has_succeeded(timeline, scanners):
        return None
    ending = _with_exit_code_from(timeline, attempt.ending)
    judgement = _judge(timeline, ending)
    for _ in range(max_bytes // BLOCK_BYTES):
        if not (wanting := [one for one in scanners if one.unread_bytes and _wants_more(one, judgement, ending)]):
            break
        if sum(scanner.scan_earlier_block() for scanner in wanting):
            timeline = _timeline_of(scanners)
            judgement = _judge(timeline, ending)
    for scanner in scanners:
        scanner.log.release()

    explanation, rank, hit = judgement
    named = (one.fields.get("host") for one in (hit, *timeline.hits) if one)
    host = attempt.host or next(filter(None, named), None)
    unread_bytes = sum(scanner.unread_bytes for scanner in scanners)
    other = _supporting_hit(timeline, hit)
    return Diagnosis(attempt._replace(ending=ending), explanation, rank, hit, other, host, unread_bytes)


def _wants_more(scanner: LogScanner, judgement: Judgement, ending: EndEvidence) -> bool:
    if judgement.rank is not CauseRank.ROOT:
        return not endings.by_signals_received(ending)
    hit = judgement.hit
    is_its_own = hit is not None and hit.quote.log is scanner.log and hit.rule.role is not Role.REPORT
    return hit is not None and is_its_own and not scanner.has_lead_up_to(hit)


def _has_succeeded(timeline: Timeline, scanners: Sequence[LogScanner]) -> bool:
    """Whether a log with no exit code says that it succeeded, or has a closing line and no trouble at its end."""
    if timeline.reports or timeline.says_it_succeeded:
        return not timeline.reports
    closing_lines = [text for scanner in scanners for text in _closing_lines_in(scanner.log)]
    troubles = [hit for hit in timeline.last if hit.is_trouble and not hit.is_mild and not hit.following.is_recovery]
    if troubles and not (all(map(_is_slight, troubles)) and any(map(line_analysis.declares_success, closing_lines))):
        return False
    if (outlived := _outlived_cause(timeline)) and outlived.rule.role is Role.VERDICT:
        return False
    return bool(closing_lines)


def _closing_lines_in(log: Log) -> list[str]:
    """Returns a log's closing lines. One that recurs, such as "epoch 7 done", is progress and is left out."""
    tail = [quote.text for quote in last_lines(log, _LINES_COMPARED) if any(map(str.isalpha, quote.text))]
    counts = collections.Counter(map(template_of, tail))
    alone = [
        text
        for text in tail[-_CLOSING_LINES:]
        if counts[template_of(text)] == 1 or line_analysis.declares_success(text)
    ]
    return list(filter(line_analysis.is_closing_line, alone))


def _is_slight(hit: Hit) -> bool:
    return hit.is_survivable and hit.rule.role in (Role.COMPLAINT, Role.SYMPTOM) and bool(hit.quote.after)


def _with_exit_code_from(timeline: Timeline, ending: EndEvidence) -> EndEvidence:
    """Takes the exit code from a scheduler's report in the log, if the user gave none."""
    codes = [int(code) for hit in timeline.last if (code := hit.fields.get("exit", "")).isdecimal() and len(code) < 5]
    return ending._replace(exit_code=codes[-1]) if codes and not endings.status_of(ending) else ending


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
    before = [hit for hit in _without_wrappers(timeline.last) if hit.time_us <= silence.look.time_us]
    if error := _first_error([hit for hit in before if not (hit.is_survivable or hit.is_mild or _is_played_down(hit))]):
        return _by_line(error, CauseRank.ROOT)
    hit, cause = judgement.hit, judgement.explanation.cause
    if hit and hit.is_serious and hit.time_us > silence.look.time_us and not ending.vitals.signals:
        is_unrelated = cause not in _FOLLOWS_A_HANG and not _GAVE_UP_WAITING.search(hit.quote.text)
    else:
        is_unrelated = cause in _IMPOSED and cause not in _ENDS_A_HANG and not (hit and hit in before)
    if is_unrelated:
        return judgement
    odd = silence.conclusion.groups[0]
    explanation = Explanation(HANG, silence.conclusion.summary, kind=repr((odd.state, odd.place or odd.program)))
    return Judgement(explanation, CauseRank.ROOT if silence.is_suspect else CauseRank.SYMPTOM)


def _judge_end(timeline: Timeline, ending: EndEvidence) -> Judgement:
    """Tries each kind of evidence, from the most to the least trustworthy."""
    if explanation := endings.certain(ending):
        return Judgement(explanation, CauseRank.ROOT)
    if ending.was_output_closed and _died_writing(timeline, ending):
        return Judgement(Explanation("cancelled", _READER_LEFT), CauseRank.SYMPTOM)
    hit = timeline.reports[0] if timeline.reports else _root_of(timeline.last)
    if hit and hit.rule.role is not Role.ERROR:
        return _by_line(hit, CauseRank.ROOT)
    if explanation := endings.by_signals_received(ending):
        return Judgement(explanation, CauseRank.UNEXPLAINED if explanation.cause == UNKNOWN else CauseRank.SYMPTOM)

    was_killed, status = endings.was_killed(ending), endings.by_status(ending)
    has_signal = endings.fatal_signal(ending) is not None
    if hit and hit.rule.cause == "missing-input" and status and status.cause == "missing-executable":
        hit = _as_command(hit)
    if hit and not (has_signal and _was_ignored(hit)):
        return _by_line(hit, CauseRank.ROOT)
    if explanation := endings.out_of_memory(ending):
        return Judgement(explanation, CauseRank.ROOT)

    weak = _best_weak_hit(timeline, [Role.SYMPTOM] if was_killed else [Role.SYMPTOM, Role.COMPLAINT])
    if weak and (has_signal or status) and _was_ignored(weak):
        weak = None
    outlived = _outlived_cause(timeline)
    if outlived and _is_better(outlived, weak, has_own_end=has_signal or status is not None):
        return _by_line(outlived, CauseRank.ROOT)
    is_deliberate = endings.fatal_signal(ending) is signal.SIGABRT  # A program aborts once it has said why.
    if status and not was_killed and not (weak and is_deliberate):
        alike = next((hit for hit in timeline.hits if hit.rule.cause == status.cause), None)
        return _by_line(alike, CauseRank.ROOT) if alike else Judgement(status, CauseRank.ROOT)
    if weak:
        return _by_line(weak, CauseRank.SYMPTOM)
    if status:
        return Judgement(status, CauseRank.SYMPTOM)
    return _unexplained(timeline, ending)


def _timeline_of(scanners: Sequence[LogScanner]) -> Timeline:
    """Sorts all the hits into episodes. One log's last episode was outlived if another log went on after it."""
    reports: list[Hit] = []
    last: list[Hit] = []
    earlier: list[list[Hit]] = []
    says_it_succeeded = False
    for scanner in scanners:
        hits = scanner.hits
        others_end_us = max((other.end_us for other in scanners if other is not scanner), default=0)
        newest_header = max((hit.cursor for hit in hits if hit.rule.role is Role.HEADER), default=0)
        current = [hit for hit in hits if hit.cursor >= newest_header]
        reports += _with_role(current, Role.REPORT)
        *outlived, final = _episodes(hits)
        if final and final[-1].time_us < others_end_us - _OUTLIVED_AFTER_US:
            outlived, final = [*outlived, final], []
        last += final
        earlier += reversed(outlived)
        if successes := _with_role(current, Role.SUCCESS):
            later = [hit for hit in hits if hit.cursor > successes[-1].cursor and hit.is_trouble]
            says_it_succeeded |= newest_header > 0 or not later
    last.sort(key=lambda hit: hit.time_us)
    earlier.sort(key=lambda episode: -episode[-1].time_us)
    return Timeline(reports, last, earlier, says_it_succeeded)


def _outlived_cause(timeline: Timeline) -> Hit | None:
    """Returns the newest serious trouble that the log went on from, such as the death of one worker among several."""
    ends_in_trouble = any(hit.is_trouble for hit in timeline.last)
    for episode in timeline.earlier:
        serious = [hit for hit in episode if not hit.is_survivable and (ends_in_trouble or not hit.is_mild)]
        if not episode[-1].following.is_recovery and (root := _root_of(serious)):
            return root
    return None


def _best_weak_hit(timeline: Timeline, roles: Sequence[Role]) -> Hit | None:
    """Returns the first of the last episode's weaker hits that names a cause."""
    hits = _without_wrappers(timeline.last)
    for index, hit in enumerate(hits):
        is_demoted = hit.rule.role in (Role.CAUSE, Role.ERROR)
        is_ignored = _is_played_down(hit) and hit.following.plain_lines > 0
        if (is_demoted or hit.rule.role in roles) and hit.rule.cause != UNKNOWN and not is_ignored:
            return _after_vague_banner(hits[index:]) or hit
    return None


def _after_vague_banner(hits: Sequence[Hit]) -> Hit | None:
    """Returns the first specific complaint in an unbroken run, since those before it may say only FATAL."""
    for before, hit in itertools.pairwise(hits):
        are_complaints = before.rule.role is hit.rule.role is Role.COMPLAINT
        if not (are_complaints and _is_vague(before)) or before.following.plain_lines:
            break
        if not _is_vague(hit):
            return hit
    return None


def _episodes(hits: Sequence[Hit]) -> list[list[Hit]]:
    """Splits hits into episodes. The last episode is empty if the log ends in progress."""
    episodes: list[list[Hit]] = [[]]
    for hit in hits:
        episodes[-1].append(hit)
        if hit.following.is_progress:
            episodes.append([])
    return episodes


def _root_of(episode: Sequence[Hit]) -> Hit | None:
    hits = [hit for hit in _without_wrappers(episode) if not _is_played_down(hit)]
    for verdict in _with_role(hits, Role.VERDICT):
        # A job whose one rank has died often hangs until someone, or the clock, ends it.
        before = [hit for hit in hits[: hits.index(verdict)] if not hit.is_survivable and not hit.is_mild]
        hang = _first_error(before) if verdict.rule.cause in _ENDS_A_HANG else None
        return hang or _reason_for(verdict, hits[hits.index(verdict) :])
    return _first_error(hits)


def _reason_for(verdict: Hit, hits_after: Sequence[Hit]) -> Hit:
    """Returns the reason behind a verdict. Some schedulers say "cancelled" first, and only then why."""
    reasons = (hit for hit in hits_after if hit.rule.role in (Role.VERDICT, Role.CAUSE) and hit.rule.cause in _IMPOSED)
    return next(reasons, verdict) if verdict.rule.cause == "cancelled" else verdict


def _first_error(hits: Sequence[Hit]) -> Hit | None:
    if causes := _with_role(hits, Role.CAUSE):
        return causes[0]
    errors = _with_role(hits, Role.ERROR)
    for hit, later in itertools.pairwise(errors):
        is_unrelated = later.rule.cause in (EXCEPTION, "crash") or hit.rule.cause == later.rule.cause == "missing-input"
        is_passed_over = is_unrelated and hit.following.plain_lines >= _LINES_THAT_SHOW_SURVIVAL
        has_other_cause = not later.is_survivable and later.rule.cause != hit.rule.cause
        is_a_notice = has_other_cause and not line_analysis.ALARM.search(hit.quote.text)
        if not (hit.is_survivable and (is_passed_over or is_a_notice)):
            return hit
    return errors[-1] if errors else None


def _without_wrappers(episode: Sequence[Hit]) -> list[Hit]:
    """Drops the exceptions in a chain that only pass another on."""
    kept = list(episode[:1])
    for before, hit in itertools.pairwise(episode):
        link = before.following if before.quote.log is hit.quote.log else LinesAfterHit()
        if link.next_is_wrapper and _is_vague(hit) and kept[-1].rule.cause != UNKNOWN:
            continue
        if link.next_is_reason and _is_vague(hit) and (kept[-1].rule.role, hit.rule.role) == _ERROR_AND_ITS_TEXT:
            continue
        if _says_more(hit, kept[-1], link):
            wrapper = kept.pop()
            hit = hit._replace(is_survivable=wrapper.is_survivable and hit.is_survivable, is_mild=False)
        kept.append(hit)
    return kept


def _says_more(hit: Hit, earlier: Hit, link: LinesAfterHit) -> bool:
    is_same_news = hit.rule is earlier.rule and not link.plain_lines
    if is_same_news and "what" in hit.fields and "what" not in earlier.fields:
        return True
    if not _is_vague(earlier) or earlier.rule.role not in (Role.ERROR, Role.COMPLAINT, Role.ECHO):
        return False
    if hit.rule.cause == UNKNOWN or (hit.rule.role, earlier.rule.role) == (Role.COMPLAINT, Role.ERROR):
        return False
    is_logged_exception = link.opens_traceback and earlier.rule.role is Role.COMPLAINT
    return link.next_is_reason or is_logged_exception or (link.next_is_wrapper and hit.rule.role is Role.ERROR)


def _is_vague(hit: Hit) -> bool:
    return hit.rule.cause in (EXCEPTION, UNKNOWN)


def _is_played_down(hit: Hit) -> bool:
    """Says whether the program calls it a warning, or says that it will go on."""
    if hit.is_survivable:
        return hit.is_mild or hit.following.is_recovery
    return hit.following.is_recovery and hit.following.plain_lines > 1 and hit.rule.role is not Role.VERDICT


def _with_role(hits: Iterable[Hit], role: Role) -> list[Hit]:
    return [hit for hit in hits if hit.rule.role is role]


def _died_writing(timeline: Timeline, ending: EndEvidence) -> bool:
    troubles = [hit.quote.text for hit in timeline.last if hit.is_trouble and not hit.is_mild]
    return endings.fatal_signal(ending) is signal.SIGPIPE or any(map(line_analysis.FAILED_WRITE.search, troubles[:1]))


def _by_line(hit: Hit, rank: CauseRank) -> Judgement:
    return Judgement(Explanation(hit.rule.cause, hit.rule.summary), rank, hit)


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
