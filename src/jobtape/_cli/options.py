"""Defines the options that several commands take. Each set has its own heading in --help and in docs/cli.md."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from jobtape._format.records import STATES
from jobtape._schedulers import SCHEDULERS
from jobtape._system.own_processes import hide_arguments

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

F = TypeVar("F", bound=Callable[..., Any])


class SharedOption(click.Option):
    """An option that --help lists under a heading, with others of its kind."""

    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class CommandWithHeadings(click.Command):
    """A command that has too many options for one list, so its help groups them under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                heading = parameter.heading if isinstance(parameter, SharedOption) else "Options"
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def whole_number(least: int = 0, most: int = sys.maxsize) -> Callable[[str], int]:
    """Returns a type for an option. Unlike click's IntRange, it puts no formula in --help."""

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= (number := min(int(text), sys.maxsize)) <= most:
                return number
        end = "up" if most == sys.maxsize else f"to {most}"
        raise click.BadParameter(f"{text!r} is not a whole number from {least} {end}")

    return parse


def complete_path(context: click.Context, parameter: click.Parameter, typed: str) -> "list[CompletionItem]":
    """Asks the shell to complete a path. Files count too, except for the spool and the cache."""
    return click.Path(file_okay=parameter.name not in ("spool", "cache")).shell_complete(context, parameter, typed)


def _option(*names: str, **settings: Any) -> "partial[Callable[[Any], Any]]":
    """Returns `click.option` with these arguments filled in, so that a command can still override some."""
    return partial(click.option, *names, **settings)


def _option_group(heading: str, *options: "partial[Callable[[Any], Any]]") -> Callable[[F], F]:
    """Returns a decorator that adds all these options, under one heading."""

    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(cls=SharedOption, heading=heading)(function)
        return function

    return decorate


_folder = partial(_option, metavar="DIR", shell_complete=complete_path)
_count = partial(_option, metavar="N", type=int)
_off_switch = partial(_option, flag_value=False, default=None)

job_option = _option("--job", metavar="NAME", help="The job to add to.  [default: the scheduler's id, or a new name]")
detach_option = _option("-d", "--detach", is_flag=True, help="Print the job's name and leave it running.")
json_option = _option("--json", "as_json", is_flag=True, help="Print JSON.")
state_option = _option(
    "--state",
    "states",
    metavar="STATE",
    type=click.Choice(STATES),
    multiple=True,
    help=f"Only those in this state: {', '.join(STATES)}. May be repeated.",
)
since_option = _option("--since", metavar="WHEN", help="From a time (14:30), a duration ago (10m), or a mark.")
until_option = _option("--until", metavar="WHEN", help="Up to a time, a duration ago, or a mark.")
spool_option = _folder("--spool", help="The node-local folder to record into.  [default: /var/tmp/jobtape-UID]")
cache_option = _folder("--cache", help="The node's input cache.  [default: beside the spool]")
cache_size_option = _option(
    "--cache-size", metavar="SIZE", help="How much the cache may hold.  [default: a quarter of the free disk]"
)
queue_option = _option("--queue", metavar="NAME", help="The partition or queue.")
account_option = _option("--account", metavar="NAME", help="The account or project to charge.")
engine_arg_option = _option(
    "--engine-arg", metavar="ARG", multiple=True, help="For the engine, as in --engine-arg=--qos=long. May be repeated."
)

_STORE = (
    _option(
        "--store",
        metavar="PATH|URL",
        shell_complete=complete_path,
        help="Where tapes are kept.  [default: $JOBTAPE_STORE, or ~/.local/share/jobtape]",
    ),
    _option("--credentials", metavar="HOW", help="For an object store: env, profile:NAME or instance.  [default: env]"),
)
store_options = _option_group("Store options", *_STORE)
# Every command takes them, so that a wrapper can always add them.
unused_store_options = _option_group(
    "Store options", *(partial(one, hidden=True, expose_value=False) for one in _STORE)
)


