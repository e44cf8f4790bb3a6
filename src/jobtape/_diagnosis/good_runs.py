"""Finds the recorded attempts that a failure should be compared with."""

import contextlib
import itertools
from collections.abc import Mapping

from jobtape._base.errors import Error
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import AttemptEvidence
from jobtape._format import keys
from jobtape._format.records import SUCCEEDED, Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.earlier_runs import Program, jobs_running, program_key, tapes_running
from jobtape._jobs.job import StoredJob
from jobtape._jobs.summaries import task_rows
from jobtape._store.tape import StoredTape

_JOBS_SEARCHED_IN_A_FOLDER, _JOBS_SEARCHED_IN_A_BUCKET = 100, 20
_MOST_SEARCHES = 5
_ROWS_SEARCHED, _COUNTED_TASKS_READ = 5000, 20
_TAPES_SAMPLED = 100


class GoodRuns:
    """Finds the successes of a failure's program: in its own job, or else in the last earlier job that had any.

    `whole_jobs` are those that have been read already, by their keys.
    """

    def __init__(self, catalog: Catalog, whole_jobs: Mapping[str, StoredJob]) -> None:
        self._catalog, self._jobs = catalog, dict(whole_jobs)
        self._found: dict[tuple[str, Program], list[AttemptEvidence]] = {}
        self._searches_left = _MOST_SEARCHES

    def of(self, failed: AttemptEvidence) -> list[AttemptEvidence]:
        return self.like(failed.tape) if failed.tape else []

    def like(self, failed: StoredTape) -> list[AttemptEvidence]:
        """A comparison only adds to a finding, so a store that fails here gives nothing to compare with."""
        start, job_key = failed.start, keys.job_key_in(failed.prefix)
        if not start.command or start.kind == "watch":  # It does not say which program ran.
            return []
        key = job_key, () if start.launch else program_key(start.command, start.environment)
        if key not in self._found:
            self._found[key] = []
            with contextlib.suppress(Error):
                self._found[key] = self._search(start, *key)
        return self._found[key]

    def _search(self, failed: Start, job_key: str, program: Program) -> list[AttemptEvidence]:
        if not (own := self._jobs.get(job_key) or self._catalog.skimmed_job(job_key)):
            return []
        self._jobs[job_key] = own
        if (found := _successes_in(self._catalog, own, program, failed)) or not self._searches_left:
            return found
        self._searches_left -= 1
        program = program_key(own.ledger.batch.command, {}) if own.ledger and own.ledger.batch else program
        most = _JOBS_SEARCHED_IN_A_BUCKET if self._catalog.location.is_remote else _JOBS_SEARCHED_IN_A_FOLDER
        earlier = jobs_running(self._catalog, program, failed.user, failed.time_us, most)
        others = (_successes_in(self._catalog, job, program, failed) for job in earlier if job.key != job_key)
        return next(filter(None, others), [])


def _successes_in(catalog: Catalog, job: StoredJob, program: Program, failed: Start) -> list[AttemptEvidence]:
    """Returns a sample of a program's successes in a job.

    The sample has one from each host, those of tasks that have also failed, and those most like the one that `failed`.
    """
    good = [tape for tape in (*job.tapes, *_some_counted(catalog, job, failed)) if tape.state == SUCCEEDED]
    good = tapes_running(program, good) if not job.ledger else good
    retried = {task.name for task in job.tasks if any(tape.state != SUCCEEDED for tape in task.attempts)}
    by_host = {tape.start.host: tape for tape in good}
    by_task = {tape.task_name: tape for tape in good if tape.task_name in retried or _is_akin(tape.start, failed)}
    spread = good[:: -(-len(good) // _TAPES_SAMPLED) or 1]
    return list(map(tapes.attempt_of, dict.fromkeys([*spread, *by_host.values(), *by_task.values()])))


def _is_akin(start: Start, failed: Start) -> bool:
    return start.task == failed.task or (bool(failed.values) and start.values == failed.values)


def _some_counted(catalog: Catalog, job: StoredJob, failed: Start) -> list[StoredTape]:
    """Reads a few of the successes that a skimmed job has only counted."""
    rows = (
        [row for row in itertools.islice(task_rows(job), _ROWS_SEARCHED) if row.state == SUCCEEDED]
        if job.counted
        else []
    )
    rows.sort(key=lambda row: row.values != failed.values)
    tasks = (catalog.load_recorded(job.key, keys.key_of(row.name)) for row in rows[:_COUNTED_TASKS_READ])
    return [tape for task in tasks if task for tape in task.newest]
