"""Gathers what a report says of a job, and makes the job's text fit to be shared."""

import functools
from typing import NamedTuple

from jobtape._base.text import printable, storable
from jobtape._base.units import count_of, to_datetime
from jobtape._cli.lookup import UNSEEN_SOURCE
from jobtape._diagnosis.findings import Evidence, Finding
from jobtape._diagnosis.targets import explain_selection
from jobtape._format.states import JobStatus
from jobtape._jobs import summaries
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.recent_jobs import command_of
from jobtape._jobs.refs import Selection
from jobtape._secrets.detection import own_masker

_masker = functools.cache(own_masker)


class Report(NamedTuple):
    """`job` has only what was named, and `notes` say what makes its state or its findings less than final."""

    catalog: Catalog
    job: StoredJob
    title: str
    status: JobStatus
    findings: list[Finding]
    notes: list[str]

    @property
    def command(self) -> str:
        return command_of(self.job)

    @property
    def facts(self) -> list[str]:
        """How many tasks there are in each state, and who ran them, when and for how long."""
        counts, origin, took = self.status.counts, self.job.origin, summaries.elapsed(summaries.spans_us(self.job))
        tally = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        tasks = f"{count_of(sum(counts.values()), 'task')}: {tally}" if sum(counts.values()) > 1 else ""
        began = f"started {zoned_time(origin.time_us)}"
        return list(filter(None, (tasks, began, took and f"ran for {took}", origin.user and f"by {origin.user}")))

    @property
    def lack_of_findings(self) -> str:
        return "No failure was found." if self.status.is_settled else "No failure has been found so far."


def report_on(selection: Selection, store_flag: str) -> Report:
    """Diagnoses what a REF names. `store_flag` goes into the commands that show more."""
    notes = [f"jobtape did not record it, so this is from {UNSEEN_SOURCE}"] if selection.unseen else []
    result = explain_selection(selection, store_flag, notes.append)
    if result.running:
        notes.append(f"{count_of(result.running, 'attempt')} had not ended when this was written")
    if result.vanished:
        notes.append(f"the tapes of {count_of(result.vanished, 'task')} are missing from the store")
    job = selection.job
    title = job.name if selection.is_whole_job else str(selection.ref)
    return Report(selection.catalog, job, title, job.status, result.findings, notes)


def is_fact(evidence: Evidence) -> bool:
    """Tells whether it is one sentence about an attempt, and no quotation."""
    return evidence.cursor is None and not (evidence.before or evidence.after or evidence.note)


def remark_on(finding: Finding) -> str:
    return "recovered on a later attempt" if finding.recovered else "probably a consequence" * finding.consequence


def zoned_time(time_us: int) -> str:
    """Names the zone, since the reader may be in another."""
    return to_datetime(time_us).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def shareable(text: str, most_chars: int) -> str:
    """Returns text on one line, with its middle left out if it is long.

    It is masked once more, since a job may have been recorded with `--no-mask`.
    """
    text = printable(_masker().mask_text(storable(text)).expandtabs(4))
    kept = (most_chars - 3) // 2
    return text if len(text) <= most_chars else f"{text[:kept]} … {text[-kept:]}"
