"""Finds the attempts behind what a user names, and explains them.

A target is a REF, a scheduler's id, an export, a log file, a folder of logs, or a workflow's folder.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.errors import Error, InvalidArgument, NotFound, StoreUnavailable
from jobtape._base.settings import Settings, store_flag
from jobtape._base.units import GIB, count_of
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import AttemptEvidence
from jobtape._diagnosis.findings import Finding, explain
from jobtape._diagnosis.good_runs import GoodRuns
from jobtape._diagnosis.rules import Rulebook, load_rules
from jobtape._format import keys
from jobtape._format.launches import Element
from jobtape._format.names import LAST
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.recent_jobs import newer_failures
from jobtape._jobs.refs import Ref, Selection, parse_ref
from jobtape._jobs.scheduler_answers import Patience
from jobtape._jobs.scheduler_ids import with_scheduler
from jobtape._jobs.verdict_pages import element_named, label_of
from jobtape._schedulers import schedulers_with_history
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.tape import StoredTape

if TYPE_CHECKING:
    from jobtape._diagnosis.scheduler_jobs import SchedulerJob

Target = str | os.PathLike[str]

MAX_BYTES_PER_LOG = 16 * GIB

_LOGS_NAMED = 3
_PATIENCE = Patience(60, 25, is_shared=False)  # The scheduler may be the only witness, and accounting can be slow.
_SCHEDULER_NAMES = "|".join(scheduler.name for scheduler in schedulers_with_history())
_SCHEDULER_ID = re.compile(rf"({_SCHEDULER_NAMES}):(\d[^/@]*)")
_LOOKS_LIKE_A_PATH = re.compile(r"^[./~]|\.(?:out|err|log|txt|gz|zst|xz|bz2|zip|[oe]\d+)$")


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
    like: Target | None = None,
) -> WhyResult:
    """Diagnoses all the targets together. `notify` receives the notices that are meant for the user.

    `like` names the good run to compare with, in place of those that would be found.
    """
    if not targets:
        raise InvalidArgument("name a job or a log file, as in: jobtape why last")
    rulebook = load_rules()
    jobs = _JobTargets(store, credentials, notify, is_alone=len(targets) == 1)
    paths = [os.fspath(target) for target in targets if not jobs.add(target)]
    if exit_code is not None and not paths:
        raise InvalidArgument("--exit-code is for log files; a tape has its own")
    with contextlib.ExitStack() as stack:
        files = _FileTargets(stack, rulebook, credentials, notify)
        if paths:
            files.add(paths, exit_code)
        stores = [jobs, *files.stores]
        attempts = [attempt for one in stores for attempt in one.attempts()]
        for job in jobs.scheduler_jobs:
            attempts += job.unrecorded(rulebook, stack, store_flag(store))
        attempts += files.attempts
        passed_over: list[AttemptEvidence] = []
        named = [] if like is None else _good_run(like, _JobTargets(store, credentials, notify, is_alone=False), stack)

        def good_runs(failed: AttemptEvidence) -> Sequence[AttemptEvidence]:
            return named or next(filter(None, (one.good_runs(failed) for one in stores)), [])

        findings = explain(rulebook, attempts, MAX_BYTES_PER_LOG, good_runs, passed_over)
        if passed_over:
            names = ", ".join(one.source for one in passed_over[:_LOGS_NAMED])
            names += ", …" * (len(passed_over) > _LOGS_NAMED)
            notify(f"passed over {count_of(len(passed_over), 'log')} with no sign of failure or of success: {names}")
        return WhyResult(
            findings,
            len(attempts) - len(passed_over) + sum(one.unread_successes for one in stores),
            files.running + sum(one.running() for one in stores),
            sum(one.vanished for one in stores),
        )


def explain_selection(selection: Selection, flag: str, notify: Callable[[str], None]) -> WhyResult:
    """Diagnoses what a REF names, once that has been read. `flag` goes into the commands that show more."""
    jobs = _JobTargets(None, None, notify, is_alone=True)
    jobs.adopt(selection, flag)
    findings = explain(load_rules(), attempts := jobs.attempts(), MAX_BYTES_PER_LOG, jobs.good_runs)
    return WhyResult(findings, len(attempts) + jobs.unread_successes, jobs.running(), jobs.vanished)


def _good_run(like: Target, jobs: "_JobTargets", stack: contextlib.ExitStack) -> list[AttemptEvidence]:
    """A log file is taken for a good run on the user's word. Of a job, only the attempts that succeeded count."""
    if not jobs.add(like):
        from jobtape._diagnosis.log_files import LogOpener

        return LogOpener(stack).attempts([os.fspath(like)], 0)
    if not (good := [attempt for attempt in jobs.attempts() if attempt.has_failed is False]):
        raise InvalidArgument(f"--like names a good run, and {like} has no recorded attempt that succeeded")
    return good


