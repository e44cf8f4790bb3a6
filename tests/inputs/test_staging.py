"""The cache's promises, under kills, cancellations and races."""

import errno
import fcntl
import json
import os
import pickle
import pty
import random
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest
from stagers import DATA, DIGEST, Node
from support import is_running, needs, needs_linux, needs_root, python, wait_for

import jobtape
from jobtape._base.settings import Settings
from jobtape._inputs import cache as input_cache
from jobtape._inputs import entry, fetching
from jobtape._inputs.cache import Cache
from jobtape._inputs.errors import StagingCancelled
from jobtape._inputs.progress import Cancellation
from jobtape._inputs.spec import CacheSpec, parse_inputs
from jobtape._inputs.staging import stage_inputs

# A real process that is killed at a chosen step must be cheap, so some tests fork.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def forked(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def stalled(origin, count=1):
    origin.plan += ["stall"] * count
    return origin.add("ref.fa", DATA)


def test_stage_gives_a_read_only_copy_under_its_own_name(node, origin):
    with jobtape.stage(f"{origin.add('ref.fa', DATA)}#sha256={DIGEST}") as path:
        assert (path.name, path.read_bytes(), path.stat().st_mode & 0o777) == ("ref.fa", DATA, 0o500)
    assert node.leftovers() == []
    with pytest.raises(jobtape.StagingFailed, match="404") as raised, jobtape.stage(origin.url + "/absent"):
        pass
    copy = pickle.loads(pickle.dumps(raised.value))
    assert vars(copy) == {"cause": "missing-input", "blames_node": False}


def test_inputs_are_fetched_side_by_side(node, origin):
    origin.plan += ["stall"] * 3
    inputs = parse_inputs([f"{name}={origin.add(name, name.encode() * 10)}" for name in "abc"])
    threading.Thread(target=lambda: wait_for(lambda: len(origin.stalls) == 3) and origin.resume.set()).start()
    with stage_inputs(inputs, node.spec) as staged:
        assert {link.name: link.read_text() for link in Path(staged.folder).iterdir()} == {n: n * 10 for n in "abc"}
        assert [(one.name, one.how, one.bytes) for one in staged.records] == [(n, "fetched", 10) for n in "abc"]


def test_one_failure_stops_the_others_and_each_has_a_record(node, origin):
    url, records = stalled(origin), []
    origin.hook = lambda request: request.path == "/absent" and not wait_for(lambda: origin.stalls)
    with pytest.raises(jobtape.StagingFailed, match="absent: the server answered 404"):
        stage_inputs(parse_inputs([f"a={url}", f"b={origin.url}/absent"]), node.spec, on_failure=records.extend)
    assert [one.how for one in records] == ["cancelled", "failed"]
    assert node.leftovers() == []
    wait_for(lambda: origin.hang_ups)


def test_no_inputs_need_no_cache():
    with stage_inputs([], CacheSpec("/dev/null/cache")) as staged:
        assert (staged.folder, staged.fds, staged.records) == (None, [], [])


@pytest.mark.parametrize("has_version", [True, False])
def test_many_at_once_make_one_download(node, origin, has_version):
    if not has_version:
        origin.headers_of = lambda data: {}
    url = stalled(origin)
    tasks = [node.begin(url) for _ in range(32)]
    wait_for(lambda: all(task.phases for task in tasks))
    origin.resume.set()
    assert sorted(task.result() for task in tasks) == [("fetched", DATA)] + [("waited", DATA)] * 31
    assert len(origin.downloads) == 1
    assert node.get(url) == ("cached" if has_version else "fetched", DATA)
    assert (len(node.entries()), node.leftovers()) == (1, [])


def test_what_was_published_just_before_the_lock_came_free_is_not_fetched_again(node, origin, monkeypatch):
    def let_another_in_first(cache, key):
        monkeypatch.setattr(Cache, "fetch_lock_path", real)
        node.get(url)
        return real(cache, key)

    url, real = origin.add("ref.fa", DATA), Cache.fetch_lock_path
    monkeypatch.setattr(Cache, "fetch_lock_path", let_another_in_first)
    assert (node.get(url), len(origin.downloads)) == (("waited", DATA), 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGKILL])
