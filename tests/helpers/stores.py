"""A plugin for the tests of stores and shipping: servers, small disks, and jobs that a test steers.

PYTEST_DONT_REWRITE, since its users import it before pytest does.
"""

import contextlib
import http.server
import os
import signal
import ssl
import subprocess
import threading
import zipfile
from pathlib import Path

import minio
import psutil
import pytest
from support import JOBTAPE, is_running, wait_for

import jobtape

OTHER_HOST = "far-node"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not minio.PROGRAM:
        pytest.skip("needs minio, on PATH or in .tools/bin")
    with minio.Minio(tmp_path_factory.mktemp("minio")) as started:
        yield started


@pytest.fixture
def s3(server, metadata, monkeypatch):
    """Makes a new bucket the store. Gives the proxy through which it is reached."""
    with minio.Proxy(server.port) as proxy:
        set_variables(monkeypatch, **server.environment(proxy.url), JOBTAPE_STORE=server.make_bucket() + "/logs")
        yield proxy


@pytest.fixture(params=["folder", "s3"])
def both_stores(request):
    if request.param == "s3":
        request.getfixturevalue("s3")


@pytest.fixture
def metadata(monkeypatch):
    """Stands in for every cloud's metadata service. It is also the proxy for all that is not on loopback."""
    with Mock() as mock:
        address = mock.url.removeprefix("http://")
        addresses = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address)
        urls = dict.fromkeys(("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"), mock.url)
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), mock.url)
        azure = dict.fromkeys(("AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT"), mock.url + "/identity")
        direct = dict.fromkeys(("NO_PROXY", "no_proxy"), minio.LOOPBACK)
        set_variables(monkeypatch, **addresses, **urls, **proxies, **azure, **direct)
        yield mock


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs of 1 MiB. It is in a mount namespace of its own, so it cannot outlive the test."""
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=1M small disk && echo ok || exit
        while read how; do mount -o "$how" disk || mount -o "$how" disk || exit; echo ok; done  # A write may be ending.
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script], stdin=pipe, stdout=pipe, bufsize=0) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to mount")
        yield Disk(holder, f"/proc/{holder.pid}/root{tmp_path}/disk")


@pytest.fixture
def small_cgroup():
    """A cgroup of 128 MiB below our own, so that every limit on the tests still holds."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_v1 = "memory" in groups
    own = f"/sys/fs/cgroup/memory{groups['memory']}" if is_v1 else f"/sys/fs/cgroup{groups.get('')}"
    folder = Path(own, f"jobtape-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        limit = folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        if not limit.exists():
            pytest.skip("our cgroup does not hand down the memory controller")
        limit.write_text(str(128 << 20))
        if (swap := folder / ("memory.swappiness" if is_v1 else "memory.swap.max")).exists():
            swap.write_text("0")
        yield folder
    finally:
        wait_for(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


class Disk:
    def __init__(self, holder, path):
        self.path = path
        self._holder = holder

    def remount(self, options):
        self._holder.stdin.write(f"remount,{options}\n".encode())
        assert self._holder.stdout.readline() == b"ok\n"

    def fill(self):
        with contextlib.suppress(OSError), open(f"{self.path}/filler", "wb", buffering=0) as file:
            while file.write(bytes(4096)):
                pass


class Mock(http.server.ThreadingHTTPServer):
    """A loopback HTTP server. `answer(request)` returns a status, a body and perhaps headers."""

    def __init__(self, answer=lambda request: (404, b""), tls=None):
        super().__init__((minio.LOOPBACK, 0), _Handler)
        self.answer = answer
        self.requests = []
        self.url = f"http{'s' if tls else ''}://{minio.LOOPBACK}:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def own_authority():
    """Returns a server's TLS settings. Only a client that is given the file `cert` trusts them."""
    names = "-subj /CN=site -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    make = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert {names}"
    subprocess.run(make.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    return tls


class _Handler(http.server.BaseHTTPRequestHandler):
    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, body, *headers = self.server.answer(self)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = serve

    def log_message(self, *_):
        pass


class Cat:
    """A recorded `cat`, which prints what the test says and then exits as told."""

    def __init__(self, jt, *options, job="j", exit_code=0, is_far=False, script="cat"):
        environment = os.environ | {"CAT": job} | ({"SLURMD_NODENAME": OTHER_HOST} if is_far else {})
        # A host of its own has pids of its own, so that nobody can signal it or see that it lives.
        apart = ["unshare", "--pid", "--fork", "--mount-proc"] if is_far and _can_unshare() else []
        command = [JOBTAPE, "run", "--job", job, *map(str, options), "--", "sh", "-c", f"{script}; exit {exit_code}"]
        self._jt, self._job, self._errors = jt, job, jt.folder / f"{job}.stderr"
        with open(self._errors, "wb") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = subprocess.Popen([*apart, *command], env=environment, start_new_session=True, **pipes)
        jt._started.append(self.process)
        self.written = b""

    @property
    def messages(self):
        return self._errors.read_text()

    def say(self, data):
        """Returns when the recorder has it."""
        for start in range(0, len(data), 32768):
            part = data[start : start + 32768]
            self.process.stdin.write(part)
            self.process.stdin.flush()
            assert self.process.stdout.read(len(part)) == part
        self.written += data

    def say_and_await_shipping(self, data):
        self.say(data)
        wait_for(lambda: shipped_size(self._job) == len(self.written))

    def end(self):
        self.process.communicate(timeout=60)
        return self.process.returncode

    def kill(self):
        kill_all(self._jt.processes(lambda process: process.environ().get("CAT") == self._job))


def kill_all(processes):
    """As a dying node does it: all are stopped first, so that none sees another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
    wait_for(lambda: not any(is_running(process.pid) or _has_threads(process) for process in processes))


def wait_until_announced(job="j"):
    wait_for(lambda: shipped_size(job) is not None and job in [one.name for one in jobtape.Store().jobs()])


@contextlib.contextmanager
def store_away(jt):
    """Makes the folder store unreachable for a while. A file takes its place, or it would be made again."""
    jt.store.rename("away")
    jt.store.touch()
    yield
    jt.store.unlink()
    os.rename("away", jt.store)


def unpack(store):
    """Turns a folder store's packs into loose objects, for a test that looks at those or changes them."""
    for pack in store.glob("jobs/*/*.zip"):
        with zipfile.ZipFile(pack) as archive:
            archive.extractall(store, [name for name in archive.namelist() if name.startswith("jobs/")])
        pack.unlink()
    return store


def stored_keys(store):
    """The keys of a folder store's tapes' objects, whether loose or packed. A recorder may be at work."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            found = {str(path.relative_to(store)) for path in store.glob("jobs/*/tasks/*/*/**/[!.]*.*")}
            for pack in store.glob("jobs/*/*.zip"):
                with zipfile.ZipFile(pack) as archive:
                    found.update(name for name in archive.namelist() if name.startswith("jobs/"))
            return sorted(found)


def set_variables(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def shipped_size(job, stream="stdout"):
    """Where the last piece in the store ends, whatever the spool holds."""
    with contextlib.suppress(jobtape.Error):
        return jobtape.Store()._catalog.job(job).tapes[-1].shipped_size(stream)
    return None


def check_exact(tape, written):
    """Checks that each byte of stdout is either as written or in a gap. Returns the gaps and the size."""
    cursor, gaps = 0, []
    while (chunk := tape.read("stdout", cursor)).cursor > cursor:
        assert chunk.data == written[cursor + chunk.skipped : chunk.cursor]
        cursor = chunk.cursor
        gaps += chunk.gaps
    return gaps, cursor


def _has_threads(process):
    """A process shows as a zombie while its other threads still hold its locks."""
    with contextlib.suppress(psutil.Error):
        return process.num_threads() > 1
    return False


def _can_unshare():
    with contextlib.suppress(OSError):
        return subprocess.run(["unshare", "-pf", "--mount-proc", "true"], capture_output=True).returncode == 0
    return False
