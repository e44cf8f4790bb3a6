"""LSF, and its open-source relative volclava.

engine    submits job arrays, and asks about them
client    runs LSF's commands, in whichever dialect the site has
options   what to say to bsub
replies   what LSF's answers mean
resubmit  submits the user's own script again
"""

import os
import re
import signal
from collections.abc import Callable

from jobtape._format.launches import Resources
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


class Lsf(Scheduler):
    name = "lsf"
    title = "LSF"

    job_marker_variable = "LSB_JOBID"
    variable_prefixes = ("LSB_",)
    host_name_in_sh = "${LSB_MCPU_HOSTS%% *}"
    time_limit_signal = signal.SIGUSR2

    altered_variables = ("LSB_JOBINDEX", "LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP", "LSB_NTRIES")
    hidden_variables = r"BSUB_QUIET\d*"

    has_history = True
    history_command = "bhist -l ID"
    output_file_hint = "FILE (what bsub -o named)"
    own_line_pattern = r"TERM_[A-Z_]+:"
    report_pattern = r"(?ms)^Sender: .*?^The output \(if any\)[^\n]*\n"
    clock_slack_s = 86400  # LSF gives times in some host's own time zone.
    kill_lead_s = 60  # LSF dates a job's end by the last process to go.
    script_copy_pattern = r"/.*/\d+\.\d+(\.\d+)?\.shell"
    directive_prefix = "#BSUB"
    submit_folder_variable = "LS_SUBCWD"
    job_name_variable = "LSB_JOBNAME"

    def placement(self, environment: Environment) -> Placement | None:
        if not (job_id := environment.get("LSB_JOBID")):
            return None
        hosts = _hosts_in(environment) or environment.get("LSB_HOSTS", "").split()
        return Placement(
            self.name,
            job_id,
            array_index=number_in(environment, "LSB_JOBINDEX") or None,  # It is 0 outside arrays.
            rank=number_in(environment, *RANK_VARIABLES),
            restarts=int(environment.get("LSB_RESTART") == "Y"),
            nodes=",".join(dict.fromkeys(hosts)) or None,
        )

    def host_name(self, environment: Environment) -> str | None:
        # LSF lists a job's hosts. The job's script runs on the first, and only what `blaunch` starts on any other.
        hosts, own = _hosts_in(environment), os.uname().nodename.partition(".")[0]
        first = hosts[0] if hosts and "LSF_PM_TASKID" not in environment else None
        return next((name for name in hosts if name.partition(".")[0] == own), first)

    def job_stamp(self, placement: Placement, environment: Environment) -> str | None:
        # A job's file is named SUBMIT_TIME.ID or SUBMIT_TIME.ID.INDEX.
        submitted = re.search(r"(?:^|/)(\d{9,11})\.\d[^/]*$", environment.get("LSB_JOBFILENAME", ""))
        return submitted[1] if submitted and not placement.restarts else None

    def run_stamp(self, placement: Placement, environment: Environment) -> tuple[str | None, str | None]:
        return environment.get("LSB_EXEC_CLUSTER"), environment.get("LSB_JOBFILENAME")

    def is_job_output(self, fd: int, is_inherited: Callable[[], bool]) -> bool:
        # LSF holds a job's output beside its script until it ends, unless the site has it written directly.
        paths = (os.environ.get("LSB_OUTPUTFILE", ""), os.environ.get("LSB_JOBFILENAME", "") + ".out")
        return any(leads_to(fd, path) for path in paths)

    def allocation(self, environment: Environment) -> dict[str, Node]:
        words = environment.get("LSB_MCPU_HOSTS", "").split()
        return nodes_of(zip(words[::2], words[1::2], strict=False))

    def command_on(self, host: str, cpus: int, environment: Environment) -> list[str]:
        return [] if host == self.host_name(environment) else ["blaunch", "-n", host]

    def array_variables(self, shape: ArrayShape, index: str) -> dict[str, str]:
        return {"LSB_JOBINDEX": index, "LSB_JOBINDEX_END": str(shape.most), "LSB_JOBINDEX_STEP": str(shape.step)}

    def task_variables(self, task: Environment, launch: Environment, is_array: bool) -> dict[str, str]:
        # LSF tells a job that is no array that its index is 0.
        return {"LSB_JOBINDEX": task.get("LSB_JOBINDEX", "0")} if "LSB_JOBID" in task else {}

    def allowance(self, environment: Environment) -> Resources:
        is_rank = number_in(environment, *RANK_VARIABLES) is not None
        return Resources(cpus=None if is_rank else number_in(environment, "LSB_DJOB_NUMPROC"))

    def element_id(self, job_id: str, index: int) -> str:
        return f"{job_id}[{index}]"


def _hosts_in(environment: Environment) -> list[str]:
    return environment.get("LSB_MCPU_HOSTS", "").split()[::2]
