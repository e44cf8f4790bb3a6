"""The interface that every engine offers."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from jobtape._base.errors import Error
from jobtape._format.launches import Report, Resources

INDEX_VARIABLE = "JOBTAPE_LAUNCH_INDEX"


class Rejected(Error):
    """The engine will not take this request, now or later. The message is in its own words."""


class Unanswered(Error):
    """The engine is down, slow or garbled. What was asked of it may still have been done."""


class Request(NamedTuple):
    """`size` launches of one POSIX sh script, each told its place, from 0, in INDEX_VARIABLE.

    `name` is unique, and holds only letters, digits and dashes. `folder` exists, and is for the launches'
    own output. The script gets the caller's environment with `variables` added, and no working folder that it
    can count on. Schedulers store and show a script, so anything secret belongs in `variables`. A local
    launch also inherits the caller's descriptors `fds`.
    """

    name: str
    script: str
    size: int
    at_once: int
    resources: Resources
    folder: str
    variables: Mapping[str, str] = {}
    fds: Collection[int] = ()


class Ticket(NamedTuple):
    """A request that was accepted. It is plain data, so any later process can ask about it."""

    id: str
    name: str
    size: int
    folder: str


class Inquiry(NamedTuple):
    """One job or array element that anyone submitted, and the files that it wrote its output to."""

    id: str
    array_index: int | None
    report: Report
    output_paths: tuple[str, ...]
    earlier_runs: tuple[Report, ...] = ()
    """Those before a requeue whose cause is on record."""


class Engine(Protocol):
    """Any call may raise Unanswered, and each has a deadline. None retries."""

    name: str
    least_poll_s: float
    """How often it may be polled at most."""

    def max_size(self) -> int:
        """The most launches that one request may have."""

    def capacity(self, resources: Resources) -> int | None:
        """How many such launches to run at once unless the user says. None leaves that to the driver."""

    def hosts(self, resources: Resources) -> list[str] | None:
        """The hosts that are up and could meet such a request, its `exclude` aside. None if it cannot tell."""

    def submit(self, request: Request) -> str:
        """Returns the ticket's id, or raises Rejected. Hosts in `exclude` that it does not know are left out."""

    def find(self, name: str, folder: str) -> str | None:
        """The id that a request of this name was given, if it was accepted."""

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        """By ticket id and index, in one go for all. A launch that it does not remember is left out."""

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        """Signals those launches and all their processes, and does not wait. One that has ended is no error."""

    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        """The end of a launch's stdout and stderr, over all its restarts. None if it left none."""

    def discard(self, ticket: Ticket) -> None:
        """Deletes what the engine keeps in the ticket's folder for it."""

    def inquire(self, ids: Sequence[str]) -> list[Inquiry]:
        """What it remembers of jobs by their ids as users type them, an array's elements each apart."""
