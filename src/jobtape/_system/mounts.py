"""Tells which file system holds a path, and which ones this host is meant to have."""

import functools
import os
import re
from typing import NamedTuple

from jobtape._system.host import read_text

_FSTAB = "/etc/fstab"


class Mount(NamedTuple):
    """A mounted file system. `device` is its number, as MAJOR:MINOR."""

    point: str = "/"
    kind: str = ""
    device: str = ""


def mount_of(path: str) -> Mount:
    """Returns the mount that holds a path, or that would hold it if it were made. Without /proc, that is the root."""
    folder = os.path.realpath(path) + "/"
    above = [mount for mount in _mounts() if folder.startswith(mount.point.rstrip("/") + "/")]
    return max(reversed(above), key=lambda mount: len(mount.point), default=Mount())


@functools.cache
def is_nfs(device: int) -> bool:
    """Tells whether an `st_dev` belongs to NFS. A disk has a major number, which settles it without a read."""
    if os.major(device):
        return False
    return any(mount.device == f"0:{os.minor(device)}" and mount.kind in ("nfs", "nfs4") for mount in _mounts())


def points_in_fstab() -> set[str]:
    """Returns the mount points that this host should fill when it boots."""
    rows = (line.split() for line in read_text(_FSTAB).splitlines() if not line.lstrip().startswith("#"))
    points = (_unescape(row[1]) for row in rows if len(row) > 3 and "noauto" not in row[3].split(","))
    return {os.path.normpath(point) for point in points}


def _mounts() -> list[Mount]:
    rows = (line.split(" ") for line in read_text("/proc/self/mountinfo").split("\n") if line)
    return [Mount(_unescape(row[4]), row[row.index("-") + 1], row[2]) for row in rows]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field) if "\\" in field else field
