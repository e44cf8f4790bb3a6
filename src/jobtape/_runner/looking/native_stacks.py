"""Native stacks. We copy a thread's registers and stack into a small core file in memory, and a tool unwinds that.

So no tool attaches to the job. That matters twice: a tool would hold the job for as long as it reads symbols, and
under Yama only an ancestor may attach, which we are and our tools are not.

A sleeping thread needs no attaching at all, though without its frame pointer its stack may be cut short.
"""

import bisect
import contextlib
import errno
import functools
import os
import re
import signal
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._format.looks import StackFrame
from jobtape._runner.looking import processes, tools
from jobtape._runner.looking.processes import CHILD, FILE_LOCK, FUTEX, READ, SLEEP, Mapping, ThreadSample, read_memory
from jobtape._system import linux
from jobtape._system.host import read_text
from jobtape._system.loop import call_within

_STACK_BYTES = 1 << 20
_HEADER_BYTES = 4096
_MOST_FRAMES = 128
_WAIT_FOR_STOP_S = 2.0
_POLL_S = 0.0003
_WAIT_FOR_NAP_S = 1.0
_NAP_S = 0.05  # A thread that sleeps for less than this may be anywhere by the time that it stops.

# The kernel resumes these, and a pipe's read, after a stop. Others may fail with EINTR or return early: see signal(7).
_RESUMED = (FUTEX, SLEEP, CHILD, FILE_LOCK)

_SEIZE, _INTERRUPT, _DETACH, _GET_REGISTERS, _SET_REGISTERS, _GET_SIGNAL = 0x4206, 0x4207, 17, 0x4204, 0x4205, 0x4202
_EVENT_STOP, _RESTART_UNLESS_HANDLED, _MASK = 128, 514, (1 << 64) - 1
_PT_LOAD, _PT_NOTE, _NT_PRSTATUS, _NT_PRPSINFO, _NT_FILE = 1, 4, 1, 3, 0x46494C45

_SYSTEM_SOURCE = re.compile(r"^(?:\.\.?/(?:sysdeps|nptl|csu|misc|io|posix|libio)/|/usr/(?:include|lib|src)/)")
_EU_FRAME = re.compile(r"^#\d+ +0x(\w+)(?: +(.*))?(?:\n +(.+?):(\d+)(?::\d+)?$)?", re.MULTILINE)
_GDB_FRAME = re.compile(r"^#\d+ +0x(\w+) in (.*?) \(.*?\)(?: at (.+):(\d+))?(?: from .*)?$", re.MULTILINE)


class _Machine(NamedTuple):
    """An architecture's number in ELF, how many registers a thread has, and which are the two that we need."""

    number: int
    registers: int
    stack_pointer: int
    address: int


_MACHINES = {"x86_64": _Machine(62, 27, 19, 16), "aarch64": _Machine(183, 34, 31, 32)}
_X86_RESULT, _X86_CALL = 10, 15


class Snapshot(NamedTuple):
    """A thread's registers, and its stack from `base` up. It holds variables' values, so it is never stored."""

    registers: list[int]
    base: int
    stack: bytes

    def above(self, address: int) -> bytes | None:
        """Returns the stack from an address up, or None if the thread has returned past it."""
        return self.stack[address - self.base :] if address >= self.base else None


class NativeFrame(NamedTuple):
    address: int
    frame: StackFrame


def unwinder() -> str | None:
    return (tools.find("eu-stack") or tools.find("gdb")) if os.uname().machine in _MACHINES else None


def snapshot(
    pid: int, tid: int, mappings: list[Mapping], may_attach: bool, earlier: ThreadSample | None = None
) -> Snapshot | None:
    """Copies a thread's state. It attaches only if that is allowed, and the thread is in no call that would then fail.

    A thread that runs or naps is left alone, unless it has done nothing else since an `earlier` sample.
    """
    machine, thread = _MACHINES.get(os.uname().machine), processes.sample_thread(pid, tid)
    if not (machine and thread):
        return None
    if may_attach and (calls := _safe_calls(pid, thread, earlier)):
        # It attaches from a thread of its own, since the kernel lets go of the job when that ends, however it does.
        stopped = functools.partial(_snapshot_stopped, pid, tid, calls, machine, mappings)
        if found := call_within(2 * _WAIT_FOR_STOP_S, stopped):
            return found
    if not thread.call:
        return None
    registers = [0] * machine.registers
    registers[machine.stack_pointer], registers[machine.address] = thread.call[-2:]
    return _with_stack(pid, registers, machine, mappings)


