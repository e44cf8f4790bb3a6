"""What there is to tell of a job."""

from typing import NamedTuple

from jobtape._base.units import SECOND_US, now_us
from jobtape._diagnosis.review import is_hung
from jobtape._format import keys
from jobtape._format.records import CANCELLED, FAILED, HUNG, RUNNING, SUCCEEDED
from jobtape._jobs.job import StoredTask
from jobtape._jobs.placeholder_tapes import is_placeholder
from jobtape._jobs.recent_jobs import FAILING, RecentJob, state_of
from jobtape._jobs.verdict_pages import default_name_of

STRANDED = "stranded"
"""A batch has tasks left, and neither a driver nor anything that runs."""

_STRANDED_AFTER_US = 600 * SECOND_US


class Event(NamedTuple):
    """A job has failed, hung, been stranded, been cancelled or succeeded. That is its `kind`.

    `began_us` is when the oldest attempt that it is about began, or when the job was last run again. A message that
    was sent before then is of an earlier run of the job.
    """

    job: RecentJob
    kind: str
    began_us: int

    @property
    def job_key(self) -> str:
        """An unrecorded job has the key that its tapes would get, since some may yet come."""
        job = self.job
        return job.stored.key if job.stored else keys.key_of(default_name_of((job.scheduler, job.elements[0].id, None)))

    @property
    def is_trouble(self) -> bool:
        return self.kind in (FAILED, HUNG)


def event_of(job: RecentJob, tells_of_end: bool, is_impatient: bool = False) -> Event | None:
    """Returns what to tell of a job now. Only one who `is_impatient` tells of a failure before the job has ended.

    An unrecorded array's failure never waits, since its scheduler may have forgotten it by the array's end.
    """
    status = job.status
    if job.failures and (status.is_settled or is_impatient or not job.stored):
        return Event(job, FAILED, _began_us(job, FAILING))
    if is_hung(job):
        return Event(job, HUNG, _began_us(job, (RUNNING,)))
    if not status.is_settled:
        is_idle = RUNNING not in status.counts and now_us() > job.end_us + _STRANDED_AFTER_US
        return Event(job, STRANDED, _began_us(job, ())) if status.lacks_driver and is_idle else None
    return Event(job, status.state, _began_us(job, (SUCCEEDED, CANCELLED))) if tells_of_end else None


def _began_us(job: RecentJob, states: tuple[str, ...]) -> int:
    if not job.stored:
        reports = [info.report for info in job.elements if state_of(info.report) in states]
        return min((report.submit_us or report.start_us or 0 for report in reports), default=0)
    if ledger := job.stored.ledger:
        last = ledger.schedule.last_round
        times_us = (one.time_us for one in ledger.schedule.submissions.values() if one.round == last)
        return min(times_us, default=job.start_us)
    tapes = [(task, task.newest) for task in job.stored.tasks if task.newest and task.state in states]
    # What was not run again is older than the last message, and must not make the new end pass for told.
    verdicts, most = job.stored.verdicts, max((_tries(task) for task, _ in tapes), default=0)
    again_us = [one.time_us for one in verdicts.reruns] if verdicts else []
    again_us += [tape.start.time_us for task, tape in tapes if len(task.attempts) > 1 and SUCCEEDED in states]
    latest = [tape for task, tape in tapes if _tries(task) == most]
    # A placeholder is no older than the job's first tape, but its run may have been told of before there was one.
    runs = (verdicts.on(tape.start) for tape in latest if verdicts and is_placeholder(tape))
    starts_us = [tape.start.time_us for tape in latest]
    starts_us += [run.report.start_us for run in runs if run and run.report.start_us]
    return max([min(starts_us, default=job.start_us), *again_us])


def _tries(task: StoredTask) -> int:
    """Counts a task's attempts, less those that its scheduler began by a requeue."""
    return sum(not (tape.start.placement and tape.start.placement.restarts) for tape in task.attempts) or 1
