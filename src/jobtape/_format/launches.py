"""The records of what a scheduler was asked for and what it answered. docs/format.md describes each field."""

from signal import SIGKILL

from jobtape._format.records import Count, Record, Seconds, Time

QUEUED, ACTIVE, ENDED = "queued", "active", "ended"

COMPLETED, EXITED = "completed", "exited"
TIME_LIMIT, OUT_OF_MEMORY, CANCELLED = "time-limit", "out-of-memory", "cancelled"
PREEMPTED, NODE_FAILURE, LAUNCH_FAILURE = "preempted", "node-failure", "launch-failure"
WITHDRAWN = "withdrawn"

SUSPENDED = "suspended"
"""The reason in the report on an ACTIVE launch whose processes the scheduler has stopped for now."""


class Resources(Record, frozen=True):
    """What one launch asks for. `arguments` go to the engine's own command, as they are."""

    cpus: int | None = None
    memory_bytes: Count | None = None
    gpus: int | None = None
    time_s: Seconds | None = None
    queue: str | None = None
    account: str | None = None
    exclude: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()


class Report(Record, frozen=True):
    """What an engine says of one launch. A state that jobtape does not know counts as ACTIVE.

    `verdict` is set once it has ENDED. `reason` is why it waits while it is QUEUED. `text` is one line in
    the engine's own words, fit to be quoted as evidence.
    """

    phase: str
    text: str = ""
    host: str | None = None
    reason: str | None = None
    verdict: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    restarts: int = 0
    submit_us: Time | None = None
    start_us: Time | None = None
    end_us: Time | None = None

    @property
    def was_killed(self) -> bool:
        return self.verdict not in (COMPLETED, None)

    @property
    def is_unexplained_kill(self) -> bool:
        """Whether it got SIGKILL for no stated reason. A scheduler may learn a little later that it was for memory."""
        return self.verdict == EXITED and self.signal == SIGKILL


def cancelled_unstarted(scheduler_title: str) -> Report:
    """Returns the report on an array's element that was cancelled while it waited, and so left no record."""
    return Report(ENDED, f"CANCELLED before it started, of which {scheduler_title} keeps no record", verdict=CANCELLED)


REQUEUED = "requeued"
"""The verdict on a run of which no more is known than that another followed."""

UNRECORDED = "unrecorded"
"""The reason on a tape that stands in for a job's script, made from the scheduler's word alone.

It is also the reason in a report on a run that is over, and of whose end the scheduler has no record.
"""

Element = tuple[str, str, int | None]
"""A scheduler, a job's id, and an index if the job is an array."""


class Verdict(Record, frozen=True):
    """What a scheduler said of one run of a job that jobtape did not submit. `lines` are its own, from the job's
    output.
    """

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
