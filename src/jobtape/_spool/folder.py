"""The spool and its folders, of which each holds one tape or a worker's journal. No other module spells their names.

Whoever holds the folder's lock owns the tape. The kernel drops the lock with its last holder, so a
kill leaves nothing to undo. Nothing here is synced: the spool outlives processes, and the store
outlives the node.
"""

import contextlib
import errno
import fcntl
import os
import re
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec

from jobtape._base.errors import Refused, describe
from jobtape._base.settings import Limits, Location
from jobtape._format import keys, records
from jobtape._format.names import is_id
from jobtape._format.records import CommandExit, Heartbeat, Outcome, Ready, Start, TapeEnd
from jobtape._secrets.masking import Masker
from jobtape._spool.segment import DATA_SUFFIX, FileSegment

T = TypeVar("T")

_LOCK = "lock"
_CONFIG = "order.json"  # The name is part of the format.
_BOOKMARK = ".place"
_MATCH = "match.json"
_WATCHED = "watched"

_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)

Objects = list[tuple[str, bytes | None]]
"""Each pair is a key in the store and what it should hold. None withdraws the whole tape that the key lies in."""

_ENTRY_HEAD = struct.Struct("<II")  # An entry's length and its CRC-32.
_ENTRY_OPENING = re.compile(rb"[\x91-\x9f]\x92\xd9.jobs/", re.DOTALL)  # In MessagePack: a list, a pair, and a key.
_JOURNAL = "journal"  # Its pages are named as a stream's segments are, so that the spool counts them.


class OldContent(msgspec.Struct, frozen=True):
    """What a watched file held before the job began. It does not count for `--ready`."""

    inode: int
    size: int
    modified_ns: int
    fingerprint: int
    path: bytes
    ends: tuple[int, int]


class WatchSpec(msgspec.Struct, frozen=True):
    """The files that a tape watches, as glob patterns relative to `folder`."""

    folder: bytes
    patterns: tuple[bytes, ...]
    trim: bool = False
    old_contents: tuple[OldContent, ...] = ()


class RecordingConfig(msgspec.Struct, frozen=True):
    """What to record and where to send it: all that is needed to ship the tape after its processes die.

    `secrets` are the values to mask in its output, beside tokens of known shapes. None turns masking off.
    """

    start: Start
    location: Location
    limits: Limits
    store_was_seen: bool = False
    ready_pattern: str | None = None
    watch: WatchSpec | None = None
    is_journal: bool = False
    format: int = records.FORMAT_VERSION
    secrets: tuple[bytes, ...] | None = ()

    @property
    def masker(self) -> Masker | None:
        return None if self.secrets is None else Masker(self.secrets)

    def with_secrets(self, more: Sequence[bytes]) -> "RecordingConfig":
        if self.secrets is None or not more:
            return self
        return msgspec.structs.replace(self, secrets=tuple(dict.fromkeys((*self.secrets, *more))))

    def mask_outcome(self, outcome: Outcome) -> Outcome:
        if outcome.message and (masker := self.masker):
            return msgspec.structs.replace(outcome, message=masker.mask_text(outcome.message))
        return outcome


_FILES: dict[type, str] = {
    RecordingConfig: _CONFIG,
    Heartbeat: keys.STATUS,
    Ready: _MATCH,
    CommandExit: keys.EXIT,
    TapeEnd: keys.END,
}


