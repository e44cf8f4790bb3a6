"""References to jobs: `JOB`, `JOB/TASK` with a glob if need be, and `JOB/TASK@N` or `JOB/TASK@ID` for one attempt.

A bare `@ID` is looked for in the jobs that began most recently before it. Unless a job has that very name,
`slurm:5` is the job `slurm-5`, and `slurm:5_3` or `slurm-5_3` is the tasks of one element of its array. `5` and `5_3`
will do too. If the tapes of `slurm:5` are in a job of another name, it is those tasks of that job.
"""

import fnmatch
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument, NotFound, did_you_mean
from jobtape._base.units import count_of
from jobtape._format import keys
from jobtape._format.launches import Element
from jobtape._format.names import LAST, is_id
from jobtape._jobs.catalog import Catalog, NotRecorded
from jobtape._jobs.job import StoredJob, StoredTask
from jobtape._jobs.scheduler_ids import holder_of, with_scheduler
from jobtape._jobs.verdict_pages import default_name_of, element_named
from jobtape._store.tape import StoredTape


class Ref(NamedTuple):
    job: str
    task: str | None = None
    attempt: int | str | None = None

    def __str__(self) -> str:
        task = "" if self.task is None else f"/{self.task}"
        return self.job + task + ("" if self.attempt is None else f"@{self.attempt}")


def parse_ref(text: str) -> Ref:
    names, has_attempt, attempt = text.partition("@")
    job, has_task, task = names.partition("/")
    if (not job and (has_task or not is_id(attempt))) or (has_task and not task):
        raise InvalidArgument(f"{text!r} is not a reference; write JOB, JOB/TASK or JOB/TASK@N")
    is_number = attempt.isdecimal() and len(attempt) < 10 and int(attempt) > 0
    if has_attempt and not is_number and not is_id(attempt):
        raise InvalidArgument(f"{text!r} is not a reference: after '@' comes an attempt's id, or its number from 1")
    return Ref(job, task or None, int(attempt) if is_number else attempt or None)


