"""Finds jobs and tapes in a store. Each answer comes from a fresh listing."""

import contextlib
import functools
import heapq
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from jobtape._base.errors import NotFound, Refused, StoreUnavailable, did_you_mean
from jobtape._base.settings import Location, Settings, default_store
from jobtape._base.text import say
from jobtape._base.units import SECOND_US, now_us
from jobtape._format import keys, records
from jobtape._format.launches import COMPLETED, ENDED, LAUNCH_FAILURE, Element
from jobtape._format.names import LAST, names_in_turn, time_of_id
from jobtape._format.records import FORMAT_VERSION, Start
from jobtape._jobs.job import StoredJob, assemble
from jobtape._jobs.missing_tapes import MissingTapes
from jobtape._jobs.scheduler_answers import FOLLOWERS_DEADLINE_S, LONGEST_PAUSE_S, Patience, SchedulerAnswers
from jobtape._jobs.summaries import last_seen_us
from jobtape._jobs.survey import Survey
from jobtape._jobs.verdict_pages import Verdicts, default_name_of, element_named, label_of, plain_placement
from jobtape._schedulers import scheduler_named, schedulers_with_history
from jobtape._spool.folder import TapeFolder
from jobtape._store.backends.connect import backend_for, check_format, create_if_absent
from jobtape._store.backends.interface import StoreMissing
from jobtape._store.listing import Listing, TapeLister
from jobtape._store.recent import ENTRIES_IN_A_PAGE, Index, RecentEntry, UnusablePage, UserIndex
from jobtape._store.tape import StoredTape
from jobtape._system import host

if TYPE_CHECKING:
    from jobtape._jobs.ledger import Ledger

T = TypeVar("T")
U = TypeVar("U")

_KINDS_THAT_ARE_LAST = ("run", "map", "watch")
_JOBS_TO_SUGGEST_FROM = 2000
_JOBS_SEARCHED_FOR_AN_ID = 100
_PARALLEL_REQUESTS = 16
_FEWEST_TASKS_SKIMMED = 500
_USERS_IN_A_SMALL_INDEX = 8
_ENTRIES_CHECKED_IN_A_FOLDER, _ENTRIES_CHECKED_IN_A_BUCKET = 65_536, 4096
_TAPES_WORTH_INDEXING = 16
_ID_MAY_BE_REUSED_US = 600 * SECOND_US  # It is longer than two hosts' clocks differ by.
_RETRY_STORE_AFTER_S = 10.0  # Without a pause, each read of a spooled tape would wait for a frozen store.


def open_catalog(store: str | os.PathLike[str] | None, credentials: str | None) -> "Catalog":
    """Opens the given store, or else the one that the settings name."""
    return Catalog(Settings(store=store, credentials=credentials).location())


class NotRecorded(NotFound):
    """A job has no tape, but its scheduler knows it. If it `has_ended`, no tape will come."""

    def __init__(self, message: str, has_ended: bool) -> None:
        super().__init__(message)
        self.has_ended = has_ended


