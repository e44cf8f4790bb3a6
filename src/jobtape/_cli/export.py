import click

from jobtape._base.errors import Error, InvalidArgument, describe
from jobtape._base.text import say
from jobtape._cli.options import store_options
from jobtape._cli.refs import complete_ref, open_catalog, select
from jobtape._jobs import export as exporting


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

    `--store FILE.zip` opens it, and so do unzip and zstdcat. It has every attempt, with secrets
    masked as they are in the store.
    """
    if not output.lower().endswith(".zip"):
        raise InvalidArgument(f"{output!r} must end in .zip, which is how --store knows an export")
    catalog = open_catalog(store, credentials)
    job = select(catalog, ref).job
    try:
        exporting.export(catalog, job, output)
    except OSError as error:
        raise Error(f"cannot write {output}: {describe(error)}") from None
    if unfinished := [tape.ref for tape in job.tapes if not tape.outcome]:
        say(f"exported as far as it goes, which reads as lost: {', '.join(unfinished[:5])}")
