"""Looking at file descriptors, and keeping them out of the wrong places."""

import contextlib
import fcntl
import os
import select
import sys
import termios
from collections.abc import Iterable


def flush_output() -> None:
    """Flushes what this process has printed so far, whether Python or C is holding it."""
    import ctypes

    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def open_fds() -> list[int]:
    with contextlib.suppress(OSError):
        return [fd for fd in map(int, os.listdir("/dev/fd")) if _is_open(fd)]
    return [fd for fd in range(1024) if _is_open(fd)]


def inheritable_fds() -> list[int]:
    """Returns the inheritable descriptors beyond 2. None of our own is, so these came from whoever started us."""
    return [fd for fd in open_fds() if fd > 2 and os.get_inheritable(fd)]


def set_inheritable(fds: Iterable[int], inheritable: bool) -> None:
    for fd in fds:
        os.set_inheritable(fd, inheritable)


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def _is_open(fd: int) -> bool:
    try:
        os.get_inheritable(fd)
    except OSError:
        return False
    return True


def fill_standard_fds() -> list[int]:
    """Fills any of 0, 1 and 2 that is closed, so that no pipe lands there, and returns those. None is inherited."""
    return [os.open(os.devnull, os.O_RDWR) for fd in (0, 1, 2) if not _is_open(fd)]


def point_at_null(*fds: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        os.dup2(null, fd)
    if null not in fds:
        os.close(null)


def copy_of(fd: int) -> int:
    """Returns a duplicate that is neither inherited nor one of 0, 1 and 2."""
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)


def write_all(fd: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(fd, left) :]
        except BlockingIOError:  # Whoever gave us the descriptor made it non-blocking.
            poll = select.poll()
            poll.register(fd, select.POLLOUT)
            poll.poll()


def is_readable(*fds: int, timeout_s: float = 0) -> bool:
    """Whether a read of any of them would return at once, with data or with the end."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(max(timeout_s, 0) * 1000))


def waiting_in(pipe: int) -> int:
    """Returns how many bytes the pipe holds."""
    try:
        return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
    except OSError:
        return 0
