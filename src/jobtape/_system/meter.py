"""Measures a process tree's CPU, I/O and memory, cheaply enough to do so several times a second.

Memory is what the kernel cannot simply drop: anonymous and shared pages, each counted once. Resident sizes are cheap to
read, but count a page once for each process that has it. Two things tell how much is shared:

- The cgroup's own count, if little else is in the cgroup. It is exact, and costs the same for any size.
- Otherwise the processes' proportional sizes, which take some 10 ms for each GiB mapped. They are read only when the
  sharing may have changed, and within a budget. Until then a fork is taken to share all that it inherited, and its page
  faults to copy pages as often as they did before the last reading.

A spike between two measurements shows in the kernel's high-water marks, of each process and of the cgroup.
"""

import contextlib
import copy
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from jobtape._base.units import GIB, KIB, MIB
from jobtape._system import linux, own_processes
from jobtape._system.cgroups import Charges, MemoryCgroup
from jobtape._system.host import read_text, stat_of
from jobtape._system.loop import Loop
from jobtape._system.process_tree import ProcessTree

_PAGE_BYTES = resource.getpagesize()
_HUGE_PAGE_BYTES = 2 * MIB
_BLOCK_BYTES = 512
_TICKS_IN_A_SECOND = os.sysconf("SC_CLK_TCK")
_RUSAGE_UNIT_BYTES = 1 if sys.platform == "darwin" else KIB
_PF_FORKNOEXEC = 0x40

_MOST_NEIGHBOURS = 16
_STAYS_CROWDED_S = 5.0
_SMALL_NEIGHBOURS_BYTES = 128 * MIB
_CGROUP_NOISE_BYTES = 32 * MIB  # Each core charges its cgroup in batches, ahead of need.

_READING_SHARE_OF_A_CORE = 0.001
_READING_ALLOWANCE_S = 0.1
_FIRST_READING_S_PER_BYTE = 0.01 / GIB
_DOUBT_WORTH_A_READING = 0.04
_LEAST_DOUBT_BYTES = 4 * MIB


class Measurement(NamedTuple):
    """`memory_bytes` is the most since the measurement before. It `has_changed` if any process has run since then."""

    cpu_s: float
    memory_bytes: int
    processes: int
    has_changed: bool


class Io(NamedTuple):
    """The bytes that came from storage and went to it. What the page cache or a pipe served is not counted."""

    read_bytes: int = 0
    written_bytes: int = 0


class _Process(msgspec.Struct):
    """What was last seen of a process.

    `cpu_s` includes `reaped_s`, which is that of the children that it has reaped. `inherited_bytes` is the part of a
    fork's anonymous memory that is counted in another process. `unexplained_bytes` is what its faults touched since
    the last reading, less its growth: pages that it copied, or freed again.
    """

    parent: int = 0
    is_fork: bool = False
    cpu_s: float = 0
    reaped_s: float = 0
    faults: int = 0
    all_faults: int = 0
    anonymous_bytes: int = 0
    shared_bytes: int = 0
    most_file_bytes: int = 0
    high_water_bytes: int = 0
    inherited_bytes: int = 0
    unexplained_bytes: int = 0
    stamp: object = None

    @property
    def resident_bytes(self) -> int:
        return self.anonymous_bytes + self.shared_bytes


