"""When a message is sent, and when it is not, with the notifier and the monitor in this process."""

import os
import signal
import threading
from pathlib import Path

import pytest
from support import wait_for
from tapes import Taping, record
from webhook import Hook

from jobtape._base.errors import StoreUnavailable
from jobtape._base.settings import NotifyPolicy, Settings
from jobtape._base.units import SECOND_US, now_us
from jobtape._format.launches import ACTIVE, COMPLETED, ENDED, EXITED, QUEUED, Report
from jobtape._format.records import Outcome, Placement
from jobtape._jobs import recent_jobs, scheduler_answers
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.recent_jobs import RecentJob, SchedulerLists, jobs_since
from jobtape._notify import events, link, monitor, notifier, receipts
from jobtape._notify.events import event_of
from jobtape._notify.monitor import Monitor
from jobtape._notify.notifier import Notifier
from jobtape._notify.sender import Sender
from jobtape._schedulers.interface import JobInfo, JobListing, Unanswered

HOUR_US = 3600 * SECOND_US


class Listing:
    """A Slurm that lists the jobs that a test gives it."""

    is_history_down = is_down = False
    inquiries = 0
    script = ""

    def __init__(self):
        self.jobs = []

    def add(self, index, verdict, ago_us=0):
        """Adds or ends an element of job 5. Without a verdict it waits."""
        times = {"submit_us": self.jobs[0].report.submit_us if self.jobs else now_us() - 9 * HOUR_US}
        times |= {"start_us": now_us() - ago_us - SECOND_US, "end_us": now_us() - ago_us} if verdict else {}
        report = Report(ENDED if verdict else QUEUED, str(verdict), verdict=verdict, **times)
        self.jobs = [one for one in self.jobs if one.array_index != index] + [
            JobInfo("5", index, report, (), name="fit")
        ]

    def jobs_since(self, time_us):
        if self.is_down:
            raise Unanswered("it is down")
        return JobListing([one for one in self.jobs if (one.report.end_us or time_us) >= time_us])

    def inquire(self, ids):
        self.inquiries += 1
        return [one for one in self.jobs if one.id in ids]

    def script_of(self, job_id):
        return self.script

    def seems_set_up(self):
        return True

    def cluster_name(self):
        return None


@pytest.fixture
def listing(monkeypatch):
    record("fine", age_s=86400)
    slurm, other = Listing(), Listing()
    for module in (recent_jobs, scheduler_answers):
        monkeypatch.setattr(module, "engine_named", lambda name, _: slurm if name == "slurm" else other)
    monkeypatch.setattr(notifier, "_PATIENCE", scheduler_answers.Patience(0.2, 25))
    return slurm


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(notifier, "_reply", lambda _: None)
    monkeypatch.setattr(notifier, "_PAUSE_S", 0.02)
    monkeypatch.setattr(notifier, "_REST_FACTOR", 1)
    monkeypatch.setattr(notifier.descriptors, "point_at_null", lambda _: None)


@pytest.fixture
def hook():
    with Hook() as server:
        yield server


def monitor_for(hook, tells_of_end=False):
    catalog, policy = open_catalog(None, None), NotifyPolicy((hook.url,), tells_of_end)
    return Monitor(catalog, policy, Sender(catalog, policy, ""), None, print)


def notifier_for(hook, job, tells_of_end=False, **order):
    return Notifier(link.Order(Settings().location(), "", NotifyPolicy((hook.url,), tells_of_end), job, **order))


def in_background(function):
    (thread := threading.Thread(target=function, daemon=True)).start()
    return thread


def interrupted(task):
    taping = Taping("j", task)
    taping.tape.finish(Outcome("failed", now_us(), signal=signal.SIGINT))
    taping.ship().folder.remove()
    taping.die()


def verbs(hook):
    return [title.partition(") ")[2] for title in hook.titles]


def test_an_unrecorded_array_whose_failure_is_forgotten_is_not_said_to_have_succeeded(hook, listing):
    running = monitor_for(hook, tells_of_end=True)
    listing.add(2, None)
    assert running.once() and not hook.messages
    listing.add(1, EXITED)
    assert running.once() and hook.titles == ["slurm:5 (fit) failed"]
    listing.add(2, COMPLETED)
    del listing.jobs[0]
    assert running.once() and monitor_for(hook, tells_of_end=True).once() and len(hook.messages) == 1


