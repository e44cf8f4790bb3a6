"""Turns tapes into the attempts and logs that a diagnosis works on."""

import functools
import shlex
from collections.abc import Iterable

from jobtape._diagnosis.evidence import HANG, UNKNOWN, AttemptEvidence, EndEvidence, Explanation, Log, Silence
from jobtape._format import gaps, hangs
from jobtape._format.keys import Span
from jobtape._format.launches import (
    CANCELLED,
    LAUNCH_FAILURE,
    NODE_FAILURE,
    OUT_OF_MEMORY,
    PREEMPTED,
    REQUEUED,
    TIME_LIMIT,
    UNRECORDED,
    Report,
)
from jobtape._format.names import STDERR
from jobtape._format.pieces import Frame
from jobtape._format.records import (
    CUT_OFF,
    FAILED,
    HUNG,
    LOST,
    NOT_LAUNCHED,
    NOT_STAGED,
    NOT_STARTED,
    OUT_OF_TIME,
    RAISED,
    RUNNING,
    STOPPED,
    SUCCEEDED,
    TAPE_MISSING,
    TASKS_FAILED,
)
from jobtape._format.states import SchedulerEnd
from jobtape._jobs.job import StoredJob
from jobtape._jobs.stacks import stalls_in
from jobtape._jobs.summaries import fatal_scheduler_end
from jobtape._secrets.detection import own_masker
from jobtape._secrets.masking import REACH_BYTES
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

_STAGING_ADVICE = "Check the input's source and its digest, and that the nodes can reach it."
_MISSING_TAPE_ADVICE = (
    "The job itself may have gone well. See what deleted files from the store, such as a purge of scratch space. "
    "Restore them from a backup, or forget the attempt with `jobtape rm`."
)
_CAUSE_OF_REASON = {OUT_OF_TIME: "time-limit", STOPPED: "cancelled", HUNG: HANG}
_SILENCES_TOLD = 3
_VERDICT_SUMMARIES = {
    TIME_LIMIT: "the scheduler ended it at its time limit",
    OUT_OF_MEMORY: "the scheduler says that it ran out of memory",
    CANCELLED: "it was cancelled through the scheduler",
    PREEMPTED: "the scheduler preempted it",
    NODE_FAILURE: "the scheduler lost its node",
}

_masker = functools.cache(own_masker)


class StreamLog:
    def __init__(self, tape: StoredTape, name: str, store_flag: str) -> None:
        self._reader = reader = StreamReader(tape, name)
        self.source = f"{ref_of(tape)} {name}"
        self.held = gaps.subtract(Span(0, size), reader.known_gaps()) if (size := reader.size) else []
        self._tape, self._name, self._store_flag = tape, name, store_flag

    def read(self, start: int, end: int) -> bytes:
        """Reads a range with secrets masked, since a tape may have them still and a quote may cut one in two."""
        held = next((span for span in self.held if span.start <= start and end <= span.end), Span(start, end))
        first = max(held.start, start - REACH_BYTES)
        found = self._reader.frames(first, min(held.end, end + REACH_BYTES))
        # Damaged bytes read as blank lines, so that cursors stay right.
        data = b"".join(one.data if isinstance(one, Frame) else b"\n" * (one.end - one.start) for one in found)
        return _masker().mask(data)[start - first : end - first]

    def time_at(self, cursor: int) -> int:
        frame = self._reader.frame_at(cursor)
        return frame.time_at(cursor) if isinstance(frame, Frame) else 0

    def command_at(self, cursor: int) -> str:
        words = ["jobtape", "logs", ref_of(self._tape), "--stream", self._name, "--cursor", str(cursor)]
        return f"{shlex.join(words)}{self._store_flag} | less"

    def release(self) -> None:
        self._reader.release()


class _Text:
    """A log whose text comes from a record, and not from a stream."""

    def __init__(self, source: str, data: bytes, time_us: int) -> None:
        self._data, self._time_us = _masker().mask(data), time_us
        self.source = source
        self.held = [Span(0, len(data))]

    def read(self, start: int, end: int) -> bytes:
        return self._data[start:end]

    def time_at(self, cursor: int) -> int:
        return self._time_us

    def command_at(self, cursor: int) -> None:
        return None

    def release(self) -> None:
        pass


