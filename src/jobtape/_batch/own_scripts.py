"""Runs again the failed elements of a script that the user submitted, or the script itself if it was no array.

Running the wrong thing is worse than refusing. So an element runs again only on evidence that its latest run failed,
and the script only if all that its text shows it to read, of arguments and variables, is known.
"""

import collections
import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jobtape._base.errors import Error, InvalidArgument, NotFound, Refused
from jobtape._base.settings import Location, Settings
from jobtape._base.text import storable
from jobtape._base.units import SECOND_US, count_of, now_us
from jobtape._batch.host_survey import exclusions_for
from jobtape._format import keys, ranges, records
from jobtape._format.launches import (
    COMPLETED,
    ENDED,
    NODE_FAILURE,
    OUT_OF_MEMORY,
    TIME_LIMIT,
    Element,
    Report,
    Resources,
)
from jobtape._format.records import CANCELLED, FAILED, LOST, RUNNING, SUCCEEDED, JobScript
from jobtape._format.reruns import Rerun
from jobtape._jobs import placeholder_tapes, usage
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.job import StoredJob, StoredTask
from jobtape._jobs.placeholder_tapes import is_placeholder
from jobtape._jobs.scheduler_answers import Answer, Patience
from jobtape._jobs.scheduler_ids import jobs_holding
from jobtape._jobs.scheduler_verdicts import is_same_job, verdict_of
from jobtape._jobs.summaries import span_us
from jobtape._jobs.unseen_jobs import UnseenJob
from jobtape._jobs.verdict_pages import Verdicts, element_of, label_of
from jobtape._schedulers import engine_named, job_script, scheduler_named
from jobtape._schedulers.interface import Unanswered
from jobtape._schedulers.resubmission import ALL, PREVIOUS_JOB, Command, Submission, Unrecoverable, resubmitter_for
from jobtape._secrets import detection
from jobtape._store import recent
from jobtape._store.backends.connect import create_if_absent
from jobtape._store.packing import InMemoryTape
from jobtape._system import host

PATIENCE = Patience(20, 25, is_shared=False)
"""What is decided here must rest on the scheduler's own word, however slow it is."""

_FILES_READ = 20
_READS_ARGUMENTS = r"\$\{?[1-9@*#](?![A-Za-z_])|\b(?:getopts|shift|argv)\b|\bfor \w+\s*(?:;\s*)?do\b"
_QUOTED = r"""\\.|'[^']*'|"((?:\\.|[^"\\])*)\""""
_EXPANDED_BY_A_SHELL = r"[$`*?]|\s~|\{[^{}\s]*(?:,|\.\.)[^{}\s]*\}"
_SETS_UP_MORE = r"(?m)(?:^|[;&|]|\bthen)\s*(?:source|\.|eval|module|ml|spack|\w*(?:conda|mamba))\s"


class Request(NamedTuple):
    """What the user gave `redo`. `submit` is the command that they say the job was submitted with."""

    resources: Resources
    at_once: int | None
    submit: str | None


class Target(NamedTuple):
    """A job, and the tasks of it that were named.

    If jobtape never saw it, its tapes are still `unstored`, and that function makes them with some secrets masked.
    """

    job: StoredJob
    named: list[StoredTask] | None = None
    unstored: Callable[[Sequence[bytes]], list[InMemoryTape]] | None = None
    is_insisted: bool = True
    """Whether the named tasks are to run even if nothing says how they ended."""


def unseen_job(catalog: Catalog, element: Element) -> Target:
    """Returns a job that has no tape, with a placeholder for each element that its scheduler says has ended."""
    scheduler, job_id, _ = element
    _refuse_export(catalog)
    if not (inquiries := _answer(catalog, scheduler, job_id).inquiries):
        raise NotFound(f"{scheduler_named(scheduler).title} knows no job {job_id}, so which parts failed is not known")
    if inquiries[0].id != job_id:
        whole = label_of((scheduler, inquiries[0].id, inquiries[0].array_index))
        raise InvalidArgument(f"{job_id} is one element of an array; write {whole}")
    unseen = UnseenJob((scheduler, job_id, None), inquiries, host.user_name())
    if not unseen.ended:
        raise Refused(f"no part of {label_of(element)} has ended yet: {inquiries[0].report.text}")
    job = unseen.job(catalog.backend)
    named = None if element[2] is None else [task for task in job.tasks if task.attempts and task.is_of(element)]
    if named == []:
        raise NotFound(f"{label_of(element)} has not ended, or is no element of that array")
    return Target(job, named, unseen.tapes)


