"""The `monitor` command, which tells of every job that fails."""

import os

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import store_flag
from jobtape._base.text import say
from jobtape._base.units import now_us
from jobtape._cli.notifying import given_settings
from jobtape._cli.options import notify_options, since_option, store_options
from jobtape._cli.printing import local_time
from jobtape._cli.recent import parse_since
from jobtape._jobs.catalog import open_catalog
from jobtape._notify.messages import BREAK
from jobtape._notify.monitor import Monitor
from jobtape._notify.sender import Sender
from jobtape._notify.services import require_apprise, services_at
from jobtape._store.backends.connect import create_if_absent


@click.command()
@click.option("--once", is_flag=True, help="Make one pass and exit, as for cron.")
@since_option(help="Go back this far.  [default: to the last monitor's end, or 1h]")
@notify_options
@store_options
def monitor(once: bool, since: str | None, store: str | None, credentials: str | None) -> int:
    """Send a message for each job that fails or hangs.

    \b
      JOBTAPE_NOTIFY=ntfy://my-topic jobtape monitor

    Run it on a login host. It covers all your jobs, also those that were lost with their node or that jobtape never
    recorded, and tells of each once. With --once, it exits 1 if a message or a scheduler must be tried again.
    """
    if not (policy := given_settings().notify()).urls:
        raise InvalidArgument("say where to send the messages, with --notify URL or the setting `notify`")
    require_apprise()
    if not once:  # Most of cron's passes have nothing to send, and need not load Apprise.
        services_at(policy.urls)
    catalog = open_catalog(store, credentials)
    if catalog.location.is_export:
        raise InvalidArgument("an export never changes, so there is nothing in it to monitor")
    create_if_absent(catalog.backend, catalog.location.url)
    sender = Sender(catalog, policy, store_flag(store))
    sender.on_sent = lambda message, service: say(
        f"{local_time(now_us())}: sent to {service.name}: {message.title.replace(BREAK, '')}"
    )
    sender.on_error = lambda error: say(f"{error}{'' if isinstance(error, InvalidArgument) else '; it goes later'}")
    since_us, notes = None if since is None else parse_since(since), list[str]()
    if not once:
        say(f"watching your jobs in {catalog.location.url}, and at any scheduler here")
        Monitor(catalog, policy, sender, since_us, say).run()
    is_well = Monitor(catalog, policy, sender, since_us, notes.append).once()
    for note in notes if os.isatty(2) or not is_well else ():  # cron mails whatever is printed.
        say(note)
    return 0 if is_well else 1
