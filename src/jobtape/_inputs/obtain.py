"""Getting hold of one input: finding it cached, waiting for whoever is fetching it, or fetching it."""

import contextlib
import os
import time
from typing import NamedTuple

from jobtape._base.errors import install_hint
from jobtape._base.units import now_us
from jobtape._format.records import CACHED, FETCHED, WAITED
from jobtape._inputs import entry
from jobtape._inputs.cache import Cache
from jobtape._inputs.cancel import Cancellation
from jobtape._inputs.errors import StagingFailed, StartOver
from jobtape._inputs.files import FileSource
from jobtape._inputs.locks import EXCLUSIVE, SHARED, Lock, try_lock
from jobtape._inputs.progress import WAITING, Meter
from jobtape._inputs.source import Item, Source, fingerprint, version_of
from jobtape._inputs.spec import WEB_SCHEMES, Input
from jobtape._inputs.transfer import Retries, look, size_of, transfer

STALL_S = 90.0  # Longer than a live fetcher can be silent: one time-out and one pause.
_MAX_POLL_S = 0.05
_GLANCE_S = 1.0


class Held(NamedTuple):
    """An entry that is in use, or a private copy."""

    lock: Lock
    label: entry.Label
    how: str


class Obtainer:
    def __init__(self, cache: Cache, wanted: Input, meter: Meter) -> None:
        self._cache = cache
        self._wanted = wanted
        self._meter = meter
        self._name = _file_name(wanted)
        self._asked_us = now_us()
        self._key = ""

    def obtain(self) -> Held:
        wanted = self._wanted
        if wanted.sha256:  # The digest says it all, so a hit need not ask the source.
            self._key = fingerprint((wanted.sha256, self._name, wanted.unpack))
            if held := self._find(None, CACHED):
                return held
        source = _open_source(wanted, self._cache, self._meter.cancellation)
        self._key = self._key or fingerprint((source.identity, self._name, wanted.unpack))
        # Each task asks for itself, so those who want a dead source fail together and not in turn.
        items = look(source, wanted, self._meter)
        if not self._cache.has_locks:
            return self._fetch(source, items)
        version = version_of(items)
        turn = self._find(version, CACHED) or self._await_turn(version)
        if isinstance(turn, Held):
            return turn
        try:
            self._meter.fetch_lock = turn
            return self._find(version, WAITED) or self._fetch(source, items)
        finally:
            self._meter.fetch_lock = None
            with contextlib.closing(turn), contextlib.suppress(OSError):
                if turn.is_in_place():
                    os.rmdir(turn.path)

    def _find(self, version: str | None, how: str) -> Held | None:
        for path in self._cache.entries_of(self._key) if self._cache.has_locks else ():
            label = entry.read_label(path)
            if label and self._will_do(label, version) and (lock := self._lock_for_use(path)):
                with contextlib.ExitStack() as on_failure:
                    on_failure.callback(lock.close)
                    if entry.is_intact(path, label):
                        on_failure.pop_all()
                        return Held(lock, label, how)
                    entry.condemn(path)
        return None

    def _will_do(self, label: entry.Label, version: str | None) -> bool:
        if self._wanted.sha256:
            return True
        # A source that cannot tell a change is shared only among those who wanted it while it was being fetched.
        return label.version == version if label.version else label.fetched_us >= self._asked_us

    def _lock_for_use(self, path: str) -> Lock | None:
        """`cache ls` locks an entry for a moment, to see whether it is in use."""
        deadline = time.monotonic() + _GLANCE_S
        while not (lock := try_lock(path, SHARED)) and os.path.exists(path) and time.monotonic() < deadline:
            self._meter.cancellation.sleep(0.001)
        return lock

    def _await_turn(self, version: str | None) -> Held | Lock:
        """Returns the fetch lock, or else what its holder fetched. It polls, since flock cannot be cancelled."""
        path = self._cache.fetch_lock_path(self._key)
        poll_s, last_sign, deadline = 0.001, None, 0.0
        while True:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            if lock := try_lock(path, EXCLUSIVE):
                return lock
            if last_sign is None:
                self._meter.begin(WAITING)
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(path)
                if (sign := (found.st_ino, found.st_mtime_ns)) != last_sign:
                    last_sign, deadline = sign, time.monotonic() + STALL_S
                elif time.monotonic() > deadline:  # A suspended job keeps its locks.
                    os.rmdir(path)
            self._meter.cancellation.sleep(poll_s := min(poll_s * 2, _MAX_POLL_S))
            self._meter.advance(0)
            if held := self._find(version, WAITED):
                return held

    def _fetch(self, source: Source, items: list[Item]) -> Held:
        retries = Retries(self._meter)
        while True:
            self._cache.sweep()  # The fetcher before us may have been killed, and left much.
            self._cache.make_room(size_of(items))
            try:
                return self._try_fetch(source, items)
            except StartOver as failure:
                retries.pause_after(failure)
                items = look(source, self._wanted, self._meter)

    def _try_fetch(self, source: Source, items: list[Item]) -> Held:
        wanted, folder = self._wanted, self._cache.new_folder("try")
        try:
            transfer(source, items, wanted, folder.path, self._name, self._meter)
            size, version = entry.seal(folder.path), version_of(items)
            label = entry.Label(wanted.masked, self._name, version, wanted.unpack, size, now_us(), entry.this_boot())
            entry.write_label(folder.path, label)
            if self._cache.has_locks:
                self._cache.publish(folder, self._key, size)
            return Held(folder, label, FETCHED)
        except BaseException:
            self._cache.discard(folder)
            raise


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
    """The copy keeps the source's name, since programs tell a format by it."""
    if wanted.unpack:
        return "unpacked"
    path = wanted.source
    if wanted.scheme:
        from urllib.parse import unquote

        path = unquote(wanted.masked.partition("?")[0].partition("://")[2].partition("/")[2])
    name = os.path.basename(path.rstrip("/")).encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") and name.isprintable() else "input"