def attempts_of(job: StoredJob, store_flag: str = "") -> list[AttemptEvidence]:
    """Returns a job's attempts that have ended or hung. `store_flag` goes into the commands that show more."""
    attempts, silences = [], _silences_in(job.tapes)
    has_failed_task = any(tape.state in (FAILED, LOST) and not tape.start.is_overall for tape in job.newest)
    for task in job.tasks:
        successes = [tape.number for tape in task.attempts if tape.state == SUCCEEDED]
        is_rerunning = task.state == RUNNING and any(tape.was_requeued for tape in task.attempts)
        for tape in task.attempts:
            only_repeats = has_failed_task and tape.outcome and tape.outcome.reason == TASKS_FAILED
            silence = silences.get(tape)
            if (tape.state != RUNNING or (silence and silence.conclusion.is_hung)) and not only_repeats:
                attempt = _attempt_of(tape, store_flag, tape.number < max(successes, default=0), silence)
                if attempt.is_recovered:
                    attempt = attempt._replace(success=[one for one in task.attempts if one.state == SUCCEEDED][-1])
                attempts.append(attempt._replace(is_requeued=is_rerunning or task.queued is not None))
    return attempts


def attempt_of(tape: StoredTape, store_flag: str = "", is_recovered: bool = False) -> AttemptEvidence:
    """Returns an attempt as its own tape shows it. A cancel stays one, since a driver must not retry that."""
    end = fatal_scheduler_end(tape) if tape.state != SUCCEEDED and tape.status.looks else None
    silences = {} if end and end.report.verdict == CANCELLED else _silences_in([tape])
    return _attempt_of(tape, store_flag, is_recovered, silences.get(tape))


def describe_silences(job: StoredJob) -> list[str]:
    """Says what was seen of the running attempts that are silent, and yet are not known to have hung."""
    return [
        f"{ref_of(tape)}: {hangs.describe_silence(conclusion, look)}"
        for team, conclusion, look in stalls_in(job.newest)
        if not conclusion.is_hung and (tape := next((one for one in team if one.state == RUNNING), None))
    ][:_SILENCES_TOLD]


def _silences_in(tapes: Iterable[StoredTape]) -> dict[StoredTape, Silence]:
    silences = {}
    for team, conclusion, look in stalls_in(tapes):
        # If a rank failed before the look, that is the cause, and nobody is a suspect.
        gone = [tape for tape in team if tape.outcome and tape.outcome.time_us < look.time_us]
        has_other_cause = any(tape.state != SUCCEEDED for tape in gone)
        for tape in team:
            is_suspect = tape.task_name in conclusion.suspects and not has_other_cause
            if tape not in gone or (is_suspect and conclusion.is_hung):
                silences[tape] = Silence(conclusion, look, is_suspect)
    return silences


def _attempt_of(tape: StoredTape, store_flag: str, is_recovered: bool, silence: Silence | None) -> AttemptEvidence:
    start, outcome = tape.start, tape.outcome
    has_failed = tape.state != SUCCEEDED
    ending = _ending_of(tape) if has_failed and tape.state != RUNNING else EndEvidence()
    has_failed |= silence is not None and silence.is_suspect and silence.conclusion.is_hung
    return AttemptEvidence(
        source=ref_of(tape),
        task=tape.task_name,
        has_failed=has_failed,
        logs=functools.partial(_logs_of, tape, store_flag),
        ending=ending._replace(silence=silence),
        job=start.job,
        host=None if has_failed and is_bystander(tape) else start.host or None,
        start_us=start.time_us,
        end_us=outcome.time_us if outcome else tape.modified_us,
        is_recovered=is_recovered,
        values=start.values if start.launch else {},
        tape=tape,
    )


def ref_of(tape: StoredTape) -> str:
    """Returns a tape's reference. One that has not reached the store has no number yet, and goes by its id."""
    return tape.ref if tape.listing.objects else tape.start.ref


def split_source(source: str) -> tuple[str, str]:
    """Returns the reference and the stream in a log's source. A name has no "@", so the next space parts them."""
    names, _, rest = source.partition("@")
    number, _, stream = rest.partition(" ")
    return f"{names}@{number}", stream


def _logs_of(tape: StoredTape, store_flag: str) -> list[Log]:
    if (outcome := tape.outcome) and outcome.reason == RAISED and outcome.message:
        # It is what ended the capture, whatever else was printed, unless it only tells that a child failed.
        traceback = _Text(f"{ref_of(tape)} exception", outcome.message.encode(), outcome.time_us)
        is_a_childs = outcome.message.splitlines()[-1].startswith("subprocess.CalledProcessError")
        return [*(StreamLog(tape, name, store_flag) for name in tape.stream_names() if is_a_childs), traceback]
    logs: list[Log] = [StreamLog(tape, name, store_flag) for name in tape.stream_names()]
    has_it_already = outcome and (not outcome.started or outcome.reason == UNRECORDED)
    # The scheduler's lines name the dead node, which would pass for a bystander's own.
    end = None if has_it_already or tape.state == SUCCEEDED or is_bystander(tape) else fatal_scheduler_end(tape)
    is_unexplained = not (tape.start.launch or tape.scheduler_end) and (not outcome or tape.was_told_to_end)
    if (end or is_unexplained) and (records := tape.scheduler_records) and (output := records.output_of(tape.start)):
        time_us = end.time_us if end else tape.modified_us
        logs.append(_Text(f"{ref_of(tape)} {'launch' if tape.start.launch else 'scheduler'}", output, time_us))
    return logs


