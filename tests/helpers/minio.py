"""A real S3 server on loopback, and a proxy that counts what passes and can fail in a store's ways.

The benchmarks use this too, so it knows nothing of pytest. The fixtures are in stores.py.
"""

import contextlib
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
PROGRAM = shutil.which("minio") or shutil.which("minio", path=Path(__file__).resolve().parents[2] / ".tools/bin")


class Minio:
    """Runs for the length of a `with` block."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.access_key, self.secret_key = secrets.token_hex(8), secrets.token_hex(16)

    def __enter__(self):
        for _ in range(5):  # Another process may take the port before the server does.
            if self._start():
                return self
        raise RuntimeError(f"MinIO did not start: {(self.folder / 'log').read_text()}")

    def __exit__(self, *_):
        self.stop()

    def environment(self, endpoint=None):
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_ENDPOINT_URL": endpoint or self.url,
            "AWS_REGION": "us-east-1",
        }

    def make_bucket(self):
        """Returns the URL of a new, empty bucket."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        name = f"bucket-{secrets.token_hex(4)}"
        signed = AWSRequest("PUT", f"{self.url}/{name}")
        S3SigV4Auth(Credentials(self.access_key, self.secret_key), "s3", "us-east-1").add_auth(signed)
        _fetch(urllib.request.Request(signed.url, b"", dict(signed.headers), method="PUT"), timeout_s=60)
        return f"s3://{name}"

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _start(self):
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{self.port}"
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        environment = {
            "PATH": os.defpath,
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_CI_CD": "1",
        }
        command = [PROGRAM, "server", "--quiet", "--address", f"{LOOPBACK}:{self.port}", self.folder / "data"]
        with open(self.folder / "log", "wb") as log:
            self._process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                _fetch(f"{self.url}/minio/health/cluster", timeout_s=5)
                return True
            time.sleep(0.02)
        self.stop()
        return False


class Request(NamedTuple):
    method: str
    target: str
    size: int

    @property
    def is_write(self):
        return self.method not in ("GET", "HEAD")


class Proxy:
    """Stands between clients and a loopback HTTP server, for the length of a `with` block.

    `requests` is all that has been passed on, and `bytes_down` is the size of the answers.
    """

    def __init__(self, port):
        self.requests = []
        self.bytes_down = 0
        self._port = port
        self.server_url = f"http://{LOOPBACK}:{port}"
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = f"http://{LOOPBACK}:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._sockets = set()
        self._is_refusing = self._is_closed = False
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closed = True
        self.refuse()
        socket.create_connection(self._listener.getsockname()).close()  # Wakes the thread.
        self._thread.join()
        self._listener.close()

    def refuse(self):
        """Cuts every connection, and hangs up on new ones."""
        with self._lock:
            self._is_refusing = True
            _cut(*self._sockets)
        self._flowing.set()

    def freeze(self):
        """Takes connections and requests, and answers nothing until `restore`."""
        self._flowing.clear()

    def restore(self):
        self._is_refusing = False
        self._flowing.set()

    def _accept(self):
        while not self._is_closed:
            threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection((LOOPBACK, self._port)) as server:
            with self._lock:
                if self._is_refusing:
                    return
                self._sockets |= {client, server}
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answering = threading.Thread(target=self._pass_answers, args=(server, client), daemon=True)
            answering.start()
            try:
                self._pass_requests(client, server)
            finally:
                with self._lock:
                    _cut(client, server)
                    self._sockets -= {client, server}
                answering.join()

    def _pass_requests(self, client, server):
        with client.makefile("rb") as reader:
            while head := b"".join(iter(lambda: reader.readline().replace(b"\r\n", b"\n") or b"\n", b"\n")):
                length = re.search(rb"(?im)^content-length: *(\d+)", head)
                body = reader.read(int(length[1]) if length else 0)
                self._flowing.wait()
                method, target, *_ = head.decode().split()
                self.requests.append(Request(method, target, len(body)))
                server.sendall(head.replace(b"\n", b"\r\n") + b"\r\n" + body)

    def _pass_answers(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 20):
                with self._lock:
                    self.bytes_down += len(data)
                client.sendall(data)
        _cut(client)


def _cut(*sockets):
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)


def _fetch(request, timeout_s):
    """Directly, whatever proxy the environment names."""
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=timeout_s).close()
