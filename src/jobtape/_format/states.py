"""From records to states: of an attempt, of a task, and of a job. Nothing here does I/O.

Every command, the viewer, the Python API and a batch's driver get their states from `job_status` or its two parts,
whoever submitted the job. Their only task is to gather the facts.

- An attempt has succeeded only if its own record says so. With no record of an end, it is running or lost.
- A scheduler's verdict does not make a lost attempt a failed one, since `lost` also warns that output may be missing.
- A task has the state of its newest attempt, unless one still runs, or its batch owes it another.
- A success under a command that has since been replaced is none. If no later attempt is to be had, the task is lost.
- A job has the first state in `_PRECEDENCE` that any task has. It runs for as long as more may come of it.
"""

import collections
import itertools
from collections.abc import Container, Iterable, Sequence
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2, Signals
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from jobtape._base.units import SECOND_US
from jobtape._format import launches
from jobtape._format.launches import Report
from jobtape._format.records import (
    CANCELLED,
    CUT_OFF,
    FAILED,
    KILLED,
    LOST,
    PENDING,
    RUNNING,
    STATES,
    SUCCEEDED,
    Heartbeat,
    Outcome,
    PlaceInBatch,
    Placement,
)

if TYPE_CHECKING:
    from jobtape._format.schedule import Schedule

LOST_AFTER_SILENCE_US = 300 * SECOND_US
"""An attempt that has sent no heartbeat for this long is taken for lost."""
LISTING_LAG_US = 90 * SECOND_US
"""A shared file system may hide what another host has written for this long."""

_CANCEL_TAKES_US = 60 * SECOND_US
_CLOCK_MAY_LAG_US = 300 * SECOND_US
_PRECEDENCE = (RUNNING, PENDING, FAILED, LOST, CANCELLED, SUCCEEDED)
_STATE_OF_VERDICT = {
    launches.COMPLETED: SUCCEEDED,
    launches.CANCELLED: CANCELLED,
    launches.NODE_FAILURE: LOST,
    None: LOST,
}
_SIGNAL_BASES = (128, 256)  # Shells add the one to a signal's number, and PBS the other.
_FROM_OUTSIDE = (SIGKILL, SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2)


class SchedulerEnd(NamedTuple):
    """What a scheduler said when the launch or the job that an attempt ran in had ended."""

    time_us: int
    report: Report


class AttemptFacts(msgspec.Struct, frozen=True, gc=False):
    """What is known of an attempt. If it has an `ended_as`, the fields after `was_cancelled` do not matter."""

    launch: PlaceInBatch | None
    ended_as: str | None = None
    """The state in its own record of its end."""
    reason: str | None = None
    was_cancelled: bool = False
    """Whether a cancel through its scheduler is what ended it."""
    is_alive: bool | None = None
    """None unless its processes can be seen, or its tape can never change again."""
    was_requeued: bool = False
    is_suspended: bool = False
    scheduler_end: SchedulerEnd | None = None
    now_us: int = 0
    silent_us: int = 0
    """How long ago it last wrote to the store."""


class BatchFacts(NamedTuple):
    """What a batch's ledger says. `given_up` has the failed tasks that its driver will not try again."""

    schedule: "Schedule"
    has_driver: bool
    is_finished: bool
    given_up: Container[int]


class TaskFacts(msgspec.Struct, frozen=True, gc=False):
    """A task's attempts, oldest first. A batch's task also has a `place` in the batch.

    Any other task `is_queued` if its scheduler has yet to run it, or has requeued it.
    """

    attempts: Sequence[AttemptFacts]
    batch: BatchFacts | None = None
    place: int = -1
    is_queued: bool = False


class JobStatus(NamedTuple):
    """A job `is_settled` if no more will come of it. It `lacks_driver` if it has work left and nobody to retry it.

    It `is_confirmed` unless its tapes may not show all of it, and no scheduler can say.
    """

    state: str
    counts: dict[str, int]
    is_settled: bool
    lacks_driver: bool
    is_confirmed: bool


class AttemptOrder(NamedTuple):
    """An attempt's number in its task, and whether its scheduler went on to run the same job again."""

    number: int = 1
    was_requeued: bool = False


