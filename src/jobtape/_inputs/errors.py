"""The errors that end a staging."""

import errno

from jobtape._base.errors import Error, describe

MISSING_INPUT, PERMISSION_DENIED, NETWORK = "missing-input", "permission-denied", "network"
DISK_FULL, FILESYSTEM = "disk-full", "filesystem"


class StagingFailed(Error):
    """An input could not be staged.

    `cause` is one of those that `why` gives. `blames_node` is true if this node's cache is at fault,
    so that another node may do better.
    """

    def __init__(self, message: str, cause: str = MISSING_INPUT, blames_node: bool = False) -> None:
        super().__init__(message)
        self.cause = cause
        self.blames_node = blames_node


class StagingCancelled(Exception):
    """The caller cancelled the staging, which is not a failure."""


class TransientError(StagingFailed):
    """A read failed, but another try may succeed and can resume where this one stopped."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message, NETWORK)
        self.retry_after_s = retry_after_s


class StartOver(StagingFailed):
    """A read failed, and another try must begin again from the first byte."""


def source_changed() -> StartOver:
    return StartOver("it kept changing while it was read")


def cache_failure(root: str, error: OSError) -> StagingFailed:
    cause = DISK_FULL if is_disk_full(error) else FILESYSTEM
    return StagingFailed(f"cannot use the cache {root}: {describe(error)}; choose another with --cache", cause, True)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
