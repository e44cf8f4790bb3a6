"""The messages between a Python program, or `run -d`, and a supervisor that runs in another process."""

from jobtape._base import errors
from jobtape._base.text import say
from jobtape._format.records import Outcome, Start
from jobtape._recorder.messages import Channel, Message
from jobtape._runner.plan import Plan


class RunRequest(Message, frozen=True):
    plan: Plan
    command: list[bytes]
    detach: bool


class CaptureRequest(Message, frozen=True):
    """This request comes with a channel for this capture alone, and the caller's descriptors 1 and 2."""

    plan: Plan
    pid: int
    cpu_s: float


class ReleaseRequest(Message, frozen=True):
    """A capture `is_overlapped` if one that another thread began later still passes its output through this one."""

    outcome: Outcome
    is_overlapped: bool


class BeganReply(Message, frozen=True):
    """For a capture, this reply comes with the descriptor that each of `fds` should become."""

    start: Start
    fds: tuple[int, ...] = ()


class NoticeReply(Message, frozen=True):
    text: str


class ErrorReply(Message, frozen=True):
    kind: str
    text: str


class EndedReply(Message, frozen=True):
    """A command's end comes with its `start`, since no other reply has it if the command could not be started."""

    status: int = 0
    start: Start | None = None


def report_failure(channel: Channel, error: Exception) -> None:
    kind = type(error).__name__
    channel.send(ErrorReply(kind if hasattr(errors, kind) else "Error", errors.describe(error)))


def next_reply(channel: Channel) -> tuple[Message | None, list[int]]:
    """Prints the supervisor's notices on the way, and raises its errors as our own."""
    while isinstance((answer := channel.receive())[0], NoticeReply):
        say(answer[0].text)
    if isinstance(answer[0], ErrorReply):
        raise getattr(errors, answer[0].kind)(answer[0].text)
    return answer
