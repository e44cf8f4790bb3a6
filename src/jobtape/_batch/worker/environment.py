"""Giving a batch's tasks the caller's environment, although a launch alters it on the way to the worker.

A launch's shell drops names that are not identifiers, such as those of bash's exported functions, and sets
variables of its own. An engine hides some from its scheduler's commands, and a scheduler gives the launch an
array index. So the driver sends each such variable under a safe name, and the worker puts it back.
"""

import contextlib
import os
import re

from jobtape._runner.spawning import own_environment
from jobtape._schedulers import SCHEDULERS
from jobtape._schedulers.interface import ArrayShape

CARRIER_PREFIX = "JOBTAPE_CARRIED_"
"""A variable of this prefix holds `NAME=VALUE`, or just `NAME` if the caller has no such variable."""

_SET_BY_SHELLS = ("_", "PWD", "OLDPWD", "SHLVL")
_RESET_BY_SHELLS = r"IFS|OPTIND|OPTARG|PPID|LINENO|RANDOM|PS[124]|SHELLOPTS|BASHOPTS"
_NOT_AN_IDENTIFIER = r"\d.*|.*\W.*"


def array_variables(shape: ArrayShape, index: str) -> dict[str, str]:
    """Returns what every scheduler tells an array's element, so that a script for any of them runs on any engine."""
    return {name: value for one in SCHEDULERS.values() for name, value in one.array_variables(shape, index).items()}


def carrier_variables() -> dict[str, str]:
    """In the driver: the variables that take what a launch would alter through to its worker."""
    environment = own_environment()
    hidden = filter(None, (scheduler.hidden_variables for scheduler in SCHEDULERS.values()))
    may_not_arrive = re.compile("|".join((_RESET_BY_SHELLS, _NOT_AN_IDENTIFIER, *hidden)), re.ASCII | re.DOTALL)
    altered = (name for scheduler in SCHEDULERS.values() for name in scheduler.altered_variables)
    names = [*_SET_BY_SHELLS, *altered, *filter(may_not_arrive.fullmatch, environment)]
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
    for scheduler in SCHEDULERS.values():
        environment |= scheduler.task_variables(environment, arrived, is_array)
    return environment


def _is_working_folder(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(path, ".")
    return False
