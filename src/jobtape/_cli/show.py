"""The `show` command, which prints what is known about a job's attempts."""

import collections
import shlex
from collections.abc import Iterator

import click

from jobtape._base.text import printable
from jobtape._base.units import count_of, format_duration, format_size
from jobtape._cli.lookup import complete_ref, select
from jobtape._cli.options import json_option, store_options
from jobtape._cli.printing import coloured, duration, echo, format_values, local_time, print_json, print_table
from jobtape._format import gaps
from jobtape._format.records import PENDING, RUNNING, SUCCEEDED, Placement, ResourceUsage
from jobtape._jobs import summaries
from jobtape._jobs.catalog import open_catalog
from jobtape._reading.marks import marks_of
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape
from jobtape._system.host import signal_name

_ATTEMPTS_IN_FULL = 4


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@json_option(help="Print JSON, with the environment and samples too.")
@store_options
def show(ref: str, as_json: bool, store: str | None, credentials: str | None) -> None:
    """Show tasks, attempts, hosts, times, memory and streams."""
    catalog = open_catalog(store, credentials)
    selection = select(catalog, ref, for_reading=True)
    job = selection.job
    whole = job if selection.is_whole_job else selection.unseen or catalog.skimmed_job(job.key) or job
    marks, status = marks_of(catalog, job.name), whole.status
    if as_json:
        print_json(summaries.whole_job_json(job, marks) | summaries.job_json(whole))
        return
    tasks = count_of(sum(status.counts.values()), "task")
    by = f", by {printable(whole.origin.user)}" if whole.origin.user else ""
    echo(f"{printable(job.name)}: {coloured(status.state)}, {tasks}{by}")
    if whole.open_reason or not status.is_confirmed:
        echo(f"  {'note':<9}{printable(whole.open_reason or f'not confirmed, since {whole.doubt}')}")
    for mark in marks:
        echo(f"  {'mark':<9}{printable(mark.name)} at {local_time(mark.time_us)}")
    if status.lacks_driver:
        echo(f"  {'driver':<9}none; to carry on: jobtape wait {printable(shlex.quote(job.name))}")
    unattempted = collections.Counter(
        (task.state, task.reason) for task in job.tasks if task.state == PENDING or not task.attempts
    )
    for (state, reason), count in unattempted.items():
        echo(f"  {state:<8} {count_of(count, 'task')}{f': {printable(reason)}' if reason else ''}")
    if len(job.tapes) > _ATTEMPTS_IN_FULL:
        echo("")
        header = ("ATTEMPT", "STATE", "HOST", "STARTED", "ELAPSED", "MEMORY", "OUTPUT", "END")
        print_table(header, [_row(tape) for tape in job.tapes])
        return
    for tape in job.tapes:
        how = printable(summaries.ending(tape))
        echo(f"\n{printable(tape.ref)}: {coloured(tape.state)}{f' ({how})' if how else ''}")
        for label, text in attempt_facts(tape):
            echo(f"  {printable(label):<8} {printable(text)}")


def _row(tape: StoredTape) -> list[str]:
    peak = tape.status.vitals.peak_memory_bytes
    return [
        f"{tape.task_name}@{tape.number}",
        tape.state,
        tape.start.host,
        local_time(tape.start.time_us),
        duration(*summaries.span_us(tape)),
        format_size(peak) if peak else "",
        format_size(sum(tape.extent(name).size for name in tape.stream_names())),
        summaries.ending(tape),
    ]


def attempt_facts(tape: StoredTape) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each line that describes one attempt."""
    start, status, outcome = tape.start, tape.status, tape.outcome
    if outcome and outcome.message:
        yield "why", outcome.message.splitlines()[-1]
    if start.command:
        yield "command", shlex.join(start.command)
    if len(start.values) > 1:
        yield "values", format_values(start.values)
    if start.cwd:
        yield "folder", start.cwd
    if start.commit:
        yield "commit", start.commit
    yield "host", start.host
    if start.placement:
        yield start.placement.scheduler, _describe_placement(start.placement)
    if (end := tape.scheduler_end) and end.report.was_killed and tape.state != SUCCEEDED:
        yield "launch", end.report.text
    yield "time", f"{local_time(start.time_us)}, for {duration(*summaries.span_us(tape))}"
    if status.ready:
        yield "ready", local_time(status.ready.time_us)
    yield from _vital_facts(status.vitals)
    for name in tape.stream_names():
        reader = StreamReader(tape, name)
        yield name, format_size(reader.size)
        yield from (("", gaps.explain(gap)) for gap in reader.known_gaps())
        if name in tape.masked_streams():
            yield "", "secrets in it are masked"
    if not tape.is_complete and tape.state != RUNNING and not tape.exit:
        advice = f"`jobtape ship` on {start.host} sends what its spool still has"
        yield "note", f"the store lacks this tape's end; {advice}"
    yield "id", start.id


def _vital_facts(vitals: ResourceUsage) -> Iterator[tuple[str, str]]:
    for one in vitals.inputs:
        yield "input", f"{one.name}={one.source}: {one.how}, {format_size(one.bytes)} in {format_duration(one.seconds)}"
    if vitals.cpu_s is not None:
        yield "cpu", format_duration(vitals.cpu_s)
    if vitals.peak_memory_bytes:
        limit = f", of {format_size(vitals.memory_limit_bytes)} allowed" if vitals.memory_limit_bytes else ""
        yield "memory", f"{format_size(vitals.peak_memory_bytes)} at peak{limit}"
    if vitals.oom_kills:
        yield "oom", f"{count_of(vitals.oom_kills, 'kill')} in its cgroup"
    if vitals.signals:
        last = vitals.signals[-5:]
        yield "signals", ", ".join(f"{signal_name(one.signal)} at {local_time(one.time_us)}" for one in last)


def _describe_placement(placement: Placement) -> str:
    parts = {
        "job": placement.job_id,
        "index": placement.array_index,
        "step": placement.step,
        "rank": placement.rank,
        "restart": placement.restarts or None,
        "nodes": placement.nodes,
    }
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)
