"""How the launches of a team divide their tasks as they go, with no driver and no locks.

Each launch begins with a **share** of the tasks. A share has a log in the store, and a launch may run only what an
entry there has given it. Entries are numbered, and made by create-if-absent, so of two launches that want the same
tasks one gets them.

- An entry names the tasks that it takes, and all that are left. So only the newest is needed to make the next.
- A log's first entry takes the whole share, so short tasks cost one entry for each launch. An entry that takes nothing
  gives tasks back.
- A listing that lags costs a lost race and no more. A write that may have failed is repeated, and its writer knows its
  own entry.
- Nothing expires. Only a driver, which has seen a launch end, passes on what that launch held.
"""

import itertools
from collections.abc import Iterable

import msgspec

from jobtape._base.errors import StoreUnavailable
from jobtape._format import keys, ranges
from jobtape._format.batches import Submission
from jobtape._format.ranges import RangeMap, Ranges
from jobtape._store.backends.interface import Backend

DRIVERS_RUN = -1
_BUSY = "busy"
_TAKEN_ONE_IN = 8  # Takes shrink as a share runs out, so that few tasks wait behind a long one while slots are idle.


class Take(msgspec.Struct, frozen=True, array_like=True):
    """An entry in a share's log. `by` is a launch's index and its run."""

    by: tuple[int, int]
    taken: Ranges
    left: Ranges


def folder_of(job_key: str, submission: int) -> str:
    return keys.private(job_key, f"shares.{submission}/")


class Shares:
    """The logs of one team's shares, each known by the index of its launch. It belongs to one thread.

    Any call may raise StoreUnavailable, and must then be repeated before another is made.
    """

    def __init__(self, backend: Backend, job_key: str, submission: Submission, index: int) -> None:
        self.team = submission.team_of(index)
        self.busy: set[int] = set()
        """The launches that may yet give tasks back, as of the last look."""
        self._backend, self._tasks = backend, submission.launches
        self._folder = f"{folder_of(job_key, submission.number)}{self.team[0]}/"
        self._lengths = dict.fromkeys(self.team, 0)
        self._entries: dict[tuple[int, int], Take] = {}

    def look(self) -> bool:
        """Learns how long each log is, and returns whether any has grown."""
        before, busy = dict(self._lengths), set()
        for index, _, ending in (name.partition(".") for name in self._backend.names(self._folder)):
            if index.isdecimal() and int(index) in self.team:
                if ending.isdecimal():
                    self._lengths[int(index)] = max(self._lengths[int(index)], int(ending) + 1)
                elif ending == _BUSY:
                    busy.add(int(index))
        self.busy = busy
        return self._lengths != before

    def set_busy(self, index: int, is_busy: bool) -> None:
        """Tells a launch's team whether it is worth waiting for. This is a hint, on which no task depends."""
        key = f"{self._folder}{index}.{_BUSY}"
        self._backend.put(key, []) if is_busy else self._backend.delete([key])

    def left(self, share: int) -> Ranges:
        """Returns the tasks of a share that nobody has, as far as is known."""
        length = self._lengths[share]
        return self._tasks[share] if length == 0 else () if length == 1 else self._entry(share, length - 1).left

    def take(self, share: int, by: tuple[int, int], least: int, most: int) -> Ranges:
        """Takes a part of what is left of a share, within these bounds. Returns nothing if nothing is left."""
        while left := self.left(share):
            size = ranges.count(left)
            wanted = max(least, min(most, size // _TAKEN_ONE_IN)) if self._lengths[share] else size
            if entry := self._append(share, Take(by, *ranges.split(left, wanted))):
                return entry.taken
        return ()

    def give_back(self, share: int, by: tuple[int, int], tasks: Iterable[int]) -> None:
        given = ranges.gather(tasks)
        while not self._append(share, Take(by, (), ranges.union(self.left(share), given))):
            pass

    def held(self, share: int) -> dict[int, list[int]]:
        """Reads a share's whole log, and returns the tasks that each launch has, whether or not it has run them."""
        while self._backend.get(self._key(share, self._lengths[share])) is not None:
            self._lengths[share] += 1
        holders = RangeMap[int | None](None)
        for entry in (self._entry(share, number) for number in range(self._lengths[share])):
            holders.set(entry.taken or entry.left, entry.by[0] if entry.taken else None)
        held: dict[int, list[int]] = {}
        for holder, tasks in itertools.groupby(ranges.spread(self._tasks[share]), holders.__getitem__):
            if holder is not None:
                held.setdefault(holder, []).extend(tasks)
        return held

    def _append(self, share: int, entry: Take) -> Take | None:
        """Tries to make a log's next entry, and returns it unless another launch was first."""
        number = self._lengths[share]
        if self._backend.create(self._key(share, number), msgspec.msgpack.encode(entry)):
            self._entries[share, number] = entry
        elif self._entry(share, number) != entry:
            self.look()
            self._lengths[share] = max(self._lengths[share], number + 1)
            return None
        self._lengths[share] = number + 1
        return entry

    def _entry(self, share: int, number: int) -> Take:
        if (share, number) not in self._entries:
            data = self._backend.get(key := self._key(share, number))
            try:
                self._entries[share, number] = msgspec.msgpack.decode(data or b"", type=Take)
            except msgspec.DecodeError:
                raise StoreUnavailable(f"cannot tell which launch has which tasks: {key} is not readable") from None
        return self._entries[share, number]

    def _key(self, share: int, number: int) -> str:
        return f"{self._folder}{share}.{number}"
