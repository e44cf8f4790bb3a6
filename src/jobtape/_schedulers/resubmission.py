"""What a scheduler's folder provides so that `redo` can submit the user's own script again.

Its `resubmit.py` has `connect()`, which returns a Resubmitter. A rerun is submitted on hold, and released only once
the store has its record. So nothing runs that a later `redo` could not know of.
"""

import abc
import importlib
import os
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jobtape._base.errors import Refused
from jobtape._format.launches import Resources
from jobtape._format.records import JobScript, Start
from jobtape._schedulers.commands import CommandResult
from jobtape._schedulers.interface import Scheduler
from jobtape._schedulers.job_script import directives_in, read_script
from jobtape._system.host import user_name

ALL = "ALL"
PREVIOUS_JOB = "PREVIOUS_JOB"
"""In a command, this word stands for the id that the command before it is given."""


class Option(NamedTuple):
    flag: str
    values: tuple[str, ...] = ()


class Submission(NamedTuple):
    """How a script was submitted. None means that it is not known.

    With no `path`, the options or the arguments hold the script. `digest` is of the text that ran. `checks` are on the
    variables that it read, and `values` has the job's whole environment. `caveat` says what could not be looked up.
    `unshown` has the options that the job seems to have needed, and whose values nothing has kept. It
    `may_lack_limit` if it has no limit on running elements, and nothing would show one that the job had.
    """

    folder: str
    path: str | None
    options: list[Option]
    arguments: list[str] | None
    digest: str | None = None
    checks: Mapping[str, str] | None = None
    values: Mapping[str, str] | None = None
    caveat: str | None = None
    unshown: Sequence[str] = ()
    may_lack_limit: bool = False


class Command(NamedTuple):
    """One call of the submit command. `indices` is empty for a job that is no array. `stdin` is a file's path."""

    words: list[str]
    indices: Sequence[int]
    stdin: str | None = None

    def __str__(self) -> str:
        return shlex.join(self.words) + (f" < {shlex.quote(self.stdin)}" if self.stdin else "")


class Unrecoverable(Refused):
    """A part of the submission is not known. `likely` is a command that it may have been, for the user to judge."""

    def __init__(self, message: str, likely: Command | None = None) -> None:
        super().__init__(message)
        self.likely = likely


