"""What a scheduler's environment says about where this process was placed."""

import codecs
import os
import stat
from collections.abc import Callable, Mapping

import msgspec

from jobtape._format.records import Placement
from jobtape._system import linux

# torchrun's RANK comes first: under `srun torchrun`, all of a node's workers share one SLURM_PROCID.
_LAUNCHER_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # The batch, extern and interactive steps are numbered from here.


def find_placement(environment: Mapping[str, str]) -> Placement | None:
    """The innermost scheduler wins: a Ray cluster may itself run inside Slurm or LSF."""
    return _in_ray(environment) or _in_slurm(environment) or _in_lsf(environment)


def launcher_rank(environment: Mapping[str, str]) -> int | None:
    return _number(environment, *_LAUNCHER_RANKS)


def is_rays_log(fd: int) -> bool:
    """Whether it leads to a Ray job's driver log, and not to a pipe or a file that the entrypoint chose for data."""
    if _in_ray(os.environ) is None:
        return False
    try:
        if linux.is_available():
            return os.path.basename(os.readlink(f"/proc/self/fd/{fd}")).startswith("job-driver-")
        return stat.S_ISREG(os.fstat(fd).st_mode) and os.path.sameopenfile(fd, 2)
    except OSError:
        return False


def mender_for(fd: int) -> Callable[[bytes], bytes]:
    """Ray cannot serve a log with one byte that is not UTF-8, so there they become U+FFFD. No bytes mark the end."""
    if not is_rays_log(fd):
        return bytes
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda data: decoder.decode(data, final=not data).encode()


def _in_slurm(environment: Mapping[str, str]) -> Placement | None:
    job_id = environment.get("SLURM_JOB_ID") or environment.get("SLURM_JOBID")
    if not job_id:
        return None
    array_id = environment.get("SLURM_ARRAY_JOB_ID")
    step = _number(environment, "SLURM_STEP_ID", "SLURM_STEPID")
    if step is not None and step >= _SLURM_SPECIAL_STEPS:
        step = None
    # A batch script has SLURM_PROCID=0 too, and is no rank.
    ranks = _LAUNCHER_RANKS if step is None else (*_LAUNCHER_RANKS, "SLURM_PROCID")
    return Placement(
        "slurm",
        array_id or job_id,
        element_id=job_id if array_id else None,
        array_index=_number(environment, "SLURM_ARRAY_TASK_ID"),
        step=step,
        rank=_number(environment, *ranks),
        restarts=_number(environment, "SLURM_RESTART_COUNT") or 0,
        nodes=environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST"),
        cluster=environment.get("SLURM_CLUSTER_NAME"),
    )


def _in_lsf(environment: Mapping[str, str]) -> Placement | None:
    if not (job_id := environment.get("LSB_JOBID")):
        return None
    hosts = environment.get("LSB_MCPU_HOSTS", "").split()[::2] or environment.get("LSB_HOSTS", "").split()
    return Placement(
        "lsf",
        job_id,
        array_index=_number(environment, "LSB_JOBINDEX") or None,  # It is 0 outside arrays.
        rank=launcher_rank(environment),
        restarts=int(environment.get("LSB_RESTART") == "Y"),
        nodes=",".join(dict.fromkeys(hosts)) or None,
    )


def _in_ray(environment: Mapping[str, str]) -> Placement | None:
    try:
        config = msgspec.json.decode(environment["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        return Placement("ray", str(config["metadata"]["job_submission_id"]), rank=launcher_rank(environment))
    except (KeyError, TypeError, ValueError, msgspec.DecodeError):
        return None


def _number(environment: Mapping[str, str], *names: str) -> int | None:
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 12), None)
