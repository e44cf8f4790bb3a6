"""Printing a job's output as `logs` does."""

from collections.abc import Callable

from jobtape._base.errors import Outage
from jobtape._base.escapes import PlainText
from jobtape._base.text import printable
from jobtape._base.units import KIB, format_time, to_datetime
from jobtape._format import gaps
from jobtape._format.names import STDERR, STDOUT
from jobtape._format.records import LOST, TAPE_MISSING, Gap
from jobtape._jobs.placeholder_tapes import NO_TAPE
from jobtape._jobs.refs import Selection
from jobtape._reading.following import JobFollower
from jobtape._reading.merged_reader import MergedReader, Passage, Window
from jobtape._store.tape import StoredTape

_BUFFER_BYTES = 64 * KIB

_Source = tuple[str, str]  # It holds a tape's prefix and a stream's name.


class Printer:
    """Writes passages, each line after its time and task if those are wanted. With no option, the bytes are exact."""

    def __init__(
        self,
        with_tasks: bool,
        with_times: bool,
        plain: bool,
        write: Callable[[bytes | bytearray], None],
        notify: Callable[[str], None],
    ) -> None:
        self.with_tasks = with_tasks
        self.printed_bytes = 0
        self.with_times = with_times
        self._plain = plain
        self._output = write
        self._notify = notify
        self._plain_texts: dict[_Source, tuple[PlainText, Passage]] = {}
        self._open_line: _Source | None = None
        self._buffer = bytearray()

    def print(self, tape: StoredTape, passage: Passage) -> None:
        if isinstance(passage.content, Gap):
            self._flush_plain_text(tape, passage.stream)
            self.notify(f"{tape.ref} {passage.stream}: {gaps.explain(passage.content)}")
            if self._open_line and (self.with_tasks or self.with_times or self._plain):
                self._write(b"\n")
            self._open_line = None
        elif self._plain:
            source = (tape.prefix, passage.stream)
            plain_text = self._plain_texts[source][0] if source in self._plain_texts else PlainText()
            self._plain_texts[source] = (plain_text, passage)
            self._print_lines(tape, passage, plain_text.feed(passage.content).encode())
        else:
            self._print_lines(tape, passage, passage.content)

    def end_tape(self, tape: StoredTape) -> None:
        for stream in tape.stream_names():
            self._flush_plain_text(tape, stream)
        if self.with_tasks and self._open_line and self._open_line[0] == tape.prefix:
            self._write(b"\n")
            self._open_line = None

    def notify(self, message: str) -> None:
        self.flush()
        self._notify(message)

    def flush(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._output(data)

    def _flush_plain_text(self, tape: StoredTape, stream: str) -> None:
        if pending := self._plain_texts.pop((tape.prefix, stream), None):
            self._print_lines(tape, pending[1], pending[0].flush().encode())

    def _print_lines(self, tape: StoredTape, passage: Passage, data: bytes) -> None:
        if not data:
            return
        source = (tape.prefix, passage.stream)
        if prefix := self._prefix(tape, passage):
            if self._open_line != source:
                self._write(prefix if self._open_line is None else b"\n" + prefix)
            for offset in range(0, len(data) - 1, _BUFFER_BYTES):  # Prefixes can swell short lines many times.
                self._write(data[offset : min(offset + _BUFFER_BYTES, len(data) - 1)].replace(b"\n", b"\n" + prefix))
            data = data[-1:]
        self._write(data)
        self._open_line = None if data.endswith(b"\n") else source

    def _prefix(self, tape: StoredTape, passage: Passage) -> bytes:
        time = f"{format_time(to_datetime(passage.time_us))} " if self.with_times else ""
        return (f"{time}[{printable(tape.start.task)}] " if self.with_tasks else time).encode()

    def _write(self, data: bytes) -> None:
        self.printed_bytes += len(data)
        if len(self._buffer) + len(data) < _BUFFER_BYTES:
            self._buffer += data
        else:
            self.flush()
            self._output(data)


def print_so_far(selection: Selection, window: Window, printer: Printer) -> None:
    for tape in selection.newest:
        for passage in MergedReader(tape, window, printer.with_times).read():
            printer.print(tape, passage)
        finish_tape(tape, window, printer)


def print_to_the_end(selection: Selection, window: Window, printer: Printer) -> None:
    seen = {tape.prefix for tape in selection.newest}
    for tape, passage in JobFollower(selection, window, printer.with_times, Outage(printer.notify), printer.flush):
        if tape.prefix not in seen:
            seen.add(tape.prefix)
            printer.with_tasks = len(selection.job.tasks) > 1
            if tape.number > 1:
                printer.notify(f"{tape.ref} is a new attempt, on {tape.start.host}")
        if passage:
            printer.print(tape, passage)
        else:
            finish_tape(tape, window, printer)
    if selection.job.doubt and (note := selection.job.scheduler_note):
        printer.notify(note)


def loss_notice(tape: StoredTape) -> str:
    if tape.outcome and tape.outcome.reason == TAPE_MISSING:
        return f"{tape.ref} is missing from the store, with all its output"
    return f"{tape.ref} was lost on {tape.start.host}, so the end of its output may be missing"


def finish_tape(tape: StoredTape, window: Window, printer: Printer) -> None:
    """Ends a tape's output, and tells what it may lack."""
    printer.end_tape(tape)
    if masked := [name for name in tape.masked_streams() if name in (window.streams or [name])]:
        printer.notify(f"{tape.ref} {' and '.join(masked)}: secrets were overwritten with asterisks")
    if window.streams and STDERR in window.streams and STDOUT not in window.streams and tape.start.is_merged:
        printer.notify(f"{tape.ref} has its stderr in stdout, as one stream")
    outcome = tape.outcome
    if tape.state == LOST:
        printer.notify(loss_notice(tape))
    elif outcome and not outcome.started and outcome.message == NO_TAPE and tape.start.host:
        has_output = any(tape.extent(name).size for name in tape.stream_names())
        shown = "so this is the end of its output file" if has_output else "and its output file is empty or not found"
        printer.notify(f"{tape.ref} was not recorded, {shown}")
    elif outcome and not outcome.started:
        printer.notify(f"{tape.ref} never started: {outcome.message}")
