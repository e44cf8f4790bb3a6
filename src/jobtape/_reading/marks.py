"""Marks: names for moments in a job."""

import time
from collections.abc import Callable, Iterator, Sequence

from jobtape._base.errors import InvalidArgument, NotFound, did_you_mean
from jobtape._base.units import SECOND_US, Interval, lacks_date, now_us, parse_time, to_datetime
from jobtape._format import keys, records
from jobtape._format.names import FILE_PREFIX, check_name
from jobtape._format.pieces import Frame
from jobtape._format.records import RUNNING, Mark
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.stopping import nudge
from jobtape._reading.merged_reader import READY, Moment
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

_MENTION_WATCHERS_AFTER_S = 1.0
_WAIT_FOR_WATCHERS_S = 5.0
_PAUSE_S = 0.01
_MARGIN_US = 60 * SECOND_US  # A time may be cut to the minute, and output may come just after the end.


def add_mark(catalog: Catalog, job: StoredJob, name: str, notify: Callable[[str], None]) -> None:
    check_name("mark", name)
    if name == READY:
        raise InvalidArgument(f"a mark cannot be named {READY!r}: --ready sets that one, on each tape")
    if parse_time(name) is not None or not name.strip("0123456789:-."):
        raise InvalidArgument(f"a mark cannot be named {name!r}: --since would take it for a time")
    _wait_for_watchers(job.tapes, notify)
    if not catalog.backend.create(keys.mark(job.name, name), records.encode(Mark(name, now_us()))):
        raise InvalidArgument(f"{job.name} already has a mark {name!r}")
    nudge(job.tapes)


def _wait_for_watchers(tapes: Sequence[StoredTape], notify: Callable[[str], None]) -> None:
    # Lines that are found in one look share one time, so this host's watchers must look once before the mark.
    asked_us = now_us()

    def is_behind(tape: StoredTape) -> bool:
        watched_us = spool.read_watched_us() if (spool := tape.spool) else None
        return watched_us is not None and watched_us <= asked_us

    def catch_up_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while any(map(is_behind, behind)):
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE_S)
        return True

    behind = [tape for tape in tapes if is_behind(tape) and tape.state == RUNNING]
    nudge(behind)
    if not catch_up_within(_MENTION_WATCHERS_AFTER_S):
        notify("waiting for watched files to be read")
        catch_up_within(_WAIT_FOR_WATCHERS_S - _MENTION_WATCHERS_AFTER_S)
    for tape in filter(is_behind, behind):
        notify(f"{tape.ref} is behind on its watched files, so some earlier lines may fall after the mark")


def marks_of(catalog: Catalog, job: str) -> list[Mark]:
    entries = catalog.backend.walk(keys.marks(keys.key_of(job))) if catalog.check() else ()
    found = (records.decode(catalog.backend.get(entry.key), Mark) for entry in entries)
    return sorted(filter(None, found), key=lambda mark: mark.time_us)


def find_time(text: str | None, tapes: Sequence[StoredTape] | None, notify: Callable[[str], None]) -> int | str | None:
    """Turns the text of `--since` or `--until` into a time if it is one, and otherwise leaves it for `find_moment`.

    A time that lacks its day or zone is placed while `tapes` were recorded. They are None if any job may be meant.
    """
    if text is None or (time_us := parse_time(text)) is None:
        return text
    if ":" not in text:  # It is a date or a duration, so the tapes need not be read.
        return time_us
    intervals = None if tapes is None else [one for tape in tapes for one in _intervals_of(tape)]
    time_us = parse_time(text, intervals)
    assert time_us is not None
    if intervals and lacks_date(text) and not any(start <= time_us <= end for start, end in intervals):
        notify(f"{text} is taken as {to_datetime(time_us).astimezone().isoformat()}, when the job was not running")
    return time_us


def _intervals_of(tape: StoredTape) -> Iterator[Interval]:
    """Yields when a tape's lines may have been written. What a watched file held at the start has that file's time."""
    end_us = tape.outcome.time_us if tape.outcome else now_us() if tape.state == RUNNING else tape.status.time_us
    yield tape.start.time_us - _MARGIN_US, max(tape.start.time_us, end_us) + _MARGIN_US
    for name in tape.stream_names():
        if name.startswith(FILE_PREFIX) and isinstance(first := next(StreamReader(tape, name).frames(0), None), Frame):
            yield first.stamps[0][1] - _MARGIN_US, first.stamps[0][1] + _MARGIN_US


def find_moment(catalog: Catalog, job: str, when: int | str | None) -> Moment | None:
    """Turns a mark's name into its moment. `when` comes from `find_time`."""
    if not isinstance(when, str) or when == READY:
        return when
    if mark := records.decode(catalog.backend.get(keys.mark(job, when)), Mark):
        return mark.time_us
    names = [mark.name for mark in marks_of(catalog, job)]
    known = did_you_mean(when, [*names, READY]) or (f"; its marks are {', '.join(names)}" if names else "")
    raise NotFound(f"{when!r} is not a time, a duration or a mark of {job}{known}")
