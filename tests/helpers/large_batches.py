"""Batches that never ran: their records are made up, and stored by the code that stores a real batch's."""

import os

from msgspec.structs import replace

from jobtape._base.settings import Settings
from jobtape._base.units import SECOND_US, now_us
from jobtape._batch.driver.open_batch import Lease
from jobtape._batch.private.folder import ROWS_PER_PART
from jobtape._format import keys, records
from jobtape._format.batches import Batch, DriverRecord, LaunchEnd, Submission, TaskTable
from jobtape._format.launches import COMPLETED, ENDED, Report, Resources
from jobtape._format.names import new_id
from jobtape._format.pieces import Frame
from jobtape._format.ranges import gather
from jobtape._format.records import Outcome, PlaceInBatch, Start
from jobtape._jobs.ledger import Ledger
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._store.packing import Packer, ZipAppender, make_short_tape
from jobtape._system import host


class MadeUpBatch:
    """This process is its driver, until `lease.leave`."""

    def __init__(self, job, size, store=None):
        location = Settings(store=store).location()
        self.job, self.key, self.backend = job, keys.key_of(job), backend_for_writing(location)
        create_if_absent(self.backend, location.url)
        self.lease = Lease(Ledger(self.backend, self.key), job)
        self.began_us = now_us() - 3600 * SECOND_US
        for first in range(0, size, ROWS_PER_PART):
            names = [str(place + 1) for place in range(first, min(size, first + ROWS_PER_PART))]
            roster = TaskTable(names, ["value"], [[f"data/{name}.fq"] for name in names])
            self.backend.put(keys.roster(self.key, first), [records.encode(roster)])
        batch = Batch(new_id(self.began_us), job, "map", host.user_name(), "login", self.began_us, ["echo", "{}"], size)
        self.backend.put(keys.batch(self.key), [records.encode(batch)])
        self.lease.announce()
        self._model = Start(batch.id, job, "", "map", batch.user, "", 0, ["echo"], "/", ["stdout", "stderr"])
        self._pages = ZipAppender(self.backend, lambda _items, _size: keys.ledger_page(self.key, os.urandom(6).hex()))

    def record(self, *entries):
        self._pages.push(entries)

    def submit(self, number, launches, round_number=1):
        self.record(Submission(number, round_number, "slurm", "", "", "/", 0, launches, 1, 1, Resources(), "7"))

    def end(self, *launches, verdict=COMPLETED):
        self.record(*(LaunchEnd(launch, self.began_us, Report(ENDED, verdict=verdict)) for launch in launches))

    def give_up(self, tasks):
        """A lease would hold this news back for a moment."""
        key = keys.driver(self.key, 1)
        driver = records.decode(self.backend.get(key), DriverRecord)
        self.backend.put(key, [records.encode(replace(driver, given_up=tasks))])

    def tape(self, place, launch, where, after_us, outcome):
        """`launch` is a submission, an index and a run, or None. The outcome's time counts from the attempt's start."""
        time_us, name = self.began_us + after_us, str(place + 1)
        start = replace(
            self._model,
            id=new_id(time_us),
            task=name,
            host=where,
            time_us=time_us,
            launch=launch and PlaceInBatch(place, *launch),
            values={"value": f"data/{name}.fq"},
        )
        output = {"stdout": Frame(0, f"{name}\n".encode(), [(0, time_us)])}
        return make_short_tape(start, replace(outcome, time_us=time_us + outcome.time_us), output, masker=None)

    def pack(self, tapes):
        Packer(self.backend, self.key).add(tapes, is_last=True)


def large_batch(job, size, ended=None, fails_every=None, is_retried=False, store=None):
    """A batch in 20 launches, each on its own host. If only the share `ended` of each has run, it is still running."""
    batch, chunk = MadeUpBatch(job, size, store), -(-size // 20)
    launches = [range(first, min(size, first + chunk)) for first in range(0, size, chunk)]
    batch.submit(1, [((tasks.start, tasks.stop),) for tasks in launches])
    passed, failed = Outcome("succeeded", 9000, 0), Outcome("failed", 9000, 1)
    for index, tasks in enumerate(launches):
        places = tasks[: ended and int(ended * chunk)]
        outcomes = (failed if fails_every and place % fails_every == 0 else passed for place in places)
        batch.pack(
            batch.tape(place, (1, index, 0), f"n{index}", (place - tasks.start) * 10_000, outcome)
            for place, outcome in zip(places, outcomes, strict=True)
        )
    if is_retried:
        again = range(0, size, fails_every)
        batch.submit(2, [gather(again)])
        batch.pack(batch.tape(place, (2, 0, 0), "n0", chunk * 10_000 + place, passed) for place in again)
        batch.end((2, 0))
    if ended is None:
        batch.end(*((1, index) for index in range(len(launches))))
        batch.lease.leave(is_finished=True)
    return batch
