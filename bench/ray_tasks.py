"""Short tasks on a Ray cluster of two nodes, beside a bare Ray task for each."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

from ray_cluster import RayCluster, what_is_missing

from bench.harness import benchmark, ratio_row

_TASKS = 2000
# Its output goes to Ray's own logs, which is the least that a task can do with it.
_BARE = f"""
import subprocess, ray
ray.init("auto")
echo = ray.remote(lambda number: subprocess.run(["echo", str(number)], check=True).returncode)
ray.get([echo.remote(number) for number in range({_TASKS})])
"""


@benchmark()
def ray_tasks(bench):
    work = f"{_TASKS:,} short tasks on Ray, with logs"
    if missing := what_is_missing():
        yield work, f"not run: needs {missing}", "", ""
        return
    with contextlib.closing(RayCluster(cpus_per_node=max(1, len(os.sched_getaffinity(0)) // 2))) as cluster:
        cluster.start_worker()
        environment = cluster.environment | {"XDG_STATE_HOME": str(bench.work / "state")}
        with cluster.inside(), mock.patch.dict(os.environ, environment):
            ours = ["jobtape", "map", "--on", "ray", "--array", f"1-{_TASKS}", "--", "echo", "{}"]
            ours_s, bare_s = bench.medians(3, ours, [sys.executable, "-c", _BARE])
            logs = subprocess.check_output(["jobtape", "logs", "last"], stderr=subprocess.DEVNULL)
    assert len(logs.splitlines()) == _TASKS
    yield ratio_row(work, ours_s, "a bare Ray task for each", bare_s, 1)
