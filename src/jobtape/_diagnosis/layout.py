"""How the lines of a log belong together, whatever tool wrote them.

A *frame* is part of a stack trace or a dump. A *record* is a logger's line, with the unmarked lines that hang from it.
A *quotation* is what a wrapper indents under a heading. A *message* is one statement, in one line or several.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from jobtape._diagnosis.line_analysis import TOOL_MESSAGE, LogPage
from jobtape._format.looks import PYTHON_LIBRARY, StackFrame

_FRAMES = r"""^\s*(?:at|from)\ \S+(?:\(.*\)|:\d+.*)$
    | ^\s*(?:File\ ".*",\ line|@\ |\.\.\.\ \d+\ |\#\d+\ |\[\ ?\d+\]\ \S+\()
    | ^\s*(?:frame|goroutine|Traceback|Calls:|Stack\ ?trace|Backtrace|Call\ stack)\b | [├└]─ | \ called\ at\ \S+\ line
    | 0x[0-9a-f]{4} | \b0000[0-9A-F]{12}\b"""
_FRAME = re.compile(_FRAMES, re.VERBOSE)
# These belong to an error's report, and are no sign that work goes on.
REPORT_LINE = re.compile(
    rf"""{_FRAMES} | ^\s++(?!.*\d\.\d+\S*\s.*\d\.\d)[^\s\d]       # Indented, and no row of figures.
    | ^\s*\d+:\s | ^\W*$ | ^[|+\#│] | ^=\ | ^\[[\w.-]+:\d+[\]:] | ^(?:at|from|Stack\w*)\b | \.so\b | NCCL\ INFO
    | _allocator\.cc | ^(?:real|user|sys)\s+\d""",
    re.VERBOSE,
)
# Tracebacks, `set -x`, R's echo and LSF's report all quote code, which names errors that have not happened.
_CODE = re.compile(
    r"""\s*(?:\++\ +\S | \#(?:SBATCH|BSUB|PBS|\$|!) | >\ +(?:\#|[\w.$]+\ ?(?:\(|<-|=))
    | (?:raise|throw|assert|except|echo|trap)[ ]
    | (?:print|printf|stop|warnings\.warn|sys\.exit|log(?:ger|ging)?\.\w+)\( | if\ .*(?::|then|\{)$ | File\ ".*",\ line
    | at\ [\w.$<>/]+\( | .*(?:\|\||&&)\ (?:\{\ )?echo\ | from\ [\w.]+\ import\ | │
    | (?:-+>)?\ *\d+\ +(?:\|\ |raise\ ))""",
    re.VERBOSE,
)
_ABOVE_CODE = re.compile(r'[\s|]*File ".*", line \d+|\S+:\d+: \w*Warning: |\s*Error in \S+ \(line \d+\)$')
_OPENS_CODE = re.compile(r"\s*(?:command(?: executed)?|shell(?: command)?|script|source block|usage):$", re.IGNORECASE)
OPENS_QUOTATION = re.compile(r"(?:error|stderr|output)(?: was)?:$", re.IGNORECASE)
_LEVEL = re.compile(r"\b(?:(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING)|ERROR|FATAL|CRITICAL|SEVERE)\b(?![_=])")
_MILD = re.compile(r"(?i:\bwarn(?:ing)?\b)|[a-z]Warning\b|\b(?:INFO|DEBUG|NOTE|Note)\b|^[WI]\d{4} |^[WI] \S+\.cc:")
_CLOCK = re.compile(r"\d:\d\d:\d\d")
_GIVES_UP = re.compile(r"abort|fatal|terminat|exiting", re.IGNORECASE)
_THROWN = re.compile(r"(?:Caused by: )?[\w.$]+(?:Error|Exception)\b")
_NAME_AND_PLACE = re.compile(r"\s*(\w+(?:Error|Exception)) in (?:line|file) .*:$")
_QUOTED = re.compile(r"'.*'|\d+")
_CAUGHT_IN = re.compile(r'\s*File "(?!.*(?:runpy|threading|multiprocessing)).*", line \d+, in (?!<module>)')
_PYTHON_FRAME = re.compile(r'[\s|]*File "([^<].*)", line (\d{1,9})(?:, in (\S+))?')
_WARNINGS_BELOW = re.compile(r"\s*(?:\d+: )?In .*:$")
# Python says that the next error was raised because of the last. Java, R and C++ say that it is the reason for it.
BEFORE_WRAPPER = re.compile(r"\s*(?:During handling of the above exception|The above exception was the direct cause)")
BEFORE_REASON = re.compile(r"\s*(?:Caused by|Suppressed:|\[cause\]|caused by:|what\(\):|! |In addition: Warning)")
SMALL_PRINT = re.compile(
    r"for (?:more|further) (?:information|details|help)|troubleshooting|please (?:report|see|contact|submit)|https?://"
    r"|^\W*(?:Tip:|From (?:function|virtual|void|static)|in file |Execution halted|In addition|Shutting down,)",
    re.IGNORECASE,
)
_HINT = re.compile(
    r"""(?:^|(?<=[.!?:,;-]\ ))\W{0,3}((?:did\ you\ (?:mean|forget) | (?:hint|solutions?|suggestion|help):
    | (?:maybe|perhaps)\ you | (?:please\ )?(?:try|consider|make\ sure|ensure)\ | to\ (?:fix|solve|avoid)\ (?:this|it)
    | you\ (?:may|might|will)\ need\ to
    | please\ (?:use|set|check|run|install|provide|specify|remove|increase|reduce|load|re-?run|add|choose)\ ).*)""",
    re.IGNORECASE | re.VERBOSE,
)
_WORDS = re.compile(r"[^\W\d_]{2}")
_LEVEL_CHARS = 16  # A match may begin with its log level, or just before it.
_RECORD_LINES = 300
_MESSAGE_LINES = 3
_HINT_LINES = 4
_WRAP_CHARS = range(60, 101)


def indent_of(body: str) -> int:
    return len(body) - len(body.lstrip())


def is_prose(body: str) -> bool:
    """Says whether a line has words, and is neither a frame nor code."""
    return bool(_WORDS.search(body)) and not _FRAME.search(body) and not _CODE.match(body)


def is_code(page: LogPage, index: int) -> bool:
    """Says whether a line is source code that the log quotes."""
    body = page.body(index)
    if _CODE.match(body):
        return True
    if not indent_of(body):
        return False
    above = next(_bodies(page, index, -1), "")
    if _ABOVE_CODE.match(above) and indent_of(above.replace("|", " ")) < indent_of(body.replace("|", " ")):
        return True
    outer = _heading_of(page, index)
    while outer is not None and index - outer <= _RECORD_LINES:
        if _OPENS_CODE.match(page.skimmed_body(outer)):
            return True
        outer = _heading_of(page, outer)
    return False


def _heading_of(page: LogPage, index: int) -> int | None:
    """Returns the nearest line above that is less indented. Lines side by side share it, so each is walked once."""
    if index not in page.headings:
        indent, alike, heading = indent_of(page.skimmed_body(index)), [index], None
        for one in _near(page, index, -1) if indent else ():
            if not (body := page.skimmed_body(one)) or indent_of(body) > indent:
                continue
            if indent_of(body) < indent or one in page.headings:
                heading = one if indent_of(body) < indent else page.headings[one]
                break
            alike.append(one)
        page.headings |= dict.fromkeys(alike, heading)
    return page.headings[index]


def is_mild(body: str, offset: int = 0) -> bool:
    """Says whether a line calls itself a warning, or less, by the time it reaches an offset."""
    return bool(_MILD.search(start := body[: offset + _LEVEL_CHARS])) and " aborted" not in start


def is_warned_of(lines_before: Iterable[str]) -> bool:
    """Says whether the few lines above one announce it as a warning."""
    return any((is_mild(line) and line.endswith(":")) or _WARNINGS_BELOW.match(line) for line in lines_before)


def is_handled(page: LogPage, index: int) -> bool:
    """Says whether a line hangs from a mild record, as a caught exception does, and the logger then went on."""
    if not _hangs(page.body(index)):
        return False
    head = next((one for one in _near(page, index, -1) if not _hangs(page.skimmed_body(one))), None)
    if head is not None and page.body(head).startswith("Traceback"):
        # One that was not caught begins at the top of the program.
        is_caught = _CAUGHT_IN.match(next(_bodies(page, head, 1), ""))
        head = next(page.visible(head, -1), None) if is_caught else None
    end = next((one for one in _near(page, index, 1) if not _hangs(page.skimmed_body(one))), None)
    if head is None or end is None or not (level := _level_of(page.text(head))) or not _level_of(page.text(end)):
        return False
    return level[1] not in (None, "INFO") and not _GIVES_UP.search(page.body(head))


def place_above(page: LogPage, index: int) -> StackFrame | None:
    """Returns the innermost frame of the job's own source, in the Python traceback that ends at a line."""
    indent = indent_of(page.body(index))
    traceback = itertools.takewhile(lambda body: indent_of(body) > indent, _bodies(page, index, -1))
    frames = filter(None, map(_PYTHON_FRAME.match, traceback))
    found = next((one for one in frames if not re.search(PYTHON_LIBRARY, one[1])), None)
    return found and StackFrame(found[3] or "<module>", found[1], int(found[2]), is_own=True)


def quotation_under(page: LogPage, index: int) -> list[int]:
    """Returns the lines of a child's errors, if a line opens a wrapper's quotation of them."""
    body = page.body(index)
    below = _near(page, index, 1) if OPENS_QUOTATION.search(body) else ()
    return list(itertools.takewhile(lambda one: indent_of(page.skimmed_body(one)) > indent_of(body), below))


def message_below(page: LogPage, index: int) -> int | None:
    """Returns where the message under a heading begins."""
    for one in itertools.islice(page.visible(index, 1), _MESSAGE_LINES):
        if _WORDS.search(body := page.body(one)):
            return one if is_prose(body) and not SMALL_PRINT.match(body) else None
    return None


def exception_named_by(page: LogPage, index: int, rest: list[int]) -> str:
    """Returns a message with the name of its exception, if that stands in a heading with the place."""
    for heading in (index, *itertools.islice(page.visible(index, -1), 1)):
        if found := _NAME_AND_PLACE.match(page.body(heading)):
            below = [page.body(one) for one in itertools.islice(page.visible(heading, 1), 1)]
            text = page.message(index, rest) if heading != index else "".join(filter(_QUOTED.fullmatch, below))
            return f"{found[1]}: {text}" if text else found[1]
    return ""


def message_above(page: LogPage, index: int) -> int | None:
    """Returns where the message over a closing banner begins."""
    above = [
        one for one in itertools.islice(page.visible(index, -1), 2 * _MESSAGE_LINES) if _WORDS.search(page.body(one))
    ]
    if not above or not is_prose(page.body(above[0])) or is_code(page, above[0]):
        return None
    return next((one for one, higher in itertools.pairwise(above) if not _wraps(page, higher, one)), above[-1])


def rest_of_message(page: LogPage, index: int, is_under_heading: bool = False) -> list[int]:
    """Returns the further lines of the message that begins at a line."""
    lines = [index]
    for one in itertools.islice(page.visible(index, 1), _MESSAGE_LINES):
        last, body = page.body(lines[-1]), page.body(one)
        if not is_prose(body) or SMALL_PRINT.match(body.lstrip()) or _level_of(page.text(one)):
            break
        is_announced = last.endswith(":") or ("terminate called after" in last and "what():" in body)
        is_in_paragraph = is_under_heading and page.are_adjacent(lines[-1], one) and indent_of(body) >= indent_of(last)
        if not (is_announced or is_in_paragraph or _wraps(page, lines[-1], one)):
            break
        lines.append(one)
    return lines[1:]


def hint_in(message: str, page: LogPage, last: int) -> str:
    """Returns what a message, or the lines just under its last, advise."""
    below = itertools.takewhile(is_prose, map(page.body, itertools.islice(page.visible(last, 1), _HINT_LINES)))
    lines = [message, *below]
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if (found := _HINT.search(line.strip())) and not SMALL_PRINT.search(line[found.start() :]):
            is_open = found[1].endswith((":", "these?", "this?")) and not SMALL_PRINT.match(following)
            return " ".join(f"{found[1]} {following * is_open}".split())
    return ""


def _near(page: LogPage, index: int, step: int) -> Iterator[int]:
    return itertools.islice(page.visible(index, step), _RECORD_LINES)


def _bodies(page: LogPage, index: int, step: int) -> Iterator[str]:
    return filter(None, map(page.skimmed_body, _near(page, index, step)))


def _level_of(text: str) -> re.Match[str] | None:
    """Returns the level of a line that opens a record."""
    level = _LEVEL.search(text, 0, 100)
    return level if level and _CLOCK.search(text, 0, level.end() + 30) else None


def _hangs(body: str) -> bool:
    return body[:1].isspace() or bool(_THROWN.match(body))


def _wraps(page: LogPage, first: int, second: int) -> bool:
    """Says whether one sentence runs from a line into the next."""
    above, below = page.body(first), page.body(second).lstrip()
    is_open = len(above) in _WRAP_CHARS and above[-1] not in ".!?)]'\""
    goes_on = re.match(r"[a-z]+(?:[ ,]|\.$)", below) is not None
    return is_open and goes_on and page.are_adjacent(first, second) and not TOOL_MESSAGE.match(below)
