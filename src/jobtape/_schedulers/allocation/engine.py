"""Runs launches on the hosts of the job that this process is in, with nothing more to queue.

A launch is a local one, whose script is the scheduler's command for running the real script on a host of the job.
"""

import contextlib
import os
import re
import shlex
import sys
import time
from collections.abc import Collection, Sequence

import msgspec
from msgspec.structs import replace

from jobtape._base.errors import Refused, describe
from jobtape._base.units import KIB
from jobtape._format.launches import ACTIVE, ENDED, EXITED, NODE_FAILURE, Report, Resources
from jobtape._schedulers import SCHEDULERS, engine_named, launch_output, scheduler_named
from jobtape._schedulers.interface import (
    INDEX_VARIABLE,
    Engine,
    Limit,
    Limits,
    Node,
    Rejected,
    Request,
    Scheduler,
    Ticket,
    Unanswered,
)
from jobtape._schedulers.local.engine import LocalEngine, path_of, write
from jobtape._schedulers.placement import is_this_host
from jobtape._system.visible_gpus import GPU_VARIABLES, visible_gpus

_ASK_ABOUT_JOB_EVERY_S = 30.0


class _Placed(msgspec.Struct, frozen=True):
    """The job that a request's launches are in, and the host of each."""

    scheduler: str
    job_id: str
    hosts: list[str]


def connect(deadline_s: float) -> Engine:
    return AllocationEngine(deadline_s)


class AllocationEngine(LocalEngine):
    name = "allocation"
    least_poll_s = 0.05

    def __init__(self, deadline_s: float) -> None:
        super().__init__()
        self._deadline_s = deadline_s
        self._dead: set[str] = set()
        self._own_gpus: int | None = None
        self._jobs: dict[str, tuple[float, Report]] = {}

    def max_size(self) -> int:
        return len(_allocation()[1])

    def capacity(self, resources: Resources) -> int | None:
        return sum(self.slots_by_host(resources).values())

    def slots_by_host(self, resources: Resources) -> dict[str, int]:
        return {host: self._slots(host, node, resources) for host, node in _allocation()[1].items()}

    def hosts(self, resources: Resources) -> list[str] | None:
        return [host for host, slots in self.slots_by_host(resources).items() if slots]

    def limits(self, resources: Resources) -> Limits:
        nodes = _allocation()[1].values()
        source, advice = "the most that the allocation has on a node", "get a larger allocation"
        memory = [node.memory_bytes or sys.maxsize for node in nodes]
        return Limits(
            cpus=Limit(max(node.cpus for node in nodes), source, advice=advice),
            memory_bytes=Limit(max(memory), source, advice=advice) if sys.maxsize not in memory else None,
        )

    def submit(self, request: Request) -> str:
        scheduler, ticket = _allocation()[0], Ticket(request.name, request.name, request.size, request.folder)
        usable = (host for host in self.hosts(request.resources) or () if host not in request.resources.exclude)
        hosts = list(request.hosts or usable)[: request.size]
        if len(hosts) < request.size:
            raise Rejected("no node of the allocation is left that has what a task needs")
        placement = scheduler.placement(os.environ)
        assert placement
        placed = _Placed(scheduler.name, placement.element_id or placement.job_id, hosts)
        try:
            write(path_of(ticket, "node.sh"), os.fsencode(request.script))
            write(path_of(ticket, "placed"), msgspec.json.encode(placed))
        except OSError as error:
            raise Rejected(f"cannot start a launch in {ticket.folder}: {describe(error)}") from None
        cases = []
        for index, host in enumerate(hosts):
            # A scheduler would show the launch all the job's GPUs, though the caller may have hidden some.
            own = [f"{name}={os.environ[name]}" for name in GPU_VARIABLES if name in os.environ and is_this_host(host)]
            words = scheduler.command_on(host, request.resources.cpus or 1, os.environ)
            words += ["env", *own, "/bin/sh", path_of(ticket, "node.sh")]
            cases.append(f"{index}) exec {shlex.join(words)};;\n")
        return super().submit(request._replace(script=f"case ${INDEX_VARIABLE} in\n{''.join(cases)}esac\n"))

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        reports: dict[tuple[str, int], Report] = {}
        for ticket in tickets:
            if placed := _read_placed(ticket):
                try:
                    own = super().poll([ticket])
                except Unanswered:  # They were started on another host, and last no longer than their job.
                    own = {(ticket.id, index): self._report_on_job(placed) for index in range(ticket.size)}
                reports |= {key: self._on_host(report, placed, ticket, key[1]) for key, report in own.items()}
        return reports

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        with contextlib.suppress(Unanswered):  # From another host, only a halt can end them.
            super().cancel(ticket, indices)

    def discard(self, ticket: Ticket) -> None:
        super().discard(ticket)
        launch_output.delete(path_of(ticket, ending) for ending in ("node.sh", "placed"))

    def _slots(self, host: str, node: Node, each: Resources) -> int:
        """Returns how many tasks fit on a host. Only this host's GPUs can be seen, so other workers count their own."""
        bounds = [0 if host in self._dead else node.cpus // (each.cpus or 1)]
        if each.memory_bytes and node.memory_bytes:
            bounds.append(node.memory_bytes // each.memory_bytes)
        if each.gpus and is_this_host(host):
            self._own_gpus = len(visible_gpus(os.environ).ids) if self._own_gpus is None else self._own_gpus
            bounds += [self._own_gpus // each.gpus] * bool(self._own_gpus)  # A script may see none of its job's.
        return min(bounds)

    def _on_host(self, report: Report, placed: _Placed, ticket: Ticket, index: int) -> Report:
        host, pattern = placed.hosts[index], scheduler_named(placed.scheduler).dead_node_pattern
        output = self.output(ticket, index, 4 * KIB) if pattern and report.phase == ENDED else None
        if output and (found := re.search(pattern, output.decode(errors="replace"))):
            self._dead.add(host)
            return replace(report, host=host, verdict=NODE_FAILURE, text=found[0])
        return replace(report, host=host)

    def _report_on_job(self, placed: _Placed) -> Report:
        asked_at, report = self._jobs.get(placed.job_id, (float("-inf"), Report(ACTIVE, "running")))
        if report.phase != ENDED and time.monotonic() > asked_at + _ASK_ABOUT_JOB_EVERY_S:
            self._jobs[placed.job_id] = time.monotonic(), report
            try:
                jobs = engine_named(placed.scheduler, self._deadline_s).inquire([placed.job_id])
            except Refused as error:
                raise Unanswered(str(error)) from None
            if all(job.report.phase == ENDED for job in jobs):
                how = "".join(f": {job.report.text}" for job in jobs[:1])
                report = Report(ENDED, f"its allocation, job {placed.job_id}, has ended{how}", verdict=EXITED)
                self._jobs[placed.job_id] = time.monotonic(), report
        return report


def _allocation() -> tuple[Scheduler, dict[str, Node]]:
    for scheduler in SCHEDULERS.values():
        if scheduler.placement(os.environ) and (nodes := scheduler.allocation(os.environ)):
            return scheduler, nodes
    raise Refused("--on allocation works only inside a scheduler's job, such as an sbatch script; give another --on")


def _read_placed(ticket: Ticket) -> _Placed | None:
    try:
        with open(path_of(ticket, "placed"), "rb") as file:
            return msgspec.json.decode(file.read(), type=_Placed)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise Unanswered(f"cannot read {path_of(ticket, 'placed')}: {describe(error)}") from None
