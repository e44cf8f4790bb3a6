"""Recording a `bplapply` call itself, for the batchtools templates. Its task lasts as long as the call does.

R writes lines of tab-separated fields to our standard input, in this order:

    setup  LINE             a line of the jobs' set-up, which may hold secrets
    begin                   the first job is about to be submitted
    dead   TASK  ID  LOG    a scheduler's job returned no result, and this log is about to be deleted
    error  LINE             a line of an error that the user's function, or the call itself, raised
    end    STATE            the call has succeeded or failed
"""

import collections
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence

import click
from msgspec.structs import replace

from jobtape._api.capture import TextTape
from jobtape._base.units import KIB, now_us
from jobtape._format.launches import COMPLETED, ENDED, EXITED, Report, Verdict
from jobtape._format.records import DIED, FAILED, SUCCEEDED, TASKS_FAILED, Outcome
from jobtape._jobs import placeholder_tapes
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.scheduler_answers import Patience
from jobtape._jobs.verdict_pages import element_of
from jobtape._runner.plan import make_plan
from jobtape._schedulers import launch_output, scheduler_named
from jobtape._secrets.detection import secrets_in_setup

_NAME = "bplapply"
_PATIENCE = Patience(deadline_s=20)
_REPORT_BYTES = 64 * KIB

_Fields = dict[str, list[str]]


@click.command(hidden=True)
@click.argument("scheduler")
@click.argument("job")
def bplapply(scheduler: str, job: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # R gets Ctrl-C too, and then says how far the call came.
    secrets = secrets_in_setup("\n".join(_read_until("begin")["setup"]))
    plan = make_plan("run", [_NAME], _NAME, is_scheduled=False, job=job, task=_NAME).with_start(is_overall=True)
    tape = TextTape(replace(plan, config=replace(plan.config, secrets=(*(plan.config.secrets or ()), *secrets))))
    said = _read_until("end")
    try:
        tape.write("".join(f"{line}\n" for line in said["error"]))
        if said["dead"]:
            _keep_evidence(Catalog(plan.config.location), tape, scheduler, said["dead"], secrets)
    finally:
        tape.end(_outcome(said))


def _read_until(last: str) -> _Fields:
    """Returns the rest of each line, by its first field."""
    found = collections.defaultdict(list)
    for line in map(os.fsdecode, sys.stdin.buffer):
        kind, _, rest = line.removesuffix("\n").partition("\t")
        found[kind].append(rest)
        if kind == last:
            break
    return found


def _outcome(said: _Fields) -> Outcome:
    if not said["end"]:
        return Outcome(FAILED, now_us(), reason=DIED, message="R ended during the call")
    if said["end"] == [SUCCEEDED]:
        return Outcome(SUCCEEDED, now_us(), 0)
    return Outcome(FAILED, now_us(), 1, reason=TASKS_FAILED if said["dead"] else None)


def _keep_evidence(catalog: Catalog, call: TextTape, scheduler: str, dead: list[str], secrets: Sequence[bytes]) -> None:
    """Makes a tape from the log of each job that left none. For the other jobs, keeps the scheduler's report."""
    job = catalog.job(call.start.job)  # This also stores the scheduler's word on the tapes, and its lines in the logs.
    recorded = {element_of(tape.start) for tape in job.tapes}
    commands = (tape.start.command for tape in job.tapes if not tape.start.is_overall)
    sibling, placeholders = replace(call.start, command=next(commands, [])), []
    for task, verdict, log in _verdicts(catalog, scheduler, dead):
        call.write(f"Error: task {task} returned no result ({verdict.report.text})\n")
        if verdict.element in recorded:
            call.write(_report_in(log, scheduler))
        elif verdict.report.phase == ENDED:
            placeholders.append(placeholder_tapes.make_placeholder(verdict, sibling, task, [], [log], secrets))
    placeholder_tapes.store(catalog, job, placeholders)


def _verdicts(catalog: Catalog, scheduler: str, dead: list[str]) -> Iterator[tuple[str, Verdict, str]]:
    """Yields each dead job's task, verdict and log. It has failed even if the scheduler is silent, or saw exit 0."""
    jobs = []
    for task, typed_id, log in (line.split("\t", 2) for line in dead):
        job_id, _, index = typed_id.partition("_")
        jobs.append((task, job_id, int(index) if index else None, log))
    answers = catalog.answers.get(scheduler, {job_id for _, job_id, _, _ in jobs}, _PATIENCE)
    reports = {(one.id, one.array_index): one.report for answer in answers.values() for one in answer.inquiries}
    for task, job_id, number, log in jobs:
        report = reports.get((job_id, number), Report(ENDED, "batchtools found it gone"))
        if report.phase == ENDED and report.verdict in (COMPLETED, None):
            report = replace(report, verdict=EXITED)
        yield task, Verdict(scheduler, job_id, number, now_us(), report), log


def _report_in(log: str, scheduler: str) -> str:
    """Returns the scheduler's report in a job's log. It may be above or below any amount of output."""
    if not (pattern := scheduler_named(scheduler).report_pattern) or not os.path.isfile(log):
        return ""
    with open(log, "rb") as file:
        ends = file.read(_REPORT_BYTES), launch_output.last_bytes([log], _REPORT_BYTES)
    return next((found[0] for end in ends if (found := re.search(pattern, end.decode(errors="replace")))), "")
