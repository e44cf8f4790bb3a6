"""The commands that print a table: `ls` for jobs or tasks, and `nodes` for hosts."""

import gc
import itertools
import shlex
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import printable, say
from jobtape._base.units import count_of
from jobtape._cli.lookup import complete_ref, open_store_of, select
from jobtape._cli.options import json_option, since_option, state_option, store_options, whole_number
from jobtape._cli.printing import (
    duration,
    echo,
    format_values,
    local_time,
    print_csv,
    print_json,
    print_json_pages,
    print_table,
)
from jobtape._cli.recent import describe_quiet, parse_since, print_jobs
from jobtape._format import ranges
from jobtape._format.records import FAILED, LOST, SUCCEEDED
from jobtape._jobs import summaries
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.recent_jobs import RecentJob, SchedulerLists, jobs_since
from jobtape._jobs.summaries import TaskRow

if TYPE_CHECKING:
    from jobtape._batch.host_survey import Node

_Result = tuple[TaskRow, dict[str, str | None]]
"""A task, and the text of each column that was picked from its output."""

_JOBS_SHOWN = 20
_TASKS_PER_PAGE = 2000


@click.command()
@click.argument("job", required=False, shell_complete=complete_ref)
@state_option()
@since_option(help="All your jobs of the last 3d, or since a day or a date, with those that only a scheduler knows.")
@click.option("-n", "limit", metavar="N", type=whole_number(), help="At most N.  [default: 20 jobs; all tasks]")
@click.option(
    "--pick",
    "patterns",
    metavar="REGEX",
    multiple=True,
    help="Add a column from each task's last match. May be repeated.",
)
@click.option("--sort", metavar="COLUMN", multiple=True, help="Sort tasks by it; -COLUMN reverses. May be repeated.")
@json_option()
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a column for each value.")
@click.option("--indices", is_flag=True, help="Print the tasks' array indices, as in 3,7-9, for `sbatch --array`.")
@store_options
def ls(
    job: str | None,
    states: tuple[str, ...],
    since: str | None,
    limit: int | None,
    patterns: tuple[str, ...],
    sort: tuple[str, ...],
    as_json: bool,
    as_csv: bool,
    indices: bool,
    store: str | None,
    credentials: str | None,
) -> None:
    """List the newest jobs, or a job's tasks.

    \b
      jobtape ls --since 3d
      jobtape ls sweep --state failed
      jobtape ls sweep --pick 'acc=(?P<acc>[0-9.]+)' --sort -acc -n 5
    """
    if as_csv and (as_json or indices):
        raise InvalidArgument("--csv, --json and --indices each print in their own way; choose one")
    if since is not None and job is not None and not job.lower().endswith(".zip"):
        raise InvalidArgument("--since lists jobs, and not a job's tasks; leave the job out")
    catalog, job = open_store_of(job, store, credentials)
    if job is not None:
        found = select(catalog, job, is_skimmed=True, for_reading=True).job
        if found.scheduler_note:
            say(found.scheduler_note)
        if found.status.lacks_driver:
            say(f"{found.name} has no driver; to carry on: jobtape wait {shlex.quote(found.name)}")
        wanted = (task for task in summaries.task_rows(found) if not states or task.state in states)
        if FAILED in states and LOST not in states and (lost := found.status.counts.get(LOST)):
            say(f"this leaves out {count_of(lost, 'lost task')}, as after a kill; add --state lost")
        results: Iterable[_Result] = ((task, {}) for task in itertools.islice(wanted, limit))
        picked_names: list[str] = []
        if patterns or sort or as_csv:
            from jobtape._reading.results import columns_of, picker_for, results_of

            gc.set_threshold(50_000, 20, 20)  # The whole table is held, and little of it is garbage.
            picker = picker_for(patterns)
            picked_names = picker.columns if picker else []
            results = table = results_of(catalog, found, wanted, picker, sort, limit)
        if as_csv:
            columns = columns_of(table, picked_names)
            print_csv(columns, ([cell(result) for cell in columns.values()] for result in table))
        elif indices:
            echo(ranges.spell(ranges.gather(sorted({_index_of(task) for task, _ in results}))))
        else:
            _list_tasks(iter(results), picked_names, as_json)
    elif flag := "--indices" if indices else "--pick" if patterns else "--sort" if sort else None:
        raise InvalidArgument(f"{flag} {'lists' if indices else 'is for'} a job's tasks; name the job")
    else:
        if since is not None:
            every = jobs_since(catalog, parse_since(since), SchedulerLists(say))
            jobs = [one for one in every if not states or one.status.state in states][:limit]
        else:
            most = _JOBS_SHOWN if limit is None else limit
            newest = _jobs_in(catalog, states, most) if states else itertools.islice(catalog.skimmed_jobs(most), most)
            jobs = list(map(RecentJob.of, newest))
        if jobs or as_json or as_csv or limit == 0:
            print_jobs(jobs, as_json, as_csv)
        else:
            where = f"in {catalog.location.url}" if since is None else "in that time"
            say(f"no {' or '.join(states) + ' ' if states else ''}jobs {where}")


