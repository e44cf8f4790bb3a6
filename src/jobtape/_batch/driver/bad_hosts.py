"""Decides which hosts are at fault for a job's failures, remembers them, and keeps batches away from them.

A host is suspect for what has failed there since its last success, and only if the same program has succeeded
elsewhere. A task that has failed in the same way on another host, and never succeeded, counts against no host. Each
user has their own list of exclusions, which outlasts a job.
"""

import collections
import functools
import os
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtape._base.units import SECOND_US, count_of, format_duration, now_us
from jobtape._batch.attempt_index import launched
from jobtape._batch.driver.open_batch import OpenBatch
from jobtape._batch.driver.policy import Failure
from jobtape._format import keys, names, records
from jobtape._format.batches import Exclusion, HostEviction, HostPardon, need
from jobtape._format.records import CACHE_NEED, NOT_STAGED, SUCCEEDED
from jobtape._schedulers import runs_locally
from jobtape._store.backends.interface import Backend
from jobtape._system.host import user_name

EXCLUDED_FOR_US = 6 * 3600 * SECOND_US
GPU_NEED = "gpu"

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


def program_of(command: Sequence[str], script_name: str | None = None) -> str:
    """Names the program that a command runs. An interpreter says little, so its script's first word is added.

    `script_name` is given if the command runs a scheduler's copy of a script, whose own name is the same in every job.
    """
    name = os.path.basename(command[0]) if command else ""
    if script_name:
        return f"{name} {script_name}"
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
        return GPU_NEED
    return need("program", attempt.program if failure.started else attempt.program.partition(" ")[0])


class HostExclusions:
    """A snapshot of the exclusions that are in force."""

    def __init__(self, backend: Backend, user: str) -> None:
        self._backend = backend
        self._user = user
        self._pardons: dict[str, int] = {}
        self._exclusions: dict[tuple[str, str | None], Exclusion] = {}
        objects = {entry.key: backend.get(entry.key) for entry in backend.walk(keys.nodes(user))}
        for key, data in objects.items():
            if keys.is_pardon(key) and (pardon := records.decode(data, HostPardon)):
                self._pardons[pardon.host] = pardon.time_us
        self.consider(filter(None, (records.decode(data, Exclusion) for data in objects.values())))

    @property
    def exclusions(self) -> list[Exclusion]:
        """The exclusions that have not expired, newest first."""
        live = (exclusion for exclusion in self._exclusions.values() if exclusion.until_us > now_us())
        return sorted(live, key=lambda exclusion: -exclusion.time_us)

    def consider(self, exclusions: Iterable[Exclusion]) -> list[Exclusion]:
        """Takes in the exclusions that have neither expired nor been forgiven, and returns those that are new."""
        news = []
        for one in exclusions:
            if one.until_us > now_us() and one.time_us > self._pardons.get(one.host, 0):
                if (known := self._exclusions.get((one.host, one.need))) is None or known.until_us <= now_us():
                    news.append(one)
                if known is None or known.time_us <= one.time_us:
                    self._exclusions[one.host, one.need] = one
        return news

    def record(self, exclusion: Exclusion) -> None:
        self._backend.put(keys.exclusion(self._user, exclusion.host, exclusion.need), [records.encode(exclusion)])

    def forgive(self, host: str) -> None:
        self._backend.put(keys.pardon(self._user, host), [records.encode(HostPardon(host, now_us()))])
        self._backend.delete([keys.exclusion(self._user, *key) for key in self._exclusions if key[0] == host])

    def to_avoid(self, needs: Collection[str] | None, hosts: Collection[str] | None) -> list[Exclusion]:
        """Returns an exclusion for each host where a job with these needs would fail, but spares one of `hosts`."""
        chosen: dict[str, Exclusion] = {}
        for one in self.exclusions:
            applies = needs is None or one.need is None or one.need in needs
            if applies and (not hosts or any(host not in chosen and host != one.host for host in hosts)):
                chosen.setdefault(one.host, one)
        return list(chosen.values())


class HostWatch:
    """Watches a running batch for bad hosts."""

    def __init__(self, batch: OpenBatch) -> None:
        self._batch = batch
        self._announced: set[str] = set()
        self._look_at = 0.0

    def excluded(self, round_number: int) -> list[str]:
        """Returns the hosts that a round should avoid. The user is told of each once."""
        batch, hosts, program = self._batch, self._batch.hosts(round_number), self._program_of(0)
        needs = {*batch.needs(round_number).values(), need("program", program), need("program", program.split(" ")[0])}
        needs.update([GPU_NEED] * bool(batch.options(round_number).resources.gpus))
        needs.update([CACHE_NEED] * bool(batch.manifest.sources))
        exclusions = self._exclusions.to_avoid(needs, hosts)
        for one in exclusions:
            if one.host not in self._announced and (hosts is None or one.host in hosts):
                self._announced.add(one.host)
                duration = format_duration((one.until_us - now_us()) / SECOND_US)
                batch.notify(f"avoiding {one.host} for {duration}: {one.reason}")
        return [exclusion.host for exclusion in exclusions]

    def look(self, failed: dict[str, FinishedAttempt], is_last: bool) -> None:
        """Excludes the hosts that are at fault. This weighs every attempt, so a large batch does it less often."""
        ledger, last_round, began = self._batch.ledger, self._batch.schedule.last_round, time.monotonic()
        is_due = is_last or began >= self._look_at
        if not (failed and is_due) or runs_locally(self._batch.options(last_round).engine):
            return
        news = self._exclusions.consider(blame(self._finished_attempts(failed)))
        self._look_at = time.monotonic() + 20 * (time.monotonic() - began)
        for exclusion in news:
            self._exclusions.record(exclusion)
        for name in {exclusion.host for exclusion in news}.intersection(self.excluded(last_round)):
            eviction = HostEviction(name, max(ledger.schedule.submissions))
            ledger.backend.put(keys.eviction(ledger.job_key, name), [records.encode(eviction)])

    def _finished_attempts(self, failed: dict[str, FinishedAttempt]) -> Iterator[FinishedAttempt]:
        for summary in self._batch.attempt_index:
            task = launched(summary).task
            if summary.state == SUCCEEDED:
                yield FinishedAttempt(task, summary.host, names.time_of_id(summary.id), self._program_of(task), None)
            elif summary.id in failed:
                yield failed[summary.id]._replace(task=task, program=self._program_of(task))

    def _program_of(self, task: int) -> str:
        return self._one_program or program_of(self._batch.start_records.command_of(task))

    @functools.cached_property
    def _one_program(self) -> str | None:
        program = program_of([os.fsdecode(word) for word in self._batch.manifest.words])
        return None if "{" in program else program_of(self._batch.start_records.command_of(0))

    @functools.cached_property
    def _exclusions(self) -> HostExclusions:
        return HostExclusions(self._batch.ledger.backend, user_name())
