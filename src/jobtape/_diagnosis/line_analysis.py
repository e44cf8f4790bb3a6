"""The lines of a log, whatever tool wrote them: their prefixes, their tone, and how to quote them."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._base.escapes import resolve
from jobtape._base.text import guess_encoding
from jobtape._base.units import KIB
from jobtape._diagnosis.evidence import Log

QUOTE_CHARS = 500

_ZONE_AND_YEAR = r"(?:\ (?:UTC|GMT|[A-Z][SDE]T|[CEW]EST))?(?:\ 20\d\d(?=[:\]]|\ \D))?"
_CLOCK = rf"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d|\ [AP]M)?{_ZONE_AND_YEAR}"
_DATE = r"(?:\d{2,4}[-/]\d\d[-/]\d{2,4}[T _]|(?:[A-Z][a-z]{2}\ ){1,2}[ \d]?\d\ |[A-Za-z]{3,4}\.?-\d\d\ )"
_PREFIX = re.compile(
    rf"""(?:(?:
        \[{_DATE}?{_CLOCK}[^\]]{{0,12}}\]:? | {_DATE}?{_CLOCK}(?:\ std(?:out|err)\ [FP]|:|\ [|-])?(?=\s|$)
      | \[\ *\d+\.\d+s?\] | \d{{10}}\.\d+(?=\s)                  # Seconds.
      | \[(?i:rank|default|task|worker|proc)?[ _:=-]?\d+(?:[,/]\d+)?\](?:<std(?:out|err)>)?:?
      | \[[\w.-]+@\d+,\d+\]<std(?:out|err)>:                     # Open MPI 5.
      | [a-z][\w.-]*\d[\w.-]*\ \d{{1,6}}:(?=\ |$)                # Cray's PALS.
      | (?<=:\d\d\ )[\w.-]+\ [\w./@-]+\[\d+\]:                   # syslog, after the time.
      | \ {{0,4}}(?i:rank\ ?)?\d{{1,6}}:(?=\ |$)                 # srun --label.
      | \([^()]{{0,80}}(?:pid=\d+|raylet)[^()]{{0,60}}\)         # Ray.
      | \[pod/[^\]]+\] | [a-z][a-z.-]*\d+[a-z\d_.-]*(?::|\ +\|)     # kubectl, pdsh and compose.
        (?=\ |$)(?!\ (?:command\ )?not\ found)
    )[ \t]?)*""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"""\S*[\d/]\S*|(?<!\w)'[^']*'|"[^"]*\"""")
PROGRESS_BAR = re.compile(r"\d%\s?[|\[]|\[[=#]+>?[ .]*\]")
# This is a shell's own message, and not that of a built-in such as `cd`.
SHELL_MESSAGE = re.compile(r"(?:\S+: (?:line )?\d+|\S*sh): [^\s:]+: ")
# Most Unix tools put their name in front of a complaint.
TOOL_MESSAGE = re.compile(r"[\w./-]+(?: [a-z]+)?: ")
RECOVERY = re.compile(
    r"\b(?:retrying|will (?:re)?try|trying again|retry (?:in|\d)|fall(?:ing|s)? ?back|ignor(?:ing|ed)|skipping"
    r"|continuing|recovered|non-?fatal|using (?:the )?defaults?|(?:reducing|halving) (?:the )?batch|reconnect(?:ed|ing)"
    r"|succeeded (?:after|on)|from scratch|is retried|/tmp instead"
    r"|will (?:attempt to )?create|trying to restart)\b(?![=/_(])",
    re.IGNORECASE,
)
# A line without these words only states a fact, such as that there is no checkpoint.
ALARM = re.compile(
    r"error|exception|fatal|fail|can.?n.t|could ?n.t|unable|denied|no such|: .*not found|not writ|no package",
    re.IGNORECASE,
)
FAILED_WRITE = re.compile(r"Broken ?pipe|Input/output error|\b(?:EPIPE|EIO)\b", re.IGNORECASE)
_PART_BYTES = 4 * KIB  # A longer line is taken in overlapping parts, which bounds the time of any pattern.
_PART_STEP_BYTES = 3 * KIB
_LINES_BEFORE = 3  # Python names the file and line that far above an exception.
_LINES_AFTER = 2
_TAIL_BYTES = 32 * KIB


def decode(line: bytes, encoding: str | None = None) -> str:
    """Returns a line as a terminal would show it. Each line has its own encoding, since a log may have many writers."""
    encoding = encoding or ("ascii" if line.isascii() else guess_encoding(line))  # Loading the guesser takes 20 ms.
    return resolve(line.decode(encoding, "replace")).replace("\xa0", " ").lstrip("\ufeff").rstrip()


def body_of(line: str) -> str:
    """Returns a line without the times, ranks and hosts that launchers put in front. Its own indentation stays."""
    return _PREFIX.sub("", line, count=1)


def template_of(text: str) -> str:
    """Returns a line without the numbers, paths and quotations that differ from task to task."""
    return " ".join(_VARIABLE.sub("#", text).split())


