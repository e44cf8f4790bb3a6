"""Runs launches as tasks on a Ray cluster that is already running."""

import importlib.util
import os
import re
import socket
from collections.abc import Collection, Sequence

from jobtape._base.errors import Refused, describe, install_hint
from jobtape._format.launches import Report, Resources
from jobtape._schedulers import launch_output
from jobtape._schedulers.interface import Engine, Rejected, Request, Ticket, Unanswered
from jobtape._schedulers.placement import JOB_VARIABLE_PREFIXES
from jobtape._schedulers.ray import nodes
from jobtape._schedulers.ray.bridge import Bridge, bridge_to

_ADVICE = "set RAY_ADDRESS to the head node's HOST:PORT, or start a cluster with: ray start --head"
_WAIT_FOR_PORT_S = 5.0
# These variables describe the caller's own place, and would hide the node's.
_OF_THE_CALLER = re.compile(
    r"RAY_(ADDRESS|JOB_.*|RAYLET_.*)|HOSTNAME|\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|ONEAPI_DEVICE_SELECTOR"
)


def connect(deadline_s: float) -> Engine:
    address = os.environ.get("RAY_ADDRESS") or "auto"
    endpoint = None if address == "auto" else _endpoint(address)
    if importlib.util.find_spec("ray") is None:
        raise Refused(f"--on ray needs Ray; {install_hint('ray')}")
    try:
        if endpoint:  # Ray would try a closed port for minutes.
            socket.create_connection(endpoint, _WAIT_FOR_PORT_S).close()
    except (OSError, UnicodeError) as error:
        raise Refused(f"no Ray cluster answers at {address}: {describe(error)}; {_ADVICE}") from None
    try:
        bridge_to(address).call("nodes")
    except Unanswered as error:
        if "Could not find any running Ray" in str(error):
            raise Refused(f"no Ray cluster runs on this host; {_ADVICE}") from None
        advice = "set RAY_AUTH_TOKEN_PATH to a file with its token" if "token" in str(error).lower() else _ADVICE
        raise Refused(f"cannot join the Ray cluster ({address}): {error}; {advice}") from None
    return RayEngine(bridge_to(address))


def _endpoint(address: str) -> tuple[str, int]:
    """Accepts only HOST:PORT. Ray takes other addresses too, and for `local` it would start a cluster."""
    match = re.fullmatch(r"(?:ray://)?\[?([^/\s\]]+)\]?:(\d{1,5})", address)
    if not match or int(match[2]) >= 1 << 16:
        raise Refused(f"RAY_ADDRESS is {address!r}, which names no cluster to join; {_ADVICE}")
    return match[1], int(match[2])


class RayEngine(Engine):
    name = "ray"
    least_poll_s = 0.1

    def __init__(self, bridge: Bridge) -> None:
        self._call = bridge.call

    def max_size(self) -> int:
        return 10_000

    def capacity(self, resources: Resources) -> int | None:
        try:
            return max(1, nodes.total_capacity(self._call("nodes"), resources))
        except Rejected:  # `submit` will say why.
            return 1

    def hosts(self, resources: Resources) -> list[str] | None:
        try:
            return list(nodes.max_launches_by_host(self._call("nodes"), resources))
        except Rejected:
            return None

    def submit(self, request: Request) -> str:
        options = nodes.task_options(self._call("nodes"), request.resources)
        callers = {name: value for name, value in os.environ.items() if not _describes_caller(name)}
        order = {
            "script": request.script,
            "stem": f"{request.folder}/{request.name}",
            "environment": {**callers, **request.variables},
            "time_s": request.resources.time_s or float("inf"),
        }
        self._call("submit", request.name, order, request.size, request.at_once, options)
        return request.name

    def find(self, name: str, folder: str) -> str | None:
        return name if self._call("knows", name) else None

    def poll(self, tickets: Sequence[Ticket]) -> dict[tuple[str, int], Report]:
        heard = self._call("ask", [ticket.name for ticket in tickets], "reports")
        return {(name, index): Report(**one) for name, reports in heard.items() for index, one in enumerate(reports)}

    def cancel(self, ticket: Ticket, indices: Collection[int]) -> None:
        self._call("ask", [ticket.name], "cancel", list(indices))

    def output(self, ticket: Ticket, index: int, max_bytes: int) -> bytes | None:
        output: bytes | None = self._call("ask", [ticket.name], "output", index).get(ticket.name)
        return output[-max_bytes:] if output else launch_output.read_end(_output_path(ticket, index), max_bytes)

    def discard(self, ticket: Ticket) -> None:
        self._call("discard", ticket.name)
        launch_output.delete(_output_path(ticket, index) for index in range(ticket.size))


def _describes_caller(name: str) -> bool:
    return name.startswith(JOB_VARIABLE_PREFIXES) or bool(_OF_THE_CALLER.fullmatch(name))


def _output_path(ticket: Ticket, index: int) -> str:
    """Returns the file that a node writes if it shares the launch folder."""
    return f"{ticket.folder}/{ticket.name}.{index}.out"
