"""The index of each user's attempts, newest first. Only this module reads or writes the keys under `recent/`.

An entry begins as an empty object whose name says it all. It is written after its tape's start record. Later, entries
are folded into pages, where each may carry the footprint of its job. A page never changes, and is durable before what
it replaces is deleted. So anyone may fold at any time, and the worst that a race or a kill leaves is a second copy.
"""

import contextlib
import functools
import heapq
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from jobtape._format import keys, records
from jobtape._format.names import time_of_id
from jobtape._store.backends.interface import Backend

ENTRIES_IN_A_PAGE = 2048

_PREFIX = "recent/"
_LATEST_US = 16**14 - 1
_PAGES_KEPT = 8
# These are compiled when first used, since a recorder only adds an entry.
_ENTRY = r"([0-9a-f]{14})\.(\w+)\.([a-z0-9-]+)(?:\.([a-z0-9-]+)\.([0-9a-f]{8}))?"
_JOB_IN_A_LINE = r"(?a)\n.{15}\w++\.([a-z0-9-]++)"
_PAGE = r"([0-9a-f]{14})-([0-9a-f]{14})-([0-9]{1,9})-([0-9a-f]{8})-[0-9a-f]+\.page"


class RecentEntry(NamedTuple):
    """One attempt of a job, or one driver of it, which has no task. These sort newest first."""

    age: str
    kind: str
    job_key: str
    task_key: str = ""
    id_suffix: str = ""

    @classmethod
    def of_job(cls, job_key: str, kind: str, time_us: int) -> "RecentEntry":
        return cls(_age_of(time_us), kind, job_key)

    @classmethod
    def of_tape(cls, prefix: str, kind: str) -> "RecentEntry":
        job = cls.of_job(keys.job_key_in(prefix), kind, time_of_id(keys.id_in(prefix)))
        return job._replace(task_key=keys.task_key_in(prefix), id_suffix=keys.id_in(prefix)[-8:])

    @property
    def time_us(self) -> int:
        return _LATEST_US - int(self.age, 16)

    @property
    def attempt_id(self) -> str:
        return f"{self.time_us:014x}-{self.id_suffix}"

    @property
    def name(self) -> str:
        return ".".join(filter(None, self))

    def is_of(self, job_key: str, task_key: str) -> bool:
        """An empty key stands for any."""
        return job_key in ("", self.job_key) and task_key in ("", self.task_key)


class Footprint(records.Record, frozen=True, array_like=True):
    """What a finished job was like, when the entries that carry this were all that it had.

    `places` is a checksum of the keys of its packs and loose tapes, so one listing shows whether they have changed.
    `is_all_well` if every attempt succeeded, and no scheduler can say otherwise. `is_tidy` if gc has nothing to do.
    `entries` is how many the job must have, so that those that are left show the loss of any other.
    """

    state: str
    ended_us: int
    stored_bytes: int
    places: int
    is_all_well: bool
    is_tidy: bool
    entries: int


Rows = dict[RecentEntry, Footprint | None]


class Page(NamedTuple):
    """A page as its name describes it. `age` is that of its newest entry."""

    age: str
    oldest_age: str
    size: int
    checksum: int
    key: str

    def overlaps(self, first_us: int, last_us: int) -> bool:
        return self.age <= _age_of(first_us) and self.oldest_age >= _age_of(last_us)


class UnusablePage(Exception):
    """A page is damaged, or has been replaced since it was listed."""


