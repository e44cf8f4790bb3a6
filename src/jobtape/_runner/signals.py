"""Passing signals on to the job, neither lost nor doubled.

The job stays in our process group, or pagers and Ctrl-C in shell loops would break. So a signal sent
to the group, or by a scheduler to every process, reaches the job without us, and only one sent to us
alone must be passed on. Nothing in a signal says which it was. So we keep a witness, a shell that
reports what it gets, and pass on what the witness did not get.

Until the job exists, signals are held blocked. It cannot have got those, whatever the witness saw.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

from jobtape._system import own_processes
from jobtape._system.descriptors import is_readable
from jobtape._system.loop import Loop

RELAYED = own_processes.WARNING_SIGNALS | {signal.SIGTSTP}

WAIT_FOR_OTHERS_S = 0.05  # A scheduler signals one process after another.
_SAME_SIGNAL_S = 0.002  # `timeout` signals its child and then the group; the kernel would merge the two.
_TESTIMONY_HOLDS_S = 1.0
_TRIES_TO_START = 4  # A signal kills a witness that has not yet set its traps.

_TRAPS = "".join(f"trap 'echo {number:d}; t=1' {number:d}; " for number in RELAYED)
_WITNESS = _TRAPS + 'echo .; while t=; read x || [ "$t" ]; do [ "$x" ] && echo .; done'


class Witness:
    """If it cannot be started it has seen nothing, and a signal is doubled sooner than lost."""

    def __init__(self, loop: Loop, apart: bool) -> None:
        self.pid = -1
        self._loop = loop
        self._apart = apart
        self._seen: list[tuple[int, float]] = []
        self._tries_left = _TRIES_TO_START
        self._start()

    def wait_until_ready(self) -> None:
        while self._answers_owed and is_readable(self._answers, 1.0):
            self._listen()

    def saw(self, number: int) -> bool:
        """Whether it got this signal just now. Each sighting answers for one signal only."""
        with contextlib.suppress(OSError):
            if self.pid > 0:
                self._answers_owed += os.write(self._questions, b"?\n") > 0
        since = time.monotonic() - _TESTIMONY_HOLDS_S
        self.wait_until_ready()
        self._seen = [(seen, at) for seen, at in self._seen if at > since]
        sighting = next((sighting for sighting in self._seen if sighting[0] == number), None)
        if sighting:
            self._seen.remove(sighting)
        return sighting is not None

    def dismiss(self) -> None:
        if self.pid > 0:
            own_processes.end_child(self.pid)
            self._let_go()

    def _start(self) -> None:
        theirs_in, self._questions = os.pipe()
        self._answers, theirs_out = os.pipe()
        self._answers_owed = 0
        self._tries_left -= 1
        with contextlib.suppress(OSError):
            self.pid = own_processes.spawn_helper(["/bin/sh", "-c", _WITNESS], theirs_in, theirs_out, self._apart)
            self._answers_owed = 1
            self._loop.on_readable(self._answers, self._listen)
        os.close(theirs_in)
        os.close(theirs_out)

    def _listen(self) -> None:
        if not is_readable(self._answers):  # `saw` may have read it since the loop looked.
            return
        words = os.read(self._answers, 4096).split()
        self._answers_owed -= words.count(b".")
        self._seen = [*self._seen[-256:], *((int(word), time.monotonic()) for word in words if word.isdigit())]
        if words:
            self._tries_left = _TRIES_TO_START
            return
        self._let_go()
        if self._tries_left:
            self._start()

    def _let_go(self) -> None:
        self._loop.forget(self._answers)
        os.close(self._answers)
        os.close(self._questions)
        self.pid, self._answers_owed = -1, 0


class SignalRelay:
    """A job that has left our group, as `timeout` does, is judged by a witness that has left it too."""

    def __init__(self, loop: Loop, on_signal: Callable[[int], None]) -> None:
        self.job_pid: int | None = None
        self.witnesses = (Witness(loop, apart=False), Witness(loop, apart=True))
        self.ignored = {number for number in own_processes.ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_IGN}
        self._loop = loop
        self._on_signal = on_signal
        self._received_at: dict[int, float] = {}

    def wait_until_ready(self) -> None:
        for witness in self.witnesses:
            witness.wait_until_ready()

    def listen(self) -> None:
        """For right after the spawn: the job has inherited what we were ignoring, and now gets what was held."""
        held = []
        while pending := signal.sigpending() & RELAYED:
            held.append(signal.sigwait(pending))
        for number in held:
            if self.job_pid is not None:
                with contextlib.suppress(OSError):
                    os.kill(self.job_pid, number)
            for witness in self.witnesses:
                witness.saw(number)  # Or its sighting would answer for the next one.
            self._on_signal(number)
        for number in RELAYED:
            self._loop.on_signal(number, self._receive)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    @contextlib.contextmanager
    def before_the_job(self, on_fatal: Callable[[int], None]) -> Iterator[None]:
        """For a long wait with signals held. Tells of one that would have killed the job, and lets Ctrl-Z work."""

        def look() -> None:
            if is_waiting and (fatal := signal.sigpending() & own_processes.WARNING_SIGNALS - self.ignored):
                on_fatal(signal.sigwait(fatal))
            elif is_waiting:
                self._loop.call_later(WAIT_FOR_OTHERS_S, look)

        is_waiting, held = True, signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP, signal.SIGURG})
        look()
        yield
        is_waiting = False
        signal.pthread_sigmask(signal.SIG_SETMASK, held)

    def close(self) -> None:
        """The first process of a container may never reap what we leave."""
        for witness in self.witnesses:
            witness.dismiss()

    def _receive(self, number: int) -> None:
        if time.monotonic() - self._received_at.get(number, -1) > _SAME_SIGNAL_S:
            self._received_at[number] = time.monotonic()
            self._loop.call_later(WAIT_FOR_OTHERS_S, lambda: self._pass_on(number))
            self._on_signal(number)

    def _pass_on(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if self.job_pid is not None:
                inside, apart = (witness.saw(number) for witness in self.witnesses)
                if not (inside if os.getpgid(self.job_pid) == os.getpgrp() else apart):
                    os.kill(self.job_pid, number)
