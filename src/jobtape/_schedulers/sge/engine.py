"""Runs launches as the tasks of Grid Engine array jobs.

qstat lists a launch until it ends. Then its status file tells how it ended. qacct is asked only about launches that
were killed or never started. Where this engine deletes a launch, it first writes the reason in a verdict file, since
Grid Engine keeps none.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from jobtape._base.units import KIB
from jobtape._format import launches, records
from jobtape._format.launches import ENDED, Report, Resources, cancelled_unstarted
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
from jobtape._schedulers.sge import GridEngine, history, options, replies, script
from jobtape._schedulers.sge.client import Client
from jobtape._schedulers.sge.replies import Entry, Run
from jobtape._system import host

_REFUSAL = re.compile(r"Unable to run job|^qsub: |Unknown option|ERROR!|rejected", re.MULTILINE)
_PASSING = re.compile(r"qmaster|commlib|gdi|timed? ?out|try again|please wait", re.IGNORECASE)
_HARMLESS = re.compile(r".*(does not exist|for deletion|has deleted|already in deletion).*|\s*")
_OUT_OF_SERVICE = "cdouE"  # These are the states of a queue instance that do not pass by themselves.
_MAX_SIZE = 10_000  # Each launch lists the launch folder as it ends.
_NOTE_BYTES = 4 * KIB
_QACCT_REST_FACTOR = 10  # qacct takes minutes on a large site, and must leave the driver time for its other work.


def connect(deadline_s: float) -> Engine:
    commands.require(GridEngine.title, "qsub", "qstat", "qdel", "qconf", "qselect")
    return SgeEngine(deadline_s)


class SgeEngine(Engine):
    name = "sge"

    def __init__(self, deadline_s: float = DEADLINE_S) -> None:
        self._client = Client(deadline_s)
        self._endings: dict[Ticket, dict[int, Report]] = {}
        self._unexplained_since: dict[Ticket, dict[int, float]] = {}
        self._qacct_rests_until = 0.0

    @property
    def questions_asked(self) -> int:
        return self._client.questions_asked

    def max_size(self) -> int:
        limit = re.fullmatch(r"[1-9]\d{0,9}", self._client.configuration["max_aj_tasks"].strip(), re.ASCII)
        return min(int(limit[0]), _MAX_SIZE) if limit else _MAX_SIZE

    def arguments_for_host(self, host: str) -> tuple[str, ...]:
        return "-l", f"hostname={host}|{host}.*"

    def hosts(self, resources: Resources) -> list[str] | None:
        if (filters := options.qselect_filters(resources, self._client)) is None:
            return None
        down = set(self._client.queue_instances("-qs", _OUT_OF_SERVICE))
        return list({name: None for queue, name in self._client.queue_instances(*filters) if (queue, name) not in down})

    def limits(self, resources: Resources) -> Limits:
        if re.search(r"h_rt|-q\b|-@|-ar\b", " ".join(resources.arguments)):
            return Limits()
        longest_s = self._client.longest_run_s(resources.queue)
        source = f"the h_rt of queue {resources.queue}" if resources.queue else "the highest h_rt of your queues"
        return Limits(time_s=Limit(longest_s, source) if longest_s else None)

    def advice_on(self, reason: str) -> str | None:
        return "release it with `qrls`, unless it waits for another job" if reason == "held" else None

    def submit(self, request: Request) -> str:
        command, excluded = options.qsub_command(request, self._client), options.excluded_hosts(request.resources)
        if excluded and (hosts := self.hosts(request.resources)) and set(hosts) <= set(excluded):
            raise Rejected("every Grid Engine host that could run it is excluded")  # It would wait for ever.
        script.write(request)
        reply = self._client.run(*command)
        if accepted := re.search(r"(?m)^(\d{1,10})(?:\.\d+-\d+:\d+)?$", reply.out):
            return accepted[1]
        said = f"{reply.err}\n{reply.out}".replace("\nExiting.", "")
        complaint = reply._replace(err=said).complaint
        if reply.status > 0 and "jobs are allowed per" in said:
            launch_output.delete([_script_path(request)])
            raise QueueFull(complaint)
        if reply.status > 0 and _REFUSAL.search(said) and not _PASSING.search(re.sub(r'"[^"]*"', "", said)):
            launch_output.delete([_script_path(request)])
            raise Rejected(complaint)
        raise Unanswered(complaint)

    def find(self, name: str, folder: str) -> str | None:
        ids = [entry.id for entry in self._client.listing(host.user_name(), with_ended=True) if entry.name == name]
        return max(ids, key=int) if ids else launch_output.id_from_output(name, folder)

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        listing = self._client.listing(host.user_name()) if tickets else []
        began = time.monotonic()
        may_ask_qacct, has_asked = began >= self._qacct_rests_until, False
        found: dict[tuple[str, int], Report] = {}
        for ticket in tickets:
            listed = _entries_of(ticket, listing)
            reports, unexplained = self._known_reports(ticket, listed)
            since = self._unexplained_since.get(ticket, {})
            self._unexplained_since[ticket] = {index: since.get(index, began) for index in unexplained}
            if unexplained and may_ask_qacct:
                reports |= self._explain(ticket, listed, reports)
                has_asked = True
            if sum(report.phase == ENDED for report in reports.values()) == ticket.size:
                launch_output.delete([_script_path(ticket)])
            found |= {(ticket.id, index): report for index, report in reports.items()}
        if has_asked:
            self._qacct_rests_until = began + _QACCT_REST_FACTOR * (time.monotonic() - began)
        return found

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        listed = _entries_of(ticket, self._client.listing(host.user_name()))  # By now the id may be another job's.
        cancelled = Report(ENDED, "deleted with qdel", verdict=launches.CANCELLED)
        self._delete(ticket, {index: replace(cancelled, host=listed[index].host) for index in listed.keys() & indices})

    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        return launch_output.read_end(_output_path(ticket, index), max_bytes)

    def discard(self, ticket: Ticket) -> None:
        self._endings.pop(ticket, None)
        self._unexplained_since.pop(ticket, None)
        paths = (_output_path, _status_path, _verdict_path)
        launch_output.delete([_script_path(ticket), *(path(ticket, i) for i in range(ticket.size) for path in paths)])

    def completion_of(self, ticket: Ticket, index: int) -> Report | None:
        status = _read_status(ticket, index)
        return status if status and status.verdict == launches.COMPLETED else None

    def inquire(self, ids: Sequence[str]) -> list[JobInfo]:
        return history.inquire(self._client, ids)

    def seems_set_up(self) -> bool:
        return "SGE_ROOT" in os.environ or shutil.which("qconf") not in ("/usr/bin/qconf", "/bin/qconf")

    def jobs_since(self, time_us: int) -> JobListing:
        return history.jobs_since(self._client, time_us)

    def _known_reports(self, ticket: Ticket, listed: dict[int, Entry]) -> tuple[dict[int, Report], list[int]]:
        """Returns what qstat and the launch folder tell, and the launches about which qacct may know more."""
        endings, unexplained = self._endings.setdefault(ticket, {}), []
        reports = {index: replies.report_of_entry(entry) for index, entry in listed.items()}
        for index in range(ticket.size):
            if index in listed:
                unexplained += [index] * listed[index].is_in_error
            elif index not in endings:
                status = _read_status(ticket, index)
                if ending := status if status and not status.signal else _read_verdict(ticket, index):
                    endings[index] = ending
                else:
                    unexplained.append(index)
                    reports |= {index: status} if status else {}
        return endings | reports | self._stranded(listed), unexplained

    def _stranded(self, listed: dict[int, Entry]) -> dict[int, Report]:
        """Returns reports on launches that were deleted on a dead host. qstat lists those until the host is back."""
        deleted = {index: entry for index, entry in listed.items() if "d" in entry.state}
        dead = {name for _, name in self._client.queue_instances("-qs", "u")} if deleted else set()
        lost = Report(ENDED, "deleted on a host that does not answer", verdict=launches.NODE_FAILURE)
        return {index: replace(lost, host=entry.host) for index, entry in deleted.items() if entry.host in dead}

    def _explain(self, ticket: Ticket, listed: dict[int, Entry], known: dict[int, Report]) -> dict[int, Report]:
        """Asks qacct about a ticket's unexplained launches, and deletes those that are stuck in the error state."""
        asked_at, runs, has_accounts = time.monotonic(), {}, False
        with contextlib.suppress(Unanswered):
            runs = history.by_task(run for run in self._client.accounting(ticket.id) if run.name == ticket.name)
            has_accounts = self._client.keeps_accounts
        endings, stuck = {}, {}
        for index, since in self._unexplained_since[ticket].items():
            own, is_overdue = runs.get(index + 1, []), asked_at > since + self._client.accounting_lag_s
            # The record of a run that may be followed by another is the last word only once no later one can come.
            recorded = _report_of_runs(own) if own and (is_overdue or not own[-1].may_run_again) else None
            if index in listed:
                if own or is_overdue:
                    stuck[index] = replies.report_of_run(own[-1], len(own) - 1).host if own else None
            elif status := known.get(index):
                if recorded or is_overdue:
                    is_limit = recorded and recorded.verdict in (launches.TIME_LIMIT, launches.OUT_OF_MEMORY)
                    endings[index] = recorded if recorded and is_limit else status
            elif recorded:
                endings[index] = recorded
            elif is_overdue and has_accounts and self._has_never_started(ticket, index):
                endings[index] = cancelled_unstarted(GridEngine.title)
        self._endings[ticket] |= endings
        if not listed and asked_at > max(self._unexplained_since[ticket].values()) + self._client.accounting_lag_s:
            launch_output.delete([_script_path(ticket)])  # It holds secrets, and no launch is left to run it.
        return endings | self._give_up(ticket, stuck)

    def _has_never_started(self, ticket: Ticket, index: int) -> bool:
        return os.path.exists(_script_path(ticket)) and self.output(ticket, index, 0) is None

    def _give_up(self, ticket: Ticket, hosts: dict[int, str | None]) -> dict[int, Report]:
        """Deletes launches in the error state, which would wait for ever. `hosts` has where each failed to start."""
        errors = self._client.details(ticket.id).errors if hosts else {}
        reports = {
            index: Report(
                ENDED, f"Eqw: {errors.get(index + 1, 'it could not be started')}", name, verdict=launches.LAUNCH_FAILURE
            )
            for index, name in hosts.items()
        }
        self._delete(ticket, reports)
        return reports

    def _delete(self, ticket: Ticket, reports: dict[int, Report]) -> None:
        for index, report in reports.items():
            # Without the file the verdict is only vaguer, so a full disk must not keep a launch from being deleted.
            with contextlib.suppress(OSError), open(_verdict_path(ticket, index), "xb") as file:
                file.write(records.encode(report))
        for chunk in commands.in_chunks([f"{ticket.id}.{tasks}" for tasks in _task_ranges(reports)]):
            reply = self._client.run("qdel", *chunk)
            lines = f"{reply.out}{reply.err}".splitlines()
            if reply.status and not (lines and all(map(_HARMLESS.fullmatch, lines))):
                raise Unanswered(reply.complaint)


