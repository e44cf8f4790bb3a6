"""Finds a user's earlier runs of a program, for `--mem auto`, `--time auto` and `why`."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._schedulers.placement import script_name_in
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.tape import StoredTape

Program = tuple[str, ...]

_ENTRIES_SEARCHED = 500

_INTERPRETER = r"((ba|da|z)?sh|python|pypy|R|Rscript|perl|ruby|node|julia|java)[\d.]*"
_LAUNCHER = r"env|time|nice|timeout|srun|mpirun|mpiexec|torchrun|accelerate|uv|pixi|poetry|conda|apptainer|singularity"
_SCRIPT = r"[^=]*\.(py|R|r|sh|jl|pl|rb|js|jar)"


def program_key(command: Sequence[str], environment: Mapping[str, str]) -> Program:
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


def jobs_running(
    catalog: Catalog, program: Program, user: str, before_us: int | None = None, most_jobs: int | None = None
) -> Iterator[StoredJob]:
    """Yields those of a user's recent jobs that ran a program, newest first. A large batch is only skimmed.

    It looks at `most_jobs` of those that began before a time, and asks no scheduler.
    """
    kinds = collections.defaultdict(set)
    earlier = (entry for entry in catalog.recent(user) if before_us is None or entry.time_us < before_us)
    try:
        for entry in itertools.islice(earlier, _ENTRIES_SEARCHED):
            kinds[entry.job_key].add(entry.kind)
    except StoreMissing:  # This run will make it.
        return
    for job_key in itertools.islice(kinds, most_jobs):
        if "map" in kinds[job_key]:
            batch = catalog.ledger(job_key).batch
            if batch and program_key(batch.command, {}) == program and (job := catalog.skimmed_job(job_key)):
                yield job
        elif (job := catalog.load_recorded(job_key)) and tapes_running(program, job.newest):
            yield job


def tapes_running(program: Program, tapes: Iterable[StoredTape]) -> list[StoredTape]:
    return [tape for tape in tapes if program_key(tape.start.command, tape.start.environment) == program]
