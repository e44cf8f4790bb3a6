"""The `usage` command, which prints what a job used and what to ask for next time."""

from collections.abc import Callable

import click

from jobtape._base.text import printable
from jobtape._base.units import count_of, format_duration, format_size
from jobtape._cli.lookup import complete_ref, select
from jobtape._cli.options import json_option, store_options
from jobtape._cli.printing import echo, print_json, print_table
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.usage import JobUsage, Spread, as_options, job_usage, task_usages


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@json_option()
@store_options
def usage(ref: str, as_json: bool, store: str | None, credentials: str | None) -> None:
    """Show what tasks used, and what to ask for next time.

    It gives memory, time, CPU, I/O and GPUs over the newest attempt of each task, beside what was asked for.
    """
    job = select(open_catalog(store, credentials), ref).job
    found = job_usage(task_usages(job.newest))
    if as_json:
        print_json(found)
        return
    echo(f"{printable(job.name)}: {count_of(found.tasks, 'task') if found.tasks else 'no task has started'}")
    if not found.tasks:
        return
    echo("")
    print_table(("", "MEDIAN", "P95", "PEAK", "ASKED"), _rows(found))
    echo("")
    for note in found.notes:
        echo(click.style(printable(note), fg="yellow"))
    options = as_options(found.suggest) or "no task has succeeded or met a limit, so there is nothing to go by"
    echo(f"{click.style('Next time:', bold=True)} {options}")


def _rows(found: JobUsage) -> list[list[str]]:
    asked = found.asked
    figures: list[tuple[str, Spread, Callable[[float], str], str]] = [
        ("memory", found.memory_bytes, format_size, format_size(asked.mem_bytes) if asked.mem_bytes else ""),
        ("time", found.elapsed_s, format_duration, format_duration(asked.time_s) if asked.time_s else ""),
        ("cores", found.cores, "{:.1f}".format, str(asked.cpus or "")),
        ("CPU time", found.cpu_s, format_duration, ""),
        ("read", found.read_bytes, format_size, ""),
        ("written", found.written_bytes, format_size, ""),
        ("GPU use", found.gpu_percent, "{:.0f}%".format, count_of(asked.gpus, "GPU") if asked.gpus else ""),
        ("GPU memory", found.gpu_memory_bytes, format_size, ""),
    ]
    return [
        [name, *("" if one is None else show(one) for one in (spread.median, spread.p95, spread.max)), limit]
        for name, spread, show, limit in figures
        if spread.max is not None or limit
    ]
