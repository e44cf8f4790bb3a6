"""How many tapes may be open at once, within this user's limits on open files and processes."""

import resource
import sys

from jobtape._base.errors import Refused

_LEAST_LIMITS = (
    (resource.RLIMIT_NOFILE, 48, "open files (ulimit -n)"),
    (resource.RLIMIT_NPROC, 16, "processes (ulimit -u)"),
)
_FILES_PER_TAPE = 20  # The recorder needs this many, which is more than a supervisor does.
_FILES_FOR_THE_REST = 64
_PROCESSES_PER_TAPE = 4  # Linux counts threads too, and the task needs some for itself.


def check_room_for_one() -> None:
    """Refuses limits under which nothing could be recorded, so that the job is not blamed for them."""
    for kind, least, what in _LEAST_LIMITS:
        if 0 <= (limit := resource.getrlimit(kind)[0]) < least:
            raise Refused(f"jobtape needs a limit of at least {least} on {what}, and it is {limit}")


def tapes_within(open_files: int) -> int:
    return sys.maxsize if open_files < 0 else max(1, (open_files - _FILES_FOR_THE_REST) // _FILES_PER_TAPE)


def most_open_tapes() -> tuple[int, str]:
    """Returns how many tapes may be open at once, and the limit that sets that number."""
    open_files, processes = resource.getrlimit(resource.RLIMIT_NOFILE)[1], resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return min(
        (tapes_within(open_files), f"the hard limit on open files (ulimit -Hn) is {open_files}"),
        (
            sys.maxsize if processes < 0 else max(1, processes // _PROCESSES_PER_TAPE - 4),
            f"the limit on processes (ulimit -u) is {processes}",
        ),
    )
