"""Parses the replies of qstat and qacct, and says what they mean. This module does no I/O.

- qstat knows a job only until it ends. qacct has one record for each run that was sent to a host, and has it late.
- `failed` is Grid Engine's own account of a run. Where it is not 0, `exit_status 0` is no success.
- Before Univa, a qdel looks like any other SIGKILL, and `failed 37` does not say which limit was reached.
"""

import contextlib
import re
import signal
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree import ElementTree

from jobtape._base.units import SECOND_US, format_duration, format_size, to_us
from jobtape._format import launches
from jobtape._format.launches import ACTIVE, ENDED, QUEUED, Report
from jobtape._schedulers import commands, launch_output
from jobtape._schedulers.sge import short_name

_MAX_TASKS = 1 << 20
_TIME_FORMATS = ("%Y-%m-%dT%H:%M:%S", "%a %b %d %H:%M:%S %Y", "%m/%d/%Y %H:%M:%S", "%Y-%m-%d %H:%M:%S")
_NUMBER = r"\d{1,15}(?:\.\d{1,9})?"

# These are the values of `failed`, from sge_status(5).
_NOT_STARTED = {*range(1, 12), *range(26, 30), *range(31, 37), 38}
_FAILED_AFTER_THE_JOB = range(12, 17)
_HOST_LOST = {18, 19, 21, 22}
_RESCHEDULED = {24, 25}
_EXITED_100 = 30
_OVER_A_LIMIT = 37
_KILLED = 100

_LIMIT_SIGNALS = (signal.SIGKILL, signal.SIGXCPU, signal.SIGUSR1, signal.SIGUSR2)
_NEAR_THE_LIMIT = 0.95


class Entry(NamedTuple):
    """One entry of qstat's listing: a job, or those tasks of an array that share a state."""

    id: str
    name: str
    state: str
    tasks: tuple[int | None, ...]
    host: str | None
    submit_us: int | None
    start_us: int | None

    @property
    def is_in_error(self) -> bool:
        return "E" in self.state

    @property
    def has_ended(self) -> bool:
        return "z" in self.state


class Run(NamedTuple):
    """One record of qacct. `fields` has all of it, by qacct's own names."""

    name: str
    task: int | None
    failed: int
    submit_us: int | None
    end_us: int | None
    fields: dict[str, str]

    @property
    def is_rescheduled(self) -> bool:
        return self.failed in _RESCHEDULED

    @property
    def may_run_again(self) -> bool:
        return self.is_rescheduled or self.failed in _NOT_STARTED or self.failed == _EXITED_100

    @property
    def was_killed_outright(self) -> bool:
        """Whether SIGKILL ended the job's first process."""
        return self.failed == _KILLED and _status(self.fields)[1] == signal.SIGKILL


class Details(NamedTuple):
    """What `qstat -j` adds to the listing. `errors` has the reason for each task's error state."""

    submit_us: int | None = None
    owner: str = ""
    work_dir: str | None = None
    stdout: str = ""
    stderr: str = ""
    errors: dict[int, str] = {}  # noqa: RUF012


def parse_listing(xml: str) -> list[Entry]:
    """Parses `qstat -xml`, also in the layout of `-f`, which a user's .sge_qstat may ask for."""
    try:
        root = ElementTree.fromstring(re.sub(r"[\x00-\x08\x0b-\x1f]", "?", xml))
        if root.tag != "job_info":
            raise ValueError(root.tag)
        entries = [_entry(job, parent) for parent in root.iter() for job in parent.findall("job_list")]
    except (ElementTree.ParseError, ValueError, LookupError):
        raise commands.garbled("qstat", xml) from None
    return entries


def parse_details(text: str) -> Details:
    """Parses `qstat -j ID`. That holds the job's environment, so it is never quoted in an error."""
    fields = dict(reversed(re.findall(r"(?m)^(\w+): +(.*)", text)))
    errors = re.findall(r"(?m)^error reason +(\d{1,9}): +(?:.{0,40}\[\d+:\d+\]: )?(?:error: )?(.*)", text)
    stdout, stderr = (
        re.sub(r"^(?:NONE:){1,2}", "", fields.get(f"{stream}_path_list", "")) for stream in ("stdout", "stderr")
    )
    return Details(
        submit_us=_time_us(fields.get("submission_time")),
        owner=fields.get("owner", ""),
        work_dir=fields.get("cwd"),
        stdout=stdout,
        stderr=stdout if fields.get("merge", "").startswith("y") else stderr,
        errors={int(task): commands.one_line(reason) for task, reason in errors},
    )


