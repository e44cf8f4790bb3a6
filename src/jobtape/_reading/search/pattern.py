"""Finding the lines that match a pattern.

`bytes.find` is many times as fast as `re`. So the lines that hold a clue, a string that any match must
contain, are found first, and the regular expression sees only those. `re` backtracks, so a line that is
long enough for that to take ages goes to an automaton instead.
"""

import bisect
import codecs
import functools
import itertools
import math
import re
from collections.abc import Iterator

from jobtape._base.errors import InvalidArgument
from jobtape._base.units import KIB
from jobtape._reading.search import ere
from jobtape._reading.search.automaton import Automaton
from jobtape._reading.search.classes import ASCII, UNICODE
from jobtape._reading.search.terms import Clue, Form, Term
from jobtape._system import linux

WINDOW_OVERLAP_CHARS = 1 << 16

_BYTES_PER_CANDIDATE = 400  # Where a clue is commoner than this, trying every line is faster.
_MAX_TRIES_PER_CHAR = 200
_LONG_TEXT_BYTES = 64 * KIB
_FOLD_INTO_ASCII = tuple(char.encode() for char in "\u0130\u0131\u017f\u212a")  # Odd forms of i, s and k.


class _Compiled:
    def __init__(self, translation: ere.Translation, flags: int) -> None:
        self.translation, self._flags = translation, flags
        self.has_automaton = Automaton.can_match(translation.whole)
        self._regex = re.compile(translation.whole.regex, flags)
        self._max_chars_to_backtrack = _max_chars_to_backtrack(translation.whole) if self.has_automaton else math.inf

    @functools.cached_property
    def automaton(self) -> Automaton:
        return Automaton(self.translation.whole, self._flags)

    def try_each(self, lines: list[str]) -> Iterator[object]:
        """Something true for each line that matches."""
        search, max_chars = self._regex.search, self._max_chars_to_backtrack
        if max_chars == math.inf or max(map(len, lines)) <= max_chars:
            return map(search, lines)
        return (search(line) if len(line) <= max_chars else self.automaton.matches(line) for line in lines)


class Pattern:
    """A pattern as `grep -a -E` or `grep -a -F` reads it in a UTF-8 locale."""

    def __init__(self, text: str, is_fixed: bool = False, ignores_case: bool = False) -> None:
        self._text = text
        self._is_fixed = is_fixed
        self._ignores_case = ignores_case
        self._for_ascii = self._compile(ASCII)
        needles = (self._needles_of(clue) for clue in self._for_ascii.translation.whole.clues)
        self._clues = [clue for clue in needles if all(clue)]

    @property
    def may_outreach_windows(self) -> bool:
        """Whether a match may be too long for `long_line` to see."""
        steps = self._for_ascii.translation.steps
        return not self._for_ascii.has_automaton and any(step.longest >= WINDOW_OVERLAP_CHARS for step in steps)

    def matching_lines(self, data: bytes) -> list[bytes]:
        """Those of some whole lines that match, without their newlines."""
        candidates = self._candidates(data)
        if candidates == []:
            return []
        text = _decode(b"\n".join(candidates) if candidates else data.removesuffix(b"\n"))
        compiled = self._for_ascii if text.isascii() else self._for_unicode
        return list(itertools.compress(candidates or data.split(b"\n"), compiled.try_each(text.split("\n"))))

    def long_line(self) -> "WindowedLine | SteppedLine":
        compiled = self._for_unicode
        steps = compiled.translation.steps
        if compiled.has_automaton and any(_tries(step, math.inf) > _MAX_TRIES_PER_CHAR for step in steps):
            return SteppedLine(compiled.automaton)
        return WindowedLine(steps, self._flags)

    @functools.cached_property
    def _for_unicode(self) -> _Compiled:
        """Apart from the other, since classes of all Unicode are slow both to build and to match."""
        return self._compile(UNICODE)

    @property
    def _flags(self) -> int:
        return re.IGNORECASE if self._ignores_case else re.NOFLAG

    def _compile(self, alphabet: int) -> _Compiled:
        try:
            return _Compiled(ere.translate(self._text, self._is_fixed, self._ignores_case, alphabet), self._flags)
        except (RecursionError, OverflowError):
            raise InvalidArgument("bad pattern: it is nested too deeply") from None

    def _needles_of(self, clue: Clue) -> list[bytes]:
        needles = [text.encode(errors="surrogateescape") for text in clue]
        if self._ignores_case:  # Only ASCII can be folded without decoding.
            return [max(re.split(b"[\x80-\xff]", needle), key=len).lower() for needle in needles]
        return needles

    def _candidates(self, data: bytes) -> list[bytes] | None:
        """The lines that hold a clue. None if no clue narrows them down."""
        clues = self._clues
        if not clues or (self._ignores_case and not data.isascii() and any(odd in data for odd in _FOLD_INTO_ASCII)):
            return None
        folded = data.lower() if self._ignores_case else data
        for index, needles in enumerate(clues):
            if (spans := _lines_holding(needles, folded)) is not None:
                self._clues = clues[index:] + clues[:index]  # What is rare here is likely to stay so.
                return [data[start:end] for start, end in spans]
        return None


