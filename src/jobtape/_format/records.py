"""The JSON records of format 1. docs/format.md describes each field.

Readers ignore fields that they do not know, so a field may be added if it has a default.
"""

from typing import Annotated, TypeVar

import msgspec

from jobtape._format.looks import Look
from jobtape._system.host import Process

T = TypeVar("T")

FORMAT_VERSION = 2
MAX_TASKS = 1_000_000
CROWD_FROM_RANK = 128

# A record with a number outside these is damaged. Readers count up to some of them, and turn others into floats.
Place = Annotated[int, msgspec.Meta(ge=0, le=MAX_TASKS)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Time = Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1 << 62)]

RUNNING, SUCCEEDED, FAILED, CANCELLED, LOST = "running", "succeeded", "failed", "cancelled", "lost"
PENDING = "pending"
STATES = (PENDING, RUNNING, SUCCEEDED, FAILED, CANCELLED, LOST)


# An outcome's reasons.
NOT_STARTED, NOT_LAUNCHED, NOT_STAGED = "not-started", "not-launched", "not-staged"
STOPPED, OUT_OF_TIME, CUT_OFF, KILLED, DIED, RAISED = "stopped", "time-limit", "cut-off", "killed", "died", "exception"
HUNG = "hang"
TASKS_FAILED = "tasks-failed"
TAPE_MISSING = "tape-missing"

# How an input was come by, and the `need` of an attempt that its node's cache failed.
STAGING, FETCHED, CACHED, WAITED = "staging", "fetched", "cached", "waited"
CACHE_NEED = "cache"


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Format(Record, frozen=True):
    format: int


class Placement(Record, frozen=True):
    """A process's place in a scheduler's job. For an array, `job_id` is the whole array's."""

    scheduler: str
    job_id: str
    element_id: str | None = None
    array_index: int | None = None
    step: int | None = None
    rank: int | None = None
    restarts: int = 0
    nodes: str | None = None
    cluster: str | None = None
    script_pid: int | None = None
    output: str | None = None


class PlaceInBatch(Record, frozen=True, array_like=True, gc=False):
    """Which task of a batch an attempt is at, and in which launch.

    `run` counts the launch's restarts. It is -1 on a tape that the driver wrote, for want of one from a worker.
    """

    task: Place
    submission: int
    index: int
    run: int

    @property
    def id(self) -> tuple[int, int]:
        return self.submission, self.index


class JobScript(Record, frozen=True):
    """What a scheduler's job could see of its own submission, masked. None means that it could not tell.

    `path` is the file in the `folder` of submission that had the script's text, and `directives` are its lines for the
    scheduler. `variables` has a check on each that it reads and that was set. `options` are the submit command's.
    """

    digest: str
    folder: str | None = None
    path: str | None = None
    arguments: list[str] | None = None
    directives: list[str] = []
    variables: dict[str, str] | None = None
    options: list[str] | None = None


class Start(Record, frozen=True):
    id: str
    job: str
    task: str
    kind: str
    user: str
    host: str
    time_us: Time
    command: list[str]
    cwd: str
    streams: list[str]
    spool: str | None = None
    supervisor: Process | None = None
    placement: Placement | None = None
    environment: dict[str, str] = {}
    launch: PlaceInBatch | None = None
    values: dict[str, str] = {}
    awaits_ready: bool = False
    is_overall: bool = False
    doubt: str | None = None
    order_us: Count | None = None
    commit: str | None = None
    script: JobScript | None = None
    secret_names: list[str] = []

    @property
    def order(self) -> str:
        """What attempts are sorted by. It is the id, unless this host's clock was behind an earlier attempt's."""
        return self.id if self.order_us is None else f"{self.order_us:014x}-{self.id}"

    @property
    def ref(self) -> str:
        """The permanent reference."""
        return f"{self.job}/{self.task}@{self.id}"

    @property
    def is_merged(self) -> bool:
        """Whether stderr was recorded as part of stdout."""
        return self.streams == ["stdout"]

    @property
    def is_in_crowd(self) -> bool:
        """Whether its rank shows that it is one of so many that each must ask little of the store."""
        return self.placement is not None and (self.placement.rank or 0) >= CROWD_FROM_RANK


class Gap(Record, frozen=True):
    """Bytes of a stream that are not held, and why. If `start == end`, how many is unknown."""

    start: Count
    end: Count
    reason: str


