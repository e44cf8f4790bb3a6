"""Terminal escape codes. This is the only module that parses them.

`without_colours` drops codes, `PlainText` and `resolve` give the text that a terminal would be left showing, and
`Screen` gives that text with its colours. `Screen` also obeys codes that move the cursor between rows.
"""

import codecs
import functools
import itertools
import re
from collections.abc import Iterable
from typing import AnyStr

import msgspec
from msgspec.structs import replace

from jobtape._base.text import printable

_MAX_LINE_CHARS = 1 << 20
_MAX_ROWS_UP = 200
_MAX_COLUMNS_MOVED = 500

_CSI = r"\x1b\[[0-?]*[ -/]*[@-~]"  # A control sequence sets colours, erases or moves the cursor.
COLOUR = r"\x1b\[[0-9;:]*[mK]"  # Compilers and grep follow each colour with the code that erases to the right.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ANY_CODE = re.compile(
    rf"({_CSI}"
    r"|\x1b[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)"  # These hold titles, links and other strings.
    r"|\x1b[ -/]*[0-~]"
    rf"|{_CONTROL.pattern})"
)
_MOVE = re.compile(r"\x1b\[(\d{0,6})([A-GJK])")
_STYLING = re.compile(r"\x1b\[([\d;:]{0,100})m")
_STYLE_CHANGES: dict[int, dict[str, object]] = {
    1: {"bold": True},
    2: {"dim": True},
    3: {"italic": True},
    4: {"underline": True},
    7: {"inverse": True},
    22: {"bold": False, "dim": False},
    23: {"italic": False},
    24: {"underline": False},
    27: {"inverse": False},
    39: {"fg": None},
    49: {"bg": None},
    **{30 + number: {"fg": number} for number in range(8)},
    **{40 + number: {"bg": number} for number in range(8)},
    **{90 + number: {"fg": 8 + number} for number in range(8)},
    **{100 + number: {"bg": 8 + number} for number in range(8)},
}


def without_colours(text: AnyStr) -> AnyStr:
    if isinstance(text, str):
        return re.sub(COLOUR, "", text) if "\x1b" in text else text
    return re.sub(COLOUR.encode(), b"", text) if b"\x1b" in text else text


def without_sequences(data: bytes) -> bytes:
    """Drops every control sequence unobeyed, and the choice of character set that `tput sgr0` adds to one."""
    return re.sub(rf"{_CSI}|\x1b\(B".encode(), b"", data) if b"\x1b" in data else data


def spell_out_controls(text: str) -> str:
    """Makes text safe to print on a terminal: it loses its colours, and its other control characters are escaped."""
    return _CONTROL.sub(lambda control: printable(control[0]), without_colours(text).replace("\r\n", "\n"))


class PlainText:
    """Resolves colours, carriage returns, backspaces and erased lines. Bad bytes become U+FFFD.

    A line is given out when it ends, since until then it can be overwritten. Past a million characters
    it is given out in parts.
    """

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._open_line = ""

    def feed(self, data: bytes) -> str:
        text = self._open_line + self._decoder.decode(data)
        ended, newline, self._open_line = text.rpartition("\n")
        plain = resolve(ended) + newline
        if len(self._open_line) > _MAX_LINE_CHARS:
            drawn, redrawn, rest = self._open_line.rpartition("\r")
            self._open_line = resolve(drawn) + redrawn + rest
        if len(self._open_line) > _MAX_LINE_CHARS:
            plain, self._open_line = plain + resolve(self._open_line), ""
        return plain

    def flush(self) -> str:
        text, self._open_line = self._open_line + self._decoder.decode(b"", final=True), ""
        return resolve(text)


def resolve(text: str) -> str:
    """Returns the text as a terminal would leave it, with no control characters but newlines and tabs."""
    if not _CONTROL.search(text):
        return text
    return "\n".join(_resolve_line(line) if _CONTROL.search(line) else line for line in text.split("\n"))


def _resolve_line(line: str) -> str:
    shown: list[str] = []
    column, parts = 0, _ANY_CODE.split(line)
    erased_at = max((index for index, part in enumerate(parts) if part == "\x1b[2K"), default=0)
    for index, part in enumerate(parts):
        if index % 2 == 0 and index < erased_at:  # Drawing what will be erased could take the square of its length.
            column += len(part)
        elif index % 2 == 0:
            shown += " " * (column - len(shown)) if part else ""
            shown[column : column + len(part)] = part
            column += len(part)
        elif part in ("\r", "\x1b[G", "\x1b[0G", "\x1b[1G"):
            column = 0
        elif part == "\b":
            column = max(0, column - 1)
        elif part in ("\x1b[K", "\x1b[0K"):
            del shown[column:]
    return "".join(shown)


