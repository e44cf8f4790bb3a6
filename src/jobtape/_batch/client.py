"""Starts batches for the command line and the Python API. It checks their options, and drives `run --on`."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar, Unpack

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument, NotFound, Outage
from jobtape._base.settings import Location, parse_from, parse_positive_duration
from jobtape._base.text import is_utf8, say
from jobtape._base.units import MIB, parse_size
from jobtape._batch.auto_limits import with_auto_limits
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.creation import create, detach_driver, make_manifest
from jobtape._batch.driver.driver import Driver
from jobtape._batch.private.manifest import BatchOptions, Caller, InputFile
from jobtape._batch.worker.caller import OutputReceiver, own_input
from jobtape._format.launches import Resources
from jobtape._format.records import SUCCEEDED
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.refs import Ref, Selection
from jobtape._reading.following import Waiter
from jobtape._runner.plan import Duration, Options, Plan, Size, destination_of, make_plan
from jobtape._schedulers import hostlists, runs_locally
from jobtape._store.tape import StoredTape
from jobtape._system import descriptors, host

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_LAST_OUTPUT_WITHIN_S = 2.0
_NOT_FOR_THE_WORKER = ("job", "task", "store", "credentials", "quiet", "echo")


class SubmitOptions(TypedDict, total=False):
    """The options are named as their flags are, with `jobs` for -j. None means that one was not given."""

    on: str | None
    retries: int | None
    max_fails: int | None
    jobs: int | None
    chunk: int | None
    cpus: int | None
    mem: Size | None
    gpus: int | None
    time: Duration | None
    queue: str | None
    account: str | None
    exclude: str | Iterable[str] | None
    setup: str | None
    engine_arg: str | Iterable[str] | None


class RecordingAndEngineOptions(Options, SubmitOptions, total=False):
    """The keywords of `jobtape.run` and `jobtape.Executor`."""


class BatchRequest(NamedTuple):
    """A caller's options, sorted by who needs them. A manifest carries `worker_options` to the workers."""

    plan: Plan
    engine_options: SubmitOptions
    worker_options: dict[str, object]


def make_request(kind: str, command: Sequence[str], program: str, given: Mapping[str, object]) -> BatchRequest:
    options: dict[str, Any] = {name: _serialisable(value) for name, value in with_auto_limits(given, command).items()}
    engine_options: Any = {name: options.pop(name, None) for name in SubmitOptions.__annotations__}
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
    driver.caller = Caller(host.identify(os.getpid()), destination_of(1, 2), plan.echo_bytes)
    receiver = OutputReceiver(Catalog(plan.config.location), driver.private, runs_locally(engine), plan.echo_bytes)
    driving = _start_thread(driver.run)
    receiving = _start_thread(lambda: plan.echo_bytes == 0 or receiver.run(is_over))
    try:
        driving.exception()
    except BaseException:
        driver.interrupt("cancelled, since its caller was interrupted")
        driving.exception()
        is_over.set()
        with contextlib.suppress(TimeoutError):  # If it loaded a module later, Python would forget the Ctrl-C.
            receiving.exception(_LAST_OUTPUT_WITHIN_S)
        raise
    finally:
        is_over.set()
    driving.result()
    is_whole = receiving.result()
    has_had_input = runs_locally(engine) and len(driver.attempt_index.of(0)) == 1
    if driver.manifest.input_file == InputFile() and not has_had_input and not driver.task_states.counts[SUCCEEDED]:
        say("a pipe reaches only the first attempt, and only on this host; if the command reads input, use < FILE")
    return is_whole


def _start_thread(work: Callable[[], T]) -> "Future[T]":
    """Runs `work` on a daemon thread. A pool's thread would delay the exit that a second Ctrl-C asks for."""
    from concurrent.futures import Future  # It loads `logging`, which `map` does not need.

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


def make_options(before: BatchOptions, **options: Unpack[SubmitOptions]) -> BatchOptions:
    """Returns a round's options. One that is not given stays as it was `before`, unless the engine has changed and it
    meant something only to the old one.
    """
    engine, usual = options.get("on") or before.engine, before.resources
    if engine != before.engine:
        before = replace(before, at_once=None, chunk=None)
        usual = replace(usual, queue=None, account=None, arguments=())
    mem, time, exclude = options.get("mem"), options.get("time"), options.get("exclude")
    resources = Resources(
        cpus=_count("--cpus", options.get("cpus"), 1, usual.cpus),
        memory_bytes=usual.memory_bytes if mem is None else parse_from("--mem", _parse_memory, mem),
        gpus=_count("--gpus", options.get("gpus"), 0, usual.gpus) or None,
        time_s=usual.time_s if time is None else parse_from("--time", parse_positive_duration, time),
        queue=_text("--queue", options.get("queue"), usual.queue),
        account=_text("--account", options.get("account"), usual.account),
        exclude=usual.exclude if exclude is None else _hosts(",".join(_several(exclude))),
        arguments=tuple(_text("--engine-arg", one, "") or "" for one in _several(options.get("engine_arg") or ()))
        or usual.arguments,
    )
    return BatchOptions(
        engine,
        _count("--retries", options.get("retries"), 0, before.retries) or 0,
        _count("--max-fails", options.get("max_fails"), 1, before.max_fails),
        _count("-j", options.get("jobs"), 1, before.at_once),
        _count("--chunk", options.get("chunk"), 1, before.chunk),
        _text("--setup", options.get("setup"), before.setup),
        resources,
        overrides=before.overrides,
    )


def _count(flag: str, value: int | None, least: int, usual: int | None) -> int | None:
    if value is not None and (not isinstance(value, int) or not least <= value <= 1 << 30):
        raise InvalidArgument(f"{flag}: {value!r} is not a whole number from {least} up")
    return usual if value is None else value


def _text(flag: str, value: str | None, usual: str | None) -> str | None:
    if value is not None and (not isinstance(value, str) or "\0" in value or not is_utf8(value)):
        raise InvalidArgument(f"{flag}: {value!r} is not text")
    return usual if value is None else value or None


def _several(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _parse_memory(value: Size) -> int:
    if isinstance(value, str) and re.fullmatch(r"[\d.\s]+", value):
        raise InvalidArgument(f"{value!r} is megabytes to Slurm and kilobytes to LSF; write a unit, as in {value}M")
    if (size := parse_size(value)) < MIB:
        raise InvalidArgument(f"{value!r} is less than a megabyte")
    return size


def _hosts(text: str) -> tuple[str, ...]:
    for entry in hostlists.entries_of(text):
        if not re.fullmatch(rf"[\w.-]*(?:\[{hostlists.NUMBERS}\][\w.-]*)?", entry, re.ASCII):
            raise InvalidArgument(f"--exclude: {entry!r} is not a host's name; write a list like n2,n7 or n[2-4]")
    return tuple(dict.fromkeys(hostlists.expand_hosts(text)))
