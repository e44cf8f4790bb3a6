"""Submits the user's own script again.

LSF keeps no command line. `bhist -l` has what the job was given, and its script on one line, but not the script's path.
"""

import os
import re
from collections.abc import Mapping, Sequence

from jobtape._base.errors import Refused
from jobtape._format import ranges
from jobtape._format.launches import Resources
from jobtape._format.records import JobScript, Start
from jobtape._schedulers import commands, job_script, scheduler_named
from jobtape._schedulers.interface import DEADLINE_S
from jobtape._schedulers.lsf import options as bsub
from jobtape._schedulers.lsf import replies
from jobtape._schedulers.lsf.client import Client
from jobtape._schedulers.resubmission import (
    ALL,
    Command,
    Option,
    Resubmitter,
    Submission,
    Unrecoverable,
    check_owner,
    check_succeeded,
)

_TAKES_NO_WORD = re.compile(r"-(B|H|K|N|Ne|r|rn|x|ar|ti|tty|ul|hl|Zs|XF|I[A-Za-z]{0,2})")
_FLAGS_OF_FIELDS = {
    "JobName": "-J",
    "Project": "-P",
    "UserGroup": "-G",
    "JobGroup": "-g",
    "Application": "-app",
    "ServiceClass": "-sla",
    "JobPriority": "-sp",
    "JobDescription": "-Jd",
    "Mail": "-u",
    "toQueue": "-q",
    "SpecifiedCWD": "-cwd",
    "InputFile": "-i",
    "OutputFile": "-o",
    "OutputFile(overwrite)": "-oo",
    "ErrorFile": "-e",
    "ErrorFile(overwrite)": "-eo",
    "RequestedResources": "-R",
    "RequestedGPU": "-gpu",
    "SpecifiedHosts": "-m",
    "DependencyCondition": "-w",
    "LoginShell": "-L",
    "Pre-executeCommand": "-E",
    "Post-executeCommand": "-Ep",
}
_FLAGS_OF_PHRASES = {
    "ExclusiveExecution": "-x",
    "Re-runnable": "-r",
    "Notifywhenjobbegins": "-B",
    "Notifywhenjobends": "-N",
}
_NEEDLESS = re.compile(r"Job|User|Status|Esub|Sharegroupcharged|Submittedfromhost|CWD|with ?hold|")
_LIMITS = {"RUNLIMIT": "-W", "MEMLIMIT": "-M"}


def connect() -> Resubmitter:
    commands.require("LSF", "bsub", "bhist", "bkill", "bresume")
    return LsfResubmitter()