class Redo:
    """One `redo` of such a job. Making it changes nothing: it works out the `commands`, of which there may be none."""

    def __init__(self, catalog: Catalog, target: Target, request: Request, notify: Callable[[str], None]) -> None:
        self._catalog, self._target, self._notify, self.job = catalog, target, notify, target.job
        self._verdicts = self.job.verdicts or Verdicts(catalog.backend, self.job.key)
        self._variables: dict[str, str] = {}
        self.commands: list[Command] = []
        _refuse_export(catalog)
        if self.job.origin.user != host.user_name():
            raise Refused(f"{self.job.name} belongs to {self.job.origin.user}, and only they can run it again")
        self._is_recorded = not all(map(is_placeholder, self.job.tapes))
        if not (chosen := self._failed_elements()):
            if not self._is_recorded:
                self._doubt_success(request)
            return
        self._turn_to(chosen[0])
        self._check_is_ours(chosen)
        self.indices = sorted(index for *_, index in chosen if index is not None)
        try:
            submission = self._typed(request.submit) if request.submit else self._recovered()
            if not self._is_recorded and self._check_store(submission):
                self._tell_of_no_tapes()
            if submission.caveat:
                self._notify(submission.caveat)
            at_once = (request.at_once or self._limit_shown(submission)) if self.indices else None
            submission = submission._replace(options=self._resubmitter.changed(submission, request.resources, at_once))
            self._submission, self._text = submission, self._script_of(submission)
            if not request.submit:
                self._check_inputs()
                self._resubmitter.check_options(submission)
        except Unrecoverable as error:
            likely = _masked(error.likely) if error.likely else self._resubmitter.example
            advice = f"to say how it was submitted, add: --submit {shlex.quote(str(likely))}"
            raise Refused(f"{error}; {advice}") from None
        self._check_shape()
        if all(map(self._has_started, chosen)):  # So what they waited for is done, and may be forgotten.
            submission = _without(submission, self._resubmitter.dependency_flags)
        submission = _without(submission, self._resubmitter.one_time_flags)
        last_runs = (self._verdicts.last_run(self._verdicts.latest_of(element)) for element in chosen)
        reports = [verdict.report for verdict in last_runs if verdict]
        self._tell_of_limits(chosen, reports, request.resources)
        avoided = self._hosts_to_avoid(request.resources, reports)
        self.commands = self._resubmitter.commands(submission, self.indices, avoided, self.job.name)

    def describe(self) -> list[str]:
        """Returns the commands as a user would type them, with their secrets masked."""
        return [f"cd {shlex.quote(self._submission.folder)} && {_masked(command)}" for command in self.commands]

    def submit(self) -> list[str]:
        """Submits the commands, and returns the new jobs' ids. If it raises, either none runs or the store knows."""
        resubmitter, jobs = self._resubmitter, dict[str, list[int]]()
        variables = self._variables | {resubmitter.scheduler.rerun_variable: self.job.name}
        if (location := self._catalog.location) != _usual_location():  # The rerun must record where its record is.
            variables |= {"JOBTAPE_STORE": location.url, "JOBTAPE_CREDENTIALS": location.credentials}
        create_if_absent(self._catalog.backend, location.url)
        began_us = now_us()
        try:
            for command in self.commands:
                words = [next(reversed(jobs), word) if word == PREVIOUS_JOB else word for word in command.words]
                job_id = resubmitter.submit(command._replace(words=words), self._submission.folder, variables)
                jobs[job_id] = list(command.indices)
            self._record(
                Rerun(self._scheduler, self._root, began_us, jobs, self._script_record(self._submission, self._text))
            )
        except BaseException as error:
            self._cancel(jobs)
            if isinstance(error, Unanswered):
                raise Unanswered(f"{error}; if it took the job, that is on hold and can be cancelled") from None
            raise
        for count, job_id in enumerate(jobs):
            try:
                resubmitter.release(job_id)
            except Error as error:
                raise Refused(f"{error}; release or cancel what is on hold: {', '.join([*jobs][count:])}") from None
        return list(jobs)

    def _cancel(self, ids: Iterable[str]) -> None:
        for job_id in ids:
            with contextlib.suppress(Error):  # One that stays is on hold, and never runs.
                self._resubmitter.cancel(job_id)

    def _record(self, rerun: Rerun) -> None:
        catalog, job = self._catalog, self.job
        if self._target.unstored:
            secrets = detection.values_to_mask(self.commands[0].words, self._submission.values or {})
            written = detection.secrets_in_script(self._resubmitter.text_of(self._submission) or "")
            placeholder_tapes.store(catalog, job, self._target.unstored([*secrets, *written]))
            self._verdicts.save()
        # This makes it the user's last job, and tells gc that the job has changed.
        recent.add(catalog.backend, host.user_name(), recent.RecentEntry.of_job(job.key, "run", rerun.time_us))
        if not catalog.backend.create(keys.rerun(job.key, self._verdicts.rerun_count + 1), records.encode(rerun)):
            raise Refused(f"another redo has just run {job.name} again; to follow it: jobtape wait {job.name}")

    def _turn_to(self, element: Element) -> None:
        """Chooses the submission that the other methods are about."""
        self._scheduler, self._root = element[:2]
        self._own = [tape for tape in self.job.tapes if (element_of(tape.start) or ())[:2] == element[:2]]
        self._resubmitter = resubmitter_for(self._scheduler)

    def _doubt_success(self, request: Request) -> None:
        """A script can end well after a command has failed, and the tape of that may be in another store."""
        submission = None
        if element := self._first_element_of(self.job.tasks[0]):
            with contextlib.suppress(Refused, Unanswered):
                self._turn_to(element)
                submission = self._typed(request.submit) if request.submit else self._recovered()
        if submission:
            self._check_store(submission)
        self._tell_of_no_tapes()

    def _tell_of_no_tapes(self) -> None:
        problem = f"{self._catalog.location.url} has no tape of {self.job.name}, so only its exit statuses count"
        self._notify(f"{problem}; if it recorded in another store, give that --store")

    def _check_store(self, submission: Submission) -> bool:
        """Refuses a job whose tapes went to another store. Returns whether its script uses jobtape at all."""
        resubmitter, own = self._resubmitter, os.path.realpath(self._catalog.location.url)
        if "jobtape" not in (text := resubmitter.text_of(submission) or "").lower():
            return False
        exports = resubmitter.exports([*resubmitter.directives(submission), *submission.options])
        inherited = "JOBTAPE_STORE=" + shlex.quote((submission.values or {}).get("JOBTAPE_STORE", ""))
        named = (job_script.stores_in(source, submission.folder) for source in (text, "\n".join(exports), inherited))
        if (stores := next(filter(None, named), [])) and own not in map(os.path.realpath, stores):
            problem, flag = f"{self.job.name} records in {stores[0]}", f"--store {shlex.quote(stores[0])}"
            if stores[0].startswith("/") and not os.path.isdir(stores[0]):
                advice = f"to go by its exit statuses alone, make that folder and add {flag}"
                raise Refused(f"{problem}, which does not exist here, so what failed in it is not known; {advice}")
            raise Refused(f"{problem}, and not in {self._catalog.location.url}; add {flag}")
        return True

    def _limit_shown(self, submission: Submission) -> int | None:
        """Returns 1 if a lost limit may be why the elements ran one at a time. They may all write to one file."""
        if not submission.may_lack_limit:
            return None
        reports = [one.report for one in self._verdicts if one.element[:2] == (self._scheduler, self._root)]
        spans = sorted((one.start_us, one.end_us) for one in reports if one.start_us and one.end_us)
        if len(spans) < 2:
            by_element = collections.defaultdict[Element | None, list[int]](list)
            for tape in itertools.filterfalse(is_placeholder, self._own):
                by_element[element_of(tape.start)] += span_us(tape)
            spans = sorted((min(times), max(times)) for times in by_element.values())
        if len(spans) < 2 or any(
            late[0] < early[1] or late[0] == early[0] for early, late in itertools.pairwise(spans)
        ):
            return None
        self._notify("its elements ran one at a time, perhaps by a limit, so they will again; to change that, give -j")
        return 1

    def _failed_elements(self) -> list[Element]:
        """Returns the elements to run again, as the first submission knew them, and tells the user of the others."""
        is_named = self._target.named is not None and self._target.is_insisted
        by_element = collections.defaultdict(list)
        for task in self.job.tasks:
            if element := self._first_element_of(task):
                by_element[element].append(task)
        wanted = [task for task in self._target.named or self.job.tasks if is_named or task.state != SUCCEEDED]
        by_state = collections.defaultdict(list)
        for element in dict.fromkeys(filter(None, map(self._first_element_of, wanted))):
            by_state[self._state_of(element, by_element[element])].append(element)
        if is_named:
            by_state[FAILED] += by_state.pop(LOST, [])
        if going := by_state[RUNNING]:
            self._notify(f"leaving alone what has not ended: {_spell(going)}")
        if unknown := by_state[LOST]:
            advice = f"to run one again anyway, name it, as in {self.job.name}/{by_element[unknown[0]][0].name}"
            self._notify(f"leaving alone what may have succeeded, since nothing says: {_spell(unknown)}; {advice}")
        if by_state[SUCCEEDED]:
            self._notify(f"leaving alone what its scheduler says has succeeded: {_spell(by_state[SUCCEEDED])}")
        if len(roots := {label_of((*element[:2], None)) for element in by_state[FAILED]}) > 1:
            raise Refused(
                f"{self.job.name} has failures from several submissions; name one of {', '.join(sorted(roots))}"
            )
        return by_state[FAILED]

    def _first_element_of(self, task: StoredTask) -> Element | None:
        element = task.queued.element if task.queued else element_of(task.attempts[-1].start)
        return self._verdicts.first_of(element) if element else None

    def _state_of(self, element: Element, tasks: list[StoredTask]) -> str:
        """Returns how an element's latest run stands. LOST means that there is no evidence of how it ended."""
        latest = self._verdicts.latest_of(element)
        report = verdict.report if (verdict := self._verdicts.last_run(latest)) else None
        is_going = any(one.element == latest for one in self._verdicts.going())
        if is_going or any(not task.is_settled for task in tasks):
            return RUNNING
        if trouble := self._catalog.answers.trouble.get(element[0]):
            title = scheduler_named(element[0]).title
            raise Refused(f"{title} cannot be asked what is still queued: {trouble.error}")
        newest = [task.newest for task in tasks if task.newest and element_of(task.newest.start) == latest]
        states = {tape.state for tape in newest if not is_placeholder(tape)}
        if states & {FAILED, CANCELLED}:
            return FAILED
        if report and report.phase == ENDED and report.verdict:
            return SUCCEEDED if report.verdict == COMPLETED else FAILED
        return FAILED if LOST in states else LOST

    def _has_started(self, element: Element) -> bool:
        return any(verdict.report.host for verdict in self._verdicts.runs_of(element)) or any(
            element_of(tape.start) == element and not is_placeholder(tape) for tape in self._own
        )

    def _check_is_ours(self, chosen: list[Element]) -> None:
        """Refuses a job of another cluster, one that could yet run, and one that is run again under another name."""
        clusters = {tape.start.placement.cluster for tape in self._own if tape.start.placement} - {None}
        if clusters and (here := engine_named(self._scheduler).cluster_name()) and here not in clusters:
            raise Refused(f"{self.job.name} ran on the cluster {clusters.pop()}, and this is {here}")
        for job_id in {self._verdicts.latest_of(element)[1] for element in chosen}:
            self._resubmitter.check_is_over(job_id)
        for other in jobs_holding(self._catalog, chosen[0]):
            verdicts = other.verdicts if other.key != self.job.key else None
            if verdicts and any(verdicts.latest_of(element) != element for element in chosen):
                raise Refused(f"job {self._root} has been run again as a part of {other.name}; redo that job")

    def _typed(self, text: str) -> Submission:
        program = self._resubmitter.program
        try:
            lexer = shlex.shlex(text, posix=True, punctuation_chars="<>|;&")
            lexer.whitespace_split, lexer.commenters = True, ""
            words = list(lexer)
        except ValueError as error:
            raise InvalidArgument(f"--submit cannot be split into words: {error}") from None
        words, stdin = (words[:-2], words[-1]) if words[-2:-1] == ["<"] else (words, None)
        if not words or os.path.basename(words[0]) != program or any(re.fullmatch("[<>|;&]+", one) for one in words):
            raise InvalidArgument(f"--submit takes one {program} command, as in {self._resubmitter.example!r}")
        if found := re.search(_EXPANDED_BY_A_SHELL, re.sub(_QUOTED, _live_part, text)):
            raise InvalidArgument(f"no shell reads --submit; write out what {found[0].strip()} stands for, or quote it")
        note = self._note()
        folder = (note and note.folder) or os.getcwd()
        return self._resubmitter.typed(words[1:], stdin, folder)._replace(digest=note.digest if note else None)

    def _note(self) -> JobScript | None:
        """Returns the fullest of what the first submission's tapes noted of its script."""
        notes = [tape.start.script for tape in self._own if tape.start.script]
        return max(notes, key=lambda note: (note.path is not None, note.arguments is not None), default=None)

    def _recovered(self) -> Submission:
        """Returns the last rerun's submission, or else the first's. A rerun's secrets are only with the scheduler."""
        reruns = [one for one in self._verdicts.reruns if (one.scheduler, one.of) == (self._scheduler, self._root)]
        if not reruns:
            return self._first_submission()
        last = reruns[-1].script
        options = self._resubmitter.parse(last.options or ())[0]
        found = Submission(last.folder or "", last.path, options, last.arguments, last.digest, last.variables)
        if _has_mask(*(last.options or ()), *(last.arguments or ())):
            first = self._first_submission()
            ours = self._script_record(first, "")
            if (ours.path, ours.options, ours.arguments) == (last.path, last.options, last.arguments):
                return first._replace(digest=last.digest)
            likely = self._resubmitter.as_typed(found)
            raise Unrecoverable("its last rerun's command held a secret, which is not stored", likely)
        if not job_script.has_digest(self._resubmitter.text_of(found), last.digest):
            found = self._resubmitter.not_left_to_script(found, last.directives)
        if found.checks and not all(map(os.environ.__contains__, found.checks)):
            with contextlib.suppress(Unrecoverable):
                return found._replace(values=self._first_submission().values)
        return found

    def _first_submission(self) -> Submission:
        inquiries, note = _answer(self._catalog, self._scheduler, self._root).inquiries, self._note()
        starts = sorted((tape.start for tape in self._own), key=lambda start: (not start.script, not start.environment))
        by_index = {start.placement.array_index: start for start in starts if start.placement}
        pairs = ((one, by_index[one.array_index]) for one in inquiries if one.array_index in by_index)
        is_known = any(is_same_job(verdict_of(self._scheduler, one), start) for one, start in pairs)
        start = starts[0] if starts[0].environment else None
        found = self._resubmitter.recover(self._root, is_known, note, start)
        return found._replace(checks=note.variables if note else None)

    def _script_of(self, submission: Submission) -> str:
        if not os.path.isdir(submission.folder):
            raise Refused(f"it was submitted in {submission.folder}, which is not a folder here")
        if (text := self._resubmitter.text_of(submission)) is None:
            raise Unrecoverable(f"its script cannot be read: {submission.path or 'none is named'}")
        if submission.path and not submission.digest:
            self._notify(f"{submission.path} runs as it now stands; nothing has a copy to compare it with")
        elif submission.path and not job_script.has_digest(text, submission.digest or ""):
            self._notify(f"{submission.path} has changed since it last ran, and runs as it now stands")
        return text

    def _check_inputs(self) -> None:
        """Refuses unless the script will get the arguments and the variables that it had, as far as it reads them."""
        submission, resubmitter, text = self._submission, self._resubmitter, self._text
        is_shell = not re.match(r"#!(?!.*\b(?:ba|da|k|z|t?c)?sh\b)", text)
        code = job_script.code_of(text) if is_shell else ""
        if _has_mask(*resubmitter.words_of(submission.options), *(submission.arguments or ())):
            raise Unrecoverable("its command held a secret, which is not stored", self._as_typed())
        outside_functions = re.sub(r"(?ms)^(?:function \w+|\w+ *\(\))[^\n]*\n.*?^\}", "", code)
        if submission.arguments is None and (not is_shell or re.search(_READS_ARGUMENTS, outside_functions)):
            raise Unrecoverable("the script reads arguments, and nothing says which it had", self._as_typed())
        exports = resubmitter.exports([*resubmitter.directives(submission), *submission.options])
        given = {entry.partition("=")[0] for entry in exports if "=" in entry}
        named = {entry for entry in exports if "=" not in entry and not job_script.is_of_any_job(entry)} - {ALL}
        read = job_script.variables_read(text, resubmitter.scheduler) if is_shell and ALL in exports else set()
        had = submission.values if submission.values is not None else submission.checks
        needed = (named | (read if had is None else read & {*had})) - given
        if had is not None and (added := ", ".join(sorted((read & {*os.environ}) - {*had} - needed - given))):
            if job_script.has_digest(text, submission.digest or "") or not submission.digest:
                raise Unrecoverable(f"this shell has {added}, which the job lacked; unset each", self._as_typed())
            self._notify(f"taking {added} from this shell")  # The script may not have read them then.
        self._variables = {name: value for name, value in (submission.values or {}).items() if name in needed}
        if self._variables:
            self._notify(f"taking {', '.join(self._variables)} from the job's own environment, which accounting has")
        self._check_variables(sorted(needed - {*self._variables}), named, code)

    def _check_variables(self, names: list[str], named: Collection[str], code: str) -> None:
        checks, present = self._submission.checks, [name for name in names if name in os.environ]
        absent = [name for name in names if name not in os.environ]
        if checks is None:
            # Nothing says that the job had these. With a default in the place of one, it could succeed wrongly.
            if optional := ", ".join(sorted(job_script.optional_variables(code).intersection(absent) - {*named})):
                problem = f"nothing says whether the job had {optional}, which this shell lacks; set any that it had"
                raise Unrecoverable(problem, self._as_typed())
            doubtful = [name for name in absent if name not in named and re.search(_SETS_UP_MORE, code)]
            absent = [name for name in absent if name not in doubtful]
            if doubtful:
                self._notify(f"the script reads {', '.join(doubtful)}, which this shell lacks and the job may have had")
        if absent:
            problem = f"the job needs {', '.join(absent)}, which this shell lacks; set each as it was, and try again"
            raise Unrecoverable(problem, self._as_typed())
        checked = {name: check for name in present if (check := (checks or {}).get(name))}
        if other := [name for name, check in checked.items() if job_script.check_of(name, os.environ[name]) != check]:
            problem = f"this shell has another value than the job had for {', '.join(other)}; set each as it was"
            raise Unrecoverable(problem, self._as_typed())
        if unchecked := [name for name in present if name not in checked]:
            self._notify(f"taking {', '.join(unchecked)} from this shell")

    def _check_shape(self) -> None:
        """Refuses a script that shares out its work by the size of the array, which would now be another."""
        verdicts = (verdict for verdict in self._verdicts if verdict.element[:2] == (self._scheduler, self._root))
        size = max(self._resubmitter.scheduler.array_size(tape.start.environment) for tape in self._own)
        if not self.indices or (len(self.indices) >= size and {one.array_index for one in verdicts} == {*self.indices}):
            return
        words = [*re.findall(r"[\w./-]+", self._text), *(self._submission.arguments or ())]
        paths = dict.fromkeys(os.path.join(self._submission.folder, word) for word in words if "." in word)
        texts = {path: job_script.read_script(path) for path in [*filter(os.path.isfile, paths)][:_FILES_READ]}
        for source, text in {"the script": self._text, **texts}.items():
            if found := re.search(rf"(?m)^(?!\s*#).*?({self._resubmitter.shape_variables})", text or ""):
                problem = f"{source} reads {found[1]}, which would be another number in a part of the array"
                raise Refused(f"{problem}; put the whole array's number in its place")

    def _hosts_to_avoid(self, wanted: Resources, reports: list[Report]) -> list[str]:
        """Returns the hosts that the user named, and the bad ones unless that would leave none. It tells of each."""
        resubmitter, usable = self._resubmitter, None
        options = [*resubmitter.directives(self._submission), *self._submission.options]
        words, asked_for = resubmitter.words_of(options), resubmitter.hosts_asked_for(self._submission)
        with contextlib.suppress(Error):
            usable = engine_named(self._scheduler).hosts(Resources(arguments=(*words,)))
        has_gpus = any("gpu" in word.lower() for word in words)
        found = exclusions_for(self._catalog, self.job, job_script.code_of(self._text), has_gpus, usable)
        bad = {one.host: one.reason for one in reversed(found) if one.host not in wanted.exclude}
        dead = {one.host: "it died under this job" for one in reports if one.host and one.verdict == NODE_FAILURE}
        reasons = {**dead, **bad, **dict.fromkeys(wanted.exclude, "you excluded it")}
        for name in filter(reasons.__contains__, asked_for):
            advice = f"to run elsewhere, give another {resubmitter.host_flag} with --engine-arg"
            self._notify(f"the rerun still asks for {name} ({reasons[name]}); {advice}")
        choice = usable or {tape.start.host for tape in self._own} - {""}
        if choice and {*choice} <= {*bad, *wanted.exclude}:
            bad = {name: reason for name, reason in bad.items() if name not in choice}
        for name in sorted(bad.keys() - asked_for):
            self._notify(f"avoiding {name}: {bad[name]}")
        return [*wanted.exclude, *bad]

    def _tell_of_limits(self, chosen: list[Element], reports: list[Report], wanted: Resources) -> None:
        """Tells of each limit that the latest runs died of, unless `redo` was given another."""
        latest = set(map(self._verdicts.latest_of, chosen))
        tapes = (tape for tape in self.job.newest if element_of(tape.start) in latest and not is_placeholder(tape))
        used = [one for one in usage.task_usages(tapes) if one.ran_out_of]
        sizes = [one for one in used if one.ran_out_of == OUT_OF_MEMORY]
        # A tape may be of one short step, so the time goes by the scheduler's clock.
        times_us = [
            (one.end_us or 0) - (one.start_us or one.end_us or 0) for one in reports if one.verdict == TIME_LIMIT
        ]
        more = {}
        if times_us and not wanted.time_s:
            time_s = max(times_us) and usage.round_time_up(2 * max(times_us) / SECOND_US)
            more["time"] = usage.as_options(usage.Request(time_s=time_s)) or "a larger --time"
        if (sizes or any(one.verdict == OUT_OF_MEMORY for one in reports)) and not wanted.memory_bytes:
            more["memory"] = usage.as_options(usage.Request(usage.suggestion(sizes).mem_bytes)) or "a larger --mem"
        for what, option in more.items():
            self._notify(f"it ran out of {what}, and redo raises no limit by itself; unless you have, add {option}")

    def _as_typed(self) -> Command:
        return self._resubmitter.as_typed(_without(self._submission, self._resubmitter.one_time_flags))

    def _script_record(self, submission: Submission, text: str) -> JobScript:
        environment, scheduler = {**os.environ, **self._variables}, self._resubmitter.scheduler
        return JobScript(
            job_script.digest_of(text),
            storable(submission.folder),
            submission.path and storable(submission.path),
            submission.arguments and detection.mask_command(["sh", *submission.arguments], environment)[1:],
            [detection.mask_word(line, environment) for line in job_script.directives_in(text, scheduler)],
            job_script.checks_of(text, scheduler, environment),
            detection.mask_command(self._resubmitter.words_of(submission.options), environment),
        )


