"""Finds the job behind an id that a scheduler gave: `4711`, `4711_13`, or one whose tapes are under another name."""

import contextlib
import itertools
import re

from jobtape._base.errors import InvalidArgument
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys
from jobtape._format.launches import Element
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.placeholder_tapes import jobs_in
from jobtape._jobs.verdict_pages import default_name_of, element_named
from jobtape._schedulers import scheduler_named, schedulers_with_history
from jobtape._system import host

_BATCHES_SEARCHED = 20


def with_scheduler(catalog: Catalog, name: str) -> str:
    """Turns a bare id into `slurm:4711` or the like, unless a job has that very name. Any other name stays.

    The store is asked first, and then each scheduler that this host can ask.
    """
    if not re.fullmatch(r"[0-9][0-9_.\[\]]*", name) or catalog.load_recorded(keys.key_of(name)):
        return name
    labels = (f"{scheduler.name}:{name}" for scheduler in schedulers_with_history())
    elements = {label: element for label in labels if (element := element_named(label))}
    for is_its_id in (_is_recorded, _is_known, jobs_holding):
        if len(found := [label for label, element in elements.items() if is_its_id(catalog, element)]) > 1:
            raise InvalidArgument(f"{name} may be {' or '.join(found)}; write one of those")
        if found:
            return found[0]
    return name


def jobs_holding(catalog: Catalog, element: Element) -> list[StoredJob]:
    """Returns the user's recent jobs that have tapes from a scheduler's job, or that ran again as that job."""
    (scheduler, job_id, _), since_us = element, _not_before_us(catalog, element)
    return list(jobs_in(catalog, host.user_name(), scheduler, {job_id}, since_us, now_us(), with_reruns=True))


def holder_of(catalog: Catalog, element: Element) -> str | None:
    """Returns the name of the job that holds an element's tapes, if it has no job of the default name."""
    if _is_recorded(catalog, element):
        return None
    _is_known(catalog, element)  # Its time of submission bounds the search.
    jobs = jobs_holding(catalog, element)
    jobs = [job for job in jobs if any(task.is_of(element) for task in job.tasks)] or jobs
    if len(jobs) > 1:
        names = ", ".join(job.name for job in jobs[:5]) + ", …" * (len(jobs) > 5)
        raise InvalidArgument(f"the tapes of job {element[1]} are in several jobs; name one of {names}")
    if not jobs and (batch := _batch_that_submitted(catalog, element)):
        raise InvalidArgument(f"job {element[1]} ran tasks of the batch {batch}; give that name")
    return jobs[0].name if jobs else None


def _batch_that_submitted(catalog: Catalog, element: Element) -> str | None:
    since_us = _not_before_us(catalog, element)
    entries = (entry for entry in catalog.recent(host.user_name()) if entry.kind == "map")
    for ledger in (catalog.ledger(entry.job_key) for entry in itertools.islice(entries, _BATCHES_SEARCHED)):
        own = (one for one in ledger.schedule.submissions.values() if (one.engine, one.id) == element[:2])
        if ledger.batch and any(one.time_us >= since_us for one in own):
            return ledger.batch.job
    return None


def _not_before_us(catalog: Catalog, element: Element) -> int:
    """Returns a time before the job's submission, if its scheduler has told that. An older job may have had its id."""
    answer = catalog.answers.last(*element[:2])
    times_us = [one.report.submit_us or 0 for one in answer.inquiries if not one.report.restarts] if answer else []
    return min(times_us, default=0) - scheduler_named(element[0]).clock_slack_s * SECOND_US


def _is_recorded(catalog: Catalog, element: Element) -> bool:
    return catalog.check() and any(catalog.backend.walk(keys.job(keys.key_of(default_name_of(element)))))


def _is_known(catalog: Catalog, element: Element) -> bool:
    with contextlib.suppress(KeyError):
        return bool(catalog.answers.get(element[0], [element[1]], catalog.answers.usual_patience)[element[1]].inquiries)
    return False
