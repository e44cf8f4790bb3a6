"""A real `jobtape serve` on loopback, a plain client for it, and jobs that are cheap to make in bulk."""

import contextlib
import http.client
import json
import shutil
import subprocess
from urllib.parse import parse_qs, urlencode, urlsplit

from msgspec.structs import replace

from jobtape._base.settings import Settings
from jobtape._format import keys
from jobtape._format.names import new_id
from jobtape._format.pieces import Frame
from jobtape._format.records import Outcome, Start
from jobtape._store import recent
from jobtape._store.backends.connect import backend_for_writing, create_if_absent
from jobtape._store.packing import Packer, make_short_tape
from jobtape._system import host


class Server:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().decode().strip()
        parts = urlsplit(self.url)
        assert parts.port, process.stderr.read()
        self.port, self.token = parts.port, parse_qs(parts.query)["token"][0]
        self.address = f"http://127.0.0.1:{self.port}"
        self.bearer = {"Authorization": f"Bearer {self.token}"}

    def ask(self, path, headers=None, method="GET"):
        """The response, unread. It has only the headers given."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        connection.request(method, path, headers={"Connection": "close"} | (headers or {}))
        return connection.getresponse()

    def open(self, route, headers=None, **query):
        return self.ask(f"/api/v1/{route}?{urlencode(query, doseq=True)}", self.bearer | (headers or {}))

    def get(self, route, status=200, **query):
        with self.open(route, **query) as response:
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def stop(self):
        self.process.kill()
        self.process.communicate()


def serve(*arguments, program="jobtape", within=(), **options):
    command = [*within, program, "serve", "--port", "0", *map(str, arguments)]
    return Server(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options))


def events_in(response):
    """The id and the data of each server-sent event."""
    fields = {}
    for line in response:
        name, _, value = line.rstrip(b"\n").partition(b": ")
        fields[name] = value
        if line == b"\n" and b"data" in fields:
            yield int(fields.get(b"id", -1)), json.loads(fields[b"data"])
            fields = {}


def pack_job(job, attempts, command=("./align.sh",), store=None):
    """Each attempt is a task's name, its host, when it began and ended, its exit code, and its stderr."""
    location = Settings(store=store).location()
    backend, tapes = backend_for_writing(location), []
    create_if_absent(backend, location.url)
    for task, where, start_us, end_us, code, text in attempts:
        streams, values = ["stdout", "stderr"], {"sample": f"data/{task}.fq"}
        start = Start(
            new_id(start_us), job, task, "run", host.user_name(), where, start_us, list(command), "/", streams
        )
        outcome = Outcome("failed" if code else "succeeded", end_us, code)
        output = {"stderr": Frame(0, text, [(0, end_us)])} if text else {}
        tapes.append(make_short_tape(replace(start, values=values), outcome, output, masker=None))
    Packer(backend, keys.key_of(job)).add(tapes, is_last=True)
    recent.add(backend, start.user, recent.RecentEntry.of_job(keys.key_of(job), "run", start.time_us))


@contextlib.contextmanager
def chromium():
    """Debian's, which can look up no name and so reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)
        yield browser
        browser.close()
