"""Gathering a job's small finished tapes into zip files, since each file costs a shared file system dearly.

A pack is durable before any source that it covers is deleted, and readers prefer it. So packing may
be killed or raced at any point, and the worst that it leaves is a second copy for the next `gc`.
"""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from jobtape._base.units import KIB
from jobtape._format import gaps, keys, packs, pieces, records
from jobtape._format.packs import MAX_PACK_BYTES, MAX_TAPE_BYTES, Member, TapeSummary
from jobtape._format.pieces import Frame, Piece
from jobtape._format.records import Extent, Heartbeat, Outcome, ResourceUsage, Start, TapeEnd
from jobtape._secrets.masking import Masker, overwrite
from jobtape._store.backends.interface import Backend, Entry
from jobtape._store.listing import Listing, TapeLister
from jobtape._store.tombstones import removed_among

T = TypeVar("T")

_ALWAYS_JOINED_BYTES = 16 * KIB

_NO_VITALS = ResourceUsage()


class _File(NamedTuple, Generic[T]):
    key: str
    items: list[T]
    members: list[Member]
    size: int


class ZipAppender(Generic[T]):
    """Appends to one writer's zip files, and joins them as it goes, so that they stay few.

    A file is durable before those that it replaces are deleted. `name` returns a new key for a file with the given
    items and size.
    """

    def __init__(self, backend: Backend, name: Callable[[list[T], int], str]) -> None:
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
            parts = packs.write(joined.items, joined.members)
            self._backend.put(key := self._name(joined.items, size := sum(map(len, parts))), parts)
            joined = joined._replace(key=key, size=size)
            self._files = [*files, joined] if joined.size < MAX_PACK_BYTES // 2 else []
            self._replaced += replaced
        self._backend.delete(self._replaced)
        self._replaced = []


class SourceGone(Exception):
    """Another process is packing or removing the same tapes."""


class InMemoryTape(NamedTuple):
    """A finished tape that is ready to go into a pack."""

    summary: TapeSummary
    members: list[Member]


class Packer:
    """Adds tapes to a job as they finish, in packs that stay few."""

    def __init__(self, backend: Backend, job_key: str) -> None:
        self._backend = backend
        self._appender: ZipAppender[TapeSummary] = ZipAppender(backend, functools.partial(_new_key, job_key))
        self._lister = TapeLister(backend, False, lambda _: None)

    def add(self, tapes: Iterable[InMemoryTape], loose_prefixes: Iterable[str] = (), is_last: bool = False) -> None:
        """Packs the tapes, and moves the small ones of `loose_prefixes` in too. If it raises it can be repeated."""
        moved: list[Entry] = []

        def from_loose() -> Iterator[InMemoryTape]:
            for prefix in loose_prefixes:
                if _is_small(listing := self._lister.loose_tape(prefix)):
                    with contextlib.suppress(SourceGone):
                        yield _read(prefix, listing)
                        moved.extend(listing.objects.values())

        for source in (tapes, from_loose()):
            for summaries, members in _split_into_packs(source):
                self._appender.push(summaries, members, is_last)
        self._appender.push([], [], is_last)
        delete_loose(self._backend, moved)


def tape_of_objects(prefix: str, objects: dict[str, bytes], modified_us: int) -> InMemoryTape:
    """Builds a tape from its objects, which are named by their keys within the tape."""
    start, end = records.decode(objects.get(keys.START), Start), records.decode(objects.get(keys.END), TapeEnd)
    members = [Member(prefix + name, data, modified_us) for name, data in objects.items()]
    return InMemoryTape(packs.summarize(prefix, start, end.outcome if end else None), members)


