"""What a look makes of real processes."""

import contextlib
import fcntl
import os
import resource
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from hanging import bash_job, c_job, marked_line, python_job, ranks_job
from support import needs, needs_linux, wait_for

from jobtape._format import hangs
from jobtape._format.looks import STALL, StackFrame
from jobtape._runner.looking import looker, sources, tools
from jobtape._system import linux

pytestmark = needs_linux
slow = pytest.mark.slow

DEADLOCK = "lock = threading.Lock(); lock.acquire(); lock.acquire()"
THREADS_IN_C = """pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
void *inner(void *none) { pthread_mutex_lock(&lock); return 0; } // HERE
int main() { pthread_t thread; pthread_mutex_lock(&lock); pthread_create(&thread, 0, inner, 0);
    puts("go"); fflush(stdout); pthread_join(thread, 0); }"""
HEARTBEAT = """def beat():
    while True:
        note(); time.sleep(0.15)
def note():
    with open('alive', 'w') as file:
        file.write(str(time.time()))
threading.Thread(target=beat).start()
"""
LOCK_IN_A_FILE = """#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
int main() { int fd = open("shared", O_CREAT | O_RDWR, 0600); ftruncate(fd, 99); puts("go"); fflush(stdout);
    sem_t *turn = mmap(0, 99, 3, MAP_SHARED, fd, 0); sem_init(turn, 1, 0); sem_wait(turn); } // HERE"""
MPI_IN_C = """#include <mpi.h>
int main(int count, char **words) { int rank, n; MPI_Init(0, 0); MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD); if (!rank) { puts("go"); fflush(stdout); }
    while (count == 2) MPI_Barrier(MPI_COMM_WORLD);
    static long sum; while (count == 3 && rank) sum += n;
    if (rank) MPI_Recv(&n, 1, MPI_INT, 0, 9, MPI_COMM_WORLD, MPI_STATUS_IGNORE); // HERE
    MPI_Barrier(MPI_COMM_WORLD); }"""


@pytest.fixture(params=["sampled", "watched"])
def either_way(request, monkeypatch):
    """Runs a test as the kernel here allows, and again as one that refuses perf events would."""
    if request.param == "watched":
        monkeypatch.setattr(linux, "perf_event_open", lambda *_: os.open("/nonexistent", os.O_RDONLY))


