"""Reading one stream by cursor, wherever its bytes are. Everything that reads a tape comes through here."""

import time
from collections.abc import Iterator

from jobtape._format import gaps
from jobtape._format.keys import Span
from jobtape._format.pieces import Frame
from jobtape._format.records import RUNNING, Extent, Gap
from jobtape._store.piece import PieceGone, StoredPiece
from jobtape._store.tape import StoredTape

_PAUSES_BEFORE_DAMAGE_S = (0.0, 0.02, 0.1)
_FRAMES_CACHED = 2


class StreamReader:
    """Reads a stream from its spool or its store. It holds two frames at most, however long the stream.

    A patient reader, as a follower is, waits for a piece that a lagging file system may still show.
    """

    def __init__(self, tape: StoredTape, name: str, is_patient: bool = False) -> None:
        self.tape = tape
        self.name = name
        self._is_patient = is_patient
        self._cached: list[Frame] = []
        self._damage: tuple[Gap, ...] = ()
        self._piece: StoredPiece | None = None

    @property
    def size(self) -> int:
        return self.tape.extent(self.name).size

    def has_ended_at(self, cursor: int) -> bool:
        return self.tape.state != RUNNING and cursor >= self.size

    def unknown_gaps(self) -> list[Gap]:
        """Returns the places where an unknown amount was lost."""
        declared = self.tape.extent(self.name).gaps if self.tape.exit else self._declared()
        return [gap for gap in declared if gap.start == gap.end]

    def known_gaps(self) -> list[Gap]:
        """Returns the declared gaps, and the holes that show without reading any piece."""
        extent, found = self.tape.extent(self.name), []
        covered: list[Gap | Span] = [*extent.gaps, *self.tape.pieces(self.name)]
        for hole in gaps.subtract(Span(0, extent.size), covered) if not self.tape.spool else ():
            if isinstance(gap := self.frame_at(hole.start), Gap):
                found.append(gap)
        return sorted([*extent.gaps, *found], key=lambda gap: (gap.start, gap.end))

    def frame_at(self, cursor: int) -> Frame | Gap | None:
        """Returns the frame or gap that `cursor` lies in, or None if it is past what can be read so far."""
        for pause_s in (*_PAUSES_BEFORE_DAMAGE_S, None):
            try:
                if found := self._find(cursor):
                    return found
                if cursor >= self.size:
                    return None
            except PieceGone:
                pass
            if pause_s is None or (pause_s and self._is_on_its_way(cursor)):
                break
            time.sleep(pause_s)
            self.tape.refresh()
            self._piece = None
        return None if self._is_on_its_way(cursor) else self._hole_at(cursor)

    def frames(self, start: int, end: int | None = None) -> Iterator[Frame | Gap]:
        """Yields exactly what lies between two cursors, as far as it can be read so far."""
        while (end is None or start < end) and (found := self.frame_at(start)):
            stop = found.end if end is None else min(end, found.end)
            yield found.cut(start, stop) if isinstance(found, Frame) else Gap(start, stop, found.reason)
            start = stop

    def release(self) -> None:
        """Drops what is cached, for a reader that is one of many and has caught up."""
        self._cached.clear()
        self._piece = None

    def _declared(self) -> tuple[Gap, ...]:
        return self.tape.status.streams.get(self.name, Extent()).gaps

    def _find(self, cursor: int) -> Frame | Gap | None:
        declared = (*self._declared(), *self._damage)
        if gap := gaps.gap_at(declared, cursor):
            return gap
        cached = next((frame for frame in self._cached if frame.start <= cursor < frame.end), None)
        found = cached or self._from_spool(cursor) or self._from_store(cursor)
        if isinstance(found, Gap):
            self._damage = gaps.add_gap(self._damage, found)
        if found is None or not declared:
            return found
        # A piece may still hold bytes that have been given up. No reader sees them.
        around = next(part for part in gaps.subtract(Span(found.start, found.end), declared) if cursor < part.end)
        return found.cut(*around) if isinstance(found, Frame) else Gap(*around, found.reason)

    def _from_spool(self, cursor: int) -> Frame | None:
        if spooled := self.tape.spooled(self.name):
            for frame, masked in spooled.masked_frames(cursor, self.tape.readable_size(spooled)):
                self.tape.masked_in_spool.update([self.name] if masked else [])
                return frame
        return None

    def _from_store(self, cursor: int) -> Frame | Gap | None:
        """Pieces may overlap, so damage in one is damage only if no other holds those bytes."""
        pieces = self.tape.pieces(self.name)
        if self._piece and self._piece.span.start <= cursor < self._piece.span.end:
            found = self._piece.frame_at(cursor)
            if isinstance(found, Frame):
                return self._remember(found)
        damage = None
        for span in sorted((span for span in pieces if span.start <= cursor < span.end), key=lambda span: -span.end):
            if not self._piece or self._piece.span != span:
                self._piece = StoredPiece(self.tape.listing.backend, pieces[span], span)
            found = self._piece.frame_at(cursor)
            if isinstance(found, Frame):
                return self._remember(found)
            damage = found
        if damage is None:
            return None
        others = [span for span in pieces if not span.start <= cursor < span.end]
        around = next(part for part in gaps.subtract(Span(damage.start, damage.end), others) if cursor < part.end)
        return Gap(*around, damage.reason)

    def _remember(self, frame: Frame) -> Frame:
        self._cached = [frame, *self._cached][:_FRAMES_CACHED]
        return frame

    def _is_on_its_way(self, cursor: int) -> bool:
        """Pieces are shipped in order, so a live tape has no hole past its last one."""
        if self._is_patient and self.tape.may_lag:
            return True
        return self.tape.state == RUNNING and cursor >= self.tape.shipped_size(self.name)

    def _hole_at(self, cursor: int) -> Gap:
        declared = (gap.start for gap in self._declared() if gap.start < gap.end)
        spooled = self.tape.spool.segment_starts(self.name) if self.tape.spool else []
        starts = [*spooled, *declared, *(span.start for span in self.tape.pieces(self.name))]
        end = min([max(self.size, cursor + 1), *(start for start in starts if start > cursor)])
        was_shipped = self.tape.is_complete or cursor < self.tape.shipped_size(self.name)
        ends = (part.end for parts in (self._declared(), self.tape.pieces(self.name)) for part in parts)
        start = cursor if self.tape.spool else max((end for end in ends if end <= cursor), default=0)
        gap = Gap(start, end, gaps.DAMAGED if was_shipped else gaps.LOST)
        if was_shipped:
            self._damage = gaps.add_gap(self._damage, gap)
        return gap
