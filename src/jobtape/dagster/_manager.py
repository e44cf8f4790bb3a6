"""Implements Dagster's interface for compute logs with tapes, and delivers a log to its observers as it grows."""

import asyncio
import contextlib
import functools
import io
import os
import shlex
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from types import FrameType
from typing import IO, Any, Self, Unpack

from dagster import BoolSource, DagsterInstance, EventLogEntry, Field, StringSource
from dagster._core.instance.ref import InstanceRef
from dagster._core.storage.compute_log_manager import (
    MAX_BYTES_CHUNK_READ,
    CapturedLogContext,
    CapturedLogData,
    CapturedLogMetadata,
    CapturedLogSubscription,
    ComputeIOType,
    ComputeLogManager,
)
from dagster._core.storage.local_compute_log_manager import LocalComputeLogManager
from dagster._serdes import ConfigurableClass, ConfigurableClassData
from dagster._utils.error import SerializableErrorInfo  # type: ignore[attr-defined]  # Its one home in all versions.
from msgspec.structs import replace

from jobtape._api.capture import PipedTape, Redirection
from jobtape._base.errors import InvalidArgument, NotFound, Outage
from jobtape._base.text import say
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import Outcome
from jobtape._jobs import removal
from jobtape._jobs.catalog import Catalog
from jobtape._reading.following import Follower, PollTimer
from jobtape._runner.plan import Options, Plan, make_plan
from jobtape._store.tape import StoredTape
from jobtape.dagster._log import (
    RUN_LOGS,
    ComputeLog,
    Downloads,
    LogKey,
    for_display,
    job_of,
    jobs_under,
    keys_directly_under,
    path_of,
    run_of,
    task_of,
    values_of,
    with_steps,
)
from jobtape.dagster._runs import STEP_FAILURES, RunRecorder, is_recorded, outcome_of_step

_EXTENSIONS = {STDOUT: "out", STDERR: "err"}
_WITHOUT_RUN_EVENTS = "only the run's steps are recorded; add jobtape's instance_class to dagster.yaml"


