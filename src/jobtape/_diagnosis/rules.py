"""Rules, which say what a line means. docs/why.md describes their fields."""

import enum
import functools
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from jobtape._base.errors import InvalidArgument, describe, did_you_mean
from jobtape._base.settings import config_folder
from jobtape._base.text import guess_encoding
from jobtape._diagnosis.causes import ADVICE, UNKNOWN
from jobtape._diagnosis.lines import body_of
from jobtape._diagnosis.prefilter import Prefilter

_BUILT_IN = Path(__file__).with_name("rulebook")
_NOT_MID_WORD = "(?!(?<=[A-Za-z])[A-Za-z])"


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
    survivable: bool = False
    exact_case: bool = False
    heads_traceback: bool = False

    def search(self, pattern: str, body: str, lines_before: Callable[[], str]) -> re.Match[str] | None:
        found = _compile(pattern, self.exact_case).search(body)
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

    def rule_for(self, example: str) -> Rule | None:
        """Returns the rule that matches an example's last line."""
        before, _, line = example.rstrip().rpartition("\n")
        numbers = {number for picked in self.prefilter.candidates(line.encode()).values() for number in picked}
        return next((rule for rule, _ in self.matches(body_of(line), numbers, lambda: before)), None)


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
    """A pattern is compiled when it is first needed, since compiling all would take longer than most diagnoses."""
    flags = re.NOFLAG if exact_case else re.IGNORECASE
    return re.compile(f"{_NOT_MID_WORD}(?:{pattern.removeprefix('(?i)')}){_NOT_MID_WORD}", flags)
