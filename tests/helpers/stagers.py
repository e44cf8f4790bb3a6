"""A plugin for the tests of inputs: a cache, a web server, and tasks that stage from it.

PYTEST_DONT_REWRITE, since its users import it before pytest does.
"""

import concurrent.futures
import hashlib
import os
import random
import subprocess
from pathlib import Path

import pytest
from origin import Origin
from support import python

from jobtape._inputs import fetching
from jobtape._inputs.errors import StagingFailed
from jobtape._inputs.progress import Cancellation
from jobtape._inputs.spec import CacheSpec, parse_input
from jobtape._inputs.staging import stage_inputs

DATA = random.Random(0).randbytes(200_000)
DIGEST = hashlib.sha256(DATA).hexdigest()

_HOLD = """
import sys, jobtape
with jobtape.stage(sys.argv[1]) as path:
    print(path, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def origin(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Origin() as server:
        yield server


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("JOBTAPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fetching, "PAUSES_S", (0.001,) * len(fetching.PAUSES_S))
    node = Node(tmp_path / "cache")
    yield node
    node.close()


class Node:
    def __init__(self, path):
        self.path = Path(path)
        self.max_bytes = None
        self._threads = concurrent.futures.ThreadPoolExecutor(64)
        self._tasks, self._processes = [], []

    @property
    def spec(self):
        return CacheSpec(str(self.path), self.max_bytes)

    def stage(self, source, unpack=False, **options):
        return stage_inputs([parse_input("x", str(source), unpack)], self.spec, **options)

    def get(self, source, **options):
        """How a file was come by, and its bytes."""
        with self.stage(source, **options) as staged:
            return staged.records[0].how, Path(staged.folder, "x").read_bytes()

    def failure(self, source, **options):
        """Also checks that the failure left nothing."""
        before = self.entries()
        with pytest.raises(StagingFailed) as raised:
            self.stage(source, **options)
        assert (self.leftovers(), self.entries()) == ([], before)
        return raised.value

    def begin(self, source):
        """`get` in a thread. The future also has a `cancellation`, and the `phases` reported so far."""
        cancellation, phases = Cancellation(), []
        task = self._threads.submit(
            self.get, source, cancellation=cancellation, report=lambda progress: phases.append(progress.phase)
        )
        task.cancellation, task.phases = cancellation, phases
        self._tasks.append(task)
        return task

    def spawn(self, source, script=_HOLD):
        """A process that stages, prints the path, and holds it until its stdin ends."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._processes.append(subprocess.Popen([*python(script), str(source)], text=True, **pipes))
        return self._processes[-1]

    def entries(self):
        return sorted(self.path.glob("*/entries/*/*"))

    def names(self):
        return sorted(path.name for path in self.path.glob("*/entries/*/*/data/*"))

    def leftovers(self):
        return sorted(self.path.glob("*/work/*"))

    def close(self):
        for task in self._tasks:
            task.cancellation.cancel()
        self._threads.shutdown()
        for process in self._processes:
            with process:
                process.kill()
