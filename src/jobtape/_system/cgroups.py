"""Reads our memory cgroup, v1 or v2: its limit, its OOM kills, and what it holds."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._base.units import MIB
from jobtape._system.host import read_text

_NO_LIMIT_BYTES = 1 << 60
_LEAST_ROOM_BYTES = 32 * MIB


class Charges(NamedTuple):
    """What a cgroup is charged with. `other_bytes` is mostly page cache, and `peak_bytes` is the most of all three."""

    anonymous_bytes: int
    shared_bytes: int
    other_bytes: int
    peak_bytes: int


class MemoryCgroup:
    """Reads the limit and the OOM kills of our memory cgroup, v1 or v2. Each answer is None if there is none."""

    def __init__(self, proc: str = "/proc/self") -> None:
        self._folders = _folders_upwards(proc)
        counters = (f"{folder}/{name}" for folder in self._folders for name in ("memory.events", "memory.oom_control"))
        self._counter = next(filter(os.path.exists, counters), "")
        self._kills_at_first = self._kills()

    def oom_kills(self) -> int | None:
        """Returns the number of OOM kills since this object was made."""
        kills = self._kills()
        return None if kills is None or self._kills_at_first is None else kills - self._kills_at_first

    def new_oom_kills(self) -> int | None:
        """Returns the number of OOM kills since the last call."""
        rise = self.oom_kills()
        if rise and self._kills_at_first is not None:
            self._kills_at_first += rise
        return rise

    def limit_bytes(self) -> int | None:
        """Returns the tightest limit on the way up, since schedulers limit the job and run its tasks below that."""
        return min((limit for _, limit in self._limits()), default=None)

    def is_nearly_full(self) -> bool:
        """Tells whether a little more memory could bring an OOM kill. Page cache would make way, so it is room."""
        for folder, limit in self._limits():
            used = int(read_text(f"{folder}/memory.current") or read_text(f"{folder}/memory.usage_in_bytes") or 0)
            counts = _counts_in(read_text(f"{folder}/memory.stat"))
            names = ("active_file", "inactive_file", "slab_reclaimable")
            droppable = sum(counts.get(f"total_{name}", counts.get(name, 0)) for name in names)
            if limit - used + droppable < _LEAST_ROOM_BYTES:
                return True
        return False

    def pids(self) -> set[int]:
        return set(map(int, self._read("cgroup.procs").split()))

    def charges(self) -> Charges | None:
        counts = _counts_in(self._read("memory.stat"))
        if not {"shmem", "anon"} <= counts.keys() and not {"shmem", "rss", "total_rss", "total_cache"} <= counts.keys():
            return None
        # The parts come from one reading. A total that was read a moment later would pass any growth off as cache.
        if "anon" in counts:
            anonymous, peak = counts["anon"], self._read("memory.peak")  # Linux has had that since 5.19.
            total = sum(counts.get(name, 0) for name in ("anon", "file", "kernel", "sock"))
        else:
            anonymous, peak = counts["rss"], self._read("memory.max_usage_in_bytes")
            total = counts["total_rss"] + counts["total_cache"] + int(self._read("memory.kmem.usage_in_bytes") or 0)
        return Charges(anonymous, counts["shmem"], total - anonymous - counts["shmem"], int(peak or 0))

    def _limits(self) -> Iterator[tuple[str, int]]:
        for folder in self._folders:
            text = (read_text(f"{folder}/memory.max") or read_text(f"{folder}/memory.limit_in_bytes")).strip()
            if text.isdecimal() and int(text) < _NO_LIMIT_BYTES:
                yield folder, int(text)

    def _read(self, name: str) -> str:
        return read_text(f"{self._folders[0]}/{name}") if self._folders else ""

    def _kills(self) -> int | None:
        return _counts_in(read_text(self._counter)).get("oom_kill")


def _counts_in(text: str) -> dict[str, int]:
    lines = (line.partition(" ") for line in text.splitlines())
    return {name: int(count) for name, _, count in lines if count.isdecimal()}


def _folders_upwards(proc: str) -> list[str]:
    """Returns our cgroup's folder, and then each above it. On a hybrid system, memory is in v1."""
    groups = [line.split(":", 2) for line in read_text(f"{proc}/cgroup").splitlines() if line.count(":") >= 2]
    in_v1 = [path for _, controllers, path in groups if "memory" in controllers.split(",")]
    paths = in_v1 or [path for _, controllers, path in groups if not controllers]
    for line in read_text(f"{proc}/mountinfo").splitlines() if paths else ():
        mount, _, source = line.partition(" - ")
        is_wanted = source.startswith("cgroup2 ")
        if in_v1:
            is_wanted = source.startswith("cgroup ") and "memory" in source.split()[-1].split(",")
        if is_wanted:
            root, mount_point = (path.replace("\\040", " ") for path in mount.split()[3:5])
            below = [part for part in paths[0].removeprefix(root).split("/") if part]
            return ["/".join([mount_point, *below[:depth]]) for depth in range(len(below), -1, -1)]
    return []
