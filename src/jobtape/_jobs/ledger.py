"""Reads a batch's own records in the store. Each is fetched when it is first needed."""

import bisect
import collections
import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

import msgspec

from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, records, states
from jobtape._format.batches import Batch, DriverRecord, Halt, LaunchId, LedgerEntry, Round, TaskTable
from jobtape._format.launches import SUSPENDED
from jobtape._format.ranges import spread
from jobtape._format.records import PlaceInBatch, Start
from jobtape._format.schedule import Schedule
from jobtape._format.states import BatchFacts, SchedulerEnd, TaskFacts
from jobtape._store.backends.interface import Backend
from jobtape._store.listing import fetch_index
from jobtape._system import host

DRIVER_STALE_AFTER_US = 120 * SECOND_US

_TRIES_WHILE_JOINING = 10


class Claim(NamedTuple):
    """The newest driver's claim to the batch. `driver` is None if its record is damaged."""

    number: int
    driver: DriverRecord | None
    is_alive: bool


class Ledger:
    """A snapshot of a batch's records. A driver keeps its own up to date by applying what it writes to `schedule`."""

    def __init__(self, backend: Backend, job_key: str, store_time_us: Callable[[], int] = now_us) -> None:
        self.backend = backend
        self.job_key = job_key
        self.is_damaged = False
        self._store_time_us = store_time_us
        self._halts_seen: set[str] = set()
        self._rosters: dict[str, TaskTable | None] = {}

    @functools.cached_property
    def batch(self) -> Batch | None:
        """The batch's first record, or None if the job is no batch."""
        return records.decode(self.backend.get(keys.batch(self.job_key)), Batch)

    @functools.cached_property
    def schedule(self) -> Schedule:
        schedule = Schedule()
        schedule.apply(Round(1, ((0, self.batch.size if self.batch else 0),)))
        for entry in (*self._entries(), *self.new_halts()):
            schedule.apply(entry)
        return schedule

    @functools.cached_property
    def claim(self) -> Claim:
        entry = max(self.backend.walk(keys.drivers(self.job_key)), default=None)
        if entry is None:
            return Claim(0, None, False)
        driver = records.decode(self.backend.get(entry.key), DriverRecord)
        is_alive = False if driver is None or driver.has_left else host.is_alive(driver.process)
        if is_alive is None:
            deadline_us = entry.modified_us + DRIVER_STALE_AFTER_US
            is_alive = now_us() < deadline_us or self._store_time_us() < deadline_us
        return Claim(keys.driver_number(entry.key), driver, is_alive)

    @property
    def is_finished(self) -> bool:
        """Whether its last driver saw every task to its end."""
        return bool(self.claim.driver and self.claim.driver.is_finished)

    @functools.cached_property
    def facts(self) -> BatchFacts:
        given_up = set(spread(self.claim.driver.given_up if self.claim.driver else ()))
        return BatchFacts(self.schedule, self.claim.is_alive, self.is_finished, given_up)

    @functools.cached_property
    def waiting(self) -> dict[LaunchId, str]:
        """The scheduler's reason for each launch that is queued, as the driver last heard it."""
        groups = self.claim.driver.waiting if self.claim.driver and self.claim.is_alive else ()
        return {(group.submission, index): group.reason for group in groups for index in spread(group.indices)}

    def reason_for(self, task: TaskFacts) -> str | None:
        """Says why a task that is not running waits for an attempt, or will get none."""
        if states.has_vanished(task):
            return "its tapes are missing from the store"
        if self.schedule.is_dropped(task.place):
            return "the job's `map` was run again without it"
        if not states.is_owed_attempt(task):
            is_outdated = self.schedule.is_outdated(task.place, task.attempts[-1].launch)
            return "it has no attempt since the job's `map` was run again" if is_outdated else None
        if halt := self.schedule.halt_of(task.place):
            return halt.message
        launch = self.schedule.launch_of(task.place)
        return self.waiting.get(launch) if launch else None

    def name_of(self, task: int, edition: int | None = None) -> str:
        """Returns a task's name. Whoever knows the `edition` that has the task is spared reading the schedule."""
        roster, row = self._row_of(task, edition)
        return roster.names[row] if roster else str(task + 1)

    def values_of(self, task: int, edition: int | None = None) -> dict[str, str]:
        roster, row = self._row_of(task, edition)
        return dict(zip(roster.columns, roster.rows[row], strict=False)) if roster else {}

    def latest_values(self, newest: PlaceInBatch | None, recorded: dict[str, str]) -> dict[str, str]:
        """Returns the values that go with a task's newest attempt. A cell that it did not use may have been edited."""
        if not newest or self.schedule.edition == 1 or self.schedule.is_outdated(newest.task, newest):
            return recorded
        return self.values_of(newest.task) or recorded

    def add_rows(self, first_task: int, roster: TaskTable) -> None:
        """Names tasks that come after all the others. Only the driver may do this, and it is safe to repeat."""
        self.backend.put(key := keys.roster(self.job_key, first_task), [records.encode(roster)])
        self._rosters[key] = roster
        if not (known := self._roster_keys[1]) or known[-1][0] < first_task:
            known.append((first_task, key))

    def discard_rosters(self, but: Container[int]) -> None:
        """Deletes the rosters of the other editions, and lists all afresh at their next use. It is the driver's."""
        others = (known for edition, known in self._roster_keys.items() if edition not in but)
        self.backend.delete([key for known in others for _, key in known])
        del self._roster_keys

    def change_rows(self, rows: Mapping[int, list[str]]) -> None:
        """Gives tasks other values. Only the driver may do this."""
        changed: dict[int, TaskTable] = {}
        for task, values in rows.items():
            roster, row = self._row_of(task)
            if roster and roster.rows[row] != values:
                roster.rows[row], changed[task - row] = values, roster
        for first, roster in changed.items():
            self.backend.put(keys.roster(self.job_key, first), [records.encode(roster)])

    def scheduler_end_of(self, start: Start) -> SchedulerEnd | None:
        end = self.schedule.ends.get(start.launch.id) if start.launch else None
        return SchedulerEnd(end.time_us, end.report) if end else None

    def is_suspended(self, start: Start) -> bool:
        return start.launch is not None and self.waiting.get(start.launch.id) == SUSPENDED

    def output_of(self, start: Start) -> bytes:
        from jobtape._store.backends.zip_file import ArchiveGone, BadArchive, open_stored

        if start.launch and (end := self.schedule.ends.get(start.launch.id)) and end.has_output:
            for page in self.backend.walk(keys.ledger(self.job_key)):
                with contextlib.suppress(ArchiveGone, BadArchive):
                    if (output := open_stored(self.backend, page).get(keys.launch_output(end.launch))) is not None:
                        return output
        return b""

    def new_halts(self) -> list[Halt]:
        """Returns the halts that this snapshot has not returned before."""
        unseen = [one.key for one in self.backend.walk(keys.halts(self.job_key)) if one.key not in self._halts_seen]
        halts = [records.decode(self.backend.get(key), Halt) for key in unseen]
        self._halts_seen.update(unseen)
        return [halt for halt in halts if halt]

    def halt(self, halt: Halt) -> None:
        self.backend.put(keys.halt(self.job_key, os.urandom(8).hex()), [records.encode(halt)])

    def _entries(self) -> Iterator[LedgerEntry]:
        """Yields the ledger's entries. Its pages may be joined as we read, so they are listed until none is new."""
        read: set[str] = set()
        for tries in range(_TRIES_WHILE_JOINING):
            if not (pages := [page for page in self._list_pages() if page not in read]) and (read or tries):
                return
            for page in pages:
                if (index := fetch_index(self.backend, page)) is not None:
                    entries = records.decode(index, list[msgspec.Raw])
                    self.is_damaged |= entries is None
                    yield from filter(None, map(_decode_entry, entries or ()))
                    read.add(page)

    def _list_pages(self) -> list[str]:
        return [entry.key for entry in self.backend.walk(keys.ledger(self.job_key)) if entry.key.endswith(".zip")]

    @functools.cached_property
    def _roster_keys(self) -> dict[int, list[tuple[int, str]]]:
        """The first task and the key of each roster, by edition."""
        found = collections.defaultdict(list)
        for entry in self.backend.walk(keys.rosters(self.job_key)):
            found[keys.edition_in(entry.key)].append((keys.first_task_in(entry.key), entry.key))
        return found

    def _row_of(self, task: int, edition: int | None = None) -> tuple[TaskTable | None, int]:
        if edition is None:
            edition = self.schedule.edition_of(task) if max(self._roster_keys, default=1) > 1 else 1
        known = self._roster_keys[edition]
        if (at := bisect.bisect_left(known, (task + 1,))) == 0:
            return None, 0
        first, key = known[at - 1]
        if key not in self._rosters:
            self._rosters[key] = records.decode(self.backend.get(key), TaskTable)
        roster = self._rosters[key]
        return roster if roster and task - first < min(len(roster.names), len(roster.rows)) else None, task - first


def _decode_entry(raw: msgspec.Raw) -> LedgerEntry | None:
    """Returns None for a kind of entry that this release does not know."""
    with contextlib.suppress(msgspec.DecodeError):
        entry: LedgerEntry = msgspec.json.decode(raw, type=LedgerEntry)
        return entry
    return None
