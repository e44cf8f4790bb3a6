"""Telling the cause from its consequences, and from trouble that the attempt got over.

Hits with no progress between them are one *episode*. The episode that a log ends in is the failure. Within
it the stronger role wins, and then the earlier line. Earlier episodes were outlived, so they count only
when the last has no more than consequences to show, and then only for what programs do not shrug off.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jobtape._diagnosis import lines
from jobtape._diagnosis.causes import EXCEPTION, UNKNOWN
from jobtape._diagnosis.rules import Role
from jobtape._diagnosis.scan import Hit, Sequel

_ENDS_A_HANG = ("time-limit", "cancelled")
_IMPOSED = ("time-limit", "preempted", "node-failure", "out-of-memory")
_LINES_THAT_SHRUG_OFF = 2
_ERROR_AND_ITS_TEXT = (Role.ERROR, Role.COMPLAINT)


class Story(NamedTuple):
    """An attempt's hits. `earlier` is its outlived episodes, newest first."""

    reports: list[Hit]
    last: list[Hit]
    earlier: list[list[Hit]]
    says_it_succeeded: bool

    @property
    def hits(self) -> list[Hit]:
        """From the newest episode back."""
        return list(itertools.chain(self.last, *self.earlier))


def tell_story(logs: Iterable[tuple[Sequence[Hit], int]]) -> Story:
    """Takes each log's hits, with the time before which another log shows that work went on."""
    reports: list[Hit] = []
    last: list[Hit] = []
    earlier: list[list[Hit]] = []
    says_it_succeeded = False
    for hits, outlived_before_us in logs:
        newest_header = max((hit.cursor for hit in hits if hit.rule.role is Role.HEADER), default=0)
        current = [hit for hit in hits if hit.cursor >= newest_header]
        reports += _with_role(current, Role.REPORT)
        *outlived, final = _episodes(hits)
        if final and final[-1].time_us < outlived_before_us:
            outlived, final = [*outlived, final], []
        last += final
        earlier += reversed(outlived)
        if successes := _with_role(current, Role.SUCCESS):
            later = [hit for hit in hits if hit.cursor > successes[-1].cursor and hit.is_trouble]
            says_it_succeeded |= newest_header > 0 or not later
    last.sort(key=lambda hit: hit.time_us)
    earlier.sort(key=lambda episode: -episode[-1].time_us)
    return Story(reports, last, earlier, says_it_succeeded)


def decisive(story: Story) -> Hit | None:
    """The line that accounts for the end, if one does."""
    if story.reports:
        return story.reports[0]
    return _root_of(story.last)


def outlived_cause(story: Story) -> Hit | None:
    """The newest grave trouble, such as one worker's death while the others printed on."""
    ends_in_trouble = any(hit.is_trouble for hit in story.last)
    for episode in story.earlier:
        grave = [hit for hit in episode if not hit.is_survivable and (ends_in_trouble or not hit.is_mild)]
        if not episode[-1].sequel.is_recovery and (root := _root_of(grave)):
            return root
    return None


def best_of_the_rest(story: Story, roles: Sequence[Role]) -> Hit | None:
    """The first of the last episode's weaker hits that names a cause."""
    hits = _unwrapped(story.last)
    for index, hit in enumerate(hits):
        is_demoted = hit.rule.role in (Role.CAUSE, Role.ERROR)
        is_shrugged_off = _is_hedged(hit) and hit.sequel.plain_lines > 0
        if (is_demoted or hit.rule.role in roles) and hit.rule.cause != UNKNOWN and not is_shrugged_off:
            return _under_banner(hits[index:]) or hit
    return None


def _under_banner(hits: Sequence[Hit]) -> Hit | None:
    """In an unbroken run of complaints, the first may only cry FATAL, and a later one say what is wrong."""
    for before, hit in itertools.pairwise(hits):
        if not _is_vague(before) or before.sequel.plain_lines or {before.rule.role, hit.rule.role} != {Role.COMPLAINT}:
            break
        if not _is_vague(hit):
            return hit
    return None


def _episodes(hits: Sequence[Hit]) -> list[list[Hit]]:
    """The last is empty if the log ends in progress."""
    episodes: list[list[Hit]] = [[]]
    for hit in hits:
        episodes[-1].append(hit)
        if hit.sequel.is_progress:
            episodes.append([])
    return episodes


def _root_of(episode: Sequence[Hit]) -> Hit | None:
    hits = [hit for hit in _unwrapped(episode) if not _is_hedged(hit)]
    for verdict in _with_role(hits, Role.VERDICT):
        # A job whose one rank has died often hangs until someone, or the clock, ends it.
        before = [hit for hit in hits[: hits.index(verdict)] if not hit.is_survivable and not hit.is_mild]
        hang = _first_error(before) if verdict.rule.cause in _ENDS_A_HANG else None
        return hang or _reason_for(verdict, hits[hits.index(verdict) :])
    return _first_error(hits)


def _reason_for(verdict: Hit, hits_after: Sequence[Hit]) -> Hit:
    """Some schedulers say that a job was cancelled, and only then that it was their own doing."""
    reasons = (hit for hit in hits_after if hit.rule.role in (Role.VERDICT, Role.CAUSE) and hit.rule.cause in _IMPOSED)
    return next(reasons, verdict) if verdict.rule.cause == "cancelled" else verdict


def _first_error(hits: Sequence[Hit]) -> Hit | None:
    if causes := _with_role(hits, Role.CAUSE):
        return causes[0]
    errors = _with_role(hits, Role.ERROR)
    for hit, later in itertools.pairwise(errors):
        is_unrelated = later.rule.cause in (EXCEPTION, "crash") or hit.rule.cause == later.rule.cause == "missing-input"
        is_passed_over = is_unrelated and hit.sequel.plain_lines >= _LINES_THAT_SHRUG_OFF
        is_a_notice = lines.is_calm(hit.quote.text) and not later.is_survivable and later.rule.cause != hit.rule.cause
        if not (hit.is_survivable and (is_passed_over or is_a_notice)):
            return hit
    return errors[-1] if errors else None


def _unwrapped(episode: Sequence[Hit]) -> list[Hit]:
    """Without the links of a chain of exceptions that only pass another on."""
    kept = list(episode[:1])
    for before, hit in itertools.pairwise(episode):
        link = before.sequel if before.quote.log is hit.quote.log else Sequel()
        if link.next_is_wrapper and _is_vague(hit) and kept[-1].rule.cause != UNKNOWN:
            continue
        if link.next_is_reason and _is_vague(hit) and (kept[-1].rule.role, hit.rule.role) == _ERROR_AND_ITS_TEXT:
            continue
        if _says_more(hit, kept[-1], link):
            wrapper = kept.pop()
            hit = hit._replace(is_survivable=wrapper.is_survivable and hit.is_survivable, is_mild=False)
        kept.append(hit)
    return kept


def _says_more(hit: Hit, earlier: Hit, link: Sequel) -> bool:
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


def _is_hedged(hit: Hit) -> bool:
    """Whether the program itself makes light of it."""
    if hit.is_survivable:
        return hit.is_mild or hit.sequel.is_recovery
    return hit.sequel.is_recovery and hit.sequel.plain_lines > 1 and hit.rule.role is not Role.VERDICT


def _with_role(hits: Iterable[Hit], role: Role) -> list[Hit]:
    return [hit for hit in hits if hit.rule.role is role]
