"""The `du` command, which shows what a store takes."""

import click

from jobtape._base.settings import store_flag
from jobtape._base.text import printable
from jobtape._base.units import count_of, format_size
from jobtape._cli.options import json_option, store_options, whole_number
from jobtape._cli.printing import echo, local_time, print_json, print_table
from jobtape._format.records import PENDING, RUNNING
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.disk_usage import AGES_IN_DAYS, AgeBand, Amount, measure
from jobtape._jobs.summaries import rfc3339
from jobtape._system import host

_GOING = (PENDING, RUNNING)


@click.command()
@click.option(
    "-n", "limit", metavar="N", type=whole_number(), default=10, help="List the N largest jobs.  [default: 10]"
)
@click.option("--all-users", is_flag=True, help="Also list other users' jobs.")
@json_option()
@store_options
def du(limit: int, all_users: bool, as_json: bool, store: str | None, credentials: str | None) -> None:
    """Show what the store takes, and what gc would free.

    In a folder it counts disk blocks, and folders as files, as a quota does.
    """
    catalog = open_catalog(store, credentials)
    usage = measure(catalog, None if all_users or catalog.location.is_export else host.user_name())
    largest = [(catalog.name_of(job.job_key), job, amount) for job, amount in usage.jobs[:limit]]
    options = " --all-users" * all_users + store_flag(store)

    def command_for(band: AgeBand) -> str | None:
        return (
            f"jobtape gc --older-than {band.days}d{options}" if band.days and not catalog.location.is_export else None
        )

    if as_json:
        jobs = [
            {
                "job": name,
                "state": job.state,
                "end_time": None if job.state in _GOING else rfc3339(job.ended_us),
                **amount._asdict(),
            }
            for name, job, amount in largest
        ]
        ages = [
            {
                "days": one.days,
                "jobs": one.jobs,
                **one.amount._asdict(),
                "gc": command_for(one),
                "frees": one.freed._asdict(),
            }
            for one in usage.ages
        ]
        parts = {"other_users": usage.others._asdict(), "index": usage.rest._asdict()}
        print_json({**usage.total._asdict(), **parts, "jobs": jobs, "ages": ages})
        return
    echo(f"{printable(catalog.location.url)} takes {_describe(usage.total)}")
    if usage.others.files:
        echo(f"of which other users' jobs take {_describe(usage.others)}")
    if usage.rest.files:
        echo(f"of which the index, and all else that belongs to no job, takes {_describe(usage.rest)}")
    if largest:
        echo("")
        rows = [
            [name, job.state, "" if job.state in _GOING else local_time(job.ended_us), *_cells(amount)]
            for name, job, amount in largest
        ]
        print_table(("JOB", "STATE", "ENDED", "SIZE", "FILES"), rows)
    if usage.ages:
        echo("")
        header = ("AGE", "JOBS", "SIZE", "FILES", "TO FREE" * any(map(command_for, usage.ages)))
        print_table(header, [_age_row(one, command_for(one)) for one in usage.ages])


def _age_row(band: AgeBand, command: str | None) -> list[str]:
    most = next((days for days in AGES_IN_DAYS if days > band.days), None)
    age = "running, or under 1d" if not band.days else f"{band.days}d to {most}d" if most else f"over {band.days}d"
    return [age, f"{band.jobs:,}", *_cells(band.amount), f"{_describe(band.freed)}: {command}" if command else ""]


def _cells(amount: Amount) -> list[str]:
    return [format_size(amount.bytes), f"{amount.files:,}"]


def _describe(amount: Amount) -> str:
    return f"{format_size(amount.bytes)} in {count_of(amount.files, 'file')}"
