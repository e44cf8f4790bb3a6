"""Batches that a workflow manager feeds, by themselves and under real Snakemake."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_for

import jobtape
from jobtape._base.errors import StoreUnavailable
from jobtape._batch.client import make_options
from jobtape._batch.driver.driver import Driver
from jobtape._batch.feeding import FedBatch, Step
from jobtape._batch.private.manifest import BatchOptions, OwnCommand
from jobtape._jobs.ledger import Ledger
from jobtape._runner.plan import make_plan

needs_snakemake = pytest.mark.skipif(not importlib.util.find_spec("snakemake"), reason="needs Snakemake")
SECRET = "q8Zr2LmW9xTb4Kc7"
USUAL = BatchOptions()


@pytest.fixture
def batch():
    batch = FedBatch(make_plan("capture", ["manager"], "manager", job="j", task="manager"), USUAL)
    yield batch
    batch.close("the test is over")


def run(batch, identity, script, options=USUAL, sample=None, **more):
    values = {"rule": "align", "sample": sample or identity}
    ((name, future),) = batch.feed(
        [Step(identity, values, OwnCommand([b"sh", b"-c", script.encode()], **more), options)]
    )
    return name, future.result(60)


@pytest.mark.slow
def test_a_step_that_comes_again_is_its_task_s_next_attempt(jt, batch):
    failing = run(batch, "A", "samtoolz 2> a.log", watch=[b"a.log"])
    assert failing == ("align.A", "missing-executable: command not found: samtoolz")
    assert run(batch, "A", "echo $API_TOKEN", variables={"API_TOKEN": SECRET}) == ("align.A", None)
    assert run(batch, "other", "true", sample="A") == ("align.A.2", None)
    batch.close()
    assert len(list(jt.store.glob("jobs/*/private/terms.*"))) == 2, "only the retry needs a new round"
    assert jt("logs", "j/align.A@2").stdout.strip() not in (b"", SECRET.encode())
    assert not any(SECRET.encode() in path.read_bytes() for path in jt.store.rglob("*") if path.is_file())
    assert "run the workflow again" in jt.error("redo", "j", status=None)


def test_an_engine_that_cannot_be_used_fails_only_its_own_steps(batch, monkeypatch):
    monkeypatch.setenv("PATH", "/bin:/usr/bin")
    assert "bsub" in run(batch, "A", "true", make_options(USUAL, on="lsf"))[1]
    assert run(batch, "B", "true")[1] is None


def test_a_refused_step_does_not_run_with_other_options_if_the_store_fails_just_then(batch, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(Ledger, "halt", halt)
        raise StoreUnavailable("the store is down")

    halt = Ledger.halt
    monkeypatch.setattr(Ledger, "halt", fail_once)
    monkeypatch.setenv("PATH", "/bin:/usr/bin")
    assert "bsub" in run(batch, "A", "true", make_options(USUAL, on="lsf"))[1]
    assert not batch._schedule.submissions


def test_an_interruption_stops_a_step_that_was_being_placed(batch, monkeypatch):
    def interrupt_first(driver, *arguments):
        driver.interrupt("interrupted")
        want(driver, *arguments)

    want = Driver.want
    monkeypatch.setattr(Driver, "want", interrupt_first)
    assert run(batch, "A", "true", make_options(USUAL, cpus=1))[1] == "interrupted"


def test_nothing_more_runs_once_the_job_is_stopped(jt, batch):
    ((_, first),) = batch.feed([Step("A", {"rule": "a"}, OwnCommand([b"sh", b"-c", b"touch began; sleep 99"]), USUAL)])
    wait_for(Path("began").exists)
    jt("stop", "j")
    assert first.result(60).startswith("cancelled")
    assert "stopped" in run(batch, "A", "touch ran", make_options(USUAL, cpus=1))[1] and not Path("ran").exists()


def snakemake(*arguments):
    command = [sys.executable, "-m", "snakemake", "--executor", "jobtape", "--jobs", "2", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)


@pytest.mark.slow
@needs_snakemake
def test_snakemake_fails_its_job_by_a_local_rule_and_then_runs_only_what_is_left(jt):
    Path("Snakefile").write_text("""
rule report:
    input: "a[1].txt"
    output: "report.txt"
    localrule: True
    shell: "cat style.css > {output}"
rule make:
    output: "{sample}.txt"
    log: "{sample}.log"
    shell: "echo fresh > {log:q}; touch {output:q}"
""")
    Path("a[1].log").write_text("stale\n")
    first = snakemake("--jobtape-job", "j")
    assert b"style.css: No such file" in first.communicate()[0] and first.returncode == 1
    states = {task["task"]: task["state"] for task in jt.json("ls", "j")}
    assert states == {"make.a[1]": "succeeded", "snakemake-run": "failed"}
    assert jt("logs", "j/make.*", "--stream", "file:a[1].log").stdout == b"fresh\n"
    assert [(one.cause, one.tasks) for one in jobtape.why(".")] == [("missing-input", ["snakemake-run"])]
    Path("style.css").touch()
    second = snakemake("--jobtape-job", "k")
    assert second.communicate() and second.returncode == 0
    assert [(task["task"], task["state"]) for task in jt.json("ls", "k")] == [("snakemake-run", "succeeded")]


@pytest.mark.slow
@needs_snakemake
def test_ctrl_c_cancels_snakemake_s_jobs(jt):
    Path("Snakefile").write_text('rule wait:\n    output: "out"\n    shell: "touch began; sleep 999"\n')
    running = snakemake("--jobtape-job", "j")
    wait_for(Path("began").exists, 60)
    os.killpg(running.pid, signal.SIGINT)
    running.communicate()
    assert running.returncode and {task["state"] for task in jt.json("ls", "j")} == {"cancelled"}
    assert not jt.processes(lambda process: process.name() == "sleep")
