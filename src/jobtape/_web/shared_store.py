"""The store as the server's threads share it. Answers are cached, so that many requests cost what one does."""

import collections
import contextlib
import copy
import functools
import itertools
import shlex
import threading
import time
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from jobtape._base.errors import Error, NotFound
from jobtape._base.text import say
from jobtape._base.units import SECOND_US
from jobtape._format import keys
from jobtape._format.names import LAST
from jobtape._format.records import PENDING, RUNNING, STATES, Start
from jobtape._format.states import task_state
from jobtape._jobs import summaries
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, natural_order
from jobtape._jobs.recent_jobs import command_of, title_of
from jobtape._jobs.refs import Ref, Selection, parse_ref
from jobtape._schedulers.ray import submission_id
from jobtape._store.listing import TapeLister
from jobtape._store.recent import RecentEntry
from jobtape._store.tape import StoredTape
from jobtape._web import limits

T = TypeVar("T")

_AGE_PER_COST = 10  # Keeping an answer fresh then takes about a tenth of a core.
_MOST_STALE_S = 20.0
_WORTH_WAITING_S = 0.3
_FRESH_S = 0.5
_ENDED_TAPE_FRESH_S = 10.0
_TEXT_FRESH_S = 5.0
_HURRIED_S = 0.4
_TEXT_CHARS_HELD = 64_000_000
_TAPES_HELD = 250_000
_JOBS_HELD = 500
_SUMMARIES_HELD = 2000
_OPEN_TAPES_HELD = 64
_JOBS_PER_QUESTION = 100


class _CachedValue(NamedTuple, Generic[T]):
    value: T
    cost_s: float
    made_at: float
    weight: int


class _Entry(Generic[T]):
    def __init__(self) -> None:
        self.making = threading.Lock()
        self.kept: _CachedValue[T] | None = None


class StaleCache(Generic[T]):
    """A cache that returns a slow value stale, and computes it again in the background. Errors are not cached."""

    def __init__(self, fresh_s: Callable[[T], float], capacity: int, weigh: Callable[[T], int] = lambda _: 1) -> None:
        self._fresh_s = fresh_s
        self._capacity = capacity
        self._weigh = weigh
        self._lock = threading.Lock()
        self._entries: dict[Hashable, _Entry[T]] = {}

    def get(self, key: Hashable, make: Callable[[T | None], T]) -> T:
        """Returns a recent answer, or makes one. `make` is given the answer before, if there was one."""
        with self._lock:
            entry = self._entries[key] = self._entries.pop(key, _Entry())
        if (kept := entry.kept) and kept.cost_s > _WORTH_WAITING_S:
            if not self._is_fresh(kept) and not entry.making.locked():
                threading.Thread(target=self._recompute_in_background, args=(key, entry, make), daemon=True).start()
            return kept.value
        return self._recompute(key, entry, make)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _is_fresh(self, kept: _CachedValue[T]) -> bool:
        earned_s = min(kept.cost_s * _AGE_PER_COST, _MOST_STALE_S)
        return time.monotonic() - kept.made_at < max(self._fresh_s(kept.value), earned_s)

    def _recompute(self, key: Hashable, entry: _Entry[T], make: Callable[[T | None], T]) -> T:
        with entry.making:
            if entry.kept and self._is_fresh(entry.kept):
                return entry.kept.value
            began = time.monotonic()
            try:
                value = make(entry.kept.value if entry.kept else None)
            except BaseException:
                self.forget(key)
                raise
            entry.kept = _CachedValue(value, time.monotonic() - began, time.monotonic(), self._weigh(value))
        self._evict(key)
        return value

    def _recompute_in_background(self, key: Hashable, entry: _Entry[T], make: Callable[[T | None], T]) -> None:
        # If it fails, the next request meets the error for itself.
        with contextlib.suppress(Error):
            self._recompute(key, entry, make)

    def _evict(self, spared: Hashable) -> None:
        with self._lock:
            weights = {key: entry.kept.weight for key, entry in self._entries.items() if entry.kept}
            excess = sum(weights.values()) - self._capacity
            for key, weight in weights.items():
                if excess <= 0:
                    return
                if key != spared:
                    del self._entries[key]
                    excess -= weight


