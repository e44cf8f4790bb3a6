"""What a job notes of its own script while it runs, and what a script's text shows that it reads.

Schedulers forget a job's script, arguments and variables soon after its end, or never show them exactly.
"""

import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence

from jobtape._base.errors import InvalidArgument
from jobtape._base.settings import Settings
from jobtape._base.text import storable
from jobtape._format.records import JobScript, Placement
from jobtape._schedulers import scheduler_named
from jobtape._schedulers.interface import Environment, Scheduler
from jobtape._secrets import detection
from jobtape._system import host

MAX_SCRIPT_BYTES = 1 << 20

_NAMES_SEARCHED = 2000
_ENDINGS = (".sh", ".bash", ".sbatch", ".slurm", ".bsub", ".lsf", ".qsub", ".sge", ".job", ".sub", ".csh")
_ASSIGNMENT = r"(?<![\w$-])([A-Za-z_]\w*)(?:\[[^]\n]*\])?\+?=(?=([^\n;]*))"
_OF_ANY_JOB = (
    r"BASH\w*|\w*PATH|[A-Z_]+_VISIBLE_DEVICES|HOME|USER|LOGNAME|SHELL|HOST|HOSTNAME|PWD|OLDPWD|TMP|TMPDIR|TERM|LANG|"
    r"RANDOM|SECONDS|LINENO|REPLY|IFS|OPTARG|OPTIND|PIPESTATUS|FUNCNAME|PPID|E?UID|OSTYPE|EPOCH(SECONDS|REALTIME)|_|"
    r"JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|QUEUE|PE_HOSTFILE|RESTARTED|TASK_ID|(LSF?|SGE|SLURM|PBS|JOBTAPE)_\w+"
)


def note_script(placement: Placement) -> tuple[JobScript | None, Sequence[bytes]]:
    """Describes the script that this process was started by, if that is on this host, and returns its secrets."""
    scheduler = scheduler_named(placement.scheduler)
    found = _script_process(scheduler.script_copy_pattern) if scheduler.script_copy_pattern else None
    if not found or not (text := read_script(found[0])):
        return None, ()
    _, arguments, environment = found
    folder, options = os.environ.get(scheduler.submit_folder_variable), scheduler.options_of_job(os.environ)
    # Only an array's first element lists the folder, since a shared file system would feel a thousand doing so.
    is_first = placement.array_index in (None, *(scheduler.array_indices(os.environ)[:1] or (0, 1)))
    name = os.environ.get(scheduler.job_name_variable, "")
    path = find_script(folder, digest_of(text), name, is_first and not placement.rank) if folder else None
    # A value that holds the job's id was set by the site, as a scratch folder is.
    own_id = rf"(?<!\d){re.escape(placement.element_id or placement.job_id)}(?!\d)"
    given = {
        name: value
        for name, value in (environment or {}).items()
        if not (value[:1] == "/" and re.search(own_id, value))
    }
    note = JobScript(
        digest_of(text),
        folder and storable(folder),
        path and storable(path),
        None if arguments is None else detection.mask_command(["sh", *arguments], os.environ)[1:],
        [detection.mask_word(line, os.environ) for line in directives_in(text, scheduler)],
        None if environment is None else checks_of(text, scheduler, given),
        options and detection.mask_command(options, os.environ),
    )
    return note, detection.secrets_in_script(text)