def test_a_killed_fetcher_strands_no_waiter_and_spoils_no_later_copy(node, origin, number):
    url = stalled(origin)
    fetcher = node.spawn(url)
    wait_for(lambda: origin.stalls)
    waiter = node.begin(url)
    wait_for(lambda: "waiting" in waiter.phases)
    fetcher.send_signal(number)
    assert fetcher.wait() == -number
    assert waiter.result() == ("fetched", DATA)
    for _ in range(2):
        tidied = input_cache.clean_up(node.spec)
        assert (tidied.entries, tidied.kept_bytes, node.leftovers()) == (0, len(DATA), [])
    assert (node.get(url), len(origin.downloads)) == (("cached", DATA), 2)


def test_a_forked_child_does_not_keep_a_dead_fetchers_lock(node, origin):
    script = """
import os, sys, threading, jobtape
threading.Thread(target=jobtape.stage(sys.argv[1]).__enter__).start()
sys.stdin.readline()
if os.fork() == 0:
    print(os.getpid(), flush=True)
    sys.stdin.read()
"""
    fetcher = node.spawn(url := stalled(origin), script)
    wait_for(lambda: origin.stalls and list(node.path.glob("*/work/try*/data/*")))
    print(file=fetcher.stdin, flush=True)
    child = int(fetcher.stdout.readline())
    fetcher.kill()
    assert node.begin(url).result(timeout=30) == ("fetched", DATA)
    assert is_running(child)


def test_a_suspended_fetcher_is_overtaken_and_its_late_end_does_no_harm(node, origin, monkeypatch):
    monkeypatch.setattr(fetching, "STALL_S", 0.05)
    fetcher = node.spawn(url := stalled(origin))
    wait_for(lambda: origin.stalls)
    fetcher.send_signal(signal.SIGSTOP)
    with node.stage(url) as staged:
        # The overtaken fetcher must not remove a lock that is now another's.
        (path,) = (Cache(node.spec).fetch_lock_path(one.name.partition(".")[0]) for one in node.entries())
        os.mkdir(path)
        theirs = entry.try_lock(path, entry.EXCLUSIVE)
        origin.resume.set()
        fetcher.send_signal(signal.SIGCONT)
        assert Path(fetcher.stdout.readline().strip()).read_bytes() == DATA
        assert Path(staged.paths["x"]).read_bytes() == DATA
        assert theirs.is_in_place()
        theirs.close()


def test_what_a_lone_killed_fetcher_left_goes_with_the_next_run(node, origin):
    fetcher = node.spawn(stalled(origin).replace("//", "//me:hunter2@"))
    wait_for(lambda: list(node.path.glob("*/work/try*/data/*")))  # Its bytes may still be in Python's buffer.
    fetcher.kill()
    fetcher.wait()
    node.get(origin.add("other", b""))
    assert (node.leftovers(), node.names()) == ([], ["other"])


def test_a_kill_at_any_step_is_cleared_by_the_next_run(node, tmp_path):
    """Each step is a change to the cache, in a call that fetches, publishes, evicts and releases."""
    node.max_bytes = len(DATA)
    for name in "ab":
        (tmp_path / name).write_bytes(DATA)

    def die_at(step):
        def counting(call):
            def counted(*arguments, **options):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return call(*arguments, **options)

            return counted

        steps = iter(range(1000))
        for name in ("mkdir", "rename", "rmdir", "unlink", "symlink", "chmod", "utime"):
            setattr(os, name, counting(getattr(os, name)))
        node.get("b")

    for step in range(1000):
        assert node.get("a")[1] == DATA
        assert (node.leftovers(), node.names()) == ([], ["a"])
        if status_of(forked(lambda step=step: die_at(step))) == 0:
            break
    assert 20 < step < 999


def test_kills_at_random_moments_with_waiters(node, origin):
    chance = random.Random(1)
    node.max_bytes = 2 * len(DATA)
    node.get(origin.add("first", DATA))
    for number in range(15):
        url = origin.add(f"file{number}", DATA)
        victim = forked(lambda url=url: node.get(url))
        waiters = [node.begin(url) for _ in range(2)]
        time.sleep(chance.random() * 0.015)
        os.kill(victim, signal.SIGKILL)
        assert status_of(victim) in (0, -signal.SIGKILL)
        assert [waiter.result(timeout=30)[1] for waiter in waiters] == [DATA, DATA]
        assert (node.get(url), node.leftovers()) == (("cached", DATA), [])


