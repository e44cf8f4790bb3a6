"""Gives each task GPUs of its own, although several of a batch's workers may be on one host.

A booking is a locked file in the spool, which its worker deletes when the task has ended. So a file that is there and
not locked was a killed worker's, and its GPU stays booked for as long as any process of that task lives. If the
spool cannot hold a lock, a worker keeps only its own tasks apart, since it would otherwise wait for ever.
"""

import contextlib
import fcntl
import os
from collections.abc import Container

from jobtape._format import keys
from jobtape._system import host
from jobtape._system.visible_gpus import VisibleGpus


class GpuBookings:
    """Books `each` GPUs at a time for the tasks of `job`. `stem` begins the path of each booking."""

    def __init__(self, gpus: VisibleGpus, each: int, job: str, stem: str) -> None:
        self._gpus, self._each, self._job, self._stem = gpus, each, job, stem
        self._locks: dict[str, int] = {}
        self._users: dict[str, str] = {}

    def reserve(self) -> bool:
        """Sets aside the next task's GPUs, and returns whether enough were free."""
        for gpu in self._gpus.ids:
            if len(self._spare()) < self._each and gpu not in self._locks and (lock := self._lock(gpu)) is not None:
                self._locks[gpu] = lock
        if not (has_enough := len(self._spare()) >= self._each):  # Two workers must not each wait with a part.
            self.release(self._users.values())
        return has_enough

    def assign(self, attempt_id: str) -> dict[str, str]:
        """Gives an attempt what has been set aside, and returns the variables that confine it."""
        self._users |= dict.fromkeys(gpus := self._spare(), attempt_id)
        return dict.fromkeys(self._gpus.variables, ",".join(gpus))

    def release(self, but: Container[str]) -> None:
        """Frees all GPUs but those of these attempts."""
        self._users = {gpu: user for gpu, user in self._users.items() if user in but}
        for gpu in self._spare():
            with contextlib.suppress(OSError):
                os.unlink(self._path(gpu))
            os.close(self._locks.pop(gpu))

    def _spare(self) -> list[str]:
        return [gpu for gpu in self._locks if gpu not in self._users]

    def _path(self, gpu: str) -> str:
        return f"{self._stem}.{keys.key_of(gpu)}.gpu"

    def _lock(self, gpu: str) -> int | None:
        was_there = os.path.exists(path := self._path(gpu))
        try:
            lock = os.open(path, os.O_RDWR if was_there else os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            is_contested = isinstance(error, FileNotFoundError if was_there else FileExistsError)
            return None if is_contested else os.open(os.devnull, os.O_RDONLY)
        with contextlib.suppress(OSError):
            if (
                _take(lock)
                and os.path.samestat(os.fstat(lock), os.stat(path))
                and not (was_there and self._is_in_use(gpu))
            ):
                return lock
        os.close(lock)
        return None

    def _is_in_use(self, gpu: str) -> bool:
        import psutil

        for environment in (process.info["environ"] or {} for process in psutil.process_iter(["environ"])):
            is_of_job = environment.get(host.REF_VARIABLE, "").startswith(f"{self._job}/")
            if is_of_job and gpu in environment.get(self._gpus.variables[0], "").split(","):
                return True
        return False


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
    return True
