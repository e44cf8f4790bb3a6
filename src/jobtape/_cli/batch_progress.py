"""Drives a batch for `map`, `redo` and `run --on`, and tells the user how it goes."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from jobtape._base.errors import Error, InvalidArgument
from jobtape._base.settings import store_flag
from jobtape._base.text import printable, say
from jobtape._base.units import count_of
from jobtape._batch.client import create_single_task, drive_with_output, start_detached
from jobtape._batch.driver.driver import Driver
from jobtape._cli.notifying import notifying
from jobtape._format.records import CANCELLED, FAILED, HUNG, LOST, OUT_OF_TIME, PENDING, RUNNING, STATES, SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._runner.outcomes import EXIT_OWN_FAILURE, EXIT_TIME_LIMIT
from jobtape._system.own_processes import exit_with

if TYPE_CHECKING:
    from jobtape._diagnosis.findings import Finding

_FINDINGS_IN_FULL = 3


def drive(
    driver: Driver, catalog: Catalog, detach: bool, store: str | None, named: Collection[int] = (), show: bool = False
) -> int:
    """Runs a batch to its end, or detaches it. The exit status covers the tasks in `named`, or else all of them.

    With `show`, the tasks' output takes the place of the progress bar.
    """
    with notifying(catalog.location, [driver.batch.job]):
        return drive_in_background(driver, catalog) if detach else _drive_here(driver, catalog, store, named, show)


def _drive_here(driver: Driver, catalog: Catalog, store: str | None, named: Collection[int], show: bool) -> int:
    was_interrupted, is_whole = cancel_on_ctrl_c(driver), True
    if show:
        from jobtape._cli.shown_output import drive_and_show

        is_whole = drive_and_show(driver, catalog)
    elif sys.stderr and sys.stderr.isatty():
        with _progress_bar(driver) as update:
            driver.run(lambda: update() or not driver.is_done)
    else:
        driver.run()
    _print_summary(driver, store)
    if was_interrupted():
        exit_with(-signal.SIGINT)
    states = driver.task_states.states
    return 0 if is_whole and all(states[task] == SUCCEEDED for task in named or states) else 1


def drive_in_background(driver: Driver, catalog: Catalog) -> int:
    """Submits the first launches, leaves the rest to a background driver, and prints the job's name."""
    if refusal := start_detached(driver, catalog.location):
        say(refusal)
    click.echo(driver.batch.job)
    return 1 if refusal else 0


def cancel_on_ctrl_c(driver: Driver) -> Callable[[], bool]:
    """Makes Ctrl-C cancel the batch, and returns a function that tells whether it has.

    A second Ctrl-C exits at once. Any other signal ends only the driver.
    """
    received = []

    def on_interrupt(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        if os.isatty(2):
            os.write(2, b"\n")  # The line holds the progress bar, and ^C.
        say("cancelling; the logs are kept")
        driver.interrupt("cancelled by Ctrl-C")

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, on_interrupt)
    return lambda: bool(received)


def _print_summary(driver: Driver, store: str | None) -> None:
    counts, job = driver.task_states.counts, driver.batch.job
    is_left_undone = counts[SUCCEEDED] < counts.total()
    if driver.task_states.failed_attempts or is_left_undone or os.isatty(2):
        _print_next_steps(driver, store, is_left_undone)
    states = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state] and state != PENDING)
    say(f"{job}: {count_of(counts.total(), 'task')}: {states}")


def _print_next_steps(driver: Driver, store: str | None, is_left_undone: bool) -> None:
    """Prints the first few findings, and the commands that the user is likely to want next."""
    from jobtape._batch.driver.failures import findings_of

    options = store_flag(store)
    words = f"{shlex.quote(driver.batch.job)}{options}"
    has_failures = driver.task_states.failed_attempts or is_left_undone
    found = findings_of(driver, driver.task_states.states, options) if has_failures else []
    findings = [one for one in found if one.cause != "cancelled"]
    print_briefly(findings)
    if findings or is_left_undone:
        say(f"more: jobtape why {words}" + f"; again: jobtape redo {words}" * is_left_undone)
    elif os.isatty(2):
        say(f"for the output: jobtape logs {words}")


