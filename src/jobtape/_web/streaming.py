"""Long responses, such as downloads. Each holds a slot, goes at its client's pace, and ends when the client leaves."""

import asyncio
import contextlib
import functools
import re
import threading
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jobtape._base.errors import Error
from jobtape._base.text import say
from jobtape._format import gaps
from jobtape._format.keys import Span
from jobtape._format.records import Gap
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape
from jobtape._web.limits import ConnectionLimit

Write = Callable[[bytes | bytearray], None]

_PARTS_AHEAD = 2
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_GAPS_NAMED = 50


class StreamedResponse(Response):
    """If its parts fail midway the connection is cut, so that the client cannot take what it has for the whole."""

    def __init__(
        self, parts: AsyncGenerator[bytes], slots: ConnectionLimit, headers: Mapping[str, str], status_code: int = 200
    ) -> None:
        self.status_code = status_code
        self.init_headers(headers)
        self._parts = parts
        self._slots = slots

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_all() -> None:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            try:
                if scope["method"] != "HEAD":
                    async for part in self._parts:
                        await send({"type": "http.response.body", "body": part, "more_body": True})
            except Error as error:
                say(f"cut a response short: {error}")
            else:
                await send({"type": "http.response.body"})

        with self._slots.taken():
            async with contextlib.aclosing(self._parts):
                await while_connected(send_all(), receive)


async def while_connected(
    work: Coroutine[None, None, None], receive: Callable[[], Awaitable[Mapping[str, object]]]
) -> None:
    async def wait_for_leaving() -> None:
        while (await receive())["type"] not in ("http.disconnect", "websocket.disconnect"):
            pass

    working, leaving = tasks = asyncio.create_task(work), asyncio.create_task(wait_for_leaving())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait(tasks)
    if not working.cancelled():
        working.result()


class _Abandoned(Exception):
    """Nobody is reading any more."""


async def from_thread(produce: Callable[[Write], None]) -> AsyncGenerator[bytes]:
    """Yields what `produce` writes, on a thread that stays just ahead. Once we stop, it ends at its next write."""
    loop, parts = asyncio.get_running_loop(), asyncio.Queue[bytes | Exception | None]()
    room, is_abandoned = threading.Semaphore(_PARTS_AHEAD), False

    def write(data: bytes | bytearray) -> None:
        if data:
            room.acquire()
        if is_abandoned:
            raise _Abandoned
        if data:
            loop.call_soon_threadsafe(parts.put_nowait, bytes(data))

    def run() -> None:
        ending = None
        try:
            produce(write)
        except Exception as error:
            ending = error
        loop.call_soon_threadsafe(parts.put_nowait, ending)

    threading.Thread(target=run, daemon=True).start()
    try:
        while (part := await parts.get()) is not None:
            if isinstance(part, Exception):
                raise part
            yield part
            room.release()
    finally:
        is_abandoned = True
        room.release()


def download(tape: StoredTape, stream: str, asked: Headers, slots: ConnectionLimit) -> Response:
    """Sends a stream as a file, without its gaps. A Range therefore counts the bytes that are held, not cursors."""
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
    return StreamedResponse(parts, slots, headers, 206 if part else 200)


def _part(header: str, size: int) -> Span | None:
    """Returns the range that was asked for. None means all, which is also the answer to several ranges or nonsense."""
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
