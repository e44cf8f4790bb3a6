"""Lending a batch's tasks the standard streams of whoever started it."""

import contextlib
import os
import stat
from collections.abc import Iterator

from jobtape._base.errors import describe
from jobtape._base.text import say
from jobtape._batch.private.manifest import Assignment, Caller, InputFile
from jobtape._batch.worker.caller_output import OutputSender
from jobtape._schedulers import runs_locally
from jobtape._schedulers.placement import host_name
from jobtape._system import descriptors


def own_input() -> InputFile | None:
    """In the driver of `run --on`: its standard input, unless that is a terminal, a device or an empty pipe."""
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
    """Which of the driver's own descriptors a local launch gets. The first attempt uses up the input.

    A launch has a session of its own, and so no keyboard.
    """
    has_input = caller is not None and is_first and not os.isatty(0)
    has_output = caller is not None and caller.echo_bytes != 0
    return [0] * has_input + [1] * (has_output or leaves_stdout_alone) + [2] * has_output


@contextlib.contextmanager
def callers_streams(given: Assignment, sender: OutputSender | None) -> Iterator[None]:
    """In the worker: within the block, its own descriptors 0, 1 and 2 lead where its tasks' should."""
    caller, fds = given.caller, dict(given.fds)
    if caller and sender and not runs_locally(given.submission.engine):
        if not given.manifest.options.get("no_stdout"):
            fds[1] = sender.open_pipe(1)
        fds[2] = descriptors.copy_of(fds[1]) if 1 in fds and caller.destination.is_shared else sender.open_pipe(2)
    saved = {fd: descriptors.copy_of(fd) for fd in (0, 1, 2)}
    for fd, source in fds.items():
        os.dup2(source, fd)
        os.close(source)
    if sender and (given.submission.number > 1 or sender.is_requeued):
        say(f"this is a new attempt, on {host_name()}; any output so far is from one that failed")
    if 0 not in fds and given.manifest.input_file:
        _open_input(given.manifest.input_file)
    try:
        yield
    finally:
        for fd, source in saved.items():
            os.dup2(source, fd)
            os.close(source)


def _open_input(wanted: InputFile) -> None:
    """If the input cannot be had here, reading it fails. An empty one would pass for the real thing."""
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
