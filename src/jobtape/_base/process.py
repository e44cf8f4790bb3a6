"""Readying a process that is jobtape's own, and not a user's program that has imported jobtape."""

import _thread
import contextlib
import os

from jobtape._base.host import read_text
from jobtape._base.units import MIB

_THREAD_STACK_BYTES = 4 * MIB


def prepare_own_process(name: str | None = None) -> None:
    """`name` is what `top` shows for it."""
    _thread.stack_size(_THREAD_STACK_BYTES)  # The default is `ulimit -s`, which Fortran users set to gigabytes.
    _undo_locale_coercion()
    if name:
        with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as comm:
            comm.write(name.encode())


def _undo_locale_coercion() -> None:
    """In the C locale, Python sets LC_CTYPE for itself as it starts. A job must not inherit that."""
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8") and (original := read_text("/proc/self/environ")):
        del os.environ["LC_CTYPE"]
        for variable in original.split("\0"):
            if variable.startswith("LC_CTYPE="):
                os.environ["LC_CTYPE"] = variable.removeprefix("LC_CTYPE=")
