"""`jobtape.run`, which records a command from Python."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from jobtape._api.tape import Tape, own_tape
from jobtape._base.errors import Error, InvalidArgument
from jobtape._format.records import Start
from jobtape._recorder.messages import Channel
from jobtape._runner.plan import BeganReply, EndedReply, Options, Path, Plan, RunRequest, make_plan, next_reply
from jobtape._system import descriptors, own_processes

if TYPE_CHECKING:
    from jobtape._batch.client import RecordingAndEngineOptions


def run(
    command: Sequence[Path], *, detach: bool | None = False, **options: "Unpack[RecordingAndEngineOptions]"
) -> Tape:
    """Records a command, as `jobtape run` does, and returns its tape. Keywords mirror the flags.

    It waits for the command to end, unless `detach`. A command that fails or cannot start raises
    nothing: its tape says so. If this call is interrupted, the command is ended and its tape finished.
    With `on`, an engine places it, and the tape is that of its last attempt.
    """
    if isinstance(command, str | bytes) or not command:
        raise InvalidArgument(f"the command must be a list of words, such as ['make', 'all'], not {command!r}")
    words = [os.fsdecode(word) for word in command]
    if any("\0" in word for word in words):
        raise InvalidArgument("a command cannot hold a NUL character")
    given: dict[str, Any] = dict(options)
    if given.keys() - {*Options.__annotations__, "time"}:
        from jobtape._batch.client import SubmitOptions, run_single_task

        if given.get("on") is not None:
            return Tape(run_single_task(words, bool(detach), given))
        for name in SubmitOptions.__annotations__:
            if name != "time" and given.pop(name, None) is not None:
                raise InvalidArgument(f"{name} is for an engine; add on, as in on='local'")
    if given.get("time") == "auto":
        from jobtape._batch.auto_limits import with_auto_limits

        given = with_auto_limits(given, words)
    plan = make_plan("run", words, words[0], **given)
    start, _ = run_in_new_process(plan, words, bool(detach))
    return own_tape(plan.config.location, start)


def run_in_new_process(plan: Plan, command: Sequence[str], detach: bool) -> tuple[Start, int]:
    """Supervises in another process, and returns the tape's start and the status so far.

    A supervisor takes over its process's signals and children, so it cannot share the caller's.
    """
    descriptors.flush_output()
    channel, theirs = Channel.pair()
    null = subprocess.DEVNULL if detach else None
    with contextlib.closing(channel):
        try:
            supervisor = subprocess.Popen(
                own_processes.python_command("jobtape._runner.command_supervisor", str(theirs)),
                pass_fds=[theirs],
                stdin=null,
                stdout=null if "stdout" in plan.config.start.streams else None,
                stderr=null,
                start_new_session=detach,
            )
        finally:
            os.close(theirs)
        try:
            channel.send(RunRequest(plan, [os.fsencode(word) for word in command], detach))
            return _await_end(channel, detach)
        except BaseException as error:
            _end_supervisor(supervisor, is_signalled=isinstance(error, KeyboardInterrupt))
            raise
        finally:
            supervisor.wait()


def _await_end(channel: Channel, detach: bool) -> tuple[Start, int]:
    first, _ = next_reply(channel)
    if isinstance(first, EndedReply) and first.start:
        return first.start, first.status
    if not isinstance(first, BeganReply):
        raise Error("jobtape's supervisor ended before it had started the command")
    last, _ = (None, []) if detach else next_reply(channel)
    return first.start, last.status if isinstance(last, EndedReply) else 0


def _end_supervisor(supervisor: "subprocess.Popen[bytes]", is_signalled: bool) -> None:
    """Kills the supervisor. After Ctrl-C, which has reached the command too, it first gives that time to act."""
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.wait(5 if is_signalled else 0)
    finally:
        supervisor.kill()  # Its recorder then ends the command and finishes the tape.
