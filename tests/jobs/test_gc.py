import contextlib
import itertools
import os
import re
import shutil

import pytest
from stores import unpack
from tapes import Taping, record

import jobtape
from jobtape._base.settings import Location
from jobtape._format import keys
from jobtape._jobs import removal
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.gc import Collector
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._store.backends.folder import FolderBackend

DAY_S = 86400


def jobs(jt):
    return sorted(job["job"] for job in jt.json("ls"))


def files(store):
    return [str(path.relative_to(store)) for path in store.rglob("*") if path.is_file()]


def indexed(store):
    """Every copy of every entry."""
    index = Catalog(Location(str(store))).index
    return [entry for user in index.user_keys() for entry in index.of(user).newest_first()]


def contents(store):
    tapes = (tape for job in jobtape.Store(store).jobs() for task in job.tasks() for tape in task.attempts())
    return {tape.ref: (tape.state, tape.read().data, tape.read().gaps) for tape in tapes}


def test_age_removes_old_jobs_and_a_dry_run_only_says_so(jt):
    record("old", age_s=10 * DAY_S)
    record("old-failure", state="failed", age_s=10 * DAY_S)
    record("rerun", age_s=10 * DAY_S)
    record("rerun", "today")
    before = files(jt.store)
    assert jt("gc", "--older-than", "7d", "--dry-run").stdout.count(b"would remove") == 2
    assert files(jt.store) == before
    jt("gc", "--older-than", "7d")
    assert jobs(jt) == ["rerun"]


@pytest.mark.slow
def test_size_removes_the_oldest_first_failed_jobs_last_and_running_jobs_never(jt):
    live = Taping("running").write(os.urandom(100_000)).ship()
    for age, name in enumerate(["new", "old", "failed"]):
        record(name, output=os.urandom(100_000), state="failed" if name == "failed" else "succeeded", age_s=age)
    for size, left in [(350_000, ["failed", "new"]), (250_000, ["failed"]), (0, [])]:
        result = jt("gc", "--max-size", size)
        assert jobs(jt) == [*left, "running"]
    assert b"still over --max-size" in result.stderr
    live.finish()


def test_a_stale_heartbeat_alone_removes_nothing(jt):
    silent = Taping("silent", start={"host": "n2"}).write(b"x").ship()
    for path in jt.store.rglob("*"):
        os.utime(path, (1, 1))
    assert jt.attempt("silent")["state"] == "lost"
    assert b"left alone" in jt("gc", "--older-than", "1s", "--max-size", 0).stderr
    assert jobs(jt) == ["silent"]
    silent.finish()


def test_other_users_jobs_are_left_unless_asked(jt):
    record("theirs", user="someone-else")
    before = files(jt.store)
    jt("gc", "--max-size", 0)
    assert files(jt.store) == before
    jt("gc", "--max-size", 0, "--all-users")
    assert jobs(jt) == []


@pytest.mark.slow
def test_small_finished_tapes_are_packed_and_read_as_before(jt):
    for task in range(30):
        record("j", str(task), b"task %d\n" % task, "failed" if task == 7 else "succeeded")
    record("j", "large", os.urandom(300_000))
    unpack(jt.store)  # As format 1 left them, or a recorder that was killed.
    live = Taping("j", "live")

    def shown():
        return re.sub(rb'"quiet_s": ?\d+', b'"quiet_s": 0', jt("show", "j", "--json").stdout)  # The live task's ticks.

    before, opened_before = shown(), jobtape.Store().tape("j/7")
    assert b"packed 30 tapes" in jt("gc").stderr
    assert sum("/tasks/" in path for path in files(jt.store)) == 3 + 1
    assert shown() == before
    assert jt("logs", "j/7").stdout == opened_before.read().data == b"task 7\n"
    live.finish()
    record("j", "7", b"again\n")
    jt("gc")
    assert len(list(jt.store.rglob("*.zip"))) == 1
    assert [jt("logs", f"j/7@{attempt}").stdout for attempt in (1, 2)] == [b"task 7\n", b"again\n"]
    jt("rm", "j/7")
    assert len(jt.json("ls", "j")) == 31
    jt("rm", "j")
    assert not (jt.store / "jobs").exists()


def test_a_damaged_pack_is_told_of_hides_no_other_job_and_is_not_deleted(jt):
    record("j")
    jt("gc")
    (pack,) = jt.store.rglob("*.zip")
    os.truncate(pack, 100)
    record("other")
    assert b"is damaged" in jt("ls").stderr and [job["state"] for job in jt.json("ls")] == ["succeeded", "lost"]
    record("j", "another")
    record("j", "third")
    jt("gc")
    assert pack.exists() and len(list(pack.parent.iterdir())) == 2


class Killed(BaseException):
    pass


@contextlib.contextmanager
def interrupted_at(monkeypatch, step, interruption):
    """Calls `interruption` just before the store's Nth single write or delete."""
    steps, put, delete = itertools.count(), FolderBackend.put, FolderBackend.delete

    def count():
        if next(steps) == step:
            interruption()

    def delete_each(self, keys):
        for key in keys:
            count()
            delete(self, [key])

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(FolderBackend, "put", lambda *arguments: (count(), put(*arguments)))
        patch.setattr(FolderBackend, "delete", delete_each)
        yield


