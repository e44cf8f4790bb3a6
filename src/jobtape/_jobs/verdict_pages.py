"""What schedulers have said of a job that jobtape did not submit, and which tapes that is about.

One page holds all of a job's verdicts, and is never changed. Whoever learns more writes a new page, and then deletes
the pages that it read. The records of the job's reruns lie beside them, and are found by the same listing.
"""

import functools
import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, names, records
from jobtape._format.launches import COMPLETED, ENDED, EXITED, REQUEUED, SUSPENDED, Element, Verdict
from jobtape._format.records import Placement, Record, Start
from jobtape._format.reruns import Rerun
from jobtape._format.states import SchedulerEnd
from jobtape._jobs.scheduler_answers import JOB_ID
from jobtape._schedulers import launch_output, scheduler_named
from jobtape._store.backends.interface import Backend

_TRIES_WHILE_REPLACED = 5
_LINES_KEPT = 10


class _Page(Record, frozen=True):
    verdicts: list[Verdict]


class Verdicts:
    """A snapshot of one job's verdicts, which is fetched when it is first needed, unless there is no store yet."""

    def __init__(self, backend: Backend, job_key: str, has_store: bool = True) -> None:
        self._backend, self._has_store = backend, has_store
        self._job_key = job_key
        self._pages_read: list[str] = []
        self._rerun_keys: list[str] = []
        self._going: dict[Element, Verdict] = {}

    def __iter__(self) -> Iterator[Verdict]:
        return (verdict for runs in self._runs.values() for verdict in runs.values())

    def runs_of(self, element: Element | None) -> list[Verdict]:
        """Returns the verdict on each run of an element, newest first."""
        runs = self._runs.get(element, {}) if element else {}
        return [runs[number] for number in sorted(runs, reverse=True)]

    def last_run(self, element: Element) -> Verdict | None:
        return next(iter(self.runs_of(element)), None)

    @property
    def rerun_count(self) -> int:
        """How many reruns the job has had, with any whose record is damaged."""
        _ = self._runs
        return len(self._rerun_keys)

    @functools.cached_property
    def reruns(self) -> list[Rerun]:
        """The job's reruns, oldest first."""
        found = (records.decode(self._backend.get(key), Rerun) for key in self._rerun_keys) if self.rerun_count else ()
        return list(filter(None, found))

    def first_of(self, element: Element) -> Element:
        """Returns the element that this one is a rerun of, or else itself."""
        reruns = (one for one in self.reruns if one.scheduler == element[0] and element[1] in one.jobs)
        return next(((element[0], one.of, element[2]) for one in reruns), element)

    def latest_of(self, element: Element) -> Element:
        """Returns the latest rerun of an element, or else itself."""
        return self._latest.get(self.first_of(element), element)

    @functools.cached_property
    def _latest(self) -> dict[Element, Element]:
        return {
            (rerun.scheduler, rerun.of, index): (rerun.scheduler, job_id, index)
            for rerun in self.reruns
            for job_id, indices in rerun.jobs.items()
            for index in indices or (None,)
        }

    def going(self) -> list[Verdict]:
        """Returns what has just been learnt of runs that have not ended. A stored verdict on one may be stale."""
        return list(self._going.values())

    def is_suspended(self, start: Start) -> bool:
        verdict = self._going.get(element) if (element := element_of(start)) else None
        return verdict is not None and verdict.report.reason == SUSPENDED and is_about(verdict, start)

    def on(self, start: Start) -> Verdict | None:
        return next((verdict for verdict in self.runs_of(element_of(start)) if is_about(verdict, start)), None)

    def scheduler_end_of(self, start: Start) -> SchedulerEnd | None:
        if (verdict := self.on(start)) is None or verdict.report.phase != ENDED:
            return None
        return SchedulerEnd(verdict.report.end_us or verdict.time_us, verdict.report)

    def output_of(self, start: Start) -> bytes:
        """Returns the scheduler's own lines. Until a verdict has them, they come from the file that the tape names."""
        if (verdict := self.on(start)) and (verdict.lines or verdict.report.phase == ENDED):
            lines = verdict.lines
        else:
            placement = plain_placement(start)
            lines = own_lines(placement.scheduler, [placement.output]) if placement and placement.output else ()
        return "".join(f"{line}\n" for line in lines).encode()

    def learn(self, verdicts: Iterable[Verdict]) -> bool:
        """Takes verdicts in, and tells whether they are worth storing: they show a new run, or how one ended."""

        def lasting() -> list[object]:
            return [one if one.report.phase == ENDED else one.element for one in self]

        before, last_runs = lasting(), dict[Element, int]()
        for verdict in verdicts:
            _add(self._runs, verdict)
            last_runs[verdict.element] = max(verdict.report.restarts, last_runs.get(verdict.element, 0))
            if verdict.report.phase != ENDED:
                self._going[verdict.element] = verdict
        for element, last in last_runs.items():
            if not scheduler_named(element[0]).counts_restarts:
                # The count is our own, and may have taken a run that was just ending for a further one.
                runs = self._runs[element].items()
                self._runs[element] = {run: one for run, one in runs if run <= last or one.report.phase == ENDED}
        return lasting() != before

    def as_page(self) -> tuple[str, bytes]:
        """Returns the key and the bytes of a new page that holds them all."""
        return keys.verdict_page(self._job_key, names.new_id(now_us())), records.encode(_Page(list(self)))

    def save(self) -> None:
        page, data = self.as_page()
        self._backend.put(page, [data])
        self._backend.delete(self._pages_read)
        self._pages_read = [page]

    @functools.cached_property
    def _runs(self) -> dict[Element, dict[int, Verdict]]:
        runs: dict[Element, dict[int, Verdict]] = {}
        for _ in range(_TRIES_WHILE_REPLACED if self._has_store else 0):
            folder = keys.job(self._job_key)
            listed = [folder + name for name in self._backend.names(folder)]
            found = list(filter(keys.is_verdict_page, listed))
            self._rerun_keys = sorted(filter(keys.is_rerun, listed))
            if (older := keys.format_1_verdicts(self._job_key)) in listed:
                found += [entry.key for entry in self._backend.walk(older)]
            pages = {key: self._backend.get(key) for key in found}
            for key, data in pages.items():
                if page := records.decode(data, _Page):
                    self._pages_read.append(key)
                    for verdict in page.verdicts:
                        _add(runs, verdict)
            if None not in pages.values():
                break
        return runs


