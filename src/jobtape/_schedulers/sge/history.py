"""Finds out what became of a job that anyone submitted: from qstat while it is listed, and from qacct afterwards.

A task that has left qstat and has no record in qacct either ended moments ago, or was deleted while it waited. Only
time tells the two apart, so the time at which it was first seen to be over is kept from one command to the next.
"""

import collections
import contextlib
import os
import re
import time
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import state_path
from jobtape._format import keys
from jobtape._format.launches import ACTIVE, ENDED, LAUNCH_FAILURE, UNRECORDED, Report, cancelled_unstarted
from jobtape._schedulers import commands
from jobtape._schedulers.interface import JobInfo, JobListing, Unanswered
from jobtape._schedulers.sge import GridEngine, replies
from jobtape._schedulers.sge.client import Client
from jobtape._schedulers.sge.replies import Details, Entry, Run
from jobtape._system import host

_PAUSE_S = 1.0
_KEPT_FOR_S = 86400
_AWAITING_RECORD = Report(ACTIVE, "out of the queue, but qacct has no record of its end yet")
_WITHOUT_ACCOUNTS = Report(ENDED, "ended, and Grid Engine keeps no accounts that could say how")
_seen_over_at: dict[str, float] = {}


def inquire(client: Client, ids: Sequence[str]) -> list[JobInfo]:
    wanted = collections.defaultdict(set)
    for typed in ids:
        if not (match := re.fullmatch(r"([1-9]\d{0,9})(?:[._]([1-9]\d{0,8}))?", typed, re.ASCII)):
            raise InvalidArgument(f"{typed!r} is not a Grid Engine job id, such as 4711 or 4711.3")
        wanted[match[1]].add(int(match[2]) if match[2] else None)
    listing, listed_at = client.listing("*", with_ended=True), time.time()
    return [
        inquiry
        for job_id in sorted(wanted, key=int)
        for job in [_Job(client, job_id, [entry for entry in listing if entry.id == job_id], listed_at)]
        for inquiry in job.inquiries(_likely_folders())
        if not wanted[job_id].isdisjoint((None, inquiry.array_index))
    ]


def jobs_since(client: Client, time_us: int) -> JobListing:
    """Returns the user's jobs, from one qstat and one qacct. One that has just ended is in neither for some seconds."""
    has_accounts, entries, runs, gap = client.keeps_accounts, collections.defaultdict(list), {}, None
    for entry in client.listing(host.user_name()):
        entries[entry.id].append(entry)
    try:
        runs = client.accounting_since(time_us) if has_accounts else {}
    except Unanswered as error:
        gap = f"unrecorded jobs that have ended are left out, since {error}"
    if not has_accounts:
        gap = "Grid Engine keeps no accounts here, so unrecorded jobs that have ended are left out"
    ids, folders = sorted({*entries, *runs}, key=int), _likely_folders()
    jobs = [_Job(client, job_id, entries[job_id], time.time(), runs.get(job_id, [])) for job_id in ids]
    return JobListing([info._replace(name=job.name) for job in jobs for info in job.inquiries(folders)], gap)


def by_task(runs: Iterable[Run]) -> dict[int | None, list[Run]]:
    grouped: dict[int | None, list[Run]] = {}
    for run in runs:
        grouped.setdefault(run.task, []).append(run)
    return grouped


