import os
import pty
import random
import re
import signal
import subprocess

import psutil
import pytest
from stores import stored_keys
from support import JOBTAPE, is_running, needs_linux, numbered_lines, python, sh, wait_for

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import Settings
from jobtape._base.units import MIB
from jobtape._cli.main import commands
from jobtape._jobs.catalog import Catalog
from jobtape._reading import lines
from jobtape._reading.search import matches
from jobtape._reading.search.pattern import Pattern, ViewerPattern
from jobtape._web.pager import Pager

needs_gnu_grep = pytest.mark.skipif(
    b"GNU grep)" not in subprocess.run(["grep", "--version"], capture_output=True).stdout, reason="needs GNU grep"
)

CHARACTERS = [*"aaabbbcAB  01_-.*(]{\t\r\0", "é", "É", "ж", "語", "€", "😀"]
BAD_BYTES = [b"\xff", b"\xc3", b"\x80", b"\xe8\xaa"]
CLASSES = "alnum alpha blank cntrl digit graph lower print punct space upper xdigit".split()  # noqa: SIM905
ATOMS = [*"aaabbbcAB 01_-]éÉж語..", "ab", r"\.", r"\*", r"\(", r"\{", r"\w", r"\W", r"\s", r"\S"]
ATOMS += ["[ab]", "[^a]", "[a-c]", "[^0-9 ]", "[]a]", "[^]-]", r"[\.]", "[é語]", "[[.a.]-]", "[^[:alpha:]_]"]
ATOMS += [f"[[:{name}:]]" for name in CLASSES]
REPEATS = ["*", "+", "?", "{2}", "{1,2}", "{,2}", "{2,}", "{0}"]
ANCHORS = ["^", "$", r"\<", r"\>", r"\b", r"\B"]


def random_text(chance, count, has_bad_bytes):
    units = [char.encode() for char in CHARACTERS] + BAD_BYTES * has_bad_bytes
    return b"\n".join(b"".join(chance.choices(units, k=chance.randrange(12))) for _ in range(count))


def random_pattern(chance, anchors, depth=0):
    def term():
        if anchors and chance.random() < 0.15:
            return chance.choice(anchors)
        is_group = depth < 2 and chance.random() < 0.15
        repeat = chance.choice(REPEATS) if chance.random() < 0.3 else ""
        # GNU grep is itself unreliable on anchors in repeated groups.
        inner = is_group and f"({random_pattern(chance, [] if repeat else anchors, depth + 1)})"
        return (inner or chance.choice(ATOMS)) + repeat

    def branch():
        return "".join(term() for _ in range(chance.choice([1, 2, 2, 3, 3, 4, 5])))

    if depth == 0 and chance.random() < 0.1:
        return f"({chance.choice(ATOMS)}{chance.choice(['', '+'])}){chance.choice(['', '.*', ' ?'])}\\1"
    return "|".join(branch() for _ in range(chance.choice([1, 1, 1, 2, 3])))


def gnu_grep(*arguments, **options):
    syntax = [] if "-F" in arguments else ["-E"]
    result = subprocess.run(
        ["grep", "-a", *syntax, *arguments], capture_output=True, env=os.environ | {"LC_ALL": "C.UTF-8"}, **options
    )
    assert result.returncode in (0, 1), result.stderr
    return result.returncode, result.stdout


def record(jt, data, job="j", task="t", *options):
    jt("run", "-q", "--job", job, "--task", task, *options, "--", "cat", input=data)


@pytest.fixture
def grep_here(capfdbinary):
    """Runs the command in this process, which is fast, and lets a test shrink its limits."""

    def run(*arguments):
        status = commands.main(["grep", *arguments], standalone_mode=False)
        return status, capfdbinary.readouterr().out

    return run


@needs_gnu_grep
@pytest.mark.parametrize("seed", range(4))
def test_patterns_match_the_lines_that_gnu_grep_matches(seed):
    chance = random.Random(seed)
    for _ in range(100):
        has_bad_bytes, ignores_case = chance.random() < 0.4, chance.random() < 0.3
        text = random_text(chance, 200, has_bad_bytes)
        text = text if chance.random() < 0.3 else bytes(byte for byte in text if byte < 0x80)
        pattern = random_pattern(chance, ANCHORS)
        found = b"".join(line + b"\n" for line in Pattern(pattern, ignores_case=ignores_case).matching_lines(text))
        assert found == gnu_grep(*["-i"] * ignores_case, "--", pattern, input=text)[1], (pattern, ignores_case)