def parse_accounting(text: str) -> list[Run]:
    """Parses `qacct -j ID`, oldest record first. The records of a parallel job's other processes are left out."""
    runs = []
    for record in re.split(r"(?m)^={20,}\n", text)[1:]:
        fields = {name: value.strip() for name, _, value in (line.partition(" ") for line in record.splitlines())}
        failed, task = _integer(fields.get("failed")), _integer(fields.get("taskid"))
        if failed is None or _integer(fields.get("exit_status")) is None or "jobname" not in fields:
            raise commands.garbled("qacct", record.partition("submit_cmd")[0])  # A command line may hold a secret.
        if fields.get("pe_taskid", "NONE") == "NONE":
            times = _time_us(fields.get("qsub_time")), _time_us(fields.get("end_time"))
            runs.append(Run(fields["jobname"], task or None, failed, *times, fields))
    return runs


def runs_of_newest_job(runs: Iterable[Run]) -> list[Run]:
    """Drops the runs of older jobs that had the same id."""
    kept: list[Run] = []
    for run in runs:
        if kept and run.submit_us != kept[-1].submit_us and is_of_older_job(kept, run.name, run.submit_us):
            kept = []
        kept.append(run)
    return kept


def is_of_older_job(runs: Sequence[Run], name: str, submit_us: int | None) -> bool:
    """Tells whether runs were over before a job was submitted. A job is submitted anew when it is rescheduled."""
    if any(run.may_run_again and run.name == name for run in runs):
        return False
    return (submit_us or 0) > max((run.end_us or run.submit_us or 0 for run in runs), default=0)


def report_of_entry(entry: Entry, error: str = "") -> Report:
    """Returns the report on a job that qstat lists. One in the error state counts as waiting."""
    state, restarts = commands.one_line(entry.state), int("R" in entry.state)
    if entry.host:
        reason = launches.SUSPENDED if set(state) & set("sST") else None
        return Report(ACTIVE, state, entry.host, reason, restarts=restarts, start_us=entry.start_us)
    reason = "held" if "h" in state else "waiting for a slot"
    reason = (error or "in the error state") if entry.is_in_error else reason
    return Report(QUEUED, f"{state} ({reason})", reason=reason, restarts=restarts, submit_us=entry.submit_us)


def report_of_run(run: Run, restarts: int) -> Report:
    start_us = _time_us(run.fields.get("start_time"))
    code, number = _status(run.fields) if start_us else (None, None)
    verdict, detail = _verdict(run, code, number)
    code = None if code == 0 and verdict != launches.COMPLETED else code
    failure = f"failed {run.fields['failed']}" if run.failed else ""
    text = commands.one_line(", ".join(filter(None, (launch_output.ending_words(code, number), failure, detail))))
    host = _host(run.fields.get("hostname", ""))
    return Report(ENDED, text, host, None, verdict, code, number, restarts, run.submit_us, start_us, run.end_us)


def _entry(job: ElementTree.Element, parent: ElementTree.Element) -> Entry:
    fields = {child.tag: (child.text or "").strip() for child in job}
    queue = fields.get("queue_name") or parent.findtext("name") or ""
    if not re.fullmatch(r"\d{1,10}", fields["JB_job_number"], re.ASCII):
        raise ValueError(fields["JB_job_number"])
    return Entry(
        id=fields["JB_job_number"],
        name=fields["JB_name"],
        state=fields["state"],
        tasks=_tasks(fields["tasks"]) if fields.get("tasks") else (None,),
        host=_host(queue.partition("@")[2]),
        submit_us=_time_us(fields.get("JB_submission_time")),
        start_us=_time_us(fields.get("JAT_start_time")),
    )


def _tasks(text: str) -> tuple[int, ...]:
    """Expands a list such as `1,4-8:2`, which is 1, 4, 6 and 8."""
    tasks: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::(\d{1,9}))?)?", part)):
            raise ValueError(text)
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if len(tasks) + len(span) > _MAX_TASKS:
            raise ValueError(text)
        tasks += span
    return tuple(tasks)


