"""Asks schedulers how jobs ended that jobtape did not submit, and stores the answers, which they soon forget."""

import collections
import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from jobtape._base.errors import Error, InvalidArgument, Refused, StoreUnavailable
from jobtape._base.units import SECOND_US, now_us
from jobtape._format.launches import (
    COMPLETED,
    ENDED,
    NODE_FAILURE,
    REQUEUED,
    Element,
    Report,
    Verdict,
    cancelled_unstarted,
)
from jobtape._format.records import MAX_TASKS, RUNNING, SUCCEEDED, Start
from jobtape._format.states import LISTING_LAG_US
from jobtape._jobs import placeholder_tapes
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, assemble
from jobtape._jobs.summaries import last_seen_us
from jobtape._jobs.verdicts import Verdicts, element_of, spans
from jobtape._schedulers import engine_named, launch_output, scheduler_named, schedulers_with_history
from jobtape._schedulers.interface import Engine, Inquiry, Scheduler
from jobtape._store.tape import StoredTape
from jobtape._system import host

_PATIENCE_S = 4.0

_JobId = tuple[str, str]


class SchedulerQueries:
    """The questions of one command. A scheduler that fails once is not asked again, and `trouble` says why."""

    def __init__(self, tell: Callable[[str], None] = lambda _: None, patience_s: float = _PATIENCE_S) -> None:
        self.trouble: dict[str, Error] = {}
        self._tell, self._patience_s = tell, patience_s
        self._engines: dict[str, Engine] = {}
        self._answers: dict[_JobId, list[Inquiry]] = {}

    def ask(self, scheduler: str, ids: Collection[str]) -> list[Inquiry]:
        """Asks about jobs by their ids. Raises InvalidArgument if one is no id."""
        if not ids or scheduler in self.trouble:
            return []
        try:
            if scheduler not in self._engines:
                self._engines[scheduler] = engine_named(scheduler, self._patience_s)
            found = self._engines[scheduler].inquire(list(ids))
        except InvalidArgument:
            raise
        except Error as error:
            self.trouble[scheduler] = error
            return []
        by_id = collections.defaultdict(list)
        for inquiry in found:
            by_id[inquiry.id].append(inquiry)
        self._answers |= {(scheduler, job_id): by_id[job_id] for job_id in ids}
        return found

    def prepare(self, catalog: Catalog, jobs: Iterable[StoredJob]) -> None:
        """Asks about many jobs at once, so that `update` need not ask for each."""
        self._ask_all({job_id for job in jobs for job_id in _unsettled_ids(job, Verdicts(catalog.backend, job.key))})

    def update(self, catalog: Catalog, job: StoredJob) -> StoredJob:
        """Returns the whole `job` with what its schedulers now say, and stores that if the job is our own."""
        verdicts = Verdicts(catalog.backend, job.key)
        job_ids = _unsettled_ids(job, verdicts)
        self._ask_all(job_ids)
        if not (answers := {job_id: self._answers[job_id] for job_id in job_ids if job_id in self._answers}):
            return job
        # Tapes are read after the answer came, or one that has just ended would pass for lost.
        if not (fresh := catalog.load(job.key, known=[tape for tape in job.tapes if tape.is_complete])):
            return job
        return self._apply_answers(catalog, fresh, verdicts, answers)

    def _ask_all(self, job_ids: Collection[_JobId]) -> None:
        unasked = [job_id for job_id in job_ids if job_id not in self._answers]
        for scheduler in [one for one in schedulers_with_history() if one.name not in self.trouble]:
            self.ask(scheduler.name, sorted(job_id for whose, job_id in unasked if whose == scheduler.name))
            if (error := self.trouble.get(scheduler.name)) and not isinstance(error, Refused):
                self._tell(f"{scheduler.title} does not answer, so its verdicts may be missing: {error}")

    def _apply_answers(
        self, catalog: Catalog, job: StoredJob, verdicts: Verdicts, answers: dict[_JobId, list[Inquiry]]
    ) -> StoredJob:
        paths: dict[Element, tuple[str, ...]] = {}
        heard = []
        for job_id, tapes in _by_job_id(job).items():
            if job_id in answers and (found := verdicts_from(*job_id, answers[job_id], tapes, verdicts)):
                is_whole = placeholder_tapes.covers_whole_job(catalog, job, [tape.start for tape in tapes])
                seen = {element_of(tape.start) for tape in tapes}
                heard += [verdict for verdict in found if is_whole or verdict.element in seen]
                if is_whole:
                    paths |= dict.fromkeys((verdict.element for verdict in found), ())
                    paths |= {(*job_id, one.array_index): one.output_paths for one in answers[job_id]}
        has_news = verdicts.learn(heard)
        in_memory = placeholder_tapes.missing(job, verdicts, paths)
        if not catalog.location.is_export and job.origin.user == host.user_name():
            with contextlib.suppress(StoreUnavailable):
                # These go first, since nobody looks into a final verdict again.
                placeholder_tapes.store(catalog, job, in_memory)
                if has_news:
                    verdicts.save()
        if going := sum(verdict.report.phase != ENDED for verdict in heard if verdict.array_index is not None):
            self._tell(f"{job.name} has array elements that have not ended: {going:,}")
        tapes = [*job.tapes, *map(placeholder_tapes.readable, in_memory)]
        return assemble(job.key, tapes, job.ledger, verdicts, is_whole=True)


