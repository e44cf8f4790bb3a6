import asyncio
import concurrent.futures as futures
import gc
import os
import pickle
import re
import signal
import stat
import subprocess
import sys
import threading
import time
import weakref
import zipfile
from datetime import timedelta
from pathlib import Path

import cloudpickle
import pytest
from support import sh, wait_for

import jobtape

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Or each call would import pytest.

HOLD = """
import os, signal, time, jobtape
signal.signal(signal.SIGINT, signal.default_int_handler)
def hold(name):
    print("holding", name)
    open(name, "a").write("ran\\n")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return name
"""


def hold(name):
    with open(name, "a") as file:
        file.write("ran\n")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return name


def throw(make):
    raise make()


def segfault():
    print("about to crash")
    os.kill(os.getpid(), signal.SIGSEGV)


class Picky(Exception):
    def __init__(self, sample, *, lock):
        super().__init__(f"bad sample {sample}")
        self.sample, self.lock = sample, lock


def states(job):
    return [task.state for task in jobtape.Store().job(job).tasks()]


def start_script(code, **options):
    Path("script.py").write_text(HOLD + code)
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
def test_it_passes_for_the_standard_executor(jt):
    async def in_asyncio(pool):
        return await asyncio.get_running_loop().run_in_executor(pool, divmod, 7, 2)

    called_back = []
    with jobtape.Executor(2, job="fit") as pool:
        assert isinstance(pool, futures.Executor)
        spoken = pool.submit(print, "hello", end="!")
        spoken.add_done_callback(called_back.append)
        large = pool.submit(lambda data: data[::-1], b"ab" * (8 << 20))
        assert list(pool.map(pow, [2, 3, 4], [5, 2, 1], chunksize=2)) == [32, 9, 4]
        assert set(futures.as_completed([spoken, large])) == {spoken, large}
        assert asyncio.run(in_asyncio(pool)) == (3, 1)
    assert called_back == [spoken] and large.result() == b"ba" * (8 << 20)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)
    assert jt("logs", "fit/1").stdout == b"hello!"
    listed = [(task["task"], task["state"], task["values"]["function"]) for task in jt.json("ls", "fit")]
    assert listed[:3] == [("1", "succeeded", "print"), ("2", "succeeded", "<lambda>"), ("3", "succeeded", "pow")]

    (private,) = jt.store.glob("jobs/*/private")
    assert not (private / "claims").exists() and [one.name for one in private.glob("*/replies/*")] == ["1"]
    assert {stat.S_IMODE(one.stat().st_mode) for one in private.rglob("*") if one.is_file()} == {0o600}
    jt("export", "fit", "-o", "fit.zip")
    assert not [name for name in zipfile.ZipFile("fit.zip").namelist() if "private" in name]


@pytest.mark.slow
def test_an_exception_comes_back_as_itself_and_fails_its_attempt():
    with jobtape.Executor(2, job="fit") as pool:
        plain = pool.submit(throw, lambda: KeyError("gene"))
        picky = pool.submit(throw, lambda: Picky(7, lock=threading.Lock()))
        left = pool.submit(sys.exit, 0)
        interrupted = pool.submit(throw, KeyboardInterrupt)
        bad_result = pool.submit(threading.Lock)
        bad_call = pool.submit(print, threading.Lock())
    assert repr(plain.exception()) == "KeyError('gene')"
    assert "in throw\n    raise make()" in str(plain.exception().__cause__)
    assert (type(error := picky.exception()), str(error), error.sample) == (Picky, "bad sample 7", 7)
    assert repr(left.exception()) == "SystemExit(0)" and type(interrupted.exception()) is KeyboardInterrupt
    with pytest.raises(jobtape.Error, match="result, a lock, cannot be pickled"):
        bad_result.result()
    with pytest.raises(jobtape.InvalidArgument, match="call of print cannot be pickled"):
        bad_call.result()
    assert states("fit") == ["failed"] * 5 + ["cancelled"]
    (finding,) = jobtape.why("fit/1")
    assert (finding.cause, finding.evidence[0].text) == ("exception", "KeyError: 'gene'")


