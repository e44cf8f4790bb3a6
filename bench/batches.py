"""Many short tasks: here, on a real three-node Slurm, and a hundred thousand at once."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil

from bench.harness import MIB, benchmark, ratio_row, row, seconds

_SUBMITIT = """
import submitit, subprocess
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(array_parallelism=6, time=5)
for job in executor.map_array(subprocess.check_call, [["echo", str(number)] for number in range(200)]):
    job.result()
"""


def faster_row(work, ours_s, peer, peer_s, at_least):
    measured = f"{peer_s / ours_s:.1f}x faster than {peer} ({seconds(ours_s)} to {seconds(peer_s)})"
    return row(work, measured, f"≥ {at_least}x", peer_s / ours_s >= at_least)


@contextlib.contextmanager
def slurm(conf=""):
    from clusters import SlurmTestbed

    cluster, path = SlurmTestbed(accounting=False, cgroups=False, conf=conf), os.environ["PATH"]
    os.environ["PATH"] = f"{cluster.folder}/bin:{cluster.folder}/local/bin:{path}"
    try:
        yield cluster
    finally:
        os.environ["PATH"] = path
        cluster.close()


def jobtape_json(*arguments):
    return json.loads(subprocess.check_output(["jobtape", *arguments, "--json"], stderr=subprocess.DEVNULL))


@benchmark("parallel")
def map_local(bench):
    ours, xargs, parallel = bench.medians(
        5,
        "jobtape map -j 2 --array 1-2000 -- echo {}",
        "seq 2000 | xargs -P 2 -n 1 echo > output",
        "seq 2000 | parallel --will-cite -j 2 --results results --joblog joblog echo {}",
        clear=True,
    )
    yield ratio_row("2,000 short tasks, local, with logs", ours, "xargs -P", xargs, 1.25)
    yield faster_row("The same", ours, "GNU parallel --results --joblog", parallel, 3.3)


@benchmark("slurmctld")
def map_slurm(bench):
    with slurm():
        (ours,) = bench.medians(3, "jobtape map --on slurm -j 6 --array 1-200 -- echo {}")
        done = 'while [ -n "$(squeue -h)" ]; do sleep 0.1; done'
        array = bench.time(f"sbatch --array 1-200%6 --wrap 'echo $SLURM_ARRAY_TASK_ID'; {done}")
        yield faster_row("200 short tasks on Slurm, -j 6", ours, "an sbatch array", array, 4)
        yield faster_row("The same", ours, "submitit", bench.time([sys.executable, "-c", _SUBMITIT]), 20)


@benchmark("slurmctld")
def bad_node(bench):
    with slurm() as cluster:
        cluster.install("align", "sleep 1", ["n1", "n3"])
        bench.time("jobtape map --job j --on slurm --array 1-30 -- align {} || true")
    (job,), (found, *_) = jobtape_json("ls"), jobtape_json("why", "j")["findings"]
    succeeded = job["counts"].get("succeeded", 0)
    holds = succeeded == 30 and "align" in found["summary"] and found["hosts"] == ["n2"]
    measured = f'{succeeded} succeeded; "{found["summary"]}", {found["spread"]}'
    yield row("30 tasks, one node of three lacking the command", measured, "All; the program and the node", holds)


@benchmark("slurmctld")
def map_large(bench):
    with slurm():
        bench.time("jobtape map --job one --on slurm --array 1-1 -- echo {}")
        command = "jobtape map --job large --on slurm -j 4 --chunk 1000 --array 1-100000 -- echo {}"
        driver, peak_bytes = psutil.Popen(command.split(), stderr=subprocess.DEVNULL), 0
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(peak_bytes, driver.memory_info().rss)
            time.sleep(0.05)
    assert driver.wait() == 0
    work = "100,000 tasks in 100 launches"
    count = len(list(bench.store.glob("jobs/large-*/**/*")))
    yield row(f"{work}: files and folders", str(count), "≤ 500", count <= 500)
    yield row("The same: the driver's memory", f"{peak_bytes / MIB:.0f} MiB", "≤ 300 MiB", peak_bytes <= 300 * MIB)
    large, one = bench.medians(11, "jobtape logs large/15000", "jobtape logs one/1")
    yield ratio_row("The same: logs JOB/TASK", large, "a one-task job", one, 2)
