"""The interface that every kind of source offers, and the simplest source: a file or a folder."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol

from jobtape._base.errors import describe
from jobtape._base.text import storable
from jobtape._base.units import KIB
from jobtape._inputs.errors import FILESYSTEM, MISSING_INPUT, PERMISSION_DENIED, StagingFailed, source_changed
from jobtape._inputs.progress import Cancellation

FILE, FOLDER, LINK = "file", "folder", "link"
CHUNK_BYTES = 256 * KIB

_SECOND_NS = 10**9
_TICK_NS = 10**7


class SourceItem(NamedTuple):
    """A file, or one thing in a folder. `path` is relative to the source, and so is empty for the source itself."""

    path: str
    kind: str = FILE
    size: int | None = 0
    version: str | None = ""
    """The version changes with the bytes, and is None if the source cannot tell. A link's is its target."""
    modified_ns: int | None = None
    is_executable: bool = True


class Source(Protocol):
    """Something to read an input from. It never raises OSError, since that would be blamed on the cache."""

    @property
    def identity(self) -> str:
        """A text that is equal for every spelling of this source, and differs for any other source."""

    def list_items(self) -> list[SourceItem]:
        """Lists the source itself and then all that is in it, each folder before its contents."""

    def read(self, item: SourceItem, offset: int) -> Generator[bytes, None, None]:
        """Yields a file's bytes from `offset`, which is zero except after a TransientError."""


def version_of(items: list[SourceItem]) -> str | None:
    if any(item.version is None for item in items):
        return None
    return fingerprint([(item.path, item.kind, item.version) for item in items])


def stamp_of(items: list[SourceItem]) -> str | None:
    """Hashes a source's names, sizes and times, or returns None if it gives no times.

    Unlike a version, this is the same on every host, and holds no ETag from which a short file could be guessed.
    """
    if any(item.kind == FILE and item.modified_ns is None for item in items):
        return None
    return fingerprint([(item.path, item.size, item.modified_ns, item.kind == LINK and item.version) for item in items])


def fingerprint(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class FileSource:
    """Reads a file or a folder. A link that leads out of the folder is followed, since its copy would dangle."""

    def __init__(self, path: str, cache_home: str, cancellation: Cancellation) -> None:
        self.identity = os.path.realpath(path)
        if os.path.exists(path) and not os.path.exists(self.identity):  # A shell's <(command) looks so.
            raise StagingFailed("it is neither a file nor a folder")
        self._cache_home = cache_home
        self._cancellation = cancellation

    def list_items(self) -> list[SourceItem]:
        with self._errors():
            return list(self._walk("", (os.stat(self._cache_home),) if os.path.exists(self._cache_home) else ()))

    def read(self, item: SourceItem, offset: int) -> Generator[bytes, None, None]:
        with self._errors(), open(self._full(item.path), "rb", buffering=0) as file:
            self._wait_for_clock_tick(os.fstat(file.fileno()).st_ctime_ns)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
            if _version(os.fstat(file.fileno())) != item.version:
                raise source_changed()

    def _walk(self, path: str, above: tuple[os.stat_result, ...]) -> Iterator[SourceItem]:
        self._cancellation.check()
        full = self._full(path)
        found = os.lstat(full)
        if stat.S_ISLNK(found.st_mode):
            if path and (target := self._target_to_keep(full)):
                yield SourceItem(path, LINK, version=target)
                return
            found = os.stat(full)
        if stat.S_ISREG(found.st_mode):
            is_executable = not path or bool(found.st_mode & 0o111)
            yield SourceItem(path, FILE, found.st_size, _version(found), found.st_mtime_ns, is_executable)
        elif not stat.S_ISDIR(found.st_mode):
            raise StagingFailed(f"{storable(path) or 'it'} is neither a file nor a folder")
        elif any(os.path.samestat(found, other) for other in above):
            raise StagingFailed(f"{storable(path) or 'it'} is the cache or a folder above itself, so has no end")
        else:
            yield SourceItem(path, FOLDER)
            for name in sorted(os.listdir(full)):
                yield from self._walk(os.path.join(path, name), (*above, found))

    def _target_to_keep(self, link: str) -> str | None:
        if not os.path.exists(link):
            return os.readlink(link)
        target = os.path.realpath(link)
        is_inside = (target + "/").startswith(self.identity + "/")
        return os.path.relpath(target, os.path.dirname(link)) if is_inside else None

    def _wait_for_clock_tick(self, changed_ns: int) -> None:
        """Waits for the file system's clock to move, since a second write in one tick keeps the version."""
        tick_ns = _TICK_NS if changed_ns % _SECOND_NS else _SECOND_NS
        if 0 < (left_ns := changed_ns + tick_ns - time.time_ns()) <= tick_ns:
            self._cancellation.sleep(left_ns / _SECOND_NS)

    def _full(self, path: str) -> str:
        return f"{self.identity}/{path}" if path else self.identity

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            causes = {FileNotFoundError: MISSING_INPUT, NotADirectoryError: MISSING_INPUT}
            cause = PERMISSION_DENIED if isinstance(error, PermissionError) else causes.get(type(error), FILESYSTEM)
            inner = storable(str(error.filename or "").removeprefix(self.identity).lstrip("/"))
            raise StagingFailed(f"{inner}: {describe(error)}" if inner else describe(error), cause) from None


def _version(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
