"""Submitting scripts to a cluster as a user does, without jobtape."""

import json
import re
from pathlib import Path

from stores import stored_keys
from support import wait_for

HANG = "sh -c 'echo up; touch up.$$; exec sleep 600'"
INDEX = "${SLURM_ARRAY_TASK_ID:-$LSB_JOBINDEX}"


def submit(cluster, script, *options):
    script = script if script.startswith("#!") else f"#!/bin/bash\n{script}\n"
    if cluster.on == "slurm":
        return cluster.run("sbatch", "--parsable", *options, input=script).strip()
    return re.search(r"\d+", cluster.run("bsub", "-o", "lsf-%J.%I.out", *options, input=script))[0]


def finish(cluster, job):
    def has_ended():
        if cluster.on == "slurm":
            return not cluster.run("squeue", "-h", "-j", job)
        states = json.loads(next(map(Path.read_text, cluster.folder.glob(f"jobs/{job}/state.json")), "[]"))
        return states and all(one["stat"] in ("DONE", "EXIT") for one in states)

    wait_for(has_ended, timeout_s=90)
    return job


def run(cluster, script, *options):
    return finish(cluster, submit(cluster, script, *options))


def until_up(jt, count=1):
    """Waits for that many of HANG, and for any tapes of them to be in the store."""
    wait_for(lambda: len(list(jt.folder.glob("up.*"))) >= 1)
    if count:
        wait_for(lambda: sum("/stdout/" in key for key in stored_keys(jt.store)) >= count)
