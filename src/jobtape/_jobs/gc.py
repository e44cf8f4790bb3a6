"""`jobtape gc` removes jobs by age and size, packs small tapes, and clears up after killed processes.

Each step can be killed and repeated. It holds one job in memory at a time, and opens none that the index calls tidy.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jobtape._base.errors import NotFound, StoreUnavailable
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, states
from jobtape._format.names import time_of_id
from jobtape._format.records import CANCELLED, LOST, SUCCEEDED
from jobtape._jobs import removal
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.survey import Survey
from jobtape._store import packing, tombstones
from jobtape._store.recent import RecentEntry

_ABANDONED_AFTER_US = 3600 * SECOND_US
_TOMBSTONES_LAST_US = 90 * 86400 * SECOND_US
_REMOVAL_ORDER = {SUCCEEDED: 0, CANCELLED: 1}


class Candidate(NamedTuple):
    """A job that gc might remove. `is_over` is false unless every attempt is known to have ended."""

    job_key: str
    state: str
    is_over: bool
    ended_us: int
    stored_bytes: int


class Removed(NamedTuple):
    name: str
    candidate: Candidate


class Collector:
    """If it is given a user, it touches only the jobs that are wholly that user's."""

    def __init__(self, catalog: Catalog, user: str | None, is_dry_run: bool) -> None:
        self.packed_tapes = 0
        self.kept_bytes = 0
        self.silent_jobs: list[str] = []
        self._catalog = catalog
        self._backend = catalog.backend
        self._user = user
        self._is_dry_run = is_dry_run

    def collect(self, older_than_s: float | None, max_bytes: int | None) -> Iterator[Removed]:
        """Yields each job as it is removed."""
        if not self._catalog.check():
            return
        if not self._is_dry_run:
            self._catalog.upgrade()
        survey, user_key = Survey(self._catalog), self._user and keys.key_of(self._user)
        # With a limit on size, one job's decides what becomes of others.
        candidates, tidy = self._candidates_in(survey, checks_sizes=max_bytes is not None)
        ended_before_us = None if older_than_s is None else now_us() - round(older_than_s * SECOND_US)
        chosen = to_remove(candidates.values(), ended_before_us, max_bytes)
        if chosen and not self._is_dry_run:
            # Without their footprints, the next gc looks into these jobs if we are killed.
            survey.forget(candidate.job_key for candidate in chosen)
            with contextlib.suppress(StoreUnavailable):  # The store may be full.
                survey.save(user_key)
            survey = Survey(self._catalog)
        for candidate in chosen:
            job = self._catalog.load_recorded(candidate.job_key)
            # It may have been run again since we measured it.
            is_unchanged = job and (now := _candidate_of(job)).is_over and now.ended_us <= candidate.ended_us
            if is_unchanged and (job := self._catalog.load(candidate.job_key)) and job.is_settled:
                if not self._is_dry_run:
                    removal.remove(self._catalog, job, edits_index=False)
                del candidates[candidate.job_key]
                yield Removed(job.name, candidate)
        self.kept_bytes = sum(candidate.stored_bytes for candidate in candidates.values())
        for job_key, candidate in candidates.items():
            # Workers do their own packing.
            if job_key not in tidy and (candidate.is_over or self._catalog.ledger(job_key).batch is None):
                with contextlib.suppress(packing.SourceGone, NotFound):
                    self._pack(job_key)
                    if candidate.is_over and (job := self._catalog.load_recorded(job_key)):
                        survey.learn(job, is_tidy=True)
        if not self._is_dry_run:
            self._clear_leftovers(survey, user_key)

    def candidates(self) -> list[Candidate]:
        """Returns all the jobs that it may touch."""
        return list(self._candidates_in(Survey(self._catalog), checks_sizes=True)[0].values())

    def _candidates_in(self, survey: Survey, checks_sizes: bool) -> tuple[dict[str, Candidate], set[str]]:
        """Returns the jobs by their keys, and the keys of those that the index calls tidy."""
        known = {key: survey.footprint(key) for key in survey.jobs_only_of(self._user and keys.key_of(self._user))}
        tidy = {key: one for key, one in known.items() if one and one.is_tidy}
        if checks_sizes:
            tidy = {key: one for key, one in tidy.items() if survey.is_current(key)}
        candidates = {key: Candidate(key, one.state, True, one.ended_us, one.stored_bytes) for key, one in tidy.items()}
        candidates |= {key: found for key in survey.job_keys if key not in tidy and (found := self._measure(key))}
        return candidates, set(tidy)

    def _measure(self, job_key: str) -> Candidate | None:
        with contextlib.suppress(NotFound):
            job = self._catalog.load_recorded(job_key)
            if job and self._user and removal.owners(job) - {self._user}:
                return None
            if not self._is_dry_run:
                if removal.finish_interrupted(self._catalog, job_key):
                    job = self._catalog.load_recorded(job_key)
                self._clear_debris(job_key, job)
            candidate = _candidate_of(job) if job else None
            if job and candidate and not candidate.is_over and job.state == LOST:
                self.silent_jobs.append(job.name)
            return candidate
        return None

    def _pack(self, job_key: str) -> None:
        packs, loose = packing.packable(self._catalog.lister, job_key)
        self.packed_tapes += len(loose)
        if (packs or loose) and not self._is_dry_run:
            packing.repack(self._backend, self._catalog.lister, job_key, packs, loose)
            if packs := packing.packable(self._catalog.lister, job_key)[0]:  # A rival has made a second copy.
                packing.repack(self._backend, self._catalog.lister, job_key, packs, {})

    def _clear_debris(self, job_key: str, job: StoredJob | None) -> None:
        """Deletes what a killed packing or a write to a removed job left. Other strays may be evidence, and stay."""
        tapes = {tape.prefix: tape.listing for tape in job.all_tapes} if job else {}
        removed_us = functools.cache(functools.partial(tombstones.removed_us, self._backend))
        entries = list(self._backend.walk(keys.job(job_key)))
        started = {entry.key.removesuffix(keys.START) for entry in entries if entry.key.endswith("/" + keys.START)}
        debris = []
        for entry in entries:
            if split := keys.split_tape(entry.key):
                prefix, attempt_id = split[0], keys.id_in(split[0])
                if prefix in tapes:
                    is_debris = tapes[prefix].pack is not None
                else:
                    is_debris = prefix not in started and time_of_id(attempt_id) <= max(
                        removed_us(job_key), removed_us(attempt_id)
                    )
            else:
                is_orphan = not job and not started and not (keys.parse_pack(entry.key) or keys.is_removal(entry.key))
                is_debris = is_orphan and removed_us(job_key) > 0
            debris += [entry] * is_debris
        packing.delete_loose(self._backend, debris)
        self._backend.tidy(keys.job(job_key), now_us() - _ABANDONED_AFTER_US)

    def _clear_leftovers(self, survey: Survey, user_key: str | None) -> None:
        backend, now = self._backend, now_us()
        written = {one.key: one.modified_us for one in backend.walk(keys.REMOVED)}

        @functools.cache
        def removed_us(name: str) -> int:
            return tombstones.removed_us(backend, name) if keys.tombstone(name) in written else 0

        def is_removed(entry: RecentEntry) -> bool:
            return entry.time_us <= max(removed_us(entry.job_key), removed_us(entry.attempt_id))

        survey.save(user_key, is_removed)
        self._catalog.index.tidy(now - _ABANDONED_AFTER_US)
        # Another user's index may still have an entry of what was removed, which would then read as lost.
        removed = filter(is_removed, set(survey.entries()) - set(survey.entries(user_key)))
        needed = {keys.tombstone(name) for entry in removed for name in (entry.job_key, entry.attempt_id)}
        backend.delete([key for key in written.keys() - needed if written[key] < now - _TOMBSTONES_LAST_US])
        backend.delete([one.key for one in backend.walk(keys.PROBES) if one.modified_us < now - _ABANDONED_AFTER_US])
        told = keys.receipts(self._user) if self._user else keys.TOLD
        backend.delete([one.key for one in backend.walk(told) if one.modified_us < now - _TOMBSTONES_LAST_US])
        for prefix in (keys.REMOVED, keys.PROBES, told):
            backend.tidy(prefix, now - _ABANDONED_AFTER_US)


