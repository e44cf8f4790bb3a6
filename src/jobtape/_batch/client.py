"""Starts batches on behalf of the command line and the Python API, and drives the one-task batch of `run --on`."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from jobtape._base.errors import NotFound, Outage
from jobtape._base.settings import Location
from jobtape._base.text import say
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.creation import create, detach_driver, make_manifest
from jobtape._batch.driver.driver import Driver
from jobtape._batch.options import EngineOptions, make_options
from jobtape._batch.private.manifest import BatchOptions, Caller, InputFile
from jobtape._batch.worker.caller import own_input
from jobtape._batch.worker.caller_output import OutputReceiver
from jobtape._format.records import SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.refs import Ref, Selection
from jobtape._reading.following import Waiter
from jobtape._runner.plan import Options, Plan, destination_of, make_plan
from jobtape._schedulers import runs_locally
from jobtape._store.tape import StoredTape
from jobtape._system import descriptors, host

T = TypeVar("T")

_NOT_FOR_THE_WORKER = ("job", "task", "store", "credentials", "quiet", "echo")


class RecordingAndEngineOptions(Options, EngineOptions, total=False):
    """The keywords of `jobtape.run` and `jobtape.Executor`."""


class BatchRequest(NamedTuple):
    """It holds a caller's options, sorted by who needs them. A manifest carries `worker_options` to the workers."""

    plan: Plan
    engine_options: EngineOptions
    worker_options: dict[str, object]


def make_request(kind: str, command: Sequence[str], program: str, given: Mapping[str, object]) -> BatchRequest:
    options: dict[str, Any] = {name: _serialisable(value) for name, value in given.items()}
    engine_options: Any = {name: options.pop(name, None) for name in EngineOptions.__annotations__}
    plan = make_plan(kind, command, program, is_scheduled=False, **options)
    worker_options = {name: value for name, value in options.items() if name not in _NOT_FOR_THE_WORKER}
    return BatchRequest(plan, engine_options, worker_options | {"ready": plan.config.ready_pattern})


def create_single_task(command: Sequence[str], detach: bool, options: Mapping[str, object]) -> tuple[Plan, Driver]:
    """Creates a batch of one task. Nothing is submitted until its driver takes a step."""
    plan, engine_options, worker_options = make_request("run", command, command[0], options)
    start, location, batch_options = (
        plan.config.start,
        plan.config.location,
        make_options(BatchOptions(), **engine_options),
    )
    manifest = replace(make_manifest(start.job, command, worker_options), input_file=None if detach else own_input())
    return plan, create(Catalog(location), "run", manifest, batch_options, Values([[]], [], [start.task]), say)


def run_single_task(command: Sequence[str], detach: bool, options: Mapping[str, object]) -> Callable[[], StoredTape]:
    """Runs one command on an engine, and returns a function that loads the tape of its newest attempt."""
    plan, driver = create_single_task(command, detach, options)
    if detach:
        start_detached(driver, plan.config.location)
    else:
        drive_with_output(plan, driver)
    return lambda: _newest_tape(Catalog(plan.config.location), plan.config.start.job)


def start_detached(driver: Driver, location: Location) -> str | None:
    """Submits the first launches and leaves the rest to a background driver. Returns the engine's refusal, if any."""
    driver.step()
    if refusal := driver.refusal:
        driver.run()
    else:
        detach_driver(driver, location)
    return refusal


def drive_with_output(plan: Plan, driver: Driver) -> bool:
    """Drives a batch of one task, and prints its output. Returns False if some of that was lost on the way.

    The driver has a thread of its own, so that Ctrl-C never cuts one of its steps in half.
    """
    engine, is_over = driver.options(1).engine, threading.Event()
    descriptors.flush_output()
    driver.attach(Caller(host.identify(os.getpid()), destination_of(1, 2), plan.echo_bytes))
    receiver = OutputReceiver(Catalog(plan.config.location), driver.private, runs_locally(engine), plan.echo_bytes)
    driving = _start_thread(driver.run)
    receiving = _start_thread(lambda: plan.echo_bytes == 0 or receiver.run(is_over))
    try:
        driving.exception()
    except BaseException:
        driver.interrupt("cancelled, since its caller was interrupted")
        driving.exception()
        raise
    finally:
        is_over.set()
    driving.result()
    is_whole = receiving.result()
    has_had_input = runs_locally(engine) and len(driver.attempt_index.of(0)) == 1
    if driver.manifest.input_file == InputFile() and not has_had_input and not driver.task_states.counts[SUCCEEDED]:
        say("a pipe reaches only the first attempt, and only on this host; if the command reads input, use < FILE")
    return is_whole


def _start_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a daemon thread. A pool's thread would delay the exit that a second Ctrl-C asks for."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jobtape", daemon=True).start()
    return future


def _newest_tape(catalog: Catalog, job: str) -> StoredTape:
    """Returns the tape of the job's newest attempt. If the task is still queued, it waits for the first."""
    selection = Selection(catalog, Ref(job))
    Waiter.of(selection, Outage(say)).wait_until(lambda: bool(selection.job.newest) or selection.job.is_settled)
    if not selection.job.newest:
        raise NotFound(f"{job} has had no attempt: it is {selection.job.state}")
    return selection.job.newest[0]


def _serialisable(value: object) -> object:
    """Converts paths, durations and iterables to types that a manifest can hold."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Mapping):
        return {name: _serialisable(one) for name, one in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_serialisable(one) for one in value]
    return value
