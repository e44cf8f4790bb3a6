"""Decides whether a failed task runs again, and cuts the tasks that are due into launches. It does no I/O."""

import collections
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._batch.private.manifest import BatchOptions
from jobtape._format.launches import CANCELLED, NODE_FAILURE, OUT_OF_MEMORY, TIME_LIMIT, Resources
from jobtape._format.ranges import Ranges, count, gather
from jobtape._format.records import NOT_LAUNCHED
from jobtape._schedulers import runs_locally
from jobtape._schedulers.interface import Limit, Limits

_FREE_MOVES = 2
_NO_LIMITS = Limits()

_LAUNCH_S = 3600.0
_LAUNCH_MARGIN_S = 60.0
_TASK_MARGIN_S = 6.0  # A task that reaches its limit has a grace, and must be recorded to its end.
_NEARLY_ALL = 0.9
_LARGEST_TEAM = 32  # A launch that looks for work may read the share of each of its team.
_MOST_KINDS_OF_AVOIDANCE = 8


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
    failures: Sequence[Failure],
    first: RetryRequest,
    retries: int,
    hosts: Collection[str] | None,
    limits: Limits = _NO_LIMITS,
    outlives_nodes: bool = False,
) -> RetryRequest | None:
    """Returns what the next attempt asks for, or None to give up.

    `failures` are the task's in this round, and `hosts` are those that it could run on. What doubles stops at `limits`.
    In an allocation, which `outlives_nodes`, no scheduler requeues a dead node's tasks, so they move for free.
    """
    request, moves = first, _FREE_MOVES
    for failure in failures:
        if failure.host and not failure.is_a_limit:
            request = request._replace(avoid=request.avoid | {failure.host})
        if failure.was_requeued:  # The engine tried again by itself.
            continue
        if failure.cause == CANCELLED and failure.was_cut_off:
            return None
        lost_its_node = outlives_nodes and failure.cause == NODE_FAILURE
        if moves and (lost_its_node or _moves_for_free(failure, request, hosts, limits)):
            moves -= 1
        elif retries:
            retries, request = retries - 1, after_failure(failure, request, limits)
        else:
            return None
    return request


def _moves_for_free(failure: Failure, request: RetryRequest, hosts: Collection[str] | None, limits: Limits) -> bool:
    if failure.cause == TIME_LIMIT:
        had_all_there_is = limits.time_s and failure.elapsed_s >= _NEARLY_ALL * limits.time_s.amount
        return (failure.was_cut_off and not had_all_there_is) or failure.reason == NOT_LAUNCHED
    if failure.started:
        return False
    return bool(failure.host) and (hosts is None or not request.avoid.issuperset(hosts))


def after_failure(failure: Failure, request: RetryRequest, limits: Limits) -> RetryRequest:
    """Returns the request with the limit doubled, if the attempt ran out of one."""
    if not failure.is_a_limit:
        return request
    if failure.cause == TIME_LIMIT:
        limit_s = request.time_s or (failure.elapsed_s if failure.was_cut_off else 0)
        return request._replace(time_s=_within(2 * limit_s, limits.time_s) or None)
    doubled = 2 * (request.memory_bytes or failure.limit_bytes or 0)
    return request._replace(memory_bytes=int(_within(doubled, limits.memory_bytes)) or None)


def _within(amount: float, limit: Limit | None) -> float:
    return min(amount, limit.amount) if limit else amount


class SubmissionDraft(NamedTuple):
    """A planned submission. Each launch runs `slots` tasks at a time, and `at_once` launches run at a time."""

    launches: list[Ranges]
    slots: int
    at_once: int
    resources: Resources
    time_s: float | None
    was_shortened: bool = False
    slots_on: tuple[tuple[str, int], ...] = ()


def teams_for(shares: Sequence[Ranges], chunk: int | None) -> int:
    """Returns how many teams the launches form, or 0 if each runs its own share.

    With one task for each launch, or with `--chunk`, it is the scheduler that gives a free slot its next work.
    """
    if len(shares) == 1 or chunk or all(count(share) == 1 for share in shares):
        return 0
    return math.ceil(len(shares) / _LARGEST_TEAM)


def fair_share(due: Mapping[int, RetryRequest], queued: int, free: int, most: int) -> dict[int, RetryRequest]:
    """Returns the first few due tasks: the free slots' share of all that are left, with those `queued` in busy slots.

    Work moves only within a submission, so one free slot must not take all the work while the others are briefly busy.
    """
    return {task: due[task] for task in sorted(due)[: max(free, math.ceil((len(due) + queued) * free / most))]}


