"""The tasks that a worker may start next. In a team it takes them as it comes free, from its own share first.

A take costs a write, so a worker takes about as many tasks as it has lately been getting through in a tenth of its age.
If they turn out to be slower, it gives back those that it has not started. That is why a worker with nothing to do
waits a little while any of its team is busy.
"""

import collections
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeVar

from jobtape._base.errors import Error
from jobtape._base.text import say
from jobtape._batch.shares import Shares
from jobtape._format import ranges

T = TypeVar("T")

_SHORTEST_HOLD_S, _LONGEST_HOLD_S = 1.0, 30.0
_WORTH_A_TAKE_S = 0.5
_GROWTH = 4
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0


class TaskQueue:
    """The tasks of a launch that has no team. It has them all from the start."""

    def __init__(self, tasks: Iterable[int]) -> None:
        self.is_spent = True
        """Whether there is nothing more to take."""
        self._tasks = collections.deque(tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def may_grow(self) -> bool:
        return False

    def pop(self) -> int | None:
        return self._tasks.popleft() if self._tasks else None

    def ask(self, free_slots: int, may_help: bool) -> None:
        """Asks for more tasks, since the queue is empty. Unless it `may_help`, they must be of its own share."""

    def note_end(self) -> None:
        """Notes that a slot has come free."""

    def close(self) -> None:
        """Takes no more, and begins to give back what is left. That is over when the queue may no longer grow."""


class Hooks(NamedTuple):
    """What a shared queue calls on its own thread.

    `prepare` fetches what tasks need before they are queued. `is_wanted` tells whether the driver still counts on the
    submission. `on_change` says that the queue has grown, or will not.
    """

    prepare: Callable[[Collection[int]], object]
    is_wanted: Callable[[], bool]
    on_change: Callable[[], None]


class _Hold(NamedTuple):
    """The tasks that were last taken: from which share, how many, when, and when those not begun are given back."""

    share: int
    size: int
    began_at: float
    due_at: float
    was_extended: bool = False


class SharedQueue(TaskQueue):
    """The tasks of a launch in a team. A thread of its own does the I/O, so the store never holds up signals.

    `by` is the launch's index and run. `kept` are the tasks that an earlier run took, and did not finish.
    """

    def __init__(self, shares: Shares, by: tuple[int, int], kept: list[int], hooks: Hooks, patience_s: float) -> None:
        super().__init__(kept)
        self.is_spent = False
        self._shares, self._by, self._hooks, self._patience_s = shares, by, hooks, patience_s
        self._born_at = self._quiet_since = self._popped_at = time.monotonic()
        self._hold: _Hold | None = None
        self._pace = (0, 1.0)  # The last hold began this many tasks in this many seconds.
        self._free_slots, self._may_help = 0, True
        self._is_busy = self._is_dry = self._is_closing = self._is_over = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="shares", daemon=True).start()

    @property
    def may_grow(self) -> bool:
        return not self._is_over and (self._is_closing or not self._is_dry)

    def pop(self) -> int | None:
        with self._changed:
            self._popped_at = time.monotonic()
            return super().pop()

    def ask(self, free_slots: int, may_help: bool) -> None:
        with self._changed:
            if not (self._tasks or self._is_dry):
                if not self._free_slots:
                    self._changed.notify()
                self._free_slots, self._may_help = free_slots, may_help

    def note_end(self) -> None:
        self._is_dry = False

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()

    @property
    def _longest_hold_s(self) -> float:
        return min(max((time.monotonic() - self._born_at) / 10, _SHORTEST_HOLD_S), _LONGEST_HOLD_S)

    def _run(self) -> None:
        try:
            while self._await_work():
                self._refill() if self._free_slots else self._review()
            self._give_back(keep=0)
            self._set_busy(False)
        except Error as error:
            say(f"this launch takes no more tasks: {error}")
        finally:
            self._is_over = True
            self._hooks.on_change()

    def _await_work(self) -> bool:
        """Waits until a slot wants a task or a hold is overdue. Returns False once the queue is closed."""
        with self._changed:
            wait_s = self._hold.due_at - time.monotonic() if self._hold and self._tasks else _SHORTEST_HOLD_S * 60
            self._changed.wait_for(lambda: self._is_closing or self._free_slots, wait_s)
            return not self._is_closing

    def _refill(self) -> None:
        """Takes more tasks. If there are none, it waits for as long as some may yet be given back."""
        self._note_pace()
        self._hold, idle_since = None, time.monotonic()
        while not self._take_any():
            self._set_busy(False)
            now, may_come = time.monotonic(), self._may_help and self._shares.busy - {self._by[0]}
            if not may_come or now > self._quiet_since + self._longest_hold_s + 2 * _WORTH_A_TAKE_S:
                with self._changed:
                    self._free_slots, self._is_dry = 0, True
                    self.is_spent = self._may_help and not self._is_closing
                break
            with self._changed:
                pause_s = min(max((now - idle_since) / 4, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
                if self._changed.wait_for(lambda: self._is_closing, pause_s):
                    break
        self._hooks.on_change()

    def _take_any(self) -> bool:
        own, team = self._by[0], self._shares.team
        if self._take(own):
            return True
        if self._persist(self._shares.look):
            self._quiet_since = time.monotonic()
        in_turn = sorted(team, key=lambda share: (share < own, share)) if self._may_help else [own]
        return any(map(self._take, in_turn))

    def _take(self, share: int) -> bool:
        if self._is_closing or not self._persist(lambda: self._shares.left(share)):
            return False
        self.is_spent = False
        self._set_busy(True)
        least = max(self._free_slots, self._tasks_in(_WORTH_A_TAKE_S))
        most = self._tasks_in(0.75 * self._longest_hold_s)
        if not (tasks := list(ranges.spread(self._persist(lambda: self._shares.take(share, self._by, least, most))))):
            return False
        # A driver deletes the assignment and then the logs. A launch that it took for ended would find shares whole.
        if not self._persist(self._hooks.is_wanted):
            raise Error("its driver no longer counts on it")
        self._persist(lambda: self._hooks.prepare(tasks))
        with self._changed:
            self._tasks.extend(tasks)
            self._free_slots = 0
            self._begin_hold(share, len(tasks))
        return True

    def _begin_hold(self, share: int, size: int) -> None:
        now, (begun, took_s) = time.monotonic(), self._pace
        expected_s = size * took_s / begun if begun else 0
        self._hold = _Hold(share, size, now, now + min(2 * expected_s + _WORTH_A_TAKE_S, self._longest_hold_s))

    def _review(self) -> None:
        """Gives back what an overdue hold will not soon begin. One that is nearly done gets a little longer, once."""
        if not (hold := self._hold) or not self._tasks or time.monotonic() < hold.due_at:
            return
        self._persist(self._shares.look)  # While the store is down, the launch goes on with all that it holds.
        self._note_pace()
        is_stuck = time.monotonic() > self._popped_at + _WORTH_A_TAKE_S / 2
        if not (is_stuck or hold.was_extended) and len(self._tasks) <= self._tasks_in(_SHORTEST_HOLD_S):
            self._hold = hold._replace(due_at=time.monotonic() + _SHORTEST_HOLD_S, was_extended=True)
            return
        self._give_back(keep=0 if is_stuck else min(len(self._tasks) // 2, self._tasks_in(0.75 * self._longest_hold_s)))
        if self._tasks:
            self._begin_hold(hold.share, len(self._tasks))
        else:  # The task that made it overdue still runs, and counts towards the next pace.
            self._hold = hold._replace(size=self._pace[0])

    def _note_pace(self) -> None:
        if self._hold:
            self._pace = self._hold.size - len(self._tasks), max(time.monotonic() - self._hold.began_at, 1e-3)

    def _tasks_in(self, span_s: float) -> int:
        """Returns how many tasks would begin in this time. A few quick tasks prove little, so it grows by steps."""
        begun, took_s = self._pace
        return min(math.floor(span_s * begun / took_s), _GROWTH * begun)

    def _give_back(self, keep: int) -> None:
        if hold := self._hold:
            with self._changed:
                tasks = [self._tasks.pop() for _ in range(len(self._tasks) - keep)]
            if tasks:
                self._persist(lambda: self._shares.give_back(hold.share, self._by, tasks))

    def _set_busy(self, is_busy: bool) -> None:
        if is_busy != self._is_busy:
            self._persist(lambda: self._shares.set_busy(self._by[0], is_busy))
            self._is_busy = is_busy

    def _persist(self, call: Callable[[], T]) -> T:
        """Repeats a call through an outage, unless the launch is ending."""
        deadline = time.monotonic() + self._patience_s
        while True:
            try:
                return call()
            except Error:
                if self._is_closing or time.monotonic() > deadline:
                    raise
                time.sleep(_WORTH_A_TAKE_S)