class LsfResubmitter(Resubmitter):
    scheduler = scheduler_named("lsf")
    program = "bsub"
    example = "bsub OPTIONS < SCRIPT"
    shape_variables = r"LSB_JOBINDEX_(?:END|STEP)"
    host_flag = "-m"
    dependency_flags = ("-w", "-ti")
    one_time_flags = ("-H", "-K", "-b", "-t")

    def __init__(self) -> None:
        self._client = Client(DEADLINE_S)

    def parse(self, words: Sequence[str]) -> tuple[list[Option], list[str]]:
        options, left = [], list(words)
        while left and left[0].startswith("-"):
            flag = left.pop(0)
            options.append(Option(flag, () if _TAKES_NO_WORD.fullmatch(flag) or not left else (left.pop(0),)))
        return options, left

    def key_of(self, option: Option) -> str:
        return {"-oo": "-o", "-eo": "-e"}.get(option.flag, option.flag)

    def typed(self, words: Sequence[str], stdin: str | None, folder: str) -> Submission:
        options, operands = self.parse(words)
        return Submission(folder, None if operands or not stdin else os.path.join(folder, stdin), options, operands)

    def as_typed(self, submission: Submission) -> Command:
        stdin = submission.path and os.path.relpath(submission.path, submission.folder)
        return super().as_typed(submission._replace(path=None))._replace(stdin=stdin)

    def text_of(self, submission: Submission) -> str | None:
        return super().text_of(submission) or " ".join(submission.arguments or ()) or None

    def recover(self, job_id: str, is_known: bool, note: JobScript | None, start: Start | None) -> Submission:
        text = replies.unwrapped(self._client.run("bhist", "-l", "-n", "3", job_id).out) if is_known else ""
        record = next(iter(re.split(r"(?m)^(?=Job <\d)", text)[1:]), "")
        head = re.match(r"(.*?), ?Command ?<(.*?)>((?:, ?[\w -]+<[^<>]*>)*) *\n", record)
        event = re.search(r"(?m): (Submitted from host.*?);? *$", record)
        if not (head and event):
            likely = Command(["bsub"], (), note.path) if note and note.path else None
            raise Unrecoverable(f"bhist no longer knows how job {job_id} was submitted", likely)
        fields = _fields_in(f"{head[1]}{head[3]}, {event[1]}")
        check_owner(job_id, fields.get("User"))
        folder, script = _with_home(fields.get("CWD", "")), head[2]
        options, unknown = _options_in(fields)
        limits, unknown_limits = self._limits_in(record)
        submission = Submission(folder, None, [*options, *limits], [])
        if not re.search(r"[#;]", script):  # It was a command, and LSF has all of it.
            submission = submission._replace(arguments=[script])
        else:
            digest = note.digest if note else job_script.loose_digest_of(script)
            if not (path := (note and note.path) or job_script.find_script(folder, digest, "")):
                problem = f"LSF does not keep a script's path, and no one file in {folder} has its text now"
                raise Unrecoverable(problem, self._likely(submission, script))
            submission = submission._replace(path=path, digest=digest)
        old = re.findall(r"(?:^|;) ?#BSUB\s+(-[^;]*)", script)
        if lost := [*unknown, *unknown_limits]:
            likely = self.as_typed(submission)
            raise Unrecoverable(f"jobtape does not know which option of bsub gave the job its {lost[0]}", likely)
        submission = self._with_throttle(self.not_left_to_script(submission, old), name := fields.get("JobName", ""))
        is_of_whole_array = re.search(r"\[.*[-,]", name)
        return submission._replace(may_lack_limit=not (is_of_whole_array or self._name(submission)[1]))

    def exports(self, options: Sequence[Option]) -> list[str]:
        given = [option.values[0] for option in options if option.flag == "-env" and option.values]
        entries = [entry.strip() for entry in (given[-1] if given else "all").split(",")]
        return [ALL if entry == "all" else entry for entry in entries if entry != "none" and entry[:1] != "~"]

    def changed(self, submission: Submission, wanted: Resources, at_once: int | None) -> list[Option]:
        rules = self._client.memory_rules if wanted.memory_bytes else bsub.MemoryRules()
        words = [str(word) for pair in bsub.resource_options(wanted, rules).items() if pair[1] for word in pair]
        if wanted.memory_bytes or wanted.cpus:
            given = self._requirements(submission)
            given = [re.sub(r"\bmem\s*=\s*[\w.]+:?", "", text) for text in given] if wanted.memory_bytes else given
            words += [word for text in bsub.requirements(given, wanted, rules) for word in ("-R", text)]
        words += ["-J", f"{self._name(submission)[0]}[1]%{at_once}"] if at_once else []
        return self.overridden(submission.options, [*words, *wanted.arguments])

    def hosts_asked_for(self, submission: Submission) -> list[str]:
        return " ".join(self.in_force(submission, self.host_flag)[-1:]).split()

    def commands(self, submission: Submission, indices: list[int], avoided: Sequence[str], job: str) -> list[Command]:
        name, throttle = self._name(submission)
        own = ["-J", f"{name or job}[{ranges.spell(ranges.gather(indices))}]{throttle}"] if indices else []
        own += ["-J", name] if name and not indices else []
        asked_for = self.hosts_asked_for(submission)
        if avoided := [host for host in avoided if host not in asked_for]:
            wanted = Resources(exclude=tuple(avoided))
            own += ["-R", *bsub.requirements(self._requirements(submission), wanted, bsub.MemoryRules())]
        if (passed := self.in_force(submission, "-env")) and not passed[-1].startswith("all"):
            own += ["-env", ",".join([*self.exports([Option("-env", (passed[-1],))]), self.scheduler.rerun_variable])]
        submission = submission._replace(options=self.overridden(submission.options, [*own, "-H"]))
        return [self.as_typed(submission)._replace(indices=indices)]

    def submit(self, command: Command, folder: str, variables: Mapping[str, str]) -> str:
        script = job_script.read_script(os.path.join(folder, command.stdin)) if command.stdin else None
        environment = {**bsub.environment(), **variables, "PWD": folder}
        reply = commands.run(command.words, environment, DEADLINE_S, script or "", folder)
        if not (accepted := re.search(r"Job <(\d+)> is submitted", f"{reply.out}\n{reply.err}")):
            raise Refused(reply._replace(err=reply.err.partition("Usage:")[0]).complaint)
        return accepted[1]

    def release(self, job_id: str) -> None:
        check_succeeded(self._client.run("bresume", job_id))

    def cancel(self, job_id: str) -> None:
        check_succeeded(self._client.run("bkill", job_id))

    def _name(self, submission: Submission) -> tuple[str, str]:
        """Returns the job's name without its indices, and its limit on running elements, such as `%20`."""
        name, _, rest = next(reversed(self.in_force(submission, "-J")), "").partition("[")
        return name, rest.partition("]")[2]

    def _with_throttle(self, submission: Submission, name: str) -> Submission:
        """Leaves the name to the script where the two agree, since an element's own name may lack the array's limit."""
        in_script = self._name(submission._replace(options=[]))[0]
        if "%" not in name and name.partition("[")[0] == in_script:
            return submission._replace(options=[option for option in submission.options if option.flag != "-J"])
        return submission

    def _requirements(self, submission: Submission) -> list[str]:
        """Returns the -R strings in force. Any on the command line replace all of the script's."""
        own = [value for option in submission.options if option.flag == "-R" for value in option.values]
        return own or self.in_force(submission, "-R")

    def _limits_in(self, record: str) -> tuple[list[Option], list[str]]:
        """Returns the options for a job's limits, and the names of the limits that have none here."""
        options, unknown = [], []
        for names, line in re.findall(r"(?m)^ *((?:[A-Z]+LIMIT *)+)\n(.*)", record):
            amounts = re.findall(r"(?<![\w.-])(\d+(?:\.\d+)?)(?: (min|[KMGT])\b)?", re.sub(r" of \S+", "", line))
            for name, (amount, unit) in zip(names.split(), amounts, strict=False):
                if (flag := _LIMITS.get(name)) == "-W":
                    options.append(Option(flag, (str(round(float(amount))),)))
                elif flag and unit in bsub.UNIT_BYTES:
                    wanted = Resources(memory_bytes=round(float(amount) * bsub.UNIT_BYTES[unit]))
                    options.append(Option(flag, (str(bsub.resource_options(wanted, self._client.memory_rules)[flag]),)))
                elif name != "CORELIMIT":
                    unknown.append(name)
        return options, unknown

    def _likely(self, submission: Submission, script: str) -> Command | None:
        """Suggests the file that has the most lines of the script, which may be the script since it was edited."""
        lines = {line.strip() for line in script.split(";")}

        def shared(path: str) -> int:
            return len(lines & {line.strip() for line in (job_script.read_script(path) or "").splitlines()})

        if not (path := max(job_script.scripts_in(submission.folder), key=shared, default=None)):
            return None
        found = self.not_left_to_script(submission._replace(path=path), re.findall(r"#BSUB\s+(-[^;]*)", script))
        return self.as_typed(found)


