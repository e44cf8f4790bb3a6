"""Turns attempts into findings. Those that failed alike are grouped, and the root cause comes first."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from jobtape._base.units import count_of
from jobtape._diagnosis import endings
from jobtape._diagnosis.changes import what_changed
from jobtape._diagnosis.comparison import NormalLines, may_be_normal, new_lines
from jobtape._diagnosis.diagnosis import CauseRank, Diagnosis, diagnose
from jobtape._diagnosis.evidence import HANG, UNKNOWN, AttemptEvidence, Silence, advice_for
from jobtape._diagnosis.limits import limit_that_worked
from jobtape._diagnosis.line_analysis import Quote, last_lines, template_of
from jobtape._diagnosis.rules import Rulebook
from jobtape._format import hangs
from jobtape._schedulers.launch_output import ending_words

_SUBJECT_CHARS = 160
_HOSTS_NAMED = 3
_TASKS_NAMED = 8
_LIMITS = ("time-limit", "out-of-memory")
_THEN_OUT_OF_TIME = "It ran out of time after this error. If it was still at work, ask for more time."
_NAMED_EXACTLY = ("missing-executable", "missing-library")
_STACKS_SHOWN, _CALLS_SHOWN, _CALLERS_SHOWN = 4, 2, 3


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
    """It reads like "22 tasks, all on n2, none of the 8 elsewhere"."""
    consequence: bool
    """It probably follows from the first finding."""
    unread_bytes: int
    """How much of its tasks' logs was passed over."""
    guess: bool = False
    """The evidence only suggests the cause. The summary says so too."""
    like: str | None = None
    """The good run that it was compared with."""
    changes: list[str] = []
    """What differs from that run, such as "host: n1 → n2"."""
    place: str | None = None
    """Where in the job's own source a Python exception was raised, such as "fit (train.py:41)"."""


def explain(
    rulebook: Rulebook,
    attempts: Sequence[AttemptEvidence],
    max_bytes: int,
    good_runs: Callable[[AttemptEvidence], Sequence[AttemptEvidence]] | None = None,
    passed_over: list[AttemptEvidence] | None = None,
    is_brief: bool = False,
) -> list[Finding]:
    """Diagnoses and groups attempts.

    A failure is compared with what `good_runs` gives for it, or else with those of `attempts` that succeeded.
    `passed_over` receives the attempts that get no finding although nothing shows how they ended.
    If it `is_brief`, good runs are looked for only where they may change the cause, and no changes are listed.
    """
    diagnoses, successes = [], []
    for attempt in attempts:
        if attempt.has_failed is not False and (diagnosis := diagnose(rulebook, attempt, max_bytes)):
            diagnoses.append(diagnosis)
        else:
            successes.append(attempt)
    by_good_runs = {id(successes): NormalLines(list(successes))}  # Failures of one job are given one and the same list.

    def normal_for(diagnosis: Diagnosis) -> NormalLines:
        is_wanted = not is_brief or may_be_normal(diagnosis)
        good = (is_wanted and good_runs and good_runs(diagnosis.attempt)) or successes
        return by_good_runs.get(id(good)) or by_good_runs.setdefault(id(good), NormalLines(good))

    diagnoses = [
        one if _exited_well(one.attempt) else normal_for(one).reconsider(rulebook, one, max_bytes) for one in diagnoses
    ]
    if successes or any(one.rank is not CauseRank.SILENT for one in diagnoses):
        # Among logs that show how they ended, those with no sign of failure most likely had none.
        successes += (silent := [one.attempt for one in diagnoses if one.rank is CauseRank.SILENT])
        if passed_over is not None:
            passed_over += silent
        diagnoses = [one for one in diagnoses if one.rank is not CauseRank.SILENT]
    # The finding of a hang has only the tasks that the others wait for, if any of those is here.
    told = {one.explanation for one in diagnoses if one.explanation.cause == HANG and one.rank is CauseRank.ROOT}
    diagnoses = [one for one in diagnoses if one.rank is CauseRank.ROOT or one.explanation not in told]

    by_kind = collections.defaultdict(list)
    for diagnosis in sorted(diagnoses, key=_time_of):
        by_kind[_kind(diagnosis)].append(diagnosis)
    groups = _in_order(list(by_kind.values()))
    places = {_task_of(one): one.host for one in attempts} | {_task_of(one.attempt): one.host for one in diagnoses}
    order = {task: number for number, task in enumerate(places)}
    findings, tasks_on = [], _count_tasks_by_hosts(attempts, places)
    successes_on = collections.Counter(host for host, _ in {(one.host, _task_of(one)) for one in successes})
    for group in groups:
        first = group[0]
        tasks = sorted({_task_of(one.attempt) for one in group}, key=order.__getitem__)
        hosts = sorted({one.host for one in group if one.host})
        example, hit = _example(group).attempt, _example(group).hit
        good = good_runs(example) if good_runs and not (is_brief or _exited_well(example)) else ()
        like, changes = what_changed(good, example) if good and not _is_cancel(first) else (None, [])
        findings.append(
            Finding(
                cause=first.explanation.cause,
                summary=summary_of(group),
                advice=limit_that_worked(first.explanation.cause, [one.attempt for one in group]) or _advice(first),
                recovered=first.attempt.is_recovered,
                tasks=[task for _, task in tasks],
                hosts=hosts,
                evidence=_evidence(group, good or successes),
                spread=_describe_spread(group, hosts, tasks_on, sum(successes_on[host] for host in hosts)),
                consequence=_is_consequence(first, groups[0][0]),
                unread_bytes=sum(one.unread_bytes for one in group),
                guess=first.explanation.is_guess,
                like=like,
                changes=changes,
                place=_clipped(hangs.spell_frame(hit.place, is_short=True)) if hit and hit.place else None,
            )
        )
    return findings


