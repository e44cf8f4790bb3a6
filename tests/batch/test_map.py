"""Batches on the local engine."""

import json
import os
import re
import shutil
import signal
import subprocess
import zipfile

import psutil
import pytest
from stores import kill_all
from support import JOBTAPE, needs, numbered_lines, python, sh, wait_for

import jobtape
from jobtape._base.settings import Location
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.summaries import elapsed, spans_us

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
AWKWARD = ["a b", "it's", '"q"', "$(touch made)", "`touch made`", "x\ny", "-n", "*", "\\", "", "{}", "é\udcff"]


def run_map(jt, *arguments, **options):
    return jt("map", "--job", "j", *arguments, **options)


def states(jt):
    return [task["state"] for task in json.loads(jt("ls", "j", "--json", status=None).stdout or "[]")]


def outputs(stream="stdout"):
    return [
        b"".join(chunk.data for chunk in task.attempts()[-1].follow(stream))
        for task in jobtape.Store().job("j").tasks()
    ]


def attempt_counts(jt):
    return [len(task["attempts"]) for task in jt.json("show", "j")["tasks"]]


def ran(jt):
    return sorted((jt.folder / "ran").read_text().split()) if (jt.folder / "ran").exists() else []


def worker_of(jt):
    start = max(jt.store.glob("jobs/*/tasks/*/*/start.json"))
    return psutil.Process(json.loads(start.read_bytes())["supervisor"]["pid"])


class TestRecording:
    def test_short_long_and_loud_tasks_are_all_exact(self, jt, both_platforms):
        script = "echo {#} >&2; case {} in long) echo a; sleep 0.3; echo b;; *) seq {};; esac"
        run_map(jt, "-j", "1", "--", *sh(script), ":::", "0", "3", "long", "5", "7", "300000", "9000")
        assert outputs() == [b"", numbered_lines(3), b"a\nb\n", *map(numbered_lines, (5, 7, 300000, 9000))]
        assert outputs("stderr") == [b"%d\n" % number for number in range(1, 8)]
        assert not os.listdir(jt.spool) and not os.listdir(jt.folder / "state/jobtape/launches")

    @pytest.mark.slow
    def test_small_tapes_end_up_in_one_pack_that_unzip_can_read(self, jt):
        run_map(jt, "--array", "1-300", "--", *sh("echo {}; [ {} != 7 ] || sleep 0.2"))
        (pack,) = jt.store.glob("jobs/*/*.zip")
        assert zipfile.ZipFile(pack).testzip() is None and not list(jt.store.glob("jobs/*/tasks"))
        assert jt("logs", "j/256").stdout == b"256\n" and jt("grep", "^7$", "j").stdout.endswith(b"7\n")

    def test_recording_options_reach_each_task(self, jt):
        options = ("--merge", "--ready", "up", "--watch", "own.log", "--keep", "8K", "--pty")
        run_map(jt, *options, "--", *sh("[ -t 1 ] && echo up >&2; seq 9000; echo w > own.log"), ":::", "a")
        attempt = jt.attempt("j")
        assert attempt["ready_time"] and attempt["streams"]["stdout"]["gaps"]
        assert set(attempt["streams"]) == {"stdout", "file:own.log"}

    def test_no_stdout_leaves_it_as_the_drivers(self, jt):
        assert run_map(jt, "-j", "1", "--no-stdout", "--", "echo", ":::", "a", "b").stdout == b"a\nb\n"

    def test_a_task_sees_its_own_ref_and_a_run_inside_it_stays_here(self, jt):
        run_map(jt, "--", *sh("echo $JOBTAPE_REF $JOBTAPE_LAUNCH_INDEX; cat"), ":::", "a", input=b"not for tasks")
        assert outputs() == [f"j/1@{jt.attempt('j')['id']}\n".encode()]

    def test_a_child_left_behind_does_not_hold_the_batch(self, jt):
        run_map(jt, "--", *sh("sleep 100 & echo done"), ":::", "a", timeout=30)
        assert outputs() == [b"done\n"]

    @pytest.mark.slow
    def test_j_caps_the_running_tasks(self, jt):
        driver = jt.start("map", "--job", "j", "-j", "3", "--array", "1-5", "--", *sh(UNTIL_GO))
        wait_for(lambda: states(jt) == ["running"] * 3 + ["pending"] * 2)
        assert jt.json("ls")[0]["counts"] == {"running": 3, "pending": 2}
        assert "still running" in jt.error("rm", "j") and "already has a driver" in jt.error("redo", "j")
        follower = jt.start("logs", "j/5", "-f")
        (jt.folder / "go").touch()
        assert driver.wait() == follower.wait() == 0


