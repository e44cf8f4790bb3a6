"""The contract that every engine keeps. LSF is the real one if `bsub` is on PATH, and stand-ins if not."""

import os
import shutil
import time

import pytest
from launching import Launcher
from msgspec.structs import replace
from support import wait_for

from jobtape._base.errors import InvalidArgument, Refused
from jobtape._schedulers import engine_named
from jobtape._schedulers.interface import Rejected, Ticket

SCHEDULERS = ["slurm", "slurm-accounting", "lsf" if shutil.which("bsub") else "lsf-10.1"]
SCHEDULERS += [pytest.param("sge", marks=pytest.mark.slow)]
CLUSTERS = [*SCHEDULERS, pytest.param("ray", marks=pytest.mark.slow)]
on_schedulers = pytest.mark.parametrize("launcher", SCHEDULERS, indirect=True)
on_clusters = pytest.mark.parametrize("launcher", CLUSTERS, indirect=True)


@pytest.fixture(params=["local", *CLUSTERS])
def launcher(request, tmp_path):
    name, _, variant = request.param.partition("-")
    if name == "slurm":
        request.getfixturevalue("slurm_with")(accounting=bool(variant), cgroups=bool(variant))
    elif name in ("ray", "sge"):
        request.getfixturevalue(name)
    elif variant:
        request.getfixturevalue("lsf").configure(flavour=variant, interval_s=0.1)
    placeholder = "" if name == "lsf" else "%a"  # volclava's bhist takes a path for a printf format.
    return Launcher(engine_named(name), tmp_path / f"out {placeholder} $(x) 'é'")


def test_each_launch_gets_its_index_and_the_environment_and_tells_how_it_ended(launcher, monkeypatch):
    monkeypatch.setenv("GREETING", 'it\'s "$(here)", a=b')
    script = """
echo "$JOBTAPE_LAUNCH_INDEX $GREETING $(cat)"; echo and stderr >&2
case $JOBTAPE_LAUNCH_INDEX in
1) exit 3 ;;
2) no-such-program ;;
3) ulimit -c 0; sh -c 'kill -s SEGV $$'; exit ;;
4) exec sh -c 'kill -s KILL $$' ;;
esac
"""
    before_us = time.time() * 1e6
    ticket = launcher.submit(script, size=5)
    reports = launcher.endings(ticket)
    assert [(one.verdict, one.exit_code, one.signal) for one in reports] == [
        *[("completed", 0, None), ("exited", 3, None), ("exited", 127, None)],
        *[("exited", None, 11), ("exited", None, 9)],
    ]
    hosts = launcher.engine.hosts(launcher.request("").resources)
    for index, report in enumerate(reports):
        assert launcher.output(ticket, index).startswith(f'{index} it\'s "$(here)", a=b \nand stderr\n')
        assert report.host in hosts and report.text and "\n" not in report.text and report.restarts == 0
        times_us = [before_us - 1e6, report.submit_us or report.start_us, report.start_us, report.end_us + 1e5]
        assert times_us == sorted(times_us) and report.end_us <= time.time() * 1e6
    assert "no-such-program" in launcher.output(ticket, 2)
    assert launcher.engine.output(ticket, 0, 7) == b"stderr\n"

    # Nothing of this is in the engine object.
    other = engine_named(launcher.engine.name)
    assert other.find(ticket.name, ticket.folder) == ticket.id
    assert other.poll([ticket]) == {(ticket.id, index): report for index, report in enumerate(reports)}
    other.cancel(ticket, [0])
    other.cancel(ticket, range(5))
    assert other.poll([ticket])[ticket.id, 0].verdict == "completed"
    other.discard(ticket)
    assert os.listdir(ticket.folder) == []
    assert other.output(ticket, 0, 100) is None


def test_a_launch_gets_the_variables_of_its_request(launcher):
    request = launcher.request('printf %s "$ADDED"')._replace(variables={"ADDED": "two\nlines, 'quoted'"})
    ticket = Ticket(launcher.engine.submit(request), request.name, request.size, request.folder)
    launcher.endings(ticket)
    assert launcher.output(ticket) == "two\nlines, 'quoted'"


