"""Finds and reads the tapes of Dagster's log keys, which lie among jobs and tasks like this:

    [RUN, "compute_logs", "load@xkcdabcd"]    RUN/load
    ["backfill", ID, TIME]                    backfill.ID/TIME
    [REPOSITORY, SENSOR, "4711"]              REPOSITORY.SENSOR.4000/4711
    [REPOSITORY, SCHEDULE, "20260310_090000"] REPOSITORY.SCHEDULE.20260310/20260310_090000

Ticks go on for ever, so they are split into jobs that end, and that `gc` can therefore remove.

Names only say where to look, and two keys may share them, as a step's retries do. What ties a tape to
its key is a value in its start record, so Dagster neither reads nor deletes a tape that it did not make.

Dagster appends to a key that it opens again, and a tape is written once. So a log is its key's tapes
end to end, and an offset is a cursor plus the sizes of the tapes before. Dagster decodes each chunk by
itself and knows nothing of gaps, so a chunk ends between characters and a gap reads as a line.
"""

import codecs
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote, unquote

from jobtape._base.errors import InvalidArgument, NotFound
from jobtape._base.text import message_line
from jobtape._base.units import MIB
from jobtape._format import gaps, keys
from jobtape._format.names import LAST, to_name
from jobtape._format.pieces import Frame
from jobtape._format.records import RUNNING, Gap, Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, StoredTask
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

LogKey = Sequence[str]

RUN_LOGS = "compute_logs"

_VALUE = "log_key"
_NAME_CHARS = 200
_TICK = re.compile(r"(?P<day>[0-9]{8})_[0-9]{6}|[0-9]{1,20}")
_TICK_IDS_PER_JOB = 1000

_MAX_TRAILING_BYTES = 3  # A character in UTF-8 has at most this many after its first.
_TRAILING = bytes(range(0x80, 0xC0))
_KEEP_S = 300.0  # This is long enough to open a copy. A download that is under way outlasts its name.


