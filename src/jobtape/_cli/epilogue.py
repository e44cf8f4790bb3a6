"""The explanation that a failed `run` prints last. Nothing here may change how the run ends, or delay it much."""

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
from jobtape._diagnosis.findings import brief_details, explain
from jobtape._diagnosis.lines import last_lines
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import RUNNING, Start
from jobtape._jobs.catalog import Catalog
from jobtape._schedulers.placement import is_served_log
from jobtape._store.tape import StoredTape
from jobtape._system.loop import call_within

T = TypeVar("T")

_LAST_LINES = 10
_MAX_BYTES_PER_LOG = 16 * MIB
_WAIT_FOR_TAPE_S = 3.0
_WAIT_FOR_STDERR_S = 1.0
_SIGNALS_FROM_THE_USER = (signal.SIGINT, signal.SIGPIPE)


def explain_failure(
    status: int, start: Start, location: Location, store: str | os.PathLike[str] | None, quiet: bool
) -> None:
    """Prints why the run failed, unless its user ended it. `store` is the flag, if it was given."""
    if any(status in (-number, 128 + number) for number in _SIGNALS_FROM_THE_USER):
        return

    def compose_from(find: Callable[[Catalog, Start], StoredTape]) -> bytes | None:
        return _within(_WAIT_FOR_TAPE_S, lambda: compose(find(Catalog(location), start), store_flag(store), quiet))

    if text := compose_from(Catalog.own_tape) or compose_from(_spooled_tape):
        _within(_WAIT_FOR_STDERR_S, lambda: os.write(2, text))


def _spooled_tape(catalog: Catalog, start: Start) -> StoredTape:
    """Reads the tape from the spool alone, for when the store does not answer."""
    return StoredTape.unshipped(catalog.backend, start)


def compose(tape: StoredTape, options: str, quiet: bool) -> bytes:
    if tape.state == RUNNING:
        return b""
    attempt, messages = tapes.attempt_of(tape, options), []
    try:
        rulebook = rules.load_rules()
    except InvalidArgument as error:
        messages.append(str(error))
        rulebook = rules.load_built_in()
    if not (findings := explain(rulebook, [attempt], _MAX_BYTES_PER_LOG)):
        return b""
    finding, text = findings[0], b""
    if attempt.ending.was_output_closed and finding.cause == "cancelled":  # It was the user's own `| head`.
        return b""
    if finding.cause == "missing-executable" and tape.outcome and not tape.outcome.started and tape.start.command:
        finding = replace(finding, advice=_advice_on_missing_program(tape.start.command[0]) or finding.advice)
    for log in attempt.logs() if quiet or _is_cut_from_served_log(tape) else ():
        if lines := last_lines(log, _LAST_LINES):
            text += message_line(f"the last lines of {log.source}:")
            text += "".join(f"  {printable(line.text.expandtabs())}\n" for line in lines).encode()
    messages += [f"{finding.cause}: {finding.summary}", *brief_details(finding)]
    messages.append(f"  More: jobtape why {shlex.quote(attempt.source)}{options}")
    return text + b"".join(map(message_line, messages))


def _is_cut_from_served_log(tape: StoredTape) -> bool:
    """A scheduler quotes the last lines of a log that it serves, and past --echo those are not the job's."""
    streams = tape.status.streams
    sizes = (streams[name].size for name in (STDOUT, STDERR) if name in streams)
    return is_served_log(1) and sum(sizes) > os.fstat(1).st_size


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
