"""Measures what a store takes, by job and by age, and what `gc` would free."""

import collections
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.gc import Candidate, Collector, to_remove

AGES_IN_DAYS = (1, 7, 30, 90, 365)

_BLOCK_BYTES = 512


class Amount(NamedTuple):
    """In a folder these are the disk's blocks and inodes, which are what a quota counts. In a bucket, its objects."""

    bytes: int = 0
    files: int = 0

    @classmethod
    def total(cls, amounts: Iterable["Amount"]) -> "Amount":
        return cls(*map(sum, zip(*amounts, strict=True)))


class AgeBand(NamedTuple):
    """The jobs that ended at least `days` ago, and before any older band's. `freed` counts those bands too."""

    days: int
    jobs: int
    amount: Amount
    freed: Amount


class DiskUsage(NamedTuple):
    """`jobs` has the user's, largest first. `others` is other users' jobs, and `rest` is what belongs to no job."""

    total: Amount
    jobs: list[tuple[Candidate, Amount]]
    ages: list[AgeBand]
    others: Amount
    rest: Amount


def measure(catalog: Catalog, user: str | None) -> DiskUsage:
    """Measures a store, and changes nothing in it. Without a user, every job counts as one's own."""
    by_job: dict[str, list[int]] = collections.defaultdict(lambda: [0, 0])
    candidates = Collector(catalog, user, is_dry_run=True).candidates() if catalog.check() else None
    for key, size in () if candidates is None else _objects_in(catalog):
        counts = by_job[keys.job_key_in(key) if key.startswith(keys.JOBS) else ""]
        counts[0] += size
        counts[1] += 1
    amounts = {key: Amount(*counts) for key, counts in by_job.items()}
    total, rest = Amount.total(amounts.values()), amounts.pop("", Amount())
    own = {one: amounts.pop(one.job_key, Amount()) for one in candidates or ()}
    ages, older = [], set[Candidate]()
    for days in reversed((0, *AGES_IN_DAYS)):
        removed = to_remove(own, now_us() - days * 86400 * SECOND_US, None) if days else []
        if band := set(removed if days else own) - older:
            freed = Amount.total(map(own.__getitem__, removed))
            ages.append(AgeBand(days, len(band), Amount.total(map(own.__getitem__, band)), freed))
        older |= band
    jobs = sorted(own.items(), key=lambda job: job[1], reverse=True)
    return DiskUsage(total, jobs, ages[::-1], Amount.total(amounts.values()), rest)


def _objects_in(catalog: Catalog) -> Iterator[tuple[str, int]]:
    location = catalog.location
    if location.is_remote or location.is_export:
        yield from ((entry.key, entry.size) for entry in catalog.backend.walk(""))
        return
    folders = [""]
    while folders:
        prefix = folders.pop()
        # Anything may be packed or removed meanwhile, and another user's folder may be closed to us.
        with contextlib.suppress(OSError), os.scandir(os.path.join(location.url, prefix)) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    key = prefix + entry.name + "/" * (is_folder := entry.is_dir(follow_symlinks=False))
                    folders += [key] * is_folder
                    yield key, entry.stat(follow_symlinks=False).st_blocks * _BLOCK_BYTES
