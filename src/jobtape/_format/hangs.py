"""From looks to a conclusion: whether ranks that run together have hung, and which of them is the odd one.

Nothing here does I/O. `why`, `stacks`, the viewer and `--kill-stalled` all get their answer from `judge`.

- One thread that works, or that will soon wake by itself, means that there is no hang.
- What was not seen may be working: a rank on no tape, or whatever is at the other end of a connection.
- A hang is firm only if nothing that was seen could end by itself or from outside. Only a firm one may be killed.
"""

import collections
import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from jobtape._base.units import format_duration
from jobtape._format import ranges
from jobtape._format.looks import (
    BLOCKED,
    ON_CHILDREN,
    ON_DISK,
    ON_JOB,
    ON_OUTSIDE,
    ON_RANKS,
    POLLING,
    SLEEPING,
    SUSPENDED,
    UNSEEN,
    WORKING,
    Look,
    Stack,
    StackFrame,
)

_RANKS_WAIT_AT_MOST_S = 1800.0  # PyTorch gives up on a collective after this long.
_ENDLESS_SLEEP_S = 86400.0
_PLACES_NAMED = 3
_HOSTS_NAMED = 3

_FIRM = (BLOCKED, ON_JOB, ON_CHILDREN, ON_RANKS)
# The odd group is in the first of these that has any. Within one, it is the smallest, and then the earliest.
_SUSPECTS = (
    (WORKING,),
    (SUSPENDED, ON_DISK),
    (SLEEPING, BLOCKED, POLLING, ON_OUTSIDE, UNSEEN),
    (ON_JOB,),
    (ON_CHILDREN,),
    (ON_RANKS,),
)
_SUSPICION = {state: (tier, place) for tier, some in enumerate(_SUSPECTS) for place, state in enumerate(some)}
_VERBS = {
    WORKING: ("works", "work"),
    SLEEPING: ("sleeps", "sleep"),
    POLLING: ("polls", "poll"),
    SUSPENDED: ("is suspended", "are suspended"),
    UNSEEN: ("is", "are"),
}


class Sighting(NamedTuple):
    """What is known of one tape. It has no `look` if it `has_ended` before the others were looked at, or has none."""

    task: str
    host: str
    look: Look | None
    rank: int | None = None
    has_ended: bool = False
    is_ready: bool = False


class Group(msgspec.Struct, frozen=True):
    """The threads that are at one place, on any host. `state` and `detail` are as in `Stack`."""

    tasks: list[str]
    frames: list[StackFrame]
    ranks: list[int]
    hosts: list[str]
    program: str
    pids: list[int]
    state: str
    detail: str
    is_odd: bool = False

    @property
    def size(self) -> int:
        return len(self.ranks) or len(self.pids)

    @property
    def place(self) -> StackFrame | None:
        """The innermost frame in the job's own source, or failing that the innermost."""
        return next((frame for frame in self.frames if frame.is_own), self.frames[0] if self.frames else None)


class Conclusion(NamedTuple):
    """`summary` says what was seen, hang or not. `groups` has the odd ones first, and `suspects` are their tasks."""

    is_hung: bool
    is_firm: bool
    summary: str
    groups: list[Group]
    suspects: list[str]


def judge(sightings: Sequence[Sighting]) -> Conclusion:
    """Judges tapes that run together, by looks that were taken at one time. The caller judges their silence."""
    looks = [one.look for one in sightings if one.look]
    stacks, groups = [stack for look in looks for stack in look.stacks], group_stacks(sightings)
    ended = [one for one in sightings if one.has_ended]
    ended += [one._replace(rank=rank) for one in sightings if one.look for rank in one.look.ended_ranks]
    if ended and len(groups) == 1 and groups[0].state == ON_RANKS:
        groups, suspects = (
            [msgspec.structs.replace(groups[0], is_odd=False)],
            list(dict.fromkeys(one.task for one in ended)),
        )
        who = _name_ranks([one.rank or 0 for one in ended], [one.host for one in ended])
        summary = f"{who} {'has' if len(ended) == 1 else 'have'} ended; {_describe_waiters(groups, len(ended))}"
    else:
        suspects = list(dict.fromkeys(task for group in groups if group.is_odd for task in group.tasks))
        summary = _summarize(groups)
    if not stacks or any(one.is_ready for one in sightings) or not is_stuck(looks):
        return Conclusion(False, False, summary, groups, suspects)

    states = {stack.state for stack in stacks}
    seen = {rank for stack in stacks for rank in stack.ranks}
    unseen = max(look.world_size for look in looks) - len(seen) - len(ended)
    is_all_seen = all((one.look and one.look.stacks) or one.has_ended for one in sightings)
    has_links = any(stack.have_links for stack in stacks)
    if ON_RANKS in states:
        is_all_seen &= unseen <= 0 and (any(look.world_size for look in looks) or not has_links)
        is_hung = is_all_seen or bool(states & {BLOCKED, SUSPENDED})
        # Ranks that are all in one call may be moving data in a way that does not show, as over InfiniBand.
        is_firm = is_all_seen and (len(groups) > 1 or bool(ended) or _is_one_to_one(groups[0]))
    else:
        is_hung = is_firm = (
            is_all_seen and not has_links and ON_OUTSIDE not in states and bool(states & {BLOCKED, ON_JOB, ON_CHILDREN})
        )
    if not is_all_seen:
        summary += "; some ranks were not seen"
    is_firm &= all(stack.state in _FIRM and not stack.may_wake for stack in stacks)
    return Conclusion(is_hung, is_hung and is_firm, summary, groups, suspects)