class Meter:
    """Measures one job. It belongs to the loop's thread. `has_company` tells if other jobs come and go beside it."""

    def __init__(
        self,
        loop: Loop,
        tree: ProcessTree,
        cgroup: MemoryCgroup,
        charges_at_first: Charges | None,
        has_company: Callable[[], bool],
    ) -> None:
        self.processes: dict[int, _Process] = {}
        self._tree = tree
        self._sharing = _Sharing(loop)
        self._cgroup = _CgroupCount(cgroup, charges_at_first, has_company) if charges_at_first else None
        self._newest_pid = ""
        self._unreaped_s = 0.0  # This is the CPU time of processes that have ended, and that no other has taken on.
        self._memory_bytes = self._high_water_bytes = self._most_file_bytes = 0

    def measure(self) -> Measurement:
        if not linux.is_available():
            return _measure_portably(self._tree.pids())
        # A sandbox such as gVisor always gives 0 for the newest pid.
        before, newest_pid = self.processes, read_text("/proc/loadavg").rpartition(" ")[2].lstrip("0\n")
        pids = before if newest_pid and newest_pid == self._newest_pid else self._tree.pids()
        self._newest_pid, self.processes = newest_pid, {}
        faults, reaped_s, has_changed, marks = 0, 0.0, False, []
        for pid in pids:
            if not (fields := stat_of(pid)) or fields[0] in "ZX":
                continue
            process = self.processes[pid] = before.get(pid) or _Process()
            if (stamp := (fields[6:15], fields[21])) != process.stamp:
                old = copy.copy(process)
                has_changed, process.stamp = True, stamp
                self._update(pid, process, fields)
                faults += process.all_faults - old.all_faults
                reaped_s += process.reaped_s - old.reaped_s if old.stamp else 0
                if process.high_water_bytes > old.high_water_bytes:
                    marks.append((old, process))
        for pid in self.processes.keys() - before.keys():
            self._sharing.note_birth(self.processes[pid], self.processes.get(self.processes[pid].parent))
        has_changed |= self.processes.keys() != before.keys()
        peak_bytes = self._count(faults, marks) if has_changed or self._sharing.has_news else self._memory_bytes
        ended_s = sum(before[pid].cpu_s for pid in before.keys() - self.processes.keys())
        self._unreaped_s = max(0, self._unreaped_s + ended_s - reaped_s)
        cpu_s = self._unreaped_s + sum(process.cpu_s for process in self.processes.values())
        return Measurement(cpu_s, peak_bytes, len(self.processes), has_changed)

    def note_io(self) -> Io:
        """Returns the I/O so far, and has the cgroup's count take it as the last before any spike."""
        io = _io_of(self.processes)
        if self._cgroup:
            self._cgroup.note_io(io)
        return io

    def last_peak_bytes(self, usage: resource.struct_rusage) -> int:
        """Returns the most memory since the last measurement, given the kernel's account of a job that has ended."""
        peak_bytes, largest_bytes = 0, usage.ru_maxrss * _RUSAGE_UNIT_BYTES
        # A child is charged with its parent's peak too, so anything up to ours may not be the job's.
        if largest_bytes > max(_own_peak_bytes(), self._high_water_bytes + _LEAST_DOUBT_BYTES):
            peak_bytes = largest_bytes - self._most_file_bytes
        faults = usage.ru_minflt - sum(process.all_faults for process in self.processes.values())
        if self._cgroup and (counted := self._cgroup.count({}, faults, lambda: io_in(usage))):
            peak_bytes = max(peak_bytes, counted[1])
        return peak_bytes

    def _count(self, faults: int, marks: list[tuple[_Process, _Process]]) -> int:
        """Counts the memory afresh, and returns the most since the last count.

        `marks` has the old and the new state of each process whose high-water mark has risen.
        """
        was_bytes = self._memory_bytes
        counted = self._cgroup and self._cgroup.count(self.processes, faults, lambda: _io_of(self.processes))
        self._memory_bytes, peak_bytes = counted or (self._sharing.count(self.processes), 0)
        for old, new in marks:
            if new.is_fork and old.stamp is None:  # It was born with its parent's size.
                old = self.processes.get(new.parent, new)
            # A process's spike adds to what the others held both before it and after it.
            others_bytes = min(was_bytes - old.resident_bytes, self._memory_bytes - new.resident_bytes)
            peak_bytes = max(peak_bytes, others_bytes + new.high_water_bytes - new.most_file_bytes)
        return max(peak_bytes, self._memory_bytes)

    def _update(self, pid: int, process: _Process, fields: list[str]) -> None:
        faults, is_fork = int(fields[7]), bool(int(fields[6]) & _PF_FORKNOEXEC)
        process.parent, process.all_faults = int(fields[1]), faults + int(fields[8])
        process.cpu_s = sum(map(int, fields[11:15])) / _TICKS_IN_A_SECOND
        process.reaped_s = sum(map(int, fields[13:15])) / _TICKS_IN_A_SECOND
        anonymous, file, shared, high_water, resident = _sizes(pid, "status", "RssAnon RssFile RssShmem VmHWM VmRSS")
        anonymous = anonymous if anonymous or file else resident  # Linux has told them apart since 4.5.
        touched_bytes, growth_bytes = (faults - process.faults) * _PAGE_BYTES, anonymous - process.anonymous_bytes
        process.unexplained_bytes += max(0, touched_bytes - max(0, growth_bytes))
        process.most_file_bytes = max(process.most_file_bytes, file)
        self._sharing.doubt_bytes += abs(shared - process.shared_bytes) + max(0, -growth_bytes)
        process.is_fork, process.faults, process.high_water_bytes = is_fork, faults, high_water
        process.anonymous_bytes, process.shared_bytes = anonymous, shared
        process.inherited_bytes = min(process.inherited_bytes, anonymous) if is_fork else 0
        self._high_water_bytes = max(self._high_water_bytes, high_water)
        self._most_file_bytes = max(self._most_file_bytes, file)


