"""A zip file as a store that can only be read: an export, or a pack inside another store."""

import bisect
import contextlib
import functools
import io
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, NoReturn

from jobtape._base.errors import Refused, StoreUnavailable, describe
from jobtape._base.units import KIB, MIB, SECOND_US
from jobtape._store.backends.folder import read_range
from jobtape._store.backends.interface import Backend, Entry, StoreMissing

if TYPE_CHECKING:
    import zipfile

    from _typeshed import WriteableBuffer

ReadRange = Callable[[int, int], bytes | None]

_LOCAL_HEADER = struct.Struct("<26xHH")
_CENTRAL_HEADER = struct.Struct("<4s6xHI8xIHI8xI")
_END = struct.Struct("<4s6xHII2x")
_LARGEST_OBJECT_BYTES = 48 * MIB  # A compressed member that claims more is none of ours, and reads as damaged.
_MOST_KEPT_BYTES = 16 * MIB
_BAD_ZIP = (OSError, zlib.error, struct.error, EOFError, NotImplementedError, RuntimeError, ValueError)


class _Member(NamedTuple):
    header_at: int
    size: int
    modified_us: int
    is_compressed: bool


class ArchiveGone(Exception):
    """The pack was replaced by another after it was listed."""


class ArchiveBackend:
    """A zip file as a back end. Uncompressed members are read by range, so a damaged byte costs only its frame."""

    def __init__(self, name: str, size: int, read: ReadRange, buffer_bytes: int = 64 * KIB) -> None:
        self._name, self._size, self._read = name, size, read
        self._file = io.BufferedReader(_RangeFile(size, read), buffer_bytes)
        self._lock = threading.Lock()
        self._whole = b""
        with self._errors():
            self._members = _plain_directory(self._file, size) or self._any_directory()
        self._keys = sorted(self._members)

    def load(self) -> None:
        """Reads the whole file at once, for a caller that is about to read many of its members."""
        self._whole = self._read(0, self._size) or b""

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        if (member := self._members.get(key)) is None:
            return None
        end = member.size if end is None else min(end, member.size)
        if 0 <= member.header_at <= len(self._whole) - _LOCAL_HEADER.size and not member.is_compressed:
            at = member.header_at + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self._whole, member.header_at))
            return self._whole[at + start : at + end]
        with self._lock, contextlib.suppress(ArchiveGone), self._errors():
            if member.is_compressed:  # Someone unpacked it and zipped it again.
                if member.size > _LARGEST_OBJECT_BYTES:
                    return b""
                with self._zip.open(key) as file:
                    file.seek(start)
                    return file.read(max(0, end - start))
            self._file.seek(member.header_at)
            offset = self._file.seek(sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
            self._file.seek(offset + start)
            return self._file.read(max(0, min(end, self._size - offset) - start))
        return None

    def walk(self, prefix: str) -> Iterator[Entry]:
        for index in range(bisect.bisect_left(self._keys, prefix), len(self._keys)):
            if not (key := self._keys[index]).startswith(prefix):
                return
            yield Entry(key, self._members[key].size, self._members[key].modified_us)

    def names(self, prefix: str) -> list[str]:
        return sorted({"".join(entry.key.removeprefix(prefix).partition("/")[:2]) for entry in self.walk(prefix)})

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise Refused(f"the store {self._name} is an export, which can only be read")

    put = create = delete = tidy = _refuse

    @functools.cached_property
    def _zip(self) -> "zipfile.ZipFile":
        import zipfile

        return zipfile.ZipFile(self._file)

    def _any_directory(self) -> dict[str, _Member]:
        files = (one for one in self._zip.infolist() if not one.is_dir())
        return {
            one.filename: _Member(one.header_offset, one.file_size, _time_of(one.date_time), one.compress_type != 0)
            for one in files
        }

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            import zipfile

            if not isinstance(error, (zipfile.BadZipFile, *_BAD_ZIP)):
                raise
            problem = f"it is not a whole zip file ({describe(error)})"
            raise BadArchive(f"cannot read the store {self._name}: {problem}") from None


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


def _plain_directory(file: BinaryIO, size: int) -> dict[str, _Member] | None:
    """Reads the directory of a zip file with no extensions, as a pack is, or returns None.

    zipfile reads any other, but loading it would add a tenth to the time of a short command.
    """
    file.seek(max(0, size - _END.size))
    signature, count, length, offset = _END.unpack(file.read(_END.size).ljust(_END.size))
    if signature != b"PK\5\6" or offset + length + _END.size != size:
        return None
    file.seek(offset)
    directory, at, members = file.read(length), 0, {}
    while at + _CENTRAL_HEADER.size <= len(directory):
        signature, method, when, file_size, name_size, more, header_at = _CENTRAL_HEADER.unpack_from(directory, at)
        at += _CENTRAL_HEADER.size + name_size
        name = directory[at - name_size : at]
        if signature != b"PK\1\2" or more or not name.isascii() or name.endswith(b"/"):
            return None
        members[name.decode()] = _Member(header_at, file_size, _dos_time_us(when), method != 0)
    return members if (at, len(members)) == (length, count) else None


@functools.lru_cache(maxsize=16)
def _dos_time_us(when: int) -> int:
    day = (when >> 25) + 1980, when >> 21 & 15, when >> 16 & 31
    return _time_of((*day, when >> 11 & 31, when >> 5 & 63, (when & 31) * 2))


def _time_of(date_time: tuple[int, int, int, int, int, int]) -> int:
    with contextlib.suppress(ValueError):
        return int(datetime(*date_time, tzinfo=UTC).timestamp()) * SECOND_US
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
