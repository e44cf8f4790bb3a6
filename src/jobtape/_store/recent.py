"""The index of each user's recent jobs. Only this module reads or writes the keys under `recent/`.

An entry is an empty object whose key says it all. Its time counts backwards, so that a listing gives the newest
first, and is split over folders so that none grows large. An entry is written after its job, and deleted after it.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jobtape._format import keys
from jobtape._format.names import time_of_id
from jobtape._store.backends.interface import Backend

_PREFIX = "recent/"
_LATEST_US = 16**14 - 1


class RecentEntry(NamedTuple):
    """One attempt or driver of a job. These sort newest first."""

    age: str
    kind: str
    job_key: str

    @property
    def time_us(self) -> int:
        return _LATEST_US - int(self.age, 16)


class JobStart(NamedTuple):
    """What an entry is made from. `id` is that of the attempt or the driver."""

    user: str
    id: str
    kind: str
    job: str

    @property
    def key(self) -> str:
        age = f"{_LATEST_US - time_of_id(self.id):014x}"
        return f"{_folder_of(self.user)}{age[:4]}/{age[4:6]}/{age[6:8]}/{age[8:]}.{self.kind}.{keys.key_of(self.job)}"


def add(backend: Backend, start: JobStart) -> None:
    backend.put(start.key, [])


def remove(backend: Backend, starts: Iterable[JobStart]) -> None:
    backend.delete([start.key for start in starts])


def newest_first(backend: Backend, user: str | None) -> Iterator[RecentEntry]:
    """Yields one user's entries, or everybody's. The first few are cheap, however many there are."""
    folders = [_folder_of(user)] if user else [f"{_PREFIX}{user_key}/" for user_key in backend.folders(_PREFIX)]
    return heapq.merge(*(filter(None, (_parse(one.key) for one in backend.walk(folder))) for folder in folders))


def prune(backend: Backend, user: str | None, removed_us: Callable[[str], int], abandoned_before_us: int) -> None:
    """Deletes the entries that a killed `rm` left. `removed_us` gives the time at which a job was removed."""
    found = [one.key for one in backend.walk(_folder_of(user) if user else _PREFIX)]
    job_keys = set(backend.folders(keys.JOBS))  # They are listed second, since a job is written before its entry.
    for key in found:
        if (entry := _parse(key)) and entry.job_key not in job_keys and removed_us(entry.job_key) >= entry.time_us:
            backend.delete([key])
    backend.tidy(_PREFIX, abandoned_before_us)


def _folder_of(user: str) -> str:
    return f"{_PREFIX}{keys.key_of(user)}/"


def _parse(key: str) -> RecentEntry | None:
    parts = "".join(key.split("/")[2:]).split(".")
    if len(parts) == 3 and len(parts[0]) == 14 and not parts[0].strip("0123456789abcdef"):
        return RecentEntry(*parts)
    return None
