"""Runs launches as the elements of LSF job arrays.

bjobs knows a job for an hour after its end. After that the report in its output file is read, and failing that bhist.
"""

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument
from jobtape._base.units import KIB
from jobtape._format.launches import COMPLETED, ENDED, LAUNCH_FAILURE, Report, Resources
from jobtape._schedulers import commands, launch_output
from jobtape._schedulers.interface import (
    DEADLINE_S,
    Engine,
    JobInfo,
    JobListing,
    Limit,
    Limits,
    QueueFull,
    Rejected,
    Request,
    Ticket,
    Unanswered,
)
from jobtape._schedulers.lsf import options, replies
from jobtape._schedulers.lsf.client import TEMPORARY, Client
from jobtape._schedulers.lsf.replies import Row

_REFUSAL = re.compile(r"job not submitted|usage:|(illegal|invalid) (option|syntax)|aborted by esub", re.IGNORECASE)
_HARMLESS = re.compile(r"Job <.*(is being|already finished|No matching job|is not found|in progress).*|\s*")
_USUAL_MAX_SIZE = 1000
_REPORT_BYTES = 64 * KIB


def connect(deadline_s: float) -> Engine:
    commands.require("LSF", "bsub", "bjobs", "bkill", "bparams")
    return LsfEngine(deadline_s)


