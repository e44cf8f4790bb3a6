"""Packs: zip files whose first bytes tell a reader what they hold: in a digest, if they have one, and then in an index.

They are written here because zipfile takes 60 to 200 µs for a tape instead of 17, which slows a batch of short tasks.
"""

import collections
import functools
import os
import struct
import time
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec

from jobtape._base.units import KIB, MIB, SECOND_US, now_us
from jobtape._format import keys
from jobtape._format.names import time_of_id
from jobtape._format.ranges import Ranges, gather
from jobtape._format.records import CANCELLED, FAILED, LOST, SUCCEEDED, Outcome, PlaceInBatch, Record, Start, Time

if TYPE_CHECKING:
    import zipfile

MAX_PACK_BYTES = 8 * MIB  # This keeps a pack's members fewer than a zip file without extensions can hold.
MAX_TAPE_BYTES = 256 * KIB
DIGEST, INDEX = "digest.json", "index.json"
END_BYTES = 22  # The record that ends a zip file takes this much.

_ENDED = frozenset((SUCCEEDED, FAILED, CANCELLED, LOST))
_EARLIEST_ZIP_TIME_S = 315532800
_LOCAL_MAGIC, _CENTRAL_MAGIC, _END_MAGIC = b"PK\x03\x04", b"PK\x01\x02\x14\x03", b"PK\x05\x06"
_SHARED_FIELDS = struct.Struct("<HHHIIIIHH")  # Both of a member's headers have these.
_CENTRAL_FIELDS = struct.Struct("<6xII")
_END_FIELDS = struct.Struct("<4xHHII2x")
_ZIP_VERSION, _UTF8_NAME_FLAG = 20, 1 << 11
_FILE_MODE = 0o100644 << 16
_HEADER_BYTES = 76  # A member's two headers take this much, besides its name.
_LOCAL_HEADER = struct.Struct("<4s10xI4xIH2x")  # These are its signature, checksum, size and the length of its name.


class TapeSummary(Record, frozen=True, array_like=True, gc=False):
    """A tape's first items in a pack's index, which tell a driver the state of its task."""

    task_key: str
    id: str
    state: str = LOST
    host: str = ""
    launch: PlaceInBatch | None = None
    end_us: Time = 0


class TapeRow(TapeSummary, frozen=True):
    """A tape's whole entry in a pack's index, which has all that a table of tasks shows.

    `task` is empty if the tape's records are damaged, or if its pack is of format 1.
    """

    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{14}-")]
    task: str = ""
    values: dict[str, str] = msgspec.field(default_factory=dict)
    exit_code: int | None = None
    signal: int | None = None
    reason: str | None = None

    @property
    def is_countable(self) -> bool:
        """Whether it is a batch's, and says all that its task's state depends on."""
        return self.launch is not None and (self.state == SUCCEEDED or (self.state in _ENDED and self.task != ""))


class Tally(Record, frozen=True, array_like=True, gc=False):
    """The tasks of one launch whose attempts ended alike, with the first start and the last end of those."""

    launch: tuple[int, int]
    host: str
    state: str
    reason: str | None
    tasks: Ranges
    span_us: tuple[Time, Time]


class Digest(Record, frozen=True):
    """A pack's index in brief. No task is in it twice, and `others` counts the tapes that are in no tally."""

    tallies: list[Tally]
    others: int = 0
    members: int = 0


class Member(NamedTuple):
    """An object on its way into a zip file."""

    key: str
    data: bytes
    modified_us: int

    @property
    def size(self) -> int:
        return len(self.data) + 2 * len(self.key) + _HEADER_BYTES


def summarize(prefix: str, start: Start | None, outcome: Outcome | None) -> TapeRow:
    state, end_us = (outcome.state, outcome.time_us) if outcome else (LOST, 0)
    host, launch = (start.host, start.launch) if start else ("", None)
    summary = keys.task_key_in(prefix), keys.id_in(prefix), state, host, launch, end_us
    if not (start and outcome):
        return TapeRow(*summary)
    return TapeRow(*summary, start.task, start.values, outcome.exit_code, outcome.signal, outcome.reason)


