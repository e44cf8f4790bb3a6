"""A job as a reader sees it: its tasks and their attempts. They gather the facts, and `states` draws conclusions."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobtape._format import keys, states
from jobtape._format.launches import QUEUED, SUSPENDED, Element, Verdict
from jobtape._format.records import RUNNING, SUCCEEDED, Start
from jobtape._format.states import JobStatus, TaskFacts
from jobtape._jobs.verdict_pages import Verdicts, element_of
from jobtape._schedulers.placement import launcher_rank
from jobtape._store.tape import StoredTape

if TYPE_CHECKING:
    from jobtape._format.batches import Batch
    from jobtape._jobs.ledger import Ledger
    from jobtape._jobs.task_counts import CountedTasks


class StoredTask(NamedTuple):
    """A task and its attempts. A batch's task has a `ledger` and a `place` in it, and may have no attempt yet.

    Any other task is `queued` if its scheduler has yet to run it, or has requeued it.
    """

    name: str
    attempts: list[StoredTape]
    ledger: "Ledger | None" = None
    place: int = -1
    queued: Verdict | None = None

    @property
    def newest(self) -> StoredTape | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def facts(self) -> TaskFacts:
        batch = self.ledger.facts if self.ledger else None
        return TaskFacts([tape.facts for tape in self.attempts], batch, self.place, self.queued is not None)

    @property
    def state(self) -> str:
        return states.task_state(self.facts)

    @property
    def has_vanished(self) -> bool:
        """Whether its batch has finished and yet it has no tape from its last round, as when a pack is lost."""
        if self.ledger is None or (self.attempts and self.ledger.schedule.round_of(self.place) <= 1):
            return False  # This spares reading its tapes.
        return states.has_vanished(self.facts)

    @property
    def is_dropped(self) -> bool:
        """Whether its batch's `map` was run again without it."""
        return self.ledger is not None and self.ledger.schedule.is_dropped(self.place)

    @property
    def is_outdated(self) -> bool:
        """Whether its newest attempt came before a `map` that wanted it again."""
        return bool(
            self.ledger and self.newest and self.ledger.schedule.is_outdated(self.place, self.newest.start.launch)
        )

    def is_of(self, element: Element) -> bool:
        """Tells whether it ran, or waits to run, in one element of a scheduler's array, or with no index in any."""
        own = (self.queued and self.queued.element, *(element_of(tape.start) for tape in self.attempts))
        return any(one and one[:2] == element[:2] and element[2] in (None, one[2]) for one in own)

    @property
    def is_settled(self) -> bool:
        facts = self.facts
        return states.task_is_settled(facts, states.task_state(facts))

    @property
    def values(self) -> dict[str, str]:
        if self.newest and (start := self.newest.start):
            return self.ledger.latest_values(start.launch, start.values) if self.ledger else start.values
        return self.ledger.values_of(self.place) if self.ledger else {}

    @property
    def reason(self) -> str | None:
        """The reason why it is pending or stands still, or why it has no attempt."""
        if self.newest and self.newest.state == RUNNING:
            return SUSPENDED if self.newest.is_suspended else None
        if report := self.queued.report if self.queued else None:
            return (report.reason or "queued") if report.phase == QUEUED else "it has started, and recorded nothing yet"
        return self.ledger.reason_for(self.facts) if self.ledger else None


class StoredJob(NamedTuple):
    """A job and its tasks. If it was skimmed, its `counted` tasks are in its `status` and not in its `tasks`.

    If it is the whole of a scheduler's job, `open_reason` says why that has not ended, and `doubt` says why the
    scheduler cannot confirm the state that the tapes give. A tape can bring a doubt of its own.

    A batch's `dropped` tasks are no part of its `tasks`, its `tapes` or its state, but the store still has them.
    """

    key: str
    name: str
    tasks: list[StoredTask]
    ledger: "Ledger | None" = None
    counted: "CountedTasks | None" = None
    open_reason: str | None = None
    doubt: str | None = None
    is_closed: bool = False  # Its scheduler's job has ended, so no other task will come.
    verdicts: Verdicts | None = None
    dropped: Sequence[StoredTask] = ()

    @property
    def tapes(self) -> list[StoredTape]:
        return [tape for task in self.tasks for tape in task.attempts]

    @property
    def all_tapes(self) -> list[StoredTape]:
        """Its tapes, and those of its dropped tasks."""
        return [tape for task in (*self.tasks, *self.dropped) for tape in task.attempts]

    @property
    def newest(self) -> list[StoredTape]:
        """The newest attempt of each task that has had one."""
        return [task.attempts[-1] for task in self.tasks if task.attempts]

    @property
    def has_only_successes(self) -> bool:
        """Whether every attempt that has ended succeeded."""
        counted = (state for _, state in self.counted.attempts) if self.counted else ()
        return {*counted, *(tape.state for tape in self.tapes)} <= {SUCCEEDED, RUNNING}

    @property
    def scheduler_note(self) -> str | None:
        """A sentence for the user, if the scheduler's word changes the job's state or is missing from it."""
        if self.open_reason:
            return f"{self.name} has not ended: {self.open_reason}"
        return self.doubt and f"the state of {self.name} is not confirmed: {self.doubt}"

    @property
    def origin(self) -> "Start | Batch":
        """The record that says who began the job, and when."""
        if self.ledger and self.ledger.batch:
            return self.ledger.batch
        return min((tape.start for tape in self.tapes), key=lambda start: (start.time_us, not start.command))

    @property
    def status(self) -> JobStatus:
        counted = self.counted.facts if self.counted else ()
        batch = self.ledger.facts if self.ledger else None
        tasks = (task.facts for task in self.tasks)
        return states.job_status(tasks, batch, counted, self.open_reason is not None, self.doubt is not None)

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def is_settled(self) -> bool:
        """Whether no more will come of it. Unlike `status`, this stops at the first task that is not."""
        if self.counted:
            return self.status.is_settled
        return self.open_reason is None and all(task.is_settled for task in self.tasks)


