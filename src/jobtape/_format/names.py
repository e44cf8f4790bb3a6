"""Names of jobs, tasks and attempts: what they may be, and what they are by default."""

import itertools
import os
import time
from collections.abc import Iterator

from jobtape._base.errors import InvalidArgument
from jobtape._format.records import Placement

LAST = "last"
MAX_NAME_CHARS = 255
STDOUT, STDERR = "stdout", "stderr"
FILE_PREFIX = "file:"


def check_name(kind: str, name: str) -> str:
    """Returns `name` if a job, task or mark may have it."""
    if not isinstance(name, str):
        raise InvalidArgument(f"a {kind}'s name must be text, not {name!r}")
    if len(name) > MAX_NAME_CHARS:
        raise InvalidArgument(f"a {kind}'s name can have {MAX_NAME_CHARS} characters, not {len(name)}")
    if not name.strip():
        problem = "it is empty"
    elif not name.isprintable():
        problem = "it is not printable text"
    elif "@" in name:
        problem = "'@' starts an attempt's number"
    elif kind == "job" and "/" in name:
        problem = "'/' starts a task's name"
    elif kind == "job" and name == LAST:
        problem = "that always means the newest job"
    else:
        return name
    raise InvalidArgument(f"a {kind} cannot be named {name!r}: {problem}")


def to_name(text: str) -> str:
    """Returns the nearest thing to `text` that a task may be named, with room for a suffix."""
    return with_name_characters(text)[-200:].strip() or "_"


def with_name_characters(text: str) -> str:
    return "".join(char if char.isprintable() and char != "@" else "_" for char in text)


def default_job(program: str, placement: Placement | None) -> str:
    if placement:
        return to_name(f"{placement.scheduler}-{placement.job_id}").replace("/", "_")
    return f"{_program_name(program)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def names_in_turn(job: str) -> Iterator[str]:
    """Yields NAME, NAME.2, NAME.3, …, which are the names of the jobs that have had one scheduler's id."""
    yield job
    yield from (f"{job}.{number}" for number in itertools.count(2))


def default_task(program: str, placement: Placement | None, rank: int | None) -> str:
    """Returns the name of a task that was given none.

    The rank counts outside a scheduler too. Otherwise torchrun's workers would look like attempts at one task.
    """
    if placement is None:
        return "main" if rank is None else f"main.r{rank}"
    parts = {"a": placement.array_index, "s": placement.step, "r": placement.rank}
    suffix = "".join(f".{letter}{number}" for letter, number in parts.items() if number is not None)
    return _program_name(program) + suffix


def _program_name(program: str) -> str:
    return to_name(os.path.basename(program).lstrip("-"))


def new_id(time_us: int) -> str:
    """Makes an attempt's permanent id. Ids sort by time, and making one needs no answer from the store."""
    return f"{time_us:014x}-{os.urandom(4).hex()}"


def is_id(text: str) -> bool:
    return len(text) == 23 and text[14] == "-" and not text.replace("-", "", 1).strip("0123456789abcdef")


def time_of_id(attempt_id: str) -> int:
    return int(attempt_id[:14], 16)
