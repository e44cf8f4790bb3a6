"""What a job's source shows and a stack does not: a loop that only waits, a call to other ranks, and a shell's line."""

import ast
import contextlib
import functools
import os
import re
import struct
import warnings

from jobtape._format.looks import StackFrame
from jobtape._runner.looking.processes import Mapping, link, read_memory
from jobtape._system.host import read_text

_LARGEST_SOURCE_BYTES = 1 << 18  # To parse Python takes about a hundred times its size, from the job's memory.
_SCRIPT_FDS = (255, 10)  # bash reads its script from the first, and dash from the second.
_BASHS_LINE = b"line_number_for_err_trap"
_DYNAMIC_SYMBOLS = 11

_ONLY_ASKS = re.compile(
    r"sleep|l?exists|is_?[a-z_]+|poll|ready|empty|full|done|locked|qsize|Test\w*|test|[Ii]m?probe|wait|acquire|check|"
    r"listdir|glob|stat|access|getsize|len|any|all|list|Path|join"
)
_ONLY_REPORTS = re.compile(
    r"sleep|wait|is_set|time|monotonic|now|isoformat|strftime|getpid|str|int|float|round|len|format|join|Path|open|touch|"
    r"utime|write(?:_text)?|flush|dumps?|print|debug|info|log\w*|add_scalars?|post|urlopen|\w*(?:memory|percent|usage)\w*"
)
_CLOCK = re.compile(r"\b(?!time\.sleep)\w*(?:time|clock|deadline|now|monotonic|perf_counter)\b", re.IGNORECASE)
_C_POLLING = re.compile(
    r"(?:while\s*\((?![^;{]*(?:time|clock|\+\+|--|[<>]))[^;{]*\)|for\s*\(\s*;\s*;\s*\))\s*\{?\s*"
    r"(?:(?:u|nano)?sleep\s*\([^;]*\)\s*|sched_yield\(\)\s*)?[;}]"
)
_MPI_METHOD = re.compile(
    r"\.((?:barrier|bcast|(?:all)?(?:reduce|gatherv?)|scatterv?|alltoallv?|s?send|recv|sendrecv|probe|wait(?:all|any)?))\(",
    re.IGNORECASE,
)


def line_of(frame: StackFrame) -> str:
    lines = _text_of(frame.file or "").splitlines()
    return lines[frame.line - 1] if frame.line and frame.line <= len(lines) else ""


def mpi_call_at(frame: StackFrame) -> str | None:
    """Returns the mpi4py call that a line makes. Its methods are C, so they have no frames."""
    found = _MPI_METHOD.search(line_of(frame))
    return f"MPI_{found[1].capitalize()}" if found else None


def is_polling(frame: StackFrame, may_do_more: bool = False) -> bool:
    """Tells whether a line is in a loop that has no deadline, and does nothing but ask and wait.

    With `may_do_more`, the loop may have any body: the line is known to wait for the work that the rest would do.
    """
    text, line = _text_of(frame.file or ""), frame.line or 0
    if not (frame.file or "").endswith(".py"):
        code = re.sub(r"//.*|/\*.*?\*/", "", text)
        spans = (
            (code.count("\n", 0, one.start()), code.count("\n", 0, one.end())) for one in _C_POLLING.finditer(code)
        )
        return any(first < line <= last + 1 for first, last in spans)
    loops = (ast.While, ast.For, ast.FunctionDef)
    around = [
        node for node in _nodes_of(text) if isinstance(node, loops) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not around or not isinstance(loop := around[-1], ast.While) or _CLOCK.search(ast.unparse(loop)):
        return False
    return may_do_more or all(map(_does_no_work, ast.walk(loop)))


def is_heartbeat(frame: StackFrame) -> bool:
    """Tells whether a line is in an endless loop that its function ends with, and that only sleeps and reports."""
    functions = [node for node in _nodes_of(_text_of(frame.file or "")) if isinstance(node, ast.FunctionDef)]
    loops = (one.body[-1] for one in functions if one.name == frame.function)
    by_name = {one.name: one for one in functions}

    def only_reports(node: ast.AST) -> bool:
        if isinstance(node, ast.withitem):  # It may hold the lock that others wait for.
            return isinstance(node.context_expr, ast.Call)
        if not isinstance(node, ast.Call):
            return not isinstance(node, ast.Yield | ast.Raise)
        own = by_name.pop(name := _name_called(node), None)
        return all(map(only_reports, ast.walk(own))) if own else bool(_ONLY_REPORTS.fullmatch(name))

    loop = next((one for one in loops if one.lineno <= (frame.line or 0) <= (one.end_lineno or 0)), None)
    if not isinstance(loop, ast.While) or isinstance(loop.test, ast.Compare | ast.BoolOp):
        return False
    return all(only_reports(node) and not isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))


def script_of(pid: int) -> str | None:
    return next((path for fd in _SCRIPT_FDS if os.path.isfile(path := link(f"/proc/{pid}/fd/{fd}"))), None)


def line_in_script(script: str, child: int, shells_line: int | None) -> int | None:
    """Returns the line that started a process: of those most like its command, the last that its shell has passed."""
    program, *arguments = map(os.path.basename, read_text(f"/proc/{child}/cmdline").split("\0"))
    names_it = re.compile(rf"(?<![\w.$-]){re.escape(program)}(?![\w./=-])")
    likeness = {
        number: sum(word in text for word in arguments if word)
        for number, line in enumerate(_text_of(script).splitlines(), 1)
        if names_it.search(text := re.sub(r"(^|\s)#.*|\becho\s+\"[^\"]*\"", "", line))
    }
    if shells_line:
        passed = [number for number in likeness if number <= shells_line] or list(likeness)
        return max(passed, key=lambda number: (likeness[number], number), default=shells_line)
    return max(likeness, key=likeness.__getitem__, default=None)


def line_of_bash(pid: int, mappings: list[Mapping]) -> int | None:
    """Returns the line of the last command that a bash began. It exports the counter, for its loadable builtins."""
    program = link(f"/proc/{pid}/exe")
    with contextlib.suppress(OSError, struct.error, IndexError, StopIteration):
        if os.path.basename(program) == "bash" and (offset := _symbol_in(program, _BASHS_LINE)):
            base = next(one.start for one in mappings if one.path == program)
            return int(struct.unpack("i", read_memory(pid, offset + base * (offset < base), 4))[0]) or None
    return None


def _name_called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _does_no_work(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(_ONLY_ASKS.fullmatch(_name_called(node)))
    return not isinstance(node, ast.AugAssign | ast.Assign | ast.NamedExpr | ast.For | ast.Yield | ast.Delete)


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SOURCE_BYTES:
            return read_text(path)
    return ""


@functools.lru_cache(maxsize=4)
def _nodes_of(text: str) -> list[ast.AST]:
    """Returns a module's nodes, each after those that enclose it."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(text)))
    return []


@functools.lru_cache(maxsize=2)
def _symbol_in(program: str, name: bytes) -> int | None:
    """Returns the address of a dynamic symbol in a 64-bit ELF file."""
    with open(program, "rb") as file:
        data = file.read()
    start, count = struct.unpack_from("40xQ12xH", data)
    sections = [struct.unpack_from("4xI16xQQI", data, start + 64 * number) for number in range(count)]
    _, offset, size, strings = next(section for section in sections if section[0] == _DYNAMIC_SYMBOLS)
    symbols = struct.iter_unpack("I4xQ8x", data[offset : offset + size])
    return next((address for at, address in symbols if data.startswith(name + b"\0", sections[strings][1] + at)), None)
