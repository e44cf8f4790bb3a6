"""Log files that jobtape never recorded, as evidence for a diagnosis."""

import codecs
import collections
import contextlib
import functools
import gzip
import io
import itertools
import os
import re
import shlex
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from jobtape._base.errors import InvalidArgument, NotFound, describe
from jobtape._base.text import guess_encoding, is_wide, say, storable
from jobtape._base.units import KIB, MIB
from jobtape._base.zstd import zstd
from jobtape._diagnosis.evidence import AttemptEvidence, EndEvidence
from jobtape._format.keys import Span
from jobtape._secrets.detection import own_masker
from jobtape._secrets.masking import REACH_BYTES, Masker

_STDIN = "-"

_SNIFF_BYTES = 8 * KIB
_COUNT_LINES_WITHIN_BYTES = 32 * MIB
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_COMPRESSIONS: dict[bytes | tuple[bytes, ...], tuple[str, Callable[[Any], Any] | None]] = {
    b"\x1f\x8b": ("zless", gzip.open),
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18", b"\x5a\x2a\x4d\x18"): ("zstdless", zstd.open),
}
_LOG_NAME = re.compile(
    r"(?:\b|_)(?:(?:std)?(?:out|err)|log|output|error|[oe]\d+|OU|ER)(?:[.-]\d+|\.txt)?(?:\.gz|\.zst)?$"
)
# job.out and job.err, or job.o123 and job.e123, are the two streams of one attempt.
_STREAM_SUFFIX = re.compile(r"\.(?:(?:std)?(?:out|err)|[oe](\d+(?:[.-]\d+)?)|OU|ER)(?:\.gz|\.zst)?$")


class _Scratch:
    """One temp file for all the text that cannot be read in place. It is made when first needed."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return self._stack.enter_context(tempfile.SpooledTemporaryFile(16 * MIB))

    def add(self, chunks: Iterable[bytes]) -> Span:
        start = self._file.seek(0, os.SEEK_END)
        return Span(start, start + sum(map(self._file.write, chunks)))

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


class FileLog:
    """A log file. Plain text is read in place, and compressed, piped or UTF-16 text is first copied as UTF-8."""

    def __init__(self, path: str, scratch: _Scratch, masker: Masker) -> None:
        self.source = "standard input" if path == _STDIN else storable(path)
        self._path, self._scratch, self._masker = path, scratch, masker
        self._copy: Span | None = None
        is_regular = path != _STDIN and os.path.isfile(path)
        with open(0 if path == _STDIN else path, "rb", closefd=path != _STDIN) as file:
            magic = file.peek(4)
            pager, decompress = next(
                (how for known, how in _COMPRESSIONS.items() if magic.startswith(known)), ("less", None)
            )
            chunks = _chunks(decompress(file) if decompress else file, self.source)
            head = next(chunks, b"")
            encoding = _wide_encoding(head)
            self.is_binary = not encoding and _is_binary(head)
            self._pager = pager if is_regular and not encoding else None
            size = os.fstat(file.fileno()).st_size
            if (decompress or encoding or not is_regular) and not self.is_binary:
                text: Iterable[bytes] = itertools.chain([head], chunks)
                self._copy = scratch.add(
                    map(str.encode, codecs.iterdecode(text, encoding, "replace")) if encoding else text
                )
                size = self._copy.end - self._copy.start
        self.held = [Span(0, size)] if size and not self.is_binary else []

    def read(self, start: int, end: int) -> bytes:
        """Reads a range with secrets masked, since `why` quotes it."""
        first = max(0, start - REACH_BYTES)
        data = self._read_raw(first, min(end + REACH_BYTES, self.held[0].end))
        return self._masker.mask(data)[start - first : end - first]

    def _read_raw(self, start: int, end: int) -> bytes:
        if self._copy:
            return self._scratch.read(self._copy.start + start, self._copy.start + end)
        with open(self._path, "rb") as file:  # A folder may have more logs than we may have open.
            return os.pread(file.fileno(), end - start, start)

    def time_at(self, cursor: int) -> int:
        return 0

    def command_at(self, cursor: int) -> str | None:
        if not self._pager:
            return None
        place = f"{cursor}P" if cursor > _COUNT_LINES_WITHIN_BYTES else self._read_raw(0, cursor).count(b"\n") + 1
        return f"{self._pager} +{place} {shlex.quote(self.source)}"

    def release(self) -> None:
        pass


@contextlib.contextmanager
def attempts_in(paths: Iterable[str], exit_code: int | None) -> Iterator[list[AttemptEvidence]]:
    """Gives an attempt for each file or pair of files. A folder stands for the text files in it, at any depth."""
    with contextlib.ExitStack() as stack:
        scratch, masker = _Scratch(stack), own_masker()
        by_attempt = collections.defaultdict(list)
        for path in dict.fromkeys(paths):
            for log in _logs_under(path, scratch, masker) if os.path.isdir(path) else [_open(path, scratch, masker)]:
                by_attempt[_STREAM_SUFFIX.sub(r"/\1", log.source)].append(log)
        yield [_attempt(logs, exit_code) for logs in by_attempt.values()]


def _attempt(logs: list[FileLog], exit_code: int | None) -> AttemptEvidence:
    remark = None
    if not any(log.held for log in logs):
        remark = "the file is not text" if logs[0].is_binary else "the log is empty"
    has_failed = None if exit_code is None else exit_code != 0
    return AttemptEvidence(
        logs[-1].source, logs[-1].source, has_failed, lambda: logs, EndEvidence(exit_code, remark=remark)
    )


def _open(path: str, scratch: _Scratch, masker: Masker) -> FileLog:
    try:
        return FileLog(path, scratch, masker)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {describe(error)}") from None


def _logs_under(folder: str, scratch: _Scratch, masker: Masker) -> list[FileLog]:
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    paths = sorted(filter(os.path.isfile, paths))
    logs = []
    # Scripts and data often lie beside the logs, and are full of words that look like errors.
    for path in [path for path in paths if _LOG_NAME.search(os.path.basename(path))] or paths:
        try:
            logs.append(_open(path, scratch, masker))
        except InvalidArgument as error:
            say(str(error))
    if not (logs := [log for log in logs if not log.is_binary]):
        raise NotFound(f"there are no logs in {folder}")
    return logs


def _chunks(file: io.BufferedIOBase, source: str) -> Iterator[bytes]:
    """Yields a file's bytes. A killed job leaves its compressed log cut short, so damage only draws a warning."""
    try:
        yield file.read(_SNIFF_BYTES) if isinstance(file, io.BufferedReader) else file.read1(_SNIFF_BYTES)
        yield from iter(lambda: file.read1(MIB), b"")
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError):
        say(f"{source} is cut short or damaged, so its end is missing")


def _wide_encoding(head: bytes) -> str | None:
    """Returns a log's encoding if it is UTF-16 or UTF-32, both of which put a NUL in every line."""
    if 0 not in head:
        return None
    encoding = guess_encoding(head[: len(head) // 4 * 4])  # Half a character would rule out the right one.
    return encoding if is_wide(encoding) else None


def _is_binary(head: bytes) -> bool:
    """Whether a file's start is not text. NULs alone prove nothing: a log with two writers has runs of them."""
    solid = head.replace(b"\0", b"")
    return (len(solid) - len(solid.translate(None, _CONTROLS))) * 25 > len(solid) or (
        0 in head and not solid.count(b"\n")
    )
