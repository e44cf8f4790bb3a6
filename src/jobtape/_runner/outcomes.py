"""The reasons for which jobtape ends a job, and the outcomes and exit statuses that they lead to."""

import msgspec

from jobtape._base.units import format_duration, now_us
from jobtape._format.records import CANCELLED, FAILED, HUNG, OUT_OF_TIME, STOPPED, SUCCEEDED, Outcome, Stop
from jobtape._system.host import signal_name

GRACE_S = 5.0
EXIT_TIME_LIMIT = 124
EXIT_OWN_FAILURE = 125


class StopReason(msgspec.Struct, frozen=True):
    """A reason for which jobtape ends a job. If `exit_status` is set, `run` exits with it in place of the job's."""

    state: str
    reason: str
    message: str
    exit_status: int | None = None

    def outcome(self, exit_code: int | None = None, signal: int | None = None) -> Outcome:
        return Outcome(self.state, now_us(), exit_code, signal, reason=self.reason, message=self.message)


def out_of_time(limit_s: float) -> StopReason:
    return StopReason(FAILED, OUT_OF_TIME, f"reached its time limit of {format_duration(limit_s)}", EXIT_TIME_LIMIT)


def stopped(stop: Stop) -> StopReason:
    if stop.hang is not None:
        return StopReason(FAILED, HUNG, f"{stop.hang}; --kill-stalled ended it", EXIT_TIME_LIMIT)
    return StopReason(SUCCEEDED if stop.ok else CANCELLED, STOPPED, f"stopped by {stop.user}", 0 if stop.ok else None)


def interrupted(number: int) -> StopReason:
    """Describes a signal that comes before there is a job to take it."""
    return StopReason(CANCELLED, STOPPED, f"ended by {signal_name(number)}")


def outcome_of(status: int, intervention: StopReason | None) -> Outcome:
    """Returns how a command ended. `status` is as in `subprocess`: an exit code, or a signal's number negated."""
    exit_code, number = (status, None) if status >= 0 else (None, -status)
    if intervention:
        return intervention.outcome(exit_code, number)
    return Outcome(FAILED if status else SUCCEEDED, now_us(), exit_code, number)
