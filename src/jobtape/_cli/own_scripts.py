"""The part of `redo` that is for scripts which the user submitted to a scheduler."""

import collections
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click

from jobtape._base.errors import InvalidArgument, NotFound, Outage
from jobtape._base.settings import store_flag
from jobtape._base.text import printable, say
from jobtape._base.units import MIB, count_of
from jobtape._batch.client import make_options
from jobtape._batch.own_scripts import PATIENCE, Redo, Request, Target, unseen_job
from jobtape._batch.private.manifest import BatchOptions
from jobtape._cli.batch_progress import print_briefly
from jobtape._cli.control import EXIT_NOT_CONFIRMED
from jobtape._cli.lookup import select
from jobtape._cli.notifying import notifying
from jobtape._format import keys
from jobtape._format.names import LAST
from jobtape._format.records import STATES, SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.refs import Ref, Selection, parse_ref
from jobtape._jobs.scheduler_ids import with_scheduler
from jobtape._jobs.verdict_pages import default_name_of, element_named, element_of
from jobtape._reading.following import Waiter

_FOR_BATCHES_ONLY = ("on", "retries", "max_fails", "chunk", "setup", "stall", "kill_stalled")
_BYTES_PER_LOG = 64 * MIB


def own_scripts_among(catalog: Catalog, refs: Sequence[str]) -> list[Target]:
    """Returns the jobs that the REFs name, if the user submitted them to a scheduler. Either all are such, or none."""
    catalog.answers.usual_patience = PATIENCE
    found = [_target(catalog, text) for text in refs]
    if any(found) and not all(found):
        raise InvalidArgument(f"{refs[found.index(None)]} is no script that you submitted; redo it by itself")
    targets: dict[str, Target] = {}
    for target in filter(None, found):
        if (known := targets.setdefault(target.job.name, target)) is not target:
            named = known.named and target.named and [*known.named, *target.named]
            targets[target.job.name] = known._replace(named=named, is_insisted=known.is_insisted and target.is_insisted)
    return list(targets.values())


def redo_own_scripts(
    catalog: Catalog,
    targets: list[Target],
    submit: str | None,
    is_dry: bool,
    detach: bool,
    store: str | None,
    options: Mapping[str, Any],
) -> int:
    """Submits again what failed in each job, and waits for them all. Nothing is submitted if any is refused."""
    if name := next((name for name in _FOR_BATCHES_ONLY if options.get(name) is not None), None):
        raise InvalidArgument(
            f"--{name.replace('_', '-')} is for a batch, and {targets[0].job.name} is your own script"
        )
    if "auto" in (options["mem"], options["time"]):
        raise InvalidArgument(f"auto is for a batch; for figures to give, see: jobtape usage {targets[0].job.name}")
    if submit and len(targets) > 1:
        raise InvalidArgument("--submit is the command of one job; redo each by itself")
    given = make_options(BatchOptions(), **options)
    redos = [Redo(catalog, target, Request(given.resources, given.at_once, submit), say) for target in targets]
    for redo in redos:
        if not redo.commands:
            say(f"{redo.job.name} has nothing to run again")
            continue
        for line in redo.describe():
            click.echo(printable(line)) if is_dry else say(line)
        if not is_dry:
            what = count_of(len(redo.indices), "element") if redo.indices else "the script"
            say(f"submitted {what} of {redo.job.name} again, as job {', '.join(redo.submit())}")
    if is_dry:
        return 0
    with notifying(catalog.location, [redo.job.name for redo in redos if redo.commands]):
        if detach:
            click.echo("\n".join(redo.job.name for redo in redos))
            return 0
        statuses = []
        for target, redo in zip(targets, redos, strict=True):
            if redo.commands or not target.unstored:
                statuses.append(_wait(Catalog(catalog.location), target, store))
            else:  # It was never recorded and nothing was submitted, so the store has nothing to wait on.
                is_sure = all(task.state == SUCCEEDED for task in target.named or target.job.tasks)
                statuses.append(0 if is_sure and (target.named or not target.job.doubt) else EXIT_NOT_CONFIRMED)
        return max(statuses)


def _target(catalog: Catalog, text: str) -> Target | None:
    ref = parse_ref(text)
    name = catalog.last_name() if ref.job == LAST else ref.job
    if ref.attempt is not None or (catalog.check() and catalog.ledger(keys.key_of(name)).batch):
        return None
    try:
        selection = Selection(catalog, ref)
    except NotFound:
        element = element_named(with_scheduler(catalog, name))
        if not element or ref.task or catalog.load_recorded(keys.key_of(default_name_of(element))):
            raise
        return unseen_job(catalog, element)
    if not any(element_of(tape.start) for tape in selection.job.tapes) and not selection.job.open_reason:
        return None
    if any(tape.start.is_overall for tape in selection.job.tapes):  # Another program submitted its tasks.
        return None
    if selection.is_whole_job:
        return Target(select(catalog, text).job if ref.job == LAST else selection.job)
    # Naming a whole submission is no order to run what may have succeeded.
    is_all = (element := element_named(with_scheduler(catalog, name))) and element[2] is None and not ref.task
    return Target(catalog.job(selection.job.name), selection.job.tasks, is_insisted=not is_all)


def _wait(catalog: Catalog, target: Target, store: str | None) -> int:
    """Waits for the job to end, and returns the status for the tasks that were named, or else for all."""
    waiter = Waiter.of(Selection(catalog, Ref(target.job.name), is_followed=True), Outage(say))
    try:
        waiter.wait_until(lambda: waiter.selections[0].job.is_settled)
    except KeyboardInterrupt:
        say(f"it goes on in the queue; to wait again: jobtape wait {shlex.quote(target.job.name)}")
        raise
    job, names = waiter.selections[0].job, {task.name for task in target.named or ()}
    counts = collections.Counter(task.state for task in job.tasks)
    has_failed = any(task.state != SUCCEEDED for task in job.tasks if not names or task.name in names)
    if job.scheduler_note:
        say(job.scheduler_note)
    if has_failed:
        _print_causes(job, names, store_flag(store))
        words = f"{shlex.quote(job.name)}{store_flag(store)}"
        say(f"more: jobtape why {words}; again: jobtape redo {words}")
    states = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])
    say(f"{job.name}: {count_of(counts.total(), 'task')}: {states}")
    return 1 if has_failed else 0 if job.status.is_confirmed else EXIT_NOT_CONFIRMED


def _print_causes(job: StoredJob, names: set[str], flag: str) -> None:
    """Says why the newest attempts failed, of the tasks in `names` or else of all. Earlier causes may be mended."""
    from jobtape._diagnosis import tapes
    from jobtape._diagnosis.findings import explain
    from jobtape._diagnosis.rules import load_usable_rules

    newest = {tape.ref for tape in job.newest if not names or tape.start.task in names or tape.state == SUCCEEDED}
    attempts = [one for one in tapes.attempts_of(job, flag) if one.source in newest]
    findings = explain(load_usable_rules(), attempts, _BYTES_PER_LOG, is_brief=True)
    print_briefly([one for one in findings if one.cause != "cancelled"])
