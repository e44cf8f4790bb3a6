"""What a job's tasks used, beside what they were given, and what to ask for next time."""

import itertools
import math
from collections.abc import Iterable, Sequence

import msgspec

from jobtape._base.units import GIB, MIB, SECOND_US, count_of
from jobtape._format.launches import OUT_OF_MEMORY, TIME_LIMIT, Resources
from jobtape._format.records import OUT_OF_TIME, RUNNING, SUCCEEDED, Gpu, Sample
from jobtape._jobs.ledger import Ledger
from jobtape._jobs.summaries import fatal_scheduler_end, span_us
from jobtape._schedulers import scheduler_named
from jobtape._store.tape import StoredTape

_MEMORY_MARGIN = 1.2
_TIME_MARGIN = 1.5
_OWN_BYTES = 64 * MIB  # A scheduler's limit covers jobtape's own processes too.
_SPARE_CORE = 0.15  # A program that is this much over a whole number of cores does not need another.
_IDLE_GPU_PERCENT = 5
_SHORTEST_SPAN_US = SECOND_US  # CPU time is counted in ticks, which are too coarse for less.


class Spread(msgspec.Struct, frozen=True):
    """One figure over the tasks. Each is None if no task has it."""

    median: float | None = None
    p95: float | None = None
    max: float | None = None


class Request(msgspec.Struct, frozen=True):
    """What a task is given, or should be. None means that it is not known."""

    mem_bytes: int | None = None
    time_s: float | None = None
    cpus: int | None = None
    gpus: int | None = None


class TaskUsage(msgspec.Struct, frozen=True):
    """What one attempt used. `cores` is its mean, and it used no more than `busy_cores` for 90% of its time.

    `ran_out_of` is the limit that it died of, as a verdict.
    """

    task: str
    state: str
    asked: Request
    ran_out_of: str | None
    memory_bytes: int | None
    elapsed_s: float
    cpu_s: float | None
    cores: float | None
    busy_cores: float | None
    read_bytes: int | None
    written_bytes: int | None
    gpus: tuple[Gpu, ...]


class JobUsage(msgspec.Struct, frozen=True):
    """The use of some tasks. `asked` is the most that any was given. The GPU figures are over each task's each GPU."""

    tasks: int
    memory_bytes: Spread
    elapsed_s: Spread
    cpu_s: Spread
    cores: Spread
    read_bytes: Spread
    written_bytes: Spread
    gpu_percent: Spread
    gpu_memory_bytes: Spread
    asked: Request
    suggest: Request
    notes: list[str]


def task_usages(tapes: Iterable[StoredTape]) -> list[TaskUsage]:
    """Describes each attempt whose command started."""
    return [_task_usage(tape) for tape in tapes if tape.outcome is None or tape.outcome.started]


def job_usage(tasks: Sequence[TaskUsage]) -> JobUsage:
    gpus, asked = [gpu for task in tasks for gpu in task.gpus], largest([task.asked for task in tasks])
    names = ("memory_bytes", "elapsed_s", "cpu_s", "cores", "read_bytes", "written_bytes")
    suggested = suggestion(tasks)
    return JobUsage(
        len(tasks),
        **{name: _spread(getattr(task, name) for task in tasks) for name in names},
        gpu_percent=_spread(gpu.mean_percent for gpu in gpus),
        gpu_memory_bytes=_spread(gpu.peak_memory_bytes for gpu in gpus),
        asked=asked,
        suggest=suggested,
        notes=_notes(tasks, asked, suggested),
    )


def suggestion(tasks: Sequence[TaskUsage]) -> Request:
    """Returns a request that would have done for every task, with a margin. A limit that one died of is doubled.

    A task that failed otherwise, or still runs, may have been far from its end. It only adds to what the others show.
    """
    if not any(task.state == SUCCEEDED or task.ran_out_of for task in tasks):
        return Request()
    sizes, times = [], []
    for task in tasks:
        used_bytes = task.memory_bytes or 0
        sizes.append(used_bytes * _MEMORY_MARGIN + _OWN_BYTES)
        times.append(task.elapsed_s * _TIME_MARGIN)
        if task.ran_out_of == OUT_OF_MEMORY:
            sizes.append(2 * (task.asked.mem_bytes or used_bytes))
        elif task.ran_out_of == TIME_LIMIT:
            times.append(2 * (task.asked.time_s or task.elapsed_s))
    # Tasks that died of memory say nothing of how long they would have taken.
    knows_time = any(task.state == SUCCEEDED or task.ran_out_of == TIME_LIMIT for task in tasks)
    knows_memory = any(task.memory_bytes or task.ran_out_of == OUT_OF_MEMORY for task in tasks)
    cores = _spread(task.busy_cores for task in tasks).p95 or 0
    busy_gpus = [len(task.gpus) - len(_idle_gpus(task)) for task in tasks if task.gpus]
    return Request(
        round_size_up(max(sizes)) if knows_memory else None,
        round_time_up(max(times)) if knows_time else None,
        max(1, math.ceil(cores - _SPARE_CORE)),
        max(busy_gpus, default=None),
    )


def largest(requests: Sequence[Request]) -> Request:
    columns = zip(*map(msgspec.structs.astuple, requests), strict=True)
    return Request(*(max((one for one in column if one is not None), default=None) for column in columns))


