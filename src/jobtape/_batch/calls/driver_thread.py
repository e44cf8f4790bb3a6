"""An executor's driver, on a thread of the caller: it stores calls, launches their tasks, and settles their futures.

- A future may be cancelled for as long as no process has claimed its call.
- Each executor has a round of its own. A task of an earlier round is left alone until it has settled, and
  is then either answered from the store or wanted again. So no call runs twice at once.
- An earlier task that no call asks for keeps its state and its result. If it has yet to start, it is cancelled.
- A withdrawn call's task is halted before it is wanted, and its claim stays until every launch has ended.
- What a step does may be repeated, since the store can fail at any point of it.
"""

import collections
import contextlib
import functools
import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from jobtape._base.errors import Error, InvalidArgument, Outage, Refused, StoreUnavailable, describe
from jobtape._base.text import storable
from jobtape._base.units import KIB, MIB, SECOND_US, count_of
from jobtape._batch.calls import pickles
from jobtape._batch.calls.fingerprint import fingerprint
from jobtape._batch.driver.driver import Driver
from jobtape._batch.private.call_transport import TASKS_PER_BLOCK, Transport
from jobtape._format import ranges
from jobtape._format.batches import Halt, TaskTable
from jobtape._format.packs import TapeSummary
from jobtape._format.records import CANCELLED, FAILED, MAX_TASKS, PENDING, RUNNING, SUCCEEDED, Stop
from jobtape._format.states import LISTING_LAG_US
from jobtape._schedulers import runs_locally
from jobtape._store.tape import StoredTape
from jobtape._system import host

_BUNDLE_UP_TO_BYTES = 64 * KIB

_QUIET_S = 0.03
_GATHER_AT_MOST_S = 2.0
_MAX_HELD_BYTES = 128 * MIB


class TaskNumbering:
    """Gives each call a task. `states` and `fingerprints` describe the tasks that earlier runs left.

    A call gets the task that it had before. A new call gets the task in its own position if that holds no result
    which a call could ask for, so a mended call is the next attempt of the one that failed. Otherwise it is a new task.
    """

    def __init__(self, states: Mapping[int, str], fingerprints: Mapping[int, bytes]) -> None:
        self.earlier_size = self._size = len(states)
        self.unasked = set(states)
        self._task_of = {one: task for task, one in fingerprints.items()}
        self._replaceable = {
            task
            for task, state in states.items()
            if state not in (PENDING, RUNNING) and (state != SUCCEEDED or task not in fingerprints)
        }
        self._repeats = collections.Counter[bytes]()
        self._position = 0

    def assign(self, fingerprint: bytes) -> tuple[int, bytes]:
        """Returns the call's task, and a fingerprint that also says which repeat of the call this is."""
        numbered = hashlib.sha256(fingerprint + self._repeats[fingerprint].to_bytes(8)).digest()
        task = self._task_of.get(numbered, -1)
        if task not in self.unasked and self._position in self._replaceable:
            task = self._position
        if task not in self.unasked:
            if self._size >= MAX_TASKS:
                raise Refused(f"a job has {MAX_TASKS:,} tasks at most")
            task, self._size = self._size, self._size + 1
        self.unasked.discard(task)
        self._repeats[fingerprint] += 1
        self._position += 1
        return task, numbered


class _CallFuture(Future[Any]):
    """The future that the caller gets. It drops `withdraw` once settled, since a cycle would keep its result."""

    def __init__(self, withdraw: Callable[[], bool]) -> None:
        super().__init__()
        self._withdraw: Callable[[], bool] | None = withdraw

    def cancel(self) -> bool:
        withdraw = self._withdraw
        return withdraw() if withdraw else super().cancel()


class PendingCall:
    """A call that is not settled yet. `pickled` holds it until the store does.

    `after_withdrawal` is called with the task of a cancelled call, which must then be halted.
    """

    def __init__(
        self,
        task: int,
        fingerprint: bytes,
        function: str,
        pickled: bytes,
        transport: Transport,
        after_withdrawal: Callable[[int], None],
    ) -> None:
        self.task, self.fingerprint, self.function, self.pickled = task, fingerprint, function, pickled
        self.future = _CallFuture(self._withdraw)
        self.is_withdrawn = False
        self._transport, self._after_withdrawal = transport, after_withdrawal
        self._deciding = threading.Lock()
        self._is_offered = self._has_begun = False

    def offer(self, has_stale_claim: bool = False) -> bool:
        """Notes that a process may find the call from now on. Returns False if the call has been withdrawn."""
        with self._deciding:
            if has_stale_claim and not self.is_withdrawn:
                self._transport.drop_claims([self.task])
            self._is_offered = True
            return not self.is_withdrawn

    def drop(self) -> bool:
        """Cancels a call that no launch will start."""
        self._is_offered = False
        return self._withdraw()

    def begin(self) -> bool:
        """Marks the call as running, so that it cannot be cancelled. Returns False if it already was cancelled."""
        with self._deciding:
            if not (self._has_begun or self.is_withdrawn):
                self._set_running()
            return self._has_begun

    def settle(self, result: object, error: BaseException | None) -> None:
        if self.begin() and not self.future.done():
            self.future.set_result(result) if error is None else self.future.set_exception(error)

    def _set_running(self) -> None:
        self._has_begun = self.future.set_running_or_notify_cancel()
        self.future._withdraw = None

    def _withdraw(self) -> bool:
        with self._deciding:
            is_first = not (self._has_begun or self.is_withdrawn)
            try:
                if is_first and self._is_offered and not self._transport.claim_to_withdraw(self.task):
                    self._set_running()
            except StoreUnavailable:
                return False
            if self._has_begun:
                return False
            self.is_withdrawn, self.future._withdraw = True, None
        if is_first:
            self._after_withdrawal(self.task)
        try:
            return self.future.cancel()
        finally:
            if is_first:
                self.future.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.


