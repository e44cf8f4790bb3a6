"""What there is to tell of a job."""

from typing import NamedTuple

from jobtape._base.units import SECOND_US, now_us
from jobtape._diagnosis.review import is_hung
from jobtape._format import keys
from jobtape._format.records import CANCELLED, FAILED, HUNG, RUNNING, SUCCEEDED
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
    """Returns what to tell of a job now. Only one who `is_impatient` tells of a failure before the job has ended."""
    status = job.status
    if job.failures and (status.is_settled or is_impatient):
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
    again_us = [one.time_us for one in job.stored.verdicts.reruns] if job.stored.verdicts else []
    again_us += [tape.start.time_us for task, tape in tapes if len(task.attempts) > 1 and SUCCEEDED in states]
    return max([min((tape.start.time_us for _, tape in tapes), default=job.start_us), *again_us])
