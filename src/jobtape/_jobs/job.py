"""A job as a reader sees it: its tasks, their attempts, and the states that follow from them."""

import collections
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtape._format import keys
from jobtape._format.records import CANCELLED, CUT_OFF, FAILED, LOST, PENDING, RUNNING, STATES, SUCCEEDED, Start
from jobtape._store.tape import StoredTape

if TYPE_CHECKING:
    from jobtape._format.batches import Batch
    from jobtape._jobs.ledger import Ledger

_PRECEDENCE = (RUNNING, PENDING, FAILED, LOST, CANCELLED, SUCCEEDED)


class StoredTask(NamedTuple):
    """A batch's task has its `ledger` and its `place` there, and may have no attempt yet."""

    name: str
    attempts: list[StoredTape]
    ledger: "Ledger | None" = None
    place: int = -1

    @property
    def newest(self) -> StoredTape | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def state(self) -> str:
        """An attempt that still runs counts, even if a later one of the same name has ended."""
        if any(tape.state == RUNNING for tape in self.attempts):
            return RUNNING
        if self.ledger and self._is_due(self.ledger):
            if self.ledger.schedule.halt_of(self.place):
                return CANCELLED
            if not self.ledger.is_finished:
                return PENDING
        return self.newest.state if self.newest else LOST

    @property
    def has_vanished(self) -> bool:
        """Whether its batch has finished, and yet it has no tape, as when a pack is damaged."""
        return not self.attempts and self.state == LOST

    @property
    def is_settled(self) -> bool:
        """Whether nothing more will come of it. A failure is not settled until its driver has judged it."""
        if (state := self.state) in (RUNNING, PENDING):
            return False
        if state in (SUCCEEDED, CANCELLED) or self.ledger is None:
            return True
        return not self.ledger.claim.is_alive or self.place in self.ledger.given_up

    @property
    def values(self) -> dict[str, str]:
        if self.newest:
            return self.newest.start.values
        return self.ledger.values_of(self.place) if self.ledger else {}

    @property
    def reason(self) -> str | None:
        """Why it is pending, or why it has no attempt."""
        if self.has_vanished:
            return "its tapes are missing from the store"
        if self.ledger is None or not self._is_due(self.ledger):
            return None
        if halt := self.ledger.schedule.halt_of(self.place):
            return halt.message
        launch = self.ledger.schedule.launch_of(self.place)
        return self.ledger.waiting.get(launch) if launch else None

    def _is_due(self, ledger: "Ledger") -> bool:
        """Whether it is owed an attempt: its launch has made none, or may yet be requeued to make another."""
        launch, newest = ledger.schedule.launch_of(self.place), self.newest
        if newest and ledger.schedule.was_removed(self.place):
            return False
        if launch is None or newest is None or (newest.start.launch and newest.start.launch.id != launch):
            return True
        was_interrupted = newest.outcome.reason == CUT_OFF if newest.outcome else True
        end = ledger.schedule.ends.get(launch)
        return was_interrupted and (end is None or end.report.verdict == CANCELLED)


class Unread(NamedTuple):
    """A batch's tasks that are known to have succeeded, and were counted without reading their tapes."""

    places: frozenset[int]
    began_us: int
    ended_us: int


