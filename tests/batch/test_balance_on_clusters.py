"""Launches that take work as they come free, and whole allocations, on real schedulers."""

import collections
import shlex
import subprocess

import pytest
from stores import set_variables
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


@pytest.mark.parametrize("on", ["slurm", "sge"])
def test_a_map_that_is_run_again_shares_out_only_what_is_needed(jt, cluster_for_on, on):
    def run(rows, status=0):
        (jt.folder / "t.csv").write_text("id,n\n" + "\n".join(f"{name},{n}" for name, n in rows.items()))
        options = ("--on", on, "-j", "2", "--table", "t.csv", "--name", "{id}")
        return jt(*MAP, *options, "--", *sh("echo {n} >> ran; [ {n} != 0 ]"), status=status).stderr

    run({"a": 1, "b": 2, "c": 9, "d": 3, "e": 4, "f": 0}, status=1)
    (jt.folder / "ran").unlink()
    said = run({"g": 7, "e": 4, "c": 5, "h": 8, "b": 6, "a": 1})
    assert b"2 new, 2 changed, 0 not yet successful; 2 already succeeded, 2 removed" in said
    assert ran(jt) == [5, 6, 7, 8] and states(jt) == ["succeeded"] * 6 and requests(jt)[-1]["teams"]


def test_launches_share_through_a_bucket_and_its_outage(jt, lsf, s3):
    script = f"echo {{}} >> ran; [ {{}} != 1 ] || {UNTIL_GO}; until [ -e cut ]; do sleep 0.05; done; touch after"
    driver = jt.start(*MAP, "--on", "lsf", "-j", "2", "--array", "1-8", "--", *sh(script))
    wait_for(lambda: states(jt).count("running") == 2)
    s3.refuse()
    (jt.folder / "cut").touch()
    wait_for((jt.folder / "after").exists)
    wait_for(lambda: not jt.processes(lambda one: one.cmdline()[-1].startswith("echo 5 >>")))
    s3.restore()
    wait_for(lambda: states(jt) == ["running", *["succeeded"] * 7], timeout_s=90)
    (jt.folder / "go").touch()
    assert driver.wait() == 0 and ran(jt) == list(range(1, 9))


class TestAllocation:
    def test_a_parallel_job_of_grid_engine_is_filled(self, jt, sge):
        words = [JOBTAPE, *MAP, "--on", "allocation", "--cpus", "2", "--array", "1-5", "--", *sh(UNTIL_GO)]
        sge.submit(f"{shlex.join(words)}; echo $? > s; mv s status", "-V", "-pe", "smp", "4", "-j", "y", "-o", "out")
        wait_for(lambda: states(jt) == ["running"] * 2 + ["pending"] * 3)
        (jt.folder / "go").touch()
        status(jt)
        assert len(attempts(jt)) == 5

    @pytest.mark.parametrize("command", ["blaunch", "qrsh"])
    def test_other_hosts_are_reached_by_the_schedulers_command(self, jt, fake_command, monkeypatch, command):
        """The commands are stand-ins, since Debian's `qrsh` starts nothing in the testbed."""
        if command == "blaunch":
            fake_command(command, 'host=$2; shift 2; LSB_MCPU_HOSTS="$host 1" exec "$@"')
            set_variables(monkeypatch, LSB_JOBID=7, LSB_MCPU_HOSTS="n1 1 n2 2")
        else:
            fake_command(command, 'host=$4; shift 4; HOSTNAME=$host exec sh -c "$*"')
            (jt.folder / "hosts").write_text("n1.lab 1 all.q@n1 UNDEFINED\nn2.lab 2 all.q@n2 UNDEFINED\n")
            own = {"SGE_JOB_SPOOL_DIR": jt.folder, "PE_HOSTFILE": jt.folder / "hosts", "HOSTNAME": "n1"}
            set_variables(monkeypatch, JOB_ID=7, NHOSTS=1, **own)
        driver = jt.start(*MAP, "--on", "allocation", "--array", "1-6", "--", *sh(f"echo {{}} >> ran; {UNTIL_GO}"))
        wait_for(lambda: states(jt).count("running") == 3)
        assert collections.Counter(one["host"] for one in attempts(jt)) == {"n1": 1, "n2": 2}
        (jt.folder / "go").touch()
        assert driver.wait() == 0 and ran(jt) == list(range(1, 7))

    def test_hosts_that_cannot_be_reached_cost_no_task(self, jt, fake_command, monkeypatch):
        fake_command("blaunch", "echo no route >&2; exit 1")
        set_variables(monkeypatch, LSB_JOBID=7, LSB_MCPU_HOSTS=" ".join(f"n{number} 1" for number in range(1, 6)))
        driver = jt.start(*MAP, "--on", "allocation", "--array", "1-10", "--", *sh(f"echo {{}} >> ran; {UNTIL_GO}"))
        wait_for(lambda: states(jt).count("failed") == 8)
        (jt.folder / "go").touch()
        assert driver.wait() == 0 and ran(jt) == list(range(1, 11)) and len(attempts(jt)) == 18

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