def _verdict(run: Run, code: int | None, number: int | None) -> tuple[str, str]:
    """Returns the verdict on a run, and any evidence for it that `failed` does not give."""
    if run.is_rescheduled:
        return launches.REQUEUED, ""
    if run.failed in _NOT_STARTED:
        return launches.LAUNCH_FAILURE, ""
    if code == 0 and (not run.failed or run.failed in _FAILED_AFTER_THE_JOB):
        return launches.COMPLETED, ""
    # Univa names the limit, as in `44 : execd enforced h_rt limit` and `52 : cgroups enforced memory limit`.
    if limit := re.search(r"enforced (\w+) limit", run.fields["failed"]):
        return launches.TIME_LIMIT if limit[1].endswith(("_rt", "_cpu")) else launches.OUT_OF_MEMORY, ""
    if number in _LIMIT_SIGNALS and (reached := _limit_reached(run)):
        return reached
    if (deleter := run.fields.get("deleted_by", "NONE")) != "NONE":
        return launches.CANCELLED, f"deleted by {deleter}"
    if run.failed in _HOST_LOST or (run.failed == _KILLED and not (code or number)):
        return launches.NODE_FAILURE, ""
    return launches.EXITED, "as after a qdel or a kill for memory" if run.was_killed_outright else ""


def _limit_reached(run: Run) -> tuple[str, str] | None:
    """Compares what a run used with the limits that it asked for. qacct does not have the queue's own limits."""
    asked = dict(re.findall(r"\b([hs]_(?:rt|cpu|vmem))=([^,\s]+)", run.fields.get("category", "")))
    slots = _integer(run.fields.get("slots")) or 1
    wall_s, cpu_s = (seconds_in(run.fields.get(name, "")) for name in ("ru_wallclock", "cpu"))
    peak_bytes = _bytes(run.fields.get("maxvmem", ""))
    for name, limit in asked.items():
        if name.endswith("rt") and 0 < seconds_in(limit) <= wall_s + 1:
            return launches.TIME_LIMIT, f"it ran for {format_duration(wall_s)} with {name}={limit}"
        if name.endswith("cpu") and 0 < seconds_in(limit) * slots * _NEAR_THE_LIMIT <= cpu_s:
            return launches.TIME_LIMIT, f"it used {format_duration(cpu_s)} of CPU time with {name}={limit}"
        if name.endswith("vmem") and 0 < _bytes(limit) * slots * _NEAR_THE_LIMIT <= peak_bytes:
            return launches.OUT_OF_MEMORY, f"it used {format_size(peak_bytes)} with {name}={limit}"
    if run.failed != _OVER_A_LIMIT:
        return None
    used = f"it ran for {format_duration(wall_s)} and used {format_size(peak_bytes)}"
    if ("h_rt" in asked) == ("h_vmem" in asked):
        return launches.EXITED, used
    # It stayed within the one limit that it asked for, so the queue's limit of the other kind ended it.
    return launches.OUT_OF_MEMORY if "h_rt" in asked else launches.TIME_LIMIT, used


def _status(fields: dict[str, str]) -> tuple[int | None, int | None]:
    return launch_output.code_or_signal(_integer(fields.get("exit_status")) or 0)


def _host(name: str) -> str | None:
    return short_name(name) if re.fullmatch(r"\w[\w.-]*", name) and name != "UNKNOWN" else None


def _integer(text: str | None) -> int | None:
    match = re.match(r"\d{1,9}\b", text or "", re.ASCII)
    return int(match[0]) if match else None


def seconds_in(text: str) -> float:
    """Reads `90`, `90.000s`, `0:01:30` or, with days, `1:00:01:30`. Anything else, such as INFINITY, is 0."""
    parts = text.removesuffix("s").split(":")[-4:]
    if not all(re.fullmatch(f"({_NUMBER})?", part) for part in parts):
        return 0
    return float(
        sum(float(part or 0) * unit for part, unit in zip(reversed(parts), (1, 60, 3600, 86400), strict=False))
    )


def _bytes(text: str) -> float:
    """Reads `100M` or `119.828MB`. A small letter is a power of 1000, and a capital a power of 1024."""
    if not (match := re.fullmatch(rf"({_NUMBER})([kmgtKMGT]?)B?", text)):
        return 0
    base = 1000.0 if match[2].islower() else 1024.0
    return float(match[1]) * base ** " KMGT".index(match[2].upper() or " ")


def _time_us(stamp: str | None) -> int | None:
    """Reads a time in UTC, in any version's format. A time that is not known is shown as 1970, or as `-/-`."""
    for layout in _TIME_FORMATS:
        with contextlib.suppress(ValueError):
            time_us = to_us(datetime.strptime((stamp or "").partition(".")[0].strip(), layout).replace(tzinfo=UTC))
            return time_us if time_us > SECOND_US else None
    return None
