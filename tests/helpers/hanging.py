"""Small real programs that hang, or only look as if they did. Each prints `go` first, and marks its line with HERE."""

import os
import subprocess
import sys
from pathlib import Path

_IMPORTS = "import asyncio, multiprocessing as mp, os, queue, socket, subprocess, sys, threading, time\n"
_HEADERS = ("errno", "pthread", "signal", "stdio", "stdlib", "time", "unistd", "sys/epoll", "sys/socket", "sys/wait")


def python_job(code):
    Path("job.py").write_text(f"{_IMPORTS}print('go', flush=True)\n{code}\n")
    return [sys.executable, "job.py"]


def bash_job(script):
    Path("job.sh").write_text(f"mkfifo fifo; echo go\n{script}\n")
    return ["bash", "job.sh"]


def c_job(code, compiler="gcc"):
    Path("job.c").write_text("".join(f"#include <{name}.h>\n" for name in _HEADERS) + code)
    subprocess.run([compiler, "-g", "-w", "-pthread", "-o", "job", "job.c"], check=True)
    return [os.path.abspath("job")]


def marked_line():
    """Returns the place that the job has marked, as in `job.py:7`."""
    (path,) = Path().glob("job.*")
    return f"{path}:{next(at for at, line in enumerate(path.read_text().splitlines(), 1) if 'HERE' in line)}"


def ranks_job(odd_code):
    """A job whose rank 1 runs `odd_code`, while the others wait in a stand-in for PyTorch's `all_reduce`."""
    library = Path("site-packages/torch/distributed")
    library.mkdir(parents=True)
    (library / "distributed_c10d.py").write_text(
        "import _thread\ndef all_reduce():\n    lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()\n"
    )
    return python_job(
        f"sys.path.insert(0, {str(library.absolute())!r}); from distributed_c10d import all_reduce\n"
        f"def load_batch():\n    {odd_code}  # HERE\n"
        "if os.environ['RANK'] == '1':\n    load_batch()\nall_reduce()"
    )
