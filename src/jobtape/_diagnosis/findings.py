"""From attempts to findings: those that failed alike are grouped, and the root cause comes first."""

import collections
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from jobtape._base.units import count_of
from jobtape._diagnosis import endings
from jobtape._diagnosis.causes import UNKNOWN, advice_for
from jobtape._diagnosis.contrast import contrast, kind_of
from jobtape._diagnosis.diagnosis import Diagnosis, diagnose
from jobtape._diagnosis.evidence import Attempt
from jobtape._diagnosis.judge import Standing
from jobtape._diagnosis.page import Quote, last_lines
from jobtape._diagnosis.rules import Rulebook

_SUBJECT_CHARS = 160
_HOSTS_NAMED = 3
_LIMITS = ("time-limit", "out-of-memory")
_NAMED_EXACTLY = ("missing-executable", "missing-library")


class Evidence(msgspec.Struct, frozen=True):
    """A quoted line with the lines around it, or a fact about how an attempt ended."""

    source: str
    text: str
    before: list[str] = []
    after: list[str] = []
    command: str | None = None
    """A shell command that shows more."""
    note: str | None = None
    """Why it is shown, if it is not the cause."""
    cursor: int | None = None
    """Where the line begins in its stream or file, or about where a long one matched. It comes with `command`."""


class Finding(msgspec.Struct, frozen=True):
    """Why some attempts failed. The first of its evidence is the telling line."""

    cause: str
    summary: str
    advice: str
    recovered: bool
    """A later attempt of each of its tasks succeeded."""
    tasks: list[str]
    hosts: list[str]
    evidence: list[Evidence]
    spread: str
    """Such as "22 tasks, all on n2, none of the 8 elsewhere"."""
    consequence: bool
    """It probably follows from the first finding."""
    unread_bytes: int
    """How much of its tasks' logs was passed over."""


def explain(
    rulebook: Rulebook,
    attempts: Sequence[Attempt],
    max_bytes: int,
    more_successes: Callable[[], Sequence[Attempt]] = tuple,
) -> list[Finding]:
    """`more_successes` gives attempts to compare with, in case none of those asked about succeeded."""
    diagnoses, successes = [], []
    for attempt in attempts:
        if attempt.has_failed is not False and (diagnosis := diagnose(rulebook, attempt, max_bytes)):
            diagnoses.append(diagnosis)
        else:
            successes.append(attempt)
    if successes or any(one.standing is not Standing.SILENT for one in diagnoses):
        # Among logs that show how they ended, those with no sign of failure most likely had none.
        successes += [one.attempt for one in diagnoses if one.standing is Standing.SILENT]
        diagnoses = [one for one in diagnoses if one.standing is not Standing.SILENT]

    by_kind = collections.defaultdict(list)
    for diagnosis in sorted(diagnoses, key=_time_of):
        by_kind[_kind(diagnosis)].append(diagnosis)
    groups = sorted(by_kind.values(), key=lambda group: _rank(group[0], len(group)))
    places = {_task_of(one): one.host for one in attempts} | {_task_of(one.attempt): one.host for one in diagnoses}
    order = {task: number for number, task in enumerate(places)}
    findings = []
    for group in groups:
        first = group[0]
        tasks = sorted({_task_of(one.attempt) for one in group}, key=order.__getitem__)
        hosts = sorted({one.host for one in group if one.host})
        findings.append(
            Finding(
                cause=first.explanation.cause,
                summary=summary_of(group),
                advice=_advice(first),
                recovered=first.attempt.is_recovered,
                tasks=[task for _, task in tasks],
                hosts=hosts,
                evidence=_evidence(group, lambda: successes or more_successes()),
                spread=_spread(group, hosts, attempts, places),
                consequence=_follows(first, groups[0][0]),
                unread_bytes=sum(one.unread_bytes for one in group),
            )
        )
    return findings


def _task_of(attempt: Attempt) -> tuple[str, str]:
    return attempt.job, attempt.task


def _time_of(diagnosis: Diagnosis) -> int:
    return (diagnosis.hit.time_us if diagnosis.hit else 0) or diagnosis.attempt.end_us


def _subject(diagnosis: Diagnosis) -> str:
    return _clipped(diagnosis.hit.fields.get("what", "").strip()) if diagnosis.hit else ""


def _clipped(text: str) -> str:
    return text if len(text) <= _SUBJECT_CHARS else text[: _SUBJECT_CHARS - 1] + "…"


def _advice(diagnosis: Diagnosis) -> str:
    own, attempt = diagnosis.hit.rule.advice if diagnosis.hit else diagnosis.explanation.advice, diagnosis.attempt
    return own or advice_for(diagnosis.explanation.cause, attempt.ending, is_recorded=bool(attempt.job))


