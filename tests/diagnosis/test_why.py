"""`why` as users meet it: on files as people have them, on tapes, and at the end of a failed run."""

import gzip
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from support import python, sh
from tapes import Taping

import jobtape
from jobtape._base.units import KIB, MIB, SECOND_US, now_us
from jobtape._diagnosis import rules
from jobtape._diagnosis.evidence import AttemptEvidence, EndEvidence, Explanation
from jobtape._diagnosis.findings import explain
from jobtape._diagnosis.line_analysis import template_of
from jobtape._diagnosis.log_files import attempts_in
from jobtape._format.records import OUT_OF_TIME, Outcome, ReceivedSignal, ResourceUsage, Sample

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CAUSE = "OSError: [Errno 28] No space left on device: 'café.h5'"
LOG = f'step 1\nstep 2\nstep 3\nTraceback (most recent call last):\n  File "fit.py", line 3\n{CAUSE}\n'
GPU_CAUSE = b"torch.OutOfMemoryError: CUDA out of memory.\n"
TIMEOUT = b"[Rank 0] Watchdog caught collective operation timeout\n"


def progress(size):
    block = b"".join(b"step %d of the run took %d ms\n" % (step, step % 97) for step in range(1000))
    return block * (size // len(block) + 1)


def each_line(template):
    return "".join(template.format(line) + "\n" for line in LOG.splitlines()).encode()


def why_of(data, name="job.out", **options):
    Path(name).write_bytes(data)
    return jobtape.why(name, **options)


def record(task, output, state="failed", host="n1", time_us=None):
    Taping("j", task, {"host": host}).write(output, time_us=time_us).finish(state)


FORMS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "cr": LOG.replace("\n", "\r").encode(),
    "bom": LOG.encode("utf-8-sig"),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": LOG.encode("utf-16-le"),
    "utf-16 cut short": LOG.encode("utf-16")[:-1] + b"\0x\0y",
    "latin-1": LOG.encode("latin-1"),
    "pasted from a page": LOG.replace(" ", "\xa0").encode(),
    "no last newline": LOG.rstrip().encode(),
    "colours": LOG.replace("No space", "\x1b[1;31mNo\x1b[0m space").encode(),
    "progress bars": each_line(" 10%|#   |\r 90%|### |\r\x1b[K{}"),
    "times": each_line("2026-01-05T10:00:00.123Z {}"),
    "srun labels": each_line(" 3: {}"),
    "torchrun ranks": each_line("[rank3]: {}"),
    "ray workers": each_line("\x1b[36m(fit pid=77, ip=192.0.2.4)\x1b[0m {}"),
    "holes": b"start\n" + bytes(5000) + LOG.encode(),
    "gzip": gzip.compress(LOG.encode()),
    "gzip cut short": gzip.compress(LOG.encode())[:-6],
    "zstd": zstd.compress(LOG.encode()),
    "utf-16 in gzip": gzip.compress(LOG.encode("utf-16")),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_have_them_give_the_same_finding(form):
    (finding,) = why_of(FORMS[form])
    assert finding.cause == "disk-full"
    assert finding.evidence[0].text.endswith(CAUSE)


def test_each_quoted_line_is_read_in_its_own_encoding():
    (finding,) = why_of("échantillon ✓\n".encode() + "ValueError: café is empty\n".encode("latin-1"), exit_code=1)
    assert finding.evidence[0].text == "ValueError: café is empty"
    assert "café" in finding.summary


@pytest.mark.parametrize(
    "prefix",
    [
        "Jan 05 10:00:00 ",
        "Mon Jan  5 10:00:00 CET 2026: ",
        "Jan 05 10:00:00 n1 fit.sh[77]: ",
        "[prterun-n1-77@1,3]<stderr>: ",
        "x1c0s2b0n0.hsn 3: ",
        " 10%|#   | 1/10\r\x1b[K",
    ],
)
def test_a_prefix_hides_neither_a_lines_start_nor_its_neighbours(prefix):
    for text, cause in [
        (["KeyboardInterrupt"], "cancelled"),
        (["cat: a.txt: No such file or directory", "stopping", "ValueError: no rows"], "missing-input"),
    ]:
        assert why_of("".join(f"{prefix}{line}\n" for line in text).encode())[0].cause == cause


def test_a_finding_has_its_line_its_context_a_command_and_advice(jt):
    Path("my job.out").write_text(LOG + "cleaning up\n")
    assert jt("why", "my job.out", "--exit-code", 1).stdout.decode().splitlines() == [
        "disk-full: the disk is full",
        "",
        "  my job.out:",
        "    step 3",
        "    Traceback (most recent call last):",
        '      File "fit.py", line 3',
        f"  > {CAUSE}",
        "    cleaning up",
        "  More: less +3 'my job.out'",
        "",
        "  my job.out: exit 1",
        "",
        "  Next: Free some space or quota, or write elsewhere. Check the temp folder and the count of files too.",
    ]


def test_standard_input_as_json(jt):
    (finding,) = json.loads(jt("why", "--json", input=gzip.compress(LOG.encode())).stdout)["findings"]
    assert finding.keys() >= {"cause", "summary", "advice", "recovered", "tasks", "hosts", "evidence"}
    assert (finding["evidence"][0]["source"], finding["evidence"][0]["text"]) == ("standard input", CAUSE)


def test_a_folder_is_its_logs_with_each_pair_of_streams_as_one():
    os.makedirs("logs/old")
    files = {"a.out": "step 1\n", "a.err": LOG, "old/b.log": LOG, "c.out": "done\n", "job.sh": "Segmentation fault\n"}
    for name, text in files.items():
        Path("logs", name).write_text(text)
    (finding,) = jobtape.why("logs")
    assert (finding.cause, finding.spread) == ("disk-full", "2 tasks")


@pytest.mark.parametrize(("data", "told"), [(b"", "the log is empty"), (bytes(range(256)) * 9, "the file is not text")])
def test_an_empty_or_binary_file_gets_a_plain_answer(data, told):
    (finding,) = why_of(data)
    assert (finding.cause, finding.summary, finding.evidence[0].text) == ("unknown", told, told)


@pytest.mark.parametrize(
    ("targets", "options", "told"),
    [((), {}, "name a job"), (("slurm-9.out",), {}, "no such file or job"), (("j",), {"exit_code": 1}, "log files")],
)
def test_a_wrong_call_names_its_fault(targets, options, told):
    record("t", b"")
    with pytest.raises(jobtape.Error, match=told):
        jobtape.why(*targets, **options)


def test_a_long_line_is_cut_around_the_match():
    (finding,) = why_of(b"x " * MIB + b"No space left on device" + b" y" * MIB)
    assert len(finding.evidence[0].text) == 500
    assert "x No space left on device y" in finding.evidence[0].text


def test_a_quote_cannot_drive_the_terminal(jt):
    Path("a\x1b[2J.out").write_text("\x1b]0;title\x07before\nValueError: \x1b[2J\x9b31m\x08\x1bc[bold]x\n")
    shown = jt("why", "a\x1b[2J.out").stdout.decode()
    assert "[bold]x" in shown
    assert shown.replace("\n", "").isprintable()


def test_exit_code_zero_is_no_finding_whatever_the_text():
    assert why_of(LOG.encode(), exit_code=0) == []


def test_a_cause_in_the_tail_leaves_the_middle_unread_and_says_so(jt):
    (finding,) = why_of(progress(3 * MIB) + LOG.encode())
    assert MIB < finding.unread_bytes < 2 * MIB
    assert b"Not read: 1.8 MiB" in jt("why", "job.out").stdout


@pytest.mark.parametrize("end", [TIMEOUT, b""])
@pytest.mark.parametrize("before_bytes", [KIB, 2 * MIB])
def test_reading_widens_while_there_is_no_cause_or_only_a_consequence(before_bytes, end):
    record("t", progress(before_bytes) + GPU_CAUSE + progress(3 * MIB) + end)
    assert jobtape.why("j")[0].cause == "gpu-out-of-memory"


def test_tasks_that_failed_alike_are_one_finding_that_says_where():
    for task in range(5):
        output = b"job.sh: line %d: samtools: command not found\n" % task
        record(str(task), *((output, "failed", "n2") if task < 3 else (b"ERROR: harmless\n", "succeeded")))
    (finding,) = jobtape.why("j")
    assert (finding.summary, finding.tasks, finding.hosts) == ("command not found: samtools", ["0", "1", "2"], ["n2"])
    assert finding.spread == "3 tasks, all on n2, none of the 2 elsewhere"
    assert jobtape.why("j/4") == []


@pytest.mark.parametrize(
    ("good", "spread"), [(1, "2 tasks, all on n3, none of the 1 elsewhere"), (2, "2 tasks, on n3, where 2 succeeded")]
)
def test_a_host_is_not_hinted_at_if_as_many_succeeded_there(good, spread):
    for task, host in enumerate(["n1", *["n3"] * good]):
        record(str(task), b"done\n", "succeeded", host)
    for name in ("liver", "heart"):
        record(name, f"cat: {name}: No such file or directory\n".encode(), host="n3")
    (finding,) = jobtape.why("j")
    assert (finding.summary, finding.spread) == ("a file is missing: liver, and the like", spread)


def test_the_command_that_shows_more_does(jt):
    record("t", progress(50 * KIB) + LOG.encode())
    command = jobtape.why("j")[0].evidence[0].command
    assert jt(*command.removesuffix("| less").split()[1:]).stdout.decode() == LOG[LOG.index("step 3") :]


def test_the_rank_that_failed_first_leads_those_that_it_took_down():
    ranks = [Taping("j", f"r{rank}") for rank in range(3)]
    for tape, output in zip(reversed(ranks), (GPU_CAUSE, TIMEOUT, TIMEOUT), strict=True):
        tape.write(output).finish("failed", now_us() + SECOND_US)
    assert [(one.cause, one.tasks, one.consequence) for one in jobtape.why("j")] == [
        ("gpu-out-of-memory", ["r2"], False),
        ("network", ["r0", "r1"], True),
    ]


def test_a_failure_that_a_retry_got_over_comes_last():
    record("a", GPU_CAUSE)
    record("a", b"fine\n", "succeeded")
    record("b", LOG.encode())
    assert [(one.cause, one.recovered) for one in jobtape.why("j")] == [
        ("disk-full", False),
        ("gpu-out-of-memory", True),
    ]
    assert jobtape.why("j/a@1")[0].recovered


@pytest.mark.parametrize("tasks", ["abcd", "aaaa"], ids=["other tasks", "earlier attempts"])
def test_what_no_rule_knows_is_shown_by_what_only_the_failures_printed(tasks):
    for number, task in enumerate(tasks):
        odd = b"the flux gauge reads %d\n" % number if number >= 2 else b""
        record(task, b"opened /data/%d\n%sclosing in %d s\n" % (number, odd, number), "failed" if odd else "succeeded")
    (finding,) = jobtape.why("j")
    assert (finding.cause, finding.evidence[0].text) == ("unknown", "the flux gauge reads 2")
    assert finding.evidence[0].note == "in 2 of 2 failed, and none of 2 that succeeded"


def test_logs_that_show_no_end_are_not_said_to_have_succeeded(tmp_path):
    for name, text in {
        "a": "the flux gauge reads 2\nsrun: error: n1: task 0: Exited with exit code 3\n",
        "b": "",
        "c": "",
    }.items():
        (tmp_path / f"{name}.log").write_text(f"opened the data\n{text}")
    (finding,) = jobtape.why(*sorted(tmp_path.glob("*.log")))
    assert finding.evidence[0].note == "in 1 of 1 failed, and none of 2 others"


def killed(**vitals):
    return EndEvidence(signal=signal.SIGKILL, vitals=ResourceUsage(**vitals))


def sent(number, scheduler=None):
    return EndEvidence(exit_code=1, vitals=ResourceUsage(signals=(ReceivedSignal(number, 0),)), scheduler=scheduler)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (killed(), "unknown"),
        (killed(oom_kills=0), "unknown"),
        (killed(oom_kills=1), "out-of-memory"),
        (killed(memory_limit_bytes=100, samples=(Sample(0, 0, 99, 1),)), "out-of-memory"),
        (killed(memory_limit_bytes=100, samples=(Sample(0, 0, 50, 1),)), "unknown"),
        (EndEvidence(exit_code=137), "unknown"),
        (EndEvidence(exit_code=139), "crash"),
        (EndEvidence(exit_code=127), "missing-executable"),
        (EndEvidence(signal=signal.SIGXFSZ), "disk-full"),
        (sent(signal.SIGTERM), "cancelled"),
        (sent(signal.SIGTERM, "slurm"), "unknown"),
        (sent(signal.SIGUSR2, "lsf"), "time-limit"),
        (EndEvidence(exit_code=139, explanation=Explanation("preempted", "the engine says so")), "preempted"),
    ],
)
def test_what_the_end_says_without_any_text(ending, cause):
    (finding,) = explain(rules.load_built_in(), [AttemptEvidence("j/t@1", "t", True, list, ending)], MIB)
    assert finding.cause == cause


