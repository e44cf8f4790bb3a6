"""Diagnoses an attempt that has ended, and describes it in the terms that `retry` and `blame` need."""

from jobtape._base.units import MIB, SECOND_US
from jobtape._batch.driver.retry import Failure
from jobtape._batch.hosts.blame import FinishedAttempt, program_of
from jobtape._diagnosis import tapes
from jobtape._diagnosis.diagnosis import diagnose
from jobtape._diagnosis.findings import summary_of
from jobtape._diagnosis.rules import Rulebook
from jobtape._format.launches import NODE_FAILURE
from jobtape._format.records import CANCELLED, CUT_OFF, SUCCEEDED
from jobtape._store.tape import StoredTape

_MAX_BYTES_PER_LOG = 16 * MIB


def finished_attempt_of(tape: StoredTape, rulebook: Rulebook) -> FinishedAttempt:
    start, outcome = tape.start, tape.outcome
    launch = start.launch.id if start.launch else start.id
    attempt = FinishedAttempt(start.task, start.host, start.time_us, program_of(start.command), launch)
    if tape.state == SUCCEEDED or not (diagnosis := diagnose(rulebook, tapes.attempt_of(tape), _MAX_BYTES_PER_LOG)):
        return attempt
    cause = "cancelled" if tape.state == CANCELLED else diagnosis.explanation.cause
    end = tape.scheduler_end
    is_bystander = cause == NODE_FAILURE and end is not None and end.report.host not in (None, start.host)
    was_interrupted = (
        outcome.reason == CUT_OFF if outcome else cause != NODE_FAILURE and end is not None and end.report.was_killed
    )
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
