"""Where an executor's callers and its driver's thread meet. Calls that come close together leave together."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from jobtape._base.errors import Error, InvalidArgument, describe
from jobtape._base.text import storable
from jobtape._base.units import MIB
from jobtape._batch.calls import pickles
from jobtape._batch.calls.fingerprint import fingerprint
from jobtape._batch.calls.numbering import Numbering
from jobtape._batch.calls.pending import PendingCall
from jobtape._batch.calls.transport import Transport

_QUIET_S = 0.03
_GATHER_AT_MOST_S = 2.0
_MOST_HELD_BYTES = 128 * MIB


class Intake:
    def __init__(self, transport: Transport, numbering: Numbering, wake: Callable[[], None]) -> None:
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
        """Waits while too much is held. A call that cannot be pickled still takes a number, to keep the order."""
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
        """Waits for a burst to end. Moves the new calls, and returns the tasks that have been withdrawn."""
        deadline = time.monotonic() + _GATHER_AT_MOST_S
        with self._changed:
            self._taker = threading.get_ident()
            while self._held_bytes < _MOST_HELD_BYTES:
                if (left_s := min(self._last_at + _QUIET_S, deadline) - time.monotonic()) <= 0:
                    break
                self._changed.wait(left_s)
            into.update((pending.task, pending) for pending in self._new)
            withdrawn, self._withdrawn, self._new, self._held_bytes = self._withdrawn, [], [], 0
            self._changed.notify_all()
        return withdrawn

    def close(self, taken: dict[int, PendingCall], failure: Error | None = None) -> list[PendingCall]:
        """Returns every call that is either here or in `taken`."""
        with self._changed:
            self._is_closed, self._failure = True, self._failure or failure
            self._changed.notify_all()
            self._wake()
            return [*taken.copy().values(), *self._new]

    def _has_room(self) -> bool:
        """A callback that submits is on the one thread that could make room."""
        return self._held_bytes < _MOST_HELD_BYTES or self._is_closed or threading.get_ident() == self._taker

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
