"""What to say to sbatch, and in what environment."""

import math
import os
import re
from collections.abc import Collection

from jobtape._base.units import MIB
from jobtape._format.launches import Resources
from jobtape._schedulers import commands
from jobtape._schedulers.hostlists import expand_hosts
from jobtape._schedulers.interface import INDEX_VARIABLE, Rejected, Request

SINFO_FORMAT = "%N|%P|%T|%c|%m|%G"

_FILTERS = ("SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_", "SCONTROL_")
# The rest of SBATCH_* are the user's own defaults, such as an account.
_OURS_TO_SET = re.compile(r"SBATCH_(ARRAY_INX|WAIT|NO_REQUEUE|GET_USER_ENV|INPUT|CLUSTERS)")
_OF_THE_CALLERS_JOB = re.compile(
    r"(SLURMD?|SRUN)_(?!(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_SOCKET)$).*|SBATCH_\w+_BIND\w*"
)
_FORBIDDEN = {
    "--clusters": "set SLURM_CLUSTERS instead, so that every command asks the same cluster",
    "--wait": "jobtape does the waiting",
    "--test-only": "use --dry-run",
    "--wrap": "jobtape writes the script",
}
_SHORT = {"-M": "--clusters", "-W": "--wait"}
_OVERRIDES = {
    "time_s": ("--time", "-t", "--time-min"),
    "memory_bytes": ("--mem",),
    "cpus": ("--cpus-per-task", "-c"),
    "gpus": ("--gres",),
}
_UP = re.compile(r"(idle|mixed|allocated|completing|planned)[-+~#%]*")


def environment() -> dict[str, str]:
    """Returns our environment, less what would filter a listing or pass our own allocation on to a launch."""
    is_in_job = "SLURM_JOB_ID" in os.environ or "SLURM_JOBID" in os.environ
    clusters = os.environ.get("SBATCH_CLUSTERS")
    return ({"SLURM_CLUSTERS": clusters} if clusters else {}) | {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(_FILTERS) or _OURS_TO_SET.fullmatch(name))
        and not (is_in_job and _OF_THE_CALLERS_JOB.fullmatch(name))
    }


def script(request: Request) -> str:
    index = "$SLURM_ARRAY_TASK_ID" if request.size > 1 else "0"
    return f"#!/bin/sh\nexport {INDEX_VARIABLE}={index}\n{request.script}"


def sbatch_command(request: Request, known_hosts: Collection[str]) -> list[str]:
    # Later options win, so the user's arguments can change the resources, but not how launches are tracked.
    wanted = request.resources
    for word in wanted.arguments:
        if advice := _FORBIDDEN.get(_SHORT.get(word[:2], word.partition("=")[0])):
            raise Rejected(f"--engine-arg {word} cannot be used: {advice}")
    if "\\" in request.folder:
        raise Rejected(f"Slurm cannot write an array's output to a path with a backslash: {request.folder}")
    excluded, arguments = commands.take_option(wanted.arguments, "--exclude", "-x")
    exports, arguments = commands.take_option(arguments, "--export")
    export = exports[-1] if exports else "ALL"
    if request.variables and export != "ALL":  # The request's own variables must get through, whatever else does.
        export = ",".join([*([] if export.upper() in ("NONE", "NIL") else [export]), *request.variables])
    excluded += [host for host in expand_hosts(",".join(wanted.exclude)) if host in known_hosts]
    # A single launch is no array, since a site may forbid them.
    output = f"{request.folder.replace('%', '%%')}/{request.name}.{'%A.%a' if request.size > 1 else '%j.0'}.out"
    tracking = {
        "open-mode": "append",
        "job-name": request.name,
        "array": request.size > 1 and f"0-{request.size - 1}%{request.at_once}",
        "output": output,
        "error": output,
        "exclude": ",".join(filter(None, excluded)),
    }
    return [
        *("sbatch", "--parsable", "--ignore-pbs", f"--export={export}", "--nodes=1", "--ntasks=1"),
        *resource_options(wanted),
        *arguments,
        *(f"--{name}={value}" for name, value in tracking.items() if value),
    ]


def resource_options(wanted: Resources) -> list[str]:
    resources = {
        "cpus-per-task": wanted.cpus,
        "mem": wanted.memory_bytes and f"{math.ceil(wanted.memory_bytes / MIB)}M",
        "gres": wanted.gpus and f"gpu:{wanted.gpus}",  # --gpus needs a select plugin that not every site has.
        "time": wanted.time_s and math.ceil(wanted.time_s / 60),
        "partition": wanted.queue,
        "account": wanted.account,
    }
    return [f"--{name}={value}" for name, value in resources.items() if value]


def chosen(wanted: Resources, name: str, own_value: str | None, *short: str) -> str | None:
    """Returns the value that sbatch will use for an option: the user's argument, or ours, or else SBATCH_NAME."""
    arguments = commands.take_option(wanted.arguments, f"--{name}", *short)[0]
    return next(filter(None, reversed([os.environ.get(f"SBATCH_{name.upper()}"), own_value, *arguments])), None)


def overridden(wanted: Resources) -> list[str]:
    """Returns the fields of a request that the user's own arguments replace."""
    return [field for field, spellings in _OVERRIDES.items() if commands.take_option(wanted.arguments, *spellings)[0]]


def suitable_hosts(sinfo_rows: list[list[str]], wanted: Resources) -> list[str] | None:
    def given(*spellings: str) -> list[str]:
        return commands.take_option(wanted.arguments, *spellings)[0]

    narrowing = ("SBATCH_CONSTRAINT", "SBATCH_RESERVATION", "SBATCH_GRES")
    if given("--constraint", "-C", "--reservation", "--gres", "--gpus", "-G") or any(map(os.environ.get, narrowing)):
        return None
    queue = chosen(wanted, "partition", wanted.queue, "-p")
    listed, excluded = (set(expand_hosts(",".join(given(*one)))) for one in (("--nodelist", "-w"), ("--exclude", "-x")))
    hosts = {
        host: None
        for host, partition, state, cpus, memory_mib, gres in sinfo_rows
        if (partition.rstrip("*") in queue.split(",") if queue else partition.endswith("*"))
        and _UP.fullmatch(state)
        and int(cpus) >= (wanted.cpus or 0)
        and int(memory_mib) * MIB >= (wanted.memory_bytes or 0)
        and sum(map(int, re.findall(r"\bgpu:(?:[^:,(]+:)*(\d{1,4})", gres))) >= (wanted.gpus or 0)
    }
    return [host for host in hosts if host not in excluded and (not listed or host in listed)]
