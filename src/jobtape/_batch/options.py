"""Checks the engine options that a user gave, and turns them into the options of a batch's round."""

import re
from collections.abc import Iterable
from typing import TypedDict, Unpack

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import parse_from, parse_positive_duration
from jobtape._base.text import is_utf8
from jobtape._base.units import MIB, parse_size
from jobtape._batch.private.manifest import BatchOptions
from jobtape._format.launches import Resources
from jobtape._runner.plan import Duration, Size
from jobtape._schedulers import hostlists


class EngineOptions(TypedDict, total=False):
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


def make_options(before: BatchOptions, **options: Unpack[EngineOptions]) -> BatchOptions:
    """An option that is not given stays as it was `before`, unless it meant something only to another engine."""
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
