"""Reads the logs in `.snakemake/log`. Each entry opens with a line that holds the time."""

import contextlib
import glob
import os
import re
import time
from collections.abc import Iterator

from jobtape._base.units import MIB, SECOND_US
from jobtape._diagnosis.endings import status_of
from jobtape._diagnosis.evidence import EndEvidence, Explanation
from jobtape._diagnosis.log_files import is_named_like_a_log, modified_us, tail_of
from jobtape._diagnosis.scheduler_jobs import JobClue
from jobtape._diagnosis.workflows.steps import NO_END, Run, Step, text_of
from jobtape._format.keys import Span

TITLE = "Snakemake"

_LOGS, _SUFFIX = os.path.join(".snakemake", "log"), ".snakemake.log"
_SAME_MOMENT_US = 60 * SECOND_US
_LARGEST_COPY_BYTES = 64 * MIB
_NO_RUN = re.compile(rb"\A\s*\Z|This was a dry-run|Unlock(?:ing|ed) working directory")

_TIME = re.compile(rb"(?m)^ *\[\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\]")
_START = re.compile(rb"\s*(?:(?:local)?(?:rule|checkpoint) (?P<rule>\S+):$|Job (?P<id>\d+): )", re.MULTILINE)
_ERROR = re.compile(rb"\s*Error in rule (?P<rule>\S+):$", re.MULTILINE)
_GROUP = re.compile(rb"\s*(?:[Gg]roup job |(?:message: )?Error in group (?:job )?)")
_FINISHED = re.compile(rb"(?m)^Finished job(?:id:)? (\d+)")
_SUBMITTED = re.compile(
    rb"(?m)^(?:Job (?P<job>\S+) has been submitted with (?P<scheduler>\w+) jobid (?P<id>\S+) \(log: (?P<log>.*)\)"
    rb"|Submitted (?:group |DRMAA )?job (?P<any_job>\S+) with external jobid (?P<any_id>.*))"
)
_BLOCK = re.compile(rb".*\n(?:.*\n)?(?:[ \t].*\n)*")
_EXCEPTION = re.compile(
    rb"(?m)^(?:RuleException:\n.*|\w+(?:Exception|Error) in (?:rule (?P<rule>\S+)|line|file).*)\n"
    rb"(?:Command '(?s:(?P<command>.*?))' (?P<status>returned non-zero exit status \d+|died with <.*>)\.\n"
    rb"|(?:Job (?P<job>\d+) )?.*\n)"
)
_STATUS = re.compile(rb"returned non-zero exit status (\d{1,3})|died with <Signals\.\w+: (\d{1,2})>")
_ADVICE = re.compile(r"\.? ?For further error details.*")
_RECORDED = re.compile(rb"(?m)^jobtape records this run as (?P<job>[^/\n]+), in the store (?P<store>.*)")
_ALL_DONE = re.compile(rb"(?m)^(?:(\d+) of \1 steps \(100%\) done|Nothing to be done)")
_INTERRUPTED = re.compile(rb"(?m)^(?:Terminating processes on user request|Will exit after finishing currently)")
_GAVE_UP = re.compile(rb"(?m)^(?:Exiting because a job execution failed|\w+(?:Exception|Error)\b)(?::\n)?.*")
_NO_LOG = "the rule has no log, so what it printed went to Snakemake's terminal"


def job_notice(job: str, store: str) -> str:
    """Returns the line that jobtape's executor logs, by which `why` finds a run's tapes."""
    return f"jobtape records this run as {job}, in the store {store}"


def newest_log(folder: str) -> str | None:
    paths = sorted(glob.glob(os.path.join(glob.escape(folder), _LOGS, f"*{_SUFFIX}")), reverse=True)
    return next((os.path.normpath(path) for path in paths if not _NO_RUN.search(tail_of(path))), None)


def is_log(path: str) -> bool:
    return path.endswith(_SUFFIX) and os.path.dirname(os.path.abspath(path)).endswith(_LOGS)


def fullest_copy(path: str) -> str:
    """Returns the file that Snakemake's terminal went to, if it lies in the working folder, or else the log itself.

    That file has what the rules with no log printed. It names the log as it ends.
    """
    name, ended_us = os.fsencode(os.path.basename(path)), modified_us(path)
    for other in sorted(glob.glob(os.path.join(glob.escape(_folder_of(path)), "*"))):
        is_likely = is_named_like_a_log(other) and abs(modified_us(other) - ended_us) < _SAME_MOMENT_US
        if is_likely and name in tail_of(other):
            # It must have each entry of this run, and none of another.
            own, copied = (_TIME.findall(tail_of(one, _LARGEST_COPY_BYTES)) for one in (path, other))
            if own and own == copied:
                return os.path.normpath(other)
    return path


