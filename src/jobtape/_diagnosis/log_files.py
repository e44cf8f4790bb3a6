"""Log files that jobtape never recorded, as evidence for a diagnosis."""

import codecs
import collections
import contextlib
import copy
import functools
import gzip
import importlib
import io
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, Self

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
_TAIL_BYTES = 64 * KIB
# Each has its pager and its module. Some builds of Python lack lzma or bz2, so those are loaded only when needed.
_COMPRESSIONS: dict[bytes | tuple[bytes, ...], tuple[str, Any]] = {
    b"\x1f\x8b": ("zless", gzip),
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18", b"\x5a\x2a\x4d\x18"): ("zstdless", zstd),
    b"\xfd7zXZ\0": ("xzless", "lzma"),
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): ("bzless", "bz2"),
}
_PACKED = r"(?:\.gz|\.zst|\.xz|\.bz2)?$"
_LOG_NAME = re.compile(r"(?:\b|_)(?:(?:std)?(?:out|err)|log|output|error|[oe]\d+|OU|ER)(?:[.-]\d+|\.txt)?" + _PACKED)
# job.out and job.err, or job.o123 and job.e123, are the two streams of one attempt.
_STREAM_SUFFIX = re.compile(r"\.(?:(?:std)?(?:out|err)|[oe](\d+(?:[.-]\d+)?)|OU|ER)" + _PACKED)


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
            pager, codec = next((how for mark, how in _COMPRESSIONS.items() if magic.startswith(mark)), ("less", None))
            codec = importlib.import_module(codec) if isinstance(codec, str) else codec
            chunks = _chunks(codec.open(file) if codec else file, self.source)
            head = next(chunks, b"")
            encoding = _wide_encoding(head)
            self.is_binary = not encoding and _is_binary(head)
            self._pager = pager if is_regular and not encoding else None
            size = os.fstat(file.fileno()).st_size
            if (codec or encoding or not is_regular) and not self.is_binary:
                text: Iterable[bytes] = itertools.chain([head], chunks)
                self._copy = scratch.add(
                    map(str.encode, codecs.iterdecode(text, encoding, "replace")) if encoding else text
                )
                size = self._copy.end - self._copy.start
        self.size = size
        self.held = [Span(0, size)] if size and not self.is_binary else []

    def part(self, span: Span) -> Self:
        """Returns a log that holds only some of this one's lines, at the same cursors."""
        part = copy.copy(self)
        part.held = [span] if span.start < span.end else []
        return part

    def read(self, start: int, end: int) -> bytes:
        """Reads a range with secrets masked, since `why` quotes it."""
        first = max(0, start - REACH_BYTES)
        data = self._read_raw(first, min(end + REACH_BYTES, self.size))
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


class LogOpener:
    """Opens log files, which can be read until `stack` is closed."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._scratch, self._masker = _Scratch(stack), own_masker()

    def open(self, path: str) -> FileLog:
        try:
            return FileLog(path, self._scratch, self._masker)
        except (OSError, ImportError) as error:
            raise InvalidArgument(f"cannot read {path}: {describe(error)}") from None

    def open_those_there(self, paths: Iterable[str]) -> list[FileLog]:
        """Opens each regular file once, whatever its names, and warns of any that cannot be read."""
        logs, by_real_path = [], dict[str, str]()
        for path in filter(os.path.isfile, paths):
            by_real_path.setdefault(os.path.realpath(path), path)
        for path in by_real_path.values():
            try:
                logs.append(self.open(path))
            except InvalidArgument as error:
                say(str(error))
        return logs

    def attempts(self, paths: Iterable[str], exit_code: int | None) -> list[AttemptEvidence]:
        """Returns an attempt for each file or pair of files. A folder stands for the text files in it, at any depth."""
        by_attempt = collections.defaultdict(list)
        for path in dict.fromkeys(paths):
            for log in self._logs_under(path) if os.path.isdir(path) else [self.open(path)]:
                by_attempt[_STREAM_SUFFIX.sub(r"/\1", log.source)].append(log)
        return [_attempt(logs, exit_code) for logs in by_attempt.values()]

    def _logs_under(self, folder: str) -> list[FileLog]:
        paths = []
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            paths += [os.path.join(parent, name) for name in names]
        paths = sorted(filter(os.path.isfile, paths))
        # Scripts, settings and data often lie beside the logs, and are full of words that look like errors.
        visible = [path for path in paths if not os.path.basename(path).startswith(".")]
        logs = self.open_those_there(list(filter(is_named_like_a_log, paths)) or visible)
        if not (logs := [log for log in logs if not log.is_binary]):
            raise NotFound(f"there are no logs in {folder}")
        return logs


@contextlib.contextmanager
def attempts_in(paths: Iterable[str], exit_code: int | None) -> Iterator[list[AttemptEvidence]]:
    with contextlib.ExitStack() as stack:
        yield LogOpener(stack).attempts(paths, exit_code)


def is_named_like_a_log(path: str) -> bool:
    return _LOG_NAME.search(os.path.basename(path)) is not None


def modified_us(path: str) -> int:
    """Returns when a file was last written, or 0 if it is not there."""
    try:
        return os.stat(path).st_mtime_ns // 1000
    except (OSError, ValueError):
        return 0


def tail_of(path: str, size: int = _TAIL_BYTES) -> bytes:
    """Returns a regular file's last bytes, unmasked, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - size))
                return file.read(size)
    return b""


def _attempt(logs: list[FileLog], exit_code: int | None) -> AttemptEvidence:
    remark = None
    if not any(log.held for log in logs):
        remark = "the file is not text" if logs[0].is_binary else "the log is empty"
    has_failed = None if exit_code is None else exit_code != 0
    return AttemptEvidence(
        logs[-1].source, logs[-1].source, has_failed, lambda: logs, EndEvidence(exit_code, remark=remark)
    )


def _chunks(file: io.BufferedIOBase, source: str) -> Iterator[bytes]:
    """Yields a file's bytes. A killed job leaves its compressed log cut short, so damage only draws a warning."""
    try:
        yield file.read(_SNIFF_BYTES) if isinstance(file, io.BufferedReader) else file.read1(_SNIFF_BYTES)
        yield from iter(lambda: file.read1(MIB), b"")
    except Exception:  # Each kind of compression has errors of its own.
        if isinstance(file, io.BufferedReader):
            raise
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
