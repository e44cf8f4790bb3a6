"""Calls and their replies as bytes. No other module unpickles, and this one gets only what the job's key decrypted.

Each is the call's fingerprint and then two pickles: a head of plain data, and a body that may need the user's modules.
"""

import contextlib
import functools
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from jobtape._base.errors import Error, describe
from jobtape._batch.private.call_transport import FINGERPRINT_BYTES

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call raised."""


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
    _CallPickler(file).dump(call)
    return file.getvalue()


def dump_refusal(error: Error) -> bytes:
    """Returns a call that raises `error`. It stands in for one that cannot be pickled, in case `redo` runs it."""
    return dump_call((_raise, (error,), {}))


def load_call(data: bytes) -> Call:
    """Unpickles a call, and gives this process the caller's `sys.path`."""
    file = io.BytesIO(data)
    file.seek(FINGERPRINT_BYTES)
    sys.path[:] = pickle.load(file)
    call: Call = pickle.load(file)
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


def reduce_cached(value: Any) -> tuple[Any, ...] | None:
    """Pickles a script's `functools.cache` function by value, since the call's process lacks its name."""
    if type(value) is functools._lru_cache_wrapper and value.__module__ == "__main__":
        return _cached, (value.__wrapped__, value.cache_parameters())
    return None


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
    """Keeps the file names of a script's functions, which cloudpickle may blank, so that tracebacks show lines."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return reduce_cached(value) or super().reducer_override(value)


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
