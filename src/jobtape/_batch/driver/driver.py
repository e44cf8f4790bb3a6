"""The driver of a batch. All that it knows comes from the store, so another can take over at any point."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from jobtape._base.errors import Refused
from jobtape._batch.driver.attempt_index import AttemptIndex, launched
from jobtape._batch.driver.closer import LaunchCloser
from jobtape._batch.driver.launcher import Canceller, Launcher
from jobtape._batch.driver.lease import Lease
from jobtape._batch.driver.submitter import EligibleHosts, Submitter
from jobtape._batch.driver.task_states import TaskStates
from jobtape._batch.private.folder import PrivateFolder
from jobtape._batch.private.manifest import BatchOptions, Caller
from jobtape._batch.worker.start_records import start_records_for_driver
from jobtape._format import ranges
from jobtape._format.batches import Halt, Round, Submission
from jobtape._format.launches import LAUNCH_FAILURE
from jobtape._format.records import PENDING, RUNNING, SUCCEEDED, Stop
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.ledger import Ledger
from jobtape._runner.outcomes import GRACE_S
from jobtape._schedulers import runs_locally
from jobtape._store.outage import Outage
from jobtape._system import host

if TYPE_CHECKING:
    from jobtape._batch.hosts.exclusions import HostWatch

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0


class Driver:
    """It belongs to one thread, except for `interrupt` and `wake`. `notify` may be replaced at any time."""

    def __init__(
        self, catalog: Catalog, ledger: Ledger, private: PrivateFolder, lease: Lease, notify: Callable[[str], None]
    ) -> None:
        assert ledger.batch
        self.batch, self.ledger, self.private, self.notify = ledger.batch, ledger, private, notify
        self._schedule, self._location, self._lease = ledger.schedule, catalog.location, lease
        if ledger.is_damaged:
            raise Refused(f"{self.batch.job} cannot be run: the record of its launches is damaged")
        self.manifest = private.manifest()
        self.options = functools.cache(private.options)
        self._launcher = Launcher(ledger, private, catalog.location, lease, lambda text: self.notify(text))
        self._hosts = EligibleHosts(self.options, self._launcher.engine).of_round
        self.attempt_index = AttemptIndex(catalog, ledger)
        self.task_states = TaskStates(self._schedule, self.attempt_index, self.options, self._hosts, self.manifest)
        self._start_records = start_records_for_driver(self.batch, ledger, self.manifest)
        self._closer = LaunchCloser(
            ledger, catalog.location, self.manifest, self._start_records, self.attempt_index, self._launcher
        )
        self._canceller = Canceller(self._schedule, self._launcher)
        self._submitter = Submitter(
            ledger,
            self.manifest,
            self._launcher,
            self.attempt_index,
            self.task_states,
            self.options,
            self._hosts,
            self._excluded,
            lambda text: self.notify(text),
        )
        self._woken = threading.Event()
        self._interruption: Halt | None = None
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

    def attach(self, caller: Caller) -> None:
        """Makes the launches that are submitted from now on send their output to that caller."""
        self._submitter.caller = caller

    def want(self, tasks: Iterable[int], options: BatchOptions | None = None) -> None:
        """Asks for tasks to be run. With options they begin a new round, and without they join the last."""
        wanted = Round(self._schedule.last_round + (options is not None), ranges.gather(tasks))
        if options is not None:
            self._launcher.engine(options.engine)
            self.private.put_options(wanted.number, options)
        self._launcher.record([wanted])
        if options is not None:
            self._lease.announce()
        self.task_states.reconsider(ranges.spread(wanted.tasks))
        self._look_at = 0

    def redo(self, named: Collection[int], all_unsuccessful: bool, options: BatchOptions) -> list[int]:
        """Begins a new round, and returns its tasks. A task that a live launch still has is left to that launch."""
        self._launcher.poll()  # Launches may have died with the last driver.
        if self._launcher.is_in_doubt:
            self.notify("the engine no longer lists a launch; waiting up to 90 s to be sure that it has ended")
        while self._launcher.is_in_doubt:
            time.sleep(max(0, self._launcher.poll_at - time.monotonic()))
            self._lease.beat(self._launcher.waiting(), self.task_states.given_up)
            self._launcher.poll()
        self.look()
        states, live = self.task_states.states, self._launcher.reports

        def is_in_hand(task: int) -> bool:
            return states[task] == RUNNING or (states[task] == PENDING and self._schedule.launch_of(task) in live)

        unsuccessful = (task for task, state in states.items() if all_unsuccessful and state != SUCCEEDED)
        if tasks := [task for task in {*named, *unsuccessful} if not is_in_hand(task)]:
            self.want(tasks, options)
        return tasks

    def reopen(self) -> None:
        """Reopens a finished batch. A task that now looks due has only lost its tapes, so it is not run again."""
        self.look()
        if missing := ranges.gather(task for due in self.task_states.due().values() for task in due):
            self.halt(Halt(self._schedule.last_round, "its tapes are missing from the store", missing))

    def halt(self, halt: Halt) -> None:
        self.ledger.halt(halt)
        self._take_halts()
        self.task_states.update()
        self._look_at = 0

    def interrupt(self, message: str) -> None:
        """Ends the tasks that run, and starts no more."""
        self._interruption = Halt(self._schedule.last_round, message, None, Stop(host.user_name(), GRACE_S))
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def run(self, goes_on: Callable[[], object] | None = None) -> None:
        """Takes steps until all is done, or for as long as `goes_on` returns true, and then gives up the job."""
        outage = Outage(lambda text: self.notify(text))
        while True:
            self._woken.clear()
            wake_at = time.monotonic() + _LONGEST_PAUSE_S
            with outage.tolerate():
                self.step()
                wake_at = min(self._look_at, self._launcher.poll_at)
            if not (goes_on() if goes_on else not self.is_done):
                break
            self._woken.wait(max(0.002, wake_at - time.monotonic()))
        self.leave()

    def leave(self) -> None:
        self._submitter.close()
        self._launcher.tidy()
        self._lease.leave(self.is_done)

    def step(self) -> None:
        if time.monotonic() >= self._launcher.poll_at:
            self._launcher.poll()
        if self._interruption is None and not self._closer.has_new_end and time.monotonic() < self._look_at:
            return
        cpu_s = time.thread_time()
        if self._interruption:
            self.halt(self._interruption)
            self._interruption = None
            self._canceller.cancel_all_now()
        self.look()
        if halt := self.task_states.halt_if_hopeless():
            self.notify(halt.message)
            self.halt(halt)
        self._canceller.step()
        if self.task_states.failed_attempts and not runs_locally(
            (options := self.options(self._schedule.last_round)).engine
        ):
            hosts = self._hosts(self._schedule.last_round)
            self._host_watch.look(
                self.attempt_index, self.task_states.failed_attempts, options, hosts, is_last=self.is_done
            )
        self._submitter.step()
        self._launcher.send(self._has_tapes)
        self._lease.beat(self._launcher.waiting(), self.task_states.given_up)
        least_pause_s = max(10 * (time.thread_time() - cpu_s), 1.0 * self._location.is_remote)
        self._look_at = time.monotonic() + max(self._pause_s, min(least_pause_s, 10.0))

    def look(self) -> None:
        """Learns what has happened. The engine was asked first, so the store has all that an ended launch wrote."""
        self._take_halts()
        news = self.attempt_index.look() | self._closer.step()
        self._take_halts()
        self.task_states.reconsider(news)
        self.task_states.update()
        if news and not self.task_states.counts[RUNNING]:
            self._launcher.expect_news()
        self._pause_s = _FIRST_PAUSE_S if news else min(1.2 * self._pause_s, _LONGEST_PAUSE_S)

    def _take_halts(self) -> None:
        for halt in self.ledger.new_halts():
            self._schedule.apply(halt)
            self.task_states.reconsider(range(self._schedule.size) if halt.tasks is None else ranges.spread(halt.tasks))
            self._canceller.note_halt()

    @functools.cached_property
    def _host_watch(self) -> "HostWatch":
        from jobtape._batch.hosts.exclusions import HostWatch

        return HostWatch(
            self.ledger, self._location, self.manifest, self._start_records, lambda text: self.notify(text)
        )

    def _excluded(self, options: BatchOptions, hosts: Collection[str] | None) -> list[str]:
        return self._host_watch.excluded(options, hosts)

    def _has_tapes(self, submission: Submission) -> bool:
        return any(launched(summary).submission == submission.number for summary in self.attempt_index)
