"""The one way from records to states."""

import itertools
from signal import SIGKILL, SIGTERM

import pytest

from jobtape._format import launches
from jobtape._format.batches import Halt, LaunchEnd, Round, Submission
from jobtape._format.launches import Report, Resources
from jobtape._format.records import Outcome, PlaceInBatch, Placement
from jobtape._format.schedule import Schedule
from jobtape._format.states import (
    LISTING_LAG_US,
    LOST_AFTER_SILENCE_US,
    AttemptFacts,
    BatchFacts,
    SchedulerEnd,
    TaskFacts,
    attempt_state,
    job_status,
    positions,
    was_cancelled,
)

FIRST = PlaceInBatch(0, 1, 0, 0)
HALT = Halt(1, "stopped")
OK, BAD, CUT = AttemptFacts(FIRST, "succeeded"), AttemptFacts(FIRST, "failed"), AttemptFacts(FIRST, "failed", "cut-off")
KILLED = AttemptFacts(FIRST, "failed", "killed")


def submission(number):
    return Submission(number, 1, "slurm", "n", "h", "f", 0, [((0, 1),)], 1, 1, Resources())


def ended(verdict, number=1):
    return LaunchEnd((number, 0), 0, Report(launches.ENDED, verdict=verdict))


def said(verdict):
    return SchedulerEnd(0, Report(launches.ENDED, verdict=verdict))


@pytest.mark.parametrize(
    ("facts", "state"),
    [
        ({}, "running"),
        ({"silent_us": LOST_AFTER_SILENCE_US}, "lost"),
        ({"silent_us": LOST_AFTER_SILENCE_US, "is_alive": True}, "running"),
        ({"is_alive": False}, "lost"),
        ({"was_requeued": True}, "lost"),
        ({"scheduler_end": said("time-limit")}, "lost"),
        ({"scheduler_end": said("completed")}, "running"),
        ({"scheduler_end": said("completed"), "now_us": LISTING_LAG_US + 1}, "lost"),
        ({"scheduler_end": said("completed"), "ended_as": "failed"}, "failed"),
    ],
)
def test_an_attempt_succeeds_only_by_its_own_record(facts, state):
    assert attempt_state(AttemptFacts(None, **facts)) == state


@pytest.mark.parametrize(
    ("attempts", "entries", "driver", "expected"),
    [
        ([], [], "alive", ("pending", "pending", False)),
        ([], [HALT], "alive", ("cancelled", "cancelled", True)),
        ([], [], "finished", ("lost", "lost", True)),
        ([OK], [HALT], "alive", ("succeeded", "succeeded", True)),
        ([BAD], [], "alive", ("running", "failed", False)),
        ([BAD], [], "gave up", ("failed", "failed", True)),
        ([BAD], [], "dead", ("failed", "failed", True)),
        ([BAD], [submission(2)], "alive", ("pending", "pending", False)),
        ([BAD], [submission(2), ended("completed", 2)], "gave up", ("failed", "failed", True)),
        ([BAD], [ended("completed"), Round(2, ((0, 1),))], "gave up", ("pending", "pending", False)),
        ([CUT], [], "alive", ("pending", "pending", False)),
        ([CUT], [ended("cancelled"), HALT], "alive", ("cancelled", "cancelled", True)),
        ([KILLED], [ended("cancelled"), HALT], "alive", ("cancelled", "cancelled", True)),
        ([CUT], [ended("time-limit")], "gave up", ("failed", "failed", True)),
        ([AttemptFacts(FIRST), OK], [], "alive", ("running", "running", False)),
    ],
)
def test_a_batchs_task_follows_from_its_attempts_and_its_ledger(attempts, entries, driver, expected):
    schedule = Schedule()
    for entry in (Round(1, ((0, 1),)), submission(1), *entries):
        schedule.apply(entry)
    batch = BatchFacts(schedule, driver in ("alive", "gave up"), driver == "finished", [0] * (driver == "gave up"))
    status = job_status([TaskFacts(attempts, batch, 0)], batch)
    assert (status.state, *status.counts, status.is_settled) == expected
    assert status.lacks_driver == (driver == "dead")


def test_a_job_has_succeeded_only_if_every_task_has():
    ends = ("succeeded", "failed", "cancelled", "lost", None)
    for some in itertools.combinations_with_replacement(ends, 3):
        status = job_status([TaskFacts([AttemptFacts(None, end)]) for end in some], None)
        assert (status.state == "succeeded") == (set(some) == {"succeeded"})
        assert (status.state == "running") == (None in some) == (not status.is_settled)


@pytest.mark.parametrize(
    ("early_s", "received", "expected"),
    [(30, (), True), (240, (), False), (240, (SIGTERM,), True), (600, (SIGTERM,), False)],
)
def test_a_cancel_is_told_from_an_earlier_kill_even_on_a_node_whose_clock_is_slow(early_s, received, expected):
    end = SchedulerEnd(early_s * 10**6, Report(launches.ENDED, verdict=launches.CANCELLED))
    assert was_cancelled(Outcome("failed", 0, signal=SIGKILL), received, end, None) == expected


def test_restarts_order_attempts_whatever_the_nodes_clocks_say():
    again, first = Placement("slurm", "7", restarts=1), Placement("slurm", "7")
    assert positions([("a", None, again), ("c", None, None), ("b", None, first)]) == [(2, False), (3, False), (1, True)]