def own_lines(scheduler: str, paths: Iterable[str]) -> tuple[str, ...]:
    """Returns the last lines that a scheduler itself wrote in a job's output files."""
    pattern = scheduler_named(scheduler).own_line_pattern
    output = launch_output.output_tail(paths) if pattern else ""
    lines = [found[0] for found in re.finditer(rf"(?m)^(?:{pattern}).{{0,300}}", output)] if output else []
    return tuple(lines[-_LINES_KEPT:])


def plain_placement(start: Start) -> Placement | None:
    """Returns a tape's place in a job that jobtape did not submit, if its scheduler can be asked about that job."""
    placement = start.placement
    return placement if placement and not start.launch and scheduler_named(placement.scheduler).has_history else None


def element_of(start: Start) -> Element | None:
    placement = plain_placement(start)
    return (placement.scheduler, placement.job_id, placement.array_index) if placement else None


def label_of(element: Element) -> str:
    """Returns the element's name as `why` takes it."""
    scheduler, job_id, index = element
    return f"{scheduler}:{job_id if index is None else scheduler_named(scheduler).element_id(job_id, index)}"


def element_named(name: str) -> Element | None:
    """Reads `slurm:5` or `slurm-5`, and an array's element such as `slurm:5_3`, `lsf:5[3]` or `sge:5.3`."""
    if not (found := re.fullmatch(rf"([a-z]+)([:-])({JOB_ID})(?:[_.[]([0-9]{{1,9}})]?)?", name)):
        return None
    element = scheduler, job_id, index = found[1], found[3], int(found[4]) if found[4] else None
    if not scheduler_named(scheduler).has_history or (found[2] == "-" and "." in name):
        return None  # `sge-5.2` is the default name of the second job that had the id 5.
    spellings = label_of(element), f"{scheduler}:{job_id}_{index}"
    return element if name.replace("-", ":") in spellings else None


def default_name_of(element: Element) -> str:
    """Returns the default name of the job that holds an element's tapes."""
    return names.default_job("", Placement(*element[:2]))


def is_about(verdict: Verdict, start: Start) -> bool:
    """Tells whether a tape of the verdict's element is of that run. Ids come round again, and clusters share them."""
    report, placement = verdict.report, start.placement
    if placement is None:
        return False
    if scheduler_named(verdict.scheduler).counts_restarts:
        is_same_run = placement.restarts == report.restarts
    else:
        is_same_run = not (report.host and placement.nodes) or report.host in placement.nodes.split(",")
    return is_same_run and spans(verdict, start.time_us)


def spans(verdict: Verdict, time_us: int) -> bool:
    """Tells whether a time lies between the submission and the end of the verdict's job."""
    report, slack_us = verdict.report, scheduler_named(verdict.scheduler).clock_slack_s * SECOND_US
    return (report.submit_us or time_us) - slack_us <= time_us <= (report.end_us or time_us) + slack_us


def _add(runs: dict[Element, dict[int, Verdict]], new: Verdict) -> None:
    """Adds a verdict. A later one wins unless it is vaguer, since accounting knows less than the queue did."""
    of_element = runs.setdefault(new.element, {})
    old = of_element.get(new.report.restarts)
    is_same_end = old and old.report.phase == new.report.phase == ENDED and not _is_another_run(old, new)
    if old and (old.report == new.report or (is_same_end and _adds_nothing(old, new))):
        new = replace(old, lines=new.lines or old.lines, is_final=old.is_final or new.is_final)
    of_element[new.report.restarts] = new


def _is_another_run(old: Verdict, new: Verdict) -> bool:
    return bool(old.report.start_us and new.report.start_us and old.report.start_us != new.report.start_us)


def _adds_nothing(old: Verdict, new: Verdict) -> bool:
    if old.report.verdict is None:
        return new.report.verdict is None
    names_the_host = new.report.host and not old.report.host
    return new.report.verdict in (old.report.verdict, EXITED, COMPLETED, REQUEUED, None) and not names_the_host
