"""Ways in which other tools have let their users down, played against a scheduler that says what each test dictates.

Each cites the public report that it was made from.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from stores import kill_all, shipped_size
from support import JOBTAPE, sh, wait_for

import jobtape

MAP = ("map", "--job", "j", "--ship-every", "0.1s")

_SBATCH = r"""
id=$(($(ls submitted | wc -l) + 1)) indices=N/A
for word; do case $word in --job-name=*) name=${word#*=};; --array=*) indices=${word#*=};; esac; done
printf '%s\037' $id $indices 0 $id PENDING 0 0 Priority '' 0 0 0 $name me / '' '' > draft.$id
echo >> draft.$id && mv draft.$id queue/$id
env -0 > environment.$id && cat > script.$id && printf '%s\n' "$@" > draft.$id && mv draft.$id submitted/$id
echo $id
"""


class Puppet:
    """A Slurm whose launches run when the test starts them, and are in whatever state it says. Ids count from 1."""

    def __init__(self, jt, fake_command):
        self._jt, self._folder = jt, jt.folder / "puppet"
        for name in ("queue", "submitted"):
            (self._folder / name).mkdir(parents=True)
        scripts = {
            "sbatch": _SBATCH,
            "squeue": "echo >> polls; cat queue/* 2>/dev/null; true",
            "sacct": "cat accounts 2>/dev/null; true",
            "scontrol": "echo 'MaxArraySize = 1000'",
            "sinfo": "printf '%s|all*|idle|4|1000|(null)\\n' n1 n2 n3",
            "scancel": "true",
        }
        for command, script in scripts.items():
            fake_command(command, f"cd {self._folder}\n{script}")

    @property
    def submissions(self):
        return len(os.listdir(self._folder / "submitted"))

    def option(self, job_id, name):
        """Waits for that submission."""
        wait_for((path := self._folder / f"submitted/{job_id}").exists)
        return re.search(f"(?m)^--{name}=(.*)", path.read_text())[1]

    def say(self, job_id, state, node="", index=None, restarts=0):
        fields = [job_id, "N/A" if index is None else index, restarts, job_id, state, 0, 0, "None", node, 0, 0, 0]
        name = f"queue/{job_id}" if index is None else f"queue/{job_id}_{index}"
        self._write(name, *fields, self.option(job_id, "job-name"), "me", "/", "", "")

    def account(self, job_id, state, status, name="fit"):
        """What sacct says of a job that the queue has forgotten."""
        self._write("accounts", job_id, job_id, state, status, "0:0", "None", "n1", 0, 0, 0, name, "me", "/")
        (self._folder / f"queue/{job_id}").unlink(missing_ok=True)

    def wait_until_heard(self):
        """Until the driver has asked, and has had a step in which to act on the answer."""
        (tally := self._folder / "polls").write_text("")
        wait_for(lambda: tally.stat().st_size >= 2)

    def start(self, job_id, node, index=None, restarts=0, output=None):
        path = re.sub("%[Aj]", str(job_id), output or self.option(job_id, "output")).replace("%a", str(index))
        variables = {"SLURM_JOB_ID": job_id, "SLURMD_NODENAME": node, "SLURM_RESTART_COUNT": restarts}
        variables |= {} if index is None else {"SLURM_ARRAY_JOB_ID": job_id, "SLURM_ARRAY_TASK_ID": index}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            entries = (self._folder / f"environment.{job_id}").read_text().split("\0")[:-1]
            environment = dict(entry.split("=", 1) for entry in entries) | {
                name: str(value) for name, value in variables.items()
            }
            pipes = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(["sh", self._folder / f"script.{job_id}"], env=environment, **pipes)
        self._jt._started.append(process)
        return process

    def run(self, job_id, node, **place):
        self.say(job_id, "RUNNING", node, **place)
        self.start(job_id, node, **place).wait(60)
        self.say(job_id, "COMPLETED", node, **place)

    def _write(self, name, *fields):
        (self._folder / "draft").write_text("".join(f"{field}\x1f" for field in fields) + "\n")
        (self._folder / "draft").replace(self._folder / name)


@pytest.fixture
def puppet(jt, fake_command):
    return Puppet(jt, fake_command)


def attempts(jt, job="j"):
    return [attempt for task in jt.json("show", job)["tasks"] for attempt in task["attempts"]]


def states():
    return [task.state for task in jobtape.Store().job("j").tasks()]


def with_variable(jt, name, value):
    return jt.processes(lambda process: process.environ().get(name) == value)


def test_a_reason_that_accounting_gives_late_replaces_its_first_answer(jt, puppet):
    """https://github.com/Netflix/metaflow/pull/1696"""
    jt("run", "--", *sh("kill -9 $$"), status=-9, env=os.environ | {"SLURM_JOB_ID": "7"})
    for state, status, cause in (("FAILED", "0:9", "unknown"), ("OUT_OF_MEMORY", "0:125", "out-of-memory")):
        puppet.account(7, state, status)
        assert [finding.cause for finding in jobtape.why("slurm-7")] == [cause]


@pytest.mark.slow
def test_a_batch_waits_for_the_reason_of_a_kill_and_retries_by_it(jt, puppet):
    jt.start(*MAP, "--on", "slurm", "--mem", "100M", "--retries", "1", "--", "sleep", ":::", "600")
    puppet.say(1, "RUNNING", "n1")
    puppet.start(1, "n1")
    wait_for(lambda: states() == ["running"])
    kill_all(with_variable(jt, "SLURMD_NODENAME", "n1"))
    puppet.account(1, "FAILED", "0:9", puppet.option(1, "job-name"))
    puppet.wait_until_heard()
    puppet.account(1, "OUT_OF_MEMORY", "0:125", puppet.option(1, "job-name"))
    assert puppet.option(2, "mem") == "200M" and jobtape.why("j")[0].cause == "out-of-memory"


@pytest.mark.slow
@pytest.mark.parametrize("seen", ["", "jobtape: the launch began on n1 at 1\n"], ids=["no output", "half of it"])
def test_a_launch_that_is_called_done_before_its_records_show_is_waited_for(jt, puppet, seen):
    """https://github.com/mlr-org/batchtools/issues/273"""
    driver = jt.start(*MAP, "--on", "slurm", "--retries", "1", "--", "echo", ":::", "a")
    Path(re.sub("%[Aj]", "1", puppet.option(1, "output"))).write_text(seen)
    puppet.say(1, "COMPLETED", "n1")
    puppet.wait_until_heard()
    assert states() == ["pending"]
    puppet.start(1, "n1", output=os.devnull).wait(60)
    assert (driver.wait(60), puppet.submissions) == (0, 1)
    assert [attempt["state"] for attempt in attempts(jt)] == ["succeeded"]


@pytest.mark.slow
def test_a_failed_attempt_is_read_while_its_retry_is_queued_and_after(jt, puppet):
    """https://github.com/snakemake/snakemake/issues/122"""
    script = "[ $SLURM_JOB_ID = 1 ] && echo A && exit 1; echo B"
    driver = jt.start(*MAP, "--on", "slurm", "--retries", "1", "--", *sh(script), ":::", "a")
    puppet.run(1, "n1")
    assert puppet.option(2, "exclude") == "n1"
    assert (states(), jt("logs", "j").stdout) == (["pending"], b"A\n")
    puppet.run(2, "n2")
    assert driver.wait(60) == 0
    assert [jt("logs", f"j/1@{number}").stdout for number in (1, 2)] == [b"A\n", b"B\n"]


@pytest.mark.slow
def test_a_requeue_that_comes_after_the_word_of_a_dead_node_does_not_run_beside_a_retry(jt, puppet):
    """https://github.com/snakemake/snakemake-executor-plugin-slurm/issues/109"""
    script = "echo {} >> ran; echo on $SLURMD_NODENAME; [ $SLURMD_NODENAME != n1 ] || exec sleep 600"
    driver = jt.start(*MAP, "--on", "slurm", "--retries", "1", "--", *sh(script), ":::", "a", "b")
    puppet.say(1, "RUNNING", "n1", index=0)
    puppet.start(1, "n1", index=0)
    wait_for(lambda: list(jt.store.glob("jobs/*/tasks/*/*/stdout/*.zst")))
    kill_all(with_variable(jt, "SLURMD_NODENAME", "n1"))
    for state, node, restarts in (("NODE_FAIL", "n1", 0), ("PENDING", "", 1)):
        puppet.say(1, state, node, index=0, restarts=restarts)
        puppet.wait_until_heard()
    puppet.run(1, "n2", index=0, restarts=1)
    if puppet.submissions == 2:
        puppet.run(2, "n2")
    puppet.run(1, "n3", index=1)
    assert driver.wait(60) == 0
    assert Path("ran").read_text().split() == ["a", "a", "b"]
    assert [jt("logs", f"j/1@{number}").stdout for number in (1, 2)] == [b"on n1\n", b"on n2\n"]


@pytest.mark.slow
def test_what_a_node_without_the_program_said_outlives_the_clean_up(jt, lsf):
    """https://github.com/Bioconductor/BiocParallel/issues/103"""
    lsf.install("align", "true", ["n1", "n2"])
    # With a chunk, the others cannot take the tasks of the launch on n3 before it starts.
    jt("map", "--job", "j", "--on", "lsf", "--chunk", "3", "--array", "1-9", "--", *sh("align {}"), status=1)
    jt("gc")
    assert not list(jt.folder.glob("state/jobtape/launches/*/*")) and not os.listdir(jt.spool)
    tapes = [tape for task in jobtape.Store().job("j").tasks() for tape in task.attempts()]
    failed = {(tape.host, tape.exit_code, b"not found" in tape.tail("stderr")) for tape in tapes if tape.exit_code}
    assert failed == {("n3", 127, True)}


@pytest.mark.slow
def test_a_job_that_lsf_kills_before_it_can_end_its_tape_has_lsfs_reason(jt, lsf):
    """https://github.com/nextflow-io/nextflow/issues/2847"""
    script = f"#!/bin/sh\nDOOMED=1 {JOBTAPE} run --ship-every 0.1s -- sh -c 'echo up; sleep 600'; exec sleep 600"
    job_id = re.search(r"\d+", lsf.run("bsub", "-o", "lsf.out", input=script))[0]
    wait_for(lambda: shipped_size(f"lsf-{job_id}"))
    kill_all(with_variable(jt, "DOOMED", "1"))
    lsf.terminate(job_id, "MEMLIMIT")
    wait_for(lambda: "EXIT" in lsf.run("bjobs", job_id))
    (finding,) = jt.json("why", f"lsf-{job_id}")["findings"]
    assert finding["cause"] == "out-of-memory" and "TERM_MEMLIMIT: job killed" in json.dumps(finding["evidence"])
    assert [(one["state"], one["exit_code"]) for one in attempts(jt, f"lsf-{job_id}")] == [("lost", None)]


@pytest.mark.slow
def test_a_launch_that_ends_with_127_is_told_from_a_task_that_does(jt, lsf):
    """https://github.com/equinor/ert/issues/12862"""
    on_lsf = ("--on", "lsf", "--exclude", "n2,n3")
    unreachable = ("--setup", "exec sh -c /no/such/mount/wrapper")
    jt("map", "--job", "launch", *on_lsf, *unreachable, "--", "true", ":::", "a", status=1)
    jt("map", "--job", "task", *on_lsf, "--", *sh("exit 127"), ":::", "a", status=1)
    assert [(one["started"], one["exit_code"]) for one in attempts(jt, "launch")] == [(False, None)]
    assert [(one["started"], one["exit_code"]) for one in attempts(jt, "task")] == [(True, 127)]
    assert b"/no/such/mount/wrapper" in jt("logs", "launch").stdout
