"""The input cache: many tasks, many kills, a cold fetch against curl, and warm hits."""

import contextlib
import hashlib
import mmap
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from origin import Origin

from bench.harness import MIB, benchmark, ratio_row, row, seconds
from jobtape._inputs.spec import CacheSpec, parse_input
from jobtape._inputs.staging import stage_inputs

_STAGE = "import sys, jobtape\nwith jobtape.stage(sys.argv[1]): pass"
_KILLS = 1000


@contextlib.contextmanager
def _origin(bench):
    os.environ.update(JOBTAPE_CACHE=str(bench.work / "cache"), no_proxy="127.0.0.1")
    with Origin() as origin:
        origin.headers_of = lambda data: {"ETag": f'"{len(data)}"'}
        yield origin


def _mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def _pinned(url, data):
    return f"{url}#sha256={hashlib.sha256(data).hexdigest()}"


@benchmark()
def inputs_crowd(bench):
    with _origin(bench) as origin:
        url = origin.add("ref", os.urandom(64 * MIB))
        # All start at the same moment: when their shared stdin ends.
        script = f"import sys, jobtape._inputs.web, jobtape._api.stage\nprint(flush=True)\nsys.stdin.read()\n{_STAGE}"
        gate, opener = os.pipe()
        command = [sys.executable, "-c", script, url]
        tasks = [subprocess.Popen(command, stdin=gate, stdout=subprocess.PIPE) for _ in range(64)]
        for task in tasks:
            task.stdout.readline()
        os.close(opener)
        os.close(gate)
        failed, downloads = sum(task.wait() != 0 for task in tasks), len(origin.downloads)
    measured = f"{downloads} download, {failed} failed"
    yield row("64 tasks wanting one file at once", measured, "1 download", (downloads, failed) == (1, 0))


@benchmark()
def inputs_kills(bench):
    data, chance = os.urandom(2 * MIB), random.Random(0)
    spec = CacheSpec(str(bench.work / "cache"), 3 * len(data))
    stuck = wrong = leftovers = 0
    takeovers = []
    with _origin(bench) as origin:
        stage_inputs([parse_input("x", origin.add("imports", b""))], spec).release()
        life_s = statistics.median(_Task(origin.add(f"trial{n}", data), spec, data).life_s() for n in range(9))
        for number in range(_KILLS):
            url = origin.add(f"ref{number}", data)
            url = _pinned(url, data) if number % 2 else url
            victim, *waiters = (_Task(url, spec, data) for _ in range(3))
            time.sleep(chance.random() * life_s * 1.5)
            killed_at = time.monotonic()
            victim.finish(timeout_s=0)
            for waiter in waiters:
                said = waiter.finish(timeout_s=10)
                stuck += "ended" not in said
                wrong += "ended" in said and "right" not in said
                if "waiting" in said and said.get("fetching", 0) > killed_at:
                    takeovers.append(said["fetching"] - killed_at)
            stage_inputs([parse_input("x", url)], spec).release()
            leftovers += len(list(Path(spec.path).glob("*/[ws]*/*")))
            leftovers += len(list(Path(spec.path).glob("*/entries/*/*/data/ref*"))) > 3
    slowest = f"the slowest of {len(takeovers)} takeovers took {seconds(max(takeovers))}"
    yield row(
        f"{_KILLS:,} kills at random moments, with waiters",
        f"{stuck} stuck, {wrong} wrong, {leftovers} leftovers; {slowest}",
        "0, 0, 0; ≤ 1 s",
        not (stuck or wrong or leftovers) and max(takeovers) <= 1,
    )


class _Task:
    """A process that stages a file, and says when each thing happened. It is forked, so kills land in staging."""

    def __init__(self, url, spec, data):
        self._began = time.monotonic()
        self._pipe, theirs = os.pipe()
        self._pid = os.fork()
        if self._pid:
            os.close(theirs)
            return

        def say(what):
            os.write(theirs, f"{what} {time.monotonic()}\n".encode())

        try:
            with stage_inputs([parse_input("x", url)], spec, report=lambda progress: say(progress.phase)) as staged:
                say("right" if Path(staged.folder, "x").read_bytes() == data else "wrong")
        finally:
            say("ended")
            os._exit(0)

    def life_s(self):
        return self.finish(timeout_s=10)["ended"] - self._began

    def finish(self, timeout_s):
        """Kills it unless it ends in time. Returns when it first said each thing."""
        ending = select.poll()
        ending.register(self._pipe, 0)
        ending.poll(timeout_s * 1000)
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        with open(self._pipe) as lines:
            return {what: float(when) for what, when in map(str.split, reversed(list(lines)))}


@benchmark("curl", "sha256sum")
def inputs_cold(bench):
    with _origin(bench) as origin:
        url = origin.add("ref", data := _mapped(bench.text))
        ours, peer = bench.medians(
            3, [sys.executable, "-c", _STAGE, _pinned(url, data)], f"curl -sS {url} | tee file | sha256sum", clear=True
        )
    yield ratio_row("A cold 1 GiB fetch with its digest", ours, "`curl | tee file | sha256sum`", peer, 1.1)


@benchmark()
def inputs_warm(bench):
    def hit(source):
        inputs, spec = [parse_input("x", source)], CacheSpec(str(bench.work / "cache"))

        def measure():
            began = time.perf_counter()
            stage_inputs(inputs, spec).release()
            return time.perf_counter() - began

        measure()
        return measure

    (bench.work / "small").write_bytes(bytes(1024))
    paths = (bench.text, bench.work / "small")
    with _origin(bench) as origin:
        urls = [origin.add(path.name, _mapped(path)) for path in paths]
        kinds = {
            "with a digest": [_pinned(url, _mapped(path)) for url, path in zip(urls, paths, strict=True)],
            "of a file": map(str, paths),
            "of a URL": urls,
        }
        for kind, sources in kinds.items():
            measures = [hit(source) for source in sources]
            os.sync()
            large, small = bench.medians(500, *measures)
            yield ratio_row(f"A warm hit on 1 GiB, {kind}", large, "1 KiB", small, 1.2)
