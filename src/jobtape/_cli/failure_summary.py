"""What `run` prints last: why it failed, and the end of its output if a log that a scheduler serves lacks that.

Nothing here may change how the run ends, or delay it much.
"""

import contextlib
import os
import re
import shlex
import signal
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from jobtape._base.errors import Error, InvalidArgument
from jobtape._base.settings import Location, store_flag
from jobtape._base.text import message_line, printable
from jobtape._base.units import MIB
from jobtape._diagnosis import rules, tapes
from jobtape._diagnosis.evidence import AttemptEvidence
from jobtape._diagnosis.findings import brief_details, explain
from jobtape._diagnosis.line_analysis import last_lines
from jobtape._format import keys
from jobtape._format.records import RUNNING, Start
from jobtape._jobs.catalog import Catalog
from jobtape._runner.plan import Plan
from jobtape._schedulers.placement import is_served_log
from jobtape._store.tape import StoredTape
from jobtape._system.loop import call_within

T = TypeVar("T")

_LAST_LINES = 10
_LAST_LINES_FOR_SERVED_LOG = 100
_MAX_BYTES_PER_LOG = 16 * MIB
_WAIT_FOR_TAPE_S = 3.0
_WAIT_FOR_GOOD_RUNS_S = 0.5
_WAIT_FOR_STDERR_S = 1.0
_SIGNALS_FROM_THE_USER = (signal.SIGINT, signal.SIGPIPE)


def print_epilogue(status: int, start: Start, plan: Plan, store: str | os.PathLike[str] | None) -> None:
    """Explains a failure unless its user caused it. `store` is the flag, if it was given."""
    is_explained = status and not any(status in (-number, 128 + number) for number in _SIGNALS_FROM_THE_USER)
    served_bytes = plan.echo_bytes if is_served_log(2) else None
    if not (is_explained or served_bytes):
        return

    def text_of(tape: StoredTape, location: Location | None) -> bytes:
        is_cut = served_bytes and sum(tape.extent(name).size for name in start.streams) > served_bytes
        end = _quote_end(tapes.attempt_of(tape), _LAST_LINES_FOR_SERVED_LOG) if is_cut else b""
        return end + (format_failure(tape, store_flag(store), plan.echo_bytes == 0, location) if is_explained else b"")

    def compose_from(find: Callable[[Catalog, Start], StoredTape], location: Location | None) -> bytes | None:
        return _within(_WAIT_FOR_TAPE_S, lambda: text_of(find(Catalog(plan.config.location), start), location))

    if text := compose_from(Catalog.own_tape, plan.config.location) or compose_from(_spooled_tape, None):
        _within(_WAIT_FOR_STDERR_S, lambda: os.write(2, text))


def _spooled_tape(catalog: Catalog, start: Start) -> StoredTape:
    """Reads the tape from the spool alone, for when the store does not answer."""
    return StoredTape.unshipped(catalog.backend, start)


def format_failure(tape: StoredTape, options: str, quiet: bool, location: Location | None = None) -> bytes:
    """Returns what to print of a failure. `location` is the store to look for good runs in, if it answers."""
    if tape.state == RUNNING:
        return b""
    attempt, messages = tapes.attempt_of(tape, options), []
    try:
        rulebook = rules.load_rules()
    except InvalidArgument as error:
        messages.append(str(error))
        rulebook = rules.load_built_in()

    def good_runs(_: AttemptEvidence) -> list[AttemptEvidence]:
        return (location and _within(_WAIT_FOR_GOOD_RUNS_S, lambda: _good_runs_of(tape, location))) or []

    if not (findings := explain(rulebook, [attempt], _MAX_BYTES_PER_LOG, good_runs, is_brief=True)):
        return b""
    finding = findings[0]
    if attempt.ending.was_output_closed and finding.cause == "cancelled":  # It was the user's own `| head`.
        return b""
    if finding.cause == "missing-executable" and tape.outcome and not tape.outcome.started and tape.start.command:
        finding = replace(finding, advice=_advice_on_missing_program(tape.start.command[0]) or finding.advice)
    messages += [f"{finding.cause}: {finding.summary}", *brief_details(finding)]
    messages.append(f"  More: jobtape why {shlex.quote(attempt.source)}{options}")
    return (_quote_end(attempt, _LAST_LINES) if quiet else b"") + b"".join(map(message_line, messages))


def _good_runs_of(tape: StoredTape, location: Location) -> list[AttemptEvidence]:
    """Reads the tape's own job as it is recorded, or each failed element of an array would ask the scheduler."""
    from jobtape._diagnosis.good_runs import GoodRuns

    catalog = Catalog(location)
    job = catalog.load_recorded(keys.job_key_in(tape.prefix))
    return GoodRuns(catalog, {job.key: job}).like(tape) if job else []


def _quote_end(attempt: AttemptEvidence, count: int) -> bytes:
    text = b""
    for log in attempt.logs():
        if lines := last_lines(log, count):
            text += message_line(f"the last lines of {log.source}:")
            text += "".join(f"  {printable(line.text.expandtabs())}\n" for line in lines).encode()
    return text


def _within(limit_s: float, work: Callable[[], T]) -> T | None:
    """Returns the result of `work`, or None if it fails, is late, or can get no thread."""

    def try_work() -> T | None:
        with contextlib.suppress(Error, OSError):
            return work()
        return None

    with contextlib.suppress(RuntimeError):
        return call_within(limit_s, try_work)
    return None


def _advice_on_missing_program(program: str) -> str | None:
    """Returns advice for a program that is more likely mistyped than not installed."""
    if re.match(r"\w+=", program):
        return f"To set a variable, put it before jobtape, or begin the command with: env {shlex.quote(program)}"
    if re.match(r"[^/ ]* ", program):
        return "It is quoted as one word. Leave the quotes off, or for a pipeline write: sh -c '...'"
    if "/" not in program and os.path.isfile(program):
        return f"It is in this folder, which is not on PATH. Write {shlex.quote(f'./{program}')}"
    return None
