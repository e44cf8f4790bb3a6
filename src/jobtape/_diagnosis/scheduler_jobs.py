"""The evidence for `why SCHEDULER:ID`: the job's tapes, or else the scheduler's word and the job's output files.

A `Witness` adds a scheduler's word to logs that only name their job.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from jobtape._base.errors import NotFound, Refused, StoreUnavailable
from jobtape._base.units import SECOND_US, now_us
from jobtape._diagnosis import tapes
from jobtape._diagnosis.diagnosis import CauseRank, diagnose
from jobtape._diagnosis.evidence import AttemptEvidence, EndEvidence, Explanation, Log
from jobtape._diagnosis.log_files import attempts_in, modified_us
from jobtape._diagnosis.rules import Rulebook
from jobtape._format import keys
from jobtape._format.launches import COMPLETED, ENDED, Report
from jobtape._format.names import names_in_turn
from jobtape._format.records import SUCCEEDED
from jobtape._jobs import placeholder_tapes
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.confirmation import is_script
from jobtape._jobs.job import StoredJob
from jobtape._jobs.scheduler_answers import JOB_ID, Patience, SchedulerAnswers
from jobtape._jobs.scheduler_verdicts import is_same_job, verdict_of
from jobtape._jobs.verdict_pages import default_name_of, element_of, label_of
from jobtape._schedulers import scheduler_named, schedulers_with_history
from jobtape._schedulers.interface import JobInfo
from jobtape._store.tape import StoredTape
from jobtape._system import host

_CLOCK_SLACK_US = 300 * SECOND_US
_PATIENCE_BESIDE_LOGS = Patience(60, 10, is_shared=False)


class SchedulerJob:
    """A scheduler's job or array element, by its id as typed. `jobs` has each of our jobs with its tapes from there."""

    def __init__(self, scheduler: str, typed: str, catalog: Catalog, notify: Callable[[str], None]) -> None:
        self._scheduler, self._notify = scheduler, notify
        answer = catalog.answers.get(scheduler, [typed], catalog.answers.usual_patience).get(typed)
        self._inquiries = answer.inquiries if answer else []
        self._verdicts = {one.element: one for one in (verdict_of(scheduler, one) for one in self._inquiries)}
        job_id, *indices = re.findall(r"\d+", typed)
        self._ids = {one.id for one in self._inquiries} or {job_id}
        self._only = {one.array_index for one in self._inquiries} if self._ids != {job_id} else set(map(int, indices))
        self.jobs: list[tuple[StoredJob, list[StoredTape]]] = []
        with contextlib.suppress(StoreUnavailable):
            candidates = self._candidates(catalog)
            for job in catalog.confirmed(candidates, len(candidates)):
                if own := [tape for tape in job.tapes if self._ran(tape, job)]:
                    self.jobs.append((job, own))
        trouble, name = (
            (found := catalog.answers.trouble.get(scheduler)) and found.error,
            scheduler_named(scheduler).title,
        )
        if catalog.location.is_export and not self.jobs:
            raise NotFound(f"{catalog.location.url} has no tape of {scheduler}:{typed}")
        if not self._inquiries and not self.jobs:
            problem = f"cannot ask {name} about job {typed} ({trouble})" if trouble else f"{name} knows no job {typed}"
            file = scheduler_named(scheduler).output_file_hint.format(typed)
            raise NotFound(f"{problem}; pass its output file: jobtape why {file}")
        if trouble:
            notify(f"cannot ask {name}, so this is from the store alone: {trouble}")

    def unrecorded(self, rulebook: Rulebook, stack: contextlib.ExitStack, store_flag: str) -> Iterator[AttemptEvidence]:
        """Yields the runs whose end no tape accounts for, and the scripts that exited 0 after a command had failed."""
        own = [tape for _, found in self.jobs for tape in found]
        taped = {element_of(tape.start) for tape in own}
        failed = {element_of(tape.start) for tape in own if tape.state != SUCCEEDED}
        scripts = {element_of(tape.start): tape for tape in own if is_script(tape)}
        for tape in (tape for element, tape in scripts.items() if element not in failed):
            if trouble := self._trouble_in(tapes.attempt_of(tape, store_flag), rulebook, len(taped)):
                yield trouble
        going = [one for one in self._inquiries if one.report.phase != ENDED]
        for text in dict.fromkeys(one.report.text for one in going):
            alike = [one for one in going if one.report.text == text]
            others = f" and {len(alike) - 1:,} more" * (len(alike) > 1)
            self._notify(f"{label_of((self._scheduler, alike[0].id, alike[0].array_index))}{others}: {text}")
        for inquiry in self._inquiries:
            element, report = (self._scheduler, inquiry.id, inquiry.array_index), inquiry.report
            is_completed = report.verdict == COMPLETED
            if element not in taped:
                for earlier in inquiry.earlier_runs:
                    yield _attempt_of(self._scheduler, inquiry, earlier, [])._replace(is_recovered=is_completed)
            if report.phase != ENDED or element in failed or (is_completed and element in scripts):
                continue
            attempt = unrecorded_attempt(self._scheduler, inquiry, stack)
            if is_completed and (trouble := self._trouble_in(attempt, rulebook, len(self._inquiries))):
                yield trouble
            elif not (is_completed and element in taped):
                yield attempt

    def _trouble_in(self, attempt: AttemptEvidence, rulebook: Rulebook, elements: int) -> AttemptEvidence | None:
        """Looks for a failure in a successful job's output, since a script may exit 0 after a command has failed."""
        by_text = attempt._replace(has_failed=None, ending=EndEvidence())
        if (diagnosis := diagnose(rulebook, by_text, 0)) is None or diagnosis.rank is not CauseRank.ROOT:
            return None
        if elements == 1:
            self._notify(f"{attempt.source} exited 0, but its output ends in trouble")
        return by_text

    def _candidates(self, catalog: Catalog) -> list[StoredJob]:
        reports = [one.report for one in self._inquiries]
        since_us = min((one.submit_us or 0 for one in reports), default=0) - _CLOCK_SLACK_US
        until_us = max((one.end_us or now_us() for one in reports), default=now_us()) + _CLOCK_SLACK_US
        found = list(
            placeholder_tapes.jobs_in(catalog, host.user_name(), self._scheduler, self._ids, since_us, until_us)
        )
        for job_id in self._ids:
            names = names_in_turn(default_name_of((self._scheduler, job_id, None)))
            found += filter(
                None, itertools.takewhile(bool, (catalog.load_recorded(keys.key_of(name)) for name in names))
            )
        return list({job.key: job for job in found}.values())

    def _ran(self, tape: StoredTape, job: StoredJob) -> bool:
        element = element_of(tape.start)
        first = job.verdicts.first_of(element) if element and job.verdicts else element
        if first and first != element and first[0] == self._scheduler and first[1] in self._ids:
            return not self._only or first[2] in self._only  # It is of a rerun.
        if not element or element[0] != self._scheduler or element[1] not in self._ids:
            return False
        verdict = self._verdicts.get(element)
        return (not self._only or element[2] in self._only) and (not verdict or is_same_job(verdict, tape.start))


