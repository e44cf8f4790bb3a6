"""The routes that answer with one JSON document. Each runs on a thread."""

import heapq
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

import jobtape
from jobtape._api.tape import Tape
from jobtape._base.errors import InvalidArgument
from jobtape._base.units import MIB, SECOND_US, now_us, parse_duration
from jobtape._batch.host_survey import failures_on, node_json, survey
from jobtape._diagnosis import tapes
from jobtape._diagnosis.diagnosis import diagnose
from jobtape._diagnosis.findings import Evidence, explain, summary_of
from jobtape._diagnosis.good_runs import GoodRuns
from jobtape._diagnosis.review import review_json, review_since
from jobtape._diagnosis.rules import Rulebook, load_rules
from jobtape._diagnosis.targets import MAX_BYTES_PER_LOG
from jobtape._format import hangs
from jobtape._format.records import RUNNING
from jobtape._jobs import stacks, summaries, usage
from jobtape._jobs.job import StoredJob, StoredTask
from jobtape._jobs.refs import Ref, parse_ref
from jobtape._jobs.verdict_pages import element_named
from jobtape._reading.marks import marks_of
from jobtape._store.tape import StoredTape
from jobtape._web import limits
from jobtape._web.guards import Query
from jobtape._web.pager import Pager
from jobtape._web.shared_store import JobSnapshot, SharedStore, StaleCache
from jobtape._web.task_lists import TaskChoice, TaskLists, attempt_json, has_all

_SURVEY_FRESH_S = 2.0
_REVIEW_FRESH_S = 30.0  # Each one asks the schedulers.
_ANSWERS_HELD = 64
_LEAST_BYTES_PER_LOG = 4 * MIB


class Route(NamedTuple):
    answer: Callable[[Query], object]
    threads: str
    parameters: str = ""


