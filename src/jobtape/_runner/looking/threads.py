"""What one process's threads are doing, from its samples and its stacks.

When in doubt a thread works or sleeps, since either keeps the job from being called hung.
"""

import os
import re
import signal
from typing import NamedTuple

from jobtape._format.looks import (
    BLOCKED,
    ON_CHILDREN,
    ON_DISK,
    ON_JOB,
    ON_OUTSIDE,
    ON_RANKS,
    POLLING,
    SLEEPING,
    SUSPENDED,
    UNSEEN,
    WORKING,
    StackFrame,
)
from jobtape._runner.looking import native_stacks, processes, python_stacks, snapshots, sources
from jobtape._runner.looking.connections import FILE_CHANGES, Connections, is_open_to_others
from jobtape._runner.looking.processes import (
    ACCEPT,
    CHILD,
    FILE_LOCK,
    FUTEX,
    OPEN,
    OTHER,
    POLL,
    SIGNAL,
    SLEEP,
    ProcessSample,
    ThreadSample,
    Wait,
)
from jobtape._system.host import read_text

FOR_A_CONNECTION = "for a connection"
_FOR_A_LOCK, _FOR_A_QUEUE, _FOR_AN_EVENT = "for a lock", "for a queue", "for an event"

_BUSY_SHARE = 0.1
_HOUSEKEEPING_BYTES = 64 << 10  # A rank's monitors and heartbeats move less than this in a look.
_MOST_NATIVE_THREADS = 8
_TRIES_TO_UNWIND = 3
_SAVED_REGISTERS_BYTES = 56

_WITHIN_THE_JOB = (BLOCKED, ON_JOB, ON_CHILDREN)
_SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "busybox")
_PYTHON = re.compile(r"/(?:lib)?python[\d.]*[dmt]?(?:\.so[\d.]*)?(?: \(deleted\))?$")
_MPI_LIBRARY = re.compile(r"/libmpi\w*[.-]")
_MPI_CALL = re.compile(r"(?:p|ompi_)?mpi_(?!wtime|file_)([a-z_]*[a-z])_*(?:f08_*)?", re.IGNORECASE)
_COLLECTIVE_THREAD = re.compile(r"gloo|nccl", re.IGNORECASE)

# These are matched against "FILE:FUNCTION" of Python's frames.
_CALLS_RANKS = re.compile(
    r"/torch/distributed/(?:distributed_c10d|c10d_logger|rendezvous|utils|_functional_collectives|rpc/\w+)\.py:|"
    r"/torch/nn/parallel/distributed\.py:|/horovod/.*mpi_ops\.py:|/mpi4py/util/"
)
_HOUSEKEEPING = re.compile(
    r"/multiprocessing/(?:resource_tracker\.py:main|forkserver\.py:main|pool\.py:_handle_|resource_sharer\.py:_serve|"
    r"managers\.py:(?:serve_forever|accepter))|/tqdm/_monitor\.py|/torch/utils/data/_utils/(?:worker|pin_memory)\.py|"
    r"/torch/_inductor/compile_worker/|/tensorboardX?/.*event_file_writer\.py|/wandb/|/loky/backend/resource_tracker"
)
_LOADS_DATA = "/torch/utils/data/_utils/fetch.py"
_RETRIES_FOR_EVER = re.compile(r"/torch/utils/data/dataloader\.py:_try_get_data|/filelock/_api\.py:acquire")
_WAITS_FOR_WORKERS = re.compile(
    r"/multiprocessing/(?:pool|process|popen_\w+|spawn)\.py:(?:get|next|wait|join|map|poll|_terminate_pool)|"
    r"/concurrent/futures/(?:_base|process|thread)\.py:(?:result|wait|as_completed|shutdown)|/subprocess\.py:|"
    r"/threading\.py:(?:join|_shutdown)|/dataloader\.py:_try_get_data|/queues?\.py:join$"
)
_RUNS_AN_EVENT_LOOP = re.compile(r"/asyncio/base_events\.py:_run_once")
_WAITS_FOR_A_QUEUE = re.compile(r"/queues?\.py:(?:get|put)$")


class Doing(NamedTuple):
    state: str
    detail: str = ""
    wakes_in_s: float = 0
    reads_own_socket: bool = False
    may_wake: bool = False


