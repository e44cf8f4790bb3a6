"""Sorts an attempt's hits into what it outlived and what it ended in, and finds the root of each.

Hits with no progress between them are one *episode*. The episode that a log ends in is the failure. Within it, what
only passes an error on or follows from one is set aside. Then the stronger role wins, and then the earlier line.
"""

import itertools
import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from jobtape._base.units import SECOND_US
from jobtape._diagnosis import line_analysis
from jobtape._diagnosis.evidence import EXCEPTION, UNKNOWN
from jobtape._diagnosis.line_analysis import body_of, template_of
from jobtape._diagnosis.rules import Role
from jobtape._diagnosis.scanner import Hit, LinesAfterHit, LogScanner, is_vague

ENDS_A_HANG = ("time-limit", "cancelled")
IMPOSED = ("time-limit", "preempted", "node-failure", "out-of-memory")

_OUTLIVED_AFTER_US = 10 * SECOND_US  # Buffered output comes late, so a short lag proves nothing.
_LINES_THAT_SHOW_SURVIVAL = 2
_ERROR_AND_ITS_TEXT = (Role.ERROR, Role.COMPLAINT)
_LEFT_BY_A_FAILURE = ("missing-input", "missing-executable")
_SIGNALLED = ("130", "137", "143", "271")
_UNDEFINED = re.compile(r"could not find function")  # It was the package that would have defined it.
_KILLED = re.compile(r"(?i:\bkilled\b|\bsignal)|\bTerminated|Hangup|SIGTERM|SIGKILL|TERM_|step aborted|external system")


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


def timeline_of(scanners: Sequence[LogScanner], normal: Container[str]) -> Timeline:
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
        reports += with_role(current, Role.REPORT)
        *outlived, final = _episodes(hits, normal)
        if final and final[-1].time_us < others_end_us - _OUTLIVED_AFTER_US:
            outlived, final = [*outlived, final], []
        last += _without_habits(final, outlived)
        earlier += filter(None, reversed(outlived))
        if successes := with_role(current, Role.SUCCESS):
            later = [hit for hit in hits if hit.cursor > successes[-1].cursor and hit.is_trouble]
            if newest_header:  # A report may stand above the output that it is about.
                later = [hit for hit in later if "exit" in hit.fields]
            is_a_rerun = any("exit" in hit.fields for hit in hits if hit.cursor < newest_header)
            is_belied = successes[-1].rule.guess and not is_a_rerun and any(map(_is_fatal, final))
            says_it_succeeded |= not later and not is_belied
    last.sort(key=lambda hit: hit.time_us)
    earlier.sort(key=lambda episode: -episode[-1].time_us)
    return Timeline(reports, last, earlier, says_it_succeeded)


def root_of(episode: Sequence[Hit]) -> Hit | None:
    hits = _candidates(episode)
    for verdict in with_role(hits, Role.VERDICT):
        at = hits.index(verdict)
        hang = error_before_silence(hits[:at]) if verdict.rule.cause in ENDS_A_HANG else None
        # Some schedulers say "cancelled" first, and only then why.
        reasons = (
            hit for hit in hits[at:] if hit.rule.role in (Role.VERDICT, Role.CAUSE) and hit.rule.cause in IMPOSED
        )
        return hang or (next(reasons, verdict) if verdict.rule.cause == "cancelled" else verdict)
    return _first_error(hits)


def error_before_silence(episode: Sequence[Hit]) -> Hit | None:
    """Returns the error that a job did nothing after. One whose rank has died often hangs until something ends it."""
    if not (fatal := [hit for hit in _candidates(episode) if hit.is_serious and not hit.is_mild]):
        return None
    after = itertools.takewhile(lambda hit: hit.quote is not fatal[-1].quote, reversed(episode))
    has_gone_on = any(map(_is_leftover, after))
    return None if has_gone_on else _first_error(fatal)


def outlived_cause(timeline: Timeline) -> Hit | None:
    """Returns the newest serious trouble that the log went on from, such as the death of one worker among several."""
    ends_in_trouble = any(hit.is_trouble for hit in timeline.last)
    for episode in timeline.earlier:
        if _echoes(episode):  # Something says that a step died there, so its error was not survived.
            root = root_of(episode) or best_weak_hit(episode, (Role.SYMPTOM, Role.COMPLAINT))
        else:
            root = root_of([hit for hit in episode if not hit.is_survivable and (ends_in_trouble or not hit.is_mild)])
        if root and not episode[-1].following.is_recovery:
            return root
    return None


