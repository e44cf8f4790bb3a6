"""The three ways to run a translated pattern. Each takes lines as bytes, without their newlines.

`Re2Engine` runs nearly everything. `WordEdgeEngine` is RE2 too, for what RE2 does not read as grep does. Both take
linear time. `BacktrackingEngine` is Python's `re`, for what RE2 cannot run at all.
"""

import codecs
import itertools
import mmap
import re
import tempfile
from collections.abc import Iterable

import re2

from jobtape._base.errors import Error, describe
from jobtape._reading.search.syntax import WORD_EDGES, Dialect, is_in_word, spell_class

_SLOW_TO_COMPILE = 10_000  # This counts RE2's instructions.


class Re2Engine:
    """Its word edges are right only for ASCII, and `\\<` and `\\>` are any edge. Bad bytes in a pattern never match."""

    DIALECT = Dialect({"^": "^", "$": "$", r"\<": r"\b", r"\>": r"\b", r"\b": r"\b", r"\B": r"\B"})
    DIALECT_WITHOUT_WORD_EDGES = Dialect({"^": "^", "$": "$", **dict.fromkeys(WORD_EDGES, "")})

    def __init__(self, regex: str, ignores_case: bool, max_memory: int, may_match_newline: bool = False) -> None:
        self._source = f"(?m){regex}".encode(errors="surrogatepass")
        self._options = options = re2.Options()
        options.log_errors, options.never_capture, options.never_nl = False, True, may_match_newline
        options.case_sensitive, options.max_mem = not ignores_case, max_memory
        self._regex = re2.compile(self._source, options)
        self._set = re2.Set.SearchSet(options)  # A set says only whether it matches, which is four times as fast.
        self._set.Add(self._source)
        self._set.Compile()
        self._all_lines = None
        if not may_match_newline and self._regex.programsize < _SLOW_TO_COMPILE:
            self._all_lines = re2.compile(rb"(?:[^\n]*(?:%b)[^\n]*\n)*" % self._source, options)

    def matching_lines(self, lines: list[bytes]) -> list[bytes]:
        """A call costs as much as several lines do, so one call first asks whether every line matches."""
        if self._all_lines and self._all_lines.fullmatch(b"\n".join([*lines, b""])):
            return lines
        return list(filter(self._set.Match, lines))

    def find(self, data: bytes, start: int, end: int) -> int:
        """Returns where the first match in a block of lines begins, or -1."""
        found = self._regex.search(data, start, end)
        return found.start() if found else -1

    def spans_in(self, text: str, most: int) -> list[tuple[int, int]]:
        return [found.span() for found in itertools.islice(self._regex.finditer(text), most)]

    def end_of_match(self, window: bytes, start: int, end: int) -> int | None:
        """Searches part of a line. Anchors see the bytes on both sides of the part."""
        found = self._regex.search(window, start, end)
        return found.end() if found else None

    def matches_long_line(self, parts: Iterable[bytes]) -> bool | None:
        """RE2 needs its text in one piece, so the line is copied to a temp file, which the system pages in."""
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(parts)
                file.flush()
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as line:
                    return bool(self._set.Match(line))
        except OSError as error:
            raise Error(f"cannot copy a very long line to a temp file, to search it: {describe(error)}") from None


class WordEdgeEngine(Re2Engine):
    """Gives RE2 grep's word edges and bad bytes, by wrapping each character of the text in two others.

    A character of a word is wrapped in `w`, and any other in newlines. Between two wrapped characters, RE2's own `\\b`
    then holds at the edge of a word in any script, and `^` or `$` says on which side the word is not.
    """

    DIALECT = Dialect({"^": r"\A", "$": r"\z", r"\<": r"\b^", r"\>": r"\b$", r"\b": r"\b", r"\B": r"\B"}, r"\C{}\C")

    def __init__(self, regex: str, ignores_case: bool, max_memory: int) -> None:
        self._in_step = rf"(?:\C[^\n]\C)*?(?:{regex})"  # A match must not begin inside a wrapping.
        super().__init__(rf"\A{self._in_step}", ignores_case, max_memory)

    def matching_lines(self, lines: list[bytes]) -> list[bytes]:
        return [line for line in lines if self._set.Match(_wrap(_decode(line)))]

    def end_of_match(self, window: bytes, start: int, end: int) -> int | None:
        text, first, last = _decode_window(window, start, end)
        regex = re2.compile(f"(?m){self._in_step}".encode(errors="surrogatepass"), self._options)
        before, inside, after = map(_wrap, (text[:first], text[first:last], text[last:]))
        found = regex.match(wrapped := before + inside + after, len(before), len(before) + len(inside))
        return len(_encode(wrapped[: found.end()].decode(errors="surrogatepass")[1::3])) if found else None

    def matches_long_line(self, parts: Iterable[bytes]) -> bool | None:
        return super().matches_long_line(map(_wrap, codecs.iterdecode(parts, "utf-8", "surrogateescape")))


class BacktrackingEngine:
    def __init__(self, regex: str, ignores_case: bool) -> None:
        self._regex = re.compile(regex, re.IGNORECASE if ignores_case else re.NOFLAG)

    @staticmethod
    def dialect(alphabet: int) -> Dialect:
        word = f"[{spell_class(is_in_word, alphabet)}]"
        start, end = f"(?<!{word})(?={word})", f"(?<={word})(?!{word})"
        edges = {r"\<": start, r"\>": end, r"\b": f"(?:{start}|{end})", r"\B": f"(?!{start}|{end})"}
        return Dialect({"^": r"\A", "$": r"\Z", **edges}, back_reference="(?P={})", has_count_limit=False)

    def matching_lines(self, lines: list[bytes]) -> list[bytes]:
        return list(itertools.compress(lines, map(self._regex.search, _decode(b"\n".join(lines)).split("\n"))))

    def end_of_match(self, window: bytes, start: int, end: int) -> int | None:
        text, first, last = _decode_window(window, start, end)
        found = self._regex.search(text, first)
        return len(_encode(text[: found.end()])) if found and found.end() <= last else None

    def matches_long_line(self, parts: Iterable[bytes]) -> bool | None:
        """Returns None for "unknown", since `re` could search the line only if it were all in memory."""
        return None


Engine = Re2Engine | BacktrackingEngine


class _WrappedCharacters(dict[int, str]):
    def __missing__(self, code: int) -> str:
        wrapper = "w" if is_in_word(chr(code)) else "\n"
        return self.setdefault(code, f"{wrapper}{chr(code)}{wrapper}")


_WRAPPED = _WrappedCharacters()


def _wrap(text: str) -> bytes:
    return text.translate(_WRAPPED).encode(errors="surrogatepass")


def _decode_window(window: bytes, start: int, end: int) -> tuple[str, int, int]:
    """Returns the text, and the two offsets as counts of characters."""
    text = _decode(window)
    return text, len(_decode(window[:start])), len(text) - len(_decode(window[end:]))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
