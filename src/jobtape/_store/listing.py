"""Lists the tapes that a job has, whether loose or in packs."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.units import KIB
from jobtape._format import keys, records
from jobtape._store.backends.interface import Backend, Entry, Readable

if TYPE_CHECKING:
    from jobtape._format.packs import TapeSummary

_TRIES_WHILE_PACKING = 5
_FIRST_READ_BYTES = 16 * KIB


class Listing(NamedTuple):
    """A tape's objects by their keys within it, and the back end that has them.

    `pack` is set if they are in one. `is_final` if they are in any zip file, where nothing can be added.
    """

    backend: Readable
    objects: dict[str, Entry]
    pack: Entry | None = None
    is_final: bool = False


class TapeLister:
    """Lists tapes. Packing writes a pack and then deletes the loose tapes, so loose ones are listed first."""

    def __init__(self, backend: Backend, is_export: bool, notify: Callable[[str], None]) -> None:
        self._backend = backend
        self._is_export = is_export
        self._notify = notify
        self._read_packs: dict[Entry, dict[str, Listing] | None] = {}

    def tapes(self, job_key: str, task_key: str | None = None) -> dict[str, Listing]:
        """Returns listings by their prefixes. A packed tape is whole, and so wins over what is left loose of it."""
        return self.loose_tapes(job_key, task_key) | self._packed(job_key, task_key)

    def loose_tapes(self, job_key: str, task_key: str | None = None) -> dict[str, Listing]:
        return self._group(self._backend.walk(keys.task(job_key, task_key) if task_key else keys.tasks(job_key)))

    def loose_tape(self, prefix: str) -> Listing:
        return self._group(self._backend.walk(prefix)).get(prefix) or Listing(self._backend, {})

    def tape(self, prefix: str) -> Listing:
        """Returns one tape's listing, which has no objects if there is no such tape."""
        if (loose := self.loose_tape(prefix)).objects:
            return loose
        return self._packed(keys.job_key_in(prefix), keys.task_key_in(prefix)).get(prefix, loose)

    def packs(self, job_key: str) -> list[Entry]:
        """Lists a job's packs, and forgets what was read of any other, so that memory holds one job's at most."""
        packs = [entry for entry in self._backend.walk(keys.packs(job_key)) if keys.parse_pack(entry.key)]
        known = self._read_packs
        self._read_packs = {pack: known[pack] for pack in packs if pack in known}
        return packs

    def in_pack(self, pack: Entry) -> dict[str, Listing] | None:
        """Returns a pack's tapes. That is None if the pack is gone, and empty if it is damaged."""
        if (listings := self._read_packs.get(pack)) is None:
            listings = self._read_packs[pack] = self._read_pack(pack)
        return listings

    def summaries_in(self, pack: Entry) -> "list[TapeSummary] | None":
        """Returns a pack's index, or None if the pack is gone or the index is damaged."""
        from jobtape._format.packs import TapeSummary

        return records.decode(fetch_index(self._backend, pack.key), list[TapeSummary])

    def _packed(self, job_key: str, task_key: str | None) -> dict[str, Listing]:
        found: dict[str, Listing] = {}
        for _ in range(_TRIES_WHILE_PACKING):
            contents = [self.in_pack(pack) for pack in self.packs(job_key) if self._may_hold(pack, task_key)]
            for listings in filter(None, contents):
                found |= listings
            if None not in contents:
                break
        return {prefix: listing for prefix, listing in found.items() if task_key in (None, keys.task_key_in(prefix))}

    def _may_hold(self, pack: Entry, task_key: str | None) -> bool:
        first, last = keys.parse_pack(pack.key) or ("", "")
        if task_key is None or not first <= task_key <= last:
            return task_key is None
        summaries = None if pack in self._read_packs else self.summaries_in(pack)
        return summaries is None or any(summary.task_key == task_key for summary in summaries)

    def _read_pack(self, pack: Entry) -> dict[str, Listing] | None:
        from jobtape._store.backends.zip_file import ArchiveGone, BadArchive, open_stored

        with contextlib.suppress(ArchiveGone):
            try:
                archive = open_stored(self._backend, pack)
            except BadArchive:
                self._notify(f"the pack {pack.key} is damaged, so its tapes are left out")
                return {}
            return _group(archive.walk(keys.tasks(keys.job_key_in(pack.key))), Listing(archive, {}, pack, True))
        return None

    def _group(self, entries: Iterable[Entry]) -> dict[str, Listing]:
        return _group(entries, Listing(self._backend, {}, None, self._is_export))


def _group(entries: Iterable[Entry], empty: Listing) -> dict[str, Listing]:
    """Groups objects into tapes. A start record is written first and deleted first, so without one there is no tape."""
    objects: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if split := keys.split_tape(entry.key):
            objects.setdefault(split[0], {})[split[1]] = entry
    return {prefix: empty._replace(objects=found) for prefix, found in objects.items() if keys.START in found}


def fetch_index(backend: Backend, key: str) -> bytes | None:
    """Reads a zip file's index. Returns None if the file is gone, and no bytes if its index is damaged."""
    from jobtape._format import packs

    data = backend.get(key, 0, _FIRST_READ_BYTES)
    if data is not None and (end := packs.index_end(data)) > len(data):
        data = backend.get(key, 0, end)
    return None if data is None else packs.read_index(data) or b""
