"""`why` compares a failure with good runs: which lines are new, and what changed."""

import os
import subprocess
from pathlib import Path

import pytest
from large_batches import large_batch
from support import needs, sh
from tapes import record

import jobtape
from jobtape._base.errors import InvalidArgument, StoreUnavailable
from jobtape._diagnosis import good_runs, rules, targets
from jobtape._format.records import Placement
from jobtape._jobs.catalog import Catalog
from jobtape._system.git import commit_at

RULEBOOK = rules.load_built_in()
FIT = ["python", "fit.py"]
NOISE = b"ImportError: libcudnn.so.8: cannot open shared object file\n"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(targets, "load_rules", lambda: RULEBOOK)


def run(job, output=b"", age_s=0, state="succeeded", **start):
    record(job, output=output, state=state, age_s=age_s, **{"command": FIT} | start)


def finding_of(*names, **options):
    (finding,) = jobtape.why(*names, **options)
    return finding


def git(*words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def test_the_last_good_run_of_the_same_program_before_the_failure_is_compared_with():
    run("older", age_s=50, host="n0")
    run("good", b"loading\n", 40, host="n1")
    run("other", age_s=30, command=["python", "plot.py"])
    run("also-bad", age_s=20, state="failed")
    run("bad", b"loading\nthe cohort has 0 members\n", 10, "failed", host="n2")
    run("later")
    finding = finding_of("bad")
    assert (finding.like, finding.changes) == ("good/t@1", ["host: n1 → n2"])
    assert (finding.evidence[0].text, finding.evidence[0].note) == (
        "the cohort has 0 members",
        "not printed by good/t@1",
    )
    assert finding_of("bad", like="older").changes == ["host: n0 → n2"]
    with pytest.raises(InvalidArgument, match="also-bad has no recorded attempt that succeeded"):
        jobtape.why("bad", like="also-bad")


def test_changes_are_told_briefly_and_what_differs_in_every_run_is_left_out():
    def environment(number, **more):
        every_run = dict.fromkeys(["SLURM_JOB_ID", "TMPDIR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"], str(number))
        return every_run | {"SLURM_JOB_NAME": "fit.sh", "LANG": "C"} | more

    before = environment(1, LOADEDMODULES="gcc/12:cuda/11.8", PATH="/a:/b", OMP_NUM_THREADS="4")
    after = environment(2, LOADEDMODULES="gcc/12:cuda/12.4", PATH="/b:/a", HIP_VISIBLE_DEVICES="")
    old, new = (["bash", f"/var/spool/job{number}/slurm_script", "--lr"] for number in (1, 2))
    run("good", age_s=9, command=[*old, "0.1", "in"], environment=before, commit="a" * 40, cwd="/x" * 60 + "/v1")
    run("bad", state="failed", command=[*new, "9", "in", "--amp"], environment=after, commit="b" * 40, cwd="/x" * 61)
    assert finding_of("bad").changes == [
        "command: --lr 0.1 → --lr 9; added --amp",
        "git commit: aaaaaaaaaa → bbbbbbbbbb",
        "modules: removed cuda/11.8; added cuda/12.4",
        "HIP_VISIBLE_DEVICES: (unset) → 0 GPUs",
        "OMP_NUM_THREADS: 4 → (unset)",
        "PATH: in another order",
        f"folder: …{'/x' * 12}/v1 → …{'/x' * 13}",
    ]


def test_limits_that_differ_come_first():
    def given(mib, seconds):
        limits = {"SLURM_MEM_PER_NODE": str(mib), "SLURM_JOB_START_TIME": "1", "SLURM_JOB_END_TIME": str(1 + seconds)}
        return {"placement": Placement("slurm", "1"), "environment": {"ENVIRONMENT": "BATCH"} | limits}

    run("good", age_s=9, host="n1", **given(400, 120))
    run("bad", state="failed", host="n2", **given(200, 60))
    run("alike", state="failed", host="n1", **given(400, 120))
    run("unknown", state="failed", host="n1", environment={})
    changes = ["memory limit: 400 MiB → 200 MiB", "time limit: 2m00s → 1m00s", "host: n1 → n2"]
    assert [finding_of(job).changes for job in ("bad", "alike", "unknown")] == [changes, [], []]


def test_an_error_that_the_good_run_prints_too_is_not_the_cause():
    run("bad", NOISE + b"error: the mesh has no cells\n", state="failed")
    assert finding_of("bad").cause == "missing-library"
    run("good", NOISE + b"meshed\n", age_s=9)
    assert finding_of("bad").evidence[0].text == "error: the mesh has no cells"


def test_a_normal_error_is_still_shown_when_nothing_else_explains_the_failure():
    run("good", b"12 samples\n" + NOISE, age_s=9)
    run("bad", b"skipping all\n" + NOISE, state="failed")
    finding = finding_of("bad")
    assert finding.cause == "unknown"
    assert [(one.text, one.note) for one in finding.evidence[:2]] == [
        ("skipping all", "not printed by good/t@1"),
        (NOISE.decode().strip(), "printed by good runs too"),
    ]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (b"ValueError: bad row 3\nreading\nfitting\nsaving\nthe end\n", b"ValueError: bad row 7\n"),
        (
            b"FileNotFoundError: 'a.cfg'\n",
            b"FileNotFoundError: 'a.cfg'\nusing defaults\nreading\nFileNotFoundError: 'b.csv'\n",
        ),
    ],
    ids=["the good run went on from it", "it only looks like the good run's"],
)
def test_a_fatal_error_is_not_lost_for_resembling_a_normal_one(good, bad):
    run("good", good, age_s=9)
    run("bad", bad, state="failed")
    finding = finding_of("bad")
    assert finding.cause != "unknown" and finding.evidence[0].text == bad.decode().splitlines()[-1]


