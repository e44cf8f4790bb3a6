"""The commands that act on a running job: `wait`, `stop` and `mark`."""

import collections
import contextlib
import os
import signal
import threading
from typing import TYPE_CHECKING

import click

from jobtape._base.errors import Error, InvalidArgument, Outage
from jobtape._base.settings import parse_from
from jobtape._base.text import say
from jobtape._base.units import count_of, parse_duration
from jobtape._cli.lookup import complete_ref, select
from jobtape._cli.notifying import notifying, read_policy
from jobtape._cli.options import notify_options, store_options, whole_number
from jobtape._format import ranges
from jobtape._format.batches import EXECUTOR, Halt
from jobtape._format.names import LAST
from jobtape._format.records import PENDING, RUNNING, SUCCEEDED, Stop
from jobtape._jobs.catalog import Catalog, NotRecorded, open_catalog
from jobtape._jobs.job import StoredTask
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._jobs.stopping import request_stop
from jobtape._jobs.summaries import ending
from jobtape._reading.following import Waiter
from jobtape._reading.marks import add_mark
from jobtape._runner.outcomes import EXIT_TIME_LIMIT
from jobtape._system import host
from jobtape._system.host import REF_VARIABLE

_MENTION_MISSING_AFTER_S = 2.0
_TASKS_NAMED = 10
EXIT_NOT_CONFIRMED = 3


@click.command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--ready", is_flag=True, help="Only until each task's --ready pattern has matched.")
@click.option("--count", metavar="N", type=whole_number(1), default=1, help="Also wait until there are N tasks.")
@click.option("--timeout", metavar="DURATION", help="Give up after this long, and exit 124.")
@notify_options
@store_options
def wait(
    refs: tuple[str, ...], ready: bool, count: int, timeout: str | None, store: str | None, credentials: str | None
) -> int:
    """Wait for tasks to end, or to be ready.

    A job or task that does not exist yet is waited for too. A batch that has lost its driver is carried
    on. Exits 1 if a task fails, or ends before it is ready. For the whole of a scheduler's job it waits
    for the scheduler's word too, and exits 3 if every tape succeeded but that word cannot be had.
    """
    read_policy()
    timeout_s = float("inf") if timeout is None else parse_from("--timeout", parse_duration, timeout)
    catalog = open_catalog(store, credentials)
    parsed = [parse_ref(text) for text in refs]
    if any(ref.job == LAST for ref in parsed):
        last = select(catalog, LAST).job.name
        parsed = [ref._replace(job=last) if ref.job == LAST else ref for ref in parsed]
    waiter = Waiter(catalog, parsed, Outage(say))
    takeover = DriverTakeover(catalog, waiter)

    def has_reached_goal(task: StoredTask) -> bool:
        return bool(task.newest and task.newest.status.ready) if ready else task.state == SUCCEEDED

    def cannot_be_ready(task: StoredTask) -> bool:
        return ready and task.newest is not None and task.state == RUNNING and not task.newest.start.awaits_ready

    def failed() -> dict[str, StoredTask]:
        over = ((ref, task) for ref, task in waiter.tasks.items() if task.is_settled or cannot_be_ready(task))
        return {ref: task for ref, task in over if not has_reached_goal(task)}

    def may_come() -> list[str]:
        return [str(ref) for ref, why in waiter.missing.items() if not (isinstance(why, NotRecorded) and why.has_ended)]

    def is_closed() -> bool:
        return all(selection.job.is_closed for selection in waiter.selections)

    def never_coming() -> list[Error]:
        errors: list[Error] = [why for why in waiter.missing.values() if isinstance(why, NotRecorded) and why.has_ended]
        if is_closed() and not may_come() and 0 < len(waiter.tasks) < count:
            errors.append(Error(f"there were only {len(waiter.tasks)} of {count} tasks, and no more will come"))
        return errors

    def pending() -> list[str]:
        tasks = waiter.tasks
        busy = [ref for ref, task in tasks.items() if not task.is_settled and not has_reached_goal(task)]
        too_few = [f"{count - len(tasks)} more of {count} tasks"] if 0 < len(tasks) < count and not is_closed() else []
        jobs = (selection.job for selection in waiter.selections if not ready)
        return [*may_come(), *too_few, *busy, *(job.name for job in jobs if job.open_reason)]

    def holdups() -> list[str]:
        reasons = collections.Counter(task.reason for task in waiter.tasks.values() if task.state == PENDING)
        return [f"{count_of(number, 'task')} pending: {why}" for why, number in reasons.most_common(3) if why]

    def is_settled() -> bool:
        takeover.replace_lost_drivers()
        return not pending() or (ready and bool(failed() or never_coming()))

    first_s = min(timeout_s, _MENTION_MISSING_AFTER_S)
    has_settled = waiter.wait_until(is_settled, first_s)
    names = [*(selection.job.name for selection in waiter.selections), *(ref.job for ref in waiter.missing)]
    click.get_current_context().with_resource(notifying(catalog.location, names))
    if not has_settled:
        for why in map(str, waiter.missing.values()):
            say(f"{why}{' Waiting for it.' if why.endswith('?') else '; waiting for it'}")
        for note in holdups():
            say(note)
        if not waiter.wait_until(is_settled, timeout_s - first_s):
            notes = "".join(f"; {note}" for note in holdups())
            say(f"gave up after {timeout}, still waiting for {', '.join(pending()[:_TASKS_NAMED])}{notes}")
            return EXIT_TIME_LIMIT
    failures = failed()
    if not ready:
        takeover.finish()
    for ref, task in list(failures.items())[:_TASKS_NAMED]:
        how = ", ".join(filter(None, (task.state, ending(task.newest) if task.newest else task.reason)))
        if cannot_be_ready(task):
            say(f"{ref} was started without --ready, so it will never be ready")
        else:
            say(f"{ref} {'ended before it was ready' if ready else 'did not succeed'}: {how}")
    if len(failures) > _TASKS_NAMED:
        say(f"and {len(failures) - _TASKS_NAMED} more")
    for error in never_coming():
        say(str(error))
    doubtful = [one.job for one in waiter.selections if not (ready or one.job.status.is_confirmed)]
    for job in doubtful:
        say(job.scheduler_note or "")
    return 1 if failures or never_coming() else EXIT_NOT_CONFIRMED if doubtful else 0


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
    for tape in [tape for tape in running if tape.start.is_overall]:
        say(f"{tape.ref} stands for the program that starts the tasks, which jobtape cannot stop")
        running.remove(tape)
    if selection.job.open_reason and (not running or any(task.queued for task in selection.job.tasks)):
        say(f"{selection.job.open_reason}, which only the scheduler can cancel")
    if (ledger := selection.job.ledger) and selection.ref.attempt is None:
        _halt_batch(ledger, selection, Stop(host.user_name(), grace_s, ok))
    request_stop(catalog, running, grace_s, ok)

    def have_ended() -> bool:
        takeover.replace_lost_drivers()
        return all(tape.state != RUNNING for tape in running) and (not ledger or _is_stop_complete(selection))

    waiter = Waiter.of(selection, Outage(say))
    takeover = DriverTakeover(catalog, waiter)
    if not waiter.wait_until(have_ended, grace_s + _MENTION_SILENCE_AFTER_S):
        hosts = ", ".join(sorted({tape.start.host for tape in running if tape.state == RUNNING})) or "the engine"
        say(f"no answer yet from {hosts}; a host that is silent for five minutes counts as lost")
        waiter.wait_until(have_ended)


