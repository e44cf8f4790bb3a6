"""Reads what a launch leaves behind on any scheduler: an output file and an exit status."""

import contextlib
import os
import signal
from collections.abc import Iterable

from jobtape._base.errors import describe
from jobtape._base.units import KIB
from jobtape._schedulers.interface import Unanswered

_SHELL_SIGNAL_BASE = 128
_VERDICT_BYTES = 16 * KIB


def id_from_output(name: str, folder: str) -> str | None:
    """Finds a job's id in its output file's name, NAME.ID.*, which outlasts the scheduler's memory."""
    try:
        ids = (entry.split(".")[1] for entry in os.listdir(folder) if entry.startswith(f"{name}."))
        return next(filter(str.isdecimal, ids), None)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Unanswered(f"cannot list {folder}: {describe(error)}") from None


def read_end(path: str, max_bytes: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - max_bytes, 0))
            return file.read(max_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Unanswered(f"cannot read {path}: {describe(error)}") from None


def output_tail(paths: Iterable[str]) -> str:
    """Returns the ends of output files, where schedulers write their verdicts."""
    return last_bytes(paths, _VERDICT_BYTES).decode(errors="replace")


def last_bytes(paths: Iterable[str], max_bytes_each: int) -> bytes:
    """Returns the ends of the files that can be read."""
    ends = []
    for path in filter(os.path.isfile, paths):  # Reading a pipe or a terminal could block.
        with contextlib.suppress(Unanswered):
            ends.append(read_end(path, max_bytes_each))
    return b"\n".join(filter(None, ends))


def delete(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


def code_or_signal(status: int) -> tuple[int | None, int | None]:
    """Splits a status into an exit code and a signal. A shell gives 128 + N for a child that signal N killed."""
    if _SHELL_SIGNAL_BASE < status < _SHELL_SIGNAL_BASE + signal.NSIG:
        return None, status - _SHELL_SIGNAL_BASE
    return status, None


def ending_words(exit_code: int | None, signal_number: int | None) -> str:
    if signal_number:
        return f"signal {signal_number}"
    return "" if exit_code is None else f"exit code {exit_code}"
