"""Sets of whole numbers, written as the runs that they fall into."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from jobtape._format.records import Place

T = TypeVar("T")

Ranges = tuple[tuple[Place, Place], ...]
"""The ranges are sorted, and each includes its first number but not its second."""


def gather(numbers: Iterable[int]) -> Ranges:
    """Turns numbers into ranges."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number:
            runs[-1][1] += 1
        else:
            runs.append([number, number + 1])
    return tuple((first, end) for first, end in runs)


def spread(ranges: Ranges) -> Iterator[int]:
    """Yields every number in the ranges."""
    return itertools.chain.from_iterable(itertools.starmap(range, ranges))


def count(ranges: Ranges) -> int:
    return sum(end - first for first, end in ranges)


def split(ranges: Ranges, size: int) -> tuple[Ranges, Ranges]:
    """Returns the first `size` numbers, and the rest."""
    for at, (first, end) in enumerate(ranges):
        if size < end - first:
            head = ((first, first + size),) if size else ()
            return (*ranges[:at], *head), ((first + size, end), *ranges[at + 1 :])
        size -= end - first
    return ranges, ()


def union(some: Ranges, others: Ranges) -> Ranges:
    runs: list[tuple[int, int]] = []
    for first, end in sorted([*some, *others]):
        if runs and first <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(runs[-1][1], end)
        else:
            runs.append((first, end))
    return tuple(runs)


def cut(ranges: Iterable[tuple[int, int]], edges: list[int]) -> Iterator[tuple[int, int, int]]:
    """Cuts ranges at sorted edges. Each part is how many edges lie at or before it, its first number, and its end."""
    for first, end in ranges:
        at = bisect.bisect_right(edges, first)
        while at < len(edges) and edges[at] < end:
            yield at, first, edges[at]
            first, at = edges[at], at + 1
        yield at, first, end


def missing(ranges: Iterable[tuple[int, int]], size: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges below `size` that none of the given ones covers. Those may be in any order, and overlap."""
    reached = 0
    for first, end in sorted([*ranges, (size, size)]):
        if reached < first <= size:
            yield reached, first
        reached = max(reached, end)


def overlap(ranges: Iterable[tuple[int, int]]) -> Iterator[int]:
    """Yields the numbers that lie in more than one of the ranges."""
    reached = 0
    for first, end in sorted(ranges):
        yield from range(first, min(end, reached))
        reached = max(reached, end)


def among(ranges: Iterable[tuple[int, int]], numbers: list[int]) -> Iterator[int]:
    """Yields those of the sorted numbers that lie in the ranges."""
    for first, end in ranges if numbers else ():
        yield from numbers[bisect.bisect_left(numbers, first) : bisect.bisect_left(numbers, end)]


def spell(ranges: Ranges) -> str:
    """Writes ranges as text, such as `3,7-9`."""
    return ",".join(f"{first}-{end - 1}" if end - first > 1 else str(first) for first, end in ranges)


class RangeMap(Generic[T]):
    """A value for every number from 0, which costs by the run and not by the number. Each run begins at an edge."""

    def __init__(self, default: T) -> None:
        self.edges = [0]
        self._values = [default]

    def __getitem__(self, number: int) -> T:
        return self._values[bisect.bisect_right(self.edges, number) - 1]

    def set(self, ranges: Ranges, value: T) -> None:
        self.update(ranges, lambda _: value)

    def update(self, ranges: Ranges, change: Callable[[T], T]) -> None:
        for first, end in ranges:
            if first < end:
                runs = slice(self._split(first), self._split(end))
                self._values[runs] = map(change, self._values[runs])

    def _split(self, number: int) -> int:
        at = bisect.bisect_left(self.edges, number)
        if self.edges[at : at + 1] != [number]:
            self.edges.insert(at, number)
            self._values.insert(at, self._values[at - 1])
        return at
