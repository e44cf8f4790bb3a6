"""Works out what a `map` that is run again under its job's name must run. It writes nothing.

A task keeps its place, and so its name and its `{#}`, for as long as the job lasts. Commands and values are compared
unmasked and in memory, so no hash of them is stored.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jobtape._base.errors import Refused
from jobtape._base.settings import Location, Settings
from jobtape._base.units import count_of
from jobtape._batch.attempt_index import AttemptIndex, launched
from jobtape._batch.commands.template import TemplateValues
from jobtape._batch.commands.values import Values, task_name
from jobtape._batch.private.folder import ROWS_PER_PART, PrivateFolder
from jobtape._batch.private.manifest import BatchOptions, Manifest
from jobtape._format import names, states
from jobtape._format.records import MAX_TASKS, SUCCEEDED
from jobtape._inputs.spec import CacheSpec, Input, parse_inputs
from jobtape._jobs.ledger import Ledger

KIND = "map"


class Request(NamedTuple):
    """What `map` was asked to run. `values` have the names that a new job would get, and `name` is their template."""

    manifest: Manifest
    options: BatchOptions
    values: Values
    name: str | None = None

    @property
    def has_own_names(self) -> bool:
        """Whether its tasks' names are free of their places."""
        return self.manifest.array is not None if self.name is None else "{#}" not in self.name


class Replan(NamedTuple):
    """`places` and `names` have an item for each of the request's rows, and the next three are lists of places.

    `unchecked` counts the successes that are kept though a staged input of theirs could not be compared.
    """

    places: list[int]
    names: list[str]
    new: list[int]
    changed: list[int]
    unsuccessful: list[int]
    dropped: int
    unchecked: int

    @property
    def wanted(self) -> set[int]:
        return {*self.new, *self.changed, *self.unsuccessful}

    def summary(self, job: str) -> Iterator[str]:
        counts = f"{len(self.new):,} new, {len(self.changed):,} changed, {len(self.unsuccessful):,} not yet successful"
        kept = len(self.places) - len(self.wanted)
        yield f"{job}: {counts}; {kept:,} already succeeded" + f", {self.dropped:,} removed" * bool(self.dropped)
        if kept:
            yield "compared each task's command, folder, --setup and staged inputs, but not the contents of other files"
        if self.unchecked:
            tasks = count_of(self.unchecked, "task")
            yield f"cannot tell whether the staged inputs of {tasks} have changed, so they count as unchanged"


def check_is_map(ledger: Ledger, job: str) -> None:
    if not ledger.batch or ledger.batch.kind != KIND:
        raise Refused(f"the job {job} exists, and `map` did not make it; choose another name")


def still_running(job: str) -> Refused:
    return Refused(f"{job} is still running; wait for it, or stop it")


def replan(request: Request, ledger: Ledger, private: PrivateFolder, index: AttemptIndex, location: Location) -> Replan:
    """Compares a request with a job that is at rest, and whose attempts are all in `index`."""
    schedule, rows, now = ledger.schedule, request.values.rows, _Recipe(request.manifest)
    before = {edition: _Edition(edition, ledger, private) for edition in sorted(schedule.editions, reverse=True)}
    known = _match_names(request, ledger) if request.has_own_names else _match_values(request, list(before.values()))
    setup_of = functools.cache(lambda number: private.options(schedule.submissions[number].round).setup)
    places, new, changed, unsuccessful = list[int](), list[int](), list[int](), list[int]()
    kept: dict[int, list[str]] = {}
    for row, place in zip(rows, known, strict=True):
        if place is None:
            new.append(place := schedule.size + len(new))
        elif not (earlier := before[schedule.edition_of(place)]).recipe.is_like(earlier.rows[place], now, row, place):
            changed.append(place)
        elif not _has_succeeded(place, ledger, index):
            unsuccessful.append(place)
        elif setup_of(launched(index.of(place)[-1]).submission) != request.options.setup:
            changed.append(place)
        else:
            kept[place] = row
        places.append(place)
    if schedule.size + len(new) > MAX_TASKS:
        raise Refused(f"with its removed tasks the job would have over {MAX_TASKS:,}; choose another name")
    verdicts = _compare_inputs(request.manifest, kept, index, location) if request.manifest.sources else {}
    changed += [place for place, is_same in verdicts.items() if is_same is False]
    dropped, unchecked = len(before[schedule.edition].rows.keys() - places), list(verdicts.values()).count(None)
    return Replan(places, _names(request, places, ledger), new, changed, unsuccessful, dropped, unchecked)


