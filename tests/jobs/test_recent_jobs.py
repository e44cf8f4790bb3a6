"""`ls` with names and causes, `ls --since`, `why --since` and `du`."""

import datetime
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from serving import serve
from support import JOBTAPE, python, sh, wait_for
from tapes import record

from jobtape._base.units import SECOND_US, now_us
from jobtape._cli.recent import parse_since
from jobtape._diagnosis.review import GLANCE, review_of, review_since
from jobtape._diagnosis.rules import load_built_in
from jobtape._jobs import disk_usage
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.recent_jobs import RecentJob, SchedulerLists, jobs_since

HOUR_US = 3600 * SECOND_US


def listed(notes=None):
    return {
        job.name: job for job in SchedulerLists((notes if notes is not None else []).append).since(now_us() - HOUR_US)
    }


def ended(*names):
    return wait_for(lambda: all(name in (jobs := listed()) and jobs[name].status.is_settled for name in names), 60)


@pytest.mark.slow
def test_ls_names_each_job_and_its_cause_and_why_groups_them(jt):
    jt("run", "--job", "fine", "--", "true", "--token", "hunter2hunter2")
    assert b"CAUSE" not in jt("ls").stdout
    for name in ("a", "b"):
        jt("run", "--job", name, "--", *python(f"print({name!r}); 1/0"), status=1)
    jt("run", "--job", "c", "--", *sh("nosuchtool"), status=127)
    header, c, _, a, fine = jt("ls").stdout.decode().splitlines()
    assert header.endswith("NAME") and "CAUSE" in header
    assert "missing-executable  sh -c nosuchtool" in c and "ZeroDivisionError" in a
    assert fine.endswith("true --token ***")
    assert [job["cause"] for job in jt.json("ls", "--since", "1h", "--state", "failed", "-n", "2")] == [
        "missing-executable",
        "exception",
    ]
    said = jt("why", "--since", "1h").stdout.decode()
    assert "4 jobs since" in said and "1 succeeded, 3 failed" in said
    assert said.index("ZeroDivisionError") < said.index("2 jobs, on ") < said.index("nosuchtool")
    assert review_since(open_catalog(None, None), now_us(), print) == ([], [])
    assert "3d, friday or" in jt.error("ls", "--since", "soon")


def test_ls_loads_no_rule_unless_a_job_failed(jt):
    jt("run", "--", "true")
    code = "import sys; from jobtape._cli.listing import ls; ls.main([], standalone_mode=False); print(*sys.modules)"
    assert b"_diagnosis" not in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout


def test_a_large_batch_is_explained_from_a_sample_of_what_still_fails(jt, monkeypatch):
    script = "case {} in 1?) test -e {} || { touch {}; exit 9; };; *7) nosuchtool;; esac"
    jt("map", "--job", "wide", "--retries", "1", "--array", "1-80", "--", *sh(script), status=1)
    monkeypatch.setattr("jobtape._jobs.catalog._FEWEST_TASKS_SKIMMED", 1)
    job = RecentJob.of(next(open_catalog(None, None).skimmed_jobs()))
    assert job.stored.counted and not job.stored.tapes
    _, (finding,), is_sampled = review_of(job, load_built_in(), GLANCE)
    assert (finding.cause, len(finding.tasks), is_sampled) == ("missing-executable", GLANCE.tasks, True)
    ((_, (finding,), is_sampled),) = review_since(open_catalog(None, None), 0, print).jobs
    assert (sorted(finding.tasks), is_sampled) == (["27", "37", "47", "57", "67", "7", "77"], False)


def test_a_scheduler_that_nobody_set_up_is_not_asked(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}" if name[0] in "sq" else None)
    monkeypatch.setattr("os.path.exists", lambda path: False)
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("it ran a command"))
    assert listed(notes := []) == {} and not notes


def bsub(lsf, name, script):
    said = lsf.run("bsub", "-J", name, "-o", "%J.out", input=script)
    return "lsf:" + said.partition("<")[2].partition(">")[0]


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["10.1", "volclava"])
def test_lsf_lists_jobs_that_left_no_tape(jt, lsf, flavour):
    lsf.configure(flavour=flavour)
    taped = bsub(lsf, "taped", f"{sys.executable} -m jobtape run -- false")
    ended(taped)
    time.sleep(1 - time.time() % 1)  # LSF gives whole seconds, so this one could seem the older.
    early = bsub(lsf, "early --password=hunter2hunter2", "nosuchtool")
    ended(early)
    lsf.forget(early[4:])
    assert [(job["job"], job["name"], job["recorded"]) for job in jt.json("ls", "--since", "1h")] == [
        (early, "early --password=***", False),
        (taped.replace(":", "-"), "taped", True),
    ]
    assert jt.json("why", "--since", "1h")["jobs"][0]["cause"] == "missing-executable"
    lsf.configure(trouble="down")
    assert b"cannot ask LSF" in jt("ls", "--since", "1h").stderr


