"""Where everything lies in a store. Only this module and the index of recent jobs spell a key."""

import functools
from typing import NamedTuple

from jobtape._format.names import STDERR, STDOUT, is_id

FORMAT = "jobtape.json"
JOBS = "jobs/"
REMOVED = "removed/"
PROBES = "probes/"
NODES = "nodes/"
TOLD = "told/"

START = "start.json"
STATUS = "status.json"
EXIT = "exit.json"
END = "end.json"

_SLUG_CHARS = 32


class Span(NamedTuple):
    """The bytes of a stream from cursor `start` up to, and not including, cursor `end`."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class PackName(NamedTuple):
    """The lowest and highest task keys in a pack, and its size in bytes. Format 1 left the size out, which gives 0."""

    first_task_key: str
    last_task_key: str
    size: int


class LookRequest(NamedTuple):
    """A request for a look, whose `id` has the time. `scope` names an attempt or a team, or is empty for all."""

    id: str
    trigger: str
    scope: str = ""


@functools.lru_cache(maxsize=256)  # A worker asks for its job's with each task.
def key_of(name: str) -> str:
    """Turns any name into a path component that is short, lower case, and never `..`."""
    digest = 0xCBF29CE484222325  # FNV-1a, which is four lines in any language.
    for byte in name.encode(errors="surrogateescape"):
        digest = (digest ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    slug = "".join(char.lower() if char.isascii() and char.isalnum() else "-" for char in name[:_SLUG_CHARS])
    return f"{slug.strip('-')}-{digest:016x}".lstrip("-")


def is_key(text: str) -> bool:
    return len(text) >= 16 and not text.strip("abcdefghijklmnopqrstuvwxyz0123456789-")


def slug_of(key: str) -> str:
    return key.rpartition("-")[0]


def stream_key(stream: str) -> str:
    return stream if stream in (STDOUT, STDERR) else key_of(stream)


def job(job_key: str) -> str:
    return f"{JOBS}{job_key}/"


def tasks(job_key: str) -> str:
    return f"{job(job_key)}tasks/"


def task(job_key: str, task_key: str) -> str:
    return f"{tasks(job_key)}{task_key}/"


def tape(job_name: str, task_name: str, attempt_id: str) -> str:
    return f"{task(key_of(job_name), key_of(task_name))}{attempt_id}/"


def split_tape(key: str) -> tuple[str, str] | None:
    """Splits a key into the prefix of the tape that it lies in and the rest, if it lies in one."""
    parts = key.split("/", 5)
    if len(parts) == 6 and parts[2] == "tasks" and is_id(parts[4]):
        return key[: -len(parts[5])], parts[5]
    return None


def job_key_in(key: str) -> str:
    return key.split("/")[1]


def id_in(tape_prefix: str) -> str:
    return tape_prefix.split("/")[4]


def task_key_in(tape_prefix: str) -> str:
    return tape_prefix.split("/")[3]


def piece(stream: str, span: Span) -> str:
    """Returns a piece's key, relative to its tape."""
    return f"{stream_key(stream)}/{span.start:016}-{span.end:016}.zst"


def parse_piece(relative_key: str) -> tuple[str, Span] | None:
    """Returns the stream's key and the span of a piece, or None for any other object."""
    folder, _, name = relative_key.partition("/")
    start, _, end = name.removesuffix(".zst").partition("-")
    if name.endswith(".zst") and start.isdecimal() and end.isdecimal() and int(start) < int(end):
        return folder, Span(int(start), int(end))
    return None


def stop(job_name: str, attempt_id: str) -> str:
    return f"{job(key_of(job_name))}stops/{attempt_id}.json"


def marks(job_key: str) -> str:
    return f"{job(job_key)}marks/"


def mark(job_name: str, name: str) -> str:
    return f"{marks(key_of(job_name))}{key_of(name)}.json"


def stop_notice(job_name: str, nonce: str) -> str:
    return f"{marks(key_of(job_name))}{nonce}.stop"


def look_request(job_name: str, request: LookRequest) -> str:
    """Returns a key among the marks, which every recorder lists anyway."""
    return f"{marks(key_of(job_name))}{'.'.join(filter(None, request))}.look"


def parse_look_request(name: str) -> LookRequest | None:
    *parts, ending = name.split(".")
    return LookRequest(*parts) if ending == "look" and len(parts) in (2, 3) and is_id(parts[0]) else None


def claim(job_name: str, claim_key: str, number: int) -> str:
    return f"{job(key_of(job_name))}claims/{claim_key}.{number}"


def element_claim(job_name: str, array_index: int, restarts: int) -> str:
    return f"{job(key_of(job_name))}claims/element.{array_index}.{restarts}"


def owner(job_name: str) -> str:
    return f"{job(key_of(job_name))}owner"


def format_1_owner(job_name: str) -> str:
    return f"{job(key_of(job_name))}claims/owner"


def verdict_page(job_key: str, page_id: str) -> str:
    return f"{job(job_key)}{page_id}.verdicts"


def is_verdict_page(key: str) -> bool:
    return key.endswith(".verdicts")


def rerun(job_key: str, number: int) -> str:
    return f"{job(job_key)}{number:07}.rerun"


def is_rerun(key: str) -> bool:
    return key.endswith(".rerun")


def format_1_verdicts(job_key: str) -> str:
    return f"{job(job_key)}verdicts/"


