"""Gets one input: finds it in the cache, waits for whoever is fetching it, or copies it with retries and checks."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Collection
from typing import NamedTuple

from jobtape._base.errors import install_hint
from jobtape._base.units import count_of, now_us
from jobtape._format.records import CACHED, FETCHED, WAITED
from jobtape._inputs import entry
from jobtape._inputs.cache import Cache
from jobtape._inputs.entry import EXCLUSIVE, SHARED, Lock, try_lock
from jobtape._inputs.errors import StagingFailed, StartOver, TransientError, source_changed
from jobtape._inputs.progress import FETCHING, UNPACKING, WAITING, Cancellation, ProgressMeter
from jobtape._inputs.sources import FILE, FOLDER, FileSource, Source, SourceItem, fingerprint, stamp_of, version_of
from jobtape._inputs.spec import WEB_SCHEMES, CacheSpec, Input

STALL_S = 90.0  # A live fetcher is silent for less than this: one time-out and one pause.
_MAX_POLL_S = 0.05
_BRIEF_LOCK_S = 1.0

PAUSES_S = (0.25, 0.5, 1, 2, 4)
_MAX_PAUSE_S = 20
_SOURCES_ASKED_AT_ONCE = 16


class HeldEntry(NamedTuple):
    """A cache entry that is locked for use, or a private copy where there are no locks."""

    lock: Lock
    label: entry.EntryMetadata
    how: str


class InputFetcher:
    """Once it has the input, `stamp` tells how the source stood, unless a digest identifies the input."""

    def __init__(self, cache: Cache, wanted: Input, meter: ProgressMeter) -> None:
        self._cache = cache
        self._wanted = wanted
        self._meter = meter
        self._name = _file_name(wanted)
        self._asked_us = now_us()
        self._key = ""
        self.stamp: str | None = None

    def obtain(self) -> HeldEntry:
        wanted = self._wanted
        if wanted.sha256:  # The digest identifies the bytes, so a hit need not ask the source.
            self._key = fingerprint((wanted.sha256, self._name, wanted.unpack))
            if held := self._find(None, CACHED):
                return held
        source = _open_source(wanted, self._cache, self._meter.cancellation)
        self._key = self._key or fingerprint((source.identity, self._name, wanted.unpack))
        # Each task asks before it waits for the lock, so that a dead source fails them all at once.
        items = list_source(source, wanted, self._meter)
        self.stamp = None if wanted.sha256 else stamp_of(items)
        if not self._cache.has_locks:
            return self._fetch(source, items)
        version = version_of(items)
        turn = self._find(version, CACHED) or self._wait_for_fetch_lock(version)
        if isinstance(turn, HeldEntry):
            return turn
        try:
            self._meter.fetch_lock = turn
            return self._find(version, WAITED) or self._fetch(source, items)
        finally:
            self._meter.fetch_lock = None
            with contextlib.closing(turn), contextlib.suppress(OSError):
                if turn.is_in_place():
                    os.rmdir(turn.path)

    def _find(self, version: str | None, how: str) -> HeldEntry | None:
        for path in self._cache.entries_of(self._key) if self._cache.has_locks else ():
            label = entry.read_label(path)
            if label and self._is_current(label, version) and (lock := self._lock_for_use(path)):
                with contextlib.ExitStack() as on_failure:
                    on_failure.callback(lock.close)
                    if entry.is_intact(path, label):
                        on_failure.pop_all()
                        return HeldEntry(lock, label, how)
                    entry.invalidate(path)
        return None

    def _is_current(self, label: entry.EntryMetadata, version: str | None) -> bool:
        if self._wanted.sha256:
            return True
        # A source that cannot tell a change is shared only among those who wanted it while it was being fetched.
        return label.version == version if label.version else label.fetched_us >= self._asked_us

    def _lock_for_use(self, path: str) -> Lock | None:
        """Takes a shared lock on an entry. It retries, since `cache ls` locks entries for a moment."""
        deadline = time.monotonic() + _BRIEF_LOCK_S
        while not (lock := try_lock(path, SHARED)) and os.path.exists(path) and time.monotonic() < deadline:
            self._meter.cancellation.sleep(0.001)
        return lock

    def _wait_for_fetch_lock(self, version: str | None) -> HeldEntry | Lock:
        """Returns the fetch lock, or the entry that its holder made. It polls, since flock cannot be cancelled."""
        path = self._cache.fetch_lock_path(self._key)
        poll_s, last_heartbeat, deadline = 0.001, None, 0.0
        while True:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            if lock := try_lock(path, EXCLUSIVE):
                return lock
            if last_heartbeat is None:
                self._meter.begin(WAITING)
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(path)
                if (heartbeat := (found.st_ino, found.st_mtime_ns)) != last_heartbeat:
                    last_heartbeat, deadline = heartbeat, time.monotonic() + STALL_S
                elif time.monotonic() > deadline:  # A suspended job keeps its locks.
                    os.rmdir(path)
            self._meter.cancellation.sleep(poll_s := min(poll_s * 2, _MAX_POLL_S))
            self._meter.advance(0)
            if held := self._find(version, WAITED):
                return held

    def _fetch(self, source: Source, items: list[SourceItem]) -> HeldEntry:
        retries = Retries(self._meter)
        while True:
            self._cache.sweep()  # The fetcher before us may have been killed, and left much.
            self._cache.make_room(size_of(items))
            try:
                return self._try_fetch(source, items)
            except StartOver as failure:
                retries.pause_after(failure)
                items = list_source(source, self._wanted, self._meter)

    def _try_fetch(self, source: Source, items: list[SourceItem]) -> HeldEntry:
        wanted, folder = self._wanted, self._cache.new_folder("try")
        try:
            transfer(source, items, wanted, folder.path, self._name, self._meter)
            size, version = entry.seal(folder.path), version_of(items)
            label = entry.EntryMetadata(
                wanted.masked, self._name, version, wanted.unpack, size, now_us(), entry.this_boot()
            )
            entry.write_label(folder.path, label)
            if self._cache.has_locks:
                self._cache.publish(folder, self._key, size)
            return HeldEntry(folder, label, FETCHED)
        except BaseException:
            self._cache.discard(folder)
            raise


def present_stamps(inputs: Collection[Input], cache: CacheSpec) -> dict[Input, str | None]:
    """Asks each source how it stands, and fetches nothing. One that cannot be asked from here has no stamp."""
    from concurrent.futures import ThreadPoolExecutor

    def ask(wanted: Input) -> str | None:
        with contextlib.suppress(StagingFailed):
            return stamp_of(_open_source(wanted, Cache(cache), Cancellation()).list_items())
        return None

    remote = [one for one in inputs if one.scheme]
    with ThreadPoolExecutor(_SOURCES_ASKED_AT_ONCE) as pool:
        stamps = dict(zip(remote, pool.map(ask, remote), strict=True))
    return stamps | {one: ask(one) for one in inputs if not one.scheme}


def _open_source(wanted: Input, cache: Cache, cancellation: Cancellation) -> Source:
    if wanted.scheme is None:
        return FileSource(wanted.source, cache.home, cancellation)
    if wanted.scheme in WEB_SCHEMES:
        from jobtape._inputs.web import WebSource

        return WebSource(wanted, cache.spec.credentials, cancellation)
    try:
        from jobtape._inputs.objects import ObjectSource
    except ModuleNotFoundError as error:
        raise StagingFailed(f"it needs {error.name}; {install_hint('cloud')}", "missing-library") from None
    return ObjectSource(wanted.source, cache.spec.credentials, cancellation)


def _file_name(wanted: Input) -> str:
    """Names the copy after the source, since programs tell a file's format by its name."""
    if wanted.unpack:
        return "unpacked"
    path = wanted.source
    if wanted.scheme:
        from urllib.parse import unquote

        path = unquote(wanted.masked.partition("?")[0].partition("://")[2].partition("/")[2])
    name = os.path.basename(path.rstrip("/")).encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") and name.isprintable() else "input"


