"""Where this process runs: in which scheduler's job, on which host, and whether its output goes to the scheduler."""

import codecs
import contextlib
import os
import stat
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from jobtape._base.text import storable
from jobtape._format.records import Placement
from jobtape._schedulers import SCHEDULERS
from jobtape._schedulers.interface import RANK_VARIABLES, Environment, leads_to, number_in
from jobtape._system import host

# Where one scheduler runs inside another's job, the inner one has placed this process.
_INNERMOST_FIRST = sorted(SCHEDULERS.values(), key=lambda scheduler: not scheduler.runs_inside_jobs)

JOB_VARIABLE_PREFIXES = tuple(prefix for scheduler in _INNERMOST_FIRST for prefix in scheduler.variable_prefixes)


def find_placement(environment: Environment) -> Placement | None:
    return next(filter(None, (scheduler.placement(environment) for scheduler in _INNERMOST_FIRST)), None)


def script_name_in(command: Sequence[str], environment: Environment) -> str | None:
    """Returns the name of the job's script, if `command` runs the copy that a scheduler has made of it."""
    names = (scheduler.script_name(word, environment) for word in command for scheduler in _INNERMOST_FIRST)
    return next(filter(None, names), None)


def launcher_rank(environment: Environment) -> int | None:
    """Returns the rank that torchrun or mpirun gave this process."""
    return number_in(environment, *RANK_VARIABLES)


def host_name() -> str:
    """Returns the name by which the scheduler knows this host, since that is the name to give back to it."""
    names = (scheduler.host_name(os.environ) for scheduler in _INNERMOST_FIRST)
    return storable(next(filter(None, names), os.uname().nodename))


def host_name_in_sh() -> str:
    """Returns sh code that sets $jobtape_host as `host_name` would, for a host that may have no Python."""
    names = (*filter(None, (scheduler.host_name_in_sh for scheduler in _INNERMOST_FIRST)), "$(uname -n)")
    return "jobtape_host=\n" + "".join(f'[ "$jobtape_host" ] || jobtape_host={name}\n' for name in names)


def is_this_host(name: str) -> bool:
    # A scheduler may know the host by its name without the domain.
    own = os.uname().nodename
    return name in (own, own.partition(".")[0]) or name == host_name()


def is_job_output(fd: int) -> bool:
    """Tells whether `fd` leads where the scheduler sends a job's output, and not where the job's script has chosen."""
    if find_placement(os.environ) is None:
        return False

    def is_inherited() -> bool:
        return leads_to(fd, f"/proc/{_first_process_of_job()}/fd/1")

    if not stat.S_ISREG(os.fstat(fd).st_mode):
        return is_inherited()
    return any(one.placement(os.environ) and one.is_job_output(fd, is_inherited) for one in _INNERMOST_FIRST)


def with_output_file(placement: Placement) -> Placement:
    """Adds the file that the job's first process has for stderr, which is where a scheduler writes its own lines."""
    link = f"/proc/{_first_process_of_job()}/fd/2"
    with contextlib.suppress(OSError):
        if os.path.isfile(link) and os.path.samefile(link, path := os.readlink(link)):
            return replace(placement, output=storable(path))
    return placement


def is_served_log(fd: int) -> bool:
    """Tells whether `fd` leads to a log that a scheduler serves as UTF-8 text, and never rotates."""
    return any(scheduler.is_served_log(fd) for scheduler in _INNERMOST_FIRST)


def mender_for(fd: int) -> Callable[[bytes], bytes]:
    """Returns a filter for what is written to `fd`. Call it with no bytes at the end.

    One byte that is not UTF-8 would keep a served log from being read, so there such bytes become U+FFFD.
    """
    if not is_served_log(fd):
        return bytes
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda data: decoder.decode(data, final=not data).encode()


def _first_process_of_job() -> int:
    """Returns our oldest ancestor whose environment marks it as part of a scheduler's job. It may be this process."""
    marks = tuple(
        f"{scheduler.job_marker_variable}=" for scheduler in _INNERMOST_FIRST if scheduler.job_marker_variable
    )
    pid = os.getpid()
    while found := host.look_up(pid):
        if not any(entry.startswith(marks) for entry in host.read_text(f"/proc/{found.parent}/environ").split("\0")):
            break
        pid = found.parent
    return pid
