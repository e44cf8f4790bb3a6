"""Writes a sample of all that this release stores, and what it reads there, for later releases to be held to.

It needs root, Slurm, and jobtape's extra `dagster`. The sample has the paths of this process, so run it from a copy of
the project in a plain place: `python tests/released/make_sample.py`.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

import psutil
from clusters import SYSTEM_PATH, SlurmTestbed
from support import JOBTAPE, Jobtape, python, sh, wait_for
from test_released import ORIGIN, readings

from jobtape._format.records import FORMAT_VERSION

_PYTHON = """
import jobtape
from jobtape.dagster import JobtapeComputeLogManager
with jobtape.capture(job="captured"):
    print("from this process")
with jobtape.Executor(job="calls") as pool:
    list(pool.map(abs, [-1, -2]))
with JobtapeComputeLogManager().capture_logs(["dagster-run", "compute_logs", "step"]):
    print("from a step")
"""


def record_commands(jt):
    for task in ("a", "b", "gone"):
        jt("run", "--job", "packed", "--task", task, "--", "echo", task)
    jt("run", "--job", "removed", "--", "true")
    jt("gc")
    jt("rm", "removed", "packed/gone")
    for status in (1, 0):
        jt("run", "--job", "Ünï: job", "--", *sh(rf"printf 'try\r\377\0 {status}' >&2; exit {status}"), status=status)
    jt("run", "--job", "trimmed", "--keep", "4M", "--", *sh("yes 0123456789 | head -c 6000000"))
    jt("run", "--job", "crashed", "--", *sh("echo before; kill -SEGV $$"), status=None)
    jt("run", "--job", "unstarted", "--", "nosuch", status=127)
    Path("reference").write_text("ACGT\n")
    serve = sh("cat {ref}; echo noted > side.log; echo listening; exec sleep 600")
    jt(
        "run",
        "-d",
        "--job",
        "server",
        "--ready",
        "listening",
        "--watch",
        "*.log",
        "--input",
        "ref=reference",
        "--",
        *serve,
    )
    jt("wait", "server", "--ready")
    jt("mark", "server", "phase")
    jt("stop", "server", "--ok")
    jt("watch", "--once", "--job", "watched", "reference")
    subprocess.run(python(_PYTHON), check=True)


def record_batches(jt, slurm):
    Path("table.csv").write_text("sample,lane\nliver,1\nlung,2\n")
    check = sh('echo {sample}; [ {lane} = 1 ] || [ -n "$MENDED" ]')
    jt("map", "--job", "table", "--table", ORIGIN / "table.csv", "--name", "{sample}", "--", *check, status=1, cwd="/")
    jt("map", "--job", "halted", "-j", "1", "--max-fails", "1", "--", "false", ":::", *"abc", status=1)
    slurm.install("align", 'sleep 0.2; echo "aligned $1"', ["n1", "n3"])
    jt("map", "--job", "bad-node", "--on", "slurm", "-j", "3", "--cpus", "4", "--array", "1-12", "--", "align", "{}")
    jt("rm", "bad-node/12")
    jt("nodes", "--forgive", "n3", status=None)
    script = f"[ $SLURM_ARRAY_TASK_ID = 1 ] || exit 3; for _ in 1 2; do {JOBTAPE} run -- hostname; done"
    job = slurm.run("sbatch", "--parsable", "--array", "1-2", "--wrap", script).strip()
    wait_for(lambda: not slurm.run("squeue", "-h"))
    jt("why", f"slurm:{job}")


def die_with_output_in_the_spool(jt):
    script = sh("echo shipped; read -r go; echo spooled; exec sleep 600")
    run = jt.start("run", "--job", "dead", "--ship-every", "2", "--", *script)
    wait_for(
        lambda: (
            list(jt.store.glob("jobs/dead-*/tasks/*/*/stdout/*.zst"))
            and list(jt.store.glob("jobs/dead-*/tasks/*/*/status.json"))
        ),
        timeout_s=60,
    )
    os.write(run.stdin.fileno(), b"\n")
    assert run.stdout.read(16) == b"shipped\nspooled\n"
    processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            act(process)
    run.wait()


def main():
    sample = Path(__file__).resolve().with_name(f"format-{FORMAT_VERSION}.tar.xz")
    ORIGIN.mkdir()
    os.chdir(ORIGIN)
    jt, slurm = Jobtape(ORIGIN), SlurmTestbed(accounting=False, cgroups=False, conf="")
    os.environ.clear()
    os.environ.update(HOME=str(ORIGIN), JOBTAPE_STORE=str(jt.store), JOBTAPE_SPOOL=str(jt.spool))
    os.environ.update(PATH=f"{slurm.folder}/bin:{slurm.folder}/local/bin:{SYSTEM_PATH}", DAGSTER_DISABLE_TELEMETRY="1")
    try:
        record_commands(jt)
        record_batches(jt, slurm)
    finally:
        slurm.close()
    jt("export", "bad-node", "-o", "export.zip")
    expected = {"store": readings(jt, jt.store), "export.zip": readings(jt, "export.zip")}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    die_with_output_in_the_spool(jt)
    with tarfile.open(sample, "x:xz") as archive:
        for name in ("store", "spool", "export.zip", "expected.json"):
            archive.add(name)
    shutil.rmtree(ORIGIN)


main()
