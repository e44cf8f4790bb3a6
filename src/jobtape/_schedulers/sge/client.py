"""Runs Grid Engine's commands, and remembers what they say of the site's configuration."""

import collections
import functools
import os
import re
import time
from typing import NamedTuple

from jobtape._base.errors import Refused
from jobtape._base.units import SECOND_US
from jobtape._schedulers import commands
from jobtape._schedulers.commands import CommandResult
from jobtape._schedulers.interface import Unanswered
from jobtape._schedulers.sge import replies, short_name
from jobtape._schedulers.sge.replies import Details, Entry, Run
from jobtape._system import host

# A site's sge_request may add -V, which shows qsub's environment to every user. So the commands get only these.
_NEEDED_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|LD_LIBRARY_PATH|KRB5CCNAME|"
    r"SGE_(ROOT|CELL|ARCH|CLUSTER_NAME|QMASTER_PORT|EXECD_PORT|CERTFILE|KEYFILE)"
)
_PLAIN_REPLIES = {"TZ": "UTC0", "LC_ALL": "C", "SGE_SINGLE_LINE": "1"}
_NO_CELL = re.compile(r"SGE_ROOT|act_qmaster|cell directory|bootstrap")
_USUAL_FLUSH_S = 15
_LONGEST_RUN_S = 31 * 86400


class Resource(NamedTuple):
    """A resource that jobs can ask for with -l. `consumable` is NO, YES (for each slot), JOB or HOST."""

    is_forced: bool
    consumable: str


