"""`jobtape.why`, which diagnoses failures from Python."""

from jobtape._diagnosis.findings import Finding
from jobtape._diagnosis.targets import Target, explain_targets


def why(
    *targets: Target,
    exit_code: int | None = None,
    like: Target | None = None,
    store: Target | None = None,
    credentials: str | None = None,
) -> list[Finding]:
    """Returns why attempts failed, root cause first. The list is empty if none did.

    A target is a REF, a scheduler's job such as `slurm:4711`, a log file or a folder of them. `exit_code` is that
    of the job that wrote the files. `like` is a good run to compare with, as a REF or a log file.
    """
    return explain_targets(targets, exit_code, store, credentials, notify=lambda _: None, like=like).findings
