import click

from jobtape._cli.options import store_options
from jobtape._cli.refs import complete_ref, is_whole_job, open_catalog, select
from jobtape._jobs import removal
from jobtape._system import host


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
        removal.remove(catalog, selection.job, is_whole_job(selection))
