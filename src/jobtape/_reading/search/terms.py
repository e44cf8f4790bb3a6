"""The parts of a pattern. Each carries its translation, and what is known of the lines that it can match."""

import enum
import math
import re
from typing import NamedTuple

from jobtape._reading.search.classes import BAD_BYTES

Clue = frozenset[str]
"""Strings of which a matching line must hold at least one."""


class Form(enum.Enum):
    CHAR = enum.auto()
    ANCHOR = enum.auto()
    BACK_REFERENCE = enum.auto()
    SEQUENCE = enum.auto()
    EITHER = enum.auto()
    REPEAT = enum.auto()


class Term(NamedTuple):
    """A part of a pattern: its translation, and how many characters it can match.

    `text` is set if that is all that it can match. `counts` are the least and the most repeats of its `parts`.
    """

    regex: str
    shortest: float
    longest: float
    text: str | None = None
    clues: tuple[Clue, ...] = ()
    form: Form = Form.CHAR
    parts: tuple["Term", ...] = ()
    counts: tuple[int, float] = (1, 1)

    @property
    def refers_back(self) -> bool:
        return self.form is Form.BACK_REFERENCE or any(part.refers_back for part in self.parts)


ANY = Term(f"[^{BAD_BYTES}]", 1, 1)
_ANYTHING = Term(f"(?:{ANY.regex})*", 0, math.inf, form=Form.REPEAT, parts=(ANY,), counts=(0, math.inf))


def literal(char: str) -> Term:
    return Term(re.escape(char), 1, 1, char)


def repeat(term: Term, least: int, most: float) -> Term:
    counts = "*" if (least, most) == _ANYTHING.counts else f"{{{least},{'' if most == math.inf else most}}}"
    longest = term.longest * most if term.longest and most else 0
    regex, clues = f"(?:{term.regex}){counts}", _clues_of([term]) if least else ()
    return Term(regex, term.shortest * least, longest, None, clues, Form.REPEAT, (term,), (least, most))


def _sequence(terms: list[Term]) -> Term:
    texts = [term.text for term in terms if term.text is not None]
    return Term(
        "".join(term.regex for term in terms),
        sum(term.shortest for term in terms),
        sum(term.longest for term in terms),
        "".join(texts) if len(texts) == len(terms) else None,
        _clues_of(terms),
        Form.SEQUENCE,
        tuple(terms),
    )


def either(branches: list[list[Term]]) -> Term:
    choices = [_sequence(terms) for terms in branches]
    if len(choices) == 1:
        return choices[0]
    best_clues = [choice.clues[0] for choice in choices if choice.clues]
    return Term(
        "|".join(choice.regex for choice in choices),
        min(choice.shortest for choice in choices),
        max(choice.longest for choice in choices),
        None,
        (Clue().union(*best_clues),) if len(best_clues) == len(choices) else (),
        Form.EITHER,
        tuple(choices),
    )


def trimmed(terms: list[Term]) -> list[Term]:
    """Without the optional terms at its ends. They change no answer, and a leading `.*` takes quadratic time."""
    needed = [index for index, term in enumerate(terms) if not _is_optional(term)]
    return terms[needed[0] : needed[-1] + 1] if needed else []


def steps_of(terms: list[Term]) -> list[Term]:
    """Splits at each `.*` that follows terms of one length, whose first match is thus the one to go on from."""
    if _ANYTHING in terms:
        index = terms.index(_ANYTHING)
        if (first := _sequence(terms[:index])).shortest == first.longest:
            return [first, *steps_of(terms[index + 1 :])]
    return [_sequence(terms)]


def _clues_of(terms: list[Term]) -> tuple[Clue, ...]:
    """The longest first, since those are likely to be the rarest."""
    runs = [""]
    clues: list[Clue] = []
    for term in terms:
        if term.text is None:
            runs.append("")
            clues += term.clues
        else:
            runs[-1] += term.text
    clues += (Clue([run]) for run in runs if run)
    return tuple(sorted(clues, key=lambda clue: -min(map(len, clue))))


def _is_optional(term: Term) -> bool:
    return term.shortest == 0 and term.regex.endswith((")*", "){0,1}")) and "(?P<" not in term.regex