def describe_tasks(finding: Finding) -> str:
    """Returns how many tasks a finding covers, where they ran, and the first few of their names."""
    return f"{finding.spread}: {', '.join(finding.tasks[:_TASKS_NAMED])}{', …' * (len(finding.tasks) > _TASKS_NAMED)}"


def brief_details(finding: Finding) -> list[str]:
    """Returns the lines that go under a finding's summary: what tells of its cause, and the advice."""
    if finding.cause == UNKNOWN:
        return []
    return [f"  {line}" for line in (*telling_lines(finding), finding.advice) if line]


def telling_lines(finding: Finding) -> list[str]:
    """Returns the telling line and its place in the source, less what the summary already says."""
    quotes = [one.text.strip() for one in finding.evidence[:1] if one.command]
    lines = [f"> {quote.expandtabs(1)}" for quote in quotes if quote not in finding.summary]
    return [*lines, f"In {finding.place}"] if finding.place else lines


def _exited_well(attempt: AttemptEvidence) -> bool:
    """Says whether only its text shows trouble. It is then among the good runs, and cannot be compared with them."""
    return attempt.has_failed is None and attempt.tape is not None


def _task_of(attempt: AttemptEvidence) -> tuple[str, str]:
    return attempt.job, attempt.task


def _time_of(diagnosis: Diagnosis) -> int:
    return (diagnosis.hit.time_us if diagnosis.hit else 0) or diagnosis.attempt.end_us


def _subject(diagnosis: Diagnosis) -> str:
    return _clipped(diagnosis.hit.fields.get("what", "").strip()) if diagnosis.hit else ""


def _clipped(text: str) -> str:
    return text if len(text) <= _SUBJECT_CHARS else text[: _SUBJECT_CHARS - 1] + "…"


def _advice(diagnosis: Diagnosis) -> str:
    own, attempt = diagnosis.explanation.advice, diagnosis.attempt
    advice = own or advice_for(diagnosis.explanation.cause, attempt.ending, is_recorded=bool(attempt.job))
    if attempt.is_recovered and "it again" in advice:
        return "A later attempt succeeded, so nothing needs to run again."
    if attempt.is_requeued and "it again" in advice:
        return "Wait: the scheduler has requeued it."
    if diagnosis.explanation.ended_by == "time-limit":
        advice = f"{advice} {_THEN_OUT_OF_TIME}".lstrip()
    hint = diagnosis.hit and diagnosis.hit.hint
    return f"{advice} The program says: {_clipped(hint)}".lstrip() if hint else advice


