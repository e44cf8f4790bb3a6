"""Serving the children that a command leaves behind, without keeping its caller waiting.

They write to our pipes, so their output would be lost if we ended. But the caller waits for this process. So it
forks: the parent goes on to end as the command did, and the child passes output through until the last pipe closes.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable

from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.recording import Recording
from jobtape._system import descriptors
from jobtape._system.loop import Loop


def close_or_leave_in_background(
    loop: Loop, link: RecorderLink, recordings: Iterable[Recording], is_impatient: Callable[[], bool] = lambda: False
) -> None:
    """For when each recording is done. It ends the recorder if they are all over too."""
    if not (open_ones := [recording for recording in recordings if not recording.is_over]):
        link.close()
        return
    passthroughs = [(recording, one) for recording in open_ones for one in recording.taps.passthroughs]
    for recording, passthrough in passthroughs:
        recording.taps.leave_terminal()
        passthrough.pause()

    def have_paused() -> bool:
        return all(one.is_paused or one.is_done or one.has_failed or its.is_muted for its, one in passthroughs)

    loop.run_until(lambda: have_paused() or is_impatient())
    # If there can be no fork, the recorder carries on alone, and only the pass-through is lost.
    with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore"):
        if os.fork() == 0:
            try:
                _leave_caller(loop)
                for _, passthrough in passthroughs:
                    passthrough.resume_in_child()
                loop.run_until(lambda: all(recording.is_over for recording in open_ones))
            finally:
                os._exit(0)


def _leave_caller(loop: Loop) -> None:
    """Lets go of all that the caller could be waiting on."""
    os.setsid()
    os.chdir("/")
    loop.forget_timers_and_signals()
    descriptors.point_at_null(0, 1, 2)
    for fd in descriptors.inheritable_fds():
        os.close(fd)
