"""The pipes and ptys that a job writes to. The supervisor holds them open, so that they outlive any recorder.

The job keeps the real terminal as its input and its controlling terminal, so typing, Ctrl-C and Ctrl-Z
need no help. Only its output goes to ptys. But programs set the terminal's modes through stdout or
stderr, and pagers read their keys from stderr, so both of those are carried across.
"""

import contextlib
import errno
import fcntl
import os
import select
import stat
import struct
import termios
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from jobtape._base.units import MIB
from jobtape._format.names import STDERR, STDOUT
from jobtape._recorder.messages import TapFds, TapInfo
from jobtape._runner.plan import Plan
from jobtape._schedulers.placement import mender_for
from jobtape._system import descriptors, linux, own_processes
from jobtape._system.loop import Loop

_CHUNK_BYTES = MIB // 4
_SPLICE_FROM_BYTES = MIB // 16

_FD_OF = {STDOUT: 1, STDERR: 2}
_KEEP_READING = "trap '' PIPE; cat || exec cat >/dev/null"


_INPUT, _OUTPUT, _LOCAL, _CHARACTERS = 0, 1, 3, 6
_CHECK_MODES_EVERY_S = 0.2
_SIZE_WITHOUT_TERMINAL = struct.pack("HHHH", 24, 80, 0, 0)


class Passthrough:
    """Copies output to one target, which is where it would have gone without jobtape.

    The recorder writes only to pipes of ours, which it can do without blocking and without loss if it is killed. This
    object's thread takes it from there to the terminal, file or pipe that the user gave. It reads on after a failure,
    so that no recorder waits. Its callbacks run in the loop.
    """

    def __init__(
        self,
        loop: Loop,
        target: int,
        on_failure: Callable[["Passthrough", OSError], None],
        on_output: Callable[[], None] | None,
        on_done: Callable[[], None],
    ) -> None:
        self.streams: list[str] = []
        self.is_done = self.has_failed = False
        self.passed_bytes = 0
        self._writing_since = float("inf")
        self.target_stat = os.fstat(target)
        self._loop, self._on_failure, self._on_output, self._on_done = loop, on_failure, on_output, on_done
        self._target = descriptors.copy_of(target)
        self._mend = mender_for(target)
        self._source, self.sink = os.pipe()
        os.set_blocking(self.sink, False)
        self._can_splice = linux.is_available() and stat.S_ISFIFO(self.target_stat.st_mode)
        self._pause_asked, self._ask_pause = os.pipe()
        self.is_paused = False
        threading.Thread(target=self._run, name="passthrough", daemon=True).start()

    def is_stuck(self, for_s: float) -> bool:
        """Whether the reader has kept one write waiting that long."""
        return time.monotonic() > self._writing_since + for_s

    def inject(self, data: bytes) -> bool:
        """Queues a short message of ours behind the job's output. Returns False if there is no room."""
        with contextlib.suppress(BlockingIOError):
            return self.sink >= 0 and os.write(self.sink, data) > 0
        return False

    def close(self) -> None:
        """Closes our end. The thread ends once the recorder has closed its end too, and all is copied."""
        if self.sink >= 0:
            os.close(self.sink)
            self.sink = -1

    def pause(self) -> None:
        """Asks the thread to end with no output in hand, as it must before a fork. `on_done` is then called."""
        if not self.is_done:
            os.write(self._ask_pause, b"\0")

    def resume_in_child(self) -> None:
        """Starts the thread again after a fork. If it had not paused, it took some output along, so we give up."""
        if self.is_paused:
            os.read(self._pause_asked, 1)
            self.is_paused = False
            self._loop.start_thread(self._run, "passthrough")
        elif not self.is_done:
            self._end()

    def _run(self) -> None:
        try:
            self._copy()
        except OSError as error:
            failure, self.has_failed = error, True
            self._loop.call_from_thread(lambda: self._on_failure(self, failure))
            while os.read(self._source, _CHUNK_BYTES):
                pass
        self._loop.call_from_thread(self._on_done if self.is_paused else self._end)

    def _end(self) -> None:
        if not self.is_done:
            descriptors.close_all((self._source, self._target, self._pause_asked, self._ask_pause))
            self.is_done = True
            self._on_done()

    def _copy(self) -> None:
        poll = select.poll()
        poll.register(self._source, select.POLLIN)
        poll.register(self._pause_asked, select.POLLIN)
        if stat.S_ISFIFO(self.target_stat.st_mode):
            poll.register(self._target, 0)  # This makes the job's very next write fail, as it would without us.
        while True:
            ready = dict(poll.poll())
            if self._pause_asked in ready:
                self.is_paused = True
                return
            if self._target in ready:
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
            self._writing_since = time.monotonic()
            try:
                if not (count := self._copy_some()):
                    return
                self.passed_bytes += count
            finally:
                self._writing_since = float("inf")
            if self._on_output:
                self._loop.call_from_thread(self._on_output)

    def _copy_some(self) -> int:
        with contextlib.suppress(OSError):
            # A splice takes a page of the pipe for each write, so 16 short lines would fill it.
            if self._can_splice and descriptors.waiting_in(self._source) >= _SPLICE_FROM_BYTES:
                return os.splice(self._source, self._target, MIB)
        data = os.read(self._source, _CHUNK_BYTES)
        descriptors.write_all(self._target, self._mend(data))
        return len(data)