class TestValues:
    def test_they_reach_the_command_as_they_are(self, jt):
        run_map(jt, "--", "printf", "%s", ":::", *AWKWARD)
        assert outputs() == list(map(os.fsencode, AWKWARD))

    def test_they_are_text_to_the_shell_wherever_they_stand(self, jt):
        script = """f() { printf '%s|' {} "<{}>" '<{}>' "$(printf %s '{}')"; }; shift; f # don't {}"""
        run_map(jt, "--shell", "--", script, ":::", *AWKWARD)
        assert outputs() == [os.fsencode(f"{one}|<{one}>|<{one}>|{one}|") for one in AWKWARD]
        assert not (jt.folder / "made").exists()

    def test_the_shell_stops_at_a_failure_in_a_pipe(self, jt):
        run_map(jt, "--shell", "--", "false | cat; echo {}", ":::", "a", status=1)
        assert outputs() == [b""]

    def test_a_table_names_its_tasks(self, jt):
        (jt.folder / "t.csv").write_text("Sample ID,Reads\nliver,l.fq\nlung,u.fq\n")
        run_map(jt, "--table", "t.csv", "--name", "{sample_id}", "--", "echo", "{reads}")
        assert [(task["task"], task["values"]) for task in jt.json("ls", "j")] == [
            ("liver", {"Sample ID": "liver", "Reads": "l.fq"}),
            ("lung", {"Sample ID": "lung", "Reads": "u.fq"}),
        ]
        assert jt("logs", "j/lung").stdout == b"u.fq\n"

    def test_a_dry_run_touches_nothing(self, jt):
        result = jt("map", "--dry-run", "--each-line", "-", "--", "gzip", input=b"a b\r\n\r\nc\r\n")
        assert result.stdout == b"gzip 'a b'\ngzip c\n" and not jt.store.exists()

    @pytest.mark.slow
    def test_secrets_are_nowhere_in_clear(self, jt):
        secrets = ["hunter2hunter2", "swordfish-swordfish", "opensesame123"]
        command = [*sh('[ "${#2}" = 19 ]'), "sh", "--token", "{}", f"--password={secrets[0]}"]
        run_map(jt, "--setup", f"export A={secrets[2]}", "--", *command, ":::", secrets[1])
        jt("export", "j", "-o", "j.zip")
        for path in [jt.folder / "j.zip", *filter(lambda path: path.is_file(), jt.store.rglob("*"))]:
            assert not any(secret.encode() in path.read_bytes() for secret in secrets)
        assert jt("ls", "j", "--store", "j.zip", "--json").stdout == jt("ls", "j", "--json").stdout

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            ("-- true", "one way"),
            ("--array 1-2 -- true ::: a", "one way"),
            ("-- true :::", "no values"),
            ("-- true ::: a ::: ::: b", "number 2 has no values"),
            ("--columns a -- true ::: a ::: b", "1 name for 2 lists"),
            ("--columns lr,seed -- echo {sead} ::: a ::: b", "did you mean {seed}"),
            ("-- true ::: a :::+ b", "rows of a --table"),
            ("-- true :::: a", "with --each-line FILE"),
            ("--each-line a -- true ::::+ b", "with paste"),
            ("--array 1-1000001 -- true", "1,000,000"),
            ("--name {/} -- true ::: a/x b/x", "both be 'x'"),
            ("--mem 4000 -- true ::: a", "write a unit"),
            ("--time 4:00 -- true ::: a", "minutes to Slurm"),
            ("--on slrum -- true ::: a", "did you mean 'slurm'"),
            ("-j 0 -- true ::: a", "-j"),
            ("--exclude n1;n2 -- true ::: a", "not a host"),
            ("--keep 0 -- true ::: a", "--keep"),
        ],
    )
    def test_a_wrong_call_gets_one_line_and_leaves_nothing(self, jt, arguments, words):
        assert words in jt.error("map", *arguments.split()) and not jt.store.exists()


