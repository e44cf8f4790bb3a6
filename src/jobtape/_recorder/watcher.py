"""The thread that records a tape's watched files. They may be on a file system that hangs."""

import collections
import contextlib
import glob
import os
import re
import stat
import time
from collections.abc import Callable

from msgspec.structs import replace

from jobtape._base.errors import describe
from jobtape._base.text import storable
from jobtape._base.units import MIB, now_us
from jobtape._format import gaps
from jobtape._format.names import FILE_PREFIX
from jobtape._recorder.tailer import Tailer, old_end_of
from jobtape._recorder.watched_file import WatchedFile
from jobtape._spool.folder import WatchSpec
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._system.loop import WakeableFileChanges

MAX_FILES = 256

_ESCAPED = re.compile(rb"\[([*?[])]")
_POLL_S = 0.25
_LEAST_PAUSE_S = 0.01
_GIVE_UP_AFTER_S = 8.0
_TRIM_WAIT_S = 2.0
_SHARE_OF_SPOOL = 0.5  # A file can wait where it is, and the job's pipes cannot.


def with_old_contents(watch: WatchSpec) -> WatchSpec:
    """Notes what the files hold now. Call it before the job starts, since the first look may come after that."""
    found = []
    for pattern in watch.patterns:
        for name in glob.glob(pattern, root_dir=watch.folder, recursive=True):
            with contextlib.suppress(OSError):
                if os.path.isfile(path := os.path.join(watch.folder, name)):  # Opening a pipe would wake its writer.
                    with contextlib.closing(WatchedFile(path, writable=False)) as file:
                        found.append(file.as_old_content())
    return replace(watch, old_contents=tuple(old for old in found if old.size))


