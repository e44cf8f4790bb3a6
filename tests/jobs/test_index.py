"""The index and the joining of packs may cost time when they go wrong, and never a right answer."""

import contextlib
import gc
import itertools
import json
import os
import shutil

import pytest
from stores import unpack
from support import needs_root
from tapes import Taping, record, short_run
from test_gc import DAY_S, Killed, collect, contents, indexed, interrupted_at

import jobtape
from jobtape._base.settings import Location
from jobtape._cli.main import commands
from jobtape._format import keys
from jobtape._jobs import catalog, missing_tapes, removal, upkeep
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._store import recent
from jobtape._store.backends.folder import FolderBackend
from jobtape._store.listing import TapeLister

QUESTIONS = ["ls --state failed --json", "grep word --since 20m", "ls --json", "logs last", "gc --max-size 0 --dry-run"]


@pytest.fixture(autouse=True)
def without_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def ask(capfd, monkeypatch):
    """Runs a command in this process, and returns what it printed."""
    monkeypatch.setattr(gc, "freeze", lambda: None)

    def run(line):
        with contextlib.suppress(SystemExit):
            commands.main(line.split(), standalone_mode=False)
        return capfd.readouterr().out

    return run


def pages(store):
    return sorted(store.glob("recent/*/*.page"))


def packs(store, job="j"):
    return sorted(store.glob(f"jobs/{keys.key_of(job)}/*.zip"))


def remove(store, ref):
    selection = Selection(opened := Catalog(Location(str(store))), parse_ref(ref))
    removal.remove(opened, selection.job, selection.is_whole_job)


def test_recorders_keep_the_files_few_with_no_gc(jt):
    for number in range(49):
        short_run("j", str(number), b"%d\n" % number, tidies=number % 16 == 0)
    assert len(packs(jt.store)) <= 3 and len(list(jt.store.glob("recent/*/*"))) == 1 and len(indexed(jt.store)) == 49
    assert [tape[1] for tape in contents(jt.store).values()] == [b"%d\n" % number for number in range(49)]


def test_a_question_about_all_jobs_opens_only_those_that_it_concerns(jt, ask, monkeypatch):
    for number in range(20):
        short_run(f"old-{number}", state="succeeded" if number else "failed", age_s=DAY_S, tidies=number == 19)
    short_run("new", tidies=False)
    opened, read = [], TapeLister._read_pack
    monkeypatch.setattr(TapeLister, "_read_pack", lambda *both: (opened.append(both[1].key), read(*both))[1])
    for question, jobs in [
        ("ls --state failed", ["new", "old-0"]),
        ("grep output --since 20m", ["new"]),
        ("gc", ["new"]),
    ]:
        ask(question)
        assert sorted({keys.slug_of(keys.job_key_in(key)) for key in opened}) == jobs, question
        opened.clear()


def lose_it(index, old):
    shutil.rmtree(index)


def put_an_old_copy_back(index, old):
    shutil.rmtree(index)
    shutil.copytree(old, index)


def copy_an_old_one_over_it(index, old):
    shutil.copytree(old, index, dirs_exist_ok=True)


def damage_a_page(index, old):
    page = min(index.glob("*/*.page"))
    page.write_bytes(page.read_bytes().replace(b'"failed"', b'"succeeded"').replace(b"false", b"true"))


def lose_a_page(index, old):
    min(index.glob("*/*.page")).unlink()


@pytest.mark.parametrize("harm", [lose_it, put_an_old_copy_back, copy_an_old_one_over_it, damage_a_page, lose_a_page])
def test_a_missing_stale_or_damaged_index_changes_no_answer(jt, ask, monkeypatch, harm):
    monkeypatch.setattr(recent, "ENTRIES_IN_A_PAGE", 3)
    for age, job in enumerate(["broken-since", "mended-since", "removed-since", "failed", "untouched"]):
        short_run(job, "t", b"word\n", "failed" if job in ("mended-since", "failed") else "succeeded", DAY_S + age)
    collect(jt.store)
    old = shutil.copytree(jt.store / "recent", jt.folder / "old")
    remove(jt.store, "removed-since")
    for job, state in [("new", "failed"), ("mended-since", "succeeded"), ("broken-since", "failed")]:
        short_run(job, "t", f"word of {job}\n".encode(), state)
    collect(jt.store)
    answers = list(map(ask, QUESTIONS))
    assert [job["job"] for job in json.loads(answers[0])] == ["broken-since", "new", "failed"]
    harm(jt.store / "recent", old)
    harmed = shutil.copytree(jt.store, jt.folder / "harmed")
    for question, answer in zip(QUESTIONS, answers, strict=True):
        shutil.rmtree(jt.store)
        shutil.copytree(harmed, jt.store)  # Or the first question would mend it for the rest.
        assert ask(question) == answer, question
    collect(jt.store)
    assert list(map(ask, QUESTIONS)) == answers and len(indexed(jt.store)) == 7


