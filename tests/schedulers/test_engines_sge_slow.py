"""What is special to Grid Engine, on a real cluster: first its engine, and then the commands as a user types them."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from launching import Launcher
from support import JOBTAPE, sh, wait_for

import jobtape
from jobtape._format.launches import Resources
from jobtape._schedulers.interface import Rejected, Ticket
from jobtape._schedulers.sge.engine import SgeEngine

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"
HOG = f"{sys.executable} -S -c 'import time; held = bytearray(60 << 20); time.sleep(60)'"


@pytest.fixture
def launcher(sge, tmp_path):
    return Launcher(SgeEngine(), tmp_path / "out")


def settings_of(sge, job):
    return dict(re.findall(r"(?m)^([\w -]+): +(.*)", sge.run("qstat", "-j", job)))


def limits_of(sge, launcher, arguments=(), **resources):
    ticket = launcher.submit("true", arguments=("-h", *arguments), **resources)
    return set(settings_of(sge, ticket.id)["hard resource_list"].split(","))


def until_over(sge, *states):
    """Waits until qstat lists jobs in these states only."""
    wait_for(lambda: [line.split()[4] for line in sge.run("qstat").splitlines()[2:]] == list(states), timeout_s=60)


def finding(jt, ref):
    return jt.json("why", ref)["findings"][0]


def running_job(jt):
    wait_for(lambda: b"running" in jt("ls", "j", status=None).stdout)
    return jt.attempt("j/1")["placement"]["job_id"]


class TestSubmitting:
    def test_resources_reach_grid_engine_and_the_users_choice_of_hosts_is_kept(self, sge, launcher):
        arguments = ("-h", "-l h=n1|n2", "-soft", "-l", "arch=lx-amd64")
        wanted = {"cpus": 2, "memory_bytes": 100 << 20, "time_s": 60.5, "queue": "all.q", "account": "lab"}
        ticket = launcher.submit("echo $NSLOTS", exclude=("n[1,7]",), arguments=arguments, **wanted)
        settings = settings_of(sge, ticket.id)
        assert (settings["parallel environment"], settings["account"]) == ("smp range: 2", "lab")
        assert {"h_rt=61", "mem_free=100M"} < set(settings["hard resource_list"].split(","))
        assert launcher.phases(ticket, "queued")[0].reason == "held"
        sge.run("qalter", "-h", "U", ticket.id)
        assert launcher.endings(ticket)[0].host == "n2" and launcher.output(ticket) == "2\n"

    def test_memory_and_gpus_are_asked_for_as_the_site_counts_them(self, sge, launcher, monkeypatch):
        with pytest.raises(Rejected, match="JOBTAPE_SGE_GPU"):
            launcher.submit("true", gpus=1)

        def count_them(text):
            return re.sub(r"(?m)^h_vmem .*", "h_vmem h_vmem MEMORY <= YES YES 0 0\ngpu gpu INT <= YES JOB 0 0", text)

        with sge.changed("-sc", "-Mc", count_them):
            launcher.engine, wanted = SgeEngine(), {"cpus": 4, "memory_bytes": 1 << 30}
            assert limits_of(sge, launcher, gpus=2, **wanted) == {"h_vmem=256M", "gpu=2"}
            assert limits_of(sge, launcher, ("-pe mpi 2",), **wanted) == {"h_vmem=512M"}
            monkeypatch.setenv("JOBTAPE_SGE_MEMORY", "h_rss,virtual_free")
            assert limits_of(sge, launcher, **wanted) == {"h_rss=256M", "virtual_free=1024M"}

    def test_an_account_that_names_a_project_joins_it(self, sge, launcher):
        sge.configure("-Aprj", "name genomes\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
        ticket = launcher.submit("true", account="genomes", arguments=("-h",))
        assert settings_of(sge, ticket.id)["project"] == "genomes"

    def test_hosts_are_those_that_could_take_the_request(self, sge, launcher):
        hosts = launcher.engine.hosts
        assert sorted(hosts(Resources(cpus=4, memory_bytes=1 << 20, exclude=("n1",)))) == ["n1", "n2", "n3"]
        assert hosts(Resources(cpus=5)) == hosts(Resources(memory_bytes=1 << 50)) == hosts(Resources(queue="no")) == []
        assert hosts(Resources(arguments=("-l fast",))) is None
        sge.run("qmod", "-d", "all.q@n2")
        try:
            assert sorted(hosts(Resources())) == ["n1", "n3"]
            with pytest.raises(Rejected, match="excluded"):
                launcher.submit("true", exclude=("n1", "n3"))
        finally:
            sge.run("qmod", "-e", "all.q@n2")

    def test_the_environment_arrives_whole_and_nobody_else_can_read_it(self, sge, launcher, monkeypatch, tmp_path):
        Path(".sge_request").write_text("-V -cwd -S /bin/csh -o /no/out -e /no/err -j n -N theirs -soft\n")
        values = {"TOKEN": "opensesame,a=b\n\\n 'c'\udc81\udcff", "TMPDIR": "/mine", "ENVIRONMENT": "trial", "UID": "5"}
        for name, value in (values | {"JOB_ID": "mine"}).items():
            monkeypatch.setenv(name, value)
        request = launcher.request(f"cd {tmp_path}; env -0 >draft; umask; mv draft env; {UNTIL_GO}")
        request, before = request._replace(variables={"KEY": "opensesame"}), os.umask(0o027)
        ticket = Ticket(launcher.engine.submit(request), request.name, 1, request.folder)
        os.umask(before)
        wait_for(Path("env").exists)
        arrived = dict(entry.partition("=")[::2] for entry in os.fsdecode(Path("env").read_bytes()).split("\0"))
        expected = values | {name: os.environ[name] for name in ("PATH", "HOME")}
        assert (expected | {"KEY": "opensesame", "JOB_ID": ticket.id}).items() <= arrived.items()
        assert launcher.output(ticket) == "0027\n"

        assert "opensesame" not in sge.run("qstat", "-j", ticket.id) + sge.run("ps", "axww")
        assert subprocess.run(["grep", "-r", "opensesame", sge.folder]).returncode == 1
        script = launcher.folder / f"{ticket.name}.sh"
        assert stat.S_IMODE(script.stat().st_mode) == 0o600
        Path("go").touch()
        wait_for(lambda: not script.exists())

    def test_a_caller_that_is_itself_in_a_job_misleads_nothing(self, launcher, monkeypatch):
        inherited = {"JOB_ID": "9999", "SGE_JOB_SPOOL_DIR": "/old", "SGE_TASK_ID": "7", "TMP": "/old", "PE": "old"}
        for name, value in inherited.items():
            monkeypatch.setenv(name, value)
        launcher.endings(ticket := launcher.submit('echo "$JOB_ID $SGE_TASK_ID $PE" && [ -d "$TMP" ] && echo made'))
        assert launcher.output(ticket) == f"{ticket.id} 1 \nmade\n"


class TestHowALaunchEnds:
    def test_exit_codes_99_and_100_are_like_any_other_and_need_no_qacct(self, launcher, fake_command):
        fake_command("qacct", "touch asked; exit 1")
        ticket = launcher.submit("echo ran; exit $((99 + JOBTAPE_LAUNCH_INDEX))", size=2)
        assert [(one.verdict, one.exit_code) for one in launcher.endings(ticket)] == [("exited", 99), ("exited", 100)]
        assert launcher.output(ticket) == "ran\n" and not Path("asked").exists()

    def test_limits(self, launcher):
        tickets = [launcher.submit("sleep 60", time_s=1), launcher.submit("sleep 60", arguments=("-l s_rt=1",))]
        tickets += [launcher.submit(f"{HOG} & {HOG}", time_s=50, arguments=("-l h_vmem=110M",))]
        for ticket, verdict in zip(tickets, ("time-limit", "time-limit", "out-of-memory"), strict=True):
            launcher.until(ticket, lambda reports, verdict=verdict: reports[0] and reports[0].verdict == verdict)

    def test_a_launch_that_cannot_start_is_not_left_in_the_error_state(self, sge, launcher):
        launcher.folder = sge.folder / "local/only-on-the-login-host"
        launcher.folder.mkdir(exist_ok=True)
        for report in launcher.endings(ticket := launcher.submit("true", size=2)):
            assert (report.verdict, report.host in sge.nodes) == ("launch-failure", True) and "chdir" in report.text
        until_over(sge)
        assert SgeEngine().poll([ticket])[ticket.id, 1] == report

    def test_somebody_elses_qdel(self, sge, launcher):
        launcher.phases(ticket := launcher.submit("echo up; sleep 60", size=2, at_once=1), "active", "queued")
        wait_for(lambda: launcher.output(ticket))
        sge.run("qdel", ticket.id)
        assert [(one.verdict, bool(one.host)) for one in launcher.endings(ticket)] == [
            ("cancelled", True),
            ("cancelled", False),
        ]
        assert not list(launcher.folder.glob("*.sh"))

    def test_without_qacct_a_killed_launch_gets_no_verdict_and_its_secrets_still_go(self, sge, launcher, fake_command):
        fake_command("qacct", "echo accounting: No such file or directory >&2; exit 1")
        sge.run("qdel", (ticket := launcher.submit("true", arguments=("-h",))).id)
        assert launcher.until(ticket, lambda _: not list(launcher.folder.glob("*.sh"))) == [None]

    def test_a_launch_on_a_dead_host_ends_once_it_is_deleted(self, sge, launcher):
        (report,) = launcher.phases(ticket := launcher.submit("echo up; sleep 600"), "active")
        wait_for(lambda: launcher.output(ticket))
        sge.kill_node(report.host)
        launcher.engine.cancel(ticket, [0])
        (ending,) = launcher.endings(ticket, timeout_s=90)
        assert (ending.verdict, ending.host) == ("node-failure", report.host)


class TestYourOwnScripts:
    def test_an_array_gets_default_names_and_every_task_is_accounted_for(self, jt, sge):
        script = f"""[ $SGE_TASK_ID != 3 ] || exec nosuchtool
{JOBTAPE} run -- sh -c 'echo sample $SGE_TASK_ID; [ $SGE_TASK_ID = 1 ]'
"""
        job = sge.submit(script, "-V", "-t", "1-4", "-h")
        sge.run("qdel", f"{job}.4")
        sge.run("qalter", "-h", "U", job)
        jt("wait", f"sge-{job}", status=1)  # It outwaits the time in which qacct may yet tell of the deleted task.
        assert jt("logs", f"sge-{job}/sh.a1").stdout == b"sample 1\n"
        assert jt.attempt(f"sge-{job}/sh.a1")["host"] in sge.nodes
        assert jt("ls", f"sge-{job}", "--indices", "--state", "failed").stdout == b"2-3\n"
        assert jt("ls", f"sge-{job}", "--indices", "--state", "cancelled").stdout == b"4\n"
        assert finding(jt, f"sge:{job}.3")["cause"] == "missing-executable"

    def test_a_recorded_job_that_is_killed_at_its_time_limit(self, jt, sge):
        job = sge.submit(f"{JOBTAPE} run --ship-every 0.1 -- sh -c 'echo began; sleep 60'", "-V", "-l", "h_rt=10")
        until_over(sge)
        assert finding(jt, f"sge-{job}")["cause"] == "time-limit"
        assert jt("logs", f"sge-{job}").stdout == b"began\n"

    def test_a_reschedule_makes_another_attempt(self, jt, sge):
        job = sge.submit(f"{JOBTAPE} run -- sh -c '[ $RESTARTED = 1 ] || exit 99'", "-V")
        until_over(sge)
        (task,) = jt.json("show", f"sge-{job}")["tasks"]
        assert [one["state"] for one in task["attempts"]] == ["failed", "succeeded"]

    def test_why_on_jobs_that_jobtape_never_saw(self, jt, sge):
        causes = {
            sge.submit("nosuchtool"): "missing-executable",
            sge.submit("sleep 60", "-l", "h_rt=1"): "time-limit",
            sge.submit(f"{HOG} & {HOG}", "-l", "h_vmem=110M"): "out-of-memory",
            (deleted := sge.submit("true", "-h")): "cancelled",
        }
        stuck, held = sge.submit("true", "-o", "/no/such/log"), sge.submit("true", "-h")
        sge.run("qdel", deleted)
        until_over(sge, "Eqw", "hqw")
        assert {job: finding(jt, f"sge:{job}")["cause"] for job in causes} == causes
        said = jt("why", f"sge:{stuck}", status=None).stdout.decode()
        assert "/no/such/log" in said and f"qmod -cj {stuck}" in " ".join(said.split())
        assert b"hqw (held)" in jt("why", f"sge:{held}", status=None).stderr
        assert "Grid Engine knows no job 999999" in jt.error("why", "sge:999999", status=None)


class TestBatches:
    def test_map_gives_a_script_its_variables_and_redo_runs_what_failed(self, jt, sge):
        script = 'cd "$SGE_O_WORKDIR"; echo $SGE_TASK_ID of $SGE_TASK_LAST; [ {} = 5 ] || [ -e go ] || exit 100'
        jt(
            "map",
            "--job",
            "j",
            "--on",
            "sge",
            "--cpus",
            "2",
            "--time",
            "5m",
            "--array",
            "5-6",
            "--",
            *sh(script),
            status=1,
        )
        assert jt("logs", "j/5").stdout == b"5 of 6\n" and jt.attempt("j/6")["exit_code"] == 100
        Path("go").touch()
        jt("redo", "j")
        assert [len(task["attempts"]) for task in jt.json("show", "j")["tasks"]] == [1, 2]
        assert not list(jt.folder.glob("state/**/*.sh"))

    @pytest.mark.parametrize("how", ["stop", "qdel"])
    def test_a_batch_that_is_stopped_is_not_tried_again(self, jt, sge, how):
        driver = jt.start("map", "--job", "j", "--on", "sge", "-j", "1", "--retries", "2", "sleep", ":::", "60", "60")
        job = running_job(jt)
        jt("stop", "j") if how == "stop" else sge.run("qdel", job)
        assert driver.wait() != 0 and [task["state"] for task in jt.json("ls", "j")] == ["cancelled"] * 2
        wait_for(lambda: not jt.processes(lambda process: process.name() == "sleep"), timeout_s=20)
        until_over(sge)
        assert not list(jt.folder.glob("state/**/*.sh"))

    def test_a_task_that_its_launchs_limit_cuts_off_moves_for_free(self, jt, sge):
        script = "[ -e once ] || { touch once; exec sleep 100; }"
        jt("map", "--job", "j", "--on", "sge", "-j", "1", "--engine-arg=-l h_rt=12", "--", *sh(script), ":::", "a", "b")
        assert [len(task["attempts"]) for task in jt.json("show", "j")["tasks"]] == [2, 1]
        assert finding(jt, "j")["cause"] == "time-limit"

    def test_the_executor(self, sge):
        with jobtape.Executor(on="sge") as executor:
            assert list(executor.map(pow, [2, 3], [5, 2])) == [32, 9]
            assert executor.submit(os.getenv, "HOSTNAME").result() in sge.nodes

    def test_doctor_tells_of_a_launch_folder_that_the_nodes_lack(self, jt, sge, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", str(sge.folder / "local/state"))
        assert b"set XDG_STATE_HOME to a folder that all nodes share" in jt("doctor", "--on", "sge", status=1).stdout


def test_a_batch_is_fitted_to_the_queues_time(jt, sge):
    with sge.changed("-sq all.q", "-Mq", lambda text: re.sub(r"(?m)^h_rt .*", "h_rt 48:00:00", text)):
        assert "lower --time" in jt.error("map", "--on", "sge", "--time", "49h", "--", "true", ":::", "a")
        assert b"highest h_rt" in jt("map", "--on", "sge", "--time", "48h", "--", "true", ":::", "a").stderr


def test_a_batch_says_that_no_node_fits_it(jt, sge):
    driver = jt.start("map", "--job", "j", "--on", "sge", "--cpus", "5", "--", "true", ":::", "a")
    assert b"check --cpus" in next(line for line in driver.stderr if b"may wait for ever" in line)
    jt("stop", "j")


def test_a_suspended_launch_is_said_to_be_so(sge, launcher):
    ticket = launcher.submit("echo up; exec sleep 300")
    wait_for(lambda: launcher.output(ticket))
    sge.run("qmod", "-sj", ticket.id)
    wait_for(lambda: launcher.engine.poll([ticket])[ticket.id, 0].reason == "suspended")
