"""Whether running a large `map` again costs what has changed."""

import os
import resource
import subprocess
from pathlib import Path

from bench.harness import benchmark, row, seconds
from jobtape._base.settings import Settings
from jobtape._format.keys import key_of
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.summaries import task_rows

_ROWS, _CHANGED = 100_000, 10


def _map(*options):
    """Returns the command's output, and the processor seconds of it and of the processes that it waited for."""
    line = ["jobtape", "map", "--job", "j", "--table", "t.csv", "--name", "{id}", *options, "--", "true", "{path}"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(line, check=True, capture_output=True).stdout
    return output, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@benchmark()
def rerun(bench):
    """The first run is real, and takes minutes. The second table has the rows in the opposite order."""
    rows = [f"s{number},data/{number}.fq\n" for number in range(_ROWS)]
    Path("t.csv").write_text("".join(["id,path\n", *rows]))
    _map("-j", str(os.cpu_count()))
    rows[:: _ROWS // _CHANGED] = [one.replace("data", "mended") for one in rows[:: _ROWS // _CHANGED]]
    Path("t.csv").write_text("".join(["id,path\n", *reversed(rows)]))
    commands, plan_s = _map("--dry-run")
    planned = len(commands.splitlines())
    measured = f"{planned} tasks in {seconds(plan_s)} of processor time"
    work = f"`map --dry-run` again, with {_CHANGED} of {_ROWS:,} rows changed"
    yield row(work, measured, f"{_CHANGED} tasks, ≤ 10 s", planned == _CHANGED and plan_s <= 10)
    _, whole_s = _map()
    job = Catalog(Settings().location()).skimmed_job(key_of("j"))
    ran = sum(len(task.attempts) for task in task_rows(job)) - _ROWS
    measured = f"{ran} tasks in {seconds(whole_s)} of processor time"
    yield row("The same `map`, to its end", measured, f"{_CHANGED} tasks, ≤ 10 s", ran == _CHANGED and whole_s <= 10)