def _set_aside(context: click.Context, parameter: click.Parameter, value: Any) -> None:
    """Keeps a value for `_cli/notifying.py`, and takes any URL out of the process list."""
    context.meta[str(parameter.name)] = value or None
    if value and parameter.multiple:
        hide_arguments(url for url in value if "://" in url)


_aside = partial(_option, expose_value=False, callback=_set_aside)
notify_option = _aside("--notify", metavar="URL|off", multiple=True, help="Where to send a message. May be repeated.")
notify_options = _option_group(
    "Notification options",
    notify_option,
    _aside("--notify-on", metavar="failure|end", help="For failures and hangs, or any end.  [default: failure]"),
)

tape_options = _option_group(
    "Recording options",
    _option(
        "--keep", metavar="SIZE|all", help="Bytes held per stream: the head and the newest.  [default: 1G; 16M of data]"
    ),
    _option("--ready", metavar="REGEX", help="The first line that matches becomes the mark `ready`."),
    _off_switch("--no-mask", "mask", help="Store output as it is, with any secret in it."),
    _option("--segment-size", metavar="SIZE", help="Where a stream rotates in the spool.  [default: 64M]"),
    spool_option,
    _option("--spool-size", metavar="SIZE", help="How much the spool may hold.  [default: 2G]"),
    _option(
        "--ship-every",
        metavar="DURATION",
        help="How often new output goes to the store.  [default: 5s; 15s to an object store]",
    ),
)

_STALL = (
    _option("--stall", metavar="DURATION|off", help="Look for a hang after this long with no output.  [default: 10m]"),
    _option("--kill-stalled/--no-kill-stalled", default=None, help="End a task that has surely hung."),
)
stall_options = _option_group("Recording options", *_STALL)

process_options = _option_group(
    "Recording options",
    _option(
        "--time",
        metavar="DURATION",
        help="End each task after this long, as in 90s or 1h30m. auto goes by earlier runs.",
    ),
    *_STALL,
    _option(
        "--merge/--no-merge",
        default=None,
        help="Record stderr as part of stdout, in exact order.  [default: if both pass through to one file or pipe]",
    ),
    _option(
        "--pty/--no-pty",
        default=None,
        help="Give the command a terminal, so that it does not buffer.  [default: if its output goes to one]",
    ),
    _option("--no-stdout", is_flag=True, help="Leave stdout alone, and record none of it."),
    _off_switch("--no-line-buffer", "line_buffer", help="Leave Python's buffering, and PYTHONPATH, as they are."),
    _option("--watch", metavar="GLOB", multiple=True, help="Also record matching files, as streams named file:PATH."),
)

input_options = _option_group(
    "Input options",
    _option("--input", metavar="NAME=SOURCE", multiple=True, help="Copy a file, folder or URL to the node, as {NAME}."),
    _option("--archive", metavar="NAME=SOURCE", multiple=True, help="The same for a tar or zip file, unpacked."),
    cache_option,
    cache_size_option,
)

engine_options = _option_group(
    "Engine options",
    _option("--on", metavar="ENGINE", help=f"Where to run: {', '.join(SCHEDULERS)}."),
    _count("--retries", help="Try a task that fails N more times.  [default: 0]"),
    _count("--max-fails", help="Start no more tasks once N have failed for good."),
    _count("--cpus", help="CPUs for each task."),
    _option("--mem", metavar="SIZE", help="Memory for each task, as in 8G. auto goes by earlier runs."),
    _count("--gpus", help="GPUs for each task."),
    queue_option,
    account_option,
    _option("--exclude", metavar="HOSTS", help="Keep away from these hosts, as in n2,n7."),
    _option("--setup", metavar="SCRIPT", help="For bash to run first in each launch, as in 'module load R'."),
    engine_arg_option,
)

batch_options = _option_group(
    "Engine options",
    _count("-j", "--jobs", help="Tasks that run at once.  [default: the CPUs; 1000 on a cluster]"),
    _count("--chunk", help="Tasks in each launch (a scheduler's job).  [default: as many as it gets to]"),
)
