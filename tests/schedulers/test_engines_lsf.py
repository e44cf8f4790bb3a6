"""What is special to LSF, on the stand-ins. test_engines_lsf_replies.py has the parsers."""

import os

import pytest
from launching import Launcher
from support import wait_for

from jobtape._base.errors import InvalidArgument
from jobtape._format.launches import Resources
from jobtape._schedulers.interface import Rejected, Ticket, Unanswered
from jobtape._schedulers.lsf import options
from jobtape._schedulers.lsf.engine import LsfEngine

SLEEPER = "echo up; exec sleep 300"


@pytest.fixture
def launcher(lsf, tmp_path):
    lsf.configure(interval_s=60)  # So that the first signal is the one that ends a job.
    return Launcher(LsfEngine(), tmp_path / "out")


def started(launcher, ticket, count=1):
    wait_for(lambda: all(launcher.output(ticket, index) for index in range(count)))
    return ticket


def summary(reports):
    return [(one.verdict, one.exit_code, one.signal) for one in reports]


@pytest.mark.parametrize(("flavour", "is_output_direct"), [("10.1", True), ("9.1", False), ("volclava", False)])
def test_verdicts_come_from_bjobs_or_the_report_or_bhist(lsf, launcher, flavour, is_output_direct):
    lsf.configure(flavour=flavour, is_output_direct=is_output_direct)
    script = f"[ $JOBTAPE_LAUNCH_INDEX = 2 ] && echo $((6 * 7)) && exit 3\n{SLEEPER}"
    ticket = started(launcher, launcher.submit(script, size=4, at_once=2), 2)
    assert "limit" in launcher.phases(ticket, "active", "active", "queued", "queued")[3].reason
    launcher.engine.cancel(ticket, [3])
    launcher.engine.cancel(ticket, [0])
    lsf.expire(f"{ticket.id}[2]")
    expected = [("cancelled", None, 2), ("time-limit", None, 12), ("exited", 3, None), ("cancelled", None, None)]
    assert summary(launcher.endings(ticket)) == expected
    assert launcher.output(ticket, 2) == "42\n"

    lsf.forget(ticket.id)
    assert summary(LsfEngine().poll([ticket]).values()) == expected
    assert summary(one.report for one in LsfEngine().inquire([ticket.id])) == expected
    lsf.forget(ticket.id, in_history_too=True)
    reports = LsfEngine().poll([ticket])
    assert summary(reports.values())[1:] == expected[1:3] and reports[ticket.id, 2].host in lsf.nodes
    assert LsfEngine().find(ticket.name, ticket.folder) == ticket.id


def test_a_kill_goes_on_to_sigkill_and_its_reason_decides(lsf, launcher):
    lsf.configure(interval_s=0.05)
    ticket = started(launcher, launcher.submit(f"trap '' INT TERM; {SLEEPER}"))
    lsf.terminate(ticket.id, "MEMLIMIT")
    (report,) = launcher.endings(ticket)
    assert (report.verdict, report.signal) == ("out-of-memory", 9) and "TERM_MEMLIMIT" in report.text


def test_a_requeue_and_a_dead_node(lsf, launcher):
    ticket = started(launcher, launcher.submit(SLEEPER, exclude=("n1", "n3")))
    lsf.requeue(ticket.id)
    wait_for(lambda: launcher.output(ticket).count("up") == 2)
    lsf.kill_node("n2")
    assert launcher.until(ticket, lambda reports: reports[0].text == "UNKWN")[0].phase == "active"
    assert launcher.engine.hosts(Resources(memory_bytes=1 << 30)) == ["n1", "n3"]
    assert launcher.engine.hosts(Resources(memory_bytes=1 << 40)) == []
    lsf.declare_down("n2")
    (report,) = launcher.endings(ticket)
    assert (report.verdict, report.host) == ("node-failure", "n2")


def test_a_program_can_be_on_some_nodes_only(lsf, launcher):
    lsf.install("tool", "true", ["n1", "n3"])
    reports = launcher.endings(launcher.submit("tool", size=3))
    assert {one.host: one.exit_code for one in reports} == {"n1": 0, "n2": 127, "n3": 0}


def test_a_folder_that_the_node_cannot_see_is_a_launch_failure(launcher):
    launcher.folder.rmdir()
    (report,) = launcher.endings(launcher.submit("true"))
    assert report.verdict == "launch-failure" and "output folder" in report.text


def test_an_array_that_is_too_large_is_never_sent(lsf, launcher):
    lsf.configure(flavour="volclava", max_array_size=2)
    with pytest.raises(Rejected, match="MAX_JOB_ARRAY_SIZE of 2"):
        launcher.submit("true", size=3)


def test_excluding_every_host_is_rejected_but_one_that_is_down_may_return(lsf, launcher):
    with pytest.raises(Rejected, match="every LSF host"):
        launcher.submit("true", exclude=lsf.nodes)
    lsf.kill_node("n2")
    ticket = launcher.submit("true", exclude=("n1", "n3"))
    lsf.start_node("n2")
    assert [(one.host, one.verdict) for one in launcher.endings(ticket)] == [("n2", "completed")]


