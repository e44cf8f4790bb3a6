"""Watches a tape's output for the line that `--ready` awaits."""

import re
from collections.abc import Callable

from jobtape._base.escapes import without_colours
from jobtape._base.units import KIB
from jobtape._format.names import FILE_PREFIX
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._system.loop import Callback, Loop

_MAX_LINE_BYTES = 64 * KIB
_WAIT_FOR_FILES_S = 5.0
_SHOW_PROGRESS_AFTER_S = 0.1


class ReadyScanner:
    """Sets the mark `ready`. A line is matched when it ends, without its colours, and by its last 64 KiB at most.

    Watched files may hold start-up output that has not been read by then, so the tape is ready only once
    they have had one more look. The watcher's thread calls it too, and leaves the rest to the loop.
    """

    def __init__(self, loop: Loop, tape: SpooledTape, pattern: str, on_ready: Callable[[], None]) -> None:
        self._loop, self._tape, self._on_ready = loop, tape, on_ready
        self._pattern = re.compile(pattern)
        self._open_lines: dict[str, bytes] = {}
        self._owes_progress = False
        if tape.match:
            self._await_files()

    def scan(self, stream: SpooledStream) -> bool:
        """Reads what is new in `stream`, and says whether it has the first match."""
        while (cursor := stream.unscanned) is not None and cursor < stream.size:
            frame = next(stream.frames(cursor, stream.size), None)
            end = self._end_of_match(stream.name, frame.start, frame.data) if frame else None
            if end is not None and self._tape.note_match(stream, end):
                if stream.name.startswith(FILE_PREFIX):
                    self._later(0, self._tape.move_match_past_pipes)
                self._await_files()
                return True
            self._tape.note_scanned(stream, frame.end if frame else stream.next_segment_after(cursor))
        if stream.unscanned and not self._owes_progress:
            self._owes_progress = True
            self._later(_SHOW_PROGRESS_AFTER_S, self._show_progress)
        return False

    def after_search(self) -> None:
        if self._tape.match and not self._tape.ready:
            self._later(0, self._settle_if_watched)

    def _await_files(self) -> None:
        self._later(0, self._settle_if_watched)
        self._later(_WAIT_FOR_FILES_S, self._settle)

    def _settle_if_watched(self) -> None:
        match, watched_us = self._tape.match, self._tape.watched_us
        if match and (watched_us is None or watched_us > match.time_us):
            self._settle()

    def _settle(self) -> None:
        if self._tape.become_ready():
            self._on_ready()

    def _show_progress(self) -> None:
        self._owes_progress = False
        if not self._tape.match and not self._tape.outcome:
            self._tape.announce_change()

    def _later(self, delay_s: float, callback: Callback) -> None:
        self._loop.call_from_thread(lambda: self._loop.call_later(delay_s, callback))

    def _end_of_match(self, stream: str, cursor: int, data: bytes) -> int | None:
        carried = self._open_lines.get(stream, b"")
        *lines, rest = (carried + data).split(b"\n")
        self._open_lines[stream] = rest[-_MAX_LINE_BYTES:]
        cursor -= len(carried)
        for line in lines:
            cursor += len(line) + 1
            text = line[-_MAX_LINE_BYTES:].decode(errors="replace").removesuffix("\r")
            if self._pattern.search(text) or ("\x1b" in text and self._pattern.search(without_colours(text))):
                return cursor
        return None
