"""Notices a tape that the index knows and the store has lost, so that its job cannot pass for a success."""

import time
from collections.abc import Callable, Collection

from jobtape._format import keys, records
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import LOST, TAPE_MISSING, Heartbeat, Outcome, Start, TapeEnd
from jobtape._store.backends.interface import Backend
from jobtape._store.recent import Index, RecentEntry, UserIndex
from jobtape._store.tape import StoredTape
from jobtape._system import host

_NEWEST_PAGES = 4
_LIST_AGAIN_S = 5.0


class MissingTapes:
    """Looks among each user's newest entries, and among those from the time of a job's other tapes."""

    def __init__(self, backend: Backend, index: Index) -> None:
        self._backend, self._index = backend, index
        self._listed: dict[str, tuple[float, UserIndex]] = {}

    def find(
        self, job_key: str, task_key: str | None, tapes: list[StoredTape], list_again: Callable[[], Collection[str]]
    ) -> list[StoredTape]:
        """Returns a stand-in for each attempt that `tapes` lack. `list_again` gives the prefixes that there are now."""
        times_us, prefixes = [tape.start.time_us for tape in tapes], {tape.prefix for tape in tapes}
        missing: dict[str, tuple[str, RecentEntry]] = {}
        for user in {tape.start.user for tape in tapes} - {""} or {host.user_name()}:
            own = self._index_of(user)
            near = [page for page in own.pages[_NEWEST_PAGES:] if tapes and page.overlaps(min(times_us), max(times_us))]
            for entry in own.entries_of(job_key, [*own.pages[:_NEWEST_PAGES], *near]):
                prefix = f"{keys.task(job_key, entry.task_key)}{entry.attempt_id}/"
                if entry.task_key and task_key in (None, entry.task_key) and prefix not in prefixes:
                    missing[prefix] = user, entry
        if not missing:
            return []
        from jobtape._store.shipping import removed_us

        # An attempt may have begun since the tapes were listed. A tombstone is written before any is removed.
        gone = missing.keys() - set(list_again())
        job_removed_us = removed_us(self._backend, job_key) if gone else 0
        return [
            _stand_in(prefix, *missing[prefix], tapes)
            for prefix in gone
            if missing[prefix][1].time_us > job_removed_us and not removed_us(self._backend, keys.id_in(prefix))
        ]

    def _index_of(self, user: str) -> UserIndex:
        if user not in self._listed or time.monotonic() > self._listed[user][0] + _LIST_AGAIN_S:
            self._listed[user] = time.monotonic(), self._index.of(keys.key_of(user))
        return self._listed[user][1]


def _stand_in(prefix: str, user: str, entry: RecentEntry, others: list[StoredTape]) -> StoredTape:
    """Makes a tape that says that it is lost. Keys stand in for the names that no other tape has."""
    job = others[0].start.job if others else entry.job_key
    task = next((one.start.task for one in others if keys.task_key_in(one.prefix) == entry.task_key), entry.task_key)
    start = Start(entry.attempt_id, job, task, entry.kind, user, "", entry.time_us, [], "", [STDOUT, STDERR])
    outcome = Outcome(LOST, entry.time_us, reason=TAPE_MISSING, message="its tape is missing from the store")
    objects = {keys.START: records.encode(start), keys.END: records.encode(TapeEnd(outcome, Heartbeat()))}
    return StoredTape.in_memory(prefix, objects, entry.time_us)
