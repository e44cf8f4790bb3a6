"""A large batch is counted and listed from the fronts of its packs. The answers are those that its tapes give."""

import gc
import json
import os
import random
import zipfile

import pytest
from large_batches import MadeUpBatch, large_batch

from jobtape._base.settings import Settings
from jobtape._cli import listing
from jobtape._cli.main import commands
from jobtape._diagnosis import rules
from jobtape._format import keys, ranges
from jobtape._format.batches import Halt, Round
from jobtape._format.records import Outcome
from jobtape._jobs import catalog, summaries
from jobtape._jobs.ledger import Ledger
from jobtape._store import packing
from jobtape._store.listing import TapeLister
from jobtape._web.shared_store import JobSnapshot

PASSED = Outcome("succeeded", 300_000, 0)
OUTCOMES = [
    Outcome("failed", 100_000, 1),
    Outcome("failed", 200_000, signal=9, reason="killed"),
    Outcome("failed", 900_000, signal=15, reason="cut-off"),
    Outcome("cancelled", 500_000, signal=15, reason="stopped"),
    Outcome("lost", 0, reason="died"),
]


@pytest.fixture
def run_here(capfd, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rulebook = rules.load_built_in()
    monkeypatch.setattr(rules, "Rulebook", lambda _: rulebook)

    def run(line):
        commands.main(line.split(), standalone_mode=False)
        out, err = capfd.readouterr()
        return out, set(err.splitlines())

    return run


def opened():
    return catalog.Catalog(Settings().location())


def packs_in(store):
    return [store / pack.key for pack in opened().lister.packs(keys.key_of("j"))]


def make_any_batch(chance):
    """Rounds, retries, requeues, halts and strangers, in tapes that are packed, loose, both, unfinished or damaged."""
    size, tapes = chance.randint(1, 30), []
    batch, trouble = MadeUpBatch("j", size), chance.choice([0, 0.1, 0.5])

    def some(share):
        return [place for place in range(size) if chance.random() < share]

    def attempt(place, launch):
        outcome = chance.choice(OUTCOMES) if chance.random() < trouble else PASSED
        tapes.append(batch.tape(place, launch, f"n{chance.randrange(3)}", chance.randrange(10**8), outcome))

    round_number = 1
    for number in range(1, chance.randint(2, 4)):
        places = some(1 if number == 1 else 0.2)
        if number > 1 and chance.random() < 0.5:
            listed = ranges.gather([*places, *some(0.7)]) if chance.random() < 0.5 else ()
            batch.record(Round(round_number := round_number + 1, ranges.gather(places), listed))
        launches = [places[at : at + 8] for at in range(0, len(places), 8)]
        batch.submit(number, list(map(ranges.gather, launches)), round_number)
        for index, launched in enumerate(launches):
            for run in range(1 + (chance.random() < 0.1)):
                for place in launched[: chance.choice([8, 8, 8, 3])]:
                    attempt(place, (number, index, run))
            if verdict := chance.choice([None, "completed", "completed", "cancelled", "time-limit"]):
                batch.end((number, index), verdict=verdict)
    for place in some(chance.choice([0, 0, 0, 0.1])):
        attempt(place + chance.choice([0, size]), None)
    for _ in range(chance.choice([0, 0, 1, 2])):
        tasks = chance.choice([None, ranges.gather(some(0.3))])
        halt = Halt(chance.randint(1, round_number), "halted", tasks, None, bool(tasks) and chance.random() < 0.5)
        Ledger(batch.backend, batch.key).halt(halt)
    store_anyhow(chance, batch, tapes)
    if chance.random() < 0.4:
        batch.give_up(ranges.gather(some(0.3)))
    else:
        batch.lease.leave(is_finished=chance.random() < 0.7)


def store_anyhow(chance, batch, tapes):
    groups, oddness = [[] for _ in range(4)], chance.choice([0, 0.05, 0.3])
    for at, tape in enumerate(tapes):
        how = chance.choice(["loose", "both", "twice", "running", "damaged"]) if chance.random() < oddness else ""
        if how == "damaged":
            prefix = tape.members[0].key.removesuffix(keys.START)
            objects = {member.key.removeprefix(prefix): member.data for member in tape.members}
            tape = packing.tape_of_objects(prefix, objects | {chance.choice([keys.START, keys.END]): b"{"}, 0)
        for member in tape.members[: {"loose": 3, "both": 3, "running": 2}.get(how, 0)]:
            batch.backend.put(member.key, [member.data])
        for copy in range({"loose": 0, "running": 0, "twice": 2}.get(how, 1)):
            groups[(at // 6 + copy) % 4].append(tape)
    for group in groups:
        batch.pack(group)


def rezip(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {info: archive.read(info) for info in archive.infolist()}
    with zipfile.ZipFile(path, "w") as archive:
        for info, data in members.items():
            if (data := change(info.filename, data)) is not None:
                archive.writestr(info, data)


def as_format_1(name, data):
    if name == "index.json":
        return json.dumps([row[:6] for row in json.loads(data)])
    return None if name == "digest.json" else data


def harm(chance, path):
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        tapes_at = next(info.header_offset for info in archive.infolist() if "/" in info.filename)
    data = bytearray(path.read_bytes())
    match chance.choice(["front", "front", "format 1", "no front", "stale", "cut", "lost"]):
        case "front":
            for _ in range(chance.randint(1, 3)):
                data[chance.randrange(tapes_at)] ^= 1 << chance.randrange(8)
            path.write_bytes(data)
        case "format 1":
            rezip(path, as_format_1)
        case "no front":
            rezip(path, lambda name, data: data if "/" in name else None)
        case "stale" if "digest.json" in names:
            rezip(path, lambda name, data: None if name.startswith(names[-1].removesuffix(keys.END)) else data)
        case "cut":
            path.write_bytes(data[: chance.randrange(len(data))])
        case "lost":
            path.unlink()


def in_viewer(job):
    snapshot = JobSnapshot(opened(), job)
    overview = snapshot.overview | {"version": None}
    return snapshot.summary, overview, list(snapshot.tasks_from(2, ())), job.has_only_successes, job.is_settled


SEEDS = range(40 * int(os.environ.get("FUZZ_TIMES", 1)))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 8)) for seed in SEEDS])
def test_the_quick_answers_are_the_full_ones(jt, run_here, monkeypatch, seed):
    make_any_batch(chance := random.Random(seed))
    for path in sorted(packs_in(jt.store), key=lambda path: path.stat().st_mtime_ns):
        if chance.random() < 0.25:
            harm(chance, path)
    moment_us = summaries.now_us()
    monkeypatch.setattr(summaries, "now_us", lambda: moment_us)
    lines = ["ls", "ls --json", "ls j", "ls j --json", "ls j --state failed -n 2", "why j", "nodes j", "nodes --json"]
    answers = []
    for fewest in (0, 1000):
        monkeypatch.setattr(catalog, "_FEWEST_TASKS_SKIMMED", fewest)
        job = opened().skimmed_job(keys.key_of("j"))
        assert bool(job.counted) == (fewest == 0)
        answers.append([in_viewer(job), *(run_here(line) for line in lines)])
    assert answers[0] == answers[1]