def _halt_batch(ledger: "Ledger", selection: Selection, stop: Stop) -> None:
    """Keeps the tasks that have not started from ever starting. The batch's driver then cancels their launches."""
    named = ranges.gather(task.place for task in selection.job.tasks if task.ledger) if selection.ref.task else None
    ledger.halt(Halt(ledger.schedule.last_round, f"stopped by {stop.user}", named, stop))
    if (driver := ledger.claim.driver) and ledger.claim.is_alive and host.is_alive(driver.process):
        with contextlib.suppress(OSError):
            os.kill(driver.process.pid, signal.SIGCONT)  # It may be under Ctrl-Z.


def _is_stop_complete(selection: Selection) -> bool:
    """Tells whether a stop is complete. For a whole batch, its driver must also have seen every launch end."""
    job = selection.job
    is_driven = job.ledger is not None and job.ledger.claim.is_alive and job.origin.kind != EXECUTOR
    return job.is_settled and not (is_driven and selection.is_whole_job)


@click.command()
@click.argument("job", shell_complete=complete_ref)
@click.argument("name")
@store_options
def mark(job: str, name: str, store: str | None, credentials: str | None) -> None:
    """Name this moment in every stream of a job.

    `logs --since NAME` and `--until NAME` then cut there.
    """
    if "/" in job and job != os.environ.get(REF_VARIABLE):
        raise InvalidArgument(f"a mark belongs to a whole job; write {job.partition('/')[0]!r}")
    catalog = open_catalog(store, credentials)
    add_mark(catalog, select(catalog, job.partition("/")[0]).job, name, say)


_WAIT_FOR_BOOKKEEPING_S = 30.0


class DriverTakeover:
    """It drives the batches that have lost their driver, while `wait` or `stop` waits for them.

    The new drivers run on threads and may end with the process, which is safe: a driver can be killed at any point.
    """

    def __init__(self, catalog: Catalog, waiter: Waiter) -> None:
        self._location, self._waiter = catalog.location, waiter
        self._threads: dict[str, threading.Thread] = {}

    def replace_lost_drivers(self) -> None:
        for job in (selection.job for selection in self._waiter.selections):
            ledger = job.ledger
            if ledger and job.name not in self._threads and not ledger.is_finished and not ledger.claim.is_alive:
                self._take_over(job.name)

    def finish(self) -> None:
        """Lets the drivers of jobs that were waited for whole write their last records."""
        for selection in self._waiter.selections:
            if selection.ref.task is None and (thread := self._threads.get(selection.job.name)) and thread.ident:
                thread.join(_WAIT_FOR_BOOKKEEPING_S)

    def _take_over(self, job: str) -> None:
        from jobtape._batch.driver.creation import take_over
        from jobtape._batch.driver.open_batch import HasDriver

        def run() -> None:
            try:
                driver.run()
            except Error as error:
                say(str(error))

        thread = threading.Thread(target=run, name="driver", daemon=True)
        try:
            driver = take_over(Catalog(self._location), job, say, is_asked=False)
            thread.start()
        except HasDriver:
            return
        except Error as error:
            say(f"{job} has no driver, so nothing is retried: {error}")
        self._threads[job] = thread
        self._waiter.refresh()
