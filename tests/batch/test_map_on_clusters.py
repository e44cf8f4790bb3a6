"""Batches on a real Slurm and a real Grid Engine of three nodes each, and on LSF's stand-ins."""

import collections
import json
import os
import re
import signal
import subprocess
import sys
import zipfile

import pytest
from support import sh, wait_for

import jobtape
from jobtape._schedulers import scheduler_named

pytestmark = pytest.mark.slow

NODE = "${SLURMD_NODENAME:-${LSB_MCPU_HOSTS%% *}}"
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture(params=["slurm", "lsf", "sge"])
def cluster(request):
    return request.getfixturevalue(request.param)


def tasks(jt, job="j"):
    return jt.json("show", job)["tasks"]


def attempts(jt, job="j"):
    return [attempt for task in tasks(jt, job) for attempt in task["attempts"]]


def finding(jt, job="j"):
    return jt.json("why", job)["findings"][0]


def states(jt, job="j"):
    result = jt("ls", job, "--json", status=None)
    return [task["state"] for task in json.loads(result.stdout or "[]")]


def running(jt, task="1"):
    """Waits for a task's attempt to be running, and returns it with the scheduler's name for its launch."""
    wait_for(lambda: states(jt)[int(task) - 1 : int(task)] == ["running"])
    attempt = jt.attempt(f"j/{task}")
    place = attempt["placement"]
    index = place["array_index"]
    if index is None:
        return attempt, place["job_id"]
    return attempt, scheduler_named(place["scheduler"]).element_id(place["job_id"], index)


def requests(jt, job="j"):
    """What each submission asked for, by the ledger."""
    pages = [zipfile.ZipFile(path).read("index.json") for path in jt.store.glob(f"jobs/{job}-*/launches/*.zip")]
    entries = (entry for page in pages for entry in json.loads(page) if entry["type"] == "submission")
    return [entry for _, entry in sorted({entry["number"]: entry for entry in entries}.items())]


class TestABadNode:
    def test_a_node_that_lacks_the_command_swallows_nothing(self, jt, cluster):
        cluster.install("align", 'sleep 0.2; echo "aligned $1"', ["n1", "n3"])
        count = 30 if cluster.on == "slurm" else 6
        result = jt("map", "--job", "j", "--on", cluster.on, "--array", f"1-{count}", "--", "align", "{}")
        assert b"align: command not found" in result.stderr and b"on n2" in result.stderr
        assert {(one["host"] == "n2", one["state"], one["started"]) for one in attempts(jt)} == {
            (True, "failed", False),
            (False, "succeeded", True),
        }
        found = finding(jt)
        assert (found["cause"], found["hosts"], found["recovered"]) == ("missing-executable", ["n2"], True)
        assert jt("logs", "j/5").stdout == b"aligned 5\n"
        assert jt("nodes", "--bad").stdout == b"n2\n"

        jt("map", "--job", "same", "--on", cluster.on, "--", "align", ":::", "a")
        jt("map", "--job", "other", "--on", cluster.on, "--", "true", ":::", "a")
        assert requests(jt, "same")[0]["resources"] == {"exclude": ["n2"]}
        assert requests(jt, "other")[0]["resources"] == {}
        jt("nodes", "--forgive", "n2")
        assert jt("nodes", "--bad").stdout == b"\n"

    def test_a_worker_hands_back_its_chunk_and_the_retries_go_elsewhere(self, jt, slurm):
        script = f"[ {NODE} != n2 ] && sleep 0.02"
        jt(
            "map",
            "--job",
            "j",
            "--on",
            "slurm",
            "-j",
            "3",
            "--cpus",
            "4",
            "--retries",
            "1",
            "--array",
            "1-30",
            "--",
            *sh(script),
        )
        by_host = collections.Counter((one["host"], one["state"]) for one in attempts(jt))
        assert by_host["n2", "failed"] == 3 and by_host["n1", "succeeded"] + by_host["n3", "succeeded"] == 30
        assert [node["host"] for node in jt.json("nodes", "j") if node["excluded"]] == ["n2"]

    def test_a_task_that_fails_everywhere_blames_no_host(self, jt, slurm):
        jt(
            "map",
            "--job",
            "j",
            "--on",
            "slurm",
            "--retries",
            "2",
            "--",
            *sh("[ {} != b ] || nosuch"),
            ":::",
            *"abc",
            status=1,
        )
        assert sorted(one["host"] for one in tasks(jt)[1]["attempts"]) == ["n1", "n2", "n3"]
        assert jt("nodes", "--bad").stdout == b"\n"

    def test_redo_runs_only_what_failed_and_elsewhere(self, jt, slurm):
        script = f"[ {{}} = a ] || [ -e failed-on ] || {{ echo {NODE} > failed-on; exit 1; }}"
        jt("map", "--job", "j", "--on", "slurm", "--", *sh(script), ":::", "a", "b", status=1)
        jt("redo", "j", "--mem", "200M")
        first, second = tasks(jt)
        assert len(first["attempts"]) == 1 and len({one["host"] for one in second["attempts"]}) == 2
        assert requests(jt)[1]["resources"]["memory_bytes"] == 200 << 20
        jt("redo", "j/1", "j/2", "--cpus", "2")
        asked = {one["launches"][0][0][0]: one["resources"] for one in requests(jt)[2:]}
        assert [(asked[task]["cpus"], asked[task].get("memory_bytes")) for task in (0, 1)] == [
            (2, None),
            (2, 200 << 20),
        ]


