"""Following one path that another program writes, through renames, replacements and truncations.

A path's stream is all the files that have stood there, one after another.
"""

import contextlib
import os
import zlib
from collections.abc import Callable, Generator, Iterator

import msgspec

from jobtape._base.units import now_us
from jobtape._format import gaps
from jobtape._format.records import Extent, Gap
from jobtape._recorder.watched_file import BLOCK_BYTES, FileId, WatchedFile, rotated_from
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape

_OLD_FILES_FOLLOWED = 4
_OLD_FILES_REMEMBERED = 4096
_COARSE_CLOCK_US = 10_000  # A file's time may be a clock tick early.


class Bookmark(msgspec.Struct, frozen=True):
    """Tells the next recorder where in which file a stream stood at `cursor`. `check` sums the bytes before that.

    The stream up to `old_end` is from before the job began. `has_old` says whether the file still begins with that.
    """

    inode: int
    offset: int
    cursor: int
    check: int
    old_end: int = 0
    has_old: bool = False


class Tailer:
    """Records one path. `is_known` says whether any tailer of this tape has read a file, under whatever name."""

    def __init__(
        self,
        tape: SpooledTape,
        stream: SpooledStream,
        path: bytes,
        trims: bool,
        is_known: Callable[[os.stat_result], bool],
    ) -> None:
        self.stream = stream
        self.path = path
        self.arrivals = 0  # This counts the files that the kernel says came to this path, less those opened.
        self._finished: dict[FileId, int] = {}
        self._tape, self._trims, self._is_known = tape, trims, is_known
        self.may_have_missed_some = False  # It is set if files may have come and gone unnoticed before the first look.
        self._files: list[WatchedFile] = []
        self._looked_us = self._stamped_us = 0
        self._old_end = old_end_of(tape, stream)
        self._old_contents = tape.config.watch.old_contents if tape.config.watch else ()

    def has_read(self, found: os.stat_result) -> bool:
        """Whether we have read this file. A closed file's inode may have been reused, so its time must match too."""
        file_id = (found.st_dev, found.st_ino)
        return any(file.id == file_id for file in self._files) or self._finished.get(file_id) == found.st_mtime_ns

    def look(self, collect_arrivals: Callable[[], None]) -> None:
        """Notices new files at the path. Raises OSError if there is one that cannot be opened."""
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(self.path)
            if all(file.id != (found.st_dev, found.st_ino) for file in self._files):
                new = self._open(self.path)
                collect_arrivals()  # The count then has this file and all before it.
                self._switch_to(new)
        if self.arrivals > 0:
            self._catch_up()
        self.arrivals = 0  # Some files arrive without notice, as on NFS.

    def take(self, chunk_bytes: int) -> Iterator[None]:
        """Records what the files hold now, oldest file first. It yields after each chunk."""
        began_us = now_us()
        # The newest is measured first: by the time a writer has begun on it, it is done with the others.
        for file, end in reversed([(file, _size_of(file)) for file in reversed(self._files)]):
            try:
                if not file.offset and not file.cut_at:
                    self._check_unread(file)
                is_rewritten = self.stream.unscanned is not None and file.was_rewritten_in_place()
                if is_rewritten and not file.offset:
                    file.old, is_rewritten = None, False
                if is_rewritten or not (yield from self._take_from(file, end, chunk_bytes)):
                    yield from self._start_again(file, chunk_bytes)
            except OSError:  # NFS forgets a file that another host deletes.
                file.is_before_gap = True
                self._forget(file)
            if file.is_before_gap:
                file.is_before_gap = False
                self.declare_unknown_gap(gaps.TRUNCATED)
        for file in self._files[: -_OLD_FILES_FOLLOWED - 1]:
            self._forget(file)
        self._looked_us = began_us

    def trim(self) -> None:
        for file in self._files:
            file.trim(self.stream)

    def give_up(self, reason: str) -> None:
        """Declares a gap for all that has not been recorded yet."""
        for file in self._files:
            if (size := _size_of(file)) > file.offset:
                self._skip(size - file.offset, reason)
                file.continue_from(size)

    def declare_unknown_gap(self, reason: str) -> None:
        self._tape.declare(self.stream, Gap(self.stream.size, self.stream.size, reason))

    def close(self) -> None:
        for file in list(self._files):
            self._forget(file)

    def _open(self, path: bytes) -> WatchedFile:
        file = WatchedFile(path, self._trims)
        file.old = next((old for old in self._old_contents if old.inode == file.id[1]), None)
        return file

    def _check_unread(self, file: WatchedFile) -> None:
        """Declares a gap if a file was truncated before our first read, which only a fresh copy beside it can show."""
        if (found := file.stat()).st_size or found.st_mtime_ns != file.modified_ns:
            since_us = max(self._tape.config.start.time_us, self._looked_us - _COARSE_CLOCK_US)
            for _, copy in rotated_from(self.path):
                if copy.st_size and copy.st_mtime_ns >= since_us * 1000 and not self._is_known(copy):
                    self.declare_unknown_gap(gaps.TRUNCATED)
                    file.rewind(cut_at=copy.st_size)

    def _take_from(self, file: WatchedFile, end: int, chunk_bytes: int) -> Generator[None, None, bool]:
        """Returns False if the file turns out to have been truncated or rewritten."""
        is_alone = len(self._files) == 1  # It may then be read past its size, which /proc says is 0.
        while data := file.read(chunk_bytes if is_alone else max(0, min(chunk_bytes, end - file.offset))):
            if file.offset == 0 and 0 < file.cut_at <= (offset := file.leading_zeros()):
                # A writer without O_APPEND goes on where it was, and the zeros before that are not its output.
                file.continue_from(offset)
            else:
                self._record(file, data)
                yield
            if file.offset >= end:
                break
        return data is not None

    def _record(self, file: WatchedFile, data: bytes) -> None:
        old_size = file.old.size if file.old else 0
        if self.stream.unscanned is not None and file.offset + len(data) > old_size:
            old_size = max(old_size, file.copied_bytes(self._old_contents))
        if file.offset < old_size:
            self._old_end = self.stream.size + min(len(data), old_size - file.offset)
            self._tape.note_scanned(self.stream, self._old_end)
        check = zlib.crc32(file.window_before(file.offset))
        bookmark = Bookmark(file.id[1], file.offset, self.stream.size, check, self._old_end, file.old is not None)
        self._tape.folder.write_bookmark(self.stream.name, bookmark)
        written_us = file.stat().st_mtime_ns // 1000 + _COARSE_CLOCK_US
        self._stamped_us = max(self._stamped_us, self._looked_us, min(written_us, now_us()))
        self._tape.write(self.stream, data, self._stamped_us)
        file.advance(data, self.stream.size)

    def _start_again(self, file: WatchedFile, chunk_bytes: int) -> Iterator[None]:
        """Starts a truncated file again, after taking the rest from any copy. What came between the two is lost."""
        for copy in self._open_rotated(file.modified_ns):
            with contextlib.closing(copy), contextlib.suppress(OSError):
                if copy.take_over_from(file):
                    yield from self._take_from(copy, _size_of(copy), chunk_bytes)
                    break
        self.declare_unknown_gap(gaps.TRUNCATED)
        file.rewind(cut_at=file.offset)
        file.old = None
        yield from self._take_from(file, _size_of(file), chunk_bytes)

    def _switch_to(self, new: WatchedFile) -> None:
        self.arrivals -= 1
        if self._files:
            newest = self._files[-1]
            if not newest.stat().st_nlink and new.take_over_from(newest):  # rsync moves a longer copy over it.
                self._forget(newest)
                self.arrivals = 0
            else:
                self._catch_up(new)
        elif self.stream.size:
            self._resume(new)
        elif self.arrivals > 0 or self.may_have_missed_some:
            self._catch_up(new)
        elif hole := new.leading_hole():
            self._skip(hole, gaps.TRIMMED)
            new.continue_from(hole)
        self._files.append(new)

    def _catch_up(self, new: WatchedFile | None = None) -> None:
        """Opens the files that came and were rotated away between two looks, and declares a gap for any now deleted."""
        last = self._files[-1] if self._files else None
        since_ns = last.stat().st_mtime_ns if last else self._tape.config.start.time_us * 1000
        for file in self._open_rotated(since_ns):
            if new and file.id == new.id:
                file.close()
            else:
                self._files.append(file)
                self.arrivals -= 1
        if self.arrivals > 0:
            self.arrivals = 0
            if last:
                last.is_before_gap = True
            else:
                self.declare_unknown_gap(gaps.TRUNCATED)

    def _resume(self, new: WatchedFile) -> None:
        """Goes on where the last recorder stopped, in whichever file that was."""
        bookmark = self._tape.folder.read_bookmark(self.stream.name, Bookmark)
        file = new
        if bookmark and bookmark.inode != new.id[1]:
            with contextlib.suppress(OSError, StopIteration):
                path = next(path for path, found in rotated_from(self.path) if found.st_ino == bookmark.inode)
                self._files.append(file := self._open(path))
        if (
            bookmark
            and bookmark.inode == file.id[1]
            and zlib.crc32(file.window_before(bookmark.offset)) == bookmark.check
        ):
            file.continue_from(bookmark.offset + self.stream.size - bookmark.cursor)
            file.old = file.old if bookmark.has_old else None
            if file is not new:
                self._catch_up(new)
        else:
            self.declare_unknown_gap(gaps.TRUNCATED)
            new.rewind(cut_at=BLOCK_BYTES)

    def _open_rotated(self, since_ns: int) -> Iterator[WatchedFile]:
        """Yields the rotated files that no tailer has read. Each is judged once open, since it may be rotating now."""
        for path, found in rotated_from(self.path):
            try:
                file = self._open(path) if found.st_mtime_ns >= since_ns else None
            except OSError:
                continue
            if file and file.modified_ns >= since_ns and not self._is_known(file.stat()):
                yield file
            elif file:
                file.close()

    def _skip(self, size: int, reason: str) -> None:
        end = self.stream.size + size
        self.stream.adopt(Extent(end, (Gap(self.stream.size, end, reason),)))
        self._tape.announce_change()

    def _forget(self, file: WatchedFile) -> None:
        self._files.remove(file)
        with contextlib.suppress(OSError):
            self._finished[file.id] = file.stat().st_mtime_ns
        if len(self._finished) > _OLD_FILES_REMEMBERED:
            del self._finished[next(iter(self._finished))]
        file.close()


def old_end_of(tape: SpooledTape, stream: SpooledStream) -> int:
    """Returns how much of a stream that an earlier recorder took is from before the job began."""
    bookmark = tape.folder.read_bookmark(stream.name, Bookmark)
    return min(bookmark.old_end, stream.size) if bookmark else 0


def _size_of(file: WatchedFile) -> int:
    """Returns 0 if the file has been lost, which reading it will show."""
    with contextlib.suppress(OSError):
        return file.stat().st_size
    return 0
