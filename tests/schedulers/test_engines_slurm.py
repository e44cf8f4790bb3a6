"""What is special to Slurm, on a real cluster. test_engines_slurm_replies.py has other versions' replies."""

import pytest
from launching import Launcher
from support import wait_for

from jobtape._format.launches import Resources
from jobtape._schedulers.interface import QueueFull, Rejected, Ticket, Unanswered
from jobtape._schedulers.slurm.engine import SlurmEngine


@pytest.fixture
def launcher(tmp_path):
    return Launcher(SlurmEngine(), tmp_path / "out")


def settings_of(cluster, job):
    return dict(word.partition("=")[::2] for word in cluster.run("scontrol", "show", "job", job).split())


def test_resources_reach_slurm_and_the_users_exclusions_are_kept(slurm, launcher):
    arguments = ("--hold", "-xn1", "--job-name=theirs", "--comment", "a b")
    ticket = launcher.submit(
        "true", cpus=2, memory_bytes=(100 << 20) + 1, time_s=61, queue="main", exclude=("n[2,7]",), arguments=arguments
    )
    wanted = {"CPUs/Task": "2", "MinMemoryNode": "101M", "TimeLimit": "00:02:00", "ExcNodeList": "n[1-2]"}
    assert (wanted | {"Requeue": "1", "JobName": ticket.name}).items() <= settings_of(slurm, ticket.id).items()
    assert launcher.phases(ticket, "queued")[0].reason == "JobHeldUser"
    launcher.engine.cancel(ticket, [0])
    (report,) = launcher.endings(ticket)
    assert (report.verdict, report.host, report.start_us) == ("cancelled", None, None)


def test_a_caller_that_is_itself_in_a_job_misleads_nothing(slurm, launcher, monkeypatch):
    inherited = {"SLURM_JOB_ID": "9999", "SLURM_ARRAY_TASK_ID": "7", "SLURM_RESTART_COUNT": "2", "SLURM_STEP_ID": "0"}
    inherited |= {"SBATCH_ARRAY_INX": "1-3", "SBATCH_WAIT": "1", "SBATCH_EXPORT": "NONE", "SBATCH_ERROR": "/no/such"}
    inherited |= {"SQUEUE_PARTITION": "other", "SQUEUE_USERS": "nobody", "SCANCEL_STATE": "PENDING"}
    with monkeypatch.context() as patch:
        for name, value in (inherited | {"SBATCH_TIMELIMIT": "7", "KEPT": "kept"}).items():
            patch.setenv(name, value)
        ticket = launcher.submit('echo "$KEPT $SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT$SLURM_STEP_ID."; exec sleep 300')
        assert wait_for(lambda: launcher.output(ticket)) == "kept .\n"
        launcher.engine.cancel(ticket, [0])
        assert launcher.endings(ticket)[0].verdict == "cancelled"
    assert settings_of(slurm, ticket.id)["TimeLimit"] == "00:07:00"


def test_a_folder_that_the_node_cannot_see_is_a_launch_failure(slurm, launcher):
    launcher.folder = slurm.folder / "local/only-on-the-login-host"
    (report,) = launcher.endings(ticket := launcher.submit("true"))
    assert (report.verdict, report.signal, report.host in slurm.nodes) == ("launch-failure", None, True)
    assert "output folder" in report.text and launcher.engine.output(ticket, 0, 100) is None


def test_a_program_can_be_on_some_nodes_only(slurm, launcher):
    slurm.install("tool", "true", ["n1", "n3"])
    tickets = [launcher.submit("tool", arguments=("-w", node)) for node in ("n1", "n2")]
    assert [launcher.endings(ticket)[0].exit_code for ticket in tickets] == [0, 127]


def test_without_accounting_a_forgotten_job_is_left_out_but_can_be_found(slurm, launcher, fake_command):
    launcher.endings(ticket := launcher.submit("true"))
    fake_command("squeue", "true")
    assert SlurmEngine().poll([ticket]) == {}
    assert SlurmEngine().find(ticket.name, ticket.folder) == ticket.id
    assert launcher.engine.poll([ticket])[ticket.id, 0].verdict == "completed"


