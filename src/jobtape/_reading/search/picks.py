"""Picks values out of an attempt's output: the groups of each pattern's last match.

Streams are read from their ends, in blocks that grow, and only as far back as a match may yet be the last. Patterns run
on RE2 alone, so one from the network is safe.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import re2

from jobtape._base.errors import InvalidArgument
from jobtape._base.escapes import without_colours, without_sequences
from jobtape._base.units import KIB, MIB
from jobtape._format import gaps, keys, pieces
from jobtape._format.keys import Span
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.pieces import Frame
from jobtape._format.records import Gap
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

Picked = dict[str, str | None]
"""It has the text of each column, or None where nothing matched."""

_FIRST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 16 * KIB, MIB
_REACH_BYTES = 4 * KIB  # A match of this size is found whole, even in a line that is too long for one block.
_MAX_VALUE_CHARS = 1000
_CONTROLS = bytes([*range(9), *range(11, 32)])
_CONTROLS_AS_BREAKS = bytes.maketrans(_CONTROLS, b"\r" * len(_CONTROLS))
_BETWEEN_WORDS = b"\n \t,"
_LINE_BREAK, _WORD_BREAK = re.compile(rb"[\r\n]"), re.compile(b"[%b]" % _BETWEEN_WORDS)


class _Block(NamedTuple):
    """Some lines. In `drawn`, a carriage return ends each drawing of a line. In `text`, a newline does."""

    frame: Frame
    drawn: bytes
    text: bytes

    @classmethod
    def of(cls, frame: Frame) -> "_Block":
        if b"\x1b" in (drawn := frame.data):
            drawn = without_sequences(without_colours(drawn).replace(b"\x1b[", b"\r\x1b["))
        drawn = drawn.translate(_CONTROLS_AS_BREAKS)
        return cls(frame, drawn, drawn.replace(b"\r", b"\n"))

    def time_of_line_at(self, position: int) -> int:
        """Returns when the line was last drawn."""
        line_end = len(self.frame.data.rsplit(b"\n", self.drawn.count(b"\n", position))[0])
        return self.frame.time_at(self.frame.start + max(0, line_end - 1))


class _Pick:
    """One pattern. Its named groups are its columns. With none, its first group or its whole match is one column."""

    def __init__(self, text: str) -> None:
        options = re2.Options()
        options.log_errors, options.never_nl = False, True
        try:
            self._regex = re2.compile(f"(?m){text}".encode(errors="surrogateescape"), options)
        except re2.error as error:
            reason = error.args[0] if isinstance(error.args[0], str) else error.args[0].decode(errors="replace")
            raise InvalidArgument(f"bad pattern '{text}': {reason.replace('(?m)', '')}") from None
        named = sorted(self._regex.groupindex.items(), key=lambda group: group[1])
        self.groups = {name.decode(): number for name, number in named} or {_name_in(text): min(1, self._regex.groups)}

    def last_in(self, text: bytes) -> "re2._Match[bytes] | None":
        """Finds the last match by halving, so that a block with many costs little more than a block with one."""
        start, end, last = 0, len(text), None
        if end > _REACH_BYTES:
            if not (last := self._regex.search(text)):
                return None
            beyond = end
            while beyond - last.start() > _REACH_BYTES // 16:
                middle = (last.start() + beyond) // 2
                later = self._regex.search(text, middle)
                last, beyond = (later, beyond) if later else (last, middle)
            # That may be only the end of a match, so matches are counted off from the start of its line.
            start = max(text.rfind(b"\n", 0, last.start()) + 1, last.start() - _REACH_BYTES)
            end = beyond + _REACH_BYTES
        for found in self._regex.finditer(text, start, end):
            last = found if found.end() > found.start() else last
        return last

    def values_in(self, found: "re2._Match[bytes]") -> Picked:
        return {name: _as_text(found[number]) for name, number in self.groups.items()}


class Picker:
    """Some patterns, and the `columns` that they give. Only the last `max_bytes` of each stream are read, if given."""

    def __init__(self, patterns: Sequence[str], max_bytes: int | None = None) -> None:
        self._picks = list(map(_Pick, patterns))
        self._max_bytes = max_bytes
        self.columns = [name for pick in self._picks for name in pick.groups]
        if twice := [name for name, count in collections.Counter(self.columns).items() if count > 1]:
            raise InvalidArgument(f"two columns are named {twice[0]}; name one otherwise, as in (?P<other>\\S+)")

    def pick(self, tape: StoredTape) -> Picked:
        """Takes the latest match of any stream. Of two at one time, the first stream's wins."""
        picked: Picked = dict.fromkeys(self.columns)
        times_us = dict.fromkeys(self._picks, -1)
        streams = _short_streams(tape) or [
            _lines_backwards(StreamReader(tape, name), max(0, size - (self._max_bytes or size)), size)
            for name in tape.stream_names()
            if (size := tape.extent(name).size)
        ]
        for frames in streams:
            wanted = self._picks
            for frame in frames:
                if not (wanted := [pick for pick in wanted if times_us[pick] < frame.stamps[-1][1]]):
                    break
                block = _Block.of(frame)
                for pick in list(wanted):
                    if found := pick.last_in(block.text):
                        wanted.remove(pick)
                        time_us = block.time_of_line_at(found.start()) if len(streams) > 1 else 0
                        if time_us > times_us[pick]:
                            times_us[pick] = time_us
                            picked |= pick.values_in(found)
                if not wanted:
                    break
        return picked


