"""One command in a worker, from its spawn to its tape."""

import contextlib
import functools
import os
import resource
import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument
from jobtape._format.records import Outcome, Start, Vitals
from jobtape._recorder.messages import HURRY_AFTER_WARNING_S
from jobtape._recorder.packing_thread import PackingThread
from jobtape._runner.buffered_pipes import UnreadPipes, WriteWatch
from jobtape._runner.cgroup import MemoryCgroup
from jobtape._runner.destination import Destination
from jobtape._runner.environment import line_buffering_variables
from jobtape._runner.orphans import Orphans
from jobtape._runner.outcomes import GRACE_S, LINGER_S, Intervention, out_of_time, outcome_of, stopped
from jobtape._runner.plan import Plan
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.recording import Recording
from jobtape._runner.spawning import SHORTAGES, failure_to_start, spawn_again
from jobtape._runner.taps import entrances_of
from jobtape._runner.time_limit import TimeLimit
from jobtape._spool.root import Spool
from jobtape._store.short_tapes import make_short_tape
from jobtape._system import host
from jobtape._system.loop import Loop
from jobtape._system.process_tree import ProcessTree

if TYPE_CHECKING:
    from jobtape._runner.staging import Staging

CommandFor = Callable[[dict[str, str]], Sequence[str]]
"""A task's command, given the paths of its inputs."""

BRIEF_S = 0.1
"""How long a task may run before a recorder takes over its pipes."""

_RETRY_SPAWN_S = 0.1
_LATE_SIGNAL_S = 0.3  # An engine signals one process after another, and ours may come after the task's end.
_AS_IF_BY_THE_ENGINE = {
    status for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2) for status in (-one, 128 + one)
}


class Shared(NamedTuple):
    """What a worker's tasks share. There is no `watch` if every tape needs the recorder."""

    loop: Loop
    link: RecorderLink
    plan: Plan
    spool: Spool
    packing: PackingThread
    watch: WriteWatch | None
    cgroup: MemoryCgroup
    environment: dict[str, str]
    destination: Destination
    tell: Callable[[str], None]
    by_pid: dict[int, "WorkerTask"]
    orphans: Orphans


class Work(NamedTuple):
    """What one task runs. `fill` puts its values in the source of an input. `secrets` are among those values."""

    command: CommandFor
    fill: Callable[[str], str]
    variables: dict[str, str]
    secrets: Sequence[bytes]