class LsfEngine(Engine):
    name = "lsf"

    def __init__(self, deadline_s: float = DEADLINE_S) -> None:
        self._client = Client(deadline_s)
        self._endings: dict[Ticket, dict[int, Report]] = {}

    @property
    def questions_asked(self) -> int:
        return self._client.questions_asked

    def max_size(self) -> int:
        size = self._client.parameters.get("MAX_JOB_ARRAY_SIZE", "")
        return max(int(size), 1) if size.isdecimal() and len(size) < 12 else _USUAL_MAX_SIZE

    def arguments_for_host(self, host: str) -> tuple[str, ...]:
        return "-m", host

    def hosts(self, resources: Resources) -> list[str] | None:
        return self._client.hosts(resources)

    def limits(self, resources: Resources) -> Limits:
        """Returns the run limit. It is never called certain, since bsub itself refuses what is over it."""
        if any(word.startswith(("-W", "-q", "-app")) for word in resources.arguments):
            return Limits()
        longest_s = replies.longest_run_s(self._client.described_queues(resources))
        return Limits(time_s=Limit(longest_s, "the queue's RUNLIMIT", is_certain=False) if longest_s else None)

    def advice_on(self, reason: str) -> str | None:
        if re.search(r"suspended by .* while pending", reason):
            return "release it with `bresume`"
        return "drop the dependency from --engine-arg" if "never satisfied" in reason else None

    def submit(self, request: Request) -> str:
        if request.size > 1 and request.size > self.max_size():  # volclava would run one plain job instead.
            raise Rejected(f"an array of {request.size} is over LSF's MAX_JOB_ARRAY_SIZE of {self.max_size()}")
        if self._leaves_no_host(request.resources):  # LSF would take it, and leave it pending for ever.
            raise Rejected("every LSF host that could run it is excluded")
        rules = self._client.memory_rules if request.resources.memory_bytes else options.MemoryRules()
        command = options.bsub_command(request, rules)
        reply = self._client.run(*command, stdin=options.script(request), variables=request.variables)
        said = f"{reply.out}\n{reply.err}"
        if accepted := re.search(r"Job <(\d+)> is submitted", said):
            return accepted[1]
        if "threshold reached" in said.strip().rpartition("\n")[2]:
            raise QueueFull(reply.complaint)
        # Notes of a wait that is over may come before a refusal, so its own line decides.
        if any(_REFUSAL.search(line) and not TEMPORARY.search(line) for line in said.splitlines()):
            raise Rejected(reply._replace(err=said.partition("Usage:")[0]).complaint)
        raise Unanswered(reply.complaint)

    def find(self, name: str, folder: str) -> str | None:
        ids = [row.id for row in self._client.jobs("-J", name) if row.name == name]
        return max(ids, key=int) if ids else launch_output.id_from_output(name, folder)

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        reports = {}
        for chunk in commands.in_chunks(tickets):
            rows = self._client.with_reasons(self._client.jobs(*{ticket.id: None for ticket in chunk}))
            for (ticket, index), report in self._reports(chunk, _by_key(rows)).items():
                reports[ticket.id, index] = report
                endings = self._endings.setdefault(ticket, {})
                if report.phase == ENDED:
                    endings[index] = report
                else:
                    endings.pop(index, None)
        return reports

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        # By now the id may be another job's. A live one can be missing from a listing, so absence stops nothing.
        if any(row.name != ticket.name for row in self._client.jobs(ticket.id)):
            return
        # volclava notes a kill only in the history of an element that was named.
        is_whole = len(set(indices)) == ticket.size and (ticket.size == 1 or self._client.gives_kill_reasons)
        for chunk in commands.in_chunks(
            [ticket.id] if is_whole else [f"{ticket.id}[{index + 1}]" for index in indices]
        ):
            reply = self._client.run("bkill", *chunk)
            if reply.status and not (reply.err and all(map(_HARMLESS.fullmatch, reply.err.splitlines()))):
                raise Unanswered(reply.complaint)

    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        return launch_output.read_end(_path(ticket, index, "out"), max_bytes)

    def discard(self, ticket: Ticket) -> None:
        self._endings.pop(ticket, None)
        launch_output.delete(_path(ticket, index, kind) for index in range(ticket.size) for kind in ("out", "report"))

    def completion_of(self, ticket: Ticket, index: int) -> Report | None:
        row = _read_job_report(_path(ticket, index, "report"), *_key(ticket, index)[:2])
        report = replies.report_of(row, self._client.gives_kill_reasons) if row else None
        return report if report and report.verdict == COMPLETED else None

    def inquire(self, ids: Sequence[str]) -> list[JobInfo]:
        found: dict[tuple[str, int], JobInfo] = {}
        for chunk in commands.in_chunks(list(map(_selection, ids))):
            listed = _by_key(self._client.with_reasons(self._client.jobs(*chunk)))
            known = {name for row in listed.values() for name in _selections_of(row)}
            unclear = [one for one in chunk if one not in known or not self._client.gives_kill_reasons]
            # bjobs calls a job that has no name by its command, and bhist gives it none.
            names = {(row.id, row.element): row.name for row in listed.values()}
            history = self._client.history(unclear)
            past = _by_key([row._replace(name=row.name or names.get((row.id, row.element), "")) for row in history])
            forgotten = {key: row for key, row in past.items() if known.isdisjoint(_selections_of(row) & set(chunk))}
            for key, row in (forgotten | listed).items():
                if not _selections_of(row).isdisjoint(chunk):
                    found[row.id, row.element] = self._info(row.filled_from(past.get(key)))
        return sorted(found.values(), key=lambda one: (int(one.id), one.array_index or 0))

    def jobs_since(self, time_us: int) -> JobListing:
        listed, past, gap = list(_by_key(self._client.jobs()).values()), {}, None
        try:
            past = {(row.id, row.element): row for row in self._client.ended_since(time_us)}
            # bjobs gives no times, and what bhist leaves out ended earlier.
            listed = [row for row in listed if not row.has_ended or (row.id, row.element) in past]
        except Unanswered as error:
            gap = f"an unrecorded job is known only while bjobs lists it, since {error}"
        now = {(row.id, row.element): row for row in listed}
        rows = past | {key: row.filled_from(past.get(key)) if row.has_ended else row for key, row in now.items()}
        return JobListing([self._info(row)._replace(name=row.name) for row in rows.values()], gap)

    def _info(self, row: Row) -> JobInfo:
        paths = _output_paths(row)
        row = _with_job_report(row, paths[0]) if paths and row.has_ended else row
        return JobInfo(row.id, row.element or None, replies.report_of(row, self._client.gives_kill_reasons), paths)

    def _leaves_no_host(self, wanted: Resources) -> bool:
        with contextlib.suppress(Unanswered):
            if wanted.exclude and (hosts := self._client.hosts(wanted, even_if_down=True)):
                return set(hosts) <= set(wanted.exclude)
        return False

    def _reports(
        self, tickets: Sequence[Ticket], listed: dict[tuple[str, int, str], Row]
    ) -> dict[tuple[Ticket, int], Report]:
        reports, rows = {}, {}
        for ticket in tickets:
            for index in range(ticket.size):
                row, path = listed.get(_key(ticket, index)), _path(ticket, index, "report")
                if row and not row.has_ended:
                    rows[ticket, index] = row
                elif ending := self._endings.get(ticket, {}).get(index):
                    reports[ticket, index] = ending
                elif row := _with_job_report(row, path) if row else _read_job_report(path, *_key(ticket, index)[:2]):
                    rows[ticket, index] = row
        unclear = [
            (ticket, index)
            for ticket in tickets
            for index in range(ticket.size)
            if (ticket, index) not in reports and self._is_unclear(rows.get((ticket, index)))
        ]
        past = _by_key(self._client.history(list({ticket.id: None for ticket, _ in unclear})))
        for launch in unclear:
            if row := past.get(_key(*launch)):
                rows[launch] = rows.get(launch, row).filled_from(row)
        return reports | {launch: self._report(row, _path(*launch, "out")) for launch, row in rows.items()}

    def _is_unclear(self, row: Row | None) -> bool:
        return row is None or (row.state == "EXIT" and not self._client.gives_kill_reasons)

    def _report(self, row: Row, output_path: str) -> Report:
        report = replies.report_of(row, self._client.gives_kill_reasons)
        if report.exit_code == options.NO_OUTPUT_STATUS and not os.path.exists(output_path):
            text = f"{report.text}: the output folder is missing on the node, or cannot be written"
            return replace(report, verdict=LAUNCH_FAILURE, exit_code=None, text=text)
        return report