@pytest.mark.slow
def test_a_task_that_died_raises_task_failed_whatever_an_earlier_attempt_raised():
    def raise_then(name, action):
        if os.path.exists(name):
            return action()
        open(name, "w").close()
        raise ValueError("the first attempt")

    with jobtape.Executor(2, job="fit", retries=1) as pool:
        died, recovered = pool.submit(raise_then, "a", segfault), pool.submit(raise_then, "b", lambda: 42)
        vanished = pool.submit(os._exit, 0)
    assert recovered.result() == 42
    error = pickle.loads(pickle.dumps(died.exception()))
    assert isinstance(error, jobtape.TaskFailed) and str(error).startswith("fit/1 on ")
    assert (error.finding.cause, error.tape.attempt, error.tape.signal) == ("crash", 2, signal.SIGSEGV)
    assert error.tape.tail() == b"about to crash\n"
    with pytest.raises(jobtape.TaskFailed, match="ended before the call had"):
        vanished.result()


def test_a_call_that_was_cancelled_never_runs():
    pool = jobtape.Executor(1, job="fit")
    first, queued, kept, last = (pool.submit(hold, name) for name in "abcd")
    wait_for(lambda: os.path.exists("a"))
    assert not first.cancel() and first.running()
    with pytest.raises(TimeoutError):
        next(pool.map(hold, ["e"], timeout=0.01))
    assert queued.cancel() and queued.cancel() and queued.cancelled()
    assert futures.wait([queued, first], return_when=futures.FIRST_COMPLETED).done == {queued}
    Path("go").touch()
    was_cancelled = last.cancel()
    pool.shutdown()
    assert (first.result(), kept.result()) == ("a", "c")
    assert [os.path.exists(name) for name in "bde"] == [False, not was_cancelled, False]
    assert states("fit")[:3] == ["succeeded", "cancelled", "succeeded"]


def test_a_process_that_loses_the_claim_does_not_make_the_call():
    """The driver is held up in a callback, so the worker starts the task before it can hear of the halt."""
    in_callback, has_started = threading.Event(), threading.Event()
    with jobtape.Executor(1, job="fit") as pool:
        pool.submit(int).add_done_callback(lambda _: (in_callback.set(), has_started.wait()))
        pool.submit(hold, "a")
        late = pool.submit(hold, "b")
        try:
            assert in_callback.wait(30) and late.cancel()
            Path("go").touch()
            wait_for(lambda: states("fit")[2] == "running")
        finally:
            has_started.set()
    assert states("fit") == ["succeeded", "succeeded", "cancelled"] and not os.path.exists("b")


def test_stop_fails_the_calls_and_shutdown_can_cancel_them(jt):
    pool = jobtape.Executor(1, job="fit")
    running, stopped, queued = (pool.submit(hold, name) for name in "abc")
    wait_for(running.running)
    jt("stop", "fit/2")
    pool.shutdown(wait=False, cancel_futures=False)
    assert queued.cancel()
    jt("stop", "fit")
    assert [(one.exception().finding.cause, bool(one.exception().tape)) for one in (running, stopped)] == [
        ("cancelled", True),
        ("cancelled", False),
    ]
    with jobtape.Executor(job="other") as other:
        unwanted = other.submit(hold, "d")
        other.shutdown(wait=False, cancel_futures=True)
        Path("go").touch()
    assert unwanted.cancelled() != os.path.exists("d")


def run_script(code, **options):
    script = start_script(code, **options)
    printed = script.communicate()[0].strip()
    assert script.returncode == 0
    return printed


def square(number):
    with open("calls", "a") as file:
        file.write(f"{number} ")
    return number * number


def resumed(function, *arguments):
    with jobtape.Executor(1, job="fit", resume=True) as pool:
        outcomes = [pool.submit(function, one) for one in arguments]
    return [one.exception() or one.result() for one in outcomes]


@pytest.mark.slow
def test_resume_computes_only_what_has_not_succeeded(jt):
    code = """
def invert(number):
    open("calls", "a").write(str(number))
    return 1 / (%s)
with jobtape.Executor(1, job="fit", resume=True) as pool:
    print([one.exception() or one.result() for one in [pool.submit(invert, number) for number in %s]])
"""
    assert "ZeroDivisionError" in run_script(code % ("number", (1, 0, 2)))
    with pytest.raises(jobtape.Refused, match="resume=True"):
        jobtape.Executor(job="fit")
    mended = code % ("number or 4", (1, 0, 2, 5))
    assert run_script(mended) == "[1.0, 0.25, 0.5, 0.2]"
    jt("redo", "fit/2")
    assert run_script(mended) == "[1.0, 0.25, 0.5, 0.2]"
    assert Path("calls").read_text() == "102" + "05" + "0" and states("fit") == ["succeeded"] * 4


