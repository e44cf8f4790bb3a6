"""The tests that test_nfs.py runs in the virtual machine, on host b.

The clients' caches last an hour there. So whatever is seen at all was seen at the first look, however slow the guest.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import test_backends
from stores import OTHER_HOST, set_variables
from support import JOBTAPE, wait_for
from tapes import Taping

import jobtape
from jobtape._base.settings import Location
from jobtape._batch.shares import Shares
from jobtape._format.batches import Submission
from jobtape._format.launches import Resources
from jobtape._store.backends.connect import backend_for, create_if_absent

PATIENCE_S = 600
"""This is far less than the caches last."""


class Share:
    """A new folder on the export. `here` is the store's path on either host. `on_a` leads there through host a."""

    def __init__(self, version):
        self.here = f"/shared/{version}/{os.urandom(4).hex()}/store"
        self.on_a = f"/hosts/a{self.here}"
        os.mkdir(os.path.dirname(self.here))


@pytest.fixture(params=[3, 4], ids=["nfs3", "nfs4"], autouse=True)
def share(request, tmp_path, monkeypatch):
    share = Share(request.param)
    set_variables(monkeypatch, HOME=tmp_path, JOBTAPE_STORE=share.here, JOBTAPE_SPOOL=f"/var/tmp/{tmp_path.name}")
    monkeypatch.chdir(tmp_path)
    return share


class TwoHosts:
    """A back end whose writes are host a's and whose reads are host b's. Before each write, b fills its caches."""

    def __init__(self, share):
        os.mkdir(share.on_a)
        self._a, self._b = backend_for(Location(share.on_a)), backend_for(Location(share.here))
        self.get, self.walk, self.names = self._b.get, self._b.walk, self._b.names
        self.delete, self.tidy = self._a.delete, self._a.tidy

    def put(self, key, parts):
        self.get(key), list(self.walk(""))
        self._a.put(key, parts)

    def create(self, key, data):
        self.get(key)
        return (self._a if data[-1:] in b"024t" else self._b).create(key, data)  # Both hosts take part in a race.


class TestContract(test_backends.Contract):
    many = 5

    @pytest.fixture
    def backend(self, share):
        return TwoHosts(share)

    @pytest.fixture
    def missing(self, share):
        return share.here + "-missing"

    def test_an_object_that_is_replaced_or_deleted_is_never_read_as_it_was(self, backend):
        for number in range(7):
            backend.put("a/b/c", [data := b"x" * number])
            assert (backend.get("a/b/c"), [entry.size for entry in backend.walk("a/")]) == (data, [number])
            if number % 3 == 0:
                backend.delete(["a/b/c"])
                assert (backend.get("a/b/c"), list(backend.walk("a/b/"))) == (None, [])


def test_an_object_is_never_missing_while_another_host_replaces_it(share):
    os.mkdir(share.here)
    a, b = backend_for(Location(share.on_a)), backend_for(Location(share.here))
    a.put("x/y", [b"0"])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [a.put("x/y", [b"1"]) for _ in range(10)])
        while not writing.done():
            assert b.get("x/y") in (b"0", b"1")
        writing.result()


def test_a_host_can_delete_and_write_where_it_saw_something_else(share):
    os.mkdir(share.here)
    a, b = backend_for(Location(share.on_a)), backend_for(Location(share.here))
    b.put("x/y/1", [])
    assert b.get("x/y/2") is None
    a.put("x/y/2", [])
    b.delete(["x/y/2"])
    assert [entry.key for entry in a.walk("")] == ["x/y/1"]
    a.delete(["x/y/1"])
    assert b.create("x/y/1", b"again") and a.get("x/y/1") == b"again"


def test_an_object_that_is_replaced_while_it_is_open_is_listed_once(share):
    create_if_absent(backend := backend_for(Location(share.here)), share.here)
    backend.put("a/b", [b"old"])
    with open(f"{share.here}/a/b", "rb"):
        backend.put("a/b", [b"new"])
        assert [entry.key for entry in backend.walk("a/")] == ["a/b"]


def test_launches_on_two_hosts_never_take_the_same_task(share):
    os.mkdir(share.here)
    submission = Submission(1, 1, "slurm", "", "", "", 0, [((0, 6),), ((6, 12),)], 1, 2, Resources(), teams=1)
    a, b = (
        Shares(backend_for(Location(path)), "j", submission, at) for at, path in enumerate((share.on_a, share.here))
    )
    assert not b.look() and b.held(0) == {}  # Its caches now say that there is no log.
    assert a.take(0, (0, 0), 1, 1) == ((0, 6),) and b.take(0, (1, 0), 1, 1) == ()
    a.set_busy(0, True)
    a.give_back(0, (0, 0), range(1, 6))
    assert b.look() and b.busy == {0}

    def take_all(shares, index):
        return list(iter(lambda: shares.take(0, (index, 0), 1, 1), ()))

    with ThreadPoolExecutor(2) as pool:
        taken = [first for own in pool.map(take_all, (a, b), (0, 1)) for ((first, _),) in own]
    assert sorted(taken) == [1, 2, 3, 4, 5] and a.held(0) == b.held(0)


def test_a_job_is_listed_and_followed_as_soon_as_it_is_shipped(share):
    def names():
        return [job.name for job in jobtape.Store().jobs()]

    for _ in range(2):  # The second time, b's caches hold a store that has been deleted.
        with pytest.raises(jobtape.Error, match="no such folder"):
            names()
        create_if_absent(backend_for(Location(share.on_a)), share.on_a)
        assert names() == []
        taping = Taping(store=share.on_a, start={"host": OTHER_HOST})
        assert names() == ["j"]
        tape, cursor = jobtape.Store().tape("j"), 0
        for number in range(12):  # That is enough for pieces to be merged.
            assert tape.read(cursor=cursor).data == b""
            taping.write(line := b"%d\n" % number).ship()
            data, cursor = (chunk := tape.read(cursor=cursor)).data, chunk.cursor
            assert data == line
        taping.finish("failed")
        assert tape.state == jobtape.Store().job("j").state == "failed"
        shutil.rmtree(share.on_a)


@pytest.mark.parametrize("share", [3], indirect=True)  # Whole commands take minutes there, so each gets one version.
def test_a_running_job_is_followed_and_stopped_from_another_host(share):
    create_if_absent(backend_for(Location(share.here)), share.here)
    command = [JOBTAPE, "run", "--job", "j", "--ship-every", "1", "--", "cat"]
    with subprocess.Popen(["on", "a", *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as run:
        try:
            store = jobtape.Store()
            wait_for(store.jobs, PATIENCE_S)
            chunks = (chunk.data for chunk in store.tape("j").follow() if chunk.data)
            for line in (b"one\n", b"two\n"):  # Each round of shipping begins with a look for a stop.
                run.stdin.write(line)
                assert next(chunks) == line
            subprocess.run([JOBTAPE, "stop", "j"], check=True, timeout=PATIENCE_S)
            run.wait(PATIENCE_S)
        finally:
            run.kill()
    assert store.job("j").state == "cancelled"


@pytest.mark.parametrize("share", [4], indirect=True)
def test_a_batch_is_read_and_removed_from_another_host(share):
    create_if_absent(backend_for(Location(share.here)), share.here)
    store = jobtape.Store()
    assert list(store.jobs()) == []
    subprocess.run(["on", "a", JOBTAPE, "map", "--job", "j", "--array", "1-4", "--", "true"], check=True)
    assert (store.job("j").state, len(list(store.job("j").tasks()))) == ("succeeded", 4)
    store.delete("j")
    assert list(jobtape.Store(share.on_a).jobs()) == []
