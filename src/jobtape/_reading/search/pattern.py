"""Finding the lines that match a pattern, for `grep` and for the viewer.

Each stage sees only what the one before let through. The first looks for a needle: text that any match must hold.
RE2 does that itself only for a pattern that begins with such text, and is otherwise ten times slower than
`bytes.find`. The second is RE2. A third is needed only where RE2 alone lets too much through.

A matcher takes lines as bytes, without their newlines. `Re2Matcher` runs nearly everything. `WordEdgeMatcher` is RE2
too, for what RE2 does not read as grep does. Both take linear time. `BacktrackingMatcher` is Python's `re`, for what
RE2 cannot run at all.
"""

import codecs
import functools
import itertools
import mmap
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import re2

from jobtape._base.errors import Error, InvalidArgument, describe
from jobtape._base.escapes import COLOUR, without_colours
from jobtape._base.text import is_utf8
from jobtape._base.units import KIB, MIB
from jobtape._reading.search import syntax
from jobtape._reading.search.syntax import (
    ASCII,
    RE2_MAX_COUNT,
    UNICODE,
    WORD_EDGES,
    Dialect,
    Term,
    TooManyRepeats,
    Translation,
    is_in_word,
    spell_class,
)
from jobtape._system import linux

_SLOW_TO_COMPILE = 10_000  # This counts RE2's instructions.

WINDOW_OVERLAP_CHARS = 1 << 16

_WINDOW_MARGIN_BYTES = 8  # No match may come this close to a cut, where an anchor would be misled.
_WINDOW_OVERLAP_BYTES = 4 * WINDOW_OVERLAP_CHARS + 2 * _WINDOW_MARGIN_BYTES
_BYTES_PER_NEEDLE = 400  # Where needles or matches are commoner than these, it is faster to try every line.
_BYTES_PER_MATCH = 1000
_MAX_NEEDLES = 5
_LOOSE_NEEDLE_BYTES = 32
_LONG_TEXT_BYTES = 64 * KIB
_MAX_HIGHLIGHTS = 200
_FOLD_INTO_ASCII = tuple(char.encode() for char in "\u0130\u0131\u017f\u212a")  # These are forms of i, s and k.
_USUAL_MEMORY, _MOST_MEMORY = 8 * MIB, 256 * MIB

_Finder = Callable[[int], int]


class Re2Matcher:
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
        # A call costs as much as several lines do, so one call first asks whether every line matches.
        if self._all_lines and self._all_lines.fullmatch(b"\n".join([*lines, b""])):
            return lines
        return list(filter(self._set.Match, lines))

    def find(self, data: bytes, start: int, end: int) -> int:
        """Returns where the first match in a block of lines begins, or -1."""
        found = self._regex.search(data, start, end)
        return found.start() if found else -1

    def spans_in(self, text: str, most: int) -> list[tuple[int, int]]:
        return [found.span() for found in itertools.islice(self._regex.finditer(text), most)]

    def matches_in(self, lines: bytes) -> Iterator[bytes]:
        """Yields the text of each match. Of those that begin at one place it takes the longest, as POSIX asks."""
        return (found[0] for found in self._compile(self._source, longest_match=True).finditer(lines))

    def _compile(self, source: bytes, **changes: bool) -> "re2._Regexp[bytes]":
        options = re2.Options()
        for name in re2.Options.NAMES:
            setattr(options, name, changes.get(name, getattr(self._options, name)))
        return re2.compile(source, options)

    def end_of_match(self, window: bytes, start: int, end: int) -> int | None:
        """Searches part of a line. Anchors see the bytes on both sides of the part."""
        found = self._regex.search(window, start, end)
        return found.end() if found else None

    def matches_long_line(self, parts: Iterable[bytes]) -> bool | None:
        # RE2 needs its text in one piece, so the line is copied to a temp file, which the system pages in.
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(parts)
                file.flush()
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as line:
                    return bool(self._set.Match(line))
        except OSError as error:
            raise Error(f"cannot copy a very long line to a temp file, to search it: {describe(error)}") from None


