"""One stream of a tape in the spool. It is raw there, and leaves only by `masked_frames`."""

import bisect
import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterable, Iterator

from jobtape._format.gaps import add_gap, add_masked, subtract
from jobtape._format.keys import Span
from jobtape._format.pieces import Frame
from jobtape._format.records import Extent, Gap
from jobtape._secrets.masking import REACH_BYTES, Masker, Range, overwrite
from jobtape._spool.folder import TapeFolder
from jobtape._spool.segment import MemorySegment, Segment

_STAMP_EVERY_US = 1000
_NOTHING = Extent()


class SpooledStream:
    """Appends never fail: when the disk refuses, the next segment is in memory.

    One thread appends, while the shipper reads and evicts. The newest segment is never evicted, since
    its name and length are how the next recorder learns the stream's size.
    """

    def __init__(
        self,
        name: str,
        folder: TapeFolder,
        masker: Masker | None,
        known: Extent = _NOTHING,
        segment_bytes: int = 0,
        before_rotation: Callable[[], None] = lambda: None,
    ) -> None:
        # A reader passes only `name`, `folder` and `masker`, and sees the segments as they are now.
        self.name = name
        self.gaps = known.gaps
        self.masked = known.masked
        self._masker = masker
        self.shipped = 0  # All before this is in the store or in a gap.
        self.stored = 0  # This is the end of the last piece in the store.
        self.unscanned: int | None = None
        self._folder = folder
        self._segment_bytes = segment_bytes
        self._before_rotation = before_rotation
        self._lock = threading.RLock()
        self._stamped_us = 0
        self._can_splice = True
        self._segments: list[Segment] = [
            folder.segment(name, start, folder.segment_size(name, start)) for start in folder.segment_starts(name)
        ]
        self.size = max([known.size, *(segment.end for segment in self._segments)])
        self.held_bytes = sum(segment.size for segment in self._segments)
        self.memory_bytes = 0

    def extent(self) -> Extent:
        with self._lock:
            return Extent(self.size, self.gaps, self.masked)

    def is_whole(self) -> bool:
        """Whether every byte is still in the spool, or in a gap."""
        with self._lock:
            held = [Span(segment.start, segment.end) for segment in self._segments]
            return not subtract(Span(0, self.size), [*held, *self.gaps])

    def write(self, data: bytes, time_us: int, must_stamp: bool = False) -> None:
        view = memoryview(data)
        self._append(
            len(data), time_us, must_stamp, lambda segment, done, most: segment.write(view[done : done + most])
        )

    def splice_from(self, pipe: int, count: int, time_us: int, must_stamp: bool = False) -> None:
        """Moves `count` bytes that are in `pipe`. If we are killed, each is still in the pipe or in the file."""
        if self._can_splice:
            size = self.size
            with contextlib.suppress(NotImplementedError):
                self._append(count, time_us, must_stamp, lambda segment, _, most: _splice(segment, pipe, most))
                return
            self._can_splice = False
            count -= self.size - size
        self.write(os.read(pipe, count), time_us, must_stamp)

    def declare(self, gap: Gap) -> bool:
        """Adds a gap, and returns whether it was new."""
        with self._lock:
            before, self.gaps = self.gaps, add_gap(self.gaps, gap)
            return before != self.gaps

    def note_masked(self, ranges: Iterable[Range]) -> bool:
        """Adds masked ranges, and returns whether any was new."""
        with self._lock:
            before, self.masked = self.masked, add_masked(self.masked, ranges)
            return before != self.masked

    def adopt(self, known: Extent) -> None:
        """Takes on bytes and gaps that the store knows of and the spool has forgotten."""
        with self._lock:
            self.size = max(self.size, known.size)
            self.note_masked(known.masked)
            for gap in known.gaps:
                if gap.start == gap.end or subtract(Span(gap.start, gap.end), self.gaps):
                    self.declare(gap)

    def frames(self, start: int, end: int) -> Iterator[Frame]:
        """Yields the raw frames from `start`, as far towards `end` as the spool holds them without a break."""
        while start < end:
            segment = self._segment_from(start)
            frame = segment.read(start, min(end, segment.end)) if segment and start < segment.end else None
            if frame is None:
                return
            yield frame
            start = frame.end

    def masked_frames(self, start: int, end: int) -> Iterator[tuple[Frame, list[Range]]]:
        """Yields the same as `frames`, but with secrets overwritten, and each frame with their cursors."""
        before = self._line_before(start)  # This comes first, since a frame may be evicted once it is read.
        for frame in self.frames(start, end):
            found = self._secrets_in(frame, before)
            data = overwrite(frame.data, ((first - frame.start, last - frame.start) for first, last in found))
            yield frame._replace(data=data), found
            before = (before + frame.data[-REACH_BYTES:])[-REACH_BYTES:].rpartition(b"\n")[2]

    def decided_size(self) -> int:
        """Returns the size, less any last bytes that may be the start of a secret. Those wait for what comes next."""
        size = self.size
        return size - self._masker.undecided_bytes(self._line_before(size)) if self._masker else size

    def next_segment_after(self, cursor: int) -> int:
        """Returns where reading can go on if the spool fails at `cursor`."""
        with self._lock:
            return next((segment.start for segment in self._segments if segment.start > cursor), self.size)

    def rotate(self) -> None:
        """Ends the newest segment early, so that it can be evicted or dropped."""
        with self._lock:
            if self._segments and self._segments[-1].size:
                self._begin_segment()

    def droppable(self, head_bytes: int) -> Span | None:
        """Returns the segment that costs least to lose: the oldest after the head, or else the head's last."""
        with self._lock:
            older = [segment for segment in self._segments[:-1] if segment.end > self.shipped]
        if not older:
            return None
        segment = next((segment for segment in older if segment.start >= head_bytes), older[-1])
        return Span(max(segment.start, self.shipped), segment.end)

    def evict(self, gaps: tuple[Gap, ...]) -> None:
        """Deletes the segments that the store has, or that lie in `gaps`, which must be on record."""
        covered: list[Gap | Span] = [Span(0, self.shipped), *gaps]
        with self._lock:
            # `--ready` reads back what was just appended, and the shipper may be quicker.
            needed_from = self.size if self.unscanned is None else self.unscanned
            older = (old for old in self._segments[:-1] if old.end <= needed_from)
            spent = [old for old in older if not subtract(Span(old.start, old.end), covered)]
            for segment in spent:
                self._forget(segment)
        for segment in spent:
            segment.remove()

    def close(self) -> None:
        """Lets go of every file, deleted ones too."""
        with self._lock:
            for segment in self._segments:
                segment.release()

    def _segment_from(self, cursor: int) -> Segment | None:
        """Returns the last segment that starts at or before `cursor`."""
        segments = self._segments.copy()  # We take no lock, since the thread that appends nearly always holds it.
        index = bisect.bisect_right(segments, cursor, key=lambda segment: segment.start) - 1
        return segments[index] if index >= 0 else None

    def _line_before(self, cursor: int) -> bytes:
        """Returns what precedes `cursor` on its line, as far back as masking needs."""
        if not self._masker or not (segment := self._segment_from(cursor)) or cursor > segment.end:
            return b""
        first = max(segment.start, cursor - REACH_BYTES)
        frame = segment.read(first, cursor) if first < cursor else None
        _, has_newline, line = (frame.data if frame else b"").rpartition(b"\n")
        return line if has_newline or first > segment.start else (segment.lead_in + line)[-REACH_BYTES:]

    def _secrets_in(self, frame: Frame, before: bytes) -> list[Range]:
        if self._masker is None:
            return []
        is_undecided = self._masker.undecided_bytes(before + frame.data[-REACH_BYTES:]) > 0
        first_line = before + frame.data[:REACH_BYTES].partition(b"\n")[0]
        if not (is_undecided or any(self._masker.find(first_line)) or any(self._masker.find(frame.data))):
            return []  # Most frames end here, without being copied.
        reach = min(self.size, frame.end + REACH_BYTES) if is_undecided else frame.end
        text = b"".join([before, frame.data, *(later.data for later in self.frames(frame.end, reach))])
        found, origin = list(self._masker.find(text)), frame.start - len(before)
        if origin + len(text) < reach:  # What came next has been dropped, so take the last bytes for a secret.
            found.append((len(text) - self._masker.undecided_bytes(text), len(text)))
        clipped = ((max(origin + first, frame.start), min(origin + last, frame.end)) for first, last in found)
        return [(first, last) for first, last in clipped if first < last]

    def _append(self, count: int, time_us: int, must_stamp: bool, move: Callable[[Segment, int, int], int]) -> None:
        done = 0
        with self._lock:
            while done < count:
                segment = self._writable_segment()
                stamp_bytes, moved = segment.stamp_bytes, 0
                with contextlib.suppress(OSError):
                    if must_stamp or not segment.size or time_us - self._stamped_us >= _STAMP_EVERY_US:
                        segment.stamp(time_us)
                        self._stamped_us, must_stamp = time_us, False
                    moved = move(segment, done, min(count - done, self._segment_bytes - segment.size))
                segment.size += moved
                self.size += moved
                done += moved
                self._count(segment, moved + segment.stamp_bytes - stamp_bytes)
                if not moved:
                    self._begin_segment(disk_failed=not segment.size)

    def _writable_segment(self) -> Segment:
        newest = self._segments[-1] if self._segments else None
        if newest and newest.end == self.size and newest.is_writable():
            is_full = newest.size >= self._segment_bytes or newest.stamp_bytes > self._segment_bytes + 4096
            if not is_full:
                return newest
        return self._begin_segment()

    def _begin_segment(self, disk_failed: bool = False) -> Segment:
        lead_in = self._line_before(self.size)
        if self._segments and not (empty := self._segments[-1]).size:
            self._forget(empty)
            empty.remove()
        if self._segments:
            self._segments[-1].close()
        segment: Segment = MemorySegment(self.size, lead_in)
        if not disk_failed:
            with contextlib.suppress(OSError):
                self._before_rotation()
                on_disk = self._folder.segment(self.name, self.size)
                on_disk.create(self._segment_bytes, lead_in)
                segment = on_disk
        self._segments.append(segment)
        return segment

    def _forget(self, segment: Segment) -> None:
        self._segments.remove(segment)
        self._count(segment, -segment.size - segment.stamp_bytes)

    def _count(self, segment: Segment, size: int) -> None:
        self.held_bytes += size
        if isinstance(segment, MemorySegment):
            self.memory_bytes += size


def _splice(segment: Segment, pipe: int, count: int) -> int:
    try:
        return segment.splice_from(pipe, count)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOSYS):
            raise NotImplementedError("this file system takes no splices") from None
        raise