def is_bystander(tape: StoredTape) -> bool:
    """Tells whether it went down with a job of several nodes, and its own is not known to be the one that failed."""
    start, end = tape.start, tape.scheduler_end
    if start.launch or not start.placement or tape.state == SUCCEEDED:
        return False
    if end and end.report.verdict in (NODE_FAILURE, REQUEUED) and fatal_scheduler_end(tape):
        dead = end.report.host
    elif tape.was_requeued and tape.state == LOST and not end:
        dead = None
    else:
        return False
    return dead != start.host if dead else any(mark in (start.placement.nodes or "") for mark in ",[")


def explanation_in(report: Report) -> Explanation | None:
    summary = _VERDICT_SUMMARIES.get(report.verdict or "")
    return Explanation(report.verdict or UNKNOWN, summary, report.text) if summary else None


def _ending_of(tape: StoredTape) -> EndEvidence:
    outcome, placement, end = tape.outcome, tape.start.placement, fatal_scheduler_end(tape)
    was_closed = any(gap.reason == gaps.CLOSED for extent in tape.status.streams.values() for gap in extent.gaps)
    scheduler = placement.scheduler if placement else None
    known = EndEvidence(
        vitals=tape.status.vitals,
        scheduler=scheduler,
        was_output_closed=was_closed,
        is_lost=tape.state == LOST,
        time_us=outcome.time_us if outcome else tape.modified_us,
        has_verdict=bool(end and end.report.verdict),
        lacks_output=bool(outcome and outcome.reason == UNRECORDED and not tape.extent(STDERR).size),
    )
    whose = "its launch" if tape.start.launch else "its job"
    said = f"; {whose}: {end.report.text}" if end and end.report.text and end.report.verdict != LAUNCH_FAILURE else ""
    explanation = _explanation_of(tape, end)
    if outcome is None:
        remark = "it was lost: its recording stops with no end, as when a node dies or all is killed"
        if tape.listing.is_final and not tape.listing.pack:
            remark = "its recording has no end in this export, so it may still have been running"
        return known._replace(explanation=explanation, remark=remark + said)
    message = outcome.message + said if outcome.message and outcome.reason != RAISED else None
    return known._replace(exit_code=outcome.exit_code, signal=outcome.signal, explanation=explanation, remark=message)


def _explanation_of(tape: StoredTape, end: SchedulerEnd | None) -> Explanation | None:
    outcome = tape.outcome
    if outcome and outcome.reason == NOT_STARTED:
        cause = {126: "permission-denied", 127: "missing-executable"}.get(outcome.exit_code or 0, UNKNOWN)
        return Explanation(cause, outcome.message or cause)
    if outcome and outcome.reason == NOT_STAGED and outcome.cause:
        advice = _STAGING_ADVICE if outcome.cause == "missing-input" else ""
        return Explanation(outcome.cause, outcome.message or outcome.cause, kind=NOT_STAGED, advice=advice)
    if outcome and outcome.reason == TAPE_MISSING:
        return Explanation(UNKNOWN, outcome.message or TAPE_MISSING, kind=TAPE_MISSING, advice=_MISSING_TAPE_ADVICE)
    if outcome and (own := outcome.cause or _CAUSE_OF_REASON.get(outcome.reason or "")):
        return Explanation(own, outcome.message or own)
    if end and end.report.verdict == NODE_FAILURE and is_bystander(tape):
        which = f"its node {end.report.host}" if end.report.host else "one of its nodes"
        return Explanation(NODE_FAILURE, f"the scheduler ended the job when it lost {which}", end.report.text)
    if end and (explanation := explanation_in(end.report)):
        return explanation
    was_requeued = tape.was_requeued or bool(end and end.report.verdict == REQUEUED)
    if was_requeued and tape.state == LOST:
        return Explanation(NODE_FAILURE, "it vanished with no warning, and the scheduler requeued it")
    if was_requeued and outcome and (outcome.reason == CUT_OFF or (end and end.report.verdict == REQUEUED)):
        return Explanation(PREEMPTED, "the scheduler ended it, and requeued it")
    if outcome and outcome.reason == NOT_LAUNCHED and not tape.extent(STDERR).size:
        return Explanation(UNKNOWN, outcome.message or "it never started")
    return None
