"""A scheduler's ids work as references, and its verdicts reach `ls`, `wait` and `why`. A stand-in answers for it."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from plain_jobs import HANG, until_up
from stores import kill_all
from support import JOBTAPE

import jobtape
from jobtape._base.units import now_us
from jobtape._cli.control import wait
from jobtape._cli.listing import ls
from jobtape._format.launches import ACTIVE, ENDED, QUEUED, Report
from jobtape._jobs.catalog import NotRecorded, open_catalog
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._jobs.scheduler_answers import Answer, SchedulerAnswers
from jobtape._jobs.verdict_pages import element_named
from jobtape._schedulers.interface import ArrayShape, JobInfo
from jobtape._schedulers.slurm import Slurm

COMPLETED = Report(ENDED, "COMPLETED", verdict="completed", exit_code=0)
EXITED = Report(ENDED, "FAILED, exit 3", verdict="exited", exit_code=3)
IN_JOB = {"SLURM_JOB_ID": "5"}


@pytest.fixture
def said(isolated, monkeypatch):
    """The list of what every scheduler says to this process."""
    inquiries = []

    def ask(self, scheduler, ids, deadline_s):
        own = {typed: [one for one in inquiries if typed in (one.id, f"{one.id}_{one.array_index}")] for typed in ids}
        return {typed: Answer(now_us(), own[typed]) for typed in ids}

    monkeypatch.setattr(SchedulerAnswers, "_ask", ask)
    monkeypatch.setattr("jobtape._jobs.scheduler_answers._load", lambda scheduler: {})
    return inquiries


def selected(text):
    return Selection(open_catalog(None, None), parse_ref(text)).job


def record_elements(jt, *indices):
    for index in indices:
        array = Slurm().array_variables(ArrayShape.of([1, 2, 3]), str(index))
        jt("run", "--", "true", env=os.environ | IN_JOB | array)


@pytest.mark.parametrize(
    ("name", "element"),
    [
        *[(name, ("slurm", "5", None)) for name in ("slurm:5", "slurm-5")],
        *[(name, ("slurm", "5", 0)) for name in ("slurm:5_0", "slurm-5_0")],
        *[(name, ("lsf", "5", 3)) for name in ("lsf:5[3]", "lsf-5_3")],
        ("sge:5.3", ("sge", "5", 3)),
        *[(name, None) for name in ("sge-5.2", "slurm:5.3", "lsf:5[3", "fit-5", "ray:5", "5", "slurm:05")],
    ],
)
def test_the_spellings_of_an_id(name, element):
    assert element_named(name) == element


def test_an_id_names_its_job_unless_a_job_has_that_name(jt, said):
    jt("run", "--", "true", env=os.environ | IN_JOB)
    assert selected("slurm:5").name == selected("slurm:5/true").name == "slurm-5"
    assert selected("5").name == selected("5/true").name == "slurm-5"
    jt("run", "--job", "slurm:5", "--", "false", status=1)
    assert selected("slurm:5").name == "slurm:5" and jobtape.why("slurm:5")[0].tasks == ["main"]


def test_an_element_is_over_when_its_scheduler_says_so(jt, said):
    record_elements(jt, 1, 2)
    reports = {1: COMPLETED, 2: Report(ACTIVE, "RUNNING"), 3: Report(QUEUED, "PENDING")}
    said += [JobInfo("5", index, report, ()) for index, report in reports.items()]
    found = [selected(ref) for ref in ("slurm:5_1", "slurm-5_2", "slurm:5_3")]
    assert [[task.name for task in job.tasks] for job in found] == [["true.a1"], ["true.a2"], ["true.a3"]]
    assert [job.state for job in found] == ["succeeded", "running", "pending"]
    said[1] = JobInfo("5", 2, EXITED, ())
    assert selected("slurm:5_2").state == "failed"
    with pytest.raises(NotRecorded, match="no such element") as raised:
        selected("slurm:5_9")
    assert raised.value.has_ended


def test_rm_of_an_element_keeps_the_others(jt):
    record_elements(jt, 1, 2)
    away = {"env": os.environ | {"PATH": "/nowhere"}}
    jt("wait", "slurm:5_1", status=3, **away)
    jt("rm", "slurm-5_1", **away)
    assert [task["task"] for task in jt.json("ls", "slurm:5", **away)] == ["true.a2"]


def test_why_asks_the_scheduler_about_a_default_name_that_has_no_tape(said):
    said.append(JobInfo("22", None, EXITED, ("absent.out",)))
    (finding,) = jobtape.why("slurm-22")
    assert [finding] == jobtape.why("slurm:22") and "why FILE-OR-FOLDER" in finding.advice


def test_advice_on_a_program_that_exits_in_silence_is_about_its_own_log(jt, said):
    Path("quiet.out").write_text("starting\n")
    said += [JobInfo(job, None, EXITED, ("quiet.out",)) for job in ("5", "22")]
    jt("run", "--", "sh", "-c", "echo starting; exit 3", env=os.environ | IN_JOB, status=3)
    for (finding,) in (jobtape.why("slurm-5"), jobtape.why("slurm:22"), jobtape.why("quiet.out", exit_code=3)):
        assert "--watch" in finding.advice and "acct" not in finding.advice and "SCHEDULER" not in finding.advice
    assert "why SCHEDULER:ID" in jobtape.why("quiet.out")[0].advice


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize(("command", "causes"), [("zcat nope.fq.gz", ["missing-input"]), ("echo fine", [])])
def test_why_finds_trouble_in_a_recorded_script_that_exited_0(jt, said, is_whole, command, causes):
    Path("slurm_script").write_text(f"{JOBTAPE} run -- true\n" * (not is_whole) + f"{command} | wc -l\n")
    script = f"export SLURM_TASK_PID=$$; exec {f'{JOBTAPE} run -- ' * is_whole}bash slurm_script >slurm-5.out 2>&1"
    subprocess.run(["sh", "-c", script], env=os.environ | IN_JOB | {"ENVIRONMENT": "BATCH"}, check=True)
    said.append(JobInfo("5", None, COMPLETED, () if is_whole else ("slurm-5.out",)))
    assert [finding.cause for finding in jobtape.why("slurm:5")] == causes


def first_row():
    return CliRunner().invoke(ls, ["slurm-5"]).stdout.splitlines()[1]


@pytest.mark.parametrize(("command", "end"), [("kill $$", "time-limit, SIGTERM"), ("exit 3", "exit 3")])
def test_ls_gives_the_schedulers_reason_unless_a_task_failed_by_itself(jt, said, command, end):
    jt("run", "--", "sh", "-c", command, env=os.environ | IN_JOB, status=None)
    said.append(JobInfo("5", None, Report(ENDED, verdict="time-limit", end_us=now_us()), ()))
    assert first_row().endswith(f"  {end}")


def test_a_task_that_was_killed_outright_stays_lost_and_ls_says_why(jt, said):
    jt.start("run", "--ship-every=0.1s", "--", *shlex.split(HANG), env=os.environ | IN_JOB)
    until_up(jt)
    kill_all(jt.processes())
    said.append(JobInfo("5", None, Report(ENDED, verdict="out-of-memory", end_us=now_us()), ()))
    assert first_row().split()[1] == "lost" and first_row().endswith("  out-of-memory")
    assert b"add --state lost" in jt("ls", "slurm-5", "--state=failed").stderr


def test_a_run_that_was_counted_twice_is_dropped_when_the_scheduler_says_so(jt, said):
    jt("run", "--", "true", env=os.environ | {"JOB_ID": "18", "SGE_JOB_SPOOL_DIR": "/spool/18.1"})
    said.append(JobInfo("18", None, Report(ACTIVE, "r", restarts=1), (), (COMPLETED,)))
    assert selected("sge-18").state == "running"
    said[0] = JobInfo("18", None, COMPLETED, ())
    assert selected("sge-18").status.is_confirmed
    assert b"active" not in next(jt.store.glob("jobs/*/*.verdicts")).read_bytes()


def test_jobs_that_each_have_a_step_of_every_element_wait_for_the_whole_array(jt, said):
    environment = os.environ | IN_JOB | Slurm().array_variables(ArrayShape.of([1, 2, 3]), "1")
    for job in ("prep", "fit"):
        jt("run", "--job", job, "--", "true", env=environment)
    said += [JobInfo("5", 1, COMPLETED, ()), *(JobInfo("5", index, Report(QUEUED, "PENDING"), ()) for index in (2, 3))]
    assert selected("prep").state == selected("fit").state == "running"


def test_a_task_named_script_does_not_hide_the_failure_of_the_script(jt, said):
    for task in ("first", "script"):
        jt("run", "--task", task, "--", "true", env=os.environ | IN_JOB)
    said.append(JobInfo("5", None, EXITED, ()))
    for _ in range(2):
        states = {task.name: task.state for task in selected("slurm-5").tasks}
        assert states == {"first": "succeeded", "job-script": "failed", "script": "succeeded"}


def test_a_requeue_that_succeeds_makes_good_a_failure_that_was_seen(jt, said):
    jt("run", "--", "true", env=os.environ | IN_JOB)
    said.append(JobInfo("5", None, EXITED, ()))
    assert selected("slurm-5").state == "failed"
    jt("run", "--", "true", env=os.environ | IN_JOB | {"SLURM_RESTART_COUNT": "1"})
    said[:] = [JobInfo("5", None, replace(COMPLETED, restarts=1), ())]
    assert selected("slurm-5").state == selected("slurm-5").state == "succeeded"


def test_an_array_of_unknown_extent_is_not_confirmed_by_one_whole_script(jt, said):
    environment = os.environ | IN_JOB | Slurm().array_variables(ArrayShape.of([1, 2, 5]), "1")
    script = f"ENVIRONMENT=BATCH SLURM_TASK_PID=$$ exec {JOBTAPE} run -- true"
    subprocess.run(["sh", "-c", script], env=environment, check=True)
    job = selected("slurm-5")
    assert job.tapes[0].start.placement.script_pid and not job.status.is_confirmed


def test_an_id_that_came_round_again_means_its_newest_job(jt, said, monkeypatch):
    def followed():
        return Selection(open_catalog(None, None), parse_ref("slurm-5"), is_followed=True).job

    jt("run", "--", "true", env=os.environ | IN_JOB | {"SLURM_CLUSTER_NAME": "old"})
    monkeypatch.setattr("jobtape._jobs.catalog._ID_MAY_BE_REUSED_US", 0)
    said.append(JobInfo("5", None, Report(QUEUED, "PENDING", submit_us=now_us()), ()))
    with pytest.raises(NotRecorded, match="older job of that id") as caught:
        followed()
    assert not caught.value.has_ended
    jt("run", "--", "false", env=os.environ | IN_JOB | {"SLURM_CLUSTER_NAME": "new"}, status=1)
    assert (followed().name, selected("slurm:5").name, selected("slurm-5").name) == (
        "slurm-5.2",
        "slurm-5.2",
        "slurm-5",
    )


@pytest.mark.parametrize("arguments", [["slurm-5/other"], ["slurm-5", "--count", "2"]])
def test_wait_ends_when_what_it_lacks_can_no_longer_come(jt, said, arguments):
    jt("run", "--", "true", env=os.environ | IN_JOB)
    said.append(JobInfo("5", None, Report(ACTIVE, "RUNNING"), ()))
    assert wait.main([*arguments, "--timeout", "0.1"], standalone_mode=False) == 124
    said[:] = [JobInfo("5", None, COMPLETED, ())]
    assert wait.main([*arguments, "--timeout", "30"], standalone_mode=False) == 1


def test_a_whole_script_that_requeued_itself_has_not_succeeded(jt, said):
    script = f"ENVIRONMENT=BATCH SLURM_TASK_PID=$$ exec {JOBTAPE} run -- true"
    subprocess.run(["sh", "-c", script], env=os.environ | IN_JOB, check=True)
    assert selected("slurm-5").state == "succeeded" and selected("slurm-5").status.is_confirmed
    said.append(JobInfo("5", None, Report(QUEUED, "PENDING", restarts=1), ()))
    assert selected("slurm-5").state == "running"


def test_an_element_that_slurm_dropped_from_an_irregular_array_leaves_it_in_doubt(jt, said):
    for index in (1, 3):
        array = Slurm().array_variables(ArrayShape.of([1, 3, 7]), str(index))
        jt("run", "--", "true", env=os.environ | IN_JOB | array)
        said.append(JobInfo("5", index, COMPLETED, ()))
    assert selected("slurm-5").doubt == "Slurm does not list all of job 5, and 1 element of the array left no tape"


def test_wait_says_why_a_task_is_pending(jt, said, capfd):
    record_elements(jt, 1)
    said += [JobInfo("5", index, Report(QUEUED, "PENDING", reason="JobHeldUser"), ()) for index in (2, 3)]
    assert wait.main(["slurm-5", "--timeout", "0.1"], standalone_mode=False) == 124
    assert "2 tasks pending: JobHeldUser" in capfd.readouterr().err
