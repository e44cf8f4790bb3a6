"""Finding secrets in output, and overwriting them at the same length so that cursors hold.

A secret is a known value, or a token of a known shape. None has a line break in it or is longer than REACH_BYTES,
so a part of a stream can be masked given that many bytes on either side of it.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jobtape._base.units import KIB

REACH_BYTES = 4 * KIB

_TOKEN_CHARACTER = rb"[\w.~+/=-]"
_ALPHANUMERIC = rb"(?!(?:[A-Z][a-z]{2,})+\b)[A-Za-z0-9]{30,255}"  # But not WordsInCamelCase.
_HAS_DIGIT = rb"(?=[\w.~+/=-]{0,255}?(?:[A-Za-z]\d|\d[A-Za-z]))"  # Beside a letter, so it is no word and no number.
_ASSIGNED = rb"(?![/.~])[\w.~+/=-]{12,2000}"
# Each prefix, and the secret that follows it. The prefix stays readable, and no sequence or plain text fits the rest.
_SHAPES = {
    **dict.fromkeys((b"hf_", b"ghp_", b"gho_", b"ghs_", b"ghu_", b"ghr_", b"npm_"), _ALPHANUMERIC),
    **dict.fromkeys((b"github_pat_", b"glpat-", b"pypi-AgE", b"wandb_v1_"), rb"[\w-]{20,2000}"),
    **dict.fromkeys((b"xoxb-", b"xoxp-"), rb"\d{6}[\w-]{14,255}"),
    **dict.fromkeys((b"AKIA", b"ASIA"), rb"(?=[A-Z]{0,15}[2-7])[A-Z2-7]{16}(?![A-Za-z0-9+])"),
    b"sk-": rb"(?<!/sk-)(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,255}|[A-Za-z0-9]{20,255}+(?!\.\w))",
    b"eyJ": rb"[\w-]{10,1000}\.eyJ[\w-]{10,2500}\.[\w-]{10,550}",
    b"Bearer ": _HAS_DIGIT + rb"[\w.~+/=-]{20,4000}",
    **dict.fromkeys((b"Authorization: Basic ", b"authorization: Basic "), rb"[A-Za-z0-9+/=]{8,2000}"),
    **dict.fromkeys((b"PASSWORD=", b"API_KEY=", b"ACCESS_KEY=", b"SECRET_KEY=", b"SECRET="), _ASSIGNED),
    b"TOKEN=": _HAS_DIGIT + _ASSIGNED,
}
_BULK_BYTES = 64 * KIB
_VALUES_PER_SEARCH = 8  # With many more, the search that uses vector instructions gives way to one ten times slower.

Range = tuple[int, int]


class Masker:
    """Masks the given values, and tokens of any known shape."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values = tuple(values)

    def find(self, data: bytes) -> Iterator[Range]:
        """Where the secrets lie, in no order. They may overlap."""
        for prefix in _found_in(data, tuple(_SHAPES)):
            yield from (match.span(1) for match in _pattern_of(prefix).finditer(data))
        for first in range(0, len(self._values), _VALUES_PER_SEARCH):
            values = self._values[first : first + _VALUES_PER_SEARCH]
            for value in values if _found_in(data, values) else ():  # One may hide another that overlaps it.
                at = -1
                while (at := data.find(value, at + 1)) >= 0:
                    yield at, at + len(value)

    def mask(self, data: bytes) -> bytes:
        return overwrite(data, self.find(data))

    def mask_text(self, text: str) -> str:
        return self.mask(text.encode(errors="surrogateescape")).decode(errors="replace")

    def undecided_bytes(self, data: bytes) -> int:
        """How many of the last bytes may be the start of a secret, depending on what comes next."""
        line = data[-REACH_BYTES:].rpartition(b"\n")[2]
        starts = [len(line)]
        if any(prefix in line for prefix in _SHAPES) and (token := _unfinished_token().search(line)):
            starts.append(token.start(1))
        for value in self._values if line else ():
            possible = range(max(0, len(line) - len(value) + 1), len(line))
            starts += [at for at in possible if line[at] == value[0] and value.startswith(line[at:])]
        return len(line) - min(starts)


def overwrite(data: bytes, ranges: Iterable[Range]) -> bytes:
    masked = None
    for start, end in ranges:
        masked = masked or bytearray(data)
        masked[start:end] = b"*" * (end - start)
    return data if masked is None else bytes(masked)


def replace_tokens(text: str, replacement: str) -> str:
    """For a command or a variable, where the length need not hold. `text` must be valid UTF-8."""
    data = text.encode()
    for prefix in _found_in(data, tuple(_SHAPES)):
        data = _pattern_of(prefix).sub(prefix + replacement.encode(), data)
    return data.decode()


@functools.cache
def _pattern_of(prefix: bytes) -> re.Pattern[bytes]:
    return re.compile(_opening(prefix) + b"(" + _SHAPES[prefix] + b")")


@functools.cache
def _unfinished_token() -> re.Pattern[bytes]:
    return re.compile(b"(?:" + b"|".join(map(_opening, _SHAPES)) + b")(" + _TOKEN_CHARACTER + rb"*+)\Z")


def _opening(prefix: bytes) -> bytes:
    """A prefix must begin a word, unless it is the end of a name. A colour code may come just before it."""
    literal = re.escape(prefix)
    if prefix.endswith((b"=", b" ")):
        return literal
    return literal + rb"(?:(?<![A-Za-z0-9_-]%s)|(?<=\dm%s)|(?<=\\[nt]%s))" % (literal, literal, literal)


def _found_in(data: bytes, needles: tuple[bytes, ...]) -> Iterable[bytes]:
    if len(data) >= _BULK_BYTES and (searcher := _searcher_for(needles)):
        return {needles[index] for index, _, _ in searcher.find_matches_as_indexes(data)}
    return [needle for needle in needles if needle in data]


@functools.lru_cache(maxsize=64)
def _searcher_for(needles: tuple[bytes, ...]) -> Any:
    """Looks for them all in one quick pass. It is None on the platforms that this library has no wheel for."""
    with contextlib.suppress(ImportError):
        from ahocorasick_rs import BytesAhoCorasick, MatchKind

        return BytesAhoCorasick(needles, MatchKind.LeftmostFirst)
    return None
