"""Uneven tasks with GPUs, while workers, recorders and drivers are killed at random.

`make soak` runs it long. SOAK_ATTEMPTS and SOAK_SEED choose how long, and which kills come when.
"""

import collections
import contextlib
import os
import random
import shlex
import subprocess
import time

import psutil
import pytest
from support import JOBTAPE, needs, sh, wait_for

from jobtape._base.settings import Settings
from jobtape._batch.attempt_index import AttemptIndex
from jobtape._jobs.catalog import Catalog

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), needs("flock")]

TASKS, SEED = int(os.environ.get("SOAK_ATTEMPTS", "300")) // 10, int(os.environ.get("SOAK_SEED", "0"))
# The lock lasts as long as any process of the task does.
TASK = """echo "$JOBTAPE_REF" >> ran; gpu=$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES
[ "$1" = slurm ] || { exec 9> "gpu-$gpu"; flock -n 9 || echo "$gpu" >> booked-twice; }; sleep "$0" """


def victims(jt):
    return jt.processes(lambda process: process.name().startswith("jobtape"))


@pytest.mark.parametrize("on", ["local", "slurm", "allocation"])
def test_dying_slots_lose_no_task_and_share_no_gpu(jt, request, monkeypatch, on):
    slurm = request.getfixturevalue("slurm") if on != "local" else None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    chance, kills = random.Random(SEED), 0
    lengths = sorted(chance.choice([0, 0, 0.02, 0.2, 0.2, 1]) for _ in range(TASKS))
    options = ["-j", "4"] if on == "slurm" else ["--gpus", "1"]
    words = ["map", "--job", "j", "--on", on, "--retries", "99", *options, "--", *sh(TASK), "{}", on, ":::", *lengths]
    # Whenever the driver is killed, `wait` takes over.
    script = f"{shlex.join([JOBTAPE, *map(str, words)])} || until {JOBTAPE} wait j; do sleep 0.2; done; touch over"
    (jt.folder / "script").write_text(f"#!/bin/sh\n{script}\n")
    starter = ["sbatch", "--nodes=3", "--exclusive"] if on == "allocation" else ["sh"]
    with subprocess.Popen([*starter, "script"], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT) as process:
        wait_for((jt.folder / "ran").exists)
        while not (jt.folder / "over").exists() and kills < TASKS // 8:
            with contextlib.suppress(psutil.Error, IndexError):
                chance.choice(victims(jt)).kill()
                kills += 1
            time.sleep(chance.uniform(0, 1.5))
        wait_for((jt.folder / "over").exists, timeout_s=120 + TASKS)
    assert process.returncode == 0 and not (jt.folder / "booked-twice").exists()
    wait_for(lambda: not (slurm and slurm.run("squeue", "-h")))

    jt("ship")
    (job_key,) = os.listdir(jt.store / "jobs")
    catalog = Catalog(Settings().location())
    index = AttemptIndex(catalog, ledger := catalog.ledger(job_key))
    index.look()
    runs = collections.Counter(ref.partition("@")[0] for ref in (jt.folder / "ran").read_text().split())
    for task in range(TASKS):
        *earlier, last = index.of(task)
        assert last.state == "succeeded" and 1 <= runs[f"j/{task + 1}"] <= len(earlier) + 1
        # A killed worker leaves its last short tapes in its node's spool, where the driver cannot see them.
        ends = [ledger.schedule.ends[one.launch.id] for one in earlier if one.state == "succeeded"]
        assert all(end.report.verdict != "completed" and on != "local" for end in ends)
    print(f"\n{on}: {TASKS} tasks, {runs.total()} runs, {kills} kills")
