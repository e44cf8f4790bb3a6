"""`jobtape.Store`, `Job` and `Task`, through which Python code lists and removes jobs."""

import contextlib
import itertools
import os
from collections.abc import Iterable
from datetime import datetime

from jobtape._api.tape import Tape, check_at_least
from jobtape._base.units import to_datetime
from jobtape._jobs import removal
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.job import StoredJob, StoredTask
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._jobs.summaries import task_rows
from jobtape._store.backends.interface import StoreMissing
from jobtape._system import host

_JOBS_AT_ONCE = 500


class Task:
    """One task of a job, as it was when its job was read."""

    def __init__(self, stored: StoredTask) -> None:
        self.name = stored.name
        self.state = stored.state
        self.values = stored.values
        self._stored = stored

    def __repr__(self) -> str:
        return f"<jobtape.Task {self.name}: {self.state}>"

    def attempts(self) -> list[Tape]:
        """Returns a tape for each attempt, oldest first."""
        return [Tape(tape.copy) for tape in self._stored.attempts]


class Job:
    """A job, as it was when it was read."""

    def __init__(self, stored: StoredJob, catalog: Catalog) -> None:
        status = stored.status
        self.name = stored.name
        self.user = stored.origin.user
        self.state = status.state
        self.confirmed = status.is_confirmed
        self.start_time: datetime = to_datetime(stored.origin.time_us)
        self.counts = status.counts
        self._stored, self._catalog = stored, catalog

    def __repr__(self) -> str:
        return f"<jobtape.Job {self.name}: {self.state}>"

    def tasks(self) -> list[Task]:
        return [Task(task) for task in self._stored.tasks]

    def results(self, *pick: str, sort: str | Iterable[str] = ()) -> list[dict[str, str | int | float | None]]:
        """Returns a row for each task, with the columns of `ls --csv`. Each pattern is as for `ls --pick`."""
        from jobtape._reading.results import columns_of, picker_for, results_of

        picker, order = picker_for(pick), [sort] if isinstance(sort, str) else list(sort)
        results = results_of(self._catalog, self._stored, task_rows(self._stored), picker, order)
        columns = columns_of(results, picker.columns if picker else ())
        return [{name: cell(result) for name, cell in columns.items()} for result in results]


class Store:
    """A store at a path or URL, or wherever the settings say. Reading never creates one."""

    def __init__(self, store: str | os.PathLike[str] | None = None, *, credentials: str | None = None) -> None:
        self._catalog = open_catalog(store, credentials)
        with contextlib.suppress(StoreMissing):  # A run may yet create it.
            self._catalog.check()

    def __repr__(self) -> str:
        return f"jobtape.Store({self.url!r})"

    @property
    def url(self) -> str:
        return self._catalog.location.url

    def jobs(self, limit: int | None = None) -> list[Job]:
        """Returns the store's jobs, newest first."""
        check_at_least(0, limit=0 if limit is None else limit)
        newest = self._catalog.recent_jobs(at_once=limit or _JOBS_AT_ONCE)
        return [Job(job, self._catalog) for job in itertools.islice(newest, limit)]

    def job(self, name: str) -> Job:
        return Job(self._catalog.job(name), self._catalog)

    def tape(self, ref: str) -> Tape:
        """Returns the attempt that `ref` names, or its task's newest. `ref` must match just one task."""
        return Tape(Selection(self._catalog, parse_ref(ref)).only_tape().copy)

    def delete(self, job: str, *, all_users: bool = False) -> None:
        """Removes a job for good. Refuses one that is running, and another user's unless `all_users`."""
        stored = self._catalog.job(job)
        removal.check_removable(stored, None if all_users else host.user_name())
        removal.remove(self._catalog, stored)
