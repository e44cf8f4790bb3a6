"""One tape as its supervisor sees it: its pipes, and what is said about it to and by the recorder."""

import contextlib
import errno
import os
import shlex
import stat
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from jobtape._base.errors import describe
from jobtape._base.settings import default_spool, default_store
from jobtape._base.text import message_line
from jobtape._base.units import format_size
from jobtape._format.records import Outcome, Stop
from jobtape._recorder import messages as m
from jobtape._runner.admission import WAIT_FOR_STORE_S, Admission, admit
from jobtape._runner.monitor import Monitor
from jobtape._runner.passthrough import Passthrough
from jobtape._runner.plan import Destination, Plan, destination_of, fit_plan
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.taps import Taps
from jobtape._spool.root import Spool
from jobtape._system import host, own_processes

WAIT_FOR_READER_S = 2.0

_CHECK_PASSTHROUGH_EVERY_S = 0.01


class Recording:
    """Making one raises, and leaves nothing behind, if the spool or the store is refused.

    `targets` are where descriptors 1 and 2 would have gone, and `destination` is given if they only lead towards it.
    `sources` are the pipes, by stream, of a job that has been started already. If we own the job, it must not outlive
    us. `on_change` is called whenever `is_open`, `is_command_done` or `is_closed` may have become true.
    """

    def __init__(
        self,
        link: RecorderLink,
        plan: Plan,
        targets: Mapping[int, int],
        notify: Callable[[str], None],
        on_stop: Callable[[Stop], None],
        on_change: Callable[[], None],
        owns_job: bool,
        sources: dict[str, int],
        destination: Destination | None,
    ) -> None:
        loop = link.loop
        destination = destination or destination_of(targets[1], targets[2])
        plan = fit_plan(plan, destination)
        self._is_stdout_alone = plan.merge and not destination.is_shared  # Our own words must then stay out of it.
        assert plan.config.start.spool is not None
        self._spool = Spool(os.path.dirname(plan.config.start.spool))
        admission = Admission(plan.config.start.job, plan.config.start.task, True, None)
        if not plan.config.store_was_seen:  # A worker has seen to all this, once for all its tasks.
            self._spool.prepare()
            admission = admit(plan)
            ship_leftovers(self._spool)
        if admission.notice:
            notify(admission.notice)
        supervisor = host.identify(os.getpid())
        self.start = replace(plan.config.start, job=admission.job, task=admission.task, supervisor=supervisor)
        self.is_open = not admission.store_was_seen
        self.has_lost_output = False
        self._loop, self._link, self._plan, self._notify = loop, link, plan, notify
        self._on_stop, self._on_change, self._owns_job = on_stop, on_change, owns_job
        self._config = replace(plan.config, start=self.start, store_was_seen=admission.store_was_seen)
        # `watch` starts no program, so the one that writes its file may be ready already.
        if self._config.watch and self.start.awaits_ready and self.start.kind != "watch":
            from jobtape._recorder.watcher import with_old_contents

            self._config = replace(self._config, watch=with_old_contents(self._config.watch))
        self._lock_fds = self._create_folder()
        self._sent_state: dict[object, m.TapeMessage] = {}
        self.is_muted = self._is_tape_closed = self._has_announced_echo_limit = self._is_command_done = False
        self._is_exit_recorded = False
        self.shipping_problem: str | None = None  # This says why the store lacks the command's exit, while it does.
        self._sizes_at_exit: dict[str, int] = {}
        try:
            self.taps = Taps(loop, plan, targets, self._after_passthrough_fails, on_change, sources)
        except (OSError, RuntimeError):
            self._spool.folder(self.start.id).remove()
            raise
        self.monitor = Monitor(loop, self._report_vitals)
        link.listeners[self.start.id] = self
        self.resend_state()
        loop.call_later(WAIT_FOR_STORE_S, lambda: self.handle(m.Announced(self.start.id)))
        if link.failure:
            self.continue_unrecorded(link.failure)

    @property
    def is_command_done(self) -> bool:
        """Whether all that the command itself wrote has been shipped and passed through, or given up on."""
        if not self._is_command_done and self._is_exit_recorded:
            self._is_command_done = self.is_muted or not self.taps.has_undelivered_output(self._sizes_at_exit)
        return self._is_command_done or self.is_closed

    @property
    def is_closed(self) -> bool:
        """Whether the output of its children is done with too, and none of them can write any more."""
        return self._is_tape_closed and (self.is_muted or self.taps.is_flushed)

    def hurry(self, for_s: float = 0) -> None:
        self._link.send(m.Hurry(self.start.id, for_s))

    def finish(self, outcome: Outcome, linger_s: float, lets_go: bool = False) -> None:
        """Sends the outcome to the recorder. The message `Finish` explains the arguments."""
        self._send_state(m.Finish(self.start.id, outcome, linger_s, lets_go))

    def let_go(self) -> None:
        """Stops recording the children of a command that has ended. They can still write."""
        if isinstance(finish := self._sent_state.get(m.Finish), m.Finish) and not finish.lets_go:
            self.finish(finish.outcome, 0, lets_go=True)

    def mute(self) -> None:
        """Stops waiting for whoever reads the output."""
        self.is_muted = True
        self._send_state(m.Mute(self.start.id))
        self._on_change()

    def mute_soon(self) -> None:
        self._loop.call_later(WAIT_FOR_READER_S, self.mute)

    def check_passthrough(self) -> None:
        """Warns if the reader lacks some of the output. Call it when we will wait no longer."""
        if (self.is_muted or not self.is_command_done) and self.taps.has_undelivered_output(self._sizes_at_exit):
            self.has_lost_output = True
            self._notify(f"gave up waiting for the output to be read, so it is cut short; see: {self._logs_command()}")

    def resend_state(self) -> None:
        taps, marker = self.taps.all, self.start.ref if self._owns_job else None
        opening = m.Open(self.start.id, self._config, [tap.info() for tap in taps], self._plan.echo_bytes, marker)
        self._link.send(opening, [*(fd for tap in taps for fd in tap.fds), *self._lock_fds])
        for message in self._sent_state.values():
            self._link.send(message)

    def handle(self, message: m.TapeMessage) -> None:
        match message:
            case m.Announced():
                self.is_open = True
            case m.Notice():
                self._notify(message.text)
            case m.StopAsked():
                self._on_stop(message.stop)
            case m.EchoLimitReached():
                self._announce_echo_limit()
            case m.StreamEnded():
                self.taps.close(message.stream, message.is_left_behind)
            case m.CaughtUp():
                self._sizes_at_exit = self._sizes_at_exit or message.sizes
            case m.ExitShipped():
                if message.problem:
                    self._notify(f"{message.problem}; the tape waits in {self.start.spool} on {self.start.host}")
                self._is_exit_recorded, self.shipping_problem = True, message.problem
                self._await_passthrough()
            case m.Closed():
                self._close(message.problem)
        self._on_change()

    def continue_unrecorded(self, why: str) -> None:
        self._notify(f"{why}; the job goes on, unrecorded")
        self.is_open = True
        for tap in self.taps.all:
            self.taps.close(tap.stream, is_left_behind=True)
        self._close(None)
        self._on_change()

    def _create_folder(self) -> list[int]:
        try:
            return [self._spool.folder(self.start.id).create(self._config)]
        except OSError as error:
            self._notify(f"cannot write the spool {self._spool.path}: {describe(error)}; recording through memory")
            return []

    def _send_state(self, message: m.TapeMessage) -> None:
        """Sends a message, and keeps the last of its kind for any later recorder."""
        self._sent_state[message if isinstance(message, m.HangUp) else type(message)] = message
        self._link.send(message)

    def _report_vitals(self) -> None:
        self._send_state(m.VitalsUpdate(self.start.id, self.monitor.vitals(), self.monitor.tree.members))

    def _after_passthrough_fails(self, passthrough: Passthrough, error: OSError) -> None:
        if isinstance(error, ConnectionError):
            for tap in self.taps.all:
                if tap.passthrough is passthrough:
                    tap.hang_up()
                    self._send_state(m.HangUp(self.start.id, tap.stream))
        elif error.errno != errno.EIO or stat.S_ISREG(passthrough.target_stat.st_mode):  # A closed terminal gives EIO.
            self.has_lost_output = True
            streams = " and ".join(passthrough.streams)
            self._notify(f"cannot pass {streams} through: {describe(error)}; see: {self._logs_command()}")

    def _announce_echo_limit(self) -> None:
        if self._has_announced_echo_limit:
            return
        self._has_announced_echo_limit = True
        text = f"output passed {format_size(self._plan.echo_bytes or 0)}; for the rest: {self._logs_command()} -f"
        passthrough = self.taps.all[-1].passthrough
        if self._is_stdout_alone or not passthrough or not passthrough.inject(b"\n" + message_line(text)):
            self._notify(text)

    def _logs_command(self) -> str:
        url = self._config.location.url
        store = [] if url == default_store() else ["--store", url]
        return shlex.join(["jobtape", "logs", f"{self.start.job}/{self.start.task}", *store])

    def _await_passthrough(self) -> None:
        if self.is_command_done:
            self._on_change()
        else:
            self._loop.call_later(_CHECK_PASSTHROUGH_EVERY_S, self._await_passthrough)

    def _close(self, problem: str | None) -> None:
        self._is_tape_closed = True
        for tap in self.taps.all:
            self.taps.close(tap.stream, is_left_behind=False)
        del self._link.listeners[self.start.id]
        for fd in self._lock_fds:
            os.close(fd)
        if problem and self._spool.folder(self.start.id).is_whole():
            spool = [] if self._spool.path == default_spool() else ["--spool", self._spool.path]
            ship = shlex.join(["jobtape", "ship", *spool])
            self._notify(f"{problem}; the tape is kept in {self.start.spool} on {self.start.host}; to send it: {ship}")
        elif problem:
            self._notify(f"{problem}, and neither can the spool be written; what was not shipped is lost")


def ship_leftovers(spool: Spool) -> None:
    """Ships what dead processes left, from one background process however many ranks start on this node at once."""
    if spool.leftovers() and (lock := spool.take_lock()) is not None:
        with contextlib.suppress(OSError):
            os.set_inheritable(lock, True)
            own_processes.spawn_helper(
                own_processes.python_command("jobtape._recorder.salvage", spool.path, str(lock)), stdin=None
            )
        os.close(lock)
