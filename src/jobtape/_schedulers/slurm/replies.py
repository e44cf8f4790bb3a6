"""What Slurm's replies mean, from version 20 on. There is no I/O here.

- An exit status is a raw wait status in older versions of squeue, and `code:signal` elsewhere.
- Slurm's own error numbers pass for signals above 31: an output file that cannot be opened is `0:53`.
- Reason=JobLaunchFailure is also given to any script that a signal killed, so it proves nothing.
- Out of memory can end as FAILED, CANCELLED or COMPLETED. Then only the steps' status or the output file tells.
"""

import itertools
import os
import re
from typing import Any, NamedTuple

from jobtape._base.units import SECOND_US
from jobtape._format import launches
from jobtape._format.launches import ACTIVE, ENDED, QUEUED, Report
from jobtape._schedulers import commands, launch_output
from jobtape._schedulers.hostlists import expand_hosts

SEPARATOR = "\x1f"  # Names and paths may hold any printable character.
SQUEUE_FIELDS = (
    *("ArrayJobID", "ArrayTaskID", "RestartCnt", "JobID", "State", "exit_code", "DerivedEC", "Reason", "NodeList"),
    *("SubmitTime", "StartTime", "EndTime", "Name", "UserName", "WorkDir", "STDOUT", "STDERR"),
)
SACCT_FIELDS = (
    *("JobID", "JobIDRaw", "State", "ExitCode", "DerivedExitCode", "Reason", "NodeList"),
    *("Submit", "Start", "End", "JobName", "User", "WorkDir"),
)
SACCT_PATH_FIELDS = ("StdOut", "StdErr")
SACCT_LINE_FIELDS = ("SubmitLine",)

_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_VERDICTS = {
    "COMPLETED": launches.COMPLETED,
    "FAILED": launches.EXITED,
    "CANCELLED": launches.CANCELLED,
    "TIMEOUT": launches.TIME_LIMIT,
    "DEADLINE": launches.TIME_LIMIT,
    "OUT_OF_MEMORY": launches.OUT_OF_MEMORY,
    "PREEMPTED": launches.PREEMPTED,
    "NODE_FAIL": launches.NODE_FAILURE,
    "BOOT_FAIL": launches.NODE_FAILURE,
}
_RUN_AGAIN_AFTER = {"REQUEUED", "NODE_FAIL", "PREEMPTED"}
_LAST_REAL_SIGNAL, _OUT_OF_MEMORY_SIGNAL = 31, 125
_MAX_INDEX = 4_000_001

_OUT_OF_MEMORY = re.compile(
    r"^(?:slurmstepd\S*|\[[\d:.T-]+\]):? error: .*(?:xceeded (?:job |step )?memory limit|Detected \d+ oom.kill).*", re.M
)
_DEAD_NODE = re.compile(r"error: Node failure on ([\w.-]+)")


class Row(NamedTuple):
    """One job, or the elements of an array that have never started, which share a record."""

    id: str
    indices: tuple[int | None, ...]
    restarts: int
    own_id: str
    state: str
    status: str
    steps_status: str
    reason: str
    nodes: str
    submit: str
    start: str
    end: str
    name: str
    user: str
    work_dir: str
    stdout: str = ""
    stderr: str = ""
    submit_line: str = ""
    earlier: tuple["Row", ...] = ()

    @property
    def state_word(self) -> str:
        return self.state.partition(" ")[0].rstrip("+")  # sacct says `CANCELLED by 1000`.

    @property
    def has_ended(self) -> bool:
        return self.state_word in _VERDICTS


def parse_squeue(text: str) -> list[Row]:
    rows = []
    for array_id, indices, restarts, *rest in _records("squeue", text, len(SQUEUE_FIELDS)):
        if not (_is_number(array_id) and _is_number(restarts)):
            raise commands.garbled("squeue", text)
        rows.append(_row(array_id, (None,) if indices == "N/A" else _indices("squeue", indices), int(restarts), rest))
    return rows


def sacct_fields(version: tuple[int, ...]) -> tuple[str, ...]:
    """Returns what to ask sacct for. If it cannot name the output files, the command line leads to them."""
    return SACCT_FIELDS + (SACCT_PATH_FIELDS if version >= (24, 5) else SACCT_LINE_FIELDS if version >= (21, 8) else ())


def parse_sacct(text: str, field_count: int) -> list[Row]:
    """Returns each job's last run. Given --duplicates, sacct lists the earlier ones first."""
    rows: dict[str, Row] = {}
    for label, *rest in _records("sacct", text, field_count):
        if not (match := re.fullmatch(r"(\d+)(?:_\[?([^]]+)\]?|\+\d+)?", label)):
            raise commands.garbled("sacct", text)
        if field_count == len(SACCT_FIELDS + SACCT_LINE_FIELDS):
            rest[-1:-1] = [""] * len(SACCT_PATH_FIELDS)
        before = rows.pop(label, None)
        restarts = before.restarts + 1 if before and before.state_word in _RUN_AGAIN_AFTER else 0
        row = _row(match[1], _indices("sacct", match[2]) if match[2] else (None,), restarts, rest)
        rows[label] = row._replace(earlier=(*before.earlier, before)) if before and restarts else row
    return list(rows.values())


