"""The start records of a batch's attempts. They are made from what is masked already, which costs a task nothing."""

import os
from typing import Any

from msgspec.structs import replace

from jobtape._base.settings import Location
from jobtape._batch.commands.template import Filling
from jobtape._batch.private.manifest import Manifest
from jobtape._format import names
from jobtape._format.records import Launched, Start
from jobtape._jobs.ledger import Ledger
from jobtape._runner.plan import Plan, make_plan
from jobtape._system import host

KIND = "map"

_SHIP_LOCALLY_EVERY_S = 0.5  # Its driver and its user are both right here, and waiting.


class StartRecords:
    """`model` has what all of them share."""

    def __init__(self, model: Start, ledger: Ledger, manifest: Manifest) -> None:
        self._model = model
        self._ledger = ledger
        self._command = manifest.shown_command()
        self._unknown_row = ["?"] * len(manifest.columns or [""])  # For a task whose roster is damaged.

    def of(self, launch: Launched, host_name: str, time_us: int) -> Start:
        values = self._ledger.values_of(launch.task)
        return replace(
            self._model,
            id=names.new_id(time_us),
            task=self._ledger.name_of(launch.task),
            host=host_name,
            time_us=time_us,
            command=self._fill(launch.task, values),
            spool=None,
            launch=launch,
            values=values,
        )

    def command_of(self, task: int) -> list[str]:
        return self._fill(task, self._ledger.values_of(task))

    def _fill(self, task: int, values: dict[str, str]) -> list[str]:
        return self._command.fill(Filling(task + 1, list(values.values()) or self._unknown_row))


def plan_of(manifest: Manifest, location: Location, time_s: float | None) -> Plan:
    """What every task's plan is made from, on this host."""
    options: dict[str, Any] = manifest.options | {
        "store": location.url,
        "credentials": location.credentials,
        "quiet": True,
    }
    plan = make_plan(
        KIND, [os.fsdecode(word) for word in manifest.words], "", time_s, job=manifest.job, task="-", **options
    )
    start = replace(plan.config.start, supervisor=host.identify(os.getpid()))
    return replace(plan, config=replace(plan.config.with_secrets(manifest.secrets), start=start, store_was_seen=True))


def packing_interval_s(plan: Plan, is_local: bool) -> float:
    every_s = plan.config.limits.ship_every_s
    return min(every_s, _SHIP_LOCALLY_EVERY_S) if is_local and not plan.config.location.is_remote else every_s
