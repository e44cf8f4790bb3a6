"""Taking a look at one attempt: sampling its processes, finding its ranks, and gathering what each thread does."""

import collections
import time
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from jobtape._base.text import storable
from jobtape._base.units import now_us
from jobtape._format.looks import ASKED, ON_CHILDREN, ON_RANKS, SLEEPING, UNSEEN, WORKING, Look, Stack, StackFrame
from jobtape._runner.looking import native_stacks, processes, python_stacks, sources, tools
from jobtape._runner.looking.connections import Connections
from jobtape._runner.looking.processes import SLEEP
from jobtape._runner.looking.threads import FOR_A_CONNECTION, Doing, Watched
from jobtape._runner.spawning import PTRACE_SCOPE
from jobtape._schedulers import SCHEDULERS
from jobtape._schedulers.interface import number_in
from jobtape._system import linux
from jobtape._system.host import environment_of, read_text

_PAUSE_S = 0.7
_STACK_SAMPLES = 3
_DISK_MAY_TAKE_S = 300.0
_LAUNCHERS_NAP_S = 2.0
_MOST_FRAMES, _STACKS_WITH_FRAMES = 40, 32

# Each variable that gives a rank comes with the one that counts the ranks. The innermost launcher's is first.
_RANKS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    *filter(None, (scheduler.rank_variables for scheduler in SCHEDULERS.values())),
)
_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")


class Looker:
    """Takes an attempt's looks, one at a time. `mask` is applied to all the text that they hold.

    A reply over the network is overdue after `patience_s`, whatever timeout the job has set. Samples are no further
    apart than that.
    """

    def __init__(self, pids: Callable[[], list[int]], mask: Callable[[str], str], patience_s: float) -> None:
        self._pids, self._mask, self._patience_s = pids, mask, patience_s
        self._fingerprint: object = None
        self._first_seen: dict[tuple[int, int], float] = {}

    def look(self, trigger: str, unless_working: bool = False) -> Look | None:
        """Samples the job for some seconds. With `unless_working`, it returns None if /proc alone shows it well."""
        began_us, began_at = now_us(), time.monotonic()
        if not linux.is_available():
            return Look(began_us, 0, trigger, (), notes=("jobtape can look into a job only on Linux",))
        job = _Job(self._pids, trigger == ASKED)
        job.sample_after(pause_s := min(_PAUSE_S, self._patience_s))
        if unless_working and job.plainly_lives():
            return None
        for _ in range(_STACK_SAMPLES):
            for process in job.processes.values():
                process.read_stacks()
            if not all(process.may_be_stuck() for process in job.members()):
                break
            job.sample_after(pause_s)
        self._time_waits(job)
        stacks = _merged(list(job.stacks()))
        places = [(one.state, one.pids, [frame for frame in one.frames if frame.is_own]) for one in stacks]
        before, self._fingerprint = self._fingerprint, (places, [one.fingerprint for one in job.members()])
        return Look(
            began_us,
            round(time.monotonic() - began_at, 3),
            trigger,
            tuple(self._storable(stack, has_frames=at < _STACKS_WITH_FRAMES) for at, stack in enumerate(stacks)),
            world_size=job.world_size,
            ended_ranks=job.ended_ranks,
            notes=tuple(dict.fromkeys(map(self._mask, job.notes()))),
            is_repeat=before == self._fingerprint,
        )

    def _time_waits(self, job: "_Job") -> None:
        """Marks the threads that have gone unwoken for too long, by their counts of sleeps in earlier looks."""
        before, self._first_seen = self._first_seen, {}
        for process in job.processes.values():
            last = process.samples[-1]
            for tid, thread in last.threads.items():
                since = self._first_seen[tid, thread.sleeps] = before.get((tid, thread.sleeps), last.time_s)
                if last.time_s - since > (_DISK_MAY_TAKE_S if thread.state == "D" else self._patience_s):
                    process.overdue.add(tid)

    def _storable(self, stack: Stack, has_frames: bool) -> Stack:
        def clean(text: str) -> str:
            return self._mask(storable(text))

        kept = stack.frames[:_MOST_FRAMES] if has_frames else [one for one in stack.frames if one.is_own][:1]
        frames = tuple(replace(one, function=clean(one.function), file=one.file and clean(one.file)) for one in kept)
        return replace(stack, program=clean(stack.program), detail=clean(stack.detail), frames=frames)


