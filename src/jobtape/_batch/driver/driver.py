"""The driver of a batch. All that it knows comes from the store, so another can take over at any point."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable

from jobtape._base.errors import Outage
from jobtape._batch.driver.bad_hosts import HostWatch
from jobtape._batch.driver.launch_closer import LaunchCloser
from jobtape._batch.driver.launcher import Canceller, Launcher
from jobtape._batch.driver.open_batch import Lease, OpenBatch, refuse_if_hopeless
from jobtape._batch.driver.raised_limits import tasks_by_options
from jobtape._batch.driver.submitter import Submitter
from jobtape._batch.driver.task_states import TaskStates
from jobtape._batch.private.folder import PrivateFolder
from jobtape._batch.private.manifest import BatchOptions
from jobtape._format import ranges
from jobtape._format.batches import Halt, Round
from jobtape._format.launches import ENDED, LAUNCH_FAILURE
from jobtape._format.records import PENDING, RUNNING, SUCCEEDED, Stop
from jobtape._jobs.catalog import Catalog
from jobtape._runner.outcomes import GRACE_S
from jobtape._system import host

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0


class Driver(OpenBatch):
    """Runs a batch step by step. It belongs to one thread, except for `interrupt` and `wake`."""

    def __init__(
        self, catalog: Catalog, private: PrivateFolder, lease: Lease, on_notice: Callable[[str], None]
    ) -> None:
        super().__init__(catalog, private, lease, on_notice)
        self.task_states = TaskStates(self)
        self._launcher = Launcher(self)
        self._closer = LaunchCloser(self, self._launcher)
        self._canceller = Canceller(self.schedule, self._launcher)
        self._host_watch = HostWatch(self)
        self._submitter = Submitter(self, self._launcher, self.task_states, self._host_watch)
        self._woken = threading.Event()
        self._interruption: str | None = None
        self._look_at = 0.0
        self._pause_s = _FIRST_PAUSE_S

    @property
    def is_done(self) -> bool:
        return not self._launcher.reports and self.task_states.are_settled and self._interruption is None

    @property
    def waits_for(self) -> str | None:
        """The commonest reason that the scheduler gives for the launches which have not begun."""
        reasons = collections.Counter(report.reason for report in self._launcher.reports.values() if report.reason)
        return max(reasons, key=reasons.__getitem__, default=None)

    @property
    def refusal(self) -> str | None:
        """What the scheduler said, if it has just turned down all that there was to submit."""
        reports = list(self._launcher.reports.values())
        return reports[0].text if reports and all(one.verdict == LAUNCH_FAILURE for one in reports) else None

    def want(
        self,
        tasks: Iterable[int],
        options: BatchOptions | None = None,
        into: int | None = None,
        listed: ranges.Ranges = (),
    ) -> None:
        """Asks for tasks to be run. With options they begin a new round, and without they join `into` or the last.

        `listed` has all the tasks of a new edition, which must be in the store under the new round's number.
        """
        wanted = Round(into or self.schedule.last_round + (options is not None), ranges.gather(tasks), listed)
        if options is not None:
            refuse_if_hopeless(self.engine(options.engine), options)
            self.private.put_options(wanted.number, options)
        self._launcher.record([wanted])
        if listed:
            self.read_manifest()
            states, places = self.task_states.states, range(self.schedule.size)
            self.task_states.reconsider(task for task in places if self.schedule.is_dropped(task) == (task in states))
        if options is not None:
            self.lease.announce()
        self.task_states.reconsider(ranges.spread(wanted.tasks))
        self._look_at = 0

    def redo(
        self, named: Collection[int], all_unsuccessful: bool, change: Callable[[BatchOptions], BatchOptions]
    ) -> list[int]:
        """Runs tasks again, and returns them. A task that a live launch still has is left to that launch.

        `change` gives a task's new options from those that it last had. Each set of options begins a round.
        """
        change = functools.cache(change)
        change(self.options(self.schedule.last_round))  # Bad options are refused even if there is nothing to run.
        self._catch_up()
        states = self.task_states.states

        def is_in_hand(task: int) -> bool:
            return states[task] == RUNNING or (states[task] == PENDING and self.attempt_index.is_in_hand(task))

        unsuccessful = (task for task, state in states.items() if all_unsuccessful and state != SUCCEEDED)
        tasks = [task for task in {*named, *unsuccessful} if not is_in_hand(task)]
        by_options = tasks_by_options(self, tasks, change)
        for options in by_options:
            refuse_if_hopeless(self.engine(options.engine), options)
        for options, own in by_options.items():
            self.want(own, options)
        self.rounds_begun = max(len(by_options), 1)
        return tasks

    def close_ended_launches(self) -> bool:
        """Submits nothing, and returns whether the batch is at rest: none of its tasks runs or is with an engine."""
        self._catch_up()
        self._launcher.send()  # What the last driver had not seen taken is looked up, or else withdrawn.
        while (reports := self._launcher.reports) and all(one.phase == ENDED for one in reports.values()):
            time.sleep(self._pause_s)
            self.lease.beat((), self.task_states.given_up)
            self._launcher.poll()
            self.look()
        return not self._launcher.reports and not self.task_states.counts[RUNNING]

    def reopen(self) -> None:
        """Reopens a finished batch. A task that now looks due has only lost its tapes, so it is not run again."""
        self.look()
        if missing := ranges.gather(task for due in self.task_states.due().values() for task in due):
            self.halt(Halt(self.schedule.last_round, "its tapes are missing from the store", missing))

    def halt(self, halt: Halt) -> None:
        self.ledger.halt(halt)
        self._take_halts()
        self.task_states.update()
        self._look_at = 0

    def interrupt(self, message: str) -> None:
        """Ends the tasks that run, and starts no more."""
        self._interruption = message
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def run(self, goes_on: Callable[[], object] | None = None) -> None:
        """Takes steps until all is done, or for as long as `goes_on` returns true, and then gives up the job."""
        with self.lease.given_up_if_terminated():
            self._take_steps(goes_on)
        self.leave()

    def _take_steps(self, goes_on: Callable[[], object] | None) -> None:
        outage = Outage(self.notify)
        while True:
            self._woken.clear()
            wake_at = time.monotonic() + _LONGEST_PAUSE_S
            with outage.tolerate():
                self.step()
                wake_at = min(self._look_at, self._launcher.poll_at)
            if not (goes_on() if goes_on else not self.is_done):
                break
            self._woken.wait(max(0.002, wake_at - time.monotonic()))

    def leave(self) -> None:
        self._submitter.close()
        self._launcher.tidy()
        self.lease.leave(self.is_done)

    def step(self) -> None:
        self.renew_hosts()
        self._launcher.poll()
        if self._interruption is None and not self._closer.has_new_end and time.monotonic() < self._look_at:
            return
        cpu_s = time.thread_time()
        if self._interruption is not None:  # A round may have begun since it came.
            self.halt(Halt(self.schedule.last_round, self._interruption, None, Stop(host.user_name(), GRACE_S)))
            self._interruption = None
            self._canceller.cancel_all_now()
        self.look()
        if halt := self.task_states.halt_if_hopeless():
            self.notify(halt.message)
            self.halt(halt)
        self._canceller.step()
        self._host_watch.look(self.task_states.failed_attempts, is_last=self.is_done)
        self._submitter.step()
        self._launcher.send()
        self.lease.beat(self._launcher.waiting(), self.task_states.given_up)
        least_pause_s = max(10 * (time.thread_time() - cpu_s), 1.0 * self.location.is_remote)
        self._look_at = time.monotonic() + max(self._pause_s, min(least_pause_s, 10.0))

    def look(self) -> None:
        """Learns what has happened. The engine was asked first, so the store has all that an ended launch wrote."""
        self._take_halts()
        news = self.attempt_index.look()
        self._launcher.read_receipts(news)
        self._launcher.withdraw_spare()
        if later_news := self._closer.step():
            self._launcher.read_receipts(later_news)
            self._launcher.withdraw_spare()
        news |= later_news
        self._take_halts()
        self.task_states.reconsider(news)
        self.task_states.update()
        if news and not self.task_states.counts[RUNNING]:
            self._launcher.expect_news()
        self._pause_s = _FIRST_PAUSE_S if news else min(1.2 * self._pause_s, _LONGEST_PAUSE_S)

    def _catch_up(self) -> None:
        self._launcher.poll(is_urgent=True)  # Launches may have died with the last driver.
        if self._launcher.is_in_doubt:
            self.notify("the engine no longer lists a launch; waiting up to 90 s to be sure that it has ended")
        while self._launcher.is_in_doubt:
            time.sleep(max(0, self._launcher.poll_at - time.monotonic()))
            self.lease.beat(self._launcher.waiting(), self.task_states.given_up)
            self._launcher.poll()
        self.look()

    def _take_halts(self) -> None:
        for halt in self.ledger.new_halts():
            self.schedule.apply(halt)
            self.task_states.reconsider(range(self.schedule.size) if halt.tasks is None else ranges.spread(halt.tasks))
            self._canceller.note_halt()