class Selection:
    """What a reference names: a job, with only the tasks and attempts that match.

    `last` is settled once, so that a follower stays with the job that it began on. A selection that `is_followed` asks
    a scheduler less often, and waits longer for its answer. One that `is_skimmed` may only count a whole job's tasks.

    One that is `for_reading` may be of a job that only its scheduler knows. `unseen` is then the whole of that job.
    """

    def __init__(
        self, catalog: Catalog, ref: Ref, is_followed: bool = False, is_skimmed: bool = False, for_reading: bool = False
    ) -> None:
        self.catalog = catalog
        self.unseen: StoredJob | None = None
        self.ref = ref = ref._replace(job=with_scheduler(catalog, ref.job))
        self._known: list[StoredTape] = []
        if ref.job == LAST:
            self.ref = ref._replace(job=catalog.last_name())
        self._job_name, self._element = self.ref.job, None
        named = element_named(ref.job)
        is_default_name = named and ref.job == default_name_of(named)
        # Ids come round again, and whoever waits on a default name has most likely just submitted that job.
        if named and (is_followed if is_default_name else not catalog.load_recorded(keys.key_of(ref.job))):
            self._job_name, self._element = catalog.newest_name_of(named), None if named[2] is None else named
            if not is_default_name and (holder := holder_of(catalog, named)):
                self._job_name, self._element = holder, named
        if for_reading and named and (unseen := self._unseen(named)):
            self.unseen, self.job = unseen, self._narrow(unseen, is_followed)
        elif is_skimmed and self.is_whole_job:
            self.job = catalog.skimmed_job(keys.key_of(self._job_name)) or catalog.job(self._job_name)
        elif ref.job:
            self.job = self._narrow(self._load(is_followed), is_followed)
        else:
            whole = catalog.job_with(str(ref.attempt))
            self.ref, self._job_name = ref._replace(job=whole.name), whole.name
            self.job = self._narrow(whole, is_followed)

    @property
    def newest(self) -> list[StoredTape]:
        return self.job.newest

    @property
    def is_whole_job(self) -> bool:
        return self.ref.task is None and self.ref.attempt is None and self._element is None

    def only_tape(self) -> StoredTape:
        """Returns the attempt that is named, or its task's newest. The reference must come down to one task."""
        job, ref = self.job, str(self.ref)
        if len(job.tasks) > 1:
            example = f"{job.name}/{job.tasks[0].name}"
            raise InvalidArgument(f"{ref!r} has {len(job.tasks)} tasks; name one, as in {example!r}")
        if not job.newest:
            raise NotFound(f"{ref!r} has had no attempt: it is {job.state}")
        return job.newest[0]

    def look_for_new_tapes(self) -> None:
        self.job = self._narrow(self._load(is_followed=True), is_followed=True)

    def _unseen(self, element: Element) -> StoredJob | None:
        """Returns the job as its scheduler lists it, if it has no tape and some of it has ended."""
        catalog, (scheduler, job_id, _) = self.catalog, element

        def has_tapes() -> bool:
            return catalog.check() and any(catalog.backend.walk(keys.job(keys.key_of(self._job_name))))

        if catalog.location.is_export or has_tapes():
            return None
        answer = catalog.answers.get(scheduler, [job_id], catalog.answers.usual_patience).get(job_id)
        if not answer or not answer.inquiries or answer.inquiries[0].id != job_id:
            return None
        from jobtape._jobs.unseen_jobs import UnseenJob

        unseen = UnseenJob(element, answer.inquiries)
        # Its first tape may have come while we were asking.
        return unseen.job(catalog.backend, catalog.check()) if unseen.ended and not has_tapes() else None

    def _load(self, is_followed: bool) -> StoredJob:
        job_key, task = keys.key_of(self._job_name), self.ref.task
        job = self.catalog.load(job_key, keys.key_of(task), self._known, is_followed) if task else None
        job = job or self.catalog.load(job_key, None, self._known, is_followed)
        return job or self.catalog.job(self.ref.job if self._element else self._job_name, is_followed)

    def _only_element(self, job: StoredJob, element: Element, is_followed: bool) -> StoredJob:
        """Keeps an element's tasks. Like a whole job, it is open or in doubt until its scheduler says how it ended."""
        if not (tasks := [task for task in job.tasks if task.is_of(element)]):
            self.catalog.ask_about_unrecorded(self.ref.job, is_followed)
            raise NotFound(f"no such task: {str(self.ref)!r}; {job.name} has none from that element")
        if job.verdicts and (last := job.verdicts.last_run(job.verdicts.latest_of(element))) and last.report.verdict:
            job = job._replace(open_reason=None, doubt=None)
        return job._replace(tasks=tasks)

    def _narrow(self, job: StoredJob, is_followed: bool) -> StoredJob:
        self._known = job.all_tapes
        job = self._only_element(job, self._element, is_followed) if self._element else job
        pattern, attempt, tasks = self.ref.task, self.ref.attempt, job.tasks
        if pattern is None and isinstance(attempt, str):
            tasks = [*tasks, *job.dropped]
        if pattern is not None or attempt is not None:
            job = job._replace(open_reason=None, doubt=None, dropped=())  # Single tasks go by their tapes.
        if pattern is not None:
            pattern_key = keys.key_of(pattern)  # A task whose start record is damaged has its key for a name.
            tasks = [task for task in job.tasks if task.name in (pattern, pattern_key)]
            tasks = tasks or [task for task in job.tasks if task.newest and task.newest.start.task == pattern]
            tasks = tasks or [task for task in job.tasks if fnmatch.fnmatchcase(task.name, pattern)]
        if not tasks and pattern is not None:
            names = [task.name for task in job.tasks]
            some = f"; it has {', '.join(names[:5])}{', …' if len(names) > 5 else ''}"
            problem = f"no such task: {str(self.ref)!r}{did_you_mean(pattern, names) or some}"
            raise NotRecorded(problem, has_ended=True) if job.is_closed else NotFound(problem)
        if attempt is None:
            return job._replace(tasks=tasks)
        matching = [
            StoredTask(task.name, [tape])
            for task in tasks
            for tape in task.attempts
            if attempt in (tape.number, tape.start.id)
        ]
        if not matching:
            most = count_of(max((len(task.attempts) for task in tasks), default=0), "attempt")
            raise NotFound(f"no such attempt: {str(self.ref)!r}; there {'is' if most[:2] == '1 ' else 'are'} {most}")
        return job._replace(tasks=matching)
