"""The process that a launch runs: it takes its tasks in order, a few at a time, and leaves a receipt.

Whatever it has not started when it ends is handed back, and the driver gives it to another launch.
"""

import collections
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import replace

from jobtape._base.errors import Error, NotFound, describe
from jobtape._base.settings import Location, Settings
from jobtape._base.text import say
from jobtape._base.units import now_us
from jobtape._batch.commands.template import Filling
from jobtape._batch.private.encryption import KEY_VARIABLE, Cipher
from jobtape._batch.private.folder import ROWS_PER_PART, PrivateFolder
from jobtape._batch.private.manifest import Assignment
from jobtape._batch.worker import script
from jobtape._batch.worker.caller import callers_streams
from jobtape._batch.worker.caller_output import OutputSender
from jobtape._batch.worker.environment import array_variables, tasks_environment
from jobtape._batch.worker.halt_listener import HaltListener
from jobtape._batch.worker.start_records import StartRecords, packing_interval_s, plan_of
from jobtape._format import keys, ranges, records
from jobtape._format.batches import Receipt
from jobtape._format.records import CUT_OFF, FAILED, KILLED, LOST, NOT_STARTED, RUNNING, Launched, Outcome, Start
from jobtape._jobs.ledger import Ledger
from jobtape._runner.attempt import Work
from jobtape._runner.outcomes import EXIT_OWN_FAILURE
from jobtape._runner.plan import Destination
from jobtape._runner.recorder_link import RecorderLink
from jobtape._runner.worker_supervisor import WorkerSupervisor
from jobtape._schedulers import runs_locally
from jobtape._schedulers.interface import INDEX_VARIABLE
from jobtape._schedulers.placement import host_name
from jobtape._secrets import detection
from jobtape._store.backends.connect import backend_for_writing
from jobtape._store.backends.interface import NEW_FILE_LAG_S
from jobtape._system.loop import Loop
from jobtape._system.own_processes import prepare_own_process

_FAILURES_THAT_LOOK_LIKE_THE_HOST = 3
_WAIT_FOR_STORE_S = 300.0
_WAIT_FOR_SENDER_S = 10.0
_WAIT_FOR_CHILDREN_S = 10.0
_SEND_OUTPUT_EVERY_S = 1.0


