"""The messages between a supervisor and its recorder, and the channel that carries any of jobtape's messages.

Both ends are one release, so none of this is format. A supervisor keeps the last message of each kind about a tape,
and sends them all again to a new recorder. So each message to a recorder must be safe to handle twice.
"""

import _socket as socket  # It has all that we need, and `socket` spends 2% of `run -- true` on making enums.
import os
import struct
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple, Self

import msgspec

from jobtape._format.looks import Look
from jobtape._format.records import Outcome, ResourceUsage, Stop
from jobtape._spool.folder import RecordingConfig
from jobtape._system.descriptors import close_all, copy_of, set_inheritable
from jobtape._system.host import Process

HURRY_AFTER_WARNING_S = 60.0
_MAX_FDS = 32
_LENGTH_BYTES = 4
_FD = struct.Struct("i")


class Message(msgspec.Struct, frozen=True):
    pass


class TapeMessage(Message, frozen=True):
    id: str


class TapFds(NamedTuple):
    """The descriptors of one tap. `size_file` holds the stream's size. The last three are -1 with no pass-through."""

    source: int
    size_file: int
    relay_out: int
    relay_in: int
    echo_out: int = -1
    echo_in: int = -1
    sink: int = -1


class TapInfo(msgspec.Struct, frozen=True):
    """`size` is how many bytes earlier recorders took from this tap."""

    stream: str
    is_pty: bool
    size: int
    fd_count: int


# From a supervisor to its recorder.


class Open(TapeMessage, frozen=True):
    """Opens a tape. It comes with each tap's descriptors, and then the spool lock if there is one.

    `marker` is in the environment of a job that must not outlive its supervisor. `is_again` if an earlier
    recorder has had the tape.
    """

    config: RecordingConfig
    taps: list[TapInfo]
    echo_bytes: int | None
    marker: str | None
    is_again: bool
    stall_s: float | None = None


class UsageUpdate(TapeMessage, frozen=True):
    vitals: ResourceUsage
    processes: list[Process]


class Looked(TapeMessage, frozen=True):
    look: Look


class ShipNow(TapeMessage, frozen=True):
    """Asks the recorder to ship now, and to keep shipping promptly for a while."""

    for_s: float


class HangUp(TapeMessage, frozen=True):
    """Nobody reads this stream's pass-through any more, and the job should find that out."""

    stream: str


class Mute(TapeMessage, frozen=True):
    """Asks the recorder to stop passing output through."""


class Finish(TapeMessage, frozen=True):
    """The command has ended. Its children have `linger_s` to close its streams before the exit is recorded.

    Those that hold one for longer are still recorded, unless `lets_go`.
    """

    outcome: Outcome
    linger_s: float
    lets_go: bool = False


class Ping(Message, frozen=True):
    """A recorder answers with the same."""


# From a recorder to its supervisor.


class Announced(TapeMessage, frozen=True):
    """The first try at making the tape known in the store is over."""


class Notice(TapeMessage, frozen=True):
    text: str


class StopAsked(TapeMessage, frozen=True):
    stop: Stop


class LookAsked(TapeMessage, frozen=True):
    trigger: str
    request: str


class Stalled(TapeMessage, frozen=True):
    """There has been no output for the length of `--stall`. This is repeated for as long as there is none."""

    since_us: int


class EchoLimitReached(TapeMessage, frozen=True):
    pass


class StreamEnded(TapeMessage, frozen=True):
    """The recorder has let go of a tap. If it `is_left_behind`, some process can still write to it."""

    stream: str
    is_left_behind: bool


class ExitShipped(TapeMessage, frozen=True):
    """The command's children keep its tape open. The store has its exit, or else `problem` says why not yet."""

    problem: str | None


class CaughtUp(TapeMessage, frozen=True):
    """This comes before ExitShipped. Each stream had this size once the command's own output had been read."""

    sizes: dict[str, int]


class Closed(TapeMessage, frozen=True):
    """The store has the whole tape, or else `problem` says why the spool is kept."""

    problem: str | None
    was_removed: bool = False
    is_unanswered: bool = False


class Crashed(Message, frozen=True):
    text: str


class Channel:
    """One end of a socket pair. Any subclass of Message that the receiver has imported can be sent."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.settimeout(None)  # The program that we are in may have set a default.
        self.fd = fd

    @classmethod
    def pair(cls) -> tuple[Self, int]:
        """Returns a channel and the descriptor of its other end. Neither takes the place of a closed 0, 1 or 2."""
        ours, theirs = socket.socketpair()
        with closing(ours), closing(theirs):
            theirs.settimeout(None)
            return cls(copy_of(ours.fileno())), copy_of(theirs.fileno())

    def give_up_after(self, timeout_s: float) -> None:
        self._socket.settimeout(timeout_s)

    def send(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Returns False if the other end has gone."""
        body = msgspec.msgpack.encode((type(message).__name__, message))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, b"".join(map(_FD.pack, fds)))] if fds else []
        quietly = getattr(socket, "MSG_NOSIGNAL", 0)
        try:
            self._socket.sendmsg([len(body).to_bytes(_LENGTH_BYTES)], rights, quietly)
            self._socket.sendall(body, quietly)
        except OSError:
            return False
        return True

    def receive(self) -> tuple[Message | None, list[int]]:
        """Returns the next message and its descriptors. The message is None once the other end has gone."""
        fds: list[int] = []
        try:
            head, rights, _, _ = self._socket.recvmsg(_LENGTH_BYTES, socket.CMSG_LEN(_MAX_FDS * _FD.size))
            fds = [fd for _, _, packed in rights for (fd,) in _FD.iter_unpack(packed)]
            set_inheritable(fds, False)
            body = self._read(int.from_bytes(head + self._read(_LENGTH_BYTES - len(head))))
        except (OSError, EOFError):
            close_all(fds)
            return None, []
        name, fields = msgspec.msgpack.decode(body)
        return msgspec.convert(fields, _message_classes(Message)[name]), fds

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data


def _message_classes(base: type[Message]) -> dict[str, type[Message]]:
    kinds = {base.__name__: base}
    for subclass in base.__subclasses__():
        kinds |= _message_classes(subclass)
    return kinds
