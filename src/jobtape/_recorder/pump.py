"""Moving one stream's bytes from the job to the spool, and on to whoever watches.

The supervisor holds every pipe open, so a byte in a pipe outlives the recorder. On Linux a byte is
never anywhere else: it goes by splice from the job's pipe to a relay pipe to the segment, and a copy
goes by tee from the relay to an echo pipe and on to the sink. The relay also spares the job from
waiting on the file system's locks.

The relay is filled only when it and the echo pipe are both empty, and is emptied before the echo pipe
is. So a recorder that finds bytes in the relay knows from the echo pipe whether they were copied.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Sequence
from typing import Protocol

from jobtape._base.units import KIB, MIB
from jobtape._format import gaps
from jobtape._format.records import Gap
from jobtape._recorder.messages import TapFds, TapInfo
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._system import linux
from jobtape._system.descriptors import is_readable, waiting_in
from jobtape._system.loop import Loop

_USUAL_PIPE_BYTES = 64 * KIB
_LARGE_PIPE_BYTES = MIB
_RETRY_FOR_ROOM_S = 0.005
_PAUSE_S = 0.001
_PAUSE_AFTER_READS = 20
_WAIT_FOR_LINE_END_S = 0.005
_READS_FOR_LINE_END = 32


class ReadPacer:
    """Pauses between reads of a stream that writes many small pieces, so that one read gathers many lines.

    A pause would scramble two streams, so a write to any other stream ends it.
    """

    def __init__(self) -> None:
        self._pump: Pump | None = None
        self._reads = 0
        self._read_at = 0.0

    def pause_if_worthwhile(self, pump: "Pump", is_small_read: bool) -> None:
        now = time.monotonic()
        goes_on = is_small_read and pump is self._pump and now - self._read_at < _PAUSE_S / 2
        self._pump, self._reads, self._read_at = pump, self._reads + 1 if goes_on else 0, now
        if self._reads >= _PAUSE_AFTER_READS:
            _wait_for_input(pump.siblings, _PAUSE_S)
            self._read_at = time.monotonic()


class SinkTurns:
    """Makes the streams that share a sink take turns. A turn ends between lines, unless a line is slow to end.

    A program may write a line and its newline separately, and a full sink may take half a line.
    """

    def __init__(self) -> None:
        self._holder: Pump | None = None
        self._waiter: Pump | None = None
        self._patience_s, self._reads_left = 0.0, 0

    def take(self, pump: "Pump") -> bool:
        """Whether `pump` may read now. If not, it should ask again when the sink has room."""
        if self._holder is None:
            self._holder = pump
        if self._holder is not pump and self._waiter is None:
            self._waiter, self._patience_s, self._reads_left = pump, _WAIT_FOR_LINE_END_S, _READS_FOR_LINE_END
        if self._waiter is not None:
            if not self._finish_line(self._holder):
                return False
            self._holder, self._waiter = self._waiter, None
        return self._holder is pump

    def is_wanted_by(self, pump: "Pump") -> bool:
        """Whether `pump` needs the turn. A stream with nothing to read leaves the turn where it is."""
        return pump in (self._holder, self._waiter) or _wait_for_input([pump], 0)

    def _finish_line(self, holder: "Pump") -> bool:
        """Lets `holder` end its line, and returns False if the sink is full. Waiting for the sink costs it no time."""
        while not holder.has_ended:
            if not holder.flush_echo():
                return False
            if not self._reads_left or not holder.is_mid_line():
                break
            began_at = time.monotonic()
            _wait_for_input([holder], self._patience_s)
            self._patience_s -= time.monotonic() - began_at
            self._reads_left -= 1
            if not holder.move():
                break
        return True


def _wait_for_input(pumps: "Sequence[Pump]", timeout_s: float) -> bool:
    return is_readable(*(pump.fds.source for pump in pumps if not pump.has_ended), timeout_s=timeout_s)


class PumpOwner(Protocol):
    def has_room(self) -> bool: ...

    def echo_allowance(self) -> int | None:
        """Returns how many more bytes may pass through, if there is a limit."""

    def after_append(self, stream: SpooledStream) -> None: ...

    def after_pump_ends(self, pump: "Pump", is_left_behind: bool) -> None: ...

    def after_catching_up(self) -> None: ...


class Pump:
    """Pumps by read and write, which works everywhere. A kill loses the bytes that are in hand."""

    def __init__(
        self, loop: Loop, owner: PumpOwner, tape: SpooledTape, stream: str, fds: TapFds, batcher: ReadPacer
    ) -> None:
        self.stream = tape.stream(stream)
        self.has_ended = self.has_caught_up = False
        self.siblings: list[Pump] = []
        self._turns: SinkTurns | None = None
        self._loop, self._owner, self._tape, self.fds, self._batcher = loop, owner, tape, fds, batcher
        self.is_echoing = fds.sink >= 0
        self._unechoed = memoryview(b"")
        self._awaited = -1
        self._drain_bytes: int | None = None
        self._is_hung_up = self._lets_go = False
        self._pipe_bytes = _USUAL_PIPE_BYTES

    def pair_with(self, other: "Pump") -> None:
        """Tells two pumps of one tape about each other, so that they keep their streams in order."""
        self.siblings.append(other)
        other.siblings.append(self)
        if self.is_echoing and other.is_echoing and os.path.sameopenfile(self.fds.sink, other.fds.sink):
            self._turns = other._turns = SinkTurns()

    def resume(self) -> None:
        """Finishes the round that the last recorder was killed in, if anything of it is left."""

    def step(self) -> None:
        """Does one round of whatever can be done, and arranges for the next."""
        while not self.has_ended:
            turns = self._turns if self.is_echoing else None
            if not self.flush_echo():
                self._await(self.fds.sink)
            elif turns and self._drain_bytes is None and not turns.is_wanted_by(self):
                self._await(self.fds.source)
            elif turns and not turns.take(self):
                self._await(self.fds.sink)
            elif self._drain_bytes is not None:
                moved = self.move() if self._drain_bytes > 0 else None
                if moved:
                    self._drain_bytes -= moved
                elif moved == 0 or self._lets_go:
                    self._end(is_left_behind=moved is None)
                else:
                    self._drain_bytes, self.has_caught_up = None, True
                    self._owner.after_catching_up()
                continue
            elif self._is_hung_up:
                self._await(-1)
            elif not self._owner.has_room():
                self._await(-1)
                self._loop.call_later(_RETRY_FOR_ROOM_S, self.step)
            elif (moved := self.move()) == 0:
                self._end(is_left_behind=False)
            else:
                self._await(self.fds.source if self.flush_echo() else self.fds.sink)
                self._batcher.pause_if_worthwhile(self, moved is not None and moved < _LARGE_PIPE_BYTES // 16)
            return

    def catch_up(self, lets_go: bool) -> None:
        """Takes what has been written by now, room or not. If a writer remains it then goes on, unless it `lets_go`."""
        self._lets_go |= lets_go
        if not self.has_ended and self._drain_bytes is None:
            if self._is_hung_up and not self._reopen_source(os.O_RDONLY):
                self._end(is_left_behind=False)
                return
            self._drain_bytes = waiting_in(self.fds.source) + 2 * _USUAL_PIPE_BYTES  # A pty reports only part.
            self.step()

    def mute(self) -> None:
        self.is_echoing = False
        self.step()

    def hang_up(self) -> None:
        """Closes the last reader of the job's pipe, so that the job's next write gets SIGPIPE.

        Writes that succeeded just before that still belong on the tape. So we become a writer of the
        pipe, which keeps its contents alive, and read them at the end.
        """
        self._lets_go = True
        self.mute()
        if self.has_ended or self._is_hung_up or self._drain_bytes is not None:
            return
        self.move()
        self._await(-1)
        self._is_hung_up = True
        if not self._reopen_source(os.O_WRONLY):
            self._tape.declare(self.stream, Gap(self.stream.size, self.stream.size, gaps.CLOSED))
            self._end(is_left_behind=False)
        elif self.has_caught_up:
            self.catch_up(lets_go=True)

    def is_mid_line(self) -> bool:
        """Whether the sink was left with part of a line, and more may be read now to end it."""
        size = self.stream.size
        if not size or not self.is_echoing or self._owner.echo_allowance() == 0 or not self._owner.has_room():
            return False
        return any(frame.data != b"\n" for frame in self.stream.frames(size - 1, size))

    def move(self) -> int | None:
        """Records what the job has written. Returns how much: 0 at the end, and None if there is nothing yet."""
        allowance = self._owner.echo_allowance() if self.is_echoing else 0
        limit = min(_LARGE_PIPE_BYTES, self._tape.config.limits.spool_bytes // 8, allowance or _LARGE_PIPE_BYTES)
        try:
            moved = self._take(limit, with_echo=allowance != 0)
        except BlockingIOError:
            return None
        if moved:
            self._after_append()
        return moved

    def _after_append(self) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self.fds.size_file, self.stream.size.to_bytes(8), 0)
        self._owner.after_append(self.stream)

    def _take(self, limit: int, with_echo: bool) -> int:
        try:
            data = os.read(self.fds.source, limit)
        except OSError as error:
            if error.errno != errno.EIO:  # That is how a pty says that it has ended.
                raise
            return 0
        self._tape.write(self.stream, data)
        self._unechoed = memoryview(data if with_echo else b"")
        return len(data)

    def flush_echo(self) -> bool:
        """Passes on what is pending. Returns False if the sink is full; the job then waits, as it would without us."""
        try:
            while self.is_echoing and self._echo_some():
                pass
        except BlockingIOError:
            return False
        except BrokenPipeError:
            self.is_echoing = False
        return True

    def _echo_some(self) -> bool:
        if self._unechoed:
            self._unechoed = self._unechoed[os.write(self.fds.sink, self._unechoed) :]
        return bool(self._unechoed)

    def _reopen_source(self, mode: int) -> bool:
        return False

    def _await(self, fd: int) -> None:
        if fd != self._awaited:
            if self._awaited >= 0:
                self._loop.forget(self._awaited)
            if fd >= 0:
                (self._loop.on_writable if fd == self.fds.sink else self._loop.on_readable)(fd, self.step)
            self._awaited = fd

    def _end(self, is_left_behind: bool) -> None:
        self._await(-1)
        for fd in self.fds:
            if fd >= 0:
                os.close(fd)
        self.has_ended = True
        self._owner.after_pump_ends(self, is_left_behind and not self._is_hung_up)


class SplicePump(Pump):
    """Pumps by splice and tee, on Linux. A kill loses nothing."""

    _unechoed_bytes = 0
    _may_grow = True

    def resume(self) -> None:
        self._pipe_bytes = fcntl.fcntl(self.fds.relay_in, fcntl.F_GETPIPE_SZ)
        self._unechoed_bytes = waiting_in(self.fds.echo_out) if self.is_echoing else 0
        if relayed := waiting_in(self.fds.relay_out):
            is_due = self.is_echoing and self._owner.echo_allowance() != 0
            self._empty_relay(relayed, with_echo=is_due and not self._unechoed_bytes)
            self._after_append()

    def _take(self, limit: int, with_echo: bool) -> int:
        moved = os.splice(self.fds.source, self.fds.relay_in, limit, flags=os.SPLICE_F_NONBLOCK)
        if moved:
            self._empty_relay(moved, with_echo)
        if self._may_grow and moved >= self._pipe_bytes // 2:
            self._grow_pipes()
        return moved

    def _empty_relay(self, count: int, with_echo: bool) -> None:
        if with_echo:
            self._unechoed_bytes = linux.tee(self.fds.relay_out, self.fds.echo_in, count)
        self._tape.splice_from(self.stream, self.fds.relay_out, count)

    def _echo_some(self) -> bool:
        if self._unechoed_bytes:
            fds, flags = self.fds, os.SPLICE_F_NONBLOCK
            self._unechoed_bytes -= os.splice(fds.echo_out, fds.sink, self._unechoed_bytes, flags=flags)
        return bool(self._unechoed_bytes)

    def _grow_pipes(self) -> None:
        """Enlarges the pipes of a job that fills them. Large pipes count against a quota for all of a user's pipes.

        The echo pipe goes first: it must never be smaller than the relay.
        """
        self._may_grow = False
        with contextlib.suppress(OSError):
            for fd in (self.fds.echo_in, self.fds.relay_in, self.fds.source, self.fds.sink):
                if fd >= 0:
                    fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)

    def _reopen_source(self, mode: int) -> bool:
        try:
            reopened = os.open(f"/proc/self/fd/{self.fds.source}", mode | os.O_NONBLOCK)
        except OSError:
            return False
        os.dup2(reopened, self.fds.source, inheritable=False)
        os.close(reopened)
        return True


def make_pump(
    loop: Loop, owner: PumpOwner, tape: SpooledTape, tap: TapInfo, fds: Sequence[int], batcher: ReadPacer
) -> Pump:
    kind = SplicePump if not tap.is_pty and linux.is_available() and _can_splice(TapFds(*fds)) else Pump
    return kind(loop, owner, tape, tap.stream, TapFds(*fds), batcher)


def _can_splice(fds: TapFds) -> bool:
    # Some sandboxes forbid these calls, and past a user's quota a new pipe may be smaller than the last.
    try:
        os.splice(fds.source, fds.relay_in, 0)
        if fds.sink < 0:
            return True
        linux.tee(fds.relay_out, fds.echo_in, 0)
        return fcntl.fcntl(fds.echo_in, fcntl.F_GETPIPE_SZ) >= fcntl.fcntl(fds.relay_in, fcntl.F_GETPIPE_SZ)
    except OSError:
        return False
