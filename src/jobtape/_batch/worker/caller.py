"""Connects a task to the standard streams of the process that waits for it in `run --on`.

The output must arrive exactly, so it cannot come from the tape, which has secrets masked and may have gaps. A local
worker inherits the caller's own descriptors. Any other sends the output through the job's private folder, in encrypted
chunks that the caller deletes as it prints them. If the caller's reader goes away, the caller leaves a note there, and
the task gets SIGPIPE. Every worker ends with a last chunk, which says whether all the output got through.
"""

import collections
import contextlib
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from jobtape._base.errors import Error, Outage, describe
from jobtape._base.text import say
from jobtape._base.units import MIB
from jobtape._batch.private.folder import PrivateFolder
from jobtape._batch.private.manifest import Assignment, Caller, InputFile
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import SUCCEEDED, Gap, PlaceInBatch
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.ledger import Ledger
from jobtape._schedulers import runs_locally
from jobtape._schedulers.placement import host_name, mender_for
from jobtape._store.backends.interface import NEW_FILE_LAG_S
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape
from jobtape._system import descriptors
from jobtape._system.loop import Loop

_FOLDER = "output/"
_CLOSED_FOLDER = "closed/"
_CHUNK_BYTES = 2 * MIB
_MOST_UNREAD_CHUNKS = 8
_MOST_HELD_BYTES = 32 * MIB  # Past this the task waits, as it would for any slow reader.
_SHORTEST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 1.0


class _OutputChunk(msgspec.Struct, frozen=True):
    """A piece of output, as descriptors and their bytes. `is_whole` is None on all but a launch's last chunk."""

    writes: list[tuple[int, bytes]]
    is_whole: bool | None = None


class OutputSender:
    """Sends output from a worker. The loop reads the pipes, and a thread stores the chunks."""

    def __init__(
        self, loop: Loop, private: PrivateFolder, caller: Caller, launch: PlaceInBatch, every_s: float
    ) -> None:
        self.is_done = False
        self.is_requeued = launch.run > 0
        self.on_caller_gone: Callable[[], None] = lambda: None
        self._loop, self._private, self._caller, self._every_s = loop, private, caller, every_s
        self._prefix = _prefix_of(launch)
        self._sources: dict[int, int] = {}
        self._writes: collections.deque[tuple[int, bytes]] = collections.deque()
        self._read_bytes = self._sent_bytes = 0
        self._is_whole: bool | None = None
        self._is_due = threading.Event()
        loop.start_thread(self._send_until_done, "output")

    def open_pipe(self, fd: int) -> int:
        """Returns the entrance of a pipe whose bytes reach the caller's descriptor `fd`."""
        self._sources[fd], entrance = os.pipe()
        self._resume_reading(fd)
        return entrance

    def finish(self, is_whole: bool) -> None:
        """Sends what the pipes hold by now, and nothing later."""
        for fd, source in self._sources.items():
            self._loop.forget(source)
            self._read_some(fd, descriptors.waiting_in(source))
        self._is_whole = is_whole
        self._is_due.set()

    def _resume_reading(self, fd: int) -> None:
        if self._is_whole is None and fd in self._sources:
            self._loop.on_readable(self._sources[fd], lambda: self._read(fd))

    def _read(self, fd: int) -> None:
        if self._read_bytes - self._sent_bytes >= _MOST_HELD_BYTES:
            self._loop.forget(self._sources[fd])
            self._loop.call_later(_SHORTEST_PAUSE_S, lambda: self._resume_reading(fd))
        elif not self._read_some(fd, MIB):
            self._loop.forget(self._sources[fd])
        elif self._read_bytes - self._sent_bytes >= _CHUNK_BYTES:
            self._is_due.set()

    def _close_pipes(self, names: list[str]) -> None:
        for fd in [fd for fd in self._sources if f"{_CLOSED_FOLDER}{fd}" in names]:
            self._loop.forget(self._sources[fd])
            os.close(self._sources.pop(fd))

    def _read_some(self, fd: int, most_bytes: int) -> bool:
        if data := os.read(self._sources[fd], most_bytes):
            self._writes.append((fd, data))
            self._read_bytes += len(data)
        return bool(data)

    def _send_until_done(self) -> None:
        number, has_caller, is_last = 0, True, False
        while not is_last:
            if self._is_whole is None and self._read_bytes - self._sent_bytes < _CHUNK_BYTES:
                self._is_due.wait(self._every_s)
                self._is_due.clear()
            is_whole, writes, size = self._is_whole, [], 0
            while self._writes and size < _CHUNK_BYTES:
                writes.append(self._writes.popleft())
                size += len(writes[-1][1])
            is_last = is_whole is not None and not self._writes
            if has_caller and (writes or is_last):
                has_caller = self._send(number, _OutputChunk(writes, is_whole if is_last else None))
                number += 1
            self._sent_bytes += size
        self.is_done = True
        self._loop.wake()

    def _send(self, number: int, chunk: _OutputChunk) -> bool:
        """Stores a chunk, waiting out a slow caller or a store that is away. Returns False if the caller has gone."""
        while True:
            with contextlib.suppress(Error):
                if number and (closed := self._private.names(_CLOSED_FOLDER)):
                    self._loop.call_from_thread(functools.partial(self._close_pipes, closed))
                may_be_full = number >= _MOST_UNREAD_CHUNKS and self._is_whole is None
                if not may_be_full or len(unread := self._private.names(self._prefix)) < _MOST_UNREAD_CHUNKS:
                    self._private.put(f"{self._prefix}{number:012}", msgspec.msgpack.encode(chunk))
                    return True
                claim = Ledger(self._private.backend, self._private.job_key).claim
                if not (claim.is_alive and claim.driver and claim.driver.process == self._caller.process):
                    self._private.delete(unread)
                    self._loop.call_from_thread(self.on_caller_gone)
                    return False
            time.sleep(4 * _SHORTEST_PAUSE_S)


