"""Makes a tape for each part of a scheduler's job that failed and left none: an array's element, or the script."""

import collections
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from jobtape._base.settings import Location
from jobtape._base.units import KIB, SECOND_US, now_us
from jobtape._format import keys, launches, names, states
from jobtape._format.launches import UNRECORDED, Element, Report, Verdict
from jobtape._format.records import SUCCEEDED, Gap, JobScript, Outcome, Placement, Start
from jobtape._jobs.job import StoredJob
from jobtape._jobs.scheduler_answers import SchedulerAnswers
from jobtape._jobs.verdict_pages import Verdicts, element_of, is_about, label_of
from jobtape._schedulers import launch_output
from jobtape._schedulers.job_script import read_script
from jobtape._secrets import detection
from jobtape._secrets.masking import Masker
from jobtape._store.backends.interface import Backend
from jobtape._store.recent import RecentEntry
from jobtape._store.tape import StoredTape

if TYPE_CHECKING:
    from jobtape._store.packing import InMemoryTape

NO_TAPE = "it left no tape"

_SCRIPT = "script"
_OUTPUT_BYTES = 64 * KIB
_JOBS_SEARCHED = 50
_LOOK_AGAIN_US = 10 * SECOND_US
_NEARBY_US = 86400 * SECOND_US


class RecordedJobs(Protocol):
    """The part of a catalog that finds jobs by their tapes alone."""

    location: Location
    backend: Backend
    answers: SchedulerAnswers
    shares_array: dict[tuple[str, str], tuple[int, bool]]

    def upgrade(self) -> None: ...

    def recent(self, user: str | None = None) -> Iterator[RecentEntry]: ...

    def recorded_jobs_of(self, entries: Iterable[RecentEntry]) -> Iterator[StoredJob]: ...


def may_cover_whole_job(start: Start) -> bool:
    """Tells whether a tape's job may be the whole of its scheduler's job, and not one of many things run there."""
    return has_default_name(start) or bool(start.placement and start.placement.array_index is not None)


def covers_whole_job(catalog: RecordedJobs, job: StoredJob, tapes: Sequence[StoredTape]) -> bool:
    """Tells whether `job` is all that ran in the scheduler's job that `tapes` are from.

    An array may have a job of ours for each element, and then none of them covers it. But if each element runs a
    step of several jobs, they all do.
    """
    first = tapes[0].start
    if not may_cover_whole_job(first) or not first.placement:
        return False
    if has_default_name(first) or len({element_of(tape.start) for tape in tapes}) > 1:
        return True
    scheduler, job_id = first.placement.scheduler, first.placement.job_id
    looked_us, is_shared = catalog.shares_array.get((job.key, job_id), (0, False))
    if not is_shared and now_us() > looked_us + _LOOK_AGAIN_US:
        window = first.time_us - _NEARBY_US, first.time_us + _NEARBY_US
        others = jobs_in(catalog, first.user, scheduler, {job_id}, *window)
        is_shared = any(all(element_of(tape.start) != element_of(first) for tape in other.tapes) for other in others)
        catalog.shares_array[job.key, job_id] = now_us(), is_shared
    return not is_shared


def jobs_in(
    catalog: RecordedJobs,
    user: str,
    scheduler: str,
    ids: set[str],
    since_us: int,
    until_us: int,
    with_reruns: bool = False,
) -> Iterator[StoredJob]:
    """Yields those of a user's newest jobs in that time that have tapes from these jobs of a scheduler.

    A job that ran again as one of them counts even before its first tape, if it is asked for `with_reruns`.
    """
    entries = itertools.takewhile(lambda entry: entry.time_us >= since_us, catalog.recent(user))
    likely = (entry for entry in entries if entry.time_us <= until_us and entry.kind not in ("map", "executor"))
    for job in itertools.islice(catalog.recorded_jobs_of(likely), _JOBS_SEARCHED):
        elements = [element for tape in job.tapes if (element := element_of(tape.start)) and element[0] == scheduler]
        reruns = job.verdicts.reruns if with_reruns and elements and job.verdicts else ()
        if not ids.isdisjoint(
            [*(element[1] for element in elements), *(one for rerun in reruns for one in rerun.jobs)]
        ):
            yield job