class _Recipe:
    """Tells what a manifest makes of a row."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._command = manifest, manifest.command()
        self._sources = [manifest.template(source) for source in manifest.sources]
        self._inputs = {name: f"\0{name}" for name in (source.partition("=")[0] for source in manifest.sources)}
        self._unpacked = len(manifest.options.get("archive", ()))
        rules = manifest.is_shell, manifest.columns, manifest.has_escapes, manifest.is_grid, manifest.array is None
        self._templates = manifest.words, manifest.sources, self._unpacked, manifest.folder, rules

    def is_like(self, row: list[str], other: "_Recipe", others_row: list[str], place: int) -> bool:
        is_same = row == others_row and self._templates == other._templates
        return is_same or self._filled(row, place) == other._filled(others_row, place)

    def _filled(self, row: list[str], place: int) -> object:
        filling, array_index = TemplateValues(place + 1, row, self._inputs), self._manifest.array and row
        sources = [source.fill(filling) for source in self._sources]
        return self._command.essence(filling), sources, self._unpacked, self._manifest.folder, array_index


class _Edition:
    """The tasks that were last listed in one edition, with their rows by place."""

    def __init__(self, number: int, ledger: Ledger, private: PrivateFolder) -> None:
        manifest, schedule = private.manifest(number), ledger.schedule
        self.recipe, self.columns = _Recipe(manifest), manifest.columns or []
        part = functools.cache(lambda first: private.rows(first, number))
        places = (place for place in range(schedule.size) if schedule.edition_of(place) == number)
        self.rows = {place: part(place - place % ROWS_PER_PART)[place % ROWS_PER_PART] for place in places}


def _match_names(request: Request, ledger: Ledger) -> list[int | None]:
    place_of = {ledger.name_of(place): place for place in range(ledger.schedule.size)}
    return [place_of.get(name) for name in request.values.names or ()]


def _match_values(request: Request, editions: Sequence[_Edition]) -> list[int | None]:
    """Gives each row the first free task with its values. A column that only one side has does not count."""
    rows, columns = request.values.rows, request.values.columns
    places: list[int | None] = [None] * len(rows)
    for edition in editions:
        shared = [] if columns == edition.columns else [name for name in columns if name in edition.columns]
        theirs, ours = ([some.index(name) for name in shared] for some in (edition.columns, columns))
        free = collections.defaultdict(list)
        for place, row in reversed(edition.rows.items()):
            free[_cells(row, theirs)].append(place)
        for at, row in enumerate(rows):
            if places[at] is None and (alike := free.get(_cells(row, ours))):
                places[at] = alike.pop()
    return places


def _cells(row: list[str], columns: list[int]) -> tuple[str, ...]:
    return tuple(row[at] for at in columns) if columns else tuple(row)


def _has_succeeded(place: int, ledger: Ledger, index: AttemptIndex) -> bool:
    if not (attempts := index.of(place)) or attempts[-1].state != SUCCEEDED:
        return False
    facts = states.TaskFacts(index.facts(place), ledger.facts, place)
    return states.task_state(facts) == SUCCEEDED and not states.is_owed_attempt(facts)


def _names(request: Request, places: list[int], ledger: Ledger) -> list[str]:
    """Returns each row's name. A new task's is made with its number in the job, and is no other task's."""
    if request.has_own_names:
        return request.values.names or []
    earlier = [ledger.name_of(place) for place in range(ledger.schedule.size)]
    found, taken = [earlier[place] if place < len(earlier) else "" for place in places], set(earlier)
    new = [at for at, place in enumerate(places) if place >= len(earlier)]
    template = request.manifest.template(request.name or "{#}")
    for at, row in zip(new, request.manifest.masked_rows([request.values.rows[at] for at in new])[0], strict=True):
        stem = task_name(template, places[at] + 1, row)
        found[at] = next(itertools.filterfalse(taken.__contains__, names.names_in_turn(stem)))
        taken.add(found[at])
    return found


def _compare_inputs(
    manifest: Manifest, rows: dict[int, list[str]], index: AttemptIndex, location: Location
) -> dict[int, bool | None]:
    """Tells whether each task's inputs are as it staged them, or None if that cannot be told from here."""
    from jobtape._inputs.fetching import present_stamps

    typed = parse_inputs(manifest.options.get("input", ()), manifest.options.get("archive", ()))
    template = functools.cache(manifest.template)

    def unpinned(place: int) -> list[Input]:
        filling = TemplateValues(place + 1, rows[place])
        filled = (one.filled(lambda text: template(text).fill(filling)).filled(str) for one in typed)
        return [one for one in filled if not one.sha256]

    inputs = {place: unpinned(place) for place in rows}
    cache = CacheSpec(Settings(cache=manifest.options.get("cache")).cache(), None, location.credentials)
    stamps = present_stamps({one for own in inputs.values() for one in own}, cache)
    verdicts: dict[int, bool | None] = {}
    for place, own in inputs.items():
        staged = {one.name: one.stamp for one in index.tape(index.of(place)[-1]).status.vitals.inputs} if own else {}
        pairs = [(staged.get(one.name), stamps[one]) for one in own]
        has_changed = any(then and now and then != now for then, now in pairs)
        verdicts[place] = False if has_changed else all(map(all, pairs)) or None
    return verdicts
