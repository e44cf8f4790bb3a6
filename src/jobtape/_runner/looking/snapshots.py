"""Copying a thread's stack, with the registers that say where it is. No thread is ever stopped for that.

A stop can make a call fail or return a short count, and a thread may enter one just after any check. So:

- Of a thread that sleeps, /proc gives the stack pointer and the address.
- Of one that runs, the kernel takes a sample, as it does for a profiler.
- Where that is refused, as it is on Debian and Ubuntu, we watch the stack for a call to come or go.
"""

import bisect
import contextlib
import mmap
import os
import re
import select
import struct
import time
from collections.abc import Iterable
from typing import NamedTuple

from jobtape._runner.looking import processes
from jobtape._runner.looking.processes import Mapping, read_memory
from jobtape._system import linux

_STACK_BYTES = 1 << 20
_RED_ZONE_BYTES = 128  # A leaf function may use this much below the stack pointer.
_PATIENCE_S = 0.5

_SAMPLE_AFTER_NS, _SAMPLED_BYTES, _RING_BYTES = 100_000, 1 << 15, 1 << 16
_SOFTWARE, _TASK_CLOCK, _REGISTERS_AND_STACK, _OUTSIDE_THE_KERNEL, _A_SAMPLE = 1, 1, 0x3000, 0x60, 9

_WATCH_EVERY_S, _WATCHED_CPU_S, _WATCH_AT_MOST_S = 0.001, 0.1, 3.0
_LARGEST_FUNCTION_BYTES, _PROLOGUE_BYTES = 1 << 16, 64
# These are x86-64's instructions: any call, `mov %rsp, %rbp`, and `sub $N, %rsp`.
_A_CALL = re.compile(
    rb"(?:\xe8.{4}|\xff(?:[\x10-\x17\xd0-\xd7]|[\x14\x50-\x57].|\x54..|[\x15\x90-\x97].{4}))\Z", re.DOTALL
)
_SETS_FRAME_POINTER = b"\x48\x89\xe5"
_MAKES_ROOM = re.compile(rb"\x48(?:\x83\xec(.)|\x81\xec(.{4}))", re.DOTALL)


class Machine(NamedTuple):
    """An architecture's number in ELF, how many registers a thread has, and where in a core file two of them are.

    `sampled` maps the number that a sample has for a register to its place in a core file.
    """

    number: int
    registers: int
    stack_pointer: int
    address: int
    sampled: dict[int, int]


_X86_FRAME_POINTER = 4
_X86 = Machine(62, 27, 19, 16, {6: _X86_FRAME_POINTER, 7: 19, 8: 16})
_ARM = Machine(183, 34, 31, 32, {number: number for number in (29, 30, 31, 32)})
MACHINE = {"x86_64": _X86, "aarch64": _ARM}.get(os.uname().machine, Machine(0, 0, 0, 0, {}))


class Snapshot(NamedTuple):
    """Some of a thread's registers, and its stack from `base` up. It holds variables' values, so it is never stored."""

    registers: dict[int, int]
    base: int
    stack: bytes

    def above(self, address: int) -> bytes | None:
        """Returns the stack from an address up, or None if the thread has returned past it."""
        return self.stack[address - self.base :] if address >= self.base else None


def of_sleeping(pid: int, tid: int, mappings: list[Mapping]) -> Snapshot | None:
    """Copies the state of a thread, if it is asleep in a call."""
    if not (MACHINE.number and (thread := processes.sample_thread(pid, tid)) and thread.call):
        return None
    pointer, address = thread.call[-2:]
    base = (pointer - _RED_ZONE_BYTES) & ~7
    return Snapshot({MACHINE.stack_pointer: pointer, MACHINE.address: address}, base, _stack_from(pid, base, mappings))


def of_main(pid: int, tid: int, mappings: list[Mapping]) -> Snapshot | None:
    """Copies the state of a process's main thread, which may be running."""
    if (found := of_sleeping(pid, tid, mappings)) or not MACHINE.number:
        return found
    try:
        return _sampled(pid, tid, mappings) or of_sleeping(pid, tid, mappings)
    except OSError:
        return _watched(pid, tid, mappings) if MACHINE is _X86 else None