class Worker:
    def __init__(
        self,
        loop: Loop,
        link: RecorderLink,
        ledger: Ledger,
        location: Location,
        private: PrivateFolder,
        given: Assignment,
    ) -> None:
        self._loop, self._ledger, self._given, self._submission = loop, ledger, given, given.submission
        self._private = private
        self._is_local = runs_locally(given.submission.engine)
        plan = plan_of(given.manifest, location, given.time_s)
        plan = replace(plan, config=plan.config.with_secrets(given.options.secrets))
        plan = replace(plan, echo_bytes=given.caller.echo_bytes) if given.caller else plan
        number, index = self._submission.number, int(os.environ.pop(INDEX_VARIABLE))
        self._launch = Launched(0, number, index, 0 if self._is_local else self._private.count_run((number, index)))
        if given.options.setup and plan.config.secrets:
            private.put_secrets(self._launch.id, plan.config.secrets)
        self._start_records, self._command = (
            StartRecords(plan.config.start, ledger, given.manifest),
            given.manifest.command(),
        )
        self._host = plan.config.start.host
        self._is_handing_back = False
        self._failures, self._has_succeeded = 0, False
        self._taped = self._done_before_requeue(location) if self._launch.run else []
        placement = plan.config.start.placement
        is_requeued = self._launch.run or (placement and placement.restarts and not self._is_local)
        # If the driver heard that the launch had ended, it has given the tasks to another.
        is_replaced = is_requeued and self._launch.id in ledger.schedule.ends
        tasks = ranges.spread(() if is_replaced else self._submission.launches[index])
        self._queue = collections.deque(sorted(set(tasks).difference(self._taped)))
        self._rows = self._read_rows() if given.manifest.columns is not None else {}
        for task in {task - task % ROWS_PER_PART for task in self._queue}:
            ledger.name_of(task)  # Fetches the rosters now, so that the store can hold up no task later.
        self._listener = HaltListener(
            ledger, self._submission, self._host, lambda: loop.call_from_thread(self._obey_halts)
        )
        pack_every_s = packing_interval_s(plan, self._is_local)
        self._supervisor = WorkerSupervisor(
            link,
            plan,
            tasks_environment(is_array=given.manifest.array is not None),
            given.caller.destination if given.caller else Destination(),
            pack_every_s,
            say,
            self._after_end,
            self._before_cut_off,
        )
        self._sender = None
        if given.caller and given.caller.echo_bytes != 0:
            every_s = min(plan.config.limits.ship_every_s, float("inf") if location.is_remote else _SEND_OUTPUT_EVERY_S)
            self._sender = OutputSender(loop, private, given.caller, self._launch, every_s)
            self._sender.on_caller_gone = self._supervisor.mute

    def run(self) -> None:
        say(script.WORKER_IS_READY)
        self._loop.on_signal(signal.SIGURG, self._after_nudge)
        with callers_streams(self._given, self._sender):
            self._loop.run_until(self._advance)
            if not self._is_local:
                self._await_children()
        if self._sender:
            self._sender.finish(is_whole=not self._supervisor.has_lost_output)
            if not self._is_local:  # The caller is about to leave, and what the task's children write is only recorded.
                self._supervisor.mute()
        if self._queue and self._is_handing_back:
            say(f"{len(self._queue):,} more tasks are handed back")
        self._hand_in(Receipt(ranges.gather(self._taped)))
        self._supervisor.close()

    def _await_children(self) -> None:
        """A scheduler kills what is left of a launch, so a compressor or a `tee` is given time to finish."""
        supervisor = self._supervisor
        self._pause(_WAIT_FOR_CHILDREN_S, until=lambda: supervisor.is_cut_off or not supervisor.has_late_children)
        if supervisor.has_late_children and not supervisor.is_cut_off:
            say("the command has left processes running, which its scheduler may now end")

    def _hand_in(self, receipt: Receipt) -> None:
        """Outwaits a store that is away, since nobody else may come to this spool, and the tasks would read lost."""
        deadline = time.monotonic() + _WAIT_FOR_STORE_S
        while problem := self._supervisor.ship_the_rest() or self._await_sender() or self._put(receipt):
            if self._supervisor.is_cut_off or time.monotonic() > deadline:
                say(problem)
                say(script.receipt_line(receipt))
                return
            self._pause(1)

    def _await_sender(self) -> str | None:
        if sender := self._sender:
            self._pause(_WAIT_FOR_SENDER_S, until=lambda: sender.is_done)
        return "the store has not taken the last of the output" if sender and not sender.is_done else None

    def _put(self, receipt: Receipt) -> str | None:
        try:
            self._private.put_receipt(self._launch.id, receipt)
        except Error as error:
            return str(error)
        return None

    def _pause(self, for_s: float, until: Callable[[], bool] = lambda: False) -> None:
        """Signals are still heard."""
        is_over = threading.Event()
        self._loop.call_later(for_s, is_over.set)
        self._loop.run_until(lambda: is_over.is_set() or until())

    def _advance(self) -> bool:
        """Starts what may start, and says whether all is over."""
        supervisor = self._supervisor
        is_open = not (self._listener.is_evicted or self._is_handing_back or supervisor.is_cut_off)
        while is_open and self._queue and supervisor.running < self._submission.slots and supervisor.make_room():
            if not self._listener.halt_of(task := self._queue.popleft()):
                self._start(task)
                is_open = not self._is_handing_back
        return not (is_open and self._queue) and supervisor.is_idle

    def _start(self, task: int) -> None:
        self._taped.append(task)
        start = self._start_records.of(replace(self._launch, task=task), self._host, now_us())
        row, columns = self._rows.get(task, []), self._given.manifest.columns

        def fill(text: str) -> str:
            return text if columns is None else self._given.manifest.template(text).fill(Filling(task + 1, row))

        def command(paths: dict[str, str]) -> list[str]:
            return self._command.fill(Filling(task + 1, row, paths))

        variables = array_variables(array, row[0]) if (array := self._given.manifest.array) else {}
        self._supervisor.start(
            start, Work(command, fill, variables, detection.hidden_values(row, start.values.values()))
        )

    def _after_end(self, outcome: Outcome, was_short: bool) -> None:
        options = self._given.options
        if self._queue and not was_short:  # So that a task which was stopped meanwhile never starts.
            self._listener.catch_up()
        self._has_succeeded |= outcome.state == records.SUCCEEDED
        if outcome.state != FAILED:
            return
        self._failures += 1
        lacks_program = outcome.reason == NOT_STARTED and self._command.has_one_program
        looks_bad = not self._has_succeeded and (lacks_program or self._failures >= _FAILURES_THAT_LOOK_LIKE_THE_HOST)
        has_failed_enough = self._failures >= (options.max_fails or sys.maxsize)  # Their retries must come first.
        self._is_handing_back |= has_failed_enough or (looks_bad and not self._given.is_patient)

    def _after_nudge(self, _: int) -> None:
        """The store has a halt, a stop or a mark."""
        self._listener.nudge()
        self._supervisor.hurry()

    def _obey_halts(self) -> None:
        self._supervisor.stop(self._stop_of)

    def _before_cut_off(self) -> None:
        """A driver cancels a launch just after it halts its tasks, and they are then cancelled, not cut off."""
        self._listener.catch_up()
        self._obey_halts()

    def _stop_of(self, start: Start) -> records.Stop | None:
        halt = self._listener.halt_of(start.launch.task) if start.launch else None
        return halt.stop if halt else None

    def _read_rows(self) -> dict[int, list[str]]:
        parts = {first: self._private.rows(first) for first in {task - task % ROWS_PER_PART for task in self._queue}}
        return {task: parts[task - task % ROWS_PER_PART][task % ROWS_PER_PART] for task in self._queue}

    def _done_before_requeue(self, location: Location) -> list[int]:
        """The tasks that came to an end of their own when this launch last ran."""
        from jobtape._batch.driver.attempt_index import AttemptIndex, launched
        from jobtape._jobs.catalog import Catalog

        attempt_index = AttemptIndex(Catalog(location), self._ledger)
        attempt_index.look()
        own = (
            summary
            for summary in attempt_index
            if launched(summary).id == self._launch.id and summary.state not in (RUNNING, LOST)
        )
        outcomes = (
            (summary, attempt_index.tape(summary).outcome if summary.state == FAILED else None) for summary in own
        )
        return [launched(summary).task for summary, end in outcomes if not end or end.reason not in (CUT_OFF, KILLED)]


