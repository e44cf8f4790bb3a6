"""Grid Engine, in its Sun, Son of Grid Engine, Univa and Altair forms.

engine    submits array jobs, and follows them
script    the script that a launch runs, and the status that it leaves
options   what to say to qsub
history   finds out what became of a job that anyone submitted
client    runs Grid Engine's commands
replies   what Grid Engine's answers mean
resubmit  submits the user's own script again
spool     reads a running job's options from its spool folder
"""

import os
from collections.abc import Callable

from jobtape._format.records import Placement
from jobtape._schedulers.interface import (
    RANK_VARIABLES,
    ArrayShape,
    Environment,
    Node,
    Scheduler,
    leads_to,
    nodes_of,
    number_in,
)
from jobtape._system import host

_SPOOL_VARIABLE = "SGE_JOB_SPOOL_DIR"
_ARRAY_VARIABLES = ("SGE_TASK_ID", "SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")


class GridEngine(Scheduler):
    name = "sge"
    title = "Grid Engine"

    job_marker_variable = _SPOOL_VARIABLE  # Many other programs set JOB_ID.
    variable_prefixes = ("SGE_",)
    host_name_in_sh = f"${{{_SPOOL_VARIABLE}:+${{HOSTNAME%%.*}}}}"

    altered_variables = _ARRAY_VARIABLES

    has_history = True
    history_command = "qacct -j ID"
    output_file_hint = "NAME.o{}"
    kill_lead_s = 65  # With -notify, the warning comes a minute before the kill by default.
    remembers_s = 3600  # Sites rotate the accounting file, but seldom more than once a day.
    script_copy_pattern = r"/.*/job_scripts/\d+"
    directive_prefix = "#$"
    submit_folder_variable = "SGE_O_WORKDIR"
    job_name_variable = "JOB_NAME"

    def placement(self, environment: Environment) -> Placement | None:
        if not is_in_job(environment):
            return None
        return Placement(
            self.name,
            environment["JOB_ID"],
            array_index=number_in(environment, "SGE_TASK_ID"),  # It is `undefined` outside arrays.
            rank=number_in(environment, *RANK_VARIABLES),
            restarts=min(number_in(environment, "RESTARTED") or 0, 1),  # It is a flag, and not a count.
            nodes=self.host_name(environment) if environment.get("NHOSTS") == "1" else None,
            cluster=environment.get("SGE_CLUSTER_NAME"),
        )

    def host_name(self, environment: Environment) -> str | None:
        # A job of several hosts may have copied HOSTNAME from its first, so there the host's own name counts.
        if not is_in_job(environment):
            return None
        name = environment.get("HOSTNAME") if environment.get("NHOSTS") == "1" else None
        return short_name(name or os.uname().nodename)

    def job_stamp(self, placement: Placement, environment: Environment) -> str | None:
        # Rescheduling one task resets the whole job's time of submission, so an array's tasks may not agree on it.
        is_single_run = placement.array_index is None and not placement.restarts
        return _submission_time(environment) if is_single_run else None

    def run_stamp(self, placement: Placement, environment: Environment) -> tuple[str | None, str | None]:
        return placement.cluster, _submission_time(environment)

    def is_job_output(self, fd: int, is_inherited: Callable[[], bool]) -> bool:
        return leads_to(fd, os.environ.get("SGE_STDOUT_PATH", ""))

    def allocation(self, environment: Environment) -> dict[str, Node]:
        rows = [line.split() for line in host.read_text(environment.get("PE_HOSTFILE", "")).splitlines()]
        own = [self.host_name(environment) or "", environment.get("NSLOTS", "1")]
        return nodes_of((short_name(row[0]), row[1]) for row in rows or [own] if len(row) > 1)

    def command_on(self, host: str, cpus: int, environment: Environment) -> list[str]:
        return [] if host == self.host_name(environment) else ["qrsh", "-inherit", "-nostdin", "-V", host]

    def array_variables(self, shape: ArrayShape, index: str) -> dict[str, str]:
        return dict(zip(_ARRAY_VARIABLES, map(str, (index, shape.least, shape.most, shape.step)), strict=True))

    def task_variables(self, task: Environment, launch: Environment, is_array: bool) -> dict[str, str]:
        # Without SGE_O_WORKDIR, a script's `cd $SGE_O_WORKDIR` would go to the home folder.
        if is_array:
            return {"SGE_O_WORKDIR": task.get("SGE_O_WORKDIR", os.getcwd())}
        return {name: task.get(name, "undefined") for name in _ARRAY_VARIABLES if is_in_job(task)}

    def options_of_job(self, environment: Environment) -> list[str] | None:
        from jobtape._schedulers.sge.spool import options_in

        return options_in(environment[_SPOOL_VARIABLE])

    def array_indices(self, environment: Environment) -> range:
        first, last, step = (number_in(environment, name) for name in _ARRAY_VARIABLES[1:])
        return range(first, last + 1, step) if first and last and step else range(0)


def is_in_job(environment: Environment) -> bool:
    return bool(environment.get(_SPOOL_VARIABLE) and number_in(environment, "JOB_ID"))


def short_name(host_name: str) -> str:
    """Drops a host's domain, which Grid Engine's commands and a job's login shell each show or not as they like."""
    return host_name.partition(".")[0]


def _submission_time(environment: Environment) -> str | None:
    """Reads the time of submission from the job's spool folder, since no variable has it."""
    config = host.read_text(f"{environment.get(_SPOOL_VARIABLE)}/config")
    return config.partition("\nsubmission_time=")[2].partition("\n")[0] or None
