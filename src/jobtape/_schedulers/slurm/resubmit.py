"""Submits the user's own script again.

Accounting has the command line since 21.08, with its words joined by spaces and no quotes. Without accounting, the
controller has what the job was given until MinJobAge after its end. After that there are only the tapes.
"""

import contextlib
import math
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence

from jobtape._base.errors import Refused
from jobtape._base.units import MIB
from jobtape._format import ranges
from jobtape._format.launches import Resources
from jobtape._format.records import JobScript, Start
from jobtape._schedulers import commands, job_script, scheduler_named
from jobtape._schedulers.commands import CommandResult
from jobtape._schedulers.hostlists import expand_hosts
from jobtape._schedulers.interface import DEADLINE_S, Unanswered
from jobtape._schedulers.resubmission import (
    ALL,
    Command,
    Option,
    Resubmitter,
    Submission,
    Unrecoverable,
    caveat_on,
    check_owner,
    check_succeeded,
)
from jobtape._schedulers.slurm import options as sbatch
from jobtape._schedulers.slurm.replies import SEPARATOR
from jobtape._secrets.detection import MASK

_ACCOUNTING_LAG_S = 10
_SHORT = (
    "a:array A:account b:begin B:extra-node-info c:cpus-per-task C:constraint d:dependency D:chdir e:error F:nodefile "
    "G:gpus H:hold i:input J:job-name k:no-kill L:licenses m:distribution M:clusters n:ntasks N:nodes o:output "
    "O:overcommit p:partition q:qos Q:quiet s:oversubscribe S:core-spec t:time v:verbose w:nodelist W:wait x:exclude"
)
_LONG_FLAGS = {f"-{one[0]}": f"--{one[2:]}" for one in _SHORT.split()}
# sbatch takes any start of a flag that no other has, as in --depend. These are the flags that `redo` looks for.
_SOUGHT = (
    "array begin chdir constraint deadline dependency exclude export hold nodelist parsable quiet signal test-only"
)
_TAKES_NO_WORD = re.compile(
    r"--(contiguous|exclusive|get-user-env|hold|ignore-pbs|nice|no-kill|(no-)?requeue|overcommit|oversubscribe|parsable|"
    r"propagate|quiet|reboot|spread-job|test-only|use-min-nodes|verbose|wait|oom-kill-step|resv-ports|stepmgr|"
    r"(consolidate|spread)-segments|x11)"
)
_WRAPPED = re.compile(r"#!/bin/sh\n# This script was created by sbatch --wrap\.\n\n(.*?)\n*", re.DOTALL)
_FLAGS_OF_FIELDS = {
    "JobName": "--job-name",
    "Partition": "--partition",
    "Account": "--account",
    "QOS": "--qos",
    "TimeLimit": "--time",
    "TimeMin": "--time-min",
    "NumNodes": "--nodes",
    "NumTasks": "--ntasks",
    "CPUs/Task": "--cpus-per-task",
    "MinMemoryNode": "--mem",
    "MinMemoryCPU": "--mem-per-cpu",
    "MinTmpDiskNode": "--tmp",
    "Features": "--constraint",
    "Licenses": "--licenses",
    "Reservation": "--reservation",
    "ReqNodeList": "--nodelist",
    "ExcNodeList": "--exclude",
    "TresPerNode": "--gres",
    "TresPerJob": "--gpus",
    "TresPerTask": "--gpus-per-task",
    "CpusPerTres": "--cpus-per-gpu",
    "MemPerTres": "--mem-per-gpu",
    "Dependency": "--dependency",
    "StdIn": "--input",
    "MailUser": "--mail-user",
    "MailType": "--mail-type",
    "Nice": "--nice",
}
_FLAGS_OF_VARIABLES = {
    "SLURM_JOB_NAME": "--job-name",
    "SLURM_JOB_PARTITION": "--partition",
    "SLURM_JOB_ACCOUNT": "--account",
    "SLURM_JOB_QOS": "--qos",
    "SLURM_JOB_RESERVATION": "--reservation",
    "SLURM_JOB_NUM_NODES": "--nodes",
    "SLURM_NTASKS": "--ntasks",
    "SLURM_NTASKS_PER_NODE": "--ntasks-per-node",
    "SLURM_CPUS_PER_TASK": "--cpus-per-task",
    "SLURM_MEM_PER_NODE": "--mem",
    "SLURM_MEM_PER_CPU": "--mem-per-cpu",
    "SLURM_MEM_PER_GPU": "--mem-per-gpu",
    "SLURM_GPUS": "--gpus",
    "SLURM_GPUS_PER_NODE": "--gpus-per-node",
    "SLURM_GPUS_PER_TASK": "--gpus-per-task",
}
_NOT_SET = ("", "(null)", "N/A", "0", "UNLIMITED", "Partition_Limit", os.devnull)
_USUAL = [Option(flag, ("1",)) for flag in ("--nodes", "--ntasks", "--cpus-per-task")]


