"""Following tapes as they grow. `Follower` is the one polling loop, and each subclass says what it reads."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Self, TypeVar

from jobtape._base.errors import Error, NotFound, Outage
from jobtape._base.units import SECOND_US, now_us
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredTask
from jobtape._jobs.refs import Ref, Selection
from jobtape._jobs.stopping import nudge
from jobtape._reading.merged_reader import MergedReader, Passage, Window
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.tape import StoredTape
from jobtape._system.loop import FileChanges

T = TypeVar("T")

_FIRST_PAUSE_S = 0.002
_UNWATCHED_SPOOL_PAUSE_S = 0.1
_STORE_PAUSE_S = 1.0
_WATCHED_SPOOL_PAUSE_S = 3.0
_LOOK_FOR_NEW_TAPES_S = 1.0
_WAITER_PAUSE_S = 0.02


class PollTimer:
    """Says when to poll again: at once after a write to a watched spool, and otherwise less often as nothing happens.

    Reading a spool is cheap, so every poll does it. Listing the store is not, so it has a slower timer of its own.
    """

    def __init__(self) -> None:
        self.changes = FileChanges()
        self._is_watched: dict[str, bool] = {}
        self._longest_pause_s = self._longest_refresh_s = _STORE_PAUSE_S
        self._pause_s = self._refresh_every_s = _FIRST_PAUSE_S
        self._refreshed_at = time.monotonic()
        self._recording: set[str] = set()
        self._nudged_for: set[int] = set()
        self._expected_in_s = math.inf

    def watch(self, tapes: Iterable[StoredTape]) -> None:
        """Watches the spools of the live tapes. Call it before reading them, so that no write goes unnoticed."""
        spools = [tape.spool for tape in tapes]
        recording = {spool.path for spool in spools if spool and spool.is_recording()}
        for path in recording - self._is_watched.keys():
            self._is_watched[path] = self.changes.watch(path)
        if self._recording - recording:  # An end record is on its way to the store.
            self._pause_s = self._refresh_every_s = _FIRST_PAUSE_S
        self._recording = recording
        has_unwatched = not all(self._is_watched[path] for path in recording)
        sees_all = spools and len(recording) == len(spools) and not has_unwatched
        self._longest_refresh_s = _WATCHED_SPOOL_PAUSE_S if sees_all else _STORE_PAUSE_S
        self._longest_pause_s = _UNWATCHED_SPOOL_PAUSE_S if has_unwatched else self._longest_refresh_s
        if sees_all:
            self._pause_s = self._refresh_every_s = _WATCHED_SPOOL_PAUSE_S

    def expect(self, tapes: Iterable[StoredTape], time_us: int) -> None:
        """Shortens the next pause until this host's tapes are readable up to a time, since no write signals that."""
        if not (awaited := [tape for tape in tapes if tape.spool and not tape.is_readable_up_to(time_us)]):
            return
        left_s = (time_us - now_us()) / SECOND_US
        self._expected_in_s = min(self._expected_in_s, max(left_s, _UNWATCHED_SPOOL_PAUSE_S))
        if left_s < 0 and time_us not in self._nudged_for:
            self._nudged_for.add(time_us)
            nudge(tape for tape in awaited if not tape.has_watched_up_to(time_us))

    def is_refresh_due(self) -> bool:
        """Says whether it is time to list the store again. If so, the timer starts over."""
        if time.monotonic() < self._refreshed_at + self._refresh_every_s:
            return False
        self._refreshed_at = time.monotonic()
        self._refresh_every_s = min(self._refresh_every_s * 1.5, self._longest_refresh_s)
        return True

    def note_progress(self) -> None:
        self._pause_s = _FIRST_PAUSE_S

    def next_pause_s(self) -> float:
        until_refresh_s = self._refreshed_at + self._refresh_every_s - time.monotonic()
        pause_s, self._pause_s = self._pause_s, min(self._pause_s * 1.5, self._longest_pause_s)
        expected_in_s, self._expected_in_s = self._expected_in_s, math.inf
        return max(0, min(pause_s, until_refresh_s, expected_in_s))

    def wait(self) -> None:
        self.changes.wait(self.next_pause_s())

    async def wait_async(self) -> None:
        import asyncio

        loop, changed, fd = asyncio.get_running_loop(), asyncio.Event(), self.changes.fd
        alarm = loop.call_later(self.next_pause_s(), changed.set)
        if fd is not None:
            loop.add_reader(fd, changed.set)
        try:
            await changed.wait()
        finally:
            alarm.cancel()
            if fd is not None:
                loop.remove_reader(fd)
        self.changes.wait(0)

    def close(self) -> None:
        self.changes.close()


class Follower(abc.ABC, Generic[T]):
    """Iterating over a follower gives what `read` yields, poll after poll, and waits out a store that is away."""

    def __init__(self, outage: Outage) -> None:
        self.outage = outage
        self.is_done = False

    @abc.abstractmethod
    def live_tapes(self) -> Iterable[StoredTape]:
        """Returns the tapes that may still change."""

    @abc.abstractmethod
    def read(self, timer: PollTimer) -> Iterable[T]:
        """Yields what is new, without waiting, and sets `is_done` if nothing more is wanted."""

    def refresh(self) -> None:
        """Lists the store again."""
        for tape in self.live_tapes():
            tape.refresh()

    def wait(self, timer: PollTimer) -> None:
        timer.wait()

    def poll(self, timer: PollTimer) -> Iterator[T]:
        """Takes one turn of the loop, for a caller that does its own waiting."""
        with self.outage.tolerate():
            if timer.is_refresh_due():
                with self.outage.tolerate():  # A spool can still be read while the store cannot.
                    self.refresh()
            timer.watch(self.live_tapes())
            for item in self.read(timer):
                timer.note_progress()
                yield item

    def __iter__(self) -> Iterator[T]:
        with contextlib.closing(PollTimer()) as timer:
            while not self.is_done:
                yield from self.poll(timer)
                if not self.is_done:
                    self.wait(timer)


