"""`--notify`, `monitor` and `doctor`'s trial message, against a web server and a mail server on loopback."""

import contextlib
import email
import email.policy
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from aiosmtpd.controller import Controller
from plain_jobs import finish
from support import python, sh, wait_for
from tapes import record
from webhook import SECRET, Hook

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import NotifyPolicy, Settings
from jobtape._doctor.notify_checks import check_notify
from jobtape._format.records import Placement
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.recent_jobs import RecentJob
from jobtape._notify import events, link, receipts
from jobtape._notify.events import event_of
from jobtape._notify.messages import BREAK, message_about
from jobtape._notify.monitor import Monitor
from jobtape._notify.sender import Sender
from jobtape._secrets import detection

JOBTAPE = f"{sys.executable} -m jobtape"


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Hook() as server:
        yield server


def monitor_for(*urls, tells_of_end=False):
    catalog, policy = open_catalog(None, None), NotifyPolicy(urls, tells_of_end)
    return Monitor(catalog, policy, Sender(catalog, policy, ""), None, print)


def event_about(name, tells_of_end=False):
    return event_of(RecentJob.of(open_catalog(None, None).job(name)), tells_of_end)


def notifiers_have_ended(jt):
    wait_for(lambda: not jt.processes(lambda one: "jobtape._notify" in " ".join(one.cmdline())), 60)