class SteppedLine:
    """Searches one line that comes in parts, a character at a time. That is slower than `re`, and misses nothing."""

    def __init__(self, automaton: Automaton) -> None:
        self._state = automaton.start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")

    @property
    def has_matched(self) -> bool:
        return self._state.has_matched

    def feed(self, data: bytes, is_last: bool) -> None:
        if not self.has_matched:
            state = self._state.after(self._decoder.decode(data.removesuffix(b"\n"), final=is_last))
            self._state = state.at_end_of_line() if is_last else state


class WindowedLine:
    """Searches one line that comes in parts, through a window that keeps the end of the part before."""

    def __init__(self, steps: list[Term], flags: int) -> None:
        self._steps = [step.regex for step in steps]
        self._flags = flags
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        self._window = ""
        self._position = 0

    @property
    def has_matched(self) -> bool:
        return not self._steps

    def feed(self, data: bytes, is_last: bool) -> None:
        if self.has_matched:
            return
        window = self._window + self._decoder.decode(data.removesuffix(b"\n"), final=is_last)
        not_at_edge = "" if is_last else r"(?!\Z)"  # There `$` and `\b` would be misled.
        while self._steps:
            found = re.compile(f"(?:{self._steps[0]}){not_at_edge}", self._flags).search(window, self._position)
            if not found:
                break
            self._steps, self._position = self._steps[1:], found.end()
        # One character is kept that no match may start at, so that `^` and `\b` are not misled either.
        dropped = max(0, len(window) - WINDOW_OVERLAP_CHARS - 1)
        self._window = window[dropped:]
        self._position = max(1, self._position - dropped) if dropped else self._position


def _max_chars_to_backtrack(whole: Term) -> float:
    if _tries(whole, math.inf) <= _MAX_TRIES_PER_CHAR:
        return math.inf
    lengths = range(1, _MAX_TRIES_PER_CHAR)
    return bisect.bisect_left(lengths, True, key=lambda chars: _tries(whole, chars) > _MAX_TRIES_PER_CHAR)


def _tries(term: Term, line_chars: float) -> float:
    """In how many ways, at worst, backtracking may try to match it at one place in a line."""
    tries = [_tries(part, line_chars) for part in term.parts]
    if term.form is Form.EITHER:
        return sum(tries)
    if term.form is not Form.REPEAT:
        return math.prod(tries)
    least, most = term.counts[0], min(term.counts[1], max(term.counts[0], line_chars))
    try:
        return (most - least + 1) * math.pow(tries[0], most)
    except OverflowError:
        return math.inf


def _lines_holding(needles: list[bytes], data: bytes) -> list[tuple[int, int]] | None:
    """Where they start and end, in order. None if there are too many to be worth finding one by one."""
    spans = set()
    for needle in needles:
        if len(data) > _LONG_TEXT_BYTES and linux.is_available() and not linux.contains(data, needle):
            continue
        end = found = 0
        while (position := data.find(needle, end)) >= 0:
            found += 1
            if found > 32 + position // _BYTES_PER_CANDIDATE:
                return None
            if (end := data.find(b"\n", position)) < 0:
                end = len(data)
            spans.add((data.rfind(b"\n", 0, position) + 1, end))
    return sorted(spans)


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")
