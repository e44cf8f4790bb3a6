"""Counts a large batch's tasks from its packs' digests, and lists them from their indexes, without reading the tapes.

Most tasks have had one attempt or none, and are counted a range at a time. A pack's index is read only if one of its
tasks has another attempt too. A task's tapes are read only if one of them is loose, damaged or not the batch's own.
"""

import bisect
import collections
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence

from jobtape._format import keys, packs, ranges, records, states
from jobtape._format.names import time_of_id
from jobtape._format.packs import Digest, TapeRow
from jobtape._format.records import LOST, PlaceInBatch, Start, TapeEnd
from jobtape._format.states import AttemptFacts, TaskFacts
from jobtape._jobs.ledger import Ledger
from jobtape._store.backends.interface import Entry
from jobtape._store.listing import Listing, TapeLister, fetch_index
from jobtape._store.tape import StoredTape

_TRIES_WHILE_JOINING = 5

Map = Callable[[Callable[[Entry], Digest | None], list[Entry]], Iterable[Digest | None]]
"""It works like `map`, and may make its calls side by side."""


class PackFronts:
    """The digests and indexes of a job's packs. One that cannot be trusted is made again from the pack's tapes.

    A pack that has gone reads as None, and sets `has_missed` until the packs are listed again.
    """

    def __init__(self, lister: TapeLister, ledger: Ledger, map_: Map) -> None:
        self.has_missed = False
        self._lister, self._backend, self._job_key, self._map = lister, ledger.backend, ledger.job_key, map_
        self._digests: dict[Entry, Digest | None] = {}
        self._distrusted: set[Entry] = set()

    def digests(self) -> dict[Entry, Digest]:
        """Lists the packs afresh, and returns their digests."""
        for _ in range(_TRIES_WHILE_JOINING):
            listed = self._lister.packs(self._job_key)
            new = [pack for pack in listed if not self._digests.get(pack)]
            self._digests.update(zip(new, self._map(self._digest, new), strict=True))
            if len(found := {pack: digest for pack in listed if (digest := self._digests[pack])}) == len(listed):
                break
        self.has_missed = False
        return found

    def rows(self, pack: Entry, needs_names: bool = False) -> list[TapeRow] | None:
        index = None if pack in self._distrusted else fetch_index(self._backend, pack.key)
        rows = records.decode(index, list[TapeRow])
        if rows and (not needs_names or all(row.task or not row.is_countable for row in rows)):
            return rows
        listings = self.listings(pack)
        return None if listings is None else [_row_from_records(*tape) for tape in listings.items()]

    def listings(self, pack: Entry) -> dict[str, Listing] | None:
        listings = self._lister.in_pack(pack)
        self.has_missed |= listings is None
        return listings

    def _digest(self, pack: Entry) -> Digest | None:
        digest = records.decode(fetch_index(self._backend, pack.key, is_digest=True), Digest)
        last_bytes = self._backend.get(pack.key, max(0, pack.size - packs.END_BYTES), pack.size + 1)
        members = packs.count_members(last_bytes or b"", pack.size)
        if members is None or (digest and digest.members != members):
            self._distrusted.add(pack)
        elif digest:
            return digest
        return None if (rows := self.rows(pack)) is None else packs.digest_of(rows)


