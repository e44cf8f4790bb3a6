"""Lets a polling loop outlast a store or a scheduler that is failing."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jobtape._base.errors import Error, StoreUnavailable

_TELL_AGAIN_AFTER_S = 60.0


class Outage:
    """Swallows temporary errors, and reports one a minute at most."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told_at = float("-inf")

    @contextlib.contextmanager
    def endured(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailable as error:
            self.note(error)

    def note(self, error: Error) -> None:
        if time.monotonic() > self._told_at + _TELL_AGAIN_AFTER_S:
            self._tell(f"{error}; still trying")
            self._told_at = time.monotonic()
