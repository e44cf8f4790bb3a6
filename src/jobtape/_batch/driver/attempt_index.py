"""Which attempts a batch's tasks have had. It reads each pack's index once, and a tape only when asked for it."""

import collections
from collections.abc import Iterator

from jobtape._format import keys, packs
from jobtape._format.batches import LaunchId
from jobtape._format.packs import TapeSummary
from jobtape._format.records import RUNNING, Launched
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.ledger import Ledger
from jobtape._store.backends.interface import Entry
from jobtape._store.tape import StoredTape


class Census:
    """A gist's state is RUNNING for as long as its tape has neither an end record nor an exit record."""

    def __init__(self, catalog: Catalog, ledger: Ledger) -> None:
        self._catalog, self._job_key, self._ledger = catalog, ledger.job_key, ledger
        self._gists: dict[int, list[TapeSummary]] = collections.defaultdict(list)
        self._packs: set[Entry] = set()
        self._pack_of: dict[str, Entry] = {}
        self._loose: dict[str, bool] = {}
        self._changed: set[int] = set()

    def look(self) -> set[int]:
        """The tasks that there is news of."""
        lister = self._catalog.lister
        loose = lister.loose_tapes(self._job_key)
        for prefix, listing in loose.items():
            if self._loose.get(prefix) is not (has_end := keys.END in listing.objects or keys.EXIT in listing.objects):
                tape = self._catalog.tape(prefix, listing)
                self._add(self._gist_of(tape) if has_end else self._gist_of(tape, RUNNING))
                self._loose[prefix] = has_end
        self._loose = {prefix: has_end for prefix, has_end in self._loose.items() if prefix in loose}
        for pack in set(lister.packs(self._job_key)) - self._packs:
            for gist in self._gists_in(pack):
                self._pack_of[gist.id] = pack
                self._add(gist)
            self._packs.add(pack)
        changed, self._changed = self._changed, set()
        return changed

    def of(self, task: int) -> list[TapeSummary]:
        """Oldest first."""
        return self._gists.get(task, [])

    def of_launch(self, task: int, launch: LaunchId) -> TapeSummary | None:
        """The newest."""
        return next((gist for gist in reversed(self.of(task)) if launched(gist).id == launch), None)

    def __iter__(self) -> Iterator[TapeSummary]:
        return (gist for gists in self._gists.values() for gist in gists)

    def tape(self, gist: TapeSummary) -> StoredTape:
        prefix, lister = f"{keys.task(self._job_key, gist.task_key)}{gist.id}/", self._catalog.lister
        pack = self._pack_of.get(gist.id)
        listing = (lister.in_pack(pack) or {}).get(prefix) if pack else None
        tape = self._catalog.tape(prefix, listing or lister.tape(prefix))
        launch, attempts = launched(gist), self.of(launched(gist).task)
        tape.number = [one.id for one in attempts].index(gist.id) + 1
        tape.was_requeued = 0 <= launch.run < launched(self.of_launch(launch.task, launch.id) or gist).run
        tape.engine_records = self._ledger
        return tape

    def _gists_in(self, pack: Entry) -> list[TapeSummary]:
        lister = self._catalog.lister
        if (gists := lister.gists_in(pack)) is not None:
            return gists
        return [self._gist_of(self._catalog.tape(*one)) for one in (lister.in_pack(pack) or {}).items()]

    def _gist_of(self, tape: StoredTape, state: str | None = None) -> TapeSummary:
        gist = packs.summarize(tape.prefix, tape.start, None if state else tape.outcome)
        return TapeSummary(gist.task_key, gist.id, state, gist.host, gist.launch) if state else gist

    def _add(self, gist: TapeSummary) -> None:
        if gist.launch and gist not in (known := self._gists[gist.launch.task]):
            if gist.state == RUNNING and any(one.id == gist.id for one in known):
                return  # It is being moved into a pack.
            known[:] = [*(one for one in known if one.id != gist.id), gist]
            if len(known) > 1:
                known.sort(key=lambda one: (launched(one).submission, launched(one).run, one.id))
            self._changed.add(gist.launch.task)


def launched(gist: TapeSummary) -> Launched:
    assert gist.launch
    return gist.launch
