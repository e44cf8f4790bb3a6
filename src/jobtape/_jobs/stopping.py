"""Asking a task to stop, from any host that sees the store."""

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence

from jobtape._format import keys, records
from jobtape._format.records import Stop
from jobtape._jobs.catalog import Catalog
from jobtape._store.tape import StoredTape
from jobtape._system import host


def request_stop(catalog: Catalog, tapes: Sequence[StoredTape], grace_s: float, ok: bool) -> None:
    """A tape's recorder finds the request when it next looks, which on this host is at once."""
    stop = records.encode(Stop(host.user_name(), grace_s, ok))
    for tape in tapes:
        catalog.backend.put(keys.stop(tape.start.job, tape.start.id), [stop])
    _signal_supervisors(tapes, signal.SIGCONT)  # One may be under Ctrl-Z.
    nudge(tapes)


def nudge(tapes: Iterable[StoredTape]) -> None:
    """SIGURG, since it does nothing to a process that it reaches by mistake, or to one under Ctrl-Z."""
    _signal_supervisors(tapes, signal.SIGURG)


def _signal_supervisors(tapes: Iterable[StoredTape], number: int) -> None:
    """Each once, since it then attends to all of its tapes."""
    for supervisor in {tape.start.supervisor for tape in tapes}:
        if supervisor and host.is_alive(supervisor):
            with contextlib.suppress(OSError):
                os.kill(supervisor.pid, number)
