"""Explains many jobs at once, each from a sample of its failures, and groups the findings by cause across jobs."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument, NotFound
from jobtape._base.units import MIB, count_of
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import UNKNOWN, AttemptEvidence
from jobtape._diagnosis.findings import Finding, explain
from jobtape._diagnosis.line_analysis import template_of
from jobtape._diagnosis.rules import Rulebook, load_rules
from jobtape._format.records import HUNG, RUNNING
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, assemble
from jobtape._jobs.recent_jobs import FAILING, RecentJob, SchedulerLists, jobs_since, recent_job_json, state_of
from jobtape._jobs.stacks import stalls_in
from jobtape._jobs.summaries import last_seen_us
from jobtape._schedulers.interface import JobInfo

T = TypeVar("T")

_ALIKE_WHATEVER_THEY_SAY = ("time-limit", "out-of-memory", "gpu-out-of-memory", "node-failure", "preempted")
_NAMED_EXACTLY = ("missing-executable", "missing-library")
_UNREAD_ADVICE = "Its output is outside the store. `jobtape why {}` reads it, and so does `serve --unrecorded`."


class Effort(NamedTuple):
    """How much is read of one job: so many failed tasks, from so many packs, and so much more than each log's ends.

    An unrecorded job's output is outside the store, and is read only if it `reads_files`.
    """

    tasks: int
    packs: int
    log_bytes: int
    reads_files: bool = True


GLANCE, THOROUGH = Effort(3, 1, 0), Effort(50, 8, 16 * MIB)


class JobReview(NamedTuple):
    """A job, and why it failed or hangs. The root cause comes first. If it `is_sampled`, some failures went unread."""

    job: RecentJob
    findings: list[Finding]
    is_sampled: bool = False


class SharedCause(NamedTuple):
    """The jobs that failed alike, newest first, each with its own finding."""

    jobs: list[tuple[JobReview, Finding]]

    @property
    def example(self) -> Finding:
        """The newest finding, from a recorded job if there is one, since that has a log to open."""
        return next((finding for review, finding in self.jobs if review.job.stored), self.jobs[0][1])

    @property
    def holds_nodes(self) -> bool:
        """Whether it is a hang that still goes on."""
        return any(finding.cause == HUNG and is_hung(review.job) for review, finding in self.jobs)

    @property
    def hosts(self) -> list[str]:
        return sorted({name for _, finding in self.jobs for name in finding.hosts})


class Review(NamedTuple):
    """All of a user's jobs of some time, newest first, and their causes: live hangs first, then the commonest."""

    jobs: list[JobReview]
    causes: list[SharedCause]


def review_since(
    catalog: Catalog, time_us: int, notify: Callable[[str], None], store_flag: str = "", reads_files: bool = True
) -> Review:
    """Explains the user's jobs that had not ended by a time. `notify` is told what may be missing, and why."""
    jobs, rulebook = jobs_since(catalog, time_us, SchedulerLists(notify)), load_rules()
    reviews = [review_of(job, rulebook, THOROUGH._replace(reads_files=reads_files), store_flag) for job in jobs]
    alike = collections.defaultdict(list)
    for review in reviews:
        for kind, finding in {_kind(one): one for one in reversed(review.findings)}.items():
            alike[kind].append((review, finding))
    causes = sorted(map(SharedCause, alike.values()), key=lambda cause: (not cause.holds_nodes, -len(cause.jobs)))
    return Review(reviews, causes)


def review_of(job: RecentJob, rulebook: Rulebook, effort: Effort, store_flag: str = "") -> JobReview:
    """Explains a job's failures and hangs, less those that a retry made good or that only followed from another."""
    with contextlib.suppress(NotFound), contextlib.ExitStack() as stack:  # It may be removed meanwhile.
        attempts = _recorded(job.stored, effort, store_flag) if job.stored else _unrecorded(job, effort, stack)
        findings = [one for one in explain(rulebook, attempts, effort.log_bytes) if not one.consequence]
        if not (job.stored or effort.reads_files):
            advice = _UNREAD_ADVICE.format(job.name)
            findings = [replace(one, advice=advice) if one.cause == UNKNOWN else one for one in findings]
        return JobReview(job, findings, len(attempts) < job.failures)
    return JobReview(job, [])


