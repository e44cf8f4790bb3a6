"""Recording this process's own output."""

import contextlib
import io
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Self, Unpack

from msgspec.structs import replace

from jobtape._api.tape import Tape, own_tape
from jobtape._base.errors import Error
from jobtape._base.text import say, storable
from jobtape._base.units import now_us
from jobtape._format.names import STDERR
from jobtape._format.records import FAILED, RAISED, SUCCEEDED, Outcome, Start
from jobtape._recorder.messages import Channel
from jobtape._runner.plan import (
    BeganReply,
    CaptureRequest,
    EndedReply,
    Options,
    Plan,
    ReleaseRequest,
    make_plan,
    next_reply,
)
from jobtape._runner.spawning import line_buffering_variables
from jobtape._system import descriptors, own_processes

_MAX_TRACEBACK_CHARS = 8192


@contextlib.contextmanager
def capture(**options: Unpack[Options]) -> Iterator[Tape]:
    """Records all that this process, its C code and its children write to descriptors 1 and 2.

    Keywords mirror the flags of `jobtape run`. Output still goes where it went before, so an outer
    capture has what an inner one has. The tape has its outcome when the block is left, and has failed if
    an exception left it.
    """
    if options.get("input") or options.get("archive"):
        raise TypeError("capture() stages no inputs; jobtape.stage() does")
    if "time" in options:
        raise TypeError("capture() takes no time limit; jobtape.run() does")
    program = sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-", "-c", "-m") else "python"
    plan = make_plan("capture", sys.orig_argv, program, **options)
    with Redirection(plan, {}) as redirection:
        yield own_tape(plan.config.location, redirection.start)


def failure_with(traceback_text: str) -> Outcome:
    message = storable(traceback_text[-_MAX_TRACEBACK_CHARS:].rstrip())
    return Outcome(FAILED, now_us(), 1, reason=RAISED, message=message)


class _SharedState:
    """The state that all of this process's captures share, since they share its descriptors and one supervisor."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.active: list[Redirection] = []
        self.channels: set[Channel] = set()
        self._supervisor: Channel | None = None
        self._variables_set: dict[str, tuple[str | None, str]] = {}  # Each has its old value, and ours.

    def set_variables(self, variables: dict[str, str]) -> None:
        """Sets variables for the children that are started during a capture."""
        for name, value in variables.items():
            before, ours = self._variables_set.get(name, (None, None))
            self._variables_set[name] = (before if os.environ.get(name) == ours else os.environ.get(name), value)
            os.environ[name] = value

    def restore_environment(self) -> None:
        """Undoes `set_variables`, but leaves alone any variable that the program has changed meanwhile."""
        while self._variables_set:
            name, (before, ours) = self._variables_set.popitem()
            if os.environ.get(name) == ours:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})

    def ask_supervisor(self, request: CaptureRequest, fds: list[int]) -> None:
        if self._supervisor is None or not self._supervisor.send(request, fds):
            if self._supervisor:
                self._supervisor.close()
            self._supervisor, theirs = Channel.pair()
            # A shell starts it and exits, so that it is no child of ours for `os.wait` to wait on.
            command = own_processes.python_command("jobtape._runner.capture_boot")
            launch = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "jobtape", *command]
            null = subprocess.DEVNULL
            subprocess.run(launch, stdin=theirs, stdout=null, stderr=null, start_new_session=True, check=False)
            os.close(theirs)
            self._supervisor.send(request, fds)

    def forget_in_child(self) -> None:
        """Makes a forked child forget its parent's captures. It still writes to their tapes, but cannot end them."""
        for channel in (self._supervisor, *self.channels):
            if channel:
                channel.close()
        self.lock, self.active, self.channels, self._supervisor = threading.RLock(), [], set(), None


