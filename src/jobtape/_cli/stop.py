import contextlib
import os
import signal
from typing import TYPE_CHECKING

import click

from jobtape._base.settings import parse_from
from jobtape._base.text import say
from jobtape._base.units import parse_duration
from jobtape._cli.driver_takeover import Attendant
from jobtape._cli.options import store_options
from jobtape._cli.refs import complete_ref, is_whole_job, open_catalog, select
from jobtape._format import ranges
from jobtape._format.batches import EXECUTOR, Halt
from jobtape._format.records import RUNNING, Stop
from jobtape._jobs.refs import Selection
from jobtape._jobs.stopping import request_stop
from jobtape._reading.following import Waiter
from jobtape._store.outage import Outage
from jobtape._system import host

if TYPE_CHECKING:
    from jobtape._jobs.ledger import Ledger

_MENTION_SILENCE_AFTER_S = 20.0


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@click.option("--grace", metavar="DURATION", default="5s", show_default=True, help="Time between SIGTERM and SIGKILL.")
@click.option("--ok", is_flag=True, help="Count the stop as success, as for a server.")
@store_options
def stop(ref: str, grace: str, ok: bool, store: str | None, credentials: str | None) -> None:
    """End a job's processes, from any host that sees the store.

    Returns when they have ended.
    """
    grace_s = parse_from("--grace", parse_duration, grace)
    catalog = open_catalog(store, credentials)
    selection = select(catalog, ref)
    running = [tape for tape in selection.job.tapes if tape.state == RUNNING]
    if not running and selection.job.is_settled:
        say(f"{selection.ref} has already ended: {selection.job.state}")
        return
    if (ledger := selection.job.ledger) and selection.ref.attempt is None:
        _halt(ledger, selection, Stop(host.user_name(), grace_s, ok))
    request_stop(catalog, running, grace_s, ok)

    def have_ended() -> bool:
        attendant.attend()
        return all(tape.state != RUNNING for tape in running) and (not ledger or _has_come_to_rest(selection))

    waiter = Waiter.of(selection, Outage(say))
    attendant = Attendant(catalog, waiter)
    if not waiter.wait_until(have_ended, grace_s + _MENTION_SILENCE_AFTER_S):
        hosts = ", ".join(sorted({tape.start.host for tape in running if tape.state == RUNNING})) or "the engine"
        say(f"no answer yet from {hosts}; a host that is silent for five minutes counts as lost")
        waiter.wait_until(have_ended)


def _halt(ledger: "Ledger", selection: Selection, stop: Stop) -> None:
    """So that what has not started never does. The batch's driver then cancels the launches."""
    named = ranges.gather(task.place for task in selection.job.tasks if task.ledger) if selection.ref.task else None
    ledger.halt(Halt(ledger.schedule.last_round, f"stopped by {stop.user}", named, stop))
    if (driver := ledger.claim.driver) and ledger.claim.is_alive and host.is_alive(driver.process):
        with contextlib.suppress(OSError):
            os.kill(driver.process.pid, signal.SIGCONT)  # It may be under Ctrl-Z.


def _has_come_to_rest(selection: Selection) -> bool:
    """A batch that is stopped whole is at rest when its driver has seen every launch end."""
    job = selection.job
    is_driven = job.ledger is not None and job.ledger.claim.is_alive and job.origin.kind != EXECUTOR
    return job.is_settled and not (is_driven and is_whole_job(selection))
