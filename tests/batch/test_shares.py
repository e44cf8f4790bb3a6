"""Launches that take one another's tasks, as threads on a real folder that lags and fails."""

import collections
import concurrent.futures
import random
import threading
import time
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import wait_for

from jobtape._base.errors import StoreUnavailable
from jobtape._batch.driver import policy
from jobtape._batch.driver.policy import RetryRequest
from jobtape._batch.private.manifest import BatchOptions
from jobtape._batch.shares import Shares
from jobtape._batch.worker import task_queue
from jobtape._batch.worker.task_queue import Hooks, SharedQueue
from jobtape._format import ranges
from jobtape._format.batches import LaunchEnd, Round, Submission
from jobtape._format.launches import ENDED, Report, Resources
from jobtape._format.records import PlaceInBatch
from jobtape._format.schedule import Schedule
from jobtape._store.backends.folder import FolderBackend


def team(launches, each):
    shares = [((at * each, (at + 1) * each),) for at in range(launches)]
    return Submission(1, 1, "slurm", "", "", "", 0, shares, 1, launches, Resources(), teams=1)


class Unreliable:
    """A store whose listings lag, and whose calls fail, before or after they have taken effect."""

    def __init__(self, backend, chance=None):
        self.calls = collections.Counter()
        self._backend, self._chance = backend, chance

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            self._may_fail()
            result = getattr(self._backend, name)(*arguments)
            self._may_fail()
            return (
                [one for one in result if self._chance.random() < 0.7] if name == "names" and self._chance else result
            )

        return call

    def _may_fail(self):
        if self._chance and self._chance.random() < 0.1:
            raise StoreUnavailable("the store is away")


@pytest.fixture
def folder(tmp_path):
    return FolderBackend(str(tmp_path))


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(task_queue, "_SHORTEST_HOLD_S", 0.04)
    monkeypatch.setattr(task_queue, "_WORTH_A_TAKE_S", 0.02)


def work(backend, submission, index, run, is_wanted=lambda: True):
    """Works as a launch of one slot does, until nothing is left or `run` returns true. Returns what it ran."""
    changed, ran = threading.Event(), []
    hooks = Hooks(lambda _: None, is_wanted, changed.set)
    queue = SharedQueue(Shares(backend, "job", submission, index), (index, 0), [], hooks, patience_s=30)
    while queue.may_grow or queue:
        if (task := queue.pop()) is None:
            queue.ask(1, may_help=True)
            changed.wait(0.01)
            changed.clear()
            continue
        ran.append(task)
        if run(task):
            break
        queue.note_end()
    queue.close()
    wait_for(lambda: not queue.may_grow)
    return ran


def together(launches, function):
    with concurrent.futures.ThreadPoolExecutor(launches) as pool:
        return list(pool.map(function, range(launches)))


def holders(backend, submission):
    shares = Shares(backend, "job", submission, 0)
    return {task: index for share in shares.team for index, own in shares.held(share).items() for task in own}


@pytest.mark.parametrize("seed", range(3))
def test_no_task_runs_twice_or_is_lost_whatever_the_store_does(folder, hurried, seed):
    submission, chance = team(5, 12), random.Random(seed)
    lengths = [chance.choice([0, 0, 0, 0.001, 0.1 * (task < 24)]) for task in range(60)]

    def run(task):
        time.sleep(lengths[task])
        return task % 29 == 7  # The launch ends.

    ran = together(5, lambda index: work(Unreliable(folder, chance), submission, index, run))
    by_task = {task: index for index, own in enumerate(ran) for task in own}
    assert len(by_task) == sum(map(len, ran)) and by_task.items() <= (held := holders(folder, submission)).items()
    (shares := Shares(folder, "job", submission, 0)).look()
    assert sorted([*held, *(task for one in range(5) for task in ranges.spread(shares.left(one)))]) == list(range(60))


def test_a_launch_that_is_stuck_on_a_long_task_gives_the_rest_to_the_others(folder):
    submission, others = team(2, 5), threading.Semaphore(0)
    has_begun = threading.Event()

    def run(task):
        if task == 5:
            has_begun.set()
            assert all(others.acquire(timeout=30) for _ in range(9))
        else:
            assert has_begun.wait(30)
            others.release()

    assert together(2, lambda index: work(folder, submission, index, run)) == [[0, 1, 2, 3, 4, 6, 7, 8, 9], [5]]


