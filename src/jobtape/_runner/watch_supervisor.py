"""Recording files that others write, a task each, with no command of our own."""

import functools
import glob
import os
import signal
from collections.abc import Callable, Sequence
from typing import Unpack

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument, Refused, describe
from jobtape._base.units import now_us
from jobtape._format.names import to_name
from jobtape._format.records import SUCCEEDED, Outcome, Stop
from jobtape._recorder.messages import HURRY_AFTER_WARNING_S
from jobtape._runner.outcomes import stopped
from jobtape._runner.plan import Options, Plan, make_plan
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.recording import Recording
from jobtape._system import descriptors, linux, own_processes
from jobtape._system.loop import Loop

MAX_FILES = 64


def plan_watch(files: Sequence[str], trim: bool, once: bool, **options: Unpack[Options]) -> list[Plan]:
    """A plan for each file. With `trim` the tape is the only copy, so by default it keeps everything."""
    files = list(dict.fromkeys(files))
    if len(files) > MAX_FILES:
        raise InvalidArgument(f"watch takes {MAX_FILES} files at most, not {len(files)}")
    short_names = [os.path.basename(path) for path in files]
    plans = []
    for path in files:
        _check(path, trim, once)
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


def _check(path: str, trim: bool, once: bool) -> None:
    """A file that is not there yet is waited for, unless `once`."""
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
    """Tried far past the file's end, where no writer can have got to."""
    try:
        if linux.is_available() and fd >= 0:
            linux.punch_hole(fd, os.fstat(fd).st_size + (1 << 30), 4096)
    except OSError:
        return False
    return linux.is_available()


def watch(plans: Sequence[Plan], once: bool, tell: Callable[[str], None]) -> None:
    """Returns when every tape has ended: at the files' ends if `once`, or else on `stop` or a signal."""
    descriptors.fill_standard_fds()
    loop = Loop()
    link = RecorderLink(loop)
    recordings: dict[str, Recording] = {}
    finished: set[str] = set()
    is_ending = once

    def finish(attempt_id: str, stop: Stop | None = None) -> None:
        if attempt_id not in finished:
            finished.add(attempt_id)
            outcome = stopped(stop).outcome() if stop else Outcome(SUCCEEDED, now_us(), 0)
            recordings[attempt_id].finish(outcome, linger_s=0)

    def after_signal(number: int) -> None:
        nonlocal is_ending
        is_ending |= number in own_processes.ENDING_SIGNALS
        for attempt_id, recording in recordings.items():
            recording.hurry(0 if number == signal.SIGURG else HURRY_AFTER_WARNING_S)
            if number in own_processes.ENDING_SIGNALS:
                finish(attempt_id)

    for number in (*own_processes.WARNING_SIGNALS, signal.SIGURG):
        if signal.getsignal(number) is not signal.SIG_IGN:
            loop.on_signal(number, after_signal)
    for plan in plans:
        attempt_id = plan.config.start.id
        on_stop = functools.partial(finish, attempt_id)
        recordings[attempt_id] = Recording(loop, link, plan, {1: 1, 2: 2}, tell, on_stop, owns_job=False)
        loop.run_until(lambda: all(recording.is_open for recording in recordings.values()))
        if is_ending:
            finish(attempt_id)
    if not is_ending:
        tell(f"watching as {plans[0].config.start.job}")
    loop.run_until(lambda: all(recording.is_done for recording in recordings.values()))
    link.close()
