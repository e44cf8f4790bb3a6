"""Reads tables as people save them. A table gives exactly its rows, or is refused with the line that is in doubt.

The header is the row that has the columns which the command asks for.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument
from jobtape._base.units import count_of
from jobtape._batch.commands.stray_rows import Row, rows_like, stray_rows
from jobtape._batch.commands.template import (
    check_names,
    column_before_ending,
    find_columns,
    fold,
    names_in,
    placeholders_for,
    uses_whole_value,
)
from jobtape._batch.commands.values import Values, checked, read_text, source_name

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_ROWS_ABOVE_HEADER = 30
_LINES_NAMED = 5
_PADDING = " \t\xa0\ufeff"
_COMMENT = re.compile(r" *#+(?: |\Z)")
_RULED_LINE = re.compile(r"[\s,;|+:]*[-=]{3}[-=\s,;|+:]*\Z")
_QUOTED_THEN_SPACED = re.compile(r'"[^"]*"[ \t]+[-"\w]')
_R_ADVICE = "in R, save it with write.csv"
_QUOTE_ADVICE = 'remove the quote, or put the cell in quotes and double those inside, as in """a"" b"'


class _Header(NamedTuple):
    """A candidate for the header, with its delimiter and how well it fits the command."""

    fit: tuple[int, int, bool]
    delimiter: str
    row: Row


def read_table(path: str, templates: Sequence[str], inputs: Sequence[str] = (), all_rows: bool = False) -> Values:
    """Reads a table for the words in `templates`, where the names of `inputs` are placeholders too.

    With `all_rows`, no row below the header is refused for how it looks.
    """
    source = source_name(path)
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    text = _without_wrapping(text)
    wanted = set(names_in(templates))
    try:
        _, delimiter, header = _find_header(text, wanted, source)
        _check_delimiter(header, text, wanted, source)
        _check_columns(header, wanted, templates, inputs, source)
        rows, skipped = list[Row](), list[Row]()
        for row in _rows(text, delimiter):
            if row.line != header.line:
                (skipped if row.line < header.line or _is_no_row(row, header) else rows).append(row)
    except csv.Error as error:
        raise InvalidArgument(f"{source} is not a table that can be read: {error}") from None
    columns = header.cells
    named = [place for place, column in enumerate(columns) if column]
    used = _places_of(wanted, columns)
    _check_above_header([row for row in skipped if row.line < header.line], header, rows, used, source)
    _check_row_names(header, rows, source)
    needed, width = max(used, default=named[0]), len(columns)
    for row in rows:
        if row.has_stray_quote or len(row.cells) != width:
            _check_cells(row, columns, needed, source)
    cells = (
        row.cells
        if len(row.cells) == len(named) == width
        else [row.cells[place] if place < len(row.cells) else "" for place in named]
        for row in rows
    )
    found = Values(checked(cells, source), [columns[place] for place in named])
    if not all_rows and (strays := sorted(_strays(header, rows, delimiter, used))):
        line, problem = strays[0]
        others = sorted({other for other, _ in strays} - {line})
        more = f" (also in doubt: {_lines(others)})" if others else ""
        raise InvalidArgument(f"{source}, line {line}: {problem}, or add --all-rows if the table is right{more}")
    return found._replace(doubts=list(_doubts(found, wanted, skipped, source)))


def _without_wrapping(text: str) -> str:
    """Blanks Excel's first line, `sep=;`, and a Markdown fence around the table. Line numbers stay as they were."""
    if fenced := re.fullmatch(r"(?s)(\s*)```\w*(\n.*\n)```\s*", text):
        return fenced[1] + fenced[2]
    return re.sub(r"\Asep=[,;|\t]+\n", "\n", text)


def _places_of(wanted: set[str], columns: Sequence[str]) -> list[int]:
    return sorted({place for name in wanted for place in find_columns(name, columns)[0]})


def _doubts(found: Values, wanted: set[str], skipped: Sequence[Row], source: str) -> Iterator[str]:
    if skipped:
        lines = _lines([row.line for row in skipped])
        yield f"{source}: skipped {count_of(len(skipped), 'line')} of titles, comments or repeated headers ({lines})"
    for place in _places_of(wanted, found.columns):
        if empty := [number for number, row in enumerate(found.rows, 1) if not row[place]]:
            tasks, placeholder = count_of(len(empty), "task"), placeholders_for([found.columns[place]])
            yield f"{source}: {placeholder} is empty for {tasks}; the first is task {empty[0]}"


def _lines(numbers: Sequence[int]) -> str:
    listed = ", ".join(map(str, numbers[:_LINES_NAMED])) + ", …" * (len(numbers) > _LINES_NAMED)
    return f"line{'s' * (len(numbers) > 1)} {listed}"


