"""Where a job's output would have gone without jobtape, and what that decides about its tape."""

import os
import stat

import msgspec
from msgspec.structs import replace

from jobtape._format.names import STDERR, STDOUT
from jobtape._runner.plan import Plan
from jobtape._schedulers.placement import is_job_output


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
    return Destination(may_take_data=not is_job_output(stdout))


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