def _selection(typed: str) -> str:
    if not (match := re.fullmatch(r"([1-9]\d{0,9})(?:\[(\d{1,9})\]|_(\d{1,9}))?", typed, re.ASCII)):
        raise InvalidArgument(f"{typed!r} is not an LSF job id, such as 88 or 88[3]")
    return f"{match[1]}[{index}]" if (index := int(match[2] or match[3] or 0)) else match[1]


def _selections_of(row: Row) -> set[str]:
    return {row.id, f"{row.id}[{row.element}]"}


def _key(ticket: Ticket, index: int) -> tuple[str, int, str]:
    """Identifies a launch by id, element and name, since ids come round again. LSF counts elements from 1."""
    return ticket.id, index + 1 if ticket.size > 1 else 0, ticket.name


def _by_key(rows: list[Row]) -> dict[tuple[str, int, str], Row]:
    """Indexes rows by launch. A job that was run again may be listed twice, and then the live one wins."""
    return {(row.id, row.element, row.name): row for row in sorted(rows, key=lambda row: not row.has_ended)}


def _path(ticket: Ticket, index: int, kind: str) -> str:
    return f"{ticket.folder}/{ticket.name}.{ticket.id}.{kind}.{_key(ticket, index)[1]}"


def _with_job_report(row: Row, path: str) -> Row:
    """Adds what the job's report says, unless that is of an earlier run. Only it tells a signal from an exit code."""
    reported = _read_job_report(path, row.id, row.element)
    if not reported or (reported.host, reported.state) != (row.host, row.state):
        return row
    return row._replace(ending=reported.ending or row.ending).filled_from(reported)


def _read_job_report(path: str, job_id: str, index: int) -> Row | None:
    """Reads both ends of the file, since the report may be above or below any amount of output."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                head = file.read(_REPORT_BYTES)
                file.seek(max(os.fstat(file.fileno()).st_size - _REPORT_BYTES, len(head)))
                return replies.parse_job_report(
                    (head + file.read(_REPORT_BYTES)).decode(errors="replace"), job_id, index
                )
    return None


def _output_paths(row: Row) -> tuple[str, ...]:
    folder = re.sub(r"^\$HOME\b", lambda _: os.path.expanduser("~"), row.work_dir or "")
    paths = []
    for pattern, usual_name in ((row.stdout, "%J.out"), (row.stderr, "%J.err")):
        if pattern:
            pattern += usual_name if pattern.endswith("/") else ""
            paths.append(os.path.join(folder, pattern.replace("%J", row.id).replace("%I", str(row.element))))
    return tuple(dict.fromkeys(paths))