@pytest.mark.parametrize("question", QUESTIONS[:2])
def test_an_old_index_that_has_every_job_hides_no_later_attempt(jt, ask, question):
    short_run("j", "t", age_s=DAY_S)
    collect(jt.store)
    old = shutil.copytree(jt.store / "recent", jt.folder / "old")
    short_run("j", "t", b"word\n", "failed")
    answer = ask(question)
    put_an_old_copy_back(jt.store / "recent", old)
    assert ask(question) == answer and ("word" in answer or "failed" in answer)


def test_a_large_index_with_a_damaged_page_lists_every_job_and_is_mended(jt, monkeypatch):
    for module in (recent, catalog):
        monkeypatch.setattr(module, "ENTRIES_IN_A_PAGE", 2)
    for job in "abcdef":
        record(job)
    collect(jt.store)
    pages(jt.store)[1].write_bytes(b"")
    assert [job.name for job in jobtape.Store().jobs()] == list("fedcba") and len(indexed(jt.store)) == 6


def test_an_old_copy_of_a_large_index_hides_no_newer_job(jt, ask, monkeypatch):
    for module in (recent, catalog):
        monkeypatch.setattr(module, "ENTRIES_IN_A_PAGE", 2)
    for job in "abcd":
        record(job)
    collect(jt.store)
    old = shutil.copytree(jt.store / "recent", jt.folder / "old")
    record("hidden")
    put_an_old_copy_back(jt.store / "recent", old)
    record("newest")
    assert [job["job"] for job in json.loads(ask("ls -n 3 --json"))] == ["newest", "hidden", "d"]


def test_a_rebuilt_index_remembers_that_a_redo_made_its_job_the_newest(jt, ask):
    jt("map", "--job", "redone", "--", "false", ":::", "1", status=1)
    record("later")
    jt("redo", "redone", status=1)
    shutil.rmtree(jt.store / "recent")
    assert [job["job"] for job in json.loads(ask("ls --json"))] == ["redone", "later"]


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_lost_pack_reads_lost_until_it_is_removed(jt, ask, monkeypatch, is_folded):
    record("j", "kept")
    (kept,) = packs(jt.store)
    record("j", "gone")
    monkeypatch.setattr(catalog, "_TAPES_WORTH_INDEXING", 1 if is_folded else 16)
    ask("ls --state failed")
    assert len(pages(jt.store)) == is_folded
    (gone,) = set(packs(jt.store)) - {kept}
    gone.unlink()
    for question in ("ls --json", "ls --state lost --json"):
        assert [job["state"] for job in json.loads(ask(question))] == ["lost"]
    assert [task["state"] for task in json.loads(ask("show j --json"))["tasks"]] == ["lost", "succeeded"]
    jt("wait", "j", status=1)
    assert "missing from the store" in (said := ask("why j")) and "what deleted files" in said
    remove(jt.store, "j/gone")
    assert jobtape.Store().job("j").state == "succeeded"


@pytest.mark.parametrize("job", ["slurm-4711", "my_run.2", "train-20261231-042716-23d6", "Capitals"])
def test_a_lost_tape_keeps_the_names_that_its_keys_show(jt, ask, job):
    record(job, "fit.s0.r12")
    packs(jt.store, job)[0].unlink()
    (found,) = json.loads(ask("ls --json"))
    assert found["job"] == (job if job.islower() else keys.key_of(job))
    assert [task["task"] for task in json.loads(ask(f"ls {found['job']} --json"))] == ["fit.s0.r12"]


@pytest.mark.parametrize("is_index_huge", [False, True])
def test_a_lost_pack_of_an_old_job_reads_lost(jt, ask, monkeypatch, is_index_huge):
    monkeypatch.setattr(recent, "ENTRIES_IN_A_PAGE", 1)
    record("j", "kept")
    (kept,) = packs(jt.store)
    record("j", "gone", state="failed")
    for job in ("all-gone", *"abcd"):
        record(job)
    monkeypatch.setattr(catalog, "_TAPES_WORTH_INDEXING", 1)
    ask("ls --state failed")
    assert len(pages(jt.store)) == 7
    for pack in {*packs(jt.store), *packs(jt.store, "all-gone")} - {kept}:
        pack.unlink()
    if is_index_huge:
        monkeypatch.setattr(missing_tapes, "_NEWEST_PAGES", 1)
    else:
        assert jobtape.Store().job("j").state == jobtape.Store().job("all-gone").state == "lost"
    assert [job["counts"] for job in json.loads(ask("ls --state lost --json"))] == [
        {"lost": 1},
        {"succeeded": 1, "lost": 1},
    ]


def test_a_job_whose_folder_is_lost_reads_lost_until_it_is_removed(jt, ask):
    record()
    shutil.rmtree(jt.store / "jobs")
    assert [job.state for job in jobtape.Store().jobs()] == [jobtape.Store().job("j").state] == ["lost"]
    ask("rm j")
    assert list(jobtape.Store().jobs()) == indexed(jt.store) == []


def test_a_tape_that_a_listing_missed_as_it_moved_is_read_all_the_same(jt, monkeypatch):
    record("j", "a")
    record("j", "b", state="failed")
    names, to_miss = FolderBackend.names, [packs(jt.store)[1].name]

    def miss_once(backend, prefix):
        found = names(backend, prefix)
        if to_miss and to_miss[0] in found:
            found.remove(to_miss.pop())
        return found

    monkeypatch.setattr(FolderBackend, "names", miss_once)
    assert Catalog(Location(str(jt.store))).job("j").state == "failed" and not to_miss


