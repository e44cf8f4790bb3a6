"""Names, references, `ls`, `show`, `wait` and `rm`."""

import os
import re
import subprocess

import pytest
from stores import unpack
from support import sh
from tapes import Taping, record

import jobtape


def test_default_names_and_what_the_job_is_told(jt):
    seen = jt("run", "--", *sh("echo $JOBTAPE_REF $JOBTAPE_STORE")).stdout.decode().split()
    (job,) = jt.json("ls")
    assert re.fullmatch(r"sh-\d{8}-\d{6}-[0-9a-f]{4}", job["job"])
    assert seen == [f"{job['job']}/main@{jt.attempt('last')['id']}", str(jt.store)]


@pytest.mark.parametrize(
    ("environment", "ref"),
    [
        ("SLURM_JOB_ID=4711 SLURM_PROCID=0", "slurm-4711/true"),
        ("SLURM_JOB_ID=4711 SLURM_STEP_ID=2 SLURM_PROCID=5", "slurm-4711/true.s2.r5"),
        ("SLURM_JOB_ID=4711 SLURM_STEP_ID=0 SLURM_PROCID=1 RANK=9", "slurm-4711/true.s0.r9"),
        ("SLURM_JOB_ID=4713 SLURM_ARRAY_JOB_ID=4711 SLURM_ARRAY_TASK_ID=0", "slurm-4711/true.a0"),
        ("LSB_JOBID=88 LSB_JOBINDEX=0", "lsf-88/true"),
        ("LSB_JOBID=88 LSB_JOBINDEX=7", "lsf-88/true.a7"),
        ('RAY_JOB_CONFIG_JSON_ENV_VAR={"metadata":{"job_submission_id":"raysubmit_X"}}', "ray-raysubmit_X/true"),
    ],
)
def test_default_names_inside_a_scheduler(jt, environment, ref):
    jt("run", "--", "/bin/true", env=os.environ | dict(pair.split("=", 1) for pair in environment.split()))
    shown = jt.json("show", "last")
    assert f"{shown['job']}/{shown['tasks'][0]['task']}" == ref


def test_a_repeat_in_one_allocation_is_a_new_task_and_a_requeue_is_a_new_attempt(jt, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2]")
    for restarts in ("1", "0"):  # Out of order, as two nodes' clocks may have it.
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        for run in [jt.start("run", "--", "true") for _ in range(2)]:
            assert run.wait() == 0
    tasks = jt.json("show", "slurm-7")["tasks"]
    restarts = {task["task"]: [attempt["placement"]["restarts"] for attempt in task["attempts"]] for task in tasks}
    assert restarts == {"true": [0, 1], "true.2": [0, 1]}
    assert tasks[0]["attempts"][0]["placement"]["nodes"] == "n[1-2]"


@pytest.mark.parametrize("name", ["..", ".", "~", "A" * 255, "日本語 🎉", "[x]*", "-rf", "a\\b", "$(touch pwned)"])
def test_names_cannot_escape_the_store(jt, name):
    record(name, f"../../{name}"[:255])
    assert jt("logs", "--", f"{name}/" + f"../../{name}"[:255]).stdout == b"output\n"
    assert [job["job"] for job in jt.json("ls")] == [name]
    assert sorted(path.name for path in jt.folder.iterdir()) == ["spool", "store"]
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9._-]*", path.name) for path in jt.store.rglob("*"))


def test_names_that_differ_only_in_case_are_different_jobs(jt):
    record("Job", output=b"upper")
    record("job", output=b"lower")
    assert [jt("logs", name).stdout for name in ("Job", "job")] == [b"upper", b"lower"]


@pytest.mark.parametrize(
    ("flag", "name"),
    [("--job", n) for n in ("a/b", "a@b", "", "last", "a\nb", "\x1b[2J", b"\xff", "x" * 256)] + [("--task", "a@1")],
)
def test_a_wrong_name_gets_one_line_and_nothing_runs(jt, flag, name):
    line = jt.error("run", flag, name, "--", "touch", "ran")
    assert flag[2:] in line and line.isprintable()
    assert not list(jt.folder.iterdir())


