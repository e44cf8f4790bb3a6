"""The driver's decisions, which are pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobtape._base.errors import InvalidArgument
from jobtape._batch.client import make_options
from jobtape._batch.driver import policy
from jobtape._batch.driver.bad_hosts import FinishedAttempt, blame, program_of
from jobtape._batch.driver.policy import Failure, RetryRequest, next_request
from jobtape._batch.private.manifest import BatchOptions
from jobtape._format import ranges
from jobtape._format.batches import Halt, Round, Submission
from jobtape._format.launches import Resources
from jobtape._format.schedule import Schedule
from jobtape._schedulers.interface import Limit, Limits

HOSTS = ("n1", "n2", "n3", "n4")
FIRST = RetryRequest(100, 60.0)


def never_started(host):
    return Failure(host, "missing-executable", started=False)


@pytest.mark.parametrize(
    ("failures", "retries", "expected"),
    [
        ([never_started("n1")], 0, RetryRequest(100, 60.0, {"n1"})),
        ([never_started("n1"), never_started("n2")], 0, RetryRequest(100, 60.0, {"n1", "n2"})),
        ([never_started("n1"), never_started("n2"), never_started("n3")], 0, None),
        ([never_started("")], 0, None),
        ([never_started("n1"), Failure("n2", "exception")], 1, RetryRequest(100, 60.0, {"n1", "n2"})),
        ([Failure("n1", "exception")], 0, None),
        ([Failure("n1", "node-failure")], 0, None),
        (
            [Failure("n1", "node-failure", was_requeued=True), Failure("n2", "crash")],
            1,
            RetryRequest(100, 60.0, {"n1", "n2"}),
        ),
        ([Failure("n1", "out-of-memory")] * 2, 2, RetryRequest(400, 60.0)),
        ([Failure("n1", "time-limit")], 1, RetryRequest(100, 120.0)),
        ([Failure("n1", "time-limit")], 0, None),
        ([Failure("n1", "time-limit", was_cut_off=True)] * 2, 0, FIRST),
        ([Failure("n1", "time-limit", was_cut_off=True)] * 3, 0, None),
        ([Failure("n1", "cancelled", was_cut_off=True)], 5, None),
    ],
)
def test_retry_by_cause(failures, retries, expected):
    assert next_request(failures, FIRST, retries, HOSTS) == expected


def test_what_doubles_stops_at_the_sites_limit():
    limits = Limits(time_s=Limit(200, "MaxTime"), memory_bytes=Limit(150, "MaxMem"))
    failures = [Failure("n1", "time-limit"), Failure("n1", "out-of-memory")] * 2
    assert next_request(failures, FIRST, 4, HOSTS, limits) == RetryRequest(150, 200)
    had_it_all = Failure("n1", "time-limit", was_cut_off=True, elapsed_s=195)
    assert next_request([had_it_all], RetryRequest(None, 200), 0, HOSTS, limits) is None


def test_a_free_move_needs_another_host():
    assert next_request([never_started("n1")], FIRST, 0, ["n1"]) is None


def test_memory_that_was_never_asked_for_is_doubled_from_the_limit_met():
    assert next_request([Failure("n1", "out-of-memory", limit_bytes=500)], RetryRequest(None, None), 1, HOSTS) == (
        1000,
        None,
        set(),
    )


def blamed(story, program="align", launch=None):
    """`a:n2:exception b:n1` is task a failing on n2, and then task b succeeding on n1."""
    attempts = []
    for time_us, word in enumerate(story.split(), 1):
        task, host, *cause = word.split(":")
        failure = Failure(host, cause[0].rstrip("!"), started=not cause[0].endswith("!")) if cause else None
        attempts.append(FinishedAttempt(task, host, time_us, program, launch or word, failure))
    return {exclusion.host: exclusion.need for exclusion in blame(attempts)}


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("a:n2:missing-executable! b:n1", {"n2": "program align"}),
        ("a:n2:missing-executable!", {}),
        ("a:n2:missing-executable b:n1", {}),
        ("a:n2:missing-library a:n1", {"n2": "program align"}),
        ("a:n2:node-failure b:n1", {"n2": None}),
        ("a:n2:gpu-fault b:n1", {"n2": "gpu"}),
        ("a:n2:missing-executable a:n3:missing-executable a:n1", {"n2": "program align", "n3": "program align"}),
        (
            "a:n2:unknown b:n2:unknown c:n2:unknown a:n1 b:n1 c:n3 d:n1:crash d:n2:crash d:n3:crash",
            {"n2": "program align"},
        ),
        ("a:n1:disk-full a:n2:disk-full b:n1:disk-full b:n2:disk-full c:n3", {}),
        ("a:n2:unknown b:n2:unknown a:n1 b:n1", {}),
        ("a:n2:unknown b:n2:unknown c:n2:unknown d:n2 a:n1 b:n1 c:n1", {}),
        ("a:n2:out-of-memory b:n2:out-of-memory c:n2:time-limit a:n1 b:n1 c:n1", {}),
        ("a:n2:crash b:n2:crash c:n2:crash d:n1:crash e:n1:crash f:n1:crash a:n1 b:n1 c:n1", {}),
    ],
)
def test_blame(story, expected):
    assert blamed(story) == expected


def test_neighbours_in_one_launch_may_share_a_bad_input():
    story = "a:n2:exception b:n2:exception c:n2:exception d:n1 e:n1 f:n1 g:n1"
    assert blamed(story) and not blamed(story, launch="one")


def test_a_launcher_does_not_blame_its_own_host_unless_it_is_missing():
    assert not blamed("a:n2:node-failure a:n1", program="srun")
    assert not blamed("a:n2:node-failure a:n1", program=program_of(["bash", "-c", "srun align a"]))
    assert blamed("a:n2:missing-executable! a:n1", program="srun")


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("/opt/bin/bwa mem", "bwa"),
        ("python3.11 -u bin/fit.py 3", "python3.11 fit.py"),
        ("bash -e -o pipefail -c bwa", "bash bwa"),
    ],
)
def test_a_programs_name(command, program):
    assert program_of(command.split()) == program


@pytest.mark.parametrize(
    ("tasks", "at_once", "time_s", "chunk"),
    [(200, 6, None, 34), (30, 1000, None, 1), (200, 2, 600, 6), (9, 1, 7200, 1)],
)
def test_the_default_chunk(tasks, at_once, time_s, chunk):
    assert policy.default_chunk(tasks, at_once, time_s) == chunk


demands = st.builds(RetryRequest, st.sampled_from([None, 8]), st.none(), st.frozensets(st.sampled_from(HOSTS)))


@given(
    st.dictionaries(st.integers(0, 99), demands, min_size=1),
    st.integers(1, 50),
    st.integers(1, 9),
    st.none() | st.integers(1, 9),
    st.sets(st.sampled_from(HOSTS)),
)
def test_drafts_keep_to_every_limit(due, free, max_size, chunk, excluded):
    drafts = list(policy.drafts(due, BatchOptions("slurm", chunk=chunk), free, max_size, HOSTS, excluded))
    sent = [task for draft in drafts for launch in draft.launches for task in ranges.spread(launch)]
    assert sent and len(sent) == len(set(sent)) and set(sent) <= set(due)
    assert sum(draft.at_once for draft in drafts) <= free
    assert all(len(draft.launches) <= max_size and set(draft.resources.exclude) < set(HOSTS) for draft in drafts)
    assert free < len(due) or len(sent) == len(due)


@pytest.mark.parametrize(
    ("due", "queued", "free", "taken"), [(100, 0, 8, 100), (45, 0, 1, 6), (10, 70, 1, 10), (3, 5, 3, 3)]
)
def test_a_free_slot_takes_no_more_than_its_share_of_the_work_left(due, queued, free, taken):
    demands = dict.fromkeys(range(due), RetryRequest(None, None))
    assert list(policy.fair_share(demands, queued, free, most=8)) == list(range(taken))


def submission(number, in_round, *launches):
    return Submission(number, in_round, "local", "", "", "", 0, list(map(ranges.gather, launches)), 1, 1, Resources())


@given(
    st.permutations(
        [
            *(Round(1, ((0, 4),)), submission(1, 1, [0, 1], [2, 3]), submission(2, 1, [1]), Halt(1, "stopped")),
            *(Round(2, ((2, 4),)), submission(3, 2, [3])),
        ]
    )
)
def test_a_ledger_reads_the_same_in_any_order(entries):
    schedule = Schedule()
    for entry in entries:
        schedule.apply(entry)
    assert [schedule.launch_of(task) for task in range(4)] == [(1, 0), (2, 0), None, (3, 0)]
    assert [bool(schedule.halt_of(task)) for task in range(4)] == [True, True, False, False]


def test_exclude_takes_slurms_lists_and_refuses_a_long_run_of_digits():
    assert make_options(BatchOptions(), exclude="n[08-10,3],gpu,n3").resources.exclude == (
        "n08",
        "n09",
        "n10",
        "n3",
        "gpu",
    )
    with pytest.raises(InvalidArgument, match="is not a host's name"):
        make_options(BatchOptions(), exclude=f"n[{'1' * 100}x]")
