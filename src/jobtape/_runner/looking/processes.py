"""Reading a process and its threads from /proc, with the system call that each waits in. Nothing here stops one."""

import contextlib
import functools
import os
import re
import struct
import time
import zlib
from typing import NamedTuple

from jobtape._system.host import read_text, stat_of

# The kinds of wait.
FUTEX, SLEEP, POLL, READ, WRITE, CHILD = "futex", "sleep", "poll", "read", "write", "child"
OPEN, FILE_LOCK, ACCEPT, SIGNAL, OTHER = "open", "file lock", "accept", "signal", "other"

_CALLS = {
    "x86_64": "0 read 1 write 2 open 7 poll 17 read 19 read 20 write 23 select 34 signal 35 nanosleep 43 accept "
    "44 write 45 read 46 write 47 read 61 child 72 fcntl 73 flock 128 sigtimedwait 130 signal 202 futex 219 restart "
    "230 clock_nanosleep 232 epoll 247 child 257 openat 270 pselect 271 ppoll 281 epoll 288 accept 441 epoll2",
    "aarch64": "22 epoll 25 fcntl 32 flock 56 openat 63 read 64 write 65 read 66 write 67 read 72 pselect 73 ppoll "
    "95 child 98 futex 101 nanosleep 115 clock_nanosleep 128 restart 133 signal 137 sigtimedwait 202 accept 206 write "
    "207 read 211 write 212 read 242 accept 260 child 441 epoll2",
}
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_MOST_FDS = 1024
_MOST_SHARED_BYTES = 16 << 20
_MOST_SHARED_PAGES = 1 << 16
_FUTEX_WAIT, _FUTEX_COMMAND, _FUTEX_REALTIME = 0, 0x7F, 0x100
_POLLOUT = 4


class Wait(NamedTuple):
    """What a thread waits for. Each of `fds` comes with whether it waits to write. A futex has an `address`."""

    kind: str
    timeout_s: float | None = None
    fds: tuple[tuple[int, bool], ...] = ()
    path: str = ""
    address: int = 0


class ThreadSample(NamedTuple):
    """A thread at one moment. `call` is the number, arguments, stack pointer and address of the call that it is in."""

    state: str
    cpu_s: float
    queued_s: float
    sleeps: int
    io_bytes: int
    call: tuple[int, ...] = ()
    wait: Wait | None = None


class ProcessSample(NamedTuple):
    """A process at one moment. Its CPU time and its I/O include those of its ended threads and reaped children."""

    time_s: float
    parent: int
    cpu_s: float
    io_bytes: int
    threads: dict[int, ThreadSample]


class Mapping(NamedTuple):
    start: int
    end: int
    mode: str
    offset: int
    inode: int
    path: str


def sample(pid: int) -> ProcessSample | None:
    """Returns None if the process has ended."""
    folder, threads = f"/proc/{pid}", {}
    fields = stat_of(pid)
    with contextlib.suppress(OSError):
        threads = {int(tid): found for tid in os.listdir(f"{folder}/task") if (found := sample_thread(pid, int(tid)))}
    if not (fields and threads):
        return None
    cpu_s = sum(map(int, fields[11:15])) * _TICK_S
    return ProcessSample(time.monotonic(), int(fields[1]), cpu_s, _io_bytes(folder), threads)


