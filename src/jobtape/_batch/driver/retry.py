"""Decides whether a task that failed runs again, and with what. This is policy alone, and does no I/O."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from jobtape._format.launches import CANCELLED, OUT_OF_MEMORY, TIME_LIMIT
from jobtape._format.records import NOT_LAUNCHED

_FREE_MOVES = 2


class Failure(NamedTuple):
    """One failed attempt. `limit_bytes` is the memory that it had, where that is known."""

    host: str
    cause: str
    summary: str = ""
    started: bool = True
    was_cut_off: bool = False
    was_requeued: bool = False
    limit_bytes: int | None = None
    elapsed_s: float = 0
    reason: str | None = None

    @property
    def is_a_limit(self) -> bool:
        """Whether it ran out of memory or time. That is no fault of the host, so the task may go back there."""
        return self.cause in (OUT_OF_MEMORY, TIME_LIMIT)


class RetryRequest(NamedTuple):
    """What a task's next attempt asks for."""

    memory_bytes: int | None
    time_s: float | None
    avoid: frozenset[str] = frozenset()


def next_request(
    failures: Sequence[Failure], first: RetryRequest, retries: int, hosts: Collection[str] | None
) -> RetryRequest | None:
    """Returns what the next attempt asks for, or None to give up.

    `failures` are the task's in this round, and `hosts` are those that it could run on.
    """
    request, moves = first, _FREE_MOVES
    for failure in failures:
        if failure.host and not failure.is_a_limit:
            request = request._replace(avoid=request.avoid | {failure.host})
        if failure.was_requeued:  # The engine tried again by itself.
            continue
        if failure.cause == CANCELLED and failure.was_cut_off:
            return None
        if moves and _moves_for_free(failure, request, hosts):
            moves -= 1
        elif retries:
            retries, request = retries - 1, _after(failure, request)
        else:
            return None
    return request


def _moves_for_free(failure: Failure, request: RetryRequest, hosts: Collection[str] | None) -> bool:
    if failure.cause == TIME_LIMIT:
        return failure.was_cut_off or failure.reason == NOT_LAUNCHED
    if failure.started:
        return False
    return bool(failure.host) and (hosts is None or not request.avoid.issuperset(hosts))


def _after(failure: Failure, request: RetryRequest) -> RetryRequest:
    if not failure.is_a_limit:
        return request
    if failure.cause == TIME_LIMIT:
        limit_s = request.time_s or (failure.elapsed_s if failure.was_cut_off else 0)
        return request._replace(time_s=2 * limit_s or None)
    return request._replace(memory_bytes=2 * (request.memory_bytes or failure.limit_bytes or 0) or None)
