"""A real multiprocess run, read through the real webserver and the command line."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from support import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("dagster_webserver"), reason="needs Dagster's webserver"),
]

PIPELINE = """
import os, signal, subprocess
from dagster import RetryPolicy, job, multiprocess_executor, op

@op
def talk():
    print("waiting")
    with open("gate") as gate:
        gate.read()
    print("€" * 500_000)
    subprocess.run(["echo", "from a child"])

@op
def fail():
    import no_such_module

@op
def die():
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)

@op(retry_policy=RetryPolicy(max_retries=1))
def flaky(context):
    print("try", context.retry_number)
    1 / context.retry_number

# Forking spares each step the seconds that Dagster takes to load. The example has the default, which spawns.
forking = {"max_concurrent": 4, "start_method": {"forkserver": {"preload_modules": ["dagster"]}}}

@job(executor_def=multiprocess_executor.configured(forking))
def pipeline():
    talk(), fail(), die(), flaky()
"""
INSTANCE = {"module": "jobtape.dagster", "class": "JobtapeInstance"}
SETTINGS = {"instance_class": INSTANCE, "telemetry": {"enabled": False}}
TALK = "waiting\n" + "€" * 500_000 + "\nfrom a child\n"

CAPTURES = """{ runsOrError { ... on Runs { results { runId eventConnection { events {
    ... on LogsCapturedEvent { fileKey stepKeys } } } } } } }"""
LOGS = """query($key: [String!]!, $cursor: String, $limit: Int) {
    capturedLogs(logKey: $key, cursor: $cursor, limit: $limit) { stdout stderr cursor }
    capturedLogsMetadata(logKey: $key) { stdoutDownloadUrl stderrDownloadUrl } }"""
FOLLOW = "subscription($key: [String!]!) { capturedLogs(logKey: $key) { stdout } }"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")
    monkeypatch.setenv("DAGSTER_DISABLE_TELEMETRY", "1")


@pytest.fixture
def web(both_stores, tmp_path, monkeypatch):
    """The store is named only in dagster.yaml, as far as Dagster's processes can see."""
    config = {"store": os.environ["JOBTAPE_STORE"], "keep": "1G", "segment_size": 65536, "quiet": True}
    manager = {"module": "jobtape.dagster", "class": "JobtapeComputeLogManager", "config": config}
    (tmp_path / "dagster.yaml").write_text(json.dumps(SETTINGS | {"compute_logs": manager}))
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    web = Webserver()
    yield web
    web.process.terminate()
    web.process.wait()


def start(*command):
    return subprocess.Popen(command, env=os.environ | {"JOBTAPE_STORE": ""})


