"""Starting jobtape's own processes, ending them, and the signals that they all heed."""

import _thread
import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from jobtape._base.units import MIB
from jobtape._system import linux
from jobtape._system.host import read_text, stat_of

_UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}
_NOT_FATAL = {signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH, signal.SIGCONT}
_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_OWN_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGPIPE, signal.SIGXFSZ}

# These are all that would kill us and can be caught. A scheduler can be told to warn a job with any of them.
WARNING_SIGNALS = signal.valid_signals() - _UNCATCHABLE - _NOT_FATAL - _SUSPENDING - _FROM_OWN_FAULTS
ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
RECORDER_NAME = "jobtape-rec"

pids: set[int] = set()
"""These are the helpers that this process has started, which are its children and yet no part of a job."""


def python_command(module: str, *arguments: str) -> list[str]:
    """Returns a command that runs a module's `main` in a new interpreter, with the same packages as this one."""
    code = (
        "import sys; sys.path[:] = sys.argv.pop(1).split(':')\n"
        f"try: import {module} as m; m.main()\n"
        "except KeyboardInterrupt: sys.exit(130)"
    )
    return [sys.executable, "-P", "-c", code, ":".join(filter(os.path.isabs, sys.path)), *arguments]


def spawn_helper(
    command: list[str],
    stdin: int | None,
    stdout: int | None = None,
    apart: bool = True,
    environment: Mapping[str, str] = os.environ,
) -> int:
    """Starts a process that holds nothing of ours but what it is given. If `apart`, in its own session."""
    actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) if source is None else (os.POSIX_SPAWN_DUP2, source, fd)
        for fd, source in enumerate((stdin, stdout, None))
    ]
    spawn = spawn_apart if apart else functools.partial(os.posix_spawn, command[0])
    pids.add(pid := spawn(command, environment, file_actions=actions, setsigmask=(), setsigdef=WARNING_SIGNALS))
    return pid


def kill_child(pid: int) -> None:
    """Kills the process only if it is an unreaped child of ours, so that the pid cannot be anyone else's."""
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        if pid > 0 and os.waitpid(pid, os.WNOHANG) == (0, 0):
            os.kill(pid, signal.SIGKILL)


def end_child(pid: int) -> None:
    kill_child(pid)
    with contextlib.suppress(ChildProcessError):
        if pid > 0:
            os.waitpid(pid, 0)


def exit_with(status: int) -> NoReturn:
    """Ends this process with an exit code, or by a signal if `status` is its number negated.

    It skips Python's own shutdown, which would only tidy memory, slowly.
    """
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The job's core file must not be overwritten by ours.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status  # The first process of a container cannot kill itself.
    os._exit(status)


_THREAD_STACK_BYTES = 4 * MIB


def prepare_own_process(name: str | None = None) -> None:
    """Sets up a process of jobtape's own. `name` is what `top` shows for it."""
    _thread.stack_size(_THREAD_STACK_BYTES)  # The default is `ulimit -s`, which Fortran users set to gigabytes.
    _undo_locale_coercion()
    if name:
        with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as comm:
            comm.write(name.encode())


def hide_arguments(secrets: Iterable[str]) -> None:
    """Overwrites secrets in the command line that `ps` shows for this process. Python has its own copy."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start, end = map(int, stat_of("self")[45:47])
        line = os.pread(memory.fileno(), end - start, start)
        for secret in map(os.fsencode, secrets):
            line = line.replace(secret, b"*" * len(secret))
        os.pwrite(memory.fileno(), line, start)


def _undo_locale_coercion() -> None:
    # In the C locale, Python sets LC_CTYPE for itself as it starts. A job must not inherit that.
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8") and (original := read_text("/proc/self/environ")):
        del os.environ["LC_CTYPE"]
        for variable in original.split("\0"):
            if variable.startswith("LC_CTYPE="):
                os.environ["LC_CTYPE"] = variable.removeprefix("LC_CTYPE=")


def spawn_apart(command: list[str], environment: Mapping[str, str], **attributes: Any) -> int:
    """Spawns a process in a new session, even on conda's Pythons, whose `posix_spawn` lacks `setsid`."""
    if not linux.is_turned_off():
        with contextlib.suppress(NotImplementedError):
            return os.posix_spawn(command[0], command, environment, setsid=True, **attributes)
    setsid = next(filter(os.path.exists, ("/usr/bin/setsid", "/bin/setsid")), None)
    if setsid is None:  # A group of its own still keeps a terminal's signals away.
        return os.posix_spawn(command[0], command, environment, setpgroup=0, **attributes)
    pid = os.posix_spawn(setsid, [setsid, *command], environment, **attributes)  # The command keeps its pid.
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        while os.getsid(pid) != pid and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.0002)
    return pid
