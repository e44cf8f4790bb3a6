"""Names the tests that guard each promise in docs/promises.md, and holds those that cut across many commands."""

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
GUARDS = {
    "Exact": [
        "runner/test_run.py::TestPassThrough::test_exact_to_pipes",
        "runner/test_terminal.py::test_exact_through_a_pty_without_a_terminal",
        "store/test_shipping.py::test_exact_through_rotation_and_many_pieces_on_s3",
    ],
    "No silent loss": [
        "store/test_shipping.py::test_no_silent_loss_whichever_store_call_fails",
        "recorder/test_ship.py::TestADamagedSpool::test_no_silent_loss_when_segments_are_cut_or_deleted",
        "format/test_pieces.py::test_no_silent_loss_damage_costs_only_the_frames_hit_and_is_told_as_a_gap",
        "reading/test_logs.py::test_a_tape_that_may_lack_its_end_says_so",
    ],
    "Harmless": [
        "same_results/test_same_results.py::test_same_results",
        "docs/test_promises.py::test_harmless_a_success_stays_one_though_nothing_could_be_shipped",
        "store/test_shipping.py::TestAStoreInTrouble::test_harmless_when_down_from_the_start",
        "recorder/test_ship.py::TestAFullSpool::test_harmless_and_exact_when_its_disk_is_full",
        "recorder/test_ship.py::TestAFullSpool::test_bounded_with_the_store_down_it_keeps_the_head_and_the_newest",
        "recorder/test_recorder_kills.py::test_harmless_when_the_recorder_is_stopped",
    ],
    "Bounded loss": [
        "recorder/test_recorder_kills.py::test_bounded_loss_tape_and_pass_through_are_exact_after_many_kills",
        "recorder/test_ship.py::test_bounded_loss_every_byte_in_the_spool_is_shipped_after_a_kill",
        "store/test_shipping.py::test_bounded_loss_when_everything_is_killed_and_the_spool_erased",
    ],
    "Cursors last": [
        "docs/test_promises.py::test_cursors_last_wherever_the_bytes_move",
        "store/test_shipping.py::test_bounded_a_slow_log_stays_at_few_objects_and_cursors_last_through_merges",
        "reading/test_follow.py::test_a_slow_follower_goes_on_from_the_store_when_the_spool_is_gone",
    ],
    "Every attempt leaves a tape": [
        "runner/test_run.py::TestEnding::test_every_attempt_leaves_a_tape_that_says_why_it_could_not_start",
        "batch/test_map_on_clusters.py::TestAttemptsThatNeverStart::test_a_refused_submission",
        "reading/test_logs.py::test_no_attempt_hides_another",
        "diagnosis/test_why.py::test_a_failure_that_a_retry_got_over_comes_last",
    ],
    "Bounded": [
        "docs/test_promises.py::test_bounded_the_store_frees_what_it_had_once_keep_lets_it_go",
        "reading/test_logs.py::test_keep_holds_the_head_and_the_newest_and_declares_the_rest",
        "reading/test_logs.py::test_a_huge_line_is_read_in_flat_memory",
        "recorder/test_ship.py::TestAFullSpool::test_bounded_with_the_store_down_it_keeps_the_head_and_the_newest",
        "store/test_shipping.py::test_bounded_a_slow_log_stays_at_few_objects_and_cursors_last_through_merges",
    ],
    "Evidence outlives cleanup": [
        "store/test_shipping.py::TestAStoreInTrouble::test_harmless_when_full_or_read_only",
        "store/test_power_cuts.py::test_recording_loses_nothing_that_was_shipped_and_invents_nothing",
        "store/test_power_cuts.py::test_packing_loses_no_tape",
        "recorder/test_watch.py::test_evidence_outlives_cleanup_trim_frees_nothing_that_the_store_lacks",
    ],
    "A kill strands no one": [
        "recorder/test_ship.py::test_a_kill_strands_no_one_wherever_it_falls_in_ship",
        "jobs/test_gc.py::test_a_kill_or_a_rival_at_any_step_of_gc_strands_nothing",
        "inputs/test_staging.py::test_a_forked_child_does_not_keep_a_dead_fetchers_lock",
        "batch/test_map.py::TestKills::test_another_command_carries_on_for_a_killed_driver",
    ],
    "Output is data": [
        "docs/test_promises.py::test_output_is_data_in_every_summary",
        "docs/test_promises.py::test_output_is_data_in_a_suggested_command",
        "batch/test_map.py::TestValues::test_they_are_text_to_the_shell_wherever_they_stand",
        "web/test_page.py::test_jobs_appear_as_they_run_and_names_stay_text",
        "batch/test_private.py::TestWriters::test_a_forged_call_is_not_loaded",
        "batch/test_private.py::TestWriters::test_a_job_that_was_stripped_to_look_old_is_refused",
    ],
    "Secrets stay out": [
        "secrets/test_masking.py::test_the_tape_is_masked_and_the_pass_through_is_exact",
        "secrets/test_masking.py::test_half_a_secret_waits_for_the_rest",
        "secrets/test_masking.py::test_what_a_batch_gives_its_tasks_is_masked",
    ],
}


def names_in(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}::{one.name}" for one in node.body if isinstance(one, ast.FunctionDef))
        elif isinstance(node, ast.FunctionDef):
            yield node.name


def test_each_promise_is_guarded_by_tests_that_exist():
    assert re.findall(r"(?m)^## \d+\. (.*)", (TESTS.parent / "docs/promises.md").read_text()) == list(GUARDS)
    named = [name.split("::", 1) for names in GUARDS.values() for name in names]
    assert [(file, test) for file, test in named if test not in names_in(TESTS / file)] == []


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
    assert list(jt.store.glob("jobs/*/*.zip")) and not list(jt.store.glob("jobs/*/tasks"))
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
