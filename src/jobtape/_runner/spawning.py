"""Starting a job so that it cannot tell that jobtape is there, but for a few variables in its environment.

This module also knows how many jobs fit within the user's limits on open files and processes.
"""

import contextlib
import errno
import functools
import os
import resource
import signal
import stat
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import AnyStr

from jobtape._base.errors import Refused, describe
from jobtape._base.settings import Location
from jobtape._base.text import storable
from jobtape._base.units import now_us
from jobtape._format.records import FAILED, NOT_STARTED, Outcome
from jobtape._runner.outcomes import EXIT_OWN_FAILURE
from jobtape._secrets.detection import mask_word
from jobtape._system import descriptors, host

SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE)
PTRACE_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_GIVEN_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)
_PYTHON_PATH_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "python_path")
_PIPES_VARIABLE = "JOBTAPE_PIPES"
_MOST_OUTER_PIPES = 16

_LEAST_LIMITS = (
    (resource.RLIMIT_NOFILE, 48, "open files (ulimit -n)"),
    (resource.RLIMIT_NPROC, 16, "processes (ulimit -u)"),
)
_FILES_PER_TAPE = 20  # The recorder needs this many, which is more than a supervisor does.
_FILES_FOR_THE_REST = 64
_PROCESSES_PER_TAPE = 4  # Linux counts threads too, and the task needs some for itself.


class Inheritance:
    """Sets aside the descriptors and the signal mask that this process inherited, for the job and not our helpers.

    From here on this process blocks the signals in `held`, and no others.
    """

    def __init__(self, held: Iterable[int]) -> None:
        self._blocked = signal.pthread_sigmask(signal.SIG_SETMASK, held)
        self._closed = descriptors.fill_standard_fds()
        self._fds = descriptors.inheritable_fds()
        descriptors.set_inheritable(self._fds, False)

    def spawn(self, command: Sequence[str], outputs: dict[int, int], environment: dict[str, str]) -> int:
        """Starts the job and returns its pid. We then let go of its pipes, so that their other ends see its end."""
        descriptors.set_inheritable(self._fds, True)
        outputs = {fd: source for fd, source in outputs.items() if fd not in self._closed}
        try:
            return spawn(command, outputs, environment, self._blocked)
        finally:
            descriptors.point_at_null(*((0, 1) if stat.S_ISFIFO(os.fstat(1).st_mode) else (0,)))
            descriptors.close_all(self._fds)


def spawn(
    command: Sequence[str],
    outputs: dict[int, int],
    environment: Mapping[AnyStr, AnyStr],
    blocked: Iterable[int] = (),
    program: str | None = None,
) -> int:
    """Starts a command and returns its pid. `program` is the file to run, if it has been looked up already."""
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    try:
        if resource.getrlimit(resource.RLIMIT_NOFILE) != _GIVEN_FILE_LIMITS:
            return _spawn_with_given_limits(command, outputs, environment, program)
        return os.posix_spawnp(
            program or command[0],
            list(command),
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, source, fd) for fd, source in outputs.items()],
            setsigmask=blocked,
            setsigdef=_IGNORED_BY_PYTHON,
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC or not (path := _find(command[0])) or b"\0" in _first_line(path):
            raise
    return spawn(["/bin/sh", path, *command[1:]], outputs, environment, blocked)  # It is a script with no `#!`.


