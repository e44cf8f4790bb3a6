"""One tape's folder in the spool. No other module spells its file names.

Whoever holds the folder's lock owns the tape. The kernel drops the lock with its last holder, so a
kill leaves nothing to undo. Nothing here is synced: the spool outlives processes, and the store
outlives the node.
"""

import contextlib
import fcntl
import os
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from jobtape._base.settings import Limits, Location
from jobtape._format import keys, records
from jobtape._format.records import End, Exit, Outcome, Ready, Start, Status
from jobtape._secrets.masking import Masker
from jobtape._spool.segment import DATA_SUFFIX, FileSegment

T = TypeVar("T")

_LOCK = "lock"
_CONFIG = "order.json"  # The name is part of the format.
_BOOKMARK = ".place"
_MATCH = "match.json"
_WATCHED = "watched"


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


class TapeFolder:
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
            self.write_config(config)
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

    def read_config(self) -> RecordingConfig | None:
        return self._read(_CONFIG, RecordingConfig)

    def read_status(self) -> Status | None:
        return self._read(keys.STATUS, Status)

    def read_exit(self) -> Exit | None:
        return self._read(keys.EXIT, Exit)

    def read_end(self) -> End | None:
        return self._read(keys.END, End)

    def write_config(self, config: RecordingConfig) -> None:
        self._write(_CONFIG, config)

    def write_status(self, status: Status) -> None:
        self._write(keys.STATUS, status)

    def write_exit(self, record: Exit) -> None:
        self._write(keys.EXIT, record)

    def write_end(self, end: End) -> None:
        self._write(keys.END, end)

    def read_bookmark(self, stream: str, kind: type[T]) -> T | None:
        return self._read(keys.stream_key(stream) + _BOOKMARK, kind)

    def write_bookmark(self, stream: str, bookmark: msgspec.Struct) -> None:
        with contextlib.suppress(OSError):
            self._write(keys.stream_key(stream) + _BOOKMARK, bookmark)

    def read_match(self) -> Ready | None:
        return self._read(_MATCH, Ready)

    def write_match(self, match: Ready) -> None:
        with contextlib.suppress(OSError):
            self._write(_MATCH, match)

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
