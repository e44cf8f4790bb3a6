"""What each scheduler's folder provides.

Its `__init__.py` has a Scheduler, which says what the scheduler's jobs look like. Every jobtape process loads those,
so they import little and compile no pattern. Its `engine.py` has `connect(deadline_s)`, which returns the Engine that
submits to the scheduler and asks it about jobs. An engine deals in scripts, and knows nothing of tapes.
"""

import abc
import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from signal import Signals
from typing import NamedTuple

import msgspec

from jobtape._base.errors import Error
from jobtape._base.units import format_duration, format_size
from jobtape._format.launches import Report, Resources
from jobtape._format.records import Placement

INDEX_VARIABLE = "JOBTAPE_LAUNCH_INDEX"
DEADLINE_S = 60.0

# torchrun's RANK comes first: under `srun torchrun`, all of a node's workers share one SLURM_PROCID.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")

Environment = Mapping[str, str]


class ArrayShape(msgspec.Struct, frozen=True):
    """The indices of `--array`, as a scheduler describes them to each element."""

    least: int
    most: int
    count: int
    step: int

    @classmethod
    def of(cls, indices: list[int]) -> "ArrayShape":
        least, most = min(indices), max(indices)
        step = (most - least) // (len(indices) - 1 or 1) or 1
        return cls(least, most, len(indices), step if sorted(indices) == list(range(least, most + 1, step)) else 1)


class Node(NamedTuple):
    """What a job has on one host."""

    cpus: int
    memory_bytes: int | None = None


