"""Finding and running the outside programs that read stacks."""

import contextlib
import functools
import os
import resource
import select
import shutil
import sys
import sysconfig
import time

from jobtape._system import own_processes
from jobtape._system.cgroups import MemoryCgroup

_PATIENCE_S = 20.0
_CHECK_MEMORY_EVERY_MS = 10


@functools.cache
def find(name: str) -> str | None:
    """Looks beside our own script first, since a job's PATH often lacks the environment that jobtape is in."""
    scripts = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"))
    return shutil.which(name, path=os.pathsep.join((os.path.dirname(sys.executable), *scripts, *os.get_exec_path())))


def output_of(command: list[str], stdin: int | None = None) -> str:
    """Runs a tool, and returns what it printed in time. It has none of our variables, so it asks no debuginfod.

    It shares the job's limit on memory, and a debugger can take gigabytes. So it is ended if little room is left.
    """
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    source, sink = os.pipe()
    with open(source, "rb", buffering=0) as pipe:
        try:
            pid = own_processes.spawn_helper(command, stdin, sink, environment=kept)
        except OSError:
            return ""
        finally:
            os.close(sink)
        _make_harmless(pid)
        output, deadline, readable, cgroup = b"", time.monotonic() + _PATIENCE_S, select.poll(), MemoryCgroup()
        readable.register(pipe, select.POLLIN)
        while time.monotonic() < deadline and not cgroup.is_nearly_full():
            if readable.poll(_CHECK_MEMORY_EVERY_MS):
                if not (more := pipe.read(1 << 16)):
                    break
                output += more
    own_processes.end_child(pid)
    own_processes.pids.discard(pid)
    return output.decode(errors="replace")


def _make_harmless(pid: int) -> None:
    """Keeps a tool from leaving a core file among the job's, and has the kernel kill it first for lack of memory."""
    with contextlib.suppress(OSError):
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        with open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as score:
            score.write(b"1000")
