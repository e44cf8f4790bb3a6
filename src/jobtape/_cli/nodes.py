import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import printable, say
from jobtape._batch.hosts.survey import Node, forgive, node_json, survey
from jobtape._cli import display
from jobtape._cli.options import json_option, store_options
from jobtape._cli.refs import complete_ref, open_catalog, select


@click.command()
@click.argument("job", required=False, shell_complete=complete_ref)
@json_option()
@click.option("--bad", is_flag=True, help="Print only the excluded hosts, as in n2,n7, for --exclude.")
@click.option("--forgive", "forgiven", metavar="HOST", multiple=True, help="Hold nothing so far against this host.")
@store_options
def nodes(
    job: str | None, as_json: bool, bad: bool, forgiven: tuple[str, ...], store: str | None, credentials: str | None
) -> None:
    """List failures by host, in one job or in your recent ones.

    A host is excluded for six hours when tasks fail there and succeed elsewhere.
    """
    if bad and as_json:
        raise InvalidArgument("--bad prints a list of names, and --json prints everything; choose one")
    catalog = open_catalog(store, credentials)
    for name in (name for names in forgiven for name in names.split(",") if name):
        forgive(catalog, name)
        say(f"nothing that has happened on {name} is held against it now")
    if forgiven and not (as_json or bad):
        return
    found = survey(catalog, None if job is None else select(catalog, job).job)
    if bad:
        display.echo(printable(",".join(node.host for node in found if node.exclusion)))
    elif as_json:
        display.print_json([node_json(node) for node in found])
    elif found:
        display.print_table(("HOST", "SUCCEEDED", "FAILED", "EXCLUDED UNTIL", "REASON"), [_row(node) for node in found])
    else:
        say("no attempt has ended on any host lately")


def _row(node: Node) -> list[str]:
    exclusion = node.exclusion
    held = [display.local_time(exclusion.until_us), exclusion.reason] if exclusion else ["", ""]
    return [node.host, str(node.succeeded), str(node.failed), *held]