class JobtapeComputeLogManager(ComputeLogManager[Any], ConfigurableClass):
    """Keeps compute logs in a jobtape store. A run is a job, and a step is a task.

    Keywords are those of `jobtape.capture`, but for `job` and `task`.
    """

    def __init__(self, inst_data: ConfigurableClassData | None = None, **options: Unpack[Options]) -> None:
        if named := options.keys() & {"job", "task"}:
            raise TypeError(f"Dagster's log keys name the jobs and tasks, so there is no {min(named)!r}")
        self._inst_data = inst_data
        self._options: Options = {"pty": False, "merge": False, **options}  # Dagster has a tab for each stream.
        self._location = self._plan(["check"]).config.location  # What is wrong shows now, and not in each step.
        self._options["store"] = self._location.url  # A step may change its working folder.
        self._subscriptions: set[Subscription] = set()
        self._downloads = Downloads()
        self._runs = RunRecorder(self._plan)

    @property
    def inst_data(self) -> ConfigurableClassData | None:
        return self._inst_data

    @classmethod
    def config_type(cls) -> dict[str, Field]:
        kinds: dict[str, Any] = {
            **dict.fromkeys(("store", "credentials", "spool", "ready"), StringSource),
            # Each is a number or text with a unit, which Dagster has no type for.
            **dict.fromkeys(("keep", "segment_size", "spool_size", "echo", "ship_every"), Any),
            **dict.fromkeys(("quiet", "merge", "pty", "no_stdout", "line_buffer", "mask"), BoolSource),
            "watch": [StringSource],
        }
        return {name: Field(kind, is_required=False) for name, kind in kinds.items()}

    @classmethod
    def from_config_value(cls, inst_data: ConfigurableClassData | None, config_value: Mapping[str, Any]) -> Self:
        return cls(inst_data, **config_value)

    def build_log_key_for_run(self, run_id: str, step_key: str) -> LogKey:
        """`step_key` is a random file key. Dagster hands back the one that we return, so it can name the step."""
        return [run_id, RUN_LOGS, with_steps(step_key, _steps_planned_in(sys._getframe(1)))]

    @contextlib.contextmanager
    def capture_logs(self, log_key: LogKey) -> Generator[CapturedLogContext, None, None]:
        plan, results = self._plan(log_key), _StepResults()
        if self.has_instance and (run_id := run_of(log_key)):
            self._instance.add_event_listener(run_id, results.handle_event)
            plan = plan.with_start(doubt=_WITHOUT_RUN_EVENTS)
        with Redirection(plan, _descriptor_aliases()) as redirection, self._runs.capturing():
            try:
                yield CapturedLogContext(log_key)
            finally:
                redirection.outcome = results.close()

    @contextlib.contextmanager
    def open_log_stream(self, log_key: LogKey, io_type: ComputeIOType) -> Iterator[IO[Any]]:
        plan = self._plan(log_key)
        config = replace(plan.config, start=replace(plan.config.start, streams=[io_type.value]), watch=None)
        with PipedTape(Plan(config)) as piped:
            (entrance,) = piped.entrances.values()
            with _TextOrBytesStream(open(entrance, "wb"), "utf-8", "backslashreplace", line_buffering=True) as stream:
                yield stream

    def is_capture_complete(self, log_key: LogKey) -> bool:
        return self._log(log_key).has_ended

    def get_log_data(self, log_key: LogKey, cursor: str | None = None, max_bytes: int | None = None) -> CapturedLogData:
        stdout_offset, stderr_offset = self.parse_cursor(cursor)
        log = self._log(log_key)
        stdout, stdout_offset = log.read(STDOUT, stdout_offset, max_bytes)
        stderr, stderr_offset = log.read(STDERR, stderr_offset, max_bytes)
        cursor = self.build_cursor(stdout_offset, stderr_offset)
        return CapturedLogData(log_key, for_display(stdout), for_display(stderr), cursor)

    def get_log_data_for_type(
        self, log_key: LogKey, io_type: ComputeIOType, offset: int | None = 0, max_bytes: int | None = None
    ) -> tuple[bytes | None, int]:
        return self._log(log_key).read(io_type.value, offset or 0, max_bytes)

    def parse_cursor(self, cursor: str | None = None) -> tuple[int, int]:
        with contextlib.suppress(ValueError):
            if min(offsets := super().parse_cursor(cursor)) >= 0:
                return offsets
        raise InvalidArgument(f"{cursor!r} is not a cursor, which is two byte offsets, as in '120:0'")

    def get_log_metadata(self, log_key: LogKey) -> CapturedLogMetadata:
        """A location is the command that prints the stream."""
        tapes = self._log(log_key).tapes
        ref = tapes[-1].ref if tapes else f"{job_of(log_key)}/{task_of(log_key)}"
        command = shlex.join(["jobtape", "logs", ref, "--store", self._location.url, "--stream"])
        return CapturedLogMetadata(
            *(f"{command} {stream}" for stream in _EXTENSIONS),
            *(f"/logs/{path_of(log_key)}/{extension}" for extension in _EXTENSIONS.values()),
        )

    def get_captured_local_path(self, log_key: LogKey, extension: str) -> str | None:
        """Returns the file that the webserver sends for a download link."""
        stream = next((stream for stream, known in _EXTENSIONS.items() if known == extension), None)
        if stream and log_key and (log := self._log(log_key)).has(stream):
            return self._downloads.write(log, stream)
        return None

    def get_log_keys_for_log_key_prefix(self, log_key_prefix: LogKey, io_type: ComputeIOType) -> Sequence[list[str]]:
        return keys_directly_under(self._catalog, log_key_prefix, io_type.value)

    def delete_logs(self, log_key: LogKey | None = None, prefix: LogKey | None = None) -> None:
        """Refuses, and deletes nothing, if any of them is still being written."""
        if log_key:
            jobs = list(filter(None, [self._log(log_key).job]))
        elif prefix:
            jobs = jobs_under(self._catalog, prefix)
        else:
            raise InvalidArgument("delete_logs needs a log_key or a prefix")
        for job in jobs:
            removal.check_removable(job, None)
        for job in jobs:
            removal.remove(self._catalog, job, is_whole_job=False)

    def subscribe(self, log_key: LogKey, cursor: str | None = None) -> CapturedLogSubscription:
        subscription = Subscription(self, ComputeLog(self._catalog, log_key), cursor)
        self._subscriptions.add(subscription)
        return subscription

    def unsubscribe(self, subscription: CapturedLogSubscription) -> None:
        if isinstance(subscription, Subscription):
            self._subscriptions.discard(subscription)
            subscription.stop()

    def dispose(self) -> None:
        subscriptions = list(self._subscriptions)
        for subscription in subscriptions:
            self.unsubscribe(subscription)
        for subscription in subscriptions:
            subscription.join()
        self._downloads.clear()

    @functools.cached_property
    def _catalog(self) -> Catalog:
        """The catalog is opened only when something is read, since a step's process has no use for a cloud's client."""
        return Catalog(self._location)

    def _log(self, log_key: LogKey) -> ComputeLog:
        log = ComputeLog(self._catalog, log_key)
        log.refresh()
        return log

    def _plan(self, log_key: LogKey) -> Plan:
        options: Options = {**self._options, "job": job_of(log_key), "task": task_of(log_key)}
        return make_plan("capture", sys.orig_argv, "dagster", **options).with_start(values=values_of(log_key))


