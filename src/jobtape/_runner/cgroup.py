"""What our memory cgroup, v1 or v2, says of its limit and of OOM kills."""

import os

from jobtape._system.host import read_text

_NO_LIMIT_BYTES = 1 << 60


class MemoryCgroup:
    """Every answer is None where there is no such cgroup."""

    def __init__(self, proc: str = "/proc/self") -> None:
        self._folders = _folders_upwards(proc)
        counters = (f"{folder}/{name}" for folder in self._folders for name in ("memory.events", "memory.oom_control"))
        self._counter = next(filter(os.path.exists, counters), "")
        self._kills_at_first = self._kills()

    def oom_kills(self) -> int | None:
        """The rise since this object was made."""
        kills = self._kills()
        return None if kills is None or self._kills_at_first is None else kills - self._kills_at_first

    def new_oom_kills(self) -> int | None:
        """The rise since this was last asked."""
        rise = self.oom_kills()
        if rise and self._kills_at_first is not None:
            self._kills_at_first += rise
        return rise

    def limit_bytes(self) -> int | None:
        """The tightest limit on the way up: schedulers set it on the job, and run tasks below that."""
        paths = (f"{folder}/{name}" for folder in self._folders for name in ("memory.max", "memory.limit_in_bytes"))
        limits = (int(text) for path in paths if (text := read_text(path).strip()).isdecimal())
        return min((limit for limit in limits if limit < _NO_LIMIT_BYTES), default=None)

    def _kills(self) -> int | None:
        lines = read_text(self._counter).splitlines()
        return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), None)


def _folders_upwards(proc: str) -> list[str]:
    """Our cgroup's folder, and then each above it. On a hybrid system, memory is in v1."""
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
