"""Translating grep's syntax (POSIX extended, with GNU's additions) for RE2 and for Python's `re`.

POSIX's rule of the longest match is left to the matchers, since only `grep -o` needs it. No part of a translation
matches a newline. In decoded text, each byte that is not UTF-8 is a lone surrogate.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from jobtape._base.errors import InvalidArgument

ASCII = 0x80
UNICODE = 0x32400  # No later code point is a letter or a digit.
WORD_EDGES = (r"\<", r"\>", r"\b", r"\B")

_MAX_COUNT = 32767
RE2_MAX_COUNT = 1000  # RE2 applies this limit to the product of nested counts too.
_MAX_COPIES = 100_000
_NOT_CHARACTERS = "\\n\ud800-\udfff"

_TOKEN = re.compile(r"\{[0-9]*,?[0-9]*\}|\[\^?+\]?+(?:\[([:.=]).*?\1\]|(?!\[[:.=])[^\]])*+\]|\\.|.")
_MEMBER = re.compile(r"\[:(.*?):\]|(\[([.=]).*?\3\]|.)(?:-(\[([.=]).*?\5\]|.))?")
_REPEAT = re.compile(r"[*+?]|\{.*\}")
_WORD_TOKEN = re.compile(r"\w|\\[wd]|\[(?:a-z|A-Z|0-9|\w|\[:(?:alnum|alpha|digit):\])+\]", re.ASCII)
_RE2_TOKEN = re.compile(r"\\[^\W_wWsSdDtbB]|\[.*(?:\\|\[:(?:\^|word|ascii)).*")
_COUNTS = {"*": "{,}", "+": "{1,}", "?": "{,1}"}
_ENDS = {"^": "^", r"\`": "^", "$": "$", r"\'": "$"}
_SHORTHANDS = {r"\w": "[[:alnum:]_]", r"\W": "[^[:alnum:]_]", r"\s": "[[:space:]]", r"\S": "[^[:space:]]"}
_SHORTHANDS |= {r"\d": "[0-9]", r"\D": "[^0-9]", r"\t": "[\t]"}  # GNU lacks these, but nobody means a letter by them.


def _is_space(char: str) -> bool:
    return char.isspace() and char not in "\x1c\x1d\x1e\x1f\x85\xa0\u2007\u202f"


def _is_control(char: str) -> bool:
    return char < " " or "\x7f" <= char <= "\x9f" or char in "\u2028\u2029"


def _is_alnum(char: str) -> bool:
    return char.isalpha() or char.isdecimal()


def _is_print(char: str) -> bool:
    return not _is_control(char) and not "\ud800" <= char <= "\udfff"


def is_in_word(char: str) -> bool:
    """Says which side of a word's edge a character is on. There, and only there, GNU takes a bad byte for Latin-1."""
    return char == "_" or _is_alnum(chr(ord(char) - 0xDC00) if "\udc80" <= char <= "\udcff" else char)


_CLASSES: dict[str, Callable[[str], bool]] = {
    "alnum": _is_alnum,
    "alpha": lambda char: _is_alnum(char) and not "0" <= char <= "9",
    "blank": lambda char: char == "\t" or (_is_space(char) and not _is_control(char)),
    "cntrl": _is_control,
    "digit": lambda char: "0" <= char <= "9",
    "graph": lambda char: _is_print(char) and not _is_space(char),
    "lower": str.islower,
    "print": _is_print,
    "punct": lambda char: _is_print(char) and not _is_space(char) and not _is_alnum(char),
    "space": _is_space,
    "upper": str.isupper,
    "xdigit": lambda char: char in "0123456789ABCDEFabcdef",
}


@functools.cache
def spell_class(is_member: Callable[[str], bool], alphabet: int) -> str:
    """Returns the inside of a bracket that holds the members among the first `alphabet` code points."""
    members = bytes(map(is_member, map(chr, range(alphabet))))
    return "".join(_spell_range(chr(run.start()), chr(run.end() - 1)) for run in re.finditer(b"\x01+", members))


def _spell_range(first: str, last: str) -> str:
    ranges = [(first, min(last, "\t")), (max(first, "\v"), last)]  # The newline lies between those two.
    return "".join(f"{_spell(low)}-{_spell(high)}" for low, high in ranges if low <= high)


def _spell(char: str) -> str:
    return rf"\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char


class Dialect(NamedTuple):
    """How a matcher spells each anchor, one character (a template), and a back-reference (a template too)."""

    anchors: dict[str, str]
    character: str = "{}"
    back_reference: str = r"[^\n]*"
    has_count_limit: bool = True


class TooManyRepeats(Exception):
    """The counts of a pattern multiply to more than RE2 could hold."""