def _jobs_in(catalog: Catalog, states: tuple[str, ...], most: int) -> list[StoredJob]:
    at_once = max(most, _JOBS_SHOWN)
    newest = (catalog.skimmed_jobs if SUCCEEDED in states else catalog.jobs_not_all_well)(at_once)
    return list(itertools.islice((job for job in newest if job.state in states), most))


def _list_tasks(results: Iterator[_Result], picked_names: list[str], as_json: bool) -> None:
    pages = iter(lambda: list(itertools.islice(results, _TASKS_PER_PAGE)), [])
    if as_json:
        print_json_pages(
            [summaries.task_json(task) | ({"picked": picked} if picked else {}) for task, picked in page]
            for page in pages
        )
        return
    header, first = ("TASK", "STATE", "ATTEMPT", "HOST", "ELAPSED", "END", "VALUES"), next(pages, [])
    shown = len(header) - (len(first) < _TASKS_PER_PAGE and not any(task.values for task, _ in first))

    def rows_of(page: list[_Result]) -> list[tuple[str, ...]]:
        return [(*_task_row(task)[:shown], *(text or "" for text in picked.values())) for task, picked in page]

    print_table([*header[:shown], *picked_names], rows_of(first), map(rows_of, pages))


def _task_row(task: TaskRow) -> tuple[str, ...]:
    values = format_values(task.values)
    if not task.attempts:
        return task.name, task.state, "", "", "", task.reason or "", values
    last = task.attempts[-1]
    took, note = duration(last.start_us, last.end_us), task.reason or last.ending or describe_quiet(task.quiet_s)
    return task.name, task.state, str(last.number), last.host, took, note, values


def _index_of(task: TaskRow) -> int:
    """Returns a task's index in its scheduler's array, or else the number that is its name."""
    if task.array_index is not None:
        return task.array_index
    if not task.name.isdecimal():
        raise InvalidArgument(f"--indices: the task {task.name!r} is no element of an array, and its name is no number")
    return int(task.name)


@click.command()
@click.argument("job", required=False, shell_complete=complete_ref)
@json_option()
@click.option("--bad", is_flag=True, help="Print only the excluded hosts, as in n2,n7, for --exclude.")
@click.option("--forgive", "forgiven", metavar="HOST", multiple=True, help="Hold nothing so far against this host.")
@store_options
def nodes(
    job: str | None, as_json: bool, bad: bool, forgiven: tuple[str, ...], store: str | None, credentials: str | None
) -> None:
    """List failures by host, in one job or in your recent ones.

    A host is excluded for six hours when tasks fail there and succeed elsewhere.
    """
    from jobtape._batch.host_survey import forgive, node_json, survey

    if bad and as_json:
        raise InvalidArgument("--bad prints a list of names, and --json prints everything; choose one")
    catalog = open_catalog(store, credentials)
    for name in (name for names in forgiven for name in names.split(",") if name):
        forgive(catalog, name)
        say(f"nothing that has happened on {name} is held against it now")
    if forgiven and not (as_json or bad):
        return
    found = survey(catalog, None if job is None else select(catalog, job, is_skimmed=True).job)
    if bad:
        echo(printable(",".join(node.host for node in found if node.exclusion)))
    elif as_json:
        print_json([node_json(node) for node in found])
    elif found:
        print_table(("HOST", "SUCCEEDED", "FAILED", "EXCLUDED UNTIL", "REASON"), [_node_row(node) for node in found])
    else:
        say("no attempt has ended on any host lately")


def _node_row(node: "Node") -> list[str]:
    exclusion = node.exclusion
    held = [local_time(exclusion.until_us), exclusion.reason] if exclusion else ["", ""]
    return [node.host, str(node.succeeded), str(node.failed), *held]
