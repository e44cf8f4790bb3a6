"""Tells whether a call is one that an earlier run made. Pickles cannot tell, since they differ between runs.

A fingerprint covers what a pickle would carry, but not which objects are shared, the order of a set, or where code
stands in its file. Nor does it cover the body of a function that the script defines once, so that can be mended. Two
different calls must never get the same one. Two equal calls may get different ones, which only costs a computation.
Fingerprints are stored encrypted, so nobody can guess arguments from them.
"""

import dis
import functools
import hashlib
import inspect
import marshal
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from jobtape._batch.calls.pickles import Call, reduce_scripts_own
from jobtape._batch.private.call_transport import FINGERPRINT_BYTES

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_MARSHAL_VERSION = 2  # This is the last version that does not record which objects are shared or interned.
_ITEMS_AT_ONCE = 4096
_LONG = 256
_HEAP_TYPE = 1 << 9
_IGNORED_CLASS_ATTRIBUTES = (
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__firstlineno__",
    "__static_attributes__",
    "_abc_impl",
)
# Pydantic derives these from a model's other attributes, and they hold addresses.
_PYDANTIC_ATTRIBUTES = ("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__")
_CODE_ATTRIBUTES = (
    "co_code",
    "co_consts",
    "co_names",
    "co_varnames",
    "co_freevars",
    "co_cellvars",
    "co_exceptiontable",
)
_SIGNATURE_ATTRIBUTES = ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags")


def fingerprint(call: Call) -> bytes:
    """Returns a call's fingerprint. A call that cannot be described gets a random one, which matches nothing."""
    try:
        function, args, kwargs = call
        return _Hasher().digest((function, args, _sorted_keywords(function, kwargs)))
    except Exception:
        return os.urandom(FINGERPRINT_BYTES)


class _Hasher:
    def __init__(self) -> None:
        self._done: dict[int, tuple[bytes, object]] = {}  # It holds each object, so that no other gets its id.
        self._open: set[int] = set()
        self._labels: dict[int, int] = {}  # These number the objects that contain themselves.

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
        """Yields the name of a value's kind and then its bytes. Large values come in slices or views, uncopied."""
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
    """Returns the simpler values that make up an object."""
    kind = type(value)
    if kind is FunctionType:
        return _describe_function(value)
    if issubclass(kind, type):
        return _describe_class(value)
    if kind is CodeType:
        return "code", *(getattr(value, name) for name in (*_CODE_ATTRIBUTES, *_SIGNATURE_ATTRIBUTES))
    if kind is ModuleType:
        if _is_plain_import(value.__name__, value):
            return "module", value.__name__
        return "module", {name: one for name, one in vars(value).items() if name != "__builtins__"}
    if kind is TypeVar:  # cloudpickle gives each a random id.
        return "type variable", value.__name__, value.__bound__, value.__constraints__
    if kind is functools.partial:
        return "partial", value.func, value.args, _sorted_keywords(value.func, value.keywords), vars(value)
    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    reduced = reducer(value) if reducer else reduce_scripts_own(value) or value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return "global", pickle.dumps(value)
    # The fourth and fifth are iterators over a list's and a dict's items.
    return "reduced", *(list(part) if at in (3, 4) and part is not None else part for at, part in enumerate(reduced))


def _describe_function(function: FunctionType) -> Iterable[object]:
    name, code, scope = (function.__module__, function.__qualname__), function.__code__, function.__globals__
    if _is_imported(function):
        return "function", name
    given = function.__defaults__, function.__kwdefaults__, function.__closure__, function.__annotations__
    # A module under its own name is no setting, so a mended body may begin to use one.
    used = {one: scope[one] for one in _global_names(code) if one in scope and not _is_plain_import(one, scope[one])}
    body = code.co_qualname if _is_defined_once(function) else code
    return "function", name, function.__name__, given, vars(function), body, used


def _describe_class(kind: type) -> Iterable[object]:
    name = kind.__module__, kind.__qualname__
    if not kind.__flags__ & _HEAP_TYPE or _is_imported(kind):
        return "class", name
    members = {
        key: one
        for key, one in sorted(vars(kind).items())
        if key not in _IGNORED_CLASS_ATTRIBUTES + _PYDANTIC_ATTRIBUTES
    }
    return "class", name, type(kind), kind.__bases__, members


def _is_imported(value: FunctionType | type) -> bool:
    """Whether a function or a class is pickled by its name alone."""
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    is_found = (found.__func__ if inspect.ismethod(found) else found) is value
    return is_found and value.__module__ != "__main__" and not _is_pickled_by_value(value.__module__)


def _is_pickled_by_value(module: str) -> bool:
    return any(f"{module}.".startswith(f"{one}.") for one in cloudpickle.list_registry_pickle_by_value())


def _is_plain_import(name: str, value: object) -> bool:
    return type(value) is ModuleType and value is sys.modules.get(name) and not _is_pickled_by_value(name)


def _is_defined_once(function: FunctionType) -> bool:
    """Whether the running script has no other function of its name, even one that it has yet to reach.

    A notebook or a prompt may define one at any time, so there the name never stands for the code.
    """
    code, scope = function.__code__, function.__globals__
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    if "<" in code.co_qualname or scope is not vars(sys.modules["__main__"]) or innermost is None:
        return False
    running = [frame.f_code for frame, _ in traceback.walk_stack(innermost) if frame.f_globals is scope]
    if not running or running[-1].co_filename != scope.get("__file__", "<string>"):
        return False
    return [one for one in _codes_in(running[-1]) if one.co_qualname == code.co_qualname] == [code]


@functools.lru_cache(maxsize=256)
def _codes_in(code: CodeType) -> list[CodeType]:
    return [code, *(one for inner in code.co_consts if type(inner) is CodeType for one in _codes_in(inner))]


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> list[str]:
    steps = (step for one in _codes_in(code) for step in dis.get_instructions(one))
    return sorted({step.argval for step in steps if "GLOBAL" in step.opname or step.opname == "LOAD_NAME"})


def _sorted_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Sorts the keywords that name parameters. Those that go to `**kwargs` keep their order, which it can see."""
    try:
        parameters = inspect.signature(function).parameters.values() if len(keywords) > 1 else ()
    except (TypeError, ValueError):
        return keywords
    named = (one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY))
    return {name: keywords[name] for name in sorted(named) if name in keywords} | keywords
