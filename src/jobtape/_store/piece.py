"""Pieces in a store: reading one, making them from frames, and merging small ones so that a slow log has few."""

import bisect
import collections
from collections.abc import Iterator, Mapping

from jobtape._base.units import KIB, MIB
from jobtape._format import gaps, pieces
from jobtape._format.keys import Span
from jobtape._format.pieces import FRAME_BYTES, BlockPlace, Compressed, Frame, Piece, compress, regroup
from jobtape._format.records import Gap
from jobtape._store.backends.interface import Entry, Readable

_FETCH_WHOLE_BYTES = 256 * KIB

_MAX_RAW_BYTES = 64 * MIB
_MAX_STORED_BYTES = 4 * MIB  # A piece is built in memory, and must upload well within a scheduler's grace.
_THREADS = 2
_FRAMES_AHEAD = 6

_MAX_MERGED_RAW_BYTES = 32 * MIB
_SMALL_FULLNESS = 0.25
_MAX_SMALL_PIECES = 48
_GROWTH_WANTED = (16, 8, 4, 2)


class PieceGone(Exception):
    """The piece was merged, packed or trimmed after it was listed. List again."""


class StoredPiece:
    """Reads one piece, with as few requests as its size allows."""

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


def piece_limit(keep_bytes: int | None) -> int:
    """Returns the most raw bytes that a piece may hold. `--keep` frees whole pieces, so they must be much smaller."""
    return _MAX_RAW_BYTES if keep_bytes is None else max(4 * KIB, min(_MAX_RAW_BYTES, keep_bytes // 8))


def seal(frames: Iterator[Frame], lines_before: int | None, max_bytes: int) -> Iterator[Piece]:
    """Yields pieces made of consecutive frames. Later frames are compressed while the caller stores a piece."""
    piece = None
    for compressed in _compress_all(_no_larger_than(regroup(frames), max_bytes)):
        piece = piece or Piece(compressed.span.start, lines_before)
        piece.add(compressed)
        has_no_room = piece.span.size + min(FRAME_BYTES, max_bytes) > max_bytes
        if has_no_room or piece.is_full or piece.stored_bytes >= _MAX_STORED_BYTES:
            yield piece
            lines_before, piece = piece.lines_after, None
    if piece:
        yield piece


def _compress_all(frames: Iterator[Frame]) -> Iterator[Compressed]:
    """Compresses the frames in order. Threads start only at the first full frame, which most rounds never reach."""
    for frame in frames:
        is_bulk = len(frame.data) >= FRAME_BYTES
        yield compress(frame)
        if is_bulk:
            del frame
            yield from _compress_in_threads(frames)


def _compress_in_threads(frames: Iterator[Frame]) -> Iterator[Compressed]:
    from concurrent.futures import Future, ThreadPoolExecutor

    ahead: collections.deque[Future[Compressed]] = collections.deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for frame in frames:
            try:
                ahead.append(pool.submit(compress, frame))
            except RuntimeError:  # No thread could be started.
                ahead.append(Future())
                ahead[-1].set_result(compress(frame))
            if len(ahead) >= _FRAMES_AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _no_larger_than(frames: Iterator[Frame], max_bytes: int) -> Iterator[Frame]:
    for frame in frames:
        for start in range(frame.start, frame.end, max_bytes):
            yield frame.cut(start, start + max_bytes)


def choose_merge(stored_bytes: Mapping[Span, int], max_raw_bytes: int, shipped: int) -> list[Span]:
    """Returns neighbouring pieces to merge into one, if any. A piece that is a quarter full is never merged."""

    def fullness(span: Span) -> float:
        return max(span.size / min(max_raw_bytes, _MAX_MERGED_RAW_BYTES), stored_bytes[span] / _MAX_STORED_BYTES)

    for run in _adjacent_runs(sorted(span for span in stored_bytes if fullness(span) < _SMALL_FULLNESS)):
        total = 0.0
        for count, span in enumerate(run):
            if (total := total + fullness(span)) > 1:
                return run[:count]
        if run[-1].end < shipped and len(run) > 1:  # A large piece or a gap follows, so this run is finished.
            return run
        if len(run) > _MAX_SMALL_PIECES:
            return _newest_tier(run)
    return []


def _adjacent_runs(spans: list[Span]) -> Iterator[list[Span]]:
    run: list[Span] = []
    for span in spans:
        if run and run[-1].end != span.start:
            yield run
            run = []
        run.append(span)
    if run:
        yield run


def _newest_tier(run: list[Span]) -> list[Span]:
    """Picks the newest pieces whose merger is many times larger than each, so that no byte is uploaded often."""
    for growth in _GROWTH_WANTED:
        for first in range(len(run) - 1):
            if max(span.size for span in run[first:]) * growth <= run[-1].end - run[first].start:
                return run[first:]
    return run[-2:]
