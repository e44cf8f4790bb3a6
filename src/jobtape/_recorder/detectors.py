"""Looking at output as it is recorded: for the first line that matches `--ready`, and for data on stdout."""

import re
import time
from collections.abc import Callable

from jobtape._base.units import KIB
from jobtape._format import gaps
from jobtape._format.names import FILE_PREFIX
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._system.loop import Callback, Loop

_MAX_LINE_BYTES = 64 * KIB
_WAIT_FOR_FILES_S = 5.0
_SHOW_PROGRESS_AFTER_S = 0.1
_BULK_WITHIN_S = 60.0
_SAMPLE_BYTES = 64 * KIB
_BINARY_HAS_A_NUL_EVERY = 1024  # Compressed data has one in 256 bytes.


class ReadyScanner:
    """Sets the mark `ready`. A line is matched when it ends, without its colours, and by its last 64 KiB at most.

    Watched files may hold start-up output that has not been read by then, so the tape is ready only once
    they have had one more look. The watcher's thread calls it too, and leaves the rest to the loop.
    """

    def __init__(self, loop: Loop, tape: SpooledTape, pattern: str, on_ready: Callable[[], None]) -> None:
        from jobtape._base.escapes import without_colours  # Most recorders have no `--ready`, and start faster.

        self._without_colours = without_colours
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
            if self._pattern.search(text) or ("\x1b" in text and self._pattern.search(self._without_colours(text))):
                return cursor
        return None


class DataDetector:
    """Tells data on stdout from a log, so that a second copy of it does not take the room that the job needs.

    It judges a stretch at a time, each half as long as the limit on data. The first stretch is always kept.
    From the first later stretch that is binary, or that came within a minute, the stream is data.
    """

    def __init__(self, tape: SpooledTape, stream: SpooledStream, limit_bytes: int) -> None:
        self._tape, self._stream, self._stretch_bytes = tape, stream, limit_bytes // 2
        self._stretch_start = max(stream.size, self._stretch_bytes)
        self._stretch_began_at: float | None = None
        self._trimmed_at = stream.size
        tape.data_from = next((gap.start for gap in reversed(stream.gaps) if gap.reason == gaps.DATA), None)

    def notice_growth(self, has_other_copy: bool) -> None:
        tape, size = self._tape, self._stream.size
        if not has_other_copy:
            tape.data_from = None
            return
        if tape.data_from is None and size >= self._stretch_start:
            self._stretch_began_at = self._stretch_began_at or time.monotonic()
            if size > self._stretch_start + self._stretch_bytes:
                if time.monotonic() < self._stretch_began_at + _BULK_WITHIN_S or self._is_binary():
                    tape.data_from = self._stretch_start
                self._stretch_start, self._stretch_began_at = size, time.monotonic()
        if tape.data_from is not None and size > self._trimmed_at + self._stretch_bytes // 2:
            self._trimmed_at = size
            tape.apply_keep()  # This frees the spool, so it cannot wait until shipping comes to it.

    def _is_binary(self) -> bool:
        size = self._stream.size
        sample = b"".join(frame.data for frame in self._stream.frames(max(0, size - _SAMPLE_BYTES), size))
        return sample.count(0) * _BINARY_HAS_A_NUL_EVERY > len(sample)
