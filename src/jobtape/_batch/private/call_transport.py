"""An executor's calls, claims and replies, in its job's private folder. They are transport, outside the format.

calls/BLOCK/ROUND.FIRST.END    a bundle of calls, of which the newest round's count
fingerprints/ROUND.FIRST       which call each task stands for, where again the newest round counts
claims/TASK                    whether the call's process or its canceller came first
replies/TASK                   what the newest attempt returned or raised
results/BLOCK/ROUND.FIRST.END  a bundle of the small replies of calls that succeeded

All but the claims are encrypted, and what does not decrypt is never handed on. A bundle is a table of offsets and
then its members, each encrypted for its own task, so two ranged reads fetch one. A block bounds each listing.
A call begins with its fingerprint, and so does its reply.
"""

import itertools
import os
import re
import struct
from collections.abc import Iterable, Mapping

import msgspec

from jobtape._base.errors import Refused
from jobtape._batch.private.folder import PrivateFolder
from jobtape._store.backends.folder import FolderBackend

TASKS_PER_BLOCK = 500
FINGERPRINT_BYTES = 32

_RUNS, _WITHDRAWN = b"runs", b"withdrawn"
_OFFSET_BYTES = 8


class Transport:
    """Reads and writes one job's calls, claims and replies. Any thread may use it."""

    def __init__(self, private: PrivateFolder) -> None:
        self._private, self._backend = private, private.backend

    def call(self, task: int) -> bytes | None:
        """Returns a task's pickled call, or None if the store does not show it yet."""
        if (member := self._member("calls", task)) is None:
            return None
        if (data := self._private.cipher.decrypt(*member)) is None:
            raise Refused(f"call {task + 1} is damaged, or its owner did not write it, so it is not loaded")
        return data

    def put_calls(self, round_number: int, calls: Mapping[int, bytes]) -> None:
        self._put_bundles("calls", round_number, calls)

    def fingerprints(self) -> dict[int, bytes]:
        """Returns the fingerprint of each task's call."""
        found: dict[int, bytes] = {}
        for data in filter(None, map(self._private.get, self._private.names("fingerprints/"))):
            found |= msgspec.msgpack.decode(data, type=dict[int, bytes])
        return found

    def put_fingerprints(self, round_number: int, fingerprints: Mapping[int, bytes]) -> None:
        self._private.put(f"fingerprints/{round_number:07}.{min(fingerprints)}", msgspec.msgpack.encode(fingerprints))

    def claim_to_run(self, task: int) -> bool:
        """Claims a call for running, and returns False if it was withdrawn. An earlier attempt's claim holds."""
        key = self._claim(task)
        return self._backend.create(key, _RUNS) or self._backend.get(key) != _WITHDRAWN

    def claim_to_withdraw(self, task: int) -> bool:
        return self._backend.create(self._claim(task), _WITHDRAWN)

    def drop_claims(self, tasks: Iterable[int]) -> None:
        """Deletes claims. The caller must know that no launch will start these tasks."""
        self._backend.delete([self._claim(task) for task in tasks])

    def reply(self, task: int) -> bytes | None:
        """Returns a task's reply, if it has one that is not yet in a bundle."""
        return self._private.get(f"replies/{task}")

    def put_reply(self, task: int, reply: bytes) -> None:
        self._private.put(f"replies/{task}", reply)

    def result(self, task: int) -> bytes | None:
        member = self._member("results", task)
        return self._private.cipher.decrypt(*member) if member else None

    def keep_results(self, round_number: int, replies: Mapping[int, bytes]) -> None:
        """Moves replies into bundles. An empty one is only deleted."""
        self._put_bundles("results", round_number, {task: data for task, data in replies.items() if data})
        self._private.delete(f"replies/{task}" for task in replies)

    def adopt_clear_calls(self) -> list[str]:
        """Encrypts the calls that an earlier release left in a folder store, and returns their old names."""
        assert isinstance(self._backend, FolderBackend)
        root = self._private.clear_key_of("")
        names = [entry.key.removeprefix(root) for entry in self._backend.walk(f"{root}calls/")]
        for name in names:
            round_number, tasks = _parse_bundle(name)
            data, table_bytes = self._backend.get_own(root + name) or b"", _OFFSET_BYTES * (len(tasks) + 1)
            # If a bundle were renamed to hold more tasks, bytes of an argument would be read as offsets.
            if not tasks or len(data) < table_bytes or struct.unpack_from("<Q", data) != (table_bytes,):
                raise Refused(f"the job cannot be run: {root}{name} is damaged")
            spans = zip(tasks, itertools.pairwise(struct.unpack_from(f"<{len(tasks) + 1}Q", data)), strict=True)
            calls = {
                task: os.urandom(FINGERPRINT_BYTES) + data[start:end] for task, (start, end) in spans if start < end
            }
            self.put_calls(round_number, calls)
        return names

    def _claim(self, task: int) -> str:
        return self._private.clear_key_of(f"claims/{task}")

    def _put_bundles(self, kind: str, round_number: int, members: Mapping[int, bytes]) -> None:
        for block, group in itertools.groupby(sorted(members), lambda task: task // TASKS_PER_BLOCK):
            tasks = list(group)
            first, end = tasks[0], tasks[-1] + 1
            name = f"{kind}/{block}/{round_number:07}.{first}.{end}"
            encrypted = {task: self._private.cipher.encrypt(f"{name}/{task}", members[task]) for task in tasks}
            sizes = [sum(map(len, encrypted.get(task, ()))) for task in range(first, end)]
            offsets = list(itertools.accumulate(sizes, initial=_OFFSET_BYTES * (len(sizes) + 1)))
            table = struct.pack(f"<{len(offsets)}Q", *offsets)
            self._backend.put(self._private.key_of(name), [table, *itertools.chain(*encrypted.values())])

    def _member(self, kind: str, task: int) -> tuple[str, bytes | None] | None:
        """Returns the place and the encrypted bytes of a task's member, from the newest bundle that has one."""
        for name in reversed(self._private.names(f"{kind}/{task // TASKS_PER_BLOCK}/")):
            if task in (tasks := _parse_bundle(name)[1]):
                key, at = self._private.key_of(name), _OFFSET_BYTES * (task - tasks.start)
                span = self._backend.get(key, at, at + 2 * _OFFSET_BYTES) or b""
                start, stop = struct.unpack("<2Q", span) if len(span) == 2 * _OFFSET_BYTES else (0, 0)
                if start < stop:
                    return f"{name}/{task}", self._backend.get(key, start, stop)
        return None


def _parse_bundle(name: str) -> tuple[int, range]:
    """Returns a bundle's round and tasks from its name. A file of any other name has no tasks."""
    found = re.search(r"/(\d{1,9})\.(\d{1,9})\.(\d{1,9})$", name)
    return (int(found[1]), range(int(found[2]), int(found[3]))) if found else (0, range(0))
