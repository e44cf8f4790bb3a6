"""Packs: zip files whose first member is a JSON list, so that their first bytes tell a reader what they hold."""

import io
import struct
import time
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.units import MIB, SECOND_US, now_us
from jobtape._format import keys
from jobtape._format.records import LOST, Launched, Outcome, Record, Start, Time

if TYPE_CHECKING:
    import zipfile

MAX_PACK_BYTES = 8 * MIB

_INDEX = "index.json"
_EARLIEST_ZIP_TIME_S = 315532800
_HEADER_BYTES = 76  # A member's two headers take this much, besides its name.
_INDEX_HEADER = struct.Struct(f"<4s10xI4xI4x{len(_INDEX)}s")  # These are its signature, checksum, size and name.


class TapeSummary(Record, frozen=True, array_like=True, gc=False):
    """A tape's entry in a pack's index, which tells a driver or `ls` the state of its task."""

    task_key: str
    id: str
    state: str = LOST
    host: str = ""
    launch: Launched | None = None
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
    """Adds an object uncompressed, since pieces are compressed already, and with its time in UTC."""
    import zipfile

    info = zipfile.ZipInfo(key, time.gmtime(max(modified_us // SECOND_US, _EARLIEST_ZIP_TIME_S))[:6])
    info.external_attr = 0o100644 << 16
    archive.writestr(info, data)


def write(index: bytes, members: Iterable[Member]) -> list[bytes]:
    """Returns the parts of a pack. Of two members with one key, as a repeated write leaves them, the later is kept."""
    import zipfile

    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member in (Member(_INDEX, index, now_us()), *{one.key: one for one in members}.values()):
            add_member(archive, *member)
    return [file.getvalue()]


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
    return (checksum, size) if (signature, name) == (b"PK\x03\x04", _INDEX.encode()) else (None, 0)
