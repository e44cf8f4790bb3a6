"""Recording what a run's events tell and its compute logs cannot: the run itself, and steps that fail uncaptured.

A run has a task of its own, which lasts from its start to its end. So the job runs between steps, and fails if the run
does, whatever became of the steps.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from dagster import DagsterEvent, DagsterEventType, DagsterInstance, EventLogEntry
from dagster._utils.error import SerializableErrorInfo  # type: ignore[attr-defined]  # Its one home in all versions.

from jobtape._api.capture import TextTape, failure_with
from jobtape._base.errors import Error, describe
from jobtape._base.text import say, storable
from jobtape._base.units import now_us
from jobtape._format.records import CANCELLED, FAILED, STOPPED, SUCCEEDED, TASKS_FAILED, Outcome
from jobtape._runner.plan import Plan
from jobtape.dagster._log import RUN_LOGS, LogKey

STEP_FAILURES = (DagsterEventType.STEP_FAILURE, DagsterEventType.STEP_UP_FOR_RETRY)

_RUN_TASK = "dagster-run"  # No op can have a dash in its name.
_RUN_ENDS = (DagsterEventType.RUN_SUCCESS, DagsterEventType.RUN_FAILURE, DagsterEventType.RUN_CANCELED)
_WRAPPERS = ("Dagster", "RetryRequested")
_STEP_ERRORS = "DagsterSubprocessError"  # It only quotes the errors of the steps' processes.
_INTERRUPTIONS = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")


def is_recorded(entry: EventLogEntry) -> bool:
    return entry.dagster_event_type in (DagsterEventType.RUN_START, *_RUN_ENDS, *STEP_FAILURES)


class RunRecorder:
    """Records the events that this process reports. If it dies during a run, the run's task fails."""

    def __init__(self, plan_for: Callable[[LogKey], Plan]) -> None:
        self._plan_for = plan_for
        self._open: dict[str, TextTape] = {}
        self._capturing_threads: list[int] = []

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Notes that this thread's steps are being captured, so that their failures need no tape of their own."""
        self._capturing_threads.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._capturing_threads.remove(thread)

    def handle_event(self, instance: DagsterInstance, entry: EventLogEntry) -> None:
        """Takes an event that `is_recorded`, once it is stored. A failure to record it does not fail the run."""
        event, run_id = entry.get_dagster_event(), entry.run_id
        try:
            if event.step_key and event.event_type in STEP_FAILURES:
                if threading.get_ident() not in self._capturing_threads:
                    self._record_uncaptured(instance, run_id, event.step_key, event)
            else:
                self._record_run(run_id, event)
        except (Error, OSError) as error:
            say(f"cannot record {event.event_type_value} of the run {run_id}: {describe(error)}")

    def _record_run(self, run_id: str, event: DagsterEvent) -> None:
        """A run may end without having started in this process, as when its launch fails."""
        if run_id not in self._open:
            self._open[run_id] = TextTape(self._plan_for([run_id, RUN_LOGS, _RUN_TASK]).with_start(is_overall=True))
        self._open[run_id].write(_text_of(event))
        if event.event_type in _RUN_ENDS:
            self._open.pop(run_id).end(_outcome_of_run(event))

    def _record_uncaptured(self, instance: DagsterInstance, run_id: str, step: str, event: DagsterEvent) -> None:
        if not _was_captured(instance, run_id, step):
            tape = TextTape(self._plan_for([run_id, RUN_LOGS, step]))
            tape.write(_text_of(event))
            tape.end(outcome_of_step(step, _error_in(event)))


def outcome_of_step(step: str, error: SerializableErrorInfo | None) -> Outcome:
    error = _unwrapped(error)
    if error and error.cls_name in _INTERRUPTIONS:
        return Outcome(CANCELLED, now_us(), reason=STOPPED, message=f"Dagster interrupted the step {step}")
    return failure_with(f"In the step {step}:\n{_traceback_of(error) if error else 'it failed'}")


def _outcome_of_run(event: DagsterEvent) -> Outcome:
    message = storable(event.message or "")
    if event.event_type == DagsterEventType.RUN_SUCCESS:
        return Outcome(SUCCEEDED, now_us(), 0)
    if event.event_type == DagsterEventType.RUN_CANCELED:
        return Outcome(CANCELLED, now_us(), reason=STOPPED, message=message)
    if (error := _unwrapped(_error_in(event))) and error.cls_name != _STEP_ERRORS:
        return failure_with(_traceback_of(error))
    return Outcome(FAILED, now_us(), 1, reason=TASKS_FAILED, message=message)


def _was_captured(instance: DagsterInstance, run_id: str, step: str) -> bool:
    """Tells whether a capture began for the step's attempt that has just failed, in whichever process."""
    kinds = []
    for entry in instance.all_logs(run_id, of_type={DagsterEventType.LOGS_CAPTURED, *STEP_FAILURES}):
        event = entry.get_dagster_event()
        is_capture = event.event_type == DagsterEventType.LOGS_CAPTURED
        if step in (event.logs_captured_data.step_keys if is_capture else [event.step_key]):
            kinds.append(event.event_type)
    return len(kinds) > 1 and kinds[-2] != DagsterEventType.STEP_UP_FOR_RETRY


def _error_in(event: DagsterEvent) -> SerializableErrorInfo | None:
    return getattr(event.event_specific_data, "error", None)


def _text_of(event: DagsterEvent) -> str:
    error = _error_in(event)
    return f"{event.message}\n{_traceback_of(error) if error else ''}"


def _unwrapped(error: SerializableErrorInfo | None) -> SerializableErrorInfo | None:
    """Returns the user's own error from inside those that Dagster has wrapped it in."""
    while error and error.cause and (error.cls_name or "").startswith(_WRAPPERS):
        error = error.cause
    return error


def _traceback_of(error: SerializableErrorInfo) -> str:
    """Formats an error as Python prints it, which is the form that `why` reads."""
    text = f"Traceback (most recent call last):\n{''.join(error.stack)}{error.message}"
    if error.cause is None:
        return text
    return (
        f"{_traceback_of(error.cause)}\nThe above exception was the direct cause of the following exception:\n\n{text}"
    )