def read_script(path: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_SCRIPT_BYTES:
            with open(path, "rb") as file:
                return os.fsdecode(file.read())
    return None


def digest_of(text: str) -> str:
    """Returns a digest of a script. It leaves out the secrets, or whoever has the rest could guess them."""
    return _checksums(_without_secrets(text).strip())


def loose_digest_of(text: str) -> str:
    """Returns a digest that survives a scheduler's putting the script on one line."""
    return _checksums(re.sub(r"[\s;]+", "", _without_secrets(text)))


def _without_secrets(text: str) -> str:
    return detection.mask_command(["-c", text], {})[1]


def _checksums(text: str) -> str:
    data = os.fsencode(text)
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def has_digest(text: str | None, digest: str) -> bool:
    return text is not None and digest in (digest_of(text), loose_digest_of(text))


def find_script(folder: str, digest: str, job_name: str, may_list: bool = True) -> str | None:
    """Returns the file with this digest that is named after the job, or else the folder's only script that has it."""
    if job_name and has_digest(read_script(named := os.path.join(folder, job_name)), digest):
        return named
    alike = [path for path in scripts_in(folder) if has_digest(read_script(path), digest)] if may_list else []
    return alike[0] if len(alike) == 1 else None


def scripts_in(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in itertools.islice(entries, _NAMES_SEARCHED) if entry.name.endswith(_ENDINGS))


def directives_in(text: str, scheduler: Scheduler) -> list[str]:
    """Returns what follows the prefix on each of a script's lines of options."""
    return re.findall(rf"(?m)^{re.escape(scheduler.directive_prefix)}[ \t]*(-.*)", text)


def code_of(text: str) -> str:
    """Returns a shell script without the parts in which `$` means nothing: comments, escapes and single quotes."""
    parts = r"""("(?:\\.|[^"\\])*")|\\.|'[^']*'|(?<!\S)#[^\n]*"""
    return re.sub(parts, lambda part: re.sub(r"\\.|\bawk [^'|]*'[^']*'", "", part[1] or ""), text, flags=re.DOTALL)


def variables_read(text: str, scheduler: Scheduler) -> set[str]:
    """Returns the variables that a shell script takes from whoever submits it, as far as its text shows."""
    code = code_of(text)
    assigned = {name for name, value in re.findall(_ASSIGNMENT, code) if not re.search(rf"\$\{{?{name}\b", value)}
    assigned -= optional_variables(code)
    for words in re.findall(r"\b(?:for|select|read|mapfile|readarray|local|getopts|printf -v)\b([^\n;<$]*)", code):
        assigned.update(words.split())
    read = set(re.findall(r"\$(?:\{[#!]?)?([A-Za-z_]\w*)", code)) - assigned
    return {name for name in read if not (name.startswith(scheduler.variable_prefixes) or is_of_any_job(name))}


def optional_variables(code: str) -> set[str]:
    """Returns the variables that a script can do without: it gives each a default, or tests it, before it sets it."""
    set_at = {found[1]: found.end(2) for found in reversed([*re.finditer(_ASSIGNMENT, code)])}
    tests = re.finditer(r'(?:(?:\[|\btest|!) +-[zn] +"?\$\{?|\$\{(?=\w+:?[-=+]))([A-Za-z_]\w*)', code)
    return {found[1] for found in tests if found.start() < set_at.get(found[1], len(code))}


def stores_in(text: str, folder: str) -> list[str]:
    """Returns the stores that a script records in. One that depends on how the script runs counts only if it exists."""
    naming = r"\bJOBTAPE_STORE=|\bjobtape +(?:run|watch)\b(?:(?! -- ).)*? --store[= ]"
    lines = re.sub(r"(?m)^\s*#(?!!).*", "", text).replace("\\\n", " ")
    stores = []
    for word in re.findall(rf"""(?:{naming}) ?((?:"[^"\n]*"|'[^'\n]*'|[^\s"';&|])+)""", lines):
        path = re.sub(r"^\$(HOME\b|\{HOME\})", "~", re.sub("[\"']", "", word))
        is_sure = re.match(r"[/~]|\w+://", path) and not re.search("[$`]", path)
        path = path if is_sure else path and os.path.join(folder, os.path.expandvars(path.replace("$PWD", ".")))
        with contextlib.suppress(InvalidArgument):
            stores += [Settings(store=path).location().url] if is_sure or os.path.isdir(path) else []
    return stores


def is_of_any_job(name: str) -> bool:
    return bool(re.fullmatch(_OF_ANY_JOB, name))


def checks_of(text: str, scheduler: Scheduler, environment: Environment) -> dict[str, str]:
    """Returns a check on the value of each variable that a script reads, and that is set."""
    return {
        name: check_of(name, environment[name]) for name in sorted(variables_read(text, scheduler) & {*environment})
    }


def check_of(name: str, value: str) -> str:
    """Returns 16 bits that show whether a value has changed. A secret gets none, since they give a short one away."""
    is_named_secret = detection.MASK in detection.mask_word(f"{name}={value}", {})
    is_secret = is_named_secret or detection.values_to_mask([], {name: value})
    return "" if is_secret else f"{zlib.crc32(os.fsencode(value)) & 0xFFFF:04x}"


def _script_process(pattern: str) -> tuple[str, list[str] | None, Environment | None] | None:
    """Returns the scheduler's copy of the script, with the arguments and the variables that it began with.

    Those two are lost once the script has replaced itself by `exec`.
    """
    pid = os.getpid()
    while pid > 1 and (process := host.look_up(pid)):
        words = host.read_text(f"/proc/{pid}/cmdline").split("\0")[:-1]
        if (at := next((at for at, word in enumerate(words) if re.fullmatch(pattern, word)), None)) is not None:
            return words[at], words[at + 1 :], host.environment_of(pid) or None
        pid = process.parent
    return next(((value, None, None) for value in os.environ.values() if re.fullmatch(pattern, value)), None)
