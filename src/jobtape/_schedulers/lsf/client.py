"""Asks LSF in whichever dialect it speaks. The exit status of its listings tells nothing, so their text decides."""

import functools
import re
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jobtape._base.errors import Refused
from jobtape._base.units import SECOND_US, now_us
from jobtape._format.launches import Resources
from jobtape._schedulers import commands
from jobtape._schedulers.commands import CommandResult
from jobtape._schedulers.interface import Unanswered
from jobtape._schedulers.lsf import options, replies
from jobtape._schedulers.lsf.options import UNIT_BYTES, MemoryRules
from jobtape._schedulers.lsf.replies import NOT_FOUND, Row

TEMPORARY = re.compile(
    r"is down|cannot connect|not responding|still trying|please wait|library call|non-LSF host|try (again )?later|"
    r"threshold reached|time(d )?out|connection (refused|reset)|failed in sending|cannot locate master",
    re.IGNORECASE,
)

_UNKNOWN_OPTION = re.compile(r"valid field name|(illegal|invalid) option|illegal job id|Usage:", re.IGNORECASE)
_DAY_S = 86400
_UP = re.compile(r"ok|closed_(Full|Busy|Excl|cu_excl)", re.IGNORECASE)


class _Dialect(NamedTuple):
    is_json: bool
    fields: str


_DETAILS = "exit_code exit_reason exec_cwd output_file error_file"
_MODERN = _Dialect(True, f"jobid stat exec_host jobindex pend_reason {_DETAILS} job_name")
_OLD = _Dialect(False, f"jobid stat exec_host {_DETAILS} job_name")  # Before 10.1.0.2.
_VOLCLAVA = _Dialect(True, "jobid stat exec_host job_name")


class Client:
    def __init__(self, deadline_s: float) -> None:
        self._deadline_s = deadline_s
        self.questions_asked = 0
        self._described: dict[str, str] = {}

    @property
    def gives_kill_reasons(self) -> bool:
        """Whether this LSF says why it ended a job."""
        return "exit_reason" in self._dialect.fields

    def run(self, *command: str, stdin: str = "", variables: Mapping[str, str] = {}) -> CommandResult:
        self.questions_asked += command[0] != "bsub" and "-V" not in command
        return commands.run(command, {**options.environment(), **variables}, self._deadline_s, stdin)

    @functools.cached_property
    def parameters(self) -> dict[str, str]:
        reply = self.run("bparams", "-a")
        if _UNKNOWN_OPTION.search(reply.err):
            reply = self.run("bparams", "-l")
        if found := re.findall(r"(?m)^\s*([A-Z_]+) *= *(.*?) *$", reply.out):
            return dict(found)
        if "lsf.conf" in reply.err:
            raise Refused(f"no LSF cluster is set up here; source its profile.lsf first ({reply.complaint})")
        raise Unanswered(reply.complaint)

    @functools.cached_property
    def memory_rules(self) -> MemoryRules:
        return options.memory_rules(self._version, self.parameters)

    def jobs(self, *selection: str) -> list[Row]:
        is_json, fields = self._dialect
        layout = ("-json", "-o", fields) if is_json else ("-noheader", "-o", f"{fields} delimiter='|'")
        reply = self.run("bjobs", "-a", *layout, *selection)
        if self._dialect == _MODERN and _UNKNOWN_OPTION.search(reply.err):
            self._dialect = _OLD
            return self.jobs(*selection)
        rows = []
        if reply.out.strip():
            rows = replies.parse_json(reply.out) if is_json else replies.parse_delimited(reply.out, fields)
        # An empty listing must say that it is one.
        if not rows and not NOT_FOUND.search(reply.out + reply.err) and (reply.err.strip() or not reply.out.strip()):
            raise Unanswered(reply.complaint)
        return rows

    def with_reasons(self, rows: list[Row]) -> list[Row]:
        waiting = list({row.id: None for row in rows if row.state == "PEND"})
        if not waiting or "pend_reason" in self._dialect.fields:
            return rows
        reasons = replies.parse_pending(self.run("bjobs", "-p", "-w", *waiting).out)
        return [row._replace(reason=reasons.get((row.id, row.element))) for row in rows]

    def history(self, ids: Sequence[str]) -> list[Row]:
        """Returns nothing if bhist fails. It reads the master's event log, which not every host can."""
        try:
            return replies.parse_history(self.run("bhist", "-l", "-n", "3", *ids).out) if ids else []
        except Unanswered:
            return []

    def ended_since(self, time_us: int) -> list[Row]:
        """Returns the user's jobs that have ended since about then, with their times."""
        start = time.strftime("%Y/%m/%d/%H:%M", time.localtime(max(time_us // SECOND_US, _DAY_S)))
        logs = "2" if time_us > now_us() - _DAY_S * SECOND_US // 24 else "0"  # 0 is all of them.
        reply = self.run("bhist", "-a", "-l", "-n", logs, "-C", f"{start},")
        if not (rows := replies.parse_history(reply.out, now_us())) and not NOT_FOUND.search(reply.out + reply.err):
            raise Unanswered(reply.complaint)
        return rows

    def described_queues(self, wanted: Resources) -> str:
        """Returns what `bqueues -l` says of the queues that a request may go to."""
        queues = wanted.queue or self.parameters.get("DEFAULT_QUEUE", "")
        if queues.split() and queues not in self._described:
            self._described[queues] = self.run("bqueues", "-l", *queues.split()).out
        return self._described.get(queues, "")

    def hosts(self, wanted: Resources, even_if_down: bool = False) -> list[str] | None:
        if wanted.gpus or any(word.startswith(("-R", "-m", "-q", "-gpu", "-app", "-U")) for word in wanted.arguments):
            return None
        members = " ".join(re.findall(r"(?m)^HOSTS: *(.*)", self.described_queues(wanted))).split()
        if not members or any(member.startswith("~") or "@" in member for member in members):
            return None
        names = [] if {"all", "others"} & set(members) else [re.sub(r"/?(\+\d*)?$", "", member) for member in members]
        hosts = [
            name
            for name, status, _, slots, *_ in self._table("bhosts", "-w", *names)
            if (even_if_down or _UP.fullmatch(status)) and (not slots.isdecimal() or float(slots) >= (wanted.cpus or 0))
        ]
        if not wanted.memory_bytes:
            return hosts
        sizes = {row[0]: re.fullmatch(r"(\d+\.?\d*)([KMGT])B?", row[5]) for row in self._table("lshosts", "-w")}
        sizes_bytes = {name: float(size[1]) * UNIT_BYTES[size[2]] for name, size in sizes.items() if size}
        return [name for name in hosts if sizes_bytes.get(name, wanted.memory_bytes) >= wanted.memory_bytes]

    @functools.cached_property
    def _version(self) -> str:
        reply = self.run("bjobs", "-V")
        if not re.search(r"\d\.\d", reply.out + reply.err):
            raise Unanswered(reply.complaint)
        return reply.out + reply.err

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        """The fields to ask for. volclava is told by its version, since it checks fields only when it has a job to
        list.
        """
        return _VOLCLAVA if "volclava" in self._version else _MODERN

    def _table(self, *command: str) -> list[list[str]]:
        reply = self.run(*command)
        _, has_header, table = reply.out.partition("HOST_NAME")
        if not has_header:
            raise Unanswered(reply.complaint)
        return [row for row in map(str.split, table.splitlines()[1:]) if len(row) >= 6]
