"""One attempt, from staging its inputs to reporting its outcome. Every way of recording runs through `Attempt`.

An attempt has a command that it spawns (`run`, and each task of a batch), a process that it adopts (`capture`), or no
process at all (`watch`). These hold for all three:

- It has one outcome, which only `_finish` reports.
- Whatever makes jobtape end it early goes through `end`, and the first reason is the one that is recorded.
- When jobtape ends a command, the outcome waits until the command's whole process tree has gone.
"""

import contextlib
import os
import resource
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument
from jobtape._format.records import Outcome, Start, Stop
from jobtape._recorder.messages import HURRY_AFTER_WARNING_S
from jobtape._runner.outcomes import GRACE_S, StopReason, out_of_time, outcome_of, stopped
from jobtape._runner.plan import Destination, Plan
from jobtape._runner.recording import WAIT_FOR_READER_S, RecorderLink, Recording
from jobtape._runner.spawning import SHORTAGES, failure_to_start, line_buffering_variables, looker_variables
from jobtape._runner.stall_watch import StallWatch
from jobtape._system import host
from jobtape._system.descriptors import close_all
from jobtape._system.loop import Loop
from jobtape._system.process_tree import ProcessTree

if TYPE_CHECKING:  # Both are slow to load, and a plain `run` needs neither.
    from jobtape._runner.short_tapes import ShortTape
    from jobtape._runner.staging import Staging

SHORT_TASK_S = 0.1
"""A task with a short tape may run for this long before the recorder takes over its pipes."""

_WAIT_FOR_CHILDREN_S = 0.25
_RETRY_SPAWN_S = 0.1
_TICK_S = 0.5
_SUSPENDED_IF_LATE_BY_S = 0.5
_OWN_OUTPUT = {1: 1, 2: 2}


class Work(NamedTuple):
    """The command that an attempt runs.

    `command` is given the paths of the staged inputs. The other fields are for a task of a batch: `fill` puts its
    values into the source of an input, and `secrets` are those of its values that must be masked.
    """

    command: Callable[[dict[str, str]], Sequence[str]]
    fill: Callable[[str], str] | None = None
    variables: dict[str, str] | None = None
    secrets: Sequence[bytes] = ()


class AttemptOwner(Protocol):
    """What an attempt needs from the process that hosts it. `Supervisor` documents each member."""

    loop: Loop
    link: RecorderLink
    environment: dict[str, str]
    by_pid: dict[int, "Attempt"]
    has_run_side_by_side: bool
    shows_progress: bool
    on_stuck: Callable[[], None]

    def spawn(self, command: Sequence[str], outputs: dict[int, int], environment: dict[str, str]) -> int: ...

    def owns_orphan(self, attempt: "Attempt", pid: int) -> bool: ...

    def after_end(self, attempt: "Attempt", outcome: Outcome) -> None: ...

    def after_tape_change(self, attempt: "Attempt") -> None: ...


