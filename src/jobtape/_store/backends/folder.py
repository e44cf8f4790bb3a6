"""A store in a folder: local, NFS or Lustre. Every durable write to one goes through here.

An NFS client remembers for up to a minute which file a name leads to, or that it leads to none. But it asks the server
about a folder whenever that is opened. So on NFS we open the nearest folder above a name before we trust it.
"""

import contextlib
import errno
import functools
import os
import pwd
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar

from jobtape._base.errors import Refused, StoreUnavailable, describe
from jobtape._format.keys import FORMAT, is_private
from jobtape._store.backends.interface import Entry, StoreMissing
from jobtape._store.backends.known_mounts import check_mounted, remember_mount
from jobtape._system.host import umask
from jobtape._system.mounts import is_nfs

T = TypeVar("T")

_TEMPORARY = ".writing-"
_HIDDEN = (_TEMPORARY, ".nfs")  # NFS gives such a name to a file that is deleted while it is open.
_STEM_CHARS = 108  # A temporary file's name has this much of its object's, so that `tidy` can pick it out.
_TRIES_IN_A_RACE = 100
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)
_GONE = (errno.ENOENT, errno.ESTALE)
_NO_OBJECT = (*_GONE, errno.ENOTDIR, errno.EISDIR)


class FolderBackend:
    """New files and folders get the root's group and `store_mode`, so one `chmod` shares a new store."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._device: int | None = None

    def make_root(self) -> None:
        """Makes the folder. Call it only after StoreMissing, which is never raised for a mount that is away."""
        with self._errors("create"):
            os.makedirs(self._root, 0o700, exist_ok=True)
            sync_folder(os.path.dirname(self._root))
        for stale in ("_mode", "_top"):
            vars(self).pop(stale, None)

    def put(self, key: str, parts: Sequence[bytes]) -> None:
        self._publish(key, parts, os.replace)

    def create(self, key: str, data: bytes) -> bool:
        was_created = self._publish(key, [data], link_if_absent)
        if key == FORMAT:
            with self._errors("write"):
                remember_mount(self._root, self._check_root())
        return was_created

    def overwrite(self, key: str, data: bytes) -> None:
        """Replaces a few bytes of JSON. The file keeps its owner, who alone could replace it in a sticky folder."""
        with self._errors("write"):
            try:
                fd = os.open(self._path(key), os.O_WRONLY | os.O_NOFOLLOW)
            except PermissionError:
                self.put(key, [data])
                return
            with open(fd, "wb", buffering=0) as file:
                file.write(data.ljust(os.fstat(fd).st_size))
                os.fsync(fd)

    def get(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        def read(path: str) -> bytes:
            with open(path, "rb") as file:
                return read_range(file, start, end)

        return self._read(key, read)

    def get_own(self, key: str) -> bytes | None:
        """Reads like `get`, but refuses an object that anyone but this user may have written."""
        return self._read(key, _read_own)

    def walk(self, prefix: str) -> Iterator[Entry]:
        for name, entry in self._list(prefix):
            if name.endswith("/"):
                yield from self.walk(prefix + name)
            elif not name.startswith(_HIDDEN) and (found := self._stat(entry)):
                yield Entry(prefix + name, found.st_size, found.st_mtime_ns // 1000)

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._if_present("read", prefix, _names_in) or () if not name.startswith(_HIDDEN)]

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._if_present("write", key, os.unlink)
        with self._errors("write"):
            folders = sorted({os.path.dirname(key) for key in keys}, reverse=True)
            # Unsynced, a power cut could undo this delete but keep a later one.
            for folder in {self._prune(folder) for folder in folders}:
                self._sync(folder)

    def tidy(self, prefix: str, before_us: int) -> None:
        stem = os.path.basename(prefix)
        folder = prefix.removesuffix(stem)
        for name, entry in self._list(folder):
            is_temporary = name.startswith(_TEMPORARY + stem)
            if name.endswith("/") and name.startswith(stem):
                self.tidy(folder + name, before_us)
            elif is_temporary and (found := self._stat(entry)) and found.st_mtime * 1e6 < before_us:
                self.delete([folder + name])
        self._prune(folder.rstrip("/"))

    @functools.cached_property
    def _mode(self) -> int:
        return store_mode(self._root)

    @functools.cached_property
    def _top(self) -> os.stat_result:
        return os.stat(self._root)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _publish(self, key: str, parts: Sequence[bytes], name: Callable[[str, str], T]) -> T:
        """Writes and syncs a temporary file, gives it its key by calling `name`, and syncs the folder."""
        folder, base = os.path.split(key)
        temporary = os.path.join(self._path(folder), f"{_TEMPORARY}{base[:_STEM_CHARS]}.{os.urandom(8).hex()}.part")
        is_renamed = False
        with self._errors("write"):
            try:
                with open(self._open_new(temporary, folder, is_private(key)), "wb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                result = name(temporary, self._path(key))
                is_renamed = name == os.replace
            finally:
                if not is_renamed:
                    with contextlib.suppress(OSError):
                        os.unlink(temporary)
            self._sync(folder)
            return result

    def _sync(self, folder: str) -> None:
        """Syncs a folder, except on NFS, whose server makes each change of names durable before it answers."""
        if not self._is_on_nfs():
            sync_folder(self._path(folder))

    def _open_new(self, path: str, folder: str, is_for_owner: bool) -> int:
        for _ in range(_TRIES_IN_A_RACE):  # A delete may prune the folder again before we are in it.
            try:
                fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            except OSError as error:
                if error.errno not in _GONE:
                    raise
                if is_nfs(self._check_root()):
                    _refresh_above(path)
                self._make_folder(folder)
            else:
                self._inherit(fd, self._mode & (0o600 if is_for_owner else 0o666), is_for_owner)
                return fd
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def _make_folder(self, folder: str) -> None:
        if not folder:
            return
        parent = os.path.dirname(folder)
        if not os.path.isdir(self._path(parent)):
            self._make_folder(parent)
        try:
            os.mkdir(self._path(folder), self._mode & 0o777)
        except FileExistsError:
            if os.path.islink(self._path(folder)):
                os.stat(self._path(folder))
        except OSError as error:
            if error.errno not in _GONE:
                raise
        else:
            # The sticky bit is left out, since it would stop a group's members replacing each other's objects.
            self._inherit(self._path(folder), self._mode & (0o777 | stat.S_ISGID))
            self._sync(parent)

    def _inherit(self, target: int | str, mode: int, is_for_writer: bool = False) -> None:
        # What root writes in a user's private store must be that user's, or they could no longer read their jobs.
        is_guest = os.geteuid() == 0 != self._top.st_uid and not self._mode & 0o077 and not is_for_writer
        if is_guest or self._top.st_gid != os.getegid():
            with contextlib.suppress(OSError):
                os.chown(target, self._top.st_uid if is_guest else -1, self._top.st_gid)
        with contextlib.suppress(OSError):
            if stat.S_IMODE(os.stat(target).st_mode) != mode:  # NFS answers this from its cache, unlike a chmod.
                os.chmod(target, mode)

    def _prune(self, folder: str) -> str:
        """Deletes a folder and those above it while they are empty, and returns the first that is left."""
        with contextlib.suppress(OSError):
            while folder:
                os.rmdir(self._path(folder))
                folder = os.path.dirname(folder)
        return folder

    def _list(self, prefix: str) -> list[tuple[str, os.DirEntry[str]]]:
        return self._if_present("read", prefix, _list_folder) or []

    def _stat(self, entry: os.DirEntry[str]) -> os.stat_result | None:
        try:
            return entry.stat(follow_symlinks=False) if entry.is_file(follow_symlinks=False) else None
        except OSError as error:
            if error.errno in _GONE:
                return None
            raise self._unavailable("read", error) from error

    def _read(self, key: str, read: Callable[[str], bytes]) -> bytes | None:
        with self._errors("read"), self._absence_allowed():
            return _read_from_nfs(self._path(key), read) if self._is_on_nfs() else read(self._path(key))
        return None

    def _if_present(self, verb: str, key: str, use: Callable[[str], T]) -> T | None:
        """Calls `use` with a key's path, or returns None if nothing is there. NFS is asked again about a miss."""
        path = self._path(key)
        with self._errors(verb):
            with self._absence_allowed():
                return use(path)
            if self._is_on_nfs():
                _refresh_above(path)
                with self._absence_allowed():
                    return use(path)
        return None

    @contextlib.contextmanager
    def _absence_allowed(self) -> Iterator[None]:
        """Swallows the error for a missing object, unless the whole store is missing."""
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_OBJECT:
                raise
            self._check_root()

    def _is_on_nfs(self) -> bool:
        return is_nfs(self._device or self._check_root())

    def _check_root(self) -> int:
        """Returns the root's device. Raises if the root is missing, or is only the place where a mount should be."""
        try:
            device = os.stat(self._root + "/").st_dev
        except OSError:
            _refresh_above(self._root)
            device = os.stat(self._root + "/").st_dev
        if device != self._device:
            if os.path.exists(self._path(FORMAT)):
                remember_mount(self._root, device)
            else:
                check_mounted(self._root)
            self._device = device
        return device

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unavailable(verb, error) from error

    def _unavailable(self, verb: str, error: OSError) -> StoreUnavailable:
        if error.errno in _GONE and verb != "create" and _is_missing(self._root):
            check_mounted(self._root)
            return StoreMissing(f"cannot {verb} the store {self._root}: there is no such folder")
        return StoreUnavailable(f"cannot {verb} the store {self._root}: {describe(error)}")


