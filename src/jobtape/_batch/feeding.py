"""Runs the commands that a workflow manager hands over one by one, as the tasks of one batch.

- The manager decides what runs again and when to give up. A command that comes again is its task's next attempt.
- Tasks with the same options share a round, since each round costs its scheduler a few questions.
- What a step does may be repeated, since the store can fail at any point of it.
"""

import collections
import contextlib
import itertools
import os
import threading
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from msgspec.msgpack import encode
from msgspec.structs import replace

from jobtape._base.errors import Error, Outage, Refused, describe
from jobtape._base.text import say, storable
from jobtape._base.units import MIB
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.creation import create, make_manifest
from jobtape._batch.private.manifest import BatchOptions, OwnCommand
from jobtape._diagnosis import tapes
from jobtape._diagnosis.findings import explain
from jobtape._format import names, ranges
from jobtape._format.batches import EXECUTOR, Halt, TaskTable
from jobtape._format.records import MAX_TASKS, PENDING, RUNNING, SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._runner.plan import Plan
from jobtape._secrets.detection import mask_table

_MAX_BYTES_PER_LOG = 16 * MIB


class Step(NamedTuple):
    """A command to run. A new `identity` makes a new task, which is named after its `values`."""

    identity: Hashable
    values: Mapping[str, str]
    command: OwnCommand
    options: BatchOptions


class _Order(NamedTuple):
    task: int
    command: OwnCommand
    options: BatchOptions
    future: Future[str | None]


class _Row(NamedTuple):
    name: str
    columns: list[str]
    values: list[str]


class FedBatch:
    """Makes the job that `plan` names, and drives it on a thread of its own. `options` are its first round's."""

    def __init__(self, plan: Plan, options: BatchOptions) -> None:
        start = plan.config.start
        secrets = list(plan.config.secrets or ())  # The manager passes its own arguments on to the tasks.
        manifest = replace(make_manifest(start.job, start.command, {}), is_fed=True, secrets=secrets)
        self._driver = create(Catalog(plan.config.location), EXECUTOR, manifest, options, Values([], [], []), say)
        self._driver.rounds_begun = 0  # No round's failures may halt the others.
        self._schedule, self._outage = self._driver.schedule, Outage(say)
        self._rounds = {encode(options): 1}
        self._tasks: dict[Hashable, int] = {}
        self._rows: list[_Row] = []
        self._names = {start.task}
        self._rows_stored = 0
        self._lock = threading.Lock()
        self._arrived: list[_Order] = []
        self._unplaced: dict[int, _Order] = {}
        self._open: dict[int, _Order] = {}
        self._is_closed = False
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._serve, name="jobtape-driver", daemon=True)
        self._thread.start()

    def feed(self, steps: Iterable[Step]) -> list[tuple[str, Future[str | None]]]:
        """Queues steps, to go to the engine together.

        Returns the name of each one's task, with a future of why it failed, which is None for a success.
        """
        fed = []
        with self._lock:
            for step in steps:
                if step.identity not in self._tasks:
                    self._tasks[step.identity] = self._add_row(step.values)
                order = _Order(self._tasks[step.identity], step.command, step.options, Future())
                order.future.set_result(self._failure) if self._failure else self._arrived.append(order)
                fed.append((self._rows[order.task].name, order.future))
        self._driver.wake()
        return fed

    def close(self, interruption: str | None = None) -> None:
        """Waits for every launch to end. With an `interruption`, the tasks are cancelled first, for that reason."""
        if interruption:
            self._driver.interrupt(interruption)
        self._is_closed = True
        self._driver.wake()
        self._thread.join()

    def _add_row(self, values: Mapping[str, str]) -> int:
        if len(self._rows) >= MAX_TASKS:
            raise Refused(f"a job has {MAX_TASKS:,} tasks at most")
        (shown,) = mask_table(list(values), [list(map(storable, values.values()))], (), os.environ)
        stem = names.to_name(".".join(shown))
        name = next(one for one in names.names_in_turn(stem) if one not in self._names)
        self._names.add(name)
        self._rows.append(_Row(name, list(values), shown))
        return len(self._rows) - 1

    def _serve(self) -> None:
        try:
            self._driver.run(self._step)
        except BaseException as error:
            with self._lock:
                self._failure = f"the driver of {self._driver.batch.job} has failed: {describe(error)}"
                for order in (*self._arrived, *self._unplaced.values(), *self._open.values()):
                    order.future.set_result(self._failure)
            with contextlib.suppress(Error):
                self._driver.leave()

    def _step(self) -> bool:
        with self._lock:
            self._unplaced |= {order.task: order for order in self._arrived}
            self._arrived, is_closed, size = [], self._is_closed, len(self._rows)
        with self._outage.tolerate():
            self._store_rows(size)
            self._place()
            self._driver.task_states.update()
            for task in [task for task in self._open if self._has_ended(task)]:
                trouble = self._trouble_of(task)
                self._open.pop(task).future.set_result(trouble)
            return not (is_closed and not self._open and self._driver.is_done)
        return True

    def _store_rows(self, size: int) -> None:
        for columns, alike in itertools.groupby(self._rows[self._rows_stored : size], lambda row: row.columns):
            rows = list(alike)
            roster = TaskTable([row.name for row in rows], columns, [row.values for row in rows])
            self._driver.ledger.add_rows(self._rows_stored, roster)
            self._rows_stored += len(rows)

    def _place(self) -> None:
        by_options = collections.defaultdict(list)
        for task, order in self._unplaced.items():
            by_options[order.options].append(task)
        for options, tasks in by_options.items():
            self._want(tasks, options)
            self._open |= {task: self._unplaced.pop(task) for task in tasks}
            self._driver.wake()

    def _want(self, tasks: list[int], options: BatchOptions) -> None:
        """Puts tasks in a round. It must be later than any that they were in, or they would not run again."""
        known = self._rounds.get(encode(options), 0)
        is_new = known <= max(map(self._schedule.round_of, tasks))
        number = self._schedule.last_round + 1 if is_new else known
        for task in tasks:
            self._driver.private.put_own_command(task, number, self._unplaced[task].command)
        # A halt comes before its round, or the tasks could run if the store failed in between.
        if self._schedule.is_halted(1):
            self._driver.halt(Halt(number, "the job has been stopped", ranges.gather(tasks)))
        try:
            self._driver.want(tasks, options if is_new else None, number)
            self._rounds[encode(options)] = number
        except Refused as error:
            # The tasks have names already, so they join the job all the same, and read as cancelled for this reason.
            self._driver.halt(Halt(number, str(error), ranges.gather(tasks)))
            self._driver.want(tasks, self._driver.options(1))

    def _has_ended(self, task: int) -> bool:
        if self._driver.task_states.states[task] in (PENDING, RUNNING):
            return False
        launch = self._schedule.launch_of(task)  # A halted task may yet start, if its worker has not heard in time.
        return not launch or not self._driver.attempt_index.awaits_start(task, launch[0])

    def _trouble_of(self, task: int) -> str | None:
        index, launch = self._driver.attempt_index, self._schedule.launch_of(task)
        summary = index.of_launch(task, launch) if launch else None
        if summary and self._driver.task_states.states[task] == SUCCEEDED:
            return None
        attempts = [tapes.attempt_of(index.tape(summary))] if summary else []
        if findings := explain(self._driver.rulebook, attempts, _MAX_BYTES_PER_LOG):
            return f"{findings[0].cause}: {findings[0].summary}"
        halt = self._schedule.halt_of(task)
        return halt.message if halt else "it did not run to its end"