@pytest.mark.parametrize(
    ("output", "ending", "cause"),
    [
        (b"yes: standard output: Input/output error\n", EndEvidence(1, was_output_closed=True), "cancelled"),
        (b"yes: standard output: Input/output error\n", EndEvidence(1), "filesystem"),
        (b"", EndEvidence(signal=signal.SIGPIPE, was_output_closed=True), "cancelled"),
        (LOG.encode(), EndEvidence(1, was_output_closed=True), "disk-full"),
    ],
)
def test_a_reader_that_went_away_is_not_blamed_on_the_file_system(output, ending, cause):
    Path("job.out").write_bytes(output)
    with attempts_in(["job.out"], 1) as (attempt,):
        assert explain(rules.load_built_in(), [attempt._replace(ending=ending)], MIB)[0].cause == cause


def test_a_limit_and_the_higher_one_of_its_retry_are_one_finding():
    endings = [
        EndEvidence(explanation=Explanation("time-limit", f"reached its time limit of {time}"))
        for time in ("45s", "1m 30s")
    ]
    attempts = [
        AttemptEvidence(f"j/t@{number}", "t", True, list, one, end_us=number) for number, one in enumerate(endings, 1)
    ]
    (finding,) = explain(rules.load_built_in(), attempts, MIB)
    assert (finding.summary, finding.spread) == ("reached its time limit of 1m 30s", "1 task (2 attempts)")
    assert finding.evidence[0].source == "j/t@2"


