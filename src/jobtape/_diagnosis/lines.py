"""What can be told of a line whatever tool wrote it: its prefix, its tone, and whether it is part of a trace."""

import re

from jobtape._base.escapes import resolve
from jobtape._base.text import guess_encoding

QUOTE_CHARS = 500

_ZONE_AND_YEAR = r"(?:\ (?:UTC|GMT|[A-Z][SDE]T|[CEW]EST))?(?:\ 20\d\d(?=[:\]]|\ \D))?"
_CLOCK = rf"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d|\ [AP]M)?{_ZONE_AND_YEAR}"
_DATE = r"(?:\d{2,4}[-/]\d\d[-/]\d{2,4}[T _]|(?:[A-Z][a-z]{2}\ ){1,2}[ \d]?\d\ )"
_PREFIX = re.compile(
    rf"""(?:(?:
        \[{_DATE}?{_CLOCK}[^\]]{{0,12}}\]:? | {_DATE}?{_CLOCK}(?:\ std(?:out|err)\ [FP]|:|\ [|-])?(?=\s|$)
      | \[\ *\d+\.\d+s?\] | \d{{10}}\.\d+(?=\s)                  # Seconds.
      | \[(?i:rank|default|task|worker|proc)?[ _:=-]?\d+(?:[,/]\d+)?\](?:<std(?:out|err)>)?:?
      | \[[\w.-]+@\d+,\d+\]<std(?:out|err)>:                     # Open MPI 5.
      | [a-z][\w.-]*\d[\w.-]*\ \d{{1,6}}:(?=\ |$)                # Cray's PALS.
      | (?<=:\d\d\ )[\w.-]+\ [\w./@-]+\[\d+\]:                   # syslog, after the time.
      | \ {{0,4}}(?i:rank\ ?)?\d{{1,6}}:(?=\ |$)                 # srun --label.
      | \([^()]{{0,80}}(?:pid=\d+|raylet)[^()]{{0,60}}\)         # Ray.
      | \[pod/[^\]]+\] | [a-z][a-z.-]*\d+[a-z\d_.-]*(?::|\ +\|)     # kubectl, pdsh and compose.
        (?=\ |$)(?!\ (?:command\ )?not\ found)
    )[ \t]?)*""",
    re.VERBOSE,
)
_TRACE = re.compile(
    r"""^\s++(?!.*\d\.\d+\S*\s.*\d\.\d)[^\s\d]              # Indented, and no row of figures.
    | ^\s*\d+:\s | ^\W*$ | ^[|+\#] | ^\[[\w.-]+:\d+[\]:]
    | ^(?:at|frame|from|goroutine|Traceback|Calls:|Stack\w*|Backtrace)\b
    | 0x[0-9a-f]{4} | \b0000[0-9A-F]{12}\b | \.so\b | NCCL\ INFO | _allocator\.cc""",
    re.VERBOSE,
)
_SOURCE_CODE = re.compile(
    r"""\s*(?:\++\ \S | \#(?:SBATCH|BSUB|PBS|\$|!) | >\ \w+(?:\(|\ <-) | (?:raise|throw|assert|except|echo|trap)[ ]
    | (?:print|printf|stop|warnings\.warn|sys\.exit|log(?:ger|ging)?\.\w+)\( | if\ .*(?::|then|\{)$ | File\ ".*",\ line
    | at\ [\w.$<>/]+\( | .*(?:\|\||&&)\ (?:\{\ )?echo\ )""",
    re.VERBOSE,
)
_PROGRESS_BAR = re.compile(r"\d%\s?[|\[]|\[[=#]+>?[ .]*\]")
_SHELL = re.compile(r"(?:\S+: (?:line )?\d+|\S*sh): [^\s:]+: ")
_MILD = re.compile(r"(?i:\bwarn(?:ing)?\b)|[a-z]Warning\b|\b(?:INFO|DEBUG|NOTE|Note)\b|^[WI]\d{4} |^[WI] \S+\.cc:")
_RECOVERY = re.compile(
    r"\b(?:retrying|will (?:re)?try|trying again|retry (?:in|\d)|fall(?:ing|s)? ?back|ignor(?:ing|ed)|skipping"
    r"|continuing|recovered|non-?fatal|using (?:the )?defaults?|(?:reducing|halving) (?:the )?batch|reconnect(?:ed|ing)"
    r"|succeeded (?:after|on)|from scratch)\b(?![=/_(])",
    re.IGNORECASE,
)
_FAREWELL = re.compile(
    r"(?<!not )\b(?:done|finished|completed?|saved|wrote|written|converged|\d+ passed|bye|goodbye"
    r"|total (?:\w+ ){0,2}times?|time taken|general timing and accounting)\b|^End$",
    re.IGNORECASE,
)
_SUCCESS = re.compile(
    r"(?<!not )\b(?:success(?:ful(?:ly)?)?|succeeded|normal termination"
    r"|(?:terminated|ended) (?:normally|gracefully)|exit(?:ed with)? (?:code|status):? 0|have a nice day)\b",
    re.IGNORECASE,
)
_ALARM = re.compile(
    r"error|exception|fatal|fail|can.?n.t|could ?n.t|unable|denied|no such|: .*not found|not writ|no package",
    re.IGNORECASE,
)
_BAD_END = re.compile(r"FAIL|[1-9]\d* failed|[Uu]nsuccess|with (?:an )?error|(?:status|code|rc)\W{1,3}[1-9]")
_FAILED_WRITE = re.compile(r"Broken ?pipe|Input/output error|\b(?:EPIPE|EIO)\b", re.IGNORECASE)
_WRAPS = re.compile(r"\s*(?:During handling of the above exception|The above exception was the direct cause)")
_EXPLAINS = re.compile(r"\s*(?:Caused by|Suppressed:|\[cause\]|caused by:|what\(\):|! |In addition: Warning)")


