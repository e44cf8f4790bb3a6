"""Remembers bad hosts, and keeps batches away from them. Each user has their own list, which outlasts a job."""

import functools
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from jobtape._base.settings import Location
from jobtape._base.units import SECOND_US, format_duration, now_us
from jobtape._batch.driver.attempt_index import AttemptIndex, launched
from jobtape._batch.driver.closer import needs_of
from jobtape._batch.hosts import blame
from jobtape._batch.hosts.blame import FinishedAttempt
from jobtape._batch.private.manifest import BatchOptions, Manifest
from jobtape._batch.worker.start_records import StartRecords
from jobtape._format import keys, names, records
from jobtape._format.batches import Eviction, Exclusion, Pardon
from jobtape._format.records import CACHE_NEED, SUCCEEDED
from jobtape._jobs.ledger import Ledger
from jobtape._store.backends.interface import Backend
from jobtape._system import host


class HostExclusions:
    """A snapshot of the exclusions that are in force."""

    def __init__(self, backend: Backend, user: str) -> None:
        self._backend = backend
        self._user = user
        self._pardons: dict[str, int] = {}
        self._exclusions: dict[tuple[str, str | None], Exclusion] = {}
        objects = {entry.key: backend.get(entry.key) for entry in backend.walk(keys.nodes(user))}
        for key, data in objects.items():
            if keys.is_pardon(key) and (pardon := records.decode(data, Pardon)):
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
        self._backend.put(keys.pardon(self._user, host), [records.encode(Pardon(host, now_us()))])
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

    def __init__(
        self,
        ledger: Ledger,
        location: Location,
        manifest: Manifest,
        start_records: StartRecords,
        notify: Callable[[str], None],
    ) -> None:
        self._ledger, self._location, self._manifest = ledger, location, manifest
        self._start_records, self._notify = start_records, notify
        self._exclusions = HostExclusions(ledger.backend, host.user_name())
        self._announced: set[str] = set()
        self._look_at = 0.0

    def excluded(self, options: BatchOptions, hosts: Collection[str] | None) -> list[str]:
        """Returns the hosts that this batch should avoid. The user is told of each once."""
        needs = {*needs_of(self._manifest, options, self._location).values(), *blame.program_needs(self._program_of(0))}
        needs.update([blame.GPU] * bool(options.resources.gpus), [CACHE_NEED] * bool(self._manifest.sources))
        exclusions = self._exclusions.to_avoid(needs, hosts)
        for one in exclusions:
            if one.host not in self._announced and (hosts is None or one.host in hosts):
                self._announced.add(one.host)
                self._notify(
                    f"avoiding {one.host} for {format_duration((one.until_us - now_us()) / SECOND_US)}: {one.reason}"
                )
        return [exclusion.host for exclusion in exclusions]

    def look(
        self,
        attempt_index: AttemptIndex,
        failed: dict[str, FinishedAttempt],
        options: BatchOptions,
        hosts: Collection[str] | None,
        is_last: bool,
    ) -> None:
        """Excludes the hosts that are at fault. This weighs every attempt, so a large batch does it less often."""
        if not is_last and time.monotonic() < self._look_at:
            return
        began = time.monotonic()
        news = self._exclusions.consider(blame.blame(self._finished_attempts(attempt_index, failed)))
        self._look_at = time.monotonic() + 20 * (time.monotonic() - began)
        for exclusion in news:
            self._exclusions.record(exclusion)
        for name in {exclusion.host for exclusion in news}.intersection(self.excluded(options, hosts)):
            eviction = Eviction(name, max(self._ledger.schedule.submissions))
            self._ledger.backend.put(keys.eviction(self._ledger.job_key, name), [records.encode(eviction)])

    def _finished_attempts(
        self, attempt_index: AttemptIndex, failed: dict[str, FinishedAttempt]
    ) -> Iterator[FinishedAttempt]:
        for summary in attempt_index:
            task = launched(summary).task
            if summary.state == SUCCEEDED:
                yield FinishedAttempt(task, summary.host, names.time_of_id(summary.id), self._program_of(task), None)
            elif summary.id in failed:
                yield failed[summary.id]._replace(task=task, program=self._program_of(task))

    def _program_of(self, task: int) -> str:
        return self._one_program or blame.program_of(self._start_records.command_of(task))

    @functools.cached_property
    def _one_program(self) -> str | None:
        program = blame.program_of([os.fsdecode(word) for word in self._manifest.words])
        first = blame.program_of(self._start_records.command_of(0))
        return first if "{" not in program else None
