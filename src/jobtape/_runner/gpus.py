"""Follows the GPUs of a job. One `gpu_probe` reads them for all of a supervisor's jobs, if there is a driver."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection

import msgspec

from jobtape._base.units import now_us
from jobtape._format.records import Gpu, GpuFault
from jobtape._runner.gpu_probe import GpuReading
from jobtape._system import linux, own_processes
from jobtape._system.descriptors import close_all
from jobtape._system.host import environment_of
from jobtape._system.loop import Loop

_LIBRARY = "libnvidia-ml.so.1"
_MOST_FAULTS = 16
_FIRST_PID_NAMESPACE = 0xEFFFFFFC


class _Probe:
    """Starts the probe, and hands each of its readings to the `listeners`."""

    def __init__(self, loop: Loop) -> None:
        self.listeners: set[Callable[[list[GpuReading]], None]] = set()
        self._loop, self._unread = loop, b""
        (theirs_in, self._lifeline), (self._source, theirs_out) = os.pipe(), os.pipe()
        with contextlib.suppress(OSError):  # The pipe then ends at once.
            own_processes.spawn_helper(own_processes.python_command("jobtape._runner.gpu_probe"), theirs_in, theirs_out)
        close_all([theirs_in, theirs_out])
        loop.on_readable(self._source, self._read)

    def _read(self) -> None:
        if not (data := os.read(self._source, 1 << 16)):
            self._loop.forget(self._source)
            close_all([self._source, self._lifeline])
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):  # The driver's library prints its own warnings.
                readings = msgspec.json.decode(line, type=list[GpuReading])
                for listener in list(self.listeners):
                    listener(readings)


@functools.cache
def _probe_of(loop: Loop) -> _Probe | None:
    with contextlib.suppress(OSError):
        if linux.is_available():
            import ctypes

            ctypes.CDLL(_LIBRARY)
            return _Probe(loop)
    return None


class _Tally:
    """One GPU's figures."""

    def __init__(self, reading: GpuReading) -> None:
        self.gpu = Gpu(reading.index, reading.uuid, reading.name, reading.memory_bytes)
        self.recent_percents: list[int] = []
        self._percent_sum = self._percent_count = 0

    def add(self, reading: GpuReading, used_bytes: int | None) -> None:
        gpu = self.gpu
        if reading.percent is not None:
            self.recent_percents.append(reading.percent)
            self._percent_sum, self._percent_count = self._percent_sum + reading.percent, self._percent_count + 1
        sizes = [size for size in (gpu.peak_memory_bytes, used_bytes) if size is not None]
        known = {fault.xid for fault in gpu.faults}
        self.gpu = msgspec.structs.replace(
            gpu,
            peak_memory_bytes=max(sizes, default=None),
            mean_percent=round(self._percent_sum / self._percent_count, 1) if self._percent_count else None,
            faults=(*gpu.faults, *(GpuFault(xid, now_us()) for xid in reading.xids if xid not in known))[:_MOST_FAULTS],
        )


class GpuWatch:
    """The GPUs that a job's CUDA_VISIBLE_DEVICES names, and any other that one of its processes uses.

    `find_pids` gives the job's processes, oldest first. `on_fault` is called as soon as a GPU of the job has one.
    """

    def __init__(self, loop: Loop, find_pids: Callable[[], Collection[int]], on_fault: Callable[[], None]) -> None:
        self._find_pids, self._on_fault = find_pids, on_fault
        self._tallies: dict[str, _Tally] = {}
        self._recent_bytes = 0
        self._probe = _probe_of(loop)
        if self._probe:
            self._given = _visible_devices(next(iter(find_pids()), 0))
            self._has_own_pids = _has_own_pids()
            self._probe.listeners.add(self._take)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(tally.gpu for tally in self._tallies.values())

    def sample(self) -> tuple[tuple[int | None, ...], int]:
        """Returns each GPU's mean use since the last call, and the most memory that the job had on them all."""
        percents = []
        for tally in self._tallies.values():
            recent, tally.recent_percents = tally.recent_percents, []
            percents.append(round(sum(recent) / len(recent)) if recent else None)
        memory_bytes, self._recent_bytes = self._recent_bytes, 0
        return tuple(percents), memory_bytes

    def stop(self) -> None:
        if self._probe:
            self._probe.listeners.discard(self._take)

    def _take(self, readings: list[GpuReading]) -> None:
        pids, total_bytes, had = self._find_pids(), 0, [gpu.faults for gpu in self.gpus if gpu.faults]
        for reading in readings:
            own = [size for pid, size in reading.processes.items() if pid in pids]
            is_given = self._has_own_pids if self._given is None else any(_names(one, reading) for one in self._given)
            if (own or is_given) and reading.uuid not in self._tallies:
                self._tallies[reading.uuid] = _Tally(reading)
            if tally := self._tallies.get(reading.uuid):
                is_known = None not in own and (own or not self._has_own_pids)
                used_bytes = sum(filter(None, own)) if is_known else reading.used_bytes
                tally.add(reading, used_bytes)
                total_bytes += used_bytes or 0
        self._recent_bytes = max(self._recent_bytes, total_bytes)
        if [gpu.faults for gpu in self.gpus if gpu.faults] != had:
            self._on_fault()


def _visible_devices(pid: int) -> list[str] | None:
    listed = environment_of(pid).get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [word.strip() for word in listed.split(",")]


def _names(word: str, reading: GpuReading) -> bool:
    """Whether a word of CUDA_VISIBLE_DEVICES names a GPU, by its index or by the start of its UUID."""
    return word == str(reading.index) or (word.startswith("GPU-") and reading.uuid.startswith(word))


def _has_own_pids() -> bool:
    """Whether we are in a container with its own pids. The driver knows its processes by other numbers."""
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE
    return False
