"""Lists the tapes that a job has, whether loose or in packs."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jobtape._base.units import KIB, MIB
from jobtape._format import keys, records
from jobtape._format.names import is_id
from jobtape._store.backends.interface import Backend, Entry, Readable

if TYPE_CHECKING:
    from jobtape._format.batches import Removal
    from jobtape._format.packs import TapeSummary
    from jobtape._store.backends.zip_file import SmallArchives

SMALL_PACK_BYTES = MIB
"""A pack of this size at most is read in one call."""

_TRIES_WHILE_PACKING = 5
_FIRST_READ_BYTES = 16 * KIB


class Listing(NamedTuple):
    """A tape's objects by their keys within it, and the back end that has them.

    `pack` and `store` are set if they are in a pack. `is_final` if they are in any zip file, which never changes.
    """

    backend: Readable
    objects: dict[str, Entry]
    pack: Entry | None = None
    is_final: bool = False
    store: Readable | None = None

    @property
    def stored_bytes(self) -> int:
        return sum(entry.size for entry in self.objects.values())


class TapeLister:
    """Lists tapes. Packing writes a pack and then deletes the loose tapes, so loose ones are listed first."""

    def __init__(self, backend: Backend, is_export: bool, notify: Callable[[str], None]) -> None:
        self._backend = backend
        self._is_export = is_export
        self._notify = notify
        self._read_packs: dict[Entry, dict[str, Listing] | None] = {}
        self._lacking: set[tuple[Entry, str]] = set()

    def job_keys(self) -> list[str]:
        return [name[:-1] for name in self._backend.names(keys.JOBS) if name.endswith("/")]

    def tapes(self, job_key: str, task_key: str | None = None) -> dict[str, Listing]:
        """Returns listings by their prefixes. A packed tape is whole, and so wins over what is left loose of it."""
        return self.tapes_and_removals(job_key, task_key)[0]

    def tapes_and_removals(
        self, job_key: str, task_key: str | None = None
    ) -> "tuple[dict[str, Listing], list[Removal]]":
        """Returns the tapes that no unfinished removal names, and those removals."""
        listed: list[str] | None = None if task_key else self._keys_in(job_key)
        loose = {}
        if listed is None or keys.tasks(job_key) in listed:
            loose, listed = self.loose_tapes(job_key, task_key), None
        packed, listed = self._packed(job_key, task_key, listed)
        tapes, removals = loose | packed, list(self._read_removals(listed).values())
        for removal in removals:
            tapes = {prefix: one for prefix, one in tapes.items() if keys.id_in(prefix) not in removal.attempts}
        return tapes, removals

    def places(self, job_key: str) -> list[str]:
        """Returns the keys of a job's packs and the prefixes of its loose tapes, and reads none of them."""
        listed = self._keys_in(job_key)
        loose = [folder] if (folder := keys.tasks(job_key)) in listed else []
        for _ in ("tasks", "attempts"):
            loose = [above + name for above in loose for name in self._backend.names(above) if name.endswith("/")]
        return [*loose, *(pack.key for pack in self._packs_among(job_key, listed))]

    def removals(self, job_key: str) -> "dict[str, Removal]":
        """Returns a job's unfinished removals, by their keys."""
        return self._read_removals(self._keys_in(job_key))

    def attempt_ids(self, job_key: str, task_key: str) -> set[str]:
        """Returns the ids of a task's attempts, without listing or reading any tape."""
        ids = set(filter(is_id, (name[:-1] for name in self._backend.names(keys.task(job_key, task_key)))))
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
        # A short tape goes straight to a pack, and a kill may leave its start record behind.
        if len((loose := self.loose_tape(prefix)).objects) > 1:
            return loose
        return self._packed(keys.job_key_in(prefix), keys.task_key_in(prefix))[0].get(prefix, loose)

    def packs(self, job_key: str) -> list[Entry]:
        """Lists a job's packs, and forgets what was read of any other, so that memory holds one job's at most."""
        return self._packs_among(job_key, self._keys_in(job_key))

    def in_pack(self, pack: Entry) -> dict[str, Listing] | None:
        """Returns a pack's tapes. That is None if the pack is gone, and empty if it is damaged."""
        if (listings := self._read_packs.get(pack)) is None:
            listings = self._read_packs[pack] = self._read_pack(pack)
        return listings

    def summaries_in(self, pack: Entry) -> "list[TapeSummary] | None":
        """Returns a pack's index, or None if the pack is gone or the index is damaged."""
        from jobtape._format.packs import TapeSummary

        return records.decode(fetch_index(self._backend, pack.key), list[TapeSummary])

    def _keys_in(self, job_key: str) -> list[str]:
        """Lists what lies directly in a job's folder."""
        return [keys.job(job_key) + name for name in self._backend.names(keys.job(job_key))]

    def _packs_among(self, job_key: str, listed: list[str]) -> list[Entry]:
        packs = [Entry(key, name.size, 0) for key in listed if (name := keys.parse_pack(key))]
        if (folder := keys.format_1_packs(job_key)) in listed:
            packs += [entry for entry in self._backend.walk(folder) if keys.parse_pack(entry.key)]
        known, present = self._read_packs, set(packs)
        self._read_packs = {pack: known[pack] for pack in packs if pack in known}
        self._lacking = {pair for pair in self._lacking if pair[0] in present}
        return packs

    def _read_removals(self, listed: list[str]) -> "dict[str, Removal]":
        if not (found := list(filter(keys.is_removal, listed))):
            return {}
        from jobtape._format.batches import Removal

        return {key: removal for key in found if (removal := records.decode(self._backend.get(key), Removal))}

    def _packed(
        self, job_key: str, task_key: str | None, listed: list[str] | None = None
    ) -> tuple[dict[str, Listing], list[str]]:
        """Returns the packed tapes, and all that was listed beside their packs. The first try may use a listing."""
        found: dict[str, Listing] = {}
        for tries in range(_TRIES_WHILE_PACKING):
            listed = self._keys_in(job_key) if listed is None or tries else listed
            packs = self._packs_among(job_key, listed)
            contents = [self.in_pack(pack) for pack in packs if self._may_hold(pack, task_key)]
            for listings in filter(None, contents):
                found |= listings
            if None not in contents:
                break
        wanted = {prefix: one for prefix, one in found.items() if task_key in (None, keys.task_key_in(prefix))}
        return wanted, listed or []

    def _may_hold(self, pack: Entry, task_key: str | None) -> bool:
        if task_key is None or not _spans(pack, task_key) or (pack, task_key) in self._lacking:
            return task_key is None
        is_cheap = pack in self._read_packs or pack.size <= _FIRST_READ_BYTES
        summaries = None if is_cheap else self.summaries_in(pack)
        if summaries is None or any(summary.task_key == task_key for summary in summaries):
            return True
        self._lacking.add((pack, task_key))
        return False

    @functools.cached_property
    def _small_packs(self) -> "SmallArchives":
        from jobtape._store.backends.zip_file import SmallArchives

        return SmallArchives(self._backend)

    def _read_pack(self, pack: Entry) -> dict[str, Listing] | None:
        from jobtape._store.backends.zip_file import ArchiveGone, BadArchive, open_stored

        with contextlib.suppress(ArchiveGone):
            try:
                is_small = pack.size <= SMALL_PACK_BYTES
                archive = self._small_packs.open(pack.key) if is_small else open_stored(self._backend, pack)
            except BadArchive:
                self._notify(f"the pack {pack.key} is damaged, so its tapes are left out")
                return {}
            return _group(
                archive.walk(keys.tasks(keys.job_key_in(pack.key))), Listing(archive, {}, pack, True, self._backend)
            )
        return None

    def _group(self, entries: Iterable[Entry]) -> dict[str, Listing]:
        return _group(entries, Listing(self._backend, {}, None, self._is_export))


def _spans(pack: Entry, task_key: str) -> bool:
    name = keys.parse_pack(pack.key)
    return name is not None and name.first_task_key <= task_key <= name.last_task_key


def _group(entries: Iterable[Entry], empty: Listing) -> dict[str, Listing]:
    """Groups objects into tapes. A start record is written first and deleted first, so without one there is no tape."""
    objects: dict[str, dict[str, Entry]] = {}
    prefix = ""
    for entry in entries:
        if prefix and entry.key.startswith(prefix):  # A tape's objects mostly come together.
            objects[prefix][entry.key[len(prefix) :]] = entry
        elif split := keys.split_tape(entry.key):
            objects.setdefault(prefix := split[0], {})[split[1]] = entry
    return {prefix: Listing(empty[0], found, *empty[2:]) for prefix, found in objects.items() if keys.START in found}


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
