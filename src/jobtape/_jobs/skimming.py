"""Counting a batch's tasks from its packs' indexes, so that one large batch does not slow every list of jobs."""

import collections
from typing import TYPE_CHECKING

from jobtape._format import keys
from jobtape._format.names import time_of_id
from jobtape._format.records import SUCCEEDED
from jobtape._jobs.job import StoredJob, Unread, assemble

if TYPE_CHECKING:
    from jobtape._jobs.catalog import Catalog

_FEWEST_TASKS = 500


def skim(catalog: "Catalog", job_key: str) -> StoredJob | None:
    """A task goes unread if its only attempt succeeded, in the launch that it was last given to."""
    lister, ledger = catalog.lister, catalog.ledger(job_key)
    if ledger.batch is None or ledger.batch.size < _FEWEST_TASKS:
        return catalog.load(job_key)
    listings = lister.loose_tapes(job_key)
    indexes = {pack: lister.gists_in(pack) or [] for pack in lister.packs(job_key)}
    gists = [gist for index in indexes.values() for gist in index]
    attempts = collections.Counter([*map(keys.task_key_in, listings), *(gist.task_key for gist in gists)])
    done = {
        gist.task_key: (gist.launch.task, time_of_id(gist.id), gist.end_us)
        for gist in gists
        if gist.state == SUCCEEDED
        and attempts[gist.task_key] == 1
        and gist.launch
        and gist.launch.id == ledger.schedule.launch_of(gist.launch.task)
    }
    if not done or not all(indexes.values()):
        return catalog.load(job_key)
    for pack, index in indexes.items():
        if any(gist.task_key not in done for gist in index):
            if (packed := lister.in_pack(pack)) is None:  # It has been joined to another meanwhile.
                return catalog.load(job_key)
            listings |= {prefix: one for prefix, one in packed.items() if keys.task_key_in(prefix) not in done}
    places, starts_us, ends_us = zip(*done.values(), strict=True)
    unread = Unread(frozenset(places), min(starts_us), max(ends_us))
    job = assemble(job_key, catalog.tapes(listings), ledger, is_whole=True, unread=unread)
    return catalog.load(job_key) if any(task.has_vanished for task in job.tasks) else job