def job_status(
    tasks: Iterable[TaskFacts],
    batch: BatchFacts | None,
    counted: Iterable[tuple[TaskFacts, int]] = (),
    is_open: bool = False,
    is_in_doubt: bool = False,
) -> JobStatus:
    """Returns the state of a whole job.

    `counted` has more tasks: one of each set that is alike, and how many there are. A job `is_open` if it is the whole
    of a scheduler's job, and that has not ended.
    """
    tally, is_settled = collections.Counter(dict.fromkeys(STATES, 0)), not is_open
    for task, count in itertools.chain(zip(tasks, itertools.repeat(1)), counted):
        tally[state := task_state(task)] += count
        is_settled = is_settled and task_is_settled(task, state)
    counts = dict(+tally)
    state = next((state for state in _PRECEDENCE if state in counts), next(iter(counts), SUCCEEDED))
    if (state == PENDING and len(counts) > 1) or (state != PENDING and not is_settled):
        state = RUNNING
    is_abandoned = batch is not None and not batch.is_finished and not batch.has_driver
    lacks_driver = is_abandoned and not counts.keys() <= {SUCCEEDED, CANCELLED}
    return JobStatus(state, counts, is_settled, lacks_driver, not is_in_doubt)


def task_state(task: TaskFacts) -> str:
    state = LOST  # That is all that can be said of a task whose tapes are missing.
    for attempt in task.attempts:
        if (state := attempt_state(attempt)) == RUNNING:
            return RUNNING
    if task.is_queued:
        return PENDING
    if task.batch and is_owed_attempt(task):
        if task.batch.schedule.halt_of(task.place):
            return CANCELLED
        if not task.batch.is_finished:
            return PENDING
        if has_vanished(task):
            return LOST
    if state == SUCCEEDED and task.batch and task.batch.schedule.is_outdated(task.place, task.attempts[-1].launch):
        return LOST
    return state


def has_vanished(task: TaskFacts) -> bool:
    """Tells whether a finished batch has no tape from a task's last round, though nothing halted it."""
    if not (task.batch and task.batch.is_finished) or task.batch.schedule.halt_of(task.place):
        return False
    if not task.attempts:
        return True
    schedule, launch = task.batch.schedule, task.attempts[-1].launch
    submission = schedule.submissions.get(launch.submission) if launch else None
    return submission is not None and submission.round < schedule.round_of(task.place)


def task_is_settled(task: TaskFacts, state: str) -> bool:
    """Tells whether no more will come of a task. A failure is not settled until its driver has judged it."""
    if state in (RUNNING, PENDING):
        return False
    if state in (SUCCEEDED, CANCELLED) or task.batch is None:
        return True
    return not task.batch.has_driver or task.place in task.batch.given_up


def is_owed_attempt(task: TaskFacts) -> bool:
    """Tells whether a batch's task waits for a launch, or for an attempt that its launch has yet to make."""
    if task.batch is None:
        return False
    if not task.attempts:
        return True
    schedule, newest = task.batch.schedule, task.attempts[-1]
    if schedule.was_removed(task.place):
        return False
    if (launch := schedule.launch_of(task.place, newest.launch)) is None:
        return True
    end = schedule.end_of(task.place, newest.launch)
    if end and task.place in task.batch.given_up:
        return False
    if newest.launch and newest.launch.id != launch:
        return True
    # It may have gone down with its launch. The scheduler may yet requeue that, and a cancel is not its failure.
    was_interrupted = newest.ended_as is None or newest.reason == CUT_OFF
    if end is None:
        return was_interrupted
    return (was_interrupted or newest.reason == KILLED) and end.report.verdict == launches.CANCELLED


def attempt_state(attempt: AttemptFacts) -> str:
    if attempt.ended_as:
        return CANCELLED if attempt.was_cancelled else attempt.ended_as
    is_stale = attempt.is_alive is None and not attempt.is_suspended and attempt.silent_us >= LOST_AFTER_SILENCE_US
    return LOST if is_stale or is_over(attempt) else RUNNING


def unrecorded_state(report: Report) -> str:
    """Returns the state of a run that left no tape, and of which there is only its scheduler's report."""
    return _STATE_OF_VERDICT.get(report.verdict, FAILED)


