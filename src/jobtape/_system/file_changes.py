"""Waiting for files to change."""

import contextlib
import os
import select
import struct
import threading

from jobtape._system import linux

_IN_MODIFY, _IN_MOVED_TO, _IN_CREATE, _IN_DELETE, _IN_DELETE_SELF = 0x2, 0x80, 0x100, 0x200, 0x400
_EVENTS = _IN_MODIFY | _IN_MOVED_TO | _IN_CREATE | _IN_DELETE | _IN_DELETE_SELF

_EVENT = struct.Struct("iIII")


class FileChanges:
    """Ends a wait early when a file in a watched folder changes.

    It is only a hint. It misses writes from other NFS clients, and where inotify is missing or used up it
    sees nothing, so callers always wait with a timeout and look for themselves.
    """

    def __init__(self) -> None:
        self.fd: int | None = None
        self._poll = select.poll()
        self._folders: dict[int, bytes] = {}
        if linux.is_available():
            with contextlib.suppress(OSError):
                self.fd = linux.inotify_open()
                self._poll.register(self.fd, select.POLLIN)

    def watch(self, folder: str | bytes) -> bool:
        """Adds a folder, and says whether changes to its files will be noticed. Safe to repeat."""
        if self.fd is not None:
            with contextlib.suppress(OSError):
                self._folders[linux.inotify_watch(self.fd, os.fsencode(folder), _EVENTS)] = os.fsencode(folder)
                return True
        return False

    def wait(self, timeout_s: float) -> list[bytes]:
        """Returns a path for each file that has arrived since the last wait, by creation or by rename."""
        readable = dict(self._poll.poll(max(timeout_s, 0) * 1000))
        if self.fd is None or self.fd not in readable:
            return []
        events, offset, arrived = os.read(self.fd, 1 << 16), 0, []
        while offset < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            if mask & (_IN_CREATE | _IN_MOVED_TO) and watch in self._folders:
                arrived.append(os.path.join(self._folders[watch], events[offset - length : offset].rstrip(b"\0")))
        return arrived

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class WakeableFileChanges(FileChanges):
    """Another thread can end a wait too. If no wait is under way, it ends the next one."""

    def __init__(self) -> None:
        super().__init__()
        self._woken, self._wake = os.pipe()
        self._poll.register(self._woken, select.POLLIN)
        self._lock = threading.Lock()
        self._is_woken = self._is_closed = False

    def wake(self) -> None:
        with self._lock:
            if not self._is_woken and not self._is_closed:
                self._is_woken = True
                os.write(self._wake, b"\0")

    def wait(self, timeout_s: float) -> list[bytes]:
        arrived = super().wait(timeout_s)
        with self._lock:
            if self._is_woken and timeout_s > 0:
                self._is_woken = False
                os.read(self._woken, 1)
        return arrived

    def close(self) -> None:
        super().close()
        with self._lock:
            self._is_closed = True
            os.close(self._woken)
            os.close(self._wake)
