"""What schedulers have said of a job that jobtape did not submit, and which tapes that is about.

One page holds all of a job's verdicts, and is never changed. Whoever learns more writes a new page, and then deletes
the pages that it read.
"""

import functools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, names, records
from jobtape._format.launches import COMPLETED, ENDED, EXITED, REQUEUED, Element, Verdict
from jobtape._format.records import Placement, Record, Start
from jobtape._format.states import SchedulerEnd
from jobtape._schedulers import scheduler_named
from jobtape._store.backends.interface import Backend

_TRIES_WHILE_REPLACED = 5


class _Page(Record, frozen=True):
    verdicts: list[Verdict]


class Verdicts:
    """A snapshot of one job's verdicts, which is fetched when it is first needed."""

    def __init__(self, backend: Backend, job_key: str) -> None:
        self._backend = backend
        self._job_key = job_key
        self._pages_read: list[str] = []

    def __iter__(self) -> Iterator[Verdict]:
        return (verdict for runs in self._runs.values() for verdict in runs.values())

    def runs_of(self, element: Element | None) -> list[Verdict]:
        """Returns the verdict on each run of an element, newest first."""
        runs = self._runs.get(element, {}) if element else {}
        return [runs[number] for number in sorted(runs, reverse=True)]

    def on(self, start: Start) -> Verdict | None:
        return next((verdict for verdict in self.runs_of(element_of(start)) if is_about(verdict, start)), None)

    def end_of(self, start: Start) -> SchedulerEnd | None:
        if (verdict := self.on(start)) is None or verdict.report.phase != ENDED:
            return None
        return SchedulerEnd(verdict.report.end_us or verdict.time_us, verdict.report)

    def output_of(self, start: Start) -> bytes:
        verdict = self.on(start)
        return "".join(f"{line}\n" for line in (verdict.lines if verdict else ())).encode()

    def learn(self, verdicts: Iterable[Verdict]) -> bool:
        """Takes verdicts in, and tells whether any of them was news."""
        before = list(self)
        for verdict in verdicts:
            _add(self._runs, verdict)
        return list(self) != before

    def save(self) -> None:
        page = keys.verdict_page(self._job_key, names.new_id(now_us()))
        self._backend.put(page, [records.encode(_Page(list(self)))])
        self._backend.delete(self._pages_read)
        self._pages_read = [page]

    @functools.cached_property
    def _runs(self) -> dict[Element, dict[int, Verdict]]:
        runs: dict[Element, dict[int, Verdict]] = {}
        for _ in range(_TRIES_WHILE_REPLACED):
            pages = {one.key: self._backend.get(one.key) for one in self._backend.walk(keys.verdicts(self._job_key))}
            for key, data in pages.items():
                if page := records.decode(data, _Page):
                    self._pages_read.append(key)
                    for verdict in page.verdicts:
                        _add(runs, verdict)
            if None not in pages.values():
                break
        return runs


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
    names_the_host = new.report.host and not old.report.host
    return new.report.verdict in (old.report.verdict, EXITED, COMPLETED, REQUEUED) and not names_the_host
