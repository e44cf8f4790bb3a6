"""Server-sent events. However many follow a stream, its new bytes are read once and encoded once.

A feed never waits for a follower. It keeps its last few events, and whoever is behind those reads the
tape for itself until it has caught up.
"""

import asyncio
import collections
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import NamedTuple

import anyio
import msgspec

from jobtape._api.tape import Chunk, Tape
from jobtape._base.errors import Error, StoreUnavailable
from jobtape._base.units import KIB, MIB
from jobtape._store.tape import StoredTape

_GATHER_S = 0.04  # This pause between reads saves a send for each write of a job that writes often.
_KEEP_ALIVE_S = 15.0
_RETRY_S = 0.5
_KEPT_BYTES = 4 * MIB
_KEPT_EVENTS = 256
_SEND_BYTES = 256 * KIB


class _Event(NamedTuple):
    start: int
    end: int
    text: bytes
    is_last: bool


class _Feed:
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
        """The reader is made anew each time, so that a follower who has stalled holds no frames."""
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