def _is_at_a_limit(diagnosis: Diagnosis) -> bool:
    """Whether it ran out of time or memory. Its summary may differ by attempt, since retries raise the limit."""
    return not diagnosis.hit and diagnosis.explanation.cause in _LIMITS


def _kind(diagnosis: Diagnosis) -> object:
    explanation, is_recovered = diagnosis.explanation, diagnosis.attempt.is_recovered
    if _is_at_a_limit(diagnosis):
        return is_recovered, explanation.cause, re.split(r"\d", explanation.summary)[0]
    if explanation.kind:
        return is_recovered, explanation.cause, explanation.kind
    subject = _subject(diagnosis)
    if explanation.cause == "missing-input" and subject and "." not in subject:
        subject = "/"  # A bare name, such as a sample's, differs from task to task as a path does.
    return is_recovered, explanation[:2], subject if explanation.cause in _NAMED_EXACTLY else template_of(subject)


def _in_order(groups: list[list[Diagnosis]]) -> list[list[Diagnosis]]:
    """Puts the root cause of the newest failures first. A cancel that came after a failure is no cause of it."""
    failures = [one for group in groups for one in group if not (_is_cancel(one) or one.attempt.is_recovered)]
    failed_us = min(map(_time_of, failures), default=None)
    newest_us = dict(sorted((_task_of(one.attempt), one.attempt.start_us) for one in failures))

    def place(group: list[Diagnosis]) -> tuple[bool, bool, bool, CauseRank, int, int]:
        first = group[0]
        came_after = _is_cancel(first) and failed_us is not None and failed_us < _time_of(first)
        is_outdated = all(one.attempt.start_us < newest_us.get(_task_of(one.attempt), 0) for one in group)
        return first.attempt.is_recovered, came_after, is_outdated, first.rank, _time_of(first), -len(group)

    return sorted(groups, key=place)


def _is_cancel(diagnosis: Diagnosis) -> bool:
    return diagnosis.explanation.cause == "cancelled"


def _is_consequence(diagnosis: Diagnosis, root: Diagnosis) -> bool:
    """Says whether an attempt looks like a rank that went down because another had."""
    attempt = diagnosis.attempt
    is_dragged_down = endings.was_killed(attempt.ending) or diagnosis.explanation.cause in ("network", HANG)
    is_beside = attempt.job == root.attempt.job and attempt.task != root.attempt.task
    was_running = attempt.start_us <= _time_of(root) <= attempt.end_us
    return root.rank is CauseRank.ROOT < diagnosis.rank and is_dragged_down and is_beside and was_running


def _example(group: Sequence[Diagnosis]) -> Diagnosis:
    """Picks the newest attempt of the task that failed first. At a limit it picks the latest, whose limit stands."""
    task = _task_of(group[0].attempt)
    return next(one for one in reversed(group) if _is_at_a_limit(one) or _task_of(one.attempt) == task)


def summary_of(group: Sequence[Diagnosis]) -> str:
    subject = _subject(shown := _example(group))
    summary = ": ".join(filter(None, (shown.explanation.summary, subject))) or shown.explanation.cause.replace("-", " ")
    differs = (
        _subject(other) != subject or (other.explanation.kind and other.explanation != shown.explanation)
        for other in group
    )
    return summary + (", and the like" if any(differs) else "") + (" (a guess)" if shown.explanation.is_guess else "")


def _count_tasks_by_hosts(
    attempts: Iterable[AttemptEvidence], places: dict[tuple[str, str], str | None]
) -> collections.Counter[tuple[str, ...]]:
    """Counts the tasks that ran on each sorted set of hosts and on no other. The empty set has the total."""
    ran_on = collections.defaultdict(set)
    for attempt in attempts:
        if host := attempt.host or places[_task_of(attempt)]:
            ran_on[_task_of(attempt)].add(host)
    return collections.Counter(key for hosts in ran_on.values() for key in ((), tuple(sorted(hosts))))