class _FileTargets:
    """It collects the targets that are paths. Exports and recorded workflows go to `stores`, and are read as jobs."""

    def __init__(
        self, stack: contextlib.ExitStack, rulebook: Rulebook, credentials: str | None, notify: Callable[[str], None]
    ) -> None:
        self.attempts: list[AttemptEvidence] = []
        self.stores: list[_JobTargets] = []
        self.running = 0
        self._stack, self._rulebook, self._credentials, self._notify = stack, rulebook, credentials, notify

    def add(self, paths: Sequence[str], exit_code: int | None) -> None:
        from jobtape._diagnosis.log_files import LogOpener
        from jobtape._diagnosis.scheduler_jobs import JobClue, Witness
        from jobtape._diagnosis.workflows import runs

        opener, witness, plain = LogOpener(self._stack), Witness(self._rulebook, self._notify), []
        for path in dict.fromkeys(paths):
            if path.lower().endswith(".zip") and os.path.isfile(path):
                self._add_store(path).add_every_job()
            elif not (found := runs.find_run(path, opener, self._notify) if exit_code is None else None):
                plain.append(path)
            elif not (found.run.recorded_as and self._add_recorded_run(*found.run.recorded_as)):
                self.attempts += runs.attempts_of(found, opener, witness, self._rulebook)
        attempts = opener.attempts(plain, exit_code)
        clues = [
            next(filter(None, (JobClue.in_name_of(log.source) for log in one.logs() if exit_code is None)), None)
            for one in attempts
        ]
        witness.ask(filter(None, clues))
        self.attempts += filter(None, map(witness.with_verdict, attempts, clues))
        self.running = witness.running

    def _add_store(self, store: str | None) -> "_JobTargets":
        self.stores.append(_JobTargets(store, self._credentials, self._notify, is_alone=False))
        return self.stores[-1]

    def _add_recorded_run(self, job: str, store: str) -> bool:
        """Returns False if the run's tapes are not to be had, so that its logs must do."""
        try:
            self._add_store(None if store == Settings().location().url else store).add_job(job)
        except Error as error:
            self.stores.pop()
            self._notify(f"its tapes cannot be read, so this is from its logs: {error}")
            return False
        self._notify(f"that run is the job {job}")
        return True


