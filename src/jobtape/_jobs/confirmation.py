"""Adds the scheduler's word to a job that jobtape did not submit.

Tapes cannot show an element that is still queued, a requeue, or a script that fails after its last tape. So a job that
covers the whole of a scheduler's job is open until the scheduler says that all of it has ended, and is in doubt if the
scheduler cannot say. Any other job, and a single task, is asked about only if it has not succeeded. What `redo` has
submitted again is part of the job from then on, whether or not it records anything.

The end of each run is stored, since schedulers soon forget. What is said of a run that has not ended is believed only
while it is fresh.
"""

import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from jobtape._base.errors import StoreUnavailable
from jobtape._base.units import SECOND_US, count_of, now_us
from jobtape._format import keys
from jobtape._format.launches import ENDED, QUEUED, Element, Verdict
from jobtape._format.records import RUNNING, SUCCEEDED, Placement
from jobtape._jobs import placeholder_tapes
from jobtape._jobs.job import StoredJob, StoredTask, assemble, natural_order
from jobtape._jobs.placeholder_tapes import RecordedJobs
from jobtape._jobs.scheduler_answers import (
    FOLLOWERS_DEADLINE_S,
    JOB_ID,
    LONGEST_PAUSE_S,
    Answer,
    Patience,
    SchedulerAnswers,
)
from jobtape._jobs.scheduler_verdicts import Submitted, verdicts_from
from jobtape._jobs.verdict_pages import Verdicts, element_of, is_about
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.interface import Unanswered
from jobtape._schedulers.placement import find_placement
from jobtape._store.tape import StoredTape
from jobtape._system import host

_OUTWAIT_SILENCE_US = 120 * SECOND_US
_LISTED_WITHIN_US = 60 * SECOND_US


def confirm(
    catalog: RecordedJobs,
    jobs: Sequence[StoredJob],
    listed_us: int,
    reload: Callable[[StoredJob], StoredJob | None],
    is_whole: bool = True,
    is_followed: bool = False,
) -> Iterator[StoredJob]:
    """Yields each job with what its scheduler says. Each scheduler is asked once, for all the jobs.

    A job that was listed before its answer came is read again, or a tape that has just ended would pass for lost.
    """
    confirmations = [_Confirmation(catalog, job, is_whole, is_followed) for job in jobs]
    patience = min((one.patience() for one in confirmations if one.unsettled), default=Patience())
    ids = collections.defaultdict(set)
    for submitted in (submitted for one in confirmations for submitted in one.unsettled):
        ids[submitted.scheduler].add(submitted.id)
    answers = {
        (scheduler, job_id): answer
        for scheduler, wanted in ids.items()
        for job_id, answer in catalog.answers.get(scheduler, sorted(wanted), patience).items()
    }
    for one in confirmations:
        own = {submitted[:2]: answers[submitted[:2]] for submitted in one.unsettled if submitted[:2] in answers}
        is_outdated = any(answer.time_us > listed_us for answer in own.values())
        yield one.apply((is_outdated and reload(one.job)) or one.job, own)


