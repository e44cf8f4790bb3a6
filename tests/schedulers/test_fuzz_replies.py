"""The schedulers' replies, garbled: the engines give an answer that can be stored, or say that they got none."""

import json
import re

import msgspec
import pytest
from fuzzing import MIB, clear_errors, examples, garbled, memory_under
from hypothesis import given
from hypothesis import strategies as st
from test_engines_lsf_replies import USUAL as LSF_FIELDS
from test_engines_lsf_replies import job_report
from test_engines_sge_replies import captured, record
from test_engines_slurm_replies import USUAL as SLURM_FIELDS
from test_engines_slurm_replies import line

from jobtape._format.launches import Report, Resources
from jobtape._schedulers import commands
from jobtape._schedulers.interface import Request, Ticket
from jobtape._schedulers.lsf.engine import LsfEngine
from jobtape._schedulers.sge.engine import SgeEngine
from jobtape._schedulers.slurm.engine import SlurmEngine

ATOMS = [*'019-:,%[]<>{}"*|_ \n\x1f\0\x1b²٣', "9" * 12, "9" * 5000, "\\ud800", "null", "-1", "[0-99999]", "N/A"]
STAMP = "Tue Mar  4 10:00:00"


def queued(**fields):
    return line(*(SLURM_FIELDS | {"name": "fit"} | fields).values())


def accounted(label, state):
    return line(label, "72", state, "3:0", "0:0", "None", "c[7-8]", "100", "200", "300", "fit", "ann", "/w")


def listed(*records):
    usual = LSF_FIELDS | {"JOBID": "70", "EXEC_CWD": "/w", "OUTPUT_FILE": "%J.%I"}
    return json.dumps({"RECORDS": [usual | fields for fields in records]})