def unwind(pid: int, state: Snapshot, mappings: list[Mapping], with_lines: bool) -> list[NativeFrame]:
    """Returns a snapshot's frames. One is the job's own if it is in the program itself, and has a line."""
    if not (tool := unwinder()):
        return []
    program, files = processes.link(f"/proc/{pid}/exe"), _files_in_use(state, mappings)
    with open(os.memfd_create("core"), "wb") as core:
        core.writelines(_core(pid, state, files))
        core.flush()
        if tool.endswith("eu-stack"):
            command = [tool, "--core=/proc/self/fd/0", "-n", str(_MOST_FRAMES), *["-s"] * with_lines]
            rows = _EU_FRAME.findall(tools.output_of(command, core.fileno()))
        else:
            output = tools.output_of(_gdb_command(tool, pid, files), core.fileno())
            rows = _GDB_FRAME.findall(output[output.rfind("\n#0 ") + 1 :])  # It shows one frame as it opens the core.
    frames = []
    for digits, function, file, line in rows:
        address = int(digits, 16)
        if module := next((one.path for one in files if one.start <= address < one.end), None):
            name = function.partition("@")[0].strip("? ") or f"?? in {os.path.basename(module)}"
            is_own = module == program and bool(line) and not _SYSTEM_SOURCE.match(file)
            frames.append(NativeFrame(address, StackFrame(name, file or None, int(line) if line else None, is_own)))
    return frames


def _safe_calls(pid: int, thread: ThreadSample, earlier: ThreadSample | None) -> set[str]:
    """Returns what /proc must give as a thread's call, for it to be stopped. The set is empty if it may not be."""
    wait, is_quiet = thread.wait, earlier is not None and earlier.io_bytes == thread.io_bytes
    if wait and (wait.timeout_s is None or wait.timeout_s > _NAP_S):
        is_pipe = wait.kind == READ and processes.link(f"/proc/{pid}/fd/{wait.fds[0][0]}").startswith("pipe:")
        return {str(thread.call[0])} if thread.state == "S" and (wait.kind in _RESUMED or is_pipe) else set()
    if not (earlier and is_quiet):
        return set()
    return {"running"} if (earlier.state, earlier.sleeps) == ("R", thread.sleeps) else processes.sleep_calls()


def _snapshot_stopped(
    pid: int, tid: int, calls: set[str], machine: _Machine, mappings: list[Mapping]
) -> Snapshot | None:
    """Stops one thread for as long as the copy takes. It sends no signal, and waits for no child of the supervisor."""
    with contextlib.suppress(OSError):
        linux.ptrace(_DETACH, tid)  # It fails, and loads all that is needed. Nothing slow may follow the last check.
    with contextlib.suppress(OSError):
        deadline = time.monotonic() + _WAIT_FOR_NAP_S
        while read_text(f"/proc/{pid}/task/{tid}/syscall").partition(" ")[0].strip() not in calls:
            if "running" in calls or time.monotonic() > deadline:
                return None
            time.sleep(_POLL_S)
        linux.ptrace(_SEIZE, tid)  # From here on we must see it stop, or a signal that is meant for it could be lost.
        linux.ptrace(_INTERRUPT, tid)
        deadline, words = time.monotonic() + _WAIT_FOR_STOP_S, bytearray(8 * machine.registers)
        while "(tracing stop)" not in (status := read_text(f"/proc/{pid}/task/{tid}/status")):
            if not status or time.monotonic() > deadline:
                return None
            time.sleep(_POLL_S)
        details = bytearray(128)
        linux.ptrace(_GET_SIGNAL, tid, 0, details)
        number, _, code = struct.unpack_from("iii", details)
        try:
            linux.ptrace(_GET_REGISTERS, tid, _NT_PRSTATUS, words, is_vector=True)
            registers = list(memoryview(words).cast("Q"))
            is_in_call = machine.number == _MACHINES["x86_64"].number and registers[_X86_CALL] != _MASK
            if is_in_call and number == signal.SIGTRAP and registers[_X86_RESULT] == -errno.EINTR & _MASK:
                # It entered a call after we had checked. So the kernel is told to make that call again.
                memoryview(words).cast("Q")[_X86_RESULT] = -_RESTART_UNLESS_HANDLED & _MASK
                linux.ptrace(_SET_REGISTERS, tid, _NT_PRSTATUS, words, is_vector=True)
            return _with_stack(pid, registers, machine, mappings)
        finally:  # If it stopped for a signal of its own, it must still get that.
            linux.ptrace(_DETACH, tid, 0, 0 if code >> 8 == _EVENT_STOP else number)
    return None


