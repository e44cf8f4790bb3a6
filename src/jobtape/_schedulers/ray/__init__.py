"""Ray.

engine           runs launches as tasks on a cluster that is already up
nodes            Ray's nodes as hosts, and resources as a task's options
bridge, client   the two ends of the pipe to the process that joins the cluster
keeper, task     what runs in the cluster: an actor for each request, and a task for each launch
"""

import os
import signal
import stat
from collections.abc import Callable

import msgspec

from jobtape._format.records import Placement
from jobtape._schedulers.interface import RANK_VARIABLES, Environment, Scheduler, number_in
from jobtape._system import linux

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
            job_id = msgspec.json.decode(environment["RAY_JOB_CONFIG_JSON_ENV_VAR"])["metadata"]["job_submission_id"]
        except (KeyError, TypeError, ValueError, msgspec.DecodeError):
            return None
        return Placement(self.name, str(job_id), rank=number_in(environment, *RANK_VARIABLES))

    def host_name(self, environment: Environment) -> str | None:
        name, _, machine = environment.get(NODE_VARIABLE, "").partition("@")
        return name if machine == os.uname().nodename else None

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


def submission_id(placement: Placement | None) -> str | None:
    """Returns the id by which Ray's clients know a job, if Ray's Jobs API started it."""
    return placement.job_id if placement and placement.scheduler == Ray.name else None