class _Job:
    """An attempt's processes over one look. A launcher is a process above its ranks, such as mpirun."""

    def __init__(self, pids: Callable[[], list[int]], is_asked: bool) -> None:
        self._pids, self.world_size = pids, 0
        samples = {pid: processes.sample(pid) for pid in sorted(pids())}
        self.processes = {pid: Watched(pid, first, is_asked) for pid, first in samples.items() if first}
        self.ended_ranks: tuple[int, ...] = ()
        self._launchers: set[int] = set()
        self._parents_of_change: set[int] = set()
        self._find_ranks()

    def members(self) -> list[Watched]:
        return [process for pid, process in self.processes.items() if pid not in self._launchers]

    def sample_after(self, pause_s: float) -> None:
        """Samples every process. Where one has come or gone, its parent has done something."""
        time.sleep(pause_s)
        for pid in {*self.processes, *self._pids()}:
            sample, process = processes.sample(pid), self.processes.get(pid)
            if sample and process:
                process.samples.append(sample)
            elif changed := process or sample:
                self._parents_of_change.add(changed.parent)
                self.processes.pop(pid, None)

    def plainly_lives(self) -> bool:
        """Tells whether /proc alone shows that there is no hang, or that the job is one process which sleeps."""
        members = [process for process in self.members() if not process.is_shell]
        waits = [process.wait_of(process.main) for process in members]
        is_asleep = not self.world_size and all(wait and wait.kind == SLEEP for wait in waits)
        return is_asleep or bool(self._parents_of_change) or any(process.plainly_works() for process in members)

    def stacks(self) -> Iterator[Stack]:
        connections, parents = Connections(self.processes), {one.parent for one in self.processes.values()}
        doings = {pid: one.conclude(connections, pid in parents) for pid, one in self.processes.items()}
        for pid in self._parents_of_change:
            if process := self.processes.get(pid):
                doings[pid] = {process.main: Doing(WORKING, "by starting processes")}
            else:
                yield Stack(WORKING, "a process that has ended", ())
        waiting = {pid for pid, found in doings.items() if any(one.state == ON_RANKS for one in found.values())}
        self._number_spawned_ranks(waiting)
        is_own_client = any(one.reads_own_socket for found in doings.values() for one in found.values())
        for pid, process in reversed(self.processes.items()):
            is_helper = any(one.pid in waiting and one.rank == process.rank is not None for one in self._above(process))
            first, last = process.samples[0], process.samples[-1]
            for tid, doing in doings[pid].items():
                if pid in self._launchers and not self._is_more_than_launcher(process, tid, doing):
                    continue
                if (is_helper and doing.state != WORKING) or (is_own_client and doing.detail == FOR_A_CONNECTION):
                    continue
                yield Stack(
                    doing.state,
                    process.program,
                    (pid,),
                    () if process.rank is None else (process.rank,),
                    tuple(self._frames_of(process, tid)),
                    doing.detail,
                    round(min(doing.wakes_in_s, 1e12), 3),
                    connections.has_links(pid),
                    round(last.cpu_s - first.cpu_s, 3),
                    last.io_bytes - first.io_bytes,
                    doing.may_wake,
                )
        # A process that stands by has no stack, but it may be waiting for something outside.
        linked = [one for one in self.members() if not doings[one.pid] and connections.has_links(one.pid)]
        if linked and not self.world_size and not waiting:
            yield Stack(ON_CHILDREN, linked[0].program, (linked[0].pid,), have_links=True)
        if not self.processes:
            yield Stack(UNSEEN, "the command", (), detail="out of sight")

    def notes(self) -> Iterator[str]:
        """Yields what kept us from seeing more."""
        scope = read_text(PTRACE_SCOPE).strip().strip("0")
        for process in self.members():
            name, is_busy = storable(process.program), process.is_busy(process.main)
            if not process.mappings or not processes.read_memory(process.pid, process.mappings[0].start, 1):
                why = f"kernel.yama.ptrace_scope is {scope}" if scope else "it is another user's, or is protected"
                yield f"cannot look into {name}: {why}"
            elif process.is_python and not process.python:
                why = f"py-spy cannot read them{f', and kernel.yama.ptrace_scope is {scope}' * bool(scope)}"
                yield f"no Python stacks: {why if tools.find('py-spy') else 'py-spy is not installed'}"
            elif not (process.is_python or process.is_shell or native_stacks.unwinder()):
                yield "no native stacks: install elfutils or gdb"
            elif is_busy and process.has_mpi and not process.frames(process.main):
                yield f"no stack of {name}, which is running: that needs a kernel.perf_event_paranoid of 2 or less"

    def _above(self, process: Watched) -> Iterator[Watched]:
        while parent := self.processes.get(process.parent):
            yield (process := parent)

    def _find_ranks(self) -> None:
        """Takes each process's rank from its environment. One is a launcher if a descendant was given another."""
        environments = {pid: environment_of(pid) for pid in self.processes}
        places = {pid: _place_in(environment) for pid, environment in environments.items()}
        for pid, place in places.items():
            if place:
                self._launchers.update(one.pid for one in self._above(self.processes[pid]) if places[one.pid] != place)
        for process in self.members():
            if place := places[process.pid]:
                process.rank, self.world_size = place[0], max(self.world_size, place[1])
        # If a launcher on this tape started every rank on this host, then one that is missing has ended.
        sizes = {pid: number_in(environment, *_RANKS_ON_HOST) for pid, environment in environments.items()}
        if self.world_size in sizes.values() and self._launchers and not any(map(sizes.get, self._launchers)):
            self.ended_ranks = tuple(sorted({*range(self.world_size)} - {one.rank for one in self.members()}))

    def _number_spawned_ranks(self, waiting: set[int]) -> None:
        """Numbers the ranks that multiprocessing started, which have no variables. They were started in order."""
        children = [one for one in self.processes.values() if python_stacks.is_child(one.python.get(one.main, []))]
        parents = {one.parent for one in children if one.pid in waiting}
        ranks = [one for one in children if one.parent in parents]
        if self.world_size or len(parents) != 1 or len(ranks) < 2 or parents & waiting:
            return
        for process in self.processes.values():
            line = (process, *self._above(process))
            process.rank = next((rank for rank, one in enumerate(ranks) if one in line), None)
        self._launchers |= parents

    def _is_more_than_launcher(self, process: Watched, tid: int, doing: Doing) -> bool:
        """Tells whether a launcher also has a part in the work. All launchers poll, and talk to their peers."""
        wait, is_busy = process.wait_of(tid), process.is_busy(process.main) or process.is_busy()
        has_own_code = any(frame.is_own for frame in process.frames(tid)[:1])
        is_asleep = bool(wait and wait.kind == SLEEP) and doing.state == SLEEPING
        is_working = doing.state == WORKING and (is_busy or has_own_code)
        return doing.state == ON_RANKS or is_working or (is_asleep and doing.wakes_in_s > _LAUNCHERS_NAP_S)

    def _frames_of(self, process: Watched, tid: int) -> list[StackFrame]:
        """Returns a thread's frames. If they have no line of the job's own, the line that started it is added."""
        frames = process.frames(tid)
        if any(frame.is_own for frame in frames) or process.python:
            return frames
        line_of_descent = [process, *self._above(process)]
        for child, caller in zip([None, *line_of_descent], line_of_descent, strict=False):
            if child and caller.python:
                return [*frames, StackFrame(process.program), *caller.python.get(caller.main, ())]
            if caller.is_shell and (script := self._script_of(caller)):
                line = sources.line_of_bash(caller.pid, caller.mappings)
                line = sources.line_in_script(script, child.pid, line) if child else line
                return [*frames, StackFrame(process.program, script, line, is_own=True)]
        return frames

    def _script_of(self, shell: Watched) -> str | None:
        """Returns the script that a shell runs. A subshell has closed it, and has its parent's command line."""
        command = read_text(f"/proc/{shell.pid}/cmdline")
        forks = (one for one in (shell, *self._above(shell)) if read_text(f"/proc/{one.pid}/cmdline") == command)
        return next(filter(None, (sources.script_of(one.pid) for one in forks)), None)