def given_to(tape: StoredTape) -> Request:
    """Returns what an attempt was given: by its batch, or by the scheduler's job or the cgroup that it ran in."""
    start, vitals, given = tape.start, tape.status.vitals, Resources()
    if start.launch and isinstance(ledger := tape.scheduler_records, Ledger):
        if submission := ledger.schedule.submissions.get(start.launch.submission):
            given = msgspec.structs.replace(submission.resources, time_s=None)  # That time is a whole launch's.
    elif start.placement:
        given = scheduler_named(start.placement.scheduler).allowance(start.environment)
    mem_bytes = given.memory_bytes or (vitals.memory_limit_bytes if start.placement or vitals.oom_kills else None)
    time_s = min(filter(None, (vitals.time_limit_s, given.time_s)), default=None)
    return Request(mem_bytes, time_s, given.cpus, given.gpus)


def round_size_up(size: float) -> int:
    """Rounds up to a size that is easy to type, by no more than a quarter."""
    step = max(32 * MIB, 1 << max(0, int(size).bit_length() - 4))
    return math.ceil(size / step) * step


def round_time_up(seconds: float) -> int:
    step = 60 if seconds <= 1800 else 300 if seconds <= 4 * 3600 else 1800
    return max(1, math.ceil(seconds / step)) * step


def as_options(request: Request) -> str:
    """Writes a request as options, such as `--mem 1536M --time 1h30m`."""
    words = []
    if size := request.mem_bytes:
        words.append(f"--mem {size // GIB}G" if size % GIB == 0 else f"--mem {math.ceil(size / MIB)}M")
    if request.time_s:
        minutes, seconds = divmod(request.time_s, 60)
        parts = zip((*divmod(minutes, 60), round(seconds, 3)), "hms", strict=True)
        words.append("--time " + "".join(f"{count:g}{unit}" for count, unit in parts if count))
    counts = (("--cpus", request.cpus), ("--gpus", request.gpus))
    return " ".join([*words, *(f"{flag} {count}" for flag, count in counts if count is not None)])


def _task_usage(tape: StoredTape) -> TaskUsage:
    vitals, (start_us, end_us) = tape.status.vitals, span_us(tape)
    elapsed_s = max(0, end_us - start_us) / SECOND_US
    cores = None if vitals.cpu_s is None or not elapsed_s else round(vitals.cpu_s / elapsed_s, 2)
    return TaskUsage(
        task=tape.task_name,
        state=tape.state,
        asked=given_to(tape),
        ran_out_of=_limit_met(tape),
        memory_bytes=vitals.peak_memory_bytes,
        elapsed_s=elapsed_s,
        cpu_s=vitals.cpu_s,
        cores=cores,
        busy_cores=cores and max(cores, _busy_cores(vitals.samples)),
        read_bytes=vitals.read_bytes,
        written_bytes=vitals.written_bytes,
        gpus=vitals.gpus,
    )


def _limit_met(tape: StoredTape) -> str | None:
    if tape.state in (SUCCEEDED, RUNNING):
        return None
    if tape.outcome and tape.outcome.reason == OUT_OF_TIME:
        return TIME_LIMIT
    if (end := fatal_scheduler_end(tape)) and end.report.verdict in (TIME_LIMIT, OUT_OF_MEMORY):
        return end.report.verdict
    return OUT_OF_MEMORY if tape.status.vitals.oom_kills else None


def _busy_cores(samples: Sequence[Sample]) -> float:
    pairs = ((later.cpu_s - one.cpu_s, later.time_us - one.time_us) for one, later in itertools.pairwise(samples))
    spans = sorted((cpu_s * SECOND_US / span, span) for cpu_s, span in pairs if span >= _SHORTEST_SPAN_US)
    left_us = 0.9 * sum(span for _, span in spans)
    for cores, span in spans:
        if (left_us := left_us - span) <= 0:
            return round(cores, 2)
    return 0


def _spread(values: Iterable[float | None]) -> Spread:
    """Each figure is one task's own: the lowest that so many of the tasks do not exceed."""
    if not (known := sorted(value for value in values if value is not None)):
        return Spread()
    return Spread(*(known[math.ceil(part * len(known)) - 1] for part in (0.5, 0.95, 1)))


def _idle_gpus(task: TaskUsage) -> list[Gpu]:
    return [gpu for gpu in task.gpus if gpu.mean_percent is not None and gpu.mean_percent < _IDLE_GPU_PERCENT]


def _notes(tasks: Sequence[TaskUsage], asked: Request, suggested: Request) -> list[str]:
    """Returns a sentence for each thing that was wasted, or that went wrong."""
    notes = []
    if asked.cpus and suggested.cpus and suggested.cpus < asked.cpus:
        notes.append(f"idle cores: {asked.cpus - suggested.cpus} of the {asked.cpus} that a task was given")
    if idle := [task for task in tasks if _idle_gpus(task)]:
        which = ", ".join(str(gpu.index) for gpu in _idle_gpus(idle[0]))
        count, total = sum(len(_idle_gpus(task)) for task in idle), sum(len(task.gpus) for task in tasks)
        example = f"as GPU {which} of task {idle[0].task}" if len(tasks) > 1 else f"GPU {which}"
        notes.append(f"idle GPUs: {count} of {total} were busy under {_IDLE_GPU_PERCENT}% of the time ({example})")
    faults = [(task, gpu, fault) for task in tasks for gpu in task.gpus for fault in gpu.faults]
    if faults:
        (task, gpu, fault), more = faults[0], f", and {len(faults) - 1} more" * (len(faults) > 1)
        notes.append(f"GPU faults: Xid {fault.xid} on GPU {gpu.index} of task {task.task}{more}")
    for limit, name in ((OUT_OF_MEMORY, "memory"), (TIME_LIMIT, "time")):
        if count := sum(task.ran_out_of == limit for task in tasks):
            notes.append(f"{count_of(count, 'task')} ran out of {name}, and so needed more than is shown")
    if count := sum(task.state == RUNNING for task in tasks):
        notes.append(f"{count_of(count, 'task')} still running")
    return notes