def _find_header(text: str, wanted: set[str], source: str) -> _Header:
    """Picks the row with the most wanted columns. Among equals it takes the widest, and then the first."""
    headers: list[_Header] = []
    for delimiter in _DELIMITERS:
        rows = itertools.islice(_rows(text, delimiter), _ROWS_ABOVE_HEADER)
        candidates = (_Header(_fit(row.cells, wanted), delimiter, row) for row in rows)
        headers += filter(None, [max(candidates, key=lambda header: header.fit, default=None)])
    if not headers:
        raise InvalidArgument(f"{source} has no values, so there is nothing to run")
    best = max(headers, key=lambda header: header.fit)
    if best.fit[0] == 0 and _has_one_column(text):
        return headers[0]._replace(row=next(_rows(text, headers[0].delimiter)))
    for rival in headers:
        is_tie = best.fit[0] and rival.fit == best.fit and rival.row.cells != best.row.cells
        if is_tie and not rival.row.has_stray_quote:
            ways = f"{_DELIMITERS[best.delimiter]} or by {_DELIMITERS[rival.delimiter]}"
            raise InvalidArgument(f"{source}: cannot tell whether its columns are parted by {ways}; keep to one")
    return best


def _has_one_column(text: str) -> bool:
    return not any(delimiter in text.lstrip().partition("\n")[0] for delimiter in _DELIMITERS)


def _fit(cells: list[str], wanted: set[str]) -> tuple[int, int, bool]:
    """Scores a row as the header. A name with a wrong ending counts too, so that the refusal is about the right row."""
    found = sum(bool(find_columns(name, cells)[0] or column_before_ending(name, cells)) for name in wanted)
    return found, sum(map(bool, cells)), len(cells) > 1


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not blank.

    The csv module lets a stray quote swallow the rows after it, so a pattern first finds where each row ends.
    A comment, and a line whose quotes do not balance, end with the line.
    """
    padding = _PADDING.replace(delimiter, "")
    cell = rf' *+(?:"(?:[^"]++|"")*+"[{padding}]*+|(?!")[^{delimiter}\n]*+)'
    pattern = rf'(?:(?:[^"\n]*+|(?! *#+ ){cell}(?:[{delimiter}]{cell})*+)(?=\n|\Z)|(?P<line>[^\n]*))\n?'
    dialect = csv.reader([], delimiter=delimiter, skipinitialspace=True).dialect
    line, follows_blank = 1, False
    for match in re.finditer(pattern, text):
        typed = match[0].removesuffix("\n")
        cells = next(csv.reader([typed], dialect)) if '"' in typed else typed.split(delimiter)
        cells = [cell.strip(_PADDING) for cell in cells]
        has_stray_quote = match["line"] is not None and not _COMMENT.match(typed)
        if is_row := any(cells) or has_stray_quote:
            yield Row(line, typed, cells if any(cells) else ['"'], follows_blank, has_stray_quote)
        line, follows_blank = line + match[0].count("\n"), not is_row


def _is_no_row(row: Row, header: Row) -> bool:
    """Whether the line is a comment, a ruled line or a repeated header."""
    if not row.text[0].isalnum() and (_COMMENT.match(row.text) or _RULED_LINE.match(row.text)):
        return True
    if len(header.cells) == 1:  # A value may differ from its column's name by case alone, as X does from x.
        return row.cells in (header.cells, [header.cells[0].lstrip("# ")])
    if fold(row.cells[0]) != fold(header.cells[0]):
        return False
    pairs = itertools.zip_longest(row.cells, header.cells, fillvalue="")
    return all(fold(cell) == fold(column) for cell, column in pairs)


def _check_delimiter(header: Row, text: str, wanted: set[str], source: str) -> None:
    """Refuses a table whose cells are parted by spaces, as R's write.table leaves them."""
    first, second, *_ = [*text.lstrip().split("\n", 2), ""]
    is_quoted = first.startswith('"') and _QUOTED_THEN_SPACED.match(second)
    has_wanted_words = not _places_of(wanted, header.cells) and _places_of(wanted, first.split())
    if _has_one_column(text) and len(second.split()) > 1 and (is_quoted or has_wanted_words):
        advice = f"part them by commas or tabs, or {_R_ADVICE}"
        raise InvalidArgument(f"{source}: its cells seem parted by spaces, as R's write.table leaves them; {advice}")


def _check_row_names(header: Row, rows: list[Row], source: str) -> None:
    """Refuses rows with one more cell than the header. R's row names and unquoted delimiters look alike."""
    if all(len(row.cells) == len(header.cells) + 1 for row in rows) and any(row.cells[-1] for row in rows):
        problem = "each row has one more cell than this header, as when R's write.table adds row names"
        advice = f"name that column, or {_R_ADVICE}. If values hold the delimiter, put them in quotes"
        raise InvalidArgument(f"{source}, line {header.line}: {problem}; {advice}")