def files_with_secret(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_monitors_that_race_tell_of_each_failure_once(hook, both_stores):
    record("fine")
    for task in range(5):
        record("bad", str(task), state="failed")
    threads = [threading.Thread(target=monitor_for(hook.url).once) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert monitor_for(hook.url).once()
    assert hook.titles == ["bad (test) failed"]
    assert monitor_for(hook.url, tells_of_end=True).once()
    assert hook.titles[1:] == ["fine (test) succeeded"]


def test_a_running_monitor_tells_of_a_new_job_and_of_one_that_fails_again(hook):
    monitor = monitor_for(hook.url)
    for count, (job, task) in [(1, ("a", "1")), (1, ("a", "2")), (2, ("b", "1")), (3, ("b", "1"))]:
        record(job, task, state="failed")
        assert monitor.once() and len(hook.messages) == count


def test_a_success_after_a_failure_is_told_though_other_tasks_are_older(hook):
    record("j", "good")
    for state in ("failed", "succeeded", None):
        if state:
            record("j", "bad", state=state)
        assert monitor_for(hook.url, tells_of_end=True).once()
    assert hook.titles == ["j (test) failed", "j (test) succeeded"]


@pytest.mark.parametrize("kind", ["failed", "hang"])
def test_a_message_about_trouble_does_not_stand_for_the_success_that_follows(jt, kind):
    record("j")
    catalog, success = open_catalog(None, None), event_about("j", tells_of_end=True)
    receipts.claim(catalog, "x://y", success._replace(kind=kind)).close(receipts.SENT)
    assert receipts.claim(catalog, "x://y", success._replace(kind="failed")) is None
    receipts.claim(catalog, "x://y", success).close(receipts.SENT)
    assert receipts.claim(catalog, "x://y", success) is None


def test_a_message_names_the_line_of_the_jobs_own_source_that_raised(jt):
    Path("fit.py").write_text("import json\n\ndef load():\n    json.loads('{')\n\nload()\n")
    jt("run", "--job", "j", "--", sys.executable, "fit.py", status=1)
    lines = message_about(event_about("j"), "").body.splitlines()
    assert "In load (fit.py:4)" in lines and lines[-2].startswith("It ran for ")
    assert jt.json("why", "j")["findings"][0]["place"] == "load (fit.py:4)"


def test_a_message_goes_later_and_only_to_the_service_that_was_down(hook, both_stores):
    record("bad", state="failed")
    with Hook() as other:
        other.status = 503
        assert not monitor_for(other.url, hook.url).once()
        other.status = 200
        assert monitor_for(other.url, hook.url).once()
    assert hook.titles == other.titles == ["bad (test) failed"]


def test_a_claim_lapses_when_its_sender_falls_silent(jt):
    record("bad", state="failed")
    catalog, event = open_catalog(None, None), event_about("bad")
    assert receipts.claim(catalog, "x://y", event)
    with pytest.raises(receipts.Busy):
        receipts.claim(catalog, "x://y", event)
    assert receipts.oldest_unsent_us(catalog, ["x://y"]) == event.began_us
    (path,) = jt.store.glob("told/*/*/*")
    os.utime(path, (0, time.time() - 30))
    receipts.claim(catalog, "x://y", event).close(receipts.SENT)
    assert receipts.claim(catalog, "x://y", event) is receipts.oldest_unsent_us(catalog, ["x://y"]) is None


def test_what_a_job_printed_mentions_no_one_and_makes_no_link(jt):
    said = "@everyone <!channel> <@U1> <users/all> www.example.org [a](http://127.0.0.1/x) ``` \\x1b[2J"
    jt("run", "--job", "<!here>", "--", *python(f"raise ValueError('{said}')"), status=1)
    title, body, _ = message_about(event_about("<!here>"), "")
    for active in ("@e", "@U", "<!", "<@", "<u", "](", "://", "www.", "``", "\x1b"):
        assert active not in title + body
    assert "ValueError: @everyone <!channel>" in body.replace(BREAK, "")
    assert f"On {os.uname().nodename}" in body and body.replace(BREAK, "").endswith("More: jobtape why '<!here>'")


@pytest.mark.parametrize(
    "text",
    [
        "jobtape run --notify x://{} -- a",
        "jobtape wait --notify='x://a?b&{}' j",
        "export JOBTAPE_NOTIFY=x://u:p@{}",
        "JOBTAPE_NOTIFY=x://first\0y://{}",
    ],
)
def test_the_url_is_masked_in_commands_and_in_output(text):
    text, masker = text.format(SECRET), detection.own_masker()
    words, text = [word.replace("\0", " ") for word in text.replace("'", "").split()], text.replace("\0", " ")
    for command in (words, ["sh", "-c", text]):
        assert SECRET not in " ".join(detection.mask_command(command, {}))
    assert SECRET not in masker.mask_text(text)
    assert masker.undecided_bytes(text[: text.index(SECRET) + 3].encode()) > 3
    assert detection.mask_command(["qsub", "--notify", "job.sh"], {})[-1] == "job.sh"


@pytest.mark.parametrize("command", ["run", "map", "wait", "monitor"])
def test_a_second_url_with_no_flag_of_its_own_is_neither_recorded_nor_quoted(jt, command):
    said = jt.error(command, "--notify", "x://first", f"x://{SECRET}", "--", "true")
    assert SECRET not in said and not files_with_secret(jt.folder)


def test_a_wrong_setting_is_not_quoted_and_stops_no_job(jt, monkeypatch):
    for wrong in ({"notify": SECRET}, {"notify": [SECRET, 3]}, {"notify": {SECRET: 1}}, {"notify_on": SECRET}):
        with pytest.raises(InvalidArgument) as raised:
            Settings(**wrong).notify()
        assert SECRET not in str(raised.value)
    assert Settings(notify=["a://1 b://2", "a://1"], notify_on="end").notify() == NotifyPolicy(("a://1", "b://2"), True)
    monkeypatch.setenv("JOBTAPE_NOTIFY", SECRET)
    assert b"no message will be sent" in jt("run", "--", "true").stderr


@pytest.mark.slow
def test_a_service_that_hangs_and_then_fails_neither_delays_a_job_nor_loses_its_message(jt, hook):
    hook.is_open.clear()
    hook.status = 500
    job = jt.start("run", "--job", "j", "--notify", hook.url, "--", *sh("echo up; read -r _; nosuchtool"))
    job.stdout.readline()
    assert not jt.processes(lambda one: SECRET in " ".join(one.cmdline())) or sys.platform != "linux"
    job.communicate(timeout=30)
    assert job.returncode == 127
    wait_for(lambda: hook.tries)
    hook.status = 200
    hook.is_open.set()
    notifiers_have_ended(jt)
    (message,) = hook.messages
    assert "missing-executable" in message["message"] and "nosuchtool: not found" in message["message"]
    assert not files_with_secret(jt.folder)


@pytest.mark.slow
def test_a_batch_gets_one_message_for_each_round_whoever_watches_it(jt, hook, monkeypatch):
    monkeypatch.setenv("JOBTAPE_NOTIFY", hook.url)
    jt("map", "-d", "--job", "j", "--", *sh("env; test -e mended || exit {}"), ":::", "0", "1", "2")
    jt("wait", "j", status=1)
    jt("monitor", "--once")
    notifiers_have_ended(jt)
    assert len(hook.messages) == 1 and b"JOBTAPE_NOTIFY" not in jt("logs", "j").stdout
    jt("redo", "j", status=1)
    notifiers_have_ended(jt)
    Path("mended").touch()
    jt("redo", "j", "--notify-on", "end")
    notifiers_have_ended(jt)
    assert [title.split()[-1] for title in hook.titles] == ["failed", "failed", "succeeded"]
    assert not files_with_secret(jt.folder)


@pytest.mark.slow
def test_a_hang_is_told_while_it_lasts_and_not_again_when_it_is_killed(jt, hook):
    code = "import threading; (lock := threading.Lock()).acquire(); lock.acquire()"
    job = jt.start("run", "--job", "j", "--stall", "1s", "--notify", hook.url, "--", *python(code))
    wait_for(lambda: hook.messages, 60)
    wait_for(lambda: jt.json("ls")[0]["cause"] == "hang")
    notifiers_have_ended(jt)
    next(one for one in psutil.Process(job.pid).children() if one.name().startswith("python")).kill()
    assert job.wait(30) == -9
    assert monitor_for(hook.url).once()
    assert [title.split()[-1] for title in hook.titles] == ["hangs"]


def test_mail_gets_the_finding_and_doctors_trial(jt, hook):
    class Mailbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"mailto://127.0.0.1:{port}?smtp=127.0.0.1&mode=insecure&from=job@example.org&to={SECRET}@example.org"
    (server := Controller(mails := Mailbox(), "127.0.0.1", port, server_hostname="localhost")).start()
    try:
        jt("run", "--job", "j", "--", *python("raise ValueError('<b>bold</b>')"), status=1)
        assert monitor_for(url).once()
        assert [check.level for check in check_notify([url], is_sent=True)] == ["ok"]
    finally:
        server.stop()
    finding, trial = mails
    assert finding["Subject"].endswith("failed") and "trial" in trial["Subject"]
    assert finding.get_content_type() == "text/plain" and f"ValueError: <{BREAK}b>bold" in finding.get_content()
    hook.status = 403
    checks = list(check_notify([url, hook.url, f"nosuchservice://{SECRET}"], is_sent=True))
    assert [check.level for check in checks] == ["FAILED"] * 3 and SECRET not in str(checks)


@pytest.mark.slow
def test_on_slurm_ranks_leave_one_message_and_monitor_sends_what_they_could_not(jt, hook, slurm):
    def sbatch(name, script, *options):
        return slurm.run("sbatch", "--parsable", "-J", name, *options, "--wrap", script).strip()

    # A node's loopback is its own, so no rank can reach the hook.
    ranks = sbatch("ranks", f"srun {JOBTAPE} run --notify {hook.url} -- nosuchtool", "-N2")
    early = sbatch("unrecorded", "nosuchtool")  # The cluster also lists the jobs of other tests.
    wait_for(lambda: not slurm.run("squeue", "-h"), 90)
    assert list(jt.store.glob(f"told/*/slurm-{ranks}-*/*"))
    for _ in range(2):
        jt("monitor", "--once", "--notify", hook.url)
    ours = [title for title in hook.titles if "(ranks)" in title or "(unrecorded)" in title]
    assert sorted(ours) == [f"slurm-{ranks} (ranks) failed", f"slurm:{early} (unrecorded) failed"]


@pytest.mark.slow
def test_on_lsf_an_arrays_elements_send_one_message_before_they_end(jt, hook, lsf):
    lsf.run("bsub", "-J", "some[1-3]", "-o", "%J.%I.out", input=f"{JOBTAPE} run --notify {hook.url} -- nosuchtool")
    wait_for(lambda: lsf.run("bjobs", "-a", "-noheader").count("EXIT") == 3, 60)
    assert len(hook.messages) == 1
    assert monitor_for(hook.url).once() and len(hook.messages) == 1


@pytest.mark.slow
def test_a_redo_of_an_own_script_gets_a_message_of_its_own(jt, hook, lsf):
    Path("fit.bsub").write_text(script := f"#!/bin/sh\n{JOBTAPE} run -- test -e ok.$LSB_JOBINDEX\n")
    Path("ok.1").touch()
    said = lsf.run("bsub", "-J", "fit[1-2]", "-o", "%J.%I.out", input=script)
    job = finish(lsf, re.search(r"\d+", said)[0])
    assert monitor_for(hook.url).once()
    Path("ok.2").touch()
    jt("redo", job, "--notify", hook.url, "--notify-on", "end")
    notifiers_have_ended(jt)
    assert len(hook.messages) == 2
    assert monitor_for(hook.url, tells_of_end=True).once()
    assert [title.split(") ")[1].split(",")[0] for title in hook.titles] == ["failed", "succeeded"]
    assert not files_with_secret(jt.folder)


@pytest.mark.slow
def test_a_batch_whose_driver_has_gone_is_told_of_once_and_again_when_it_fails(jt, hook, monkeypatch):
    task = sh("touch up; until test -e go; do sleep .1; done; exit 1")
    jt.start("map", "--job", "j", "-j", "1", "--", *task, ":::", "1", "2")
    wait_for(lambda: Path("up").exists() and jt.json("ls")[0]["counts"].get("running"), 60)
    for step in (psutil.Process.suspend, psutil.Process.kill):  # It is as if the host had been restarted.
        for process in jt.processes():
            with contextlib.suppress(psutil.Error):
                step(process)
    wait_for(lambda: (job := jt.json("ls")[0])["no_driver"] and "running" not in job["counts"], 60)
    assert monitor_for(hook.url).once() and not hook.messages
    monkeypatch.setattr(events, "_STRANDED_AFTER_US", 0)
    assert monitor_for(hook.url).once() and monitor_for(hook.url).once()
    (message,) = hook.messages
    assert message["title"].endswith("has no driver") and message["message"].endswith("Carry on: jobtape wait j")
    Path("go").touch()
    jt("wait", "j", status=1)
    assert monitor_for(hook.url).once() and hook.titles[1].endswith("failed")
    event = event_about("j")
    abandoned = event._replace(job=event.job._replace(status=event.job.status._replace(lacks_driver=True)))
    assert ["nothing is retried" in message_about(one, "").body for one in (event, abandoned)] == [False, True]


@pytest.mark.slow
def test_a_slurm_job_sends_its_own_message_before_it_ends_unless_it_is_cancelled(jt, slurm):
    # The testbed has a loopback of its own, so the hook runs there, as a job.
    code = "import webhook, time; hook = webhook.Hook(); print(hook.url, flush=True)\n"
    code += "while not hook.messages: time.sleep(0.05)\nprint(hook.titles[0], flush=True); time.sleep(120)"
    Path("hook.py").write_text(code)
    helpers = Path(__file__).parents[1] / "helpers"
    slurm.run("sbatch", "-o", "hook.out", "--wrap", f"PYTHONPATH={helpers} {sys.executable} hook.py")
    (url,) = wait_for(lambda: Path("hook.out").exists() and Path("hook.out").read_text().splitlines(), 60)
    run = f"{JOBTAPE} run --notify {url} --"
    for launcher in ("", "srun"):
        script = f"export no_proxy=127.0.0.1; trap : TERM; {launcher} {run} sh -c 'touch up{launcher}; exec sleep 99'"
        job = slurm.run("sbatch", "--parsable", "--wrap", script).strip()
        wait_for(Path(f"up{launcher}").exists, 60)
        jt("ls")  # It stores a verdict that has none of Slurm's lines.
        slurm.run("scancel", job)
        wait_for(lambda job=job: not slurm.run("squeue", "-h", "-j", job), 90)
    job = slurm.run("sbatch", "--parsable", "-J", "fit", "--wrap", f"no_proxy=127.0.0.1 {run} nosuchtool").strip()
    wait_for(lambda: not slurm.run("squeue", "-h", "-j", job), 90)
    assert Path("hook.out").read_text().splitlines()[1:] == [f"slurm-{job} (fit) failed"]
    assert receipts.claim(open_catalog(None, None), url, event_about(f"slurm-{job}")) is None
    assert not files_with_secret(jt.store)


@pytest.mark.slow
def test_beside_a_monitor_a_schedulers_job_does_not_wait_for_the_service(jt, hook, monkeypatch):
    location, policy = Settings().location(), NotifyPolicy((hook.url,), False)
    hook.is_open.clear()
    record("fine")
    assert monitor_for(hook.url).once() and not link.is_monitored(location, policy)
    jt.start("monitor", "--notify", hook.url)
    wait_for(lambda: link.is_monitored(location, policy), 60)
    assert not link.is_monitored(location, NotifyPolicy((hook.url,), True))
    assert not link.is_monitored(location, NotifyPolicy((hook.url, "x://other"), False))
    record("bad", state="failed")
    monkeypatch.setattr(link, "find_placement", lambda _: Placement("slurm", "5"))
    monkeypatch.setattr(link, "SERVICE_GRACE_S", 40)
    began = time.monotonic()
    link.NotifierLink(link.Order(location, "", policy, "bad")).let_go()
    assert time.monotonic() - began < 10
    hook.is_open.set()
    notifiers_have_ended(jt)
    assert wait_for(lambda: hook.titles) == ["bad (test) failed"]


@pytest.mark.slow
def test_a_script_with_many_failing_steps_leaves_one_notifier_to_wait_for_a_slow_service(jt, hook, lsf):
    hook.is_open.clear()
    step = f"{JOBTAPE} run --notify {hook.url} --task $n -- false"
    lsf.run("bsub", input=f"for n in 1 2 3 4; do {step}; done; touch ended; until test -e go; do sleep .1; done")
    wait_for(Path("ended").exists, 90)
    wait_for(lambda: len(jt.processes(lambda one: "jobtape._notify" in " ".join(one.cmdline()))) == 1)
    hook.is_open.set()
    notifiers_have_ended(jt)
    Path("go").touch()
    assert len(hook.titles) == 1
