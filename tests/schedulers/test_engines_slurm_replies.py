"""Replies in the forms that Slurm 20 to 25 give."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtape._schedulers.hostlists import expand_hosts
from jobtape._schedulers.interface import Unanswered
from jobtape._schedulers.slurm import replies
from jobtape._schedulers.slurm.replies import SACCT_FIELDS, SEPARATOR, output_paths, report_of

USUAL = {"id": "70", "indices": "N/A", "restarts": "0", "own_id": "72", "state": "RUNNING", "status": "0"}
USUAL |= {"steps_status": "0", "reason": "None", "nodes": "c7", "submit": "100", "start": "200", "end": "300"}
USUAL |= {"name": "a|b\nc", "user": "ann", "work_dir": "/w", "stdout": "", "stderr": ""}
POLLED = "slurmstepd-c7: error: StepId=72.batch exceeded memory limit (9 > 8), being killed\n"
KERNEL = "[2025-06-01T10:00:00.123] error: Detected 1 oom_kill event in StepId=72.0.\n"


def line(*fields):
    return "".join(field + SEPARATOR for field in fields) + "\n"


def row(**fields):
    (found,) = replies.parse_squeue("CLUSTER: east\n" + line(*(USUAL | fields).values()))
    return found


@pytest.mark.parametrize(
    ("fields", "output_tail", "ending"),
    [
        ({"state": "COMPLETED", "status": "0:0"}, "", ("completed", 0, None)),
        ({"state": "FAILED", "status": "768"}, "", ("exited", 3, None)),
        ({"state": "FAILED", "status": "255:0"}, "", ("exited", 255, None)),
        ({"state": "FAILED", "status": "35584"}, "", ("exited", None, 11)),
        ({"state": "FAILED", "status": "139:0"}, "", ("exited", None, 11)),
        ({"state": "FAILED", "status": "139", "reason": "JobLaunchFailure"}, "", ("exited", None, 11)),
        ({"state": "FAILED", "status": "0:11", "reason": "JobLaunchFailure"}, "", ("exited", None, 11)),
        ({"state": "FAILED", "status": ""}, "", ("exited", None, None)),
        ({"state": "FAILED", "status": "4021"}, "", ("launch-failure", None, None)),
        ({"state": "FAILED", "status": "0:53"}, "", ("launch-failure", None, None)),
        ({"state": "FAILED", "status": "1", "nodes": ""}, "", ("launch-failure", None, None)),
        ({"state": "DEADLINE", "nodes": "None assigned"}, "", ("launch-failure", None, None)),
        ({"state": "OUT_OF_MEMORY", "status": "253"}, "", ("out-of-memory", None, None)),
        ({"state": "FAILED", "status": "9"}, POLLED, ("out-of-memory", None, 9)),
        ({"state": "CANCELLED by 0", "status": "0:0"}, POLLED, ("out-of-memory", None, None)),
        ({"state": "FAILED", "status": "1:0"}, KERNEL, ("out-of-memory", 1, None)),
        ({"state": "COMPLETED", "status": "0:0", "steps_status": "0:125"}, "", ("out-of-memory", 0, None)),
        ({"state": "FAILED", "status": "1:0"}, "solver: exceeded memory limit\n", ("exited", 1, None)),
        ({"state": "TIMEOUT", "status": "0:0"}, KERNEL, ("time-limit", None, None)),
        ({"state": "CANCELLED by 1000", "status": "0:15"}, "", ("cancelled", None, 15)),
        ({"state": "PREEMPTED"}, "", ("preempted", None, None)),
        ({"state": "BOOT_FAIL"}, "", ("node-failure", None, None)),
    ],
)
def test_endings(fields, output_tail, ending):
    report = report_of(row(**fields), output_tail)
    assert (report.phase, report.verdict, report.exit_code, report.signal) == ("ended", *ending)


def test_states_that_are_not_final():
    for state in ("COMPLETING", "SUSPENDED", "STAGE_OUT", "NEW_IN_SLURM_30"):
        report = report_of(row(state=state, status="0:9"))
        assert (report.phase, report.host, report.start_us, report.end_us) == ("active", "c7", 200_000_000, None)
    for state in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        report = report_of(row(state=state, reason="ReqNodeNotAvail, Reserved", restarts="2"))
        assert (report.phase, report.host, report.reason) == ("queued", None, "ReqNodeNotAvail, Reserved")
        assert (report.restarts, report.start_us) == (2, None)


def test_of_several_nodes_only_the_dead_one_is_named():
    failed = row(state="NODE_FAIL", nodes="c[7-9]")
    healthy = "slurmstepd: error: *** JOB 72 ON c7 CANCELLED AT 2025-01-01T00:00:00 DUE TO NODE FAILURE ***\n"
    assert report_of(failed, healthy).host is None
    assert report_of(failed, f"srun: error: Node failure on c9\n{healthy}").host == "c9"


def test_lists_of_indices_and_hosts():
    assert row(indices="0,3-5,10-20:5%2").indices == (0, 3, 4, 5, 10, 15, 20)
    assert expand_hosts("a[08-10,3],b,r[1-2]n[1,2]x") == "a08 a09 a10 a3 b r1n1x r1n2x r2n1x r2n2x".split()  # noqa: SIM905


def test_sacct_counts_a_jobs_earlier_runs_but_not_an_older_job_with_its_id():
    runs = [("70_1", "COMPLETED"), ("70_1", "NODE_FAIL"), ("70_1", "REQUEUED"), ("70_[2-3%1]", "CANCELLED by 5")]
    text = "".join(line(label, "9", state, *[""] * 10) for label, state in [*runs, ("70_1", "FAILED")])
    rows = replies.parse_sacct(text, len(SACCT_FIELDS))
    assert [(one.id, one.indices, one.state_word, one.restarts) for one in rows] == [
        ("70", (2, 3), "CANCELLED", 0),
        ("70", (1,), "FAILED", 2),
    ]


@pytest.mark.parametrize(
    ("fields", "index", "paths"),
    [
        ({}, None, ("/w/slurm-72.out",)),
        ({"stdout": "/w/slurm-72.out", "stderr": "/w/slurm-72.out"}, 4, ("/w/slurm-70_4.out",)),
        ({"stdout": "%x-%A.%3a", "stderr": "/e/%u%%%N.%j", "name": "fit"}, 4, ("/w/fit-70.004", "/e/ann%c7.72")),
        ({"stdout": "/o/\\%j", "stderr": "/o/\\%j"}, None, ("/o/%j",)),
    ],
)
def test_output_paths(fields, index, paths):
    assert output_paths(row(**fields), index) == paths


@given(st.dictionaries(st.sampled_from(list(USUAL)), st.text("019-:,%[]\x1f\n²é", max_size=6)), st.booleans())
def test_a_garbled_field_raises_nothing_but_unanswered(fields, has_ended):
    with contextlib.suppress(Unanswered):
        text = line(*(USUAL | {"state": "FAILED" if has_ended else "RUNNING"} | fields).values())
        for one in replies.parse_squeue(text):
            assert "\n" not in report_of(one).text and output_paths(one, None)