def is_contested(root: Hit, episode: Sequence[Hit]) -> bool:
    """Says whether the log went on from a root, to an error of another kind that may be the true one."""
    rivals = (
        hit for hit in _candidates(episode) if hit.is_serious and hit.rule.cause not in (root.rule.cause, "crash")
    )
    return (root.is_survivable or root.following.plain_lines > 0) and not root.following.next_is_wrapper and any(rivals)


def echoes_in(timeline: Timeline) -> list[Hit]:
    """Returns the lines that say only that something failed, oldest first."""
    return _echoes(itertools.chain(*reversed(timeline.earlier), timeline.last))


def is_a_kill(echo: Hit) -> bool:
    """Says whether an echo tells of an end that came from outside, which the program's own words do not explain."""
    code = echo.fields.get("exit")
    return code in _SIGNALLED if code else bool(_KILLED.search(echo.quote.text))


def best_weak_hit(episode: Sequence[Hit], roles: Sequence[Role]) -> Hit | None:
    """Returns the first of an episode's weaker hits that names a cause. Guesses come last."""
    for hit in sorted(_narrowed(episode), key=_is_loose):
        is_demoted = hit.rule.role in (Role.CAUSE, Role.ERROR)
        is_ignored = is_played_down(hit) and hit.following.plain_lines > 0
        if (is_demoted or hit.rule.role in roles) and hit.rule.cause != UNKNOWN and not is_ignored:
            return hit
    return None


def is_played_down(hit: Hit) -> bool:
    """Says whether the program calls it a warning, or says that it will go on."""
    if hit.is_survivable:
        return hit.is_mild or hit.following.is_recovery
    return hit.following.is_recovery and hit.following.plain_lines > 1 and hit.rule.role is not Role.VERDICT


def with_role(hits: Iterable[Hit], role: Role) -> list[Hit]:
    return [hit for hit in hits if hit.rule.role is role]


def _echoes(hits: Iterable[Hit]) -> list[Hit]:
    return [hit for hit in with_role(hits, Role.ECHO) if not hit.is_mild and not hit.following.is_recovery]


def _is_loose(hit: Hit) -> bool:
    return hit.rule.guess and not line_analysis.ALARM.search(hit.quote.text)


def _is_fatal(hit: Hit) -> bool:
    return (hit.is_serious or hit.rule.cause == "missing-executable") and not hit.is_mild


def _template(hit: Hit) -> str:
    return template_of(body_of(hit.quote.text))


def _episodes(hits: Sequence[Hit], normal: Container[str]) -> list[list[Hit]]:
    """Splits hits into episodes, less those that good runs print too. The last is empty if the log ends in progress."""
    episodes: list[list[Hit]] = [[]]
    for hit in hits:
        if not normal or hit.rule.role in (Role.REPORT, Role.VERDICT) or _template(hit) not in normal:
            episodes[-1].append(hit)
        if hit.following.is_progress:
            episodes.append([])
    return episodes


def _without_habits(final: list[Hit], outlived: list[list[Hit]]) -> list[Hit]:
    """Drops the complaints that the program has made before and gone on from, unless the log stops at them."""
    if not final or (final[-1].is_survivable and not final[-1].following.plain_lines):
        return final
    habits = {_template(hit) for episode in outlived for hit in episode if hit.is_survivable}
    return [hit for hit in final if not (hit.is_survivable and _template(hit) in habits)]


def _candidates(episode: Sequence[Hit]) -> list[Hit]:
    return [hit for hit in _narrowed(episode) if not is_played_down(hit)]


def _narrowed(episode: Sequence[Hit]) -> list[Hit]:
    hits = _without_consequences(_without_wrappers(episode))
    return [hit for at, hit in enumerate(hits) if not _is_passed_over(hit, itertools.islice(hits, at + 1, None))]


def _first_error(hits: Sequence[Hit]) -> Hit | None:
    errors = (hit for hit in with_role(hits, Role.ERROR) if not (hit.rule.guess and hit.is_survivable))
    return next(itertools.chain(with_role(hits, Role.CAUSE), errors), None)