def is_hung(job: RecentJob) -> bool:
    """Tells whether a look has shown that some of a job's running tasks hang."""
    if not (job.stored and job.status.counts.get(RUNNING)):
        return False
    return any(
        conclusion.is_hung and any(tape.state == RUNNING for tape in team)
        for team, conclusion, _ in stalls_in(job.stored.newest)
    )


def describe_share(review: JobReview, finding: Finding) -> str:
    """Says how many of a job's tasks a finding covers, unless the job has only one."""
    total = sum(review.job.status.counts.values())
    if review.is_sampled:
        return f"{len(finding.tasks)} in a sample of its {review.job.failures:,} failed tasks"
    return f"{len(finding.tasks)} of {count_of(total, 'task')}" if total > 1 else ""


def review_json(review: Review) -> dict[str, object]:
    return {
        "jobs": [
            recent_job_json(one.job) | {"cause": one.findings[0].cause if one.findings else None} for one in review.jobs
        ],
        "causes": [
            {
                "cause": cause.example.cause,
                "summary": cause.example.summary,
                "hosts": cause.hosts,
                "jobs": [
                    {"job": one.job.name, "name": one.job.title, "sampled": one.is_sampled, "finding": finding}
                    for one, finding in cause.jobs
                ],
            }
            for cause in review.causes
        ],
    }


def _recorded(job: StoredJob, effort: Effort, store_flag: str) -> list[AttemptEvidence]:
    tasks = [task for task in job.tasks if task.attempts and task.state in FAILING]
    if job.counted and len(tasks) < effort.tasks and any(state in FAILING for state in job.status.counts):
        counted = job.counted.some_failures(effort.tasks - len(tasks), effort.packs)
        sample = assemble(job.key, counted, job.ledger, job.verdicts, is_whole=False)
        tasks += [task for task in sample.tasks if task.state in FAILING]
    tasks.sort(key=lambda task: last_seen_us(task.attempts[-1]))
    # A hang shows only beside the other ranks, whichever of them have ended.
    hung = {tape for team, conclusion, _ in stalls_in(job.newest) if conclusion.is_hung for tape in team}
    chosen = {task.name: task for task in _sample(tasks, effort.tasks)}
    chosen |= {task.name: task for task in job.tasks if task.newest in hung}
    newest = {tapes.ref_of(task.attempts[-1]) for task in chosen.values()}
    attempts = tapes.attempts_of(job._replace(tasks=list(chosen.values())), store_flag)
    failed = [attempt for attempt in attempts if attempt.source in newest and attempt.has_failed]
    return sorted(failed, key=lambda one: not (one.ending.silence and one.ending.silence.is_suspect))[: effort.tasks]


def _unrecorded(job: RecentJob, effort: Effort, stack: contextlib.ExitStack) -> list[AttemptEvidence]:
    from jobtape._diagnosis.scheduler_jobs import unrecorded_attempt

    def attempt_of(info: JobInfo) -> AttemptEvidence:
        with contextlib.suppress(InvalidArgument):  # One unreadable file must not cost a list or a message.
            return unrecorded_attempt(job.scheduler, info, stack if effort.reads_files else None)
        return unrecorded_attempt(job.scheduler, info, None)

    failed = [info for info in job.elements if state_of(info.report) in FAILING]
    return list(map(attempt_of, _sample(failed, effort.tasks)))


def _sample(failures: Sequence[T], most: int) -> list[T]:
    """Returns the first few, among which a root cause is likely to be, and others that are evenly spread."""
    first = (most + 1) // 2
    step = max(1, (len(failures) - first) // max(1, most - first))
    return list(itertools.islice(itertools.chain(failures[:first], failures[first::step]), most))


def _kind(finding: Finding) -> tuple[str, str]:
    summary = re.sub(r"(, and the like)?( \(a guess\))?$", "", finding.summary)
    if finding.cause in _ALIKE_WHATEVER_THEY_SAY:
        return finding.cause, ""
    return finding.cause, summary if finding.cause in _NAMED_EXACTLY else template_of(summary)
