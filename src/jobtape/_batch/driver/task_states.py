"""A driver's view of its tasks: the state that any reader would see, and then what the driver will do about it.

The only difference is that a failed task counts as pending here if it may yet run again.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator

from jobtape._base.errors import Refused
from jobtape._base.units import count_of
from jobtape._batch.attempt_index import launched
from jobtape._batch.driver.bad_hosts import FinishedAttempt
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.driver.policy import Failure, RetryRequest, next_request
from jobtape._format import launches, ranges
from jobtape._format.batches import Halt
from jobtape._format.packs import TapeSummary
from jobtape._format.records import (
    CANCELLED,
    CUT_OFF,
    KILLED,
    LOST,
    NOT_LAUNCHED,
    NOT_STAGED,
    NOT_STARTED,
    PENDING,
    RUNNING,
    SUCCEEDED,
)
from jobtape._format.states import AttemptFacts, BatchFacts, TaskFacts, task_state
from jobtape._schedulers import runs_locally, scheduler_named
from jobtape._schedulers.interface import Limits, Unanswered


class TaskStates:
    """The state of each task. `update` looks only at the tasks that have been passed to `reconsider`."""

    def __init__(self, batch: OpenBatch) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self.states: dict[int, str] = {}
        self.failed_attempts: dict[str, FinishedAttempt] = {}
        self._batch, self._schedule, self._attempt_index = batch, batch.schedule, batch.attempt_index
        self._due: dict[int, RetryRequest] = {}
        self._given_up: dict[int, Failure] = {}
        self._batch_facts = BatchFacts(batch.schedule, has_driver=True, is_finished=False, given_up=self._given_up)
        self._stale = set(range(batch.schedule.size))

    @property
    def are_settled(self) -> bool:
        return not (self._stale or self.counts[PENDING] or self.counts[RUNNING])

    @property
    def given_up(self) -> ranges.Ranges:
        return ranges.gather(self._given_up)

    def reconsider(self, tasks: Iterable[int]) -> None:
        self._stale.update(task for task in tasks if task < self._schedule.size)

    def assigned(self, tasks: Iterable[int]) -> None:
        for task in tasks:
            del self._due[task]

    def update(self) -> None:
        for task in list(self._stale):
            self._due.pop(task, None)
            self._given_up.pop(task, None)
            if self._schedule.is_dropped(task):
                self._stale.remove(task)
                if task in self.states:
                    self.counts[self.states.pop(task)] -= 1
                continue
            before, state = self.states.get(task), self._work_out_state(task)
            if state != RUNNING or not self._awaits_late_record(task):
                self._stale.remove(task)
            if state != before:
                self.states[task] = state
                self.counts[state] += 1
                if before:
                    self.counts[before] -= 1

    def due(self) -> dict[int, dict[int, RetryRequest]]:
        """Returns what the tasks that need a launch ask for, by round and then by task."""
        by_round: dict[int, dict[int, RetryRequest]] = collections.defaultdict(dict)
        for task, request in self._due.items():
            by_round[self._schedule.round_of(task)][task] = request
        return by_round

    def halt_if_hopeless(self) -> Halt | None:
        """Returns a halt for the last round if too many tasks have failed, or if nothing starts anywhere."""
        last, newest = self._schedule.last_round, self._batch.newest_rounds
        failures = [failure for task, failure in self._given_up.items() if self._schedule.round_of(task) in newest]
        if not failures or not self.counts[PENDING] or self._schedule.is_halted(last):
            return None
        if (most := self._batch.options(last).max_fails) and len(failures) >= most:
            return Halt(last, f"{count_of(len(failures), 'task')} failed, and --max-fails is {most}")
        would_stop_any = {
            NOT_LAUNCHED: True,
            NOT_STARTED: self._batch.manifest.command().has_one_program,
            NOT_STAGED: not any("{" in source for source in self._batch.manifest.sources),
        }
        general = next((failure for failure in failures if would_stop_any.get(failure.reason or "")), None)
        in_last_round = (summary for summary in self._attempt_index if self._round_of(summary) in newest)
        if general and not any(map(self._has_started, in_last_round)):
            return Halt(last, f"nothing starts anywhere: {general.summary}")
        return None

    def _work_out_state(self, task: int) -> str:
        """Returns the task's state, and notes whether it is due for a launch or given up."""
        schedule, facts = self._schedule, TaskFacts(self._attempt_index.facts(task), self._batch_facts, task)
        state = task_state(facts)
        for summary in self._attempt_index.of(task)[:-1]:
            if summary.state in (RUNNING, LOST) and self._attempt_index.was_requeued(summary):
                self._failure_of(summary)  # It vanished, which may count against its host.
        if state in (RUNNING, SUCCEEDED, CANCELLED):
            return state
        is_halted = schedule.halt_of(task) is not None
        if self._attempt_index.is_in_hand(task) and (state == PENDING or _may_be_requeued(facts.attempts[-1])):
            return state if is_halted else PENDING
        round_number = schedule.round_of(task)
        failures, options = list(self._failures_of(task, round_number)), self._batch.options(round_number)
        hosts = self._batch.hosts(round_number) if failures else None
        limits = Limits()
        with contextlib.suppress(Unanswered, Refused):
            limits = self._batch.limits(round_number) if any(one.is_a_limit for one in failures) else limits
        first = self._first_request(task)
        outlives_nodes = scheduler_named(options.engine).is_allocation
        request = None if is_halted else next_request(failures, first, options.retries, hosts, limits, outlives_nodes)
        if request:
            self._due[task] = request
            return PENDING
        if failures:
            self._given_up[task] = failures[-1]
        return task_state(facts)

    def _awaits_late_record(self, task: int) -> bool:
        """Tells whether only time will show how an attempt went, since its launch has ended and its tape has not."""
        return any(
            one.state == RUNNING and launched(one).id in self._schedule.ends for one in self._attempt_index.of(task)
        )

    def _first_request(self, task: int) -> RetryRequest:
        """Returns a round's first request, which avoids hosts that failed the task or just handed it back."""
        options = self._batch.options(self._schedule.round_of(task))
        request = RetryRequest(options.resources.memory_bytes, options.resources.time_s)
        if runs_locally(options.engine):
            return request
        earlier = (self._failures_of(task, number) for number in range(1, self._schedule.round_of(task)))
        avoid = {one.host for failures in earlier for one in failures if not one.is_a_limit}
        launch = self._attempt_index.launch_of(task)
        if launch and not self._attempt_index.of_launch(task, launch) and (end := self._schedule.ends.get(launch)):
            avoid.add(end.report.host or "" if end.report.verdict != launches.TIME_LIMIT else "")
        return request._replace(avoid=frozenset(avoid - {""}))

    def _failures_of(self, task: int, round_number: int) -> Iterator[Failure]:
        for summary in self._attempt_index.of(task):
            if summary.state not in (SUCCEEDED, CANCELLED) and self._round_of(summary) == round_number:
                yield self._failure_of(summary)

    def _failure_of(self, summary: TapeSummary) -> Failure:
        from jobtape._batch.driver.failures import finished_attempt_of

        if summary.id not in self.failed_attempts:
            self.failed_attempts[summary.id] = finished_attempt_of(
                self._attempt_index.tape(summary), self._batch.rulebook
            )
        return self.failed_attempts[summary.id].failure or Failure(summary.host, "unknown")

    def _has_started(self, summary: TapeSummary) -> bool:
        failure = self.failed_attempts[summary.id].failure if summary.id in self.failed_attempts else None
        return failure is None or failure.started

    def _round_of(self, summary: TapeSummary) -> int:
        submission = self._schedule.submissions.get(launched(summary).submission)
        return submission.round if submission else 0


def _may_be_requeued(failed: AttemptFacts) -> bool:
    """Whether only the end of its launch will show why it was killed, and if the scheduler will try again."""
    return failed.ended_as in (None, LOST) or failed.reason in (CUT_OFF, KILLED)
