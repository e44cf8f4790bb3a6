"""Fills a command's placeholders with a task's values, which stay plain text even in a bash script."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument
from jobtape._inputs.spec import with_paths

VALUE = "value"
"""This names the only column of a plain list of values."""

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}\n]*)\}")
_POSITION = re.compile(r"([1-9][0-9]{0,8})(/?\.?)")
_AWK = re.compile(r"\b[gmn]?awk\b")
_AWK_STATEMENTS = ("print", "next", "nextfile", "exit", "getline", "break", "continue")
_GO_BLOCK = re.compile(r"\{\{-? *(?:range|if|with|block|define) ")
_GO_KEYWORDS = ("end", "else", "break", "continue")
_ENDING = re.compile(r"(\w[\w ./()%-]*?)(?!\+\+|--)([^\w\s;,)+-]+|[+-]|[%#/].*) *")  # awk's `{n++}` has none.
_COLUMNS_OFFERED = 12
_BASH = ("bash", "-e", "-o", "pipefail", "-c")
_PATH_MODIFIERS: dict[str, Callable[[str], str]] = {
    "": str,
    ".": lambda path: os.path.splitext(path)[0],
    "/": lambda path: os.path.basename(path.rstrip("/")),
    "/.": lambda path: os.path.splitext(os.path.basename(path.rstrip("/")))[0],
}

_MAY_READ_ARGUMENTS = (
    r"\$\{?[1-9@*#!]|\b(?:getopts|shift|eval|source|BASH_ARG[CV]|_values)\b|(?:^|[\s;&|({])\.\s|"
    r"\b(?:for|select)\s+\w+\s*(?:;\s*)?do\b"
)
_SHELL_SAFE = re.compile(r"[\w@%+:,./-]+", re.ASCII)
_SHELL_TOKEN = re.compile(r"""(?s)\\.|\$[('$]|<<<|(?<!\S)#|.""")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"\\]?)([A-Za-z_][\w.-]*)['"]?""")
_CLOSERS = {"'": ("'", "$'", "\\'"), "$'": ("'", "$'"), '"': ('"',), "$(": (")",), "(": (")",), "#": ("\n", "\\\n")}


class ShellContext(NamedTuple):
    """How bash reads one position in a script.

    `quote` is the single quote that is open there, and `end_word` ends the here-document that is open. If it `binds`,
    even a plain word would become part of the syntax, as in `$prefix{}` and `{}>file`.
    """

    quote: str = ""
    binds: bool = False
    end_word: str = ""
    expands: bool = True

    def takes_as_text(self, value: str) -> bool:
        if value and value in self.end_word and self.expands:
            return False
        if not self.expands:
            return "\n" not in value and value.strip() != self.end_word
        return not self.binds and _SHELL_SAFE.fullmatch(value) is not None

    def reference_to(self, variable: str) -> str:
        word = f'${{{variable}+"${{{variable}}}"}}'  # This is one word, in double quotes or not.
        return f"'{word}{self.quote}" if self.quote else word


def shell_context(before: str, after: str) -> ShellContext:
    """Works out the context between two parts of a script. A mistake here would misquote a value."""
    binds = bool(re.search(r"\$[A-Za-z_]\w*\Z", before)) or after.startswith(("<", ">"))
    opened, awaited, at = [""], list[re.Match[str]](), 0
    while match := _SHELL_TOKEN.match(before, at):
        token, at, inside = match[0], match.end(), opened[-1]
        if token in _CLOSERS.get(inside, ()):
            opened.pop()
        elif inside in ("'", "$'", "#") or (inside == '"' and token != "$("):
            continue
        elif token in _CLOSERS:
            opened.append(token)
        elif here := _HERE_DOCUMENT.match(before, match.start()):
            awaited, at = [*awaited, here], here.end()
        while token == "\n" and awaited:
            here = awaited.pop(0)
            if not (end := re.compile(rf"(?m)^\t*{re.escape(here[2])}\n").search(before, at)):
                return ShellContext("", binds, here[2], expands=not here[1])
            at = end.end()
    return ShellContext(opened[-1] if opened[-1].endswith("'") else "", binds)


class TemplateValues(NamedTuple):
    """The values that one task puts in a template. `inputs` are the paths of its staged inputs, by name."""

    number: int
    row: Sequence[str]
    inputs: dict[str, str] = {}  # noqa: RUF012


_Part = str | Callable[[TemplateValues], str]


class Template:
    """One word with placeholders. Braces that name no column and no input stay as they were typed.

    With `has_escapes`, `{{word}}` gives `{word}`, an exact name wins, and `{column/.}` takes part of the cell's path.
    If it `is_grid`, `{2}` is the second column, `{{2}}` gives `{2}`, and `{}` is every column with spaces between.
    """

    def __init__(
        self,
        text: str,
        columns: Sequence[str] = (),
        inputs: Sequence[str] = (),
        has_escapes: bool = False,
        is_grid: bool = False,
    ) -> None:
        self.columns_used: set[int] = set()
        self.unknown_names: list[str] = []
        self._parts: list[_Part] = []
        literal, done = "", 0
        for match in _PLACEHOLDER.finditer(text):
            name, literal, done = match[1], literal + text[done : match.start()], match.end()
            if is_grid and (cells := _cells_in_grid(name, len(columns))):
                if name not in _PATH_MODIFIERS and _is_doubled(match):
                    literal += name
                    continue
                for at, cell in enumerate(cells):
                    self._parts += (" " if at else literal, self._cell(*cell))
                literal = ""
            elif has_escapes and _is_doubled(match) and name not in (*_PATH_MODIFIERS, "#"):
                is_go = name in _GO_KEYWORDS and _GO_BLOCK.search(text)
                literal += name if _reads_as_a_column(name, columns) and not is_go else match[0]
            elif part := self._part(name, () if is_grid and not has_escapes else columns, inputs, has_escapes):
                self._parts += (literal, part)
                literal = ""
            else:
                self.unknown_names.append(name)
                literal += match[0]
        self._parts.append(literal + text[done:])

    @property
    def is_constant(self) -> bool:
        return len(self._parts) == 1

    def fill(self, filling: TemplateValues) -> str:
        return "".join([part if isinstance(part, str) else part(filling) for part in self._parts])

    def fill_script(self, filling: TemplateValues, passes_row: bool = True) -> list[str]:
        """Returns a bash command. A value that bash would interpret is passed as an argument, and not inlined."""
        script, arguments = "", list(filling.row) if passes_row else []
        for part, context in zip(self._parts, self._contexts, strict=True):
            text = part if isinstance(part, str) else part(filling)
            if context and not context.takes_as_text(text):
                arguments += [text] * (text not in arguments)
                text = context.reference_to(f"_values[{arguments.index(text)}]")
            script += text
        return [*_BASH, '_values=("$@"); ' * ("${_values[" in script) + script, "bash", *arguments]

    @functools.cached_property
    def _contexts(self) -> list[ShellContext | None]:
        """The shell context of each part that is a placeholder, and None for the others."""
        texts = [part if isinstance(part, str) else "-" for part in self._parts]
        return [
            None if isinstance(part, str) else shell_context("".join(texts[:at]), texts[at + 1])
            for at, part in enumerate(self._parts)
        ]

    def _part(self, name: str, columns: Sequence[str], inputs: Sequence[str], has_escapes: bool) -> _Part | None:
        if name == "#":
            return lambda filling: str(filling.number)
        if name in inputs:
            return lambda filling: filling.inputs[name]
        if name in _PATH_MODIFIERS:
            places, ending = [0], name
        else:
            places, ending = find_columns(name, columns) if has_escapes else (_places_like(name, columns), "")
        return self._cell(places[-1], ending) if places else None

    def _cell(self, place: int, ending: str) -> _Part:
        modify = _PATH_MODIFIERS[ending]
        self.columns_used.add(place)
        return lambda filling: modify(filling.row[place])


class Command:
    """A command with placeholders. `columns` is None if its tasks have no values, and `{}` then stays as typed."""

    def __init__(
        self,
        words: Sequence[str],
        is_shell: bool,
        columns: Sequence[str] | None,
        inputs: Sequence[str] = (),
        has_escapes: bool = False,
        is_grid: bool = False,
    ) -> None:
        self._is_shell = is_shell
        self._literal = list(words) if columns is None else None
        texts = [" ".join(words)] if is_shell else words
        self._ignores_row = is_shell and columns is not None and not re.search(_MAY_READ_ARGUMENTS, texts[0])
        if is_grid:
            texts = [one for text in texts for one in ([text] if is_shell else _words_in_grid(text, columns or ()))]
        self.templates = [Template(text, columns or (), inputs, has_escapes, is_grid) for text in texts]

    @property
    def has_one_program(self) -> bool:
        return self._is_shell or self._literal is not None or self.templates[0].is_constant

    def fill(self, filling: TemplateValues) -> list[str]:
        if self._literal is not None:
            return with_paths(self._literal, filling.inputs)
        if self._is_shell:
            return self.templates[0].fill_script(filling)
        return [template.fill(filling) for template in self.templates]

    def essence(self, filling: TemplateValues) -> list[str]:
        """Returns the filled command, less the values that a script is given as `$1`, `$2`, … and does not read."""
        return self.templates[0].fill_script(filling, passes_row=False) if self._ignores_row else self.fill(filling)


def fold(column: str) -> str:
    """Normalizes a column's name, so that `Sample ID`, `sample_id` and `#sample-id` are equal."""
    return (column if column.isalnum() else "".join(filter(str.isalnum, column))).casefold() or column


def names_in(texts: Iterable[str]) -> Iterator[str]:
    """Yields the placeholders in the texts that could name a column."""
    matches = (match for text in texts for match in _PLACEHOLDER.finditer(text))
    return (match[1] for match in matches if match[1] not in (*_PATH_MODIFIERS, "#") and not _is_doubled(match))


def find_columns(name: str, columns: Sequence[str]) -> tuple[list[int], str]:
    """Returns the indices of the columns that `{name}` could mean, and its path modifier, such as `/.`.

    Punctuation at the end of a name must always match, so that no modifier is dropped in silence.
    """
    for ending in filter(name.endswith, _PATH_MODIFIERS):
        stem = name.removesuffix(ending)
        exact = [place for place, column in enumerate(columns) if stem and column == stem]
        marks = _trailing_punctuation(stem)
        if places := exact or [
            at for at in _places_like(stem, columns) if marks in ("", _trailing_punctuation(columns[at]))
        ]:
            return places, ending
    return [], ""


def check_names(
    texts: Sequence[str], columns: Sequence[str], inputs: Sequence[str] = (), owner: str = "the table"
) -> None:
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
                    f"{owner} has no column for {{{name}}}; {offer} To keep the braces, write {{{{{name}}}}}"
                )


