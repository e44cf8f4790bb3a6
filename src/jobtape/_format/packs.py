"""Packs: zip files whose first member is a JSON list, so that their first bytes tell a reader what they hold.

They are written here because zipfile takes 60 to 200 µs for a tape instead of 17, which slows a batch of short tasks.
"""

import functools
import struct
import time
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.units import MIB, SECOND_US, now_us
from jobtape._format import keys
from jobtape._format.records import LOST, Outcome, PlaceInBatch, Record, Start, Time

if TYPE_CHECKING:
    import zipfile

MAX_PACK_BYTES = 8 * MIB  # This keeps a pack's members fewer than a zip file without extensions can hold.

_INDEX = "index.json"
_EARLIEST_ZIP_TIME_S = 315532800
_LOCAL_MAGIC, _CENTRAL_MAGIC, _END_MAGIC = b"PK\x03\x04", b"PK\x01\x02\x14\x03", b"PK\x05\x06"
_SHARED_FIELDS = struct.Struct("<HHHIIIIHH")  # Both of a member's headers have these.
_CENTRAL_FIELDS = struct.Struct("<6xII")
_END_FIELDS = struct.Struct("<4xHHII2x")
_ZIP_VERSION, _UTF8_NAME_FLAG = 20, 1 << 11
_FILE_MODE = 0o100644 << 16
_HEADER_BYTES = 76  # A member's two headers take this much, besides its name.
_INDEX_HEADER = struct.Struct(f"<4s10xI4xI4x{len(_INDEX)}s")  # These are its signature, checksum, size and name.


class TapeSummary(Record, frozen=True, array_like=True, gc=False):
    """A tape's entry in a pack's index, which tells a driver or `ls` the state of its task."""

    task_key: str
    id: str
    state: str = LOST
    host: str = ""
    launch: PlaceInBatch | None = None
    end_us: Time = 0


class Member(NamedTuple):
    """An object on its way into a zip file."""

    key: str
    data: bytes
    modified_us: int

    @property
    def size(self) -> int:
        return len(self.data) + 2 * len(self.key) + _HEADER_BYTES


def summarize(prefix: str, start: Start | None, outcome: Outcome | None) -> TapeSummary:
    state, end_us = (outcome.state, outcome.time_us) if outcome else (LOST, 0)
    host, launch = (start.host, start.launch) if start else ("", None)
    return TapeSummary(keys.task_key_in(prefix), keys.id_in(prefix), state, host, launch, end_us)


def add_member(archive: "zipfile.ZipFile", key: str, data: bytes, modified_us: int) -> None:
    """Adds an object to an export uncompressed, since pieces are compressed already, and with its time in UTC."""
    import zipfile

    info = zipfile.ZipInfo(key, _zip_date(modified_us // SECOND_US))
    info.external_attr = _FILE_MODE
    archive.writestr(info, data)


def write(index: bytes, members: Iterable[Member]) -> list[bytes]:
    """Returns the parts of a pack. Of two members with one key, as a repeated write leaves them, the later is kept."""
    body, directory, offset = [], [], 0
    for key, data, modified_us in (Member(_INDEX, index, now_us()), *{one.key: one for one in members}.values()):
        name, size, when = key.encode(), len(data), _dos_time(modified_us // SECOND_US)
        shared = _SHARED_FIELDS.pack(_ZIP_VERSION, _UTF8_NAME_FLAG, 0, when, zlib.crc32(data), size, size, len(name), 0)
        body.append(b"".join((_LOCAL_MAGIC, shared, name, data)))
        directory.append(b"".join((_CENTRAL_MAGIC, shared, _CENTRAL_FIELDS.pack(_FILE_MODE, offset), name)))
        offset += len(body[-1])
    end = _END_MAGIC + _END_FIELDS.pack(len(body), len(body), sum(map(len, directory)), offset)
    return [b"".join((*body, *directory, end))]


def index_end(first_bytes: bytes) -> int:
    """Returns how many of a file's first bytes `read_index` needs."""
    return _INDEX_HEADER.size + _index_header(first_bytes)[1]


def read_index(first_bytes: bytes) -> bytes | None:
    """Returns the index, or None if it is missing or damaged. zipfile would need the end of the file for this."""
    index = first_bytes[_INDEX_HEADER.size : index_end(first_bytes)]
    return index if zlib.crc32(index) == _index_header(first_bytes)[0] else None


def _index_header(first_bytes: bytes) -> tuple[int | None, int]:
    """Returns the index's checksum and size."""
    header = first_bytes[: _INDEX_HEADER.size].ljust(_INDEX_HEADER.size)
    signature, checksum, size, name = _INDEX_HEADER.unpack(header)
    return (checksum, size) if (signature, name) == (_LOCAL_MAGIC, _INDEX.encode()) else (None, 0)


def _zip_date(time_s: int) -> tuple[int, int, int, int, int, int]:
    return time.gmtime(max(time_s, _EARLIEST_ZIP_TIME_S))[:6]


@functools.lru_cache(maxsize=4)
def _dos_time(time_s: int) -> int:
    year, month, day, hour, minute, second = _zip_date(time_s)
    return (year - 1980) << 25 | month << 21 | day << 16 | hour << 11 | minute << 5 | second // 2