class _Confirmation:
    """What is asked about one job, and what follows from the answers."""

    def __init__(self, catalog: RecordedJobs, job: StoredJob, is_whole: bool, is_followed: bool) -> None:
        self.job = job
        self._catalog, self._is_whole, self._is_followed = catalog, is_whole, is_followed
        self._verdicts = Verdicts(catalog.backend, job.key)
        self.unsettled = [one for one in self._submitted(job) if self._is_unsettled(one)]

    def patience(self) -> Patience:
        """Returns how long to wait for the scheduler, and how old an answer may be.

        A follower asks seldom while more is sure to come, and otherwise less often as nothing happens.
        """
        if not self._is_followed:
            return self._catalog.answers.usual_patience
        tapes = [tape for one in self.unsettled for tape in one.tapes]
        reruns_us = [one.first.time_us for one in self.unsettled if one.is_rerun]
        idle_s = (now_us() - max([*(tape.modified_us for tape in tapes), *reruns_us], default=0)) / SECOND_US
        least_s = 10 if any(_awaits_elements(self._catalog.answers, one) for one in self.unsettled) else 1
        least_s = min([least_s, *(max(1, (now_us() - time_us) // (3 * SECOND_US)) for time_us in reruns_us)])
        pause_s = LONGEST_PAUSE_S if any(tape.state == RUNNING for tape in tapes) else max(least_s, idle_s / 3)
        if all(map(_succeeded_whole, self.unsettled)):  # Only a requeue could change that, so silence is not outwaited.
            return Patience(min(pause_s, LONGEST_PAUSE_S))
        return Patience(min(pause_s, LONGEST_PAUSE_S), FOLLOWERS_DEADLINE_S)

    def apply(self, job: StoredJob, answers: dict[tuple[str, str], Answer]) -> StoredJob:
        submitted = self._submitted(job)
        covered = [
            one
            for one in submitted
            if one.is_rerun or (self._is_whole and placeholder_tapes.covers_whole_job(self._catalog, job, one.tapes))
        ]
        if answers:
            job = self._learn(job, submitted, covered, answers)
        job = _with_queued_tasks(job, self._verdicts, covered, self._is_whole)
        if going := [one for one in self._verdicts.going() if any(one.element[:2] == own[:2] for own in covered)]:
            return job._replace(open_reason=describe_going(going))
        for one in covered:
            is_listed = any(verdict.element[:2] == one[:2] for verdict in self._verdicts)
            if one.is_rerun and not is_listed and now_us() < one.first.time_us + _LISTED_WITHIN_US:
                return job._replace(open_reason=f"it has just been submitted again, as job {one.id}")
            trouble = self._catalog.answers.trouble.get(one.scheduler)
            if doubt := self._doubt_about(one, covered, answers.get(one[:2])):
                is_silent = trouble and isinstance(trouble.error, Unanswered)
                if self._is_followed and trouble and is_silent and now_us() < trouble.since_us + _OUTWAIT_SILENCE_US:
                    return job._replace(open_reason=doubt)
                return job._replace(doubt=doubt)
        again = {tape.prefix for one in submitted if one.is_rerun for tape in one.tapes}
        first = (tape.start for tape in job.tapes if tape.prefix not in again)
        is_only_theirs = bool(submitted) and all(map(placeholder_tapes.has_default_name, first))
        return job._replace(is_closed=self._is_whole and is_only_theirs and job.is_settled)

    def _submitted(self, job: StoredJob) -> list[Submitted]:
        # A follower that is itself in the scheduler's job goes by the tapes, or it would wait for its own end.
        here = find_placement(os.environ) if self._is_followed else None
        found = collections.defaultdict(list)
        for tape in sorted(job.tapes, key=lambda tape: tape.start.order):
            if (element := element_of(tape.start)) and re.fullmatch(JOB_ID, element[1]):
                found[element[:2]].append(tape)
        submitted = {
            key: Submitted(*key, own, own[0].start, scheduler_named(key[0]).array_indices(own[0].start.environment))
            for key, own in found.items()
        }
        for rerun in self._verdicts.reruns:
            if first := submitted.get((rerun.scheduler, rerun.of)):
                for job_id, indices in rerun.jobs.items():
                    key, place = (
                        (rerun.scheduler, job_id),
                        Placement(rerun.scheduler, job_id, None, _index_of(first.tapes[0])),
                    )
                    stand_in = replace(first.first, time_us=rerun.time_us, placement=place)
                    submitted[key] = Submitted(*key, found.get(key, []), stand_in, indices, is_rerun=True)
        in_order = (
            sorted(submitted.values(), key=lambda one: one.first.time_us)
            if self._verdicts.reruns
            else submitted.values()
        )
        return [one for one in in_order if not here or one[:2] != (here.scheduler, here.job_id)]

    def _is_unsettled(self, one: Submitted) -> bool:
        """Tells whether the scheduler may have more to say of a job, and whether that could matter."""
        may_cover = one.is_rerun or (self._is_whole and placeholder_tapes.may_cover_whole_job(one.first))
        if not may_cover and all(tape.state in (SUCCEEDED, RUNNING) for tape in one.tapes):
            return False
        own = [verdict for verdict in self._verdicts if verdict.element[:2] == one[:2]]
        if not own or not all(verdict.is_final for verdict in own):
            return True
        return not all(self._verdicts.on(tape.start) for tape in one.tapes)

    def _learn(
        self,
        job: StoredJob,
        submitted: list[Submitted],
        covered: list[Submitted],
        answers: dict[tuple[str, str], Answer],
    ) -> StoredJob:
        """Returns the job with its verdicts and its placeholder tapes, and stores them if the job is our own."""
        outputs: dict[Element, tuple[str, ...]] = {}
        heard = []
        for one in submitted:
            answer, recorded = answers.get(one[:2]), {element_of(tape.start) for tape in one.tapes}
            found = verdicts_from(one, answer, self._verdicts) if answer else []
            heard += [verdict for verdict in found if one in covered or verdict.element in recorded]
            if answer and found and one in covered:
                outputs |= dict.fromkeys((verdict.element for verdict in found), ())
                outputs |= {(*one[:2], inquiry.array_index): inquiry.output_paths for inquiry in answer.inquiries}
        has_news = self._verdicts.learn(heard)
        reruns = {one[:2]: one.first for one in submitted if one.is_rerun}
        placeholders = placeholder_tapes.missing(job, self._verdicts, outputs, reruns)
        if not self._is_whole:  # Only one task was read, so the other elements merely seem to have no tape.
            wanted = {keys.task_key_in(tape.prefix) for tape in job.tapes}
            placeholders = [tape for tape in placeholders if tape.summary.task_key in wanted]
        if self._is_whole and job.origin.user == host.user_name():
            with contextlib.suppress(StoreUnavailable):
                # These go first, since nobody looks into a final verdict again.
                placeholder_tapes.store(self._catalog, job, placeholders)
                if has_news:
                    self._verdicts.save()
        tapes = [*job.tapes, *map(placeholder_tapes.readable, placeholders)]
        return assemble(job.key, tapes, job.ledger, self._verdicts, self._is_whole)

    def _doubt_about(self, one: Submitted, covered: list[Submitted], answer: Answer | None) -> str | None:
        """Says why a job's end is not confirmed. An element that a later submission ran again does not matter."""
        scheduler = scheduler_named(one.scheduler)
        since = covered[covered.index(one) + 1 :]
        later = {_index_of(tape) for other in since for tape in other.tapes}
        later |= {index for other in since if other.is_rerun for index in other.indices or (None,)}
        recorded = {_index_of(tape) for tape in one.tapes}
        listed = {verdict.array_index for verdict in self._verdicts if verdict.element[:2] == one[:2]}
        indices: Sequence[int | None] = one.indices or [None] * one.is_rerun
        unrecorded = {*listed, *indices} - recorded - later
        wrapped = {_index_of(tape) for tape in one.tapes if _is_successful_script(tape)}
        lasts = (self._verdicts.last_run((*one[:2], index)) for index in (recorded - later - wrapped) | unrecorded)
        size = max((scheduler.array_size(tape.start.environment) for tape in one.tapes), default=0)
        unnamed = max(0, size - len({*listed, *indices, *recorded}))  # Slurm drops one that is cancelled as it waits.
        is_listed = any(verdict.report.verdict for verdict in self._verdicts if verdict.element[:2] == one[:2])
        is_extent_known = not unnamed and (None in recorded or size or indices or is_listed)
        if is_extent_known and all(last and last.report.phase == ENDED and last.report.verdict for last in lasts):
            return None
        if self._catalog.location.is_export:
            why = f"had not told of the end of job {one.id} when it was exported"
        elif trouble := self._catalog.answers.trouble.get(one.scheduler):
            is_silent = isinstance(trouble.error, Unanswered)
            why = f"does not answer ({trouble.error})" if is_silent else "cannot be asked from this host"
        elif unnamed and is_listed:
            why = f"does not list all of job {one.id}"
        else:
            why = "cannot read its history" if answer and not answer.is_complete else f"no longer knows job {one.id}"
        count = len(unrecorded) + unnamed
        lacking = f", and {count_of(count, 'element')} of the array left no tape" if count else ""
        return f"{scheduler.title} {why}{lacking}"


def _with_queued_tasks(job: StoredJob, verdicts: Verdicts, covered: Iterable[Submitted], is_whole: bool) -> StoredJob:
    """Marks the tasks that a requeue will run again, and adds one for each element that has recorded nothing yet."""
    if not (going := {verdict.element: verdict for verdict in verdicts.going()}):
        return job
    tasks = {task.name: task for task in job.tasks}
    for task in job.tasks:
        last = going.get(element) if task.newest and (element := element_of(task.newest.start)) else None
        if last and task.newest and task.state != SUCCEEDED and _has_restarted_since(last, task.newest):
            tasks[task.name] = task._replace(queued=last)
    for one in covered:
        recorded = {element_of(tape.start) for tape in one.tapes}
        superseded = placeholder_tapes.superseded(job, verdicts, one.id) if one.is_rerun else {}
        for element in (element for element in going if element[:2] == one[:2]):
            is_new = is_whole and element not in recorded
            for name in superseded.get(element[2]) or [placeholder_tapes.task_name(one.first, element[2])] * is_new:
                tasks[name] = tasks.get(name, StoredTask(name, []))._replace(queued=going[element])
    return job._replace(tasks=sorted(tasks.values(), key=lambda task: natural_order(task.name)))


def _has_restarted_since(last: Verdict, tape: StoredTape) -> bool:
    if scheduler_named(last.scheduler).counts_restarts:
        return tape.start.placement is not None and last.report.restarts > tape.start.placement.restarts
    return last.report.phase == QUEUED or not is_about(last, tape.start)


def describe_going(going: list[Verdict]) -> str:
    title, texts = scheduler_named(going[0].scheduler).title, collections.Counter(one.report.text for one in going)
    if going[0].array_index is None:
        return f"{title} says that job {going[0].job_id} is {going[0].report.text}"
    return f"{title} has " + ", ".join(f"{count_of(count, 'element')} {text}" for text, count in texts.most_common(3))


def _awaits_elements(answers: SchedulerAnswers, one: Submitted) -> bool:
    """Tells whether the last answer had elements that have neither ended nor recorded anything."""
    answer, recorded = answers.last(one.scheduler, one.id), set(map(_index_of, one.tapes))
    return any(
        inquiry.report.phase != ENDED and inquiry.array_index not in recorded
        for inquiry in (answer.inquiries if answer else ())
    )


def _succeeded_whole(one: Submitted) -> bool:
    """Tells whether the tapes alone show that all went well, as they do if each element's script was wrapped whole."""
    indices: Sequence[int | None] = one.indices or [None]
    wrapped = {_index_of(tape): _is_successful_script(tape) for tape in one.tapes if is_script(tape)}
    return len(wrapped) == len(indices) and all(map(wrapped.get, indices))


def is_script(tape: StoredTape) -> bool:
    """Tells whether a tape is of a job's whole script."""
    start = tape.start
    return bool(start.supervisor and start.placement and start.supervisor.pid == start.placement.script_pid)


def _is_successful_script(tape: StoredTape) -> bool:
    # A script can exit 0 after it was told to end, or after a part of it ran out of memory.
    if not is_script(tape) or tape.start.kind != "run" or tape.state != SUCCEEDED:
        return False
    return not (tape.status.vitals.signals or tape.status.vitals.oom_kills)


def _index_of(tape: StoredTape) -> int | None:
    return tape.start.placement.array_index if tape.start.placement else None
