"""Replies in the forms that IBM's LSF and volclava give."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtape._schedulers.interface import Unanswered
from jobtape._schedulers.lsf.replies import (
    longest_run_s,
    parse_delimited,
    parse_history,
    parse_job_report,
    parse_json,
    report_of,
)

RULE = "-" * 60
USUAL = {"JOBID": "88", "STAT": "EXIT", "EXEC_HOST": "4*c7:2*c8", "JOB_NAME": "fit", "JOBINDEX": "0", "EXIT_CODE": ""}


def listed(**fields):
    records = [{"JOBID": "5", "ERROR": "Job <5> is not found"}, USUAL | fields]
    (row,) = parse_json("Cannot connect to LSF. Please wait ...\n" + json.dumps({"RECORDS": records}))
    return row


def job_report(label, host, outcome):
    return f"""Sender: LSF System <admin@{host}>
Subject: Job {label}: <fit[1-9]> in cluster <lab> Exited

Job was executed on host(s) <2*{host}>, in queue <short>, as user <ann>
Started at Tue Mar  4 10:00:00 2025
Terminated at Tue Mar  4 10:00:07 2025
Results reported at Tue Mar  4 10:00:09 2025

Your job looked like:

{RULE}
# LSBATCH: User input
echo "
TERM_OWNER: part of the script.
Exited with exit code 99."
{RULE}
\x20
{outcome}

Resource usage summary:
"""


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"STAT": "DONE"}, ("completed", 0, None)),
        ({"EXIT_CODE": "0", "EXIT_REASON": "TERM_NEW: who knows"}, ("exited", 0, None)),
        ({"EXIT_CODE": "127"}, ("exited", 127, None)),
        ({"EXIT_CODE": "140"}, ("exited", None, 12)),
        ({"EXIT_CODE": "1", "EXIT_REASON": "TERM_MEMLIMIT: over"}, ("out-of-memory", 1, None)),
        ({"EXIT_CODE": "130", "EXIT_REASON": "TERM_MEMLIMIT: over"}, ("out-of-memory", None, 2)),
        ({"EXIT_REASON": "TERM_CPULIMIT: over"}, ("time-limit", None, None)),
        ({"EXIT_REASON": "TERM_PREEMPT: moved"}, ("preempted", None, None)),
        ({"EXIT_REASON": "TERM_ZOMBIE: gone"}, ("node-failure", None, None)),
        ({"EXIT_REASON": "TERM_CWD_NOTEXIST: none"}, ("launch-failure", None, None)),
        ({"EXIT_REASON": "TERM_NEW: who knows"}, ("exited", None, None)),
        ({"EXIT_REASON": "TERM_NEW: who knows", "EXEC_HOST": ""}, ("launch-failure", None, None)),
        ({"EXEC_HOST": "   -   "}, ("cancelled", None, None)),
    ],
)
def test_endings(fields, ending):
    report = report_of(listed(**fields))
    assert (report.phase, report.verdict, report.exit_code, report.signal) == ("ended", *ending)


def test_states_that_are_not_final():
    for state in ("RUN", "SSUSP", "UNKWN", "ZOMBI", "NEW"):
        assert (report_of(listed(STAT=state)).phase, listed().host) == ("active", "c7")
    assert report_of(listed(STAT="PSUSP", PEND_REASON=" Held;  No slots: 2 hosts;")).reason == "Held; No slots: 2 hosts"


def test_the_index_may_be_in_any_of_three_places():
    for fields in ({"JOBINDEX": "7"}, {"JOBID": "88[7]"}, {"JOBINDEX": "", "JOB_NAME": "fit[7]"}):
        assert listed(**fields)[:3] == ("88", 7, "fit")
    (row,) = parse_delimited("Job <5> is not found\n88|PEND|-|a|b[7]\n", "jobid stat exec_host job_name")
    assert row[:5] == ("88", 7, "a|b", "PEND", None)


@pytest.mark.parametrize(
    ("outcome", "ending"),
    [
        ("Successfully completed.", ("completed", 0, None)),
        ("Exited with exit code 2.", ("exited", 2, None)),
        ("Exited with signal termination: Killed.", ("exited", None, 9)),
        ("TERM_RUNLIMIT: too long.\nExited with signal termination: 12.", ("time-limit", None, 12)),
    ],
)
def test_the_last_report_on_the_job_counts(outcome, ending):
    reports = [("88[2]", "c1", "Exited with exit code 1."), ("88[2]", "c2", outcome), ("88[3]", "c3", "Exited.")]
    text = "".join(f"Exited with exit code 98.\n{job_report(*one)}" for one in reports)
    report = report_of(parse_job_report(text, "88", 2))
    assert (report.verdict, report.exit_code, report.signal, report.host, report.restarts) == (*ending, "c2", 1)
    assert report.end_us - report.start_us == 7_000_000
    assert parse_job_report(text, "8", 2) is None


@pytest.mark.parametrize("stamp", ["Tue Mar  4 10:00:00", "Tue Mar  4 10:00:00 2025"])
def test_history_is_unwrapped(stamp):
    wrap = "\n" + " " * (len(stamp) + 2)
    (row,) = parse_history(f"""
Job <88[2]>, Job Name <fi{wrap}t[2]>, User <ann>, Command <true>
{stamp}: Submitted from host <a>, CWD <$HOME>, Output File (overwrite) <my{wrap} log.%J>;
{stamp}: Dispatched to <c1>;
{stamp}: Exited with exit code 1. The CPU time used is 0.0 seconds;
{stamp}: Pending: Job has been requeued;
{stamp}: Dispatched 2 Task(s) on Host(s) <2*c{wrap}2>, Allocated 2 Slot(s);
{stamp}: Exited with exit code 1{wrap}37. The CPU time used is 0.0 seconds;
{stamp}: Completed <exit>; TERM_MEM{wrap}LIMIT: over;
""")
    assert (row[:5], row.stdout, row.restarts) == (("88", 2, "fit", "EXIT", "c2"), "my log.%J", 1)
    assert (report_of(row).verdict, report_of(row).signal) == ("out-of-memory", 9)


@given(
    st.dictionaries(st.sampled_from([*USUAL, "ERROR"]), st.text("019-[]*\n²", max_size=4) | st.none() | st.integers())
)
def test_a_garbled_field_raises_nothing_but_unanswered(fields):
    with contextlib.suppress(Unanswered):
        assert "\n" not in report_of(listed(**fields)).text


@pytest.mark.parametrize(
    ("limits", "minutes"),
    [
        ([" RUNLIMIT\n 30.0 min of hostA"], 30),
        (
            [
                "DEFAULT LIMITS:\n RUNLIMIT\n 10.0 min\n\n"
                "MAXIMUM LIMITS:\n CPULIMIT  RUNLIMIT\n 5.0 min of a  720.0 min of a"
            ],
            720,
        ),
        ([" RUNLIMIT\n 30.0 min", " RUNLIMIT\n 60.0 min"], 60),
        ([" RUNLIMIT\n 30.0 min", " CPULIMIT\n 60.0 min"], None),
    ],
)
def test_the_longest_run_that_any_queue_allows(limits, minutes):
    described = "".join(f"\nQUEUE: q\n\n{text}\n\nUSERS: all\n" for text in limits)
    assert longest_run_s(described) == (minutes and minutes * 60)
