"""Slurm.

engine        submits job arrays, and asks squeue and sacct about them
limits        what a site allows, and which waits never end
options       what to say to sbatch
replies       what Slurm's answers mean
output_files  finds the output files that an older sacct does not name
steps         what a job has on each node, and what to say to srun
resubmit      submits the user's own script again
"""

import fcntl
import os
import re
from collections.abc import Callable, Sequence

from jobtape._format.launches import CANCELLED, ENDED, TIME_LIMIT, Report, Resources
from jobtape._format.records import Placement
from jobtape._schedulers.interface import RANK_VARIABLES, ArrayShape, Environment, Node, Scheduler, number_in

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch, extern and interactive steps are numbered from here.
_SHAPE_VARIABLES = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("MIN", "MAX", "COUNT", "STEP"))


class Slurm(Scheduler):
    name = "slurm"
    title = "Slurm"

    job_marker_variable = "SLURM_JOB_ID"
    variable_prefixes = ("SLURM_", "SLURMD_")
    rank_variables = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    host_name_in_sh = "$SLURMD_NODENAME"
    dead_node_pattern = r"(?m)^srun: error: Node failure on \S+"

    altered_variables = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", *_SHAPE_VARIABLES, "SLURM_CLUSTERS")
    hidden_variables = r"S(QUEUE|ACCT|CANCEL|INFO|CONTROL)_.*"

    has_history = True
    history_command = "sacct -j ID"
    output_file_hint = "slurm-{}.out"
    own_line_pattern = r"slurmstepd\S*:|srun:|\[[\d:.T-]+\]:? error:"
    counts_restarts = True
    clock_slack_s = 300  # Munge refuses clocks that are further apart.
    kill_lead_s = 5  # Slurm dates a job's end by its first signal.
    remembers_s = 300  # This is the default of MinJobAge.
    script_copy_pattern = r"/.*/slurm_script"
    directive_prefix = "#SBATCH"
    submit_folder_variable = "SLURM_SUBMIT_DIR"
    job_name_variable = "SLURM_JOB_NAME"

    def placement(self, environment: Environment) -> Placement | None:
        job_id = environment.get("SLURM_JOB_ID") or environment.get("SLURM_JOBID")
        if not job_id:
            return None
        array_id = environment.get("SLURM_ARRAY_JOB_ID")
        step = number_in(environment, "SLURM_STEP_ID", "SLURM_STEPID")
        if step is not None and step >= _FIRST_SPECIAL_STEP:
            step = None
        # A batch script has SLURM_PROCID=0 too, and is no rank.
        ranks = RANK_VARIABLES if step is None else (*RANK_VARIABLES, "SLURM_PROCID")
        return Placement(
            self.name,
            array_id or job_id,
            element_id=job_id if array_id else None,
            array_index=number_in(environment, "SLURM_ARRAY_TASK_ID"),
            step=step,
            rank=number_in(environment, *ranks),
            restarts=number_in(environment, "SLURM_RESTART_COUNT") or 0,
            nodes=environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST"),
            cluster=environment.get("SLURM_CLUSTER_NAME"),
            script_pid=number_in(environment, "SLURM_TASK_PID") if _is_batch_step(environment) else None,
        )

    def host_name(self, environment: Environment) -> str | None:
        return environment.get("SLURMD_NODENAME")

    def script_name(self, path: str, environment: Environment) -> str | None:
        # A job has the name of its script, unless it was given another.
        return environment.get("SLURM_JOB_NAME") if path.endswith("/slurm_script") else None

    def job_stamp(self, placement: Placement, environment: Environment) -> str | None:
        # Slurm does not tell a job when it was submitted, and each element and each run has a start of its own.
        # So all that an array's elements agree on is its shape.
        if placement.array_index is None:
            return None if placement.restarts else environment.get("SLURM_JOB_START_TIME")
        shape = [environment.get(name, "") for name in _SHAPE_VARIABLES]
        return f"array {' '.join(shape)}" if all(shape) else None

    def run_stamp(self, placement: Placement, environment: Environment) -> tuple[str | None, str | None]:
        return placement.cluster, environment.get("SLURM_JOB_START_TIME")

    def end_time_s(self, environment: Environment) -> int | None:
        return number_in(environment, "SLURM_JOB_END_TIME")

    def is_job_output(self, fd: int, is_inherited: Callable[[], bool]) -> bool:
        # Slurm appends to its file, and a shell's `>` does not.
        return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND) and is_inherited()

    def allocation(self, environment: Environment) -> dict[str, Node]:
        from jobtape._schedulers.slurm.steps import nodes_in

        return nodes_in(environment)

    def command_on(self, host: str, cpus: int, environment: Environment) -> list[str]:
        from jobtape._schedulers.slurm.steps import srun_command

        return srun_command(host, cpus, environment)

    def array_variables(self, shape: ArrayShape, index: str) -> dict[str, str]:
        numbers = map(str, (shape.least, shape.most, shape.count, shape.step))
        return dict(zip(_SHAPE_VARIABLES, numbers, strict=True), SLURM_ARRAY_TASK_ID=index)

    def task_variables(self, task: Environment, launch: Environment, is_array: bool) -> dict[str, str]:
        # Without SLURM_SUBMIT_DIR, a script's `cd $SLURM_SUBMIT_DIR` would go to the home folder.
        if not is_array:
            return {}
        job_id = launch.get("SLURM_ARRAY_JOB_ID") or launch.get("SLURM_JOB_ID")
        folder = {"SLURM_SUBMIT_DIR": task.get("SLURM_SUBMIT_DIR", os.getcwd())}
        return folder | ({"SLURM_ARRAY_JOB_ID": job_id} if job_id else {})

    def element_id(self, job_id: str, index: int) -> str:
        return f"{job_id}_{index}"

    def report_in(self, own_lines: Sequence[str], placement: Placement) -> Report | None:
        # Only a time limit and a cancel are the end for good. After any other kill, the job may have been requeued.
        killed = rf"\*\*\* JOB {placement.element_id or placement.job_id} ON \S+ CANCELLED AT \S+ (.*)\*\*\*"
        kills = [found[1].strip() for line in own_lines if (found := re.search(killed, line))]
        if kills and kills[-1] == "DUE TO TIME LIMIT":
            return Report(ENDED, "TIMEOUT, as its output file says", verdict=TIME_LIMIT)
        if kills and (not kills[-1] or kills[-1].startswith("DUE to SIGNAL")):
            return Report(ENDED, "CANCELLED, as its output file says", verdict=CANCELLED)
        return None

    def array_indices(self, environment: Environment) -> range:
        least, most, count, step = (number_in(environment, name) for name in _SHAPE_VARIABLES)
        if least is None or most is None or step is None:
            return range(0)
        indices = range(least, most + 1, step or 1)
        return indices if len(indices) == count else range(0)

    def allowance(self, environment: Environment) -> Resources:
        on_node = number_in(environment, "SLURM_CPUS_ON_NODE")
        cpus = on_node if _is_batch_step(environment) else number_in(environment, "SLURM_CPUS_PER_TASK")
        mib = number_in(environment, "SLURM_MEM_PER_NODE")
        mib = mib or (number_in(environment, "SLURM_MEM_PER_CPU") or 0) * (on_node or 0)
        start, end = number_in(environment, "SLURM_JOB_START_TIME"), self.end_time_s(environment)
        time_s = end - start if start and end and end > start else None  # Slurm has told these since 23.02.
        return Resources(cpus, mib << 20 or None, number_in(environment, "SLURM_GPUS_ON_NODE"), time_s)

    def array_size(self, environment: Environment) -> int:
        return number_in(environment, "SLURM_ARRAY_TASK_COUNT") or 0


def _is_batch_step(environment: Environment) -> bool:
    # salloc sets SLURM_TASK_PID too, and its allocation outlives the command.
    is_in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    return environment.get("ENVIRONMENT") == "BATCH" and not is_in_step
