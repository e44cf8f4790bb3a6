"""Runs launches as the elements of Slurm job arrays.

squeue knows a job until MinJobAge after its end. sacct is asked only for what squeue has forgotten. If sacct fails,
only a verdict is lost, since a job that squeue does not list is not running.
"""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from jobtape._base.errors import InvalidArgument, Refused
from jobtape._base.units import MIB, SECOND_US, format_duration, now_us
from jobtape._format.launches import COMPLETED, ENDED, EXITED, NODE_FAILURE, Report, Resources, cancelled_unstarted
from jobtape._schedulers import commands, launch_output
from jobtape._schedulers.commands import CommandResult
from jobtape._schedulers.hostlists import expand_hosts
from jobtape._schedulers.interface import (
    DEADLINE_S,
    Engine,
    JobInfo,
    JobListing,
    Limit,
    Limits,
    QueueFull,
    Rejected,
    Request,
    Ticket,
    Unanswered,
)
from jobtape._schedulers.slurm import options, replies
from jobtape._schedulers.slurm.limits import (
    Fields,
    Policy,
    advice_on,
    default_qos,
    forbids_jobs,
    limits_in,
    most_lenient,
    parse_records,
    seconds_in,
)
from jobtape._schedulers.slurm.output_files import OutputFiles
from jobtape._schedulers.slurm.replies import SEPARATOR, SQUEUE_FIELDS, Row
from jobtape._system.host import user_name

_TEMPORARY = re.compile(
    r"unable to contact|timed out|zero bytes were|temporarily|try again|standby mode|rate limit|queue full|"
    r"maxjobcount|nodes are busy|connection (failure|refused|reset)|message (send|receive) failure|"
    r"communication|authentication|munge|unexpected m|unable to connect|i/o error writing|presently disabled",
    re.IGNORECASE,
)
_QUEUE_FULL = re.compile(r"\w*(?:MaxSubmit|GrpSubmit)\w*", re.IGNORECASE)
_NOT_FOR_USERS = re.compile(r"permission denied|access denied", re.IGNORECASE)
_ALREADY_OVER = re.compile(r"already (completing|finished)|invalid job id", re.IGNORECASE)
_SACCT_RETRY_AFTER_S = 60.0
_PACKAGED = ("/usr/bin/scontrol", "/bin/scontrol")


def connect(deadline_s: float) -> Engine:
    commands.require("Slurm", "sbatch", "squeue", "scancel", "scontrol", "sinfo")
    return SlurmEngine(deadline_s)


