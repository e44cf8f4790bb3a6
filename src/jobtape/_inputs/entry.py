"""One entry of the cache: a folder that holds `data/NAME`, a list of its files, and a label."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterator

import msgspec

from jobtape._format import records
from jobtape._system import host

_DATA, _LABEL, _FILES = "data", "label.json", "files.msgpack"
_FILE_LIST = msgspec.msgpack.Decoder(list[tuple[bytes, int, int]])


class Label(records.Record, frozen=True):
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


def write_label(entry: str, label: Label) -> None:
    _write(f"{entry}/{_LABEL}", records.encode(label))


def read_label(entry: str) -> Label | None:
    """Returns None if the entry is unusable. One from before a reboot is, since nothing is synced to disk."""
    label = records.decode(_read(f"{entry}/{_LABEL}"), Label)
    return label if label and label.boot == this_boot() else None


def invalidate(entry: str) -> None:
    """Keeps new tasks from using an entry. Those that hold it already keep it."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{entry}/{_LABEL}")


def is_intact(entry: str, label: Label) -> bool:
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