def job_of(log_key: LogKey) -> str:
    *prefix, last = _checked(log_key)
    if may_hold_ticks(prefix) and (tick := _TICK.fullmatch(last)):
        prefix.append(tick["day"] or str(int(last) // _TICK_IDS_PER_JOB * _TICK_IDS_PER_JOB))
    return job_under(prefix or [last])


def may_hold_ticks(prefix: LogKey) -> bool:
    return len(prefix) == 2 and prefix[0] != "backfill" and prefix[1] != RUN_LOGS


def job_under(prefix: LogKey) -> str:
    """Returns the job of the keys, other than ticks, that lie directly under a prefix."""
    name = _name(".".join(prefix[:1] if list(prefix[1:]) == [RUN_LOGS] else prefix)).replace("/", "_")
    return f"{name}_" if name == LAST else name


def task_of(log_key: LogKey) -> str:
    return _name(_checked(log_key)[-1].partition("@")[0])


def with_steps(file_key: str, steps: Sequence[str]) -> str:
    """Returns a file key whose task is named after the steps."""
    if not steps:
        return file_key
    return f"{steps[0]}@{file_key}" if len(steps) == 1 else f"{steps[0]}-and-{len(steps) - 1}-more@{file_key}"


def run_of(log_key: LogKey) -> str | None:
    return log_key[0] if list(log_key[1:-1]) == [RUN_LOGS] else None


def path_of(log_key: LogKey) -> str:
    """Returns the key as it is in a URL."""
    return "/".join(quote(part, safe="@", errors="surrogatepass") for part in log_key)


def values_of(log_key: LogKey) -> dict[str, str]:
    return {_VALUE: path_of(log_key)}


def key_in(start: Start) -> list[str]:
    """Returns a tape's log key, which is empty if the tape is not Dagster's."""
    path = start.values.get(_VALUE) if start.kind == "capture" else None
    return [] if path is None else [unquote(part, errors="surrogatepass") for part in path.split("/")]


def _name(text: str) -> str:
    return to_name(text[:_NAME_CHARS])


def _checked(log_key: LogKey) -> LogKey:
    if isinstance(log_key, str) or not log_key or not all(isinstance(part, str) for part in log_key):
        raise InvalidArgument(f"a log key is a list of one or more strings, not {log_key!r}")
    return log_key


class ComputeLog:
    """The tapes of one log key, as of the last `refresh`. Only a spool on this host is read as it grows."""

    def __init__(self, catalog: Catalog, log_key: LogKey) -> None:
        self.key = list(log_key)
        self.job: StoredJob | None = None
        self._catalog = catalog
        self._job_key, self._task_key = keys.key_of(job_of(log_key)), keys.key_of(task_of(log_key))
        self._readers: dict[tuple[str, str], StreamReader] = {}

    @property
    def tapes(self) -> list[StoredTape]:
        return self.job.tapes if self.job else []

    @property
    def live_tapes(self) -> list[StoredTape]:
        return [tape for tape in self.tapes if tape.state == RUNNING]

    @property
    def has_ended(self) -> bool:
        return bool(self.tapes) and not self.live_tapes

    def refresh(self) -> None:
        for tape in self.live_tapes:
            tape.refresh()
        if not self.live_tapes:
            had_tapes = bool(self.tapes)
            self.job = find_job(self._catalog, self._job_key, self._task_key, lambda key: key == self.key)
            self._readers.clear()
            if had_tapes and not self.tapes:
                raise NotFound(f"the log {path_of(self.key)} has been removed")

    def has(self, stream: str) -> bool:
        return any(stream in tape.start.streams for tape in self.tapes)

    def size(self, stream: str) -> int:
        return sum(tape.extent(stream).size for tape in self.tapes)

    def ends_at(self, stream: str, offset: int) -> bool:
        return self.has_ended and offset >= self.size(stream)

    def read(self, stream: str, offset: int, max_bytes: int | None) -> tuple[bytes | None, int]:
        """Returns a chunk and the next offset. It exceeds `max_bytes` only for one character, or to report a gap."""
        if offset < 0 or (max_bytes or 0) < 0:
            raise InvalidArgument(f"an offset or a limit cannot be negative, as {min(offset, max_bytes or 0)} is")
        if not self.has(stream):
            return None, offset
        if max_bytes == 0:
            return b"", offset
        limit = sys.maxsize if max_bytes is None else max_bytes
        data, end = bytearray(), offset
        for found, base in self._frames(stream, offset):
            if isinstance(found, Gap):
                if len(data) - _unfinished_bytes(data) > limit:
                    break
                del data[len(data) - _unfinished_bytes(data) :]
                data += b"\n" + message_line(gaps.explain(found))
                limit = max(limit, len(data))
            else:
                data += found.data
            end = base + found.end
            if len(data) > limit + _MAX_TRAILING_BYTES:
                break
        size = _whole_characters(data, limit)
        if (len(data) <= limit or not size) and self.ends_at(stream, end):  # Nothing will finish the last one.
            size = len(data)
        return bytes(data[:size]), end - (len(data) - size)

    def _frames(self, stream: str, offset: int) -> Iterator[tuple[Frame | Gap, int]]:
        """Yields each frame or gap with the offset of its tape. What follows a live tape has no offset yet."""
        base = 0
        for tape in self.tapes:
            if stream in tape.start.streams:
                reader = self._readers.setdefault((tape.prefix, stream), StreamReader(tape, stream, is_patient=True))
                cursor, has_ended = max(0, offset - base), tape.state != RUNNING
                while found := next(reader.frames(cursor), None):
                    found = _past_cut_character(reader, found) if isinstance(found, Gap) else found
                    yield found, base
                    cursor = found.end
                if not has_ended or cursor < reader.size:
                    return
                base += reader.size


def find_job(
    catalog: Catalog, job_key: str, task_key: str | None, is_wanted: Callable[[list[str]], bool]
) -> StoredJob | None:
    """Returns a job with only the tapes whose log keys are wanted, or None if that leaves it none."""
    job = catalog.load(job_key, task_key) if _exists(catalog) else None
    if job is None:
        return None
    tasks = [
        StoredTask(task.name, tapes)
        for task in job.tasks
        if (tapes := [tape for tape in task.attempts if (key := key_in(tape.start)) and is_wanted(key)])
    ]
    return job._replace(tasks=tasks) if tasks else None


def jobs_under(catalog: Catalog, prefix: LogKey) -> list[StoredJob]:
    """Finds every tape whose key begins with `prefix`. Their jobs' names begin alike, and so do the slugs."""
    slug = keys.slug_of(keys.key_of(job_under(prefix[:1])))
    job_keys = [key for key in catalog.lister.job_keys() if key.startswith(slug)] if _exists(catalog) else []
    jobs = (
        find_job(catalog, job_key, None, lambda key: key[:-1][: len(prefix)] == list(prefix)) for job_key in job_keys
    )
    return list(filter(None, jobs))


def keys_directly_under(catalog: Catalog, prefix: LogKey, stream: str) -> list[list[str]]:
    if may_hold_ticks(prefix):
        jobs = jobs_under(catalog, prefix)
    else:
        jobs = list(filter(None, [find_job(catalog, keys.key_of(job_under(prefix)), None, bool)]))
    found = {tuple(key_in(tape.start)) for job in jobs for tape in job.tapes if stream in tape.start.streams}
    return [list(key) for key in sorted(found) if key[:-1] == tuple(prefix)]


def for_display(chunk: bytes | None) -> bytes | None:
    """Replaces invalid bytes, since Dagster 1.10's webserver shows nothing of a log that has one."""
    return chunk and chunk.decode(errors="replace").encode()


def _exists(catalog: Catalog) -> bool:
    """A folder is made by the first capture. A bucket never is, so its absence is an error."""
    try:
        return catalog.check()
    except StoreMissing:
        if catalog.location.is_remote:
            raise
        return False


def _past_cut_character(reader: StreamReader, gap: Gap) -> Gap:
    after = next(reader.frames(gap.end, gap.end + _MAX_TRAILING_BYTES), None)
    cut = len(after.data) - len(after.data.lstrip(_TRAILING)) if isinstance(after, Frame) else 0
    return Gap(gap.start, gap.end + cut, gap.reason)


def _whole_characters(data: bytearray, limit: int) -> int:
    """Returns the most bytes within `limit` that end between characters, or else the size of the first character."""
    for size in range(limit, limit + _MAX_TRAILING_BYTES + 1):
        size = min(size, len(data))
        if whole := size - _unfinished_bytes(data[max(0, size - _MAX_TRAILING_BYTES) : size]):
            return whole
    return 0


def _unfinished_bytes(data: bytearray) -> int:
    """Counts the bytes at the end that begin a character and do not finish it."""
    last = data[-_MAX_TRAILING_BYTES:]
    return len(last) - codecs.utf_8_decode(last, "ignore", False)[1]


class Downloads:
    """Temporary copies of streams. Dagster's webserver can send only a plain file, and never says when it has."""

    def __init__(self) -> None:
        self._folders: dict[tempfile.TemporaryDirectory[str], threading.Timer] = {}

    def write(self, log: ComputeLog, stream: str) -> str:
        """Copies what there is of a stream to a private file, and returns its path."""
        folder = tempfile.TemporaryDirectory(prefix="jobtape-download-")
        timer = self._folders[folder] = threading.Timer(_KEEP_S, self._remove, [folder])
        timer.daemon = True
        path, offset, size = os.path.join(folder.name, stream), 0, log.size(stream)
        try:
            with open(path, "wb") as file:
                while offset < size and (chunk := log.read(stream, offset, MIB))[0]:
                    file.write(chunk[0])
                    offset = chunk[1]
        except BaseException:
            self._remove(folder)
            raise
        timer.start()
        return path

    def clear(self) -> None:
        for folder in list(self._folders):
            self._remove(folder)

    def _remove(self, folder: tempfile.TemporaryDirectory[str]) -> None:
        if timer := self._folders.pop(folder, None):
            timer.cancel()
            folder.cleanup()