# The webserver serves downloads only for Dagster's own managers, and asks this one for nothing but the file.
LocalComputeLogManager.register(JobtapeComputeLogManager)


class JobtapeInstance(DagsterInstance):
    """Shows the log manager each run's events, so that a job has its run's true state.

    Dagster itself loads a log manager only in a step's process, and only once the step's resources are ready.
    """

    @classmethod
    def config_schema(cls) -> dict[str, Field]:
        """Dagster asks an instance class for the settings that it adds to dagster.yaml."""
        return {}

    config_defaults = staticmethod(InstanceRef.config_defaults)

    def handle_new_event(self, event: EventLogEntry, **options: Any) -> None:
        super().handle_new_event(event, **options)
        if is_recorded(event) and isinstance(manager := self.compute_log_manager, JobtapeComputeLogManager):
            manager._runs.handle_event(self, event)


class _TextOrBytesStream(io.TextIOWrapper):
    """Dagster's interface says that it takes bytes, and Dagster writes text."""

    def write(self, data: str | bytes) -> int:
        if isinstance(data, str):
            return super().write(data)
        self.flush()
        self.buffer.write(data)
        self.flush()
        return len(data)


def _descriptor_aliases() -> dict[int, int]:
    """Under pytest, `sys.stdout` and `sys.stderr` reach the files of 1 and 2 through other descriptors."""
    aliases = {}
    for standard, stream in ((1, sys.stdout), (2, sys.stderr)):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if (fd := stream.fileno()) > 2 and os.path.sameopenfile(fd, standard):
                aliases[fd] = standard
    return aliases


def _steps_planned_in(frame: FrameType) -> list[str]:
    """Returns the steps that the frame is about to run, if it is Dagster's executor.

    The event that lists them comes only once the tape has its name. If Dagster moves them, tasks go
    by its random file keys, and nothing else changes.
    """
    if frame.f_code.co_name != "inner_plan_execution_iterator":
        return []
    steps = frame.f_locals.get("step_keys")
    return [str(step) for step in steps] if isinstance(steps, list) else []


