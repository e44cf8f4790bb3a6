"""The `serve` command, which starts the web server."""

import importlib.util
import os
import secrets
import socket
from urllib.parse import quote

import click

from jobtape._base.errors import InvalidArgument, Refused, install_hint
from jobtape._base.settings import store_flag
from jobtape._base.text import say
from jobtape._cli.options import store_options, whole_number
from jobtape._cli.printing import echo
from jobtape._jobs.catalog import open_catalog

_NEEDED = ("starlette", "uvicorn", "websockets")


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="HOST", help="The address to listen on.")
@click.option(
    "--port", metavar="PORT", type=whole_number(0, 65535), help="0 takes any.  [default: 8273, if it is free]"
)
@click.option("--allow-host", metavar="NAME", multiple=True, help="Also answer to this name, such as a proxy's.")
@click.option("--unrecorded", is_flag=True, help="Also quote the output files of your jobs that have no tape.")
@store_options
def serve(
    host: str,
    port: int | None,
    allow_host: tuple[str, ...],
    unrecorded: bool,
    store: str | None,
    credentials: str | None,
) -> None:
    """Serve the viewer, the HTTP API and Ray's Jobs protocol. All only read.

    The first line of output is the URL, with the token. JOBTAPE_TOKEN sets the token; otherwise it is new each time.
    """
    if not all(map(importlib.util.find_spec, _NEEDED)):
        raise Refused(f"serve needs the extra 'web'; {install_hint('web')}")
    from jobtape._web import server
    from jobtape._web.guards import AccessGuard
    from jobtape._web.shared_store import SharedStore

    token = os.environ.get("JOBTAPE_TOKEN", "").strip() or secrets.token_urlsafe(24)
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise InvalidArgument("JOBTAPE_TOKEN must be printable ASCII with no spaces, since it travels in a header")
    catalog = open_catalog(store, credentials)
    catalog.check()
    listener = server.listen(host, port)
    address, port = listener.getsockname()[:2]
    here = socket.gethostname()
    shown = here if address in ("0.0.0.0", "::") else host
    own_names = [] if server.is_loopback(listener) else [here, here.partition(".")[0]]
    guard = AccessGuard(token, [shown, *own_names], allow_host)
    app = server.App(SharedStore(catalog, unrecorded), guard, store_flag(store))
    echo(f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/?token={quote(token, safe='')}")
    if not server.is_loopback(listener):
        say("other hosts can reach this server, and its traffic is not encrypted; an SSH tunnel is safer")
    elif "SSH_CONNECTION" in os.environ:
        say(f"to open it on your own machine, first run there: ssh -N -L {port}:localhost:{port} {here}")
    say(f"serving {catalog.location.url}; Ctrl-C ends it")
    server.run(app, listener)
