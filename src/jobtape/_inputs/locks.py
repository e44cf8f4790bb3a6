"""Locks on folders.

- The lock is on the folder itself, so it follows a rename, and no lock file can be left or lost. File systems
  that are shared keep a folder's lock on the host, and systemd-tmpfiles does not age a folder that is locked.
- Each Lock opens the folder anew, so threads exclude each other as processes do.
- A lock is given up only by closing it. Unlocking would take it from a job that inherited it too.
- A lock is never upgraded, since a failed upgrade loses it.
"""

import contextlib
import errno
import fcntl
import os
import stat
import time

SHARED, EXCLUSIVE = fcntl.LOCK_SH, fcntl.LOCK_EX

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.EBADF)
_MIN_INHERITED_FD = 10  # Scripts take the lower ones for themselves, as in `exec 9>file`.
_not_for_children: set["Lock"] = set()


class LocksUnsupported(Exception):
    """The file system has no flock."""


class Lock:
    """A locked folder, held until `close`. `fd` is None where the file system has no flock."""

    def __init__(self, path: str, fd: int | None) -> None:
        self.path = path
        self.fd = fd

    def is_in_place(self) -> bool:
        """Whether the locked folder is still at `path`, and has not been moved, removed or replaced."""
        try:
            return self.fd is not None and os.path.samestat(os.fstat(self.fd), os.lstat(self.path))
        except FileNotFoundError:
            return False

    def touch(self) -> None:
        if self.fd is not None:
            with contextlib.suppress(OSError):
                now_ns = time.time_ns()  # The file system's own clock is too coarse to order uses.
                os.utime(self.fd, ns=(now_ns, now_ns))

    def move(self, path: str) -> None:
        os.rename(self.path, path)
        self.path = path

    def let_children_inherit(self) -> None:
        _not_for_children.discard(self)
        if self.fd is not None and self.fd < _MIN_INHERITED_FD:
            low, self.fd = self.fd, fcntl.fcntl(self.fd, fcntl.F_DUPFD_CLOEXEC, _MIN_INHERITED_FD)
            os.close(low)

    def close(self) -> None:
        _not_for_children.discard(self)
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


def try_lock(path: str, how: int) -> Lock | None:
    """Locks a folder without blocking. Returns None if someone else's lock conflicts, or the folder is missing."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return None
    lock = Lock(path, fd)
    _not_for_children.add(lock)
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
        if lock.is_in_place():
            return lock
    except OSError as error:
        lock.close()
        if error.errno in _UNSUPPORTED:
            raise LocksUnsupported from None
        if not isinstance(error, BlockingIOError):
            raise
    lock.close()
    return None


def remove_tree(path: str) -> None:
    """Removes a file or a folder, read-only or not. It follows no link, and what is already gone is no error."""
    with contextlib.suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if not stat.S_ISDIR(mode):
            os.unlink(path)
            return
        if mode & 0o700 != 0o700:
            os.chmod(path, 0o700)
        for name in os.listdir(path):
            remove_tree(f"{path}/{name}")
        os.rmdir(path)


def _close_in_child() -> None:
    """Closes the locks in a forked child, which would otherwise hold them after the fetcher was killed."""
    for lock in list(_not_for_children):
        lock.close()


os.register_at_fork(after_in_child=_close_in_child)
