"""The commands that take jobs out of a store: `rm`, `gc` and `export`."""

import os
import shlex

import click

from jobtape._base.errors import Error, InvalidArgument, describe
from jobtape._base.settings import parse_from
from jobtape._base.text import printable, say
from jobtape._base.units import count_of, format_size, parse_duration, parse_size
from jobtape._cli.lookup import complete_ref, select
from jobtape._cli.options import store_options
from jobtape._cli.printing import echo
from jobtape._jobs import export as exporting
from jobtape._jobs import removal
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.gc import Collector
from jobtape._system import host


@click.command()
@click.option("--older-than", metavar="DURATION", help="Remove jobs that ended longer ago than this.")
@click.option("--max-size", metavar="SIZE", help="Remove jobs until the rest fit: oldest first, failed ones last.")
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option("--all-users", is_flag=True, help="Also take other users' jobs.")
@store_options
def gc(
    older_than: str | None,
    max_size: str | None,
    dry_run: bool,
    all_users: bool,
    store: str | None,
    credentials: str | None,
) -> None:
    """Remove old jobs, and pack small tapes.

    With no limit it only packs. Running jobs are never removed. It can be killed at any point.
    """
    older_than_s = None if older_than is None else parse_from("--older-than", parse_duration, older_than)
    max_bytes = None if max_size is None else parse_from("--max-size", parse_size, max_size)
    collector = Collector(open_catalog(store, credentials), None if all_users else host.user_name(), dry_run)
    remove, pack = ("would remove", "would pack") if dry_run else ("removed", "packed")
    sizes = []
    for name, holding in collector.collect(older_than_s, max_bytes):
        echo(f"{remove} {printable(name)} ({holding.state}, {format_size(holding.stored_bytes)})")
        sizes.append(holding.stored_bytes)
    removed = f"{remove} {count_of(len(sizes), 'job')} ({format_size(sum(sizes))})"
    packed = f"{pack} {count_of(collector.packed_tapes, 'tape')}"
    say(f"{removed}, {packed}, and kept {format_size(collector.kept_bytes)} of tapes")
    if max_bytes is not None and collector.kept_bytes > max_bytes:
        say("that is still over --max-size, since the rest may be running")
    if collector.silent_jobs and (older_than or max_size):
        names = ", ".join(collector.silent_jobs[:5])
        say(f"left alone, since a silent host may yet be running them; `jobtape rm` removes them: {names}")


@click.command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--all-users", is_flag=True, help="Also remove other users' jobs.")
@store_options
def rm(refs: tuple[str, ...], all_users: bool, store: str | None, credentials: str | None) -> None:
    """Remove jobs, tasks or attempts that have ended.

    If any REF is unknown, running or another user's, nothing is removed.
    """
    catalog = open_catalog(store, credentials)
    selections = [select(catalog, ref) for ref in refs]
    for selection in selections:
        removal.check_removable(selection.job, None if all_users else host.user_name())
    for selection in selections:
        removal.remove(catalog, selection.job, selection.is_whole_job)


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@click.option(
    "-o",
    "--output",
    metavar="FILE.zip",
    required=True,
    type=click.Path(dir_okay=False, readable=False),
    help="The file to write.",
)
@store_options
def export(ref: str, output: str, store: str | None, credentials: str | None) -> None:
    """Write a job's tapes to one zip file.

    It has every attempt, with secrets masked as they are in the store, and the page that `report` writes.
    `why FILE.zip`, `ls FILE.zip` and `--store FILE.zip` open it, and so do unzip and zstdcat.
    """
    from jobtape._cli.reports.content import report_on
    from jobtape._cli.reports.page import as_page

    if not output.lower().endswith(".zip"):
        raise InvalidArgument(f"{output!r} must end in .zip, which is how --store knows an export")
    catalog = open_catalog(store, credentials)
    job = (selection := select(catalog, ref, for_reading=True)).job
    page = as_page(report_on(selection, f" --store {shlex.quote(os.path.basename(output))}"))
    try:
        exporting.export(catalog, job, page, output)
    except OSError as error:
        raise Error(f"cannot write {output}: {describe(error)}") from None
    if unfinished := [tape.ref for tape in job.tapes if not tape.outcome]:
        say(f"exported as far as it goes, which reads as lost: {', '.join(unfinished[:5])}")
