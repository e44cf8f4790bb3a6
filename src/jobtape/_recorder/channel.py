"""Typed messages, with descriptors, between two of our processes."""

import _socket as socket  # All that we need, and `socket` spends 2% of `run -- true` on making enums.
import os
import struct
from collections.abc import Sequence
from contextlib import closing
from typing import Self

import msgspec

from jobtape._recorder.messages import Message
from jobtape._system.descriptors import copy_of

_MAX_FDS = 32
_LENGTH_BYTES = 4
_FD = struct.Struct("i")


class Channel:
    """One end of a socket pair. Any subclass of Message that the receiver has imported can be sent."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.settimeout(None)  # The program that we are in may have set a default.
        self.fd = fd

    @classmethod
    def pair(cls) -> tuple[Self, int]:
        """A channel, and the descriptor of its other end. Neither takes the place of a closed 0, 1 or 2."""
        ours, theirs = socket.socketpair()
        with closing(ours), closing(theirs):
            theirs.settimeout(None)
            return cls(copy_of(ours.fileno())), copy_of(theirs.fileno())

    def give_up_after(self, timeout_s: float) -> None:
        self._socket.settimeout(timeout_s)

    def send(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """False if the other end has gone."""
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
        """The next message and its descriptors. The message is None once the other end has gone."""
        fds: list[int] = []
        try:
            head, rights, _, _ = self._socket.recvmsg(_LENGTH_BYTES, socket.CMSG_LEN(_MAX_FDS * _FD.size))
            fds = [fd for _, _, packed in rights for (fd,) in _FD.iter_unpack(packed)]
            for fd in fds:
                os.set_inheritable(fd, False)
            body = self._read(int.from_bytes(head + self._read(_LENGTH_BYTES - len(head))))
        except (OSError, EOFError):
            for fd in fds:
                os.close(fd)
            return None, []
        name, fields = msgspec.msgpack.decode(body)
        return msgspec.convert(fields, _kinds(Message)[name]), fds

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data


def _kinds(base: type[Message]) -> dict[str, type[Message]]:
    kinds = {base.__name__: base}
    for subclass in base.__subclasses__():
        kinds |= _kinds(subclass)
    return kinds
