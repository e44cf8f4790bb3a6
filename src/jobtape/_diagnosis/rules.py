"""Rules, which say what a line means, and the prefilter that picks the few lines which they could match.

docs/why.md describes a rule's fields. The prefilter is a hundred times faster than trying the rules.

A line's *shape* is its letters in lower case, with digits dropped and all else blanked. A log has few shapes, and
those have few words. A pattern's *cue* is the shape of some text that every match must hold. So a block comes down to
a set of words, the words pick cues, and the cues pick shapes. A cue may be as common as "file", so a shape must then
hold all that the pattern *needs*: one literal from each of its parts.

An `re2.Set` of all the patterns is no substitute. Varied text keeps it building new states, so there it is 2 to 7
times slower, and it needs 9 MiB more memory.
"""

import collections
import enum
import functools
import re
import string
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from jobtape._base.errors import InvalidArgument, describe, did_you_mean
from jobtape._base.escapes import without_sequences
from jobtape._base.settings import config_folder
from jobtape._base.text import guess_encoding
from jobtape._diagnosis.evidence import ADVICE, UNKNOWN
from jobtape._diagnosis.line_analysis import body_of

_BUILT_IN = Path(__file__).with_name("rulebook")
_NOT_MID_WORD = "(?!(?<=[A-Za-z])[A-Za-z])"

_KEPT = (string.ascii_lowercase + "\n").encode()
_BLANKED = bytes(byte if byte in _KEPT else ord(" ") for byte in bytes(range(256)).lower())
_DIGITS = string.digits.encode()
_HARD_SPACE = "\xa0".encode()  # Text that was pasted from a page or a mail has these.

_ANY = "\0"  # This stands for a part of a pattern that is not literal text.
_ESCAPE_OR_SET = re.compile(r"\\(\W)|\\(?:x..|u.{4}|\d+|.)|\[\^?\]?(?:\\.|[^\]])*\]|[^ -~]")
_GROUP = re.compile(r"\((?:\?:|\?P<\w+>)?([^()]*)\)([*?+{]?)")
_CHOICE = re.compile(r"\(\?:([^()]*\|[^()]*)\)(?![*?+{])")
_CHOICES_SPELLED_OUT = 2
_SHORT_CUE_BYTES = 8
_OPTIONAL_OR_WILD = re.compile(r".(?:[*?]|\{[\d,]*\})[?+]?|\.?\+[?+]?|\.")
_RANKS_KEPT = 3
_FIRST_MARK = 0xE000  # Characters from here on stand for the choices of a pattern, in order.
_MARK_OR_LITERAL = re.compile(r"([\ue000-\uf8ff])|([ -~]+)")
_WHOLE_WORD = re.compile(rb"(?<= )[a-z]+(?= )")


class Role(enum.Enum):
    REPORT = "report"  # A scheduler's account, made afterwards. Where it stands in the log means nothing.
    VERDICT = "verdict"  # Whoever ended the job says why, at the time.
    CAUSE = "cause"  # Explains the errors around it.
    ERROR = "error"  # The first of these explains those that follow.
    COMPLAINT = "complaint"  # Calls itself an error, and no more is known.
    SYMPTOM = "symptom"  # Usually follows from something else, but is the best answer if nothing else shows.
    ECHO = "echo"  # Says only that something failed.
    SUCCESS = "success"  # The whole job ended well.
    HEADER = "header"  # Opens a scheduler's report, and so outdates any earlier one.
    HARMLESS = "harmless"  # Looks like trouble, and is not.


_HINTS = {
    r"Unescaped|Invalid hex": "a pattern with a backslash goes in single quotes",
    r"unknown field `\w+`$|`\$\.rule`$": "each rule begins with a line [[rule]]",
    r"\.role`$": f"there are {', '.join(role.value for role in Role)}",
}


class Rule(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True, rename="kebab"):
    match: str | tuple[str, ...]
    example: str | tuple[str, ...]
    cause: str = UNKNOWN
    summary: str = ""
    advice: str = ""
    role: Role = Role.CAUSE
    also: str = ""
    unless: str = ""
    after: str = ""
    counter_example: str | tuple[str, ...] = ()
    survivable: bool | Literal["always"] = False
    exact_case: bool = False
    heads_traceback: bool = False
    message: Literal["here", "above", "below"] = "here"
    guess: bool = False

    def search(self, pattern: str, body: str, lines_before: Callable[[], str]) -> re.Match[str] | None:
        compiled = _compile(pattern, self.exact_case)
        # A wrapper indents what it quotes, and so does Fortran.
        found = compiled.search(body) or (
            compiled.search(body.lstrip()) if body[:1].isspace() and "^" in pattern else None
        )
        if not found or (self.unless and re.search(self.unless, body, re.IGNORECASE)):
            return None
        if self.also and not _compile(self.also, self.exact_case).search(body):
            return None
        return found if not self.after or re.search(self.after, lines_before(), re.IGNORECASE) else None