class StoredJob(NamedTuple):
    """One that was skimmed has `unread` tasks, which are in its `counts` and not in its `tasks`."""

    key: str
    name: str
    tasks: list[StoredTask]
    ledger: "Ledger | None" = None
    unread: Unread | None = None

    @property
    def tapes(self) -> list[StoredTape]:
        return [tape for task in self.tasks for tape in task.attempts]

    @property
    def newest(self) -> list[StoredTape]:
        """Each task's newest attempt, if it has had one."""
        return [task.attempts[-1] for task in self.tasks if task.attempts]

    @property
    def origin(self) -> "Start | Batch":
        """Who began it, and when."""
        if self.ledger and self.ledger.batch:
            return self.ledger.batch
        return min((tape.start for tape in self.tapes), key=lambda start: start.id)

    @property
    def counts(self) -> dict[str, int]:
        counts = collections.Counter(dict.fromkeys(STATES, 0))
        counts.update(task.state for task in self.tasks)
        counts[SUCCEEDED] += len(self.unread.places) if self.unread else 0
        return dict(+counts)

    @property
    def state(self) -> str:
        counts = self.counts
        state = next((state for state in _PRECEDENCE if state in counts), next(iter(counts), SUCCEEDED))
        if state == PENDING and len(counts) > 1:
            return RUNNING
        return RUNNING if state in (FAILED, LOST) and not self.is_settled else state

    @property
    def is_settled(self) -> bool:
        return all(task.is_settled for task in self.tasks)

    @property
    def lacks_driver(self) -> bool:
        """Whether it is a batch with work left, and nobody to see to retries."""
        ledger = self.ledger
        if ledger is None or ledger.is_finished or ledger.claim.is_alive:
            return False
        return any(task.state not in (SUCCEEDED, CANCELLED) for task in self.tasks)


def assemble(
    job_key: str, tapes: list[StoredTape], ledger: "Ledger | None", is_whole: bool, unread: Unread | None = None
) -> StoredJob:
    """Groups tapes into tasks, and numbers each task's attempts. A whole batch also has its tasks that have none."""
    by_task = collections.defaultdict(list)
    for tape in tapes:
        by_task[keys.task_key_in(tape.prefix)].append(tape)
    tasks = [_task_of(task_key, attempts, ledger) for task_key, attempts in by_task.items()]
    if ledger and is_whole:
        tried = {tape.start.launch.task for tape in tapes if tape.start.launch} | (unread.places if unread else set())
        untried = (place for place in range(ledger.schedule.size) if place not in tried)
        kept = (place for place in untried if not ledger.schedule.was_removed(place))
        tasks += [StoredTask(ledger.name_of(place), [], ledger, place) for place in kept]
    tasks.sort(key=lambda task: (0, task.place) if task.ledger else (1, natural_order(task.name)))
    name = _true_name(job_key, (tape.start.job for tape in tapes))
    if name == job_key and ledger and ledger.batch:
        name = ledger.batch.job
    return StoredJob(job_key, name, tasks, ledger, unread)


def _task_of(task_key: str, attempts: list[StoredTape], ledger: "Ledger | None") -> StoredTask:
    _number(attempts)
    name, launch = _true_name(task_key, (tape.start.task for tape in attempts)), attempts[-1].start.launch
    if ledger is None or launch is None:
        return StoredTask(name, attempts)
    for tape in attempts:
        tape.engine_records = ledger
    return StoredTask(name, attempts, ledger, launch.task)


def _number(attempts: list[StoredTape]) -> None:
    """A driver's count and a scheduler's restart count beat time, since two nodes' clocks may differ."""
    if len(attempts) == 1:
        return
    attempts.sort(key=lambda tape: tape.start.id)
    first_seen: dict[object, int] = {}

    def order(tape: StoredTape) -> tuple[int, int, int]:
        placement, launch = tape.start.placement, tape.start.launch
        allocation = "batch" if launch else (placement.scheduler, placement.job_id) if placement else tape.start.id
        group = first_seen.setdefault(allocation, len(first_seen))
        return (group, launch.submission, launch.run) if launch else (group, 0, placement.restarts if placement else 0)

    attempts.sort(key=order)
    last_runs = {order(tape)[:2]: order(tape)[2] for tape in attempts}
    for number, tape in enumerate(attempts, 1):
        tape.number, tape.was_requeued = number, 0 <= order(tape)[2] < last_runs[order(tape)[:2]]


def _true_name(key: str, names: Iterable[str]) -> str:
    """A tape whose start record is damaged knows only the key."""
    return next((name for name in names if name != key), key)


def natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
