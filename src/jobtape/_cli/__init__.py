"""The command line. A command parses its arguments, calls the layers below, and prints.

Commands, each loaded only when it is used
  run              `run` and `watch`
  map              `map` and `redo`
  listing          `ls` and `nodes`
  control          `wait`, `stop` and `mark`
  cleanup          `rm`, `gc` and `export`
  setup            `doctor` and `template`
  logs, grep, why, show, serve, ship, report and cache each have the command of that name
  du, monitor      have theirs too
  bplapply         the unlisted command through which R reports on a call
What they share
  main             lists the commands, and turns an error into one line and an exit status
  options          defines the options that several commands take
  lookup           finds the job that a REF names
  printing         prints tables, JSON, times and colours
  batch_progress   drives a batch for `map`, `redo` and `run --on`, and reports on it
  own_scripts      is the part of `redo` for scripts that the user submitted
  shown_output     prints each task's output as it ends, for `map --show`
  reports/         writes the page and the Markdown of `report`, and the page in an export
  recent           prints many jobs, for `ls` and `why --since`
  notifying        acts on `--notify`
  failure_summary  has the last lines of a `run`, which explain a failure
"""

import gc


def main() -> None:
    """Runs the command line. It imports everything late, so that an early Ctrl-C prints no traceback."""
    gc.disable()  # Importing makes many objects and no garbage. Loading a command turns collection back on.
    try:
        from jobtape._cli.main import main

        main()
    except KeyboardInterrupt:
        import signal

        from jobtape._system.own_processes import exit_with

        exit_with(-signal.SIGINT)
