"""Checking the options that a user gave, and turning them into a plan for one attempt.

The requests at the end carry a plan from a Python program, or `run -d`, to a supervisor in another process.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TypedDict, Unpack

import msgspec
from msgspec.structs import replace

from jobtape._base import errors
from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import Settings, StallPolicy, parse_from, parse_positive_duration
from jobtape._base.text import is_utf8, say, storable
from jobtape._base.units import now_us, parse_size
from jobtape._format import names
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import Outcome, Placement, Start
from jobtape._inputs.spec import CacheSpec, Input, parse_inputs
from jobtape._recorder.messages import Channel, Message
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.job_script import note_script
from jobtape._schedulers.placement import (
    JOB_VARIABLE_PREFIXES,
    find_placement,
    host_name,
    is_job_output,
    is_served_log,
    launcher_rank,
    script_name_in,
    with_output_file,
)
from jobtape._secrets import detection
from jobtape._spool.folder import RecordingConfig, WatchSpec
from jobtape._system import git, host

Path = str | os.PathLike[str]
Size = str | int
Duration = str | float | timedelta
Sources = Mapping[str, Path] | Iterable[str]
"""Inputs are given by name, or each as `NAME=SOURCE`."""

_INLINE_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


class Options(TypedDict, total=False):
    """The recording options, named as their flags are. None means "not given"."""

    job: str | None
    task: str | None
    store: Path | None
    credentials: str | None
    quiet: bool | None
    echo: Size | None
    segment_size: Size | None
    keep: Size | None
    spool: Path | None
    spool_size: Size | None
    ship_every: Duration | None
    merge: bool | None
    pty: bool | None
    no_stdout: bool | None
    line_buffer: bool | None
    mask: bool | None
    stall: Duration | None
    kill_stalled: bool | None
    ready: str | re.Pattern[str] | None
    watch: Path | Iterable[Path] | None
    input: Sources | None
    archive: Sources | None
    cache: Path | None
    cache_size: Size | None


class Plan(msgspec.Struct, frozen=True):
    """All that is needed to run and record one attempt.

    `allocation` is set if the task has a default name that its allocation may have used already. A `merge` or `pty`
    of None is decided by where the output goes.
    """

    config: RecordingConfig
    allocation: str | None = None
    echo_bytes: int | None = None
    merge: bool | None = None
    pty: bool | None = None
    line_buffer: bool = True
    time_limit_s: float | None = None
    inputs: list[Input] = []
    cache: CacheSpec | None = None
    is_new_job: bool = False
    stall: StallPolicy = StallPolicy()

    def with_start(self, **fields: object) -> "Plan":
        """Returns the plan with these fields of its start record changed."""
        return replace(self, config=replace(self.config, start=replace(self.config.start, **fields)))


def make_plan(
    kind: str,
    command: Sequence[str],
    program: str,
    time: Duration | None = None,
    is_scheduled: bool = True,
    is_command: bool = False,
    **options: Unpack[Options],
) -> Plan:
    """Checks the options, and settles all that an attempt needs.

    A job that is not `is_scheduled` has a life of its own, and takes no name from a scheduler that we run under.
    `is_command` tells whether this process will end as the command does.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    job, task, merge, pty = options.get("job"), options.get("task"), options.get("merge"), options.get("pty")
    program = detection.mask_word(script_name_in(command, os.environ) or program, os.environ)
    if merge and options.get("no_stdout"):
        raise InvalidArgument("--merge records stdout, and --no-stdout leaves it alone; choose one")
    settings = Settings(**options)
    placement = find_placement(os.environ) if is_scheduled else None
    began_us = now_us()
    attempt_id = names.new_id(began_us)
    streams = [names.STDOUT] * (not options.get("no_stdout")) + [names.STDERR] * (not merge)
    default_task = names.default_task(program, placement, launcher_rank(os.environ) if is_scheduled else None)
    ready, watch = _check_pattern(options.get("ready")), _watch(options.get("watch"))
    # A job with a name of its own goes by its tapes, and a tape inside another leaves any doubt to that one.
    default_job = names.default_job(program, placement)
    is_alone = job is None and not os.environ.get(host.REF_VARIABLE, "").startswith(f"{default_job}/")
    script, written_secrets = note_script(placement) if placement else (None, ())
    secrets = tuple(dict.fromkeys([*detection.values_to_mask(command, os.environ), *written_secrets]))
    start = Start(
        id=attempt_id,
        job=default_job if job is None else names.check_name("job", job),
        task=default_task if task is None else names.check_name("task", task),
        kind=kind,
        user=host.user_name(),
        host=host_name(),
        time_us=began_us,
        command=detection.mask_command(command, os.environ),
        cwd=storable(_working_folder()),
        streams=streams,
        spool=os.path.join(settings.spool(), attempt_id),
        placement=placement and with_output_file(placement),
        environment=detection.useful_environment(os.environ, JOB_VARIABLE_PREFIXES),
        commit=git.commit_at(_working_folder()),
        awaits_ready=ready is not None,
        script=script,
        secret_names=detection.disguised_names(secrets, os.environ) if placement else [],
        doubt=scheduler_named(placement.scheduler).doubt(is_command) if placement and is_alone else None,
    )
    inputs = parse_inputs(as_pairs(options.get("input")), as_pairs(options.get("archive")))
    limits, echo = settings.limits(), options.get("echo")
    if echo is None and not options.get("quiet") and is_served_log(2 if options.get("no_stdout") else 1):
        echo = limits.segment_bytes
    to_mask = None if options.get("mask") is False else secrets
    return Plan(
        RecordingConfig(start, settings.location(), limits, ready_pattern=ready, watch=watch, secrets=to_mask),
        is_new_job=job is None and placement is None,
        allocation=_allocation(placement) if placement and task is None else None,
        echo_bytes=_echo_bytes(bool(options.get("quiet")), echo),
        merge=None if merge is None else bool(merge),
        pty=None if pty is None else bool(pty),
        line_buffer=options.get("line_buffer") is not False,
        time_limit_s=None if time is None else parse_from("--time", parse_positive_duration, time),
        stall=settings.stall(),
        inputs=inputs,
        cache=CacheSpec.of(settings) if inputs or options.get("cache_size") else None,
    )


