"""An export may be from another cluster, so the reader's scheduler has no say in it."""

import os
from pathlib import Path

import pytest
from tapes import Taping


@pytest.mark.slow
@pytest.mark.parametrize("command", ["true", "false"])
def test_an_export_is_read_by_itself(jt, fake_command, command):
    for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "sacct"):
        fake_command(name, "touch asked; exit 1")
    jt("run", "--", command, env=os.environ | {"SLURM_JOB_ID": "14"}, status=None)
    jt("export", "slurm-14", "-o", "14.zip")
    Path("asked").unlink()
    doubt = b"not confirmed: Slurm had not told of the end of job 14 when it was exported"
    assert doubt in jt("why", "14.zip", status=None).stderr
    assert doubt in jt("why", "slurm:14", "--store", "14.zip", status=None).stderr
    assert "has no tape of slurm:15" in jt.error("why", "slurm:15", "--store", "14.zip", status=None)
    jt("why", "15", "--store", "14.zip", status=2)
    assert "is an export" in jt.error("redo", "slurm-14", "--dry-run", "--store", "14.zip", status=None)
    assert [job["confirmed"] for job in jt.json("ls", "--store", "14.zip")] == [False]
    jt("wait", "slurm-14", "--store", "14.zip", status=3 if command == "true" else 1)
    assert not Path("asked").exists()


def test_a_job_that_was_running_is_not_said_to_have_died(jt):
    taping = Taping()
    taping.ship()
    jt("export", "j", "-o", "j.zip")
    taping.finish()
    assert b"may still have been running" in jt("why", "j.zip", status=None).stdout