@contextlib.contextmanager
def watching(command, mask=str):
    """Starts a job, and gives a function that looks at it and judges it."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        tree = psutil.Process(job.pid)
        taker = looker.Looker(lambda: [job.pid, *(one.pid for one in tree.children(recursive=True))], mask, 0.1)

        def judged():
            look = taker.look(STALL)
            return hangs.judge([hangs.Sighting("main", "n1", look)]), look

        try:
            yield judged
        finally:
            for process in (*tree.children(recursive=True), tree):
                with contextlib.suppress(psutil.Error):
                    process.kill()


def two_ranks(odd_code):
    return ["sh", "-c", 'export WORLD_SIZE=2; RANK=0 "$@" & RANK=1 "$@"', "-", *ranks_job(odd_code)]


def settled(judged):
    """Returns the first look in which the job has finished starting."""

    def once():
        found, look = judged()
        return all(stack.state != "working" for stack in look.stacks) and (found, look)

    return wait_for(once)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (python_job, f"def work(_):\n    {DEADLOCK}  # HERE\nmp.get_context('fork').Pool(2).map(work, [1])"),
        (python_job, "subprocess.Popen(['seq', '999999'], stdout=subprocess.PIPE).wait()  # HERE"),
        (
            python_job,
            "s = socket.create_server(('127.0.0.1', 0))\nsocket.create_connection(s.getsockname()).recv(1)#HERE",
        ),
        (python_job, "asyncio.run(asyncio.Event().wait())  # HERE"),
        (python_job, "lock = mp.get_context('spawn').Lock(); lock.acquire(); lock.acquire()  # HERE"),
        pytest.param(bash_job, "exec 9>lock; flock 9\nflock lock true # HERE\ntrue", marks=needs("flock")),
        pytest.param(c_job, THREADS_IN_C, marks=needs("gcc", "eu-stack")),
    ],
    ids=["pool", "full-pipe", "socket", "asyncio", "semaphore", "flock", "threads-in-c"],
)
def test_a_hang_is_firm_and_has_its_line(make, code):
    with watching(make(code)) as judged:
        found, _ = settled(judged)
    assert found.is_firm and f"({marked_line()})" in found.summary.partition(";")[0]


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (bash_job, "seq 999999 |\ngrep -f fifo | # HERE\nwc -l"),
        (bash_job, "true\nread word < fifo # HERE\ntrue"),
        (bash_job, "touch log\ntail -f log | # HERE\ngrep -q ready"),
        (lambda code: ["timeout", "--foreground", "60", *python_job(code)], f"{DEADLOCK}  # HERE"),
        (python_job, "os.mkfifo('fifo'); os.read(os.open('fifo', os.O_RDWR), 1)  # HERE"),
        (python_job, f"import signal; signal.signal(signal.SIGALRM, sys.exit); signal.alarm(600); {DEADLOCK}  # HERE"),
        (python_job, "import signal; signal.signal(signal.SIGUSR1, sys.exit); threading.Event().wait()  # HERE"),
        (python_job, f"{HEARTBEAT}{DEADLOCK}  # HERE"),
        pytest.param(c_job, LOCK_IN_A_FILE, marks=needs("gcc", "eu-stack")),
    ],
    ids=["pipeline", "builtin", "follower", "timeout", "own-fifo", "alarm", "signal", "heartbeat", "shared-semaphore"],
)
def test_a_hang_that_something_unseen_may_end_has_its_line_and_is_not_firm(make, code):
    with watching(make(code)) as judged:
        found, _ = settled(judged)
    assert found.is_hung and not found.is_firm and f"({marked_line()})" in found.summary.partition(";")[0]
    assert "timeout" not in found.summary


@pytest.mark.parametrize(
    ("code", "state"),
    [
        (f"{HEARTBEAT}threading.Event().wait()", "sleeping"),
        ("threading.Thread(target=os.read, args=(0, 1)).start(); queue.Queue().get()", "on-outside"),
        ("mp.get_context('fork').Pool(1).map(time.sleep, [600])", "sleeping"),
        ("event = threading.Event(); threading.Timer(600, event.set).start(); event.wait()", "sleeping"),
        ("asyncio.run(asyncio.sleep(600))", "sleeping"),
        ("while not os.path.exists('done'):\n    time.sleep(600)", "polling"),
        ("input()", "on-outside"),
        (
            "t = threading.Thread(target=socket.create_server(('127.0.0.1', 0)).accept); t.start(); t.join()",
            "on-outside",
        ),
    ],
)
def test_a_wait_that_may_end_is_no_hang(code, state):
    with watching(python_job(code)) as judged:
        found, _ = settled(judged)
    assert (found.is_hung, found.groups[0].state) == (False, state)


@pytest.mark.parametrize(
    "code",
    [
        "mp.get_context('fork').Pool(1).apply(library.lock)",
        "worker = mp.get_context('fork').Process(target=library.loop); worker.start(); worker.join()",
        "import select; select.select([os.pidfd_open(os.getppid())], [], [])",
    ],
    ids=["lock-held-outside", "data-loader-backs-off", "process-outside"],
)
def test_a_library_that_waits_for_the_outside_or_sleeps_is_no_hang(code):
    (folder := Path("site-packages/torch/utils/data/_utils")).mkdir(parents=True)
    (folder / "fetch.py").write_text("import time\ndef fetch(): time.sleep(600)")
    (folder / "worker.py").write_text("import fetch\ndef loop(): fetch.fetch()")
    (folder.parent / "library.py").write_text(
        "import fcntl\nfrom worker import loop\ndef lock(): fcntl.flock(open('lock'), 2)"
    )
    imports = f"sys.path += [{str(folder.absolute())!r}, {str(folder.parent.absolute())!r}]; import library\n"
    with open("lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with watching(python_job(imports + code)) as judged:
            assert not settled(judged)[0].is_hung


def test_a_tool_leaves_no_core_file_and_is_the_first_to_be_killed_for_memory():
    before = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (before[1], before[1]))
    try:
        assert tools.output_of(["/bin/sh", "-c", "sleep 0.2; ulimit -c; cat /proc/$$/oom_score_adj"]) == "0\n1000\n"
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, before)


@pytest.mark.parametrize(
    "code",
    ["sum(range(10**12))", "while True:\n    open('out', 'a').write('x'); time.sleep(0.02)"],
    ids=["cpu", "file"],
)
def test_ranks_that_wait_for_one_that_works_have_not_hung(code):
    with watching(two_ranks(f"exec({code!r})")) as judged:
        found = wait_for(lambda: (one := judged()[0]).groups[-1].state == "on-ranks" and one)
    assert not found.is_hung and found.summary.startswith("rank 1 on n1 works in ")


def test_a_reply_that_ranks_wait_for_is_overdue_whatever_its_timeout():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        watching(two_ranks(f"socket.create_connection({server.getsockname()}, 600).recv(1)")) as judged,
    ):
        found = wait_for(lambda: (one := judged()[0]).is_hung and one)
    assert not found.is_firm and found.summary.startswith(f"rank 1 on n1 waits in load_batch ({marked_line()})")


def test_a_connection_to_the_outside_may_be_doing_the_work():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        watching(python_job(f"link = socket.create_connection({server.getsockname()}); {DEADLOCK}")) as judged,
    ):
        found, look = settled(judged)
    assert not found.is_hung and [(one.state, one.have_links) for one in look.stacks] == [("blocked", True)]


def test_a_look_holds_no_value_and_masks_its_text():
    code = f"def hunter2(password):\n    {DEADLOCK}\nhunter2('correct' + 'horse')"
    with watching(python_job(code), mask=lambda text: text.replace("hunter2", "***")) as judged:
        _, look = settled(judged)
    assert look.stacks[0].frames[0].function == "***" and not any(word in repr(look) for word in ("hunter", "horse"))


def test_a_look_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(tools, "find", lambda name: None)
    with watching(python_job(DEADLOCK)) as judged:
        found, look = settled(judged)
    assert found.is_hung and look.notes == ("no Python stacks: py-spy is not installed",)


@slow
@needs("gcc", "gdb")
def test_gdb_unwinds_where_there_is_no_eu_stack(monkeypatch):
    find = tools.find
    monkeypatch.setattr(tools, "find", lambda name: None if name == "eu-stack" else find(name))
    with watching(c_job(THREADS_IN_C)) as judged:
        assert f"inner ({marked_line()})" in settled(judged)[0].summary


@slow
@needs("mpicc", "mpirun", "eu-stack", "unshare", "ip")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_ranks_that_spin_have_hung_unless_they_talk(either_way):
    apart = ["unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "-"]
    command = [*apart, "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", *c_job(MPI_IN_C, "mpicc")]
    with watching(command) as judged:
        found, _ = settled(judged)
        assert found.is_firm and judged()[1].is_repeat
    assert found.summary.startswith(f"rank 1 on n1 waits in main ({marked_line()}), in MPI_Recv; the other one waits")
    for words in (["loop"], ["one", "computes"]):
        with watching([*command, *words]) as judged:
            assert not judged()[0].is_hung


@needs("gcc", "eu-stack")
def test_a_sleeping_stack_is_whole_and_has_nothing_that_earlier_calls_left():
    code = """void deep(int n) { if (n) deep(n - 1); } void earlier() { puts("go"); fflush(stdout); deep(99); }
    void inner() { char unset[9000]; read(0, unset, 1); }
    void outer() { earlier(); inner(); } int main() { outer(); }"""
    with watching(c_job(code)) as judged:
        (stack,) = settled(judged)[1].stacks
    assert [frame.function for frame in stack.frames if frame.is_own] == ["inner", "outer", "main"]


@pytest.mark.parametrize(
    ("name", "text", "is_polling"),
    [
        ("a.py", "while not ready.is_set():\n    pass", True),
        ("a.py", "while True:\n    time.sleep(1)", True),
        ("a.py", "while time.time() < deadline:\n    time.sleep(1)", False),
        ("a.py", "while tries < 9:\n    time.sleep(1)\n    tries += 1", False),
        ("a.py", "while step():\n    pass", False),
        ("a.py", "for _ in range(9):\n    time.sleep(1)", False),
        ("a.c", 'while (access("done", 0))\n    usleep(100);', True),
        ("a.c", "while (time(0) < end)\n    sleep(1);", False),
        ("a.c", "while (more) {\n    work(); sleep(1); }", False),
    ],
)
def test_only_a_loop_that_does_nothing_but_wait_is_polling(tmp_path, name, text, is_polling):
    (tmp_path / name).write_text(text)
    assert sources.is_polling(StackFrame("f", str(tmp_path / name), 2, True)) == is_polling


@pytest.mark.parametrize(
    ("loop", "is_heartbeat"),
    [
        ("while not stop.wait(30): Path('alive').touch()", True),
        ("while True: hand_on(); time.sleep(9)", False),
        ("while True: client.fetch(); time.sleep(9)", False),
        ("while count < 9: count += 1; time.sleep(9)", False),
        ("while True:\n        if done.is_set(): break", False),
        ("while True:\n        with lock: time.sleep(9)", False),
        ("while busy: time.sleep(9)\n    lock.release()", False),
    ],
)
def test_a_loop_that_may_end_or_wake_another_thread_is_no_heartbeat(tmp_path, loop, is_heartbeat):
    (tmp_path / "a.py").write_text(f"def beat():\n    {loop}\ndef hand_on():\n    results.put(1)")
    assert sources.is_heartbeat(StackFrame("beat", str(tmp_path / "a.py"), 2, True)) == is_heartbeat
