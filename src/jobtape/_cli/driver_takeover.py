"""How `wait` and `stop` carry on a batch whose driver has gone."""

import threading

from jobtape._base.errors import Error
from jobtape._base.text import say
from jobtape._jobs.catalog import Catalog
from jobtape._reading.following import Waiter

_WAIT_FOR_BOOKKEEPING_S = 30.0


class Attendant:
    """Its drivers run on threads, and may end with the process: a driver can be killed at any point."""

    def __init__(self, catalog: Catalog, waiter: Waiter) -> None:
        self._location, self._waiter = catalog.location, waiter
        self._threads: dict[str, threading.Thread] = {}

    def attend(self) -> None:
        for job in (selection.job for selection in self._waiter.selections):
            ledger = job.ledger
            if ledger and job.name not in self._threads and not ledger.is_finished and not ledger.claim.is_alive:
                self._take_over(job.name)

    def finish(self) -> None:
        """Lets the drivers of jobs that were waited for whole write their last records."""
        for selection in self._waiter.selections:
            if selection.ref.task is None and (thread := self._threads.get(selection.job.name)) and thread.ident:
                thread.join(_WAIT_FOR_BOOKKEEPING_S)

    def _take_over(self, job: str) -> None:
        from jobtape._batch.driver.creation import take_over
        from jobtape._batch.driver.lease import HasDriver

        def run() -> None:
            try:
                driver.run()
            except Error as error:
                say(str(error))

        thread = threading.Thread(target=run, name="driver", daemon=True)
        try:
            driver = take_over(Catalog(self._location), job, say, is_asked=False)
            thread.start()
        except HasDriver:
            return
        except Error as error:
            say(f"{job} has no driver, so nothing is retried: {error}")
        self._threads[job] = thread
        self._waiter.refresh()
