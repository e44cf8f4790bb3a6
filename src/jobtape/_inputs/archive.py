"""Unpacks tar and zip files, which are told apart by their contents.

No member's name may be absolute or hold `..`, and symbolic links are made last, so nothing is ever written through
one. Links and special files must also pass tarfile's `data` filter, and links pass it again once all are made, since
one link can change where another leads. Files and folders skip the filter, which doubled the time for 3,000 files.
"""

import bz2
import contextlib
import copy
import errno
import functools
import gzip
import lzma
import os
import stat
import sys
import time
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any

from jobtape._base.errors import describe
from jobtape._base.units import KIB, MIB, format_size
from jobtape._base.zstd import zstd
from jobtape._inputs.errors import StagingFailed
from jobtape._inputs.sources import CHUNK_BYTES

if sys.version_info >= (3, 14):
    import tarfile
else:  # This is Python 3.14's tarfile. An older one may lack the filter, as Debian 12's does.
    from backports.zstd import tarfile

_MAX_RATIO = 200
_MIN_LIMIT_BYTES = 256 * MIB
_MIN_MEMBER_BYTES = 4 * KIB  # This makes the limit bound the number of files too.
_MAX_DEPTH = 100
_MAX_NAME_BYTES = 2 * KIB
_MAX_HEADER_BYTES = 16 * MIB
_OPENERS: dict[tuple[bytes, ...], Callable[[IO[bytes]], Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): zstd.open,
}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError, ValueError)
_UNSUPPORTED = (RuntimeError, OverflowError)  # These mean encryption, an unknown compression or an impossible date.
_ARCHIVE_ERRNOS = (None, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)


