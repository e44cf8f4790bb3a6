"""Memory counts each page once and misses no spike, whether it comes from /proc or from a cgroup."""

import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from support import needs_linux, needs_root, python

from jobtape._format.records import Sample
from jobtape._runner.monitor import MAX_SAMPLES, Monitor, thin_samples
from jobtape._system import host, meter, own_processes
from jobtape._system.cgroups import Charges, MemoryCgroup
from jobtape._system.loop import Loop
from jobtape._system.meter import Meter
from jobtape._system.process_tree import ProcessTree

pytestmark = needs_linux
MIB = 1 << 20
PRELUDE = """
import mmap, os, signal
def take(mib): return bytearray(b"x") * (mib << 20)
def touch(pages): pages[::4096] = b"y" * (len(pages) // 4096)
def step(): os.write(1, b"."); os.read(0, 1)
def forks(work):
    for _ in range(3):
        done, tell = os.pipe()
        if not os.fork():
            kept = work()
            os.write(tell, b"."); signal.pause()
        os.read(done, 1)
"""


class Job:
    """A Python program that waits at each `step()`, and its meter."""

    def __init__(self, code, cgroup=None):
        self._process = subprocess.Popen(
            python(PRELUDE + code), stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._loop, self.pid = Loop(), self._process.pid
        tree = ProcessTree([host.identify(self.pid)])
        self.meter = Meter(self._loop, tree, cgroup, cgroup and cgroup.charges(), lambda: False)
        self._process.stdout.read(1)

    def step(self):
        self._process.stdin.write(b".")
        self._process.stdout.read(1)

    def mib(self):
        """The most since the last call, to the nearest 20 below, which leaves out the interpreters."""
        return self.meter.measure().memory_bytes // (20 * MIB) * 20

    def comes_to(self, mib):
        deadline = time.monotonic() + 10
        while self.mib() != mib and time.monotonic() < deadline:
            self._loop.call_later(0.01, lambda: None)
            self._loop.run_until(iter([False, True]).__next__)
        return self.mib() == mib


@pytest.mark.parametrize(
    ("code", "mib"),
    [
        ("held = take(60); forks(lambda: 0)", 60),
        ("held = take(40); forks(lambda: touch(held))", 160),
        ("held = take(40); forks(lambda: take(20))", 100),
        ("held = mmap.mmap(-1, 60 << 20); forks(lambda: touch(held))", 60),
        ("forks(lambda: [held := mmap.mmap(-1, 20 << 20), touch(held)])", 60),
        ("f = open('f', 'w+b'); f.truncate(60 << 20); held = mmap.mmap(f.fileno(), 0); held[::4096]", 0),
    ],
)
def test_each_page_counts_once(code, mib):
    assert Job(code + "; step()").comes_to(mib)


def test_forks_count_once_from_the_first_measurement():
    assert Job("held = take(60); forks(lambda: 0); step()").mib() == 60


def test_a_spike_adds_to_what_the_others_hold_and_counts_only_once():
    job = Job("forks(lambda: take(20)); step(); take(80); step()")
    assert job.comes_to(60)
    job.step()
    assert [job.mib(), job.mib()] == [140, 60]


def test_children_are_found_where_the_newest_pid_is_always_0(monkeypatch):
    monkeypatch.setattr(meter, "read_text", lambda path: "0 0 0 0/0 0\n" if "loadavg" in path else host.read_text(path))
    job = Job("step(); forks(lambda: 0); step()")
    job.mib()
    job.step()
    assert job.meter.measure().processes == 4


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"])
def test_the_cpu_time_of_children_counts_once_whether_or_not_they_are_reaped(handler):
    job = Job(
        f"import time; signal.signal(signal.SIGCHLD, signal.{handler})\n"
        "for _ in range(3):\n"
        "    if not os.fork():\n"
        "        while time.process_time() < 0.15: pass\n"
        "        step(); os._exit(0)\n"
        "    try: os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT); step(); os.wait()\n"
        "    except ChildProcessError: step()\n"
        "step()"
    )
    for _ in range(6):
        job.meter.measure()
        job.step()
    assert 0.39 <= job.meter.measure().cpu_s < 0.6


def test_a_host_with_many_processes_does_not_put_off_the_second_measurement():
    class SlowAtFirst(ProcessTree):
        def pids(self):
            while time.thread_time() < until_s:
                pass
            return super().pids()

    loop, until_s, deadline = Loop(), time.thread_time() + 0.1, time.monotonic() + 10
    monitor = Monitor(loop, lambda: None)
    monitor.start(SlowAtFirst([host.identify(os.getpid())]))
    loop.call_later(10, lambda: None)
    loop.run_until(lambda: len(monitor.vitals().samples) > 1 or time.monotonic() > deadline)
    assert len(monitor.vitals().samples) > 1


@needs_root
@pytest.mark.slow
def test_a_task_is_not_charged_with_the_memory_of_one_beside_it(jt, small_cgroup):
    def enter():
        (small_cgroup / "cgroup.procs").write_text("0")

    code = """import os, sys, time
if sys.argv[1] == 'large':
    time.sleep(0.6); held = os.memfd_create(''); os.posix_fallocate(held, 0, 40 << 20); time.sleep(0.4); os.mkdir('end')
while not os.path.exists('end'): pass"""
    jt("map", "--job", "j", "-j", "2", "--", *python(code), ":::", "small", "large", preexec_fn=enter)
    small, _ = jt.json("show", "j")["tasks"]
    assert small["attempts"][0]["peak_memory"] < 20 * MIB


def test_io_counts_what_went_to_storage(jt):
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:  # /tmp may be in memory.
        jt("run", "--job", "j", "--", "dd", "if=/dev/zero", f"of={file.name}", "bs=1M", "count=8")
    assert 8 * MIB <= jt.attempt("j")["written_bytes"] < 9 * MIB


class StandInCgroup:
    def __init__(self):
        self.now, self.members = Charges(0, 0, 0, 0), set()

    def charges(self):
        return self.now

    def pids(self):
        return self.members


@pytest.mark.parametrize(
    ("charges", "neighbours", "mib"),
    [
        ((20, 100, 0, 120), 0, 120),  # A file in /dev/shm that nothing maps.
        ((20, 0, 300, 420), 0, 120),  # The mark, less the page cache.
        ((20, 0, 300, 330), 0, 20),  # A mark that is only noise.
        ((20, 100, 0, 420), 17, 20),  # A crowded cgroup tells nothing.
    ],
)
def test_a_cgroup_tells_what_processes_do_not(charges, neighbours, mib):
    job = Job("held = take(20); step()", cgroup := StandInCgroup())
    cgroup.now = Charges(*(size * MIB for size in charges))
    cgroup.members = {job.pid, *range(1 << 23, (1 << 23) + neighbours)}
    assert job.mib() == mib


def test_the_page_cache_of_the_spool_is_no_spike(monkeypatch):
    job = Job("step(); take(1); step()", cgroup := StandInCgroup())
    cgroup.members = {job.pid}
    monkeypatch.setattr(own_processes, "pids", {os.getpid()})
    job.mib()
    job.meter.note_io()
    with tempfile.TemporaryFile(dir="/var/tmp") as spool:
        spool.write(bytes(60 * MIB))
    job.step()
    cgroup.now = Charges(0, 0, 0, 60 * MIB)
    assert job.mib() == 0


def test_a_neighbours_spike_is_not_an_idle_jobs():
    job = Job("step()", cgroup := StandInCgroup())
    cgroup.members = {job.pid}
    job.mib()
    cgroup.now = Charges(0, 0, 0, 900 * MIB)
    assert job.mib() == 0


@pytest.mark.parametrize(
    ("group", "kind", "files"),
    [
        ("0::/", "cgroup2 none rw", {"memory.stat": "anon 10\nfile 25\nkernel 3\nshmem 5\n", "memory.peak": "99\n"}),
        (
            "4:memory:/",
            "cgroup none rw,memory",
            {
                "memory.stat": "cache 25\nrss 10\nshmem 5\ntotal_cache 25\ntotal_rss 10\n",
                "memory.kmem.usage_in_bytes": "3\n",
                "memory.max_usage_in_bytes": "99\n",
            },
        ),
    ],
)
def test_both_kinds_of_cgroup_give_their_charges(group, kind, files):
    for name, text in {"cgroup": f"{group}\n", "mountinfo": f"1 1 0:1 / {os.getcwd()} rw - {kind}\n"}.items():
        Path(name).write_text(text)
    assert MemoryCgroup(".").charges() is None
    for name, text in files.items():
        Path(name).write_text(text)
    assert MemoryCgroup(".").charges() == Charges(10, 5, 23, 99)


def test_thinning_keeps_the_mean_use_of_a_gpu_and_its_most_memory():
    kept = []
    for at in range(2 * MAX_SAMPLES):
        kept = thin_samples([*kept, Sample(at, 0, 1, 1, 0, 0, (100 * (at % 2), None), 9 if at == 5 else 1)])
    total = sum(later.gpu_percents[0] * (later.time_us - one.time_us) for one, later in itertools.pairwise(kept))
    assert total / kept[-1].time_us == pytest.approx(50, abs=1)
    assert max(one.gpu_memory_bytes for one in kept) == 9