class WorkerTask:
    """`on_end` is called once, when its slot is free. If the recorder has its tape, `on_change` tells of the rest."""

    def __init__(
        self,
        shared: Shared,
        start: Start,
        work: Work,
        on_end: Callable[["WorkerTask", Outcome], None],
        on_change: Callable[["WorkerTask"], None],
    ) -> None:
        self.start = start
        self.began_at = time.monotonic()
        self.recording: Recording | None = None
        self.intervention: Intervention | None = None
        self._shared, self._work, self._on_end, self._on_change = shared, work, on_end, on_change
        self._config = shared.plan.config.with_secrets(work.secrets)
        self._pid: int | None = None
        self._entrances: dict[int, int] = {}
        self._unread: UnreadPipes | None = None
        self._staging: Staging | None = None
        self._time_limit: TimeLimit | None = None
        self._exit: tuple[int, resource.struct_rusage] | None = None
        self._cut_off: Intervention | None = None
        self._is_ending_tree = self._has_ended = False

    @property
    def is_unread(self) -> bool:
        return self._unread is not None

    def stage(self) -> None:
        """Begins once its inputs are there."""
        from jobtape._runner.staging import Staging, not_staged

        def go_on() -> None:
            if staging.failure:
                self._do_not_start(staging.failure)
            else:
                self._spawn()

        recording, plan = self._open_tape(None), self._shared.plan
        self._entrances = recording.taps.entrances()
        assert plan.cache
        try:
            inputs = [one.filled(self._work.fill) for one in plan.inputs]
        except InvalidArgument as error:
            self._do_not_start(not_staged(str(error), "missing-input"))
        else:
            staging = self._staging = Staging(self._shared.loop, recording, inputs, plan.cache, False, go_on)

    def begin(self, may_be_brief: bool) -> None:
        """For a task that has no inputs."""
        shared = self._shared
        if may_be_brief and shared.watch:
            self._unread = UnreadPipes(shared.watch, self.start.streams, self.record)
            by_stream = {name: ends[1] for name, ends in self._unread.pipes.items()}
            self._entrances = entrances_of(by_stream, bool(shared.plan.merge))
            shared.packing.note_start(self.start)
        else:
            self._entrances = self._open_tape(None).taps.entrances()
        self._spawn()

    def record(self) -> Recording:
        """Gives the pipes to the recorder, unless it has them."""
        if self.recording is None:
            assert self._unread
            sources, self._unread = self._unread.release(), None
            self._shared.packing.take_back(self.start)
            self._monitor(self._open_tape(sources))
        assert self.recording
        return self.recording

    def note_signal(self, number: int, cut_off: Intervention | None) -> None:
        self._cut_off = cut_off
        self.record().monitor.note_signal(number)
        self.record().hurry(HURRY_AFTER_WARNING_S)
        if self._staging and cut_off:
            self._staging.cancel(cut_off, number)

    def end(self, intervention: Intervention, grace_s: float) -> None:
        if self._has_ended:
            return
        if self.intervention:
            self.record().monitor.tree.hasten(grace_s)
        elif self._staging and not self._staging.is_over:
            self._staging.cancel(intervention)
        elif self._pid is None:
            self.intervention = intervention
        else:
            self.intervention, self._is_ending_tree = intervention, True
            self.record().hurry(grace_s)
            after = functools.partial(self._shared.loop.call_from_thread, self._after_tree_ends)
            self.record().monitor.tree.end_on_a_thread(grace_s, after)

    def after_exit(self, status: int, usage: resource.struct_rusage) -> None:
        self._exit = status, usage
        may_be_the_engine = status in _AS_IF_BY_THE_ENGINE or (status and not self._unread)  # It may have a trap.
        if may_be_the_engine and not self.intervention and not self._cut_off:
            self._shared.loop.call_later(_LATE_SIGNAL_S, self._conclude)
        else:
            self._conclude()

    def _spawn(self) -> None:
        shared, staging = self._shared, self._staging
        if ended := self.intervention or self._cut_off:
            self._do_not_start(replace(ended.outcome(), started=False))
            return
        command = self._work.command(staging.paths if staging else {})
        environment = shared.environment | self._work.variables | {host.REF_VARIABLE: self.start.ref}
        environment |= staging.variables if staging else {}
        environment |= (
            line_buffering_variables(environment, self._entrances.values()) if shared.plan.line_buffer else {}
        )
        try:
            with staging.lending() if staging else contextlib.nullcontext():
                self._pid = spawn_again(command, self._entrances, environment)
        except OSError as error:
            if error.errno in SHORTAGES and shared.by_pid:  # Another task will end, and make room for this one.
                shared.loop.call_later(_RETRY_SPAWN_S, self._spawn)
            else:
                self._do_not_start(failure_to_start(command[0], error))
            return
        self._close_entrances()
        shared.by_pid[self._pid] = self
        if self.recording:
            self._monitor(self.recording)

    def _open_tape(self, sources: dict[str, int] | None) -> Recording:
        shared, plan = self._shared, self._shared.plan
        start = replace(self.start, spool=shared.spool.folder(self.start.id).path)
        self.recording = Recording(
            shared.loop,
            shared.link,
            replace(plan, config=replace(self._config, start=start)),
            {1: 1, 2: 2},
            shared.tell,
            on_stop=lambda stop: self.end(stopped(stop), stop.grace_s),
            owns_job=True,
            on_change=lambda: self._on_change(self),
            sources=sources,
            destination=shared.destination,
        )
        if (limit_s := plan.time_limit_s) is not None:
            self._time_limit = TimeLimit(
                shared.loop,
                limit_s - min(time.monotonic() - self.began_at, BRIEF_S),  # Any more was a suspension.
                lambda: host.is_stopped(self._pid),
                lambda: self.end(out_of_time(limit_s), GRACE_S),
            )
        return self.recording

    def _monitor(self, recording: Recording) -> None:
        known = [host.identify(self._pid)] if self._pid is not None and self._exit is None else []
        pipes = {os.fstat(tap.fds[0]).st_ino for tap in recording.taps.all if tap.fds}
        recording.monitor.start(ProcessTree(known, self.start.ref, lambda pid: self._owns_orphan(pid, pipes)))

    def _owns_orphan(self, pid: int, pipes: set[int]) -> bool:
        by_pid = self._shared.by_pid.copy()  # The thread that ends a tree asks too.
        are_all_ending = self.intervention is not None and all(task.intervention for task in by_pid.values())
        return pid not in by_pid and self._shared.orphans.belongs_to(pid, self.start, pipes, are_all_ending)

    def _close_entrances(self) -> None:
        for fd in set(self._entrances.values()):
            os.close(fd)

    def _do_not_start(self, outcome: Outcome) -> None:
        self._close_entrances()
        self._finish(outcome)

    def _after_tree_ends(self) -> None:
        self._is_ending_tree = False
        self._conclude()

    def _conclude(self) -> None:
        if self._exit and not self._is_ending_tree and not self._has_ended:
            status = self._exit[0]
            self._finish(outcome_of(status, self.intervention or (self._cut_off if status else None)))

    def _finish(self, outcome: Outcome) -> None:
        self._has_ended, usage = True, self._exit[1] if self._exit else None
        cgroup = self._shared.cgroup
        if not self.intervention:
            self._shared.orphans.note_natural_end(self._shared.by_pid)
        if self._unread and self._unread.is_whole():
            cpu_s = round(usage.ru_utime + usage.ru_stime, 3) if usage else None
            vitals = Vitals(cpu_s=cpu_s)
            if outcome.exit_code != 0:
                vitals = Vitals(cpu_s=cpu_s, memory_limit_bytes=cgroup.limit_bytes(), oom_kills=cgroup.new_oom_kills())
            output, self._unread = self._unread.take(), None
            outcome = self._config.mask_outcome(outcome)
            self._shared.packing.add(make_short_tape(self.start, outcome, output, self._config.masker, vitals))
        else:
            recording = self.record()
            cgroup.new_oom_kills()  # This tape's monitor has those.
            recording.monitor.stop(usage)
            recording.finish(outcome, LINGER_S)
        if self._time_limit:
            self._time_limit.cancel()
        if self._staging:
            self._staging.release()
        self._on_end(self, outcome)
