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
import sys
import textwrap
import threading
import tracemalloc
import types
from pathlib import Path

import cloudpickle
import pytest
from support import python

from jobtape._batch.calls.fingerprint import fingerprint

SCRIPT = """
import collections, dataclasses, datetime, enum, functools, logging, pathlib, re, sys, typing
import abc, pydantic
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
log, pattern, T = logging.getLogger("a"), re.compile("a"), typing.TypeVar("T")
def ordinary(x: T): return log, pattern, cached, sys, ordinary, %(body)s
class Model(pydantic.BaseModel):
    size: int = 1
class Base(abc.ABC, typing.Generic[T]):
    __slots__ = ("a",)
    @property
    def value(self): return %(body)s
def reads(): return K, %(body)s
def through_helper(): return reads()
@functools.cache
def through_cache(): return K
class Hidden:
    _n = K
class Method:
    def __call__(self): return K
class Property:
    value = property(reads)
class Child(Method): pass
class Level(enum.Enum):
    LOW = K
class Tuned(pydantic.BaseModel):
    size: int = K
def local():
    @dataclasses.dataclass
    class Local:
        name: str = "a"
    return Local()
words = {"alpha", "beta", "gamma", "delta"}
stable = [ordinary, Model(), Base(), named, cached,
    words, {"k": [frozenset(words)]}, {Point(frozenset(words)), Point(frozenset("xy"))}, local(),
    Colour.RED, lambda x: x in {"a", "b", "c"}, lambda: logging.getLogger(), re.compile("a"), pathlib.Path("a"), sys,
    datetime.datetime(2020, 1, 1), collections.defaultdict(list, a=[1]), collections.namedtuple("Pair", "a b")(1, 2)]
by_setting = [Config(), Config().fit, Config.make, with_default, lambda: K, lambda: [K for _ in "a"],
    reads, through_helper, through_cache, Hidden(), Method(), Property(), Child(), Level.LOW, Tuned]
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


@pytest.mark.slow
def test_another_run_agrees_unless_a_setting_has_changed():
    def run(seed, blank_lines=0, **changes):
        code = "\n" * blank_lines + SCRIPT % ({"setting": 1, "body": 1} | changes)
        printed = subprocess.check_output(python(code), env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        return [line.split() for line in printed.splitlines()]

    stable, by_setting = run("1")
    assert run("2", blank_lines=3, body="re.escape(str(2))") == [stable, by_setting]
    still, changed = run("3", setting=2)
    assert still == stable and not set(changed) & set(by_setting)


@pytest.mark.parametrize("shape", ["def f(): return {}", "class f:\n    def get(self): return {}"])
@pytest.mark.parametrize("way", ["script", "exec", "prompt"])
def test_functions_of_one_name_are_told_apart_in_any_order(shape, way):
    def run(*bodies):
        show = "print(fingerprint((f, (), {})).hex())"
        blocks = [f"if True:\n{textwrap.indent(shape.format(body), '    ')}\n    {show}\n" for body in bodies]
        blocks = [f"exec({block!r})" if way == "exec" else block for block in blocks]
        code = "\n".join(["from jobtape._batch.calls.fingerprint import fingerprint", *blocks, ""])
        command = [sys.executable, "-i"] if way == "prompt" else python(code)
        return subprocess.check_output(command, input=code, text=True).split()

    (alone,), (one, two), (three, *again) = run(1), run(1, 2), run(3, 2, 1)
    assert again == [two, one] and len({one, two, three}) == 3 and alone not in (two, three)


def test_the_values_of_a_module_that_is_sent_whole_count(monkeypatch):
    monkeypatch.setitem(sys.modules, "lab", module := types.ModuleType("lab"))
    exec("def fit(): return rate", vars(module))
    cloudpickle.register_pickle_by_value(module)
    try:
        found = [(vars(module).update(rate=rate), of(module), of(module.fit))[1:] for rate in (1, 2, 1)]
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    assert found[0] == found[2] and not set(found[0]) & set(found[1])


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