def _is_at_a_limit(diagnosis: Diagnosis) -> bool:
    """Then its summary may hold a figure that differs from one attempt to the next, since a retry raises the limit."""
    return not diagnosis.hit and diagnosis.explanation.cause in _LIMITS


def _kind(diagnosis: Diagnosis) -> object:
    explanation, is_recovered = diagnosis.explanation, diagnosis.attempt.is_recovered
    if _is_at_a_limit(diagnosis):
        return is_recovered, explanation.cause, re.split(r"\d", explanation.summary)[0]
    if explanation.kind:
        return is_recovered, explanation.cause, explanation.kind
    subject = _subject(diagnosis)
    return is_recovered, explanation[:2], subject if explanation.cause in _NAMED_EXACTLY else kind_of(subject)


def _rank(first: Diagnosis, size: int) -> tuple[bool, Standing, int, int]:
    return first.attempt.is_recovered, first.standing, _time_of(first), -size


def _follows(diagnosis: Diagnosis, root: Diagnosis) -> bool:
    """Whether it looks like a rank that went down because another had."""
    attempt = diagnosis.attempt
    is_dragged_down = endings.was_killed(attempt.ending) or diagnosis.explanation.cause == "network"
    is_beside = attempt.job == root.attempt.job and attempt.task != root.attempt.task
    was_running = attempt.start_us <= _time_of(root) <= attempt.end_us
    return root.standing is Standing.ROOT < diagnosis.standing and is_dragged_down and is_beside and was_running


def _example(group: Sequence[Diagnosis]) -> Diagnosis:
    """The earliest, but of those that met a limit the latest, whose limit is the one still to be raised."""
    return group[-1 if _is_at_a_limit(group[0]) else 0]


def summary_of(group: Sequence[Diagnosis]) -> str:
    shown, subject = _example(group), _subject(group[0])
    summary = ": ".join(filter(None, (shown.explanation.summary, subject))) or shown.explanation.cause.replace("-", " ")
    differs = (
        _subject(other) != subject or (other.explanation.kind and other.explanation != shown.explanation)
        for other in group
    )
    return summary + (", and the like" if any(differs) else "")


def _spread(
    group: Sequence[Diagnosis], hosts: list[str], attempts: Iterable[Attempt], places: dict[tuple[str, str], str | None]
) -> str:
    tasks = {_task_of(one.attempt) for one in group}
    spread = count_of(len(tasks), "task") + (f" ({len(group)} attempts)" if len(group) > len(tasks) else "")
    if not hosts or not all(one.host for one in group):
        return spread
    if len(hosts) > _HOSTS_NAMED:
        return f"{spread}, on {len(hosts)} hosts"
    ran = ((_task_of(one), one.host or places[_task_of(one)]) for one in attempts)
    elsewhere = {task for task, host in ran if host and host not in hosts}
    spread += f", {'all ' * (len(group) > 1)}on {', '.join(hosts)}"
    return spread + (f", none of the {len(elsewhere)} elsewhere" if elsewhere and len(group) > 1 else "")


def _evidence(group: Sequence[Diagnosis], successes: Callable[[], Sequence[Attempt]]) -> list[Evidence]:
    first = _example(group)
    values = _clipped(" ".join(f"{name}={value}" for name, value in first.attempt.values.items()))
    facts = "; ".join(filter(None, (endings.describe(first.attempt.ending), values and f"with {values}")))
    ending = [Evidence(first.attempt.source, facts)] if facts else []
    others = [_quoted(first.other.quote, "also in the log")] if first.other else []
    if first.hit:
        return [_quoted(first.hit.quote), *others, *ending]
    if first.explanation.cause != UNKNOWN:
        said = first.explanation.quote or first.explanation.summary
        return [Evidence(first.attempt.source, "; ".join(filter(None, (said, facts)))), *others]
    quotes = [
        _quoted(one.quote, f"in {one.failed_with} of {one.failed} failed, and none of {one.succeeded} that succeeded")
        for one in contrast([one.attempt for one in group], successes())
    ]
    last = (_quoted(quote, "its last line") for log in first.attempt.logs() for quote in last_lines(log, 1))
    return [*(quotes or others or last), *ending] or [Evidence(first.attempt.source, first.explanation.summary)]


def _quoted(quote: Quote, note: str | None = None) -> Evidence:
    command = quote.log.command_at(quote.context_cursor)
    cursor = quote.cursor if command else None
    return Evidence(quote.log.source, quote.text, quote.before, quote.after, command, note, cursor)