class Scheduler:
    """What jobtape knows of a scheduler without asking it. Each default means that it has no such quirk."""

    name = ""
    """The name that `--on` takes, that records hold, and that its folder has."""
    title = "the scheduler"
    """The name that messages use."""
    is_local = False
    """Whether its launches are children of their driver, with its descriptors, its host and no listing that lags."""
    is_allocation = False
    """Whether its launches start at once, on hosts that the driver chooses among those that it already has."""

    # Inside one of its jobs.

    job_marker_variable = ""
    """A variable that every process in its jobs has, and that nothing else sets."""
    variable_prefixes: tuple[str, ...] = ()
    """The prefixes of the variables that describe a job. They go on its tapes, and never to another scheduler's job."""
    rank_variables: tuple[str, str] | None = None
    """The variables in which its launcher gives a process its rank, and the number of ranks."""
    runs_inside_jobs = False
    """Whether its clusters are often started inside another scheduler's job, whose variables they inherit."""
    host_name_in_sh = ""
    """An sh expression for what `host_name` returns, which is empty outside its jobs."""
    time_limit_signal: Signals | None = None
    """A signal that it sends only when a job's time is up."""
    cancel_signal: Signals | None = None
    """A signal that it sends only when a job is cancelled."""

    def placement(self, environment: Environment) -> Placement | None:
        """Returns the process's place in a job, or None outside this scheduler's jobs."""
        return None

    def host_name(self, environment: Environment) -> str | None:
        """Returns the name by which the scheduler knows this host, if the environment tells."""
        return None

    def script_name(self, path: str, environment: Environment) -> str | None:
        """Returns the name that the user knows a job's script by, if `path` is the scheduler's own copy of it."""
        return None

    def job_stamp(self, placement: Placement, environment: Environment) -> str | None:
        """Returns what tells a job from an older one of the same id, if all its elements and runs agree on it."""
        return None

    def run_stamp(self, placement: Placement, environment: Environment) -> tuple[str | None, str | None]:
        """Returns the cluster, and what tells this run of a job from any other with the same id and restart count."""
        return placement.cluster, None

    def end_time_s(self, environment: Environment) -> int | None:
        """Returns when it will end the job, in seconds since 1970, if the environment tells."""
        return None

    def doubt(self, is_command: bool) -> str | None:
        """Says why a tape may not show how its job ends, if the scheduler cannot be asked that later.

        `is_command` tells whether this process ends as the recorded command does.
        """
        return None

    def is_job_output(self, fd: int, is_inherited: Callable[[], bool]) -> bool:
        """Tells whether a regular file is where the scheduler sends a job's output, and not one that the job chose.

        `is_inherited` tells whether it is also the stdout of the job's first process.
        """
        return False

    def is_served_log(self, fd: int) -> bool:
        """Tells whether `fd` leads to a log that the scheduler serves as UTF-8 text, and never rotates."""
        return False

    def allocation(self, environment: Environment) -> dict[str, Node]:
        """Returns the hosts that a job has been given, and what it has on each."""
        return {}

    def command_on(self, host: str, cpus: int, environment: Environment) -> list[str]:
        """Returns the words that run a command on one of a job's hosts, with all that the job has there.

        The command gets the caller's environment, and runs tasks of `cpus` cores each.
        """
        return []

    dead_node_pattern = ""
    """A pattern for what those words print when the host has died."""

    # In a batch that jobtape submits to it.

    altered_variables: tuple[str, ...] = ()
    """The variables that it or its engine sets in a launch, and that a task should have as its caller did."""
    hidden_variables = ""
    """A pattern for the variables that its engine keeps from the scheduler's commands, and so from a launch."""

    def array_variables(self, shape: ArrayShape, index: str) -> dict[str, str]:
        """Returns what it tells an array's element. A task gets every scheduler's, so that any script runs anywhere."""
        return {}

    def task_variables(self, task: Environment, launch: Environment, is_array: bool) -> dict[str, str]:
        """Returns what else a script written for it expects, given a task's environment and its launch's."""
        return {}

    # Of a job that somebody else submitted.

    has_history = False
    """Whether `Engine.inquire` can tell how a job ended. The rest of this class matters only if so."""
    history_command = ""
    """What a user would type to ask, with ID for the job's id."""
    output_file_hint = "FILE"
    """The name that a job's output file is likely to have, with {} for the job's id."""
    own_line_pattern = ""
    """A pattern for the start of each line that it writes in a job's output file."""
    report_pattern = ""
    """A pattern for the whole of the report that it adds to a job's output file."""
    counts_restarts = False
    """Whether a placement has the true number of restarts. If not, a job's runs are told apart by their hosts."""
    clock_slack_s = 300
    """How far the times in its reports may be from a node's clock."""
    kill_lead_s = 0
    """How long before the time that it gives for a job's end it may have begun to kill the job."""
    remembers_s: int | None = None
    """How long it is sure to list an ended job. Set this if an array's element can vanish without a record."""

    script_copy_pattern = ""
    """A pattern for the path of the copy of its script that a job runs."""
    directive_prefix = ""
    """What begins each of a script's lines of options."""
    submit_folder_variable = ""
    job_name_variable = ""

    @property
    def rerun_variable(self) -> str:
        """The variable that tells a rerun which job it belongs to. With this prefix, it is passed on and recorded."""
        return "".join(self.variable_prefixes[:1]) + "JOBTAPE_RERUN_OF"

    def options_of_job(self, environment: Environment) -> list[str] | None:
        """Returns the options that a job was submitted with, of those that only the running job can find out."""
        return None

    def element_id(self, job_id: str, index: int) -> str:
        """Returns the id of an array's element, as users type it."""
        return f"{job_id}.{index}"

    def report_in(self, own_lines: Sequence[str], placement: Placement) -> Report | None:
        """Returns how a job that it has forgotten ended, if its own lines in the job's output file prove that."""
        return None

    def array_indices(self, environment: Environment) -> range:
        """Returns the indices of the array that an element's environment describes, if they are a plain range."""
        return range(0)

    def allowance(self, environment: Environment) -> Resources:
        """Returns what a process of one of its jobs was given, as far as the environment tells."""
        return Resources()

    def array_size(self, environment: Environment) -> int:
        """Returns how many elements that array has, whatever their indices, or 0 if the environment does not say."""
        return 0


class Rejected(Error):
    """The scheduler will not take this request, now or later. The message is in its own words."""


class Unanswered(Error):
    """The scheduler is down, slow or garbled. What was asked of it may still have been done."""