class WordEdgeMatcher(Re2Matcher):
    """Gives RE2 grep's word edges and bad bytes, by wrapping each character of the text in two others.

    A character of a word is wrapped in `w`, and any other in newlines. Between two wrapped characters, RE2's own `\\b`
    then holds at the edge of a word in any script, and `^` or `$` says on which side the word is not.
    """

    DIALECT = Dialect({"^": r"\A", "$": r"\z", r"\<": r"\b^", r"\>": r"\b$", r"\b": r"\b", r"\B": r"\B"}, r"\C{}\C")

    def __init__(self, regex: str, ignores_case: bool, max_memory: int) -> None:
        self._in_step = rf"(?:\C[^\n]\C)*?(?:{regex})"  # A match must not begin inside a wrapping.
        self._unanchored = f"(?m){regex}".encode(errors="surrogatepass")
        super().__init__(rf"\A{self._in_step}", ignores_case, max_memory)

    def matching_lines(self, lines: list[bytes]) -> list[bytes]:
        return [line for line in lines if self._set.Match(_wrap(_decode(line)))]

    def matches_in(self, lines: bytes) -> Iterator[bytes]:
        before = self._compile(rb"((?:\C[^\n]\C)*?)(?:%b)" % self._unanchored, never_capture=False)
        longest = self._compile(self._unanchored, longest_match=True)
        for line in _split(lines):
            wrapped, at = _wrap(_decode(line)), 0
            while at < len(wrapped) and (skipped := before.match(wrapped, at)):
                found = longest.match(wrapped, at := skipped.end(1))
                if found and found[0]:
                    yield _encode(found[0].decode(errors="surrogatepass")[1::3])
                    at = found.end()
                else:  # It is empty, so the search goes on from the next character.
                    at += len(one[0]) if (one := _WRAPPED_CHARACTER.match(wrapped, at)) else 1

    def end_of_match(self, window: bytes, start: int, end: int) -> int | None:
        text, first, last = _decode_window(window, start, end)
        regex = re2.compile(f"(?m){self._in_step}".encode(errors="surrogatepass"), self._options)
        before, inside, after = map(_wrap, (text[:first], text[first:last], text[last:]))
        found = regex.match(wrapped := before + inside + after, len(before), len(before) + len(inside))
        return len(_encode(wrapped[: found.end()].decode(errors="surrogatepass")[1::3])) if found else None

    def matches_long_line(self, parts: Iterable[bytes]) -> bool | None:
        return super().matches_long_line(map(_wrap, codecs.iterdecode(parts, "utf-8", "surrogateescape")))


class BacktrackingMatcher:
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

    def matches_in(self, lines: bytes) -> Iterator[bytes]:
        return (_encode(found[0]) for line in _decode(lines).split("\n") for found in self._regex.finditer(line))

    def end_of_match(self, window: bytes, start: int, end: int) -> int | None:
        text, first, last = _decode_window(window, start, end)
        found = self._regex.search(text, first)
        return len(_encode(text[: found.end()])) if found and found.end() <= last else None

    def matches_long_line(self, parts: Iterable[bytes]) -> bool | None:
        """Returns None for "unknown", since `re` could search the line only if it were all in memory."""
        return None


Matcher = Re2Matcher | BacktrackingMatcher


class _WrappedCharacters(dict[int, str]):
    def __missing__(self, code: int) -> str:
        wrapper = "w" if is_in_word(chr(code)) else "\n"
        return self.setdefault(code, f"{wrapper}{chr(code)}{wrapper}")


_WRAPPED = _WrappedCharacters()
_WRAPPED_CHARACTER = re.compile(rb"..[\x80-\xbf]*.", re.DOTALL)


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


class _Matchers(NamedTuple):
    """`fast` passes every line that matches. `exact` passes no other, and is often the same matcher."""

    fast: Re2Matcher
    exact: Matcher
    steps: Callable[[], list[tuple[Matcher, Term]]] = list


