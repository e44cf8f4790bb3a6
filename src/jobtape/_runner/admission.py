"""Settles an attempt's names with the store, before anything of it is recorded."""

import contextlib
import itertools
import os

from msgspec.structs import replace

from jobtape._base.errors import Error, StoreUnavailable
from jobtape._base.text import storable
from jobtape._format import keys, names, records
from jobtape._format.records import Placement, Start
from jobtape._runner.plan import Plan
from jobtape._schedulers import scheduler_named
from jobtape._spool.folder import RecordingConfig
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._store.backends.interface import Backend
from jobtape._system.host import read_text
from jobtape._system.loop import call_within

WAIT_FOR_STORE_S = 2.0


class _Owner(records.Record, frozen=True):
    """Tells a scheduler's job from another of the same id. None means unknown.

    It stands for `first_claim` too, so that a job of one task needs no file for that.
    """

    cluster: str | None = None
    began: str | None = None
    first_claim: str | None = None


def admit(plan: Plan) -> tuple[RecordingConfig, str | None]:
    """Creates the store if need be, and settles the attempt's names with it. Raises if it must not be written.

    Returns the config with those names, and anything that the user should be told. A silent store is no error.
    """
    config, start, url = plan.config, plan.config.start, plan.config.location.url
    backend = backend_for_writing(config.location)

    def ask() -> tuple[RecordingConfig, str | None] | Error:
        try:
            notice = f"created a store at {url}" if create_if_absent(backend, url) else None
            claim = keys.key_of(f"{start.task} {plan.allocation}") if plan.allocation else None
            job, owner = _claim_job(backend, start, claim)
            task = _claim_task(backend, start, job, claim, owner) if claim and owner else start.task
            named = replace(start, job=job, task=task, order_us=_order_us(backend, plan, job, task))
            return replace(config, start=named, store_was_seen=True), notice
        except Error as error:
            return error

    answer = call_within(WAIT_FOR_STORE_S, ask) or StoreUnavailable(f"the store {url} is slow to answer")
    if not isinstance(answer, Error):
        return answer
    if not isinstance(answer, StoreUnavailable):
        raise answer
    # We cannot learn which names are taken, so we choose one that cannot be.
    task = f"{start.task}.{start.id[-8:]}" if plan.allocation else start.task
    return replace(config, start=replace(start, task=task)), f"{answer}; output will wait in the spool"


def _claim_job(backend: Backend, start: Start, claim: str | None) -> tuple[str, _Owner | None]:
    """Returns the default name, or NAME.2, NAME.3, … if another job has had the same id, on any cluster.

    It also returns the record of the name's owner, or None if that is the one that it has just written.
    """
    if not start.placement or start.job != names.default_job("", start.placement):
        return start.job, _Owner()
    if first := _job_of_rerun(backend, start.placement):
        return first, _Owner()
    ours, newest = _owner_for(start.placement, claim), None
    for name in names.names_in_turn(start.job):
        if (data := _first_found(backend, keys.owner(name), keys.format_1_owner(name))) is None:
            if newest and _claim_element(backend, newest[0], start.placement):
                return newest
            newest = None
            if backend.create(keys.owner(name), records.encode(ours)):
                _claim_element(backend, name, start.placement)
                break
            data = backend.get(keys.owner(name))
        theirs = records.decode(data, _Owner) or _Owner()
        if _may_be_equal(ours.cluster, theirs.cluster) and _may_be_equal(ours.began, theirs.began):
            newest = name, theirs
    return name, None


def _job_of_rerun(backend: Backend, placement: Placement) -> str | None:
    """Returns the job that `redo` submitted this one for. Its record decides, since a rerun may submit jobs too."""
    if not (job := os.environ.get(scheduler_named(placement.scheduler).rerun_variable)):
        return None
    from jobtape._format.reruns import Rerun

    for number in itertools.count(1):
        if (data := backend.get(keys.rerun(keys.key_of(job), number))) is None:
            break
        if (rerun := records.decode(data, Rerun)) and placement.job_id in rerun.jobs:
            return job
    return None


def _first_found(backend: Backend, *places: str) -> bytes | None:
    return next((data for data in map(backend.get, places) if data is not None), None)


def _claim_element(backend: Backend, job: str, placement: Placement) -> bool:
    """Returns False if the job has had this run of this element at another time, which proves it an older array."""
    scheduler = scheduler_named(placement.scheduler)
    _, began = scheduler.run_stamp(placement, os.environ)
    if placement.array_index is None or not scheduler.counts_restarts or not began:
        return True
    key, ours = keys.element_claim(job, placement.array_index, placement.restarts), os.fsencode(began)
    if (theirs := backend.get(key)) is None and not backend.create(key, ours):
        theirs = backend.get(key)
    return not theirs or theirs == ours


def _owner_for(placement: Placement, claim: str | None) -> _Owner:
    began = scheduler_named(placement.scheduler).job_stamp(placement, os.environ)
    return _Owner(placement.cluster and storable(placement.cluster), storable(began) if began else None, claim)


def _may_be_equal(ours: str | None, theirs: str | None) -> bool:
    return ours is None or theirs is None or ours == theirs


def _claim_task(backend: Backend, start: Start, job: str, claim: str, owner: _Owner) -> str:
    """Returns the default name, or the first of NAME.2, NAME.3, … that this allocation has not used.

    The store decides. A note in the spool has the last number that was taken here, which spares us trying them all.
    """
    number = 1
    if owner.first_claim != claim and backend.create(keys.claim(job, claim, number), b""):
        return start.task
    note = os.path.join(os.path.dirname(start.spool or ""), f".last-claim-{claim[-1]}")
    noted, _, last = read_text(note).partition(" ")
    if noted == keys.claim(job, claim, 0) and last.isdecimal():
        number = int(last)
    while not backend.create(keys.claim(job, claim, number := number + 1), b""):
        pass
    with contextlib.suppress(OSError), open(note, "w") as file:
        file.write(f"{keys.claim(job, claim, 0)} {number}")
    return f"{start.task}.{number}"


def _order_us(backend: Backend, plan: Plan, job: str, task: str) -> int | None:
    """Returns a time that sorts after all of a task's attempts, if this host's clock would not give one."""
    start = plan.config.start
    is_counted = plan.allocation and start.placement and scheduler_named(start.placement.scheduler).counts_restarts
    if plan.is_new_job or (is_counted and job.partition(".")[0] == names.default_job("", start.placement)):
        return None
    from jobtape._store.listing import TapeLister

    ids = TapeLister(backend, False, lambda _: None).attempt_ids(keys.key_of(job), keys.key_of(task))
    after_us = names.time_of_id(max(ids)) + len(ids) if ids else 0  # The count orders attempts from slow hosts.
    return after_us if after_us > start.time_us else None
