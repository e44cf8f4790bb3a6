"""Findings, with each piece of evidence placed in its stream."""

from typing import Any

import msgspec

from jobtape._base.units import MIB
from jobtape._diagnosis import tapes
from jobtape._diagnosis.findings import Evidence, explain
from jobtape._diagnosis.rules import load_rules
from jobtape._jobs.job import StoredJob

_LEAST_BYTES_PER_LOG = 4 * MIB


def findings_of(job: StoredJob, attempt: int | str | None, max_bytes: int, store_flag: str) -> list[dict[str, Any]]:
    """Of all of a job's attempts, or of one. `max_bytes` is shared between those that failed."""
    by_source = {tapes.ref_of(tape): tape for tape in job.tapes if attempt in (None, tape.number, tape.start.id)}
    attempts = [one for one in tapes.attempts_of(job, store_flag) if one.source in by_source]
    if not (failures := sum(bool(one.has_failed) for one in attempts)):
        return []

    def placed(evidence: Evidence) -> dict[str, Any]:
        # A name has no "@", so the reference ends at the first space after it.
        names, _, rest = evidence.source.partition("@")
        number, _, stream = rest.partition(" ")
        ref = f"{names}@{by_source[f'{names}@{number}'].start.id}"
        return msgspec.structs.asdict(evidence) | {"ref": ref, "stream": None if evidence.cursor is None else stream}

    findings = explain(load_rules(), attempts, max(max_bytes // failures, min(max_bytes, _LEAST_BYTES_PER_LOG)))
    return [msgspec.structs.asdict(one) | {"evidence": list(map(placed, one.evidence))} for one in findings]
