"""Asks attempts to stop, from any host that sees the store."""

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence

from jobtape._format import keys, records
from jobtape._format.records import Stop
from jobtape._jobs.catalog import Catalog
from jobtape._store.tape import StoredTape
from jobtape._system import host


def request_stop(
    catalog: Catalog, tapes: Sequence[StoredTape], grace_s: float, ok: bool, hang: str | None = None
) -> None:
    """Writes a request that each tape's recorder finds when it next looks. On this host it looks at once."""
    stop = records.encode(Stop(host.user_name(), grace_s, ok, hang))
    for tape in tapes:
        catalog.backend.put(keys.stop(tape.start.job, tape.start.id), [stop])
    for job in {tape.start.job for tape in tapes if tape.start.is_in_crowd}:
        catalog.backend.put(keys.stop_notice(job, os.urandom(8).hex()), [])
    _signal_supervisors(tapes, signal.SIGCONT)  # One may be under Ctrl-Z.
    nudge(tapes)


def nudge(tapes: Iterable[StoredTape]) -> None:
    """Makes this host's supervisors look at the store. SIGURG is harmless to a process that it reaches by mistake."""
    _signal_supervisors(tapes, signal.SIGURG)


def _signal_supervisors(tapes: Iterable[StoredTape], number: int) -> None:
    """Signals each supervisor once, since it then attends to all of its tapes."""
    for supervisor in {tape.start.supervisor for tape in tapes}:
        if supervisor and host.is_alive(supervisor):
            with contextlib.suppress(OSError):
                os.kill(supervisor.pid, number)