def placeholders_for(columns: Sequence[str]) -> str:
    """Lists columns as a command can name them, so without the characters that no placeholder has."""
    names = (
        re.sub(r"\A\W+|[^\w ./()%-]", "", column) if re.search(r"\A#|[{}\x00-\x1f]", column) else column
        for column in columns[:_COLUMNS_OFFERED]
    )
    return ", ".join(f"{{{name}}}" for name in names) + ", …" * (len(columns) > _COLUMNS_OFFERED)


def uses_whole_value(texts: Iterable[str]) -> bool:
    return any(name in _PATH_MODIFIERS for text in texts for name in _PLACEHOLDER.findall(text))


def _cells_in_grid(name: str, width: int) -> list[tuple[int, str]]:
    """Returns the column and the path modifier of each value that `{}` or `{2/}` stands for."""
    if name in _PATH_MODIFIERS:
        return [(place, name) for place in range(width)]
    match = _POSITION.fullmatch(name)
    return [(int(match[1]) - 1, match[2])] if match and int(match[1]) <= width else []


def _words_in_grid(word: str, columns: Sequence[str]) -> list[str]:
    """Turns a word that is only `{}` or `{/}` into a word for each column."""
    is_whole = (match := _PLACEHOLDER.fullmatch(word)) and match[1] in _PATH_MODIFIERS
    return [f"{{{number}{word[1:]}" for number in range(1, len(columns) + 1)] if is_whole else [word]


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
    """Returns the column in a name with an unknown ending, such as `fq` in `{fq//}` or `{fq%.gz}`."""
    match = _ENDING.fullmatch(name)
    places = find_columns(match[1], columns)[0] if match else []
    return columns[places[0]] if places else None


def _places_like(name: str, columns: Sequence[str]) -> list[int]:
    return [at for at, column in enumerate(columns) if fold(column) == fold(name)] if _is_like_a_name(name) else []


def _trailing_punctuation(name: str) -> str:
    """Returns the punctuation that a name ends with, without brackets and spaces."""
    return "".join(itertools.takewhile(lambda one: not (one.isalnum() or one == "_"), reversed(name))).strip("() ")


def _nearest(name: str, columns: Sequence[str], least_likeness: float) -> list[str]:
    import difflib

    by_fold = {fold(column): column for column in columns}
    return [by_fold[one] for one in difflib.get_close_matches(fold(name), by_fold, 1, least_likeness)]


def _is_like_a_name(text: str) -> bool:
    """Whether the text could be a name, unlike awk's `{print $id}`, a shell's `{a,b}` or JSON."""
    return re.fullmatch(r"\w[\w ./()%-]*", text) is not None
