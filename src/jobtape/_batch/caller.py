"""Lending a batch's tasks the standard streams of whoever started it."""

import contextlib
import os
import stat
from collections.abc import Iterator

from jobtape._base import host
from jobtape._base.errors import describe
from jobtape._base.text import say
from jobtape._batch.caller_output import OutputSender
from jobtape._batch.manifest import Assignment, Caller, InputFile
from jobtape._record import descriptors
from jobtape._record.destination import destination_of


def describe_caller(echo_bytes: int | None, engine: str) -> Caller:
    """In the driver of `run --on`. A task on another host can share a file as its input, but not a pipe."""
    descriptors.fill_standard_fds()
    input_file = None if engine == "local" else _input_file()
    if engine != "local" and not input_file and not os.isatty(0) and descriptors.waiting_in(0):
        say(f"the command gets no input, since this one cannot reach {engine}; give it a file, with < FILE")
    return Caller(host.identify(os.getpid()), destination_of(1, 2), echo_bytes, input_file)


def fds_to_lend(caller: Caller | None, leaves_stdout_alone: bool) -> list[int]:
    """Which of the driver's own descriptors a local launch gets. It has a session of its own, and so no keyboard."""
    has_input = caller is not None and not os.isatty(0)
    has_output = caller is not None and caller.echo_bytes != 0
    return [0] * has_input + [1] * (has_output or leaves_stdout_alone) + [2] * has_output


@contextlib.contextmanager
def callers_streams(given: Assignment, sender: OutputSender | None) -> Iterator[None]:
    """In the worker: within the block, its own descriptors 0, 1 and 2 lead where its tasks' should."""
    caller, fds = given.caller, dict(given.fds)
    if caller and sender and given.submission.engine != "local":
        if not given.manifest.options.get("no_stdout"):
            fds[1] = sender.open_pipe(1)
        fds[2] = descriptors.copy_of(fds[1]) if 1 in fds and caller.destination.is_shared else sender.open_pipe(2)
    saved = {fd: descriptors.copy_of(fd) for fd in (0, 1, 2)}
    for fd, source in fds.items():
        os.dup2(source, fd)
        os.close(source)
    if caller and caller.input_file:
        _open_input(caller.input_file)
    try:
        yield
    finally:
        for fd, source in saved.items():
            os.dup2(source, fd)
            os.close(source)


def _input_file() -> InputFile | None:
    with contextlib.suppress(OSError):
        found, path = os.fstat(0), os.readlink(b"/proc/self/fd/0")
        if stat.S_ISREG(found.st_mode) and os.path.samestat(found, os.stat(path)):
            return InputFile(path, os.lseek(0, 0, os.SEEK_CUR), found.st_size, int(found.st_mtime))
    return None


def _open_input(wanted: InputFile) -> None:
    try:
        with open(wanted.path, "rb", buffering=0) as file:
            found = os.fstat(file.fileno())
            if (found.st_size, int(found.st_mtime)) != (wanted.size, wanted.modified_s):
                raise OSError("it is another file there, or has changed")
            file.seek(wanted.offset)
            os.dup2(file.fileno(), 0)
    except OSError as error:
        where = f"{os.fsdecode(wanted.path)} on {host.host_name()}"
        say(f"the command gets no input: cannot read {where}: {describe(error)}")
