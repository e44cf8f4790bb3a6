"""Sizes, durations and times, as people type and read them."""

import math
import re
import time
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo

from jobtape._base.errors import InvalidArgument

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
SECOND_US = 1_000_000

_MAX_BYTES = 1 << 62
_MAX_SECONDS = 100 * 365 * 86400
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_UNIT_WORDS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_SECONDS_IN = {word: seconds for seconds, words in _UNIT_WORDS.items() for word in words.split()}
_DATE_AND_TIME = re.compile(
    r"(?:(?P<date>\d{4}-\d\d-\d\d)[T_ ]+|T)?(?P<clock>(?:[01]?\d|2[0-3]):\d\d(?P<seconds>:\d\d(?:[.,]\d+)?)?)"
    r" *(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?"
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Interval = tuple[int, int]
"""A start and an end, in microseconds since the epoch."""


class _AmbiguousTime(InvalidArgument):
    pass


def now_us() -> int:
    return time.time_ns() // 1000


def parse_size(value: str | int) -> int:
    """Parses `64M`, `64MiB`, `1.5 gb` or a bare count into bytes. Every unit is a power of 1024."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])i?)?b?", str(value).strip().lower())
    if not match:
        raise InvalidArgument(f"{value!r} is not a size; write one like 500K, 64MiB or 1.5G")
    size = float(match[1]) * (1 << 10 * " kmgtp".index(match[2] or " "))
    if size > _MAX_BYTES:
        raise InvalidArgument(f"{value!r} is too large a size")
    return int(size)


def parse_duration(value: str | float | timedelta) -> float:
    """Parses `90s`, `1h30m`, `01:30:00`, `1-00:00:00` or a bare count into seconds."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    else:
        seconds = _seconds_in(value) if isinstance(value, str) else value
    if math.isnan(seconds) or not 0 <= seconds <= _MAX_SECONDS:
        raise InvalidArgument(f"{value!r} is not a duration between zero and 100 years")
    return seconds


def _seconds_in(typed: str) -> float:
    text = typed.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", text):
        days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if match := re.fullmatch(r"(\d+):(\d+)", text):
        first, second = (part.lstrip("0") or "0" for part in match.groups())
        raise InvalidArgument(
            f"{typed!r} is minutes to Slurm and hours to LSF; write {first}m{second}s or {first}h{second}m"
        )
    term = rf"{_NUMBER}\s*([a-z]+)\s*"
    terms = re.findall(term, text)
    if not re.fullmatch(f"(?:{term})+", text) or any(unit not in _SECONDS_IN for _, unit in terms):
        raise InvalidArgument(f"{typed!r} is not a duration; write one like 90s, 1h30m or 01:30:00")
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in terms)


def parse_time(text: str, intervals: Sequence[Interval] | None = ()) -> int | None:
    """Parses a date, a time or a duration ago into microseconds since the epoch. Returns None for any other text.

    A time may lack its day or its zone. It is then placed within `intervals`, which are when the job ran, or None if
    any job may be meant. Raises InvalidArgument if that leaves more than one reading.
    """
    text = text.strip().upper()
    try:
        if match := _DATE_AND_TIME.fullmatch(text):
            return _place_time(match, intervals)
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return to_us(datetime.fromisoformat(text))
        if re.match(r"\d{8}", text):  # It is a date or an epoch time, and as a duration it would select everything.
            return None
        return now_us() - round(parse_duration(text) * SECOND_US)
    except _AmbiguousTime:
        raise
    except (ValueError, OverflowError):
        return None


def lacks_date(text: str) -> bool:
    """Whether the text is a time of day without a date."""
    match = _DATE_AND_TIME.fullmatch(text.strip().upper())
    return match is not None and not match["date"]


def _place_time(match: re.Match[str], intervals: Sequence[Interval] | None) -> int:
    """Picks the day and zone of a time. People mean local time, but `logs -t` prints UTC, with seconds."""
    hour, _, rest = match["clock"].partition(":")
    zone = (match["zone"] or "").replace("UTC", "Z")
    typed = datetime.fromisoformat(f"{match['date'] or '2000-01-01'}T{hour:0>2}:{rest}{zone}")
    if match["date"] and zone:
        return to_us(typed)
    now = now_us()
    days = {typed.date()} if match["date"] else _days_around(intervals or [(now, now)])

    def on_each_day(zone: tzinfo | None) -> list[int]:
        """Returns the typed time on each possible day. A local time comes twice when clocks are set back."""
        moments = (datetime.combine(day, typed.time(), zone) for day in days)
        return sorted({to_us(moment.replace(fold=fold)) for moment in moments for fold in (0, 1)})

    def possible(times: list[int]) -> list[int]:
        if intervals is None:
            return [one for one in times if one <= now][-1:]
        return [one for one in times if any(start <= one <= end for start, end in intervals)]

    as_typed = on_each_day(typed.tzinfo)
    within, in_utc = possible(as_typed), [] if zone else possible(on_each_day(UTC))
    if within and not match["seconds"]:
        return within[-1]
    readings = sorted({*within, *in_utc})
    if len(readings) == 1 and (within or (match["seconds"] and not match["date"])):
        return readings[0]
    passed = [one for one in as_typed if one <= now or match["date"]]
    nearest = min(passed or as_typed, key=lambda one: min(abs(one - end) for _, end in intervals or [(now, now)]))
    if not readings:
        return nearest
    if in_utc and in_utc != within:
        local = to_datetime(within[-1] if within else nearest).astimezone().isoformat()
        cause = "could be UTC, as `logs -t` prints it, or local time"
        raise _AmbiguousTime(f"{match[0]!r} {cause}; write {_stamp(in_utc[-1])} or {local}")
    choices = " or ".join(map(_stamp, readings[-3:]))
    raise _AmbiguousTime(
        f"{match[0]!r} came {len(readings)} times while the job ran; write it in full, as in {choices}"
    )


def _days_around(intervals: Sequence[Interval]) -> set[date]:
    """Returns each date that the intervals touch in any zone, and the day before, but 1,000 at most for each."""
    spans = {(to_datetime(start).date(), to_datetime(end).date()) for start, end in intervals}
    return {last + timedelta(1 - back) for first, last in spans for back in range(min((last - first).days, 1000) + 4)}


def _stamp(time_us: int) -> str:
    return format_time(to_datetime(time_us)).replace(".000000", "")


def to_us(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)


def to_datetime(time_us: int) -> datetime:
    """Converts a time. An impossible one, as in a damaged record, becomes the nearest possible one."""
    return _EPOCH + timedelta(microseconds=min(max(time_us, 0), 1 << 56))


def format_time(moment: datetime) -> str:
    """Writes RFC 3339 in UTC, always to the microsecond, so that the text sorts as the time does."""
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < KIB:
            return f"{size:.1f}".removesuffix(".0") + f" {unit}"
        size /= KIB
    return f"{size:.1f}".removesuffix(".0") + " TiB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
