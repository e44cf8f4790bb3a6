"""What a job has on each of its nodes, and the srun command that takes all of that for one step."""

import functools
import re

from jobtape._base.units import MIB
from jobtape._schedulers import commands
from jobtape._schedulers.hostlists import expand_hosts
from jobtape._schedulers.interface import DEADLINE_S, Environment, Node, Unanswered, number_in
from jobtape._schedulers.slurm import options

# srun reads its options from these, which describe the job's tasks and not our step.
_STEP_OPTIONS = re.compile(
    r"SRUN_\w+|SLURM_(NTASKS\w*|NPROCS|\w+_PER_(TASK|GPU|SOCKET)|MEM_PER_\w+|GPUS(_PER_NODE)?|\w+_BIND\w*|HINT|EXACT|"
    r"EXCLUSIVE|DISTRIBUTION|LABELIO|STD(IN|OUT|ERR)MODE)"
)
_GPUS_NOT_BY_NODE = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET")


def nodes_in(environment: Environment) -> dict[str, Node]:
    hosts = expand_hosts(environment.get("SLURM_JOB_NODELIST", ""))
    runs = re.findall(r"(\d{1,6})(?:\(x(\d{1,6})\))?", environment.get("SLURM_JOB_CPUS_PER_NODE", ""))  # 8(x2),4
    cpus = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    per_node, per_cpu = (number_in(environment, f"SLURM_MEM_PER_{unit}") or 0 for unit in ("NODE", "CPU"))
    return {host: Node(own, (per_node or per_cpu * own) * MIB or None) for host, own in zip(hosts, cpus, strict=False)}


def srun_command(host: str, cpus: int, environment: Environment) -> list[str]:
    unset = [f"-u{name}" for name in environment if _STEP_OPTIONS.fullmatch(name)]
    step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", "--whole", "--mem=0", "--cpu-bind=none"]
    if any(map(environment.get, _GPUS_NOT_BY_NODE)):  # A step would inherit that, and get too few or be refused.
        gpus = gpus_by_host(_details_of(environment.get("SLURM_JOB_ID", ""))).get(host)
        step.append(f"--gres=gpu:{gpus}" if gpus else "--gres=none")
    srun = ("srun", *step, "--mpi=none", "--export=ALL", "--input=none", "--job-name=jobtape")
    return ["env", *unset, *srun, "env", f"SLURM_CPUS_PER_TASK={cpus}"]


def gpus_by_host(details: str) -> dict[str, int]:
    """Reads a job's details, which have lines such as `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0-1)`."""
    return {
        host: sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)*?(?::|\(CNT:)(\d{1,4})(?=[(),]|$)", gres)))
        for hosts, gres in re.findall(r"(?m)^\s*Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details)
        for host in expand_hosts(hosts)
    }


@functools.cache
def _details_of(job_id: str) -> str:
    reply = commands.run(("scontrol", "--details", "show", "job", job_id), options.environment(), DEADLINE_S)
    if reply.status:
        raise Unanswered(reply.complaint)
    return reply.out