def connect() -> Resubmitter:
    commands.require("Slurm", "sbatch", "scancel", "scontrol", "squeue")
    return SlurmResubmitter()


class SlurmResubmitter(Resubmitter):
    scheduler = scheduler_named("slurm")
    program = "sbatch"
    example = "sbatch OPTIONS SCRIPT ARGUMENTS"
    shape_variables = r"SLURM_ARRAY_TASK_(?:COUNT|MIN|MAX|STEP)"
    host_flag = "--nodelist"
    dependency_flags = ("--dependency",)
    one_time_flags = ("--hold", "--wait", "--begin", "--deadline", "--parsable", "--quiet", "--test-only")

    def parse(self, words: Sequence[str]) -> tuple[list[Option], list[str]]:
        options, left = [], list(words)
        while left and left[0].startswith("-") and (word := left.pop(0)) not in ("-", "--"):
            flag, has_value, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
            whole = (f"--{name}" for name in _SOUGHT.split() if f"--{name}".startswith(flag))
            flag = _LONG_FLAGS.get(flag) or next(whole, flag)
            if not has_value and not _TAKES_NO_WORD.fullmatch(flag) and left:
                has_value, value = "=", left.pop(0)
            elif has_value and not word.startswith("--") and _TAKES_NO_WORD.fullmatch(flag):
                has_value, left = "", [f"-{value}", *left]
            options.append(Option(flag, (value,) if has_value else ()))
        return options, left

    def words_of(self, options: Iterable[Option]) -> list[str]:
        return ["=".join((option.flag, *option.values)) for option in options]

    def key_of(self, option: Option) -> str:
        if option.flag == "--gres" or option.flag.startswith("--gpus"):
            return "--gpus"
        return "--mem" if option.flag.startswith("--mem-per") else option.flag

    def typed(self, words: Sequence[str], stdin: str | None, folder: str) -> Submission:
        submission = super().typed(words, stdin, folder)
        has_parts = os.path.basename(submission.path or "") == ":"
        if has_parts or any(option.flag in ("--clusters", "--export-file") for option in submission.options):
            raise Refused("a job of several parts, or one with --clusters or --export-file, cannot be run again")
        return submission

    def text_of(self, submission: Submission) -> str | None:
        wrapped = (option.values[0] for option in submission.options if option.flag == "--wrap" and option.values)
        return next(wrapped, None) or super().text_of(submission)

    def recover(self, job_id: str, is_known: bool, note: JobScript | None, start: Start | None) -> Submission:
        fields = _fields_of(job_id) if is_known else {}
        user, work_dir, line = _accounts_of(job_id, bool(fields)) if is_known else ("", "", "")
        check_owner(job_id, user or fields.get("UserId", "").partition("(")[0])
        if fields.get("BatchFlag") == "0" or (line and os.path.basename(line.partition(" ")[0]) != "sbatch"):
            raise Refused(f"job {job_id} was not submitted with sbatch, so it has no script to run again")
        old = _answer("scontrol", "write", "batch_script", job_id, "-") if fields else ""
        old = old if old.startswith("#!") else _stored(job_id, "--batch-script") if line else ""
        old = old if old.startswith("#!") else ""
        lines = _stored(job_id, "--env-vars") if line else ""
        values = dict(re.findall(r"(?ms)^(\w+)=(.*?)\n*(?=^[\w%]+=|\Z)", lines)) or None
        seen = start.environment if start else {}
        folder = (values or seen).get("SLURM_SUBMIT_DIR")
        if line:
            found = self._from_line(line, folder, work_dir, old, note)
        elif fields:
            found = self._from_controller(fields, job_id, folder, old, note, seen)
        elif start and note and note.path and note.folder:
            found = self._from_tapes(note, start)
        else:
            raise Unrecoverable(f"Slurm no longer knows how job {job_id} was submitted, and no tape says")
        may_lack_limit = not line and "%" not in "".join(self.in_force(found, "--array"))
        digest = _digest(old) or (note.digest if note else None)
        return found._replace(digest=digest, values=values, may_lack_limit=may_lack_limit)

    def exports(self, options: Sequence[Option]) -> list[str]:
        given = [option.values[0] for option in options if option.flag == "--export" and option.values]
        entries = (given[-1] if given else os.environ.get("SBATCH_EXPORT") or ALL).split(",")
        return [ALL if entry.upper() == ALL else entry for entry in entries if entry.upper() not in ("NONE", "NIL")]

    def changed(self, submission: Submission, wanted: Resources, at_once: int | None) -> list[Option]:
        throttle = [f"--array=%{at_once}"] if at_once else []
        options = self.overridden(submission.options, [*sbatch.resource_options(wanted), *wanted.arguments, *throttle])
        return self._in_scripts_terms(submission._replace(options=options), wanted.memory_bytes)

    def hosts_asked_for(self, submission: Submission) -> list[str]:
        return expand_hosts("".join(self.in_force(submission, self.host_flag)[-1:]))

    def _in_scripts_terms(self, submission: Submission, memory_bytes: int | None) -> list[Option]:
        """Asks for memory as the script does, since sbatch refuses two ways of asking, even if one is the script's."""
        own, given = (
            [one.flag for one in options if self.key_of(one) == "--mem"]
            for options in (self.directives(submission), submission.options)
        )
        if not (own and given) or own[-1] == given[-1]:
            return submission.options
        cpus = next(reversed(self.in_force(submission, "--cpus-per-task")), "1")
        is_one_task = all(
            one in _USUAL or not re.match(r"--(ntasks|nodes|exclusive|cpus-per-gpu|mincpus)", one.flag)
            for one in (*self.directives(submission), *submission.options)
        )
        if not (
            memory_bytes and (own[-1], given[-1]) == ("--mem-per-cpu", "--mem") and is_one_task and cpus.isdecimal()
        ):
            problem = f"the script has #SBATCH {own[-1]}, which Slurm does not take together with {given[-1]}"
            raise Refused(f"{problem}; give --engine-arg={own[-1]}=SIZE instead, or edit that line")
        each = math.ceil(memory_bytes / MIB / max(int(cpus), 1))
        return self.overridden(submission.options, [f"--mem-per-cpu={each}M"])

    def commands(self, submission: Submission, indices: list[int], avoided: Sequence[str], job: str) -> list[Command]:
        def last(flag: str) -> str:
            return next(reversed(self.in_force(submission, flag)), "")

        asked_for = self.hosts_asked_for(submission)
        excluded = ",".join(filter(None, [last("--exclude"), *(host for host in avoided if host not in asked_for)]))
        array = ranges.spell(ranges.gather(indices)) + "".join(last("--array").partition("%")[1:])
        own = ["--hold", *[f"--array={array}"] * bool(indices), *[f"--exclude={excluded}"] * bool(excluded)]
        if not indices and last("--array"):
            raise Refused("the job was no array, and its script or its options now ask for one")
        submission = submission._replace(options=self.overridden(submission.options, own))
        return [self.as_typed(submission)._replace(indices=indices)]

    def submit(self, command: Command, folder: str, variables: Mapping[str, str]) -> str:
        # sbatch passes on a variable that begins with SLURM_, whatever --export says.
        environment = {**sbatch.environment(), **variables, "PWD": folder}
        reply = commands.run(command.words, environment, DEADLINE_S, folder=folder)
        if not (found := re.search(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?$", reply.out)):
            raise Refused(reply.complaint)
        return found[1]

    def release(self, job_id: str) -> None:
        check_succeeded(_run("scontrol", "release", job_id))

    def cancel(self, job_id: str) -> None:
        check_succeeded(_run("scancel", job_id))

    def _from_line(self, line: str, folder: str | None, work_dir: str, old: str, note: JobScript | None) -> Submission:
        """Reads the command line that accounting has. Where its quotes could matter, it needs another witness."""
        words, wrap = line.split(" ")[1:], []
        if found := re.search(r" --wrap[= ](.*)", line, re.DOTALL):
            text = stored[1] if (stored := _WRAPPED.fullmatch(old)) else found[1]
            if not found[1].startswith(text) or (not stored and " -" in text):
                raise Unrecoverable("Slurm's record does not show where the text of --wrap ended", _likely(words))
            words = (line[: found.start()] + found[1].removeprefix(text)).split(" ")[1:]
            wrap = [Option("--wrap", (text,))]
        options, operands = self.parse(words)
        has_moved = any(option.flag == "--chdir" for option in options)
        submission = self.typed(words, None, folder or work_dir)
        if wrap and not operands:
            submission = submission._replace(options=[*options, *wrap])
        elif not operands:
            submission = submission._replace(path=self._script_from_stdin(submission.folder, old, note))
        elif not (self.text_of(submission) or "").startswith("#!"):
            problem = "Slurm's record has no quotes, and the word that seems to name the script names none here"
            raise Unrecoverable(problem, _likely(self.requoted(words, submission.folder)))
        else:
            submission = self._with_arguments(submission, operands[1:], note)
        has_moved = has_moved or bool(self.in_force(submission, "--chdir"))
        is_found = wrap or os.path.isabs(operands[0] if operands else "")
        if has_moved and not folder and not (is_found or job_script.has_digest(self.text_of(submission), _digest(old))):
            raise Unrecoverable("Slurm does not say where a job with --chdir was submitted", _likely(words))
        moved = [f"--chdir={work_dir}"] if has_moved and not folder else []
        return submission._replace(options=self.overridden(submission.options, moved))

    def requoted(self, words: list[str], folder: str) -> list[str]:
        """Joins each stray word before the script to the option's value that it follows, if any word is a script."""
        joined = list(words)
        while (operands := self.parse(joined)[1]) and (at := len(joined) - len(operands)):
            if (job_script.read_script(os.path.join(folder, operands[0])) or "").startswith("#!"):
                return joined
            joined[at - 1 : at + 1] = [" ".join(joined[at - 1 : at + 1])]
        return words

    def _from_controller(
        self,
        fields: dict[str, str],
        job_id: str,
        folder: str | None,
        old: str,
        note: JobScript | None,
        seen: Mapping[str, str],
    ) -> Submission:
        if "HetJobId" in fields:
            raise Refused("a job of several parts cannot be run again")
        work_dir, command = fields.get("WorkDir", ""), fields.get("Command", "(null)")
        submission = Submission(folder or work_dir, None, [*_options_in(fields, job_id), *_export_in(seen)], [])
        submission.options.extend([Option("--chdir", (work_dir,))] if submission.folder != work_dir else [])
        if wrapped := _WRAPPED.fullmatch(old):
            submission.options.append(Option("--wrap", (wrapped[1],)))
        elif command == "(null)":
            submission = submission._replace(path=self._script_from_stdin(submission.folder, old, note))
        else:
            script, *words = (
                [command] if os.path.isfile(os.path.join(submission.folder, command)) else command.split(" ")
            )
            submission = submission._replace(path=os.path.normpath(os.path.join(submission.folder, script)))
            # Some versions show no arguments, so their absence proves nothing.
            submission = self._with_arguments(submission, words or None, note)
        submission = self.not_left_to_script(submission, job_script.directives_in(old, self.scheduler))
        flags = "--export, " * (not seen) + "--signal, --open-mode or other rare option"
        return self._without_usual(submission)._replace(
            caveat=caveat_on("Slurm has no record of the command line", flags), unshown=self._signal_of(submission)
        )

    def _from_tapes(self, note: JobScript, start: Start) -> Submission:
        seen, placement = start.environment, start.placement
        options = [Option(flag, (seen[name],)) for name, flag in _FLAGS_OF_VARIABLES.items() if name in seen]
        has = self.scheduler.allowance(seen)
        options += [Option("--time", (str(round(has.time_s / 60)),))] if has.time_s else []
        submission = Submission(note.folder or "", note.path, [*options, *_export_in(seen)], note.arguments)
        old = {self.key_of(option) for option in self.options_in(note.directives)}
        if lacks_gpu_type := bool(has.gpus) and "--gpus" not in {*old, *map(self.key_of, options)}:
            submission.options.append(Option("--gres", (f"gpu:{has.gpus}",)))
        output = placement.output if placement else None
        is_usual = not output or re.fullmatch(rf"{re.escape(submission.folder)}/slurm-[\d_]+\.out", output)
        if not is_usual and old.isdisjoint(("--output", "--error", "--chdir")):
            likely = self.as_typed(submission)
            raise Unrecoverable("Slurm has forgotten the --output or the --chdir that the job was given", likely)
        flags = "--time, " * (not has.time_s) + "--constraint, --exclusive or other rare option"
        has_choice = not _are_nodes_alike(seen.get("SLURM_JOB_PARTITION"), lacks_gpu_type)
        return self._without_usual(self.not_left_to_script(submission, note.directives))._replace(
            caveat=caveat_on("Slurm has forgotten the job's command line", flags),
            unshown=["--time", *["--constraint"] * has_choice, *self._signal_of(submission)],
        )

    def _signal_of(self, submission: Submission) -> list[str]:
        """Returns --signal if the script waits for a warning, which only that option would send."""
        return ["--signal"] if re.search(r"(?m)^(?!\s*#).*\b(?:SIG)?USR[12]\b", self.text_of(submission) or "") else []

    def _without_usual(self, submission: Submission) -> Submission:
        """Drops the options that say only what would hold anyway."""
        usual = [*_USUAL, Option("--job-name", (os.path.basename(submission.path or "wrap"),))]
        in_script = {option.flag for option in self.directives(submission)}
        options = [one for one in submission.options if one not in usual or one.flag in in_script]
        return submission._replace(options=options)

    def _script_from_stdin(self, folder: str, old: str, note: JobScript | None) -> str:
        if path := (note and note.path) or (old and job_script.find_script(folder, _digest(old), "")):
            return path
        raise Unrecoverable(f"the script came on sbatch's stdin, and no file in {folder} is known to be it")

    def _with_arguments(self, submission: Submission, words: list[str] | None, note: JobScript | None) -> Submission:
        """Adds the script's arguments. `words` are Slurm's, in which one argument may have become several."""
        exact = note.arguments if note else None
        if exact is not None and (words is None or " ".join(exact) == " ".join(words)):
            return submission._replace(arguments=exact)
        if words is None or len(words) < 2 or (exact is not None and len(exact) == len(words)):
            return submission._replace(arguments=words)
        numbers = re.findall(r"\$(\d|(?<=\$)\{\d+\})", job_script.code_of(self.text_of(submission) or ""))
        reads_each = max((int(number.strip("{}")) for number in numbers), default=0) == len(words)
        are_paths = all(os.path.exists(os.path.join(submission.folder, word)) for word in words)
        if exact is not None or "" in words or not (reads_each or are_paths):
            likely = self.as_typed(submission._replace(arguments=words))
            raise Unrecoverable("Slurm's record has no quotes, so it does not show where each argument ended", likely)
        return submission._replace(arguments=words)


def _likely(words: Sequence[str]) -> Command:
    return Command(["sbatch", *words], ())


def _digest(text: str) -> str:
    return job_script.digest_of(text) if text else ""


def _run(*command: str) -> CommandResult:
    return commands.run(command, sbatch.environment(), DEADLINE_S)


def _answer(*command: str) -> str:
    """Returns what a command prints, or nothing if it fails, as it does for a job that it has forgotten."""
    with contextlib.suppress(Unanswered):
        return "" if (reply := _run(*command)).status else reply.out
    return ""


def _are_nodes_alike(partition: str | None, in_gpus_too: bool) -> bool:
    """Tells whether a partition has one kind of node, so that no --constraint could have chosen among them."""
    flags = (f"--format=({'%f %G' if in_gpus_too else '%f'})", *([f"--partition={partition}"] if partition else []))
    return len(set(_answer("sinfo", "--noheader", *flags).splitlines())) == 1


def _sacct(job_id: str, *flags: str) -> str:
    clusters = sbatch.environment().get("SLURM_CLUSTERS")  # Unlike the others, sacct ignores it.
    return _answer("sacct", f"--jobs={job_id}", *flags, *([f"--clusters={clusters}"] if clusters else []))


def _accounts_of(job_id: str, is_recent: bool) -> tuple[str, str, str]:
    """Returns a job's user, working folder and command line. Accounting learns of a job some seconds late."""
    flags = ("--allocations", "--parsable", f"--delimiter={SEPARATOR}", "--format=User,WorkDir,SubmitLine")
    due_at = time.monotonic() + _ACCOUNTING_LAG_S * is_recent
    while reply := _sacct(job_id, *flags):  # Even with no job there is a header, unless sacct has failed.
        rows = [row.split(SEPARATOR) for row in reply.split(f"{SEPARATOR}\n")[1:]]
        if row := next((row for row in rows if len(row) == 3 and row[2]), None):
            return row[0], row[1], row[2]
        if time.monotonic() >= due_at:
            break
        time.sleep(1)
    return "", "", ""


def _stored(job_id: str, flag: str) -> str:
    """Returns the script or the environment, which accounting has if AccountingStoreFlags asks for it."""
    parts = re.split(r"(?m)^(?:Batch Script|Environment used) for .*\n-{20,}\n", _sacct(job_id, flag))
    return parts[1] if len(parts) > 1 else ""


def _fields_of(job_id: str) -> dict[str, str]:
    """Returns what the controller shows of a job, or of one element. A value that may hold spaces ends its line."""
    record = _answer("scontrol", "show", "job", job_id).partition("\n\n")[0].partition("\n   \n")[0]
    whole = re.findall(r"(?m)(?:^ +| (?=JobName))(JobName|Command|WorkDir|Std\w+|Comment|SubmitLine)=(.*)", record)
    return dict(reversed(re.findall(r"(?<!\S)([\w/:]+)=(\S*)", record))) | dict(whole)


def _options_in(fields: dict[str, str], job_id: str) -> list[Option]:
    options = []
    for field, flag in _FLAGS_OF_FIELDS.items():
        value = re.sub(r"\((unfulfilled|failed)\)", "", fields.get(field, ""))
        if "Tres" in field:
            value = re.sub(r"gres[:/]" if flag == "--gres" else r"cpu[:=]\d+,?|(gres[:/])?gpu[:=]", "", value)
        if value not in _NOT_SET or (flag, value) == ("--mem", "0"):  # That is all of a node's memory.
            options.append(Option(flag, (value,)))
    per_node = fields.get("NtasksPerN:B:S:C", "0").partition(":")[0]
    options += [Option("--ntasks-per-node", (per_node,))] if per_node.isdecimal() and per_node != "0" else []
    options += [Option("--no-requeue")] if fields.get("Requeue") == "0" else []
    options += [Option("--exclusive")] if fields.get("OverSubscribe") == "NO" else []
    options += [Option("--array", (f"%{most}",))] if (most := fields.get("ArrayTaskThrottle", "0")) != "0" else []
    # scontrol fills in the placeholders of the output's paths, and squeue does not.
    layout = ",".join(f"{field}:0{SEPARATOR}" for field in ("STDOUT", "STDERR"))
    listed = _answer("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={layout}")
    for flag, path in zip(("--output", "--error"), listed.partition("\n")[0].split(SEPARATOR), strict=False):
        if path not in ("", "(null)", "N/A") and not re.search(r"/slurm-\d+(_\d+)?\.out$", path):
            options.append(Option(flag, (path,)))
    return options


def _export_in(seen: Mapping[str, str]) -> list[Option]:
    """Returns the --export that a tape shows. A variable whose value was masked is to be taken from the caller."""
    export = re.sub(rf"=[^,]*{re.escape(MASK)}[^,]*", "", seen.get("SLURM_EXPORT_ENV", ALL))
    return [] if export == ALL else [Option("--export", (export,))]
