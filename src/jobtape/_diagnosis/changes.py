"""Says what changed between the start of a good run and the start of a failed one."""

import re
import shlex
from collections.abc import Iterator, Sequence

from jobtape._base.units import count_of, format_duration, format_size
from jobtape._diagnosis.evidence import AttemptEvidence
from jobtape._format.records import Start
from jobtape._schedulers.interface import RANK_VARIABLES
from jobtape._schedulers.placement import JOB_VARIABLE_PREFIXES, script_name_in
from jobtape._store.tape import StoredTape

_MODULES = "LOADEDMODULES"
_OF_EVERY_RUN = ("JOB_ID", "TMPDIR", "LOCAL_RANK", "PBS_", "MASTER_", "OMPI_COMM_", "TORCHELASTIC_", *RANK_VARIABLES)
_LIST = re.compile(rf"\w*PATH|LD_PRELOAD|R_LIBS\w*|{_MODULES}")
_COMMIT_CHARS = 10
_TEXT_CHARS = 100
_PARTS_SHOWN = 4


def what_changed(good: Sequence[AttemptEvidence], failed: AttemptEvidence) -> tuple[str, list[str]]:
    """Returns the good run that is most like a failure, and how the two differ."""

    def likeness(one: AttemptEvidence) -> tuple[bool, bool, bool, bool, int]:
        has_its_values, is_earlier = bool(failed.values) and one.values == failed.values, one.start_us < failed.start_us
        return has_its_values, one.task == failed.task, one.host == failed.host, is_earlier, one.start_us

    like = max(good, key=likeness)
    if not (like.tape and failed.tape):
        return like.source, []
    changes = _changes_between(like.tape.start, failed.tape.start)
    return like.source, [*_changed_limits(like.tape, failed.tape), *changes]


def _changed_limits(good: StoredTape, failed: StoredTape) -> Iterator[str]:
    """Yields a line for each limit that both runs are known to have had, and that differs."""
    from jobtape._jobs.usage import given_to

    old, new = given_to(good), given_to(failed)
    if old.mem_bytes and new.mem_bytes and (change := _replaced(*map(format_size, (old.mem_bytes, new.mem_bytes)))):
        yield f"memory limit: {change}"
    if old.time_s and new.time_s and (change := _replaced(*map(format_duration, (old.time_s, new.time_s)))):
        yield f"time limit: {change}"


def _changes_between(good: Start, failed: Start) -> list[str]:
    """Returns a line for each change, the likeliest causes first. What either record lacks is not compared."""
    # The tasks of one batch are meant to differ in their commands.
    are_siblings = good.job == failed.job and good.launch and failed.launch and good.values != failed.values
    found = {"command": "" if are_siblings else _edits(_words_of(good), _words_of(failed))}
    if good.commit and failed.commit:
        found["git commit"] = _replaced(good.commit[:_COMMIT_CHARS], failed.commit[:_COMMIT_CHARS])
    if good.environment and failed.environment:
        found |= _changed_variables(good.environment, failed.environment)
    found |= {"folder": _replaced(good.cwd, failed.cwd)} if good.cwd and failed.cwd else {}
    found |= {"host": _replaced(good.host, failed.host)} if good.host and failed.host else {}
    return [f"{name}: {change}" for name, change in found.items() if change]


def _words_of(start: Start) -> list[str]:
    """A scheduler's copy of a script has another path in each job, so its name stands for it."""
    return [script_name_in([word], start.environment) or word for word in start.command]


def _edits(before: list[str], after: list[str]) -> str:
    import difflib

    edits = []
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        is_value = kind == "replace" and start and before[start - 1].startswith("-") and not _is_flag(before[start])
        flag = before[start - 1 : start] if is_value else []
        old, new = shlex.join(flag + before[start:end]), shlex.join(flag + after[new_start:new_end])
        if kind != "equal" and before and after:
            edits.append(_replaced(old, new) if old and new else f"{'added' if new else 'removed'} {_cut(old or new)}")
    return _first_few(edits, "; ")


def _is_flag(word: str) -> bool:
    return word.lstrip("-")[:1].isalpha() and word.startswith("-")


def _changed_variables(before: dict[str, str], after: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Leaves out what a scheduler or a launcher sets anew for each run. Of visible GPUs, only their number counts."""
    for name in sorted(before.keys() | after.keys(), key=lambda name: (name != _MODULES, name)):
        old, new = before.get(name), after.get(name)
        if old == new or name.startswith(_OF_EVERY_RUN + JOB_VARIABLE_PREFIXES):
            continue
        if name.endswith("_VISIBLE_DEVICES"):
            yield name, _replaced(_count_devices(old), _count_devices(new))
        elif _LIST.fullmatch(name):
            yield "modules" if name == _MODULES else name, _list_edits(old or "", new or "")
        else:
            yield name, _replaced(*("(unset)" if value is None else value or "(empty)" for value in (old, new)))


def _count_devices(listed: str | None) -> str:
    return "(unset)" if listed is None else count_of(sum(one not in ("", "-1") for one in listed.split(",")), "GPU")


def _list_edits(before: str, after: str) -> str:
    old, new = (list(dict.fromkeys(filter(None, text.split(":")))) for text in (before, after))
    edits = {"removed": [one for one in old if one not in new], "added": [one for one in new if one not in old]}
    told = [f"{verb} {_first_few(list(map(_cut, parts)), ', ')}" for verb, parts in edits.items() if parts]
    return "; ".join(told) or ("in another order" if old != new else "")


def _replaced(old: str, new: str) -> str:
    """Shows long texts from just before their first difference."""
    if old == new:
        return ""
    alike = next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if len(set(pair)) > 1), min(len(old), len(new))
    )
    start = max(0, alike - _TEXT_CHARS // 4) if max(len(old), len(new)) > _TEXT_CHARS else 0
    return " → ".join("…" * bool(start) + _cut(text[start:]) for text in (old, new))


def _cut(text: str) -> str:
    return text if len(text) <= _TEXT_CHARS else text[: _TEXT_CHARS - 1] + "…"


def _first_few(parts: Sequence[str], between: str) -> str:
    more = len(parts) - _PARTS_SHOWN
    return between.join(parts[:_PARTS_SHOWN]) + f"{between}and {more} more" * (more > 0)
