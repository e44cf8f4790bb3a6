"""A tape in the spool, as its owner sees it: the recorder while it lives, and `ship` after that."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from msgspec.structs import replace

from jobtape._base.units import MIB, now_us
from jobtape._format import gaps
from jobtape._format.looks import LOOKS_KEPT, Look
from jobtape._format.names import FILE_PREFIX, STDOUT
from jobtape._format.pieces import Frame
from jobtape._format.records import CommandExit, Extent, Gap, Heartbeat, Outcome, Ready, ResourceUsage, TapeEnd
from jobtape._spool.folder import RecordingConfig, Spool, TapeFolder
from jobtape._spool.stream import SpooledStream

_MEMORY_BYTES = 8 * MIB
_ASSURED_BYTES = 32 * MIB  # A tape always gets this much, so that one flood cannot stall a node's other jobs.
_SEGMENTS_PER_SPOOL = 8
_SEGMENTS_PER_DATA_LIMIT = 4


class SpooledTape:
    """Picks up whatever the folder holds, so a first recorder, a later one and `ship` all begin alike.

    `revision` rises when there is something that readers need at once: a stream, a gap, a signal, a look or
    `ready`. Trouble with the folder is never raised, since the shipper works from this object.
    """

    def __init__(self, config: RecordingConfig, folder: TapeFolder) -> None:
        self.config = config
        self.folder = folder
        self.revision = 0
        self.watched_us: int | None = None  # While files are watched: all that they held by then has been taken.
        self.streams: dict[str, SpooledStream] = {}
        self._saving = threading.Lock()
        self._scanning = threading.Lock()
        self._repairing = threading.Lock()
        self._own_lock: int | None = None
        self._last_written: SpooledStream | None = None
        self._last_written_us = 0
        self._measured_bytes, self._measured_at = config.limits.spool_bytes, float("-inf")
        end = folder.read(TapeEnd)
        status = end.status if end else folder.read(Heartbeat) or Heartbeat()
        self.outcome = end.outcome if end else None
        self.exit = folder.read(CommandExit)
        self.data_from: int | None = None  # While stdout is data that has another copy: where its gap begins.
        self.ready = status.ready
        is_unready = config.ready_pattern is not None and not self.ready and not self.outcome
        self.match = folder.read(Ready) if is_unready else None  # What `ready` will be, but for watched files.
        self._seeks_ready = is_unready and not self.match
        self.vitals, self._looks = status.vitals, status.looks
        self.output_us = self._looks[-1].quiet_since_us if self._awaits_output else now_us()
        for name in (*config.start.streams, *status.streams):
            self._add_stream(name, status.streams.get(name, Extent()))

    def stream(self, name: str) -> SpooledStream:
        if name not in self.streams:
            self._add_stream(name, Extent())
            self.announce_change()
        return self.streams[name]

    def write(self, stream: SpooledStream, data: bytes, time_us: int | None = None) -> None:
        stream.write(data, *self._stamp(stream) if time_us is None else (time_us, True))
        self._note_output()

    def splice_from(self, stream: SpooledStream, pipe: int, count: int) -> None:
        stream.splice_from(pipe, count, *self._stamp(stream))
        self._note_output()

    def declare(self, stream: SpooledStream, gap: Gap) -> None:
        if stream.declare(gap):
            self.announce_change()

    def masked_frames(self, stream: SpooledStream, start: int, end: int) -> Iterator[Frame]:
        """Yields masked frames. What was masked in each is on record by the time that it is yielded."""
        for frame, masked in stream.masked_frames(start, end):
            if masked and stream.note_masked(masked):
                self.announce_change()
            yield frame

    def note_scanned(self, stream: SpooledStream, cursor: int) -> None:
        with self._scanning:
            stream.unscanned = cursor if self._seeks_ready else None

    def note_match(self, stream: SpooledStream, cursor: int) -> bool:
        """Returns whether this is the first match. It is saved for the next owner before its line can be evicted."""
        with self._scanning:
            if not self._seeks_ready or self.match:
                return False
            self._set_match(Ready(self._stamp(stream)[0], stream.name, self._sizes() | {stream.name: cursor}))
            self._last_written = None
        self._stop_scanning()
        return True

    def move_match_past_pipes(self) -> None:
        """Moves a match in a watched file past what the pipes held by then. Call it once they have been read."""
        if self.match and not self.ready:
            pipes = {name: size for name, size in self._sizes().items() if not name.startswith(FILE_PREFIX)}
            self._set_match(replace(self.match, cursors=self.match.cursors | pipes))

    def become_ready(self) -> bool:
        """Tells readers of a new match, and returns whether it did. All that other watched files gave lies before."""
        if (match := self.match) is None or self.ready:
            return False
        others = {name: size for name, size in self._sizes().items() if name != match.stream}
        files = {name: size for name, size in others.items() if name.startswith(FILE_PREFIX)}
        self.ready = replace(match, cursors=match.cursors | files)
        self.announce_change()
        return True

    def set_watched(self, time_us: int | None) -> None:
        self.watched_us = time_us
        self.folder.write_watched_us(time_us)

    def set_vitals(self, vitals: ResourceUsage) -> None:
        before, self.vitals = self.vitals, vitals
        if len({(one.signals, one.oom_kills or 0, one.inputs) for one in (before, vitals)}) > 1:
            self.announce_change()
        elif before.samples != vitals.samples:
            self._save()

    def add_look(self, look: Look, stall_s: float | None) -> None:
        """Keeps a look, with the silence that it lies in. It is safe to repeat."""
        if all(one.time_us != look.time_us for one in self._looks):
            since_us, resumed_us = min(self.output_us, look.time_us), self.output_us
            look = replace(look, quiet_since_us=since_us, stall_s=stall_s)
            look = replace(look, resumed_us=resumed_us) if resumed_us > look.time_us else look
            self._looks = (*self._looks, look)[-LOOKS_KEPT:]
            self.announce_change()

    def adopt(self, shipped: Heartbeat) -> None:
        """Takes back what an earlier owner told the store, in case the spool's own copy was damaged."""
        if shipped.ready and not self.ready:
            self.ready = shipped.ready
            self._stop_scanning()
        for name, extent in shipped.streams.items():
            self._add_stream(name, extent)
            self.streams[name].adopt(extent)

    def settle_store(self) -> None:
        """Records that the store has answered, after which `ship` neither creates it nor chooses another."""
        with self._repairing, contextlib.suppress(OSError):
            self.config = replace(self.config, store_was_seen=True)
            self.folder.write(self.config)

    def announce_change(self) -> None:
        """Saves the status, and only then deletes what its gaps cover."""
        self.revision += 1
        for name, extent in self._save().streams.items():
            self.streams[name].evict(extent.gaps)

    def status(self, shipped_us: int = 0) -> Heartbeat:
        extents = {name: stream.extent() for name, stream in self.streams.items()}
        scanned = {name: cursor for name, stream in self.streams.items() if (cursor := stream.unscanned)}
        return Heartbeat(now_us(), shipped_us, extents, self.ready, self.vitals, scanned, self._looks)

    def note_exit(self, record: CommandExit) -> None:
        """Records that the command has ended while its tape goes on."""
        self._stop_scanning()
        self.become_ready()
        self.apply_keep()
        self._save()
        with contextlib.suppress(OSError):
            self.folder.write(record)
        self.exit = record

    def finish(self, outcome: Outcome) -> None:
        self._stop_scanning()
        self.become_ready()
        self.apply_keep()
        with contextlib.suppress(OSError):
            self._repair()
            self.folder.write(TapeEnd(outcome, self.status()))
        self.outcome = outcome

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()
        if self._own_lock is not None:
            os.close(self._own_lock)
            self._own_lock = None

    def apply_keep(self) -> None:
        """Declares the gaps that the limits on each stream's size call for."""
        limits, data_from = self.config.limits, self.data_from
        for stream in self.streams.values():
            size, gap = stream.size, None
            if stream.name == STDOUT and data_from is not None and limits.data_bytes:
                gap = Gap(data_from, size - limits.data_bytes // 2, gaps.DATA)
            elif limits.keep_bytes:
                gap = gaps.keep_gap(size, limits.keep_bytes, self._head_bytes(stream))
            if gap and gap.start < gap.end:
                self.declare(stream, gap)

    def fullness(self) -> float:
        """Returns how much of its share of the spool this tape holds. At 1 there is no room."""
        held = sum(stream.held_bytes for stream in self.streams.values())
        in_memory = sum(stream.memory_bytes for stream in self.streams.values())
        return max(held / self._share_bytes(held), in_memory / _MEMORY_BYTES)

    def free_what_is_shipped(self) -> None:
        self.apply_keep()
        for stream in self.streams.values():
            stream.rotate()
        self.announce_change()

    def drop_until_there_is_room(self) -> None:
        """Gives up the oldest unshipped middle of the largest stream, and keeps the head and the newest."""
        self.apply_keep()
        while self.fullness() >= 1:
            stream = max(self.streams.values(), key=lambda stream: (stream.memory_bytes, stream.held_bytes))
            room = _MEMORY_BYTES if stream.memory_bytes else self._share_bytes(stream.held_bytes)
            head_bytes = min(self._head_bytes(stream), room // _SEGMENTS_PER_SPOOL)
            if stream.droppable(head_bytes) is None:
                stream.rotate()
            held = stream.held_bytes
            if doomed := stream.droppable(head_bytes):
                for span in gaps.subtract(doomed, stream.gaps):
                    stream.declare(Gap(span.start, span.end, gaps.SPOOL_FULL))
            self.announce_change()
            if stream.held_bytes >= held:
                return

    @property
    def _awaits_output(self) -> bool:
        return bool(self._looks) and self._looks[-1].resumed_us is None

    def _note_output(self) -> None:
        self.output_us = now_us()
        if self._awaits_output:
            self._looks = tuple(replace(one, resumed_us=one.resumed_us or self.output_us) for one in self._looks)
            self.announce_change()

    def _add_stream(self, name: str, known: Extent) -> None:
        with self._saving:
            if name not in self.streams:
                stream = SpooledStream(
                    name, self.folder, self.config.masker, known, self._segment_bytes(name), self._repair
                )
                self.streams = self.streams | {name: stream}  # Other threads may be iterating over the old dict.
                self.note_scanned(stream, 0)

    def _segment_bytes(self, stream: str) -> int:
        """Returns the size of a stream's segments. Only whole ones are evicted, so data gets small ones."""
        limits = self.config.limits
        most = min(limits.segment_bytes, limits.spool_bytes // _SEGMENTS_PER_SPOOL)
        if stream == STDOUT and limits.data_bytes:
            return min(most, limits.data_bytes // _SEGMENTS_PER_DATA_LIMIT)
        return most

    def _sizes(self) -> dict[str, int]:
        return {name: stream.size for name, stream in self.streams.items()}

    def _set_match(self, match: Ready) -> None:
        with contextlib.suppress(OSError):
            self.folder.write(match)
        self.match = match

    def _stop_scanning(self) -> None:
        with self._scanning:
            self._seeks_ready = False
            for stream in self.streams.values():
                stream.unscanned = None

    def _stamp(self, stream: SpooledStream) -> tuple[int, bool]:
        """Returns the time, which rises even if the clock is set back, and whether another stream came between."""
        self._last_written_us = max(now_us(), self._last_written_us + 1)
        before, self._last_written = self._last_written, stream
        return self._last_written_us, before is not stream

    def _head_bytes(self, stream: SpooledStream) -> int:
        if trimmed := next((gap for gap in stream.gaps if gap.reason == gaps.KEEP), None):
            return trimmed.start
        ready_cursor = self.ready.cursors.get(stream.name, 0) if self.ready else None
        keep_bytes = self.config.limits.keep_bytes or self.config.limits.spool_bytes
        return gaps.head_size(keep_bytes, ready_cursor, self.config.ready_pattern is not None)

    def _share_bytes(self, held_bytes: int) -> int:
        """Returns the spool's limit less what other tapes hold, and at most half of the room on the disk."""
        spool_bytes = self.config.limits.spool_bytes
        if held_bytes > _ASSURED_BYTES // 2 and time.monotonic() > self._measured_at + 1:
            spool = Spool(os.path.dirname(self.folder.path))
            others = sum(other.used_bytes() for other in spool.folders() if other.path != self.folder.path)
            self._measured_bytes = min(spool_bytes - others, (held_bytes + spool.free_bytes()) // 2)
            self._measured_at = time.monotonic()
        return max(self._measured_bytes, min(spool_bytes, _ASSURED_BYTES))

    def _save(self) -> Heartbeat:
        with self._saving:
            status = self.status()
            with contextlib.suppress(OSError):
                self._repair()
                self.folder.write(status)
            return status

    def _repair(self) -> None:
        """Puts the folder back if a cleaner of temp files took it."""
        with self._repairing:
            if self.outcome is None and not self.folder.is_whole():
                lock, self._own_lock = self._own_lock, None
                if lock is not None:
                    os.close(lock)
                self._own_lock = self.folder.create(self.config)
