"""Reads the commit that a folder has checked out, straight from git's files, since starting git would delay the job."""

import contextlib
import os

from jobtape._base.units import KIB, MIB

_MAX_LINE_BYTES = 4 * KIB
_MAX_PACKED_REFS_BYTES = 4 * MIB  # They are sorted, so branches come before the many tags and remotes.
_ID_LENGTHS = (40, 64)


def commit_at(folder: str) -> str | None:
    """Returns the id of HEAD, or None if there is no repository or it cannot be read. Nothing but an id is returned."""
    with contextlib.suppress(OSError, ValueError):
        if git_folder := _git_folder_above(folder):
            head = _read(os.path.join(git_folder, "HEAD"))
            found = _commit_of(head.removeprefix("ref: "), git_folder) if head.startswith("ref: refs/") else head
            return found if len(found) in _ID_LENGTHS and not found.strip("0123456789abcdef") else None
    return None


def _git_folder_above(folder: str) -> str | None:
    """Like git, it keeps to one file system. Looking above a mount could wake an automounter."""
    device = os.stat(folder).st_dev
    while not os.path.exists(path := os.path.join(folder, ".git")):
        below, folder = folder, os.path.dirname(folder)
        if folder == below or os.stat(folder).st_dev != device:
            return None
    # In a worktree or a submodule, it is a file that names the folder.
    return path if os.path.isdir(path) else os.path.join(folder, _read(path).removeprefix("gitdir: "))


def _commit_of(ref: str, git_folder: str) -> str:
    shared = os.path.join(git_folder, _read(os.path.join(git_folder, "commondir")))
    if loose := _read(os.path.join(shared, ref)):
        return loose
    before, found, _ = f"{_read(os.path.join(shared, 'packed-refs'), _MAX_PACKED_REFS_BYTES)}\n".partition(f" {ref}\n")
    return before.rpartition("\n")[2] if found else ""


def _read(path: str, most_bytes: int = _MAX_LINE_BYTES) -> str:
    """Returns nothing for what is not a regular file, since opening a pipe could wait for ever."""
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(most_bytes)).strip()
