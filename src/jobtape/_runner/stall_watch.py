"""When to look at an attempt, and when to end one that has hung.

The recorder says when the output has stalled, and passes on the requests that it finds in the store. Looks are taken
on a thread, one at a time. A rank that finds itself stuck asks the job's other tapes to look too, so that `why` has
looks that were taken together. A kill needs two looks in a row, by every one of them, that show the same firm hang.

Whatever goes wrong here, the job goes on. Even an import may fail, since a job can outlast jobtape's installation.
"""

import collections
import contextlib
import os
import resource
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobtape._base.units import now_us
from jobtape._format import keys
from jobtape._format.looks import ASKED, LIMIT, STALL, Look
from jobtape._format.records import Stop, decode
from jobtape._runner.outcomes import GRACE_S
from jobtape._runner.plan import Plan
from jobtape._runner.recording import Recording
from jobtape._schedulers import scheduler_named
from jobtape._system.cgroups import MemoryCgroup
from jobtape._system.loop import Loop, call_within

if TYPE_CHECKING:  # Most attempts are never looked at.
    from jobtape._runner.looking.looker import Looker

_SHARE_OF_A_CORE = 0.002
_LEAST_LEAD_S, _MOST_LEAD_S = 5.0, 45.0
_LOOK_AGAIN_S = 60.0
_LONGEST_TIMER_S = 5.0  # A timer keeps its attempt in memory, and a worker may run a million.
_LEAST_PATIENCE_S = 0.1
_WAIT_FOR_STORE_S = 2.0
_PROMPT_LOOKS = 3


