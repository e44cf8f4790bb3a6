"""The commands that run a batch: `map` makes one, and `redo` runs its tasks again."""

import collections
import functools
import gc
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click
from click.core import ParameterSource
from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument, Refused
from jobtape._base.settings import Settings
from jobtape._base.text import printable, say
from jobtape._base.units import count_of
from jobtape._batch.attempt_index import AttemptIndex
from jobtape._batch.auto_limits import with_auto_limits
from jobtape._batch.client import SubmitOptions, make_options
from jobtape._batch.commands import values
from jobtape._batch.commands.template import Command, Template, TemplateValues, check_names
from jobtape._batch.commands.values import Values
from jobtape._batch.driver.creation import (
    JobExists,
    create,
    make_manifest,
    open_to_run,
    plan_again,
    run_again,
    take_over,
)
from jobtape._batch.private.manifest import BatchOptions, Manifest, ValuesFile
from jobtape._batch.replanning import KIND, Replan, Request
from jobtape._cli.batch_progress import drive
from jobtape._cli.lookup import complete_ref, select
from jobtape._cli.notifying import read_policy
from jobtape._cli.options import (
    CommandWithHeadings,
    batch_options,
    detach_option,
    engine_options,
    input_options,
    notify_options,
    process_options,
    stall_options,
    store_options,
    tape_options,
)
from jobtape._format import keys
from jobtape._format.names import LAST
from jobtape._format.records import PENDING, RUNNING, SUCCEEDED
from jobtape._jobs.catalog import Catalog, open_catalog
from jobtape._jobs.ledger import Ledger
from jobtape._jobs.refs import parse_ref
from jobtape._runner.plan import make_plan
from jobtape._schedulers.interface import ArrayShape
from jobtape._secrets.detection import MASK, mask_command

_SEPARATOR = ":::"
_PARALLELS_SEPARATORS = {
    ":::+": "put the values that go together in the rows of a --table",
    "::::": "read the values from a file with --each-line FILE, before the command",
    "::::+": "join the files' lines with paste, under a header, and give that as a --table",
}