def test_cancelling_closes_each_connection_and_leaks_nothing(node, origin):
    url = stalled(origin, 100)
    me = psutil.Process()
    before = me.num_fds(), threading.active_count()
    for _ in range(100):
        cancellation, records = Cancellation(), []
        origin.on_stall = cancellation.cancel
        with pytest.raises(StagingCancelled):
            node.stage(url, cancellation=cancellation, on_failure=records.extend)
        assert [one.how for one in records] == ["cancelled"]
    wait_for(lambda: len(origin.hang_ups) == 100)
    wait_for(lambda: me.num_fds() <= before[0] and threading.active_count() <= before[1])
    assert (node.leftovers(), node.entries()) == ([], [])


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_cancelling_cuts_a_server_that_never_answers(node, origin, scheme):
    with socket.create_server(("127.0.0.1", 0)) as server:
        task = node.begin(f"{scheme}://127.0.0.1:{server.getsockname()[1]}/file")
        with server.accept()[0] as connection:
            assert connection.recv(1)
            task.cancellation.cancel()
            assert isinstance(task.exception(timeout=20), StagingCancelled)


def test_cancelling_a_waiter_or_the_fetcher_fails_no_one_else(node, origin, capfd):
    fetcher = node.begin(url := stalled(origin))
    wait_for(lambda: origin.stalls)
    quitter, stayer = node.begin(url), node.begin(url)
    wait_for(lambda: quitter.phases and stayer.phases)
    for task in (quitter, fetcher):
        task.cancellation.cancel()
        assert isinstance(task.exception(), StagingCancelled)
    assert stayer.result() == ("fetched", DATA)
    assert (capfd.readouterr().err, node.leftovers()) == ("", [])


@pytest.mark.parametrize("phase", ["fetching", "done"])
def test_a_report_that_cancels_and_raises_skips_no_cleanup(node, origin, phase):
    cancellation = Cancellation()

    def report(progress):
        if progress.phase == phase:
            cancellation.cancel()
        raise OSError("the log is broken")

    inputs = parse_inputs([f"n{n}={origin.add(f'f{n}', DATA)}" for n in range(20)])
    with pytest.raises(StagingCancelled):
        stage_inputs(inputs, node.spec, cancellation, report)
    assert bool(node.entries()) == (phase == "done")
    assert not any(one.is_in_use for one in input_cache.list_entries(node.spec))
    assert node.leftovers() == []


def test_releasing_twice_frees_nothing_of_anothers(node, origin):
    first = node.stage(url := origin.add("ref.fa", DATA))
    first.release()
    with node.stage(url) as second:  # It has the same descriptor numbers.
        first.release()
        assert input_cache.clean_up(CacheSpec(str(node.path), 0)).entries == 0
        assert Path(second.folder, "x").read_bytes() == DATA


def test_the_least_recently_used_go_first_and_never_one_in_use(node, origin):
    node.max_bytes = 3 * len(DATA)
    urls = {name: origin.add(name, DATA) for name in "abcde"}
    with node.stage(urls["a"]):
        for name in "bcbd":
            node.get(urls[name])
        assert node.names() == ["a", "b", "d"]
    node.get(urls["e"])
    assert node.names() == ["a", "d", "e"]


def test_an_input_larger_than_the_cache_goes_once_unused_and_pushes_out_nothing(node, origin):
    node.max_bytes = 1000
    node.get(origin.add("small", b"small"))
    with node.stage(url := origin.add("large", DATA)):
        assert node.get(url) == ("cached", DATA)
        assert node.names() == ["large", "small"]
    assert node.names() == ["small"]


def test_folders_stay_small(node, tmp_path):
    names = [f"f{number}" for number in range(200)]
    for name in names:
        (tmp_path / name).touch()
    stage_inputs(parse_inputs(f"{name}={name}" for name in names), node.spec).release()
    assert len(node.entries()) == 200
    assert max(len(os.listdir(shard)) for shard in node.path.glob("*/entries/*")) < 16