def _entries_of(ticket: Ticket, listing: list[Entry]) -> dict[int, Entry]:
    """Returns a ticket's entries by index. Ids come round again, so the name must match too."""
    own = (entry for entry in listing if (entry.id, entry.name) == (ticket.id, ticket.name))
    return {task - 1: entry for entry in own for task in entry.tasks if task and task <= ticket.size}


def _report_of_runs(runs: list[Run]) -> Report:
    """Returns the report on a launch's last run.

    A launch's first process is a small shell that only waits. If SIGKILL ended that at no limit, it came from qdel.
    """
    report = replies.report_of_run(runs[-1], len(runs) - 1)
    if report.verdict == launches.REQUEUED or (report.verdict == launches.EXITED and runs[-1].was_killed_outright):
        return replace(report, text="deleted with qdel", verdict=launches.CANCELLED)
    return report


def _task_ranges(indices: Collection[int]) -> list[str]:
    """Returns the indices as ranges of task numbers, the last first, so that no waiting task takes a freed slot."""
    tasks = {index + 1 for index in indices}
    firsts, lasts = (sorted(task for task in tasks if task + step not in tasks) for step in (-1, 1))
    return [f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)][::-1]


def _read_status(ticket: Ticket, index: int) -> Report | None:
    return script.parse_status(launch_output.read_end(_status_path(ticket, index), _NOTE_BYTES) or b"")


def _read_verdict(ticket: Ticket, index: int) -> Report | None:
    return records.decode(launch_output.read_end(_verdict_path(ticket, index), _NOTE_BYTES), Report)


def _script_path(ticket: Ticket | Request) -> str:
    return os.path.join(ticket.folder, script.file_name(ticket.name))


def _output_path(ticket: Ticket, index: int) -> str:
    return f"{ticket.folder}/{ticket.name}.{ticket.id}.{index + 1}.out"


def _status_path(ticket: Ticket, index: int) -> str:
    return f"{ticket.folder}/{ticket.name}.{ticket.id}.status.{index + 1}"


def _verdict_path(ticket: Ticket, index: int) -> str:
    return f"{ticket.folder}/{ticket.name}.{ticket.id}.verdict.{index + 1}"
