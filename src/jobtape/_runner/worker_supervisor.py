"""The supervisor of a worker: many commands, side by side, under one recorder."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable

from jobtape._base.units import MIB
from jobtape._format.records import CUT_OFF, FAILED, Outcome, Start, Stop
from jobtape._recorder.packing_thread import PackingThread
from jobtape._runner import capacity
from jobtape._runner.background import close_or_leave_in_background
from jobtape._runner.buffered_pipes import WriteWatch
from jobtape._runner.cgroup import MemoryCgroup
from jobtape._runner.destination import Destination
from jobtape._runner.environment import store_variables
from jobtape._runner.orphans import Orphans
from jobtape._runner.outcomes import Intervention, stopped
from jobtape._runner.plan import Plan
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.recording import Recording, ship_leftovers
from jobtape._runner.signals import WAIT_FOR_OTHERS_S, Witness
from jobtape._runner.worker_task import BRIEF_S, Shared, Work, WorkerTask
from jobtape._schedulers import scheduler_named
from jobtape._spool.folder import TapeFolder
from jobtape._spool.root import Spool
from jobtape._system import host, linux, own_processes
from jobtape._system.loop import Loop

_MOST_OUTLIVED = 256
_BRIEF_TAPES_NEED_BYTES = MIB  # Below this, --keep might have to trim one.


class WorkerSupervisor:
    """Takes over the process's signals and children. `plan` is what every task's plan is made from.

    `on_end` is also told whether the task was brief. Output that passes through goes to this process's own
    descriptors, which lead to `destination`.
    """

    def __init__(
        self,
        loop: Loop,
        link: RecorderLink,
        plan: Plan,
        environment: dict[str, str],
        destination: Destination,
        pack_every_s: float,
        tell: Callable[[str], None],
        on_end: Callable[[Outcome, bool], None],
        before_cut_off: Callable[[], None],
    ) -> None:
        config = plan.config
        assert config.start.spool
        spool = Spool(os.path.dirname(config.start.spool))
        spool.prepare()
        ship_leftovers(spool)
        self._loop, self._on_end, self._before_cut_off = loop, on_end, before_cut_off
        self._packing = PackingThread(config, pack_every_s, on_room=lambda: loop.call_from_thread(lambda: None))
        self._witness = Witness(loop, apart=False)
        needs_recorder = config.watch or config.ready_pattern is not None or plan.pty or plan.echo_bytes != 0
        may_be_brief = (
            linux.is_available()
            and not needs_recorder
            and (config.limits.keep_bytes or float("inf")) >= _BRIEF_TAPES_NEED_BYTES
        )
        watch = WriteWatch(loop) if may_be_brief else None
        environment = environment | store_variables(config.location)
        self._shared = Shared(
            loop, link, plan, spool, self._packing, watch, MemoryCgroup(), environment, destination, tell, {}, Orphans()
        )
        self.has_lost_output = False
        self._working: set[WorkerTask] = set()
        self._finishing: set[WorkerTask] = set()  # Their tapes are on the way to the store.
        self._outlived: dict[WorkerTask, Recording] = {}  # Their children keep their tapes open. Oldest first.
        self._most_tapes = capacity.most_open_tapes()[0]
        self._tapes_within_limit = capacity.tapes_within(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        self._unshipped: list[TapeFolder] = []
        self._last_was_brief = True
        self._is_timing = False
        self._cut_off: Intervention | None = None
        loop.on_signal(signal.SIGCHLD, self._reap)
        self._witness.wait_until_ready()
        for number in own_processes.WARNING_SIGNALS:
            loop.on_signal(number, self._after_signal)

    @property
    def running(self) -> int:
        """A task keeps its slot until its files have had their last look, since the next may write the same ones."""
        return len(self._working) + (len(self._finishing) if self._shared.plan.config.watch else 0)

    @property
    def is_idle(self) -> bool:
        return not self._working and not self._finishing

    @property
    def has_late_children(self) -> bool:
        return bool(self._outlived)

    @property
    def _recordings(self) -> list[Recording]:
        return [task.recording for task in (*self._working, *self._finishing, *self._outlived) if task.recording]

    @property
    def is_cut_off(self) -> bool:
        """Whether the engine has told the launch to end."""
        return self._cut_off is not None

    def make_room(self) -> bool:
        """Whether another task may start. If not, the loop will wake when that may have changed."""
        tapes = len(self._working) + len(self._finishing) + len(self._outlived)
        if self._outlived and (tapes >= self._most_tapes or len(self._outlived) > _MOST_OUTLIVED):
            next(iter(self._outlived.values())).let_go()
        if tapes >= self._tapes_within_limit:
            self._tapes_within_limit = sys.maxsize
            host.allow_open_files()  # Only now, since tasks take longer to start from then on.
        return tapes < self._most_tapes and self._packing.has_room

    def start(self, start: Start, work: Work) -> None:
        task = WorkerTask(self._shared, start, work, self._after_end, self._after_change)
        self._working.add(task)
        if self._shared.plan.inputs:
            task.stage()
        else:  # It is most likely as long as the last one, and a long one is best recorded from its first byte.
            task.begin(self._last_was_brief)
            self._time_briefs()

    def mute(self) -> None:
        """Stops passing output through."""
        for recording in self._recordings:
            recording.mute()

    def stop(self, stop_of: Callable[[Start], Stop | None]) -> None:
        for task in list(self._working):
            if stop := stop_of(task.start):
                task.end(stopped(stop), stop.grace_s)

    def hurry(self) -> None:
        """Has the recorder look at the store, and at watched files, for each tape that it has."""
        for task in self._working:
            if not task.is_unread:
                task.record().hurry()

    def ship_the_rest(self) -> str | None:
        """For when it is idle. Returns why some tapes are still in the spool, and may then be called again."""
        for recording in self._outlived.values():
            if recording.outlived and recording.outlived.problem and not recording.is_over:
                return recording.outlived.problem
        if self._unshipped:
            from jobtape._recorder.salvage import salvage

            problems = [one.problem for one in salvage(self._shared.spool) if one.problem]
            self._unshipped = [folder for folder in self._unshipped if os.path.exists(folder.path)]
            if self._unshipped and problems:
                return problems[-1]
        return self._packing.close()

    def close(self) -> None:
        """For when it is idle. The children that its tasks have left behind are served from the background."""
        self._witness.dismiss()
        recordings, self._outlived = self._recordings, {}
        close_or_leave_in_background(self._loop, self._shared.link, recordings)

    def _time_briefs(self) -> None:
        """One timer for all, since a timer for each would cost more than the rest of a short task's tape."""

        def hand_over_the_old() -> None:
            self._is_timing = False
            for task in list(self._working):
                if time.monotonic() > task.began_at + BRIEF_S:
                    task.record()
            if any(task.is_unread for task in self._working):
                self._time_briefs()

        if not self._is_timing:
            self._is_timing = True
            self._loop.call_later(BRIEF_S / 4, hand_over_the_old)

    def _reap(self, _: int) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG))[0]:
                if task := self._shared.by_pid.pop(found[0], None):
                    task.after_exit(os.waitstatus_to_exitcode(found[1]), found[2])

    def _after_end(self, task: WorkerTask, outcome: Outcome) -> None:
        self._working.remove(task)
        self._last_was_brief = time.monotonic() < task.began_at + BRIEF_S
        if task.recording:
            self._finishing.add(task)
        self._on_end(outcome, self._last_was_brief)
        self._after_change(task)

    def _after_change(self, task: WorkerTask) -> None:
        recording = task.recording
        if recording and recording.is_done and task in self._finishing:
            self._finishing.remove(task)
            self._outlived[task] = recording
            recording.check_passthrough()
            self.has_lost_output |= recording.lost_output
        if recording and recording.is_over and self._outlived.pop(task, None):
            self._packing.add_loose(task.start)
            if os.path.exists((folder := self._shared.spool.folder(task.start.id)).path):
                self._unshipped.append(folder)

    def _after_signal(self, number: int) -> None:
        placement = self._shared.plan.config.start.placement
        is_run_limit = placement is not None and number == scheduler_named(placement.scheduler).time_limit_signal
        if number in own_processes.ENDING_SIGNALS or is_run_limit:
            self._before_cut_off()
            self._cut_off = Intervention(FAILED, CUT_OFF, f"its launch was ended, by {host.signal_name(number)}")
        self._packing.hurry()
        for task in list(self._working):
            task.note_signal(number, self._cut_off)
        self._loop.call_later(WAIT_FOR_OTHERS_S, lambda: self._pass_on(number))

    def _pass_on(self, number: int) -> None:
        """Only one that was sent to us alone. See signals.py."""
        was_sent_to_all = self._witness.saw(number)
        for pid in self._shared.by_pid:
            with contextlib.suppress(OSError):
                if not was_sent_to_all or os.getpgid(pid) != os.getpgrp():
                    os.kill(pid, number)
