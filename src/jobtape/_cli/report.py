"""The `report` command, which writes an account of a job for someone else."""

import os

import click

from jobtape._base.errors import Error, InvalidArgument, describe
from jobtape._base.settings import store_flag
from jobtape._cli.lookup import complete_ref, open_store_of, select
from jobtape._cli.options import store_options
from jobtape._cli.printing import write_all


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@click.option(
    "-o", "--output", metavar="FILE.html", type=click.Path(dir_okay=False, readable=False), help="The page to write."
)
@click.option("--markdown", is_flag=True, help="Print a short report, for a ticket.")
@store_options
def report(ref: str, output: str | None, markdown: bool, store: str | None, credentials: str | None) -> None:
    """Write one page that explains a job to someone else.

    It has the findings and their evidence, hosts, stacks, plots and the environment, with secrets masked. It opens with
    no server or network, and is under 2 MB for any job. REF may be an export, or a job that only its scheduler knows.

    \b
      jobtape report last -o failure.html
      jobtape report last --markdown
    """
    from jobtape._cli.reports.content import report_on
    from jobtape._cli.reports.markdown import as_markdown
    from jobtape._cli.reports.page import as_page
    from jobtape._store.backends.folder import new_private_file

    if output is None and not markdown:
        raise InvalidArgument("give -o FILE.html for a page, or --markdown for a ticket")
    if output is not None and not output.lower().endswith((".html", ".htm")):
        hint = f"; to save the Markdown, use > {output}" * markdown
        raise InvalidArgument(f"{output!r} must end in .html, which is how a browser knows a page{hint}")
    catalog, name = open_store_of(ref, store, credentials)
    flag = store_flag(catalog.location.url if catalog.location.is_export else store)
    found = report_on(select(catalog, name or ref, is_skimmed=output is None, for_reading=True), flag)
    if output is not None:
        page = as_page(found)
        try:
            with new_private_file(output, os.replace) as file:
                file.write(page)
        except OSError as error:
            raise Error(f"cannot write {output}: {describe(error)}") from None
    if markdown:
        write_all(as_markdown(found).encode())