class OutputReceiver:
    """Prints output in the caller. If `is_direct`, the worker has the caller's descriptors and sends only its end."""

    def __init__(self, catalog: Catalog, private: PrivateFolder, is_direct: bool, echo_bytes: int | None) -> None:
        self._catalog, self._private, self._is_direct, self._echo_bytes = catalog, private, is_direct, echo_bytes
        self._menders = {fd: mender_for(fd) for fd in (1, 2)}
        self._chunks_read = collections.Counter[str]()
        self._bytes_read = collections.Counter[tuple[str, int]]()
        self._ended: dict[str, bool] = {}  # This says whether each attempt's output was whole.
        self._closed_fds: set[int] = set()
        self._has_failed_to_write = False

    def run(self, is_job_over: threading.Event) -> bool:
        """Prints until the job is over and all is printed. Returns whether its last attempt's output was whole."""
        outage, pause_s, over_at = Outage(say), _SHORTEST_PAUSE_S, None
        while True:
            over_at = over_at or (time.monotonic() if is_job_over.is_set() else None)
            with outage.tolerate():
                pause_s = _SHORTEST_PAUSE_S if self._print_chunks() else min(1.5 * pause_s, _LONGEST_PAUSE_S)
                if over_at:
                    tapes = self._tapes()
                    may_lag = not self._is_direct and time.monotonic() < over_at + NEW_FILE_LAG_S
                    if not (may_lag and self._lacks_last_chunk(tapes)):
                        return self._conclude(tapes)
            if over_at:
                time.sleep(pause_s)
            else:
                is_job_over.wait(pause_s)

    def _print_chunks(self) -> bool:
        """Prints and deletes the chunks that have come, and returns whether there were any."""
        names = self._private.names(_FOLDER)
        for name in names:
            prefix, number = name[:-12], name[-12:]
            if prefix not in self._ended and number == f"{self._chunks_read[prefix]:012}":
                if not self._chunks_read[prefix]:
                    self._finish_from_tapes([tape for tape in self._tapes() if _prefix_of(tape.start.launch) < prefix])
                if (data := self._private.get(name)) is None:
                    return False
                chunk = msgspec.msgpack.decode(data, type=_OutputChunk)
                for fd, written in chunk.writes:
                    self._print(fd, written)
                    self._bytes_read[prefix, fd] += len(written)
                self._chunks_read[prefix] += 1
                if chunk.is_whole is not None:
                    self._ended[prefix] = chunk.is_whole
            if prefix in self._ended or number < f"{self._chunks_read[prefix]:012}":
                self._private.delete([name])
        return bool(names)

    def _tapes(self) -> list[StoredTape]:
        job = self._catalog.load(self._private.job_key)
        return job.tapes if job else []

    def _lacks_last_chunk(self, tapes: list[StoredTape]) -> bool:
        return bool(tapes) and tapes[-1].state == SUCCEEDED and _prefix_of(tapes[-1].start.launch) not in self._ended

    def _conclude(self, tapes: list[StoredTape]) -> bool:
        self._finish_from_tapes(tapes)
        if tapes and tapes[-1].state == SUCCEEDED and not self._ended[_prefix_of(tapes[-1].start.launch)]:
            say(f"some of the output did not get through; see: jobtape logs {tapes[-1].ref}")
            return False
        return not self._has_failed_to_write

    def _finish_from_tapes(self, tapes: list[StoredTape]) -> None:
        """Prints the last words of each attempt whose worker died, or never ran."""
        for tape in tapes:
            if (prefix := _prefix_of(tape.start.launch)) in self._ended:
                continue
            has_started = tape.outcome is None or tape.outcome.started
            is_whole = not has_started or (not self._is_direct and self._echo_bytes is None)
            for fd, stream in ((1, STDOUT), (2, STDERR)) if is_whole else ():
                for found in StreamReader(tape, stream).frames(self._bytes_read[prefix, fd]):
                    if isinstance(found, Gap):
                        is_whole = False
                    else:
                        self._print(fd, found.data)
            self._ended[prefix] = is_whole and not tape.masked_streams()

    def _print(self, fd: int, data: bytes) -> None:
        try:
            if fd not in self._closed_fds:
                descriptors.write_all(fd, self._menders[fd](data))
        except BrokenPipeError:
            with contextlib.suppress(Error):
                self._private.put(f"{_CLOSED_FOLDER}{fd}", b"")
                self._closed_fds.add(fd)
        except OSError as error:
            if not self._has_failed_to_write:
                say(f"cannot pass the output through: {describe(error)}")
            self._has_failed_to_write = True