class _Sharing:
    """Counts shared pages once, from the processes alone. `doubt_bytes` is how far off changes may have put it."""

    def __init__(self, loop: Loop) -> None:
        self.doubt_bytes = 0
        self.has_news = False  # Another count may differ from the last, though no process has run.
        self._loop = loop
        self._shared_bytes = 0
        self._copied_part = 0.0
        self._s_per_byte = _FIRST_READING_S_PER_BYTE
        self._paid_until = time.monotonic() - _READING_ALLOWANCE_S / _READING_SHARE_OF_A_CORE
        self._is_reading = False

    def note_birth(self, process: _Process, parent: _Process | None) -> None:
        if process.is_fork:
            process.inherited_bytes = min(process.anonymous_bytes, parent.anonymous_bytes if parent else 0)
            own_bytes = process.anonymous_bytes - process.inherited_bytes
            process.unexplained_bytes = max(0, process.faults * _PAGE_BYTES - own_bytes)
            self.doubt_bytes += process.anonymous_bytes

    def count(self, processes: dict[int, _Process]) -> int:
        """Returns the memory of the processes, and starts a reading if that is in doubt."""
        forks = [one for one in processes.values() if one.is_fork]
        in_doubt = sum(min(one.unexplained_bytes, one.inherited_bytes) for one in forks)
        anonymous = [one.anonymous_bytes for one in processes.values()] or [0]
        shared = [one.shared_bytes for one in processes.values()] or [0]
        inherited_bytes = sum(one.inherited_bytes for one in forks) - round(in_doubt * self._copied_part)
        total_bytes = max(sum(anonymous) - inherited_bytes, *anonymous)
        total_bytes += max(min(self._shared_bytes, sum(shared)), *shared)
        parents = {one.parent for one in forks}
        if forks or sum(shared) > max(shared):
            # A parent that writes to its pages copies them too.
            in_doubt += sum(one.unexplained_bytes for pid, one in processes.items() if pid in parents)
            self.has_news = self.doubt_bytes + in_doubt > max(_LEAST_DOUBT_BYTES, _DOUBT_WORTH_A_READING * total_bytes)
        else:
            self.has_news, self.doubt_bytes = False, 0
        if self.has_news and not self._is_reading:
            sharers = (pid for pid, one in processes.items() if one.is_fork or one.shared_bytes or pid in parents)
            self._read({pid: processes[pid] for pid in sharers})
        return total_bytes

    def _read(self, sharers: dict[int, _Process]) -> None:
        """Reads proportional sizes on a thread, if the budget allows. With much mapped, that takes seconds."""
        size = sum(one.resident_bytes + one.most_file_bytes for one in sharers.values()) or 1
        now, expected_s = time.monotonic(), size * self._s_per_byte
        self._paid_until = max(self._paid_until, now - max(_READING_ALLOWANCE_S, expected_s) / _READING_SHARE_OF_A_CORE)
        if self._paid_until + expected_s / _READING_SHARE_OF_A_CORE > now + 1:
            return
        self._is_reading, self.doubt_bytes = True, 0

        def work() -> None:
            began_s = time.thread_time()
            sizes = {pid: _sizes(pid, "smaps_rollup", "Anonymous Pss_Anon Pss_Shmem Pss") for pid in sharers}
            cost_s = time.thread_time() - began_s
            self._loop.call_from_thread(lambda: finish(sizes, cost_s))

        def finish(sizes: dict[int, list[int]], cost_s: float) -> None:
            self._paid_until += cost_s / _READING_SHARE_OF_A_CORE
            self._is_reading, self.has_news, self._s_per_byte = False, True, cost_s / size
            self._take_reading(sharers, {pid: found for pid, found in sizes.items() if found[3]})

        self._loop.start_thread(work, "memory")

    def _take_reading(self, sharers: dict[int, _Process], sizes: dict[int, list[int]]) -> None:
        """Lays all that is counted twice on the forks, so that the count holds when any of them ends."""
        # Linux has given the anonymous part of a proportional size since 5.3.
        excess = {pid: whole - (part or min(whole, total)) for pid, (whole, part, _, total) in sizes.items()}
        forks = {pid: one for pid, one in sharers.items() if one.is_fork and pid in sizes}
        # Between vfork and exec a child has its parent's very pages, which both then seem to have alone.
        forks = {pid: one for pid, one in forks.items() if sizes[pid] != sizes.get(one.parent) or excess[pid]}
        scale = sum(excess.values()) / (sum(excess[pid] for pid in forks) or 1)
        copied_bytes = in_doubt = 0
        for pid, fork in forks.items():
            inherited_bytes = round(excess[pid] * scale)
            in_doubt += min(fork.unexplained_bytes, fork.inherited_bytes)
            copied_bytes += fork.inherited_bytes - inherited_bytes
            fork.inherited_bytes = inherited_bytes
        if in_doubt > _LEAST_DOUBT_BYTES:
            self._copied_part = min(1, max(0, copied_bytes / in_doubt))
        for process in sharers.values():
            process.unexplained_bytes = 0
        self._shared_bytes = sum(found[2] for found in sizes.values())


