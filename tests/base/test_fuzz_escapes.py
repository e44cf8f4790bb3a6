"""Terminal codes, whole, cut and absurd: `--plain` and the viewer's screen give text with no control left in it."""

import re

import pytest
from fuzzing import MIB, examples, memory_under
from hypothesis import given
from hypothesis import strategies as st

from jobtape._base.escapes import PlainText, Screen

CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
COLOUR = re.compile("None|[0-9]|1[0-5]|#[0-9a-f]{6}")

parameters = st.lists(st.sampled_from(["", "0", "1", "2", "4", "5", "38", "48", "255", "256", "999999", "9" * 30]))
codes = st.builds(
    lambda numbers, between, command: f"\x1b[{between.join(numbers)}{command}".encode(),
    parameters,
    st.sampled_from(";:"),
    st.sampled_from([*"mmmABCDEFGHJK", ""]),
)
loose = st.sampled_from([b"text", b"\n", b"\r", b"\b", b"\a", b"\x1b", b"\x1b]", b"\x1b\\", b"\xc2\x9b", "é".encode()])
outputs = st.lists(codes | loose | st.binary(max_size=2), max_size=20)


def plain(parts):
    text = PlainText()
    return "".join(map(text.feed, parts)) + text.flush()


def drawn(data):
    screen = Screen()
    for line in data.decode(errors="replace").split("\n"):
        screen.feed(line)
    return [span for row in screen.rows for span in row.spans()]


@examples(100)
@given(outputs)
def test_any_codes(parts):
    data = b"".join(parts)
    with memory_under(MIB):
        text, spans = plain(parts), drawn(data)
    assert text == plain([data]) and len(text) <= len(data) and not CONTROL.search(text)
    for span in spans:
        assert not CONTROL.search(span.text) and COLOUR.fullmatch(str(span.fg)) and COLOUR.fullmatch(str(span.bg))


@pytest.mark.parametrize("opening", [b"\x1b[", b"\x1b]", b"\x1bP", b"\r"])
def test_a_code_that_never_ends_is_not_held_whole(opening):
    text = PlainText()
    with memory_under(32 * MIB):
        for part in [opening, *[b"1" * MIB] * 2]:
            text.feed(part)
        assert all(text.feed(b"1" * MIB + b"1") for _ in range(50))


def test_erasing_again_and_again_far_along_a_line():
    assert plain([b"x" * 800_000 + b"\x1b[2Ky" * 40_000]) == " " * 839_999 + "y"


def test_a_page_that_goes_far_to_the_right_on_every_row():
    """A line of the viewer is 16 KiB or so, and a page 1 MiB."""
    page = (b"\n" * 200 + b"x" * 15_000 + b"\x1b[Ay" * 200 + b"\x1b[200B\n") * 8
    with memory_under(64 * MIB):
        assert drawn(page)