class TestTryingAgain:
    @pytest.mark.slow
    def test_redo_runs_exactly_what_failed(self, jt):
        result = run_map(jt, "--array", "1-100", "--", *sh("echo {} >> ran; [ $(({} % 5)) != 0 ] || cat fix"), status=1)
        assert b"missing-input" in result.stderr and b"80 succeeded, 20 failed" in result.stderr
        assert jt("ls", "j", "--state", "failed", "--indices").stdout.startswith(b"5,10,15")
        (jt.folder / "ran").rename(jt.folder / "fix")
        jt("redo", "j", cwd="/")
        assert ran(jt) == sorted(map(str, range(5, 101, 5)))
        assert b"has succeeded" in jt("redo", "last").stderr
        jt("redo", "j/1", "j/2")
        assert attempt_counts(jt)[:5] == [2, 2, 1, 1, 2]

    @pytest.mark.slow
    def test_retries_keep_each_attempt(self, jt):
        run_map(
            jt, "--retries", "2", "--", *sh("echo >> {}; wc -l < {}; [ $(wc -l < {}) = {} ]"), ":::", *"124", status=1
        )
        assert states(jt) == ["succeeded", "succeeded", "failed"] and attempt_counts(jt) == [1, 2, 3]
        assert [jt("logs", f"j/3@{number}").stdout for number in (1, 2, 3)] == [b"1\n", b"2\n", b"3\n"]

    @pytest.mark.slow
    def test_a_time_limit_is_doubled(self, jt):
        run_map(jt, "--time", "0.2", "--retries", "1", "--", "sleep", ":::", "60", status=1)
        assert [one["message"][-4:] for one in jt.json("show", "j")["tasks"][0]["attempts"]] == ["0.2s", "0.4s"]

    def test_max_fails_stops_the_rest_and_redo_takes_them_up(self, jt):
        run_map(jt, "-j", "1", "--max-fails", "2", "--array", "1-5", "--", "test", "-e", "go", status=1)
        assert states(jt) == ["failed"] * 2 + ["cancelled"] * 3
        assert "--max-fails" in jt.json("ls", "j")[4]["reason"]
        (jt.folder / "go").touch()
        jt("redo", "j")
        assert attempt_counts(jt) == [2, 2, 1, 1, 1]

    def test_max_fails_does_not_wait_for_every_task_to_fail_once(self, jt):
        options = ("-j", "1", "--retries", "1", "--max-fails", "1", "--array", "1-20")
        run_map(jt, *options, "--", *sh("echo {} >> ran; false"), status=1)
        assert ran(jt) == ["1", "1"]

    @pytest.mark.slow
    def test_redo_of_one_task_leaves_alone_those_that_failed_or_were_removed(self, jt):
        run_map(jt, "--array", "1-3", "--", *sh("echo {} >> ran; [ {} != 3 ]"), status=1)
        jt.error("redo", "j", "--mem", "4000")
        assert not jt.json("ls")[0]["no_driver"]
        jt("rm", "j/2")
        jt("redo", "j/1")
        assert (ran(jt), states(jt)) == (["1", "1", "2", "3"], ["succeeded", "failed"])

    @pytest.mark.slow
    def test_tasks_whose_pack_is_gone_are_lost_and_can_be_redone(self, jt):
        run_map(jt, "--", *sh("[ -e again ]"), ":::", "a", "b", status=1)
        for pack in jt.store.glob("jobs/*/*.zip"):
            pack.unlink()
        assert (jt.json("ls")[0]["state"], states(jt)) == ("lost", ["lost", "lost"])
        jt("wait", "j", status=1)
        assert b"missing from the store" in jt("why", "j").stderr
        next(jt.store.glob("jobs/*/roster/*")).write_text("{")
        (jt.folder / "again").touch()
        jt("redo", "j")
        assert states(jt) == ["succeeded", "succeeded"]

    def test_redo_of_a_plain_run_says_why_not(self, jt):
        jt("run", "--job", "j", "--", "true")
        assert "not started by `map`" in jt.error("redo", "j")