def sample_thread(pid: int, tid: int) -> ThreadSample | None:
    folder = f"/proc/{pid}/task/{tid}"
    if not (fields := stat_of(f"{pid}/task/{tid}")) or fields[0] in "ZX":
        return None
    ran_ns, queued_ns, *_ = map(int, read_text(f"{folder}/schedstat").split() or "00")
    cpu_s = ran_ns / 1e9 or (int(fields[11]) + int(fields[12])) * _TICK_S
    sleeps = read_text(f"{folder}/status").partition("\nvoluntary_ctxt_switches:")[2].split()
    found = ThreadSample(fields[0], cpu_s, queued_ns / 1e9, int(sleeps[0]) if sleeps else 0, _io_bytes(folder))
    if found.state == "R" or (words := read_text(f"{folder}/syscall").split()) == ["running"]:
        return found._replace(state="R")
    if len(words) != 9:  # It is in no call, as in a page fault, or we may not see which.
        return found._replace(wait=Wait(OTHER, path=read_text(f"{folder}/wchan").strip("0")))
    call = tuple(int(word, 0) for word in words)
    return found._replace(call=call, wait=_wait_in(pid, call, read_text(f"{folder}/wchan")))


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Returns as much of the range as can be read."""
    with contextlib.suppress(OSError, OverflowError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
    return b""


def mappings_of(pid: int) -> list[Mapping]:
    rows = ([*line.split(maxsplit=5), ""] for line in read_text(f"/proc/{pid}/maps").splitlines())
    return [
        Mapping(int(start, 16), int(end, 16), row[1], int(row[2], 16), int(row[4]), row[5])
        for row in rows
        for start, end in [row[0].split("-")]
    ]


def catches(pid: int, *signals: int) -> bool:
    """Tells whether a process has a handler for any of these signals."""
    caught = int(read_text(f"/proc/{pid}/status").partition("\nSigCgt:")[2].partition("\n")[0] or "0", 16)
    return any(caught >> (number - 1) & 1 for number in signals)


def link(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(path)
    return ""


def shared_memory_checksum(pid: int, mappings: list[Mapping]) -> int:
    """Sums up the memory through which ranks on one host talk, so that their traffic shows.

    It reads only the pages that the process has, since reading any other would allocate it.
    """
    checksum, left = 0, _MOST_SHARED_BYTES // _PAGE_BYTES
    shared = [one for one in mappings if one.mode == "rw-s" and not re.match(r"/dev/(?!shm/|zero)", one.path)]
    with (
        contextlib.suppress(OSError),
        open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table,
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
    ):
        for mapping in sorted(shared, key=lambda one: one.end - one.start):
            pages = min((mapping.end - mapping.start) // _PAGE_BYTES, _MOST_SHARED_PAGES)
            entries = os.pread(table.fileno(), pages * 8, mapping.start // _PAGE_BYTES * 8)
            for page in [page for page, flags in enumerate(entries[7::8]) if flags & 0x80][:left]:
                data = os.pread(memory.fileno(), _PAGE_BYTES, mapping.start + page * _PAGE_BYTES)
                checksum, left = zlib.crc32(data, checksum), left - 1
    return checksum


def _io_bytes(folder: str) -> int:
    return sum(map(int, read_text(f"{folder}/io").split()[1:4:2]))


@functools.cache
def _call_names() -> dict[int, str]:
    words = _CALLS.get(os.uname().machine, "").split()
    return dict(zip(map(int, words[::2]), words[1::2], strict=True))


def _wait_in(pid: int, call: tuple[int, ...], kernel_function: str) -> Wait:
    name, (first, second, third, fourth, fifth) = _call_names().get(call[0]), call[1:6]
    if name == "restart":  # The process was once stopped. The call's number is lost, and its arguments remain.
        sleep = "clock_nanosleep" if first < 16 else "nanosleep"
        name = "futex" if "futex" in kernel_function else "poll" if "poll" in kernel_function else sleep
    match name:
        case "read" | "write" | "accept":
            return Wait(name, None, ((first, name == WRITE),))
        case "flock" | "fcntl":
            return Wait(FILE_LOCK, None, ((first, False),))
        case "child" | "signal":
            return Wait(name)
        case "sigtimedwait":
            return Wait(SIGNAL, _duration(pid, third))
        case "open" | "openat":
            path = read_memory(pid, first if name == "open" else second, 4096).partition(b"\0")[0]
            return Wait(OPEN, path=os.fsdecode(path))
        case "nanosleep":
            return Wait(SLEEP, _duration(pid, first) or 0)
        case "clock_nanosleep":
            return Wait(SLEEP, _duration(pid, third, first if second & 1 else None) or 0)
        case "futex":
            clock = time.CLOCK_REALTIME if second & _FUTEX_REALTIME else time.CLOCK_MONOTONIC
            timeout_s = _duration(pid, fourth, None if second & _FUTEX_COMMAND == _FUTEX_WAIT else clock)
            return Wait(FUTEX, timeout_s, address=first)
        case "poll" | "ppoll":
            table = read_memory(pid, first, 8 * min(second & 0xFFFFFFFF, _MOST_FDS))
            entries = struct.iter_unpack("ihh", table[: len(table) // 8 * 8])
            fds = tuple((fd, bool(events & _POLLOUT)) for fd, events, _ in entries if fd >= 0)
            return _poll(fds, _milliseconds(third) if name == "poll" else _duration(pid, third))
        case "select" | "pselect":
            count = min(first & 0xFFFFFFFF, _MOST_FDS)
            sets = [int.from_bytes(read_memory(pid, one, count // 8 + 1), "little") for one in (second, third)]
            fds = tuple((fd, bool(way)) for way, bits in enumerate(sets) for fd in range(count) if bits >> fd & 1)
            return _poll(fds, _duration(pid, fifth, unit_s=1e-6 if name == "select" else 1e-9))
        case "epoll" | "epoll2":
            watched = re.findall(r"tfd: +(\d+) events: +(\w+)", read_text(f"/proc/{pid}/fdinfo/{first}"))
            fds = tuple((int(fd), bool(int(events, 16) & _POLLOUT)) for fd, events in watched)
            return Wait(POLL, _milliseconds(fourth) if name == "epoll" else _duration(pid, fourth), fds)
    return Wait(OTHER, path=kernel_function.strip("0"))


def _poll(fds: tuple[tuple[int, bool], ...], timeout_s: float | None) -> Wait:
    return Wait(POLL if fds else SIGNAL if timeout_s is None else SLEEP, timeout_s, fds)


def _milliseconds(argument: int) -> float | None:
    return None if argument & 0x80000000 else (argument & 0xFFFFFFFF) / 1000


def _duration(pid: int, address: int, clock: int | None = None, unit_s: float = 1e-9) -> float | None:
    """Reads a timeout, which is a moment on `clock` if that is given. One that cannot be read is about to end."""
    if not address:
        return None
    with contextlib.suppress(struct.error, OSError, OverflowError):
        seconds, parts = struct.unpack("qq", read_memory(pid, address, 16))
        return max(float(seconds + parts * unit_s) - (0 if clock is None else time.clock_gettime(clock)), 0)
    return 0