def with_frame_pointer(pid: int, state: Snapshot, addresses: list[int], mappings: list[Mapping]) -> Snapshot | None:
    """Works out the frame pointer, for a stack that was unwound only as far as `addresses` for lack of it.

    It points just below the last function's return address, which is the first one above that function's variables.
    """
    if MACHINE is not _X86 or _X86_FRAME_POINTER in state.registers or not addresses:
        return None
    at = state.registers[MACHINE.stack_pointer] - state.base
    for address in addresses[1:]:
        at = state.stack.find(address.to_bytes(8, "little"), at) + 8
    code = _Code(pid, mappings)
    _, has_frame, body = code.before(addresses[-1], _LARGEST_FUNCTION_BYTES).rpartition(_SETS_FRAME_POINTER)
    at += sum(int.from_bytes(b"".join(size), "little") for size in _MAKES_ROOM.findall(body[:_PROLOGUE_BYTES]))
    for count, word in enumerate(words_of(state.stack[at + 8 :]) if has_frame else ()):
        if code.is_return_address(word):
            return state._replace(registers=state.registers | {_X86_FRAME_POINTER: state.base + at + 8 * count})
    return None


def words_of(data: bytes) -> Iterable[int]:
    return memoryview(data[: len(data) // 8 * 8]).cast("Q")


def _stack_from(pid: int, base: int, mappings: list[Mapping]) -> bytes:
    end = next((one.end for one in mappings if one.start <= base < one.end), base)
    return read_memory(pid, base, min(end - base, _STACK_BYTES))


def _sampled(pid: int, tid: int, mappings: list[Mapping]) -> Snapshot | None:
    """Takes one sample of a thread's own code: see perf_event_open(2). It raises OSError if that is refused."""
    event = _SOFTWARE, 96, _TASK_CLOCK, _SAMPLE_AFTER_NS, _REGISTERS_AND_STACK, _OUTSIDE_THE_KERNEL
    wanted = sum(1 << number for number in MACHINE.sampled), _SAMPLED_BYTES
    with (
        open(linux.perf_event_open(struct.pack("IIQQQ8xQI28xQI4x", *event, 1, *wanted), tid), "rb", 0) as source,
        mmap.mmap(source.fileno(), mmap.PAGESIZE + _RING_BYTES) as ring,
    ):
        readable = select.poll()
        readable.register(source, select.POLLIN)
        record = ring[mmap.PAGESIZE :] if readable.poll(_PATIENCE_S * 1000) else b""
    with contextlib.suppress(struct.error):
        kind, *values, stack, size = struct.unpack_from(f"I12x{len(MACHINE.sampled)}Q8x{_SAMPLED_BYTES}sQ", record)
        if kind == _A_SAMPLE:
            registers = dict(zip(MACHINE.sampled.values(), values, strict=True))
            pointer = registers[MACHINE.stack_pointer]
            rest = _stack_from(pid, pointer + size, mappings) if size == _SAMPLED_BYTES else b""
            return Snapshot(registers, pointer, stack[:size] + rest)
    return None


def _watched(pid: int, tid: int, mappings: list[Mapping]) -> Snapshot | None:
    """Catches a busy main thread as it makes a call. One that stays in a function, or repeats one call, is not caught.

    A stack is full of what earlier calls have left. But a return address that has just been written is no leftover.
    """
    area, first = next((one for one in mappings if one.path == "[stack]"), None), processes.sample_thread(pid, tid)
    if not (area and first):
        return None
    code, base = _Code(pid, mappings), max(area.start, area.end - _STACK_BYTES)
    copy, deadline = read_memory(pid, base, area.end - base), time.monotonic() + _WATCH_AT_MOST_S
    while time.monotonic() < deadline and (thread := processes.sample_thread(pid, tid)):
        if thread.call or thread.cpu_s > first.cpu_s + _WATCHED_CPU_S:
            return of_sleeping(pid, tid, mappings)
        time.sleep(_WATCH_EVERY_S)
        before, copy = copy, read_memory(pid, base, area.end - base)
        pairs = zip(words_of(before), words_of(copy), strict=False) if copy != before else ()
        for at, word in reversed([(8 * at + 8, new) for at, (old, new) in enumerate(pairs) if new != old]):
            if code.is_return_address(word):
                return Snapshot({MACHINE.stack_pointer: base + at, MACHINE.address: word}, base + at, copy[at:])
    return None


class _Code:
    """The instructions of one process."""

    def __init__(self, pid: int, mappings: list[Mapping]) -> None:
        self._pid, self._bounds = pid, [bound for one in mappings if "x" in one.mode for bound in (one.start, one.end)]

    def before(self, address: int, size: int) -> bytes:
        """Returns up to `size` bytes that come just before an address, or nothing if no code is there."""
        at = bisect.bisect_right(self._bounds, address)
        start = max(address - size, self._bounds[at - 1]) if at % 2 else address
        return read_memory(self._pid, start, address - start) if start < address else b""

    def is_return_address(self, word: int) -> bool:
        return bool(_A_CALL.search(self.before(word, 7)))
