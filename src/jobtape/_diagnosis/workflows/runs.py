"""Finds the run that a path stands for, and turns its steps into attempts."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from jobtape._diagnosis.diagnosis import CauseRank, diagnose
from jobtape._diagnosis.evidence import AttemptEvidence, Log
from jobtape._diagnosis.log_files import FileLog, LogOpener, modified_us
from jobtape._diagnosis.rules import Rulebook
from jobtape._diagnosis.scheduler_jobs import Witness
from jobtape._diagnosis.workflows import nextflow, snakemake
from jobtape._diagnosis.workflows.steps import Run, Step

_MANAGERS = (snakemake, nextflow)


class FoundRun(NamedTuple):
    """A run with its manager's log. Nextflow's work folders have steps and no log."""

    run: Run
    log: FileLog | None


def find_run(path: str, opener: LogOpener, notify: Callable[[str], None]) -> FoundRun | None:
    """Reads the run whose log a path is, or the newest that was started in a folder."""
    if os.path.isdir(path):
        logs = [(log, manager) for manager in _MANAGERS if (log := manager.newest_log(path))]
        if not logs and (steps := nextflow.steps_in(path)):
            return FoundRun(Run(steps, Step(path, has_failed=False)), None)
    else:
        logs = [(path, manager) for manager in _MANAGERS if manager.is_log(path)]
    if not logs:
        return None
    log_path, manager = max(logs, key=lambda found: modified_us(found[0]))
    if log_path != path:
        notify(f"the newest run of {manager.TITLE} there is {log_path}")
    log = opener.open(manager.fullest_copy(log_path))
    return FoundRun(manager.read(log_path, log.read(0, log.size) if log.held else b""), log)


def attempts_of(found: FoundRun, opener: LogOpener, witness: Witness, rulebook: Rulebook) -> list[AttemptEvidence]:
    """Returns an attempt for each step that has ended, and one for the run if no step accounts for how that went."""
    (steps, whole, _), attempts = found.run, []
    if whole.has_failed:  # The steps that were still going went down with the run.
        steps = [step for step in steps if step.has_failed is not None]
    witness.ask([step.job for step in steps if step.job and step.has_failed is not False])
    running_before = witness.running
    for step in steps:
        attempt = witness.with_verdict(_attempt(step, witness.output_paths(step.job), found.log, opener), step.job)
        # A step with no end is told of only by its run, unless it has none or the step's own log shows trouble.
        if attempt and (attempt.has_failed is not None or not found.log or _ends_in_trouble(attempt, rulebook)):
            attempts.append(attempt)
    has_failed_step = any(one.has_failed is not False and not one.is_recovered for one in attempts)
    is_unexplained = whole.has_failed and (not has_failed_step or whole.ending.explanation)
    if is_unexplained or (whole.has_failed is None and witness.running == running_before):
        attempts.append(_attempt(whole, (), found.log, opener)._replace(has_failed=True))
    elif whole.has_failed is False and not attempts:
        attempts.append(_attempt(whole, (), found.log, opener))
    return attempts


def _attempt(step: Step, more_paths: tuple[str, ...], run_log: FileLog | None, opener: LogOpener) -> AttemptEvidence:
    @functools.cache
    def logs() -> list[Log]:
        own = [log for log in opener.open_those_there([*step.paths, *more_paths]) if log.held]
        parts = [None if own else step.quotation, step.report]
        return [*own, *(run_log.part(span) for span in parts if span and run_log)]

    source = f"{step.task} ({step.job.label})" if step.job else step.task
    return AttemptEvidence(source, step.task, step.has_failed, logs, step.ending, is_recovered=step.is_recovered)


def _ends_in_trouble(attempt: AttemptEvidence, rulebook: Rulebook) -> bool:
    diagnosis = diagnose(rulebook, attempt, 0)
    return diagnosis is not None and diagnosis.rank is CauseRank.ROOT