def fatal_signal(exit_code: int | None, signal: int | None) -> Signals | None:
    """Returns the signal that killed a process, or that killed a command whose status a shell passed on."""
    numbers = [signal] if exit_code is None else [-exit_code]
    numbers += [exit_code - base for base in _SIGNAL_BASES if exit_code]
    if exit_code and exit_code % 256 == 0:  # A raw wait status, as squeue shows.
        numbers.append(exit_code // 256 - _SIGNAL_BASES[0])
    return next((one for one in Signals if one in numbers and one < 32), None)


def was_killed(exit_code: int | None, signal: int | None) -> bool:
    return fatal_signal(exit_code, signal) in _FROM_OUTSIDE


def ended_with_its_job(
    outcome: Outcome | None, status: Heartbeat, start_us: int, report: Report, kill_lead_s: float
) -> bool:
    """Tells whether a step ended with its scheduler's job. The verdict does not explain one that failed by itself."""
    vitals, end_us = status.vitals, report.end_us or 0
    if outcome and outcome.reason == launches.UNRECORDED:
        return True
    if outcome is None or outcome.state == LOST:
        was_alive_lately = (status.time_us or start_us) > end_us - LOST_AFTER_SILENCE_US
        return was_alive_lately or report.verdict == launches.NODE_FAILURE
    signal = fatal_signal(outcome.exit_code, outcome.signal)
    if not (signal in _FROM_OUTSIDE or vitals.signals):
        return False
    if report.verdict == launches.OUT_OF_MEMORY and (vitals.oom_kills or signal is SIGKILL):
        return True  # The script may have gone on for long after.
    return outcome.time_us >= end_us - kill_lead_s * SECOND_US


def was_cancelled(
    outcome: Outcome, signals: Container[int], end: SchedulerEnd | None, cancel_signal: int | None
) -> bool:
    """Tells whether a cancel is why an attempt failed: it got a signal, and its job was cancelled at about that time.

    `cancel_signal` is one that its scheduler sends for no other reason.
    """
    if cancel_signal is not None and cancel_signal in signals:
        return True
    if end is None or end.report.verdict != launches.CANCELLED:
        return False
    early_us, cancels = end.time_us - _CANCEL_TAKES_US - outcome.time_us, (SIGINT, SIGTERM, SIGKILL)
    if any(number in signals for number in cancels):  # It came from outside, so a slow clock is the likelier cause.
        return early_us <= _CLOCK_MAY_LAG_US
    return outcome.signal in cancels and early_us <= 0


def is_over(attempt: AttemptFacts) -> bool:
    """Tells whether an attempt is known to have ended. Silence does not prove that: its host may be cut off."""
    if attempt.ended_as or attempt.is_alive is not None:
        return bool(attempt.ended_as) or not attempt.is_alive
    if attempt.was_requeued or (end := attempt.scheduler_end) is None:
        return attempt.was_requeued
    # A launch that ended by itself may have written an end record that we cannot see yet.
    return end.report.was_killed or attempt.now_us > end.time_us + LISTING_LAG_US


def positions(attempts: Sequence[tuple[str, PlaceInBatch | None, Placement | None]]) -> list[AttemptOrder]:
    """Numbers a task's attempts, each given by its order, launch and placement, and answers for each in turn.

    A driver's count and a scheduler's count of restarts come before the time, since two nodes' clocks may differ.
    """
    if len(attempts) == 1:
        return [AttemptOrder()]
    groups: dict[object, int] = {}
    ranks: dict[str, tuple[int, int, int, str]] = {}
    for attempt_id, launch, placement in sorted(attempts, key=lambda attempt: attempt[0]):
        job = "batch" if launch else (placement.scheduler, placement.job_id) if placement else attempt_id
        submission, run = (launch.submission, launch.run) if launch else (0, placement.restarts if placement else 0)
        ranks[attempt_id] = groups.setdefault(job, len(groups)), submission, run, attempt_id
    in_order = sorted(ranks.values())
    last_runs = {rank[:2]: rank[2] for rank in in_order}
    found = {rank[3]: AttemptOrder(at, 0 <= rank[2] < last_runs[rank[:2]]) for at, rank in enumerate(in_order, 1)}
    return [found[attempt[0]] for attempt in attempts]