def _place_in(environment: Mapping[str, str]) -> tuple[int, int, str, str | None] | None:
    """Returns a process's rank and the number of ranks, with what tells it from a launcher that has the same."""
    for rank_variable, size_variable in _RANKS:
        rank, size = number_in(environment, rank_variable), number_in(environment, size_variable)
        if rank is not None and size and size > 1:
            return rank, size, rank_variable, environment.get("LOCAL_RANK")
    return None


def _merged(stacks: list[Stack]) -> list[Stack]:
    """Joins the stacks that are alike, so that a look at many ranks stays small. The rarest come first."""
    alike = collections.defaultdict(list)
    for stack in stacks:
        alike[stack.state, stack.program, stack.detail, stack.frames, bool(stack.ranks)].append(stack)
    return [
        replace(
            group[0],
            pids=tuple(sorted({pid for one in group for pid in one.pids})),
            ranks=tuple(sorted({rank for one in group for rank in one.ranks})),
            wakes_in_s=min(one.wakes_in_s for one in group),
            have_links=any(one.have_links for one in group),
            may_wake=any(one.may_wake for one in group),
            cpu_s=round(sum(one.cpu_s for one in group), 3),
            io_bytes=sum(one.io_bytes for one in group),
        )
        for group in sorted(alike.values(), key=len)
    ]