@click.command(cls=CommandWithHeadings, context_settings={"allow_interspersed_args": False})
@click.option("--job", metavar="NAME", help="The job's name, new or not.  [default: the program's, with the time]")
@click.option("--name", metavar="TEMPLATE", help="The tasks' names, such as {/.} or {sample}.  [default: 1, 2, …]")
@click.option("--each-line", metavar="FILE", type=click.Path(readable=False), help="A task for each line; - is stdin.")
@click.option("--array", metavar="1-100", help="A task for each index.")
@click.option("--table", metavar="FILE", type=click.Path(readable=False), help="A task for each row of a CSV or TSV.")
@click.option("--columns", metavar="A,B", help="Names for the lists after :::, to use as {A} and {B}.")
@click.option("--all-rows", is_flag=True, help="Also run the table's rows that look like totals, notes or units.")
@click.option("--shell", is_flag=True, help="Run it under `bash -e -o pipefail`, with the values quoted.")
@click.option("--dry-run", is_flag=True, help="Print the commands that would run, and run nothing.")
@detach_option()
@click.option("--show", is_flag=True, help="Print each task's output when the task ends.")
@engine_options
@batch_options
@process_options
@tape_options
@input_options
@notify_options
@store_options
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD... [::: VALUE...]...")
def map(
    words: tuple[str, ...],
    job: str | None,
    name: str | None,
    each_line: str | None,
    array: str | None,
    table: str | None,
    columns: str | None,
    all_rows: bool,
    shell: bool,
    dry_run: bool,
    detach: bool,
    show: bool,
    **options: Any,
) -> int:
    """Run a command for each of many values, here or on a cluster.

    \b
      jobtape map --on slurm -- ./align.sh {} ::: data/*.fq
      jobtape map --columns lr,seed -- ./fit {lr} {seed} ::: 0.1 0.01 ::: 1 2 3
      jobtape map --table samples.csv --name {sample} -- ./call.sh {bam} {sample}

    {} is the value, {.} it without its extension, {/} its last part, {/.} both, {#} the task's number,
    and {COLUMN} a table's cell. With a table, write {{word}} to get {word} itself. With no placeholder, a value
    after ::: or from --each-line is added at the end. Several ::: give every combination, as {1}, {2}, ….

    With the --job of an earlier map, only the tasks that are new, changed or not yet successful run.

    Output is recorded: --show or `jobtape logs` prints it. Exits 1 if any task has not succeeded.
    """
    read_policy()
    gc.set_threshold(50_000, 20, 20)  # A long table is millions of objects, and few of them are garbage.
    if show and detach:
        raise InvalidArgument("--show prints the output here, and --detach leaves; choose one")
    command, lists = _split_at_separators(words, [each_line, array, table])
    options = with_auto_limits(options, command)
    batch_options = make_options(BatchOptions(), **{key: options.pop(key) for key in SubmitOptions.__annotations__})
    sources = [*options["input"], *options["archive"]]
    texts, is_grid = [" ".join(command)] if shell else command, len(lists) > 1
    path = each_line if table is None else table
    values_file = None if path in (None, "-") else ValuesFile.at(os.fsencode(path or ""))  # A later edit must show.
    if table is not None:
        if columns is not None:
            raise InvalidArgument("--columns names the lists after :::; a table's header names its own")
        found = _read_table(table, texts, name, sources, all_rows)
    elif all_rows:
        raise InvalidArgument("--all-rows is for a --table; every other value is run as it is")
    elif array is not None:
        found = values.array(array)
    else:
        found = values.grid(lists, _SEPARATOR) if each_line is None else values.each_line(each_line)
    if columns is not None:
        found = values.with_columns(found, columns)
        check_names(
            [*texts, name or "", *sources], found.columns, [one.partition("=")[0] for one in sources], "--columns"
        )
    is_list, has_escapes = array is None and table is None, table is not None or columns is not None
    for doubt in _likely_mistakes(command, shell, lists, click.get_current_context().command):
        say(doubt)
    templates = Command([*command, *sources], False, found.columns, (), has_escapes, is_grid).templates
    if is_list and not shell and all(one.is_constant for one in templates):
        command.append("{}")
    program = (command[0].split() or [""])[0] if shell else command[0]
    plan = make_plan("map", command, "map" if "{" in program else program, job=job, is_scheduled=False, **options)
    recorded = {key: value for key, value in options.items() if key not in ("store", "credentials")}
    manifest = make_manifest(plan.config.start.job, command, recorded, shell, found.columns)
    if array is not None:
        manifest = replace(manifest, array=ArrayShape.of([int(index) for (index,) in found.rows]))
    manifest = replace(manifest, has_escapes=has_escapes, is_grid=is_grid)
    if values_file:
        manifest = replace(manifest, values_file=values_file, map_line=_own_line(manifest, batch_options))
    shown = found._replace(rows=manifest.masked_rows(found.rows)[0]) if name else found
    found = found._replace(names=values.task_names(shown, None if name is None else manifest.template(name)))
    for doubt in found.doubts:
        say(doubt)
    request, location = Request(manifest, batch_options, found, name), plan.config.location
    if dry_run:
        _print_plan(request, None if job is None else plan_again(Catalog(location), request))
        return 0
    catalog = Catalog(location)
    try:
        driver = create(catalog, KIND, manifest, batch_options, found, say)
    except JobExists:
        if job is None:
            raise
        driver = run_again(catalog, request, say)
    return drive(driver, catalog, detach, options["store"], show=show)


def _own_line(manifest: Manifest, options: BatchOptions) -> list[str]:
    """Returns this `map` as it could be typed again, with its job's name and without its secrets."""
    context, words = click.get_current_context(), []
    for option in context.command.params:
        name = option.name or ""
        if name in ("job", "words") or context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            continue
        if isinstance(value := context.params.get(name), bool):
            words += (option.opts if value else option.secondary_opts)[-1:]
        elif value is not None:
            flag = max(option.opts, key=len)
            words += [word for one in (value if option.multiple else [value]) for word in (flag, str(one))]
    for secret in options.secrets:
        words = [word.replace(os.fsdecode(secret), MASK) for word in words]
    return ["jobtape", "map", "--job", manifest.job, *mask_command(words, os.environ), "--", *manifest.shown_words]


