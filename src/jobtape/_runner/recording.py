"""A supervisor's side of recording: its link to the recorder, and each tape from its naming to its close."""

import contextlib
import errno
import os
import shlex
import stat
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from jobtape._base.errors import describe
from jobtape._base.settings import default_spool, default_store
from jobtape._base.text import message_line
from jobtape._base.units import format_size, now_us
from jobtape._format.looks import Look
from jobtape._format.records import Outcome, Stop
from jobtape._recorder import messages as m
from jobtape._recorder.messages import Channel
from jobtape._runner.admission import WAIT_FOR_STORE_S, admit
from jobtape._runner.monitor import Monitor
from jobtape._runner.plan import Destination, Plan, destination_of, fit_plan
from jobtape._runner.taps import Passthrough, Taps
from jobtape._spool.folder import Spool
from jobtape._system import descriptors, host, own_processes
from jobtape._system.loop import Loop
from jobtape._system.own_processes import python_command, spawn_helper

_PING_EVERY_S = 2.5
_PINGS_MISSED_IF_HUNG = 2  # A hung recorder therefore holds the job for 7.5 s at most.
_PINGS_MISSED_IF_LOADING = 24  # Python may be loading from a slow file system.
_CRASHES_TOLERATED = 3
_FAILING_TO_LOAD_S = 5.0
_KILLED_WHILE_LOADING_S = 60.0

WAIT_FOR_READER_S = 2.0

_CHECK_PASSTHROUGH_EVERY_S = 0.01


class RecorderLink:
    """A supervisor's connection to its recorder. It starts one, and another whenever that one dies or hangs.

    Make it before any thread or store client exists, since the first recorder is a fork.
    """

    def __init__(self, loop: Loop) -> None:
        self.recordings: dict[str, Recording] = {}
        self.failure: str | None = None
        self.loop = loop
        self._crashes: list[str] = []
        self._first_load_at: float | None = None
        self._channel, theirs = Channel.pair()
        self.pid = os.fork()
        if self.pid == 0:
            _become_recorder(theirs)
        own_processes.pids.add(self.pid)
        self._attach(theirs)
        loop.call_later(_PING_EVERY_S, self._ping)

    def send(self, message: m.Message, fds: Sequence[int] = ()) -> None:
        if self.failure is None and not self._channel.send(message, fds):
            own_processes.kill_child(self.pid)  # Half a message may have gone, so only a new recorder will do.

    def close(self) -> None:
        """Ends the recorder. Call it only when no tape is open."""
        if self.failure is None:
            own_processes.end_child(self.pid)

    def _attach(self, theirs: int) -> None:
        os.close(theirs)
        self._pings_missed = 0
        self._channel.give_up_after(_PING_EVERY_S * _PINGS_MISSED_IF_HUNG)
        self.loop.on_readable(self._channel.fd, self._receive)

    def _receive(self) -> None:
        message, _ = self._channel.receive()
        if message is None:
            self._replace()
            return
        self._pings_missed, self._first_load_at = 0, None
        if isinstance(message, m.Crashed):
            self._crashes.append(message.text)
        elif isinstance(message, m.TapeMessage) and (recording := self.recordings.get(message.id)):
            recording.handle(message)

    def _replace(self) -> None:
        self.loop.forget(self._channel.fd)
        self._channel.close()
        self._first_load_at = self._first_load_at or time.monotonic()
        has_failed = False
        with contextlib.suppress(ChildProcessError):
            has_failed = os.WIFEXITED(os.waitpid(self.pid, 0)[1])
        if len(self._crashes) >= _CRASHES_TOLERATED:
            self._give_up(f"the recorder keeps failing: {self._crashes[-1]}")
        else:
            self._spawn(_FAILING_TO_LOAD_S if has_failed else _KILLED_WHILE_LOADING_S)

    def _spawn(self, patience_s: float = _FAILING_TO_LOAD_S) -> None:
        if self._first_load_at and time.monotonic() > self._first_load_at + patience_s:
            self._give_up("the recorder died, and no other could be started")
            return
        self._channel, theirs = Channel.pair()
        try:
            self.pid = spawn_helper(python_command("jobtape._recorder.process"), stdin=theirs)
        except OSError:
            os.close(theirs)
            self._channel.close()
            self.pid = -1
            self.loop.call_later(0.1, self._spawn)
            return
        self._attach(theirs)
        self.send(m.Ping())
        for recording in self.recordings.values():
            recording.resend_state()

    def _give_up(self, why: str) -> None:
        self.failure = why
        for recording in list(self.recordings.values()):
            recording.continue_unrecorded(why)

    def _ping(self) -> None:
        """Kills a recorder that has hung. It counts pings, not seconds, since a scheduler may suspend us both."""
        if self._pings_missed >= (_PINGS_MISSED_IF_LOADING if self._first_load_at else _PINGS_MISSED_IF_HUNG):
            own_processes.kill_child(self.pid)
        self._pings_missed += 1
        self.send(m.Ping())
        if self.failure is None:
            self.loop.call_later(_PING_EVERY_S, self._ping)