def test_a_submission_whose_answer_was_lost_is_found(slurm, launcher, fake_command):
    fake_command("sbatch", f'{slurm.folder}/bin/sbatch "$@" >id; echo sbatch: error: Socket timed out >&2; exit 1')
    request = launcher.request("true", arguments=("--hold",))
    with pytest.raises(Unanswered, match="timed out"):
        launcher.engine.submit(request)
    with open("id") as file:
        assert launcher.engine.find(request.name, request.folder) == file.read().strip()


def test_hosts_are_those_that_could_take_the_request(slurm):
    hosts = SlurmEngine().hosts
    assert hosts(Resources(cpus=4, exclude=("n1",))) == ["n1", "n2", "n3"]
    assert hosts(Resources(arguments=("--exclude=n[1,3]",))) == ["n2"]
    assert hosts(Resources(gpus=1)) == hosts(Resources(memory_bytes=1 << 40)) == hosts(Resources(queue="other")) == []
    assert hosts(Resources(arguments=("-C", "fast"))) is None


@pytest.mark.parametrize(
    ("config", "size"),
    [("= 1001\nSchedulerParameters = a,max_array_tasks=50", 50), ("= 0", 1), ("= 40001\nOther = 3", 40001)],
)
def test_the_largest_array(fake_command, config, size):
    fake_command("scontrol", f"echo 'MaxArraySize {config}'")
    assert SlurmEngine().max_size() == size


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Unable to contact slurm controller (connect failure)", Unanswered),
        ("Slurm backup controller in standby mode", Unanswered),
        ("Invalid account or account/partition combination specified", Rejected),
        ("Requested time limit is invalid (missing or exceeds some limit)", Rejected),
    ],
)
def test_passing_and_permanent_errors(launcher, fake_command, message, kind):
    fake_command("sbatch", f"echo 'sbatch: error: {message}' >&2; exit 1")
    with pytest.raises(kind) as caught:
        launcher.submit("true")
    assert str(caught.value) == f"sbatch: error: {message}"


@pytest.mark.parametrize("rule", ["QOSMaxSubmitJobPerUserLimit", "AssocMaxSubmitJobLimit"])
def test_a_full_queue_hints_at_an_account_if_the_site_hides_its_rules(launcher, fake_command, rule):
    fake_command("scontrol", "exit 1")
    fake_command("sbatch", f"echo 'sbatch: error: {rule}' >&2; exit 1")
    with pytest.raises(QueueFull, match=rule) as caught:
        launcher.submit("true")
    assert ("--account" in str(caught.value)) == rule.startswith("Assoc")


def test_sacct_asks_the_cluster_that_the_other_commands_ask(fake_command, monkeypatch):
    fake_command("squeue", "true")
    fake_command("sacct", 'echo "$@" > arguments')
    monkeypatch.setenv("SLURM_CLUSTERS", "other")
    SlurmEngine().inquire(["7"])
    with open("arguments") as file:
        assert "--clusters=other" in file.read().split()


@pytest.mark.parametrize("argument", ["-Mother", "--clusters=other", "--wait", "--test-only"])
def test_arguments_that_would_lose_the_job_are_rejected(launcher, argument):
    with pytest.raises(Rejected, match=f"--engine-arg {argument} cannot be used"):
        launcher.submit("true", arguments=(argument,))


@pytest.mark.parametrize("script", ["sleep 300", r"printf '\377|\0 4\n'", "kill -s SEGV $$", "exit 1"])
def test_a_slow_or_garbled_command_is_unanswered(launcher, fake_command, script, jt):
    for command in ("sbatch", "squeue", "scontrol", "sinfo"):
        fake_command(command, script)
    engine, ticket = SlurmEngine(deadline_s=0.05 if "sleep" in script else 60), Ticket("1", "name", 1, "/nowhere")
    for call, *arguments in [
        *[(engine.max_size,), (engine.hosts, Resources()), (engine.submit, launcher.request("true"))],
        *[(engine.find, "name", "/"), (engine.poll, [ticket]), (engine.cancel, ticket, [0]), (engine.inquire, ["1"])],
    ]:
        with pytest.raises(Unanswered):
            call(*arguments)
    wait_for(lambda: not jt.processes())