def _split_at_separators(words: Sequence[str], other_ways: list[str | None]) -> tuple[list[str], list[list[str]]]:
    """Returns the command and the values after each `:::`. `other_ways` are the other options that give values."""
    if theirs := next((word for word in words if word in _PARALLELS_SEPARATORS), None):
        raise InvalidArgument(f"{theirs} is GNU parallel's, and map has only :::; {_PARALLELS_SEPARATORS[theirs]}")
    parts: list[list[str]] = [[]]
    for word in words:
        parts.append([]) if word == _SEPARATOR else parts[-1].append(word)
    command, *lists = parts
    if sum(way is not None for way in other_ways) + bool(lists) != 1:
        raise InvalidArgument("give the values in one way: after :::, or with --each-line, --array or --table")
    if not command:
        raise InvalidArgument("there is no command before :::")
    return command, lists


def _likely_mistakes(
    words: Sequence[str], is_shell: bool, lists: list[list[str]], command: click.Command
) -> Iterator[str]:
    """Yields a warning for each likely mistake in the call. Any of them may be meant, so none is refused."""
    flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    if flag := next((value for one in lists for value in one if value.partition("=")[0] in flags), None):
        yield f"{flag} comes after :::, so it is a task's value; jobtape's own options go before the command"
    if not is_shell and len(words) == 1 and " " in words[0] and not shutil.which(words[0]):
        yield "the command is quoted as one word; add --shell to run it as a script"
    if any(re.search(r"(?<!\$)\{%\}", word) for word in words):
        yield "{%} is GNU parallel's slot, and stays as typed; {#} is the task's number, and --gpus shares out GPUs"
    if len(lists) > 1:
        unknown = Template(" ".join(words), [""] * len(lists), is_grid=True).unknown_names
        for name in dict.fromkeys(name for name in unknown if re.fullmatch(r"-?\d+[./]*", name)):
            yield f"{{{name}}} is no placeholder, and stays as typed; the values are {{1}} to {{{len(lists)}}}"
    elif "{1}" in words:
        yield "{1} is no placeholder, and stays as typed; the value is {}"


def _read_table(path: str, command: list[str], name: str | None, sources: list[str], all_rows: bool) -> Values:
    from jobtape._batch.commands.table import read_table

    inputs = [source.partition("=")[0] for source in sources]
    found = read_table(path, [*command, name or "", *sources], inputs, all_rows)
    check_names([name or "", *sources], found.columns)  # An input's path can stand in the command alone.
    return found


def _print_plan(request: Request, replan: Replan | None) -> None:
    """Prints the commands that would run. Their inputs stay as typed, since they have no paths yet."""
    manifest, rows, is_shown = request.manifest, request.values.rows, sys.stdout.isatty()
    command = replace(manifest, options={}).command()
    wanted = replan.wanted if replan else range(len(rows))
    for place, row in zip(replan.places if replan else wanted, rows, strict=True):
        if place in wanted:
            line = shlex.join(command.fill(TemplateValues(place + 1, row)))
            sys.stdout.buffer.write(os.fsencode(printable(line) if is_shown else line) + b"\n")
    sys.stdout.buffer.flush()
    for line in replan.summary(manifest.job) if replan else ():
        say(line)


