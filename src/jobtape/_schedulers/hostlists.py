"""Lists of hosts, as Slurm writes them and as `--exclude` takes them: `n[01-02,7],gpu` is n01, n02, n7 and gpu."""

import itertools
import re

NUMBERS = r"\d{1,6}(?:-\d{1,6})?(?:,\d{1,6}(?:-\d{1,6})?)*"
"""A pattern for what stands between the brackets."""

_MAX_HOSTS = 1 << 16


def entries_of(hostlist: str) -> list[str]:
    return re.findall(r"(?:[^,\s[]|\[[^]]*\]?)+", hostlist)


def expand_hosts(hostlist: str) -> list[str]:
    hosts: list[str] = []
    for entry in entries_of(hostlist):
        parts = re.split(rf"\[({NUMBERS})\]", entry)
        choices = [_padded_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MAX_HOSTS - len(hosts)))
    return hosts


def _padded_numbers(ranges: str) -> list[str]:
    ends = (part.split("-") for part in ranges.split(","))
    numbers = (str(number).zfill(len(end[0])) for end in ends for number in range(int(end[0]), int(end[-1]) + 1))
    return list(itertools.islice(numbers, _MAX_HOSTS))