@needs_gnu_grep
@pytest.mark.parametrize(
    "pattern",
    ["", "()", "a|", "^$", "*a", "a**", "a+?", "a{1", "a{x}", "a)", "x\nb$", "(a)\\1\n(b)\\1", "^*a", "\\B", "\\`a"],
)
def test_odd_patterns_mean_what_they_mean_to_gnu_grep(pattern):
    text = b"a\n\naa\nbb\na{1\na{x}\na)\n*a\nx\n-\nab\r\n"
    assert Pattern(pattern).matching_lines(text) == gnu_grep("--", pattern, input=text)[1].split(b"\n")[:-1]


@pytest.mark.parametrize(
    "pattern", ["(a+)+b$", "(a|aa)*b$", "^(a?){40}a{40}b$", r"(\w+\s*)+b\>", "a.*a.*a.*b$", "a+b$", "((a*)*)*b$"]
)
def test_what_would_backtrack_for_ever_is_answered(pattern):
    hit = b"a" * 60 + b"b"
    assert Pattern(pattern).matching_lines(b"\n".join([hit + b"c", b"a" * 300_000 + b"bc", hit])) == [hit]


@pytest.mark.parametrize("letter", ["a", "é"])
@pytest.mark.parametrize("pattern", [r"\<(\w+\s*)+(b|d)\>", r"\b(.+)+b\b", "(.+)+\udcff"])
def test_word_edges_and_bad_bytes_do_not_backtrack_either(pattern, letter):
    hit = letter.encode() * 60 + b"b b" + b"\xff" * pattern.endswith("\udcff")
    assert Pattern(pattern).matching_lines(b"\n".join([letter.encode() * 100_000 + b"bc", hit])) == [hit]


@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [
        ("^a{1001}$", [1001]),
        ("^a{1000,2500}$", [1000, 1001, 2500]),
        ("^a{2501,}$", [2501, 32767]),
        ("^(a{50}){20,50}$", [1000, 2500]),
        ("^(a{1001})*$", [0, 1001]),
        ("^a{32767}$", [32767]),
        ("^((a{500}){500}|a{999})$", [999]),
    ],
)
def test_counts_may_be_larger_than_re2s(pattern, lengths):
    text = b"".join(b"a" * length + b"\n" for length in (0, 999, 1000, 1001, 2500, 2501, 32767))
    assert list(map(len, Pattern(pattern).matching_lines(text))) == lengths


@pytest.mark.slow
@needs_gnu_grep
@pytest.mark.parametrize("seed", range(2))
def test_a_line_that_comes_in_parts_matches_as_it_would_whole(seed, monkeypatch):
    monkeypatch.setattr("jobtape._reading.search.pattern.WINDOW_OVERLAP_CHARS", 4)
    monkeypatch.setattr("jobtape._reading.search.pattern._WINDOW_OVERLAP_BYTES", 32)
    chance = random.Random(seed)
    for _ in range(100):
        line = random_text(chance, 20, has_bad_bytes=False).replace(b"\n", b"")
        text = chance.choice(["", ".*"]).join(random_pattern(chance, ANCHORS, depth=1) for _ in range(2))
        parts = [line[start : start + 7] for start in range(0, len(line), 7)]
        assert Pattern(text).matches_long_line(parts.__iter__) == (gnu_grep("--", text, input=line)[0] == 0), text


@needs_gnu_grep
def test_ignoring_case_sees_letters_that_fold_into_ascii():
    text = "Ma\u017ft\nMAST\nmost\nÉTÉ\nm\u0131st\n".encode()
    for pattern in ("mast", "été", "MIST"):
        assert (
            Pattern(pattern, ignores_case=True).matching_lines(text) == gnu_grep("-i", pattern, input=text)[1].split()
        )


