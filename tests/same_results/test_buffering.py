"""What a job printed reaches its tape at once, and is not buffered any differently elsewhere."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import JOBTAPE, needs, python, sh

import jobtape

DIES = "import os, sys; print(123); print('no newline', end='', file=sys.stderr, flush=True); os.kill(os.getpid(), 9)"


def recorded():
    return jobtape.Store().job("j").tasks()[0].attempts()[0].read().data


@pytest.mark.parametrize(
    "way", [("run",), ("run", "--on", "local"), ("run", "--merge"), ("map", "--array", "1"), ("run", "--pty")]
)
def test_what_python_printed_survives_its_kill(jt, way):
    jt(*way, "--job", "j", "--", *python(DIES), status=None)
    assert recorded().startswith(b"123\n")


def test_so_does_what_a_call_printed():
    with jobtape.Executor(job="j") as pool:
        assert isinstance(pool.submit(exec, DIES).exception(), jobtape.TaskFailed)
    assert recorded() == b"123\n"


def test_so_does_a_stream_that_an_inner_jobtape_leaves_alone(jt):
    inner = (JOBTAPE, "run", "--no-stdout", "--job", "inner", "--")
    jt("run", "--job", "j", "--", *inner, *python(DIES), status=-9)
    assert recorded() == b"123\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "kept"), [("{}", b"123\n"), ("sh -c '{}; true'", b"123\n"), ("sh -c '{} | cat'", b"")]
)
def test_so_does_what_a_rank_printed_to_srun(jt, slurm, rank, kept):
    Path("job.py").write_text(DIES)
    line = f"{JOBTAPE} run --job j --no-merge -- srun {rank.format(f'{sys.executable} job.py')}"
    subprocess.run(["sbatch", "--wait", "--wrap", line], capture_output=True)
    assert recorded() == kept


@needs("gfortran")
def test_what_fortran_printed_survives_its_kill(jt):
    """Its runtime does not buffer a pipe, so it needs no variable."""
    Path("job.f90").write_text("print '(a)', 'step 1'\ncall kill(getpid(), 9)\nend\n")
    subprocess.run(["gfortran", "job.f90", "-o", "job"], check=True)
    jt("run", "--job", "j", "./job", status=-9)
    assert recorded() == b"step 1\n"


def test_parallel_prints_stay_whole_lines(jt):
    Path("p.py").write_text("import sys\nfor n in range(300): print(sys.argv[1], n, 'end')")
    lines = jt("run", "--", *sh(f"seq 8 | xargs -P8 -n1 {sys.executable} p.py")).stdout.splitlines()
    assert sorted(lines) == sorted(b"%d %d end" % (job, n) for job in range(1, 9) for n in range(300))


@pytest.mark.parametrize("way", [("run",), ("map", "--array", "1")])
def test_the_switch_leaves_python_alone(jt, way, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    code = "import os, sys; print(sys.stdout.line_buffering, 'PYTHONPATH' in os.environ)"
    jt(*way, "--job", "j", "--no-line-buffer", "--", *python(code))
    assert recorded() == b"False False\n"


def test_an_error_in_the_users_sitecustomize_is_told_as_before(jt):
    os.mkdir("mine")
    Path("mine/sitecustomize.py").write_text("import sys\nif sys.argv == ['-c']: raise ValueError('mine')")
    environment = os.environ | {"PYTHONPATH": "mine"}
    bare = subprocess.run(python("pass"), env=environment, capture_output=True)
    assert b"mine" in bare.stderr and jt("run", "--", *python("pass"), env=environment).stderr.endswith(bare.stderr)
