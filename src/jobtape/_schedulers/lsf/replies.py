"""Parses the three sources on an LSF job: bjobs, the report in its output file, and bhist. There is no I/O here.

A TERM_ reason decides the verdict, since the exit codes of LSF's kills vary. volclava gives no such reason, so there a
kill is known from bhist, and the run limit from its signal.
"""

import json
import re
import signal
import time
from typing import NamedTuple

from jobtape._base.units import SECOND_US
from jobtape._format import launches
from jobtape._format.launches import ACTIVE, ENDED, QUEUED, Report
from jobtape._schedulers import commands, launch_output

NOT_FOUND = re.compile(r"is not found|No (?:matching |unfinished |pending )?job found")

_WAITING = {"PEND", "PSUSP", "WAIT", "PROV"}
_SUCCEEDED = {"DONE", "PDONE", "POST_DONE"}
_FINAL = {*_SUCCEEDED, "EXIT", "POST_ERR"}  # A job that is UNKWN or ZOMBI may still be running.
_TERMS = {
    launches.OUT_OF_MEMORY: "MEMLIMIT SWAP",
    launches.TIME_LIMIT: "RUNLIMIT CPULIMIT DEADLINE",
    launches.CANCELLED: "OWNER ADMIN FORCE_OWNER FORCE_ADMIN BUCKET_KILL",
    launches.PREEMPTED: "PREEMPT WINDOW LOAD REQUEUE_OWNER REQUEUE_ADMIN RC_RECLAIM",
    launches.NODE_FAILURE: "ZOMBIE REMOVE_HUNG_JOB",
    launches.LAUNCH_FAILURE: "CWD_NOTEXIST PRE_EXEC_FAIL DATA",
}
_VERDICTS = {f"TERM_{term}": verdict for verdict, terms in _TERMS.items() for term in terms.split()}
_KILL_REQUEST = r"Signal <KILL> requested by user[^;\n]*"
_RUN_LIMIT_SIGNAL = 12  # USR2 on Linux, whatever this host is.
_JOB = r"(\d{1,12})(?:\[(\d{1,9})\])?"


class Row(NamedTuple):
    """One job, or one element of an array. `element` is 0 outside arrays, and `cause` is LSF's reason for ending it."""

    id: str
    element: int
    name: str
    state: str
    host: str | None = None
    reason: str | None = None
    cause: str | None = None
    ending: tuple[int | None, int | None] | None = None
    work_dir: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    restarts: int | None = None
    submit_us: int | None = None
    start_us: int | None = None
    end_us: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in _FINAL

    def filled_from(self, other: "Row | None") -> "Row":
        pairs = zip(self, other or self, strict=True)
        return Row._make(theirs if mine is None else mine for mine, theirs in pairs)


