"""`run --on`, which runs a batch of one task and passes its output through."""

import os
import signal
from collections.abc import Sequence
from typing import Any

from jobtape._base.errors import Error, InvalidArgument
from jobtape._base.settings import store_flag
from jobtape._base.text import say
from jobtape._batch.client import create_single_task, drive_with_output
from jobtape._batch.driver.driver import Driver
from jobtape._cli.batch_progress import cancel_on_ctrl_c, drive_in_background
from jobtape._format.records import OUT_OF_TIME, SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._runner.outcomes import EXIT_OWN_FAILURE, EXIT_TIME_LIMIT


def run_on_engine(command: Sequence[str], detach: bool, options: dict[str, Any]) -> int:
    """Carries out `run --on`, and returns the status to end with: an exit code, or a signal's number negated."""
    try:
        plan, driver = create_single_task(command, detach, options)
    except InvalidArgument:
        raise
    except Error as error:
        say(str(error))
        return EXIT_OWN_FAILURE
    if detach:
        return drive_in_background(driver, Catalog(plan.config.location)) and EXIT_OWN_FAILURE
    was_interrupted = cancel_on_ctrl_c(driver)
    is_whole = drive_with_output(plan, driver)
    if was_interrupted():
        return -signal.SIGINT
    return _final_status(driver, options["store"], bool(options["quiet"])) or (0 if is_whole else EXIT_OWN_FAILURE)


def _final_status(driver: Driver, store: str | None, is_quiet: bool) -> int:
    """Explains the last attempt if it failed, and returns the status that it stands for."""
    from jobtape._cli.epilogue import compose

    if not (summaries := driver.attempt_index.of(0)):
        return EXIT_OWN_FAILURE
    tape = driver.attempt_index.tape(summaries[-1])
    if (outcome := tape.outcome) and outcome.state == SUCCEEDED:
        return 0
    if not outcome or outcome.signal != signal.SIGPIPE:  # That is the user's own `| head`.
        os.write(2, compose(tape, store_flag(store), is_quiet))
    if outcome is None:
        return EXIT_OWN_FAILURE
    if outcome.reason == OUT_OF_TIME:
        return EXIT_TIME_LIMIT
    return -outcome.signal if outcome.signal else outcome.exit_code or EXIT_OWN_FAILURE
