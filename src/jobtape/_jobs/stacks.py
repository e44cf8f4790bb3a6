"""The looks on a job's tapes: which tapes run as a team, what their looks show, and how to ask for new ones."""

import collections
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jobtape._base.units import SECOND_US, now_us
from jobtape._format import hangs, keys, names
from jobtape._format.hangs import Conclusion, Group, Sighting
from jobtape._format.looks import ASKED, LIMIT, RANKS, Look
from jobtape._format.records import RUNNING, SUCCEEDED, Start
from jobtape._jobs.catalog import Catalog
from jobtape._jobs.stopping import nudge
from jobtape._jobs.summaries import last_seen_us
from jobtape._schedulers.placement import launcher_rank
from jobtape._store.shipping import HEARTBEAT_S
from jobtape._store.tape import StoredTape

# Output that comes this shortly before an end belongs to that end, and does not show that a hang was over.
_LAST_WORDS_US = 30 * SECOND_US
_LAST_WORDS_AT_LIMIT_US = 7 * SECOND_US

_SLOT_US = 10 * SECOND_US  # Of the ranks that ask within one of these, only the first is heard.
_PATIENCE_S = HEARTBEAT_S + 30  # A recorder finds a request when it next ships.
_PAUSE_S, _PAUSE_PER_TAPE_S = 0.25, 0.01


class Stall(NamedTuple):
    """What was seen of a team of tapes, in a silence that they have not broken. `look` is one of theirs."""

    tapes: list[StoredTape]
    conclusion: Conclusion
    look: Look


class LastStacks(NamedTuple):
    """What the last looks at some tapes showed. `time_us` is None if there were none."""

    groups: list[Group]
    time_us: int | None
    is_stalled: bool
    is_hung: bool
    notes: list[str]


def last_stacks(tapes: Sequence[StoredTape]) -> LastStacks:
    """Returns the stacks of a silence that lasted, or else the newest. It asks for no new look."""
    looks, stalls = newest_looks(tapes), list(stalls_in(tapes))
    groups = [group for stall in stalls for group in stall.conclusion.groups] or groups_in(looks)
    times_us = [stall.look.time_us for stall in stalls] or [look.time_us for look in looks.values()]
    notes = list(dict.fromkeys(note for look in looks.values() for note in look.notes))
    is_hung = any(stall.conclusion.is_hung for stall in stalls)
    return LastStacks(groups, max(times_us, default=None), bool(stalls), is_hung, notes)


def newest_looks(tapes: Iterable[StoredTape]) -> dict[StoredTape, Look]:
    """Returns the last look that each tape has. It asks for no new one."""
    return {tape: tape.status.looks[-1] for tape in tapes if tape.status.looks}


def groups_in(looks: Mapping[StoredTape, Look]) -> list[Group]:
    """Groups the stacks of some tapes, odd groups first."""
    return hangs.group_stacks([sighting_of(tape, look) for tape, look in looks.items()])


def group_json(group: Group) -> dict[str, object]:
    frames = [{"function": one.function, "file": one.file, "line": one.line, "own": one.is_own} for one in group.frames]
    names = ("tasks", "ranks", "hosts", "program", "pids", "state", "detail")
    return {name: getattr(group, name) for name in names} | {"odd": group.is_odd, "frames": frames}


def stalls_in(tapes: Iterable[StoredTape]) -> Iterator[Stall]:
    """Yields what was seen wherever tapes are silent still, or were so until they failed."""
    for team in teams_in(tapes):
        if any(tape.state != SUCCEEDED and tape.status.looks for tape in team) and (stall := _stall_of(team)):
            yield stall


def teams_in(tapes: Iterable[StoredTape]) -> list[list[StoredTape]]:
    """Parts tapes into those that run together. A rank's tape takes the place of an earlier one that has ended."""
    teams: dict[object, dict[object, StoredTape]] = collections.defaultdict(dict)
    for tape in sorted(tapes, key=lambda tape: tape.start.order):
        team, rank = teams[team_of(tape.start), tape.number], rank_of(tape.start)
        team[tape.start.id if rank in team and team[rank].state == RUNNING else rank] = tape
    return [list(team.values()) for team in teams.values()]


def team_of(start: Start) -> str:
    """Returns a name that the tapes of one step's ranks share. Any other tape has its id."""
    if rank_of(start) is None:
        return start.id
    place = start.placement
    return keys.key_of(repr(place and (place.job_id, place.array_index, place.restarts, place.step)))[-16:]


def rank_of(start: Start) -> int | None:
    """Returns the rank that a whole tape has. A batch's tasks are no ranks, whatever started their worker."""
    return None if start.launch else start.placement.rank if start.placement else launcher_rank(start.environment)


def sighting_of(tape: StoredTape, look: Look | None) -> Sighting:
    has_ended = look is None and tape.outcome is not None
    return Sighting(tape.task_name, tape.start.host, look, rank_of(tape.start), has_ended, bool(tape.status.ready))