class Pty:
    """A pty that stands in for the user's terminal. Bytes leave `master` exactly as they went into `slave`."""

    def __init__(self, loop: Loop, target: int, carries_keys: bool) -> None:
        self.master, self.slave = os.openpty()
        self._loop = loop
        self._terminal = descriptors.copy_of(target) if os.isatty(target) else None
        self._carries_keys = carries_keys
        self._is_carrying_keys = False
        self._size = b""
        modes = termios.tcgetattr(self.slave if self._terminal is None else self._terminal)
        modes[_OUTPUT] &= ~termios.OPOST  # The real terminal adds its own carriage returns.
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self._modes = self._first_modes = termios.tcgetattr(self.slave)
        self.match_size()
        self._watch_modes()

    def match_size(self) -> bool:
        """Copies the terminal's size, and returns whether it had changed."""
        before = self._size
        with contextlib.suppress(OSError):
            size = _SIZE_WITHOUT_TERMINAL
            if self._terminal is not None:
                size = fcntl.ioctl(self._terminal, termios.TIOCGWINSZ, size)
            fcntl.ioctl(self.master, termios.TIOCSWINSZ, size)
            self._size = size
        return self._size != before

    def mirror_modes(self) -> None:
        """Makes on the real terminal any change that the job has made to this one."""
        with contextlib.suppress(OSError, termios.error):
            if self._terminal is not None and (modes := termios.tcgetattr(self.master)) != self._modes:
                self._modes = modes
                termios.tcsetattr(self._terminal, termios.TCSANOW, _with_input_of(modes, self._terminal))
                is_raw = not modes[_LOCAL] & termios.ICANON and self._first_modes[_LOCAL] & termios.ICANON
                self._carry_keys(self._carries_keys and bool(is_raw))

    def close(self) -> None:
        self.mirror_modes()
        self._carry_keys(False)
        if self._terminal is not None:
            os.close(self._terminal)
            self._terminal = None

    def _watch_modes(self) -> None:
        """Polls the modes. Output is the usual sign of a change, but a job may set a mode and then only read."""
        if self._terminal is not None:
            self.mirror_modes()
            self._loop.call_later(_CHECK_MODES_EVERY_S, self._watch_modes)

    def _carry_keys(self, is_wanted: bool) -> None:
        if self._terminal is not None and is_wanted != self._is_carrying_keys:
            self._is_carrying_keys = is_wanted
            if is_wanted:
                self._loop.on_readable(self._terminal, self._pass_keys)
            else:
                self._loop.forget(self._terminal)

    def _pass_keys(self) -> None:
        self.mirror_modes()
        if self._terminal is not None and self._is_carrying_keys:
            try:
                if not os.write(self.master, os.read(self._terminal, 1024)):
                    self._carry_keys(False)
            except OSError:
                self._carry_keys(False)


def _with_input_of(modes: list[Any], terminal: int) -> list[Any]:
    wanted = termios.tcgetattr(terminal)
    for part in (_INPUT, _LOCAL, _CHARACTERS):
        wanted[part] = modes[part]
    wanted[_OUTPUT] = wanted[_OUTPUT] & ~termios.ONLCR | modes[_OUTPUT] & termios.ONLCR
    return wanted


class Tap:
    """The pipe or pty of one stream. The job writes to `entrance`, and without jobtape it would write to `target`."""

    def __init__(
        self, stream: str, target: int, pty: Pty | None, passthrough: Passthrough | None, source: int | None
    ) -> None:
        # If `source` is given, it is the reading end of a pipe that the job has already.
        self.stream = stream
        self.pty = pty
        self.passthrough = passthrough
        self._target = descriptors.copy_of(target)
        self._size = 0
        source, self.entrance = (pty.master, pty.slave) if pty else os.pipe() if source is None else (source, -1)
        os.set_blocking(source, False)
        echo = (*os.pipe(), descriptors.copy_of(passthrough.sink)) if passthrough else ()
        self.fds = [source, _open_size_file(), *os.pipe(), *echo]  # These are in the order of TapFds.

    def info(self) -> TapInfo:
        if self.fds:
            self._size = int.from_bytes(os.pread(TapFds(*self.fds).size_file, 8, 0))
        return TapInfo(self.stream, self.pty is not None, self._size, len(self.fds))

    def hang_up(self) -> None:
        """Lets go of the job's pipe. A later recorder gets one that has ended."""
        if self.fds:
            ended, writer = os.pipe()
            os.dup2(ended, TapFds(*self.fds).source, inheritable=False)
            os.close(ended)
            os.close(writer)

    def hand_over(self) -> None:
        """Gives the job's pipe to a `cat`, which passes output through, unrecorded, while anything can write to it."""
        source, target = TapFds(*self.fds).source, self._target if self.passthrough else None
        os.set_blocking(source, True)
        with contextlib.suppress(OSError):
            own_processes.spawn_helper(["/bin/sh", "-c", _KEEP_READING], source, target)

    def close(self) -> None:
        if self.fds:
            self.info()
            if self.pty:
                self.pty.close()
            descriptors.close_all((*self.fds, self._target))
            self.fds = []


