"""The cache's folders, and who may remove what.

    ROOT/HOST.UID/entries/AB/KEY.RANDOM.BYTES/    an entry. KEY stands for a source, and AB is how it starts
                  work/                           fetches under way, their locks, tasks' links, and trash
                  stuck/                          what could not be deleted
                  untrimmed                       exists while the cache may be over its limit

1. An entry appears and disappears by one rename, so it is whole for as long as it is under `entries`.
2. Whoever uses an entry holds a shared lock on it. Its maker holds one from before it was published.
3. A folder is moved to the trash or deleted only under an exclusive lock, which is never waited for.
4. No name of an entry is used twice, so nothing that was meant for an old copy can befall a new one.
5. What is under `work` and not locked is rubbish, which anyone may delete. There is no other journal.

The fetch lock only saves work. If two fetch at once there are two good entries, and the older goes.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from jobtape._base.units import count_of, format_size
from jobtape._inputs import entry
from jobtape._inputs.entry import EXCLUSIVE, SHARED, Lock, LocksUnsupported, remove_tree, try_lock
from jobtape._inputs.errors import cache_failure, is_disk_full
from jobtape._inputs.spec import CacheSpec
from jobtape._system import host

T = TypeVar("T")

_UNSEEN_OWNER_S = 7 * 86400


class EntrySize(NamedTuple):
    path: str
    bytes: int


class Cache:
    """One user's cache on this host. Any method may raise OSError, which means that the cache is broken."""

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec
        self.home = f"{spec.path}/{os.uname().nodename}.{os.geteuid()}"
        self.has_locks = True
        self._entries, self._work, self._stuck = (f"{self.home}/{name}" for name in ("entries", "work", "stuck"))
        self._untrimmed = f"{self.home}/untrimmed"

    def prepare(self) -> None:
        """Creates the cache if need be. Refuses one in which another user could swap our files."""
        for folder, owners in ((self.spec.path, (0, os.geteuid())), (self.home, (os.geteuid(),))):
            if not os.path.lexists(folder):
                os.makedirs(folder, 0o700, exist_ok=True)
            found = os.stat(folder)
            if found.st_uid not in owners or os.lstat(folder).st_uid not in (0, os.geteuid()):
                raise OSError(errno.EPERM, "it is owned by another user")
        if found.st_mode & 0o777 != 0o700:
            os.chmod(self.home, 0o700)
        _make_folder(self._work)
        try:  # The probe is exclusive, since some file systems give a folder shared locks only.
            if probe := try_lock(self._work, EXCLUSIVE):
                probe.close()
        except LocksUnsupported:
            self.has_locks = False

    def new_folder(self, purpose: str) -> Lock:
        """Makes and locks a folder under `work`, which is not swept away while the lock is held."""
        while self.has_locks:
            os.mkdir(path := f"{self._work}/{purpose}.{os.urandom(8).hex()}", 0o700)
            if lock := try_lock(path, SHARED):  # Otherwise a sweep came between the two steps.
                return lock
        me = host.identify(os.getpid())
        path = f"{self._work}/private,{me.pid},{me.born},{me.space.replace('/', '+')},{os.urandom(8).hex()}"
        os.mkdir(path, 0o700)
        return Lock(path, None)

    def discard(self, folder: Lock) -> None:
        """Gives up a folder from `new_folder`. It stays while a child that inherited its lock lives."""
        folder.close()
        with contextlib.suppress(OSError):
            self._clear(folder.path, is_ours=True)

    def fetch_lock_path(self, key: str) -> str:
        return f"{self._work}/fetch.{key}"

    def entries_of(self, key: str) -> list[str]:
        shard = f"{self._entries}/{key[:2]}"
        return [f"{shard}/{name}" for name in _names_in(shard) if name.startswith(key)]

    def entries(self) -> Iterator[EntrySize]:
        for shard in _names_in(self._entries):
            for name in _names_in(f"{self._entries}/{shard}"):
                yield EntrySize(f"{self._entries}/{shard}/{name}", _size_in(name))

    def held_bytes(self) -> int:
        return sum(sum(map(_size_in, _names_in(f"{self._entries}/{shard}"))) for shard in _names_in(self._entries))

    def publish(self, folder: Lock, key: str, size: int) -> None:
        """Turns a sealed folder into an entry, keeps its lock, and evicts the source's older entries."""
        older = self.entries_of(key)
        _make_folder(self._entries)
        _make_folder(shard := f"{self._entries}/{key[:2]}")
        self._mark_untrimmed()
        folder.move(f"{shard}/{key}.{os.urandom(8).hex()}.{size}")
        with contextlib.suppress(OSError):  # The entry is good, whatever becomes of the housekeeping.
            for path in older:
                self.evict(path)
            self.trim()

    def evict(self, path: str) -> bool:
        """Removes an entry unless it is in use."""
        return self._if_unused(path, self._trash)

    def max_bytes(self, held_bytes: int) -> int:
        return (self.free_bytes() + held_bytes) // 4 if self.spec.max_bytes is None else self.spec.max_bytes

    def free_bytes(self) -> int:
        disk = os.statvfs(self.home)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 << 62  # Some file systems report no size.

    def trim(self) -> None:
        """Evicts down to the limit. An entry that is over it alone goes first, and pushes out no other."""
        limit = self.max_bytes(held_bytes := self.held_bytes())
        listed = list(self.entries()) if held_bytes > limit else []
        too_large = [one for one in listed if one.bytes > limit and not self.evict(one.path)]
        fitting = [one for one in listed if one.bytes <= limit]
        excess = sum(one.bytes for one in fitting) - limit
        if self._evict_oldest(fitting, excess) < excess or too_large:
            self._mark_untrimmed()
        else:
            remove_tree(self._untrimmed)

    def trim_if_due(self) -> None:
        if os.path.exists(self._untrimmed):
            self.trim()

    def make_room(self, size: int) -> None:
        """Evicts until the disk can take `size` more bytes. Raises StagingFailed if it cannot."""
        if (lacking := size - self.free_bytes()) <= 0:
            return
        listed = list(self.entries())
        if sum(one.bytes for one in listed) < lacking or self._evict_oldest(listed, lacking) < lacking:
            problem = f"{format_size(size)} will not fit in the {format_size(self.free_bytes())} that its disk has free"
            raise cache_failure(self.spec.path, OSError(errno.ENOSPC, problem))

    def with_room(self, step: Callable[[], T]) -> T:
        """Runs `step`. If the disk fills, evicts every unused entry and runs it once more."""
        try:
            return step()
        except OSError as error:
            if not is_disk_full(error) or not sum(self.evict(one.path) for one in self.entries()):
                raise
        return step()

    def sweep(self) -> int:
        """Clears what dead processes left, and returns how many things that was."""
        return sum(self._clear(f"{self._work}/{name}") for name in _names_in(self._work))

    def stuck(self) -> list[str]:
        return [f"{self._stuck}/{name}" for name in _names_in(self._stuck)]

    def _evict_oldest(self, listed: list[EntrySize], wanted_bytes: int) -> int:
        freed = 0
        for one in sorted(listed, key=lambda one: last_used_ns(one.path)) if wanted_bytes > 0 else ():
            if freed < wanted_bytes and (self.evict(one.path) or not os.path.lexists(one.path)):
                freed += one.bytes
        return freed

    def _clear(self, path: str, is_ours: bool = False) -> bool:
        if owner := re.fullmatch(r"private,(\d+),(\d+),(.*),\w+", os.path.basename(path)):
            process = host.Process(int(owner[1]), owner[3].replace("+", "/"), int(owner[2]))
            is_alive = not is_ours and host.is_alive(process)
            if is_alive or (is_alive is None and time.time() - last_used_ns(path) / 1e9 < _UNSEEN_OWNER_S):
                return False
            return self._delete(path)
        return self._if_unused(path, lambda lock: self._delete(lock.path))

    def _if_unused(self, path: str, remove: Callable[[Lock], bool]) -> bool:
        try:
            lock = try_lock(path, EXCLUSIVE) if self.has_locks else None
        except OSError as error:
            if error.errno not in (errno.ENOTDIR, errno.ELOOP, errno.EACCES):
                raise
            return self._delete(path)  # A path that we cannot lock cannot be in use.
        if lock is None:
            return False
        with contextlib.closing(lock):
            return remove(lock)

    def _trash(self, lock: Lock) -> bool:
        try:
            lock.move(f"{self._work}/trash.{os.urandom(8).hex()}")
        except OSError:  # Even a rename may need room.
            entry.invalidate(lock.path)
        self._delete(lock.path)
        return True

    def _delete(self, path: str) -> bool:
        """Deletes a path. What cannot be deleted is moved to `stuck`, so that later tasks do not try again."""
        try:
            remove_tree(path)
        except (OSError, RecursionError):
            with contextlib.suppress(OSError):
                _make_folder(self._stuck)
                os.rename(path, f"{self._stuck}/{os.urandom(8).hex()}")
            return False
        return True

    def _mark_untrimmed(self) -> None:
        os.close(os.open(self._untrimmed, os.O_WRONLY | os.O_CREAT, 0o600))


