"""The record that `redo` leaves when it submits the user's own script again. docs/format.md describes each field."""

from jobtape._format.records import JobScript, Record, Time


class Rerun(Record, frozen=True):
    """Elements of the scheduler's job `of` were submitted again. `jobs` has the indices of each new job, by its id.

    A job that is no array has none. `script` is how they were submitted, less the indices and the bad hosts.
    """

    scheduler: str
    of: str
    time_us: Time
    jobs: dict[str, list[int]]
    script: JobScript
