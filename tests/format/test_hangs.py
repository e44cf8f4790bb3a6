"""Which looks are a hang, which hangs may be killed, and who is blamed."""

import pytest

from jobtape._format import looks as s
from jobtape._format.hangs import Sighting, describe, judge
from jobtape._format.looks import Look, Stack, StackFrame


def stack(state, *ranks, line=41, detail="", **fields):
    frames = (StackFrame("wait", "/lib/python3.11/threading.py", 3), StackFrame("load", "/home/me/data.py", line, True))
    return Stack(state, "python", (100 + line,), ranks, frames, detail, **fields)


def reducing(*ranks, call="all_reduce", **fields):
    return stack(s.ON_RANKS, *ranks, line=7, detail=call, **fields)


def on_one_tape(*stacks, world_size=0, **fields):
    return judge([Sighting("main", "n1", Look(0, 1, s.STALL, stacks, world_size=world_size, **fields))])


def test_the_odd_rank_is_named_across_hosts():
    def sighting(rank):
        seen = stack(s.BLOCKED, 2, have_links=True) if rank == 2 else reducing(rank, have_links=True)
        return Sighting(f"r{rank}", f"n{rank}", Look(0, 1, s.RANKS, (seen,), world_size=64), rank)

    found = judge(list(map(sighting, range(64))))
    assert found.summary == "rank 2 on n2 waits in load (data.py:41); the other 63 wait for it in all_reduce"
    assert (found.is_firm, found.suspects, [len(group.tasks) for group in found.groups]) == (True, ["r2"], [1, 63])


@pytest.mark.parametrize(
    ("odd", "is_hung", "is_firm"),
    [
        (stack(s.WORKING, 2), False, False),
        (stack(s.UNSEEN, 2), False, False),
        (stack("from-a-later-version", 2), False, False),
        (stack(s.SLEEPING, 2, wakes_in_s=900), False, False),
        (stack(s.SLEEPING, 2, wakes_in_s=1e6), True, False),
        (stack(s.POLLING, 2), True, False),
        (stack(s.ON_OUTSIDE, 2), True, False),
        (stack(s.ON_DISK, 2), True, False),
        (stack(s.SUSPENDED, 2), True, False),
        (stack(s.BLOCKED, 2, may_wake=True), True, False),
        (stack(s.ON_JOB, 2), True, True),
        (reducing(2, call="barrier"), True, True),
    ],
)
def test_what_the_others_wait_for_decides(odd, is_hung, is_firm):
    found = on_one_tape(reducing(0, 1), odd, world_size=3)
    assert (found.is_hung, found.is_firm, found.groups[0].ranks) == (is_hung, is_firm, [2])


def test_several_parents_wait_for_their_children():
    found = on_one_tape(*[stack(s.ON_CHILDREN, detail="for its children")] * 2)
    assert found.summary == "2 python processes wait in load (data.py:41) for their children"
    assert describe(found.groups[0]) == "2 python processes wait for their children"


def test_a_rank_that_was_not_seen_may_be_working():
    waiting = on_one_tape(reducing(0, 1), reducing(2, call="barrier"), world_size=4)
    assert not waiting.is_hung and waiting.summary.endswith("; some ranks were not seen")
    blocked = on_one_tape(reducing(0, 1), stack(s.BLOCKED, 2), world_size=4)
    assert blocked.is_hung and not blocked.is_firm
    assert not on_one_tape(reducing(have_links=True)).is_hung


def test_a_tape_that_gave_no_look_may_be_working():
    seen = Sighting("r0", "n1", Look(0, 1, s.RANKS, (stack(s.BLOCKED, 0),), world_size=2), 0)
    assert not judge([seen, Sighting("r1", "n2", None, 1)]).is_hung


def test_a_rank_that_has_left_is_the_odd_one():
    seen = Sighting("r0", "n1", Look(0, 1, s.RANKS, (reducing(0),), world_size=2), 0)
    found = judge([seen, Sighting("r1", "n2", None, 1, has_ended=True)])
    assert (found.is_firm, found.suspects) == (True, ["r1"])
    assert found.summary == "rank 1 on n2 has ended; the other one waits for it in all_reduce"
    assert on_one_tape(reducing(0, 2), world_size=3, ended_ranks=(1,)).summary.startswith("rank 1 on n1 has ended")


def test_ranks_that_are_all_in_one_collective_are_not_killed():
    assert on_one_tape(reducing(0, 1), world_size=2)[:2] == (True, False)
    assert on_one_tape(reducing(0, 1, call="MPI_Recv"), world_size=2)[:2] == (True, True)


def test_of_equal_groups_the_one_that_waits_for_a_message_is_odd():
    groups = on_one_tape(reducing(0, 1), reducing(2, 3, call="MPI_Recv"), world_size=4).groups
    assert [(group.ranks, group.is_odd) for group in groups] == [([2, 3], True), ([0, 1], False)]


@pytest.mark.parametrize(
    "stacks",
    [
        [stack(s.BLOCKED, have_links=True)],
        [stack(s.ON_OUTSIDE), stack(s.ON_CHILDREN, line=2)],
        [stack(s.SLEEPING, wakes_in_s=7200), stack(s.ON_JOB, line=2)],
        [stack(s.SLEEPING, wakes_in_s=1e9)],
        [stack(s.POLLING)],
        [stack(s.SUSPENDED)],
        [],
    ],
)
def test_a_lone_job_that_may_go_on_has_not_hung(stacks):
    assert not on_one_tape(*stacks).is_hung


def test_a_server_that_was_ready_has_not_hung():
    assert not judge([Sighting("main", "n1", Look(0, 1, s.STALL, (stack(s.BLOCKED),)), is_ready=True)]).is_hung
