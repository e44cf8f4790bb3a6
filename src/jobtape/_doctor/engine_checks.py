"""Checks an engine with two small jobs. The first tries a node, and the second sees what the node kept of it."""

import contextlib
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from jobtape._base.errors import Error, describe
from jobtape._base.settings import Location, launch_folder
from jobtape._base.units import KIB, format_duration
from jobtape._doctor.node_checks import LINE_START, ProbeRequest
from jobtape._doctor.storage_checks import FAILED, OK, WARNING, Check
from jobtape._format import keys, records
from jobtape._format.launches import COMPLETED, ENDED, LAUNCH_FAILURE, QUEUED, Report, Resources
from jobtape._schedulers import commands, engine_named
from jobtape._schedulers.interface import Engine, QueueFull, Rejected, Request, Ticket, Unanswered
from jobtape._store.backends.connect import backend_for_writing
from jobtape._store.backends.interface import NEW_FILE_LAG_S
from jobtape._system.own_processes import python_command

_JOB_TIME_S = 120
_OUTPUT_BYTES = 64 * KIB
_TELL_AFTER_S = 5.0
_SLOWEST_POLL_S = 30.0


class _ProbeResult(NamedTuple):
    """It holds the engine's report on a probe job, and the job's output if there is any."""

    report: Report
    output: str | None

    @property
    def checks(self) -> list[Check]:
        lines = re.findall(rf"(?m)^{LINE_START}(.*)", self.output or "")
        return [check for line in lines if (check := records.decode(line.encode(), Check))]


class EngineDoctor:
    """It runs the probe jobs, and tells the user why one waits. `timeout_s` applies to each of the two."""

    def __init__(self, name: str, resources: Resources, timeout_s: float, notify: Callable[[str], None]) -> None:
        self._name, self._timeout_s, self._notify = name, timeout_s, notify
        self._resources = replace(resources, time_s=_JOB_TIME_S)
        self._token = f"doctor-{os.urandom(6).hex()}"
        self._folder = launch_folder(self._token)

    def check(self, location: Location, spool: str | None, cache: str | None) -> Iterator[Check]:
        probe = ProbeRequest(location, keys.probe(self._token) + "node", self._token, spool, cache)
        try:
            with contextlib.ExitStack() as stack:
                engine, backend = engine_named(self._name), backend_for_writing(location)
                engine.max_size()  # This raises if no cluster is set up.
                yield from self._check_site(engine)
                os.makedirs(self._folder, 0o700)
                stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
                backend.put(probe.key, [])
                stack.callback(backend.delete, [probe.key])
                yield from self._probe(engine, probe)
        except QueueFull as error:
            yield Check(FAILED, f"the queue has no room for the probe job, so a batch would wait too ({error})")
        except Error as error:
            yield Check(FAILED, str(error))
        except OSError as error:
            yield Check(FAILED, f"cannot make {self._folder}: {describe(error)}; choose another with XDG_STATE_HOME")

    def _check_site(self, engine: Engine) -> Iterator[Check]:
        """Asks what a batch's driver would ask, and fits the probe jobs to the answers."""
        try:
            hosts = engine.hosts(self._resources)
        except Unanswered as error:
            yield Check(
                WARNING, f"its nodes cannot be listed, so a retry may wait for a node that is not there: {error}"
            )
        else:
            if hosts is None:
                yield Check(OK, "it does not say which nodes could run a task, and a batch does without that")
            elif not hosts:
                yield Check(WARNING, "no node that could run a task is up; check --queue")
        limits = engine.limits(self._resources)
        yield from (Check(OK, f"it allows {text}") for text in limits.descriptions())
        if limits.time_s:
            self._resources = replace(self._resources, time_s=min(_JOB_TIME_S, limits.time_s.amount))

    def _probe(self, engine: Engine, probe: ProbeRequest) -> Iterator[Check]:
        first = self._run(engine, probe, self._resources)
        node, launches = first.report.host or "the node", os.path.dirname(self._folder)
        if first.output is None and (first.report.host or first.report.verdict == COMPLETED):
            advice = "set XDG_STATE_HOME to a folder that all nodes share"
            yield Check(
                FAILED, f"{node} left no output in the launch folder {launches} ({first.report.text}); {advice}"
            )
            return
        if not first.checks:
            yield Check(FAILED, f"the probe job failed ({first.report.text}): {commands.one_line(first.output or '')}")
            return
        yield Check(OK, f"a job ran on {node}, which sees the launch folder {launches}")
        yield from first.checks
        arguments = (*self._resources.arguments, *(engine.arguments_for_host(node) if first.report.host else ()))
        try:
            second = self._run(engine, replace(probe, is_second=True), replace(self._resources, arguments=arguments))
            problem = second.report.text if second.report.host == first.report.host else "it ran on another host"
        except Error as error:
            problem = str(error)
        else:
            if second.checks and second.report.host == first.report.host:
                yield from second.checks
                return
        yield Check(WARNING, f"a second job on {node} could not tell whether the spool outlives a job: {problem}")

    def _run(self, engine: Engine, probe: ProbeRequest, resources: Resources) -> _ProbeResult:
        name = f"jobtape-{self._token}-{1 + probe.is_second}"
        ticket = Ticket(
            engine.submit(Request(name, _probe_script(probe), 1, 1, resources, self._folder)), name, 1, self._folder
        )
        try:
            report = self._await_end(engine, ticket)
        except BaseException:
            with contextlib.suppress(Unanswered):
                engine.cancel(ticket, [0])
            raise
        deadline = time.monotonic() + (0 if report.verdict == LAUNCH_FAILURE else min(NEW_FILE_LAG_S, self._timeout_s))
        while (output := engine.output(ticket, 0, _OUTPUT_BYTES)) is None and time.monotonic() < deadline:
            time.sleep(engine.least_poll_s)
        engine.discard(ticket)
        return _ProbeResult(report, None if output is None else output.decode(errors="replace"))

    def _await_end(self, engine: Engine, ticket: Ticket) -> Report:
        began, said, told = time.monotonic(), "not listed", ""
        while (waited_s := time.monotonic() - began) < self._timeout_s:
            try:
                if (report := engine.poll([ticket]).get((ticket.id, 0))) and report.phase == ENDED:
                    return report
                said = report.text if report else said
            except Unanswered as error:
                said = str(error)
            else:
                if report and report.phase == QUEUED and (advice := engine.advice_on(report.reason or "")):
                    raise Rejected(f"job {ticket.id} would not start ({report.reason}), and was cancelled: {advice}")
            if waited_s > _TELL_AFTER_S and said != told:
                self._notify(f"waiting for job {ticket.id}: {(told := said)}")
            time.sleep(max(engine.least_poll_s, min(waited_s / 2, _SLOWEST_POLL_S, self._timeout_s - waited_s)))
        waited = format_duration(self._timeout_s)
        raise Unanswered(
            f"job {ticket.id} had not ended in {waited} ({said}), and was cancelled; try --queue or --timeout"
        )


def _probe_script(probe: ProbeRequest) -> str:
    python = sys.executable
    lacking = Check(FAILED, f"the node does not have {python}; install jobtape in a folder that all nodes share")
    complaint = shlex.quote(LINE_START + msgspec.json.encode(lacking).decode())
    command = python_command("jobtape._doctor.node_checks", msgspec.json.encode(probe).decode())
    return f"[ -x {shlex.quote(python)} ] || {{ printf '%s\\n' {complaint}; exit; }}\nexec {shlex.join(command)}\n"
