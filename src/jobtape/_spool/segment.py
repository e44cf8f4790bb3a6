"""Segments: the raw runs of a stream, each with its stamps.

A segment is only ever appended to, and is named by its first cursor, so nothing is renamed or cut
under a reader. A stamp is written before the bytes that it dates. One that begins in the middle of a line
has a lead-in, a copy of the bytes before it, so that a secret is still found when its first half is evicted.
"""

import bisect
import contextlib
import os
import struct
import threading
from collections.abc import Callable

from jobtape._format.pieces import FRAME_BYTES, MAX_FRAME_STAMPS, Frame, Stamp
from jobtape._secrets.masking import REACH_BYTES
from jobtape._system import linux

DATA_SUFFIX, _STAMPS_SUFFIX, _LEAD_IN_SUFFIX = ".seg", ".times", ".lead-in"

_BULK_BYTES = FRAME_BYTES // 8
_STAMP = struct.Struct("<QQ")
_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW


class FileSegment:
    """A segment that is kept in files. Any thread may read it, and one writes."""

    def __init__(self, stem: str, start: int, size: int = 0) -> None:
        self.start = start
        self.size = size
        self.stamp_bytes = 0
        self._paths = (stem + DATA_SUFFIX, stem + _STAMPS_SUFFIX)
        self._lead_in_path = stem + _LEAD_IN_SUFFIX
        self._fds: list[int] = []
        self._reserved = self._max_bytes = 0
        self._closing = threading.Lock()

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def lead_in(self) -> bytes:
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if self.start and (fd := _open(self._lead_in_path, opened)) >= 0:
                return os.read(fd, REACH_BYTES)
        return b""

    def create(self, max_bytes: int, lead_in: bytes) -> None:
        self._max_bytes = max_bytes
        try:
            if lead_in:
                with open(os.open(self._lead_in_path, _NEW_FILE, 0o600), "wb") as file:
                    file.write(lead_in)
            for path in self._paths:
                self._fds.append(os.open(path, _NEW_FILE, 0o600))
        except OSError:
            self.remove()
            raise

    def is_writable(self) -> bool:
        """Whether it is open and intact. If someone deleted or cut the file, writing on would invent zeros."""
        if not self._fds:
            return False
        found = os.fstat(self._fds[0])
        return found.st_nlink > 0 and found.st_size == self.size

    def stamp(self, time_us: int) -> None:
        if os.pwrite(self._fds[1], _STAMP.pack(self.end, time_us), self.stamp_bytes) == _STAMP.size:
            self.stamp_bytes += _STAMP.size

    def write(self, data: memoryview) -> int:
        return os.pwrite(self._fds[0], data, self.size)

    def splice_from(self, pipe: int, count: int) -> int:
        if count >= _BULK_BYTES and self.size + count > self._reserved:
            self._reserved = min(self.size + count * 8, self._max_bytes)
            with contextlib.suppress(OSError):  # It spares ext4 a reservation for each page: a third of the work.
                linux.reserve(self._fds[0], self.size, self._reserved - self.size)
        return os.splice(pipe, self._fds[0], count, offset_dst=self.size)

    def read(self, start: int, end: int) -> Frame | None:
        """Returns what is held from `start`, up to `end` and one frame at most, or None if there is nothing."""
        with contextlib.suppress(OSError), self._closing, contextlib.ExitStack() as opened:
            data_fd, stamps_fd = self._fds or (_open(path, opened) for path in self._paths)
            if data_fd < 0 or not (data := os.pread(data_fd, min(end - start, FRAME_BYTES), start - self.start)):
                return None
            stamp_bytes = os.fstat(stamps_fd).st_size if stamps_fd >= 0 else 0
            frame = _stamped_frame(start, data, stamp_bytes, lambda size, at: os.pread(stamps_fd, size, at))
            return frame or Frame(start, data, [(start, os.fstat(data_fd).st_mtime_ns // 1000)])
        return None

    def close(self) -> None:
        """Ends writing. A file that someone deleted is held open, since that is the only way to its bytes."""
        if self._reserved > self.size and self.is_writable():
            with contextlib.suppress(OSError):  # Frees what was reserved, which `--spool-size` does not count.
                os.ftruncate(self._fds[0], self.size)
        if self._fds and os.fstat(self._fds[0]).st_nlink:
            self.release()

    def remove(self) -> None:
        for path in (*self._paths, self._lead_in_path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self.release()

    def release(self) -> None:
        with self._closing:
            while self._fds:
                os.close(self._fds.pop())


class MemorySegment:
    """Stands in for a file while the spool's disk refuses writes, so that output still reaches the store."""

    def __init__(self, start: int, lead_in: bytes) -> None:
        self.start = start
        self.lead_in = lead_in
        self.size = 0
        self.stamp_bytes = 0
        self._data = bytearray()
        self._stamps = bytearray()

    @property
    def end(self) -> int:
        return self.start + self.size

    def is_writable(self) -> bool:
        return self.size + self.stamp_bytes < FRAME_BYTES // 4  # Then it is time to try the disk again.

    def stamp(self, time_us: int) -> None:
        self._stamps += _STAMP.pack(self.end, time_us)
        self.stamp_bytes += _STAMP.size

    def write(self, data: memoryview) -> int:
        self._data += data
        return len(data)

    def splice_from(self, pipe: int, count: int) -> int:
        return self.write(memoryview(os.read(pipe, count)))

    def read(self, start: int, end: int) -> Frame | None:
        data = bytes(self._data[start - self.start : min(end, start + FRAME_BYTES) - self.start])
        return _stamped_frame(start, data, self.stamp_bytes, lambda size, at: bytes(self._stamps[at : at + size]))

    def close(self) -> None:
        """Does nothing, since there is no file to close, release or remove."""

    release = remove = close


Segment = FileSegment | MemorySegment


def _open(path: str, opened: contextlib.ExitStack) -> int:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return -1
    opened.callback(os.close, fd)
    return fd


def _stamped_frame(start: int, data: bytes, stamp_bytes: int, read: Callable[[int, int], bytes]) -> Frame | None:
    """Returns `data` as a frame, cut short if it has too many stamps for one, or None if no stamp dates it."""

    def cursor_of(index: int) -> int:
        return int.from_bytes(read(_STAMP.size // 2, index * _STAMP.size), "little")

    indices = range(stamp_bytes // _STAMP.size)
    first = bisect.bisect_right(indices, start, key=cursor_of) - 1
    if first < 0 or not data:
        return None
    last = bisect.bisect_left(indices, start + len(data), first, key=cursor_of)
    if last - first > MAX_FRAME_STAMPS:
        last = first + MAX_FRAME_STAMPS
        data = data[: max(1, cursor_of(last) - start)]
    rows = read((last - first) * _STAMP.size, first * _STAMP.size)
    stamps: list[Stamp] = []
    for cursor, time_us in _STAMP.iter_unpack(rows[: len(rows) - len(rows) % _STAMP.size]):
        if not stamps or stamps[-1][0] < cursor < start + len(data):  # Damaged stamps cost only their times.
            stamps.append((cursor if stamps else start, time_us % (1 << 56)))
    return Frame(start, data, stamps) if stamps else None
