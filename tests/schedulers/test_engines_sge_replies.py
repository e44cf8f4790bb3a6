"""What Grid Engine's replies and variables mean. The files in sge_replies were captured from version 8.1.9."""

import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

import jobtape
from jobtape._base.errors import Refused
from jobtape._format.launches import Resources
from jobtape._schedulers import commands, engine_named
from jobtape._schedulers.interface import QueueFull, Rejected, Request, Ticket, Unanswered
from jobtape._schedulers.placement import find_placement
from jobtape._schedulers.sge import history, replies
from jobtape._schedulers.sge.engine import SgeEngine

IN_JOB = {"JOB_ID": "7", "SGE_JOB_SPOOL_DIR": "/spool/7.1", "HOSTNAME": "n1.example.org", "NHOSTS": "1"}
NEXT_YEAR = "Wed Dec 29 10:00:00 2027"


def captured(name):
    return (Path(__file__).with_name("sge_replies") / name).read_text()


def record(name, **changes):
    """The first captured record of the job of this name, with some fields changed or added."""
    text = next(
        one for one in re.findall(r"=+\n[^=](?s:.*?)category.*\n", captured("qacct.txt")) if f" {name}\n" in one
    )
    for field, value in changes.items():
        text = re.sub(rf"(?m)^{field} .*\n", "", text) + f"{field:<12} {value}\n"
    return text


def ending(text):
    (run,) = replies.parse_accounting(text)
    report = replies.report_of_run(run, 0)
    return report.verdict, report.exit_code, report.signal


@pytest.fixture
def site(fake_command, tmp_path):
    """Stands in for Grid Engine's commands. It returns an engine, given what each prints."""

    def make(ended=(), accounting=None, flush="00:00:15", accounts="true"):
        history._seen_over_at.clear()
        fields = "<JB_job_number>7</JB_job_number><JB_name>env</JB_name><state>z</state>"
        jobs = "".join(f"<job_list>{fields}<JB_submission_time>{at}</JB_submission_time></job_list>" for at in ended)
        (tmp_path / "accounting").write_text(accounting or "")
        fake_command("qstat", f"echo '<job_info>'; [ $5 != z ] || echo '{jobs}'; echo '</job_info>'")
        fake_command("qacct", "cat accounting" if accounting else "echo error: job id 7 not found >&2; exit 1")
        fake_command("qconf", f"echo max_aj_tasks 0; echo reporting_params accounting={accounts} flush_time={flush}")
        return SgeEngine(deadline_s=5)

    return make


@pytest.mark.parametrize("name", ["qstat.xml", "qstat-full.xml"])
def test_a_listing(name):
    entries = {(one.name, one.state, one.tasks, one.host) for one in replies.parse_listing(captured(name))}
    assert entries == {
        *[("fit", "r", (1,), "n2"), ("fit", "qw", (2, 3, 4, 5, 6), None), ("held", "hqw", (1,), None)],
        ("dol", "Eqw", (None,), None),
        *[("eqw", "Eqw", (None,), None), ("hundred", "Eqw", (None,), None), ("arr", "Eqw", (1, 2, 3), None)],
    }


def test_the_details_of_a_job_in_the_error_state():
    details = replies.parse_details(captured("qstat-j.txt"))
    assert details.errors == dict.fromkeys((1, 2, 3), "can't chdir to /nope: No such file or directory")
    assert (details.work_dir, details.submit_us / 1e6) == (
        "/nope",
        datetime(2026, 12, 29, 21, 13, 2, 0, UTC).timestamp(),
    )


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("env", {}, ("completed", 0, None)),
        ("rt", {}, ("time-limit", None, 9)),
        ("soft", {}, ("time-limit", None, 10)),
        ("vm", {}, ("out-of-memory", None, 9)),
        ("del", {}, ("exited", None, 9)),
        ("eqw", {}, ("launch-failure", None, None)),
        ("hundred", {}, ("exited", 100, None)),
        ("again", {}, ("requeued", 99, None)),
        ("pe", {}, ("requeued", None, None)),
        # The limit that ended these is the queue's own.
        ("rt", {"category": "-l h_rt=1:0:0"}, ("out-of-memory", None, 9)),
        ("vm", {"slots": 2}, ("time-limit", None, 9)),
        ("rt", {"category": "NONE"}, ("exited", None, 9)),
        # An exit status of 0 is not always a success.
        ("env", {"failed": "100 : assumedly after job"}, ("node-failure", None, None)),
        ("env", {"failed": "19  : before writing exit_status"}, ("node-failure", None, None)),
        ("env", {"failed": "77 : something new"}, ("exited", None, None)),
        ("env", {"failed": "15  : in epilog"}, ("completed", 0, None)),
        # Univa's forms are written from published output, and were not captured.
        ("del", {"failed": "44  : execd enforced h_rt limit"}, ("time-limit", None, 9)),
        ("del", {"failed": "52  : cgroups enforced memory limit"}, ("out-of-memory", None, 9)),
        ("del", {"deleted_by": "ann@login1"}, ("cancelled", None, 9)),
        ("env", {"deleted_by": "NONE", "start_time": "08/07/2019 16:55:36.043"}, ("completed", 0, None)),
    ],
)
def test_how_a_run_ended(name, changes, expected):
    assert ending(record(name, **changes)) == expected


