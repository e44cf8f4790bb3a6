"""What a scheduler said of jobs that jobtape did not submit. docs/format.md describes each field."""

from jobtape._base.units import SECOND_US
from jobtape._format.launches import Report
from jobtape._format.records import Placement, Record, Start, Time

SCHEDULERS = {"slurm": "Slurm", "lsf": "LSF"}

REQUEUED = "requeued"
"""The verdict on a run of which no more is known than that another followed."""

UNRECORDED = "unrecorded"
"""The reason on a tape that stands in for a job's script, made from the scheduler's word alone."""

# Munge refuses clocks that are five minutes apart. LSF's times are in some host's own time zone.
_CLOCK_SLACK_US = {"slurm": 300 * SECOND_US, "lsf": 86400 * SECOND_US}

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

    def is_about(self, start: Start) -> bool:
        """Whether a tape of its element is of this run. Ids come round again, and other clusters use them too."""
        report, placement = self.report, start.placement
        if placement is None:
            return False
        if self.scheduler == "slurm":
            is_same_run = placement.restarts == report.restarts
        else:  # LSF does not tell a job how often it has run.
            is_same_run = not (report.host and placement.nodes) or report.host in placement.nodes.split(",")
        return is_same_run and self.spans(start.time_us)

    def spans(self, time_us: int) -> bool:
        report, slack_us = self.report, _CLOCK_SLACK_US.get(self.scheduler, 0)
        return (report.submit_us or time_us) - slack_us <= time_us <= (report.end_us or time_us) + slack_us


def plain_placement(start: Start) -> Placement | None:
    """Its place in a Slurm or LSF job, unless a driver submitted that."""
    placement = start.placement
    return placement if placement and placement.scheduler in SCHEDULERS and not start.launch else None


def element_of(start: Start) -> Element | None:
    placement = plain_placement(start)
    return (placement.scheduler, placement.job_id, placement.array_index) if placement else None


def label_of(element: Element) -> str:
    """As `why` takes it."""
    scheduler, job_id, index = element
    return f"{scheduler}:{job_id}" + ("" if index is None else f"_{index}" if scheduler == "slurm" else f"[{index}]")