def collect(store):
    list(Collector(Catalog(Location(str(store))), None, False).collect(5 * DAY_S, None))


@pytest.mark.parametrize("interruption", ["kill", "another gc", "rm"])
def test_a_kill_or_a_rival_at_any_step_of_gc_strands_nothing(jt, monkeypatch, interruption):
    record("kept", "packed")
    record("old", "packed", age_s=9 * DAY_S)
    jt("gc")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for task in "ab":
        record("kept", task, task.encode())
        record("old", task, task.encode(), age_s=9 * DAY_S)
        if task == "a":
            unpack(jt.store)
    everything = contents(jt.store)
    kept = {} if interruption == "rm" else {ref: tape for ref, tape in everything.items() if ref.startswith("kept")}
    for step in itertools.count():
        store, happened = shutil.copytree(jt.store, jt.folder / f"store-{step}"), []

        def interrupt(store=store, happened=happened):
            happened.append(True)
            if interruption == "kill":
                raise Killed
            catalog = Catalog(Location(str(store)))
            collect(store) if interruption == "another gc" else removal.remove(catalog, catalog.job("kept"))

        with interrupted_at(monkeypatch, step, interrupt):
            collect(store)
        if not happened:
            break
        assert kept.items() <= contents(store).items() <= everything.items(), step
        collect(store)
        assert contents(store) == kept, step
        left = [
            path.split("/")[0] for path in files(store) if not path.startswith(("removed", "jobtape.json", "recent"))
        ]
        assert left == ["jobs"] * bool(kept) and len(indexed(store)) == len(kept), step
    assert step > 15


def states(store):
    """What each way of asking says of the job j."""
    catalog = Catalog(Location(str(store)))
    job = catalog.load(keys.key_of("j"))
    listed = {one.state for one in catalog.skimmed_jobs()}
    assert listed <= ({job.state} if job else set())
    return job and (job.state, [(task.name, task.state, len(task.attempts)) for task in job.tasks])


def make_retried_job(jt):
    for task, state in [("a", "failed"), ("b", "succeeded"), ("c", "failed"), ("c", "succeeded")]:
        record("j", task, state=state)


def make_partly_packed_job(jt):
    make_retried_job(jt)
    collect(jt.store)
    (pack,) = jt.store.glob("jobs/*/*.zip")
    pack.rename("aside")
    record("j", "b", state="failed")
    unpack(jt.store)
    os.rename("aside", pack)
    record("j", "d")


def make_halted_batch(jt):
    jt("map", "--job", "j", "-j", 1, "--max-fails", 1, "--array", "1-4", "--", "test", "{}", "!=", 2, status=1)


@pytest.mark.parametrize(
    ("make", "ref"),
    [
        (make_retried_job, "j"),
        (make_retried_job, "j/[ac]"),
        (make_partly_packed_job, "j"),
        (make_partly_packed_job, "j/b"),
        (make_halted_batch, "j"),
        (make_halted_batch, "j/*"),
        (make_halted_batch, "j/[23]"),
    ],
)
def test_rm_killed_at_any_step_leaves_the_job_as_it_was_or_as_it_is_to_be(jt, monkeypatch, make, ref):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr("jobtape._jobs.catalog._FEWEST_TASKS_SKIMMED", 1)
    make(jt)

    def remove(store):
        selection = Selection(catalog := Catalog(Location(str(store))), parse_ref(ref))
        removal.remove(catalog, selection.job, selection.is_whole_job)

    def kill():
        killed.append(True)
        raise Killed

    remove(finished := shutil.copytree(jt.store, jt.folder / "finished"))
    before, after = states(jt.store), states(finished)
    assert before[0] == "failed" and after != before
    has_begun = False
    for step in itertools.count():
        store, killed = shutil.copytree(jt.store, jt.folder / f"store-{step}"), []
        with interrupted_at(monkeypatch, step, kill):
            remove(store)
        if not killed:
            break
        has_begun = has_begun or bool(list(store.rglob("*.removal")))
        assert states(store) == (after if has_begun else before), step
        collect(store)
        assert states(store) == (after if has_begun else before), step
        assert not list(store.rglob("*.removal")) and (after or not has_begun or not (store / "jobs").exists()), step
    assert step > 4 and has_begun


@pytest.mark.slow
def test_a_name_can_be_used_again_after_a_killed_rm(jt, monkeypatch):
    make_halted_batch(jt)

    def kill():
        raise Killed

    with interrupted_at(monkeypatch, 1, kill):
        jobtape.Store().delete("j")
    jt("map", "--job", "j", "--", "true", ":::", "a")
    jt("gc")
    assert states(jt.store) == ("succeeded", [("1", "succeeded", 1)])


def test_a_full_store_can_be_emptied(jt, small_disk, monkeypatch):
    monkeypatch.setenv("JOBTAPE_STORE", f"{small_disk.path}/store")
    record("loose", "t")
    jt("map", "--job", "packed", "--", "true", ":::", "a")
    for job in ("loose", "packed"):
        small_disk.fill()
        jt("rm", job)
    assert jt.json("ls") == []