def spawn_cached(command: Sequence[str], outputs: dict[int, int], environment: Mapping[AnyStr, AnyStr]) -> int:
    """Spawns a program that is run many times. As a shell does, it remembers where on the PATH that was."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if program := _find_once(command[0]):
            return spawn(command, outputs, environment, program=program)
    return spawn(command, outputs, environment)


def store_variables(location: Location) -> dict[str, str]:
    """Returns the variables by which a jobtape inside the job finds the same store."""
    variables = {"JOBTAPE_STORE": location.url}
    if location.credentials != "env" or "JOBTAPE_CREDENTIALS" in os.environ:
        variables["JOBTAPE_CREDENTIALS"] = location.credentials
    return variables


def line_buffering_variables(environment: Mapping[str, str], pipes: Iterable[int]) -> dict[str, str]:
    """Returns the variables that make Python flush each line that it prints to one of `pipes`. See python_path/."""
    path = environment.get("PYTHONPATH", "")
    if path.partition(os.pathsep)[0] != _PYTHON_PATH_ENTRY:
        path = _PYTHON_PATH_ENTRY + (os.pathsep + path if path else "")
    ours = (f"{found.st_dev}:{found.st_ino}" for found in map(os.fstat, pipes))
    # A stream that we leave alone may lead to an outer jobtape.
    outer = environment.get(_PIPES_VARIABLE, "").split()[:_MOST_OUTER_PIPES]
    return {"PYTHONPATH": path, _PIPES_VARIABLE: " ".join([*ours, *outer])}


@functools.cache
def looker_variables() -> dict[str, str]:
    """Returns the variable by which a job's Python lets this process look into it, if Yama needs that."""
    if host.read_text(PTRACE_SCOPE).strip() != "1":
        return {}
    return {"JOBTAPE_LOOKER": f"{os.getpid()} {host.identify(os.getpid()).born}"}


def own_environment() -> dict[str, str]:
    """Returns this process's environment, less any entry with no name, which cannot be passed on."""
    return {name: value for name, value in os.environ.items() if name}


def failure_to_start(program: str, error: OSError) -> Outcome:
    """Returns the outcome of a command that could not start, with a shell's exit code and a more exact cause."""
    if error.errno in SHORTAGES:
        message = f"the command could not be started, for lack of processes or open files: {describe(error)}"
        return Outcome(FAILED, now_us(), EXIT_OWN_FAILURE, started=False, reason=NOT_STARTED, message=message)
    problem, path = describe(error), _find(program)
    # One folder on the PATH that we may not enter is enough to make the error "permission denied".
    is_not_on_path = isinstance(error, PermissionError) and "/" not in program and not _find(program, os.F_OK)
    is_missing = isinstance(error, FileNotFoundError) or is_not_on_path
    if is_missing and path is None:
        problem = problem if "/" in program else "command not found"
    elif is_missing and path and (line := _first_line(path)).startswith(b"#!"):
        interpreter = os.fsdecode(line[2:].lstrip(b" \t").split(b" ")[0].removesuffix(b"\n"))
        hint = "; the script has Windows line ends" if interpreter.endswith("\r") else ""
        problem = f"its interpreter {interpreter!r} does not exist{hint}"
    elif is_missing:
        problem = "it exists, but the loader that it was built for does not"
    elif os.path.isdir(program) and "/" in program:
        problem = os.strerror(errno.EISDIR)
    message = storable(f"{mask_word(program, os.environ)}: {problem}")
    return Outcome(FAILED, now_us(), 127 if is_missing else 126, started=False, reason=NOT_STARTED, message=message)


def _spawn_with_given_limits(
    command: Sequence[str], outputs: dict[int, int], environment: Mapping[AnyStr, AnyStr], program: str | None
) -> int:
    """Spawns slowly, for a worker that has raised its own limit on open files, which `posix_spawn` cannot lower."""
    import subprocess

    process = subprocess.Popen(
        command,
        executable=program,
        env=environment,
        stdout=outputs.get(1),
        stderr=outputs.get(2),
        close_fds=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, _GIVEN_FILE_LIMITS),
    )
    process.returncode = 0  # Otherwise Popen would reap the process, and the worker would miss its status.
    return process.pid


def _find(program: str, mode: int = os.X_OK) -> str | None:
    import shutil

    return shutil.which(program, mode) if program else None


_find_once = functools.lru_cache(maxsize=16)(_find)


def _first_line(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.readline(256)
    return b""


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
    by_processes = sys.maxsize if processes < 0 else max(1, processes // _PROCESSES_PER_TAPE - 4)
    return min(
        (tapes_within(open_files), f"the hard limit on open files (ulimit -Hn) is {open_files}"),
        (by_processes, f"the limit on processes (ulimit -u) is {processes}"),
    )
