"""Tells a folder store whose mount is away from one that was deleted, or never made. Their paths look the same.

Whoever uses a store notes its mount point, as an empty file. One note is kept beside the spool, since the home folder
may be on the same mount. Another is kept in the home folder, for hosts that have never seen the store.
"""

import contextlib
import os

from jobtape._base.errors import Error, StoreUnavailable
from jobtape._base.settings import Settings, state_path
from jobtape._format.keys import key_of
from jobtape._system import mounts


def remember_mount(root: str, device: int) -> None:
    """Notes where a store is mounted, unless it is on the root file system, which cannot be away."""
    if device == os.stat("/").st_dev or (point := mounts.mount_of(root).point) == "/":
        return
    notes = _notes(root, point)
    if not _is_ours(notes[0]):
        for note in notes:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(note), 0o700, exist_ok=True)
                os.close(os.open(note, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def check_mounted(root: str) -> None:
    """Raises StoreUnavailable if a file system belongs at or above a missing store, and is not mounted."""
    folder, mounted, in_fstab = os.path.realpath(root), mounts.mount_of(root), mounts.points_in_fstab()
    while mounted.kind and folder != mounted.point:
        problem = f"cannot reach the store {root}: nothing is mounted on {folder}"
        if folder in in_fstab:
            raise StoreUnavailable(f"{problem}, which /etc/fstab lists")
        if notes := list(filter(_is_ours, _notes(root, folder))):
            raise StoreUnavailable(f"{problem} (if that is meant: rm {' '.join(notes)})")
        folder = os.path.dirname(folder)


def _notes(root: str, point: str) -> list[str]:
    folders = [state_path("mounts")]
    with contextlib.suppress(Error):  # The config file may have been spoilt since the job began.
        folders.insert(0, f"{Settings().spool()}-mounts")
    return [f"{folder}/{key_of(f'{point} {root}')}" for folder in folders]


def _is_ours(note: str) -> bool:
    try:
        return os.lstat(note).st_uid == os.geteuid()
    except OSError:
        return False