class Attempt:
    """Making an attempt opens its tape, unless it is given a `short_tape`. It raises as `Recording` does.

    With `work`, call `begin`, and the attempt ends when its command does. Without, it lasts until `release` or a stop.
    `targets` and `destination` are as for `Recording`.
    """

    def __init__(
        self,
        owner: AttemptOwner,
        plan: Plan,
        notify: Callable[[str], None],
        work: Work | None = None,
        targets: Mapping[int, int] = _OWN_OUTPUT,
        destination: Destination | None = None,
        short_tape: "ShortTape | None" = None,
    ) -> None:
        self.began_at = time.monotonic()
        self.pid: int | None = None  # It is set only while the command runs, so it is never another process's.
        self.status: int | None = None  # As in `subprocess`, this is an exit code or a negated signal number.
        self.intervention: StopReason | None = None
        self.outcome: Outcome | None = None
        self.recording: Recording | None = None
        self.is_stoppable = True
        self.pipe_inodes: set[int] = set()
        self._owner, self._loop, self._plan, self._notify, self._work = owner, owner.loop, plan, notify, work
        self._targets, self._destination, self._short_tape = targets, destination, short_tape
        self._adopted: host.Process | None = None
        self._staging: Staging | None = None
        self._stall_watch: StallWatch | None = None
        self._usage: resource.struct_rusage | None = None
        self._cut_off: StopReason | None = None
        self._signals: set[int] = set()
        self._is_ending_tree = False
        if short_tape:
            short_tape.on_filling = self.record
        # The process is to write to these in place of its descriptors 1 and 2.
        self.entrances = short_tape.entrances if short_tape else self.record().taps.entrances()

    @property
    def start(self) -> Start:
        return self.recording.start if self.recording else self._plan.config.start

    @property
    def is_staging(self) -> bool:
        return self._staging is not None and not self._staging.is_over

    def begin(self) -> None:
        """Stages the inputs, if there are any, and then spawns the command."""
        self.began_at = time.monotonic()
        if self.recording:
            self._limit_time(used_s=0)
        if self._plan.inputs:
            self._stage()
        else:
            self._spawn()

    def adopt(self, process: host.Process, tree: ProcessTree) -> None:
        """Samples the tree of a process that is running already, and ends that process if the attempt is stopped."""
        self._adopted = process
        self.record().monitor.start(tree, is_adopted=True)
        self._watch_for_stalls()

    def record(self) -> Recording:
        """Returns the tape that the recorder keeps. The first call opens it, in place of any short tape."""
        if self.recording is None:
            short_tape, self._short_tape = self._short_tape, None
            self.recording = Recording(
                self._owner.link,
                self._plan,
                self._targets,
                self._notify,
                on_stop=self.stop,
                on_change=lambda: self._owner.after_tape_change(self),
                owns_job=self._work is not None,
                sources=short_tape.hand_over() if short_tape else {},
                destination=self._destination,
            )
            if short_tape:  # Any time beyond a short task's was spent suspended.
                self._limit_time(used_s=min(time.monotonic() - self.began_at, SHORT_TASK_S))
                self.recording.monitor.count_oom_kills_as(short_tape.cgroup)
            if self._has_spawned:
                self._sample_command()
        return self.recording

    def close_entrances(self) -> None:
        close_all(set(self.entrances.values()))

    def note_signal(self, number: int, cut_off: StopReason | None = None) -> None:
        """Ships promptly for a while, since SIGKILL may follow.

        `cut_off` is given if the signal asks for an end. A command then does not start, and if it is running and
        fails, that is the reason.
        """
        self._cut_off = cut_off
        if self._work:
            self._signals.add(number)
            self.record().monitor.note_signal(number)
        self.record().hurry(HURRY_AFTER_WARNING_S)
        if self._staging and cut_off:
            self._staging.cancel(cut_off, number)

    def stop(self, stop: Stop) -> None:
        if self.recording and self.outcome and not self.intervention:
            self.recording.mute()  # All that is left to stop is the wait for a reader.
        elif self.is_stoppable:
            self.end(stopped(stop), stop.grace_s)

    def end(self, intervention: StopReason, grace_s: float) -> None:
        """Ends the attempt early, by SIGTERM and then SIGKILL after `grace_s`. A later call can shorten the grace."""
        if self.outcome:
            return
        is_first, self.intervention = self.intervention is None, self.intervention or intervention
        if self._adopted:
            if is_first:
                self._signal_adopted(signal.SIGTERM)
            self._loop.call_later(grace_s, lambda: self._signal_adopted(signal.SIGKILL))
        elif self._work is None:
            self.release(intervention.outcome())
        elif self._staging and self.is_staging:
            self._staging.cancel(intervention)
        elif not is_first:
            self.record().monitor.tree.shorten_grace(grace_s)
        elif self._has_spawned:
            self._end_tree(grace_s)

    def note_exit(self, status: int, usage: resource.struct_rusage) -> None:
        """Takes the command's exit status. Its owner then calls `conclude`, once it has heard any late signal."""
        self.pid, self.status, self._usage = None, status, usage

    def conclude(self) -> None:
        """Reports the command's outcome, unless some of the tree that jobtape is ending is still there."""
        if self.status is not None and not self._is_ending_tree and not self.outcome:
            has_failed_alone = self.status and not self.intervention
            if has_failed_alone and self._stall_watch and (stop := self._stall_watch.unheard_stop()):
                self.intervention = stopped(stop)
            outcome = outcome_of(self.status, self.intervention or (self._cut_off if self.status else None))
            self._finish(outcome, _WAIT_FOR_CHILDREN_S)

    def release(self, outcome: Outcome, linger_s: float = 0, lets_go: bool = False) -> None:
        """Ends an attempt that has no command. A stop overrules `outcome`. The rest is as for the message `Finish`."""
        self._finish(self.intervention.outcome() if self.intervention else outcome, linger_s, lets_go)

    @property
    def _has_spawned(self) -> bool:
        return self.pid is not None or self.status is not None

    def _stage(self) -> None:
        from jobtape._runner.staging import Staging, not_staged

        def go_on() -> None:
            if self._staging and self._staging.failure:
                self._fail_to_start(self._staging.failure)
            else:
                self._spawn()

        assert self._work and self._plan.cache
        try:
            inputs = [one.filled(fill) if (fill := self._work.fill) else one for one in self._plan.inputs]
        except InvalidArgument as error:
            self._fail_to_start(not_staged(str(error), "missing-input"))
        else:
            on_records = self.record().monitor.note_inputs
            self._staging = Staging(self._loop, inputs, self._plan.cache, self._owner.shows_progress, on_records, go_on)

    def _spawn(self) -> None:
        owner, work, staging = self._owner, self._work, self._staging
        assert work
        if reason := self.intervention or self._cut_off:
            self._fail_to_start(replace(reason.outcome(), started=False))
            return
        command = work.command(staging.paths if staging else {})
        environment = owner.environment | (work.variables or {}) | {host.REF_VARIABLE: self.start.ref}
        if staging:
            environment |= staging.variables
        if self._plan.line_buffer:
            environment |= line_buffering_variables(environment, self.entrances.values())
            environment |= {} if self._plan.stall.after_s is None else looker_variables()
        try:
            with staging.sharing_locks() if staging else contextlib.nullcontext():
                self.pid = owner.spawn(command, self.entrances, environment)
        except OSError as error:
            if error.errno in SHORTAGES and owner.by_pid:  # Another command will end, and make room for this one.
                self._loop.call_later(_RETRY_SPAWN_S, self._spawn)
            else:
                self._fail_to_start(failure_to_start(command[0], error))
            return
        owner.by_pid[self.pid] = self
        owner.has_run_side_by_side |= len(owner.by_pid) > 1
        self.close_entrances()
        if self.recording:
            self._sample_command()

    def _fail_to_start(self, outcome: Outcome) -> None:
        self.close_entrances()
        self._finish(outcome, _WAIT_FOR_CHILDREN_S)

    def _sample_command(self) -> None:
        recording, known = self.record(), [] if self.pid is None else [host.identify(self.pid)]
        self.pipe_inodes = {os.fstat(tap.fds[0]).st_ino for tap in recording.taps.all if tap.fds}
        tree = ProcessTree(known, self.start.ref, lambda pid: self._owner.owns_orphan(self, pid))
        recording.monitor.start(tree, has_company=lambda: self._owner.has_run_side_by_side)
        self._watch_for_stalls()

    def _watch_for_stalls(self) -> None:
        def is_over() -> bool:
            return bool(self.outcome or self.intervention) or self.status is not None

        self._stall_watch = StallWatch(
            self._loop, self._plan, self.record(), self.began_at, is_over, self.stop, self._owner.on_stuck
        )

    def _limit_time(self, used_s: float) -> None:
        """Counts towards `--time` in short ticks, so that the clock stands still while the job is suspended.

        A scheduler suspends us along with the job, and that shows as a tick that comes late.
        """
        if (limit_s := self._plan.time_limit_s) is None or self.status is not None or self.outcome:
            return
        if used_s >= limit_s:
            self._loop.call_later(0, lambda: self.end(out_of_time(limit_s), GRACE_S))
            return
        began_at, pause_s = time.monotonic(), min(limit_s - used_s, _TICK_S)

        def tick() -> None:
            elapsed_s = time.monotonic() - began_at
            was_suspended = elapsed_s > pause_s + _SUSPENDED_IF_LATE_BY_S or host.is_stopped(self.pid)
            self._limit_time(used_s if was_suspended else used_s + elapsed_s)

        self._loop.call_later(pause_s, tick)

    def _end_tree(self, grace_s: float) -> None:
        recording, self._is_ending_tree = self.record(), True

        def after_tree_ends() -> None:
            self._is_ending_tree = False
            self.conclude()

        def mute_if_stuck() -> None:
            """Stops passing output to a reader that does not read.

            A job that waits for a stuck reader would be killed before it could write its last words.
            """
            if any(one.is_stuck(min(WAIT_FOR_READER_S, grace_s / 2)) for one in recording.taps.passthroughs):
                recording.mute()
            elif self._is_ending_tree:
                self._loop.call_later(0.1, mute_if_stuck)

        recording.hurry(grace_s)
        recording.monitor.tree.end_on_a_thread(grace_s, lambda: self._loop.call_from_thread(after_tree_ends))
        mute_if_stuck()

    def _signal_adopted(self, number: int) -> None:
        if self._adopted and not self.outcome and host.is_alive(self._adopted):
            with contextlib.suppress(OSError):
                os.kill(self._adopted.pid, number)

    def _finish(self, outcome: Outcome, linger_s: float, lets_go: bool = False) -> None:
        self.outcome = outcome
        if self._staging:
            self._staging.release()
        if self._short_tape and self._short_tape.is_complete():
            self._short_tape.finish(outcome, self._usage)
        else:
            recording = self.record()
            if self._work or self._adopted:
                recording.monitor.stop(self._usage)
            recording.finish(outcome, linger_s, lets_go)
            if self._work and (self.intervention or outcome.signal in self._signals):
                recording.mute_soon()
        self._owner.after_end(self, outcome)