class TestKills:
    def start(self, jt, *options):
        script = f"echo {{}} >> ran; echo began; [ {{}} = 1 ] || {UNTIL_GO}"
        driver = jt.start("map", "--job", "j", "-j", "1", "--array", "1-3", *options, "--", *sh(script))
        wait_for(lambda: states(jt) == ["succeeded", "running", "pending"])
        return driver

    @pytest.mark.slow
    @pytest.mark.parametrize("heir", ["wait", "redo"])
    def test_another_command_carries_on_for_a_killed_driver(self, jt, heir):
        self.start(jt).kill()
        wait_for(lambda: b"no driver" in jt("ls").stdout)
        carrying = jt.start(heir, "j")
        wait_for(lambda: b"no driver" not in jt("ls").stdout)
        (jt.folder / "go").touch()
        assert carrying.wait() == 0 and ran(jt) == ["1", "2", "3"]

    @pytest.mark.slow
    def test_a_killed_worker_costs_only_the_task_in_hand(self, jt):
        driver = self.start(jt, "--retries", "1")
        worker_of(jt).kill()
        wait_for(lambda: ran(jt).count("2") == 2)
        (jt.folder / "go").touch()
        assert driver.wait() == 0 and ran(jt) == ["1", "2", "2", "3"]
        assert jt("logs", "j/2@1").stdout == b"began\n"

    def test_short_tasks_outlive_a_worker_that_never_shipped_them(self, jt):
        run_map(
            jt, "-j", "1", "--array", "1-3", "--", *sh("echo {} | tee -a ran; [ {} != 2 ] || kill -9 $PPID"), status=1
        )
        assert ran(jt) == ["1", "2", "3"] and states(jt)[::2] == ["succeeded", "succeeded"]
        assert outputs()[0] == b"1\n" and attempt_counts(jt) == [1, 1, 1]

    @pytest.mark.slow
    @pytest.mark.parametrize("how", ["ctrl-c", "stop", "stop with no driver"])
    def test_cancelling_keeps_the_logs(self, jt, how):
        driver = self.start(jt)
        if how != "stop":
            driver.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
            driver.wait()
        if how != "ctrl-c":
            jt("stop", "j")
        assert states(jt) == ["succeeded", "cancelled", "cancelled"] and jt("logs", "j/2").stdout == b"began\n"
        assert driver.wait() != 0 and ran(jt) == ["1", "2"]
        jt("rm", "j")
        assert not list(jt.store.glob("jobs/*")) and not list(jt.store.glob("recent/*"))

    @pytest.mark.slow
    def test_stop_wakes_a_driver_that_is_suspended(self, jt):
        driver = self.start(jt)
        driver.send_signal(signal.SIGSTOP)
        jt("stop", "j")
        assert driver.wait() == 1

    @pytest.mark.slow
    @pytest.mark.parametrize("is_cut_off", [False, True])
    def test_a_worker_that_ends_while_the_store_is_away_loses_nothing(self, jt, is_cut_off):
        driver = self.start(jt)
        worker, (output,) = worker_of(jt), jt.folder.glob("state/jobtape/launches/*/*.out")
        jt.store.rename("away")
        (jt.folder / "go").touch()
        wait_for(lambda: output.read_text().count("the tape is kept") == 2)
        if is_cut_off:
            worker.terminate()
            wait_for(lambda: "receipt" in output.read_text())
        os.rename("away", jt.store)
        assert driver.wait() == 0 and ran(jt) == ["1", "2", "3"] and attempt_counts(jt) == [1, 1, 1]

    @pytest.mark.slow
    def test_stopping_one_task_leaves_the_others(self, jt):
        driver = self.start(jt)
        jt("stop", "j/3")
        (jt.folder / "go").touch()
        assert driver.wait() == 1 and states(jt) == ["succeeded", "succeeded", "cancelled"]

    def test_a_warning_to_the_worker_alone_reaches_its_task_once(self, jt):
        code = (
            "import signal as s; s.pthread_sigmask(0, [10]); print(); s.sigwait([10]); print(s.sigtimedwait([10], .3))"
        )
        driver = jt.start("map", "--job", "j", "--", *python(code), ":::", "a")
        wait_for(lambda: states(jt) == ["running"] and jt("logs", "j").stdout)
        worker_of(jt).send_signal(signal.SIGUSR1)
        assert driver.wait() == 0 and outputs() == [b"\nNone\n"]

    def test_a_warning_to_every_process_reaches_a_task_in_a_group_of_its_own_once(self, jt):
        code = (
            "import os, signal as s; os.setpgid(0, 0); s.pthread_sigmask(0, [10]); print(); s.sigwait([10]);"
            "print(s.sigtimedwait([10], .5))"
        )
        driver = jt.start("map", "--job", "j", "--", *python(code), ":::", "a")
        wait_for(lambda: states(jt) == ["running"] and jt("logs", "j").stdout)
        worker = worker_of(jt)
        for process in (*worker.children(), worker):
            process.send_signal(signal.SIGUSR1)
        assert driver.wait() == 0 and outputs() == [b"\nNone\n"]

    @pytest.mark.slow
    def test_detached_it_has_a_driver_of_its_own(self, jt):
        script = f"{UNTIL_GO}; [ -e once ] || {{ touch once; exit 1; }}"
        job = jt("map", "-d", "--retries", "1", "--", *sh(script), ":::", "a").stdout.decode().strip()
        assert not jt.json("ls")[0]["no_driver"]
        follower = jt.start("logs", job, "-f")
        (jt.folder / "go").touch()
        assert follower.wait() == 0 and jt.attempt(job)["attempt"] == 2

    @pytest.mark.slow
    def test_an_export_of_a_running_batch_has_nothing_to_wait_for(self, jt):
        self.start(jt)
        jt("export", "j", "-o", "j.zip")
        assert [task["state"] for task in jt.json("ls", "j", "--store", "j.zip")] == ["succeeded", "lost"]
        jt("wait", "j", "--store", "j.zip", status=1)

    @pytest.mark.slow
    def test_gc_spares_a_batch_that_has_work_left(self, jt):
        driver = self.start(jt)
        jt("gc", "--older-than", "0s", "--max-size", "1")
        (jt.folder / "go").touch()
        assert driver.wait() == 0 and states(jt) == ["succeeded"] * 3


