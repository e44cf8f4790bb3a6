"""Giving a batch's tasks the caller's environment, although a launch alters it on the way to the worker.

A launch's shell drops names that are not identifiers, such as those of bash's exported functions, and sets
variables of its own. An engine hides some from its scheduler's commands, and a scheduler gives the launch an
array index. So the driver sends each such variable under a safe name, and the worker puts it back.
"""

import contextlib
import os
import re

import msgspec

from jobtape._runner.environment import own_environment

CARRIER_PREFIX = "JOBTAPE_CARRIED_"
"""A variable of this prefix holds `NAME=VALUE`, or just `NAME` if the caller has no such variable."""

_SET_BY_SHELLS = ("_", "PWD", "OLDPWD", "SHLVL")
_SET_BY_ENGINES = (
    *(f"SLURM_ARRAY_{name}" for name in ("JOB_ID", "TASK_ID", "TASK_COUNT", "TASK_MIN", "TASK_MAX", "TASK_STEP")),
    *("SLURM_CLUSTERS", "LSB_JOBINDEX", "LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP", "LSB_NTRIES"),
)
_MAY_NOT_ARRIVE = re.compile(
    r"IFS|OPTIND|OPTARG|PPID|LINENO|RANDOM|PS[124]|SHELLOPTS|BASHOPTS"  # Shells reset these.
    r"|S(QUEUE|ACCT|CANCEL|INFO|CONTROL)_.*|BSUB_QUIET\d*"  # Engines hide these.
    r"|\d.*|.*\W.*",  # These are not identifiers.
    re.ASCII | re.DOTALL,
)


class ArrayShape(msgspec.Struct, frozen=True):
    """The indices of `--array`, as a scheduler describes them to each element."""

    least: int
    most: int
    count: int
    step: int

    @classmethod
    def of(cls, indices: list[int]) -> "ArrayShape":
        least, most = min(indices), max(indices)
        step = (most - least) // (len(indices) - 1 or 1) or 1
        return cls(least, most, len(indices), step if sorted(indices) == list(range(least, most + 1, step)) else 1)

    def variables(self, index: str) -> dict[str, str]:
        """What an element is told by Slurm and by LSF, so that a script for either runs on any engine."""
        return {
            "SLURM_ARRAY_TASK_ID": index,
            "SLURM_ARRAY_TASK_MIN": str(self.least),
            "SLURM_ARRAY_TASK_MAX": str(self.most),
            "SLURM_ARRAY_TASK_COUNT": str(self.count),
            "SLURM_ARRAY_TASK_STEP": str(self.step),
            "LSB_JOBINDEX": index,
            "LSB_JOBINDEX_END": str(self.most),
            "LSB_JOBINDEX_STEP": str(self.step),
        }


def carrier_variables() -> dict[str, str]:
    """In the driver: the variables that take what a launch would alter through to its worker."""
    environment = own_environment()
    names = [*_SET_BY_SHELLS, *_SET_BY_ENGINES, *filter(_MAY_NOT_ARRIVE.fullmatch, environment)]
    entries = (f"{name}={environment[name]}" if name in environment else name for name in names)
    return {f"{CARRIER_PREFIX}{number}": entry for number, entry in enumerate(entries)}


def tasks_environment(is_array: bool) -> dict[str, str]:
    """In the worker: the caller's environment, with what the scheduler and `--setup` have added to it."""
    arrived = own_environment()
    environment = {name: value for name, value in arrived.items() if not name.startswith(CARRIER_PREFIX)}
    for entry in (arrived[name] for name in arrived.keys() - environment.keys()):
        name, is_set, value = entry.partition("=")
        is_from_setup = name.startswith("BASH_FUNC_") and name in arrived
        if is_from_setup or (name == "PWD" and is_set and not _is_working_folder(value)):
            continue
        environment.pop(name, None)
        environment |= {name: value} if is_set else {}
    if "LSB_JOBID" in environment:
        environment.setdefault("LSB_JOBINDEX", "0")  # That is what LSF tells a job that is no array.
    if is_array:
        environment.setdefault(
            "SLURM_SUBMIT_DIR", os.getcwd()
        )  # Or `cd $SLURM_SUBMIT_DIR` would go to the home folder.
    if is_array and (job_id := arrived.get("SLURM_ARRAY_JOB_ID") or arrived.get("SLURM_JOB_ID")):
        environment["SLURM_ARRAY_JOB_ID"] = job_id
    return environment


def _is_working_folder(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, ".")
    return False
