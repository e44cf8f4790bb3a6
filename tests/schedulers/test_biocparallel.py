"""The batchtools templates, under the real BiocParallel."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import JOBTAPE, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/biocparallel/squares.R"
RSCRIPT = shutil.which("Rscript")
A_JOB = ("run", "--job", "j", "--task", "1", "--", "true", "batchtools::doJobCollection(commandArgs(TRUE))")


@pytest.fixture
def r(jt, monkeypatch):
    """Runs Rscript. It is on the PATH of no node until a test installs it there."""
    if not RSCRIPT or subprocess.run([RSCRIPT, "-e", 'find.package(c("BiocParallel", "batchtools"))']).returncode:
        pytest.skip("needs R with BiocParallel and batchtools")
    (others := jt.folder / "bin").mkdir()
    folders = os.environ["PATH"].split(":")
    with_r = [folder for folder in folders if shutil.which("Rscript", path=folder)]
    for program in {path.name: path for folder in reversed(with_r) for path in Path(folder).iterdir()}.values():
        if program.name != "Rscript":
            (others / program.name).symlink_to(program)
    kept = [folder for folder in folders if folder not in with_r]
    monkeypatch.setenv("PATH", ":".join([os.path.dirname(JOBTAPE), *kept, str(others)]))
    monkeypatch.setenv("USER", "root")  # Without it, batchtools takes every job for dead.
    Path("batchtools.conf.R").write_text("sleep = 0.5\n")
    return lambda *arguments: subprocess.run([RSCRIPT, *arguments], capture_output=True, text=True)


def test_a_name_that_is_no_template_gets_the_names(jt):
    assert "batchtools-slurm and batchtools-lsf" in jt.error("template", "x")


@pytest.mark.slow
@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", ["slurm", "lsf"])
def test_a_node_without_r_is_named_and_the_next_run_avoids_it(jt, request, name):
    cluster, r = request.getfixturevalue(name), request.getfixturevalue("r")
    cluster.install("Rscript", f'exec {RSCRIPT} "$@"', ["n1", "n3"])
    failed = r(EXAMPLE, name)
    assert failed.returncode and "missing-executable: Rscript" in failed.stdout, failed.stderr
    (found,) = jt.json("why", "last")["findings"]
    assert found["hosts"] == ["n2"] and len(jt.json("ls", "last")) == 4
    assert (b"Resource usage summary" in jt("logs", "last/bplapply").stdout) == (name == "lsf")
    again = r(EXAMPLE, name)
    assert "squares: 1 4 9 16 25 36" in again.stdout, again.stderr
    hosts = {task["host"] for task in jt.json("ls", "last") if task["task"] != "bplapply"}
    assert len(jt.json("ls")) == 2 and hosts <= {"n1", "n3"}
    assert jt("logs", "last").stdout.count(b"squaring") == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["slurm", "lsf"])
def test_a_job_that_dies_in_its_setup_is_a_failed_task_with_its_log(jt, request, name):
    cluster, r = request.getfixturevalue(name), request.getfixturevalue("r")
    cluster.install("Rscript", f'exec {RSCRIPT} "$@"', cluster.nodes)
    cluster.install("prepare", "true", ["n1", "n3"])
    jt.folder.joinpath("t.tmpl").write_bytes(jt("template", f"batchtools-{name}").stdout)
    result = r(
        "-e",
        'options(BIOCPARALLEL_BATCHTOOLS_REMOVE_REGISTRY_WAIT = 0); setup <- c("export API_TOKEN=hunter2hunter2", '
        f'"prepare || exit"); p <- BiocParallel::BatchtoolsParam(3, "{name}", template = "t.tmpl", '
        "resources = list(ncpus = 3, setup = setup)); BiocParallel::bplapply(1:6, sqrt, BPPARAM = p)",
    )
    assert result.returncode and [job["state"] for job in jt.json("ls")] == ["failed"], result.stderr
    *tasks, call = jt.json("ls", "last")
    assert len(tasks) == 3 and (call["task"], call["state"]) == ("bplapply", "failed")
    assert all(task["state"] == ("failed" if task["host"] == "n2" else "succeeded") for task in tasks)
    (found,) = jt.json("why", "last")["findings"]
    assert (found["cause"], found["hosts"]) == ("missing-executable", ["n2"]) and "prepare" in found["summary"]
    log = jt("logs", f"last/{found['tasks'][0]}").stdout
    assert b"hunter2" not in log and (b"Resource usage summary" in log) == (name == "lsf")
    assert {node["host"] for node in jt.json("nodes")} <= set(cluster.nodes)
    assert jt("nodes", "--bad").stdout == b"n2\n"


@pytest.mark.slow
def test_a_call_that_the_scheduler_refuses_fails_with_the_refusal(jt, slurm, r):
    jt.folder.joinpath("t.tmpl").write_bytes(jt("template", "batchtools-slurm").stdout)
    r(
        "-e",
        'p <- BiocParallel::BatchtoolsParam(1, "slurm", template = "t.tmpl", resources = list(partition = "absent")); '
        "BiocParallel::bplapply(1:2, sqrt, BPPARAM = p)",
    )
    (found,) = jt.json("why", "last")["findings"]
    assert found["cause"] == "rejected" and "invalid partition" in found["evidence"][0]["text"].lower()


@pytest.mark.parametrize(("last_words", "state"), [(b"end\tsucceeded\n", "succeeded"), (b"", "failed")])
def test_a_call_runs_until_r_says_how_it_ended(jt, last_words, state):
    call = jt.start("bplapply", "slurm", "j")
    call.stdin.write(b"begin\n")
    call.stdin.flush()
    wait_for(lambda: list(jt.store.glob("jobs/*/tasks/*/*/start.json")))
    jt(*A_JOB)
    assert b"cannot stop" in jt("stop", "j").stderr and jt.json("ls")[0]["state"] == "running"
    call.communicate(last_words)
    assert [(job["state"], job["confirmed"]) for job in jt.json("ls")] == [(state, True)]


def test_jobs_whose_call_is_not_recorded_are_not_confirmed(jt):
    jt(*A_JOB)
    assert b"this version's template" in jt("wait", "j", status=3).stderr


@pytest.mark.slow
def test_each_call_is_a_job_and_a_chunk_may_be_an_array(jt, slurm, r):
    slurm.install("Rscript", f'exec {RSCRIPT} "$@"', slurm.nodes)
    jt.folder.joinpath("t.tmpl").write_bytes(jt("template", "batchtools-slurm").stdout)
    result = r(
        "-e",
        'p <- BiocParallel::BatchtoolsParam(1, "slurm", template = "t.tmpl", resources = list(memory = 1000, '
        'chunks.as.arrayjobs = TRUE, omp.threads = 2, setup = "export A=b")); f <- function(x) Sys.getenv(x); '
        'for (i in 1:2) cat(unlist(BiocParallel::bplapply(c("A", "OMP_NUM_THREADS"), f, BPPARAM = p)), "")',
    )
    assert result.stdout.count("b 2") == 2, result.stderr
    assert [job["counts"] for job in jt.json("ls")] == [{"succeeded": 3}] * 2


@pytest.mark.slow
def test_what_would_fail_unseen_on_the_nodes_is_said_in_r(jt, r, monkeypatch):
    jt.folder.joinpath("t.tmpl").write_bytes(jt("template", "batchtools-lsf").stdout)
    monkeypatch.setenv("JOBTAPE_STORE", "ftp://host/logs")
    result = r(
        "-e",
        'job.name <- log.file <- uri <- file.dir <- "x"; array.jobs <- FALSE; jobs <- list(job.id = 1); '
        'for (resources in list(list(jobtape.job = "a/b"), list(walltime = "1:00:00"))) brew::brew("t.tmpl")',
    )
    for words in ("jobtape.job must be one name", "of no kind that jobtape knows", "walltime must be a number"):
        assert words in result.stderr