def _answer(catalog: Catalog, scheduler: str, job_id: str) -> Answer:
    if answer := catalog.answers.get(scheduler, [job_id], PATIENCE).get(job_id):
        return answer
    raise Refused(f"cannot ask {scheduler_named(scheduler).title}: {catalog.answers.trouble[scheduler].error}")


def _refuse_export(catalog: Catalog) -> None:
    if catalog.location.is_export:
        raise Refused(f"the store {catalog.location.url} is an export, which can only be read")


def _usual_location() -> Location | None:
    with contextlib.suppress(InvalidArgument):
        return Settings().location()
    return None


def _without(submission: Submission, flags: Collection[str]) -> Submission:
    return submission._replace(options=[option for option in submission.options if option.flag not in flags])


def _live_part(quoted: re.Match[str]) -> str:
    """Returns a quoted text without all that a shell would take as it stands."""
    return "-" + re.sub(r"\\.|[^$`]", "", quoted[1] or "")


def _masked(command: Command) -> Command:
    return command._replace(words=detection.mask_command(command.words, os.environ))


def _has_mask(*words: str) -> bool:
    """Tells whether a stored word is not the one that was given: it held a secret, or bytes that are no UTF-8."""
    return any(detection.MASK in word or re.search(r"\\x[89a-f][0-9a-f]", word) for word in words)


def _spell(elements: list[Element]) -> str:
    if not (indices := [index for *_, index in elements if index is not None]):
        return ", ".join(map(label_of, elements))
    return f"{count_of(len(indices), 'element')} ({ranges.spell(ranges.gather(indices))})"