def read(path: str, text: bytes) -> Run:
    log = _LogReader(path, text)
    recorded = _RECORDED.search(text)
    return Run(log.steps(), log.whole(), recorded and (text_of(recorded["job"]), os.fsdecode(recorded["store"])))


class _LogReader:
    def __init__(self, path: str, text: bytes) -> None:
        self._path, self._folder, self._text = path, _folder_of(path), text
        self._ended_us = modified_us(path)
        self._interruption = _INTERRUPTED.search(text)
        self._end = self._interruption.start() if self._interruption else len(text)  # Later errors are its doing.
        self._exceptions = list(_EXCEPTION.finditer(text, 0, self._end))
        self._tries: dict[bytes, list[Step]] = {}
        self._rules: dict[bytes, bytes] = {}
        self._group: list[Step] = []
        self._failed_groups: list[list[Step]] = [[]]
        self._has_rules_output = fullest_copy(path) != path

    def whole(self) -> Step:
        text, whole = self._text, Step("Snakemake", ending=NO_END)
        last_entry = max((found.start() for found in _TIME.finditer(text)), default=0)
        if self._interruption:
            explanation = Explanation("cancelled", "Snakemake was told to stop", text_of(self._interruption[0]))
            whole.has_failed, whole.ending = True, EndEvidence(explanation=explanation)
        elif error := _GAVE_UP.search(text, last_entry):
            whole.has_failed, whole.report = True, Span(error.start(), len(text))
            whole.ending = EndEvidence(remark=text_of(error[0].replace(b"\n", b" ")).rstrip(":"))
        elif _ALL_DONE.search(text, last_entry):
            whole.has_failed = False
        return whole

    def steps(self) -> list[Step]:
        starts = [found.end() for found in _TIME.finditer(self._text, 0, self._end)]
        for before, start, end in zip([0, *starts], starts, [*starts[1:], self._end], strict=False):
            self._read_entry(before, start, end)
        for group in self._failed_groups:  # All of a group's jobs are logged as failed, whichever of them did.
            innocent = [step for step in group if not status_of(step.ending)]
            for step in innocent if len(innocent) < len(group) else ():
                step.has_failed, step.job = None, None
        return list(self._worth_telling())

    def _read_entry(self, before: int, start: int, end: int) -> None:
        text = self._text
        if found := _START.match(text, start, end):
            job = found["id"] or self._field(b"jobid", start, end)
            values = re.split(r"(?:^|, )\w+=", text_of(self._field(b"wildcards", start, end)))[1:]
            name = ".".join([text_of(found["rule"]), *values]) if found["rule"] else ""
            step = Step(name, paths=self._logs(start, end))
            self._tries.setdefault(job, []).append(step)
            self._rules[job] = found["rule"]
            self._group = [*self._group, step] if text.startswith(b"\n ", start) else []
        elif found := _ERROR.match(text, start, end):
            self._note_error(found["rule"], before, start, end)
        elif _GROUP.match(text, start, end):
            self._group = []
            self._failed_groups.append([])
        for found in _FINISHED.finditer(text, start, end):
            for step in self._tries.get(found[1], [])[-1:]:
                step.has_failed = False
        for found in _SUBMITTED.finditer(text, start, end):
            self._note_submission(found)
        for found in _EXCEPTION.finditer(text, start, end):
            if found[0].startswith(b"MissingOutputException"):
                self._note_missing_output(found)

    def _note_submission(self, found: re.Match[bytes]) -> None:
        scheduler = text_of(found["scheduler"]).lower() if found["scheduler"] else None
        clue = JobClue.of(scheduler, text_of(found["id"] or found["any_id"]), self._began_us(), self._ended_us)
        for step in self._tries.get(found["job"] or found["any_job"], [])[-1:] or self._group:
            step.job = clue
            step.paths += [self._here(found["log"])] if found["log"] else []

    def _note_error(self, rule: bytes, before: int, start: int, end: int) -> None:
        job = self._field(b"jobid", start, end)
        step = self._tries.setdefault(job, [Step("")])[-1]
        # A rule with a message is logged without its name and its wildcards.
        output = text_of(self._field(b"output", start, end)).partition(", ")[0]
        step.task = step.task or text_of(rule) + (f" ({output})" if output else "")
        step.has_failed, step.paths = True, list(dict.fromkeys([*self._logs(start, end), *step.paths]))
        if message := re.compile(rb"(?m)^ +message: (?!None$)(.*)\n").search(self._text, start, end):
            step.report = Span(*message.span())
            remark = re.sub(r"^\w+-job '.*?' failed, ", "", _ADVICE.sub("", text_of(message[1])))
            step.ending = EndEvidence(remark=remark or None)
        exception = self._claim_exception(before, start, end)
        if exception and not exception["status"]:
            step.report = Span(*exception.span())
            if raised := re.search(rb"(\w+) in .*\n(.*)", exception[0]):
                step.ending = EndEvidence(remark=text_of(b": ".join(raised.groups())))
        # On a cluster, the status is in the log of the Snakemake that ran on the node.
        said = exception["status"] or b"" if exception else b"".join(map(tail_of, step.paths[-1:] if step.job else ()))
        for code, number in _STATUS.findall(said)[-1:]:
            step.ending = step.ending._replace(exit_code=int(code) if code else None, signal=int(number or 0) or None)
        if self._text.startswith(b"\n ", start):
            self._failed_groups[-1].append(step)
        if self._has_rules_output:
            step.quotation = None if step.job else self._printed_between(before, start, exception)
        elif not (step.paths or step.job or step.ending.remark):
            step.ending = step.ending._replace(remark=f"{status_of(step.ending) or 'it failed'}, and {_NO_LOG}")

    def _claim_exception(self, before: int, start: int, end: int) -> re.Match[bytes] | None:
        """Finds a failed job's exception. Jobs fail side by side, so one that has a command goes by that."""
        shell = re.compile(rb"(?m)^ +shell:\s+(.*)").search(self._text, start, end)
        if shell:
            own = [one for one in self._exceptions if shell[1].strip() in (one["command"] or b"")]
        else:
            own = [one for one in self._exceptions if before <= one.start() < end and one[0].startswith(b"RuleExc")]
        if not own:
            return None
        self._exceptions.remove(nearest := min(own, key=lambda one: abs(one.end() - start)))
        return nearest

    def _printed_between(self, before: int, start: int, own: re.Match[bytes] | None) -> Span | None:
        """Returns what was printed just ahead of an error, after whatever Snakemake last said of another job."""
        block = _BLOCK.match(self._text, before, start)
        first, last = block.end() if block else start, self._text.rfind(b"\n", 0, start) + 1
        if own and own.start() < last:
            last = own.start()
        for other in _EXCEPTION.finditer(self._text, first, last):
            first = other.end()
        return Span(first, last) if first < last else None

    def _note_missing_output(self, found: re.Match[bytes]) -> None:
        jobs = [found["job"]] if found["job"] else [job for job, rule in self._rules.items() if rule == found["rule"]]
        going = [step for job in jobs for step in self._tries.get(job, [])[-1:] if step.has_failed is None]
        if len(going) == 1:
            step = going[0]
            step.task, step.has_failed = step.task or text_of(found["rule"] or b""), True
            step.report = Span(found.start(), self._text.find(b"\n", found.end()) + 1 or self._end)
            step.ending = EndEvidence(0, remark="it exited 0 without making all of its output")

    def _worth_telling(self) -> Iterator[Step]:
        """Yields the steps with the logs that are still theirs, since each try at a job writes over the last one's."""
        is_newest = newest_log(self._folder) == os.path.normpath(self._path)
        for job, tries in self._tries.items():
            last = tries[-1]
            for step in tries:
                step.task = step.task or last.task or f"job {text_of(job)}"
                step.is_recovered = step is not last and last.has_failed is False
                if step is not last:
                    had_logs, step.paths = bool(step.paths), [path for path in step.paths if path not in last.paths]
                    if had_logs and not step.paths:
                        step.ending = step.ending._replace(remark="a later try has written over its log")
                if not is_newest:
                    step.paths = [path for path in step.paths if modified_us(path) < self._ended_us + SECOND_US]
                if step is last or (step.has_failed and (step.is_recovered or step.job)):
                    yield step

    def _field(self, name: bytes, start: int, end: int) -> bytes:
        found = re.compile(rb"(?m)^ +%s: (.*)" % name).search(self._text, start, end)
        return found[1].strip() if found else b""

    def _logs(self, start: int, end: int) -> list[str]:
        listed = self._field(b"log", start, end).partition(b" (check log file")[0]
        return [self._here(re.sub(rb" \([a-z ]+\)$", b"", one)) for one in listed.split(b", ") if one]

    def _here(self, logged: bytes) -> str:
        """Returns where a log is now, since the whole working folder may have been moved or copied."""
        path = re.sub(r"^/.*/(?=\.snakemake/)", "", os.fsdecode(logged))
        return os.path.normpath(os.path.join(self._folder, path))

    def _began_us(self) -> int:
        with contextlib.suppress(ValueError):
            return int(time.mktime(time.strptime(os.path.basename(self._path)[:17], "%Y-%m-%dT%H%M%S"))) * SECOND_US
        return self._ended_us


def _folder_of(log_path: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(log_path), os.pardir, os.pardir))