def _refresh_above(path: str) -> None:
    """Opens the nearest folder above a path, so that NFS forgets the names in it if another host has changed it."""
    path = path.rstrip("/")
    while path := path.rpartition("/")[0]:
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            return


def _read_from_nfs(path: str, read: Callable[[str], bytes]) -> bytes:
    """Reads the file that a name leads to now. It tries again if another host replaces the file meanwhile."""
    for _ in range(_TRIES_IN_A_RACE):
        _refresh_above(path)
        os.lstat(path)  # NFS 4 may open the file that it last knew by this name, unless the name is looked up first.
        try:
            return read(path)
        except OSError as error:
            if error.errno not in _GONE:
                raise
    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))


def _is_missing(path: str) -> bool:
    """Tells whether a path is known not to exist. A mount whose server has lost its files gives another error."""
    try:
        os.stat(path)
    except OSError as error:
        return error.errno == errno.ENOENT
    return False


def _list_folder(path: str) -> list[tuple[str, os.DirEntry[str]]]:
    with os.scandir(path) as entries:
        return sorted((_name_of(entry), entry) for entry in entries)


def _names_in(path: str) -> list[str]:
    """Lists a folder several times as fast as `_list_folder`, since it keeps no entry."""
    with os.scandir(path) as entries:
        return sorted(map(_name_of, entries))


