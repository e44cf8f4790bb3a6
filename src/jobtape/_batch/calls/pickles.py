"""Calls and their replies as bytes. No other module unpickles, and this one gets only what the job's key decrypted.

Each is the call's fingerprint and then two pickles: a head of plain data, and a body that may need the user's modules.
A call may have a third, with the names that its script gave to parts of the body, and the script's set-up of `logging`.
"""

import contextlib
import functools
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from jobtape._base.errors import Error, describe
from jobtape._batch.calls import logging_setup
from jobtape._batch.private.call_transport import FINGERPRINT_BYTES

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call raised."""


class Initialized:
    """A function that runs an initializer first. Pickled together, a script's two functions share their globals.

    Stored calls name this class, so it must keep its name and its attributes from release to release.
    """

    def __init__(self, function: Callable[..., Any], initializer: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.__wrapped__, self.initializer, self.initargs = function, initializer, args

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.initializer(*self.initargs)
        except BaseException as error:
            from concurrent.futures.process import BrokenProcessPool

            raise BrokenProcessPool(f"the initializer raised {error!r}") from error
        return self.__wrapped__(*args, **kwargs)


class Reply(NamedTuple):
    """What a call's process sent back. `traceback` is None if the call returned."""

    ref: str
    traceback: str | None
    body: memoryview

    def open(self) -> tuple[object, BaseException | None]:
        """Unpickles the body, and returns the call's result and its exception, of which one is None."""
        try:
            content = pickle.loads(self.body)
        except Exception as error:
            what = "result" if self.traceback is None else "exception"
            content = Error(f"the {what} of {self.ref} cannot be unpickled here: {describe(error)}")
            content.__cause__ = error
        else:
            if self.traceback is None:
                return content, None
        if self.traceback is not None:
            content.__cause__ = RemoteTraceback(f"in {self.ref}\n{self.traceback.rstrip()}")
        return None, content


def dump_call(call: Call) -> bytes:
    """Pickles a call with the caller's `sys.path`. The driver puts the fingerprint in front."""
    file = io.BytesIO()
    pickle.dump([os.path.abspath(entry) for entry in sys.path], file)
    pickler = _CallPickler(file)
    pickler.dump(call)
    pickler.dump((dict(pickler.script_names), logging_setup.dump()))
    return file.getvalue()


def dump_refusal(error: Error) -> bytes:
    """Returns a call that raises `error`. It stands in for one that cannot be pickled, in case `redo` runs it."""
    return dump_call((_raise, (error,), {}))


def load_call(data: bytes) -> Call:
    """Unpickles a call, and gives this process the caller's `sys.path`, names in `__main__` and loggers."""
    file = io.BytesIO(data)
    file.seek(FINGERPRINT_BYTES)
    sys.path[:] = pickle.load(file)
    unpickler = pickle.Unpickler(file)
    call: Call = unpickler.load()
    with contextlib.suppress(EOFError):  # An earlier release stored no more.
        script_names, loggers = unpickler.load()
        vars(sys.modules["__main__"]).update(script_names)  # What the call pickles by name can then be found.
        logging_setup.load(loggers)
    return call


def dump_result(fingerprint: bytes, ref: str, result: object) -> bytes:
    try:
        return b"".join([fingerprint, pickle.dumps((ref, None)), cloudpickle.dumps(result)])
    except Exception as error:
        raise Error(f"the call's result, a {type(result).__name__}, cannot be pickled: {describe(error)}") from error


def dump_exception(fingerprint: bytes, ref: str, error: BaseException, traceback: str) -> bytes:
    return fingerprint + pickle.dumps((ref, traceback)) + _portable(error)


def load_reply(data: bytes | None, fingerprint: bytes) -> Reply | None:
    """Parses a reply. Returns None if it is missing, or answers another call."""
    file = io.BytesIO(data or b"")
    if data is None or file.read(FINGERPRINT_BYTES) != fingerprint:
        return None
    ref, traceback = pickle.load(file)
    return Reply(ref, traceback, memoryview(data)[file.tell() :])


def reduce_scripts_own(value: Any) -> tuple[Any, ...] | None:
    """Reduces an object of the script's, by value if it asks to go by its name, which the call's process lacks.

    Returns None for any other object, and for those that cloudpickle sees to.
    """
    kind = type(value)
    if kind is FunctionType or issubclass(kind, type) or not _is_scripts(value):
        return None
    if kind is functools._lru_cache_wrapper:
        return _cached, (value.__wrapped__, value.cache_parameters())
    if kind in cloudpickle.Pickler.dispatch_table:
        return None
    if not isinstance(reduced := value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
        return tuple(reduced)
    if kind.__module__ == "typing" and kind.__name__ in ("ParamSpec", "TypeVarTuple", "TypeAliasType"):
        return kind, (reduced, value.__value__) if kind.__name__ == "TypeAliasType" else (reduced,)
    return _blank, (kind,), object.__getstate__(value)


def _is_scripts(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__"


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _portable(error: BaseException) -> bytes:
    """Pickles an exception so that it loads as it was. Many do not by default, since `__init__` runs again."""
    with contextlib.suppress(Exception):
        copy = pickle.loads(data := cloudpickle.dumps(error))
        if type(copy) is type(error) and (str(copy) == str(error) or isinstance(error, OSError)):
            return bytes(data)
    with contextlib.suppress(Exception):
        pickle.loads(data := cloudpickle.dumps(_WithoutInit(error)))
        return bytes(data)
    return pickle.dumps(Error(f"the call raised a {type(error).__qualname__}, which cannot be pickled"))


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of a script's functions, which cloudpickle may blank, so that tracebacks show lines.

    `script_names` has what it has pickled of the script's functions, classes and other objects that go by a name.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.script_names: dict[str, object] = {}

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        reduced = reduce_scripts_own(value)
        if _is_scripts(value):
            is_blank = reduced and reduced[0] is _blank
            name = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if is_blank else _qualified_name(value)
            if isinstance(name, str) and vars(sys.modules["__main__"]).get(name) is value:
                self.script_names[name] = value
        return reduced or super().reducer_override(value)


def _qualified_name(value: Any) -> str | None:
    has_one = issubclass(type(value), type | FunctionType | functools._lru_cache_wrapper)
    return getattr(value, "__qualname__", None) if has_one else None


class _WithoutInit:
    """Loads as a copy of an exception, in which whatever cannot be pickled has become its repr."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[object, ...]:
        error = self._error
        fields = {name: _or_repr(value) for name, value in vars(error).items()}
        return _rebuild, (type(error), tuple(map(_or_repr, error.args)), fields)


def _or_repr(value: object) -> object:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)
    return value


def _rebuild(kind: type[BaseException], args: tuple[object, ...], fields: dict[str, object]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


def _raise(error: Error) -> NoReturn:
    raise error
