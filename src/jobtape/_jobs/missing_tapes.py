"""Notices a tape that the index knows and the store has lost, so that its job cannot pass for a success."""

import itertools
import time

from jobtape._format import keys, records
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import LOST, TAPE_MISSING, Heartbeat, Outcome, Start, TapeEnd
from jobtape._store.backends.interface import Backend
from jobtape._store.recent import Index, RecentEntry, UserIndex
from jobtape._store.tape import StoredTape
from jobtape._store.tombstones import removed_among
from jobtape._system import host

_NEWEST_PAGES = 32
_LIST_AGAIN_S = 5.0
_NAMES_TRIED = 81


class MissingTapes:
    """Looks in each user's newest pages, in those from the time of a job's other tapes, and in any already read."""

    def __init__(self, backend: Backend, index: Index) -> None:
        self._backend, self._index = backend, index
        self._listed: dict[str, tuple[float, UserIndex]] = {}

    def among(self, job_key: str, task_key: str | None, tapes: list[StoredTape]) -> dict[str, tuple[str, RecentEntry]]:
        """Returns the user and the entry of each attempt that `tapes` lack, by its tape's prefix."""
        times_us, prefixes = [tape.start.time_us for tape in tapes], {tape.prefix for tape in tapes}
        span_us = (min(times_us), max(times_us)) if tapes else None
        missing = {}
        for user in {tape.start.user for tape in tapes} - {""} or {host.user_name()}:
            for entry in self._entries(user, job_key, task_key or "", span_us):
                prefix = f"{keys.task(job_key, entry.task_key)}{entry.attempt_id}/"
                if entry.task_key and prefix not in prefixes:
                    missing[prefix] = user, entry
        return missing

    def stand_ins(
        self, job_key: str, missing: dict[str, tuple[str, RecentEntry]], others: list[StoredTape]
    ) -> list[StoredTape]:
        """Returns a lost tape for each attempt that has not been removed."""
        removed = removed_among(self._backend, job_key, missing)
        names = {keys.task_key_in(tape.prefix): tape.start.task for tape in others}
        job = others[0].start.job if others else _name_of(job_key)
        return [_stand_in(prefix, *missing[prefix], job, names) for prefix in missing if prefix not in removed]

    def _entries(self, user: str, job_key: str, task_key: str, span_us: tuple[int, int] | None) -> set[RecentEntry]:
        found: set[RecentEntry] = set()
        for is_retry in (False, True):  # A page that cannot be used may just have been folded into another.
            if is_retry or user not in self._listed or time.monotonic() > self._listed[user][0] + _LIST_AGAIN_S:
                self._listed[user] = time.monotonic(), self._index.of(keys.key_of(user))
            own = self._listed[user][1]
            pages = (
                page
                for at, page in enumerate(own.pages)
                if at < _NEWEST_PAGES or page in own.jobs_by_page or (span_us and page.overlaps(*span_us))
            )
            entries, is_whole = own.entries_of(job_key, task_key, pages)
            found |= entries
            if is_whole:
                break
        return found


def _stand_in(prefix: str, user: str, entry: RecentEntry, job: str, task_names: dict[str, str]) -> StoredTape:
    """Makes a tape that says that it is lost."""
    task = task_names.get(entry.task_key) or _name_of(entry.task_key)
    start = Start(entry.attempt_id, job, task, entry.kind, user, "", entry.time_us, [], "", [STDOUT, STDERR])
    outcome = Outcome(LOST, entry.time_us, reason=TAPE_MISSING, message="its tape is missing from the store")
    objects = {keys.START: records.encode(start), keys.END: records.encode(TapeEnd(outcome, Heartbeat()))}
    return StoredTape.in_memory(prefix, objects, entry.time_us)


def _name_of(key: str) -> str:
    """Returns the name that has a key, if it is the key's slug with the usual punctuation. Else the key stands in."""
    first, *words = keys.slug_of(key).split("-")
    spellings = itertools.product(*([mark + word for mark in ".-_"] for word in words))
    names = (first + "".join(rest) for rest in itertools.islice(spellings, _NAMES_TRIED))
    return next((name for name in names if keys.key_of(name) == key), key)
