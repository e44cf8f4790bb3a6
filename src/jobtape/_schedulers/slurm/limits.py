"""Works out a site's limits from what scontrol shows, and knows which waits never end. There is no I/O here.

By default Slurm accepts a request that is over a limit, and never starts it. A partition's own limits always hold.
Of the other rules, the first that sets a limit wins: the partition's QOS, the job's QOS, and then the association.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jobtape._base.units import MIB
from jobtape._schedulers.interface import Limit, Limits

Fields = Mapping[str, str]

_SMALLER = "lower --cpus, --mem or --gpus, or choose another --queue"
_ADVICE = {
    r"PartitionTimeLimit|\w+MaxWallDurationPerJobLimit": "give a shorter --time or --chunk, or choose another --queue",
    r"(QOS|Assoc)Max\w+MinutesPerJob(Limit)?": "lower --time, --chunk or --cpus, or choose another --queue",
    r"PartitionConfig|PartitionNodeLimit|MaxMemPerLimit|(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?": _SMALLER,
    r"QOSMin\w+": "this queue demands a larger request; raise --gpus, --cpus or --mem, or choose another --queue",
    r"BadConstraints": "no node has what was asked for; check --gpus, --exclude and --engine-arg",
    r"PartitionDown|PartitionInactive": "the partition is closed; choose another --queue",
    r"InvalidAccount|AccountNotAllowed": "choose an --account that may use this queue",
    r"InvalidQOS|QOSNotAllowed": "choose a QOS that this queue allows, with --engine-arg=--qos=NAME",
    r"(QOS|Assoc)Grp(?!\w+RunMinutes)\w+Minutes(Limit)?|(QOS|Assoc)GrpWallLimit": (
        "the allocation has too little left; lower --time, or choose another --account"
    ),
    r"DependencyNeverSatisfied": "a job that it depends on has failed; drop the dependency from --engine-arg",
    r"JobHeldUser|JobHoldMaxRequeue|.*requeued.held.*": "it is held; release it with `scontrol release`",
    r"JobHeldAdmin": "it is held; ask your administrator to release it",
}
_TRES_NAMES = {"mem": "memory_bytes", "cpu": "cpus", "gres/gpu": "gpus"}


def advice_on(reason: str) -> str | None:
    return next((advice for pattern, advice in _ADVICE.items() if re.fullmatch(pattern, reason)), None)


def parse_records(text: str) -> list[Fields]:
    """Parses `scontrol --oneliner`. A QOS lists each user's use in braces, of which only the first is kept."""
    lines = (re.findall(r"(\w+)=(?!\{)([^\s}]*)", line) for line in text.splitlines())
    return [dict(reversed(pairs)) for pairs in lines if pairs]


class Policy(NamedTuple):
    """The accounting records that could apply to one user. It is empty if the site enforces none."""

    default_account: str = ""
    associations: Sequence[Fields] = ()
    qos_by_name: Mapping[str, Fields] = {}

    @classmethod
    def parse(cls, text: str, user: str) -> "Policy":
        records = parse_records(text)
        own = [record for record in records if _without_use(record.get("UserName", "")) == user]
        return cls(
            next((record["DefAccount"] for record in own if "DefAccount" in record), ""),
            [record for record in own if "Account" in record],
            {_without_use(record["QOS"]): record for record in records if "QOS" in record},
        )

    def association(self, account: str | None, partition: str) -> Fields:
        """Returns the user's association with an account. One that is for the partition comes before a general one."""
        name = (account or self.default_account).lower()
        by_partition = {one.get("Partition", ""): one for one in self.associations if one["Account"] == name}
        return by_partition.get(partition) or by_partition.get("", {})

    def open_accounts(self) -> list[str]:
        """Returns the accounts with which the user may submit at all."""
        return sorted({one["Account"] for one in self.associations if not forbids_jobs(one)})


def forbids_jobs(association: Fields) -> bool:
    """Tells whether an association may queue nothing. That is how many sites make users name an account."""
    return 0 in (_number(association.get(name, "")) for name in ("MaxSubmitJobs", "GrpSubmitJobs"))