@pytest.mark.slow
@needs_gnu_grep
def test_output_equals_gnu_greps_across_frames_and_shares(jt, grep_here, monkeypatch, both_platforms):
    seed = int("JOBTAPE_PORTABLE" in os.environ)
    chance = random.Random(seed)
    os.mkdir("j")
    for task in "ab":
        text = random_text(chance, 1000, has_bad_bytes=True) + b"\n" * seed
        (jt.folder / "j" / task).write_bytes(text)
        record(jt, text, "j", task, "--keep", "32K")  # Which makes frames of 4 KiB.
    assert sum("/stdout/" in key for key in stored_keys(jt.store)) > 4
    for _ in range(20):
        monkeypatch.setattr(matches, "_MIN_SHARE_BYTES", size := chance.randrange(50, 5000))
        monkeypatch.setattr(matches, "_MAX_SHARE_BYTES", size)
        monkeypatch.setattr(lines, "MAX_LINE_BYTES", chance.choice([1, MIB]))
        flags = chance.choice(["", "", "-c", "-l", "-i", "-F", "-A2", "-B3", "-C1", "-C0", "-C700 -A1", "-c -C1"])
        arguments = [*flags.split(), "--", "a.b" if flags == "-F" else random_pattern(chance, ANCHORS)]
        ref, files = chance.choice([("j", ["j/a", "j/b"]), ("j/b", ["j/b"])])
        assert grep_here(*arguments, ref) == gnu_grep(*arguments, *files), arguments


@needs_gnu_grep
def test_lines_too_long_to_hold_are_matched_and_printed(jt, grep_here, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 1000)
    text = b"first\nbegin " + "é€x".encode() * 20_000 + b" middle" + b"y" * 90_000 + b" end\nlast"
    (jt.folder / "text").write_bytes(text)
    record(jt, text, "j", "t", "--keep", "256K")  # Which makes frames of 32 KiB.
    for arguments in (["-C1", "middle"], ["-B1", "^last"], ["-c", "^begin.*middle.*end$"], ["-c", "end.*begin"]):
        assert grep_here(*arguments, "j") == gnu_grep(*arguments, "text"), arguments
    assert grep_here("-c", r"^y|y$|\<y|€\>x", "j") == (1, b"0\n")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_the_viewer_finds_the_lines_that_grep_finds(jt, grep_here, seed):
    chance = random.Random(seed)
    record(jt, text := random_text(chance, 300, has_bad_bytes=True) + b"\n")
    pager = Pager(Catalog(Settings().location()).job("j").newest[0], ["stdout"])
    for _ in range(100):
        pattern, is_regex = random_pattern(chance, ANCHORS), chance.random() < 0.9
        if is_regex and (r"\1" in pattern or r"[\.]" in pattern):  # RE2 refuses the one, and reads the other its way.
            continue
        found, start = [], [0]
        while start:
            page = pager.search(ViewerPattern(pattern, is_regex), start, False, 1000)
            found, start = found + page["matches"], page["next"]
        letters = re.sub(r"\\.", "", pattern) if is_regex else pattern
        flags = ["-i"] * (letters == letters.lower()) + ["-F"] * (not is_regex)
        assert b"".join(text[one["start"] : one["end"]] for one in found) == grep_here(*flags, "--", pattern, "j")[1]


@pytest.mark.parametrize("pattern", [r"(?i)N\pL+ ", r"[\d.]+x", r"\x41", "A.+?z", r"(?s)x.*\s"])
def test_the_viewer_also_reads_re2s_own_syntax(pattern):
    assert ViewerPattern(pattern, True).matching_lines(b"x\nnan 1.5x A z\nz\n") == [b"nan 1.5x A z"]


@pytest.mark.parametrize("pattern", [r"(a+)+\1b", "((a+){500}){500}b", "a{1001}"])
def test_the_viewer_refuses_what_grep_could_be_slow_with(pattern):
    with pytest.raises(InvalidArgument, match="bad pattern"):
        ViewerPattern(pattern, True)


