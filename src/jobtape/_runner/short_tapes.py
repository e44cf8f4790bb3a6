"""The short-task path of a batch's worker, without which `map` is 5 to 15 times slower on short tasks.

A short task is over before the recorder could have opened its tape. So its output is left in its pipes, where it is as
safe as it ever is, and only the time and size of each write are noted. If the task ends there, its tape is made in one
go, kept in a journal, and shipped in a pack. If it goes on, or prints much, the recorder takes over the same pipes.
"""

import os
import resource
import select
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from jobtape._base.errors import Error
from jobtape._base.units import KIB, MIB, now_us
from jobtape._format import keys, records
from jobtape._format.pieces import Frame, Stamp
from jobtape._format.records import FAILED, Outcome, ResourceUsage, Start
from jobtape._runner.monitor import cpu_seconds
from jobtape._runner.taps import entrances_of
from jobtape._spool.folder import Journal, RecordingConfig, TapeFolder
from jobtape._store.backends.connect import backend_for
from jobtape._store.packing import InMemoryTape, Packer, make_short_tape
from jobtape._system.cgroups import MemoryCgroup
from jobtape._system.descriptors import waiting_in
from jobtape._system.loop import Callback, Loop

_MAX_UNREAD_BYTES = 32 * KIB  # This is half of a pipe, so the task never waits.
_MAX_UNREAD_WRITES = 100
_MAX_HELD_BYTES = 32 * MIB
_MIN_PAUSE_S = 0.25
_WAIT_FOR_STORE_S = 20.0


class PackingThread:
    """Ships a worker's small tapes in packs. It calls `on_room` on its own thread, after each round."""

    def __init__(self, config: RecordingConfig, every_s: float, on_room: Callable[[], None]) -> None:
        assert config.start.spool
        self._every_s, self._on_room = every_s, on_room
        self._journal = Journal(replace(config, is_journal=True), TapeFolder(config.start.spool))
        self._packer = Packer(backend_for(config.location), keys.key_of(config.start.job))
        self._lock = threading.Lock()
        self._tapes: list[InMemoryTape] = []
        self._loose: list[str] = []
        self._held_bytes = 0
        self._problem = f"the store {config.location.url} does not answer"
        self._is_urgent, self._is_closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="packing", daemon=True)
        self._thread.start()

    @property
    def has_room(self) -> bool:
        return self._held_bytes < _MAX_HELD_BYTES

    def note_start(self, start: Start) -> None:
        """Notes in the journal that a task starts, so that it has a tape even if the worker is killed."""
        with self._lock:
            self._journal.append([(_prefix_of(start) + keys.START, records.encode(start))])

    def withdraw_start(self, start: Start) -> None:
        with self._lock:
            self._journal.append([(_prefix_of(start) + keys.START, None)])

    def add(self, tape: InMemoryTape) -> None:
        with self._lock:
            self._journal.append([(member.key, member.data) for member in tape.members])
            self._tapes.append(tape)
            self._held_bytes += sum(len(member.data) for member in tape.members)
        if tape.summary.state == FAILED or not self.has_room:
            self._is_urgent.set()

    def add_loose(self, start: Start) -> None:
        """Moves a tape that the recorder has shipped into a pack, if it is small."""
        with self._lock:
            self._loose.append(_prefix_of(start))

    def hurry(self) -> None:
        self._is_urgent.set()

    def close(self) -> str | None:
        """Ships what is left. Returns why the journal is kept, if it is, and may then be called again."""
        self._is_closing.set()
        self._is_urgent.set()
        self._thread.join(_WAIT_FOR_STORE_S)
        if self._tapes:
            return f"{self._problem}; tapes are kept in {self._journal.folder.path}; to send them: jobtape ship"
        self._journal.folder.remove()
        return None

    def _run(self) -> None:
        while True:
            self._is_urgent.wait(self._every_s)
            self._is_urgent.clear()
            is_last = self._is_closing.is_set()
            try:
                self._pack_once(is_last)
                if is_last:
                    return
            except Error as error:
                self._problem = str(error)
                self._is_urgent.set()
                time.sleep(1)
            self._on_room()
            self._is_closing.wait(_MIN_PAUSE_S)

    def _pack_once(self, is_last: bool) -> None:
        with self._lock:
            tapes, loose, held_bytes = list(self._tapes), list(self._loose), self._held_bytes
            page = self._journal.turn_page()
        if tapes or loose or is_last:
            self._packer.add(tapes, loose, is_last)
            with self._lock:
                del self._tapes[: len(tapes)], self._loose[: len(loose)]
                self._held_bytes -= held_bytes
        self._journal.drop_through(page - (not tapes))


