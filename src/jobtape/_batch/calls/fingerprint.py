"""Telling whether a call is one that an earlier run made. Pickles cannot tell, since they differ between runs.

A fingerprint covers what a pickle would carry, but not which objects are shared, the order of a set, or where code
stands in its file. Two different calls must never get the same one. Two equal calls may get different ones, which
only costs a computation. Fingerprints are stored encrypted, so nobody can guess arguments from them.
"""

import dis
import functools
import hashlib
import inspect
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from jobtape._batch.calls.pickles import Call
from jobtape._batch.calls.transport import FINGERPRINT_BYTES

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_MARSHAL_VERSION = 2  # The last one that does not record which objects are shared or interned.
_ITEMS_AT_ONCE = 4096
_LONG = 256
_HEAP_TYPE = 1 << 9
_NOT_OF_A_CLASS = ("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl")
_OF_CODE = ("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable")
_OF_SIGNATURE = ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags")


def fingerprint(call: Call) -> bytes:
    """A call that cannot be described gets a random one, which matches nothing."""
    try:
        function, args, kwargs = call
        return _Hasher().digest((function, args, _in_order(function, kwargs)))
    except Exception:
        return os.urandom(FINGERPRINT_BYTES)


class _Hasher:
    def __init__(self) -> None:
        self._done: dict[int, tuple[bytes, object]] = {}  # It holds each object, so that no other gets its id.
        self._open: set[int] = set()
        self._labels: dict[int, int] = {}  # For the objects that contain themselves.

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if _is_small(value) or (kind is tuple and len(value) < _LONG and all(map(_is_small, value))):
            return hashlib.sha256(b"small" + marshal.dumps(value, _MARSHAL_VERSION)).digest()
        if (identity := id(value)) in self._done:
            return self._done[identity][0]
        if identity in self._open:
            return hashlib.sha256(b"cycle %d" % self._labels.setdefault(identity, len(self._labels))).digest()
        self._open.add(identity)
        hasher = hashlib.sha256()
        for part in self._parts(value):
            hasher.update(len(part).to_bytes(8))
            hasher.update(part)
        hasher.update(self._labels.get(identity, -1).to_bytes(8, signed=True))
        self._open.remove(identity)
        self._done[identity] = hasher.digest(), value
        return self._done[identity][0]

    def _parts(self, value: Any) -> Iterator[bytes | memoryview]:
        """The first part names the kind of value. Large values come in slices, or as views, and are not copied."""
        kind = type(value)
        if kind in (bytes, bytearray, pickle.PickleBuffer):
            yield from (kind.__name__.encode(), pickle.PickleBuffer(value).raw())
        elif kind is str:
            yield b"str"
            yield from (
                value[at : at + (1 << 20)].encode(errors="surrogatepass") for at in range(0, len(value), 1 << 20)
            )
        elif kind in (list, tuple):
            yield kind.__name__.encode()
            yield from self._items(value)
        elif kind is dict:  # Its order counts, since the function can see it.
            yield b"dict"
            yield from self._items([*value, *value.values()])
        elif kind in (set, frozenset):
            yield from (kind.__name__.encode(), *sorted(map(self.digest, value)))
        else:
            yield b"object"
            yield from map(self.digest, _describe(value))

    def _items(self, items: list[Any] | tuple[Any, ...]) -> Iterator[bytes]:
        for at in range(0, len(items), _ITEMS_AT_ONCE):
            some = items[at : at + _ITEMS_AT_ONCE]
            if set(map(type, some)) <= _SCALARS - {str, bytes} or all(map(_is_small, some)):
                yield b"scalars" + marshal.dumps(some, _MARSHAL_VERSION)
            else:
                yield b"digests" + b"".join(map(self.digest, some))


def _is_small(value: Any) -> bool:
    return len(value) < _LONG if type(value) in (str, bytes) else type(value) in _SCALARS


def _describe(value: Any) -> Iterable[object]:
    """The simpler values that make up an object."""
    kind = type(value)
    if kind is FunctionType:
        return _describe_function(value)
    if issubclass(kind, type):
        return _describe_class(value)
    if kind is CodeType:
        return "code", *(getattr(value, name) for name in (*_OF_CODE, *_OF_SIGNATURE))
    if kind is ModuleType and value is sys.modules.get(value.__name__):
        return "module", vars(value)["__name__"]
    if kind is functools.partial:
        return "partial", value.func, value.args, _in_order(value.func, value.keywords), vars(value)
    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return "global", pickle.dumps(value)
    # The fourth and fifth are iterators over a list's and a dict's items.
    return "reduced", *(list(part) if at in (3, 4) and part is not None else part for at, part in enumerate(reduced))


def _describe_function(function: FunctionType) -> Iterable[object]:
    """A function that its name leads to is known by that name, so that mending its body keeps its results."""
    name, has_name = (function.__module__, function.__qualname__), _is_found_by_name(function)
    if has_name and function.__module__ != "__main__":
        return "function", name
    given = function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)
    if has_name:
        return "function", name, given
    used = {one: function.__globals__[one] for one in _global_names(function.__code__) if one in function.__globals__}
    return "function", name, given, function.__code__, used


def _describe_class(kind: type) -> Iterable[object]:
    """As with a function, the name stands for the code. A script's class may also hold settings as attributes."""
    name, has_name = (kind.__module__, kind.__qualname__), _is_found_by_name(kind)
    if not kind.__flags__ & _HEAP_TYPE or (has_name and kind.__module__ != "__main__"):
        return "class", name
    members = {key: one for key, one in sorted(vars(kind).items()) if key not in _NOT_OF_A_CLASS}
    if has_name:
        members = {key: one for key, one in members.items() if key[0] != "_" and not hasattr(type(one), "__get__")}
    return "class", name, type(kind), kind.__bases__, members


def _is_found_by_name(value: FunctionType | type) -> bool:
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return (found.__func__ if inspect.ismethod(found) else found) is value


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> list[str]:
    names = [one.argval for one in dis.get_instructions(code) if "GLOBAL" in one.opname or one.opname == "LOAD_NAME"]
    return names + [name for inner in code.co_consts if type(inner) is CodeType for name in _global_names(inner)]


def _in_order(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Sorts the keywords that name parameters. Those that go to `**kwargs` keep their order, which it can see."""
    try:
        parameters = inspect.signature(function).parameters.values() if len(keywords) > 1 else ()
    except (TypeError, ValueError):
        return keywords
    named = (one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    return {name: keywords[name] for name in sorted(named) if name in keywords} | keywords
