"""Long responses: downloads and events. Each holds a slot, goes at its client's pace, and ends when that leaves."""

import asyncio
import collections
import contextlib
import functools
import re
import threading
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

import anyio
import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jobtape._api.tape import Chunk, Tape
from jobtape._base.errors import Error, StoreUnavailable
from jobtape._base.text import say
from jobtape._base.units import KIB, MIB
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

_GATHER_S = 0.04  # This pause between reads saves a send for each write of a job that writes often.
_KEEP_ALIVE_S = 15.0
_RETRY_S = 0.5
_KEPT_BYTES = 4 * MIB
_KEPT_EVENTS = 256
_SEND_BYTES = 256 * KIB


class StreamedResponse(Response):
    """Sends parts as they come. If they fail, it cuts the connection, so that a part cannot pass for all."""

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


class _Event(NamedTuple):
    start: int
    end: int
    text: bytes
    is_last: bool


class _Feed:
    """Follows one stream and keeps its last few events. A follower who is behind those reads the tape itself."""

    def __init__(self, tape: StoredTape, stream: str, size: int) -> None:
        self.tape, self.stream, self.end = tape, stream, size
        self.followers = 0
        self.error: Exception | None = None
        self.changed = asyncio.Event()
        self.task = asyncio.create_task(self._run())
        self._events = collections.deque[_Event]()
        self._kept_bytes = 0

    def events_from(self, cursor: int) -> Iterator[_Event]:
        """Yields the kept events that begin at or after a cursor, up to the size of one send."""
        later = []
        for event in reversed(self._events):
            if event.start < cursor:
                break
            later.append(event)
        room = _SEND_BYTES
        while later and room > 0:
            yield (event := later.pop())
            room -= len(event.text)

    def read(self, cursor: int, max_bytes: int) -> _Event:
        """Reads from a cursor with a new reader, so that a follower who has stalled holds no frames."""
        return _event(cursor, Tape(self.tape.copy).read(self.stream, cursor, max_bytes))

    async def _run(self) -> None:
        try:
            while not await self._follow():
                await asyncio.sleep(_RETRY_S)
        except Exception as error:
            self.error = error
        finally:
            self._wake_followers()

    async def _follow(self) -> bool:
        """Returns False if the store was away at the start, which is the only outage that `afollow` raises for."""
        with contextlib.suppress(StoreUnavailable):
            async for chunk in Tape(self.tape.copy).afollow(self.stream, self.end):
                self._keep(_event(self.end, chunk))
                self._wake_followers()
                await asyncio.sleep(_GATHER_S if len(chunk.data) < _SEND_BYTES else 0)
            return True
        return False

    def _keep(self, event: _Event) -> None:
        self._events.append(event)
        self.end = event.end
        self._kept_bytes += len(event.text)
        while self._kept_bytes > _KEPT_BYTES or len(self._events) > _KEPT_EVENTS:
            self._kept_bytes -= len(self._events.popleft().text)

    def _wake_followers(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Feeds:
    """Makes server-sent events. However many follow a stream, its new bytes are read once and encoded once."""

    def __init__(self, threads: anyio.CapacityLimiter) -> None:
        self._threads = threads
        self._feeds: dict[tuple[str, str], _Feed] = {}

    async def follow(self, tape: StoredTape, stream: str, size: int, cursor: int) -> AsyncGenerator[bytes]:
        key = (tape.prefix, stream)
        feed = self._feeds.get(key)
        if feed is None or feed.task.done():
            feed = self._feeds[key] = _Feed(tape, stream, size)
        feed.followers += 1
        try:
            yield b": following\n\n"
            while True:
                events = await self._next_events(feed, cursor)
                yield b"".join(event.text for event in events) or b":\n\n"
                if events and events[-1].is_last:
                    return
                cursor = events[-1].end if events else cursor
        except Error as error:
            yield b"event: error\ndata: %b\n\n" % msgspec.json.encode({"error": str(error)})
        finally:
            feed.followers -= 1
            if not feed.followers:
                feed.task.cancel()
                if self._feeds.get(key) is feed:
                    del self._feeds[key]

    async def _next_events(self, feed: _Feed, cursor: int) -> list[_Event]:
        """Returns no events if nothing has happened for a while."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KEEP_ALIVE_S):
                while cursor >= feed.end and not feed.task.done():
                    await feed.changed.wait()
        events = list(feed.events_from(cursor))
        if events and events[0].start == cursor:
            return events
        if feed.error:
            raise feed.error
        if cursor < feed.end or feed.task.done():
            meeting = events[0].start if events else feed.end
            max_bytes = min(meeting - cursor, _SEND_BYTES) if cursor < meeting else _SEND_BYTES
            with contextlib.suppress(StoreUnavailable):
                event = await anyio.to_thread.run_sync(feed.read, cursor, max_bytes, limiter=self._threads)
                if event.is_last or event.end > cursor:
                    return [event]
            await asyncio.sleep(_RETRY_S)
        return []


def _event(start: int, chunk: Chunk) -> _Event:
    text = b"id: %d\ndata: %b\n\n" % (chunk.cursor, msgspec.json.encode(chunk))
    return _Event(start, chunk.cursor, text, chunk.done)
