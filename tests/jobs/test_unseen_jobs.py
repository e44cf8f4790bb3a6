"""`ls`, `show`, `logs` and `grep` read a job that only its scheduler knows. A stand-in answers for it."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from jobtape._base.units import now_us
from jobtape._cli.grep import grep
from jobtape._cli.listing import ls
from jobtape._cli.logs import logs
from jobtape._cli.map import redo
from jobtape._cli.show import show
from jobtape._format.launches import ENDED, QUEUED, Report
from jobtape._jobs.catalog import NotRecorded, open_catalog
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._jobs.scheduler_answers import Answer, SchedulerAnswers
from jobtape._schedulers.interface import JobInfo
from jobtape._store.backends.connect import create_if_absent

COMPLETED = Report(ENDED, "COMPLETED", "n1", verdict="completed", exit_code=0)
EXITED = Report(ENDED, "FAILED, exit 3", "n1", verdict="exited", exit_code=3)
SECRET = "hunter2-Zq81xWv7"


@pytest.fixture
def array(isolated, monkeypatch):
    """A function that makes the scheduler list job 5, with an element for each report."""
    create_if_absent(open_catalog(None, None).backend, str(isolated.store))
    monkeypatch.setattr("jobtape._jobs.scheduler_answers._load", lambda scheduler: {})

    def list_elements(*reports):
        listed = [JobInfo("5", index, report, (f"{index}.out",)) for index, report in enumerate(reports, 1)]
        for one in listed:
            Path(one.output_paths[0]).write_text(f"run of {one.array_index}\n")
        monkeypatch.setattr(SchedulerAnswers, "_ask", lambda *_: {"5": Answer(now_us(), listed)})

    return list_elements


def run(command, *words):
    return CliRunner().invoke(command, words, catch_exceptions=False).stdout


def test_its_elements_are_listed_with_their_states_and_nothing_is_stored(array, isolated):
    array(COMPLETED, EXITED, Report(QUEUED, "PENDING"))
    states = {one["task"]: one["state"] for one in json.loads(run(ls, "slurm:5", "--json"))}
    assert states == {"script.a1": "succeeded", "script.a2": "failed", "script.a3": "pending"}
    assert run(ls, "slurm-5", "--state", "failed", "--indices") == "2\n"
    assert not (isolated.store / "jobs").exists()


def test_one_elements_success_is_not_the_arrays(array):
    array(COMPLETED, EXITED)
    assert run(show, "slurm:5_1").startswith("slurm-5: failed, 2 tasks\n")
    with pytest.raises(NotRecorded, match="FAILED, exit 3, in 1 of 2 elements"):
        Selection(open_catalog(None, None), parse_ref("slurm:5"))
    array(COMPLETED, COMPLETED)
    assert json.loads(run(show, "slurm:5", "--json"))["confirmed"] is False


@pytest.mark.parametrize("flags", [(), ("-f",)])
def test_its_output_files_are_read_with_secrets_masked(array, monkeypatch, capfd, flags):
    array(COMPLETED, EXITED)
    monkeypatch.setenv("API_TOKEN", SECRET)
    Path("2.out").write_text(f"run of 2 with {SECRET}\n")
    result = CliRunner().invoke(logs, ["slurm:5_2", *flags], catch_exceptions=False)
    output = result.output + "".join(capfd.readouterr())
    assert "run of 2 with ***" in output and SECRET not in output and "run of 1" not in output
    assert "script.a2@1 was not recorded" in output and "never started" not in output


def test_grep_searches_its_output_files(array, capfd):
    array(COMPLETED, EXITED)
    assert "slurm-5/script.a2:run of 2" in run(grep, "of 2", "slurm:5") + capfd.readouterr().out


def test_redo_with_nothing_to_submit_succeeds_only_for_what_has(array):
    array(COMPLETED, Report(QUEUED, "PENDING"))
    assert [redo.main([ref], standalone_mode=False) for ref in ("slurm:5_1", "slurm:5")] == [0, 3]