class StyledText(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """Text in one style. A colour is one of the terminal's 16, or `#rrggbb`."""

    text: str = ""
    fg: int | str | None = None
    bg: int | str | None = None
    bold: bool = False
    dim: bool = False
    italic: bool = False
    underline: bool = False
    inverse: bool = False
    match: bool = False


_PLAIN = StyledText()


class ScreenRow:
    """A row of the screen, with a style for each character. `drawn_by` numbers the line that last changed it."""

    def __init__(self, drawn_by: int = -1) -> None:
        self.text = ""
        self.drawn_by = drawn_by
        self._styles: list[StyledText] = []

    def draw(self, column: int, text: str, style: StyledText) -> None:
        end = column + len(text)
        self._styles += [_PLAIN] * (column - len(self.text))
        self._styles[column:end] = [style] * len(text)
        self.text = self.text[:column].ljust(column) + text + self.text[end:]

    def erase_from(self, column: int) -> None:
        self.text = self.text[:column]
        del self._styles[column:]

    def spans(self, matches: Iterable[tuple[int, int]] = (), columns: slice = slice(None)) -> list[StyledText]:
        """Returns the runs of one style within `columns`, with the ranges in `matches` highlighted."""
        styles = self._styles.copy()
        for start, end in matches:
            styles[start:end] = map(_as_match, styles[start:end])
        spans, column = [], columns.start or 0
        for style, run in itertools.groupby(styles[columns]):
            end = column + len(list(run))
            spans.append(replace(style, text=self.text[column:end]))
            column = end
        return spans


class Screen:
    """A screen with no width or height. Rows above the first are added when the cursor goes there."""

    def __init__(self) -> None:
        self.rows: list[ScreenRow] = []
        self.first_row = self.lines_fed = 0
        self._rows_up = -1  # This counts from the last row.
        self._column = 0
        self._style = _PLAIN

    @property
    def cursor_row(self) -> int:
        """The row that the next line will begin on. The first line began on row 0, and those above are negative."""
        return self.first_row + len(self.rows) - 1 - self._rows_up

    def feed(self, line: str) -> None:
        """Draws one line, which has no newline in it."""
        if self._rows_up < 0:
            self.rows.append(ScreenRow(self.lines_fed))
            self._rows_up = 0
        for index, part in enumerate(_ANY_CODE.split(line) if _CONTROL.search(line) else [line]):
            if index % 2:
                self._apply_code(part)
            elif part:
                self._row.draw(self._column, part, self._style)
                self._row.drawn_by = self.lines_fed
                self._column += len(part)
        self._rows_up, self._column = self._rows_up - 1, 0
        self.lines_fed += 1

    @property
    def _row(self) -> ScreenRow:
        return self.rows[-1 - self._rows_up]

    def _apply_code(self, code: str) -> None:
        if code == "\r":
            self._column = 0
        elif code == "\b":
            self._column = max(0, self._column - 1)
        elif styling := _STYLING.fullmatch(code):
            self._style = _apply_styling(self._style, styling[1])
        elif move := _MOVE.fullmatch(code):
            (self._erase if move[2] in "JK" else self._move)(move[2], int(move[1] or 0))

    def _move(self, command: str, count: int) -> None:
        count = max(1, count)
        if command in "AF":
            self._rows_up = min(self._rows_up + count, _MAX_ROWS_UP)
            self.rows[:0] = added = [ScreenRow() for _ in range(self._rows_up + 1 - len(self.rows))]
            self.first_row -= len(added)
        elif command in "BE":
            self._rows_up = max(0, self._rows_up - count)
        if command in "AB":  # Without this limit, one long line would pad out every row that the cursor visits.
            self._column = min(self._column, max(len(self._row.text), _MAX_COLUMNS_MOVED))
        elif command in "EF":
            self._column = 0
        elif command == "D":
            self._column = max(0, self._column - count)
        elif command in "CG":
            column = self._column + count if command == "C" else count - 1
            self._column = min(column, max(self._column, _MAX_COLUMNS_MOVED))

    def _erase(self, command: str, mode: int) -> None:
        # Clearing the whole screen is ignored: what it would hide is what people come to read.
        if mode == 0 or (mode, command) == (2, "K"):
            self._row.erase_from(0 if mode else self._column)
            self._row.drawn_by = self.lines_fed
        if (mode, command) == (0, "J"):
            for row in self.rows[len(self.rows) - self._rows_up :]:
                row.erase_from(0)
                row.drawn_by = self.lines_fed


@functools.lru_cache(maxsize=256)
def _as_match(style: StyledText) -> StyledText:
    return replace(style, match=True)


@functools.lru_cache(maxsize=1024)
def _apply_styling(style: StyledText, parameters: str) -> StyledText:
    parameters = re.sub(r"([34]8:2):\d*(:\d*:\d*:\d*)", r"\1\2", parameters)  # This drops a colour space.
    parameters = re.sub(r"(?<![\d:])4:(\d)", lambda found: "24" if found[1] == "0" else "4", parameters)
    numbers = (int(number or 0) for number in re.split("[;:]", parameters))
    for number in numbers:
        if number == 0:
            style = _PLAIN
        elif number in (38, 48, 58):
            is_indexed = next(numbers, None) == 5
            colour = _palette_colour(next(numbers, 0)) if is_indexed else _hex_colour(next(numbers, 0) for _ in "rgb")
            style = replace(style, fg=colour) if number == 38 else replace(style, bg=colour) if number == 48 else style
        else:
            style = replace(style, **_STYLE_CHANGES.get(number, {}))
    return style


def _palette_colour(number: int) -> int | str:
    if number < 16:
        return number
    if number >= 232:
        return _hex_colour([8 + 10 * (number - 232)] * 3)
    levels = ((number - 16) // step % 6 for step in (36, 6, 1))
    return _hex_colour(level and 55 + 40 * level for level in levels)


def _hex_colour(channels: Iterable[int]) -> str:
    return "#" + "".join(f"{min(channel, 255):02x}" for channel in channels)