@click.command(cls=CommandWithHeadings)
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--time", metavar="DURATION", help="A new limit for each task, or auto.")
@click.option("--submit", metavar="COMMAND", help="How you submitted your own script, as in 'sbatch fit.sh liver'.")
@click.option("--dry-run", is_flag=True, help="Print the commands that would run, and run nothing.")
@detach_option()
@engine_options
@batch_options
@stall_options
@notify_options
@store_options
def redo(
    refs: tuple[str, ...],
    submit: str | None,
    dry_run: bool,
    detach: bool,
    store: str | None,
    credentials: str | None,
    **options: Any,
) -> int:
    """Run again what has not succeeded, or the tasks named.

    It is for the jobs of `map`, `run --on` and the Executor. Tasks keep away from the hosts that they failed on.
    Each task's engine options stay as they were, unless given. A limit of memory or time that it died of is doubled.
    If the file of --table or --each-line has changed, run the `map` again instead.

    It is also for a script or an array that you submitted yourself, as in `redo 4711`. The elements that failed are
    submitted again as they were, with their old limits and with the script as it now stands.
    """
    from jobtape._cli.own_scripts import own_scripts_among, redo_own_scripts

    read_policy()
    catalog = open_catalog(store, credentials)
    if scripts := own_scripts_among(catalog, refs):
        return redo_own_scripts(catalog, scripts, submit, dry_run, detach, store, options)
    if submit:
        raise InvalidArgument("--submit is for a script that you submitted to a scheduler yourself")
    overrides = {name: value for name in ("stall", "kill_stalled") if (value := options.pop(name)) is not None}
    Settings(**overrides).stall()  # This refuses a wrong value before anything is submitted.
    named: dict[str, set[int]] = collections.defaultdict(set)
    whole = set()
    for text in refs:
        if (ref := parse_ref(text)).attempt is not None:
            raise InvalidArgument(f"{text!r} is an attempt; name its task")
        if ref.task is None and ref.job != LAST and catalog.ledger(keys.key_of(ref.job)).batch:
            job, places = ref.job, []  # A large job takes long to read whole.
        else:
            found = select(catalog, text).job
            job, places = found.name, [task.place for task in found.tasks if ref.task is not None and task.ledger]
        named[job].update(places)
        whole.update([job] * (ref.task is None))
    status = 0
    for job, tasks in named.items():
        ledger, private = open_to_run(catalog, job, say, is_dry_run=True)
        _refuse_if_values_changed(manifest := private.manifest(ledger.schedule.edition))
        if dropped := [ledger.name_of(task) for task in tasks if ledger.schedule.is_dropped(task)]:
            raise Refused(f"{job}/{dropped[0]} was left out when its `map` was run again; list it there to run it")
        given = with_auto_limits(options, manifest.shown_words, catalog)
        if dry_run:
            _next_options(
                overrides, private.options(ledger.schedule.last_round), **given
            )  # This refuses a wrong option.
            _print_redo(catalog, ledger, manifest, tasks, job in whole)
            continue
        driver = take_over(catalog, job, say)
        try:
            change = functools.partial(_next_options, overrides, **given)
            if not driver.redo(tasks, job in whole, change) and driver.is_done:
                say(f"every task of {job} has succeeded; to run one again, name it")
        except BaseException:
            driver.leave()
            raise
        status |= drive(driver, catalog, detach, store, () if job in whole else tasks)
    return status


def _refuse_if_values_changed(manifest: Manifest) -> None:
    """Refuses to run the stored values if their file has changed since. If it is gone, that is only said."""
    if (then := manifest.values_file) is None or (now := ValuesFile.at(then.path)) == then:
        return
    path, job = os.fsdecode(then.path), manifest.job
    if now is None:
        return say(f"{path} cannot be found here, so the tasks of {job} keep the values that it had")
    line = shlex.join(manifest.map_line) or f"jobtape map --job {shlex.quote(job)} …"
    if manifest.folder != os.getcwdb():
        line = f"cd {shlex.quote(os.fsdecode(manifest.folder))} && {line}"
    raise Refused(
        f"{path} has changed since {job} read it, and `redo` would run the old values; to run what is new, changed "
        f"or not yet successful, run the `map` again{', with what is masked put back' * (MASK in line)}: {line}"
    )


def _print_redo(catalog: Catalog, ledger: Ledger, manifest: Manifest, named: set[int], is_whole: bool) -> None:
    """Prints the masked command of each task that `redo` would run. It asks no engine, and writes nothing."""
    (index := AttemptIndex(catalog, ledger)).look()
    command, count, in_hand = manifest.shown_command(), 0, 0
    for task in catalog.job(manifest.job).tasks:
        if not task.ledger or not (task.place in named or (is_whole and task.state != SUCCEEDED)):
            continue
        if task.state == RUNNING or (task.state == PENDING and index.is_in_hand(task.place)):
            in_hand += 1
            continue
        row, count = list(ledger.values_of(task.place).values()), count + 1
        words = row if manifest.runs_calls else command.fill(TemplateValues(task.place + 1, row))
        click.echo(printable(f"{shlex.join(words)}  # {manifest.job}/{task.name}"))
    others = f"; {in_hand:,} queued or running would be waited for" * bool(in_hand)
    say(f"{manifest.job}: {count_of(count, 'task')} would run again{others}")


def _next_options(overrides: dict[str, Any], before: BatchOptions, **options: Any) -> BatchOptions:
    return replace(make_options(before, **options), overrides=before.overrides | overrides)
