"""A job's tasks as its table lists them: narrowed, in order, and with the columns that `ls --pick` would add."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from jobtape._format.records import FAILED, LOST, RUNNING
from jobtape._jobs import summaries
from jobtape._jobs.summaries import TaskRow
from jobtape._reading.results import Result, columns_of, picker_for, results_of
from jobtape._web import limits
from jobtape._web.shared_store import JobSnapshot, StaleCache

_FRESH_S = 0.5
_ROWS_HELD = 250_000
_ROWS_PER_LIST = _ROWS_HELD // 64


class TaskChoice(NamedTuple):
    """Which tasks to list, and how. `words` are in small letters."""

    states: tuple[str, ...]
    host: str | None
    words: tuple[str, ...]
    picks: tuple[str, ...]
    sort: tuple[str, ...]


class TaskLists:
    def __init__(self) -> None:
        self._lists = StaleCache[list[TaskRow]](lambda _: _FRESH_S, _ROWS_HELD, lambda rows: len(rows) + _ROWS_PER_LIST)

    def page(self, snapshot: JobSnapshot, choice: TaskChoice, first: int, count: int) -> dict[str, object]:
        """Only a list that has an order of its own needs every task."""
        picker = picker_for(choice.picks, limits.PICKED_BYTES)
        if choice.host or choice.words or choice.sort:
            ordered = self._lists.get(
                (snapshot.job.key, snapshot.version, choice), lambda _: _ordered(snapshot, choice)
            )
            wanted: Iterator[tuple[int, TaskRow]] = enumerate(ordered[first : first + count + 1], first)
        else:
            wanted = snapshot.tasks_from(first, choice.states)
        tasks = [task for _, task in itertools.islice(wanted, count)]
        shown = [_as_on(choice.host, task) for task in tasks]
        results = results_of(snapshot.catalog, snapshot.job, shown, picker)
        return {
            "tasks": [
                task_json(task)
                | ({"picked": picked} if picker else {})
                | ({"on_host": there.attempts[-1].number} if choice.host else {})
                for task, (there, picked) in zip(tasks, results, strict=True)
            ],
            "columns": _columns_json(results, picker.columns if picker else []),
            "next": next((str(index) for index, _ in wanted), None),
        }


def task_json(task: TaskRow) -> dict[str, object]:
    return summaries.task_json(task) | {"attempts": list(map(attempt_json, task.attempts))}


def attempt_json(attempt: summaries.AttemptRow) -> dict[str, object]:
    return {
        "attempt": attempt.number,
        "id": attempt.id,
        "state": attempt.state,
        "host": attempt.host,
        "start_time": summaries.rfc3339(attempt.start_us),
        "end_time": None if attempt.state == RUNNING else summaries.rfc3339(attempt.end_us),
        "ending": attempt.ending,
    }


def has_all(words: Iterable[str], *texts: str) -> bool:
    text = " ".join(texts).casefold()
    return all(word in text for word in words)


def _ordered(snapshot: JobSnapshot, choice: TaskChoice) -> list[TaskRow]:
    """A host's failures come first, and so do exact matches, unless there is a column to sort by."""
    ranked = []
    for task in summaries.task_rows(snapshot.job):
        shown = _as_on(choice.host, task)
        is_wanted = (shown.attempts or not choice.host) and (not choice.states or shown.state in choice.states)
        if is_wanted and (distance := _distance(choice.words, task)) is not None:
            ranked.append((distance, not (choice.host and shown.state in (FAILED, LOST)), shown, task))
    ranked.sort(key=lambda one: one[:2])
    whole = {id(shown): task for *_, shown, task in ranked}
    # Output is read here only if the order depends on it.
    picker = picker_for(choice.picks, limits.PICKED_BYTES)
    names = {name.removeprefix("-").lower() for name in choice.sort}
    picker = picker if picker and names & set(map(str.lower, picker.columns)) else None
    results = results_of(snapshot.catalog, snapshot.job, (shown for *_, shown, _ in ranked), picker, choice.sort)
    return [whole[id(shown)] for shown, _ in results]


def _as_on(host: str | None, task: TaskRow) -> TaskRow:
    """Returns a task as its last failure on a host left it, or else its last attempt there."""
    there = [one for one in task.attempts if one.host == host]
    last = max(there, key=lambda one: (one.state in (FAILED, LOST), one.number), default=None)
    if not host or (last and last is task.attempts[-1]):
        return task
    return replace(task, state=last.state, reason=None, attempts=[last]) if last else replace(task, attempts=[])


def _distance(words: tuple[str, ...], task: TaskRow) -> int | None:
    """Returns 0 if the words are the task's name, 1 if each is a whole value, and 2 if each occurs at all."""
    if not words or " ".join(words) == task.name.casefold():
        return 0
    pairs = [f"{name}={value}" for name, value in task.values.items()]
    # A column's name alone would match every task.
    if not all(has_all([word], task.name, *(pairs if "=" in word else task.values.values())) for word in words):
        return None
    return 1 if set(words) <= set(map(str.casefold, (task.name, *task.values.values(), *pairs))) else 2


def _columns_json(results: list[Result], picked: list[str]) -> list[dict[str, str]]:
    """Returns each column's name, where its cells come from, and what `sort` calls it."""
    names = list(columns_of(results, picked))
    added = [("values", name) for name in dict.fromkeys(name for task, _ in results for name in task.values)]
    added += [("picked", name) for name in picked]
    own = [("task", name.lstrip("_")) for name in names[: len(names) - len(added)]]
    return [{"name": name, "of": of, "sort": sort} for (of, name), sort in zip(own + added, names, strict=True)]