def _check_columns(header: Row, wanted: set[str], templates: Sequence[str], inputs: Sequence[str], source: str) -> None:
    if header.has_stray_quote:
        raise InvalidArgument(f"{source}, line {header.line}: a quote does not enclose its cell; {_QUOTE_ADVICE}")
    columns = [column for column in header.cells if column]
    offered = placeholders_for(columns)
    if uses_whole_value(templates) and len(columns) > 1:
        raise InvalidArgument(f"{source} has several columns, so {{}} could be any; name one: {offered}")
    check_names(templates, columns, inputs)
    if not uses_whole_value(templates) and not _places_of(wanted, columns):
        raise InvalidArgument(f"the command names no column of {source}; it has {offered}")
    if twice := next((name for name in sorted(wanted) if len(find_columns(name, columns)[0]) > 1), None):
        raise InvalidArgument(f"{source} has two columns that {{{twice}}} could mean; spell one exactly, or rename it")


def _check_above_header(above: list[Row], header: Row, rows: list[Row], used: list[int], source: str) -> None:
    """Refuses data rows and other tables above the header, where only titles may be skipped."""
    used_names = {fold(header.cells[place]) for place in used}
    for row in above[:-1]:
        if used and used_names <= set(map(fold, row.cells)) and not _COMMENT.match(row.text):
            problem = f"this is a second header, after line {row.line}; put each table in a file of its own"
            raise InvalidArgument(f"{source}, line {header.line}: {problem}")
    if row_above := next(rows_like([row for row in above if not _is_no_row(row, header)], header, rows), None):
        problem = f"this looks like a row, but the header is line {header.line}"
        raise InvalidArgument(f"{source}, line {row_above.line}: {problem}; move it below, or begin it with '# '")


def _check_cells(row: Row, columns: list[str], needed: int, source: str) -> None:
    """Refuses a row with a stray quote, extra cells, or no cell for `needed`, the last column that is used."""
    if row.has_stray_quote:
        problem = f"a quote does not enclose its cell; {_QUOTE_ADVICE}"
    elif any(row.cells[len(columns) :]):
        problem = "it has more cells than the header; put quotes around values, or begin a note with '# '"
    elif len(row.cells) <= needed:
        problem = f"there is no cell for the column {columns[needed]!r}; add one, or begin a note with '# '"
    else:
        return
    raise InvalidArgument(f"{source}, line {row.line}: {problem}")


def _strays(header: Row, rows: list[Row], delimiter: str, used: list[int]) -> Iterator[tuple[int, str]]:
    """Yields each line that may be something else than it is read as, with the problem and its fix."""
    width = max(place for place, column in enumerate(header.cells, 1) if column)
    if not used and _may_be_no_header(header, rows):
        yield header.line, f"{header.text[:60]!r} would be the header; put a column's name above it, use --each-line"
    for row in (header, *rows):
        if "\n" in row.text and _has_swallowed_rows(row, header, delimiter):
            last = row.line + row.text.count("\n")
            yield row.line, f"a quote makes one row of lines {row.line} to {last}, which look like several; remove it"
    for row in rows:
        if row.text.lstrip().startswith("#"):
            yield row.line, "it begins with #; put a space after the # to skip it, put the cell in quotes to run it"
        elif any(row.cells[width:]):
            yield row.line, "it has a cell beyond the last column; name that column, put quotes around values"
    for row, look in stray_rows(header, rows, used):
        if not row.text.lstrip().startswith("#"):
            yield row.line, f"{row.text[:60]!r} looks like {look}; remove it, begin it with '# '"


def _may_be_no_header(header: Row, rows: list[Row]) -> bool:
    """Whether the first line of a one-column table may be a value, a title or a comment."""
    is_title = (rows[0].follows_blank and not rows[-1].follows_blank) or _COMMENT.match(header.text)
    has_digit_or_path = re.search(r"[\d./]", header.text) is not None
    is_like_the_rows = any(rows_like([header], header, rows))
    return (has_digit_or_path and is_like_the_rows) or bool(is_title and " " in header.cells[0].lstrip("# "))


def _has_swallowed_rows(row: Row, header: Row, delimiter: str) -> bool:
    """Whether a cell with line breaks is really several rows between two stray quotes."""
    is_spaced = f"{delimiter} " in header.text
    between_cells = re.compile(re.escape(delimiter) + ("" if is_spaced or delimiter == "\t" else "(?! )"))
    lines = re.sub(r'(?<![^,;|\t\n])"[^"\n]*"(?![^,;|\t\n])', "cell", row.text).split("\n")
    first, *rest = (len(between_cells.split(line)) for line in lines)
    width = sum(map(bool, header.cells))
    return width > 1 and first >= width and max(rest) >= width
