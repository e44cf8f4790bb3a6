"""Batches on a real Ray cluster of two nodes, and `jobtape run` under its Jobs server."""

import json
import os
import shlex
import signal
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest
from launching import Launcher
from support import JOBTAPE, is_running, numbered_lines, python, sh, wait_for

from jobtape._jobs.catalog import open_catalog
from jobtape._schedulers import engine_named
from jobtape._web.ray import details
from jobtape._web.shared_store import SharedStore

pytest_plugins = ["ray_fixtures"]
pytestmark = pytest.mark.slow

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"
ON_WORKER = "resource:worker=1"


def attempts(jt, job="j"):
    shown = jt("show", job, "--json", status=None).stdout
    return [attempt for task in json.loads(shown)["tasks"] for attempt in task["attempts"]] if shown else []


def holder_of(path):
    """The nodes have pids of their own, so a process there is found by a file that it holds open."""

    def holder():
        for process in psutil.process_iter(["name", "open_files"]):
            if process.info["name"] == "sleep" and str(path) in [one.path for one in process.info["open_files"] or ()]:
                return process

    return wait_for(holder, timeout_s=60)


class TestTheEngine:
    def test_a_map_fills_the_cluster_and_outlives_its_driver_and_a_node(self, jt, ray, tmp_path):
        script = f"echo $TEST_RAY_NODE; touch up$0; {UNTIL_GO}"
        options = ("--on", "ray", "--job", "j", "--retries", 1, "--ship-every", "0.2s", "--array", "1-12")
        driver = jt.start("map", *options, "--", *sh(script), "{}")
        wait_for(lambda: sum(one["streams"].get("stdout", {}).get("size", 0) > 0 for one in attempts(jt)) == 4, 60)
        driver.kill()
        ray.kill_worker()
        (tmp_path / "go").touch()
        jt("wait", "j")

        lost = [one for one in attempts(jt) if one["state"] != "succeeded"]
        (head,) = {one["host"] for one in attempts(jt) if one["state"] == "succeeded"}
        (worker,) = {one["host"] for one in lost}
        assert len(lost) == 2 and len(attempts(jt)) == 14 and head != worker
        assert jt("logs", f"@{lost[0]['id']}").stdout == b"worker\n"
        finding = jt.json("why", "j")["findings"][0]
        assert (finding["cause"], finding["hosts"], finding["recovered"]) == ("node-failure", [worker], True)

    def test_run_ends_as_its_command_did_where_it_was_sent(self, jt, ray, monkeypatch):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "the caller's")
        script = 'echo "$TEST_RAY_NODE $CUDA_VISIBLE_DEVICES"; grep SigBlk /proc/self/status; exit 3'
        result = jt("run", "--on", "ray", "--engine-arg", ON_WORKER, "--", *sh(script), status=3)
        assert result.stdout.split() == [b"worker", b"SigBlk:", b"0" * 16]

    def test_ctrl_c_ends_children_and_keeps_last_words(self, jt, ray, tmp_path):
        script = "trap 'echo last words; exit 1' TERM; setsid sleep 300 >held & wait"
        driver = jt.start("run", "--on", "ray", "--job", "j", "--", *sh(script))
        child = holder_of(tmp_path / "held")
        wait_for(lambda: jt.json("ls", "j")[0]["state"] == "running")
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == -signal.SIGINT
        assert jt("logs", "j").stdout == b"last words\n" and jt.attempt("j")["state"] == "cancelled"
        wait_for(lambda: not is_running(child.pid))

    def test_a_cancel_ends_a_child_that_left_the_launchs_group(self, ray, tmp_path):
        launcher = Launcher(engine_named("ray"), tmp_path / "out")
        ticket = launcher.submit(f"setsid sleep 300 >{tmp_path}/held & wait")
        child = holder_of(tmp_path / "held")
        launcher.engine.cancel(ticket, [0])
        assert launcher.endings(ticket)[0].verdict == "cancelled" and not is_running(child.pid)

    def test_a_node_that_lacks_our_folders_says_so_through_ray(self, jt, ray, tmp_path, monkeypatch):
        (private := tmp_path / "private").mkdir()
        monkeypatch.setenv("XDG_STATE_HOME", str(private / "state"))
        mount = f'mount -t tmpfs none {private} && mkdir {private}/work && cd {private}/work && exec "$@"'
        command = [JOBTAPE, "run", "--on", "ray", "--job", "j", "--", "true"]
        assert subprocess.run(["unshare", "--mount", *sh(mount), "sh", *command]).returncode == 125
        finding = jt.json("why", "j")["findings"][0]
        assert finding["cause"] == "missing-input" and "cannot enter the working folder" in finding["summary"]
        assert jt.attempt("j")["started"] is False and b"the launch began on" in jt("logs", "j").stdout

    def test_a_launch_ends_with_its_time_limit_or_rays_worker_and_is_not_run_again(self, ray, tmp_path):
        launcher = Launcher(engine_named("ray"), tmp_path / "out")
        late = launcher.submit("sleep 300", time_s=0.2)
        orphan = launcher.submit(f"echo once >>{tmp_path}/runs; sleep 300 >{tmp_path}/held; true")
        child = holder_of(tmp_path / "held")
        next(one for one in child.parents() if one.name().startswith("ray::")).kill()
        assert "WorkerCrashedError" in launcher.endings(orphan)[0].text
        wait_for(lambda: not is_running(child.pid))
        assert (tmp_path / "runs").read_text() == "once\n"
        assert launcher.endings(late)[0].verdict == "time-limit"

    def test_a_missing_token_gets_one_line(self, jt, ray, monkeypatch):
        monkeypatch.delenv("RAY_AUTH_TOKEN_PATH")
        assert "set RAY_AUTH_TOKEN_PATH" in jt.error("map", "--on", "ray", "--", "echo", ":::", "a")

    def test_a_closed_port_gets_one_line(self, jt, ray, monkeypatch):
        monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
        assert "no Ray cluster answers at 127.0.0.1:1" in jt.error("run", "--on", "ray", "--", "true", status=125)

    def test_with_no_cluster_it_starts_none(self, jt, ray, monkeypatch, tmp_path):
        monkeypatch.delenv("RAY_ADDRESS")
        monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
        alone = ["unshare", "--pid", "--fork", "--mount-proc", JOBTAPE, "map", "--on", "ray", "--", "echo", ":::", "a"]
        result = subprocess.run(alone, capture_output=True, text=True)
        (line,) = result.stderr.splitlines()
        assert result.returncode == 2 and "no Ray cluster runs on this host; set RAY_ADDRESS" in line
        assert not list(tmp_path.glob("ray/session*"))


