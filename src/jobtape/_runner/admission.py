"""Settling an attempt's names with the store before its job starts. The job starts even if the store is silent."""

import itertools
import os

import msgspec

from jobtape._base.errors import Error, StoreUnavailable
from jobtape._base.text import storable
from jobtape._format import keys, names, records
from jobtape._format.records import Placement, Start
from jobtape._runner.plan import Plan
from jobtape._schedulers import scheduler_named
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._store.backends.interface import Backend
from jobtape._system.loop import call_within

WAIT_FOR_STORE_S = 2.0


class Admission(msgspec.Struct, frozen=True):
    """The names that an attempt is to use, and anything that its user should be told."""

    job: str
    task: str
    store_was_seen: bool
    notice: str | None


class _JobIdentity(records.Record, frozen=True):
    """These fields tell a scheduler's job from another of the same id. None means unknown."""

    cluster: str | None = None
    began: str | None = None


def admit(plan: Plan) -> Admission:
    """Creates the store if need be, and settles the names. Raises if the store must not be written."""
    start, url = plan.config.start, plan.config.location.url
    backend = backend_for_writing(plan.config.location)

    def ask() -> Admission | Error:
        try:
            notice = f"created a store at {url}" if create_if_absent(backend, url) else None
            job = _claim_job(backend, start)
            return Admission(job, _claim_task(backend, plan, job), True, notice)
        except Error as error:
            return error

    answer = call_within(WAIT_FOR_STORE_S, ask) or StoreUnavailable(f"the store {url} is slow to answer")
    if isinstance(answer, Admission):
        return answer
    if not isinstance(answer, StoreUnavailable):
        raise answer
    # We cannot learn which names are taken, so we choose one that cannot be.
    task = f"{start.task}.{start.id[-8:]}" if plan.allocation else start.task
    return Admission(start.job, task, False, f"{answer}; output will wait in the spool")


def _claim_job(backend: Backend, start: Start) -> str:
    """Returns the default name, or NAME.2, NAME.3, … if another job has had the same id, on any cluster."""
    if not start.placement or start.job != names.default_job("", start.placement):
        return start.job
    ours, newest = _identity_of(start.placement), None
    for number in itertools.count(1):
        name = start.job + f".{number}" * (number > 1)
        if (data := backend.get(keys.owner(name))) is None:
            if newest or backend.create(keys.owner(name), records.encode(ours)):
                break
            data = backend.get(keys.owner(name))
        theirs = records.decode(data, _JobIdentity) or _JobIdentity()
        if _may_be_equal(ours.cluster, theirs.cluster):
            if ours.began is None:
                newest = name
            elif _may_be_equal(ours.began, theirs.began):
                break
    return newest or name


def _identity_of(placement: Placement) -> _JobIdentity:
    began = scheduler_named(placement.scheduler).job_stamp(placement, os.environ)
    return _JobIdentity(placement.cluster and storable(placement.cluster), storable(began) if began else None)


def _may_be_equal(ours: str | None, theirs: str | None) -> bool:
    return ours is None or theirs is None or ours == theirs


def _claim_task(backend: Backend, plan: Plan, job: str) -> str:
    """Returns the default name, or the first of NAME.2, NAME.3, … that this allocation has not used."""
    start = plan.config.start
    if plan.allocation is None:
        return start.task
    claims = keys.claims(job, plan.allocation, start.task)
    number = sum(1 for _ in backend.walk(claims)) + 1
    while not backend.create(f"{claims}{number}", b""):
        number += 1
    return start.task if number == 1 else f"{start.task}.{number}"
