"""The schedulers that jobtape knows. Each is one folder, and no code outside it asks which scheduler it has.

interface       what a scheduler's folder provides: a Scheduler, and an Engine that submits to it
placement       which scheduler's job this process is in, and on which host
commands        running a scheduler's commands
launch_output   reading the output file and the exit status that a launch leaves
job_script      what a job notes of its own script, and what a script reads
resubmission    what a scheduler's folder provides so that `redo` can submit the user's own script again
hostlists       lists of hosts, such as n[2-4]

To add a scheduler, give it a folder and add it to SCHEDULERS.
"""

import importlib

from jobtape._base.errors import InvalidArgument, did_you_mean
from jobtape._schedulers.allocation import Allocation
from jobtape._schedulers.interface import DEADLINE_S, Engine, Scheduler
from jobtape._schedulers.local import Local
from jobtape._schedulers.lsf import Lsf
from jobtape._schedulers.ray import Ray
from jobtape._schedulers.sge import GridEngine
from jobtape._schedulers.slurm import Slurm

SCHEDULERS = {scheduler.name: scheduler for scheduler in (Local(), Slurm(), Lsf(), GridEngine(), Ray(), Allocation())}

_UNKNOWN = Scheduler()


def scheduler_named(name: str | None) -> Scheduler:
    """Returns a scheduler by name.

    A name that this release does not know, as on a later release's tape, gets a scheduler with no quirks.
    """
    return SCHEDULERS.get(name or "", _UNKNOWN)


def runs_locally(name: str) -> bool:
    """Tells whether an engine's launches are children of their driver."""
    return scheduler_named(name).is_local


def schedulers_with_history() -> list[Scheduler]:
    return [scheduler for scheduler in SCHEDULERS.values() if scheduler.has_history]


def engine_named(name: str, deadline_s: float = DEADLINE_S) -> Engine:
    """Loads a scheduler's engine. Raises Refused, with what to install or set, if this host cannot use it."""
    if name not in SCHEDULERS:
        raise InvalidArgument(f"--on: there is no engine {name!r}{did_you_mean(name, SCHEDULERS)}")
    engine: Engine = importlib.import_module(f"{__name__}.{name}.engine").connect(deadline_s)
    return engine
