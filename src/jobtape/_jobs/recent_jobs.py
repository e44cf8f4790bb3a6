"""Lists a user's jobs of some time: those in the store, and those that only a scheduler knows."""

import collections
import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jobtape._base.errors import Error, Refused
from jobtape._base.units import SECOND_US, count_of, now_us
from jobtape._format import states
from jobtape._format.launches import ENDED, QUEUED, Element, Report
from jobtape._format.records import FAILED, LOST, PENDING, RUNNING, STATES, SUCCEEDED, Start
from jobtape._format.states import AttemptFacts, JobStatus, TaskFacts
from jobtape._jobs import summaries
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob
from jobtape._jobs.verdict_pages import default_name_of, element_of, label_of, plain_placement
from jobtape._schedulers import engine_named, scheduler_named, schedulers_with_history
from jobtape._schedulers.interface import DEADLINE_S, Engine, JobInfo
from jobtape._store.backends.interface import StoreMissing
from jobtape._system import host

FAILING = (FAILED, LOST)

_TITLE_CHARS = 200
_JOBS_NAMED = 3
_ASIDE_DEADLINE_S = 5.0
_OWN_LAUNCH = r"jobtape-(?:.+-\d+-[0-9a-f]{8}|doctor-[0-9a-f]{12}-\d)"
_SCRIPT_DEADLINE_S = 10.0
_UNTELLING_NAMES = ("wrap", "sbatch", "STDIN", "jobtape", "bash", "sh", "interactive")


class RecentJob(NamedTuple):
    """A job as a list shows it. `name` is what `why` takes, and `title` is its name at its scheduler or its command.

    It is either `stored`, or known only by the `elements` that its `scheduler` lists.
    """

    name: str
    title: str
    user: str
    status: JobStatus
    start_us: int
    spans_us: list[tuple[int, int]]
    stored: StoredJob | None = None
    scheduler: str = ""
    elements: Sequence[JobInfo] = ()

    @classmethod
    def of(cls, job: StoredJob) -> "RecentJob":
        origin = job.origin
        return cls(job.name, title_of(job), origin.user, job.status, origin.time_us, summaries.spans_us(job), job)

    @property
    def end_us(self) -> int:
        """When it was last seen to run."""
        return max((end for _, end in self.spans_us), default=self.start_us)

    @property
    def failures(self) -> int:
        """How many of its tasks have failed or been lost."""
        return sum(self.status.counts.get(state, 0) for state in FAILING)


def title_of(job: StoredJob) -> str:
    """Returns a job's name at its scheduler, or else its command. The store holds both masked."""
    origin = job.origin
    if isinstance(origin, Start) and (placement := plain_placement(origin)):
        name = origin.environment.get(scheduler_named(placement.scheduler).job_name_variable, "")
        if name and name not in _UNTELLING_NAMES:
            return _one_line(name)
    return _one_line(" ".join([*map(os.path.basename, origin.command[:1]), *origin.command[1:]]))


def command_of(job: StoredJob) -> str:
    """Returns a job's command, with the user's own script in place of the copy that a scheduler ran."""
    origin, words = job.origin, job.origin.command
    if isinstance(origin, Start) and (placement := plain_placement(origin)):
        scheduler = scheduler_named(placement.scheduler)
        own = (origin.script and origin.script.path) or origin.environment.get(scheduler.job_name_variable)
        if own and own not in _UNTELLING_NAMES and scheduler.script_copy_pattern:
            words = [own if re.fullmatch(scheduler.script_copy_pattern, word) else word for word in words]
    return shlex.join(words)


def script_of(job: RecentJob) -> str:
    """Returns the script of an unrecorded job, if its scheduler still has that."""
    with contextlib.suppress(Error):
        return "" if job.stored else engine_named(job.scheduler, _SCRIPT_DEADLINE_S).script_of(job.elements[0].id)
    return ""


def recent_job_json(job: RecentJob) -> dict[str, object]:
    listed = {
        "job": job.name,
        "user": job.user,
        "state": job.status.state,
        "start_time": summaries.rfc3339(job.start_us),
        "counts": job.status.counts,
        "no_driver": False,
        "confirmed": job.status.is_confirmed,
        "reason": None,
    }
    own = summaries.job_json(job.stored) if job.stored else listed
    return own | {"name": job.title, "recorded": bool(job.stored)}


