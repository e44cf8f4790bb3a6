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
    census, schedule, attempts = driver.census, driver.ledger.schedule, []
    for gist in sorted(census, key=lambda gist: launched(gist).task):
        task, name = launched(gist).task, driver.ledger.name_of(launched(gist).task)
        if gist.state == SUCCEEDED:
            logs = functools.partial(_logs_of, census, gist)
            attempts.append(Attempt(gist.id, name, False, logs, job=driver.batch.job, host=gist.host))
        elif schedule.submissions[launched(gist).submission].round == schedule.last_round:
            is_recovered = driver.standings.states.get(task) == SUCCEEDED
            attempts.append(tapes.attempt_of(census.tape(gist), store_flag, is_recovered))
    return explain(driver.standings.rulebook, attempts, _MAX_BYTES_PER_LOG)


def _logs_of(census: AttemptIndex, gist: TapeSummary) -> list[Log]:
    return list(tapes.attempt_of(census.tape(gist)).logs())
