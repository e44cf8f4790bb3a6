"""Native stacks. We put a snapshot of a thread into a small core file in memory, and a tool unwinds that.

So no tool attaches to the job, or needs leave to read it.
"""

import bisect
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from jobtape._format.looks import StackFrame
from jobtape._runner.looking import processes, snapshots, tools
from jobtape._runner.looking.processes import Mapping, read_memory
from jobtape._runner.looking.snapshots import MACHINE, Snapshot

_HEADER_BYTES = 4096
_MOST_FRAMES = 128
_PT_LOAD, _PT_NOTE, _NT_PRSTATUS, _NT_PRPSINFO, _NT_FILE = 1, 4, 1, 3, 0x46494C45

_OUTERMOST = re.compile(r"_start|__libc_start_main\w*|start_thread|_*clone3?")
_SYSTEM_SOURCE = re.compile(r"^(?:\.\.?/(?:sysdeps|nptl|csu|misc|io|posix|libio)/|/usr/(?:include|lib|src)/)")
_EU_FRAME = re.compile(r"^#\d+ +0x(\w+)(?: +(.*))?(?:\n +(.+?):(\d+)(?::\d+)?$)?", re.MULTILINE)
_GDB_FRAME = re.compile(r"^#\d+ +0x(\w+) in (.*?) \(.*?\)(?: at (.+):(\d+))?(?: from .*)?$", re.MULTILINE)


class NativeFrame(NamedTuple):
    address: int
    frame: StackFrame


def unwinder() -> str | None:
    return (tools.find("eu-stack") or tools.find("gdb")) if MACHINE.number else None


def unwind(pid: int, state: Snapshot, mappings: list[Mapping], with_lines: bool) -> list[NativeFrame]:
    """Returns a snapshot's frames. One is the job's own if it is in the program itself, and has a line."""
    frames = _frames_in(pid, state, mappings, with_lines)
    if any(_OUTERMOST.fullmatch(one.frame.function) for one in frames):
        return frames
    fuller = snapshots.with_frame_pointer(pid, state, [one.address for one in frames], mappings)
    return max(frames, _frames_in(pid, fuller, mappings, with_lines), key=len) if fuller else frames


def _frames_in(pid: int, state: Snapshot, mappings: list[Mapping], with_lines: bool) -> list[NativeFrame]:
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


def _files_in_use(state: Snapshot, mappings: list[Mapping]) -> list[Mapping]:
    """Returns the mappings of the files whose code the stack points into. PyTorch has hundreds of others."""
    words = sorted({*state.registers.values(), *snapshots.words_of(state.stack)})
    code = (one for one in mappings if "x" in one.mode and one.path)
    used = {one.path for one in code if bisect.bisect_left(words, one.start) < bisect.bisect_left(words, one.end)}
    return [one for one in mappings if one.path in used]


def _path_from_here(pid: int, path: str) -> str:
    """Returns the path by which we reach a file of a process, which may be in a container."""
    is_apart = processes.link(f"/proc/{pid}/ns/mnt") != processes.link("/proc/self/ns/mnt")
    return f"/proc/{pid}/root{path}" if is_apart else path


def _core(pid: int, state: Snapshot, files: list[Mapping]) -> Iterator[bytes]:
    """Yields an ELF core file of one thread, with its stack and the header of each file."""
    named = [one for one in files if one.path.startswith("/")]
    registers = [state.registers.get(number, 0) for number in range(MACHINE.registers)]
    status = struct.pack(f"32xi76x{MACHINE.registers}Q8x", pid, *registers)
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
        "16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 4, MACHINE.number, 1, 0, 64, 0, 0, 64, 56, len(parts), 0, 0, 0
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
