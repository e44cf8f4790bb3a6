"""Which bytes of a stream are gone or masked, and which `--keep` lets go."""

from collections.abc import Iterable, Sequence

from jobtape._base.units import MIB, format_size
from jobtape._format.keys import Span
from jobtape._format.records import Gap

KEEP = "keep"
DATA = "data"
SPOOL_FULL = "spool-full"
SPOOL_DAMAGED = "spool-damaged"
DAMAGED = "damaged"
LOST = "lost"
LEFT_BEHIND = "left-behind"
CLOSED = "closed"
TRUNCATED = "truncated"
TRIMMED = "trimmed"
UNREADABLE = "unreadable"

_HEAD_BYTES = 16 * MIB
_MOST_MASKED_RANGES = 64

EXPLANATIONS = {
    KEEP: "dropped to stay within --keep",
    DATA: "dropped because it is data, which went on to its own file or pipe; --keep holds more",
    SPOOL_FULL: "dropped because the spool was full",
    SPOOL_DAMAGED: "lost from the spool before it was shipped",
    DAMAGED: "damaged or missing in the store",
    LOST: "never shipped",
    LEFT_BEHIND: "a process that outlived the job may have written more",
    CLOSED: "the reader went away, and a write under way may be missing",
    TRUNCATED: "the file was truncated or replaced, and whatever had not been read is gone",
    UNREADABLE: "the file could not be read",
    TRIMMED: "freed from the file before this attempt began",
}


def add_gap(gaps: Sequence[Gap], new: Gap) -> tuple[Gap, ...]:
    """Returns `gaps` with `new` laid over them, sorted, and with neighbours of one reason joined."""
    parts = {new}
    for gap in gaps:
        if gap.start < new.start:
            parts.add(Gap(gap.start, min(gap.end, new.start), gap.reason))
        if gap.end > new.end:
            parts.add(Gap(max(gap.start, new.end), gap.end, gap.reason))
        if gap.start == gap.end and gap.start in (new.start, new.end):
            parts.add(gap)
    joined: list[Gap] = []
    for gap in sorted(parts, key=lambda gap: (gap.start, gap.end, gap.reason)):
        last = joined[-1] if joined else None
        if last and last.reason == gap.reason and last.start < last.end == gap.start < gap.end:
            joined[-1] = Gap(last.start, gap.end, gap.reason)
        else:
            joined.append(gap)
    return tuple(joined)


def add_masked(ranges: Sequence[tuple[int, int]], new: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Returns sorted ranges that cover both sets. To keep them few, the last may also cover unmasked bytes."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted([*ranges, *new]):
        if joined and (start <= joined[-1][1] or len(joined) == _MOST_MASKED_RANGES):
            joined[-1] = (joined[-1][0], max(joined[-1][1], end))
        else:
            joined.append((start, end))
    return tuple(joined)


def gap_at(gaps: Iterable[Gap], cursor: int) -> Gap | None:
    return next((gap for gap in gaps if gap.start <= cursor < gap.end), None)


def subtract(span: Span, covered: Iterable[Gap | Span]) -> list[Span]:
    """Returns the parts of `span` that lie outside all of `covered`, in order."""
    left, cursor = [], span.start
    for start, end in sorted((part.start, part.end) for part in covered if part.start < part.end):
        if cursor < start and cursor < span.end:
            left.append(Span(cursor, min(start, span.end)))
        cursor = max(cursor, end)
    return [*left, Span(cursor, span.end)] if cursor < span.end else left


def head_size(keep_bytes: int, ready_cursor: int | None, awaits_ready: bool) -> int:
    """Returns how much of a stream's start `--keep` spares. Until the job is ready, all output may be start-up."""
    if awaits_ready and ready_cursor is None:
        return keep_bytes // 2
    return min(keep_bytes // 2, max(_HEAD_BYTES, ready_cursor or 0))


def keep_gap(size: int, keep_bytes: int, head_bytes: int) -> Gap | None:
    """Returns the middle part to drop so that a stream of `size` bytes holds only `keep_bytes`."""
    return Gap(head_bytes, size - (keep_bytes - head_bytes), KEEP) if size > keep_bytes else None


def explain(gap: Gap) -> str:
    why = EXPLANATIONS.get(gap.reason, gap.reason)
    if gap.start == gap.end:
        return f"gap at byte {gap.start}: {why}"
    return f"gap of {format_size(gap.end - gap.start)} (bytes {gap.start} to {gap.end}): {why}"
