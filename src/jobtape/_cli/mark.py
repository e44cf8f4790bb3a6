import os

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import say
from jobtape._cli.options import store_options
from jobtape._cli.refs import complete_ref, open_catalog, select
from jobtape._reading.marks import add_mark
from jobtape._system.host import REF_VARIABLE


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
