"""Which task each call of this run becomes."""

import collections
import hashlib
from collections.abc import Mapping

from jobtape._base.errors import Refused
from jobtape._format.records import MAX_TASKS, PENDING, RUNNING, SUCCEEDED


class Numbering:
    """`states` and `fingerprints` are those of the tasks that earlier runs left.

    A call gets the task that it had before. A new call gets the task in its own position if that holds no result
    which a call could ask for, so a mended call is the next attempt of the one that failed. Otherwise it is a new task.
    """

    def __init__(self, states: Mapping[int, str], fingerprints: Mapping[int, bytes]) -> None:
        self.earlier_size = self._size = len(states)
        self.unasked = set(states)
        self._task_of = {one: task for task, one in fingerprints.items()}
        self._replaceable = {
            task
            for task, state in states.items()
            if state not in (PENDING, RUNNING) and (state != SUCCEEDED or task not in fingerprints)
        }
        self._repeats = collections.Counter[bytes]()
        self._position = 0

    def assign(self, fingerprint: bytes) -> tuple[int, bytes]:
        """Returns the call's task, and a fingerprint that also says which repeat of the call this is."""
        numbered = hashlib.sha256(fingerprint + self._repeats[fingerprint].to_bytes(8)).digest()
        task = self._task_of.get(numbered, -1)
        if task not in self.unasked and self._position in self._replaceable:
            task = self._position
        if task not in self.unasked:
            if self._size >= MAX_TASKS:
                raise Refused(f"a job has {MAX_TASKS:,} tasks at most")
            task, self._size = self._size, self._size + 1
        self.unasked.discard(task)
        self._repeats[fingerprint] += 1
        self._position += 1
        return task, numbered
