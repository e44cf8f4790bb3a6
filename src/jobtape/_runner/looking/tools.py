"""Finding and running the outside programs that read stacks."""

import functools
import os
import select
import shutil
import sys
import sysconfig
import time

from jobtape._system import own_processes

_PATIENCE_S = 20.0


@functools.cache
def find(name: str) -> str | None:
    """Looks beside our own script first, since a job's PATH often lacks the environment that jobtape is in."""
    scripts = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"))
    return shutil.which(name, path=os.pathsep.join((os.path.dirname(sys.executable), *scripts, *os.get_exec_path())))


def output_of(command: list[str], stdin: int | None = None) -> str:
    """Runs a tool, and returns what it printed in time. It has none of our variables, so it asks no debuginfod."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    source, sink = os.pipe()
    with open(source, "rb", buffering=0) as pipe:
        try:
            pid = own_processes.spawn_helper(command, stdin, sink, environment=kept)
        except OSError:
            return ""
        finally:
            os.close(sink)
        output, deadline, readable = b"", time.monotonic() + _PATIENCE_S, select.poll()
        readable.register(pipe, select.POLLIN)
        while readable.poll(max(deadline - time.monotonic(), 0) * 1000) and (more := pipe.read(1 << 16)):
            output += more
    own_processes.end_child(pid)
    own_processes.pids.discard(pid)
    return output.decode(errors="replace")