def format_1_packs(job_key: str) -> str:
    return f"{job(job_key)}packs/"


def pack(job_key: str, name: PackName, pack_id: str) -> str:
    return f"{job(job_key)}{name.first_task_key}_{name.last_task_key}_{pack_id}_{name.size}.zip"


def lone_pack_stem(tape_prefix: str) -> str:
    """Returns how the key begins when a tape's recorder makes a pack of it alone."""
    task_key = task_key_in(tape_prefix)
    return f"{job(job_key_in(tape_prefix))}{task_key}_{task_key}_{id_in(tape_prefix)[-8:]}"


def lone_pack(tape_prefix: str, pack_id: str, size: int) -> str:
    return f"{lone_pack_stem(tape_prefix)}{pack_id}_{size}.zip"


def parse_pack(key: str) -> PackName | None:
    """Returns what a pack's key says, or None for any other object."""
    match key.removesuffix(".zip").split("/")[2:] if key.endswith(".zip") else []:
        case [name] if len(parts := name.split("_")) == 4 and parts[3].isdecimal():
            return PackName(parts[0], parts[1], int(parts[3]))
        case ["packs", name] if len(parts := name.split("_")) == 3:
            return PackName(parts[0], parts[1], 0)
    return None


def removal(job_key: str, removal_id: str) -> str:
    return f"{job(job_key)}{removal_id}.removal"


def is_removal(key: str) -> bool:
    return key.endswith(".removal")


def batch(job_key: str) -> str:
    return f"{job(job_key)}batch.json"


def rosters(job_key: str) -> str:
    return f"{job(job_key)}roster/"


def roster(job_key: str, first_task: int, edition: int = 1) -> str:
    return f"{rosters(job_key)}{in_edition(f'{first_task:07}', edition)}.json"


def in_edition(name: str, edition: int) -> str:
    """Returns the name that a roster, a manifest or a part of the values has in an edition of its batch."""
    return name if edition == 1 else f"{name}.e{edition}"


def edition_in(key: str) -> int:
    number = key.removesuffix(".json").rpartition(".e")[2]
    return int(number) if number.isdecimal() else 1


def first_task_in(roster_key: str) -> int:
    return _number_in(roster_key)


def ledger(job_key: str) -> str:
    return f"{job(job_key)}launches/"


def ledger_page(job_key: str, page_id: str) -> str:
    return f"{ledger(job_key)}{page_id}.zip"


def launch_output(launch: tuple[int, int]) -> str:
    """Returns the name that a launch's output has inside a page of the ledger."""
    return f"{launch[0]}.{launch[1]}.out"


def drivers(job_key: str) -> str:
    return f"{job(job_key)}drivers/"


def driver(job_key: str, number: int) -> str:
    return f"{drivers(job_key)}{number:07}.json"


def driver_number(key: str) -> int:
    return _number_in(key)


def halts(job_key: str) -> str:
    return f"{job(job_key)}halts/"


def halt(job_key: str, halt_id: str) -> str:
    return f"{halts(job_key)}{halt_id}.json"


def eviction(job_key: str, host: str) -> str:
    return f"{job(job_key)}evictions/{key_of(host)}.json"


def private(job_key: str, name: str) -> str:
    """Returns a key for what passes between a batch's driver and its workers. That is outside the format."""
    return f"{job(job_key)}private/{name}"


def is_private(key: str) -> bool:
    return key.startswith(JOBS) and key.split("/")[2:3] == ["private"]


def nodes(user: str) -> str:
    return f"{NODES}{key_of(user)}/"


def exclusion(user: str, host: str, need: str | None) -> str:
    return f"{nodes(user)}{key_of(host)}.{key_of(need) if need else 'any'}.json"


def pardon(user: str, host: str) -> str:
    return f"{nodes(user)}{key_of(host)}.pardon.json"


def is_pardon(key: str) -> bool:
    return key.endswith(".pardon.json")


def receipts(user: str, job_key: str = "") -> str:
    return f"{TOLD}{key_of(user)}/" + (job_key and f"{job_key}/")


def receipt(user: str, job_key: str, destination: str, number: int) -> str:
    return f"{receipts(user, job_key)}{destination}.{number:07}.json"


def parse_receipt(key: str) -> tuple[str, int]:
    """Returns a receipt's destination and number. Any other object has no destination."""
    destination, _, rest = key.rpartition("/")[2].partition(".")
    return (destination, _number_in(rest)) if rest.endswith(".json") else ("", 0)


def spokesman(user: str, job_key: str, run: str) -> str:
    """Returns the key that the first of a scheduler's many ranks or elements to fail creates."""
    return f"{receipts(user, job_key)}{key_of(run)}.first"


def is_exported_with_job(key: str) -> bool:
    """Tells whether a key describes the job itself, and not one of its tapes or how they were run."""
    is_left_out = key.split("/")[2] in ("tasks", "packs", "stops", "claims", "owner", "private")
    return not (is_left_out or parse_pack(key) or is_removal(key))


def tombstone(job_key_or_id: str) -> str:
    return f"{REMOVED}{job_key_or_id}.json"


def probe(name: str) -> str:
    """Returns a folder in which to try the store."""
    return f"{PROBES}{name}/"


def _number_in(key: str) -> int:
    stem = key.rpartition("/")[2].partition(".")[0]
    return int(stem) if stem.isdecimal() else 0