def _become_recorder(channel_fd: int) -> None:
    try:
        os.setsid()  # Otherwise a kill of the job's process group would leave the tape unfinished.
        os.dup2(channel_fd, 0)
        descriptors.point_at_null(1, 2)
        for fd in descriptors.open_fds():
            if fd > 2:
                os.close(fd)
        from jobtape._recorder import process

        process.main()
    finally:
        os._exit(1)


class Recording:
    """One tape as its supervisor sees it. Making one raises, and leaves nothing, if the spool or store is refused.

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
        config, notice = plan.config, None
        if not config.store_was_seen:  # A worker has seen to all this, once for all its tasks.
            self._spool.prepare()
            config, notice = admit(plan)
            ship_leftovers(self._spool)
        if notice:
            notify(notice)
        self.start = replace(config.start, supervisor=host.identify(os.getpid()))
        self.is_open = not config.store_was_seen
        self.has_lost_output = False
        self.on_stall: Callable[[int], None] = lambda since_us: None
        self.on_look_wanted: Callable[[str, str], None] = self._answer_without_processes
        self._loop, self._link, self._plan, self._notify = loop, link, plan, notify
        self._on_stop, self._on_change, self._owns_job = on_stop, on_change, owns_job
        self._config = replace(config, start=self.start)
        # `watch` starts no program, so the one that writes its file may be ready already.
        if self._config.watch and self.start.awaits_ready and self.start.kind != "watch":
            from jobtape._recorder.watcher import with_old_contents

            self._config = replace(self._config, watch=with_old_contents(self._config.watch))
        self._lock_fds = self._create_folder()
        self._sent_state: dict[object, m.TapeMessage] = {}
        self.is_muted = self._is_tape_closed = self._has_announced_echo_limit = self._is_command_done = False
        self._is_exit_recorded = self._was_opened = False
        self.shipping_problem: str | None = None  # This says why the store lacks the command's exit, while it does.
        self._sizes_at_exit: dict[str, int] = {}
        try:
            self.taps = Taps(loop, plan, targets, self._after_passthrough_fails, on_change, sources)
        except (OSError, RuntimeError):
            self._spool.folder(self.start.id).remove()
            raise
        self.monitor = Monitor(loop, self._report_vitals, plan.time_limit_s)
        link.recordings[self.start.id] = self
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
        self._link.send(m.ShipNow(self.start.id, for_s))

    def finish(self, outcome: Outcome, linger_s: float, lets_go: bool = False) -> None:
        """Sends the outcome to the recorder. The message `Finish` explains the arguments."""
        self._send_state(m.Finish(self.start.id, outcome, linger_s, lets_go))

    def add_look(self, look: Look) -> None:
        self._send_state(m.Looked(self.start.id, look))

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
        """Sends all that a new recorder must know about the tape."""
        taps, marker = self.taps.all, self.start.ref if self._owns_job else None
        infos = [tap.info() for tap in taps]
        echo_bytes, stall_s = self._plan.echo_bytes, self._plan.stall.after_s
        opening = m.Open(self.start.id, self._config, infos, echo_bytes, marker, self._was_opened, stall_s)
        self._was_opened = True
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
            case m.LookAsked():
                self.on_look_wanted(message.trigger, message.request)
            case m.Stalled():
                self.on_stall(message.since_us)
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

    def _answer_without_processes(self, trigger: str, request: str) -> None:
        self.add_look(Look(now_us(), 0, trigger, (), request, notes=("it has no process to look into",)))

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
        self._send_state(m.UsageUpdate(self.start.id, self.monitor.vitals(), self.monitor.tree.members))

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
        del self._link.recordings[self.start.id]
        descriptors.close_all(self._lock_fds)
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
            spawn_helper(python_command("jobtape._recorder.salvage", spool.path, str(lock)), stdin=None)
        os.close(lock)