def _describe_spread(
    group: Sequence[Diagnosis], hosts: list[str], tasks_on: collections.Counter[tuple[str, ...]], successes_there: int
) -> str:
    tasks = {_task_of(one.attempt) for one in group}
    spread = count_of(len(tasks), "task") + (f" ({len(group)} attempts)" if len(group) > len(tasks) else "")
    if not hosts or not all(one.host for one in group):
        return spread
    if len(hosts) > _HOSTS_NAMED:
        return f"{spread}, on {len(hosts)} hosts"
    subsets = (some for size in range(len(hosts)) for some in itertools.combinations(hosts, size + 1))
    elsewhere = tasks_on[()] - sum(tasks_on[some] for some in subsets)
    # A task that failed alike after it moved shows that the hosts are not to blame.
    has_moved = len({(_task_of(one.attempt), one.host) for one in group}) > len(tasks)
    is_telling = elsewhere and len(group) > 1 and not has_moved
    if is_telling and successes_there >= len(tasks):
        return f"{spread}, on {', '.join(hosts)}, where {successes_there} succeeded"
    spread += f", {'all ' * (len(group) > 1)}on {', '.join(hosts)}"
    return spread + (f", none of the {elsewhere} elsewhere" if is_telling else "")


def _evidence(group: Sequence[Diagnosis], good: Sequence[AttemptEvidence]) -> list[Evidence]:
    first = _example(group)
    values = _clipped(" ".join(f"{name}={value}" for name, value in first.attempt.values.items()))
    facts = "; ".join(filter(None, (endings.describe(first.attempt.ending), values and f"with {values}")))
    ending = [Evidence(first.attempt.source, facts)] if facts else []
    if first.attempt.set_aside:
        ending.insert(0, Evidence(first.attempt.source, first.attempt.set_aside, note="printed by good runs too"))
    others = [_quoted(first.other.quote, "also in the log")] if first.other else []
    if (silence := first.attempt.ending.silence) and first.explanation.cause == HANG:
        return [*_stacks_in(silence, first.attempt.source), *others, *ending]
    if silence:
        others.append(Evidence(first.attempt.source, hangs.describe_silence(silence.conclusion, silence.look)))
    if first.hit:
        return [_quoted(first.hit.quote), *others, *ending]
    if first.explanation.cause != UNKNOWN:
        said = first.explanation.quote or first.explanation.summary
        others = [one for one in others if one.command or one.text.strip() not in said]
        status = ending_words(first.attempt.ending.exit_code, first.attempt.ending.signal)  # The facts have it too.
        said = said.removesuffix(f", {status}")
        return [Evidence(first.attempt.source, "; ".join(filter(None, (said, facts)))), *others]
    quotes = [_quoted(*line) for line in new_lines([one.attempt for one in group], good)]
    last = (_quoted(quote, "its last line") for log in first.attempt.logs() for quote in last_lines(log, 1))
    return [*(quotes or others or last), *ending] or [Evidence(first.attempt.source, first.explanation.summary)]


def _stacks_in(silence: Silence, source: str) -> list[Evidence]:
    """Quotes each group's place in the job's own source, with what it called above and its callers below."""
    evidence = []
    for group in silence.conclusion.groups[:_STACKS_SHOWN]:
        lines = [hangs.spell_frame(frame) for frame in group.frames] or [group.program]
        at = group.frames.index(group.place) if group.place else 0
        calls, callers = lines[max(0, at - _CALLS_SHOWN) : at], lines[at + 1 : at + 1 + _CALLERS_SHOWN]
        whose = source if group.is_odd else "meanwhile"
        evidence.append(Evidence(whose, lines[at], calls, callers, note=hangs.describe(group)))
    return [*evidence, Evidence(source, "; ".join((f"seen {hangs.spell_silence(silence.look)}", *silence.look.notes)))]


def _quoted(quote: Quote, note: str | None = None) -> Evidence:
    command = quote.log.command_at(quote.context_cursor)
    cursor = quote.cursor if command else None
    return Evidence(quote.log.source, quote.text, quote.before, quote.after, command, note, cursor)
