"""Reads users' text, and makes it safe to store and to show."""

import codecs
import contextlib
import os

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")


def guess_encoding(data: bytes) -> str:
    """Returns the codec, in lower case, of text that a user saved. Data that is not text is called UTF-8."""
    # chardet would say the same, but takes 0.1 s to load, and makes `why` ten times slower on logs with progress bars.
    if 0 not in data and not data.startswith(codecs.BOM_UTF8) and data.decode(errors="ignore").encode() == data:
        return "utf-8"
    import chardet

    found = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)
    return (found["encoding"] or "utf-8").lower()


def is_wide(encoding: str) -> bool:
    """Whether an encoding spells ASCII characters with more than one byte."""
    return encoding.startswith(("utf-16", "utf-32"))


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
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def message_line(message: str) -> bytes:
    return f"jobtape: {printable(message)}\n".encode()


def say(message: str) -> None:
    """Prints a message on stderr, and ignores a closed stderr."""
    with contextlib.suppress(OSError):
        os.write(2, message_line(message))
