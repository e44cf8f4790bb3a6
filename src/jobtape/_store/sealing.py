"""Turning frames into pieces, on both cores when there are many."""

import collections
from collections.abc import Iterator

from jobtape._base.units import KIB, MIB
from jobtape._format.pieces import FRAME_BYTES, Compressed, Frame, Piece, compress, regroup

_MAX_RAW_BYTES = 64 * MIB
_MAX_STORED_BYTES = 4 * MIB  # A piece is built in memory, and must upload well within a scheduler's grace.
_THREADS = 2
_FRAMES_AHEAD = 6


def piece_limit(keep_bytes: int | None) -> int:
    """The most raw bytes in a piece. `--keep` frees whole pieces, so they must be small beside it."""
    return _MAX_RAW_BYTES if keep_bytes is None else max(4 * KIB, min(_MAX_RAW_BYTES, keep_bytes // 8))


def seal(frames: Iterator[Frame], lines_before: int | None, max_bytes: int) -> Iterator[Piece]:
    """Pieces from frames that follow one another. Later frames are compressed while the caller stores one."""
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
    """Threads are started only at the first full frame, which most rounds never reach."""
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
            except RuntimeError:  # There are no threads to be had.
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