def missing(
    job: StoredJob,
    verdicts: Verdicts,
    outputs: Mapping[Element, Sequence[str]],
    reruns: Mapping[tuple[str, str], Start],
) -> "list[InMemoryTape]":
    """Returns the placeholders that a job lacks. `outputs` has the elements that it covers, with their output files.

    `reruns` has a start record for each job that `redo` submitted, since such a job may have no tape at all.
    """
    by_element = collections.defaultdict(list)
    siblings: dict[tuple[str, str], Start] = {}
    for tape in sorted(job.tapes, key=lambda tape: tape.start.id):
        if element := element_of(tape.start):
            by_element[element].append(tape)
            if not is_placeholder(tape):
                siblings.setdefault(element[:2], tape.start)
    # A job that jobtape first saw in `redo` has only placeholders, and so gets one for each success too.
    rerun = {(one.scheduler, one.of) for one in verdicts.reruns} - siblings.keys()
    unseen = {element[:2]: tapes[0].start for element, tapes in reversed(by_element.items()) if element[:2] in rerun}
    siblings = {**unseen, **siblings, **reruns}
    stale = {key: superseded(job, verdicts, key[1]) for key in reruns}
    newest = {task.name: task.attempts[-1] for task in job.tasks if task.attempts}
    recorded_names = {tape.task_name for tape in job.tapes if not is_placeholder(tape)}
    in_memory = []
    is_secret = any(_had_unknown_secret(one.script) for one in verdicts.reruns)
    is_secret |= not _can_mask(tape.start for tape in job.tapes)
    secrets = functools.cache(lambda: _secrets_in_scripts(job, verdicts))
    for element, files in outputs.items():
        paths = () if is_secret else files
        verdict, sibling = verdicts.runs_of(element)[0], siblings.get(element[:2])
        tapes = [tape for tape in by_element[element] if is_about(verdict, tape.start)]
        if sibling is None or verdict.report.phase != launches.ENDED:
            continue
        script = _script_name(element[2], recorded_names)
        earlier = stale.get(element[:2], {}).get(element[2], [])
        if verdict.report.verdict == launches.COMPLETED and (earlier or (element[:2] in unseen and not tapes)):
            if _explains_nothing(tapes):
                in_memory += [
                    make_placeholder(verdict, sibling, name, tapes, () if tapes else paths, secrets())
                    for name in earlier or [script]
                ]
        elif verdict.report.verdict == launches.COMPLETED:
            # The same index has now succeeded, so an earlier submission's or run's failure must not be the last word.
            last = newest.get(script)
            if last and last.state != SUCCEEDED and _is_earlier(last.start, verdict, sibling):
                in_memory.append(make_placeholder(verdict, sibling, script, tapes, ()))
        elif _explains_nothing(tapes) and (verdict.report.verdict or not tapes):
            name = script if tapes else earlier[0] if earlier else task_name(sibling, element[2], recorded_names)
            in_memory.append(make_placeholder(verdict, sibling, name, tapes, paths, secrets()))
    return in_memory


def _secrets_in_scripts(job: StoredJob, verdicts: Verdicts) -> list[bytes]:
    """Returns what a job's scripts spell out. No tape knows of a secret that was set after its last step."""
    notes = (*(tape.start.script for tape in job.tapes), *(one.script for one in verdicts.reruns))
    paths = {note.path for note in notes if note and note.path}
    return [secret for path in paths for secret in detection.secrets_in_script(read_script(path) or "")]


def _can_mask(starts: Iterable[Start]) -> bool:
    """Tells whether this process has each secret variable of some attempts, or their unchanged scripts spell it out."""
    by_script = collections.defaultdict(list)  # An array's elements share one, which is read once.
    for start in starts:
        if any(name not in os.environ for name in start.secret_names):
            by_script[start.script and start.script.path].append(start)
    return all(path and _spells_secrets_of(path, own) for path, own in by_script.items())


def _spells_secrets_of(path: str, starts: list[Start]) -> bool:
    with contextlib.suppress(OSError):
        if os.path.getmtime(path) * SECOND_US < min(start.time_us for start in starts):
            spelt = re.findall(r"""\b(\w+)=(?:"[^"$`]+"|'[^']+'|[^\s"'$`;]+)(?![^\s;])""", read_script(path) or "")
            return {name for start in starts for name in start.secret_names} <= {*os.environ, *spelt}
    return False


def _had_unknown_secret(script: JobScript) -> bool:
    """Tells whether a rerun was given a secret that this process could not mask in its output."""
    unchecked = (name for name, check in (script.variables or {}).items() if not check)
    words = (*(script.options or ()), *(script.arguments or ()))
    return any(detection.MASK in word for word in words) or any(name not in os.environ for name in unchecked)


def superseded(job: StoredJob, verdicts: Verdicts, rerun_id: str) -> dict[int | None, list[str]]:
    """Returns, by index, the unsuccessful tasks that this rerun is the latest to run, and has left no tape of."""
    found = collections.defaultdict(list)
    for task in job.tasks:
        element = element_of(task.newest.start) if task.newest and task.newest.state != SUCCEEDED else None
        if element and element[1] != rerun_id == verdicts.latest_of(element)[1]:
            found[element[2]].append(task.name)
    return found


def outcome_of(report: Report, has_started: bool, has_output: bool) -> Outcome:
    lacks_folder = report.verdict == launches.LAUNCH_FAILURE and report.host and not has_output
    message = "the job's script ended outside what was recorded" if has_started else NO_TAPE
    return Outcome(
        states.unrecorded_state(report),
        report.end_us or now_us(),
        report.exit_code,
        report.signal,
        started=has_started or report.verdict == launches.COMPLETED,
        reason=UNRECORDED,
        message=report.text if report.verdict == launches.LAUNCH_FAILURE else message,
        cause="missing-input" if lacks_folder else None,
    )