def is_stuck(looks: Sequence[Look], are_ranks_waiting: bool = False) -> bool:
    """Tells whether nothing in these looks works, or will soon wake by itself."""
    stacks = [stack for look in looks for stack in look.stacks]
    are_ranks_waiting |= any(stack.state == ON_RANKS for stack in stacks)
    longest_s = _RANKS_WAIT_AT_MOST_S if are_ranks_waiting else _ENDLESS_SLEEP_S
    return not any(
        stack.state not in _SUSPICION
        or stack.state in (WORKING, UNSEEN)
        or (stack.state == SLEEPING and stack.wakes_in_s <= longest_s)
        for stack in stacks
    )


def group_stacks(sightings: Sequence[Sighting]) -> list[Group]:
    """Groups threads by where they are in the job's own source. The odd groups come first."""
    alike: dict[object, list[tuple[Sighting, Stack]]] = collections.defaultdict(list)
    for sighting in sightings:
        for stack in sighting.look.stacks if sighting.look else ():
            own = tuple(frame for frame in stack.frames if frame.is_own)
            alike[stack.state, stack.detail, stack.program, own or stack.frames].append((sighting, stack))
    groups = list(map(_group_of, alike.values()))
    has_ranks = any(group.ranks for group in groups)

    def suspicion(group: Group) -> tuple[object, ...]:
        tier, place = _SUSPICION.get(group.state, (0, 0))
        is_bystander = has_ranks and not group.ranks and group.state != WORKING
        return is_bystander, tier, group.size, place, not _is_one_to_one(group)

    groups.sort(key=suspicion)
    return [msgspec.structs.replace(one, is_odd=suspicion(one) == suspicion(groups[0])) for one in groups]


def describe(group: Group) -> str:
    """Says who is in a group and what they do, as in "rank 2 on n2 waits for a lock"."""
    detail = f"in {group.detail}" if group.state == ON_RANKS else _detail_of(group)
    return f"{_subject_and_verb(group)} {detail}".rstrip()


def describe_silence(conclusion: Conclusion, look: Look) -> str:
    return "; ".join((f"{spell_silence(look)}, {conclusion.summary}", *look.notes))


def spell_frame(frame: StackFrame, is_short: bool = False) -> str:
    if not frame.file:
        return frame.function
    file = os.path.basename(frame.file) if is_short else frame.file
    return f"{frame.function} ({file}{f':{frame.line}' if frame.line else ''})"


def spell_silence(look: Look) -> str:
    return f"after {format_duration(max(look.time_us - look.quiet_since_us, 0) // 1_000_000)} with no output"


def _group_of(members: list[tuple[Sighting, Stack]]) -> Group:
    first = members[0][1]
    return Group(
        tasks=list(dict.fromkeys(sighting.task for sighting, _ in members)),
        frames=list(first.frames),
        ranks=sorted({rank for _, stack in members for rank in stack.ranks}),
        hosts=sorted({sighting.host for sighting, _ in members}),
        program=first.program,
        pids=[pid for _, stack in members for pid in stack.pids],
        state=first.state,
        detail=first.detail,
    )


def _is_one_to_one(group: Group) -> bool:
    """Tells whether ranks wait for one other, which makes them likelier to be the cause than those in a collective."""
    return group.state == ON_RANKS and any(word in group.detail.lower() for word in ("send", "recv", "probe"))


def _summarize(groups: list[Group]) -> str:
    if not groups:
        return "no process was found"
    waiters = [group for group in groups if group.state == ON_RANKS and not group.is_odd]
    # A wrapper such as `timeout` only waits for its command.
    wrappers = [
        one for one in groups if one.state == ON_CHILDREN and not (one.is_odd or (one.place and one.place.is_own))
    ]
    named = [group for group in groups if group not in waiters + wrappers][:_PLACES_NAMED]
    parts = list(map(_describe_place, named))
    if waiters:
        parts.append(_describe_waiters(waiters, sum(group.size for group in groups if group.is_odd)))
    return "; ".join(parts)


def _describe_place(group: Group) -> str:
    if not group.place:
        return describe(group)
    place = spell_frame(group.place, is_short=True)
    if group.place.is_own and StackFrame(group.program) in group.frames:  # The frames beyond that are its parent's.
        return f"{describe(group)}, while its parent is in {place}"
    text = f"{_subject_and_verb(group)} in {place}"
    if group.state == ON_RANKS:
        return text if group.place.function == group.detail else f"{text}, in {group.detail}"
    return f"{text} {_detail_of(group)}" if group.detail and not group.ranks else text


def _detail_of(group: Group) -> str:
    return group.detail.replace("for its ", "for their ") if group.size > 1 else group.detail


def _describe_waiters(waiters: list[Group], odd_count: int) -> str:
    count, calls = sum(group.size for group in waiters), dict.fromkeys(group.detail for group in waiters)
    who = "the other one waits" if count == 1 else f"the other {count} wait"
    return f"{who} for {'it' if odd_count == 1 else 'them'} in {' and '.join(list(calls)[:_PLACES_NAMED])}"


def _subject_and_verb(group: Group) -> str:
    name = group.program if group.size <= 1 else f"{group.size} {group.program} processes"
    verb = _VERBS.get(group.state, ("waits", "wait"))[group.size > 1]
    return f"{_name_ranks(group.ranks, group.hosts) if group.ranks else name} {verb}"


def _name_ranks(numbers: list[int], hosts: list[str]) -> str:
    hosts = sorted(set(hosts))
    where = ", ".join(hosts) if len(hosts) <= _HOSTS_NAMED else f"{len(hosts)} hosts"
    return f"rank{'s' * (len(numbers) > 1)} {ranges.spell(ranges.gather(sorted(set(numbers))))} on {where}"
