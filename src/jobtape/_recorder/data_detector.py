"""Notices when a job writes data to stdout, and not a log."""

import time

from jobtape._base.units import KIB
from jobtape._format import gaps
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape

_BULK_WITHIN_S = 60.0
_SAMPLE_BYTES = 64 * KIB
_BINARY_HAS_A_NUL_EVERY = 1024  # Compressed data has one in 256 bytes.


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