class Watcher:
    """Its owner calls `run` on a new thread, where its callbacks are called."""

    def __init__(
        self,
        tape: SpooledTape,
        watch: WatchSpec,
        after_append: Callable[[SpooledStream], None],
        after_search: Callable[[], None],
        needs_room: Callable[[], None],
        notify: Callable[[str], None],
        on_done: Callable[[], None],
    ) -> None:
        self.is_done = False
        self._tape, self._watch = tape, watch
        self._after_append, self._after_search = after_append, after_search
        self._needs_room, self._notify, self._on_done = needs_room, notify, on_done
        self._tailers: dict[bytes, Tailer] = {}
        self._notified: set[str] = set()
        self._changes = WakeableFileChanges()
        self._arrived: collections.Counter[bytes] = collections.Counter()
        self.is_finishing = False
        self._hurried_us = 0
        self._moved_at = self._searched_at = self._next_search_at = time.monotonic()
        self._search_cost_s = 0.0
        self._awaited: set[bytes] = set()  # These paths were asked for by name, and had no file at first.
        self._chunk_bytes = min(MIB, tape.config.limits.spool_bytes // 8)
        self._trims = watch.trim
        self._own_folders = tuple(
            os.fsencode(os.path.realpath(path)) + b"/"
            for path in (os.path.dirname(tape.folder.path), tape.config.location.url)
        )
        tape.set_watched(0)
        for stream in tape.streams.values():  # A new recorder would otherwise try old lines for `--ready`.
            tape.note_scanned(stream, old_end_of(tape, stream))

    def hurry(self) -> None:
        """Looks at once, and searches for new files, whatever that costs."""
        self._hurried_us = now_us()
        self._changes.wake()

    def finish(self) -> None:
        """Takes one last look, and ends."""
        self._moved_at, self.is_finishing = time.monotonic(), True
        self._changes.wake()

    def abandon_if_stuck(self) -> None:
        if self.is_finishing and not self.is_done and time.monotonic() > self._moved_at + _GIVE_UP_AFTER_S + 1:
            self.is_done = True
            for tailer in list(self._tailers.values()):
                tailer.declare_unknown_gap(gaps.UNREADABLE)

    def run(self) -> None:
        try:
            while not self.is_done:
                is_last = self.is_finishing
                self._collect_arrivals()
                self._look(is_last)
                if is_last:
                    self._trim_at_the_end()
                    break
                time.sleep(_LEAST_PAUSE_S)
                self._collect_arrivals(min(_POLL_S, self._next_search_at - time.monotonic()))
        except Exception as error:  # Whatever it was, the job's own output is still recorded.
            self._notify(f"stopped watching files: {error!r}")
            for tailer in self._tailers.values():
                tailer.declare_unknown_gap(gaps.UNREADABLE)
        for tailer in self._tailers.values():
            tailer.close()
        self._changes.close()
        self._tape.set_watched(None)
        self.is_done = True
        self._on_done()

    def _collect_arrivals(self, timeout_s: float = 0) -> None:
        self._arrived.update(self._changes.wait(timeout_s))
        for path, tailer in self._tailers.items():
            tailer.arrivals += self._arrived.pop(path, 0)

    def _look(self, is_last: bool) -> None:
        began_us = now_us()
        if self._arrived:
            self._next_search_at = min(self._next_search_at, self._searched_at + self._search_cost_s)
        for tailer in self._tailers.values():  # They go first, so that a renamed file is not taken for a new one.
            self._look_for_new_file(tailer)
        is_hurried = is_last or self._hurried_us >= (self._tape.watched_us or 0)
        if is_searching := is_hurried or time.monotonic() >= self._next_search_at:
            self._search()
        for tailer in self._tailers.values():
            for _ in tailer.take(self._chunk_bytes):
                self._after_append(tailer.stream)
                if not self._wait_for_room():
                    tailer.give_up(gaps.SPOOL_FULL)
                    break
            self._trim(tailer)
        if is_searching:
            self._tape.set_watched(began_us)
            self._after_search()

    def _look_for_new_file(self, tailer: Tailer) -> None:
        try:
            tailer.look(self._collect_arrivals)
        except OSError as error:
            self._notify_once(f"cannot watch {tailer.stream.name.removeprefix(FILE_PREFIX)}: {describe(error)}")
            tailer.declare_unknown_gap(gaps.UNREADABLE)

    def _trim(self, tailer: Tailer) -> None:
        try:
            if self._trims:
                tailer.trim()
        except OSError as error:
            self._trims, name = False, tailer.stream.name.removeprefix(FILE_PREFIX)
            self._notify_once(f"cannot trim {name}, so it will grow: {describe(error)}")

    def _trim_at_the_end(self) -> None:
        """Waits for shipping while it moves. What the store does not get stays in the file."""
        for tailer in self._tailers.values():
            stream, shipped = tailer.stream, -1
            while self._trims and stream.shipped < stream.size and time.monotonic() < self._moved_at + _TRIM_WAIT_S:
                if stream.shipped != shipped:
                    shipped, self._moved_at = stream.shipped, time.monotonic()
                    self._needs_room()
                time.sleep(_LEAST_PAUSE_S)
            self._trim(tailer)

    def _search(self) -> None:
        """Searches for new files. A large tree is searched less often, to take a twentieth of the time at most."""
        began = time.monotonic()
        for pattern in self._watch.patterns:
            literal = _ESCAPED.sub(rb"\1", pattern)
            self._changes.watch(os.path.dirname(path := os.path.join(self._watch.folder, literal)))
            for name in sorted(glob.glob(pattern, root_dir=self._watch.folder, recursive=True)):
                self._follow_if_new(name, os.path.join(self._watch.folder, name))
            # A file that was asked for by name may have come and gone. One that only fits a pattern may be scratch.
            if not os.path.lexists(path):
                self._awaited.add(path)
                if path in self._arrived:
                    self._follow(literal, path)
        for path in self._arrived.keys() - self._awaited:
            del self._arrived[path]
        self._searched_at = time.monotonic()
        self._search_cost_s = 20 * (self._searched_at - began)
        self._next_search_at = self._searched_at + max(_POLL_S, self._search_cost_s)

    def _follow_if_new(self, name: bytes, path: bytes) -> None:
        with contextlib.suppress(OSError):
            if path in self._tailers or not stat.S_ISREG((found := os.stat(path)).st_mode):
                return
            if self._is_known(found) or os.path.realpath(path).startswith(self._own_folders):
                return
            self._follow(name, path)

    def _follow(self, name: bytes, path: bytes) -> None:
        if len(self._tailers) >= MAX_FILES:
            self._notify_once(f"--watch matches over {MAX_FILES} files, and the rest are not recorded")
            return
        stream = self._tape.stream(FILE_PREFIX + storable(os.fsdecode(name)))
        self._changes.watch(os.path.dirname(path))
        tailer = self._tailers[path] = Tailer(self._tape, stream, path, self._watch.trim, self._is_known)
        self._collect_arrivals()
        tailer.may_have_missed_some = path in self._awaited and not tailer.arrivals
        self._look_for_new_file(tailer)

    def _is_known(self, found: os.stat_result) -> bool:
        return any(tailer.has_read(found) for tailer in self._tailers.values())

    def _wait_for_room(self) -> bool:
        """Waits for room in the spool. Returns False if the tape is ending and shipping has stalled."""
        if self._tape.fullness() < _SHARE_OF_SPOOL:
            self._moved_at = time.monotonic()
            return not self.is_done
        self._needs_room()
        while self._tape.fullness() >= _SHARE_OF_SPOOL:
            if self.is_finishing and time.monotonic() > self._moved_at + _GIVE_UP_AFTER_S:
                return False
            time.sleep(_LEAST_PAUSE_S)
        self._moved_at = time.monotonic()
        return not self.is_done

    def _notify_once(self, text: str) -> None:
        if text not in self._notified:
            self._notified.add(text)
            self._notify(text)
