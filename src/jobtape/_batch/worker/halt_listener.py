"""How a worker hears of halts, and that its host has been found bad. Only a thread waits on the store."""

import contextlib
import threading
import time
from collections.abc import Callable

from jobtape._base.errors import Error
from jobtape._format import keys, records
from jobtape._format.batches import Eviction, Halt, Submission
from jobtape._format.schedule import Schedule
from jobtape._jobs.ledger import Ledger
from jobtape._schedulers import runs_locally

_EVERY_S = 5.0
_LOCALLY_EVERY_S = 0.25
_CATCH_UP_WITHIN_S = 1.0


class HaltListener:
    """It has listened once when it is made. `on_news` is called on its thread."""

    def __init__(self, ledger: Ledger, submission: Submission, host: str, on_news: Callable[[], None]) -> None:
        self.is_evicted = False
        self._ledger, self._submission, self._host, self._on_news = ledger, submission, host, on_news
        self._halts = Schedule()
        self._nudged = threading.Event()
        self._heard = threading.Condition()
        self._began_at = 0.0
        self._listen()
        threading.Thread(target=self._run, name="listener", daemon=True).start()

    def halt_of(self, task: int) -> Halt | None:
        return self._halts.halt_of(task, self._submission.round)

    def nudge(self) -> None:
        self._nudged.set()

    def catch_up(self) -> None:
        """Waits to have heard all that is in the store by now, unless the store is slow."""
        asked_at = time.monotonic()
        self.nudge()
        with self._heard:
            self._heard.wait_for(lambda: self._began_at >= asked_at, _CATCH_UP_WITHIN_S)

    def _run(self) -> None:
        while True:
            self._nudged.wait(_LOCALLY_EVERY_S if runs_locally(self._submission.engine) else _EVERY_S)
            self._nudged.clear()
            with contextlib.suppress(Error):
                if self._listen():
                    self._on_news()

    def _listen(self) -> bool:
        began_at, ledger = time.monotonic(), self._ledger
        if not runs_locally(self._submission.engine):
            eviction = records.decode(ledger.backend.get(keys.eviction(ledger.job_key, self._host)), Eviction)
            self.is_evicted = eviction is not None and eviction.submission >= self._submission.number
        for halt in (halts := ledger.new_halts()):
            self._halts.apply(halt)
        with self._heard:
            self._began_at = began_at
            self._heard.notify_all()
        return bool(halts)
