"""The schedulers' verdicts that a job has in the store.

A page holds them all, and is never changed. Whoever learns more writes a new page, and then deletes those it read.
"""

import functools
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jobtape._base.units import now_us
from jobtape._format import keys, names, records
from jobtape._format.batches import LaunchEnd
from jobtape._format.launches import COMPLETED, ENDED, EXITED
from jobtape._format.records import Record, Start
from jobtape._format.verdicts import REQUEUED, Element, Verdict, element_of
from jobtape._store.backends.interface import Backend

_NO_LAUNCH = (0, 0)
_TRIES_WHILE_REPLACED = 5


class _Page(Record, frozen=True):
    verdicts: list[Verdict]


class Verdicts:
    """A snapshot, which is fetched when it is first needed."""

    def __init__(self, backend: Backend, job_key: str) -> None:
        self._backend = backend
        self._job_key = job_key
        self._pages_read: list[str] = []

    def __iter__(self) -> Iterator[Verdict]:
        return (verdict for runs in self._runs.values() for verdict in runs.values())

    def runs_of(self, element: Element | None) -> list[Verdict]:
        """The newest first."""
        runs = self._runs.get(element, {}) if element else {}
        return [runs[number] for number in sorted(runs, reverse=True)]

    def on(self, start: Start) -> Verdict | None:
        return next((verdict for verdict in self.runs_of(element_of(start)) if verdict.is_about(start)), None)

    def end_of(self, start: Start) -> LaunchEnd | None:
        if (verdict := self.on(start)) is None or verdict.report.phase != ENDED:
            return None
        return LaunchEnd(_NO_LAUNCH, verdict.report.end_us or verdict.time_us, verdict.report, bool(verdict.lines))

    def output_of(self, start: Start) -> bytes:
        verdict = self.on(start)
        return "".join(f"{line}\n" for line in (verdict.lines if verdict else ())).encode()

    def learn(self, verdicts: Iterable[Verdict]) -> bool:
        """Says whether any of it was news."""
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


def _add(runs: dict[Element, dict[int, Verdict]], new: Verdict) -> None:
    """A later answer wins, unless it is vaguer: accounting knows less than the queue, and output files get deleted."""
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
