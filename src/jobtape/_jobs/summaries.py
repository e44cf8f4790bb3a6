"""Describes jobs, tasks and attempts, in the same words for the command line and for HTTP."""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from jobtape._base.units import SECOND_US, Interval, format_duration, format_time, now_us, to_datetime
from jobtape._format import keys, states
from jobtape._format.launches import COMPLETED, EXITED, SUSPENDED
from jobtape._format.names import time_of_id
from jobtape._format.records import (
    CUT_OFF,
    DIED,
    HUNG,
    KILLED,
    LOST,
    MAX_TASKS,
    NOT_LAUNCHED,
    OUT_OF_TIME,
    RUNNING,
    STOPPED,
    SUCCEEDED,
    Mark,
)
from jobtape._format.states import SchedulerEnd
from jobtape._jobs.job import StoredJob, StoredTask
from jobtape._schedulers import scheduler_named
from jobtape._store.tape import StoredTape
from jobtape._system.host import signal_name

if TYPE_CHECKING:
    from jobtape._format.packs import TapeRow
    from jobtape._jobs.ledger import Ledger


class AttemptRow(msgspec.Struct, frozen=True, gc=False):
    """What a table shows of an attempt. `end_us` is its last sign of life, if it has no end."""

    number: int
    id: str
    state: str
    host: str
    start_us: int
    end_us: int
    ending: str


class TaskRow(msgspec.Struct, frozen=True, gc=False):
    """What a table shows of a task. One that is not a batch's own has a `place` after all that are."""

    place: int
    name: str
    state: str
    reason: str | None
    values: dict[str, str]
    attempts: list[AttemptRow]
    array_index: int | None = None
    quiet_s: int | None = None


def task_rows(job: StoredJob, first: int = 0) -> Iterator[TaskRow]:
    """Yields a row for each of a job's tasks from the `first`, in order, whether it was read or only counted."""
    if not job.counted:
        return map(task_row, job.tasks[first:])
    rows = heapq.merge(map(task_row, job.tasks), _counted_rows(job), key=lambda row: row.place)
    return itertools.islice(rows, min(first, 2 * MAX_TASKS), None)


def task_row(task: StoredTask) -> TaskRow:
    attempts = [
        AttemptRow(tape.number, start.id, tape.state, start.host, start.time_us, last_seen_us(tape), ending(tape))
        for tape in task.attempts
        for start in [tape.start]
    ]
    placement = task.newest.start.placement if task.newest and not task.ledger else None
    index = next((one.array_index for one in (task.queued, placement) if one and one.array_index is not None), None)
    place = task.place if task.ledger else MAX_TASKS
    return TaskRow(place, task.name, task.state, task.reason, task.values, attempts, index, quiet_s(task.attempts[-1:]))


def quiet_s(tapes: Sequence[StoredTape]) -> int | None:
    """Returns how long ago any of the running ones last shipped output. Their listings tell, so it costs no request."""
    times_us = [_last_output_us(tape) for tape in tapes if tape.state == RUNNING]
    return max(now_us() - max(times_us), 0) // SECOND_US if times_us else None


def _last_output_us(tape: StoredTape) -> int:
    pieces = (entry for name, entry in tape.listing.objects.items() if keys.parse_piece(name))
    return max((entry.modified_us for entry in pieces), default=tape.start.time_us)


def _counted_rows(job: StoredJob) -> Iterator[TaskRow]:
    if not (job.counted and (ledger := job.ledger)):
        return
    for place, state, reason, rows in job.counted:
        attempts = []
        for number, row in enumerate(rows, 1):
            verdict = None if row.state == SUCCEEDED else _verdict_on(row, rows, ledger)
            how = _ending(verdict, row.reason, row.signal, row.exit_code)
            attempts.append(AttemptRow(number, row.id, row.state, row.host, time_of_id(row.id), row.end_us, how))
        if rows and rows[-1].task:
            values = ledger.latest_values(rows[-1].launch, rows[-1].values)
            yield TaskRow(place, rows[-1].task, state, reason, values, attempts)
        else:
            yield TaskRow(place, ledger.name_of(place), state, reason, ledger.values_of(place), attempts)


def spans_us(job: StoredJob) -> list[tuple[int, int]]:
    """Returns starts and ends that together cover the newest attempt of each task."""
    return [*map(span_us, job.newest), *(job.counted.spans_us if job.counted else ())]


def elapsed(spans: Sequence[Interval]) -> str:
    """Formats the time from the first of some starts to the last of their ends. It leaves out a wait in the queue."""
    if not spans:
        return ""
    return format_duration(max(0, max(end for _, end in spans) - min(start for start, _ in spans)) / SECOND_US)


def span_us(tape: StoredTape) -> tuple[int, int]:
    return tape.start.time_us, last_seen_us(tape)


def job_json(job: StoredJob) -> dict[str, object]:
    status = job.status
    return {
        "job": job.name,
        "user": job.origin.user,
        "state": status.state,
        "start_time": rfc3339(job.origin.time_us),
        "counts": status.counts,
        "no_driver": status.lacks_driver,
        "confirmed": status.is_confirmed,
        "reason": job.open_reason or job.doubt,
    }


def whole_job_json(job: StoredJob, marks: list[Mark]) -> dict[str, object]:
    tasks = [task_json(task_row(task)) | {"attempts": list(map(attempt_json, task.attempts))} for task in job.tasks]
    return job_json(job) | {"marks": list(map(mark_json, marks)), "tasks": tasks}


