"""The `stacks` command, which shows where a job's processes are."""

import click

from jobtape._base.errors import NotFound
from jobtape._base.text import printable, say
from jobtape._base.units import count_of
from jobtape._cli.lookup import complete_ref, select
from jobtape._cli.options import json_option, store_options
from jobtape._cli.printing import echo, local_time, print_json
from jobtape._format import hangs
from jobtape._format.hangs import Group
from jobtape._format.looks import Look
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import open_catalog
from jobtape._jobs.stacks import group_json, groups_in, look_now, newest_looks
from jobtape._store.tape import StoredTape

_TASKS_NAMED = 8


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@json_option()
@store_options
def stacks(ref: str, as_json: bool, store: str | None, credentials: str | None) -> int:
    """Show where a running job is now, from any host.

    Ranks and processes at one place are one group, and the odd group comes first. For a job that has ended, it shows
    the last look that was taken. Exits 1 if a task does not answer.
    """
    catalog = open_catalog(store, credentials)
    selection = select(catalog, ref)
    running = [tape for tape in selection.newest if tape.state == RUNNING]
    looks = look_now(catalog, running, selection.is_whole_job) if running else {}
    if silent := [tape for tape in running if tape not in looks and tape.state == RUNNING]:
        say(f"no answer from {', '.join(sorted({tape.start.host for tape in silent}))}, for {_tasks(silent)}")
    elif not looks:
        if not (looks := newest_looks(selection.newest)):
            raise NotFound(f"{selection.ref} is not running, and was never looked at")
        say(
            f"{selection.ref} is not running; this was seen at {local_time(max(one.time_us for one in looks.values()))}"
        )
    _say_notes(looks)
    groups = groups_in(looks)
    if as_json:
        print_json({"groups": list(map(group_json, groups))})
    else:
        echo("\n\n".join(_format_group(group, has_tasks=len(looks) > 1) for group in groups))
    return 1 if silent else 0


def _say_notes(looks: dict[StoredTape, Look]) -> None:
    for note in dict.fromkeys(note for look in looks.values() for note in look.notes):
        say(f"{_tasks([tape for tape, look in looks.items() if note in look.notes])}: {note}")


def _tasks(tapes: list[StoredTape]) -> str:
    return tapes[0].task_name if len(tapes) == 1 else count_of(len(tapes), "task")


def _format_group(group: Group, has_tasks: bool) -> str:
    where = ", ".join(group.tasks[:_TASKS_NAMED]) + ", …" * (len(group.tasks) > _TASKS_NAMED) if has_tasks else ""
    pid = f"pid {group.pids[0]}" + f" on {group.hosts[0]}" * (not group.ranks) if len(group.pids) == 1 else ""
    facts = "; ".join(filter(None, (where, pid)))
    lines = [click.style(printable(hangs.describe(group)), bold=True) + printable(f" ({facts})" if facts else "")]
    for frame in group.frames:
        text = printable(hangs.spell_frame(frame))
        lines.append(f"  > {text}" if frame is group.place else click.style(f"    {text}", dim=not frame.is_own))
    return "\n".join(lines)