def _prefix_of(launch: PlaceInBatch | None) -> str:
    """Returns where an attempt's chunks are kept. The prefixes of a task's attempts sort in their order."""
    return f"{_FOLDER}{launch.submission:06}.{launch.run + 1:06}/" if launch else ""


def own_input() -> InputFile | None:
    """Describes the caller's standard input. Returns None for a terminal, a device or an empty pipe."""
    descriptors.fill_standard_fds()
    found = os.fstat(0)
    if not stat.S_ISREG(found.st_mode):
        has_ended = descriptors.is_readable(0) and not descriptors.waiting_in(0)
        return None if stat.S_ISCHR(found.st_mode) or has_ended else InputFile()
    with contextlib.suppress(OSError):
        if os.path.samestat(found, os.stat(path := os.readlink(b"/proc/self/fd/0"))):
            return InputFile(path, os.lseek(0, 0, os.SEEK_CUR), found.st_size, int(found.st_mtime))
    return InputFile()


def fds_to_lend(caller: Caller | None, is_first: bool, leaves_stdout_alone: bool) -> list[int]:
    """Returns which of the driver's own descriptors a local launch gets.

    The first attempt uses up the input. A terminal is never lent, since a launch has a session of its own.
    """
    has_input = caller is not None and is_first and not os.isatty(0)
    has_output = caller is not None and caller.echo_bytes != 0
    return [0] * has_input + [1] * (has_output or leaves_stdout_alone) + [2] * has_output


@contextlib.contextmanager
def callers_streams(assignment: Assignment, sender: OutputSender | None) -> Iterator[None]:
    """Points the worker's descriptors 0, 1 and 2 where its tasks' should lead, until the block ends."""
    caller, fds = assignment.caller, dict(assignment.fds)
    if caller and sender and not runs_locally(assignment.submission.engine):
        if not assignment.manifest.options.get("no_stdout"):
            fds[1] = sender.open_pipe(1)
        fds[2] = descriptors.copy_of(fds[1]) if 1 in fds and caller.destination.is_shared else sender.open_pipe(2)
    saved = {fd: descriptors.copy_of(fd) for fd in (0, 1, 2)}
    for fd, source in fds.items():
        os.dup2(source, fd)
        os.close(source)
    if sender and (assignment.submission.number > 1 or sender.is_requeued):
        say(f"this is a new attempt, on {host_name()}; any output so far is from one that failed")
    if 0 not in fds and assignment.manifest.input_file:
        _open_input(assignment.manifest.input_file)
    try:
        yield
    finally:
        for fd, source in saved.items():
            os.dup2(source, fd)
            os.close(source)


def _open_input(wanted: InputFile) -> None:
    """Opens the caller's input as descriptor 0. If it cannot, reads fail, since empty input would pass for real."""
    with open(os.devnull, "wb") as unreadable:
        os.dup2(unreadable.fileno(), 0)
    if wanted.path is None:
        return
    try:
        with open(wanted.path, "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            if (found.st_size, int(found.st_mtime)) != (wanted.size, wanted.modified_s):
                raise OSError("it is another file there, or has changed")
            file.seek(wanted.offset)
            os.dup2(file.fileno(), 0)
    except OSError as error:
        where = f"{os.fsdecode(wanted.path)} on {host_name()}"
        say(f"the command cannot read its input, {where}: {describe(error)}")