def unrecorded_attempt(scheduler: str, inquiry: JobInfo, stack: contextlib.ExitStack | None) -> AttemptEvidence:
    """Returns a job's last run, as its scheduler and its output files show it.

    The files stay open in `stack`. Without one, they are neither read nor named.
    """
    if stack is None:
        return _attempt_of(scheduler, inquiry, inquiry.report, [], says_why_unread=False)
    paths = [path for path in inquiry.output_paths if os.path.isfile(path) and os.access(path, os.R_OK)]
    logs = [log for one in stack.enter_context(attempts_in(paths, None)) for log in one.logs()]
    return _attempt_of(scheduler, inquiry, inquiry.report, logs)


def _attempt_of(
    scheduler: str, inquiry: JobInfo, report: Report, logs: list[Log], says_why_unread: bool = True
) -> AttemptEvidence:
    label = label_of((scheduler, inquiry.id, inquiry.array_index))
    outcome = placeholder_tapes.outcome_of(report, False, bool(logs))
    explanation = Explanation(outcome.cause, report.text) if outcome.cause else tapes.explanation_in(report)
    said = f"{scheduler_named(scheduler).title} says: {report.text}"
    return AttemptEvidence(
        source=label,
        task=label,
        has_failed=report.verdict != COMPLETED,
        logs=functools.partial(list, logs),
        ending=EndEvidence(
            report.exit_code,
            report.signal,
            explanation,
            scheduler=scheduler,
            remark=f"{said}; {_why_unread(inquiry.output_paths)}" if says_why_unread and not logs else said,
            has_verdict=True,
            lacks_output=not logs,
        ),
        host=report.host,
        start_us=report.start_us or 0,
        end_us=report.end_us or 0,
    )


def _why_unread(paths: Sequence[str]) -> str:
    if not paths:
        return "no output file is known to be its own"
    with contextlib.suppress(OSError, ValueError):
        try:
            os.stat(paths[0])
        except (FileNotFoundError, NotADirectoryError):
            return f"no output was found at {paths[0]}"
    return f"{paths[0]} cannot be read here"