class SlurmEngine(Engine):
    name = "slurm"

    def __init__(self, deadline_s: float = DEADLINE_S) -> None:
        self._deadline_s = deadline_s
        self._endings: dict[Ticket, dict[int, Report]] = {}
        self._sacct_retry_at = 0.0
        self._sacct_version: tuple[int, ...] = ()
        self._questions = 0
        self._rules: dict[tuple[str, ...], str] = {}
        self._nodes: list[list[str]] | None = None
        self._is_sinfo_refused = False

    @property
    def questions_asked(self) -> int:
        return self._questions

    def max_size(self) -> int:
        tasks = re.findall(r"(?i)\bmax_array_tasks=(\d{1,9})", self._config.get("SchedulerParameters", ""))
        return max(min(map(int, [self._config["MaxArraySize"], *tasks])), 1)

    def limits(self, resources: Resources) -> Limits:
        is_named = options.chosen(resources, "partition", resources.queue, "-p") is not None
        may_be_routed = self._config.get("JobSubmitPlugins", "(null)") != "(null)" and not is_named
        partitions = self._partitions(resources)
        found = most_lenient([self._limits_in(partition, resources, may_be_routed) for partition in partitions])
        names = {partition["PartitionName"] for partition in partitions}
        sizes = [int(row[4]) * MIB for row in self._nodes or () if row[1].rstrip("*") in names]
        if sizes and not (found.memory_bytes and found.memory_bytes.amount <= max(sizes)):
            found = found._replace(memory_bytes=Limit(max(sizes), "the memory of the largest node", is_certain=False))
        return Limits(**{**found._asdict(), **dict.fromkeys(options.overridden(resources))})

    def default_time_s(self, resources: Resources) -> int | None:
        defaults = (seconds_in(partition.get("DefaultTime", "")) for partition in self._partitions(resources))
        return min(filter(None, (*defaults, super().default_time_s(resources))), default=None)

    def advice_on(self, reason: str) -> str | None:
        return advice_on(reason)

    def arguments_for_host(self, host: str) -> tuple[str, ...]:
        return "--nodelist", host

    def hosts(self, resources: Resources) -> list[str] | None:
        return options.suitable_hosts(nodes, resources) if (nodes := self._sinfo()) else None

    def submit(self, request: Request) -> str:
        known_hosts = self._known_hosts(request.resources) if request.resources.exclude else set()
        command = options.sbatch_command(request, known_hosts)
        environment = {**options.environment(), **request.variables}
        reply = commands.run(command, environment, self._deadline_s, options.script(request))
        if reply.status == 0 and (ids := re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?$", reply.out)):
            return str(ids[-1])
        if reply.status > 0 and (rule := _QUEUE_FULL.search(reply.err)):
            raise self._submit_limit_error(rule[0], request.resources)
        if reply.status > 0 and re.search(r"(?i)sbatch:|error", reply.err) and not _TEMPORARY.search(reply.err):
            raise Rejected(reply.complaint)
        raise Unanswered(reply.complaint)

    def find(self, name: str, folder: str) -> str | None:
        ids = [row.id for row in self._squeue("--me", f"--name={name}")]
        return max(ids, key=int) if ids else launch_output.id_from_output(name, folder)

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        found = {ticket: dict(self._endings.get(ticket, {})) for ticket in tickets}
        for chunk in commands.in_chunks(tickets):
            listed = self._squeue("--me", f"--name={','.join(ticket.name for ticket in chunk)}")
            for ticket, index, row in _elements(chunk, listed):
                found[ticket][index] = _report(ticket, index, row)
            if short := {ticket: found[ticket] for ticket in chunk if len(found[ticket]) < ticket.size}:
                self._add_unlisted(short, listed)
        for ticket, reports in found.items():
            ended = ((index, report) for index, report in reports.items() if report.phase == ENDED)
            self._endings[ticket] = {index: report for index, report in ended if not report.is_unexplained_kill}
        return {(ticket.id, index): report for ticket, reports in found.items() for index, report in reports.items()}

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        # By now the id may be another job's. scancel's own --name would take all waiting elements along with one.
        if not any(row.id == ticket.id for row in self._squeue("--me", f"--name={ticket.name}")):
            return
        is_whole = len(set(indices)) == ticket.size
        for chunk in commands.in_chunks([ticket.id] if is_whole else [f"{ticket.id}_{index}" for index in indices]):
            reply = self._run("scancel", *chunk)
            if reply.status and (_TEMPORARY.search(reply.err) or not _ALREADY_OVER.search(reply.err)):
                raise Unanswered(reply.complaint)

    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        return launch_output.read_end(_output_path(ticket, index), max_bytes)

    def discard(self, ticket: Ticket) -> None:
        self._endings.pop(ticket, None)
        launch_output.delete(_output_path(ticket, index) for index in range(ticket.size))

    def completion_of(self, ticket: Ticket, index: int) -> Report | None:
        return Report(ENDED, "its script did its work", verdict=COMPLETED)

    def cluster_name(self) -> str | None:
        return self._config.get("ClusterName")

    def inquire(self, ids: Sequence[str]) -> list[JobInfo]:
        for typed in ids:
            if not re.fullmatch(r"[1-9]\d{0,8}(_\d{1,7})?", typed, re.ASCII):
                raise InvalidArgument(f"{typed!r} is not a Slurm job id, such as 4711 or 4711_3")
        found = [inquiry for chunk in commands.in_chunks(ids) for inquiry in self._inquire(set(chunk))]
        return sorted(found, key=lambda one: (int(one.id), one.array_index or 0))

    def script_of(self, job_id: str) -> str:
        reply = self._run("scontrol", "write", "batch_script", job_id, "-")
        return "" if reply.status else reply.out

    def seems_set_up(self) -> bool:
        is_named = "SLURM_CONF" in os.environ or "SLURM_CONF_SERVER" in os.environ
        files = (f"{folder}/slurm.conf" for folder in ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"))
        return is_named or any(map(os.path.exists, files)) or shutil.which("scontrol") not in _PACKAGED

    def jobs_since(self, time_us: int) -> JobListing:
        kept = re.match(r"\d{1,9}", self._config.get("MinJobAge", ""))
        kept_s, listed = int(kept[0]) if kept else 0, self._squeue("--me")
        if time_us > now_us() - kept_s * SECOND_US:
            return JobListing(self._infos(listed, []))
        start = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(max(time_us // SECOND_US, 86400)))
        jobs = self._infos(listed, self._sacct(f"--user={user_name()}", f"--starttime={start}"))
        if time.monotonic() >= self._sacct_retry_at or not kept_s:  # With a MinJobAge of 0, squeue forgets nothing.
            return JobListing(jobs)
        why = "Slurm keeps no accounts here" if self._sacct_retry_at == float("inf") else "sacct does not answer"
        return JobListing(
            jobs, f"{why}, so an unrecorded job is known for only {format_duration(kept_s)} after its end"
        )

    def _inquire(self, ids: set[str]) -> list[JobInfo]:
        listed = self._squeue(f"--jobs={','.join(sorted(ids))}")
        whole = {row.id for row in listed if row.indices == (None,) and not row.restarts}
        wanting = sorted({typed.partition("_")[0] for typed in ids} - whole)
        remembered = self._sacct(f"--jobs={','.join(wanting)}") if wanting else []
        self.is_history_down = time.monotonic() < self._sacct_retry_at < float("inf")
        return [one._replace(name="") for one in self._infos(listed, remembered, ids)]

    def _infos(self, listed: list[Row], remembered: list[Row], ids: set[str] | None = None) -> list[JobInfo]:
        """Joins the rows of squeue and sacct, for the jobs with these ids or else for all."""
        rows = {
            (row.id, index): (row, is_listed)
            for some, is_listed in ((remembered, False), (listed, True))
            for row in sorted(some, key=lambda row: -len(row.indices))
            for index in row.indices
            if ids is None or not ids.isdisjoint((row.id, row.own_id, f"{row.id}_{index}"))
        }
        for array_id in {job_id for job_id, index in rows if index is not None}:
            rows.pop((array_id, None), None)  # What is left of the record that its waiting elements shared.
        pasts = {(row.id, row.indices): row for row in remembered}
        found, files = [], OutputFiles()
        for (job_id, index), (row, is_listed) in rows.items():
            if not (is_listed or row.has_ended or self._is_hidden(row)):
                continue  # It is a runaway job, whose end never reached accounting.
            paths = files.of(row, index)
            words = launch_output.output_tail(paths) if row.has_ended else ""
            report = self._with_dead_node(row, replies.report_of(row, words))
            past = pasts.get((job_id, (index,)))
            runs = [run for run in (*past.earlier, past) if run.restarts < row.restarts] if past else []
            earlier = tuple(self._with_dead_node(run, replies.report_of(run)) for run in runs if run.has_ended)
            report = report if is_listed else self._with_ambiguity_noted(report)
            found.append(JobInfo(job_id, index, report, paths, earlier, row.name))
        return found

    def _is_hidden(self, row: Row) -> bool:
        """Tells whether squeue may leave a job out only because it is another user's."""
        return row.user != user_name() and "jobs" in self._config.get("PrivateData", "")

    def _with_dead_node(self, row: Row, report: Report) -> Report:
        """Names the node that failed, if the job's output does not and only one of its nodes is still down."""
        if report.verdict != NODE_FAILURE or report.host:
            return report
        with contextlib.suppress(Unanswered):
            down = {name for name, _, state, *_ in self._sinfo() if state.startswith(("down", "fail")) or "*" in state}
            if len(dead := down.intersection(expand_hosts(row.nodes))) == 1:
                return replace(report, host=dead.pop())
        return report

    def _add_unlisted(self, found: dict[Ticket, dict[int, Report]], listed: list[Row]) -> None:
        ended = [row for row in self._sacct(f"--jobs={','.join(ticket.id for ticket in found)}") if row.has_ended]
        for ticket, index, row in reversed(_elements(list(found), ended)):
            if index not in found[ticket]:
                found[ticket][index] = self._with_ambiguity_noted(_report(ticket, index, row))
        # An element that is cancelled while it waits just drops out of its array's record.
        known, never_started = {(row.id, row.name) for row in listed + ended}, cancelled_unstarted("Slurm")
        for ticket, reports in found.items():
            if (ticket.id, ticket.name) in known:
                missing = [index for index in range(ticket.size) if index not in reports]
                reports |= {index: never_started for index in missing if self.output(ticket, index, 0) is None}

    @functools.cached_property
    def _config(self) -> dict[str, str]:
        reply = self._run("scontrol", "show", "config")
        if "configuration source" in reply.err or "configuration file" in reply.err:
            raise Refused(f"no Slurm cluster is set up here; use a login node, or set SLURM_CONF ({reply.complaint})")
        config = dict(re.findall(r"(?m)^(\w+) *= (.*)", _checked(reply)))
        if not re.fullmatch(r"[0-9]{1,9}", config.get("MaxArraySize", "")):
            raise commands.garbled("scontrol", reply.out)
        return config

    def _site_rules(self, *command: str) -> str:
        """Returns a reply that seldom changes. If there is none, a batch goes on without knowing those rules."""
        if command not in self._rules:
            self._rules[command] = ""
            with contextlib.suppress(Unanswered):
                self._rules[command] = _checked(self._run(*command))
        return self._rules[command]

    def _all_partitions(self) -> list[Fields]:
        records = parse_records(self._site_rules("scontrol", "--all", "--oneliner", "show", "partition"))
        return [record for record in records if "PartitionName" in record]

    def _partitions(self, resources: Resources) -> list[Fields]:
        """Returns the partitions that a request would go to."""
        queue, partitions = options.chosen(resources, "partition", resources.queue, "-p"), self._all_partitions()
        if queue:
            return [one for one in partitions if one["PartitionName"] in queue.split(",")]
        return [one for one in partitions if one.get("Default") == "YES"]

    def _policy(self) -> Policy:
        if "limits" not in self._config.get("AccountingStorageEnforce", ""):
            return Policy()
        question = ("show", "assoc_mgr", f"users={user_name()}", "flags=users,assoc,qos")
        return Policy.parse(self._site_rules("scontrol", "--oneliner", *question), user_name())

    def _association(self, partition: Fields, resources: Resources) -> Fields:
        account = options.chosen(resources, "account", resources.account, "-A")
        return self._policy().association(account, partition["PartitionName"])

    def _limits_in(self, partition: Fields, resources: Resources, may_be_routed: bool) -> Limits:
        policy, association = self._policy(), self._association(partition, resources)
        qos = options.chosen(resources, "qos", None, "-q")
        if not qos and len(policy.qos_by_name) > 1:  # scontrol does not show which is the default.
            question = ("show", "assoc", f"user={user_name()}", f"cluster={self.cluster_name()}")
            reply = self._site_rules("sacctmgr", "-nP", *question, "format=account,partition,defaultqos,qos")
            qos = default_qos(reply, association)
        return limits_in(partition, policy, qos or "normal", association, may_be_routed)

    def _submit_limit_error(self, rule: str, resources: Resources) -> QueueFull | Rejected:
        """Tells a queue that is full for now from an account that may never submit. sbatch words them alike."""
        associations = [self._association(partition, resources) for partition in self._partitions(resources)]
        if rule.startswith("Assoc") and not any(associations):
            return QueueFull(f"{rule}; if you have no jobs queued, the site wants an --account")
        if rule.startswith("QOS"):
            return QueueFull(f"{rule}; if you have no jobs queued, choose another QOS with --engine-arg=--qos=NAME")
        if not (rule.startswith("Assoc") and all(map(forbids_jobs, associations))):
            return QueueFull(rule)
        accounts = ", ".join(self._policy().open_accounts())
        advice = f"give --account, with one of: {accounts}" if accounts else "ask your administrator for an account"
        return Rejected(f"account {associations[0]['Account']} may submit no jobs ({rule}); {advice}")

    def _known_hosts(self, resources: Resources) -> set[str]:
        """Returns the hosts that sbatch will accept in --exclude. If sinfo is refused, the partitions list them."""
        if nodes := self._nodes or self._sinfo():
            return {row[0] for row in nodes}
        listed = {host for partition in self._all_partitions() for host in expand_hosts(partition.get("Nodes", ""))}
        return listed or set(expand_hosts(",".join(resources.exclude)))

    def _run(self, *command: str) -> CommandResult:
        self._questions += "--version" not in command
        # Times as plain seconds, and lists of indices that are never cut short.
        formats = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
        return commands.run(command, options.environment() | formats, self._deadline_s)

    def _sinfo(self) -> list[list[str]]:
        """Returns a row for each node in each partition, or none if the site hides its nodes from users."""
        if self._is_sinfo_refused:
            return []
        reply = self._run("sinfo", "--all", "--noheader", "--Node", f"--format={options.SINFO_FORMAT}")
        self._is_sinfo_refused = bool(_NOT_FOR_USERS.search(reply.err))
        text = "" if self._is_sinfo_refused else _checked(reply)
        lines = [line for line in text.splitlines() if line and not line.startswith("CLUSTER: ")]
        if not all(re.fullmatch(r"([^|]*\|){3}(\d{1,12}\|){2}[^|]*", line) for line in lines):
            raise commands.garbled("sinfo", text)
        self._nodes = [line.split("|") for line in lines]
        return self._nodes

    def _squeue(self, *filters: str) -> list[Row]:
        fields = ",".join(f"{field}:0{SEPARATOR}" for field in SQUEUE_FIELDS)
        reply = self._run("squeue", "--all", "--noheader", "--states=all", f"--Format={fields}", *filters)
        return [] if "Invalid job id" in reply.err else replies.parse_squeue(_checked(reply))

    def _sacct(self, *selection: str) -> list[Row]:
        """Returns nothing if sacct fails, and then leaves it alone for a while, or for good if there is none."""
        if time.monotonic() < self._sacct_retry_at:
            return []
        try:
            if not self._sacct_version:
                version = re.search(r"(\d\d)\.(\d\d)\.", self._run("sacct", "--version").out)
                self._sacct_version = tuple(map(int, version.groups())) if version else ()
            fields = replies.sacct_fields(self._sacct_version)
            flags = ["--allocations", "--duplicates", "--noheader", "--parsable", f"--delimiter={SEPARATOR}"]
            if clusters := options.environment().get("SLURM_CLUSTERS"):  # Unlike the others, sacct ignores it.
                flags.append(f"--clusters={clusters}")
            reply = self._run("sacct", *flags, f"--format={','.join(fields)}", *selection)
            return replies.parse_sacct(_checked(reply), len(fields))
        except Unanswered as error:
            is_absent = "storage is disabled" in str(error) or str(error).startswith("cannot run")
            self._sacct_retry_at = float("inf") if is_absent else time.monotonic() + _SACCT_RETRY_AFTER_S
            return []

    def _with_ambiguity_noted(self, report: Report) -> Report:
        # Before 25.11, sacct takes 128 off an exit code, so that a segfault under a shell reads `11:0`.
        if self._sacct_version >= (25, 11) or report.verdict != EXITED or not report.exit_code:
            return report
        return replace(report, text=f"{report.text} (or {report.exit_code + 128})")


def _checked(reply: CommandResult) -> str:
    if reply.status:
        raise Unanswered(reply.complaint)
    return reply.out


def _elements(tickets: Sequence[Ticket], rows: list[Row]) -> list[tuple[Ticket, int, Row]]:
    """Matches rows to tickets by id and name, since ids come round again. A started element's own row comes last."""
    by_key = {(ticket.id, ticket.name): ticket for ticket in tickets}
    return [
        (ticket, index or 0, row)
        for row in sorted(rows, key=lambda row: -len(row.indices))
        if (ticket := by_key.get((row.id, row.name)))
        for index in row.indices
        if (ticket.size == 1 if index is None else index < ticket.size)
    ]


def _output_path(ticket: Ticket, index: int) -> str:
    return f"{ticket.folder}/{ticket.name}.{ticket.id}.{index}.out"


def _report(ticket: Ticket, index: int, row: Row) -> Report:
    may_hide_cause = row.has_ended and row.state != "COMPLETED"
    paths = [_output_path(ticket, index)] if may_hide_cause else []
    return replies.report_of(row, launch_output.output_tail(paths))