@pytest.mark.slow
def test_resume_matches_calls_wherever_they_stand():
    assert resumed(square, 1, 2, 3) == [1, 4, 9]
    assert resumed(square, 10, 1, 2, 3) == [100, 1, 4, 9]
    assert list(map(repr, resumed(square, 3, 1.0))) == ["9", "1.0"]
    assert resumed(square, 2, 10) == [4, 100]
    assert Path("calls").read_text() == "1 2 3 10 1.0 " and states("fit") == ["succeeded"] * 5


@pytest.mark.slow
def test_resume_tells_calls_by_their_globals_and_keeps_the_results_of_a_mended_function():
    script = """
import functools, jobtape
@functools.cache
def times(a, b): return a and b + times(a - 1, b)
with jobtape.Executor(job="fit", resume=True) as pool:
    futures = []
    for k in {}:
        def square(): return {}times(k, k)
        futures.append(pool.submit(square))
print([one.result() for one in futures])
"""
    for numbers, mend, expected in ([1, 2, 3], "", b"[1, 4, 9]\n"), ([10, 1, 2, 3], "-", b"[-100, 1, 4, 9]\n"):
        Path("script.py").write_text(script.format(numbers, mend))
        assert subprocess.check_output([sys.executable, "script.py"]) == expected


def test_a_call_has_the_scripts_names_and_loggers(jt):
    script = """
import functools, logging, pickle, typing, jobtape
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
logging.getLogger("noisy").setLevel(logging.ERROR)
logging.getLogger("audit").addHandler(logging.FileHandler("audit.log", "w"))
logging.root.handlers[0].addFilter(lambda record: "private" not in record.msg)
class Missing:
    def __reduce__(self): return "MISSING"
class counted:
    def __init__(self, function): functools.update_wrapper(self, function)
    def __call__(self, n): return self.__wrapped__(n)
    def __reduce__(self): return self.__qualname__
@counted
def depth(n): return n and 1 + depth(n - 1)
MISSING, Id, P = Missing(), typing.NewType("Id", int), typing.ParamSpec("P")
def call(given):
    logging.info("shown"), logging.debug("low"), logging.getLogger("noisy").warning("noise")
    logging.getLogger("audit").info("private")
    return given, given is MISSING, depth(Id(3)), P.__name__, pickle.loads(pickle.dumps(call)) is call
with jobtape.Executor(job="fit") as pool:
    assert pool.submit(call, MISSING).result() == (MISSING, True, 3, "P", True)
"""
    Path("script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], check=True)
    assert (jt("logs", "fit/1").stdout, Path("audit.log").read_text()) == (b"INFO shown\n", "private\n")


def test_a_call_gets_the_environment_of_the_moment_when_its_launch_goes_out(monkeypatch):
    with jobtape.Executor(1, job="fit") as pool:
        monkeypatch.setenv("RATE", "at submit")
        wait_for(pool.submit(hold, "a").running)
        future = pool.submit(os.getenv, "RATE")
        monkeypatch.setenv("RATE", "at launch")
        Path("go").touch()
        assert future.result() == "at launch"


@pytest.mark.slow
def test_resume_gives_each_repeat_of_a_call_its_own_result():
    first = resumed(os.urandom, 8, 8)
    *same, third = resumed(os.urandom, 8, 8, 8)
    assert same == first and len({*first, third}) == 3


@pytest.mark.slow
def test_a_changed_call_takes_the_place_of_one_that_failed_and_other_failures_stay(jt, capfd):
    resumed(int, "1", "x", "y")
    assert resumed(float, "1", "2") == [1.0, 2.0]
    listed = [(task["state"], task["values"]["function"]) for task in jt.json("ls", "fit")]
    assert listed == [("succeeded", "int"), ("succeeded", "float"), ("failed", "int"), ("succeeded", "float")]
    assert "fit still has 1 task that did not succeed" in capfd.readouterr().err
    one, two, _ = resumed(int, "1", "x", "3")
    assert (one, type(two)) == (1, ValueError) and resumed(float, "2") == [2.0]


def kill_while_a_runs():
    script = start_script("list(jobtape.Executor(1, job='fit').map(hold, 'ab'))")
    wait_for(lambda: os.path.exists("a"))
    with pytest.raises(jobtape.Refused, match="already has a driver"):
        jobtape.Executor(job="fit", resume=True)
    script.kill()
    script.communicate()


def test_resume_after_a_kill_runs_nothing_twice():
    kill_while_a_runs()
    code = """
with jobtape.Executor(job="fit", resume=True) as pool:
    b, a = [pool.submit(hold, name) for name in "ba"]
    while not a.running():
        time.sleep(0.01)
    open("go", "w")
print(a.result(), b.result())
"""
    assert run_script(code) == "a b" and [Path(name).read_text() for name in "ab"] == ["ran\n", "ran\n"]


def test_resume_cancels_earlier_calls_that_it_does_not_ask_for_unless_they_have_begun():
    kill_while_a_runs()
    pool = jobtape.Executor(job="fit", resume=True)
    pool.shutdown(wait=False)
    wait_for(lambda: states("fit") == ["running", "cancelled"])
    Path("go").touch()
    pool.shutdown()
    assert states("fit") == ["succeeded", "cancelled"] and not os.path.exists("b")


def test_exit_waits_for_calls_which_see_the_scripts_own_modules():
    Path("neighbour.py").write_text("def greet(): return 'hello'")
    script = start_script(
        "import neighbour\njobtape.Executor().submit(neighbour.greet).add_done_callback(lambda f: print(f.result()))"
    )
    assert script.communicate()[0] == "hello\n" and script.returncode == 0
    assert re.fullmatch(r"script(\.py)?-\d{8}-.*", jobtape.Store().jobs()[0].name)


@pytest.mark.parametrize(
    "code",
    [
        "with jobtape.Executor(1, job='fit') as pool: list(pool.map(hold, 'ab'))",
        "with jobtape.Executor(1, job='fit') as pool: pool.submit(hold, 'a'), pool.submit(hold, 'b')",
        "pool = jobtape.Executor(1, job='fit'); [pool.submit(hold, name) for name in 'ab'][0].result()",
    ],
    ids=["in-the-block", "in-shutdown", "with-no-block"],
)
def test_ctrl_c_cancels_the_launches_and_keeps_the_logs(code):
    script = start_script(code, stderr=subprocess.PIPE)
    wait_for(lambda: os.path.exists("a"))
    script.send_signal(signal.SIGINT)
    assert script.communicate()[1].endswith("KeyboardInterrupt\n")
    assert states("fit") == ["cancelled", "cancelled"]
    assert jobtape.Store().tape("fit/1").tail() == b"holding a\n"


def test_a_driver_that_fails_fails_its_futures(jt):
    with jobtape.Executor(job="fit") as pool:
        (claim,) = jt.store.glob("jobs/*/drivers/*")
        claim.with_name("0000002.json").write_bytes(claim.read_bytes())
        with pytest.raises(jobtape.Error, match=r"driver of fit has failed: .* taken over"):
            pool.submit(int).result()
        with pytest.raises(futures.BrokenExecutor):
            pool.submit(int)


@pytest.mark.slow
def test_a_burst_is_not_left_to_the_one_slot_that_is_free():
    def meet(name):
        """The last two cannot end unless they run side by side."""
        open(name, "w").close()
        while name in "wz" and not (os.path.exists("z") and os.path.exists("w")):
            time.sleep(0.02)

    with jobtape.Executor(2, job="fit") as pool:
        wait_for(pool.submit(hold, "a").running)
        burst = [pool.submit(meet, name) for name in "wz"]
        wait_for(burst[0].running)
        Path("go").touch()
        assert not futures.wait(burst, timeout=60).not_done


def test_options_reach_the_tasks(tmp_path):
    options = {"time": timedelta(seconds=0.5), "merge": True, "spool": tmp_path / "other", "ready": re.compile("x")}
    with jobtape.Executor(job="fit", **options) as pool:
        error = pool.submit(time.sleep, 100).exception()
    assert (error.finding.cause, error.tape.streams) == ("time-limit", ["stdout"]) and (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"max_workers": 0}, ValueError, "max_workers: 0"),
        ({"max_workers": 1, "jobs": 1}, ValueError, "one limit"),
        ({"resume": True}, ValueError, "needs the name of a job"),
        ({"on": "pbs"}, jobtape.Error, "pbs"),
        ({"mem": "4"}, ValueError, "write a unit"),
        ({"retrys": 1}, TypeError, "retrys"),
        ({"task": "one"}, TypeError, "task"),
    ],
)
def test_a_wrong_keyword_makes_no_job(jt, options, kind, words):
    with pytest.raises(kind, match=words):
        jobtape.Executor(**options)
    assert not jt.store.exists()


