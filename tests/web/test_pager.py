"""What the viewer shows of a tape, without a server: lines, pages, the screen and searching."""

import itertools

import bars
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tapes import Taping

from jobtape._base.escapes import Screen, resolve
from jobtape._base.settings import Settings
from jobtape._format.records import Gap
from jobtape._jobs.catalog import Catalog
from jobtape._reading import lines
from jobtape._reading.search.pattern import ViewerPattern
from jobtape._web import limits
from jobtape._web.pager import Pager

_names = map(str, itertools.count())


def pager_of(writes, is_running=False, **options):
    """Each write is a stream, some bytes and a time."""
    taping = Taping(job := next(_names), **options)
    for stream, data, time_us in writes:
        taping.write(data, stream, time_us)
    taping.ship().die() if is_running else taping.finish()
    return Pager(Catalog(Settings().location()).job(job).newest[0], ["stdout", "stderr"])


def texts(entries):
    return [entry.get("gap") or "".join(span.text for span in entry["spans"]) for entry in entries]


def drawn(text):
    screen = Screen()
    for line in text.split("\n"):
        screen.feed(line)
    return screen.rows


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        ("10%\r50%\r100%", ["100%"]),
        ("a long line\rshort", ["shortg line"]),
        ("a long line\r\x1b[Kshort\r", ["short"]),
        ("ab\bc\x07\x1b]0;title\x07\x1b[?25l", ["ac"]),
        ("\router 1\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2\n\rinner 3", ["outer 2", "inner 3"]),
        ("a 1\nb 1\r\x1b[2K\x1b[1A\x1b[2Ka 2\nb 2\ndone", ["a 2", "b 2", "done"]),
        ("one\ntwo\n\x1b[2F\x1b[Jthree", ["three", "", ""]),
        ("kept\n\x1b[H\x1b[2Jnew", ["kept", "new"]),
        ("a\x1b[3Cb\x1b[2Gc", ["ac  b"]),
        ("\x1b[999999Cx", [" " * 500 + "x"]),
    ],
)
def test_the_screen_shows_what_a_terminal_would(raw, shown):
    assert [row.text for row in drawn(raw)] == shown


def test_styles_last_until_they_are_changed():
    first, second = drawn("\x1b[1;31ma\x1b[22;48;5;196mb\nc\x1b[0;38:2::1:2:3md\x1b[mE\x1b[4:3;38;5;244mf")
    assert msgspec.to_builtins(first.spans() + second.spans([(2, 3)])) == [
        {"text": "a", "fg": 1, "bold": True},
        {"text": "b", "fg": 1, "bg": "#ff0000"},
        {"text": "c", "fg": 1, "bg": "#ff0000"},
        {"text": "d", "fg": "#010203"},
        {"text": "E", "match": True},
        {"text": "f", "fg": "#808080", "underline": True},
    ]


@given(st.lists(st.sampled_from(["ab", "é", "\t", "\r", "\b", "\n", "\x1b[K", "\x1b[2K", "\x1b[G", "\x1b[31m", "\0"])))
def test_the_text_is_that_of_plain(parts):
    text = "".join(parts)
    assert "\n".join("".join(span.text for span in row.spans()) for row in drawn(text)) == resolve(text)


_PARTS = st.sampled_from([b"x\n", b"\n", b"y" * 150, "é".encode() * 70, b"\r50%" * 40, b"z\r\n", b"\xff", b"hit\n"])
_WRITES = st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), _PARTS, st.integers(1, 9)), max_size=25)