def _short_streams(tape: StoredTape) -> Sequence[Iterable[Frame]]:
    """Returns the streams of a packed tape, if each is one short frame of whole lines.

    That spares reading its records, which is most of the time that a batch of short tasks takes.
    """
    frames = {}
    for name, entry in tape.listing.objects.items() if tape.listing.pack else ():
        if "/" in name and (piece := keys.parse_piece(name)):
            stream, span = piece
            is_short = stream in (STDOUT, STDERR) and span.start == 0 and span.end <= _FIRST_BLOCK_BYTES
            frame = pieces.decompress(tape.listing.backend.get(entry.key) or b"", span) if is_short else None
            if not (frame and frame.data.endswith(b"\n")):
                return []
            frames[stream] = frame
    return [[frames[stream]] for stream in (STDOUT, STDERR) if stream in frames]


def _lines_backwards(reader: StreamReader, first: int, size: int) -> Iterator[Frame]:
    """Yields blocks of whole lines, the last first. The parts of a line that fills a block overlap."""
    outcome = reader.tape.outcome
    is_cut_short = outcome is None or outcome.exit_code is None or outcome.exit_code > 128
    end, step = size, _FIRST_BLOCK_BYTES
    while end > first:
        parts = list(reader.frames(start := max(first, end - step), end))
        if not parts:  # These bytes are still on their way to the store.
            end = start
            continue
        if isinstance(gap := parts[-1], Gap):
            end, is_cut_short = (gaps.gap_at(reader.known_gaps(), gap.start) or gap).start, True
            continue
        after_gap = max((at + 1 for at, part in enumerate(parts) if isinstance(part, Gap)), default=0)
        frame = pieces.join([part for part in parts[after_gap:] if isinstance(part, Frame)])
        kept, end = Span(frame.start, frame.end), frame.start
        if start > first and not after_gap:
            line_break = _LINE_BREAK.search(frame.data, 0, len(frame.data) // 2)
            edge = line_break or _WORD_BREAK.search(frame.data, 0, _REACH_BYTES)
            kept = Span(frame.start + (edge.end() if edge else 0), kept.end)
            end = kept.start + (0 if line_break else _REACH_BYTES)
        if is_cut_short:
            kept = Span(kept.start, frame.start + _end_of_whole_words(frame.data))
        if kept.size > 0:
            yield frame.cut(*kept)
        is_cut_short = start > first and not after_gap and not line_break
        step = min(4 * step, _LARGEST_BLOCK_BYTES)


def _end_of_whole_words(data: bytes) -> int:
    """Leaves out a word that the output stops in, since 0.9 may be the start of 0.95. A bar is drawn in one write."""
    if data.rfind(b"\r") > data.rfind(b"\n"):
        return len(data)
    return max(*map(data.rfind, _BETWEEN_WORDS), len(data) - _REACH_BYTES) + 1


def _name_in(pattern: str) -> str:
    """Returns the last word before the pattern's first group, as `acc` in `acc=(\\S+)`."""
    plain = re.sub(r"\\[pP]\{\w+\}|\\.|\[\^?\]?[^\]]*\]+|\(\?[a-zA-Z-]*[:)]", " ", pattern)
    words: list[str] = re.findall(r"[^\W\d]\w*", plain.partition("(")[0])
    return words[-1] if words else "match"


def _as_text(value: bytes | None) -> str | None:
    text = None if value is None else value.decode(errors="replace")
    return text if text is None or len(text) <= _MAX_VALUE_CHARS else text[: _MAX_VALUE_CHARS - 1] + "…"
