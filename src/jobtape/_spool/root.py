"""The spool as a whole: a private folder that holds a folder for each tape."""

import contextlib
import errno
import fcntl
import os
import stat

from jobtape._base.errors import Refused, describe
from jobtape._format.names import is_id
from jobtape._spool.folder import TapeFolder

_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path

    def prepare(self) -> None:
        """Creates the spool if need be, and refuses one that is not this user's folder.

        A full or failing disk is no reason to refuse, since the recorder can work from memory.
        """
        try:
            with contextlib.suppress(FileExistsError):
                os.makedirs(self.path, 0o700)
            link, found = os.lstat(self.path), os.stat(self.path)
        except OSError as error:
            if error.errno not in _DISK_TROUBLE:
                raise self._refusal(f"cannot be made: {describe(error)}") from None
            return
        if not stat.S_ISDIR(found.st_mode):
            raise self._refusal("is not a folder")
        if found.st_uid != os.geteuid() or link.st_uid not in (0, os.geteuid()):
            raise self._refusal("is owned by another user")

    def folder(self, attempt_id: str) -> TapeFolder:
        return TapeFolder(os.path.join(self.path, attempt_id))

    def folders(self) -> list[TapeFolder]:
        """Returns the folders of this user's tapes, oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for name in filter(is_id, sorted(os.listdir(self.path))):
                with contextlib.suppress(OSError):
                    entry = os.lstat(os.path.join(self.path, name))
                    if stat.S_ISDIR(entry.st_mode) and entry.st_uid == os.geteuid():
                        found.append(self.folder(name))
        return found

    def leftovers(self) -> list[TapeFolder]:
        """Returns the tapes that no process is recording or shipping."""
        return [folder for folder in self.folders() if folder.is_whole() and not folder.is_locked()]

    def take_lock(self) -> int | None:
        """Locks the whole spool and returns the lock's descriptor, or None if another process has it."""
        with contextlib.suppress(OSError):
            lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            os.close(lock)
        return None

    def free_bytes(self) -> int:
        try:
            disk = os.statvfs(self.path)
        except OSError:
            return 0
        return disk.f_bavail * disk.f_frsize

    def _refusal(self, problem: str) -> Refused:
        return Refused(f"the spool {self.path} {problem}; choose another with --spool")
