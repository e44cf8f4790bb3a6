"""Where Dagster's log keys lie among jobs and tasks.

    [RUN, "compute_logs", "load@xkcdabcd"]    RUN/load
    ["backfill", ID, TIME]                    backfill.ID/TIME
    [REPOSITORY, SENSOR, "4711"]              REPOSITORY.SENSOR.4000/4711
    [REPOSITORY, SCHEDULE, "20260310_090000"] REPOSITORY.SCHEDULE.20260310/20260310_090000

Ticks go on for ever, so they are split into jobs that end, and that `gc` can therefore remove.

Names only say where to look, and two keys may share them, as a step's retries do. What ties a tape to
its key is a value in its start record, so Dagster neither reads nor deletes a tape that it did not make.
"""

import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from jobtape._base.errors import InvalidArgument
from jobtape._format.names import LAST, to_name
from jobtape._format.records import Start

LogKey = Sequence[str]

RUN_LOGS = "compute_logs"

_VALUE = "log_key"
_NAME_CHARS = 200
_TICK = re.compile(r"(?P<day>[0-9]{8})_[0-9]{6}|[0-9]{1,20}")
_TICK_IDS_PER_JOB = 1000


def job_of(log_key: LogKey) -> str:
    *prefix, last = _checked(log_key)
    if may_hold_ticks(prefix) and (tick := _TICK.fullmatch(last)):
        prefix.append(tick["day"] or str(int(last) // _TICK_IDS_PER_JOB * _TICK_IDS_PER_JOB))
    return job_under(prefix or [last])


def may_hold_ticks(prefix: LogKey) -> bool:
    return len(prefix) == 2 and prefix[0] != "backfill" and prefix[1] != RUN_LOGS


def job_under(prefix: LogKey) -> str:
    """Returns the job of the keys, other than ticks, that lie directly under a prefix."""
    name = _name(".".join(prefix[:1] if list(prefix[1:]) == [RUN_LOGS] else prefix)).replace("/", "_")
    return f"{name}_" if name == LAST else name


def task_of(log_key: LogKey) -> str:
    return _name(_checked(log_key)[-1].partition("@")[0])


def with_steps(file_key: str, steps: Sequence[str]) -> str:
    """Returns a file key whose task is named after the steps."""
    if not steps:
        return file_key
    return f"{steps[0]}@{file_key}" if len(steps) == 1 else f"{steps[0]}-and-{len(steps) - 1}-more@{file_key}"


def run_of(log_key: LogKey) -> str | None:
    return log_key[0] if list(log_key[1:-1]) == [RUN_LOGS] else None


def path_of(log_key: LogKey) -> str:
    """Returns the key as it is in a URL."""
    return "/".join(quote(part, safe="@", errors="surrogatepass") for part in log_key)


def values_of(log_key: LogKey) -> dict[str, str]:
    return {_VALUE: path_of(log_key)}


def key_in(start: Start) -> list[str]:
    """Returns a tape's log key, which is empty if the tape is not Dagster's."""
    path = start.values.get(_VALUE) if start.kind == "capture" else None
    return [] if path is None else [unquote(part, errors="surrogatepass") for part in path.split("/")]


def _name(text: str) -> str:
    return to_name(text[:_NAME_CHARS])


def _checked(log_key: LogKey) -> LogKey:
    if isinstance(log_key, str) or not log_key or not all(isinstance(part, str) for part in log_key):
        raise InvalidArgument(f"a log key is a list of one or more strings, not {log_key!r}")
    return log_key
