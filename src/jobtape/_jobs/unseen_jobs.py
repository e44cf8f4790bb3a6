"""Makes a job out of what a scheduler says of one that left no tape. Nothing is stored."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jobtape._base.units import now_us
from jobtape._format import keys
from jobtape._format.launches import ENDED, Element
from jobtape._format.records import SUCCEEDED, Start
from jobtape._jobs import placeholder_tapes
from jobtape._jobs.confirmation import describe_going
from jobtape._jobs.job import StoredJob, StoredTask, assemble, natural_order
from jobtape._jobs.scheduler_verdicts import verdict_of
from jobtape._jobs.verdict_pages import Verdicts, default_name_of
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.interface import JobInfo
from jobtape._store.backends.interface import Backend

if TYPE_CHECKING:
    from jobtape._store.packing import InMemoryTape


class UnseenJob:
    """All that a scheduler lists of one job. If `element` has an index, `job` reads only that one's output."""

    def __init__(self, element: Element, inquiries: Sequence[JobInfo], user: str = "") -> None:
        self._element, self._name = element, default_name_of(element)
        self._verdicts = [verdict_of(element[0], inquiry) for inquiry in inquiries]
        self._paths = {inquiry.array_index: inquiry.output_paths for inquiry in inquiries}
        self.ended = [verdict for verdict in self._verdicts if verdict.report.phase == ENDED]
        began_us = min(verdict.report.submit_us or now_us() for verdict in self._verdicts)
        self._sibling = Start("", self._name, "", "run", user, "", began_us, [], "", [])

    def tapes(self, secrets: Sequence[bytes] = (), only: int | None = None) -> "list[InMemoryTape]":
        """Returns a placeholder for each element that has ended. With `only`, the others' output is not read."""
        tapes = []
        for verdict in self.ended:
            paths = self._paths[verdict.array_index] if only in (None, verdict.array_index) else ()
            task = placeholder_tapes.task_name(self._sibling, verdict.array_index)
            tapes.append(placeholder_tapes.make_placeholder(verdict, self._sibling, task, [], paths, secrets))
        return tapes

    def job(self, backend: Backend, has_store: bool = True) -> StoredJob:
        """Returns the job, with a pending task for each element that has not ended. At least one must have."""
        key, title = keys.key_of(self._name), scheduler_named(self._element[0]).title
        known = Verdicts(backend, key, has_store)
        known.learn(self._verdicts)
        job = assemble(key, list(map(placeholder_tapes.readable, self.tapes(only=self._element[2]))), None, known, True)
        if going := known.going():
            queued = [
                StoredTask(placeholder_tapes.task_name(self._sibling, one.array_index), [], queued=one) for one in going
            ]
            tasks = sorted([*job.tasks, *queued], key=lambda task: natural_order(task.name))
            return job._replace(tasks=tasks, open_reason=describe_going(going))
        if job.state == SUCCEEDED and None not in self._paths:
            return job._replace(doubt=f"no tape has the array's size, and {title} may not list all of it")
        return job
