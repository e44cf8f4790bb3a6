"""The processes of a job: finding them and ending them."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable

from jobtape._system import host, linux, own_processes
from jobtape._system.host import REF_VARIABLE, Process

_POLL_S = 0.02
_GIVE_UP_KILLING_S = 5.0  # A process that is stuck in the kernel cannot be killed.


class ProcessTree:
    """Some processes and their descendants.

    An orphan is found in two ways. If we adopt orphans, it is a child of ours that is younger than the job, is
    none of our helpers, and that `owns_orphan` claims. Failing that, it has the job's `marker` in its environment.
    """

    def __init__(
        self, known: Iterable[Process], marker: str | None = None, owns_orphan: Callable[[int], bool] = lambda _: False
    ) -> None:
        self._members = {process.pid: process for process in known}
        self._first_born = min((process.born for process in self._members.values()), default=0)
        self._marker = marker
        self._owns_orphan = owns_orphan
        self._seen: set[int] = set()
        self._lock = threading.Lock()
        self._kill_at = float("inf")

    @property
    def members(self) -> list[Process]:
        with self._lock:
            return list(self._members.values())

    def skip_strangers_to(self, earlier: "ProcessTree") -> None:
        """Passes over what an earlier tree of the same process found to be no member. A node may have thousands."""
        with earlier._lock:
            self._seen = earlier._seen - earlier._members.keys()

    def pids(self) -> list[int]:
        """Finds the members as they are now."""
        return self._update()

    def end(self, grace_s: float) -> bool:
        """Sends SIGTERM to each, and SIGKILL to what is left after `grace_s`. Waits, and says whether there were any.

        A nested run's recorder is waited for and not killed: it has a tape to finish, and then ends by itself.
        """
        self.shorten_grace(grace_s)
        _signal_all(at_first := self._update(is_thorough=True), signal.SIGTERM, signal.SIGCONT)
        while pids := self._update() or self._update(is_thorough=True):
            if time.monotonic() > self._kill_at + _GIVE_UP_KILLING_S:
                break
            if time.monotonic() >= self._kill_at:
                _signal_all([pid for pid in pids if not _is_recorder(pid)], signal.SIGKILL)
            time.sleep(_POLL_S)
        return bool(at_first)

    def end_on_a_thread(self, grace_s: float, then: Callable[[], None]) -> None:
        """Ends the tree on another thread, and calls `then` there however that goes."""

        def run() -> None:
            try:
                self.end(grace_s)
            finally:
                then()

        try:
            threading.Thread(target=run, name="ending", daemon=True).start()
        except RuntimeError:  # There is no thread to be had, perhaps because of this very job.
            run()

    def kill_own_session(self) -> None:
        """Sends SIGKILL to the members that are in our session, which spares daemons and recorders."""
        for pid in self._update(is_thorough=True):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == os.getsid(0):
                    os.kill(pid, signal.SIGKILL)

    def shorten_grace(self, grace_s: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)

    def _update(self, is_thorough: bool = False) -> list[int]:
        """Returns the members' pids. Unless thorough it looks only at new ones, since a node may have thousands."""
        with self._lock:
            pids = _all_pids()
            members = {pid: process for pid, process in self._members.items() if host.is_alive(process)}
            new = pids - members.keys() - (set() if is_thorough else self._seen) - {os.getpid()}
            candidates = {pid: found for pid in new if (found := host.look_up(pid)) and not found.has_exited}
            joining = [pid for pid in candidates if self._is_adopted(pid, candidates[pid])]
            joining += [pid for pid in candidates if is_thorough and self._marker and marker_of(pid) == self._marker]
            while joining := joining or [pid for pid, found in candidates.items() if found.parent in members]:
                if candidates.pop(pid := joining.pop(), None):
                    members[pid] = host.identify(pid)
            self._members, self._seen = members, pids
            return list(members)

    def _is_adopted(self, pid: int, found: host.ProcessState) -> bool:
        is_ours = found.parent == os.getpid() and found.born >= self._first_born
        return is_ours and pid not in own_processes.pids and self._owns_orphan(pid)


def marker_of(pid: int) -> str | None:
    """Returns the reference of the attempt that a process belongs to, unless it has cleared its environment."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process(pid).environ().get(REF_VARIABLE)
    return None


def _all_pids() -> set[int]:
    if linux.is_available():
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    import psutil

    return set(psutil.pids())


def _is_recorder(pid: int) -> bool:
    return host.read_text(f"/proc/{pid}/comm").rstrip() == own_processes.RECORDER_NAME


def _signal_all(pids: list[int], *numbers: int) -> None:
    for number in numbers:
        for pid in sorted(pids):
            with contextlib.suppress(OSError):
                os.kill(pid, number)