class _NamedTapes(NamedTuple):
    """It holds the tapes of a job that one target names.

    `job` has at least every attempt of their tasks. If it `is_whole`, it has every other task too.
    """

    job: StoredJob
    tapes: list[StoredTape]
    is_whole: bool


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
        self._jobs_said_to_run = 0
        self._parts: list[_NamedTapes] = []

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
            if isinstance(error, NotFound | StoreMissing) and (element := self._element_named(target)):
                self._add_scheduler_job(*label_of(element).split(":"))
                return True
            if target == LAST and isinstance(error, NotFound | StoreMissing):
                self._mention_newer_failures(None)
            raise
        if ref.job == LAST:
            self._notify(f"last is {selection.job.name}")
            self._mention_newer_failures(selection.job)
        self._add_selection(selection)
        return True

    def _mention_newer_failures(self, last: StoredJob | None) -> None:
        if note := newer_failures(self._catalog, last):
            self._notify(note)

    def add_job(self, name: str) -> None:
        self._add_selection(Selection(self._catalog, Ref(name)))

    def adopt(self, selection: Selection, flag: str) -> None:
        """Adds a job from a store that is open already."""
        self._catalog, self._store_flag = selection.catalog, flag
        self._add_selection(selection)

    def add_every_job(self) -> None:
        for name in list(self._catalog.recent_names()):
            self.add_job(name)

    def _add_selection(self, selection: Selection) -> None:
        if note := selection.job.scheduler_note:
            self._notify(note)
        self._jobs_said_to_run += bool(selection.job.open_reason)
        if selection.job.counted and not selection.job.has_only_successes:
            selection.job = self._catalog.whole(selection.job)
        if counted := selection.job.counted:
            self.unread_successes, self.vanished = counted.attempts.total(), counted.vanished
        for sighting in tapes.describe_silences(selection.job):
            self._notify(sighting)
        self._parts.append(self._part(selection))
        self.vanished += sum(task.has_vanished for task in selection.job.tasks)

    def attempts(self) -> list[AttemptEvidence]:
        """Returns each attempt once, however many targets name it."""
        found: dict[str, AttemptEvidence] = {}
        for part in self._parts:
            named = {tape.ref for tape in part.tapes}
            found |= {one.source: one for one in tapes.attempts_of(part.job, self._store_flag) if one.source in named}
        return list(found.values())

    def good_runs(self, failed: AttemptEvidence) -> Sequence[AttemptEvidence]:
        """Returns what to compare a failure with, if it is in one of these jobs."""
        return self._good_runs.like(failed.tape) if failed.tape and failed.tape in self._tapes else []

    @functools.cached_property
    def _tapes(self) -> set[StoredTape]:
        return {tape for part in self._parts for tape in part.job.tapes}

    @functools.cached_property
    def _good_runs(self) -> GoodRuns:
        return GoodRuns(self._catalog, {part.job.key: part.job for part in self._parts if part.is_whole})

    def running(self) -> int:
        """Counts the attempts that still run, unless their scheduler's word has said as much."""
        count = len({tape.prefix for part in self._parts for tape in part.tapes if tape.state == RUNNING})
        return count if count > self._jobs_said_to_run else 0

    def _element_named(self, target: str) -> Element | None:
        with contextlib.suppress(StoreUnavailable):
            target = with_scheduler(self._catalog, target)
        return element_named(target)

    def _has_job(self, name: str) -> bool:
        with contextlib.suppress(StoreUnavailable):
            return self._catalog.load_recorded(keys.key_of(name)) is not None
        return False

    def _add_scheduler_job(self, scheduler: str, typed: str) -> None:
        from jobtape._diagnosis.scheduler_jobs import SchedulerJob

        self.scheduler_jobs.append(SchedulerJob(scheduler, typed, self._catalog, self._notify))
        for job, own in self.scheduler_jobs[-1].jobs:
            self._parts.append(_NamedTapes(job, own, is_whole=True))
            if job.doubt and job.scheduler_note:
                self._notify(job.scheduler_note)

    def _part(self, selection: Selection) -> _NamedTapes:
        job, ref = selection.job, selection.ref
        is_whole = selection.is_whole_job
        # Whether one attempt was recovered from shows only in the others.
        # So does which rank a hang began with.
        has_ranks = not is_whole and any(look.world_size for tape in job.tapes for look in tape.status.looks)
        if is_whole or (ref.attempt is None and not has_ranks):
            return _NamedTapes(job, job.tapes, is_whole)
        return _NamedTapes(selection.catalog.load(job.key, known=job.tapes) or job, job.tapes, is_whole=True)

    @functools.cached_property
    def _catalog(self) -> Catalog:
        catalog = open_catalog(self._store, self._credentials)
        catalog.answers.usual_patience = _PATIENCE
        return catalog

    @functools.cached_property
    def _store_flag(self) -> str:
        return store_flag(self._store)
