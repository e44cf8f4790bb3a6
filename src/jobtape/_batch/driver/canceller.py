"""Cancelling the launches whose tasks are all halted.

A worker that sees a halt ends its own tasks, with their grace. The engine is the last resort.
"""

import time

from jobtape._batch.driver.launcher import Launcher
from jobtape._format.batches import LaunchId
from jobtape._format.launches import QUEUED
from jobtape._format.schedule import Schedule

_CANCEL_AFTER_GRACE_S = 3.0


class Canceller:
    def __init__(self, schedule: Schedule, launcher: Launcher) -> None:
        self._schedule, self._launcher = schedule, launcher
        self._cancel_at: dict[LaunchId, float] = {}
        self._has_new_halts = True

    def note_halt(self) -> None:
        self._has_new_halts = True

    def spare_none(self) -> None:
        """Every launch there is now is cancelled at the next step, with no grace."""
        self._cancel_at = dict.fromkeys(self._launcher.reports, 0.0)

    def step(self) -> None:
        reports, now = self._launcher.reports, time.monotonic()
        for launch in reports if self._has_new_halts else ():
            in_round = self._schedule.submissions[launch[0]].round
            halts = [self._schedule.halt_of(task, in_round) for task in self._schedule.tasks_of(launch)]
            if all(halts):
                grace_s = max(halt.stop.grace_s if halt and halt.stop else float("inf") for halt in halts)
                cancel_at = now + grace_s + _CANCEL_AFTER_GRACE_S
                self._cancel_at[launch] = min(self._cancel_at.get(launch, cancel_at), cancel_at)
        if self._has_new_halts and self._cancel_at:
            self._launcher.poll()  # One that has just begun must not be taken for one that is queued.
        self._has_new_halts = False
        self._cancel_at = {launch: at for launch, at in self._cancel_at.items() if launch in reports}
        self._launcher.cancel([one for one, at in self._cancel_at.items() if now >= at or reports[one].phase == QUEUED])
