"""Hosting the attempts of a batch's worker, which run side by side under one recorder."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from jobtape._base.units import MIB
from jobtape._format.records import CUT_OFF, FAILED, Outcome, Start, Stop
from jobtape._runner.attempt import SHORT_TASK_S, Attempt, Work
from jobtape._runner.outcomes import StopReason
from jobtape._runner.plan import Destination, Plan
from jobtape._runner.recording import RecorderLink, ship_leftovers
from jobtape._runner.short_tapes import PackingThread, ShortTape, WriteWatcher
from jobtape._runner.spawning import most_open_tapes, store_variables, tapes_within
from jobtape._runner.supervisor import Supervisor
from jobtape._schedulers import scheduler_named
from jobtape._spool.folder import Spool, TapeFolder, WatchSpec
from jobtape._system import host, linux, own_processes
from jobtape._system.cgroups import MemoryCgroup
from jobtape._system.process_tree import marker_of

_MAX_TAPES_OF_LATE_CHILDREN = 256
_SHORT_TAPES_NEED_BYTES = MIB  # Below this, --keep might have to trim one.
_LATE_SIGNAL_S = 0.3  # An engine signals one process after another, and ours may come after the task's end.
_STATUSES_OF_ENGINE_SIGNALS = {
    status for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2) for status in (-one, 128 + one)
}


class WorkerSupervisor(Supervisor):
    """Each task's plan is made from `plan`. `on_end` is given each outcome, and whether the task was short.

    Output that passes through goes to this process's own descriptors, which lead to `destination`.
    """

    def __init__(
        self,
        link: RecorderLink,
        plan: Plan,
        environment: dict[str, str],
        destination: Destination,
        pack_every_s: float,
        notify: Callable[[str], None],
        on_end: Callable[[Outcome, bool], None],
        before_cut_off: Callable[[], None],
    ) -> None:
        super().__init__(link)
        config = plan.config
        assert config.start.spool
        self.environment = environment | store_variables(config.location)
        self.has_lost_output = False
        self._plan, self._destination, self._notify = plan, destination, notify
        self._on_end, self._obey_last_halts = on_end, before_cut_off
        self._spool = Spool(os.path.dirname(config.start.spool))
        self._spool.prepare()
        ship_leftovers(self._spool)
        self._packing = PackingThread(config, pack_every_s, on_room=self.loop.wake)
        self._relay.start_witnesses()
        self._writes = WriteWatcher(self.loop) if _allows_short_tapes(plan) else None
        self._cgroup = MemoryCgroup()
        self._shipping: set[Attempt] = set()  # These have ended, and their own output is still on its way.
        self._unshipped: list[TapeFolder] = []
        self._max_tapes = most_open_tapes()[0]
        self._tapes_within_limit = tapes_within(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        self._last_was_short, self._has_timer = True, False
        self._cut_off: StopReason | None = None
        self._children_fd = _adopt_orphans()
        self._may_have_strays = self._children_fd is None
        self._relay.wait_for_witnesses()
        self._listen()

    @property
    def running(self) -> int:
        """A task keeps its slot until its watched files have been read, since the next may write the same ones."""
        return len(self._active) + (len(self._shipping) if self._plan.config.watch else 0)

    @property
    def running_ids(self) -> set[str]:
        """The ids of the attempts that have no outcome yet."""
        return {attempt.start.id for attempt in self._active}

    @property
    def is_idle(self) -> bool:
        return not self._active and not self._shipping

    @property
    def has_late_children(self) -> bool:
        """Whether a task that has ended has left children that keep its tape open."""
        return len(self._closing) > len(self._shipping)

    @property
    def is_cut_off(self) -> bool:
        """Whether the engine has told the launch to end."""
        return self._cut_off is not None

    def make_room(self) -> bool:
        """Returns whether another task may start. If not, the loop will wake when that may have changed."""
        tapes, late = len(self._active) + len(self._closing), len(self._closing) - len(self._shipping)
        if late and (tapes >= self._max_tapes or late > _MAX_TAPES_OF_LATE_CHILDREN):
            next(recording for one, recording in self._closing.items() if one not in self._shipping).let_go()
        if tapes >= self._tapes_within_limit:
            self._tapes_within_limit = sys.maxsize
            host.allow_open_files()  # This is put off until now, since tasks take longer to start afterwards.
        return tapes < self._max_tapes and self._packing.has_room

    def start(self, start: Start, work: Work, watch: Sequence[bytes] = ()) -> None:
        """Starts a task. `watch` has the patterns of files that are this task's alone."""
        config, short_tape = self._plan.config.with_secrets(work.secrets), None
        if watch:
            config = replace(config, watch=WatchSpec(os.getcwdb(), tuple(watch)))
        # A task is most likely as long as the last one, and a long one is best recorded from its first byte.
        if self._writes and self._last_was_short and not watch:
            short_tape = ShortTape(
                start,
                config,
                bool(self._plan.merge),
                self._writes,
                self._packing,
                self._cgroup,
                self._plan.time_limit_s,
            )
            self._set_timer()
        config = replace(config, start=replace(start, spool=f"{self._spool.path}/{start.id}"))
        plan = replace(self._plan, config=config)
        self._add(Attempt(self, plan, self._notify, work, destination=self._destination, short_tape=short_tape)).begin()

    def stop(self, stop_of: Callable[[Start], Stop | None]) -> None:
        for attempt in list(self._active):
            if stop := stop_of(attempt.start):
                attempt.stop(stop)

    def ship_the_rest(self) -> str | None:
        """Ships what is left, and returns why any tape is still in the spool. Call it when idle, as often as needed."""
        for recording in self._closing.values():
            if recording.shipping_problem and not recording.is_closed:
                return recording.shipping_problem
        if self._unshipped:
            from jobtape._recorder.salvage import salvage

            problems = [one.problem for one in salvage(self._spool) if one.problem]
            self._unshipped = [folder for folder in self._unshipped if os.path.exists(folder.path)]
            if self._unshipped and problems:
                return problems[-1]
        return self._packing.close()

    def owns_orphan(self, attempt: Attempt, pid: int) -> bool:
        """Goes by the orphan's environment, and then by its output. Failing both, no other task may want it."""
        if pid in (by_pid := self.by_pid.copy()):
            return False
        if (marker := marker_of(pid)) and marker.startswith(f"{attempt.start.job}/"):
            return marker == attempt.start.ref
        for fd in (1, 2):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}") in (f"pipe:[{inode}]" for inode in attempt.pipe_inodes):
                    return True
        return not self._may_have_strays and all(one.intervention for one in (attempt, *by_pid.values()))

    def after_end(self, attempt: Attempt, outcome: Outcome) -> None:
        if not attempt.intervention:
            self._look_for_strays()
        if attempt.recording:
            self._shipping.add(attempt)
            self._cgroup.new_oom_kills()  # Its own monitor has counted these, so no short tape must.
        self._last_was_short = time.monotonic() < attempt.began_at + SHORT_TASK_S
        super().after_end(attempt, outcome)
        self._on_end(outcome, self._last_was_short)

    def after_tape_change(self, attempt: Attempt) -> None:
        if (recording := self._closing.get(attempt)) is None:
            return
        if attempt in self._shipping and recording.is_command_done:
            self._shipping.remove(attempt)
            recording.check_passthrough()
            self.has_lost_output |= recording.has_lost_output
        if recording.is_closed:
            self._packing.add_loose(attempt.start)
            if os.path.exists((folder := self._spool.folder(attempt.start.id)).path):
                self._unshipped.append(folder)
        super().after_tape_change(attempt)

    def _set_timer(self) -> None:
        # All short tapes share one timer, since a timer for each would cost more than the rest of the tape.
        if not self._has_timer:
            self._has_timer = True
            self.loop.call_later(SHORT_TASK_S / 4, self._hand_over_long_tasks)

    def _hand_over_long_tasks(self) -> None:
        self._has_timer = False
        for attempt in list(self._active):
            if time.monotonic() > attempt.began_at + SHORT_TASK_S:
                attempt.record()
            elif not attempt.recording:
                self._set_timer()

    def _look_for_strays(self) -> None:
        # An orphan that is here when a task has ended by itself may be that task's, and may have more children.
        if self._children_fd is not None and not self._may_have_strays:
            children = map(int, os.pread(self._children_fd, 1 << 16, 0).split())
            others = [pid for pid in children if pid not in self.by_pid and pid not in own_processes.pids]
            self._may_have_strays = any((found := host.look_up(pid)) and not found.has_exited for pid in others)

    def _late_signal_wait_s(self, attempt: Attempt) -> float:
        # A task that has run for a while may have a trap, and then exits with any code.
        may_be_the_engine = attempt.status in _STATUSES_OF_ENGINE_SIGNALS or (attempt.status and attempt.recording)
        return _LATE_SIGNAL_S if may_be_the_engine and not attempt.intervention and not self._cut_off else 0

    def _after_signal(self, number: int) -> None:
        placement = self._plan.config.start.placement
        is_run_limit = placement is not None and number == scheduler_named(placement.scheduler).time_limit_signal
        if number in own_processes.ENDING_SIGNALS or is_run_limit:
            self._obey_last_halts()
            self._cut_off = StopReason(FAILED, CUT_OFF, f"its launch was ended, by {host.signal_name(number)}")
        self._packing.hurry()
        for attempt in list(self._active):
            attempt.note_signal(number, self._cut_off)


def _allows_short_tapes(plan: Plan) -> bool:
    config = plan.config
    needs_recorder = config.watch or config.ready_pattern is not None or plan.pty or plan.inputs or plan.echo_bytes != 0
    is_kept_whole = (config.limits.keep_bytes or sys.maxsize) >= _SHORT_TAPES_NEED_BYTES
    return linux.is_available() and is_kept_whole and not needs_recorder


def _adopt_orphans() -> int | None:
    """Returns a descriptor of the list of this process's children, if the system keeps one."""
    linux.adopt_orphans()
    with contextlib.suppress(OSError):
        if linux.is_available():
            return os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)
    return None