class Retries:
    """Counts failures in a row, and pauses longer after each."""

    def __init__(self, meter: ProgressMeter) -> None:
        self._meter = meter
        self._failures = 0

    def pause_after(self, failure: StagingFailed) -> None:
        """Sleeps until the next try. Raises StagingFailed if the tries are used up."""
        if self._failures == len(PAUSES_S):
            raise StagingFailed(f"{failure} (tried {count_of(self._failures + 1, 'time')})", failure.cause) from None
        pause_s = PAUSES_S[self._failures] * (0.75 + os.urandom(1)[0] / 512)  # Nodes should not come back in step.
        self._failures += 1
        self._meter.advance(0)
        asked_s = failure.retry_after_s if isinstance(failure, TransientError) else 0
        self._meter.cancellation.sleep(min(max(pause_s, asked_s), _MAX_PAUSE_S))
        self._meter.advance(0)


def list_source(source: Source, wanted: Input, meter: ProgressMeter) -> list[SourceItem]:
    retries = Retries(meter)
    while True:
        try:
            items = source.list_items()
        except TransientError as error:
            retries.pause_after(error)
            continue
        if items[0].kind == FOLDER and (wanted.sha256 or wanted.unpack):
            raise StagingFailed(f"it is a folder, so it {'cannot be unpacked' if wanted.unpack else 'has no sha256'}")
        return items


