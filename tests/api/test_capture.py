"""`jobtape.capture`, in child processes, since it takes over descriptors 1 and 2."""

import signal
import subprocess
import textwrap

import pytest
from support import numbered_lines, python, wait_for

import jobtape

PRELUDE = """
import ctypes, os, signal, subprocess, sys, threading, time
from jobtape import capture
libc = ctypes.CDLL(None)
def descriptors():
    return [os.fstat(fd)[1:3] for fd in (1, 2)]
"""


def program(code):
    return python(PRELUDE + textwrap.dedent(code))


def call(code, status=0):
    result = subprocess.run(program(code), capture_output=True, timeout=90)
    assert result.returncode == status, result.stderr.decode()
    return result


def start(code):
    caller = subprocess.Popen(program(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert caller.stdout.readline() == b"ready\n"
    return caller


def recorded(job="j", stream="stdout"):
    return b"".join(chunk.data for chunk in jobtape.Store().tape(job).follow(stream))


def test_takes_in_python_c_and_subprocesses_and_nothing_from_outside(both_platforms):
    result = call("""
        print("before")
        libc.puts(b"C before")
        with capture(job="j", task="t") as tape:
            print("python")
            subprocess.run("echo child; echo complaint >&2", shell=True)
            libc.puts(b"C")
            assert tape.state == "running"
        assert (tape.task, tape.state, tape.exit_code, tape.complete) == ("t", "succeeded", 0, True)
        print("after")
    """)
    assert (recorded(), recorded(stream="stderr")) == (b"python\nchild\nC\n", b"complaint\n")
    assert result.stdout == b"before\nC before\npython\nchild\nC\nafter\n"
    assert result.stderr.endswith(b"complaint\n")


def test_exact_when_c_code_floods_while_it_holds_the_gil(both_platforms):
    result = call("""
        data = bytes(range(256)) * 20_000
        with capture(job="j", segment_size="1M"):
            ctypes.PyDLL(None).write(1, data, len(data))
    """)
    assert result.stdout == recorded() == bytes(range(256)) * 20_000


def test_print_is_line_buffered_meanwhile_and_no_longer():
    with start("""
        with capture(job="j"):
            print("ready")
            os.read(0, 1)
        print(sys.stdout.line_buffering)
    """) as caller:
        assert jobtape.Store().tape("j").read().data == b"ready\n"
        assert caller.communicate()[0] == b"False\n"


def test_keywords_mirror_the_flags():
    result = call("""
        with capture(job="quiet", quiet=True, merge=True):
            os.write(1, b"out "), os.write(2, b"err")
        with capture(job="data", no_stdout=True):
            os.write(1, b"data"), os.write(2, b"note")
    """)
    assert (result.stdout, recorded("quiet"), recorded("data", "stderr")) == (b"data", b"out err", b"note")
    assert jobtape.Store().tape("data").streams == ["stderr"]


def test_outer_capture_has_what_an_inner_one_has(both_platforms):
    result = call("""
        with capture(job="outer"):
            print(1)
            with capture(job="inner"):
                subprocess.run(["seq", "2", "99999"])
            print(100000)
    """)
    assert recorded("inner") == numbered_lines(99_998, first=2)
    assert result.stdout == recorded("outer") == numbered_lines(100_000)


def test_threads_may_leave_out_of_order(both_platforms):
    result = call("""
        before, entered, may_leave = descriptors(), threading.Event(), threading.Event()
        def second():
            with capture(job="second"):
                entered.set()
                may_leave.wait()
                print("second alone")
        with capture(job="first"):
            print("first alone")
            (thread := threading.Thread(target=second)).start()
            entered.wait()
            print("both")
        may_leave.set()
        thread.join()
        assert descriptors() == before and not sys.stdout.line_buffering
    """)
    assert (recorded("first"), recorded("second")) == (b"first alone\nboth\n", b"both\nsecond alone\n")
    assert result.stdout == b"first alone\nboth\nsecond alone\n"


def test_no_silent_loss_when_many_threads_capture_at_once():
    call("""
        from concurrent.futures import ThreadPoolExecutor
        def work(number):
            with capture(job="j", task=str(number)) as tape:
                os.write(1, b"<%d>" % number)
            return tape.state, b"<%d>" % number in tape.read().data or bool(tape.read().gaps)
        before = descriptors()
        assert set(ThreadPoolExecutor(4).map(work, range(12))) == {("succeeded", True)}
        assert descriptors() == before
    """)
    assert jobtape.Store().job("j").counts == {"succeeded": 12}


def test_descriptors_are_restored_after_any_exception_and_the_tape_tells_which(jt):
    call("""
        before = descriptors()
        errors = {"value": ValueError("bad \\udcff"), "ctrl-c": KeyboardInterrupt(), "exit-3": SystemExit(3),
                  "exit-0": SystemExit(), "exit-text": SystemExit("no input")}
        for task, error in errors.items():
            try:
                with capture(job="j", task=task):
                    print(task, end="")
                    raise error
            except BaseException as caught:
                assert caught is error
            else:
                sys.exit("swallowed")
            assert descriptors() == before and not sys.stdout.line_buffering
    """)
    attempts = {task["task"]: task["attempts"][0] for task in jt.json("show", "j")["tasks"]}
    assert {task: (attempt["state"], attempt["exit_code"]) for task, attempt in attempts.items()} == {
        "value": ("failed", 1),
        "ctrl-c": ("failed", 1),
        "exit-3": ("failed", 3),
        "exit-0": ("succeeded", 0),
        "exit-text": ("failed", 1),
    }
    assert "ValueError: bad" in attempts["value"]["message"]
    assert all(recorded(f"j/{task}") == task.encode() for task in attempts)


def test_descriptors_are_restored_when_the_block_closed_them():
    result = call("""
        with capture(job="j"):
            os.write(1, b"inside\\n")
            os.close(1), os.close(2)
        print("after")
    """)
    assert (result.stdout, recorded()) == (b"inside\nafter\n", b"inside\n")


def test_process_with_closed_descriptors_can_capture():
    call("""
        os.closerange(0, 3)
        with capture(job="j"):
            subprocess.run(["echo", "child"])
    """)
    assert recorded() == b"child\n"


def test_refusal_leaves_the_descriptors_alone_and_the_next_capture_works():
    result = call("""
        import jobtape
        os.mkdir("newer")
        with open("newer/jobtape.json", "w") as file:
            file.write('{"format": 99}')
        try:
            with capture(store="newer"):
                print("ran")
        except jobtape.Refused:
            print("refused")
        with capture(job="j"):
            print("next")
    """)
    assert (result.stdout, recorded()) == (b"refused\nnext\n", b"next\n")


@pytest.mark.slow
def test_one_recorder_serves_many_captures_and_no_descriptor_leaks(jt):
    def census():
        return {process.pid: process.num_fds() for process in jt.processes()}

    with start("""
        for count in (1, 40):
            for _ in range(count):
                with capture(job="j", quiet=count == 1):
                    os.write(2, b".")
            print("ready", flush=True)
            os.read(0, 1)
    """) as caller:
        before = census()
        assert len(before) == 3  # The caller, its supervisor and the recorder.
        caller.stdin.write(b"\n")
        caller.stdin.flush()
        assert caller.stdout.readline() == b"ready\n"
        wait_for(lambda: (now := census()).keys() == before.keys() and all(now[pid] <= before[pid] for pid in now))
    assert jobtape.Store().tape("j").attempt == 41
    wait_for(lambda: not jt.processes())


def test_helpers_are_not_children_of_the_caller():
    result = call("""
        with capture(job="j"):
            try:
                os.wait()
            except ChildProcessError:
                print("no children")
    """)
    assert result.stdout == b"no children\n"


def test_forked_child_writes_to_the_tape_and_does_not_end_it():
    call("""
        with capture(job="j"):
            if os.fork() == 0:
                print("child")
                sys.exit(5)
            os.wait()
            print("parent")
    """)
    assert (recorded(), jobtape.Store().tape("j").state) == (b"child\nparent\n", "succeeded")


def test_forked_child_can_capture_for_itself():
    call("""
        with capture(job="j"):
            if os.fork() == 0:
                with capture(job="child"):
                    print("child")
                os._exit(0)
            assert os.wait()[1] == 0
    """)
    assert recorded("child") == recorded() == b"child\n"


def test_child_that_outlives_the_capture_neither_holds_it_nor_loses_its_output():
    result = call("""
        with capture(job="j"):
            child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        child.communicate(b"late\\n")
        sys.exit(child.returncode)
    """)
    assert result.stdout == b"late\n"
    tape = jobtape.Store().tape("j")
    wait_for(lambda: tape.complete)
    assert (tape.state, tape.read().data, tape.read().gaps) == ("succeeded", b"late\n", ())


@pytest.mark.parametrize(
    ("death", "status"),
    [("ctypes.string_at(0)", -signal.SIGSEGV), ("os.kill(os.getpid(), 9)", -signal.SIGKILL), ("os._exit(0)", 0)],
)
def test_sudden_death_leaves_a_readable_tape(jt, death, status, both_platforms):
    code = f"""
        import faulthandler
        faulthandler.enable()
        with capture(job="j"):
            print("last words")
            {death}
    """
    assert call(code, status).stdout == recorded() == b"last words\n"
    assert (b"Segmentation fault" in recorded(stream="stderr")) == (status == -signal.SIGSEGV)
    wait_for(lambda: not jt.processes())
    attempt = jt.attempt("j")
    assert (attempt["state"], attempt["reason"], attempt["complete"]) == ("failed", "died", True)


def test_last_words_before_a_kill_reach_the_outer_capture_too():
    code = """
        with capture(job="outer"), capture(job="inner"):
            os.write(1, b"x" * 60_000)
            os.kill(os.getpid(), 9)
    """
    assert call(code, -signal.SIGKILL).stdout == recorded("inner") == recorded("outer") == b"x" * 60_000


def test_harmless_when_the_supervisor_is_killed(jt):
    with start("""
        with capture(job="j"):
            print("ready")
            os.read(0, 1)
            subprocess.run(["seq", "100000"], check=True)
        with capture(job="next"):
            print("again")
    """) as caller:
        (supervisor,) = jt.processes(lambda process: process.name() == "jobtape")
        supervisor.kill()
        out, err = caller.communicate(timeout=60)
    assert (caller.returncode, recorded("next")) == (0, b"again\n")
    assert out.endswith(b"again\n") and b"was killed" in err
    assert recorded() == b"ready\n" + numbered_lines(100_000)


def test_stop_ends_the_caller(jt):
    with start("""
        with capture(job="j"):
            print("ready")
            os.read(0, 1)
    """) as caller:
        jt("stop", "j")
        assert caller.wait(30) == -signal.SIGTERM
    assert jobtape.Store().tape("j").state == "cancelled"


@pytest.mark.parametrize("path", [None, "mine"])
def test_python_children_flush_each_line_meanwhile(monkeypatch, path):
    monkeypatch.setenv("PYTHONPATH", path) if path else monkeypatch.delenv("PYTHONPATH", raising=False)
    call("""
        before = dict(os.environ)
        with capture(job="j", quiet=None, merge=1):
            with capture(job="inner"):
                pass
            subprocess.run([sys.executable, "-c", "import os; print('last words'); os.kill(os.getpid(), 9)"])
        assert os.environ == before
    """)
    assert recorded() == b"last words\n"


def test_a_time_limit_is_refused():
    with pytest.raises(TypeError, match="time limit"), jobtape.capture(time=1):
        pass


def test_a_failed_childs_own_words_explain_the_capture(jt):
    code = "import jobtape, subprocess\nwith jobtape.capture(job='j'): subprocess.run('nosuch', shell=True, check=True)"
    subprocess.run(python(code), capture_output=True)
    assert jt.json("why", "j")["findings"][0]["cause"] == "missing-executable"
