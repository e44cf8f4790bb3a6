"""The bytes of a piece. docs/format.md specifies them.

A piece is a row of blocks, and then a table of them if there are several. A block is a header in a
skippable frame and one zstd frame, so `zstdcat` prints the text. Each header says where its block
belongs and is checksummed, so a block is still found when its neighbours or the table are destroyed.
"""

import bisect
import itertools
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from jobtape._base.units import MIB
from jobtape._format.keys import Span

FRAME_BYTES = MIB
MAX_FRAME_STAMPS = 1 << 14
MAX_BLOCKS = 1024

_HEADER_MAGIC = struct.pack("<I", 0x184D2A5A)
_TABLE_MAGIC = struct.pack("<I", 0x184D2A5B)
_WORD = struct.Struct("<I")
_ROW = struct.Struct("<II")
MAX_TABLE_BYTES = MAX_BLOCKS * _ROW.size + 4 * _WORD.size

_per_thread = threading.local()

Stamp = tuple[int, int]
"""A cursor, and when the bytes from there to the next stamp were recorded, in microseconds."""


class Frame(NamedTuple):
    """A run of a stream's bytes. `stamps` are in order, and the first is at `start`."""

    start: int
    data: bytes
    stamps: list[Stamp]
    lines_before: int | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def time_at(self, cursor: int) -> int:
        return self.stamps[bisect.bisect_left(self.stamps, (cursor + 1,)) - 1][1]

    def cut(self, start: int, end: int) -> "Frame":
        """Returns the part of this frame between two cursors, which must overlap it."""
        start, end = max(start, self.start), min(end, self.end)
        if (start, end) == (self.start, self.end):
            return self
        later = self.stamps[bisect.bisect_left(self.stamps, (start + 1,)) : bisect.bisect_left(self.stamps, (end,))]
        lines = self.lines_before
        return Frame(
            start,
            self.data[start - self.start : end - self.start],
            [(start, self.time_at(start)), *later],
            None if lines is None else lines + self.data.count(b"\n", 0, start - self.start),
        )


class Compressed(NamedTuple):
    """A compressed frame, which becomes a block once its line number is known."""

    span: Span
    body: bytes
    steps: list[int]
    lines: int


class BlockPlace(NamedTuple):
    """Which bytes of the stream a block holds, and where in the piece it lies."""

    span: Span
    offset: int
    length: int


class _Header(msgspec.Struct, array_like=True):
    start: int
    size: int
    body_size: int
    lines_before: int | None
    steps: list[int]


def count_lines(data: bytes) -> int:
    return len(data) - len(data.replace(b"\n", b""))  # This is three times as fast as bytes.count.


def compress(frame: Frame) -> Compressed:
    """Compresses a frame. This is the slow part of sealing, and may run in any order and on any thread."""
    steps: list[int] = []
    for before, after in itertools.pairwise([(frame.start, 0), *frame.stamps]):
        steps += (after[0] - before[0], after[1] - before[1])
    return Compressed(Span(frame.start, frame.end), _zstd_frame(frame.data), steps, count_lines(frame.data))


class Piece:
    """A piece being built from frames that follow one another."""

    def __init__(self, start: int, lines_before: int | None) -> None:
        self.span = Span(start, start)
        self.lines_after = lines_before
        self.stored_bytes = 0
        self._parts: list[bytes] = []
        self._rows: list[bytes] = []

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= MAX_BLOCKS

    def add(self, frame: Compressed) -> None:
        fields = _Header(frame.span.start, frame.span.size, len(frame.body), self.lines_after, frame.steps)
        header = _skippable(_HEADER_MAGIC, _with_checksum(msgspec.msgpack.encode(fields)))
        length = len(header) + len(frame.body)
        self._parts += (header, frame.body)
        self._rows.append(_ROW.pack(frame.span.size, length))
        self.span = Span(self.span.start, frame.span.end)
        self.stored_bytes += length
        if self.lines_after is not None:
            self.lines_after += frame.lines

    def parts(self) -> list[bytes]:
        if len(self._rows) == 1:
            return self._parts
        table = _with_checksum(b"".join(self._rows)) + _WORD.pack(len(self._rows))
        return [*self._parts, _skippable(_TABLE_MAGIC, table)]


