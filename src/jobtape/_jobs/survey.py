"""Reads the whole index, so that a question about all jobs need open only those that it concerns.

A job's footprint is believed only if every one of its entries carries the same one. A new attempt adds an entry that
has none, so a footprint goes stale only if that entry is lost. A job that the index lacks is found by listing the jobs.
That, or a damaged page, has the other jobs indexed again too.
"""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from jobtape._base.errors import NotFound
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys
from jobtape._format.names import time_of_id
from jobtape._format.records import LOST, SUCCEEDED
from jobtape._jobs.job import StoredJob
from jobtape._store.backends.interface import Backend
from jobtape._store.listing import TapeLister
from jobtape._store.recent import ENTRIES_IN_A_PAGE, Footprint, Index, RecentEntry, Rows, UnusablePage, UserIndex

_TRIES_WHILE_FOLDING = 3
_OLD_JOBS_CHECKED = 16
_MAY_BE_REQUEUED_US = 600 * SECOND_US


class IndexedStore(Protocol):
    """The part of a catalog that a survey needs."""

    backend: Backend
    index: Index
    lister: TapeLister

    def load_recorded(self, job_key: str) -> StoredJob | None: ...


class _Part(NamedTuple):
    """A page or a loose entry of a user's index. A damaged page has no rows."""

    user: UserIndex
    key: str
    rows: Rows


class Survey:
    """A snapshot of the index, checked against the jobs that the store has. `job_keys` are those jobs."""

    def __init__(self, store: IndexedStore, users: list[UserIndex] | None = None) -> None:
        self.tapes_learnt = 0
        self._store = store
        self._parts: list[_Part] = []
        self._users = {one.user_key: one for one in users or map(store.index.of, store.index.user_keys())}
        for user in list(self._users.values()):
            self._read(store.index, user)
        # A job is written before its entry, so the jobs are listed second.
        self.job_keys = store.lister.job_keys()
        self._footprints: dict[str, set[Footprint | None]] = collections.defaultdict(set)
        for entry, footprint in (row for part in self._parts for row in part.rows.items()):
            self._footprints[entry.job_key].add(footprint)
        self._learnt: dict[str, Footprint | None] = {}
        self._unindexed: dict[str, set[RecentEntry]] = collections.defaultdict(set)
        for job_key in self.job_keys:
            if job_key not in self._footprints:
                self._index_again(job_key)
        has_damage = not all(part.rows for part in self._parts)
        # An index that lacks one job may lack the later attempts of any other.
        lacking = {user_key for user_key, entries in self._unindexed.items() if not self._has_now(user_key, entries)}
        parts = (part for part in self._parts if has_damage or part.user.user_key in lacking)
        for job_key in {entry.job_key for part in parts for entry in part.rows}.intersection(self.job_keys):
            self._doubt(job_key)
        self.was_faulty = has_damage or bool(lacking)
        counts = collections.Counter(one.job_key for one in {entry for part in self._parts for entry in part.rows})
        for job_key in self.job_keys:
            if (known := self.footprint(job_key)) and counts[job_key] < known.entries:
                self._doubt(job_key)

    def entries(self, user_key: str | None = None) -> list[RecentEntry]:
        """Returns one user's entries or everybody's, newest first."""
        found = {entry for part in self._parts if user_key in (None, part.user.user_key) for entry in part.rows}
        return sorted(found.union(*(own for key, own in self._unindexed.items() if user_key in (None, key))))

    def entries_since(self, time_us: int) -> list[RecentEntry]:
        """Returns the entries, less those of jobs that ended before a time. It checks the newest of those jobs."""

        def is_old(job_key: str) -> bool:
            return (known := self.footprint(job_key)) is not None and known.ended_us < time_us

        present = set(self.job_keys)
        old = list(
            dict.fromkeys(one.job_key for one in self.entries() if one.job_key in present and is_old(one.job_key))
        )
        if not all(map(self.is_current, old[:_OLD_JOBS_CHECKED])):
            for job_key in old:
                if not self.is_current(job_key):
                    self._doubt(job_key)
        return [entry for entry in self.entries() if not is_old(entry.job_key)]

    def is_current(self, job_key: str) -> bool:
        """Tells whether a job's tapes lie where they did when its footprint was taken. It costs a listing."""
        known = self.footprint(job_key)
        return known is not None and known.places == checksum(self._store.lister.places(job_key))

    def jobs_only_of(self, user_key: str | None) -> set[str]:
        """Returns the jobs in the store in which no other user has an entry. Without a user, that is all of them."""
        others = (part for part in self._parts if user_key not in (None, part.user.user_key))
        return set(self.job_keys) - {entry.job_key for part in others for entry in part.rows}

    def footprint(self, job_key: str) -> Footprint | None:
        found = self._footprints.get(job_key, ())
        return next(iter(found)) if len(found) == 1 else None

    def learn(self, job: StoredJob, is_confirmed: bool = False, is_tidy: bool = False) -> None:
        """Notes the footprint of a job that was read after the survey was made. `footprint_of` explains the rest."""
        if job.counted:  # Too little of it was read to tell.
            return
        known, found = self.footprint(job.key), footprint_of(job, is_confirmed, is_tidy)
        if known and found and known.places == found.places:
            is_all_well = found.is_all_well or (known.is_all_well and not is_confirmed)
            found = replace(found, is_all_well=is_all_well, is_tidy=found.is_tidy or known.is_tidy)
        if found != known:
            self._learnt[job.key] = found
            self._note_entries(job)
            self.tapes_learnt += len(job.all_tapes)

    def forget(self, job_keys: Iterable[str]) -> None:
        """Gives up the footprints of some jobs."""
        for job_key in job_keys:
            if self._footprints[job_key] != {None}:
                self._footprints[job_key], self._learnt[job_key] = {None}, None

    def save(self, user_key: str | None, drops: Callable[[RecentEntry], bool] = lambda _: False) -> None:
        """Stores what was learnt in one user's index or everybody's, and folds and mends it."""
        for key in {*self._users, *self._unindexed} if user_key is None else [user_key]:
            if user := self._users.get(key):
                self._save(user, drops)

    def _save(self, user: UserIndex, drops: Callable[[RecentEntry], bool]) -> None:
        parts = [part for part in self._parts if part.user is user]
        copies = collections.Counter(entry for part in parts for entry in part.rows)
        added = self._unindexed[user.user_key] - copies.keys()

        def must_change(part: _Part) -> bool:
            changes = (entry.job_key in self._learnt or copies[entry] > 1 or drops(entry) for entry in part.rows)
            return not part.rows or any(changes)

        if added or any(map(must_change, parts)):
            old = [part for part in parts if len(part.rows) < ENTRIES_IN_A_PAGE or must_change(part)]
            entries = added.union(*(part.rows for part in old))
            rows = {one: self._learnt.get(one.job_key, self.footprint(one.job_key)) for one in entries}
            user.replace([part.key for part in old], {one: found for one, found in rows.items() if not drops(one)})

    def _read(self, index: Index, user: UserIndex) -> None:
        """Reads a user's index, and lists it again if a page cannot be used, since that may just have been folded."""
        for tries_left in reversed(range(_TRIES_WHILE_FOLDING)):
            pages = list(_pages_of(user))
            if all(part.rows for part in pages) or not tries_left:
                break
            user = self._users[user.user_key] = index.of(user.user_key)
        self._parts += [
            *pages,
            *(_Part(user, key, {entry: None}) for entry, key in (*user.loose.items(), *user.nested())),
        ]

    def _has_now(self, user_key: str, entries: set[RecentEntry]) -> bool:
        """Tells whether these entries have been written since the index was read, as for jobs that have just begun."""
        begun = {entry.job_key for entry in self._store.index.of(user_key).loose}
        return all(entry.job_key in begun for entry in entries)

    def _doubt(self, job_key: str) -> None:
        """Gives up a job's footprint, and takes its entries from its tapes."""
        self.forget([job_key])
        self.was_faulty = True
        self._index_again(job_key)

    def _index_again(self, job_key: str) -> None:
        with contextlib.suppress(NotFound):
            if job := self._store.load_recorded(job_key):
                self._note_entries(job)

    def _note_entries(self, job: StoredJob) -> None:
        for user, entry in entries_of(job):
            if user:  # A damaged start record does not say whose it is.
                self._unindexed[user_key := keys.key_of(user)].add(entry)
                if user_key not in self._users:
                    self._users[user_key] = self._store.index.of(user_key)