def test_a_tombstone_outlasts_another_users_entry_of_what_it_covers(jt):
    record("theirs", user="someone-else")
    old = shutil.copytree(jt.store / "recent", jt.folder / "old")
    remove(jt.store, "theirs")
    copy_an_old_one_over_it(jt.store / "recent", old)
    (tombstone,) = jt.store.glob("removed/*")
    os.utime(tombstone, (1, 1))
    jt("gc")
    assert tombstone.exists()
    jt("gc", "--all-users")
    assert not tombstone.exists() and indexed(jt.store) == []


@pytest.mark.parametrize("rival", ["kill", "upkeep", "gc", "rm j", "rm j/1"])
def test_a_kill_or_a_rival_at_any_step_of_upkeep_loses_nothing_and_brings_nothing_back(jt, monkeypatch, rival):
    monkeypatch.setattr(upkeep, "_FEWEST_PACKS", 2)
    monkeypatch.setattr(upkeep, "_FEWEST_ENTRIES", 2)
    record("other")
    collect(jt.store)
    (*_, start) = [short_run("j", task, task.encode(), tidies=False) for task in "123"]
    removed = rival.removeprefix("rm ")
    kept = {ref: tape for ref, tape in contents(jt.store).items() if not ref.startswith(removed)}
    for step in itertools.count():
        store, happened = shutil.copytree(jt.store, jt.folder / f"store-{step}"), []

        def interrupt(store=store, happened=happened):
            happened.append(True)
            if rival == "kill":
                raise Killed
            if rival == "upkeep":
                return upkeep.tidy_after(Location(str(store)), start)
            return collect(store) if rival == "gc" else remove(store, removed)

        with interrupted_at(monkeypatch, step, interrupt):
            upkeep.tidy_after(Location(str(store)), start)
        if not happened:
            break
        assert contents(store) == kept and len(set(indexed(store))) >= len(kept), step
        collect(store)
        assert contents(store) == kept and len(indexed(store)) == len(kept) and len(packs(store)) <= 1, step
    assert step > 8


@pytest.mark.parametrize("rival", ["gc", "rm"])
def test_a_rival_at_any_step_of_a_recorders_own_packing(jt, monkeypatch, rival):
    for step in itertools.count():
        monkeypatch.setenv("JOBTAPE_STORE", str(store := jt.folder / f"store-{step}"))
        taping, happened = Taping().write(b"shipped\n").ship().write(b"last\n"), []

        def interrupt(store=store, happened=happened):
            happened.append(rival == "rm" and jobtape.Store().job("j").state == "succeeded")
            remove(store, "j") if happened[0] else collect(store)

        with interrupted_at(monkeypatch, step, interrupt):
            taping.finish()
        if not happened:
            break
        assert [tape[:2] for tape in contents(store).values()] == [("succeeded", b"shipped\nlast\n")][happened[0] :], (
            step
        )
    assert step > 5


def test_gc_clears_what_a_recorder_left_loose_beside_its_pack(jt):
    record()
    (pack,) = packs(jt.store)
    data = pack.read_bytes()
    unpack(jt.store)
    pack.write_bytes(data)
    for number in range(16):
        short_run(f"other-{number}", tidies=number == 15)
    collect(jt.store)
    assert list(pack.parent.iterdir()) == [pack]


def test_two_removals_from_one_pack_bring_nothing_back(jt, monkeypatch):
    for task in "abc":
        jt("run", "--job", "j", "--task", task, "--", "true")
    jt("gc")
    put, rivals = FolderBackend.put, [lambda: jt("rm", "j/b")]

    def put_after_rival(self, key, parts):
        if key.endswith(".zip") and rivals:
            rivals.pop()()
        put(self, key, parts)

    monkeypatch.setattr(FolderBackend, "put", put_after_rival)
    own = Catalog(Location(str(jt.store)))
    removal.remove(own, Selection(own, parse_ref("j/a")).job, is_whole_job=False)
    assert not rivals and [task["task"] for task in jt.json("ls", "j")] == ["c"]


@needs_root
def test_what_root_writes_in_a_private_store_stays_its_owners(jt):
    for task in "ab":
        jt("run", "--job", "j", "--task", task, "--", "true")
    (jt.store / keys.FORMAT).write_text('{ "format": 1 }\n')
    for path in (jt.store, *jt.store.rglob("*")):
        os.chown(path, 65534, 65534)
    inode = (jt.store / keys.FORMAT).stat().st_ino
    jt("gc", "--all-users")
    assert {path.stat().st_uid for path in jt.store.rglob("*")} == {65534} and list(jt.store.rglob("*.page"))
    # Only a write in place can raise the number in a sticky folder.
    assert (jt.store / keys.FORMAT).stat().st_ino == inode
    assert json.loads((jt.store / keys.FORMAT).read_text()) == {"format": 2}
