"""Prints many jobs at once: the table of `ls`, and the causes of `why --since`."""

import re
import shlex
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import TYPE_CHECKING

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import printable
from jobtape._base.units import count_of, format_duration, parse_time
from jobtape._cli.printing import echo, local_time, print_csv, print_json, print_table
from jobtape._format.records import PENDING, RUNNING, STATES
from jobtape._jobs import summaries
from jobtape._jobs.recent_jobs import FAILING, RecentJob, recent_job_json

if TYPE_CHECKING:
    from jobtape._diagnosis.findings import Evidence, Finding
    from jobtape._diagnosis.review import Review, SharedCause

_QUIET_FROM_S = 20  # An object store gets output only every 15 s.
_TITLE_CHARS = 40
_CAUSES_IN_FULL, _JOBS_NAMED, _HOSTS_NAMED = 10, 8, 5


def parse_since(text: str) -> int:
    """Parses a time as `parse_time` does, in which the date may be the name of a day of the past week."""
    days = [date.today() - timedelta(back) for back in range(7)]
    named = {day.strftime(form).lower(): day for day in days for form in ("%a", "%A")}
    named |= {"today": days[0], "yesterday": days[1]}
    day, *clock = text.lower().split() or [""]
    if (time_us := parse_time(" ".join([str(named[day]), *clock]) if day in named else text, None)) is None:
        raise InvalidArgument(f"--since: {text!r} is not a time; write one like 3d, friday or 2026-01-30")
    return time_us


def print_jobs(jobs: Sequence[RecentJob], as_json: bool, as_csv: bool) -> None:
    pairs = list(zip(jobs, _first_findings(jobs), strict=True))
    if as_json:
        print_json([recent_job_json(job) | {"cause": finding and finding.cause} for job, finding in pairs])
    elif as_csv:
        print_csv(("job", "state", "start_time", "user", *STATES, "cause", "name"), (_cells(*pair) for pair in pairs))
    else:
        header = ["JOB", "STATE", "STARTED", "ELAPSED", "USER", "TASKS", "CAUSE", "NAME"]
        rows = [_row(*pair) for pair in pairs]
        for row in () if any(finding for _, finding in pairs) else (header, *rows):
            del row[-2]
        print_table(header, rows)


def describe_quiet(quiet_s: int | None) -> str:
    return f"quiet for {format_duration(quiet_s)}" if quiet_s and quiet_s >= _QUIET_FROM_S else ""


def _first_findings(jobs: Sequence[RecentJob]) -> "list[Finding | None]":
    """Returns the cause of each job that failed or hangs. The rules are slow to load, so it first looks for one."""
    in_trouble = [job.status.state in FAILING or _may_hang(job) for job in jobs]
    if not any(in_trouble):
        return [None] * len(jobs)
    from jobtape._diagnosis.review import GLANCE, review_of
    from jobtape._diagnosis.rules import load_built_in, load_rules

    try:
        rulebook = load_rules()
    except InvalidArgument:  # A mistake in the user's own rules is for `why` to report.
        rulebook = load_built_in()
    pairs = zip(jobs, in_trouble, strict=True)
    return [next(iter(review_of(job, rulebook, GLANCE).findings), None) if is_so else None for job, is_so in pairs]


def _may_hang(job: RecentJob) -> bool:
    """Tells whether a job is quiet, and has been looked into."""
    tapes = job.stored.newest if job.stored and job.status.state == RUNNING else []
    return bool(summaries.quiet_s(tapes)) and any(tape.status.looks for tape in tapes if tape.state == RUNNING)


def _row(job: RecentJob, finding: "Finding | None") -> list[str]:
    status = job.status
    counts = ", ".join(f"{n} {state}" for state, n in status.counts.items())
    counts += "; no driver" * status.lacks_driver + "; not confirmed" * (not status.is_confirmed)
    if note := describe_quiet(summaries.quiet_s(job.stored.newest)) if job.stored else "not recorded":
        counts += f"; {note}"
    if status.state == PENDING and job.elements and (reason := job.elements[0].report.reason):
        counts += f"; {reason}"
    error = finding and finding.cause == "exception" and re.match(r"[\w.]+(Error|Exception)\b", finding.summary)
    cause = error[0] if error else finding.cause if finding else ""
    return [
        job.name,
        status.state,
        local_time(job.start_us),
        summaries.elapsed(job.spans_us),
        job.user,
        counts,
        cause,
        _title(job),
    ]


def _cells(job: RecentJob, finding: "Finding | None") -> list[object]:
    counts = (job.status.counts.get(state, 0) for state in STATES)
    cause = finding.cause if finding else ""
    return [job.name, job.status.state, summaries.rfc3339(job.start_us), job.user, *counts, cause, job.title]


def _title(job: RecentJob) -> str:
    return job.title if len(job.title) <= _TITLE_CHARS else job.title[: _TITLE_CHARS - 1] + "…"


def print_review(
    review: "Review", since_us: int, store_flag: str, print_evidence: "Callable[[Evidence], None]"
) -> None:
    states = [one.job.status.state for one in review.jobs]
    counts = ", ".join(f"{states.count(state):,} {state}" for state in STATES if state in states)
    echo(f"{count_of(len(states), 'job')} since {local_time(since_us)}" + (f": {counts}" if counts else ""))
    for number, cause in enumerate(review.causes):
        finding = cause.example
        heading = f"{click.style(finding.cause, fg='red', bold=True)}: {printable(finding.summary)}"
        if number >= _CAUSES_IN_FULL:
            names = ", ".join(one.job.name for one, _ in cause.jobs[:_JOBS_NAMED])
            echo("\n" * (number == _CAUSES_IN_FULL) + f"{heading} ({_describe_spread(cause)}: {printable(names)})")
            continue
        echo(f"\n{heading}\n  {_describe_spread(cause)}")
        _print_jobs_of(cause)
        for evidence in finding.evidence[:1]:
            print_evidence(evidence)
        if finding.advice:
            echo(f"\n  {click.style('Next:', bold=True)} {printable(finding.advice)}")
    if review.causes:
        example = shlex.quote(review.causes[0].jobs[0][0].job.name)
        echo(f"\nTo see all of one job's findings, name it, as in: jobtape why {printable(example)}{store_flag}")


def _describe_spread(cause: "SharedCause") -> str:
    hosts = cause.hosts
    where = ", ".join(hosts) if len(hosts) <= _HOSTS_NAMED else f"{len(hosts)} hosts"
    return printable(count_of(len(cause.jobs), "job") + (f", on {where}" if hosts else ""))


def _print_jobs_of(cause: "SharedCause") -> None:
    from jobtape._diagnosis.review import describe_share

    shown = cause.jobs[:_JOBS_NAMED]
    width = max(len(one.job.name) for one, _ in shown)
    for one, finding in shown:
        share = describe_share(one, finding)
        line = f"    {one.job.name:{width}}  {local_time(one.job.end_us)}  {_title(one.job)}"
        echo(printable(line + (f" ({share})" if share else "")))
    if len(cause.jobs) > len(shown):
        echo(f"    and {len(cause.jobs) - len(shown):,} more")
