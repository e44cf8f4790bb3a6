"""The generated part of docs/cli.md. Run as a program, this brings the page up to date."""

import inspect
import re
from pathlib import Path

import click

from jobtape._cli.main import SECTIONS, load_command
from jobtape._cli.options import SharedOption

PAGE = Path(__file__).parents[2] / "docs/cli.md"

_AS_CODE = re.compile(
    r"""`[^`]*`|'[^' ][^']*'(?!\w)|\{[^{} ]*\}|(?<![\w-])--?[a-zA-Z][\w=-]*|[$~]\S*[\w]|(?<!\S)/\S+|\bJOBTAPE_\w+"""
)


def page():
    written, marker, _ = PAGE.read_text().partition("-->\n")
    commands = {name: load_command(name) for names in SECTIONS.values() for name in names}
    index = [
        f"| {heading} | {', '.join(f'[`{name}`](#{name})' for name in names)} |" for heading, names in SECTIONS.items()
    ]
    parts = ["\n".join(["| To | Commands |", "|---|---|", *index])]
    for name, command in commands.items():
        parts += _command(name, command, "##")
    return written + marker + "\n" + "\n\n".join([*parts, *_shared(commands)]) + "\n"


def _command(name, command, level):
    context = click.Context(command)
    yield f"{level} {name}"
    yield f"`jobtape {name} {' '.join(command.collect_usage_pieces(context))}`"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        if not paragraph.startswith("\b"):  # Examples are for the guides.
            yield _prose(paragraph)
    options = _options(command)
    if own := [option for option in options if not isinstance(option, SharedOption)]:
        yield _table(dict.fromkeys(own, ""))
    if headings := dict.fromkeys(option.heading.lower() for option in options if isinstance(option, SharedOption)):
        yield f"Also: {', '.join(f'[{one}](#{one.split()[0]}-options)' for one in headings)}."
    for part, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {part}", subcommand, level + "#")


def _shared(commands):
    sections = {}
    for name, command in commands.items():
        for option in _options(command):
            if isinstance(option, SharedOption):
                sections.setdefault(option.heading, {}).setdefault(option.name, (option, []))[1].append(name)
    for heading, options in sections.items():
        takers = {name for _, names in options.values() for name in names}
        yield f"## {heading}"
        yield _table({option: _but_not(takers - set(names)) for option, names in options.values()})


def _but_not(names):
    return f". Not for {', '.join(f'`{name}`' for name in sorted(names))}" if names else ""


def _options(command):
    return [one for one in command.params if isinstance(one, click.Option) and not one.hidden]


def _table(notes):
    rows = ["| Option | Meaning | Default |", "|---|---|---|"]
    for option, note in notes.items():
        flags, text = option.get_help_record(click.Context(click.Command("")))
        meaning, _, default = text.replace("[required]", "It is required.").partition("[default: ")
        cells = f"`{flags}`", _prose(" ".join(meaning.split()).rstrip(".")) + note, _prose(default.removesuffix("]"))
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def _prose(text):
    return _AS_CODE.sub(lambda match: f"`{match[0].strip('`')}`", text)


if __name__ == "__main__":
    PAGE.write_text(page())