class Pattern:
    """A pattern as `grep -a -E` or `grep -a -F` reads it in a UTF-8 locale.

    It sees through colour codes, as whoever reads the text does, unless it has an escape character itself.
    """

    def __init__(self, text: str, is_fixed: bool = False, ignores_case: bool = False) -> None:
        self._text, self._is_fixed, self._ignores_case = text, is_fixed, ignores_case
        self._needles: list[bytes] = []
        self._is_only_needle = False
        self._matchers_for = functools.cache(self._choose_matchers)
        self._matchers_for(ASCII)  # Classes of all Unicode are slow to build, so they wait for a line that needs them.

    def matching_lines(self, data: bytes) -> list[bytes]:
        """Takes whole lines, and returns those that match without their newlines."""
        if b"\x1b" not in data or "\x1b" in self._text:
            return self._matching_as_they_are(data)
        if not (lines := _split(data) if (few := self._coloured_lines_with_needles(data)) is None else few):
            return []
        found = set(self._matching_as_they_are(seen := without_colours(b"\n".join([*lines, b""]))))
        return [line for line, plain in zip(lines, _split(seen), strict=True) if plain in found] if found else []

    def _coloured_lines_with_needles(self, data: bytes) -> list[bytes] | None:
        """Returns None if needles do not narrow the lines down. Dropping every code would take far longer."""
        if not self._needles or (self._ignores_case and _may_fold_into_ascii(data)):
            return None
        search = _needles_among_colours(tuple(self._needles), self._ignores_case).search
        return _rare_lines(data, [lambda at: found.start() if (found := search(data, at)) else -1], _BYTES_PER_MATCH)

    def _seen_in(self, data: bytes) -> bytes:
        return data if "\x1b" in self._text else without_colours(data)

    def _matching_as_they_are(self, data: bytes) -> list[bytes]:
        lines = self._lines_with_needles(data)
        if lines == [] or (lines and self._is_only_needle):
            return lines
        matchers = self._matchers_for(
            ASCII if (all(map(bytes.isascii, lines)) if lines else data.isascii()) else UNICODE
        )
        if lines is None:
            end = len(data) - data.endswith(b"\n")
            lines = _rare_lines(data, [lambda start: matchers.fast.find(data, start, end)], _BYTES_PER_MATCH)
        lines = matchers.fast.matching_lines(_split(data) if lines is None else lines)
        if matchers.exact is matchers.fast or not lines:
            return lines
        if matchers is self._matchers_for(ASCII) or not (plain := list(filter(bytes.isascii, lines))):
            return matchers.exact.matching_lines(lines)
        others = [line for line in lines if not line.isascii()]  # Only these need the slower matcher.
        found = {*self._matchers_for(ASCII).exact.matching_lines(plain), *matchers.exact.matching_lines(others)}
        return [line for line in lines if line in found]

    def matches_in(self, lines: bytes) -> Iterator[bytes]:
        """Yields the matches that are not empty, as `grep -o` prints them."""
        return filter(None, self._matchers_for(ASCII if lines.isascii() else UNICODE).exact.matches_in(lines))

    def highlights(self, line: str) -> list[tuple[int, int]]:
        """Returns where a line matches. Beyond ASCII, a line that matches may get too many, as word edges are loose."""
        if not self.matching_lines(line.encode() + b"\n"):
            return []
        return self._matchers_for(ASCII if line.isascii() else UNICODE).fast.spans_in(line, _MAX_HIGHLIGHTS)

    def matches_long_line(self, read_parts: Callable[[], Iterator[bytes]]) -> bool | None:
        """Searches a line that is too long to hold, through a moving window. None means that it may yet match."""
        matchers = self._matchers_for(UNICODE)
        steps, window, start, has_needle = matchers.steps(), b"", 0, False
        may_outreach = any(term.longest >= WINDOW_OVERLAP_CHARS for _, term in steps)
        is_one_step = len(steps) == 1
        parts = map(self._seen_in, read_parts())
        part = next(parts, None)
        while part is not None:
            window, part = window + part, next(parts, None)
            end = len(window) - (0 if part is None else _WINDOW_MARGIN_BYTES)
            has_needle |= (holds_needle := self._lines_with_needles(window) != [])
            while start <= end and (holds_needle or not is_one_step):
                if (found := steps[0][0].end_of_match(window, start, end)) is None:
                    break
                steps, start = steps[1:], found
                if not steps:
                    return True
            if (dropped := len(window) - _WINDOW_OVERLAP_BYTES) > 0:
                window, start = window[dropped:], max(start - dropped, _WINDOW_MARGIN_BYTES)
        return has_needle and may_outreach and matchers.exact.matches_long_line(map(self._seen_in, read_parts()))

    def _choose_matchers(self, alphabet: int) -> _Matchers:
        try:
            for max_memory in (_USUAL_MEMORY, _MOST_MEMORY):
                try:
                    return self._re2_matchers(alphabet, max_memory)
                except (re2.error, TooManyRepeats):
                    continue
            return self._backtracking_matchers(Re2Matcher("", False, _USUAL_MEMORY), alphabet)
        except (RecursionError, OverflowError):
            raise InvalidArgument("bad pattern: it is nested too deeply") from None

    def _re2_matchers(self, alphabet: int, max_memory: int) -> _Matchers:
        dialect = Re2Matcher.DIALECT if alphabet == ASCII else Re2Matcher.DIALECT_WITHOUT_WORD_EDGES
        translation, has_bad_bytes = self._translate(dialect, alphabet), not is_utf8(self._text)
        self._note_needles(translation)
        fast = Re2Matcher("" if has_bad_bytes else translation.whole.regex, self._ignores_case, max_memory)
        if translation.refers_back:
            return self._backtracking_matchers(fast, alphabet)
        matcher: type[Re2Matcher | WordEdgeMatcher] = Re2Matcher
        exact = fast
        if has_bad_bytes or translation.tokens.intersection((r"\<", r"\>") if alphabet == ASCII else WORD_EDGES):
            matcher, translation = WordEdgeMatcher, self._translate(WordEdgeMatcher.DIALECT, alphabet)
            exact = matcher(translation.whole.regex, self._ignores_case, max_memory)

        def steps() -> list[tuple[Matcher, Term]]:
            return [(matcher(term.regex, self._ignores_case, max_memory), term) for term in translation.steps()]

        return _Matchers(fast, exact, functools.cache(steps))

    def _backtracking_matchers(self, fast: Re2Matcher, alphabet: int) -> _Matchers:
        whole = self._translate(BacktrackingMatcher.dialect(alphabet), alphabet).whole
        exact = BacktrackingMatcher(whole.regex, self._ignores_case)
        return _Matchers(fast, exact, lambda: [(exact, whole)])

    def _translate(self, dialect: Dialect, alphabet: int) -> Translation:
        return Translation(self._text, self._is_fixed, self._ignores_case, dialect, alphabet)

    def _note_needles(self, translation: Translation) -> None:
        needles = [needle.encode(errors="surrogateescape") for needle in translation.whole.needles]
        if self._ignores_case:  # Only ASCII can be folded without decoding.
            needles = [max(re.split(b"[\x80-\xff]", needle), key=len).lower() for needle in needles]
        self._needles = needles if all(needles) and len(needles) <= _MAX_NEEDLES else []
        is_plain = translation.whole.text is not None and not translation.tokens
        self._is_only_needle = is_plain and self._text.isascii()

    def _lines_with_needles(self, data: bytes) -> list[bytes] | None:
        """Returns None if needles do not narrow the lines down."""
        if not (needles := self._needles) or (self._ignores_case and _may_fold_into_ascii(data)):
            return None
        folded = data.lower() if self._ignores_case else data
        if len(data) > _LONG_TEXT_BYTES and linux.is_available():
            needles = [needle for needle in needles if linux.contains(folded, needle)]
        lines = _rare_lines(data, [functools.partial(folded.find, needle) for needle in needles], _BYTES_PER_NEEDLE)
        if lines is None and not self._ignores_case:
            return list(filter(re.compile(b"|".join(map(re.escape, needles))).search, _split(data)))
        return lines