def test_the_other_processes_of_a_parallel_job_do_not_speak_for_it():
    assert ending(record("rt", pe_taskid="NONE") + record("env", pe_taskid="1.n2"))[0] == "time-limit"


def test_a_record_that_is_cut_short_is_not_believed_and_its_command_line_is_not_quoted():
    with pytest.raises(Unanswered) as caught:
        replies.parse_accounting("=" * 62 + "\njobname x\nsubmit_cmd qsub -v TOKEN=opensesame\nfailed 0\n")
    assert "opensesame" not in str(caught.value)


def test_an_id_that_has_come_round_again_means_the_newest_job(site):
    (found,) = site(accounting=record("env") + record("rt", jobname="env", qsub_time=NEXT_YEAR)).inquire(["7"])
    assert (found.report.verdict, found.earlier_runs) == ("time-limit", ())


def test_a_rescheduled_job_is_one_job_although_it_was_submitted_anew(site):
    (found,) = site(accounting=record("again") + record("env", jobname="again", qsub_time=NEXT_YEAR)).inquire(["7"])
    assert [one.verdict for one in (*found.earlier_runs, found.report)] == ["requeued", "completed"]


@pytest.mark.parametrize("accounting", [None, record("env")], ids=["no record", "an older job's record"])
def test_a_job_whose_record_may_still_come_gets_no_verdict(site, accounting):
    (found,) = site(["2027-12-29T10:00:00"], accounting).inquire(["7"])
    assert found.report.verdict is None and "qacct has no record" in found.report.text


@pytest.mark.parametrize(
    ("name", "later_s", "expected"),
    [("rt", 0, ("ended", 0)), ("rt", 60, ("active", 1)), ("again", 0, ("active", 1))],
    ids=["the same run", "a run that began after its end", "a rescheduled run"],
)
def test_a_run_that_both_qstat_and_qacct_have_is_one_run(site, fake_command, name, later_s, expected):
    engine, (run,) = site(accounting=record(name)), replies.parse_accounting(record(name))
    ended = replies.report_of_run(run, 0)
    began = datetime.fromtimestamp(ended.start_us / 1e6 + later_s, UTC).strftime("%Y-%m-%dT%H:%M:%S")
    fields = {
        "JB_job_number": 7,
        "JB_name": name,
        "state": "r",
        "JAT_start_time": began,
        "queue_name": f"q@{ended.host}",
    }
    job = "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())
    fake_command("qstat", f"echo '<job_info>'; [ $5 = z ] || echo '<job_list>{job}</job_list>'; echo '</job_info>'")
    (found,) = engine.inquire(["7"])
    assert (found.report.phase, found.report.restarts) == expected


def test_wait_says_that_a_job_in_the_error_state_cannot_start(jt, site, fake_command):
    jt("run", "--", "true")
    site()
    job = "<job_list><JB_job_number>7</JB_job_number><JB_name>eqw</JB_name><state>Eqw</state></job_list>"
    fake_command("qstat", f"echo '<job_info>'; [ $5 = z ] || echo '{job}'; echo '</job_info>'")
    assert b"sge-7 cannot start (Eqw" in jt("wait", "sge-7", status=1).stderr


def test_a_record_that_comes_late_is_waited_for(site, fake_command):
    engine = site(["2026-12-29T21:13:02"], record("env"), flush="00:00:05")
    late = "[ -e asked ] && exec cat accounting; touch asked; echo error: job id 7 not found >&2; exit 1"
    fake_command("qacct", f"[ $1 = -help ] && exit; {late}")
    assert engine.inquire(["7"])[0].report.verdict == "completed"


