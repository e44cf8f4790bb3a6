"""A job runs under `jobtape run` as it would without it."""

import gzip
import json
import os
import random
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import JOBTAPE, is_running, needs, needs_linux, numbered_lines, python, sh, wait_for

import jobtape
from jobtape._runner.admission import admit
from jobtape._runner.plan import make_plan

RUN = ("run", "--job", "j")
RUN_LINE = shlex.join([JOBTAPE, *RUN])
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
ANY_BYTES = random.Random(1).randbytes(3_000_000) + b"\xff\xfe\0\r\n\xc3"


@pytest.fixture(autouse=True)
def existing_store(jt):
    """Or the line that tells of a new store would be in each test's stderr."""
    jt.store.mkdir()
    (jt.store / "jobtape.json").write_text('{"format": 2}')


def recorded(stream="stdout"):
    return b"".join(chunk.data for chunk in jobtape.Store().tape("j").follow(stream))


def in_shell(line, **options):
    return subprocess.run(sh(line), capture_output=True, timeout=90, **options)


def script(name, content, mode=0o755):
    Path(name).write_bytes(content)
    Path(name).chmod(mode)
    return f"./{name}"


class TestInheritance:
    def test_stdin_reaches_the_job(self, jt, both_platforms):
        assert jt(*RUN, "cat", input=ANY_BYTES).stdout == ANY_BYTES

    def test_stdin_that_the_job_leaves_is_there_for_the_next_command(self):
        assert in_shell(f"{RUN_LINE} sh -c 'read x'; cat", input=b"one\ntwo\n").stdout == b"two\n"

    def test_writer_to_stdin_finds_out_when_the_job_closes_it(self, jt):
        run = jt.start(*RUN, *sh(f"exec <&-; {UNTIL_GO}"), bufsize=0)
        with pytest.raises(BrokenPipeError):
            while True:
                run.stdin.write(bytes(4096))
        assert run.poll() is None

    def test_job_has_the_descriptors_that_it_was_given_and_none_of_ours(self, both_platforms):
        code = "import os; print([fd for fd in range(256) if os.path.exists(f'/dev/fd/{fd}')]); os.write(7, b'seven')"
        assert in_shell(f"{RUN_LINE} {shlex.join(python(code))} 7>extra").stdout == b"[0, 1, 2, 7]\n"
        assert Path("extra").read_bytes() == b"seven"

    def test_reader_of_an_inherited_pipe_sees_it_end_when_the_job_closes_it(self, jt):
        reader, writer = os.pipe()
        run = jt.start(*RUN, *python(f"import os; os.close({writer}); input()"), pass_fds=[writer])
        os.close(writer)
        with open(reader, "rb") as pipe:
            assert pipe.read() == b""
        assert run.poll() is None

    def test_closed_stdin_stays_closed(self):
        code = "import sys; print(sys.stdin)"
        assert in_shell(f"{RUN_LINE} {shlex.join(python(code))} <&-").stdout == b"None\n"

    @pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
    def test_job_finds_the_same_outputs_closed(self, closed):
        job = "sh -c 'echo out; s=$?; echo err >&2; exit $((s * 10 + $?))'"
        bare = in_shell(f"{job} {closed}")
        assert in_shell(f"{RUN_LINE} {job} {closed}").returncode == bare.returncode != 0
        assert recorded() == bare.stdout

    @pytest.mark.parametrize(("ignored", "blocked"), [("", ""), ("HUP", "USR1"), ("INT QUIT TSTP", "TERM CHLD")])
    def test_ignored_and_blocked_signals_are_inherited(self, jt, ignored, blocked):
        def prepare():
            for name in ignored.split():
                signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, [signal.Signals[f"SIG{name}"] for name in blocked.split()])

        job = python(
            "from signal import *\n"
            "print([n for n in range(1, 32) if getsignal(n) == SIG_IGN], sorted(pthread_sigmask(SIG_BLOCK, ())))"
        )
        assert jt(*RUN, *job, preexec_fn=prepare).stdout == subprocess.check_output(job, preexec_fn=prepare)

    @needs("nohup")
    def test_job_under_nohup_survives_a_hangup(self):
        line = f"exec nohup {RUN_LINE} sh -c 'kill -HUP 0; echo alive'"
        assert in_shell(line, start_new_session=True).returncode == 0
        assert recorded() == b"alive\n"

    @pytest.mark.parametrize("detach", [[], ["-d"]], ids=["attached", "detached"])
    def test_environment_gains_only_what_is_documented(self, jt, detach):
        given = {name: os.environb[name] for name in (b"PATH", b"HOME", b"JOBTAPE_SPOOL", b"TEST_OWNER")}
        given |= {b"ODD": b"\xff=\n", b"EMPTY": b""}
        jt(*RUN, *detach, "--store", jt.store, "env", "-0", env=given)
        found = dict(pair.split(b"=", 1) for pair in recorded().split(b"\0")[:-1])
        assert os.listdir(found.pop(b"PYTHONPATH")).count(b"sitecustomize.py") == 1 and found.pop(b"JOBTAPE_PIPES")
        assert found == given | {
            b"JOBTAPE_STORE": bytes(jt.store),
            b"JOBTAPE_REF": jobtape.Store().tape("j").ref.encode(),
        }

    def test_arguments_arrive_untouched(self, jt):
        words = [b"", b"a b", b"--job", b"--", b"-q", b"*", b"~", b"$HOME", b"\xff"]
        assert jt(*RUN, "--", "printf", "%s|", *words).stdout == b"|".join(words) + b"|"

    def test_script_without_a_first_line_runs_in_the_shell(self, jt):
        assert jt(*RUN, script("plain", b'echo "got $1"; exit 4\n'), "a b", status=4).stdout == b"got a b\n"


