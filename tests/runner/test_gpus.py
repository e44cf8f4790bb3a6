"""What a tape holds of the job's GPUs. The real bindings call nvml.c, a stand-in for the driver's library."""

import os
import subprocess
from pathlib import Path

import pytest
from support import needs, needs_linux, sh, wait_for

from jobtape._runner import gpus
from jobtape._runner.gpu_probe import GpuReading

pytestmark = needs_linux
MIB = 1 << 20


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(library, monkeypatch, tmp_path):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library))
    monkeypatch.setenv("GPUS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,GPU-1abc")


def probes(jt):
    return jt.processes(lambda process: process.name() == "jobtape-gpu" and process.status() != "zombie")


@needs("gcc")
class TestWithADriver:
    @pytest.mark.slow
    def test_use_memory_and_a_fault_reach_the_tape_usage_and_why(self, jt, driver):
        Path("2").write_text("100 1 70000")  # This one is somebody else's.
        run = jt.start("run", "--job", "j", "--", *sh("echo 90 $$ 5000 > 0; echo; read x; exit 1"))
        run.stdout.readline()
        Path("xid").write_text("0 79")
        wait_for(lambda: any(gpu["faults"] for gpu in jt.attempt("j")["gpus"]))
        sample = wait_for(lambda: next((one for one in jt.attempt("j")["samples"] if one["gpu_memory_bytes"]), None))
        run.communicate(b"\n")
        assert (sample["gpu_percents"], sample["gpu_memory_bytes"]) == ([90, 0], 5000 * MIB)
        busy, idle = jt.attempt("j")["gpus"]
        assert (busy["name"], busy["memory_bytes"], busy["peak_memory_bytes"]) == ("Stand-in", 80 << 30, 5000 * MIB)
        assert (busy["mean_percent"], idle["mean_percent"], idle["index"], idle["faults"]) == (90, 0, 1, [])
        assert jt.json("usage", "j")["notes"] == [
            "idle GPUs: 1 of 2 were busy under 5% of the time (GPU 1)",
            "GPU faults: Xid 79 on GPU 0 of task main",
        ]
        (finding,) = jt.json("why", "j")["findings"]
        assert finding["cause"] == "gpu-fault" and "GPU-0abc-def" in finding["evidence"][0]["text"]
        wait_for(lambda: not probes(jt))

    def test_a_gpu_that_is_lost_or_does_not_tell_its_use(self, jt, driver):
        Path("0").write_text("-1 0 0")
        Path("1").write_text("-2 0 0")
        jt.start("run", "--job", "j", "--", *sh("echo; read x")).stdout.readline()
        split, lost = wait_for(lambda: jt.attempt("j")["gpus"])
        assert (split["mean_percent"], split["faults"], lost["faults"][0]["xid"]) == (None, [], 79)

    @pytest.mark.parametrize("how", ["hang", "crash"])
    def test_the_job_outlives_a_failing_driver_and_so_does_no_probe(self, jt, driver, how):
        Path("fail").write_text(how)
        result = jt("run", "--job", "j", "--", *sh("until [ -e started ]; do sleep 0.05; done; echo ok"))
        assert (result.stdout, jt.attempt("j")["gpus"]) == (b"ok\n", [])
        wait_for(lambda: not probes(jt))


class StandInProbe:
    def __init__(self):
        self.listeners = set()


def watch(monkeypatch, visible, has_own_pids, *rounds):
    """Gives readings to the watch of a job that is this process, and returns the watch."""
    monkeypatch.setattr(gpus, "_probe_of", lambda _: probe)
    monkeypatch.setattr(gpus, "_visible_devices", lambda _: visible)
    monkeypatch.setattr(gpus, "_has_own_pids", lambda: has_own_pids)
    probe = StandInProbe()
    found = gpus.GpuWatch(None, lambda: [os.getpid()], lambda: None)
    (listener,) = probe.listeners
    for readings in rounds:
        listener(readings)
    return found


def reading(index, percent=50, processes=None):
    return GpuReading(index, f"GPU-{index}", "", percent, 100, 60, processes or {})


@pytest.mark.parametrize(
    ("visible", "has_own_pids", "memory_by_index"),
    [(None, False, {1: 20}), ([""], False, {1: 20}), (["0"], False, {0: 0, 1: 20}), (None, True, {0: 60, 1: 20})],
)
def test_which_gpus_and_how_much_of_their_memory_are_the_jobs(monkeypatch, visible, has_own_pids, memory_by_index):
    readings = [reading(0, processes={1: 60}), reading(1, processes={1: 40, os.getpid(): 20})]
    found = watch(monkeypatch, visible, has_own_pids, readings)
    assert {gpu.index: gpu.peak_memory_bytes for gpu in found.gpus} == memory_by_index


def test_a_sample_has_the_mean_since_the_last(monkeypatch):
    found = watch(monkeypatch, ["0"], False, [reading(0, 10)], [reading(0, 30)])
    assert [found.sample()[0], found.sample()[0], found.gpus[0].mean_percent] == [(20,), (None,), 20]