SLURM = {
    "squeue": queued(indices="0", state="NODE_FAIL", nodes="c[7-9]", restarts="1", stdout="%x.%3a")
    + queued(indices="2-6:2%2", state="PENDING"),
    "sacct": accounted("70_0", "NODE_FAIL") + accounted("70_1", "FAILED") + accounted("70_[7-8]", "CANCELLED by 5"),
    "sinfo": "c7|all*|idle|4|1000|gpu:a100:2(S:0)\nc8|all*|down*|4|1000|(null)\n",
    "scontrol": "MaxArraySize            = 1001\nSchedulerParameters     = max_array_tasks=500\n",
    "sbatch": "70;east\n",
}
LSF = {
    "bjobs -V": "IBM Spectrum LSF 10.1.0.13",
    "bjobs": listed(
        {"JOBINDEX": "1", "EXIT_CODE": "130", "EXIT_REASON": "TERM_MEMLIMIT: over"}, {"JOBINDEX": "4", "STAT": "PEND"}
    ),
    "bhist": f"Job <70[3]>, Job Name <fit[3]>, User <ann>\n{STAMP}: Submitted from host <a>, Output File <%J>;\n"
    f"{STAMP}: Dispatched to <2*c1>;\n{STAMP}: Exited by signal 9. The CPU time used is 0.0 seconds;\n",
    "report": job_report("70[2]", "c2", "TERM_RUNLIMIT: too long.\nExited with exit code 140."),
    "bparams": "DEFAULT_QUEUE = normal\nMAX_JOB_ARRAY_SIZE = 1000\nLSF_UNIT_FOR_LIMITS = MB\n",
    "bqueues": "QUEUE: normal\nHOSTS:  c7+2 group/\n",
    "bhosts": "HOST_NAME STATUS JL/U MAX NJOBS RUN\nc7 ok - 4 0 0\nc8 unavail - 4 0 0\n",
    "lshosts": "HOST_NAME type model cpuf ncpus maxmem\nc7 X86_64 PC6000 116.1 4 7.8G\n",
    "bsub": "Job <70> is submitted to default queue <normal>.\n",
}
VOLCLAVA = LSF | {
    "bjobs -V": "volclava project 2.2",
    "bjobs -p": "JOBID USER STAT\n70 ann PEND normal login fit[4] Jan  2 03:04\n No slots: 2 hosts;\n",
}
SGE = {
    "qstat -xml": re.sub(r"(<JB_job_number>)\d+(.*\n.*\n.*>fit<)", r"\g<1>70\2", captured("qstat.xml")),
    "qstat -j": captured("qstat-j.txt"),
    "qacct": record("vm", jobname="fit", taskid=7) + record("soft", jobname="fit", taskid=8),
    "qconf -sconf": "max_aj_tasks 75000\nreporting_params accounting=true flush_time=00:00:15\n",
    "qconf -sc": "h_vmem h_vmem MEMORY <= YES YES 0 0\n",
    "qconf -spl": "smp\n",
    "qconf -sp": "allocation_rule $pe_slots\n",
    "qselect -qs": "all.q@c8\n",
    "qselect": "all.q@c7\nall.q@c8\n",
    "qsub": "70.1-9:1\n",
}
SITES = pytest.mark.parametrize(
    ("engine", "replies"),
    [(SlurmEngine, SLURM), (LsfEngine, LSF), (LsfEngine, VOLCLAVA), (SgeEngine, SGE)],
    ids=["slurm", "lsf", "volclava", "sge"],
)


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Puts every question to an engine whose commands give these replies. Returns the answers that it had."""

    def ask(make_engine, replies):
        def run(command, *_):
            return commands.CommandResult(
                command[0], 0, replies.get(" ".join(command[:2]), replies.get(command[0], "")), ""
            )

        monkeypatch.setattr(commands, "run", run)
        (tmp_path / "fit.70.report.2").write_text(replies.get("report", ""))
        engine, folder, answers = make_engine(), str(tmp_path), []
        wanted = Resources(cpus=2, memory_bytes=MIB, exclude=("c8",))
        for question in (
            lambda: list(engine.poll([Ticket("70", "fit", 9, folder)]).values()),
            lambda: [report for one in engine.inquire(["70"]) for report in (one.report, *one.earlier_runs)],
            lambda: engine.hosts(wanted),
            lambda: engine.max_size(),
            lambda: engine.find("fit", folder),
            lambda: engine.submit(Request("fit", "true", 9, 9, wanted, folder)),
        ):
            with clear_errors():
                answers.append(question())
        return answers

    return ask


@SITES
def test_any_one_reply_garbled(ask, engine, replies):
    sound = ask(engine, replies)
    assert len(sound) == 6 and all(sound)

    @examples(30)
    @given(st.one_of(st.tuples(st.just(name), garbled(text, ATOMS)) for name, text in replies.items()))
    def check(change):
        with memory_under(64 * MIB):
            answers = ask(engine, replies | dict([change]))
        for report in (one for answer in answers if isinstance(answer, list) for one in answer):
            if isinstance(report, Report):
                assert report.text.isprintable()
                assert msgspec.json.decode(msgspec.json.encode(report), type=Report) == report

    check()


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "71", "indices": ",".join(["0-4000000"] * 8)},
        {"nodes": "c[" + ",".join(["0-999999"] * 8) + "]"},
        {"nodes": ",".join(["c[0-999][0-999]"] * 100)},
    ],
    ids=["indices", "numbers of hosts", "names of hosts"],
)
@pytest.mark.slow
def test_a_short_reply_that_stands_for_too_much(ask, fields):
    with memory_under(64 * MIB):
        ask(SlurmEngine, SLURM | {"squeue": queued(**fields)})


@pytest.mark.parametrize("filler", ["<", "[1]", " ", " at ", "CWD <", "Subject: Job 70[2]: <"])
def test_a_job_cannot_slow_the_reading_of_its_history_by_its_command_or_its_output(ask, filler):
    history = LSF["bhist"].replace("User <ann>", f"Command <{filler * (2 * MIB // len(filler))}")
    assert len(ask(LsfEngine, LSF | {"bhist": history, "report": LSF["report"] + filler * MIB})) == 6


def test_a_number_too_long_for_python_to_read(ask):
    endless = {name: LSF[name].replace(number, "9" * 5000) for name, number in (("bparams", "1000"), ("bhosts", "4"))}
    assert len(ask(LsfEngine, LSF | endless)) == 6
