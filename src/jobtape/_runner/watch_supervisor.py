"""Hosting the attempts of `jobtape watch`: one for each file that another program writes, with no process."""

import glob
import os
from collections.abc import Callable, Sequence
from typing import Unpack

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument, Refused, describe
from jobtape._base.units import now_us
from jobtape._format.names import to_name
from jobtape._format.records import SUCCEEDED, Outcome
from jobtape._runner.attempt import Attempt
from jobtape._runner.plan import Options, Plan, make_plan
from jobtape._runner.recording import RecorderLink
from jobtape._runner.supervisor import Supervisor
from jobtape._system import descriptors, linux
from jobtape._system.loop import Loop

MAX_FILES = 64


def plan_watch(files: Sequence[str], trim: bool, once: bool, **options: Unpack[Options]) -> list[Plan]:
    """Checks the files, and returns a plan for each. All are tasks of one job."""
    files = list(dict.fromkeys(files))
    if len(files) > MAX_FILES:
        raise InvalidArgument(f"watch takes {MAX_FILES} files at most, not {len(files)}")
    short_names = [os.path.basename(path) for path in files]
    plans = []
    for path in files:
        _check_file(path, trim, once)
        options["task"] = to_name(os.path.basename(path) if len(set(short_names)) == len(files) else path)
        options["watch"] = glob.escape(path)
        plan = make_plan("watch", ["jobtape", "watch", path], "watch", **options)
        options["job"] = plan.config.start.job
        assert plan.config.watch is not None
        config = replace(
            plan.config, start=replace(plan.config.start, streams=[]), watch=replace(plan.config.watch, trim=trim)
        )
        plans.append(replace(plan, config=config))
    return plans


def _check_file(path: str, trim: bool, once: bool) -> None:
    """Raises if the file cannot be watched or trimmed. It need not exist yet, unless `once`."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidArgument(f"cannot watch {path}: it is not a regular file")
    try:
        fd = os.open(path, os.O_RDWR if trim else os.O_RDONLY)
    except OSError as error:
        if once or not isinstance(error, FileNotFoundError):
            raise InvalidArgument(f"cannot {'trim' if trim else 'watch'} {path}: {describe(error)}") from None
        fd = -1
    try:
        if trim and not _can_punch_holes(fd):
            raise Refused(f"cannot trim {path}: its file system cannot punch holes, and truncating it would lose lines")
    finally:
        if fd >= 0:
            os.close(fd)


def _can_punch_holes(fd: int) -> bool:
    """Tries to punch a hole far past the file's end, which no writer can have reached."""
    try:
        if linux.is_available() and fd >= 0:
            linux.punch_hole(fd, os.fstat(fd).st_size + (1 << 30), 4096)
    except OSError:
        return False
    return linux.is_available()


class WatchSupervisor(Supervisor):
    """With `once`, each attempt ends at the end of its file. Otherwise it ends on `stop` or a signal."""

    def __init__(self, once: bool) -> None:
        descriptors.fill_standard_fds()
        super().__init__(RecorderLink(Loop()))
        self._is_ending = once
        self._listen()

    def run(self, plans: Sequence[Plan], notify: Callable[[str], None]) -> None:
        """Returns when every tape is closed."""
        for plan in plans:
            self._add(Attempt(self, plan, notify))
            self.loop.run_until(lambda: all(recording.is_open for recording in self._recordings()))
            self._release_if_ending()
        if not self._is_ending:
            notify(f"watching as {plans[0].config.start.job}")
        self.loop.run_until(lambda: not self._active and not self._closing)
        self.close()

    def _after_signal(self, number: int) -> None:
        super()._after_signal(number)
        self._is_ending |= number in self._relay.ending_signals
        self._release_if_ending()

    def _release_if_ending(self) -> None:
        for attempt in list(self._active) if self._is_ending else ():
            attempt.release(Outcome(SUCCEEDED, now_us(), 0))