class QueueFull(Unanswered):
    """The user may queue no more jobs for now. The request was not taken, and a smaller or later one may be."""


class Limit(NamedTuple):
    """The most that a site allows. `source` names its rule, as in "the MaxTime of partition short".

    A limit `is_certain` unless the site may route a larger request elsewhere, or make an exception for it. `advice`
    is what to do other than to ask for less.
    """

    amount: int
    source: str
    is_certain: bool = True
    advice: str = "choose another --queue"


_REQUESTS: dict[str, tuple[str, Callable[[int], str]]] = {
    "time_s": ("--time", format_duration),
    "memory_bytes": ("--mem", format_size),
    "cpus": ("--cpus", str),
    "gpus": ("--gpus", str),
}


class Limits(NamedTuple):
    """The limits on what one launch asks for, and on how many jobs a user has `queued`. None means none is known."""

    time_s: Limit | None = None
    memory_bytes: Limit | None = None
    cpus: Limit | None = None
    gpus: Limit | None = None
    queued: Limit | None = None

    def on(self, task: Resources) -> "Limits":
        """Leaves out the limits that a task's own request is over. Fitting it to those would change the job."""
        return Limits(**self._asdict() | dict.fromkeys(self._exceeded_by(task)))

    def objection_to(self, task: Resources) -> str | None:
        """Says why a task with this request could never start, and what to change, if that is certain."""
        for kind, limit in self._exceeded_by(task).items():
            if limit.is_certain:
                flag, show = _REQUESTS[kind]
                excess = f"{flag} is {show(getattr(task, kind))}, and {limit.source} is {show(limit.amount)}"
                return f"{excess}; lower {flag}, or {limit.advice}"
        return None

    def descriptions(self) -> list[str]:
        """Describes each limit, as in "--time up to 30m00s, which is the MaxTime of partition short"."""
        kinds = _REQUESTS | {"queued": ("queued jobs", str)}
        known = ((*kinds[kind], limit) for kind, limit in self._asdict().items() if limit)
        return [f"{what} up to {show(limit.amount)}, which is {limit.source}" for what, show, limit in known]

    def _exceeded_by(self, task: Resources) -> dict[str, Limit]:
        known = {kind: limit for kind in _REQUESTS if (limit := getattr(self, kind))}
        return {kind: limit for kind, limit in known.items() if (getattr(task, kind) or 0) > limit.amount}


class Request(NamedTuple):
    """A request for `size` launches of one POSIX sh script. Each gets its index, from 0, in INDEX_VARIABLE.

    `name` is unique, and holds only letters, digits and dashes. `folder` exists, and is for the launches' own output.
    The script gets the caller's environment with `variables` added, and no working folder that it can count on.
    Schedulers store and show a script, so anything secret belongs in `variables`. A local launch also inherits the
    caller's descriptors `fds`. In an allocation, `hosts` has the host of each launch.
    """

    name: str
    script: str
    size: int
    at_once: int
    resources: Resources
    folder: str
    variables: Mapping[str, str] = {}
    fds: Collection[int] = ()
    hosts: Sequence[str] = ()


class Ticket(NamedTuple):
    """A request that was accepted. It is plain data, so any later process can ask about it."""

    id: str
    name: str
    size: int
    folder: str


class JobInfo(NamedTuple):
    """What a scheduler knows of one job or array element, whoever submitted it."""

    id: str
    array_index: int | None
    report: Report
    output_paths: tuple[str, ...]
    earlier_runs: tuple[Report, ...] = ()
    """The runs before a requeue, if the scheduler knows how they ended."""
    name: str = ""
    """Only `jobs_since` gives it. It may be the job's command, with any secret in that."""


class JobListing(NamedTuple):
    """A user's jobs. If some may be missing, `gap` is a sentence that says which, and why."""

    jobs: list[JobInfo]
    gap: str | None = None


