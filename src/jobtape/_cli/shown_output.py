"""Prints each task's output as the task ends, for `map --show`."""

import functools
import queue
import threading

from jobtape._base.errors import Error, Outage, describe
from jobtape._base.text import say
from jobtape._batch.attempt_index import launched
from jobtape._batch.driver.driver import Driver
from jobtape._cli.printing import write_all
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import PENDING, RUNNING
from jobtape._format.states import AttemptOrder
from jobtape._jobs.catalog import Catalog
from jobtape._reading.merged_reader import MergedReader, Window
from jobtape._reading.printer import Printer, finish_tape
from jobtape._store.tape import StoredTape

_WINDOW = Window([STDOUT, STDERR])


def drive_and_show(driver: Driver, catalog: Catalog) -> bool:
    """Runs a batch to its end. Returns False if some output could not be shown, other than because its reader left."""
    shown, outage = _ShownOutput(driver, catalog), Outage(say)

    def goes_on() -> bool:
        with outage.tolerate():
            shown.look()
            return not driver.is_done
        return True

    driver.run(goes_on)
    return shown.finish()


class _ShownOutput:
    """Prints the last attempt of each task that a driver runs from now on.

    A thread of its own does the printing, so that a slow reader such as `less` never holds up the batch.
    """

    def __init__(self, driver: Driver, catalog: Catalog) -> None:
        self._driver = driver
        self._catalog = Catalog(catalog.location)  # A catalog belongs to one thread.
        self._earlier_submissions = set(driver.schedule.submissions)
        self._settled: set[int] = set()
        self._tapes: queue.SimpleQueue[StoredTape | None] = queue.SimpleQueue()
        self._is_whole = True
        self._thread = threading.Thread(target=self._print_all, name="jobtape", daemon=True)
        self._thread.start()

    def look(self) -> None:
        """Passes on the tasks that have ended for good since the last look, in the order that they ended."""
        states, index = self._driver.task_states, self._driver.attempt_index
        if states.counts.total() - states.counts[PENDING] - states.counts[RUNNING] == len(self._settled):
            return
        settled = {task for task, state in states.states.items() if state not in (PENDING, RUNNING)}
        newest = (summary for task in settled - self._settled for summary in index.of(task)[-1:])
        own = (one for one in newest if launched(one).submission not in self._earlier_submissions)
        for summary in sorted(own, key=lambda one: one.end_us) if self._thread.is_alive() else ():
            self._tapes.put(index.tape(summary))
            self._settled.add(launched(summary).task)  # The store may fail us at the next one.
        self._settled = settled

    def finish(self) -> bool:
        """Waits for the printing to end, and tells whether all went well."""
        self._tapes.put(None)
        self._thread.join()
        return self._is_whole

    def _print_all(self) -> None:
        for theirs in iter(self._tapes.get, None):
            tape = self._catalog.tape(theirs.prefix, theirs.listing)
            tape.join_task(AttemptOrder(theirs.number, theirs.was_requeued), theirs.scheduler_records)
            try:
                _print(tape)
            except BrokenPipeError:
                return
            except (OSError, Error) as error:
                self._is_whole = False
                say(f"cannot show the output of {theirs.ref}: {describe(error)}")
                if isinstance(error, OSError):
                    return


def _print(tape: StoredTape) -> None:
    printers = {
        stream: Printer(False, False, False, functools.partial(write_all, fd=fd), say)
        for stream, fd in ((STDOUT, 1), (STDERR, 2))
    }
    for passage in MergedReader(tape, _WINDOW, needs_times=False).read():
        printers[passage.stream].print(tape, passage)
        printers[passage.stream].flush()
    finish_tape(tape, _WINDOW, printers[STDOUT])