def print_briefly(findings: Sequence["Finding"]) -> None:
    """Prints the first few findings, each in a few lines."""
    from jobtape._diagnosis.findings import brief_details, describe_tasks

    for finding in findings[:_FINDINGS_IN_FULL]:
        say(f"{finding.cause}{' (recovered)' * finding.recovered}: {finding.summary}")
        for line in (f"  {describe_tasks(finding)}", *brief_details(finding)):
            say(line)
    if len(findings) > _FINDINGS_IN_FULL:
        say(f"and {len(findings) - _FINDINGS_IN_FULL} more kinds of failure")


@contextlib.contextmanager
def _progress_bar(driver: Driver) -> Iterator[Callable[[], None]]:
    """Shows a progress bar, and yields the function that updates it. The driver's notices appear above it."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, no_color=bool(os.environ.get("NO_COLOR")), highlight=False)
    name, note = (TextColumn(f"{{task.{field}}}", markup=False) for field in ("description", "fields[note]"))
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as bar:
        console.show_cursor()  # A hidden cursor would stay hidden after a signal that ends or suspends us.
        row = bar.add_task(printable(driver.batch.job), total=driver.ledger.schedule.size, note="")
        notify, driver.on_notice = driver.on_notice, lambda text: console.out(f"jobtape: {printable(text)}")

        def update() -> None:
            counts = driver.task_states.counts
            notes = [f"{counts[state]:,} {state}" for state in (RUNNING, FAILED, LOST, CANCELLED) if counts[state]]
            notes += [f"waiting: {printable(reason)}"] if (reason := driver.waits_for) else []
            ended = counts.total() - counts[PENDING] - counts[RUNNING]
            bar.update(row, total=counts.total(), completed=ended, note=", ".join(notes))

        try:
            yield update
        finally:
            driver.on_notice = notify


def run_on_engine(command: Sequence[str], detach: bool, options: dict[str, Any]) -> int:
    """Carries out `run --on`, and returns the status to end with: an exit code, or a signal's number negated."""
    try:
        plan, driver = create_single_task(command, detach, options)
    except InvalidArgument:
        raise
    except Error as error:
        say(str(error))
        return EXIT_OWN_FAILURE
    with notifying(plan.config.location, [driver.batch.job]):
        if detach:
            return drive_in_background(driver, Catalog(plan.config.location)) and EXIT_OWN_FAILURE
        was_interrupted = cancel_on_ctrl_c(driver)
        is_whole = drive_with_output(plan, driver)
    if was_interrupted():
        return -signal.SIGINT
    return _final_status(driver, options["store"], bool(options["quiet"])) or (0 if is_whole else EXIT_OWN_FAILURE)


def _final_status(driver: Driver, store: str | None, is_quiet: bool) -> int:
    """Explains the last attempt if it failed, and returns the status that it stands for."""
    from jobtape._cli.failure_summary import format_failure

    if not (summaries := driver.attempt_index.of(0)):
        return EXIT_OWN_FAILURE
    tape = driver.attempt_index.tape(summaries[-1])
    if (outcome := tape.outcome) and outcome.state == SUCCEEDED:
        return 0
    if not outcome or outcome.signal != signal.SIGPIPE:  # That is the user's own `| head`.
        os.write(2, format_failure(tape, store_flag(store), is_quiet, driver.location))
    if outcome is None:
        return EXIT_OWN_FAILURE
    if outcome.reason in (OUT_OF_TIME, HUNG):
        return EXIT_TIME_LIMIT
    return -outcome.signal if outcome.signal else outcome.exit_code or EXIT_OWN_FAILURE