def _candidate_of(job: StoredJob) -> Candidate:
    tapes = job.all_tapes
    ends = (tape.outcome.time_us if tape.outcome else tape.modified_us for tape in tapes)
    is_driven = job.ledger is not None and job.ledger.claim.is_alive
    is_over = all(states.is_over(tape.facts) for tape in tapes) and job.is_settled and not is_driven
    size = sum(tape.listing.stored_bytes for tape in tapes)
    return Candidate(job.key, job.state, is_over, max(ends, default=job.origin.time_us), size)


def to_remove(jobs: Collection[Candidate], ended_before_us: int | None, max_bytes: int | None) -> list[Candidate]:
    """Chooses every job that is too old, and then enough to fit. The oldest go first, but failures go last."""
    over = [job for job in jobs if job.is_over]
    over.sort(key=lambda job: (_REMOVAL_ORDER.get(job.state, 2), job.ended_us))
    chosen = [job for job in over if ended_before_us is not None and job.ended_us < ended_before_us]
    size, too_old = sum(job.stored_bytes for job in jobs) - sum(job.stored_bytes for job in chosen), set(chosen)
    for job in over:
        if max_bytes is not None and size > max_bytes and job not in too_old:
            chosen.append(job)
            size -= job.stored_bytes
    return chosen
