"""Removes tapes. One write takes them all out of sight, so a kill leaves the job as it was or as it is to be.

That write is a record of the removal. It is deleted last, and until then anyone may finish the work from it.
"""

import contextlib
import os
from collections.abc import Callable

from msgspec.structs import replace

from jobtape._base.errors import Refused, StoreUnavailable
from jobtape._base.units import now_us
from jobtape._format import keys, ranges, records
from jobtape._format.batches import Halt, Removal
from jobtape._format.records import SUCCEEDED, Tombstone
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._store import packing
from jobtape._store.backends.interface import Entry
from jobtape._store.recent import RecentEntry
from jobtape._store.tombstones import removed_among, removed_us


def check_removable(job: StoredJob, user: str | None) -> None:
    """Refuses a live job. If it is given a user, it also refuses a job that is not wholly that user's."""
    if job.open_reason:
        raise Refused(f"{job.scheduler_note}; cancel it there first, or wait for it")
    if not job.is_settled or (job.ledger and job.ledger.claim.is_alive):
        raise Refused(f"{job.name} is still running; stop it first, with: jobtape stop {job.name}")
    if user and (others := owners(job) - {user}):
        raise Refused(f"{job.name} belongs to {', '.join(sorted(others))}; add --all-users to remove it")


def owners(job: StoredJob) -> set[str]:
    return {job.origin.user, *(tape.start.user for tape in job.all_tapes)} - {""}


def remove(catalog: Catalog, job: StoredJob, is_whole_job: bool = True, edits_index: bool = True) -> None:
    """Deletes the tapes in `job`. Any other, such as one that has begun since it was read, is left whole.

    gc does not have it edit the index, but does that once for all that it removes.
    """
    backend = catalog.backend
    catalog.upgrade()
    if edits_index:  # Without its footprint, gc looks into the job if we are killed.
        _edit_index(catalog, job, lambda _: False)
    key, removal = keys.removal(job.key, os.urandom(8).hex()), _plan(catalog, job, is_whole_job)
    try:
        backend.put(key, [records.encode(removal)])
    except StoreUnavailable:  # The store may be full, which is the very reason to remove something.
        _write_to_full_store(catalog, job.key, key, removal)
    _finish(catalog, job.key, key, removal)
    takes_drivers = removal.is_whole_job or removal.batch is not None
    if edits_index:
        _edit_index(catalog, job, lambda one: one.attempt_id in removal.attempts if one.task_key else takes_drivers)
    backend.delete([key])
    finish_interrupted(catalog, job.key)
    backend.tidy(keys.job(job.key), removal.time_us)


def finish_interrupted(catalog: Catalog, job_key: str) -> bool:
    """Finishes the removals from a job that were killed, and says if there were any. It is safe beside a live one."""
    removals = catalog.lister.removals(job_key)
    for key, removal in removals.items():
        _finish(catalog, job_key, key, removal)
        catalog.backend.delete([key])
    return bool(removals)


def _edit_index(catalog: Catalog, job: StoredJob, drops: Callable[[RecentEntry], bool]) -> None:
    """Takes the job's footprint out of the index, and the entries that `drops` picks. gc mends what this misses."""
    times_us = [job.origin.time_us, *(tape.start.time_us for tape in job.all_tapes)]
    for user in owners(job):
        with contextlib.suppress(StoreUnavailable):  # The store may be full.
            catalog.index.of(keys.key_of(user)).edit_job(job.key, min(times_us), max(times_us), drops)


def _plan(catalog: Catalog, job: StoredJob, is_whole_job: bool) -> Removal:
    prefixes, starts = {tape.prefix for tape in job.all_tapes}, [tape.start for tape in job.all_tapes]
    time_us = max([now_us(), *(start.time_us for start in starts)])
    removal = Removal(time_us, frozenset(map(keys.id_in, prefixes)), is_whole_job)
    if is_whole_job or (job.ledger and catalog.lister.tapes(job.key).keys() <= prefixes):
        batch = catalog.ledger(job.key).batch
        return replace(removal, batch=batch and batch.id)
    if not job.ledger:
        return removal
    places = [*(task.place for task in job.tasks if task.ledger), *(one.launch.task for one in starts if one.launch)]
    halt = Halt(job.ledger.schedule.last_round, "its tapes were removed", ranges.gather(places), is_removal=True)
    return replace(removal, halt=halt)


