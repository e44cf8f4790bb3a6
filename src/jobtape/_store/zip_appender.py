"""Appends to a set of zip files, and joins them as it goes, so that they stay few however often it writes."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from jobtape._base.units import KIB
from jobtape._format import packs
from jobtape._format.packs import MAX_PACK_BYTES, Member
from jobtape._store.backends.interface import Backend

T = TypeVar("T")

_FIRST_READ_BYTES = 16 * KIB
_ALWAYS_JOINED_BYTES = 16 * KIB


class _File(NamedTuple, Generic[T]):
    key: str
    items: list[T]
    members: list[Member]
    size: int


class ZipAppender(Generic[T]):
    """Keeps one writer's zip files. A file is durable before those that it replaces are deleted.

    `name` returns a new key for a file with the given items.
    """

    def __init__(self, backend: Backend, name: Callable[[list[T]], str]) -> None:
        self._backend = backend
        self._name = name
        self._files: list[_File[T]] = []
        self._replaced: list[str] = []

    def push(self, items: Sequence[T], members: Sequence[Member] = (), is_last: bool = False) -> None:
        """Stores `members`, with `items` in the index. If it raises it can be repeated, which may leave a copy."""
        size = sum(member.size for member in members)
        files, joined = list(self._files), _File("", list(items), list(members), size)
        replaced = []
        while files and files[-1].size + joined.size <= MAX_PACK_BYTES:
            if not is_last and files[-1].size > max(2 * joined.size, _ALWAYS_JOINED_BYTES):
                break
            older = files.pop()
            replaced.append(older.key)
            joined = _File("", older.items + joined.items, older.members + joined.members, older.size + joined.size)
        if items or len(replaced) > 1:
            index, key = msgspec.json.encode(joined.items), self._name(joined.items)
            self._backend.put(key, packs.write(index, joined.members))
            joined = joined._replace(key=key, size=len(index) + sum(member.size for member in joined.members))
            self._files = [*files, joined] if joined.size < MAX_PACK_BYTES // 2 else []
            self._replaced += replaced
        self._backend.delete(self._replaced)
        self._replaced = []


def fetch_index(backend: Backend, key: str) -> bytes | None:
    """Reads a file's index. Returns None if the file is gone, and no bytes if its index is damaged."""
    data = backend.get(key, 0, _FIRST_READ_BYTES)
    if data is not None and (end := packs.index_end(data)) > len(data):
        data = backend.get(key, 0, end)
    return None if data is None else packs.read_index(data) or b""
