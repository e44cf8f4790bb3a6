"""The `why` command, which prints findings with their evidence."""

import os

import click

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import store_flag
from jobtape._base.text import printable, say
from jobtape._base.units import count_of, format_size
from jobtape._cli.options import json_option, since_option, store_options
from jobtape._cli.printing import echo, print_json
from jobtape._diagnosis.findings import Evidence, Finding, describe_tasks
from jobtape._diagnosis.targets import WhyResult, explain_targets
from jobtape._jobs.catalog import open_catalog

_FINDINGS_IN_FULL = 10


@click.command()
@click.argument("targets", nargs=-1, type=click.Path(readable=False), metavar="[REF...|FILE...|SCHEDULER:ID]")
@since_option(help="Explain all your jobs of the last 3d, or since a day or a date, grouped by cause.")
@click.option("--exit-code", metavar="N", type=int, help="How the job that wrote the files ended, if you know.")
@click.option(
    "--like",
    metavar="REF|FILE",
    type=click.Path(readable=False),
    help="A good run to compare with.  [default: the program's last]",
)
@json_option()
@store_options
def why(
    targets: tuple[str, ...],
    since: str | None,
    exit_code: int | None,
    like: str | None,
    as_json: bool,
    store: str | None,
    credentials: str | None,
) -> None:
    """Say why a job failed, and quote the evidence.

    It also reads logs that jobtape never recorded: files (compressed too), folders, or - for standard input.
    In a Snakemake or Nextflow folder, it follows the newest run to the steps that failed.
    If a scheduler ran the job, it asks the scheduler too, and stores the answer.

    \b
      jobtape why last
      jobtape why --since 3d
      jobtape why slurm-4711.out
      jobtape why slurm:4711
    """
    if since is not None:
        if targets or like or exit_code is not None:
            raise InvalidArgument("--since covers all your jobs, so it takes no job, file, --like or --exit-code")
        return _review(since, as_json, store, credentials)
    is_piped = not targets and not os.isatty(0)
    result = explain_targets(["-"] if is_piped else targets, exit_code, store, credentials, say, like)
    if result.running:
        say(f"{count_of(result.running, 'attempt')} still running")
    if result.vanished:
        say(f"the tapes of {count_of(result.vanished, 'task')} are missing from the store")
    if as_json:
        print_json({"findings": result.findings})
    elif not result.findings:
        echo(_no_failure_message(result))
    else:
        _print_findings(result.findings, is_one_attempt=result.attempts == 1)


def _review(since: str, as_json: bool, store: str | None, credentials: str | None) -> None:
    from jobtape._cli.recent import parse_since, print_review
    from jobtape._diagnosis.review import review_json, review_since

    since_us, options = parse_since(since), store_flag(store)
    review = review_since(open_catalog(store, credentials), since_us, say, options)
    if as_json:
        print_json(review_json(review))
    else:
        print_review(review, since_us, options, _print_evidence)


def _no_failure_message(result: WhyResult) -> str:
    if result.vanished:
        return "no failure found in what is left"
    if not result.attempts:
        return "nothing has failed yet"
    return "no failure found" + (f" in {result.attempts} attempts" if result.attempts > 1 else "")


def _print_findings(findings: list[Finding], is_one_attempt: bool) -> None:
    for number, finding in enumerate(findings):
        if 0 < number <= _FINDINGS_IN_FULL:
            echo("")
        colour = "yellow" if finding.recovered or finding.consequence else "red"
        tag = " (recovered)" if finding.recovered else " (probably a consequence)" if finding.consequence else ""
        heading = f"{click.style(finding.cause, fg=colour, bold=True)}{tag}: {printable(finding.summary)}"
        if number >= _FINDINGS_IN_FULL:
            echo(f"{heading} ({printable(describe_tasks(finding))})")
            continue
        echo(heading)
        if not is_one_attempt or finding.hosts:
            echo("  " + printable(f"on {finding.hosts[0]}" if is_one_attempt else describe_tasks(finding)))
        for evidence in finding.evidence:
            _print_evidence(evidence)
        if finding.changes:
            echo(f"\n  Compared with {printable(finding.like or '')}, which succeeded:")
            echo("\n".join(f"    {printable(change)}" for change in finding.changes))
        if finding.unread_bytes:
            echo(f"\n  Not read: {format_size(finding.unread_bytes)} between the head and the tail.")
        if finding.advice:
            echo(f"\n  {click.style('Next:', bold=True)} {printable(finding.advice)}")


def _print_evidence(evidence: Evidence) -> None:
    if not (evidence.command or evidence.before or evidence.after or evidence.note):
        echo(f"\n  {printable(evidence.source)}: {_printable_line(evidence.text)}")
        return
    echo(f"\n  {printable(evidence.source)}{f', {evidence.note}' if evidence.note else ''}:")
    for line in evidence.before:
        echo(click.style(f"    {_printable_line(line)}", dim=True))
    echo(click.style(f"  > {_printable_line(evidence.text)}", bold=True))
    for line in evidence.after:
        echo(click.style(f"    {_printable_line(line)}", dim=True))
    if evidence.command:
        echo(f"  More: {printable(evidence.command)}")


def _printable_line(line: str) -> str:
    return printable(line.expandtabs(4))
