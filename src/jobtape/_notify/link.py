"""Starts the notifier that follows a job, and lets it go. This is all that a job's own process does for `--notify`.

The URLs reach the notifier through a pipe, so they are in no command line and no file.
"""

import contextlib
import hashlib
import os
import select
import time
from pathlib import Path

import msgspec

from jobtape._base.settings import Location, NotifyPolicy, state_path
from jobtape._base.text import say
from jobtape._format import keys
from jobtape._format.records import Start
from jobtape._schedulers.placement import find_placement
from jobtape._system import descriptors, host, own_processes

SENDING = b"\0"
"""What a notifier writes when it waits only for a service. Any other output is a complaint for the user."""

SERVICE_GRACE_S = 2.0

_PREPARES_WITHIN_S = 10.0
_PULSE_LASTS_S = 30.0
_NOT_SENT_YET = "the message has not gone yet; `jobtape monitor` sends it if this job ends first"


class Order(msgspec.Struct, frozen=True):
    """What a notifier is to follow. With a `start`, it is inside the job, and speaks for that attempt."""

    location: Location
    store_flag: str
    policy: NotifyPolicy
    job: str
    start: Start | None = None
    has_failed: bool = False


def tag_of(url: str) -> str:
    """Returns what tells a destination from the user's others. It is too short to check a guess at the URL with."""
    return hashlib.sha256(os.fsencode(url)).hexdigest()[:4]


def pulse_paths(location: Location, policy: NotifyPolicy) -> list[str]:
    """Returns the files that a monitor keeps touching while it tells all that a policy asks for."""
    kinds = ("failure", "end") if policy.tells_of_end else ("failure",)
    names = (f"{tag_of(url)} {kind} {location.url}" for url in policy.urls for kind in kinds)
    return [state_path("monitor", f"{keys.key_of(name)}.pulse") for name in names]


def is_monitored(location: Location, policy: NotifyPolicy) -> bool:
    try:
        return all(abs(time.time() - os.stat(path).st_mtime) < _PULSE_LASTS_S for path in pulse_paths(location, policy))
    except OSError:
        return False


class NotifierLink:
    """If no notifier can be started, the user is told, and the job goes on."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._fds: list[int] = []
        try:
            self._fds += os.pipe()
            self._fds += os.pipe()
            theirs, self._orders, self._replies, their_replies = self._fds
            own_processes.spawn_helper(own_processes.python_command("jobtape._notify.notifier"), theirs, their_replies)
            self._close(theirs, their_replies)
            descriptors.write_all(self._orders, msgspec.json.encode(order) + b"\n")
        except OSError as error:
            self._close(*self._fds)
            say(f"cannot start the notifier: {error.strerror}")

    def let_go(self) -> None:
        """Has the notifier look at the job now, and leaves it to go on alone.

        A scheduler or a container kills it once this process has gone, so there it first gets a moment to send,
        unless a monitor is running that will, or an earlier step of the same job has waited in vain.
        """
        if not self._fds:
            return
        with contextlib.suppress(OSError):
            os.write(self._orders, b"\n")  # A forked child of ours may hold the pipe open.
        place, order = find_placement(os.environ), self._order
        waits = (place or os.getpid() == 1) and not is_monitored(order.location, order.policy)
        # The note has the last job that waited in vain on this host.
        note = Path(state_path("monitor", f"{keys.key_of(os.uname().nodename)}.waited"))
        job = str([place and (place.job_id, place.array_index, place.restarts), *map(tag_of, order.policy.urls)])
        waits = waits and not (place and host.read_text(str(note)) == job)
        said = self._wait(note, job) if waits else self._read(0) or b""
        if complaint := said.replace(SENDING, b"").decode(errors="replace").partition("\n")[0]:
            say(complaint)
        self._close(*self._fds)

    def _wait(self, note: Path, job: str) -> bytes:
        """Returns what the notifier says until it has tried each service, or its time is up."""
        said, until = b"", time.monotonic() + _PREPARES_WITHIN_S
        while more := self._read(until - time.monotonic()):
            said += more
            until = time.monotonic() + SERVICE_GRACE_S if SENDING in more else until
        if more is not None or not (said or self._order.has_failed):  # A success may only have awaited other ranks.
            return said
        with contextlib.suppress(OSError):
            os.makedirs(note.parent, 0o700, exist_ok=True)
            note.write_text(job)
        return said + _NOT_SENT_YET.encode() * (SENDING in said)

    def _read(self, timeout_s: float) -> bytes | None:
        """Returns None if nothing comes in time, and no bytes at the end."""
        poll = select.poll()
        poll.register(self._replies, select.POLLIN)
        return os.read(self._replies, 4096) if poll.poll(max(0, timeout_s) * 1000) else None

    def _close(self, *fds: int) -> None:
        for fd in fds:
            self._fds.remove(fd)
            os.close(fd)
