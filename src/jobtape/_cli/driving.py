"""What `map`, `redo` and `run --on` share: seeing a batch through."""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Collection

import click

from jobtape._base.text import say
from jobtape._base.units import count_of
from jobtape._batch.driver.driver import Driver
from jobtape._cli import die_of
from jobtape._format.records import PENDING, STATES, SUCCEEDED
from jobtape._jobs.catalog import Catalog

_FINDINGS_IN_FULL = 3


def drive(driver: Driver, catalog: Catalog, detach: bool, store: str | None, named: Collection[int] = ()) -> int:
    """Returns the exit status, which is for all the tasks unless some are named."""
    if detach:
        return hand_off(driver, catalog)
    was_interrupted = cancel_on_ctrl_c(driver)
    if sys.stderr and sys.stderr.isatty():
        from jobtape._cli.progress import progress_bar

        with progress_bar(driver) as update:
            driver.run(lambda: update() or not driver.is_done)
    else:
        driver.run()
    _summarise(driver, store)
    if was_interrupted():
        die_of(signal.SIGINT)
    states = driver.standings.states
    return 0 if all(states[task] == SUCCEEDED for task in named or states) else 1


def hand_off(driver: Driver, catalog: Catalog) -> int:
    from jobtape._batch.driver.creation import detach_driver

    driver.step()
    if refusal := driver.refusal:
        driver.run()
        say(refusal)
    else:
        detach_driver(driver, catalog.location)
    click.echo(driver.batch.job)
    return 1 if refusal else 0


def cancel_on_ctrl_c(driver: Driver) -> Callable[[], bool]:
    """Ctrl-C cancels the batch, and another leaves at once. Any other signal ends only the driver."""
    received = []

    def after(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        if os.isatty(2):
            os.write(2, b"\n")  # The line holds the progress bar, and ^C.
        say("cancelling; the logs are kept")
        driver.interrupt("cancelled by Ctrl-C")

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, after)
    return lambda: bool(received)


def _summarise(driver: Driver, store: str | None) -> None:
    counts, job = driver.standings.counts, driver.batch.job
    is_left_undone = counts[SUCCEEDED] < counts.total()
    if driver.standings.trials or is_left_undone or os.isatty(2):
        _tell_what_next(driver, store, is_left_undone)
    states = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state] and state != PENDING)
    say(f"{job}: {count_of(counts.total(), 'task')}: {states}")


def _tell_what_next(driver: Driver, store: str | None, is_left_undone: bool) -> None:
    from jobtape._base.settings import store_flag
    from jobtape._batch.driver.report import findings_of
    from jobtape._cli.findings import print_briefly

    options = store_flag(store)
    words = f"{shlex.quote(driver.batch.job)}{options}"
    has_failures = driver.standings.trials or is_left_undone
    findings = [one for one in findings_of(driver, options) if one.cause != "cancelled"] if has_failures else []
    print_briefly(findings, _FINDINGS_IN_FULL)
    if findings or is_left_undone:
        say(f"more: jobtape why {words}" + f"; again: jobtape redo {words}" * is_left_undone)
    elif os.isatty(2):
        say(f"for the output: jobtape logs {words}")
