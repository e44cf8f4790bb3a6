"""`--time` counts only running time, and jobtape's own shortages are never the job's failure."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support import JOBTAPE, needs_linux, sh, wait_for

import jobtape

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


def shell(line):
    return subprocess.run(["bash", "-c", line], capture_output=True, stdin=subprocess.DEVNULL, timeout=90)


@pytest.mark.slow
@pytest.mark.parametrize("way", [("run",), ("map", "--array", "1")])
@pytest.mark.parametrize("who", ["everything", "the-job"])
def test_time_stands_still_while_suspended(jt, way, who):
    run = jt.start(*way, "--time", "2s", "--", *sh(f"echo $$ >pid; {UNTIL_GO}; sleep 0.2"))
    job = psutil.Process(int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text())))
    suspended = [job] if who == "the-job" else jt.processes(lambda process: process.name() != "sleep")
    for process in suspended:
        process.send_signal(signal.SIGSTOP)
    time.sleep(2.5)  # It is this time that must not count.
    Path("go").touch()
    for process in suspended:
        process.send_signal(signal.SIGCONT)
    assert run.wait() == 0


@pytest.mark.slow
def test_few_descriptors_mean_fewer_at_once(jt):
    result = shell(f"ulimit -n 256; {JOBTAPE} map --job j -j 40 --array 1-40 -- sleep 0.3")
    assert result.returncode == 0 and b"running 9 at once and not 40, since the hard limit on open" in result.stderr


def test_a_low_soft_limit_holds_for_the_tasks_alone(jt):
    script = "touch up{}; until [ $(ls up* | wc -l) = 20 ]; do sleep 0.1; done; ulimit -Sn"
    assert shell(f"ulimit -Sn 128; {JOBTAPE} map --job j -j 20 --array 1-20 --shell -- '{script}'").returncode == 0
    assert {task.attempts()[0].read().data for task in jobtape.Store().job("j").tasks()} == {b"128\n"}


@pytest.mark.parametrize("way", ["run", "run --on local", "map --array 1"])
def test_a_huge_stack_limit_leaves_room_for_threads(jt, way):
    assert shell(f"ulimit -s 4000000 -v 4000000; {JOBTAPE} {way} --job j -- echo hi").returncode == 0
    assert jt("logs", "j").stdout == b"hi\n"


@needs_linux
@pytest.mark.parametrize("limit", ["-n 20", "-n 48", "-v 45000", "-v 60000"])
def test_with_too_little_it_runs_or_exits_125_with_the_cause(jt, limit):
    result = shell(f"ulimit {limit}; {JOBTAPE} run --job j -- echo hi")
    assert (result.returncode, result.stdout) in ((0, b"hi\n"), (125, b"")) and b"Traceback" not in result.stderr
    assert result.returncode == 0 or result.stderr.splitlines()[-1].startswith(b"jobtape: ")


@pytest.mark.parametrize(("way", "status"), [("run", 125), ("map --array 1", 2)])
def test_a_limit_that_is_too_low_is_named_and_leaves_no_job(jt, way, status):
    result = shell(f"ulimit -n 24; {JOBTAPE} {way} -- true")
    assert result.returncode == status and b"(ulimit -n), and it is 24" in result.stderr and not jt.store.exists()
    assert shell(f"ulimit -n 48; {JOBTAPE} {way} -- sleep 0.2").returncode == 0


@pytest.mark.slow
def test_run_says_what_a_full_spool_made_it_drop(jt):
    os.mkdir("file")
    Path("file/store").touch()
    result = jt("run", "-q", "--store", "file/store/x", "--spool-size", "64K", "--", "seq", "200000")
    assert b"of stdout's 1.2 MiB: dropped because the spool was full" in result.stderr


@pytest.mark.parametrize(
    "on", ["local", *(pytest.param(one, marks=pytest.mark.slow) for one in ("slurm", "lsf", "sge"))]
)
@pytest.mark.usefixtures("cluster_for_on")
class TestArrayVariables:
    SHOW = sh('echo "${SLURM_ARRAY_TASK_ID-none} ${LSB_JOBINDEX:-0} ${SLURM_ARRAY_TASK_COUNT-none}"')

    def test_an_element_is_told_its_own_index(self, jt, on):
        jt("map", "--job", "j", "--on", on, "--array", "12-14", "-j", "2", "--", *self.SHOW)
        assert jt("logs", "j").stdout == b"[12] 12 12 3\n[13] 13 13 3\n[14] 14 14 3\n"

    def test_any_other_task_is_not_told_its_launchs(self, jt, on):
        jt("map", "--job", "j", "--on", on, "--", *self.SHOW, ":::", "a", "b")
        assert jt("logs", "j").stdout == b"[1] none 0 none\n[2] none 0 none\n"

    def test_a_grid_engine_script_is_told_the_same(self, jt, on):
        show = sh('echo "${SGE_TASK_ID:-undefined} ${SGE_TASK_LAST:-undefined}"')
        jt("map", "--job", "array", "--on", on, "--array", "12-13", "--", *show)
        jt("map", "--job", "plain", "--on", on, "--", *show, ":::", "a")
        assert jt("logs", "array/12").stdout + jt("logs", "plain").stdout == b"12 13\nundefined undefined\n"

    def test_setup_and_the_task_have_the_callers_functions(self, jt, on):
        line = (
            f"{JOBTAPE} map --job j --on {on} --setup 'export A=$(greet setup)' --shell -- 'greet {{}}; echo $A' ::: a"
        )
        assert shell(f'greet() {{ echo "hi $1"; }}; export -f greet; {line}').returncode == 0
        assert jt("logs", "j").stdout == b"hi a\nhi setup\n"
