"""When a follower should look again."""

import time
from collections.abc import Iterable

from jobtape._base.units import SECOND_US, now_us
from jobtape._jobs.stopping import nudge
from jobtape._store.tape import StoredTape
from jobtape._system.file_changes import Changes

_FIRST_PAUSE_S = 0.002
_BLIND_SPOOL_PAUSE_S = 0.1
_STORE_PAUSE_S = 1.0
_WATCHED_PAUSE_S = 3.0


class Pace:
    """Wakes at once for a write to a watched spool. Otherwise it polls, less often as nothing happens.

    Reading the spool is cheap, and is done at every wake. Listing the store is not, and is done when
    `is_refresh_due` says.
    """

    def __init__(self) -> None:
        self.changes = Changes()
        self._watched: dict[str, bool] = {}
        self._longest_pause_s = _STORE_PAUSE_S
        self._longest_refresh_s = _STORE_PAUSE_S
        self._pause_s = self._refresh_every_s = _FIRST_PAUSE_S
        self._refreshed_at = time.monotonic()
        self._recording: set[str] = set()
        self._nudged_for: set[int] = set()
        self._expected_in_s = float("inf")

    def attend(self, tapes: Iterable[StoredTape]) -> None:
        """Names the live tapes. Call it before reading them, so that no write can go unnoticed."""
        spools = [tape.spool for tape in tapes]
        recording = {spool.path for spool in spools if spool and spool.is_recording()}
        for path in recording - self._watched.keys():
            self._watched[path] = self.changes.watch(path)
        if self._recording - recording:  # The end record is on its way to the store.
            self._pause_s = self._refresh_every_s = _FIRST_PAUSE_S
        self._recording = recording
        is_blind = not all(self._watched[path] for path in recording)
        sees_all = spools and len(recording) == len(spools) and not is_blind
        self._longest_refresh_s = _WATCHED_PAUSE_S if sees_all else _STORE_PAUSE_S
        self._longest_pause_s = _BLIND_SPOOL_PAUSE_S if is_blind else self._longest_refresh_s
        if sees_all:
            self._pause_s = self._refresh_every_s = _WATCHED_PAUSE_S

    def expect(self, tapes: Iterable[StoredTape], time_us: int) -> None:
        """Shortens the next pause until this host's tapes are readable up to a time, since no write tells of that."""
        if not (awaited := [tape for tape in tapes if tape.spool and not tape.is_readable_up_to(time_us)]):
            return
        left_s = (time_us - now_us()) / SECOND_US
        self._expected_in_s = min(self._expected_in_s, max(left_s, _BLIND_SPOOL_PAUSE_S))
        if left_s < 0 and time_us not in self._nudged_for:
            self._nudged_for.add(time_us)
            nudge(tape for tape in awaited if not tape.has_watched_up_to(time_us))

    def is_refresh_due(self) -> bool:
        """True once for each time that it is."""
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
        expected_in_s, self._expected_in_s = self._expected_in_s, float("inf")
        return max(0, min(pause_s, until_refresh_s, expected_in_s))

    def wait(self) -> None:
        self.changes.wait(self.next_pause_s())

    def close(self) -> None:
        self.changes.close()
