"""Reading a tape's streams as one, in the order that they were recorded, with whole lines kept whole."""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._format.pieces import count_lines
from jobtape._format.records import RUNNING, Gap
from jobtape._reading.lines import LineReader
from jobtape._store.tape import StoredTape

READY = "ready"

Moment = int | str
"""A moment is a time in microseconds, or READY, which each tape places for itself."""


class Window(NamedTuple):
    """The part of a tape to read."""

    streams: Sequence[str] = ()
    since: Moment | None = None
    until: Moment | None = None
    cursor: int = 0
    last_lines: int | None = None

    @property
    def moments(self) -> list[Moment]:
        return [moment for moment in (self.since, self.until) if moment is not None]


class Passage(NamedTuple):
    """Lines of a stream that began at one time, or a gap. The last line may go on in the next passage."""

    time_us: int
    stream: str
    cursor: int
    content: bytes | Gap


class _StreamPlace:
    """How far one stream has been read."""

    def __init__(self, reader: LineReader, cursor: int) -> None:
        self.reader = reader
        self.cursor = cursor
        self.reported_gaps: set[Gap] = set()
        self.first_cursor = cursor
        self.line_time_us = 0
        self.is_mid_line = False


class MergedReader:
    """Merges a tape's streams by time. Each call of `read` gives what has become readable since the last."""

    def __init__(self, tape: StoredTape, window: Window, needs_times: bool, is_following: bool = False) -> None:
        self.tape = tape
        self._window = window
        self._needs_times = needs_times
        self._is_following = is_following
        self._places: dict[str, _StreamPlace] = {}
        self._last_lines = window.last_lines
        self.is_done = False

    def has_reached_until(self) -> bool:
        """Says whether all that was recorded before `until` can be read."""
        until, tape = self._window.until, self.tape
        if until is None or tape.state != RUNNING:
            return tape.state != RUNNING
        if isinstance(until, str):
            if (ready := tape.status.ready) is None:
                return not tape.start.awaits_ready
            return all(tape.extent(name).size >= size for name, size in ready.cursors.items())
        return tape.is_readable_up_to(until)

    def read(self) -> Iterator[Passage]:
        is_final = self.has_reached_until()
        if not self._open_new_streams():
            self.is_done = is_final
            return
        ends = {name: self._end_of(place.reader) for name, place in self._places.items()}
        if self._last_lines is not None:
            self._skip_to_last_lines(self._last_lines, ends)
            self._last_lines = None
        busy = [place for name, place in self._places.items() if place.cursor < ends[name]]
        by_stamp = self._needs_times or len(busy) > 1
        yield from _merge([self._read_stream(place, ends[place.reader.name], by_stamp) for place in busy])
        for place in self._places.values():
            yield from self._unknown_gaps(place, place.cursor + 1)
            place.reader.release()
        self.is_done = is_final and all(place.cursor >= ends[name] for name, place in self._places.items())

    def _open_new_streams(self) -> bool:
        """Returns False, and opens none, while `since` is still to come."""
        since, tape = self._window.since, self.tape
        if since == READY and tape.status.ready is None:
            return False
        if isinstance(since, int) and self._is_following and not tape.is_readable_up_to(since):
            return False
        for name in tape.stream_names():
            if name not in self._places and (not self._window.streams or name in self._window.streams):
                reader = LineReader(tape, name, is_patient=self._is_following)
                start = 0 if since is None else cursor_of(reader, since)
                self._places[name] = _StreamPlace(reader, max(self._window.cursor, start))
        return True

    def _end_of(self, reader: LineReader) -> int:
        until, tape = self._window.until, self.tape
        if until == READY and tape.state == RUNNING and tape.start.awaits_ready and not tape.status.ready:
            return min(reader.size, tape.status.scanned.get(reader.name, 0))
        return reader.size if until is None else cursor_of(reader, until)

    def _skip_to_last_lines(self, lines: int, ends: dict[str, int]) -> None:
        """Takes the last lines of each stream, and then drops the earliest until that many are left in all."""
        for name, place in self._places.items():
            place.cursor = place.reader.start_of_last_lines(lines, place.cursor, max(place.cursor, ends[name]))
        busy = [place for name, place in self._places.items() if place.cursor < ends[name]]
        if len(busy) > 1:
            excess = max(0, sum(begun for _, begun in self._preview(busy, ends)) - lines)
            for passage, begun in self._preview(busy, ends):
                assert isinstance(passage.content, bytes)
                if begun > excess:
                    shed = len(passage.content) - len(passage.content.split(b"\n", excess)[-1])
                    self._places[passage.stream].cursor = passage.cursor + shed
                    break
                self._places[passage.stream].cursor = passage.cursor + len(passage.content)
                excess -= begun
        for place in self._places.values():
            place.first_cursor = place.cursor

    def _preview(self, places: list[_StreamPlace], ends: dict[str, int]) -> Iterator[tuple[Passage, int]]:
        """Yields the passages that would be read, each with the number of lines that begin in it."""
        copies = [_StreamPlace(place.reader, place.cursor) for place in places]
        is_mid_line = dict.fromkeys(ends, False)
        for passage in _merge([self._read_stream(copy, ends[copy.reader.name], True) for copy in copies]):
            if isinstance(passage.content, bytes):
                yield passage, count_lines(passage.content[:-1]) + (not is_mid_line[passage.stream])
                is_mid_line[passage.stream] = not passage.content.endswith(b"\n")

    def _read_stream(self, place: _StreamPlace, end: int, by_stamp: bool) -> Iterator[Passage]:
        name = place.reader.name
        for found in place.reader.frames(place.cursor, end):
            if isinstance(found, Gap):
                place.cursor = found.end
                yield Passage(place.line_time_us, name, found.start, found)
                continue
            data, position = found.data, 0
            while position < len(data):
                cursor = found.start + position
                if place.is_mid_line:
                    reach = position + 1
                else:
                    after = bisect.bisect_left(found.stamps, (cursor + 1,))
                    place.line_time_us = found.stamps[after - 1][1]
                    reach = found.stamps[after][0] - found.start if after < len(found.stamps) else len(data)
                stop = (data.find(b"\n", reach - 1) + 1 if by_stamp else 0) or len(data)
                place.cursor, place.is_mid_line = found.start + stop, data[stop - 1 : stop] != b"\n"
                yield Passage(place.line_time_us, name, cursor, data[position:stop])
                position = stop
            yield from self._unknown_gaps(place, place.cursor)

    def _unknown_gaps(self, place: _StreamPlace, before: int) -> Iterator[Passage]:
        for gap in place.reader.unknown_gaps():
            if place.first_cursor <= gap.start < before and gap not in place.reported_gaps:
                place.reported_gaps.add(gap)
                yield Passage(place.line_time_us, place.reader.name, gap.start, gap)


def _merge(streams: list[Iterator[Passage]]) -> Iterator[Passage]:
    return heapq.merge(*streams, key=lambda passage: passage.time_us)


def cursor_of(reader: LineReader, moment: Moment) -> int:
    if isinstance(moment, int):
        return reader.cursor_at(moment)
    ready = reader.tape.status.ready
    return reader.line_start_from(ready.cursors.get(reader.name, 0)) if ready else reader.size