def drafts(
    due: Mapping[int, RetryRequest],
    options: BatchOptions,
    free: int,
    max_size: int,
    hosts: Collection[str] | None,
    excluded: Collection[str],
    limits: Limits = _NO_LIMITS,
) -> Iterator[SubmissionDraft]:
    """Yields as many submissions as `free` slots allow. Any task that is left out stays due."""
    groups = _by_request(due, can_avoid=hosts is None or len(hosts) > 1)
    for left, (request, tasks) in zip(range(len(groups), 0, -1), groups.items(), strict=True):
        if free <= 0:
            return
        share = max(1, min(len(tasks), free // left))
        resources = replace(
            options.resources, memory_bytes=request.memory_bytes, exclude=_to_exclude(request, options, hosts, excluded)
        )
        free -= share
        if runs_locally(options.engine):  # One worker, so that a slot which comes free takes whichever task is next.
            yield SubmissionDraft([gather(tasks)], share, 1, resources, request.time_s)
        else:
            yield from _arrays(sorted(tasks), options.chunk, share, max_size, resources, request.time_s, limits.time_s)


def usable_slots(slots: Mapping[str, int], options: BatchOptions, excluded: Collection[str]) -> dict[str, int]:
    """Returns the slots that a batch uses on each of an allocation's hosts. `-j` is spread evenly over them."""
    hosts = [host for host in slots if slots[host] and host not in options.resources.exclude]
    hosts = [host for host in hosts if host not in excluded] or hosts
    turns = sorted((turn, at) for at, host in enumerate(hosts) for turn in range(slots[host]))
    return collections.Counter(hosts[at] for _, at in turns[: options.at_once])


def drafts_on_hosts(
    due: Mapping[int, RetryRequest], options: BatchOptions, slots: Mapping[str, int], busy: Mapping[str, int]
) -> Iterator[SubmissionDraft]:
    """Yields submissions for an allocation's free slots, with one launch on each host that is to get tasks."""
    used = collections.Counter(busy)
    for request, tasks in _by_request(due, can_avoid=len(slots) > 1).items():
        hosts = [host for host in slots if host not in request.avoid] or list(slots)
        turns = sorted((turn, at) for at, host in enumerate(hosts) for turn in range(used[host], slots[host]))
        if chosen := collections.Counter(hosts[at] for _, at in turns[: len(tasks)]):
            used += chosen
            tasks.sort()
            edges = [len(tasks) * so_far // chosen.total() for so_far in (0, *itertools.accumulate(chosen.values()))]
            shares = [gather(tasks[first:end]) for first, end in itertools.pairwise(edges)]
            resources, most = replace(options.resources, memory_bytes=request.memory_bytes), max(chosen.values())
            yield SubmissionDraft(shares, most, len(shares), resources, request.time_s, slots_on=tuple(chosen.items()))


def _arrays(
    tasks: list[int],
    chunk: int | None,
    share: int,
    max_size: int,
    resources: Resources,
    time_s: float | None,
    limit: Limit | None,
) -> Iterator[SubmissionDraft]:
    chunk = min(len(tasks), chunk or default_chunk(len(tasks), share, time_s))
    wanted_s = time_s and launch_time_s(chunk, time_s)
    if time_s and limit:
        chunk = max(1, min(chunk, int((limit.amount - _LAUNCH_MARGIN_S) // (time_s + _TASK_MARGIN_S))))
    launches = [gather(tasks[at : at + chunk]) for at in range(0, len(tasks), chunk)]
    arrays = [launches[at : at + max_size] for at in range(0, len(launches), max_size)][:share]
    resources = replace(resources, time_s=time_s and _within(launch_time_s(chunk, time_s), limit))
    for left, array in zip(range(len(arrays), 0, -1), arrays, strict=True):
        in_all = sum(map(len, arrays[-left:]))
        at_once = max(1, min(len(array), share * len(array) // in_all, share - left + 1))
        share -= at_once
        yield SubmissionDraft(array, 1, at_once, resources, time_s, was_shortened=resources.time_s != wanted_s)


def launch_time_s(chunk: int, time_s: float) -> float:
    return chunk * (time_s + _TASK_MARGIN_S) + _LAUNCH_MARGIN_S


def default_chunk(tasks: int, at_once: int, time_s: float | None) -> int:
    chunk = math.ceil(tasks / at_once)
    return max(1, min(chunk, int(_LAUNCH_S // time_s)) if time_s else chunk)


def _by_request(due: Mapping[int, RetryRequest], can_avoid: bool) -> dict[RetryRequest, list[int]]:
    """Groups tasks by what they ask for. If they avoid too many different hosts, each avoids all of them."""
    groups = collections.defaultdict(list)
    for task, request in due.items():
        groups[request].append(task)
    if can_avoid and len(groups) <= _MOST_KINDS_OF_AVOIDANCE:
        return groups
    everywhere = frozenset().union(*(request.avoid for request in groups))
    joined: dict[RetryRequest, list[int]] = collections.defaultdict(list)
    for request, tasks in groups.items():
        joined[request._replace(avoid=everywhere)] += tasks
    return joined


def _to_exclude(
    request: RetryRequest, options: BatchOptions, hosts: Collection[str] | None, excluded: Collection[str]
) -> tuple[str, ...]:
    """Returns the hosts to exclude. The user's exclusions always hold, but ours give way if no host would be left."""
    for ours in ({*excluded, *request.avoid}, set(excluded)):
        if hosts is None or not ours.issuperset(hosts):
            return (*options.resources.exclude, *sorted(ours.difference(options.resources.exclude)))
    return options.resources.exclude
