"""The thread that ships one tape. Only it touches the store, so a store that hangs holds nothing else."""

import contextlib
import threading
import time
from collections.abc import Callable

from jobtape._base.errors import Error, StoreUnavailable, describe
from jobtape._base.units import MIB, SECOND_US
from jobtape._format import keys, records
from jobtape._format.names import STDOUT, time_of_id
from jobtape._format.records import Stop
from jobtape._recorder.messages import Announced, Closed, ExitShipped, LookAsked, Notice, StopAsked, TapeMessage
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._store.backends.connect import backend_for
from jobtape._store.backends.interface import Backend
from jobtape._store.shipping import HEARTBEAT_S, Shipper

_GIVE_UP_IF_FAILING_S = 2.0

_HURRIED_EVERY_S = 0.2
_POLL_EVERY_S = 5.0
_UNANNOUNCED_STOP_S = 600.0  # `stop` may be killed before it has told a crowd to look.
_WARN_AFTER_S = 30.0
_CLOCK_MAY_LAG_US = 300 * SECOND_US
_BACKLOG_BYTES = 4 * MIB
_BURST_S = 1.0
_GOLDEN_RATIO = 0.618034
_TIDIES_ONE_IN = 16


class ShippingThread:
    """Its owner calls `run` on a new thread, where `report` is called. The last thing that it reports is Closed."""

    def __init__(
        self, tape: SpooledTape, report: Callable[[TapeMessage], None], is_late: bool = False, is_again: bool = False
    ) -> None:
        self._is_late, self._is_again = is_late, is_again
        self._tape = tape
        self._start = tape.config.start
        self._report = report
        self._wake = threading.Event()
        self._backlog_bytes = min(_BACKLOG_BYTES, tape.config.limits.spool_bytes // 16)
        self._hurried_until = 0.0
        self._is_nudged = False
        self._is_abandoned = False
        self._finished_at: float | None = None
        self._exited_at: float | None = None  # It is set while a supervisor waits for the exit record to be shipped.
        self._has_reported_exit = False
        self._answered_at = self._advanced_at = self._polled_at = self._round_began_at = time.monotonic()
        self._shipped_bytes = 0
        # Ranks begin together. Each cuts its first interval short by its own share, or they would all ship together.
        self._head_start = ((self._start.placement and self._start.placement.rank) or 0) * _GOLDEN_RATIO % 1
        self._every_s = min(tape.config.limits.ship_every_s, HEARTBEAT_S)
        self._poll_every_s = max(_POLL_EVERY_S, self._every_s) if self._start.is_in_crowd else _POLL_EVERY_S
        self._read_stop_at = float("-inf")
        self._marks: list[str] = []
        self._owes_heartbeat = False
        self._last_stop: Stop | None = None
        self._closed: Closed | None = None  # It is set once the tape is safe, whatever the store does afterwards.

    @property
    def is_awaited(self) -> bool:
        return bool(self._finished_at or self._exited_at)

    def notice_growth(self, stream: SpooledStream) -> None:
        # Bulk output is shipped early, but not at once: a burst is over soonest if it has the cores to itself.
        if stream.size - stream.shipped < self._backlog_bytes or self._wake.is_set():
            return
        if self._tape.data_from is not None and stream.name == STDOUT and self._tape.fullness() < 0.5:
            return  # Nearly all of it will be dropped.
        if time.monotonic() > self._round_began_at + _BURST_S or self._tape.fullness() >= 0.5:
            self._wake.set()

    def hurry(self, for_s: float = 0) -> None:
        self._hurried_until = max(self._hurried_until, time.monotonic() + for_s)
        self._is_nudged = True
        self._wake.set()

    def finish(self) -> None:
        self._finished_at = time.monotonic()
        self._wake.set()

    def ship_exit(self) -> None:
        """Ships the exit record, and then reports ExitShipped. If the store fails, it reports that sooner."""
        self._exited_at, self._has_reported_exit = time.monotonic(), False
        self._wake.set()

    def abandon_if_silent(self, for_s: float) -> Closed | ExitShipped | None:
        """Gives up waiting if the command has ended, and the store has since said nothing for so long."""
        since = self._finished_at or self._exited_at
        if since is None or time.monotonic() < max(since, self._answered_at) + for_s:
            return None
        if self._finished_at is None:
            self._exited_at = None
            return ExitShipped(self._start.id, self._unanswered().problem)
        self._is_abandoned = True
        return self._closed or self._unanswered()

    def _tidy_store(self) -> None:
        """Takes this tape's share of the store's upkeep, unless a kill may be coming or a worker sees to it."""
        is_chosen = int(self._start.id[-8:], 16) % _TIDIES_ONE_IN == 0
        if is_chosen and not self._start.launch and time.monotonic() > self._hurried_until:
            from jobtape._jobs.upkeep import tidy_after

            tidy_after(self._tape.config.location, self._start)

    def _unanswered(self) -> Closed:
        return Closed(self._start.id, f"the store {self._tape.config.location.url} does not answer", is_unanswered=True)

    def run(self) -> None:
        try:
            self._backend: Backend = backend_for(self._tape.config.location)
            shipper = Shipper(self._tape, self._backend, self._after_write, self._is_late, self._is_again)
            closed = self._ship_until_done(shipper)
        except Exception as error:  # Whatever it was, the job goes on and the spool is kept.
            problem = describe(error) if isinstance(error, Error) else f"shipping failed: {error!r}"
            closed = Closed(self._start.id, problem)
            self._report(Announced(self._start.id))
            while self._finished_at is None:
                self._wake.wait()
                self._wake.clear()
        if closed.problem is None:
            self._tape.folder.remove()
            self._closed = closed
            with contextlib.suppress(Exception):  # Whatever it was, the tape is safe.
                self._tidy_store()
        self._report(closed)

    def _ship_until_done(self, shipper: Shipper) -> Closed:
        failing_since, has_warned, is_first = None, False, True
        while not self._is_abandoned:
            self._round_began_at = time.monotonic()
            try:
                if is_first:
                    shipper.announce()
                elif self._ship_once(shipper):
                    return Closed(self._start.id, None, shipper.was_removed)
                failing_since = None
                if shipper.has_shipped_exit and not self._has_reported_exit:
                    self._exited_at, self._has_reported_exit = None, True
                    self._report(ExitShipped(self._start.id, None))
            except Error as error:
                shipper.forget_store()
                now = time.monotonic()
                failing_since = failing_since or now
                if self._finished_at and now > max(self._finished_at, self._advanced_at) + _GIVE_UP_IF_FAILING_S:
                    return Closed(self._start.id, str(error))
                if self._exited_at and now > max(self._exited_at, self._advanced_at) + _GIVE_UP_IF_FAILING_S:
                    self._exited_at = None
                    self._report(ExitShipped(self._start.id, str(error)))
                if not has_warned and now > failing_since + _WARN_AFTER_S:
                    has_warned = True
                    self._report(Notice(self._start.id, f"{error}; output waits in the spool"))
            if is_first:
                is_first = False
                self._report(Announced(self._start.id))
            self._wait_for_next_round(failing_since)
        return self._unanswered()

    def _ship_once(self, shipper: Shipper) -> bool:
        self._wake.clear()
        shipper.announce()  # This comes first, since there may be no store to poll until then.
        self._poll_store(look_for_marks=True)
        self._stop_if_abandoned()
        is_complete = shipper.ship(with_heartbeat=self._owes_heartbeat)
        self._owes_heartbeat = False
        return is_complete

    def _wait_for_next_round(self, failing_since: float | None) -> None:
        every_s = self._every_s
        if failing_since is not None:
            retry_at = time.monotonic() + min((time.monotonic() - failing_since) / 4, every_s, _POLL_EVERY_S)
            time.sleep(_HURRIED_EVERY_S)
            while time.monotonic() < retry_at and not self._is_urgent():
                time.sleep(_HURRIED_EVERY_S)
            return
        every_s, self._head_start = every_s * (1 - self._head_start), 0
        if time.monotonic() < self._hurried_until:
            every_s = min(every_s, _HURRIED_EVERY_S)
        while self._finished_at is None and (left_s := self._round_began_at + every_s - time.monotonic()) > 0:
            if self._wake.wait(min(left_s, self._poll_every_s)) or left_s <= self._poll_every_s:
                return
            try:
                self._poll_store(look_for_marks=False)
            except Error:
                return

    def _poll_store(self, look_for_marks: bool) -> None:
        """Looks for a stop, a request for a look, and a new mark, whose readers wait for shipping to pass it.

        One of a crowd makes only one request a round, since a stop that is meant for it also shows among the marks.
        """
        now, pause_s = time.monotonic(), self._poll_every_s if self._start.is_in_crowd else 1
        is_due = look_for_marks or self._is_nudged or now > self._polled_at + pause_s
        if self._finished_at is not None or self._tape.exit or not is_due:
            return
        self._is_nudged, self._polled_at = False, now
        marks = self._backend.names(keys.marks(keys.key_of(self._start.job))) if look_for_marks else self._marks
        has_no_news = look_for_marks and marks == self._marks and now < self._read_stop_at + _UNANNOUNCED_STOP_S
        if not (self._start.is_in_crowd and has_no_news):
            stop = records.decode(self._backend.get(keys.stop(self._start.job, self._start.id)), Stop)
            self._read_stop_at = now
            if stop and stop != self._last_stop:
                self._last_stop = stop
                self._report(StopAsked(self._start.id, stop))
        new = set(marks).difference(self._marks)
        requests = sorted(filter(None, map(keys.parse_look_request, new)))
        for request in filter(self._is_meant_for_us, requests):
            self._report(LookAsked(self._start.id, request.trigger, request.id))
        self._owes_heartbeat |= len(new) > len(requests)
        self._marks = marks

    def _is_meant_for_us(self, request: keys.LookRequest) -> bool:
        """Passes over the requests for other tapes, and any that was left behind before this one began."""
        from jobtape._jobs.stacks import team_of

        is_new = time_of_id(request.id) > self._start.time_us - _CLOCK_MAY_LAG_US
        return is_new and request.scope in ("", self._start.id, team_of(self._start))

    def _after_write(self) -> None:
        self._stop_if_abandoned()
        self._answered_at = time.monotonic()
        shipped = sum(stream.shipped for stream in self._tape.streams.values())
        if shipped != self._shipped_bytes:
            self._shipped_bytes, self._advanced_at = shipped, self._answered_at
            self._poll_store(look_for_marks=False)  # A round may be long.

    def _stop_if_abandoned(self) -> None:
        """Raises if we have given up. The tape's lock has been let go by then, so `ship` may be its owner."""
        if self._is_abandoned:
            raise StoreUnavailable(self._unanswered().problem)

    def _is_urgent(self) -> bool:
        return self.is_awaited or time.monotonic() < self._hurried_until
