"""A stream as a file: the bytes that are held, one after another. A Range counts those bytes, and not cursors."""

import functools
import re
import zlib
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response

from jobtape._base.errors import Error
from jobtape._format import gaps
from jobtape._format.keys import Span
from jobtape._format.records import Gap
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape
from jobtape._web.limits import Slots
from jobtape._web.streaming import Streamed, Write, from_thread

_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_GAPS_NAMED = 50


def download(tape: StoredTape, stream: str, asked: Headers, slots: Slots) -> Response:
    reader = StreamReader(tape, stream)
    known_gaps = reader.known_gaps()
    held = gaps.subtract(Span(0, reader.size), known_gaps)
    size = sum(span.size for span in held)
    name = re.sub(r"[/:]", "_", f"{tape.start.job}.{tape.start.task}.{tape.number}.{stream}.log")
    headers = {
        "accept-ranges": "bytes",
        "etag": f'"{tape.start.id}-{zlib.crc32(repr(held).encode()):08x}"',
        "content-type": "application/octet-stream",
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
    }
    if known_gaps:
        headers["jobtape-gaps"] = ", ".join(f"{gap.start}-{gap.end}" for gap in known_gaps[:_GAPS_NAMED])
    is_unchanged = asked.get("if-range", headers["etag"]) == headers["etag"]
    part = _part(asked.get("range", ""), size) if is_unchanged else None
    if part is not None and part.size <= 0:
        return Response(status_code=416, headers={"content-range": f"bytes */{size}"})
    if part:
        headers["content-range"] = f"bytes {part.start}-{part.end - 1}/{size}"
    wanted = part or Span(0, size)
    headers["content-length"] = str(wanted.size)
    parts = from_thread(functools.partial(_copy, reader, list(_cursors_of(wanted, held))))
    return Streamed(parts, slots, headers, 206 if part else 200)


def _part(header: str, size: int) -> Span | None:
    """None for all of it, which is also the answer to several ranges, or to nonsense."""
    first, last = found.groups() if (found := _RANGE.fullmatch(header)) else ("", "")
    if not first:
        return Span(max(0, size - int(last)), size) if last else None
    if last and int(last) < int(first):
        return None
    return Span(int(first), min(size, int(last) + 1) if last else size)


def _cursors_of(part: Span, held: Sequence[Span]) -> Iterator[Span]:
    offset = 0
    for span in held:
        start, end = max(part.start - offset, 0), min(part.end - offset, span.size)
        if start < end:
            yield Span(span.start + start, span.start + end)
        offset += span.size


def _copy(reader: StreamReader, spans: Sequence[Span], write: Write) -> None:
    for span in spans:
        for found in reader.frames(*span):
            if isinstance(found, Gap):
                raise Error(f"{reader.tape.ref} {reader.name}: {gaps.explain(found)}")
            write(found.data)