def look_now(catalog: Catalog, tapes: Sequence[StoredTape], is_whole_job: bool) -> dict[StoredTape, Look]:
    """Asks a job's running tapes for a look, and returns those that come in time."""
    request, scopes = names.new_id(now_us()), [""] if is_whole_job else [tape.start.id for tape in tapes]
    written = [keys.look_request(tapes[0].start.job, keys.LookRequest(request, ASKED, scope)) for scope in scopes]
    try:
        for key in written:
            catalog.backend.put(key, [])
        return _await_answers(request, tapes)
    finally:
        catalog.backend.delete(written)


def consult_ranks(catalog: Catalog, start: Start, is_to_kill: bool) -> Stall | None:
    """Has a tape's whole team look at once, unless another of them has just asked.

    If `is_to_kill` and the hang is firm, it has them look again, and returns the hang if none of them has moved.
    """
    request = f"{now_us() // _SLOT_US * _SLOT_US:014x}-{0:08}"
    for is_first in (True, False):
        key = keys.look_request(start.job, keys.LookRequest(request, RANKS, team_of(start)))
        if not catalog.backend.create(key, b""):
            return None
        try:
            job = catalog.load_recorded(keys.key_of(start.job))
            teams = teams_in(job.tapes if job else ())
            team = next((team for team in teams if any(tape.start.id == start.id for tape in team)), [])
            looks = _await_answers(request, team)
        finally:
            catalog.backend.delete([key])
        if not (is_to_kill and looks and all(look.resumed_us is None for look in looks.values())):
            return None
        conclusion = hangs.judge([sighting_of(tape, looks.get(tape)) for tape in team])
        if not conclusion.is_firm or not (is_first or all(look.is_repeat for look in looks.values())):
            return None
        request = names.new_id(now_us())
    is_silent = all(look.is_stalled_at(now_us()) for look in looks.values())
    return Stall(list(looks), conclusion, next(iter(looks.values()))) if is_silent else None


def _await_answers(request: str, tapes: Sequence[StoredTape]) -> dict[StoredTape, Look]:
    """Returns the looks that answer a request, once each tape has answered or ended, or the time is up."""
    looks: dict[StoredTape, Look] = {}
    left, deadline = [tape for tape in tapes if tape.state == RUNNING], time.monotonic() + _PATIENCE_S
    nudge(left)
    while left and time.monotonic() < deadline:
        time.sleep(_PAUSE_S + len(left) * _PAUSE_PER_TAPE_S)
        for tape in left:
            tape.refresh()
            looks.update((tape, look) for look in tape.status.looks if look.request == request)
        left = [tape for tape in left if tape not in looks and tape.state == RUNNING]
    return looks


def _stall_of(team: list[StoredTape]) -> Stall | None:
    if not (looks := _simultaneous_looks(team)) or not all(_holds(look, tape) for tape, look in looks.items()):
        return None
    is_at_limit = all(look.trigger == LIMIT and tape.state != RUNNING for tape, look in looks.items())
    are_stalled = all(look.is_stalled_at(last_seen_us(tape)) for tape, look in looks.items())
    if not (is_at_limit or (are_stalled and any(look.is_stalled_at(look.time_us) for look in looks.values()))):
        return None
    conclusion = hangs.judge([sighting_of(tape, looks.get(tape)) for tape in team])
    if conclusion.is_hung and not hangs.is_stuck([tape.status.looks[-1] for tape in looks], len(team) > 1):
        return None  # One of them has gone back to work since.
    return Stall(team, conclusion, max(looks.values(), key=lambda look: look.quiet_since_us))


def _simultaneous_looks(team: list[StoredTape]) -> dict[StoredTape, Look]:
    """Returns the newest looks that were taken together. Of separate looks, each might catch its rank waiting."""
    by_occasion: dict[str, dict[StoredTape, Look]] = collections.defaultdict(dict)
    for tape in team:
        for look in tape.status.looks:
            by_occasion["" if len(team) == 1 else look.request or look.trigger][tape] = look
    for occasion, looks in sorted(by_occasion.items(), key=lambda item: -max(one.time_us for one in item[1].values())):
        began_us = min(look.time_us for look in looks.values())
        is_whole = all(tape in looks or (tape.outcome and tape.outcome.time_us < began_us) for tape in team)
        if is_whole and (len(looks) == 1 or occasion == LIMIT or any(look.request for look in looks.values())):
            return looks
    return {}


def _holds(look: Look, tape: StoredTape) -> bool:
    """Tells whether a tape has been silent from a look on, but for what it printed as it was ended."""
    if look.resumed_us is None or tape.state == RUNNING:
        return look.resumed_us is None
    ends_us = [one.time_us for one in tape.status.vitals.signals if one.time_us > look.time_us]
    end_us = min([*ends_us, tape.outcome.time_us if tape.outcome else tape.status.time_us])
    return look.resumed_us >= end_us - (_LAST_WORDS_AT_LIMIT_US if look.trigger == LIMIT else _LAST_WORDS_US)
