"""Where a job's output would have gone without jobtape, and what that decides about its tape."""

import contextlib
import fcntl
import os
import stat

import msgspec
from msgspec.structs import replace

from jobtape._format.names import STDERR, STDOUT
from jobtape._runner.plan import Plan
from jobtape._schedulers.placement import find_placement, is_rays_log
from jobtape._system import host

_JOB_ID_VARIABLES = ("SLURM_JOB_ID=", "LSB_JOBID=")


class Destination(msgspec.Struct, frozen=True):
    """`is_shared` if stdout and stderr lead to one file or pipe. `may_take_data` if stdout leads to one of its own."""

    is_shared: bool = False
    may_take_data: bool = False


def destination_of(stdout: int, stderr: int) -> Destination:
    found = os.fstat(stdout)
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISFIFO(found.st_mode) or stat.S_ISSOCK(found.st_mode)):
        return Destination()
    if os.path.samestat(found, os.fstat(stderr)):
        return Destination(is_shared=True)
    return Destination(may_take_data=not _is_schedulers_output(stdout))


def fit_plan(plan: Plan, destination: Destination) -> Plan:
    """Merges streams that share a destination, and lifts the limit on data unless all of it goes to another place."""
    start, limits = plan.config.start, plan.config.limits
    merge = plan.merge
    if merge is None:
        merge = destination.is_shared and plan.echo_bytes != 0 and start.streams == [STDOUT, STDERR]
        start = replace(start, streams=[STDOUT]) if merge else start
    if not destination.may_take_data or plan.echo_bytes is not None or merge:
        limits = replace(limits, data_bytes=None)
    return replace(plan, merge=merge, config=replace(plan.config, start=start, limits=limits))


def _is_schedulers_output(fd: int) -> bool:
    """Whether it leads where the scheduler sends the job's output, and not where the job's script has chosen."""
    if find_placement(os.environ) is None:
        return False
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        return _leads_to(fd, f"/proc/{_first_process_of_job()}/fd/1")
    # Slurm appends to its file, and a shell's `>` does not. LSF holds the output beside the job's script.
    paths = (os.environ.get("LSB_OUTPUTFILE", ""), os.environ.get("LSB_JOBFILENAME", "") + ".out")
    is_appended_to = bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND)
    is_slurms = is_appended_to and _leads_to(fd, f"/proc/{_first_process_of_job()}/fd/1")
    return is_slurms or is_rays_log(fd) or any(_leads_to(fd, path) for path in paths)


def _first_process_of_job() -> int:
    """Our oldest ancestor that has a scheduler's job id in its environment. It may be this process."""
    pid = os.getpid()
    while found := host.look_up(pid):
        variables = host.read_text(f"/proc/{found.parent}/environ").split("\0")
        if not any(variable.startswith(_JOB_ID_VARIABLES) for variable in variables):
            break
        pid = found.parent
    return pid


def _leads_to(fd: int, path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(fd), os.stat(path))
    return False