def mark_json(mark: Mark) -> dict[str, object]:
    return {"name": mark.name, "time": rfc3339(mark.time_us)}


def task_json(task: TaskRow) -> dict[str, object]:
    host = task.attempts[-1].host if task.attempts else None
    quiet = {} if task.quiet_s is None else {"quiet_s": task.quiet_s}
    return {"task": task.name, "state": task.state, "values": task.values, "reason": task.reason, "host": host, **quiet}


def attempt_json(tape: StoredTape) -> dict[str, object]:
    from jobtape._store.stream import StreamReader

    start, outcome, status = tape.start, tape.outcome, tape.status
    vitals, readers = status.vitals, [StreamReader(tape, name) for name in tape.stream_names()]
    return {
        "attempt": tape.number,
        "id": start.id,
        "state": tape.state,
        "started": outcome.started if outcome else True,
        "complete": tape.is_complete,
        "host": start.host,
        "exit_code": outcome and outcome.exit_code,
        "signal": outcome and outcome.signal,
        "reason": outcome and outcome.reason,
        "message": outcome and outcome.message,
        "start_time": rfc3339(start.time_us),
        "ready_time": status.ready and rfc3339(status.ready.time_us),
        "end_time": outcome and rfc3339(outcome.time_us),
        "streams": {reader.name: {"size": reader.size, "gaps": reader.known_gaps()} for reader in readers},
        "merged": start.is_merged,
        "masked": tape.masked_streams(),
        "command": start.command,
        "cwd": start.cwd,
        "commit": start.commit,
        "user": start.user,
        "placement": start.placement and msgspec.structs.asdict(start.placement),
        "environment": start.environment,
        "signals": [{"signal": one.signal, "time": rfc3339(one.time_us)} for one in vitals.signals],
        "cpu_seconds": vitals.cpu_s,
        "peak_memory": vitals.peak_memory_bytes,
        "memory_limit": vitals.memory_limit_bytes,
        "oom_kills": vitals.oom_kills,
        "read_bytes": vitals.read_bytes,
        "written_bytes": vitals.written_bytes,
        "gpus": [
            msgspec.structs.asdict(gpu)
            | {"faults": [{"xid": one.xid, "time": rfc3339(one.time_us)} for one in gpu.faults]}
            for gpu in vitals.gpus
        ],
        "inputs": vitals.inputs,
        "samples": [
            {
                "time": rfc3339(sample.time_us),
                "cpu_seconds": sample.cpu_s,
                "memory": sample.memory_bytes,
                "processes": sample.processes,
                "read_bytes": sample.read_bytes,
                "written_bytes": sample.written_bytes,
                "gpu_percents": sample.gpu_percents,
                "gpu_memory_bytes": sample.gpu_memory_bytes,
            }
            for sample in vitals.samples
        ],
    }


def rfc3339(time_us: int) -> str:
    return format_time(to_datetime(time_us))


def last_seen_us(tape: StoredTape) -> int:
    """Returns the time of an attempt's end, or of its last sign of life."""
    return tape.outcome.time_us if tape.outcome else now_us() if tape.state == RUNNING else tape.modified_us


def fatal_scheduler_end(tape: StoredTape) -> SchedulerEnd | None:
    """Returns how an attempt's launch or job ended, if that is what ended the attempt too."""
    start, outcome = tape.start, tape.outcome
    if start.launch:
        shares_its_end = not outcome or _shares_launchs_end(outcome.state, outcome.reason)
        return tape.scheduler_end if not tape.was_requeued and shares_its_end else None
    if not (start.placement and (end := tape.scheduler_end)):
        return None
    lead_s = scheduler_named(start.placement.scheduler).kill_lead_s
    return end if states.ended_with_its_job(outcome, tape.status, start.time_us, end.report, lead_s) else None


def _shares_launchs_end(state: str, reason: str | None) -> bool:
    return state == LOST or reason in (CUT_OFF, NOT_LAUNCHED, KILLED)


def ending(tape: StoredTape) -> str:
    """Says how an attempt ended, in a word or two. The scheduler's reason comes first, if it ended the attempt."""
    outcome, end = tape.outcome, None if tape.state in (RUNNING, SUCCEEDED) else fatal_scheduler_end(tape)
    verdict = end.report.verdict if end else None
    if outcome is None:
        return _ending(verdict) or (SUSPENDED if tape.is_suspended else "")
    return _ending(verdict, outcome.reason, outcome.signal, outcome.exit_code)


def _verdict_on(row: "TapeRow", rows: "Sequence[TapeRow]", ledger: "Ledger") -> str | None:
    """Returns how the launch of one of a task's attempts ended, if that is what ended the attempt too."""
    if not (row.launch and _shares_launchs_end(row.state, row.reason)):
        return None
    position = states.positions([(one.id, one.launch, None) for one in rows])[rows.index(row)]
    end = None if position.was_requeued else ledger.schedule.ends.get(row.launch.id)
    return end.report.verdict if end else None


@functools.lru_cache(maxsize=256)
def _ending(verdict: str | None, reason: str | None = None, signal: int | None = None, code: int | None = None) -> str:
    verdict = None if verdict in (COMPLETED, EXITED) or reason in (OUT_OF_TIME, STOPPED, HUNG) else verdict
    reason = None if verdict and reason in (CUT_OFF, KILLED, DIED) else reason
    status = signal_name(signal) if signal else "" if code is None else f"exit {code}"
    return ", ".join(filter(None, (verdict, reason, status)))