@pytest.mark.slow
def test_a_match_that_may_have_been_missed_is_told(jt):
    record(jt, b"begin" + b"y" * (8 * MIB) + b"end")
    assert b"searched in parts" in jt("grep", r"begin(y)\1[^!]+end", "j", status=1).stderr
    assert jt("grep", "-c", "begin[^!]+end$", "j").stdout == b"1\n"
    assert jt("grep", "-c", "begin.*end", "j").stdout == b"1\n"


@pytest.mark.slow
@needs_linux
def test_memory_stays_flat_on_a_200_mb_line(jt):
    jt("run", "-q", "--job", "j", "--", *python("for _ in range(200): print('x' * 10**6, end='')\nprint('end')"))
    measure = (  # From a small parent, since a child's peak starts at its parent's size.
        "import resource, subprocess\n"
        f"subprocess.run('{JOBTAPE} grep xend j | wc -c', shell=True)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    printed_bytes, peak_kib = map(int, subprocess.check_output(python(measure)).split())
    assert printed_bytes == 200 * 10**6 + 4
    assert peak_kib < 100 * 1024


@pytest.mark.slow
def test_labels_are_refs_and_every_attempt_and_job_is_covered(jt):
    jt("run", "--job", "j", "--task", "a", "--", *sh("echo hit 1; echo hit 2 >&2; exit 1"), status=1)
    record(jt, b"hit 3\n", "j", "a")
    record(jt, b"miss\n", "j", "b")
    record(jt, b"hit 4", "k", "c")
    assert jt("grep", "hit").stdout == b"k/c:hit 4\nj/a@1:hit 1\nj/a@1:hit 2\nj/a@2:hit 3\n"
    assert jt("grep", "-c", "hit", "j", "last").stdout == b"j/a@1:2\nj/a@2:1\nj/b:0\nk/c:1\n"
    assert jt("grep", "-l", "hit", "--state", "failed").stdout == b"j/a@1\n"
    assert jt("grep", "hit", "j/a@2").stdout == b"hit 3\n"
    assert jt("grep", "hit", "j/b", status=1).stdout == b""
    jt("gc")
    assert len(list(jt.store.glob("jobs/j-*/*.zip"))) == 1
    assert jt("grep", "hit [23]", "j/*").stdout == b"j/a@1:hit 2\nj/a@2:hit 3\n"


def test_a_running_job_is_searched_between_marks(jt):
    record(jt, b"line 0\n", "other")
    run = jt.start("run", "--job", "j", "--", "cat", bufsize=0)
    for number in (1, 2, 3):
        run.stdin.write(b"line %d\n" % number)
        run.stdout.readline()
        wait_for(lambda: jt("grep", f"line {number}", "j", status=None).returncode == 0)  # noqa: B023
        if number < 3:
            jt("mark", "j", f"after{number}")
    assert jt("grep", "-C5", "2", "--since", "after1", "j").stdout == b"line 2\nline 3\n"
    assert jt("grep", "line", "--since", "after1", "--until", "after2").stdout == b"j/main:line 2\n"
    assert "is not a time, a duration or a mark" in jt.error("grep", "line", "--since", "nothing")


def test_a_gap_is_told_once_and_ends_lines_and_context(jt, capfdbinary, monkeypatch):
    text = numbered_lines(100_000)
    record(jt, text, "j", "t", "--keep", "64K")
    (gap,) = jt.attempt("j")["streams"]["stdout"]["gaps"]
    head, tail = text[: gap["start"]], text[gap["end"] :]
    monkeypatch.setattr(matches, "_MIN_SHARE_BYTES", 10_000)
    for arguments in ([""], ["-C99999", "^(1|100000)$"]):
        commands.main(["grep", *arguments, "j"], standalone_mode=False)
        out, err = capfdbinary.readouterr()
        assert out.replace(b"--\n", b"") == head.removesuffix(b"\n") + b"\n" + tail
        assert err.count(b"\n") == err.count(b"dropped to stay within --keep") == 1


def test_a_match_may_cross_a_colour_code(jt):
    record(jt, (line := b"\x1b[31mERROR\x1b[0m: disk\n") + b"31 files\n\x1b[0m")
    assert jt("grep", "^ERROR: d", "j").stdout == jt("grep", "-C0", "-F", "\x1b[31m", "j").stdout == line
    assert jt("grep", "31|^$", "j").stdout == b"31 files\n\x1b[0m\n"


@pytest.mark.parametrize(("text", "ignores_case"), [("no spéce", False), ("O SP.CE|zzz", True), ("^.o", False)])
def test_colours_anywhere_in_a_line_change_no_match(text, ignores_case):
    plain = "no spéce".encode()
    coloured = [plain[:at] + b"\x1b[1;31m\x1b[K" + plain[at:] for at in range(len(plain) + 1)]
    data = b"".join(b"\x1b[32mfine\x1b[0m\n" * 100 + line + b"\n" for line in coloured)
    assert Pattern(text, False, ignores_case).matching_lines(data) == coloured


def test_output_cannot_drive_a_terminal(jt):
    line = b"\x1b[31mhit\x1b[0m \x1b]0;title\x07\x1b[2J\xc2\x9b\x9b\rover\r\n"
    record(jt, line)
    assert jt("grep", "hit", "j").stdout == line
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        jt("grep", "hit", "j", stdout=terminal)
        assert screen.readline() == rb"hit \x1b]0;title\x07\x1b[2J\x9b\x9b\rover" + b"\r\n"


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@needs_linux
def test_workers_end_with_the_search_and_the_search_with_a_worker(jt):
    record(jt, (b"x" * 99 + b"\n") * 400_000)
    for victim in ("reader", "search", "worker"):
        search = jt.start("grep", "x", "j")
        search.stdout.readline()
        workers = psutil.Process(search.pid).children()
        if victim == "reader":
            search.stdout.close()
            assert (search.wait(), search.stderr.read()) == (-signal.SIGPIPE, b"")
        elif victim == "search":
            search.kill()
        else:
            workers[0].kill()
            assert b"died" in search.communicate()[1]
            assert search.returncode == 2
        wait_for(lambda: not any(is_running(worker.pid) for worker in workers))  # noqa: B023


@pytest.mark.parametrize(
    ("pattern", "problem"),
    [
        ("a(b", "a ( is never closed"),
        ("[a", "a [ is never closed"),
        ("[[:alpha:", "a [ is never closed"),
        ("[z-a]", "the range z-a runs backwards"),
        ("[[:word:]]", "there is no class [:word:]"),
        ("[:space:]", "a class is written [[:space:]]"),
        ("a{3,2}", "{3,2} runs backwards"),
        ("a{99999}", "more than 32767 repeats"),
        ("a\\", "ends in a backslash"),
        ("(a)\\2", "\\2 refers to no group"),
        ("\\q", "\\q means nothing"),
        ("(?i)a", "Perl's syntax"),
        ("(" * 999 + ")" * 999, "nested too deeply"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_pattern_names_the_problem(pattern, problem):
    with pytest.raises(InvalidArgument) as caught:
        Pattern(pattern)
    assert problem in str(caught.value)


def test_wrong_calls_exit_2(jt):
    record(jt, b"a(\n")
    assert "bad pattern 'a('" in jt.error("grep", "a(", "j")
    assert "no such job" in jt.error("grep", "a", "j", "nothing")


@needs_gnu_grep
def test_only_matching_gives_the_parts_that_gnu_grep_gives():
    chance = random.Random(1)
    for _ in range(60):
        text, pattern = random_text(chance, 40, chance.random() < 0.4), random_pattern(chance, ANCHORS)
        found = b"".join(part + b"\n" for part in Pattern(pattern).matches_in(text))
        assert found == gnu_grep("-o", "-e", pattern, input=text)[1], pattern


def test_only_matching_labels_each_match_and_reaches_into_a_very_long_line(jt, grep_here, monkeypatch):
    record(jt, b"id=1 id=22\nnone\n", task="a")
    record(jt, b"x" * 3 * MIB + b" id=333\n", task="b")
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", MIB)
    assert grep_here("-o", "-C1", "id|id=[0-9]+", "j") == (0, b"j/a:id=1\nj/a:id=22\nj/b:id=333\n")
    assert grep_here("-oc", "id", "j/a") == (0, b"1\n")
    assert grep_here("-o", "z*", "j/a") == (0, b"")