@pytest.mark.parametrize(("scheduler", "named"), [(None, []), ("slurm", ["sacct"]), ("lsf", ["bhist"])])
def test_advice_names_only_the_scheduler_that_was_involved(scheduler, named):
    attempt = AttemptEvidence("j/t@1", "t", True, list, EndEvidence(137, scheduler=scheduler), job="j")
    (finding,) = explain(rules.load_built_in(), [attempt], MIB)
    assert [command for command in ("sacct", "bhist") if command in finding.advice] == named


def test_an_error_that_the_program_went_on_from_is_shown_beside_its_exception():
    missing = "gzip: reads.gz: No such file or directory"
    (finding,) = why_of(f"{missing}\ntrimming\nno reads\nsumming up\nZeroDivisionError: division by zero\n".encode())
    assert (finding.cause, finding.evidence[1].text) == ("exception", missing)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("*** FATAL STOP ***\nFATAL STOP in setup\nerror opening grid.nc for input\n", "missing-input"),
        ("Warning in f() :\n  'lib' is not writable\nError in f() : unable to go on\n", "permission-denied"),
        ("watching for out of memory kills\njob.sh: line 2: N: unbound variable\n", "exception"),
        ("An exception of kind 'NoProduct' occurred\n", "exception"),
        ("fatal: Failed to connect to example.org port 443\njob.sh: line 8: cd: ref: No such file\n", "network"),
    ],
)
def test_the_line_that_gives_the_reason_beats_those_around_it(text, cause):
    assert why_of(text.encode(), exit_code=1)[0].cause == cause


