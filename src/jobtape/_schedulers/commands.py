"""Runs a scheduler's commands, and reads the options that a user gives for them."""

import contextlib
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from jobtape._base.errors import Refused, describe
from jobtape._base.text import printable
from jobtape._schedulers.interface import Unanswered

T = TypeVar("T")

_MAX_QUOTE = 400
_MAX_LISTED = 500  # Linux limits one argument to 128 KiB.
_DUE_AT = ContextVar("due_at", default=math.inf)


class CommandResult(NamedTuple):
    program: str
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        """What the command said, in one line that starts with its name."""
        said = one_line(self.err) or one_line(self.out) or f"exit status {self.status}, and no message"
        return said if said.startswith(self.program) else f"{self.program}: {said}"


def require(scheduler: str, *programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise Refused(
                f"{program} is not on PATH; run this on a host that can submit to {scheduler}, "
                f"or add {scheduler}'s bin folder to PATH"
            )


@contextlib.contextmanager
def within(deadline_s: float) -> Iterator[None]:
    """Gives all the commands that this thread runs in the block one deadline."""
    token = _DUE_AT.set(time.monotonic() + deadline_s)
    try:
        yield
    finally:
        _DUE_AT.reset(token)


def time_left_s() -> float:
    return _DUE_AT.get() - time.monotonic()


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    deadline_s: float,
    stdin: str = "",
    folder: str | None = None,
) -> CommandResult:
    """Runs a command in its own session, so that Ctrl-C cannot cut a cancel short and a wrapper is killed whole."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, cwd=folder, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise Unanswered(f"cannot run {command[0]}: {describe(error)}") from None
    with process:
        try:
            out, err = process.communicate(os.fsencode(stdin), min(deadline_s, time_left_s()))
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise Unanswered(f"{command[0]} gave no answer in {deadline_s:g} s") from None
            raise
    return CommandResult(command[0], process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))


def one_line(text: str) -> str:
    lines = dict.fromkeys(" ".join(line.split()) for line in text.splitlines() if line.strip())
    line = printable("; ".join(lines))
    return line if len(line) <= _MAX_QUOTE else f"{line[: _MAX_QUOTE // 2]} … {line[-_MAX_QUOTE // 2 :]}"


def garbled(program: str, text: str) -> Unanswered:
    return Unanswered(f"cannot make sense of {program}'s reply: {one_line(text) or 'it is empty'}")


def in_chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _MAX_LISTED] for start in range(0, len(items), _MAX_LISTED))


def take_option(arguments: Sequence[str], *spellings: str) -> tuple[list[str], list[str]]:
    """Returns an option's values, given as `--long=V`, `--long V`, `-s V` or `-sV`, and the other arguments."""
    joined = [f"{spelling}=" if spelling.startswith("--") else spelling for spelling in spellings]
    values, others, words = [], [], iter(arguments)
    for word in words:
        if word in spellings:
            values.append(next(words, ""))
        elif start := next(filter(word.startswith, joined), None):
            values.append(word.removeprefix(start))
        else:
            others.append(word)
    return values, others
