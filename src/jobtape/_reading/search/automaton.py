"""Matching without backtracking, in one step for each character, for where `re` might never end.

A pattern becomes a graph of nodes, by Thompson's construction. A `State` is the set of nodes that the text so
far can have led to. States are made when first reached and then remembered, so most steps are one dict look-up.
"""

import functools
import math
import operator
import re
from typing import NamedTuple

from jobtape._reading.search.terms import Form, Term

_MAX_NODES = 100_000
_MAX_REMEMBERED = 200_000  # Steps, and nodes within states.
_END_OF_LINE = ""
_MATCHED = 0


class _Node(NamedTuple):
    """It leads on by a character that `char` matches, or else by none, if `anchor` allows."""

    leads_to: list[int]
    char: re.Pattern[str] | None = None
    anchor: re.Pattern[str] | None = None


class State(dict[str, "State"]):
    """Maps the next character to the next state. `previous` is as the last character was, to any anchor."""

    def __init__(self, automaton: "Automaton", nodes: frozenset[int], previous: str) -> None:
        self._automaton, self.nodes, self.previous = automaton, nodes, previous

    def __missing__(self, char: str) -> "State":
        state = self[char] = self._automaton.step(self, char)
        return state

    @property
    def has_matched(self) -> bool:
        return _MATCHED in self.nodes

    def after(self, text: str) -> "State":
        return functools.reduce(operator.getitem, text, self)

    def at_end_of_line(self) -> "State":
        return self[_END_OF_LINE]


class Automaton:
    def __init__(self, whole: Term, flags: int) -> None:
        self._flags = flags
        self._nodes = [_Node([])]
        self._first = self._add_term(whole, _MATCHED)
        self._anchors = {node.anchor for node in self._nodes if node.anchor}
        self._alike_to_anchors: dict[tuple[bool, ...], str] = {}
        self._states: dict[tuple[frozenset[int], str], State] = {}
        self._remembered = 0
        self.start = State(self, frozenset(), "")

    @staticmethod
    def can_match(whole: Term) -> bool:
        """No automaton can follow a back-reference, and repeats within repeats can make one too large."""
        return not whole.refers_back and _count_nodes(whole) <= _MAX_NODES

    def matches(self, line: str) -> bool:
        return self.start.after(line).at_end_of_line().has_matched

    def step(self, state: State, char: str) -> State:
        context, position = state.previous + char, len(state.previous)
        waiting, seen = [self._first, *state.nodes], set()
        reached: set[int] = set()
        while waiting:
            if (number := waiting.pop()) in seen:
                continue
            seen.add(number)
            node = self._nodes[number]
            if node.char:
                reached.update(node.leads_to if node.char.match(char) else ())
            elif not node.anchor or node.anchor.match(context, position):
                waiting += node.leads_to
        return self._state(frozenset([_MATCHED] if _MATCHED in seen else reached), char or " ")

    def _state(self, nodes: frozenset[int], previous: str) -> State:
        if self._remembered > _MAX_REMEMBERED:
            forgotten, self._states, self._remembered = self._states, {}, 0
            for state in (self.start, *forgotten.values()):
                state.clear()
        effect = tuple(bool(one.match(previous + then, 1)) for one in self._anchors for then in ("", "a", " "))
        key = nodes, self._alike_to_anchors.setdefault(effect, previous)
        self._remembered += 1 if key in self._states else 1 + len(nodes)
        return self._states.setdefault(key, State(self, *key))

    def _add_term(self, term: Term, then: int) -> int:
        """Returns the node that leads through `term` to `then`."""
        match term.form:
            case Form.CHAR:
                return self._add(_Node([then], char=re.compile(term.regex, self._flags)))
            case Form.ANCHOR:
                return self._add(_Node([then], anchor=re.compile(term.regex, self._flags)))
            case Form.EITHER:
                return self._add(_Node([self._add_term(part, then) for part in term.parts]))
            case Form.REPEAT:
                return self._add_repeat(term.parts[0], *term.counts, then)
        for part in reversed(term.parts):
            then = self._add_term(part, then)
        return then

    def _add_repeat(self, term: Term, least: int, most: float, then: int) -> int:
        first = then
        if most == math.inf:
            first = self._add(loop := _Node([then]))
            loop.leads_to.append(self._add_term(term, first))
        else:
            for _ in range(int(most) - least):
                first = self._add(_Node([then, self._add_term(term, first)]))
        for _ in range(least):
            first = self._add_term(term, first)
        return first

    def _add(self, node: _Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1


def _count_nodes(term: Term) -> float:
    """At most."""
    least, most = term.counts
    return (1 + sum(map(_count_nodes, term.parts))) * (least + 1 if most == math.inf else most)
