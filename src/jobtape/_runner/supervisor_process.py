"""The supervisor of one command, in a process of its own: for `jobtape.run` and for `run -d`."""

import os
import sys
from typing import NoReturn

from jobtape._base.errors import Error
from jobtape._recorder.channel import Channel
from jobtape._runner.outcomes import EXIT_OWN_FAILURE
from jobtape._runner.requests import Began, Ended, Run, Told, report_failure
from jobtape._runner.supervisor import Supervisor
from jobtape._system.own_processes import prepare_own_process


def main() -> NoReturn:
    channel = Channel(int(sys.argv[1]))
    request, _ = channel.receive()
    if not isinstance(request, Run) or (request.detach and os.fork()):
        os._exit(0)
    prepare_own_process("jobtape")
    has_begun = False

    def tell(text: str) -> None:
        channel.send(Told(text))

    def begin() -> None:
        nonlocal has_begun
        has_begun = True
        channel.send(Began(supervisor.start))

    try:
        supervisor = Supervisor(request.plan, tell)
    except (Error, OSError) as error:
        report_failure(channel, error)
        os._exit(EXIT_OWN_FAILURE)
    status = supervisor.run([os.fsdecode(word) for word in request.command], begin)
    channel.send(Ended(status, None if has_begun else supervisor.start))
    os._exit(0)
