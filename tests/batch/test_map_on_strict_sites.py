"""Batches on a real Slurm that enforces limits, hides its nodes, and dislikes being asked."""

import re
import sys
import time

import pytest
from support import sh, wait_for
from test_map_on_clusters import UNTIL_GO, attempts, requests, running, states

pytestmark = pytest.mark.slow

MAP = ("map", "--job", "j", "--on", "slurm")
CONF = """AccountingStorageEnforce=limits
PrivateData=nodes
PartitionName=short Nodes=ALL MaxTime=30 MaxMemPerNode=300 DefMemPerNode=100
PartitionName=closed Nodes=ALL State=DOWN"""


@pytest.fixture
def site(slurm_with, monkeypatch):
    """Jobs go to the account `lab`, which may queue 16. The default account, `root`, may queue none."""
    cluster = slurm_with(accounting=True, conf=CONF)
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    if "Account=lab" not in rules_of(cluster):
        cluster.run("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=0")
        cluster.run("sacctmgr", "-i", "add", "account", "lab")
        cluster.run("sacctmgr", "-i", "add", "user", "root", "account=lab", "MaxSubmitJobs=16")
        wait_for(lambda: "Account=lab UserName=root" in rules_of(cluster))
    return cluster


def rules_of(site):
    return site.run("scontrol", "--oneliner", "show", "assoc_mgr", "users=root", "flags=assoc")


def said(process, words):
    return next(line for line in process.stderr if words in line)


def test_launches_are_fitted_to_the_partitions_time(jt, site):
    result = jt(*MAP, "--queue", "short", "-j", "1", "--time", "10m", "--array", "1-4", "--", "true")
    assert b"into 30m00s, which is the MaxTime of partition short" in result.stderr
    assert [(len(one["launches"]), one["resources"]["time_s"]) for one in requests(jt)] == [(2, 1272)]
    jt("redo", "j/1", "--time", "30m")
    assert requests(jt)[1]["resources"]["time_s"] == 1800


def test_a_request_that_could_never_start_is_refused(jt, site):
    refusal = jt.error(*MAP, "--queue", "short", "--time", "31m", "--", "true", ":::", "a")
    assert "MaxTime of partition short" in refusal and "lower --time" in refusal and not jt.store.exists()
    jt(*MAP, "--queue", "short", "--", "true", ":::", "a")
    assert "lower --mem" in jt.error("redo", "j/1", "--mem", "1G") and states(jt) == ["succeeded"]


def test_a_retry_doubles_only_as_far_as_the_limit(jt, site):
    code = "import time; held = b'x' * (190 << 20); time.sleep(2.5)"
    result = jt(
        *MAP, "--queue", "short", "--mem", "170M", "--retries", "1", "--", sys.executable, "-c", code, ":::", "a"
    )
    assert [one["resources"]["memory_bytes"] >> 20 for one in requests(jt)] == [170, 300]
    assert b"a retry gets 300 MiB at most" in result.stderr


def test_a_wait_that_cannot_end_is_reported_with_its_fix(jt, site):
    driver = jt.start(*MAP, "--queue", "short", "--engine-arg=--time=40", "--", "true", ":::", "a")
    assert b"give a shorter --time" in said(driver, b"PartitionTimeLimit")
    wait_for(lambda: "give a shorter --time" in (jt.json("ls", "j")[0]["reason"] or ""))
    jt("stop", "j")
    assert driver.wait() == 1


def test_a_batch_narrows_to_the_room_in_the_queue_and_widens_again(jt, site):
    others = site.run("sbatch", "--parsable", "--hold", "--array=1-16", "--wrap=true").strip()
    driver = jt.start(*MAP, "--array", "1-16", "--", "true")
    assert b"AssocMaxSubmitJobLimit" in said(driver, b"no room")
    wait_for(lambda: "AssocMaxSubmitJobLimit" in (jt.json("ls", "j")[0]["reason"] or ""))
    site.run("scancel", others)
    assert said(driver, b"room again") and driver.wait() == 0
    taken = [len(one["launches"]) for one in requests(jt) if one.get("id")]
    assert sum(taken) == len(attempts(jt)) == 16 and max(taken) >= 4


def test_a_known_limit_on_jobs_is_kept_to(jt, site):
    assert b"queuing 16 jobs at a time" in jt(*MAP, "--array", "1-17", "--", "true").stderr
    assert [len(one["launches"]) for one in requests(jt)] == [9]


def test_an_account_that_may_not_submit_is_refused(jt, site, monkeypatch):
    monkeypatch.delenv("SBATCH_ACCOUNT")
    refusal = rb"account root may submit no jobs .* give --account, with one of: lab"
    assert re.search(refusal, jt(*MAP, "--", "true", ":::", "a", status=1).stderr)
    assert re.search(refusal, jt("doctor", "--on=slurm", status=1).stdout)


def test_a_site_that_hides_its_nodes_hangs_nothing(jt, site, fake_command):
    fake_command("sinfo", site.as_plain_user("sinfo"))
    script = "[ -e once ] || { touch once; exit 1; }"
    jt(*MAP, "--exclude", "n1,gone", "--retries", "1", "--", *sh(script), ":::", "a")
    assert sorted(one["host"] for one in attempts(jt)) == ["n2", "n3"]
    assert re.search(rb"ok +it does not say which nodes", jt("doctor", "--on=slurm").stdout)


def test_doctor_shows_the_limits_and_does_not_sit_out_an_endless_wait(jt, site):
    assert b"--time up to 30m00s" in jt("doctor", "--on=slurm", "--queue=short").stdout
    assert b"choose another --queue" in jt("doctor", "--on=slurm", "--queue=closed", status=1).stdout
    assert not site.run("squeue", "-h")


def test_a_batch_learns_of_its_end_from_the_store(jt, site, fake_command):
    for command in ("sinfo", "scontrol", "sacct", "sacctmgr"):
        fake_command(command, f'echo {command} >> {jt.folder}/asked; exec {site.folder}/bin/{command} "$@"')
    fake_command("squeue", f"echo squeue >> {jt.folder}/asked; exit 1")
    jt(*MAP, "--array", "1-10", "--", *sh("sleep 0.{}; [ {} != 3 ]"), status=1)
    assert states(jt).count("succeeded") == 9 and len((jt.folder / "asked").read_text().split()) <= 12


def test_a_suspended_launch_keeps_its_time_and_is_not_lost(jt, site):
    driver = jt.start(*MAP, "--time", "5s", "--", *sh(UNTIL_GO), ":::", "a")
    site.run("scontrol", "suspend", launch := running(jt)[1])
    over_at = time.monotonic() + 7
    wait_for(lambda: jt.json("ls", "j")[0]["reason"] == "suspended" and time.monotonic() > over_at)
    assert states(jt) == ["running"]
    site.run("scontrol", "resume", launch)
    (jt.folder / "go").touch()
    assert driver.wait() == 0 and len(attempts(jt)) == 1
