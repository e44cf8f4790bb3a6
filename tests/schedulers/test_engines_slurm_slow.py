"""What waits for Slurm's own timers: node death, limits, requeues and accounting."""

import os

import pytest
from launching import Launcher
from support import python, wait_for

from jobtape._format.launches import Resources
from jobtape._schedulers.slurm.engine import SlurmEngine

HOG = f"exec {python('')[0]} -c 'import time; held = b\"x\" * (200 << 20); time.sleep(300)'"


@pytest.fixture
def launcher(tmp_path):
    return Launcher(SlurmEngine(), tmp_path / "out")


@pytest.mark.parametrize("cluster", ["slurm", "full_slurm"])
def test_out_of_memory(cluster, request, launcher):
    request.getfixturevalue(cluster)
    assert launcher.endings(launcher.submit(HOG, memory_bytes=50 << 20))[0].verdict == "out-of-memory"


def test_sacct_speaks_for_what_squeue_has_forgotten(full_slurm, launcher, fake_command):
    ticket = launcher.submit("exit $JOBTAPE_LAUNCH_INDEX", size=2)
    reports = launcher.endings(ticket)
    plain = full_slurm.run("sbatch", "--parsable", "--array=3", "--wrap=echo plain; exit 4").strip()
    wait_for(lambda: full_slurm.run("sacct", "-nX", "-j", f"{ticket.id},{plain}", "-o", "State").count("ED") == 3)
    (live,) = launcher.engine.inquire([plain])
    assert live.output_paths == (os.path.abspath(f"slurm-{plain}_3.out"),) and os.path.exists(live.output_paths[0])

    fake_command("squeue", "true")
    launcher.engine = SlurmEngine()
    for before, after in zip(reports, launcher.endings(ticket), strict=True):
        assert (after.verdict, after.exit_code, after.host) == (before.verdict, before.exit_code, before.host)
    (past,) = wait_for(lambda: launcher.engine.inquire([f"{plain}_3"]))
    assert (past.array_index, past.report.exit_code, past.output_paths) == (3, 4, live.output_paths)


def test_a_requeue_is_queued_and_keeps_the_first_runs_output(full_slurm, launcher, fake_command):
    ticket = launcher.submit('echo "run ${SLURM_RESTART_COUNT:=0}"; [ $SLURM_RESTART_COUNT = 1 ] || exec sleep 300')
    wait_for(lambda: launcher.output(ticket))
    full_slurm.run("scontrol", "requeue", ticket.id)
    assert launcher.phases(ticket, "queued")[0].restarts == 1
    full_slurm.hurry(ticket.id)
    (report,) = launcher.endings(ticket, timeout_s=60)
    assert (report.verdict, report.restarts) == ("completed", 1)
    assert launcher.output(ticket).startswith("run 0\n") and launcher.output(ticket).endswith("run 1\n")
    fake_command("squeue", "true")
    launcher.engine = SlurmEngine()
    assert launcher.endings(ticket)[0].restarts == 1


def test_a_dead_node_is_named(slurm, launcher):
    ticket = launcher.submit("echo up; exec sleep 300", arguments=("--no-requeue", "-w", "n2"))
    wait_for(lambda: launcher.output(ticket))
    slurm.kill_node("n2")
    (report,) = launcher.endings(ticket, timeout_s=100)
    assert (report.verdict, report.host, report.exit_code) == ("node-failure", "n2", None)
    assert launcher.engine.hosts(Resources()) == ["n1", "n3"]


def test_a_time_limit(slurm, launcher):
    ticket = launcher.submit("echo up; exec sleep 300", time_s=60)
    wait_for(lambda: launcher.output(ticket))
    slurm.expire(ticket.id)
    assert launcher.endings(ticket, timeout_s=100)[0].verdict == "time-limit"


def test_a_step_that_ran_out_of_memory_in_a_job_that_completed(full_slurm, launcher):
    job = full_slurm.run("sbatch", "--parsable", "--mem=50M", input=f"#!/bin/sh\nsrun {HOG[5:]}\necho done\n").strip()
    (one,) = wait_for(lambda: [one for one in launcher.engine.inquire([job]) if one.report.phase == "ended"])
    assert one.report.verdict == "out-of-memory" and one.report.text.startswith("COMPLETED")
