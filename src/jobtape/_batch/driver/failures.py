"""Diagnoses a batch's failed attempts: one at a time to decide on retries, and all together for the final report."""

import functools
from collections.abc import Mapping

from jobtape._base.units import MIB, SECOND_US
from jobtape._batch.attempt_index import AttemptIndex, launched
from jobtape._batch.driver.bad_hosts import FinishedAttempt, program_of
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.driver.policy import Failure
from jobtape._diagnosis import tapes
from jobtape._diagnosis.diagnosis import diagnose
from jobtape._diagnosis.evidence import AttemptEvidence, Log
from jobtape._diagnosis.findings import Finding, explain, summary_of
from jobtape._diagnosis.good_runs import GoodRuns
from jobtape._diagnosis.rules import Rulebook
from jobtape._format.launches import NODE_FAILURE, TIME_LIMIT
from jobtape._format.packs import TapeSummary
from jobtape._format.records import CANCELLED, CUT_OFF, KILLED, SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._schedulers.placement import script_name_in
from jobtape._store.tape import StoredTape

_BYTES_PER_LOG_FOR_RETRY = 16 * MIB

_BYTES_PER_LOG_FOR_REPORT = 64 * MIB


def finished_attempt_of(tape: StoredTape, rulebook: Rulebook) -> FinishedAttempt:
    """Describes an attempt that has ended, as the retry policy and the blaming of hosts need it."""
    start, outcome = tape.start, tape.outcome
    launch = start.launch.id if start.launch else start.id
    program = program_of(start.command, script_name_in(start.command, start.environment))
    attempt = FinishedAttempt(start.task, start.host, start.time_us, program, launch)
    if tape.state == SUCCEEDED or not (
        diagnosis := diagnose(rulebook, tapes.attempt_of(tape), _BYTES_PER_LOG_FOR_RETRY)
    ):
        return attempt
    cause = "cancelled" if tape.state == CANCELLED else diagnosis.explanation.cause
    if cause != "cancelled" and diagnosis.explanation.ended_by == TIME_LIMIT:  # The limit is a fact, and beats a guess.
        cause = TIME_LIMIT
    end = tape.scheduler_end
    # A launch has one node. If it was requeued, its end names the node that it moved to.
    is_bystander = (
        cause == NODE_FAILURE and not start.launch and end is not None and end.report.host not in (None, start.host)
    )
    if cause == NODE_FAILURE:  # What succeeded there while it still ran does not speak for the node.
        attempt = attempt._replace(time_us=max(start.time_us, tape.modified_us))
    if outcome and outcome.reason != KILLED:
        was_interrupted = outcome.reason == CUT_OFF
    else:  # Its worker had no warning, so only the end of its launch can tell.
        was_interrupted = cause != NODE_FAILURE and end is not None and end.report.was_killed
    vitals = tape.status.vitals
    failure = Failure(
        start.host,
        cause,
        summary_of([diagnosis]),
        started=outcome.started if outcome else True,
        was_cut_off=was_interrupted or is_bystander,
        was_requeued=tape.was_requeued,
        limit_bytes=vitals.memory_limit_bytes or vitals.peak_memory_bytes,
        elapsed_s=((outcome.time_us if outcome else tape.modified_us) - start.time_us) / SECOND_US,
        reason=outcome.reason if outcome else None,
    )
    return attempt._replace(failure=failure, need=outcome.need if outcome else None)


def findings_of(batch: OpenBatch, states: Mapping[int, str], store_flag: str) -> list[Finding]:
    """Returns the findings of the newest rounds. `store_flag` goes into the commands that show more."""
    index, schedule, attempts = batch.attempt_index, batch.schedule, []
    for summary in sorted(index, key=lambda summary: launched(summary).task):
        task = launched(summary).task
        if summary.state == SUCCEEDED:
            name, logs = batch.ledger.name_of(task), functools.partial(_logs_of, index, summary)
            attempts.append(AttemptEvidence(summary.id, name, False, logs, job=batch.batch.job, host=summary.host))
        elif schedule.submissions[launched(summary).submission].round in batch.newest_rounds:
            attempt = tapes.attempt_of(index.tape(summary), store_flag, states.get(task) == SUCCEEDED)
            attempts.append(attempt._replace(success=index.tape(index.of(task)[-1]) if attempt.is_recovered else None))
    has_successes = any(attempt.has_failed is False for attempt in attempts)
    earlier = None if has_successes else GoodRuns(Catalog(batch.location), {}).of
    return explain(batch.rulebook, attempts, _BYTES_PER_LOG_FOR_REPORT, earlier, is_brief=True)


def _logs_of(attempt_index: AttemptIndex, summary: TapeSummary) -> list[Log]:
    return list(tapes.attempt_of(attempt_index.tape(summary)).logs())
