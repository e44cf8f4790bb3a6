"""The recorder process, which serves any number of tapes in one loop. Its supervisor is on standard input."""

import itertools
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from jobtape._base.units import SECOND_US, format_size, now_us
from jobtape._format import gaps
from jobtape._format.names import STDOUT
from jobtape._format.records import FAILED, KILLED, LOST, STAGING, CommandExit, Extent, Gap, Outcome
from jobtape._recorder import messages as m
from jobtape._recorder.data_detector import DataDetector
from jobtape._recorder.messages import Channel
from jobtape._recorder.pump import Pump, ReadPacer, make_pump
from jobtape._recorder.shipping_thread import ShippingThread
from jobtape._spool.folder import TapeFolder, WatchSpec
from jobtape._spool.stream import SpooledStream
from jobtape._spool.tape import SpooledTape
from jobtape._system import descriptors, own_processes
from jobtape._system.host import Process, allow_open_files
from jobtape._system.loop import Loop
from jobtape._system.own_processes import prepare_own_process
from jobtape._system.process_tree import ProcessTree

if TYPE_CHECKING:  # It is slow to load, and most tapes watch no files.
    from jobtape._recorder.watcher import Watcher


_HOLD_FOR_ROOM_S = 8.0
_ORPHAN_GRACE_S = 1.0
_CHECK_FOR_STALL_S = 4.0  # A timer keeps its tape in memory, so none is set for long.
_WAIT_FOR_STORE_S = 10.0