class SchedulerLists:
    """Asks each scheduler that this host has for the user's jobs. `notify` is told what the answers lack."""

    def __init__(self, notify: Callable[[str], None], deadline_s: float = DEADLINE_S) -> None:
        self.is_complete = True
        """Whether every scheduler answered the last question."""
        self.notify, self._deadline_s = notify, deadline_s
        self._engines: dict[str, Engine | None] = {}
        self._used: set[str] = set()

    def expect(self, jobs: Iterable[StoredJob]) -> bool:
        """Notes the schedulers that jobs ran under, which are asked even if they do not seem to be set up here.

        Returns whether that adds one.
        """
        places = (tape.start.placement for job in jobs for tape in job.tapes[:1])
        new = {place.scheduler for place in places if place} - self._used
        self._used |= new
        return any((engine := self._engines.get(name)) and not engine.seems_set_up() for name in new)

    def since(self, time_us: int, is_whole: bool = False) -> list[RecentJob]:
        """Returns the jobs that had not ended by a time, less the launches of jobtape's own batches.

        An array has the elements that ended before then only if it `is_whole`, which may take another question.
        """
        self.is_complete = True
        found = collections.defaultdict(list)
        for scheduler in schedulers_with_history():
            for info in self._ask(scheduler.name, time_us, is_whole):
                found[scheduler.name, info.id].append(info)
        jobs = (listed_job(scheduler, elements) for (scheduler, _), elements in found.items())
        return [job for job in jobs if _reaches(job, time_us)]

    def _ask(self, name: str, time_us: int, is_whole: bool) -> list[JobInfo]:
        try:
            if name not in self._engines:
                self._engines[name] = engine_named(name, self._deadline_s)
            if not (engine := self._engines[name]) or not (name in self._used or engine.seems_set_up()):
                return []
            listed, gap = engine.jobs_since(time_us)
            jobs = [info for info in listed if not re.fullmatch(_OWN_LAUNCH, info.name)]
            jobs += _earlier_elements(engine, jobs, time_us) if is_whole else []
        except Refused:  # This host has no such scheduler.
            jobs, gap, self._engines[name] = [], None, None
        except Error as error:
            self.is_complete = False
            jobs, gap = [], f"cannot ask {scheduler_named(name).title}, so its unrecorded jobs are left out: {error}"
        if gap:
            self.notify(gap)
        return jobs


def _earlier_elements(engine: Engine, listed: list[JobInfo], time_us: int) -> list[JobInfo]:
    """Returns what a list lacks of the arrays that are older than its time. Those elements may be the failed ones."""
    going = (one for one in listed if one.array_index is not None and (one.report.end_us or time_us) >= time_us)
    ids = {one.id for one in going if (one.report.submit_us or 0) < time_us}
    known = {(one.id, one.array_index) for one in listed}
    found = engine.inquire(sorted(ids)) if ids else []
    return [one for one in found if one.id in ids and (one.id, one.array_index) not in known]


def jobs_since(catalog: Catalog, time_us: int, lists: SchedulerLists | None) -> list[RecentJob]:
    """Returns the user's jobs that had not ended by a time, newest first. An export's are all its own."""
    is_export = catalog.location.is_export
    # The lists come first, since a job's tapes come before its end is listed.
    listed = lists.since(time_us, is_whole=True) if lists and not is_export else []
    first_us = min([time_us, *(job.start_us for job in listed)])  # A script may run on for long after its last tape.
    try:
        recorded = list(catalog.recorded_jobs_since(first_us, None if is_export else host.user_name(), is_skimmed=True))
    except StoreMissing as error:  # Every job so far may have died before it could make the store.
        if not (lists and listed):
            raise
        lists.notify(str(error))
        recorded = []
    if lists and lists.expect(recorded):
        listed = lists.since(time_us, is_whole=True)
    ids = {(job.scheduler, job.elements[0].id) for job in listed}
    return joined(catalog, [job for job in recorded if _may_reach(job, time_us, ids)], listed, time_us)