def test_without_accounts_a_job_that_has_left_the_queue_is_over_and_not_confirmed(jt, site):
    jt("run", "--", "true", env=os.environ | IN_JOB)
    site(["2026-12-29T21:13:02"], accounts="false")
    assert b"not confirmed" in jt("wait", "sge-7", "--timeout=20s", status=3).stderr


def test_a_later_command_knows_that_a_record_is_overdue_and_the_end_then_stands(jt, site, monkeypatch):
    jt("run", "--", "true", env=os.environ | IN_JOB)
    monkeypatch.setattr("jobtape._jobs.scheduler_answers._load", lambda scheduler: {})
    monkeypatch.setattr(commands, "within", lambda _, within=commands.within: within(30))

    def state_after(seconds):
        site(["2026-12-29T21:13:02"], flush="00:01:00")
        monkeypatch.setattr(history, "time", SimpleNamespace(time=lambda: time.time() + seconds))
        return jobtape.Store().job("sge-7").state

    assert [state_after(seconds) for seconds in (0, 30, 90, 0)] == ["running", "running", "cancelled", "cancelled"]


def test_accounts_that_cannot_be_read_prove_no_deletion(site, fake_command):
    engine = site(["2026-12-29T21:13:02"], flush="00:00:00")
    fake_command("qacct", "echo no jobs running since startup; echo accounting: No such file or directory >&2; exit 1")
    with pytest.raises(Unanswered, match="No such file"):
        engine.inquire(["7"])


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ('unable to send message to qmaster using port 6444 on host "ctl": got send error', Unanswered),
        ("job rejected: only 5 jobs are allowed per user (current job count: 5)", QueueFull),
        ('Job was rejected because job requests unknown queue "timeout"', Rejected),
        ("error: no suitable queues", Rejected),
    ],
)
def test_passing_and_permanent_errors(fake_command, tmp_path, message, kind):
    fake_command("qsub", f"echo 'Unable to run job: {message}' >&2; echo Exiting. >&2; exit 1")
    with pytest.raises(kind) as caught:
        SgeEngine().submit(Request("name", "true", 1, 1, Resources(), str(tmp_path)))
    assert str(caught.value) == f"qsub: Unable to run job: {message}"
    assert (tmp_path / "name.sh").exists() == (kind is Unanswered)


@pytest.mark.parametrize("argument", ["-V", "-sync y", "-N", "-cwd", "-t 1-3", "-l 'open"])
def test_arguments_that_would_lose_the_job_or_show_its_secrets_are_rejected(tmp_path, argument):
    with pytest.raises(Rejected, match="--engine-arg"):
        SgeEngine().submit(Request("name", "true", 1, 1, Resources(arguments=(argument,)), str(tmp_path)))


@pytest.mark.parametrize("script", ["sleep 300", r"printf '\377|\0 4\n'; exit 1", "kill -s SEGV $$"])
def test_a_slow_or_garbled_command_is_unanswered(fake_command, tmp_path, script):
    for command in ("qsub", "qstat", "qconf"):
        fake_command(command, script)
    engine, ticket = SgeEngine(deadline_s=0.05 if "sleep" in script else 60), Ticket("1", "name", 1, "/nowhere")
    for call, *arguments in [
        *[(engine.max_size,), (engine.submit, Request("name", "true", 1, 1, Resources(), str(tmp_path)))],
        *[(engine.find, "name", "/"), (engine.poll, [ticket]), (engine.cancel, ticket, [0]), (engine.inquire, ["1"])],
    ]:
        with pytest.raises(Unanswered):
            call(*arguments)


def test_a_host_with_the_commands_and_no_cluster_is_told_so(fake_command):
    for command in ("qsub", "qstat", "qdel", "qconf", "qselect"):
        fake_command(command, "echo critical error: Please set the environment variable SGE_ROOT. >&2; exit 1")
    with pytest.raises(Refused, match="no Grid Engine cluster is set up here"):
        engine_named("sge").max_size()


def test_a_job_is_known_by_more_than_its_id():
    assert find_placement({"JOB_ID": "7", "SGE_ROOT": "/opt/sge", "SGE_TASK_ID": "3"}) is None
    plain, task = (find_placement(IN_JOB | {"SGE_TASK_ID": index}) for index in ("undefined", "3"))
    assert (plain.scheduler, plain.job_id, plain.nodes, plain.array_index, task.array_index) == (
        "sge",
        "7",
        "n1",
        None,
        3,
    )