@pytest.mark.parametrize("harm", ["truncate", "overwrite", "delete", "label", "reboot"])
def test_a_damaged_entry_is_fetched_again_even_while_in_use(node, origin, harm, monkeypatch):
    origin.headers_of = lambda data: {"ETag": '"1"', "Last-Modified": "Mon, 02 Mar 2020 10:00:00 GMT"}
    with node.stage(url := f"{origin.add('ref.fa', DATA)}#sha256={DIGEST}") as staged:
        path = Path(staged.paths["x"])
        label = path.parents[1] / "label.json"
        for one in (path, path.parent, label):
            one.chmod(0o700)
        {
            "truncate": lambda: os.truncate(path, 10),
            "overwrite": lambda: path.write_bytes(DATA[::-1]),
            "delete": path.unlink,
            "label": lambda: label.write_text("{"),
            "reboot": lambda: monkeypatch.setattr(entry, "this_boot", lambda: "another"),
        }[harm]()
        assert node.get(url) == ("fetched", DATA)
    assert input_cache.clean_up(node.spec).entries == 1
    assert node.get(url) == ("cached", DATA)


@pytest.mark.parametrize("umask", [0, 0o077])
def test_modes_ignore_the_umask(node, tmp_path, umask):
    (tmp_path / "tree/bin").mkdir(parents=True)
    (tmp_path / "tree/bin/tool").touch(0o755)
    (tmp_path / "tree/text").touch(0o644)
    before = os.umask(umask)
    try:
        with node.stage("tree") as staged:
            top = Path(staged.paths["x"])
            modes = {path.name: path.stat().st_mode & 0o7777 for path in (top, *top.rglob("*"))}
            assert modes == {"tree": 0o500, "bin": 0o500, "tool": 0o500, "text": 0o400}
            assert not any(path.stat().st_mode & 0o077 for path in (node.path, *node.path.rglob("*")))
    finally:
        os.umask(before)


@needs_root
def test_as_a_user_what_cannot_be_deleted_is_set_aside_and_others_cannot_look_in(origin):
    def as_user(uid, work):
        return status_of(forked(lambda: os.setuid(uid) or work()))

    def use():
        assert node.get(url)[1] == DATA

    def is_reported():
        assert len(input_cache.clean_up(CacheSpec(str(node.path), 0)).stuck) == 1
        assert ("warning", True) in [(verdict, "deleted" in text) for verdict, text in input_cache.try_cache(node.spec)]

    def is_refused():
        with pytest.raises(PermissionError):
            os.listdir(node.path)
        assert "owned by another user" in str(node.failure(url))

    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o1777)
        url = origin.add("ref.fa", DATA)
        Node(f"{shared}/roots").get(url)  # Loads the modules, which the others may not be able to read.
        node = Node(f"{shared}/cache")
        assert as_user(60001, use) == 0
        (work,) = node.path.glob("*/work")
        (work / "try.bad/roots").mkdir(parents=True)
        (work / "try.bad/roots/file").touch()
        os.chown(work / "try.bad", 60001, -1)
        (work / "stray").touch()
        assert (as_user(60001, use), node.leftovers()) == (0, [])
        assert (as_user(60001, is_reported), node.entries()) == (0, [])
        assert as_user(60002, is_refused) == 0


def test_a_cache_that_cannot_be_made_or_is_deleted_blames_the_node(node, origin, tmp_path):
    (tmp_path / "file").touch()
    failure = Node(tmp_path / "file/cache").failure(url := stalled(origin))
    assert (failure.cause, failure.blames_node) == ("filesystem", True)
    task = node.begin(url)
    wait_for(lambda: list(node.path.glob("*/work/try*/data/*")))
    shutil.rmtree(node.path)
    origin.resume.set()
    assert (task.exception().cause, task.exception().blames_node) == ("filesystem", True)
    assert node.get(url) == ("fetched", DATA)