def report_of(row: Row, output_tail: str = "") -> Report:
    """Turns a row into a report. `output_tail` is the end of the job's output file."""
    nodes = [] if row.nodes in ("None assigned", "(null)") else expand_hosts(row.nodes)
    reason = None if row.reason in ("", "None") else commands.one_line(row.reason)
    state, host, submit_us = commands.one_line(row.state), next(iter(nodes), None), _time_us(row.submit)
    if row.state_word in _WAITING:
        text = f"{state} ({reason})" if reason else state
        return Report(QUEUED, text, reason=reason, restarts=row.restarts, submit_us=submit_us)
    start_us = _time_us(row.start) if nodes else None
    if not row.has_ended:
        reason = launches.SUSPENDED if row.state_word in ("SUSPENDED", "STOPPED") else None
        return Report(ACTIVE, state, host, reason, restarts=row.restarts, submit_us=submit_us, start_us=start_us)
    verdict, code, number, detail = _ending(row, bool(nodes), output_tail)
    if verdict == launches.NODE_FAILURE and len(nodes) > 1:
        host = next(reversed(_DEAD_NODE.findall(output_tail)), None)
    text = ", ".join(filter(None, (state, launch_output.ending_words(code, number), commands.one_line(detail))))
    return Report(ENDED, text, host, None, verdict, code, number, row.restarts, submit_us, start_us, _time_us(row.end))


def output_paths(row: Row, index: int | None) -> tuple[str, ...]:
    usual = "slurm-%j.out" if index is None else "slurm-%A_%a.out"
    # squeue makes up a name for a job that gave none, and gets an array's wrong.
    unnamed = ("", "(null)", f"{row.work_dir}/slurm-{row.own_id}.out")
    patterns = [usual if row.stdout in unnamed else row.stdout, *([] if row.stderr in unnamed else [row.stderr])]
    return tuple(dict.fromkeys(os.path.join(row.work_dir, _fill(pattern, row, index)) for pattern in patterns))


def _row(job_id: str, indices: tuple[int | None, ...], restarts: int, fields: list[Any]) -> Row:
    return Row(job_id, indices, restarts, *fields)


def _ending(row: Row, has_started: bool, output_tail: str) -> tuple[str, int | None, int | None, str]:
    verdict, (code, number) = _VERDICTS[row.state_word], _status(row.status)
    if not has_started and verdict != launches.CANCELLED:
        return launches.LAUNCH_FAILURE, None, None, f"never started ({row.reason})"
    if number and number > _LAST_REAL_SIGNAL:
        if verdict == launches.EXITED and number != _OUT_OF_MEMORY_SIGNAL:
            hint = ", as when the output folder is missing on the node" if number == 53 else ""
            return launches.LAUNCH_FAILURE, None, None, f"the script could not be started (0:{number}{hint})"
        return launches.OUT_OF_MEMORY if verdict == launches.EXITED else verdict, None, None, ""
    if code == 0 and verdict != launches.COMPLETED:
        code = None
    if verdict in (launches.COMPLETED, launches.EXITED, launches.CANCELLED):
        if line := _OUT_OF_MEMORY.search(output_tail):
            return launches.OUT_OF_MEMORY, code, number, line[0]
        if _status(row.steps_status)[1] == _OUT_OF_MEMORY_SIGNAL:
            return launches.OUT_OF_MEMORY, code, number, "a step ran out of memory"
    return verdict, code, number, ""


def _status(text: str) -> tuple[int | None, int | None]:
    """Returns an exit code and a signal, of which at most one is set."""
    first, is_pair, second = text.partition(":")
    if not _is_number(first) or (is_pair and not _is_number(second)):
        return None, None
    code, number = (int(first), int(second)) if is_pair else (int(first) >> 8 & 0xFF, int(first) & 0x7F)
    return (None, number) if number else launch_output.code_or_signal(code)


def _records(program: str, text: str, field_count: int) -> list[list[str]]:
    *lines, rest = re.sub(r"(?m)^CLUSTER: \S+\n", "", text).split(f"{SEPARATOR}\n")
    records = [line.lstrip("\n").split(SEPARATOR) for line in lines]
    if rest.strip() or any(len(fields) != field_count for fields in records):
        raise commands.garbled(program, text.replace(SEPARATOR, "|"))
    return records


def _indices(program: str, text: str) -> tuple[int, ...]:
    """Expands a list of indices. `1,4-8:2%3` is 1, 4, 6 and 8, three at a time."""
    runs = []
    for part in text.partition("%")[0].split(","):
        match = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7})(?::([1-9]\d{0,6}))?)?", part)
        if not match or (last := int(match[2] or match[1])) > _MAX_INDEX:
            raise commands.garbled(program, text)
        runs.append(range(int(match[1]), last + 1, int(match[3] or 1)))
    if sum(map(len, runs)) > _MAX_INDEX + 1:
        raise commands.garbled(program, text)
    return tuple(itertools.chain(*runs))


def _fill(pattern: str, row: Row, index: int | None) -> str:
    if "\\" in pattern:  # One backslash turns every placeholder off.
        return re.sub(r"\\(.?)", r"\1", pattern)
    numbers = {"A": row.id, "a": str(0xFFFFFFFE if index is None else index), "j": row.own_id, "J": row.own_id}
    numbers |= {"b": str((index or 0) % 10), "n": "0", "t": "0", "r": str(row.restarts)}
    words = {"%": "%", "N": next(iter(expand_hosts(row.nodes)), ""), "s": "batch", "u": row.user, "x": row.name}

    def value(match: re.Match[str]) -> str:
        return numbers[match[2]].zfill(int(match[1] or 0)) if match[2] in numbers else words.get(match[2], match[0])

    return re.sub(r"%(\d{0,2})(.)", value, pattern)


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 12


def _time_us(seconds: str) -> int | None:
    return int(seconds) * SECOND_US or None if _is_number(seconds) else None