class JobSnapshot:
    """A job at one moment, and what is worked out from it. A large batch's tasks are listed only as far as is asked."""

    def __init__(self, catalog: Catalog, job: StoredJob) -> None:
        self.catalog = catalog
        self.job = job
        self.summary: dict[str, Any] = summaries.job_json(job)
        has_ended = self.summary["state"] not in (PENDING, RUNNING)
        spans_us = summaries.spans_us(job)
        start_us = min((start for start, _ in spans_us), default=None)
        end_us = max((end for _, end in spans_us), default=job.origin.time_us)
        self.summary["running_from"] = start_us and summaries.rfc3339(start_us)
        self.summary["elapsed_s"] = start_us and max(0, end_us - start_us) / SECOND_US
        self.summary["end_time"] = summaries.rfc3339(end_us) if has_ended else None
        self.summary["name"] = title_of(job)
        self.summary["quiet_s"] = summaries.quiet_s(job.newest)
        self.summary["command"] = command_of(job)
        placement = job.origin.placement if isinstance(job.origin, Start) else None
        self.summary["ray_submission_id"] = submission_id(placement)

    @property
    def weight(self) -> int:
        """About how many tasks it holds in memory, once it has an overview."""
        return len(self.job.tasks) + (sum(self.summary["counts"].values()) // 10 if self.job.counted else 0)

    @functools.cached_property
    def version(self) -> str:
        """The version changes when an attempt begins, or anything changes its state."""
        job, counted = self.job, self.job.counted.facts if self.job.counted else []
        alike = collections.Counter[tuple[int, str, int]]()
        for task, count in counted:
            alike[task.place, task_state(task), len(task.attempts)] += count
        states = [task.state for task in job.tasks], [tape.state for tape in job.tapes], sorted(alike.items())
        return f"{zlib.crc32(msgspec.json.encode([self.summary['state'], self.summary['reason'], states])):08x}"

    def text(self) -> str:
        """Returns the commands and values of all its tasks, in small letters and each once, for a search."""
        texts = {shlex.join(tape.start.command) for tape in self.job.tapes}
        texts.update(f"{name}={value}" for task in summaries.task_rows(self.job) for name, value in task.values.items())
        return " ".join(texts).casefold()

    def tasks_from(self, first: int, states: Collection[str]) -> Iterator[tuple[int, summaries.TaskRow]]:
        """Yields the tasks from an index on, each with its index. If there are `states`, only those in one of them."""
        if states and not self.summary["counts"].keys() & states:
            return iter(())
        tasks = enumerate(summaries.task_rows(self.job, first), first)
        return ((index, task) for index, task in tasks if not states or task.state in states)

    @functools.cached_property
    def overview(self) -> dict[str, object]:
        """Every task and attempt, in columns of numbers, since there may be a great many."""
        tasks, origin_us = list(summaries.task_rows(self.job)), self.job.origin.time_us
        attempts = [attempt for task in tasks for attempt in task.attempts]
        hosts = {name: at for at, name in enumerate(sorted({one.host for one in attempts}, key=natural_order))}
        codes = {state: code for code, state in enumerate(STATES)}
        return {
            "version": self.version,
            "states": STATES,
            "hosts": list(hosts),
            "tasks": {
                "name": [task.name for task in tasks],
                "state": [codes.get(task.state, -1) for task in tasks],
                "attempts": [len(task.attempts) for task in tasks],
            },
            "attempts": {
                "state": [codes.get(one.state, -1) for one in attempts],
                "host": [hosts[one.host] for one in attempts],
                "start_ms": [(one.start_us - origin_us) // 1000 for one in attempts],
                "end_ms": [None if one.state == RUNNING else (one.end_us - origin_us) // 1000 for one in attempts],
            },
        }


class SharedStore:
    """Only if it `reads_files` may an answer quote the output of unrecorded jobs, which is outside the store."""

    def __init__(self, catalog: Catalog, reads_files: bool = False) -> None:
        self._catalog, self.reads_files = catalog, reads_files
        self._snapshots = StaleCache[JobSnapshot](
            lambda _: _FRESH_S, _TAPES_HELD, lambda one: one.weight + _TAPES_HELD // _JOBS_HELD
        )
        self._summaries = StaleCache[dict[str, Any]](lambda _: _FRESH_S, _SUMMARIES_HELD)
        self._tapes = StaleCache[StoredTape](lambda tape: _ENDED_TAPE_FRESH_S * tape.is_complete, _OPEN_TAPES_HELD)
        self._texts = StaleCache[str](lambda _: _TEXT_FRESH_S, _TEXT_CHARS_HELD, lambda text: len(text) + 1000)
        self._readers = ThreadPoolExecutor(limits.THREADS["list"])
        self._readings: dict[str, Future[dict[str, Any]]] = {}
        self._listed: set[str] = set()
        catalog.answers.asks_ahead = True

    def catalog(self) -> Catalog:
        """Returns a catalog for a single job's use, since a lister remembers one job's packs."""
        self._catalog.check()
        own = copy.copy(self._catalog)
        own.lister = TapeLister(own.backend, own.location.is_export, say)
        return own

    def snapshot(self, name: str) -> JobSnapshot:
        name = self.catalog().last_name() if name == LAST else name
        return self._snapshot(keys.key_of(name), lambda catalog: catalog.job(name))

    def whole(self, name: str) -> JobSnapshot:
        """Returns a snapshot that has every tape of a job."""
        job = (snapshot := self.snapshot(name)).job
        return self._snapshot(job.key, _removed, is_whole=True) if job.counted else snapshot

    def text_of(self, name: str) -> str:
        with contextlib.suppress(NotFound):
            return self._texts.get(name, lambda _: self._snapshot(keys.key_of(name), _removed).text())
        return ""

    def select(self, ref: Ref) -> Selection:
        return Selection(self.catalog(), ref)

    def tape(self, text: str) -> StoredTape:
        """Returns the caller's own copy of the one attempt that a REF names."""
        if not isinstance((ref := parse_ref(text)).attempt, str):
            return self.select(ref).only_tape()
        return self._tapes.get(ref, lambda known: _renewed(known) if known else self.select(ref).only_tape()).copy()

    def summaries(self, after: str = "", is_hurried: bool = False) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """Yields the newest jobs first, each with its place in that order. Those up to `after` are not read.

        If `is_hurried`, a job that is slow to read is None, and the reading goes on for the next request.
        """
        seen = set()
        for entry in self._recent(after, is_hurried):
            if entry.job_key not in seen and (place := ".".join(entry)) > after:
                with contextlib.suppress(NotFound):
                    yield place, (self._hurried_summary if is_hurried else self._summary)(entry.job_key)
            seen.add(entry.job_key)

    def forget(self, job_key: str) -> None:
        for is_whole in (False, True):
            self._snapshots.forget((job_key, is_whole))

    def _recent(self, after: str, is_hurried: bool) -> Iterator[RecentEntry]:
        """Yields the index's entries. Schedulers are asked in one go about each page's jobs that are new to us."""
        entries = self._catalog.recent()
        while page := list(itertools.islice(entries, _JOBS_PER_QUESTION)):
            unseen = (one for one in page if one.job_key not in self._listed and ".".join(one) > after)
            if new := [one for one in unseen if one.kind not in ("map", "executor")]:
                self._listed.update(one.job_key for one in new)
                catalog = self.catalog()
                asking = self._readers.submit(list, catalog.confirmed(catalog.recorded_jobs_of(new), len(new)))
                wait([asking], _HURRIED_S if is_hurried else None)
            yield from page

    def _summary(self, job_key: str) -> dict[str, Any]:
        return self._summaries.get(job_key, lambda _: self._snapshot(job_key, _removed).summary)

    def _hurried_summary(self, job_key: str) -> dict[str, Any] | None:
        if (reading := self._readings.get(job_key)) is None:
            reading = self._readings[job_key] = self._readers.submit(self._summary, job_key)
            reading.add_done_callback(lambda _: self._readings.pop(job_key, None))
        with contextlib.suppress(TimeoutError):
            return reading.result(_HURRIED_S)
        return None

    def _snapshot(self, job_key: str, otherwise: Callable[[Catalog], StoredJob], is_whole: bool = False) -> JobSnapshot:
        def load(before: JobSnapshot | None) -> JobSnapshot:
            catalog = before.catalog if before else self.catalog()
            ended = [tape for tape in before.job.tapes if tape.is_complete] if before else []
            job = (catalog.load if is_whole else catalog.skimmed_job)(job_key, known=ended)
            return JobSnapshot(catalog, job or otherwise(catalog))

        return self._snapshots.get((job_key, is_whole), load)


def _renewed(known: StoredTape) -> StoredTape:
    tape = known.copy()
    tape.refresh()
    return tape


def _removed(_: Catalog) -> StoredJob:
    raise NotFound("the job has been removed")
