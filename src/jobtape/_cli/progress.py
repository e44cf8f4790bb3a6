"""A batch's progress bar."""

import contextlib
import os
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from jobtape._base.text import printable
from jobtape._batch.driver.driver import Driver
from jobtape._format.records import CANCELLED, FAILED, LOST, PENDING, RUNNING


@contextlib.contextmanager
def progress_bar(driver: Driver) -> Iterator[Callable[[], None]]:
    """Yields the function that brings it up to date. The driver's notices go above it."""
    console = Console(stderr=True, no_color=bool(os.environ.get("NO_COLOR")), highlight=False)
    name, note = (TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[note]"))
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
        console.show_cursor()  # Or it stays hidden after a signal that ends or suspends us.
        row = bar.add_task(printable(driver.batch.job), total=driver.ledger.schedule.size, note="")
        tell, driver.tell = driver.tell, lambda text: console.out(f"jobtape: {printable(text)}")

        def update() -> None:
            counts = driver.standings.counts
            notes = [f"{counts[state]:,} {state}" for state in (RUNNING, FAILED, LOST, CANCELLED) if counts[state]]
            notes += [f"waiting: {printable(reason)}"] if (reason := driver.waits_for) else []
            bar.update(row, completed=counts.total() - counts[PENDING] - counts[RUNNING], note=", ".join(notes))

        try:
            yield update
        finally:
            driver.tell = tell
