"""Sets of whole numbers, written as the runs that they fall into."""

import itertools
from collections.abc import Iterable, Iterator

from jobtape._format.records import Place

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


def spell(ranges: Ranges) -> str:
    """Writes ranges as text, such as `3,7-9`."""
    return ",".join(f"{first}-{end - 1}" if end - first > 1 else str(first) for first, end in ranges)
