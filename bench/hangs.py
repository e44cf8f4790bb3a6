"""Whether `why` names the rank and the line of staged hangs on Slurm, and leaves quiet healthy jobs alone.

HANG_CASES chooses cases by patterns, as in 'torch.* c.wrong_tag'. HANG_AT_ONCE is how many run together, up to 4, and
HANG_QUIET_S is how long a healthy job stays quiet. Each case's result goes to stderr, with what `why` said of a miss.
"""

import concurrent.futures
import contextlib
import fnmatch
import importlib.util
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from bench.batches import slurm
from bench.hang_jobs import FOLDER, HANGS, HEALTHY, PROGRAMS
from bench.harness import benchmark, row, seconds

STALL_S = 10
WITHIN_S = 30

_POLL_S = 2
_START_S = 180
_LAUNCHERS = {
    "alone": "{record} {program}",
    "srun-each": "srun {record} {program}",
    "srun-mpi-each": "srun --mpi=pmix {record} {program}",
    "mpirun": "{record} {mpirun} {program}",
    "mpirun-each": "{mpirun} {record} {program}",
    "torchrun": "{record} {torchrun} {program}",
    "torchrun-each": "{torchrun} {record} {program}",
}
# The testbed's network has only loopback, which Open MPI does not use between nodes. So its jobs have one node.
_SCRIPT = """#!/bin/bash
export QUIET_S={quiet_s} OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
export MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + SLURM_JOB_ID)) GLOO_SOCKET_IFNAME=lo TORCH_CPP_LOG_LEVEL=ERROR
export OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export OMPI_MCA_ras=^slurm OMPI_MCA_plm=isolated OMPI_MCA_ess_singleton_isolated=1
exec {command}
"""


class Score(NamedTuple):
    found_s: float | None
    """From the threshold to the right finding."""
    was_wrong_first: bool
    is_in_stacks: bool


@benchmark("slurmctld", "mpicc", "mpirun", "curl", "flock")
def hangs(bench):
    if missing := [name for name in ("torch", "mpi4py", "numpy") if not importlib.util.find_spec(name)]:
        yield "hangs", f"not run: needs {', '.join(missing)}", "", ""
        return
    patterns = os.environ.get("HANG_CASES", "*").split()
    cases = [case for case in HANGS + HEALTHY if any(fnmatch.fnmatch(case.title, one) for one in patterns)]
    if not cases:
        sys.exit(f"no such case; there are {', '.join(case.title for case in HANGS + HEALTHY)}")

    def score(case):
        record = ["jobtape", "run", "--stall", f"{STALL_S}s", "--spool", f"{cluster.local}/spool", *case.options, "--"]
        with submitted(bench.work, case, record) as job:
            return (_score_hang if case in HANGS else _score_healthy)(job)

    at_once = int(os.environ.get("HANG_AT_ONCE", 3))
    with testbed(bench.work) as cluster, concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        results = dict(zip(cases, pool.map(score, cases), strict=True))
    if scores := {case: result for case, result in results.items() if case in HANGS}:
        yield from _hang_rows(scores)
    if healthy := [result for case, result in results.items() if case in HEALTHY]:
        alarms, successes = map(sum, zip(*healthy, strict=True))
        yield row("Alarms on quiet healthy jobs", f"{alarms} of {len(healthy)}", "0", not alarms)
        yield row("Those that still succeed", f"{successes} of {len(healthy)}", "All", successes == len(healthy))


def _hang_rows(scores):
    found = [score.found_s for score in scores.values() if score.found_s is not None]
    work = f"Right rank and line, within {WITHIN_S} s of the threshold"
    yield row(work, f"{len(found)} of {len(scores)}", "≥ 38 of 40", len(found) * 40 >= 38 * len(scores))
    for kind in PROGRAMS:
        if rights := [score.found_s is not None for case, score in scores.items() if case.kind == kind]:
            yield f"The same: {kind}", f"{sum(rights)} of {len(rights)}", "", ""
    if found:
        measured = f"median {seconds(statistics.median(found))}, at most {seconds(max(found))}"
        yield "From the threshold to the right finding", measured, "", ""
    wrong = sum(score.was_wrong_first for score in scores.values())
    yield "The first finding was a wrong one", f"{wrong} of {len(scores)}", "", ""
    if shown := [score.is_in_stacks for case, score in scores.items() if not case.command]:
        yield "`stacks` has the line in its first group", f"{sum(shown)} of {len(shown)}", "", ""


def _score_hang(job):
    case, wrong, found_s = job.case, [], None
    while job.is_alive() and job.quiet_s() < STALL_S + WITHIN_S:
        if job.quiet_s() >= STALL_S and (finding := job.hang()):
            if _is_right(case, finding):
                found_s = job.quiet_s() - STALL_S
                break
            wrong.append(finding["summary"])
        time.sleep(_POLL_S)
    if found_s is not None and found_s > WITHIN_S:
        found_s = None
    groups = [] if case.command else job.ask("stacks").get("groups", [])
    places = [f"{os.path.basename(one['file'] or '')}:{one['line']}" for group in groups[:1] for one in group["frames"]]
    if found_s is None:
        rank = "" if case.odd is None else f"rank {case.odd} in "
        job.report(f"MISSED {rank}{case.place}", job.account())
    else:
        job.report(f"right after {found_s:.0f} s", *(f"but first: {summary}" for summary in wrong[:1]))
    return Score(found_s, bool(wrong), case.place in places)


