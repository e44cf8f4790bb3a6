"""The evidence that a diagnosis is given: attempts, their logs and their endings."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from jobtape._format.keys import Span
from jobtape._format.records import Vitals


class Log(Protocol):
    """Text that can be read from any cursor: a stream, or a file."""

    @property
    def source(self) -> str: ...

    @property
    def held(self) -> Sequence[Span]:
        """The ranges that can be read, in order."""

    def read(self, start: int, end: int) -> bytes:
        """Returns part of a held range."""

    def time_at(self, cursor: int) -> int:
        """Returns when a byte was written, in microseconds, or 0 if that is not known."""

    def command_at(self, cursor: int) -> str | None:
        """Returns a shell command that shows the text from a cursor on."""

    def release(self) -> None:
        """Drops what is cached, since thousands of logs may wait to be quoted."""


class Explanation(NamedTuple):
    """A cause with its summary. In an `Ending`, it comes from whoever ended the attempt: jobtape or a scheduler."""

    cause: str
    summary: str
    quote: str = ""
    """The engine's own words."""
    kind: str = ""
    """Explanations of one cause and kind are one finding, whatever their summaries."""
    advice: str = ""


class Ending(NamedTuple):
    """All the evidence that is not text. `remark` is a fact to tell if no cause is found."""

    exit_code: int | None = None
    signal: int | None = None
    explanation: Explanation | None = None
    vitals: Vitals = Vitals()
    scheduler: str | None = None
    remark: str | None = None
    was_output_closed: bool = False
    is_lost: bool = False


class Attempt(NamedTuple):
    """An attempt to diagnose. `has_failed` is None if only the text can tell. `logs` opens its logs on demand."""

    source: str
    task: str
    has_failed: bool | None
    logs: Callable[[], Sequence[Log]]
    ending: Ending = Ending()
    job: str = ""
    host: str | None = None
    start_us: int = 0
    end_us: int = 0
    is_recovered: bool = False
    is_requeued: bool = False
    values: Mapping[str, str] = {}
    """What a batch gave its task."""