class Catalog:
    """One store, as its readers see it. Jobs come with their schedulers' word, unless a method is for recorded ones."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.backend = backend_for(location)
        self.lister = TapeLister(self.backend, location.is_export, say)
        self.index = Index(self.backend)
        self._missing_tapes = MissingTapes(self.backend, self.index)
        # An export may be from another cluster, where other jobs had its ids.
        self.answers = SchedulerAnswers(may_ask=not location.is_export)
        self.shares_array: dict[tuple[str, str], tuple[int, bool]] = {}
        self._format = 0

    def check(self) -> bool:
        """Tells whether there is anything to read. The default store counts as empty until it is first written."""
        if not self._format:
            try:
                self._format = check_format(self.backend, self.location.url)
            except StoreMissing:
                if self.location.url != default_store():
                    raise
                return False
        return True

    def upgrade(self) -> None:
        """Raises an older store's format. Call it before writing a pack, which an older release would overlook."""
        if self.check() and 0 < self._format < FORMAT_VERSION:
            create_if_absent(self.backend, self.location.url)
            self._format = FORMAT_VERSION

    def jobs_not_all_well(self, at_once: int) -> Iterator[StoredJob]:
        """Yields what `skimmed_jobs` does, less the jobs that are known to have succeeded. Each costs one listing."""
        if not self.check():
            return
        with self._survey() as survey:

            def is_all_well(job_key: str) -> bool:
                known = survey.footprint(job_key)
                return bool(known and known.is_all_well and survey.is_current(job_key))

            others = (one for one in _first_of_each_job(survey.entries()) if not is_all_well(one.job_key))
            for job in self.confirmed(self.recorded_jobs_of(others, is_skimmed=True), at_once):
                survey.learn(job, is_confirmed=True)
                yield job

    def recorded_jobs_since(
        self, time_us: int, user: str | None = None, is_skimmed: bool = False
    ) -> Iterator[StoredJob]:
        """Yields jobs from the store alone, newest first, less those that are known to have ended before a time."""
        if not self.check():
            return
        with self._survey() as survey:
            entries = survey.entries_since(time_us)
            if user:
                entries = sorted(set(entries).intersection(survey.entries(keys.key_of(user))))
            for job in self.recorded_jobs_of(entries, is_skimmed):
                survey.learn(job)
                yield job

    @contextlib.contextmanager
    def _survey(self, users: list[UserIndex] | None = None) -> Iterator[Survey]:
        """Reads the whole index, and afterwards mends this user's, or stores what was learnt if that is much."""
        survey = Survey(self, users)
        try:
            yield survey
        finally:
            if self._format == FORMAT_VERSION and (survey.was_faulty or survey.tapes_learnt >= _TAPES_WORTH_INDEXING):
                with contextlib.suppress(StoreUnavailable, Refused):
                    survey.save(keys.key_of(host.user_name()))

    def recent_jobs(self, at_once: int = 1) -> Iterator[StoredJob]:
        """Yields jobs by their newest attempt, newest first."""
        return self.confirmed(self.recorded_jobs_of(self.recent()), at_once)

    def skimmed_jobs(self, at_once: int = 1) -> Iterator[StoredJob]:
        """Yields the same jobs with the same status, but leaves most of a large batch's tapes unread."""
        return self.confirmed(self.recorded_jobs_of(self.recent(), is_skimmed=True), at_once)

    def skimmed_job(self, job_key: str, known: Iterable[StoredTape] = ()) -> StoredJob | None:
        """Returns what `load` does, but only counts most of a large batch's tasks."""
        return self._skim(job_key, known) or self.load(job_key, known=known)

    def skimmed_recorded(self, job_key: str) -> StoredJob | None:
        """Returns what `skimmed_job` does, from the store alone."""
        return self._skim(job_key) or self.load_recorded(job_key)

    def whole(self, job: StoredJob) -> StoredJob:
        """Reads the rest of a job that was skimmed."""
        return (job.counted and self.load(job.key, known=job.tapes)) or job

    def confirmed(self, recorded: Iterable[StoredJob], at_once: int) -> Iterator[StoredJob]:
        """Adds the schedulers' word to jobs, with one question for each `at_once` of them."""
        jobs = iter(recorded)
        while True:
            listed_us = now_us()
            if not (some := list(itertools.islice(jobs, at_once))):
                return
            yield from self._confirm(some, listed_us)

    def recent_names(self) -> Iterator[str]:
        return self._names_of(self.recent())

    def name_of(self, job_key: str) -> str:
        """Returns a job's name, from one record if it can. A job that has gone goes by its key."""
        return self._name_in_batch(job_key) or self._name_in_any_tape(job_key) or job_key

    def last_name(self) -> str:
        user = host.user_name()
        entries = (
            entry
            for entry in self.recent(None if self.location.is_export else user)
            if entry.kind in _KINDS_THAT_ARE_LAST
        )
        if name := next(self._names_of(entries), None):
            return name
        raise NotFound(f"no such job: {user} has not run one yet in {self.location.url}")

    def job(self, name: str, is_followed: bool = False) -> StoredJob:
        name = self.last_name() if name == LAST else name
        if job := self.load(keys.key_of(name)):
            return job
        if keys.is_key(name) and (job := self.load(name)) and job.name == name:  # Its true name is damaged.
            return job
        self.ask_about_unrecorded(name, is_followed)
        hint = did_you_mean(name, self._names_like(name)) or f" in {self.location.url}"
        raise NotFound(f"no such job: {name!r}{hint}")

    def ask_about_unrecorded(self, name: str, is_followed: bool) -> None:
        """Raises NotRecorded if a name that no tape has is that of a job or an element that a scheduler knows."""
        if not (element := element_named(name)):
            return
        (prefix, job_id, index), title = element, scheduler_named(element[0]).title
        patience = Patience(LONGEST_PAUSE_S, FOLLOWERS_DEADLINE_S) if is_followed else self.answers.usual_patience
        if not (answer := self.answers.get(prefix, [job_id], patience).get(job_id)) or not answer.inquiries:
            return
        reports = [inquiry.report for inquiry in answer.inquiries if index in (None, inquiry.array_index)]
        if going := [report for report in reports if report.phase != ENDED]:
            raise NotRecorded(f"{name} has recorded nothing yet: {title} says {going[0].text}", False)
        job = self.load_recorded(keys.key_of(default_name_of(element)))
        if job and (index is None or any(task.is_of(element) for task in job.tasks)):
            return  # Its tape came while we were asking.
        if not reports:
            raise NotRecorded(f"{name} has no tape here, and {title} lists no such element of job {job_id}", True)
        worst = next((report for report in reports if report.verdict != COMPLETED), reports[0])
        alike = sum(report.text == worst.text for report in reports)
        text = worst.text + (f", in {alike} of {len(reports)} elements" if alike < len(reports) else "")
        how = "cannot start" if worst.verdict == LAUNCH_FAILURE else "has ended"
        advice = f"to see why: jobtape why {label_of(element)}"
        raise NotRecorded(f"{name} {how} ({text}), and has no tape here; {advice}", True)

    def newest_name_of(self, element: Element) -> str:
        """Returns the default name of the newest job that has had a scheduler's id.

        Raises NotRecorded if the scheduler has since given the id to a job that has no tape here.
        """
        name = base = default_name_of(element)
        for candidate in names_in_turn(base) if self.check() else ():
            if not any(self.backend.walk(keys.job(keys.key_of(candidate)))):
                break
            name = candidate
        job = self.load_recorded(keys.key_of(name))
        last_us = max(map(last_seen_us, job.tapes), default=now_us()) if job else now_us()
        if now_us() > last_us + _ID_MAY_BE_REUSED_US:
            answer = self.answers.get(element[0], [element[1]], self.answers.usual_patience).get(element[1])
            reports = [inquiry.report for inquiry in answer.inquiries] if answer else []
            if reports and all((one.submit_us or 0) > last_us + _ID_MAY_BE_REUSED_US for one in reports):
                has_ended = all(one.phase == ENDED for one in reports)
                if not any(one.restarts for one in reports):  # A requeue resets the time of submission.
                    problem = f"{name} is an older job of that id, and {label_of(element)} has recorded nothing"
                    raise NotRecorded(f"{problem}: {reports[0].text}", has_ended)
        return name

    def job_with(self, attempt_id: str) -> StoredJob:
        before = (entry for entry in self.recent() if entry.time_us <= time_of_id(attempt_id))
        for job in itertools.islice(self.recorded_jobs_of(before), _JOBS_SEARCHED_FOR_AN_ID):
            if any(keys.id_in(tape.prefix) == attempt_id for tape in job.all_tapes):
                return self.load(job.key, known=job.all_tapes) or job
        raise NotFound(
            f"no such attempt: @{attempt_id}; if it is of an old batch, name its job, as in JOB@{attempt_id}"
        )

    def load(
        self, job_key: str, task_key: str | None = None, known: Iterable[StoredTape] = (), is_followed: bool = False
    ) -> StoredJob | None:
        """Returns a job, or just one of its tasks. Tapes that are `known` are used again, and not refreshed."""
        listed_us, job = now_us(), self.load_recorded(job_key, task_key, known)
        return job and next(self._confirm([job], listed_us, task_key, is_followed))

    def _confirm(
        self, jobs: list[StoredJob], listed_us: int, task_key: str | None = None, is_followed: bool = False
    ) -> Iterator[StoredJob]:
        if not any(plain_placement(tape.start) for job in jobs if not job.ledger for tape in job.tapes):
            return iter(jobs)
        from jobtape._jobs.confirmation import confirm

        def reload(job: StoredJob) -> StoredJob | None:
            return self.load_recorded(job.key, task_key, [tape for tape in job.tapes if tape.is_complete])

        return confirm(self, jobs, listed_us, reload, task_key is None, is_followed)

    def load_recorded(
        self, job_key: str, task_key: str | None = None, known: Iterable[StoredTape] = ()
    ) -> StoredJob | None:
        """Returns what `load` does, from the store alone."""
        if not self.check():
            return None
        job = self._load(job_key, task_key, known)
        if not job or not any(task.has_vanished for task in job.tasks):
            return job
        if self.location.is_export:  # It has only the attempts that were asked for.
            tasks = (
                task._replace(ledger=None) if task.has_vanished and not task.is_outdated else task for task in job.tasks
            )
            return job._replace(tasks=[task for task in tasks if task.ledger or task.attempts])
        # The batch may have finished since we listed it. So ask that first this time.
        ledger = self.ledger(job_key)
        return self._load(job_key, task_key, job.tapes, ledger if ledger.is_finished else None)

    def _load(
        self, job_key: str, task_key: str | None, known: Iterable[StoredTape], ledger: "Ledger | None" = None
    ) -> StoredJob | None:
        tapes = {tape.prefix: tape for tape in known}
        listings, removals = self.lister.tapes_and_removals(job_key, task_key)
        found = self._tapes_reusing(tapes, listings)
        may_be_batch = any(tape.start.launch for tape in found) if found else task_key is None
        ledger = ledger or (self.ledger(job_key) if may_be_batch else None)
        for removal in removals:
            if ledger and ledger.batch and removal.batch == ledger.batch.id:
                ledger = None
            elif ledger and removal.halt:
                ledger.schedule.apply(removal.halt)
        if not (ledger and ledger.batch) and not removals and not self.location.is_export:
            found += self._overlooked(job_key, task_key, found)
            ledger = ledger if any(tape.start.launch for tape in found) else None
        if not found and not (ledger and ledger.batch):
            return None
        return assemble(job_key, found, ledger, Verdicts(self.backend, job_key), is_whole=task_key is None)

    def _overlooked(self, job_key: str, task_key: str | None, found: list[StoredTape]) -> list[StoredTape]:
        """Returns the tapes that the index has besides those found. Each has just come or moved, or else is lost."""
        if not (missing := self._missing_tapes.among(job_key, task_key, found)):
            return []
        listings, removals = self.lister.tapes_and_removals(job_key, task_key)
        late = self.tapes({prefix: listings[prefix] for prefix in missing if prefix in listings})
        lost = {} if removals else {prefix: one for prefix, one in missing.items() if prefix not in listings}
        return [*late, *self._missing_tapes.stand_ins(job_key, lost, [*found, *late])]

    def _skim(self, job_key: str, known: Iterable[StoredTape] = ()) -> StoredJob | None:
        """Loads a large batch, and only counts most of its tasks. Returns None for a job that must be read whole."""
        if self.location.is_export or not self.check() or not (batch := (ledger := self.ledger(job_key)).batch):
            return None
        from jobtape._format.batches import EXECUTOR

        if batch.size < _FEWEST_TASKS_SKIMMED and batch.kind != EXECUTOR:
            return None
        from jobtape._jobs.task_counts import PackFronts, count

        read = functools.partial(self._tapes_reusing, {tape.prefix: tape for tape in known})
        _ = ledger.claim  # If this says that it has finished, the listings that follow have every tape.
        loose = read(self.lister.loose_tapes(job_key))
        counted = count(PackFronts(self.lister, ledger, self._map), ledger, loose, read)
        if counted is None or self.lister.removals(job_key):
            return None
        return assemble(job_key, counted.tapes, ledger, Verdicts(self.backend, job_key), True, counted)

    def _tapes_reusing(self, known: dict[str, StoredTape], listings: dict[str, Listing]) -> list[StoredTape]:
        """Returns a tape for each listing, and reads only those that are not `known` by their prefixes."""
        new = self.tapes({prefix: listing for prefix, listing in listings.items() if prefix not in known})
        return [*(known[prefix] for prefix in listings if prefix in known), *new]

    def _map(self, function: Callable[[T], U], items: list[T]) -> list[U]:
        """Calls a function that reads the store for each item, side by side if the store is remote."""
        if not self.location.is_remote or len(items) < 2:
            return list(map(function, items))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(function, items))

    def tape(self, prefix: str, listing: Listing) -> StoredTape:
        return StoredTape(prefix, listing, functools.partial(self.lister.tape, prefix), self.store_time_us)

    def tapes(self, listings: dict[str, Listing]) -> list[StoredTape]:
        tapes = [self.tape(prefix, listing) for prefix, listing in listings.items()]
        if self.location.is_remote and len(tapes) > 1:
            self._map(lambda tape: (tape.start, tape.outcome), tapes)
        return tapes

    def ledger(self, job_key: str) -> "Ledger":
        from jobtape._jobs.ledger import Ledger

        return Ledger(self.backend, job_key, self.store_time_us)

    def own_tape(self, start: Start) -> StoredTape:
        """Returns a tape that this process recorded. If it never reached the store, it is read from the spool."""
        prefix = keys.tape(start.job, start.task, start.id)
        unshipped, failed_at = Listing(self.backend, {}), 0.0

        def list_again() -> Listing:
            nonlocal failed_at
            if time.monotonic() > failed_at + _RETRY_STORE_AFTER_S or not TapeFolder(start.spool or "").is_whole():
                with contextlib.suppress(StoreUnavailable):
                    return self.lister.tape(prefix)
                failed_at = time.monotonic()
            return unshipped

        with contextlib.suppress(StoreUnavailable):
            job = self.load_recorded(keys.key_of(start.job), keys.key_of(start.task))
            if tape := next((tape for tape in job.tapes if tape.prefix == prefix), None) if job else None:
                return tape
        failed_at = time.monotonic()
        tape = StoredTape.unshipped(self.backend, start, list_again)
        if not (tape.spool and tape.spool.is_whole()):
            self.backend.get(keys.FORMAT)
            raise NotFound(f"{start.ref} is neither in the store nor in the spool")
        return tape

    def recent(self, user: str | None = None) -> Iterator[RecentEntry]:
        """Yields one user's entries or everybody's, newest first. The first few are cheap, however many there are.

        A small, damaged or incomplete index is mended first. So is any other, by whoever reads to its end.
        """
        if not self.check():
            return
        user_key, user_keys = user and keys.key_of(user), self.index.user_keys()
        has_few_users = len(user_keys) <= _USERS_IN_A_SMALL_INDEX
        users = [self.index.of(key) for key in user_keys if has_few_users or user_key in (None, key)]
        seen = set()
        if not has_few_users or sum(one.size for one in users) >= ENTRIES_IN_A_PAGE:
            with contextlib.suppress(UnusablePage):
                own = [one for one in users if user_key in (None, one.user_key)]
                if not (has_few_users and self._lacks_a_job(users)):
                    for entry in heapq.merge(*(one.newest_first() for one in own)):
                        seen.add(entry)
                        yield entry
            users = []
        with self._survey(users) as survey:
            entries = survey.entries(user_key)
        yield from (entry for entry in entries if entry not in seen)

    def _lacks_a_job(self, users: list[UserIndex]) -> bool:
        """Tells whether the store has a job that the index lacks, unless that would take many requests to find out."""
        most = _ENTRIES_CHECKED_IN_A_BUCKET if self.location.is_remote else _ENTRIES_CHECKED_IN_A_FOLDER
        if sum(one.size for one in users) > most:
            return False
        lacking = set(self.lister.job_keys())
        lacking.difference_update(*(some for one in users for some in one.job_keys()))
        return bool(lacking)

    def store_time_us(self) -> int:
        return now_us() + self._clock_offset_us

    @functools.cached_property
    def _clock_offset_us(self) -> int:
        """Measures how far the store's clock is ahead of ours. A reader who may not write trusts its own."""
        folder = keys.probe(os.urandom(8).hex())
        with contextlib.suppress(StoreUnavailable):
            self.backend.put(folder + "clock", [])
            offsets = [entry.modified_us - now_us() for entry in self.backend.walk(folder)]
            self.backend.delete([folder + "clock"])
            return sum(offsets)
        return 0

    def recorded_jobs_of(self, entries: Iterable[RecentEntry], is_skimmed: bool = False) -> Iterator[StoredJob]:
        """Yields jobs from the store alone. Each is read only when it is reached."""
        for entry in _first_of_each_job(entries):
            with contextlib.suppress(NotFound):  # It is being removed.
                skimmed = self._skim(entry.job_key) if is_skimmed and entry.kind == "map" else None
                if job := skimmed or self.load_recorded(entry.job_key):
                    yield job

    def _names_of(self, entries: Iterable[RecentEntry]) -> Iterator[str]:
        """Reads each job's name from one record. The whole job is read only if that fails."""
        for entry in _first_of_each_job(entries):
            name = (self._name_in_batch if entry.kind == "map" else self._name_in_any_tape)(entry.job_key)
            if name and keys.key_of(name) == entry.job_key:
                yield name
            else:
                yield from (job.name for job in self.recorded_jobs_of([entry]))

    def _name_in_batch(self, job_key: str) -> str | None:
        return batch.job if (batch := self.ledger(job_key).batch) else None

    def _name_in_any_tape(self, job_key: str) -> str | None:
        packs = sorted(self.lister.packs(job_key), key=lambda pack: pack.size)
        if packed := packs and self.lister.in_pack(packs[0]):
            return self.tape(*next(iter(packed.items()))).start.job
        key = next((one.key for one in self.backend.walk(keys.tasks(job_key)) if one.key.endswith(keys.START)), None)
        start = records.decode(self.backend.get(key), Start) if key else None
        return start.job if start else None

    def _names_like(self, name: str) -> list[str]:
        """Returns names to suggest for a typo. It compares the slugs in keys first, since a name costs a read."""
        import difflib

        for typed in (f"{scheduler.name}-{name}" for scheduler in schedulers_with_history()):
            if (element := element_named(typed)) and self.load_recorded(keys.key_of(default_name_of(element))):
                return [typed]
        slug = keys.slug_of(keys.key_of(name))
        entries = list(itertools.islice(_first_of_each_job(self.recent()), _JOBS_TO_SUGGEST_FROM))
        slugs = {entry: keys.slug_of(entry.job_key) for entry in entries}
        near = set(difflib.get_close_matches(slug, set(slugs.values())))
        likely = [entry for entry, other in slugs.items() if other in near or (slug and slug in other)]
        return [LAST, *self._names_of(likely[:6])]


def _first_of_each_job(entries: Iterable[RecentEntry]) -> Iterator[RecentEntry]:
    seen = set()
    for entry in entries:
        if entry.job_key not in seen:
            seen.add(entry.job_key)
            yield entry
