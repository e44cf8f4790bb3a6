"""Defines the `jobtape` group, and turns a command's errors into one line and an exit status."""

import contextlib
import gc
import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

import jobtape
from jobtape._base.errors import Error, InvalidArgument, describe, did_you_mean
from jobtape._base.text import say
from jobtape._system.own_processes import exit_with, prepare_own_process

SECTIONS = {
    "Record": ("run", "map", "redo", "watch"),
    "Read": ("logs", "why", "stacks", "ls", "show", "usage", "grep", "nodes", "serve"),
    "Control": ("wait", "stop", "mark", "monitor"),
    "Look after": ("doctor", "ship", "report", "export", "du", "rm", "gc", "cache", "template"),
}
_COMMANDS = [name for names in SECTIONS.values() for name in names]
_UNLISTED = ("bplapply",)  # The batchtools templates run this one.

# Each other command is in the module of its own name.
_SHARED_MODULES = {
    "run": ("run", "watch"),
    "map": ("map", "redo"),
    "listing": ("ls", "nodes"),
    "control": ("wait", "stop", "mark"),
    "cleanup": ("rm", "gc", "export"),
    "setup": ("doctor", "template"),
}

# These tables map the words of other tools to our own.
_COMMAND_SYNONYMS = {
    **dict.fromkeys(("status", "list", "ps", "jobs"), "ls"),
    **dict.fromkeys(("log", "tail", "follow", "output"), "logs"),
    **dict.fromkeys(("cancel", "kill"), "stop"),
    **dict.fromkeys(("retry", "rerun", "resume"), "redo"),
    **dict.fromkeys(("delete", "remove"), "rm"),
    "submit": "run",
    "help": "--help",
    "version": "--version",
}
_OPTION_SYNONYMS = {
    "--partition": "--queue",
    "-p": "--queue",
    "--cpus-per-task": "--cpus",
    "--gres": "--gpus",
    "--memory": "--mem",
    "--job-name": "--job",
    "--name": "--job",
    "--timeout": "--time",
    "--tail": "-n",
    "--failed": "--state failed",
}


def load_command(name: str) -> click.Command:
    module = next((module for module, names in _SHARED_MODULES.items() if name in names), name)
    command: click.Command = getattr(importlib.import_module(f"jobtape._cli.{module}"), name)
    return command


class _LazyGroup(click.Group):
    """This group imports a command only when it is used, and lists the commands in sections."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*_COMMANDS, *_UNLISTED):
            if ctx.resilient_parsing:
                return None

            raise InvalidArgument(_describe_unknown_command(cmd_name, _COMMANDS))
        command = load_command(cmd_name)
        gc.freeze()
        gc.enable()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for heading, names in SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), load_command(name).get_short_help_str(100)) for name in names])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would make it exit status 1, which means something else here.
            exit_with(-signal.SIGPIPE)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(jobtape.__version__, message="jobtape %(version)s")
def commands() -> None:
    """A flight recorder for cluster jobs.

    \b
      jobtape run -- python train.py        as before, but recorded
      jobtape logs last -f                  follow it, from any host
      jobtape map -- ./fit {} ::: 1 2 3     a task for each value
      jobtape why last                      why they failed
      jobtape redo last                     run again only those
      jobtape why --since friday            what failed while you were away

    A job has tasks, a task has attempts, and each attempt leaves a tape in the store. REF is JOB, JOB/TASK (a glob will
    do), or JOB/TASK@N for attempt N. `last` is your newest job.
    """


def main() -> NoReturn:
    prepare_own_process()
    try:
        status = commands.main(prog_name="jobtape", standalone_mode=False)
        sys.stdout and sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        say(_describe_usage_error(error))
        status = 2
    except Error as error:
        say(str(error))
        status = 2
    except click.Abort:
        exit_with(-signal.SIGINT)
    except BrokenPipeError:
        exit_with(-signal.SIGPIPE)
    except OSError as error:
        say(describe(error) + (f": {error.filename}" if error.filename else ""))
        status = 2
    with contextlib.suppress(AttributeError, OSError):
        sys.stderr.flush()
    os._exit(status or 0)  # A normal exit would only tidy memory, slowly.


def _describe_unknown_command(name: str, known: Sequence[str]) -> str:
    """Returns one line about an unknown command, with the likely fix."""
    import shutil

    if name in _COMMAND_SYNONYMS:
        advice = f"; did you mean {_COMMAND_SYNONYMS[name]!r}?"
    elif shutil.which(name):
        advice = f"; to record it: jobtape run -- {name} ..."
    else:
        advice = did_you_mean(name, known) or "; see jobtape --help"
    return f"no such command: {name!r}{advice}"


def _describe_usage_error(error: click.UsageError) -> str:
    """Returns one line about a usage error, with the likely fix."""
    said = re.sub(r"(?<=://)[^\s']*[^\s').]", "…", error.format_message().rstrip("."))  # A stray URL may be a secret.
    said = said[:1].lower() + said[1:]
    if (context := error.ctx) is None:
        return said
    see = f"see {context.command_path} --help"
    if isinstance(error, click.NoSuchOption):
        return f"no such option: {error.option_name!r}{_advice_on_option(error, context) or f'; {see}'}"
    if isinstance(error, click.MissingParameter) and isinstance(error.param, click.Argument):
        if context.info_name in ("run", "map"):
            return f"give a command after --; {see}"
        if error.param.name in ("ref", "refs", "job"):
            return f"name a job, or `last` for your newest; {see}"
    return f"{said}; {see}"


def _advice_on_option(error: click.NoSuchOption, context: click.Context) -> str:
    flags = [flag for parameter in context.command.params for flag in parameter.opts]
    ours = _OPTION_SYNONYMS.get(error.option_name)
    if ours and ours.split()[0] in flags:
        return f"; did you mean {ours!r}?"
    if context.parent is None:
        return "; options go after the command, as in: jobtape ls --store PATH"
    return did_you_mean(error.option_name, error.possibilities or ())