def default_qos(sacctmgr_reply: str, association: Fields) -> str:
    """Returns the QOS of a job that names none, given lines of `account|partition|default QOS|allowed QOS`."""
    for row in (line.split("|") for line in sacctmgr_reply.splitlines()):
        if len(row) == 4 and row[:2] == [association.get("Account"), association.get("Partition", "")]:
            return row[2] or (row[3] if row[3] and "," not in row[3] else "normal")
    return "normal"


def limits_in(partition: Fields, policy: Policy, qos: str, association: Fields, may_be_routed: bool) -> Limits:
    """Returns one partition's limits. They are not certain if some QOS allows more, since its flags are not shown."""
    rules = [(f"QOS {name}", policy.qos_by_name.get(name, {})) for name in (partition.get("QoS", ""), qos)]
    rules.append((f"account {association.get('Account')}", association))
    first: dict[str, Limit] = {}
    for owner, record in rules:
        first = dict(_accounting_limits(record, owner)) | first
    found: dict[str, Limit] = {}
    for kind, limit in sorted([*_partition_limits(partition), *first.items()], key=lambda pair: -pair[1].amount):
        of_any_qos = (pair for name in (partition.get("QoS", ""), qos) for pair in _limits_of_qos(policy, name))
        has_exception = any(other == kind and one.amount > limit.amount for other, one in of_any_qos)
        found[kind] = limit._replace(is_certain=not (may_be_routed or has_exception))
    return Limits(**found)


def most_lenient(of_partitions: Sequence[Limits]) -> Limits:
    """Returns the limits of a request that names several partitions, any of which may run it."""
    return Limits(*(max(filter(None, kind)) if all(kind) else None for kind in zip(*of_partitions, strict=True)))


def _limits_of_qos(policy: Policy, name: str) -> list[tuple[str, Limit]]:
    return _accounting_limits(policy.qos_by_name.get(name, {}), f"QOS {name}")


def _partition_limits(partition: Fields) -> Iterator[tuple[str, Limit]]:
    for kind, name, amount in (
        ("time_s", "MaxTime", seconds_in(partition.get("MaxTime", ""))),
        ("memory_bytes", "MaxMemPerNode", (_number(partition.get("MaxMemPerNode", "")) or 0) * MIB),
        ("cpus", "MaxCPUsPerNode", _number(partition.get("MaxCPUsPerNode", ""))),
    ):
        if amount:
            yield kind, Limit(amount, f"the {name} of partition {partition.get('PartitionName')}")


def _accounting_limits(record: Fields, owner: str) -> list[tuple[str, Limit]]:
    """Returns a QOS's or an association's limits, with the tightest of each kind last."""
    found = [
        ("time_s", "MaxWall", (_number(record.get("MaxWallPJ", "")) or 0) * 60),
        ("queued", "MaxSubmitJobs", _number(record.get("MaxSubmitJobsPU") or record.get("MaxSubmitJobs", "")) or 0),
    ]
    for field in ("MaxTRESPJ", "MaxTRESPN", "MaxTRESPU"):
        for name, amount in re.findall(r"(?:^|,)(mem|cpu|gres/gpu)=(\d{1,12})\b", record.get(field, "")):
            found.append((_TRES_NAMES[name], "MaxTRES", int(amount) * (MIB if name == "mem" else 1)))
    found.sort(key=lambda one: -one[2])
    return [(kind, Limit(amount, f"the {name} of {owner}")) for kind, name, amount in found if amount]


def _without_use(value: str) -> str:
    """Drops the brackets in which scontrol adds a limit's present use, or a name's id."""
    return value.partition("(")[0]


def _number(value: str) -> int | None:
    return int(match[0]) if (match := re.fullmatch(r"[0-9]{1,12}", _without_use(value))) else None


def seconds_in(value: str) -> int | None:
    if not (match := re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{2}):([0-9]{2}):([0-9]{2})", value)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
