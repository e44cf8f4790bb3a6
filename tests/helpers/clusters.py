"""Clusters of three nodes, n1 to n3, to submit to.

While a test holds one, the scheduler's commands on PATH reach it, from pytest and from the `jobtape` command.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import wait_for

TESTBED = str(Path(__file__).with_name("slurm-testbed"))
STAND_INS = str(Path(__file__).with_name("lsf") / "main.py")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_testbeds = {}


def pytest_itemcollected(item):
    if item.path.stem.endswith("_slow"):
        item.add_marker("slow")


class Cluster:
    """`on` is its engine's name."""

    nodes = ("n1", "n2", "n3")

    def install(self, program, script, nodes):
        """Puts a shell script on the PATH of these nodes only."""
        for node in nodes:
            _write_program(self.folder / "hosts" / node / "local/bin" / program, script)

    def run(self, *command, **options):
        """What one of the scheduler's commands prints."""
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


class SlurmTestbed(Cluster):
    """A real Slurm. It goes down when this process ends, however that happens. `local` is private to each node."""

    on = "slurm"

    def __init__(self, accounting, cgroups, conf):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.local = self.folder / "local/scratch"
        self._dead = set()
        # Its daemons must not carry the TEST_OWNER of the test that happens to start them.
        self._environment = {"PATH": SYSTEM_PATH, "TESTBED_TRACK": "cgroup" if cgroups else "poll"}
        self._environment |= {"TESTBED_ACCT": "1" if accounting else "", "TESTBED_CONF": conf}
        self._undertaker = subprocess.Popen(
            ["sh", "-c", 'read -r never; "$0" down "$1" && rm -rf "$1"', TESTBED, self.folder],
            stdin=subprocess.PIPE,
            env=self._environment,
            cwd="/",
            start_new_session=True,
        )
        self._testbed("up")
        self._network = network = f"/proc/{(self.folder / 'hosts/ctl/init').read_text().split()[0]}/ns/net"
        for command in ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "sacct", "sacctmgr", "srun"):
            real = shutil.which(command, path=SYSTEM_PATH)
            script = f"""export SLURM_CONF={self.folder}/etc/slurm.conf
[ -d {self.folder}/local/bin ] && exec {real} "$@"
exec {shutil.which("nsenter", path=SYSTEM_PATH)} --net={network} {real} "$@"
"""
            _write_program(self.folder / "bin" / command, script)

    def as_plain_user(self, command):
        """Returns a script that runs one of Slurm's commands as a user with no rights, since root sees everything."""
        self.folder.chmod(0o755)
        become = f"nsenter --net={self._network} --setuid=65534 --setgid=65534"
        return f'PATH={SYSTEM_PATH} SLURM_CONF={self.folder}/etc/slurm.conf exec {become} {command} "$@"'

    def kill_node(self, node):
        """A power cut. Slurm notices after about 30 s, or at once after `declare_down`."""
        self._dead.add(node)
        self._testbed("kill-node", node)

    def declare_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def start_node(self, node):
        self._testbed("start-node", node)
        self._dead.discard(node)

        def is_back():
            state = self.run("sinfo", "-h", "-n", node, "-o", "%T").strip()
            if state.startswith("down"):
                subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"], capture_output=True)
            return state in ("idle", "mixed", "allocated")

        wait_for(is_back, timeout_s=60)

    def requeue(self, job):
        """Requeues a running job, and spares it the usual wait before it may start again."""
        self.run("scontrol", "requeue", job)
        self.hurry(job)

    def hurry(self, job):
        wait_for(lambda: self.run("squeue", "-h", "-j", job, "-o", "%T").strip() == "PENDING")
        # A node refuses a run whose credential dates from the second in which the last one's was revoked.
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")

    def expire(self, job):
        """Brings a running job to its time limit, which Slurm notices within 30 s."""
        self.run("scontrol", "update", f"JobId={job}", "EndTime=now+2")

    def reset(self):
        self.run("scancel", "--user=root")
        for node in list(self._dead):
            self.start_node(node)
        wait_for(lambda: not self.run("squeue", "-h"), timeout_s=90)
        for entry in self.folder.glob("hosts/*/local/*/*"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def close(self):
        self._undertaker.communicate()

    def _testbed(self, verb, *arguments):
        subprocess.run([TESTBED, verb, self.folder, *arguments], check=True, env=self._environment, cwd="/")


class LsfStandIns(Cluster):
    """Commands that answer as LSF's do, and run the jobs on this host. A job finds its node in LSB_MCPU_HOSTS."""

    on = "lsf"

    def __init__(self, folder):
        self.folder = folder
        (folder / "jobs").mkdir(parents=True)
        for command in ("bsub", "bjobs", "bkill", "bresume", "bhist", "bparams", "bqueues", "bhosts", "lshosts"):
            words = shlex.join([sys.executable, "-E", "-S", STAND_INS, str(folder), command])
            _write_program(folder / "bin" / command, f'exec {words} "$@"')
        self._site = {"dead": [], "forgotten": [], "has_history": True, "max_array_size": 1000}
        self.configure(flavour="10.1", trouble=None, is_output_direct=False, interval_s=1, minute_s=60)

    def configure(self, **settings):
        """
        flavour           "10.1", "9.1" or "volclava"
        trouble           None, "down", "slow", "garbled", or "deaf": bsub takes the job, and reports an error
        is_output_direct  whether a report comes below the job's output
        interval_s        between the signals of a kill
        minute_s          how long a minute of `-W` lasts
        """
        self._site |= settings
        self._save("site.json", self._site)

    def kill_node(self, node):
        """Its jobs' process groups die, and the jobs stay UNKWN until `declare_down`."""
        self.configure(dead=[*self._site["dead"], node])

    def declare_down(self, node):
        for path in self.folder.glob("jobs/*/state.json"):

            def states(path=path):
                return [one for one in json.loads(path.read_text()) if one.get("host") == node]

            wait_for(lambda: all(one["stat"] != "RUN" for one in states()))
            for state in states():
                self.terminate(f"{path.parent.name}[{state['index']}]", "REMOVE_HUNG_JOB")

    def start_node(self, node):
        self.configure(dead=[one for one in self._site["dead"] if one != node])

    def requeue(self, job):
        self.terminate(job, "REQUEUE_OWNER")

    def expire(self, job):
        self.terminate(job, "RUNLIMIT")

    def terminate(self, job, term):
        """Ends `88` or `88[3]` for a reason such as MEMLIMIT."""
        job_id, _, index = job.rstrip("]").partition("[")
        self._save(f"jobs/{job_id}/{index or 0}.order", term)

    def forget(self, job_id, in_history_too=False):
        self.configure(forgotten=[*self._site["forgotten"], job_id], has_history=not in_history_too)

    def arguments(self, job_id):
        """What bsub was given."""
        return json.loads((self.folder / "jobs" / job_id / "job.json").read_text())["arguments"]

    def _save(self, name, value):
        (self.folder / "draft").write_text(json.dumps(value))
        (self.folder / "draft").replace(self.folder / name)


@pytest.fixture
def lsf(isolated, tmp_path, monkeypatch):
    cluster = LsfStandIns(tmp_path / "lsf")
    monkeypatch.setenv("PATH", f"{cluster.folder}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("LSF_ENVDIR", str(cluster.folder))
    yield cluster
    log = cluster.folder / "dispatchers.log"
    assert not (log.exists() and log.read_text())


@pytest.fixture
def slurm_with(isolated, request, monkeypatch):
    """Gives a Slurm cluster with the settings asked for. `conf` is more lines for slurm.conf."""
    used = []

    def get(accounting=False, cgroups=False, conf=""):
        programs = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter"]
        programs += ["slurmdbd", "mariadbd"] if accounting else []
        if missing := [program for program in programs if not shutil.which(program, path=SYSTEM_PATH)]:
            pytest.skip(f"needs {', '.join(missing)}")
        if os.geteuid() != 0:
            pytest.skip("needs root")
        if cgroups and not os.path.isdir("/sys/fs/cgroup/freezer"):
            pytest.skip("needs cgroup v1")
        if (key := (accounting, cgroups, conf)) not in _testbeds:
            _testbeds[key] = SlurmTestbed(*key)
            request.config.add_cleanup(_testbeds[key].close)
        used.append(cluster := _testbeds[key])
        monkeypatch.setenv("PATH", f"{cluster.folder}/bin:{cluster.folder}/local/bin:{os.environ['PATH']}")
        return cluster

    yield get
    for cluster in used:
        monkeypatch.setenv("PATH", f"{cluster.folder}/bin:{SYSTEM_PATH}")
        cluster.reset()


@pytest.fixture
def slurm(slurm_with):
    """Slurm with no accounting, which finds a job's processes and memory by polling."""
    return slurm_with()


@pytest.fixture
def full_slurm(slurm_with):
    """Slurm as most sites have it, with accounting and cgroups."""
    return slurm_with(accounting=True, cgroups=True)


@pytest.fixture
def fake_command(tmp_path, monkeypatch):
    """Puts a shell script in the place of a command."""

    def put(command, script):
        _write_program(tmp_path / "fakes" / command, script)
        monkeypatch.setenv("PATH", f"{tmp_path}/fakes:{os.environ['PATH']}")

    return put


def _write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def cluster_for_on(request, on):
    """Starts the cluster that a test's parameter `on` names, unless that is "local"."""
    if on != "local":
        request.getfixturevalue(on)
