"""A launch's shell script, its environment, and the lines in its output that show how far it came.

Tasks must get the caller's environment, although a launch alters it. Its shell drops names that are not identifiers,
such as those of bash's exported functions, and sets variables of its own. An engine hides some from its scheduler's
commands, and a scheduler adds an array index. So the driver sends each such variable under a safe name, and the worker
puts it back.
"""

import contextlib
import os
import re
import shlex
import sys
from typing import NamedTuple

from jobtape._base.settings import Location
from jobtape._base.units import SECOND_US
from jobtape._batch.private.encryption import KEY_VARIABLE, Cipher
from jobtape._batch.private.manifest import Assignment
from jobtape._format import records
from jobtape._format.batches import WorkerReceipt
from jobtape._runner.spawning import own_environment
from jobtape._schedulers import SCHEDULERS, runs_locally
from jobtape._schedulers.interface import ArrayShape
from jobtape._schedulers.placement import host_name_in_sh
from jobtape._system.own_processes import python_command

_CARRIER_PREFIX = "JOBTAPE_CARRIED_"
"""A variable of this prefix holds `NAME=VALUE`, or just `NAME` if the caller has no such variable."""

_SET_BY_SHELLS = ("_", "PWD", "OLDPWD", "SHLVL")
_RESET_BY_SHELLS = r"IFS|OPTIND|OPTARG|PPID|LINENO|RANDOM|PS[124]|SHELLOPTS|BASHOPTS"
_NOT_AN_IDENTIFIER = r"\d.*|.*\W.*"

WORKER_IS_READY = "the worker is ready"
LISTEN_EVERY_S = 5.0
"""How often a worker on another host looks for halts."""

_SETUP_VARIABLE = "JOBTAPE_SETUP"
_FAILED = "the launch failed"
_RECEIPT = "the store would not take the receipt "
_BEGAN = host_name_in_sh() + 'echo "jobtape: the launch began on $jobtape_host at $(date +%s)" >&2\n'
_FAIL = f"""\
fail() {{ printf 'jobtape: {_FAILED} (%s): %s\\n' "$1" "$2" >&2; exit 125; }}
"""
# The key is hidden while --setup runs, since that may print its environment or trace its commands.
# The loop defines the caller's exported functions, such as `module`, which a plain sh has dropped on the way.
_SET_UP = f"""\
trap 'echo "jobtape: {_FAILED} (setup): --setup ended with exit $?" >&2; exit 125' EXIT
_setup=${{{_SETUP_VARIABLE}?}} _key=${KEY_VARIABLE} _worker=("$@"); set --; unset {_SETUP_VARIABLE} {KEY_VARIABLE}
for _carrier in "${{!{_CARRIER_PREFIX}@}}"; do
    [[ ${{!_carrier}} =~ ^BASH_FUNC_([^=]+)(%%|\\(\\))=(.*) ]] &&
        eval "${{BASH_REMATCH[1]}} ${{BASH_REMATCH[3]}}" && export -f "${{BASH_REMATCH[1]}}"
done
case $_setup in *module*|*ml\\ *) type module >/dev/null 2>&1 || . /etc/profile;; esac
eval "$_setup" || exit
{{ trap - EXIT; set +x; }} 2>/dev/null
{KEY_VARIABLE}=$_key exec "${{_worker[@]}}"
"""

SETUP, FOLDER, PYTHON, STORE, GPUS = "setup", "folder", "python", "store", "gpus"


def array_variables(shape: ArrayShape, index: str) -> dict[str, str]:
    """Returns what every scheduler tells an array's element, so that a script for any of them runs on any engine."""
    return {name: value for one in SCHEDULERS.values() for name, value in one.array_variables(shape, index).items()}


def tasks_environment(is_array: bool) -> dict[str, str]:
    """Returns the caller's environment, with what the scheduler and `--setup` have added to it."""
    arrived = own_environment()
    environment = {name: value for name, value in arrived.items() if not name.startswith(_CARRIER_PREFIX)}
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


class LaunchProgress(NamedTuple):
    """How far a launch came, the last time that it began. `stage` is the one that failed."""

    host: str | None = None
    began_us: int | None = None
    has_worker: bool = False
    stage: str | None = None
    problem: str | None = None
    receipt: WorkerReceipt | None = None


def launch_script(assignment: Assignment, location: Location, job_key: str) -> str:
    folder, python, quote = os.fsdecode(assignment.manifest.folder), sys.executable, shlex.quote
    arguments = (location.url, location.credentials, job_key, str(assignment.submission.number))
    worker = python_command("jobtape._batch.worker.process", *arguments)
    worker.insert(1, "-E")  # What --setup exports is for the tasks, and may be for another Python.
    if assignment.options.setup:
        worker = ["bash", "-c", _SET_UP, "setup", *worker]
    began = "" if runs_locally(assignment.options.engine) else _BEGAN  # A local driver knows this already.
    return (
        f"#!/bin/sh\n{began}{_FAIL}"
        f"cd {quote(folder)} || fail {FOLDER} {quote(f'cannot enter the working folder {folder}')}\n"
        f"[ -x {quote(python)} ] || fail {PYTHON} {quote(f'{python}, which runs jobtape, is not on this host')}\n"
        f"exec {shlex.join(worker)}\n"
    )


def launch_variables(assignment: Assignment, cipher: Cipher) -> dict[str, str]:
    """Returns the variables that a launch needs. They stay out of its script, which schedulers store and show."""
    environment, setup = own_environment(), assignment.options.setup
    hidden = filter(None, (scheduler.hidden_variables for scheduler in SCHEDULERS.values()))
    may_not_arrive = re.compile("|".join((_RESET_BY_SHELLS, _NOT_AN_IDENTIFIER, *hidden)), re.ASCII | re.DOTALL)
    altered = (name for scheduler in SCHEDULERS.values() for name in scheduler.altered_variables)
    names = [*_SET_BY_SHELLS, *altered, *filter(may_not_arrive.fullmatch, environment)]
    entries = (f"{name}={environment[name]}" if name in environment else name for name in names)
    carriers = {f"{_CARRIER_PREFIX}{number}": entry for number, entry in enumerate(entries)}
    return carriers | {KEY_VARIABLE: cipher.key.hex()} | ({_SETUP_VARIABLE: setup} if setup else {})


def failure_line(stage: str, problem: str) -> str:
    return f"{_FAILED} ({stage}): {problem}"


def receipt_line(receipt: WorkerReceipt) -> str:
    """Returns a receipt as a line of output, for when the store is away. Without it, tasks would run twice."""
    return _RECEIPT + records.encode(receipt).decode().strip()


def read_progress(output: bytes) -> LaunchProgress:
    progress = LaunchProgress()
    for line in re.findall(r"(?m)^jobtape: (.*)", output.decode(errors="replace")):
        if began := re.fullmatch(r"the launch began on (\S+) at (\d{1,12})?.*", line):
            progress = LaunchProgress(began[1], int(began[2]) * SECOND_US if began[2] else None)
        elif failed := re.fullmatch(rf"{_FAILED} \((\w+)\): (.*)", line):
            progress = progress._replace(stage=failed[1], problem=failed[2])
        elif line == WORKER_IS_READY:
            progress = progress._replace(has_worker=True)
        elif line.startswith(_RECEIPT):
            progress = progress._replace(receipt=records.decode(line.removeprefix(_RECEIPT).encode(), WorkerReceipt))
    return progress
