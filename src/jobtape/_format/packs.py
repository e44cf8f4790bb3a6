"""Zip files that open with a JSON list, so that a reader can learn what they hold from their first bytes.

They are written here and not by `zipfile`, which takes longer over a tape than a short task takes to run.
"""

import functools
import struct
import time
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from jobtape._base.units import MIB, SECOND_US, now_us
from jobtape._format import keys
from jobtape._format.records import LOST, Launched, Outcome, Record, Start, Time

MAX_PACK_BYTES = 8 * MIB  # So that none can have more members than a zip file without extensions.

_INDEX = "index.json"
_EARLIEST_ZIP_TIME_S = 315532800
_FACTS = struct.Struct("<HHHIIIIHH")  # The fields that both of a member's headers have.
_LOCAL, _CENTRAL, _LAST = b"PK\x03\x04", b"PK\x01\x02\x14\x03", b"PK\x05\x06"
_CENTRAL_REST = struct.Struct("<6xII")
_LAST_REST = struct.Struct("<4xHHII2x")
_INDEX_START = len(_LOCAL) + _FACTS.size + len(_INDEX)


class TapeSummary(Record, frozen=True, array_like=True, gc=False):
    """What a pack's index says of a tape: enough for a driver, or a list of jobs, to know where its task stands."""

    task_key: str
    id: str
    state: str = LOST
    host: str = ""
    launch: Launched | None = None
    end_us: Time = 0


class Member(NamedTuple):
    name: bytes
    facts: bytes
    data: bytes

    @property
    def size(self) -> int:
        """With both of its headers."""
        return len(self.data) + 2 * (len(self.name) + len(self.facts)) + 24


def summarize(prefix: str, start: Start | None, outcome: Outcome | None) -> TapeSummary:
    state, end_us = (outcome.state, outcome.time_us) if outcome else (LOST, 0)
    host, launch = (start.host, start.launch) if start else ("", None)
    return TapeSummary(keys.task_key_in(prefix), keys.id_in(prefix), state, host, launch, end_us)


def member(key: str, data: bytes, modified_us: int) -> Member:
    """Stored as it is, since pieces are compressed already."""
    name, when = key.encode(), _zip_time(modified_us // SECOND_US)
    return Member(name, _FACTS.pack(20, 1 << 11, 0, when, zlib.crc32(data), len(data), len(data), len(name), 0), data)


def write(index: bytes, members: Iterable[Member]) -> list[bytes]:
    body, directory, offset = [], [], 0
    for name, facts, data in (member(_INDEX, index, now_us()), *members):
        body.append(b"".join((_LOCAL, facts, name, data)))
        directory.append(b"".join((_CENTRAL, facts, _CENTRAL_REST.pack(0o100644 << 16, offset), name)))
        offset += len(body[-1])
    last = _LAST + _LAST_REST.pack(len(body), len(body), sum(map(len, directory)), offset)
    return [b"".join(body), b"".join(directory), last]


def index_end(first_bytes: bytes) -> int:
    """How many of a file's first bytes `read_index` needs."""
    return _INDEX_START + (facts[5] if (facts := _index_facts(first_bytes)) else 0)


def read_index(first_bytes: bytes) -> bytes | None:
    """None if the file opens with no sound index."""
    index, facts = first_bytes[_INDEX_START : index_end(first_bytes)], _index_facts(first_bytes)
    return index if facts and zlib.crc32(index) == facts[4] else None


def zip_date(time_s: int) -> tuple[int, int, int, int, int, int]:
    """A member's time, in UTC."""
    return time.gmtime(max(time_s, _EARLIEST_ZIP_TIME_S))[:6]


def _index_facts(first_bytes: bytes) -> tuple[int, ...] | None:
    has_index = first_bytes.startswith(_LOCAL) and first_bytes[:_INDEX_START].endswith(_INDEX.encode())
    return _FACTS.unpack_from(first_bytes, len(_LOCAL)) if has_index and len(first_bytes) >= _INDEX_START else None


@functools.lru_cache(maxsize=4)
def _zip_time(time_s: int) -> int:
    year, month, day, hour, minute, second = zip_date(time_s)
    return (year - 1980) << 25 | month << 21 | day << 16 | hour << 11 | minute << 5 | second // 2
