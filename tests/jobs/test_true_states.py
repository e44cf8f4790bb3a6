"""A job has succeeded only if the whole of it is over, and all of it succeeded."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from plain_jobs import HANG, INDEX, finish, run, submit, until_up
from support import JOBTAPE, wait_for

import jobtape
from jobtape._format import states
from jobtape._jobs import scheduler_answers
from jobtape._jobs.catalog import open_catalog
from jobtape._schedulers.interface import ArrayShape
from jobtape._schedulers.slurm import Slurm
from jobtape._schedulers.slurm.engine import SlurmEngine
from jobtape._store import tape
from jobtape._system.host import user_name
from jobtape._web import ray
from jobtape._web.shared_store import SharedStore

slow = pytest.mark.slow
WHOLE = "#!/usr/bin/env -S jobtape run -- bash\n"


@pytest.fixture(autouse=True)
def on_path(isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")
    monkeypatch.setenv("JOBTAPE_SHIP_EVERY", "0.2s")


def listed(jt, **options):
    """The newest job, as `ls` has it."""
    found = jt.json("ls", **options) if (jt.store / "jobtape.json").exists() else []
    return found[0] if found else {}


def until_listed(jt, **expected):
    wait_for(lambda: listed(jt).items() >= expected.items())


@slow
def test_an_array_runs_until_its_last_element_has_ended(jt, slurm):
    job = submit(slurm, f"jobtape run -- test {INDEX} -lt 3", "--array=1-4", "--hold")
    slurm.run("scontrol", "release", f"{job}_1")
    until_listed(jt, state="running", counts={"succeeded": 1, "pending": 3})
    assert jt("ls", f"slurm-{job}", "--indices", "--state=pending").stdout == b"2-4\n"
    assert jobtape.Store().job(f"slurm-{job}").state == "running"
    assert "has not ended" in jt.error("rm", f"slurm-{job}", status=None)
    jt("wait", f"slurm-{job}/test.a1")
    jt("wait", f"slurm-{job}", "--timeout", "0.1s", status=124)
    slurm.run("scontrol", "release", f"{job}_[2-4]")
    jt("wait", f"slurm-{job}", status=1)
    assert listed(jt).items() >= {"state": "failed", "counts": {"succeeded": 2, "failed": 2}, "confirmed": True}.items()


@slow
@pytest.mark.parametrize("name", ["slurm", "lsf"])
def test_a_script_that_fails_after_its_last_tape_has_failed_whichever_is_asked_first(jt, request, name):
    cluster = request.getfixturevalue(name)
    script = "jobtape run --task t -- false || jobtape run --task t -- true; cp x /absent/"
    first, second, third = (f"{cluster.on}-{run(cluster, script)}" for _ in range(3))
    jt("wait", first, status=1)
    assert jobtape.Store().job(second).state == "failed" == jt.json("show", f"{third}/t")["state"]
    assert [job["state"] for job in jt.json("ls")] == ["failed"] * 3


def test_a_wait_from_inside_the_job_goes_by_the_tapes(jt, slurm):
    run(slurm, "jobtape run -- true; jobtape wait last && jobtape logs last -f && touch waited")
    assert Path("waited").exists()


def test_a_script_that_was_wrapped_whole_needs_no_scheduler(jt, slurm, fake_command):
    jobs = [run(slurm, WHOLE + "true\n", *options) for options in ((), ("--array=1-2",))]
    fake_command("squeue", "exit 1")
    jt("wait", *(f"slurm-{job}" for job in jobs))
    assert [job["confirmed"] for job in jt.json("ls")] == [True, True]


def test_a_state_that_no_scheduler_can_confirm_is_marked(jt):
    array = {"SLURM_JOB_ID": "7"}
    array |= Slurm().array_variables(ArrayShape.of([1, 2, 3]), "1")
    jt("run", "--", "true", env=os.environ | array)
    away = {"env": os.environ | {"PATH": "/nowhere"}}
    assert b"2 elements of the array left no tape" in jt("wait", "slurm-7", status=3, **away).stderr
    assert b"not confirmed" in jt("ls", **away).stdout and b"not confirmed" in jt("show", "slurm-7", **away).stdout
    assert listed(jt, **away).items() >= {"state": "succeeded", "confirmed": False}.items()
    jt("wait", "slurm-7/true.a1", **away)


@pytest.fixture
def forgetful(fake_command):
    """Stands in for a Slurm that lists no job and has no accounting. Each squeue adds a line to `asked`."""
    fake_command("squeue", "echo >> asked")
    fake_command("sacct", "echo 'accounting storage is disabled' >&2; exit 1")
    for name in ("sbatch", "scancel", "scontrol", "sinfo"):
        fake_command(name, "echo 'MaxArraySize = 9'; echo 'PrivateData = jobs'")


def test_why_and_a_follower_and_rays_clients_are_told_that_a_state_is_not_confirmed(jt, forgetful):
    jt("run", "--", "true", env=os.environ | {"SLURM_JOB_ID": "7"})
    assert b"not confirmed" in jt("why", "slurm:7").stderr and b"not confirmed" in jt("logs", "-f", "slurm-7").stderr
    assert "not confirmed" in ray.details(SharedStore(open_catalog(None, None)), "slurm-7")["message"]


def test_a_runaway_job_is_forgotten_unless_squeue_may_be_hiding_it(forgetful, fake_command):
    rows = (f"{job} {job} RUNNING 0:0 0:0 None n1 1 1 Unknown j {user} /" for job, user in ((7, user_name()), (8, "x")))
    fake_command("sacct", "; ".join(rf"printf '%s\037' {row}; echo" for row in rows))
    assert [one.id for one in SlurmEngine().inquire(["7", "8"])] == ["8"]


def test_all_of_a_schedulers_commands_share_one_deadline(forgetful, fake_command):
    fake_command("squeue", "sleep 0.7")
    for name in ("sacct", "scontrol"):
        fake_command(name, "sleep 60")
    began = time.monotonic()
    answers = scheduler_answers.SchedulerAnswers().get("slurm", ["7"], scheduler_answers.Patience(deadline_s=1))
    assert time.monotonic() - began < 1.6 and not any(answer.is_complete for answer in answers.values())


def test_the_viewer_asks_once_for_a_page(jt, forgetful, monkeypatch):
    for job in "789":
        jt("run", "--", "true", env=os.environ | {"SLURM_JOB_ID": job})
    monkeypatch.setattr("jobtape._web.shared_store._FRESH_S", 0)
    monkeypatch.setattr("jobtape._web.shared_store._AGE_PER_COST", 0)
    monkeypatch.setattr("jobtape._web.shared_store._WORTH_WAITING_S", 60)
    store, began_us = SharedStore(open_catalog(None, None)), scheduler_answers.now_us()
    for page in (1, 2):
        monkeypatch.setattr(scheduler_answers, "now_us", lambda page=page: began_us + page * 5_000_000)
        assert len(list(store.summaries())) == 3 and len(Path("asked").read_text()) == page


@pytest.mark.parametrize(
    ("entrypoint", "status"),
    [
        ("""A=1 jobtape run --store "$JOBTAPE_STORE" -- sh -c 'true; jobtape run -- true' >out 2>&1""", 0),
        ("exec jobtape run -- true", 0),
        ("jobtape run -- true; false", 3),
        ("eval 'jobtape run -- true; false'", 3),
        ('test "$(jobtape run -- true)"', 3),
        ("setsid jobtape run -- true; false", 3),
    ],
)
def test_a_ray_job_is_confirmed_only_if_its_entrypoint_was_recorded_whole(jt, entrypoint, status):
    in_ray = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": '{"metadata": {"job_submission_id": "r"}}'}
    subprocess.run(entrypoint, shell=True, start_new_session=True, env=in_ray, check=False)
    jt("wait", "ray-r", status=status)


def test_one_question_serves_all_jobs_and_the_next_command(jt, forgetful):
    for job in "789":
        jt("run", "--", "true", env=os.environ | {"SLURM_JOB_ID": job})
    began = time.time()  # An answer ages by this clock.
    assert not any(job["confirmed"] for _ in range(2) for job in jt.json("ls"))
    assert len(Path("asked").read_text()) <= 1 + (time.time() - began) // 3


@slow
def test_a_requeued_job_is_pending_and_why_does_not_say_to_run_it_again(jt, slurm):
    job = submit(slurm, "jobtape run -- sh -c '[ $SLURM_RESTART_COUNT ] || { echo up; touch up.1; sleep 600; }'")
    until_up(jt)
    slurm.run("scontrol", "requeuehold", job)
    until_listed(jt, state="pending")
    assert jt.json("ls", f"slurm-{job}/sh")[0]["state"] == "pending"
    assert "requeued" in jt.json("why", f"slurm-{job}")["findings"][0]["advice"]


@slow
def test_a_suspended_job_is_running_however_long_it_is_silent(jt, slurm, monkeypatch):
    job = submit(slurm, f"jobtape run -- {HANG}")
    until_up(jt)
    slurm.run("scontrol", "suspend", job)
    for module in (states, tape):
        monkeypatch.setattr(module, "LOST_AFTER_SILENCE_US", 0)
    assert [task.state for task in jobtape.Store().job(f"slurm-{job}").tasks()] == ["running"]
    assert jobtape.Store().tape(f"slurm-{job}/sh").state == "running"
    assert jt.json("ls", f"slurm-{job}")[0]["reason"] == "suspended"
    slurm.run("scontrol", "resume", job)


def test_a_job_that_was_cancelled_through_its_scheduler_is_cancelled(jt, slurm):
    job = submit(slurm, f"jobtape run -- {HANG}")
    until_up(jt)
    slurm.run("scancel", job)
    finish(slurm, job)
    assert jt.json("ls", f"slurm-{job}/sh")[0]["state"] == "cancelled" == listed(jt)["state"]


def test_a_job_that_ray_stops_is_cancelled(jt):
    in_ray = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": '{"metadata": {"job_submission_id": "r"}}'}
    process = jt.start("run", "--", "sh", "-c", "touch up.1; exec sleep 600", env=in_ray)
    until_up(jt, 0)
    process.send_signal(signal.SIGTERM)
    process.wait()
    assert listed(jt)["state"] == "cancelled"


def test_the_output_file_speaks_for_a_job_that_slurm_has_forgotten(jt, slurm, fake_command, monkeypatch):
    killed, completed = submit(slurm, "jobtape run -- true; touch up.1; sleep 600"), run(slurm, "jobtape run -- true")
    until_up(jt, 0)
    slurm.run("scancel", killed)
    finish(slurm, killed)
    fake_command("squeue", "true")
    monkeypatch.setattr(Slurm, "remembers_s", 0)
    jobs = [jobtape.Store().job(f"slurm-{job}") for job in (killed, completed)]
    assert [(job.state, job.confirmed) for job in jobs] == [("cancelled", True), ("succeeded", False)]


@slow
@pytest.mark.parametrize(
    ("variable", "usual", "letter"), [("SLURM_ARRAY_TASK_ID", {"SLURM_JOB_ID": "7"}, "a"), ("RANK", {}, "r")]
)
def test_elements_or_ranks_that_share_a_name_are_no_retries_of_one_another(jt, variable, usual, letter):
    def attempt(number, command):
        environment = os.environ | usual | {variable: str(number)}
        jt("run", "--job", "j", "--task", "fit", "--", command, status=None, env=environment)

    attempt(1, "false")
    attempt(2, "true")
    tasks = [(task["task"], task["state"]) for task in jt.json("ls", "j/fit")]
    assert tasks == [(f"fit.{letter}1", "failed"), (f"fit.{letter}2", "succeeded")] and listed(jt)["state"] == "failed"
    attempt(1, "true")
    assert listed(jt)["state"] == "succeeded" and jt.attempt(f"j/fit.{letter}1@2")["state"] == "succeeded"


@slow
def test_a_job_that_is_still_queued_can_be_followed_and_one_that_never_records_is_not_waited_for(jt, slurm):
    jt("run", "--", "true")
    held, cancelled = (submit(slurm, "jobtape run -- echo hello", "--hold") for _ in range(2))
    slurm.run("scancel", cancelled)
    assert b"CANCELLED" in jt("wait", f"slurm-{cancelled}", status=1).stderr
    assert "PENDING" in jt.error("ls", f"slurm-{held}")
    follower = jt.start("logs", f"slurm-{held}", "-f")
    assert b"waiting for it" in follower.stderr.readline()
    slurm.run("scontrol", "release", held)
    assert follower.communicate()[0] == b"hello\n" and follower.returncode == 0