def _pages_of(user: UserIndex) -> Iterator[_Part]:
    for page in user.pages:
        try:
            yield _Part(user, page.key, user.rows_in(page))
        except UnusablePage:
            yield _Part(user, page.key, {})


def entries_of(job: StoredJob) -> Iterator[tuple[str, RecentEntry]]:
    """Yields the entries that a job should have, each with its user."""
    if job.ledger and (batch := job.ledger.batch):
        schedule = job.ledger.schedule  # A `redo` makes its job the newest.
        redone_us = [one.time_us for one in schedule.submissions.values() if one.round == schedule.last_round > 1]
        yield batch.user, RecentEntry.of_job(job.key, "map", min(redone_us, default=time_of_id(batch.id)))
    for tape in job.all_tapes:
        if not tape.start.launch:
            yield tape.start.user, RecentEntry.of_tape(tape.prefix, tape.start.kind)


def footprint_of(job: StoredJob, is_confirmed: bool = False, is_tidy: bool = False) -> Footprint | None:
    """Returns a job's footprint, unless the job could change without a new entry, as when a lost tape is shipped late.

    `is_confirmed` says that the job has its scheduler's word, and `is_tidy` that gc has nothing to do in it.
    """
    tapes, ledger = job.all_tapes, job.ledger
    if not tapes or not job.is_settled or (ledger and not ledger.is_finished):
        return None
    if not all(tape.is_complete and tape.state != LOST for tape in tapes) or job.status.counts.get(LOST):
        return None
    ended_us = max(max(tape.status.time_us, tape.outcome.time_us) for tape in tapes if tape.outcome)
    is_final = not any(tape.start.placement or tape.start.doubt for tape in tapes if not tape.start.launch) or (
        is_confirmed and not job.doubt and now_us() > ended_us + _MAY_BE_REQUEUED_US
    )
    is_all_well = is_final and job.state == SUCCEEDED and all(tape.state == SUCCEEDED for tape in tapes)
    size = sum(tape.listing.stored_bytes for tape in tapes)
    places = checksum({tape.listing.pack.key if tape.listing.pack else tape.prefix for tape in tapes})
    return Footprint(job.state, ended_us, size, places, is_all_well, is_tidy, len(list(entries_of(job))))


def checksum(places: Iterable[str]) -> int:
    return zlib.crc32(" ".join(sorted(places)).encode())
