"""Lists the tapes that a job has, whether loose or in packs."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.units import KIB
from jobtape._format import keys, records
from jobtape._format.names import is_id
from jobtape._store.backends.interface import Backend, Entry, Readable

if TYPE_CHECKING:
    from jobtape._format.batches import Removal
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
        return self.tapes_and_removals(job_key, task_key)[0]

    def tapes_and_removals(
        self, job_key: str, task_key: str | None = None
    ) -> "tuple[dict[str, Listing], list[Removal]]":
        """Returns the tapes that no unfinished removal names, and those removals."""
        loose = self.loose_tapes(job_key, task_key)
        packed, listed = self._packed(job_key, task_key)
        tapes, removals = loose | packed, list(self._read_removals(listed).values())
        for removal in removals:
            tapes = {prefix: one for prefix, one in tapes.items() if keys.id_in(prefix) not in removal.attempts}
        return tapes, removals

    def removals(self, job_key: str) -> "dict[str, Removal]":
        """Returns a job's unfinished removals, by their keys."""
        return self._read_removals(self._backend.walk(keys.packs(job_key)))

    def attempt_ids(self, job_key: str, task_key: str) -> set[str]:
        """Returns the ids of a task's attempts, without listing or reading any tape."""
        ids = set(filter(is_id, self._backend.folders(keys.task(job_key, task_key))))
        for pack in self.packs(job_key):
            if _spans(pack, task_key):
                ids.update(
                    one.id for one in self.summaries_in(pack) or () if one.task_key == task_key and is_id(one.id)
                )
        return ids

    def loose_tapes(self, job_key: str, task_key: str | None = None) -> dict[str, Listing]:
        return self._group(self._backend.walk(keys.task(job_key, task_key) if task_key else keys.tasks(job_key)))

    def loose_tape(self, prefix: str) -> Listing:
        return self._group(self._backend.walk(prefix)).get(prefix) or Listing(self._backend, {})

    def tape(self, prefix: str) -> Listing:
        """Returns one tape's listing, which has no objects if there is no such tape."""
        if (loose := self.loose_tape(prefix)).objects:
            return loose
        return self._packed(keys.job_key_in(prefix), keys.task_key_in(prefix))[0].get(prefix, loose)

    def packs(self, job_key: str) -> list[Entry]:
        """Lists a job's packs, and forgets what was read of any other, so that memory holds one job's at most."""
        return self._packs_among(self._backend.walk(keys.packs(job_key)))

    def in_pack(self, pack: Entry) -> dict[str, Listing] | None:
        """Returns a pack's tapes. That is None if the pack is gone, and empty if it is damaged."""
        if (listings := self._read_packs.get(pack)) is None:
            listings = self._read_packs[pack] = self._read_pack(pack)
        return listings

    def summaries_in(self, pack: Entry) -> "list[TapeSummary] | None":
        """Returns a pack's index, or None if the pack is gone or the index is damaged."""
        from jobtape._format.packs import TapeSummary

        return records.decode(fetch_index(self._backend, pack.key), list[TapeSummary])

    def _packs_among(self, listed: Iterable[Entry]) -> list[Entry]:
        packs, known = [entry for entry in listed if keys.parse_pack(entry.key)], self._read_packs
        self._read_packs = {pack: known[pack] for pack in packs if pack in known}
        return packs

    def _read_removals(self, listed: Iterable[Entry]) -> "dict[str, Removal]":
        if not (found := [entry.key for entry in listed if keys.is_removal(entry.key)]):
            return {}
        from jobtape._format.batches import Removal

        return {key: removal for key in found if (removal := records.decode(self._backend.get(key), Removal))}

    def _packed(self, job_key: str, task_key: str | None) -> tuple[dict[str, Listing], list[Entry]]:
        """Returns the packed tapes, and all that was listed beside their packs."""
        found: dict[str, Listing] = {}
        for _ in range(_TRIES_WHILE_PACKING):
            listed = list(self._backend.walk(keys.packs(job_key)))
            contents = [self.in_pack(pack) for pack in self._packs_among(listed) if self._may_hold(pack, task_key)]
            for listings in filter(None, contents):
                found |= listings
            if None not in contents:
                break
        return {prefix: one for prefix, one in found.items() if task_key in (None, keys.task_key_in(prefix))}, listed

    def _may_hold(self, pack: Entry, task_key: str | None) -> bool:
        if task_key is None or not _spans(pack, task_key):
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


def _spans(pack: Entry, task_key: str) -> bool:
    first, last = keys.parse_pack(pack.key) or ("", "")
    return first <= task_key <= last


def _group(entries: Iterable[Entry], empty: Listing) -> dict[str, Listing]:
    """Groups objects into tapes. A start record is written first and deleted first, so without one there is no tape."""
    objects: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if split := keys.split_tape(entry.key):
            objects.setdefault(split[0], {})[split[1]] = entry
    return {prefix: empty._replace(objects=found) for prefix, found in objects.items() if keys.START in found}


def fetch_index(backend: Backend, key: str, is_digest: bool = False) -> bytes | None:
    """Reads a zip file's index, or its digest. Returns None if the file is gone, and no bytes if that is damaged."""
    from jobtape._format import packs

    wanted = _FIRST_READ_BYTES
    while (data := backend.get(key, 0, wanted)) is not None:
        found, needed = packs.read_front(data, packs.DIGEST if is_digest else packs.INDEX)
        if needed <= wanted or len(data) < wanted:
            return found or b""
        wanted = needed
    return None
