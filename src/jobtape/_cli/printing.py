"""Prints tables, JSON, CSV, times and colours. Control characters in names and commands never reach the terminal."""

import itertools
import os
import re
import select
import sys
from collections.abc import Iterable, Sequence

import click
import msgspec

from jobtape._base.text import NUMBER, printable
from jobtape._base.units import SECOND_US, format_duration, to_datetime

_COLOURS = {"succeeded": "green", "failed": "red", "lost": "magenta", "cancelled": "yellow", "running": "cyan"}


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_json_pages(pages: Iterable[Sequence[object]]) -> None:
    """Prints one JSON array, a page of its items at a time."""
    opening = b"["
    for page in filter(None, pages):
        sys.stdout.buffer.write(opening + msgspec.json.format(msgspec.json.encode(page))[1:-2])
        opening = b","
    sys.stdout.buffer.write(b"[]\n" if opening == b"[" else b"\n]\n")


def print_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints UTF-8 that a spreadsheet takes for text and numbers, and never for a formula."""
    import codecs
    import csv

    writer = csv.writer(codecs.getwriter("utf-8")(sys.stdout.buffer), lineterminator="\n")
    for row in itertools.chain([header], rows):
        writer.writerow([_as_csv_text(cell) if isinstance(cell, str) else cell for cell in row])


def _as_csv_text(cell: str) -> str:
    if cell.isalnum() or re.fullmatch(NUMBER, cell):
        return cell
    # In much of the world, a spreadsheet also begins a new cell at a semicolon.
    return re.sub(r"""(^|;)(?=[ "]*[-=+@\uff0b\uff0d\uff1d\uff20])""", r"\1'", printable(cell))


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], more: Iterable[Sequence[Sequence[str]]] = ()
) -> None:
    """Prints aligned columns. No cell is ever cut short, since a name is of use only if it is whole.

    `more` has further pages of rows. Each is printed as it comes, and may widen the columns from there on.
    """
    widths = [0] * len(header)
    for page in itertools.chain([[header, *rows]], more):
        columns = []
        for at, cells in enumerate(zip(*page, strict=True)):
            column, widths[at] = _padded(cells, widths[at], is_state=header[at] == "STATE")
            columns.append(column)
        echo("\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True)))))


def _padded(cells: Sequence[str], width: int, is_state: bool) -> tuple[Iterable[str], int]:
    """Returns a column as it is shown, and how wide that is. It is at least `width` wide."""
    if not is_state and (text := "".join(cells)).isascii() and text.isprintable():
        width = max(width, *map(len, cells))
        return [cell.ljust(width) for cell in cells], width
    shown = {cell: printable(cell) for cell in set(cells)}
    width = max(width, *map(_width, shown.values()))
    padded = {cell: (coloured(one) if is_state else one) + " " * (width - _width(one)) for cell, one in shown.items()}
    return map(padded.__getitem__, cells), width


def echo(line: str) -> None:
    click.echo(line, color=False if os.environ.get("NO_COLOR") else None)


def write_all(data: bytes | bytearray | memoryview, fd: int = 1) -> None:
    """Writes to a descriptor, and waits for room if that is a non-blocking pipe."""
    data = memoryview(data)
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


def coloured(state: str) -> str:
    return click.style(printable(state), fg=_COLOURS[state]) if state in _COLOURS else printable(state)


def local_time(time_us: int) -> str:
    return to_datetime(time_us).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def format_values(values: dict[str, str]) -> str:
    return " ".join(values.values() if len(values) == 1 else [f"{name}={value}" for name, value in values.items()])


def duration(start_us: int, end_us: int) -> str:
    return format_duration(max(0, end_us - start_us) / SECOND_US)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