def test_a_submission_whose_answer_was_lost_is_found(lsf, launcher):
    lsf.configure(trouble="deaf")
    request = launcher.request("true", size=2, memory_bytes=1 << 30, arguments=("-H",))
    with pytest.raises(Unanswered, match="Connection reset"):
        launcher.engine.submit(request)
    assert "1024MB" in lsf.arguments(launcher.engine.find(request.name, request.folder))


@pytest.mark.parametrize("trouble", ["down", "slow", "garbled"])
def test_trouble_is_unanswered(lsf, launcher, trouble):
    lsf.configure(trouble=trouble)
    engine, ticket = LsfEngine(deadline_s=0.05 if trouble == "slow" else 60), Ticket("1", "name", 1, "/nowhere")
    for call, *arguments in [
        *[(engine.max_size,), (engine.hosts, Resources()), (engine.submit, launcher.request("true"))],
        *[(engine.find, "name", "/"), (engine.poll, [ticket]), (engine.cancel, ticket, [0]), (engine.inquire, ["1"])],
    ]:
        with pytest.raises(Unanswered):
            call(*arguments)


def bsub_options(launcher, rules=None, **resources):
    words = options.bsub_command(launcher.request("true", **resources), rules or options.MemoryRules())
    assert len(set(words[1::2])) == len(words[1::2])
    return dict(zip(words[1::2], words[2::2], strict=True))


def test_resources_become_options(launcher):
    found = bsub_options(launcher, cpus=2, gpus=1, time_s=61, queue="q", account="lab", arguments=("-q", "theirs"))
    wanted = {"-n": "2", "-gpu": "num=1", "-W": "2", "-q": "theirs", "-P": "lab", "-R": "span[hosts=1]"}
    assert wanted.items() <= found.items()
    for arguments in (("-K",), ("-oo", "file"), ("-R", "2*{select[a]}")):
        with pytest.raises(Rejected):
            bsub_options(launcher, exclude=("n1",), arguments=arguments)


@pytest.mark.parametrize(
    ("given", "merged"),
    [
        ([], "select[hname!='a'] rusage[mem=1]"),
        (["select[x || y] order[ut]"], "select[(x || y) && hname!='a'] rusage[mem=1] order[ut]"),
        (["avx rusage[tmp=5]", "select[y]"], "select[(avx) && (y) && hname!='a'] rusage[mem=1:tmp=5]"),
        (["rusage[mem=9] span[ptile=2]"], "select[hname!='a'] rusage[mem=9] span[ptile=2]"),
    ],
)
def test_requirements_are_merged_with_the_users(launcher, given, merged):
    arguments = tuple(word for text in given for word in ("-R", text))
    assert bsub_options(launcher, memory_bytes=1, exclude=("a", "b'] c"), arguments=arguments)["-R"] == merged


@pytest.mark.parametrize(
    ("version", "conf", "parameters", "variables", "limit", "reserve"),
    [
        ("IBM Spectrum LSF Standard 10.1.0.9", "LSF_UNIT_FOR_LIMITS=GB", {}, {}, "4096MB", "4096MB"),
        ("IBM Spectrum LSF 10.1.0.0", "", {"RESOURCE_RESERVE_PER_TASK": "Y"}, {}, "4096MB", "1024MB"),
        ("IBM Spectrum LSF 10.1.0.0", "", {}, {"UNIT": "gb", "PER": "slot"}, "1", "1"),
        ("IBM Platform LSF 9.1.3.0", "# LSF_UNIT_FOR_LIMITS=GB", {}, {}, "4194304", "4096"),
        ("IBM Platform LSF 9.1.3.0", 'LSF_UNIT_FOR_LIMITS="GB"', {}, {}, "4", "4"),
        ("volclava project 2.2", "", {"RESOURCE_RESERVE_PER_SLOT": "y"}, {"PER": "job"}, "4096", "4096"),
    ],
)
def test_memory_is_in_the_sites_units(launcher, monkeypatch, version, conf, parameters, variables, limit, reserve):
    with open(f"{os.environ['LSF_ENVDIR']}/lsf.conf", "w") as file:
        file.write(conf)
    for name, value in variables.items():
        monkeypatch.setenv(f"JOBTAPE_LSF_MEMORY_{name}", value)
    found = bsub_options(launcher, options.memory_rules(version, parameters), cpus=4, memory_bytes=4 << 30)
    assert (found["-M"], found["-R"]) == (limit, f"rusage[mem={reserve}] span[hosts=1]")


@pytest.mark.parametrize("name", ["JOBTAPE_LSF_MEMORY_UNIT", "JOBTAPE_LSF_MEMORY_PER"])
def test_a_wrong_memory_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "lots")
    with pytest.raises(InvalidArgument, match=f"{name}: 'lots'"):
        options.memory_rules("", {})
