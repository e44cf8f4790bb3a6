"""Counts a batch's tasks from its packs' indexes, so that one large batch does not slow every list of jobs."""

import collections
from typing import TYPE_CHECKING, NamedTuple

from jobtape._format import keys
from jobtape._format.names import time_of_id
from jobtape._format.records import SUCCEEDED
from jobtape._format.states import AttemptFacts, TaskFacts, task_state
from jobtape._jobs.job import CountedTasks
from jobtape._store.listing import Listing, TapeLister

if TYPE_CHECKING:
    from jobtape._jobs.ledger import Ledger

_FEWEST_TASKS = 500


class Skimmed(NamedTuple):
    """The tapes that must still be read, and the tasks that need not be."""

    listings: dict[str, Listing]
    counted: CountedTasks


def skim(lister: TapeLister, ledger: "Ledger") -> Skimmed | None:
    """Counts the tasks that plainly succeeded, and reads only the others.

    A task is only counted if it succeeded at its first attempt. None means that the whole batch should be read.
    """
    if ledger.batch is None or ledger.batch.size < _FEWEST_TASKS:
        return None
    listings = lister.loose_tapes(ledger.job_key)
    indexes = {pack: lister.summaries_in(pack) or [] for pack in lister.packs(ledger.job_key)}
    summaries, batch = [summary for index in indexes.values() for summary in index], ledger.facts
    attempts = collections.Counter([*map(keys.task_key_in, listings), *(summary.task_key for summary in summaries)])
    done = {
        one.task_key: (one.launch.task, time_of_id(one.id), one.end_us)
        for one in summaries
        if one.launch
        and attempts[one.task_key] == 1
        and task_state(TaskFacts([AttemptFacts(one.launch, one.state)], batch, one.launch.task)) == SUCCEEDED
    }
    if not done or not all(indexes.values()):
        return None
    for pack, index in indexes.items():
        if any(summary.task_key not in done for summary in index):
            if (packed := lister.in_pack(pack)) is None:  # It has been joined to another meanwhile.
                return None
            listings |= {prefix: one for prefix, one in packed.items() if keys.task_key_in(prefix) not in done}
    places, starts_us, ends_us = zip(*done.values(), strict=True)
    return Skimmed(listings, CountedTasks(frozenset(places), min(starts_us), max(ends_us)))