class StallWatch:
    """Watches one attempt from when its processes exist. `on_hang` ends it."""

    def __init__(
        self,
        loop: Loop,
        plan: Plan,
        recording: Recording,
        began_at: float,
        is_over: Callable[[], bool],
        on_hang: Callable[[Stop], None],
        on_stuck: Callable[[], None],
    ) -> None:
        self._loop, self._plan, self._recording, self._is_over, self._on_hang = loop, plan, recording, is_over, on_hang
        self._on_stuck = on_stuck
        self._looker: Looker | None = None
        self._wanted: collections.deque[tuple[str, str]] = collections.deque()
        self._is_looking = self._is_consulting = self._was_stuck = False
        self._silence_us = self._repeats = 0
        self._due_at = self._affordable_at = 0.0
        recording.on_look_wanted, recording.on_stall = self._want, self._after_stall
        if plan.stall.after_s is not None:
            own_s = plan.time_limit_s and began_at + plan.time_limit_s - time.monotonic()
            for left_s in filter(None, (own_s, self._time_left_in_job_s())):
                if (lead_s := min(max(left_s / 5, _LEAST_LEAD_S), _MOST_LEAD_S)) < left_s:
                    self._look_at(time.monotonic() + left_s - lead_s)

    def unheard_stop(self) -> Stop | None:
        """Returns the stop for a hang that is on its way. A rank fails as soon as another has heard it and gone."""
        if not (self._plan.stall.kills and self._was_stuck):
            return None

        def read() -> Stop | None:
            start = self._recording.start
            with contextlib.suppress(Exception):
                from jobtape._jobs.catalog import Catalog

                stop = decode(Catalog(self._plan.config.location).backend.get(keys.stop(start.job, start.id)), Stop)
                return stop if stop and stop.hang else None
            return None

        with contextlib.suppress(RuntimeError):
            return call_within(_WAIT_FOR_STORE_S, read)
        return None

    def _look_at(self, moment: float) -> None:
        if (left_s := moment - time.monotonic()) <= 0:
            self._want(LIMIT)
        elif not self._is_over():
            self._loop.call_later(min(left_s, _LONGEST_TIMER_S), lambda: self._look_at(moment))

    def _time_left_in_job_s(self) -> float | None:
        placement = self._recording.start.placement
        end_s = placement and scheduler_named(placement.scheduler).end_time_s(os.environ)
        return end_s - time.time() if end_s else None

    def _after_stall(self, since_us: int) -> None:
        if since_us != self._silence_us:
            self._silence_us, self._repeats, self._was_stuck, self._due_at = since_us, 0, False, 0
        if time.monotonic() >= self._due_at and not (self._is_looking or self._is_consulting):
            self._want(STALL)

    def _want(self, trigger: str, request: str = "") -> None:
        self._wanted.append((trigger, request))
        self._look_if_wanted()

    def _look_if_wanted(self) -> None:
        if self._wanted and not self._is_looking and not self._is_over():
            self._is_looking, (trigger, request) = True, self._wanted.popleft()
            self._loop.start_thread(lambda: self._look(trigger, request), "looking")

    def _look(self, trigger: str, request: str) -> None:
        """Takes a look, on its own thread."""
        cpu_s = _cpu_s()
        try:
            look = self._take_look(trigger)
        except Exception as error:
            look = Look(now_us(), 0, trigger, (), notes=(f"the look failed: {type(error).__name__}",))
        cost_s = _cpu_s() - cpu_s
        self._loop.call_from_thread(lambda: self._after_look(look and replace(look, request=request), cost_s))

    def _take_look(self, trigger: str) -> Look | None:
        if MemoryCgroup().is_nearly_full():
            return Look(now_us(), 0, trigger, (), notes=("it is too near its memory limit to be looked into",))
        if not self._looker:
            from jobtape._runner.looking.looker import Looker

            masker = self._plan.config.masker
            patience_s = max(min(self._plan.stall.after_s or _LOOK_AGAIN_S, _LOOK_AGAIN_S) / 2, _LEAST_PATIENCE_S)
            self._looker = Looker(self._recording.monitor.tree.pids, masker.mask_text if masker else str, patience_s)
        is_optional = trigger == STALL and not self._was_stuck and time.monotonic() < self._affordable_at
        return self._looker.look(trigger, unless_working=is_optional)

    def _after_look(self, look: Look | None, cost_s: float) -> None:
        """Sets when to look next. Within one silence the pauses double, until the looks are within their budget."""
        now, budgeted_s = time.monotonic(), cost_s / _SHARE_OF_A_CORE
        usual_s = min(self._plan.stall.after_s or 0, _LOOK_AGAIN_S)
        self._is_looking = False
        if not look or look.trigger != ASKED:
            self._due_at = now + max(usual_s, min(usual_s * 2**self._repeats, budgeted_s))
        if look and not self._is_over():
            self._affordable_at, self._repeats = now + budgeted_s, min(self._repeats + 1, 30)
            self._recording.add_look(look)
            with contextlib.suppress(Exception):
                self._act_on(look)
        self._look_if_wanted()

    def _act_on(self, look: Look) -> None:
        from jobtape._format import hangs

        start, was_stuck = self._recording.start, self._was_stuck
        self._was_stuck = bool(look.stacks) and hangs.is_stuck([look], are_ranks_waiting=True)
        if look.trigger != STALL or not self._was_stuck:
            return
        from jobtape._jobs.stacks import rank_of

        self._on_stuck()
        if rank_of(start) is not None:
            self._is_consulting = True
            self._loop.start_thread(self._consult_ranks, "consulting")
        elif self._plan.stall.kills and (found := hangs.judge([hangs.Sighting("", start.host, look)])).is_firm:
            if was_stuck and look.is_repeat:
                self._on_hang(Stop(start.user, GRACE_S, hang=found.summary))
            elif not was_stuck or self._repeats < _PROMPT_LOOKS:
                self._due_at = 0

    def _consult_ranks(self) -> None:
        """Has the job's other ranks look too, and ends them all if that is wanted and right. It runs on a thread."""
        with contextlib.suppress(Exception):
            from jobtape._jobs.catalog import Catalog
            from jobtape._jobs.stacks import consult_ranks
            from jobtape._jobs.stopping import request_stop

            catalog = Catalog(self._plan.config.location)
            if hang := consult_ranks(catalog, self._recording.start, self._plan.stall.kills):
                request_stop(catalog, hang.tapes, GRACE_S, False, hang.conclusion.summary)
        self._is_consulting = False


def _cpu_s() -> float:
    """Returns the CPU time of this thread and of the children that have ended, which are mostly its tools."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime
