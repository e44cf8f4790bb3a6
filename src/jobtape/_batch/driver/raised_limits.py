"""Raises, for `redo`, the limit that a task died of."""

import collections
import contextlib
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from jobtape._base.errors import Refused
from jobtape._base.units import count_of
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.driver.policy import RetryRequest, after_failure
from jobtape._batch.private.manifest import BatchOptions
from jobtape._format.launches import OUT_OF_MEMORY
from jobtape._format.records import CANCELLED, SUCCEEDED
from jobtape._jobs.usage import Request, as_options, given_to, round_size_up, round_time_up
from jobtape._schedulers.interface import Limits, Unanswered

_NEARLY_ALL = 0.9


def tasks_by_options(
    batch: OpenBatch, tasks: Iterable[int], change: Callable[[BatchOptions], BatchOptions]
) -> dict[BatchOptions, list[int]]:
    """Groups tasks by the options that they are to run with. What `change` sets wins over a raised limit."""
    groups = collections.defaultdict(list)
    raised = collections.Counter[tuple[str, str]]()
    for task in tasks:
        before = batch.options(batch.schedule.round_of(task))
        after = _after_last_attempt(batch, task, before)
        groups[options := change(after)].append(task)
        now, otherwise = options.resources, change(before).resources
        if now.memory_bytes != otherwise.memory_bytes:
            raised["memory", as_options(Request(mem_bytes=now.memory_bytes))] += 1
        if now.time_s != otherwise.time_s:
            raised["time", as_options(Request(time_s=now.time_s))] += 1
    for (name, option), count in raised.items():
        batch.notify(f"{count_of(count, 'task')} ran out of {name}, and will have {option}")
    return groups


def _after_last_attempt(batch: OpenBatch, task: int, options: BatchOptions) -> BatchOptions:
    """Returns the options with a task's last limits, which retries may have raised. One that it met is doubled."""
    from jobtape._batch.driver.failures import finished_attempt_of

    attempts, asked = batch.attempt_index.of(task), options.resources
    if not attempts or (len(attempts) == 1 and attempts[0].state in (SUCCEEDED, CANCELLED)):
        return options
    tape = batch.attempt_index.tape(attempts[-1])
    submission = tape.start.launch and batch.schedule.submissions.get(tape.start.launch.submission)
    if not submission or submission.round != batch.schedule.round_of(task):
        return options  # Its present options have not been tried.
    had = RetryRequest(submission.resources.memory_bytes, given_to(tape).time_s or asked.time_s)
    failure = finished_attempt_of(tape, batch.rulebook).failure
    # A program's own time-out, or the end of a launch that others used up, is not cured by more time.
    if (
        failure
        and failure.is_a_limit
        and (failure.cause == OUT_OF_MEMORY or failure.elapsed_s >= _NEARLY_ALL * (had.time_s or 0))
    ):
        limits = Limits()
        with contextlib.suppress(Unanswered, Refused):
            limits = batch.limits(submission.round)
        # Tasks that had no limit of their own ran into different ones, and each different request is a round.
        size = failure.limit_bytes and round_size_up(failure.limit_bytes)
        failure = failure._replace(limit_bytes=size, elapsed_s=round_time_up(failure.elapsed_s))
        had = after_failure(failure, had, limits)
    return replace(options, resources=replace(asked, memory_bytes=had.memory_bytes, time_s=had.time_s))
