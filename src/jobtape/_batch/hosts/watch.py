"""Watching a batch for a bad host, and keeping its tasks away from those that are known."""

import functools
import os
import time
from collections.abc import Callable, Collection, Iterator

from jobtape._base.settings import Location
from jobtape._base.units import SECOND_US, format_duration, now_us
from jobtape._batch.driver.attempt_index import Census, launched
from jobtape._batch.driver.closer import needs_of
from jobtape._batch.hosts import blame
from jobtape._batch.hosts.blame import Trial
from jobtape._batch.hosts.exclusions import Health
from jobtape._batch.private.manifest import Manifest, Terms
from jobtape._batch.worker.start_records import Starts
from jobtape._format import keys, names, records
from jobtape._format.batches import Eviction
from jobtape._format.records import CACHE_NEED, SUCCEEDED
from jobtape._jobs.ledger import Ledger
from jobtape._system import host


class HostWatch:
    def __init__(
        self, ledger: Ledger, location: Location, manifest: Manifest, starts: Starts, tell: Callable[[str], None]
    ) -> None:
        self._ledger, self._location, self._manifest = ledger, location, manifest
        self._starts, self._tell = starts, tell
        self._health = Health(ledger.backend, host.user_name())
        self._told: set[str] = set()
        self._look_at = 0.0

    def excluded(self, terms: Terms, hosts: Collection[str] | None) -> list[str]:
        """The hosts to keep this batch from. The user is told of each once."""
        needs = {*needs_of(self._manifest, terms, self._location).values(), *blame.program_needs(self._program_of(0))}
        needs.update([blame.GPU] * bool(terms.resources.gpus), [CACHE_NEED] * bool(self._manifest.sources))
        exclusions = self._health.to_avoid(needs, hosts)
        for one in exclusions:
            if one.host not in self._told and (hosts is None or one.host in hosts):
                self._told.add(one.host)
                self._tell(
                    f"avoiding {one.host} for {format_duration((one.until_us - now_us()) / SECOND_US)}: {one.reason}"
                )
        return [exclusion.host for exclusion in exclusions]

    def look(
        self, census: Census, failed: dict[str, Trial], terms: Terms, hosts: Collection[str] | None, is_last: bool
    ) -> None:
        """It weighs every attempt, so it looks the less often the more there are."""
        if not is_last and time.monotonic() < self._look_at:
            return
        began = time.monotonic()
        news = self._health.consider(blame.blame(self._trials(census, failed)))
        self._look_at = time.monotonic() + 20 * (time.monotonic() - began)
        for exclusion in news:
            self._health.record(exclusion)
        for name in {exclusion.host for exclusion in news}.intersection(self.excluded(terms, hosts)):
            eviction = Eviction(name, max(self._ledger.schedule.submissions))
            self._ledger.backend.put(keys.eviction(self._ledger.job_key, name), [records.encode(eviction)])

    def _trials(self, census: Census, failed: dict[str, Trial]) -> Iterator[Trial]:
        for gist in census:
            task = launched(gist).task
            if gist.state == SUCCEEDED:
                yield Trial(task, gist.host, names.time_of_id(gist.id), self._program_of(task), None)
            elif gist.id in failed:
                yield failed[gist.id]._replace(task=task, program=self._program_of(task))

    def _program_of(self, task: int) -> str:
        return self._one_program or blame.program_of(self._starts.command_of(task))

    @functools.cached_property
    def _one_program(self) -> str | None:
        program = blame.program_of([os.fsdecode(word) for word in self._manifest.words])
        first = blame.program_of(self._starts.command_of(0))
        return first if "{" not in program else None
