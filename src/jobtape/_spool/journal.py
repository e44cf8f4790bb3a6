"""The journal, where a worker keeps short tapes until they are in a pack. Each costs one append and no folder."""

import contextlib
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator

import msgspec

from jobtape._spool.folder import RecordingConfig, TapeFolder

Objects = list[tuple[str, bytes | None]]
"""Each pair is a key in the store and what it should hold. None withdraws the whole tape that the key lies in."""

_HEAD = struct.Struct("<II")  # An entry's length and its CRC-32.
_OPENING = re.compile(rb"[\x91-\x9f]\x92\xd9.jobs/", re.DOTALL)  # In MessagePack: a list, a pair, and a key.
_STREAM = "journal"  # Its pages are named as a stream's segments are, so that the spool counts them.


class Journal:
    """A journal never raises on trouble with the disk, since the tapes are in memory too."""

    def __init__(self, config: RecordingConfig, folder: TapeFolder) -> None:
        self.folder, self._config = folder, config
        self._page = 0
        self._fd = self._lock = -1
        with contextlib.suppress(OSError):
            self._make_folder()

    def append(self, objects: Objects) -> None:
        data = msgspec.msgpack.encode(objects)
        entry = _HEAD.pack(len(data), zlib.crc32(data)) + data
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
        for number in self.folder.segment_starts(_STREAM):
            if number <= page:
                with contextlib.suppress(OSError):
                    os.unlink(self._path(number))

    def _make_folder(self) -> None:
        """Each append tries this until it works, since `ship` cannot use pages that have no config beside them."""
        if self._lock < 0:
            self._lock = self.folder.create(self._config)  # The lock is held until the process ends.

    def _path(self, page: int) -> str:
        return self.folder.segment_path(_STREAM, page)


def read_journal(folder: TapeFolder) -> Iterator[tuple[str, bytes | None]]:
    for page in folder.segment_starts(_STREAM):
        with open(folder.segment_path(_STREAM, page), "rb") as file:
            yield from _entries(file.read())


def _entries(page: bytes) -> Iterable[tuple[str, bytes | None]]:
    """Yields the entries that are whole. After a damaged one, it searches for the next by how its data opens."""
    offset = 0
    while (start := offset + _HEAD.size) < len(page):
        length, checksum = _HEAD.unpack_from(page, offset)
        if 0 < length <= len(page) - start and zlib.crc32(data := page[start : start + length]) == checksum:
            yield from msgspec.msgpack.decode(data, type=Objects)
            offset = start + length
        elif found := _OPENING.search(page, start + 1):
            offset = found.start() - _HEAD.size
        else:
            return