class WriteWatcher:
    """Reports each write to a pipe without reading it. It works on Linux only."""

    def __init__(self, loop: Loop) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[int], None]] = {}
        loop.on_readable(self._epoll.fileno(), self._report)

    def add(self, fd: int, callback: Callable[[int], None]) -> None:
        self._callbacks[fd] = callback
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)

    def forget(self, fd: int) -> None:
        del self._callbacks[fd]
        self._epoll.unregister(fd)

    def _report(self) -> None:
        for fd, events in self._epoll.poll(0, 64):
            if events & select.EPOLLIN and (callback := self._callbacks.get(fd)):
                callback(fd)


class ShortTape:
    """The pipes of one task, for as long as nobody reads them. It calls `on_filling` once they need a reader."""

    def __init__(
        self,
        start: Start,
        config: RecordingConfig,
        merges: bool,
        writes: WriteWatcher,
        packing: PackingThread,
        cgroup: MemoryCgroup,
        time_limit_s: float | None,
    ) -> None:
        self._time_limit_s = time_limit_s
        self.on_filling: Callback | None = None
        self._start, self._config, self._writes, self._packing, self.cgroup = start, config, writes, packing, cgroup
        pipes = {stream: os.pipe2(os.O_CLOEXEC) for stream in start.streams}
        self.entrances = entrances_of({stream: ends[1] for stream, ends in pipes.items()}, merges)
        self._sources = {stream: ends[0] for stream, ends in pipes.items()}
        self._sizes = dict.fromkeys(self._sources.values(), 0)
        self._stamps: dict[int, list[Stamp]] = {source: [] for source in self._sizes}
        for source in self._sizes:
            writes.add(source, self._note_write)
        packing.note_start(start)

    def is_complete(self) -> bool:
        """Whether the pipes hold all that will ever be written to them, and that is little."""
        poll = select.poll()
        for source in self._sizes:
            poll.register(source, select.POLLIN)
        ended = [(source, events) for source, events in poll.poll(0) if events & select.POLLHUP]
        for source, events in ended:
            if events & select.POLLIN:
                self._measure(source)
        return len(ended) == len(self._sizes) and max(self._sizes.values()) < _MAX_UNREAD_BYTES

    def finish(self, outcome: Outcome, usage: resource.struct_rusage | None) -> None:
        """Makes the whole tape from pipes that are complete, and closes them."""
        output = {}
        for stream, source in self._stop_watching().items():
            if size := self._sizes[source]:
                output[stream] = Frame(0, os.read(source, size), self._stamps[source])
            os.close(source)
        vitals = ResourceUsage(cpu_s=cpu_seconds(usage) if usage else None, time_limit_s=self._time_limit_s)
        if outcome.exit_code != 0:
            vitals = replace(
                vitals, memory_limit_bytes=self.cgroup.limit_bytes(), oom_kills=self.cgroup.new_oom_kills()
            )
        self._packing.add(
            make_short_tape(self._start, self._config.mask_outcome(outcome), output, self._config.masker, vitals)
        )

    def hand_over(self) -> dict[str, int]:
        """Gives up the short tape. Returns the end that each stream is read from, which the caller now owns."""
        self._packing.withdraw_start(self._start)
        return self._stop_watching()

    def _stop_watching(self) -> dict[str, int]:
        self.on_filling = None  # It refers to the attempt, and without the cycle both are freed at once.
        for source in self._sizes:
            self._writes.forget(source)
        return self._sources

    def _note_write(self, source: int) -> None:
        self._measure(source)
        is_filling = self._sizes[source] >= _MAX_UNREAD_BYTES or len(self._stamps[source]) > _MAX_UNREAD_WRITES
        if is_filling and self.on_filling:
            self.on_filling()

    def _measure(self, source: int) -> None:
        size = waiting_in(source)
        if size > self._sizes[source]:
            self._stamps[source].append((self._sizes[source], now_us()))
            self._sizes[source] = size


def _prefix_of(start: Start) -> str:
    return keys.tape(start.job, start.task, start.id)
