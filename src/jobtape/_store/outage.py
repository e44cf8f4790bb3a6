"""Lets a polling loop outlast a store or a scheduler that is failing."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jobtape._base.errors import Error, StoreUnavailable

_REPEAT_AFTER_S = 60.0


class Outage:
    """Swallows temporary errors, and reports one a minute at most."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._notified_at = float("-inf")

    @contextlib.contextmanager
    def tolerate(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            self.note(error)

    def note(self, error: Error) -> None:
        if time.monotonic() > self._notified_at + _REPEAT_AFTER_S:
            self._notify(f"{error}; still trying")
            self._notified_at = time.monotonic()
