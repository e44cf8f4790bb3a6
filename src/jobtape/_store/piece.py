"""Reading one piece in a store, with as few requests as its size allows."""

import bisect
from collections.abc import Iterator

from jobtape._base.units import KIB
from jobtape._format import gaps, pieces
from jobtape._format.keys import Span
from jobtape._format.pieces import BlockPlace, Frame
from jobtape._format.records import Gap
from jobtape._store.backends.interface import Entry, Readable

_FETCH_WHOLE_BYTES = 256 * KIB


class PieceGone(Exception):
    """The piece was merged, packed or trimmed after it was listed. List again."""


class StoredPiece:
    def __init__(self, backend: Readable, entry: Entry, span: Span) -> None:
        self.entry = entry
        self.span = span
        self._backend = backend
        self._places: list[BlockPlace] | None = None
        self._whole: bytes | None = None

    def frame_at(self, cursor: int) -> Frame | Gap:
        """Returns the frame that holds `cursor`, or the damage that lies there."""
        if self._places is None:
            self._places = self._read_table() or self._scan()
        found = self._look_up(self._places, cursor)
        if isinstance(found, Gap) and self._whole is None:
            # Bytes that went missing or crept in would put the table out, and the blocks may be sound.
            self._places = self._scan()
            found = self._look_up(self._places, cursor)
        return found

    def frames(self) -> Iterator[Frame | Gap]:
        cursor = self.span.start
        while cursor < self.span.end:
            found = self.frame_at(cursor)
            yield found
            cursor = found.end

    def _look_up(self, places: list[BlockPlace], cursor: int) -> Frame | Gap:
        after = bisect.bisect_right(places, cursor, key=lambda place: place.span.start)
        place = places[after - 1] if after else None
        if place and cursor < place.span.end:
            frame = pieces.decompress(self._get(place.offset, place.offset + place.length), place.span)
            return frame or Gap(place.span.start, place.span.end, gaps.DAMAGED)
        start = place.span.end if place else self.span.start
        return Gap(start, places[after].span.start if after < len(places) else self.span.end, gaps.DAMAGED)

    def _read_table(self) -> list[BlockPlace] | None:
        if self.entry.size <= _FETCH_WHOLE_BYTES:
            return None
        return pieces.read_table(self._get(self.entry.size - pieces.MAX_TABLE_BYTES, None), self.span)

    def _scan(self) -> list[BlockPlace]:
        self._whole = self._get(0, None)
        return list(pieces.scan(self._whole, self.span))

    def _get(self, start: int, end: int | None) -> bytes:
        data = self._backend.get(self.entry.key, start, end) if self._whole is None else self._whole[start:end]
        if data is None:
            raise PieceGone(self.entry.key)
        return data
