"""`ls --pick`, `--sort` and `--csv`, and the same from Python."""

import csv
import gc
import io
import json
import os
import random
import re

import pytest
from large_batches import large_batch
from tapes import Taping, record

import jobtape
from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import Settings
from jobtape._base.units import MIB, now_us
from jobtape._cli.main import commands
from jobtape._format import pieces
from jobtape._jobs import catalog, summaries
from jobtape._reading.results import picker_for, results_of
from jobtape._reading.search import matches
from jobtape._store import packing

ACC = r"acc=(?P<acc>\S+)"


@pytest.fixture(autouse=True)
def in_one_process(monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(matches, "_MAX_WORKERS", 1)


@pytest.fixture
def ls(capfd):
    def run(*arguments):
        commands.main(["ls", *arguments], standalone_mode=False)
        return capfd.readouterr().out

    return run


def picked(*patterns, job="j"):
    (row,) = jobtape.Store().job(job).results(*patterns)
    return {name: row[name] for name in list(row)[6:]}


def record_each(*outputs):
    for number, output in enumerate(outputs, 1):
        record(task=str(number), output=output.encode() + b"\n")


@pytest.mark.parametrize(
    ("output", "value"),
    [
        (b"acc=1\nacc=2 acc=3\nbye\n", "3"),
        (b"acc=1\nacc=2", "2"),
        (b"acc=1\r\nacc=2\r\n", "2"),
        (b"\x1b[1macc\x1b(B\x1b[m=\x1b[32m0.9\x1b[0m\x1b[K\n", "0.9"),
        (b"\r 10% acc=0.12345\r 90% acc=0.5\r" + b" " * 20 + b"\r", "0.5"),
        (b"acc=0.1\x1b[2K\x1b[Gacc=0.2\x1b[?25h\n", "0.2"),
        (b"acc=0.1\b\b\b\b\b\b\bacc=0.2\n", "0.2"),
        (b"acc=0.7\rdrawn over by a bar\n", "0.7"),
        (b"acc=\n0.5\n", None),
        (b"\xff acc=\xc3\xa9\n", "é"),
    ],
)
def test_the_last_match_is_picked_whatever_is_drawn_around_it(output, value):
    record(output=output)
    assert picked(ACC) == {"acc": value}


def test_columns_are_named_by_their_groups_or_by_the_word_before():
    record(output=b"val_loss: 3 step 7/9 done\n")
    assert picked(r"(?i)VAL_loss:\s*(\d+)", r"(?P<at>\d)/(?P<of>\d)(?P<more>x)?", r"[a-z]+$") == {
        "VAL_loss": "3",
        "at": "7",
        "of": "9",
        "more": None,
        "match": "done",
    }


@pytest.mark.parametrize("seed", range(6))
def test_a_match_is_found_whole_wherever_blocks_and_lines_end(seed):
    chance = random.Random(seed)
    between, rarity = [[" ", "\n"], [" "], [" ", "\r"]][seed % 3], [3, 4000][seed // 3]
    words = (f"n{chance.randrange(10**9)}" if chance.randrange(rarity) == 0 else "word" for _ in range(30_000))
    text = "".join(word + chance.choice(between) for word in words)
    for number, tail in enumerate(range(16_372, 16_384, 5)):
        record(f"j{number}", output=(text + "x" * tail + "\n").encode())
        assert picked(r"(?P<n>\d+)", job=f"j{number}") == {"n": re.findall(r"\d+", text)[-1]}


def test_the_latest_stream_wins_and_a_long_log_is_read_only_at_its_end(monkeypatch):
    taping, began_us = Taping(), now_us()
    for second in range(12):
        taping.write(b"\racc=0.1 loss=5" * (MIB // 15), "stderr", began_us + second * 10**6)
    taping.write(b"acc=0.9 loss=4 seed=1\n", "stdout", began_us + 20 * 10**6)
    taping.write(b"\nloss=3\n", "stderr", began_us + 30 * 10**6).finish()
    read, decompress = [], pieces.decompress
    monkeypatch.setattr(pieces, "decompress", lambda block, span: read.append(span.size) or decompress(block, span))
    assert picked(ACC, r"loss=(\d)", r"seed=(\d)") == {"acc": "0.9", "loss": "3", "seed": "1"}
    assert sum(read) < 3 * MIB


def test_a_number_that_is_still_being_written_is_not_picked():
    taping = Taping().write(b"acc=0.85\nacc=0.9").ship()
    assert picked(ACC) == {"acc": "0.85"}
    taping.write(b"5\n").finish()
    assert picked(ACC) == {"acc": "0.95"}


def test_a_match_before_a_gap_is_found_unless_the_reader_set_a_limit():
    taping = Taping(keep="64K", segment_size=8192).write(b"acc=0.5\n")
    for _ in range(30):
        taping.write(b"nothing here\n" * 1000).ship()
    taping.finish()
    (tape,) = catalog.Catalog(Settings().location()).job("j").tapes
    assert tape.extent("stdout").gaps
    assert picker_for([ACC]).pick(tape) == {"acc": "0.5"}
    assert picker_for([ACC], max_bytes=20_000).pick(tape) == {"acc": None}


def test_a_pattern_never_backtracks():
    record(output=b"a" * 200_000 + b"\n")
    assert picked(r"(?P<x>(a+)+b)") == {"x": None}


def test_only_the_newest_attempt_counts():
    record(output=b"acc=1\n", state="failed", age_s=5)
    record(output=b"nothing\n")
    assert picked(ACC) == {"acc": None}


def test_numbers_sort_as_numbers_and_what_is_missing_comes_last_either_way(ls):
    record_each("acc=10", "nothing", "acc=nan", "acc=9.5%", "acc=-2", "acc=1e-3", "acc=-inf", "acc=10", "acc=error")

    def order(*options):
        return "".join(task["task"] for task in json.loads(ls("j", "--json", "--pick", ACC, *options)))

    assert order("--sort", "acc") == "756418932"
    assert order("--sort", "-acc") == "184657392"
    assert order("--sort", "-acc", "--sort", "-TASK", "-n", "3") == "814"
    assert order("--sort", "-task", "-n", "2") == "98"


def test_the_table_the_json_and_python_have_the_same_columns(ls):
    record(task="a", output=b"acc=0.5\n", values={"lr": "0.1", "host": "mine"})
    record(task="b", output=b"oops\n", values={"lr": "1e-2", "host": "yours"}, state="failed")
    header, *rows = (line.split() for line in ls("j", "--pick", ACC, "--sort", "lr").splitlines())
    assert (header[-2:], [(row[0], row[-1]) for row in rows]) == (
        ["VALUES", "acc"],
        [("b", "host=yours"), ("a", "0.5")],
    )
    assert [task["picked"] for task in json.loads(ls("j", "--pick", ACC, "--json"))] == [{"acc": "0.5"}, {"acc": None}]
    results = jobtape.Store().job("j").results(ACC, sort="lr")
    assert list(results[0]) == ["task", "state", "attempt", "_host", "elapsed", "end", "lr", "host", "acc"]
    assert list(csv.DictReader(io.StringIO(ls("j", "--pick", ACC, "--sort", "lr", "--csv")))) == [
        {name: "" if cell is None else str(cell) for name, cell in row.items()} for row in results
    ]
    assert ls("--csv").splitlines()[1].startswith("j,failed,")


def test_a_spreadsheet_gets_no_formula_and_keeps_negative_numbers(ls):
    cells = {"=1+1": "'=1+1", "@SUM(A1)": "'@SUM(A1)", "-1+2": "'-1+2", " +x": "' +x", "a;=b": "a;'=b", "\t=1": r"\t=1"}
    cells |= {text: text for text in ("-0.5", "-1e-3", "+2", 'a,"b"', "é")}
    record_each(*(f"said:{text}" for text in cells))
    rows = csv.DictReader(io.StringIO(ls("j", "--pick", "said:(.*)", "--csv")))
    assert [row["said"] for row in rows] == list(cells.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["j", "--pick", "a("], "bad pattern 'a\\(': missing \\)"),
        (["j", "--pick", ACC, "--pick", "acc (.)"], "two columns are named acc"),
        (["j", "--pick", ACC, "--sort", "-accc"], "no such column to sort by: 'accc'.*'acc'"),
        (["j", "--csv", "--json"], "choose one"),
        (["--sort", "state"], "name the job"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(ls, arguments, message):
    record()
    with pytest.raises(InvalidArgument, match=message):
        ls(*arguments)


def test_a_large_batch_is_picked_from_its_packs_even_as_they_are_joined(monkeypatch):
    batch, opened = large_batch("j", 600, ended=0.5), catalog.Catalog(Settings().location())
    job, list_packs = opened.skimmed_job(batch.key), opened.lister.packs
    tasks = list(summaries.task_rows(job))

    def list_and_join(job_key):
        monkeypatch.setattr(opened.lister, "packs", list_packs)
        packing.repack(opened.backend, opened.lister, job_key, listed := list_packs(job_key), {})
        return listed

    monkeypatch.setattr(opened.lister, "packs", list_and_join)
    results = results_of(opened, job, tasks, picker_for([r"(?P<n>\d+)"]), ["-n"])
    assert job.counted
    assert [one.picked["n"] for one in results] == [task.name for task in tasks[::-1] if task.attempts] + [None] * 300


def test_a_pack_that_is_picked_from_is_read_in_a_few_calls(monkeypatch):
    batch, opened, reads = large_batch("j", 1000), catalog.Catalog(Settings().location()), []
    packing.repack(opened.backend, opened.lister, batch.key, opened.lister.packs(batch.key), {})
    job, get = opened.skimmed_job(batch.key), opened.backend.get
    tasks = list(summaries.task_rows(job))
    monkeypatch.setattr(opened.backend, "get", lambda *arguments: reads.append(arguments) or get(*arguments))
    results = results_of(opened, job, tasks, picker_for([r"(?P<n>\d+)"]))
    assert [one.picked["n"] for one in results] == [task.name for task in tasks] and len(reads) < 10
