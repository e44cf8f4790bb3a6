"""A job's tasks as a table of results, with columns picked from their output, for `ls`, Python and the viewer."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jobtape._base.errors import InvalidArgument, did_you_mean
from jobtape._base.text import NUMBER, say
from jobtape._base.units import SECOND_US
from jobtape._format import keys
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, natural_order
from jobtape._jobs.summaries import TaskRow
from jobtape._store.backends.interface import Entry
from jobtape._store.listing import TapeLister
from jobtape._store.tape import StoredTape

if TYPE_CHECKING:
    from jobtape._reading.search.picks import Picked, Picker

Cell = str | int | float | None

_NUMBER = re.compile(rf"{NUMBER}|[-+]?inf(?:inity)?\b", re.IGNORECASE)
_TAPES_PER_SHARE = 32
_TAPES_WORTH_A_WHOLE_PACK = 16
_TRIES_WHILE_PACKING = 5
_OF_THE_LAST_ATTEMPT: dict[str, Callable[[TaskRow], Cell]] = {
    "attempt": lambda task: task.attempts[-1].number,
    "host": lambda task: task.attempts[-1].host,
    "elapsed": lambda task: round(max(0, task.attempts[-1].end_us - task.attempts[-1].start_us) / SECOND_US, 3),
}


class Result(NamedTuple):
    """A task, and what was picked from its newest attempt."""

    task: TaskRow
    picked: "Picked"


Column = Callable[[Result], Cell]


def picker_for(patterns: Sequence[str], max_bytes: int | None = None) -> "Picker | None":
    """Compiles the patterns, if there are any. Only the last `max_bytes` of each stream will be read, if given."""
    if not patterns:
        return None
    from jobtape._reading.search.picks import Picker

    return Picker(patterns, max_bytes)


def results_of(
    catalog: Catalog,
    job: StoredJob,
    tasks: Iterable[TaskRow],
    picker: "Picker | None",
    sort: Sequence[str] = (),
    limit: int | None = None,
) -> list[Result]:
    """Returns the first results of some of a job's tasks, in the order of the `sort` columns.

    Output is read only for the tasks that are returned, unless the order depends on it.
    """
    nothing: Picked = dict.fromkeys(picker.columns if picker else ())
    results = [Result(task, nothing) for task in (tasks if sort else itertools.islice(tasks, limit))]
    # This sort also refuses an unknown column, before any output is read.
    results = in_order(results, sort)
    is_by_output = any(name.removeprefix("-").lower() in map(str.lower, nothing) for name in sort)
    results = results if is_by_output else results[:limit]
    if picker:
        found = _pick(catalog, job, {task.attempts[-1].id for task, _ in results if task.attempts}, picker)
        results = [
            Result(task, found.get(task.attempts[-1].id, nothing) if task.attempts else nothing) for task, _ in results
        ]
    return in_order(results, sort)[:limit] if is_by_output else results


def columns_of(results: Sequence[Result], picked_names: Iterable[str]) -> dict[str, Column]:
    """Returns the columns by their names: the task's own, its values, and then what was picked.

    A name stays with the last column that has it. An earlier one gets an underscore in front.
    """
    own: list[tuple[str, Column]] = [("task", lambda one: one.task.name), ("state", lambda one: one.task.state)]
    own += [(name, _if_tried(cell)) for name, cell in _OF_THE_LAST_ATTEMPT.items()]
    own.append(("end", lambda one: one.task.reason or (one.task.attempts[-1].ending if one.task.attempts else None)))
    own += [(name, _value(name)) for name in dict.fromkeys(name for one in results for name in one.task.values)]
    own += [(name, _picked(name)) for name in picked_names]
    columns: dict[str, Column] = {}
    for name, column in reversed(own):
        while name in columns:
            name = f"_{name}"
        columns[name] = column
    return dict(reversed(columns.items()))


def in_order(results: Sequence[Result], sort: Sequence[str]) -> list[Result]:
    """Sorts by each column in turn, and backwards by one that has a minus in front.

    Numbers come first, then other text, and then empty cells, whichever the direction. Ties keep their order.
    """
    ordered, columns = list(results), columns_of(results, results[0].picked) if sort and results else {}
    for text in reversed(sort) if results else ():
        column = _column_named(text.removeprefix("-"), columns)
        kinds: tuple[list[tuple[Any, Result]], ...] = [], [], []
        for result in ordered:
            kind, key = _sort_key(column(result))
            kinds[kind].append((key, result))
        is_reversed = text.startswith("-")
        ordered = [one for kind in kinds for _, one in sorted(kind, key=lambda pair: pair[0], reverse=is_reversed)]
    return ordered


def _column_named(name: str, columns: dict[str, Column]) -> Column:
    folded = {other.lower(): column for other, column in columns.items()}
    if column := columns.get(name) or folded.get(name.lower()):
        return column
    if name.lower() == "values":  # `ls` shows them all under this heading.
        return lambda one: " ".join(one.task.values.values())
    hint = did_you_mean(name, list(columns)) or f"; there are {', '.join(columns)}"
    raise InvalidArgument(f"no such column to sort by: {name!r}{hint}")


def _sort_key(cell: Cell) -> tuple[int, object]:
    """Text that begins with a number, such as `91%` or `0.5,`, counts as that number."""
    if cell is None or cell == "":
        return 2, 0
    if not isinstance(cell, str):
        return 0, cell
    if not (number := _NUMBER.match(text := cell.strip())):
        return 1, natural_order(text)
    whole = int(number[0]) if number[0].isdecimal() and len(number[0]) < 100 else float(number[0])
    return 0, (whole, natural_order(text[number.end() :]) if number.end() < len(text) else [])


def _if_tried(cell: Callable[[TaskRow], Cell]) -> Column:
    return lambda one: cell(one.task) if one.task.attempts else None


def _value(name: str) -> Column:
    return lambda one: one.task.values.get(name)


def _picked(name: str) -> Column:
    return lambda one: one.picked[name]


def _pick(catalog: Catalog, job: StoredJob, attempt_ids: set[str], picker: "Picker") -> "dict[str, Picked]":
    """Picks from some attempts, on all cores. Those that were only counted are read a pack at a time."""
    from jobtape._reading.search.matches import chain_map
    from jobtape._store.backends.zip_file import ArchiveBackend

    def from_tapes(tapes: list[StoredTape]) -> "Iterator[list[tuple[str, Picked]]]":
        yield [(tape.start.id, picker.pick(tape.copy())) for tape in tapes]

    def from_pack(pack: Entry) -> "Iterator[list[tuple[str, Picked]]]":
        lister = TapeLister(catalog.backend, False, say)  # The catalog's would keep every pack's listing.
        summaries = lister.summaries_in(pack)
        if summaries is None or any(summary.id in wanted for summary in summaries):
            listings = [one for one in (lister.in_pack(pack) or {}).items() if keys.id_in(one[0]) in wanted]
            if len(listings) >= _TAPES_WORTH_A_WHOLE_PACK and isinstance(listings[0][1].backend, ArchiveBackend):
                listings[0][1].backend.load()
            yield [(keys.id_in(prefix), picker.pick(catalog.tape(prefix, listing))) for prefix, listing in listings]

    read = [tape for tape in job.newest if tape.start.id in attempt_ids]
    size = max(1, min(_TAPES_PER_SHARE, len(read) // 8))
    shares = [read[at : at + size] for at in range(0, len(read), size)]
    found = dict(itertools.chain.from_iterable(chain_map(from_tapes, shares)))
    seen: set[Entry] = set()
    for _ in range(_TRIES_WHILE_PACKING):  # A running batch joins its packs.
        if not (wanted := attempt_ids - found.keys()):
            break
        packs = [pack for pack in catalog.lister.packs(job.key) if pack not in seen]
        seen.update(packs)
        found.update(itertools.chain.from_iterable(chain_map(from_pack, packs)))
    return found
