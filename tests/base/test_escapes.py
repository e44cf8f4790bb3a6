import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtape._base.escapes import PlainText


def plain(*parts):
    text = PlainText()
    return "".join(map(text.feed, parts)) + text.flush()


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        (b"\x1b[1;31mred\x1b[0m\n", "red\n"),
        (b" 10%\r 50%\r100%\n", "100%\n"),
        (b"long line\rshort\n", "shortline\n"),
        (b"long line\r\x1b[Kshort\n", "short\n"),
        (b"windows\r\n", "windows\n"),
        (b"ab\bc\ttab", "ac\ttab"),
        (b"\x1b]0;title\x07text\x1b]8;;http://x\x1b\\link", "textlink"),
        (b"bad \xff\xfe, cut \xe2\x82", "bad \ufffd\ufffd, cut \ufffd"),
    ],
)
def test_output_reads_as_a_terminal_would_leave_it(raw, shown):
    assert plain(raw) == shown


@given(st.lists(st.sampled_from([b"\x1b", b"[", b"1m", b"K", b"\r", b"\n", b"\b", b"\xc2", b"\x9b", b"\xa9", b"ab"])))
def test_it_does_not_matter_where_the_bytes_are_cut_and_no_control_gets_through(parts):
    shown = plain(*parts)
    assert shown == plain(b"".join(parts))
    assert shown.replace("\n", "").isprintable()


def test_an_endless_progress_bar_is_held_as_one_line():
    assert plain(*[b"".join(b"\r%7d" % n for n in range(100_000))] * 3) == "  99999"
