"""What Dagster does not tell a compute log manager: which steps a capture is for, and how they ended."""

import threading
from types import FrameType

from dagster import DagsterEventType, EventLogEntry
from dagster._utils.error import SerializableErrorInfo  # type: ignore[attr-defined]  # Its one home in all versions.

from jobtape._api.capture import failure_with
from jobtape._base.units import now_us
from jobtape._format.records import CANCELLED, STOPPED, Outcome

_FAILURES = (DagsterEventType.STEP_FAILURE, DagsterEventType.STEP_UP_FOR_RETRY)
_WRAPPERS = ("Dagster", "RetryRequested")
_INTERRUPTIONS = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")


def steps_planned_in(frame: FrameType) -> list[str]:
    """The steps that the frame is about to run, if it is Dagster's executor.

    The event that lists them comes only once the tape has its name. If Dagster moves them, tasks go
    by its random file keys, and nothing else changes.
    """
    if frame.f_code.co_name != "inner_plan_execution_iterator":
        return []
    steps = frame.f_locals.get("step_keys")
    return [str(step) for step in steps] if isinstance(steps, list) else []


class StepResults:
    """Hears a run's events, since a step's exception becomes one and never leaves the capture."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        self._failures: dict[str, SerializableErrorInfo | None] = {}

    def hear(self, entry: EventLogEntry) -> None:
        event = entry.dagster_event
        if event is None or event.step_key is None or threading.get_ident() != self._thread:
            return
        if event.event_type in _FAILURES:
            self._failures[event.step_key] = getattr(event.event_specific_data, "error", None)
        elif event.is_step_success:
            self._failures.pop(event.step_key, None)

    def close(self) -> Outcome | None:
        """The first failure that no retry made good. Dagster keeps a listener for ever, so this one goes deaf."""
        self._thread = None
        if not self._failures:
            return None
        step, error = next(iter(self._failures.items()))
        while error and error.cause and (error.cls_name or "").startswith(_WRAPPERS):
            error = error.cause
        if error and error.cls_name in _INTERRUPTIONS:
            return Outcome(CANCELLED, now_us(), reason=STOPPED, message=f"Dagster interrupted the step {step}")
        return failure_with(f"In the step {step}:\n{_traceback_of(error) if error else 'it failed'}")


def _traceback_of(error: SerializableErrorInfo) -> str:
    """As Python prints it, which is how `why` reads it."""
    text = f"Traceback (most recent call last):\n{''.join(error.stack)}{error.message}"
    if error.cause is None:
        return text
    return (
        f"{_traceback_of(error.cause)}\nThe above exception was the direct cause of the following exception:\n\n{text}"
    )
