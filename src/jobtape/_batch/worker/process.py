"""The process that a launch runs. It takes its tasks in order, a few at a time, and leaves a receipt.

The tasks that it has not started when it ends are handed back, for its team or the driver to pass on.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from jobtape._base.errors import Error, NotFound, describe
from jobtape._base.settings import Location, Settings
from jobtape._base.text import say
from jobtape._base.units import now_us
from jobtape._batch.commands.template import TemplateValues
from jobtape._batch.private.encryption import KEY_VARIABLE, Cipher
from jobtape._batch.private.folder import ROWS_PER_PART, PrivateFolder
from jobtape._batch.private.manifest import Assignment, OwnCommand
from jobtape._batch.shares import Shares
from jobtape._batch.worker import script
from jobtape._batch.worker.caller import OutputSender, callers_streams
from jobtape._batch.worker.script import array_variables, tasks_environment
from jobtape._batch.worker.start_records import KIND, StartRecords
from jobtape._batch.worker.task_queue import Hooks, SharedQueue, TaskQueue
from jobtape._format import keys, ranges, records
from jobtape._format.batches import Halt, HostEviction, Submission, WorkerReceipt
from jobtape._format.records import CUT_OFF, FAILED, KILLED, LOST, NOT_STARTED, RUNNING, Outcome, PlaceInBatch, Start
from jobtape._format.schedule import Schedule
from jobtape._jobs.ledger import Ledger
from jobtape._runner.attempt import Work
from jobtape._runner.outcomes import EXIT_OWN_FAILURE
from jobtape._runner.plan import Destination, Plan, make_plan
from jobtape._runner.recording import RecorderLink
from jobtape._runner.worker_supervisor import WorkerSupervisor
from jobtape._schedulers import runs_locally, scheduler_named
from jobtape._schedulers.interface import INDEX_VARIABLE
from jobtape._schedulers.placement import host_name
from jobtape._secrets import detection
from jobtape._store.backends.connect import backend_for_writing
from jobtape._store.backends.interface import NEW_FILE_LAG_S
from jobtape._system.host import identify
from jobtape._system.loop import Loop
from jobtape._system.own_processes import prepare_own_process
from jobtape._system.visible_gpus import visible_gpus

if TYPE_CHECKING:
    from jobtape._batch.worker.gpu_bookings import GpuBookings

_FAILURES_THAT_LOOK_LIKE_THE_HOST = 3
_WAIT_FOR_STORE_S = 300.0
_WAIT_FOR_SENDER_S = 10.0
_WAIT_FOR_CHILDREN_S = 10.0
_WAIT_TO_GIVE_BACK_S = 2.0
_LOOK_FOR_GPUS_EVERY_S = 0.25
_TIME_TO_SPARE_S = 30.0
_SEND_OUTPUT_EVERY_S = 1.0
_SHIP_LOCALLY_EVERY_S = 0.5  # The driver and the user are both on this host, and waiting.

_LISTEN_LOCALLY_EVERY_S = 0.25
_CATCH_UP_WITHIN_S = 1.0


class Worker:
    def __init__(
        self,
        loop: Loop,
        link: RecorderLink,
        ledger: Ledger,
        location: Location,
        private: PrivateFolder,
        assignment: Assignment,
    ) -> None:
        self._loop, self._ledger, self._assignment, self._submission = loop, ledger, assignment, assignment.submission
        self._private = private
        self._is_local = runs_locally(assignment.submission.engine)
        plan = _shared_plan(assignment, location)
        number, index = self._submission.number, int(os.environ.pop(INDEX_VARIABLE))
        self._launch = PlaceInBatch(0, number, index, 0 if self._is_local else self._private.count_run((number, index)))
        if assignment.options.setup and plan.config.secrets:
            private.put_secrets(self._launch.id, plan.config.secrets)
        self._start_records = StartRecords(plan.config.start, ledger, assignment.manifest)
        self._command = assignment.manifest.command()
        self._host = plan.config.start.host
        self._is_handing_back = False
        self._failures, self._has_succeeded, self._has_seen_kill = 0, False, False
        self._failures_in_a_row, self._has_skipped, self._gpus_awaited_until = 0, False, 0.0
        self._slots = self._submission.slots_of(index)
        environment = tasks_environment(is_array=assignment.manifest.array is not None)
        self._gpus = self._book_gpus(environment, plan.config.start)
        self._own_size = ranges.count(self._submission.launches[index])
        self._longest_s, self._last_start_at = 0.0, time.monotonic()
        receipt = private.receipt(self._launch.id) if self._launch.run else None
        self._taped = self._done_before_requeue(location) if self._launch.run else []
        placement = plan.config.start.placement
        is_requeued = self._launch.run or (placement and placement.restarts and not self._is_local)
        # If the driver has heard that the launch ended, or can read that, it may have given the tasks to another.
        is_replaced = (receipt and receipt.finished_on) or (is_requeued and self._launch.id in ledger.schedule.ends)
        self._rows: dict[int, list[list[str]]] = {}
        self._own_commands: dict[int, OwnCommand] = {}
        self._queue = TaskQueue(()) if is_replaced else self._open_queue()
        self._listener = HaltListener(
            ledger, self._submission, self._host, lambda: loop.call_from_thread(self._obey_halts)
        )
        every_s, is_nearby = plan.config.limits.ship_every_s, self._is_local and not location.is_remote
        self._supervisor = WorkerSupervisor(
            link,
            plan,
            environment,
            assignment.caller.destination if assignment.caller else Destination(),
            min(every_s, _SHIP_LOCALLY_EVERY_S) if is_nearby else every_s,
            say,
            self._after_end,
            self._obey_last_halts,
        )
        self._sender = None
        if assignment.caller and assignment.caller.echo_bytes != 0:
            every_s = every_s if location.is_remote else min(every_s, _SEND_OUTPUT_EVERY_S)
            self._sender = OutputSender(loop, private, assignment.caller, self._launch, every_s)
            self._sender.on_caller_gone = self._supervisor.mute

    def run(self) -> None:
        say(script.WORKER_IS_READY)
        self._loop.on_signal(signal.SIGURG, self._after_nudge)
        with callers_streams(self._assignment, self._sender):
            self._loop.run_until(self._advance)
            self._pause(_WAIT_TO_GIVE_BACK_S, until=lambda: not self._queue.may_grow)
            if not self._is_local:
                self._await_children()
        if self._sender:
            self._sender.finish(is_whole=not self._supervisor.has_lost_output)
            if not self._is_local:  # The caller is about to leave, and what the task's children write is only recorded.
                self._supervisor.mute()
        is_spent = self._queue.is_spent and not (self._queue or self._has_skipped)
        if self._is_handing_back and not is_spent:
            say("its other tasks are handed back")
        is_plain_end = not (self._supervisor.is_cut_off or self._has_seen_kill)
        self._hand_in(WorkerReceipt(ranges.gather(self._taped), self._host if is_plain_end else None, is_spent))
        self._supervisor.close()

    def _await_children(self) -> None:
        """Gives a task's `tee` or compressor time to finish, since a scheduler kills what a launch leaves."""
        supervisor = self._supervisor
        self._pause(_WAIT_FOR_CHILDREN_S, until=lambda: supervisor.is_cut_off or not supervisor.has_late_children)
        if supervisor.has_late_children and not supervisor.is_cut_off:
            say("the command has left processes running, which its scheduler may now end")

    def _hand_in(self, receipt: WorkerReceipt) -> None:
        """Stores the last tapes and the receipt. It waits out an outage, or the tasks would look lost."""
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

    def _put(self, receipt: WorkerReceipt) -> str | None:
        try:
            self._private.put_receipt(self._launch.id, receipt)
        except Error as error:
            return str(error)
        return None

    def _pause(self, for_s: float, until: Callable[[], bool] = lambda: False) -> None:
        """Waits in the loop, so that signals are still handled."""
        is_over = threading.Event()
        self._loop.call_later(for_s, is_over.set)
        self._loop.run_until(lambda: is_over.is_set() or until())

    def _advance(self) -> bool:
        """Starts as many tasks as may start, and returns whether the launch has nothing left to do."""
        supervisor, queue = self._supervisor, self._queue
        while (is_open := self._is_open()) and supervisor.running < self._slots and supervisor.make_room():
            if not (queue or queue.may_grow) or not self._reserve_gpus():
                break
            if (task := queue.pop()) is None:
                # A host on which everything fails at once must not swallow the tasks of the others.
                may_help = self._failures_in_a_row < min(_FAILURES_THAT_LOOK_LIKE_THE_HOST, len(self._taped) or 1)
                queue.ask(self._slots - supervisor.running, may_help)
                break
            if self._listener.halt_of(task):
                self._has_skipped = True
            else:
                self._start(task)
        if self._gpus:
            self._gpus.release(but=supervisor.running_ids)
        # The order matters, since the queue's own thread may add tasks and then stop.
        is_done = not (is_open and (queue.may_grow or queue)) and supervisor.is_idle
        if is_done or not is_open:
            queue.close()
        return is_done

    def _is_open(self) -> bool:
        is_barred = self._listener.is_evicted or self._is_handing_back or self._supervisor.is_cut_off
        return not (is_barred or self._listener.is_halted) and self._has_time()

    def _has_time(self) -> bool:
        """Tells whether the launch will outlast another task. It has asked for the time that its own share needs."""
        if not (lasts_s := self._submission.lasts_s) or len(self._taped) < self._own_size:
            return True
        needed_s = self._assignment.time_s or 2 * self._longest_s
        return time.time() + needed_s + _TIME_TO_SPARE_S < _launch_began_at() + lasts_s

    def _open_queue(self) -> TaskQueue:
        submission, index, ledger = self._submission, self._launch.index, self._ledger
        if not submission.teams:
            return TaskQueue(self._prepare(set(ranges.spread(submission.launches[index])).difference(self._taped)))
        shares = Shares(ledger.backend, ledger.job_key, submission, index)
        held = {task for share in shares.team if self._launch.run for task in shares.held(share).get(index, ())}
        kept = self._prepare(held.difference(self._taped))
        hooks = Hooks(self._prepare, lambda: self._private.assignment(submission.number) is not None, self._loop.wake)
        return SharedQueue(shares, (index, self._launch.run), kept, hooks, _WAIT_FOR_STORE_S)

    def _prepare(self, tasks: Collection[int]) -> list[int]:
        """Fetches the names and values of tasks, so that the store can hold up none later. Returns them in order."""
        edition = self._assignment.manifest.edition
        for first in {task - task % ROWS_PER_PART for task in tasks}:
            self._ledger.name_of(first, edition)
            if first not in self._rows and self._assignment.manifest.columns is not None:
                self._rows[first] = self._private.rows(first, edition)
        for task in set(tasks).difference(self._own_commands) if self._assignment.manifest.is_fed else ():
            self._ledger.name_of(task)
            self._own_commands[task] = self._private.own_command(task, self._submission.round)
        return sorted(tasks)

    def _book_gpus(self, environment: dict[str, str], start: Start) -> "GpuBookings | None":
        """Returns the bookings, and lowers the slots to fit, if the tasks want GPUs that no scheduler gives out."""
        engine, each = scheduler_named(self._submission.engine), self._assignment.options.resources.gpus
        if not (each and (engine.is_local or engine.is_allocation)):
            return None
        from jobtape._batch.worker.gpu_bookings import GpuBookings

        gpus = visible_gpus(environment)
        if engine.is_local and not gpus.ids:  # The driver has said that --gpus has no effect.
            return None
        if len(gpus.ids) < each:
            say(script.failure_line(script.GPUS, f"--gpus is {each}, and {self._host} shows {len(gpus.ids)}"))
            os._exit(EXIT_OWN_FAILURE)
        assert start.spool and self._ledger.batch
        self._slots = min(self._slots, len(gpus.ids) // each)
        stem = f"{os.path.dirname(start.spool)}/{self._ledger.batch.id}.{keys.key_of(self._host)}"
        return GpuBookings(gpus, each, start.job, stem)

    def _reserve_gpus(self) -> bool:
        """Tells whether the next task has GPUs. If not, the loop will wake to look again."""
        if not self._gpus:
            return True
        self._gpus.release(but=self._supervisor.running_ids)
        if self._gpus.reserve():
            return True
        if (now := time.monotonic()) >= self._gpus_awaited_until:
            self._gpus_awaited_until = now + _LOOK_FOR_GPUS_EVERY_S
            self._loop.call_later(_LOOK_FOR_GPUS_EVERY_S, self._loop.wake)
        return False

    def _start(self, task: int) -> None:
        self._taped.append(task)
        start = self._start_records.of(replace(self._launch, task=task), self._host, now_us())
        self._last_start_at, columns = time.monotonic(), self._assignment.manifest.columns
        gpus = self._gpus.assign(start.id) if self._gpus else {}
        if own := self._own_commands.get(task):
            words = list(map(os.fsdecode, own.words))
            work = Work(lambda _: words, None, own.variables | gpus, detection.values_to_mask(words, own.variables))
            self._supervisor.start(start, work, own.watch)
            return
        row = [] if columns is None else self._rows[task - task % ROWS_PER_PART][task % ROWS_PER_PART]

        def fill(text: str) -> str:
            return (
                text
                if columns is None
                else self._assignment.manifest.template(text).fill(TemplateValues(task + 1, row))
            )

        def command(paths: dict[str, str]) -> list[str]:
            return self._command.fill(TemplateValues(task + 1, row, paths))

        variables = array_variables(array, row[0]) if (array := self._assignment.manifest.array) else {}
        secrets = detection.hidden_values(row, start.values.values())
        self._supervisor.start(start, Work(command, fill, variables | gpus, secrets))

    def _after_end(self, outcome: Outcome, was_short: bool) -> None:
        options = self._assignment.options
        self._queue.note_end()
        if (self._queue or self._queue.may_grow) and not was_short:  # A task that was stopped meanwhile must not start.
            self._listener.catch_up()
        self._longest_s = max(self._longest_s, time.monotonic() - self._last_start_at)
        self._failures_in_a_row = self._failures_in_a_row + 1 if outcome.state == FAILED else 0
        self._has_succeeded |= outcome.state == records.SUCCEEDED
        if outcome.state != FAILED:
            return
        self._failures += 1
        self._has_seen_kill |= outcome.signal == signal.SIGKILL or outcome.exit_code == 128 + signal.SIGKILL
        lacks_program = outcome.reason == NOT_STARTED and self._command.has_one_program
        looks_bad = not self._has_succeeded and (lacks_program or self._failures >= _FAILURES_THAT_LOOK_LIKE_THE_HOST)
        has_failed_enough = self._failures >= (options.max_fails or sys.maxsize)  # Their retries must come first.
        self._is_handing_back |= has_failed_enough or (looks_bad and not self._assignment.is_patient)

    def _after_nudge(self, _: int) -> None:
        """Handles the signal which says that the store has a new halt, stop or mark."""
        self._listener.nudge()
        self._supervisor.hurry()

    def _obey_halts(self) -> None:
        self._supervisor.stop(self._stop_of)

    def _obey_last_halts(self) -> None:
        """Obeys any last halt, so that the tasks of a cancelled launch count as cancelled and not as cut off."""
        self._listener.catch_up()
        self._obey_halts()

    def _stop_of(self, start: Start) -> records.Stop | None:
        halt = self._listener.halt_of(start.launch.task) if start.launch else None
        return halt.stop if halt else None

    def _done_before_requeue(self, location: Location) -> list[int]:
        """Returns the tasks that ended by themselves when this launch last ran."""
        from jobtape._batch.attempt_index import AttemptIndex, launched
        from jobtape._jobs.catalog import Catalog

        index = AttemptIndex(Catalog(location), self._ledger)
        index.look()
        own = (one for one in index if launched(one).id == self._launch.id and one.state not in (RUNNING, LOST))
        outcomes = ((one, index.tape(one).outcome if one.state == FAILED else None) for one in own)
        return [launched(one).task for one, end in outcomes if not end or end.reason not in (CUT_OFF, KILLED)]


@functools.cache
def _launch_began_at() -> float:
    """Returns when this process began. It was the launch's script before, so that counts `--setup` too."""
    import psutil

    return float(psutil.Process().create_time())


def _shared_plan(assignment: Assignment, location: Location) -> Plan:
    """Returns the plan that each task's own is made from."""
    manifest, caller = assignment.manifest, assignment.caller
    options: dict[str, Any] = {**manifest.options, "store": location.url, "credentials": location.credentials}
    options |= {**assignment.options.overrides, "quiet": True}
    words = [os.fsdecode(word) for word in manifest.words]
    plan = make_plan(KIND, words, "", assignment.time_s, job=manifest.job, task="-", **options)
    start = replace(plan.config.start, supervisor=identify(os.getpid()))
    config = plan.config.with_secrets(manifest.secrets).with_secrets(assignment.options.secrets)
    plan = replace(plan, config=replace(config, start=start, store_was_seen=True))
    return replace(plan, echo_bytes=caller.echo_bytes) if caller else plan


class HaltListener:
    """Watches the store for halts, and for word that this host is bad.

    It reads the store once when it is made, and after that on a thread of its own, which also calls `on_news`.
    """

    def __init__(self, ledger: Ledger, submission: Submission, host: str, on_news: Callable[[], None]) -> None:
        self.is_evicted = False
        self._ledger, self._submission, self._host, self._on_news = ledger, submission, host, on_news
        self._halts = Schedule()
        self._nudged = threading.Event()
        self._heard = threading.Condition()
        self._began_at = 0.0
        self._listen()
        threading.Thread(target=self._run, name="listener", daemon=True).start()

    @property
    def is_halted(self) -> bool:
        """Whether no task at all may start."""
        return self._halts.is_halted(self._submission.round)

    def halt_of(self, task: int) -> Halt | None:
        return self._halts.halt_of(task, self._submission.round)

    def nudge(self) -> None:
        self._nudged.set()

    def catch_up(self) -> None:
        """Waits until all that is in the store by now has been read, unless the store is slow."""
        asked_at = time.monotonic()
        self.nudge()
        with self._heard:
            self._heard.wait_for(lambda: self._began_at >= asked_at, _CATCH_UP_WITHIN_S)

    def _run(self) -> None:
        every_s = _LISTEN_LOCALLY_EVERY_S if runs_locally(self._submission.engine) else script.LISTEN_EVERY_S
        while True:
            self._nudged.wait(every_s)
            self._nudged.clear()
            with contextlib.suppress(Error):
                if self._listen():
                    self._on_news()

    def _listen(self) -> bool:
        began_at, ledger = time.monotonic(), self._ledger
        if not runs_locally(self._submission.engine):
            eviction = records.decode(ledger.backend.get(keys.eviction(ledger.job_key, self._host)), HostEviction)
            self.is_evicted = eviction is not None and eviction.submission >= self._submission.number
        for halt in (halts := ledger.new_halts()):
            self._halts.apply(halt)
        with self._heard:
            self._began_at = began_at
            self._heard.notify_all()
        return bool(halts)


def main() -> NoReturn:
    """Runs a worker. Its arguments are the store, its credentials, the job's key and the submission's number."""
    url, credentials, job_key, number = sys.argv[1:]
    prepare_own_process("jobtape")
    loop = Loop()
    link = RecorderLink(loop)
    try:
        location = Settings(store=url, credentials=credentials).location()
        backend = backend_for_writing(location)
        private = PrivateFolder(backend, job_key, Cipher.from_environment())
        assignment = _await_assignment(private, int(number))
        if assignment.manifest.runs_calls:  # Each runner takes the key out again before it makes its call.
            os.environ[KEY_VARIABLE] = private.cipher.key.hex()
        worker = Worker(loop, link, Ledger(backend, job_key), location, private, assignment)
    except (Error, OSError) as error:
        say(script.failure_line(script.STORE, f"from {host_name()}: {describe(error)}"))
        os._exit(EXIT_OWN_FAILURE)
    try:
        worker.run()
    except Error as error:
        say(str(error))
    os._exit(0)


def _await_assignment(private: PrivateFolder, number: int) -> Assignment:
    """Reads the assignment, which a shared file system may take a while to show."""
    backend, deadline = private.backend, time.monotonic() + NEW_FILE_LAG_S
    while (assignment := private.assignment(number)) is None:
        if not backend.names(keys.JOBS) or time.monotonic() > deadline:
            raise NotFound("the store there does not hold the job; is it on a file system that the nodes share?")
        time.sleep(1)
    return assignment
