"""Placeholders, and how a task's values take their places as text, whatever they hold."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument
from jobtape._batch.commands.quoting import Spot, spot_between
from jobtape._inputs.spec import with_paths

VALUE = "value"
"""The one column of a list of values."""

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}\n]*)\}")
_AWK = re.compile(r"\b[gmn]?awk\b")
_AWK_STATEMENTS = ("print", "next", "nextfile", "exit", "getline", "break", "continue")
_GO_BLOCK = re.compile(r"\{\{-? *(?:range|if|with|block|define) ")
_GO_KEYWORDS = ("end", "else", "break", "continue")
_ENDING = re.compile(r"(\w[\w ./()%-]*?)(?!\+\+|--)([^\w\s;,)+-]+|[+-]|[%#/].*) *")  # awk's `{n++}` has none.
_COLUMNS_OFFERED = 12
_BASH = ("bash", "-e", "-o", "pipefail", "-c")
_CUTS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": lambda path: os.path.splitext(path)[0],
    "/": lambda path: os.path.basename(path.rstrip("/")),
    "/.": lambda path: os.path.splitext(os.path.basename(path.rstrip("/")))[0],
}


class Filling(NamedTuple):
    """What one task puts in a template. `inputs` are the paths of its staged inputs, by name."""

    number: int
    row: Sequence[str]
    inputs: dict[str, str] = {}  # noqa: RUF012


_Part = str | Callable[[Filling], str]


class Template:
    """One word. `columns` are a table's, and any braces that name nothing stay as they were typed.

    If it `has_escapes`, then `{{word}}` gives `{word}`, an exact name wins, and `{column/.}` cuts the cell.
    """

    def __init__(
        self, text: str, columns: Sequence[str] = (), inputs: Sequence[str] = (), has_escapes: bool = False
    ) -> None:
        self.columns_used: set[int] = set()
        self.unknown_names: list[str] = []
        self._parts: list[_Part] = []
        literal, done = "", 0
        for match in _PLACEHOLDER.finditer(text):
            name, literal, done = match[1], literal + text[done : match.start()], match.end()
            if has_escapes and _is_doubled(match) and name not in (*_CUTS, "#"):
                is_go = name in _GO_KEYWORDS and _GO_BLOCK.search(text)
                literal += name if _reads_as_a_column(name, columns) and not is_go else match[0]
            elif part := self._part(name, columns, inputs, has_escapes):
                self._parts += (literal, part)
                literal = ""
            else:
                self.unknown_names.append(name)
                literal += match[0]
        self._parts.append(literal + text[done:])

    @property
    def is_constant(self) -> bool:
        return len(self._parts) == 1

    def fill(self, filling: Filling) -> str:
        return "".join([part if isinstance(part, str) else part(filling) for part in self._parts])

    def fill_script(self, filling: Filling) -> list[str]:
        """A bash command. A value that bash would read as more than text stays out of the script, as an argument."""
        script, arguments = "", list(filling.row)
        for part, spot in zip(self._parts, self._spots, strict=True):
            text = part if isinstance(part, str) else part(filling)
            if spot and not spot.takes_as_text(text):
                arguments += [text] * (text not in arguments)
                text = spot.reference_to(f"_values[{arguments.index(text)}]")
            script += text
        return [*_BASH, '_values=("$@"); ' * ("${_values[" in script) + script, "bash", *arguments]

    @functools.cached_property
    def _spots(self) -> list[Spot | None]:
        """One for each part that is a placeholder."""
        texts = [part if isinstance(part, str) else "-" for part in self._parts]
        return [
            None if isinstance(part, str) else spot_between("".join(texts[:at]), texts[at + 1])
            for at, part in enumerate(self._parts)
        ]

    def _part(self, name: str, columns: Sequence[str], inputs: Sequence[str], has_escapes: bool) -> _Part | None:
        if name == "#":
            return lambda filling: str(filling.number)
        if name in inputs:
            return lambda filling: filling.inputs[name]
        if name in _CUTS:
            places, ending = [0], name
        else:
            places, ending = find_columns(name, columns) if has_escapes else (_places_like(name, columns), "")
        if not places:
            return None
        place, cut = places[-1], _CUTS[ending]
        self.columns_used.add(place)
        return lambda filling: cut(filling.row[place])


class Command:
    """`columns` is None for a command that has no values, whose `{}` is then its own."""

    def __init__(
        self,
        words: Sequence[str],
        is_shell: bool,
        columns: Sequence[str] | None,
        inputs: Sequence[str] = (),
        has_escapes: bool = False,
    ) -> None:
        self._is_shell = is_shell
        self._literal = list(words) if columns is None else None
        texts = [" ".join(words)] if is_shell else words
        self.templates = [Template(text, columns or (), inputs, has_escapes) for text in texts]

    @property
    def has_one_program(self) -> bool:
        return self._is_shell or self._literal is not None or self.templates[0].is_constant

    def fill(self, filling: Filling) -> list[str]:
        if self._literal is not None:
            return with_paths(self._literal, filling.inputs)
        if self._is_shell:
            return self.templates[0].fill_script(filling)
        return [template.fill(filling) for template in self.templates]


def fold(column: str) -> str:
    """`Sample ID`, `sample_id` and `#sample-id` are one name."""
    return (column if column.isalnum() else "".join(filter(str.isalnum, column))).casefold() or column


def names_in(texts: Iterable[str]) -> Iterator[str]:
    """What in some templates could be a column's name."""
    matches = (match for text in texts for match in _PLACEHOLDER.finditer(text))
    return (match[1] for match in matches if match[1] not in (*_CUTS, "#") and not _is_doubled(match))