def _is_passed_over(hit: Hit, hits_after: Iterable[Hit]) -> bool:
    """Says whether an error that a job can outlive has nothing to do with the gravest after it."""
    if not hit.is_survivable or hit.rule.role is not Role.ERROR:
        return False
    errors = [one for one in hits_after if one.rule.role in _ERROR_AND_ITS_TEXT and not is_played_down(one)]
    if not errors:
        return False
    later = min(errors, key=lambda one: (one.rule.role is not Role.ERROR, one.is_survivable))
    cause, later_cause = hit.rule.cause, later.rule.cause
    has_gone_on = hit.following.plain_lines >= _LINES_THAT_SHOW_SURVIVAL
    is_a_notice = not line_analysis.ALARM.search(hit.quote.text)
    if later.rule.role is Role.COMPLAINT:
        return has_gone_on and (is_a_notice or cause in ("missing-library", EXCEPTION))
    if cause == "missing-library":  # A program that got as far as another kind of error did without it.
        return later_cause not in ("missing-library", "missing-executable") and not _UNDEFINED.search(later.quote.text)
    if cause == "missing-executable" and not later.is_survivable:
        return later_cause != cause and (later_cause != "missing-input" or hit.rule.survivable == "always")
    if has_gone_on and (later_cause in (EXCEPTION, "crash") or cause == later_cause == "missing-input"):
        return True
    return not later.is_survivable and later_cause != cause and (is_a_notice or later_cause == "missing-library")


def _is_leftover(hit: Hit) -> bool:
    """Says whether it may be a script's complaint that it lacks what an earlier step was to make."""
    # A program is no step's output, and Slurm's word that it found none may come after srun's exit line.
    is_program = any(words in hit.quote.text for words in ("command not found", "execve():"))
    is_missing = hit.rule.cause in _LEFT_BY_A_FAILURE and not is_program
    return is_missing and hit.is_survivable and bool(line_analysis.TOOL_MESSAGE.match(body_of(hit.quote.text)))


def _without_consequences(hits: Sequence[Hit]) -> list[Hit]:
    """Drops what follows from a step's death: the cancelling of the rest, and the files that it did not make."""
    kept, has_failed, has_died = [], False, False
    for hit in hits:
        role, cause = hit.rule.role, hit.rule.cause
        is_teardown = has_failed and role is Role.SYMPTOM and cause == "cancelled"
        if not (is_teardown or (has_died and _is_leftover(hit))):
            kept.append(hit)
        has_failed |= role is Role.ECHO and not is_a_kill(hit)
        has_died |= role is Role.ECHO or (role is Role.SYMPTOM and cause == "crash")
    return kept


def _without_wrappers(episode: Sequence[Hit]) -> list[Hit]:
    """Drops the exceptions in a chain that only pass another on."""
    kept = list(episode[:1])
    for before, hit in itertools.pairwise(episode):
        link = before.following if before.quote.log is hit.quote.log else LinesAfterHit()
        if _says_more(hit, kept[-1], link):
            wrapper = kept.pop()
            kept.append(
                hit._replace(
                    is_survivable=wrapper.is_survivable and hit.is_survivable, is_mild=wrapper.is_mild and hit.is_mild
                )
            )
        elif not (is_vague(hit.rule) and link.next_is_wrapper and kept[-1].rule.cause != UNKNOWN):
            kept.append(hit)
    return kept


def _says_more(hit: Hit, earlier: Hit, link: LinesAfterHit) -> bool:
    is_same_news = hit.rule is earlier.rule and not link.plain_lines
    if is_same_news and "what" in hit.fields and "what" not in earlier.fields:
        return True
    if not is_vague(earlier.rule) or earlier.rule.role not in (Role.ERROR, Role.COMPLAINT):
        return False
    if hit.rule.role is Role.ECHO or (is_vague(hit.rule) and (earlier.rule.role, hit.rule.role) == _ERROR_AND_ITS_TEXT):
        return False
    if link.next_is_wrapper:
        repeats_it = (text := earlier.fields.get("what", "").partition(": ")[2]) and text in hit.quote.text
        return hit.rule.role is Role.ERROR and (not is_vague(hit.rule) or bool(repeats_it))
    return link.next_is_reason or (link.opens_traceback and earlier.rule.role is Role.COMPLAINT)
