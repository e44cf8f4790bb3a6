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
_ALPHANUMERIC = rb"(?!(?:[A-Z][a-z]{2,})+\b)[A-Za-z0-9]{30,255}"  # WordsInCamelCase do not count.
_HAS_DIGIT = rb"(?=[\w.~+/=-]{0,255}?(?:[A-Za-z]\d|\d[A-Za-z]))"  # Words and numbers do not mix the two.
_ASSIGNED = rb"(?![/.~])[\w.~+/=-]{12,2000}"
_NOTIFY_URL = rb"""\w{1,30}://[^\s"';]{1,2000}|["']\w{1,30}://[^\n"']{1,2000}["']"""
_MORE_URLS = rb"""(?: {1,8}\w{1,30}://[^\s"';]{1,360}){0,5}"""  # `env` prints a list of them with no quotes.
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
    **dict.fromkeys((b"--notify ", b"--notify="), _NOTIFY_URL),
    b"JOBTAPE_NOTIFY=": b"(?:" + _NOTIFY_URL + b")" + _MORE_URLS,
    b"TOKEN=": _HAS_DIGIT + _ASSIGNED,
}
_BULK_BYTES = 64 * KIB
# The search with vector instructions is forty times faster than the library's others. It compares as many first bytes
# as the shortest needle has, up to four, so short prefixes get a search of their own. It is used only for a few needles
# that begin in four ways or more, which the padding sees to.
_PREFIX_GROUPS = (tuple(one for one in _SHAPES if len(one) < 4), tuple(one for one in _SHAPES if len(one) >= 4))
_VALUES_PER_SEARCH = 12
_PADDING = tuple(bytes([first, 0x80, 0xFF, 0x81, 0xFE, 0x82]) for first in range(0xF8, 0xFC))

Range = tuple[int, int]


class Masker:
    """Masks the given values, and tokens of any known shape."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._values = tuple(values)
        starts = range(0, len(values), _VALUES_PER_SEARCH)
        self._value_groups = [self._values[first : first + _VALUES_PER_SEARCH] for first in starts]

    def find(self, data: bytes) -> Iterator[Range]:
        """Yields the ranges of the secrets, in no order. They may overlap."""
        for prefix, at in (found for group in _PREFIX_GROUPS for found in _search(data, group)):
            if token := _pattern_of(prefix).match(data, at):
                yield token.span(1)
        for values in self._value_groups:
            if _search(data, values):  # A quick search passes over a value that overlaps another, so look again.
                yield from ((at, at + len(value)) for value, at in _search_for_each(data, values))

    def mask(self, data: bytes) -> bytes:
        return overwrite(data, self.find(data))

    def mask_text(self, text: str) -> str:
        return self.mask(text.encode(errors="surrogateescape")).decode(errors="replace")

    def undecided_bytes(self, data: bytes) -> int:
        """Counts the last bytes that may be the start of a secret, depending on what comes next."""
        line = data[-REACH_BYTES:].rpartition(b"\n")[2]
        starts = [len(line)]
        if any(prefix in line for prefix in _SHAPES) and (token := _unfinished_token().search(line)):
            starts.append(token.start(1))
        for value in self._values if line else ():
            at = max(0, len(line) - len(value) + 1) - 1
            while (at := line.find(value[0], at + 1)) >= 0 and not value.startswith(line[at:]):
                pass
            starts += [at] * (at >= 0)
        return len(line) - min(starts)


def overwrite(data: bytes, ranges: Iterable[Range]) -> bytes:
    masked = None
    for start, end in ranges:
        masked = masked or bytearray(data)
        masked[start:end] = b"*" * (end - start)
    return data if masked is None else bytes(masked)


def replace_tokens(text: str, replacement: str) -> str:
    """Replaces tokens in a command or a variable, where the length may change. `text` must be valid UTF-8."""
    data = text.encode()
    for prefix in [prefix for prefix in _SHAPES if prefix in data]:
        data = _pattern_of(prefix).sub(prefix + replacement.encode(), data)
    return data.decode()


@functools.cache
def _pattern_of(prefix: bytes) -> re.Pattern[bytes]:
    return re.compile(_opening(prefix) + b"(" + _SHAPES[prefix] + b")")


@functools.cache
def _unfinished_token() -> re.Pattern[bytes]:
    rest = rb"(?<=notify[ =])\S*+|(?<=NOTIFY=).*+|" + _TOKEN_CHARACTER + b"*+"
    return re.compile(b"(?:" + b"|".join(map(_opening, _SHAPES)) + b")(" + rest + rb")\Z")


def _opening(prefix: bytes) -> bytes:
    """Returns the pattern of a prefix. It must begin a word or follow a colour code, unless it ends a name."""
    literal = re.escape(prefix)
    if prefix.endswith((b"=", b" ")):
        return literal
    return literal + rb"(?:(?<![A-Za-z0-9_-]%s)|(?<=\dm%s)|(?<=\\[nt]%s))" % (literal, literal, literal)


def _search(data: bytes, needles: tuple[bytes, ...]) -> list[tuple[bytes, int]]:
    """Returns each needle that is found, with its offset."""
    if len(data) >= _BULK_BYTES and (searcher := _searcher_for(needles)):
        return [(needles[index], at) for index, at, _ in searcher.find_matches_as_indexes(data) if index < len(needles)]
    return list(_search_for_each(data, needles))


def _search_for_each(data: bytes, needles: tuple[bytes, ...]) -> Iterator[tuple[bytes, int]]:
    for needle in needles:
        at = -1
        while (at := data.find(needle, at + 1)) >= 0:
            yield needle, at


@functools.lru_cache(maxsize=64)
def _searcher_for(needles: tuple[bytes, ...]) -> Any:
    """Returns a searcher that finds all the needles in one pass, or None where its library has no wheel."""
    with contextlib.suppress(ImportError):
        from ahocorasick_rs import BytesAhoCorasick, MatchKind

        return BytesAhoCorasick(needles + _PADDING * (len(needles) <= _VALUES_PER_SEARCH), MatchKind.LeftmostFirst)
    return None
