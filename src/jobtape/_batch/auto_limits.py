"""Works out `--mem auto` and `--time auto` from this user's earlier runs of the same program."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jobtape._base.text import say
from jobtape._base.units import count_of
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.usage import Request, as_options, largest, suggestion, task_usages
from jobtape._schedulers.placement import script_name_in
from jobtape._secrets.detection import mask_command
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.tape import StoredTape
from jobtape._system import host

_ENTRIES_SEARCHED = 500
_RUNS_USED = 5
_ENOUGH_TASKS = 1000

_INTERPRETER = r"((ba|da|z)?sh|python|pypy|R|Rscript|perl|ruby|node|julia|java)[\d.]*"
_LAUNCHER = r"env|time|nice|timeout|srun|mpirun|mpiexec|torchrun|accelerate|uv|pixi|poetry|conda|apptainer|singularity"
_SCRIPT = r"[^=]*\.(py|R|r|sh|jl|pl|rb|js|jar)"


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


def program_key(command: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the words that tell which program a command runs, whatever its input and its folder.

    They are a program and its subcommand, a script, a module, or the whole of some inline code.
    """
    if script_name := script_name_in(command, environment):
        return (script_name,)
    words = command[0].split() if len(command) == 1 else list(command)  # `map --shell` has its script as one word.
    name, *rest = os.path.basename(words[0]) if words else "", *words[1:]
    if not re.fullmatch(f"{_INTERPRETER}|{_LAUNCHER}", name):
        return (name, *(word for word in rest[:1] if re.fullmatch(r"[a-z][a-z-]+", word) and not os.path.exists(word)))
    for before, word in itertools.pairwise(words):
        if re.fullmatch(_SCRIPT, word) and not word.count(" "):
            return (os.path.basename(word),)
        if before in ("-m", "-c", "-e") and re.fullmatch(_INTERPRETER, name):
            return (name.rstrip("0123456789."), before, word)
    # A launcher's options cannot be told from its program, so all must match that is not plainly an input.
    plain = [os.path.basename(word) for word in rest if not re.fullmatch(r"-.*|[\d.]+", word)]
    return (name, *plain[: 1 if re.fullmatch(_INTERPRETER, name) else None])


def _runs_of(catalog: Catalog, program: tuple[str, ...]) -> Iterator[list[StoredTape]]:
    """Yields the attempts of each of the user's recent jobs that ran a program, newest first."""
    try:
        entries = list(itertools.islice(catalog.recent(host.user_name()), _ENTRIES_SEARCHED))
    except StoreMissing:  # This run will make it.
        return
    for job_key in dict.fromkeys(entry.job_key for entry in entries):
        own = [entry for entry in entries if entry.job_key == job_key]
        if any(entry.kind == "map" for entry in own):
            batch = catalog.ledger(job_key).batch
            if batch and program_key(batch.command, {}) == program and (job := catalog.load_recorded(job_key)):
                yield job.newest
        elif (job := catalog.load_recorded(job_key)) and _running(program, job.newest):
            # Only its scheduler may know that it met a limit.
            yield _running(program, next(catalog.confirmed([job], 1)).newest)


def _running(program: tuple[str, ...], tapes: list[StoredTape]) -> list[StoredTape]:
    return [tape for tape in tapes if program_key(tape.start.command, tape.start.environment) == program]