class ViewerPattern(Pattern):
    """A pattern from the network, which never backtracks. It ignores case unless it has a capital, as `less -i` does.

    It means what it means to `grep`, unless it needs RE2's own syntax. RE2 then reads it as it is, or refuses it.
    """

    def __init__(self, text: str, is_regex: bool) -> None:
        letters = re.sub(r"\\.", "", text) if is_regex else text
        super().__init__(text, not is_regex, ignores_case=letters == letters.lower())

    def _choose_matchers(self, alphabet: int) -> _Matchers:
        if self._is_fixed or not syntax.needs_re2_syntax(self._text):
            try:
                if self._translate(Re2Matcher.DIALECT, ASCII).whole.copies <= RE2_MAX_COUNT:
                    return self._re2_matchers(alphabet, _USUAL_MEMORY)
            except (re2.error, TooManyRepeats, RecursionError):
                pass
        try:
            matcher = Re2Matcher(self._text, self._ignores_case, _USUAL_MEMORY, may_match_newline=True)
        except re2.error as error:
            reason = error.args[0] if isinstance(error.args[0], str) else error.args[0].decode(errors="replace")
            raise InvalidArgument(f"bad pattern: {reason.replace('(?m)', '')}") from None
        return _Matchers(matcher, matcher)


@functools.lru_cache(maxsize=16)
def _needles_among_colours(needles: tuple[bytes, ...], ignores_case: bool) -> "re2._Regexp[bytes]":
    options = re2.Options()
    options.encoding, options.case_sensitive, options.log_errors = re2.Options.Encoding.LATIN1, not ignores_case, False
    loose = (f"(?:{COLOUR})*".join(f"\\x{byte:02x}" for byte in needle[:_LOOSE_NEEDLE_BYTES]) for needle in needles)
    return re2.compile("|".join(loose).encode(), options)


def _rare_lines(data: bytes, finders: list[_Finder], bytes_per_line: int) -> list[bytes] | None:
    """Returns the lines in which a finder finds something, or None if they are too many to find one by one."""
    spans = set()
    for find in finders:
        start = count = 0
        while start < len(data) and (position := find(start)) >= 0:
            count += 1
            if count > 32 + position // bytes_per_line:
                return None
            start = data.find(b"\n", position) + 1 or len(data) + 1
            spans.add((data.rfind(b"\n", 0, position) + 1, start - 1))
    return [data[start:end] for start, end in sorted(spans)]


def _may_fold_into_ascii(data: bytes) -> bool:
    # Each letter's bytes are looked for one by one, which is many times as fast as looking for the letter.
    return any(all(byte in data for byte in letter) for letter in _FOLD_INTO_ASCII)


def _split(data: bytes) -> list[bytes]:
    return data.removesuffix(b"\n").split(b"\n")
