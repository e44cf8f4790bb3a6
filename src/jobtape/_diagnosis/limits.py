"""Names the limit that worked, for tasks that ran out of memory or time and later succeeded."""

from collections.abc import Iterable

from jobtape._base.units import format_duration, format_size
from jobtape._diagnosis.evidence import AttemptEvidence
from jobtape._format.launches import OUT_OF_MEMORY, TIME_LIMIT


def limit_that_worked(cause: str, attempts: Iterable[AttemptEvidence]) -> str | None:
    """Returns advice for attempts that met a limit, if their tasks later succeeded under a known one."""
    if cause not in (OUT_OF_MEMORY, TIME_LIMIT):
        return None
    from jobtape._jobs.usage import Request, as_options, largest, task_usages

    later = task_usages(attempt.success for attempt in attempts if attempt.success)
    given = largest([task.asked for task in later])
    if cause == OUT_OF_MEMORY:
        size = max((task.memory_bytes or 0 for task in later), default=0)
        option, used = as_options(Request(mem_bytes=given.mem_bytes)), f", and used {format_size(size)}" * bool(size)
    else:
        elapsed_s = max((task.elapsed_s for task in later), default=0)
        option, used = as_options(Request(time_s=given.time_s)), f", and took {format_duration(elapsed_s)}"
    return f"A later attempt succeeded with {option}{used}. Ask for that from the start." if option else None
