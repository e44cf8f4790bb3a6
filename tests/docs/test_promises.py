"""docs/promises.md names real tests. Those that cut across many commands are here."""

import ast
import random
import re
import shlex
import subprocess
from pathlib import Path

from support import JOBTAPE, numbered_lines, sh
from tapes import Taping, record

import jobtape

TESTS = Path(__file__).parents[1]


def names_in(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}::{one.name}" for one in node.body if isinstance(one, ast.FunctionDef))
        elif isinstance(node, ast.FunctionDef):
            yield node.name


def test_each_promise_names_tests_that_exist():
    promises = re.split(r"(?m)^## \d+\. ", (TESTS.parent / "docs/promises.md").read_text())[1:]
    named = [re.findall(r"(?m)^\| `([\w/]+\.py)` \| `(.*)` \|$", promise) for promise in promises]
    assert len(named) == 11 and all(named)
    assert [(file, test) for tests in named for file, test in tests if test not in names_in(TESTS / file)] == []


def test_harmless_a_success_stays_one_though_nothing_could_be_shipped(jt):
    jt.store.touch()
    result = jt("run", "--", "echo", "done", status=0)
    assert result.stdout == b"done\n" and b"the tape is kept" in result.stderr


def test_cursors_last_wherever_the_bytes_move(jt):
    written = numbered_lines(20_000)
    head, middle, newest = 1000, 40_000, len(written) - 1000

    def read_at(cursor):
        chunk = tape.read(cursor=cursor, max_bytes=100)
        assert chunk.data == written[cursor + chunk.skipped : chunk.cursor] and len(chunk.data) == 100
        return chunk.skipped

    taping = Taping(keep="64K", segment_size=4096).write(written[:50_000])
    tape = jobtape.Store().tape("j")  # It is kept, so what it has listed goes stale.
    assert (read_at(head), read_at(middle)) == (0, 0)
    taping.ship()
    assert (read_at(head), read_at(middle)) == (0, 0)
    taping.write(written[50_000:100_000]).ship().write(written[100_000:])
    trimmed = (0, len(written) - 32 * 1024 - middle, 0)
    for move in (taping.ship, taping.finish, lambda: jt("gc")):
        move()
        assert (read_at(head), read_at(middle), read_at(newest)) == trimmed
    assert list(jt.store.glob("jobs/*/packs/*")) and not list(jt.store.glob("jobs/*/tasks"))
    jt("export", "j", "-o", "j.zip")
    tape = jobtape.Store("j.zip").tape("j")
    assert (read_at(head), read_at(middle), read_at(newest)) == trimmed


def test_bounded_the_store_frees_what_it_had_once_keep_lets_it_go(jt):
    taping, chance, keep_bytes = Taping(keep="64K"), random.Random(0), 64 * 1024
    for _ in range(20):
        taping.write(chance.randbytes(20_000)).ship()
        assert sum(piece.stat().st_size for piece in jt.store.rglob("*.zst")) <= keep_bytes * 1.25
    taping.finish()


def test_output_is_data_in_every_summary(jt):
    # Colours and titles are dropped from quotes. A change of direction is no code, and must be spelled out.
    value = "[bold]x\x1b]0;title\x07\x9b2J\u202e"
    failing = sh('echo "$0"; echo "ValueError: $0"; exit 1')
    summaries = [
        jt("map", "--job", "j", "--", *failing, ":::", value, status=1).stderr,
        jt("run", "-q", "--", *failing, value, status=1).stderr,
        *(jt(command, "j").stdout for command in ("why", "ls", "show")),
    ]
    for summary in map(bytes.decode, summaries):
        assert "[bold]x" in summary and summary.replace("\n", "").isprintable(), summary


def test_output_is_data_in_a_suggested_command(jt):
    record("$(touch made)", "it's; `touch made`", b"ValueError: $(touch made)\n", "failed")
    command = jobtape.why("$(touch made)")[0].evidence[0].command.removesuffix("| less")
    shown = subprocess.check_output(sh(command.replace("jobtape", shlex.quote(JOBTAPE), 1)))
    assert shown == b"ValueError: $(touch made)\n" and not Path("made").exists()
