import os
import re
import subprocess
from pathlib import Path

import pytest
from support import JOBTAPE

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")


def test_the_demo_records_a_failure_and_reads_it_back():
    shown = subprocess.check_output(["sh", EXAMPLES / "demo" / "demo.sh"], text=True)
    assert all(text in shown for text in ("(exit status 1)", "failed (exit 1)", "step 199", "ZeroDivisionError"))


@pytest.mark.slow
def test_the_benchmark_ends_with_start_up_logs_a_slice_per_phase_and_the_nodes(jt):
    shown = subprocess.check_output(["bash", EXAMPLES / "benchmark" / "benchmark.sbatch"], text=True)
    _, *parts = re.split(r"(?m)^== (.*)\n", shown)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert sections["start-up"].count("loading shard") == 9 and "answered" not in sections["start-up"]
    for phase, requests in {"warmup": 6, "steady": 30, "burst": 90}.items():
        assert re.findall(r"answered /(\w+)/", sections[phase]) == [phase] * requests
        assert re.findall(r'"GET /(\w+)/', sections[phase]) == [phase] * requests
        assert f"[client-{phase}] {phase}: {requests} requests to 3 servers" in sections[phase]
    assert sections["nodes"].count(f" {os.uname().nodename} ") == 6
    assert jt.json("ls")[0]["counts"] == {"succeeded": 6}
