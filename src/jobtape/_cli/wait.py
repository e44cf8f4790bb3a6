import click

from jobtape._base.settings import parse_from
from jobtape._base.text import say
from jobtape._base.units import parse_duration
from jobtape._cli.driver_takeover import Attendant
from jobtape._cli.options import store_options, whole_number
from jobtape._cli.refs import complete_ref, open_catalog, select
from jobtape._format.names import LAST
from jobtape._format.records import RUNNING, SUCCEEDED
from jobtape._jobs.job import StoredTask
from jobtape._jobs.refs import parse_ref
from jobtape._jobs.summaries import ending
from jobtape._reading.following import Waiter
from jobtape._runner.outcomes import EXIT_TIME_LIMIT
from jobtape._store.outage import Outage

_MENTION_MISSING_AFTER_S = 2.0
_TASKS_NAMED = 10


@click.command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--ready", is_flag=True, help="Only until each task's --ready pattern has matched.")
@click.option("--count", metavar="N", type=whole_number(1), default=1, help="Also wait until there are N tasks.")
@click.option("--timeout", metavar="DURATION", help="Give up after this long, and exit 124.")
@store_options
def wait(
    refs: tuple[str, ...], ready: bool, count: int, timeout: str | None, store: str | None, credentials: str | None
) -> int:
    """Wait for tasks to end, or to be ready.

    A job or task that does not exist yet is waited for too. A batch that has lost its driver is carried
    on. Exits 1 if a task fails, or ends before it is ready.
    """
    timeout_s = float("inf") if timeout is None else parse_from("--timeout", parse_duration, timeout)
    catalog = open_catalog(store, credentials)
    parsed = [parse_ref(text) for text in refs]
    if any(ref.job == LAST for ref in parsed):
        last = select(catalog, LAST).job.name
        parsed = [ref._replace(job=last) if ref.job == LAST else ref for ref in parsed]
    waiter = Waiter(catalog, parsed, Outage(say))
    attendant = Attendant(catalog, waiter)

    def is_there(task: StoredTask) -> bool:
        return bool(task.newest and task.newest.status.ready) if ready else task.state == SUCCEEDED

    def cannot_be_ready(task: StoredTask) -> bool:
        return ready and task.newest is not None and task.state == RUNNING and not task.newest.start.awaits_ready

    def failed() -> dict[str, StoredTask]:
        over = ((ref, task) for ref, task in waiter.tasks.items() if task.is_settled or cannot_be_ready(task))
        return {ref: task for ref, task in over if not is_there(task)}

    def pending() -> list[str]:
        tasks = waiter.tasks
        busy = [ref for ref, task in tasks.items() if not task.is_settled and not is_there(task)]
        too_few = [f"{count - len(tasks)} more of {count} tasks"] if tasks and len(tasks) < count else []
        return [*map(str, waiter.missing), *too_few, *busy]

    def is_settled() -> bool:
        attendant.attend()
        return not pending() or (ready and bool(failed()))

    first_s = min(timeout_s, _MENTION_MISSING_AFTER_S)
    if not waiter.wait_until(is_settled, first_s):
        for why in waiter.missing.values():
            say(f"{why}{' Waiting for it.' if why.endswith('?') else '; waiting for it'}")
        if not waiter.wait_until(is_settled, timeout_s - first_s):
            say(f"gave up after {timeout}, still waiting for {', '.join(pending()[:_TASKS_NAMED])}")
            return EXIT_TIME_LIMIT
    failures = failed()
    if not ready:
        attendant.finish()
    for ref, task in list(failures.items())[:_TASKS_NAMED]:
        how = ", ".join(filter(None, (task.state, ending(task.newest) if task.newest else task.reason)))
        if cannot_be_ready(task):
            say(f"{ref} was started without --ready, so it will never be ready")
        else:
            say(f"{ref} {'ended before it was ready' if ready else 'did not succeed'}: {how}")
    if len(failures) > _TASKS_NAMED:
        say(f"and {len(failures) - _TASKS_NAMED} more")
    return 1 if failures else 0
