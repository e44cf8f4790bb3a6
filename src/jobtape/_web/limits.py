"""What one request may cost, and how many may run at once. docs/http.md states each of these."""

import contextlib
from collections.abc import Iterator

from jobtape._base.errors import Error
from jobtape._base.units import MIB

JOBS_PER_PAGE = 1000
TASKS_PER_PAGE = 10_000
READ_BYTES = 8 * MIB
LINES_PER_PAGE = 5000
SHOWN_BYTES_PER_PAGE = MIB
PASSED_BYTES_PER_PAGE = 16 * MIB
MATCHES_PER_PAGE = 1000
PATTERN_CHARS = 1000
COLUMNS = 16
PICKED_BYTES = 16 * MIB
FAILURES_PER_HOST = 200
SECONDS_PER_SCAN = 0.5

FOLLOWERS = 1000
TRANSFERS = 64

# Each kind of work has threads of its own, so that none can crowd out another.
THREADS = {"read": 16, "list": 8, "search": 4, "diagnose": 4, "catch up": 4}


class Busy(Error):
    """The server is at one of its limits. Trying again may help."""


class ConnectionLimit:
    """Counts long responses, and refuses any beyond the limit. Only the event loop uses it."""

    def __init__(self, count: int, what: str) -> None:
        self._free = count
        self._refusal = f"this server already has {count} {what}; try again later"

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        if not self._free:
            raise Busy(self._refusal)
        self._free -= 1
        try:
            yield
        finally:
            self._free += 1