def test_a_failed_run_ends_with_its_finding(jt):
    result = jt("run", "--job", "j", "--", *python("print('hello'); open('in.csv')"), status=1)
    assert result.stdout == b"hello\n"
    told = result.stderr.decode().splitlines()[-4:]
    assert told[0] == "jobtape: missing-input: a file is missing: in.csv"
    assert told[-1] == "jobtape:   More: jobtape why j/main@1"


def test_a_quiet_run_ends_with_its_last_lines_too(jt):
    told = jt("run", "-q", "--", *sh("seq 100 130; exit 3"), status=3).stderr.decode()
    assert "".join(f"  {number}\n" for number in range(121, 131)) + "jobtape: unknown: exit 3" in told
    assert "  120\n" not in told


def test_a_bad_rule_file_does_not_cost_a_run_its_finding_or_its_status(jt):
    os.makedirs("config/jobtape/rules")
    Path("config/jobtape/rules/site.toml").write_text("[[rule")
    told = jt("run", "--", *sh("no-such-tool"), status=127).stderr.decode()
    assert "site.toml" in told
    assert "missing-executable: command not found: no-such-tool" in told


def test_a_run_that_succeeds_says_nothing_of_its_errors(jt):
    assert b"disk-full" not in jt("run", "--job", "j", "--", "echo", CAUSE).stderr
    assert jt("why", "j").stdout == b"no failure found\n"