class PipedTape:
    """A tape of whatever is written to `entrances`, which are the caller's to close before the block is left.

    Each is keyed by the descriptor that its stream stands for. If `is_own_output`, the streams are
    passed on to those descriptors, and the process is sampled and can be stopped. Set `outcome` to
    overrule what leaving the block would say.
    """

    def __init__(self, plan: Plan, is_own_output: bool = False) -> None:
        self.outcome: Outcome | None = None
        self._is_overlapped = False
        with _shared.lock:
            descriptors.fill_standard_fds()
            self._channel, theirs = Channel.pair()
            try:
                self.start, self.entrances = self._begin(plan, theirs, [1, 2] if is_own_output else [])
            except BaseException:
                self._channel.close()
                raise
            _shared.channels.add(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._channel not in _shared.channels:
            return
        try:
            self._channel.send(ReleaseRequest(self.outcome or _outcome_of_block(error), self._is_overlapped))
            if not isinstance(next_reply(self._channel)[0], EndedReply):
                say(f"the supervisor of {self.start.job}/{self.start.task} was killed, so its tape may be incomplete")
        finally:
            _shared.channels.remove(self._channel)
            self._channel.close()

    def _begin(self, plan: Plan, theirs: int, targets: list[int]) -> tuple[Start, dict[int, int]]:
        try:
            _shared.ask_supervisor(CaptureRequest(plan, os.getpid()), [theirs, *targets])
        finally:
            os.close(theirs)
        answer, fds = next_reply(self._channel)
        if not isinstance(answer, BeganReply):
            raise Error(f"cannot start jobtape's supervisor with {sys.executable}")
        return answer.start, dict(zip(answer.fds, fds, strict=True))


class TextTape(PipedTape):
    """A tape of text that the caller writes, as its stderr. It watches no files and awaits no line."""

    def __init__(self, plan: Plan) -> None:
        start = replace(plan.config.start, streams=[STDERR], awaits_ready=False)
        super().__init__(Plan(replace(plan.config, start=start, watch=None, ready_pattern=None)))

    def write(self, text: str) -> None:
        descriptors.write_all(self.entrances[2], text.encode(errors="backslashreplace"))

    def end(self, outcome: Outcome) -> None:
        os.close(self.entrances[2])
        self.outcome = outcome
        self.__exit__(None, None, None)


class Redirection(PipedTape):
    """A tape of descriptors 1 and 2. `aliases` maps any other descriptor to the one that it should go with."""

    def __init__(self, plan: Plan, aliases: Mapping[int, int]) -> None:
        self._saved: dict[int, int] = {}
        with _shared.lock:
            descriptors.flush_output()
            super().__init__(plan, is_own_output=True)
            for fd, standard in {1: 1, 2: 2, **aliases}.items():
                if standard in self.entrances:
                    self._saved[fd] = descriptors.copy_of(fd)
                    os.dup2(self.entrances[standard], fd)
            if plan.line_buffer:
                _shared.set_variables(line_buffering_variables(os.environ, self.entrances.values()))
            for entrance in self.entrances.values():
                os.close(entrance)
            self._was_line_buffered = _set_line_buffering(True) if plan.line_buffer and 1 in self._saved else None
            _shared.active.append(self)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with _shared.lock:
            if self in _shared.active:
                self._is_overlapped = self is not _shared.active[-1]
                try:
                    descriptors.flush_output()
                finally:
                    self._restore()
        super().__exit__(kind, error, trace)

    def _restore(self) -> None:
        """Puts the descriptors back. Threads may leave in any order, so a later capture may have to do it for us."""
        later = _shared.active[_shared.active.index(self) + 1 :]
        _shared.active.remove(self)
        if not _shared.active:
            _shared.restore_environment()
        for fd, saved in self._saved.items():
            heir = next((redirection for redirection in later if fd in redirection._saved), None)
            if heir:
                os.close(heir._saved[fd])
                heir._saved[fd] = saved
            else:
                os.dup2(saved, fd)
                os.close(saved)
            if fd == 1 and heir:
                heir._was_line_buffered = self._was_line_buffered
            elif fd == 1 and self._was_line_buffered is not None:
                _set_line_buffering(self._was_line_buffered)


def _outcome_of_block(error: BaseException | None) -> Outcome:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return Outcome(FAILED if error.code else SUCCEEDED, now_us(), (error.code or 0) & 0xFF)
    if error is None or isinstance(error, GeneratorExit):
        return Outcome(SUCCEEDED, now_us(), 0)
    return failure_with("".join(traceback.format_exception(error)))


def _set_line_buffering(wanted: bool) -> bool | None:
    """Sets stdout's line buffering. Returns how it was, or None if stdout has no such setting."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(sys.stdout, io.TextIOWrapper):
            was = sys.stdout.line_buffering
            sys.stdout.reconfigure(line_buffering=wanted)
            return was
    return None


_shared = _SharedState()
os.register_at_fork(after_in_child=_shared.forget_in_child)
