"""Prints tables, JSON, times and colours. Control characters in names and commands never reach the terminal."""

import os
import select
import sys
from collections.abc import Sequence

import click
import msgspec

from jobtape._base.text import printable
from jobtape._base.units import SECOND_US, format_duration, to_datetime
from jobtape._jobs.job import CountedTasks
from jobtape._jobs.summaries import last_seen_us
from jobtape._store.tape import StoredTape

_COLOURS = {"succeeded": "green", "failed": "red", "lost": "magenta", "cancelled": "yellow", "running": "cyan"}


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints aligned columns. No cell is ever cut short, since a name is of use only if it is whole."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        cells = [coloured(cell) if index and name == "STATE" else cell for name, cell in zip(header, line, strict=True)]
        pads = [" " * (width - _width(cell)) for width, cell in zip(widths, line, strict=True)]
        echo("  ".join(cell + pad for cell, pad in zip(cells, pads, strict=True)).rstrip())


def echo(line: str) -> None:
    click.echo(line, color=False if os.environ.get("NO_COLOR") else None)


def write_all(data: bytes | bytearray | memoryview) -> None:
    """Writes to standard output, and waits for room if that is a non-blocking pipe."""
    data = memoryview(data)
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])


def coloured(state: str) -> str:
    return click.style(printable(state), fg=_COLOURS.get(state))


def local_time(time_us: int) -> str:
    return to_datetime(time_us).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def format_values(values: dict[str, str]) -> str:
    return " ".join(value if len(values) == 1 else f"{name}={value}" for name, value in values.items())


def elapsed(tapes: Sequence[StoredTape], counted: CountedTasks | None = None) -> str:
    """Formats the time from the first start to the last end, or to the last sign of life."""
    spans = [(tape.start.time_us, last_seen_us(tape)) for tape in tapes]
    if counted:
        spans.append((counted.began_us, counted.ended_us))
    if not spans:
        return ""
    span_us = max(end for _, end in spans) - min(start for start, _ in spans)
    return format_duration(max(0, span_us) / SECOND_US)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