class CountedTasks:
    """The tasks of a batch whose tapes need not be read. The others' tapes are in `tapes`, which begins as the loose.

    `facts` has one of each set of tasks that are alike, with how many there are. `attempts` counts theirs by host and
    state, and `spans_us` covers the newest of each. It `is_sound` unless an index names a tape that cannot be read.
    """

    def __init__(
        self,
        fronts: PackFronts,
        ledger: Ledger,
        loose: list[StoredTape],
        read: Callable[[dict[str, Listing]], list[StoredTape]],
    ) -> None:
        self.facts: list[tuple[TaskFacts, int]] = []
        self.attempts = collections.Counter[tuple[str, str]]()
        self.spans_us: list[tuple[int, int]] = []
        self._fronts, self._ledger, self._digests = fronts, ledger, fronts.digests()
        given_up = ledger.claim.driver.given_up if ledger.claim.driver else ()
        self._edges = sorted(ledger.schedule.edges.union(*given_up))
        read_keys, self._read_places = self._needing_tapes(loose)
        packed = self._count_tried(read_keys, self._read_places)
        self.tapes = [*(tape for tape in loose if tape.prefix not in packed), *read(packed)]
        self.is_sound = self._read_places == {tape.start.launch.task for tape in self.tapes if tape.start.launch}
        tried = [*_places_in(self._digests.values()), *ranges.gather(self._read_places)]
        for _, first, end in ranges.cut(ranges.missing(tried, ledger.schedule.size), self._edges):
            if not ledger.schedule.was_removed(first):
                self.facts.append((TaskFacts([], ledger.facts, first), end - first))
        self._end = max([ledger.schedule.size, *(end for _, end in tried)])

    @property
    def vanished(self) -> int:
        """How many have no tape, though their batch has finished."""
        return sum(count for task, count in self.facts if not task.attempts and states.task_state(task) == LOST)

    def __iter__(self) -> Iterator[tuple[int, str, str | None, Sequence[TapeRow]]]:
        """Yields each task's place, state, reason and attempts, in order. An index is read when it is reached."""
        verdicts: dict[object, tuple[str, str | None]] = {}
        for place, rows in self._rows_by_place():
            if place in self._read_places or (not rows and self._ledger.schedule.was_removed(place)):
                continue
            kinds = [(row.launch and row.launch.id, row.state, row.reason) for row in rows]
            if (verdict := verdicts.get(kind := (bisect.bisect_right(self._edges, place), *kinds))) is None:
                facts = self._facts_of(place, rows)
                verdict = verdicts[kind] = states.task_state(facts), self._ledger.reason_for(facts)
            yield place, *verdict, rows

    def _needing_tapes(self, loose: list[StoredTape]) -> tuple[set[str], set[int]]:
        """Returns the keys and the places of the tasks that have a tape which no row can stand for."""
        found = [(keys.task_key_in(tape.prefix), tape.start.launch) for tape in loose]
        for pack in (pack for pack, digest in self._digests.items() if digest.others):
            found += [(row.task_key, row.launch) for row in self._fronts.rows(pack) or () if not row.is_countable]
        task_keys = {task_key for task_key, _ in found}
        for pack in self._digests if not all(launch for _, launch in found) else ():  # Only its key tells its task.
            found += [(row.task_key, row.launch) for row in self._fronts.rows(pack) or () if row.task_key in task_keys]
        return task_keys, {launch.task for _, launch in found if launch}

    def _count_tried(self, read_keys: set[str], read_places: set[int]) -> dict[str, Listing]:
        """Counts the tasks that have had an attempt, except for those given. Returns the packed tapes of those."""
        shared = read_places.union(ranges.overlap(_places_in(self._digests.values())))
        in_order, listings = sorted(shared), dict[str, Listing]()
        retried: dict[int, list[TapeRow]] = collections.defaultdict(list)
        for pack, digest in self._digests.items():
            if not digest.others and not ranges.has_any(_places_in([digest]), in_order):
                self._count(digest)
                continue
            rows, single, wanted = self._fronts.rows(pack) or [], [], set()
            tries = collections.Counter(row.launch.task for row in rows if row.launch)
            for row in rows:
                if not row.launch or row.task_key in read_keys or row.launch.task in read_places:
                    wanted.add(row.id)
                elif row.launch.task in shared or tries[row.launch.task] > 1:
                    retried[row.launch.task].append(row)
                else:
                    single.append(row)
            self._count(packs.digest_of(single))
            in_pack = (self._fronts.listings(pack) if wanted else None) or {}
            listings |= {prefix: one for prefix, one in in_pack.items() if keys.id_in(prefix) in wanted}
        for place, copies in retried.items():
            attempts = _in_order(copies)
            self.facts.append((self._facts_of(place, attempts), 1))
            self.attempts.update((row.host, row.state) for row in attempts)
            self.spans_us.append((time_of_id(attempts[-1].id), attempts[-1].end_us))
        return listings

    def _count(self, digest: Digest) -> None:
        for tally in digest.tallies:
            counts = collections.Counter[int]()
            for run, first, end in ranges.cut(tally.tasks, self._edges):
                counts[self._edges[run - 1]] += end - first
            for place, count in counts.items():  # The ledger says the same of every task from one edge to the next.
                attempt = AttemptFacts(PlaceInBatch(place, *tally.launch, 0), tally.state, tally.reason)
                self.facts.append((TaskFacts([attempt], self._ledger.facts, place), count))
            self.attempts[tally.host, tally.state] += counts.total()
        if digest.tallies:
            self.spans_us.append((digest.began_us, digest.ended_us))

    def _facts_of(self, place: int, rows: Sequence[TapeRow]) -> TaskFacts:
        return TaskFacts([AttemptFacts(row.launch, row.state, row.reason) for row in rows], self._ledger.facts, place)

    def _rows_by_place(self) -> Iterator[tuple[int, Sequence[TapeRow]]]:
        seen, unread = set(self._digests), sorted(_by_first_place(self._digests))
        held: dict[int, list[TapeRow]] = collections.defaultdict(list)
        for place in range(self._end):
            while unread and unread[0][0] <= place:
                if (rows := self._fronts.rows(heapq.heappop(unread)[1], needs_names=True)) is None:
                    joined = self._fronts.digests()  # Its tapes are in a pack that we have not seen.
                    unread = sorted([*unread, *_by_first_place({one: joined[one] for one in joined.keys() - seen})])
                    seen.update(joined)
                for row in rows or ():
                    if row.launch and row.launch.task >= place:
                        held[row.launch.task].append(row)
            yield place, _in_order(held.pop(place, ()))


def count(
    fronts: PackFronts, ledger: Ledger, loose: list[StoredTape], read: Callable[[dict[str, Listing]], list[StoredTape]]
) -> CountedTasks | None:
    """Counts a batch's tasks, and does so again if its packs were joined meanwhile. None means to read it whole."""
    for _ in range(_TRIES_WHILE_JOINING):
        counted = CountedTasks(fronts, ledger, loose, read)
        if not fronts.has_missed:
            return counted if counted.is_sound else None
    return counted


def _places_in(digests: Iterable[Digest]) -> list[tuple[int, int]]:
    return [run for digest in digests for tally in digest.tallies for run in tally.tasks]


def _by_first_place(digests: dict[Entry, Digest]) -> Iterator[tuple[int, Entry]]:
    return ((min(places)[0], pack) for pack, digest in digests.items() if (places := _places_in([digest])))


def _in_order(rows: Sequence[TapeRow]) -> Sequence[TapeRow]:
    """Sorts a task's attempts, oldest first. One that is in several packs counts once."""
    if len(rows) < 2:
        return rows
    rows = list({row.id: row for row in rows}.values())
    positions = states.positions([(row.id, row.launch, None) for row in rows])
    return [row for _, row in sorted(zip(positions, rows, strict=True), key=lambda pair: pair[0])]


def _row_from_records(prefix: str, listing: Listing) -> TapeRow:
    start = records.decode(listing.backend.get(prefix + keys.START), Start)
    end = records.decode(listing.backend.get(prefix + keys.END), TapeEnd)
    return packs.summarize(prefix, start, end.outcome if end else None)
