"""Carries the caller's set-up of `logging` to a call's process, which a forked worker would have inherited.

A handler holds locks and open files, so it is made again. One for a file appends to that file, and any other writes to
the call's own output. Its formatter and filters go with it, since they may be what hides a secret. If
they cannot, the lines that would have passed through them are dropped.
"""

import contextlib
import functools
import io
import itertools
import logging
import os
import pickle
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from jobtape._base.text import say


class _Handler(NamedTuple):
    """`place` is `stdout`, `stderr`, a file's absolute path, or empty for a handler that drops its lines."""

    place: str = ""
    encoding: str | None = None
    level: int = logging.NOTSET
    formatter: logging.Formatter | None = None
    filters: tuple[Any, ...] = ()


class _Logger(NamedTuple):
    """It `is_a_modules` if it is named after an imported module, which may be what set it up, filters and all."""

    name: str
    level: int
    propagates: bool
    is_disabled: bool
    is_a_modules: bool
    filters: tuple[Any, ...]
    handlers: tuple[_Handler, ...]


class _Mute(NamedTuple):
    """Takes the place of a filter or a formatter that could not be carried over, and lets no line through."""

    logger: str

    def filter(self, _: logging.LogRecord) -> bool:
        _tell_of_dropped_lines(self.logger)
        return False


def dump() -> bytes:
    """Describes this process's loggers."""
    named = [one for one in list(logging.root.manager.loggerDict.values()) if isinstance(one, logging.Logger)]
    loggers = (one for one in named if one.level or one.handlers or one.filters or one.disabled or not one.propagate)
    described = logging.root.manager.disable, tuple(map(_describe, [logging.root, *loggers]))
    if not any(_has_foreign_filter(one.name, [one, *one.handlers]) for one in described[1]):  # Its state may change.
        with contextlib.suppress(TypeError):  # A filter cannot be hashed.
            return _pickled(*described)
    return _pickled.__wrapped__(*described)


def load(data: bytes) -> None:
    """Sets up this process's loggers. A handler that a module has added stays, and gets the caller's filters."""
    disabled_level, loggers = pickle.loads(zlib.decompress(data))
    logging.disable(disabled_level)
    for name, level, propagates, is_disabled, is_a_modules, pickled in loggers:
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.propagate, logger.disabled = propagates, is_disabled
        if pickled and not (is_a_modules and (logger.handlers or name.partition(".")[0] not in sys.modules)):
            try:
                filters, handlers = pickle.loads(pickled)
            except Exception:  # A call must not fail for the sake of its log.
                filters, places = (_Mute(name),), {"stderr", *map(_place_of, logger.handlers)}
                handlers = [_Handler(place, filters=filters) for place in places]
            for own, described in itertools.product(logger.handlers, handlers):
                if described.place == _place_of(own):
                    own.formatter, own.filters = described.formatter, list(described.filters)
            if not (is_a_modules and logger.filters and filters == (_Mute(name),)):  # The module has added its own.
                logger.filters = list(filters)
            logger.handlers = logger.handlers or list(map(_make, handlers))


def _describe(logger: logging.Logger) -> _Logger:
    kinds = (logging.StreamHandler, logging.NullHandler)
    known = [one for one in logger.handlers if isinstance(one, kinds)]
    has_console = any(_place_of(one) in ("stdout", "stderr") for one in known)
    others = [] if has_console else [one for one in logger.handlers if not isinstance(one, kinds)][:1]
    handlers = tuple(
        _Handler(_place_of(one), getattr(one, "encoding", None), one.level, one.formatter, tuple(one.filters))
        if _place_of(one)
        else _Handler()
        for one in (*known, *others)
    )
    name, filters = logger.name, tuple(logger.filters)
    is_a_modules = name.partition(".")[0] in sys.modules and not _has_foreign_filter(name, [logger, *handlers])
    return _Logger(name, logger.level, logger.propagate, logger.disabled, is_a_modules, filters, handlers)


def _has_foreign_filter(name: str, holders: Sequence[Any]) -> bool:
    """Tells whether a logger or a handler has a filter that is not from the package that it is named after.

    The script's own formatter counts as one.
    """
    modules = {str(getattr(one, "__module__", "")).partition(".")[0] for holder in holders for one in holder.filters}
    formatters = {type(getattr(holder, "formatter", None)).__module__ for holder in holders}
    return "__main__" in modules | formatters or bool(modules - {name.partition(".")[0]})


def _place_of(handler: logging.Handler) -> str:
    if isinstance(handler, logging.FileHandler):
        return "" if handler.baseFilename == os.devnull else handler.baseFilename
    if (stream := getattr(handler, "stream", sys.stderr)) in (sys.stdout, sys.__stdout__):
        return "stdout"
    is_in_memory = isinstance(stream, io.StringIO) and stream is not sys.stderr
    return "" if is_in_memory or isinstance(handler, logging.NullHandler) else "stderr"


@functools.lru_cache(maxsize=1)
def _pickled(disabled_level: int, loggers: tuple[_Logger, ...]) -> bytes:
    """Pickles each logger's handlers apart, so that only those which are used need their modules."""
    plain = []
    for logger in loggers:
        *settings, filters, handlers = logger
        pickled = _dumps((filters, handlers)) if filters or handlers else b""
        if pickled is None:
            mute = (_Mute(logger.name),)
            handlers = tuple(one if _dumps(one) else one._replace(formatter=None, filters=mute) for one in handlers)
            pickled = cloudpickle.dumps((filters if _dumps(filters) else mute, handlers))
            if not logger.is_a_modules:  # A module may set its logger up again in the call.
                _tell_of_dropped_lines(logger.name)
        plain.append((*settings, pickled))
    return zlib.compress(pickle.dumps((disabled_level, plain)))


def _dumps(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None


@functools.cache
def _tell_of_dropped_lines(logger: str) -> None:
    problem = f"a filter or a formatter of the logger {logger!r} cannot be pickled for a call"
    say(f"{problem}; it may hide secrets, so the call drops the lines that would pass through it")


def _make(described: _Handler) -> logging.Handler:
    handler: logging.Handler = logging.StreamHandler(sys.stdout if described.place == "stdout" else sys.stderr)
    if not described.place:
        handler = logging.NullHandler()
    elif described.place not in ("stdout", "stderr"):
        with contextlib.suppress(OSError):  # This host may lack the folder.
            handler = logging.FileHandler(described.place, "a", described.encoding)
    handler.level, handler.formatter, handler.filters = described.level, described.formatter, list(described.filters)
    return handler
