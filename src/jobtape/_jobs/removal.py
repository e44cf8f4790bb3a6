"""Removes tapes, in an order that is safe to interrupt."""

import contextlib

from jobtape._base.errors import Refused, StoreUnavailable
from jobtape._base.units import now_us
from jobtape._format import keys, ranges, records
from jobtape._format.batches import DriverRecord, Halt
from jobtape._format.records import Tombstone
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._store import packing, recent
from jobtape._store.backends.interface import Entry
from jobtape._store.recent import JobStart


def check_removable(job: StoredJob, user: str | None) -> None:
    """Refuses a live job. If it is given a user, it also refuses a job that is not wholly that user's."""
    if job.open_reason:
        raise Refused(f"{job.scheduler_note}; cancel it there first, or wait for it")
    if not job.is_settled or (job.ledger and job.ledger.claim.is_alive):
        raise Refused(f"{job.name} is still running; stop it first, with: jobtape stop {job.name}")
    if user and (others := owners(job) - {user}):
        raise Refused(f"{job.name} belongs to {', '.join(sorted(others))}; add --all-users to remove it")


def owners(job: StoredJob) -> set[str]:
    return {job.origin.user, *(tape.start.user for tape in job.tapes)} - {""}


def remove(catalog: Catalog, job: StoredJob, is_whole_job: bool = True) -> None:
    """Deletes the tapes in `job`. Any other, such as one that has begun since it was read, is left whole.

    Tombstones go first, so that a late `ship` brings nothing back, and so that `gc` can tell what a
    kill left behind from what must be kept.
    """
    backend, starts = catalog.backend, [tape.start for tape in job.tapes]
    to_delete = {tape.prefix for tape in job.tapes}
    removed_us = max([now_us(), *(start.time_us for start in starts)])
    loose = [
        entry for entry in backend.walk(keys.tasks(job.key)) if (keys.split_tape(entry.key) or "-")[0] in to_delete
    ]
    for name in [job.key] if is_whole_job else [start.id for start in starts]:
        tombstone = [records.encode(Tombstone(removed_us))]
        try:
            backend.put(keys.tombstone(name), tombstone)
        except StoreUnavailable:  # The store may be full, which is the very reason to remove something.
            packing.delete_loose(backend, loose)
            backend.delete(
                [pack.key for pack in catalog.lister.packs(job.key) if _holds_only(catalog, pack, to_delete)]
            )
            backend.put(keys.tombstone(name), tombstone)
    if is_whole_job:
        backend.delete([keys.batch(job.key)])
    elif job.ledger:
        places = ranges.gather(
            [*(task.place for task in job.tasks if task.ledger), *(one.launch.task for one in starts if one.launch)]
        )
        job.ledger.halt(Halt(job.ledger.schedule.last_round, "its tapes were removed", places, is_removal=True))
    packing.delete_loose(backend, loose)
    while not _rewrite_packs_without(catalog, job.key, to_delete):
        pass
    recent.remove(backend, (JobStart(one.user, one.id, one.kind, job.name) for one in starts if not one.launch))
    left = [entry.key for entry in backend.walk(keys.job(job.key))]
    if not catalog.lister.tapes(job.key):
        drivers = (
            records.decode(backend.get(key), DriverRecord) for key in left if key.startswith(keys.drivers(job.key))
        )
        recent.remove(backend, (JobStart(driver.user, driver.id, "map", job.name) for driver in drivers if driver))
        backend.delete([key for key in left if is_whole_job or not keys.parse_pack(key)])
        backend.tidy(keys.job(job.key), removed_us)


def _holds_only(catalog: Catalog, pack: Entry, to_delete: set[str]) -> bool:
    return bool(tapes := catalog.lister.in_pack(pack)) and to_delete.issuperset(tapes or ())


def _rewrite_packs_without(catalog: Catalog, job_key: str, to_delete: set[str]) -> bool:
    """Replaces each pack that holds one of these tapes. Returns False if the packs changed meanwhile."""
    for pack in catalog.lister.packs(job_key):
        if (tapes := catalog.lister.in_pack(pack)) is None:
            return False
        if to_delete & tapes.keys():
            with contextlib.suppress(packing.SourceGone):
                packing.write_packs(
                    catalog.backend, job_key, {key: one for key, one in tapes.items() if key not in to_delete}
                )
                catalog.backend.delete([pack.key])
                continue
            return False
    return True
