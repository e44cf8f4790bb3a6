"""A real Grid Engine, from Debian's packages, in a private cell. It needs root.

Its hosts share one network namespace that has only a loopback device. Each has its own name, processes and mounts,
and lasts until its stdin closes, so the cluster goes down with this process however that ends.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from clusters import SYSTEM_PATH, Cluster, _write_program
from support import wait_for

PROGRAMS, SHARED = Path("/usr/lib/gridengine"), Path("/usr/share/gridengine")
COMMANDS = ("qsub", "qstat", "qacct", "qdel", "qconf", "qselect", "qmod", "qalter")

# The master knows a host by the address that its calls come from. All addresses are local here, so each node calls
# the master at an address of its own, whose route sets the source.
_NETWORK = """ip link set lo up
for n in 1 2 3; do ip addr add 127.0.0.1$n/32 dev lo; ip route add local 127.0.1.$n dev lo src 127.0.0.1$n; done
ip addr add 127.0.0.10/32 dev lo; ip route add local 127.0.1.0 dev lo src 127.0.0.10
"""
_BOOT = """echo $0 >/proc/sys/kernel/hostname
mount --bind hosts/$0/hosts /etc/hosts; mount --bind hosts/$0/local local
SGE_ND=1 $1 </dev/null >>hosts/$0/console 2>&1 &
echo up; read -r never
"""
_CONFIGURATION = {
    "mailer": "/bin/true",
    "min_uid": "0",
    "min_gid": "0",
    "load_report_time": "00:00:02",
    "max_unheard": "00:00:20",
    "reporting_params": "accounting=true reporting=false flush_time=00:00:01 accounting_flush_time=00:00:00",
}


class SgeTestbed(Cluster):
    """Each node has 4 slots in `all.q` and the parallel environment `smp`. `local` is private to each host."""

    on = "sge"

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sge-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.local = self.folder / "local/scratch"
        self._cell = {"SGE_ROOT": str(self.folder), "SGE_CELL": "default", "SGE_QMASTER_PORT": "6444"}
        self._hosts = {}

    def start(self):
        self._make_cell()
        self._boot("ctl", 0, "sge_qmaster")
        self._write_commands()
        wait_for(lambda: subprocess.run([self.folder / "bin/qconf", "-sh"], capture_output=True).returncode == 0)
        for host in ("ctl", *self.nodes):
            self.qconf("-as", host)
        self.qconf("-ah", ",".join(self.nodes))
        self.configure("-Msconf", self.qconf("-ssconf"), schedule_interval="0:0:1", flush_submit_sec=1)
        for name, rule in (("mpi", "$fill_up"), ("smp", "$pe_slots")):
            self.configure("-Ap", (SHARED / "util/resources/pe/smp").read_text(), pe_name=name, allocation_rule=rule)
        for node in self.nodes:
            self._boot(node, int(node[1:]), "sge_execd")
        queue = {"qname": "all.q", "hostlist": " ".join(self.nodes), "slots": 4, "pe_list": "mpi smp"}
        self.configure("-Aq", self.qconf("-sq"), load_thresholds="NONE", tmpdir=self.local, notify="0:0:2", **queue)
        wait_for(lambda: not self.hosts_down())

    def qconf(self, *arguments):
        return self.run(self.folder / "bin/qconf", *arguments, stderr=subprocess.STDOUT)

    def configure(self, option, template, **settings):
        """Gives qconf a file that is `template` with these settings changed."""
        (self.folder / "draft").write_text(_with_settings(template, settings))
        self.qconf(option, self.folder / "draft")

    def hosts_down(self):
        listed = subprocess.run([self.folder / "bin/qselect", "-qs", "u"], capture_output=True, text=True).stdout
        return re.findall(r"@(\w+)", listed)

    def submit(self, script, *options):
        """Submits a script as a user would, and returns the job's id."""
        return self.run("qsub", "-terse", "-cwd", "-S", "/bin/sh", *options, input=script).strip().partition(".")[0]

    def requeue(self, job):
        self.run("qmod", "-f", "-rj", job)

    @contextlib.contextmanager
    def changed(self, show_option, modify_option, change):
        """Lets `change` rewrite a part of the configuration for a while."""
        before = self.qconf(*show_option.split())
        self.configure(modify_option, change(before))
        try:
            yield
        finally:
            self.reset()
            self.configure(modify_option, before)

    def kill_node(self, node):
        """Cuts a node's power."""
        self._hosts.pop(node).communicate()

    def start_node(self, node):
        self._boot(node, int(node[1:]), "sge_execd")
        wait_for(lambda: node not in self.hosts_down())

    def reset(self):
        subprocess.run([self.folder / "bin/qdel", "-u", "*"], capture_output=True)
        for node in set(self.nodes) - set(self._hosts):
            self.start_node(node)
        wait_for(lambda: not self.run(self.folder / "bin/qstat", "-u", "*"), timeout_s=90)
        for program in self.folder.glob("hosts/*/local/bin/*"):
            program.unlink()

    def close(self):
        while self._hosts:
            self._hosts.popitem()[1].communicate()
        shutil.rmtree(self.folder)

    def _make_cell(self):
        common, spool = self.folder / "default/common", self.folder / "qmaster"
        for folder in (common, spool, self.folder / "execd", self.folder / "local"):
            folder.mkdir(parents=True)
        (common / "act_qmaster").write_text("ctl\n")
        (common / "accounting").touch()
        bootstrap = {"admin_user": "none", "spooling_method": "classic", "spooling_lib": "libspoolc"}
        bootstrap |= {"spooling_params": f"{common};{spool}", "qmaster_spool_dir": spool}
        (common / "bootstrap").write_text(_with_settings((SHARED / "default-bootstrap").read_text(), bootstrap))
        settings = _CONFIGURATION | {"execd_spool_dir": self.folder / "execd"}
        (self.folder / "draft").write_text(_with_settings((SHARED / "default-configuration").read_text(), settings))
        for program, *arguments in (
            ("spoolinit", "classic", "libspoolc", bootstrap["spooling_params"], "init"),
            ("spooldefaults", "configuration", self.folder / "draft"),
            ("spooldefaults", "complexes", SHARED / "util/resources/centry"),
            ("spooldefaults", "usersets", SHARED / "util/resources/usersets"),
            ("spooldefaults", "managers", "root"),
        ):
            self.run("unshare", "--net", PROGRAMS / program, *arguments, env=self._cell | {"PATH": SYSTEM_PATH})

    def _boot(self, host, number, daemon):
        for name in ("bin", "scratch"):
            (self.folder / "hosts" / host / "local" / name).mkdir(parents=True, exist_ok=True)
        addresses = ["127.0.0.1 localhost", f"127.0.1.{number} ctl", "127.0.0.10 ctl"]
        addresses += [f"127.0.0.1{node[1:]} {node}" for node in self.nodes]
        (self.folder / "hosts" / host / "hosts").write_text("\n".join(addresses) + "\n")
        network = ["nsenter", f"--net=/proc/{self._master_pid}/ns/net"] if number else ["unshare", "--net"]
        script = _BOOT if number else _NETWORK + _BOOT
        namespaces = [*network, "unshare", "--uts", "--pid", "--fork", "--mount-proc"]
        self._hosts[host] = subprocess.Popen(
            [*namespaces, "bash", "-ec", script, host, PROGRAMS / daemon],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._cell | {"PATH": SYSTEM_PATH, "SGE_EXECD_PORT": str(6445 + number)},
            cwd=self.folder,
            start_new_session=True,
        )
        assert self._hosts[host].stdout.readline() == b"up\n"

    @property
    def _master_pid(self):
        return psutil.Process(self._hosts["ctl"].pid).children()[0].pid

    def _write_commands(self):
        """Outside the cluster, each command enters the master's host first."""
        variables = " ".join(f"{name}={value}" for name, value in self._cell.items())
        enter = f'{shutil.which("nsenter", path=SYSTEM_PATH)} -t {self._master_pid} -n -u -m -p --wdns="$PWD"'
        for command in COMMANDS:
            script = f"""export {variables} SGE_EXECD_PORT=6445
[ -d {self.local} ] && exec {PROGRAMS / command} "$@"
exec {enter} {PROGRAMS / command} "$@"
"""
            _write_program(self.folder / "bin" / command, script)


def _with_settings(text, settings):
    for name, value in settings.items():
        text = re.sub(rf"(?m)^{name}\s.*", f"{name} {value}", text)
    return text


@pytest.fixture(scope="session")
def sge_testbed():
    programs = [PROGRAMS / name for name in ("sge_qmaster", "sge_execd", "qsub")] + ["ip", "nsenter"]
    if missing := [str(program) for program in programs if not shutil.which(program, path=SYSTEM_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if os.geteuid() != 0:
        pytest.skip("needs root")
    cluster = SgeTestbed()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def sge(sge_testbed, isolated, monkeypatch):
    monkeypatch.setenv("PATH", f"{sge_testbed.folder}/bin:{sge_testbed.folder}/local/bin:{os.environ['PATH']}")
    yield sge_testbed
    sge_testbed.reset()
