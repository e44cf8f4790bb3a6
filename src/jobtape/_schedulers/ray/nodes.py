"""Ray's nodes as hosts, and a request's resources as a task's options. Nothing here imports Ray."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jobtape._format.launches import Resources
from jobtape._schedulers.interface import Rejected

Node = Mapping[str, Any]
"""A node, as `ray.nodes()` lists it."""

_NODE_ID_LABEL = "ray.io/node-id"


def host_names(nodes: Sequence[Node]) -> dict[str, str]:
    """Names each node by its id. Dead nodes count as sharing a machine too, so that a name never changes."""
    machines = collections.Counter(node["NodeManagerHostname"] for node in nodes)
    names = {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}
    return {key: name if machines[name] == 1 else f"{name}-{key[:6]}" for key, name in names.items()}


def max_launches_by_host(nodes: Sequence[Node], wanted: Resources) -> dict[str, int]:
    """Returns how many such launches each host could hold, if any. `exclude` plays no part."""
    (amounts, labels), names = _requirements(wanted), host_names(nodes)
    counts = {
        names[node["NodeID"]]: int(min(node["Resources"].get(name, 0) / amount for name, amount in amounts.items()))
        for node in nodes
        if node["Alive"] and labels.items() <= node["Labels"].items()
    }
    return {name: count for name, count in sorted(counts.items()) if count}


def total_capacity(nodes: Sequence[Node], wanted: Resources) -> int:
    """Returns how many such launches the hosts that are not excluded could hold together."""
    excluded = set(_excluded(nodes, wanted).values())
    return sum(count for name, count in max_launches_by_host(nodes, wanted).items() if name not in excluded)


def task_options(nodes: Sequence[Node], wanted: Resources) -> dict[str, Any]:
    """Returns the options of a launch's task. One that no node could run is accepted, since a node may be added."""
    if wanted.queue or wanted.account:
        flag = "--queue" if wanted.queue else "--account"
        raise Rejected(f"Ray has nothing like {flag}; to choose nodes, give --engine-arg label:KEY=VALUE")
    if max_launches_by_host(nodes, wanted) and not total_capacity(nodes, wanted):
        raise Rejected("every Ray node that could run it is excluded")
    amounts, labels = _requirements(wanted)
    if excluded := _excluded(nodes, wanted):
        labels.setdefault(_NODE_ID_LABEL, f"!in({','.join(excluded)})")
    own = {"num_cpus": amounts.pop("CPU"), "num_gpus": amounts.pop("GPU", 0), "memory": amounts.pop("memory", None)}
    return own | {"resources": amounts, "label_selector": labels, "max_retries": 0}


def _excluded(nodes: Sequence[Node], wanted: Resources) -> dict[str, str]:
    """Returns the excluded nodes' names by id. A machine's name stands for all the nodes on it."""
    names, unwanted = host_names(nodes), set(wanted.exclude)
    ids = (node["NodeID"] for node in nodes if unwanted & {names[node["NodeID"]], node["NodeManagerHostname"]})
    return {key: names[key] for key in ids}


def _requirements(wanted: Resources) -> tuple[dict[str, float], dict[str, str]]:
    usual = {"CPU": wanted.cpus or 1, "GPU": wanted.gpus, "memory": wanted.memory_bytes}
    amounts: dict[str, float] = {name: amount for name, amount in usual.items() if amount}
    labels = {}
    for word in wanted.arguments:
        if label := re.fullmatch(r"label:([\w./-]+)=([\w.-]*)", word):
            labels[label[1]] = label[2]
        elif (resource := re.fullmatch(r"resource:(.+)=(\d{0,15}\.?\d{1,4})", word)) and float(resource[2]):
            amounts[resource[1]] = float(resource[2])
        else:
            raise Rejected(f"--engine-arg {word!r} means nothing on Ray; write resource:NAME=AMOUNT or label:KEY=VALUE")
    return amounts, labels
