"""The `cache` commands, which list and trim this node's input cache."""

import click

from jobtape._base.settings import Settings
from jobtape._base.text import say
from jobtape._base.units import count_of, format_size
from jobtape._cli.options import cache_option, cache_size_option, json_option, unused_store_options
from jobtape._cli.printing import local_time, print_json, print_table
from jobtape._inputs.cache import CachedInput, clean_up, list_entries
from jobtape._inputs.spec import CacheSpec
from jobtape._jobs.summaries import rfc3339


@click.group()
def cache() -> None:
    """List or tidy this node's input cache."""


@cache.command()
@json_option()
@cache_option()
@unused_store_options
def ls(as_json: bool, cache: str | None) -> None:
    """List what is cached, most recently used first."""
    spec = CacheSpec.of(Settings(cache=cache))
    entries = list_entries(spec)
    if as_json:
        print_json([_json(one) for one in entries])
    elif entries:
        print_table(("SOURCE", "KIND", "SIZE", "LAST USED"), [_row(one) for one in entries])
    else:
        say(f"nothing is cached in {spec.path}")


@cache.command()
@cache_option()
@cache_size_option(help="Trim to this; 0 empties it.  [default: a quarter of the free disk]")
@unused_store_options
def gc(cache: str | None, cache_size: str | None) -> int:
    """Clear leftovers, and trim to the size limit.

    What is in use always stays. Exits 1 if something could not be deleted.
    """
    done = clean_up(CacheSpec.of(Settings(cache=cache, cache_size=cache_size)))
    removed = f"removed {count_of(done.entries, 'input')} ({format_size(done.freed_bytes)})"
    say(f"cleared {count_of(done.leftovers, 'leftover')}, {removed}, and kept {format_size(done.kept_bytes)}")
    if done.kept_bytes > done.max_bytes:
        say(f"that is still over the limit of {format_size(done.max_bytes)}, since the rest is in use")
    for stuck in done.stuck:
        say(f"cannot delete {stuck}; it has been set aside")
    return 1 if done.stuck else 0


def _row(one: CachedInput) -> tuple[str, ...]:
    used = "in use" if one.is_in_use else local_time(one.used_us)
    return one.label.source, "archive" if one.label.unpacked else "input", format_size(one.label.bytes), used


def _json(one: CachedInput) -> dict[str, object]:
    return {
        "source": one.label.source,
        "path": one.path,
        "unpacked": one.label.unpacked,
        "size": one.label.bytes,
        "in_use": one.is_in_use,
        "fetch_time": rfc3339(one.label.fetched_us),
        "use_time": rfc3339(one.used_us),
    }