@needs_linux
@needs("unshare")
def test_a_full_disk_evicts_what_it_can_and_then_blames_the_node(origin, small_disk):
    node = Node(small_disk.path + "/cache")
    node.max_bytes = 1 << 30
    for name in "ab":
        assert node.get(origin.add(name, DATA * 3))[0] == "fetched"
    assert node.names() == ["b"]
    failure = node.failure(origin.add("large", DATA * 10))
    assert (failure.cause, failure.blames_node, len(origin.downloads)) == ("disk-full", True, 2)

    def without_length(request):
        return request.answer(200) and (
            request.command == "HEAD" or request.wfile.write(origin.files[request.path[1:]])
        )

    origin.hook = without_length
    assert node.get(origin.add("c", DATA * 3))[0] == "fetched"
    with node.stage(origin.add("d", DATA)), pytest.raises(jobtape.StagingFailed) as raised:
        node.stage(origin.url + "/large")
    assert (raised.value.cause, raised.value.blames_node) == ("disk-full", True)
    assert (node.names(), node.leftovers()) == (["d"], [])


def test_without_flock_each_task_gets_a_copy_of_its_own(node, origin, monkeypatch, both_platforms):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    with node.stage(url := origin.add("ref.fa", DATA)) as first:
        status_of(forked(lambda: node.stage(url)))
        assert len(node.leftovers()) == 4
        assert node.get(url) == ("fetched", DATA)
        assert (len(node.leftovers()), first.fds, Path(first.folder, "x").read_bytes()) == (2, [], DATA)
    assert [verdict for verdict, _ in input_cache.try_cache(node.spec)] == ["ok", "warning"]
    assert (node.leftovers(), node.entries()) == ([], [])


def test_the_cache_is_beside_the_spool_unless_set(tmp_path, monkeypatch):
    assert CacheSpec.of(Settings()) == CacheSpec(f"{tmp_path}/spool-cache", None, "env")
    (tmp_path / "config/jobtape").mkdir(parents=True)
    (tmp_path / "config/jobtape/config.toml").write_text('cache = "/a"\ncache_size = "1K"')
    assert CacheSpec.of(Settings()) == CacheSpec("/a", 1024)
    monkeypatch.setenv("JOBTAPE_CACHE_SIZE", "0")
    assert CacheSpec.of(Settings(cache="/b")) == CacheSpec("/b", 0)


def test_trying_the_cache(node):
    assert [verdict for verdict, _ in input_cache.try_cache(node.spec)] == ["ok"]
    assert node.leftovers() == []
    with pytest.raises(jobtape.StagingFailed, match="Not a directory; choose another with --cache"):
        list(input_cache.try_cache(CacheSpec("/dev/null/cache")))


def test_cache_ls_and_gc(jt, node, origin):
    assert (jt("cache", "ls").stderr.count(b"nothing is cached"), node.path.exists()) == (1, False)
    node.get(origin.add("old", DATA) + "?token=hunter2")
    with node.stage(origin.add("busy", b"12345")):
        listed = json.loads(jt("cache", "ls", "--json").stdout)
        assert [(one["source"], one["size"], one["in_use"]) for one in listed] == [
            (f"{origin.url}/busy", 5, True),
            (f"{origin.url}/old?token=***", len(DATA), False),
        ]
        said = jt("cache", "gc", "--cache-size", "0").stderr.decode()
        assert "removed 1 input (195.3 KiB), and kept 5 B" in said and "the rest is in use" in said
        assert jt("cache", "ls").stdout.split()[-6:] == f"{origin.url}/busy input 5 B in use".encode().split()
    assert "--cache-size: 'lots' is not a size" in jt.error("cache", "gc", "--cache-size", "lots")


def test_a_terminal_shows_progress_even_while_the_source_is_silent(node, origin):
    may_answer = threading.Event()
    origin.hook = lambda request: not may_answer.wait()
    ours, theirs = pty.openpty()
    script = f"import jobtape\nwith jobtape.stage('{stalled(origin)}'): pass"
    with subprocess.Popen(python(script), stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            for words in (b"looking for input", b"fetching input", b"97.7 KiB of 195.3 KiB"):
                shown = b""
                while words not in shown:
                    assert select.select([ours], [], [], 20)[0]
                    shown += os.read(ours, 4096)
                may_answer.set()
        finally:
            may_answer.set()
            origin.resume.set()
    os.close(ours)
    assert process.returncode == 0