class Engine(abc.ABC):
    """Submits to one scheduler. Any call may raise Unanswered, each has a deadline, and none retries."""

    name: str
    least_poll_s = 0.5
    """The shortest pause between two polls."""
    is_history_down = False
    """Whether `inquire` could not reach its history, so that a job which it left out may not be forgotten."""

    @property
    def questions_asked(self) -> int:
        """How often it has asked a scheduler that others share, submissions aside. A driver rations these."""
        return 0

    @abc.abstractmethod
    def max_size(self) -> int:
        """Returns the most launches that one request may have."""

    @abc.abstractmethod
    def submit(self, request: Request) -> str:
        """Returns the ticket's id, or raises Rejected. Hosts in `exclude` that it does not know are left out."""

    @abc.abstractmethod
    def find(self, name: str, folder: str) -> str | None:
        """Returns the id that a request of this name was given, if it was accepted."""

    @abc.abstractmethod
    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        """Asks about all launches in one go, and answers by ticket id and index. Forgotten launches are left out."""

    @abc.abstractmethod
    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        """Signals those launches and all their processes, and does not wait. One that has ended is no error."""

    @abc.abstractmethod
    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        """Returns the end of a launch's stdout and stderr, over all its restarts, or None if it left none."""

    @abc.abstractmethod
    def discard(self, ticket: Ticket) -> None:
        """Deletes what the engine keeps in the ticket's folder."""

    def completion_of(self, ticket: Ticket, index: int) -> Report | None:
        """Returns the report on a launch whose script has done its work, without asking the scheduler.

        None means that only a poll can tell, or that the scheduler has yet to write in the ticket's folder.
        """
        return None

    def capacity(self, resources: Resources) -> int | None:
        """Returns how many such tasks to run at once unless the user says. None leaves that to the driver."""
        return None

    def slots_by_host(self, resources: Resources) -> dict[str, int]:
        """Returns how many such tasks fit on each host, if the hosts are the caller's own to fill."""
        return {}

    def default_time_s(self, resources: Resources) -> int | None:
        """Returns how long a launch may run if it asks for no time. None means that no limit is known."""
        return limit.amount if (limit := self.limits(resources).time_s) else None

    def hosts(self, resources: Resources) -> list[str] | None:
        """Returns the hosts that are up and could meet such a request, its `exclude` aside. None means unknown."""
        return None

    def limits(self, resources: Resources) -> Limits:
        """Returns the site's limits for this queue and account, as far as users may see them. It keeps its answers."""
        return Limits()

    def advice_on(self, reason: str) -> str | None:
        """Returns what to do about a launch that waits for this reason, if waiting alone will not start it."""
        return None

    def arguments_for_host(self, host: str) -> tuple[str, ...]:
        """Returns the engine arguments that send a launch to one host, if there are any."""
        return ()

    def cluster_name(self) -> str | None:
        """Returns the name that a placement on this cluster has for it."""
        return None

    def inquire(self, ids: Sequence[str]) -> list[JobInfo]:
        """Returns what it remembers of jobs, by their ids as users type them. Each element of an array is apart."""
        return []

    def script_of(self, job_id: str) -> str:
        """Returns the script that a job was submitted with, or nothing if the scheduler does not give it."""
        return ""

    def seems_set_up(self) -> bool:
        """Tells without asking it whether this host has a cluster, and not only its commands from a distribution."""
        return True

    def jobs_since(self, time_us: int) -> JobListing:
        """Asks in one go for the user's jobs that had not ended by a time. It may return older ones too."""
        return JobListing([])


def number_in(environment: Environment, *names: str) -> int | None:
    """Returns the value of the first of these variables that holds a whole number."""
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 12), None)


def nodes_of(slots: Iterable[tuple[str, str]]) -> dict[str, Node]:
    """Adds up a list of hosts and their numbers of slots, in which a host may come more than once."""
    nodes: dict[str, Node] = {}
    for host, count in slots:
        if count.isdecimal():
            nodes[host] = Node(nodes.get(host, Node(0)).cpus + int(count))
    return nodes


def leads_to(fd: int, path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(fd), os.stat(path))
    return False
