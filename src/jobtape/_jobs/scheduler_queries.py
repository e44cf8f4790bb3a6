"""Asks schedulers how jobs ended that jobtape did not submit, and stores the answers, which they soon forget."""

import collections
import contextlib
import re
from collections.abc import Callable, Collection, Iterable

from jobtape._base.errors import Error, InvalidArgument, Refused, StoreUnavailable
from jobtape._format.launches import ENDED
from jobtape._format.records import SUCCEEDED
from jobtape._format.verdicts import Element
from jobtape._jobs import placeholder_tapes
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, assemble
from jobtape._jobs.scheduler_verdicts import verdicts_from
from jobtape._jobs.verdicts import Verdicts, element_of
from jobtape._schedulers import engine_named, schedulers_with_history
from jobtape._schedulers.interface import Engine, Inquiry
from jobtape._store.tape import StoredTape
from jobtape._system import host

_PATIENCE_S = 4.0

_JobId = tuple[str, str]


class SchedulerQueries:
    """One command's questions. A scheduler that is absent or fails once is not asked again, and `trouble` says why."""

    def __init__(self, tell: Callable[[str], None] = lambda _: None, patience_s: float = _PATIENCE_S) -> None:
        self.trouble: dict[str, Error] = {}
        self._tell, self._patience_s = tell, patience_s
        self._engines: dict[str, Engine] = {}
        self._answers: dict[_JobId, list[Inquiry]] = {}

    def ask(self, scheduler: str, ids: Collection[str]) -> list[Inquiry]:
        """Raises InvalidArgument for what is no id."""
        if not ids or scheduler in self.trouble:
            return []
        try:
            if scheduler not in self._engines:
                self._engines[scheduler] = engine_named(scheduler, self._patience_s)
            found = self._engines[scheduler].inquire(list(ids))
        except InvalidArgument:
            raise
        except Error as error:
            self.trouble[scheduler] = error
            return []
        by_id = collections.defaultdict(list)
        for inquiry in found:
            by_id[inquiry.id].append(inquiry)
        self._answers |= {(scheduler, job_id): by_id[job_id] for job_id in ids}
        return found

    def prepare(self, catalog: Catalog, jobs: Iterable[StoredJob]) -> None:
        """Asks about many jobs at once, so that `update` need not ask for each."""
        self._ask_all({job_id for job in jobs for job_id in _unsettled_ids(job, Verdicts(catalog.backend, job.key))})

    def update(self, catalog: Catalog, job: StoredJob) -> StoredJob:
        """The whole `job` with what its schedulers now say. That is stored too, if the job is ours and it can be."""
        verdicts = Verdicts(catalog.backend, job.key)
        job_ids = _unsettled_ids(job, verdicts)
        self._ask_all(job_ids)
        if not (answers := {job_id: self._answers[job_id] for job_id in job_ids if job_id in self._answers}):
            return job
        # Tapes are read after the answer came, or one that has just ended would pass for lost.
        if not (fresh := catalog.load(job.key, known=[tape for tape in job.tapes if tape.is_complete])):
            return job
        return self._take_in(catalog, fresh, verdicts, answers)

    def _ask_all(self, job_ids: Collection[_JobId]) -> None:
        unasked = [job_id for job_id in job_ids if job_id not in self._answers]
        for scheduler in [one for one in schedulers_with_history() if one.name not in self.trouble]:
            self.ask(scheduler.name, sorted(job_id for whose, job_id in unasked if whose == scheduler.name))
            if (error := self.trouble.get(scheduler.name)) and not isinstance(error, Refused):
                self._tell(f"{scheduler.title} does not answer, so its verdicts may be missing: {error}")

    def _take_in(
        self, catalog: Catalog, job: StoredJob, verdicts: Verdicts, answers: dict[_JobId, list[Inquiry]]
    ) -> StoredJob:
        paths: dict[Element, tuple[str, ...]] = {}
        heard = []
        for job_id, tapes in _by_job_id(job).items():
            if job_id in answers and (found := verdicts_from(*job_id, answers[job_id], tapes, verdicts)):
                is_whole = placeholder_tapes.is_all_in(catalog, job, [tape.start for tape in tapes])
                seen = {element_of(tape.start) for tape in tapes}
                heard += [verdict for verdict in found if is_whole or verdict.element in seen]
                if is_whole:
                    paths |= dict.fromkeys((verdict.element for verdict in found), ())
                    paths |= {(*job_id, one.array_index): one.output_paths for one in answers[job_id]}
        has_news = verdicts.learn(heard)
        parcels = placeholder_tapes.owed(job, verdicts, paths)
        if not catalog.location.is_export and job.origin.user == host.user_name():
            with contextlib.suppress(StoreUnavailable):
                placeholder_tapes.store(
                    catalog, job, parcels
                )  # First, since a final verdict is never looked into again.
                if has_news:
                    verdicts.save()
        if going := sum(verdict.report.phase != ENDED for verdict in heard if verdict.array_index is not None):
            self._tell(f"{job.name} has array elements that have not ended: {going:,}")
        tapes = [*job.tapes, *placeholder_tapes.as_tapes(parcels)]
        return assemble(job.key, tapes, job.ledger, verdicts, is_whole=True)


def _by_job_id(job: StoredJob) -> dict[_JobId, list[StoredTape]]:
    found = collections.defaultdict(list)
    for tape in job.tapes:
        if (element := element_of(tape.start)) and re.fullmatch(r"[1-9][0-9]{0,8}", element[1]):
            found[element[:2]].append(tape)
    return found


def _unsettled_ids(job: StoredJob, verdicts: Verdicts) -> set[_JobId]:
    """The scheduler's jobs of which it may have more to say."""
    doubtful = {
        job_id: tapes
        for job_id, tapes in _by_job_id(job).items()
        if placeholder_tapes.may_be_all_in(tapes[0].start) or any(tape.state != SUCCEEDED for tape in tapes)
    }
    not_final = {verdict.element[:2] for verdict in verdicts if not verdict.is_final} if doubtful else set()
    unheard = {job_id for job_id, tapes in doubtful.items() if not all(verdicts.on(tape.start) for tape in tapes)}
    return unheard | (not_final & doubtful.keys())