def _by_job_id(job: StoredJob) -> dict[_JobId, list[StoredTape]]:
    found = collections.defaultdict(list)
    for tape in job.tapes:
        if (element := element_of(tape.start)) and re.fullmatch(r"[1-9][0-9]{0,8}", element[1]):
            found[element[:2]].append(tape)
    return found


def _unsettled_ids(job: StoredJob, verdicts: Verdicts) -> set[_JobId]:
    """Returns the scheduler's jobs of which it may have more to say."""
    doubtful = {
        job_id: tapes
        for job_id, tapes in _by_job_id(job).items()
        if placeholder_tapes.may_cover_whole_job(tapes[0].start) or any(tape.state != SUCCEEDED for tape in tapes)
    }
    not_final = {verdict.element[:2] for verdict in verdicts if not verdict.is_final} if doubtful else set()
    unheard = {job_id for job_id, tapes in doubtful.items() if not all(verdicts.on(tape.start) for tape in tapes)}
    return unheard | (not_final & doubtful.keys())


_LINES_KEPT = 10


def verdict_of(scheduler: str, inquiry: Inquiry) -> Verdict:
    report = inquiry.report
    has_failed = report.phase == ENDED and report.verdict != COMPLETED
    pattern = scheduler_named(scheduler).own_line_pattern
    output = launch_output.output_tail(inquiry.output_paths) if has_failed and pattern else ""
    lines = [found[0] for found in re.finditer(rf"(?m)^(?:{pattern}).{{0,300}}", output)] if output else []
    return Verdict(scheduler, inquiry.id, inquiry.array_index, now_us(), report, tuple(lines[-_LINES_KEPT:]))


def is_same_job(verdict: Verdict, start: Start) -> bool:
    """Tells whether a tape with the verdict's id is from that job, and not from an older one of the same id.

    A requeue resets the time of submission, so earlier runs are not held to it.
    """
    was_requeued = verdict.report.restarts > 0 and start.time_us < (verdict.report.submit_us or 0)
    return was_requeued or spans(verdict, start.time_us)


def verdicts_from(
    scheduler: str, job_id: str, inquiries: list[Inquiry], tapes: list[StoredTape], known: Verdicts
) -> list[Verdict]:
    """Turns an answer into a verdict on each run of each element, or none if the id is another job's by now."""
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
    """Names the dead node if the scheduler did not. It is the only one whose tapes break off without an end."""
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
    """Tells whether a verdict can no longer change. For a while a state may, and a file system may hide output."""
    heard_us = [one.time_us for one in known.runs_of(verdict.element) if one.report == verdict.report]
    ended_us = verdict.report.end_us or min(heard_us, default=verdict.time_us)
    return verdict.report.phase == ENDED and now_us() > ended_us + LISTING_LAG_US
