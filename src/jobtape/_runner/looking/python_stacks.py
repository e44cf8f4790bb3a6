"""Python's stacks, from `py-spy dump --nonblocking`. That only reads memory, and is never asked for variables."""

import os
import re
from collections.abc import Mapping

import msgspec

from jobtape._format.looks import PYTHON_LIBRARY, StackFrame
from jobtape._runner.looking import tools
from jobtape._runner.looking.processes import ThreadSample, link

_TRIES = 3  # A stack that changes as it is read gives an error.
_LARGEST_STACK_BYTES = 1 << 23
_BEGINS_A_CHILD = re.compile(r"/(?:multiprocessing|multiprocess|billiard)/process\.py$")


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    os_thread_id: int | None = None


def read(pid: int, threads: Mapping[int, ThreadSample]) -> dict[int, list[StackFrame]]:
    """Returns the stack of each of a process's Python threads, by the kernel's id for it."""
    if not (py_spy := tools.find("py-spy")):
        return {}
    for _ in range(_TRIES):
        try:
            output = tools.output_of([py_spy, "dump", "--nonblocking", "--json", "--pid", str(pid)])
            found = msgspec.json.decode(output, type=list[_Thread])
        except msgspec.DecodeError:
            continue
        stacks = {_kernel_id(thread, threads): _frames_of(pid, thread) for thread in found}
        if pid not in stacks and None in stacks:
            stacks[pid] = stacks[None]  # The oldest thread is listed last.
        return {tid: frames for tid, frames in stacks.items() if tid is not None}
    return {}


def is_child(frames: list[StackFrame]) -> bool:
    """Tells whether this is the main thread of a process that multiprocessing started."""
    return bool(frames) and _begins_a_child(frames[-1])


def _begins_a_child(frame: StackFrame) -> bool:
    return frame.function.endswith("_bootstrap") and bool(_BEGINS_A_CHILD.search(frame.file or ""))


def _kernel_id(thread: _Thread, threads: Mapping[int, ThreadSample]) -> int | None:
    """Python knows the id only from 3.11 on. But glibc's own id for a thread is an address just above its stack."""
    if thread.os_thread_id in threads:
        return thread.os_thread_id
    depths = {tid: thread.thread_id - one.call[-2] for tid, one in threads.items() if one.call}
    return min((tid for tid in depths if 0 < depths[tid] < _LARGEST_STACK_BYTES), key=depths.__getitem__, default=None)


def _frames_of(pid: int, thread: _Thread) -> list[StackFrame]:
    """Leaves out the frames that a forked child has from its parent."""
    frames: list[StackFrame] = []
    for one in thread.frames:
        is_relative = not one.filename.startswith(("/", "<"))
        file = os.path.normpath(os.path.join(link(f"/proc/{pid}/cwd"), one.filename)) if is_relative else one.filename
        is_proxy = bool(frames) and frames[-1].function == "_callmethod"  # A manager makes its methods with `exec`.
        is_own = not (re.search(PYTHON_LIBRARY, file) or is_proxy)
        frames.append(StackFrame(one.name.rpartition(".")[2], file, one.line or None, is_own))
        if _begins_a_child(frames[-1]):
            break
    return frames