class TestAttemptsThatNeverStart:
    def check(self, jt, cause, words, count=None):
        assert {(one["started"], one["complete"]) for one in attempts(jt)} == {(False, True)}
        found = finding(jt)
        assert found["cause"] == cause and words in json.dumps(found)
        assert count in (None, len(attempts(jt)))

    def test_a_refused_submission(self, jt, cluster):
        result = jt("map", "--job", "j", "--on", cluster.on, "--queue", "nosuch", "--", "true", ":::", *"ab", status=1)
        assert b"refused" in result.stderr and states(jt) == ["failed", "failed"]
        self.check(jt, "unknown", "nosuch", count=2)

    def test_a_setup_that_fails_everywhere_stops_the_batch(self, jt, slurm):
        options = ("--on", "slurm", "-j", "1", "--chunk", "150", "--setup", "nosuchmodule load R", "--array", "1-120")
        result = jt("map", "--job", "j", *options, "--", "true", status=1)
        assert b"nothing starts anywhere" in result.stderr
        assert sorted(one["host"] for one in tasks(jt)[0]["attempts"]) == ["n1", "n2", "n3"]
        self.check(jt, "missing-executable", "nosuchmodule")

    def test_setup_reaches_the_tasks(self, jt, cluster):
        setup = """export GREETING='it'"'"'s $(here)'; PYTHONHOME=/nowhere; export PYTHONHOME"""
        jt("map", "--job", "j", "--on", cluster.on, "--setup", setup, "--", "printenv", ":::", "GREETING")
        assert jt("logs", "j").stdout == b"it's $(here)\n"

    def test_slurm_stores_neither_the_setup_nor_the_key_and_both_pass_export_none(self, jt, slurm):
        options = ("--on", "slurm", "--engine-arg=--export=NONE", "--setup", "export K=opensesame")
        jt("map", "--job", "j", *options, "-d", "--", *sh(f'{UNTIL_GO}; [ "${{K#open}}" = sesame ]'), ":::", "a")
        (job_id,) = wait_for(lambda: subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split())
        subprocess.run(["scontrol", "write", "batch_script", job_id, "script"], check=True)
        (jt.folder / "go").touch()
        jt("wait", "j")
        assert "jobtape._batch.worker.process" in (stored := (jt.folder / "script").read_text())
        assert "opensesame" not in stored and not re.search("[0-9a-f]{64}", stored)

    def test_a_working_folder_that_the_nodes_lack(self, jt, slurm):
        (folder := slurm.local / "login-only").mkdir(parents=True)
        jt("map", "--job", "j", "--on", "slurm", "--exclude", "n[2-3]", "--", "true", ":::", "a", cwd=folder, status=1)
        self.check(jt, "missing-input", str(folder), count=1)
        assert attempts(jt)[0]["host"] == "n1"

    def test_a_store_that_the_nodes_cannot_see(self, jt, slurm, monkeypatch):
        monkeypatch.setenv("JOBTAPE_STORE", store := str(slurm.local / f"store-{os.getpid()}"))
        jt("map", "--job", "j", "--on", "slurm", "--exclude", "n2,n3", "--", "true", ":::", "a", status=1)
        self.check(jt, "filesystem", store, count=1)

    def test_an_output_folder_that_the_nodes_cannot_see(self, jt, slurm, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", state := str(slurm.local / "state"))
        jt("map", "--job", "j", "--on", "slurm", "--exclude", "n2,n3", "--", "true", ":::", "a", status=1)
        self.check(jt, "filesystem", state, count=1)

    @pytest.mark.parametrize(("missing", "cause"), [("python", "missing-executable"), ("jobtape", "missing-library")])
    def test_a_python_or_a_jobtape_that_the_nodes_lack(self, jt, slurm, missing, cause):
        hidden = slurm.local / f"{missing}-{os.getpid()}"
        hidden.parent.mkdir(exist_ok=True)
        hidden.symlink_to(sys.prefix if missing == "python" else os.path.dirname(jobtape.__path__[0]))
        moved = f"sys.executable = '{hidden}/bin/python'"
        if missing == "jobtape":
            moved = f"sys.path[:] = [p.replace({os.readlink(hidden)!r}, '{hidden}') for p in sys.path]"
        code = f"import sys; {moved}; from jobtape._cli import main; main()"
        words = ["map", "--job", "j", "--on", "slurm", "--exclude", "n2,n3", "--", "true", ":::", "a"]
        assert subprocess.run([sys.executable, "-c", code, *words], capture_output=True).returncode == 1
        self.check(jt, cause, missing, count=1)

    @pytest.mark.parametrize("by", ["jobtape", "scancel"])
    def test_a_cancel_while_pending(self, jt, slurm, by):
        driver = jt.start("map", "--job", "j", "--on", "slurm", "--engine-arg=--hold", "--", "true", ":::", "a", "b")
        wait_for(lambda: states(jt) and all("Held" in (task["reason"] or "") for task in jt.json("ls", "j")))
        assert states(jt) == ["pending", "pending"] and b"Held" in jt("ls", "j").stdout
        jt("stop", "j") if by == "jobtape" else slurm.run("scancel", "--user=root")
        assert driver.wait() == 1 and states(jt) == ["cancelled", "cancelled"]
        self.check(jt, "cancelled", "before it started", count=2)
        assert not slurm.run("squeue", "-h")


class TestKills:
    def test_ctrl_c_cancels_the_launches_and_keeps_the_logs(self, jt, cluster):
        command = sh("echo began; exec sleep 60")
        driver = jt.start(
            "map", "--job", "j", "--on", cluster.on, "-j", "1", "--chunk", "1", "--", *command, ":::", *"ab"
        )
        running(jt)
        driver.send_signal(signal.SIGINT)
        assert driver.wait() == -signal.SIGINT and states(jt) == ["cancelled", "cancelled"]
        assert jt("logs", "j/1").stdout == b"began\n"

    def test_a_launch_that_someone_cancels_is_not_tried_again(self, jt, slurm):
        driver = jt.start(
            "map", "--job", "j", "--on", "slurm", "-j", "1", "--retries", "2", "--", "sleep", ":::", "60", "60"
        )
        slurm.run("scancel", running(jt)[1])
        assert driver.wait() == 1 and states(jt) == ["cancelled", "cancelled"]
        assert len(attempts(jt)) == 1 and finding(jt)["cause"] == "cancelled"

    def test_a_requeue_makes_a_new_attempt_of_only_what_was_unfinished(self, jt, cluster):
        script = f"echo {{}} >> ran; [ {{}} = a ] || {UNTIL_GO}"
        driver = jt.start("map", "--job", "j", "--on", cluster.on, "-j", "1", "--", *sh(script), ":::", *"abc")
        if cluster.on == "sge":  # It gives a worker no warning, and so no time to store the tapes that it holds.
            wait_for(lambda: states(jt)[:1] == ["succeeded"])
        cluster.requeue(running(jt, "2")[1])
        # Grid Engine may start the new run before it has killed the old one.
        wait_for(lambda: [one["state"] for one in tasks(jt)[1]["attempts"]] == ["failed", "running"])
        (jt.folder / "go").touch()
        assert driver.wait() == 0
        ran = sorted((jt.folder / "ran").read_text().split())
        # Grid Engine kills one process after another, so a worker may start the next task before its own turn comes.
        assert ran == list("abbc") or (cluster.on == "sge" and ran == list("abbcc"))
        assert [one["state"] for one in tasks(jt)[1]["attempts"]] == ["failed", "succeeded"]
        assert len(requests(jt)) == 1 and finding(jt)["recovered"]

    @pytest.mark.parametrize("requeues", [True, False])
    def test_a_dead_node(self, jt, slurm, requeues):
        options = ["--ship-every", "0.1"] + ([] if requeues else ["--engine-arg=--no-requeue", "--retries", "1"])
        driver = jt.start(
            "map", "--job", "j", "--on", "slurm", *options, "--", *sh(f"echo began; {UNTIL_GO}"), ":::", "a"
        )
        attempt, launch = running(jt)
        wait_for(lambda: jt("logs", "j").stdout)
        slurm.kill_node(attempt["host"])
        (jt.folder / "go").touch()
        slurm.declare_down(attempt["host"])
        if requeues:
            slurm.hurry(launch)
        assert driver.wait() == 0
        assert [(one["state"], one["host"] == attempt["host"]) for one in attempts(jt)] == [
            ("lost", True),
            ("succeeded", False),
        ]
        assert jt("logs", "j/1@1").stdout == b"began\n"
        assert (finding(jt)["cause"], finding(jt)["hosts"]) == ("node-failure", [attempt["host"]])
        assert list(jt.store.glob("nodes/*/*"))  # Later batches avoid it too.
        assert jt("nodes", "--bad").stdout.decode() == attempt["host"] + "\n"

    @pytest.mark.parametrize("tracking", ["slurm", "full_slurm"])
    def test_out_of_memory_gets_twice_the_request(self, jt, request, tracking):
        request.getfixturevalue(tracking)
        code = "import time; held = b'x' * (210 << 20); time.sleep(2.5)"
        options = ("--on", "slurm", "--mem", "200M", "--retries", "1")
        jt("map", "--job", "j", *options, "--", sys.executable, "-c", code, ":::", "a")
        assert [one["resources"]["memory_bytes"] >> 20 for one in requests(jt)] == [200, 400]
        assert finding(jt)["cause"] == "out-of-memory" and jt("nodes", "--bad").stdout == b"\n"

    @pytest.mark.parametrize("on", ["lsf", "slurm"])
    def test_a_task_that_its_launchs_limit_cuts_off_moves_for_free(self, jt, request, on):
        cluster, script = request.getfixturevalue(on), "[ -e once ] || { touch once; exec sleep 100; }"
        driver = jt.start(
            "map", "--job", "j", "--on", on, "-j", "1", "--time", "5m", "--", *sh(script), ":::", "a", "b"
        )
        cluster.expire(running(jt)[1])
        assert driver.wait() == 0 and [len(task["attempts"]) for task in tasks(jt)] == [2, 1]
        assert finding(jt)["cause"] == "time-limit"

    def test_wait_carries_on_after_the_driver_is_killed(self, jt, cluster):
        script = f"echo {{}} >> ran; {UNTIL_GO}; [ {{}} = a ] || [ -e once ] || {{ touch once; exit 1; }}"
        driver = jt.start("map", "--job", "j", "--on", cluster.on, "--retries", "1", "--", *sh(script), ":::", "a", "b")
        wait_for(lambda: states(jt) == ["running", "running"])
        driver.kill()
        driver.wait()
        assert jt.json("ls")[0]["no_driver"]
        (jt.folder / "go").touch()
        jt("wait", "j")
        assert sorted((jt.folder / "ran").read_text().split()) == ["a", "b", "b"]


class TestSubmitting:
    def test_arrays_are_split_at_the_clusters_limit(self, jt, lsf):
        lsf.configure(max_array_size=2)
        jt("map", "--job", "j", "--on", "lsf", "--array", "1-5", "--", "true")
        assert [len(one["launches"]) for one in requests(jt)] == [2, 2, 1]

    def test_a_submission_with_no_answer_is_looked_up_before_it_is_sent_again(self, jt, lsf):
        lsf.configure(trouble="deaf")
        jt("map", "--job", "j", "--on", "lsf", "--", *sh("echo {} >> ran"), ":::", "a")
        assert (jt.folder / "ran").read_text() == "a\n" and len(list(lsf.folder.glob("jobs/*"))) == 1

    def test_an_sbatch_that_outlives_its_driver_runs_nothing_twice(self, jt, slurm, fake_command):
        sbatch = f'{slurm.folder}/bin/sbatch "$@"'
        late = f"cat > script; touch held; until [ -e ran ]; do sleep 0.05; done; {sbatch} < script > id"
        fake_command("sbatch", f"[ -e held ] && exec {sbatch}; {late}")
        driver = jt.start("map", "--job", "j", "--on", "slurm", "--", *sh(f"echo {{}} >> ran; {UNTIL_GO}"), ":::", "a")
        wait_for((jt.folder / "held").exists)
        driver.kill()
        heir = jt.start("wait", "j")
        late_id = wait_for(lambda: (jt.folder / "id").exists() and (jt.folder / "id").read_text().strip())
        wait_for(lambda: late_id not in slurm.run("squeue", "-h", "-o", "%F").split())
        (jt.folder / "go").touch()
        assert heir.wait() == 0 and (jt.folder / "ran").read_text() == "a\n"

    def test_an_array_is_made_smaller_until_a_sites_limit_lets_it_in(self, jt, slurm, fake_command):
        refusal = "sbatch: error: QOSMaxSubmitJobPerUserLimit"
        too_many = f'case "$*" in *array=0-[2-9]*) echo {refusal} >&2; exit 1;; esac'
        fake_command("sbatch", f'{too_many}; exec {slurm.folder}/bin/sbatch "$@"')
        jt("map", "--job", "j", "--on", "slurm", "--array", "1-4", "--", "true")
        assert [len(one["launches"]) for one in requests(jt)] == [4, 2, 2] and len(attempts(jt)) == 4

    def test_garbled_replies_do_not_end_the_driver(self, jt, lsf):
        driver = jt.start("map", "--job", "j", "--on", "lsf", "--", *sh(UNTIL_GO), ":::", "a")
        running(jt)
        lsf.configure(trouble="garbled")
        assert b"still trying" in next(line for line in driver.stderr if b"created" not in line)
        lsf.configure(trouble=None)
        (jt.folder / "go").touch()
        assert driver.wait() == 0

    def test_run_on_a_cluster_passes_output_and_status_through(self, jt, cluster):
        result = jt("run", "--on", cluster.on, "--", *sh("echo '{}'; echo err >&2; exit 7"), status=7)
        assert result.stdout == b"{}\n" and b"\nerr\n" in result.stderr
        assert jt.attempt("last")["host"] in cluster.nodes

    def test_a_missing_scheduler_is_one_line(self, jt, monkeypatch):
        monkeypatch.setenv("PATH", "/nowhere")
        assert "sbatch" in jt.error("map", "--on", "slurm", "--", "true", ":::", "a")
        assert not jt.store.exists()
