"""What to say to bsub, and in what environment."""

import math
import os
import re
import shlex
from typing import NamedTuple

from jobtape._base.errors import InvalidArgument
from jobtape._base.units import KIB, MIB
from jobtape._format.launches import Resources
from jobtape._schedulers import commands
from jobtape._schedulers.interface import INDEX_VARIABLE, Rejected, Request
from jobtape._system import host

NO_OUTPUT_STATUS = 53  # What Slurm says of the same fault.
UNIT_BYTES = {letter: KIB**power for power, letter in enumerate("KMGTPE", 1)}

_UNWANTED = re.compile(r"BSUB_QUIET\d*|LSB_(JOBID|JOBINDEX\w*|RESTART\w*|HOSTS|MCPU_HOSTS|JOB_REPORT_MAIL)")
_FORBIDDEN = re.compile(r"-(K|I[A-Za-z]{0,2}|J|oo?|eo?)")
_SECTION = re.compile(r"\b(select|order|rusage|span|same|cu|affinity)\s*\[((?:[^][]|\[[^]]*\])*)\]")


class MemoryRules(NamedTuple):
    """How a site reads the numbers in `-M`, which limits, and in `rusage[mem=]`, which reserves."""

    limit_unit_bytes: int = MIB
    reserve_unit_bytes: int = MIB
    suffix: str = ""
    limits_per_slot: bool = False
    reserves_per_slot: bool = False


def environment() -> dict[str, str]:
    """Returns our environment, less what would hide a reply. It also keeps LSF's commands from retrying for ever."""
    return {name: value for name, value in os.environ.items() if not _UNWANTED.fullmatch(name)} | {"LSB_NTRIES": "1"}


def memory_rules(version: str, parameters: dict[str, str]) -> MemoryRules:
    """Works out the rules from `bjobs -V`, bparams and lsf.conf, unless the user's variables give them."""
    unit, per = (os.environ.get(f"JOBTAPE_LSF_MEMORY_{name}", "") for name in ("UNIT", "PER"))
    if not re.fullmatch(r"(?i)([KMGT]B?)?", unit):
        raise InvalidArgument(f"JOBTAPE_LSF_MEMORY_UNIT: {unit!r} is none of KB, MB, GB and TB")
    if per not in ("", "job", "slot"):
        raise InvalidArgument(f"JOBTAPE_LSF_MEMORY_PER: {per!r} is neither job nor slot")
    site_says = any(parameters.get(f"RESOURCE_RESERVE_PER_{one}", "")[:1] in ("Y", "y") for one in ("TASK", "SLOT"))
    rules = MemoryRules(limits_per_slot=per == "slot", reserves_per_slot=per == "slot" if per else site_says)
    if not unit and re.search(r"LSF\D*[1-9]\d\.\d", version):
        return rules._replace(suffix="MB")
    conf = host.read_text(f"{os.environ.get('LSF_ENVDIR') or '/etc'}/lsf.conf")
    if units := [*re.findall(r"""(?mi)^\s*LSF_UNIT_FOR_LIMITS\s*=\s*["']?([KMGTPE])""", conf), *unit[:1]]:
        size = UNIT_BYTES[units[-1].upper()]
        return rules._replace(limit_unit_bytes=size, reserve_unit_bytes=size)
    return rules if "volclava" in version else rules._replace(limit_unit_bytes=KIB)


def script(request: Request) -> str:
    # LSF holds a job's output back until it ends, and loses it with the node. So the script writes its own.
    output = shlex.quote(f"{request.folder}/{request.name}") + '."$LSB_JOBID.out.${LSB_JOBINDEX:-0}"'
    index = "$((LSB_JOBINDEX - 1))" if request.size > 1 else "0"
    return (
        f"#!/bin/sh\n(: >>{output}) || exit {NO_OUTPUT_STATUS}\nexec >>{output} 2>&1\n"
        f"export {INDEX_VARIABLE}={index}\n{request.script}\n"
    )


def bsub_command(request: Request, rules: MemoryRules) -> list[str]:
    # LSF's report goes to a file of its own, since it repeats the script.
    wanted = request.resources
    if forbidden := next(filter(_FORBIDDEN.fullmatch, wanted.arguments), None):
        raise Rejected(f"--engine-arg {forbidden} cannot be used: jobtape names its jobs, takes their output and waits")
    if "%J" in request.folder or "%I" in request.folder:
        raise Rejected(f"LSF cannot write output to a path that holds %J or %I: {request.folder}")
    given, arguments = commands.take_option(wanted.arguments, "-R")
    stem = f"{request.folder}/{request.name}.%J"  # %I goes last, or volclava's bhist garbles what follows it.
    options = {flag: value for flag, value in resource_options(wanted, rules).items() if flag not in arguments} | {
        "-J": f"{request.name}[1-{request.size}]%{request.at_once}" if request.size > 1 else request.name,
        "-o": f"{stem}.report.%I",
        "-e": f"{stem}.out.%I",
    }
    options_given = [word for flag, value in options.items() if value for word in (flag, str(value))]
    required = [word for text in requirements(given, wanted, rules) for word in ("-R", text)]
    return ["bsub", *options_given, *required, *arguments]


def resource_options(wanted: Resources, rules: MemoryRules) -> dict[str, object]:
    return {
        "-n": wanted.cpus,
        "-M": _memory(wanted, rules.limit_unit_bytes, rules.limits_per_slot, rules.suffix),
        "-gpu": wanted.gpus and f"num={wanted.gpus}",
        "-W": wanted.time_s and math.ceil(wanted.time_s / 60),
        "-q": wanted.queue,
        "-P": wanted.account,
    }


def _memory(wanted: Resources, unit_bytes: int, is_per_slot: bool, suffix: str) -> str | None:
    slots = (wanted.cpus or 1) if is_per_slot else 1
    return f"{math.ceil(wanted.memory_bytes / slots / unit_bytes)}{suffix}" if wanted.memory_bytes else None


def requirements(given: list[str], wanted: Resources, rules: MemoryRules) -> list[str]:
    """Merges all requirements into one string, since LSF refuses a second section and volclava a second -R."""
    avoided = [f"hname!='{name}'" for name in wanted.exclude if re.fullmatch(r"[\w.-]+", name)]
    memory = _memory(wanted, rules.reserve_unit_bytes, rules.reserves_per_slot, rules.suffix)
    if any("{" in text for text in given):
        if avoided:
            raise Rejected("hosts cannot be excluded from a compound or alternative -R; write it without braces")
        return given
    sections: dict[str, list[str]] = {"select": [], "rusage": [], "span": []}
    for text in given:
        for name, body in [("select", _SECTION.sub("", text)), *_SECTION.findall(text)]:
            sections.setdefault(name, []).extend(filter(None, [body.strip()]))
    if len(sections["select"]) + len(avoided) > 1:
        sections["select"] = [f"({condition})" for condition in sections["select"]]
    sections["select"] += avoided
    if memory and not re.search(r"\bmem\s*=", " ".join(sections["rusage"])):
        sections["rusage"].insert(0, f"mem={memory}")
    if (wanted.cpus or 1) > 1 and not sections["span"]:
        sections["span"] = ["hosts=1"]
    joined = (
        f"{name}[{(' && ' if name == 'select' else ':').join(parts)}]" for name, parts in sections.items() if parts
    )
    return list(filter(None, [" ".join(joined)]))
