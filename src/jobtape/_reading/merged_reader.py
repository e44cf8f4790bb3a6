"""Playing a tape back: its streams in the order that they were recorded, with whole lines kept whole."""

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._format.pieces import count_lines
from jobtape._format.records import RUNNING, Gap
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

READY = "ready"

Moment = int | str
"""A time in microseconds, or READY, which each tape places for itself."""


class Window(NamedTuple):
    """The part of a tape to play."""

    streams: Sequence[str] = ()
    since: Moment | None = None
    until: Moment | None = None
    cursor: int = 0
    last_lines: int | None = None

    @property
    def moments(self) -> list[Moment]:
        return [moment for moment in (self.since, self.until) if moment is not None]


class Run(NamedTuple):
    """Lines of a stream that began at one time, or a gap. The last line may go on in the next run."""

    time_us: int
    stream: str
    cursor: int
    content: bytes | Gap


class _Track:
    """How far one stream has been played."""

    def __init__(self, reader: StreamReader, cursor: int) -> None:
        self.reader = reader
        self.cursor = cursor
        self.told: set[Gap] = set()
        self.first_cursor = cursor
        self.line_time_us = 0
        self.is_mid_line = False


class Playback:
    """Each call of `runs` gives what has become readable since the last."""

    def __init__(self, tape: StoredTape, window: Window, needs_times: bool, is_following: bool = False) -> None:
        self.tape = tape
        self._window = window
        self._needs_times = needs_times
        self._is_following = is_following
        self._tracks: dict[str, _Track] = {}
        self._last_lines = window.last_lines
        self.is_done = False

    def has_reached_until(self) -> bool:
        """Whether all that was recorded before `until` can be read."""
        until, tape = self._window.until, self.tape
        if until is None or tape.state != RUNNING:
            return tape.state != RUNNING
        if isinstance(until, str):
            if (ready := tape.status.ready) is None:
                return not tape.start.awaits_ready
            return all(tape.extent(name).size >= size for name, size in ready.cursors.items())
        return tape.is_readable_up_to(until)

    def runs(self) -> Iterator[Run]:
        is_final = self.has_reached_until()
        if not self._begin_new_tracks():
            self.is_done = is_final
            return
        ends = {name: self._end_of(track.reader) for name, track in self._tracks.items()}
        if self._last_lines is not None:
            self._skip_to_last_lines(self._last_lines, ends)
            self._last_lines = None
        busy = [track for name, track in self._tracks.items() if track.cursor < ends[name]]
        by_stamp = self._needs_times or len(busy) > 1
        yield from _merge([self._play(track, ends[track.reader.name], by_stamp) for track in busy])
        for track in self._tracks.values():
            yield from self._unknown_gaps(track, track.cursor + 1)
            track.reader.release()
        self.is_done = is_final and all(track.cursor >= ends[name] for name, track in self._tracks.items())

    def _begin_new_tracks(self) -> bool:
        """False while `since` is still to come."""
        since, tape = self._window.since, self.tape
        if since == READY and tape.status.ready is None:
            return False
        if isinstance(since, int) and self._is_following and not tape.is_readable_up_to(since):
            return False
        for name in tape.stream_names():
            if name not in self._tracks and (not self._window.streams or name in self._window.streams):
                reader = StreamReader(tape, name, is_patient=self._is_following)
                start = 0 if since is None else cursor_of(reader, since)
                self._tracks[name] = _Track(reader, max(self._window.cursor, start))
        return True

    def _end_of(self, reader: StreamReader) -> int:
        until, tape = self._window.until, self.tape
        if until == READY and tape.state == RUNNING and tape.start.awaits_ready and not tape.status.ready:
            return min(reader.size, tape.status.scanned.get(reader.name, 0))
        return reader.size if until is None else cursor_of(reader, until)

    def _skip_to_last_lines(self, lines: int, ends: dict[str, int]) -> None:
        """Takes the last lines of each stream, and then sheds the earliest until that many are left in all."""
        for name, track in self._tracks.items():
            track.cursor = track.reader.start_of_last_lines(lines, track.cursor, max(track.cursor, ends[name]))
        busy = [track for name, track in self._tracks.items() if track.cursor < ends[name]]
        if len(busy) > 1:
            excess = max(0, sum(begun for _, begun in self._rehearse(busy, ends)) - lines)
            for run, begun in self._rehearse(busy, ends):
                assert isinstance(run.content, bytes)
                if begun > excess:
                    shed = len(run.content) - len(run.content.split(b"\n", excess)[-1])
                    self._tracks[run.stream].cursor = run.cursor + shed
                    break
                self._tracks[run.stream].cursor = run.cursor + len(run.content)
                excess -= begun
        for track in self._tracks.values():
            track.first_cursor = track.cursor

    def _rehearse(self, tracks: list[_Track], ends: dict[str, int]) -> Iterator[tuple[Run, int]]:
        """The runs that would be played, each with the number of lines that begin in it."""
        copies = [_Track(track.reader, track.cursor) for track in tracks]
        is_mid_line = dict.fromkeys(ends, False)
        for run in _merge([self._play(copy, ends[copy.reader.name], True) for copy in copies]):
            if isinstance(run.content, bytes):
                yield run, count_lines(run.content[:-1]) + (not is_mid_line[run.stream])
                is_mid_line[run.stream] = not run.content.endswith(b"\n")

    def _play(self, track: _Track, end: int, by_stamp: bool) -> Iterator[Run]:
        name = track.reader.name
        for found in track.reader.frames(track.cursor, end):
            if isinstance(found, Gap):
                track.cursor = found.end
                yield Run(track.line_time_us, name, found.start, found)
                continue
            data, position = found.data, 0
            while position < len(data):
                cursor = found.start + position
                if track.is_mid_line:
                    reach = position + 1
                else:
                    after = bisect.bisect_left(found.stamps, (cursor + 1,))
                    track.line_time_us = found.stamps[after - 1][1]
                    reach = found.stamps[after][0] - found.start if after < len(found.stamps) else len(data)
                stop = (data.find(b"\n", reach - 1) + 1 if by_stamp else 0) or len(data)
                track.cursor, track.is_mid_line = found.start + stop, data[stop - 1 : stop] != b"\n"
                yield Run(track.line_time_us, name, cursor, data[position:stop])
                position = stop
            yield from self._unknown_gaps(track, track.cursor)

    def _unknown_gaps(self, track: _Track, before: int) -> Iterator[Run]:
        for gap in track.reader.unknown_gaps():
            if track.first_cursor <= gap.start < before and gap not in track.told:
                track.told.add(gap)
                yield Run(track.line_time_us, track.reader.name, gap.start, gap)


def _merge(streams: list[Iterator[Run]]) -> Iterator[Run]:
    return heapq.merge(*streams, key=lambda run: run.time_us)


def cursor_of(reader: StreamReader, moment: Moment) -> int:
    if isinstance(moment, int):
        return reader.cursor_at(moment)
    ready = reader.tape.status.ready
    return reader.line_start_from(ready.cursors.get(reader.name, 0)) if ready else reader.size
