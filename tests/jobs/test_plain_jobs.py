"""Jobs that jobtape did not submit: plain sbatch and bsub, on a real Slurm and on LSF's stand-ins."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from plain_jobs import HANG, INDEX, finish, run, submit, until_up
from stores import kill_all, unpack
from support import JOBTAPE, wait_for

import jobtape
from jobtape._runner.admission import admit
from jobtape._runner.plan import make_plan
from jobtape._schedulers.slurm import Slurm

EXAMPLES = Path(__file__).parents[2] / "examples"
HOG = shlex.join([sys.executable, "-c", "import time; x = b'a' * (400 << 20); time.sleep(60)"])
SEGFAULT = shlex.join([sys.executable, "-c", "import ctypes; ctypes.string_at(0)"])
RAISE = shlex.join([sys.executable, "-c", "raise ValueError('bad row')"])

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def on_path(isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")
    monkeypatch.setenv("JOBTAPE_SHIP_EVERY", "0.2s")


def findings(jt, target):
    return jt.json("why", target)["findings"]


def causes(jt, target):
    return [(one["cause"], one["tasks"]) for one in findings(jt, target)]


def indices(jt, job):
    return jt("ls", job, "--indices", "--state=failed", "--state=lost", "--state=cancelled").stdout.decode().strip()


def bad(jt):
    return jt("nodes", "--bad").stdout.decode().strip()


class TestArrays:
    @slow
    def test_elements_that_never_reached_jobtape_are_found_and_run_again_elsewhere(self, jt, slurm):
        slurm.install("prepare", "true", ["n1", "n3"])
        script = "set -e; prepare; exec jobtape run --job sweep -- true"
        first = submit(slurm, script, "--array=1-3", "--exclusive", "--hold")
        for index, node in enumerate(slurm.nodes, 1):
            slurm.run("scontrol", "update", f"JobId={first}_{index}", f"ReqNodeList={node}")
        slurm.run("scontrol", "release", first)
        finish(slurm, first)
        assert (indices(jt, "sweep"), bad(jt)) == ("2", "n2")
        (found,) = findings(jt, f"slurm:{first}")
        assert (found["cause"], found["tasks"], found["hosts"]) == ("missing-executable", ["true.a2"], ["n2"])
        assert b"prepare: command not found" in jt("logs", "sweep/true.a2").stdout
        run(slurm, script, "--array=2", "--exclude=n2")
        assert indices(jt, "sweep") == "" and findings(jt, "sweep")[0]["recovered"]

    @slow
    def test_lsf_has_the_same_and_what_it_said_outlasts_it(self, jt, lsf):
        job = run(lsf, f"[ {INDEX} = 2 ] && exec prepare; jobtape run -- true", "-J", "a[1-2]")
        assert causes(jt, f"lsf-{job}") == [("missing-executable", ["true.a2"])]
        lsf.forget(job, in_history_too=True)
        os.unlink(f"lsf-{job}.2.out")
        assert causes(jt, f"lsf:{job}[2]") == [("missing-executable", ["true.a2"])]
        assert indices(jt, f"lsf-{job}") == "2" and len(list(jt.store.glob("jobs/*/*.verdicts"))) == 1

    @slow
    def test_a_script_that_fails_after_its_tapes_counts_until_its_index_succeeds(self, jt, slurm):
        script = f"jobtape run --job sweep -- true; [ {INDEX} = 1 ] || cat result"
        run(slurm, script, "--array=1-2")
        assert causes(jt, "sweep") == [("missing-input", ["script.a2"])] and indices(jt, "sweep") == "2"
        Path("result").touch()
        run(slurm, script, "--array=2")
        assert indices(jt, "sweep") == "" and jt.json("ls")[0]["state"] == "succeeded"

    @slow
    def test_a_job_for_each_element_does_not_answer_for_the_others(self, jt, slurm):
        job = run(slurm, f"jobtape run --job sample-{INDEX} -- test {INDEX} = 1", "--array=1-2")
        assert causes(jt, "sample-1") == [] and causes(jt, f"slurm:{job}") == [("unknown", ["test.a2"])]

    @slow
    @pytest.mark.parametrize("name", ["slurm", "full_slurm"])
    def test_elements_cancelled_while_they_waited_are_listed(self, jt, request, name):
        cluster = request.getfixturevalue(name)
        job = submit(cluster, f"jobtape run -- {HANG}", "--array=1-4%1")
        until_up(jt)
        cluster.run("scancel", job)
        assert indices(jt, f"slurm-{finish(cluster, job)}") == "1-4"
        assert {cause for cause, _ in causes(jt, f"slurm-{job}")} == {"cancelled"}

    @slow
    def test_elements_are_still_listed_once_slurm_has_forgotten_them(self, jt, slurm, fake_command, monkeypatch):
        job = run(slurm, f"[ {INDEX} = 3 ] && exec jobtape run -- true", "--array=1-5:2")
        fake_command("squeue", "true")
        assert indices(jt, f"slurm-{job}") == ""  # So soon after, it must be another cluster that answers.
        monkeypatch.setattr(Slurm, "remembers_s", 0)
        (found,) = jobtape.why(f"slurm-{job}")
        assert "no record" in found.summary and indices(jt, f"slurm-{job}") == "1,5"


class TestVerdicts:
    @slow
    def test_a_scheduler_that_hangs_is_given_up_on(self, jt, lsf):
        job = run(lsf, f"jobtape run -- {RAISE}")
        lsf.configure(trouble="slow")
        result = jt("why", f"lsf-{job}")
        assert result.stdout.startswith(b"exception") and result.stderr.count(b"gave no answer") == 1

    @slow
    def test_a_later_answer_updates_an_earlier_one_and_outlasts_a_silent_scheduler(self, jt, lsf):
        job = submit(lsf, f"jobtape run -- {HANG}")
        until_up(jt)
        assert causes(jt, f"lsf-{job}") == []
        lsf.terminate(job, "MEMLIMIT")
        assert causes(jt, f"lsf-{finish(lsf, job)}") == [("out-of-memory", ["sh"])]
        lsf.configure(trouble="down")
        result = jt("why", f"lsf-{job}")
        assert b"TERM_MEMLIMIT" in result.stdout and not result.stderr

    @slow
    def test_with_no_scheduler_here_the_answer_is_marked(self, jt):
        jt("run", "--", "false", status=1, env=os.environ | {"LSB_JOBID": "7"})
        result = jt("why", "lsf-7", env=os.environ | {"PATH": "/nowhere"})
        assert result.stdout.startswith(b"unknown: exit 1") and b"not confirmed" in result.stderr
        line = jt.error("why", "slurm:8", env=os.environ | {"PATH": "/nowhere"})
        assert "sbatch is not on PATH" in line and line.endswith("jobtape why slurm-8.out")

    def test_an_id_that_is_another_jobs_by_now_says_nothing_of_an_old_tape(self, jt, slurm):
        job = run(slurm, "exit 3")
        jt("run", "--", "sh", "-c", "kill $$", status=None, env=os.environ | {"SLURM_JOB_ID": job})
        (path,) = unpack(jt.store).glob("jobs/*/tasks/*/*/start.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"time_us": 10**15}))
        assert causes(jt, f"slurm:{job}") == [("unknown", [f"slurm:{job}"])]
        assert not list(jt.store.glob("jobs/*/*.verdicts"))

    @slow
    def test_ranks_gather_and_a_cancel_does_not_explain_a_step_that_failed_before(self, jt, slurm):
        job = submit(slurm, f"jobtape run -- {RAISE}; srun jobtape run -- {HANG}", "--nodes=3")
        until_up(jt, 3)
        slurm.run("scancel", job)
        assert causes(jt, f"slurm-{finish(slurm, job)}") == [
            ("exception", [os.path.basename(sys.executable)]),
            ("cancelled", ["sh.s0.r0", "sh.s0.r1", "sh.s0.r2"]),
        ]
        assert b"CANCELLED AT" in next(jt.store.glob("jobs/*/*.verdicts")).read_bytes()

    @slow
    def test_a_job_killed_with_no_warning_is_lost_at_once_and_has_its_cause(self, jt, full_slurm):
        job = submit(full_slurm, f"jobtape run -- {HANG}")
        until_up(jt)
        for script in jt.processes(lambda process: process.name() == "slurm_script"):
            script.suspend()  # So that it cannot act on their death.
        kill_all(jt.processes(lambda process: process.name() != "slurm_script"))
        full_slurm.run("scancel", job)
        assert causes(jt, f"slurm-{finish(full_slurm, job)}") == [("cancelled", ["sh"])]
        assert jt.attempt(f"slurm-{job}")["state"] == "lost"

    @slow
    def test_an_export_gets_the_verdict_though_it_cannot_keep_it(self, jt, slurm):
        job = run(slurm, "jobtape run -- true; exec prepare")
        jt("export", f"slurm-{job}", "-o", "job.zip")
        (found,) = jt.json("why", f"slurm-{job}", "--store", "job.zip")["findings"]
        assert (found["cause"], found["tasks"]) == ("missing-executable", ["script"])

    @slow
    def test_a_requeue_makes_a_new_attempt(self, jt, slurm):
        job = submit(slurm, "jobtape run -- sh -c '[ $SLURM_RESTART_COUNT ] || { echo up; touch up.1; sleep 600; }'")
        until_up(jt)
        slurm.requeue(job)
        (found,) = findings(jt, f"slurm-{finish(slurm, job)}")
        assert (found["cause"], found["recovered"]) == ("preempted", True) and bad(jt) == ""


@slow
class TestNodeDeath:
    @pytest.mark.parametrize(("name", "dead"), [("slurm", "n2"), ("full_slurm", "n1")])
    def test_the_dead_node_is_blamed_and_its_neighbours_are_not(self, jt, request, name, dead):
        cluster = request.getfixturevalue(name)
        job = submit(cluster, f"srun jobtape run -- {HANG}", "--nodes=3", "--no-requeue")
        until_up(jt, 3)
        cluster.kill_node(dead)
        cluster.declare_down(dead)
        found = findings(jt, f"slurm-{finish(cluster, job)}")
        assert {one["cause"] for one in found} == {"node-failure"}
        assert [host for one in found for host in one["hosts"]] == [dead] == [bad(jt)]
        assert {one["host"]: one["failed"] for one in jt.json("nodes")} == {n: n == dead for n in cluster.nodes}
        assert {one["state"] for one in jt.json("ls", f"slurm-{job}") if one["host"] == dead} == {"lost"}

    def test_accounting_tells_of_one_that_a_requeue_hid(self, jt, full_slurm):
        job = submit(full_slurm, f"[ $SLURM_RESTART_COUNT ] || {HANG}")
        until_up(jt, 0)
        dead = full_slurm.run("squeue", "-h", "-j", job, "-o", "%N").strip()
        full_slurm.kill_node(dead)
        full_slurm.declare_down(dead)
        full_slurm.hurry(job)
        finish(full_slurm, job)
        (found,) = wait_for(lambda: findings(jt, f"slurm:{job}"))
        assert (found["cause"], found["hosts"], found["recovered"]) == ("node-failure", [dead], True)


FAILURES = {
    "missing command": ("mytool", "missing-executable"),
    "missing command, masked": ("mytool; echo done", "missing-executable"),
    "missing interpreter": ("#!/no/such/python\nprint(1)\n", "missing-executable"),
    "missing under srun": ("srun mytool", "missing-executable"),
    "exception": (RAISE, "exception"),
    "segfault": (SEGFAULT, "crash"),
    "segfault under exec": (f"exec {SEGFAULT}", "crash"),
    "segfault under srun": (f"srun {SEGFAULT}", "crash"),
    "memory": (HOG, "out-of-memory", "--mem=100"),
    "memory, masked": (f"{HOG}; echo done", "out-of-memory", "--mem=100"),
    "memory under srun": (f"srun {HOG}", "out-of-memory", "--mem=100"),
    "memory under srun, masked": (f"srun {HOG}; echo done", "out-of-memory", "--mem=100"),
    "missing working folder": ("pwd", "missing-input", "--chdir=/no/such/folder", "--output={here}/chdir.out"),
    "missing output folder": ("true", "missing-input", "--output=no/such/folder"),
    "exit 3": ("exit 3", "unknown"),
}


@slow
@pytest.mark.parametrize("name", ["slurm", "full_slurm"])
class TestEachKindOfFailure:
    def test_in_a_job_that_jobtape_never_saw(self, jt, request, name):
        cluster = request.getfixturevalue(name)
        jobs = {
            kind: submit(cluster, script, *(option.format(here=jt.folder) for option in options))
            for kind, (script, _, *options) in FAILURES.items()
        }
        found = {kind: [one for one, _ in causes(jt, f"slurm:{finish(cluster, job)}")] for kind, job in jobs.items()}
        assert found == {kind: [cause] for kind, (_, cause, *_) in FAILURES.items()}
        assert not jt.store.exists()

    def test_out_of_memory_under_jobtape(self, jt, request, name):
        cluster = request.getfixturevalue(name)
        jobs = [submit(cluster, f"{how} jobtape run -- {HOG}; echo done", "--mem=250") for how in ("", "srun")]
        assert [findings(jt, f"slurm:{finish(cluster, job)}")[0]["cause"] for job in jobs] == ["out-of-memory"] * 2

    def test_a_cancel_while_it_waits_runs_or_holds_out(self, jt, request, name):
        cluster = request.getfixturevalue(name)
        jobs = [submit(cluster, "true", "--hold"), submit(cluster, f"trap '' TERM; {HANG}")]
        assert b"PENDING (JobHeldUser)" in jt("why", f"slurm:{jobs[0]}").stderr
        until_up(jt, 0)
        cluster.run("scancel", *jobs)
        assert [findings(jt, f"slurm:{finish(cluster, job)}")[0]["cause"] for job in jobs] == ["cancelled"] * 2


@slow
def test_a_time_limit_is_told_and_buffered_output_in_scratch_is_kept(jt, full_slurm):
    buffering = shlex.join([sys.executable, "-c", "import time; print('held back'); time.sleep(600)"])
    in_scratch = f"--watch {full_slurm.local}/log -- sh -c 'echo scratch > {full_slurm.local}/log; echo up; sleep 600'"
    scripts = [HANG, f"srun jobtape run -- {buffering}", f"exec jobtape run {in_scratch}"]
    jobs = [submit(full_slurm, script, "--time=5") for script in scripts]
    until_up(jt, 2)
    for job in jobs:
        full_slurm.expire(job)
    assert [findings(jt, f"slurm:{finish(full_slurm, job)}")[0]["cause"] for job in jobs] == ["time-limit"] * 3
    assert b"held back" in jt("logs", f"slurm-{jobs[1]}").stdout and b"scratch" in jt("logs", f"slurm-{jobs[2]}").stdout


@slow
def test_accounting_speaks_for_a_job_that_the_queue_has_forgotten(jt, full_slurm, fake_command):
    job = run(full_slurm, HOG, "--mem=100")
    wait_for(lambda: "OUT_OF_ME" in full_slurm.run("sacct", "-Xn", "-j", job))
    fake_command("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    assert causes(jt, f"slurm:{job}") == [("out-of-memory", [f"slurm:{job}"])]
    assert "Slurm knows no job 999999" in jt.error("why", "slurm:999999")


def test_lsf_explains_a_job_that_jobtape_never_saw_from_its_history_too(jt, lsf):
    job = run(lsf, "mytool")
    lsf.forget(job)
    (found,) = findings(jt, f"lsf:{job}")
    assert found["cause"] == "missing-executable" and "mytool" in found["summary"] and found["hosts"]


@slow
def test_the_benchmark_example_runs_on_three_nodes(jt, slurm):
    subprocess.run(["cp", "-r", f"{EXAMPLES}/benchmark/.", "."], check=True)
    job = finish(slurm, slurm.run("sbatch", "--parsable", "benchmark.sbatch").strip())
    assert "burst: 90 requests to 3 servers" in Path(f"slurm-{job}.out").read_text()
    servers = [one for one in jt.json("ls", f"benchmark-{job}") if one["task"].startswith("server")]
    assert sorted((one["host"], one["state"]) for one in servers) == [(node, "succeeded") for node in slurm.nodes]
    assert causes(jt, f"slurm:{job}") == []


def test_the_lsf_example_has_a_failure_of_each_sort(jt, lsf):
    job = run(lsf, (EXAMPLES / "lsf/array.bsub").read_text())
    assert sorted(causes(jt, f"lsf:{job}")) == [("exception", ["python3.a3"]), ("missing-executable", ["python3.a2"])]
    assert indices(jt, f"lsf-{job}") == "2-3"


SLURM = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "a"}


def element(index, began, size=4, restarts=0):
    numbers = {"ID": index, "MIN": 1, "MAX": size, "COUNT": size, "STEP": 1}
    run = {"SLURM_JOB_START_TIME": str(began), "SLURM_RESTART_COUNT": str(restarts)}
    return run | {f"SLURM_ARRAY_TASK_{name}": str(number) for name, number in numbers.items()}


@pytest.mark.parametrize(
    ("usual", "runs"),
    [
        (SLURM, [({}, "slurm-7"), ({"SLURM_CLUSTER_NAME": "b"}, "slurm-7.2"), ({}, "slurm-7")]),
        (
            SLURM | {"SLURM_JOB_START_TIME": "2"},
            [
                ({"SLURM_JOB_START_TIME": "1"}, "slurm-7"),
                ({}, "slurm-7.2"),
                ({}, "slurm-7.2"),
                ({"SLURM_JOB_START_TIME": "3", "SLURM_RESTART_COUNT": "1"}, "slurm-7.2"),
            ],
        ),
        (SLURM, [({"SLURM_ARRAY_TASK_ID": n, "SLURM_JOB_START_TIME": n}, "slurm-7") for n in "12"]),
        (
            SLURM,
            [
                *((one, "slurm-7") for one in (element(1, 10), element(1, 10), element(2, 11), element(2, 12, 4, 1))),
                *((one, "slurm-7.2") for one in (element(2, 20), element(3, 21), element(1, 22), element(2, 23, 4, 1))),
                (element(9, 30, size=9), "slurm-7.3"),
                ({"SLURM_JOB_START_TIME": "40"}, "slurm-7.4"),
                (element(1, 50), "slurm-7.5"),
            ],
        ),
        (
            {"LSB_JOBID": "7"},
            [
                ({"LSB_JOBFILENAME": "/home/me/.lsbatch/1700000000.7.1"}, "lsf-7"),
                ({"LSB_JOBFILENAME": "/home/me/.lsbatch/1700000000.7.2"}, "lsf-7"),
                ({"LSB_JOBFILENAME": "/home/me/.lsbatch/1800000000.7"}, "lsf-7.2"),
            ],
        ),
    ],
)
def test_an_id_that_comes_round_again_is_a_new_job_and_a_requeue_or_an_element_is_not(usual, runs):
    for changes, job in runs:
        with mock.patch.dict(os.environ, usual | changes):
            assert admit(make_plan("run", ["prog"], "prog"))[0].start.job == job


def test_another_clusters_job_of_the_same_id_is_recorded_apart(jt):
    for cluster in "ab":
        jt("run", "--", "echo", cluster, env=os.environ | SLURM | {"SLURM_CLUSTER_NAME": cluster})
    assert [jt("logs", job).stdout for job in ("slurm-7", "slurm-7.2")] == [b"a\n", b"b\n"]


def test_a_volclava_job_with_no_name_is_explained_by_its_output(jt, lsf):
    lsf.configure(flavour="volclava")
    job = run(lsf, "no_such_program")
    (finding,) = jt.json("why", f"lsf:{job}")["findings"]
    assert finding["cause"] == "missing-executable" and "no_such_program" in finding["summary"]