class TestPassThrough:
    def test_exact_to_pipes(self, jt, both_platforms):
        Path("data").write_bytes(ANY_BYTES)
        result = jt(*RUN, "--segment-size", "100K", *sh("cat data & seq 100000 >&2; wait"))
        assert result.stdout == recorded() == ANY_BYTES
        assert result.stderr == recorded("stderr") == numbered_lines(100_000)

    @pytest.mark.parametrize(("redirect", "kept"), [(">", b""), (">>", b"old\n")], ids=["file", "append"])
    def test_exact_to_a_file_that_others_write_before_and_after(self, redirect, kept, both_platforms):
        Path("data").write_bytes(ANY_BYTES)
        Path("out").write_bytes(b"old\n")
        in_shell(f"{{ echo before; {RUN_LINE} cat data; echo after; }} {redirect} out", check=True)
        assert Path("out").read_bytes() == kept + b"before\n" + ANY_BYTES + b"after\n"
        assert recorded() == ANY_BYTES

    @needs("gzip")
    def test_exact_for_gzip(self):
        Path("data").write_bytes(ANY_BYTES)
        in_shell(f"{RUN_LINE} gzip -c data > data.gz", check=True)
        assert gzip.decompress(Path("data.gz").read_bytes()) == gzip.decompress(recorded()) == ANY_BYTES

    def test_exact_for_a_very_long_line(self, jt):
        line = b"0123456789" * 4_000_000
        job = python("import sys; sys.stdout.buffer.write(b'0123456789' * 4_000_000)")
        assert jt(*RUN, "--segment-size", "8M", "--keep", "all", *job).stdout == recorded() == line

    def test_exact_to_a_pipe_that_does_not_block(self, jt, both_platforms):
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        run = jt.start(*RUN, "seq", 300_000, stdout=writer)
        os.close(writer)
        with open(reader, "rb") as pipe:
            assert pipe.read() == numbered_lines(300_000)
        assert run.wait() == 0

    def test_exact_for_a_reader_that_comes_long_after_the_job_has_ended(self, jt, both_platforms):
        run = jt.start(*RUN, *sh("seq 16000; touch done"))
        wait_for(lambda: Path("done").exists() and jobtape.Store().tape("j").complete)
        assert run.communicate()[0] == numbered_lines(16_000)

    def test_small_writes_that_fit_in_a_pipe_need_no_reader(self, jt):
        run = jt.start(*RUN, *sh("for n in $(seq 60); do echo $n; sleep 0.005; done"))
        assert run.wait(30) == 0
        assert run.stdout.read() == numbered_lines(60)

    def test_closed_head_ends_the_job_by_sigpipe(self, jt, both_platforms):
        run = jt.start(*RUN, "seq", 10**12)
        assert run.stdout.readline() == b"1\n"
        run.stdout.close()
        assert run.wait(30) == -signal.SIGPIPE
        assert run.stderr.read() == b""
        assert jt.attempt("j")["signal"] == signal.SIGPIPE
        held = recorded()
        assert held and numbered_lines(held.count(b"\n") + 1).startswith(held)

    def test_closed_head_leaves_stderr_and_the_exit_code_to_a_job_that_copes(self, jt, both_platforms):
        run = jt.start(*RUN, *sh("trap '' PIPE; while echo more; do :; done 2>/dev/null; echo coped >&2; exit 3"))
        run.stdout.readline()
        run.stdout.close()
        assert run.stderr.readline() == recorded("stderr") == b"coped\n"
        assert run.wait() == 3

    @pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
    def test_no_silent_loss_when_the_output_file_is_full(self, jt):
        with open("/dev/full", "wb") as full:
            result = jt(*RUN, "seq", 100_000, stdout=full, status=125)
        assert b"No space left on device" in result.stderr
        assert b"jobtape logs j/main" in result.stderr
        assert recorded() == numbered_lines(100_000)

    def test_quiet_passes_nothing(self, jt):
        result = jt(*RUN, "-q", *sh("echo out; echo err >&2"))
        assert (result.stdout, result.stderr) == (b"", b"")
        assert (recorded(), recorded("stderr")) == (b"out\n", b"err\n")

    def test_echo_passes_that_much_and_says_where_the_rest_is(self, jt, both_platforms):
        result = jt(*RUN, "--echo", "1K", "seq", 100_000)
        assert result.stdout == numbered_lines(100_000)[:1024]
        (line,) = result.stderr.strip().splitlines()
        assert line.endswith(f"jobtape logs j/main --store {jt.store} -f".encode())
        assert recorded() == numbered_lines(100_000)

    def test_echo_says_nothing_if_all_of_it_fits(self, jt):
        result = jt(*RUN, "--echo", "6", "seq", 3)
        assert (result.stdout, result.stderr) == (b"1\n2\n3\n", b"")

    def test_merge_keeps_the_exact_order(self, jt, both_platforms):
        result = jt(*RUN, "--merge", *sh("for n in $(seq 1 2 2000); do echo $n; echo $((n + 1)) >&2; done"))
        assert result.stdout == recorded() == numbered_lines(2000)
        assert list(jt.attempt("j")["streams"]) == ["stdout"]

    def test_no_stdout_gives_the_job_the_file_itself(self, jt):
        job = python("import os; os.write(1, b'data'); os.pwrite(1, b'D', 0); os.write(2, b'note')")
        with open("out", "wb") as out:
            assert jt(*RUN, "--no-stdout", *job, stdout=out).stderr == b"note"
        assert Path("out").read_bytes() == b"Data"
        assert jt.attempt("j")["streams"] == {"stderr": {"size": 4, "gaps": []}}