def test_a_quiet_run_shows_its_last_lines_as_they_were(jt):
    told = jt("run", "-q", "--", "sh", "-c", "echo 'these failed:'; echo '  one'; exit 1", status=1).stderr
    assert b"  these failed:\n    one\n" in told


@pytest.mark.parametrize(
    ("text", "is_guess"),
    [
        ("the grid must have an even number of rows\n", True),
        ("ValueError: no rows\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00:00 DUE TO TIME LIMIT ***\n", True),
        (LOG + progress(KIB).decode(), True),
        (LOG, False),
    ],
    ids=["by its tone", "before a limit", "outlived", "plain"],
)
def test_a_guess_is_worded_as_one(text, is_guess):
    (finding,) = why_of(text.encode(), exit_code=1)
    assert (finding.guess, finding.summary.endswith(" (a guess)")) == (is_guess, is_guess)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("NameError: name 'lenn' is not defined. Did you mean: 'len'?", "Did you mean: 'len'?"),
        ("ERROR: no profile 'slurn'\n\nDid you mean one of these?\n    slurm", "Did you mean one of these? slurm"),
        ("ERROR: out/ is there already\nTo replace it, please use --force", "please use --force"),
        ("ERROR: bad mesh\nPlease check https://example.org/faq", ""),
        ("ERROR: no output\nTry a longer wait:\nShutting down, this might take some time.", "Try a longer wait:"),
        ("ValueError: no rows", ""),
    ],
)
def test_a_programs_error_gets_its_own_hint_or_no_advice(text, hint):
    assert why_of(text.encode(), exit_code=1)[0].advice == (hint and f"The program says: {hint}")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("cat: ok: No such file or directory", "ok"),
        ("/usr/bin/wc: S_1: No such file or directory", "S_1"),
        ("job.sh: line 4: INPUT: No such file or directory", "INPUT"),
        ("job.sh: line 4: cd: work: No such file or directory", "work"),
        ("sed: can't read ok: No such file or directory", "ok"),
        ("sort: cannot read: ok: No such file or directory", "ok"),
        ("cat: 'my reads.fq': No such file or directory", "my reads.fq"),
        ("cp: cannot stat \u2018ok\u2019: No such file or directory", "ok"),
        ("head: cannot open 'ok' for reading: No such file or directory", "ok"),
        ('[E::hts_open_format] Failed to open file "ok" : No such file or directory', "ok"),
        ("awk: cannot open ok (No such file or directory)", "ok"),
        ("fit: fopen: No such file or directory", ""),
        ("fit: error: No such file or directory", ""),
    ],
)
def test_a_missing_file_is_named_whatever_its_name(line, name):
    assert why_of(line.encode(), exit_code=1)[0].summary == "a file is missing" + (name and f": {name}")


def test_no_advice_is_no_line(jt):
    assert b"Next:" not in jt("why", input=b"ValueError: no rows\n").stdout


@pytest.mark.parametrize(("error_s", "cause"), [(10, "exception"), (60, "time-limit")])
def test_an_error_that_a_job_idled_after_beats_its_time_limit(error_s, cause):
    start_us = now_us()
    taping = Taping().write(b"ValueError: no rows\n", time_us=start_us + error_s * SECOND_US)
    taping.tape.finish(Outcome("failed", start_us + 60 * SECOND_US, 143, reason=OUT_OF_TIME))
    taping.ship()
    taping.die()
    assert jobtape.why("j")[0].cause == cause


@pytest.mark.parametrize("habit", ["ERROR: the cache at /tmp/7 is cold", "the cache at /tmp/7 cannot be warmed"])
def test_what_good_runs_print_too_is_never_the_cause(habit):
    Path("job.out").write_text(f"the sheet does not have a header\nclosing\n{habit}\n")
    with attempts_in(["job.out"], 1) as (attempt,):
        normal = {template_of(habit.replace("7", "8"))}
        found = [explain(rules.load_built_in(), [one], MIB)[0] for one in (attempt, attempt._replace(normal=normal))]
    assert [one.evidence[0].text for one in found] == [habit, "the sheet does not have a header"]


def test_a_task_that_failed_alike_after_it_moved_clears_the_hosts():
    for host in ("n1", "n2"):
        record("a", b"cat: a.txt: No such file or directory\n", host=host)
    record("b", b"", "succeeded", "n3")
    assert jobtape.why("j")[0].spread == "1 task (2 attempts), all on n1, n2"