def test_run_on_an_engine_retries_and_passes_output_through(capfd):
    flaky = sh("echo try; test -e tried || { touch tried; exit 3; }")
    tape = jobtape.run(flaky, job="build", on="local", retries=1, store=Path("elsewhere"))
    assert (tape.task, tape.attempt, tape.state, tape.tail()) == ("main", 2, "succeeded", b"try\n")
    assert capfd.readouterr().out == "try\ntry\n"
    with pytest.raises(jobtape.InvalidArgument, match="retries is for an engine"):
        jobtape.run(flaky, retries=1)
    with pytest.raises(jobtape.Refused, match="no Executor made it"):
        jobtape.Executor(job="build", resume=True, store="elsewhere")


def test_run_on_an_engine_can_detach():
    tape = jobtape.run(sh("until test -e go; do sleep 0.02; done; echo end"), on="local", detach=True)
    assert tape.state == "running"
    Path("go").touch()
    assert b"".join(chunk.data for chunk in tape.follow()) == b"end\n"


def test_ctrl_c_cancels_run_on_an_engine():
    script = start_script("jobtape.run(['sh', '-c', 'echo up; exec sleep 100'], job='build', on='local')")
    assert script.stdout.readline() == "up\n"
    script.send_signal(signal.SIGINT)
    script.communicate()
    assert script.returncode == -signal.SIGINT and states("build") == ["cancelled"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["slurm", "lsf"])
