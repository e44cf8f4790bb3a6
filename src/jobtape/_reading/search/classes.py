"""POSIX's classes of character, as GNU grep has them in a UTF-8 locale, spelled for Python's `re`."""

import functools
import re
from collections.abc import Callable

ASCII = 0x80
UNICODE = 0x32400  # No later code point is a letter or a digit.
BAD_BYTES = r"\udc80-\udcff"


def _is_space(char: str) -> bool:
    return char.isspace() and char not in "\x1c\x1d\x1e\x1f\x85\xa0\u2007\u202f"


def _is_control(char: str) -> bool:
    return char < " " or "\x7f" <= char <= "\x9f" or char in "\u2028\u2029"


def _is_alnum(char: str) -> bool:
    return char.isalpha() or char.isdecimal()


def _is_print(char: str) -> bool:
    return not _is_control(char) and not "\ud800" <= char <= "\udfff"


CLASSES: dict[str, Callable[[str], bool]] = {
    "alnum": _is_alnum,
    "alpha": lambda char: _is_alnum(char) and not "0" <= char <= "9",
    "blank": lambda char: char == "\t" or (_is_space(char) and not _is_control(char)),
    "cntrl": _is_control,
    "digit": lambda char: "0" <= char <= "9",
    "graph": lambda char: _is_print(char) and not _is_space(char),
    "lower": str.islower,
    "print": _is_print,
    "punct": lambda char: _is_print(char) and not _is_space(char) and not _is_alnum(char),
    "space": _is_space,
    "upper": str.isupper,
    "xdigit": lambda char: char in "0123456789ABCDEFabcdef",
}


@functools.cache
def ranges_of(class_name: str, alphabet: int) -> str:
    is_member = bytes(map(CLASSES[class_name], map(chr, range(alphabet))))
    return "".join(range_of(run.start(), run.end() - 1) for run in re.finditer(b"\x01+", is_member))


def range_of(first: int, last: int) -> str:
    return rf"\U{first:08x}-\U{last:08x}"


def with_gnu_words(anchor: str, alphabet: int) -> str:
    """At the edge of a word, and only there, GNU grep takes a bad byte for Latin-1."""
    if r"\b" not in anchor:
        return anchor
    bad_letters = "".join(chr(0xDC00 + byte) for byte in range(0x80, 0x100) if chr(byte).isalpha())
    word = f"[_{ranges_of('alnum', alphabet)}{bad_letters}]"
    return anchor.replace(r"\b", r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))").replace(r"\w", word)
