"""One entry of the cache, and the locks that keep it and other folders in use.

An entry is a folder that holds `data/NAME`, a list of its files, and a label. These hold for a lock:

- The lock is on the folder itself, so it follows a rename, and no lock file can be left or lost. File systems
  that are shared keep a folder's lock on the host, and systemd-tmpfiles does not age a folder that is locked.
- Each Lock opens the folder anew, so threads exclude each other as processes do.
- A lock is given up only by closing it. Unlocking would take it from a job that inherited it too.
- A lock is never upgraded, since a failed upgrade loses it.
"""

import contextlib
import errno
import fcntl
import functools
import os
import stat
import time
from collections.abc import Iterator

import msgspec

from jobtape._format import records
from jobtape._system import host

_DATA, _LABEL, _FILES = "data", "label.json", "files.msgpack"
_FILE_LIST = msgspec.msgpack.Decoder(list[tuple[bytes, int, int]])

SHARED, EXCLUSIVE = fcntl.LOCK_SH, fcntl.LOCK_EX

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.EBADF)
_MIN_INHERITED_FD = 10  # Scripts take the lower ones for themselves, as in `exec 9>file`.
_not_for_children: set["Lock"] = set()


class EntryMetadata(records.Record, frozen=True):
    """Describes an entry. `source` is masked, and `version` is None if the source cannot tell a change."""

    source: str
    name: str
    version: str | None
    unpacked: bool
    bytes: int
    fetched_us: int
    boot: str


def data_path(entry: str, name: str) -> str:
    return f"{entry}/{_DATA}/{name}"


def make_data_folder(entry: str) -> None:
    os.mkdir(f"{entry}/{_DATA}", 0o700)


def seal(entry: str) -> int:
    """Makes the data read-only and private, whatever the umask was, and lists its files. Returns their size."""
    files, sizes = [], {}
    top = os.fsencode(entry) + b"/"
    for path, found in _walk(top + _DATA.encode()):
        if not stat.S_ISLNK(found.st_mode):
            os.chmod(path, 0o500 if found.st_mode & stat.S_IXUSR else 0o400)
        if not stat.S_ISDIR(found.st_mode):
            files.append((path.removeprefix(top), found.st_size, found.st_mtime_ns))
            sizes[found.st_ino] = found.st_size
    _write(f"{entry}/{_FILES}", msgspec.msgpack.encode(files))
    return sum(sizes.values())


def write_label(entry: str, label: EntryMetadata) -> None:
    _write(f"{entry}/{_LABEL}", records.encode(label))


def read_label(entry: str) -> EntryMetadata | None:
    """Returns None if the entry is unusable. One from before a reboot is, since nothing is synced to disk."""
    label = records.decode(_read(f"{entry}/{_LABEL}"), EntryMetadata)
    return label if label and label.boot == this_boot() else None


def invalidate(entry: str) -> None:
    """Keeps new tasks from using an entry. Those that hold it already keep it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{entry}/{_LABEL}")


def is_intact(entry: str, label: EntryMetadata) -> bool:
    """Checks each file's size and time. Added files are allowed, since root's Python adds its bytecode."""
    top = os.fsencode(entry) + b"/"
    try:
        for path, size, modified_ns in _FILE_LIST.decode(_read(f"{entry}/{_FILES}") or b""):
            found = os.lstat(top + path)
            if found.st_size != size or found.st_mtime_ns != modified_ns:
                return False
    except (FileNotFoundError, NotADirectoryError, PermissionError, msgspec.DecodeError):
        return False
    return os.path.exists(data_path(entry, label.name))


@functools.cache
def this_boot() -> str:
    if boot := host.boot_id():
        return boot
    import psutil

    return str(round(psutil.boot_time()))


def _walk(path: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    found = os.lstat(path)
    if stat.S_ISDIR(found.st_mode):
        for name in os.listdir(path):
            yield from _walk(path + b"/" + name)
    yield path, found


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return None


def _write(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400), "wb") as file:
        file.write(data)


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
