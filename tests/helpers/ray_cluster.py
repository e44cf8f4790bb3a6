"""A real Ray cluster of two nodes that can reach nothing but loopback. Run as a program, this is its first process.

Ray looks for cloud metadata and for its own outside address unless it is told not to. So it is told, and it lives in
network, mount and pid namespaces of its own. Whatever talks to it must be `inside`.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_AUTH_MODE": "token",
}
_PATH = f"{os.path.dirname(sys.executable)}:/usr/sbin:/usr/bin:/sbin:/bin"
_CLONE_FS = 0x200
_ISOLATE = """
ip link set lo up
mount --bind nsswitch.conf /etc/nsswitch.conf
mount --bind resolv.conf /etc/resolv.conf
mount --bind hosts /etc/hosts
unshare --pid --fork --kill-child --mount-proc "$@"
"""


def what_is_missing():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "root on Linux"
    programs = [name for name in ("unshare", "ip") if not shutil.which(name, path=_PATH)]
    return ", ".join(programs) if importlib.util.find_spec("ray") else "ray"


class RayCluster:
    """It goes down when this process ends, however that happens. Its nodes have the resources `head` and `worker`."""

    def __init__(self, cpus_per_node):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Its sockets need a short path.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # Or the dashboard probes for a cloud.
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
        self._process = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", _ISOLATE, "sh", sys.executable, __file__, str(cpus_per_node)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env=QUIET | {"PATH": _PATH, "HOME": str(self.folder), "RAY_TMPDIR": str(self.folder), "LANG": "C.UTF-8"},
            start_new_session=True,
        )
        address, self.dashboard = json.loads(self._process.stdout.readline())
        self.environment = QUIET | {
            "RAY_ADDRESS": address,
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_TOKEN_PATH": str(self.folder / ".ray/auth_token"),
        }
        self.has_worker = False

    def start_worker(self):
        if not self.has_worker:
            self._ask("start")
            self.has_worker = True

    def kill_worker(self):
        """A power cut: all that the node ever started dies at once."""
        self._ask("kill")
        self.has_worker = False

    @contextlib.contextmanager
    def inside(self):
        """Moves this thread, and so whatever it starts, to the cluster's network and resolver."""
        libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()

        def enter(namespaces):
            for namespace in namespaces:
                if libc.unshare(_CLONE_FS) or libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
            os.chdir(folder)

        with contextlib.ExitStack() as stack:
            ours, theirs = (
                [stack.enter_context(open(f"/proc/{who}/ns/{kind}")) for kind in ("net", "mnt")]
                for who in ("thread-self", self._process.pid)
            )
            stack.callback(enter, ours)
            enter(theirs)
            assert [name for name, stats in psutil.net_if_addrs().items() if stats[0].netmask] == ["lo"]
            yield

    def close(self):
        self._process.communicate()
        shutil.rmtree(self.folder)

    def _ask(self, what):
        print(what, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n"


def _serve(cpus):
    from ray.cluster_utils import Cluster

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    cluster, agent_ports = Cluster(shutdown_at_exit=False), iter(range(52365, 52465))

    def add_node(role, **options):
        os.environ["TEST_RAY_NODE"] = role
        options |= {"num_cpus": cpus, "resources": {role: 100}, "object_store_memory": 100 << 20}
        options |= {"node_ip_address": "127.0.0.1", "dashboard_host": "127.0.0.1"}
        return cluster.add_node(dashboard_agent_listen_port=next(agent_ports), **options)

    def on_worker():
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_RAY_NODE") == "worker":
                    yield process

    prompt = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 3}
    add_node("head", include_dashboard=True, _system_config=prompt)
    print(json.dumps([cluster.address, f"http://{cluster.webui_url}"]), file=answers)
    for line in sys.stdin:
        if line == "start\n":
            worker = add_node("worker")
        else:
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in list(on_worker()):
                    with contextlib.suppress(psutil.Error):
                        action(process)
            cluster.remove_node(worker, allow_graceful=False)
        print("done", file=answers)
    cluster.shutdown()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
