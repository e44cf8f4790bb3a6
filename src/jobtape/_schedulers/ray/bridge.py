"""Makes calls to a Ray cluster through a separate process.

A process that joins Ray gives up its signal handlers, may block for good, and is ended when the head node goes. None of
that may happen to a driver, whose own program may also have joined Ray in its own way.
"""

import atexit
import contextlib
import functools
import os
import pickle
import subprocess
import threading
from typing import Any

from jobtape._base.errors import Error
from jobtape._base.units import format_duration
from jobtape._schedulers.interface import Unanswered
from jobtape._system import own_processes

DEADLINE_S = 30.0


class Bridge:
    """Calls the methods of `client.Client` in that process. After a failure, the next call joins the cluster afresh."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._client: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._close)

    def call(self, method: str, *arguments: object) -> Any:
        with self._lock:
            try:
                if self._client is None or self._client.poll() is not None:
                    self._join()
                return self._exchange(method, *arguments)
            except Unanswered:
                self._close()
                raise

    def _join(self) -> None:
        self._close()
        try:
            self._client = subprocess.Popen(
                own_processes.python_command("jobtape._schedulers.ray.client"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"RAY_ADDRESS": self._address},
                start_new_session=True,  # It must outlast Ctrl-C, to pass on the cancel.
            )
        except OSError as error:
            raise Unanswered(f"cannot start a Ray client: {error.strerror}") from None
        self._exchange("join", self._address)

    def _exchange(self, method: str, *arguments: object) -> Any:
        assert self._client and self._client.stdin and self._client.stdout
        deadline = threading.Timer(DEADLINE_S, self._client.kill)
        deadline.daemon = True
        deadline.start()
        try:
            pickle.dump((method, arguments), self._client.stdin)
            self._client.stdin.flush()
            answer = pickle.load(self._client.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Unanswered(f"Ray hung up, or gave no answer in {format_duration(DEADLINE_S)}") from None
        except BaseException:  # The answer is still to come, and would be taken for the next one.
            self._close()
            raise
        finally:
            deadline.cancel()
        if isinstance(answer, Error):
            raise answer
        return answer

    def _close(self) -> None:
        client, self._client = self._client, None
        if client:
            with contextlib.suppress(OSError), client:
                client.kill()


@functools.cache
def bridge_to(address: str) -> Bridge:
    """Joins the cluster. Joining takes a second or two, so a process does it once."""
    return Bridge(address)