class TapeFolder:
    """The folder of one tape, with its lock, its records and its segments."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.id = os.path.basename(path)

    def create(self, config: RecordingConfig) -> int:
        """Makes the folder, or makes it again after someone deleted it. Returns the lock's descriptor."""
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        if os.lstat(self.path).st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")
        lock = self._open_lock(os.O_RDWR | os.O_CREAT)
        try:
            with contextlib.suppress(OSError):  # Without the lock, others go by the supervisor's pid.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.write(config)
        except OSError:
            os.close(lock)
            raise
        return lock

    def is_whole(self) -> bool:
        return os.path.exists(self._path(_LOCK)) and os.path.exists(self._path(_CONFIG))

    def is_hidden(self) -> bool:
        """Whether we may not even learn if the folder is there."""
        try:
            os.stat(self._path(_LOCK))
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    def take_lock(self) -> int | None:
        """Returns the lock's descriptor, or None if another process holds it. Where flock fails, nobody does."""
        try:
            lock = self._open_lock(os.O_RDWR)
        except FileNotFoundError:
            if self.is_bare():  # A new lock would keep a rival from removing the folder.
                raise
            lock = self._open_lock(os.O_RDWR | os.O_CREAT)
        if _is_contended(lock, fcntl.LOCK_EX):
            os.close(lock)
            return None
        return lock

    def is_locked(self) -> bool:
        try:
            lock = self._open_lock(os.O_RDONLY)
        except OSError:
            return False
        try:
            return _is_contended(lock, fcntl.LOCK_SH)
        finally:
            os.close(lock)

    def read(self, kind: type[T]) -> T | None:
        """Returns the tape's one record of a kind, or None if it is missing or damaged."""
        return self._read(_FILES[kind], kind)

    def write(self, record: RecordingConfig | Heartbeat | Ready | CommandExit | TapeEnd) -> None:
        self._write(_FILES[type(record)], record)

    def read_bookmark(self, stream: str, kind: type[T]) -> T | None:
        return self._read(keys.stream_key(stream) + _BOOKMARK, kind)

    def write_bookmark(self, stream: str, bookmark: msgspec.Struct) -> None:
        with contextlib.suppress(OSError):
            self._write(keys.stream_key(stream) + _BOOKMARK, bookmark)

    def read_watched_us(self) -> int | None:
        """Returns a time by which all that the watched files held has been taken, or None if none are watched."""
        try:
            return os.stat(self._path(_WATCHED)).st_mtime_ns // 1000
        except OSError:
            return None

    def write_watched_us(self, time_us: int | None) -> None:
        """Keeps it as an empty file's time, since it changes at every look, and a write would wake every follower."""
        path = self._path(_WATCHED)
        with contextlib.suppress(OSError):
            if time_us is None:
                os.unlink(path)
                return
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            os.utime(path, ns=(time_us * 1000, time_us * 1000))

    def modified_us(self) -> int:
        """Returns when a process last wrote here."""
        times = [0]
        for name in self._names():
            with contextlib.suppress(OSError):
                times.append(os.stat(self._path(name)).st_mtime_ns // 1000)
        return max(times)

    def is_recording(self) -> bool:
        """Whether its command has yet to end."""
        is_over = any(os.path.exists(self._path(name)) for name in (keys.END, keys.EXIT))
        return os.path.exists(self._path(_CONFIG)) and not is_over

    def segment(self, stream: str, start: int, size: int = 0) -> FileSegment:
        return FileSegment(self._path(f"{keys.stream_key(stream)}.{start:016}"), start, size)

    def segment_starts(self, stream: str) -> list[int]:
        prefix = keys.stream_key(stream) + "."
        names = (name for name in self._names() if name.startswith(prefix) and name.endswith(DATA_SUFFIX))
        starts = (name[len(prefix) : -len(DATA_SUFFIX)] for name in names)
        return sorted(int(start) for start in starts if start.isdecimal())

    def segment_size(self, stream: str, start: int) -> int:
        return _size_of(self.segment_path(stream, start))

    def segment_path(self, stream: str, start: int) -> str:
        return self._path(f"{keys.stream_key(stream)}.{start:016}{DATA_SUFFIX}")

    def used_bytes(self) -> int:
        return sum(_size_of(self._path(name)) for name in self._names())

    def is_bare(self) -> bool:
        """Whether it has neither a config nor output, as while it is being made or removed."""
        names = self._names()
        return not any(name == _CONFIG or (name.endswith(DATA_SUFFIX) and _size_of(self._path(name))) for name in names)

    def remove(self) -> None:
        """Removes the config last but for the lock, so a kill on the way leaves a tape that `ship` finishes."""
        for name in sorted(self._names(), key=lambda name: (name == _LOCK, name == _CONFIG)):
            with contextlib.suppress(OSError):
                os.unlink(self._path(name))
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def _path(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except OSError:
            return []

    def _open_lock(self, flags: int) -> int:
        return os.open(self._path(_LOCK), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                return records.decode(file.read(), kind)
        except OSError:
            return None

    def _write(self, name: str, record: msgspec.Struct) -> None:
        temporary = self._path(name + ".new")
        with open(temporary, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(records.encode(record))
        os.replace(temporary, self._path(name))


def _is_contended(lock: int, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


class Spool:
    """The spool as a whole, which is a private folder that holds a folder for each tape."""

    def __init__(self, path: str) -> None:
        self.path = path

    def prepare(self) -> None:
        """Creates the spool if need be, and refuses one that is not this user's folder.

        A full or failing disk is no reason to refuse, since the recorder can work from memory.
        """
        try:
            with contextlib.suppress(FileExistsError):
                os.makedirs(self.path, 0o700)
            link, found = os.lstat(self.path), os.stat(self.path)
        except OSError as error:
            if error.errno not in _DISK_TROUBLE:
                raise self._refusal(f"cannot be made: {describe(error)}") from None
            return
        if not stat.S_ISDIR(found.st_mode):
            raise self._refusal("is not a folder")
        if found.st_uid != os.geteuid() or link.st_uid not in (0, os.geteuid()):
            raise self._refusal("is owned by another user")

    def folder(self, attempt_id: str) -> TapeFolder:
        return TapeFolder(os.path.join(self.path, attempt_id))

    def folders(self) -> list[TapeFolder]:
        """Returns the folders of this user's tapes, oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for name in filter(is_id, sorted(os.listdir(self.path))):
                with contextlib.suppress(OSError):
                    entry = os.lstat(os.path.join(self.path, name))
                    if stat.S_ISDIR(entry.st_mode) and entry.st_uid == os.geteuid():
                        found.append(self.folder(name))
        return found

    def leftovers(self) -> list[TapeFolder]:
        """Returns the tapes that no process is recording or shipping."""
        return [folder for folder in self.folders() if folder.is_whole() and not folder.is_locked()]

    def take_lock(self) -> int | None:
        """Locks the whole spool and returns the lock's descriptor, or None if another process has it."""
        with contextlib.suppress(OSError):
            lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            os.close(lock)
        return None

    def free_bytes(self) -> int:
        try:
            disk = os.statvfs(self.path)
        except OSError:
            return 0
        return disk.f_bavail * disk.f_frsize

    def _refusal(self, problem: str) -> Refused:
        return Refused(f"the spool {self.path} {problem}; choose another with --spool")


class Journal:
    """Keeps a worker's short tapes until they are in a pack. Each costs one append and no folder.

    A journal never raises on trouble with the disk, since the tapes are in memory too.
    """

    def __init__(self, config: RecordingConfig, folder: TapeFolder) -> None:
        self.folder, self._config = folder, config
        self._page = 0
        self._fd = self._lock = -1
        with contextlib.suppress(OSError):
            self._make_folder()

    def append(self, objects: Objects) -> None:
        data = msgspec.msgpack.encode(objects)
        entry = _ENTRY_HEAD.pack(len(data), zlib.crc32(data)) + data
        with contextlib.suppress(OSError):
            self._make_folder()
            if self._fd < 0:
                self._fd = os.open(self._path(self._page), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            if os.write(self._fd, entry) < len(entry):  # The disk is full, and nothing after this could be read.
                self.turn_page()

    def turn_page(self) -> int:
        """Returns the number of the page that is now closed."""
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._page = -1, self._page + 1
        return self._page - 1

    def drop_through(self, page: int) -> None:
        for number in self.folder.segment_starts(_JOURNAL):
            if number <= page:
                with contextlib.suppress(OSError):
                    os.unlink(self._path(number))

    def _make_folder(self) -> None:
        # Each append tries this until it works, since `ship` cannot use pages that have no config beside them.
        if self._lock < 0:
            self._lock = self.folder.create(self._config)  # The lock is held until the process ends.

    def _path(self, page: int) -> str:
        return self.folder.segment_path(_JOURNAL, page)


def read_journal(folder: TapeFolder) -> Iterator[tuple[str, bytes | None]]:
    for page in folder.segment_starts(_JOURNAL):
        with open(folder.segment_path(_JOURNAL, page), "rb") as file:
            yield from _entries(file.read())


def _entries(page: bytes) -> Iterable[tuple[str, bytes | None]]:
    """Yields the entries that are whole. After a damaged one, it searches for the next by how its data opens."""
    offset = 0
    while (start := offset + _ENTRY_HEAD.size) < len(page):
        length, checksum = _ENTRY_HEAD.unpack_from(page, offset)
        if 0 < length <= len(page) - start and zlib.crc32(data := page[start : start + length]) == checksum:
            yield from msgspec.msgpack.decode(data, type=Objects)
            offset = start + length
        elif found := _ENTRY_OPENING.search(page, start + 1):
            offset = found.start() - _ENTRY_HEAD.size
        else:
            return