class TestSharedTarget:
    def test_a_line_written_in_parts_is_not_torn_by_the_other_stream(self, jt, both_platforms):
        code = "import sys\nfor n in range(3000): print('out', n); print('err', n, file=sys.stderr)"
        lines = jt(*RUN, *python(code), stderr=subprocess.STDOUT).stdout.splitlines()
        whole = [line for line in lines if re.fullmatch(rb"(out|err) \d+", line)]
        assert len(lines) == 6000 and len(whole) >= 5980  # A busy machine may pause the job within a line.

    def test_a_line_that_never_ends_does_not_hold_the_other_stream(self, jt):
        run = jt.start(*RUN, *sh("printf 'name? '; read x; echo err >&2; read x"), stderr=subprocess.STDOUT, bufsize=0)
        assert run.stdout.read(6) == b"name? "
        run.stdin.write(b"\n")
        assert run.stdout.readline() == b"err\n"


class TestEnding:
    @pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed"), (255, "failed")])
    def test_same_exit_code(self, jt, code, state):
        jt(*RUN, *sh(f"exit {code}"), status=code)
        tape = jobtape.Store().tape("j")
        assert (tape.state, tape.exit_code, tape.signal, tape.complete) == (state, code, None, True)
        wait_for(lambda: not jt.processes())

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV, signal.SIGPIPE])
    def test_same_signal(self, jt, number):
        assert jt(*RUN, *sh(f"echo last; kill -{number:d} $$"), status=-number).stdout == b"last\n"
        tape = jobtape.Store().tape("j")
        assert (tape.state, tape.exit_code, tape.signal, tape.complete) == ("failed", None, number, True)

    @pytest.mark.parametrize(
        ("program", "content", "mode", "status", "why"),
        [
            ("no-such-program", None, 0, 127, "command not found"),
            ("", None, 0, 127, "command not found"),
            ("./absent", None, 0, 127, "No such file"),
            ("/", None, 0, 126, "Is a directory"),
            ("./job", b"echo hi\n", 0o644, 126, "Permission denied"),
            ("./job", b"\x7fELF\0\0\0", 0o755, 126, "Exec format error"),
            ("./job", b"#!/no/such/shell -e\n", 0o755, 127, "interpreter '/no/such/shell' does not exist"),
            ("./job", b"#!/bin/sh\r\necho hi\r\n", 0o755, 127, "Windows line ends"),
        ],
        ids=["unknown", "empty", "absent", "folder", "mode", "binary", "interpreter", "crlf"],
    )
    def test_every_attempt_leaves_a_tape_that_says_why_it_could_not_start(
        self, jt, program, content, mode, status, why
    ):
        if content:
            script("job", content, mode)
        assert why in jt(*RUN, program, status=status).stderr.decode().splitlines()[0]
        attempt = jt.attempt("j")
        assert (attempt["state"], attempt["started"], attempt["exit_code"]) == ("failed", False, status)
        assert why in attempt["message"]


