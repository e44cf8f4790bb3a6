"""Turns a scheduler's answer into a verdict on each run of each element, and fills in what it leaves unsaid."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._base.units import SECOND_US, now_us
from jobtape._format.launches import (
    COMPLETED,
    ENDED,
    NODE_FAILURE,
    REQUEUED,
    UNRECORDED,
    Report,
    Verdict,
    cancelled_unstarted,
)
from jobtape._format.records import MAX_TASKS, RUNNING, Start
from jobtape._format.states import LISTING_LAG_US
from jobtape._jobs.scheduler_answers import Answer
from jobtape._jobs.summaries import last_seen_us
from jobtape._jobs.verdict_pages import Verdicts, element_of, own_lines, spans
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.interface import JobInfo, Scheduler
from jobtape._store.tape import StoredTape


def verdict_of(scheduler: str, inquiry: JobInfo, known: Verdicts | None = None) -> Verdict:
    """Returns the verdict on one run.

    The job's output is read for the scheduler's own lines, unless a final verdict has them already. A known end
    stands if the scheduler has no record of it.
    """
    report, element = inquiry.report, (scheduler, inquiry.id, inquiry.array_index)
    last = known.last_run(element) if known else None
    if last and last.is_final and last.report == report:
        return last
    if last and last.report.phase == ENDED and report.reason == UNRECORDED and report.restarts <= last.report.restarts:
        return last
    has_failed = report.phase == ENDED and report.verdict != COMPLETED
    return Verdict(*element, now_us(), report, own_lines(scheduler, inquiry.output_paths if has_failed else ()))


def is_same_job(verdict: Verdict, start: Start) -> bool:
    """Tells whether a tape with the verdict's id is from that job, and not from an older one of the same id.

    A requeue resets the time of submission, so earlier runs are not held to it.
    """
    was_requeued = verdict.report.restarts > 0 and start.time_us < (verdict.report.submit_us or 0)
    return was_requeued or spans(verdict, start.time_us)


class Submitted(NamedTuple):
    """One job of a scheduler's, with the tapes that a job of ours has from it, oldest first.

    A rerun may have none yet. Its `first` stands in for one, and it knows its `indices`, as a plain range's tapes do.
    """

    scheduler: str
    id: str
    tapes: list[StoredTape]
    first: Start
    indices: Sequence[int]
    is_rerun: bool = False


def verdicts_from(submitted: Submitted, answer: Answer, known: Verdicts) -> list[Verdict]:
    """Turns an answer into a verdict on each run of each element, or none if the id is another job's by now."""
    scheduler, tapes = submitted.scheduler, submitted.tapes
    by_index = collections.defaultdict(list)
    for tape in tapes:
        by_index[tape.start.placement.array_index if tape.start.placement else None].append(tape)
    latest = [verdict_of(scheduler, inquiry, known) for inquiry in answer.inquiries]
    if latest and not _is_ours(latest, by_index, submitted):
        return []
    found = []
    for inquiry, verdict in zip(answer.inquiries, latest, strict=True):
        runs = range(verdict.report.restarts if scheduler_named(scheduler).counts_restarts else 0)
        earlier = {run: Report(ENDED, "REQUEUED", verdict=REQUEUED, restarts=run) for run in runs}
        earlier |= {report.restarts: report for report in inquiry.earlier_runs}
        own = by_index.get(inquiry.array_index, [])
        found += [replace(verdict, report=_with_dead_node(report, own), lines=()) for report in earlier.values()]
        found.append(replace(verdict, report=_with_dead_node(verdict.report, own)))
    if answer.is_complete and (latest or _is_forgotten(scheduler_named(scheduler), answer, submitted)):
        found += _unlisted(scheduler_named(scheduler), submitted, latest, known)
    return [replace(verdict, is_final=_is_final(verdict, known)) for verdict in found]


