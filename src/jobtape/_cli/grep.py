from collections.abc import Iterator

import click

from jobtape._base.errors import NotFound
from jobtape._base.text import printable, say
from jobtape._cli.matches import MatchPrinter
from jobtape._cli.options import since_option, state_option, store_options, until_option, whole_number
from jobtape._cli.refs import check_was_ready, complete_ref, open_catalog, select
from jobtape._cli.searching import Period, Report
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._reading.marks import find_moment, find_time
from jobtape._reading.merged_reader import READY
from jobtape._reading.search.pattern import Pattern
from jobtape._reading.search.search import Wanted
from jobtape._store.tape import StoredTape

_LINES = whole_number()


@click.command()
@click.argument("pattern")
@click.argument("refs", metavar="[REF]...", nargs=-1, shell_complete=complete_ref)
@click.option("-i", "--ignore-case", is_flag=True, help="Match capital and small letters alike.")
@click.option("-F", "--fixed-strings", is_flag=True, help="PATTERN is plain text.")
@click.option("-c", "--count", is_flag=True, help="Print only how many lines match in each attempt.")
@click.option("-l", "--files-with-matches", "names_only", is_flag=True, help="Print only the attempts that match.")
@click.option("-A", "--after-context", "after", metavar="N", type=_LINES, help="Also print N lines after a match.")
@click.option("-B", "--before-context", "before", metavar="N", type=_LINES, help="Also print N lines before it.")
@click.option("-C", "--context", metavar="N", type=_LINES, help="Also print N lines on each side.")
@state_option()
@since_option()
@until_option()
@store_options
def grep(
    pattern: str,
    refs: tuple[str, ...],
    ignore_case: bool,
    fixed_strings: bool,
    count: bool,
    names_only: bool,
    after: int | None,
    before: int | None,
    context: int | None,
    states: tuple[str, ...],
    since: str | None,
    until: str | None,
    store: str | None,
    credentials: str | None,
) -> int:
    """Search output, as `grep -E` does.

    It covers every attempt, and with no REF every job. When there are several attempts, each line
    begins with the REF of its own. Exits 1 if no line matches.
    """
    compiled = Pattern(pattern, fixed_strings, ignore_case)
    before, after = (context if lines is None else lines for lines in (before, after))
    has_context = (before, after) != (None, None)
    wanted = Wanted.ANY if names_only else Wanted.COUNT if count else Wanted.SPANS if has_context else Wanted.TEXT
    catalog = open_catalog(store, credentials)
    named = [select(catalog, ref).job for ref in refs]
    with_labels = names_only or sum(len(job.tapes) for job in named) != 1
    printer = MatchPrinter(with_separators=has_context)
    report = Report(printer, wanted, before or 0, after or 0)
    try:
        for job, period in _periods(catalog, named, since, until):
            labels = {
                tape: _label(tape, len(task.attempts)) if with_labels else ""
                for task in job.tasks
                for tape in task.attempts
                if not states or tape.state in states
            }
            report.search(compiled, labels, period)
    finally:
        printer.flush()
    return 0 if report.has_matches else 1


def _periods(
    catalog: Catalog, named: list[StoredJob], since: str | None, until: str | None
) -> Iterator[tuple[StoredJob, Period]]:
    """A job that was named must have the marks. Of all jobs, those that lack them are passed over."""
    lack, has_any = None, False
    tapes = [tape for job in named for tape in job.tapes] if named else None
    times = [find_time(text, tapes, say) for text in (since, until)]
    for job in named or catalog.recent_jobs():
        try:
            period = Period(*(find_moment(catalog, job.name, when) for when in times))
            if READY in period:
                check_was_ready(job.name, job.tapes)
        except NotFound as error:
            if named:
                raise
            lack = lack or error
        else:
            has_any = True
            yield job, period
    if lack and not has_any:
        raise lack


def _label(tape: StoredTape, attempts: int) -> str:
    """A REF that names just this attempt."""
    return printable(tape.ref if attempts > 1 or tape.number > 1 else tape.ref.rpartition("@")[0])