def size_of(items: list[SourceItem]) -> int:
    return sum(item.size or 0 for item in items)


def transfer(
    source: Source, items: list[SourceItem], wanted: Input, folder: str, name: str, meter: ProgressMeter
) -> None:
    """Copies the source into `folder`, and unpacks it if asked. Raises StartOver if it no longer matches `items`."""
    entry.make_data_folder(folder)
    data = entry.data_path(folder, name)
    top = f"{folder}/archive" if wanted.unpack else data
    meter.begin(FETCHING, size_of(items) or None)
    for item in items:
        path = f"{top}/{item.path}" if item.path else top
        if item.kind == FOLDER:
            os.mkdir(path, 0o700)
        elif item.kind == FILE:
            _copy(source, item, path, wanted.sha256, meter)
        else:
            os.symlink(str(item.version), path)
        meter.advance(0)
    if not wanted.sha256 and _has_changed(source, items):
        raise source_changed()
    if wanted.unpack:
        from jobtape._inputs.archive import unpack

        meter.begin(UNPACKING)
        unpack(top, data, meter.advance)
        os.unlink(top)


def _copy(source: Source, item: SourceItem, path: str, sha256: str | None, meter: ProgressMeter) -> None:
    digest, retries, offset = hashlib.sha256(), Retries(meter), 0
    with open(path, "xb", opener=functools.partial(os.open, mode=0o700 if item.is_executable else 0o600)) as file:
        while True:
            began_at = offset
            try:
                with contextlib.closing(source.read(item, offset)) as chunks:
                    for chunk in chunks:
                        file.write(chunk)
                        if sha256:
                            digest.update(chunk)
                        offset += len(chunk)
                        meter.advance(len(chunk))
                break
            except TransientError as error:
                if offset > began_at:
                    retries = Retries(meter)
                else:
                    retries.pause_after(error)
    if sha256 and digest.hexdigest() != sha256:
        raise StagingFailed(f"its sha256 is {digest.hexdigest()}, not {sha256}")
    if item.modified_ns is not None:  # Tools compare the times of a file and its index.
        os.utime(path, ns=(item.modified_ns, item.modified_ns))


def _has_changed(source: Source, items: list[SourceItem]) -> bool:
    if (version := version_of(items)) is None:
        return False
    try:
        return version_of(source.list_items()) != version
    except StagingFailed:  # A signed URL may have run out meanwhile, which does not spoil what it gave.
        return False