def unpack(archive: str, folder: str, advance: Callable[[int], None]) -> None:
    """Unpacks an archive into a new folder, and calls `advance` with each count of bytes written."""
    unpacker = _Unpacker(folder, max(_MIN_LIMIT_BYTES, _MAX_RATIO * os.path.getsize(archive)), advance)
    with open(archive, "rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
        opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
        is_zip = not opener and head[257:262] != b"ustar" and (head.startswith(b"PK") or zipfile.is_zipfile(file))
        file.seek(0)
        try:
            if is_zip:
                _unzip(file, unpacker)
            else:
                with opener(file) if opener else file as stream:
                    _untar(_BoundedStream(stream, unpacker), unpacker)
            unpacker.make_links()
        except tarfile.SpecialFileError as error:
            raise StagingFailed(f"its member {error.tarinfo.name!r} is neither a file, a folder nor a link") from None
        except tarfile.FilterError as error:
            raise StagingFailed(f"its member {error.tarinfo.name!r} leads outside its folder") from None
        except (*_DAMAGE, *_UNSUPPORTED, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _ARCHIVE_ERRNOS:
                raise
            raise StagingFailed(f"it is not a tar or zip file that can be unpacked: {describe(error)}") from None


def _untar(stream: Any, unpacker: "_Unpacker") -> None:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            stream.expect(member.size if member.isreg() else 0)
            data = tar.extractfile(member) if member.isreg() else None
            unpacker.add(member, _chunks(data) if data else ())
    if stream.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile takes any bad header for the end.
        raise EOFError("it is damaged or cut short")
    for padding in _chunks(stream):  # The compressor checks its checksum only at the end.
        unpacker.spend(len(padding))


def _unzip(file: IO[bytes], unpacker: "_Unpacker") -> None:
    with zipfile.ZipFile(file) as archive:
        unpacker.check_fits(sum(max(member.file_size, _MIN_MEMBER_BYTES) for member in archive.infolist()))
        for zipped in archive.infolist():
            if zipped.flag_bits & 1:
                raise RuntimeError("it is encrypted")
            is_from_unix = zipped.create_system == 3
            member = tarfile.TarInfo(zipped.filename if is_from_unix else zipped.filename.replace("\\", "/"))
            member.mode = zipped.external_attr >> 16 if is_from_unix else 0
            member.size, member.mtime = zipped.file_size, time.mktime((*zipped.date_time, 0, 0, -1))
            with contextlib.closing(_unzipped(archive, zipped)) as chunks:
                if member.name.endswith("/"):
                    member.type = tarfile.DIRTYPE
                elif stat.S_ISLNK(member.mode):
                    member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(next(chunks, b"")[: 4 * KIB])
                unpacker.add(member, chunks)


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Generator[bytes, None, None]:
    """Yields a member's bytes in bounded chunks.

    zipfile bounds only deflated members, and a kilobyte of bzip2 can expand to a gigabyte.
    """
    if member.compress_type != zipfile.ZIP_BZIP2:
        with archive.open(member) as data:
            yield from _chunks(data, 4 * KIB if member.compress_type == zipfile.ZIP_LZMA else CHUNK_BYTES)
        return
    packed = copy.copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC  # bzip2 has a checksum of its own.
    with archive.open(packed) as raw, bz2.open(raw) as expanded:
        yield from _chunks(expanded)


def _chunks(data: IO[bytes], size: int = CHUNK_BYTES) -> Iterator[bytes]:
    return iter(lambda: data.read(size), b"")


class _BoundedStream:
    """Limits what tarfile may read, since it would load any number of headers of any size into memory."""

    def __init__(self, stream: IO[bytes], unpacker: "_Unpacker") -> None:
        self._stream, self._tree = stream, unpacker
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable
        self.last_read = b""
        self.expect(0)

    def expect(self, data_bytes: int) -> None:
        """Allows that many bytes of a member's data to be read, and then the next member's headers."""
        self._allowed_bytes = data_bytes + _MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if not 0 <= size <= min(self._allowed_bytes, _MAX_HEADER_BYTES):
            raise tarfile.ReadError("it has a header of absurd size")
        self._tree.check_fits(self.tell())
        self._allowed_bytes -= size
        self.last_read = self._stream.read(size)
        return self.last_read


class _Unpacker:
    """Writes members into a folder, and keeps their total size within a limit."""

    def __init__(self, top: str, limit_bytes: int, advance: Callable[[int], None]) -> None:
        os.mkdir(top, 0o700)
        self._top = os.path.normpath(top)
        self._limit_bytes = limit_bytes
        self._spent_bytes = 0
        self._advance = advance
        self._folders = {self._top}
        self._links: dict[str, str] = {}

    def check_fits(self, size: int) -> None:
        if size > self._limit_bytes:
            limit = f"{_MAX_RATIO} times its size, or {format_size(_MIN_LIMIT_BYTES)} if that is more"
            raise StagingFailed(f"it would unpack to more than {format_size(self._limit_bytes)}; the limit is {limit}")

    def spend(self, size: int) -> None:
        self.check_fits(self._spent_bytes + size)
        self._spent_bytes += max(size, _MIN_MEMBER_BYTES)
        self._advance(0)

    def add(self, member: tarfile.TarInfo, chunks: Iterable[bytes]) -> None:
        """Filters and unpacks one member. Of two members with one name the later wins, as in tar."""
        if member.name.count("/") > _MAX_DEPTH or len(os.fsencode(member.name)) > _MAX_NAME_BYTES:
            raise StagingFailed(f"its member {member.name[:60]!r}... has too long a name")
        if member.name.startswith("/") or ".." in member.name.split("/"):  # The filter would mend these in silence.
            raise tarfile.AbsolutePathError(member)
        if not (member.isreg() or member.isdir()):
            tarfile.data_filter(member, self._top)
        self.spend(member.size if member.isreg() else len(member.linkname))
        path, original = (os.path.normpath(f"{self._top}/{name}") for name in (member.name, member.linkname))
        if member.isdir():
            self._make_folders(path)
        elif member.issym():
            self._links[self._make_way(path)] = member.linkname
        elif not member.islnk():
            self._write(self._make_way(path), member, chunks)
        elif original in self._links:
            self._links[self._make_way(path)] = self._links[original]
        elif not os.path.isfile(original):
            raise StagingFailed(f"its link {member.name!r} is to no file that came before it")
        elif original != path:
            os.link(original, self._make_way(path))

    def make_links(self) -> None:
        for path, target in self._links.items():
            os.symlink(target, path)
        for path in self._links:
            tarfile.data_filter(tarfile.TarInfo(os.path.relpath(path, self._top)), self._top)

    def _write(self, path: str, member: tarfile.TarInfo, chunks: Iterable[bytes]) -> None:
        with open(path, "xb", opener=functools.partial(os.open, mode=0o700 if member.mode & 0o111 else 0o600)) as file:
            for chunk in chunks:
                if file.tell() + len(chunk) > member.size:
                    raise StagingFailed(f"its member {member.name!r} is larger than it claims")
                self._advance(file.write(chunk))
        os.utime(path, (member.mtime, member.mtime))

    def _make_way(self, path: str) -> str:
        if path in self._folders:
            raise StagingFailed(f"its member {os.path.relpath(path, self._top)!r} is both a folder and a file")
        self._make_folders(os.path.dirname(path))
        self._links.pop(path, None)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        return path

    def _make_folders(self, path: str) -> None:
        if path not in self._folders:
            self._make_folders(os.path.dirname(path))
            self.spend(0)
            os.mkdir(path, 0o700)
            self._folders.add(path)