def find_columns(name: str, columns: Sequence[str]) -> tuple[list[int], str]:
    """The places of the columns that `{name}` could mean, and the ending that cuts their cells.

    Punctuation at the end of a name always counts, so that no ending is dropped.
    """
    for ending in filter(name.endswith, _CUTS):
        stem = name.removesuffix(ending)
        exact = [place for place, column in enumerate(columns) if stem and column == stem]
        marks = _last_marks(stem)
        if places := exact or [at for at in _places_like(stem, columns) if marks in ("", _last_marks(columns[at]))]:
            return places, ending
    return [], ""


def check_names(texts: Sequence[str], columns: Sequence[str], inputs: Sequence[str] = ()) -> None:
    """Refuses a `{word}` that names no column and no input, since it is most likely misspelt."""
    statements = _AWK_STATEMENTS if any(map(_AWK.search, texts)) else ()
    for text in texts:
        for name in Template(text, columns, inputs, has_escapes=True).unknown_names:
            if name not in statements and _reads_as_a_column(name, columns):
                if stem := column_before_ending(name, columns):
                    offer = f"a cell is {{{stem}}}, and can be cut only by {{{stem}.}}, {{{stem}/}} or {{{stem}/.}}."
                elif nearest := _nearest(name, [*columns, *inputs], least_likeness=0.5):
                    offer = f"did you mean {placeholders_for(nearest)}?"
                else:
                    offer = f"it has {placeholders_for(columns)}."
                raise InvalidArgument(
                    f"the table has no column for {{{name}}}; {offer} To keep the braces, write {{{{{name}}}}}"
                )


def placeholders_for(columns: Sequence[str]) -> str:
    """Lists columns as a command can name them, so without the characters that no placeholder has."""
    names = (
        re.sub(r"\A\W+|[^\w ./()%-]", "", column) if re.search(r"\A#|[{}\x00-\x1f]", column) else column
        for column in columns[:_COLUMNS_OFFERED]
    )
    return ", ".join(f"{{{name}}}" for name in names) + ", …" * (len(columns) > _COLUMNS_OFFERED)


def uses_whole_value(texts: Iterable[str]) -> bool:
    return any(name in _CUTS for text in texts for name in _PLACEHOLDER.findall(text))


def _is_doubled(match: re.Match[str]) -> bool:
    before = match.string[: match.start()]
    return before.endswith("{") and not before.endswith("${") and match.string.startswith("}", match.end())


def _reads_as_a_column(name: str, columns: Sequence[str]) -> bool:
    """Whether it is a single word, or else nearly a column's name. `{2}`, `{1..3}` and `{print NR}` are neither."""
    if find_columns(name, columns)[0] or column_before_ending(name, columns):
        return True
    if not re.search(r"[^\W\d_]", name) or name.endswith("--"):
        return False
    if re.fullmatch(r"\w+(?:[.-]\w+)*[./]*", name):
        return True
    return _is_like_a_name(name.lstrip("#% ")) and bool(_nearest(name, columns, least_likeness=0.8))


def column_before_ending(name: str, columns: Sequence[str]) -> str | None:
    """The `fq` of `{fq//}` or `{fq%.gz}`, if that is a column."""
    match = _ENDING.fullmatch(name)
    places = find_columns(match[1], columns)[0] if match else []
    return columns[places[0]] if places else None


def _places_like(name: str, columns: Sequence[str]) -> list[int]:
    return [at for at, column in enumerate(columns) if fold(column) == fold(name)] if _is_like_a_name(name) else []


def _last_marks(name: str) -> str:
    """The punctuation that it ends with, but for brackets and spaces."""
    return "".join(itertools.takewhile(lambda one: not (one.isalnum() or one == "_"), reversed(name))).strip("() ")


def _nearest(name: str, columns: Sequence[str], least_likeness: float) -> list[str]:
    import difflib

    by_fold = {fold(column): column for column in columns}
    return [by_fold[one] for one in difflib.get_close_matches(fold(name), by_fold, 1, least_likeness)]


def _is_like_a_name(text: str) -> bool:
    """Not awk's `{print $id}`, nor a shell's `{a,b}`, nor JSON."""
    return re.fullmatch(r"\w[\w ./()%-]*", text) is not None
