"""Reports and exports of a scheduler's jobs, and the name that they and the viewer give a script."""

import os
import zipfile
from pathlib import Path

import pytest
from scenes import stand_in_slurm, start_ago
from tapes import Taping, record

from jobtape._format.records import JobScript, Placement
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.recent_jobs import command_of


def test_a_job_that_was_never_recorded_can_be_handed_over(jt, tmp_path, monkeypatch):
    monkeypatch.delenv("JOBTAPE_STORE")  # A new user has no store yet.
    (tmp_path / "bin").mkdir()
    stand_in_slurm(tmp_path / "bin", "early", "using hunter2hunter2\njob.sh: line 4: module: command not found\n")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        patch.setenv("MY_TOKEN", "hunter2hunter2")
        ticket = jt("report", "slurm:4711", "--markdown", "-o", "job.html").stdout.decode()
        jt("export", "slurm:4711", "-o", "job.zip")
        assert b"exit 127" in jt("show", "slurm:4711").stdout
    for text in (ticket, Path("job.html").read_text()):
        assert "did not record it" in text and "bash -l" in text and "hunter2" not in text
    assert any(name.endswith(".verdicts") for name in zipfile.ZipFile("job.zip").namelist())
    (finding,) = jt.json("why", "job.zip")["findings"]
    assert (finding["cause"], finding["hosts"]) == ("missing-executable", ["n9"])
    assert jt("logs", "last", "--store", "job.zip").stdout.startswith(b"using ***")


@pytest.mark.parametrize(
    ("path", "name", "shown"),
    [("/w/a b.sh", "align", "'/w/a b.sh'"), (None, "a.sh", "a.sh"), (None, "wrap", "/spool/job7/slurm_script")],
)
def test_a_script_is_not_named_after_the_schedulers_copy(path, name, shown):
    start = start_ago(
        9,
        command=["bash", "/spool/job7/slurm_script", "liver"],
        placement=Placement("slurm", "7"),
        environment={"SLURM_JOB_NAME": name},
        script=JobScript("0", path=path),
    )
    Taping("j", "main", start).finish("failed")
    assert command_of(open_catalog(None, None).job("j")) == f"bash {shown} liver"


def test_du_gives_no_end_to_a_running_job_and_accounts_for_the_index(jt):
    record("over")
    Taping("going").write(b"x\n").ship()
    assert {job["job"]: bool(job["end_time"]) for job in jt.json("du")["jobs"]} == {"over": True, "going": False}
    assert b"of which the index" in jt("du").stdout
