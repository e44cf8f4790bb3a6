"""Which calls `resume` takes for the same."""

import cmath
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import math
import os
import pickle
import subprocess
import threading
import tracemalloc
from pathlib import Path

import pytest
from support import python

from jobtape._batch.calls.fingerprint import fingerprint

SCRIPT = """
import collections, dataclasses, datetime, enum, functools, logging, pathlib, re, sys
from jobtape._batch.calls.fingerprint import fingerprint
K = %(setting)s
@dataclasses.dataclass(frozen=True)
class Point:
    tags: frozenset
class Config:
    rate = K
    def fit(self): return %(body)s
    @classmethod
    def make(cls): return %(body)s
class Colour(enum.Enum):
    RED = "red"
def named(x): return %(body)s
def with_default(x=K): pass
@functools.cache
def cached(x): pass
def local():
    @dataclasses.dataclass
    class Local:
        name: str = "a"
    return Local()
words = {"alpha", "beta", "gamma", "delta"}
stable = [named, cached, words, {"k": [frozenset(words)]}, {Point(frozenset(words)), Point(frozenset("xy"))}, local(),
    Colour.RED, lambda x: x in {"a", "b", "c"}, lambda: logging.getLogger(), re.compile("a"), pathlib.Path("a"), sys,
    datetime.datetime(2020, 1, 1), collections.defaultdict(list, a=[1]), collections.namedtuple("Pair", "a b")(1, 2)]
by_setting = [Config(), Config().fit, Config.make, with_default, lambda: K, lambda: [K for _ in "a"]]
for values in (stable, by_setting):
    print(*(fingerprint((print, (one,), {})).hex() for one in values))
"""


@dataclasses.dataclass
class Box:
    content: object

    def get(self):
        return self.content


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


class Size(enum.IntEnum):
    ONE = 1


class Array:
    """It pickles as a numpy array does."""

    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return Array, (pickle.PickleBuffer(self.data),)


def of(*args):
    return fingerprint((print, args, {}))


def adder(amount):
    return lambda x: x + amount


def local_class(setting):
    class Local:
        def get(self):
            return setting

    return Local


def ring(*contents):
    boxes = [Box([content]) for content in contents]
    for box, following in zip(boxes, boxes[1:] + boxes[:1], strict=True):
        box.content.append(following)
    return boxes[0]


def nest(is_to_outer):
    outer = [inner := []]
    inner.append(outer if is_to_outer else inner)
    return outer


def values():
    """No two are the same argument."""
    yield from (1, 1.0, True, "1", b"1", bytearray(b"1"), 1j, Size.ONE, decimal.Decimal(1), None, 0.0, -0.0, math.nan)
    yield from (
        [1],
        (1,),
        {1},
        frozenset([1]),
        {1: None},
        [1.0],
        [True],
        [[1]],
        [],
        (),
        {},
        set(),
        "",
        ["a", "b"],
        ["ab"],
    )
    yield from (
        {"a": 1, "b": 2},
        {"b": 2, "a": 1},
        {"a": 2, "b": 1},
        collections.OrderedDict(a=1, b=2),
        ["a", "b", 1, 2],
    )
    yield from (collections.deque([1]), collections.deque([2]), range(2), Path("1"), datetime.date(2020, 1, 1))
    yield from (
        "x" * 300,
        "x" * 300 + "\udc80",
        b"x" * 300,
        [*range(5000)],
        [*range(4999), 0],
        Array(b"a"),
        Array(b"b"),
    )
    yield from (Box(1), Box(2), Slotted(1), Slotted(2), Box(1).get, Box(2).get, Box.get, Box, "a".upper, "b".upper)
    yield from (ring(1, 2), ring(2, 1), ring(1, 2, 3), nest(True), nest(False), math.sqrt, cmath.sqrt, math, cmath)
    yield from (lambda x: x + 1, lambda x: x + 1.0, lambda x: x - 1, lambda x=1: x, lambda x=2: x, adder(1), adder(2))
    yield from (lambda: math.pi, lambda: math.e, lambda *, k=1: k, lambda *, k=2: k, local_class(1)(), local_class(2)())
    yield from (functools.partial(pow, 1), functools.partial(pow, 2), functools.partial(pow, exp=2))
    yield from (adder(1).__code__, functools.wraps(adder)(adder(1)), adder)


def test_different_arguments_differ_and_equal_ones_agree():
    first, second = ([of(value) for value in values()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)


@pytest.mark.parametrize(
    "make", [lambda: "".join(["ge", "ne"]), lambda: "x" * int("999"), lambda: [1], lambda: Box([])]
)
def test_sharing_does_not_count(make):
    shared = make()
    assert of([shared, shared], shared) == of([make(), make()], make())


def test_the_order_of_keywords_counts_only_where_the_function_can_see_it():
    def both(function):
        return {fingerprint((function, (), keywords)) for keywords in ({"a": 1, "b": 2}, {"b": 2, "a": 1})}

    assert [len(both(function)) for function in (lambda a, b: 0, lambda **rest: 0, dict)] == [1, 2, 2]


def test_another_run_agrees_unless_a_setting_has_changed():
    def run(seed, blank_lines=0, **changes):
        code = "\n" * blank_lines + SCRIPT % ({"setting": 1, "body": 1} | changes)
        printed = subprocess.check_output(python(code), env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        return [line.split() for line in printed.splitlines()]

    stable, by_setting = run("1")
    assert run("2", blank_lines=3, body=2) == [stable, by_setting]
    still, changed = run("3", setting=2)
    assert still == stable and not set(changed) & set(by_setting)


def test_what_cannot_be_described_matches_nothing():
    lock, deep = threading.Lock(), functools.reduce(lambda inner, _: [inner], range(5000), [])
    assert of(lock) != of(lock) and of(deep) != of(deep)


def test_large_and_much_shared_arguments_cost_little():
    large = [Array(bytes(32 << 20)), "x" * (32 << 20), [0.5] * 200_000]
    doubled = functools.reduce(lambda inner, _: [inner, inner], range(100), [])
    graph = [Box([]) for _ in range(30)]
    for box in graph:
        box.content += graph
    tracemalloc.start()
    try:
        assert of(large, doubled, graph) == of(large, doubled, graph)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