class JobFollower(Follower[tuple[StoredTape, Passage | None]]):
    """Follows all that a reference names, into new tasks and retries. None marks the end of each tape."""

    def __init__(
        self, selection: Selection, window: Window, needs_times: bool, outage: Outage, on_idle: Callable[[], None]
    ) -> None:
        super().__init__(outage)
        self._selection, self._window, self._needs_times, self._on_idle = selection, window, needs_times, on_idle
        earlier = (tape for task in selection.job.tasks for tape in task.attempts[:-1] if tape.state == RUNNING)
        self._readers = self._open([*earlier, *selection.newest], window)
        self._seen = {tape.prefix for tape in selection.job.tapes}
        self._looked_at = time.monotonic()

    def live_tapes(self) -> list[StoredTape]:
        return [reader.tape for reader in self._readers]

    def read(self, timer: PollTimer) -> Iterator[tuple[StoredTape, Passage | None]]:
        for tape in self.live_tapes() if self._window.moments else ():
            tape.refresh_status()  # Only the spool's status says when a moment has passed.
        for moment in self._window.moments:
            if isinstance(moment, int):
                timer.expect(self.live_tapes(), moment)
        for reader in list(self._readers):
            for passage in reader.read():
                yield reader.tape, passage
            if reader.is_done:
                self._readers.remove(reader)
                yield reader.tape, None
        if not self._readers or time.monotonic() > self._looked_at + _LOOK_FOR_NEW_TAPES_S:
            if self._open_new_tapes():
                timer.note_progress()
            self.is_done = not self._readers and (self._window.until is not None or self._selection.job.is_settled)

    def wait(self, timer: PollTimer) -> None:
        self._on_idle()
        super().wait(timer)

    def _open_new_tapes(self) -> bool:
        self._looked_at = time.monotonic()
        self._selection.look_for_new_tapes()
        new = [tape for tape in self._selection.job.tapes if tape.prefix not in self._seen]
        self._seen.update(tape.prefix for tape in new)
        self._readers += self._open(new, self._window._replace(last_lines=None, cursor=0))
        return bool(new)

    def _open(self, tapes: list[StoredTape], window: Window) -> list[MergedReader]:
        return [MergedReader(tape, window, self._needs_times, is_following=True) for tape in tapes]


class Waiter(Follower[bool]):
    """Keeps what some references name up to date, whether or not it exists yet, until a condition holds.

    `missing` maps each reference that names nothing so far to the reason why.
    """

    def __init__(self, catalog: Catalog, refs: Sequence[Ref], outage: Outage) -> None:
        super().__init__(outage)
        self.missing = dict.fromkeys(refs, Error())
        self.selections: list[Selection] = []
        self._catalog = catalog
        self._has_refreshed = False
        self._is_settled: Callable[[], bool] = lambda: False
        self._moment_us: int | None = None
        self._deadline = self._cpu_s = 0.0

    @classmethod
    def of(cls, selection: Selection, outage: Outage) -> Self:
        """Makes a waiter for tasks that have been found already."""
        waiter = cls(selection.catalog, [], outage)
        waiter.selections.append(selection)
        return waiter

    @property
    def tasks(self) -> dict[str, StoredTask]:
        """Each task is keyed by its newest attempt, so it appears once however many references name it."""
        jobs = (selection.job for selection in self.selections)
        return {
            task.newest.ref if task.newest else f"{job.name}/{task.name}": task for job in jobs for task in job.tasks
        }

    def wait_until(
        self, is_settled: Callable[[], bool], timeout_s: float = math.inf, moment_us: int | None = None
    ) -> bool:
        """Returns False if the time ran out first. A store that cannot be read at the outset is an error.

        `moment_us` is for a caller who waits for the tapes to be readable up to that time.
        """
        self._is_settled, self._deadline, self._moment_us = is_settled, time.monotonic() + timeout_s, moment_us
        with self.outage.tolerate() if self._has_refreshed else contextlib.nullcontext():
            self.refresh()
        self._has_refreshed, self.is_done, self._cpu_s = True, False, time.process_time()
        return any(self)

    def live_tapes(self) -> list[StoredTape]:
        return [tape for task in self.tasks.values() for tape in task.attempts if tape.state == RUNNING]

    def refresh(self) -> None:
        super().refresh()
        for selection in self.selections:
            selection.look_for_new_tapes()
        for ref in list(self.missing):
            try:
                self.selections.append(Selection(self._catalog, ref, is_followed=True))
                del self.missing[ref]
            except (NotFound, StoreMissing) as error:
                self.missing[ref] = error

    def read(self, timer: PollTimer) -> Iterator[bool]:
        for tape in (tapes := self.live_tapes()):
            tape.refresh_status()
        if self._moment_us is not None:
            timer.expect(tapes, self._moment_us)
        if self._is_settled():
            yield True

    def poll(self, timer: PollTimer) -> Iterator[bool]:
        yield from super().poll(timer)
        self.is_done = time.monotonic() >= self._deadline

    def wait(self, timer: PollTimer) -> None:
        """Sleeps for three times what the last poll cost, so that a busy or large job cannot keep us polling."""
        left_s = max(0, self._deadline - time.monotonic())
        time.sleep(min(max(_WAITER_PAUSE_S, 3 * (time.process_time() - self._cpu_s)), left_s))
        self._cpu_s = time.process_time()
        timer.changes.wait(min(timer.next_pause_s(), left_s - _WAITER_PAUSE_S))