class OpenTape:
    """An open tape pumps until its command has ended and its streams are closed. It then ends, and awaits shipping.

    If the command's children keep a stream open, an exit record tells readers the outcome meanwhile.
    """

    def __init__(
        self, loop: Loop, opening: m.Open, fds: list[int], batcher: ReadPacer, report: Callable[[m.TapeMessage], None]
    ) -> None:
        config = opening.config
        assert config.start.spool is not None
        self._id = opening.id
        self._loop = loop
        self._opening = opening
        self._report = report
        self._tape = SpooledTape(config, TapeFolder(config.start.spool))
        is_running = self._tape.outcome is None and self._tape.exit is None
        self._scanner = None
        if config.ready_pattern is not None and is_running:
            from jobtape._recorder.ready_scanner import ReadyScanner  # Most recorders start faster without it.

            self._scanner = ReadyScanner(loop, self._tape, config.ready_pattern, lambda: self._shipping.hurry())
        self._processes: list[Process] = []
        self._outcome: Outcome | None = None
        self._is_drained = self._is_closed = False
        self._full_since: float | None = None
        self._is_dropping = False
        self._has_cut_echo = self._has_seen_job = self._has_noted_exit = False
        self._reported_drops: set[tuple[str, str]] = set()
        self._pumps: list[Pump] = []
        for tap in opening.taps:
            # An earlier recorder may have taken bytes that left no trace in the spool.
            self._tape.stream(tap.stream).adopt(Extent(tap.size))
            if tap.fd_count:
                self._pumps.append(make_pump(loop, self, self._tape, tap, fds[: tap.fd_count], batcher))
            fds = fds[tap.fd_count :]
        for pump, other in itertools.combinations(self._pumps, 2):
            pump.pair_with(other)
        self._lock_fds = fds
        self._stdout = next((pump for pump in self._pumps if pump.stream.name == STDOUT), None)
        self._data_detector = None
        if self._stdout and config.limits.data_bytes:
            self._data_detector = DataDetector(self._tape, self._stdout.stream, config.limits.data_bytes)
        self._shipping = ShippingThread(
            self._tape, lambda message: loop.call_from_thread(lambda: self._relay(message)), is_again=opening.is_again
        )
        loop.start_thread(self._shipping.run, "shipping")
        self._watcher = self._make_watcher(config.watch) if config.watch and is_running else None
        if self._watcher:
            for stream in self._tape.streams.values():  # An earlier recorder may have left a file's lines unscanned.
                self._after_growth(stream)
            loop.start_thread(self._watcher.run, "watcher")
        for pump in self._pumps:
            pump.resume()
            self.after_append(pump.stream)
        for pump in self._pumps:
            pump.step()
        self._check_for_stall()

    def handle(self, message: m.TapeMessage) -> None:
        match message:
            case m.UsageUpdate():
                self._processes = message.processes
                self._has_seen_job |= bool(message.processes)
                if not self._is_drained:
                    self._tape.set_vitals(message.vitals)
            case m.Looked() if not self._is_drained:
                self._tape.add_look(message.look, self._opening.stall_s)
                self._shipping.hurry()
            case m.ShipNow():
                self._shipping.hurry(message.for_s)
                if self._watcher:
                    self._watcher.hurry()
            case m.HangUp():
                for pump in self._pumps:
                    if pump.stream.name == message.stream:
                        pump.hang_up()
            case m.Mute():
                for pump in self._pumps:
                    pump.mute()
            case m.Finish():
                self._finish(message.outcome, message.linger_s, message.lets_go)

    def after_supervisor_dies(self) -> None:
        """Ends a job that was the supervisor's own. Any other is recorded for as long as it writes."""
        self.handle(m.Mute(self._id))
        if self._outcome is not None:
            return
        if self._opening.marker is None:
            self._outcome = Outcome(LOST, now_us(), reason=KILLED, message="its supervisor was killed")
            self.after_catching_up()
            return
        tree = ProcessTree(self._processes, self._opening.marker)

        def end_job() -> None:
            has_started = tree.end(_ORPHAN_GRACE_S) or self._has_seen_job or self._tapped_bytes()
            outcome = Outcome(FAILED, now_us(), signal=signal.SIGKILL, reason=KILLED, message="jobtape was killed")
            if not has_started:
                staging = [one.name for one in self._tape.vitals.inputs if one.how == STAGING]
                when = f"while staging {', '.join(staging)}" if staging else "first"
                outcome = Outcome(FAILED, now_us(), started=False, reason=KILLED, message=f"jobtape was killed {when}")
            self._loop.call_from_thread(lambda: self._finish(outcome, 0))

        self._shipping.hurry(_ORPHAN_GRACE_S)
        self._loop.start_thread(end_job, "ending")

    def has_room(self) -> bool:
        """Tells whether more output may be read now.

        When the spool is full the job waits for a while. After that we drop, until shipping catches up.
        """
        fullness = self._tape.fullness()
        self._is_dropping &= fullness > 0.5
        if fullness >= 1 and self._full_since is None:
            self._full_since = time.monotonic()
            self._make_room()
        if fullness >= 1 and self._full_since is not None:
            self._is_dropping |= time.monotonic() > self._full_since + _HOLD_FOR_ROOM_S
            if not self._is_dropping:
                return False
            self._tape.drop_until_there_is_room()
        self._full_since = None
        return True

    def echo_allowance(self) -> int | None:
        limit = self._opening.echo_bytes
        return None if limit is None else max(0, limit - self._tapped_bytes())

    def after_append(self, stream: SpooledStream) -> None:
        if self._data_detector and self._stdout and stream is self._stdout.stream:
            self._data_detector.notice_growth(has_other_copy=self._stdout.is_echoing)
        self._after_growth(stream)
        if (limit := self._opening.echo_bytes) and not self._has_cut_echo and self._tapped_bytes() > limit:
            self._has_cut_echo = True
            self._report(m.EchoLimitReached(self._id))

    def after_pump_ends(self, pump: Pump, is_left_behind: bool) -> None:
        if is_left_behind:
            self._tape.declare(pump.stream, Gap(pump.stream.size, pump.stream.size, gaps.LEFT_BEHIND))
        self._report(m.StreamEnded(self._id, pump.stream.name, is_left_behind))
        self.after_catching_up()

    def after_catching_up(self) -> None:
        """Ends the tape, or records the command's exit, once all that the command wrote has been read."""
        still_open = [pump for pump in self._pumps if not pump.has_ended]
        if self._outcome is None or self._is_drained or not all(pump.has_caught_up for pump in still_open):
            return
        if self._watcher and not self._watcher.is_done:
            self._await_watcher(self._watcher)
        elif not still_open:
            self._is_drained = True
            if self._tape.outcome is None:
                self._tape.finish(self._outcome)
            self._shipping.finish()
            self._watch_shipping()
        elif not self._has_noted_exit:
            self._has_noted_exit = True
            self._tape.note_exit(CommandExit(self._outcome, [pump.stream.name for pump in still_open]))
            self._report(m.CaughtUp(self._id, {name: stream.size for name, stream in self._tape.streams.items()}))
            self._shipping.ship_exit()
            self._watch_shipping()

    def _check_for_stall(self) -> None:
        """Tells the supervisor of a stall. A server that was ready has none, since it may wait for ever."""
        if (stall_s := self._opening.stall_s) is None or self._outcome or self._tape.ready:
            return
        since_us = self._tape.output_us
        if (left_s := stall_s - (now_us() - since_us) / SECOND_US) <= 0:
            self._relay(m.Stalled(self._id, since_us))
        self._loop.call_later(min(left_s if left_s > 0 else stall_s, _CHECK_FOR_STALL_S), self._check_for_stall)

    def _after_growth(self, stream: SpooledStream) -> None:
        if self._scanner and self._scanner.scan(stream) and self._watcher:
            self._watcher.hurry()
        self._shipping.notice_growth(stream)

    def _after_search(self) -> None:
        if self._scanner:
            self._scanner.after_search()

    def _make_room(self) -> None:
        self._tape.free_what_is_shipped()
        self._shipping.hurry(1)

    def _make_watcher(self, watch: WatchSpec) -> "Watcher":
        from jobtape._recorder.watcher import Watcher

        def notify(text: str) -> None:
            self._loop.call_from_thread(lambda: self._relay(m.Notice(self._id, text)))

        def on_done() -> None:
            self._loop.call_from_thread(self.after_catching_up)

        return Watcher(self._tape, watch, self._after_growth, self._after_search, self._make_room, notify, on_done)

    def _await_watcher(self, watcher: "Watcher") -> None:
        """Waits for the last look at watched files. The job's output is shipped meanwhile, since a kill may follow."""
        if not watcher.is_finishing:
            watcher.finish()
            self._shipping.hurry()
        watcher.abandon_if_stuck()
        self._loop.call_later(0.25, self.after_catching_up)

    def _tapped_bytes(self) -> int:
        return sum(self._tape.streams[tap.stream].size for tap in self._opening.taps)

    def _finish(self, outcome: Outcome, linger_s: float, lets_go: bool = False) -> None:
        def catch_up() -> None:
            for pump in self._pumps:
                pump.catch_up(lets_go)

        if self._outcome is None or lets_go:
            self._outcome = self._outcome or self._tape.config.mask_outcome(outcome)
            self._loop.call_later(linger_s, catch_up)
            self.after_catching_up()

    def _watch_shipping(self) -> None:
        if report := self._shipping.abandon_if_silent(_WAIT_FOR_STORE_S):
            self._relay(report)
        elif self._shipping.is_awaited and not self._is_closed:
            self._loop.call_later(0.25, self._watch_shipping)

    def _relay(self, message: m.TapeMessage) -> None:
        if self._is_closed:
            return
        if isinstance(message, m.Closed | m.ExitShipped):
            self._report_drops()
        if isinstance(message, m.Closed):
            self._is_closed = True
            self._tape.close()
            descriptors.close_all(self._lock_fds)
        self._report(message)

    def _report_drops(self) -> None:
        """Tells the user of output that was dropped, unless they asked for that."""
        for name, stream in self._tape.streams.items():
            for reason in (gaps.SPOOL_FULL, gaps.SPOOL_DAMAGED):
                size = sum(gap.end - gap.start for gap in stream.gaps if gap.reason == reason)
                if size and (name, reason) not in self._reported_drops:
                    self._reported_drops.add((name, reason))
                    amount = f"{format_size(size)} of {name}'s {format_size(stream.size)}"
                    self._report(m.Notice(self._id, f"the tape lacks {amount}: {gaps.EXPLANATIONS[reason]}"))


class Recorder:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = Loop()
        self._batcher = ReadPacer()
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
            tape.handle(m.ShipNow(attempt_id, m.HURRY_AFTER_WARNING_S))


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
