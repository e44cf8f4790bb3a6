"""The `logs` command, which prints or follows recorded output."""

import click

from jobtape._base.errors import InvalidArgument, Outage
from jobtape._base.text import say
from jobtape._base.units import count_of
from jobtape._cli.lookup import check_was_ready, complete_ref, select
from jobtape._cli.options import since_option, store_options, until_option, whole_number
from jobtape._cli.printing import write_all
from jobtape._format.names import FILE_PREFIX, STDOUT
from jobtape._format.records import RUNNING
from jobtape._jobs.catalog import Catalog, NotRecorded, open_catalog
from jobtape._jobs.refs import Selection, parse_ref
from jobtape._reading.following import Waiter
from jobtape._reading.marks import find_moment, find_time
from jobtape._reading.merged_reader import READY, MergedReader, Window
from jobtape._reading.printer import Printer, print_so_far, print_to_the_end
from jobtape._store.stream import StreamReader
from jobtape._store.tape import StoredTape

_ATTEMPTS_NAMED = 3
_MENTION_SHIPPING_AFTER_S = 2.0


@click.command()
@click.argument("ref", shell_complete=complete_ref)
@click.option(
    "--stream", "streams", metavar="STREAM", multiple=True, help="Only stdout, stderr or file:PATH. May be repeated."
)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended, through retries.")
@click.option("-n", "--lines", metavar="N", type=whole_number(), help="Only the last N lines of each task.")
@since_option()
@until_option()
@click.option("--cursor", metavar="N", type=whole_number(), help="From this byte of one stream.")
@click.option("-t", "--timestamps", is_flag=True, help="Begin each line with its time, in UTC.")
@click.option("--plain", is_flag=True, help="Resolve colours and carriage returns, and show bad bytes as U+FFFD.")
@store_options
def logs(
    ref: str,
    streams: tuple[str, ...],
    follow: bool,
    lines: int | None,
    since: str | None,
    until: str | None,
    cursor: int | None,
    timestamps: bool,
    plain: bool,
    store: str | None,
    credentials: str | None,
) -> None:
    """Print a job's output.

    \b
      jobtape logs last -f
      jobtape logs sweep/7 -n 100

    It prints each task's newest attempt, raw, with its streams interleaved. Gaps are told on stderr.
    """
    catalog = open_catalog(store, credentials)
    selection = _select_when_recorded(catalog, ref) if follow else select(catalog, ref, for_reading=True)
    follow = follow and not selection.unseen
    times = [find_time(text, selection.newest, say) for text in (since, until)]
    moments = [find_moment(catalog, selection.job.name, when) for when in times]
    _check_streams(selection.newest, streams, follow)
    if cursor and len(streams) != 1:
        streams = (_only_stream(selection.newest, streams),)
    window = Window(streams, moments[0], moments[1], cursor or 0, lines)
    printer = Printer(len(selection.job.tasks) > 1, timestamps, plain, write_all, say)
    _mention_earlier_attempts(selection)
    if window.until is not None and not follow:
        _wait_for_shipping(selection, window)
    if READY in moments and not (follow and _may_become_ready(selection)):
        check_was_ready(str(selection.ref), selection.newest)
    try:
        (print_to_the_end if follow else print_so_far)(selection, window, printer)
    finally:
        printer.flush()
    if not printer.printed_bytes and lines != 0 and not any(map(_has_gaps, selection.newest)):
        is_part = window._replace(last_lines=None) != Window()
        say(f"no output from {selection.ref}{' in that part' * is_part}{' yet' * (not selection.job.is_settled)}")


def _select_when_recorded(catalog: Catalog, ref: str) -> Selection:
    """Waits for the first tape of a job that its scheduler has queued."""
    try:
        return select(catalog, ref)
    except NotRecorded as error:
        if error.has_ended:
            return select(catalog, ref, for_reading=True)
        say(f"{error}; waiting for it")
    waiter = Waiter(catalog, [parse_ref(ref)], Outage(say))
    waiter.wait_until(lambda: all(isinstance(one, NotRecorded) and one.has_ended for one in waiter.missing.values()))
    return select(catalog, ref, for_reading=True)


def _may_become_ready(selection: Selection) -> bool:
    return any(task.newest is None or task.newest.start.awaits_ready for task in selection.job.tasks)


def _has_gaps(tape: StoredTape) -> bool:
    return any(StreamReader(tape, name).known_gaps() for name in tape.stream_names())


def _check_streams(tapes: list[StoredTape], streams: tuple[str, ...], follow: bool) -> None:
    for stream in streams:
        may_appear = follow and stream.startswith(FILE_PREFIX) and any(tape.state == RUNNING for tape in tapes)
        if tapes and not may_appear and not any(stream in tape.stream_names() for tape in tapes):
            tapes[0].check_stream(stream)


def _only_stream(tapes: list[StoredTape], asked: tuple[str, ...]) -> str:
    """Returns the stream that a cursor must mean."""
    names = {name for tape in tapes for name in asked or tape.stream_names() if tape.extent(name).size}
    if len(names) > 1:
        raise InvalidArgument(f"a cursor is a place in one stream; add --stream with one of {', '.join(sorted(names))}")
    return names.pop() if names else STDOUT


def _mention_earlier_attempts(selection: Selection) -> None:
    retried = [task for task in selection.job.tasks if len(task.attempts) > 1]
    if len(retried) > _ATTEMPTS_NAMED:
        say(f"{len(retried)} tasks have earlier attempts; to list them: jobtape show {selection.ref}")
        return
    for task in retried:
        *earlier, newest = task.attempts
        some = ", ".join(f"{tape.ref} {tape.state}" for tape in earlier[-_ATTEMPTS_NAMED:])
        say(f"this is attempt {newest.number}, after {count_of(len(earlier), 'earlier attempt')}: {some}")


def _wait_for_shipping(selection: Selection, window: Window) -> None:
    def has_passed() -> bool:
        return all(MergedReader(tape, window, False).has_reached_until() for tape in selection.newest)

    if not has_passed():
        waiter = Waiter.of(selection, Outage(say))
        moment_us = window.until if isinstance(window.until, int) else None
        if not waiter.wait_until(has_passed, _MENTION_SHIPPING_AFTER_S, moment_us):
            say(f"waiting for {'a line to match --ready' if moment_us is None else 'shipping to pass --until'}")
            waiter.wait_until(has_passed, moment_us=moment_us)
