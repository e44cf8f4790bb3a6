"""Following all that a reference names, through new tasks, retries, and spells when the store is away."""

import contextlib
import time
from collections.abc import Callable, Iterator

from jobtape._format.records import RUNNING
from jobtape._jobs.refs import Selection
from jobtape._reading.merged_reader import Playback, Run, Window
from jobtape._reading.poll_timer import Pace
from jobtape._store.outage import Outage
from jobtape._store.tape import StoredTape

_LOOK_FOR_NEW_TAPES_S = 1.0


def follow(
    selection: Selection, window: Window, needs_times: bool, outage: Outage, before_waiting: Callable[[], None]
) -> Iterator[tuple[StoredTape, Run | None]]:
    """Runs as they come, and None once for each tape when it has no more. Ends when all have ended."""
    earlier = (tape for task in selection.job.tasks for tape in task.attempts[:-1] if tape.state == RUNNING)
    playing = [Playback(tape, window, needs_times, is_following=True) for tape in (*earlier, *selection.newest)]
    seen = {tape.prefix for tape in selection.job.tapes}
    later_window = window._replace(last_lines=None, cursor=0)
    looked_at = time.monotonic()
    with contextlib.closing(Pace()) as pace:
        while True:
            with outage.endured():
                pace.attend(playback.tape for playback in playing)
                if pace.is_refresh_due():
                    _refresh([playback.tape for playback in playing], outage)
                if window.moments:
                    _await_moments([playback.tape for playback in playing], window, pace)
                for playback in list(playing):
                    for run in playback.runs():
                        pace.note_progress()
                        yield playback.tape, run
                    if playback.is_done:
                        playing.remove(playback)
                        yield playback.tape, None
                if not playing or time.monotonic() > looked_at + _LOOK_FOR_NEW_TAPES_S:
                    looked_at = time.monotonic()
                    selection.look_for_new_tapes()
                    new = [tape for tape in selection.job.tapes if tape.prefix not in seen]
                    seen.update(tape.prefix for tape in new)
                    playing += [Playback(tape, later_window, needs_times, is_following=True) for tape in new]
                    if not playing and (window.until is not None or selection.job.is_settled):
                        return
                    if new:
                        continue
            before_waiting()
            pace.wait()


def _await_moments(tapes: list[StoredTape], window: Window, pace: Pace) -> None:
    """It is the spool's status that says when a moment has passed."""
    for tape in tapes:
        tape.glance()
    for moment in window.moments:
        if isinstance(moment, int):
            pace.expect(tapes, moment)


def _refresh(tapes: list[StoredTape], outage: Outage) -> None:
    """The spool can still be read while the store cannot."""
    with outage.endured():
        for tape in tapes:
            tape.refresh()
