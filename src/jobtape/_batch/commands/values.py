"""The values that make a batch's tasks, and the tasks' names."""

import codecs
import itertools
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument, describe
from jobtape._base.text import guess_encoding, is_wide
from jobtape._base.units import GIB, MIB, count_of, format_size
from jobtape._batch.commands.template import Template, TemplateValues, fold
from jobtape._format.names import MAX_NAME_CHARS, with_name_characters
from jobtape._format.records import MAX_TASKS

_MAX_FILE_BYTES = GIB
_MAX_VALUE_CHARS = 100_000  # Linux takes no argument of over 128 KiB.


class Values(NamedTuple):
    """A row of values for each task. A plain list has no `columns`, and `doubts` are warnings for the user."""

    rows: list[list[str]]
    columns: list[str]
    names: list[str] | None = None
    doubts: Sequence[str] = ()


def listed(values: Iterable[str], source: str) -> Values:
    return Values(checked(([value] for value in values), source), [])


def grid(lists: Sequence[Sequence[str]], source: str) -> Values:
    """Makes a row of each combination. As in GNU parallel, the last list changes fastest."""
    if len(lists) == 1:
        return listed(lists[0], source)
    if empty := next((number for number, values in enumerate(lists, 1) if not values), None):
        raise InvalidArgument(f"{source} number {empty} has no values, so there is nothing to run")
    _check_count(math.prod(map(len, lists)), "the grid")
    columns = [str(number) for number in range(1, len(lists) + 1)]
    return Values(checked(map(list, itertools.product(*lists)), "the grid"), columns)


def with_columns(values: Values, text: str) -> Values:
    """Gives a list or a grid the names in `--columns`."""
    columns, width = [name.strip() for name in text.split(",")], len(values.columns) or 1
    if len(columns) != width:
        raise InvalidArgument(f"--columns has {count_of(len(columns), 'name')} for {count_of(width, 'list')} of values")
    if (bad := next((name for name in columns if not re.fullmatch(r"[^\W\d][\w-]*", name)), None)) is not None:
        raise InvalidArgument(f"--columns: {bad!r} is no name; use a letter, and then letters, digits, - or _")
    if len(set(map(fold, columns))) < width:
        raise InvalidArgument(f"--columns: two names in {text!r} are alike")
    return values._replace(columns=columns)


def each_line(path: str) -> Values:
    """Reads a value from each line that is not blank, and strips only the line end."""
    text = read_text(path, keep_bytes=True)
    lines = re.finditer(r"[^\r\n]+", text)
    found = listed((line[0] for line in lines if line[0].strip()), source_name(path))
    if padded := [value for (value,) in found.rows if value != value.strip()]:
        where = f"{count_of(len(padded), 'value')}, as in {padded[0][-80:]!r}"
        return found._replace(doubts=[f"{source_name(path)}: the spaces are kept around {where}"])
    return found


def array(spec: str) -> Values:
    """Parses `1-100`, `3,7-9` or `0-90:10`, as sbatch does."""
    if "%" in spec:
        raise InvalidArgument(f"--array: to cap the running tasks of {spec!r}, use -j")
    runs = []
    for part in spec.split(","):
        match = re.fullmatch(r"\s*(\d{1,15})(?:\s*-\s*(\d{1,15})(?::(\d{1,15}))?)?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]) or int(match[3] or 1) == 0:
            raise InvalidArgument(f"--array: {spec!r} is not a list of indices; write one like 1-100 or 3,7-9")
        runs.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    _check_count(sum(map(len, runs)), "--array")
    indices = [str(index) for index in dict.fromkeys(itertools.chain(*runs))]
    return Values([[index] for index in indices], [], indices)


def task_names(values: Values, template: Template | None) -> list[str]:
    if template is None:
        return values.names or [str(number) for number in range(1, len(values.rows) + 1)]
    numbers: dict[str, int] = {}
    for number, row in enumerate(values.rows, 1):
        name = task_name(template, number, row)
        if numbers.setdefault(name, number) != number:
            raise InvalidArgument(f"--name: tasks {numbers[name]} and {number} would both be {name!r}; add {{#}}")
    return list(numbers)


def task_name(template: Template, number: int, row: list[str]) -> str:
    name = with_name_characters(template.fill(TemplateValues(number, row)).strip())
    if not name or len(name) > MAX_NAME_CHARS:
        raise InvalidArgument(f"--name: task {number} would have a name that is {'too long' if name else 'empty'}")
    return name


def checked(rows: Iterator[list[str]], source: str) -> list[list[str]]:
    """Returns the rows, unless they are too many or hold a value that no command can be given."""
    taken = list(itertools.islice(rows, MAX_TASKS + 1))
    _check_count(len(taken), source)
    for number, row in enumerate(taken, 1):
        if (joined := "".join(row)).isascii() and "\0" not in joined and len(joined) <= _MAX_VALUE_CHARS:
            continue
        if any("\0" in value or len(value) > _MAX_VALUE_CHARS for value in row):
            problem = "a NUL character" if "\0" in joined else f"over {_MAX_VALUE_CHARS:,} characters"
            raise InvalidArgument(f"{source}: value {number} has {problem}, which no command can be given")
        if not all(value.isascii() or _can_be_an_argument(value) for value in row):
            raise InvalidArgument(f"{source}: value {number} cannot be written in this locale; set LC_ALL=C.UTF-8")
    return taken


def read_text(path: str, keep_bytes: bool = False) -> str:
    """Reads a list or a table. With `keep_bytes`, text is decoded as file names are, so its bytes reach the command."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = b"".join(_blocks(iter(lambda: file.read(MIB), b""), source_name(path)))
    except OSError as error:
        raise InvalidArgument(f"cannot read {source_name(path)}: {describe(error)}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidArgument(f"{source_name(path)} is a spreadsheet or a zip file; save it as CSV")
    encoding = guess_encoding(data)
    if keep_bytes and not is_wide(encoding):
        return os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
    return data.decode(encoding)


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _blocks(blocks: Iterator[bytes], source: str) -> Iterator[bytes]:
    """Passes the blocks on, and refuses the file as soon as it has too many lines or bytes."""
    size = lines = 0
    for block in blocks:
        size, lines = size + len(block), lines + block.count(b"\n")
        _check_count(lines // 4 or 1, source)
        if size > _MAX_FILE_BYTES:
            raise InvalidArgument(f"{source} is over {format_size(_MAX_FILE_BYTES)}, too large for a list of values")
        yield block


def _can_be_an_argument(value: str) -> bool:
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        return False
    return True


def _check_count(count: int, source: str) -> None:
    if count == 0:
        raise InvalidArgument(f"{source} has no values, so there is nothing to run")
    if count > MAX_TASKS:
        raise InvalidArgument(f"{source} has over {MAX_TASKS:,} values, the most for one job; split it")