@pytest.mark.slow
def test_a_cancel_reaches_the_launches_named_and_all_their_processes(launcher, tmp_path, jt):
    script = f"sleep 300 & touch {tmp_path}/up$JOBTAPE_LAUNCH_INDEX; wait"
    pair, single = launcher.submit(script, size=2), launcher.submit("exec sleep 400")

    wait_for(lambda: (tmp_path / "up0").exists() and (tmp_path / "up1").exists())
    launcher.phases(single, "active")
    launcher.engine.cancel(pair, [1])
    assert launcher.phases(pair, "active", "ended")[1].verdict == "cancelled"
    assert len(launcher.engine.poll([pair, single])) == 3
    launcher.engine.cancel(pair, [0, 1])
    launcher.engine.cancel(single, [0])
    assert {one.verdict for one in launcher.endings(pair) + launcher.endings(single)} == {"cancelled"}
    wait_for(lambda: not jt.processes(lambda process: process.name() != "jobtape-ray"))  # Our own client of Ray.


def test_what_it_never_saw_is_left_out(launcher):
    ticket = Ticket("999999", "never-sent", 2, str(launcher.folder))
    assert launcher.engine.find(ticket.name, ticket.folder) is None
    assert launcher.engine.poll([ticket]) == launcher.engine.poll([]) == {}
    assert launcher.engine.inquire([ticket.id]) == []
    launcher.engine.cancel(ticket, [1])
    launcher.engine.discard(ticket)
    assert launcher.engine.max_size() >= 1000


@on_clusters
def test_launches_wait_their_turn_with_a_reason_and_can_be_cancelled_meanwhile(launcher):
    ticket = launcher.submit("exec sleep 300", size=4, at_once=1)
    launcher.until(ticket, lambda reports: reports[0] and reports[0].phase == "active" and reports[3].reason)
    launcher.engine.cancel(ticket, [2])
    reports = launcher.phases(ticket, "active", "queued", "ended", "queued")
    assert (reports[2].verdict, reports[2].host, reports[1].host) == ("cancelled", None, None)

    # A job whose id has come round again is someone else's.
    stale = ticket._replace(name="long-gone")
    assert launcher.engine.poll([stale]) == {}
    launcher.engine.cancel(stale, range(4))
    launcher.phases(ticket, "active", "queued", "ended", "queued")

    launcher.engine.cancel(ticket, range(4))
    assert {one.verdict for one in launcher.endings(ticket)} == {"cancelled"}
    assert launcher.engine.output(ticket, 3, 100) is None


@on_clusters
def test_excluded_hosts_are_avoided_and_unknown_ones_ignored(launcher):
    *others, last = launcher.engine.hosts(launcher.request("").resources)
    ticket = launcher.submit("true", size=2, exclude=(*others, "no-such-host"), memory_bytes=10**8, time_s=61, cpus=1)
    assert [(one.host, one.verdict) for one in launcher.endings(ticket)] == [(last, "completed")] * 2


@on_clusters
def test_a_request_that_can_never_run_is_rejected_in_one_line(launcher):
    with pytest.raises(Rejected, match=r"(?i)invalid partition|(no such|unknown) queue|nothing like --queue") as caught:
        launcher.submit("true", queue="nowhere")
    assert "\n" not in str(caught.value)
    with pytest.raises(Rejected):
        launcher.submit("true", arguments=("-zz",))
    assert launcher.engine.hosts(launcher.request("", cpus=100_000).resources) in ([], None)


@on_schedulers
def test_a_job_is_explained_by_the_id_that_a_user_types(launcher, monkeypatch):
    monkeypatch.chdir(launcher.folder)  # A scheduler may forget where an ended job's output went.
    ticket = launcher.submit("echo mine is $JOBTAPE_LAUNCH_INDEX; exit $JOBTAPE_LAUNCH_INDEX", size=2)
    reports = launcher.endings(ticket)
    first, second = launcher.engine.inquire([ticket.id])
    for inquiry, report in zip((first, second), reports, strict=True):
        if report.submit_us is None:  # The launch timed itself, and only the scheduler has the time of submission.
            times = {name: getattr(inquiry.report, name) for name in ("submit_us", "start_us", "end_us")}
            assert abs(times["end_us"] - report.end_us) < 5e6
            report = replace(report, **times)
        assert (inquiry.id, inquiry.report) == (ticket.id, report)
    assert launcher.engine.inquire([f"{ticket.id}_{second.array_index}"]) == [second]
    with open(second.output_paths[-1]) as file:
        assert "mine is 1\n" in file.read()
    with pytest.raises(InvalidArgument, match="job id"):
        launcher.engine.inquire(["--help"])


@pytest.mark.parametrize(("name", "command"), [("slurm", "sbatch"), ("lsf", "bsub"), ("sge", "qsub")])
def test_a_missing_command_is_named(name, command, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refused, match=f"{command} is not on PATH; run this on a host that can submit"):
        engine_named(name)