class Watched:
    """One process over one look. Add `samples`, and call `read_stacks` between them and `conclude` after the last."""

    def __init__(self, pid: int, first: ProcessSample, is_asked: bool) -> None:
        self.pid, self.parent, self.samples = pid, first.parent, [first]
        self.program = read_text(f"/proc/{pid}/comm").strip()
        self.mappings = processes.mappings_of(pid)
        self.is_shell = os.path.basename(processes.link(f"/proc/{pid}/exe")) in _SHELLS
        paths = {one.path for one in self.mappings}
        self.is_python, self.has_mpi = any(map(_PYTHON.search, paths)), any(map(_MPI_LIBRARY.search, paths))
        self.rank: int | None = None
        self.python: dict[int, list[StackFrame]] = {}
        self.native: dict[int, list[StackFrame]] = {}
        self.overdue: set[int] = set()
        self.has_moved = False
        self.fingerprint = self._shared_memory()
        self._is_asked, self._has_read = is_asked, False
        self._heartbeats: set[int] = set()
        self._call_stack: tuple[int, bytes | None] | None = None

    @property
    def main(self) -> int:
        return self.pid if self.pid in self.samples[-1].threads else min(self.samples[-1].threads)

    def frames(self, tid: int) -> list[StackFrame]:
        return [*self.native.get(tid, ()), *self.python.get(tid, ())]

    def is_busy(self, tid: int | None = None) -> bool:
        """Tells whether a thread used the CPU. With no `tid`, it answers for all but the main thread together.

        Time in the queue for a core does not count against a thread, so that a starved one is busy too.
        """
        first, last = self.samples[0], self.samples[-1]
        elapsed_s, used_s, shares = last.time_s - first.time_s, 0.0, {}
        for one, now in last.threads.items():
            before = first.threads.get(one, ThreadSample("", 0, 0, 0, 0))
            used_s += now.cpu_s - before.cpu_s
            shares[one] = (now.cpu_s - before.cpu_s) / max(elapsed_s - now.queued_s + before.queued_s, 0.05)
            if before.state == "R" and all(_state_of(sample, one) == ("R", before.sleeps) for sample in self.samples):
                shares[one] = 1
        if tid is not None:
            return shares[tid] >= _BUSY_SHARE
        of_the_ended = (last.cpu_s - first.cpu_s - used_s - 0.03) / elapsed_s if elapsed_s else 0
        return sum(shares.values()) - shares[self.main] + max(of_the_ended, 0) >= _BUSY_SHARE

    def does_io(self) -> bool:
        first, last, main = self.samples[0], self.samples[-1], self.main
        has_main_moved = main not in first.threads or last.threads[main].io_bytes != first.threads[main].io_bytes
        has_housekeeping = self.rank is not None or self._heartbeats
        return has_main_moved or last.io_bytes - first.io_bytes > (_HOUSEKEEPING_BYTES if has_housekeeping else 0)

    def plainly_works(self) -> bool:
        """Tells whether /proc alone shows work. A rank may be spinning in a wait, so its CPU time does not."""
        may_spin = self.has_mpi or self.rank is not None
        return self.does_io() or self.is_busy() or (self.is_busy(self.main) and not may_spin)

    def wait_of(self, tid: int) -> Wait | None:
        found = (sample.threads[tid].wait for sample in reversed(self.samples) if tid in sample.threads)
        return next(filter(None, found), None)

    def read_stacks(self) -> None:
        """Reads the stacks the first time. After that it checks that a thread which runs is in the same call still."""
        main, is_first = self.main, not self._has_read
        self._has_read, is_spinning, wait = True, self.is_busy(main), self.wait_of(main)
        if is_first and self.is_python:
            self.python = python_stacks.read(self.pid, self.samples[-1].threads)
            targets = {tid: _own_frame(frames[::-1]) for tid, frames in self.python.items() if tid != main}
            self._heartbeats = {tid for tid, target in targets.items() if target and sources.is_heartbeat(target)}
        is_napping = self.has_mpi and (wait is None or wait.kind == SLEEP)  # MPI_Finalize waits in this way.
        is_wanted = self.has_mpi or (not self.is_python and (self._is_asked or self.rank is not None))
        if is_first and (is_spinning or is_napping) and is_wanted:
            self._read_spinning(main)
        elif self._call_stack:
            state = snapshots.of_main(self.pid, main, self.mappings)
            self.has_moved |= state is None or state.above(self._call_stack[0]) != self._call_stack[1]
        elif not is_first and is_spinning and self.python and self.may_be_stuck():
            later = python_stacks.read(self.pid, self.samples[-1].threads).get(main, [])
            is_in_loop = (place := _own_frame(later)) is not None and sources.is_polling(place)
            self.has_moved |= later != self.python.get(main) and not is_in_loop

    def may_be_stuck(self) -> bool:
        """Returns False once it is known that the process works."""
        main = self.main
        if self.has_moved or self.does_io() or self.is_busy():
            return False
        return not self.is_busy(main) or bool(self._call_to_ranks(main)) or self._is_polling(main)

    def conclude(self, connections: Connections, has_children: bool) -> dict[int, Doing]:
        """Says what each thread does, and leaves out those that are idle."""
        main, threads = self.main, self.samples[-1].threads
        self.has_moved |= self._shared_memory() != self.fingerprint
        self.fingerprint = hash((self.fingerprint, self._call_stack, threads[main].io_bytes))
        if all(one.state in "Tt" for one in threads.values()):
            self._read_sleeping(main)
            return {main: Doing(SUSPENDED)}
        if not self.may_be_stuck():
            self._read_sleeping(main)
            return {self._worker(): Doing(WORKING)}
        if in_disk := {tid for tid, one in threads.items() if one.state == "D"}:
            return {min(in_disk): Doing(ON_DISK, "for a file system") if in_disk <= self.overdue else Doing(WORKING)}
        self._read_sleeping(main)
        if call := self._call_to_ranks(main):
            return {main: Doing(ON_RANKS, call)}
        doings = {main: self._doing(main, connections, has_children)}
        is_joining = doings[main].state in (BLOCKED, ON_CHILDREN) and not self.python
        for count, tid in enumerate(sorted(threads.keys() - {main})):
            if is_joining and count < _MOST_NATIVE_THREADS:
                self._read_sleeping(tid)
            doings[tid] = self._doing(tid, connections, has_children)
        idle = {tid for tid, doing in doings.items() if self._is_idle(tid, doing)}
        # A main thread that waits for an event, or for its threads, may be leaving the work to a heartbeat.
        is_on_processes = has_children and doings[main].state == ON_CHILDREN
        if doings[main].detail in (_FOR_A_LOCK, _FOR_A_QUEUE) or is_on_processes or self.rank is not None:
            idle |= self._heartbeats & doings.keys()
        may_wake = self._expects_signal(doings[main]) or any(self._may_stir(tid, doings[tid]) for tid in idle)
        return {tid: one._replace(may_wake=one.may_wake or may_wake) for tid, one in doings.items() if tid not in idle}

    def _expects_signal(self, doing: Doing) -> bool:
        """Tells whether a handler may end the main thread's wait. No file shows whether an alarm is set."""
        is_for_event = doing.detail == _FOR_AN_EVENT and self.rank is None
        others = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP) if is_for_event else ()
        return processes.catches(self.pid, signal.SIGALRM, *others)

    def _may_stir(self, tid: int, doing: Doing) -> bool:
        """Tells whether an idle thread may yet wake the others. Every rank has watchdogs, which do not."""
        is_watchdog = self.rank is not None and not _own_frame(self.frames(tid))
        return doing.state not in _WITHIN_THE_JOB and not (is_watchdog or self._is_housekeeping(tid))

    def _worker(self) -> int:
        """Returns the thread with a stack that has run the most."""
        first, last = self.samples[0].threads, self.samples[-1].threads
        known = [tid for tid in (self.main, *self.python) if tid in first and tid in last]
        return max(known, key=lambda tid: last[tid].cpu_s - first[tid].cpu_s, default=self.main)

    def _shared_memory(self) -> int:
        return processes.shared_memory_checksum(self.pid, self.mappings) if self.has_mpi else 0

    def _read_spinning(self, tid: int) -> None:
        """Unwinds a thread that runs, and notes the part of its stack that stays the same while one call lasts.

        A loop of short calls to MPI is nearly always in one, but its counter is in that part.
        """
        for _ in range(_TRIES_TO_UNWIND):
            if not (state := snapshots.of_main(self.pid, tid, self.mappings)):
                return
            found = self._unwind(tid, state)
            calls = [at for at, one in enumerate(found[:-1]) if _MPI_CALL.fullmatch(one.frame.function)]
            if calls:
                returns_to = found[calls[-1] + 1].address.to_bytes(8, "little")
                start = state.base + max(state.stack.rfind(returns_to) - _SAVED_REGISTERS_BYTES, 0)
                self._call_stack = start, state.above(start)
            if calls or not self.has_mpi or any(one.frame.is_own for one in found):
                return

    def _read_sleeping(self, tid: int) -> None:
        is_wanted = tid not in self.native and not self.is_shell and (self.has_mpi or not self.python)
        if is_wanted and (state := snapshots.of_sleeping(self.pid, tid, self.mappings)):
            self._unwind(tid, state)

    def _unwind(self, tid: int, state: snapshots.Snapshot) -> list[native_stacks.NativeFrame]:
        """Returns a thread's frames. It keeps none of Python's, nor those inside MPI, which differ each time."""
        unwound = native_stacks.unwind(self.pid, state, self.mappings, with_lines=not self.is_python)
        frames = [one.frame for one in unwound]
        calls = [(at, found) for at, one in enumerate(frames) if (found := _MPI_CALL.fullmatch(one.function))]
        call = [StackFrame(f"MPI_{calls[-1][1][1].capitalize()}")] if calls else []
        self.native[tid] = call if self.python else [*call, *frames[calls[-1][0] + 1 if calls else 0 :]]
        return unwound

    def _call_to_ranks(self, tid: int) -> str | None:
        """Returns the name of the call in which a thread waits for other ranks."""
        if (native := self.native.get(tid)) and native[0].function.startswith("MPI_"):
            return native[0].function
        if not (frames := self.python.get(tid)):
            return None
        leaf, wait, is_busy = frames[0], self.wait_of(tid), self.is_busy(tid)
        if self.has_mpi and is_busy and leaf.is_own and tid not in self.native:
            return sources.mpi_call_at(leaf)
        if _CALLS_RANKS.search(_spell(leaf)):
            public = (one.function for one in _library_calls(frames) if not one.function.startswith(("_", "wrapper")))
            return [leaf.function, *public][-1] if "/distributed/" in _spell(leaf) else "forward"
        if wait and wait.kind == FUTEX and not is_busy and self._has_collective_threads():
            if "/torch/autograd/" in _spell(leaf):
                return "backward"
            if leaf.is_own and ".wait(" in sources.line_of(leaf):  # A wait of Python's own would have a frame.
                return "wait"
        return None

    def _has_collective_threads(self) -> bool:
        names = (read_text(f"/proc/{self.pid}/task/{tid}/comm") for tid in self.samples[-1].threads)
        return any(map(_COLLECTIVE_THREAD.search, names))

    def _is_polling(self, tid: int) -> bool:
        frames = self.frames(tid)
        is_at_queue = any(_WAITS_FOR_A_QUEUE.search(_spell(one)) for one in _library_calls(frames))
        return bool((place := _own_frame(frames)) and sources.is_polling(place, is_at_queue and not self.is_busy(tid)))

    def _doing(self, tid: int, connections: Connections, has_children: bool) -> Doing:
        wait, calls = self.wait_of(tid), "\n".join(map(_spell, _library_calls(self.frames(tid))))

        def is_in(pattern: re.Pattern[str]) -> bool:
            return any(map(pattern.search, calls.splitlines()))

        if wait is None or self.is_busy(tid):
            return Doing(POLLING) if self._is_polling(tid) else Doing(WORKING)
        if wait.kind == OTHER:
            return Doing(UNSEEN, f"in the kernel's {wait.path}" if wait.path else "out of sight")
        ends = [connections.end_of(self.pid, *one) for one in wait.fds] if wait.kind != FILE_LOCK else []
        if wait.kind == ACCEPT or any(end.is_listening for end in ends):
            return Doing(ON_OUTSIDE, FOR_A_CONNECTION)
        is_unanswered = tid == self.main and tid in self.overdue and len(ends) == 1 and ends[0].is_tcp
        if wait.timeout_s is not None and is_unanswered:
            return Doing(ON_OUTSIDE, "for a reply")  # Such a timeout is for giving up.
        if wait.timeout_s is not None and not is_in(_RETRIES_FOR_EVER):
            return Doing(POLLING) if self._is_polling(tid) else Doing(SLEEPING, wakes_in_s=wait.timeout_s)
        if wait.timeout_s is None and len({_state_of(sample, tid)[1] for sample in self.samples}) > 1:
            return Doing(WORKING)  # Something has woken it.
        if tid == self.main and FILE_CHANGES in ends:
            return Doing(POLLING, "for a file to change")
        verb = "to write to" if wait.fds and wait.fds[0][1] else "to read from"
        if outside := next((end for end in ends if not end.is_inside), None):
            return Doing(ON_OUTSIDE, f"{verb} {outside.name}")
        if wait.kind == CHILD or is_in(_WAITS_FOR_WORKERS) or "pthread_join" in calls or "clockjoin" in calls:
            return Doing(ON_CHILDREN, "for its children" if wait.kind == CHILD else "for its workers")
        if is_in(_WAITS_FOR_A_QUEUE):
            return Doing(ON_JOB, _FOR_A_QUEUE)
        if is_in(_RUNS_AN_EVENT_LOOP) and len(ends) == 1:
            return Doing(BLOCKED, _FOR_AN_EVENT)  # The one socket is the loop's own.
        if ends:
            state = ON_JOB if all(end.is_relayed for end in ends) else BLOCKED
            reads_own_socket, has_fifo = wait.kind != POLL and ends[0].is_tcp, any(end.is_fifo for end in ends)
            return Doing(state, f"{verb} {ends[0].name}", reads_own_socket=reads_own_socket, may_wake=has_fifo)
        if wait.kind == FILE_LOCK:
            lock = connections.lock_on(self.pid, wait.fds[0][0])
            return Doing(BLOCKED if lock.is_inside else ON_OUTSIDE, f"for a lock on {lock.name}")
        if wait.kind == OPEN:
            return Doing(BLOCKED, f"for the other end of {os.path.basename(wait.path)}", may_wake=True)
        if wait.kind == SIGNAL:
            return Doing(ON_CHILDREN, "for its children") if has_children else Doing(POLLING, "for a signal")
        if wait.kind == SLEEP:
            return Doing(POLLING, _FOR_A_LOCK)
        detail = _FOR_AN_EVENT if "py:wait" in calls or wait.kind != FUTEX else _FOR_A_LOCK
        return Doing(BLOCKED, detail, may_wake=is_open_to_others(wait.address, self.mappings))

    def _is_idle(self, tid: int, doing: Doing) -> bool:
        """Tells whether a thread only stands by, as the workers of a pool and the helpers of a library do."""
        frames, is_main, wait = self.frames(tid), tid == self.main, self.wait_of(tid)
        if self._is_housekeeping(tid) and not (is_main and self._is_own()):
            return True
        if is_main and self.is_shell:
            return doing.state == ON_CHILDREN and bool(wait and wait.kind == CHILD)
        if is_main:  # A pool's worker that waits for anything but the rest of the job has a task in hand.
            awaits_task = doing.state in _WITHIN_THE_JOB and not doing.may_wake
            return awaits_task and python_stacks.is_child(frames) and not _own_frame(frames)
        is_in_team = (self.rank is not None or self.has_mpi) and not self.python
        if doing.detail == FOR_A_CONNECTION:
            return is_in_team or bool(self.python and tid not in self.python)
        if self.python and tid not in self.python:
            return True
        if doing.state == ON_OUTSIDE and self.rank is None and not self.has_mpi:
            return False  # It may bring what the others wait for.
        if doing.state in (SLEEPING, WORKING):
            return is_in_team and not _own_frame(frames) and not (wait and wait.kind == SLEEP)
        return not _own_frame(frames) or (doing.state == POLLING and not self._is_joined())

    def _is_housekeeping(self, tid: int) -> bool:
        calls = list(map(_spell, _library_calls(self.frames(tid))))
        return any(map(_HOUSEKEEPING.search, calls)) and not any(_LOADS_DATA in call for call in calls)

    def _is_own(self) -> bool:
        """Tells whether the main thread runs the job's own code, and not only a library's helper."""
        place = _own_frame(self.frames(self.main))
        return place is not None and place.file != "<string>"

    def _is_joined(self) -> bool:
        wait = self.wait_of(self.main)
        return wait is not None and wait.kind == FUTEX


def _state_of(sample: ProcessSample, tid: int) -> tuple[str, int]:
    return (thread.state, thread.sleeps) if (thread := sample.threads.get(tid)) else ("", -1)


def _own_frame(frames: list[StackFrame]) -> StackFrame | None:
    return next((frame for frame in frames if frame.is_own), None)


def _library_calls(frames: list[StackFrame]) -> list[StackFrame]:
    """Returns the frames inside the innermost of the job's own."""
    return frames[: frames.index(place)] if (place := _own_frame(frames)) else frames


def _spell(frame: StackFrame) -> str:
    return f"{frame.file}:{frame.function}"
