"""A workflow's run and its steps, as its manager's log tells of them."""

import dataclasses
import os
from typing import NamedTuple

from jobtape._base.text import storable
from jobtape._diagnosis.evidence import EndEvidence
from jobtape._diagnosis.scheduler_jobs import JobClue
from jobtape._format.keys import Span


@dataclasses.dataclass
class Step:
    """One try at a rule or a process for one sample. `has_failed` is None if the log does not say how it ended.

    `paths` are its own logs, which need not exist. Two parts of the manager's log may be about it: `report` is the
    manager's own word on it, and `quotation` is what it printed, which serves if its own logs are empty or gone.
    """

    task: str
    has_failed: bool | None = None
    paths: list[str] = dataclasses.field(default_factory=list)
    report: Span | None = None
    quotation: Span | None = None
    ending: EndEvidence = EndEvidence()  # noqa: RUF009
    job: JobClue | None = None
    is_recovered: bool = False


class Run(NamedTuple):
    """`whole` is the run itself, which explains a failure that no step does. Its `report` is how the log ends."""

    steps: list[Step]
    whole: Step
    recorded_as: tuple[str, str] | None = None
    """The job and the store, if jobtape was its executor."""


NO_END = EndEvidence(remark="the run's log has no end, so it is still going or was killed")


def text_of(data: bytes) -> str:
    return storable(os.fsdecode(data.strip()))