class Taps:
    """All the taps of a tape. Streams that share a target share a passthrough, which keeps them in order."""

    def __init__(
        self,
        loop: Loop,
        plan: Plan,
        targets: Mapping[int, int],
        on_failure: Callable[[Passthrough, OSError], None],
        on_flushed: Callable[[], None],
        sources: dict[str, int],
    ) -> None:
        self.all: list[Tap] = []
        self.passthroughs: list[Passthrough] = []
        self._merges, self._echo_bytes = bool(plan.merge), plan.echo_bytes
        streams = plan.config.start.streams
        wants_pty = plan.pty if plan.pty is not None else os.isatty(targets[1]) and plan.echo_bytes != 0
        for stream in streams:
            target = targets[_FD_OF[stream]]
            pty = passthrough = None
            if wants_pty and (os.isatty(target) or (plan.pty and stream == streams[0])):
                with contextlib.suppress(OSError):  # If the machine has no pty to give, a pipe will do.
                    pty = Pty(loop, target, carries_keys=stream == STDERR)
            if plan.echo_bytes != 0 and not os.path.samestat(os.fstat(target), os.stat(os.devnull)):
                passthrough = self._passthrough_to(target)
                if passthrough is None:
                    passthrough = Passthrough(loop, target, on_failure, self.mirror_modes if pty else None, on_flushed)
                    self.passthroughs.append(passthrough)
                passthrough.streams.append(stream)
            self.all.append(Tap(stream, target, pty, passthrough, sources.get(stream)))

    @property
    def is_flushed(self) -> bool:
        return all(passthrough.is_done for passthrough in self.passthroughs)

    def has_undelivered_output(self, up_to: Mapping[str, int]) -> bool:
        """Whether recorded output has yet to reach a reader who is still there. `up_to` may bound each stream."""
        working = [passthrough for passthrough in self.passthroughs if not passthrough.has_failed]
        sizes = [(up_to.get(tap.stream, tap.info().size), tap.passthrough in working) for tap in self.all]
        due_bytes = sum(size for size, passes in sizes if passes)
        if self._echo_bytes is not None:
            due_bytes = min(due_bytes, self._echo_bytes - sum(size for size, passes in sizes if not passes))
        return sum(passthrough.passed_bytes for passthrough in working) < due_bytes

    def entrances(self) -> dict[int, int]:
        return entrances_of({tap.stream: tap.entrance for tap in self.all}, self._merges)

    def mirror_modes(self) -> None:
        for pty in self._open_ptys():
            pty.mirror_modes()

    def match_size(self) -> bool:
        """Copies the terminal's size, and returns whether it had changed."""
        return True in [pty.match_size() for pty in self._open_ptys()]

    def leave_terminal(self) -> None:
        """Stops carrying modes and keys between the ptys and the user's terminal."""
        for pty in self._open_ptys():
            pty.close()

    def close(self, stream: str, is_left_behind: bool) -> None:
        """Closes one tap, and its passthrough if no other needs that, so that the reader sees the end."""
        for tap in self.all:
            if tap.stream == stream and tap.fds:
                if is_left_behind:
                    tap.hand_over()
                tap.close()
        for passthrough in self.passthroughs:
            if not any(tap.fds and tap.passthrough is passthrough for tap in self.all):
                passthrough.close()

    def _open_ptys(self) -> list[Pty]:
        return [tap.pty for tap in self.all if tap.pty and tap.fds]

    def _passthrough_to(self, target: int) -> Passthrough | None:
        found = os.fstat(target)
        return next((one for one in self.passthroughs if os.path.samestat(one.target_stat, found)), None)


def entrances_of(by_stream: dict[str, int], merges: bool) -> dict[int, int]:
    """Returns what the job's descriptors 1 and 2 should be."""
    entrances = {_FD_OF[stream]: entrance for stream, entrance in by_stream.items()}
    return entrances | {2: entrances[1]} if merges else entrances


def _open_size_file() -> int:
    if linux.is_available() and hasattr(os, "memfd_create"):  # Some builds of Python lack it.
        with contextlib.suppress(OSError):
            return os.memfd_create("jobtape-size")
    import tempfile

    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        return descriptors.copy_of(file.fileno())
    return os.open(os.devnull, os.O_RDWR)