class Client:
    def __init__(self, deadline_s: float) -> None:
        self.deadline_s = deadline_s
        self.questions_asked = 0
        self._longest_runs_s: dict[str | None, int | None] = {}

    def run(self, *command: str) -> CommandResult:
        self.questions_asked += command[0] not in ("qsub", "qacct")  # qacct reads a file.
        environment = {name: value for name, value in os.environ.items() if _NEEDED_VARIABLES.fullmatch(name)}
        return commands.run(command, environment | ({} if command[0] == "qsub" else _PLAIN_REPLIES), self.deadline_s)

    def listing(self, user: str, with_ended: bool = False) -> list[Entry]:
        """Returns a user's jobs, or everyone's for `*`. qstat also keeps the names of the last few that ended."""
        states = ("prs", "z") if with_ended else ("prs",)
        texts = [self._output("qstat", "-xml", "-u", user, "-s", state) for state in states]
        return [entry for text in texts for entry in replies.parse_listing(text)]

    def details(self, job_id: str) -> Details:
        """Returns what `qstat -j` says of a job, which is nothing if it has just ended."""
        return replies.parse_details(self.run("qstat", "-j", job_id).out)

    def accounting(self, job_id: str) -> list[Run]:
        """Returns the recorded runs of the newest job with this id. qacct reads the site's whole accounting file."""
        reply = self.run("qacct", *self._qacct_options, "-j", job_id)
        if re.search(r"job id \d+ not found", reply.err):
            return []
        if reply.status or not (runs := replies.parse_accounting(reply.out)):
            raise Unanswered(reply._replace(out="" if reply.err or "submit_cmd" in reply.out else reply.out).complaint)
        return replies.runs_of_newest_job(runs)

    def accounting_since(self, time_us: int) -> dict[str, list[Run]]:
        """Returns the user's recorded runs by their job's id, if they ended since then. Older ones may come too."""
        by_end = ("-E",) if "[-E]" in self._qacct_help else ()  # Without it, -b goes by the start.
        first_s = max(time_us // SECOND_US - (0 if by_end else _LONGEST_RUN_S), 86400)
        window = (*by_end, "-b", time.strftime("%Y%m%d%H%M", time.gmtime(first_s)))
        reply = self.run("qacct", *self._qacct_options, "-o", host.user_name(), *window, "-j")
        if reply.status and not re.search("no jobs running since startup|not found", reply.err + reply.out):
            raise Unanswered(reply._replace(out="").complaint)
        by_id = collections.defaultdict(list)
        for run in replies.parse_accounting(re.split(r"(?m)^(?:OWNER)? +WALLCLOCK ", reply.out)[0]):  # Totals follow.
            by_id[run.fields.get("jobnumber", "")].append(run)
        return {job_id: replies.runs_of_newest_job(runs) for job_id, runs in by_id.items() if job_id.isdecimal()}

    def queue_instances(self, *filters: str) -> list[tuple[str, str]]:
        """Returns the queue and the host of each match. qselect fails without a word if there is none."""
        reply = self.run("qselect", *filters)
        if reply.err.strip() and not reply.out.strip():
            raise Unanswered(reply.complaint)
        return [(queue, short_name(name)) for queue, name in re.findall(r"(?m)^(\S+)@([\w.-]+)$", reply.out)]

    def longest_run_s(self, queue: str | None) -> int | None:
        """Returns the highest h_rt among the queues that the user may use, or None if one has no limit."""
        if queue not in self._longest_runs_s:
            filters = ("-U", host.user_name(), "-u", host.user_name(), *(("-q", queue) if queue else ()))
            limits = re.findall(r"(?m)^\s+\w\w:h_rt=(\S+)", self.run("qstat", "-F", "h_rt", *filters).out)
            seconds = [int(replies.seconds_in(limit)) for limit in limits]
            self._longest_runs_s[queue] = max(seconds) if seconds and all(seconds) else None
        return self._longest_runs_s[queue]

    @functools.cached_property
    def configuration(self) -> dict[str, str]:
        reply = self.run("qconf", "-sconf")
        if reply.status and _NO_CELL.search(reply.err):
            raise Refused(f"no Grid Engine cluster is set up here; source its settings.sh first ({reply.complaint})")
        found = dict(re.findall(r"(?m)^(\w+) +(.*)", reply.out))
        if "max_aj_tasks" not in found:
            raise Unanswered(reply.complaint)
        return found

    @property
    def accounting_lag_s(self) -> float:
        """How long after a run's end qacct is sure to have its record."""
        periods = dict(re.findall(r"(\w*flush_time)=([\d:]+)", self.configuration.get("reporting_params", "")))
        period = periods.get("accounting_flush_time") or periods.get("flush_time")
        return 1.5 + (replies.seconds_in(period) if period else _USUAL_FLUSH_S)

    @property
    def keeps_accounts(self) -> bool:
        return "accounting=false" not in self.configuration.get("reporting_params", "").lower()

    @functools.cached_property
    def resources(self) -> dict[str, Resource]:
        """The resources that jobs may ask for, by name."""
        rows = (line.split() for line in self._output("qconf", "-sc").splitlines() if not line.startswith("#"))
        return {row[0]: Resource(row[4] == "FORCED", row[5]) for row in rows if len(row) > 5 and row[4] != "NO"}

    @functools.cached_property
    def single_host_environments(self) -> list[str]:
        """The parallel environments that keep a job's slots on one host, and that some queue offers."""
        return [
            name
            for name in self._names("-spl")
            if re.search(r"allocation_rule +\$pe_slots", self._output("qconf", "-sp", name))
            and self.queue_instances("-pe", name)
        ]

    @functools.cached_property
    def projects(self) -> list[str]:
        return self._names("-sprjl")

    @functools.cached_property
    def _qacct_options(self) -> tuple[str, ...]:
        """Son of Grid Engine does not mark the records of a parallel job's other processes, but can leave them out."""
        return ("-m",) if re.search(r"\[-m\].*master", self._qacct_help) else ()

    @functools.cached_property
    def _qacct_help(self) -> str:
        reply = self.run("qacct", "-help")
        return reply.out + reply.err

    def _names(self, option: str) -> list[str]:
        """Returns one of qconf's lists. qconf takes an empty one for an error."""
        reply = self.run("qconf", option)
        if reply.status and not re.search(r"no .* defined", reply.err + reply.out):
            raise Unanswered(reply.complaint)
        return [] if reply.status else reply.out.split()

    def _output(self, *command: str) -> str:
        if (reply := self.run(*command)).status:
            raise Unanswered(reply.complaint)
        return reply.out
