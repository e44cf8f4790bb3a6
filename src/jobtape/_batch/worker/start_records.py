"""Makes the start records of a batch's attempts, from commands and values that are already masked."""

from msgspec.structs import replace

from jobtape._batch.commands.template import TemplateValues
from jobtape._batch.private.manifest import Manifest
from jobtape._format import names
from jobtape._format.records import PlaceInBatch, Start
from jobtape._jobs.ledger import Ledger

KIND = "map"


class StartRecords:
    """Makes each attempt's start record from `model`, which has the fields that they all share."""

    def __init__(self, model: Start, ledger: Ledger, manifest: Manifest) -> None:
        self._model = model
        self._ledger, self._edition = ledger, manifest.edition
        self._command = manifest.shown_command()
        self._unknown_row = ["?"] * len(manifest.columns or [""])  # A damaged roster gives this.

    def of(self, launch: PlaceInBatch, host_name: str, time_us: int) -> Start:
        values = self._ledger.values_of(launch.task, self._edition)
        return replace(
            self._model,
            id=names.new_id(time_us),
            task=self._ledger.name_of(launch.task, self._edition),
            host=host_name,
            time_us=time_us,
            command=self._fill(launch.task, values),
            spool=None,
            launch=launch,
            values=values,
        )

    def command_of(self, task: int) -> list[str]:
        return self._fill(task, self._ledger.values_of(task, self._edition))

    def _fill(self, task: int, values: dict[str, str]) -> list[str]:
        return self._command.fill(TemplateValues(task + 1, list(values.values()) or self._unknown_row))