class Webserver:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        self.process = start("dagster-webserver", "--empty-workspace", "--host", "127.0.0.1", "--port", str(port))
        wait_for(self._is_up, timeout_s=90)

    def _is_up(self):
        assert self.process.poll() is None
        try:
            return self.fetch("/server_info")
        except OSError:
            return False

    def fetch(self, path, body=None):
        request = urllib.request.Request(f"http://{self.address}{path}", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.read()

    def query(self, query, **variables):
        answer = json.loads(self.fetch("/graphql", json.dumps({"query": query, "variables": variables}).encode()))
        assert "errors" not in answer
        return answer["data"]

    def log_keys(self, step):
        """As the page finds them."""
        return [
            [run["runId"], "compute_logs", event["fileKey"]]
            for run in self.query(CAPTURES)["runsOrError"]["results"]
            for event in run["eventConnection"]["events"]
            if event.get("stepKeys") == [step]
        ]

    def stdout(self, key):
        return self.query(LOGS, key=key)["capturedLogs"]["stdout"]

    def follow(self, key):
        """Each update's stdout, until the server says that there is no more."""
        from websockets.sync.client import connect

        options = {"subprotocols": ["graphql-ws"], "max_size": None, "proxy": None}
        with connect(f"ws://{self.address}/graphql", **options) as link:
            link.send(json.dumps({"type": "connection_init"}))
            link.send(json.dumps({"type": "start", "id": "1", "payload": {"query": FOLLOW, "variables": {"key": key}}}))
            while (message := json.loads(link.recv(timeout=60)))["type"] != "complete":
                if message["type"] != "connection_ack":
                    yield message["payload"]["data"]["capturedLogs"]["stdout"] or ""


def test_a_run_is_read_in_the_webserver_and_is_a_job(web, jt, tmp_path):
    (tmp_path / "pipeline.py").write_text(PIPELINE)
    os.mkfifo("gate")
    run = start("dagster", "job", "execute", "-f", "pipeline.py")
    (talk,) = wait_for(lambda: web.log_keys("talk"), timeout_s=90)
    updates = web.follow(talk)
    assert next(filter(None, updates)) == "waiting\n"
    links = web.query(LOGS, key=talk)["capturedLogsMetadata"]
    assert web.fetch(links["stdoutDownloadUrl"]) == b"waiting\n"
    Path("gate").write_text("")
    assert "waiting\n" + "".join(updates) == TALK
    assert run.wait() != 0

    assert "".join(web.follow(talk)) == TALK
    first = web.query(LOGS, key=talk, limit=12)["capturedLogs"]
    assert first["stdout"] == "waiting\n€"
    assert first["stdout"] + web.query(LOGS, key=talk, cursor=first["cursor"])["capturedLogs"]["stdout"] == TALK
    assert web.fetch(links["stdoutDownloadUrl"]).decode() == TALK
    assert b"STEP_SUCCESS" in web.fetch(links["stderrDownloadUrl"])
    with pytest.raises(urllib.error.HTTPError, match="404"):
        web.fetch("/logs/no/such/log/out")
    assert [web.stdout(key) for key in web.log_keys("flaky")] == ["try 0\n", "try 1\n"]
    assert "".join(web.follow(*web.log_keys("die"))) == "last words\n"

    run_id = talk[0]
    wait_for(lambda: jt.attempt(f"{run_id}/die")["complete"])
    assert [(job["job"], job["state"]) for job in jt.json("ls")] == [(run_id, "failed")]
    states = {task["task"]: task["state"] for task in jt.json("ls", run_id)}
    failed = dict.fromkeys(("dagster-run", "die", "fail"), "failed")
    assert states == failed | {"flaky": "succeeded", "talk": "succeeded"}
    assert b"/die" in jt("grep", "-l", "last words", run_id).stdout
    findings = {finding["tasks"][0]: finding for finding in jt.json("why", run_id)["findings"]}
    assert findings.keys() == {"die", "fail", "flaky"}
    assert findings["fail"]["cause"] == "missing-library" and "no_such_module" in findings["fail"]["summary"]
    assert findings["flaky"]["recovered"] and "ZeroDivisionError" in findings["flaky"]["summary"]


BAD_RESOURCE = """
from dagster import job, multiprocess_executor, op, resource

@resource
def database():
    with open("gate") as gate:
        gate.read()
    raise FileNotFoundError(2, "No such file or directory", "orders.db")

@op
def first(): pass

@op(required_resource_keys={"database"})
def second(_value): pass

forking = {"start_method": {"forkserver": {"preload_modules": ["dagster"]}}}

@job(resource_defs={"database": database}, executor_def=multiprocess_executor.configured(forking))
def pipeline():
    second(first())
"""


def test_a_run_goes_on_between_steps_and_fails_with_a_step_whose_resource_raises(jt, tmp_path, monkeypatch):
    manager = {"module": "jobtape.dagster", "class": "JobtapeComputeLogManager"}
    (tmp_path / "dagster.yaml").write_text(json.dumps(SETTINGS | {"compute_logs": manager}))
    (tmp_path / "pipeline.py").write_text(BAD_RESOURCE)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path))
    os.mkfifo("gate")
    run = subprocess.Popen(["dagster", "job", "execute", "-f", "pipeline.py"])
    with open("gate", "w"):
        os.unlink("gate")  # Dagster's command starts the resources once more, after the run.
        (job,) = jt.json("ls")
        assert (job["state"], job["counts"]) == ("running", {"running": 1, "succeeded": 1})
    jt("wait", job["job"], status=1)
    assert run.wait() != 0
    states = {task["task"]: task["state"] for task in jt.json("ls", job["job"])}
    assert states == {"dagster-run": "failed", "first": "succeeded", "second": "failed"}
    (finding,) = jt.json("why", job["job"])["findings"]
    assert (finding["cause"], finding["tasks"]) == ("missing-input", ["second"]) and "orders.db" in finding["summary"]


def test_the_example_names_the_step_and_the_missing_file():
    shown = subprocess.check_output([Path(__file__).parents[2] / "examples/dagster/run.sh"], text=True)
    expected = ("the run failed", "fetched 3 orders", "converting 3 orders", "missing-input", "exchange-rates.csv")
    assert all(text in shown for text in expected), shown
