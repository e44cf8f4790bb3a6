"""Finds the rows of a table that may not belong to it: totals, notes, units and other sections.

Each cell has a kind, such as a number, a file's name or a word. A row is compared with the table by those kinds,
column by column. These are guesses, so they only ever lead to a refusal, and never to a row being left out.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtape._batch.commands.template import fold

# A cell's kind is the first of these that it matches. All that is left is a phrase.
_KINDS = re.compile(
    r"""(?isx)
      (?P<empty>)
    | (?P<missing> n/?a | nan | null | none | \#n/a | [-.?] )
    | (?P<date> \d+[-/.:]\d+[-/.:]\d[-\d/.:+ tz]* )
    | (?P<number> [-+<>~$€£(]{0,2} \.?\d[\d.,'\s]* (?:e[-+]?\d+)? [%$€£)]? | -?inf )
    | (?P<file> .*\.[a-z]\w{0,7} | [~.]{0,2}/.* | \w+://.* )
    | (?P<word> [^\s\d]+ )
    | (?P<identifier> \S+ )
    """
)
_WORDY = frozenset({"word", "phrase"})
_WEIGHTS = {"word": 0, "phrase": 0, "file": 2}  # Titles and headers have words too, but hardly a file's name.
_BLANK = frozenset({"empty", "missing"})
_TOTAL = re.compile(r"(?i)(?:grand |sub-?)?(?:totals?|totale|totaal|gesamt|summe)\W*")
_SUMMARY = re.compile(r"(?i)\b(?:(?:sub)?totals?|sum|mean|average|avg|median|overall|count|sd|stdev)\b|\Aall\Z")
_UNIT = re.compile(
    r"(?i)[(\[].*[)\]]|[kmgcµμunp]?(?:g|l|m|s|mol|hz|b|bp)(?:/\w+)?|%|°\w|h|min|sec|(?:second|minute|hour|day|year)s?"
    r"|units?|counts?|reads|int|integer|float|double|number|numeric"
)
_EXTREME = re.compile(r"(?i)(?:min|max)(?:imum)?")
_END = re.compile(r"(?i)\W*(?:end(?: of \w+)?|eof)\W*")
_WORDS_IN_A_NOTE = 3
_FOOTER_ROWS = 3
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class Row(NamedTuple):
    """A row of a table. `text` is the row as the file has it, and `line` is where it begins."""

    line: int
    text: str
    cells: list[str]
    follows_blank: bool = False
    has_stray_quote: bool = False


class _Likeness(NamedTuple):
    """How many of a row's cells look like their column's data, look like labels instead, or are oddly empty."""

    alike: int
    unlike: int
    gaps: int


class _Columns:
    """The kinds of cell that some rows have in each column."""

    def __init__(self, width: int, rows: Iterable[Sequence[str]] = ()) -> None:
        self.kinds: list[set[str]] = [set() for _ in range(width)]
        for kinds in rows:
            self.add(kinds)

    def add(self, kinds: Sequence[str]) -> None:
        for seen, kind in zip(self.kinds, kinds, strict=True):
            seen.add(kind)

    def compare(self, kinds: Sequence[str]) -> _Likeness:
        alike = unlike = gaps = 0
        for seen, kind in zip(self.kinds, kinds, strict=True):
            if kind in _BLANK:
                gaps += kind == "empty" and not seen & _BLANK
            elif kind in seen:
                alike += _WEIGHTS.get(kind, 1)
            elif not seen & _WORDY and seen - _BLANK:
                unlike += kind in (*_WORDY, "identifier")
        return _Likeness(alike, unlike, gaps)

    def gaps_in(self, kinds: Sequence[str], places: Iterable[int]) -> list[int]:
        """Returns the columns among `places` in which only this row is empty."""
        return [place for place in places if kinds[place] == "empty" and "empty" not in self.kinds[place]]

    def count_new(self, kinds: Sequence[str]) -> int:
        """Counts the cells that are of a kind that their column has not had."""
        return sum(kind not in seen | _BLANK for kind, seen in zip(kinds, self.kinds, strict=True))


def stray_rows(header: Row, rows: Sequence[Row], used: Sequence[int]) -> Iterator[tuple[Row, str]]:
    """Yields each row that may not be one of the table's, with what it looks like. The command has `used` columns."""
    width, names = len(header.cells), [fold(cell) for cell in header.cells if cell]
    kinds = _kinds_of(rows, width)
    is_double_spaced = len(rows) > 2 and all(row.follows_blank for row in rows[1:])
    above, below = _Columns(width), _Columns(width, set(kinds[1:]))
    accepted: set[tuple[str, ...]] = set()
    last = len(rows) - 1
    footer = min(last, max(2, len(rows) - _FOOTER_ROWS))
    lists_statistics = _SUMMARY.match(rows[0].cells[0]) or _EXTREME.fullmatch(rows[0].cells[0])
    for index, row in enumerate(rows):
        is_first, is_last = index == 0, index == last
        is_set_apart = row.follows_blank and not is_double_spaced and not is_first
        others = below if is_first else above
        is_usual = kinds[index] in accepted and not is_set_apart and len(row.cells) > 1
        if _names_columns(row, kinds[index], names):
            yield row, "another header"
        elif len(rows) == 1 or (is_usual and index < footer):
            continue
        elif is_first and _is_units(row, kinds[index], others):
            yield row, "a row of units"
        elif _is_totals(row, kinds[index], others, is_set_apart, is_first or is_last) or (
            index >= footer and not lists_statistics and _is_plain_summary(row, kinds[index])
        ):
            yield row, "a row of totals"
        elif index >= footer and _is_closing_note(row, kinds[index], others):
            yield row, "a note"
        elif is_usual:
            continue
        elif _is_note(row, kinds[index], others, rows[index - 1], is_set_apart or is_last):
            yield row, "a note"
        elif (is_set_apart or index > 1) and _is_other_section(kinds[index : index + 2], others, is_set_apart):
            yield row, "the start of another section"
        elif is_last and (lacking := others.gaps_in(kinds[index], used)):
            yield row, f"a note or totals, as no other row lacks {header.cells[lacking[0]]!r}"
        else:
            above.add(kinds[index])
            accepted.add(kinds[index])


def rows_like(candidates: Sequence[Row], header: Row, rows: Sequence[Row]) -> Iterator[Row]:
    """Yields those of `candidates` that look like the table's rows, and not like a title."""
    width = len(header.cells)
    columns = _Columns(width, _kinds_of(rows[:1000], width))
    for row, kinds in zip(candidates, _kinds_of(candidates, width), strict=True):
        alike, _, gaps = columns.compare(kinds)
        new_kinds = columns.count_new(kinds)
        is_wide_enough = sum(map(bool, row.cells)) >= min(2, sum(map(bool, header.cells)))
        is_alike = alike >= new_kinds if alike else not (new_kinds or gaps or header.follows_blank)
        if is_alike and is_wide_enough and not any(row.cells[width:]):
            yield row


def _kinds_of(rows: Sequence[Row], width: int) -> list[tuple[str, ...]]:
    """Returns the kinds of each row's cells. Rows that differ only in digits share the work, and most rows do."""
    known: dict[bytes, tuple[str, ...]] = {}
    found = []
    for row in rows:
        shape = row.text.encode(errors="surrogatepass").translate(_DIGITS_AS_ZEROS)
        if shape not in known:
            known[shape] = (*map(_kind, row.cells[:width]), *["empty"] * (width - len(row.cells)))
        found.append(known[shape])
    return found


def _kind(cell: str) -> str:
    if cell.isdecimal():  # The commonest cells are spared the pattern.
        return "number"
    if cell.isalpha() and len(cell) > len("null"):
        return "word"
    match = _KINDS.fullmatch(cell)
    return str(match.lastgroup) if match else "phrase"


def _names_columns(row: Row, kinds: Sequence[str], names: Sequence[str]) -> bool:
    if len(names) == 1 or "number" in kinds or "file" in kinds:
        return False
    cells = [fold(cell) for cell in row.cells if cell]
    named = set(names).intersection(cells)
    return cells[0] == names[0] or len(named) > 1 or (row.follows_blank and names[0] in named)


def _is_totals(row: Row, kinds: Sequence[str], others: _Columns, is_set_apart: bool, is_at_an_end: bool) -> bool:
    """Whether a row is numbers after a summary label or none. A sample called Total has other text as well."""
    if kinds[0] in ("identifier", "file"):
        return False
    texts = [place for place, kind in enumerate(kinds) if kind != "number" and kind not in _BLANK]
    if not texts:
        return is_at_an_end and kinds[0] == "empty" and not others.kinds[0] & _BLANK
    label = row.cells[texts[0]]
    is_summary = _TOTAL.fullmatch(label) or (kinds[texts[0]] in _WORDY and _SUMMARY.search(label))
    if not is_summary or any(kinds[place] in others.kinds[place] for place in texts[1:]):
        return False
    _, unlike, gaps = others.compare(kinds)
    is_titled = label[0].isupper() or _TOTAL.fullmatch(label)  # A plain `mean` may be a parameter's value.
    return bool(is_set_apart or unlike or gaps or (is_at_an_end and is_titled))


def _is_plain_summary(row: Row, kinds: Sequence[str]) -> bool:
    """Whether it is a label such as `mean`, and then only numbers."""
    return kinds[0] in _WORDY and set(kinds[1:]) - _BLANK == {"number"} and _SUMMARY.match(row.cells[0]) is not None


def _is_closing_note(row: Row, kinds: Sequence[str], others: _Columns) -> bool:
    """Whether it is `END`, or has a count or a date among words, and lacks a cell that the rows above have."""
    is_new_phrase = kinds[0] == "phrase" and "phrase" not in others.kinds[0]
    is_closing = _END.fullmatch(row.cells[0]) or (is_new_phrase and re.search(r"\d", row.cells[0]))
    return bool(is_closing and others.compare(kinds).gaps)


def _is_units(row: Row, kinds: Sequence[str], others: _Columns) -> bool:
    alike, unlike, gaps = others.compare(kinds)
    cells = zip(row.cells, kinds, others.kinds, strict=False)
    over_numbers = [cell for cell, kind, seen in cells if kind not in _BLANK and seen - _BLANK == {"number"}]
    if alike or not unlike:
        return gaps > 0 and _BLANK.issuperset(kinds)
    is_labelled = row.cells[0].lower() in ("-", "id", "name", "unit", "units")
    return any(map(_UNIT.fullmatch, over_numbers)) or (bool(over_numbers) and (is_labelled or unlike + gaps > 1))


def _is_note(row: Row, kinds: Sequence[str], others: _Columns, neighbour: Row, may_be_below: bool) -> bool:
    """Whether a row lacks the table's delimiters, or is prose without the data that the other rows have."""
    alike, unlike, gaps = others.compare(kinds)
    if len(row.cells) == 1 and len(neighbour.cells) > 1 and gaps:
        return not alike
    place, text = next((place, cell) for place, cell in enumerate(row.cells) if cell)
    is_new_phrase = place < len(kinds) and kinds[place] == "phrase" and "phrase" not in others.kinds[place]
    is_prose = is_new_phrase and len(text.split()) >= _WORDS_IN_A_NOTE
    is_heading = re.search(r":(?: |\Z)|\A[(\[].*[)\]]\Z|\A\* ", text) is not None
    if len(kinds) == 1:
        return (is_prose and may_be_below) or (is_new_phrase and is_heading)
    is_long = len(text.split()) >= len(neighbour.cells[0].split()) + _WORDS_IN_A_NOTE
    return bool(gaps or unlike) and not alike and (is_prose or is_heading or is_long)


def _is_other_section(this_and_next: Sequence[Sequence[str]], others: _Columns, is_set_apart: bool) -> bool:
    """Whether a row starts another section. Less evidence is needed after a blank row."""
    kinds, *following = this_and_next
    alike, unlike, gaps = others.compare(kinds)
    next_differs = any(map(others.count_new, following))
    if next_differs and not alike and (is_set_apart or unlike):
        return True
    if following and not next_differs and "number" in kinds:  # No header has numbers, and the rows go on as before.
        return False
    if is_set_apart:
        return unlike >= max(1, alike) or (gaps > 0 and not alike)
    return unlike > 1 and not alike