def as_pairs(sources: Sources | None) -> list[str]:
    if isinstance(sources, Mapping):
        return [f"{name}={os.fsdecode(source)}" for name, source in sources.items()]
    return [sources] if isinstance(sources, str) else list(sources or ())


def _allocation(placement: Placement) -> str:
    """Names the scheduler's allocation. A requeue or a reused id is a new one, and makes attempts and not tasks."""
    cluster, began = scheduler_named(placement.scheduler).run_stamp(placement, os.environ)
    return storable(f"{placement.scheduler}-{cluster}-{placement.job_id}-{placement.restarts}-{began}")


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.environ.get("PWD", "")


def _echo_bytes(quiet: bool, echo: Size | None) -> int | None:
    if quiet and echo is not None:
        raise InvalidArgument("--quiet passes nothing through, and --echo passes some; choose one")
    return 0 if quiet else None if echo in (None, "all") else parse_from("--echo", parse_size, echo)


def _check_pattern(pattern: str | re.Pattern[str] | None) -> str | None:
    if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
        flags = "".join(letter for letter, flag in _INLINE_FLAGS.items() if pattern.flags & flag)
        pattern = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
    if pattern is not None:
        if not isinstance(pattern, str):
            raise InvalidArgument(f"--ready: {pattern!r} is not a pattern of text")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidArgument(f"--ready: {pattern!r} is not a regular expression: {error}") from None
        if not is_utf8(pattern):
            raise InvalidArgument(f"--ready: {pattern!r} is not valid UTF-8")
    return pattern


def _watch(patterns: Path | Iterable[Path] | None) -> WatchSpec | None:
    listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns or ())
    if not listed:
        return None
    return WatchSpec(os.fsencode(_working_folder()), tuple(os.fsencode(os.path.expanduser(one)) for one in listed))


class Destination(msgspec.Struct, frozen=True):
    """Where a job's output would have gone without jobtape.

    It `is_shared` if stdout and stderr lead to one file or pipe. It `may_take_data` if stdout has one of its own.
    """

    is_shared: bool = False
    may_take_data: bool = False


def destination_of(stdout: int, stderr: int) -> Destination:
    found = os.fstat(stdout)
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISFIFO(found.st_mode) or stat.S_ISSOCK(found.st_mode)):
        return Destination()
    if os.path.samestat(found, os.fstat(stderr)):
        return Destination(is_shared=True)
    return Destination(may_take_data=not is_job_output(stdout))


def fit_plan(plan: Plan, destination: Destination) -> Plan:
    """Merges streams that share a destination, and lifts the limit on data unless all of it goes to another place."""
    start, limits = plan.config.start, plan.config.limits
    merge = plan.merge
    if merge is None:
        merge = destination.is_shared and plan.echo_bytes != 0 and start.streams == [STDOUT, STDERR]
        start = replace(start, streams=[STDOUT]) if merge else start
    if not destination.may_take_data or plan.echo_bytes is not None or merge:
        limits = replace(limits, data_bytes=None)
    return replace(plan, merge=merge, config=replace(plan.config, start=start, limits=limits))


class RunRequest(Message, frozen=True):
    plan: Plan
    command: list[bytes]
    detach: bool


class CaptureRequest(Message, frozen=True):
    """This request comes with a channel for this capture alone, and the caller's descriptors 1 and 2."""

    plan: Plan
    pid: int


class ReleaseRequest(Message, frozen=True):
    """A capture `is_overlapped` if one that another thread began later still passes its output through this one."""

    outcome: Outcome
    is_overlapped: bool


class BeganReply(Message, frozen=True):
    """For a capture, this reply comes with the descriptor that each of `fds` should become."""

    start: Start
    fds: tuple[int, ...] = ()


class NoticeReply(Message, frozen=True):
    text: str


class ErrorReply(Message, frozen=True):
    kind: str
    text: str


class EndedReply(Message, frozen=True):
    """A command's end comes with its `start`, since no other reply has it if the command could not be started."""

    status: int = 0
    start: Start | None = None


def report_failure(channel: Channel, error: Exception) -> None:
    kind = type(error).__name__
    channel.send(ErrorReply(kind if hasattr(errors, kind) else "Error", errors.describe(error)))


def next_reply(channel: Channel) -> tuple[Message | None, list[int]]:
    """Prints the supervisor's notices on the way, and raises its errors as our own."""
    while isinstance((answer := channel.receive())[0], NoticeReply):
        say(answer[0].text)
    if isinstance(answer[0], ErrorReply):
        raise getattr(errors, answer[0].kind)(answer[0].text)
    return answer