def parse_json(out: str) -> list[Row]:
    try:
        records = json.JSONDecoder(strict=False).raw_decode(out, out.index("{"))[0]["RECORDS"]
        return [_listed(record) for record in records if not NOT_FOUND.search(record.get("ERROR", ""))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise commands.garbled("bjobs", out) from None


def parse_delimited(out: str, fields: str) -> list[Row]:
    """Parses an old bjobs's lines. The job's name comes last, since it may hold the delimiter."""
    names = fields.upper().split()
    lines = [line for line in out.splitlines() if line.strip() and not NOT_FOUND.search(line)]
    try:
        return [_listed(dict(zip(names, line.split("|", len(names) - 1), strict=True))) for line in lines]
    except ValueError:
        raise commands.garbled("bjobs", out) from None


def parse_pending(out: str) -> dict[tuple[str, int], str]:
    """Parses `bjobs -p -w`, where a job's reasons follow its line, indented."""
    found = re.findall(r"(?m)^(\d{1,12}) .*?(?:\[(\d{1,9})\].*)?\n((?: .*\n?)+)", out)
    return {(job_id, int(index or 0)): _tidy(reasons) for job_id, index, reasons in found}


def parse_job_report(text: str, job_id: str, index: int) -> Row | None:
    """Returns the last report on this job. A file may hold others, with output above or below each."""
    rows: list[Row] = []
    for part in re.split(r"(?m)^Subject: Job ", text)[1:]:
        head = re.match(rf"{_JOB}: <(.*?)>", part)
        # The outcome follows the rule that closes the copy of the script.
        outcome = re.search(r"(?m)^-{60}\n\s*(?:(TERM_.*?)\.?\n)?(Successfully completed|Exited.*?)\.?$", part)
        if head and outcome and (head[1], int(head[2] or 0)) == (job_id, index):
            header = part[: outcome.start()].partition("Your job looked like:")[0]
            state = "EXIT" if outcome[2].startswith("Exited") else "DONE"
            row = Row(job_id, index, _base_name(head[3]), state, cause=outcome[1], ending=_ending(outcome[2]))
            rows.append(
                row._replace(
                    host=_first_host(_first(r"executed on host\(s\) <([^>\n]*)", header)),
                    restarts=len(rows),
                    submit_us=_time_us(_first(r"was submitted from .* at (.*)", header)),
                    start_us=_time_us(_first(r"Started at (.*)", header)),
                    end_us=_time_us(_first(r"(?:Terminated|Results reported) at (.*)", header)),
                )
            )
    return rows[-1] if rows else None


def unwrapped(out: str) -> str:
    """Joins the lines of `bhist -l`, which wraps in mid-word and indents by the width of its time stamps."""
    indent = 26 if re.search(r"(?m)^\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}: ", out) else 21
    return out.replace("\n" + " " * indent, "")


def parse_history(out: str, asked_us: int | None = None) -> list[Row]:
    """Parses `bhist -l`.

    Its times may lack the year, so they are read only if `asked_us` says when it was asked.
    """
    rows = []
    for part in re.split(r"(?m)^Job <(?=\d)", unwrapped(out))[1:]:
        if not (head := re.match(_JOB, part)):
            continue
        runs = re.split(r": (?:\[\d+\] )?[Dd]ispatched ", part)
        last = runs[-1].rpartition("Pending: ")[2]
        outcome = _first(r": (Done successfully|Exited[^.;\n]*|Completed <exit>)", last)
        is_running = len(runs) > 1 and last == runs[-1]
        state = ("DONE" if outcome[0] == "D" else "EXIT") if outcome else "RUN" if is_running else "PEND"
        rows.append(
            Row(
                *(head[1], int(head[2] or 0), _base_name(_first(r"Job ?Name ?<([^>\n]*)", part) or ""), state),
                host=_first_host(_first(r"<([^>\n]*)", last)) if is_running else None,
                cause=_first(r"(TERM_\w+[^;.\n]*)", last) or _first(f"({_KILL_REQUEST})", last),
                ending=_ending(outcome) if outcome else None,
                work_dir=_first(r"Execution ?CWD ?<([^>\n]*)", last) or _first(r"CWD ?<([^>\n]*)", part),
                stdout=_first(r"Output ?File ?(?:\(overwrite\) ?)?<([^>\n]*)", part),
                stderr=_first(r"Error ?File ?(?:\(overwrite\) ?)?<([^>\n]*)", part),
                restarts=max(len(runs) - 2, 0),
                submit_us=_event_time_us("Submitted", part, asked_us),
                start_us=_event_time_us(r"(?:\[\d+\] )?[Dd]ispatched", part, asked_us),
                end_us=_event_time_us("Done|Exited|Completed", part, asked_us) if outcome else None,
            )
        )
    return rows


def longest_run_s(described_queues: str) -> int | None:
    """Returns the highest RUNLIMIT in `bqueues -l`, or None if a queue has none.

    A queue's maximum limits come after its defaults, and on a line CPULIMIT comes before RUNLIMIT.
    """
    queues = described_queues.split("QUEUE: ")[1:]
    found = [re.findall(r"\bRUNLIMIT\b.*\n.*(?<![\d.])(\d{1,9})(?:\.\d+)? min", queue) for queue in queues]
    return max(int(limits[-1]) for limits in found) * 60 or None if found and all(found) else None


def report_of(row: Row, gives_kill_reasons: bool = True) -> Report:
    state = commands.one_line(row.state)
    if row.state in _WAITING:
        return Report(QUEUED, f"{state} ({row.reason})" if row.reason else state, reason=row.reason)
    if not row.has_ended:
        return Report(ACTIVE, state, row.host, launches.SUSPENDED if row.state in ("SSUSP", "USUSP") else None)
    code, number = (0, None) if row.state in _SUCCEEDED else row.ending or (None, None)
    cause = commands.one_line(row.cause or "")
    if named := _VERDICTS.get(_first(r"(TERM_\w+)", cause) or ""):
        verdict = named
    elif row.state in _SUCCEEDED:
        verdict = launches.COMPLETED
    elif re.match(_KILL_REQUEST, cause) or not (row.host or cause):
        verdict = launches.CANCELLED
    elif number == _RUN_LIMIT_SIGNAL and not gives_kill_reasons:
        verdict = launches.TIME_LIMIT
    else:
        verdict = launches.EXITED if row.host else launches.LAUNCH_FAILURE
    text = ", ".join(filter(None, (state, launch_output.ending_words(code, number), cause)))
    times = (row.submit_us, row.start_us, row.end_us)
    return Report(ENDED, text, row.host, None, verdict, code, number, row.restarts or 0, *times)


def _listed(record: dict[str, str]) -> Row:
    said = {name: value.strip() for name, value in record.items() if value.strip() not in ("", "-")}
    if not (job := re.fullmatch(_JOB, said.get("JOBID", ""))) or "STAT" not in said:
        raise ValueError(record)
    name = said.get("JOB_NAME", "")
    return Row(
        *(job[1], int(job[2] or said.get("JOBINDEX") or _first(r"\[(\d{1,9})\]$", name) or 0)),
        name=_base_name(name),
        state=said["STAT"],
        host=_first_host(said.get("EXEC_HOST")),
        reason=_tidy(said.get("PEND_REASON", "")) or None,
        cause=said.get("EXIT_REASON"),
        ending=launch_output.code_or_signal(int(said["EXIT_CODE"])) if "EXIT_CODE" in said else None,
        work_dir=said.get("EXEC_CWD") or said.get("SUB_CWD"),
        stdout=said.get("OUTPUT_FILE"),
        stderr=said.get("ERROR_FILE"),
    )


def _ending(outcome: str) -> tuple[int | None, int | None] | None:
    if code := _first(r"exit code (\d{1,3})", outcome):
        return launch_output.code_or_signal(int(code))
    if not (said := _first(r"signal(?: termination:)? ([^,]+)", outcome)):
        return None
    # The signal is a number, or its description as the C library has it.
    described = {signal.strsignal(number): number for number in range(1, 32)}
    number = int(said) if re.fullmatch(r"\d{1,2}", said) else described.get(said)
    return (None, number) if number else None


def _first(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _base_name(name: str) -> str:
    return name.partition("[")[0]


def _first_host(hosts: str | None) -> str | None:
    """Returns the first host of a list such as `a:a:b` or `4*a:2*b`."""
    return _first(r"^(?:\d+\*)?([\w.-]+)", hosts or "")


def _tidy(reasons: str) -> str:
    return commands.one_line(reasons.replace(";", "\n"))


def _event_time_us(event: str, history: str, asked_us: int | None) -> int | None:
    """Returns the time of the last such event. One with no year lies in the year before `asked_us`."""
    stamps = re.findall(rf"(?m)^(\w{{3}} \w{{3}} [ \d]\d [\d:]{{8}})( \d{{4}})?: (?:{event})", history)
    if not (stamps and asked_us):
        return None
    (stamp, year), this_year = stamps[-1], time.localtime(asked_us // SECOND_US).tm_year
    times_us = (_time_us(f"{stamp} {year or one}") for one in (this_year, this_year - 1))
    return next((one for one in times_us if one and one < asked_us + 86400 * SECOND_US), None)


def _time_us(stamp: str | None) -> int | None:
    """Parses a local time. The times of bjobs lack seconds, and are not used."""
    try:
        return int(time.mktime(time.strptime((stamp or "").strip(), "%a %b %d %H:%M:%S %Y"))) * SECOND_US
    except (ValueError, OverflowError):
        return None
