"""Launches that take work as they come free, and whole allocations, on real schedulers."""

import collections
import shlex
import subprocess

import pytest
from support import JOBTAPE, sh, wait_for
from test_map_on_clusters import UNTIL_GO, attempts, finding, requests, states

pytestmark = pytest.mark.slow

MAP = ("map", "--job", "j")


def ran(jt):
    return sorted(map(int, path.read_text().split())) if (path := jt.folder / "ran").exists() else []


def sbatch(slurm, *options, before="", words):
    """Submits a script that runs jobtape on all three nodes, and leaves its status in a file."""
    script = f"{before}{shlex.join([JOBTAPE, *words])}; echo $? > s; mv s status"
    return slurm.run("sbatch", "--parsable", "--nodes=3", "--output=out", *options, f"--wrap={script}").strip()


def status(jt):
    wait_for((jt.folder / "status").exists, timeout_s=90)
    assert (jt.folder / "status").read_text() == "0\n", (jt.folder / "out").read_text()


@pytest.mark.parametrize("on", ["slurm", "lsf"])
def test_a_long_task_holds_up_no_other_even_with_no_driver(jt, cluster_for_on, on):
    script = f"until [ -e alone ]; do sleep 0.05; done; echo {{}} >> ran; [ {{}} != 1 ] || {UNTIL_GO}"
    driver = jt.start(*MAP, "--on", on, "-j", "2", "--array", "1-8", "--", *sh(script))
    wait_for(lambda: states(jt).count("running") == 2)
    driver.kill()
    (jt.folder / "alone").touch()
    wait_for(lambda: states(jt) == ["running", *["succeeded"] * 7])
    (jt.folder / "go").touch()
    jt("wait", "j")
    assert ran(jt) == list(range(1, 9)) and len(requests(jt)) == 1
    assert not list(jt.store.glob("jobs/*/private/shares*"))


def test_launches_that_are_still_queued_lose_their_tasks_and_are_withdrawn(jt, slurm):
    slurm.run("sbatch", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 100")
    options = ("--on", "slurm", "-j", "3", "--cpus", "4", "--engine-arg=--begin=now+1", "--array", "1-9")
    jt(*MAP, *options, "--", *sh("echo {} >> ran"))
    assert ran(jt) == list(range(1, 10)) and len({one["placement"]["array_index"] for one in attempts(jt)}) == 1
    assert "PENDING" not in slurm.run("squeue", "-h", "-o", "%T")


def test_a_killed_launch_gives_its_tasks_back(jt, slurm):
    script = f"echo {{}} >> ran; {UNTIL_GO}"
    driver = jt.start(*MAP, "--on", "slurm", "-j", "2", "--retries", "1", "--array", "1-8", "--", *sh(script))
    wait_for(lambda: states(jt).count("running") == 2)
    (task,) = jt.processes(lambda one: one.cmdline()[-1].startswith("echo 1 >>") and one.parent().name() == "jobtape")
    task.parent().kill()
    wait_for(lambda: len(requests(jt)) > 1)
    (jt.folder / "go").touch()
    assert driver.wait() == 0 and ran(jt) == [1, *range(1, 9)]


class TestAllocation:
    def test_every_core_is_filled_with_no_other_job(self, jt, slurm):
        words = [*MAP, "--on", "allocation", "--cpus", "2", "--array", "1-12", "--"]
        job = sbatch(slurm, "--ntasks-per-node=4", words=[*words, *sh(f"echo $SLURM_CPUS_PER_TASK; {UNTIL_GO}")])
        wait_for(lambda: states(jt).count("running") == 6)
        assert collections.Counter(one["host"] for one in attempts(jt)) == {"n1": 2, "n2": 2, "n3": 2}
        assert slurm.run("squeue", "-h", "-o", "%i").split() == [job]
        (jt.folder / "go").touch()
        status(jt)
        assert len(attempts(jt)) == 12 and jt("logs", "j/12").stdout == b"2\n"

    def test_it_carries_on_when_a_node_dies(self, jt, slurm):
        alone = 'flock -n "$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES"'
        command = sh(f"echo {{}} >> ran; {alone} sh -c '{UNTIL_GO}'")
        words = [*MAP, "--on", "allocation", "--gpus", "1", "--array", "1-15", "--", *command]
        sbatch(slurm, "--exclusive", "--no-kill", before="CUDA_VISIBLE_DEVICES=2,3 ", words=words)
        wait_for(lambda: states(jt).count("running") == 6 == len(ran(jt)))
        lost = [int(task["task"]) for task in jt.json("show", "j")["tasks"] if "'n2'" in str(task["attempts"])]
        slurm.kill_node("n2")
        slurm.declare_down("n2")
        (jt.folder / "go").touch()
        status(jt)
        assert len(lost) == 2 and ran(jt) == sorted([*lost, *range(1, 16)])
        assert (finding(jt)["cause"], finding(jt)["hosts"]) == ("node-failure", ["n2"])

    def test_what_an_ended_allocation_left_is_redone_from_outside(self, jt, slurm):
        words = [*MAP, "--on", "allocation", "--array", "1-5", "--", *sh(UNTIL_GO)]
        job = sbatch(slurm, words=words)
        wait_for(lambda: states(jt).count("running") == 3)
        assert "only inside a scheduler's job" in jt.error("map", "--on", "allocation", "--", "true", ":::", "a")
        subprocess.run(["scancel", job], check=True)
        wait_for(lambda: not slurm.run("squeue", "-h"))
        (jt.folder / "go").touch()
        jt("redo", "j", "--on", "local")
        assert states(jt) == ["succeeded"] * 5