class _StepResults:
    """Listens to a run's events for failures, since a step's exception becomes one and never leaves the capture."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        self._failures: dict[str, SerializableErrorInfo | None] = {}

    def handle_event(self, entry: EventLogEntry) -> None:
        event = entry.dagster_event
        if event is None or event.step_key is None or threading.get_ident() != self._thread:
            return
        if event.event_type in STEP_FAILURES:
            self._failures[event.step_key] = getattr(event.event_specific_data, "error", None)
        elif event.is_step_success:
            self._failures.pop(event.step_key, None)

    def close(self) -> Outcome | None:
        """Returns the first failure that no retry made good. Dagster never drops a listener, so it ignores the rest."""
        self._thread = None
        if not self._failures:
            return None
        return outcome_of_step(*next(iter(self._failures.items())))


class _LogFollower(Follower[tuple[bytes | None, bytes | None]]):
    """Yields what is new in stdout and stderr. The follower's thread and Dagster's share it under `lock`."""

    def __init__(self, log: ComputeLog, offsets: tuple[int, int]) -> None:
        super().__init__(Outage(say))
        self.offsets = offsets
        self.lock = threading.RLock()
        self._log = log

    def live_tapes(self) -> list[StoredTape]:
        return self._log.live_tapes

    def refresh(self) -> None:
        self._log.refresh()

    def poll(self, timer: PollTimer) -> Iterator[tuple[bytes | None, bytes | None]]:
        with self.lock:
            yield from super().poll(timer)

    def read(self, timer: PollTimer | None = None) -> Iterator[tuple[bytes | None, bytes | None]]:
        while not self.is_done:
            stdout, stdout_end = self._log.read(STDOUT, self.offsets[0], MAX_BYTES_CHUNK_READ)
            stderr, stderr_end = self._log.read(STDERR, self.offsets[1], MAX_BYTES_CHUNK_READ)
            if (stdout_end, stderr_end) == self.offsets:
                if self._log.ends_at(STDOUT, stdout_end) and self._log.ends_at(STDERR, stderr_end):
                    self.is_done = True
                return
            self.offsets = stdout_end, stderr_end
            yield for_display(stdout), for_display(stderr)


class Subscription(CapturedLogSubscription):
    """Calling it delivers all there is. A thread then delivers the rest, and waits out a store that is away."""

    def __init__(self, manager: ComputeLogManager[Any], log: ComputeLog, cursor: str | None) -> None:
        super().__init__(manager, log.key, cursor)
        self._follower = _LogFollower(log, manager.parse_cursor(cursor))
        self._loop = _running_loop()
        self._thread: threading.Thread | None = None
        self._is_stopped = self._has_delivered = False

    def __call__(self, observer: Callable[[CapturedLogData], None] | None) -> Self:
        self._observer = observer
        if observer is None:
            return self
        self.fetch()
        if not self._has_delivered:
            self._deliver(None, None)
        if self._follower.is_done:
            self.complete()
        elif self._thread is None:
            self._thread = threading.Thread(target=self._follow, name="jobtape-subscription", daemon=True)
            self._thread.start()
        return self

    def fetch(self) -> None:
        follower = self._follower
        with follower.lock, follower.outage.tolerate():
            with follower.outage.tolerate():
                follower.refresh()
            for chunks in follower.read() if self._observer else ():
                self._deliver(*chunks)

    def complete(self) -> None:
        """Sets the flag through the webserver's loop, since updates that the flag overtook would be lost."""
        if self._loop is None or self._loop is _running_loop() or self._loop.is_closed():
            super().complete()
        else:
            self._loop.call_soon_threadsafe(super().complete)

    def stop(self) -> None:
        """Ends the subscription without waiting, since the webserver calls it on its loop."""
        self._is_stopped = self._follower.is_done = True
        self.complete()

    def join(self) -> None:
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _follow(self) -> None:
        try:
            with contextlib.suppress(NotFound):  # The log has been deleted.
                for chunks in self._follower:
                    self._deliver(*chunks)
        finally:
            self.complete()
            self._deliver(None, None)  # The webserver looks at the flag only after an update.

    def _deliver(self, stdout: bytes | None, stderr: bytes | None) -> None:
        if (observer := self._observer) and not self._is_stopped:
            self._has_delivered = True
            cursor = self._manager.build_cursor(*self._follower.offsets)
            observer(CapturedLogData(self.log_key, stdout, stderr, cursor))


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
