"""The output files of a job that only an sacct before 24.05 remembers."""

import os
import re
import shlex
import time
from pathlib import Path

import pytest
from plain_jobs import finish
from support import wait_for

from jobtape._schedulers.slurm.engine import SlurmEngine
from jobtape._system.host import user_name

SUBMIT_S = int(time.time()) - 1000
BEFORE, DURING, AFTER = -50, 50, 110  # These are seconds from the submission.


@pytest.fixture
def remember(isolated, fake_command):
    """Stands in for a Slurm 22.05 whose accounting has one job. Each query of sacct adds a line to `asked`."""

    def put(line, label="7", state="FAILED"):
        times = map(str, (SUBMIT_S, SUBMIT_S + 10, SUBMIT_S + 100))
        row = shlex.join([label, "7", state, "1:0", "0:0", "None", "n1", *times, "fit", user_name(), os.getcwd(), line])
        answer = rf"echo >> asked; printf '%s\037' {row}; echo"
        fake_command("sacct", f'if [ "$1" = --version ]; then echo slurm 22.05.8; else {answer}; fi')
        for name in ("squeue", "sbatch", "scancel", "sinfo"):
            fake_command(name, "true")
        fake_command("scontrol", "echo 'MaxArraySize = 9'; echo 'MinJobAge = 300 sec'")

    return put


def write(name, text, when_s):
    Path(name).write_text(text)
    os.utime(name, (SUBMIT_S + when_s, SUBMIT_S + when_s))


@pytest.mark.parametrize(
    ("words", "directives", "edited", "written", "found"),
    [
        ("fit.sh", "-o %x-%j.out -e %x-%j.err", AFTER, AFTER, ["fit-7.out", "fit-7.err"]),
        ("-J my fit -o new.%j fit.sh -o argument.%j", "-o old.%j", BEFORE, DURING, ["new.7"]),
        ("fit.sh", "--output=log", BEFORE, DURING, ["log"]),
        ("fit.sh", "-o log", BEFORE, AFTER, []),
        ("fit.sh", "-o log", BEFORE, BEFORE, []),
        ("fit.sh", "-o log", DURING, DURING, []),
        ("-D . fit.sh", "-o log", BEFORE, DURING, []),
        ("-o log fit.sh", "", AFTER, DURING, ["log"]),
        ("--wrap ./fit -o log", "", BEFORE, DURING, []),
        ("--wrap=./fit x -o log.%j", "", BEFORE, DURING, ["log.7"]),
        ("gone.sh", "-o log", BEFORE, DURING, ["slurm-7.out"]),
    ],
)
def test_a_file_counts_only_if_it_is_the_job_s_own(remember, words, directives, edited, written, found):
    write("fit.sh", f"#!/bin/sh\n#SBATCH {directives}\n", edited)
    write("log", "", written)
    remember(f"sbatch {words}")
    (info,) = SlurmEngine().inquire(["7"])
    assert list(map(os.path.relpath, info.output_paths)) == found


def test_an_error_file_goes_with_the_usual_output_file(remember):
    write("slurm-7.out", "", DURING)
    remember("sbatch -e %j.err fit.sh")
    assert list(map(os.path.relpath, SlurmEngine().inquire(["7"])[0].output_paths)) == ["slurm-7.out", "7.err"]


@pytest.mark.parametrize(("pattern", "found"), [("log.%A", []), ("log.%A_%a", ["log.7_3"])])
def test_a_file_that_an_array_shares_is_no_element_s_own(remember, pattern, found):
    remember(f"sbatch -o {pattern} fit.sh", "7_3")
    assert [os.path.relpath(path) for one in SlurmEngine().inquire(["7"]) for path in one.output_paths] == found


@pytest.mark.slow
def test_why_and_lists_read_the_files_and_ask_no_more(jt, remember, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    jt("run", "--", "true")
    write("fit.sh", "#!/bin/sh\n#SBATCH -o %j.out -e %j.err\n", BEFORE)
    remember("sbatch fit.sh")
    (finding,) = jt.json("why", "slurm:7", status=None)["findings"]
    assert finding["summary"].endswith(f"exit code 1 (or 129); no output was found at {os.getcwd()}/7.out")
    write("7.err", "fit.sh: line 3: samtools: command not found\n", DURING)
    for command in (("why", "slurm:7"), ("ls", "--since", "1d"), ("why", "--since", "1d")):
        Path("asked").write_text("")
        assert b"missing-executable" in jt(*command, status=None).stdout and Path("asked").read_text() == "\n"


@pytest.mark.slow
def test_real_accounting_leads_to_the_files(jt, full_slurm, fake_command):
    Path("fit.sh").write_text("#!/bin/sh\n#SBATCH -o %x.log -e %x-%j.err\necho begun; no-such-tool\n")
    job = finish(full_slurm, full_slurm.run("sbatch", "--parsable", "-J", "fit", "fit.sh").strip())
    record = "sacct", "-XnP", "-j", job, "-o", "State,SubmitLine"  # The line may come later than the end.
    wait_for(lambda: re.search(r"FAILED\|.*sbatch", full_slurm.run(*record)))
    fake_command("squeue", "true")
    assert list(map(os.path.relpath, SlurmEngine().inquire([job])[0].output_paths)) == ["fit.log", f"fit-{job}.err"]
    assert b"command not found: no-such-tool" in jt("why", f"slurm:{job}", status=None).stdout
