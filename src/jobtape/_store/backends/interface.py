"""The interface that a folder, an object store and a zip file all offer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from jobtape._base.errors import StoreUnavailable

NEW_FILE_LAG_S = 65.0
"""How long to wait for what another host has just written. Some mounts deny a new file for a minute."""


class StoreMissing(StoreUnavailable):
    """The folder, bucket or file itself is not there, and no missing mount explains that."""


class Entry(NamedTuple):
    """An object in a listing. `modified_us` is by the store's clock."""

    key: str
    size: int
    modified_us: int


class Readable(Protocol):
    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        """Returns a range of an object, cut short at its end, or None if there is no such object."""


class Backend(Readable, Protocol):
    """Objects under keys like `a/b/c`. A prefix is empty or ends in `/`.

    Any call may raise StoreUnavailable, and a write that raised may still have happened. No call
    retries, and none creates the store itself. What another host has written is seen at once.
    """

    def put(self, key: str, parts: Sequence[bytes]) -> None:
        """Writes or replaces an object. Readers see all of it or none, and it is durable on return."""

    def create(self, key: str, data: bytes) -> bool:
        """Works like `put`, but only if `key` is absent. Of several racing callers, only one gets True."""

    def walk(self, prefix: str) -> Iterator[Entry]:
        """Yields every object under `prefix` in the order of their keys. It is lazy, so the first few are cheap."""

    def names(self, prefix: str) -> list[str]:
        """Returns the sorted names of what lies directly under `prefix`, in one call. A folder's ends in `/`."""

    def delete(self, keys: Sequence[str]) -> None:
        """Deletes objects, in no particular order. One that is missing is no error."""

    def tidy(self, prefix: str, before_us: int) -> None:
        """Deletes what interrupted writes under `prefix` left before `before_us`. This prefix may end within a name."""
