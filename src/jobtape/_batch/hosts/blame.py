"""Decides which hosts are at fault for a job's failures. This is policy alone, and does no I/O.

A host is suspect for what has failed there since its last success, and only if the same program has succeeded
elsewhere. A task that has failed in the same way on another host, and never succeeded, counts against no host.
"""

import collections
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from jobtape._base.units import SECOND_US, count_of
from jobtape._batch.driver.retry import Failure
from jobtape._format.batches import Exclusion, need
from jobtape._format.records import NOT_STAGED

EXCLUDED_FOR_US = 6 * 3600 * SECOND_US
GPU = "gpu"

_OF_THE_NODE = ("node-failure", "gpu-fault")
_LIKELY_OF_THE_NODE = (*_OF_THE_NODE, "missing-executable", "missing-library", "filesystem", "disk-full")
_MEETS_ANY_JOB = ("node-failure", "filesystem", "disk-full")
_NEVER_OF_THE_NODE = ("out-of-memory", "time-limit", "cancelled", "preempted")
_LEAST_STREAK = 3
_MOST_CHANCE = 0.01
_LAUNCHERS = ("srun", "mpirun", "mpiexec", "orterun", "prterun", "jsrun", "aprun", "blaunch", "ssh", "pdsh", "clush")
_INTERPRETERS = ("sh", "bash", "dash", "zsh", "env", "python", "Rscript", "R", "perl", "java", "julia", "node")


class FinishedAttempt(NamedTuple):
    """An attempt that has ended. A launch's tasks are neighbours, so `launch` tells which failures are independent.

    `need` is what a later job must have to meet the same fault, if that is not the program.
    """

    task: Hashable
    host: str
    time_us: int
    program: str
    launch: Hashable
    failure: Failure | None = None
    need: str | None = None


def program_of(command: Sequence[str]) -> str:
    """Names the program that a command runs. An interpreter says little, so its script's first word is added."""
    name = os.path.basename(command[0]) if command else ""
    if name.rstrip("0123456789.") not in _INTERPRETERS:
        return name
    words = (word.removeprefix('_values=("$@"); ') for word in command[1:] if word != "pipefail")
    script = next((word.split()[0] for word in words if word.strip() and not word.startswith("-")), "")
    return f"{name} {os.path.basename(script)}".strip()


def blame(trials: Iterable[FinishedAttempt]) -> list[Exclusion]:
    """Returns the hosts to exclude, given the attempts of one job."""
    by_program = collections.defaultdict(list)
    for trial in trials:
        if trial.host and (trial.failure is None or _could_be_the_host(trial, trial.failure)):
            by_program[trial.program].append(trial)
    return [exclusion for alike in by_program.values() for exclusion in _blame_program(alike)]


def _could_be_the_host(trial: FinishedAttempt, failure: Failure) -> bool:
    is_launcher = failure.started and trial.program.rpartition(" ")[2] in _LAUNCHERS  # It worked on other hosts.
    is_the_source = failure.reason == NOT_STAGED and not trial.need
    return not (failure.cause in _NEVER_OF_THE_NODE or failure.was_cut_off or is_launcher or is_the_source)


def _blame_program(trials: list[FinishedAttempt]) -> Iterable[Exclusion]:
    passed = {trial.task for trial in trials if not trial.failure}
    hosts_failed_on = collections.defaultdict(set)
    last_success_us: dict[str, int] = {}
    for trial in trials:
        if trial.failure:
            hosts_failed_on[trial.task, trial.failure.cause].add(trial.host)
        else:
            last_success_us[trial.host] = max(last_success_us.get(trial.host, 0), trial.time_us)
    failures = [
        (trial, trial.failure)
        for trial in trials
        if trial.failure and (trial.task in passed or len(hosts_failed_on[trial.task, trial.failure.cause]) == 1)
    ]
    succeeded = collections.Counter(trial.host for trial in trials if not trial.failure)
    failed = collections.Counter(trial.host for trial, _ in failures if trial.host in succeeded)
    streaks = collections.defaultdict(list)
    for trial, failure in failures:
        if trial.time_us > last_success_us.get(trial.host, 0):
            streaks[trial.host].append((trial, failure))
    for host, streak in streaks.items():
        good, bad = succeeded.total() - succeeded[host], failed.total() - failed[host]
        if good and (suspicious := _suspicious(streak, passed, usual_rate=(bad + 1) / (good + bad + 2))):
            trial, failure = max(suspicious, key=lambda pair: pair[0].time_us)
            tasks = count_of(len({trial.task for trial, _ in streak}), "task")
            reason = f"{tasks} failed there, and {good:,} succeeded elsewhere: {failure.cause}: {failure.summary}"
            yield Exclusion(host, _need(trial, failure), reason, trial.time_us, trial.time_us + EXCLUDED_FOR_US)


def _suspicious(
    streak: list[tuple[FinishedAttempt, Failure]], passed: set[Hashable], usual_rate: float
) -> list[tuple[FinishedAttempt, Failure]]:
    """Returns those of a host's latest failures that neither chance nor the tasks themselves would explain."""
    likely = [(trial, failure) for trial, failure in streak if failure.cause in _LIKELY_OF_THE_NODE or trial.need]
    is_sure = any(trial.task in passed or not one.started or one.cause in _OF_THE_NODE for trial, one in likely)
    if is_sure or len({trial.task for trial, _ in likely}) > 1:
        return likely
    independent = len(
        {(trial.task in passed, trial.task if trial.task in passed else trial.launch) for trial, _ in streak}
    )
    return streak if independent >= _LEAST_STREAK and usual_rate**independent < _MOST_CHANCE else []


def _need(trial: FinishedAttempt, failure: Failure) -> str | None:
    if trial.need or failure.cause in _MEETS_ANY_JOB:
        return trial.need
    if failure.cause == "gpu-fault":
        return GPU
    return need("program", trial.program if failure.started else trial.program.partition(" ")[0])


def program_needs(program: str) -> set[str]:
    return {need("program", program), need("program", program.partition(" ")[0])}
