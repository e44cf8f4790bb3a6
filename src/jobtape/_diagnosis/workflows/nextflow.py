"""Reads `.nextflow.log`, and the folders that Nextflow's tasks work in."""

import glob
import os
import re

from jobtape._diagnosis.evidence import EndEvidence, Explanation
from jobtape._diagnosis.log_files import modified_us, tail_of
from jobtape._diagnosis.scheduler_jobs import JobClue
from jobtape._diagnosis.workflows.steps import NO_END, Run, Step, text_of
from jobtape._format.keys import Span
from jobtape._secrets.detection import own_masker

TITLE = "Nextflow"

_LOG, _WRAPPER = ".nextflow.log", ".command.run"
# The month is in the user's language.
_ENTRY = re.compile(rb"(?m)^\S+-\d\d \d\d:\d\d:\d\d\.\d+ \[.*?\] (?P<level>[A-Z]+) +(?P<logger>\S+) - ")
_SUBMITTED = re.compile(
    rb"\[(?P<scheduler>\w+)\] submitted process (?P<name>.*) > jobId: (?P<id>.*?); workDir: (?P<folder>.*)"
)
_COMPLETED = re.compile(
    rb"Task completed > TaskHandler\[.*?\bname: (?P<name>.*?); status: \w+; exit: (?P<exit>\S+); "
    rb"error: (?s:(?P<error>.*?)); workDir: (?P<folder>.*?)(?: started: .*|\])\s*$",
    re.MULTILINE,
)
_NOTE = re.compile(rb"\[(?P<hash>\w\w/\w{6})\] NOTE: (?P<error>.*) -- (?:(?P<retry>Execution is retried)|Error is ig)")
_UNEXPECTED = re.compile(
    rb"Handling unexpected condition for\s+task: name=(?P<name>.*); work-dir=(?P<folder>.*)\s+error \S+ (?P<error>.*)"
)
_FATAL = re.compile(
    rb"Error executing process > '(?P<name>.*)'\s+(?:Caused by:\s+(?P<error>.*))?"
    rb"(?s:.*?\nWork dir:\s+(?P<folder>\S[^\n]*))?"
)
_QUOTATION = re.compile(rb"\nCommand (?:output|error|wrapper):\s*?\n(?s:(.*?))(?=\nWork dir:|\nTip:|\Z)")
_ABORTED = re.compile(rb"Session aborted -- Cause: (?:(?P<signal>SIG[A-Z]+)\s*$)?")
_LAUNCHER_ERROR = (b"ERROR", b"Launcher")
_ONLY_A_STATUS = re.compile(r"terminated with an error exit status|^-$")
_NAME_IN_WRAPPER = re.compile(rb"(?m)^(?:### name: '(.*)'|# NEXTFLOW TASK: (.*))$")
_HEAD_OF_WRAPPER_BYTES = 16384

_WARNED_OF_THE_LIMIT = 140  # Nextflow asks a scheduler for SIGUSR2 ahead of the time limit, and then ends the task.


def newest_log(folder: str) -> str | None:
    return path if os.path.isfile(path := os.path.normpath(os.path.join(folder, _LOG))) else None


def is_log(path: str) -> bool:
    return re.fullmatch(rf"{re.escape(_LOG)}(\.\d+)?", os.path.basename(path)) is not None


def fullest_copy(path: str) -> str:
    return path


def steps_in(folder: str) -> list[Step]:
    """Returns the tasks of a work folder, or the one task whose folder it is. They may be of several runs."""
    steps, masker = [], own_masker()
    for depth in ("", "?" * 30 + "/", "[0-9a-f][0-9a-f]/*/"):
        for wrapper in sorted(glob.glob(os.path.join(glob.escape(folder), depth + _WRAPPER))):
            own = os.path.dirname(wrapper)
            step = Step(masker.mask_text(_name_in(wrapper) or own), paths=_logs_in(own))
            _take_exit_code(step, own)
            steps.append(step)
    return steps


def read(path: str, text: bytes) -> Run:
    steps, whole = _Steps(path), Step("Nextflow", ending=NO_END)
    entries = list(_ENTRY.finditer(text))
    for entry, end in zip(entries, [*(one.start() for one in entries[1:]), len(text)], strict=False):
        at = entry.end()
        if found := _SUBMITTED.match(text, at, end):
            steps.note_submission(found)
        elif found := _COMPLETED.match(text, at, end):
            steps.note_completion(found)
        elif found := _NOTE.match(text, at, end):
            steps.note_soft_error(found)
        elif found := _UNEXPECTED.match(text, at, end) or _FATAL.match(text, at, end):
            step = steps.note_error(found)
            if found.re is _FATAL:
                whole.has_failed = True
                if quotation := _QUOTATION.search(text, at, end):
                    step.quotation = Span(*quotation.span(1))
        elif (found := _ABORTED.match(text, at, end)) or (entry["level"], entry["logger"][-8:]) == _LAUNCHER_ERROR:
            if not whole.report:
                whole.has_failed, whole.report = True, Span(entry.start(), end)
                whole.ending = _ending_of_run(text[found.end() if found else at : end], found and found["signal"])
        elif text.startswith(b"> Execution complete", at) and whole.has_failed is None:
            whole.has_failed = False
    if whole.has_failed is None:  # If the run failed, Nextflow itself killed these.
        steps.look_at_unfinished()
    return Run(steps.all(), whole)