def packable(lister: TapeLister, job_key: str) -> tuple[list[Entry], dict[str, Listing]]:
    """Picks what belongs in new packs: those that are half empty or share a tape, and small finished loose tapes."""
    loose = {prefix: one for prefix, one in lister.tapes(job_key).items() if one.pack is None and _is_small(one)}
    contents = {pack: tapes for pack in lister.packs(job_key) if (tapes := lister.in_pack(pack))}
    copies = collections.Counter(prefix for tapes in contents.values() for prefix in tapes)
    sharing = [pack for pack, tapes in contents.items() if any(copies[prefix] > 1 for prefix in tapes)]
    found = [pack for pack in contents if pack.size < MAX_PACK_BYTES // 2 or pack in sharing]
    return (found, loose) if loose or len(found) > 1 else ([], {})


def repack(
    backend: Backend, lister: TapeLister, job_key: str, old_packs: list[Entry], loose: dict[str, Listing]
) -> None:
    """Moves the tapes of `old_packs`, and `loose`, into new packs. A damaged pack is left as it is.

    Raises SourceGone, with nothing lost, if they change meanwhile.
    """
    contents = {pack: tapes for pack in old_packs if (tapes := lister.in_pack(pack))}
    sources = (loose, *reversed(contents.values()))  # Of two copies of a tape, the first pack's is kept.
    written = write_packs(backend, job_key, {prefix: one for tapes in sources for prefix, one in tapes.items()})
    _drop_sources(backend, lister, job_key, written, contents, loose)


def pack_loose(backend: Backend, prefix: str) -> None:
    """Moves a finished tape into a pack of its own, if it is small. Raises SourceGone as `repack` does."""
    lister = TapeLister(backend, False, lambda _: None)
    if _is_small(listing := lister.loose_tape(prefix)):
        key, parts = packs.write_alone(prefix, *_read(prefix, listing))
        backend.put(key, parts)
        _drop_sources(backend, lister, keys.job_key_in(prefix), [key], {}, {prefix: listing})


def _drop_sources(
    backend: Backend,
    lister: TapeLister,
    job_key: str,
    written: list[str],
    contents: dict[Entry, dict[str, Listing]],
    loose: dict[str, Listing],
) -> None:
    """Deletes what has been copied. Or else deletes the copy, and raises SourceGone.

    That is if a rival has joined all of it meanwhile, or any has been removed.
    A removal that did not see the copy is still on record, or has taken a source away.
    """
    doubtful = [prefix for prefix in loose if backend.get(prefix + keys.START, 0, 0) is None]
    is_needless = False
    if contents:
        is_removing, present = bool(lister.removals(job_key)), set(lister.packs(job_key))
        doubtful += [one for pack, tapes in contents.items() if is_removing or pack not in present for one in tapes]
        is_needless = not loose and present.isdisjoint(contents)
    if is_needless or removed_among(backend, job_key, doubtful):
        backend.delete(written)
        raise SourceGone
    backend.delete([pack.key for pack in contents])
    delete_loose(backend, [entry for listing in loose.values() for entry in listing.objects.values()])


def write_packs(backend: Backend, job_key: str, tapes: dict[str, Listing]) -> list[str]:
    """Copies the tapes into new packs, and returns the packs' keys."""
    in_memory = (_read(prefix, tapes[prefix]) for prefix in sorted(tapes))
    return [_put_pack(backend, job_key, *contents) for contents in _split_into_packs(in_memory)]


def _put_pack(backend: Backend, job_key: str, summaries: list[TapeSummary], members: list[Member]) -> str:
    parts = packs.write(summaries, members)
    backend.put(key := _new_key(job_key, summaries, sum(map(len, parts))), parts)
    return key


def delete_loose(backend: Backend, entries: list[Entry]) -> None:
    """Deletes loose objects. Start records go first, so that a tape is either whole or absent."""
    backend.delete([entry.key for entry in entries if entry.key.endswith("/" + keys.START)])
    backend.delete([entry.key for entry in entries if not entry.key.endswith("/" + keys.START)])


def _is_small(listing: Listing) -> bool:
    return keys.END in listing.objects and listing.stored_bytes <= MAX_TAPE_BYTES


def _read(prefix: str, listing: Listing) -> InMemoryTape:
    """Reads all of a tape's objects, even those that this release does not know."""
    objects = {}
    for name, entry in listing.objects.items():
        if (data := listing.backend.get(entry.key)) is None:
            raise SourceGone
        objects[name] = data
    return tape_of_objects(prefix, objects, max(entry.modified_us for entry in listing.objects.values()))


def _new_key(job_key: str, summaries: list[TapeSummary], size: int) -> str:
    task_keys = [summary.task_key for summary in summaries]
    return keys.pack(job_key, keys.PackName(min(task_keys), max(task_keys), size), os.urandom(6).hex())


def _split_into_packs(tapes: Iterable[InMemoryTape]) -> Iterator[tuple[list[TapeSummary], list[Member]]]:
    summaries: list[TapeSummary] = []
    members: list[Member] = []
    size = 0
    for tape in tapes:
        tape_bytes = sum(member.size for member in tape.members)
        if summaries and size + tape_bytes > MAX_PACK_BYTES:
            yield summaries, members
            summaries, members, size = [], [], 0
        summaries.append(tape.summary)
        members += tape.members
        size += tape_bytes
    if summaries:
        yield summaries, members


def make_short_tape(
    start: Start,
    outcome: Outcome,
    output: Mapping[str, Frame],
    masker: Masker | None,
    vitals: ResourceUsage = _NO_VITALS,
) -> InMemoryTape:
    """Builds a whole tape, with secrets masked. `output` has the raw bytes of each stream that is not empty."""
    prefix, time_us = keys.tape(start.job, start.task, start.id), outcome.time_us
    members = [Member(prefix + keys.START, records.encode(start), time_us)]
    extents = {}
    for stream, frame in output.items():
        masked = list(masker.find(frame.data)) if masker else []
        extents[stream] = Extent(frame.end, (), gaps.add_masked((), masked))
        piece = Piece(0, 0)
        piece.add(pieces.compress(frame._replace(data=overwrite(frame.data, masked)) if masked else frame))
        members.append(Member(prefix + keys.piece(stream, piece.span), b"".join(piece.parts()), time_us))
    end = TapeEnd(outcome, Heartbeat(time_us, time_us, extents, None, vitals))
    members.append(Member(prefix + keys.END, records.encode(end), time_us))
    return InMemoryTape(packs.summarize(prefix, start, outcome), members)


def tapes_in_journal(objects: Iterable[tuple[str, bytes | None]], died_us: int) -> Iterator[InMemoryTape]:
    """Yields the tapes in a dead worker's journal. An object whose data is None cancels its whole tape."""
    tapes: dict[str, dict[str, bytes]] = {}
    for key, data in objects:
        if (split := keys.split_tape(key)) and data is None:
            tapes.pop(split[0], None)
        elif split and data is not None:
            tapes.setdefault(split[0], {})[split[1]] = data
    for prefix, found in tapes.items():
        found.setdefault(keys.END, records.encode(TapeEnd(records.abandoned(died_us), Heartbeat())))
        yield tape_of_objects(prefix, found, died_us)