class CallQueue:
    """Holds submitted calls until the driver's thread takes them. Calls that come close together leave together."""

    def __init__(self, transport: Transport, numbering: TaskNumbering, wake: Callable[[], None]) -> None:
        self._transport, self._numbering, self._wake = transport, numbering, wake
        self._changed = threading.Condition()
        self._new: list[PendingCall] = []
        self._withdrawn: list[int] = []
        self._held_bytes = 0
        self._last_at = 0.0
        self._taker: int | None = None
        self._is_closed = False
        self._failure: Error | None = None

    @property
    def is_exhausted(self) -> bool:
        with self._changed:
            return self._is_closed and not self._new and not self._withdrawn

    def submit(self, call: pickles.Call) -> Future[Any]:
        """Queues a call, and blocks while too much is queued.

        A call that cannot be pickled still takes a task's number, so that later calls keep theirs.
        """
        function, refusal = _name_of(call[0]), None
        try:
            pickled = pickles.dump_call(call)
        except Exception as error:
            refusal = InvalidArgument(f"the call of {function} cannot be pickled: {describe(error)}")
            pickled, refusal.__cause__ = pickles.dump_refusal(refusal), error
        identity = fingerprint(call)
        with self._changed:
            self._changed.wait_for(self._has_room)
            if self._failure:
                raise BrokenExecutor(str(self._failure)) from self._failure
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            pending = PendingCall(*self._numbering.assign(identity), function, pickled, self._transport, self._withdraw)
            if pending.task < self._numbering.earlier_size:  # A launch of an earlier run may have it already.
                pending.offer()
            if refusal:
                pending.settle(None, refusal)
            self._new.append(pending)
            self._held_bytes += len(pickled)
            self._note_arrival()
        return pending.future

    def take(self, into: dict[int, PendingCall]) -> list[int]:
        """Waits for a burst of calls to end, moves them to `into`, and returns the tasks that were withdrawn."""
        deadline = time.monotonic() + _GATHER_AT_MOST_S
        with self._changed:
            self._taker = threading.get_ident()
            while self._held_bytes < _MAX_HELD_BYTES:
                if (left_s := min(self._last_at + _QUIET_S, deadline) - time.monotonic()) <= 0:
                    break
                self._changed.wait(left_s)
            into.update((pending.task, pending) for pending in self._new)
            withdrawn, self._withdrawn, self._new, self._held_bytes = self._withdrawn, [], [], 0
            self._changed.notify_all()
        return withdrawn

    def close(self, taken: dict[int, PendingCall], failure: Error | None = None) -> list[PendingCall]:
        """Refuses further calls, and returns every call that is either queued or in `taken`."""
        with self._changed:
            self._is_closed, self._failure = True, self._failure or failure
            self._changed.notify_all()
            self._wake()
            return [*taken.copy().values(), *self._new]

    def _has_room(self) -> bool:
        """Whether a call may be queued now. The driver's thread never waits, since only it can make room."""
        return self._held_bytes < _MAX_HELD_BYTES or self._is_closed or threading.get_ident() == self._taker

    def _withdraw(self, task: int) -> None:
        with self._changed:
            self._withdrawn.append(task)
            self._note_arrival()

    def _note_arrival(self) -> None:
        self._last_at = time.monotonic()
        self._wake()


def _name_of(function: object) -> str:
    if isinstance(function, pickles.Initialized):
        function = function.__wrapped__
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    return storable(str(name).rpartition("<locals>.")[2])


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
            if not summary and self._driver.attempt_index.is_in_hand(task):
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
            stop = Stop(host.user_name(), 1.0)  # A process that has lost its claim has nothing to clean up.
            driver.halt(Halt(self._round, "its call was withdrawn", ranges.gather(self._to_halt), stop))
            self._withdrawn |= self._to_halt
            self._to_halt.clear()
            driver.wake()
        if not calls:
            return
        self._transport.put_calls(self._round, {call.task: call.fingerprint + call.pickled for call in calls})
        self._transport.put_fingerprints(self._round, {call.task: call.fingerprint for call in calls})
        driver.ledger.change_rows({call.task: [call.function] for call in calls if call.task < size})
        if new := [call for call in calls if call.task >= size]:
            roster = TaskTable([str(one.task + 1) for one in new], ["function"], [[one.function] for one in new])
            driver.ledger.add_rows(size, roster)
        driver.want(call.task for call in calls)
        for call in calls:
            call.pickled = b""
        driver.wake()


def _reply_of(call: PendingCall, summary: TapeSummary, data: bytes | None) -> pickles.Reply | None:
    reply = pickles.load_reply(data, call.fingerprint)
    return reply if reply and reply.ref.endswith(f"@{summary.id}") else None