class _Job:
    """What Grid Engine knows of the newest job with one id. `entries` are its part of a listing made at `listed_at`.

    If its `runs` are given, nothing more is asked about it, unless it is in the error state.
    """

    def __init__(
        self, client: Client, job_id: str, entries: list[Entry], listed_at: float, runs: list[Run] | None = None
    ) -> None:
        self._client, self._id, self._entries = client, job_id, entries
        self._ended = {task for entry in entries if entry.has_ended for task in entry.tasks}
        self._live = {task: entry for entry in entries for task in entry.tasks if task not in self._ended}
        self._has_details = any(runs is None or entry.is_in_error for entry in self._live.values())
        self._details = client.details(job_id) if self._has_details else Details()
        self._runs: dict[int | None, list[Run]] = {}
        self._has_all_records = False
        try:
            self._read_accounts(listed_at, runs)
        except Unanswered:
            if not self._live:
                raise

    @property
    def name(self) -> str:
        return self._entries[0].name if self._entries else next(iter(self._runs.values()))[-1].name

    def inquiries(self, folders: dict[str, set[str]]) -> list[JobInfo]:
        tasks = sorted({*self._live, *self._ended, *self._runs}, key=lambda task: task or 0)
        return [self._inquiry(task, folders) for task in tasks]

    def _read_accounts(self, listed_at: float, given: list[Run] | None) -> None:
        """Reads qacct's records. It waits for missing ones only if it can wait until they must have come."""
        patience_s = self._client.deadline_s * (0.5 if self._live else 2)  # A large array always has some to come.
        while True:
            asked_at, runs = time.time(), self._client.accounting(self._id) if given is None else given
            submit_us = self._details.submit_us or max((entry.submit_us or 0 for entry in self._entries), default=0)
            is_stale = self._entries and replies.is_of_older_job(runs, self._entries[0].name, submit_us)
            self._runs = {} if is_stale else by_task(runs)
            if not any(map(self._lacks_record, self._ended)) or not self._client.keeps_accounts:
                return
            ends = f"{self._id} {submit_us} {sorted(task or 0 for task in self._ended)}"
            due_at = _first_seen_over(ends, listed_at) + self._client.accounting_lag_s
            self._has_all_records = asked_at > due_at
            is_in_reach = due_at - time.time() < min(patience_s, commands.time_left_s() - 2 * _PAUSE_S)
            if self._has_all_records or not is_in_reach:
                return
            time.sleep(_PAUSE_S)

    def _lacks_record(self, task: int | None) -> bool:
        return task not in self._runs or self._runs[task][-1].is_rescheduled

    def _inquiry(self, task: int | None, folders: dict[str, set[str]]) -> JobInfo:
        runs = self._runs.get(task, [])
        reports = [replies.report_of_run(run, number) for number, run in enumerate(runs)]
        entry = self._live.get(task)
        if entry and not (runs and _is_last_run(entry, runs[-1], reports[-1])):
            report = self._report_of_entry(entry, task, reports)
        elif task in self._ended and self._lacks_record(task):
            report = replace(self._report_without_record(), reason=UNRECORDED, restarts=len(reports))
        else:
            report = reports[-1]
        name = runs[-1].name if runs else self._entries[0].name
        if self._has_details:
            paths = self._output_paths(name, task, report)
        else:
            paths = _guess_paths(self._id, name, task, folders)
        return JobInfo(self._id, task, report, paths, tuple(reports[: report.restarts]))

    def _report_without_record(self) -> Report:
        if not self._client.keeps_accounts:
            return _WITHOUT_ACCOUNTS
        return cancelled_unstarted(GridEngine.title) if self._has_all_records else _AWAITING_RECORD

    def _report_of_entry(self, entry: Entry, task: int | None, recorded: list[Report]) -> Report:
        # A job in the error state counts as ended, since it will not start until somebody clears it.
        error = self._details.errors.get(task or 1, "")
        report = replace(replies.report_of_entry(entry, error), submit_us=self._details.submit_us or entry.submit_us)
        if not entry.is_in_error:
            return replace(report, restarts=max(report.restarts, len(recorded)))
        last = recorded[-1] if recorded else replace(report, phase=ENDED, reason=None, verdict=LAUNCH_FAILURE)
        return replace(last, text=f"{report.text}; it stays so until `qmod -cj {self._id}` or `qdel {self._id}`")

    def _output_paths(self, name: str, task: int | None, report: Report) -> tuple[str, ...]:
        details, home = self._details, os.path.expanduser(f"~{self._details.owner}")
        values = {"HOME": home, "USER": details.owner, "JOB_ID": self._id, "JOB_NAME": name}
        values |= {"TASK_ID": str(task or 0), "HOSTNAME": report.host or ""}
        paths = []
        for pattern, usual_name in zip(
            (details.stdout, details.stderr), _usual_names(self._id, name, task), strict=True
        ):
            filled = re.sub(rf"\$({'|'.join(values)})", lambda match: values[match[1]], pattern)
            path = os.path.join(details.work_dir or home, filled)
            paths.append(os.path.join(path, usual_name) if not filled or os.path.isdir(path) else path)
        return tuple(dict.fromkeys(paths))


def _first_seen_over(ends: str, listed_at: float) -> float:
    """Returns when this host first saw these ends in a listing. If its file is lost, the wait only begins again."""
    path, key = state_path("answers", f"sge-ends-{keys.key_of(os.uname().nodename)}.json"), keys.key_of(ends)
    if key not in _seen_over_at:
        with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as saved:
            _seen_over_at.update(msgspec.json.decode(saved.read(), type=dict[str, float]))
    if key not in _seen_over_at:
        _seen_over_at[key] = listed_at
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(path, "wb") as file:
                recent = {one: at for one, at in _seen_over_at.items() if at > listed_at - _KEPT_FOR_S}
                file.write(msgspec.json.encode(recent))
    return _seen_over_at[key]


def _is_last_run(entry: Entry, run: Run, report: Report) -> bool:
    """Tells whether qstat still lists a run whose end for good qacct already has."""
    began_before_its_end = entry.start_us is not None and entry.start_us <= (run.end_us or 0)
    return began_before_its_end and entry.host == report.host and not (run.may_run_again or entry.is_in_error)


def _likely_folders() -> dict[str, set[str]]:
    """Returns the names of the files in the working folder and the home folder, where most jobs write their output."""
    folders = {}
    for folder in (".", os.path.expanduser("~")):
        with contextlib.suppress(OSError):
            folders[os.path.abspath(folder)] = set(os.listdir(folder))
    return folders


def _guess_paths(job_id: str, name: str, task: int | None, folders: dict[str, set[str]]) -> tuple[str, ...]:
    """Looks for an ended job's output under the usual names, since Grid Engine forgets its paths."""
    stem = f"{name}.{job_id}" + (f".{task}" if task else "")
    names = [*_usual_names(job_id, name, task), *(f"{stem}.{ending}" for ending in ("out", "err", "log"))]
    for folder, present in folders.items():
        if found := tuple(os.path.join(folder, one) for one in names if one in present):
            return found
    return ()


def _usual_names(job_id: str, name: str, task: int | None) -> list[str]:
    return [f"{name}.{letter}{job_id}" + (f".{task}" if task else "") for letter in "oe"]
