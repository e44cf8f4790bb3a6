"""Takes an executor's calls from its callers to its driver's thread, and gives each a task and a future.

A future may be cancelled for as long as no process has claimed its call.
"""

import collections
import functools
import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from jobtape._base.errors import Error, InvalidArgument, Refused, StoreUnavailable, describe
from jobtape._base.text import storable
from jobtape._base.units import MIB
from jobtape._batch.calls import pickles
from jobtape._batch.calls.fingerprint import fingerprint
from jobtape._batch.calls.transport import Transport
from jobtape._format.records import MAX_TASKS, PENDING, RUNNING, SUCCEEDED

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
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    return storable(str(name).rpartition("<locals>.")[2])
