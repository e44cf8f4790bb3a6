"""The commands that record on this host: `run` for a command, and `watch` for files."""

from typing import Any, Unpack

import click
from msgspec.structs import replace

from jobtape._base.errors import Error, InvalidArgument, describe
from jobtape._base.text import say
from jobtape._cli.notifying import RunNotifier, read_policy
from jobtape._cli.options import (
    CommandWithHeadings,
    complete_path,
    detach_option,
    engine_options,
    input_options,
    job_option,
    notify_options,
    process_options,
    store_options,
    tape_options,
)
from jobtape._runner.command_supervisor import CommandSupervisor
from jobtape._runner.outcomes import EXIT_OWN_FAILURE
from jobtape._runner.plan import Options, make_plan
from jobtape._schedulers.placement import is_served_log
from jobtape._system.own_processes import exit_with

# The command tells a batchtools job, since users keep templates that an earlier release printed.
_BATCHTOOLS_JOB = "batchtools::doJobCollection("
_WITHOUT_CALL = "only the batchtools jobs that started are recorded; use bplapply, with this version's template"


@click.command(cls=CommandWithHeadings, context_settings={"allow_interspersed_args": False})
@job_option()
@click.option("--task", metavar="NAME", help="The task's name within the job.")
@click.option("-q", "--quiet", is_flag=True, help="Pass no output through.")
@click.option("--echo", metavar="SIZE", help="Pass this much through, and then say where to follow.")
@detach_option()
@process_options
@tape_options
@input_options
@engine_options
@notify_options
@store_options
@click.argument(
    "command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...", shell_complete=complete_path
)
def run(command: tuple[str, ...], detach: bool, **options: Any) -> int:
    """Record a command.

    \b
      jobtape run -- python train.py
      jobtape run --on slurm --gpus 1 -- python train.py

    It runs as it would without jobtape, and jobtape ends as it did, by the same code or signal. 124 means that --time
    or --kill-stalled ended it, and 125 that jobtape itself failed. With --on, an engine runs it, and the engine options
    apply.
    """
    policy = read_policy(is_passed_on=not options["on"])
    if options["on"]:
        from jobtape._cli.batch_progress import run_on_engine

        exit_with(run_on_engine(command, detach, options))
    for name in [name for name in options if name not in (*Options.__annotations__, "time")]:
        if options.pop(name) not in (None, ()):
            raise InvalidArgument(f"--{name.replace('_', '-')} is for an engine; add --on, as in --on local")
    if options["time"] == "auto":
        from jobtape._batch.auto_limits import with_auto_limits

        options = with_auto_limits(options, command)
    plan = make_plan("run", command, command[0], is_command=not detach, **options)
    if any(_BATCHTOOLS_JOB in word for word in command):
        plan = plan.with_start(doubt=_WITHOUT_CALL)
    try:
        if detach:
            from jobtape._api.run import run_in_new_process

            start, status = run_in_new_process(replace(plan, echo_bytes=0), command, True)
            if policy:
                RunNotifier(plan.config.location, start, policy).start_notifier()
            click.echo(start.job)
            return status
        supervisor = CommandSupervisor(plan, command, say)
    except (Error, OSError) as error:
        say(describe(error))
        return EXIT_OWN_FAILURE
    if notifier := policy and RunNotifier(plan.config.location, supervisor.start, policy):
        supervisor.on_stuck = notifier.after_stall
    status = supervisor.run()
    try:
        if status or (plan.echo_bytes and is_served_log(2)):
            from jobtape._cli.failure_summary import print_epilogue

            print_epilogue(status, supervisor.start, plan, options["store"])
        if notifier:
            notifier.after_end(status)
    finally:
        exit_with(status)


@click.command(cls=CommandWithHeadings)
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False))
@job_option()
@click.option("--trim", is_flag=True, help="Free from each file what the store has. Implies `--keep all`.")
@click.option("--once", is_flag=True, help="Stop at the files' ends.")
@tape_options
@store_options
def watch(files: tuple[str, ...], trim: bool, once: bool, **options: Unpack[Options]) -> None:
    """Record files that others write, a task each.

    A file may appear later, and may be renamed, replaced or truncated. It goes on until `jobtape stop`,
    Ctrl-C or SIGTERM.
    """
    from jobtape._runner.watch_supervisor import WatchSupervisor, plan_watch

    if trim and options.get("keep") is None:  # The tape will be the only copy, whatever the settings say.
        options["keep"] = "all"
    plans = plan_watch(files, trim, once, **options)
    WatchSupervisor(once).run(plans, say)