def test_short_tasks_cost_one_take_for_each_share_whether_or_not_its_launch_comes(folder):
    store = Unreliable(folder)
    assert work(store, team(3, 200), 1, lambda _: None) == [*range(200, 600), *range(200)]
    assert store.calls == {"create": 3, "names": 3, "put": 1, "delete": 1}
    assert work(store, team(3, 200), 2, lambda _: None) == []


def test_a_launch_that_comes_after_the_logs_were_deleted_runs_nothing(folder):
    assert work(folder, team(2, 2), 0, lambda _: None, is_wanted=lambda: False) == []


def test_a_launch_that_was_taken_for_ended_takes_no_more(folder):
    submission, is_wanted = team(2, 2), [True]

    def close_submission(_):
        is_wanted.clear()
        folder.delete([entry.key for entry in folder.walk("")])

    assert work(folder, submission, 0, close_submission, is_wanted=lambda: bool(is_wanted)) == [0, 1]


def test_a_launch_runs_all_that_it_holds_while_the_store_is_down(folder, hurried):
    store, chance = Unreliable(folder), types.SimpleNamespace(random=lambda: 0)

    def run(task):
        if task == 0:
            store._chance, before = chance, store.calls.total()
            wait_for(lambda: store.calls.total() > before)  # The hold is overdue.
        store._chance = None if task >= 3 else chance

    assert work(store, team(2, 4), 0, run) == list(range(8))


def end(index, *returned):
    return LaunchEnd((1, index), 0, Report(ENDED), returned=ranges.gather(returned))


@given(st.permutations([Round(1, ((0, 6),)), team(3, 2), end(0, 3), end(0, 3), end(1)]))
def test_a_task_is_let_go_only_by_the_launch_that_had_it_or_by_the_whole_team(entries):
    schedule = Schedule()
    for entry in entries:
        schedule.apply(entry)
    assert [schedule.end_of(task) for task in range(6)] == [None, None, None, end(0, 3), None, None]
    assert schedule.end_of(0, PlaceInBatch(0, 1, 2, 0)) is None
    assert schedule.end_of(4, PlaceInBatch(4, 1, 1, 0)) == end(1)
    schedule.apply(end(2))
    assert all(map(schedule.end_of, range(6)))


@given(st.sets(st.integers(0, 30)), st.sets(st.integers(0, 30)), st.integers(0, 35))
def test_ranges_split_and_join_as_sets_do(some, others, size):
    first, rest = sorted(some)[:size], sorted(some)[size:]
    assert ranges.split(ranges.gather(some), size) == (ranges.gather(first), ranges.gather(rest))
    assert ranges.union(ranges.gather(some), ranges.gather(others)) == ranges.gather(some | others)


by_host = st.dictionaries(st.sampled_from(["n1", "n2", "n3"]), st.integers(0, 5))
demands = st.builds(RetryRequest, st.none(), st.none(), st.frozensets(st.sampled_from(["n1", "n2"])))


@given(st.dictionaries(st.integers(0, 40), demands), by_host, by_host, st.none() | st.integers(1, 9))
def test_an_allocation_is_filled_and_never_overfilled(due, cores, busy, at_once):
    options = BatchOptions("allocation", at_once=at_once)
    slots, used, sent = policy.usable_slots(cores, options, excluded=()), collections.Counter(), []
    assert sum(slots.values()) == min(sum(cores.values()), at_once or 99)
    for draft in policy.drafts_on_hosts(due, options, slots, busy):
        used.update(dict(draft.slots_on))
        sent += [task for share in draft.launches for task in ranges.spread(share)]
        assert all(ranges.count(share) >= own for share, (_, own) in zip(draft.launches, draft.slots_on, strict=True))
    free = collections.Counter(slots) - collections.Counter(busy)
    assert used <= free and len(sent) == len(set(sent))
    assert any(request.avoid for request in due.values()) or used.total() == min(free.total(), len(due))
