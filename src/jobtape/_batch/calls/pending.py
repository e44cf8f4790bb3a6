"""One call and its future, which may be cancelled for as long as no process has claimed the call."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jobtape._base.errors import StoreUnavailable
from jobtape._batch.calls.transport import Transport


class _CallFuture(Future[Any]):
    """All that the caller sees. It lets go of `withdraw` once that is decided, or a cycle would keep its result."""

    def __init__(self, withdraw: Callable[[], bool]) -> None:
        super().__init__()
        self._withdraw: Callable[[], bool] | None = withdraw

    def cancel(self) -> bool:
        withdraw = self._withdraw
        return withdraw() if withdraw else super().cancel()


class PendingCall:
    """`pickled` is the call, until the store has it. `after_withdrawal` is told of a task that must be halted."""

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
        """Must come before any process can find the call. False if it has been withdrawn."""
        with self._deciding:
            if has_stale_claim and not self.is_withdrawn:
                self._transport.drop_claims([self.task])
            self._is_offered = True
            return not self.is_withdrawn

    def drop(self) -> bool:
        """Cancels one that no launch will start."""
        self._is_offered = False
        return self._withdraw()

    def begin(self) -> bool:
        """From now on it cannot be cancelled. False if it has been."""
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