def excerpt(line: str, around: int = 0) -> str:
    if len(line) <= QUOTE_CHARS:
        return line
    start = max(0, min(around - QUOTE_CHARS // 3, len(line) - QUOTE_CHARS))
    end = start + QUOTE_CHARS
    return ("…" if start else line[0]) + line[start + 1 : end - 1] + ("…" if end < len(line) else line[-1])


class Quote(NamedTuple):
    """A line with its neighbours, which begin at `context_cursor`. `cursor` is its start, or a long line's match."""

    log: Log
    context_cursor: int
    cursor: int
    text: str
    raw_before: list[bytes]
    raw_after: list[bytes]

    # Few quotes are ever shown, so their neighbours are decoded on demand.
    @property
    def before(self) -> list[str]:
        return [excerpt(decode(line)) for line in self.raw_before]

    @property
    def after(self) -> list[str]:
        return [excerpt(decode(line)) for line in self.raw_after]


class LogPage:
    """Part of a log, as lines. A carriage return ends a line too, or a progress bar would hide what it overwrote."""

    def __init__(self, log: Log, start: int, data: bytes) -> None:
        self._log, self._start, self._data = log, start, data
        self.raw = data.replace(b"\r", b"\n").split(b"\n")
        self.cursors = list(itertools.accumulate((len(line) + 1 for line in self.raw), initial=start))
        self._bodies: dict[int, str] = {}
        self.headings: dict[int, int | None] = {}  # `layout` keeps here what it has worked out.
        self.has_parts = max(map(len, self.raw)) > _PART_BYTES
        if self.has_parts:
            parts = [part for whole in zip(self.cursors, self.raw, strict=False) for part in _parts(*whole)]
            self.cursors, self.raw = [cursor for cursor, _ in parts], [part for _, part in parts]

    def text(self, index: int) -> str:
        return decode(self.raw[index])

    def body(self, index: int) -> str:
        if (body := self._bodies.get(index)) is None:
            body = self._bodies[index] = body_of(self.text(index))
        return body

    def message(self, index: int, rest: Sequence[int]) -> str:
        return " ".join(self.body(one).strip() for one in (index, *rest))

    def index_at(self, cursor: int) -> int:
        return bisect.bisect_right(self.cursors, cursor, hi=len(self.raw)) - 1

    def are_adjacent(self, first: int, second: int) -> bool:
        """Says whether only one line end parts two lines."""
        end = self.cursors[first] + len(self.raw[first])
        return self._data[end - self._start : self.cursors[second] - self._start] in (b"\n", b"\r\n")

    def skimmed_body(self, index: int) -> str:
        """Returns the body of a line that is only passed over, without the cost of guessing its encoding."""
        return self.body(index) if self.raw[index].isascii() else body_of(decode(self.raw[index], "utf-8"))

    def lines_before(self, index: int) -> str:
        return "\n".join(self.text(one) for one in itertools.islice(self.visible(index, -1), _LINES_BEFORE))

    def is_in_next_part(self, index: int, offset: int) -> bool:
        """Says whether the next part of a long line holds the same place, with room to quote on both sides of it."""
        has_next = index + 1 < len(self.raw) and self.cursors[index + 1] == self.cursors[index] + _PART_STEP_BYTES
        return has_next and len(self.raw[index]) == _PART_BYTES and offset >= _PART_STEP_BYTES + QUOTE_CHARS

    def quote(self, index: int, around: int = 0, rest: Sequence[int] = ()) -> Quote:
        """Quotes a line, with the `rest` of its message joined to it."""
        before = list(itertools.islice(self.visible(index, -1), _LINES_BEFORE))[::-1]
        after = [self.raw[one] for one in itertools.islice(self.visible(max([index, *rest]), 1), _LINES_AFTER)]
        text = " ".join([self.text(index), *(self.body(one).strip() for one in rest)])
        offset = len(text[:around].encode()) if len(text) > QUOTE_CHARS else 0
        return Quote(
            self._log,
            self.cursors[min([index, *before])],
            self.cursors[index] + min(offset, len(self.raw[index])),
            excerpt(text, around),
            [self.raw[one] for one in before],
            after,
        )

    def visible(self, index: int, step: int) -> Iterator[int]:
        """Yields the lines after or before one, except those that are blank or were drawn over."""
        for one in range(index + step, len(self.raw) if step > 0 else -1, step):
            end = self.cursors[one] + len(self.raw[one]) - self._start
            ending = self._data[end : end + 3]
            is_drawn_over = ending.startswith(b"\r") and ending.lstrip(b"\r")[:1] not in (b"\n", b"")
            if self.raw[one] and (not is_drawn_over or one == index + step) and decode(self.raw[one], "utf-8"):
                yield one


def last_lines(log: Log, count: int) -> list[Quote]:
    """Returns a log's last lines, as a terminal would have left them."""
    if not log.held:
        return []
    start = max(log.held[-1].start, log.held[-1].end - _TAIL_BYTES)
    page = LogPage(log, start, log.read(start, log.held[-1].end))
    indices = itertools.islice(page.visible(len(page.raw), -1), count)
    return [page.quote(index) for index in indices][::-1]


def _parts(cursor: int, line: bytes) -> Iterator[tuple[int, bytes]]:
    for offset in range(0, max(1, len(line) - _PART_BYTES + _PART_STEP_BYTES), _PART_STEP_BYTES):
        yield cursor + offset, line[offset : offset + _PART_BYTES]
