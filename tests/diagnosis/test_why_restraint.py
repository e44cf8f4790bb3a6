"""What `why` must not overrule or leave out, and the work that it must not do."""

import os
from pathlib import Path

import pytest
from tapes import Taping, record

import jobtape
from jobtape._base.units import SECOND_US, now_us
from jobtape._batch.driver.failures import finished_attempt_of
from jobtape._cli import failure_summary
from jobtape._diagnosis import line_analysis, rules, targets
from jobtape._diagnosis.good_runs import GoodRuns
from jobtape._format.records import OUT_OF_TIME, Outcome
from jobtape._jobs.catalog import open_catalog

RULEBOOK = rules.load_built_in()
FIT = ["python", "fit.py"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(targets, "load_rules", lambda: RULEBOOK)


def finding_in(text, exit_code=None):
    Path("job.log").write_text(text)
    return jobtape.why("job.log", exit_code=exit_code)[0]


def tape_of(job):
    return open_catalog(None, None).job(job).tapes[0]


@pytest.mark.parametrize(
    ("name", "message", "summary"),
    [
        ("ZeroDivisionError", "division by zero", "ZeroDivisionError: division by zero"),
        ("KeyError", "'r'", "KeyError: 'r'"),
        ("AssertionError", "", "AssertionError"),
    ],
)
def test_an_exception_in_a_snakefile_keeps_its_name(name, message, summary):
    text = f'{name} in file "/a/Snakefile", line 4:\n{message}\n  File "/a/Snakefile", line 4, in <module>\n'
    assert finding_in(text).summary == summary


@pytest.mark.parametrize("step", [1, -1])
def test_a_program_that_srun_cannot_find_is_named_whichever_line_comes_first(step):
    lines = [
        "slurmstepd: error: execve(): fit: No such file or directory\n",
        "srun: error: n1: task 0: Exited with exit code 2\n",
    ]
    assert finding_in("".join(lines[::step])).cause == "missing-executable"


def test_snakemakes_farewell_is_no_part_of_its_message():
    finding = finding_in(
        "MissingOutputException in rule a in file Snakefile, line 1:\nJob 0 made too little:\na.txt\n"
        "Shutting down, this might take some time.\n"
    )
    assert finding.cause == "missing-input" and finding.evidence[0].text.endswith("a.txt")


def test_an_error_that_a_log_goes_on_from_is_a_guess_unless_the_job_is_known_to_have_failed():
    text = "cat: a.txt: No such file or directory\nsumming\nthe sum is 42\n"
    assert (finding_in(text).guess, finding_in(text, 1).guess) == (True, False)


def test_a_time_limit_is_raised_even_if_an_error_before_it_is_the_better_guess():
    start_us = now_us()
    taping = Taping().write(b"ValueError: no rows\n", time_us=start_us + SECOND_US)
    taping.tape.finish(Outcome("failed", start_us + 60 * SECOND_US, 143, reason=OUT_OF_TIME))
    taping.ship().die()
    (finding,) = jobtape.why("j")
    assert finding.cause == "exception" and "more time" in finding.advice
    assert finished_attempt_of(tape_of("j"), RULEBOOK).failure.is_a_limit


def test_the_last_error_stands_if_a_good_run_printed_only_its_shape():
    good = b"ERROR: cannot parse 'site.cfg'\nreading\nfitting\nsaving\nthe end\n"
    record("good", output=good, state="succeeded", age_s=9, command=FIT)
    record("bad", output=b"ERROR: cannot parse 'data.csv'\nclosing\n", state="failed", command=FIT)
    (finding,) = jobtape.why("bad")
    assert finding.summary == "ERROR: cannot parse 'data.csv' (a guess)"


def test_the_summary_of_a_run_sets_aside_what_why_does(monkeypatch):
    def summary_of(job):
        return failure_summary.format_failure(tape_of(job), "", False, open_catalog(None, None).location).decode()

    monkeypatch.setattr(failure_summary, "_WAIT_FOR_GOOD_RUNS_S", 60)
    noise = b"ImportError: libcudnn.so.8: cannot open shared object file\n"
    record("good", output=noise + b"meshed\n", state="succeeded", age_s=9, command=FIT)
    record("bad", output=noise + b"meshing\nerror: no cells\n", state="failed", command=FIT)
    assert "exception: error: no cells" in summary_of("bad")

    monkeypatch.setattr(failure_summary, "_good_runs_of", lambda *_: pytest.fail("it searched"))
    record("plain", output=b"ValueError: no rows\n", state="failed", command=FIT)
    assert "exception: ValueError: no rows" in summary_of("plain")


def test_each_of_many_indented_errors_is_decoded_only_a_few_times(monkeypatch):
    calls, decode = [], line_analysis.decode
    monkeypatch.setattr(line_analysis, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    names = [first + second for first in "abcdefghijklmnopqrst" for second in "abcdefghijklmnopqrstuvwxy"]
    assert finding_in("".join(f"  ERROR {name}: bad record\n" for name in names), 1).cause == "exception"
    assert len(calls) < 40 * len(names)


def test_the_viewer_sets_aside_what_why_does():
    routes = pytest.importorskip("jobtape._web.routes")
    record("good", output=b"ERROR: telemetry is off\nmeshed\n", state="succeeded", age_s=9, command=FIT)
    record("bad", output=b"ERROR: telemetry is off\nmeshing\n", state="failed", command=FIT)
    catalog = open_catalog(None, None)
    (finding,) = routes._findings_of(catalog.job("bad"), None, 1 << 20, "", GoodRuns(catalog, {}))
    assert finding["cause"] == jobtape.why("bad")[0].cause == "unknown"
