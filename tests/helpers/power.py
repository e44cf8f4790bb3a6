"""Power cuts: the states that one could leave a folder store in.

All writes to one go through the `os` of one module. A trace of its calls says what was on disk for certain at each
point: a file's bytes once the file is synced, and a change of names once its folder is. Anything else may be lost.
"""

import os
import shutil
import stat
from typing import NamedTuple


class Change(NamedTuple):
    """`names` are made together, as by a rename. Each is a file's number, FOLDER, or None to remove it."""

    folder: str
    names: tuple


FOLDER = "folder"


class Trace:
    """Stands in for `os`. `facts()` says what the workload has been promised so far."""

    def __init__(self, root, facts):
        self.root, self._facts = str(root), facts
        self.points = []
        self._disk, self._contents, self._numbers, self._unsynced_files = {}, {}, {}, set()
        self._changes, self._durable = [], set()
        for folder, folders, files in os.walk(root):
            self._disk |= {os.path.join(folder, name): FOLDER for name in folders}
            self._disk |= {(path := os.path.join(folder, name)): self._learn(path) for name in files}
        self._unsynced_files.clear()

    def __getattr__(self, name):
        return getattr(os, name)

    def open(self, path, flags, *mode):
        fd = os.open(path, flags, *mode)
        if flags & os.O_CREAT:
            self._note(path, (path, self._learn(path)))
        return fd

    def fsync(self, fd):
        path = os.readlink(f"/proc/self/fd/{fd}")
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            self._durable |= {at for at, change in enumerate(self._changes) if change.folder == path}
        else:
            self._unsynced_files.discard(self._reread(path))
        self.mark()

    def replace(self, source, target):
        number = self._reread(source)
        os.replace(source, target)
        self._note(target, (source, None), (target, number))

    def link(self, source, target):
        os.link(source, target)
        self._note(target, (target, self._reread(source)))

    def mkdir(self, path, mode):
        os.mkdir(path, mode)
        self._note(path, (path, FOLDER))

    def unlink(self, path):
        os.unlink(path)
        self._note(path, (path, None))

    def rmdir(self, path):
        os.rmdir(path)
        self._note(path, (path, None))

    def mark(self):
        unsure = [at for at in range(len(self._changes)) if at not in self._durable]
        self.points.append((len(self._changes), unsure, frozenset(self._unsynced_files), self._facts()))

    def crashes(self):
        """Each distinct store with its facts: unsynced changes all kept, all lost, and each alone kept or lost."""
        seen = set()
        for count, unsure, torn, facts in self.points:
            for lost in ([], unsure, *([at] for at in unsure), *(set(unsure) - {at} for at in unsure)):
                disk = dict(self._disk)
                for at in sorted(set(range(count)) - set(lost)):
                    disk |= self._changes[at].names
                files = frozenset(
                    (path, self._contents[number][: len(self._contents[number]) // 2 if number in torn else None])
                    for path, number in disk.items()
                    if isinstance(number, int) and ".writing-" not in path and self._is_reachable(path, disk)
                )
                if (files, facts) not in seen:
                    seen.add((files, facts))
                    yield files, facts

    def restore(self, files):
        shutil.rmtree(self.root)
        os.mkdir(self.root)
        for path, data in files:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(data)

    def _is_reachable(self, path, disk):
        parent = os.path.dirname(path)
        return parent == self.root or (disk.get(parent) == FOLDER and self._is_reachable(parent, disk))

    def _learn(self, path):
        self._numbers[path] = len(self._contents)
        self._unsynced_files.add(self._numbers[path])
        return self._reread(path)

    def _reread(self, path):
        with open(path, "rb") as file:
            self._contents[self._numbers[path]] = file.read()
        return self._numbers[path]

    def _note(self, path, *names):
        self._changes.append(Change(os.path.dirname(path), names))
        self.mark()