class RayJob:
    """Through the Jobs server's HTTP routes, which spares each call the start-up of Ray's command line."""

    def __init__(self, ray, command, options=(), redirect="", on="head", **variables):
        self._ray, self.id = ray, os.urandom(4).hex()
        self.ref = f"ray-{self.id}"
        variables |= {name: os.environ[name] for name in ("JOBTAPE_STORE", "JOBTAPE_SPOOL", "TEST_OWNER")}
        job = {"entrypoint": shlex.join([JOBTAPE, "run", *options, "--", *command]) + redirect}
        job |= {"submission_id": self.id, "entrypoint_resources": {on: 1}, "runtime_env": {"env_vars": variables}}
        self._call("", json.dumps(job).encode())

    def log(self):
        return self._call(f"{self.id}/logs")["logs"]

    def stop(self):
        self._call(f"{self.id}/stop", b"")

    def end(self):
        return wait_for(lambda: (job := self._call(self.id))["status"] not in ("PENDING", "RUNNING") and job, 60)

    def _call(self, path, body=None):
        token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip()
        request = urllib.request.Request(f"{self._ray.dashboard}/api/jobs/{path}", body)
        request.add_header("Authorization", f"Bearer {token}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)


class TestInARayJob:
    def test_rays_log_is_bounded_and_its_report_has_the_finding(self, jt, ray):
        code = "for number in range(1, 100_001): print(number)\nimport no_such_module"
        job = RayJob(ray, python(code), RAY_ROTATION_MAX_BYTES="65536", RAY_ROTATION_BACKUP_COUNT="3")
        end, log = job.end(), job.log()
        assert (end["status"], end["driver_exit_code"]) == ("FAILED", 1)
        assert "jobtape: missing-library: " in end["message"] and f"jobtape why {job.ref}" in end["message"]
        assert "Traceback (most recent call last)" in end["message"]
        assert 65536 < len(log) < 70000 and f"for the rest: jobtape logs {job.ref}" in log
        kept = jt("logs", job.ref, "--stream", "stdout").stdout
        assert kept.startswith(b"1\n2\n") and b"\n100000\nTraceback" in kept and 3 << 16 <= len(kept) <= 5 << 16

    def test_output_that_the_entrypoint_sends_elsewhere_stays_whole(self, ray, tmp_path):
        redirect = f" >{tmp_path}/data"
        job = RayJob(ray, sh(r"printf '\377'; seq 9999"), redirect=redirect, RAY_ROTATION_MAX_BYTES="1024")
        assert job.end()["status"] == "SUCCEEDED"
        assert (tmp_path / "data").read_bytes() == b"\xff" + numbered_lines(9999)

    def test_invalid_bytes_reach_the_tape_and_do_not_break_rays_view(self, jt, ray):
        job = RayJob(ray, sh(r"printf 'a\377b \303\251 \303'"))
        assert job.end()["status"] == "SUCCEEDED" and "a\ufffdb é \ufffd" in job.log()
        assert jt("logs", job.ref).stdout == b"a\xffb \xc3\xa9 \xc3"

    @pytest.mark.parametrize(("rest", "status"), [("", 0), ("; false", 3)])
    def test_only_an_entrypoint_that_was_recorded_whole_is_confirmed(self, jt, ray, rest, status):
        job = RayJob(ray, ["true"], redirect=rest)
        job.end()
        jt("wait", job.ref, status=status)

    def test_a_stop_leaves_a_whole_tape(self, jt, ray, tmp_path):
        job = RayJob(ray, sh(f"trap 'echo last words; exit 1' TERM; touch {tmp_path}/up; sleep 300 & wait"))
        wait_for((tmp_path / "up").exists, 60)
        job.stop()
        assert job.end()["status"] == "STOPPED"
        assert jt.attempt(job.ref)["complete"] and jt("logs", job.ref).stdout == b"last words\n"
        assert jt.json("why", job.ref)["findings"][0]["cause"] == "cancelled"
        assert [one["state"] for one in jt.json("ls")] == ["cancelled"]

    def test_a_stop_reads_as_cancelled_and_rays_log_has_the_end(self, jt, ray, tmp_path):
        script = f"trap 'exit 0' TERM; seq 9999; touch {tmp_path}/up; sleep 300 & wait"
        job = RayJob(ray, sh(script), RAY_ROTATION_MAX_BYTES="1024")
        wait_for((tmp_path / "up").exists, 60)
        job.stop()
        assert job.end()["status"] == "STOPPED" and "\n1\n2\n" in job.log() and "  9999\n" in job.log()
        assert [one["state"] for one in jt.json("ls")] == ["cancelled"]
        assert details(SharedStore(open_catalog(None, None)), job.id)["status"] == "STOPPED"

    def test_the_log_outlives_the_node(self, jt, ray):
        job = RayJob(ray, sh("seq 1000; sleep 300"), ["--ship-every", "0.2s"], on="worker")
        wait_for(lambda: list(jt.store.glob("jobs/*/tasks/*/*/stdout/*.zst")), 60)
        ray.kill_worker()
        jt.spool.rename(jt.folder / "gone")
        assert job.end()["status"] == "FAILED"
        assert not jt.attempt(job.ref)["complete"]
        assert (kept := jt("logs", job.ref).stdout) and numbered_lines(1000).startswith(kept)


def test_the_example_runs_a_sweep_and_a_job(ray, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(JOBTAPE)}:{os.environ['PATH']}")
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", ray.dashboard)
    shown = subprocess.check_output([Path(__file__).parents[2] / "examples/ray/sweep.sh"], text=True)
    sweep, job = shown.split("== one command")
    assert sweep.count("pi is about 3.1") == 3 and "ZeroDivisionError" in sweep
    assert "jobtape: exception: " in job and job.endswith("ZeroDivisionError: division by zero\n")
