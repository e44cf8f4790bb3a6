"""Waiting for tasks, from any host that sees the store."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Self

from jobtape._base.errors import NotFound
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredTask
from jobtape._jobs.refs import Ref, Selection
from jobtape._reading.poll_timer import Pace
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.outage import Outage
from jobtape._store.tape import StoredTape

_LEAST_PAUSE_S = 0.02


class Waiter:
    """Keeps what some references name up to date, whether or not it exists yet.

    `missing` has the references that name nothing so far, and why not.
    """

    def __init__(self, catalog: Catalog, refs: Sequence[Ref], outage: Outage) -> None:
        self.missing = dict.fromkeys(refs, "")
        self.selections: list[Selection] = []
        self._catalog = catalog
        self._outage = outage
        self._has_looked = False

    @classmethod
    def of(cls, selection: Selection, outage: Outage) -> Self:
        """For what has been found already."""
        waiter = cls(selection.catalog, [], outage)
        waiter.selections.append(selection)
        return waiter

    @property
    def tasks(self) -> dict[str, StoredTask]:
        """By the reference of each one's newest attempt, and so once however many references name it."""
        jobs = (selection.job for selection in self.selections)
        return {
            task.newest.ref if task.newest else f"{job.name}/{task.name}": task for job in jobs for task in job.tasks
        }

    def wait_until(
        self, is_settled: Callable[[], bool], timeout_s: float = float("inf"), moment_us: int | None = None
    ) -> bool:
        """False if the time ran out first. A store that cannot be read at the outset is an error.

        `moment_us` is for a caller who waits for the tapes to be readable up to that time.
        """
        deadline = time.monotonic() + timeout_s
        with self._outage.endured() if self._has_looked else contextlib.nullcontext():
            self.look()
        self._has_looked, cpu_s = True, time.process_time()
        with contextlib.closing(Pace()) as pace:
            while True:
                with self._outage.endured():
                    pace.attend(self._running())
                    if moment_us is not None:
                        pace.expect(self._running(), moment_us)
                    if is_settled():
                        return True
                if (left_s := deadline - time.monotonic()) <= 0:
                    return False
                # Or each write of a busy job would wake us, and a large one would keep us looking.
                time.sleep(min(max(_LEAST_PAUSE_S, 3 * (time.process_time() - cpu_s)), left_s))
                cpu_s = time.process_time()
                pace.changes.wait(min(pace.next_pause_s(), left_s - _LEAST_PAUSE_S))
                with self._outage.endured():
                    if pace.is_refresh_due():
                        self.look()
                    else:
                        for tape in self._running():
                            tape.glance()

    def look(self) -> None:
        for tape in self._running():
            tape.refresh()
        for selection in self.selections:
            selection.look_for_new_tapes()
        for ref in list(self.missing):
            try:
                self.selections.append(Selection(self._catalog, ref))
                del self.missing[ref]
            except (NotFound, StoreMissing) as error:
                self.missing[ref] = str(error)

    def _running(self) -> list[StoredTape]:
        return [tape for task in self.tasks.values() for tape in task.attempts if tape.state == RUNNING]
