"""Describes jobs, tasks and attempts, in the same words for the command line and for HTTP."""

import msgspec

from jobtape._base.units import format_time, now_us, to_datetime
from jobtape._format import states
from jobtape._format.launches import COMPLETED, EXITED, SUSPENDED
from jobtape._format.records import (
    CUT_OFF,
    DIED,
    KILLED,
    LOST,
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
    tasks = [task_json(task) | {"attempts": list(map(attempt_json, task.attempts))} for task in job.tasks]
    return job_json(job) | {"marks": list(map(mark_json, marks)), "tasks": tasks}


def mark_json(mark: Mark) -> dict[str, object]:
    return {"name": mark.name, "time": rfc3339(mark.time_us)}


def task_json(task: StoredTask) -> dict[str, object]:
    host = task.newest and task.newest.start.host
    return {"task": task.name, "state": task.state, "values": task.values, "reason": task.reason, "host": host}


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
        "user": start.user,
        "placement": start.placement and msgspec.structs.asdict(start.placement),
        "environment": start.environment,
        "signals": [{"signal": one.signal, "time": rfc3339(one.time_us)} for one in vitals.signals],
        "cpu_seconds": vitals.cpu_s,
        "peak_memory": vitals.peak_memory_bytes,
        "memory_limit": vitals.memory_limit_bytes,
        "oom_kills": vitals.oom_kills,
        "inputs": vitals.inputs,
        "samples": [
            {
                "time": rfc3339(sample.time_us),
                "cpu_seconds": sample.cpu_s,
                "memory": sample.memory_bytes,
                "processes": sample.processes,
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
        shares_its_end = not outcome or outcome.state == LOST or outcome.reason in (CUT_OFF, NOT_LAUNCHED, KILLED)
        return tape.scheduler_end if not tape.was_requeued and shares_its_end else None
    if not (start.placement and (end := tape.scheduler_end)):
        return None
    lead_s = scheduler_named(start.placement.scheduler).kill_lead_s
    return end if states.ended_with_its_job(outcome, tape.status, start.time_us, end.report, lead_s) else None


def ending(tape: StoredTape) -> str:
    """Says how an attempt ended, in a word or two. The scheduler's reason comes first, if it ended the attempt."""
    outcome, verdict = tape.outcome, _imposed_verdict(tape)
    if outcome is None:
        return verdict or (SUSPENDED if tape.is_suspended else "")
    reason = None if verdict and outcome.reason in (CUT_OFF, KILLED, DIED) else outcome.reason
    code = "" if outcome.exit_code is None else f"exit {outcome.exit_code}"
    return ", ".join(filter(None, (verdict, reason, signal_name(outcome.signal) if outcome.signal else code)))


def _imposed_verdict(tape: StoredTape) -> str | None:
    if tape.state in (RUNNING, SUCCEEDED) or (tape.outcome and tape.outcome.reason in (OUT_OF_TIME, STOPPED)):
        return None
    end = fatal_scheduler_end(tape)
    return end.report.verdict if end and end.report.verdict not in (COMPLETED, EXITED) else None
