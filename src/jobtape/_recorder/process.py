"""The recorder process, which serves any number of tapes in one loop. Its supervisor is on standard input."""

import os
import signal
from typing import NoReturn

from jobtape._recorder import messages as m
from jobtape._recorder.messages import Channel
from jobtape._recorder.open_tape import OpenTape
from jobtape._recorder.pump import ReadBatcher
from jobtape._system import descriptors, own_processes
from jobtape._system.host import allow_open_files
from jobtape._system.loop import Loop
from jobtape._system.own_processes import prepare_own_process


class Recorder:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = Loop()
        self._batcher = ReadBatcher()
        self._tapes: dict[str, OpenTape] = {}
        self._is_orphan = False

    def run(self) -> None:
        for number in own_processes.WARNING_SIGNALS:
            self._loop.on_signal(number, self._hurry)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # A supervisor that is starting up has them blocked.
        self._loop.on_readable(self._channel.fd, self._receive)
        self._loop.run_until(lambda: self._is_orphan and not self._tapes)

    def _receive(self) -> None:
        message, fds = self._channel.receive()
        if message is None:
            self._loop.forget(self._channel.fd)
            self._is_orphan = True
            for tape in list(self._tapes.values()):
                tape.after_supervisor_dies()
        elif isinstance(message, m.Open):
            self._tapes[message.id] = OpenTape(self._loop, message, fds, self._batcher, self._report)
        elif not isinstance(message, m.TapeMessage):
            self._channel.send(m.Ping())
        elif message.id in self._tapes:
            self._tapes[message.id].handle(message)

    def _report(self, message: m.TapeMessage) -> None:
        if isinstance(message, m.Closed):
            del self._tapes[message.id]
        self._channel.send(message)

    def _hurry(self, _: int) -> None:
        """Ships every tape now, since a scheduler signals every process and SIGKILL is not far behind."""
        for attempt_id, tape in self._tapes.items():
            tape.handle(m.Hurry(attempt_id, m.HURRY_AFTER_WARNING_S))


def main() -> NoReturn:
    channel = Channel(descriptors.copy_of(0))
    descriptors.point_at_null(0)
    prepare_own_process(own_processes.RECORDER_NAME)
    allow_open_files()
    try:
        Recorder(channel).run()
    except Exception as error:
        import traceback

        where = traceback.extract_tb(error.__traceback__)[-1]
        channel.send(m.Crashed(f"{error!r} at {os.path.basename(where.filename)}:{where.lineno}"))
    os._exit(0)  # A shipping thread may be stuck in a store that hangs.