class UserIndex:
    """One listing of one user's index. `loose` maps the entries that are in no page to their keys.

    `jobs_by_page` has the jobs in the pages that have been read, through this listing or an earlier one.
    """

    def __init__(
        self, backend: Backend, user_key: str, fetch: Callable[[Page], bytes | None], jobs_by_page: dict[Page, set[str]]
    ) -> None:
        self.user_key = user_key
        self._backend, self._fetch, self._folder = backend, fetch, f"{_PREFIX}{user_key}/"
        names = backend.names(self._folder)
        self.loose = {entry: self._folder + name for name in names if (entry := _parse_entry(name))}
        self.pages = [
            Page(found[1], found[2], int(found[3]), int(found[4], 16), self._folder + name)
            for name in names
            if (found := re.fullmatch(_PAGE, name))
        ]
        self._subfolders = [name for name in names if name.endswith("/")]
        self.jobs_by_page = jobs_by_page

    @property
    def size(self) -> int:
        return len(self.loose) + sum(page.size for page in self.pages) + ENTRIES_IN_A_PAGE * len(self._subfolders)

    def newest_first(self) -> Iterator[RecentEntry]:
        """Yields every entry, and reads a page only when it is reached. Raises UnusablePage."""

        def entries_in(page: Page) -> Iterator[RecentEntry]:
            yield RecentEntry(page.age, "", "")  # This holds the page's place in the order.
            yield from (entry for line in self._lines_in(page) if (entry := _parse_line(line)))

        nested = (entry for entry, _ in self.nested())
        return (one for one in heapq.merge(*map(entries_in, self.pages), sorted(self.loose), nested) if one.kind)

    def nested(self) -> Iterator[tuple[RecentEntry, str]]:
        """Yields the entries that format 1 spread over folders, each with its key."""
        for found in (one for name in self._subfolders for one in self._backend.walk(self._folder + name)):
            if entry := _parse_entry(found.key.removeprefix(self._folder).replace("/", "")):
                yield entry, found.key

    def job_keys(self) -> list[set[str]]:
        """Returns sets of the jobs that have an entry, without the cost of parsing each. Raises UnusablePage."""
        others = (*self.loose, *(entry for entry, _ in self.nested()))
        return [{entry.job_key for entry in others}, *map(self._jobs_in, self.pages)]

    def rows_in(self, page: Page, job_key: str = "") -> Rows:
        """Returns a page's rows, or only those of one job. Raises UnusablePage."""
        rows = ((_parse_line(line), line.partition(b" ")[2]) for line in self._lines_in(page, job_key))
        self._jobs_in(page)  # So a later look for a job's lost tapes covers this page too.
        return {entry: _parse_footprint(rest) for entry, rest in rows if entry and entry.is_of(job_key, "")}

    def entries_of(self, job_key: str, task_key: str, pages: Iterable[Page]) -> tuple[set[RecentEntry], bool]:
        """Returns a job's or a task's entries that are loose or in these pages, and whether each page could be used."""
        found, is_whole = list(self._loose_by_job.get(job_key, ())), True
        for page in pages:
            try:
                if job_key in self._jobs_in(page):
                    found += filter(None, map(_parse_line, self._lines_in(page, f"{job_key}.{task_key}")))
            except UnusablePage:
                is_whole = False
        return {entry for entry in found if entry.is_of(job_key, task_key)}, is_whole

    @functools.cached_property
    def _loose_by_job(self) -> dict[str, list[RecentEntry]]:
        by_job: dict[str, list[RecentEntry]] = {}
        for entry in self.loose:
            by_job.setdefault(entry.job_key, []).append(entry)
        return by_job

    def _jobs_in(self, page: Page) -> set[str]:
        if (jobs := self.jobs_by_page.get(page)) is None:
            text = "\n" + self._read(page).decode(errors="replace")
            jobs = self.jobs_by_page[page] = set(re.findall(_JOB_IN_A_LINE, text))
        return jobs

    def _lines_in(self, page: Page, text: str = "") -> Iterator[bytes]:
        """Yields a page's lines that have some text in them."""
        data, needle, end = self._read(page), text.encode(), 0
        while (found := data.find(needle, end)) >= 0 and (end := data.find(b"\n", found) + 1):
            yield data[data.rfind(b"\n", 0, found) + 1 : end - 1]

    def _read(self, page: Page) -> bytes:
        if (data := self._fetch(page)) is None:
            raise UnusablePage
        return data

    def replace(self, old_keys: Collection[str], rows: Rows) -> None:
        """Writes `rows` as new pages, and then deletes the pages and loose entries that they came from."""
        entries = sorted(rows, reverse=True)  # The oldest fill their pages, since new entries join the newest.
        for first in range(0, len(entries), ENTRIES_IN_A_PAGE):
            some = entries[first : first + ENTRIES_IN_A_PAGE][::-1]
            data = b"".join(b"%s %s\n" % (one.name.encode(), _spell_footprint(rows[one])) for one in some)
            name = f"{some[0].age}-{some[-1].age}-{len(some)}-{zlib.crc32(data):08x}-{os.urandom(4).hex()}.page"
            self._backend.put(self._folder + name, [data])
        self._backend.delete(list(old_keys))

    def edit_job(self, job_key: str, first_us: int, last_us: int, drops: Callable[[RecentEntry], bool]) -> None:
        """Clears the footprint from a job's entries of that time, and deletes those that `drops` picks."""
        self._backend.delete([key for entry, key in self.loose.items() if entry.job_key == job_key and drops(entry)])
        for page in (page for page in self.pages if page.overlaps(first_us, last_us)):
            with contextlib.suppress(UnusablePage):
                own = self.rows_in(page, job_key)
                if (kept := {entry: None for entry in own if not drops(entry)}) != own:
                    others = {entry: found for entry, found in self.rows_in(page).items() if entry not in own}
                    self.replace([page.key], others | kept)


class Index:
    """Every user's index. It keeps the last few pages that it has read, and remembers the jobs in them all."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._fetch = functools.lru_cache(_PAGES_KEPT)(functools.partial(_fetch_page, backend))
        self._jobs_by_page: dict[str, dict[Page, set[str]]] = {}

    def user_keys(self) -> list[str]:
        return [name[:-1] for name in self._backend.names(_PREFIX) if name.endswith("/")]

    def of(self, user_key: str) -> UserIndex:
        known = self._jobs_by_page.setdefault(user_key, {})
        user = UserIndex(self._backend, user_key, self._fetch, known)
        for folded in known.copy().keys() - user.pages:
            known.pop(folded, None)
        return user

    def tidy(self, before_us: int) -> None:
        self._backend.tidy(_PREFIX, before_us)


def key_of_entry(user: str, entry: RecentEntry) -> str:
    return f"{_PREFIX}{keys.key_of(user)}/{entry.name}"


def add(backend: Backend, user: str, entry: RecentEntry) -> None:
    backend.put(key_of_entry(user, entry), [])


def _age_of(time_us: int) -> str:
    return f"{_LATEST_US - time_us:014x}"


def _parse_entry(name: str) -> RecentEntry | None:
    return RecentEntry(*found.groups("")) if (found := re.fullmatch(_ENTRY, name)) else None


def _parse_line(line: bytes) -> RecentEntry | None:
    return _parse_entry(line.partition(b" ")[0].decode(errors="replace"))


def _parse_footprint(data: bytes) -> Footprint | None:
    return records.decode(data, Footprint) if data else None


def _spell_footprint(footprint: Footprint | None) -> bytes:
    return records.encode(footprint).strip() if footprint else b""


def _fetch_page(backend: Backend, page: Page) -> bytes | None:
    data = backend.get(page.key)
    return data if data is not None and zlib.crc32(data) == page.checksum else None
