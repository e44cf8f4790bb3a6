import collections
from typing import Any

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import say
from jobtape._batch.driver.creation import take_over
from jobtape._batch.options import make_terms
from jobtape._cli.driving import drive
from jobtape._cli.options import CommandWithHeadings, batch_options, detach_option, engine_options, store_options
from jobtape._cli.refs import complete_ref, open_catalog, select
from jobtape._format import keys
from jobtape._format.names import LAST
from jobtape._jobs.refs import parse_ref


@click.command(cls=CommandWithHeadings)
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--time", metavar="DURATION", help="A new limit for each task.")
@detach_option()
@engine_options
@batch_options
@store_options
def redo(refs: tuple[str, ...], detach: bool, store: str | None, credentials: str | None, **options: Any) -> int:
    """Run again what has not succeeded, or the tasks named.

    It is for the jobs of `map`, `run --on` and the Executor. Tasks keep away from the hosts that they failed on.
    Engine options stay as they were, unless given.
    """
    catalog = open_catalog(store, credentials)
    named: dict[str, set[int]] = collections.defaultdict(set)
    whole = set()
    for text in refs:
        if (ref := parse_ref(text)).attempt is not None:
            raise InvalidArgument(f"{text!r} is an attempt; name its task")
        if ref.task is None and ref.job != LAST and catalog.ledger(keys.key_of(ref.job)).batch:
            job, places = ref.job, []  # A large job takes long to read whole.
        else:
            found = select(catalog, text).job
            job, places = found.name, [task.place for task in found.tasks if ref.task is not None and task.ledger]
        named[job].update(places)
        whole.update([job] * (ref.task is None))
    status = 0
    for job, tasks in named.items():
        driver = take_over(catalog, job, say)
        try:
            terms = make_terms(driver.terms(driver.ledger.schedule.last_round), **options)
            if not driver.redo(tasks, job in whole, terms) and driver.is_done:
                say(f"every task of {job} has succeeded; to run one again, name it")
        except BaseException:
            driver.leave()
            raise
        status |= drive(driver, catalog, detach, store, () if job in whole else tasks)
    return status