class JobClue(NamedTuple):
    """The job that a log says it is from, and a time in which that job was alive. Its `scheduler` may be unknown."""

    scheduler: str | None
    id: str
    array_index: int | None
    since_us: int
    until_us: int

    @classmethod
    def of(cls, scheduler: str | None, text: str, since_us: int, until_us: int) -> Self | None:
        """Reads an id such as `12`, `12_3` or `12[3]`, even within what a submit command printed."""
        found = re.search(rf"(?<!\w)({JOB_ID})(?!\d)(?:[_.[](\d{{1,9}}))?", text)
        return found and cls(scheduler, found[1], int(found[2]) if found[2] else None, since_us, until_us)

    @classmethod
    def in_name_of(cls, path: str) -> Self | None:
        """Reads the name that a scheduler gives an output file by default."""
        for scheduler in (one for one in schedulers_with_history() if "{}" in one.output_file_hint):
            pattern = re.escape(scheduler.output_file_hint).replace("NAME", ".+").replace(r"\{\}", r"([\d_.]+)")
            if found := re.fullmatch(pattern, os.path.basename(path)):
                return cls.of(scheduler.name, found[1], modified_us(path), modified_us(path))
        return None

    @property
    def label(self) -> str:
        return label_of((self.scheduler, self.id, self.array_index)) if self.scheduler else f"job {self.id}"

    def fits(self, info: JobInfo) -> bool:
        """Whether this is the job. Ids come round again, and a log may have been copied from another cluster."""
        first_us, last_us = info.report.submit_us or info.report.start_us, info.report.end_us or now_us()
        is_in_time = first_us and first_us - _CLOCK_SLACK_US <= self.until_us
        return bool(is_in_time) and self.since_us <= last_us + _CLOCK_SLACK_US


class Witness:
    """Asks the schedulers that this host has about the jobs that logs name. `running` counts those still going."""

    def __init__(self, rulebook: Rulebook, notify: Callable[[str], None]) -> None:
        self.running = 0
        self._rulebook, self._notify, self._answers = rulebook, notify, SchedulerAnswers()
        self._found: dict[JobClue | None, tuple[str, JobInfo]] = {}

    def ask(self, clues: Iterable[JobClue]) -> None:
        """Asks each scheduler once, for all the jobs that may be its own."""
        clues = list(clues)
        for scheduler in schedulers_with_history():
            if not (own := [clue for clue in clues if clue.scheduler in (scheduler.name, None)]):
                continue
            infos = collections.defaultdict(list)
            answers = self._answers.get(scheduler.name, {clue.id for clue in own}, _PATIENCE_BESIDE_LOGS)
            for job_id, answer in answers.items():
                for info in answer.inquiries:
                    infos[job_id, info.array_index].append(info)
            for clue in own:
                for info in filter(clue.fits, infos[clue.id, clue.array_index]):
                    self._found[clue] = scheduler.name, info
            trouble = self._answers.trouble.get(scheduler.name)
            if trouble and not isinstance(trouble.error, Refused):  # It is refused if this host has no such scheduler.
                self._notify(f"cannot ask {scheduler.title}, so this is from the logs alone: {trouble.error}")

    def output_paths(self, clue: JobClue | None) -> tuple[str, ...]:
        return self._found[clue][1].output_paths if clue in self._found else ()

    def with_verdict(self, attempt: AttemptEvidence, clue: JobClue | None) -> AttemptEvidence | None:
        """Adds what the scheduler said to an attempt, or returns None if that has not ended."""
        if clue not in self._found:
            return attempt
        scheduler, info = self._found[clue]
        attempt = attempt._replace(host=info.report.host)
        if info.report.phase != ENDED:
            self.running += not attempt.has_failed
            return attempt if attempt.has_failed else None
        if info.report.verdict == COMPLETED:  # A script may exit 0 after a command has failed.
            diagnosis = None if attempt.has_failed else diagnose(self._rulebook, attempt, 0)
            is_well = not attempt.has_failed and (diagnosis is None or diagnosis.rank is CauseRank.SILENT)
            return attempt._replace(has_failed=False) if is_well else attempt
        own, said = attempt.ending, _attempt_of(scheduler, info, info.report, list(attempt.logs())).ending
        if own.exit_code is not None or own.signal:  # The job's status may be only a wrapper's.
            said = said._replace(exit_code=own.exit_code, signal=own.signal, remark=own.remark)
        return attempt._replace(has_failed=True, ending=said._replace(explanation=said.explanation or own.explanation))