@needs("script")
def test_a_terminal_gets_a_progress_bar(jt):
    command = f"{JOBTAPE} map --job '[bold]j' --array 1-3 -- true"
    shown = subprocess.run(
        ["script", "-qec", command, os.devnull], capture_output=True, env=os.environ | {"TERM": "xterm"}
    )
    assert b"3/3" in shown.stdout and b"[bold]j \x1b" in shown.stdout
    assert shown.stdout.index(b"\x1b[?25h") < shown.stdout.index(b"3/3"), "a kill would leave the cursor hidden"


@pytest.mark.slow
def test_a_batch_on_an_object_store(jt, s3):
    run_map(jt, "--retries", "1", "--", *sh("echo {}; [ {} = a ] || { sleep 0.2; exit 1; }"), ":::", "a", "b", status=1)
    assert outputs() == [b"a\n", b"b\n"] and attempt_counts(jt) == [1, 2]


def test_a_host_whose_name_is_not_utf8_can_drive_a_batch(jt):
    run_map(jt, "--", "echo", "{}", ":::", "a", env=os.environ | {"SLURMD_NODENAME": "n\udcff"})
    assert [(task["state"], task["host"]) for task in jt.json("ls", "j")] == [("succeeded", r"n\xff")]


@pytest.mark.slow
def test_a_large_batch_is_listed_and_found_without_reading_the_tapes_that_succeeded(jt):
    def check(counts):
        catalog = Catalog(Location(str(jt.store)))
        (skimmed,), whole = catalog.skimmed_jobs(), catalog.job("j")
        assert skimmed.status == whole.status and whole.status.counts == counts
        assert len(skimmed.tapes) < 10 and elapsed(spans_us(skimmed)) == elapsed(spans_us(whole))

    run_map(jt, "--array", "1-500", "--", "test", "{}", "-gt", "2", status=1)
    check({"succeeded": 498, "failed": 2})
    jt("redo", "j/1", "j/9", status=1)
    jt("run", "--job", "j", "--task", "3", "--", "false", status=1)
    jt("rm", "j/4")
    jt("redo", "j/2", status=1)
    check({"succeeded": 496, "failed": 3})
    assert elapsed(spans_us(Catalog(Location(str(jt.store))).job("j"))) in jt("ls").stdout.decode().split()
    assert jt.attempt("last/7") == jt.attempt("j/7")


@pytest.mark.slow
@pytest.mark.parametrize("is_forgotten", [False, True])
def test_redo_after_everything_was_killed_runs_the_tasks_that_died(jt, is_forgotten):
    run_map(jt, "-d", "-j", "2", "--", *sh(f"touch up.{{}}; {UNTIL_GO}"), ":::", *"abc")
    wait_for(lambda: states(jt) == ["running", "running", "pending"])
    kill_all(jt.processes())
    if is_forgotten:
        shutil.rmtree(jt.folder / "state")
    (jt.folder / "go").touch()
    jt("redo", "j")
    assert attempt_counts(jt) == [2, 2, 1]
    found = jt.json("why", "j")["findings"][0]
    assert "jobtape ship" in found["advice"] and re.search("with value=[ab]", found["evidence"][-1]["text"])


def test_the_driver_and_a_later_reader_agree_on_a_task_whose_worker_was_terminated(jt):
    script = 'kill -TERM "$PPID"; exec sleep 60'
    result = run_map(jt, "--", *sh(script + " # {}"), ":::", "a", status=1)
    (task,) = jt.json("ls", "j")
    assert task["state"] == "failed" and b"1 task: 1 failed" in result.stderr