def last_used_ns(path: str) -> int:
    try:
        return os.lstat(path).st_mtime_ns
    except FileNotFoundError:
        return 0


def _size_in(name: str) -> int:
    size = name.rpartition(".")[2]
    return int(size) if size.isdecimal() else 0


def _make_folder(path: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


class CachedInput(NamedTuple):
    label: entry.EntryMetadata
    path: str
    used_us: int
    is_in_use: bool


class CleanupReport(NamedTuple):
    leftovers: int
    entries: int
    freed_bytes: int
    kept_bytes: int
    max_bytes: int
    stuck: list[str]


def list_entries(spec: CacheSpec) -> list[CachedInput]:
    """Lists the cached inputs, most recently used first, without creating the cache."""
    with cache_errors(spec):
        found = [
            CachedInput(label, entry.data_path(path, label.name), last_used_ns(path) // 1000, _is_in_use(path))
            for path, _ in Cache(spec).entries()
            if (label := entry.read_label(path))
        ]
    return sorted(found, key=lambda one: -one.used_us)


def clean_up(spec: CacheSpec) -> CleanupReport:
    """Clears leftovers and damaged entries, and trims to the limit."""
    cache = Cache(spec)
    with cache_errors(spec):
        cache.prepare()
        for path in cache.stuck():
            with contextlib.suppress(OSError, RecursionError):
                remove_tree(path)
        leftovers, before = cache.sweep(), set(cache.entries())
        for path, _ in before:
            if not ((label := entry.read_label(path)) and entry.is_intact(path, label)):
                cache.evict(path)
        cache.trim()
        after = set(cache.entries())
        gone, kept_bytes = before - after, sum(one.bytes for one in after)
        freed_bytes = sum(one.bytes for one in gone)
        return CleanupReport(leftovers, len(gone), freed_bytes, kept_bytes, cache.max_bytes(kept_bytes), cache.stuck())


def try_cache(spec: CacheSpec) -> Iterator[tuple[str, str]]:
    """Tries the cache as a fetch would, and yields "ok" or "warning" with a line each. Raises StagingFailed."""
    cache = Cache(spec)
    with cache_errors(spec):
        cache.prepare()
        folder = cache.new_folder("probe")
        try:
            with open(f"{folder.path}/file", "wb") as file:
                file.write(bytes(1 << 16))
            os.symlink("file", f"{folder.path}/link")
            locks_work = cache.has_locks and _is_in_use(folder.path)
        finally:
            cache.discard(folder)
        held = cache.held_bytes()
        limit, free = cache.max_bytes(held), cache.free_bytes()
        yield "ok", f"{spec.path} can be written, and holds {format_size(held)} of at most {format_size(limit)}"
        if not locks_work:
            yield "warning", "it has no flock that works, so tasks cannot share inputs; choose another with --cache"
        if free + held < limit:
            yield "warning", f"its disk has only {format_size(free)} free, which is less than --cache-size allows"
        if stuck := cache.stuck():
            yield "warning", f"{count_of(len(stuck), 'leftover')} could not be deleted; see {os.path.dirname(stuck[0])}"


def _is_in_use(path: str) -> bool:
    with contextlib.suppress(LocksUnsupported):
        if (lock := try_lock(path, EXCLUSIVE)) is None:
            return True
        lock.close()
    return False


@contextlib.contextmanager
def cache_errors(spec: CacheSpec) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cache_failure(spec.path, error) from None
