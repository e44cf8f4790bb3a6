"""What a diagnosis is given (attempts, their logs and their endings), and the causes that it can find."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jobtape._format import states
from jobtape._format.hangs import Conclusion
from jobtape._format.keys import Span
from jobtape._format.looks import Look
from jobtape._format.records import ResourceUsage
from jobtape._schedulers import scheduler_named

if TYPE_CHECKING:
    from jobtape._store.tape import StoredTape

EXCEPTION, HANG, UNKNOWN = "exception", "hang", "unknown"

# A cause's advice is given when a rule has none of its own.
ADVICE = {
    "missing-executable": "Install it on that host, or load its module or environment in the job, and check PATH.",
    "missing-library": "Install it, or load the module or environment that has it, in the job itself.",
    "missing-input": "Check the path, the working folder, and that the compute nodes can see that file system.",
    "permission-denied": "Check the owner and mode of the path and of each folder above it, or the job's credentials.",
    "out-of-memory": "Ask for more memory, or hold less at once.",
    "gpu-out-of-memory": "Use a smaller batch or model, or a larger GPU, and check that nothing else is using it.",
    "time-limit": "Ask for more time, or save checkpoints and resume.",
    HANG: "More time will not help: find what that line waits for. `jobtape stacks` shows every stack in full.",
    "cancelled": "Run it again if that was not meant.",
    "preempted": "Run it again. Checkpoints, or a queue that is not preempted, would save the work.",
    "node-failure": "Run it again away from that node, and tell the cluster's administrators.",
    "gpu-fault": "Run it again on another node. If only this one fails, tell the cluster's administrators.",
    "network": "Check that the other end was up and can be reached from that host, and run it again.",
    "disk-full": "Free some space or quota, or write elsewhere. Check the temp folder and the count of files too.",
    "filesystem": "Run it again. If it recurs, give the cluster's administrators the host, path and time.",
    "crash": "Run it under a debugger or a sanitizer, and check that it was built for this host and its libraries.",
    "numerical": "Check its inputs and settings for extreme or missing values, or try a smaller step or rate.",
    "corrupt-input": "Check that the file is whole and in the format expected. Fetch or make it again if not.",
    "licence": "Check the licence's server, dates and free seats, and that the compute nodes can reach it.",
    "process-limit": "Use fewer threads or processes (OMP_NUM_THREADS too), and check ulimit -u and -v in the job.",
    "rejected": "Change the request to fit the allocation, or the limits of the queue and the account.",
    EXCEPTION: "",
    UNKNOWN: (
        "If the program writes a log of its own, give that file to `jobtape why`, or record it with --watch. "
        "Or make it say more, as with its verbose option or `set -x`."
    ),
}

_GIVE_OUTPUT = "None of its output is at hand. Give its file to `jobtape why FILE-OR-FOLDER`."
_GIVE_ID = "If a scheduler ran it, `jobtape why SCHEDULER:ID` asks how it ended."
_LOOK_AT_HOST = "See whether its host was restarted or ran out of memory. `jobtape ship` there sends what is left."


class Log(Protocol):
    """Text that can be read from any cursor, such as a stream or a file. `held` lists its ranges, in order."""

    source: str
    held: list[Span]

    def read(self, start: int, end: int) -> bytes:
        """Returns part of a held range."""

    def time_at(self, cursor: int) -> int:
        """Returns when a byte was written, in microseconds, or 0 if that is not known."""

    def command_at(self, cursor: int) -> str | None:
        """Returns a shell command that shows the text from a cursor on."""

    def release(self) -> None:
        """Drops what is cached, since thousands of logs may wait to be quoted."""


class Explanation(NamedTuple):
    """A cause with its summary. In `EndEvidence`, it comes from whoever ended the attempt: jobtape or a scheduler."""

    cause: str
    summary: str
    quote: str = ""
    """The engine's own words."""
    kind: str = ""
    """Explanations of one cause and kind are one finding, whatever their summaries."""
    advice: str = ""
    is_guess: bool = False
    ended_by: str = ""
    """The cause that did end the attempt, if this one is a guess at why the job had stopped working before that."""


class Silence(NamedTuple):
    """What a look saw of an attempt, and of those that ran with it, in a silence that lasted."""

    conclusion: Conclusion
    look: Look
    is_suspect: bool
    """Whether this attempt is one that the others wait for."""


class EndEvidence(NamedTuple):
    """All the evidence that is not text. `remark` is a fact to report if no cause is found."""

    exit_code: int | None = None
    signal: int | None = None
    explanation: Explanation | None = None
    vitals: ResourceUsage = ResourceUsage()
    scheduler: str | None = None
    remark: str | None = None
    was_output_closed: bool = False
    is_lost: bool = False
    has_verdict: bool = False
    """Whether its scheduler has already said how it ended."""
    lacks_output: bool = False
    time_us: int = 0
    """When it ended, if that is known."""
    silence: Silence | None = None


class AttemptEvidence(NamedTuple):
    """An attempt to diagnose. `has_failed` is None if only the text can tell. `logs` opens its logs on demand."""

    source: str
    task: str
    has_failed: bool | None
    logs: Callable[[], Sequence[Log]]
    ending: EndEvidence = EndEvidence()
    job: str = ""
    host: str | None = None
    start_us: int = 0
    end_us: int = 0
    is_recovered: bool = False
    is_requeued: bool = False
    values: Mapping[str, str] = {}
    """What a batch gave its task."""
    success: "StoredTape | None" = None
    """The later attempt that succeeded, if it is recovered."""
    normal: Container[str] = frozenset()
    """Lines that good runs print too, each as `template_of(body_of(line))`. They are never taken for the cause."""
    set_aside: str = ""
    """The line that would be taken for the cause, if good runs did not print it too."""
    tape: "StoredTape | None" = None


def advice_for(cause: str, ending: EndEvidence, is_recorded: bool) -> str:
    """Returns what to try next. A scheduler is worth asking only if it may have ended the attempt, and has not said."""
    if cause != UNKNOWN:
        return ADVICE[cause]
    if ending.lacks_output:
        return _GIVE_OUTPUT
    was_signalled = ending.vitals.signals or states.was_killed(ending.exit_code, ending.signal)
    if ending.exit_code is not None and not was_signalled:
        return ADVICE[cause]
    if not ending.has_verdict and (scheduler := scheduler_named(ending.scheduler)).has_history:
        return f"Ask {scheduler.title} how it ended ({scheduler.history_command}), or make the program say more."
    if not ending.has_verdict and not is_recorded:
        return f"{_GIVE_ID} {ADVICE[cause]}"
    return _LOOK_AT_HOST if ending.is_lost else ADVICE[cause]