def _name_of(entry: os.DirEntry[str]) -> str:
    return entry.name + "/" if entry.is_dir(follow_symlinks=False) else entry.name


def _read_own(path: str) -> bytes:
    before = os.lstat(path)
    if stat.S_ISREG(before.st_mode) and before.st_uid == os.geteuid() and not before.st_mode & 0o022:
        with open(path, "rb") as file:
            if os.path.samestat(before, os.fstat(file.fileno())):
                return file.read()
    advice = "if you trust it, make it a file of your own with mode 600"
    raise Refused(f"{path} is not used, since someone else may have written it; {advice}")


def store_mode(root: str) -> int:
    """Returns the root's mode, without the access for group or others that its owner did not choose.

    The format file's mode records the choice, so a store stays as it was made, whoever writes it later.
    """
    top = os.stat(root)
    with contextlib.suppress(FileNotFoundError):
        if (made := os.stat(f"{root}/{FORMAT}")).st_size:
            return top.st_mode & ~sum(bits for bits in (stat.S_IRWXG, stat.S_IRWXO) if not made.st_mode & bits)
    if top.st_mode & stat.S_ISVTX and top.st_mode & stat.S_IWOTH:
        return top.st_mode
    return top.st_mode & ~(0o007 if _is_for_group(top, os.stat(f"{root}/..")) else 0o077)


def _is_for_group(top: os.stat_result, parent: os.stat_result) -> bool:
    """Whether the root was shared on purpose: it has a mode or a group that `mkdir` would not have given."""
    if stat.S_IMODE(top.st_mode) == 0o2770:  # The documented way must also work below a setgid folder.
        return True
    if top.st_mode & stat.S_IROTH and not top.st_mode & stat.S_IWGRP:  # The group has no more than everyone has.
        return False
    if (mask := umask()) is not None and top.st_mode & 0o777 != 0o777 & ~mask:
        return True
    usual_groups = {parent.st_gid, os.getegid()}
    with contextlib.suppress(KeyError):
        usual_groups.add(pwd.getpwuid(top.st_uid).pw_gid)
    return top.st_gid not in usual_groups or bool(top.st_mode & (stat.S_ISVTX | stat.S_ISGID & ~parent.st_mode))


def read_range(file: BinaryIO, start: int, end: int | None) -> bytes:
    """Reads a range. It is first cut to the file's size, since `read` would allocate what a damaged field claims."""
    size = file.seek(0, os.SEEK_END)
    start = file.seek(min(start, size))
    return file.read(max(0, (size if end is None else min(end, size)) - start))


def open_private(path: str, flags: int) -> int:
    """Serves as an `opener` for `open`, and creates files that only their owner can read."""
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def new_private_file(path: str, publish: Callable[[str, str], object]) -> Iterator[BinaryIO]:
    """Yields a file that only its owner can read. It appears at `path` whole and synced, or not at all.

    `publish` gives it its name, as `os.replace` or `link_if_absent` does.
    """
    temporary = f"{path}.{os.urandom(4).hex()}.part"
    try:
        with open(temporary, "xb", opener=open_private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
    sync_folder(os.path.dirname(os.path.abspath(path)))


def link_if_absent(source: str, target: str) -> bool:
    """Gives a file the name `target` unless that is taken. Of several racing callers, only one gets True."""
    try:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            os.replace(source, target)
    except FileExistsError:
        return os.stat(source).st_nlink > 1  # NFS says this of our own link if its first reply was lost.
    return True


def sync_folder(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # Some file systems sync no folders.
                raise
        finally:
            os.close(fd)
