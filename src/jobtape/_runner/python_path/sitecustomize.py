"""Makes a job's Python hand each printed line to the recorder at once, so that a kill cannot take it.

jobtape puts this folder first on PYTHONPATH. Any version of Python may run this file, and it must never raise.
PYTHONUNBUFFERED is no substitute: it drops the rest of a write that a signal interrupts, and splits lines.

Under Yama, it also lets the job's supervisor read its stacks.
"""

import os
import sys

RANK_VARIABLES = ("SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


def identity(found):  # type: (os.stat_result) -> str
    return str(found.st_dev) + ":" + str(found.st_ino)


def pipe_to_launcher(fd):  # type: (int) -> str | None
    """Returns the pipe that srun or mpirun gave this rank, which leads on to the launcher's own output."""
    marks = [("\0" + name + "=" + os.environ[name] + "\0").encode() for name in RANK_VARIABLES if name in os.environ]
    if not marks or os.path.isfile("/proc/self/fd/" + str(fd)):
        return None
    first, parent = os.getpid(), os.getppid()
    try:
        while True:
            with open("/proc/" + str(parent) + "/environ", "rb") as file:
                environment = b"\0" + file.read()
            if not all(mark in environment for mark in marks):
                break
            with open("/proc/" + str(parent) + "/stat", "rb") as file:
                first, parent = parent, int(file.read().rpartition(b")")[2].split()[1])
    except OSError:  # The launcher's daemon belongs to root.
        pass
    return identity(os.stat("/proc/" + str(first) + "/fd/" + str(fd)))


for stream in (sys.stdout, sys.stderr):
    try:
        own = identity(os.fstat(stream.fileno()))
        if own in os.environ["JOBTAPE_PIPES"].split() or own == pipe_to_launcher(stream.fileno()):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(line_buffering=True)
            elif not stream.line_buffering:  # Python 3.6 is still the system's own on many clusters.
                type(stream).__init__(stream, stream.buffer, stream.encoding, stream.errors, "\n", True)  # type: ignore[call-arg]
    except Exception:
        pass


def allow_looks():  # type: () -> None
    """Lets the supervisor's py-spy read this process, which Yama allows only to ancestors. A fork must say so anew."""
    pid, born = os.environ["JOBTAPE_LOOKER"].split()
    with open("/proc/" + pid + "/stat", "rb") as file:
        if file.read().rpartition(b")")[2].split()[19] != born.encode():  # The variable has come from another host.
            return
    import _ctypes  # It loads five times as fast as ctypes does.

    prctl = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[attr-defined, arg-type, unused-ignore]

    def set_ptracer():  # type: () -> None
        _ctypes.call_function(prctl, (0x59616D61, int(pid), 0, 0, 0))  # type: ignore[attr-defined, unused-ignore]

    set_ptracer()
    os.register_at_fork(after_in_child=set_ptracer)


try:  # noqa: SIM105
    allow_looks()
except Exception:
    pass

# Now step aside, and let Python find the sitecustomize that it would have found without this one.
# If there is none, the import fails in the way that Python expects and ignores.
here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
this_module = sys.modules.pop(__name__)
__import__(__name__)