@pytest.mark.slow
def test_the_viewer_quotes_an_unrecorded_jobs_output_only_if_asked_to(jt, lsf):
    record()
    Path("work").write_text("echo ValueError: confidential; exit 1")
    ended(job := bsub(lsf, "early", "sh work"))
    for options in ([], ["--unrecorded"]):
        server = serve(*options, program=JOBTAPE)
        (cause,) = (review := server.get("review"))["causes"]
        assert cause["jobs"][0]["job"] == job and ("confidential" in str(review)) == bool(options)
        assert options or f"jobtape why {job}" in cause["jobs"][0]["finding"]["advice"]
        for route in ("findings", "tape", "lines"):
            server.get(route, 404, ref=job)
        server.stop()


@pytest.mark.slow
@pytest.mark.parametrize("has_accounts", [False, True])
def test_slurm_lists_jobs_that_left_no_tape(jt, slurm_with, has_accounts):
    slurm, run = slurm_with(accounting=has_accounts, cgroups=has_accounts), f"{sys.executable} -m jobtape run"
    time.sleep(1 - time.time() % 1)
    since = time.strftime("%Y-%m-%dT%H:%M:%S")

    def sbatch(name, script, *options):
        return "slurm:" + slurm.run("sbatch", "--parsable", "-J", name, *options, "--wrap", script).strip()

    taped = sbatch("taped", f"{run} --job mine -- true; nosuchtool")
    ended(taped)
    early, held = sbatch("early", "nosuchtool", "--array=1-2"), sbatch("held", "true", "--hold")
    ended(early)
    said = jt("why", "last").stderr.decode()
    assert f"jobtape why {taped}; and 1 newer job failed and left no tape: {early} (early)" in said
    jt("map", "--job", "batch", "--on", "slurm", "--", "true", ":::", "1")
    assert {job["job"]: job["counts"] for job in jt.json("ls", "--since", since)} == {
        "mine": {"succeeded": 1},
        "batch": {"succeeded": 1},
        taped: {"failed": 1},
        early: {"failed": 2},
        held: {"pending": 1},
    }
    (cause,) = jt.json("why", "--since", since)["causes"]
    assert (cause["cause"], [job["job"] for job in cause["jobs"]]) == ("missing-executable", [early, taped])
    assert early in listed(notes := [])
    assert ["keeps no accounts" in note for note in notes] == [True] * (not has_accounts)


@pytest.mark.slow
def test_grid_engine_lists_jobs_that_left_no_tape(jt, sge):
    early, held = (f"sge:{sge.submit('nosuchtool', *options)}" for options in (("-N", "early", "-cwd"), ("-h",)))
    ended(early)
    jobs = {job["job"]: job for job in jt.json("ls", "--since", "1h")}
    assert (jobs[early]["name"], jobs[early]["cause"], jobs[held]["state"]) == (
        "early",
        "missing-executable",
        "pending",
    )
    assert early not in [job.name for job in jobs_since(open_catalog(None, None), now_us(), SchedulerLists(print))]


def test_du_counts_what_the_disk_does_and_what_gc_would_free(jt, monkeypatch):
    jt("run", "--job", "Large one", "--", *python("import os; print(os.urandom(99_999).hex())"))
    jt("run", "--job", "small", "--", "true")
    paths = [os.path.join(folder, name) for folder, subs, files in os.walk(jt.store) for name in subs + files]
    usage = jt.json("du")
    assert (usage["files"], usage["bytes"]) == (len(paths), sum(os.stat(path).st_blocks * 512 for path in paths))
    assert [job["job"] for job in usage["jobs"]] == ["Large one", "small"]
    assert [(age["days"], age["gc"]) for age in usage["ages"]] == [(0, None)]
    monkeypatch.setattr(disk_usage, "now_us", lambda: now_us() + 8 * 24 * HOUR_US)
    (band,) = disk_usage.measure(open_catalog(None, None), None).ages
    assert (band.days, band.jobs, band.freed.bytes) == (7, 2, sum(job["bytes"] for job in usage["jobs"]))
    assert disk_usage.measure(open_catalog(None, None), "someone").others == band.freed
    assert json.loads(jt("du", "--json", "-n", "0").stdout)["jobs"] == []


def test_a_day_may_be_named_in_any_case():
    days = [datetime.date.today() - datetime.timedelta(back) for back in range(4)]
    for name, back in {"today": 0, f"{days[0]:%A}": 0, "Yesterday": 1, f"{days[3]:%a}".upper(): 3}.items():
        assert parse_since(name) == parse_since(str(days[back]))
    assert parse_since("Yesterday  17:00") == parse_since(f"{days[1]} 17:00")