def test_on_a_cluster(request, name):
    cluster = request.getfixturevalue(name)

    def work(number):
        return segfault() if number == 0 else (1 / (number - 1), os.environ.keys() & {"SLURM_JOB_ID", "LSB_JOBID"})

    with jobtape.Executor(3, on=cluster.on, job="fit") as pool:
        died, raised, *rest = [pool.submit(work, number) for number in range(6)]
    assert died.exception().finding.cause == "crash" and type(raised.exception()) is ZeroDivisionError
    assert [one.result()[0] for one in rest] == [1, 1 / 2, 1 / 3, 1 / 4] and all(one.result()[1] for one in rest)
    assert jobtape.run(["true"], on=cluster.on, quiet=True).state == "succeeded"


@pytest.mark.slow
def test_many_calls_leave_few_files(jt):
    with jobtape.Executor(2, job="fit") as pool:
        assert list(pool.map(abs, range(-100, 0))) == list(range(100, 0, -1))
    assert sum(path.is_file() for path in jt.store.rglob("*")) < 50


@pytest.mark.slow
@pytest.mark.usefixtures("s3")
def test_in_an_object_store():
    with jobtape.Executor(1, job="fit") as pool:
        held, queued = pool.submit(hold, "a"), pool.submit(hold, "b")
        wait_for(held.running)
        assert queued.cancel()
        Path("go").touch()
    assert states("fit") == ["succeeded", "cancelled"]
    with jobtape.Executor(1, job="fit", resume=True) as pool:
        assert list(pool.map(hold, "ab")) == ["a", "b"]
    assert [Path(name).read_text() for name in "ab"] == ["ran\n", "ran\n"]


def test_a_future_is_a_plain_one_and_frees_its_result_when_dropped():
    def public(future):
        return {name for name in dir(future) if not name.startswith("_")}

    gc.disable()
    try:
        with jobtape.Executor() as pool:
            future = pool.submit(set, [1])
        assert public(future) == public(futures.Future())
        result = weakref.ref(future.result())
        del future
        wait_for(lambda: result() is None)
    finally:
        gc.enable()


def set_factor(text):
    global FACTOR
    FACTOR = int(text)


def scaled(number):
    return FACTOR * number


def test_an_initializer_sets_the_globals_of_a_call_and_counts_when_resuming():
    for text in ("2", "3"):
        with jobtape.Executor(2, initializer=set_factor, initargs=(text,), job="j", resume=True) as pool:
            assert pool.submit(scaled, number=5).result() == 5 * int(text)


def test_an_initializer_that_raises_fails_the_call():
    with pytest.raises(TypeError, match="must be a callable"):
        jobtape.Executor(initializer=1)
    with jobtape.Executor(initializer=set_factor, initargs=["x"]) as pool:
        error = pool.submit(scaled, 5).exception()
    assert isinstance(error, futures.BrokenExecutor) and "ValueError" in str(error)
    assert "in set_factor" in str(error.__cause__)
