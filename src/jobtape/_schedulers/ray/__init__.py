"""Ray.

engine           runs launches as tasks on a cluster that is already up
nodes            Ray's nodes as hosts, and resources as a task's options
bridge, client   the two ends of the pipe to the process that joins the cluster
keeper, task     what runs in the cluster: an actor for each request, and a task for each launch
"""

import contextlib
import os
import re
import signal
import stat
from collections.abc import Callable

import msgspec

from jobtape._format.records import Placement
from jobtape._schedulers.interface import RANK_VARIABLES, Environment, Scheduler, number_in
from jobtape._system import host, linux

_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"

NODE_VARIABLE = "JOBTAPE_NODE"
"""It holds NAME@MACHINE, since Ray's nodes may share a machine. It means nothing on a machine that inherits it."""


class Ray(Scheduler):
    name = "ray"
    title = "Ray"

    runs_inside_jobs = True
    cancel_signal = signal.SIGTERM
    host_name_in_sh = f'$([ "${{{NODE_VARIABLE}#*@}}" = "$(uname -n)" ] && echo "${{{NODE_VARIABLE}%%@*}}")'

    def placement(self, environment: Environment) -> Placement | None:
        try:
            job_id = msgspec.json.decode(environment[_JOB_VARIABLE])["metadata"]["job_submission_id"]
        except (KeyError, TypeError, ValueError, msgspec.DecodeError):
            return None
        return Placement(self.name, str(job_id), rank=number_in(environment, *RANK_VARIABLES))

    def host_name(self, environment: Environment) -> str | None:
        name, _, machine = environment.get(NODE_VARIABLE, "").partition("@")
        return name if machine == os.uname().nodename else None

    def doubt(self, is_command: bool) -> str | None:
        # A job is not told the dashboard's address, which is where Ray says how it ended.
        if is_command and _is_entrypoint():
            return None
        return "the Ray job's entrypoint was not recorded whole; make it one command that begins with `jobtape run`"

    def is_job_output(self, fd: int, is_inherited: Callable[[], bool]) -> bool:
        return self.is_served_log(fd)

    def is_served_log(self, fd: int) -> bool:
        # That is a job's driver log, and not a pipe or a file that its entrypoint chose for data.
        if self.placement(os.environ) is None:
            return False
        try:
            if linux.is_available():
                return os.path.basename(os.readlink(f"/proc/self/fd/{fd}")).startswith("job-driver-")
            return stat.S_ISREG(os.fstat(fd).st_mode) and os.path.sameopenfile(fd, 2)
        except OSError:
            return False


def _is_entrypoint() -> bool:
    """Tells whether this process's exit status will be the job's. Ray starts `sh -c ENTRYPOINT` in a new session."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process()
        while process.pid != os.getsid(0):
            process = psutil.Process(process.ppid())
            if not _runs_one_command(process.cmdline()):
                return False
        # A session that the job itself began is not the entrypoint's.
        return f"{_JOB_VARIABLE}={os.environ[_JOB_VARIABLE]}" not in host.read_text(f"/proc/{process.ppid()}/environ")
    return False


def _runs_one_command(words: list[str]) -> bool:
    """Tells whether a command line is a shell's that runs one program, and ends as that does."""
    if len(words) != 3 or os.path.basename(words[0]) not in ("sh", "bash", "dash") or words[1] != "-c":
        return False
    quoted = r"""\\.|'[^']*'|"(?:\\.|\$(?!\()|[^"\\`$])*\""""
    bare = re.sub(rf"{quoted}|[<>]&", "_", words[2].strip(), flags=re.DOTALL)
    return not re.search(r"""[;&|()`"\n]|\s#|^(\w+=\S*\s+)*(!|\.|source|eval|command)\s""", bare)


def submission_id(placement: Placement | None) -> str | None:
    """Returns the id by which Ray's clients know a job, if Ray's Jobs API started it."""
    return placement.job_id if placement and placement.scheduler == Ray.name else None
