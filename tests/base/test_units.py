import time
from datetime import datetime, timedelta

import pytest

from jobtape import InvalidArgument
from jobtape._base import units


@pytest.mark.parametrize(
    ("typed", "size"),
    [("64M", 64 << 20), ("64MiB", 64 << 20), ("1.5 gb", 3 << 29), ("100", 100), (" 2k ", 2048), ("7 B", 7), (5, 5)],
)
def test_sizes_as_people_type_them(typed, size):
    assert units.parse_size(typed) == size


@pytest.mark.parametrize("typed", ["", "M", "-1", "1,5G", "64X", "1e9", "1 2", "9" * 400, True, "64ib"])
def test_a_wrong_size_is_refused(typed):
    with pytest.raises(InvalidArgument, match="size"):
        units.parse_size(typed)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1h 30 min", 5400),
        ("01:30:00", 5400),
        ("1-00:00:00", 86400),
        ("48:00:00", 172800),
        ("250ms", 0.25),
        ("2 Days", 172800),
        ("1.5", 1.5),
        (3, 3),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations_as_people_type_them(typed, seconds):
    assert units.parse_duration(typed) == seconds


@pytest.mark.parametrize("typed", ["", "soon", "-5s", "1h30", "5 parsecs", "1:2:3:4", "00:61:00", float("nan"), -1])
def test_a_wrong_duration_is_refused(typed):
    with pytest.raises(InvalidArgument, match="duration"):
        units.parse_duration(typed)


def test_a_duration_that_slurm_and_lsf_read_differently_is_refused_with_both_readings():
    with pytest.raises(InvalidArgument, match="4m0s or 4h0m"):
        units.parse_duration("4:00")


def test_times(monkeypatch):
    with monkeypatch.context() as zone:
        zone.setenv("TZ", "XXX-2")
        time.tzset()
        parsed = [units.parse_time(text) for text in ("1970-01-02T00:00:01.5Z", "1970-01-02 02:00", "1970-01-02")]
    time.tzset()
    assert parsed == [86_401_500_000, 86_400_000_000, 79_200_000_000]


def test_a_duration_is_a_time_ago():
    before = units.now_us()
    assert before <= units.parse_time("10m") + 600_000_000 <= units.now_us()


def test_a_time_of_day_is_the_latest_one_that_has_passed():
    soon = datetime.now() + timedelta(hours=2)
    assert timedelta(hours=20) < timedelta(microseconds=units.now_us() - units.parse_time(f"{soon:%H:%M}"))


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as zone:
        zone.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def placed(text, start, hours):
    """The UTC time that `text` means for a job that began at `start`, in UTC."""
    start_us = units.parse_time(f"{start}Z")
    found = units.parse_time(text, [(start_us, start_us + hours * 3_600_000_000)])
    return units.format_time(units.to_datetime(found))


@pytest.mark.parametrize(
    ("text", "hours", "found"),
    [
        ("10:30:45", 1, "10T10:30:45.0"),
        ("12:30:45", 1, "10T10:30:45.0"),
        ("12:30", 1, "10T10:30:00.0"),
        (" 10:30:45,25z ", 9, "10T10:30:45.25"),
        ("5:30:45-05:00", 9, "10T10:30:45.0"),
        ("12:30 UTC", 9, "10T12:30:00.0"),
        ("12:30", 30, "11T10:30:00.0"),
        ("09:00", 1, "10T07:00:00.0"),
        ("2020-06-10 12:30:45", 1, "10T10:30:45.0"),
    ],
)
def test_a_time_is_placed_while_the_job_ran(in_berlin, text, hours, found):
    assert placed(text, "2020-06-10T10:00", hours).startswith(f"2020-06-{found}")


@pytest.mark.parametrize(
    ("text", "start", "hours", "words"),
    [
        ("12:30:45", "2020-06-10T10:00", 9, "write 2020-06-10T12:30:45Z or 2020-06-10T12:30:45+02:00"),
        ("10:30", "2020-06-10T10:00", 1, "write 2020-06-10T10:30:00Z or 2020-06-10T10:30:00+02:00"),
        ("2020-06-10T10:30:45", "2020-06-10T10:00", 1, "could be UTC"),
        ("10:30:45Z", "2020-06-10T10:00", 30, "came 2 times"),
        ("02:30:00", "2020-10-25T00:00", 2, "came 2 times"),
    ],
)
def test_a_time_with_two_readings_is_refused(in_berlin, text, start, hours, words):
    with pytest.raises(InvalidArgument) as raised:
        placed(text, start, hours)
    assert words in str(raised.value)


@pytest.mark.parametrize("text", ["warmup", "phase-2", "2026-13-45", "25:00", "", "02:50:61", "1767000000", "20260310"])
def test_what_is_no_time(text):
    assert units.parse_time(text) is None


def test_formatting():
    assert [units.format_size(size) for size in (0, 1023, 1536, 1 << 40)] == ["0 B", "1023 B", "1.5 KiB", "1 TiB"]
    assert [units.format_duration(seconds) for seconds in (0.5, 61, 3660, 90000)] == ["0.5s", "1m01s", "1h01m", "1d01h"]
