"""Ray's own, unmodified clients against the server. Both run in a network namespace that has only loopback."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest
from serving import serve
from support import JOBTAPE, needs, needs_root, numbered_lines, wait_for
from tapes import Taping, record

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
    pytest.mark.skipif(not shutil.which("ip", path=_PATH), reason="needs ip"),
    needs("unshare", "nsenter"),
    needs_root,
]

_CLIENT = """
import asyncio, json, ray.job_submission as jobs
client = jobs.JobSubmissionClient()
async def tail(): return "".join([text async for text in client.tail_job_logs("ranks")])
try: client.stop_job("ranks")
except RuntimeError as error: refusal = str(error)
print(json.dumps([
    {job.metadata["jobtape_job"]: client.get_job_status(job.submission_id).value for job in client.list_jobs()},
    client.get_job_logs("ranks"), asyncio.run(tail()), client.get_job_logs("long"), refusal,
]))
"""


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Starts a command beside the server, set up as docs/http.md says."""
    record("first")
    isolate = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    server = serve(program=JOBTAPE, within=isolate, env=os.environ | {"PATH": _PATH})
    (tmp_path / "token").write_text(server.token)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", server.address)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    enter = ["nsenter", f"--net=/proc/{server.process.pid}/ns/net"]
    yield lambda *command: subprocess.Popen([*enter, *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    server.stop()


def test_the_command_line(client, jt):
    def ray_job(*arguments):
        return client(os.path.join(os.path.dirname(sys.executable), "ray"), "job", *arguments)

    config = json.dumps({"metadata": {"job_submission_id": "raysubmit_7"}})
    script = r"printf 'caf\303\251 \377\n'; read line; seq 2000; exit 3"
    inside_ray = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": config}
    run = jt.start("run", "--segment-size", "1K", "--", "sh", "-c", script, env=inside_ray)
    run.stdout.readline()
    wait_for(lambda: jt("ls", "ray-raysubmit_7", status=None).returncode == 0)
    assert b"submission_id='raysubmit_7'" in ray_job("list").communicate()[0]
    assert b"RUNNING" in ray_job("status", "raysubmit_7").communicate()[0]
    follower = ray_job("logs", "-f", "raysubmit_7")
    assert "café \ufffd\n".encode() in follower.stdout
    run.communicate(b"\n")
    rest = follower.stdout.read()
    assert rest.startswith(numbered_lines(2000)) and b"Job 'raysubmit_7' failed" in rest and follower.wait() == 0


def test_the_python_client(client):
    record("ranks", "r0", b"zero\n")
    record("ranks", "r1", b"one\n", "cancelled")
    record("run #1, 5%41?", state="failed")
    Taping("long", segment_size="1M").write(b"x" * (5 << 20)).finish()
    output = client(sys.executable, "-c", _CLIENT).communicate()[0]
    states, logs, tail, long, refusal = json.loads(output.splitlines()[-1])
    assert states == {"first": "SUCCEEDED", "ranks": "STOPPED", "run #1, 5%41?": "FAILED", "long": "SUCCEEDED"}
    assert logs == tail == "[r0] zero\n[r1] one\n" and long == "x" * (5 << 20) and "read-only" in refusal
