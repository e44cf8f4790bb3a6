"""Translating POSIX extended regular expressions, as GNU grep reads them, into Python's.

A translation is run on one line at a time, decoded from UTF-8 with each bad byte as a lone surrogate. It
is asked only whether the line matches, never where, so POSIX's rule of the longest match does not matter.
"""

import math
import re
from typing import NamedTuple, NoReturn

from jobtape._base.errors import InvalidArgument
from jobtape._reading.search.classes import ASCII, BAD_BYTES, CLASSES, range_of, ranges_of, with_gnu_words
from jobtape._reading.search.terms import ANY, Form, Term, either, literal, repeat, steps_of, trimmed

_MAX_REPEATS = 32767
_INTERVAL = re.compile(r"\{([0-9]*)(,?)([0-9]*)\}")
_REPEATS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_ANCHORS = {
    "^": r"\A",
    "$": r"\Z",
    r"\`": r"\A",
    r"\'": r"\Z",
    r"\<": r"\b(?=\w)",
    r"\>": r"\b(?<=\w)",
    r"\b": r"\b",
    r"\B": r"(?!\b)",  # Python's own \B fails on an empty line.
}
_SHORTHANDS = {"w": "[[:alnum:]_]", "W": "[^[:alnum:]_]", "s": "[[:space:]]", "S": "[^[:space:]]"}
_SHORTHANDS |= {"d": "[0-9]", "D": "[^0-9]", "t": "[\t]"}  # Not GNU's, but nobody who types them means a letter.


class Translation(NamedTuple):
    """`steps` match one after another, with anything between them, where `whole` matches."""

    whole: Term
    steps: list[Term]


def translate(pattern: str, is_fixed: bool, ignores_case: bool, alphabet: int) -> Translation:
    """Each line of `pattern` is an alternative. Classes hold only code points below `alphabet`."""
    branches: list[list[Term]] = []
    for number, line in enumerate(pattern.split("\n")):
        if is_fixed:
            branches.append([literal(char) for char in line])
        else:
            branches += _Parser(line, f"p{number}_", ignores_case, alphabet).branches()
    branches = [trimmed(terms) for terms in branches]
    whole = either(branches)
    return Translation(whole, steps_of(branches[0]) if len(branches) == 1 and not whole.refers_back else [whole])


class _Parser:
    def __init__(self, pattern: str, group_prefix: str, ignores_case: bool, alphabet: int) -> None:
        self._pattern = pattern
        self._group_prefix = group_prefix
        self._ignores_case = ignores_case
        self._alphabet = alphabet
        self._position = 0
        self._groups_opened = 0
        self._closed_groups: dict[int, Term] = {}

    def branches(self, is_nested: bool = False) -> list[list[Term]]:
        branches: list[list[Term]] = [[]]
        while self._position < len(self._pattern) and not (is_nested and self._is_at(")")):
            terms = branches[-1]
            if self._take("|"):
                branches.append([])
            elif not (bounds := self._bounds()):
                terms.append(self._atom())
            elif terms:  # GNU grep ignores a repeat of nothing.
                terms[-1] = repeat(terms[-1], *bounds)
        return branches

    def _bounds(self) -> tuple[int, float] | None:
        if bounds := _REPEATS.get(self._pattern[self._position]):
            self._position += 1
            return bounds
        if not (interval := _INTERVAL.match(self._pattern, self._position)):
            return None
        self._position = interval.end()
        low, comma, high = interval.groups()
        if not (low or comma):
            self._fail("{} holds no number; for the braces themselves write \\{}")
        if max(float(low or 0), float(high or 0)) > _MAX_REPEATS:
            self._fail(f"{interval[0]} is more than {_MAX_REPEATS} repeats")
        if low and high and int(low) > int(high):
            self._fail(f"{interval[0]} runs backwards")
        return int(low or 0), int(high) if high else math.inf if comma else int(low)

    def _atom(self) -> Term:
        for anchor, regex in _ANCHORS.items():
            if self._take(anchor):
                exact = regex if self._alphabet == ASCII else with_gnu_words(regex, self._alphabet)
                return Term(exact, 0, 0, "", form=Form.ANCHOR)
        match char := self._next():
            case ".":
                return ANY
            case "(":
                return self._group()
            case "[":
                return self._bracket()
            case "\\":
                return self._escape()
        return literal(char)

    def _group(self) -> Term:
        if self._is_at("?"):
            self._fail("(? is Perl's syntax, and this is grep -E's")
        self._groups_opened += 1
        number = self._groups_opened
        inner = self._closed_groups[number] = either(self.branches(is_nested=True))
        if not self._take(")"):
            self._fail("a ( is never closed; for the bracket itself write \\(")
        kind = f"P<{self._group_prefix}{number}>" if f"\\{number}" in self._pattern else ":"
        return inner._replace(regex=f"(?{kind}{inner.regex})")

    def _escape(self) -> Term:
        if not (char := self._next()):
            self._fail("it ends in a backslash; for the backslash itself write \\\\")
        if char in _SHORTHANDS:
            return _Parser(_SHORTHANDS[char], "", False, self._alphabet)._atom()
        if char in "123456789":
            if (group := self._closed_groups.get(int(char))) is None:
                self._fail(f"\\{char} refers to no group before it")
            return Term(f"(?P={self._group_prefix}{char})", group.shortest, group.longest, form=Form.BACK_REFERENCE)
        if char.isascii() and char.isalnum():
            self._fail(f"\\{char} means nothing to grep -E")
        return literal(char)

    def _bracket(self) -> Term:
        if bare := re.compile(r":[a-z]+:\]").match(self._pattern, self._position):
            self._fail(f"a class is written [[{bare[0]}], not [{bare[0]}")
        is_negated = self._take("^")
        members = self._member()  # Even if it is a ].
        while not self._take("]"):
            members += self._member()
        return Term(f"[^{members}{BAD_BYTES}]" if is_negated else f"[{members}]", 1, 1)

    def _member(self) -> str:
        if self._take("[:"):
            if (name := self._until(":]")) not in CLASSES:
                self._fail(f"there is no class [:{name}:]; there are {', '.join(CLASSES)}")
            return ranges_of("alpha" if self._ignores_case and name in ("upper", "lower") else name, self._alphabet)
        first = last = self._element()
        if not self._is_at("-]") and self._take("-") and (last := self._element()) < first:
            self._fail(f"the range {first}-{last} runs backwards")
        return range_of(ord(first), ord(last))

    def _element(self) -> str:
        for mark in ".=":
            if self._take(f"[{mark}"):
                if len(name := self._until(f"{mark}]")) != 1:
                    self._fail(f"[{mark}{name}{mark}] is not one character")
                return name
        return self._next() or self._fail_in_bracket()

    def _until(self, closing: str) -> str:
        text, is_closed, _ = self._pattern[self._position :].partition(closing)
        return text if is_closed and self._take(text + closing) else self._fail_in_bracket()

    def _next(self) -> str:
        self._position += 1
        return self._pattern[self._position - 1 : self._position]

    def _is_at(self, text: str) -> bool:
        return self._pattern.startswith(text, self._position)

    def _take(self, text: str) -> bool:
        if is_there := self._is_at(text):
            self._position += len(text)
        return is_there

    def _fail_in_bracket(self) -> NoReturn:
        self._fail("a [ is never closed; for the bracket itself write \\[")

    def _fail(self, problem: str) -> NoReturn:
        raise InvalidArgument(f"bad pattern '{self._pattern}': {problem}")
