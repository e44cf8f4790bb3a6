"""Which of a worker's tasks an orphan belongs to, so that ending one task ends all of it and none of another."""

import contextlib
import os
from collections.abc import Collection

from jobtape._format.records import Start
from jobtape._system import host, linux, own_processes
from jobtape._system.process_tree import marker_of


class Orphans:
    """Makes this process adopt the orphans of all its tasks."""

    def __init__(self) -> None:
        self._children: int | None = None
        if linux.is_available():
            linux.adopt_orphans()
            with contextlib.suppress(OSError):
                self._children = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)
        self._may_have_strays = self._children is None

    def note_natural_end(self, running: Collection[int]) -> None:
        """A task has ended by itself. If there is an orphan now, it may be that task's, and may have more children."""
        if self._children is not None and not self._may_have_strays:
            children = map(int, os.pread(self._children, 1 << 16, 0).split())
            others = [pid for pid in children if pid not in running and pid not in own_processes.pids]
            self._may_have_strays = any((found := host.look_up(pid)) and not found.has_exited for pid in others)

    def belongs_to(self, pid: int, start: Start, pipes: set[int], are_all_ending: bool) -> bool:
        """`pipes` are the inodes of the task's output. `are_all_ending` if each running task has been told to end.

        An orphan that has cleared its environment and closed its output is claimed only if no other task could want it.
        """
        if (marker := marker_of(pid)) and marker.startswith(f"{start.job}/"):
            return marker == start.ref
        for fd in (1, 2):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}") in (f"pipe:[{inode}]" for inode in pipes):
                    return True
        return are_all_ending and not self._may_have_strays
