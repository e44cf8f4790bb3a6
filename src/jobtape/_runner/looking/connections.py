"""Whether the other end of a job's pipe, socket or lock is within the job. What is outside may be at work unseen."""

import collections
import contextlib
import os
import re
import stat
from collections.abc import Iterable
from typing import NamedTuple

from jobtape._runner.looking.processes import Mapping, link
from jobtape._system.host import read_text

_TCP_ESTABLISHED, _TCP_LISTENING, _UNIX_CONNECTED, _UNIX_LISTENING = "01", "0A", "03", "00010000"
_GPU = re.compile(r"/dev/(nvidia\d|kfd)")
_PRIVATE_SEMAPHORE = re.compile(r"sem\.(mp|loky)-")


class End(NamedTuple):
    """What a descriptor leads to. It `is_relayed` if it is a plain pipe to another of the job's processes."""

    name: str
    is_inside: bool
    is_relayed: bool = False
    is_listening: bool = False
    is_tcp: bool = False
    is_fifo: bool = False


FILE_CHANGES = End("a watch on files", False)


class Connections:
    def __init__(self, pids: Iterable[int]) -> None:
        self._targets: dict[int, dict[int, str]] = {}
        self._holders: dict[str, list[tuple[int, int]]] = collections.defaultdict(list)
        for pid in pids:
            with contextlib.suppress(OSError):
                self._targets[pid] = {int(fd): link(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")}
                for fd, target in self._targets[pid].items():
                    self._holders[target].append((pid, fd))
        self._sockets: dict[str, End] = {}
        with_sockets = {holders[0][0] for target, holders in self._holders.items() if target.startswith("socket:")}
        for pid in {link(f"/proc/{pid}/ns/net"): pid for pid in with_sockets}.values():
            self._read_tcp(pid)
            self._read_unix(pid)

    def has_links(self, pid: int) -> bool:
        """Tells whether a process has a connection to the outside, or a GPU, which may be doing its work."""
        targets = [target for fd, target in self._targets.get(pid, {}).items() if fd > 2]
        ends = filter(None, map(self._sockets.get, targets))
        return any(map(_GPU.match, targets)) or any(not (end.is_inside or end.is_listening) for end in ends)

    def end_of(self, pid: int, fd: int, is_writing: bool) -> End:
        target = self._targets.get(pid, {}).get(fd, "")
        if target.startswith("socket:"):
            return self._sockets.get(target, End("a socket", False))
        if target == "anon_inode:inotify":
            return FILE_CHANGES
        if target == "anon_inode:[pidfd]":
            awaited = re.search(r"\nPid:\s+(\d+)", read_text(f"/proc/{pid}/fdinfo/{fd}"))
            return End("an event", awaited is not None and int(awaited[1]) in self._targets)
        if target.startswith("anon_inode:"):  # A timer, a signal or a further poll may be woken from anywhere.
            return End("an event", target == "anon_inode:[eventfd]")
        is_pipe = target.startswith("pipe:")
        if not (is_pipe or _is_fifo(target)):
            return End("the terminal" if target.startswith(("/dev/pts/", "/dev/tty")) else target, False)
        wanted = stat.S_IRUSR if is_writing else stat.S_IWUSR
        others = {holder for holder, its_fd in self._holders[target] if _mode_of(holder, its_fd) & wanted}
        name = "a pipe" if is_pipe else f"the FIFO {os.path.basename(target)}"
        return End(name, bool(others), is_relayed=is_pipe and pid not in others, is_fifo=not is_pipe)

    def lock_on(self, pid: int, fd: int) -> End:
        """Describes a file that a process waits to lock. It is inside if the job has the lock already."""
        target = self._targets.get(pid, {}).get(fd, "")
        is_held = any("\nlock:" in read_text(f"/proc/{one}/fdinfo/{its}") for one, its in self._holders[target])
        return End(os.path.basename(target), is_held)

    def _read_tcp(self, pid: int) -> None:
        lines = (line for table in ("tcp", "tcp6") for line in read_text(f"/proc/{pid}/net/{table}").splitlines()[1:])
        rows = [row for row in map(str.split, lines) if f"socket:[{row[9]}]" in self._holders]
        # The last of an address is the same whether or not IPv6 wraps it.
        ours = {(row[1][-13:], row[2][-13:]) for row in rows}
        listening = {row[1][-4:] for row in rows if row[3] == _TCP_LISTENING}
        for row in rows:
            here, there = row[1][-13:], row[2][-13:]
            is_unaccepted = row[3] == _TCP_ESTABLISHED and here[:8] == there[:8] and there[-4:] in listening
            is_inside = is_unaccepted or (there, here) in ours
            self._sockets[f"socket:[{row[9]}]"] = End("a socket", is_inside, False, row[3] == _TCP_LISTENING, True)

    def _read_unix(self, pid: int) -> None:
        """/proc does not pair these sockets. A pair is made with adjacent inodes, and each client has a named end."""
        lines = read_text(f"/proc/{pid}/net/unix").splitlines()[1:]
        rows = [row for row in map(str.split, lines) if len(row) > 6 and f"socket:[{row[6]}]" in self._holders]
        connected = [row for row in rows if row[5] == _UNIX_CONNECTED]
        unnamed = {int(row[6]) for row in connected if len(row) == 7}
        # A process that is captured is connected to its supervisor, which is this process.
        ours = (link(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        partners = unnamed | {int(target[8:-1]) for target in ours if target.startswith("socket:")}
        single = {inode for inode in unnamed if not partners & {inode - 1, inode + 1}}
        clients = {inode for inode in single if any(fd > 2 for _, fd in self._holders[f"socket:[{inode}]"])}
        are_matched = len(clients) == len(connected) - len(unnamed)
        for row in rows:
            inode, is_listening = int(row[6]), row[3] == _UNIX_LISTENING
            is_inside = inode in unnamed - single or (are_matched and inode not in single - clients)
            self._sockets[f"socket:[{inode}]"] = End("a socket", is_inside and not is_listening, False, is_listening)


def is_open_to_others(address: int, mappings: list[Mapping]) -> bool:
    """Tells whether a lock is in memory that any process can ask for by name, as a named semaphore is."""
    area = next((one for one in mappings if one.start <= address < one.end and one.mode.endswith("s")), None)
    if area is None or area.path.startswith("/SYSV"):
        return area is not None
    # A semaphore is made under a passing name. Those of multiprocessing have names that only its own processes know.
    with contextlib.suppress(OSError), os.scandir(os.path.dirname(area.path)) as entries:
        return any(one.inode() == area.inode and not _PRIVATE_SEMAPHORE.match(one.name) for one in entries)
    return False


def _is_fifo(path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISFIFO(os.stat(path).st_mode)
    return False


def _mode_of(pid: int, fd: int) -> int:
    """Returns the mode of a descriptor's link, which shows how the descriptor was opened."""
    with contextlib.suppress(OSError):
        return os.lstat(f"/proc/{pid}/fd/{fd}").st_mode
    return 0