def assemble(
    job_key: str,
    tapes: list[StoredTape],
    ledger: "Ledger | None",
    verdicts: Verdicts | None,
    is_whole: bool,
    counted: "CountedTasks | None" = None,
) -> StoredJob:
    """Groups tapes into tasks, and numbers each task's attempts. A whole batch also gets the tasks that have none."""
    by_task = collections.defaultdict(list)
    for tape in tapes:
        by_task[keys.task_key_in(tape.prefix)].append(tape)
    tasks = [
        _task_of(task_key, suffix, attempts, ledger, verdicts)
        for task_key, alike in by_task.items()
        for suffix, attempts in _by_element_and_rank(alike).items()
    ]
    if ledger and is_whole and not counted:
        tried = {tape.start.launch.task for tape in tapes if tape.start.launch}
        untried = (place for place in range(ledger.schedule.size) if place not in tried)
        kept = (place for place in untried if not ledger.schedule.was_removed(place))
        tasks += [StoredTask(ledger.name_of(place), [], ledger, place) for place in kept]
    tasks.sort(key=lambda task: (0, task.place) if task.ledger else (1, natural_order(task.name)))
    dropped = []
    if ledger and is_whole and ledger.schedule.edition > 1:
        dropped = [task for task in tasks if task.attempts and task.is_dropped]
        tasks = [task for task in tasks if not task.is_dropped]
    name = _true_name(job_key, (tape.start.job for tape in tapes))
    if name == job_key and ledger and ledger.batch:
        name = ledger.batch.job
    doubt = _doubt_in(tapes) if is_whole and not ledger else None
    return StoredJob(job_key, name, tasks, ledger, counted, doubt=doubt, verdicts=verdicts, dropped=dropped)


def _doubt_in(tapes: list[StoredTape]) -> str | None:
    """Says why the tapes may not show all of their job. An overall tape does show it."""
    if any(tape.start.is_overall for tape in tapes):
        return None
    return next((tape.start.doubt for tape in tapes if tape.start.doubt), None)


def _by_element_and_rank(tapes: list[StoredTape]) -> dict[str, list[StoredTape]]:
    """Parts the tapes of one name if several elements or ranks of one job used it, since those are no retries."""
    if len(tapes) == 1 or tapes[0].start.launch:
        return {"": tapes}
    places = [_place_of(tape.start) for tape in tapes]
    pairs = {(job, "a", index) for job, index, _ in places} | {(job, "r", rank) for job, _, rank in places}
    counts = collections.Counter((job, letter) for job, letter, number in pairs if number is not None)
    shared = {letter for (_, letter), count in counts.items() if count > 1}
    found = collections.defaultdict(list)
    for tape, (_, index, rank) in zip(tapes, places, strict=True):
        numbers = (("a", index), ("r", rank))
        found["".join(f".{letter}{n}" for letter, n in numbers if letter in shared and n is not None)].append(tape)
    return found


def _place_of(start: Start) -> tuple[str | None, int | None, int | None]:
    """Returns a tape's scheduler job, array index and rank."""
    if placement := start.placement:
        return placement.job_id, placement.array_index, placement.rank
    return None, None, launcher_rank(start.environment)


def _task_of(
    key: str, suffix: str, attempts: list[StoredTape], ledger: "Ledger | None", verdicts: Verdicts | None
) -> StoredTask:
    positions = states.positions([(tape.start.order, tape.start.launch, tape.start.placement) for tape in attempts])
    for tape, position in zip(attempts, positions, strict=True):
        tape.join_task(position, ledger if tape.start.launch else verdicts if tape.start.placement else None, suffix)
    attempts.sort(key=lambda tape: tape.number)
    name, launch = _true_name(key, (tape.start.task for tape in attempts)) + suffix, attempts[-1].start.launch
    return StoredTask(name, attempts, ledger, launch.task) if ledger and launch else StoredTask(name, attempts)


def _true_name(key: str, names: Iterable[str]) -> str:
    """Returns the first name that is more than the key, which is all that a damaged start record leaves."""
    return next((name for name in names if name != key), key)


def natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
