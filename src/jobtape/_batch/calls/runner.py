"""The process of one call. It finds its task by JOBTAPE_REF, and exits 0 only once the result is in the store.

A job's manifest names this module for `redo` to run, so it must keep its name from release to release.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from jobtape._base.errors import Error, NotFound, StoreUnavailable
from jobtape._base.settings import Settings
from jobtape._base.text import say
from jobtape._batch.calls import pickles
from jobtape._batch.private.call_transport import FINGERPRINT_BYTES, Transport
from jobtape._batch.private.encryption import Cipher
from jobtape._batch.private.folder import PrivateFolder
from jobtape._format import keys
from jobtape._runner.outcomes import EXIT_OWN_FAILURE
from jobtape._store.backends.connect import backend_for_writing
from jobtape._store.backends.interface import NEW_FILE_LAG_S
from jobtape._system.host import REF_VARIABLE

T = TypeVar("T")

_WAIT_FOR_STOP_S = 65.0
_WAIT_FOR_STORE_S = 600.0


def main() -> None:
    ref = os.environ[REF_VARIABLE]
    job, _, name = ref.partition("@")[0].partition("/")
    task = int(name) - 1
    try:
        backend = backend_for_writing(Settings().location())
        transport = Transport(PrivateFolder(backend, keys.key_of(job), Cipher.from_environment()))
        if not _with_retries(lambda: transport.claim_to_run(task)):
            _await_stop()
        reply, has_failed = _run_call(ref, _fetch(transport, task))
        _with_retries(lambda: transport.put_reply(task, reply))
    except Error as error:
        say(str(error))
        sys.exit(EXIT_OWN_FAILURE)
    sys.exit(int(has_failed))


def _run_call(ref: str, call: bytes) -> tuple[bytes, bool]:
    own_pid, fingerprint = os.getpid(), call[:FINGERPRINT_BYTES]
    try:
        function, args, kwargs = pickles.load_call(call)
        del call  # It may be large.
        return pickles.dump_result(fingerprint, ref, function(*args, **kwargs)), False
    except BaseException as error:
        if os.getpid() != own_pid:  # The call forked, and this is its child's exit.
            raise
        below_us = error.__traceback__.tb_next if error.__traceback__ else None
        text = "".join(traceback.format_exception(type(error), error, below_us or error.__traceback__))
        with open(2, "w", errors="backslashreplace", closefd=False) as stderr:  # It may have replaced sys.stderr.
            stderr.write(text)
        return pickles.dump_exception(fingerprint, ref, error, text), True


def _fetch(transport: Transport, task: int) -> bytes:
    deadline = time.monotonic() + NEW_FILE_LAG_S
    while (data := _with_retries(lambda: transport.call(task))) is None:
        if time.monotonic() > deadline:
            raise NotFound(f"the store does not hold call {task + 1}")
        time.sleep(1)
    return data


def _await_stop() -> None:
    """Waits to be ended. A withdrawn call's task is halted, and SIGURG makes the worker look for that halt."""
    worker, deadline = os.getppid(), time.monotonic() + _WAIT_FOR_STOP_S
    while os.getppid() == worker and time.monotonic() < deadline:
        os.kill(worker, signal.SIGURG)
        time.sleep(0.1)
    raise Error("the call was cancelled before it started")


def _with_retries(use_store: Callable[[], T]) -> T:
    """Retries a use of the store for ten minutes, so that a short outage does not lose hours of work."""
    deadline, pause_s = time.monotonic() + _WAIT_FOR_STORE_S, 0.5
    while True:
        try:
            return use_store()
        except StoreUnavailable as error:
            if time.monotonic() > deadline:
                raise
            say(f"{error}; still trying")
            time.sleep(pause_s := min(2 * pause_s, 60))