class _CgroupCount:
    """Takes a job's memory from its cgroup, less that of its neighbours there, such as jobtape's own processes."""

    def __init__(self, cgroup: MemoryCgroup, at_first: Charges, has_company: Callable[[], bool]) -> None:
        self._cgroup, self._has_company = cgroup, has_company
        self._shared_bytes_at_first = at_first.shared_bytes
        self._before: Charges | None = at_first
        self._crowded_until = 0.0
        self._io_bytes = 0

    def note_io(self, jobs: Io) -> int:
        """Returns the bytes that the job and its recorder have read and written since the last call."""
        before, self._io_bytes = self._io_bytes, sum(jobs) + sum(_io_of(own_processes.pids.copy()))
        return max(0, self._io_bytes - before)

    def count(self, processes: dict[int, _Process], faults: int, read_io: Callable[[], Io]) -> tuple[int, int] | None:
        """Returns the job's memory now and at a spike since the last call, or None if the cgroup cannot tell.

        `faults` are the job's since the last call.
        """
        before, self._before = self._before, None
        if self._has_company() or time.monotonic() < self._crowded_until:
            return None
        neighbours = (pids := self._cgroup.pids()) - processes.keys()
        if len(neighbours) > _MOST_NEIGHBOURS or not (charges := self._cgroup.charges()):
            self._crowded_until = time.monotonic() + _STAYS_CROWDED_S
            return None
        if _anonymous_bytes_of(processes.keys() - pids):  # These have moved to another cgroup, if they have not ended.
            return None
        others_bytes = _anonymous_bytes_of(neighbours)
        if others_bytes > max(_SMALL_NEIGHBOURS_BYTES, charges.anonymous_bytes // 8):
            return None
        anonymous = [one.anonymous_bytes for one in processes.values()] or [0]
        shared = [one.shared_bytes for one in processes.values()] or [0]
        shared_bytes = max(charges.shared_bytes - self._shared_bytes_at_first, *shared)
        now_bytes = max(min(charges.anonymous_bytes - others_bytes, sum(anonymous)), *anonymous) + shared_bytes
        spike_bytes = 0
        if before and charges.peak_bytes > before.peak_bytes:
            # The mark includes page cache, and as much of that may have come and gone as has been read and written.
            cache_bytes = max(charges.other_bytes, before.other_bytes + self.note_io(read_io()))
            spike_bytes = charges.peak_bytes - cache_bytes - others_bytes - self._shared_bytes_at_first
        self._before = charges
        is_the_jobs = _CGROUP_NOISE_BYTES < spike_bytes - now_bytes <= faults * _HUGE_PAGE_BYTES
        return now_bytes, spike_bytes if is_the_jobs else 0


def io_in(usage: resource.struct_rusage) -> Io:
    return Io(usage.ru_inblock * _BLOCK_BYTES, usage.ru_oublock * _BLOCK_BYTES) if linux.is_available() else Io()


def _io_of(pids: Iterable[int]) -> Io:
    """Returns the I/O of some processes, with that of the children that they have reaped."""
    counts = [words for pid in pids if (words := read_text(f"/proc/{pid}/io").split())]
    return Io(sum(int(words[9]) for words in counts), sum(int(words[11]) for words in counts))


def _anonymous_bytes_of(pids: Iterable[int]) -> int:
    pages = (read_text(f"/proc/{pid}/statm").split() for pid in pids)
    return sum(int(words[1]) - int(words[2]) for words in pages if words) * _PAGE_BYTES


def _sizes(pid: int | str, file: str, names: str) -> list[int]:
    """Returns some sizes from one of a process's files, in bytes. One that is missing is 0."""
    text = read_text(f"/proc/{pid}/{file}")
    return [int(text.partition(f"\n{name}:")[2].partition("k")[0] or 0) * KIB for name in names.split()]


def _own_peak_bytes() -> int:
    """Returns our peak memory. `ru_maxrss` would include the peak of our parent."""
    (size,) = _sizes("self", "status", "VmHWM")
    return size or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RUSAGE_UNIT_BYTES


def _measure_portably(pids: list[int]) -> Measurement:
    """Adds up resident sizes, which is all that other systems tell cheaply."""
    import psutil

    cpu_s, memory_bytes = 0.0, 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            cpu_s += sum(process.cpu_times()[:4])
            memory_bytes += process.memory_info().rss
    return Measurement(cpu_s, memory_bytes, len(pids), True)