def _write_to_full_store(catalog: Catalog, job_key: str, key: str, removal: Removal) -> None:
    """Makes room for the record. Output goes first, since no state depends on it, and failures go last."""
    backend, lister = catalog.backend, catalog.lister
    loose = _loose_objects(catalog, job_key, removal)
    backend.delete([entry.key for entry in loose if entry.key.endswith(".zst")])
    with contextlib.suppress(StoreUnavailable):
        backend.put(key, [records.encode(removal)])
        return
    listings = {one: found for one, found in lister.tapes(job_key).items() if keys.id_in(one) in removal.attempts}
    for tape in sorted(catalog.tapes(listings), key=lambda tape: tape.state != SUCCEEDED):
        if (pack := tape.listing.pack) is None:
            packing.delete_loose(backend, list(tape.listing.objects.values()))
        elif (lister.in_pack(pack) or {}).keys() <= listings.keys():
            backend.delete([pack.key])
        with contextlib.suppress(StoreUnavailable):
            backend.put(key, [records.encode(removal)])
            return
    backend.put(key, [records.encode(removal)])


def _finish(catalog: Catalog, job_key: str, key: str, removal: Removal) -> None:
    """Writes a removal's tombstones and deletes what it names. It is safe to repeat."""
    try:
        _write_tombstones(catalog, job_key, removal)
    except StoreUnavailable:  # A full store has room for them only afterwards, and perhaps only in the record's place.
        _delete(catalog, job_key, removal)
        with contextlib.suppress(StoreUnavailable):
            return _write_tombstones(catalog, job_key, removal)
        catalog.backend.delete([key])
        _write_tombstones(catalog, job_key, removal)
    else:
        _delete(catalog, job_key, removal)


def _write_tombstones(catalog: Catalog, job_key: str, removal: Removal) -> None:
    """Tombstones keep a late `ship` from bringing anything back, and tell a `gc` that is packing to give up."""
    for name in [job_key] if removal.is_whole_job else sorted(removal.attempts):
        if not removal.is_whole_job or removed_us(catalog.backend, name) < removal.time_us:
            catalog.backend.put(keys.tombstone(name), [records.encode(Tombstone(removal.time_us))])


def _delete(catalog: Catalog, job_key: str, removal: Removal) -> None:
    """Deletes a removal's tapes, and the job's other records too if no tape is left."""
    backend, ledger = catalog.backend, catalog.ledger(job_key)
    packing.delete_loose(backend, _loose_objects(catalog, job_key, removal))
    attempts = set(removal.attempts)
    while not _rewrite_packs_without(catalog, job_key, attempts):
        pass
    if removal.halt:
        ledger.halt(removal.halt)
    if (batch := ledger.batch) and batch.id != removal.batch:
        return
    if batch:
        backend.delete([keys.batch(job_key)])
    left = [entry.key for entry in backend.walk(keys.job(job_key)) if not keys.is_removal(entry.key)]
    if not catalog.lister.tapes(job_key):
        backend.delete([key for key in left if removal.is_whole_job or not keys.parse_pack(key)])


def _loose_objects(catalog: Catalog, job_key: str, removal: Removal) -> list[Entry]:
    entries = catalog.backend.walk(keys.tasks(job_key))
    return [one for one in entries if keys.split_tape(one.key) and keys.id_in(one.key) in removal.attempts]


def _rewrite_packs_without(catalog: Catalog, job_key: str, attempts: set[str]) -> bool:
    """Replaces each pack that holds one of `attempts`, which it may add to. Returns False if it must be repeated."""
    for pack in catalog.lister.packs(job_key):
        if (tapes := catalog.lister.in_pack(pack)) is None:
            return False
        kept = {prefix: one for prefix, one in tapes.items() if keys.id_in(prefix) not in attempts}
        if len(kept) < len(tapes):
            with contextlib.suppress(packing.SourceGone):
                packing.write_packs(catalog.backend, job_key, kept)
                catalog.backend.delete([pack.key])
                # Another `rm` may have taken one of them out of the old pack meanwhile.
                ids = map(keys.id_in, removed_among(catalog.backend, job_key, kept))
                if not (revived := {one for one in ids if removed_us(catalog.backend, one)}):
                    continue
                attempts |= revived
            return False
    return True