def _ending_of_run(message: bytes, signal_name: bytes | None) -> EndEvidence:
    if signal_name:
        return EndEvidence(explanation=Explanation("cancelled", f"Nextflow was sent {signal_name.decode()}"))
    return EndEvidence(remark=text_of(message.partition(b"\n")[0]) or None)


class _Steps:
    """The steps so far, by the folder that each works in."""

    def __init__(self, log_path: str) -> None:
        self._log_path = log_path
        self._by_folder: dict[str, Step] = {}
        self._by_hash: dict[str, Step] = {}
        self._retried: dict[str, list[Step]] = {}

    def all(self) -> list[Step]:
        return list(self._by_folder.values())

    def note_submission(self, found: re.Match[bytes]) -> None:
        step, logged_us = self._step(found), modified_us(self._log_path)
        since_us = modified_us(os.path.join(self._here(found["folder"]), _WRAPPER)) or logged_us
        step.job = JobClue.of(text_of(found["scheduler"]).lower(), text_of(found["id"]), since_us, logged_us)

    def note_completion(self, found: re.Match[bytes]) -> None:
        step, code = self._step(found), int(found["exit"]) if found["exit"].isdigit() else None
        step.has_failed = code != 0 or found["error"] != b"-"
        _set_exit_code(step, code)
        _set_error(step, found["error"])
        for earlier in () if step.has_failed else self._retried.get(step.task, ()):
            earlier.is_recovered = True

    def note_soft_error(self, found: re.Match[bytes]) -> None:
        if step := self._by_hash.get(text_of(found["hash"])):
            self._fail(step, found["error"])
            if found["retry"]:
                self._retried.setdefault(step.task, []).append(step)

    def note_error(self, found: re.Match[bytes]) -> Step:
        self._fail(step := self._step(found), found["error"] or b"-")
        return step

    def look_at_unfinished(self) -> None:
        for folder, step in self._by_folder.items():
            if step.has_failed is None:
                _take_exit_code(step, folder)

    def _fail(self, step: Step, error: bytes) -> None:
        if step.has_failed is False:  # It exited 0 without its output, so it was no recovery.
            for earlier in self._retried.get(step.task, ()):
                earlier.is_recovered = False
        step.has_failed = True
        _set_error(step, error)

    def _step(self, found: re.Match[bytes]) -> Step:
        name = text_of(found["name"])
        has_folder = found["folder"] and found["folder"].strip() != b"null"
        folder = self._here(found["folder"]) if has_folder else name
        if folder not in self._by_folder:
            step = self._by_folder[folder] = Step(name, paths=_logs_in(folder) if has_folder else [])
            self._by_hash["/".join(folder.split("/")[-2:])[:9]] = step
        return self._by_folder[folder]

    def _here(self, logged: bytes) -> str:
        """Returns where a task's folder is now, since the whole launch folder may have been moved or copied."""
        folder = os.fsdecode(logged.strip())
        beside = os.path.join(os.path.dirname(self._log_path), *folder.split("/")[-3:])
        return beside if os.path.isdir(beside) else folder


def _logs_in(folder: str) -> list[str]:
    """`.command.log` has both streams and the scheduler's lines, but not every executor writes it."""
    both = os.path.join(folder, ".command.log")
    return [
        os.path.join(folder, ".command.err"),
        both if os.path.exists(both) else os.path.join(folder, ".command.out"),
    ]


def _take_exit_code(step: Step, folder: str) -> None:
    if (code := tail_of(os.path.join(folder, ".exitcode")).strip()).isdigit() and len(code) < 4:
        step.has_failed = int(code) != 0
        _set_exit_code(step, int(code))


def _set_exit_code(step: Step, code: int | None) -> None:
    step.ending = step.ending._replace(exit_code=code)
    if code == _WARNED_OF_THE_LIMIT and step.job:
        summary = "exit 140, as Nextflow gives when its scheduler is about to end a task at its limit"
        step.ending = step.ending._replace(explanation=Explanation("time-limit", summary))


def _set_error(step: Step, error: bytes) -> None:
    """Keeps what Nextflow says is wrong, without the task's name, so that tasks which failed alike read alike."""
    message = re.sub(r"^[\w.]+Exception: ", "", text_of(error).partition("\n")[0])
    message = message.replace(f" expected by process `{step.task}`", "").replace(f"Process `{step.task}`", "it was")
    if message.startswith("Process exceeded running time limit"):
        step.ending = step.ending._replace(explanation=Explanation("time-limit", message))
    elif not _ONLY_A_STATUS.search(message):
        step.ending = step.ending._replace(remark=message)


def _name_in(wrapper: str) -> str | None:
    try:
        with open(wrapper, "rb") as file:
            found = _NAME_IN_WRAPPER.search(file.read(_HEAD_OF_WRAPPER_BYTES))
    except OSError:
        return None
    return text_of(found[1] or found[2]) if found else None