@pytest.mark.parametrize(
    ("ref", "said"),
    [
        ("swep", "no such job: 'swep'; did you mean 'Sweep'?"),
        ("Sweep/trian", "no such task: 'Sweep/trian'; did you mean 'train'?"),
        ("Sweep/z*", "it has train"),
        ("Sweep/train@2", "no such attempt: 'Sweep/train@2'; there is 1 attempt"),
        ("Sweep/train@0", "not a reference"),
        ("/train", "not a reference"),
    ],
)
def test_a_wrong_reference_gets_one_line_with_near_matches(jt, ref, said):
    record("Sweep", "train")
    assert said in jt.error("logs", ref)


def test_a_wrong_command_or_flag_gets_one_line_with_near_matches(jt):
    assert "'logs'" in jt.error("lgos")
    assert "--keep" in jt.error("run", "--kepe", "1G", "--", "true")
    assert "--keep: '1X' is not a size" in jt.error("run", "--keep", "1X", "--", "true")


def test_last_is_this_users_newest_run_and_says_which(jt):
    record("older", age_s=100_000_000)
    record("mine", age_s=50)
    record("theirs", user="someone-else")
    record("captured", kind="capture")
    assert jt("logs", "last").stderr == b"jobtape: last is mine\n"
    assert [job["job"] for job in jt.json("ls")] == ["captured", "theirs", "mine", "older"]
    record("older", "again")
    assert jt.json("show", "last")["job"] == "older"


def test_ls_filters_and_counts(jt):
    record("good")
    for task in range(1, 11):
        record("mixed", str(task), state="failed" if task in (3, 7, 8, 9) else "succeeded")
    (job,) = jt.json("ls", "--state", "failed")
    assert (job["job"], job["state"], job["counts"]) == ("mixed", "failed", {"succeeded": 6, "failed": 4})
    assert [job["job"] for job in jt.json("ls", "-n", 1)] == ["mixed"]
    last = {"task": "10", "state": "succeeded", "values": {}, "reason": None, "host": os.uname().nodename}
    assert jt.json("ls", "mixed")[9] == last
    assert jt("ls", "mixed", "--state", "failed", "--indices").stdout == b"3,7-9\n"
    assert re.search(r"(?m)^mixed +failed .* 6 succeeded, 4 failed  unknown  test$", jt("ls").stdout.decode())
    assert len(jt("show", "mixed").stdout.splitlines()) == 13


