"""This host: our user, its processes, and how much of it we may use."""

import contextlib
import functools
import os
import pwd
import signal

import msgspec

from jobtape._base.text import storable
from jobtape._base.units import MIB
from jobtape._system import linux

REF_VARIABLE = "JOBTAPE_REF"
"""This variable tells a job which attempt it is, and marks each of its processes as that attempt's."""


class Process(msgspec.Struct, frozen=True):
    """A process, in terms that survive the reuse of its pid.

    `space` names the set of pids that it belongs to: one boot of one pid namespace.
    """

    pid: int
    space: str
    born: int


class ProcessState(msgspec.Struct, frozen=True):
    parent: int
    born: int
    has_exited: bool
    is_stopped: bool


def user_name() -> str:
    try:
        return storable(pwd.getpwuid(os.geteuid()).pw_name)
    except KeyError:  # Containers often run under a uid with no entry.
        return storable(os.environ.get("USER") or str(os.geteuid()))


def identify(pid: int) -> Process:
    found = look_up(pid)
    return Process(pid, _pid_space(), found.born if found else 0)


def is_alive(process: Process) -> bool | None:
    """Returns None if `process` is out of sight: on another host, in another container, or from another boot."""
    if process.space != _pid_space():
        return None
    if found := look_up(process.pid):
        return found.born == process.born and not found.has_exited
    return None if _is_hidden(process.pid) else False


def look_up(pid: int) -> ProcessState | None:
    """Returns the state of a process, or None if there is none. Linux is asked directly, as psutil is slow to load."""
    if linux.is_available():
        fields = stat_of(pid)
        return ProcessState(int(fields[1]), int(fields[19]), fields[0] in "ZX", fields[0] == "T") if fields else None
    import psutil

    try:
        process = psutil.Process(pid)
        status, born = process.status(), round(process.create_time() * 100)
        return ProcessState(process.ppid(), born, status == psutil.STATUS_ZOMBIE, status == psutil.STATUS_STOPPED)
    except psutil.Error:
        return None


def stat_of(process: int | str) -> list[str]:
    """Returns the fields of a process's `stat` file from its state on, or none if it has gone."""
    return read_text(f"/proc/{process}/stat").rpartition(")")[2].split()


def environment_of(pid: int) -> dict[str, str]:
    """Returns the variables that a process began with, or none if /proc does not tell."""
    entries = (entry.partition("=") for entry in read_text(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, _, value in entries if name}


def is_stopped(pid: int | None) -> bool:
    found = None if pid is None else look_up(pid)
    return found is not None and found.is_stopped


def boot_id() -> str:
    """Returns the id of this boot, which is empty where the kernel gives none."""
    return read_text("/proc/sys/kernel/random/boot_id").strip() if linux.is_available() else ""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allow_open_files() -> None:
    """Raises this process's limit on open files as far as it may go."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 1 << 14) if hard < 0 else hard, hard))


def keep_freed_memory() -> None:
    """Stops glibc from returning each frame's memory to the kernel and faulting it in again, which doubles the time.

    glibc keeps twice as much as the largest block that it has seen freed. This block is never touched.
    """
    bytes(8 * MIB)


def umask() -> int | None:
    """Returns this process's umask, where /proc tells it. Asking `os.umask` would race with threads."""
    digits = read_text("/proc/self/status").partition("\nUmask:")[2].split()[:1]
    return int(digits[0], 8) if digits else None


def signal_name(number: int) -> str:
    return next((one.name for one in signal.Signals if one == number), f"signal {number}")


def read_text(path: str) -> str:
    """Reads a small file from /proc or /sys. The text is empty if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


@functools.cache
def _pid_space() -> str:
    if linux.is_available():
        with contextlib.suppress(OSError):
            namespace = os.stat("/proc/self/ns/pid").st_ino
            return f"{boot_id()}/{namespace}"
    return os.uname().nodename


def _is_hidden(pid: int) -> bool:
    """Whether the process exists though /proc hides it, as shared machines often do with other users' processes."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError) and not os.path.exists(f"/proc/{pid}")
    return False
