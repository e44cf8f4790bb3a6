"""The records of a batch: a job whose tasks a driver hands to an engine. docs/format.md describes each field.

A task is known here by its place in the batch, from 0.
"""

from jobtape._format.launches import Report, Resources
from jobtape._format.ranges import Ranges
from jobtape._format.records import Place, Record, Stop, Time
from jobtape._system.host import Process

EXECUTOR = "executor"
"""The kind of batch whose tasks are Python calls, which keep coming while it runs."""

LaunchId = tuple[int, int]
"""A submission's number, and a launch's index in it."""


class Batch(Record, frozen=True):
    id: str
    job: str
    kind: str
    user: str
    host: str
    time_us: Time
    command: list[str]
    size: Place


class TaskTable(Record, frozen=True):
    """The names of some tasks that follow one another, and a row of values for each."""

    names: list[str]
    columns: list[str]
    rows: list[list[str]]


class Round(Record, frozen=True, tag="round"):
    """Tasks that are wanted. Round 1 has the batch's first `size`, and each `redo` begins another.

    The round of a `map` that is run again has `listed` all the tasks that the job now has. From then on their commands
    and values are those of the *edition* that has the round's number, and any other task is *dropped*.
    """

    number: int
    tasks: Ranges
    listed: Ranges = ()


class Submission(Record, frozen=True, tag="submission"):
    """Launches that go to an engine together. It is on record before it is sent, and again with its `id`.

    `launches` has each one's share of the tasks. With `teams`, the launches of a team may run one another's, for as
    long as each `lasts_s`. In an allocation, `slots_on` has each launch's host and its number of slots.
    """

    number: int
    round: int
    engine: str
    name: str
    host: str
    folder: str
    time_us: Time
    launches: list[Ranges]
    slots: int
    at_once: int
    resources: Resources
    id: str | None = None
    teams: int = 0
    lasts_s: float | None = None
    slots_on: tuple[tuple[str, int], ...] = ()

    def team_of(self, index: int) -> range:
        """Returns the indices in a launch's team. They are far apart, since neighbouring tasks tend to be alike."""
        return range(index % self.teams, len(self.launches), self.teams) if self.teams > 0 else range(index, index + 1)

    def slots_of(self, index: int) -> int:
        return self.slots_on[index][1] if self.slots_on else self.slots


class WorkerReceipt(Record, frozen=True):
    """A worker's last record, which lists the tasks that it left a tape of.

    `finished_on` is its host, if it ended by itself and nothing was killed. Then its scheduler has nothing to add.
    It `is_spent` if it started all the tasks that it took, and found no more to take.
    """

    tasks: Ranges
    finished_on: str | None = None
    is_spent: bool = False


class LaunchEnd(Record, frozen=True, tag="end"):
    """`returned` has the tasks that a launch in a team did not try, and that the rest of its team will not."""

    launch: LaunchId
    time_us: Time
    report: Report
    has_output: bool = False
    returned: Ranges = ()


LedgerEntry = Round | Submission | LaunchEnd


class Halt(Record, frozen=True):
    """Tasks that must not start in `round` or an earlier one. With `stop`, those that run are ended too."""

    round: int
    message: str
    tasks: Ranges | None = None
    stop: Stop | None = None
    is_removal: bool = False
    """`rm` took their tapes, so one that has none left is not lost."""


class Removal(Record, frozen=True):
    """What `rm` is deleting from a job. Readers take all of it for gone, so no kill can leave a part of it in sight.

    `batch` is the id of a batch that goes too. If the batch stays, `halt` is what its ledger is to say of these tasks.
    """

    time_us: Time
    attempts: frozenset[str]
    is_whole_job: bool = False
    batch: str | None = None
    halt: Halt | None = None


class HostEviction(Record, frozen=True):
    """Workers on `host` hand back their tasks, if their submission's number is `submission` or less."""

    host: str
    submission: int


class Waiting(Record, frozen=True):
    """Why some of a submission's launches have not begun, in the engine's words."""

    submission: int
    indices: Ranges
    reason: str


class DriverRecord(Record, frozen=True):
    """A driver's claim and heartbeat. `given_up` has the tasks that failed and will not be tried again."""

    id: str
    user: str
    host: str
    process: Process
    has_left: bool = False
    is_finished: bool = False
    waiting: tuple[Waiting, ...] = ()
    given_up: Ranges = ()


class Exclusion(Record, frozen=True):
    """A host to keep away from. `need` is what a job must have to meet the same fault, or None for any job."""

    host: str
    need: str | None
    reason: str
    time_us: Time
    until_us: Time


class HostPardon(Record, frozen=True):
    """It says that what a host did before `time_us` is not held against it."""

    host: str
    time_us: Time


def need(kind: str, what: str) -> str:
    return f"{kind} {what}"
