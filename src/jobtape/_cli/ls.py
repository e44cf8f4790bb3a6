import itertools
import shlex

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.text import say
from jobtape._cli import display
from jobtape._cli.options import json_option, state_option, store_options, whole_number
from jobtape._cli.refs import complete_ref, is_whole_job, open_catalog, select
from jobtape._format import ranges
from jobtape._jobs import summaries
from jobtape._jobs.job import StoredJob, StoredTask

_JOBS_SHOWN = 20


@click.command()
@click.argument("job", required=False, shell_complete=complete_ref)
@state_option()
@click.option("-n", "limit", metavar="N", type=whole_number(), help="At most N.  [default: 20 jobs; all tasks]")
@json_option()
@click.option("--indices", is_flag=True, help="Print the tasks' array indices, as in 3,7-9, for `sbatch --array`.")
@store_options
def ls(
    job: str | None,
    states: tuple[str, ...],
    limit: int | None,
    as_json: bool,
    indices: bool,
    store: str | None,
    credentials: str | None,
) -> None:
    """List the newest jobs, or a job's tasks."""
    catalog = open_catalog(store, credentials)
    if job is not None:
        selection = select(catalog, job)
        found = selection.job
        if indices and is_whole_job(selection):
            from jobtape._jobs.scheduler_queries import SchedulerQueries

            found = SchedulerQueries(say).update(
                catalog, found
            )  # Elements that never reached jobtape must run again too.
        if found.status.lacks_driver:
            say(f"{found.name} has no driver; to carry on: jobtape wait {shlex.quote(found.name)}")
        tasks = [task for task in found.tasks if not states or task.state in states][:limit]
        if indices:
            display.echo(ranges.spell(ranges.gather(sorted(set(map(_index_of, tasks))))))
        else:
            _list_tasks(tasks, as_json)
    elif indices:
        raise InvalidArgument("--indices lists a job's tasks; name the job")
    else:
        matching = (job for job in catalog.skimmed_jobs() if not states or job.state in states)
        jobs = list(itertools.islice(matching, _JOBS_SHOWN if limit is None else limit))
        if not jobs and not as_json and limit != 0:
            say(f"no {' or '.join(states) + ' ' if states else ''}jobs in {catalog.location.url}")
        else:
            _list_jobs(jobs, as_json)


def _list_jobs(jobs: list[StoredJob], as_json: bool) -> None:
    if as_json:
        display.print_json([summaries.job_json(job) for job in jobs])
    else:
        display.print_table(("JOB", "STATE", "STARTED", "ELAPSED", "USER", "TASKS"), [_job_row(job) for job in jobs])


def _job_row(job: StoredJob) -> list[str]:
    origin, status = job.origin, job.status
    counts = ", ".join(f"{n} {state}" for state, n in status.counts.items()) + "; no driver" * status.lacks_driver
    elapsed = display.elapsed(job.newest, job.counted)
    return [job.name, status.state, display.local_time(origin.time_us), elapsed, origin.user, counts]


def _list_tasks(tasks: list[StoredTask], as_json: bool) -> None:
    if as_json:
        display.print_json([summaries.task_json(task) for task in tasks])
    else:
        header = ("TASK", "STATE", "ATTEMPT", "HOST", "ELAPSED", "END", "VALUES")
        shown = len(header) - (not any(task.values for task in tasks))
        display.print_table(header[:shown], [_task_row(task)[:shown] for task in tasks])


def _task_row(task: StoredTask) -> list[str]:
    tape = task.newest
    attempt = [str(tape.number), tape.start.host, display.elapsed([tape])] if tape else ["", "", ""]
    end = task.reason or (summaries.ending(tape) if tape else "")
    return [task.name, task.state, *attempt, end, display.spell_values(task.values)]


def _index_of(task: StoredTask) -> int:
    placement = task.newest.start.placement if task.newest and not task.ledger else None
    if placement and placement.array_index is not None:
        return placement.array_index
    if not task.name.isdecimal():
        raise InvalidArgument(f"--indices: the task {task.name!r} is no element of an array, and its name is no number")
    return int(task.name)