def store(catalog: RecordedJobs, job: StoredJob, in_memory: "list[InMemoryTape]") -> None:
    if in_memory:
        from jobtape._store.packing import Packer

        catalog.upgrade()
        Packer(catalog.backend, job.key).add(in_memory, is_last=True)


def readable(tape: "InMemoryTape") -> StoredTape:
    """Returns a placeholder that is read from memory, since the store may be one that we cannot write."""
    prefix = tape.members[0].key.removesuffix(keys.START)
    objects = {member.key.removeprefix(prefix): member.data for member in tape.members}
    return StoredTape.in_memory(prefix, objects, tape.members[0].modified_us)


def make_placeholder(
    verdict: Verdict,
    sibling: Start,
    task: str,
    tapes: list[StoredTape],
    paths: Sequence[str],
    secrets: Iterable[bytes] = (),
) -> "InMemoryTape":
    """Makes a tape from the ends of the output files at `paths`. `tapes` are those that the element did leave."""
    from jobtape._format.pieces import Frame
    from jobtape._store.packing import make_short_tape

    report, began_us = verdict.report, max(verdict.report.start_us or 0, sibling.time_us)
    output, has_started = launch_output.last_bytes(paths, _OUTPUT_BYTES), bool(tapes)
    outcome = outcome_of(report, has_started, bool(output))
    start = Start(
        # Two readers that both find it owed write the same tape.
        id=f"{began_us:014x}-{keys.key_of(f'{label_of(verdict.element)} {report.restarts}')[-8:]}",
        job=sibling.job,
        task=task,
        kind=sibling.kind,
        user=sibling.user,
        host=report.host or "",
        time_us=began_us,
        command=[] if has_started else sibling.command,
        cwd=sibling.cwd,
        streams=[names.STDOUT, names.STDERR],
        placement=Placement(verdict.scheduler, verdict.job_id, None, verdict.array_index, restarts=report.restarts),
    )
    outcome = replace(outcome, time_us=max(outcome.time_us, began_us))
    # This process may lack the job's variables, as under cron.
    found = (*_secrets_passed_through(tapes, output), *detection.key_like_words(output))
    masker = Masker([*detection.values_to_mask([], os.environ), *secrets, *found])
    return make_short_tape(start, outcome, {names.STDERR: Frame(0, output, [(0, began_us)])} if output else {}, masker)


def _secrets_passed_through(tapes: list[StoredTape], output: bytes) -> set[bytes]:
    """Finds the secrets in a scheduler's output file, by comparing it with the same lines as tapes masked them."""
    from jobtape._store.stream import StreamReader

    lines: set[bytes] = set()
    for reader in (StreamReader(tape, name) for tape in tapes for name in tape.masked_streams()):
        frames = reader.frames(max(0, reader.size - _OUTPUT_BYTES))
        lines.update(b"".join(frame.data for frame in frames if not isinstance(frame, Gap)).splitlines())
    found: set[bytes] = set()
    for line in lines:
        parts = re.split(rb"(\*{8,})", line)
        pattern = b"".join(b"(.{%d})" % len(part) if at % 2 else re.escape(part) for at, part in enumerate(parts))
        for match in re.finditer(pattern + rb"\r?$", output, re.MULTILINE) if len(parts) > 1 else ():
            found.update(match.groups())
    return found


def task_name(sibling: Start, index: int | None, taken: Container[str] = ()) -> str:
    """Returns the name that an element's task would have had, so that a later submission is another attempt at it."""
    own = sibling.placement.array_index if sibling.placement else None
    name, count = re.subn(rf"\.a{own}(?=\.|$)", f".a{index}", sibling.task, count=1)
    return name if count else _script_name(index, taken)


def _script_name(index: int | None, taken: Container[str]) -> str:
    """Returns the name of the script's own task. If it were a recorded task's, that one's success would hide it."""
    name = _SCRIPT if index is None else f"{_SCRIPT}.a{index}"
    while name in taken:
        name = f"job-{name}"
    return name


def _is_earlier(start: Start, verdict: Verdict, sibling: Start) -> bool:
    """Tells whether a tape is from before the verdict's run. `sibling` is the first tape of the verdict's job."""
    if start.placement and start.placement.job_id == verdict.job_id:
        return start.placement.restarts < verdict.report.restarts
    return start.time_us < sibling.time_us


def _explains_nothing(tapes: list[StoredTape]) -> bool:
    """Tells whether each task that ran in an element succeeded in the end. The tapes come oldest first."""
    return all(tape.state == SUCCEEDED for tape in {tape.task_name: tape for tape in tapes}.values())


def is_placeholder(tape: StoredTape) -> bool:
    return bool(tape.outcome and tape.outcome.reason == UNRECORDED)


def has_default_name(start: Start) -> bool:
    return bool(re.fullmatch(rf"{re.escape(names.default_job('', start.placement))}(\.\d+)?", start.job))
