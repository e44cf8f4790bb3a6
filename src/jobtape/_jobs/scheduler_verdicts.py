"""From a scheduler's answer to verdicts on each run of each element, with what it leaves unsaid filled in."""

import collections
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from jobtape._base.units import SECOND_US, now_us
from jobtape._format.launches import COMPLETED, ENDED, NODE_FAILURE, Report, cancelled_unstarted
from jobtape._format.records import MAX_TASKS, RUNNING, Start
from jobtape._format.states import LISTING_LAG_US
from jobtape._format.verdicts import REQUEUED, Verdict
from jobtape._jobs.summaries import last_seen_us
from jobtape._jobs.verdicts import Verdicts, element_of, spans
from jobtape._schedulers import launch_output, scheduler_named
from jobtape._schedulers.interface import Inquiry, Scheduler
from jobtape._store.tape import StoredTape

_LINES_KEPT = 10


def verdict_of(scheduler: str, inquiry: Inquiry) -> Verdict:
    report = inquiry.report
    has_failed = report.phase == ENDED and report.verdict != COMPLETED
    pattern = scheduler_named(scheduler).own_line_pattern
    output = launch_output.last_words(inquiry.output_paths) if has_failed and pattern else ""
    lines = [found[0] for found in re.finditer(rf"(?m)^(?:{pattern}).{{0,300}}", output)] if output else []
    return Verdict(scheduler, inquiry.id, inquiry.array_index, now_us(), report, tuple(lines[-_LINES_KEPT:]))


def is_same_job(verdict: Verdict, start: Start) -> bool:
    """Of a tape with the verdict's id. A requeue resets the time of submission, so earlier runs are not held to it."""
    was_requeued = verdict.report.restarts > 0 and start.time_us < (verdict.report.submit_us or 0)
    return was_requeued or spans(verdict, start.time_us)


def verdicts_from(
    scheduler: str, job_id: str, inquiries: list[Inquiry], tapes: list[StoredTape], known: Verdicts
) -> list[Verdict]:
    """`tapes` are those with that id. Nothing if it is another job's by now."""
    by_index = collections.defaultdict(list)
    for tape in tapes:
        by_index[tape.start.placement.array_index if tape.start.placement else None].append(tape)
    latest = [verdict_of(scheduler, inquiry) for inquiry in inquiries]
    if latest and not _is_ours(latest, by_index, tapes[0].start):
        return []
    found = []
    for inquiry, verdict in zip(inquiries, latest, strict=True):
        runs = range(verdict.report.restarts if scheduler_named(scheduler).counts_restarts else 0)
        earlier = {run: Report(ENDED, "REQUEUED", verdict=REQUEUED, restarts=run) for run in runs}
        earlier |= {report.restarts: report for report in inquiry.earlier_runs}
        own = by_index.get(inquiry.array_index, [])
        found += [replace(verdict, report=_with_dead_node(report, own), lines=()) for report in earlier.values()]
        found.append(replace(verdict, report=_with_dead_node(verdict.report, own)))
    found += _unlisted(scheduler_named(scheduler), job_id, latest, tapes, known)
    return [replace(verdict, is_final=_is_final(verdict, known)) for verdict in found]


def _is_ours(latest: list[Verdict], by_index: Mapping[int | None, list[StoredTape]], first: Start) -> bool:
    pairs = [(verdict, tape.start) for verdict in latest for tape in by_index.get(verdict.array_index, ())]
    if pairs or None in by_index:
        return any(is_same_job(verdict, start) for verdict, start in pairs)
    # The elements that have tapes are forgotten. The rest were submitted with them, and so before they began.
    return latest[-1].array_index is not None and is_same_job(latest[-1], first)


def _with_dead_node(report: Report, tapes: list[StoredTape]) -> Report:
    """If the scheduler does not name it, it is the only one where tapes break off while others were ended."""
    if report.verdict not in (NODE_FAILURE, REQUEUED) or report.host:
        return report
    of_run = [tape for tape in tapes if tape.start.placement and tape.start.placement.restarts == report.restarts]
    silent = {tape.start.host for tape in of_run if tape.outcome is None}
    has_witness = any(tape.outcome for tape in of_run)
    return replace(report, host=silent.pop()) if len(silent) == 1 and has_witness else report


def _unlisted(
    scheduler: Scheduler, job_id: str, latest: list[Verdict], tapes: list[StoredTape], known: Verdicts
) -> Iterator[Verdict]:
    """Yields a verdict for each element that the scheduler has dropped: cancelled while it waited, or forgotten."""
    if scheduler.remembers_s is None:
        return
    forgotten_before_us = now_us() - scheduler.remembers_s * SECOND_US
    if not latest and any(tape.state == RUNNING or last_seen_us(tape) > forgotten_before_us for tape in tapes):
        return  # It cannot have been forgotten yet, so this is not its cluster.
    is_young = min((one.report.submit_us or 0 for one in latest), default=0) > forgotten_before_us
    forgotten = Report(ENDED, f"{scheduler.title} has no record of it any more")
    indices = scheduler.array_indices(tapes[0].start.environment)
    expected = {one.element for one in known if one.job_id == job_id}
    expected |= {(scheduler.name, job_id, index) for index in (indices if len(indices) <= MAX_TASKS else ())}
    for element in expected - {one.element for one in latest} - {element_of(tape.start) for tape in tapes}:
        last = next(iter(known.runs_of(element)), None)
        if last and last.report.phase == ENDED:
            yield last
        else:
            report = cancelled_unstarted(scheduler.title) if is_young else forgotten
            yield Verdict(*element, now_us(), replace(report, restarts=last.report.restarts if last else 0))


def _is_final(verdict: Verdict, known: Verdicts) -> bool:
    """For a while after the end, a state may still change, and a shared file system may hide the output."""
    heard_us = [one.time_us for one in known.runs_of(verdict.element) if one.report == verdict.report]
    ended_us = verdict.report.end_us or min(heard_us, default=verdict.time_us)
    return verdict.report.phase == ENDED and now_us() > ended_us + LISTING_LAG_US