class TestDetach:
    def test_prints_the_name_and_lets_go_of_the_callers_pipes(self, jt, both_platforms):
        name = jt("run", "-d", *sh(f"cat; {UNTIL_GO}; echo done; exit 3"), timeout=30).stdout.decode().strip()
        tape = jobtape.Store().tape(name)
        assert tape.state == "running"
        Path("go").touch()
        assert b"".join(chunk.data for chunk in tape.follow()) == b"done\n"
        assert wait_for(lambda: tape.complete) and tape.exit_code == 3

    def test_tells_of_a_command_that_cannot_start(self, jt):
        assert b"command not found" in jt(*RUN, "-d", "no-such-program", status=127).stderr
        assert not jobtape.Store().tape("j").started


class TestFromPython:
    def test_returns_the_finished_tape(self, capfd, both_platforms):
        tape = jobtape.run(sh("echo out; echo err >&2; exit 3"), job="j", task="t")
        assert (tape.job, tape.task, tape.state, tape.exit_code, tape.complete) == ("j", "t", "failed", 3, True)
        assert (tape.read().data, tape.read("stderr").data) == (b"out\n", b"err\n")
        assert capfd.readouterr() == ("out\n", "err\n")

    def test_keywords_mirror_the_flags(self, jt, tmp_path, capfd):
        command = [Path("/bin/sh"), "-c", "echo out; echo err >&2"]
        tape = jobtape.run(command, store=tmp_path / "other", quiet=True, merge=True, segment_size=1024, keep="all")
        assert jobtape.Store(tmp_path / "other").tape(tape.ref).read().data == b"out\nerr\n"
        assert capfd.readouterr().out == ""

    def test_flags_may_be_truthy_or_none_and_a_pattern_compiled(self, jt):
        ready = re.compile("^up$", re.IGNORECASE)
        jobtape.run(sh("echo UP >&2; echo on"), job="j", merge=1, pty=0, quiet="yes", detach=None, ready=ready)
        assert jt("logs", "j", "--stream", "stdout", "--until", "ready").stdout == b"UP\n"
        with pytest.raises(jobtape.InvalidArgument, match="text"):
            jobtape.run(["true"], ready=re.compile(b"up"))

    def test_time_limit(self):
        tape = jobtape.run(["sleep", "1000"], time=0.1)
        assert (tape.state, tape.signal) == ("failed", signal.SIGTERM)

    def test_detach(self):
        tape = jobtape.run(sh(f"{UNTIL_GO}; echo done"), job="j", detach=True)
        assert (tape.state, tape.exit_code) == ("running", None)
        Path("go").touch()
        assert recorded() == b"done\n"
        assert wait_for(lambda: tape.complete) and tape.state == "succeeded"

    def test_command_that_cannot_start_raises_nothing(self):
        tape = jobtape.run(["no-such-program"])
        assert (tape.state, tape.started, tape.exit_code) == ("failed", False, 127)

    @pytest.mark.parametrize(
        ("command", "options", "error", "why"),
        [
            ("touch ran", {}, jobtape.InvalidArgument, "list of words"),
            ([], {}, jobtape.InvalidArgument, "list of words"),
            (["touch", "ran", "\0"], {}, jobtape.InvalidArgument, "NUL"),
            (["touch", "ran"], {"keep": "lots"}, jobtape.InvalidArgument, "lots"),
            (["touch", "ran"], {"job": "a/b"}, jobtape.InvalidArgument, "a/b"),
            (["touch", "ran"], {"jbo": "j"}, TypeError, "jbo"),
        ],
    )
    def test_wrong_call_starts_nothing(self, command, options, error, why):
        with pytest.raises(error, match=why):
            jobtape.run(command, **options)
        assert not Path("ran").exists()

    def test_refusal_by_the_supervisor_is_raised(self, jt):
        (jt.store / "jobtape.json").write_text(json.dumps({"format": 99}))
        with pytest.raises(jobtape.Refused, match="99"):
            jobtape.run(["touch", "ran"])
        assert not Path("ran").exists()

    def test_what_the_caller_printed_comes_first(self):
        code = "import jobtape; print('before'); jobtape.run(['echo', 'job']); print('after')"
        assert subprocess.check_output(python(code)) == b"before\njob\nafter\n"

    @pytest.mark.parametrize("detach", [False, True])
    def test_caller_with_closed_descriptors(self, detach):
        code = f"import jobtape; jobtape.run(['sh', '-c', 'echo err >&2'], job='j', detach={detach})"
        assert in_shell(f"{shlex.join(python(code))} <&- >&-").returncode == 0
        assert recorded("stderr") == b"err\n"

    def test_ctrl_c_lets_the_command_tidy_up_and_then_raises(self):
        job = sh("trap 'echo tidied; exit 7' INT; echo ready; while :; do sleep 0.02; done")
        code = f"import jobtape, signal; signal.signal(2, signal.default_int_handler); jobtape.run({job}, job='j')"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(python(code), start_new_session=True, **pipes) as caller:
            assert caller.stdout.readline() == b"ready\n"
            os.killpg(caller.pid, signal.SIGINT)
            assert caller.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
        assert recorded() == b"ready\ntidied\n"
        assert jobtape.Store().tape("j").exit_code == 7

    def test_exception_in_the_caller_ends_the_command_and_finishes_its_tape(self):
        job = sh(f"echo $$; kill -USR1 {os.getpid()}; exec sleep 1000")
        before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit("interrupted"))
        try:
            with pytest.raises(SystemExit, match="interrupted"):
                jobtape.run(job, job="j", quiet=True)
        finally:
            signal.signal(signal.SIGUSR1, before)
        tape = jobtape.Store().tape("j")
        assert wait_for(lambda: tape.complete) and tape.state == "failed"
        assert not is_running(int(recorded()))


