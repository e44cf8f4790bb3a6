"""The Linux-only calls that Python lacks. Every caller has a portable way as well.

Setting JOBTAPE_PORTABLE turns them all off, which is how the tests reach those ways on Linux.
"""

import contextlib
import fcntl
import functools
import os
import sys
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36
_PERF_FLAG_FD_CLOEXEC = 8
_FS_IOC_GETVERSION = 0x80087601
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2


def is_available() -> bool:
    return sys.platform == "linux" and not is_turned_off()


def is_turned_off() -> bool:
    return bool(os.environ.get("JOBTAPE_PORTABLE"))


def tee(source: int, target: int, count: int) -> int:
    """Copies bytes from one pipe to another without consuming them."""
    return _call("tee", source, target, count, os.SPLICE_F_NONBLOCK)


def inode_generation(fd: int) -> bytes:
    """Returns what tells a file from an earlier one with its inode number, or nothing if the system does not say."""
    with contextlib.suppress(OSError):
        if is_available():
            return fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
    return b""


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent dies."""
    if is_available():
        with contextlib.suppress(OSError):
            _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def perf_event_open(attributes: bytes, thread: int) -> int:
    """Opens an event that follows one thread, on x86-64 or ARM64. libc has no function for it."""
    number = {"x86_64": 298, "aarch64": 241}[os.uname().machine]
    return _call("syscall", number, attributes, thread, -1, -1, _PERF_FLAG_FD_CLOEXEC)


def inotify_open() -> int:
    return _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)


def inotify_watch(inotify: int, path: bytes, events: int) -> int:
    return _call("inotify_add_watch", inotify, path, events)


def reserve(fd: int, start: int, length: int) -> None:
    """Gives a file its blocks ahead of the writes that will fill them. The file keeps its size."""
    _call("fallocate", fd, _FALLOC_FL_KEEP_SIZE, start, length)


def punch_hole(fd: int, start: int, length: int) -> None:
    """Frees a range of a file, which then reads as zeros. The file keeps its size."""
    _call("fallocate", fd, _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE, start, length)


def contains(data: bytes, needle: bytes) -> bool:
    """Does what `needle in data` does, but two to four times as fast on long text."""
    import ctypes

    memmem = _libc().memmem
    memmem.restype = ctypes.c_void_p
    return memmem(data, ctypes.c_size_t(len(data)), needle, ctypes.c_size_t(len(needle))) is not None


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | bytes) -> int:
    import ctypes

    # Left alone, ctypes would pass each number as a C int, and cut off offsets past 2 GiB.
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = getattr(_libc(), name)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
