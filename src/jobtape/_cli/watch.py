from typing import Unpack

import click

from jobtape._base.text import say
from jobtape._cli.options import CommandWithHeadings, job_option, store_options, tape_options
from jobtape._runner.plan import Options
from jobtape._runner.watch_supervisor import WatchSupervisor, plan_watch


@click.command(cls=CommandWithHeadings)
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False))
@job_option()
@click.option("--trim", is_flag=True, help="Free from each file what the store has. Implies `--keep all`.")
@click.option("--once", is_flag=True, help="Stop at the files' ends.")
@tape_options
@store_options
def watch(files: tuple[str, ...], trim: bool, once: bool, **options: Unpack[Options]) -> None:
    """Record files that others write, a task each.

    A file may appear later, and may be renamed, replaced or truncated. It goes on until `jobtape stop`,
    Ctrl-C or SIGTERM.
    """
    if trim and options.get("keep") is None:  # The tape will be the only copy, whatever the settings say.
        options["keep"] = "all"
    plans = plan_watch(files, trim, once, **options)
    WatchSupervisor(once).run(plans, say)