def newer_failures(catalog: Catalog, last: StoredJob | None) -> str | None:
    """Names the jobs that failed and left no tape since the `last` recorded one began, or else in the last day.

    It also names the script that `last` ran in, if that failed where no tape shows it.
    """
    if catalog.location.is_export:
        return None
    lists, since_us = SchedulerLists(lambda _: None, _ASIDE_DEADLINE_S), now_us() - 86400 * SECOND_US
    if last:
        lists.expect([last])
        since_us = min((start for start, _ in summaries.spans_us(last)), default=last.origin.time_us)
        since_us -= since_us % SECOND_US  # Schedulers give whole seconds.
    from jobtape._schedulers import commands

    with commands.within(_ASIDE_DEADLINE_S):
        failed = [job for job in lists.since(since_us) if job.failures and job.spans_us]
    own = {label_of((*one[:2], None)) for tape in (last.tapes if last else ()) if (one := element_of(tape.start))}
    newer = [job for job in failed if job.start_us >= since_us or job.name in own]
    if newer and last:
        newer = unrecorded(newer, [last, *catalog.recorded_jobs_since(since_us, host.user_name(), is_skimmed=True)])
    script = next((job.name for job in newer if job.name in own), None)
    aside = script and f"its script failed outside what was recorded; to see why: jobtape why {script}"
    if not (newer := [job for job in newer if job.name not in own]):
        return aside
    newer.sort(key=lambda job: job.start_us, reverse=True)
    names = ", ".join(f"{job.name} ({job.title})" for job in newer[:_JOBS_NAMED]) + ", …" * (len(newer) > _JOBS_NAMED)
    count = count_of(len(newer), "newer job" if last else "job")
    note = f"{count} failed and left no tape: {names}; to see why: jobtape why {newer[0].name}"
    return f"{aside}; and {note}" if aside else note


def joined(catalog: Catalog, recorded: list[StoredJob], listed: list[RecentJob], time_us: int) -> list[RecentJob]:
    """Confirms recorded jobs, and adds what they do not account for of the jobs that schedulers list."""
    confirmed = list(catalog.confirmed(recorded, len(recorded)))
    # A job that only `redo` has stored has no name but its scheduler's.
    titles = {default_name_of((job.scheduler, job.elements[0].id, None)): job.title for job in listed}
    stored = (job._replace(title=job.title or titles.get(job.name, "")) for job in map(RecentJob.of, confirmed))
    jobs = [*(job for job in stored if _reaches(job, time_us)), *unrecorded(listed, confirmed)]
    return sorted(jobs, key=lambda job: job.start_us, reverse=True)


def unrecorded(listed: Iterable[RecentJob], recorded: Iterable[StoredJob]) -> list[RecentJob]:
    """Returns the listed jobs that left no tape, and those elements of the others whose failure no tape shows."""
    has_failed: dict[Element, bool] = collections.defaultdict(bool)
    for job in recorded:
        for tape in job.all_tapes:
            if place := tape.start.placement:
                is_well = job.state == SUCCEEDED if tape.start.launch else tape.state == SUCCEEDED
                has_failed[place.scheduler, place.job_id, place.array_index] |= not is_well
    taped, found = {element[:2] for element in has_failed}, []
    for one in listed:
        if (one.scheduler, one.elements[0].id) not in taped:
            found.append(one)
            continue
        failed = (info for info in one.elements if state_of(info.report) in FAILING)
        if rest := [info for info in failed if not has_failed[one.scheduler, info.id, info.array_index]]:
            found.append(listed_job(one.scheduler, rest))
    return found


def state_of(report: Report) -> str:
    if report.phase == ENDED:
        return states.unrecorded_state(report)
    return PENDING if report.phase == QUEUED else RUNNING


def listed_job(scheduler: str, elements: list[JobInfo]) -> RecentJob:
    from jobtape._secrets.detection import mask_command

    reports = [info.report for info in elements]
    counts = collections.Counter(map(state_of, reports))
    alike = [(TaskFacts([AttemptFacts(None, state)], is_queued=state == PENDING), counts[state]) for state in STATES]
    # No list has an array's size, and the scheduler may have forgotten an element that failed.
    is_in_doubt = elements[0].array_index is not None and counts.keys() == {SUCCEEDED}
    status = states.job_status((), None, [one for one in alike if one[1]], is_in_doubt=is_in_doubt)
    times = ((one.start_us, one.end_us if one.phase == ENDED else now_us()) for one in reports if one.phase != QUEUED)
    spans_us = [(start or end, end) for start, end in times if end]
    starts_us = [start for start, _ in spans_us] or [one.submit_us or now_us() for one in reports]
    title = _one_line(mask_command(["-c", elements[0].name], os.environ)[1])
    name = label_of((scheduler, elements[0].id, None))
    return RecentJob(name, title, host.user_name(), status, min(starts_us), spans_us, None, scheduler, elements)


def _reaches(job: RecentJob, time_us: int) -> bool:
    return not job.status.is_settled or job.end_us >= time_us or not (job.stored or job.spans_us)


def _may_reach(job: StoredJob, time_us: int, listed_ids: set[tuple[str, str]]) -> bool:
    """Tells whether a job is worth asking its scheduler about."""
    ids = {(place.scheduler, place.job_id) for tape in job.tapes if (place := tape.start.placement)}
    return not ids.isdisjoint(listed_ids) or _reaches(RecentJob.of(job), time_us)


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _TITLE_CHARS else line[: _TITLE_CHARS - 1] + "…"
