"""Sampling a job's use of its host, and its signals, in a record that stays small however long the job runs.

The job is measured more often than it is sampled, and a sample has the most memory of its measurements. Each pause
between two measurements is long enough to keep their cost within a share of a core, however large the job is.
A measurement that fails is only missed, since an error here would end the supervisor, and the job with it.
"""

import contextlib
import copy
import resource
import time
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobtape._base.units import now_us
from jobtape._format.records import ReceivedSignal, ResourceUsage, Sample, Staged
from jobtape._system.cgroups import MemoryCgroup
from jobtape._system.loop import Loop
from jobtape._system.meter import Io, Measurement, Meter, io_in
from jobtape._system.process_tree import ProcessTree

if TYPE_CHECKING:
    from jobtape._runner.gpus import GpuWatch

MAX_SAMPLES = 256

_MAX_SIGNALS = 64
_FIRST_SAMPLE_S = 0.2
_SAMPLE_EVERY_S = 5.0
_MEASURE_EVERY_S = 0.1
_SLOWING_WHILE_IDLE = 1.25
_SHARE_OF_A_CORE = 0.002
_ALLOWANCE_S = 0.02  # This much may be spent ahead of the share, so that a short job is measured closely.


class Monitor:
    """Every sample of an attempt is taken here. Make it before the job starts, since OOM kills count from then."""

    def __init__(self, loop: Loop, on_change: Callable[[], None], time_limit_s: float | None = None) -> None:
        self.tree = ProcessTree([])
        self._loop = loop
        self._on_change = on_change
        self._cgroup = MemoryCgroup()
        self._charges_at_first = self._cgroup.charges()
        self._limit_bytes, self._time_limit_s = self._cgroup.limit_bytes(), time_limit_s
        self._meter: Meter | None = None
        self._gpus: GpuWatch | None = None
        self._samples: list[Sample] = []
        self._signals: list[ReceivedSignal] = []
        self._inputs: tuple[Staged, ...] = ()
        self._cpu_s: float | None = None
        self._cpu_before_s = 0.0
        self._io: Io | None = None
        self._io_before = Io()
        self._peak_bytes: int | None = None
        self._recent_bytes = 0
        self._pause_s, self._sample_pause_s = _MEASURE_EVERY_S, _FIRST_SAMPLE_S
        self._sample_at = self._paid_until = 0.0
        self._is_stopped = False

    def start(
        self, tree: ProcessTree, has_company: Callable[[], bool] = lambda: False, is_adopted: bool = False
    ) -> None:
        """Starts sampling. `has_company` is as for `Meter`. What an adopted process has done so far does not count."""
        self.tree = tree
        meter = self._meter = Meter(self._loop, tree, self._cgroup, self._charges_at_first, has_company)
        with contextlib.suppress(Exception):
            if is_adopted:
                self._cpu_before_s, self._io_before = meter.measure().cpu_s, meter.note_io()
        self._loop.call_later(_FIRST_SAMPLE_S, lambda: self._tick(meter, is_first=True))
        self._on_change()

    def count_oom_kills_as(self, cgroup: MemoryCgroup) -> None:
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
        if self._gpus:
            self._gpus.stop()
        with contextlib.suppress(Exception):
            if usage and self._meter:
                self._cpu_s = max(self._cpu_s or 0, cpu_seconds(usage))
                self._note_io(io_in(usage))
                self._note_memory(self._meter.last_peak_bytes(usage))
            elif self._meter:
                self._measure(self._meter)
                self._note_io(self._meter.note_io())
        if self._samples and self._recent_bytes > (last := self._samples[-1]).memory_bytes:
            self._add_sample(last.processes)  # A job that ran out of memory was largest at its very end.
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
            read_bytes=self._io and self._io.read_bytes,
            written_bytes=self._io and self._io.written_bytes,
            gpus=self._gpus.gpus if self._gpus else (),
            time_limit_s=self._time_limit_s,
        )

    def _tick(self, meter: Meter, is_first: bool = False) -> None:
        if self._is_stopped:
            return
        began_s, now, pause_s = time.thread_time(), time.monotonic(), _SAMPLE_EVERY_S
        with contextlib.suppress(Exception):
            pause_s = self._measure_and_sample(meter, now)
            if is_first:
                from jobtape._runner.gpus import GpuWatch

                self._gpus = GpuWatch(self._loop, lambda: meter.processes, self._on_change)
        self._paid_until = max(self._paid_until, now - _ALLOWANCE_S / _SHARE_OF_A_CORE)
        if not is_first:  # The first looks at every process on the host, and to pay for that could take a minute.
            self._paid_until += (time.thread_time() - began_s) / _SHARE_OF_A_CORE
        self._loop.call_later(max(pause_s, self._paid_until - now), lambda: self._tick(meter))

    def _measure_and_sample(self, meter: Meter, now: float) -> float:
        """Returns the pause that should follow."""
        found = self._measure(meter)
        if found.processes and now >= self._sample_at:
            self._note_io(meter.note_io())
            self._add_sample(found.processes)
            self._on_change()
            self._sample_pause_s = min(self._sample_pause_s * 1.5, _SAMPLE_EVERY_S)
            self._sample_at = now + self._sample_pause_s
        self._pause_s = _MEASURE_EVERY_S if found.has_changed else self._pause_s * _SLOWING_WHILE_IDLE
        self._pause_s = min(self._pause_s, _SAMPLE_EVERY_S)
        return min(self._pause_s, self._sample_at - now) if found.processes else self._pause_s

    def _measure(self, meter: Meter) -> Measurement:
        found = meter.measure()
        self._cpu_s = max(self._cpu_s or 0, round(found.cpu_s - self._cpu_before_s, 3))
        self._note_memory(found.memory_bytes)
        return found

    def _add_sample(self, processes: int) -> None:
        percents, gpu_bytes = self._gpus.sample() if self._gpus else ((), 0)
        sample = Sample(now_us(), self._cpu_s or 0, self._recent_bytes, processes, *(self._io or Io()))
        sample = replace(sample, gpu_percents=percents, gpu_memory_bytes=gpu_bytes)
        self._samples, self._recent_bytes = thin_samples([*self._samples, sample]), 0

    def _note_memory(self, size: int) -> None:
        self._recent_bytes = max(self._recent_bytes, size)
        self._peak_bytes = max(self._peak_bytes or 0, size) or None

    def _note_io(self, io: Io) -> None:
        """Keeps the totals from falling, as they would when a process ends as an orphan."""
        own = (now - before for now, before in zip(io, self._io_before, strict=True))
        self._io = Io(*map(max, own, self._io or Io()))


def cpu_seconds(usage: resource.struct_rusage) -> float:
    return round(usage.ru_utime + usage.ru_stime, 3)


def thin_samples(samples: list[Sample]) -> list[Sample]:
    """Joins the closest pair of samples if there are too many, keeping their peak. The newest quarter is spared."""
    if len(samples) <= MAX_SAMPLES:
        return samples
    at = min(range(1, MAX_SAMPLES * 3 // 4), key=lambda at: samples[at + 1].time_us - samples[at - 1].time_us)
    before, first, second = samples[at - 1 : at + 2]
    weight = min(max((first.time_us - before.time_us) / (second.time_us - before.time_us or 1), 0), 1)
    percents = tuple(
        (other if one is None else one) if one is None or other is None else round(one * weight + other * (1 - weight))
        for one, other in zip_longest(first.gpu_percents, second.gpu_percents)
    )
    joined = replace(
        second,
        memory_bytes=max(first.memory_bytes, second.memory_bytes),
        processes=max(first.processes, second.processes),
        gpu_percents=percents,
        gpu_memory_bytes=max(first.gpu_memory_bytes, second.gpu_memory_bytes),
    )
    return [*samples[:at], joined, *samples[at + 2 :]]
