"""Turns a request into options for qsub and qselect. Each site has its own names for cores, memory and GPUs."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from jobtape._base.units import MIB
from jobtape._format.launches import Resources
from jobtape._schedulers import commands
from jobtape._schedulers.hostlists import expand_hosts
from jobtape._schedulers.interface import Rejected, Request
from jobtape._schedulers.sge import script, short_name
from jobtape._schedulers.sge.client import Client, Resource
from jobtape._system import host

_USUAL_ENVIRONMENTS = ("smp", "threaded", "threads", "shared", "sharedmem", "openmp")
_MEMORY_RESOURCES = ("m_mem_free", "mem_free", "virtual_free", "h_vmem", "h_rss", "h_data", "mem", "memory", "tmem")
_GPU_RESOURCES = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
_NARROWING_OPTIONS = {"-l", "-q", "-pe", "-masterq", "-ar", "-P", "-jc", "-@"}
_UNFIT_OPTIONS = {
    "jobtape names its jobs, takes their output and waits": "-N -t -tc -o -e -j -i -sync -now -verify -clear",
    "jobtape writes the script, and runs each task in the working folder": "-b -shell -S -cwd -wd",
    "tasks get your whole environment anyway, and -V would show it to every user": "-V",
}
_PLACEHOLDER = re.compile(r"\$(HOME|USER|JOB_ID|JOB_NAME|TASK_ID|HOSTNAME)")


def qsub_command(request: Request, site: Client) -> list[str]:
    # Later options win, over the site's sge_request files too. With `-b y -shell n`, no login shell is run.
    arguments = users_arguments(request.resources)
    for advice, flags in _UNFIT_OPTIONS.items():
        if unfit := next((word for word in arguments if word in flags.split()), None):
            raise Rejected(f"--engine-arg {unfit} cannot be used: {advice}")
    if placeholder := _PLACEHOLDER.search(request.folder):
        raise Rejected(f"Grid Engine cannot write output to a path that holds {placeholder[0]}: {request.folder}")
    output = f"{request.name}.$JOB_ID.$TASK_ID.out"
    return [
        *("qsub", "-terse", "-b", "y", "-shell", "n", "-now", "n", "-N", request.name),
        *("-t", f"1-{request.size}", "-tc", str(request.at_once)),
        *("-wd", request.folder, "-i", "/dev/null", "-j", "y", "-o", output),
        *("-hard", *resource_options(request.resources, arguments, site)),
        *arguments,
        *exclusion_options(excluded_hosts(request.resources), arguments),
        *("/bin/sh", script.file_name(request.name)),
    ]


def qselect_filters(wanted: Resources, site: Client) -> list[str] | None:
    """Returns the filters for the queue instances that could meet a request, or None if there is no telling."""
    if wanted.gpus or not _NARROWING_OPTIONS.isdisjoint(users_arguments(wanted)):
        return None
    # qselect ignores the values that hosts report as they change, so mem_free would match no host.
    limits = {
        "slots": wanted.cpus,
        "mem_total": wanted.memory_bytes,
        "h_rt": wanted.time_s and math.ceil(wanted.time_s),
    }
    options = {
        "-U": host.user_name(),
        "-q": wanted.queue,
        "-pe": (wanted.cpus or 1) > 1 and _parallel_environment(site),
        "-l": ",".join(f"{name}={value}" for name, value in limits.items() if value),
    }
    return _words(options)


def excluded_hosts(wanted: Resources) -> list[str]:
    return [short_name(name) for name in expand_hosts(",".join(wanted.exclude)) if re.fullmatch(r"\w[\w.-]*", name)]


def users_arguments(wanted: Resources) -> list[str]:
    # qsub has no `--option=value` form, so one --engine-arg may hold both, as in `-l gpu=1`.
    try:
        return [word for one in wanted.arguments for word in (shlex.split(one) if re.match(r"-\w+ ", one) else [one])]
    except ValueError as error:
        raise Rejected(f"--engine-arg cannot be split into words: {error}") from None


def resource_options(wanted: Resources, arguments: list[str], site: Client) -> list[str]:
    slots, environment = wanted.cpus or 1, []
    if own := re.search(r"(?:^| )-pe \S+ (\d{0,9})", " ".join(arguments)):
        slots = int(own[1] or 1) or 1
    elif slots > 1:
        if not (name := _parallel_environment(site)):
            raise Rejected("--cpus: no parallel environment keeps a job on one host; name one in JOBTAPE_SGE_PE")
        environment = ["-pe", name, str(slots)]
    limits = [f"h_rt={math.ceil(wanted.time_s)}"] if wanted.time_s else []
    if wanted.memory_bytes:
        amount = wanted.memory_bytes / MIB
        limits += [f"{name}={_share(amount, slots, name, site)}M" for name in _memory_resources(site)]
    if wanted.gpus:
        limits.append(f"{_gpu_resource(site)}={_share(wanted.gpus, slots, _gpu_resource(site), site)}")
    # -A is only a label in the accounts. What grants access and shares is a project.
    project = wanted.account and wanted.account in site.projects and wanted.account
    return environment + _words({"-l": ",".join(limits), "-q": wanted.queue, "-A": wanted.account, "-P": project})


def _parallel_environment(site: Client) -> str | None:
    if chosen := os.environ.get("JOBTAPE_SGE_PE"):
        return chosen
    offered = site.single_host_environments
    return next((name for name in (*_USUAL_ENVIRONMENTS, *offered) if name in offered), None)


def _memory_resources(site: Client) -> list[str]:
    """Returns the resources that the site counts memory in. Where it counts none, a host must have that much free."""
    if chosen := os.environ.get("JOBTAPE_SGE_MEMORY"):
        return chosen.split(",")
    known = {name: site.resources[name] for name in _MEMORY_RESOURCES if name in site.resources}
    return [name for name, one in known.items() if one.is_forced or one.consumable != "NO"] or ["mem_free"]


def _gpu_resource(site: Client) -> str:
    if name := os.environ.get("JOBTAPE_SGE_GPU") or next(filter(site.resources.__contains__, _GPU_RESOURCES), None):
        return name
    raise Rejected("--gpus: Grid Engine has no resource named gpu or the like; name yours in JOBTAPE_SGE_GPU")


def _share(amount: float, slots: int, name: str, site: Client) -> int:
    """Returns how much of a resource to ask for. Grid Engine multiplies most consumables and limits by the slots."""
    consumable = site.resources.get(name, Resource(False, "NO")).consumable
    is_per_slot = consumable == "YES" or (consumable == "NO" and name.startswith(("h_", "s_")))
    return math.ceil(amount / slots if is_per_slot else amount)


def exclusion_options(excluded: Sequence[str], arguments: list[str]) -> list[str]:
    # A job has one request for `hostname`, so the user's own is joined to the exclusions.
    if not excluded:
        return []
    hard = re.sub(r"(?:^|\0)-soft\0.*?(?=\0-hard\0|$)", "", "\0".join(arguments)).split("\0")
    given = re.findall(r"(?:^|,)(?:h|hostname)=([^,]+)", ",".join(commands.take_option(hard, "-l")[0]))
    avoided = "|".join(f"{name}|{name}.*" for name in excluded)
    return ["-hard", "-l", f"hostname={f'({given[-1]})&' if given else ''}!({avoided})"]


def _words(options: Mapping[str, object]) -> list[str]:
    return [word for flag, value in options.items() if value for word in (flag, str(value))]