def _is_ours(latest: list[Verdict], by_index: Mapping[int | None, list[StoredTape]], submitted: Submitted) -> bool:
    pairs = [(verdict, tape.start) for verdict in latest for tape in by_index.get(verdict.array_index, ())]
    if pairs or None in by_index:
        return any(is_same_job(verdict, start) for verdict, start in pairs)
    # The elements that have tapes are forgotten. The rest were submitted with them, and so before they began.
    return (submitted.is_rerun or latest[-1].array_index is not None) and is_same_job(latest[-1], submitted.first)


def _with_dead_node(report: Report, tapes: list[StoredTape]) -> Report:
    """Names the dead node if the scheduler did not. It is the only one whose tapes break off without an end."""
    if report.verdict not in (NODE_FAILURE, REQUEUED) or report.host:
        return report
    of_run = [tape for tape in tapes if tape.start.placement and tape.start.placement.restarts == report.restarts]
    silent = {tape.start.host for tape in of_run if tape.outcome is None}
    has_witness = any(tape.outcome for tape in of_run)
    return replace(report, host=silent.pop()) if len(silent) == 1 and has_witness else report


def _is_forgotten(scheduler: Scheduler, answer: Answer, submitted: Submitted) -> bool:
    """Tells whether a job that is not listed has been forgotten. If not, it is another cluster that has answered."""
    tapes = submitted.tapes
    clusters = {answer.cluster, *(tape.start.placement.cluster for tape in tapes if tape.start.placement)} - {None}
    forgotten_before_us = now_us() - (scheduler.remembers_s or 0) * SECOND_US
    is_recent = any(tape.state == RUNNING or last_seen_us(tape) > forgotten_before_us for tape in tapes)
    return len(clusters) <= 1 and not is_recent and submitted.first.time_us <= forgotten_before_us


def _unlisted(scheduler: Scheduler, submitted: Submitted, latest: list[Verdict], known: Verdicts) -> Iterator[Verdict]:
    """Yields a verdict for each element that the scheduler has dropped: cancelled while it waited, or forgotten."""
    if scheduler.remembers_s is None:
        return
    job_id, tapes, indices = submitted.id, submitted.tapes, submitted.indices
    forgotten_before_us = now_us() - scheduler.remembers_s * SECOND_US
    is_young = min((one.report.submit_us or 0 for one in latest), default=0) > forgotten_before_us
    forgotten = Report(ENDED, f"{scheduler.title} has no record of it any more")
    placements = {element_of(tape.start): tape.start.placement for tape in sorted(tapes, key=lambda one: one.start.id)}
    expected = {one.element for one in known if one.job_id == job_id} | set(filter(None, placements))
    expected |= {(scheduler.name, job_id, index) for index in (indices if len(indices) <= MAX_TASKS else ())}
    expected |= {(scheduler.name, job_id, None)} if submitted.is_rerun and not indices else set()
    for element in expected - {one.element for one in latest}:
        last, placement = known.last_run(element), placements.get(element)
        restarts = max(last.report.restarts if last else 0, placement.restarts if placement else 0)
        if last and last.report.phase == ENDED and last.report.restarts == restarts:
            yield last
        elif placement:
            lines = own_lines(scheduler.name, [placement.output] if placement.output else [])
            report = scheduler.report_in(lines, placement) or forgotten
            yield Verdict(*element, now_us(), replace(report, restarts=restarts), lines)
        else:
            report = cancelled_unstarted(scheduler.title) if is_young else forgotten
            yield Verdict(*element, now_us(), replace(report, restarts=restarts))


def _is_final(verdict: Verdict, known: Verdicts) -> bool:
    """Tells whether a verdict can no longer change. For a while a job can be requeued, and its output be hidden."""
    heard_us = [one.time_us for one in known.runs_of(verdict.element) if one.report == verdict.report]
    ended_us = verdict.report.end_us or min(heard_us, default=verdict.time_us)
    settles_us = max(LISTING_LAG_US, (scheduler_named(verdict.scheduler).remembers_s or 0) * SECOND_US)
    return verdict.report.phase == ENDED and now_us() > ended_us + settles_us