def _fields_in(text: str) -> dict[str, str]:
    """Reads `Name <value>, Phrase, …`. Names lose their spaces, since bhist wraps its lines at any character."""
    items = re.findall(r"([^<>,]+)(?:<(.*?)>(?=, ?[^<>,=]+(?:<|,|$)|\s*$))?(?:,|\s*$)", text.replace(">, <", " "))
    return {name.replace(" ", ""): value for name, value in items}


def _options_in(fields: Mapping[str, str]) -> tuple[list[Option], list[str]]:
    """Returns the options that the fields stand for, and the names of the fields that it does not know."""
    options, unknown = [], []
    for name, value in fields.items():
        if slots := re.fullmatch(r"(\d+)(?:-(\d+))?(?:ProcessorsRequested|Task\(s\))", name):
            options.append(Option("-n", (",".join(filter(None, slots.groups())),)))
        elif name in _FLAGS_OF_PHRASES:
            options.append(Option(_FLAGS_OF_PHRASES[name]))
        elif name == "Notifywhenjobbegins/ends":
            options += [Option("-B"), Option("-N")]
        elif name in _FLAGS_OF_FIELDS:
            is_given = (name, value) != ("Project", "default")
            options += [Option(_FLAGS_OF_FIELDS[name], (_with_home(value),))] * is_given
        elif not _NEEDLESS.fullmatch(name):
            unknown.append(name)
    return options, unknown


def _with_home(path: str) -> str:
    return re.sub(r"^\$HOME\b", lambda _: os.path.expanduser("~"), path)
