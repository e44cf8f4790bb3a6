"""Reads users' text, and makes it safe to store and to show."""

import contextlib
import math
import os

NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
"""A pattern for a decimal number, as programs print one."""

_NARROW_ENCODINGS = ("utf_8", "cp1252", "latin_1")
_WIDE_ENCODINGS = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
_SAMPLE_BYTES = 64  # The library decodes all the data, but scores only this much, since scores only break ties.


def guess_encoding(data: bytes) -> str:
    """Returns the codec of text that a user saved.

    The library's favourite can be Windows-1252 for short UTF-8, which would change a task's arguments. So the library
    lists every encoding that fits, however odd the result, and `_rank` chooses among them.
    """
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=_SAMPLE_BYTES,
        threshold=math.inf,
        cp_isolation=[*_NARROW_ENCODINGS, *_WIDE_ENCODINGS],
        preemptive_behaviour=False,
    )
    # The library folds matches with one hash into one, and UTF-16 text can hash like the same bytes as Windows-1252.
    unfolded = (one for match in matches for one in (match, *match.submatch))
    best = min(unfolded, key=lambda match: _rank(match.encoding, str(match)))
    return "utf_8_sig" if best.bom and best.encoding == "utf_8" else best.encoding


def _rank(encoding: str, text: str) -> tuple[bool, ...]:
    """Puts the narrow encodings first, in order, unless they leave the NULs of wide text that has lines."""
    is_unlikely = text.count("\0") * 3 > len(text) or (is_wide(encoding) and "\n" not in text)
    return is_unlikely, *(encoding != narrow for narrow in _NARROW_ENCODINGS)


def is_wide(encoding: str) -> bool:
    """Whether an encoding spells ASCII characters with more than one byte."""
    return encoding in _WIDE_ENCODINGS


def is_utf8(text: str) -> bool:
    """Whether text from the operating system was valid UTF-8."""
    return storable(text) == text


def storable(text: str) -> str:
    """Returns `text` with any byte that is not UTF-8 spelled as `\\xNN`, so that JSON can hold it."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Returns `text` on one line with its control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def message_line(message: str) -> bytes:
    return f"jobtape: {printable(message)}\n".encode()


def say(message: str) -> None:
    """Prints a message on stderr, and ignores a closed stderr."""
    with contextlib.suppress(OSError):
        os.write(2, message_line(message))