def _is_right(case, finding):
    """Tells whether the summary or the telling line has the place, and the finding blames the odd rank alone.

    The tasks are the blamed ranks where each has a tape. Inside one tape, the rank that the summary names first is.
    """
    said = "\n".join([finding["summary"], *(one["text"] for one in finding["evidence"][:1])])
    if not re.search(rf"\b{re.escape(case.place)}\b", said):
        return False
    if case.odd is None:
        return True
    if case.launcher.endswith("-each"):
        return [task.rpartition(".r")[2] for task in finding["tasks"]] == [str(case.odd)]
    return re.findall(r"\branks? (\d+(?:(?:-|, ?| and )\d+)*)", finding["summary"])[:1] == [str(case.odd)]


def _score_healthy(job):
    """Returns whether there was an alarm, while the job ran or after it, and whether the job succeeded."""
    alarm = None
    while job.is_alive() and job.quiet_s() < _quiet_s() + _START_S:
        if not alarm and job.quiet_s() >= STALL_S:
            alarm = job.hang()
        time.sleep(_POLL_S)
    alarm = alarm or job.hang()
    has_succeeded = job.state() == "COMPLETED"
    if alarm:
        job.report("ALARM", json.dumps(alarm))
    if not has_succeeded:
        job.report("DID NOT SUCCEED", job.account())
    elif not alarm:
        job.report("left alone")
    return bool(alarm), has_succeeded


def _quiet_s():
    return int(os.environ.get("HANG_QUIET_S", 30))


@contextlib.contextmanager
def testbed(work):
    """Builds the C program and starts Slurm, which must not take a busy node for a dead one."""
    build = ["mpicc", "-g", "-O0", "-rdynamic", "-o", work / "solver", FOLDER / PROGRAMS["c"]]
    subprocess.run(build, check=True)
    with slurm("SlurmdTimeout=300\nMessageTimeout=60") as cluster:
        yield cluster


@contextlib.contextmanager
def submitted(work, case, record):
    """Yields a case's job once it has begun or failed, and then cancels it. `record` goes before what is recorded."""
    source = str(FOLDER / PROGRAMS[case.kind])
    program = {"c": [str(work / "solver")], "shell": ["bash", source]}.get(case.kind, [sys.executable, source])
    torchrun = f"{shlex.quote(sys.executable)} -m torch.distributed.run --master-port=$MASTER_PORT --no-python"
    command = _LAUNCHERS[case.launcher].format(
        record=shlex.join(record),
        program=shlex.join([*program, case.name, str(-1 if case.odd is None else case.odd)]),
        mpirun=f"mpirun --allow-run-as-root --oversubscribe --bind-to none -n {case.ranks}",
        torchrun=f"{torchrun} --nproc-per-node={case.ranks}",
    )
    folder = work / case.title
    folder.mkdir()
    (folder / "stdout").touch()
    (folder / "job.sh").write_text(_SCRIPT.format(quiet_s=_quiet_s(), command=command))
    nodes = min(case.ranks, 3) if case.launcher == "srun-each" else 1
    tasks = case.ranks if case.launcher.startswith("srun") else 1
    sbatch = f"sbatch --parsable --overcommit -N {nodes} -n {tasks} --mem=2000 -o stdout -e stderr job.sh"
    job = Job(case, folder, subprocess.check_output(sbatch.split(), cwd=folder, text=True).strip())
    try:
        deadline = time.monotonic() + _START_S
        while (folder / "stdout").read_text().count("begun") < case.ranks and job.is_alive():
            if time.monotonic() > deadline:
                break
            time.sleep(1)
        yield job
    finally:
        subprocess.run(["scancel", "--quiet", job.id])


class Job:
    def __init__(self, case, folder, job_id):
        self.case, self.folder, self.id = case, folder, job_id

    def state(self):
        return subprocess.check_output(["squeue", "-h", "-t", "all", "-j", self.id, "-o", "%T"], text=True).strip()

    def is_alive(self):
        return self.state() in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")

    def quiet_s(self):
        return time.time() - (self.folder / "stdout").stat().st_mtime

    def ask(self, command):
        """Returns what a command of jobtape's says of the job, or nothing if it cannot answer."""
        return json.loads(self._jobtape(command, "--json").stdout or "{}")

    def hang(self):
        return next((one for one in self.ask("why").get("findings", []) if one["cause"] == "hang"), None)

    def account(self):
        """Returns the job's state, what `why` says, and the end of the job's stderr."""
        why, stderr = self._jobtape("why"), self.folder / "stderr"
        return f"{self.state()}\n{why.stdout}{why.stderr}{stderr.read_text()[-1000:] if stderr.exists() else ''}"

    def report(self, result, *details):
        lines = [f"{self.case.title} ({self.case.launcher}): {result}", *"\n".join(details).splitlines()]
        sys.stderr.write("\n    ".join(lines) + "\n")

    def _jobtape(self, command, *options):
        return subprocess.run(["jobtape", command, f"slurm-{self.id}", *options], capture_output=True, text=True)