@pytest.mark.parametrize(
    ("job_id", "telling"),
    [
        ("SLURM_JOB_ID", "SLURM_JOB_START_TIME"),
        ("SLURM_JOB_ID", "SLURM_CLUSTER_NAME"),
        ("LSB_JOBID", "LSB_JOBFILENAME"),
    ],
)
def test_a_scheduler_id_that_comes_round_again_makes_attempts_and_a_repeat_makes_tasks(monkeypatch, job_id, telling):
    def task(value):
        monkeypatch.setenv(telling, value)
        return admit(make_plan("run", ["prog"], "prog"))[0].start.task

    monkeypatch.setenv(job_id, "7")
    assert [task("1"), task("1"), task("2")] == ["prog", "prog.2", "prog"]


@needs_linux
def test_run_leaves_no_process_for_another_to_reap():
    code = "import os, subprocess, sys; from jobtape._system import linux; linux.adopt_orphans()"
    result = subprocess.run(
        [*python(f"{code}; subprocess.run(sys.argv[1:]); os.wait()"), JOBTAPE, *RUN, "true"], capture_output=True
    )
    assert b"ChildProcessError" in result.stderr


@needs("setpriv")
def test_a_folder_on_the_path_that_cannot_be_entered_makes_no_program_forbidden(jt):
    os.mkdir("locked", 0)
    as_anyone = ["setpriv", "--bounding-set=-all"] * (os.geteuid() == 0)
    environment = os.environ | {"PATH": f"{jt.folder}/locked:{os.environ['PATH']}"}
    result = subprocess.run([*as_anyone, JOBTAPE, "run", "--", "nosuch"], env=environment, capture_output=True)
    assert result.returncode == 127 and b"nosuch: command not found" in result.stderr