class Match(NamedTuple):
    rule: Rule
    found: re.Match[str]


class _File(msgspec.Struct, forbid_unknown_fields=True):
    rule: list[Rule] = []


class Rulebook:
    """Where several rules match a line, the first says what it means."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = list(rules)
        self._patterns = [(rule, pattern) for rule in self.rules for pattern in each(rule.match)]
        self.prefilter = Prefilter((pattern, rule.also) for rule, pattern in self._patterns)

    def matches(self, body: str, numbers: Iterable[int], lines_before: Callable[[], str]) -> list[Match]:
        """Tries the patterns that the prefilter has picked."""
        patterns = (self._patterns[number] for number in sorted(numbers))
        return [Match(rule, found) for rule, pattern in patterns if (found := rule.search(pattern, body, lines_before))]

    def matches_in(self, body: str, lines_before: str = "") -> list[Match]:
        numbers = {number for picked in self.prefilter.candidates(body.encode()).values() for number in picked}
        return self.matches(body, numbers, lambda: lines_before)

    def rule_for(self, example: str) -> Rule | None:
        """Returns the rule that matches an example's last line."""
        before, _, line = example.rstrip().rpartition("\n")
        return next((rule for rule, _ in self.matches_in(body_of(line), before)), None)


def load_rules() -> Rulebook:
    """Loads the user's rules, each checked against its examples, and then the built-in ones."""
    own = []
    for path in sorted(Path(config_folder(), "rules").glob("*.toml")):
        for number, rule in enumerate(_read(path), 1):
            if problem := find_problem(rule):
                raise InvalidArgument(f"{path}: rule {number}: {problem}")
            own.append(rule)
    return Rulebook([*own, *_built_in()])


def load_built_in() -> Rulebook:
    """Loads only the built-in rules, for work that a fault in the user's rules must not stop."""
    return Rulebook(_built_in())


def load_general() -> Rulebook:
    """Loads only the rules that know no tool, to measure how a log is read when its tools are new."""
    return Rulebook(_read(_BUILT_IN / "9-general.toml", "utf-8"))


def load_usable_rules() -> Rulebook:
    """Loads all the rules, or only the built-in ones if the user's have a fault. `why` reports that fault."""
    try:
        return load_rules()
    except InvalidArgument:
        return load_built_in()


def find_problem(rule: Rule) -> str | None:
    if rule.cause not in ADVICE:
        hint = did_you_mean(rule.cause, ADVICE) or f"; there are {', '.join(ADVICE)}"
        return f"there is no cause {rule.cause!r}{hint}"
    if rule.cause == UNKNOWN and rule.role in (Role.CAUSE, Role.ERROR):
        return "it needs a cause"
    for pattern in (*each(rule.match), rule.also, rule.unless, rule.after):
        try:
            re.compile(pattern)
            _compile(pattern, rule.exact_case)
        except (re.error, OverflowError) as error:
            return f"bad pattern '{pattern}': {error}"
    if not all(each(rule.match)) or not each(rule.example):
        return "its match and its example cannot be empty"
    alone = Rulebook([rule])
    if missed := [line for line in each(rule.example) if not alone.rule_for(line)]:
        return f"it does not match its example {missed[0]!r}; a match must take in whole words"
    if matched := [line for line in each(rule.counter_example) if alone.rule_for(line)]:
        return f"it matches its counter-example {matched[0]!r}"
    return None


def each(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


@functools.cache
def _built_in() -> list[Rule]:
    return [rule for path in sorted(_BUILT_IN.glob("*.toml")) for rule in _read(path, "utf-8")]


def _read(path: Path, encoding: str | None = None) -> list[Rule]:
    try:
        data = path.read_bytes()
        return msgspec.convert(tomllib.loads(data.decode(encoding or guess_encoding(data))), _File).rule
    except (OSError, ValueError, msgspec.ValidationError) as error:
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if re.search(sign, str(error))), "")
        raise InvalidArgument(f"cannot read the rules in {path}: {describe(error)}{hint}") from None


@functools.cache
def _compile(pattern: str, exact_case: bool) -> re.Pattern[str]:
    # A pattern is compiled when it is first needed, since compiling all would take longer than most diagnoses.
    flags = re.NOFLAG if exact_case else re.IGNORECASE
    return re.compile(f"{_NOT_MID_WORD}(?:{pattern.removeprefix('(?i)')}){_NOT_MID_WORD}", flags)


def shape_of(text: bytes) -> bytes:
    """Returns the shape of one line, or of each of many."""
    text = text.replace(_HARD_SPACE, b" ") if _HARD_SPACE[0] in text else text
    return without_sequences(text).translate(_BLANKED, _DIGITS)