def main() -> NoReturn:
    """Its arguments are the store, its credentials, the job's key and the submission's number."""
    url, credentials, job_key, number = sys.argv[1:]
    prepare_own_process("jobtape")
    loop = Loop()
    link = RecorderLink(loop)
    try:
        location = Settings(store=url, credentials=credentials).location()
        backend = backend_for_writing(location)
        private = PrivateFolder(backend, job_key, Cipher.from_environment())
        given = _assignment(private, int(number))
        if given.manifest.runs_calls:  # Each runner takes the key out again before it makes its call.
            os.environ[KEY_VARIABLE] = private.cipher.key.hex()
        worker = Worker(loop, link, Ledger(backend, job_key), location, private, given)
    except (Error, OSError) as error:
        say(script.failure_line(script.STORE, f"from {host_name()}: {describe(error)}"))
        os._exit(EXIT_OWN_FAILURE)
    try:
        worker.run()
    except Error as error:
        say(str(error))
    os._exit(0)


def _assignment(private: PrivateFolder, number: int) -> Assignment:
    """A shared file system may take a while to show what the driver has only just written."""
    backend, deadline = private.backend, time.monotonic() + NEW_FILE_LAG_S
    while (assignment := private.assignment(number)) is None:
        if not backend.folders(keys.JOBS) or time.monotonic() > deadline:
            raise NotFound("the store there does not hold the job; is it on a file system that the nodes share?")
        backend.folders(private.key_of(""))  # Listing a folder refreshes what NFS has cached of it.
        time.sleep(1)
    return assignment
