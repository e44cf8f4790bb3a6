"""An executor's driver, on a thread of the caller: it stores calls, launches their tasks, and settles their futures.

- Each executor has a round of its own. A task of an earlier round is left alone until it has settled, and
  is then either answered from the store or wanted again. So no call runs twice at once.
- An earlier task that no call asks for keeps its state and its result. If it has yet to start, it is cancelled.
- A withdrawn call's task is halted before it is wanted, and its claim stays until every launch has ended.
- What a step does may be repeated, since the store can fail at any point of it.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jobtape._base.errors import Error, Outage, describe
from jobtape._base.units import KIB, SECOND_US, count_of
from jobtape._batch.calls import pickles
from jobtape._batch.calls.call_queue import CallQueue, PendingCall, TaskNumbering
from jobtape._batch.calls.transport import TASKS_PER_BLOCK, Transport
from jobtape._batch.driver.driver import Driver
from jobtape._format import keys, ranges, records
from jobtape._format.batches import Halt, Roster
from jobtape._format.packs import TapeSummary
from jobtape._format.records import CANCELLED, FAILED, PENDING, RUNNING, SUCCEEDED, Stop
from jobtape._format.states import LISTING_LAG_US
from jobtape._schedulers import runs_locally
from jobtape._store.tape import StoredTape
from jobtape._system import host

_BUNDLE_UP_TO_BYTES = 64 * KIB


class DriverThread:
    """Drives an executor's batch. `blame` makes the error for a task that left no reply, from its last tape."""

    def __init__(self, driver: Driver, blame: Callable[[int, StoredTape | None], Error]) -> None:
        self._driver, self._blame = driver, blame
        self._schedule, self._round = driver.ledger.schedule, driver.ledger.schedule.last_round
        self._transport = Transport(driver.private)
        self._numbering = TaskNumbering(
            driver.task_states.states, self._transport.fingerprints() if self._schedule.size else {}
        )
        self._queue = CallQueue(self._transport, self._numbering, driver.wake)
        self._outage = Outage(driver.notify)
        self._open: dict[int, PendingCall] = {}
        self._to_halt: set[int] = set()
        self._withdrawn: set[int] = set()
        self._to_bundle: dict[int, bytes] = {}
        self._unclaimed: list[int] = []
        self._missing_since: dict[int, float] = {}
        self.is_interrupted = False
        self._has_ended = threading.Event()  # Ctrl-C in `Thread.join` can make a live thread pass for ended.
        self._thread = threading.Thread(target=self._serve, name="jobtape-driver", daemon=True)
        self._thread.start()

    def submit(self, call: pickles.Call) -> Future[Any]:
        return self._queue.submit(call)

    def close(self, cancel: bool = False) -> None:
        calls = self._queue.close(self._open)
        for call in calls if cancel else ():
            call.future.cancel()

    def interrupt(self) -> None:
        self.is_interrupted = True
        self._driver.interrupt("cancelled by Ctrl-C")
        self.close()

    def wait(self) -> None:
        """Waits for the thread to end. It returns at once in a callback, and in a forked child."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._has_ended.wait()

    def _serve(self) -> None:
        try:
            self._driver.run(self._step)
        except BaseException as error:
            failure = Error(f"the driver of {self._driver.batch.job} has failed: {describe(error)}")
            failure.__cause__ = error
            for call in self._queue.close(self._open, failure):
                call.settle(None, failure)
            with contextlib.suppress(Error):
                self._driver.leave()
        finally:
            self._has_ended.set()

    def _step(self) -> bool:
        self._to_halt.update(self._queue.take(self._open))
        with self._outage.tolerate():
            self._driver.task_states.update()
            self._place([call for call in list(self._open.values()) if self._advance(call)])
            if self._numbering.unasked and self._queue.is_exhausted:
                self._cancel_unasked()
            is_over = self._queue.is_exhausted and not self._open and self._driver.is_done
            if is_over or len(self._unclaimed) >= TASKS_PER_BLOCK:
                self._transport.keep_results(self._round, self._to_bundle)
                self._transport.drop_claims([*self._unclaimed, *(self._withdrawn if is_over else ())])
                self._to_bundle, self._unclaimed = {}, []
            return not is_over
        return True

    def _cancel_unasked(self) -> None:
        """Cancels the earlier tasks that no call asked for and that have yet to start."""
        driver, states = self._driver, self._driver.task_states.states
        left = ranges.gather(task for task in self._numbering.unasked if states[task] not in (SUCCEEDED, RUNNING))
        if pending := ranges.gather(task for task in ranges.spread(left) if states[task] == PENDING):
            driver.halt(Halt(self._round, "the resumed run did not ask for it", pending))
        if count := sum(end - first for first, end in left):
            job, tasks = driver.batch.job, count_of(count, "task")
            driver.notify(f"{job} still has {tasks} that did not succeed earlier, and that this run did not ask for")
        self._numbering.unasked.clear()

    def _advance(self, call: PendingCall) -> bool:
        """Settles the call if its task has ended, and returns whether the task must be launched."""
        task = call.task
        if task >= self._schedule.size:
            return True
        state = self._driver.task_states.states.get(task, PENDING)
        if call.is_withdrawn:
            del self._open[task]
        elif state == RUNNING:
            call.begin()
        elif state != PENDING:
            launch = self._schedule.launch_of(task)
            summary = self._driver.attempt_index.of_launch(task, launch) if launch else None
            if launch and not summary and launch not in self._schedule.ends:
                return False  # It is halted, but its worker may not have heard in time.
            if self._schedule.round_of(task) < self._round:
                return not (summary and state == SUCCEEDED and self._deliver(call, summary))
            if not (summary and self._deliver(call, summary)):
                self._fail(call, state, summary)
        return False

    def _deliver(self, call: PendingCall, summary: TapeSummary) -> bool:
        """Settles a call from this attempt's reply, and returns whether there was one to use.

        An exception counts only if nothing else, such as a limit, ended the attempt.
        """
        task, is_earlier = call.task, self._schedule.round_of(call.task) < self._round
        data = self._transport.result(task) if is_earlier else None
        if not (reply := _reply_of(call, summary, data)):
            reply = _reply_of(call, summary, data := self._transport.reply(task))
            if reply and data and (summary.state != SUCCEEDED or len(data) <= _BUNDLE_UP_TO_BYTES):
                self._to_bundle[task] = data if summary.state == SUCCEEDED else b""
        if reply is None or (reply.traceback is None) != (summary.state == SUCCEEDED):
            return False
        if summary.state != SUCCEEDED:
            outcome = self._driver.attempt_index.tape(summary).outcome
            if summary.state != FAILED or outcome is None or outcome.reason:
                return False
        self._settle(call, *reply.open())
        return True

    def _fail(self, call: PendingCall, state: str, summary: TapeSummary | None) -> None:
        task = call.task
        if state == SUCCEEDED and not runs_locally(self._driver.options(self._round).engine):
            missing_s = time.monotonic() - self._missing_since.setdefault(task, time.monotonic())
            if missing_s < LISTING_LAG_US / SECOND_US:
                return  # A shared file system may show the tape before the reply.
        if state != CANCELLED:
            summary = summary or self._driver.attempt_index.of(task)[-1]
        tape = self._driver.attempt_index.tape(summary) if summary else None
        has_started = tape is not None and (tape.outcome is None or tape.outcome.started)
        if self.is_interrupted and state == CANCELLED and not has_started and call.drop():
            del self._open[task]
        else:
            self._settle(call, None, self._blame(task, tape))

    def _settle(self, call: PendingCall, result: object, error: BaseException | None) -> None:
        call.pickled = b""
        call.settle(result, error)
        self._unclaimed.append(call.task)
        del self._open[call.task]

    def _place(self, calls: list[PendingCall]) -> None:
        driver, size = self._driver, self._schedule.size
        for call in calls:
            if not call.offer(has_stale_claim=call.task < size) or call.future.done():
                self._to_halt.add(call.task)
        if self._to_halt:
            driver.halt(Halt(self._round, "its call was withdrawn", ranges.gather(self._to_halt), _stop()))
            self._withdrawn |= self._to_halt
            self._to_halt.clear()
            driver.wake()
        if not calls:
            return
        self._transport.put_calls(self._round, {call.task: call.fingerprint + call.pickled for call in calls})
        self._transport.put_fingerprints(self._round, {call.task: call.fingerprint for call in calls})
        driver.ledger.change_rows({call.task: [call.function] for call in calls if call.task < size})
        if new := [call for call in calls if call.task >= size]:
            roster = Roster([str(one.task + 1) for one in new], ["function"], [[one.function] for one in new])
            driver.ledger.backend.put(keys.roster(driver.ledger.job_key, size), [records.encode(roster)])
        driver.want(call.task for call in calls)
        for call in calls:
            call.pickled = b""
        driver.wake()


def _reply_of(call: PendingCall, summary: TapeSummary, data: bytes | None) -> pickles.Reply | None:
    reply = pickles.load_reply(data, call.fingerprint)
    return reply if reply and reply.ref.endswith(f"@{summary.id}") else None


def _stop() -> Stop:
    """Returns a stop with a short grace, since a process that has lost its claim has nothing to clean up."""
    return Stop(host.user_name(), 1.0)