def test_an_unrecorded_array_is_judged_by_its_older_elements_too(hook, listing):
    listing.add(1, EXITED, 5 * HOUR_US)
    listing.add(2, COMPLETED)
    (job,) = jobs_since(open_catalog(None, None), now_us() - HOUR_US, SchedulerLists(print))
    assert (job.title, job.status.state, job.status.counts) == ("fit", "failed", {"failed": 1, "succeeded": 1})
    del listing.jobs[0]
    assert monitor_for(hook, tells_of_end=True).once()
    assert verbs(hook) == ["succeeded, as far as its scheduler lists it"]


def test_an_end_is_told_as_soon_as_the_store_or_the_scheduler_is_back(hook, listing, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("it is down")

    (running := monitor_for(hook)).once()
    listing.is_down = True
    listing.add(None, EXITED, SECOND_US)
    monkeypatch.setattr(monitor, "_ENDS_LATE_BY_US", 0)
    assert not running.once()
    listing.is_down = False
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(monitor, "jobs_since", fail)
        running.once()
    assert running.once() and verbs(hook) == ["failed"]


@pytest.mark.parametrize("recorded_as", [None, "mine"])
def test_a_job_that_was_waited_for_by_its_bare_id_is_told_of_once(hook, listing, recorded_as):
    listing.add(None, None)
    thread = in_background(notifier_for(hook, "5").run)
    wait_for(lambda: listing.inquiries)
    if recorded_as:
        record(recorded_as, state="failed", placement=Placement("slurm", "5"))
    listing.add(None, EXITED)
    thread.join(30)
    assert [title.split()[0] for title in hook.titles] == [recorded_as or "slurm:5"]
    assert monitor_for(hook).once() and len(hook.messages) == 1


def test_a_notifier_stays_for_the_success_that_follows_a_hang(hook, monkeypatch):
    taping = Taping()
    monkeypatch.setattr(events, "is_hung", lambda job: not job.status.is_settled)
    thread = in_background(notifier_for(hook, "j", tells_of_end=True).run)
    wait_for(lambda: hook.messages)
    taping.finish()
    thread.join(30)
    assert verbs(hook) == ["hangs", "succeeded"]


@pytest.mark.parametrize("tells_of_end", [False, True])
def test_a_cancel_does_not_stand_for_another_tasks_failure(hook, tells_of_end):
    running = monitor_for(hook, tells_of_end)
    for task in "ab":
        interrupted(task)
        assert running.once()
    record("j", "c", state="failed")
    assert running.once() and verbs(hook) == [*["was cancelled"] * tells_of_end, "failed"]


def test_a_failure_that_waited_is_dropped_once_a_later_run_is_told_of(hook):
    record("j", state="failed", age_s=5)
    catalog = open_catalog(None, None)
    failure = event_of(RecentJob.of(catalog.job("j")), False)
    record("j")
    assert monitor_for(hook, tells_of_end=True).once() and verbs(hook) == ["succeeded"]
    assert receipts.claim(catalog, hook.url, failure) is None


def test_a_task_that_fails_again_is_told_of_though_another_was_not_run_again(hook):
    for count, tasks in [(1, "ab"), (2, "a"), (3, "a"), (3, "")]:
        for task in tasks:
            record("j", task, state="failed")
        assert monitor_for(hook).once() and len(hook.messages) == count


def test_an_element_that_failed_before_the_arrays_first_tape_is_told_of_once(hook, listing):
    listing.add(2, None)
    listing.add(1, EXITED, SECOND_US)
    assert monitor_for(hook).once() and verbs(hook) == ["failed"]
    record("slurm-5", "t.a2", placement=Placement("slurm", "5", None, 2))
    listing.add(2, COMPLETED)
    assert open_catalog(None, None).job("slurm-5").state == "failed"
    assert monitor_for(hook).once() and verbs(hook) == ["failed"]


def test_a_later_element_tells_what_the_first_did_not(hook, monkeypatch):
    def fail(index):
        taping = Taping("j", str(index), {"placement": Placement("slurm", "5", None, index)})
        taping.finish("failed")
        return notifier_for(hook, "j", start=taping.config.start, has_failed=True)

    monkeypatch.setattr(notifier, "_SPOKESMAN_LASTS_S", 1e12)
    assert not fail(1)._is_spoken_for()  # It is killed before it can send.
    assert fail(2)._is_spoken_for()
    monkeypatch.setattr(notifier, "_SPOKESMAN_LASTS_S", 0.001)
    fail(3).run()
    assert verbs(hook) == ["failed"]


def test_a_steps_success_is_left_to_a_running_monitor(hook, monkeypatch):
    taping = Taping(start={"placement": Placement("slurm", "5")})
    taping.finish()
    for is_monitored in (True, False):
        monkeypatch.setattr(notifier, "is_monitored", lambda *_, answer=is_monitored: answer)
        notifier_for(hook, "j", tells_of_end=True, start=taping.config.start).run()
        assert verbs(hook) == ["succeeded, as far as it is recorded"] * (not is_monitored)


def test_a_job_stays_for_a_healthy_service_though_another_has_refused(hook, monkeypatch, capfd):
    record("j", state="failed")
    monkeypatch.setattr(link, "find_placement", lambda _: Placement("slurm", "5"))
    monkeypatch.setattr(link, "SERVICE_GRACE_S", 30)
    hook.is_open.clear()
    with Hook() as refusing:
        refusing.status = 503
        order = link.Order(Settings().location(), "", NotifyPolicy((refusing.url, hook.url)), "j")
        staying = in_background(link.NotifierLink(order).let_go)
        wait_for(lambda: refusing.tries and hook.tries)
        staying.join(0.3)
        assert staying.is_alive()
        hook.is_open.set()
        staying.join(20)
    assert not staying.is_alive() and hook.messages and "did not take the message" in capfd.readouterr().err


@pytest.mark.slow
def test_a_script_waits_once_for_a_silent_service_whatever_its_steps_are_called(hook, monkeypatch, capfd):
    monkeypatch.setattr(link, "SERVICE_GRACE_S", 0.1)
    hook.is_open.clear()
    for name, job_id, waits in [("a", "5", True), ("b", "5", False), ("c", "6", True)]:
        record(name, state="failed")
        monkeypatch.setattr(link, "find_placement", lambda _, job_id=job_id: Placement("slurm", job_id))
        link.NotifierLink(link.Order(Settings().location(), "", NotifyPolicy((hook.url,)), name)).let_go()
        assert ("has not gone yet" in capfd.readouterr().err) == waits
    hook.is_open.set()
    wait_for(lambda: len(hook.messages) == 3, 30)


def test_a_failure_is_told_once_though_the_store_is_full(hook, small_disk, monkeypatch):
    monkeypatch.setenv("JOBTAPE_STORE", f"{small_disk.path}/store")
    record("j", state="failed")
    small_disk.fill()
    assert monitor_for(hook).once() and monitor_for(hook).once() and verbs(hook) == ["failed"]
    os.unlink(f"{small_disk.path}/filler")
    assert monitor_for(hook).once() and len(hook.messages) == 1


def test_a_key_that_nobody_knew_of_stays_out_of_a_message(hook, listing):
    Path("5.out").write_text("RuntimeError: no upload of SRR12345678901 with zq81MadeUpSecret7742xk or purplemonkey\n")
    listing.script = "export DB_PASSWORD=purplemonkey"
    listing.add(None, EXITED)
    listing.jobs[0] = listing.jobs[0]._replace(output_paths=("5.out",))
    assert monitor_for(hook).once()
    assert "SRR12345678901 with *****" in str(hook.messages) and "MadeUp" not in str(hook.messages)
    assert "* or *" in str(hook.messages) and "monkey" not in str(hook.messages)


@pytest.mark.parametrize("ending", [{"signal": signal.SIGTERM}, {"exit_code": 143}])
def test_a_cancel_that_reached_only_the_command_is_no_failure(hook, listing, ending):
    taping = Taping("slurm-5", "fit", {"placement": Placement("slurm", "5", None, None)})
    taping.tape.finish(Outcome("failed", now_us(), **ending))
    taping.ship().folder.remove()
    taping.die()
    Path("5.out").write_text("slurmstepd-n2: error: *** JOB 5 ON n2 CANCELLED AT 2026-12-31T08:49:50 ***\n")
    listing.jobs = [JobInfo("5", None, Report(ACTIVE, "COMPLETING"), ("5.out",))]
    notifier_for(hook, "slurm-5", start=taping.config.start).run()
    assert not hook.messages


def test_an_early_message_says_that_more_of_the_array_is_to_come(hook):
    start = {"placement": Placement("slurm", "5", None, 1), "environment": {"SLURM_ARRAY_TASK_COUNT": "8"}}
    (taping := Taping("slurm-5", "fit.a1", start)).finish("failed")
    notifier_for(hook, "slurm-5", start=taping.config.start).run()
    assert "The array has 8 elements, so more may fail." in str(hook.messages)
