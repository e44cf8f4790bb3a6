"""Submits the user's own script again.

qacct keeps a job's name and what it asked for. Its script, arguments, folder and output are known only from a tape.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from jobtape._base.errors import Refused
from jobtape._format.launches import Resources
from jobtape._format.records import JobScript, Start
from jobtape._schedulers import commands, scheduler_named
from jobtape._schedulers.interface import DEADLINE_S
from jobtape._schedulers.resubmission import (
    ALL,
    PREVIOUS_JOB,
    Command,
    Option,
    Resubmitter,
    Submission,
    Unrecoverable,
    caveat_on,
    check_owner,
    check_succeeded,
)
from jobtape._schedulers.sge import options as qsub
from jobtape._schedulers.sge.client import Client

_WORDS_TAKEN = dict.fromkeys(("-clear", "-cwd", "-h", "-hard", "-notify", "-soft", "-terse", "-V", "-verify"), 0)
_WORDS_TAKEN |= {"-pe": 2}
_REQUESTS = ("-l", "-q", "-masterq", "-pe", "-P", "-ckpt", "-ar", "-soft", "-hard")
_ONLY_IN_THE_COMMAND = ("-tc", "-p", "-r", "-js", "-binding")


def connect() -> Resubmitter:
    commands.require("Grid Engine", "qsub", "qstat", "qacct", "qalter", "qdel")
    return GridEngineResubmitter()


class GridEngineResubmitter(Resubmitter):
    scheduler = scheduler_named("sge")
    program = "qsub"
    example = "qsub OPTIONS SCRIPT ARGUMENTS"
    shape_variables = r"SGE_TASK_(?:FIRST|LAST|STEPSIZE)"
    dependency_flags = ("-hold_jid", "-hold_jid_ad")
    one_time_flags = ("-h", "-t", "-a", "-dl", "-sync", "-now", "-terse", "-verify")

    def __init__(self) -> None:
        self._client = Client(DEADLINE_S)

    def parse(self, words: Sequence[str]) -> tuple[list[Option], list[str]]:
        options, left = [], list(words)
        while left and left[0].startswith("-"):
            flag, count = left[0], _WORDS_TAKEN.get(left[0], 1)
            count += flag == "-binding" and left[1:2] in (["env"], ["pe"], ["set"])
            values, left = tuple(left[1 : 1 + count]), left[1 + count :]
            is_list = flag == "-l" and values
            options += [Option(flag, (one,)) for one in values[0].split(",")] if is_list else [Option(flag, values)]
        return options, left

    def key_of(self, option: Option) -> str:
        if option.flag in ("-l", "-v") and option.values:  # These add up.
            return f"{option.flag} {option.values[0].partition('=')[0]}"
        return "-wd" if option.flag == "-cwd" else option.flag

    def check_is_over(self, job_id: str) -> None:
        if any(entry.id == job_id and entry.is_in_error for entry in self._client.listing("*")):
            raise Refused(f"job {job_id} is still queued, in the error state; `qmod -cj {job_id}` runs it, or qdel it")

    def recover(self, job_id: str, is_known: bool, note: JobScript | None, start: Start | None) -> Submission:
        runs = self._client.accounting(job_id) if is_known and self._client.keeps_accounts else []
        fields = runs[-1].fields if runs else {}
        check_owner(job_id, fields.get("owner"))
        options = [one for one in self.parse(fields.get("category", "").split())[0] if one.flag in _REQUESTS]
        options += [Option("-hard")] if Option("-soft") in options else []
        typed = self.parse(fields.get("submit_cmd", "").split()[1:])[0]  # Only Altair's keeps it, and without quotes.
        options += [one for one in typed if one.flag in _ONLY_IN_THE_COMMAND]
        options += [Option("-A", (account,))] if (account := fields.get("account", "sge")) != "sge" else []
        name = fields.get("jobname", "SCRIPT")
        if not (runs and note and note.path and note.folder and note.options and start and start.placement):
            script = (note and note.path) or name
            likely = Command(["qsub", "-cwd", *self.words_of(options), script, *((note and note.arguments) or ())], ())
            lost = "its script's path, its arguments and its folder" if runs else "what it asked for"
            raise Unrecoverable(f"Grid Engine does not keep {lost}, and no tape of job {job_id} has them", likely)
        options += [Option("-N", (name,))] if name != os.path.basename(note.path) else []
        in_script = {option.flag for option in self.options_in(note.directives)}
        for option in self.parse(note.options)[0]:
            if option.flag not in ("-i", "-o", "-e"):
                options.append(Option("-cwd") if option == Option("-wd", (note.folder,)) else option)
            elif option.flag not in in_script:  # Grid Engine has filled in the path's placeholders.
                options.append(
                    Option(option.flag, (_as_pattern(option.values[0], job_id, start.placement.array_index),))
                )
        submission = self.not_left_to_script(
            Submission(note.folder, note.path, options, note.arguments), note.directives
        )
        submission = self._without_scripts_variables(submission, note)._replace(digest=note.digest)
        if "submit_cmd" in fields:
            return submission
        caveat = caveat_on("Grid Engine keeps no command line", "-tc, -p, -r or other rare option")
        return submission._replace(caveat=caveat, may_lack_limit=not self.in_force(submission, "-tc"))

    def exports(self, options: Sequence[Option]) -> list[str]:
        named = (value for option in options if option.flag == "-v" for value in option.values)
        return [*[ALL] * (Option("-V") in options), *(entry for value in named for entry in value.split(","))]

    def changed(self, submission: Submission, wanted: Resources, at_once: int | None) -> list[Option]:
        arguments = qsub.users_arguments(wanted)
        slots = [] if wanted.cpus else self.in_force(submission, "-pe")[-2:]
        words = qsub.resource_options(wanted, [*arguments, *(["-pe", *slots] if slots else [])], self._client)
        return self.overridden(submission.options, [*words, *(["-tc", str(at_once)] if at_once else []), *arguments])

    def commands(self, submission: Submission, indices: list[int], avoided: Sequence[str], job: str) -> list[Command]:
        if not indices and self.in_force(submission, "-t"):
            raise Refused("the job was no array, and its script now asks for one")
        hard = self.words_of([*self.directives(submission), *submission.options])
        own = [*qsub.exclusion_options(avoided, hard), "-v", self.scheduler.rerun_variable, "-h"]
        is_limited = self.in_force(submission, "-tc")[-1:] not in ([], ["0"])

        def command_for(run: range) -> Command:
            # A limit holds for one job, so under one each job waits for the one before it.
            turn = ["-hold_jid", PREVIOUS_JOB] if run and run[0] != indices[0] and is_limited else []
            added = self.parse([*own, *turn, "-t", _spell(run)] if run else own)[0]
            return self.as_typed(submission._replace(options=[*submission.options, *added]))._replace(indices=run)

        return [command_for(run) for run in [*_runs_in(indices)] or [range(0)]]

    def submit(self, command: Command, folder: str, variables: Mapping[str, str]) -> str:
        reply = commands.run(command.words, {**os.environ, **variables, "PWD": folder}, DEADLINE_S, folder=folder)
        if not (accepted := re.search(r"(?m)^(?:Your job(?:-array)? )?(\d+)\b", reply.out)):
            raise Refused(reply.complaint)
        return accepted[1]

    def release(self, job_id: str) -> None:
        check_succeeded(self._client.run("qalter", "-h", "U", job_id))

    def cancel(self, job_id: str) -> None:
        check_succeeded(self._client.run("qdel", job_id))

    def _without_scripts_variables(self, submission: Submission, note: JobScript) -> Submission:
        """Names with -v only what the job had, and its script's own lines did not give it."""
        own = {entry.partition("=")[0] for entry in self.exports(self.options_in(note.directives))}
        names = [name for name in self.exports(self.parse(note.options or ())[0]) if name != ALL and name not in own]
        options = [option for option in submission.options if option.flag != "-v"]
        return submission._replace(options=options + [Option("-v", (",".join(names),))] * bool(names))


def _as_pattern(path: str, job_id: str, index: int | None) -> str:
    """Puts back the placeholders that a file's name must have had, so that tasks do not share one task's file."""
    folder, name = os.path.split(path)
    name = re.sub(rf"(?<!\d){job_id}(?!\d)", "$JOB_ID", name, count=1)
    return os.path.join(folder, re.sub(rf"(?<!\d){index}(?!\d)(?=\D*$)", "$TASK_ID", name) if index else name)


def _runs_in(indices: Sequence[int]) -> Iterator[range]:
    """Cuts sorted indices into as few even runs as come in turn, since qsub takes one range."""
    at = 0
    while at < len(indices):
        step, end = indices[at + 1] - indices[at] if at + 1 < len(indices) else 1, at + 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        yield range(indices[at], indices[end - 1] + 1, step)
        at = end


def _spell(run: range) -> str:
    return str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" + f":{run.step}" * (run.step > 1)
