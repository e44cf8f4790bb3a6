import click

from jobtape._base.settings import parse_from
from jobtape._base.text import printable, say
from jobtape._base.units import count_of, format_size, parse_duration, parse_size
from jobtape._cli.display import echo
from jobtape._cli.options import store_options
from jobtape._cli.refs import open_catalog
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
    say(f"{removed}, {pack} {count_of(collector.packed_tapes, 'tape')}, and kept {format_size(collector.kept_bytes)}")
    if max_bytes is not None and collector.kept_bytes > max_bytes:
        say("that is still over --max-size, since the rest may be running")
    if collector.silent_jobs and (older_than or max_size):
        names = ", ".join(collector.silent_jobs[:5])
        say(f"left alone, since a silent host may yet be running them; `jobtape rm` removes them: {names}")