def test_no_pack_is_opened_for_tasks_that_have_ended_or_not_begun(jt, run_here, monkeypatch):
    batch = large_batch("j", 1000, ended=0.5, fails_every=100)
    batch.submit(2, [((0, 1),)])
    batch.pack([batch.tape(0, (2, 0, 0), "n9", 0, PASSED)])
    large_batch("good", 500)
    monkeypatch.delattr(TapeLister, "in_pack")
    assert "500 pending, 491 succeeded, 9 failed" in run_here("ls")[0]
    assert " ".join(run_here("ls j")[0].splitlines()[1].split()) == "1 succeeded 2 n9 0.3s exit 0 data/1.fq"
    assert run_here("why good")[0] == "no failure found in 500 attempts\n"
    assert [node["succeeded"] for node in json.loads(run_here("nodes good --json")[0])] == [25] * 20


def test_a_batch_runs_until_its_driver_has_judged_every_failure(jt):
    batch = large_batch("j", 500, ended=1, fails_every=1)
    batch.end(*((1, index) for index in range(20)))
    for judged, state in ((499, "running"), (500, "failed")):
        batch.give_up(((0, judged),))
        assert opened().skimmed_job(batch.key).state == state


def test_the_tasks_of_a_pack_that_the_store_has_lost_are_lost(jt, run_here):
    large_batch("j", 500)
    packs_in(jt.store)[0].unlink()
    assert "475 succeeded, 25 lost" in run_here("ls")[0]
    assert run_here("ls j --state lost")[0].count("its tapes are missing from the store") == 25
    assert run_here("why j")[1] == {"jobtape: the tapes of 25 tasks are missing from the store"}


@pytest.mark.parametrize("size", [2, 500])
def test_a_task_whose_redo_the_store_has_lost_is_lost(jt, run_here, size):
    batch = large_batch("j", size)
    earlier = set(packs_in(jt.store))
    batch.record(Round(2, ((0, 1),)))
    batch.submit(2, [((0, 1),)], 2)
    batch.pack([batch.tape(0, (2, 0, 0), "n0", 10**8, OUTCOMES[0])])
    batch.end((2, 0))
    (pack,) = set(packs_in(jt.store)) - earlier
    pack.unlink()
    assert f"{size - 1} succeeded, 1 lost" in run_here("ls")[0]
    assert run_here("ls j --state lost")[0].count("its tapes are missing from the store") == 1
    assert run_here("why j")[1] == {"jobtape: the tapes of 1 task are missing from the store"}
    run_here("export j/1@1 -o first.zip")
    assert [task["state"] for task in json.loads(run_here("ls j --json --store first.zip")[0])] == ["succeeded"]


def test_packs_that_are_joined_while_the_tasks_are_listed(jt, run_here):
    large_batch("j", 500)
    rows = summaries.task_rows(opened().skimmed_job(keys.key_of("j")))
    first, before = next(rows), packs_in(jt.store)
    run_here("gc")
    assert not any(path.exists() for path in before)
    assert [first, *rows] == list(summaries.task_rows(opened().job("j")))


def test_pages_of_tasks_make_one_table_and_one_array(jt, run_here, monkeypatch):
    large_batch("j", 20)
    table, array = run_here("ls j")[0], run_here("ls j --json")[0]
    monkeypatch.setattr(listing, "_TASKS_PER_PAGE", 3)
    assert list(map(str.split, run_here("ls j")[0].splitlines())) == list(map(str.split, table.splitlines()))
    assert run_here("ls j --json")[0] == array == json.dumps(json.loads(array), indent=2) + "\n"
    assert run_here("ls j --json --state lost")[0] == "[]\n"
