"""GPUs of a task's own, memory, and what an allocation has."""

import os
import subprocess

import pytest
from support import sh, wait_for

from jobtape._batch.worker.gpu_bookings import GpuBookings
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.interface import Node
from jobtape._system.visible_gpus import VisibleGpus, visible_gpus

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
ALONE = 'own=$CUDA_VISIBLE_DEVICES; mkdir "on-$own" && echo "$own" && sleep 0.1 && rmdir "on-$own"'


@pytest.mark.parametrize(
    ("environment", "ids", "variables"),
    [
        ({CUDA: "3, GPU-8f,3,-1,5"}, ["3", "GPU-8f"], [CUDA]),
        ({CUDA: "NoDevFiles"}, [], [CUDA]),
        ({CUDA: "0,1", HIP: "0,1", ROCR: "0,1"}, ["0", "1"], [HIP, CUDA]),
        ({ROCR: "2"}, ["2"], [ROCR]),
        ({}, ["0", "1"], [CUDA]),
    ],
)
def test_the_gpus_that_a_caller_sees(fake_command, environment, ids, variables):
    fake_command("nvidia-smi", "echo 'GPU 0: A100'; echo '  MIG 1g.5gb Device 0:'; echo 'GPU 1: A100'")
    assert visible_gpus(environment | {"PATH": os.environ["PATH"]}) == (ids, variables)


def bookings(folder, each):
    return GpuBookings(VisibleGpus(list("012"), [CUDA]), each, "j", f"{folder}/batch")


def test_a_spool_that_holds_no_lock_keeps_no_task_waiting(tmp_path):
    alone = bookings(tmp_path / "absent", 2)
    assert alone.reserve() and alone.assign("a") == {CUDA: "0,1"} and not alone.reserve()
    alone.release(but=())


def test_two_workers_on_one_host_keep_out_of_each_others_way(tmp_path):
    first, second = bookings(tmp_path, 2), bookings(tmp_path, 2)
    assert first.reserve() and first.assign("a") == {CUDA: "0,1"}
    assert not second.reserve() and len(list(tmp_path.glob("*.gpu"))) == 2
    first.release(but=())
    assert second.reserve() and not first.reserve()
    second.release(but=())
    assert not list(tmp_path.glob("*.gpu"))


def test_a_killed_workers_gpu_stays_booked_while_its_task_lives(tmp_path):
    if (pid := os.fork()) == 0:
        os._exit(bookings(tmp_path, 1).reserve())
    os.waitpid(pid, 0)
    heir, environment = bookings(tmp_path, 3), os.environ | {CUDA: "0", "JOBTAPE_REF": "j/1@a"}
    with subprocess.Popen(sh("echo; read _"), env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        assert not heir.reserve()
    assert wait_for(heir.reserve)
    heir.release(but=())


@pytest.mark.slow
def test_each_task_gets_gpus_of_its_own(jt, monkeypatch):
    monkeypatch.setenv(CUDA, "4,5,6,7,9")
    result = jt("map", "--job", "j", "--gpus", "2", "-j", "4", "--array", "1-5", "--", *sh(ALONE))
    assert b"running 2 at once and not 4, since --gpus is 2 and this host shows 5" in result.stderr
    assert {line.split()[-1] for line in jt("logs", "j").stdout.splitlines()} == {b"4,5", b"6,7"}
    assert "lower --gpus" in jt.error("redo", "j/1", "--gpus", "6")


def test_memory_limits_how_many_run_at_once(jt, monkeypatch):
    monkeypatch.setenv(CUDA, "")
    result = jt("map", "--mem", "100000G", "--gpus", "1", "-j", "3", "--array", "1-3", "--", *sh(ALONE))
    assert b"running 1 at once and not 3, since --mem is" in result.stderr and b"shows no GPU" in result.stderr


def test_a_slurm_step_asks_for_the_gpus_that_its_job_has_on_that_node(fake_command):
    lines = ("Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0-1),gpu:1(IDX:2)", "Nodes=n3 CPU_IDs=0 Mem=0 GRES=")
    fake_command("scontrol", "\n".join(f"echo '   {line}'" for line in lines))
    job = {"SLURM_JOB_ID": "4711", "SLURM_GPUS": "6"}
    assert {"--gres=gpu:3", "-uSLURM_GPUS"} <= set(scheduler_named("slurm").command_on("n2", 1, job))
    assert "--gres=none" in scheduler_named("slurm").command_on("n3", 1, job)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("slurm", {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_JOB_CPUS_PER_NODE": "8(x2),4"}),
        ("lsf", {"LSB_MCPU_HOSTS": "n1 8 n2 8 n3 4 "}),
        ("sge", {"PE_HOSTFILE": "hosts"}),
    ],
)
def test_the_nodes_of_an_allocation(tmp_path, name, job):
    (tmp_path / "hosts").write_text("n1.lab 6 a.q@n1 <NULL>\nn1.lab 2 b.q@n1 <NULL>\nn2 8 a.q@n2 <NULL>\nn3 4 a.q@n3\n")
    assert scheduler_named(name).allocation(job) == {"n1": Node(8), "n2": Node(8), "n3": Node(4)}