def test_show_has_the_record_of_the_attempt(jt, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    command = sh("printf abc; exit 2 # \x1b[2J")
    jt("run", "--job", "j", "--", *command, status=2)
    attempt = jt.attempt("j")
    expected = {"attempt": 1, "state": "failed", "started": True, "complete": True, "exit_code": 2, "signal": None}
    assert attempt.items() >= (expected | {"command": command, "cwd": str(jt.folder)}).items()
    assert attempt["streams"] == {"stdout": {"size": 3, "gaps": []}, "stderr": {"size": 0, "gaps": []}}
    assert attempt["environment"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert (
        re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{15}Z", attempt["start_time"])
        and attempt["start_time"] < attempt["end_time"]
    )
    shown = jt("show", "j").stdout
    assert b"failed (exit 2)" in shown and b"\x1b" not in shown


def test_a_command_that_is_not_utf8_is_run_exactly_and_recorded_legibly(jt):
    assert jt("run", "--job", "j", "--", "printf", b"\xff").stdout == b"\xff"
    assert jt.attempt("j")["command"] == ["printf", "\\xff"]


def test_wait_tells_success_from_failure_and_from_running_out_of_time(jt):
    record("good")
    record("bad", state="failed")
    live = Taping("live")
    jt("wait", "good")
    assert b"bad/t@1 did not succeed" in jt("wait", "good", "bad", status=1).stderr
    assert b"live/t@1" in jt("wait", "live", "--timeout", "0.1s", status=124).stderr
    assert b"no such job" in jt("wait", "nope", "--timeout", "0", status=124).stderr
    live.die()
    assert b"lost" in jt("wait", "live", status=1).stderr


@pytest.mark.slow
def test_wait_waits_for_a_store_a_job_and_tasks_to_appear(jt):
    named, counted = jt.start("wait", "j/b"), jt.start("wait", "j", "--count", 3)
    assert b"aiting" in named.stderr.readline()
    record("j", "a")
    live = Taping("j", "b")
    assert named.poll() is None
    live.finish()
    assert named.wait() == 0 and counted.poll() is None
    record("j", "c")
    assert counted.wait() == 0


def test_rm_removes_every_trace_but_a_tombstone(jt):
    record("keep")
    before = set(jt.store.rglob("*"))
    record("j", "a")
    record("j", "b")
    jt("mark", "j", "m")
    jt("rm", "j")
    assert {path.relative_to(jt.store).parts[0] for path in set(jt.store.rglob("*")) - before} == {"removed"}
    assert "no such job" in jt.error("logs", "j")
    jt("run", "--job", "j", "--", "echo", "again")
    assert jt("logs", "j").stdout == b"again\n"


def test_rm_of_a_task_leaves_the_others(jt):
    record("j", "a")
    record("j", "b")
    jt("rm", "j/a")
    assert [task["task"] for task in jt.json("ls", "j")] == ["b"]


def test_rm_refuses_a_live_job_and_anothers_and_then_removes_nothing(jt):
    record("mine")
    record("theirs", user="someone-else")
    live = Taping("live")
    assert "still running" in jt.error("rm", "mine", "live")
    assert "--all-users" in jt.error("rm", "mine", "theirs")
    with pytest.raises(jobtape.Refused):
        jobtape.Store().delete("live")
    live.finish()
    assert len(jt.json("ls")) == 3
    jt("rm", "mine", "theirs", "live", "--all-users")
    assert jt.json("ls") == []


def test_a_follower_of_a_job_that_is_removed_is_told(jt):
    record()
    tape = jobtape.Store().tape("j")
    assert tape.state == "succeeded"
    jt("rm", "j")
    with pytest.raises(jobtape.NotFound, match="removed"):
        tape.read()


def complete(*words):
    environment = {"_JOBTAPE_COMPLETE": "bash_complete", "COMP_WORDS": " ".join(("jobtape", *words))}
    return os.environ | environment | {"COMP_CWORD": str(len(words))}


def test_the_shell_completes_commands_flags_jobs_and_tasks(jt):
    record("sweep", "train")
    offers = {("sh",): "show", ("run", "--ke"): "--keep", ("logs", "sw"): "sweep", ("logs", "sweep/"): "sweep/train"}
    for words, offer in offers.items():
        assert f"plain,{offer}" in jt(env=complete(*words)).stdout.decode().split()
    script = jt(env=os.environ | {"_JOBTAPE_COMPLETE": "bash_source"}).stdout
    subprocess.run(["bash", "-n"], input=script, check=True)
    assert b"complete " in script


def test_stopping_a_job_that_has_ended_is_no_error(jt):
    record()
    assert b"already ended" in jt("stop", "j").stderr
    assert jt.attempt("j")["state"] == "succeeded"


def test_an_attempts_id_alone_finds_it(jt):
    jt("map", "--job", "batch", "--", "echo", ":::", "a", "b")
    jt("run", "--job", "plain", "--", "echo", "c")
    assert [jt("logs", f"@{jt.attempt(ref)['id']}").stdout for ref in ("batch/2", "plain")] == [b"b\n", b"c\n"]
    assert "no such attempt" in jt.error("logs", "@06637800000000-00000000")


def test_a_limit_on_jobs_must_be_a_count():
    with pytest.raises(jobtape.InvalidArgument, match="limit must be a whole number"):
        jobtape.Store().jobs(limit=-1)


def test_a_job_whose_name_is_damaged_goes_by_its_key(jt):
    record()
    (start,) = unpack(jt.store).rglob("start.json")
    start.write_bytes(b"{")
    (job,) = jt.json("ls")
    assert jt("logs", "last").stdout == jt("logs", job["job"]).stdout == jt("logs", "j").stdout == b"output\n"
