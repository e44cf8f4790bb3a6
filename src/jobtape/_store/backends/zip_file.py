"""A zip file as a store that can only be read: an export, or a pack inside another store."""

import bisect
import calendar
import contextlib
import functools
import io
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from jobtape._base.errors import Refused, StoreUnavailable, describe
from jobtape._base.units import KIB, MIB, SECOND_US
from jobtape._store.backends.folder import read_range
from jobtape._store.backends.interface import Backend, Entry, StoreMissing

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

ReadRange = Callable[[int, int], bytes | None]

_LOCAL_HEADER = struct.Struct("<26xHH")
_LARGEST_OBJECT_BYTES = 48 * MIB  # A compressed member that claims more is none of ours, and reads as damaged.
_MOST_KEPT_BYTES = 16 * MIB
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class ArchiveGone(Exception):
    """The pack was replaced by another after it was listed."""


class ArchiveBackend:
    """A zip file as a back end. Uncompressed members are read by range, so a damaged byte costs only its frame."""

    def __init__(self, name: str, size: int, read: ReadRange, buffer_bytes: int = 64 * KIB) -> None:
        self._name, self._size = name, size
        self._file = io.BufferedReader(_RangeFile(size, read), buffer_bytes)
        self._lock = threading.Lock()
        with self._errors():
            self._zip = zipfile.ZipFile(self._file)
        self._members = {member.filename: member for member in self._zip.infolist() if not member.is_dir()}
        self._keys = sorted(self._members)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        if (member := self._members.get(key)) is None:
            return None
        end = member.file_size if end is None else min(end, member.file_size)
        with self._lock, contextlib.suppress(ArchiveGone), self._errors():
            if member.compress_type != zipfile.ZIP_STORED:  # Someone unpacked it and zipped it again.
                if member.file_size > _LARGEST_OBJECT_BYTES:
                    return b""
                with self._zip.open(member) as file:
                    file.seek(start)
                    return file.read(max(0, end - start))
            self._file.seek(member.header_offset)
            offset = self._file.seek(sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
            self._file.seek(offset + start)
            return self._file.read(max(0, min(end, self._size - offset) - start))
        return None

    def walk(self, prefix: str) -> Iterator[Entry]:
        for index in range(bisect.bisect_left(self._keys, prefix), len(self._keys)):
            member = self._members[self._keys[index]]
            if not member.filename.startswith(prefix):
                return
            yield Entry(member.filename, member.file_size, _time_of(member))

    def names(self, prefix: str) -> list[str]:
        return sorted({"".join(entry.key.removeprefix(prefix).partition("/")[:2]) for entry in self.walk(prefix)})

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise Refused(f"the store {self._name} is an export, which can only be read")

    put = create = delete = tidy = _refuse

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (*_BAD_ZIP, OSError) as error:
            raise BadArchive(
                f"cannot read the store {self._name}: it is not a whole zip file ({describe(error)})"
            ) from None


class BadArchive(StoreUnavailable):
    """The file is not a whole zip file."""


def open_stored(backend: Backend, entry: Entry) -> ArchiveBackend:
    """Opens a zip file that is an object in another store. Raises ArchiveGone or BadArchive."""
    return ArchiveBackend(entry.key, entry.size, functools.partial(backend.get, entry.key))


class SmallArchives:
    """Opens zip files with one read each, and keeps the newest in memory. Any other is then read by range."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._kept: dict[str, bytes] = {}
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def open(self, key: str) -> ArchiveBackend:
        """Raises ArchiveGone or BadArchive."""
        if (whole := self._backend.get(key)) is None:
            raise ArchiveGone
        with self._lock:
            self._kept_bytes += len(whole) - len(self._kept.pop(key, b""))
            self._kept[key] = whole
            while self._kept_bytes > _MOST_KEPT_BYTES:
                self._kept_bytes -= len(self._kept.pop(next(iter(self._kept))))
        return ArchiveBackend(key, len(whole), functools.partial(self._read, key), buffer_bytes=4 * KIB)

    def _read(self, key: str, start: int, end: int) -> bytes | None:
        return self._backend.get(key, start, end) if (data := self._kept.get(key)) is None else data[start:end]


def open_export(path: str) -> ArchiveBackend:
    def read(start: int, end: int) -> bytes:
        with open(path, "rb") as file:
            return read_range(file, start, end)

    try:
        with open(path, "rb") as file:
            size = file.seek(0, io.SEEK_END)
    except FileNotFoundError:
        raise StoreMissing(f"cannot read the store {path}: there is no such file") from None
    except OSError as error:
        raise StoreUnavailable(f"cannot read the store {path}: {describe(error)}") from None
    return ArchiveBackend(path, size, read)


def _time_of(member: zipfile.ZipInfo) -> int:
    with contextlib.suppress(ValueError):
        return calendar.timegm(member.date_time) * SECOND_US
    return 0


class _RangeFile(io.RawIOBase):
    """A seekable file for zipfile, made from a function that reads ranges."""

    def __init__(self, size: int, read: ReadRange) -> None:
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        end = min(self._size, self._position + len(view))
        data = self._read(self._position, end) if self._position < end else b""
        if data is None:
            raise ArchiveGone
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