def _with_stack(pid: int, registers: list[int], machine: _Machine, mappings: list[Mapping]) -> Snapshot:
    base = (registers[machine.stack_pointer] - 128) & ~7  # A leaf function may use this much below the pointer.
    end = next((one.end for one in mappings if one.start <= base < one.end), base)
    return Snapshot(registers, base, read_memory(pid, base, min(end - base, _STACK_BYTES)))


def _files_in_use(state: Snapshot, mappings: list[Mapping]) -> list[Mapping]:
    """Returns the mappings of the files whose code the stack points into. PyTorch has hundreds of others."""
    words = sorted({*state.registers, *memoryview(state.stack[: len(state.stack) // 8 * 8]).cast("Q")})
    code = (one for one in mappings if "x" in one.mode and one.path)
    used = {one.path for one in code if bisect.bisect_left(words, one.start) < bisect.bisect_left(words, one.end)}
    return [one for one in mappings if one.path in used]


def _path_from_here(pid: int, path: str) -> str:
    """Returns the path by which we reach a file of a process, which may be in a container."""
    is_apart = processes.link(f"/proc/{pid}/ns/mnt") != processes.link("/proc/self/ns/mnt")
    return f"/proc/{pid}/root{path}" if is_apart else path


def _core(pid: int, state: Snapshot, files: list[Mapping]) -> Iterator[bytes]:
    """Yields an ELF core file of one thread, with its stack and the header of each file."""
    machine, named = _MACHINES[os.uname().machine], [one for one in files if one.path.startswith("/")]
    status = struct.pack(f"32xi76x{machine.registers}Q8x", pid, *state.registers)
    table = struct.pack("QQ", len(named), 1) + b"".join(struct.pack("QQQ", *one[:2], one.offset) for one in named)
    table += b"".join(os.fsencode(_path_from_here(pid, one.path)) + b"\0" for one in named)
    notes = b"".join(
        struct.pack("III8s", 5, len(body), kind, b"CORE") + body + bytes(-len(body) % 4)
        for kind, body in ((_NT_PRSTATUS, status), (_NT_PRPSINFO, struct.pack("24xi108x", pid)), (_NT_FILE, table))
    )
    loads = [(state.base, state.stack)]
    for one in (one for one in files if one.offset == 0):
        loads.append((one.start, read_memory(pid, one.start, _HEADER_BYTES if one in named else one.end - one.start)))
    parts = [(_PT_NOTE, 0, notes), *((_PT_LOAD, address, data) for address, data in sorted(loads))]
    yield struct.pack(
        "16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 4, machine.number, 1, 0, 64, 0, 0, 64, 56, len(parts), 0, 0, 0
    )
    offset = 64 + 56 * len(parts)
    for kind, address, data in parts:
        yield struct.pack("IIQQQQQQ", kind, 4, offset, address, 0, len(data), len(data), 1)
        offset += len(data)
    yield from (data for _, _, data in parts)


def _gdb_command(gdb: str, pid: int, files: list[Mapping]) -> list[str]:
    orders = ["set auto-load off", "set print frame-arguments none", "set print frame-info location-and-address"]
    orders.append("core-file /proc/self/fd/0")
    for one in files:
        if one.offset == 0 and one.path.startswith("/") and not re.search(r'["\\\n]', one.path):
            is_fixed = read_memory(pid, one.start + 16, 1) == b"\2"  # It is a program that was not relocated.
            orders.append(f'add-symbol-file "{_path_from_here(pid, one.path)}" -o {0 if is_fixed else one.start}')
    return [gdb, "-nx", "-batch", *(word for order in (*orders, f"bt {_MOST_FRAMES}") for word in ("-ex", order))]