class Prefilter:
    """Patterns are known by their numbers. They must not match from or to the middle of a word.

    Each comes with a second, which the line must match too, anywhere. That one may be empty.
    """

    def __init__(self, patterns: Iterable[tuple[str, str]]) -> None:
        self._patterns = list(patterns)
        self._by_word: dict[bytes, list[tuple[bytes, bytes, int]]] = collections.defaultdict(list)
        for number, (pattern, _) in enumerate(self._patterns):
            for word, cue in _cues(_without_escapes(pattern)):
                self._by_word[word].append((_fragment_of(cue), cue, number))

    def candidates(self, text: bytes) -> dict[bytes, set[int]]:
        """Maps each shape of line in `text` to the patterns that may match it."""
        digest = b"\n".join(set(shape_of(text).split(b"\n")))
        words = {b"", *digest.split()}
        vocabulary = b" ".join(words)
        picked = collections.defaultdict(set)
        for word in self._by_word.keys() & words:
            for fragment, cue, number in self._by_word[word]:
                pair = self._patterns[number]
                if fragment in vocabulary and _holds_needs(_fragments_needed(*pair), vocabulary):
                    needs = _needs(*pair)
                    for shape in _lines_with(cue, digest):
                        if _holds_needs(needs, shape):
                            picked[shape].add(number)
        return picked


def _without_escapes(pattern: str) -> str:
    """Replaces escapes and sets, so that each bracket and bar that is left is syntax."""
    return _ESCAPE_OR_SET.sub(lambda found: " " if found[1] else _ANY, pattern)


def _holds_needs(needs: list[list[bytes]], text: bytes) -> bool:
    for choice in needs:  # Generators would double the time of the prefilter on a log that is full of errors.
        for literal in choice:
            if literal in text:
                break
        else:
            return False
    return True


def _fragment_of(literal: bytes) -> bytes:
    """Returns its longest run of letters, which can be looked for among a block's words."""
    return max(literal.split(), key=len, default=b"")


@functools.cache
def _fragments_needed(*patterns: str) -> list[list[bytes]]:
    return [list(map(_fragment_of, choice)) for choice in _needs(*patterns)]


@functools.cache
def _needs(*patterns: str) -> list[list[bytes]]:
    """Returns choices of literal, the longest first. The shape of a match holds one literal of each."""
    choices: list[list[bytes]] = []

    def needs_of(flat: str) -> list[list[bytes]]:
        parts = _MARK_OR_LITERAL.findall(_OPTIONAL_OR_WILD.sub(_ANY, flat).replace("^", _ANY).replace("$", _ANY))
        found = [choices[ord(mark) - _FIRST_MARK] if mark else [shape_of(text.encode())] for mark, text in parts]
        return sorted(found, key=lambda choice: -min(len(literal.strip()) for literal in choice)) or [[b""]]

    def mark(group: re.Match[str]) -> str:
        inside, repeat = group.groups()
        if "|" not in inside or repeat or inside.startswith("?"):
            return _without_brackets(group)
        ways, marks = list(map(needs_of, inside.split("|"))), ""
        for rank in range(min(_RANKS_KEPT, max(map(len, ways)))):  # Each way's best need, then each way's next best.
            marks += chr(_FIRST_MARK + len(choices))
            choices.append([literal for needs in ways for literal in needs[min(rank, len(needs) - 1)]])
        return marks

    flat, groups = _ANY.join(f"({_without_escapes(pattern)})" for pattern in patterns), 1
    while groups:
        flat, groups = _GROUP.subn(mark, flat)
    return needs_of(flat)


def _cues(plain: str, choices_left: int = _CHOICES_SPELLED_OUT) -> list[tuple[bytes, bytes]]:
    """Returns, for each way to match, its longest whole word and its longest literal. Either may be empty."""
    flat, groups = plain, 1
    while groups:
        flat, groups = _GROUP.subn(_without_brackets, flat)
    cues = []
    for alternative in _OPTIONAL_OR_WILD.sub(_ANY, flat).split("|"):
        literals = [shape_of(part.encode()) for part in alternative.strip("^$").split(_ANY)]
        words = _WHOLE_WORD.findall(b" %s " % b"?".join(literals))
        cues.append((max(words, key=len, default=b""), max(literals, key=lambda literal: len(literal.strip()))))
    is_weak = any(not word or len(cue) < _SHORT_CUE_BYTES for word, cue in cues)
    if is_weak and choices_left and (choice := _CHOICE.search(plain)):
        ways = (plain[: choice.start()] + way + plain[choice.end() :] for way in choice[1].split("|"))
        return list({cue for way in ways for cue in _cues(way, choices_left - 1)})
    return cues


def _without_brackets(group: re.Match[str]) -> str:
    inside, repeat = group.groups()
    return _ANY + repeat if repeat or "|" in inside or inside.startswith("?") else inside


def _lines_with(cue: bytes, text: bytes) -> Iterator[bytes]:
    end = -1
    while (at := text.find(cue, end + 1)) >= 0:
        if (end := text.find(b"\n", at)) < 0:
            end = len(text)
        yield text[text.rfind(b"\n", 0, at) + 1 : end]