def digest_of(rows: Sequence[TapeRow]) -> Digest:
    counted = {row.launch.task: (row.launch, row) for row in rows if row.launch and row.is_countable}
    alike: dict[tuple[tuple[int, int], str, str, str | None], dict[int, TapeRow]] = collections.defaultdict(dict)
    for task, (launch, row) in counted.items():
        alike[launch.id, row.host, row.state, row.reason][task] = row
    tallies = [Tally(*kind, gather(tasks), span_of(tasks.values())) for kind, tasks in alike.items()]
    return Digest(tallies, len(rows) - len(counted))


def span_of(rows: Collection[TapeRow]) -> tuple[int, int]:
    """Returns the first start and the last end of some tapes."""
    return time_of_id(min(row.id for row in rows)), max(row.end_us for row in rows)


def add_member(archive: "zipfile.ZipFile", key: str, data: bytes, modified_us: int) -> None:
    """Adds an object to an export uncompressed, since pieces are compressed already, and with its time in UTC."""
    import zipfile

    info = zipfile.ZipInfo(key, _zip_date(modified_us // SECOND_US))
    info.external_attr = _FILE_MODE
    archive.writestr(info, data)


def write(index: Sequence[object], members: Iterable[Member]) -> list[bytes]:
    """Returns the parts of a pack. Of two members with one key, as a repeated write leaves them, the later is kept.

    It gets a digest if its index has rows of a batch's tapes.
    """
    kept = [Member(INDEX, msgspec.json.encode(index), now_us()), *{one.key: one for one in members}.values()]
    if (digest := digest_of([row for row in index if isinstance(row, TapeRow)])).tallies:
        digest = msgspec.structs.replace(digest, members=len(kept) + 1)
        kept.insert(0, Member(DIGEST, msgspec.json.encode(digest), now_us()))
    body, directory, offset = [], [], 0
    for key, data, modified_us in kept:
        name, size, when = key.encode(), len(data), _dos_time(modified_us // SECOND_US)
        shared = _SHARED_FIELDS.pack(_ZIP_VERSION, _UTF8_NAME_FLAG, 0, when, zlib.crc32(data), size, size, len(name), 0)
        body.append(b"".join((_LOCAL_MAGIC, shared, name, data)))
        directory.append(b"".join((_CENTRAL_MAGIC, shared, _CENTRAL_FIELDS.pack(_FILE_MODE, offset), name)))
        offset += len(body[-1])
    end = _END_MAGIC + _END_FIELDS.pack(len(body), len(body), sum(map(len, directory)), offset)
    return [b"".join((*body, *directory, end))]


def write_alone(prefix: str, summary: TapeSummary, members: Iterable[Member]) -> tuple[str, list[bytes]]:
    """Returns the key and the parts of a pack of one tape."""
    parts = write([summary], members)
    return keys.lone_pack(prefix, os.urandom(2).hex(), sum(map(len, parts))), parts


def read_front(first_bytes: bytes, name: str) -> tuple[bytes | None, int]:
    """Returns the DIGEST or the INDEX, and how many of a file's first bytes that needs.

    It is None if it is missing, damaged or cut short. zipfile would need the end of the file for this.
    """
    end = 0
    for expected in (DIGEST, INDEX):
        at = end + _LOCAL_HEADER.size
        signature, checksum, size, name_size = _LOCAL_HEADER.unpack(first_bytes[end:at].ljust(_LOCAL_HEADER.size))
        if (signature, first_bytes[at : at + name_size]) == (_LOCAL_MAGIC, expected.encode()):
            end = at + name_size + size
            if expected == name:
                data = first_bytes[end - size : end]
                return data if zlib.crc32(data) == checksum else None, end
        elif expected == name:
            break
    return None, at + len(DIGEST)


def count_members(last_bytes: bytes, size: int) -> int | None:
    """Returns how many members a pack of `size` bytes has. That is None if it does not end as it was written."""
    if len(last_bytes) != END_BYTES or not last_bytes.startswith(_END_MAGIC):
        return None
    _, members, directory_size, directory_at = _END_FIELDS.unpack_from(last_bytes, len(_END_MAGIC))
    return members if directory_at + directory_size + END_BYTES == size else None


def _zip_date(time_s: int) -> tuple[int, int, int, int, int, int]:
    return time.gmtime(max(time_s, _EARLIEST_ZIP_TIME_S))[:6]


@functools.lru_cache(maxsize=4)
def _dos_time(time_s: int) -> int:
    year, month, day, hour, minute, second = _zip_date(time_s)
    return (year - 1980) << 25 | month << 21 | day << 16 | hour << 11 | minute << 5 | second // 2
