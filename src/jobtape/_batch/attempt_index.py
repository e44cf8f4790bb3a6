"""Keeps track of a batch's attempts. It reads each pack's index once, and a tape only when it is asked for one."""

import collections
from collections.abc import Iterator, Set

from msgspec.structs import replace

from jobtape._format import keys, packs, states
from jobtape._format.batches import LaunchId
from jobtape._format.packs import TapeSummary
from jobtape._format.records import FAILED, LOST, RUNNING, PlaceInBatch
from jobtape._format.states import AttemptFacts, AttemptOrder
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.ledger import Ledger
from jobtape._store.backends.interface import Entry
from jobtape._store.tape import StoredTape


class AttemptIndex:
    """A summary of each attempt. Its state is RUNNING until its tape has an end record or an exit record."""

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        self._catalog, self._job_key, self._ledger = catalog, ledger.job_key, ledger
        self._summaries: dict[int, list[TapeSummary]] = collections.defaultdict(list)
        self._by_launch: dict[LaunchId, set[int]] = collections.defaultdict(set)
        self._running: dict[LaunchId, set[int]] = collections.defaultdict(set)
        self._packs: set[Entry] = set()
        self._pack_of: dict[str, Entry] = {}
        self._loose: dict[str, bool] = {}
        self._changed: set[int] = set()

    def look(self) -> set[int]:
        """Reads what is new in the store, and returns the tasks that it concerns."""
        lister = self._catalog.lister
        loose = lister.loose_tapes(self._job_key)
        for prefix, listing in loose.items():
            if self._loose.get(prefix) is not (has_end := keys.END in listing.objects or keys.EXIT in listing.objects):
                tape = self._catalog.tape(prefix, listing)
                self._add(self._summarize(tape) if has_end else self._summarize(tape, RUNNING))
                self._loose[prefix] = has_end
        self._loose = {prefix: has_end for prefix, has_end in self._loose.items() if prefix in loose}
        for pack in set(lister.packs(self._job_key)) - self._packs:
            for summary in self._summaries_in(pack):
                self._pack_of[summary.id] = pack
                self._add(summary)
            self._packs.add(pack)
        changed, self._changed = self._changed, set()
        return changed

    def of(self, task: int) -> list[TapeSummary]:
        """Returns a task's attempts, oldest first."""
        return self._summaries.get(task, [])

    def of_launch(self, task: int, launch: LaunchId) -> TapeSummary | None:
        """Returns a task's newest attempt in a launch, or in whichever of the same submission ran it instead."""
        return next((one for one in reversed(self.of(task)) if launched(one).submission == launch[0]), None)

    def newest(self, task: int) -> PlaceInBatch | None:
        """Returns the place of a task's newest attempt."""
        return summaries[-1].launch if (summaries := self._summaries.get(task)) else None

    def tried_by(self, launch: LaunchId) -> Set[int]:
        return self._by_launch.get(launch, frozenset())

    def running_in(self, launch: LaunchId) -> Set[int]:
        """Returns the tasks whose newest attempt in a launch has no record of its end."""
        return self._running.get(launch, frozenset())

    def launch_of(self, task: int) -> LaunchId | None:
        """Returns the launch that has a task in its present round."""
        return self._ledger.schedule.launch_of(task, self.newest(task))

    def is_in_hand(self, task: int) -> bool:
        """Tells whether a launch that has not ended has a task, or may yet take it."""
        return self.launch_of(task) is not None and self._ledger.schedule.end_of(task, self.newest(task)) is None

    def awaits_start(self, task: int, submission: int) -> bool:
        """Tells whether a submission has yet to try a task, and may still do so."""
        launch = self.launch_of(task)
        return bool(launch and launch[0] == submission and task not in self.tried_by(launch) and self.is_in_hand(task))

    def __iter__(self) -> Iterator[TapeSummary]:
        return (summary for summaries in self._summaries.values() for summary in summaries)

    def tape(self, summary: TapeSummary) -> StoredTape:
        prefix, lister = f"{keys.task(self._job_key, summary.task_key)}{summary.id}/", self._catalog.lister
        pack = self._pack_of.get(summary.id)
        listing = (lister.in_pack(pack) or {}).get(prefix) if pack else None
        tape = self._catalog.tape(prefix, listing or lister.tape(prefix))
        tape.join_task(self._position(summary), self._ledger)
        return tape

    def facts(self, task: int) -> list[AttemptFacts]:
        """Returns the facts of a task's attempts. A tape is read only if its summary leaves something open.

        A driver never acts on silence, so it waits for an attempt's record or for the end of its launch.
        """
        attempts, facts = self.of(task), []
        for one in attempts:
            if one.state == RUNNING and launched(one).id not in self._ledger.schedule.ends:
                facts.append(AttemptFacts(one.launch, was_requeued=self.was_requeued(one)))
            elif one.state == RUNNING or (one is attempts[-1] and one.state in (FAILED, LOST)):
                facts.append(replace(self.tape(one).facts, silent_us=0))
            else:
                facts.append(AttemptFacts(one.launch, one.state))
        return facts

    def was_requeued(self, summary: TapeSummary) -> bool:
        return self._position(summary).was_requeued

    def _position(self, summary: TapeSummary) -> AttemptOrder:
        attempts = self.of(launched(summary).task)
        return _positions(attempts)[[one.id for one in attempts].index(summary.id)]

    def _summaries_in(self, pack: Entry) -> list[TapeSummary]:
        lister = self._catalog.lister
        if (summaries := lister.summaries_in(pack)) is not None:
            return summaries
        return [self._summarize(self._catalog.tape(*one)) for one in (lister.in_pack(pack) or {}).items()]

    def _summarize(self, tape: StoredTape, state: str | None = None) -> TapeSummary:
        row = packs.summarize(tape.prefix, tape.start, None if state else tape.outcome)
        return TapeSummary(row.task_key, row.id, state or row.state, row.host, row.launch, row.end_us)

    def _add(self, summary: TapeSummary) -> None:
        if summary.launch and summary not in (known := self._summaries[summary.launch.task]):
            if summary.state == RUNNING and any(one.id == summary.id for one in known):
                return  # It is being moved into a pack.
            known[:] = [*(one for one in known if one.id != summary.id), summary]
            if len(known) > 1:
                known[:] = [one for _, one in sorted(zip(_positions(known), known, strict=True))]
            task, launch = summary.launch.task, summary.launch.id
            self._changed.add(task)
            self._by_launch[launch].add(task)
            if (self.of_launch(task, launch) or summary).state == RUNNING:
                self._running[launch].add(task)
            else:
                self._running[launch].discard(task)


def _positions(attempts: list[TapeSummary]) -> list[AttemptOrder]:
    return states.positions([(one.id, one.launch, None) for one in attempts])


def launched(summary: TapeSummary) -> PlaceInBatch:
    assert summary.launch
    return summary.launch
