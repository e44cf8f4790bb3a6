"""Sampling a job's CPU, memory and signals, in a record that stays small however long the job runs."""

import copy
import os
import resource
import sys
from collections.abc import Callable, Iterable

from jobtape._base.units import now_us
from jobtape._format.records import ReceivedSignal, ResourceUsage, Sample, Staged
from jobtape._system.host import read_text
from jobtape._system.loop import Loop
from jobtape._system.process_tree import ProcessTree

MAX_SAMPLES = 256

_MAX_SIGNALS = 64
_FIRST_SAMPLE_S = 0.2
_SAMPLE_EVERY_S = 5.0
_RUSAGE_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_NO_LIMIT_BYTES = 1 << 60


class Monitor:
    """Every sample of an attempt is taken here. Make it before the job starts, since OOM kills count from then."""

    def __init__(self, loop: Loop, on_change: Callable[[], None]) -> None:
        self.tree = ProcessTree([])
        self._loop = loop
        self._on_change = on_change
        self._cgroup = MemoryCgroup()
        self._limit_bytes = self._cgroup.limit_bytes()
        self._samples: list[Sample] = []
        self._signals: list[ReceivedSignal] = []
        self._inputs: tuple[Staged, ...] = ()
        self._cpu_s: float | None = None
        self._cpu_before_s = 0.0
        self._peak_bytes: int | None = None
        self._pause_s = _FIRST_SAMPLE_S
        self._is_stopped = False

    def start(self, tree: ProcessTree, cpu_before_s: float = 0.0) -> None:
        self.tree, self._cpu_before_s = tree, cpu_before_s
        self._loop.call_later(self._pause_s, self._sample)
        self._on_change()

    def count_oom_kills_as(self, cgroup: "MemoryCgroup") -> None:
        """Counts from where `cgroup` does, for a job that began before this monitor and may have been killed since."""
        self._cgroup = copy.copy(cgroup)

    def note_signal(self, number: int) -> None:
        if len(self._signals) == _MAX_SIGNALS:
            del self._signals[_MAX_SIGNALS // 2]  # The first and the last tell the most.
        self._signals.append(ReceivedSignal(number, now_us()))
        self._on_change()

    def note_inputs(self, records: Iterable[Staged]) -> None:
        self._inputs = tuple(records)
        self._on_change()

    def stop(self, usage: resource.struct_rusage | None = None) -> None:
        """Stops sampling. `usage` is the kernel's account of the job, which includes what fell between samples."""
        self._is_stopped = True
        if usage:
            self._cpu_s = max(self._cpu_s or 0, cpu_seconds(usage))
            # A child is charged with its parent's peak too, so anything up to ours may not be the job's.
            if usage.ru_maxrss > _own_peak():
                self._peak_bytes = max(self._peak_bytes or 0, usage.ru_maxrss * _RUSAGE_UNIT_BYTES)
        self._on_change()

    def vitals(self) -> ResourceUsage:
        return ResourceUsage(
            samples=tuple(self._samples),
            signals=tuple(self._signals),
            cpu_s=self._cpu_s,
            peak_memory_bytes=self._peak_bytes,
            memory_limit_bytes=self._limit_bytes,
            oom_kills=self._cgroup.oom_kills(),
            inputs=self._inputs,
        )

    def _sample(self) -> None:
        if self._is_stopped:
            return
        usage = self.tree.measure()
        if usage.processes:
            self._cpu_s = max(self._cpu_s or 0, round(usage.cpu_s - self._cpu_before_s, 3))
            self._peak_bytes = max(self._peak_bytes or 0, usage.memory_bytes)
            self._samples = thin_samples(
                [*self._samples, Sample(now_us(), self._cpu_s, usage.memory_bytes, usage.processes)]
            )
            self._on_change()
        self._pause_s = min(self._pause_s * 1.5, _SAMPLE_EVERY_S)
        self._loop.call_later(self._pause_s, self._sample)


def cpu_seconds(usage: resource.struct_rusage) -> float:
    return round(usage.ru_utime + usage.ru_stime, 3)


def _own_peak() -> int:
    """Returns our peak memory in the unit of `ru_maxrss`, which itself would include the peak of our parent."""
    _, found, rest = read_text("/proc/self/status").partition("\nVmHWM:")
    return int(rest.split()[0]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def thin_samples(samples: list[Sample]) -> list[Sample]:
    """Joins the closest pair of samples if there are too many, keeping their peak. The newest quarter is spared."""
    if len(samples) <= MAX_SAMPLES:
        return samples
    at = min(range(1, MAX_SAMPLES * 3 // 4), key=lambda at: samples[at + 1].time_us - samples[at - 1].time_us)
    first, second = samples[at : at + 2]
    memory_bytes, processes = (max(first.memory_bytes, second.memory_bytes), max(first.processes, second.processes))
    return [*samples[:at], Sample(second.time_us, second.cpu_s, memory_bytes, processes), *samples[at + 2 :]]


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
        paths = (f"{folder}/{name}" for folder in self._folders for name in ("memory.max", "memory.limit_in_bytes"))
        limits = (int(text) for path in paths if (text := read_text(path).strip()).isdecimal())
        return min((limit for limit in limits if limit < _NO_LIMIT_BYTES), default=None)

    def _kills(self) -> int | None:
        lines = read_text(self._counter).splitlines()
        return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), None)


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
