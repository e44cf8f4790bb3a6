"""A `concurrent.futures.Executor` whose calls are the tasks of a batch."""

import atexit
import concurrent.futures
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import ParamSpec, TypeVar, Unpack

from msgspec.structs import replace

from jobtape._api.tape import Tape, own_tape
from jobtape._base.errors import Error, InvalidArgument, Refused
from jobtape._base.settings import Location, store_flag
from jobtape._base.text import say
from jobtape._base.units import MIB
from jobtape._batch.calls.driver_thread import DriverThread
from jobtape._batch.calls.pickles import Initialized
from jobtape._batch.client import BatchRequest, RecordingAndEngineOptions, make_options, make_request
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.creation import JobExists, create, make_manifest, take_over
from jobtape._batch.driver.driver import Driver
from jobtape._batch.private.manifest import RUNNER, BatchOptions
from jobtape._diagnosis import tapes
from jobtape._diagnosis.evidence import ADVICE, UNKNOWN
from jobtape._diagnosis.findings import Evidence, Finding, explain
from jobtape._format import keys
from jobtape._format.batches import EXECUTOR
from jobtape._format.records import CANCELLED, Start
from jobtape._jobs.catalog import Catalog
from jobtape._secrets.detection import hidden_values
from jobtape._store.tape import StoredTape
from jobtape._system.own_processes import python_command

P = ParamSpec("P")
T = TypeVar("T")

_ONLY_FOR_RUN = ("task", "quiet", "echo")
_MAX_BYTES_PER_LOG = 64 * MIB


class TaskFailed(Error):
    """A call's task ended with neither a result nor an exception: it crashed, was killed, or never started."""

    def __init__(self, message: str, finding: Finding, place: tuple[Location, Start] | None = None) -> None:
        super().__init__(message)
        self.finding = finding
        self._place = place

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.finding, self._place)

    @functools.cached_property
    def tape(self) -> Tape | None:
        """The tape of the task's last attempt, or None if the job was stopped before the task had one."""
        return own_tape(*self._place) if self._place else None


class Executor(concurrent.futures.Executor):
    """Runs each call in a recorded process of its own, here or on a cluster. Keywords mirror the flags of `map`.

    With `resume`, a call that succeeded in `job` with the same function and arguments returns its stored result.
    `initializer(*initargs)` runs in each call's process, before the call.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        resume: bool = False,
        **options: Unpack[RecordingAndEngineOptions],
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._initializer = None if initializer is None else (initializer, tuple(initargs))
        if unknown := options.keys() & _ONLY_FOR_RUN:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if resume and options.get("job") is None:
            raise InvalidArgument("resume=True needs the name of a job, as in job='fit'")
        if max_workers is not None:
            if options.get("jobs") is not None:
                raise InvalidArgument("max_workers and jobs are one limit; give one of them")
            if not isinstance(max_workers, int) or max_workers < 1:
                raise InvalidArgument(f"max_workers: {max_workers!r} is not a whole number from 1 up")
            options["jobs"] = max_workers
        script = sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else "python"
        request = make_request(EXECUTOR, _own_command(), script, options)
        driver, location = _open_job(request, resume), request.plan.config.location
        self.job = driver.batch.job
        self._thread = DriverThread(
            driver, functools.partial(_explain_failure, driver, location, store_flag(options.get("store")))
        )
        self._at_exit = functools.partial(_finish_at_exit, self._thread, os.getpid())
        atexit.register(self._at_exit)
        self._when_dropped = weakref.finalize(self, self._thread.close)

    def __repr__(self) -> str:
        return f"<jobtape.Executor {self.job}>"

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """Schedules a call. It is pickled at once, so later changes to its arguments do not reach it."""
        return self._thread.submit((Initialized(fn, *self._initializer) if self._initializer else fn, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._when_dropped.detach()
        self._thread.close(cancel_futures)
        if wait:
            try:
                _wait(self._thread)
            finally:
                atexit.unregister(self._at_exit)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._thread.interrupt()
        self.shutdown()


def _own_command() -> list[str]:
    return [sys.executable, *sys.argv]


def _open_job(request: BatchRequest, resume: bool) -> Driver:
    """Creates or resumes the job, and returns a driver whose last round is this executor's own."""
    start, catalog = request.plan.config.start, Catalog(request.plan.config.location)
    manifest = make_manifest(start.job, python_command(RUNNER), request.worker_options)
    manifest = replace(manifest, shown_words=start.command, secrets=hidden_values(_own_command(), start.command))
    try:
        batch_options = make_options(BatchOptions(), **request.engine_options)
        return create(catalog, EXECUTOR, manifest, batch_options, Values([], [], []), say)
    except JobExists:
        batch = catalog.ledger(keys.key_of(start.job)).batch
        if batch is None or batch.kind != EXECUTOR:
            raise Refused(f"the job {start.job} exists, and no Executor made it; choose another name") from None
        if not resume:
            raise Refused(f"the job {start.job} exists; to compute only what it lacks, pass resume=True") from None
    driver = take_over(catalog, start.job, say, manifest)
    try:
        driver.want((), batch_options)
        driver.look()
    except BaseException:
        driver.leave()
        raise
    return driver


def _explain_failure(driver: Driver, location: Location, flag: str, task: int, tape: StoredTape | None) -> TaskFailed:
    job, name = driver.batch.job, str(task + 1)
    attempts = [tapes.attempt_of(tape, flag)] if tape else []
    if findings := explain(driver.rulebook, attempts, _MAX_BYTES_PER_LOG):
        finding = findings[0]
    else:
        halt = driver.ledger.schedule.halt_of(task)
        cause, summary = (CANCELLED, halt.message) if halt else (UNKNOWN, "its process ended before the call had")
        hosts, evidence = [tape.start.host] if tape else [], [Evidence(f"{job}/{name}", summary)]
        finding = Finding(cause, summary, ADVICE[cause], False, [name], hosts, evidence, "1 task", False, 0)
    where = f" on {tape.start.host}" if tape and tape.start.host else ""
    message = f"{job}/{name}{where}: {finding.cause}: {finding.summary}"
    return TaskFailed(message, finding, (location, tape.start) if tape else None)


def _wait(thread: DriverThread) -> None:
    """Waits for the driver's thread. One Ctrl-C cancels the launches, and a second returns at once."""
    try:
        thread.wait()
    except KeyboardInterrupt:
        if not thread.is_interrupted:
            thread.interrupt()
            thread.wait()
        raise


def _finish_at_exit(thread: DriverThread, pid: int) -> None:
    if os.getpid() == pid:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            thread.interrupt()
        thread.close()
        _wait(thread)
