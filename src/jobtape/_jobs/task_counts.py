"""Counts a large batch's tasks from its packs' digests, and lists them from their indexes, without reading the tapes.

Most tasks are counted a range at a time. A pack's index is read only if the digests do not tell in which order a task's
attempts came. A task's tapes are read only if one of them is loose, damaged or not the batch's own.
Tasks that a later edition has dropped are not counted.
"""

import bisect
import collections
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jobtape._format import keys, packs, ranges, records, states
from jobtape._format.packs import Digest, Tally, TapeRow
from jobtape._format.records import FAILED, LOST, PlaceInBatch, Start, TapeEnd
from jobtape._format.states import AttemptFacts, TaskFacts
from jobtape._jobs.ledger import Ledger
from jobtape._store.backends.interface import Entry
from jobtape._store.listing import Listing, TapeLister, fetch_index
from jobtape._store.tape import StoredTape

_TRIES_WHILE_JOINING = 5
_ALL_TIME_US = -(1 << 63), 1 << 63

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
        self._fronts, self._ledger, self._digests, self._read = fronts, ledger, fronts.digests(), read
        given_up = ledger.claim.driver.given_up if ledger.claim.driver else ()
        self._edges = sorted(ledger.schedule.edges.union(*given_up))
        read_keys, self._read_places, doubles = self._irregular(loose)
        packed = self._count_tried(read_keys, self._read_places | doubles)
        self.tapes = [*(tape for tape in loose if tape.prefix not in packed), *read(packed)]
        self.is_sound = self._read_places == {tape.start.launch.task for tape in self.tapes if tape.start.launch}
        tried = [*_places_in(self._digests.values()), *ranges.gather(self._read_places)]
        for _, first, end in ranges.cut(ranges.missing(tried, ledger.schedule.size), self._edges):
            if not (ledger.schedule.was_removed(first) or ledger.schedule.is_dropped(first)):
                self.facts.append((TaskFacts([], ledger.facts, first), end - first))
        self._end = max([ledger.schedule.size, *(end for _, end in tried)])

    @property
    def vanished(self) -> int:
        """How many have no tape from their last round, though their batch has finished."""
        return sum(count for task, count in self.facts if states.has_vanished(task))

    def some_failures(self, most: int, most_packs: int) -> list[StoredTape]:
        """Reads the last attempts of a few of the tasks that failed or were lost, each tally's in turn."""
        tallies = [(tally, pack) for pack, digest in self._digests.items() for tally in digest.tallies]
        tallies.sort(key=lambda one: (-one[0].launch[0], one[0].span_us))
        failing = [(tally, pack) for tally, pack in tallies if tally.state in (FAILED, LOST)]
        unseen = sorted({place for tally, _ in failing for place in ranges.spread(tally.tasks)} - self._read_places)
        last = {place: tally for tally, _ in reversed(tallies) for place in ranges.among(tally.tasks, unseen)}
        chosen: dict[Entry, list[list[int]]] = collections.defaultdict(list)
        for tally, pack in failing:
            own = (place for place in ranges.spread(tally.tasks) if last.get(place) is tally)
            places = list(itertools.islice(itertools.filterfalse(self._ledger.schedule.is_dropped, own), most))
            if places and (pack in chosen or len(chosen) < most_packs):
                chosen[pack].append(places)
        in_turn = itertools.chain(*itertools.zip_longest(*itertools.chain(*chosen.values())))
        wanted = set(itertools.islice((place for place in in_turn if place is not None), most))
        listings: dict[str, Listing] = {}
        for pack in chosen:
            ids = {row.id for row in self._fronts.rows(pack) or () if row.launch and row.launch.task in wanted}
            in_pack = (self._fronts.listings(pack) if ids else None) or {}
            listings |= {prefix: one for prefix, one in in_pack.items() if keys.id_in(prefix) in ids}
        return self._read(listings)

    def __iter__(self) -> Iterator[tuple[int, str, str | None, Sequence[TapeRow]]]:
        """Yields each task's place, state, reason and attempts, in order. An index is read when it is reached."""
        verdicts: dict[object, tuple[str, str | None]] = {}
        schedule = self._ledger.schedule
        for place, rows in self._rows_by_place():
            if place in self._read_places or schedule.is_dropped(place) or (not rows and schedule.was_removed(place)):
                continue
            kinds = [(row.launch and row.launch.id, row.state, row.reason) for row in rows]
            if (verdict := verdicts.get(kind := (bisect.bisect_right(self._edges, place), *kinds))) is None:
                facts = TaskFacts(list(map(_facts_of, rows)), self._ledger.facts, place)
                verdict = verdicts[kind] = states.task_state(facts), self._ledger.reason_for(facts)
            yield place, *verdict, rows

    def _irregular(self, loose: list[StoredTape]) -> tuple[set[str], set[int], set[int]]:
        """Returns the keys and the places of the tasks whose tapes must be read, and the places twice in one pack."""
        found, doubles = [(keys.task_key_in(tape.prefix), tape.start.launch) for tape in loose], set[int]()
        for pack in (pack for pack, digest in self._digests.items() if digest.others):
            rows = self._fronts.rows(pack) or []
            found += [(row.task_key, row.launch) for row in rows if not row.is_countable]
            doubles.update(ranges.overlap((row.launch.task, row.launch.task + 1) for row in rows if row.launch))
        task_keys = {task_key for task_key, _ in found}
        for pack in self._digests if not all(launch for _, launch in found) else ():  # Only its key tells its task.
            found += [(row.task_key, row.launch) for row in self._fronts.rows(pack) or () if row.task_key in task_keys]
        return task_keys, {launch.task for _, launch in found if launch}, doubles

    def _count_tried(self, read_keys: set[str], unclear: set[int]) -> dict[str, Listing]:
        """Counts the tasks that have had an attempt, and returns the packed tapes of those that must be read instead.

        The digests do not tell all the attempts of the `unclear` ones.
        """
        apart = sorted(unclear.union(ranges.overlap(_places_in(self._digests.values()))))
        retried: dict[int, list[TapeRow]] = collections.defaultdict(list)
        for tally in (tally for digest in self._digests.values() for tally in digest.tallies):
            places = list(ranges.among(tally.tasks, apart))
            self._count(tally, places)
            for place in places:
                retried[place].append(_row_like(tally, place))
        unclear.update(place for place, rows in retried.items() if len({row.id for row in rows}) < len(rows))
        retried = collections.defaultdict(list, {place: retried[place] for place in retried.keys() - unclear})
        in_order, listings = sorted(unclear), dict[str, Listing]()
        for pack, digest in self._digests.items():
            wanted = set()
            for row in self._fronts.rows(pack) or () if digest.others or _has_any(digest, in_order) else ():
                if not row.launch or row.task_key in read_keys or row.launch.task in self._read_places:
                    wanted.add(row.id)
                elif row.launch.task in unclear:
                    retried[row.launch.task].append(row)
            in_pack = (self._fronts.listings(pack) if wanted else None) or {}
            listings |= {prefix: one for prefix, one in in_pack.items() if keys.id_in(prefix) in wanted}
        newest: dict[int, TapeRow | None] = dict.fromkeys(apart)
        schedule = self._ledger.schedule
        for place, copies in retried.items():
            if schedule.is_dropped(place):
                continue
            *_, newest[place] = attempts = _in_order(copies)
            self.facts.append((TaskFacts(list(map(_facts_of, attempts)), self._ledger.facts, place), 1))
            self.attempts.update((row.host, row.state) for row in attempts)
        runs = ranges.cut([(0, schedule.size)], self._edges)
        dropped = tuple((first, end) for _, first, end in runs if schedule.is_dropped(first))
        self._find_spans(newest | dict.fromkeys(ranges.spread(dropped)))
        return listings

    def _count(self, tally: Tally, but: list[int]) -> None:
        counts = collections.Counter[int]()
        for run, first, end in ranges.cut(tally.tasks, self._edges):
            counts[run] += end - first
        counts -= collections.Counter(bisect.bisect_right(self._edges, place) for place in but)
        for run, count in counts.items():  # The ledger says the same of every task from one edge to the next.
            if self._ledger.schedule.is_dropped(place := self._edges[run - 1]):
                continue
            self.facts.append((TaskFacts([_facts_of(_row_like(tally, place))], self._ledger.facts, place), count))
            self.attempts[tally.host, tally.state] += count

    def _find_spans(self, newest: dict[int, TapeRow | None]) -> None:
        """Finds the first start and the last end. Of the places in `newest`, only the attempt that it gives counts.

        A tally that has such a place only bounds the times. So the index is read, but only if its bound is a record.
        """

        def counts(row: TapeRow) -> bool:
            last = newest.get(row.launch.task, row) if row.launch else None
            return last is not None and last.id in (row.id, _id_like(row.launch.submission if row.launch else 0))

        places, bounds = sorted(newest), list[tuple[tuple[int, int], Entry]]()
        for pack, digest in self._digests.items():
            bounds += [(_ALL_TIME_US, pack)] * bool(digest.others)
            for tally in digest.tallies:
                lasts = [newest[place] for place in ranges.among(tally.tasks, places)]
                outdated = sum(not (last and last.launch and last.launch.id == tally.launch) for last in lasts)
                if not outdated and all(last and last.id == _id_like(tally.launch[0]) for last in lasts):
                    self.spans_us.append(tally.span_us)
                elif outdated < sum(end - first for first, end in tally.tasks):
                    bounds.append((tally.span_us, pack))
        opened = set()
        for side, sign in ((0, 1), (1, -1)):
            for bound, pack in sorted((sign * span[side], pack) for span, pack in bounds):
                if any(sign * span[side] <= bound for span in self.spans_us):
                    break
                if pack not in opened and (rows := list(filter(counts, self._fronts.rows(pack) or ()))):
                    self.spans_us.append(packs.span_of(rows))
                opened.add(pack)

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


def _has_any(digest: Digest, places: list[int]) -> bool:
    return next(ranges.among(_places_in([digest]), places), None) is not None


def _row_like(tally: Tally, place: int) -> TapeRow:
    """Returns as much of a task's row as a tally tells."""
    launch = PlaceInBatch(place, *tally.launch, 0)
    return TapeRow("", _id_like(launch.submission), tally.state, tally.host, launch, reason=tally.reason)


def _id_like(submission: int) -> str:
    """Returns what stands for the id of a task's only attempt in a submission."""
    return str(submission)


def _facts_of(row: TapeRow) -> AttemptFacts:
    return AttemptFacts(row.launch, row.state, row.reason)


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