@settings(max_examples=30)
@given(_WRITES, st.integers(1, 5), st.sampled_from(["all", "600"]))
def test_pages_hold_each_line_once_in_either_direction(writes, count, keep):
    """The clock jumps about, lines are far longer than a cell, and the middle may be a gap."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "CELL_BYTES", 64)
        pager = pager_of(writes, keep=keep)
        forwards, backwards, position = [], [], [0, 0]
        while position != pager.settled:
            _, position, some = pager.after(position, count)
            forwards += some
        while position != [0, 0]:
            position, _, some = pager.before(position, count)
            backwards += some
        assert sorted(forwards, key=lambda line: line[1:3]) == sorted(backwards, key=lambda line: line[1:3])
        for reader in pager.readers:
            whole = b"".join(data for stream, data, _ in writes if stream == reader.name)
            own = [line for line in forwards if line.stream == reader.name]
            assert [0, *(line.end for line in own)] == [*(line.start for line in own), len(whole)]
            for line in own:
                assert reader.line_start(line.start) == reader.line_start(line.end - 1) == line.start
                if not isinstance(line.content, Gap):
                    assert line.content == whole[line.start : line.end] and len(line.content) <= 3 * 64
        hits = {line[1:3] for line in forwards if isinstance(line.content, bytes) and b"hit" in line.content}
        for is_backward in (False, True):
            found, start = [], None
            while start is not None or not found:
                page = pager.search(ViewerPattern("hit", False), start, is_backward, count)
                found, start = [*found, page["matches"]], page["next"]
            assert sorted((one["stream"], one["start"]) for some in found for one in some) == sorted(hits)


def test_a_line_longer_than_a_cell_keeps_its_characters_and_a_long_bar_is_one_row():
    bar = b"".join(b"\r%6d" % step for step in range(50_001))
    pager = pager_of([("stdout", "€".encode() * 20_000 + b"\r\n", 1), ("stderr", bar + b"\n", 2_000_000)])
    *parts, last = texts(pager.page(pager.after([0, 0], 100), None)["lines"])
    assert len(parts) > 1 and "".join(parts) == "€" * 20_000
    assert last == " 50000"


def test_a_page_takes_its_colour_from_the_lines_before_and_tells_which_it_drew_over():
    pager = pager_of([("stdout", b"\x1b[31ma 1\nb 1\n\x1b[2Aa 2\nb 2\nend\n", 1)])
    page = pager.page(pager.after(pager.after([0, 0], 2).end, 10), None)
    assert texts(page["lines"]) == ["end"] and page["lines"][0]["spans"][0].fg == 1
    assert [(one["back"], one["spans"][0].text) for one in page["redraws"]] == [(2, "a 2"), (1, "b 2")]


@pytest.mark.parametrize("program", [bars.nested_tqdm, bars.rich_bars])
def test_pages_of_any_size_leave_what_a_terminal_does(program, monkeypatch):
    """The bars are redrawn for far longer than a page looks back."""
    monkeypatch.setattr("jobtape._web.pager._WARM_UP_BYTES", 300)
    writes = list(filter(None, bars.writes_of(program, steps=12)))
    pager = pager_of([("stdout", data, 1000 * number) for number, (_, data) in enumerate(writes, 1)])
    for count in (2, 7, 5000):
        rows, origin, position = {}, 0, [0, 0]
        while position != pager.settled:
            page = pager.page(pager.after(position, count), None)
            rows |= {origin + entry["row"]: entry for entry in page["redraws"] + page["lines"]}
            origin, position = origin + page["moves"][0], page["end"]
        entries = [rows[number] for number in sorted(rows)]
        assert bars.trimmed(texts(entries)) == bars.in_terminal(writes)
    # Each printed line has the time of its own write, and lies where a search finds it.
    printed = [entry for entry in entries if texts([entry])[0].startswith("loss")]
    times = [1000 * number for number, (_, data) in enumerate(writes, 1) if b"loss" in data]
    assert all(time - 2000 <= entry["time_us"] <= time for time, entry in zip(times, printed, strict=True))
    matches = pager.search(ViewerPattern("loss", False), None, False, 100)["matches"]
    assert [(one["start"], one["time_us"]) for one in matches] == [(one["start"], one["time_us"]) for one in printed]
    assert bars.trimmed(texts(matches)) == bars.trimmed(texts(printed))
    assert all(pager.at_time(one["time_us"])[0] <= one["start"] for one in printed)


def test_an_offset_counts_the_held_bytes_of_every_stream():
    block = b"x" * 99 + b"\n"
    pager = pager_of([(stream, block * 10, n * 1000) for n, stream in enumerate(["stderr"] * 50 + ["stdout"] * 50, 1)])
    for offset, position in {0: [0, 0], 25_000: [0, 25_000], 90_000: [40_000, 50_000], 1 << 40: [50_000] * 2}.items():
        assert pager.at_offset(offset) == pytest.approx(position, abs=200)
    pager = pager_of([("stdout", block * 1000, 1)], keep="20000", segment_size=1000)
    assert pager.at_offset(15_000) == [95_000, 0]


def test_a_line_that_has_not_ended_is_kept_apart():
    pager = pager_of([("stderr", b"\r1%\r2%", 1), ("stdout", b"later\n", 2_000_000)], True, start={"host": "far"})
    page = pager.page(pager.before(pager.settled, 10), None)
    assert (texts(page["lines"]), texts(page["open"]), page["end"], page["sizes"]) == (
        ["later"],
        ["2%"],
        [6, 0],
        [6, 6],
    )


def test_a_jump_puts_the_other_stream_at_the_same_moment():
    pager = pager_of([(stream, b"%d\n" % n, n * 1_000_000) for n, stream in enumerate(["stdout", "stderr"] * 4, 1)])
    assert texts(pager.page(pager.after(pager.at_cursor("stderr", 3), 3), None)["lines"]) == ["4", "5", "6"]
    assert texts(pager.page(pager.before(pager.at_time(5_000_000), 2), None)["lines"]) == ["3", "4"]


def test_a_search_sees_through_colours_and_ignores_case_until_given_a_capital():
    pager = pager_of([("stdout", b"\x1b[32mok\x1b[0m\n\x1b[31mERROR\x1b[0m: a.c\nerror: abc\n", 1)])

    def found(text, is_regex=False):
        return texts(pager.search(ViewerPattern(text, is_regex), None, False, 10)["matches"])

    assert found("error: a") == ["ERROR: a.c", "error: abc"]
    assert found("ERROR") == found("a.c") == found(r"^error\W+a\.c$", True) == ["ERROR: a.c"]
    assert found("^", True) == ["ok", "ERROR: a.c", "error: abc"]


def test_an_excerpt_is_the_text_around_the_match_or_the_last_state_of_a_bar():
    long_line = b"a" * 1000 + b"hit" + b"z" * 1000
    pager = pager_of([("stdout", long_line + b"\r\n\rhit 1\rhit 2\rover\n", 1)])
    matches = pager.search(ViewerPattern("hit", False), None, False, 10)["matches"]
    assert texts(matches) == [long_line[860:1260].decode(), "hit 2"]
    assert [span.text for one in matches for span in one["spans"] if span.match] == ["hit", "hit"]


def test_a_search_that_runs_out_of_time_says_where_to_go_on(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_PER_SCAN", 0)
    pager, pattern = pager_of([("stdout", b"a" * 99 + b"!\n", 1)] * 2000), ViewerPattern("(a+)+$", True)
    first = pager.search(pattern, None, False, 10)
    assert first["matches"] == [] and 0 < first["next"][0] < pager.search(pattern, first["next"], False, 10)["next"][0]