def read_table(tail: bytes, span: Span) -> list[BlockPlace] | None:
    """Lists a piece's blocks from its last MAX_TABLE_BYTES. Returns None if the table is missing or damaged."""
    count = int.from_bytes(tail[-_WORD.size :], "little")
    rows = _without_checksum(tail[-(count * _ROW.size + 2 * _WORD.size) : -_WORD.size])
    if rows is None or len(rows) != count * _ROW.size:
        return None
    places, cursor, offset = [], span.start, 0
    for size, length in _ROW.iter_unpack(rows):
        places.append(BlockPlace(Span(cursor, cursor + size), offset, length))
        cursor, offset = cursor + size, offset + length
    return places if cursor == span.end else None


def scan(piece: bytes, span: Span) -> Iterator[BlockPlace]:
    """Yields the blocks that have undamaged headers, by searching a whole piece without its table."""
    offset, cursor, unsound = 0, span.start, 0
    while (offset := piece.find(_HEADER_MAGIC, offset)) >= 0 and unsound <= MAX_BLOCKS:
        header, body_offset = _read_header(piece, offset)
        unsound += header is None  # The count is bounded, since each may cost the checksum of a MiB.
        if header and cursor <= header.start <= span.end - header.size:
            cursor = header.start + header.size
            length = body_offset + header.body_size - offset
            yield BlockPlace(Span(header.start, cursor), offset, length)
            if piece.startswith((_HEADER_MAGIC, _TABLE_MAGIC), offset + length):
                offset += length
                continue
        offset += 1


def decompress(block: bytes, span: Span) -> Frame | None:
    """Returns the frame in a block, or None if the block is damaged or does not hold `span`."""
    header, body_offset = _read_header(block, 0)
    if header is None or (header.start, header.size) != (span.start, span.size):
        return None
    from jobtape._base.zstd import zstd

    decompressor = zstd.ZstdDecompressor()
    try:
        data = decompressor.decompress(memoryview(block)[body_offset:], max_length=header.size + 1)
    except zstd.ZstdError:
        return None
    if not decompressor.eof or len(data) != header.size:
        return None
    cursors = itertools.accumulate(header.steps[2::2], initial=header.start)
    stamps = list(zip(cursors, itertools.accumulate(header.steps[1::2]), strict=False))
    return Frame(header.start, data, stamps, header.lines_before)


def join(frames: Sequence[Frame]) -> Frame:
    """Joins consecutive frames into one."""
    stamps = [stamp for frame in frames for stamp in frame.stamps]
    return Frame(frames[0].start, b"".join(frame.data for frame in frames), stamps, frames[0].lines_before)


def regroup(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Joins small frames that follow one another into as few as the format's limits allow."""
    group: list[Frame] = []
    stamps = 0
    for frame in frames:
        stamps += len(frame.stamps)
        if group and (
            frame.start != group[-1].end or frame.end - group[0].start > FRAME_BYTES or stamps > MAX_FRAME_STAMPS
        ):
            yield join(group)
            group, stamps = [], len(frame.stamps)
        group.append(frame)
    if group:
        yield join(group)


def _read_header(data: bytes, offset: int) -> tuple[_Header | None, int]:
    """Returns the header at `offset`, or None if it is damaged, and the offset of the body after it."""
    start = offset + 2 * _WORD.size
    end = start + int.from_bytes(data[start - _WORD.size : start], "little")
    payload = _without_checksum(data[start:end]) if end <= min(len(data), start + FRAME_BYTES) else None
    try:
        header = msgspec.msgpack.decode(payload or b"", type=_Header)
    except msgspec.DecodeError:
        return None, end
    is_sound = 0 < header.size <= FRAME_BYTES and header.body_size > 0 and len(header.steps) >= 2
    return header if is_sound else None, end


def _skippable(magic: bytes, payload: bytes) -> bytes:
    return magic + _WORD.pack(len(payload)) + payload


def _with_checksum(data: bytes) -> bytes:
    return data + _WORD.pack(zlib.crc32(data))


def _without_checksum(data: bytes) -> bytes | None:
    body = data[: -_WORD.size]
    return body if body and _with_checksum(body) == data else None


def _zstd_frame(data: bytes) -> bytes:
    """Compresses with this thread's own compressor, since making one takes longer than a small frame does."""
    if not hasattr(_per_thread, "compressor"):
        from jobtape._base.zstd import zstd

        parameter = zstd.CompressionParameter
        options: dict[int, int] = {parameter.compression_level: 1, parameter.checksum_flag: 1}
        _per_thread.compressor = zstd.ZstdCompressor(options=options)
    compressed: bytes = _per_thread.compressor.compress(data, _per_thread.compressor.FLUSH_FRAME)
    return compressed