class Term(NamedTuple):
    """The translation of a part of a pattern, with the least and the most characters that it matches.

    `text` is set if the term matches only that. Each match holds one of `needles`, if there are any. `copies` is the
    largest product of nested counts in it.
    """

    regex: str
    shortest: float = 1
    longest: float = 1
    text: str | None = None
    needles: tuple[str, ...] = ()
    copies: int = 1


class Translation:
    """A pattern in a matcher's dialect, whose classes hold only code points below `alphabet`.

    `tokens` are the anchors and back-references that it uses. Each line of the pattern is an alternative.
    """

    def __init__(self, pattern: str, is_fixed: bool, ignores_case: bool, dialect: Dialect, alphabet: int) -> None:
        self.tokens: set[str] = set()
        self._ignores_case, self._dialect, self._alphabet = ignores_case, dialect, alphabet
        self._group_count = 0
        self._branches: list[list[Term]] = []
        for line in pattern.split("\n"):
            self._line, self._pending = line, _tokens_of(line)[::-1]
            self._groups: list[tuple[str, Term] | None] = []
            self._branches += [list(map(self._literal, line))] if is_fixed else self._parse_branches()
        self.whole = _either(self._branches)
        self.refers_back = any(token[-1].isdigit() for token in self.tokens)

    def steps(self) -> list[Term]:
        """Cuts the pattern at each `.*` that follows terms of one length, whose first match is the one to go on from.

        Optional terms at the pattern's ends are dropped, since they change no answer.
        """
        if len(self._branches) > 1 or self.refers_back:
            return [self.whole]
        terms, anything = self._branches[0], self._repeat(self._character(f"[^{_NOT_CHARACTERS}]"), "*")
        needed = [index for index, term in enumerate(terms) if not term.regex.endswith(("){0,}", "){0,1}"))]
        steps: list[list[Term]] = [[]]
        for term in terms[needed[0] : needed[-1] + 1] if needed else ():
            if term == anything and all(one.shortest == one.longest for one in steps[-1]):
                steps.append([])
            else:
                steps[-1].append(term)
        return list(map(_sequence, steps))

    def _parse_branches(self, is_nested: bool = False) -> list[list[Term]]:
        branches: list[list[Term]] = [[]]
        while self._pending:
            token, terms = self._pending.pop(), branches[-1]
            if token == ")" and is_nested:
                return branches
            if token == "|":
                branches.append([])
            elif not _REPEAT.fullmatch(token):
                terms.append(self._atom(_SHORTHANDS.get(token, token)))
            elif terms:
                terms[-1] = self._repeat(terms[-1], token)
            else:
                self._counts(token)  # GNU grep checks a repeat of nothing, and then ignores it.
        return self._fail("a ( is never closed; for the bracket itself write \\(") if is_nested else branches

    def _atom(self, token: str) -> Term:
        if token in _ENDS or token in WORD_EDGES:
            self.tokens.add(token)
            return Term(self._dialect.anchors[_ENDS.get(token, token)], 0, 0, "")
        if token == ".":
            return self._character(f"[^{_NOT_CHARACTERS}]")
        if token == "(":
            return self._group()
        if token[0] == "[":
            return self._bracket(token)
        if token == "\\":
            self._fail("it ends in a backslash; for the backslash itself write \\\\")
        if re.fullmatch(r"\\[1-9]", token):
            return self._back_reference(token)
        if re.fullmatch(r"\\[0a-zA-Z]", token):
            self._fail(f"{token} means nothing to grep -E")
        return self._literal(token[-1])

    def _character(self, regex: str) -> Term:
        return Term(self._dialect.character.format(regex))

    def _literal(self, char: str) -> Term:
        is_i = self._ignores_case and char in "iI\u0130\u0131"  # RE2 folds neither of the Turkish forms.
        return self._character("[i\u0130\u0131]" if is_i else _spell(char))._replace(text=char)

    def _group(self) -> Term:
        if self._pending[-1:] == ["?"]:
            self._fail("(? is Perl's syntax, and this is grep -E's")
        self._groups.append(None)
        self._group_count += 1
        number, name = len(self._groups), f"group{self._group_count}"
        inner = _either(self._parse_branches(is_nested=True))
        self._groups[number - 1] = name, inner
        return inner._replace(regex=f"(?P<{name}>{inner.regex})" if f"\\{number}" in self._line else inner.regex)

    def _back_reference(self, token: str) -> Term:
        if not (group := dict(enumerate(self._groups, 1)).get(int(token[1]))):
            self._fail(f"{token} refers to no group before it")
        self.tokens.add(token)
        return Term(self._dialect.back_reference.format(group[0]), group[1].shortest, group[1].longest)

    def _bracket(self, token: str) -> Term:
        if token == "[":
            self._fail("a [ is never closed; for the bracket itself write \\[")
        if re.fullmatch(r"\[:[a-z]+:\]", token):
            self._fail(f"a class is written [{token}], not {token}")
        members = "".join(map(self._member, _MEMBER.finditer(token[1:-1].removeprefix("^"))))
        return self._character(f"[^{members}{_NOT_CHARACTERS}]" if token[1] == "^" else f"[{members}]")

    def _member(self, found: re.Match[str]) -> str:
        if (name := found[1]) is not None:
            if name not in _CLASSES:
                self._fail(f"there is no class [:{name}:]; there are {', '.join(_CLASSES)}")
            is_folded = self._ignores_case and name in ("upper", "lower")
            return spell_class(_CLASSES["alpha" if is_folded else name], self._alphabet)
        first, last = self._element(found[2]), self._element(found[4] or found[2])
        return _spell_range(first, last) if first <= last else self._fail(f"the range {first}-{last} runs backwards")

    def _element(self, text: str) -> str:
        """Returns the character that is written as itself, as `[.c.]` or as `[=c=]`."""
        return text[len(text) // 2] if len(text) in (1, 5) else self._fail(f"{text} is not one character")

    def _counts(self, token: str) -> tuple[int, int | None]:
        low, comma, high = _COUNTS.get(token, token)[1:-1].partition(",")
        if not (low or comma):
            self._fail("{} holds no number; for the braces themselves write \\{}")
        if max(float(low or 0), float(high or 0)) > _MAX_COUNT:
            self._fail(f"{token} is more than {_MAX_COUNT} repeats")
        if low and high and int(low) > int(high):
            self._fail(f"{token} runs backwards")
        return int(low or 0), int(high) if high else None if comma else int(low)

    def _repeat(self, term: Term, token: str) -> Term:
        least, most = self._counts(token)
        copies = term.copies * max(1, most or least)
        longest = term.longest * (most or math.inf) if term.longest and most != 0 else 0
        needles = _sequence([term]).needles if least else ()
        repeated = Term("", term.shortest * least, longest, None, needles, copies)
        if self._dialect.has_count_limit:  # A count that RE2 would refuse is made up of smaller ones.
            if copies > _MAX_COPIES:
                raise TooManyRepeats
            size = max(1, RE2_MAX_COUNT // term.copies)
            while (most or least) > size:
                repeated = repeated._replace(regex=f"{repeated.regex}(?:{term.regex}){{{min(least, size)},{size}}}")
                least, most = max(0, least - size), most and most - size
        last = f"(?:{term.regex}){{{least},{'' if most is None else most}}}"
        return repeated._replace(regex=f"(?:{repeated.regex}{last})" if repeated.regex else last)

    def _fail(self, problem: str) -> NoReturn:
        raise InvalidArgument(f"bad pattern '{self._line}': {problem}")


def needs_re2_syntax(pattern: str) -> bool:
    """Says whether it has flags, lazy repeats, or escapes or classes that grep lacks or would read otherwise."""
    return any(
        (token == "?" and (before == "(" or _REPEAT.fullmatch(before))) or _RE2_TOKEN.fullmatch(token)
        for before, token in itertools.pairwise(["", *_tokens_of(pattern)])
    )


def _tokens_of(line: str) -> list[str]:
    # Next to a character of a word that must be there, `\<` and `\>` become `\b`, which RE2 has itself.
    tokens = ["", "", *(found[0] for found in _TOKEN.finditer(line)), "", "", ""]
    for index, token in enumerate(tokens):
        if token == r"\<":
            beside, repeat = tokens[index + 1], tokens[index + 2 + (tokens[index + 2] == "+")]
        elif token == r"\>":
            beside, repeat = tokens[index - 1 - (tokens[index - 1] == "+")], ""
        else:
            continue
        if _WORD_TOKEN.fullmatch(beside) and not _REPEAT.fullmatch(repeat):
            tokens[index] = r"\b"
    return tokens[2:-3]


def _sequence(terms: list[Term]) -> Term:
    # The needles that are kept are the longest, since those are likely to be the rarest.
    runs = [""]
    for term in terms:
        if term.text is None:
            runs.append("")
        else:
            runs[-1] += term.text
    choices = [*((run,) for run in runs if run), *(term.needles for term in terms if term.needles)]
    return Term(
        "".join(term.regex for term in terms),
        sum(term.shortest for term in terms),
        sum(term.longest for term in terms),
        runs[0] if len(runs) == 1 else None,
        max(choices, key=lambda needles: min(map(len, needles)), default=()),
        max((term.copies for term in terms), default=1),
    )


def _either(branches: list[list[Term]]) -> Term:
    choices = list(map(_sequence, branches))
    has_needles = all(choice.needles for choice in choices)
    return Term(
        f"(?:{'|'.join(choice.regex for choice in choices)})",
        min(choice.shortest for choice in choices),
        max(choice.longest for choice in choices),
        choices[0].text if len(choices) == 1 else None,
        tuple(needle for choice in choices for needle in choice.needles) if has_needles else (),
        max(choice.copies for choice in choices),
    )