class Resubmitter(abc.ABC):
    """Recovers and repeats submissions on one scheduler. Any call that asks it may raise Unanswered."""

    scheduler: Scheduler
    program: str
    example: str
    """A command as a user would type it."""
    shape_variables: str
    """A pattern for the variables that describe the whole array, and so differ when only a part of it runs again."""
    dependency_flags: Collection[str]
    """The options that made the job wait for others."""
    one_time_flags: Collection[str]
    """The options that must not be repeated, such as those that hold a job or wait for it."""
    host_flag = ""
    """The option that names the hosts to run on, if `hosts_asked_for` reads it."""

    @abc.abstractmethod
    def parse(self, words: Sequence[str]) -> tuple[list[Option], list[str]]:
        """Returns the options at the start of the submit command's arguments, and the words after them."""

    @abc.abstractmethod
    def recover(self, job_id: str, is_known: bool, note: JobScript | None, start: Start | None) -> Submission:
        """Returns how a job was submitted, or raises Unrecoverable.

        Unless the job `is_known`, the scheduler has forgotten it or given its id to another. `start` is of any tape
        that it recorded.
        """

    @abc.abstractmethod
    def exports(self, options: Sequence[Option]) -> list[str]:
        """Returns what these options pass on to a job. Each is NAME=VALUE, a NAME, or ALL for every variable."""

    @abc.abstractmethod
    def changed(self, submission: Submission, wanted: Resources, at_once: int | None) -> list[Option]:
        """Returns a submission's options, with those that `redo` was given in the place of the old ones."""

    @abc.abstractmethod
    def commands(self, submission: Submission, indices: list[int], avoided: Sequence[str], job: str) -> list[Command]:
        """Returns the commands that submit these elements on hold. Each must get `job` in its `rerun_variable`."""

    @abc.abstractmethod
    def submit(self, command: Command, folder: str, variables: Mapping[str, str]) -> str:
        """Runs a command with `variables` added to ours, and returns the job's id. Raises Refused if it fails."""

    @abc.abstractmethod
    def release(self, job_id: str) -> None: ...

    @abc.abstractmethod
    def cancel(self, job_id: str) -> None: ...

    def check_is_over(self, job_id: str) -> None:  # noqa: B027
        """Raises Refused if elements that are reported as ended could yet run."""

    def hosts_asked_for(self, submission: Submission) -> list[str]:
        """Returns the hosts that a submission names. They are never excluded."""
        return []

    def words_of(self, options: Iterable[Option]) -> list[str]:
        return [word for option in options for word in (option.flag, *option.values)]

    def check_options(self, submission: Submission) -> None:
        """Raises Unrecoverable for an option that is `unshown`, unless the script or `redo` now gives it."""
        if lost := [flag for flag in submission.unshown if not self.in_force(submission, flag)]:
            problem = f"the job may have needed {' and '.join(lost)}, which {self.scheduler.title} has not kept"
            raise Unrecoverable(problem, self.as_typed(submission))

    def key_of(self, option: Option) -> str:
        """Returns what options have in common if one overrides the other."""
        return option.flag

    def typed(self, words: Sequence[str], stdin: str | None, folder: str) -> Submission:
        """Reads the submit command's arguments, as they were typed in `folder`."""
        options, operands = self.parse(words)
        path, arguments = (operands[0], operands[1:]) if operands else (stdin, [])
        return Submission(folder, path and os.path.normpath(os.path.join(folder, path)), options, arguments)

    def as_typed(self, submission: Submission) -> Command:
        """Returns the command that `typed` would read as this submission."""
        script = [os.path.relpath(submission.path, submission.folder)] if submission.path else []
        return Command([self.program, *self.words_of(submission.options), *script, *(submission.arguments or ())], ())

    def text_of(self, submission: Submission) -> str | None:
        """Returns the script as it now stands."""
        return read_script(submission.path) if submission.path else None

    def directives(self, submission: Submission) -> list[Option]:
        return self.options_in(directives_in(self.text_of(submission) or "", self.scheduler))

    def options_in(self, lines: Iterable[str]) -> list[Option]:
        return [option for line in lines for option in self.parse(_words_in(line))[0]]

    def in_force(self, submission: Submission, *flags: str) -> list[str]:
        """Returns the values of these options: those of the script's own lines, and then those of the command."""
        options = (*self.directives(submission), *submission.options)
        return [value for option in options if option.flag in flags for value in option.values]

    def not_left_to_script(self, submission: Submission, old_lines: Iterable[str]) -> Submission:
        """Drops from what a job was given each option that its script still gives it, or whose line has been edited."""
        old, new = self.options_in(old_lines), self.directives(submission)

        def is_needed(option: Option) -> bool:
            before, now = ([one for one in some if self.key_of(one) == self.key_of(option)] for some in (old, new))
            return before == now and now[-1:] != [option]

        return submission._replace(options=list(filter(is_needed, submission.options)))

    def overridden(self, options: Iterable[Option], words: Sequence[str]) -> list[Option]:
        new, others = self.parse(words)
        if others:
            raise Refused(f"--engine-arg {others[0]} is no option of {self.program}")
        keys = set(map(self.key_of, new))
        return [*(option for option in options if self.key_of(option) not in keys), *new]


def resubmitter_for(scheduler: str) -> Resubmitter:
    """Loads a scheduler's Resubmitter. Raises Refused if this host cannot submit to it."""
    resubmitter: Resubmitter = importlib.import_module(f"{__package__}.{scheduler}.resubmit").connect()
    return resubmitter


def caveat_on(reason: str, flags: str) -> str:
    """Tells the user which options a rerun may lack, and how to give them."""
    return f"{reason}, so the rerun lacks any {flags} that was typed there; to add one, use --engine-arg"


def check_owner(job_id: str, user: str | None) -> None:
    if user and user != user_name():
        raise Refused(f"job {job_id} belongs to {user}, and only they can run it again")


def check_succeeded(reply: CommandResult) -> None:
    if reply.status:
        raise Refused(reply.complaint)


def _words_in(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return line.split()
