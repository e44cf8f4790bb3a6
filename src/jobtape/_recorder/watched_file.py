"""An open file that another program writes, and whether it still holds what was taken from it.

A file is known by its content and not its size, since it may be truncated and grow past its old size
between two looks. Its first bytes and the last that were taken are compared at every read, and all
of it where that is cheap or the file has changed without growing.
"""

import collections
import contextlib
import errno
import os
import re
import stat
import time
import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from jobtape._base.units import KIB, MIB
from jobtape._format import gaps
from jobtape._format.keys import Span
from jobtape._format.records import Gap
from jobtape._spool.folder import OldContent
from jobtape._spool.stream import SpooledStream
from jobtape._system import linux

FileId = tuple[int, int]

BLOCK_BYTES = 4 * KIB

_WINDOW_BYTES = KIB
_ALWAYS_COMPARED_BYTES = 64 * KIB
_MAX_COMPARED_BYTES = 16 * MIB
_WRITE_TAKES_S = 0.02
_NUMBER = re.compile(rb"\d+")
_ROTATED = re.compile(rb"[.-](\d+)(?!.*\.(gz|bz2|xz|zst|zip|lz4)$)")


class WatchedFile:
    """`offset` is how much has been taken. `cut_at` is where that stood when the file was last truncated.

    `old` is what it held before the job began, for as long as it still begins with that.
    """

    def __init__(self, path: bytes, writable: bool) -> None:
        flags = (os.O_RDWR if writable else os.O_RDONLY) | os.O_NONBLOCK | os.O_NOCTTY
        try:  # `was_rewritten_in_place` needs the access time left alone, which only the file's owner may ask for.
            self.fd = os.open(path, flags | getattr(os, "O_NOATIME", 0))
        except PermissionError:
            self.fd = os.open(path, flags)
        found = os.fstat(self.fd)
        if not stat.S_ISREG(found.st_mode):
            os.close(self.fd)
            raise OSError(errno.EINVAL, "it is not a regular file")
        self.path = path
        self.id: FileId = (found.st_dev, found.st_ino)
        self.modified_ns = found.st_mtime_ns  # This is its time as of the last read.
        self.is_before_gap = False
        self.old: OldContent | None = None
        self.rewind()

    def stat(self) -> os.stat_result:
        return os.fstat(self.fd)

    def close(self) -> None:
        os.close(self.fd)

    def rewind(self, cut_at: int = 0) -> None:
        self.offset = self._freed = self._freed_cursor = 0
        self.cut_at = cut_at
        self._head = self._tail = b""
        self._checksum: int | None = 0
        self._taken: collections.deque[tuple[int, int]] = collections.deque(maxlen=1024)  # Cursors and offsets.

    def continue_from(self, offset: int) -> None:
        self.offset, self._tail, self._checksum = offset, self.window_before(offset), None

    def take_over_from(self, other: "WatchedFile") -> bool:
        """Goes on from where `other` stands, if this file begins with all that was taken from that one."""
        if not other.offset or not self._holds(other, throughout=True):
            return False
        self.offset, self._head, self._tail, self._checksum = other.offset, other._head, other._tail, other._checksum
        if other.old:
            self.old = replace(other.old, fingerprint=self.fingerprint(other.old.size))
        return True

    def as_old_content(self) -> OldContent:
        size = self.stat().st_size
        return OldContent(self.id[1], size, self.modified_ns, self.fingerprint(size), self.path, self._ends(size))

    def fingerprint(self, size: int) -> int:
        """Returns a checksum of the two ends of the first `size` bytes, and of which file this is."""
        return zlib.crc32(linux.inode_generation(self.fd) + b"%d %d" % self._ends(size))

    def copied_bytes(self, old_contents: Sequence[OldContent]) -> int:
        """Returns how much of its start is a copy of what another file held before the job began.

        A job may well print the same as last time, to the same name or the next of a numbered series. That is no copy,
        unless the name is that of another file with an ending added, as a backup's is.
        """
        size, sources = self.stat().st_size, []
        for old in old_contents:
            head, tail = self._ends(old.size)
            is_under_way = size < old.size and size % BLOCK_BYTES == 0
            if head == old.ends[0] and (tail == old.ends[1] or is_under_way):
                sources.append(old)
        is_backup = any(self.path != old.path and self.path.startswith(old.path) for old in old_contents)
        series = _NUMBER.sub(b"0", self.path)
        if not is_backup and any(_NUMBER.sub(b"0", old.path).startswith(series) for old in sources):
            return 0
        return max((old.size for old in sources if old.path != self.path), default=0)

    def was_rewritten_in_place(self) -> bool:
        """Whether it has been written since the job began, and yet is as long as it was.

        A job that prints the same as last time leaves no other trace. `touch` differs in that it sets the access time.
        """
        found, old = self.stat(), self.old
        if old is None or found.st_size != old.size or found.st_mtime_ns == old.modified_ns:
            return False
        if found.st_ino == old.inode and found.st_atime_ns >= found.st_mtime_ns:
            return False
        time.sleep(_WRITE_TAKES_S)  # A write that adds to the file sets its time first, and then its size.
        return self.stat().st_size == old.size or found.st_ino != old.inode

    def read(self, count: int) -> bytes | None:
        """Returns the next bytes, which `advance` then takes, or None if the file no longer holds what was taken."""
        found = self.stat()
        data = os.pread(self.fd, count, self.offset)
        if self._head.strip(b"\0") and self.leading_hole():  # Another process is trimming it.
            self._head, self._checksum = b"", None
        is_worth_comparing = found.st_size == self.offset or self.offset <= _ALWAYS_COMPARED_BYTES
        # The comparison comes after the read, so that it vouches for the read.
        if not self._holds(self, throughout=is_worth_comparing and found.st_mtime_ns != self.modified_ns):
            return None
        if self.old and self.offset < self.old.size and self.fingerprint(self.old.size) != self.old.fingerprint:
            self.old = None
            return self.read(count)  # The bytes above may be old ones, from just before the change.
        self.modified_ns = found.st_mtime_ns
        return data

    def advance(self, data: bytes, cursor_after: int) -> None:
        if self.offset == len(self._head):
            self._head += data[: _WINDOW_BYTES - len(self._head)]
        self._tail = (self._tail + data[-_WINDOW_BYTES:])[-_WINDOW_BYTES:]
        self.offset += len(data)
        if self._checksum is not None:
            self._checksum = zlib.crc32(data, self._checksum) if self.offset <= _MAX_COMPARED_BYTES else None
        self._taken.append((cursor_after, self.offset))

    def trim(self, stream: SpooledStream) -> None:
        """Frees the blocks whose bytes are in the store, but for the window that the file is known by."""
        lost: list[Gap | Span] = [gap for gap in stream.gaps if gap.reason in (gaps.SPOOL_DAMAGED, gaps.SPOOL_FULL)]
        stored = stream.stored  # Read first, since a range is noted as masked before it is stored.
        lost += (Span(*masked) for masked in stream.masked)
        end = self._freed
        while self._taken and self._taken[0][0] <= stored:
            cursor, offset = self._taken.popleft()
            span, self._freed_cursor = Span(self._freed_cursor, cursor), cursor
            if gaps.subtract(span, lost) == [span]:
                end = offset
            else:  # The file has the only copy of these.
                self._free_up_to(end)
                end = self._freed = offset + -offset % BLOCK_BYTES
        self._free_up_to(end)

    def window_before(self, offset: int) -> bytes:
        return os.pread(self.fd, min(offset, _WINDOW_BYTES), max(0, offset - _WINDOW_BYTES))

    def leading_hole(self) -> int:
        try:
            return os.lseek(self.fd, 0, os.SEEK_DATA)
        except OSError:
            return 0

    def leading_zeros(self) -> int:
        """Counts the zeros at the start: those of a hole, and of the block after it."""
        block = os.pread(self.fd, BLOCK_BYTES, hole := self.leading_hole())
        return hole + len(block) - len(block.lstrip(b"\0"))

    def _ends(self, size: int) -> tuple[int, int]:
        """Returns checksums of the two ends of the first `size` bytes."""
        return zlib.crc32(self.window_before(min(size, _WINDOW_BYTES))), zlib.crc32(self.window_before(size))

    def _free_up_to(self, offset: int) -> None:
        end = min(offset, self.offset - _WINDOW_BYTES) // BLOCK_BYTES * BLOCK_BYTES
        if end > self._freed and self._holds(self, throughout=False):
            linux.punch_hole(self.fd, self._freed, end - self._freed)
            self._freed, self._head, self._checksum = end, b"", None

    def _holds(self, other: "WatchedFile", throughout: bool) -> bool:
        if not self.window_before(other.offset).endswith(other._tail):
            return False
        if not throughout or other._checksum is None:
            return os.pread(self.fd, len(other._head), 0) == other._head
        checksum = 0
        for offset in range(0, other.offset, MIB):
            checksum = zlib.crc32(os.pread(self.fd, min(MIB, other.offset - offset), offset), checksum)
        return checksum == other._checksum


def rotated_from(path: bytes) -> list[tuple[bytes, os.stat_result]]:
    """Returns the uncompressed files beside `path` that are named as its rotated logs would be, oldest first."""
    folder, name = os.path.split(path)
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(name) and (suffix := _ROTATED.match(entry.name, len(name))):
                with contextlib.suppress(OSError):  # Of two in one clock tick, the higher number is the older.
                    found.append((entry.stat().st_mtime_ns, -int(suffix[1]), entry.path, entry.stat()))
    return [(path, status) for _, _, path, status in sorted(found)]