class Extent(Record, frozen=True):
    """How much of a stream has been written, what of that is gone, and the ranges that had secrets overwritten."""

    size: Count = 0
    gaps: tuple[Gap, ...] = ()
    masked: tuple[tuple[Count, Count], ...] = ()


class Ready(Record, frozen=True):
    """Where each stream stood when a line of `stream` matched `--ready`."""

    time_us: Time
    stream: str
    cursors: dict[str, Count]


class Sample(Record, frozen=True, array_like=True):
    """The process tree's CPU time and I/O so far, and its highest memory since the sample before.

    `gpu_percents` has the mean use of each GPU since then, in the order of `ResourceUsage.gpus`.
    """

    time_us: Time
    cpu_s: Seconds
    memory_bytes: Count
    processes: Count
    read_bytes: Count = 0
    written_bytes: Count = 0
    gpu_percents: tuple[Count | None, ...] = ()
    gpu_memory_bytes: Count = 0


class GpuFault(Record, frozen=True):
    """An error that a GPU's driver reported, by its Xid number."""

    xid: Count
    time_us: Time


class Gpu(Record, frozen=True):
    """A GPU that the job was given or has used. A figure is None if the driver does not give it."""

    index: Count
    uuid: str
    name: str
    memory_bytes: Count | None = None
    peak_memory_bytes: Count | None = None
    mean_percent: Seconds | None = None
    faults: tuple[GpuFault, ...] = ()


class ReceivedSignal(Record, frozen=True):
    signal: int
    time_us: Time


class Staged(Record, frozen=True):
    """How one input was obtained: `fetched`, `cached`, `waited` (for another task's fetch), `failed` or `cancelled`.

    Until that is known it is `staging`. `source` is masked. `bytes` is its size, or how much of it had arrived.
    `stamp` is a hash of the sizes and times of the source's files, if it gave them.
    """

    name: str
    source: str
    how: str
    bytes: Count
    seconds: Seconds
    stamp: str | None = None


class ResourceUsage(Record, frozen=True):
    """What the supervisor has seen of the job."""

    samples: tuple[Sample, ...] = ()
    signals: tuple[ReceivedSignal, ...] = ()
    cpu_s: Seconds | None = None
    peak_memory_bytes: Count | None = None
    memory_limit_bytes: Count | None = None
    oom_kills: int | None = None
    inputs: tuple[Staged, ...] = ()
    read_bytes: Count | None = None
    written_bytes: Count | None = None
    gpus: tuple[Gpu, ...] = ()
    time_limit_s: Seconds | None = None


class Heartbeat(Record, frozen=True):
    """A live tape's heartbeat. Whatever was recorded before `shipped_us` is in the store or in a gap.

    While `--ready` awaits its line, `scanned` has how much of each stream is known to lie before it.
    """

    time_us: Time = 0
    shipped_us: Time = 0
    streams: dict[str, Extent] = {}
    ready: Ready | None = None
    vitals: ResourceUsage = ResourceUsage()
    scanned: dict[str, Count] = {}
    looks: tuple[Look, ...] = ()


class Outcome(Record, frozen=True):
    state: str
    time_us: Time
    exit_code: int | None = None
    signal: int | None = None
    started: bool = True
    reason: str | None = None
    message: str | None = None
    cause: str | None = None
    need: str | None = None


class CommandExit(Record, frozen=True):
    """The command has ended, but its tape has not: processes that it started can still write to `open_streams`."""

    outcome: Outcome
    open_streams: list[str]


class TapeEnd(Record, frozen=True):
    outcome: Outcome
    status: Heartbeat


class Stop(Record, frozen=True):
    """A request to end an attempt. `hang` is set if `--kill-stalled` made it, and says what was seen."""

    user: str
    grace_s: Seconds
    ok: bool = False
    hang: str | None = None


class Mark(Record, frozen=True):
    name: str
    time_us: Time


class Tombstone(Record, frozen=True):
    """A job or an attempt was removed. What of it began by `time_us` must not be shipped."""

    time_us: Time


def abandoned(time_us: int) -> Outcome:
    """Returns the outcome of a tape that dead processes left in the spool."""
    return Outcome(LOST, time_us, reason=DIED, message="its processes died before they could end the tape")


def encode(record: msgspec.Struct) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def decode(data: bytes | None, kind: type[T]) -> T | None:
    """Returns None if the record is missing or damaged, so that one bad record hides nothing else."""
    try:
        return None if data is None else msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
