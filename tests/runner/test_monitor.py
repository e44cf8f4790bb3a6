"""What a tape holds of the job's CPU and memory, and of its cgroup."""

import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import needs_linux, needs_root, python, sh, wait_for

import jobtape
from jobtape._format.records import Sample
from jobtape._runner.monitor import MAX_SAMPLES, Monitor, thin_samples
from jobtape._system.cgroups import MemoryCgroup

RUN = ("run", "--job", "j")
MIB = 1 << 20
WORK = "import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass\n"


def sample_where(jt, condition):
    return wait_for(lambda: next(filter(condition, jt.attempt("j")["samples"]), None))


class TestSamples:
    def test_cover_the_jobs_children_and_none_of_our_processes(self, jt, both_platforms):
        run = jt.start(*RUN, *sh('"$@"; true'), "sh", *python(WORK + "print('ready'); input()"))
        assert run.stdout.readline() == b"ready\n"
        sample = sample_where(jt, lambda sample: sample["memory"] > 100 * MIB and sample["cpu_seconds"] >= 0.25)
        assert sample["processes"] == 2
        assert sample["memory"] < 130 * MIB
        run.communicate(b"\n")
        attempt = jt.attempt("j")
        assert sample in attempt["samples"]
        assert attempt["peak_memory"] >= sample["memory"]
        assert attempt["cpu_seconds"] >= sample["cpu_seconds"]

    @needs_linux
    def test_cover_an_orphan(self, jt):
        orphan = python(WORK + "print('ready'); time.sleep(1000)")
        run = jt.start(*RUN, *sh('("$@" &); read x'), "sh", *orphan)
        assert run.stdout.readline() == b"ready\n"
        assert sample_where(jt, lambda sample: sample["memory"] > 100 * MIB)["processes"] == 2

    @needs_linux
    def test_peak_between_two_samples_is_not_missed_even_if_the_caller_is_larger(self, jt):
        job = python("len(b'x' * (100 << 20))")
        subprocess.run(python(f"import jobtape; held = b'x' * (200 << 20); jobtape.run({job}, job='j')"), check=True)
        attempt = jt.attempt("j")
        assert 95 * MIB < attempt["peak_memory"] < 130 * MIB  # A sample within 4 MiB of the peak stands for it.
        assert attempt["cpu_seconds"] > 0

    def test_small_job_is_not_charged_with_our_memory(self, jt):
        jt(*RUN, "true")
        assert (jt.attempt("j")["peak_memory"] or 0) < 10 * MIB

    @pytest.mark.slow
    def test_capture_counts_cpu_from_its_own_start(self, jt):
        code = "import jobtape, time\nwhile time.process_time() < 0.8: pass\n"
        code += "with jobtape.capture(job='j'): print(); input()"
        with subprocess.Popen(python(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
            caller.stdout.readline()
            sample = sample_where(jt, bool)
            caller.communicate(b"\n")
        assert sample["processes"] == 1
        assert sample["cpu_seconds"] < 0.5

    def test_capture_counts_cpu_to_its_end_and_none_that_a_child_used_before(self, jt):
        child = python("import time\nwhile time.process_time() < 0.5: pass\nprint(flush=True); input()")
        code = f"import jobtape, subprocess, time\nchild = subprocess.Popen({child}, stdin=-1, stdout=-1)\n"
        code += "child.stdout.readline()\nwith jobtape.capture(job='j'):\n    end_s = time.process_time() + 0.15\n"
        subprocess.run(python(code + "    while time.process_time() < end_s: pass\nchild.kill()"), check=True)
        assert 0.12 <= jt.attempt("j")["cpu_seconds"] < 0.4

    def test_a_later_capture_counts_a_child_that_an_earlier_one_saw(self, jt):
        child = python("import time\ninput()\nwhile time.process_time() < 0.4: pass\nprint(flush=True); input()")
        code = f"import jobtape, subprocess\nchild = subprocess.Popen({child}, stdin=-1, stdout=-1, bufsize=0)\n"
        code += "with jobtape.capture(job='first'): pass\nwith jobtape.capture(job='j'):\n"
        subprocess.run(
            python(code + "    child.stdin.write(b'\\n'); child.stdout.readline()\nchild.kill()"), check=True
        )
        assert jt.attempt("j")["cpu_seconds"] >= 0.25

    @needs_linux
    def test_job_outlives_the_removal_of_jobtape(self, jt):
        shutil.copytree(Path(jobtape.__file__).parent, "copy/jobtape")
        job = sh("mv copy gone; sleep 1; mv gone copy; echo ok")
        result = jt(*RUN, "--stall", "0.2s", *job, env=os.environ | {"PYTHONPATH": os.path.abspath("copy")})
        assert (result.stdout, jt.attempt("j")["state"]) == (b"ok\n", "succeeded") and b"Error" not in result.stderr


class TestThin:
    def test_leaves_a_short_record_alone(self):
        samples = [Sample(at, at, 1, 1) for at in range(MAX_SAMPLES)]
        assert thin_samples(samples) == samples

    def test_bounded_however_long_the_job_and_keeps_the_peaks_the_start_and_the_newest(self):
        taken = [Sample(at, at / 2, 999 if at == 300 else 1, 99 if at == 701 else 1) for at in range(3000)]
        kept = []
        for sample in taken:
            kept = thin_samples([*kept, sample])
        assert len(kept) == MAX_SAMPLES
        assert kept[0] == taken[0]
        assert kept[-60:] == taken[-60:]
        assert (max(one.memory_bytes for one in kept), max(one.processes for one in kept)) == (999, 99)
        assert all(one.cpu_s == one.time_us / 2 for one in kept)
        assert all(0 < later.time_us - one.time_us < 50 for one, later in itertools.pairwise(kept))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def mount(folder, kind, options="rw", root="/"):
    point = str(Path(folder).absolute()).replace(" ", r"\040")
    return f"36 27 0:32 {root} {point} rw,relatime shared:9 - {kind} {kind} {options}\n"


def v1_counter(kills):
    return f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"


def v2_counter(kills):
    return f"low 0\nhigh 0\nmax 40\noom 9\noom_kill {kills}\noom_group_kill 0\n"


class TestCgroup:
    def test_v2_has_the_rise_in_kills_and_the_tightest_limit_above(self):
        write({"proc/cgroup": "0::/slurm/job/task\n", "proc/mountinfo": mount("/", "ext4") + mount("v 2", "cgroup2")})
        write({"v 2/slurm/memory.max": "9000\n", "v 2/slurm/job/memory.max": "4096\n"})
        write({"v 2/slurm/job/task/memory.max": "max\n", "v 2/slurm/job/task/memory.events": v2_counter(3)})
        cgroup = MemoryCgroup(proc="proc")
        assert (cgroup.oom_kills(), cgroup.limit_bytes()) == (0, 4096)
        write({"v 2/slurm/job/task/memory.events": v2_counter(5)})
        assert cgroup.oom_kills() == 2

    def test_v2_leaf_without_the_controller_is_counted_by_its_parent(self):
        write({"proc/cgroup": "0::/job/leaf\n", "proc/mountinfo": mount("v2", "cgroup2")})
        write({"v2/job/leaf/cgroup.procs": "", "v2/job/memory.events": v2_counter(0)})
        cgroup = MemoryCgroup(proc="proc")
        write({"v2/job/memory.events": v2_counter(1)})
        assert (cgroup.oom_kills(), cgroup.limit_bytes()) == (1, None)

    @pytest.mark.parametrize(
        ("limit", "used", "cache"),
        [
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file"),
        ],
    )
    def test_is_nearly_full_by_any_limit_above_unless_page_cache_can_go(self, limit, used, cache):
        write({"proc/cgroup": "0::/job/task\n", "proc/mountinfo": mount("c", "cgroup2")})
        write({f"c/job/{limit}": f"{900 * MIB}\n", f"c/job/{used}": f"{890 * MIB}\n", f"c/job/task/{used}": "1\n"})
        assert MemoryCgroup(proc="proc").is_nearly_full()
        write({"c/job/memory.stat": f"active_file 0\n{cache} {100 * MIB}\n"})
        assert not MemoryCgroup(proc="proc").is_nearly_full()

    def test_v1_wins_on_a_hybrid_system(self):
        mounts = mount("v2", "cgroup2") + mount("cpu", "cgroup", "rw,cpu") + mount("v1", "cgroup", "rw,memory")
        write({"proc/cgroup": "5:cpu:/other\n4:memory:/job:1/step\n0::/\n", "proc/mountinfo": mounts})
        write({"v1/job:1/memory.limit_in_bytes": "8192\n", "v2/memory.max": "1\n"})
        write({"v1/job:1/step/memory.limit_in_bytes": "9223372036854771712\n"})
        write({"v1/job:1/step/memory.oom_control": v1_counter(1)})
        cgroup = MemoryCgroup(proc="proc")
        write({"v1/job:1/step/memory.oom_control": v1_counter(2)})
        assert (cgroup.oom_kills(), cgroup.limit_bytes()) == (1, 8192)

    def test_container_that_sees_only_its_own_branch(self):
        mounts = mount("v1", "cgroup", "rw,memory", root="/docker/abc")
        write({"proc/cgroup": "4:memory:/docker/abc\n", "proc/mountinfo": mounts})
        write({"v1/memory.limit_in_bytes": "4096\n", "v1/memory.oom_control": v1_counter(7)})
        cgroup = MemoryCgroup(proc="proc")
        assert (cgroup.oom_kills(), cgroup.limit_bytes()) == (0, 4096)

    def test_old_kernel_has_a_limit_and_no_count(self):
        write({"proc/cgroup": "4:memory:/\n", "proc/mountinfo": mount("v1", "cgroup", "rw,memory")})
        write({"v1/memory.limit_in_bytes": "4096\n", "v1/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\n"})
        cgroup = MemoryCgroup(proc="proc")
        assert (cgroup.oom_kills(), cgroup.limit_bytes()) == (None, 4096)

    @pytest.mark.parametrize("groups", [None, "", "0::/job\n", "nonsense\n"])
    def test_nothing_is_known_without_one(self, groups):
        write({} if groups is None else {"proc/cgroup": groups, "proc/mountinfo": mount("/", "ext4")})
        cgroup = MemoryCgroup(proc="proc")
        assert (cgroup.oom_kills(), cgroup.limit_bytes()) == (None, None)


def test_an_oom_kill_from_before_a_late_monitor_counts(tmp_path):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {tmp_path} rw - cgroup2 none rw\n")
    (tmp_path / "memory.events").write_text("oom_kill 2\n")
    workers = MemoryCgroup(str(tmp_path))
    (tmp_path / "memory.events").write_text("oom_kill 3\n")
    monitor = Monitor(None, lambda: None)
    monitor.count_oom_kills_as(workers)
    assert workers.new_oom_kills() == 1 and monitor.vitals().oom_kills == 1


@needs_linux
@needs_root
def test_real_oom_kill_is_on_the_tape(jt, small_cgroup):
    def enter():
        (small_cgroup / "cgroup.procs").write_text("0")

    jt(*RUN, *python("print('loading'); b'x' * (400 << 20)"), preexec_fn=enter, status=-signal.SIGKILL)
    attempt = jt.attempt("j")
    assert (attempt["signal"], attempt["memory_limit"], attempt["complete"]) == (signal.SIGKILL, 128 * MIB, True)
    assert attempt["oom_kills"] >= 1
    assert attempt["streams"]["stdout"]["size"] == len("loading\n")
