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
from collections.abc import Callable, Collection

from jobtape._system import own_processes
from jobtape._system.descriptors import is_readable
from jobtape._system.loop import Loop

RELAYED = own_processes.WARNING_SIGNALS | {signal.SIGTSTP}

_WAIT_FOR_OTHERS_S = 0.05  # A scheduler signals one process after another.
_SAME_SIGNAL_S = 0.002  # `timeout` signals its child and then the group; the kernel would merge the two.
_SIGHTING_LASTS_S = 1.0
_TRIES_TO_START = 4  # A signal kills a witness that has not yet set its traps.

_TRAPS = "".join(f"trap 'echo {number:d}; t=1' {number:d}; " for number in RELAYED)
_WITNESS = _TRAPS + 'echo .; while t=; read x || [ "$t" ]; do [ "$x" ] && echo .; done'


class _SignalWitness:
    """A shell that reports its signals. If it cannot start it sees none, so a signal is doubled and not lost."""

    def __init__(self, loop: Loop, apart: bool) -> None:
        self.pid = -1
        self._loop = loop
        self._apart = apart
        self._seen: list[tuple[int, float]] = []
        self._tries_left = _TRIES_TO_START
        self._start()

    def wait_until_ready(self) -> None:
        while self._answers_owed and is_readable(self._answers, timeout_s=1.0):
            self._read_answers()

    def saw(self, number: int) -> bool:
        """Whether it got this signal just now. Each sighting answers for one signal only."""
        with contextlib.suppress(OSError):
            if self.pid > 0:
                self._answers_owed += os.write(self._questions, b"?\n") > 0
        since = time.monotonic() - _SIGHTING_LASTS_S
        self.wait_until_ready()
        self._seen = [(seen, at) for seen, at in self._seen if at > since]
        sighting = next((sighting for sighting in self._seen if sighting[0] == number), None)
        if sighting:
            self._seen.remove(sighting)
        return sighting is not None

    def stop(self) -> None:
        if self.pid > 0:
            own_processes.end_child(self.pid)
            self._close_pipes()

    def _start(self) -> None:
        theirs_in, self._questions = os.pipe()
        self._answers, theirs_out = os.pipe()
        self._answers_owed = 0
        self._tries_left -= 1
        with contextlib.suppress(OSError):
            self.pid = own_processes.spawn_helper(["/bin/sh", "-c", _WITNESS], theirs_in, theirs_out, self._apart)
            self._answers_owed = 1
            self._loop.on_readable(self._answers, self._read_answers)
        os.close(theirs_in)
        os.close(theirs_out)

    def _read_answers(self) -> None:
        if not is_readable(self._answers):  # `saw` may have read it since the loop looked.
            return
        words = os.read(self._answers, 4096).split()
        self._answers_owed -= words.count(b".")
        self._seen = [*self._seen[-256:], *((int(word), time.monotonic()) for word in words if word.isdigit())]
        if words:
            self._tries_left = _TRIES_TO_START
            return
        self._close_pipes()
        if self._tries_left:
            self._start()

    def _close_pipes(self) -> None:
        self._loop.forget(self._answers)
        os.close(self._answers)
        os.close(self._questions)
        self.pid, self._answers_owed = -1, 0


class SignalRelay:
    """Calls `on_signal` for each signal that we get, and passes it on to those of `pids` that did not get it.

    A job that has left our process group, as `timeout` does, is judged by a second witness that has left it too.
    """

    def __init__(self, loop: Loop, pids: Collection[int], on_signal: Callable[[int], None]) -> None:
        self._ignored = {one for one in own_processes.ENDING_SIGNALS if signal.getsignal(one) is signal.SIG_IGN}
        self.ending_signals = own_processes.ENDING_SIGNALS - self._ignored  # Under `nohup`, SIGHUP is not one.
        self._loop, self._pids, self._on_signal = loop, pids, on_signal
        self._witnesses: list[_SignalWitness] = []
        self._received_at: dict[int, float] = {}

    def start_witnesses(self) -> None:
        """Starts both witnesses. Call this before any job is spawned."""
        self._witnesses = [_SignalWitness(self._loop, apart=False), _SignalWitness(self._loop, apart=True)]

    def wait_for_witnesses(self) -> None:
        for witness in self._witnesses:
            witness.wait_until_ready()

    def stop_witnesses(self) -> None:
        """Ends and reaps them, since the first process of a container may never reap what we leave."""
        while self._witnesses:
            self._witnesses.pop().stop()

    def wait_while(self, is_waiting: Callable[[], bool], on_fatal: Callable[[int], None]) -> None:
        """Runs the loop before `listen`. Ctrl-Z works, and `on_fatal` is given any signal that would kill a job."""

        def look() -> None:
            if is_waiting() and (fatal := signal.sigpending() & own_processes.WARNING_SIGNALS - self._ignored):
                on_fatal(signal.sigwait(fatal))
            elif is_waiting():
                self._loop.call_later(_WAIT_FOR_OTHERS_S, look)

        if is_waiting():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP, signal.SIGURG})
            look()
            self._loop.run_until(lambda: not is_waiting())

    def listen(self, numbers: Collection[int]) -> None:
        """Handles these signals from now on, and passes on any that was held.

        A job that is to inherit which signals we were ignoring must be spawned first.
        """
        held = []
        while pending := signal.sigpending().intersection(numbers):
            held.append(signal.sigwait(pending))
        for number in held:
            for pid in self._pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            for witness in self._witnesses:
                witness.saw(number)  # This uses up its sighting, which would otherwise answer for the next signal.
            self._on_signal(number)
        for number in numbers:
            self._loop.on_signal(number, self._receive)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _receive(self, number: int) -> None:
        if time.monotonic() - self._received_at.get(number, -1) > _SAME_SIGNAL_S:
            self._received_at[number] = time.monotonic()
            self._on_signal(number)
            self._loop.call_later(_WAIT_FOR_OTHERS_S, lambda: self._pass_on(number))

    def _pass_on(self, number: int) -> None:
        if self._witnesses:
            reached_group, reached_others = (witness.saw(number) for witness in self._witnesses)
            for pid in self._pids:
                with contextlib.suppress(OSError):
                    if not (reached_group if os.getpgid(pid) == os.getpgrp() else reached_others):
                        os.kill(pid, number)
