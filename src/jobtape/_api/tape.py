"""`jobtape.Tape`, through which Python code reads one attempt."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

from jobtape._base.errors import InvalidArgument, Outage, StoreUnavailable
from jobtape._base.settings import Location
from jobtape._base.units import MIB, to_datetime
from jobtape._format.names import FILE_PREFIX
from jobtape._format.records import RUNNING, Gap, Outcome, Start
from jobtape._jobs.catalog import Catalog
from jobtape._reading.following import Follower, PollTimer
from jobtape._reading.lines import LineReader
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape


@dataclass(frozen=True, slots=True)
class Chunk:
    """Bytes of a stream, with no gap inside them but those of unknown length."""

    data: bytes
    cursor: int
    """Where to read next."""
    skipped: int
    """How many bytes lay in a gap between the cursor asked for and `data`."""
    done: bool
    """The attempt has ended or is lost, and nothing follows this chunk."""
    gaps: tuple[Gap, ...] = ()
    """The gaps that this chunk passed, with their reasons."""


class Tape:
    """All that was recorded of one attempt. While it runs, each property looks at the store again."""

    def __init__(self, load: Callable[[], StoredTape]) -> None:
        self._load = load
        self._readers: dict[str, StreamReader] = {}

    def __repr__(self) -> str:
        return f"<jobtape.Tape {self.ref}>"

    @property
    def job(self) -> str:
        return self._stored.start.job

    @property
    def task(self) -> str:
        return self._stored.start.task

    @property
    def attempt(self) -> int:
        return self._stored.number

    @property
    def id(self) -> str:
        return self._stored.start.id

    @property
    def ref(self) -> str:
        """The permanent reference, `JOB/TASK@ID`."""
        return self._stored.start.ref

    @property
    def host(self) -> str:
        return self._stored.start.host

    @property
    def command(self) -> list[str]:
        """The command line, with secrets masked."""
        return list(self._stored.start.command)

    @property
    def start_time(self) -> datetime:
        return to_datetime(self._stored.start.time_us)

    @property
    def end_time(self) -> datetime | None:
        return to_datetime(outcome.time_us) if (outcome := self._outcome()) else None

    @property
    def state(self) -> str:
        return self._current().state

    @property
    def started(self) -> bool:
        """False if the command never ran."""
        return outcome.started if (outcome := self._outcome()) else True

    @property
    def exit_code(self) -> int | None:
        """The exit code is None while the attempt runs, if a signal ended it, and if its end is unknown."""
        return outcome.exit_code if (outcome := self._outcome()) else None

    @property
    def signal(self) -> int | None:
        return outcome.signal if (outcome := self._outcome()) else None

    @property
    def complete(self) -> bool:
        """Whether the store holds the tape's end."""
        return self._current().is_complete

    @property
    def streams(self) -> list[str]:
        return self._current().stream_names()

    def read(self, stream: str = "stdout", cursor: int = 0, max_bytes: int = MIB) -> Chunk:
        """Returns up to `max_bytes` from `cursor`, without waiting. The data is empty if there is nothing new."""
        check_at_least(0, cursor=cursor)
        check_at_least(1, max_bytes=max_bytes)
        self._current().check_stream(stream)
        self._stored.check_present()
        if stream not in self._readers:
            self._readers[stream] = StreamReader(self._stored, stream)
        return _read(self._readers[stream], cursor, max_bytes)

    def tail(self, stream: str = "stdout", lines: int = 10) -> bytes:
        """Returns the last lines that are held. The last of them need not end in a newline."""
        check_at_least(0, lines=lines)
        self._current().check_stream(stream)
        self._stored.check_present()
        reader = LineReader(self._stored, stream)
        end = reader.size
        frames = reader.frames(reader.start_of_last_lines(lines, 0, end), end)
        return b"".join(frame.data for frame in frames if not isinstance(frame, Gap))

    def follow(self, stream: str = "stdout", cursor: int = 0) -> Iterator[Chunk]:
        """Yields chunks as they come, until one is `done`. It waits out a store that is away."""
        yield from self._follower(stream, cursor)

    async def afollow(self, stream: str = "stdout", cursor: int = 0) -> AsyncIterator[Chunk]:
        """Does what `follow` does, for asyncio. Reads happen in threads, and waiting takes none."""
        import asyncio

        follower = await asyncio.to_thread(self._follower, stream, cursor)
        with contextlib.closing(PollTimer()) as timer:
            while not follower.is_done:
                chunks = follower.poll(timer)
                while chunk := await asyncio.to_thread(next, chunks, None):
                    yield chunk
                if not follower.is_done:
                    await timer.wait_async()

    @functools.cached_property
    def _stored(self) -> StoredTape:
        return self._load()

    def _current(self) -> StoredTape:
        if not self._stored.is_complete:
            self._stored.refresh()
        return self._stored

    def _outcome(self) -> Outcome | None:
        return self._current().outcome

    def _follower(self, stream: str, cursor: int) -> "_ChunkFollower":
        check_at_least(0, cursor=cursor)
        stored = self._stored
        with contextlib.suppress(StoreUnavailable):
            self._current()
        return _ChunkFollower(stored.copy(), stream, cursor)


def own_tape(location: Location, start: Start) -> Tape:
    """Returns a tape that this process recorded. The store is not touched until it is used."""
    return Tape(lambda: Catalog(location).own_tape(start))


class _ChunkFollower(Follower[Chunk]):
    def __init__(self, tape: StoredTape, stream: str, cursor: int) -> None:
        if tape.state != RUNNING or not stream.startswith(FILE_PREFIX):  # A watched file may appear later.
            tape.check_stream(stream)
        super().__init__(Outage(lambda _: None))
        self._reader = StreamReader(tape, stream, is_patient=True)
        self._cursor = cursor

    def live_tapes(self) -> list[StoredTape]:
        return [self._reader.tape]

    def read(self, timer: PollTimer) -> Iterator[Chunk]:
        while not self.is_done:
            chunk = _read(self._reader, self._cursor, MIB)
            if not chunk.done and chunk.cursor <= self._cursor:
                return
            self._cursor, self.is_done = chunk.cursor, chunk.done
            yield chunk


def _read(reader: StreamReader, cursor: int, max_bytes: int) -> Chunk:
    passed: list[Gap] = []
    parts: list[bytes] = []
    start = end = cursor
    for found in reader.frames(cursor):
        if isinstance(found, Gap):
            if parts:
                break
            passed.append(found)
            start = end = found.end
            continue
        parts.append(found.data[: start + max_bytes - end])
        end += len(parts[-1])
        if end - start == max_bytes:
            break
    done = reader.has_ended_at(end)
    passed += [gap for gap in reader.unknown_gaps() if cursor <= gap.start < end + done]
    return Chunk(b"".join(parts), end, start - cursor, done, tuple(passed))


def check_at_least(least: int, **arguments: int) -> None:
    for name, value in arguments.items():
        if not isinstance(value, int) or value < least:
            raise InvalidArgument(f"{name} must be a whole number of at least {least}, not {value!r}")
