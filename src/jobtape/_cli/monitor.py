"""The `monitor` command, which tells of every job that fails."""

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import Settings, store_flag
from jobtape._base.text import printable, say
from jobtape._base.units import now_us
from jobtape._cli.options import notify_options, since_option, store_options
from jobtape._cli.printing import echo, local_time
from jobtape._cli.recent import parse_since
from jobtape._jobs.catalog import open_catalog
from jobtape._notify.monitor import Monitor
from jobtape._notify.sender import Sender
from jobtape._notify.services import require_apprise, services_at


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
    meta = click.get_current_context().meta
    if not (policy := Settings(notify=meta.get("notify") or None, notify_on=meta.get("notify_on")).notify()).urls:
        raise InvalidArgument("say where to send the messages, with --notify URL or the setting `notify`")
    require_apprise()
    if not once:  # Most of cron's passes have nothing to send, and need not load Apprise.
        services_at(policy.urls)
    catalog = open_catalog(store, credentials)
    if catalog.location.is_export:
        raise InvalidArgument("an export never changes, so there is nothing in it to monitor")
    sender = Sender(catalog, policy, store_flag(store))
    sender.on_sent = lambda message: echo(f"{local_time(now_us())}  {printable(message.title)}")
    sender.on_error = lambda error: say(f"{error}{'' if isinstance(error, InvalidArgument) else '; it goes later'}")
    watcher = Monitor(catalog, policy, sender, None if since is None else parse_since(since), say)
    if once:
        return 0 if watcher.once() else 1
    say(f"watching your jobs in {catalog.location.url} and at any scheduler here")
    watcher.run()
    return 0
