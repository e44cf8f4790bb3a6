"""The `ship` command, which sends to the store what a dead job left in the spool."""

import click

from jobtape._base.settings import Settings
from jobtape._base.text import say
from jobtape._cli.options import spool_option, store_options
from jobtape._recorder.salvage import SalvageResult, salvage
from jobtape._spool.folder import Spool
from jobtape._store.backends.connect import backend_for_writing


@click.command()
@spool_option()
@store_options
def ship(spool: str | None, store: str | None, credentials: str | None) -> int:
    """Send what this node's spool still holds.

    Each tape goes to the store that it was recorded for, or to --store if that one never answered.
    Tapes that are being recorded are left alone. Exits 2 if any had to stay.
    """
    settings = Settings(spool=spool, store=store, credentials=credentials)
    location = settings.location()
    if store:
        backend_for_writing(location)  # Refuses one that could take no tape.
    root = Spool(settings.spool())
    root.prepare()
    problems = []
    for tape in salvage(root, credentials and location.credentials, location, redirects=bool(store)):
        problems.append(tape.problem)
        say(_describe(tape))
    if not problems:
        say(f"nothing to ship in {root.path}")
    return 2 if any(problems) else 0


def _describe(tape: SalvageResult) -> str:
    if tape.problem or not tape.config:
        can_move = tape.config and not tape.config.store_was_seen
        advice = "; if that is the wrong store, name another with --store" if can_move else ""
        return f"{tape.name} stays in the spool: {tape.problem}{advice}"
    if tape.was_removed:
        return f"discarded {tape.name}, which had been removed"
    return f"shipped {tape.name} to {tape.config.location.url}"