class JsonRoutes:
    """`store_flag` goes into the commands that findings suggest, so that they find the same store."""

    def __init__(self, store: SharedStore, store_flag: str) -> None:
        self._store = store
        self._store_flag = store_flag
        self._findings = StaleCache[tuple[object, object]](lambda _: 0, _ANSWERS_HELD)
        self._surveys = StaleCache[object](lambda _: _SURVEY_FRESH_S, _ANSWERS_HELD)
        self._reviews = StaleCache[object](lambda _: _REVIEW_FRESH_S, _ANSWERS_HELD)
        self._task_lists = TaskLists()
        self.routes = {
            "server": Route(self._server, "read"),
            "jobs": Route(self._jobs, "list", "state q after limit hurry"),
            "review": Route(self._review, "diagnose", "since"),
            "job": Route(self._job, "list", "job"),
            "tasks": Route(self._tasks, "list", "job state host q pick sort after limit"),
            "overview": Route(self._overview, "list", "job"),
            "nodes": Route(self._nodes, "list", "job"),
            "failures": Route(self._failures, "diagnose", "host"),
            "findings": Route(self._findings_json, "diagnose", "ref max_bytes"),
            "usage": Route(self._usage, "diagnose", "job"),
            "stacks": Route(self._stacks, "list", "ref"),
            "tape": Route(self._tape, "read", "ref"),
            "read": Route(self._read, "read", "ref stream cursor max_bytes"),
            "lines": Route(self._lines, "read", "ref stream after before in cursor time_us offset limit q regex"),
            "search": Route(self._search, "search", "ref stream q regex from backward limit"),
        }

    def _server(self, _: Query) -> object:
        return {"version": jobtape.__version__, "store": self._store.catalog().location.url}

    def _jobs(self, query: Query) -> object:
        """Returns a page of jobs. It is cut short if few jobs match and many have to be read."""
        states, words, count = query.states(), query.words(), query.limit(50, limits.JOBS_PER_PAGE)
        jobs: list[dict[str, Any]] = []
        reached, unread, deadline = None, 0, math.inf
        for place, job in self._store.summaries(query.text("after") or "", query.flag("hurry")):
            if len(jobs) == count or time.monotonic() > deadline:
                return {"jobs": jobs, "next": reached, "unread": unread}
            reached, deadline = place, min(deadline, time.monotonic() + limits.SECONDS_PER_SCAN)
            if job is None:
                unread += 1
            elif (not states or job["state"] in states) and self._is_found(words, job):
                jobs.append(job)
        return {"jobs": jobs, "next": None, "unread": unread}

    def _is_found(self, words: tuple[str, ...], job: dict[str, Any]) -> bool:
        texts = job["job"], job["name"], job["user"], job["command"]
        return has_all(words, *texts) or has_all(words, *texts, self._store.text_of(job["job"]))

    def _review(self, query: Query) -> object:
        since_s = parse_duration(query.text("since") or "3d")

        def review(_: object) -> object:
            notes: list[str] = []
            time_us = max(0, now_us() - int(since_s * SECOND_US))
            found = review_since(
                self._store.catalog(), time_us, notes.append, self._store_flag, self._store.reads_files
            )
            return review_json(found) | {"notes": notes}

        return self._reviews.get(since_s, review)

    def _job(self, query: Query) -> object:
        snapshot = self._snapshot(query)
        marks = marks_of(snapshot.catalog, snapshot.job.name)
        return snapshot.summary | {"marks": list(map(summaries.mark_json, marks)), "version": snapshot.version}

    def _tasks(self, query: Query) -> object:
        choice = TaskChoice(
            tuple(query.states()), query.text("host"), query.words(), *map(query.texts, ("pick", "sort"))
        )
        first, count = query.number("after") or 0, query.limit(100, limits.TASKS_PER_PAGE)
        return self._task_lists.page(self._snapshot(query), choice, first, count)

    def _overview(self, query: Query) -> object:
        return self._snapshot(query).overview

    def _nodes(self, query: Query) -> object:
        def nodes(_: object) -> object:
            job = self._snapshot(query).job if query.text("job") else None
            return {"nodes": list(map(node_json, survey(self._store.catalog(), job)))}

        return self._surveys.get(query.text("job"), nodes)

    def _failures(self, query: Query) -> object:
        def failures(_: object) -> object:
            found, rulebook = list(failures_on(self._store.catalog(), host)), load_rules()
            newest = heapq.nlargest(limits.FAILURES_PER_HOST, found, key=lambda tape: tape.start.time_us)
            return {"failures": [_failure_json(tape, rulebook) for tape in newest], "count": len(found)}

        return self._surveys.get(("failures", host := query.required("host")), failures)

    def _usage(self, query: Query) -> object:
        name = query.required("job")
        return self._surveys.get(("usage", name), lambda _: _usage_of(self._store.whole(name).job))

    def _stacks(self, query: Query) -> object:
        ref = parse_ref(query.required("ref"))

        def look(_: object) -> object:
            return _stacks_of(
                self._store.select(ref).newest if _is_part(ref) else self._store.snapshot(ref.job).job.newest
            )

        return self._surveys.get(("stacks", ref), look)

    def _findings_json(self, query: Query) -> object:
        ref = parse_ref(query.required("ref"))
        max_bytes = query.limit(MAX_BYTES_PER_LOG, MAX_BYTES_PER_LOG, "max_bytes")
        if ref.attempt:
            # This refuses one that is not there, and finds a bare id's job. Whether it was recovered needs the others.
            ref = self._store.select(ref).ref
        if not _is_part(ref):
            skimmed = self._store.snapshot(ref.job).job
            if skimmed.has_only_successes and not _hung(skimmed):
                return {"findings": [], "stale": False}
        job = (self._store.select(ref._replace(attempt=None)) if _is_part(ref) else self._store.whole(ref.job)).job
        # Only another ending, or a hang, can change the findings.
        ended = (tape for tape in job.tapes if tape.state != RUNNING)
        endings = hash((*((tape.prefix, tape.state, tape.is_complete) for tape in ended), *_hung(job)))

        def find(known: tuple[object, object] | None) -> tuple[object, object]:
            if known and known[0] == endings:
                return known
            good_runs = GoodRuns(self._store.catalog(), {} if _is_part(ref) else {job.key: job})
            return endings, _findings_of(job, ref.attempt, max_bytes, self._store_flag, good_runs)

        basis, findings = self._findings.get((ref, max_bytes), find)
        return {"findings": findings, "stale": basis != endings}

    def _tape(self, query: Query) -> object:
        ref = parse_ref(query.required("ref"))
        tape = self._store.tape(str(ref))
        selection = self._store.select(ref._replace(job=tape.start.job, task=tape.start.task, attempt=None))
        task = selection.job.tasks[0]
        tape = next((one for one in task.attempts if one.prefix == tape.prefix), tape)
        ready = tape.status.ready
        return summaries.attempt_json(tape) | {
            "ref": f"{selection.job.name}/{task.name}@{tape.start.id}",
            "job": selection.job.name,
            "task": task.name,
            "values": tape.start.values,
            "ending": summaries.ending(tape),
            "quiet_s": summaries.quiet_s([tape]),
            "ready_cursors": ready and ready.cursors,
            "marks": list(map(summaries.mark_json, marks_of(selection.catalog, selection.job.name))),
            "attempts": list(map(attempt_json, summaries.task_row(task).attempts)),
        }

    def _read(self, query: Query) -> object:
        stored = self._store.tape(query.required("ref"))
        max_bytes = query.limit(MIB, limits.READ_BYTES, "max_bytes")
        return Tape(lambda: stored).read(query.stream(stored), query.number("cursor") or 0, max_bytes)

    def _lines(self, query: Query) -> object:
        if sum(query.text(name) is not None for name in ("after", "before", "cursor", "time_us", "offset")) > 1:
            raise InvalidArgument("give just one of after, before, cursor, time_us and offset")
        tape, count = self._store.tape(query.required("ref")), query.limit(200, limits.LINES_PER_PAGE)
        streams, pattern = query.streams(tape), query.pattern(text) if (text := query.text("q")) else None
        pager = Pager(tape, streams)
        if after := query.position("after", streams):
            return pager.page(pager.after(pager.clamp(after), count), pattern)
        if (cursor := query.number("cursor")) is not None:
            if (stream := query.text("in") or streams[0]) not in streams:
                raise InvalidArgument(f"in must be one of {', '.join(streams)}, not {stream!r}")
            middle = pager.at_cursor(stream, cursor)
        elif (time_us := query.number("time_us")) is not None:
            middle = pager.at_time(time_us)
        elif (offset := query.number("offset")) is not None:
            middle = pager.at_offset(offset)
        else:
            before = pager.clamp(query.position("before", streams) or pager.settled)
            return pager.page(pager.before(before, count), pattern)
        around = pager.before(middle, count // 2).then(pager.after(middle, count - count // 2))
        return pager.page(around, pattern) | {"middle": middle}

    def _search(self, query: Query) -> object:
        tape, pattern = self._store.tape(query.required("ref")), query.pattern(query.required("q"))
        streams, count = query.streams(tape), query.limit(100, limits.MATCHES_PER_PAGE)
        start = query.position("from", streams)
        return Pager(tape, streams).search(pattern, start, query.flag("backward"), count)

    def _snapshot(self, query: Query) -> JobSnapshot:
        return self._store.snapshot(query.required("job"))


def _is_part(ref: Ref) -> bool:
    return bool(ref.task or ref.attempt or element_named(ref.job))


def _hung(job: StoredJob) -> list[int]:
    """Returns the time of each look that shows a hang."""
    return [stall.look.time_us for stall in stacks.stalls_in(job.newest) if stall.conclusion.is_hung]


def _usage_of(job: StoredJob) -> dict[str, object]:
    """Returns what `usage --json` does, with each task's own figures in columns."""
    tasks = usage.task_usages(job.newest)
    whole = usage.job_usage(tasks)
    each = {name: [getattr(task, name) for task in tasks] for name in ("task", "memory_bytes", "elapsed_s", "cores")}
    each["gpu_percent"] = [[gpu.mean_percent for gpu in task.gpus] for task in tasks]
    return msgspec.structs.asdict(whole) | {"options": usage.as_options(whole.suggest), "each": each}


def _stacks_of(tapes: list[StoredTape]) -> dict[str, object]:
    """Returns the last looks that were taken of some tapes. It asks for no new one, since the server never writes."""
    groups, time_us, is_stalled, is_hung, notes = stacks.last_stacks(tapes)
    return {
        "groups": [stacks.group_json(group) | {"summary": hangs.describe(group)} for group in groups],
        "time": None if time_us is None else summaries.rfc3339(time_us),
        "stalled": is_stalled,
        "hung": is_hung,
        "notes": notes,
    }


def _failure_json(tape: StoredTape, rulebook: Rulebook) -> dict[str, object]:
    start, diagnosis = tape.start, diagnose(rulebook, tapes.attempt_of(tape), 0)
    (attempt,) = summaries.task_row(StoredTask(tape.task_name, [tape])).attempts
    return attempt_json(attempt) | {
        "ref": f"{start.job}/{tape.task_name}@{start.id}",
        "job": start.job,
        "task": tape.task_name,
        "cause": diagnosis and diagnosis.explanation.cause,
        "summary": diagnosis and summary_of([diagnosis]),
    }


def _findings_of(
    job: StoredJob, attempt: int | str | None, max_bytes: int, store_flag: str, good_runs: GoodRuns
) -> list[dict[str, Any]]:
    """Diagnoses all of a job's attempts, or one. `max_bytes` is shared between those that failed."""
    by_source = {tapes.ref_of(tape): tape for tape in job.tapes if attempt in (None, tape.number, tape.start.id)}
    attempts = [one for one in tapes.attempts_of(job, store_flag) if one.source in by_source]
    if not (failures := sum(bool(one.has_failed) for one in attempts)):
        return []

    def placed(evidence: Evidence) -> dict[str, Any]:
        source, stream = tapes.split_source(evidence.source)
        tape = by_source.get(source)  # The stack of the ranks that wait for a hung one has no one tape.
        ref = tape and f"{source.partition('@')[0]}@{tape.start.id}"
        return msgspec.structs.asdict(evidence) | {"ref": ref, "stream": None if evidence.cursor is None else stream}

    bytes_per_log = max(max_bytes // failures, min(max_bytes, _LEAST_BYTES_PER_LOG))
    findings = explain(load_rules(), attempts, bytes_per_log, good_runs.of, is_brief=True)
    return [msgspec.structs.asdict(one) | {"evidence": list(map(placed, one.evidence))} for one in findings]
