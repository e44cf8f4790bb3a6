"""Printing what a search finds, in grep's layout."""

import codecs
import os
from collections.abc import Iterable

from jobtape._base.escapes import spell_out_controls
from jobtape._base.text import say
from jobtape._base.units import KIB
from jobtape._cli.display import write_all
from jobtape._reading.search.excerpts import Excerpt

_BUFFER_BYTES = 64 * KIB


class MatchPrinter:
    """Bytes are exact, except on a terminal: there colours are dropped and other controls are spelled out."""

    def __init__(self, with_separators: bool) -> None:
        self._with_separators = with_separators
        self._is_terminal = os.isatty(1)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._buffer = bytearray()
        self._has_printed = False

    def print_excerpt(self, label: str, excerpt: Excerpt) -> None:
        if excerpt.is_apart and self._with_separators and self._has_printed:
            self._write(b"--\n")
        self.print_lines(label, excerpt.parts, ":" if excerpt.is_match else "-")

    def print_lines(self, label: str, parts: Iterable[bytes], mark: str = ":") -> None:
        """Ends the last line, if it has no newline of its own."""
        prefix = (label + mark).encode() if label else b""
        is_mid_line = False
        for part in parts:
            for offset in range(0, len(part), _BUFFER_BYTES):  # Labels can swell short lines many times.
                data = part[offset : offset + _BUFFER_BYTES]
                self._write((b"" if is_mid_line else prefix) + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:])
                is_mid_line = not data.endswith(b"\n")
        self._write(b"\n" * is_mid_line)
        self._has_printed = True

    def tell(self, message: str) -> None:
        self.flush()
        say(message)

    def pause(self) -> None:
        """The next match may be long in coming, and a person should see this one now."""
        if self._is_terminal:
            self.flush()

    def flush(self) -> None:
        data, self._buffer = bytes(self._buffer), bytearray()
        if self._is_terminal:
            data = spell_out_controls(self._decoder.decode(data)).encode()
        write_all(data)

    def _write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush()
