"""A script whose first line is jobtape's is all that Slurm waits for, so its tape must be whole when jobtape ends."""

import os
from pathlib import Path

import pytest
from plain_jobs import HANG, finish, run, submit, until_up
from support import JOBTAPE

from jobtape._batch.driver.failures import finished_attempt_of
from jobtape._diagnosis.rules import load_built_in
from jobtape._jobs.catalog import open_catalog

WHOLE = "#!/usr/bin/env -S jobtape run -- bash\n"


@pytest.fixture(autouse=True)
def on_path(isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")


@pytest.mark.slow
@pytest.mark.parametrize(("how", "state"), [("cancel", "cancelled"), ("expire", "failed")])
def test_a_script_that_slurm_ends_has_its_whole_tape_shipped(jt, full_slurm, how, state):
    job = submit(full_slurm, f"{WHOLE}sleep 600 &\n{HANG}\necho never\n", "--time=10")
    until_up(jt, 0)
    full_slurm.run("scancel", job) if how == "cancel" else full_slurm.expire(job)
    attempt = jt.attempt(f"slurm-{finish(full_slurm, job)}")
    assert (attempt["state"], attempt["complete"], attempt["streams"]["stdout"]["gaps"]) == (state, True, [])
    assert jt("logs", f"slurm-{job}").stdout == b"up\n"
    assert not list(jt.spool.glob("*-*"))


@pytest.mark.slow
def test_a_script_that_leaves_a_child_ends_at_once_with_its_own_code(jt, full_slurm):
    job = run(full_slurm, f"{WHOLE}sleep 600 &\necho done\nexit 3\n", "--job-name=align.sbatch")
    assert "ExitCode=3:0" in full_slurm.run("scontrol", "show", "job", job)
    assert "done" in Path(f"slurm-{job}.out").read_text().splitlines()
    assert jt.attempt(f"slurm-{job}/align.sbatch")["complete"] and not list(jt.spool.glob("*-*"))


@pytest.mark.parametrize(
    ("script", "task", "program"),
    [("slurm_script", "align.sbatch", "bash align.sbatch"), ("other.sh", "bash", "bash other.sh")],
)
def test_slurms_copy_of_a_script_goes_by_the_jobs_name(jt, script, task, program):
    Path(script).write_text("true\n")
    in_a_job = os.environ | {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "align.sbatch"}
    jt("run", "--job", "j", "--", "bash", "-e", jt.folder / script, env=in_a_job)
    (tape,) = open_catalog(None, None).job("j").tapes
    assert (tape.task_name, finished_attempt_of(tape, load_built_in()).program) == (task, program)
