"""Finds the attempts behind what a user names, and explains them. A target is a REF, a log file or a scheduler's id."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.errors import Error, InvalidArgument, NotFound, StoreUnavailable
from jobtape._base.settings import store_flag
from jobtape._base.units import GIB
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import AttemptEvidence
from jobtape._diagnosis.findings import Finding, explain
from jobtape._diagnosis.rules import load_rules
from jobtape._format import keys
from jobtape._format.names import LAST
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._jobs.scheduler_answers import Patience
from jobtape._jobs.verdict_pages import element_named, label_of
from jobtape._schedulers import schedulers_with_history
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.tape import StoredTape

if TYPE_CHECKING:
    from jobtape._diagnosis.scheduler_jobs import SchedulerJob

Target = str | os.PathLike[str]

MAX_BYTES_PER_LOG = 16 * GIB

_PATIENCE = Patience(60, 25, is_shared=False)  # The scheduler may be the only witness, and accounting can be slow.
_SCHEDULER_NAMES = "|".join(scheduler.name for scheduler in schedulers_with_history())
_SCHEDULER_ID = re.compile(rf"({_SCHEDULER_NAMES}):(\d[^/@]*)")
_LOOKS_LIKE_A_PATH = re.compile(r"^[./~]|\.(?:out|err|log|txt|gz|zst|[oe]\d+)$")


class WhyResult(NamedTuple):
    """It holds the findings, and counts the attempts or logs that they were drawn from."""

    findings: list[Finding]
    attempts: int
    running: int
    vanished: int
    """This many of a batch's tasks have no tape left to explain them."""


def explain_targets(
    targets: Sequence[Target],
    exit_code: int | None,
    store: Target | None,
    credentials: str | None,
    notify: Callable[[str], None],
) -> WhyResult:
    """Diagnoses all the targets together. `notify` receives the notices that are meant for the user."""
    if not targets:
        raise InvalidArgument("name a job or a log file, as in: jobtape why last")
    rulebook = load_rules()
    jobs = _JobTargets(store, credentials, notify, is_alone=len(targets) == 1)
    paths = [os.fspath(target) for target in targets if not jobs.add(target)]
    if exit_code is not None and not paths:
        raise InvalidArgument("--exit-code is for log files; a tape has its own")
    with contextlib.ExitStack() as stack:
        attempts = jobs.attempts()
        for job in jobs.scheduler_jobs:
            attempts += job.unrecorded(rulebook, stack, store_flag(store))
        if paths:
            from jobtape._diagnosis.log_files import attempts_in

            attempts += stack.enter_context(attempts_in(paths, exit_code))
        findings = explain(rulebook, attempts, MAX_BYTES_PER_LOG, jobs.successes)
        return WhyResult(findings, len(attempts) + jobs.unread_successes, jobs.running(), jobs.vanished)


class _NamedTapes(NamedTuple):
    """It holds the tapes of a job that one target names.

    `job` has at least every attempt of their tasks, and `whole` loads the rest of the job.
    """

    job: StoredJob
    tapes: list[StoredTape]
    whole: Callable[[], StoredJob]


class _JobTargets:
    """It collects the targets that turn out to be REFs or a scheduler's ids.

    If a job `is_alone` and nothing in it has failed, there is nothing to compare its successes with, so they go unread.
    """

    def __init__(
        self, store: Target | None, credentials: str | None, notify: Callable[[str], None], is_alone: bool
    ) -> None:
        self.scheduler_jobs: list[SchedulerJob] = []
        self.vanished = self.unread_successes = 0
        self._is_alone = is_alone
        self._store, self._credentials, self._notify = store, credentials, notify
        self._parts: list[_NamedTapes] = []
        self._attempts_by_job: dict[str, list[AttemptEvidence]] = {}

    def add(self, target: Target) -> bool:
        """Adds a target, or returns False if it is a path.

        A file wins over a job of the same name. A folder does not, since jobs often make one that is named after them.
        """
        if not isinstance(target, str) or target == "-" or (os.path.exists(target) and not os.path.isdir(target)):
            return False
        if (found := _SCHEDULER_ID.fullmatch(target)) and not self._has_job(target):
            self._add_scheduler_job(found[1], found[2])
            return True
        try:
            ref = parse_ref(target)
            selection = Selection(self._catalog, ref, is_skimmed=self._is_alone)
        except Error as error:
            if os.path.isdir(target):
                return False
            if _LOOKS_LIKE_A_PATH.search(target):
                raise NotFound(f"no such file or job: {target!r}") from error
            if isinstance(error, NotFound | StoreMissing) and (element := element_named(target)):
                self._add_scheduler_job(*label_of(element).split(":"))
                return True
            raise
        if ref.job == LAST:
            self._notify(f"last is {selection.job.name}")
        if note := selection.job.scheduler_note:
            self._notify(note)
        if selection.job.counted and not selection.job.has_only_successes:
            selection.job = self._catalog.whole(selection.job)
        if counted := selection.job.counted:
            self.unread_successes, self.vanished = counted.attempts.total(), counted.vanished
        self._parts.append(self._part(selection))
        self.vanished += sum(task.has_vanished for task in selection.job.tasks)
        return True

    def attempts(self) -> list[AttemptEvidence]:
        """Returns each attempt once, however many targets name it."""
        found: dict[str, AttemptEvidence] = {}
        for part in self._parts:
            named = {tape.ref for tape in part.tapes}
            found |= {one.source: one for one in self._attempts_of(part.job) if one.source in named}
        return list(found.values())

    def successes(self) -> list[AttemptEvidence]:
        """Returns the attempts that succeeded anywhere in these jobs, even where a target named only a part."""
        for part in self._parts:
            if part.job.key not in self._attempts_by_job:
                self._attempts_by_job[part.job.key] = self._attempts_of(part.whole())
        return [
            attempt for attempts in self._attempts_by_job.values() for attempt in attempts if not attempt.has_failed
        ]

    def running(self) -> int:
        return len({tape.prefix for part in self._parts for tape in part.tapes if tape.state == RUNNING})

    def _has_job(self, name: str) -> bool:
        with contextlib.suppress(StoreUnavailable):
            return self._catalog.load_recorded(keys.key_of(name)) is not None
        return False

    def _add_scheduler_job(self, scheduler: str, typed: str) -> None:
        from jobtape._diagnosis.scheduler_jobs import SchedulerJob

        self.scheduler_jobs.append(SchedulerJob(scheduler, typed, self._catalog, self._notify))
        for job, own in self.scheduler_jobs[-1].jobs:
            self._parts.append(_part_of(job, own))
            if job.doubt and job.scheduler_note:
                self._notify(job.scheduler_note)

    def _part(self, selection: Selection) -> _NamedTapes:
        job, ref = selection.job, selection.ref
        is_whole = selection.is_whole_job

        def whole() -> StoredJob:
            return job if is_whole else selection.catalog.load(job.key, known=job.tapes) or job

        # Whether one attempt was recovered from shows only in the others.
        return _NamedTapes(job if ref.attempt is None else whole(), job.tapes, whole)

    @functools.cached_property
    def _catalog(self) -> Catalog:
        catalog = open_catalog(self._store, self._credentials)
        catalog.answers.usual_patience = _PATIENCE
        return catalog

    def _attempts_of(self, job: StoredJob) -> list[AttemptEvidence]:
        return tapes.attempts_of(job, store_flag(self._store))


def _part_of(whole: StoredJob, named: list[StoredTape]) -> _NamedTapes:
    return _NamedTapes(whole, named, lambda: whole)
