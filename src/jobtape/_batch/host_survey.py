"""Counts how each host has done, for `jobtape nodes`."""

import collections
import itertools
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jobtape._base.units import SECOND_US, now_us
from jobtape._batch.driver.bad_hosts import EXCLUDED_FOR_US, GPU_NEED, HostExclusions, blame, program_of
from jobtape._batch.driver.failures import finished_attempt_of
from jobtape._diagnosis.rules import load_rules
from jobtape._diagnosis.tapes import is_bystander
from jobtape._format.batches import Exclusion, need
from jobtape._format.launches import NODE_FAILURE
from jobtape._format.records import CANCELLED, RUNNING, SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, natural_order
from jobtape._jobs.summaries import rfc3339
from jobtape._schedulers.placement import script_name_in
from jobtape._store.tape import StoredTape
from jobtape._system import host

_RECENT_US = 7 * 86400 * SECOND_US


class Node(NamedTuple):
    """A host, with how many attempts succeeded and failed there."""

    host: str
    succeeded: int
    failed: int
    exclusion: Exclusion | None


def node_json(node: Node) -> dict[str, object]:
    exclusion = node.exclusion
    return {
        "host": node.host,
        "succeeded": node.succeeded,
        "failed": node.failed,
        "excluded": exclusion is not None,
        "reason": exclusion and exclusion.reason,
        "until": exclusion and rfc3339(exclusion.until_us),
    }


def survey(catalog: Catalog, job: StoredJob | None) -> list[Node]:
    """Returns the hosts of one job, or of this user's recent jobs. A job with no driver has its hosts judged here."""
    if not catalog.check():
        return []
    return _survey(catalog, job, HostExclusions(catalog.backend, host.user_name()))


def exclusions_for(
    catalog: Catalog, job: StoredJob, script: str, has_gpus: bool, usable: Collection[str] | None
) -> list[Exclusion]:
    """Returns the exclusions that a rerun of the user's own script would meet, on its own hosts or on `usable` ones.

    A fault of one program counts only if the job ran that program, or its script names it.
    """
    if not catalog.check():
        return []
    held = HostExclusions(catalog.backend, host.user_name())
    known = {*(node.host for node in _survey(catalog, job, held)), *(usable or ())}
    starts = [tape.start for tape in job.tapes]
    programs = {program_of(one.command, script_name_in(one.command, one.environment)) for one in starts}
    words = {os.path.basename(word) for word in re.findall(r"[\w./+-]+", script)}
    needs = {None, *(tape.outcome.need for tape in job.tapes if tape.outcome), *[GPU_NEED] * has_gpus}
    needs |= {need("program", name) for program in programs for name in (program, program.partition(" ")[0])}

    def is_named(needed: str) -> bool:
        return needed.startswith(need("program", "")) and needed.rpartition(" ")[2] in words

    return [one for one in held.exclusions if one.host in known and (one.need in needs or is_named(one.need or ""))]


def _survey(catalog: Catalog, job: StoredJob | None, held: HostExclusions) -> list[Node]:
    rulebook = load_rules()
    succeeded, failed = collections.Counter[str](), collections.Counter[str]()
    involved: set[str] = set()
    for one in [job] if job else _recent_jobs(catalog):
        dead = list(_dead_nodes(one))
        held.consider(dead)
        for (name, state), count in (attempts := _attempts_by_host(one)).items():
            (succeeded if state == SUCCEEDED else failed)[name] += count
        if any(state != SUCCEEDED for _, state in attempts) and len({name for name, _ in attempts}) > 1:
            ended = filter(_counts_for_its_host, catalog.whole(one).tapes)
            held.consider(blame(finished_attempt_of(tape, rulebook) for tape in ended))
        involved |= {tape.start.host for tape in one.tapes if is_bystander(tape)} | {held.host for held in dead}
    hosts = succeeded.keys() | failed.keys() | involved
    exclusions = {exclusion.host: exclusion for exclusion in held.to_avoid(None, hosts)}
    names = sorted(hosts if job else hosts | exclusions.keys(), key=natural_order)
    return [Node(name, succeeded[name], failed[name], exclusions.get(name)) for name in names]


def failures_on(catalog: Catalog, name: str) -> Iterator[StoredTape]:
    """Yields the attempts that `survey` counts as a host's failures in this user's recent jobs."""
    for job in _recent_jobs(catalog) if catalog.check() else ():
        if any(where == name and state != SUCCEEDED for where, state in _attempts_by_host(job)):
            ended = filter(_counts_for_its_host, catalog.whole(job).tapes)
            yield from (tape for tape in ended if tape.start.host == name and tape.state != SUCCEEDED)


def forgive(catalog: Catalog, name: str) -> None:
    HostExclusions(catalog.backend, host.user_name()).forgive(name)


def _attempts_by_host(job: StoredJob) -> collections.Counter[tuple[str, str]]:
    """Counts the attempts that tell something of their hosts, by host and state."""
    attempts = collections.Counter((tape.start.host, tape.state) for tape in job.tapes if _counts_for_its_host(tape))
    counted = job.counted.attempts.items() if job.counted else ()
    attempts.update({(name, state): count for (name, state), count in counted if name and state != CANCELLED})
    return attempts


def _counts_for_its_host(tape: StoredTape) -> bool:
    is_work = bool(tape.start.host) and not tape.start.is_overall
    return is_work and tape.state not in (RUNNING, CANCELLED) and not is_bystander(tape)


def _dead_nodes(job: StoredJob) -> Iterator[Exclusion]:
    """Yields the nodes that a scheduler says it lost. A batch's driver has already excluded its own."""
    for tape in job.tapes:
        end = None if tape.start.launch or tape.state == SUCCEEDED else tape.scheduler_end
        if end and end.report.verdict == NODE_FAILURE and end.report.host:
            reason = f"{NODE_FAILURE}: the scheduler lost it during {job.name}"
            yield Exclusion(end.report.host, None, reason, end.time_us, end.time_us + EXCLUDED_FOR_US)


def _recent_jobs(catalog: Catalog) -> Iterator[StoredJob]:
    """Yields this user's jobs of the last week. No batch is kept in memory, and the rest are confirmed in one go."""
    entries = itertools.takewhile(lambda entry: entry.time_us > now_us() - _RECENT_US, catalog.recent(host.user_name()))
    scheduled = []
    for job in catalog.recorded_jobs_of(entries, is_skimmed=True):
        if job.ledger or not any(tape.start.placement for tape in job.tapes):
            yield job
        else:
            scheduled.append(job)
    yield from catalog.confirmed(scheduled, len(scheduled))
