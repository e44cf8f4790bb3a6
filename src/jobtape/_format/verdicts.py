"""What a scheduler said of jobs that jobtape did not submit. docs/format.md describes each field."""

from jobtape._format.launches import Report
from jobtape._format.records import Record, Time

REQUEUED = "requeued"
"""The verdict on a run of which no more is known than that another followed."""

UNRECORDED = "unrecorded"
"""The reason on a tape that stands in for a job's script, made from the scheduler's word alone."""

Element = tuple[str, str, int | None]
"""A scheduler, a job's id, and an index if the job is an array."""


class Verdict(Record, frozen=True):
    """On one run of a job or an array element. `lines` are the scheduler's own, from the job's output file."""

    scheduler: str
    job_id: str
    array_index: int | None
    time_us: Time
    report: Report
    lines: tuple[str, ...] = ()
    is_final: bool = False

    @property
    def element(self) -> Element:
        return self.scheduler, self.job_id, self.array_index
