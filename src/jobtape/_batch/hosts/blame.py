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


def blame(attempts: Iterable[FinishedAttempt]) -> list[Exclusion]:
    """Returns the hosts to exclude, given the attempts of one job."""
    by_program = collections.defaultdict(list)
    for attempt in attempts:
        if attempt.host and (attempt.failure is None or _could_be_the_host(attempt, attempt.failure)):
            by_program[attempt.program].append(attempt)
    return [exclusion for alike in by_program.values() for exclusion in _blame_program(alike)]


def _could_be_the_host(attempt: FinishedAttempt, failure: Failure) -> bool:
    is_launcher = failure.started and attempt.program.rpartition(" ")[2] in _LAUNCHERS  # It worked on other hosts.
    is_the_source = failure.reason == NOT_STAGED and not attempt.need
    return not (failure.cause in _NEVER_OF_THE_NODE or failure.was_cut_off or is_launcher or is_the_source)


def _blame_program(attempts: list[FinishedAttempt]) -> Iterable[Exclusion]:
    passed = {attempt.task for attempt in attempts if not attempt.failure}
    hosts_failed_on = collections.defaultdict(set)
    last_success_us: dict[str, int] = {}
    for attempt in attempts:
        if attempt.failure:
            hosts_failed_on[attempt.task, attempt.failure.cause].add(attempt.host)
        else:
            last_success_us[attempt.host] = max(last_success_us.get(attempt.host, 0), attempt.time_us)
    failures = [
        (attempt, attempt.failure)
        for attempt in attempts
        if attempt.failure
        and (attempt.task in passed or len(hosts_failed_on[attempt.task, attempt.failure.cause]) == 1)
    ]
    succeeded = collections.Counter(attempt.host for attempt in attempts if not attempt.failure)
    failed = collections.Counter(attempt.host for attempt, _ in failures if attempt.host in succeeded)
    streaks = collections.defaultdict(list)
    for attempt, failure in failures:
        if attempt.time_us > last_success_us.get(attempt.host, 0):
            streaks[attempt.host].append((attempt, failure))
    for host, streak in streaks.items():
        good, bad = succeeded.total() - succeeded[host], failed.total() - failed[host]
        if good and (suspicious := _suspicious(streak, passed, usual_rate=(bad + 1) / (good + bad + 2))):
            attempt, failure = max(suspicious, key=lambda pair: pair[0].time_us)
            tasks = count_of(len({attempt.task for attempt, _ in streak}), "task")
            reason = f"{tasks} failed there, and {good:,} succeeded elsewhere: {failure.cause}: {failure.summary}"
            yield Exclusion(host, _need(attempt, failure), reason, attempt.time_us, attempt.time_us + EXCLUDED_FOR_US)


def _suspicious(
    streak: list[tuple[FinishedAttempt, Failure]], passed: set[Hashable], usual_rate: float
) -> list[tuple[FinishedAttempt, Failure]]:
    """Returns those of a host's latest failures that neither chance nor the tasks themselves would explain."""
    likely = [(attempt, failure) for attempt, failure in streak if failure.cause in _LIKELY_OF_THE_NODE or attempt.need]
    is_sure = any(attempt.task in passed or not one.started or one.cause in _OF_THE_NODE for attempt, one in likely)
    if is_sure or len({attempt.task for attempt, _ in likely}) > 1:
        return likely
    independent = len(
        {(attempt.task in passed, attempt.task if attempt.task in passed else attempt.launch) for attempt, _ in streak}
    )
    return streak if independent >= _LEAST_STREAK and usual_rate**independent < _MOST_CHANCE else []


def _need(attempt: FinishedAttempt, failure: Failure) -> str | None:
    if attempt.need or failure.cause in _MEETS_ANY_JOB:
        return attempt.need
    if failure.cause == "gpu-fault":
        return GPU
    return need("program", attempt.program if failure.started else attempt.program.partition(" ")[0])


def program_needs(program: str) -> set[str]:
    return {need("program", program), need("program", program.partition(" ")[0])}
