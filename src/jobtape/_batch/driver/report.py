"""Explains a batch's failures from what its driver has in hand. Only the tapes that failed are read."""

import functools

from jobtape._base.units import MIB
from jobtape._batch.driver.attempt_index import AttemptIndex, launched
from jobtape._batch.driver.driver import Driver
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import Attempt, Log
from jobtape._diagnosis.findings import Finding, explain
from jobtape._format.packs import TapeSummary
from jobtape._format.records import SUCCEEDED

_MAX_BYTES_PER_LOG = 64 * MIB


def findings_of(driver: Driver, store_flag: str) -> list[Finding]:
    """Returns the findings of the last round. `store_flag` goes into the commands that show more."""
    attempt_index, schedule, attempts = driver.attempt_index, driver.ledger.schedule, []
    for summary in sorted(attempt_index, key=lambda summary: launched(summary).task):
        task, name = launched(summary).task, driver.ledger.name_of(launched(summary).task)
        if summary.state == SUCCEEDED:
            logs = functools.partial(_logs_of, attempt_index, summary)
            attempts.append(Attempt(summary.id, name, False, logs, job=driver.batch.job, host=summary.host))
        elif schedule.submissions[launched(summary).submission].round == schedule.last_round:
            is_recovered = driver.task_states.states.get(task) == SUCCEEDED
            attempts.append(tapes.attempt_of(attempt_index.tape(summary), store_flag, is_recovered))
    return explain(driver.task_states.rulebook, attempts, _MAX_BYTES_PER_LOG)


def _logs_of(attempt_index: AttemptIndex, summary: TapeSummary) -> list[Log]:
    return list(tapes.attempt_of(attempt_index.tape(summary)).logs())