def decode(line: bytes) -> str:
    """Returns a line as a terminal would show it."""
    text = line.decode(guess_encoding(line), "replace")
    return resolve(text).replace("\xa0", " ").lstrip("\ufeff").rstrip()


def body_of(line: str) -> str:
    """Without the times, ranks and hosts that launchers put in front. Its own indentation stays."""
    return _PREFIX.sub("", line, count=1)


def excerpt(line: str, around: int = 0) -> str:
    if len(line) <= QUOTE_CHARS:
        return line
    start = max(0, min(around - QUOTE_CHARS // 3, len(line) - QUOTE_CHARS))
    end = start + QUOTE_CHARS
    return ("…" if start else line[0]) + line[start + 1 : end - 1] + ("…" if end < len(line) else line[-1])


def is_trace(body: str) -> bool:
    """A stack frame, a rule or a dump: part of telling of an error, and no sign of work going on."""
    return _TRACE.search(body) is not None


def is_progress_bar(body: str) -> bool:
    return _PROGRESS_BAR.search(body) is not None


def is_source_code(body: str) -> bool:
    """Tracebacks, `set -x` and LSF's report all quote code, which names errors that have not happened."""
    return _SOURCE_CODE.match(body) is not None


def is_from_shell(body: str) -> bool:
    """Whether a shell speaks for itself, and not for a built-in such as `cd`."""
    return _SHELL.match(body) is not None


def is_mild(body: str) -> bool:
    return _MILD.search(body) is not None


def is_calm(body: str) -> bool:
    """Whether it states a fact, such as that there is no checkpoint, and does not call it a failure."""
    return _ALARM.search(body) is None


def tells_of_recovery(body: str) -> bool:
    return _RECOVERY.search(body) is not None


def tells_of_failed_write(body: str) -> bool:
    """As to a pipe or a terminal whose other end is gone."""
    return _FAILED_WRITE.search(body) is not None


def is_farewell(body: str) -> bool:
    return declares_success(body) or (_FAREWELL.search(body) is not None and not _BAD_END.search(body))


def declares_success(body: str) -> bool:
    """Scripts say "done" whatever happened, but seldom "successfully"."""
    return _SUCCESS.search(body) is not None and not _BAD_END.search(body)


def runs_on(body: str, next_body: str) -> bool:
    """Whether two lines are one message, as when C++ names an exception's type and then its text."""
    if body.endswith(":") or "FOAM FATAL" in body:
        return any(map(str.isalpha, next_body))
    return "terminate called after" in body and next_body.lstrip().startswith("what():")


def announces_wrapper(body: str) -> bool:
    """Whether the next error was raised because of the last, as Python tells it."""
    return _WRAPS.match(body) is not None


def announces_reason(body: str) -> bool:
    """Whether the next error is the reason for the last, as Java, R and C++ tell it."""
    return _EXPLAINS.match(body) is not None
