"""The pipes that a job writes to, held open by the supervisor so that they outlive any recorder."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from jobtape._format.names import STDERR, STDOUT
from jobtape._recorder.messages import TapFds, TapInfo
from jobtape._recorder.passthrough import Passthrough
from jobtape._runner.plan import Plan
from jobtape._system import descriptors, linux, own_processes
from jobtape._system.loop import Loop

if TYPE_CHECKING:
    from jobtape._runner.terminal import Pty

_FD_OF = {STDOUT: 1, STDERR: 2}
_KEEP_READING = "trap '' PIPE; cat || exec cat >/dev/null"


class Tap:
    """One stream. The job writes to `entrance`, and without jobtape it would write to `target`."""

    def __init__(
        self, stream: str, target: int, pty: "Pty | None", passthrough: Passthrough | None, source: int | None
    ) -> None:
        """Given a `source`, the job has its entrance already."""
        self.stream = stream
        self.pty = pty
        self.passthrough = passthrough
        self._target = descriptors.copy_of(target)
        self._size = 0
        source, self.entrance = (pty.master, pty.slave) if pty else os.pipe() if source is None else (source, -1)
        os.set_blocking(source, False)
        echo = (*os.pipe(), descriptors.copy_of(passthrough.sink)) if passthrough else ()
        self.fds = [source, _open_tally(), *os.pipe(), *echo]  # In the order of TapFds.

    def info(self) -> TapInfo:
        if self.fds:
            self._size = int.from_bytes(os.pread(TapFds(*self.fds).tally, 8, 0))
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
        source = TapFds(*self.fds).source
        os.set_blocking(source, True)
        with contextlib.suppress(OSError):
            own_processes.spawn_helper(
                ["/bin/sh", "-c", _KEEP_READING], source, self._target if self.passthrough else None
            )

    def close(self) -> None:
        if self.fds:
            self.info()
            if self.pty:
                self.pty.close()
            for fd in (*self.fds, self._target):
                os.close(fd)
            self.fds = []


class Taps:
    """A tape's taps. Streams that share a target share a passthrough, which keeps them in order."""

    def __init__(
        self,
        loop: Loop,
        plan: Plan,
        targets: dict[int, int],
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
            has_pty = wants_pty and (os.isatty(target) or (plan.pty and stream == streams[0]))
            pty = _open_pty(loop, target, carries_keys=stream == STDERR) if has_pty else None
            passthrough = None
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

    def owe_output(self, up_to: Mapping[str, int]) -> bool:
        """Whether recorded output has yet to reach a reader who is still there. `up_to` may bound each stream."""
        working = [passthrough for passthrough in self.passthroughs if not passthrough.has_failed]
        sizes = [(up_to.get(tap.stream, tap.info().size), tap.passthrough in working) for tap in self.all]
        due_bytes = sum(size for size, passes in sizes if passes)
        if self._echo_bytes is not None:
            due_bytes = min(due_bytes, self._echo_bytes - sum(size for size, passes in sizes if not passes))
        return sum(passthrough.passed_bytes for passthrough in working) < due_bytes

    def entrances(self) -> dict[int, int]:
        return entrances_of({tap.stream: tap.entrance for tap in self.all}, self._merges)

    def close_entrances(self) -> None:
        for tap in self.all:
            os.close(tap.entrance)

    def mirror_modes(self) -> None:
        for tap in self.all:
            if tap.pty and tap.fds:
                tap.pty.mirror_modes()

    def match_size(self) -> bool:
        """Whether the terminal's size had changed."""
        return True in [tap.pty.match_size() for tap in self.all if tap.pty and tap.fds]

    def leave_terminal(self) -> None:
        """Stops carrying modes and keys between the ptys and the user's terminal."""
        for tap in self.all:
            if tap.pty and tap.fds:
                tap.pty.close()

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

    def _passthrough_to(self, target: int) -> Passthrough | None:
        found = os.fstat(target)
        return next((one for one in self.passthroughs if os.path.samestat(one.target_stat, found)), None)


def entrances_of(by_stream: dict[str, int], merges: bool) -> dict[int, int]:
    """What the job's descriptors 1 and 2 should be."""
    entrances = {_FD_OF[stream]: entrance for stream, entrance in by_stream.items()}
    return entrances | {2: entrances[1]} if merges else entrances


def _open_pty(loop: Loop, target: int, carries_keys: bool) -> "Pty | None":
    """None if the machine has no pty to give: a pipe will do."""
    from jobtape._runner.terminal import Pty

    try:
        return Pty(loop, target, carries_keys)
    except OSError:
        return None


def _open_tally() -> int:
    if linux.is_available() and hasattr(os, "memfd_create"):  # Some builds of Python lack it.
        with contextlib.suppress(OSError):
            return os.memfd_create("jobtape-tally")
    import tempfile

    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        return descriptors.copy_of(file.fileno())
    return os.open(os.devnull, os.O_RDWR)
