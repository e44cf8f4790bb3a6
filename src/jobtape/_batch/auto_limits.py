"""Works out `--mem auto` and `--time auto` from this user's earlier runs of the same program."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jobtape._base.text import say
from jobtape._base.units import count_of
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.earlier_runs import Program, jobs_running, program_key, tapes_running
from jobtape._jobs.usage import Request, as_options, largest, suggestion, task_usages
from jobtape._secrets.detection import mask_command
from jobtape._store.tape import StoredTape
from jobtape._system import host

_RUNS_USED = 5
_ENOUGH_TASKS = 1000


def with_auto_limits(
    options: Mapping[str, Any], command: Sequence[str], catalog: Catalog | None = None
) -> dict[str, Any]:
    """Returns a command's options with each `auto` limit worked out, and tells the user what it came to.

    A limit that no earlier run shows is left out, as if it had not been given. Without a `catalog`, the options name
    the store.
    """
    fields = {name: field for name, field in (("mem", "mem_bytes"), ("time", "time_s")) if options.get(name) == "auto"}
    if not fields:
        return dict(options)
    program = program_key(mask_command(command, os.environ), os.environ)
    catalog = catalog or open_catalog(options.get("store"), options.get("credentials"))
    requests, tasks = [], 0
    for tapes in _runs_of(catalog, program):
        request = suggestion(task_usages(tapes))
        if any(getattr(request, field) for field in fields.values()):
            requests.append(request)
            tasks += len(tapes)
        if len(requests) == _RUNS_USED or tasks >= _ENOUGH_TASKS:
            break
    found = {name: getattr(largest(requests), field) for name, field in fields.items()}
    shown = " ".join(program)[:60]
    if chosen := as_options(Request(found.get("mem"), found.get("time"))):
        say(f"using {chosen}, from {count_of(len(requests), 'earlier run')} of {shown}")
    if unknown := [f"--{name}" for name, value in found.items() if value is None]:
        say(f"no earlier run of {shown} shows what it needs, so auto does not set {' or '.join(unknown)}")
    return {**options, **found}


def _runs_of(catalog: Catalog, program: Program) -> Iterator[list[StoredTape]]:
    """Yields the attempts of each of the user's recent jobs that ran a program, newest first."""
    for job in jobs_running(catalog, program, host.user_name()):
        if job.ledger:
            yield catalog.whole(job).newest
        else:  # Only its scheduler may know that it met a limit.
            yield tapes_running(program, next(catalog.confirmed([job], 1)).newest)