def test_a_task_is_compared_with_one_that_succeeded_on_its_own_host_if_any_did():
    for task, host, modules in (("1", "n1", "a"), ("2", "n2", "b"), ("3", "n1", "a")):
        run("j", NOISE, task=task, host=host, environment={"LOADEDMODULES": modules})
    run("j", NOISE + b"error: no cells\n", state="failed", task="4", host="n2", environment={"LOADEDMODULES": "c"})
    finding = finding_of("j/4")
    assert (finding.like, finding.changes) == ("j/2@1", ["modules: removed b; added c"])
    assert finding.evidence[0].text == "error: no cells"


def test_one_task_of_a_large_batch_is_compared_without_reading_the_others(monkeypatch):
    large_batch("j", 600, fails_every=100)
    read, tape = [], Catalog.tape
    monkeypatch.setattr(Catalog, "tape", lambda *arguments: read.append(1) or tape(*arguments))
    finding = finding_of("j/1")
    assert finding.like and finding.changes == [] and len(read) < 30


def test_log_files_are_compared_with_a_named_file_or_with_those_beside_them():
    Path("good.log").write_bytes(NOISE + b"step 1\nstep 2\nstep 3\nFinished successfully\n")
    Path("bad.log").write_bytes(NOISE + b"error: no cells\n")
    assert finding_of("bad.log").cause == "missing-library"
    finding = finding_of("bad.log", like=Path("good.log"))
    assert (finding.evidence[0].text, finding.like, finding.changes) == ("error: no cells", "good.log", [])
    assert finding_of("bad.log", "good.log").evidence[0].text == "error: no cells"


def test_a_store_that_fails_in_the_search_costs_only_the_comparison(monkeypatch):
    def fail(*_):
        raise StoreUnavailable("it is down")

    run("bad", NOISE, state="failed")
    monkeypatch.setattr(good_runs, "jobs_running", fail)
    assert (finding_of("bad").cause, finding_of("bad").like) == ("missing-library", None)


@needs("git")
def test_the_commit_is_read_however_git_keeps_it(tmp_path):
    git("init", "-q", "repo")
    (inside := tmp_path / "repo" / "a" / "b").mkdir(parents=True)
    assert commit_at(str(inside)) is None
    steps = ["commit --allow-empty -m 1", "pack-refs --all", "commit --allow-empty -m 2", "checkout -q --detach HEAD~"]
    for step in steps:
        git("-C", "repo", *step.split())
        assert commit_at(str(inside)) == git("-C", "repo", "rev-parse", "HEAD")
    git("-C", "repo", "worktree", "add", "-q", "-b", "side", "../tree")
    git("-C", "tree", "commit", "--allow-empty", "-m", "3")
    assert commit_at(str(tmp_path / "tree")) == git("-C", "tree", "rev-parse", "HEAD")


def test_only_an_id_is_taken_from_a_repository_and_nothing_in_it_can_block(tmp_path):
    (head := tmp_path / ".git" / "HEAD").parent.mkdir()
    for text in ("a password of exactly forty characters..", "ref: refs/\0"):
        head.write_text(text)
        assert commit_at(str(tmp_path)) is None
    head.unlink()
    os.mkfifo(head)
    assert commit_at(str(tmp_path)) is None and commit_at("") is None


@needs("git")
def test_why_prints_what_changed_between_two_real_runs(jt, monkeypatch):
    git("init", "-q")
    commits = []
    for job, status in (("good", 0), ("bad", 3)):
        git("commit", "--allow-empty", "-m", job)
        commits.append(git("rev-parse", "HEAD"))
        monkeypatch.setenv("NCCL_TOKEN", f"a-secret-of-the-{job}-run")
        jt("run", "--job", job, "--task", "t", "--", *sh("exit $0"), status, status=status)
    assert (
        "\n  Compared with good/t@1, which succeeded:\n    command: 0 → 3\n"
        f"    git commit: {commits[0][:10]} → {commits[1][:10]}\n\n"
    ) in jt("why", "bad").stdout.decode()
    assert jt.attempt("bad")["commit"] == commits[1]
