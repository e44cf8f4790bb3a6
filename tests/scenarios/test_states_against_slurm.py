"""Random jobs under random interference on a real Slurm, whose states are compared with jobtape's throughout.

STATES_JOBS sets the number of jobs on each cluster, and STATES_SEED the seed.
"""

import collections
import os
import random
import subprocess
import time
from pathlib import Path

import pytest
from plain_jobs import submit, until_up
from stores import stored_keys
from support import JOBTAPE, wait_for

import jobtape

JOBS, SEED = int(os.environ.get("STATES_JOBS", "10")), int(os.environ.get("STATES_SEED", "1"))
AT_ONCE = 5
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "DEADLINE"}
STEPS = [
    *["jobtape run -- sleep 1", "jobtape run -- true", "srun jobtape run -- sleep 1", "sleep 1"] * 3,
    "jobtape run -- false",
    "false",
    '[ "$SLURM_ARRAY_TASK_ID" != 2 ]',
]
OPTIONS = [[], [], ["--hold"], ["--array=1-3"], ["--array=1-3%1"], ["--array=2,5"], ["--nodes=2"], ["--no-requeue"]]


class Job:
    """Each element leaves a file if its script reaches its end, which shows a success apart from Slurm and jobtape."""

    def __init__(self, cluster, chance):
        self.is_whole = chance.random() < 0.25
        steps = chance.choices(STEPS, k=chance.randint(1, 3))
        if self.is_whole:
            head, steps = (
                "#!/usr/bin/env -S jobtape run -- bash",
                [step.replace("jobtape run -- ", "") for step in steps],
            )
        else:
            head = "#!/bin/bash"
            steps.insert(chance.randint(0, len(steps)), "jobtape run -- true")
        options = chance.choice(OPTIONS)
        self.size = {"--array=1-3": 3, "--array=1-3%1": 3, "--array=2,5": 2}.get("".join(options), 1)
        done = "touch done.${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}.$SLURM_ARRAY_TASK_ID"
        self.script = "\n".join([head, "set -e", *steps, done, ""])
        self.id = cluster.run("sbatch", "--parsable", "--time=5", *options, input=self.script).strip()
        self.history = [*options]

    def __repr__(self):
        return f"job {self.id} after {self.history}:\n{self.script}"

    @property
    def reached_its_end(self):
        return len(list(Path().glob(f"done.{self.id}.*"))) == self.size


def slurms_states(cluster):
    states = collections.defaultdict(list)
    for line in cluster.run("squeue", "-h", "-r", "--states=all", "-o", "%F %T").splitlines():
        states[line.split()[0]].append(line.split()[1])
    return states


def jobtapes_jobs():
    return {job.name.removeprefix("slurm-"): job for job in jobtape.Store().jobs()}


def interfere(cluster, job, chance):
    def tell_slurm(*command):
        subprocess.run(command, capture_output=True)  # The job may have moved on, and then Slurm refuses.

    action = chance.choice(["requeue", "requeue", "hold", "suspend", "cancel", "cancel element", "limit"])
    job.history.append(action)
    if action.startswith("cancel"):
        tell_slurm("scancel", f"{job.id}_2" if action == "cancel element" and job.size > 1 else job.id)
    elif action == "limit":  # Slurm looks at limits only every 30 s, so the job must stand still until then.
        tell_slurm("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    else:
        tell_slurm("scontrol", action, job.id)


def let_go(job):
    for command in (["release", job.id], ["resume", job.id], ["update", f"JobId={job.id}", "StartTime=now+2"]):
        subprocess.run(["scontrol", *command], capture_output=True)


@pytest.mark.slow
@pytest.mark.timeout(120 + 15 * JOBS)
@pytest.mark.parametrize("name", ["slurm", "full_slurm"])
def test_jobtape_agrees_with_slurm(jt, request, monkeypatch, name):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")
    cluster, chance = request.getfixturevalue(name), random.Random(f"{SEED} {name}")
    jt("run", "--job", "first", "--", "true")
    live, submitted, tally, next_death = [], 0, collections.Counter(), JOBS // 2
    while live or submitted < JOBS:
        while len(live) < AT_ONCE and submitted < JOBS:
            live.append(Job(cluster, chance))
            submitted += 1
        seen, truth = jobtapes_jobs(), slurms_states(cluster)
        for job in list(live):
            is_over, ours = ENDED.issuperset(truth[job.id]), seen.get(job.id)
            tally["comparisons"] += ours is not None
            if ours and ours.state == "succeeded":
                assert job.reached_its_end and ours.confirmed, (job, truth[job.id])
            if ours and ours.state not in ("running", "pending") and not job.is_whole:
                assert is_over, (job, ours.state, truth[job.id])
            if is_over:
                live.remove(job)
                tally[check_the_end(jt, job, truth[job.id])] += 1
            elif len(job.history) < 4 and chance.random() < 0.08:
                interfere(cluster, job, chance)
            elif {"PENDING", "SUSPENDED"} & set(truth[job.id]) and chance.random() < 0.15:
                let_go(job)
        if submitted >= next_death:
            next_death += 25
            cluster.kill_node(node := chance.choice(cluster.nodes))
            cluster.declare_down(node)
            cluster.start_node(node)
            tally["dead nodes"] += 1
        time.sleep(0.3)  # This sets the pace of the sampling, and waits for nothing.
    print(f"{name}: {JOBS} jobs: {dict(tally)}")


def check_the_end(jt, job, truth):
    if not any(key.startswith(f"jobs/slurm-{job.id}-") for key in stored_keys(jt.store)):
        assert not job.reached_its_end or set(truth) != {"COMPLETED"}, job
        return "never recorded"

    def ended():
        found = jobtapes_jobs().get(job.id)
        return found and found.state not in ("running", "pending") and found

    ours = wait_for(ended)
    has_succeeded = truth == ["COMPLETED"] * job.size
    if has_succeeded != (ours.state == "succeeded"):
        # A script that was wrapped whole goes by its tape, though a kill may come between that and Slurm's end.
        assert job.is_whole and job.reached_its_end and not has_succeeded, (job, truth, jt.json("ls", ours.name))
    assert ours.confirmed, job
    return ours.state


@pytest.mark.slow
def test_the_testbed_can_kill_a_node_whose_job_is_suspended(jt, full_slurm):
    job = submit(full_slurm, "touch up.1; sleep 600", "--nodelist=n2", "--no-requeue")
    until_up(jt, 0)
    full_slurm.run("scontrol", "suspend", job)
    wait_for(lambda: jt.processes(lambda process: process.name() == "sleep" and process.status() != "sleeping"))
    full_slurm.kill_node("n2")
    assert not jt.processes(lambda process: process.name() == "sleep")
    full_slurm.declare_down("n2")
    full_slurm.start_node("n2")
